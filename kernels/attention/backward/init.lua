-- Plans and launches attention's backward pass, for arguments that gpu.attention has accepted.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local kernels = require "gpu.kernels.attention.backward.kernels"
local operands = require "gpu.arrays.operands"

local cdiv = gpu.cdiv

local PREPARED = 32 -- rows, by one block; fewer if a step has fewer
local NAMES, TURNED = { "q", "k", "v", "bias" }, { 1, 3, 2, 4 }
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
  like.dtype = operands.working_float(job.q)
  local logarithms <close> = gpu.empty({ batch, heads, steps * job.TM }, like)
  local deltas <close> = gpu.empty(logarithms.shape, like)
  local shares <close> = job.bias and gpu.empty(logarithms.shape, like)
  job.logarithms, job.deltas, job.shares = logarithms, deltas, shares
  kernels.prepare:launch({ steps * job.TM // T, heads, batch }, job, result, logsumexp, of_logsumexp, T)
  if shares then kernels.share:launch({ steps, heads, batch }, job) end
  if job.by_heads then return kernels.by_heads:launch({ heads // job.sharing, batch }, job) end
  kernels.by_keys:launch({ cdiv(job.keys, job.TN), heads, batch * job.parts, warps = job.warps }, job, job.parts > 1)
end

-- Gives the gradients that are wanted, of q, k, v and the bias in that order. Each is row-major, and may be wider than
-- its argument's dtype.
---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param options gpu.Attending
---@param results gpu.Array[] the result and its logsumexp
---@param gradients gpu.Array[] of those two; the second may be missing
--- With "turned", a gradient's second and third axes are swapped, as they lie in heads that come side by side out of a
--- linear layer.
---@param wanted table<"q"|"k"|"v"|"bias", true|"turned">
---@return gpu.Array ...
return function(q, k, v, options, results, gradients, wanted)
  local bias, sums, gradient, made = options.bias, operands.working_float(q), gradients[1], {}
  local function new(make, how, x, dtype)
    if not how then return nil end
    made[#made + 1] = make((how == "turned" and x:permute(TURNED) or x).shape, { dtype = dtype, device = q.device })
    return how == "turned" and made[#made]:permute(TURNED) or made[#made]
  end
  if q.size == 0 or k.size == 0 or options.pages and options.pages.size == 0 then
    for n, x in ipairs { q, k, v, bias } do
      new(gpu.zeros, wanted[NAMES[n]], x, x.dtype)
    end
    return table.unpack(made)
  end
  local job = describe(q, k, v, options)
  local make, dtype = job.adds and gpu.zeros or gpu.empty, job.adds and sums or q.dtype
  job.dq = new(gpu.empty, wanted.q, q, sums)
  job.dk = new(make, wanted.k, k, dtype)
  job.dv = new(make, wanted.v, v, dtype)
  if bias and wanted.bias then
    local repeats = bias.size < q.size // q.shape[4] * job.keys
    job.dbias = as_scores(assert(new(gpu.zeros, wanted.bias, bias, repeats and sums or bias.dtype)))
    job.dbias.adds = repeats
  end
  -- Each tile of keys reads all of the gradient, which repays a copy that can be read in vectors.
  local fits = gradient.dtype == q.dtype and gradient.strides[4] == 1
  job.gradient = fits and gradient or gpu.empty(gradient.shape, { dtype = q.dtype, device = q.device }):copy(gradient)
  launch(job, results[1], results[2], gradients[2])
  if not fits then job.gradient:free() end
  return table.unpack(made)
end
