-- How each kind of node is expressed over the axes of a group.
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"
local tiles = require "gpu.fusion.tiles"

local row_major = regions.row_major

local LONGEST_NESTED = 128 -- the result of a longer reduction is small enough to store, and frees the tiles of both

-- What it takes for a node to join. Working one out changes nothing that the group computes.
---@class fusion.Joining
---@field accesses table<integer, fusion.Access> by input
---@field axes integer[]?
---@field added integer[]? those of them that the group is yet to have
---@field frame fusion.Access?

-- Each gives a joining, or nil and the reason. `place` says which of the node's results each point of the group is.
---@type table<string, fun(group: fusion.Group, node: fusion.Node, place: fusion.Access): fusion.Joining?, string?>
local JOIN = {}

local RESHAPED = "it is read through a reshape that its operands' strides do not allow"

-- Accesses that are in hand are rewritten if an axis is split.
local function compose(group, place, shape, strides, offset)
  local access = group:compose(place, shape, strides, offset)
  table.insert(group.in_hand, access)
  return access
end

function JOIN.map(group, node, place)
  local accesses = {}
  for k, x in ipairs(node.inputs) do
    if type(x) == "table" and x.buffer then
      accesses[k] = compose(group, place, node.shape, x.strides, x.offset)
      if not accesses[k] then return nil, RESHAPED end
    end
  end
  return { accesses = accesses }
end

JOIN.scatter = JOIN.map

-- Which position along one of the node's axes each point of the group is at.
local function position_along(group, node, place, axis)
  local unit = {}
  for k = 1, #node.shape do
    unit[k] = k == axis and 1 or 0
  end
  return compose(group, place, node.shape, unit, 0)
end

function JOIN.take(group, node, place)
  if not group:is_plain(place) then return nil, "it is itself read through indices or a cat" end
  local indices, start = node.inputs[1], node.start
  local index = compose(group, place, node.shape, indices.strides, indices.offset)
  local source = index and compose(group, place, node.shape, start.strides, start.offset)
  if not source then return nil, RESHAPED end
  local picked = group:derive(node.length)
  group.pinned[picked], source.strides[picked] = true, node.length > 1 and node.stride ~= 0 and node.stride or nil
  return { accesses = { index, source }, axes = { picked } }
end

-- Each piece is read along a stretch of the group's axis.
function JOIN.cat(group, node, place)
  local position = position_along(group, node, place, node.axis)
  local along, step = next(position and position.strides or {})
  if not along or step ~= 1 or next(position.strides, along) or group.pickers[along] then
    return nil, "the axis along which it joins is not read in order"
  end
  local was_pinned = group.pinned[along]
  group.pinned[along] = true
  local joining, before = { accesses = {}, axes = {} }, -position.offset
  for k, piece in ipairs(node.inputs) do
    local length, stride = piece.shape[node.axis], piece.strides[node.axis]
    local first, last = math.max(before, 0), math.min(before + length, group.extents[along])
    if first < last then
      local strides = { table.unpack(piece.strides) }
      strides[node.axis] = 0
      local access = compose(group, place, node.shape, strides, piece.offset + (first - before) * stride)
      if not access or access.strides[along] then
        group.pinned[along] = was_pinned
        return nil, RESHAPED
      end
      local stretch = group:derive(last - first)
      group.parents[stretch], group.starts[stretch] = group.parents[along] or along, (group.starts[along] or 0) + first
      group.pinned[stretch], access.strides[stretch] = true, last - first > 1 and stride ~= 0 and stride or nil
      joining.accesses[k], joining.axes[#joining.axes + 1] = access, stretch
    end
    before = before + length
  end
  return joining
end

---@param group fusion.Group
---@param joining fusion.Joining
---@param whole boolean
---@return fusion.Joining?, string?
local function if_tiles_fit(group, joining, whole)
  if #group.nodes == 0 then return joining end
  if #group.axes + #joining.added > tiles.MOST_AXES then return nil, "the kernel would have too many axes" end
  local fits, reason = tiles.can_reduce(group, joining.axes, joining.added, whole)
  return fits and joining or nil, reason
end

function JOIN.row(group, node, place)
  if group.part_axis or not group:is_plain(place) then return nil, "it is not read a whole row at a time" end
  local x, width = node.inputs[1], node.shape[#node.shape]
  local access = compose(group, place, node.shape, x.strides, x.offset)
  local position = access and position_along(group, node, place, #node.shape)
  if not position then return nil, RESHAPED end
  local line, axes = { offset = 0, shape = { width }, strides = { 1 } }, {}
  local is_whole = group:place_in(position, line) and group:covers_grid(place)
  for _, axis in ipairs(group.axes) do
    if position.strides[axis] then
      axes[#axes + 1], is_whole = axis, is_whole and math.abs(place.strides[axis]) < width
    end
  end
  if not is_whole then return nil, "it is not read a whole row at a time, once" end
  return if_tiles_fit(group, { accesses = { access }, axes = axes, added = {} }, true)
end

-- Takes neighbours from the list whose extents multiply to this.
local function take_run(group, free, extent)
  for first = 1, #free do
    local product = 1
    for last = first, #free do
      product = product * group.extents[free[last]]
      if product == extent then
        local run = { table.unpack(free, first, last) }
        table.move(free, last + 1, #free + #run, first)
        return run
      end
    end
  end
  return nil
end

-- An axis along which the result is broadcast serves as a reduced one, if it is as long. Otherwise one is added.
function JOIN.reduce(group, node, place)
  if not group:is_plain(place) then return nil, "its result is read through indices or a cat" end
  local x, kept, identity = node.inputs[1], node.kept, row_major(node.shape)
  local access = compose(group, place, kept, x.strides, x.offset)
  if not access then return nil, RESHAPED end
  local frame = compose(group, place, kept, identity, 0)
  local in_grid, in_tile, joining = {}, {}, { accesses = { access }, axes = {}, added = {}, frame = frame }
  for _, axis in ipairs(group.axes) do
    if not place.strides[axis] then table.insert(group.reduced[axis] and in_tile or in_grid, axis) end
  end
  for k, extent in ipairs(node.shape) do
    local run = node.reduced[k] and (take_run(group, in_grid, extent) or take_run(group, in_tile, extent))
    if node.reduced[k] and not run then
      run = { group:derive(extent) }
      joining.added[#joining.added + 1] = run[1]
    end
    local inside = extent
    for _, axis in ipairs(run or {}) do
      inside = inside // group.extents[axis]
      joining.axes[#joining.axes + 1], access.strides[axis] = axis, x.strides[k] ~= 0 and x.strides[k] * inside or nil
      if frame then frame.strides[axis] = identity[k] * inside end
    end
  end
  if #in_grid > 0 then return nil, "many blocks read each of its results" end
  if node.op:find "^arg" and #joining.axes > 1 then return nil, RESHAPED end
  if (node.is_partial or false) ~= (group.part_axis ~= nil) or node.is_partial and #joining.added > 0 then
    return nil, "a long axis is reduced in parts, which another launch combines"
  end
  if #joining.added > 0 and #group.reductions > 0 and node.count > LONGEST_NESTED then
    return nil, "the next kernel reduces another axis"
  end
  return if_tiles_fit(group, joining, false)
end

local joinings = {}

---@param group fusion.Group
---@param node fusion.Node
---@param place fusion.Access
---@return fusion.Joining?, string? reason
function joinings.find(group, node, place)
  group.in_hand = { place }
  local joining, reason = JOIN[node.kind](group, node, place)
  group.in_hand = nil
  return joining, reason
end

-- Defines the value by the node, and calls `note_load` with each load that is new.
---@param value fusion.Value
---@param node fusion.Node
---@param joining fusion.Joining
---@param note_load fun(load: fusion.Value)
function joinings.apply(value, node, joining, note_load)
  local group = value.group
  group:unload(value)
  value.node, value.operands, value.axes = node, {}, joining.axes
  group.nodes[#group.nodes + 1] = node
  for k, x in ipairs(node.inputs) do
    if joining.accesses[k] then
      local load, is_new = group:load(x, joining.accesses[k])
      table.insert(value.operands, load)
      if is_new then note_load(load) end
    elseif node.kind ~= "cat" then
      table.insert(value.operands, x)
    end
  end
  if node.kind == "take" then group.pickers[value.axes[1]] = value.operands[1] end
  if node.kind == "cat" then group.pinned[group.parents[value.axes[1]]] = true end
  if not joining.added then return end
  lists.extend(group.axes, joining.added)
  for _, axis in ipairs(joining.axes) do
    group.reduced[axis], group.pinned[axis] = true, true
  end
  group.reductions[#group.reductions + 1] = value
  local frame = joining.frame
    and group:place_in(joining.frame, { buffer = value.buffer, offset = 0, shape = { node.size }, strides = { 1 } })
  if frame then table.insert(group.frames, { shape = node.shape, place = frame }) end
end

return joinings
