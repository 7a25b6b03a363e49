-- Reads a table in three passes: its first rows give the layout, a survey gives each column's kind, and the last
-- stores the cells.
local by_name_and_place = require "gpu.files.csv.columns"
local cells = require "gpu.files.csv.cells"
local choose_kinds = require "gpu.files.csv.kinds"
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local elements = require "gpu.files.elements"
local gpu = require "gpu"
local layout = require "gpu.files.csv.layout"
local excerpt, fail = common.excerpt, common.fail

local MAX_BYTES = 1 << 30
local BYTE_ORDER_MARK = "\u{feff}"
local TOTALS = { total = true, totals = true, sum = true, summe = true, gesamt = true, totale = true, totaal = true }

---@param value any
---@return boolean
local function is_count(value) return math.type(value) == "integer" and value >= 0 end

---@param options table
---@param name string
---@param is_item fun(item: any): boolean
---@param what string
---@return table<any, true>?
local function set_of(options, name, is_item, what)
  local list, set = options[name], {}
  if list == nil then return nil end
  for key, item in pairs(type(list) == "table" and list or { [false] = list }) do
    if not (is_count(key) and is_item(item)) then fail("%s must be %s", name, what) end
    set[item] = true
  end
  return set
end

-- The spellings in the option `missing`, and the values of those that are numbers.
---@param options table
---@return table<string|number, true>?
local function missing_set(options)
  local function is_item(item) return type(item) == "string" or type(item) == "number" and item == item end
  local given, set = set_of(options, "missing", is_item, "a list of strings and numbers"), {}
  for item in pairs(given or {}) do
    local value = type(item) == "number" and item or codecs.read_numeral(item, options.decimal or ".") or item
    -- The survey goes by spelling alone, and must see that a column of integers has a gap.
    local whole = type(value) == "number" and math.tointeger(value)
    set[item], set[value], set[whole and tostring(whole) or item] = true, true, true
  end
  return given and set
end

-- Where the line that starts at `at` ends, and where the next starts.
---@param text string
---@param at integer
---@return integer last, integer next
local function line_end(text, at)
  local stop = text:find("[\r\n]", at) or #text + 1
  return stop - 1, stop + (text:sub(stop, stop + 1) == "\r\n" and 2 or 1)
end

---@param text string
---@param position integer
---@return integer
local function line_at(text, position)
  local line, _, after = 1, line_end(text, 1)
  while after <= position do
    line, _, after = line + 1, line_end(text, after)
  end
  return line
end

---@param input gpu.files.Input
---@return string
local function read_text(input)
  if #input > MAX_BYTES then fail("it has %d bytes, and the limit for a table is %d", #input, MAX_BYTES) end
  local text = input:read(input:read(0, #BYTE_ORDER_MARK) == BYTE_ORDER_MARK and #BYTE_ORDER_MARK or 0, #input)
  local _, invalid = utf8.len(text)
  if invalid then fail("line %d is not UTF-8: save the table as 'CSV UTF-8'", line_at(text, invalid)) end
  local zero = text:find("\0", 1, true)
  if zero then fail("line %d has a zero byte, so it is not text in UTF-8", line_at(text, zero)) end
  return text
end

-- Blank lines stand in for those left out, so that messages count as an editor does.
---@param text string
---@param lines table<integer, true>
---@return string
local function without_lines(text, lines)
  local parts, kept_from, at, line = {}, 1, 1, 1
  while at <= #text do
    local last, after = line_end(text, at)
    if lines[line] then
      parts[#parts + 1], kept_from = text:sub(kept_from, at - 1), last + 1
    end
    at, line = after, line + 1
  end
  parts[#parts + 1] = text:sub(kept_from)
  return table.concat(parts, " ")
end

-- Where the last line that is not blank starts, of those before `stop`.
---@param text string
---@param stop integer
---@return integer
local function last_line_before(text, stop)
  while stop > 1 and text:find("^[%s,;|]", stop - 1) do
    stop = stop - 1
  end
  while stop > 1 and text:find("^[^\r\n]", stop - 1) do
    stop = stop - 1
  end
  return stop
end

-- Applies the options that leave lines out, and settles the dialect.
---@param text string
---@param options table
---@param path string
---@return string text
---@return gpu.files.Dialect
local function prepare(text, options, path)
  cells.check_marks(options)
  common.check_flag(options, "header")
  common.check_flag(options, "quotes")
  local dialect = { quotes = options.quotes ~= false, separator = options.separator }
  dialect.missing = missing_set(options)
  if is_count(options.skip) then
    dialect.first_line = math.min(options.skip, #text) + 1
  elseif options.skip ~= nil then
    text = without_lines(text, assert(set_of(options, "skip", is_count, "a number of lines, or a list of them")))
  end
  if options.footer ~= nil then
    if not is_count(options.footer) then fail "footer must be a number of lines" end
    local stop = #text + 1
    for _ = 1, math.min(options.footer, #text) do
      stop = last_line_before(text, stop)
    end
    text = text:sub(1, stop - 1)
  end
  local declared = text:match "^sep=([,;\t|])[\r\n]" or text:match '^"sep=([,;\t|])"[\r\n]' -- Excel's convention
  if declared then dialect.first_line = dialect.first_line or 2 end
  dialect.separator = dialect.separator
    or declared
    or layout.find_separator(text, dialect, options.decimal)
    or cells.usual_separator(path, options.decimal)
  return text, dialect
end

-- Gives the table's first row and whether that is a header, and moves the dialect on to the first row of values.
---@param text string
---@param dialect gpu.files.Dialect
---@param options table
---@return gpu.files.Row, boolean
local function find_table(text, dialect, options)
  local rows = layout.sample(text, dialect)
  if #rows == 0 then
    codecs.table_survey(text, dialect, math.min(#text, cells.MAX_COLUMNS), 0) -- which says so if a quote is to blame
    fail "it has no rows"
  end
  local first = (is_count(options.skip) or options.header == false) and 1 or layout.find_start(rows, dialect.separator)
  local row, has_header = rows[first], options.header
  if #row > cells.MAX_COLUMNS then fail("line %d has more cells than the limit of %d", row.line, cells.MAX_COLUMNS) end
  if has_header == nil then has_header = layout.has_header(rows, first) end
  dialect.first_line = has_header and row.last_line + 1 or row.line
  return row, has_header
end

---@param options table
---@param names string[]?
---@param width integer
---@return table<integer, true>
local function text_columns(options, names, width)
  local function is_column(item) return type(item) == "string" or is_count(item) end
  local wanted, places = set_of(options, "text", is_column, "a list of columns' names or places") or {}, {}
  for i = 1, width do
    for _, key in ipairs { i, names and names[i] } do
      places[i], wanted[key] = places[i] or wanted[key], nil
    end
  end
  if next(wanted) then fail("text names the column '%s', which it does not have", excerpt(tostring((next(wanted))))) end
  return places
end

-- A last row that is called a total, and is one, would count everything twice.
---@param text string
---@param dialect gpu.files.Dialect
---@param columns any[]
local function refuse_totals(text, dialect, columns)
  local start = last_line_before(text, #text + 1)
  local row = layout.sample(text:sub(start), { separator = dialect.separator, quotes = dialect.quotes })[1]
  local label
  for _, cell in ipairs(row or {}) do
    label = label or TOTALS[cell:lower():gsub("^grand ", ""):match "^%a+"] and cell
  end
  for _, column in ipairs(label and columns or {}) do
    if type(column) ~= "table" and #column > 2 then
      local sum, values = 0.0, column:totable()
      local last = table.remove(values)
      for _, value in ipairs(values) do
        sum = value == value and sum + value or sum
      end
      if last ~= 0 and math.abs(sum - last) <= 1e-3 * math.abs(last) then
        local cure = "pass {footer = 1} to leave it out, or {footer = 0} to keep it"
        fail("line %d, '%s', is a row of totals: %s", line_at(text, start), excerpt(label), cure)
      end
    end
  end
end

---@param column any as the codec made it
---@param device string
---@param dtype string?
---@return any
local function finish(column, device, dtype)
  if type(column) == "table" then
    for row, text in ipairs(column) do
      column[row] = cells.unguard(text)
    end
    return column
  end
  if device == "cpu" and (dtype or column.dtype) == column.dtype then return column end
  local parsed <close> = column
  local array = gpu.empty(parsed.shape, { dtype = dtype or parsed.dtype, device = device })
  elements.put(array, parsed)
  return array
end

---@param input gpu.files.Input
---@param device string
---@param dtype string?
---@param options table
---@param path string
---@return table
return function(input, device, dtype, options, path)
  local text, dialect = prepare(read_text(input), options, path)
  local first, has_header = find_table(text, dialect, options)
  local extent = layout.extent(first)
  local surveys, rows = codecs.table_survey(text, dialect, #first, math.max(extent, 1))
  -- Separators at the ends of the rows make no columns.
  while #surveys > math.max(extent, 1) and surveys[#surveys].filled == 0 do
    surveys[#surveys] = nil
  end
  if rows * #surveys > 2 * #text then fail "most of its rows lack most of their cells" end

  local names = has_header and layout.names(first, #surveys) or nil
  local as_text = text_columns(options, names, #surveys)
  local kinds =
    choose_kinds(surveys, rows, names, { separator = dialect.separator, decimal = options.decimal, as_text = as_text })
  local columns = codecs.table_columns(text, dialect, kinds, rows)
  if not options.footer then refuse_totals(text, dialect, columns) end
  for i, column in ipairs(columns) do
    columns[i] = common.within("column", names and names[i] or tostring(i), finish, column, device, dtype)
  end
  return names and by_name_and_place(columns, names) or columns
end
