-- Operations on whole arrays that are a few calls of others.
local core = require "gpu.core"
local elementwise = require "gpu.arrays.elementwise"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local composed = {}

---@param f function
---@param ... any
---@return gpu.Array ...
function composed.map(f, ...)
  if type(f) ~= "function" then error(("gpu.map takes a function first, not %s"):format(core.show(f))) end
  return elementwise.call("map", f, "clamp", ...)
end

---@param a any
---@return any
function composed.item(a)
  if type(a) == "number" or type(a) == "boolean" then return a end
  if operands.array("item", a).size ~= 1 then
    local shape = operands.show_shape(a.shape)
    operands.fail("item", "the array must have one element, and its shape is %s: write a:totable()", shape)
  end
  return a:squeeze():totable()
end

---@param a any
---@return any
function composed.detach(a) return type(a) == "number" and a or operands.array("detach", a):clone() end

local function are_close(a, b, rtol, atol, equal_nan)
  a, b = gpu.astype(a, a.dtype:find "^c" and "c128" or "f64"), gpu.astype(b, b.dtype:find "^c" and "c128" or "f64")
  return a == b or not b:isinf() and (a - b):abs() <= atol + rtol * b:abs() or equal_nan and a ~= a and b ~= b
end

-- As NumPy's. Either side may also be a number or nested tables.
---@param a any
---@param b any
---@param options {rtol: number?, atol: number?, equal_nan: boolean?}?
---@return boolean
function composed.allclose(a, b, options)
  options = operands.options(options, "rtol, atol, equal_nan")
  local device = core.is_array(a) and a.device or core.is_array(b) and b.device or "cpu"
  local placement = { dtype = select(2, core.kind(a, b)) and "c128" or "f64", device = device }
  a, b = core.is_array(a) and a or gpu.array(a, placement), core.is_array(b) and b or gpu.array(b, placement)
  local rtol, atol = options.rtol or 1e-5, options.atol or 1e-8
  if type(rtol) ~= "number" or type(atol) ~= "number" then
    operands.fail("allclose", "rtol and atol must be numbers, not %s and %s", core.show(rtol), core.show(atol))
  end
  local close <close> =
    elementwise.map("allclose", are_close, "zeros", nil, a, b, rtol + 0.0, atol + 0.0, not not options.equal_nan)
  return close:all()
end

-- The product is not rounded to the dtype of its factors on the way.
---@param a gpu.Array
---@param b gpu.Array
---@param acc gpu.Array|number
---@param options table?
---@return gpu.Array
function composed.mma(a, b, acc, options)
  options = operands.options(options, "tf32, out")
  local left, right = operands.array("mma", a).shape, operands.array("mma", b, "the second argument").shape
  if math.min(#left, #right) < 2 or math.max(#left, #right) > 3 then
    local shapes = operands.show_shape(left) .. " and " .. operands.show_shape(right)
    operands.fail("mma", "the factors must be matrices, with an optional batch axis, not %s", shapes)
  end
  local shape = { left[#left - 1], right[#right] }
  if #left + #right > 4 then
    table.insert(shape, 1, #left == 3 and (left[1] ~= 1 or #right == 2) and left[1] or right[1])
  end
  local dtype = operands.dtypes(gpu.matmul, false, a, b)[1]
  local product <close> = gpu.empty(shape, { dtype = dtype, device = a.device })
  gpu.matmul(a, b, { tf32 = options.tf32, out = product })
  return gpu.map(function(x, y) return x + y end, acc, product, { out = options.out })
end

return composed
