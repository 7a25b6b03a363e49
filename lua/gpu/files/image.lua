-- PNG and JPEG: orientation, shape and brightness. The codecs do the rest.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local elements = require "gpu.files.elements"
local gpu = require "gpu"

local DEFAULT_QUALITY = 90

-- For each EXIF orientation but 1: whether rows and columns trade places, then the axes to flip.
local TURNS = {
  [2] = { 2 },
  [3] = { 1, 2 },
  [4] = { 1 },
  [5] = { transposed = true },
  [6] = { 2, transposed = true },
  [7] = { 1, 2, transposed = true },
  [8] = { 1, transposed = true },
}

---@param pixels gpu.Array
---@param turn table
---@return any
local function upright(pixels, turn)
  local stored <close> = pixels
  local view = turn.transposed and stored:permute { 2, 1, 3 } or stored
  for _, axis in ipairs(turn) do
    view = view:flip(axis)
  end
  return view:clone()
end

---@param decode fun(input: gpu.files.Input): any, integer
---@return fun(input: gpu.files.Input, device: string, dtype: string?): any
local function reader(decode)
  return function(input, device, dtype)
    common.check_real(dtype)
    local pixels, orientation = decode(input)
    if TURNS[orientation] then pixels = upright(pixels, TURNS[orientation]) end
    dtype = dtype or pixels.dtype
    if dtype ~= pixels.dtype and (common.is_float(dtype) or dtype == "u8" or dtype == "u16") then
      local stored <close> = pixels
      pixels = codecs.rescale(stored, dtype)
    end
    if device == "cpu" and dtype == pixels.dtype then return pixels end
    local decoded <close> = pixels
    local image = gpu.empty(decoded.shape, { dtype = dtype, device = device })
    elements.put(image, decoded)
    return image
  end
end

---@param image gpu.Array
---@param max_side integer
---@return gpu.Array pixels with three axes
local function check_image(image, max_side)
  common.check_array(image, "an image")
  common.check_real(image.dtype)
  local pixels = image.ndim == 2 and image:unsqueeze(3) or image
  local shape, text = pixels.shape, common.shape_text(image.shape)
  if #shape ~= 3 or shape[3] < 1 or shape[3] > 4 then
    local hint = #shape == 3 and shape[1] <= 4 and ": to put channels last, use :permute {2, 3, 1}" or ""
    common.fail("an image is {height, width} or {height, width, 1 to 4 channels}, not %s%s", text, hint)
  end
  if math.min(shape[1], shape[2]) < 1 or math.max(shape[1], shape[2]) > max_side then
    common.fail("height and width must be 1 to %d, but the shape is %s", max_side, text)
  end
  return pixels
end

---@param pixels gpu.Array
---@param dtype string
---@param encode fun(levels: gpu.Array)
local function encode_as(pixels, dtype, encode)
  common.on_host(pixels, function(samples)
    if samples.dtype == dtype then return encode(samples) end
    common.check_exposure(samples)
    local levels <close> = codecs.rescale(samples, dtype)
    encode(levels)
  end)
end

---@type gpu.files.Format
local png = {
  options = {},
  read = reader(codecs.decode_png),
  write = function(output, image)
    local pixels = check_image(image, 1000000)
    encode_as(pixels, pixels.dtype == "u16" and "u16" or "u8", function(levels) codecs.encode_png(output, levels) end)
  end,
}

---@type gpu.files.Format
local jpeg = {
  options = { quality = true },
  read = reader(codecs.decode_jpeg),
  write = function(output, image, options)
    local pixels, quality = check_image(image, 65500), options.quality or DEFAULT_QUALITY
    if type(quality) ~= "number" or quality % 1 ~= 0 or quality < 1 or quality > 100 then
      common.fail("quality must be a whole number from 1 to 100, not %s", quality)
    end
    local channels = pixels.shape[3]
    if channels % 2 == 0 then
      common.fail("JPEG has no alpha channel: write a .png, or drop it with :slice(3, 1, %d)", channels - 1)
    end
    encode_as(pixels, "u8", function(levels) codecs.encode_jpeg(output, levels, quality) end)
  end,
}

return { png = png, jpeg = jpeg }
