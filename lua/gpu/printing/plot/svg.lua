-- A plot as SVG. All its coordinates are integers, in half pixels, so the host's locale cannot reach them.
local figure = require "gpu.printing.plot.figure"

local WIDTH, HEIGHT = 1200, 720 -- inside the axes
local FONT, CHARACTER, LINE = 24, 15, 36 -- the type's size, a generous width for one character, and a line's height
local INSET = 16 -- between the data and the frame
local TICK, RADIUS = 10, 5
local LONGEST_TITLE, LONGEST_NAME = 72, 40
-- Okabe and Ito's, which stay apart for those who are colour-blind.
local COLOURS = { "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000" }
local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }

---@alias gpu.plot.Add fun(format: string, ...: any)

---@param text string
---@param most integer
---@return string
local function escaped(text, most) return (figure.printable(text, most):gsub("[&<>]", ENTITIES)) end

---@param add gpu.plot.Add
---@param x integer
---@param y integer
---@param anchor string
---@param text string
local function add_text(add, x, y, anchor, text)
  add('<text x="%d" y="%d" text-anchor="%s">%s</text>\n', x, y, anchor, escaped(text, LONGEST_TITLE))
end

---@param add gpu.plot.Add
---@param plot gpu.plot.Figure
---@param one gpu.plot.Series
---@param colour string
local function add_series(add, plot, one, colour)
  local thickness = one.style == "points" and 2 * RADIUS or 3
  local paint = one.style == "bars" and ('fill="%s"'):format(colour)
    or ('fill="none" stroke="%s" stroke-width="%d"'):format(colour, thickness)
  add('<path class="%s" %s d="', one.style, paint)
  -- A stroke of no length shows as a disc.
  local function point(x, y) add("M%d %dh0\n", x, y) end
  figure.draw(plot, one, WIDTH + 1, HEIGHT + 1, {
    point = point,
    line = function(x, y, joined) add(joined and "L%d %d\n" or "M%d %dh0\n", x, y) end,
    bar = function(left, right, top, bottom) add("M%d %dH%dV%dH%dz\n", left, top, right + 1, bottom, left) end,
  })
  add '"/>\n'
end

---@param add gpu.plot.Add
---@param x_ticks { at: integer, text: string }[]
---@param y_ticks { at: integer, text: string }[]
local function add_axes(add, x_ticks, y_ticks)
  local right, bottom = WIDTH + INSET, HEIGHT + INSET
  for _, tick in ipairs(x_ticks) do
    add('<path stroke="#ddd" d="M%d %dV%d"/>\n', tick.at, -INSET, bottom + TICK)
    add_text(add, tick.at, bottom + TICK + FONT, "middle", tick.text)
  end
  for _, tick in ipairs(y_ticks) do
    add('<path stroke="#ddd" d="M%d %dH%d"/>\n', -INSET - TICK, HEIGHT - tick.at, right)
    add_text(add, -INSET - 2 * TICK, HEIGHT - tick.at + FONT // 3, "end", tick.text)
  end
  add(
    '<path fill="none" stroke="#444" stroke-width="2" d="M%d %dH%dV%dH%dz"/>\n',
    -INSET,
    -INSET,
    right,
    bottom,
    -INSET
  )
end

---@param items table[]
---@param key string
---@return integer width of the longest text
---@return integer count
local function measure(items, key)
  local longest, count = 0, 0
  for _, item in ipairs(items) do
    if item[key] then
      longest, count = math.max(longest, utf8.len(figure.printable(item[key], LONGEST_NAME)) or 0), count + 1
    end
  end
  return longest * CHARACTER, count
end

---@param plot gpu.plot.Figure
---@param output gpu.files.Output
return function(plot, output)
  local function add(format, ...) output:write(format:format(...)) end
  local function x_room(characters) return math.max(characters + 2, plot.x.labels and 0 or 8) * CHARACTER end
  local x_ticks = figure.ticks(plot.x, WIDTH + 1, x_room)
  local y_ticks = figure.ticks(plot.y, HEIGHT + 1, function() return 2 * LINE end)
  local overhang, legend_width, names = measure(x_ticks, "text") // 2, measure(plot.series, "name")
  local left = math.max(INSET + 3 * TICK + measure(y_ticks, "text") + (plot.ylabel and LINE or 0), overhang) + TICK
  local top = INSET + TICK + (plot.title and 2 * LINE or TICK)
  local width = left + WIDTH + math.max(INSET + (names > 0 and 2 * LINE + legend_width or 0), overhang) + TICK
  local height = top + math.max(HEIGHT + INSET + TICK + (plot.xlabel and 2 or 1) * LINE, names * LINE) + TICK

  add('<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" ', width // 2, height // 2)
  add('viewBox="%d %d %d %d" font-family="sans-serif" font-size="%d" ', -left, -top, width, height, FONT)
  add 'stroke-linecap="round" stroke-linejoin="round">\n'
  if plot.title then add("<title>%s</title>\n", escaped(plot.title, LONGEST_TITLE)) end
  add('<rect x="%d" y="%d" width="%d" height="%d" fill="#fff"/>\n', -left, -top, width, height)
  add_axes(add, x_ticks, y_ticks)
  local legend_x, legend_y = WIDTH + INSET + LINE // 2, 0
  for i, one in ipairs(plot.series) do
    local colour = COLOURS[(i - 1) % #COLOURS + 1]
    add_series(add, plot, one, colour)
    if one.name then
      add('<rect x="%d" y="%d" width="%d" height="%d" fill="%s"/>\n', legend_x, legend_y, FONT, FONT // 2, colour)
      add_text(add, legend_x + LINE, legend_y + FONT // 2 + 2, "start", figure.printable(one.name, LONGEST_NAME))
      legend_y = legend_y + LINE
    end
  end
  if plot.title then
    add '<g font-size="120%%">'
    add_text(add, WIDTH // 2, -INSET - LINE, "middle", plot.title)
    add "</g>\n"
  end
  if plot.xlabel then add_text(add, WIDTH // 2, HEIGHT + INSET + TICK + FONT + LINE, "middle", plot.xlabel) end
  if plot.ylabel then
    add '<g transform="rotate(-90)">'
    add_text(add, -HEIGHT // 2, LINE - left, "middle", plot.ylabel)
    add "</g>\n"
  end
  add "</svg>\n"
end
