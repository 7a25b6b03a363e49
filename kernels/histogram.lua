-- gpu.histogram(x, bins, low, high, {out=}?): counts, as i64, in bins of equal width. A bin includes its lower edge,
-- and the last its upper edge too. Elements outside them all, and NaN, are not counted.
local core = require "gpu.core"
local gpu = require "gpu"
local op = require "gpu.intrinsics"
local operands = require "gpu.operands"
local side_for = require("gpu.elementwise").side_for

local TILE, WARPS = 8192, 8
local MOST_COPIES, MOST_COUNTERS = 256, 1 << 20
local LARGEST_F32 <const> = 0x1.fffffep127
local NEARLY_HALF <const> = (1 << 28) - (1 << 8) -- of an f32's last place, in the bits of an f64

-- Each stretch of x has a copy of the counts, so that the cores of a CPU do not fight over one. `bound` is at least the
-- number of bins: knowing that they are few, a GPU adds up each tile's counts in shared memory first.
local count = gpu.kernel(function(copies, x, low, high, scale, bound)
  local step = gpu.bid(1)
  local counts, elements = copies[(step - 1) * #copies // gpu.num_blocks(1) + 1], x:load(step, TILE)
  local values = elements:astype "f64"
  local counted = values:ge(low) & values:le(high)
  if x.dtype == "f32" then -- the f32 that stands for an edge, such as 0.7, is on it
    counted = elements:ge(math.max(low, -LARGEST_F32)) & elements:le(math.min(high, LARGEST_F32))
    values = (values:bitcast "i64" + gpu.where(elements:lt(0), -NEARLY_HALF, NEARLY_HALF)):bitcast "f64"
  end
  local bin =
    gpu.minimum(((values - low) * scale):astype "i32", #counts - 1):clamp(0, op.constant(bound, "the bound") - 1)
  counts:atomic_add(bin + 1, 1, { mask = x:inside(step, TILE) & counted })
end, { name = "histogram" })

return function(x, bins, low, high, options)
  local out = operands.options(options, "out").out
  operands.array("histogram", x)
  bins = operands.integer("histogram", bins, "the number of bins")
  if bins < 1 or bins > 1 << 30 then operands.fail("histogram", "there must be from 1 to 2^30 bins, not %d", bins) end
  if type(low) ~= "number" or type(high) ~= "number" or not (low < high and high + 0.0 - low < math.huge) then
    operands.fail("histogram", "low and high must be finite and rising, not %s and %s", core.show(low), core.show(high))
  end
  local result, blocks = operands.result("histogram", out, { bins }, "i64", x), gpu.cdiv(x.size, TILE)
  if blocks == 0 then return operands.deliver(result:fill(0), out) end
  local shape = { math.max(math.min(blocks, MOST_COPIES, MOST_COUNTERS // bins), 1), bins }
  local copies <close> = gpu.zeros(shape, { dtype = "i64", device = x.device })
  -- A little more, so that no rounding drops an element on an edge into the bin below.
  local scale = bins / (high + 0.0 - low) * (1 + 2 ^ -50)
  local flat = core.regroup(select(3, core.align(x)), x.size)
  count:launch({ blocks, warps = WARPS }, copies, flat, low + 0.0, high + 0.0, scale, side_for(bins, 256, 1 << 30))
  return operands.deliver(copies:sum(1, { keep = false, out = result }), out)
end
