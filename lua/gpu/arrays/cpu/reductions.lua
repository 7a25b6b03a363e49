-- Reductions of large arrays on the CPU. They are read in the order of their memory, and axes that are not neighbours
-- there are reduced in turn, the longest first.
local core = require "gpu.core"
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"
local tiles = require "gpu.arrays.cpu.tiles"

local cdiv = gpu.cdiv
local BLOCKS, LEAST_STEPS, MOST_STEPS = 64, 8, 64
local MUCH_WORK, LONG_ROW = 1 << 22, 128

-- For argmin and argmax: the best of each row, which is NaN if any is, and where it first stands.
local function first_best(choose, tile, before)
  local best, places = choose(tile, 2), gpu.arange(tile.shape[2], "i32"):reshape { 1, -1, 1 }
  local function first_of(found) return gpu.where(found, places, tile.shape[2]):min(2) end
  local first
  if best:ne(best):any() then
    first = first_of(tile:eq(best) | tile:ne(tile))
  else
    first = first_of(tile:eq(best))
  end
  return { best, before + first:astype "i64" }
end

local kernel_for = tiles.kernels(function(outs, xs, how, shape, by_rows, pads_fit, together, steps, lift, divisor)
  local choose = lift and how.choose
  how = lines.typed(how)
  local i, part, j = gpu.bid(1), gpu.bid(2), gpu.bid(3)
  local function load(step)
    local loaded = {}
    for k, x in ipairs(xs) do
      local own = math.min(k, #how.dtypes)
      -- A branch on whether the padding fits the dtype would have the tile copied out of its array.
      local dtype, identity = how.dtypes[own], how.identities[own]
      loaded[k] = (x.dtype == dtype or pads_fit)
          and x:load({ i, step, j }, shape, { pad = identity:astype(x.dtype) }):astype(dtype)
        or lines.load(x, { i, step, j }, shape, dtype, identity)
    end
    if by_rows and choose then return first_best(choose, loaded[1], (step - 1) * shape[2]) end
    if lift then loaded = { lift(lines.positions({ i, step, j }, shape, 2):broadcast(shape), table.unpack(loaded)) } end
    return by_rows and { gpu.reduce(loaded, 2, how.combine, how.identities) } or loaded
  end
  -- Steps that are taken together are one chain, which keeps their total in registers.
  local function add_steps(totals, first)
    local loaded = {}
    for k in gpu.unroll(1, together) do
      loaded[k] = load(first + k - 1)
    end
    for _, next in ipairs(loaded) do
      totals = totals and lines.combine(how, totals, next) or next
    end
    return totals
  end
  local totals = add_steps(nil, (part - 1) * steps + 1)
  for step = (part - 1) * steps + 1 + together, math.min(part * steps, cdiv(xs[1].shape[2], shape[2])), together do
    totals = add_steps(totals, step)
  end
  if not by_rows and shape[2] > 1 then totals = { gpu.reduce(totals, 2, how.combine, how.identities) } end
  for k, out in pairs(outs) do
    out:store({ i, part, j }, (divisor and totals[k] / divisor or totals[k]):astype(out.dtype))
  end
end, "reduce")

---@param how gpu.Combiner
---@param shape integer[]
---@return gpu.Array[]
local function new_parts(how, shape)
  local parts = {}
  for k, dtype in ipairs(how.dtypes) do
    parts[k] = gpu.empty(shape, { dtype = dtype, device = "cpu" })
  end
  return parts
end

---@param arrays table<integer, gpu.Array>
local function free_all(arrays)
  for _, array in pairs(arrays) do
    array:free()
  end
end

-- Reducing a tile is cheap only along its rows, and for one array. Otherwise most of the work is left to the steps.
---@return integer[] shape, integer[] grid, boolean? is_whole
local function tiles_for(outer, length, inner, by_rows, in_place)
  if by_rows then return tiles.of_lines(outer, length, inner, tiles.line(in_place)[1]) end
  local area, across = tiles.AREA, tiles.side(inner, tiles.widest_for(outer * inner))
  -- With little work, a second launch counts: each core then gets its share of the lines from end to end.
  local share = cdiv(inner, cdiv(operands.devices.cpu.multiprocessors, outer))
  local is_whole = outer * length * inner < MUCH_WORK and outer < BLOCKS // 4 and share >= 64 and share <= 512
  if is_whole then across = cdiv(share, 32) * 32 end
  local along = tiles.power_within(math.min(area // across, math.max(length // LEAST_STEPS, 1)))
  -- A tile is read in its array only if its rows are evenly spaced, and long or whole strips.
  if (inner > LONG_ROW or inner % 32 == 0) and 2 * along * across <= area and 2 * outer * across >= area then
    along = 1
  end
  local down = tiles.rest(outer, area, along * across)
  return { down, along, across }, { cdiv(outer, down), cdiv(length, along), cdiv(inner, across) }, is_whole
end

-- Some dtypes are widened as their rows are reduced, if they can hold the padding.
local function is_widened_as_read(dtype, how)
  local identity = how.identities[1]
  if dtype == "u8" then return how.dtypes[1] == "i32" and (identity == 0 or identity == 255) end
  return dtype:find "f16" ~= nil and (identity == 0 or identity == math.huge or identity == -math.huge)
end

-- Of `all` the steps along a line, a part takes so many. Those past its end would be all padding.
local function steps_together(steps, all)
  if steps == all and all <= LEAST_STEPS then return all end
  for together = 4, 2, -1 do
    if all % together == 0 or all >= 8 * LEAST_STEPS then return together end
  end
  return 1
end

-- From arrays of the shape {outer, length, inner} into those of {outer, 1, inner}.
local function reduce_lines(outs, xs, how, lift, divisor)
  local outer, length, inner = table.unpack(xs[1].shape)
  local by_rows = inner == 1 and (#how.dtypes == 1 or lift ~= nil and how.choose ~= nil)
  local pads_fit = #xs == 1 and is_widened_as_read(xs[1].dtype, how)
  local in_place = (xs[1].dtype == how.dtypes[1] or pads_fit) and xs[1].strides[2] == 1 and not lift
  local shape, grid, is_whole = tiles_for(outer, length, inner, by_rows, in_place and xs[1].size >= tiles.LARGE)
  local blocks = grid[1] * grid[3]
  local steps = math.min(
    math.max((is_whole or 2 * blocks >= BLOCKS) and grid[2] or blocks * grid[2] // BLOCKS, LEAST_STEPS),
    MOST_STEPS
  )
  steps = cdiv(grid[2], cdiv(grid[2], steps)) -- so that the parts are even
  local together = (by_rows or #how.dtypes > 1) and 1 or steps_together(steps, grid[2])
  steps = cdiv(steps, together) * together
  grid[2] = cdiv(grid[2], steps)
  local kernel = kernel_for(shape)
  if grid[2] == 1 then
    return kernel:launch(grid, outs, xs, how, shape, by_rows, pads_fit, together, steps, lift, divisor)
  end
  local parts = new_parts(how, { outer, grid[2], inner })
  kernel:launch(grid, parts, xs, how, shape, by_rows, pads_fit, together, steps, lift, nil)
  reduce_lines(outs, parts, how, nil, divisor)
  free_all(parts)
end

-- The axes from the greatest stride, and whether those that are kept have changed their order.
---@param x gpu.Array
---@param named table<integer, boolean>
---@return integer[] order, boolean moved, boolean shuffled
local function memory_order(x, named)
  local shape, strides, order, moved, shuffled = x.shape, x.strides, {}, false, false
  for axis, stride in ipairs(strides) do
    strides[axis] = (stride == 0 or shape[axis] == 1) and math.maxinteger or math.abs(stride)
    local place = axis
    while place > 1 and strides[order[place - 1]] < strides[axis] do
      shuffled = shuffled or not named[axis] and not named[order[place - 1]] and shape[axis] > 1
      order[place], place, moved = order[place - 1], place - 1, true
    end
    order[place] = axis
  end
  return order, moved, shuffled
end

-- Takes the longest run of axes that are reduced out of `shape`, and gives the three extents that it folds to.
---@param shape integer[]
---@param reduced boolean[]
---@return integer[]
local function take_longest_run(shape, reduced)
  local size, before, run, start, best = 1, 1, 1, 1, { 1, 1, 1 }
  local first, last = 1, 0
  for axis, extent in ipairs(shape) do
    size = size * extent
    if reduced[axis] or extent == 1 then
      run = run * extent
      if run > best[2] then
        best[1], best[2], first, last = before, run, start, axis
      end
    else
      before, run, start = size, 1, axis + 1
    end
  end
  for axis = first, last do
    shape[axis] = 1
  end
  best[3] = size // (best[1] * best[2])
  return best
end

-- Into row-major arrays, by their place among what is combined. Does nothing, and gives false, unless it suits.
---@param outs table<integer, gpu.Array>
---@param xs gpu.Array[]
---@param named table<integer, boolean> the axes to reduce
---@param how gpu.Reduction
---@return boolean
return function(outs, xs, named, how)
  local order, moved, shuffled = memory_order(xs[1], named)
  local given, shape, reduced, left, count = xs[1].shape, {}, {}, 1, 0
  for place, axis in ipairs(order) do
    shape[place], reduced[place] = given[axis], named[axis]
    if named[axis] and given[axis] > 1 then
      left, count, given[axis] = left * given[axis], count + 1, 1
    end
  end
  if how.lifts_as_given or how.lift and count > 1 then return false end -- positions count in the user's order
  local lift, divisor, from, temporary = how.lift, how.averages and left or nil, {}, {}
  for k, x in ipairs(xs) do
    from[k] = moved and x:permute(order) or x
  end
  repeat
    local folded = take_longest_run(shape, reduced)
    for k, x in ipairs(from) do
      from[k] = core.regroup(x, folded)
    end
    left, folded[2] = left // folded[2], 1
    local to = left > 1 and new_parts(how, folded) or {}
    for k, out in pairs(left == 1 and outs or {}) do
      to[k] = shuffled and gpu.empty(folded, { dtype = out.dtype, device = "cpu" }) or out:reshape(folded)
    end
    reduce_lines(to, from, how, lift, left == 1 and divisor or nil)
    free_all(temporary)
    from, temporary, lift = { table.unpack(to, 1, #how.dtypes) }, to, nil
  until left == 1
  for k, out in pairs(shuffled and outs or {}) do
    out:reshape(given):permute(order):copy(temporary[k]:reshape(shape))
    temporary[k]:free()
  end
  return true
end
