-- Lists and sets, as the planner uses them.
local lists = {}

---@generic T
---@param list T[]
---@return table<T, boolean>
function lists.set_of(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

---@param words string with spaces between them
---@return table<string, boolean>
function lists.set_of_words(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

-- Where the item is, or nil.
---@param list any[]
---@param item any
---@return integer?
function lists.find(list, item)
  for k, other in ipairs(list) do
    if other == item then return k end
  end
  return nil
end

---@param list any[]
---@param item any which need not be there
function lists.remove(list, item)
  local k = lists.find(list, item)
  if k then table.remove(list, k) end
end

-- Adds the items to the end of the list, and returns that.
---@param list any[]
---@param items any[]
---@return any[]
function lists.extend(list, items) return table.move(items, 1, #items, #list + 1, list) end

---@param list any[]
---@return any[]
function lists.reverse(list)
  for k = 1, #list // 2 do
    list[k], list[#list + 1 - k] = list[#list + 1 - k], list[k]
  end
  return list
end

return lists
