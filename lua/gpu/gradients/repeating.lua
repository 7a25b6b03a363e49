-- Chooses the arrays that a backward pass computes again, so that the forward pass need not store them.
--
-- These are the steps of a short chain of elementwise operations on one large array, such as an activation that is
-- written out. Only that array, the chain's *source*, is then kept. The planner cannot see to this by itself, since it
-- weighs one result at a time, and the time of storing it but not the memory.
local core = require "gpu.core"
local lists = require "gpu.fusion.lists"
local regions = require "gpu.fusion.regions"

local repeating = {}

local LONGEST_CHAIN = 12
local NEED_NO_ARGUMENT = lists.set_of_words "sum mean cumsum cat clone copy take take_along gather"

---@param a gpu.Array
---@return integer
local function bytes_of(a) return regions.footprint(core.region(a)) * core.element_bytes[a.dtype] end

-- The memory that is stored whatever is chosen here, since some other derivative reads it.
---@param entries gradients.Entry[]
---@return table<lightuserdata, boolean>
local function find_kept(entries)
  local kept = {}
  for _, entry in ipairs(entries) do
    for _, array in ipairs((entry.rule.is_elementwise or NEED_NO_ARGUMENT[entry.name]) and {} or entry.arrays) do
      kept[core.memory(array)] = true
    end
  end
  return kept
end

---@class gradients.Link
---@field entry gradients.Entry which made the array
---@field source gpu.Array
---@field length integer
---@field copy gpu.Array?

-- The link for the result of an elementwise entry, if it continues one chain or starts one.
---@param entry gradients.Entry
---@param links table<gpu.Array, gradients.Link>
---@return gradients.Link?
local function link_for(entry, links)
  local result, source, length = entry.results[1], nil, 0
  for k = 1, entry.arguments.n do
    local x = entry.arguments[k]
    if core.is_array(x) and 2 * regions.footprint(core.region(x)) > result.size then
      local own = links[x] and links[x].source or x
      if source and own ~= source then return nil end
      source, length = own, math.max(length, links[x] and links[x].length or 0)
    end
  end
  if not source or length == LONGEST_CHAIN or bytes_of(source) > bytes_of(result) then return nil end
  return { entry = entry, source = source, length = length + 1 }
end

-- Gives a function from a value to the one that a derivative should read in its place.
---@param entries gradients.Entry[]
---@param is_spoiled fun(entry: gradients.Entry): any whether any of its arrays has been written since
---@return fun(x: any): any
function repeating.choose(entries, is_spoiled)
  local kept, links = find_kept(entries), {}
  for _, entry in ipairs(entries) do
    local result = entry.rule.is_elementwise and entry.results[1]
    if result and select(2, core.is_whole(result)) and not kept[core.memory(result)] and not is_spoiled(entry) then
      links[result] = link_for(entry, links)
    end
  end
  local function again(x)
    local link = links[x]
    if not link then return x end
    if not link.copy then
      local arguments = {}
      for k = 1, link.entry.arguments.n do
        arguments[k] = again(link.entry.arguments[k])
      end
      link.copy = link.entry.operation(table.unpack(arguments, 1, link.entry.arguments.n))
    end
    return link.copy
  end
  return again
end

return repeating
