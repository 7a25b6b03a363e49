-- The derivatives of reductions, scans and sorts.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local gpu = require "gpu"
local indexing = require "gpu.gradients.indexing"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"

local lines = {}

-- The operation has checked the options already, or will.
local function axis_and_options(axis, options) return operands.axis_and_options(axis, options, "keep, out, reverse") end

-- ---- Reductions

-- `derivative` gets the gradient and the result with their reduced axes kept.
---@param name string
---@param derivative fun(g: gpu.Array, y: gpu.Array, x: gpu.Array, axes: integer[]): gpu.Array
local function reduction(name, derivative)
  local function forward(x, ...)
    local axes, options = axis_and_options(...)
    if axes ~= nil or options.keep then return { gpu[name](x, ...) } end
    core.check_options(options, "keep")
    return { gpu[name](x, nil, { keep = true }):reshape {} }
  end
  local function of_first(g, y, x, ...)
    local axes, kept = library.axes(name, x, (axis_and_options(...))), x.shape
    for _, axis in ipairs(axes) do
      kept[axis] = 1
    end
    return derivative(library.reshaped(g, kept), y:reshape(kept), x, axes)
  end
  lines[name] = { of_first, forward = forward }
end

local function summed(x, axes) return #axes > 0 and x:sum(axes) or x end

-- Ties share the gradient.
local function of_extreme(g, y, x, axes)
  local is_chosen = x:eq(y)
  return gpu.where(is_chosen, g / summed(is_chosen:astype(library.floats(g).dtype), axes), 0)
end

reduction("sum", function(g) return g end)
reduction("mean", function(g, _, x, axes) return g / select(2, library.extents(x, axes)) end)
reduction("min", of_extreme)
reduction("max", of_extreme)

-- x moved one place along the axis, with ones coming in.
local function after_one(x, axis, backwards)
  local ones = library.constant(x, 1, x:slice(axis, 1, 1).shape)
  return gpu.cat(backwards and { x:slice(axis, 2), ones } or { ones, x:slice(axis, 1, -2) }, axis)
end

-- The product of those before and those after, since dividing the whole by an element fails for a zero.
reduction("prod", function(g, _, x, axes)
  for k = #axes, 1, -1 do
    local part = k > 1 and x:prod { table.unpack(axes, 1, k - 1) } or x
    local before = after_one(part:cumprod(axes[k]), axes[k])
    g = g * before * after_one(part:cumprod(axes[k], { reverse = true }), axes[k], true)
  end
  return g
end)

-- ---- Scans

-- `derivative` works along one axis, and forwards.
local function scan(derivative)
  return {
    function(g, y, x, ...)
      local axis, options = axis_and_options(...)
      local shape = x.shape
      if axis == nil then
        g, y, x, axis = library.flat(g), library.flat(y), library.flat(x), 1
      end
      if options.reverse then
        return library.reshaped(derivative(g:flip(axis), y:flip(axis), x:flip(axis), axis):flip(axis), shape)
      end
      return library.reshaped(derivative(g, y, x, axis), shape)
    end,
  }
end

lines.cumsum = scan(function(g, _, _, axis) return g:cumsum(axis, { reverse = true }) end)

-- The sums s[i] = g[i] + x[i + 1] * s[i + 1], by doubling, so that nothing is divided by an element.
lines.cumprod = scan(function(g, y, x, axis)
  local factors, distance, length = after_one(library.floats(x), axis, true), 1, x.shape[core.check_axis(axis, x.ndim)]
  local function ahead(a)
    return gpu.cat({ a:slice(axis, distance + 1), common.zeros(a:slice(axis, 1, distance)) }, axis)
  end
  while distance < length do
    g, factors = g + factors * ahead(g), factors * ahead(factors)
    distance = 2 * distance
  end
  return g * after_one(y, axis)
end)

-- ---- Sorts

local function unsorted(call, x, axis)
  axis = core.check_axis(type(axis) == "number" and axis or -1, x.ndim)
  return indexing.added_along(x.shape, call.results[2], axis, call.gradients[1])
end

lines.sort = { backward = unsorted }
lines.topk = { backward = function(call, x, _, axis) return unsorted(call, x, axis) end }

return lines
