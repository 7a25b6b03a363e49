-- What gpu.plot draws: its arguments as a list of series, and their points.
local common = require "gpu.files.common"
local core = require "gpu.core"
local fail = common.fail

local MAX_SERIES, MAX_POINTS = 64, 1 << 24
local PIECE = 1 << 16
local STYLES = { lines = true, points = true, bars = true }
local SERIES_KEYS = { y = true, x = true, style = true, name = true }

---@alias gpu.plot.Values gpu.Array|number[]

---@class gpu.plot.Series
---@field y gpu.plot.Values
---@field x gpu.plot.Values? none counts from 1
---@field labels string[]? of those places
---@field style string
---@field name string?

local series = {}

---@param values any
---@param what string
local function check_values(values, what)
  if core.is_array(values) then
    if values.ndim ~= 1 then fail("%s must have one axis, not %s", what, common.shape_text(values.shape)) end
    if values.dtype:find "^c" then fail("%s is complex: plot its abs, or one of its parts", what) end
    return
  end
  if type(values) ~= "table" then
    fail("%s must be an array or a list of numbers, not %s", what, common.kind(values))
  end
  for i = 1, #values do
    if type(values[i]) ~= "number" then
      fail("%s must hold numbers, but entry %d is %s", what, i, common.kind(values[i]))
    end
  end
end

---@param given any
---@param name string?
---@param options table
---@return gpu.plot.Series
local function one_series(given, name, options)
  local own = type(given) == "table" and given.y ~= nil and common.check_options(given, SERIES_KEYS) or { y = given }
  local one =
    { y = own.y, x = own.x or options.x, style = own.style or options.style or "lines", name = own.name or name }
  if one.name ~= nil and type(one.name) ~= "string" then
    fail("a name must be a string, not %s", common.kind(one.name))
  end
  if not STYLES[one.style] then fail('style must be "lines", "points" or "bars", not \'%s\'', one.style) end
  local what = one.name and ("series '%s'"):format(common.excerpt(one.name)) or "y"
  check_values(one.y, what)
  if one.x == nil then return one end
  local has_labels = type(one.x) == "table" and type(one.x[1]) == "string"
  if not has_labels then check_values(one.x, "x") end
  if #one.x ~= #one.y then fail("x has %d values, and %s has %d", #one.x, what, #one.y) end
  if has_labels then
    one.x, one.labels = nil, one.x
  end
  return one
end

-- Whether a table is one series, and not several of which one is called y. Columns that were read are always several,
-- and so are an x and a y that have a common x.
---@param given table
---@param options table
---@return boolean
local function is_one_series(given, options)
  if type(given[1]) == "number" then return true end
  if given.y == nil or getmetatable(given) or type(given.y) == "table" and given.y.y then return false end
  if type(given.style) == "string" or type(given.name) == "string" then return true end
  for key in pairs(given) do
    if key ~= "x" and key ~= "y" then return false end
  end
  return given.x ~= nil and options.x == nil
end

---@param y any
---@param options table
---@return gpu.plot.Series[]
function series.list(y, options)
  local list, points = {}, 0
  local function add(given, name)
    if #list == MAX_SERIES then fail("there are more series than the limit of %d", MAX_SERIES) end
    list[#list + 1] = one_series(given, name, options)
    points = points + #list[#list].y
  end
  if core.is_array(y) and y.ndim == 2 then
    for column = 1, y.shape[2] do
      add(y:transpose()[column])
    end
  elseif type(y) ~= "table" or is_one_series(y, options) then
    add(y)
  else
    -- A table from gpu.read gives its names in order.
    local keys, ordered = {}, (getmetatable(y) or {}).__pairs
    for key in pairs(y) do
      if type(key) ~= "string" and math.type(key) ~= "integer" then fail "the series must have names or places" end
      keys[#keys + 1] = key
    end
    local function before(a, b) return type(a) == type(b) and a < b or type(a) < type(b) end
    if not ordered then table.sort(keys, before) end
    for _, key in ipairs(keys) do
      add(y[key], type(key) == "string" and key or nil)
    end
  end
  if points > MAX_POINTS then fail("there are %d points, and the limit is %d", points, MAX_POINTS) end
  return list
end

---@param values gpu.plot.Values
---@param first integer
---@param last integer
---@return number[]
local function piece_of(values, first, last)
  if not core.is_array(values) then return table.move(values, first, last, 1, {}) end
  local piece = (values --[[@as gpu.Array]]):slice(1, first, last):totable()
  for i, value in ipairs(values.dtype == "bool" and piece or {}) do
    piece[i] = value and 1 or 0
  end
  for i, value in ipairs(values.dtype == "u64" and piece or {}) do
    piece[i] = value < 0 and value + 2 ^ 64 or value
  end
  return piece
end

-- Calls `visit` with each finite point, and says whether the one before it was finite too.
---@param one gpu.plot.Series
---@param visit fun(x: number, y: number, joined: boolean)
function series.each_point(one, visit)
  local joined = false
  for first = 1, #one.y, PIECE do
    local last = math.min(first + PIECE - 1, #one.y)
    local xs, ys = one.x and piece_of(one.x, first, last), piece_of(one.y, first, last)
    for i, y in ipairs(ys) do
      local x = xs and xs[i] or first + i - 1
      local finite = x - x == 0 and y - y == 0
      if finite then visit(x + 0.0, y + 0.0, joined) end
      joined = finite
    end
  end
end

return series
