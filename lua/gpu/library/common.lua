-- What the composed operations share. All of this is recorded, so a copy here joins the kernel that makes its source.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local common = {}

-- The axes that are named, counted from the first; all of them if none is.
---@param name string
---@param x gpu.Array
---@param axes any
---@return integer[]
function common.axes(name, x, axes)
  local rank, list, seen = operands.array(name, x).ndim, {}, {}
  if axes == nil then return { table.unpack({ 1, 2, 3, 4, 5, 6, 7, 8 }, 1, rank) } end
  for k, given in ipairs(type(axes) == "table" and axes or { axes }) do
    local axis = core.check_axis(given, rank)
    if seen[axis] then operands.fail(name, "axis %d is named twice", axis) end
    list[k], seen[axis] = axis, true
  end
  return list
end

-- The axes of x that are not in the list, in order.
---@param x gpu.Array
---@param axes integer[]
---@return integer[]
function common.other_axes(x, axes)
  local named, others = {}, {}
  for _, axis in ipairs(axes) do
    named[axis] = true
  end
  for axis = 1, x.ndim do
    if not named[axis] then others[#others + 1] = axis end
  end
  return others
end

-- The extents of these axes, and their product.
---@param x gpu.Array
---@param axes integer[]
---@return integer[], integer
function common.extents(x, axes)
  local shape, extents, size = x.shape, {}, 1
  for k, axis in ipairs(axes) do
    extents[k], size = shape[axis], size * shape[axis]
  end
  return extents, size
end

---@generic T
---@param ... T[]
---@return T[]
function common.joined(...)
  local all = {}
  for _, list in ipairs { ... } do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

-- A view if the strides allow one, and else a copy.
---@param x gpu.Array
---@param shape gpu.Shape of the same size
---@return gpu.Array
function common.reshaped(x, shape)
  local is_view, view = pcall(gpu.reshape, x, shape)
  return is_view and view or x:clone():reshape(shape)
end

---@param x gpu.Array
---@return gpu.Array
function common.flat(x) return common.reshaped(x, x.size) end

---@param name string
---@param value any
---@param what string
---@param least integer
---@return integer
function common.at_least(name, value, what, least)
  local whole = operands.integer(name, value, what)
  if whole < least then operands.fail(name, "%s must be at least %d, not %d", what, least, whole) end
  return whole
end

---@param name string
---@param x any
---@param what string
---@return gpu.Array
function common.integers(name, x, what)
  local dtype = operands.array(name, x, what).dtype
  if not dtype:find "^[iu]" then
    operands.fail(name, '%s must be integers, not %s: convert them with :astype("i64")', what, dtype)
  end
  return x
end

-- The option's value, by default the first of the choices.
---@param name string
---@param options table
---@param key string
---@param ... string
---@return string
function common.choice(name, options, key, ...)
  for _, choice in ipairs { ... } do
    if options[key] == nil or options[key] == choice then return choice end
  end
  error(('%s: %s must be "%s", not %s'):format(name, key, table.concat({ ... }, '" or "'), core.show(options[key])))
end

---@param x gpu.Array
---@param dtype string
---@return gpu.Array
function common.as(x, dtype) return x.dtype == dtype and x or x:astype(dtype) end

-- As floats of at least 32 bits.
---@param x gpu.Array
---@return gpu.Array
function common.floats(x) return common.as(x, operands.working_float(x)) end

-- The dtype of a result that keeps a float dtype.
---@param x gpu.Array
---@return string
function common.float_dtype(x) return operands.is_float(x.dtype) and x.dtype or "f32" end

-- Whether gpu.grad is differentiating it. It must then go by operations, and not by a kernel of the library's.
---@param x gpu.Array
---@return boolean
function common.is_tracked(x) return core.watch() and require("gpu.gradients.watcher").is_tracked(x) end

-- A read-only array of one value, with the dtype and device of x.
---@param x gpu.Array
---@param value number|boolean
---@param shape gpu.Shape?
---@return gpu.Array
function common.constant(x, value, shape)
  return gpu.full({}, value, { dtype = x.dtype, device = x.device }):broadcast(shape or {})
end

-- The result, or `out` with the result in it.
---@param name string
---@param result gpu.Array
---@param out any
---@return gpu.Array
function common.deliver(name, result, out)
  if out == nil then return result end
  core.check_target(name, out)
  local given, wanted = operands.show_shape(out.shape), operands.show_shape(result.shape)
  if given ~= wanted and (result.ndim > 0 or out.size ~= 1) then
    operands.fail(name, "out has the shape %s, and the result has %s", given, wanted)
  end
  if out.device ~= result.device then
    operands.fail(name, "out is on %s and the result on %s: move one with a:to", out.device, result.device)
  end
  return out:copy(result)
end

-- What a reduction gives, from its result with the reduced axes kept: as `sum`, a Lua number if no axis was named.
---@param name string
---@param result gpu.Array
---@param axes integer[]
---@param were_named boolean
---@param options { keep: boolean?, out: gpu.Array? }
---@return any
function common.reduced(name, result, axes, were_named, options)
  if options.keep == false or not (were_named or options.keep) then
    result = result:reshape((common.extents(result, common.other_axes(result, axes))))
  end
  if result.ndim == 0 and not (were_named or options.keep or options.out) then return result:totable() end
  return common.deliver(name, result, options.out)
end

return common
