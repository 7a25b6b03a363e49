-- Joins the steps round matrix products, attention and convolutions to them: elementwise work on their results, what
-- prepares a thin product's left operand, and other products of that operand.
local expressions = require "gpu.fusion.expressions"
local finishing = require "gpu.fusion.finishing"
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"

local MOST_SIBLINGS, MOST_OPERANDS = 3, 12
local FARTHEST = 16 -- the most steps that one is moved past
local THIN = 16
local TAKE_EPILOGUES = lists.set_of_words "attention conv" -- the calls that do, beside products

-- The access as a region of that shape, in which `place` says where each point of the group is.
---@param group fusion.Group
---@param place fusion.Access
---@param shape integer[]
---@param value fusion.Value
---@return fusion.Region?
local function as_region(group, place, shape, value)
  local units, strides, access = regions.row_major(shape), {}, value.access
  for _, axis in ipairs(group.axes) do
    local k, step, stride = 1, place.strides[axis], access.strides[axis] or 0
    if not step or step < 0 then return nil end
    while units[k] > step do
      k = k + 1
    end
    local multiple = step // units[k]
    local fits = step % units[k] == 0 and multiple * group.extents[axis] <= shape[k] and stride % multiple == 0
    if not fits or strides[k] and strides[k] * multiple ~= stride then return nil end
    strides[k] = stride // multiple
  end
  for k = 1, #shape do
    strides[k] = strides[k] or 0
  end
  return { buffer = value.buffer, offset = access.offset, shape = shape, strides = strides }
end

-- For a group of elementwise nodes, whose stores overlap no load but their own: its function of the tiles of `first`,
-- its other operands, and its stores.
---@param group fusion.Group
---@param first fusion.Value[]
---@param place fusion.Access
---@param shape integer[]
---@return { f: function, operands: any[], outs: fusion.Region[] }?
local function as_function(group, first, place, shape)
  for _, node in ipairs(group.nodes) do
    if node.kind ~= "map" then return nil end
  end
  if group.array_count > MOST_OPERANDS then return nil end
  local f, operands = expressions.elementwise(group, first)
  local outs = {}
  for k, store in ipairs(group.stores) do
    outs[k] = as_region(group, place, shape, store.value)
    if not outs[k] then return nil end
  end
  for k, x in ipairs(operands) do
    operands[k] = x.operand and x or as_region(group, place, shape, x)
    if not operands[k] then return nil end
    for _, out in ipairs(outs) do
      if out.buffer == operands[k].buffer and not regions.same(out, operands[k]) then return nil end
    end
  end
  return { f = f, operands = operands, outs = outs }
end

-- Whether none of these regions is written by the steps from one place to another.
---@param steps fusion.Step[]
---@param first integer
---@param last integer
---@param inputs fusion.Region[]
---@return boolean
local function stay_unchanged(steps, first, last, inputs)
  if last - first > FARTHEST then return false end
  local read = {}
  for _, x in ipairs(inputs) do
    read[x.buffer or x] = true
  end
  for k = first, last do
    for _, node in ipairs(steps[k].nodes) do
      for _, target in ipairs(node.targets) do
        if read[target.buffer] then return false end
      end
    end
  end
  return true
end

local function absorb(step, other)
  lists.extend(step.nodes, other.nodes)
  other.kind, other.nodes = "nothing", {}
end

local function are_siblings(a, b)
  local x, y = a.inputs[1], b.inputs[1]
  return x.buffer == y.buffer and regions.same(x, y) and a.tf32 == b.tf32
end

-- The product or such call whose result only this load reads.
---@param load fusion.Value
---@return fusion.Node?
local function sole_source(load)
  local buffer = load.buffer
  if not buffer.is_new or buffer.is_wanted or #buffer.writes > 1 or #buffer.readers > 1 then return nil end
  local node = buffer.writes[1]
  return (node.kind == "product" or TAKE_EPILOGUES[node.call.name] and #node.targets == 1) and node or nil
end

---@param a fusion.Node
---@param b fusion.Node
---@return boolean
local function are_twins(a, b)
  return a.kind == "product"
    and b.kind == "product"
    and are_siblings(a, b)
    and regions.same_list(a.targets[1].shape, b.targets[1].shape)
end

-- The group becomes the product or the call, which is delayed until then.
---@param steps fusion.Step[]
---@param group fusion.Group
local function take_epilogue(steps, group)
  local sums, sources, place = {}, {}, nil
  for _, load in ipairs(finishing.loads(group)) do
    local node = sole_source(load)
    local own = node and group:place_in(load.access, node.targets[1])
    if node and own and stay_unchanged(steps, node.step.index + 1, group.index, node.inputs) then
      if not place or #sources == 1 and are_twins(node, sources[1]) and group.same_access(own, place) then
        sums[#sums + 1], sources[#sources + 1], place = load, node, own
      end
    end
  end
  local epilogue = place and as_function(group, sums, place, sources[1].targets[1].shape)
  if not epilogue then return end
  group.kind = sources[1].kind == "call" and sources[1].call.name or "product"
  group.epilogue, group.sources = epilogue, sources
  group.reason = group.reason or "a product, attention or convolution takes only elementwise work with it"
  for _, node in ipairs(sources) do
    absorb(group, node.step)
    node.step = group
  end
end

-- Later products of the same left operand are brought forward.
local function take_siblings(steps, index)
  local step = steps[index]
  for later = index + 1, math.min(index + FARTHEST, #steps) do
    local other = steps[later]
    local node = other.kind == "product" and not other.epilogue and #step.sources < MOST_SIBLINGS and other.nodes[1]
    if node and are_siblings(node, step.sources[1]) and stay_unchanged(steps, index, later, node.inputs) then
      table.insert(step.sources, node)
      absorb(step, other)
      node.step = step
    end
  end
end

-- A thin product's blocks each prepare its left operand for themselves, if nothing else reads that.
local function take_prologue(steps, index)
  local step = steps[index]
  local a = step.sources[1].inputs[1]
  local buffer = a.buffer
  local node = a.shape[1] <= THIN
    and buffer.is_new
    and not buffer.is_wanted
    and #buffer.writes == 1
    and buffer.writes[1]
  if not node or #buffer.readers ~= #step.sources then return end
  local earlier, whole = node.step, { offset = 0, shape = a.shape, strides = regions.row_major(a.shape) }
  if regions.size(a.shape) ~= regions.size(buffer.shape) or not regions.same(a, whole) then return end
  if node.kind == "norm" then
    if node.inputs[1].shape[2] ~= a.shape[2] or not stay_unchanged(steps, earlier.index + 1, index, node.inputs) then
      return
    end
    step.a, step.norm = node.inputs[1], node
    return absorb(step, earlier)
  end
  if earlier.kind ~= "group" or #earlier.stores ~= 1 then return end
  local group = earlier --[[@as fusion.Group]]
  local place, loads = group:place_in(group.stores[1].value.access, whole), finishing.loads(group)
  if not (place and stay_unchanged(steps, earlier.index + 1, index, loads)) then return end
  for _, load in ipairs(loads) do
    local left = load.buffer.dtype == buffer.dtype and as_region(group, place, a.shape, load)
    local prologue = left
      and regions.footprint(left) == regions.size(a.shape)
      and as_function(group, { load }, place, a.shape)
    if prologue then
      step.a, step.prologue = left, prologue
      return absorb(step, earlier)
    end
  end
end

-- A step that another has absorbed is left with the kind "nothing". One of the kind "product", "attention" or
-- "conv" gets its `sources`, and perhaps `epilogue`, `prologue`, `norm` and another left operand, `a`.
---@param steps fusion.Step[]
return function(steps)
  local has_any = false
  for index, step in ipairs(steps) do
    step.index, has_any = index, has_any or step.kind ~= "group"
  end
  if not has_any then return end
  for _, step in ipairs(steps) do
    if step.kind == "group" then
      take_epilogue(steps, step --[[@as fusion.Group]])
    end
  end
  for index, step in ipairs(steps) do
    if step.kind == "product" then
      step.sources = step.sources or { step.nodes[1] }
      if not step.epilogue then take_siblings(steps, index) end
      take_prologue(steps, index)
    end
  end
end
