-- Tuning's choices in a bundle, which has the kernels of the chosen configs alone. A note is a config's place, and the
-- case for which it was chosen.
local bundles = require "gpu.bundles"
local core = require "gpu.core"
local gpu = require "gpu"

local bundled = {}

---@param case string
---@return string without its device
local function portable(case) return (case:match "^%S* (.*)") end

-- Under this key the cache has a choice for any GPU of this architecture and size, and so for one that is absent.
---@param call gpu.TunedCall
---@param topic string
---@param case string
---@return string
local function shared_key(call, topic, case)
  local card = gpu.device(call.device)
  return table.concat({ topic, card.arch, card.multiprocessors, portable(case) }, "\n")
end

---@param text string a case
---@return string pattern with no sizes
---@return integer[] sizes
local function split(text)
  local sizes = {}
  local function take(digits)
    sizes[#sizes + 1] = math.tointeger(tonumber(digits)) or 0
    return "#"
  end
  local pattern = text:gsub("%b[]", function(shape) return (shape:gsub("%d+", take)) end)
  return (pattern:gsub("2^(%d+)", function(bits) return take(1 << tonumber(bits)) end)), sizes
end

-- The choice for this case, or else for the nearest that differs in sizes alone.
---@param call gpu.TunedCall
---@param topic string
---@param case string
---@param exactly boolean
---@return integer?
local function recorded_choice(call, topic, case, exactly)
  local pattern, wanted = split(portable(case))
  local alike, places, exact = {}, {}, nil
  for _, note in ipairs(core.bundled_notes(call.device, topic)) do
    local place, text = note:match "^(%d+) (.*)"
    local own, sizes = split(text or "")
    if text == portable(case) then
      -- Closures of one function may have chosen differently. A search finds the config whose kernels are bundled.
      if exact and not exactly then return nil end
      exact = place
    end
    if text and own == pattern then
      alike[#alike + 1] = table.concat(sizes, " ")
      places[alike[#alike]] = place
    end
  end
  local nearest = not (exact or exactly) and bundles.nearest_sizes(call.device, alike, wanted, #wanted)
  return math.tointeger(tonumber(exact or nearest and places[table.concat(nearest, " ")] or ""))
end

-- The place of the config to use with no search; nil if there should be one.
---@param call gpu.TunedCall
---@param topic string
---@param case string
---@return integer?
function bundled.choice(call, topic, case)
  local state, configs = core.bundling(call.device), call.given.configs
  if state ~= "loaded" and state ~= "absent" then return nil end
  local cached = state == "absent" and math.tointeger(tonumber(core.cached(shared_key(call, topic, case)) or ""))
  local place = cached or recorded_choice(call, topic, case, state == "absent")
  if configs[place or 0] == nil then place = nil end
  if state == "loaded" then return place end
  core.note_in_bundle(call.device, topic, (place or 1) .. " " .. portable(case))
  return place or 1
end

-- For a choice that a device has made.
---@param call gpu.TunedCall
---@param topic string
---@param case string
---@param place integer
function bundled.keep(call, topic, case, place)
  if call.device == "cpu" then return end
  local key = shared_key(call, topic, case)
  if core.cached(key) ~= tostring(place) then core.cached(key, tostring(place)) end
  core.note_in_bundle(call.device, topic, place .. " " .. portable(case))
end

return bundled
