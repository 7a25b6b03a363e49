-- The derivatives of the layers: a gradients.Rule (see tapes.lua) under the name of each row of the table that names
-- this file. Without one, a composed operation is differentiated through its parts, and any other is an error.
--
-- A rule's `forward` may make another call than the script's, and save values for its `backward`. Kernels are launched
-- through recorded.lua. They have no derivatives themselves, so a rule with kernels gives `composed` too, if the
-- layer is to have a second derivative.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local forward = require "gpu.library.layers"
local gpu = require "gpu"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"
local recorded = require "gpu.gradients.recorded"
local tapes = require "gpu.gradients.tapes"
local watcher = require "gpu.gradients.watcher"

local layers = {}
local constant, floats = common.constant, library.floats

---@param options table?
---@param key string
---@return table
local function with(options, key, value)
  local copy = {}
  for name, given in pairs(options or {}) do
    copy[name] = given
  end
  copy[key] = value
  return copy
end

-- ---- Rows

layers.softmax = {
  function(g, y, _, options)
    local weights = floats(y)
    return weights * (g - (g * weights):sum(options and options.axis or -1))
  end,
}

local norm_kernel = recorded.define(function(job) return require("gpu.kernels.norm_backward").run(job) end)

-- The same in array operations, which have derivatives themselves, and take rows of any width.
---@param job gpu.NormBackward
---@return gpu.Array, gpu.Array, gpu.Array
local function plain_norm_backward(job)
  local g, rows = floats(job.gradient), floats(job.x)
  if job.centres then rows = rows - rows:mean(-1) end
  local scale = gpu.rsqrt((rows * rows):mean(-1) + job.eps)
  rows = rows * scale
  local weighted = job.weight and g * job.weight or g
  local along = weighted - rows * (weighted * rows):mean(-1)
  local of_x = (job.centres and along - weighted:mean(-1) or along) * scale
  return job.addend and of_x + job.addend or of_x, g * rows, g
end

-- The gradients of x, the weight and the bias. The normalised rows are computed again.
---@param call gradients.Call
---@param centres boolean
---@return gpu.Array?, gpu.Array?, gpu.Array?
local function of_norm(call, centres, x, weight, bias, eps)
  local job =
    { x = x, gradient = call.gradients[1], weight = weight or nil, eps = (eps or 1e-5) + 0.0, centres = centres }
  job.wanted = { x = call.wants[x] ~= nil, weight = call.wants[weight] ~= nil, bias = call.wants[bias] ~= nil }
  -- What a residual connection has given x so far is added on the way. In 16 bits that would round a running sum.
  job.addend = job.wanted.x and core.element_bytes[x.dtype] >= 4 and tapes.withdraw(call, x) or nil
  if watcher.is_tracked(job) or not require("gpu.kernels.norm_backward").suits(x) then
    return plain_norm_backward(job)
  end
  local made = { norm_kernel(job) }
  local of_x = job.wanted.x and table.remove(made, 1) or nil
  local sums = made[1] and made[1]:sum(1, { keep = false })
  return of_x, job.wanted.weight and sums[1] or nil, job.wanted.bias and sums[#sums] or nil
end

layers.layer_norm = {
  widens = true,
  backward = function(call, x, ...) return of_norm(call, true, x, select(2, operands.options_first(...))) end,
}

layers.rms_norm = {
  widens = true,
  backward = function(call, x, ...)
    local _, weight, eps = operands.options_first(...)
    return of_norm(call, false, x, weight, nil, eps)
  end,
}

layers.log_softmax = {
  function(g, y, _, options) return g - floats(y):exp() * floats(g):sum(options and options.axis or -1) end,
}

-- Each row's greatest logit and sum are kept, so the backward pass reads the logits once, and scatters nothing.
layers.cross_entropy = {
  composed = true,
  forward = function(logits, labels, options)
    options = operands.options(options, "reduction, keep")
    local losses, as_array, shift, logarithm = forward.losses(logits, labels, options)
    return { (options.keep or options.reduction == "none") and losses or losses:reshape {} }, as_array, shift, logarithm
  end,
  backward = function(call, logits, _, options)
    local g, labels, shift, logarithm = call.gradients[1]:unsqueeze(-1), table.unpack(call.saved)
    if (options and options.reduction or "mean") == "mean" then g = g / labels.size end
    local classes = common.positions(logits, logits.shape[logits.ndim], 1, 1, "i32")
    local weights = (floats(logits) - shift - logarithm):exp()
    return gpu.where(classes:eq(library.as(labels, "i32"):unsqueeze(-1)), weights - 1, weights) * g
  end,
}

-- ---- Attention

local TURNED = { 1, 3, 2, 4 }

local attention_backward = recorded.define(function(...) return require "gpu.kernels.attention.backward"(...) end)

-- Attention in plain operations, which hold all the scores at once.
---@param options gpu.Attending?
local function plain_attention(q, k, v, options)
  local bias = options and options.bias
  gpu.attention(constant(q), constant(k), constant(v), constant(with(options, "bias", bias)))
  options = options or {}
  local batch, heads, queries, width = table.unpack(q.shape)
  local keys = k.shape[3] * (options.pages and options.pages.shape[2] or 1)
  local count = options.length and options.length:astype("f64"):clamp(0, keys):reshape { -1, 1, 1, 1 } or keys
  local key = common.positions(q, keys, 4, 4)
  local ahead = key - (common.positions(q, queries, 3, 4) + count - queries)
  local seen = ahead:le(options.causal and 0 or keys + queries) & key:le(count)
  if options.window then seen = seen & ahead:abs():lt(options.window) end
  local function for_each_head(x)
    if options.pages then x = x:take(options.pages:astype("i64"):clamp(1, #x), 1):permute { 1, 3, 2, 4, 5 } end
    x = library.reshaped(floats(x), { batch, k.shape[2], keys, x.shape[x.ndim] })
    return gpu.where(seen:any(3):transpose(), x, 0):repeat_each(heads // math.max(k.shape[2], 1), 2)
  end
  local scores = gpu.matmul(floats(q), for_each_head(k):transpose()) * (options.scale or width ^ -0.5)
  if bias then scores = scores + library.as(bias, scores.dtype) end
  scores = gpu.where(options.mask and seen & options.mask or seen, scores, -math.huge)
  local is_blind = scores:eq(-math.huge):all(4)
  scores = gpu.where(is_blind, 0, scores)
  local result = library.as(gpu.matmul(gpu.where(is_blind, 0, scores:softmax()), for_each_head(v)), q.dtype)
  if not options.logsumexp then return result end
  return result, gpu.where(is_blind, -math.huge, scores:logsumexp(4)):squeeze(4)
end

layers.attention = {
  composed = plain_attention,
  takes_out = true,
  forward = function(q, k, v, options, ...)
    if options ~= nil and type(options) ~= "table" then gpu.attention(q, k, v, options) end -- fails
    ---@diagnostic disable-next-line: redundant-parameter -- which are for it to refuse
    local result, logsumexp = gpu.attention(q, k, v, with(options, "logsumexp", true), ...)
    if options and options.logsumexp then return { result, logsumexp } end
    return { result }, logsumexp
  end,
  backward = function(call, q, k, v, options)
    options = with(options, "out", nil)
    local names, arrays, wanted = { "q", "k", "v", "bias" }, { q, k, v, options.bias }, {}
    for n, x in ipairs(arrays) do
      local is_turned = n < 4 and x.strides[2] > 0 and x.strides[2] < x.strides[3]
      wanted[names[n]] = call.wants[x] and (is_turned and "turned" or true)
    end
    local results = { call.results[1], call.results[2] or call.saved[1] }
    local given = { call.gradients[1] or common.zeros(results[1]), call.gradients[2] }
    if q.dtype:find "^f8" then -- in which most of the scores' gradients would vanish
      q, k, v = q:astype "bf16", k:astype "bf16", v:astype "bf16"
    end
    local made, found = { attention_backward(q, k, v, options, results, given, wanted) }, {}
    for n, x in ipairs(arrays) do
      found[n] = wanted[names[n]] and library.as(table.remove(made, 1), x.dtype)
      if wanted[names[n]] == "turned" then found[n] = found[n]:permute(TURNED) end
    end
    return found[1], found[2], found[3], { bias = found[4] }
  end,
}

-- ---- Convolution

-- A convolution and its two gradients are each linear in two arrays, and the derivatives of each are the other two.
local CONV = { of_input = {}, of_weights = {} }
for name, rule in pairs(CONV) do
  local f = recorded.define(function(...) return require("gpu.kernels.conv.backward")[name](...) end)
  function rule.apply(g, other, like, options)
    return watcher.apply("conv", rule, f, g, other, { shape = like.shape, dtype = like.dtype }, options)
  end
end
CONV.of_input[1] = function(h, _, _, weights, _, options) return gpu.conv(h, weights, options) end
CONV.of_input[2] = function(h, _, g, weights, _, options) return CONV.of_weights.apply(g, h, weights, options) end
CONV.of_weights[1] = function(h, _, _, x, _, options) return gpu.conv(x, h, options) end
CONV.of_weights[2] = function(h, _, g, x, _, options) return CONV.of_input.apply(g, h, x, options) end

layers.conv = {
  function(g, _, x, weights, options) return CONV.of_input.apply(g, weights, x, options) end,
  function(g, _, x, weights, options) return CONV.of_weights.apply(g, x, weights, options) end,
}

layers.conv2d = {
  composed = function(image, weights, options)
    local result = gpu.conv2d(constant(image), constant(weights), constant(options))
    if result.size == 0 then return result end
    image = library.as(image, operands.working_float(result))
    weights = core.is_array(weights) and library.as(weights, image.dtype)
      or gpu.array(weights, { dtype = image.dtype, device = image.device })
    local rows, columns, channels = #weights, weights.shape[2], image.shape[3] or 1
    local widths = { { rows // 2, (rows - 1) // 2 }, { columns // 2, (columns - 1) // 2 }, 0 }
    local padded = gpu.pad(image.ndim == 2 and image:unsqueeze(3) or image, widths, options)
    local filters = weights:unsqueeze(3):broadcast { channels, rows, columns, 1 }
    return library.as(gpu.conv(padded, filters, { groups = channels }), result.dtype):reshape(image.shape)
  end,
}

-- ---- Pooling and resizing

local spread = recorded.define(function(...) return require "gpu.kernels.spread"(...) end)

-- By axis, and false for those that have no window.
---@param kind "window"|"pool"
---@return (gpu.Reach|false)[], number area, boolean whether the windows lie apart
local function reaches_of(kind, x, size, options)
  local reaches, _, area, are_apart = forward.windows_of("pool", x, size, options or {})
  for axis = 1, x.ndim - 1 do
    reaches[axis] = reaches[axis] and with(reaches[axis], "kind", kind) or false
  end
  return reaches, area, are_apart
end

-- The sum of `source` over the greatest elements of each window, or the other way round.
-- Each is the other's derivative.
local TIES = {}
local function over_ties(source, kind, x, y, size, options)
  local own, other = kind == "pool" and x or y, kind == "pool" and y or x
  local dtype = kind == "pool" and x.dtype or operands.working_float(x)
  return spread(own.shape, dtype, source, reaches_of(kind, x, size, options), { own = own, other = other }, 1)
end
function TIES.backward(call, _, kind, ...)
  local other = kind == "pool" and "window" or "pool"
  return watcher.apply("max_pool", TIES, over_ties, call.gradients[1], other, ...), nil, false, false
end

-- As for `max`, ties share the gradient.
local function of_max_pool(g, y, x, ...)
  local counts = watcher.apply("max_pool", TIES, over_ties, nil, "window", x, y, ...)
  return watcher.apply("max_pool", TIES, over_ties, g / counts:maximum(1), "pool", x, y, ...)
end

-- The rule of an operation that is linear in its first argument, whose transpose `back` gets only that one's shape.
---@param name string
---@param back fun(g: gpu.Array, like: { shape: integer[], ndim: integer }, ...: any): gpu.Array
---@return gradients.Rule
local function linear(name, back)
  local rule = { function(h, _, _, _, ...) return gpu[name](h, ...) end }
  return {
    function(g, _, x, ...) return watcher.apply(name, rule, back, g, { shape = x.shape, ndim = x.ndim }, ...) end,
  }
end

-- Windows that lie apart are a reduction of a view, whose derivative joins the work round it.
---@param rule gradients.Rule for the others
local function pooling(name, rule)
  layers[name] = {
    composed = function(x, size, options)
      gpu[name](constant(x), constant(size), constant(options))
      if select(3, reaches_of("pool", x, size, options)) then return forward[name](x, size, options) end
      return watcher.apply(name, rule, gpu[name], x, size, options)
    end,
  }
end

pooling("max_pool", { of_max_pool })
pooling(
  "avg_pool",
  linear("avg_pool", function(g, like, size, options)
    local reaches, area = reaches_of("pool", like, size, options)
    return spread(like.shape, g.dtype, g, reaches, nil, 1 / area)
  end)
)

-- An axis at a time, since an element may have been stretched a long way along each.
layers.resize = linear("resize", function(g, like, _, options)
  local shape, given = g.shape, g
  for axis, extent in ipairs(like.shape) do
    if extent ~= shape[axis] then
      local reaches = { false, false, false, false, false, false, false } ---@type (gpu.Reach|false)[]
      shape[axis], reaches[axis] = extent, { kind = options and options.mode or "linear" }
      g = spread(shape, operands.working_float(g), g, reaches, nil, 1)
    end
  end
  return g == given and g:clone() or g
end)

return layers
