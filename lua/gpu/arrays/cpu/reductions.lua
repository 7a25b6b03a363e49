-- Reductions of large arrays on the CPU. They are read in the order of their memory, and axes that are not neighbours
-- there are reduced in turn, the longest first. An array is seen as {outer, length, inner}, or as sheets of that shape.
local core = require "gpu.core"
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"
local tiles = require "gpu.arrays.cpu.tiles"

local cdiv = gpu.cdiv
local BLOCKS, LEAST_STEPS, MOST_STEPS = 64, 8, 64
local MUCH_WORK, LONG_ROW, WIDEST, LONGEST_COLUMN = 1 << 22, 128, 2048, 256
local LARGEST_AREA, LEAST_PART = 1 << 16, 1 << 17 -- of a tile that stays in its array, and of a block's share of a line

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

local function sheet_of(arrays, index)
  local sheets = {}
  for k, array in pairs(arrays) do
    sheets[k] = array[index]
  end
  return sheets
end

local kernel_for = tiles.kernels(function(outs, xs, how, shape, each_tile, pads_fit, together, steps, lift, divisor)
  local choose = lift and how.choose
  how = lines.typed(how)
  local i, part, j = gpu.bid(1), gpu.bid(2), gpu.bid(3)
  if xs[1].ndim == 4 then
    local down = cdiv(xs[1].shape[2], shape[1])
    outs, xs, i = sheet_of(outs, (i - 1) // down + 1), sheet_of(xs, (i - 1) // down + 1), (i - 1) % down + 1
  end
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
    if each_tile and choose then return first_best(choose, loaded[1], (step - 1) * shape[2]) end
    if lift then loaded = { lift(lines.positions({ i, step, j }, shape, 2):broadcast(shape), table.unpack(loaded)) } end
    return each_tile and { gpu.reduce(loaded, 2, how.combine, how.identities) } or loaded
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
  if not each_tile and shape[2] > 1 then totals = { gpu.reduce(totals, 2, how.combine, how.identities) } end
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

-- For tiles that are reduced where they lie, and so need no room in the cache.
local function tiles_in_place(outer, length, inner, size)
  local area = math.min(math.max(tiles.power_within(size // 16), tiles.AREA), LARGEST_AREA)
  if inner == 1 then return tiles.of_lines(outer, length, inner, area) end
  local across = tiles.side(inner, WIDEST)
  local along = tiles.side(length, math.min(tiles.power_within(area // across), LONGEST_COLUMN))
  local down = tiles.rest(outer, area, along * across)
  return { down, along, across }, { cdiv(outer, down), cdiv(length, along), cdiv(inner, across) }
end

-- For tiles that are not cheap to reduce. They are combined step by step, and only their total is reduced.
---@return integer[] shape, integer[] grid, boolean? is_whole
local function tiles_for_steps(outer, length, inner)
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

-- Some dtypes are widened as they are reduced, if they can hold the padding.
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

-- From arrays of the shape {sheets?, outer, length, inner} into those with a length of 1.
local function reduce_lines(outs, xs, how, lift, divisor)
  local x, extents = xs[1], xs[1].shape
  local sheets, outer, length, inner = x.ndim == 4 and #x or 1, table.unpack(extents, x.ndim - 2)
  local by_rows = inner == 1 and (#how.dtypes == 1 or lift ~= nil and how.choose ~= nil)
  local pads_fit = #xs == 1 and is_widened_as_read(x.dtype, how)
  local is_plain = #how.dtypes == 1 and not lift and (x.dtype == how.dtypes[1] or pads_fit)
  local in_place = is_plain and (inner == 1 and x.strides[x.ndim - 1] == 1 or inner >= 32 and x.strides[x.ndim] == 1)
  local each_tile, least_steps = by_rows or in_place, LEAST_STEPS
  local shape, grid, is_whole
  if in_place then
    shape, grid = tiles_in_place(outer, length, inner, x.size)
    least_steps = math.min(cdiv(LEAST_PART, shape[1] * shape[2] * shape[3]), LEAST_STEPS)
  elseif by_rows then
    shape, grid = tiles.of_lines(outer, length, inner, tiles.AREA)
  else
    shape, grid, is_whole = tiles_for_steps(outer, length, inner)
  end
  grid[1] = grid[1] * sheets
  local blocks = grid[1] * grid[3]
  local steps = math.min(
    math.max((is_whole or 2 * blocks >= BLOCKS) and grid[2] or blocks * grid[2] // BLOCKS, least_steps),
    MOST_STEPS
  )
  steps = cdiv(grid[2], cdiv(grid[2], steps)) -- so that the parts are even
  local together = (each_tile or #how.dtypes > 1) and 1 or steps_together(steps, grid[2])
  steps = cdiv(steps, together) * together
  grid[2] = cdiv(grid[2], steps)
  local kernel = kernel_for(shape)
  if grid[2] == 1 then
    return kernel:launch(grid, outs, xs, how, shape, each_tile, pads_fit, together, steps, lift, divisor)
  end
  extents[x.ndim - 1] = grid[2]
  local parts = new_parts(how, extents)
  kernel:launch(grid, parts, xs, how, shape, each_tile, pads_fit, together, steps, lift, nil)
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

-- The fewest axes that a view can have, if those that are reduced stay apart from the others.
---@param x gpu.Array
---@param reduced boolean[]
---@return { extent: integer, stride: integer, is_reduced: boolean? }[]
local function merged_axes(x, reduced)
  local axes, strides = {}, x.strides
  for axis, extent in ipairs(x.shape) do
    local last = axes[#axes]
    if extent > 1 and last and last.is_reduced == reduced[axis] and last.stride == extent * strides[axis] then
      last.extent, last.stride = last.extent * extent, strides[axis]
    elseif extent > 1 then
      axes[#axes + 1] = { extent = extent, stride = strides[axis], is_reduced = reduced[axis] }
    end
  end
  return axes
end

-- How to reduce the longest of those axes.
---@class gpu.ReductionPass
---@field shape integer[] to which the array is regrouped. That is a view, unless its memory has several kinds of gap
---@field order integer[] of those axes, which makes them {sheets?, outer, length, inner}
---@field place integer of the length in `shape`
---@field left integer[] the shape of the result, for the next pass
---@field reduced boolean[] which of its axes are still to be reduced

---@param x gpu.Array
---@param reduced boolean[]
---@return gpu.ReductionPass
local function plan_pass(x, reduced)
  local axes, longest, pass = merged_axes(x, reduced), nil, { left = {}, reduced = {} }
  for k, axis in ipairs(axes) do
    pass.left[k], pass.reduced[k] = axis.extent, axis.is_reduced
    if axis.is_reduced and not (longest and axes[longest].extent >= axis.extent) then longest = k end
  end
  local sides = { { 1 }, { 1 } } -- the extents before it and after it, of which a gap in memory starts a second
  for k, axis in ipairs(axes) do
    local side = sides[longest and k > longest and 2 or 1]
    if k ~= longest then
      local has_gap = side[#side] > 1 and axes[k - 1].stride ~= axis.extent * axis.stride
      if has_gap and #sides[1] + #sides[2] == 2 then side[2] = 1 end
      side[#side] = side[#side] * axis.extent
    end
  end
  local before, after = table.unpack(sides)
  pass.left[longest or #axes + 1], pass.place = 1, #before + 1
  pass.shape = table.move(after, 1, #after, pass.place + 1, before)
  pass.shape[pass.place] = longest and axes[longest].extent or 1
  pass.order = #pass.shape == 3 and { 1, 2, 3 } or pass.place == 3 and { 1, 2, 3, 4 } or { 1, 3, 2, 4 }
  -- A tile spans the longer of the two outer axes.
  if #pass.shape == 4 and pass.shape[1] > pass.shape[pass.order[2]] then
    pass.order[1], pass.order[2] = pass.order[2], 1
  end
  return pass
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
    shape[place], reduced[place] = named[axis] and 1 or given[axis], named[axis] or false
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
    local pass, views, targets = plan_pass(from[1], reduced), {}, {}
    for k, x in ipairs(from) do
      views[k] = core.regroup(x, pass.shape):permute(pass.order)
    end
    left, reduced, pass.shape[pass.place] = left // pass.shape[pass.place], pass.reduced, 1
    local to = left > 1 and new_parts(how, pass.left) or {}
    for k, out in pairs(left == 1 and outs or {}) do
      to[k] = shuffled and gpu.empty(pass.left, { dtype = out.dtype, device = "cpu" }) or out
    end
    for k, array in pairs(to) do
      targets[k] = array:reshape(pass.shape):permute(pass.order)
    end
    reduce_lines(targets, views, how, lift, left == 1 and divisor or nil)
    free_all(temporary)
    from, temporary, lift = { table.unpack(to, 1, #how.dtypes) }, to, nil
  until left == 1
  for k, out in pairs(shuffled and outs or {}) do
    out:reshape(given):permute(order):copy(temporary[k]:reshape(shape))
    temporary[k]:free()
  end
  return true
end
