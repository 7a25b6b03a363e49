-- Finds the fastest config. Each is run once to see what it does, and then timed; every run is taken back.
local agreement = require "gpu.tuning.agreement"
local cases = require "gpu.tuning.cases"
local core = require "gpu.core"
local outcomes = require "gpu.tuning.outcomes"
local sequences = require "gpu.arrays.sequences"

local search = {}

local REFUSAL = "gpu.autotune cannot take back a trial of a function that %s: do that outside, and pass the values in"
local DISAGREEMENT = "gpu.autotune: configs %d (%s) and %d (%s) disagree: %s. If both are right, list what counts \z
  in the option compare=, or make it false"

-- Gives the result of `body`, whose work is undone. It puts the Lua state back after each run: with `settle`, which
-- takes the run's error and a list for state:restore, or between runs that are alike with `again`, which is quicker.
---@param call gpu.TunedCall
---@param body fun(state: any, settle: fun(problem: any, found: table?), again: function): any
---@return any
function search.rehearse(call, body)
  local state <close>, rewind, settled = core.snapshot(call), sequences.bookmark(), false
  local function restore(found)
    state:restore(found)
    rewind()
  end
  local function settle(problem, found)
    restore(found)
    core.pass_interrupt(problem)
    local obstacle = state:obstacle()
    if obstacle then core.fail(REFUSAL:format(obstacle)) end
  end
  local function again()
    state:restore_again()
    rewind()
  end
  local _ <close> = setmetatable({}, { __close = function() return settled or restore() end })
  local result = core.rehearse(function() return body(state, settle, again) end)
  settled = true
  return result
end

---@param configs any[]
---@param place integer
---@return string
local function show_config(configs, place) return (cases.text_of(configs[place]):gsub("%c", " "):sub(1, 200)) end

-- A function that makes its kernel on first use would be timed compiling it, so its second call is timed instead.
---@param call gpu.TunedCall
---@param work function
---@param again function
---@return number seconds
---@return boolean alike whether every run started from the same state
local function time(call, work, again)
  local compilations = core.compilations()
  local seconds = core.trial(work, again, call.device)
  if core.compilations() == compilations then return seconds, true end
  again()
  local ran, later = pcall(core.rehearse, function()
    work()
    return search.rehearse(call, function(_, settle, from_second)
      core.rehearse(work)
      settle()
      return core.trial(work, from_second, call.device)
    end)
  end)
  if not ran then core.pass_interrupt(later) end
  return ran and later or seconds, false
end

---@param call gpu.TunedCall
---@param run fun(call: gpu.TunedCall, place: integer): ...
---@return integer place
---@return table<integer, integer> codes of the kernels that each config launches
function search.fastest(call, run)
  local configs, codes = call.given.configs, {}
  outcomes.check_arguments(call)
  local views = {} -- which would keep the user's memory from being freed
  local function finish()
    core.progress ""
    for _, view in ipairs(views) do
      view:free()
    end
  end
  local _ <close> = setmetatable({}, { __close = finish })

  local function body(state, settle, again)
    -- The outcome of one run, or nil and its error.
    local function observe(place, jitter)
      local outcome, results, problem
      core.rehearse(function()
        local ran, trace = pcall(core.trace, function() results = table.pack(run(call, place)) end, jitter)
        local found = {}
        for _, span in pairs(ran and trace.writes or {}) do
          views[#views + 1] = span.array
        end
        outcome, problem = ran and outcomes.new(call, place, state, trace, results) or nil, not ran and trace
        settle(problem, found)
        if outcome then outcomes.add_kept(outcome, call, state, found) end
      end)
      return outcome, problem
    end

    local best, least, first_problem, reference = nil, math.huge, nil, nil
    for place = 1, #configs do
      core.progress(("gputile: tuning, %d of %d: %s"):format(place, #configs, show_config(configs, place)))
      local outcome, problem = observe(place, 0)
      if outcome then
        reference = reference or outcome
        local difference = outcome ~= reference and agreement.difference(reference, outcome, observe)
        if difference then
          local first, second = show_config(configs, reference.place), show_config(configs, place)
          core.fail(DISAGREEMENT:format(reference.place, first, place, second, difference))
        end
        local ran, seconds, alike = pcall(time, call, function() run(call, place) end, again)
        problem = not ran and seconds
        if ran and alike and place < #configs then
          again()
        else
          settle(problem)
        end
        if ran then codes[place] = outcome.trace.code end
        if ran and seconds < least then
          best, least = place, seconds
        end
      end
      first_problem = first_problem or problem or nil
    end
    if best then return best end
    local is_text = type(first_problem) == "string"
    error(is_text and first_problem .. " (every config failed; this was the first)" or first_problem, 0)
  end
  return search.rehearse(call, body), codes
end

return search
