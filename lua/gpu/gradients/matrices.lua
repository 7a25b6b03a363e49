-- The derivatives of gpu.linalg's solvers, determinants and factorisations, by their names.
local common = require "gpu.gradients.common"
local gpu = require "gpu"
local library = require "gpu.library.common"

local matrices = {}
local linalg, matmul = gpu.linalg, gpu.matmul

local function product(a, b, c) return matmul(matmul(a, b), c) end

-- The lower triangle, with half of the diagonal.
local function lower_half(m) return (m:tril() + m:tril(-1)) / 2 end

-- From the gradient of a symmetric matrix to that of the lower triangle, which is all that was read of it.
local function folded(m) return lower_half(m + m:transpose()) end

matrices.solve = {
  backward = function(call, a, b)
    local g, x = call.gradients[1], call.results[1]
    if b.ndim == 1 then
      g, x = g:unsqueeze(-1), x:unsqueeze(-1)
    end
    local of_b = linalg.solve(a:transpose(), g)
    return call.wants[a] and -matmul(of_b, x:transpose()), b.ndim == 1 and of_b:squeeze(-1) or of_b
  end,
}

matrices.inv = { function(g, y) return -product(y:transpose(), g, y:transpose()) end }

-- By Murray's formula.
local function of_lower_factor(g, lower)
  local upper = lower:transpose()
  local half = linalg.solve(upper, lower_half(matmul(upper, g:tril())))
  return folded(linalg.solve(upper, half:transpose()))
end

matrices.cholesky = {
  function(g, y, _, options)
    if options and options.upper then return of_lower_factor(g:transpose(), y:transpose()):transpose() end
    return of_lower_factor(g, y)
  end,
}

-- ---- Determinants

-- Gives a `forward` whose results for one matrix are arrays of rank 0, and not Lua numbers.
---@param name string
local function giving_arrays(name)
  return function(a, options, ...)
    if options ~= nil and type(options) ~= "table" then linalg[name](a, options) end -- fails
    local own = { keep = false }
    for key, value in pairs(options or {}) do
      own[key] = value
    end
    return { linalg[name](a, own, ...) }
  end
end

-- The gradient of `a`, from that of the logarithm of its determinant's magnitude.
---@param call gradients.Call
local function of_logarithm(call, g, a)
  local shape, is_regular, inverse = a.shape, pcall(linalg.inv, a)
  if not is_regular then
    local problem = type(inverse) == "string" and inverse:match "inv: (.*is singular)" or error(inverse, 0)
    common.fail_at(call.line, "the derivative of a determinant needs the inverse, and %s", problem)
  end
  shape[#shape - 1], shape[#shape] = 1, 1
  return library.reshaped(g, shape) * inverse:transpose()
end

matrices.det = {
  forward = giving_arrays "det",
  backward = function(call, a) return of_logarithm(call, call.gradients[1] * call.results[1], a) end,
}

matrices.slogdet = {
  forward = giving_arrays "slogdet",
  backward = function(call, a) return call.gradients[2] ~= nil and of_logarithm(call, call.gradients[2], a) end,
}

-- ---- Eigenvalues and singular values

matrices.eigh = {
  backward = function(call)
    local values, vectors = table.unpack(call.results)
    local of_values, of_vectors = call.gradients[1], call.gradients[2]
    local is_diagonal = gpu.eye(values.shape[values.ndim], { dtype = "bool", device = values.device })
    local inner = of_values and gpu.where(is_diagonal, of_values:unsqueeze(-2), 0) or 0
    if of_vectors then
      local gaps = gpu.where(is_diagonal, 1, values:unsqueeze(-2) - values:unsqueeze(-1))
      inner = gpu.where(is_diagonal, inner, matmul(vectors:transpose(), of_vectors) / gaps)
    end
    return folded(product(vectors, inner, vectors:transpose()))
  end,
}

matrices.eigvalsh = {
  function(g, _, a)
    local _, vectors = linalg.eigh(a)
    return folded(matmul(vectors * g:unsqueeze(-2), vectors:transpose()))
  end,
}

matrices.svdvals = {
  function(g, _, a)
    local u, _, vt = linalg.svd(a, { full_matrices = false })
    return matmul(u * g:unsqueeze(-2), vt)
  end,
}

return matrices
