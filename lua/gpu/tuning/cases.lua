-- What tells one call of a tuned function from another, and the choices that are kept on disk for each.
local core = require "gpu.core"
local gpu = require "gpu"

local cases = {}

local MOST_CHOICES = 8 -- for one case, each with other kernels
local SHORT = 16 -- entries of a table that may well be a list of kernels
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

cases.describe = describe

---@param value any
---@return string
function cases.text_of(value)
  local words = {}
  describe(words, value, true, 0)
  return table.concat(words, " ")
end

-- What tells the function from others on disk: its code, and the arrays that it captures.
---@param f function
---@return string
local function identity(f)
  local _, upvalues = core.closure(f)
  local words = { upvalues and string.dump(f) or "C" }
  for _, value in ipairs(upvalues or {}) do
    if type(value) == "userdata" then pcall(describe, words, value, false, 0) end -- it may have been freed
  end
  return table.concat(words, " ")
end

---@param t table
---@return boolean
local function is_short(t)
  local count = 0
  for _ in next, t do
    count = count + 1
    if count > SHORT then return false end
  end
  return true
end

-- The code of the user's functions and kernels that a call may well use, with any config. Data can be large, so only
-- short tables near a function are read in full, and the rest by the names that are in its code.
---@param call gpu.TunedCall
---@return string
local function code_nearby(call)
  local codes, seen = {}, {}
  local function visit(value, names, depth)
    if type(value) == "table" and depth < DEEPEST then
      if depth < 2 and is_short(value) then
        for _, inner in next, value do
          visit(inner, names, depth + 1)
        end
      else
        for name in next, names do
          local inner = rawget(value, name)
          if inner then visit(inner, names, depth + 1) end
        end
      end
      local class = getmetatable(value)
      if type(class) == "table" then visit(rawget(class, "__index"), names, depth + 1) end
    elseif (type(value) == "function" or type(value) == "userdata") and not seen[value] then
      local f, upvalues = core.closure(value)
      if not f then return end
      local code, own_names = string.dump(f, true), {}
      for name in code:gmatch "[A-Za-z_][A-Za-z0-9_]*" do
        own_names[name] = true
      end
      seen[value] = own_names
      if not seen[code] then
        seen[code], codes[#codes + 1] = true, code
      end
      for _, upvalue in ipairs(upvalues) do
        visit(upvalue, own_names, upvalue == _ENV and 2 or 0)
      end
    end
  end
  visit(call.given.f, {}, 0)
  local names = seen[call.given.f] or {}
  visit(call.given.configs, names, -1)
  visit(call.arguments, names, 0)
  table.sort(codes)
  return table.concat(codes)
end

---@param call gpu.TunedCall
---@param case string
---@return string key in the cache
---@return string topic in a bundle, for any case, and wherever the script lies
function cases.key(call, case)
  local given, card = call.given, gpu.device(call.device)
  local compared = tostring(given.compare and #given.compare)
  local configs, code = cases.text_of(given.configs), code_nearby(call)
  local parts = { "tuning2", card.name, card.arch or "", card.multiprocessors, case, configs }
  return table.concat({ table.concat(parts, "\n"), compared, identity(given.f), code }, "\n"),
    table.concat({ "tuning", configs, code }, "\n")
end

-- A choice is a line of the best config's place, and then a hash of the kernels that each config launched. Those follow
-- from captured values too, and are known only by calling the function: so the latest choice is tried, then checked.

---@param key string
---@return integer? place of the latest choice
---@return fun(code: integer): integer? recall the best place, if the config at `place` launches these kernels
function cases.load(key)
  local text = core.cached(key) or ""
  local place = math.tointeger(tonumber(text:match "^%d+" or ""))
  return place,
    function(code)
      for best, codes in text:gmatch "(%d+)([^\n]*)\n" do
        if codes:find((" %d:%x;"):format(place, code), 1, true) then return math.tointeger(tonumber(best)) end
      end
    end
end

-- A place of 0 says that the earlier choices are in doubt.
---@param key string
---@param place integer
---@param codes table<integer, integer>
function cases.store(key, place, codes)
  local words = { tostring(place) }
  for i, code in pairs(codes) do
    words[#words + 1] = (" %d:%x;"):format(i, code)
  end
  local lines = { table.concat(words) }
  for line in (core.cached(key) or ""):gmatch "[^\n]+" do
    if line ~= "0" and #lines < MOST_CHOICES then lines[#lines + 1] = line end
  end
  core.cached(key, table.concat(lines, "\n") .. "\n")
end

return cases
