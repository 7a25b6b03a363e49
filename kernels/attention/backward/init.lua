-- Plans and launches attention's backward pass, for arguments that gpu.attention has accepted.
local blocks = require "gpu.kernels.attention.blocks"
local core = require "gpu.core"
local covering = require("gpu.kernels.conv.boxes").covering
local gpu = require "gpu"
local kernels = require "gpu.kernels.attention.backward.kernels"
local operands = require "gpu.arrays.operands"

local cdiv = gpu.cdiv

local PREPARED = 32 -- rows, by one block; fewer if a step has fewer
local SIDE_BY_SIDE = { 1, 3, 2, 4 }
local FEWEST_STEPS = 4 -- of a part of the queries

---@class gpu.BackwardTile: gpu.AttentionTile
---@field step integer? what its widths are multiples of. Without it they are powers of two, as TMA's additions need

---@param device table
---@param dtype string
---@param width integer the greater of the two
---@param has_scores boolean whether a tile of a mask or a bias needs room too
---@return gpu.BackwardTile
local function tile_for(device, dtype, width, has_scores)
  if device.id == "cpu" then return { rows = width > 512 and 16 or 64, keys = width > 512 and 16 or 96, step = 1 } end
  local half = dtype:find "f16" ~= nil
  if half and device.capabilities.wgmma and width <= 256 then
    local rows = (width > 64 or has_scores) and 64 or 128
    return { rows = rows, keys = width > 128 and 64 or 128, warps = 8 }
  end
  -- The four tiles of operands may take half of shared memory, and the accumulators must fit the registers.
  local row = covering(width, 16, math.maxinteger) * core.element_bytes[dtype]
  local side = half and 64 or 32
  local most = math.min(device.capabilities.shared_memory // 8, (width > 256 or dtype == "f64") and 8 << 10 or 16 << 10)
  while side > 1 and side * row > most do
    side = side // 2
  end
  return { rows = side, keys = side, step = half and 16 or 1, warps = side * row >= 16 << 10 and 8 or nil }
end

-- A new array of the shape of x, whose first three axes lie in memory in the order that those of x do. Heads that came
-- side by side out of a linear layer then go back into it with no copy.
---@param make function gpu.empty or gpu.zeros
---@param x gpu.Array
---@param dtype string
---@return gpu.Array
local function laid_out_as(make, x, dtype)
  local shape, strides, placement = x.shape, x.strides, { dtype = dtype, device = x.device }
  if strides[2] == 0 or strides[2] >= strides[3] then return make(shape, placement) end
  return make({ shape[1], shape[3], shape[2], shape[4] }, placement):permute(SIDE_BY_SIDE)
end

-- The sums in the dtype of x, and still in their order.
---@param sums gpu.Array?
---@param x gpu.Array
---@return gpu.Array?
local function rounded(sums, x)
  if not sums or sums.dtype == x.dtype then return sums end
  local _ <close> = sums
  if sums.ndim < 4 or sums.strides[2] >= sums.strides[3] then return sums:astype(x.dtype) end
  return sums:permute(SIDE_BY_SIDE):astype(x.dtype):permute(SIDE_BY_SIDE)
end

---@param array gpu.Array that broadcasts to the scores
---@return gpu.Scores
local function as_scores(array)
  while array.ndim < 4 do
    array = array:unsqueeze(1)
  end
  return { array = array, same_queries = array.shape[3] == 1, same_keys = array.shape[4] == 1 }
end

-- Likewise for an array that is only read, where an axis that repeats is read once.
---@param array gpu.Array?
---@return gpu.Scores?
local function read_scores(array)
  if not array then return nil end
  for axis, stride in ipairs(array.strides) do
    if stride == 0 then array = array:slice(axis, 1, 1) end
  end
  return as_scores(array)
end

---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param options gpu.Attending
---@return gpu.AttentionBackward without its gradients
local function describe(q, k, v, options)
  local batch, heads, queries, width = table.unpack(q.shape)
  local device, length, values = operands.devices[q.device], options.length, v.shape[4]
  local keys = k.shape[3] * (options.pages and options.pages.shape[2] or 1)
  local tile = tile_for(device, q.dtype, math.max(width, values), (options.mask or options.bias) ~= nil)
  local TM, TN, step = tile.rows, tile.keys, tile.step
  local function padded(side) return step and cdiv(math.max(side, 1), step) * step or covering(side, 32, 256) end
  local job = { q = q, k = k, v = v, TM = TM, TN = TN, queries = queries, keys = keys, pages = options.pages }
  job.D, job.DV, job.warps = padded(width), padded(values), tile.warps
  job.scale, job.causal = (options.scale or width ^ -0.5) + 0.0, options.causal and true or false
  job.window = options.window and options.window < math.max(keys, queries) and math.tointeger(options.window) or nil
  job.length = length and (length.size == 1 and length:reshape(1):broadcast(batch) or length)
  job.is_ragged = (options.bias ~= nil or not job.causal) and (length ~= nil or keys % TN > 0)
  job.mask, job.bias, job.sharing = read_scores(options.mask), read_scores(options.bias), heads // k.shape[2]
  -- A CPU's atomics would take as long as its products.
  job.by_heads = device.id == "cpu" and 2 * batch * k.shape[2] > device.multiprocessors
  local room = job.by_heads and 1 or device.multiprocessors // (cdiv(keys, TN) * heads * batch)
  job.parts = math.max(math.min(room, cdiv(queries, TM) // FEWEST_STEPS), 1)
  job.adds = job.sharing > 1 or job.parts > 1 or job.pages ~= nil
  return job
end

---@param job gpu.AttentionBackward
---@param result gpu.Array
---@param logsumexp gpu.Array
---@param of_logsumexp gpu.Array?
local function launch(job, result, logsumexp, of_logsumexp)
  local batch, heads = #job.q, job.q.shape[2]
  local steps, T, like = cdiv(job.queries, job.TM), math.min(PREPARED, job.TM), { device = job.q.device }
  like.dtype = blocks.sums_for(job.q)
  local logarithms <close> = gpu.empty({ batch, heads, steps * job.TM }, like)
  local deltas <close> = gpu.empty(logarithms.shape, like)
  local shares <close> = job.bias and gpu.empty(logarithms.shape, like)
  job.logarithms, job.deltas, job.shares = logarithms, deltas, shares
  kernels.prepare:launch({ steps * job.TM // T, heads, batch }, job, result, logsumexp, of_logsumexp, T)
  if shares then kernels.share:launch({ steps, heads, batch }, job) end
  if job.by_heads then return kernels.by_heads:launch({ heads // job.sharing, batch }, job) end
  kernels.by_keys:launch({ cdiv(job.keys, job.TN), heads, batch * job.parts, warps = job.warps }, job, job.parts > 1)
end

-- Gives the gradients of q, k, v and the bias, each in its own shape and dtype, or nil if it is not wanted.
---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param options gpu.Attending
---@param results gpu.Array[] the result and its logsumexp
---@param gradients gpu.Array[] of those two; the second may be missing
---@param wanted { q: boolean?, k: boolean?, v: boolean?, bias: boolean? }
---@return gpu.Array?, gpu.Array?, gpu.Array?, gpu.Array?
return function(q, k, v, options, results, gradients, wanted)
  local bias, sums, result, gradient = wanted.bias and options.bias, blocks.sums_for(q), results[1], gradients[1]
  if q.size == 0 or k.size == 0 or options.pages and options.pages.size == 0 then
    local function zeros(is_wanted, x) return is_wanted and gpu.zeros_like(x) or nil end
    return zeros(wanted.q, q), zeros(wanted.k, k), zeros(wanted.v, v), zeros(bias, bias)
  end
  local job = describe(q, k, v, options)
  job.gradient = gradient
  -- Each tile of keys reads all of the gradient, which repays a copy that can be read in vectors.
  if gradient.dtype ~= q.dtype or gradient.strides[4] ~= 1 then 
    job.gradient = gpu.empty(gradient.shape, { dtype = q.dtype, device = q.device }):copy(gradient)
  end
  local make, dtype = job.adds and gpu.zeros or gpu.empty, job.adds and sums or q.dtype
  job.dq = wanted.q and laid_out_as(gpu.empty, q, sums) or nil
  job.dk, job.dv = wanted.k and laid_out_as(make, k, dtype) or nil, wanted.v and laid_out_as(make, v, dtype) or nil
  local dbias
  if bias then
    local repeats = bias.size < q.size // q.shape[4] * job.keys
    dbias = gpu.zeros(bias.shape, { dtype = repeats and sums or bias.dtype, device = q.device })
    job.dbias = as_scores(dbias)
    job.dbias.adds = repeats
  end
  launch(job, result, results[2], gradients[2])
  if job.gradient ~= gradient then job.gradient:free() end
  return rounded(job.dq, q), rounded(job.dk, k), rounded(job.dv, v), rounded(dbias, bias)
end
