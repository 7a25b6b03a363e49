-- tostring of an array, laid out as NumPy's: columns aligned, long axes elided, long rows wrapped.
local core = require "gpu.core"
local gpu = require "gpu"

local MOST_ELEMENTS, EDGE, LINE_WIDTH = 1000, 3, 80
local MOST_ROWS = (2 * EDGE) ^ 2 -- of an excerpt
local USUAL_DECIMALS = 4
local LARGE = 10 ^ USUAL_DECIMALS -- from here, the usual decimals before an exponent would not reach the units
local GAP = "..."

-- How many entries of each axis to show. The outer axes give way first: to their two ends, then to their first entry.
---@param shape integer[]
---@return integer[]
local function entries_to_show(shape)
  local shown, rows = {}, 1
  for axis, side in ipairs(shape) do
    shown[axis] = math.min(side, 2 * EDGE)
    rows = axis < #shape and rows * shown[axis] or rows
  end
  for most = 2, 1, -1 do
    for axis = 1, #shape - 1 do
      if rows > MOST_ROWS and shown[axis] > most then
        rows, shown[axis] = rows // shown[axis] * most, most
      end
    end
  end
  return shown
end

-- Nested tables of the elements to show, with GAP in place of the others. Reads nothing else from the device.
---@param array gpu.Array
---@param shown integer[]
---@return table
local function excerpt(array, shown)
  local n, count, parts = #array, shown[#shown - array.ndim + 1], {}
  local function add(first, last)
    local part = array:slice(1, first, last)
    for _, item in ipairs(array.ndim == 1 and part:totable() or part) do
      if array.ndim > 1 then item = excerpt(item, shown) end
      parts[#parts + 1] = item
    end
  end
  local head = count == n and n or (count + 1) // 2
  add(1, head)
  if count < n then parts[#parts + 1] = GAP end
  if count > head then add(n - (count - head) + 1, n) end
  return parts
end

---@param nested any
---@param list any[]
---@return any[]
local function flatten(nested, list)
  if type(nested) == "table" and not nested.re then
    for _, item in ipairs(nested) do
      flatten(item, list)
    end
  elseif nested ~= GAP then
    list[#list + 1] = nested
  end
  return list
end

---@param values number[]
---@param format string
---@return boolean
local function tells_large_ones_apart(values, format)
  local written = {}
  for _, value in ipairs(values) do
    local text = format:format(value)
    if math.abs(value) >= LARGE and (written[text] or value) ~= value then return false end
    written[text] = value
  end
  return true
end

-- One format for all, with an exponent for extremes. It has the fewest decimals that give each value back, up to the
-- usual number, and more where large values that differ would look alike.
---@param values number[]
---@param dtype string
---@return string
local function float_format(values, dtype)
  local finite, least, greatest = {}, math.huge, 0
  for _, value in ipairs(values) do
    local size = math.abs(value)
    if size > 0 and size < math.huge then
      finite[#finite + 1], least, greatest = value, math.min(least, size), math.max(greatest, size)
    end
  end
  local style = (greatest >= (dtype == "f64" and 1e16 or 1e8) or least < 1e-4) and "e" or "f"
  local decimals = 1
  for _, value in ipairs(finite) do
    while
      decimals < USUAL_DECIMALS and gpu.astype(tonumber(("%." .. decimals .. style):format(value)), dtype) ~= value
    do
      decimals = decimals + 1
    end
  end
  while not tells_large_ones_apart(finite, "%." .. decimals .. style) do
    decimals = decimals + 1
  end
  return "%." .. decimals .. style
end

---@param values any[]
---@param dtype string
---@return fun(value: any): string
local function element_writer(values, dtype)
  if type(values[1]) == "table" then
    local parts = {}
    for k, z in ipairs(values) do
      parts[2 * k - 1], parts[2 * k] = z.re, z.im
    end
    local write = element_writer(parts, dtype == "c64" and "f32" or "f64")
    return function(z) return write(z.re) .. write(z.im):gsub("^[^-]", "+%0") .. "i" end
  end
  if math.type(values[1]) == "float" then
    local format = float_format(values, dtype)
    return function(value) return value ~= value and "nan" or format:format(value) end
  end
  return function(value)
    if dtype ~= "u64" or value >= 0 then return tostring(value) end
    local tens = (value >> 1) // 5
    return tens .. value - tens * 10
  end
end

---@param nested any
---@param depth integer how many brackets are open
---@param rank integer
---@param write fun(value: any): string
---@return string
local function lay_out(nested, depth, rank, write)
  if nested == GAP then return GAP end
  if depth == rank then return write(nested) end
  local indent = (" "):rep(depth + 1)
  local pieces, column = {}, #indent
  for i, item in ipairs(nested) do
    local text, separator = lay_out(item, depth + 1, rank, write), ""
    if i > 1 and depth + 1 < rank then
      separator = ("\n"):rep(math.min(rank - depth - 1, 2)) .. indent
    elseif i > 1 and column + 1 + #text + rank > LINE_WIDTH then
      separator, column = "\n" .. indent, #indent
    elseif i > 1 then
      separator, column = " ", column + 1
    end
    pieces[i], column = separator .. text, column + #text
  end
  return "[" .. table.concat(pieces) .. "]"
end

---@param array gpu.Array
---@return string
return function(array)
  local kind = core.kind(array) == "tile" and " tile" or ""
  local title = ("%s%s {%s} on %s\n"):format(array.dtype, kind, table.concat(array.shape, ", "), array.device)
  if array.size == 0 then return title .. "[]" end
  local nested = array.size > MOST_ELEMENTS and excerpt(array, entries_to_show(array.shape)) or array:totable()
  local values = flatten(nested, {})
  local write, width = element_writer(values, array.dtype), 0
  for _, value in ipairs(values) do
    width = math.max(width, #write(value))
  end
  return title .. lay_out(nested, 0, array.ndim, function(value) return ("%" .. width .. "s"):format(write(value)) end)
end
