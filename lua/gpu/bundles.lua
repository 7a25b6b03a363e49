-- Lets a bundle serve sizes that it was not recorded with. A planner asks which recorded problem is nearest, chooses
-- its tiles for that one, and makes its grid for the true one.
local core = require "gpu.core"

local bundles = {}

local OTHER_AXIS = 100 -- a problem that differs in one more size more likely belongs to another kernel
local OUTGROWN = 4 -- how much worse it is to use the tiles of a smaller problem, which may then need another wave

---@param value any
---@param left_out table<string, boolean>
---@return string
local function text_of(value, left_out)
  if type(value) ~= "table" then return tostring(value) end
  local words = {}
  for key, field in pairs(value) do
    if field and not left_out[key] then words[#words + 1] = key .. "=" .. text_of(field, {}) end
  end
  table.sort(words)
  return "{" .. table.concat(words, " ") .. "}"
end

-- The nearest of the lists of sizes, in texts, of which the first `count` matter; nil if there is none. If kernels can
-- be compiled, only one within a factor of two will do, since the tiles of others may be slow.
---@param id string the device's
---@param notes string[]
---@param wanted integer[]
---@param count integer
---@return integer[]?
function bundles.nearest_sizes(id, notes, wanted, count)
  local best, least, farthest = nil, math.huge, 0
  for _, note in ipairs(notes) do
    local sizes, distance, doublings = {}, 0, 0
    for digits in note:gmatch "%d+" do
      sizes[#sizes + 1] = math.tointeger(tonumber(digits))
    end
    for k = 1, #sizes == #wanted and count or 0 do
      local step = math.log(math.max(sizes[k], 1) / math.max(wanted[k], 1), 2)
      distance = distance + math.max(step, -OUTGROWN * step) + (step ~= 0 and OTHER_AXIS or 0)
      doublings = math.max(doublings, math.abs(step))
    end
    if #sizes == #wanted and distance <= least then
      best, least, farthest = sizes, distance, doublings
    end
  end
  if farthest > 1 and core.can_compile(id) then return nil end
  return best
end

-- Gives the problem to plan for: this one, unless a bundle is loaded that has one like it of other sizes.
---@generic T: table
---@param id string the device's
---@param kind string
---@param problem T all that the plan depends on, with `traits`
---@param sizes string[] the fields that may differ, since a plan is right whatever they are
---@param traits any[] what else must be the same
---@param incidental string[]? the fields that follow from the sizes
---@return T
function bundles.nearest(id, kind, problem, sizes, traits, incidental)
  local state = core.bundling(id)
  if not state then return problem end
  local names, is_free, values = { table.unpack(sizes) }, {}, {}
  table.move(incidental or {}, 1, #(incidental or {}), #names + 1, names)
  for k, name in ipairs(names) do
    is_free[name], values[k] = true, problem[name]
  end
  local topic = kind .. text_of(problem, is_free) .. text_of(traits, {})
  if state ~= "loaded" then
    core.note_in_bundle(id, topic, table.concat(values, " "))
    return problem
  end
  local found = bundles.nearest_sizes(id, core.bundled_notes(id, topic), values, #sizes)
  if not found then return problem end
  local like = {}
  for key, value in pairs(problem) do
    like[key] = value
  end
  for k, name in ipairs(names) do
    like[name] = found[k]
  end
  return like
end

return bundles
