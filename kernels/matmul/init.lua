-- gpu.matmul(a, b, {out=, tf32=}?): NumPy's matmul, in tiles that are chosen from the shapes with no search.
local core = require "gpu.core"
local gpu = require "gpu"
local kernel = require "gpu.kernels.matmul.kernel"
local operands = require "gpu.arrays.operands"
local plans = require "gpu.kernels.matmul.plans"
local small = require "gpu.kernels.matmul.small"

-- Fills a row-major `c` that is not empty. It serves all operands with the layouts that it was made for.
---@alias gpu.Multiplier fun(a: gpu.Array, b: gpu.Array, c: gpu.Array)

-- Both have rank 2 or more.
---@param a gpu.Array
---@param b gpu.Array
---@param shape integer[] the result's
---@param summing gpu.Summing
---@param tf32 boolean
---@return gpu.Multiplier
local function multiplier(a, b, shape, summing, tf32)
  local m, n, batch = shape[#shape - 1], shape[#shape], 1
  for axis = 1, #shape - 2 do
    batch = batch * shape[axis]
  end
  local a_room = plans.room_for(a, summing.dtype, 0, math.min(m, n))
  local b_room = plans.room_for(b, summing.dtype, 1, math.min(m, n))
  local multiply
  if small.suits(m, n, a.shape[a.ndim], batch) then
    multiply = function(x, y, c) small.multiply(x, y, c, summing.sums, tf32) end
  else
    local a_copy <close>, b_copy = a_room and a_room(a), b_room and b_room(b)
    local _ <close> = b_copy
    local product = plans.describe(a_copy or a, b_copy or b, tf32, batch)
    multiply = kernel.plain(plans.launch_for(product, a.device, #shape == 2), product)
  end
  if not (a_room or b_room) then return multiply end
  return function(x, y, c) multiply(plans.fitted(a_room, x), plans.fitted(b_room, y), c) end
end

-- The result's shape, for operands of rank 2 or more; nil if they do not fit.
---@param left integer[]
---@param right integer[]
---@return integer[]?
local function shape_of(left, right)
  local rank = math.max(#left, #right)
  local shape = {}
  for axis = 1, rank - 2 do
    local x, y = left[axis - rank + #left] or 1, right[axis - rank + #right] or 1
    if x ~= y and x ~= 1 and y ~= 1 then return nil end
    shape[axis] = x == 1 and y or x
  end
  shape[rank - 1], shape[rank] = left[#left - 1], right[#right]
  return left[#left] == right[#right - 1] and shape or nil
end

-- A narrow float decides the result's dtype, but must not round the integers that it meets before they are summed.
---@param dtype string in which the operands meet
---@param other string that of an operand which has another, if one has
---@return gpu.Summing
local function summing_of(dtype, other)
  local summing = plans.summings[dtype]
  if not operands.widened[dtype] or not summing.is_float or not other:find "^[iu]" then return summing end
  local holder = core.element_bytes[other] > 1 and "f32" or summing.result
  return setmetatable({ result = summing.result }, { __index = plans.summings[holder] })
end

-- What follows from the operands' layouts.
---@class gpu.MatmulRecipe
---@field shape integer[]
---@field summing gpu.Summing
---@field multiply gpu.Multiplier? nil if the result is empty

---@param a gpu.Array
---@param b gpu.Array
---@param tf32 boolean
---@return gpu.MatmulRecipe
local function new_recipe(a, b, tf32)
  local a_rank, b_rank = a.ndim, b.ndim
  local left, right = a_rank == 1 and a:unsqueeze(1) or a, b_rank == 1 and b:unsqueeze(2) or b
  local full = a_rank > 0 and b_rank > 0 and shape_of(left.shape, right.shape)
  if not full then
    operands.fail(
      "matmul",
      "the shapes %s and %s do not fit: they must be {..., M, K} and {..., K, N}",
      operands.show_shape(a.shape),
      operands.show_shape(b.shape)
    )
  end
  ---@cast full integer[]
  local shape, rows = { table.unpack(full) }, 1
  if a_rank == 1 then table.remove(shape, #full - 1) end
  if b_rank == 1 then table.remove(shape) end
  for axis = 1, #full - 1 do
    rows = rows * full[axis]
  end
  local dtype = a.dtype == b.dtype and a.dtype or operands.dtypes(gpu.maximum, false, a, b)[1]
  local recipe = { shape = shape, summing = summing_of(dtype, a.dtype == dtype and b.dtype or a.dtype) }
  if rows == 0 or full[#full] == 0 then return recipe end

  -- With one right operand, the batch is only more rows.
  if b_rank <= 2 and a_rank > 2 and left.size > 0 then
    local merged, matrix = pcall(left.reshape, left, { rows, #right })
    if merged then
      left, full = matrix, { rows, full[#full] }
    end
  end
  local multiply, left_shape = multiplier(left, right, full, recipe.summing, tf32), left.shape
  recipe.multiply = left == a and right == b and multiply
    or function(x, y, c) multiply(x:reshape(left_shape), b_rank == 1 and y:unsqueeze(2) or y, c:reshape(full)) end
  return recipe
end

local recipes, recall = plans.memory()

---@param a gpu.Array
---@param b gpu.Array
---@param options { out: gpu.Array?, tf32: boolean? }?
---@return gpu.Array
return function(a, b, options)
  options = operands.options(options, "out, tf32")
  local sparse = type(a) == "table" and getmetatable(a) -- as gpu.csr makes it
  if sparse and sparse.multiply then
    return sparse.multiply(operands.array("matmul", b, "the second argument"), options.out)
  end
  if type(b) == "table" and (getmetatable(b) or {}).multiply then
    operands.fail("matmul", "a sparse matrix must be the first argument")
  end
  a, b = operands.array("matmul", a), operands.array("matmul", b, "the second argument")
  local tf32, out = options.tf32 and true or false, options.out
  local key = core.layouts_key(a, b) .. (tf32 and "tf32 " or "") .. a.device
  ---@type gpu.MatmulRecipe
  local recipe = recipes[key] or recall(key, new_recipe, a, b, tf32)
  local dtype = recipe.summing.result
  if out then
    -- Sums go straight into an `out` that takes them, so that they are rounded once.
    local wanted = operands.array("matmul", out, "out").dtype
    if operands.is_float(wanted) or not recipe.summing.is_float then dtype = wanted end
  elseif core.kind(a, b) == "tile" then
    dtype = operands.dtypes(gpu.matmul, false, a, b)[1]
  end
  local c = operands.result("matmul", out, recipe.shape, dtype, a, b)
  if recipe.multiply then recipe.multiply(a, b, c) end
  return operands.deliver(c, out)
end
