-- Scans of whole arrays, which read each element once.
--
-- A block scans one tile. Where a line is longer than that, its tiles form a chain, in groups. Slot s of a chain holds
-- the total of tile s - 1, or, if it is the first of its group, of all the tiles before s. So tile s needs the slots
-- from its group's first to s, and only a group's last tile waits before it fills the next slot. Which totals are
-- combined with which never depends on timing, so the same call gives the same bits.
--
-- Where a block may not wait for another, the elements are read twice: first for the tiles' totals, which are scanned.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"

local scans = {}

local AREA, WARPS, LONGEST_GROUP = 8192, 4, 128
local PARTS, LONGEST_PART = 4, 2048
local LONG_LINE = 1 << 22 -- from here on, tiles twice as long pay: fewer blocks wait for each other

local function scanned(how, tiles) return { gpu.scan(tiles, 2, how.combine, how.identities) } end

local function only_where(how, condition, tiles)
  local kept = {}
  for k, tile in ipairs(tiles) do
    kept[k] = gpu.where(condition, tile, how.identities[k])
  end
  return kept
end

-- Among identities the order does not matter, so a reduction will do.
local function last_of(how, tiles)
  local side = tiles[1].shape[2]
  local is_last = gpu.arange(side, "i32"):eq(side):reshape { 1, side, 1 }
  return { gpu.reduce(only_where(how, is_last, tiles), 2, how.combine, how.identities) }
end

-- A slot holds each 32 bits of a total in a word of its own, beside a bit that says it is filled. So one relaxed atomic
-- moves both, and no block pays for a fence.
local FILLED <const> = 1 << 32

local function words_in(dtype) return string.find(dtype, "64") and 2 or 1 end

local function words_of(how)
  local words = 0
  for _, dtype in ipairs(how.dtypes) do
    words = words + words_in(dtype)
  end
  return words
end

local function bits_of(total)
  if total.dtype == "bool" then return total:astype "u64" end
  return total:bitcast(words_in(total.dtype) == 2 and "u64" or "u32"):astype "u64"
end

local function from_bits(bits, dtype)
  if words_in(dtype) == 1 then bits = bits:astype "u32" end
  if dtype == "bool" then return bits:ne(0) end
  return bits:bitcast(dtype)
end

-- The total of the tiles before this one. `slots` is {words, outer, tiles, inner}.
local function link(how, slots, index, totals, group)
  local step, shape = index[2], { totals[1].shape[1], group, totals[1].shape[3] }
  local down, across = lines.positions(index, shape, 1), lines.positions(index, shape, 3)
  local function fill(values)
    local word = 0
    for _, value in ipairs(values) do
      for half in gpu.unroll(0, words_in(value.dtype) - 1) do
        word = word + 1
        local bits = bits_of(value) >> 32 * half & FILLED - 1 | FILLED
        slots[word]:atomic_store({ down, step + 1, across }, bits, { order = "relaxed" })
      end
    end
  end
  if step % group ~= 0 then fill(totals) end

  local along = lines.positions({ 1, (step - 1) // group + 1, 1 }, shape, 2)
  local wanted = along:gt(1) & along:le(step) & down:le(slots.shape[2]) & across:le(slots.shape[4])
  local seen, words = {}, words_of(how)
  for word in gpu.unroll(1, words) do
    seen[word] = gpu.zeros(shape, "u64")
  end
  repeat
    local common = FILLED
    for word in gpu.unroll(1, words) do
      seen[word] = slots[word]:atomic_load({ down, along, across }, { mask = wanted, order = "relaxed" })
      common = seen[word] & common
    end
  until (common:ne(0) | ~wanted):all()
  local earlier, word = {}, 0
  for k, dtype in ipairs(how.dtypes) do
    local bits = gpu.zeros(shape, "u64")
    for half in gpu.unroll(0, words_in(dtype) - 1) do
      word = word + 1
      bits = bits | (seen[word] & FILLED - 1) << 32 * half
    end
    earlier[k] = from_bits(bits, dtype)
  end
  earlier = last_of(how, scanned(how, only_where(how, wanted, earlier)))
  if step % group == 0 then fill(lines.combine(how, earlier, totals)) end
  return earlier
end

-- With no `outs` it stores each tile's total in `ends`. With both, `ends` holds the totals up to each tile's end.
local scan = gpu.kernel(function(outs, xs, how, shape, tickets, slots, ends)
  how = lines.typed(how)
  local index = { gpu.bid(1), gpu.bid(2), gpu.bid(3) }
  if slots then -- Blocks start in any order, so each takes the next tile: those that it waits for have then started.
    local ticket = tickets:atomic_add(1, 1):astype "i64"
    local across, down = gpu.num_blocks(3), gpu.num_blocks(1)
    index = { ticket // across % down + 1, ticket // across // down + 1, ticket % across + 1 }
  end
  -- The tile is taken in parts, since scanning a small one needs fewer registers beside the elements' own.
  local count, parts = shape[2] >= LONGEST_PART and math.max(PARTS, shape[2] // LONGEST_PART) or 1, {}
  local function place(part) return { index[1], (index[2] - 1) * count + part, index[3] } end
  for part = 1, count do
    parts[part] = {}
    for k, x in ipairs(xs) do
      parts[part][k] = x:load(place(part), { shape[1], shape[2] // count, shape[3] }):astype(how.dtypes[k])
    end
  end
  local totals
  for part = 1, count do
    parts[part] = scanned(how, parts[part])
    if totals then parts[part] = lines.combine(how, totals, parts[part]) end
    totals = last_of(how, parts[part])
  end
  local earlier = slots and link(how, slots, index, totals, math.min(shape[2] // 4, LONGEST_GROUP))
  for k, array in ipairs(ends or {}) do
    if not outs then
      array:store(index, totals[k])
    else
      earlier = earlier or {}
      local before = array:load({ index[1], index[2] - 1, index[3] }, totals[k].shape, { pad = 0 })
      earlier[k] = gpu.where(index[2] > 1, before, how.identities[k])
    end
  end
  for part, tiles in ipairs(outs and parts or {}) do
    for k, tile in ipairs(earlier and lines.combine(how, earlier, tiles) or tiles) do
      outs[k]:store(place(part), tile)
    end
  end
end, { name = "scan" })

---@param outs gpu.Array[]
---@param xs gpu.Array[]
---@param how gpu.Combiner
local function scan_folded(outs, xs, how)
  if xs[1].size == 0 then return end
  if cpu_tiles.pay(xs[1].size, xs[1]) and require "gpu.arrays.cpu.scans"(outs, xs, how) then return end
  local words, outer, length, inner = words_of(how), table.unpack(xs[1].shape)
  local area, warps = inner == 1 and length >= LONG_LINE and 2 * AREA or AREA, WARPS
  area = area >> math.min(words // 2, 2) -- so that it stays in registers
  -- Where no block waits for another, many warps with few elements each hide the shuffles best.
  if inner == 1 and length <= area and groups.pays(xs[1].size, xs[1]) then
    area, warps = math.max(area // 4, covering(length, 1, area)), words > 1 and 2 * WARPS or WARPS
  end
  local shape = lines.tile(xs[1], area)
  local grid = lines.grid(xs[1], shape)
  grid.warps = warps
  if grid[2] == 1 then return scan:launch(grid, outs, xs, how, shape, nil, nil, nil) end
  if operands.devices[xs[1].device].capabilities.progress == false then
    local ends = {}
    for k, dtype in ipairs(how.dtypes) do
      ends[k] = gpu.empty({ outer, grid[2], inner }, { dtype = dtype, device = xs[1].device })
    end
    scan:launch(grid, nil, xs, how, shape, nil, nil, ends)
    scan_folded(ends, ends, how)
    scan:launch(grid, outs, xs, how, shape, nil, nil, ends)
    for _, array in ipairs(ends) do
      array:free()
    end
    return
  end

  local zeros <close> = gpu.zeros(words * outer * grid[2] * inner + 1, { dtype = "u64", device = xs[1].device })
  local slots = zeros:slice(1, 1, -2):reshape { words, outer, grid[2], inner }
  scan:launch(grid, outs, xs, how, shape, zeros:slice(1, -1), slots, nil)
end

-- The arrays have one shape. With no axis they are flattened.
---@param name string
---@param xs gpu.Array[]
---@param axis integer?
---@param options table
---@param how gpu.Combiner
---@return gpu.Array ...
local function run(name, xs, axis, options, how)
  local first, last, shape = 1, xs[1].ndim, { xs[1].size }
  if axis ~= nil then
    first = core.check_axis(axis, last)
    last, shape = first, xs[1].shape
  end
  local outs, results, sources, targets = operands.outs(name, options.out, #xs), {}, {}, {}
  for k, x in ipairs(xs) do
    results[k] = operands.result(name, outs[k], shape, how.results[k], table.unpack(xs))
    sources[k] = lines.fold(x, first, last)
    targets[k] = results[k]:reshape(sources[k].shape)
    if options.reverse then
      sources[k], targets[k] = sources[k]:flip(2), targets[k]:flip(2)
    end
  end
  scan_folded(targets, sources, how)
  for k, result in ipairs(results) do
    results[k] = operands.deliver(result, outs[k])
  end
  return table.unpack(results)
end

for name, of in pairs { cumsum = "sum", cumprod = "prod" } do
  scans[name] = function(x, axis, options)
    axis, options = operands.axis_and_options(axis, options, "reverse, out")
    return run(name, { operands.array(name, x) }, axis, options, lines.accumulating(of, x.dtype))
  end
end

---@param arrays gpu.Array|gpu.Array[]
---@param axis integer?
---@param f function
---@param identities any
---@param options table?
---@return gpu.Array ...
function scans.scan(arrays, axis, f, identities, options)
  arrays, identities = lines.together("scan", arrays, identities)
  local how = lines.combiner(gpu.scan, arrays, f, identities)
  return run("scan", arrays, axis, operands.options(options, "reverse, out"), how)
end

return scans
