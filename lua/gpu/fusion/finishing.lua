-- Readies a group that nothing more will join: simplifies its axes, and settles how it reaches memory.
local Group = require "gpu.fusion.group"
local core = require "gpu.core"
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"

local finishing = {}
local abs = math.abs

local WIDEST_WINDOW = 8

-- The loads that its stores depend on, in a fixed order.
---@param group fusion.Group
---@return fusion.Value[]
function finishing.loads(group)
  local loads, seen = {}, {}
  local function visit(value)
    if type(value) ~= "table" or not value.group or seen[value] then return end
    seen[value] = true
    if not value.node then loads[#loads + 1] = value end
    for _, operand in ipairs(value.operands or {}) do
      visit(operand)
    end
  end
  for _, store in ipairs(group.stores) do
    visit(store.value)
  end
  local used = {}
  for _, value in ipairs(group.reductions) do
    used[#used + 1] = seen[value] and value or nil
  end
  group.reductions = used
  return loads
end

---@param group fusion.Group
---@param loads fusion.Value[]
---@return fusion.Access[] loaded, fusion.Access[] stored
function finishing.accesses(group, loads)
  local loaded, stored = {}, {}
  for k, value in ipairs(loads) do
    loaded[k] = value.access
  end
  for _, store in ipairs(group.stores) do
    stored[#stored + 1] = store.access or store.value.access
  end
  return loaded, stored
end

-- ---- Axes

local function can_merge(group, accesses, outer, inner)
  if outer == group.part_axis or inner == group.part_axis or group.reduced[outer] ~= group.reduced[inner] then
    return false
  end
  for _, parent in pairs(group.parents) do
    if parent == outer or parent == inner then return false end
  end
  for _, value in ipairs(group.reductions) do
    if (lists.find(value.axes, outer) == nil) ~= (lists.find(value.axes, inner) == nil) then return false end
  end
  for _, access in ipairs(accesses) do
    if (access.strides[outer] or 0) ~= (access.strides[inner] or 0) * group.extents[inner] then return false end
  end
  return true
end

-- Leaves the fewest axes that pair the same elements, and at least one.
---@param group fusion.Group
---@param loads fusion.Value[]
function finishing.merge_axes(group, loads)
  local accesses = lists.extend(finishing.accesses(group, loads))
  for k = #group.axes, 1, -1 do
    local outer = group.axes[k]
    for _, inner in ipairs(group.axes) do
      if inner ~= outer and can_merge(group, accesses, outer, inner) then
        group.extents[inner] = group.extents[inner] * group.extents[outer]
        table.remove(group.axes, k)
        for _, access in ipairs(accesses) do
          access.strides[outer] = nil
        end
        for _, value in ipairs(group.reductions) do
          lists.remove(value.axes, outer)
        end
        break
      end
    end
  end
  if #group.axes == 0 then group:add_axis(1) end
end

-- ---- Stores over what is loaded

-- A block may write what it has itself read. Any other store over a load goes to scratch first, and is then copied.
---@param group fusion.Group
---@param loads fusion.Value[]
---@param new_scratch fun(like: fusion.Buffer, shape: integer[]): fusion.Buffer
---@return { to: fusion.Region, from: fusion.Region }[]
function finishing.stage_stores(group, loads, new_scratch)
  local copies = {}
  for _, store in ipairs(group.stores) do
    local value, clashes = store.value, false
    for _, load in ipairs(value.access and loads or {}) do
      if load.buffer == value.buffer and regions.overlap(load.region, store.region) then
        local is_same = Group.same_access(load.access, value.access)
        store.load, clashes = is_same and load or store.load, clashes or not is_same
      end
    end
    if clashes then
      local axes, to = {}, { buffer = value.buffer, offset = value.access.offset, shape = {}, strides = {} }
      for axis in pairs(value.access.strides) do
        axes[#axes + 1] = axis
      end
      table.sort(axes, function(a, b) return abs(value.access.strides[a]) > abs(value.access.strides[b]) end)
      for k, axis in ipairs(axes) do
        to.shape[k], to.strides[k] = group.extents[axis], value.access.strides[axis]
      end
      local from = {
        buffer = new_scratch(value.buffer, to.shape),
        offset = 0,
        shape = to.shape,
        strides = regions.row_major(to.shape),
      }
      store.buffer, store.access, store.load = from.buffer, { offset = 0, strides = {} }, nil
      for k, axis in ipairs(axes) do
        store.access.strides[axis] = from.strides[k]
      end
      copies[#copies + 1] = { to = to, from = from }
    end
  end
  return copies
end

-- ---- Windows

-- The few steps along each axis that lead from one load to another of the same strides; nil if there are none.
local function shifts_between(from, to)
  local axes, shifts, left = {}, {}, to.offset - from.offset
  if not Group.same_access(from, { offset = from.offset, strides = to.strides }) then return nil end
  for axis in pairs(from.strides) do
    axes[#axes + 1] = axis
  end
  table.sort(axes, function(a, b) return abs(from.strides[a]) > abs(from.strides[b]) end)
  for _, axis in ipairs(axes) do
    shifts[axis] = math.floor(left / from.strides[axis] + 0.5)
    left = left - shifts[axis] * from.strides[axis]
    if abs(shifts[axis]) > WIDEST_WINDOW then return nil end
  end
  return left == 0 and shifts or nil
end

-- Gives the loads one view, which holds them all.
local function open_window(group, members, guards)
  local first = members[1].value
  local access, spread, lows = { offset = first.access.offset, strides = first.access.strides }, {}, {}
  local hull = { shape = {}, strides = {} }
  for axis, stride in pairs(access.strides) do
    local low, high = 0, 0
    for _, member in ipairs(members) do
      low, high = math.min(low, member.shifts[axis]), math.max(high, member.shifts[axis])
    end
    lows[axis], spread[axis], access.offset = low, high - low, access.offset + low * stride
    hull.shape[#hull.shape + 1], hull.strides[#hull.strides + 1] = group.extents[axis] + high - low, stride
  end
  hull.offset = access.offset
  -- Its corners need be no part of any load, and so of the buffer.
  local guard = { first.buffer.number, regions.span(hull) }
  if first.buffer.is_scratch or not core.spans(table.unpack(guard)) then return end
  guards[#guards + 1], group.has_windows = guard, true
  local window = { access = access, spread = spread }
  for _, member in ipairs(members) do
    member.value.window, member.value.shifts = window, member.shifts
    for axis, low in pairs(lows) do
      member.shifts[axis] = member.shifts[axis] - low
    end
  end
end

-- Loads of one buffer at small distances become loads of one view at constant offsets, which share their reads.
---@param group fusion.Group
---@param loads fusion.Value[]
---@param guards integer[][] gets the arguments of core.spans that must hold for the plan to be used again
function finishing.find_windows(group, loads, guards)
  local clusters, in_place = {}, {}
  for _, store in ipairs(group.stores) do
    in_place[store.load or store] = true
  end
  for _, load in ipairs(loads) do
    if #group.loads[load.buffer] > 1 and group:is_plain(load.access) and not in_place[load] then
      local home = 0
      repeat
        home = home + 1
        clusters[home] = clusters[home] or { buffer = load.buffer, access = load.access }
        local shifts = clusters[home].buffer == load.buffer and shifts_between(clusters[home].access, load.access)
        if shifts then table.insert(clusters[home], { value = load, shifts = shifts }) end
      until shifts
    end
  end
  for _, members in ipairs(clusters) do
    if #members > 1 then open_window(group, members, guards) end
  end
end

return finishing
