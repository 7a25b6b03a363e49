-- Writes a table as RFC 4180 has it, but with Unix's line ends.
local cells = require "gpu.files.csv.cells"
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local core = require "gpu.core"
local gpu = require "gpu"
local excerpt, fail = common.excerpt, common.fail

local PIECE_CELLS = 1 << 16

---@param list any
---@return boolean
local function is_list(list)
  if type(list) ~= "table" then return false end
  local count = 0
  for key in pairs(list) do
    if math.type(key) ~= "integer" then return false end
    count = count + 1
  end
  return count == #list
end

---@param array gpu.Array
---@return gpu.Array[]
local function columns_of_array(array)
  if array.ndim == 1 then return { array } end
  if array.ndim ~= 2 then fail("an array must have one axis or two, not %s", common.shape_text(array.shape)) end
  if array.shape[2] > cells.MAX_COLUMNS then
    fail("there are %d columns, and the limit is %d", array.shape[2], cells.MAX_COLUMNS)
  end
  local columns, turned = {}, array:transpose()
  for i = 1, #turned do
    columns[i] = turned[i]
  end
  return columns
end

---@param value any
---@param names string[]?
---@return any[] columns
---@return string[]? names
local function columns_of(value, names)
  if core.is_array(value) then return columns_of(columns_of_array(value), names) end
  if type(value) ~= "table" then fail "this format takes a table of columns, such as {x = a, y = b}, or an array" end
  if is_list(value) then
    if names and #names ~= #value then fail("there are %d columns, and %d names for them", #value, #names) end
    return value, names
  end
  if not names then
    local keys = {}
    for name in pairs(value) do
      if type(name) ~= "string" then fail "the columns must all have names, or be a plain list" end
      keys[#keys + 1] = name
    end
    if not (getmetatable(value) or {}).__pairs then table.sort(keys) end
    names = keys
  end
  local columns = {}
  for i, name in ipairs(names) do
    columns[i] = value[name] or fail("there is no column '%s'", excerpt(name))
  end
  return columns, names
end

-- Every separator that a reader might try is quoted, or a spreadsheet could split a formula out of the text.
---@param text string
---@param separator string
---@return string
local function quote(text, separator)
  if not utf8.len(text) or text:find "\0" then fail("text must be UTF-8, and '%s' is not", excerpt(text)) end
  text = cells.guard(text)
  local plain = not (text:find '[",;|\t\r\n]' or text:find "^[%s#]" or text:find "%s$" or text:find(separator, 1, true))
  return plain and text or '"' .. text:gsub('"', '""') .. '"'
end

---@param column any
---@param rows integer?
---@return integer rows
local function check_column(column, rows)
  if core.is_array(column) then
    if column.ndim ~= 1 then fail("it must have one axis, not %s", common.shape_text(column.shape)) end
    if column.dtype:find "^c" then fail "a cell cannot hold a complex number: write its two parts as columns" end
  elseif not is_list(column) then
    fail("it must be an array or a list, not %s", common.kind(column))
  end
  if rows and #column ~= rows then fail("it has %d rows, and the first has %d", #column, rows) end
  return #column
end

---@param array gpu.Array
---@param decimal string
---@return string[]
local function spell_array(array, decimal)
  local texts
  common.on_host(array, function(values) texts = codecs.spell_numerals(values, decimal) end)
  return texts
end

---@param value any
---@param decimal string
---@return string
local function spell_value(value, decimal)
  if type(value) == "boolean" then return value and "1" or "0" end
  if math.type(value) == "integer" then return ("%d"):format(value) end
  if type(value) ~= "number" then fail("a cell must be a string, a number or a boolean, not %s", common.kind(value)) end
  local array <close> = gpu.array({ value }, { dtype = "f64", device = "cpu" })
  return spell_array(array, decimal)[1]
end

---@param column any
---@param first integer
---@param last integer
---@param separator string
---@param decimal string
---@return string[]
local function spell(column, first, last, separator, decimal)
  if core.is_array(column) then return spell_array(column:slice(1, first, last), decimal) end
  local texts = {}
  for row = first, last do
    local value = column[row]
    texts[#texts + 1] = type(value) == "string" and quote(value, separator) or spell_value(value, decimal)
  end
  return texts
end

-- A row of empty cells would be skipped as blank, unless one is quoted. Between spaces, any empty cell would be.
---@param row string[]
---@param separator string
---@return string
local function line_of(row, separator)
  for i = 1, separator == " " and #row or 0 do
    if row[i] == "" then row[i] = '""' end
  end
  local line = table.concat(row, separator)
  return (#line < #row and '""' or "") .. line .. "\n"
end

---@param options table
---@param path string
---@return string separator, string decimal
local function check_options(options, path)
  cells.check_marks(options)
  common.check_flag(options, "bom")
  local names = options.columns
  for _, name in ipairs(names == nil and {} or is_list(names) and names or { false }) do
    if type(name) ~= "string" then fail "columns must be a list of names" end
  end
  local decimal = options.decimal or "."
  local separator = options.separator or cells.usual_separator(path, decimal)
  if separator == decimal then fail "the separator and the decimal mark must differ" end
  return separator, decimal
end

---@param output gpu.files.Output
---@param value any
---@param options table
---@param path string
return function(output, value, options, path)
  local separator, decimal = check_options(options, path)
  local columns, names = columns_of(value, options.columns)
  if #columns == 0 then fail "there are no columns" end
  if #columns > cells.MAX_COLUMNS then
    fail("there are %d columns, and the limit is %d", #columns, cells.MAX_COLUMNS)
  end
  local function in_column(i, ...) return common.within("column", names and names[i] or tostring(i), ...) end
  local rows
  for i, column in ipairs(columns) do
    rows = in_column(i, check_column, column, rows)
  end

  if options.bom then output:write "\u{feff}" end
  if names then output:write(line_of(spell(names, 1, #names, separator, decimal), separator)) end
  local step = math.max(PIECE_CELLS // #columns, 16)
  for first = 1, rows, step do
    local last, texts, lines, row = math.min(first + step - 1, rows), {}, {}, {}
    for i, column in ipairs(columns) do
      texts[i] = in_column(i, spell, column, first, last, separator, decimal)
    end
    for place = 1, last - first + 1 do
      for i = 1, #columns do
        row[i] = texts[i][place]
      end
      lines[place] = line_of(row, separator)
    end
    output:write(table.concat(lines))
  end
end
