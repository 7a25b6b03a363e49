-- Layers of neural networks. Images have their channels last.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local shifted_exponentials = require("gpu.library.statistics").shifted_exponentials

local layers = {}

local LARGEST_WINDOW = 1 << 30 -- each result goes through all of its own, padding included

function layers.log_softmax(x, options)
  if type(options) == "number" then
    operands.fail("log_softmax", "the axis goes in its table of options: write { axis = %s }", options)
  end
  options = operands.options(options, "axis, out")
  local axes = common.axes("log_softmax", x, options.axis or -1)
  local shifted, _, logarithm = shifted_exponentials(common.floats(x), axes)
  return common.deliver("log_softmax", common.as(shifted - logarithm, common.float_dtype(x)), options.out)
end

-- Gives the losses, or their total with its axes kept; and then what the backward pass needs.
---@return gpu.Array losses, gpu.Array labels, gpu.Array shift, gpu.Array logarithm
function layers.losses(logits, labels, options)
  local name = "cross_entropy"
  local reduction, shape =
    common.choice(name, options, "reduction", "mean", "sum", "none"), operands.array(name, logits).shape
  if type(labels) == "table" or type(labels) == "number" then
    labels = gpu.array(labels, { dtype = "i64", device = logits.device })
  end
  local given = operands.show_shape(common.integers(name, labels, "the labels").shape)
  if not table.remove(shape) or given ~= operands.show_shape(shape) then
    local advice = "they must have that of the logits without the last axis"
    operands.fail(
      name,
      "the labels have the shape %s and the logits %s: %s",
      given,
      operands.show_shape(logits.shape),
      advice
    )
  end
  local _, shift, logarithm = shifted_exponentials(common.floats(logits), { logits.ndim })
  local chosen = logits:take_along(labels:unsqueeze(-1), -1, nil, name)
  local losses = (logarithm - (common.floats(chosen) - shift)):squeeze(-1)
  return reduction == "none" and losses or gpu[reduction](losses, nil, { keep = true }), labels, shift, logarithm
end

function layers.cross_entropy(logits, labels, options)
  local name = "cross_entropy"
  options = operands.options(options, "reduction, keep, out")
  local losses = layers.losses(logits, labels, options)
  if options.reduction == "none" then return common.deliver(name, losses, options.out) end
  return common.reduced(name, losses, common.axes(name, losses, nil), false, options)
end

-- An integer for each of `count` axes, from one for all or a list.
---@return integer[]
local function for_each_axis(name, given, count, what, least)
  if type(given) == "table" and #given ~= count then
    operands.fail(name, "%s must be one number, or a list of %d, and not of %d", what, count, #given)
  end
  local list = {}
  for k = 1, count do
    list[k] = common.at_least(name, type(given) == "table" and given[k] or given, what, least)
  end
  return list
end

-- The size for each spatial axis, and the count of the axes before those.
---@return integer[], integer
local function spatial(name, x, size)
  local count = type(size) == "table" and #size or 2
  if count == 0 then
    operands.fail(name, "the size comes before the options, as a number or a list with one for each axis")
  end
  if x.ndim <= count then
    local advice = "channels come last, so for one channel write a:unsqueeze(-1); a list has a size for each axis"
    operands.fail(name, "%s lacks %d spatial axes and channels: %s", operands.show_shape(x.shape), count, advice)
  end
  return for_each_axis(name, size, count, "the size", 1), x.ndim - 1 - count
end

-- The window along each axis that has one, and the shape of the result.
---@param name string
---@param x { shape: integer[], ndim: integer }
---@return table<integer, gpu.Window> windows, integer[] shape, number area, boolean are_apart
function layers.windows_of(name, x, size, options)
  local sizes, leading = spatial(name, x, size)
  local strides = for_each_axis(name, options.stride or sizes, #sizes, "the stride", 1)
  local paddings = for_each_axis(name, options.padding or 0, #sizes, "the padding", 0)
  local windows, shape, area, are_apart = {}, { table.unpack(x.shape) }, 1.0, true
  for k, side in ipairs(sizes) do
    local extent, padding = shape[leading + k], paddings[k]
    if padding > side // 2 or side > extent + 2 * padding then
      local rule = "it must fit the padded axis, and the padding be at most half of it"
      operands.fail(name, "a window of %d on an axis of %d, padded by %d: %s", side, extent, padding, rule)
    end
    windows[leading + k] = { size = side, stride = strides[k], padding = padding }
    shape[leading + k] = (extent + 2 * padding - side) // strides[k] + 1
    area, are_apart = area * side, are_apart and padding == 0 and strides[k] >= side
  end
  return windows, shape, area, are_apart
end

-- Windows that lie apart, as in global pooling, are a reduction of a view, which joins the work round it.
---@param reduction "max"|"mean"
local function pooled(name, reduction, x, size, options, pad, dtype)
  options = operands.options(options, "stride, padding, out")
  local windows, shape, area, are_apart = layers.windows_of(name, x, size, options)
  if not are_apart then
    if area > LARGEST_WINDOW then
      operands.fail(name, "a window that is padded or overlaps holds at most 2^30 elements")
    end
    local result = operands.result(name, options.out, shape, dtype, x)
    require("gpu.library.resampling").pool(result, x, windows, pad, reduction == "mean" and math.floor(area) or nil)
    return operands.deliver(result, options.out)
  end
  local axes = {}
  for axis in ipairs(shape) do
    if windows[axis] then
      x = x:windows(axis, windows[axis].size, windows[axis].stride)
      axes[#axes + 1] = x.ndim
    end
  end
  return common.deliver(name, common.as(gpu[reduction](x, axes, { keep = false }), dtype), options.out)
end

function layers.max_pool(x, size, options)
  local dtype = operands.array("max_pool", x).dtype
  local least = operands.is_float(dtype) and -math.huge or dtype == "bool" and 0 or gpu.iinfo(dtype).min
  return pooled("max_pool", "max", x, size, options, least, dtype)
end

function layers.avg_pool(x, size, options)
  return pooled("avg_pool", "mean", x, size, options, 0, common.float_dtype(operands.array("avg_pool", x)))
end

function layers.resize(x, size, options)
  options = operands.options(options, "mode, out")
  local is_linear = common.choice("resize", options, "mode", "linear", "nearest") == "linear"
  local sizes, leading = spatial("resize", operands.array("resize", x), size)
  local shape = x.shape
  for k, to in ipairs(sizes) do
    if shape[leading + k] == 0 then
      operands.fail("resize", "axis %s is empty, so there is nothing to resize", core.show(leading + k))
    end
    shape[leading + k] = to
  end
  local result = operands.result("resize", options.out, shape, is_linear and common.float_dtype(x) or x.dtype, x)
  require("gpu.library.resampling").resize(result, x, leading + 1, is_linear)
  return operands.deliver(result, options.out)
end

return layers
