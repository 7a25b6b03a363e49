-- gpu.autotune. Each config is timed on the caller's own arguments, and core.trial undoes whatever it writes.
local core = require "gpu.core"
local gpu = require "gpu"
local sequences = require "gpu.sequences"

local tuning = {}

local DEEPEST = 4 -- tables inside tables that tell one call from another
local SMALL = 64 -- integers below this are more likely flags or counters than sizes

-- An integer may be a size, so it counts; but only roughly, since it may as well be a seed that is new each time.
---@param number number
---@return string
local function magnitude(number)
  if math.type(number) == "float" or number < SMALL then return "number" end
  return "2^" .. math.ceil(math.log(number, 2))
end

-- Appends words that stand for the value, and that are the same in the next process.
---@param words table its `device` becomes that of the first array
---@param value any
---@param exactly boolean whether numbers count by their values
---@param depth integer
local function describe(words, value, exactly, depth)
  local kind = type(value)
  if kind == "userdata" and core.is_array(value) then
    words.device = words.device or value.device
    words[#words + 1] = value.dtype .. "[" .. table.concat(value.shape, " ") .. "]"
  elseif kind == "table" and depth < DEEPEST then
    local keys = {}
    for key in next, value do
      if type(key) == "string" or type(key) == "number" then keys[#keys + 1] = key end
    end
    table.sort(keys, function(a, b) return type(a) == type(b) and a < b or type(a) < type(b) end)
    words[#words + 1] = "{"
    for _, key in ipairs(keys) do
      if type(key) == "string" then words[#words + 1] = key .. " =" end
      describe(words, rawget(value, key), exactly, depth + 1)
    end
    words[#words + 1] = "}"
  elseif kind == "number" and not exactly then
    words[#words + 1] = magnitude(value)
  else
    words[#words + 1] = (kind == "string" or kind == "boolean" or kind == "number") and tostring(value) or kind
  end
end

---@param value any
---@return string
local function text_of(value)
  local words = {}
  describe(words, value, true, 0)
  return table.concat(words, " ")
end

-- What tells the function from others on disk: its code, and the arrays that it captures.
---@param f function
---@return string
local function identity(f)
  local dumped, code = pcall(string.dump, f)
  local words = { dumped and code or "C" }
  for i = 1, debug and debug.getinfo(f, "u").nups or 0 do
    local _, value = debug.getupvalue(f, i)
    if type(value) == "userdata" then pcall(describe, words, value, false, 0) end -- it may have been freed
  end
  return table.concat(words, " ")
end

---@param text string replaces the line before
local function show_progress(text)
  if core.on_terminal() then io.stderr:write("\r\27[K", (text:gsub("%c", " "):sub(1, 79))) end
end

-- Returns the place of the fastest config.
---@param configs any[]
---@param device string
---@param run fun(config: any)
---@return integer
local function search(configs, device, run)
  local best, least, first_problem = nil, math.huge, nil
  for i, config in ipairs(configs) do
    show_progress(("gputile: tuning, %d of %d: %s"):format(i, #configs, text_of(config)))
    local ran, result = pcall(core.trial, function() run(config) end, device)
    show_progress ""
    if ran and result < least then
      best, least = i, result
    elseif not ran then
      if type(result) == "string" and result:find "interrupted!?$" then error(result, 0) end
      first_problem = first_problem or result
    end
  end
  if best then return best end
  error(
    type(first_problem) == "string" and first_problem .. " (every config failed; this was the first)" or first_problem,
    0
  )
end

---@param given any[]
---@param f fun(config: any, ...): ...
---@return function
function tuning.autotune(given, f)
  if type(given) ~= "table" or given[1] == nil then
    error "gpu.autotune takes a list of one or more configs first, such as {{tile = 64}, {tile = 128}}"
  end
  if type(f) ~= "function" then
    error("gpu.autotune takes a function(config, ...) that queues the work, not " .. core.show(f))
  end
  local configs, chosen = table.move(given, 1, #given, 1, {}), {}

  -- The first call for a case.
  local function choose_and_run(case, device, ...)
    local card = gpu.device(device)
    local key = table.concat(
      { "tuning1", card.name, card.arch or "", card.multiprocessors, case, text_of(configs), identity(f) },
      "\n"
    )
    local arguments, results = table.pack(...), table.pack()
    local function run(config) results = table.pack(f(config, table.unpack(arguments, 1, arguments.n))) end
    local config, rewind = configs[tonumber(core.cached(key) or "")], sequences.bookmark()
    local capturing = core.capturing()
    if not capturing then gpu.sync() end -- an earlier kernel's failure is no config's

    -- What the function calls may have changed since a choice was remembered, so that the choice no longer compiles.
    local holds = config ~= nil and pcall(capturing and core.rehearse or core.attempt, function() run(config) end)
    if not holds then
      local function find() return search(configs, device, run) end
      local _ <close> = setmetatable({}, { __close = rewind })
      local place = capturing and core.rehearse(find) or find()
      core.cached(key, tostring(place))
      config = configs[place]
    end
    chosen[case] = config
    if not holds or capturing then
      rewind()
      run(config)
    end
    return table.unpack(results, 1, results.n)
  end

  return function(...)
    if #configs == 1 then return f(configs[1], ...) end
    local words = {}
    for i = 1, select("#", ...) do
      describe(words, (select(i, ...)), false, 0)
    end
    local device = words.device or gpu.device().id
    local case = device .. " " .. table.concat(words, " ")
    if chosen[case] ~= nil then return f(chosen[case], ...) end
    return choose_and_run(case, device, ...)
  end
end

return tuning
