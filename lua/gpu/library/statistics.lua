-- Reductions that are composed of others.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"
local reductions = require "gpu.arrays.reductions"

local statistics = {}

local KEEP = { keep = true }
local LONGEST_HELD, RUN = 4096, 16 -- in elements: what a tile holds for a second reading, and a stretch of memory
local LONGEST_FOLD = 4 -- fusion takes such rows an element at a time, and would read them three times
local MOST_SELECTED, SHORT = 3, 1024 -- a sort is faster for more quantiles than these, and for the CPU's short lines

-- The elements as floats that lose no digits, and the result's dtype: that of `mean`, or f64 for a Lua number.
---@param x gpu.Array
---@param axis any
---@param options table
---@return gpu.Array, string
local function working(x, axis, options)
  if operands.is_float(x.dtype) then return common.floats(x), operands.working_float(x) end
  local is_wide = axis == nil and not options.keep or options.out ~= nil
  return x:astype((is_wide or core.element_bytes[x.dtype] > 2) and "f64" or "f32"), is_wide and "f64" or "f32"
end

-- The sums of squared distances from the mean.
---@param x gpu.Array of f32 or f64
---@param axes integer[]
---@param is_contiguous boolean one of the axes runs along memory
---@return gpu.Array
local function squared_distances(x, axes, is_contiguous)
  local _, length = common.extents(x, axes)
  if x.dtype == "f64" or length * (is_contiguous and 1 or RUN) <= LONGEST_HELD or not groups.pays(x.size, x) then
    local centred = x - x:mean(axes, KEEP)
    local squares = (centred * centred):sum(axes, KEEP)
    if length == 0 then return squares end
    -- The sum of the distances makes up for the mean's rounding. Divided first, it overflows only where the squares do.
    local sums = centred:sum(axes, KEEP)
    local excess = gpu.where(squares:isinf(), 0, gpu.minimum(sums * (sums / length), squares))
    return squares - (common.is_tracked(x) and excess:detach() or excess) -- whose derivative would only cancel
  end
  -- In one reading, as reductions.spread does it, but of operations that join.
  local first = x
  for _, axis in ipairs(axes) do
    first = first:slice(axis, 1, 1)
  end
  local moved = x:astype "f64" - first:astype "f64"
  return reductions.centred(moved:sum(axes, KEEP), (moved * moved):sum(axes, KEEP), 1 / length)
end

-- Whether the axes are the last, both in the shape and in memory.
---@param x gpu.Array
---@param axes integer[]
---@return boolean
local function are_rows(x, axes)
  local shape, strides, previous = x.shape, x.strides, math.huge
  for axis, stride in ipairs(strides) do
    if shape[axis] > 1 and math.abs(stride) > previous then return false end
    previous = shape[axis] > 1 and math.abs(stride) or previous
  end
  return #axes == 0 or math.min(table.unpack(axes)) > #shape - #axes
end

for _, name in ipairs { "var", "std" } do
  statistics[name] = function(x, axis, options)
    axis, options = operands.axis_and_options(axis, options, "correction, keep, out")
    local axes, correction = common.axes(name, x, axis), options.correction or 0
    if type(correction) ~= "number" then
      operands.fail(name, "correction must be a number, such as 1 for a sample, not %s", core.show(correction))
    end
    local values, dtype = working(x, axis, options)
    local _, length = common.extents(x, axes)
    local freedom = length - correction
    freedom = freedom > 0 and freedom + 0.0 or 0 / 0
    -- Rows join the work round them. Other lines of a large array need tiles that are fitted to its strides.
    local is_fitted = dtype == "f32" and (length <= LONGEST_FOLD or not are_rows(x, axes)) and not common.is_tracked(x)
    local spread = is_fitted and reductions.spread(x, axes, freedom, name == "std")
    if spread then return common.reduced(name, spread, axes, axis ~= nil, options) end
    local is_contiguous = false
    for _, each in ipairs(axes) do
      is_contiguous = is_contiguous or math.abs(x.strides[each]) == 1
    end
    local variance = squared_distances(values, axes, is_contiguous) / freedom
    local result = name == "std" and variance:sqrt() or variance
    return common.reduced(name, common.as(result, dtype), axes, axis ~= nil, options)
  end
end

function statistics.count_nonzero(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  local axes = common.axes("count_nonzero", x, axis)
  return common.reduced("count_nonzero", x:ne(0):sum(axes, KEEP), axes, axis ~= nil, options)
end

-- The floats less their greatest, so that exp cannot overflow; that greatest; and the log of the sum of their exps,
-- which is NaN if the greatest is infinite.
---@param x gpu.Array
---@param axes integer[]
---@param keeps_infinite boolean? such a line is not shifted, and its logarithm is infinite too
---@return gpu.Array shifted, gpu.Array shift, gpu.Array logarithm
function statistics.shifted_exponentials(x, axes, keeps_infinite)
  -- The shift changes no result, so its derivative would only cancel.
  local greatest = x.size > 0 and (common.is_tracked(x) and x:detach() or x):max(axes, KEEP) or common.constant(x, 0)
  local shift = keeps_infinite and gpu.where(greatest:isinf(), 0, greatest) or greatest
  local shifted = x - shift
  return shifted, shift, shifted:exp():sum(axes, KEEP):log()
end

function statistics.logsumexp(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  local axes = common.axes("logsumexp", x, axis)
  local values, dtype = working(x, axis, options)
  local _, shift, logarithm = statistics.shifted_exponentials(values, axes, true)
  return common.reduced("logsumexp", common.as(shift + logarithm, dtype), axes, axis ~= nil, options)
end

-- Each gives, for lines along axis 2 of 3, the elements that sorting would put at k and after it, and the last.
---@alias gpu.Ranked fun(k: integer, wants_next: boolean): gpu.Array, gpu.Array?, gpu.Array

---@return gpu.Ranked
local function by_sorting(lines)
  local sort = common.is_tracked(lines) and gpu.sort or require("gpu.arrays.sorting").values
  local sorted = sort(lines:transpose()):transpose()
  return function(k) return sorted:slice(2, k, k), sorted:slice(2, k + 1, k + 1), sorted:slice(2, -1) end
end

---@return gpu.Ranked
local function by_selecting(lines)
  if lines.dtype == "bool" then lines = lines:astype "u8" end
  return function(k, wants_next)
    local kth, above, last = require("gpu.arrays.selecting").kth(lines, k)
    if last then return kth, above, last end
    last = operands.is_float(lines.dtype) and lines:max(2) or kth
    if not wants_next then return kth, nil, last end
    local is_later = lines:gt(kth)
    local greatest = common.constant(lines, operands.is_float(lines.dtype) and math.huge or gpu.iinfo(lines).max)
    local is_tied = is_later:sum(2):lt(lines.shape[2] - k)
    return kth, gpu.where(is_tied, kth, gpu.where(is_later, lines, greatest):min(2)), last
  end
end

---@param ranked gpu.Ranked
---@param place number from 0
---@return gpu.Array
local function interpolate(ranked, place, axis, options)
  local fraction = place % 1.0
  local below, above, last = ranked(math.floor(place) + 1, fraction > 0)
  local result, dtype = working(below, axis, options)
  if fraction > 0 then
    -- The difference of the two could overflow.
    above = working(above --[[@as gpu.Array]], axis, options)
    result = gpu.where(result:eq(above), result, result * (1 - fraction) + above * fraction)
  end
  last = working(last, axis, options)
  return common.as(gpu.where(last:isnan(), last, result), dtype)
end

-- As {outer, length, inner}, with these axes in the middle.
---@param x gpu.Array
---@param axes integer[]
---@return gpu.Array
local function lines_of(x, axes)
  local before, after = {}, {}
  for _, other in ipairs(common.other_axes(x, axes)) do
    table.insert(#axes == 1 and other > axes[1] and after or before, other)
  end
  local shape = {}
  for k, part in ipairs { before, axes, after } do
    shape[k] = select(2, common.extents(x, part))
  end
  return common.reshaped(x:permute(common.joined(before, axes, after)), shape)
end

local function quantile(name, x, q, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  if core.is_array(q) and q.ndim <= 1 then q = q:totable() end
  local axes, is_list = common.axes(name, x, axis), type(q) == "table" and #q > 0
  local lines, kept, results, fractions = lines_of(x, axes), x.shape, {}, is_list and q or { q or false }
  local length = lines.shape[2]
  -- Only a sort knows when a tile's padding matters.
  local sorts = #fractions > MOST_SELECTED or marks.of(x) or common.is_tracked(x)
  sorts = sorts or x.device == "cpu" and length <= SHORT
  local ranked = (sorts and by_sorting or by_selecting)(lines)
  for k, reduced in ipairs(axes) do
    kept[reduced], axes[k] = 1, is_list and reduced + 1 or reduced
  end
  for k, fraction in ipairs(fractions) do
    if type(fraction) ~= "number" or not (fraction >= 0 and fraction <= 1) then
      operands.fail(name, "q must be a number from 0 to 1, or a list of them, not %s", core.show(fraction or nil))
    end
    if length > 0 then
      results[k] = interpolate(ranked, fraction * (length - 1), axis, options):reshape(kept)
    else
      local none, dtype = working(lines, axis, options)
      results[k] = common.as(none:mean(2), dtype):reshape(kept)
    end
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
