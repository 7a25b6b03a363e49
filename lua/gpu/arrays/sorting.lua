-- sort and topk on whole arrays. A line that fits in a tile is sorted there. A longer one takes a pass for each byte of
-- its keys in which they differ, from the lowest: every tile counts its digits; then it is sorted by them, and moves
-- each run to where the counts of all tiles say that it belongs. topk first drops what it does not want.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local lines = require "gpu.arrays.lines"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"
local order = require "gpu.tile.order"
local side_for = require("gpu.arrays.elementwise").side_for

local sorting = {}

local DIGITS, TILE, FAN_BITS = 256, 4096, 4
local FAN = 1 << FAN_BITS
local LANES, HELD = 32, 32 -- the threads of a warp, and the elements that each can sort
local FEW_TILES = 256 -- too few to fill a GPU
local MANY_ELEMENTS = 1 << 18 -- from here on, the work takes longer than its launches

---@class gpu.Entries
---@field values gpu.Array
---@field indices gpu.Array? a source without them has 1, 2, 3, ..., and a target does not want them

local function index_dtype(length) return length < (1 << 31) - TILE and "i32" or "i64" end

---@param shape integer[]
---@param like gpu.Array
---@param length integer? of the lines that the indices point into, if there are any
---@return gpu.Entries
local function scratch(shape, like, length)
  local device = like.device
  return {
    values = gpu.empty(shape, { dtype = like.dtype, device = device }),
    indices = length and gpu.empty(shape, { dtype = index_dtype(length), device = device }),
  }
end

---@param entries gpu.Entries
local function release(entries)
  entries.values:free()
  if entries.indices then entries.indices:free() end
end

-- ---- Within tiles

-- How a block holds a stretch of a line of x, as far as that can be told from the strides.
---@param x gpu.Array of rank 3
---@param axis integer
---@param side integer
---@param warps integer
---@return gpu.Holding?
local function holding_of(x, axis, side, warps)
  if x.device == "cpu" then return nil end
  local shape, strides, vector = x.shape, x.strides, groups.VECTOR // core.element_bytes[x.dtype]
  for each, stride in ipairs(strides) do
    if each == axis and stride ~= 1 or each ~= axis and shape[each] > 1 and stride % vector ~= 0 then vector = 1 end
  end
  return { threads = LANES * warps, vector = math.min(vector, side // (LANES * warps)) }
end

-- With `kept`, the first so many of each tile are packed together.
local sort_tiles = gpu.kernel(function(to, from, shape, holding, descending, kept)
  local index = { gpu.bid(1), gpu.bid(2), gpu.bid(3) }
  local values = from.values:load(index, shape)
  local keys = order.or_last(from.values:inside(index, shape), order.key(values, descending))
  local places = order.places(keys, order.key_bits(values.dtype), holding)
  local indices = from.indices and from.indices:load(index, shape):take_along(places, 2)
    or (index[2] - 1) * shape[2] + places:astype "i64"
  for field, tile in pairs { values = values:take_along(places, 2), indices = indices } do
    local target = kept and to[field]:slice(2, (index[2] - 1) * kept + 1, index[2] * kept) or to[field]
    target:store({ index[1], 1, index[3] }, tile:astype(target.dtype))
  end
end, { name = "sort_tiles" })

---@param to gpu.Entries
---@param from gpu.Entries
---@param side integer
---@param descending boolean
---@param kept integer?
local function sort_within_tiles(to, from, side, descending, kept)
  local x, shape = from.values, { 1, side, 1 }
  local across = x.shape[3] > 1 and 3 or 1
  shape[across] = across == 1 and side >= 8 * LANES and x.device ~= "cpu" and 1 or math.max(TILE // 4 // side, 1)
  local grid = lines.grid(x, shape)
  -- Few lines are sorted sooner by more threads each.
  local tiles = grid[1] * grid[2] * grid[3]
  local held = tiles < FEW_TILES and HELD // 4 or side < TILE and tiles < 8 * FEW_TILES and HELD // 2 or HELD
  grid.warps = shape[across] > 1 and 4 or math.max(side // (LANES * held), 1)
  local holding = shape[across] == 1 and holding_of(x, 2, side, grid.warps) or nil
  sort_tiles:launch(grid, to, from, shape, holding, descending, kept)
end

-- ---- Across tiles. These kernels take arrays of the shape {outer, inner, ...}.

local function own_line(x) return x[gpu.bid(2)][gpu.bid(3)] end
local function add(a, b) return a + b end
local function either(a, b) return a | b end

-- Padding has the last digit, so it stays at the end of its line.
local function digits_of(x, inside, descending, shift)
  local keys = order.key(x, descending)
  return gpu.where(inside, (keys >> (shift & order.key_bits(x.dtype) - 1)):astype "u32", DIGITS - 1) & DIGITS - 1
end

-- The counts of a line lie in rows of DIGITS, and the rows in groups of FAN. The first level has a row for each tile,
-- the next a row with the sums of each group, and so on up to a level of one group. So a part of one group of each
-- level adds up to all that comes before a tile, and no block waits for another.
local function groups_of(rows) return rows + FAN - 1 >> FAN_BITS end

---@param tiles integer
---@return integer rows, integer levels
local function measure_counts(tiles)
  local rows, levels = FAN, 1
  while tiles > FAN do
    tiles = groups_of(tiles)
    rows, levels = rows + tiles * FAN, levels + 1
  end
  return rows, levels
end

-- From a row to that of its group's sums. Rows count from 0 within their level, which starts after `below` groups.
local function climb(row, rows, below) return row >> FAN_BITS, groups_of(rows), below + groups_of(rows) end

local function count_tile(counts, levels, digits)
  local row, rows, below = gpu.bid(1) - 1, gpu.num_blocks(1), 0
  counts:slice(1, row * DIGITS + 1, (row + 1) * DIGITS):atomic_add(digits + 1, 1, { outside = "drop" })
  local own = counts:load(row + 1, DIGITS)
  for _ = 2, levels do
    row, rows, below = climb(row, rows, below)
    counts:store(below * FAN + row + 1, own, { atomic = "add" })
  end
end

local function sum_rows(group) return group:reduce(1, add, 0, { keep = false }) end

local function sums_before(tile, axis) return tile:scan(axis, add, 0) - tile end

-- For each digit, its count in the whole line, and that in the tiles before this row.
---@return Tile all, Tile earlier
local function sum_counts(counts, levels, row, rows)
  local below, earlier = 0, gpu.zeros(FAN * DIGITS, counts.dtype)
  for _ = 2, levels do
    local before = counts:slice(1, 1, (below * FAN + row) * DIGITS)
    earlier = earlier + before:load(below + (row >> FAN_BITS) + 1, FAN * DIGITS, { pad = 0 })
    row, rows, below = climb(row, rows, below)
  end
  local top = counts:load(below + 1, FAN * DIGITS):reshape { FAN, DIGITS }
  local is_earlier = gpu.arange(FAN, "i32"):unsqueeze(2):le(gpu.astype(row, "i32"))
  return sum_rows(top), sum_rows(earlier:reshape(top.shape) + gpu.where(is_earlier, top, 0))
end

-- For each digit, how far the block's run of it moves: from its place in the sorted tile to that in the line.
local function own_distances(counts, levels)
  local all, earlier = sum_counts(counts, levels, gpu.bid(1) - 1, gpu.num_blocks(1))
  return sums_before(all - counts:load(gpu.bid(1), DIGITS), 1) + earlier
end

-- Finds the bytes that can decide the order, as a set of bits, and meanwhile counts the lowest. A byte that follows
-- from the highest bit decides nothing: so it is with the high bytes of small integers, and the low ones of
-- round floats.
local survey = gpu.kernel(function(deciding, counts, levels, x, descending)
  local step, line, bits = gpu.bid(1), own_line(x), order.key_bits(x.dtype)
  local function folded(elements)
    local keys = order.key(elements, descending)
    return keys ~ (-(keys >> bits - 1) >> 1)
  end
  local values = line:load(step, TILE, { pad = line[1] })
  count_tile(own_line(counts)[1], levels, digits_of(values, line:inside(step, TILE), descending, 0))
  local differing, bytes = (folded(values) ~ folded(line[1])):reduce(1, either, 0)[1], 0
  for byte in gpu.unroll(0, bits // 8 - 1) do
    bytes = bytes | gpu.where((differing >> 8 * byte & DIGITS - 1):ne(0), 1 << byte, 0)
  end
  deciding:atomic_or({ gpu.bid(2), gpu.bid(3) }, bytes)
end, { name = "survey_keys" })

-- The host launches a pass for each byte without waiting for the survey. The last takes the highest byte that decides,
-- the others take the rest in turn, and those left over do nothing. The first and the last always run.
---@return integer byte from 0, or -1 for none
---@return integer earlier the passes that have run
local function task_of(deciding, pass, dtype)
  if not deciding then return pass - 1, pass - 1 end
  local bytes, passes = own_line(deciding), order.key_bits(dtype) // 8
  local highest, chosen, lower = 1, pass == 1 and 0 or -1, 0
  for byte = 0, passes - 1 do
    if bytes >> byte & 1 == 1 then
      if bytes >> byte > 1 or byte == 0 then
        lower = lower + 1
        if lower == pass then chosen = byte end
      else
        highest = byte
      end
    end
  end
  if pass == passes then return highest, math.max(lower, 1) end
  return chosen, pass - 1
end

-- The passes go to and fro between two spares. The last is given both, along one more axis, and takes the later.
local function line_after(x, passes) return own_line(x.ndim == 4 and x[2 - passes % 2] or x) end

-- `counts` is {outer, inner, bytes, rows * DIGITS}, and starts as zeros.
local count_digits = gpu.kernel(function(counts, levels, x, deciding, descending, pass)
  local byte, earlier = task_of(deciding, pass, x.dtype)
  if deciding and byte <= 0 then return end
  local step, line = gpu.bid(1), line_after(x, earlier)
  local digits = digits_of(line:load(step, TILE, { pad = 0 }), line:inside(step, TILE), descending, 8 * byte)
  count_tile(own_line(counts)[byte + 1], levels, digits)
end, { name = "count_digits" })

-- The distances for a group of tiles at once. Where blocks are many, that saves more than the launch costs.
local place_runs = gpu.kernel(function(distances, counts, levels, tiles, deciding, dtype, pass)
  local byte, group = task_of(deciding, pass, dtype), gpu.bid(1)
  if byte < 0 then return end
  counts = own_line(counts)[byte + 1]
  local own = counts:load(group, FAN * DIGITS):reshape { FAN, DIGITS }
  local all, earlier = sum_counts(counts, levels, (group - 1) * FAN, tiles)
  own_line(distances):store({ group, 1 }, sums_before(all, 1) + earlier + sums_before(own, 1) - sums_before(own, 2))
end, { name = "place_runs" })

-- Without indices, `from` is the user's array.
local move_runs = gpu.kernel(function(to, from, counts, levels, placed, deciding, holding, descending, pass)
  local byte, earlier = task_of(deciding, pass, from.values.dtype)
  if byte < 0 then return end
  local step, place, line, shift = gpu.bid(1), gpu.arange(TILE, "i32"), line_after(from.values, earlier), 8 * byte
  local values, inside = line:load(step, TILE, { pad = 0 }), line:inside(step, TILE)
  counts = own_line(counts)[byte + 1]
  local distances = placed and own_line(placed)[step]:load(1, DIGITS) or own_distances(counts, levels)
  -- A tile with one digit, as the exponents of floats often have, is one run already.
  local digit = not to.indices and digits_of(line[(step - 1) * TILE + 1], true, descending, shift):astype "i32" + 1
  if digit and counts[(step - 1) * DIGITS + digit:astype "i64"] == TILE then
    return own_line(to.values):store_at(distances[digit] + 1, values)
  end

  local tags = digits_of(values, inside, descending, shift) << 16 | (place - 1):astype "u32"
  tags = order.network(order.by_thread(tags:reshape { 1, TILE, 1 }, holding), holding):reshape(TILE)
  local indices = from.indices and line_after(from.indices, earlier):load(step, TILE, { pad = 0 })
  -- A take gives neighbouring threads of a GPU neighbouring elements again, as the scatters need; but only one whose
  -- indices are not known when compiling. The passes are few, so these are the places as they stand.
  tags = tags:take((place - 1 ~ gpu.astype(pass >> 4 & 7, "i32")) + 1)
  local origin, target =
    (tags & TILE - 1):astype "i32" + 1, place + distances:take((tags >> 16 & DIGITS - 1):astype "i32" + 1)
  -- Known to have no sign, the targets need half the registers. Those of padding lie beyond the line.
  if target.dtype == "i32" then target = (target - 1 & 0x7FFFFFFF):astype "i64" + 1 end
  local wanted = { outside = "drop" }
  own_line(to.values):scatter(target, values:take(origin), wanted)
  if not to.indices then return end
  indices = indices and indices:take(origin) or ((step - 1) * TILE + origin:astype "i64"):astype(distances.dtype)
  own_line(to.indices):scatter(target, indices, wanted)
end, { name = "move_runs" })

local TURN = { 1, 3, 2 }

---@param entries gpu.Entries
---@param view fun(x: gpu.Array): gpu.Array
---@return gpu.Entries
local function viewed(entries, view)
  return { values = view(entries.values), indices = entries.indices and view(entries.indices) }
end

local function turned(entries)
  return viewed(entries, function(x) return x:permute(TURN) end)
end

---@param to gpu.Entries
---@param from gpu.Entries
---@param descending boolean
---@param longest integer the length of the user's lines
local function sort_across_tiles(to, from, descending, longest)
  local x = from.values
  local outer, length, inner = table.unpack(x.shape)
  local tiles, passes = gpu.cdiv(length, TILE), core.element_bytes[x.dtype]
  local are_many = tiles * outer * inner > 4 * operands.devices[x.device].multiprocessors
  local grid = { tiles, outer, inner, warps = TILE // (LANES * (are_many and HELD or HELD // 2)) }
  local placement, rows, levels = { dtype = index_dtype(longest), device = x.device }, measure_counts(tiles)
  local placed <close> = are_many and gpu.empty({ outer, inner, tiles, DIGITS }, placement) or nil
  local size = outer * inner * passes * rows * DIGITS
  local zeros <close> = gpu.zeros(size + outer * inner, placement)
  local counts = zeros:slice(1, 1, size):reshape { outer, inner, passes, rows * DIGITS }
  local deciding = passes > 2 and zeros:slice(1, size + 1):reshape { outer, inner } or nil
  local room = gpu.cdiv(length, groups.VECTOR) * groups.VECTOR -- so that lines start on whole vectors
  local wholes = scratch({ math.min(passes - 1, 2), outer, inner, room }, x, to.indices and longest)
  local spares = viewed(wholes, function(whole) return whole:slice(4, 1, length) end)
  from = turned(from)
  if deciding then survey:launch(grid, deciding, counts, levels, from.values, descending) end
  for pass = 1, passes do
    local target = pass == passes and turned(to) or viewed(spares, function(both) return both[2 - pass % 2] end)
    if deciding and pass == passes then from = spares end
    local holding = holding_of(from.values, from.values.ndim, TILE, grid.warps)
    count_digits:launch(grid, counts, levels, from.values, deciding, descending, pass)
    if placed then
      place_runs:launch({ groups_of(tiles), outer, inner }, placed, counts, levels, tiles, deciding, x.dtype, pass)
    end
    move_runs:launch(grid, target, from, counts, levels, placed, deciding, holding, descending, pass)
    from = target
  end
  release(wholes)
end

-- ---- The operations

-- Fills `to`, whose lines may be shorter, with the first entries in order.
---@param to gpu.Entries
---@param from gpu.Entries
---@param descending boolean
---@param longest integer the length of the user's lines
local function sort_folded(to, from, descending, longest)
  if cpu_tiles.pay(from.values.size, from.values) then return require "gpu.arrays.cpu.sorting"(to, from, descending) end
  local outer, length, inner = table.unpack(from.values.shape)
  local wanted = to.values.shape[2]
  local is_long = length > TILE and length >= 2 * wanted and length < 1 << 31 and not from.indices
  if is_long and (wanted > TILE // 4 or from.values.size >= MANY_ELEMENTS) then
    local left = scratch({ outer, inner, wanted }, to.values, longest)
    require("gpu.arrays.selecting").first(left, from.values:permute(TURN), descending)
    sort_folded(to, turned(left), descending, longest)
    return release(left)
  end
  if wanted <= TILE // 4 then -- only the first of each tile can be among the first of all
    local side = side_for(4 * wanted, TILE // 4, TILE)
    if length > side then
      local left =
        scratch({ outer, length // side * wanted + math.min(length % side, wanted), inner }, to.values, longest)
      sort_within_tiles(left, from, side, descending, wanted)
      sort_folded(to, left, descending, longest)
      return release(left)
    end
  end
  if length > TILE then return sort_across_tiles(to, from, descending, longest) end
  -- Powers of four share more variants, and powers of two waste less.
  local side = from.values.size < MANY_ELEMENTS and side_for(length, 16, TILE) or covering(length, 1, TILE)
  sort_within_tiles(to, from, side, descending, nil)
end

---@param name string
---@param x gpu.Array
---@param axis integer?
---@param count integer?
---@param descending boolean
---@param out gpu.Array[]?
---@return gpu.Array values, gpu.Array indices
local function run(name, x, axis, count, descending, out)
  local shape, outs = operands.array(name, x).shape, operands.outs(name, out, 2)
  axis = core.check_axis(axis or -1, #shape)
  local length = shape[axis]
  if count and (count < 0 or count > length) then
    operands.fail(name, "k must be from 0 to %d, the extent of axis %d, not %d", length, axis, count)
  end
  shape[axis] = count or length
  local values, indices =
    operands.result(name, outs[1], shape, x.dtype, x), operands.result(name, outs[2], shape, "i64", x)
  if values.size > 0 then
    local to = { values = lines.fold(values, axis, axis), indices = lines.fold(indices, axis, axis) }
    sort_folded(to, { values = lines.fold(x, axis, axis) }, descending, length)
  end
  return operands.deliver(values, outs[1]), operands.deliver(indices, outs[2])
end

---@param x gpu.Array
---@param axis integer?
---@param options table?
---@return gpu.Array values, gpu.Array indices
function sorting.sort(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "descending, out")
  return run("sort", x, axis, nil, not not options.descending, options.out)
end

---@param x gpu.Array
---@param k integer
---@param axis integer?
---@param options table?
---@return gpu.Array values, gpu.Array indices
function sorting.topk(x, k, axis, options)
  axis, options = operands.axis_and_options(axis, options, "out")
  return run("topk", x, axis, operands.integer("topk", k, "k"), true, options.out)
end

local sort_values = core.with_recipes(function(x)
  local values = gpu.empty(x.shape, { dtype = x.dtype, device = x.device })
  local to, from = { values = lines.fold(values, x.ndim, x.ndim) }, { values = lines.fold(x, x.ndim, x.ndim) }
  sort_across_tiles(to, from, false, x.shape[x.ndim])
  return values
end)

-- The values alone, in order along the last axis, which on a GPU is less to move.
---@param x gpu.Array
---@return gpu.Array
function sorting.values(x)
  local length = x.shape[x.ndim]
  if x.device == "cpu" or length <= TILE or x.size == 0 or marks.of(x) then return (x:sort()) end
  return sort_values(x)
end

return sorting
