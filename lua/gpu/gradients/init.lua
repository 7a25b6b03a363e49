-- gpu.grad and gpu.differentiable. docs/architecture.md follows a call.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local cotangents = require "gpu.gradients.cotangents"
local gpu = require "gpu"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"
local regions = require "gpu.fusion.regions"
local tapes = require "gpu.gradients.tapes"
local trees = require "gpu.arrays.trees"
local watcher = require "gpu.gradients.watcher"

local gradients = {}
local fail, is_array, show = common.fail, core.is_array, core.show

-- ---- gpu.grad

local function check_parameter(value, path)
  if is_array(value) and operands.is_float(value.dtype) then return end
  local name = "parameters"
  for _, key in ipairs(path) do
    name = (type(key) == "string" and "%s.%s" or "%s[%s]"):format(name, key)
  end
  if is_array(value) then
    fail("gpu.grad: %s is %s, and must be of real floats: pass it after the parameters", name, value.dtype)
  end
  local advice = "make it one with gpu.array, or pass it after the parameters"
  fail("gpu.grad: %s is %s, and must be an array or a table of arrays: %s", name, show(value), advice)
end

---@param value any
---@param like gpu.Array?
---@return gpu.Array
local function check_value(value, like)
  if type(value) == "number" then
    return gpu.full({}, value, like and { dtype = operands.working_float(like), device = like.device })
  elseif not is_array(value) then
    fail("gpu.grad: the function must return an array of one element first, not %s", show(value))
  elseif value.size ~= 1 then
    local shape = operands.show_shape(value.shape)
    fail("gpu.grad: the function's value must have one element, and its shape is %s: return its sum or mean", shape)
  elseif value.dtype:find "^c" then
    fail "gpu.grad: the function's value must be real"
  end
  return value
end

-- Each is a new row-major array, and one for all the parameters that are the same view.
---@param list gpu.Array[]
---@param memories gradients.Memory[]
---@param own_regions gradients.Region[]
---@return gpu.Array[]
local function gradients_of(list, memories, own_regions)
  local found, taken, earlier = {}, {}, {}
  for k, parameter in ipairs(list) do
    local memory, region = memories[k], own_regions[k]
    earlier[memory] = earlier[memory] or {}
    for _, other in ipairs(earlier[memory]) do
      if other.dtype == region.dtype and regions.same(other, region) then found[k] = other.gradient end
    end
    if not found[k] then
      local gradient = library.as(cotangents.take(memory.shares, region) or common.zeros(parameter), region.dtype)
      local is_whole, is_pending = core.is_whole(gradient)
      if taken[core.memory(gradient)] or not (is_whole and is_pending) then gradient = gradient:clone() end
      found[k], taken[core.memory(gradient)], region.gradient = gradient, true, gradient
      table.insert(earlier[memory], region)
    end
  end
  return found
end

local function differentiate(f, parameters, ...)
  local list, memories, own_regions = {}, {}, {}
  local places, tables = trees.map(parameters, function(parameter, path)
    check_parameter(parameter, path)
    list[#list + 1] = parameter
    return #list
  end)
  local tape, scope = tapes.begin()
  local _ <close> = scope
  for k, parameter in ipairs(list) do
    local memory, region = tapes.track(tape, parameter)
    memories[k], own_regions[k], memory.parameters = memory, region, memory.parameters or {}
    table.insert(memory.parameters, region)
  end
  local results = table.pack(f(parameters, ...))
  local value = check_value(results[1], list[1])
  tapes.run_backward(tape, value, gpu.ones(value.shape, { dtype = value.dtype, device = value.device }))
  local found = gradients_of(list, memories, own_regions)
  for _, copy in pairs(tables) do
    for key, place in pairs(copy) do
      copy[key] = found[place] or place -- a nested table stays
    end
  end
  return value, found[places] or places, table.unpack(results, 2, results.n)
end

---@param f function
---@return function
function gradients.grad(f, ...)
  if type(f) ~= "function" then error(("gpu.grad takes a function of the parameters, not %s"):format(show(f))) end
  if select("#", ...) > 0 then
    error "gpu.grad takes one function and no options, and gives another to call: write gpu.grad(f)(parameters)"
  end
  return function(...) return core.call_fused(differentiate, f, ...) end
end

-- ---- gpu.differentiable

-- Fails unless each tracked array in the argument has a gradient of its shape.
local function check_gradient(call, argument, gradient, place)
  if gradient == false then return end
  if call.wants[argument] then
    if not (is_array(gradient) and regions.same_list(gradient.shape, argument.shape)) then
      common.fail_at(
        call.line,
        "gpu.differentiable: backward must give an array of shape %s for argument %d, or false for zeros, and gave %s",
        operands.show_shape(argument.shape),
        place,
        is_array(gradient) and "one of shape " .. operands.show_shape(gradient.shape) or show(gradient)
      )
    end
  elseif type(argument) == "table" and type(gradient) == "table" then
    for key, item in next, gradient do
      check_gradient(call, rawget(argument, key), item, place)
    end
  end
end

-- A result must have memory of its own, or its gradient would be taken for that of the array that it shares it with.
local function with_own_memory(arguments, ...)
  local results, taken = table.pack(...), {}
  for _, array in ipairs(core.list_arrays({}, arguments)) do
    taken[core.memory(array)] = true
  end
  for k = 1, math.max(results.n, 1) do
    local result = results[k]
    if not is_array(result) then
      local advice = "for a sum, write a:sum { keep = true }"
      fail("gpu.differentiable: forward must return arrays, and result %d is %s: %s", k, show(result), advice)
    end
    local is_shared = taken[core.memory(result)] or not core.is_whole(result)
    for _, tape in ipairs(tapes.stack) do
      is_shared = is_shared or tape.memories[core.memory(result)] ~= nil
    end
    results[k], taken[core.memory(result)] = is_shared and result:clone() or result, true
  end
  return table.unpack(results, 1, results.n)
end

---@param forward function
---@param backward function
---@return function
function gradients.differentiable(forward, backward, ...)
  if type(forward) ~= "function" or type(backward) ~= "function" or select("#", ...) > 0 then
    error(
      ("gpu.differentiable takes two functions, forward and backward, not %s and %s"):format(
        show(forward),
        show(backward)
      )
    )
  end
  local rule = { is_scripts = true }
  function rule.backward(call, ...)
    -- They are read-only, since other calls may share them.
    local given, results = {}, { table.unpack(call.results) }
    for k, result in ipairs(results) do
      given[k] = (call.gradients[k] or common.zeros(result)):broadcast(result.shape)
    end
    local found =
      table.pack(backward(#results == 1 and given[1] or given, #results == 1 and results[1] or results, ...))
    for k = 1, select("#", ...) do
      check_gradient(call, select(k, ...), found[k], k)
    end
    return table.unpack(found, 1, found.n)
  end
  local function sealed(...) return with_own_memory({ ... }, forward(...)) end
  return function(...)
    if not watcher.is_tracked(...) then return forward(...) end
    return watcher.apply_sealed("gpu.differentiable", rule, sealed, ...)
  end
end

return gradients
