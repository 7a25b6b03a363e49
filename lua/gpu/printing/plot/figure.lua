-- A plot's geometry, for any medium: its axes and their ticks, and its series as marks on a grid of dots.
local common = require "gpu.files.common"
local series = require "gpu.printing.plot.series"

local BAR_SHARE = 0.8 -- of the distance between neighbours
local LARGEST, SMALLEST_SPAN = 1e300, 1e-300 -- so that no step on the way overflows or vanishes
local FINEST = 1e-12 -- share of a value, below which ticks would not differ
local LONGEST_LABEL = 24

---@class gpu.plot.Axis
---@field low number
---@field high number
---@field whole boolean whether ticks belong at integers only
---@field labels string[]?

---@class gpu.plot.Figure
---@field series gpu.plot.Series[]
---@field x gpu.plot.Axis
---@field y gpu.plot.Axis
---@field bar_width number along x
---@field bar_offsets table<gpu.plot.Series, number>
---@field title string?
---@field xlabel string?
---@field ylabel string?

-- Positions are whole dots from the top left.
---@class gpu.plot.Pen
---@field line fun(x: integer, y: integer, joined: boolean) moves there, and draws on the way if `joined`
---@field point fun(x: integer, y: integer)
---@field bar fun(left: integer, right: integer, top: integer, bottom: integer)

local figure = {}

-- Text with nothing that a terminal would obey or XML refuse, cut to so many characters.
---@param text string
---@param most integer
---@return string
function figure.printable(text, most)
  if not utf8.len(text) then text = text:gsub("[\128-\255]", "?") end
  text = text:gsub("[\0-\31\127]", " "):gsub("\xc2[\x80-\x9f]", " "):gsub("\xef\xbf[\xbe\xbf]", "?")
  return utf8.len(text) > most and text:sub(1, utf8.offset(text, most - 2) - 1) .. "..." or text
end

---@param axis gpu.plot.Axis
---@param low number
---@param high number
local function include(axis, low, high)
  if low < axis.low then axis.low = low end
  if high > axis.high then axis.high = high end
end

---@param axis gpu.plot.Axis
local function widen_if_flat(axis)
  local size = math.max(-axis.low, axis.high)
  if size > LARGEST then common.fail("a value of size %g is past the limit of %g", size, LARGEST) end
  if axis.high - axis.low > math.max(size * FINEST, SMALLEST_SPAN) then return end
  local margin = size > SMALLEST_SPAN and size / 10 or 1
  axis.low, axis.high = axis.low - margin, axis.high + margin
end

---@param list gpu.plot.Series[]
---@return gpu.plot.Figure
function figure.new(list)
  local x, y =
    { low = math.huge, high = -math.huge, whole = true }, { low = math.huge, high = -math.huge, whole = false }
  local bars, spacing = {}, math.huge
  for _, one in ipairs(list) do
    local is_bars, places = one.style == "bars", {}
    series.each_point(one, function(at, value)
      include(x, at, at)
      include(y, value, value)
      x.whole = x.whole and at % 1 == 0
      if is_bars and one.x then places[#places + 1] = at end
    end)
    table.sort(places)
    for i = 2, #places do
      if places[i] > places[i - 1] then spacing = math.min(spacing, places[i] - places[i - 1]) end
    end
    if is_bars and not one.x then spacing = math.min(spacing, 1) end
    bars[#bars + 1], x.labels = is_bars and one or nil, x.labels or one.labels
  end
  if x.low > x.high then common.fail "there is no finite point to draw" end

  spacing = spacing < math.huge and spacing or 1
  local offsets, width = {}, BAR_SHARE * spacing / math.max(#bars, 1)
  for i, one in ipairs(bars) do
    offsets[one] = (i - 1 - #bars / 2) * width
  end
  if #bars > 0 then
    include(x, x.low - spacing / 2, x.high + spacing / 2)
    include(y, 0, 0)
  end
  widen_if_flat(x)
  widen_if_flat(y)
  return { series = list, x = x, y = y, bar_width = width, bar_offsets = offsets }
end

-- Where a value lies, from 0 at the axis's low end to `dots` - 1.
---@param axis gpu.plot.Axis
---@param value number
---@param dots integer
---@return integer
local function place(axis, value, dots)
  return math.floor((value - axis.low) / (axis.high - axis.low) * (dots - 1) + 0.5)
end

---@param value number
---@param step number
---@param size number the largest on the axis
---@return string
local function tick_text(value, step, size)
  if value == 0 then return "0" end
  local last_digit = math.floor(math.log(step, 10) + 1e-9)
  if size >= 1e-4 and (size < 1e7 or step < 1e5) then return ("%." .. math.max(-last_digit, 0) .. "f"):format(value) end
  local digits = math.floor(math.log(math.abs(value), 10) + 1e-9) - last_digit
  return (("%." .. math.max(digits, 0) .. "e"):format(value):gsub("e%+?(%-?)0*", "e%1"))
end

---@param axis gpu.plot.Axis
---@param dots integer
---@param step number
---@return { at: integer, text: string }[]
local function ticks_by(axis, dots, step)
  local ticks, size = {}, math.max(-axis.low, axis.high)
  for multiple = math.ceil(axis.low / step - 1e-9), math.floor(axis.high / step + 1e-9) do
    local value = multiple * step
    local label = axis.labels and axis.labels[value]
    local text = label and figure.printable(tostring(label), LONGEST_LABEL)
    if not axis.labels then text = tick_text(value, step, size):gsub(",", ".") end -- in any locale
    local at = math.min(math.max(place(axis, value, dots), 0), dots - 1)
    ticks[#ticks + 1] = text and { at = at, text = text } or nil
  end
  return ticks
end

-- Ticks at multiples of 1, 2 or 5 times a power of ten, as close as their texts allow.
---@param axis gpu.plot.Axis
---@param dots integer
---@param room fun(characters: integer): number the dots that a tick needs
---@return { at: integer, text: string }[]
function figure.ticks(axis, dots, room)
  local span, crowded = axis.high - axis.low, {}
  local power = math.floor(math.log(span * room(1) / dots, 10))
  if axis.whole or axis.labels then power = math.max(power, 0) end
  for trial = 0, math.huge do
    local step = ({ 1, 2, 5 })[trial % 3 + 1] * 10.0 ^ (power + trial // 3)
    local ticks, longest = ticks_by(axis, dots, step), 1
    for _, tick in ipairs(ticks) do
      longest = math.max(longest, utf8.len(tick.text) or 0)
    end
    -- One tick gives no scale, so the two outermost of a closer set are better.
    if #ticks < 2 and #crowded >= 2 then break end
    if #ticks < 2 or step / span * (dots - 1) >= room(longest) then return ticks end
    crowded = ticks
  end
  return { crowded[1], crowded[#crowded] }
end

-- Of the points in a row that fall in one column of dots, only the first, the extremes and the last show.
---@param line fun(x: integer, y: integer, joined: boolean)
---@return fun(x: integer, y: integer, joined: boolean) add
---@return fun() flush
local function thinned(line)
  local column, first, low, high, last
  local function flush()
    for _, y in ipairs(column and { low, high, last } or {}) do
      if y ~= first then line(column, y, true) end
      first = y
    end
  end
  local function add(x, y, joined)
    if joined and x == column then
      low, high, last = y < low and y or low, y > high and y or high, y
    else
      flush()
      line(x, y, joined)
      column, first, low, high, last = x, y, y, y, y
    end
  end
  return add, flush
end

-- Draws a series on `width` by `height` dots, and leaves out what would change none of them.
---@param plot gpu.plot.Figure
---@param one gpu.plot.Series
---@param width integer
---@param height integer
---@param pen gpu.plot.Pen
function figure.draw(plot, one, width, height, pen)
  local function row(value) return height - 1 - place(plot.y, value, height) end
  if one.style == "lines" then
    local add, flush = thinned(pen.line)
    series.each_point(one, function(x, y, joined) add(place(plot.x, x, width), row(y), joined) end)
    flush()
  elseif one.style == "points" then
    local drawn = {}
    series.each_point(one, function(x, y)
      local across, down = place(plot.x, x, width), row(y)
      if not drawn[down * width + across] then pen.point(across, down) end
      drawn[down * width + across] = true
    end)
  else
    local bars, base, offset = {}, row(0), plot.bar_offsets[one]
    series.each_point(one, function(x, y)
      local left, down = place(plot.x, x + offset, width), row(y)
      local bar = bars[left] or { right = left, top = base, bottom = base }
      bar.right = math.max(bar.right, place(plot.x, x + offset + plot.bar_width, width) - 1)
      bar.top, bar.bottom, bars[left] = math.min(bar.top, down), math.max(bar.bottom, down), bar
    end)
    for left = 0, width - 1 do
      local bar = bars[left]
      if bar then pen.bar(left, bar.right, bar.top, bar.bottom) end
    end
  end
end

return figure
