-- gpu.fuse. Runs the calls that src/module/fusion has chosen from a record, by a plan for each key.
local core = require "gpu.core"
local gpu = require "gpu"
local remembering = require "gpu.fusion.remembering"

local fusion = {}
local call_fused, empty, free = core.call_fused, gpu.empty, gpu.free

local MOST_PLANNED_CALLS = 1 << 15
local MOST_NOVELTIES, MOST_PLACES = 24, 1024

local plans = remembering(MOST_PLANNED_CALLS)

-- For each line at which records start, how many of their plans have needed new kernels.
local novelties = remembering(MOST_PLACES)

---@param f function
---@return function
function fusion.fuse(f, ...)
  if type(f) ~= "function" then
    error(("gpu.fuse takes a function of arrays, not %s: wrap it, as in function(x) ... end"):format(core.show(f)))
  end
  if select("#", ...) > 0 then
    error "gpu.fuse takes one function and no options, and gives another to call: write gpu.fuse(f)(x)"
  end
  return function(...) return call_fused(f, ...) end
end

-- Is told of each plan before it runs.
---@type fun(plan: fusion.Plan, partial: boolean)?
fusion.observer = nil

---@param launch fusion.PlannedLaunch
---@param arrays gpu.Array[]
local function run_launch(launch, arrays)
  local makes, frees = launch.makes, launch.frees
  for k = 1, #makes do
    local made = makes[k]
    arrays[made.number] = arrays[made.donor] or empty(made.shape, made.placement)
  end
  launch.run(arrays)
  for k = 1, #makes do
    if makes[k].donor then arrays[makes[k].donor] = nil end
  end
  for k = 1, #frees do
    free(arrays[frees[k]])
    arrays[frees[k]] = nil
  end
end

-- After a failure, the writes that the script made before the failing call must still happen.
---@param plan fusion.Plan
---@param arrays gpu.Array[]
local function run_plan(plan, arrays)
  for k = 1, #plan do
    local ran, failure = pcall(run_launch, plan[k], arrays)
    if not ran then
      for later = k + 1, #plan do
        if plan[later].calls[1] < plan[k].blamed then pcall(run_launch, plan[later], arrays) end
      end
      if type(failure) ~= "string" then error(failure, 0) end
      local chunk, line = core.line(plan[k].blamed)
      error(("%s:%d: %s"):format(chunk, line, failure:gsub("^[^\n]-:%d+: ", "", 1)), 0)
    end
  end
end

---@param plan fusion.Plan
---@return boolean
local function holds(plan)
  for _, guard in ipairs(plan.guards) do
    if not core.spans(guard[1], guard[2], guard[3]) then return false end
  end
  return true
end

-- Code whose record is new at nearly every call would spend its time compiling. So once a place has shown itself to be
-- such, a record from there is fused only when it comes again.
---@param partial boolean
---@param aliased boolean
---@param came_before boolean
---@return fusion.Plan
local function new_plan(partial, aliased, came_before)
  local place = ("%s:%d"):format(core.line(1))
  local count = novelties:get(place) or 0
  local is_stopgap = count >= MOST_NOVELTIES and not came_before
  local plan = require "gpu.fusion.plan"(partial, aliased or is_stopgap)
  if plan.has_new_code then novelties:put(place, count + 1) end
  plan.is_stopgap = is_stopgap
  return plan
end

-- `arrays` has one for each buffer that has memory, and gets those that the plan stores.
---@param arrays gpu.Array[]
---@param high integer
---@param low integer with `high`, a hash of all that the planner sees
---@param partial boolean
---@param aliased boolean two buffers share memory, so the calls must run one by one
function fusion.run(arrays, high, low, partial, aliased)
  local plan = plans:get(high)
  if not (plan and plan.low == low and holds(plan)) or plan.is_stopgap then
    plan = new_plan(partial, aliased, plan ~= nil)
    plans:put(high, plan.is_stopgap and { is_stopgap = true } or plan)
    plan.low = low
  end
  if fusion.observer then fusion.observer(plan, partial) end
  if plan.has_run or not plan.on_gpu or #plan == 1 then return run_plan(plan, arrays) end
  plan.has_run = true
  core.compiled_together(run_plan, plan, arrays)
end

return fusion
