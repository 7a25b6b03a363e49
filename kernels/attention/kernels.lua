-- The kernels of attention. Each block keeps, for each query, the top score so far and two sums whose weights are
-- relative to it: of the weights, and of the weighted values.
local blocks = require "gpu.kernels.attention.blocks"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local kernels = {}
local cdiv, divide, working_float = gpu.cdiv, blocks.divide, operands.working_float
local share_of, place_of, rows_of_block = blocks.share_of, blocks.place_of, blocks.rows_of_block
local load_queries, partial_sums = blocks.load_queries, blocks.partial_sums
local store_part, store_result = blocks.store_part, blocks.store_result

local LOWEST = -3e38 -- the top score before any key: finite, so that it can be subtracted from
local HEADROOM = 8 -- weights may reach 2^8 before a row's sums are rescaled, so most steps rescale nothing
kernels.HEADROOM = HEADROOM

local function keys_in_use(k, length) return length and blocks.clamp_length(length[1], k.shape[3]) or k.shape[3] end

-- `late` scales the scores inside the exponential, where it is free; `early` is for a factor that is not positive.
local function by_tiles(q, k, v, out, length, parts, group, causal, late, early, TM, TN, D, DV, lanes, fusion)
  local count, sums = keys_in_use(k, length), working_float(q)
  local function seen_by(row) return causal and select(2, place_of(row, group)) + count - q.shape[3] or count end
  local sees, first_sees = seen_by(rows_of_block(TM)), seen_by((gpu.bid(1) - 1) * TM + 1)
  -- What lies past `length` may be anything, so there the tiles end with the last key, and start before the first.
  local before = length and -count % TN or 0
  local b, first, last = share_of(cdiv(math.max(math.min(seen_by(gpu.bid(1) * TM), count), 0) + before, TN), parts)
  local shared = group and gpu.bid(2) or divide(gpu.bid(2) - 1, (divide(q.shape[2], k.shape[2]))) + 1
  local queries = load_queries(q[b], group, TM, D)
  local top, total, acc = gpu.full({ TM, 1 }, LOWEST, sums), gpu.zeros({ TM, lanes }, sums), gpu.zeros({ TM, DV }, sums)
  for j = first, last do
    local passed = (j - 1) * TN - before
    local s = gpu.matmul(queries, k[b][shared]:load_at({ passed + 1, 1 }, { TN, D }, { pad = 0 }):transpose())
    if early then s = s * early end
    if length and passed < 0 then s = gpu.where(gpu.arange(TN) > before, s, -math.huge) end
    if passed + TN > first_sees then s = gpu.where(gpu.arange(TN) <= gpu.clamp(sees - passed, 0, TN), s, -math.huge) end
    local high = s:max(2) * late
    local new = gpu.where(high - top <= HEADROOM, top, high)
    local p, fade = gpu.exp2(s * late - new), gpu.exp2(top - new)
    acc = gpu.mma(p:astype(v.dtype), v[b][shared]:load_at({ passed + 1, 1 }, { TN, DV }, { pad = 0 }), acc * fade)
    top, total = new, total * fade + partial_sums(p, lanes)
  end
  total = total:sum(2)
  if parts then return store_part(parts, top, total, acc) end
  store_result(out, group, total, acc, fusion)
end
kernels.by_tiles = gpu.kernel(by_tiles, { name = "attention" })

-- Joins sums whose weights are relative to different top scores, along the first axis.
local function join(top, total, acc, natural)
  local highest = top:max(1)
  local fade = (natural and gpu.exp or gpu.exp2)(top - highest)
  return highest, (total * fade):sum(1), (acc * fade):sum(1)
end

-- One query is bound by memory and needs no tensor cores. Each row of the tile keeps sums of its own, so the loop
-- reduces nothing across them.
kernels.one_query = gpu.kernel(function(q, all_k, all_v, out, length, parts, scale, TN, fusion)
  local h, D, DV, sums = gpu.bid(2), q.shape[4], out.shape[4], working_float(q)
  local shared, count = (h - 1) // (q.shape[2] // all_k.shape[2]) + 1, keys_in_use(all_k, length)
  local b, first, last = share_of(cdiv(count, TN), parts)
  local k, v = all_k[b][shared], all_v[b][shared]
  if length then
    k, v = k:slice(1, 1, count), v:slice(1, 1, count)
  end
  local query = q[b][h]:load({ 1, 1 }, { 1, D }):astype(sums) * scale
  local top, total, acc = gpu.full({ TN, 1 }, LOWEST, sums), gpu.zeros({ TN, 1 }, sums), gpu.zeros({ TN, DV }, sums)
  for j = first, last do
    local keys, values = k:load({ j, 1 }, { TN, D }), v:load({ j, 1 }, { TN, DV })
    local s = gpu.where((j - 1) * TN + gpu.arange(TN):unsqueeze(2) <= #k, (keys * query):sum(2), -math.huge)
    local new = gpu.maximum(top, s)
    local p, fade = gpu.exp2(s - new), gpu.exp2(top - new)
    top, total, acc = new, total * fade + p, acc * fade + p * values
  end
  top, total, acc = join(top, total, acc)
  if parts then return store_part(parts, top, total, acc) end
  store_result(out, nil, total, acc, fusion)
end, { name = "attention_one_query" })

-- Ends split-K, for TM rows and at most TP parts. `natural` scores are exponents of e and not of 2, and may be as low
-- as any float.
kernels.join_parts = gpu.kernel(function(parts, out, group, TP, TM, DV, fusion, natural, logsumexp)
  local first = (gpu.bid(3) - 1) * parts.count + 1
  local function read(array, width, pad)
    local own = array:permute({ 2, 1, 3, 4 })[gpu.bid(2)]:slice(1, first, first + parts.count - 1)
    return own:load({ 1, gpu.bid(1), 1 }, { TP, TM, width }, { pad = pad })
  end
  local lowest = natural and -math.huge or LOWEST
  local top, total, acc = join(read(parts[1], 1, lowest), read(parts[2], 1, 0), read(parts[3], DV, 0), natural)
  store_result(out, group, total:squeeze(1), acc:squeeze(1), fusion)
  if not logsumexp then return end
  blocks.store_logsumexp(logsumexp, group, top:squeeze(1), total:squeeze(1), natural and 1 or math.log(2))
end, { name = "attention_parts" })

return kernels
