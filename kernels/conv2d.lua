-- gpu.conv2d(image, weights, {pad=, out=}?): each element becomes the weighted sum of those around it in its channel.
--
-- A row of interleaved channels is one long row, whose neighbours lie `channels` apart. That gives the same result as
-- working on each channel, except at the left and right edges under a padding mode, where tiles gather instead.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local HEIGHT, WIDTH = 16, 128
local MOST_UNROLLED = 128 -- weights; a GPU keeps what unrolled loads share in its registers

local function each(count, unrolled, body, sum)
  if unrolled then
    for i in gpu.unroll(1, count) do
      sum = body(i, sum)
    end
  else
    for i = 1, count do
      sum = body(i, sum)
    end
  end
  return sum
end

-- `read` gives the tile so many pixels down and to the right.
local function weighted_sum(weights, read, dtype, unrolls_rows, unrolls_columns)
  local rows, columns = table.unpack(weights.shape)
  return each(rows, unrolls_rows, function(y, above)
    return each(
      columns,
      unrolls_columns,
      function(x, sum)
        return gpu.fma(read(y - 1 - rows // 2, x - 1 - columns // 2):astype(dtype), weights[y][x]:astype(dtype), sum)
      end,
      above
    )
  end, gpu.zeros({ HEIGHT, WIDTH }, dtype))
end

local convolve = gpu.kernel(function(out, image, pixels, weights, channels, pad, unrolls_rows, unrolls_columns)
  local i, j, dtype = gpu.bid(1), gpu.bid(2), out.dtype == "f64" and "f64" or "f32"
  local top, left, step = (i - 1) * HEIGHT + 1, (j - 1) * WIDTH + 1, #gpu.zeros(channels)
  local reach = weights.shape[2] // 2 * step
  local sum
  if pixels and (left <= reach or left + WIDTH - 1 + reach > image.shape[2]) then
    local y, x = gpu.arange(top, top + HEIGHT - 1):unsqueeze(2), gpu.arange(left - 1, left + WIDTH - 2)
    local column, channel = x // step + 1, x % step + 1
    local function gather(down, right) return pixels:gather({ y + down, column + right, channel }, { pad = pad }) end
    sum = weighted_sum(weights, gather, dtype, false, false)
  else
    local function load(down, right)
      return image:load_at({ top + down, left + right * step }, { HEIGHT, WIDTH }, { pad = pad })
    end
    sum = weighted_sum(weights, load, dtype, unrolls_rows, unrolls_columns)
  end
  out:store({ i, j }, sum)
end, { name = "conv2d" })

local MODES = { clamp = true, wrap = true, mirror = true }

return function(image, weights, options)
  options = operands.options(options, "pad, out")
  local shape, pad = operands.array("conv2d", image).shape, options.pad or 0
  if #shape ~= 2 and #shape ~= 3 then
    operands.fail(
      "conv2d",
      "an image is {height, width} or {height, width, channels}, not %s; for the layer of a network, use gpu.conv",
      operands.show_shape(shape)
    )
  end
  if type(weights) == "table" then
    weights = gpu.array(weights, { dtype = image.dtype == "f64" and "f64" or "f32", device = image.device })
  end
  if operands.array("conv2d", weights, "the weights").ndim ~= 2 or weights.size == 0 then
    operands.fail(
      "conv2d",
      "the weights must be {rows, columns} and not empty, not %s",
      operands.show_shape(weights.shape)
    )
  end
  if type(pad) ~= "number" and not MODES[pad] then
    operands.fail("conv2d", 'pad must be a number, "clamp", "wrap" or "mirror", not %s', core.show(pad))
  end
  if pad ~= 0 and not MODES[pad] then gpu.full(0, pad, { dtype = image.dtype, device = "cpu" }) end -- it must fit
  local dtype = operands.is_float(image.dtype) and image.dtype or weights.dtype == "f64" and "f64" or "f32"
  local result = operands.result("conv2d", options.out, shape, dtype, image, weights)
  if result.size > 0 then
    local channels, columns = shape[3] or 1, weights.shape[2]
    local flat = { shape[1], shape[2] * channels }
    local grid = { gpu.cdiv(flat[1], HEIGHT), gpu.cdiv(flat[2], WIDTH) }
    local pixels = MODES[pad] and channels > 1 and image or nil
    local out, rows = result:reshape(flat), core.regroup(image, flat)
    convolve:launch(
      grid,
      out,
      rows,
      pixels,
      weights,
      channels,
      pad,
      weights.size <= MOST_UNROLLED,
      columns <= MOST_UNROLLED // 2
    )
  end
  return operands.deliver(result, options.out)
end
