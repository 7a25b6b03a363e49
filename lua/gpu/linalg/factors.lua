-- The factorisations that always come from LAPACK, and what is computed from singular values.
local core = require "gpu.core"
local gpu = require "gpu"
local host = require "gpu.linalg.host"
local matrices = require "gpu.linalg.matrices"
local operands = require "gpu.arrays.operands"

local factors = {}

local EPSILON = { f32 = 2.0 ^ -23, f64 = 2.0 ^ -52 }
local DROP = { keep = false }

---@param a gpu.Array
---@param options { mode: string? }
---@return gpu.Array q, gpu.Array r
function factors.qr(a, options)
  local mode = options.mode == nil and "reduced" or options.mode
  if mode ~= "reduced" and mode ~= "complete" then
    operands.fail("qr", 'mode must be "reduced" or "complete", not %s', core.show(mode))
  end
  return host.qr(a, mode == "complete")
end

---@param a gpu.Array
---@return gpu.Array values, gpu.Array? vectors
function factors.eigh(a) return host.eigh("eigh", a) end

---@param a gpu.Array
---@return gpu.Array
function factors.eigvalsh(a) return (host.eigh("eigvalsh", a)) end

---@param a gpu.Array
---@param options { full_matrices: boolean? }
---@return gpu.Array u, gpu.Array values, gpu.Array vt
function factors.svd(a, options)
  local vectors = options.full_matrices == false and "reduced" or "full"
  local values, u, vt = host.svd("svd", a, vectors, matrices.real_dtype(operands.array("svd", a)))
  return u, values, vt
end

---@param a gpu.Array
---@return gpu.Array
function factors.svdvals(a) return (host.svd("svdvals", a, nil, matrices.real_dtype(operands.array("svdvals", a)))) end

-- The option `rtol`, such that it broadcasts with the singular values.
---@param name string
---@param a gpu.Array
---@param rtol any
---@param default number for a matrix of one element
---@return gpu.Array|number
local function tolerance(name, a, rtol, default)
  local batch, m, n = matrices.split(name, a)
  if rtol == nil then return math.max(m, n) * default end
  if core.is_array(rtol) then return rtol:broadcast(batch):unsqueeze(-1) end
  if type(rtol) ~= "number" or rtol ~= rtol or rtol < 0 then
    operands.fail(name, "rtol must be an array, or a number that is at least 0, not %s", core.show(rtol))
  end
  return rtol
end

-- How exact the elements are. Integers lose nothing until they are taken as f64.
---@param a gpu.Array
---@return number
local function epsilon(a) return EPSILON[matrices.has_floats(a) and matrices.real_dtype(a) or "f64"] end

-- Which singular values count as 0. NaN does not.
---@param values gpu.Array
---@param rtol gpu.Array|number
---@return gpu.Array
local function negligible(values, rtol) return values:le(values:slice(-1, 1, 1) * rtol) end

---@param a gpu.Array
---@param options table
---@return gpu.Array|number
function factors.matrix_rank(a, options)
  local batch = matrices.split("matrix_rank", a)
  local rtol = tolerance("matrix_rank", a, options.rtol, epsilon(a))
  local values = host.svd("matrix_rank", a, nil, "f64")
  matrices.refuse("matrix_rank", values:isnan():any(-1):reshape { matrices.count(batch) }, batch, "is not finite")
  return matrices.per_matrix((~negligible(values, rtol)):sum(-1, DROP), options)
end

-- The pseudo-inverse, in f64 or c128, as two factors.
---@param name string
---@param a gpu.Array
---@param rtol gpu.Array|number
---@return gpu.Array left, gpu.Array right
---@return gpu.Array is_short for each matrix, whether a singular value was dropped; the matrix's axes stay
local function inverse_factors(name, a, rtol)
  local values, u, vt = host.svd(name, a, "reduced", "f64")
  values = values:unsqueeze(-2)
  local dropped = negligible(values, type(rtol) == "number" and rtol or rtol:unsqueeze(-1))
  return gpu.where(dropped, 0, matrices.adjoint(vt) / values), matrices.adjoint(u), dropped:any(-1)
end

-- Likewise, whatever the units of the columns: beside timestamps, a column of ones would count as nothing. Scaling
-- changes which solution is the shortest, so it is only for a matrix that has just one. Powers of two round nothing.
---@param a gpu.Array not empty, and no wider than it is tall
---@param rtol gpu.Array|number
---@return gpu.Array left, gpu.Array right
local function balanced_factors(a, rtol)
  a = a:astype(matrices.of_kind("f64", a))
  local scales = a:abs():max(-2):log2():floor():exp2()
  scales = gpu.where(scales:gt(0) & scales:isfinite(), scales, 1)
  local left, right, is_short = inverse_factors("lstsq", a / scales, rtol)
  if is_short:any() then
    scales = gpu.where(is_short, 1, scales)
    left, right = inverse_factors("lstsq", a / scales, rtol)
  end
  return left / scales:transpose(), right
end

---@param a gpu.Array
---@param options table
---@return gpu.Array
function factors.pinv(a, options)
  local dtype = matrices.dtype(operands.array("pinv", a))
  local left, right = inverse_factors("pinv", a, tolerance("pinv", a, options.rtol, epsilon(a)))
  return gpu.matmul(left, right):astype(dtype)
end

-- The default tolerance is f64's for any dtype, as in NumPy. With f32's, a fit to a million rows would lose each
-- direction below an eighth of the greatest.
---@param a gpu.Array
---@param b gpu.Array
---@param options table
---@return gpu.Array
function factors.lstsq(a, b, options)
  local sides, _, was_vector = matrices.right_side("lstsq", a, b)
  local _, m, n = matrices.split("lstsq", a)
  local rtol = tolerance("lstsq", a, options.rtol, EPSILON.f64)
  local left, right
  if options.rtol == nil and m >= n and a.size > 0 then
    left, right = balanced_factors(a, rtol)
  else
    left, right = inverse_factors("lstsq", a, rtol)
  end
  sides = sides:astype(matrices.of_kind("f64", b))
  local x = gpu.matmul(left, gpu.matmul(right, sides)):astype(matrices.dtype(a, b))
  return was_vector and x:squeeze(-1) or x
end

return factors
