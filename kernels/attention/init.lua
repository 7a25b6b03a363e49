-- gpu.attention(q, k, v, {causal=, scale=, length=, out=}?), on arrays of {batch, heads, length, width}.
-- Several heads of q may share one of k and v. A query that sees no key gives zeros.
local attend = require "gpu.kernels.attention.attend"
local operands = require "gpu.arrays.operands"

local show = operands.show_shape

---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param length gpu.Array?
---@return integer[] shape of the result
---@return integer[] shape of the keys
local function check(q, k, v, length)
  local Q, K, V = q.shape, k.shape, v.shape
  local fits = #Q == 4 and #K == 4 and #V == 4 and Q[1] == K[1] and K[1] == V[1] and K[2] == V[2] and K[3] == V[3]
  if not (fits and Q[4] == K[4] and Q[4] > 0 and (Q[2] == K[2] or K[2] > 0 and Q[2] % K[2] == 0)) then
    local wanted = "{batch, heads, queries, width}, {batch, heads, keys, width} and {batch, heads, keys, any width}"
    operands.fail("attention", "q, k and v have the shapes %s, %s and %s, not %s", show(Q), show(K), show(V), wanted)
  end
  local dtype = q.dtype
  if k.dtype ~= dtype or v.dtype ~= dtype or not operands.is_float(dtype) then
    operands.fail("attention", "q, k and v must have one float dtype, not %s, %s and %s", q.dtype, k.dtype, v.dtype)
  end
  if length and (operands.array("attention", length, "length").size ~= 1 or operands.is_float(length.dtype)) then
    operands.fail("attention", "length must hold one integer, not %s of %s", show(length.shape), length.dtype)
  end
  Q[4] = V[4]
  return Q, K
end

---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param options { causal: boolean?, scale: number?, length: gpu.Array?, out: gpu.Array? }?
---@return gpu.Array
return function(q, k, v, options)
  options = operands.options(options, "causal, scale, length, out")
  local shape, keys = check(
    operands.array("attention", q),
    operands.array("attention", k, "k"),
    operands.array("attention", v, "v"),
    options.length
  )
  local length = options.length and options.length:reshape(1)
  if options.scale ~= nil and type(options.scale) ~= "number" then
    operands.fail("attention", "scale must be a number, not a %s", type(options.scale))
  end
  local out = operands.strided_result("attention", options.out, shape, q.dtype, q, k, v, length)
  if out.size > 0 then attend(q, k, v, out, shape, keys, length, options) end
  return operands.deliver(out, options.out)
end
