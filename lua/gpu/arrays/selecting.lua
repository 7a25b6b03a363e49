-- Radix select: the k entries of each line that sorting would put first, in the order of their indices; or the k-th.
--
-- The k-th key is found a byte at a time, from the highest. Each pass counts the next digits of the keys that agree
-- with it so far. Then every tile counts its keys that are less and equal, and from a scan of those packs its share.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local order = require "gpu.tile.order"

local selecting = {}

local DIGITS, TILE = 256, 4096
local LANES, HELD, MOST_WARPS = 32, 32, 16 -- the threads of a warp, and the keys of 32 bits that each holds

-- The arrays have the shape {outer, inner, ...}.
local function own_line(x) return x[gpu.bid(2)][gpu.bid(3)] end

---@return Tile keys, Tile inside
local function own_keys(x, descending)
  local line = own_line(x)
  return order.key(line:load(gpu.bid(1), TILE, { pad = 0 }), descending), line:inside(gpu.bid(1), TILE)
end

-- A line's record has a row for each pass, and one more. A row holds the counts of the digits; then the bytes of the
-- k-th key that were known before that pass, and how many keys are less than any that start with those.
local PREFIX <const>, LESS <const> = DIGITS + 1, DIGITS + 2

-- Those two for a pass. Every block works them out from the row before, and the first writes them down.
local function progress(record, pass, k)
  if pass == 1 then return 0, 0 end
  local counts, prefix, less = record[pass - 1]:load(1, DIGITS), record[pass - 1][PREFIX], record[pass - 1][LESS]
  local passed = (counts:cumsum(1) + less):lt(k)
  prefix, less = prefix << 8 | passed:sum(), less + gpu.where(passed, counts, 0):sum()
  if gpu.bid(1) == 1 then
    record[pass][PREFIX], record[pass][LESS] = prefix, less
  end
  return prefix, less
end

local count_digits = gpu.kernel(function(records, x, descending, k, pass)
  local keys, inside = own_keys(x, descending)
  local record = own_line(records)
  local bits = order.key_bits(x.dtype)
  local prefix, leading = progress(record, pass, k), keys >> (bits - 8 * pass & bits - 1)
  local agrees = inside & (leading >> 8):eq(gpu.astype(prefix, keys.dtype))
  record[pass]:atomic_add((leading:astype "u32" & DIGITS - 1) + 1, 1, { mask = agrees })
end, { name = "select_digits" })

-- Two counts share a word: those that are less above, and those that are equal below.
---@return Tile
local function count_flags(keys, inside, last)
  last = gpu.astype(last, keys.dtype)
  return gpu.where(inside & keys:lt(last), 1 << 16, (inside & keys:eq(last)):astype "i32")
end

local function add(a, b) return a + b end

local count_chosen = gpu.kernel(function(chosen_counts, records, x, descending, k)
  local keys, inside = own_keys(x, descending)
  local record = own_line(records)
  local total = count_flags(keys, inside, (progress(record, #record, k))):reduce(1, add, 0):astype("i64")[1]
  own_line(chosen_counts)[gpu.bid(1)] = total >> 16 << 32 | total & 0xFFFF
end, { name = "select_count" })

local pack = gpu.kernel(function(to, totals, records, x, descending, k)
  local step, last = gpu.bid(1), own_line(records)[records.shape[3]]
  local before, after, ties = step > 1 and own_line(totals)[step - 1] or 0, own_line(totals)[step], k - last[LESS]
  local less, equal = before >> 32, before & 0xFFFFFFFF
  if after >> 32 == less and (after == before or equal >= ties) then return end

  local keys, inside = own_keys(x, descending)
  local own, room = count_flags(keys, inside, last[PREFIX]), gpu.astype(math.max(ties - equal, 0), "i32")
  local up_to = own:scan(1, add, 0)
  local places = gpu.astype(less + math.min(equal, ties), "i32") + (up_to >> 16) + gpu.minimum(up_to & 0xFFFF, room)
  local chosen = { mask = own:gt(1) | own:eq(1) & (up_to & 0xFFFF):le(room) }
  own_line(to.values):scatter(places, own_line(x):load(step, TILE, { pad = 0 }), chosen)
  own_line(to.indices):scatter(places, gpu.astype((step - 1) * TILE, "i32") + gpu.arange(TILE, "i32"), chosen)
end, { name = "select_pack" })

---@param x gpu.Array of the shape {outer, inner, length}
---@return gpu.Array records, integer[] grid
local function count_passes(x, descending, k)
  local outer, inner, length = table.unpack(x.shape)
  local grid, passes = { gpu.cdiv(length, TILE), outer, inner }, core.element_bytes[x.dtype]
  local records = gpu.zeros({ outer, inner, passes + 1, LESS }, { dtype = "i64", device = x.device })
  for pass = 1, passes do
    count_digits:launch(grid, records, x, descending, k, pass)
  end
  return records, grid
end

---@param to gpu.Entries of the shape {outer, inner, k}
---@param x gpu.Array of the shape {outer, inner, length}, with lines shorter than 2^31
---@param descending boolean
function selecting.first(to, x, descending)
  local packed <close> = x.strides[3] ~= 1 and x:clone() or nil -- since it is read many times
  local k = to.values.shape[3]
  x = packed or x
  local records <close>, grid = count_passes(x, descending, k)
  local chosen_counts <close> = gpu.empty({ grid[2], grid[3], grid[1] }, { dtype = "i64", device = x.device })
  count_chosen:launch(grid, chosen_counts, records, x, descending, k)
  local totals <close> = chosen_counts:cumsum(3)
  pack:launch(grid, to, totals, records, x, descending, k)
end

-- ---- The k-th alone

local read_record = gpu.kernel(function(out, records, k)
  local record = own_line(records)
  local key = gpu.astype(progress(record, #record, k), order.key_bits(out.dtype) == 64 and "u64" or "u32")
  own_line(out)[1] = order.value(key, out.dtype)
end, { name = "select_kth" })

-- A tile holds a whole line, and the key is found a bit at a time: it is the greatest with fewer than k below it.
local bisect = gpu.kernel(function(out, x, side, k)
  local line = own_line(x)
  local keys = order.or_last(line:inside(1, side), order.key(line:load(1, side, { pad = 0 }), false))
  local found = gpu.zeros(1, keys.dtype)
  for bit = order.key_bits(x.dtype) - 1, 0, -1 do
    local tried = found | gpu.astype(1 << bit, keys.dtype)
    found = gpu.where(keys:lt(tried):astype("i32"):reduce(1, add, 0):lt(gpu.astype(k, "i32")), tried, found)
  end
  own_line(out):store(1, order.value(found, x.dtype))
end, { name = "select_bisect" })

-- Sorts the keys of `count` short lines, each of which `sharers` threads hold. A gather gives its last axes to
-- neighbouring threads whatever the strides, so most exchanges stay within a thread.
local sort_lines = gpu.kernel(function(out, x, count, side, sharers, k)
  local length, position = x.shape[3], gpu.arange(side, "i32")
  local line, place = (gpu.bid(1) - 1) * count + gpu.arange(count):unsqueeze(2), position:reshape { -1, 1, sharers }
  local keys = order.key(x[gpu.bid(2)]:gather({ line, place }, { pad = "clamp" }), false)
  keys = order.or_last(place:le(length), keys):permute({ 2, 3, 1 }):reshape { count, side, 1 }
  keys = order.network(keys, { threads = sharers, vector = 1 }):reshape { count, side }
  for which, wanted in ipairs { k, k + 1, length } do
    local key = gpu.where(position:eq(gpu.astype(wanted, "i32")), keys, 0):max(2, { keep = false })
    out[which][gpu.bid(2)]:store(gpu.bid(1), order.value(key, x.dtype))
  end
end, { name = "select_sort" })

-- What sorting would put at place k of each line. Short lines also give what it would put next, and last.
---@param x gpu.Array of the shape {outer, length, inner}
---@param k integer
---@return gpu.Array kth of the shape {outer, 1, inner}
---@return gpu.Array? next
---@return gpu.Array? last
function selecting.kth(x, k)
  local outer, length, inner = table.unpack(x.shape)
  local out = gpu.empty({ 3, outer, 1, inner }, { dtype = x.dtype, device = x.device })
  if out.size == 0 then return out[1] end
  local held = HELD // (core.element_bytes[x.dtype] == 8 and 2 or 1)
  local side = covering(length, 4)
  local sharers = math.max(side // held, 1)
  x = x:permute { 1, 3, 2 }
  if sharers <= LANES then
    local target, count = out:squeeze(3), 4 * LANES // sharers
    if inner < math.min(outer, LANES) then -- too few lines lie side by side to fill a block
      x, target = x:permute { 2, 1, 3 }, target:transpose()
    end
    sort_lines:launch({ gpu.cdiv(x.shape[2], count), #x, warps = 4 }, target, x, count, side, sharers, k)
    return out[1], out[2], out[3]
  end
  local packed <close> = x.strides[3] ~= 1 and x:clone() or nil
  if sharers <= MOST_WARPS * LANES then
    bisect:launch({ 1, outer, inner, warps = sharers // LANES }, out[1]:transpose(), packed or x, side, k)
  else
    local records <close> = count_passes(packed or x, false, k)
    read_record:launch({ 1, outer, inner }, out[1]:transpose(), records, k)
  end
  return out[1]
end

return selecting
