-- Products of vectors, and diagonals.
local gpu = require "gpu"
local matrices = require "gpu.linalg.matrices"
local operands = require "gpu.arrays.operands"

local products = {}

---@param x gpu.Array
---@param y gpu.Array
---@return gpu.Array
function products.outer(x, y)
  if operands.array("outer", x).ndim ~= 1 or operands.array("outer", y, "the second argument").ndim ~= 1 then
    operands.fail("outer", "both must be vectors, and the shapes are %s and %s", x.shape, y.shape)
  end
  return x:unsqueeze(2) * y
end

---@param x gpu.Array
---@param y gpu.Array
---@param axis integer?
---@return gpu.Array
function products.cross(x, y, axis)
  local rank = math.max(operands.array("cross", x).ndim, operands.array("cross", y, "the second argument").ndim)
  local given = axis == nil and -1 or operands.integer("cross", axis, "the axis")
  axis = given > 0 and given - rank - 1 or given -- from the last, as broadcasting counts
  if given == 0 or given > rank or x.shape[x.ndim + 1 + axis] ~= 3 or y.shape[y.ndim + 1 + axis] ~= 3 then
    operands.fail("cross", "axis %d must have the extent 3, and the shapes are %s and %s", given, x.shape, y.shape)
  end
  local function component(i, j)
    return x:slice(axis, i, i) * y:slice(axis, j, j) - x:slice(axis, j, j) * y:slice(axis, i, i)
  end
  return gpu.cat({ component(2, 3), component(3, 1), component(1, 2) }, axis)
end

---@param name string
---@param a gpu.Array
---@param offset any
---@return gpu.Array
local function diagonal(name, a, offset)
  local batch, m, n = matrices.split(name, a)
  offset = math.max(-m, math.min(n, offset == nil and 0 or operands.integer(name, offset, "offset")))
  local above, left = math.max(-offset, 0), math.max(offset, 0)
  local length = math.min(m - above, n - left)
  local rows = a:slice(-2, above + 1, above + length)
  if rows.size == 0 then return gpu.empty(matrices.shape(batch, length), { dtype = a.dtype, device = a.device }) end
  local columns = gpu.arange(left + 1, left + length, 1, { device = a.device }):unsqueeze(2)
  return rows:take_along(columns:broadcast(matrices.shape(batch, length, 1)), -1):squeeze(-1)
end

---@param a gpu.Array
---@param options { offset: integer? }
---@return gpu.Array
function products.diagonal(a, options) return diagonal("diagonal", a, options.offset) end

---@param a gpu.Array
---@param options table
---@return gpu.Array|number
function products.trace(a, options)
  local elements, dtype = diagonal("trace", a, options.offset), options.dtype
  if dtype == nil then return matrices.per_matrix(elements:sum(-1, { keep = false }), options) end
  return matrices.per_matrix(elements:astype(dtype):sum(-1, { keep = false }):astype(dtype), options)
end

return products
