-- A group is the nodes that become one tile kernel. It computes values over a list of axes. A value starts as a load;
-- when the node that wrote those elements joins, it is defined by that node, on loads of its operands.
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"
local tiles = require "gpu.fusion.tiles"

local abs = math.abs

-- Where an element lies for each point of a group. Axes along which it does not move are left out.
---@class fusion.Access
---@field offset integer
---@field strides table<integer, integer> by axis

---@class fusion.Value
---@field group fusion.Group
---@field buffer fusion.Buffer
---@field access fusion.Access
---@field region fusion.Region which holds all that it reads
---@field node fusion.Node?
---@field operands any[]?
---@field axes integer[]? those that it reduces; or those that make the pieces of a cat, or that a take picks along
---@field [string] any

---@class fusion.Store
---@field value fusion.Value
---@field region fusion.Region
---@field buffer fusion.Buffer? with `access`, the scratch that takes it first
---@field access fusion.Access?
---@field load fusion.Value? of the same elements

-- An axis is an integer. Those that are not in `axes` are derived: a stretch of a parent, or picked by an index.
---@class fusion.Group: fusion.Step
---@field axes integer[]
---@field extents integer[]
---@field parents table<integer, integer>
---@field starts table<integer, integer> in the parent
---@field pickers table<integer, fusion.Value>
---@field pinned table<integer, boolean> it may not be split
---@field reduced table<integer, boolean>
---@field part_axis integer? which counts the parts of partial reductions
---@field values fusion.Value[]
---@field loads table<fusion.Buffer, fusion.Value[]>
---@field array_count integer
---@field stores fusion.Store[]
---@field reductions fusion.Value[]
---@field frames { shape: integer[], place: fusion.Access }[] ways to cover shapes, by which other nodes may join
---@field in_hand fusion.Access[]? those of a joining that is being worked out
local Group = {}
Group.__index = Group

---@param extent integer
---@return integer axis
function Group:derive(extent)
  self.extents[#self.extents + 1] = extent
  return #self.extents
end

---@param extent integer
---@return integer axis
function Group:add_axis(extent)
  self.axes[#self.axes + 1] = self:derive(extent)
  return #self.extents
end

-- A group that covers the node's shape.
---@param node fusion.Node
---@return fusion.Group
function Group.new(node)
  -- stylua: ignore
  local self = setmetatable({
    kind = "group", device = node.targets[1].buffer.device, family = node.family,
    axes = {}, extents = {}, parents = {}, starts = {}, pickers = {}, pinned = {}, reduced = {},
    values = {}, loads = {}, array_count = 0, stores = {}, reductions = {}, frames = {}, nodes = {},
  }, Group)
  local strides = {}
  for k, stride in ipairs(regions.row_major(node.shape)) do
    if node.shape[k] > 1 then strides[self:add_axis(node.shape[k])] = stride end
  end
  if node.is_partial then
    self.part_axis, self.pinned[1] = 1, true
  end
  self.frames[1] = { shape = node.shape, place = { offset = 0, strides = strides } }
  return self
end

-- Makes the axis the outer of two, of which the inner has this extent.
---@param axis integer
---@param extent integer
function Group:split(axis, extent)
  local inner = self:derive(extent)
  self.extents[axis] = self.extents[axis] // extent
  table.insert(self.axes, lists.find(self.axes, axis) + 1, inner)
  local function rewrite(access)
    local strides = access.strides
    if strides[axis] and not strides[inner] then
      strides[inner], strides[axis] = strides[axis], strides[axis] * extent
    end
  end
  for _, value in ipairs(self.values) do
    rewrite(value.access)
  end
  for _, frame in ipairs(self.frames) do
    rewrite(frame.place)
  end
  for _, access in ipairs(self.in_hand or {}) do
    rewrite(access)
  end
end

-- ---- Accesses

-- The evenly spaced runs of a strided shape, from the innermost.
local function runs_of(shape, strides)
  local extents, steps, count = {}, {}, 0
  for k = #shape, 1, -1 do
    if count > 0 and strides[k] == steps[count] * extents[count] then
      extents[count] = extents[count] * shape[k]
    elseif shape[k] > 1 then
      count = count + 1
      extents[count], steps[count] = shape[k], strides[k]
    end
  end
  return extents, steps, count
end

-- Given a `place` in a row-major array of that shape, the same element's in one with these strides. It is nil if a step
-- along an axis would carry from one run into the next; splitting that axis is tried first.
---@param place fusion.Access
---@param shape integer[]
---@param strides integer[]
---@param offset integer
---@return fusion.Access?
function Group:compose(place, shape, strides, offset)
  local extents, steps, count = runs_of(shape, strides)
  local composed = {}
  if count <= 1 then
    local step = steps[1] or 0
    for axis, stride in pairs(place.strides) do
      composed[axis] = step ~= 0 and stride * step or nil
    end
    return { offset = offset + place.offset * step, strides = composed }
  end
  local lows, highs, start, left = {}, {}, offset, place.offset
  for run = 1, count do
    -- A derived axis may start before the array does, so the last digit keeps its sign.
    lows[run] = run < count and left % extents[run] or left
    highs[run], start, left = lows[run], start + lows[run] * steps[run], left // extents[run]
  end
  for axis, stride in pairs(place.strides) do
    local extent, sum = self.extents[axis], 0
    left = abs(stride)
    for run = 1, count do
      local digit = run < count and left % extents[run] or left
      left, sum = left // extents[run], sum + digit * steps[run]
      local ends = stride > 0 and highs or lows
      ends[run] = ends[run] + digit * (extent - 1) * (stride > 0 and 1 or -1)
      if digit > 0 and run < count and (lows[run] < 0 or highs[run] >= extents[run]) then
        local inner = extents[run] // digit
        local divides = inner > 1 and inner < extent and extents[run] % digit == 0 and extent % inner == 0
        if not divides or self.pinned[axis] or #self.axes == tiles.MOST_AXES then return nil end
        self:split(axis, inner)
        return self:compose(place, shape, strides, offset)
      end
    end
    composed[axis] = sum ~= 0 and (stride > 0 and sum or -sum) or nil
  end
  return { offset = start, strides = composed }
end

---@param a fusion.Access
---@param b fusion.Access
---@return boolean
function Group.same_access(a, b)
  if a.offset ~= b.offset then return false end
  for axis, stride in pairs(a.strides) do
    if b.strides[axis] ~= stride then return false end
  end
  for axis in pairs(b.strides) do
    if not a.strides[axis] then return false end
  end
  return true
end

---@param access fusion.Access
---@return boolean
function Group:is_plain(access)
  for axis in pairs(access.strides) do
    if self.parents[axis] or self.pickers[axis] then return false end
  end
  return true
end

-- Whether each block has elements of its own. Otherwise several would compute the same.
---@param access fusion.Access
---@return boolean
function Group:covers_grid(access)
  for _, axis in ipairs(self.axes) do
    local may_lack = axis == self.part_axis or self.reduced[axis] and not self.part_axis
    if not (access.strides[axis] or may_lack) then return false end
  end
  return true
end

-- How many times the group would compute the value. One that is broadcast is computed again for each tile, and tiles
-- are long along the last axis, and flat along those that come before a large plane.
---@param access fusion.Access
---@return number
function Group:evaluations(access)
  local count, moves = 1, {}
  for axis in pairs(access.strides) do
    local picker = self.pickers[axis]
    for along in pairs(picker and picker.access.strides or { [self.parents[axis] or axis] = true }) do
      moves[along] = true
    end
  end
  local left = 4096
  for k = #self.axes, 1, -1 do
    local axis, is_last = self.axes[k], k == #self.axes
    local extent = axis == self.part_axis and 1 or self.extents[axis]
    local side = self.reduced[axis] and extent or is_last and 512 or math.min(left, 8)
    count = count * (moves[axis] and extent or math.max(extent / side, 1))
    if is_last or not self.reduced[axis] then left = math.max(left / math.min(math.max(extent, 1), 512), 1) end
  end
  return count
end

-- The place, among the elements of `target` in row-major order, of those that `access` names. It is nil unless that is
-- each of them once.
---@param access fusion.Access
---@param target fusion.Region
---@return fusion.Access?
function Group:place_in(access, target)
  if not self:is_plain(access) then return nil end
  local by_stride, unmatched = {}, 0
  for axis, stride in pairs(access.strides) do
    by_stride[stride], unmatched = axis, unmatched + 1
  end
  local extents, steps, count = runs_of(target.shape, target.strides)
  local place, offset, unit = { offset = 0, strides = {} }, target.offset, 1
  for run = 1, count do
    local covered = 1
    while covered < extents[run] do
      local stride = steps[run] * covered
      local axis = by_stride[stride] or by_stride[-stride]
      if not axis or place.strides[axis] then return nil end
      local last = by_stride[stride] and 0 or self.extents[axis] - 1
      place.strides[axis] = last == 0 and unit * covered or -unit * covered
      place.offset, offset = place.offset + last * unit * covered, offset + last * stride
      covered, unmatched = covered * self.extents[axis], unmatched - 1
    end
    if covered ~= extents[run] then return nil end
    unit = unit * covered
  end
  return unmatched == 0 and offset == access.offset and place or nil
end

-- ---- Values

-- The second result is true if it is new.
---@param region fusion.Region
---@param access fusion.Access
---@return fusion.Value, boolean
function Group:load(region, access)
  local buffer = region.buffer
  local loads = self.loads[buffer] or {}
  for _, value in ipairs(loads) do
    if Group.same_access(value.access, access) then return value, false end
  end
  local value = { group = self, buffer = buffer, access = access, region = region }
  self.values[#self.values + 1], loads[#loads + 1], self.loads[buffer] = value, value, loads
  self.array_count = self.array_count + 1
  return value, true
end

-- The value is no longer read from memory.
---@param value fusion.Value
function Group:unload(value)
  local loads = self.loads[value.buffer] or {}
  self.array_count = self.array_count - (lists.find(loads, value) and 1 or 0)
  lists.remove(loads, value)
end

return Group
