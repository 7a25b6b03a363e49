-- Where a table lies in its text: the separator, what stands above it, and its header.
local cells = require "gpu.files.csv.cells"
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local fail = common.fail

local SAMPLE_ROWS = 200
-- Of two that fit equally, the first wins: cells often hold commas, and seldom tabs.
local SEPARATORS = { "\t", ";", ",", "|", " " }

---@class gpu.files.Dialect
---@field separator string
---@field quotes boolean
---@field first_line integer?
---@field missing table<string|number, true>?

---@class gpu.files.Row
---@field [integer] string
---@field line integer
---@field last_line integer
---@field after_blank boolean
---@field starts_quoted boolean
---@field has_bare_quote boolean within a cell that is not quoted

local layout = {}

---@param text string
---@param dialect gpu.files.Dialect
---@return gpu.files.Row[]
function layout.sample(text, dialect) return codecs.table_rows(text, dialect, SAMPLE_ROWS, cells.MAX_COLUMNS) end

-- The place of a row's last cell that is not empty.
---@param row string[]
---@return integer
function layout.extent(row)
  local last = #row
  while row[last] == "" do
    last = last - 1
  end
  return last
end

-- The commonest number of cells in a row, and how many rows have it.
---@param rows gpu.files.Row[]
---@param least integer
---@return integer width, integer count
local function usual_width(rows, least)
  local counts, width, most = {}, 1, 0
  for _, row in ipairs(rows) do
    counts[#row] = (counts[#row] or 0) + 1
    if #row >= least and counts[#row] >= most then
      width, most = #row, counts[#row]
    end
  end
  return width, most
end

-- Text holds spaces too, and so does 1 234. So they count as separators only between numbers, after a label at most,
-- and if half of the rows are such, and as wide as the first. Comments do not count.
---@param rows gpu.files.Row[]
---@return integer
local function count_spaced_numbers(rows)
  local count, others, width, are_thousands = 0, 0, nil, true
  for _, row in ipairs(rows) do
    local is_remark = row[1]:find "^#"
    width = width or not is_remark and #row or nil
    local line, numbers, texts = table.concat(row, " "), 0, 0
    for column, text in ipairs(row) do
      if cells.is_number(text) then
        numbers = numbers + 1
      elseif column > 1 and not codecs.means_missing(text) then
        texts = texts + 1
      end
    end
    if #row == width and numbers > 1 and texts == 0 and not line:find "[,;|\t]" then
      count, are_thousands = count + 1, are_thousands and cells.is_number((line:gsub(" ", "'")))
    elseif not is_remark then
      others = others + 1
    end
  end
  return (are_thousands or count < others) and 0 or count
end

-- Whether each comma is the decimal mark of a number that has its line to itself.
---@param rows gpu.files.Row[] split at commas
---@return boolean
local function are_fractions(rows)
  for _, row in ipairs(rows) do
    if #row > 1 and not codecs.read_numeral(table.concat(row, ","), ",") then return false end
  end
  return true
end

-- The separator that splits the most rows alike. Unless it splits the first row, the last two or half of all, there is
-- just one column. Comments above the table have no say.
---@param text string
---@param dialect gpu.files.Dialect
---@param decimal string? the option
---@return string?
function layout.find_separator(text, dialect, decimal)
  local best, most = nil, 0
  for _, separator in ipairs(SEPARATORS) do
    local rows =
      layout.sample(text, { separator = separator, quotes = dialect.quotes, first_line = dialect.first_line })
    while #rows > 1 and rows[1][1]:find "^# " and not rows[1].starts_quoted do
      table.remove(rows, 1)
    end
    local _, count = usual_width(rows, 2)
    local _, unsplit = usual_width(rows, 1)
    if separator == " " then count = count_spaced_numbers(rows) end
    if separator == decimal and are_fractions(rows) then count = 0 end
    -- The wrong separator cuts quoted cells open.
    local score = count
    for _, row in ipairs(rows) do
      if row.has_bare_quote then score = count / 2 end
    end
    if score > most and (#rows[1] > 1 or count >= unsplit or #rows[#rows] > 1 and #rows[#rows - 1] > 1) then
      best, most = separator, score
    end
  end
  return best
end

-- The first row after a blank one, if all those from `first` to there are narrower than it and the next: details of an
-- export, such as its date.
---@param rows gpu.files.Row[]
---@param first integer
---@return integer?
local function after_details(rows, first)
  local widest = layout.extent(rows[first])
  for i = first + 1, #rows do
    local extent = layout.extent(rows[i])
    if rows[i].after_blank and extent > widest and #(rows[i + 1] or rows[i]) >= extent then return i end
    widest = math.max(widest, extent)
  end
end

-- Above a single column, only a blank row and then a header over a number set a title apart.
---@param rows gpu.files.Row[]
---@param place integer not the last
---@param is_wide boolean whether the table has several columns
---@return boolean
local function is_title(rows, place, is_wide)
  local row, below, third = rows[place], rows[place + 1], rows[place + 2]
  if layout.extent(row) ~= 1 or cells.is_number(row[1]) then return false end
  local is_header = below.after_blank and not cells.is_number(below[1]) and not codecs.means_missing(below[1])
  return is_wide or is_header and third ~= nil and not third.after_blank and cells.is_number(third[1])
end

-- How a row compares with the columns below it: how many of its cells are numbers, how many are text, and how many of
-- those stand above numbers, as only a header's do.
---@param rows gpu.files.Row[]
---@param first integer
---@return integer numbers, integer texts, integer labels
local function compare_with_body(rows, first)
  local numbers, texts, labels = 0, 0, 0
  for column, text in ipairs(rows[first]) do
    if cells.is_number(text) then
      numbers = numbers + 1
    elseif not codecs.means_missing(text) then
      texts = texts + 1
      for i = first + 1, #rows do
        if cells.is_number(rows[i][column] or "") then
          labels = labels + 1
          break
        end
      end
    end
  end
  return numbers, texts, labels
end

-- A row as wide as the table may well be its header, as in "#,name", or hold a colour such as #fff.
---@param rows gpu.files.Row[]
---@param place integer not the last
---@param width integer
---@param separator string
---@return boolean
local function is_comment(rows, place, width, separator)
  local row, below = rows[place], rows[place + 1]
  if row.starts_quoted then return false end
  if #row ~= width or separator == " " then return row[1]:find "^#" ~= nil end
  if not row[1]:find "^# " then return false end
  local numbers, _, labels = compare_with_body(rows, place + 1)
  local is_over_header = numbers == 0 and labels > 0
  return width == 1 or below[1]:find "^#" ~= nil or is_over_header
end

-- The place of the table's first row, below any titles, comments and details.
---@param rows gpu.files.Row[]
---@param separator string
---@return integer
function layout.find_start(rows, separator)
  local width, first, widest = usual_width(rows, 1), 1, 0
  for _, row in ipairs(rows) do
    widest = math.max(widest, layout.extent(row))
  end
  while first < #rows do
    local is_above = is_title(rows, first, width > 1 and widest > 1) or is_comment(rows, first, width, separator)
    local later = is_above and first + 1 or after_details(rows, first)
    if not later then break end
    first = later
  end
  return first
end

-- pandas names columns 0, 1, 2 and so on, and leaves the corner above its index empty. But many a table of two columns
-- of integers starts with 0 and 1.
---@param row gpu.files.Row
---@param below gpu.files.Row?
---@return boolean
local function could_be_numbering(row, below)
  if row[1] == "" then return row[2] == "0" end
  for column, text in ipairs(row) do
    if text ~= tostring(column - 1) then return false end
  end
  return below ~= nil and (#row > 2 or not below[1]:find "^%-?%d+$")
end

-- Whether the table's first row is a header. Where a wrong guess would lose a row, the user must say.
---@param rows gpu.files.Row[]
---@param first integer
---@return boolean
function layout.has_header(rows, first)
  local row, numbers, texts, labels = rows[first], compare_with_body(rows, first)
  if labels > 0 then return true end
  if layout.extent(rows[first + 1] or row) > #row then return true end -- the survey will name the real fault
  local above = rows[first - 1]
  if above and not above[1]:find "^#" and not (row.after_blank and numbers == 0) then
    local choice = "pass {skip = %d} if the table starts there, or the file's {separator = ...} if it starts above"
    if #above == 1 and are_fractions { row } then choice = 'pass {decimal = ","} if it is one number, or ' .. choice end
    fail("line %d has more cells than line %d, and is no clear header: " .. choice, row.line, above.line, row.line - 1)
  end
  if numbers > 0 and (texts > 0 or could_be_numbering(row, rows[first + 1])) then
    fail("line %d could be a header or a row of values: pass {header = true} or {header = false}", row.line)
  end
  return texts > 0
end

-- As in pandas, a name that has been taken gets a number.
---@param header string[]
---@param width integer
---@return string[]
function layout.names(header, width)
  local names, uses = {}, {}
  for i = 1, width do
    local given = header[i] == "" and ("column%d"):format(i) or cells.unguard(header[i])
    local name = given
    while uses[name] do
      name, uses[given] = ("%s.%d"):format(given, uses[given]), uses[given] + 1
    end
    names[i], uses[name] = name, 1
  end
  return names
end

return layout
