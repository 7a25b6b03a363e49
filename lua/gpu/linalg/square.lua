-- The functions of square matrices that small real ones do in tile kernels, and the others by LAPACK.
local gpu = require "gpu"
local matrices = require "gpu.linalg.matrices"
local operands = require "gpu.arrays.operands"
local small = require "gpu.linalg.small"

local square = {}

local SAFE_EXPONENT = 700 -- e to this power, and to its negative, is a normal f64

---@param a gpu.Array
---@param b gpu.Array?
---@return table
local function solver_for(a, b)
  local is_real = not (operands.is_complex(a) or operands.is_complex(b))
  return is_real and a.shape[a.ndim] <= small.LONGEST_SIDE and small or require "gpu.linalg.host"
end

---@param name string
---@param a gpu.Array
---@param b gpu.Array matrices that broadcast to the batch
---@param batch integer[]
---@param dtype string
---@return gpu.Array
local function solve_each(name, a, b, batch, dtype)
  local own, n = matrices.square(name, a)
  b = b:broadcast(matrices.shape(batch, n, b.shape[b.ndim]))
  local x, failed = solver_for(a, b).solve(name, a:broadcast(matrices.shape(batch, n, n)), b, dtype)
  -- The first failure has the index 1 on each axis along which `a` is repeated. So it lies within these last axes, and
  -- its indices there are those in `a`.
  matrices.refuse(name, failed, { table.unpack(batch, #batch - #own + 1) }, "is singular")
  return x
end

---@param a gpu.Array
---@param b gpu.Array
---@return gpu.Array
function square.solve(a, b)
  local own, n = matrices.square("solve", a)
  local right, batch, was_vector = matrices.right_side("solve", a, b)
  local dtype, columns = matrices.dtype(a, b), right.shape[right.ndim]
  if #own == 0 and #batch > 0 and solver_for(a, b) ~= small then -- one factorisation serves all the right sides
    local joined = right:transpose():clone():reshape { matrices.count(batch) * columns, n }
    local x = solve_each("solve", a, joined:transpose(), own, dtype)
    return x:transpose():reshape(matrices.shape(batch, columns, n)):transpose():clone()
  end
  local x = solve_each("solve", a, right, batch, dtype)
  return was_vector and x:squeeze(-1) or x
end

---@param name string
---@param a gpu.Array
---@return gpu.Array
local function inverse(name, a)
  local batch, n = matrices.square(name, a)
  return solve_each(name, a, matrices.identity(n, a), batch, matrices.dtype(a))
end

---@param a gpu.Array
---@return gpu.Array
function square.inv(a) return inverse("inv", a) end

---@param a gpu.Array
---@param options { upper: boolean? }
---@return gpu.Array
function square.cholesky(a, options)
  local batch = matrices.square("cholesky", a)
  local lower, failed = solver_for(a).cholesky("cholesky", options.upper and a:transpose() or a, matrices.dtype(a))
  matrices.refuse("cholesky", failed, batch, "is not positive definite")
  return options.upper and lower:transpose():clone() or lower
end

local LAST = { keep = false }

---@param name string
---@param a gpu.Array
---@return gpu.Array pivots, gpu.Array sign, gpu.Array logarithms of the pivots' magnitudes
local function factors_of_determinant(name, a)
  matrices.square(name, a)
  local pivots = solver_for(a).pivots(name, a)
  return pivots, pivots:sign():prod(-1, LAST), pivots:abs():log()
end

-- The plain product is the more exact, where no part of it can overflow or vanish.
---@param a gpu.Array
---@param options table
---@return gpu.Array|number
function square.det(a, options)
  local pivots, sign, logarithms = factors_of_determinant("det", a)
  local dtype = matrices.value_dtype(a, options)
  local is_safe = logarithms:abs():sum(-1, LAST):lt(SAFE_EXPONENT)
  local det = gpu.where(is_safe, pivots:prod(-1, LAST), sign * logarithms:sum(-1, LAST):exp())
  return matrices.per_matrix(det:astype(matrices.of_kind(dtype, a)), options)
end

---@param a gpu.Array
---@param options table
---@return gpu.Array|number sign, gpu.Array|number logarithm
function square.slogdet(a, options)
  local _, sign, logarithms = factors_of_determinant("slogdet", a)
  local dtype = matrices.value_dtype(a, options)
  local logarithm = logarithms:sum(-1, LAST):astype(dtype)
  return matrices.per_matrix(sign:astype(matrices.of_kind(dtype, a)), options), matrices.per_matrix(logarithm, options)
end

-- By repeated squaring.
---@param a gpu.Array
---@param n integer
---@return gpu.Array
function square.matrix_power(a, n)
  local _, side = matrices.square("matrix_power", a)
  n = operands.integer("matrix_power", n, "the power")
  local base = n < 0 and inverse("matrix_power", a) or a
  local dtype = matrices.has_floats(base) and (base.dtype:find "^f8" and "bf16" or base.dtype)
    or (base.dtype == "u64" and "u64" or "i64") -- as gpu.matmul gives
  if n == 0 then return matrices.identity(side, a):broadcast(a.shape):astype(dtype) end
  local rest, power = math.abs(n), nil -- `>>` is logical, so the least integer is right too
  base = base:astype(dtype)
  while true do
    if rest & 1 == 1 then power = power and gpu.matmul(power, base) or base end
    rest = rest >> 1
    if rest == 0 then return assert(power) end
    base = gpu.matmul(base, base)
  end
end

return square
