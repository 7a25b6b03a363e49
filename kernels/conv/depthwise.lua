-- A convolution in which each channel is a group of its own. The taps along the last spatial axis are unrolled, so on
-- a GPU each thread reads a strip of the input once for all of them.
local boxes = require "gpu.kernels.conv.boxes"
local core = require "gpu.core"
local described = require("gpu.kernels.epilogue").described
local gpu = require "gpu"
local plans = require "gpu.kernels.conv.plans"
local summings = require("gpu.kernels.matmul.plans").summings

local constant = gpu.constant

local function count_through(count, unrolled, step, sums)
  if unrolled then
    for k in gpu.unroll(0, count - 1) do
      sums = step(k, sums)
    end
  else
    for k = 0, count - 1 do
      sums = step(k, sums)
    end
  end
  return sums
end

-- The weights are {taps, channels}.
local kernel = gpu.kernel(function(x, weights, plan, axes, dtype, ending)
  local box, rank = plan.box, #axes
  local corner = boxes.corner(ending.outs[1].shape, box, gpu.bid(2), gpu.bid(1))
  local function along(k, view, first, tap, sums)
    if k > rank then
      local weight = weights[tap + 1]:load_at(corner[rank + 2], box[rank + 2]):astype(dtype)
      return sums + view:load_at(first, box):astype(dtype) * weight
    end
    local axis, unrolled = axes[k], plan.unrolled[k]
    local stride, dilation, before = constant(axis.stride), axis.dilation, axis.before
    if unrolled then
      dilation, before = constant(dilation), constant(before)
    end
    return count_through(axis.side, unrolled, function(t, so_far)
      local offset, moved = t * dilation - before, { table.unpack(first) }
      moved[k + 1] = first[k + 1] + offset // stride
      local phase = stride > 1 and view:slice(k + 1, offset % stride + 1, -1, stride) or view
      return along(k + 1, phase, moved, tap * axis.side + t, so_far)
    end, sums)
  end
  boxes.finish(along(1, x, corner, 0, gpu.zeros(box, dtype)), corner, ending)
end, { name = "depthwise_conv" })

-- The job has a batch axis.
---@param job gpu.ConvJob
---@param scratch gpu.Array[] gets the arrays to free afterwards
return function(job, scratch)
  local channels, out = #job.weights, job.outs[1]
  local x = plans.channel_for_each(job.x, channels)
  local plan = plans.depthwise(out, job.weights, job.axes)
  local weights = core.regroup(job.weights, { channels, job.weights.size // channels }):transpose()
  if weights.strides[2] ~= 1 then
    weights = weights:clone()
    scratch[#scratch + 1] = weights
  end
  local ending = { outs = job.outs, epilogue = job.epilogue, operands = (described(job.operands, job.outs)) }
  kernel:launch(plan.grid, x, weights, plan, job.axes, summings[job.dtype].sums, ending)
end
