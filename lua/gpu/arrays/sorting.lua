-- sort and topk on whole arrays. A line that fits in a tile is sorted there. A longer one takes a pass for each byte of
-- its keys, from the lowest: every tile counts its digits, a scan of the counts says where each tile's run of a digit
-- belongs, and every tile is sorted by that digit and moves its runs there. topk first drops what it does not want.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local lines = require "gpu.arrays.lines"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"
local order = require "gpu.tile.order"
local side_for = require("gpu.arrays.elementwise").side_for

local sorting = {}

local DIGITS, TILE = 256, 4096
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

-- Padding has the last digit, so it stays at the end of its line.
local function digits_of(x, inside, descending, shift)
  local keys = order.key(x, descending)
  return gpu.where(inside, (keys >> (shift & order.key_bits(x.dtype) - 1)):astype "u32", DIGITS - 1) & DIGITS - 1
end

-- `counts` is {outer, inner, DIGITS, tiles}, and starts as zeros.
local count_digits = gpu.kernel(function(counts, x, descending, shift)
  local step, line = gpu.bid(1), own_line(x)
  local digits = digits_of(line:load(step, TILE, { pad = 0 }), line:inside(step, TILE), descending, shift)
  own_line(counts):transpose()[step]:atomic_add(digits + 1, 1, { outside = "drop" })
end, { name = "count_digits" })

-- `totals` are the running sums of `counts`. Without indices, `from` is the user's array.
local move_runs = gpu.kernel(function(to, from, counts, totals, holding, descending, shift)
  local step, place, line = gpu.bid(1), gpu.arange(TILE, "i32"), own_line(from.values)
  local function own_column(x) return own_line(x):transpose()[step]:load(1, DIGITS) end
  local values, inside = line:load(step, TILE, { pad = 0 }), line:inside(step, TILE)
  local indices = from.indices and own_line(from.indices):load(step, TILE, { pad = 0 })
  -- Labels and counts have bytes that are the same in all. Such a tile is one run already.
  local digit = not to.indices and digits_of(line[(step - 1) * TILE + 1], true, descending, shift) + 1
  if digit and own_line(counts)[digit][step] == TILE then
    return own_line(to.values):store_at(own_line(totals)[digit][step] - (TILE - 1), values)
  end
  local distances = own_column(totals) - own_column(counts):scan(1, add, 0)

  local tags = digits_of(values, inside, descending, shift) << 16 | (place - 1):astype "u32"
  tags = order.network(order.by_thread(tags:reshape { 1, TILE, 1 }, holding), holding):reshape(TILE)
  -- A take gives neighbouring threads of a GPU neighbouring elements again, as the scatters need; but only one whose
  -- indices are not known when compiling. The shift is whole bytes, so these are the places as they stand.
  tags = tags:take((place - 1 ~ gpu.astype(shift & 7, "i32")) + 1)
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
---@return gpu.Entries
local function turned(entries)
  return { values = entries.values:permute(TURN), indices = entries.indices and entries.indices:permute(TURN) }
end

---@param to gpu.Entries
---@param from gpu.Entries
---@param descending boolean
---@param longest integer the length of the user's lines
local function sort_across_tiles(to, from, descending, longest)
  local x = from.values
  local outer, length, inner = table.unpack(x.shape)
  local tiles, passes = gpu.cdiv(length, TILE), core.element_bytes[x.dtype]
  local grid, shape = { tiles, outer, inner, warps = TILE // (LANES * HELD) }, { outer, inner, DIGITS, tiles }
  local counts <close> = gpu.zeros({ passes, table.unpack(shape) }, { dtype = index_dtype(longest), device = x.device })
  local wholes, spares = {}, {} -- the passes between the first and the last go to and fro; lines start on whole vectors
  for k = 1, math.min(passes - 1, 2) do
    wholes[k] = scratch({ outer, inner, gpu.cdiv(length, groups.VECTOR) * groups.VECTOR }, x, to.indices and longest)
    spares[k] = {}
    for field, whole in pairs(wholes[k]) do
      spares[k][field] = whole:slice(3, 1, length)
    end
  end
  from = turned(from)
  for pass = 1, passes do
    local target, shift = pass < passes and spares[2 - pass % 2] or turned(to), 8 * (pass - 1)
    count_digits:launch(grid, counts[pass], from.values, descending, shift)
    local totals <close> = counts[pass]:reshape({ outer, inner, -1 }):scan(3, add, 0)
    local holding = holding_of(from.values, 3, TILE, grid.warps)
    move_runs:launch(grid, target, from, counts[pass], totals:reshape(shape), holding, descending, shift)
    from = target
  end
  for _, whole in ipairs(wholes) do
    release(whole)
  end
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
  local side = from.values.size < MANY_ELEMENTS and side_for(length, 16, TILE) or groups.covering(length, TILE)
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

-- The values alone, in order along the last axis, which on a GPU is less to move.
---@param x gpu.Array
---@return gpu.Array
function sorting.values(x)
  local length = x.shape[x.ndim]
  if x.device == "cpu" or length <= TILE or x.size == 0 or marks.of(x) then return (x:sort()) end
  local values = gpu.empty(x.shape, { dtype = x.dtype, device = x.device })
  sort_across_tiles(
    { values = lines.fold(values, x.ndim, x.ndim) },
    { values = lines.fold(x, x.ndim, x.ndim) },
    false,
    length
  )
  return values
end

return sorting
