-- A plot as text: in coloured Braille dots on a terminal, and in plain characters elsewhere.
local codecs = require "gpu.codecs"
local figure = require "gpu.printing.plot.figure"

local PLAIN_COLUMNS, PLAIN_ROWS = 72, 16
local LEAST_COLUMNS, MOST_COLUMNS, LEAST_ROWS, MOST_ROWS = 10, 120, 4, 24
local LINES_AROUND = 7 -- for the titles, the axis, the legend and the prompt
local ROWS_TO_A_TICK = 3

local BRAILLE = 0x2800
local BRAILLE_BITS = { [0] = 0x01, 0x08, 0x02, 0x10, 0x04, 0x20, 0x40, 0x80 } -- in rows of two
local COLOURS = { 34, 33, 32, 31, 35, 36 }
local MARKS = "*+ox#@%&"

---@class gpu.plot.Medium
---@field across integer dots in a character
---@field down integer
---@field cell fun(bits: integer, series: integer): string
---@field frame table<"side"|"side_tick"|"corner"|"base"|"base_tick", string>

---@type gpu.plot.Medium
local DOTS = {
  across = 2,
  down = 4,
  cell = function(bits, i)
    return ("\27[%dm%s\27[0m"):format(COLOURS[(i - 1) % #COLOURS + 1], utf8.char(BRAILLE + bits))
  end,
  frame = { side = "│", side_tick = "┤", corner = "└", base = "─", base_tick = "┬" },
}

---@type gpu.plot.Medium
local PLAIN = {
  across = 1,
  down = 1,
  cell = function(_, i) return MARKS:sub((i - 1) % #MARKS + 1):sub(1, 1) end,
  frame = { side = "|", side_tick = "+", corner = "+", base = "-", base_tick = "+" },
}

---@param dot fun(x: integer, y: integer)
---@return gpu.plot.Pen
local function pen_of(dot)
  local from_x, from_y
  local function line(x, y, joined)
    local steps = joined and math.max(math.abs(x - from_x), math.abs(y - from_y)) or 0
    for step = 1, steps - 1 do
      dot(
        from_x + (2 * (x - from_x) * step + steps) // (2 * steps),
        from_y + (2 * (y - from_y) * step + steps) // (2 * steps)
      )
    end
    dot(x, y)
    from_x, from_y = x, y
  end
  local function bar(left, right, top, bottom)
    for y = top, bottom do
      for x = left, right do
        dot(x, y)
      end
    end
  end
  return { line = line, point = dot, bar = bar }
end

-- The characters inside the axes, by row and column from 0. The series that is drawn last colours a character.
---@param plot gpu.plot.Figure
---@param medium gpu.plot.Medium
---@param columns integer
---@param rows integer
---@return fun(row: integer, column: integer): string
local function paint(plot, medium, columns, rows)
  local bits, owners, across, down = {}, {}, medium.across, medium.down
  for i, one in ipairs(plot.series) do
    local function dot(x, y)
      local cell = y // down * columns + x // across
      bits[cell], owners[cell] = (bits[cell] or 0) | BRAILLE_BITS[y % down * 2 + x % across], i
    end
    figure.draw(plot, one, columns * across, rows * down, pen_of(dot))
  end
  return function(row, column)
    local cell = row * columns + column
    return bits[cell] and medium.cell(bits[cell], owners[cell]) or " "
  end
end

-- The x axis and the texts of its ticks, as two lines.
---@param plot gpu.plot.Figure
---@param medium gpu.plot.Medium
---@param margin integer
---@param columns integer
---@return string, string
local function x_axis(plot, medium, margin, columns)
  local function room(characters) return math.max(characters + 2, plot.x.labels and 0 or 8) * medium.across end
  local base, texts, used = {}, "", 0
  for column = 1, columns do
    base[column] = medium.frame.base
  end
  for _, tick in ipairs(figure.ticks(plot.x, columns * medium.across, room)) do
    local column, length = tick.at // medium.across + 1, utf8.len(tick.text) or 0
    local start = math.max(math.min(margin + column - length // 2, margin + 1 + columns - length), 0)
    if used == 0 or start > used then
      base[column], texts, used = medium.frame.base_tick, texts .. (" "):rep(start - used) .. tick.text, start + length
    end
  end
  return (" "):rep(margin) .. medium.frame.corner .. table.concat(base), texts
end

---@param plot gpu.plot.Figure
---@return string
return function(plot)
  local width, height = codecs.terminal_size()
  local medium = width and DOTS or PLAIN
  local rows = height and math.max(math.min(height - LINES_AROUND, MOST_ROWS), LEAST_ROWS) or PLAIN_ROWS
  local y_ticks, margin = {}, 0
  for _, tick in ipairs(figure.ticks(plot.y, rows * medium.down, function() return ROWS_TO_A_TICK * medium.down end)) do
    y_ticks[rows - 1 - tick.at // medium.down], margin = tick.text .. " ", math.max(margin, #tick.text + 1)
  end
  local columns = math.max(math.min(width or PLAIN_COLUMNS, MOST_COLUMNS) - margin - 1, LEAST_COLUMNS)

  local lines = {}
  local function add(line) lines[#lines + 1] = line:match "^.*[^ ]" or "" end
  local function add_centred(text)
    text = figure.printable(text, columns)
    add((" "):rep(margin + 1 + (columns - utf8.len(text)) // 2) .. text)
  end
  if plot.title then add_centred(plot.title) end
  if plot.ylabel then add(figure.printable(plot.ylabel, columns)) end
  local character = paint(plot, medium, columns, rows)
  for row = 0, rows - 1 do
    local text = y_ticks[row] or ""
    local line = { (" "):rep(margin - #text), text, y_ticks[row] and medium.frame.side_tick or medium.frame.side }
    for column = 0, columns - 1 do
      line[#line + 1] = character(row, column)
    end
    add(table.concat(line))
  end
  for _, line in ipairs { x_axis(plot, medium, margin, columns) } do
    add(line)
  end
  if plot.xlabel then add_centred(plot.xlabel) end
  local legend = {}
  for i, one in ipairs(plot.series) do
    legend[#legend + 1] = one.name and medium.cell(0xff, i) .. " " .. figure.printable(one.name, columns)
  end
  if #legend > 0 then add((" "):rep(margin + 1) .. table.concat(legend, "   ")) end
  return table.concat(lines, "\n") .. "\n"
end
