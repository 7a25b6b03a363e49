-- Chooses the tiles of a group.
--
-- An axis that nothing reduces is divided among the blocks. A reduced one is held whole in a tile, or else a loop steps
-- along it. A kernel may have several loops, one after the other, but they all run along the same axes.
local covering = require "gpu.arrays.covering"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local lists = require "gpu.fusion.lists"
local operands = require "gpu.arrays.operands"

local tiles = {}
local cdiv, max, min, abs = gpu.cdiv, math.max, math.min, math.abs
local set_of = lists.set_of

tiles.MOST_AXES, tiles.USUAL_WARPS = 8, 4

-- In elements.
---@class fusion.TileLimits
---@field area integer of a tile, unless what it holds whole is more
---@field whole integer the most that it holds whole
---@field run integer the fewest neighbours in memory that are worth reading
---@field widest integer the longest side along an axis of the grid, if there are others
---@field least_work integer that is worth a block of its own
---@field least_part integer of a reduction that is divided anyway
---@field blocks integer for each multiprocessor, that keep it busy
local ON_GPU = { area = 2048, whole = 16384, run = 32, widest = 128, least_work = 4096, least_part = 1024, blocks = 4 }
local ON_CPU = {
  area = cpu_tiles.AREA,
  whole = 1 << 16,
  run = 256,
  widest = 2048,
  least_work = 1 << 16,
  least_part = 1 << 15,
  blocks = 2,
}

local WHOLE_IN_LOOP = 1024
local MOST_STEPS, MOST_PARTS = 512, 2048 -- more steps would let a long sum drift
local LANES, THREADS, MOST_WARPS, VECTOR = 32, 128, 16, 8
local LONG_LOOP = 16384 -- the elements from which a block that loops gets more threads
local LIGHT, HEAVY = 24, 128 -- simple operations for each element
local LITTLE_WORK, MUCH_WORK = 1 << 16, 1 << 20
local SHORT, MOST_DOUBLINGS = 4, 24
local TILES_A_CORE = 8

---@param device string
---@return fusion.TileLimits, integer multiprocessors
local function limits_of(device)
  local units = operands.devices[device].multiprocessors
  return device == "cpu" and ON_CPU or ON_GPU, units
end

-- The dtype in which a reduction combines elements.
---@param op string
---@param dtype string
---@return string
function tiles.working_dtype(op, dtype)
  if op == "any" or op == "all" then return "bool" end
  if op:find "m[ia][nx]" then return operands.widened[dtype] or dtype end
  return (dtype == "f64" or dtype == "u64" or dtype:find "^c") and dtype or operands.is_float(dtype) and "f32" or "i64"
end

---@param width integer
---@param device string
---@return boolean
function tiles.holds_row(width, device) return width <= limits_of(device).whole end

-- Into how many parts to divide the reduced axes, so that the device has blocks enough.
---@param x fusion.Region
---@param reduced table<integer, boolean>
---@param length integer
---@return integer
function tiles.parts(x, reduced, length)
  local limits, units = limits_of(x.buffer.device)
  local size, nearest = 1, nil
  for axis, extent in ipairs(x.shape) do
    local stride = abs(x.strides[axis])
    size = size * extent
    if extent > 4 and stride > 0 and not (nearest and abs(x.strides[nearest]) < stride) then nearest = axis end
  end
  local across = (reduced[nearest] or not nearest) and 1 or min(x.shape[nearest], limits.widest)
  local blocks, work = cdiv(size // length, across), length * across
  local wanted = max(
    blocks < limits.blocks * units // 2 and limits.blocks * units // blocks or 1,
    work // (MOST_STEPS * limits.area)
  )
  local parts = min(wanted, cdiv(work, limits.least_part), MOST_PARTS)
  return parts > 3 and work >= 2 * limits.least_work and parts or 1
end

-- ---- Which axes a loop steps along

---@class fusion.Reducing
---@field axes integer[]
---@field is_whole boolean a loop will not do

local function reducings_of(group)
  local list = {}
  for k, value in ipairs(group.reductions) do
    list[k] = { axes = value.axes, is_whole = value.node.kind == "row" }
  end
  return list
end

-- The elements that a tile holds whole if loops run along these axes; nil if a reduction has only some of them.
---@param extents integer[]
---@param reducings fusion.Reducing[]
---@param looped integer[]
---@return integer?
local function held_with(extents, reducings, looped)
  local in_loop, seen, held = set_of(looped), {}, 1
  for _, reducing in ipairs(reducings) do
    local shared = 0
    for _, axis in ipairs(reducing.axes) do
      shared = shared + (in_loop[axis] and 1 or 0)
      if not (in_loop[axis] or seen[axis]) then
        seen[axis], held = true, held * covering(extents[axis])
      end
    end
    if shared > 0 and (shared < #looped or reducing.is_whole) then return nil end
  end
  return held
end

-- The axes of the last reduction that a loop can serve, which is the innermost.
---@return integer[]?
local function loop_for(extents, reducings)
  for k = #reducings, 1, -1 do
    local held = held_with(extents, reducings, reducings[k].axes)
    if held and held <= WHOLE_IN_LOOP then return reducings[k].axes end
  end
  return nil
end

-- Whether the group can reduce these axes too, and still has blocks enough.
---@param group fusion.Group
---@param axes integer[]
---@param added integer[] those of them that it does not have yet
---@param is_whole boolean
---@return boolean, string? reason
function tiles.can_reduce(group, axes, added, is_whole)
  local limits, units = limits_of(group.device)
  local extents, reducings, is_reduced = group.extents, reducings_of(group), {}
  reducings[#reducings + 1] = { axes = axes, is_whole = is_whole }
  local fits = not group.part_axis and held_with(extents, reducings, {}) <= limits.whole
  if not (fits or loop_for(extents, reducings)) then return false, "no tile can hold the axes that both reduce" end
  local work, blocks, is_wider = 1, 1, #added > 0
  for _, axis in ipairs(axes) do
    is_reduced[axis], is_wider = true, is_wider or not group.reduced[axis]
  end
  for _, axis in ipairs(lists.extend({ table.unpack(group.axes) }, added)) do
    work, blocks = work * extents[axis], blocks * ((is_reduced[axis] or group.reduced[axis]) and 1 or extents[axis])
  end
  if not is_wider or blocks >= min(units // 2, work // (4 * limits.least_work)) then return true end
  return false, "together they would have too few blocks for the device"
end

-- ---- Sides

---@class fusion.Tiles
---@field order integer[] the axes, as a tile has them
---@field sides table<integer, integer> by axis
---@field looped table<integer, boolean>
---@field warps integer?
---@field work integer the points of the group
---@field run integer? so many neighbours along the innermost axis are all inside the group, or all outside
---@field fits boolean? sides are cut to fit
---@field repeats boolean? each element that is loaded is used many times

-- The access that moves the most elements, and their count.
local function largest_of(group, accesses)
  local largest, most = nil, 0
  for _, access in ipairs(accesses) do
    local size = 1
    for axis in pairs(access.strides) do
      size = size * group.extents[axis]
    end
    if size > most then
      largest, most = access, size
    end
  end
  return largest, most
end

-- Outermost first, by the strides of the access.
local function in_memory_order(group, access)
  local distances, order = {}, { table.unpack(group.axes) }
  for axis, stride in pairs(access.strides) do
    distances[group.parents[axis] or axis] = abs(stride)
  end
  table.sort(order, function(a, b)
    local x, y = distances[a] or math.huge, distances[b] or math.huge
    return x > y or x == y and a < b
  end)
  return order
end

-- A side that covers the extent, or `most` if that is less. Sides cut to fit pay only for much work on the CPU.
local function side_for(group, chosen, axis, most)
  local extent = group.extents[axis]
  most = cpu_tiles.power_within(most)
  if not chosen.fits then return min(covering(extent), most) end
  return (axis == chosen.order[#chosen.order] and cpu_tiles.row_side or cpu_tiles.side)(extent, most)
end

-- A tile of several axes costs a CPU more to start, so it is larger, if that leaves blocks enough.
local function area_on_cpu(group, chosen, units)
  if #group.axes == 1 then return ON_CPU.area end
  return max(min(cpu_tiles.power_within(chosen.work // (TILES_A_CORE * units)), 4 * ON_CPU.area), ON_CPU.area)
end

-- Gives the axes that are whole their sides, and returns the elements that those make.
local function hold_whole(group, chosen)
  local held = 1
  for _, axis in ipairs(group.axes) do
    if group.reduced[axis] and not chosen.looped[axis] then
      chosen.sides[axis] = side_for(group, chosen, axis, math.maxinteger // 16)
      held = held * chosen.sides[axis]
    end
  end
  return held
end

-- The simple operations for each element.
local function work_each(group, loads)
  local work = #loads
  for _, node in ipairs(group.nodes) do
    work = work + node.own_work
  end
  return work
end

-- An outer axis along which an operand repeats whole planes, as a table of angles does along a model's heads.
---@return integer?
local function sharing_axis(order, loads)
  for k = #order - 2, 1, -1 do
    for _, load in ipairs(loads) do
      local strides = load.access.strides
      if strides[order[#order]] and strides[order[#order - 1]] and not strides[order[k]] then return order[k] end
    end
  end
  return nil
end

-- Whether a loop should step along the axes that it can. That reads operands again, but from the cache, whereas a large
-- tile with much arithmetic leaves a multiprocessor one block, and nothing to do while that waits for memory.
local function wants_loop(group, limits, run, work)
  local held = held_with(group.extents, reducings_of(group), {}) * run
  return group.part_axis or held > limits.whole or limits == ON_GPU and held > 4096 and run == 1 and work > LIGHT
end

-- The threads of a GPU's block, and the elements for each. More elements hide the wait for memory and share the cost of
-- addresses and shuffles, but with much arithmetic they only use up registers, and take long to compile.
---@return integer threads, integer each
local function block_for(group, chosen, held, run, work)
  if group.has_windows and #group.axes > 2 then return 2 * THREADS, 16 end
  if group.has_windows then return THREADS, 8 end
  local each, looped =
    work <= LIGHT // 2 and 16 or work <= HEAVY and 8 or 4, run / (group.extents[group.part_axis] or 1)
  for axis in pairs(chosen.looped) do
    looped = looped * group.extents[axis]
  end
  -- A few blocks take as long as one of their threads does.
  if group.part_axis and chosen.work <= LITTLE_WORK then return 4 * THREADS, 2 end
  if #group.reductions == 0 and chosen.work <= LITTLE_WORK then return THREADS, 2 end
  if next(chosen.looped) then
    return THREADS * (looped >= LONG_LOOP and 4 or looped >= LONG_LOOP // 4 and 2 or 1), each
  end
  -- The fewer threads share a row, the fewer shuffles it takes; but a few rows need all the threads that they can get.
  if held >= 256 and run == 1 and work <= LIGHT and chosen.work >= MUCH_WORK then return THREADS // 2, 16 end
  return THREADS, #group.reductions > 0 and chosen.work < MUCH_WORK and min(each, 8) or each
end

-- The side along memory that wastes the least, on padding and on short runs.
local function widest_side(extent, most)
  local best, least = most, math.huge
  for halvings = 0, 2 do
    local side = most >> halvings
    local waste = cdiv(extent, side) * (side + 16)
    if waste < 0.9 * least then
      best, least = side, waste
    end
  end
  return best
end

-- For work that is bound by memory: long runs along the innermost axis, and the rest of the area along the next ones.
local function for_streaming(group, chosen, limits, loads, units)
  local order, sides = chosen.order, chosen.sides
  local innermost, on_gpu = order[#order], limits == ON_GPU
  local run = group.reduced[innermost] and 1 or min(covering(group.extents[innermost]), limits.run)
  local work = work_each(group, loads)
  if wants_loop(group, limits, run, work) then
    chosen.looped = set_of(loop_for(group.extents, reducings_of(group)) or {})
  end
  local held = hold_whole(group, chosen)
  local threads, each = block_for(group, chosen, held, run, work)
  local left =
    max((on_gpu and each * threads or area_on_cpu(group, chosen, units)) // held, min(run, limits.whole // held), 1)
  -- A thread's vectors then lie along that axis, and share a load. It takes more of them if many threads are padding.
  local is_plain = on_gpu and #group.reductions == 0 and not group.has_windows
  local shared = is_plain and each == 2 * VECTOR and chosen.work >= MUCH_WORK and sharing_axis(order, loads)
  if shared then
    local width = group.extents[innermost]
    local is_padded = 4 * width <= 3 * side_for(group, chosen, innermost, widest_side(width, limits.widest))
    sides[shared] = (is_padded and group.extents[shared] > 2) and 4 or 2
    each, left = VECTOR * sides[shared], VECTOR * threads
  end
  -- The innermost go first, until they make a run, and then those of the loop. On a GPU the last takes all that is
  -- left, which saves variants.
  local waiting, inner, neighbours = {}, #order + 1, 1
  repeat
    inner = inner - 1
    waiting[#waiting + 1], neighbours =
      not sides[order[inner]] and order[inner] or nil, neighbours * group.extents[order[inner]]
  until inner == 1 or neighbours >= limits.run
  for _, in_loop in ipairs { true, false } do
    for k = inner - 1, 1, -1 do
      if not sides[order[k]] and (chosen.looped[order[k]] or false) == in_loop then table.insert(waiting, order[k]) end
    end
  end
  for k, axis in ipairs(waiting) do
    local extent = group.extents[axis]
    if k == #waiting and on_gpu then
      sides[axis] = cpu_tiles.power_within(left)
    elseif axis ~= innermost then
      sides[axis] = cpu_tiles.rest(extent, group.has_windows and on_gpu and min(left, 4) or left, 1)
    elseif k == #waiting or chosen.looped[axis] then
      sides[axis] = side_for(group, chosen, axis, left)
    else
      local is_fitted = on_gpu and #group.reductions == 0
      sides[axis] =
        side_for(group, chosen, axis, min(left, is_fitted and widest_side(extent, limits.widest) or limits.widest))
    end
    left = max(left // sides[axis], 1)
  end
  return each
end

-- The axis along which the threads of a tile lie, for a reduction over broadcast operands.
-- If the results are enough to occupy the device, each has a thread to itself.
local function leading_axis(group, chosen, limits, looped, units)
  local extents, lead, results = group.extents, nil, 1
  for _, axis in ipairs(chosen.order) do
    if group.reduced[axis] and not chosen.looped[axis] then lead = axis end
    if not group.reduced[axis] and extents[axis] > SHORT then results = results * extents[axis] end
  end
  local length = extents[looped[#looped]]
  local is_long = length >= 2 * limits.run and (results < limits.blocks * units * THREADS or length > MOST_STEPS)
  if lead or is_long then return lead or looped[#looped] end
  for _, axis in ipairs(chosen.order) do
    if not group.reduced[axis] and not (lead and extents[axis] < min(limits.run, extents[lead])) then lead = axis end
  end
  return lead or looped[#looped]
end

-- For such a reduction a tile is as square as can be, so that each load serves many elements.
local function for_repeating(group, chosen, limits, looped, units)
  local sides, extents, grid, blocks = chosen.sides, group.extents, {}, 1
  chosen.looped, chosen.repeats = set_of(looped), true
  local held = hold_whole(group, chosen)
  local lead, each = leading_axis(group, chosen, limits, looped, units), 16
  local left = (limits == ON_GPU and each * THREADS or 2 * limits.area) // held
  local longest = max(limits.run, THREADS)
  if limits == ON_CPU then
    longest = group.reduced[lead] and 2 * longest
      or max(min(extents[lead] // (limits.blocks * units), 4 * longest), longest)
  end
  lists.remove(chosen.order, lead)
  table.insert(chosen.order, lead)
  -- The first axes go to a thread's registers, where what does not vary along a short one is computed only once.
  for _, axis in ipairs(group.axes) do
    if axis ~= lead and extents[axis] <= SHORT then
      lists.remove(chosen.order, axis)
      table.insert(chosen.order, 1, axis)
    end
  end
  for _, axis in ipairs(chosen.order) do
    if not sides[axis] then
      local is_short = not group.reduced[axis] and extents[axis] <= SHORT
      sides[axis] = axis == lead and side_for(group, chosen, axis, longest) or is_short and extents[axis] or 1
      left, grid[#grid + 1] =
        left // covering(sides[axis]), sides[axis] == 1 and not group.reduced[axis] and axis or nil
      blocks = blocks * (group.reduced[axis] and 1 or cdiv(extents[axis], sides[axis]))
    end
  end
  for turn = 0, #grid > 0 and MOST_DOUBLINGS or -1 do
    local axis = grid[turn % #grid + 1]
    if left > 1 and sides[axis] < extents[axis] and blocks >= 2 * limits.blocks * units then
      sides[axis], left, blocks = 2 * sides[axis], left // 2, blocks // 2
    end
  end
  return each
end

---@param group fusion.Group
---@param loads fusion.Value[]
---@param read fusion.Access[] those of the loads
---@param written fusion.Access[]
---@return fusion.Tiles
function tiles.choose(group, loads, read, written)
  local limits, units = limits_of(group.device)
  local load, loaded = largest_of(group, read)
  local store, stored = largest_of(group, written)
  local guide = (stored > loaded or stored == loaded and #group.reductions == 0) and store or load or store
  local chosen, work = { order = in_memory_order(group, guide or { strides = {} }), sides = {}, looped = {} }, 1
  for _, axis in ipairs(group.axes) do
    work = work * (axis == group.part_axis and 1 or group.extents[axis])
  end
  chosen.work, chosen.fits = work, limits == ON_CPU and work >= limits.least_work
  if group.part_axis then chosen.sides[group.part_axis] = 1 end
  local is_repeating = not group.part_axis and work >= 8 * max(loaded, stored, limits.least_work)
  local looped = is_repeating and loop_for(group.extents, reducings_of(group))
  local each = looped and for_repeating(group, chosen, limits, looped, units)
    or for_streaming(group, chosen, limits, loads, units)
  local area = 1
  for _, side in pairs(chosen.sides) do
    area = area * covering(side)
  end
  local innermost = chosen.order[#chosen.order]
  if limits == ON_GPU and work >= MUCH_WORK and (group.extents[innermost] | chosen.sides[innermost]) % VECTOR == 0 then
    chosen.run = VECTOR
  end
  chosen.warps = max(min(area // (each * LANES), MOST_WARPS), 1)
  return chosen
end

return tiles
