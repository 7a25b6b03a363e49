-- Reductions that are composed of others.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local statistics = {}

local KEEP = { keep = true }

-- The elements as floats that lose no digits, and the result's dtype: that of `mean`, or f64 for a Lua number.
---@param x gpu.Array
---@param axis any
---@param options table
---@return gpu.Array, string
local function working(x, axis, options)
  if operands.is_float(x.dtype) then return common.floats(x), x.dtype == "f64" and "f64" or "f32" end
  local is_wide = axis == nil and not options.keep or options.out ~= nil
  return x:astype((is_wide or core.element_bytes[x.dtype] > 2) and "f64" or "f32"), is_wide and "f64" or "f32"
end

for _, name in ipairs { "var", "std" } do
  statistics[name] = function(x, axis, options)
    axis, options = operands.axis_and_options(axis, options, "correction, keep, out")
    local axes, correction = common.axes(name, x, axis), options.correction or 0
    if type(correction) ~= "number" then
      operands.fail(name, "correction must be a number, such as 1 for a sample, not %s", core.show(correction))
    end
    local values, dtype = working(x, axis, options)
    local freedom = select(2, common.extents(x, axes)) - correction
    local centred = values - values:mean(axes, KEEP)
    local variance = (centred * centred):sum(axes, KEEP) / (freedom > 0 and freedom + 0.0 or 0 / 0)
    local result = name == "std" and variance:sqrt() or variance
    return common.reduced(name, common.as(result, dtype), axes, axis ~= nil, options)
  end
end

function statistics.count_nonzero(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  local axes = common.axes("count_nonzero", x, axis)
  return common.reduced("count_nonzero", x:ne(0):sum(axes, KEEP), axes, axis ~= nil, options)
end

-- The floats less their greatest, so that exp cannot overflow; that greatest; and the log of the sum of their exps.
---@param x gpu.Array
---@param axes integer[]
---@return gpu.Array shifted, gpu.Array shift, gpu.Array logarithm
function statistics.shifted_exponentials(x, axes)
  local greatest = x.size > 0 and x:max(axes, KEEP) or common.constant(x, 0)
  local shift = gpu.where(greatest:isinf(), 0, greatest)
  local shifted = x - shift
  return shifted, shift, shifted:exp():sum(axes, KEEP):log()
end

function statistics.logsumexp(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  local axes = common.axes("logsumexp", x, axis)
  local values, dtype = working(x, axis, options)
  local _, shift, logarithm = statistics.shifted_exponentials(values, axes)
  return common.reduced("logsumexp", common.as(shift + logarithm, dtype), axes, axis ~= nil, options)
end

---@param sorted gpu.Array lines along the last axis, with any NaN last
---@param q number
---@return gpu.Array
local function interpolate(sorted, q, axis, options)
  local length = sorted.shape[sorted.ndim]
  local function at(i) return working(sorted:slice(-1, i, i), axis, options) end
  if length == 0 then
    local none, dtype = working(sorted, axis, options)
    return common.as(none:mean(-1), dtype)
  end
  local place = q * (length - 1)
  local below, fraction = math.floor(place) + 1, place % 1.0
  local result, dtype = at(below)
  if fraction > 0 then
    -- The difference of the two could overflow.
    local above = at(below + 1)
    result = gpu.where(result:eq(above), result, result * (1 - fraction) + above * fraction)
  end
  local last = at(length)
  return common.as(gpu.where(last:isnan(), last, result), dtype)
end

local function quantile(name, x, q, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  local axes, is_list = common.axes(name, x, axis), type(q) == "table" and #q > 0
  local others, kept, results = common.other_axes(x, axes), x.shape, {}
  local shape = common.joined(common.extents(x, others), { (select(2, common.extents(x, axes))) })
  local sorted = common.reshaped(x:permute(common.joined(others, axes)), shape):sort()
  for k, reduced in ipairs(axes) do
    kept[reduced], axes[k] = 1, is_list and reduced + 1 or reduced
  end
  for k, fraction in ipairs(is_list and q or { q or false }) do
    if type(fraction) ~= "number" or not (fraction >= 0 and fraction <= 1) then
      operands.fail(name, "q must be a number from 0 to 1, or a list of them, not %s", core.show(fraction or nil))
    end
    results[k] = interpolate(sorted, fraction, axis, options):reshape(kept)
  end
  return common.reduced(name, is_list and gpu.stack(results) or results[1], axes, axis ~= nil, options)
end

function statistics.quantile(x, q, axis, options) return quantile("quantile", x, q, axis, options) end

function statistics.median(x, axis, options) return quantile("median", x, 0.5, axis, options) end

function statistics.diff(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "n, prepend, append, out")
  axis = core.check_axis(axis or -1, operands.array("diff", x).ndim)
  local order, pieces = common.at_least("diff", options.n or 1, "n", 0), { x }
  for _, key in ipairs { "prepend", "append" } do
    local piece, shape = options[key], x.shape
    shape[axis] = 1
    if type(piece) == "number" then piece = common.constant(x, piece, shape) end
    if piece ~= nil then
      table.insert(pieces, key == "prepend" and 1 or #pieces + 1, operands.array("diff", piece, key))
    end
  end
  if #pieces > 1 or order == 0 then x = gpu.cat(pieces, axis) end
  for _ = 1, math.min(order, x.shape[axis] + 1) do
    local later, earlier = x:slice(axis, 2), x:slice(axis, 1, -2)
    x = x.dtype == "bool" and later:ne(earlier) or later - earlier
  end
  return common.deliver("diff", x, options.out)
end

return statistics
