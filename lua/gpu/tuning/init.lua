-- gpu.autotune. Whatever the cache holds, a call has the effects of one call of the user's function.
local bundled = require "gpu.tuning.bundled"
local cases = require "gpu.tuning.cases"
local core = require "gpu.core"
local gpu = require "gpu"
local sequences = require "gpu.arrays.sequences"

local tuning = {}

local describe = cases.describe

-- A remembered choice should cost little, so it is tried with no way back if the Lua state has more values than this.
local MOST_VALUES = 20000

---@class gpu.Tuned
---@field configs any[]
---@field f function
---@field compare false|(gpu.Array|integer|"results")[]|nil

---@class gpu.TunedCall
---@field given gpu.Tuned
---@field arguments table as from table.pack
---@field device string

---@param call gpu.TunedCall
---@param place integer
---@return any ...
local function run(call, place)
  return call.given.f(call.given.configs[place], table.unpack(call.arguments, 1, call.arguments.n))
end

-- Calls the function with a remembered config, for real. That holds if it works, and launches the kernels that were
-- tuned; else it is taken back, if it can be.
---@param call gpu.TunedCall
---@param key string
---@param place integer
---@param recall fun(code: integer): integer?
---@return table? results unless it was taken back
---@return integer? best if that is still known
local function try_for_real(call, key, place, recall)
  local state <close>, rewind = core.snapshot(call, MOST_VALUES), sequences.bookmark()
  local ran, trace, results, best, stands
  local function attempt()
    ran, trace = pcall(core.trace, function() results = table.pack(run(call, place)) end)
    best = ran and recall(trace.code) or nil
    stands = best == place or not state or state:obstacle() ~= nil
    if not stands then error "to be undone" end
  end
  if state then
    pcall(core.attempt, attempt)
  else
    attempt()
  end
  if not stands then
    state:restore()
    rewind()
  end
  if not ran then core.pass_interrupt(trace) end
  if not stands then return nil, best end
  if not best then cases.store(key, 0, {}) end
  if ran then return results, best end
  error(type(trace) == "string" and trace .. " (with the remembered config; the next call tunes again)" or trace, 0)
end

-- Likewise inside a capture or gpu.grad, where the call that counts cannot be taken back, so another goes before it.
---@param call gpu.TunedCall
---@param place integer
---@param recall fun(code: integer): integer?
---@return integer? best
local function try_in_rehearsal(call, place, recall)
  local search = require "gpu.tuning.search"
  return search.rehearse(call, function(_, settle)
    local ran, trace = pcall(core.trace, function() run(call, place) end)
    settle(not ran and trace)
    return ran and recall(trace.code) or nil
  end)
end

-- The first call for a case.
---@param call gpu.TunedCall
---@param case string
---@param chosen table<string, any>
---@return any ...
local function choose_and_run(call, case, chosen)
  local configs, key, topic = call.given.configs, cases.key(call, case)
  local best = bundled.choice(call, topic, case)
  if best then
    chosen[case] = configs[best]
    return run(call, best)
  end
  local remembered, recall = cases.load(key)
  local results
  -- gpu.grad sees only the call that counts.
  local capturing, is_watched = core.capturing(), core.watch(false)
  local _ <close> = setmetatable({}, { __close = function() core.watch(is_watched) end })
  if not capturing then gpu.sync() end -- an earlier kernel's failure is no config's
  if remembered and configs[remembered] ~= nil then
    if capturing or is_watched then
      best = try_in_rehearsal(call, remembered, recall)
    else
      results, best = try_for_real(call, key, remembered, recall)
    end
  end
  if not results and not best then
    local codes
    best, codes = require("gpu.tuning.search").fastest(call, run)
    cases.store(key, best, codes)
  end
  bundled.keep(call, topic, case, best --[[@as integer]])
  chosen[case] = configs[best]
  if results then return table.unpack(results, 1, results.n) end
  core.watch(is_watched)
  return run(call, best --[[@as integer]])
end

---@param compare any
---@return false|table|nil
local function check_compare(compare)
  if not compare then return compare end
  local usage = 'compare= takes false, or a list of arrays, places of arguments and "results", not '
  if type(compare) ~= "table" then error(usage .. core.show(compare)) end
  for key, item in pairs(compare) do
    local counts = core.is_array(item) or item == "results" or math.type(item) == "integer" and item >= 1
    if math.type(key) ~= "integer" then error(usage .. "the key " .. core.show(key)) end
    if key > #compare then error(usage .. "nil") end
    if not counts then error(usage .. core.show(item)) end
  end
  return table.move(compare, 1, #compare, 1, {})
end

---@param list any[]
---@param f fun(config: any, ...): ...
---@param options { compare: any }?
---@return function
function tuning.autotune(list, f, options)
  if type(list) ~= "table" or list[1] == nil then
    error "gpu.autotune takes a list of one or more configs first, such as {{tile = 64}, {tile = 128}}"
  end
  if type(f) ~= "function" then
    error("gpu.autotune takes a function(config, ...) that queues the work, not " .. core.show(f))
  end
  core.check_options(options, "compare")
  local configs, chosen = table.move(list, 1, #list, 1, {}), {}
  -- By this name a snapshot finds the user's values, when one tuned function calls another.
  local given = { configs = configs, f = f, compare = check_compare(options and options.compare) }

  return function(...)
    if #configs == 1 then return f(configs[1], ...) end
    local words = {}
    for i = 1, select("#", ...) do
      describe(words, (select(i, ...)), false, 0)
    end
    local device = words.device or gpu.device().id
    local case = device .. " " .. table.concat(words, " ")
    if chosen[case] ~= nil then return f(chosen[case], ...) end
    return core.unrecorded(
      choose_and_run,
      { given = given, arguments = table.pack(...), device = device },
      case,
      chosen
    )
  end
end

return tuning
