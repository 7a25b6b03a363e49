-- Turns the options that need the general kernel into what its plan and its launch take.
local core = require "gpu.core"
local general = require "gpu.kernels.attention.general"
local gpu = require "gpu"
local masks = require "gpu.kernels.attention.masks"
local operands = require "gpu.arrays.operands"
local pages = require "gpu.kernels.attention.pages"
local plans = require "gpu.kernels.attention.plans"

local extras = {}

local VECTOR, SECTOR = 16, 32 -- bytes
local SHARE_OF_MEMORY = 16 -- no copy takes more than this part of the device's
local SHORTEST_TILE = 64 -- of keys, on the tensor cores
local MANY_ROWS = 256 -- that read the same keys

-- Gathering keys keeps the tensor cores waiting, so for many queries it is better done once, beforehand.
---@param q gpu.Array
---@param shape integer[] of the result
---@param K integer[] the shape of the pool of keys
---@param keys integer
---@return boolean
local function joins_pages(q, shape, K, keys)
  local bytes = shape[1] * K[2] * keys * (K[4] + shape[4]) * core.element_bytes[q.dtype]
  return K[3] % SHORTEST_TILE ~= 0
    and shape[2] // K[2] * shape[3] >= MANY_ROWS
    and math.max(K[4], shape[4]) <= 256
    and bytes <= operands.devices[q.device].memory // SHARE_OF_MEMORY
end

-- TMA takes no broadcast axis, and only rows that start on whole vectors. Gives a view or a copy that suits it.
---@param bias gpu.Array of {batch, heads, queries, keys}
---@param is_gathered boolean its rows must then end on whole vectors too
---@return gpu.Array fitted, gpu.Array? copy
local function fit_bias(bias, is_gathered)
  local strides, bytes, device = bias.strides, core.element_bytes[bias.dtype], operands.devices[bias.device]
  local keys = bias.shape[4]
  local fits = strides[4] == 1 and not (is_gathered and keys * bytes % VECTOR ~= 0)
  for axis = 1, 3 do
    if strides[axis] == 0 then bias = bias:slice(axis, 1, 1) end
    fits = fits and (bias.shape[axis] == 1 or strides[axis] > 0 and strides[axis] * bytes % VECTOR == 0)
  end
  if fits or bias.device == "cpu" or bias.size * bytes > device.memory // SHARE_OF_MEMORY then return bias end
  local shape = bias.shape
  shape[4] = gpu.cdiv(keys * bytes, SECTOR) * SECTOR // bytes
  local copy = gpu.empty(shape, { dtype = bias.dtype, device = bias.device })
  copy:slice(4, 1, keys):copy(bias)
  return copy, copy
end

---@param q gpu.Array
---@param shape integer[] of the result
---@param K integer[] the shape of `k`
---@param causal boolean
---@param options gpu.Attending
---@return gpu.AttentionPlan, gpu.AttentionSteps
function extras.plan(q, shape, K, causal, options)
  local batch, queries, length, bias = shape[1], shape[3], options.length, options.bias
  local keys = options.pages and options.pages.shape[2] * K[3] or K[3]
  local page = options.pages and not joins_pages(q, shape, K, keys) and K[3] or 0
  local window = options.window and options.window < math.max(keys, queries) and math.tointeger(options.window) or nil
  local has_rows = bias and bias.ndim > 1 and bias.shape[bias.ndim - 1] > 1 and bias.strides[bias.ndim - 1] ~= 0
  local plan = plans.choose(q.device, q.dtype, shape, { batch, K[2], keys, K[4] }, causal, length ~= nil, {
    band = not window and 0 or (causal or queries == 1) and window or 2 * window - 1,
    page = page,
    bias_bytes = bias and has_rows and core.element_bytes[bias.dtype] or 0,
    bias = bias ~= nil,
    mask = options.mask ~= nil,
    ragged = length ~= nil and length.size > 1,
  })
  local TN = plan.tile.keys
  return plan,
    {
      TM = plan.tile.rows,
      TN = TN,
      group = plan.group,
      queries = queries,
      keys = keys,
      length = length and (length.size == 1 and length:reshape(1):broadcast(batch) or length),
      causal = causal,
      window = window,
      moves_last = length ~= nil and page % TN == 0,
      page = page,
    }
end

---@param plan gpu.AttentionPlan
---@param walk gpu.AttentionSteps
---@param parts table?
---@param options gpu.Attending
---@param fusion gpu.AttentionFusion?
---@param logsumexp gpu.Array?
function extras.launch(plan, walk, q, k, v, out, parts, late, early, options, fusion, logsumexp)
  local scores = { #q, q.shape[2], walk.queries, walk.keys }
  local mask = options.mask and walk.keys > 0 and masks.prepare(options.mask:broadcast(scores), walk, plan.grid) or nil
  local joined, bias, copy = options.pages and walk.page == 0, nil, nil
  if joined then
    k, v = pages.join(k, v, options.pages, walk)
  end
  if options.bias then
    bias, copy = fit_bias(options.bias:broadcast(scores), plan.group ~= nil)
    scores[4] = bias.shape[4]
    if plan.group then bias = bias:broadcast(scores) end
  end
  local given = {
    pages = not joined and options.pages or nil,
    gathers = walk.page % walk.TN ~= 0,
    mask = mask,
    bias = bias,
    same_rows = bias ~= nil and bias.shape[3] == 1,
    logsumexp = logsumexp,
  }
  general:launch(
    plan.grid,
    q,
    k,
    v,
    out,
    parts,
    walk,
    given,
    late,
    early,
    plan.width,
    plan.value_width,
    plan.lanes,
    fusion
  )
  for _, array in pairs { copy, mask and mask.words, mask and mask.lists, joined and k or nil, joined and v or nil } do
    array:free()
  end
end

return extras
