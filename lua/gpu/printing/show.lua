-- gpu.show: an image or a heat map, in colour on a terminal and in plain characters elsewhere.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"

local PLAIN_COLUMNS, PLAIN_ROWS = 72, 25
local SAMPLES = 4 -- along each side of a dot, which shows their mean
local SHADES = " .:-=+*#%@"
local HEAT = { { 0, 0, 0 }, { 90, 20, 110 }, { 190, 55, 80 }, { 250, 145, 10 }, { 255, 255, 200 } }

---@alias gpu.Colour number[] red, green and blue, from 0 to 255

---@param image gpu.Array
---@return gpu.Colour[][]
local function image_colours(image)
  local rows
  common.on_host(image, function(samples)
    common.check_exposure(samples)
    rows = codecs.rescale(samples, "u8"):totable()
  end)
  for _, row in ipairs(rows) do
    for x, pixel in ipairs(row) do
      local opacity, step = #pixel % 2 == 0 and pixel[#pixel] / 255 or 1, #pixel >= 3 and 1 or 0
      row[x] = { pixel[1] * opacity, pixel[1 + step] * opacity, pixel[1 + 2 * step] * opacity }
    end
  end
  return rows
end

---@param field gpu.Array
---@return gpu.Colour[][]
local function heat_colours(field)
  local rows, low, high = field:totable(), math.huge, -math.huge
  for _, row in ipairs(rows) do
    for x, value in ipairs(row) do
      row[x] = (value == true and 1 or value or 0) + 0.0
      if math.abs(row[x]) < math.huge then
        low, high = math.min(low, row[x]), math.max(high, row[x])
      end
    end
  end
  for _, row in ipairs(rows) do
    for x, value in ipairs(row) do
      local heat = (value - low) / (high - low)
      local place = (heat > 0 and math.min(heat, 1) or 0) * (#HEAT - 1)
      local cool, warm, mix = HEAT[math.floor(place) + 1], HEAT[math.ceil(place) + 1], place % 1
      row[x] = {}
      for c = 1, 3 do
        row[x][c] = cool[c] + (warm[c] - cool[c]) * mix
      end
    end
  end
  return rows
end

-- The mean colour of dot (y, x), of `height` by `width` that cover the rows.
---@param rows gpu.Colour[][]
---@param y integer
---@param x integer
---@param height integer
---@param width integer
---@return integer red, integer green, integer blue
local function dot(rows, y, x, height, width)
  local top, left = (y - 1) * #rows // height + 1, (x - 1) * #rows[1] // width + 1
  local red, green, blue, count = 0, 0, 0, 0
  for i = top, math.max(top, y * #rows // height) do
    for j = left, math.max(left, x * #rows[1] // width) do
      local colour = rows[i][j]
      red, green, blue, count = red + colour[1], green + colour[2], blue + colour[3], count + 1
    end
  end
  return math.floor(red / count), math.floor(green / count), math.floor(blue / count)
end

---@param array gpu.Array
local function show(array)
  common.check_array(array, "what gpu.show draws")
  common.check_real(array.dtype)
  local view = array.ndim == 1 and array:unsqueeze(1) or array
  if array.size == 0 or not (view.ndim == 2 or view.ndim == 3 and view.shape[3] <= 4) then
    local shape = common.shape_text(array.shape)
    common.fail("gpu.show draws {height, width} or {height, width, 1 to 4 channels}, not %s", shape)
  end

  -- A character is two dots, one above the other.
  local columns, lines = codecs.terminal_size()
  local scale = math.min((columns or PLAIN_COLUMNS) / view.shape[2], 2 * ((lines or PLAIN_ROWS) - 1) / view.shape[1])
  local height, width = math.ceil(view.shape[1] * scale / 2 - 0.01), math.ceil(view.shape[2] * scale - 0.01)
  height, width = math.max(height, 1), math.max(width, 1)
  local step = math.max(1, math.floor(1 / (scale * SAMPLES)))
  local rows = (view.ndim == 3 and image_colours or heat_colours)(view:slice(1, 1, -1, step):slice(2, 1, -1, step))

  local text = {}
  for y = 1, height do
    for x = 1, width do
      if columns then
        local upper = ("\27[38;2;%d;%d;%dm"):format(dot(rows, 2 * y - 1, x, 2 * height, width))
        text[#text + 1] = upper .. ("\27[48;2;%d;%d;%dm▀"):format(dot(rows, 2 * y, x, 2 * height, width))
      else
        local red, green, blue = dot(rows, y, x, height, width)
        local shade = (3 * red + 6 * green + blue) * #SHADES // 2560 + 1
        text[#text + 1] = SHADES:sub(shade, shade)
      end
    end
    text[#text + 1] = columns and "\27[0m\n" or "\n"
  end
  io.stdout:write(table.concat(text)):flush()
end

return { show = show }
