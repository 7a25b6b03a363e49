-- The derivatives of matrix products.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local gpu = require "gpu"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"

local products = {}

-- Whether a matrix lies in memory a column at a time. Its gradient is then made so too, and needs no transposing copy.
local function is_transposed(a) return a.strides[a.ndim - 1] == 1 and a.strides[a.ndim] > 1 end

local function product_like(like, left, right, options)
  if is_transposed(like) then return gpu.matmul(right:transpose(), left:transpose(), options):transpose() end
  return gpu.matmul(left, right, options)
end

local function as_rows(a) return library.reshaped(a, { a.size // a.shape[a.ndim], a.shape[a.ndim] }) end

-- The backward products run in the dtype of the forward one, whatever that of an `out`.
local function backward(call, a, b, options)
  if not core.is_array(a) then return end -- a sparse matrix
  if a.size == 0 or b.size == 0 then return false, false end
  local dtype, g = gpu.result_type(a, b), call.gradients[1]
  local is_usable = operands.is_float(dtype) and core.element_bytes[dtype] > 1
  dtype, options = is_usable and dtype or "bf16", options and options.tf32 and { tf32 = true } or nil
  local left, right = a.ndim == 1 and a:unsqueeze(1) or a, b.ndim == 1 and b:unsqueeze(2) or b
  g = library.as(g, dtype)
  if b.ndim == 1 then g = g:unsqueeze(-1) end
  if a.ndim == 1 then g = g:unsqueeze(-2) end
  local of_a, of_b
  if call.wants[a] then
    of_a = common.summed_to(product_like(left, g, library.as(right, dtype):transpose(), options), left.shape)
    if a.ndim == 1 then of_a = of_a:squeeze(1) end
  end
  if call.wants[b] then
    left = library.as(left, dtype)
    -- With one right operand, the batch is only more rows.
    if right.ndim == 2 then
      left, g = as_rows(left), as_rows(g)
    end
    of_b = common.summed_to(product_like(right, left:transpose(), g, options), right.shape)
    if b.ndim == 1 then of_b = of_b:squeeze(2) end
  end
  return of_a, of_b
end

products.matmul = { backward = backward, takes_out = true }

products.mma = {
  backward = function(call, a, b, _, options)
    local g, shape = call.gradients[1], { a.shape[a.ndim - 1], b.shape[b.ndim] }
    local batch = math.max(a.ndim == 3 and #a or 0, b.ndim == 3 and #b or 0)
    local inner =
      { wants = call.wants, gradients = { common.summed_to(g, library.joined({ batch > 0 and batch or nil }, shape)) } }
    local of_a, of_b = backward(inner, a, b, options)
    return of_a, of_b, g
  end,
}

products.dot = {
  function(g, _, _, b) return g * b end,
  function(g, _, a) return g * a end,
  forward = function(a, b, options)
    core.check_options(options, "out")
    local like = operands.array("dot", a)
    local wide = gpu.result_type(like, operands.array("dot", b, "the second argument")) == "f64"
    return { gpu.dot(a, b, { out = gpu.empty({}, { dtype = wide and "f64" or "f32", device = like.device }) }) }
  end,
}

return products
