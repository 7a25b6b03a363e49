-- Layers of neural networks. Images have their channels last.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local shifted_exponentials = require("gpu.library.statistics").shifted_exponentials

local layers = {}

function layers.log_softmax(x, options)
  options = operands.options(options, "axis, out")
  local axes = common.axes("log_softmax", x, options.axis or -1)
  local shifted, _, logarithm = shifted_exponentials(common.floats(x), axes)
  return common.deliver("log_softmax", common.as(shifted - logarithm, common.float_dtype(x)), options.out)
end

function layers.cross_entropy(logits, labels, options)
  local name = "cross_entropy"
  options = operands.options(options, "reduction, keep, out")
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
  local losses = (logarithm - (common.floats(logits:take_along(labels:unsqueeze(-1), -1)) - shift)):squeeze(-1)
  if reduction == "none" then return common.deliver(name, losses, options.out) end
  local total = gpu[reduction](losses, nil, { keep = true })
  return common.reduced(name, total, common.axes(name, losses, nil), false, options)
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
  local count = type(size) == "table" and math.max(#size, 1) or 2
  if operands.array(name, x).ndim <= count then
    local advice = "channels come last, so for one channel write a:unsqueeze(-1); a list has a size for each axis"
    operands.fail(name, "%s lacks %d spatial axes and channels: %s", operands.show_shape(x.shape), count, advice)
  end
  return for_each_axis(name, size, count, "the size", 1), x.ndim - 1 - count
end

-- The windows of x, and the axes that run through one.
---@return gpu.Array, integer[]
local function windows(name, x, size, options, pad)
  local sizes, leading = spatial(name, x, size)
  local strides = for_each_axis(name, options.stride or sizes, #sizes, "the stride", 1)
  local padding, widths, axes = for_each_axis(name, options.padding or 0, #sizes, "the padding", 0), {}, {}
  for axis, extent in ipairs(x.shape) do
    local side = sizes[axis - leading]
    widths[axis] = padding[axis - leading] or 0
    if side and (widths[axis] > side // 2 or side > extent + 2 * widths[axis]) then
      local rule = "it must fit the padded axis, and the padding be at most half of it"
      operands.fail(name, "a window of %d on an axis of %d, padded by %d: %s", side, extent, widths[axis], rule)
    end
  end
  if math.max(table.unpack(padding)) > 0 then x = x:pad(widths, { pad = pad }) end
  for k, side in ipairs(sizes) do
    x = x:windows(leading + k, side, strides[k])
    axes[k] = x.ndim
  end
  return x, axes
end

function layers.max_pool(x, size, options)
  options = operands.options(options, "stride, padding, out")
  local dtype = operands.array("max_pool", x).dtype
  local least = operands.is_float(dtype) and -math.huge or dtype == "bool" and 0 or gpu.iinfo(dtype).min
  local view, axes = windows("max_pool", x, size, options, least)
  return common.deliver("max_pool", view:max(axes, { keep = false }), options.out)
end

function layers.avg_pool(x, size, options)
  options = operands.options(options, "stride, padding, out")
  local view, axes = windows("avg_pool", x, size, options, 0)
  return common.deliver("avg_pool", common.as(view:mean(axes, { keep = false }), common.float_dtype(x)), options.out)
end

-- The centre of element i, from 0, lies at (i + 1/2) * from / to - 1/2 in the source. In integers that is exact.
---@param x gpu.Array
---@param axis integer
---@param to integer
---@param mode string
---@return gpu.Array
local function resized(x, axis, to, mode)
  local from = x.shape[axis]
  local centres = gpu.arange(1, 2 * to, 2, { device = x.device }) * from
  if mode == "nearest" then return x:take(centres // (2 * to) + 1, axis) end
  centres = (centres - to):clamp(0, (from - 1) * 2 * to)
  local below, dtype = centres // (2 * to) + 1, x.dtype == "f64" and "f64" or "f32"
  local share = (centres % (2 * to)):astype(dtype) / (2 * to)
  for _ = axis + 1, x.ndim do
    share = share:unsqueeze(-1)
  end
  local first, second = common.floats(x:take(below, axis)), common.floats(x:take((below + 1):minimum(from), axis))
  return gpu.where(share:eq(0), first, first * (1 - share) + second * share)
end

function layers.resize(x, size, options)
  options = operands.options(options, "mode, out")
  local mode, result = common.choice("resize", options, "mode", "linear", "nearest"), x
  local sizes, leading = spatial("resize", x, size)
  for k, to in ipairs(sizes) do
    if x.shape[leading + k] == 0 then
      operands.fail("resize", "axis %s is empty, so there is nothing to resize", core.show(leading + k))
    end
    result = resized(result, leading + k, to, mode)
  end
  return common.deliver("resize", mode == "linear" and common.as(result, common.float_dtype(x)) or result, options.out)
end

return layers
