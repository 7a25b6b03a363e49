-- A table that was read: its columns by name and by place, and its rows by a mask or by indices.
local core = require "gpu.core"

local by_name_and_place

-- At the line that indexes the table: __index reaches rows_of by a tail call.
---@param format string
local function refuse(format, ...) error("t[rows]: " .. format:format(...), 3) end

---@param named table
---@param chosen gpu.Array
---@return table
local function rows_of(named, chosen)
  local is_mask = chosen.dtype == "bool"
  if chosen.ndim ~= 1 or not (is_mask or chosen.dtype:find "^[iu]") then
    local given = ("%s %s"):format(chosen.dtype, chosen.shape)
    refuse("the rows are chosen by a vector of bool or of integers, not by %s", given)
  end
  local indices = is_mask and chosen:nonzero() or chosen
  local least, greatest = #indices > 0 and indices:min() or 1, #indices > 0 and indices:max() or 0
  local columns, names, places = {}, {}, nil
  for name, column in pairs(named) do
    if is_mask and #column ~= #chosen then
      refuse("the mask has %d rows, and the column '%s' has %d", #chosen, name, #column)
    end
    if least < 1 or math.ult(#column, greatest) then
      local stray = least < 1 and least or greatest
      refuse("there is no row %d: the column '%s' has rows 1 to %d", stray, name, #column)
    end
    local kept = {}
    if core.is_array(column) then
      kept = column:take(indices.device == column.device and indices or indices:to(column.device), 1)
    else
      places = places or indices:totable()
      for k, place in ipairs(places) do
        kept[k] = column[place]
      end
    end
    columns[#names + 1], names[#names + 1] = kept, name
  end
  return by_name_and_place(columns, names)
end

---@param named table
---@return string
local function describe(named)
  local lines = {}
  for name, column in pairs(named) do
    local kind = core.is_array(column) and ("%s %s"):format(column.dtype, column.shape)
      or type(column) == "table" and ("list of %d"):format(#column)
      or type(column)
    lines[#lines + 1] = ("%q: %s"):format(name, kind)
  end
  return table.concat(lines, "\n")
end

-- Only the names are keys, so a column that is replaced under its name is replaced in its place too.
---@param columns any[]
---@param names string[]
---@return table
function by_name_and_place(columns, names)
  local named, places, meta = {}, {}, { __tostring = describe }
  for i, name in ipairs(names) do
    named[name], places[name] = columns[i], i
  end
  function meta.__len() return #names end
  function meta.__index(self, key)
    if core.is_array(key) then return rows_of(self, key) end
    return rawget(self, names[key])
  end
  function meta.__newindex(self, key, column)
    local name = type(key) == "string" and key or names[key]
    if core.is_array(key) then error("rows are written one column at a time, as in t.name[mask] = value", 2) end
    if not name then error(("a new column needs a name, and %s is none"):format(key), 2) end
    if column ~= nil and not places[name] then
      places[name], names[#names + 1] = #names + 1, name
    end
    rawset(self, name, column)
  end
  local function next_column(self, name)
    for place = (places[name] or 0) + 1, #names do
      if self[place] ~= nil then return names[place], self[place] end
    end
  end
  function meta.__pairs(self) return next_column, self, nil end
  return setmetatable(named, meta)
end

return by_name_and_place
