-- Puts nodes into steps, from the last node back, so that all the readers of a result are known when its turn comes.
--
-- A step runs at the time of its last node. So joining one delays a node, which is allowed only if nothing that it
-- reads or writes is written, and nothing that it writes is read, in between.
local Group = require "gpu.fusion.group"
local core = require "gpu.core"
local joinings = require "gpu.fusion.joining"
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"

local overlap = regions.overlap

local MOST_VALUES, MOST_ARRAYS, MOST_PARAMETERS = 200, 60, 460 -- in one kernel
local MOST_REPEATED_WORK = 100 -- beyond this, the code would take too long to compile
local NEIGHBOURS = 6 -- the later steps that a node may join although they do not read it
local LARGE_PRODUCT = 1 << 23 -- in results
local MOST_USES = 64 -- that are remembered of a buffer that changes, so that planning takes linear time

-- In simple operations: moving a byte, and launching.
local ON_GPU, ON_CPU = { byte = 8, launch = 4e7 }, { byte = 1.5, launch = 3e4 }

---@class fusion.Step
---@field kind string "group", or the kind of its one node
---@field time integer
---@field nodes fusion.Node[]
---@field reason string? why it is no part of a later step
---@field [string] any

-- A later read or write.
---@class fusion.Use
---@field step fusion.Step
---@field region fusion.Region
---@field value fusion.Value? if the step is a group

-- ---- Order

---@param buffer fusion.Buffer
---@return boolean
local function changes(buffer) return #buffer.writes > (buffer.is_new and 1 or 0) end

---@param list "readers"|"writers"
---@param step fusion.Step
---@param region fusion.Region
---@param value fusion.Value?
local function note(list, step, region, value)
  local buffer = region.buffer
  if #buffer.writes == 0 then return end
  local uses = buffer[list]
  uses[#uses + 1] = { step = step, region = region, value = value }
  if #uses > MOST_USES and changes(buffer) then
    buffer.fence = math.min(buffer.fence, table.remove(uses, 1).step.time)
  end
end

local function note_load(value) note("readers", value.group, value.region, value) end

---@param node fusion.Node
---@param group fusion.Group
---@return boolean
local function can_read_at(node, group)
  if node.deadline and node.deadline.step and node.deadline.step.time < group.time then return false end
  for _, x in ipairs(node.inputs) do
    local buffer = type(x) == "table" and x.buffer
    if buffer and changes(buffer) then
      if group.time >= buffer.fence then return false end
      for _, use in ipairs(buffer.writers) do
        -- The group's own stores come after its loads, but a scatter's cannot be set aside until all blocks are done.
        local is_early = use.step.time < group.time or use.step == group and use.value.node.kind == "scatter"
        if is_early and overlap(use.region, x) then return false end
      end
    end
  end
  return true
end

-- The second result is true if the group will write over all of it anyway.
---@param target fusion.Region
---@param group fusion.Group
---@param value fusion.Value? the group's load that it is to stand for
---@param access fusion.Access?
---@return boolean, boolean?
local function can_write_at(target, group, value, access)
  local buffer, is_overwritten = target.buffer, false
  if group.time >= buffer.fence then return false end
  for _, use in ipairs(buffer.readers) do
    local is_loaded = not (use.value and (use.value == value or use.value.node))
    if is_loaded and use.step.time <= group.time and overlap(use.region, target) then return false end
  end
  for _, use in ipairs(buffer.writers) do
    if use.step.time <= group.time and overlap(use.region, target) then
      if not (use.step == group and access and use.value.access and Group.same_access(use.value.access, access)) then
        return false
      end
      is_overwritten = true
    end
  end
  return true, is_overwritten
end

-- ---- Joining

local OVERWRITTEN = "a write comes between, to memory that it uses"

---@param node fusion.Node
---@param group fusion.Group
---@param place fusion.Access
---@return fusion.Joining?, string? reason
local function find_joining(node, group, place)
  local arrays = group.array_count + #node.inputs + 1
  if #group.values >= MOST_VALUES or arrays > MOST_ARRAYS or arrays * (2 * #group.axes + 3) > MOST_PARAMETERS then
    return nil, "the next kernel is as large as one may be"
  end
  if not can_read_at(node, group) then return nil, OVERWRITTEN end
  return joinings.find(group, node, place)
end

---@param node fusion.Node
---@param readers fusion.Use[]
---@return boolean
local function pays_to_repeat(node, readers)
  local buffer, first = node.targets[1].buffer, readers[1].value --[[@as fusion.Value]]
  if node.kind == "reduce" or node.kind == "row" then return #readers == 1 end
  -- If the reduction joins too, the tile will span the axes along which its results are broadcast.
  if #readers == 1 and (node.follows_reduction or first.group:evaluations(first.access) <= node.size) then
    return true
  end
  local costs, seen = buffer.device == "cpu" and ON_CPU or ON_GPU, {}
  local evaluated, fetched, stored, copies = 0, 0, node.size, 1
  for _, use in ipairs(readers) do
    local count = use.value.group:evaluations(use.value.access)
    evaluated = evaluated + count
    if seen[use.step] then
      copies = copies + 1
    else
      fetched, stored, seen[use.step] = fetched + math.min(count, node.size), stored + math.min(count, node.size), true
    end
  end
  if copies * node.work > MOST_REPEATED_WORK then return false end
  -- A running sum would else be added up anew by each of its readers, each a kernel of its own to compile.
  if fetched > 2 * node.size and node.traffic > 2 * core.element_bytes[buffer.dtype] then return false end
  local extra = (evaluated - node.size) * node.work + (fetched - node.size) * node.traffic * costs.byte
  return extra <= stored * core.element_bytes[buffer.dtype] * costs.byte + costs.launch
end

-- Has each reader compute the node's result for itself, so that it is never stored.
---@param node fusion.Node
---@return boolean, string? reason
local function inline(node)
  local buffer = node.targets[1].buffer
  if buffer.must_be_stored or changes(buffer) then return false end
  local readers, found, added = buffer.readers, {}, {}
  if not pays_to_repeat(node, readers) then
    return false, "its result is read at so many places that it is better stored"
  end
  for k, use in ipairs(readers) do
    local group = use.step --[[@as fusion.Group]]
    local axis_count = #group.axes
    local joining, reason = find_joining(node, group, use.value.access)
    if not joining then return false, reason end
    found[k] = joining
    -- A split axis has outdated the joinings so far.
    if #group.axes ~= axis_count and added[group] then return inline(node) end
    added[group] = (added[group] or 0) + #node.inputs - 1
    if group.array_count + added[group] >= MOST_ARRAYS then
      return false, "the next kernel is as large as one may be"
    end
  end
  for k, use in ipairs(readers) do
    joinings.apply(use.value, node, found[k], note_load)
  end
  node.step = readers[1].step
  return true
end

---@param node fusion.Node
---@param value fusion.Value
---@param joining fusion.Joining
---@param is_overwritten boolean?
local function store(node, value, joining, is_overwritten)
  local group, target = value.group, node.targets[1]
  node.step = group
  joinings.apply(value, node, joining, note_load)
  if is_overwritten then return end
  table.insert(group.stores, { value = value, region = target })
  group.array_count = group.array_count + 1
  note("writers", group, target, value)
end

-- Whether a product could store the node's result in place of its own, at no cost.
---@param node fusion.Node
---@return boolean
local function could_end_product(node)
  local target = node.targets[1].buffer
  for _, x in ipairs(target.is_kept and node.inputs or {}) do
    local buffer = type(x) == "table" and x.buffer
    if buffer and buffer.is_new and buffer.writes[1].kind == "product" and buffer.reader_count == 1 then
      return buffer.dtype == target.dtype and regions.size(buffer.shape) == node.size
    end
  end
  return false
end

-- Whether the group could be a product's epilogue too. The tensor cores wait for that, so for a large product a kernel
-- of its own is faster at anything but simple operations.
---@param group fusion.Group
---@param size integer
---@return boolean
local function suits_product(group, size)
  for _, node in ipairs(size >= LARGE_PRODUCT and group.device ~= "cpu" and group.nodes or {}) do
    if node.own_work > 1 then return false end
  end
  return #group.reductions == 0
end

-- Has the first group that reads the result compute it, and store it too.
---@param node fusion.Node
---@return boolean, string? reason
local function join_reader(node)
  local target, first = node.targets[1], nil
  for _, use in ipairs(target.buffer.readers) do
    local is_loaded = not (use.value and use.value.node) and overlap(use.region, target)
    if is_loaded and not (first and first.step.time < use.step.time) then first = use end
  end
  if not first then return false end
  if not first.value then return false, ("%s reads its result from memory"):format(first.step.nodes[1].call.name) end
  local group, value =
    first.step, --[[@as fusion.Group]]
    first.value --[[@as fusion.Value]]
  if could_end_product(node) and not suits_product(group, node.size) then
    return false, "it joins the product before it instead"
  end
  local place = node.kind ~= "scatter" and group:place_in(value.access, target)
  if not (place and group:covers_grid(place)) then
    return false, "its result is stored, and the next kernel reads it shifted, in part or broadcast"
  end
  local can_write, is_overwritten = can_write_at(target, group, value, value.access)
  if not can_write then
    return false, "the next kernel reads its result in several ways, or something else does first"
  end
  local joining, reason = find_joining(node, group, place)
  if joining then store(node, value, joining, is_overwritten) end
  return joining ~= nil, reason
end

-- Has the group compute the node beside its other work, over a frame of the node's shape.
---@param node fusion.Node
---@param group fusion.Group
---@param frame fusion.Access
---@return boolean
local function join_frame(node, group, frame)
  local target, place, access = node.targets[1], frame, nil
  if node.kind == "reduce" then
    local result = { buffer = target.buffer, offset = 0, shape = node.kept, strides = regions.row_major(node.kept) }
    access = group:compose(frame, node.shape, regions.broadcast(result, node.shape).strides, 0)
    place = access or frame
  elseif node.kind ~= "scatter" then
    access = group:compose(frame, node.shape, target.strides, target.offset)
  end
  if not (access or node.kind == "scatter") then return false end
  local can_write, is_overwritten = can_write_at(target, group, nil, access)
  if not can_write or node.kind ~= "reduce" and not group:covers_grid(frame) then return false end
  local value = { group = group, buffer = target.buffer, access = access, region = target }
  -- It is among the group's values from now on, so that a split rewrites it.
  group.values[#group.values + 1] = access and value or nil
  local joining = #group.nodes == 0 and joinings.find(group, node, place) or find_joining(node, group, place)
  if joining then
    store(node, value, joining, is_overwritten)
  elseif access then
    group.values[#group.values] = nil
  end
  return joining ~= nil
end

-- Sharing a group with a node of related data, and of the same shape, lets the two share loads.
---@param node fusion.Node
---@param steps fusion.Step[]
---@return boolean
local function join_neighbour(node, steps)
  for k = #steps, math.max(#steps - NEIGHBOURS, 0) + 1, -1 do
    local group = steps[k] --[[@as fusion.Group]]
    for _, frame in ipairs(group.family == node.family and group.frames or {}) do
      if regions.same_list(frame.shape, node.shape) and join_frame(node, group, frame.place) then return true end
    end
  end
  return false
end

---@param node fusion.Node
---@param steps fusion.Step[]
local function place_in_group(node, steps)
  local joined, reason = inline(node)
  if joined then return end
  local has_joined, last_reason = join_reader(node)
  if has_joined or not could_end_product(node) and join_neighbour(node, steps) then return end
  local group = Group.new(node)
  steps[#steps + 1], group.time, group.reason = group, -#steps - 1, reason or last_reason
  assert(join_frame(node, group, group.frames[1].place), "a node fits a group of its own")
end

---@param node fusion.Node
---@param steps fusion.Step[]
local function place_alone(node, steps)
  local step = { kind = node.kind, time = -#steps - 1, nodes = { node } }
  steps[#steps + 1], node.step = step, step
  for _, x in ipairs(node.inputs) do
    note("readers", step, x)
  end
  for _, target in ipairs(node.targets) do
    note("writers", step, target)
    if not target.buffer.is_new or changes(target.buffer) then note("readers", step, target) end
  end
end

---@param node fusion.Node
---@return boolean
local function is_dead(node)
  for _, target in ipairs(node.targets) do
    if target.buffer.is_wanted or #target.buffer.readers > 0 or changes(target.buffer) then return false end
  end
  return true
end

-- The nodes have been surveyed.
---@param buffers fusion.Buffer[]
---@param nodes fusion.Node[]
---@return fusion.Step[] in the order in which they are to run
return function(buffers, nodes)
  for _, buffer in ipairs(buffers) do
    buffer.readers, buffer.writers, buffer.fence = {}, {}, 0
  end
  local steps = {}
  for index = #nodes, 1, -1 do
    local node = nodes[index]
    if not is_dead(node) then (node.shape and place_in_group or place_alone)(node, steps) end
  end
  return lists.reverse(steps)
end
