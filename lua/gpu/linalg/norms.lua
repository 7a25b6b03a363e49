-- Norms of vectors and matrices. None overflows or vanishes unless its result does.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local matrices = require "gpu.linalg.matrices"
local operands = require "gpu.arrays.operands"

local norms = {}

local SCALE, TOO_SMALL = 2.0 ^ 600, 2.0 ^ -800

-- The squares of an f32 fit an f64. For f64 this is Blue's method: one pass makes three sums, of which one is in range.
---@param x gpu.Array
---@param axes integer[]
---@return gpu.Array
local function euclidean(x, axes)
  local function squares(y) return (y * y):sum(axes) end
  -- The sums that are out of range would make a derivative NaN, and so would the root of 0.
  if common.is_tracked(x) and x.size > 0 then
    local greatest = x:detach():abs():max(axes):astype "f64"
    local scale = gpu.where(greatest:gt(0) & greatest:isfinite(), greatest, 1)
    return gpu.where(greatest:eq(0), 0, gpu.where(greatest:eq(0), 1, squares(x / scale)):sqrt() * scale)
  end
  if x.dtype ~= "f64" then return squares(x:astype "f64"):sqrt() end
  local plain, large, small = squares(x), squares(x * (1 / SCALE)), squares(x * SCALE)
  local norm = gpu.where(plain:lt(TOO_SMALL), small:sqrt() * (1 / SCALE), plain:sqrt())
  return gpu.where(plain:isinf(), large:sqrt() * SCALE, norm)
end

-- The greatest of values that are not negative, or the least, even of none.
---@param x gpu.Array
---@param axes integer|integer[]
---@param greatest boolean
---@return gpu.Array
local function extreme(x, axes, greatest)
  if x.size == 0 then return x:sum(axes) + (greatest and 0 or math.huge) end
  return greatest and x:max(axes) or x:min(axes)
end

-- The axes stay, with extent 1.
---@param x gpu.Array
---@param axes integer[]
---@param ord number
---@return gpu.Array
local function norm_along(x, axes, ord)
  if ord == 2 then return euclidean(x, axes) end
  if ord == 0 then return x:ne(0):sum(axes) end
  local magnitudes = x:astype(matrices.dtype(x)):abs()
  if ord == 1 then return magnitudes:sum(axes) end
  local scale = extreme(magnitudes, axes, ord > 0)
  if math.abs(ord) == math.huge then return scale end
  scale = gpu.where(scale:gt(0) & ~scale:isinf(), scale, 1)
  return ((magnitudes / scale) ^ ord):sum(axes):astype "f64" ^ (1 / ord) * scale
end

---@param x gpu.Array
---@param axis any
---@return integer[] in rising order, and none negative
local function axes_of(x, axis)
  local axes, named = {}, {}
  for _, given in ipairs(type(axis) == "table" and axis or { axis }) do
    local whole = operands.integer("vector_norm", given, "an axis")
    local place = whole < 0 and whole + x.ndim + 1 or whole
    if place < 1 or place > x.ndim then
      operands.fail("vector_norm", "the shape %s has no axis %d; axes count from 1", x.shape, whole)
    end
    if named[place] then operands.fail("vector_norm", "axis %d is named twice", place) end
    named[place] = true
  end
  for place = 1, x.ndim do
    if axis == nil or named[place] then axes[#axes + 1] = place end
  end
  return axes
end

---@param x gpu.Array
---@param axis integer|integer[]|nil
---@param options { ord: number?, keep: boolean?, out: any }
---@return gpu.Array|number
function norms.vector_norm(x, axis, options)
  if operands.is_complex(x) then x = x:abs() end
  local axes, ord = axes_of(operands.array("vector_norm", x), axis), options.ord == nil and 2 or options.ord
  if type(ord) ~= "number" or ord ~= ord then
    operands.fail("vector_norm", "ord must be a number, such as 1, 2 or math.huge, not %s", core.show(ord))
  end
  ---@cast ord number
  local gives_number = axis == nil and not options.keep and options.out == nil
  if gives_number and not operands.is_float(x.dtype) then x = x:astype "f64" end
  local norm = x.ndim == 0 and norm_along(x:unsqueeze(1), { 1 }, ord):squeeze(1) or norm_along(x, axes, ord)
  norm = norm:astype(matrices.dtype(x))
  if options.keep or axis ~= nil and options.keep == nil then return norm end
  for k = #axes, 1, -1 do
    norm = norm:squeeze(axes[k])
  end
  return gives_number and norm:totable() or norm --[[@as gpu.Array|number]]
end

---@param a gpu.Array
---@param ord any
---@return gpu.Array whose last two axes have extent 1
local function matrix_norm(a, ord)
  if ord == "nuc" or ord == 2 or ord == -2 then
    local values = require("gpu.linalg.host").svd("matrix_norm", a, nil, "f64"):unsqueeze(-1)
    return ord == "nuc" and values:sum(-2) or extreme(values, -2, ord > 0)
  end
  if operands.is_complex(a) then a = a:abs() end
  if ord == nil or ord == "fro" then return euclidean(a, { -2, -1 }) end
  if ord == 1 or ord == -1 then return extreme(norm_along(a, { -2 }, 1), -1, ord > 0) end
  if ord ~= math.huge and ord ~= -math.huge then
    operands.fail("matrix_norm", 'ord must be "fro", "nuc", or plus or minus 1, 2 or math.huge, not %s', core.show(ord))
  end
  return extreme(norm_along(a, { -1 }, 1), -2, ord > 0)
end

---@param a gpu.Array
---@param options table
---@return gpu.Array|number
function norms.matrix_norm(a, options)
  matrices.split("matrix_norm", a)
  local dtype = matrices.value_dtype(a, options)
  if dtype ~= matrices.real_dtype(a) then a = a:astype(dtype) end
  return matrices.per_matrix(matrix_norm(a, options.ord):astype(dtype):squeeze(-1):squeeze(-1), options)
end

return norms
