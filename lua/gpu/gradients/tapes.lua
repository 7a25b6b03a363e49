-- What gpu.grad notes while its function runs, and the backward pass over that. Calls of gpu.grad nest, so there is a
-- stack of tapes. An array is *tracked* by a tape if its memory depends on that tape's parameters.
local byproducts = require "gpu.gradients.byproducts"
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local cotangents = require "gpu.gradients.cotangents"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"

local tapes = {}
local memory_of, region_of, list_arrays, overlap = core.memory, core.region, core.list_arrays, common.overlap

-- How an operation is differentiated. In its simplest form it lists a function for each argument, which takes the
-- result's gradient, the result and the arguments, and gives that argument's gradient. Only those that are needed are
-- called. A gradient may have any float dtype, and the shape to which the argument was broadcast; `false` means zeros.
---@class gradients.Rule
---@field [integer] fun(g: any, y: any, ...: any): any
---@field is_flat boolean? the results are not tracked
--- In place of the list: gives the gradients of all the arguments, with a table of them for a table. Leaving out one
--- that is wanted is an error at the call's line.
---@field backward (fun(call: gradients.Call, ...: any): ...)?
--- Runs in place of the operation, and unwatched. It gives a list of the results, all arrays, and then any values that
--- `backward` needs. It never sees an `out`.
---@field forward (fun(...: any): gpu.Array[], ...)?
--- The operation written in others, which are differentiated in its place. With a `backward` too, it serves only for
--- second derivatives. For a composed operation, `true` means its own function.
---@field composed (function|true)?
--- It only moves, negates or sums the gradient, and reads nothing else. So a gradient that is held in 16 bits stays so.
---@field is_exact boolean?
---@field widens boolean? it takes a gradient that is held in 16 bits as it is
---@field is_scripts boolean? its `backward` is, and so may write or free what other derivatives need
---@field is_elementwise boolean? set from the row
---@field writes boolean? its result is its first argument, which it overwrites whole
---@field takes_out boolean? `out` is left among its options, and is its result

---@class gradients.Call
---@field gradients table<integer, gpu.Array> by result, of its shape and dtype; nil for one that nothing has used
---@field results gpu.Array[]
---@field saved any[] what `forward` gave after the results
---@field wants table<gpu.Array, gradients.Region> has the arrays among the arguments whose gradients are needed
---@field line string as core.user_line gives it
---@field memories table<lightuserdata, gradients.Memory> its tape's

---@class gradients.Entry: gradients.Call
---@field name string
---@field rule gradients.Rule
---@field time integer
---@field arguments table packed
---@field arrays gpu.Array[] all that it holds
---@field outputs gradients.Output[]

---@class gradients.Output
---@field place integer? among the results, unless it was only saved
---@field memory gradients.Memory
---@field region gradients.Region
---@field overwrites boolean?

---@class gradients.Memory
---@field regions gradients.Region[] those that are tracked
---@field parameters gradients.Region[]?
---@field shares gradients.Share[]
---@field array gpu.Array keeps the memory's key from being used again

---@class gradients.Tape
---@field memories table<lightuserdata, gradients.Memory>
---@field known table<gpu.Array, gradients.Region> arrays that have proved to be tracked
---@field entries gradients.Entry[]
---@field byproducts table<lightuserdata, gradients.Byproduct[]>
---@field seal gradients.Seal? while a function runs whose derivative is given

---@class gradients.Seal
---@field name string
---@field allowed table<lightuserdata, boolean> the memory of its arguments
---@field wanted table<gradients.Tape, table>? the tapes that are to know its byproducts

---@type gradients.Tape[]
local stack = {}
tapes.stack = stack

-- These last as long as the outermost gpu.grad. The clock counts entries.
-- `given` has the gradients that the script's own derivatives have returned, by their memory.
local depth, clock, writes, held, freed, given = 0, 0, {}, {}, {}, {}

-- While a derivative is being worked out: its entry, and the writes since then to the memory of its arrays.
local spoiled, in_hand

-- ---- Scopes

local RESTORES = {}
for _, was in ipairs { true, false } do
  RESTORES[was] = setmetatable({}, { __close = function() core.watch(was) end })
end

-- Gives a value to be closed.
---@param on boolean
---@return table
function tapes.watching(on) return RESTORES[core.watch(on)] end

-- Gives a value to be closed.
---@param f function
---@return table
function tapes.on_close(f) return setmetatable({}, { __close = f }) end

-- Pushes a tape. The second result is to be closed.
---@return gradients.Tape, table
function tapes.begin()
  local tape, count, was_watched =
    { memories = {}, entries = {}, known = {}, byproducts = {} }, #stack, core.watch(true)
  local outer_spoiled, outer_in_hand = spoiled, in_hand
  stack[count + 1], depth = tape, depth + 1
  return tape,
    tapes.on_close(function()
      core.watch(was_watched)
      stack[count + 1], depth, spoiled, in_hand = nil, depth - 1, outer_spoiled, outer_in_hand
      if depth > 0 then return end
      local arrays = freed
      clock, writes, held, freed, given = 0, {}, {}, {}, {}
      for _, array in ipairs(arrays) do
        array:free()
      end
    end)
end

-- ---- Memory

---@param list gradients.Region[]
---@param region gradients.Region
---@return gradients.Region?
local function find_overlap(list, region)
  for k = #list, 1, -1 do
    if overlap(list[k], region) then return list[k] end
  end
  return nil
end

---@param tape gradients.Tape
---@param region gradients.Region
---@param is_written boolean?
---@return boolean
function tapes.tracks(tape, region, is_written)
  local memory, seal = tape.memories[region.buffer], tape.seal
  local found = memory and find_overlap(memory.regions, region)
  if not found then return false end
  if seal and is_written then
    common.fail("%s: the function may not write to an array that is being differentiated: make a new one", seal.name)
  elseif seal and not seal.allowed[region.buffer] then
    local advice = "pass it as an argument, or capture a:detach()"
    common.fail("%s: the function captures an array that is being differentiated: %s", seal.name, advice)
  elseif found.dtype ~= region.dtype and not seal then
    common.fail "bitcast has no derivative: to leave the derivative behind on purpose, write a:detach():bitcast(dtype)"
  end
  return not seal
end

-- Those of the arrays that the tape tracks, with their regions; nil if there is none.
---@param tape gradients.Tape
---@param arrays gpu.Array[]
---@return table<gpu.Array, gradients.Region>?
function tapes.tracked(tape, arrays)
  local found, memories, known = nil, tape.memories, tape.known
  for k = 1, #arrays do
    local array = arrays[k]
    local region = known[array] or memories[memory_of(array)] and region_of(array)
    if region and (known[array] and not tape.seal or tapes.tracks(tape, region)) then
      found = found or {}
      found[array], known[array] = region, region
    end
  end
  return found
end

-- Starts to track an array. The last result says whether any of it was tracked before.
---@param tape gradients.Tape
---@param array gpu.Array
---@return gradients.Memory, gradients.Region, boolean
function tapes.track(tape, array)
  local region = region_of(array)
  local memory = tape.memories[region.buffer]
  local was_tracked = memory ~= nil and find_overlap(memory.regions, region) ~= nil
  if memory then
    memory.regions[#memory.regions + 1] = region
  else
    memory = { regions = { region }, shares = {}, array = array }
    tape.memories[region.buffer] = memory
  end
  tape.known[array] = region.size > 0 and region or nil
  return memory, region, was_tracked
end

-- Before any write.
---@param region gradients.Region
function tapes.note_write(region)
  for _, gradient in ipairs(given[region.buffer] or {}) do
    if overlap(gradient, region) then
      common.fail "this write spoils a gradient that `backward` has returned before: make a new array each time"
    end
  end
  for _, tape in ipairs(stack) do
    local memory = tape.memories[region.buffer]
    if memory and memory.parameters and find_overlap(memory.parameters, region) then
      common.fail "a parameter cannot be written inside gpu.grad: update it after the call, or write to a:clone()"
    end
    if tape.seal then tapes.tracks(tape, region, true) end
  end
  local list = writes[region.buffer] or {}
  list[#list + 1], writes[region.buffer] = { region = region, time = clock, line = core.user_line() }, list
end

-- Whether a derivative may still need the array, which is then freed after the backward pass.
---@param array gpu.Array
---@return boolean
function tapes.defers_free(array)
  local is_held = held[memory_of(array) or false]
  freed[#freed + 1] = is_held and array or nil
  return is_held
end

-- Whether reads must be shown to check_read.
---@return boolean
function tapes.has_spoiled() return spoiled ~= nil end

-- A write is wrong only if a derivative reads what was there before, so that is when it is found out.
---@param region gradients.Region
function tapes.check_read(region)
  for _, write in ipairs(spoiled and spoiled[region.buffer] or {}) do
    if overlap(write.region, region) then
      common.fail_at(
        write.line,
        "this write spoils an array that the derivative of %s at %s needs: make a new array instead",
        in_hand.name:gsub("^__", ""),
        in_hand.line:sub(1, -3)
      )
    end
  end
end

-- ---- Entries

local NONE = {}

-- The script may change its tables after the call, so those in this one are replaced by copies.
local function snapshot(value, level)
  for key, item in next, value do
    if type(item) == "table" and level < core.deepest_table and not getmetatable(item) then
      local copy = {}
      for own, entry in next, item do
        copy[own] = entry
      end
      value[key] = snapshot(copy, level + 1)
    end
  end
  return value
end

-- Starts to track what a call has made.
---@return gradients.Output[]
local function outputs_of(tape, name, results, extras)
  local outputs = {}
  for k = 1, #results do
    local dtype = core.is_array(results[k]) and results[k].dtype
    if dtype and operands.is_float(dtype) then
      local memory, region, was_tracked = tapes.track(tape, results[k])
      outputs[#outputs + 1] = { place = k, memory = memory, region = region, overwrites = was_tracked }
    elseif dtype and dtype:find "^c" then
      common.fail("%s: gpu.grad does not differentiate complex numbers", name)
    end
  end
  -- What was saved depends on the parameters too, so a second derivative that went through it would be wrong.
  for _, extra in ipairs(extras) do
    if operands.is_float(extra.dtype) and not tape.memories[memory_of(extra)] then
      local memory, region = tapes.track(tape, extra)
      outputs[#outputs + 1] = { memory = memory, region = region }
    end
  end
  return outputs
end

-- Notes a call that has just been made, on each tape for which `wanted` has its tracked arguments.
---@param name string
---@param rule gradients.Rule
---@param wanted table<gradients.Tape, table<gpu.Array, gradients.Region>>
---@param arguments table which the entry takes over
---@param arrays gpu.Array[] among those; likewise
---@param results any[]
---@param saved any[]?
function tapes.add_entry(name, rule, wanted, arguments, arrays, results, saved)
  local line, extras = core.user_line(), saved and list_arrays({}, saved) or NONE
  list_arrays(arrays, results, saved)
  arguments, clock = snapshot(arguments, 0), clock + 1
  for k = 1, #arrays do
    held[memory_of(arrays[k])] = true
  end
  for tape, wants in pairs(wanted) do
    tape.entries[#tape.entries + 1] = {
      name = name,
      rule = rule,
      line = line,
      time = clock,
      arguments = arguments,
      arrays = arrays,
      outputs = outputs_of(tape, name, results, extras),
      results = results,
      saved = saved or NONE,
      gradients = NONE,
      wants = wants,
      memories = tape.memories,
    }
  end
end

-- ---- The backward pass

---@return table<lightuserdata, table[]>?
local function writes_since(entry)
  local found
  for k = 1, next(writes) and #entry.arrays or 0 do
    local key = memory_of(entry.arrays[k])
    local list = writes[key]
    if list and list[#list].time >= entry.time and not (found and found[key]) then
      local first = #list
      while first > 1 and list[first - 1].time >= entry.time do
        first = first - 1
      end
      found = found or {}
      found[key] = table.move(list, first, #list, 1, {})
    end
  end
  return found
end

-- Takes away the gradient that later calls have given a wanted argument, if any. The rule must add it to its own.
---@param call gradients.Call
---@param argument gpu.Array
---@return gpu.Array?
function tapes.withdraw(call, argument)
  local region = call.wants[argument]
  return cotangents.withdraw(call.memories[region.buffer].shares, region)
end

-- Walks an argument and its gradient together.
local function hand_on(tape, entry, argument, gradient, place, level)
  local region = entry.wants[argument]
  if gradient == false then return end
  if region and not core.is_array(gradient) then
    local advice = "to leave the derivative behind on purpose, pass a:detach()"
    place = type(place) == "number" and "argument " .. place or place
    common.fail_at(entry.line, "%s has no derivative with respect to %s: %s", entry.name, place, advice)
  elseif region then
    if spoiled then tapes.check_read(region_of(gradient)) end
    if entry.rule.is_scripts then
      local own = region_of(gradient)
      given[own.buffer], held[own.buffer], own.array = given[own.buffer] or {}, true, gradient
      table.insert(given[own.buffer], own)
    end
    local memory = tape.memories[region.buffer]
    cotangents.add(memory.shares, region, gradient, memory.parameters ~= nil)
  elseif entry.rule.is_scripts and core.is_array(argument) and core.is_array(gradient) then
    -- An argument that is given a gradient was read, and is no scratch memory.
    local byproduct = memory_of(argument) and byproducts.find(tape, region_of(argument))
    if byproduct then byproducts.refuse(byproduct, entry.line) end
  elseif type(argument) == "table" and level <= core.deepest_table then
    local gradients = type(gradient) == "table" and gradient or {}
    for key, item in next, argument do
      if type(item) ~= "number" then
        hand_on(tape, entry, item, gradients[key], type(key) == "string" and key or place, level + 1)
      end
    end
  end
end

local function widened(x)
  local dtype = core.is_array(x) and x.dtype
  return dtype and operands.is_float(dtype) and core.element_bytes[dtype] < 4 and x:astype "f32" or x
end

-- The gradients of the entry's arguments, by its rule.
---@return table
local function derive(entry)
  local rule, arguments = entry.rule, entry.arguments
  if rule.backward then return { rule.backward(entry, table.unpack(arguments, 1, arguments.n)) } end
  local values, gradients = { entry.results[1], table.unpack(arguments, 1, arguments.n) }, {}
  -- A formula of several steps would round at each. A conversion that nothing uses costs nothing, but counts as a read.
  if rule.is_elementwise and not (rule.is_exact or spoiled) then
    for k = 1, arguments.n + 1 do
      values[k] = widened(values[k])
    end
  end
  for k = 1, #rule do
    if entry.wants[arguments[k]] then
      gradients[k] = rule[k](entry.gradients[1], table.unpack(values, 1, arguments.n + 1))
    end
  end
  return gradients
end

local function step_back(tape, entry)
  core.blame(entry.line, true)
  entry.gradients = {}
  for _, output in ipairs(entry.outputs) do
    local memory = output.memory
    local gradient = cotangents.take(memory.shares, output.region, output.overwrites)
    if gradient and not output.place then common.fail_at(entry.line, "%s has no second derivative", entry.name) end
    if gradient then
      local stays = entry.rule.is_exact or entry.rule.widens
      entry.gradients[output.place] = stays and gradient or library.as(gradient, output.region.dtype)
    end
    if memory.regions[1] == output.region then tape.memories[output.region.buffer] = nil end
  end
  if not next(entry.gradients) then return end
  local outer_spoiled, outer_in_hand = spoiled, in_hand
  spoiled, in_hand = writes_since(entry), entry
  core.watch(spoiled ~= nil or stack[1] ~= nil or entry.rule.is_scripts == true)
  local gradients = derive(entry)
  for k = 1, entry.arguments.n do
    hand_on(tape, entry, entry.arguments[k], gradients[k], k, 1)
  end
  spoiled, in_hand = outer_spoiled, outer_in_hand
  core.watch(stack[1] ~= nil)
end

-- Pops the tape, so that only those outside it watch, and leaves the shares of its parameters in their memories.
---@param tape gradients.Tape
---@param value gpu.Array
---@param seed gpu.Array
function tapes.run_backward(tape, value, seed)
  stack[#stack], tape.known = nil, {}
  local region, entries = region_of(value), tape.entries
  if tapes.tracks(tape, region) then cotangents.add(tape.memories[region.buffer].shares, region, seed) end
  local _ <close> = tapes.on_close(function() core.blame() end)
  for k = #entries, 1, -1 do
    step_back(tape, entries[k])
    entries[k] = nil
  end
end

return tapes
