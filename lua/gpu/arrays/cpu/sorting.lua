-- sort and topk of large arrays on the CPU, which sorts a long tile as readily as a short one. A line that is longer
-- still is sorted in runs, which are merged in pairs; or, if few are wanted, only the first of each run go on.
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local op = require "gpu.intrinsics"
local order = require "gpu.tile.order"
local tiles = require "gpu.arrays.cpu.tiles"

local cdiv = gpu.cdiv
local RUN, SIFTED, MERGED = 1 << 16, 1 << 14, 1 << 12 -- the sides of tiles
local KEYS, DEALT = 256, 512 -- the values of a byte, and the elements that are moved at once
local PAD = { pad = 0 }
local FEW = 8 -- a tile that is sifted is at least so many times what is kept of it

-- The first `kept` of each tile are packed together. `count` is at least that.
local sorter_for = tiles.kernels(function(to, from, shape, descending, kept, count)
  local index = { gpu.bid(1), gpu.bid(2), gpu.bid(3) }
  local values = from.values:load(index, shape, { pad = 0 })
  local keys = order.key(values, descending)
  if index[2] * shape[2] > from.values.shape[2] then
    keys = order.or_last(lines.positions(index, shape, 2):le(from.values.shape[2]), keys)
  end
  local places = op.sorted(keys, 2, count)
  local positions = (index[2] - 1) * shape[2] + places:astype "i64"
  local at = { lines.positions(index, shape, 1), positions, lines.positions(index, shape, 3) }
  local function store(array, tile)
    array:slice(2, (index[2] - 1) * kept + 1, index[2] * kept):store({ index[1], 1, index[3] }, tile)
  end
  store(to.values, from.values:gather(at, { pad = 0 }))
  store(to.indices, from.indices and from.indices:gather(at, { pad = 0 }) or positions)
end, "sort_tiles")

local function own_line(x) return x[gpu.bid(2)]:transpose()[gpu.bid(3)] end

-- Each block finds which elements of two runs make up its stretch of their merger.
local merge = gpu.kernel(function(to, from, descending, run)
  local line, passed = own_line(from.values), (gpu.bid(1) - 1) * MERGED
  local before = passed // (2 * run) * (2 * run)
  local middle, last = math.min(before + run, #line), math.min(before + 2 * run, #line)
  local function key_at(position) return order.key(line:gather(position, { pad = 0 }), descending) end
  -- How many of the merger's first `count` come from the first run.
  local function from_first(count)
    local low, high = math.max(count - (last - middle), 0), math.min(count, middle - before)
    while low < high do
      local taken = (low + high) // 2
      if key_at(before + taken + 1) <= key_at(middle + count - taken) then
        low = taken + 1
      else
        high = taken
      end
    end
    return low
  end
  local count, place = math.min(MERGED, last - passed), gpu.arange(MERGED, "i32")
  local skipped = from_first(passed - before)
  local firsts = from_first(passed - before + count) - skipped
  local is_first = place:le(gpu.astype(firsts, "i32"))
  -- Its parts of the two runs, one after the other.
  local function parts_of(array)
    local own, second = own_line(array), middle + passed - before - skipped - firsts
    return gpu.where(is_first, own:load_at(before + skipped + 1, MERGED, PAD), own:load_at(second + 1, MERGED, PAD))
  end
  local values = parts_of(from.values)
  local keys = order.key(values, descending)
  if count < MERGED then keys = order.or_last(place:le(count), keys) end
  local places = op.sorted(keys, 1, MERGED)
  own_line(to.values):store(gpu.bid(1), op.take_along(values, places, 1))
  own_line(to.indices):store(gpu.bid(1), op.take_along(parts_of(from.indices), places, 1))
end, { name = "merge_runs" })

-- ---- Keys of one byte are so few that all their runs can be merged at once.

local function byte_of(values, descending) return (order.key(values, descending) & KEYS - 1):astype "i32" end

-- For each key, and one past the last, how many of a run's keys are less.
local find_starts = gpu.kernel(function(starts, values, descending)
  local run = own_line(values):slice(1, (gpu.bid(1) - 1) * RUN + 1, gpu.bid(1) * RUN)
  local keys, count, step = gpu.arange(0, KEYS, 1, "i32"), gpu.zeros(KEYS + 1, "i64"), RUN
  while step > 0 do
    local is_less = byte_of(run:gather(count + step, PAD), descending):lt(keys) & (count + step):le(#run)
    count, step = gpu.where(is_less, count + step, count), step // 2
  end
  starts[gpu.bid(2)][gpu.bid(3)][gpu.bid(1)]:store(1, count)
end, { name = "find_starts" })

-- An element moves past the lesser keys of later runs, and the lesser and equal ones of earlier runs.
local deal = gpu.kernel(function(to, from, starts)
  local own, passed = gpu.bid(1), gpu.zeros(KEYS, "i64")
  starts = starts[gpu.bid(2)][gpu.bid(3)]
  for run = 1, #starts do
    if run ~= own then passed = passed + starts[run]:load_at(run < own and 2 or 1, KEYS, PAD) end
  end
  for key = 1, KEYS do
    local first, last, before = starts[own][key] + 1, starts[own][key + 1], passed[key]
    for _, field in ipairs { "values", "indices" } do
      local source, target = own_line(from[field]), own_line(to[field]):slice(1, 1, before + last)
      for place = first, last, DEALT do
        target:store_at(before + place, source:load_at((own - 1) * RUN + place, DEALT, PAD), { outside = "drop" })
      end
    end
  end
end, { name = "deal_runs" })

---@param to gpu.Entries
---@param runs gpu.Entries
---@param descending boolean
local function merge_bytes(to, runs, descending)
  local outer, length, inner = table.unpack(runs.values.shape)
  local grid = { cdiv(length, RUN), outer, inner }
  local starts <close> = gpu.empty({ outer, inner, grid[1], KEYS + 1 }, { dtype = "i64", device = "cpu" })
  find_starts:launch(grid, starts, runs.values, descending)
  deal:launch(grid, to, runs, starts)
end

-- ---- On the host

---@param like gpu.Array
---@param length integer
---@return gpu.Entries
local function scratch(like, length)
  local shape = like.shape
  shape[2] = length
  return {
    values = gpu.empty(shape, { dtype = like.dtype, device = "cpu" }),
    indices = gpu.empty(shape, { dtype = "i64", device = "cpu" }),
  }
end

---@param entries gpu.Entries
local function release(entries)
  entries.values:free()
  entries.indices:free()
end

local function sort_tiles(to, from, side, descending, kept)
  local outer, length, inner = table.unpack(from.values.shape)
  local across = tiles.rest(inner, math.max(tiles.AREA, math.min(8 * side, RUN)), side)
  local shape = { tiles.rest(outer, tiles.AREA, side * across), side, across }
  local grid = { cdiv(outer, shape[1]), cdiv(length, side), cdiv(inner, across) }
  sorter_for(shape):launch(grid, to, from, shape, descending, kept, math.min(tiles.side(kept, RUN), side))
end

-- Fills `to`, whose lines may be shorter, with the first entries in order. All have the shape {outer, length, inner}.
---@param to gpu.Entries
---@param from gpu.Entries
---@param descending boolean
local function sort(to, from, descending)
  local length, wanted = from.values.shape[2], to.values.shape[2]
  local sifted =
    math.max(SIFTED // tiles.power_within(math.min(from.values.shape[3], 8)), tiles.power_within(2 * FEW * wanted))
  if sifted <= 2 * RUN and length > 2 * sifted then
    local side = tiles.side(length, sifted)
    local left = scratch(from.values, length // side * wanted + math.min(length % side, wanted))
    sort_tiles(left, from, side, descending, wanted)
    sort(to, left, descending)
    return release(left)
  end
  if length <= RUN then return sort_tiles(to, from, tiles.side(length, RUN), descending, wanted) end
  local runs, run = scratch(from.values, length), RUN
  sort_tiles(runs, from, RUN, descending, RUN)
  if order.key_bits(from.values.dtype) == 8 then
    merge_bytes(to, runs, descending)
    return release(runs)
  end
  while run < length do
    local merged = 2 * run >= length and to or scratch(from.values, length)
    local outer, count, inner = table.unpack(merged.values.shape)
    merge:launch({ cdiv(count, MERGED), outer, inner }, merged, runs, descending, run)
    release(runs)
    runs, run = merged, 2 * run
  end
end

return sort
