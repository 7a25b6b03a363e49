-- The gradient of the weights of a convolution with no stride: for each tap, the sum over all places of the result's
-- gradient times the shifted input. That sum is long and its result small, so the places are divided into *parts*,
-- whose sums a second launch adds in a fixed order.
local boxes = require "gpu.kernels.conv.boxes"
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local plans = require "gpu.kernels.conv.plans"
local summings = require("gpu.kernels.matmul.plans").summings

local cdiv, constant = gpu.cdiv, gpu.constant

local FEWEST_STEPS = 8 -- of a part
local MOST_TOGETHER = 7 -- taps along the last axis of a depthwise convolution, which then share their loads

-- The first element of box n, from 0, of an array of that shape; and that of what a tap reads for it.
local function corners(shape, box, n, axes, tap)
  local own, shifted = {}, {}
  for k in gpu.unroll(#axes, 1, -1) do
    local axis, count = axes[k], gpu.astype(cdiv(shape[k + 1], box[k + 1]), "u32")
    own[k + 1], n = (n % count):astype "i64" * box[k + 1] + 1, n // count
    shifted[k + 1], tap = own[k + 1] + tap % axis.side * axis.dilation - axis.before, tap // axis.side
  end
  own[1] = n:astype "i64" * box[1] + 1
  shifted[1] = own[1]
  return own, shifted
end

-- A matrix with a row for each place of the box.
local function load(array, first, box, channel, width)
  local corner, shape = { table.unpack(first, 1, #box) }, { table.unpack(box) }
  corner[#box + 1], shape[#box + 1] = channel + 1, width
  return array:load_at(corner, shape, { pad = 0 }):reshape { -1, width }
end

local function steps_of(plan) return (gpu.bid(3) - 1) * plan.each, math.min(gpu.bid(3) * plan.each, plan.steps) - 1 end

-- `sums` is {parts, groups, taps, out, in}. The grid's first axis has the taps and the tiles of a group, which read the
-- same places and so should run together. A tile may reach into the next group, and what it makes of that is dropped.
local by_products = gpu.kernel(function(sums, gradient, x, axes, plan, tf32)
  local group, taps, filters, channels = gpu.bid(2) - 1, sums.shape[3], sums.shape[4], sums.shape[5]
  local rows, columns, across = plan.rows, plan.columns, cdiv(channels, plan.columns)
  local tap, tile = (gpu.bid(1) - 1) % taps, (gpu.bid(1) - 1) // taps
  local filter, channel = tile // across * rows, tile % across * columns
  if plan.has_groups then
    filter, channel = filter + group * constant(filters), channel + group * constant(channels)
  end
  local total, first, last = gpu.zeros({ rows, columns }, plan.sums), steps_of(plan)
  for n = first, last do
    local own, shifted = corners(gradient.shape, plan.box, gpu.astype(n, "u32"), axes, tap)
    local given = load(gradient, own, plan.box, filter, rows)
    total = gpu.mma(given:transpose(), load(x, shifted, plan.box, channel, columns), total, { tf32 = tf32 })
  end
  sums[gpu.bid(3)][group + 1][tap + 1]:store({ tile // across + 1, tile % across + 1 }, total)
end, { name = "conv_backward" })

-- `sums` is {parts, taps, channels}, and the grid's axes are those, backwards but for the taps.
local by_channels = gpu.kernel(function(sums, gradient, x, axes, plan)
  local width, together, rank = plan.columns, plan.together, #axes
  local tap, channel, totals = (gpu.bid(1) - 1) * together, (gpu.bid(2) - 1) * width, {}
  for t in gpu.unroll(1, together) do
    totals[t] = gpu.zeros({ plan.rows, width }, plan.sums)
  end
  local first, last = steps_of(plan)
  for n = first, last do
    local own, shifted = corners(gradient.shape, plan.box, gpu.astype(n, "u32"), axes, tap)
    local given = load(gradient, own, plan.box, channel, width):astype(plan.sums)
    for t in gpu.unroll(1, together) do
      totals[t] = totals[t] + given * load(x, shifted, plan.box, channel, width):astype(plan.sums)
      shifted[rank + 1] = shifted[rank + 1] + constant(axes[rank].dilation)
    end
  end
  for t in gpu.unroll(1, together) do
    sums[gpu.bid(3)][tap + t]:store(gpu.bid(2), totals[t]:sum(1, { keep = false }))
  end
end, { name = "depthwise_conv_backward" })

-- Divides the places into boxes of so many, and those into parts, so that there are about `wanted` blocks.
---@param plan table gets them
---@param gradient gpu.Array
---@param places integer
---@param blocks integer of one part
---@param wanted integer
---@return integer parts
local function divide(plan, gradient, places, blocks, wanted)
  plan.box, plan.steps = boxes.choose(gradient.shape, gradient.ndim - 1, places)
  plan.each = math.max(cdiv(plan.steps, math.max(wanted // blocks, 1)), FEWEST_STEPS)
  plan.sums = summings[gradient.dtype].sums
  return cdiv(plan.steps, plan.each)
end

---@return gpu.Array sums of {parts, 1, taps, out, 1}
local function depthwise(taps, filters, gradient, x, axes)
  local device, side = operands.devices[x.device], axes[#axes].side
  x = plans.channel_for_each(x, filters)
  local plan = { columns = covering(filters, 1, 64), together = side <= MOST_TOGETHER and side or 1 }
  local grid = { taps // plan.together, cdiv(filters, plan.columns) }
  plan.rows = 1024 // plan.columns
  grid[3] = divide(plan, gradient, plan.rows, grid[1] * grid[2], 8 * device.multiprocessors)
  local sums = gpu.empty({ grid[3], 1, taps, filters, 1 }, { dtype = plan.sums, device = x.device })
  by_channels:launch(grid, sums:reshape { grid[3], taps, filters }, gradient, x, axes, plan)
  return sums
end

---@return gpu.Array sums of {parts, groups, taps, out, in}
local function dense(taps, filters, gradient, x, axes, groups, tf32)
  local device, bytes, channels = operands.devices[x.device], core.element_bytes[x.dtype], x.shape[x.ndim] // groups
  local has_wgmma = bytes == 2 and device.capabilities.wgmma
  local plan = { rows = covering(filters, has_wgmma and 64 or 16, bytes < 8 and 128 or 64), has_groups = groups > 1 }
  plan.columns = covering(channels, 16, has_wgmma and 256 or bytes < 8 and 128 or 64)
  local grid = { taps * cdiv(filters, plan.rows) * cdiv(channels, plan.columns), groups }
  local places = device.id == "cpu" and 128 or 128 // bytes
  grid[3] = divide(plan, gradient, places, grid[1] * groups, (has_wgmma and 1 or 2) * device.multiprocessors)
  local sums = gpu.empty({ grid[3], groups, taps, filters, channels }, { dtype = plan.sums, device = x.device })
  by_products:launch(grid, sums, gradient, x, axes, plan, tf32)
  return sums
end

-- All three arrays have the same rank, and the last two one dtype.
---@param out gpu.Array of the weights' shape, with any strides
---@param gradient gpu.Array
---@param x gpu.Array
---@param axes gpu.ConvAxis[]
---@param groups integer
---@param tf32 boolean
return function(out, gradient, x, axes, groups, tf32)
  local shape, channels = out.shape, out.shape[out.ndim]
  local taps, filters = out.size // (#out * channels), #out // groups
  local sums <close> = channels == 1 and (groups > 1 or filters == 1) and depthwise(taps, #out, gradient, x, axes)
    or dense(taps, filters, gradient, x, axes, groups, tf32)
  local total <close> = #sums > 1 and sums:sum(1)
  local grouped = { sums.shape[2], sums.shape[4], table.unpack(shape, 2) }
  out:reshape(grouped):copy((total or sums)[1]:permute({ 1, 3, 2, 4 }):reshape(grouped))
end
