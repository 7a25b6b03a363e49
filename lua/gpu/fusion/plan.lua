-- Makes the plan for the calls of a flush. docs/architecture.md follows the stages.
local add_launches = require "gpu.fusion.launches"
local batch = require "gpu.fusion.batches"
local core = require "gpu.core"
local expressions = require "gpu.fusion.expressions"
local join_epilogues = require "gpu.fusion.epilogues"
local lower = require "gpu.fusion.rules"
local place = require "gpu.fusion.planner"
local regions = require "gpu.fusion.regions"
local survey = require "gpu.fusion.survey"

-- All that is kept of a launch. Calls are known by their positions.
---@class fusion.PlannedLaunch
---@field run fun(arrays: gpu.Array[])
---@field makes { number: integer, shape: integer[], placement: table }[] the buffers that get their memory before it
---@field frees integer[] those whose last use it is
---@field calls integer[] in order
---@field is_extra boolean? it only copies for them
---@field blamed integer the call to name if it fails
---@field bytes integer? unless they are those of its one call
---@field reason string?

---@class fusion.Plan
---@field [integer] fusion.PlannedLaunch
---@field guards integer[][] the arguments of core.spans that must hold
---@field weight integer
---@field on_gpu boolean
---@field has_new_code boolean
---@field has_run boolean?
---@field is_stopgap boolean? it fuses nothing, and serves only once
---@field low integer? the other half of its key

---@param launch fusion.Launch
---@return fusion.PlannedLaunch
local function summary_of(launch)
  local calls, seen, bytes, blamed = {}, {}, 0, nil
  for _, node in ipairs(launch.nodes) do
    local position = node.call.position
    calls[#calls + 1], seen[position] = not seen[position] and position or nil, true
    if node.kind == "take" or node.kind == "scatter" then blamed = math.min(blamed or position, position) end
  end
  table.sort(calls)
  for _, list in ipairs { launch.reads, launch.writes } do
    for _, x in ipairs(list) do
      bytes = bytes + (x.shape and regions.footprint(x) * core.element_bytes[x.buffer.dtype] or 0)
    end
  end
  return {
    run = launch.run,
    makes = {},
    frees = {},
    calls = calls,
    is_extra = launch.is_extra,
    blamed = blamed or calls[#calls],
    bytes = not launch.makes_results and bytes or nil,
    reason = launch.reason,
  }
end

-- A new buffer has memory from its first write to its last use. In a flush that is `partial` the script may still want
-- any that was stored.
---@param plan fusion.Plan
---@param launches fusion.Launch[]
---@param buffers fusion.Buffer[]
---@param partial boolean
local function plan_memory(plan, launches, buffers, partial)
  local last_uses = {}
  for k, launch in ipairs(launches) do
    for _, x in ipairs(launch.reads) do
      last_uses[x.buffer] = k
    end
    for _, x in ipairs(launch.writes) do
      local buffer = x.buffer
      if buffer.is_new and not last_uses[buffer] and not launch.makes_results then
        local placement = { dtype = buffer.dtype, device = buffer.device }
        table.insert(plan[k].makes, { number = buffer.number, shape = buffer.shape, placement = placement })
      end
      last_uses[buffer], plan.on_gpu = k, plan.on_gpu or buffer.device ~= "cpu"
    end
  end
  for _, buffer in ipairs(buffers) do
    local is_temporary = buffer.is_scratch or not (buffer.is_wanted or partial)
    if is_temporary and last_uses[buffer] then table.insert(plan[last_uses[buffer]].frees, buffer.number) end
  end
end

---@param partial boolean
---@param one_by_one boolean every call is to run by itself
---@return fusion.Plan
return function(partial, one_by_one)
  local compiled, buffers, calls = expressions.compiled, core.recorded()
  local nodes = lower(buffers, calls, one_by_one)
  survey(buffers, nodes)
  local steps = place(buffers, nodes)
  join_epilogues(steps)

  local additions = { launches = {}, guards = {} }
  function additions.new_scratch(like, shape)
    local buffer = { number = #buffers + 1, dtype = like.dtype, device = like.device, shape = shape }
    buffers[buffer.number], buffer.is_new, buffer.is_scratch = buffer, true, true
    return buffer
  end
  for _, step in ipairs(steps) do
    add_launches(step, additions)
  end
  local launches, plan = batch(additions.launches), { guards = additions.guards, weight = 32 + #calls, on_gpu = false }
  for k, launch in ipairs(launches) do
    plan[k] = summary_of(launch)
  end
  plan_memory(plan, launches, buffers, partial)
  plan.has_new_code = expressions.compiled > compiled
  return plan
end
