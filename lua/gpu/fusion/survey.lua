-- What the planner, which goes backwards, must know of the nodes before each one: who writes and reads each buffer,
-- what it would cost to compute a node again, and which nodes work on related data.
local core = require "gpu.core"
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"

local set_of = lists.set_of_words

-- Work is counted in simple operations.
local COSTLY = set_of "__div __idiv __mod __pow sqrt cbrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan \z
  atan2 sinh cosh tanh erf sigmoid softplus random random_normal"
local COSTLY_WORK, LOAD_WORK = 8, 4
local CHEAP = 16 -- a stencil's operand that takes more is expected to be stored

-- A 16-bit float that only one of these reads need not be rounded first.
local SMOOTH = set_of "__add __sub __mul __div __pow fma sqrt rsqrt exp exp2 log tanh erf sigmoid softplus"
local EXACT = set_of "__unm abs" -- and rounding would not change the results of these
local REPEATABLE = set_of "map take cat"

---@param family table
---@return table
local function root_of(family)
  while family.parent do
    family.parent = family.parent.parent or family.parent
    family = family.parent
  end
  return family
end

---@param node fusion.Node
---@param x fusion.Region
local function note_read(node, x)
  local buffer = x.buffer
  if buffer.last_reader ~= node then buffer.reader_count = buffer.reader_count + 1 end
  buffer.last_reader = node
  buffer.is_read_smoothly = node.kind == "map" and SMOOTH[node.op] or false
  if not node.shape then
    buffer.must_be_stored = true
  elseif buffer.is_new and not (buffer.last_read and regions.same(buffer.last_read, x)) then
    buffer.last_read, buffer.elements_read = x, buffer.elements_read + regions.footprint(x)
  end
end

---@param buffer fusion.Buffer
---@return fusion.Node? if its elements are likely to be computed where they are used
local function inlined_producer(buffer)
  local node = buffer.is_new and #buffer.writes == 1 and not buffer.must_be_stored and buffer.writes[1]
  if not (node and REPEATABLE[node.kind]) then return nil end
  return (node.work <= CHEAP or buffer.elements_read <= 2 * node.size) and node or nil
end

-- The first node after this one that writes over what it reads, or what its inlined operands do.
---@param node fusion.Node
---@param x fusion.Region
---@return fusion.Node?
local function deadline_of(node, x)
  local producer = inlined_producer(x.buffer)
  if producer then return producer.deadline and producer.deadline.index > node.index and producer.deadline or nil end
  local writer = x.buffer.writes[x.buffer.writes_passed + 1]
  if writer == node then writer = x.buffer.writes[x.buffer.writes_passed + 2] end
  return writer and (writer.kind == "call" or regions.overlap(writer.targets[1], x)) and writer or nil
end

---@param node fusion.Node
local function estimate(node)
  node.own_work = (COSTLY[node.op] or node.kind == "row") and COSTLY_WORK or 1
  local work, traffic, family, previous = node.own_work, 0, node.targets[1].buffer, nil
  for _, x in ipairs(node.inputs) do
    if type(x) == "table" and x.buffer and x ~= previous then
      local producer, share = inlined_producer(x.buffer), math.min(regions.footprint(x) / node.size, 1)
      work = work + (producer and producer.work or LOAD_WORK)
      traffic = traffic + share * (producer and producer.traffic or core.element_bytes[x.buffer.dtype])
      if share >= 1 / 4 and root_of(x.buffer) ~= root_of(family) then root_of(family).parent = root_of(x.buffer) end
      local writer = share == 1 and x.buffer.is_new and x.buffer.writes[1]
      node.follows_reduction = node.follows_reduction
        or writer
          and (writer.kind == "reduce" and not writer.combines_parts or producer and producer.follows_reduction)
      local deadline = deadline_of(node, x)
      if deadline and not (node.deadline and node.deadline.index < deadline.index) then node.deadline = deadline end
      previous = x
    end
  end
  node.work, node.traffic = math.min(work, 1e6), math.min(traffic, 1e6)
end

-- Gives each node `index`, `size`, `work` and `traffic` in bytes for an element, `deadline`, `family`, `is_held` and
-- `follows_reduction`; and each buffer its `writes`.
---@param buffers fusion.Buffer[]
---@param nodes fusion.Node[]
return function(buffers, nodes)
  for _, buffer in ipairs(buffers) do
    buffer.writes, buffer.writes_passed, buffer.reader_count, buffer.elements_read = {}, 0, 0, 0
    buffer.must_be_stored = buffer.is_wanted or buffer.is_kept
  end
  for index, node in ipairs(nodes) do
    node.index, node.size = index, node.shape and regions.size(node.shape)
    for _, x in ipairs(node.inputs) do
      if type(x) == "table" and x.buffer then note_read(node, x) end
    end
    for _, target in ipairs(node.targets) do
      table.insert(target.buffer.writes, node)
    end
  end
  for _, node in ipairs(nodes) do
    if node.shape then estimate(node) end
    for _, target in ipairs(node.targets) do
      target.buffer.writes_passed = target.buffer.writes_passed + 1
    end
  end
  for _, node in ipairs(nodes) do
    local buffer = node.targets[1].buffer
    node.family = root_of(buffer)
    local is_exact = EXACT[node.op] and node.inputs[1].buffer.dtype == buffer.dtype
    local is_passed_on = not buffer.must_be_stored and #buffer.writes == 1 and buffer.reader_count == 1
    node.is_held = node.kind == "map"
      and (is_exact or is_passed_on and buffer.is_read_smoothly)
      and buffer.dtype:find "f16" ~= nil
  end
end
