-- Chooses the results that a backward pass computes again, so that they need not be kept from the forward pass. The
-- planner cannot see to this, since it weighs one result at a time, and the time of storing it but not the memory.
--
-- Each path from a result that the backward pass reads, back through elementwise nodes to one that cannot be computed
-- again, must have a result on it that is kept. The cheapest choice is a minimum cut, in which a result weighs its
-- bytes. Of equal cuts this takes the one that leaves the least to compute: for `gelu(x + bias)`, that is `x + bias`.
local core = require "gpu.core"
local regions = require "gpu.fusion.regions"

local LEAST_SIZE = 1 << 12 -- a smaller array is simply kept
local LEAST_REMADE = 1 << 23 -- the elements whose memory is worth a launch of its own
local LONGEST_CHAIN = 16 -- a longer one is cut in between, or all of it would be in memory again at once

-- A result is an edge from its `near` end, on the side of its readers, to its `far` end, on that of its operands.
---@class fusion.Vertex
---@field room table<fusion.Vertex, number> for more flow, to each neighbour
---@field [integer] fusion.Vertex the neighbours, in a fixed order
---@field is_root boolean? flow ends here
---@field is_reached boolean? by a search that found no root, and so on the backward pass's side of the cut

---@class fusion.Pass
---@field first integer the place of its first node
---@field last integer
---@field nodes fusion.Node[] all of the record's
---@field buffers fusion.Buffer[]
---@field writes table<fusion.Buffer, integer[]> the places of the nodes that write each
---@field is_fixed table<fusion.Buffer, boolean> it must be read from memory
---@field is_exact table<fusion.Buffer, boolean> and as the forward pass left it
---@field is_remade table<fusion.Buffer, boolean> it is fixed, but is stored again when it is needed
---@field lengths table<fusion.Buffer, integer> of the chain that makes each, if it can be computed again
---@field ends table<fusion.Buffer, { near: fusion.Vertex, far: fusion.Vertex }>
---@field copies table<fusion.Buffer, fusion.Buffer>
---@field placed fusion.Node[] the nodes so far, with the copies among them

local function each_operand(node)
  local k = 0
  return function()
    repeat
      k = k + 1
    until node.inputs[k] == nil or type(node.inputs[k]) == "table" and node.inputs[k].buffer
    return node.inputs[k] and k, node.inputs[k] and node.inputs[k].buffer
  end
end

---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@return fusion.Node
local function producer_of(pass, buffer) return pass.nodes[pass.writes[buffer][1]] end

-- What keeping it costs. What is in memory anyway costs nothing.
---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@return integer
local function weight_of(pass, buffer)
  local is_free = not buffer.is_new or buffer.is_wanted or pass.is_fixed[buffer] or pass.writes[buffer][1] >= pass.first
  local size = is_free and 0 or regions.size(buffer.shape)
  return size < LEAST_SIZE and 0 or size * core.element_bytes[buffer.dtype]
end

-- ---- What can be computed again

-- A node that runs by itself reads memory. And two arrays that are tested for equality, as for the greatest element,
-- must have the very bits that they had, whereas a kernel may round otherwise than another did. Of the nodes that run
-- by themselves, only a product is known to make no such test.
---@param pass fusion.Pass
local function find_fixed(pass)
  local is_compared = {}
  for place = pass.last, pass.first, -1 do
    local node = pass.nodes[place]
    local target = node.targets[1].buffer
    local compares = (node.op == "eq" or node.op == "ne") and node.inputs[1].buffer and node.inputs[2].buffer
      or is_compared[target] and target.dtype ~= "bool" and node.kind == "map"
    for _, buffer in each_operand(node) do
      is_compared[buffer] = is_compared[buffer] or compares
      if compares or not node.shape then
        pass.is_fixed[buffer] = true
        pass.is_exact[buffer] = pass.is_exact[buffer] or node.call.name ~= "matmul"
      end
    end
  end
end

---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@param place integer
---@return boolean whether it is written from after that place to the end of the pass
local function changes_after(pass, buffer, place)
  local writes = pass.writes[buffer] or {}
  for k = #writes, 1, -1 do
    if writes[k] <= pass.last then return writes[k] > place end
  end
  return false
end

-- Gives `lengths` for the nodes from that place up to the pass.
---@param pass fusion.Pass
---@param from integer
local function find_chains(pass, from)
  for place = from, pass.first - 1 do
    local node = pass.nodes[place]
    local target, length = node.targets[1].buffer, 1
    if node.kind == "map" and #pass.writes[target] == 1 and weight_of(pass, target) > 0 then
      for _, buffer in each_operand(node) do
        length = math.max(length, changes_after(pass, buffer, place) and math.huge or (pass.lengths[buffer] or 0) + 1)
      end
      pass.lengths[target] = length <= LONGEST_CHAIN and length or nil
    end
  end
end

-- ---- The cut

local function connect(from, to, room)
  if not from.room[to] then
    from[#from + 1], to[#to + 1], from.room[to], to.room[from] = to, from, room, 0
  end
end

---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@return fusion.Vertex
local function near_end(pass, buffer)
  if not pass.ends[buffer] then
    local near, far = { room = {} }, { room = {}, is_root = not pass.lengths[buffer] }
    pass.ends[buffer] = { near = near, far = far }
    connect(near, far, weight_of(pass, buffer))
    for _, operand in each_operand(pass.lengths[buffer] and producer_of(pass, buffer) or { inputs = {} }) do
      if weight_of(pass, operand) > 0 then connect(far, near_end(pass, operand), math.huge) end
    end
  end
  return pass.ends[buffer].near
end

-- Sends flow by a shortest path to a root. If there is none, nothing that the search has reached will ever have one.
---@param start fusion.Vertex
---@return boolean
local function augment(start)
  local queue, before = { start }, { [start] = start }
  for _, vertex in ipairs(queue) do
    if vertex.is_root then
      local path, flow = {}, math.huge
      while vertex ~= start do
        path[#path + 1], flow, vertex = vertex, math.min(flow, before[vertex].room[vertex]), before[vertex]
      end
      for _, to in ipairs(path) do
        local from = before[to]
        from.room[to], to.room[from] = from.room[to] - flow, to.room[from] + flow
      end
      return true
    end
    for _, other in ipairs(vertex) do
      if vertex.room[other] > 0 and not (before[other] or other.is_reached) then
        queue[#queue + 1], before[other] = other, vertex
      end
    end
  end
  for _, vertex in ipairs(queue) do
    vertex.is_reached = true
  end
  return false
end

---@param pass fusion.Pass
local function cut(pass)
  local starts = {}
  for place = pass.first, pass.last do
    for _, buffer in each_operand(pass.nodes[place]) do
      starts[#starts + 1] = weight_of(pass, buffer) > 0 and near_end(pass, buffer) or nil
    end
  end
  for _, start in ipairs(starts) do
    while not start.is_reached and augment(start) do
    end
  end
end

-- ---- What a product reads

---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@return boolean
local function is_kept(pass, buffer)
  local ends = pass.ends[buffer]
  if ends then return ends.near.is_reached and not ends.far.is_reached or false end
  return weight_of(pass, buffer) == 0 and not pass.is_remade[buffer]
end

-- Whether all the operands of a result's node are kept, or follow from those that are.
---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@param known table<fusion.Buffer, boolean>
---@return boolean
local function follows(pass, buffer, known)
  if known[buffer] == nil then
    known[buffer] = true
    for _, operand in each_operand(producer_of(pass, buffer)) do
      local is_had = is_kept(pass, operand) or pass.lengths[operand] and follows(pass, operand, known)
      known[buffer] = known[buffer] and is_had and not changes_after(pass, operand, pass.writes[buffer][1]) or false
    end
  end
  return known[buffer]
end

-- A large result that a node reads from memory, as a product does an activation, is not kept either if it follows from
-- what is kept anyway.
---@param pass fusion.Pass
---@param from integer
local function find_remade(pass, from)
  local known = {}
  for place = from, pass.first - 1 do
    local buffer = pass.nodes[place].targets[1].buffer
    local may_go = pass.is_fixed[buffer] and buffer.is_new and not (buffer.is_wanted or pass.is_exact[buffer])
    if may_go and pass.nodes[place].kind == "map" and #pass.writes[buffer] == 1 then
      pass.is_remade[buffer] = regions.size(buffer.shape) >= LEAST_REMADE and follows(pass, buffer, known)
    end
  end
end

-- ---- Copies

---@type fun(pass: fusion.Pass, node: fusion.Node, copies: table<fusion.Buffer, fusion.Buffer>)
local place_node

-- Places a copy of the node that makes the buffer, unless there is one, and gives its result.
---@param pass fusion.Pass
---@param buffer fusion.Buffer
---@param copies table<fusion.Buffer, fusion.Buffer>
---@return fusion.Buffer
local function copy_of(pass, buffer, copies)
  if not copies[buffer] then
    local node, copy = producer_of(pass, buffer), { number = #pass.buffers + 1, is_new = true, is_scratch = true }
    copy.dtype, copy.device, copy.shape = buffer.dtype, buffer.device, buffer.shape
    pass.buffers[copy.number], copies[buffer] = copy, copy
    local again = { kind = "map", op = node.op, folds = node.folds, shape = node.shape, call = node.call }
    again.inputs, again.targets = { table.unpack(node.inputs) }, { regions.moved(node.targets[1], copy) }
    again.substitutes = {}
    -- One that is stored shares no steps with the others, or the planner might store those too.
    place_node(pass, again, pass.is_remade[buffer] and {} or copies)
  end
  return copies[buffer]
end

-- Places a node, after the copies that it is the first to need.
function place_node(pass, node, copies)
  for k, buffer in each_operand(node) do
    if not is_kept(pass, buffer) then
      local copy = copy_of(pass, buffer, pass.is_remade[buffer] and pass.copies or copies)
      node.inputs[k], node.substitutes = regions.moved(node.inputs[k], copy), node.substitutes or {}
      node.substitutes[buffer.number] = copy.number
    elseif pass.lengths[buffer] then
      buffer.is_kept = true
    end
  end
  table.insert(pass.placed, node)
end

-- Adds to the buffers those of the copies. A result that is to be kept, and not computed again by the planner, gets
-- `is_kept`; and a node that no longer does just what its call says gets `substitutes`: for the number of each
-- buffer that it no longer reads, that of the copy.
---@param buffers fusion.Buffer[]
---@param nodes fusion.Node[]
---@return fusion.Node[]
return function(buffers, nodes)
  local passes, writes = {}, {}
  for place, node in ipairs(nodes) do
    if node.call.is_backward then
      if not (passes[1] and passes[#passes].last == place - 1) then passes[#passes + 1] = { first = place } end
      passes[#passes].last = place
    end
  end
  if #passes == 0 then return nodes end
  for place, node in ipairs(nodes) do
    for _, target in ipairs(node.targets) do
      writes[target.buffer] = writes[target.buffer] or {}
      table.insert(writes[target.buffer], place)
    end
  end
  local placed, done = {}, 0
  for _, pass in ipairs(passes) do
    pass.nodes, pass.buffers, pass.writes, pass.placed = nodes, buffers, writes, placed
    pass.is_fixed, pass.is_exact, pass.is_remade, pass.lengths, pass.ends, pass.copies = {}, {}, {}, {}, {}, {}
    find_fixed(pass)
    find_chains(pass, done + 1)
    cut(pass)
    find_remade(pass, done + 1)
    table.move(nodes, done + 1, pass.first - 1, #placed + 1, placed)
    for place = pass.first, pass.last do
      place_node(pass, nodes[place], pass.copies)
    end
    done = pass.last
  end
  return table.move(nodes, done + 1, #nodes, #placed + 1, placed)
end
