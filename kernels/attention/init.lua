-- gpu.attention(q, k, v, options?), on arrays of {batch, heads, length, width}. Several heads of q may share one of k
-- and v. A query that sees no key gives zeros.
local attend = require "gpu.kernels.attention.attend"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local show = operands.show_shape

local MOST_PAGED_KEYS = (1 << 31) - 1 -- their places are worked out in 32 bits

local function fail(...) operands.fail("attention", ...) end

-- What is wrong with the shapes of q, k and v, if anything.
---@param paged boolean
---@return string?
local function misfit(Q, K, V, paged)
  if #Q ~= 4 or #K ~= 4 or #V ~= 4 then
    local pools = paged and ", or for k and v {pages, heads, keys in a page, width}" or ""
    return "each must be {batch, heads, length, width}" .. pools
  end
  if K[1] ~= V[1] or K[2] ~= V[2] or K[3] ~= V[3] then return "k and v may differ only in width" end
  if Q[1] ~= K[1] and not paged then return "the batch must be the same; to share k and v, broadcast them" end
  if Q[4] ~= K[4] or Q[4] == 0 then return "q and k must have the same width, of 1 or more" end
  if Q[2] ~= K[2] and (K[2] == 0 or Q[2] % K[2] ~= 0) then
    return "the heads of q, on axis 2, must be a multiple of those of k and v"
  end
end

---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param paged boolean
---@return integer[] shape of the result
---@return integer[] shape of the keys
local function check(q, k, v, paged)
  local Q, K, V = q.shape, k.shape, v.shape
  local problem = misfit(Q, K, V, paged)
  if problem then fail("q, k and v have the shapes %s, %s and %s: %s", show(Q), show(K), show(V), problem) end
  local dtype = q.dtype
  if k.dtype ~= dtype or v.dtype ~= dtype or not operands.is_float(dtype) then
    fail("q, k and v must have one float dtype, not %s, %s and %s", q.dtype, k.dtype, v.dtype)
  end
  Q[4] = V[4]
  return Q, K
end

---@param x gpu.Array
---@param name string
---@param scores integer[]
local function check_broadcast(x, name, scores)
  local shape = x.shape
  for axis, extent in ipairs(shape) do
    if #shape > 4 or extent ~= 1 and extent ~= scores[axis + 4 - #shape] then
      fail("%s has the shape %s, which does not broadcast to that of the scores, %s", name, show(shape), show(scores))
    end
  end
end

---@param options gpu.Attending
---@param shape integer[] of the result
---@param keys integer in k, or in a page of it
local function check_options(options, shape, keys)
  local length, pages, mask, bias = options.length, options.pages, options.mask, options.bias
  if options.scale ~= nil and type(options.scale) ~= "number" then
    fail("scale must be a number, not a %s", type(options.scale))
  end
  if options.window ~= nil and operands.integer("attention", options.window, "window") < 1 then
    fail("window must be at least 1, not %d", options.window)
  end
  if type(length) == "number" then fail('length must be an array: write gpu.array(%s, "i32")', length) end
  if length ~= nil then
    local fits = operands.array("attention", length, "length").size == 1 or length.ndim == 1 and #length == shape[1]
    if not fits or not length.dtype:find "^[iu]" then
      local given = show(length.shape)
      fail("length must hold one integer, or one for each of %d entries, not %s of %s", shape[1], given, length.dtype)
    end
  end
  if pages ~= nil then
    if operands.array("attention", pages, "pages").ndim ~= 2 or #pages ~= shape[1] or not pages.dtype:find "^[iu]" then
      fail(
        "pages must be a row of integers for each of %d entries, not %s of %s",
        shape[1],
        show(pages.shape),
        pages.dtype
      )
    end
    if keys == 0 or pages.shape[2] > MOST_PAGED_KEYS // keys then
      fail("a page must hold a key, and a row of pages under 2^31: there are %d pages of %d", pages.shape[2], keys)
    end
    keys = keys * pages.shape[2]
  end
  if mask ~= nil then
    if operands.array("attention", mask, "mask").dtype ~= "bool" then
      fail("mask must be of bool, not %s: for ones and zeros write mask:ne(0); what is added is bias=", mask.dtype)
    end
    check_broadcast(mask, "mask", { shape[1], shape[2], shape[3], keys })
  end
  if bias ~= nil then
    if not operands.is_float(operands.array("attention", bias, "bias").dtype) then
      fail("bias must be of floats, not %s: what says which keys are seen is mask=", bias.dtype)
    end
    check_broadcast(bias, "bias", { shape[1], shape[2], shape[3], keys })
  end
end

---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param options gpu.Attending?
---@param surplus any as PyTorch's dropout would be
---@return gpu.Array result
---@return gpu.Array? logsumexp
return function(q, k, v, options, surplus)
  if surplus ~= nil then fail "options go in one table, as in gpu.attention(q, k, v, { causal = true })" end
  options = operands.options(options, "causal, scale, length, mask, bias, window, pages, logsumexp, out")
  local shape, keys = check(
    operands.array("attention", q),
    operands.array("attention", k, "k"),
    operands.array("attention", v, "v"),
    options.pages ~= nil
  )
  check_options(options, shape, keys[3])
  local length, mask, bias, pages = options.length, options.mask, options.bias, options.pages
  local outs = { options.out }
  if options.logsumexp and type(options.out) == "table" then outs = operands.outs("attention", options.out, 2) end
  local out = operands.strided_result("attention", outs[1], shape, q.dtype, q, k, v, length, mask, bias, pages)
  if not options.logsumexp then
    if out.size > 0 then attend(q, k, v, out, shape, keys, options) end
    return operands.deliver(out, outs[1])
  end
  local rows, sums = { shape[1], shape[2], shape[3] }, operands.working_float(q)
  local logsumexp = operands.result("attention", outs[2], rows, sums, q, k, v, length, mask, bias, pages, outs[1])
  if out.size > 0 then
    attend(q, k, v, out, shape, keys, options, nil, logsumexp:unsqueeze(4))
  elseif logsumexp.size > 0 then -- the values have no width, so the keys stand in for them
    local unused <close> = gpu.empty(q.shape, { dtype = q.dtype, device = q.device })
    attend(q, k, k, unused, q.shape, keys, options, nil, logsumexp:unsqueeze(4))
  end
  return operands.deliver(out, outs[1]), operands.deliver(logsumexp, outs[2])
end
