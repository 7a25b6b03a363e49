-- Turns each step into launches: functions that queue its work, given the arrays of the buffers.
local Bindings = require "gpu.fusion.bindings"
local core = require "gpu.core"
local elementwise = require "gpu.arrays.elementwise"
local expressions = require "gpu.fusion.expressions"
local finishing = require "gpu.fusion.finishing"
local gpu = require "gpu"
local operations = require "gpu.operations"
local regions = require "gpu.fusion.regions"
local remembering = require "gpu.fusion.remembering"
local tiles = require "gpu.fusion.tiles"
local write_source = require "gpu.fusion.source"

local bind, pack = core.bind, Bindings.pack

local LARGE = { cpu = 1 << 15, gpu = 1 << 20 } -- from here on, elementwise work on several axes is worth fitted tiles
local SMALL = 1 << 23 -- up to here, it shares a launch with its neighbours
local MOST_MULTIPLIERS = 128
local LEAST_REPACKED = { cpu = 1 << 19, gpu = 1 << 22 } -- the work that is worth a launch to transpose a small operand

---@class fusion.Launch
---@field nodes fusion.Node[]
---@field reason string?
---@field reads fusion.Region[] these and the next need only their buffers, and for gpu.explain their shapes
---@field writes fusion.Region[]
---@field makes_results boolean? it gives its new buffers their memory itself
---@field is_extra boolean? a copy that the planner has added for those nodes
---@field run fun(arrays: gpu.Array[])
---@field in_place { load: fusion.Buffer, store: fusion.Buffer }[]? pairs that it would let have the same memory
---@field program fusion.Program? if it may share a launch

-- What steps may add to the plan.
---@class fusion.Additions
---@field launches fusion.Launch[]
---@field guards integer[][]
---@field new_scratch fun(like: fusion.Buffer, shape: integer[]): fusion.Buffer

---@type table<string, fun(step: any, plan: fusion.Additions)>
local LAUNCHERS = {}

local function add(plan, step, launch)
  launch.nodes, launch.reason = step.nodes, launch.reason or step.reason
  table.insert(plan.launches, launch)
end

local function only_regions(list, found)
  found = found or {}
  for _, x in ipairs(list) do
    found[#found + 1] = type(x) == "table" and x.buffer and x or nil
  end
  return found
end

function LAUNCHERS.nothing() end

-- ---- Calls, as they would have run unfused

-- Gives a function from the arrays to the arguments of the node's call.
---@param node fusion.Node
---@return fun(arrays: gpu.Array[]): ...
local function arguments_of(node)
  local position, substitutes = node.call.position, node.substitutes
  if not substitutes then
    return function(arrays) return core.arguments(arrays, position) end
  end
  local numbers = {}
  for _, x in ipairs(only_regions(node.targets, only_regions(node.inputs))) do
    numbers[x.buffer.number] = x.buffer.number
  end
  for number, copy in pairs(substitutes) do
    numbers[number] = copy
  end
  return function(arrays)
    local own = {}
    for number, source in pairs(numbers) do
      own[number] = arrays[source]
    end
    return core.arguments(own, position)
  end
end

local function add_call(plan, step, call, reads, writes)
  local name, arguments = call.name, arguments_of(step.nodes[1])
  local operation = name:find "^__" and operations[name] or gpu[name] or core[name]
  local numbers, skipped = {}, #call.targets
  for k, result in ipairs(call.results) do
    numbers[k] = result.buffer.number
  end
  local function run(arrays)
    local results = { operation(arguments(arrays)) }
    for k = 1, #numbers do
      arrays[numbers[k]] = results[skipped + k]
    end
  end
  add(plan, step, { reads = reads, writes = writes, run = run, makes_results = true })
end

function LAUNCHERS.call(step, plan)
  local node = step.nodes[1]
  step.reason = step.reason or ("this %s runs by itself"):format((node.call.name:gsub("^__", "")))
  add_call(plan, step, node.call, node.inputs, node.targets)
end

LAUNCHERS.norm = LAUNCHERS.call

local function add_copy(plan, step, to, from, reason)
  local packed = pack { to, from }
  add(plan, step, {
    reads = { from },
    writes = { to },
    reason = reason,
    is_extra = true,
    run = function(arrays) gpu.copy(bind(arrays, packed)) end,
  })
end

-- ---- Groups

local kernels = setmetatable({}, { __mode = "k" })

---@param f function of the block ids and the arguments
---@return gpu.Kernel
local function kernel_of(f)
  kernels[f] = kernels[f]
    or gpu.kernel(function(...) f(gpu.bid(1), gpu.bid(2), gpu.bid(3), ...) end, { name = "fused" })
  return kernels[f]
end

-- The call, if the group is all of one and nothing else. The library's own kernel for it is likely to be the better.
local function sole_call(group)
  local call, seen, count = group.nodes[1].call, {}, 0
  for _, node in ipairs(group.nodes) do
    if node.call ~= call or node.substitutes then return nil end
    count, seen[node] = count + (seen[node] and 0 or 1), true
  end
  local target = call.results[1] or call.targets[1]
  return count == call.node_count and #group.stores == 1 and group.stores[1].region.buffer == target.buffer and call
    or nil
end

local function region_over(group, buffer, access, order)
  local region = { buffer = buffer, offset = access.offset, shape = {}, strides = {} }
  for k, axis in ipairs(order) do
    region.shape[k], region.strides[k] = group.extents[axis], access.strides[axis] or 0
  end
  return region
end

local function footprint_of(group, buffer, access)
  local axes = {}
  for axis in pairs(access.strides) do
    axes[#axes + 1] = group.pickers[axis] == nil and axis or nil
  end
  return region_over(group, buffer, access, axes)
end

-- The elementwise operations' own kernels know best how to cover awkward shapes and strides.
local function run_as_elementwise(group)
  local f, operands = expressions.elementwise(group, {})
  local all = {}
  for k, store in ipairs(group.stores) do
    all[k] = region_over(group, store.buffer or store.value.buffer, store.access or store.value.access, group.axes)
  end
  for _, x in ipairs(operands) do
    all[#all + 1] = x.operand and x or region_over(group, x.buffer, x.access, group.axes)
  end
  local count, packed = #group.stores, pack(all)
  return function(arrays) elementwise.launch("fused", f, "zeros", count, bind(arrays, packed)) end
end

-- A small operand that is read many times, across its memory, is first copied to lie along the tile.
local function repack(group, plan, loads, chosen, work)
  local innermost = chosen.order[#chosen.order]
  for _, load in ipairs(loads) do
    local stride, axes = math.abs(load.access.strides[innermost] or 0), {}
    for _, axis in ipairs(chosen.order) do
      axes[#axes + 1] = load.access.strides[axis] and axis or nil
    end
    local from = region_over(group, load.buffer, load.access, axes)
    local is_scattered = stride > (group.device == "cpu" and 1 or 4) and not load.window and group:is_plain(load.access)
    if is_scattered and work >= 64 * regions.size(from.shape) then
      local to = {
        buffer = plan.new_scratch(load.buffer, from.shape),
        offset = 0,
        shape = from.shape,
        strides = regions.row_major(from.shape),
      }
      add_copy(plan, group, to, from, "it lays an operand out for the next kernel")
      load.buffer, load.access = to.buffer, { offset = 0, strides = {} }
      for k, axis in ipairs(axes) do
        load.access.strides[axis] = to.strides[k]
      end
    end
  end
end

local function is_elementwise(group)
  for _, node in ipairs(group.nodes) do
    if node.kind ~= "map" then return false end
  end
  return not group.has_windows
end

-- For an elementwise group: the new buffers of which it reads each element only for the one in that place of another.
local function find_in_place(group, loads)
  local found, is_stored = {}, {}
  for _, store in ipairs(group.stores) do
    is_stored[store.value.buffer] = true
  end
  for _, store in ipairs(group.stores) do
    local to = store.value.buffer
    for _, load in ipairs(to.is_new and not store.buffer and loads or {}) do
      local from = load.buffer
      local is_alike = from.is_new and from.dtype == to.dtype and regions.size(from.shape) == regions.size(to.shape)
      local is_read_once = #group.loads[from] == 1 and not is_stored[from]
      if is_alike and is_read_once and group.same_access(load.access, store.value.access) then
        found[#found + 1] = { load = from, store = to }
      end
    end
  end
  return found
end

---@param group fusion.Group
---@param plan fusion.Additions
function LAUNCHERS.group(group, plan)
  local loads, call = finishing.loads(group), sole_call(group)
  local work = 1
  for _, axis in ipairs(group.axes) do
    work = work * group.extents[axis]
  end
  local is_small = #group.reductions == 0 and work <= SMALL and group.device ~= "cpu"
  if call and not is_small then
    local reads = {}
    for _, node in ipairs(group.nodes) do
      for _, x in ipairs(only_regions(node.inputs)) do
        reads[#reads + 1] = not x.buffer.is_scratch and x or nil
      end
    end
    return add_call(plan, group, call, reads, { group.stores[1].region })
  end

  finishing.merge_axes(group, loads)
  local copies = finishing.stage_stores(group, loads, plan.new_scratch)
  finishing.find_windows(group, loads, plan.guards)
  local launch =
    { reads = {}, writes = {}, reason = copies[1] and "it writes over what other blocks read, and so goes by a copy" }
  if #group.axes > 1 and work >= (LARGE[group.device] or LARGE.gpu) and is_elementwise(group) then
    launch.run = run_as_elementwise(group)
  else
    local chosen = tiles.choose(group, loads, finishing.accesses(group, loads))
    if chosen.repeats and work >= (LEAST_REPACKED[group.device] or LEAST_REPACKED.gpu) then
      repack(group, plan, loads, chosen, work)
    end
    local program = write_source(group, chosen, loads)
    local kernel, grid, packed = kernel_of(program.f), program.grid, program.bindings:packed()
    launch.run = function(arrays) kernel:launch(grid, bind(arrays, packed)) end
    launch.program = is_small and chosen.warps == tiles.USUAL_WARPS and program or nil
  end
  if work > SMALL and is_elementwise(group) then launch.in_place = find_in_place(group, loads) end
  local seen = {}
  for _, load in ipairs(loads) do
    launch.reads[#launch.reads + 1] = not seen[load.window] and footprint_of(group, load.buffer, load.access) or nil
    seen[load.window or load] = true
  end
  for k, store in ipairs(group.stores) do
    launch.writes[k] = store.access and footprint_of(group, store.buffer, store.access) or store.region
  end
  add(plan, group, launch)
  for _, copy in ipairs(copies) do
    add_copy(plan, group, copy.to, copy.from, "it is that copy")
  end
end

-- ---- Products, attention and convolutions

-- A product's operand says by an extent of 1 that it repeats.
local function narrowed(operands)
  local list = {}
  for k, x in ipairs(operands) do
    list[k] = x.operand and x or { buffer = x.buffer, offset = x.offset, shape = {}, strides = x.strides }
    for axis, extent in ipairs(x.shape or {}) do
      list[k].shape[axis] = x.strides[axis] == 0 and 1 or extent
    end
  end
  return list
end

local multipliers = remembering(MOST_MULTIPLIERS)

-- Products of one kind share a function, and so its recipes. It keeps alive the two that are its key.
---@param epilogue function?
---@param prologue function?
---@return function
local function multiplier(epilogue, prologue)
  local key, multiply = ("%p %p"):format(epilogue, prologue), require "gpu.kernels.matmul.fused"
  local function run(a, bs, outs, tf32, after, before, weight, eps)
    -- stylua: ignore
    multiply {
      a = a, bs = bs, outs = outs, tf32 = tf32, norm = eps and { weight = weight, eps = eps },
      epilogue = epilogue, operands = after, prologue = prologue, prologue_operands = before,
    }
  end
  return multipliers:get(key) or multipliers:put(key, core.with_recipes(run, true))
end

function LAUNCHERS.product(step, plan)
  local first, epilogue, prologue, norm = step.sources[1], step.epilogue, step.prologue, step.norm
  step.reason = step.reason or "a product joins only a kernel of elementwise work that alone reads its result"
  if #step.nodes == 1 then return LAUNCHERS.call(step, plan) end
  local bs, outs = {}, epilogue and epilogue.outs or {}
  for k, node in ipairs(step.sources) do
    bs[k] = node.inputs[2]
    if not epilogue then outs[k] = node.targets[1] end
  end
  local lists = {
    { step.a or first.inputs[1], norm and norm.inputs[2] },
    bs,
    narrowed(epilogue and epilogue.operands or {}),
    narrowed(prologue and prologue.operands or {}),
  }
  local reads, packed = {}, {}
  for k, list in ipairs(lists) do
    packed[k] = pack(list)
    only_regions(list, reads)
  end
  local multiply, packed_outs = multiplier(epilogue and epilogue.f, prologue and prologue.f), pack(outs)
  local tf32, eps, has_epilogue, has_prologue = first.tf32, norm and norm.eps, epilogue ~= nil, prologue ~= nil
  local function run(arrays)
    local a, weight = bind(arrays, packed[1])
    local after = has_epilogue and { bind(arrays, packed[3]) } or nil
    local before = has_prologue and { bind(arrays, packed[4]) } or nil
    multiply(a, { bind(arrays, packed[2]) }, { bind(arrays, packed_outs) }, tf32, after, before, weight, eps)
  end
  add(plan, step, { reads = reads, writes = outs, run = run })
end

function LAUNCHERS.attention(step, plan)
  local node, epilogue, attend = step.sources[1], step.epilogue, require "gpu.kernels.attention.fused"
  local arguments, f, operands, outs = arguments_of(node), epilogue.f, pack(epilogue.operands), pack(epilogue.outs)
  local function run(arrays)
    local q, k, v, options = arguments(arrays)
    attend {
      q = q,
      k = k,
      v = v,
      options = options,
      epilogue = f,
      operands = { bind(arrays, operands) },
      outs = { bind(arrays, outs) },
    }
  end
  add(
    plan,
    step,
    { reads = only_regions(epilogue.operands, only_regions(node.inputs)), writes = epilogue.outs, run = run }
  )
end

function LAUNCHERS.conv(step, plan)
  local node, epilogue, jobs = step.sources[1], step.epilogue, require "gpu.kernels.conv.jobs"
  local arguments, f, convolve = arguments_of(node), epilogue.f, require "gpu.kernels.conv.convolve"
  local operands, outs = pack(narrowed(epilogue.operands)), pack(epilogue.outs)
  local function run(arrays)
    local job = jobs(arguments(arrays))
    job.epilogue, job.operands, job.outs = f, { bind(arrays, operands) }, { bind(arrays, outs) }
    convolve(job)
  end
  local reads = only_regions(epilogue.operands, only_regions(node.inputs))
  add(plan, step, { reads = reads, writes = epilogue.outs, run = run })
end

---@param step fusion.Step
---@param plan fusion.Additions
return function(step, plan) LAUNCHERS[step.kind](step, plan) end
