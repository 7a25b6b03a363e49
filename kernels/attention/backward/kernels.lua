-- The kernels of attention's backward pass. A block holds a tile of keys and values, and goes through the queries that
-- see them. It makes the weights again from the logarithm of their sums, so its scores are {keys, queries}. Then
--
--   the gradient of the values  = weights x g,  where g is the result's
--   that of the scores          = weights * (values x g' - delta),  where delta is the sum of a row of g * result
--   that of the keys            = scores' gradient x queries, and that of the queries is the same the other way round.
--
-- What a call does not use is not compiled.
local blocks = require "gpu.kernels.attention.blocks"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local pages = require "gpu.kernels.attention.pages"
local steps = require "gpu.kernels.attention.steps"

local kernels = {}
local arange, bid, cdiv, working_float = gpu.arange, gpu.bid, gpu.cdiv, operands.working_float

local LOG2E = 1 / math.log(2)
local LARGEST_LOGARITHM = 256 -- the rounding of a larger one shows in the weights

---@class gpu.AttentionBackward
---@field q gpu.Array
---@field k gpu.Array
---@field v gpu.Array
---@field gradient gpu.Array the result's
---@field TM integer the queries of a step
---@field TN integer the keys of a block
---@field D integer the width of the tiles of q and k
---@field DV integer
---@field warps integer?
---@field queries integer
---@field keys integer that there is room for
---@field scale number
---@field causal boolean
---@field window integer?
---@field length gpu.Array? a count for each entry of the batch
---@field is_ragged boolean whether a tile may hold keys that are not in use, and that `causal` does not hide
---@field pages gpu.Array?
---@field mask gpu.Scores?
---@field bias gpu.Scores?
---@field sharing integer the heads of q to one of k and v
---@field parts integer the blocks among which the queries of one tile of keys are divided
---@field by_heads boolean a block does all the work of a head of k, so no other adds to its queries' gradients
--- For each query, and padded to whole steps:
---@field logarithms gpu.Array of the sum of its weights: to base 2, or with a bias e. Infinite if it sees no key
---@field deltas gpu.Array scaled as the scores are, which is then free, unless the bias gets a gradient
---@field shares gpu.Array? with a bias, the factor that makes its weights sum to 1
--- The gradients, of which any may be missing:
---@field dq gpu.Array? in f32 or f64
---@field dk gpu.Array?
---@field dv gpu.Array?
---@field adds boolean several tiles are added into each place of those two
---@field dbias gpu.Scores?

-- An array of rank 4 that broadcasts to the scores.
---@class gpu.Scores
---@field array gpu.Array
---@field same_queries boolean it has one row for them all
---@field same_keys boolean
---@field adds boolean? several tiles are added into each place

---@param scores gpu.Scores
local function part_of(scores, b, h, i, j)
  local array = scores.array
  local plane = array[math.min(b, #array)][math.min(h, array.shape[2])]
  return plane, { scores.same_queries and 1 or i, scores.same_keys and 1 or j }
end

---@param scores gpu.Scores
---@param job gpu.AttentionBackward
local function load_scores(scores, job, pad, ...)
  local plane, index = part_of(scores, ...)
  local shape = { scores.same_queries and 1 or job.TM, scores.same_keys and 1 or job.TN }
  return plane:load(index, shape, { pad = pad }):transpose()
end

---@param scores gpu.Scores
local function store_scores(scores, tile, ...)
  local plane, index = part_of(scores, ...)
  if scores.same_queries then tile = tile:sum(2) end
  if scores.same_keys then tile = tile:sum(1) end
  plane:store(index, tile:transpose(), { atomic = scores.adds and "add" or nil, outside = "drop" })
end

-- An extent is known to be small, which saves the loop some arithmetic.
---@param job gpu.AttentionBackward
local function keys_in_use(job, b) return (job.length or job.pages) and steps.keys_in_use(job, b) or job.k.shape[3] end

local function keys_of(job, j) return (j - 1) * job.TN + arange(job.TN):unsqueeze(2) end

-- Tile j of the keys and of the values. Those that are not in use might be NaN, and are made zeros.
---@param job gpu.AttentionBackward
local function load_keys(job, b, head, j, count)
  if job.pages then
    local gather = pages.gatherer(job.pages[b], job.k, head, j, job.TN, (steps.seen_by(job, count, 1)), count)
    return gather(job.k, job.D), gather(job.v, job.DV)
  end
  local function load(array, width)
    local tile = array[b][head]:load({ j, 1 }, { job.TN, width }, { pad = 0 })
    return job.length and gpu.where(keys_of(job, j) <= count, tile, 0) or tile
  end
  return load(job.k, job.D), load(job.v, job.DV)
end

---@param job gpu.AttentionBackward
local function store_keys(job, array, tile, b, head, j, count)
  if not job.pages then
    return array[b][head]:store({ j, 1 }, tile, { atomic = job.adds and "add" or nil, outside = "drop" })
  end
  local keys = keys_of(job, j)
  local slot, row = blocks.divide(keys - 1, array.shape[3])
  local used = (keys >= steps.seen_by(job, count, 1)) & (keys <= count)
  local page = job.pages[b]:gather(slot + 1, { pad = 0 }):astype "i64"
  array:atomic_add({ page, head, row + 1, arange(tile.shape[2]) }, tile, { mask = used, outside = "drop" })
end

-- The first and the last query that see a key, if it is in use. They may lie beyond those that there are.
---@param job gpu.AttentionBackward
local function seeing(job, count, key)
  local own, window = key + job.q.shape[3] - count, job.window
  return job.causal and own or window and own - window + 1 or 1, window and own + window - 1 or job.q.shape[3]
end

-- The weights of tile j of the keys for tile i of the queries. Each load stands just before its use: any earlier, it
-- would hold registers that Hopper's tiles cannot spare.
---@param job gpu.AttentionBackward
local function weights_of(job, K, Q, count, b, h, i, j)
  local TM, TN, passed = job.TM, job.TN, (i - 1) * job.TM
  local scale = gpu.astype(job.scale, working_float(K))
  local s = gpu.matmul(K, Q:transpose()) * (job.bias and scale or scale * LOG2E)
  if job.bias then s = s + load_scores(job.bias, job, 0, b, h, i, j):astype(s.dtype) end
  s = s - job.logarithms[b][h]:load(i, TM)
  local p = gpu.exp2(job.bias and s * LOG2E or s) -- a bias might overflow in other units
  if job.mask then p = gpu.where(load_scores(job.mask, job, false, b, h, i, j), p, 0) end
  -- Counted within the tiles, in 32 bits: key r is seen by the queries from r + from to r + to, if it is in use.
  local rows, columns = arange(0, TN - 1, 1, "i32"):unsqueeze(2), arange(TM, "i32")
  local function near(x) return gpu.astype(math.min(math.max(x, -TN), TM + TN), "i32") end
  local from, to = seeing(job, count, (j - 1) * TN + 1)
  local is_early = (job.causal or job.window) and from + TN - 1 > passed + 1
  if is_early or job.is_ragged and j * TN > count then
    local lags = (job.causal or job.window) and rows or 0
    if job.is_ragged then lags = gpu.where(rows < near(count - (j - 1) * TN), lags, TM + TN + 1) end
    p = gpu.where(columns >= lags + near(from - passed), p, 0)
  end
  if job.window and to < passed + TM then p = gpu.where(columns <= rows + near(to - passed), p, 0) end
  return p
end

---@param job gpu.AttentionBackward
local function head_of_keys(job, h) return blocks.divide(h - 1, job.sharing) + 1 end

-- Fills the arrays that have a number for each query, and clears the queries' gradient, for T rows.
---@param job gpu.AttentionBackward
---@param of_logsumexp gpu.Array? its gradient
kernels.prepare = gpu.kernel(function(job, result, logsumexp, of_logsumexp, T)
  local i, h, b, sums = bid(1), bid(2), bid(3), working_float(job.q)
  local function load(array) return array[b][h]:load({ i, 1 }, { T, job.DV }, { pad = 0 }):astype(sums) end
  local delta = (load(result) * load(job.gradient)):sum(2, { keep = false })
  local logarithm = logsumexp[b][h]:load(i, T, { pad = -math.huge })
  local is_blind = logarithm:eq(-math.huge)
  if of_logsumexp then delta = delta - of_logsumexp[b][h]:load(i, T, { pad = 0 }) end
  job.deltas[b][h]:store(i, gpu.where(is_blind, 0, job.dbias and delta or delta * job.scale))
  job.logarithms[b][h]:store(i, gpu.where(is_blind, math.huge, job.bias and logarithm or logarithm * LOG2E))
  if job.dq then job.dq[b][h]:store({ i, 1 }, gpu.zeros({ T, job.D }, sums), { outside = "drop" }) end
end, { name = "attention_deltas" })

-- A bias such as -1e9 on all of a query's keys swallows the logarithm of their count. Such rows are summed again.
---@param job gpu.AttentionBackward
kernels.share = gpu.kernel(function(job)
  local i, h, b, TM = bid(1), bid(2), bid(3), job.TM
  local size = job.logarithms[b][h]:load(i, TM):abs()
  local is_large, total = (size > LARGEST_LOGARITHM) & (size < math.huge), gpu.zeros(TM, working_float(job.q))
  local count, Q = keys_in_use(job, b), job.q[b][h]:load({ i, 1 }, { TM, job.D }, { pad = 0 })
  for j = 1, is_large:any() and cdiv(count, job.TN) or 0 do
    local K = load_keys(job, b, head_of_keys(job, h), j, count)
    total = total + gpu.sum(weights_of(job, K, Q, count, b, h, i, j), 1, { keep = false })
  end
  job.shares[b][h]:store(i, gpu.where(is_large & (total > 0), 1 / total, 1))
end, { name = "attention_shares", fast_math = true })

-- The work of tile j of the keys, with a part of the queries of head h.
---@param job gpu.AttentionBackward
local function tile_of_keys(job, b, h, j, part)
  local TM, TN, D, DV, dtype, sums = job.TM, job.TN, job.D, job.DV, job.q.dtype, working_float(job.q)
  local head, count = head_of_keys(job, h), keys_in_use(job, b)
  local K, V = load_keys(job, b, head, j, count)
  local from, to = seeing(job, count, (j - 1) * TN + 1), select(2, seeing(job, count, j * TN))
  local first, last = math.max(from - 1, 0) // TM + 1, cdiv(math.max(math.min(to, job.q.shape[3]), 0), TM)
  if job.length or job.pages then last = (j - 1) * TN < count and last or 0 end
  if part then
    local each = cdiv(math.max(last - first + 1, 0), job.parts)
    first, last = first + part * each, math.min(first + (part + 1) * each - 1, last)
  end
  local dk, dv = gpu.zeros({ TN, D }, sums), gpu.zeros({ TN, DV }, sums)
  for i = first, last do
    local Q = job.q[b][h]:load({ i, 1 }, { TM, D }, { pad = 0 })
    local G = job.gradient[b][h]:load({ i, 1 }, { TM, DV }, { pad = 0 })
    local p = weights_of(job, K, Q, count, b, h, i, j)
    if job.shares then p = p * job.shares[b][h]:load(i, TM) end
    dv = gpu.mma(gpu.astype(p, dtype), G, dv)
    local dp = gpu.matmul(V, G:transpose())
    local ds = p * ((job.dbias and dp or dp * job.scale) - job.deltas[b][h]:load(i, TM))
    if job.dbias then store_scores(job.dbias, ds, b, h, i, j) end
    ds = (job.dbias and ds * job.scale or ds):astype(dtype)
    dk = gpu.mma(ds, Q, dk)
    local dq = job.dq and job.dq[b][h]
    if dq and job.by_heads then
      dq:store({ i, 1 }, gpu.mma(ds:transpose(), K, dq:load({ i, 1 }, { TM, D }, { pad = 0 })), { outside = "drop" })
    elseif dq then
      dq:store({ i, 1 }, gpu.matmul(ds:transpose(), K), { atomic = "add", outside = "drop" })
    end
  end
  if job.dk then store_keys(job, job.dk, dk, b, head, j, count) end
  if job.dv then store_keys(job, job.dv, dv, b, head, j, count) end
end

-- The grid's axes are tiles of keys, heads of q, and the parts of each entry of the batch. Without fast_math, TMA could
-- not add up the queries' gradient alone.
---@param job gpu.AttentionBackward
kernels.by_keys = gpu.kernel(function(job, has_parts)
  if not has_parts then return tile_of_keys(job, bid(3), bid(2), bid(1)) end
  local b, part = blocks.divide(bid(3) - 1, job.parts)
  tile_of_keys(job, b + 1, bid(2), bid(1), part)
end, { name = "attention_backward", fast_math = true })

-- The grid's axes are heads of k and the batch.
---@param job gpu.AttentionBackward
kernels.by_heads = gpu.kernel(function(job)
  for h = (bid(1) - 1) * job.sharing + 1, bid(1) * job.sharing do
    for j = 1, cdiv(job.keys, job.TN) do
      tile_of_keys(job, bid(2), h, j)
    end
  end
end, { name = "attention_backward", fast_math = true })

return kernels
