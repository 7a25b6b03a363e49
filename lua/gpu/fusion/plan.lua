-- Makes the plan for the calls of a flush. docs/architecture.md follows the stages.
local add_launches = require "gpu.fusion.launches"
local batch = require "gpu.fusion.batches"
local core = require "gpu.core"
local expressions = require "gpu.fusion.expressions"
local join_epilogues = require "gpu.fusion.epilogues"
local lower = require "gpu.fusion.rules"
local place = require "gpu.fusion.planner"
local regions = require "gpu.fusion.regions"
local repeat_for_backward = require "gpu.fusion.repeating"
local survey = require "gpu.fusion.survey"

-- All that is kept of a launch. Calls are known by their positions.
---@class fusion.PlannedLaunch
---@field run fun(arrays: gpu.Array[])
--- The buffers that get their memory before it: new, or that of a `donor` which it is the last to read.
---@field makes { number: integer, shape: integer[], placement: table, donor: integer? }[]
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

-- The buffer whose memory the launch may write another into, since nothing needs it afterwards.
---@param launch fusion.Launch
---@param buffer fusion.Buffer
---@param ending table<fusion.Buffer, fusion.Launch> the last use of each temporary one
---@return fusion.Buffer?
local function find_donor(launch, buffer, ending)
  for _, pair in ipairs(launch.in_place or {}) do
    if pair.store == buffer and ending[pair.load] == launch and ending[buffer] ~= launch then return pair.load end
  end
  return nil
end

-- A new buffer has memory from its first write to its last use. In a flush that is `partial` the script may still want
-- any that was stored.
---@param plan fusion.Plan
---@param launches fusion.Launch[]
---@param buffers fusion.Buffer[]
---@param partial boolean
local function plan_memory(plan, launches, buffers, partial)
  local ending, planned, is_written = {}, {}, {}
  for k, launch in ipairs(launches) do
    planned[launch] = plan[k]
    for _, list in ipairs { launch.reads, launch.writes } do
      for _, x in ipairs(list) do
        local buffer = x.buffer
        ending[buffer] = (buffer.is_scratch or not (buffer.is_wanted or partial)) and launch or nil
      end
    end
  end
  for k, launch in ipairs(launches) do
    for _, x in ipairs(launch.writes) do
      local buffer = x.buffer
      if buffer.is_new and not is_written[buffer] and not launch.makes_results then
        local made, donor = { number = buffer.number, shape = buffer.shape }, find_donor(launch, buffer, ending)
        made.placement, made.donor = { dtype = buffer.dtype, device = buffer.device }, donor and donor.number
        ending[donor or false] = nil
        table.insert(plan[k].makes, made)
      end
      is_written[buffer], plan.on_gpu = true, plan.on_gpu or buffer.device ~= "cpu"
    end
  end
  for _, buffer in ipairs(buffers) do
    if ending[buffer] then table.insert(planned[ending[buffer]].frees, buffer.number) end
  end
end

---@param partial boolean
---@param one_by_one boolean every call is to run by itself
---@return fusion.Plan
return function(partial, one_by_one)
  local compiled, buffers, calls = expressions.compiled, core.recorded()
  local nodes = repeat_for_backward(buffers, lower(buffers, calls, one_by_one))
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
