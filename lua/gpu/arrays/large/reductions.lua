-- Reductions of large arrays, over any axes and with any strides, in one reading.
--
-- The axes that are kept and those that are reduced are each put in the order of memory. If they then fold to
-- {outer, length, inner}, tiles are loaded; if not, each kind is a group, and tiles are gathered. A thread's totals are
-- few, and it reads several tiles before it combines any: so many reads are under way, and few registers wait.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local op = require "gpu.intrinsics"
local lines = require "gpu.arrays.lines"

local reductions = {}

local KEPT <const>, REDUCED <const> = 1, 2
local LANES, WARPS = 32, 4
local TILES_AT_ONCE, LEAST_STEPS = 4, 3 -- the second along a line that threads share
local UNSPLIT_ROUNDS, MOST_ROUNDS = 16, 64
local SHARED_ROUNDS = 4 -- a line that gives each warp of a block this many is shared among them; if blocks are few, one
local LAUNCH_ROUNDS = 3 -- take as long as the second launch that a split needs
local LAST_POSITION <const> = 0x7FFFFFFF

-- How far lines are split among blocks.
---@class gpu.Splitting
---@field enough_blocks integer to keep memory busy
---@field most_blocks integer to even out the end of a launch
---@field least_rounds integer of a block
local FREELY = { enough_blocks = 512, most_blocks = 4096, least_rounds = 2 }
local SPARINGLY = { enough_blocks = 256, most_blocks = 512, least_rounds = 4 } -- moments are 16 bytes for each part

---@class gpu.ReductionPlan
---@field splitting gpu.Splitting
---@field length integer the elements that go into each result
---@field parts integer[] {outer, count, inner}: each result has `count` partial ones
---@field out_shape integer[]? with `out_order`, if the results come in another order than the array's:
---@field out_order integer[]? the permutation of an array of that shape that has their order
---@field shape integer[] of a tile
---@field at_once integer the tiles of a round
---@field rounds integer of a block
---@field all_rounds integer of a line
---@field is_short boolean that is one
---@field grid table
---@field order integer[]? with `folded`, the permutation and the shape that fold the arrays
---@field folded integer[]?
---@field groups gpu.Group[]? or else the kept and the reduced axes
---@field paths gpu.Path[]? by operand
---@field along boolean? the reduced group has the tile's last axis

-- As lines.load, from operand k's span; and which elements are no padding.
local function gather(plan, k, x, index, dtype, padding)
  local shape, kept = plan.shape, plan.along and 1 or 3
  local kept_digits = groups.digits(plan.groups[KEPT], index[kept], shape[kept])
  local digits, inside = groups.digits(plan.groups[REDUCED], index[2], shape[2])
  local offsets = groups.offsets(plan.paths[k], { kept_digits, digits }, plan.along and REDUCED or KEPT)
  local whole = { shape[1], shape[2], shape[3] }
  local function spread(tile)
    local first, second = kept_digits[1].shape, digits[1].shape
    if not plan.along then
      first, second = second, first
    end
    return tile:broadcast({ first[1], first[2], second[1], second[2] }):reshape(whole)
  end
  inside, padding = spread(groups.laid(inside, plan.along and 2 or 1)), gpu.astype(padding, dtype)
  local pad = padding:astype(x.dtype)
  local tile = groups.bounded(x):gather(groups.indices(spread(offsets)), { pad = pad, mask = inside }):astype(dtype)
  if pad:astype(dtype) ~= padding then tile = gpu.where(inside, tile, padding) end
  return tile, inside
end

-- Tile `turn` of a round. The round's own slice is known to be short, which keeps the tests of bounds so. Each
-- tile has a view of its own too, or the round's loads would be taken for a stencil's.
local function read(plan, k, x, round, turn, dtype, padding)
  local i, j, stretch = gpu.bid(1), gpu.bid(3), plan.at_once * plan.shape[2]
  if not plan.folded then return gather(plan, k, x, { i, round * plan.at_once + turn, j }, dtype, padding) end
  x = x:slice(2, round * stretch + 1):slice(2, 1, stretch):slice(2, (turn - 1) * plan.shape[2] + 1)
  return lines.load(x, { i, 1, j }, plan.shape, dtype, padding), x:inside({ i, 1, j }, plan.shape)
end

-- Calls `take` with each of this block's steps along the reduced axis, the tiles there, and where those are inside.
local function walk(plan, xs, how, dtypes, take)
  local function one_round(round)
    local tiles, inside = {}, {}
    for turn = 1, plan.at_once do
      tiles[turn] = {}
      for k, x in ipairs(xs) do
        local own = math.min(k, #how.dtypes)
        tiles[turn][k], inside[turn] =
          read(plan, k, x, round, turn, dtypes and dtypes[own] or x.dtype, how.identities[own])
      end
    end
    for turn, each in ipairs(tiles) do
      take(round * plan.at_once + turn, each, inside[turn])
    end
  end
  if plan.is_short then return one_round(0) end
  local first = (gpu.bid(2) - 1) * plan.rounds
  for round = first, math.min(first + plan.rounds, plan.all_rounds) - 1 do
    one_round(round & LAST_POSITION)
  end
end

local function totals_of(plan, xs, how, typed)
  local totals = {}
  for k, dtype in ipairs(how.dtypes) do
    totals[k] = gpu.full(plan.shape, typed.identities[k], dtype)
  end
  walk(plan, xs, typed, not how.lifts_as_given and how.dtypes, function(_, tiles)
    if how.lift then tiles = { how.lift(nil, table.unpack(tiles)) } end
    totals = lines.combine(typed, totals, tiles)
  end)
  return { gpu.reduce(totals, 2, typed.combine, typed.identities) }
end

-- Each place in the tile meets its elements in order, so until the end it needs only the step at which it met its best.
local function best_of(plan, xs, how, typed)
  local side, best = plan.shape[2], gpu.full(plan.shape, typed.identities[1], how.dtypes[1])
  local steps = gpu.full(plan.shape, gpu.astype((gpu.bid(2) - 1) * plan.rounds * plan.at_once, "i32"), "i32")
  walk(plan, xs, typed, how.dtypes, function(step, tiles)
    local wins = how.beats(tiles[1], best)
    best, steps = gpu.where(wins, tiles[1], best), gpu.where(wins, gpu.astype(step - 1, "i32"), steps)
  end)
  local positions, winner = steps * side + gpu.arange(side, "i32"):reshape { 1, side, 1 }, how.choose(best, 2)
  return { winner, gpu.where(best:eq(winner) | best:ne(best), positions, LAST_POSITION):min(2) }
end

-- The first element of each of this block's lines.
local function first_of(plan, x)
  local shape, kept = { plan.shape[1], 1, plan.shape[3] }, plan.along and 1 or 3
  if plan.folded then return x:load({ gpu.bid(1), 1, gpu.bid(3) }, shape, { pad = 0 }) end
  local path, digits = plan.paths[1], groups.digits(plan.groups[KEPT], gpu.bid(kept), shape[kept])
  path = { unit = path.unit, origin = path.origin, strides = { path.strides[KEPT], {} } }
  local offsets = groups.offsets(path, { digits }, KEPT):broadcast(groups.laid(digits[1], 2).shape)
  return groups.bounded(x):gather(groups.indices(offsets:reshape(shape)), { pad = 0 })
end

-- The sums of the distances from each line's first element, and of their squares.
local function moments_of(plan, xs, _, typed)
  local first = first_of(plan, xs[1])
  local origin, sums, squares = first:astype "f64", gpu.zeros(plan.shape, "f64"), gpu.zeros(plan.shape, "f64")
  walk(plan, xs, typed, nil, function(_, tiles, inside)
    local moved = gpu.where(inside, tiles[1], first):astype "f64" - origin
    sums, squares = sums + moved, squares + moved * moved
  end)
  return { sums:sum(2), squares:sum(2) }
end

local reduce = gpu.kernel(function(outs, xs, how, plan, divisor)
  for _, identity in ipairs(how.identities) do
    op.constant(identity, "an identity") -- or each read would be followed by a branch on whether it needs padding
  end
  local totals = (how.beats and best_of or how.of_moments and moments_of or totals_of)(plan, xs, how, lines.typed(how))
  for k, out in pairs(outs) do
    out:store({ gpu.bid(1), gpu.bid(2), gpu.bid(3) }, lines.finished(how, totals, k, divisor):astype(out.dtype))
  end
end, { name = "reduce" })

-- ---- Planning

---@param axes gpu.Axis[]
---@return integer
local function size_of(axes)
  local size = 1
  for _, axis in ipairs(axes) do
    size = size * axis.extent
  end
  return size
end

-- The sectors that a warp touches if its lanes count through these axes, scaled up where they are too few for that.
---@param axes gpu.Axis[]
---@param bytes integer
---@return number
local function sectors_touched(axes, bytes)
  local lanes, seen, count = math.min(size_of(axes), LANES), {}, 0
  for lane = 0, lanes - 1 do
    local offset, position = 0, lane
    for _, axis in ipairs(axes) do
      offset, position = offset + position % axis.extent * axis.strides[1], position // axis.extent
    end
    local sector = offset * bytes // groups.SECTOR
    count, seen[sector] = count + (seen[sector] and 0 or 1), true
  end
  return count * LANES / lanes
end

-- A side of from `least` to `most` that wastes little: the longest, unless a shorter one is clearly better.
---@param extent integer
---@param least integer
---@param most integer
---@return integer
local function thrifty_side(extent, least, most)
  local best = covering(extent, 1, most)
  local side = best // 2
  while side >= least do
    if 1.15 * gpu.cdiv(extent, side) * side < gpu.cdiv(extent, best) * best then best = side end
    side = side // 2
  end
  return best
end

-- A warp reads a stretch of memory. Threads share a line only as far as that needs, since they must meet at its end.
---@param plan gpu.ReductionPlan
---@param extents integer[] {outer, length, inner}
---@param bytes integer
---@param least_side integer along the length: a vector, if it has them
---@param has_vectors boolean along any axis
local function choose_tile(plan, extents, bytes, least_side, has_vectors)
  local outer, length, inner = table.unpack(extents)
  local share = math.min(groups.VECTOR // bytes, has_vectors and 16 or 8) -- of a tile, for each thread
  local at_once = TILES_AT_ONCE
  local width = thrifty_side(inner, 4 * groups.SECTOR // bytes, LANES * share)
  local side = math.max(covering(length // LEAST_STEPS + 1, 1, 2 * LANES * share // width) // 2, least_side)
  local steps = gpu.cdiv(length, side)
  plan.at_once = steps <= at_once + 2 and steps or at_once
  local spare = LANES * WARPS * share * math.max(at_once // covering(steps, 1, at_once), 1) // (side * width)
  local height = 1
  local splitting = plan.splitting
  local leaves_enough = outer * gpu.cdiv(inner, width) >= splitting.enough_blocks * spare
  if steps < (leaves_enough and SHARED_ROUNDS or 1) * at_once * spare then
    height = covering(outer // 4, 1, spare)
    local wider = covering(inner // (4 * width), 1, spare // height)
    width, spare = width * wider, spare // height // wider
    if steps < at_once * spare and outer > height then
      height, spare = height * spare, 1
    elseif steps < at_once * spare and inner > width then
      width, spare = width * spare, 1
    end
  end
  plan.shape = { height, side * spare, width }

  local rounds, blocks = gpu.cdiv(length, side * spare * plan.at_once), gpu.cdiv(outer, height) * gpu.cdiv(inner, width)
  plan.all_rounds, plan.rounds, plan.is_short = rounds, rounds, rounds == 1
  if rounds * (1 - blocks / splitting.enough_blocks) > LAUNCH_ROUNDS or rounds > UNSPLIT_ROUNDS then
    plan.rounds = math.min(math.max(blocks * rounds // splitting.most_blocks, splitting.least_rounds), MOST_ROUNDS)
  end
  plan.parts = { outer, gpu.cdiv(rounds, plan.rounds), inner }
  plan.rounds = gpu.cdiv(rounds, plan.parts[2])
  plan.grid = { gpu.cdiv(outer, height), plan.parts[2], gpu.cdiv(inner, width), warps = WARPS }
end

---@param plan gpu.ReductionPlan
---@param lists gpu.Axis[][] the kept and the reduced axes
---@param count integer the operands
---@param bytes integer
local function plan_gathering(plan, lists, count, bytes)
  plan.along = sectors_touched(lists[REDUCED], bytes) < sectors_touched(lists[KEPT], bytes)
  local side, vector, all = plan.along and REDUCED or KEPT, groups.VECTOR // bytes, { table.unpack(lists[KEPT]) }
  local along = lists[side][1] ---@type gpu.Axis?
  table.move(lists[REDUCED], 1, #lists[REDUCED], #all + 1, all)
  for k = 1, count do
    along = along and groups.has_vectors(all, along, k, vector) and along or nil
  end
  plan.groups, plan.paths = {}, {}
  for group, axes in ipairs(lists) do
    plan.groups[group] = groups.new(axes, along and group == side and vector or 1)
  end
  for k = 1, count do
    plan.paths[k] = groups.path(lists, k, vector, along)
  end
  local kept = plan.groups[KEPT].size
  local extents = { plan.along and kept or 1, plan.length, plan.along and 1 or kept }
  choose_tile(plan, extents, bytes, plan.groups[REDUCED].vector, along ~= nil)
end

-- The places in the shape of the axes of these lists, from the last of the last.
---@param ... gpu.Axis[]
---@return integer[]
local function places_of(...)
  local places = {}
  for _, axes in ipairs { ... } do
    for _, axis in ipairs(axes) do
      table.insert(places, 1, axis.place)
    end
  end
  return places
end

local plan_for = groups.remembering(function(xs, named, in_order, splitting)
  local bytes, rank, axes = 1, xs[1].ndim, groups.axes(xs, #xs)
  for _, x in ipairs(xs) do
    if not groups.can_reach(x) then return false end
    bytes = math.max(bytes, core.element_bytes[x.dtype])
  end
  local kept, reduced = {}, {}
  for _, axis in ipairs(axes) do
    table.insert(named[axis.place] and reduced or kept, axis)
  end
  if not in_order and size_of(kept) == 1 and #groups.merged(axes) == 1 then return false end
  kept, reduced = groups.in_memory_order(kept, 1), in_order and reduced or groups.in_memory_order(reduced, 1)
  local plan, place = { length = size_of(reduced), splitting = splitting }, rank + 1
  for _, axis in ipairs(kept) do
    if axis.extent > 1 and axis.place > place then
      plan.out_shape, plan.out_order = xs[1].shape, places_of(reduced, kept)
      for _, each in ipairs(reduced) do
        plan.out_shape[each.place] = 1
      end
    end
    place = axis.extent > 1 and axis.place or place
  end

  local lists = { groups.merged(kept), groups.merged(reduced) }
  local line, first = lists[REDUCED][1], lists[KEPT][1]
  local has_inner = first.extent > 1 and math.abs(first.strides[1]) < math.abs(line.strides[1])
  if #lists[REDUCED] > 1 or #lists[KEPT] > (has_inner and 2 or 1) then
    plan_gathering(plan, lists, #xs, bytes)
    return plan
  end
  local inner, inside, outside = has_inner and first.extent or 1, {}, {}
  for _, axis in ipairs(kept) do
    table.insert(size_of(inside) < inner and inside or outside, axis)
  end
  plan.order, plan.folded = places_of(inside, reduced, outside), { size_of(outside), plan.length, inner }
  local vector = groups.VECTOR // bytes
  local has_vectors = groups.has_vectors({ line, table.unpack(lists[KEPT]) }, has_inner and first or line, 1, vector)
  choose_tile(plan, plan.folded, bytes, has_vectors and not has_inner and vector or 1, has_vectors)
  return plan
end)

-- False if the arrays are too large, or are one plain line, for which there is nothing to fit.
---@param xs gpu.Array[] of one shape
---@param named table<integer, boolean> by axis, whether it is reduced
---@param how gpu.Reduction
---@return gpu.ReductionPlan|false
function reductions.plan(xs, named, how)
  local in_order = how.beats ~= nil -- positions count through the axes as they are given
  local kinds = in_order and 1 or how.of_moments and 2 or 0
  for _, is_named in ipairs(named) do
    kinds = 2 * kinds + (is_named and 1 or 0)
  end
  return plan_for(
    core.layouts_key(table.unpack(xs)) .. kinds,
    xs,
    named,
    in_order,
    how.of_moments and SPARINGLY or FREELY
  )
end

-- Fills arrays of the shape plan.parts.
---@param plan gpu.ReductionPlan
---@param outs table<integer, gpu.Array> by their place among what is combined
---@param xs gpu.Array[]
---@param how gpu.Reduction
---@param divisor integer?
function reductions.launch(plan, outs, xs, how, divisor)
  local sources = {}
  for k, x in ipairs(xs) do
    sources[k] = plan.folded and x:permute(plan.order):reshape(plan.folded) or core.span(x)
  end
  reduce:launch(plan.grid, outs, sources, how, plan, divisor)
end

return reductions
