-- What a block of attention does before and after its loop over the keys.
--
-- The grid's axes are tiles of rows, heads and the batch. A row is a query of one head. With `group`, a block has that
-- many heads, which share their keys, and its rows go through them for one query after another.
--
-- `parts` is for split-K: each entry of the batch has `parts.count` blocks, each for a part of the keys. They leave
-- their top scores and sums in its three arrays, whose axes are the grid's, backwards.
--
-- `fusion` is for an epilogue, as fused.lua describes it. `out` is then the first of its results.
local gpu = require "gpu"

-- The quotient and remainder of small numbers, for which 32 bits are much faster.
local function divide(x, y)
  x, y = gpu.astype(x, "u32"), gpu.astype(y, "u32")
  return (x // y):astype "i64", (x % y):astype "i64"
end

-- A length of any dtype of integers, as an i64 from 0 to `keys`.
local function clamp_length(length, keys)
  if length.dtype == "u64" then length = gpu.minimum(length, keys) end
  return math.min(math.max(length:astype "i64", 0), keys)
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

-- `unit` is the natural logarithm of the base to which the scores are exponents.
local function store_logsumexp(out, group, top, total, unit) store_tile(out, group, top * unit + gpu.log(total)) end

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

return {
  divide = divide,
  clamp_length = clamp_length,
  share_of = share_of,
  place_of = place_of,
  rows_of_block = rows_of_block,
  load_queries = load_queries,
  store_logsumexp = store_logsumexp,
  store_result = store_result,
  store_part = store_part,
  partial_sums = partial_sums,
}
