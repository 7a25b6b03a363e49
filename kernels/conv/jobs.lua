-- Checks the arguments of gpu.conv, and describes the work that they ask for.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local show = operands.show_shape

local SPATIAL_AXES = { "length", "height, width", "depth, height, width" }
local GREATEST = 1 << 30 -- of a stride, a padding or a dilation, so that no position overflows

-- Along a spatial axis, tap t of result i reads element i * stride + t * dilation - before, all counted from 0.
---@class gpu.ConvAxis
---@field side integer the count of taps
---@field stride integer
---@field dilation integer
---@field before integer
---@field length integer the result's

-- The arrays are on one device, with any strides. No out overlaps an input, except that it may be the very same view
-- as an operand.
---@class gpu.ConvJob
---@field x gpu.Array
---@field weights gpu.Array
---@field axes gpu.ConvAxis[]
---@field groups integer
---@field dtype string in which x and the weights meet
---@field tf32 boolean
---@field outs gpu.Array[] of the result's shape, and not empty
---@field epilogue function? elementwise, from the sums and then the operands, to a value for each of `outs`
---@field operands (gpu.Array|number)[] the arrays have the result's rank, and broadcast to it

local function fail(...) operands.fail("conv", ...) end

---@return integer
local function whole(value, what, least)
  local number = operands.integer("conv", value, what)
  if number < least or number > GREATEST then fail("%s must be from %d to 2^30, not %d", what, least, number) end
  return number
end

-- An option's value for one of `rank` axes.
local function entry(given, default, axis, rank, what)
  if type(given) ~= "table" then return given == nil and default or given end
  if #given ~= rank then fail("%s must be one number, or a list of %d, and not of %d", what, rank, #given) end
  return given[axis]
end

-- The padding before an axis and after it.
---@return integer, integer
local function padding_of(given, extent, span, stride)
  if given == "same" then
    local total = math.max((gpu.cdiv(extent, stride) - 1) * stride + span - extent, 0)
    return total // 2, total - total // 2
  end
  if type(given) == "string" then fail('the padding must be a count of zeros or "same", not %s', core.show(given)) end
  if type(given) ~= "table" then given = { given, given } end
  if #given ~= 2 then fail("the padding of an axis must be one number or {before, after}, not a list of %d", #given) end
  return whole(given[1], "the padding", 0), whole(given[2], "the padding", 0)
end

---@return gpu.ConvAxis
local function axis_of(options, axis, rank, extent, side)
  local stride = whole(entry(options.stride, 1, axis, rank, "the stride"), "the stride", 1)
  local dilation = whole(entry(options.dilation, 1, axis, rank, "the dilation"), "the dilation", 1)
  local span = (whole(side, "a side of the weights", 1) - 1) * dilation + 1
  local given = entry(options.padding, 0, axis, rank, "the padding")
  local before, after = padding_of(given, extent, span, stride)
  local padded = before + extent + after
  if span > padded and given ~= "same" then -- which gives no results for an empty axis
    fail("the weights span %d along spatial axis %d, which has only %d with its padding", span, axis, padded)
  end
  local length = math.max((padded - span) // stride + 1, 0)
  return { side = side, stride = stride, dilation = dilation, before = before, length = length }
end

-- The job still lacks its outs and operands. The second result is the shape that they have.
---@param x gpu.Array
---@param weights gpu.Array
---@param options table?
---@return gpu.ConvJob, integer[]
return function(x, weights, options)
  options = operands.options(options, "stride, padding, dilation, groups, tf32, out")
  local shape, sides = operands.array("conv", x).shape, operands.array("conv", weights, "the weights").shape
  local rank = #sides - 2
  if rank < 1 or rank > 3 then fail("the weights must be {out, side..., in} with 1 to 3 sides, not %s", show(sides)) end
  local leading = #shape - rank - 1
  if leading ~= 0 and leading ~= 1 then
    local wanted = SPATIAL_AXES[rank]
    fail("weights of %s need {batch, %s, channels} or {%s, channels}, not %s", show(sides), wanted, wanted, show(shape))
  end
  local groups = whole(options.groups == nil and 1 or options.groups, "groups", 1)
  if shape[#shape] ~= groups * sides[#sides] then
    fail(
      "the input %s has %d channels, and the weights %s take %d%s: channels come last in both, so permute arrays that \z
        have them second",
      show(shape),
      shape[#shape],
      show(sides),
      sides[#sides],
      groups > 1 and (" for each of %d groups"):format(groups) or ""
    )
  end
  if sides[1] % groups ~= 0 then fail("%d output channels do not divide into %d groups", sides[1], groups) end
  local axes = {}
  for axis = 1, rank do
    axes[axis] = axis_of(options, axis, rank, shape[leading + axis], sides[axis + 1])
    shape[leading + axis] = axes[axis].length
  end
  shape[#shape] = sides[1]
  local dtype = x.dtype == weights.dtype and x.dtype or operands.dtypes(gpu.maximum, false, x, weights)[1]
  -- Narrow operands are widened, which is exact, so that one accumulator can take a sum of any length.
  dtype = dtype:find "^f8" and "bf16" or (operands.is_float(dtype) or dtype == "u64") and dtype or "i64"
  local tf32 = options.tf32 and true or false
  return { x = x, weights = weights, axes = axes, groups = groups, dtype = dtype, tf32 = tf32 }, shape
end
