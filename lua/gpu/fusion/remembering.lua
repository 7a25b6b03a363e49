-- A cache of bounded size, which keeps what was used lately.

---@class fusion.Cache
---@field recent table
---@field older table
---@field weight integer of the recent entries
---@field capacity integer
local Cache = {}
Cache.__index = Cache

---@param key any
---@param value any
---@return any value
function Cache:put(key, value)
  if self.weight >= self.capacity then
    self.recent, self.older, self.weight = {}, self.recent, 0
  end
  self.recent[key], self.weight = value, self.weight + (type(value) == "table" and value.weight or 1)
  return value
end

---@param key any
---@return any
function Cache:get(key)
  local value = self.recent[key]
  if value == nil and self.older[key] ~= nil then return self:put(key, self.older[key]) end
  return value
end

-- An entry weighs 1, unless it is a table with a `weight`. Up to twice the capacity is kept.
---@param capacity integer
---@return fusion.Cache
return function(capacity) return setmetatable({ recent = {}, older = {}, weight = 0, capacity = capacity }, Cache) end
