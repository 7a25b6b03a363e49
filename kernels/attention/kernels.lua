-- The kernels of attention. Each block keeps, for each query, the top score so far and two sums whose weights are
-- relative to it: of the weights, and of the weighted values.
--
-- The grid's axes are tiles of rows, heads and the batch. A row is a query of one head. With `group`, a block has that
-- many heads, which share their keys, and its rows go through them for one query after another.
--
-- `parts` is for split-K: each entry of the batch has `parts.count` blocks, each for a part of the keys. They leave
-- their top scores and sums in its three arrays, whose axes are the grid's, backwards.
--
-- `fusion` is for an epilogue, as fused.lua describes it. `out` is then the first of its results.
local gpu = require "gpu"

local kernels = {}
local cdiv = gpu.cdiv

local LOWEST = -3e38 -- the top score before any key: finite, so that it can be subtracted from
local HEADROOM = 8 -- weights may reach 2^8 before a row's sums are rescaled, so most steps rescale nothing

---@param q gpu.Array
---@return string
local function sums_for(q) return q.dtype == "f64" and "f64" or "f32" end
kernels.sums_for = sums_for

local function keys_in_use(k, length)
  return length and math.min(math.max(length[1]:astype "i64", 0), k.shape[3]) or k.shape[3]
end

-- The quotient and remainder of small numbers, for which 32 bits are much faster.
local function divide(x, y)
  x, y = gpu.astype(x, "u32"), gpu.astype(y, "u32")
  return (x // y):astype "i64", (x % y):astype "i64"
end

-- The block's entry of the batch, and the first and last of `steps` that fall to it.
local function share_of(steps, parts)
  if not parts then return gpu.bid(3), 1, steps end
  local b, part = divide(gpu.bid(3) - 1, parts.count)
  local each = divide(steps + parts.count - 1, parts.count)
  return b + 1, part * each + 1, math.min((part + 1) * each, steps)
end

-- The head and the query in row `n` of the block's heads.
local function place_of(n, group)
  if not group then return gpu.bid(2), n end
  local query, head = divide(n - 1, group)
  return (gpu.bid(2) - 1) * group + head + 1, query + 1
end

local function rows_of_block(TM) return (gpu.bid(1) - 1) * TM + gpu.arange(TM):unsqueeze(2) end

local function load_queries(q, group, TM, D)
  if not group then return q[gpu.bid(2)]:load({ gpu.bid(1), 1 }, { TM, D }) end
  local head, query = place_of(rows_of_block(TM), group)
  return q:gather({ head, query, gpu.arange(D) }, { pad = 0 })
end

-- The block's tile of an array of the result's shape, or one row or column of that where they are all the same.
local function load_like_result(array, group, TM, DV, same_rows, same_columns)
  local width = same_columns and 1 or DV
  if not group then
    return array[gpu.bid(3)][gpu.bid(2)]:load({ same_rows and 1 or gpu.bid(1), 1 }, { same_rows and 1 or TM, width })
  end
  local head, query = place_of(rows_of_block(TM), group)
  return array[gpu.bid(3)]:gather({ head, query, gpu.arange(width) }, { pad = 0 })
end

local function store_tile(out, group, tile)
  if not group then return out[gpu.bid(3)][gpu.bid(2)]:store({ gpu.bid(1), 1 }, tile) end
  local head, query = place_of(rows_of_block(#tile), group)
  out[gpu.bid(3)]:scatter({ head, query, gpu.arange(tile.shape[2]) }, tile, { outside = "drop" })
end

local function store_result(out, group, total, acc, fusion)
  local result = acc / gpu.where(total:eq(0), 1, total)
  if not fusion then return store_tile(out, group, result) end
  local outs, values = { out, table.unpack(fusion.more_outs) }, {}
  for n, operand in ipairs(fusion.operands) do
    local array = operand.out and outs[operand.out] or operand.array
    if array then
      values[n] = load_like_result(array, group, #acc, acc.shape[2], operand.same_rows, operand.same_columns)
    else
      values[n] = operand.number
    end
  end
  for n, tile in ipairs { fusion.epilogue(result, table.unpack(values)) } do
    store_tile(outs[n], group, gpu.broadcast(tile, acc.shape))
  end
end

local function store_part(parts, ...)
  for n, sum in ipairs { ... } do
    parts[n][gpu.bid(3)][gpu.bid(2)]:store({ gpu.bid(1), 1 }, sum)
  end
end

-- The tensor cores deal a row to `lanes` threads, two columns at a time. Each can sum its own without the others.
local function partial_sums(p, lanes)
  if lanes == 1 then return p:sum(2) end
  return p:reshape({ #p, -1, lanes, 2 }):sum({ 2, 4 }, { keep = false })
end

-- `late` scales the scores inside the exponential, where it is free; `early` is for a factor that is not positive.
local function by_tiles(q, k, v, out, length, parts, group, causal, late, early, TM, TN, D, DV, lanes, fusion)
  local count, sums = keys_in_use(k, length), sums_for(q)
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
local function join(top, total, acc)
  local highest = top:max(1)
  local fade = gpu.exp2(top - highest)
  return highest, (total * fade):sum(1), (acc * fade):sum(1)
end

-- One query is bound by memory and needs no tensor cores. Each row of the tile keeps sums of its own, so the loop
-- reduces nothing across them.
kernels.one_query = gpu.kernel(function(q, all_k, all_v, out, length, parts, scale, TN, fusion)
  local h, D, DV, sums = gpu.bid(2), q.shape[4], out.shape[4], sums_for(q)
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

-- Ends split-K, for TM rows and at most TP parts.
kernels.join_parts = gpu.kernel(function(parts, out, group, TP, TM, DV, fusion)
  local first = (gpu.bid(3) - 1) * parts.count + 1
  local function read(array, width, pad)
    local own = array:permute({ 2, 1, 3, 4 })[gpu.bid(2)]:slice(1, first, first + parts.count - 1)
    return own:load({ 1, gpu.bid(1), 1 }, { TP, TM, width }, { pad = pad })
  end
  local _, total, acc = join(read(parts[1], 1, LOWEST), read(parts[2], 1, 0), read(parts[3], DV, 0))
  store_result(out, group, total:squeeze(1), acc:squeeze(1), fusion)
end, { name = "attention_parts" })

return kernels
