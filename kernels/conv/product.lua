-- A convolution as an implicit matrix product. The places of a box are the rows, the output channels are the columns,
-- and each step along K takes one tap of some input channels. On Hopper both operands come by TMA, which also supplies
-- the padding.
local boxes = require "gpu.kernels.conv.boxes"
local core = require "gpu.core"
local described = require("gpu.kernels.epilogue").described
local gpu = require "gpu"
local plans = require "gpu.kernels.conv.plans"
local summings = require("gpu.kernels.matmul.plans").summings

local cdiv, constant = gpu.cdiv, gpu.constant

-- A stride of s divides an axis into s *phases*, and each tap reads neighbours in one of them. TMA cannot follow a
-- slice that the kernel makes, so where `how.in_phases` the host has made the phases an axis: those of the last spatial
-- axis lie side by side among the channels, and those of the one before run along a first axis.
local function patch_of(x, how, corner, tap, chunk, chunks, box)
  local first, rank = { corner[1] }, #how.axes
  for k in gpu.unroll(rank, 1, -1) do
    local axis = how.axes[k]
    local side, stride = constant(axis.side), constant(axis.stride)
    local offset = tap % side * axis.dilation - axis.before
    local phase = offset % stride
    first[k + 1], tap = corner[k + 1] + offset // stride, tap // side
    if stride > 1 and not how.in_phases then
      x = x:slice(k + 1, phase + 1, -1, stride)
    elseif stride > 1 and k < rank then
      x = x[phase + 1]
    else
      chunk = chunk + phase * chunks
    end
  end
  first[rank + 2] = chunk * box[rank + 2] + 1
  return x:load_at(first, box)
end

-- The weights are {taps, out, in}. With groups, every array has a first axis for them.
local kernel = gpu.kernel(function(x, weights, plan, how, ending)
  local group, shape = how.has_groups and gpu.bid(3) or nil, ending.outs[1].shape
  if group then
    x, weights, shape = x[group], weights[group], { table.unpack(shape, 2) }
  end
  local corner, patch_box = boxes.corner(shape, plan.box, gpu.bid(1), gpu.bid(2)), { table.unpack(plan.box) }
  patch_box[#patch_box] = plan.depth
  local taps, chunks = constant(#weights), cdiv(weights.shape[3], plan.depth)
  local sums = gpu.zeros({ plan.rows, plan.columns }, how.sums)
  for step = 0, taps * chunks - 1 do
    local tap, chunk = step % taps, step // taps
    local patch = patch_of(x, how, corner, tap, chunk, chunks, patch_box):reshape { plan.rows, plan.depth }
    local filters = weights[tap + 1]:load({ gpu.bid(2), chunk + 1 }, { plan.columns, plan.depth }, { pad = 0 })
    sums = gpu.mma(patch, filters:transpose(), sums, { tf32 = how.tf32 })
  end
  boxes.finish(sums:reshape(plan.box), corner, ending, group)
end, { name = "conv" })

-- The input with its phases laid out as `patch_of` takes them, if a view that TMA can map will do that.
---@param x gpu.Array
---@param axes gpu.ConvAxis[]
---@param depth integer
---@return gpu.Array?
local function in_phases(x, axes, depth)
  local shape, strides, rank = x.shape, x.strides, #axes
  for k, axis in ipairs(axes) do
    if shape[k + 1] % axis.stride ~= 0 or axis.stride > 1 and k < rank and rank > 2 then return nil end
    shape[k + 1] = shape[k + 1] // axis.stride
  end
  local channels, across = shape[rank + 2], axes[rank].stride
  if across > 1 and (channels % depth ~= 0 or strides[rank + 1] ~= channels * strides[rank + 2]) then return nil end
  shape[rank + 2] = across * channels
  if rank ~= 2 or axes[1].stride == 1 then return x:reshape(shape) end
  table.insert(shape, 3, axes[1].stride)
  return x:reshape(shape):permute { 3, 1, 2, 4, 5 }
end

-- A view in which the groups among the channels, or a single channel that serves them all, are a first axis.
---@param x gpu.Array
---@param groups integer
---@return gpu.Array
local function by_groups(x, groups)
  local shape, order = x.shape, {}
  local last = #shape
  if shape[last] == 1 then return x:unsqueeze(1) end
  shape[last], shape[last + 1] = groups, shape[last] // groups
  for axis = 1, last + 1 do
    order[axis] = axis == 1 and last or axis <= last and axis - 1 or axis
  end
  return x:reshape(shape):permute(order)
end

-- The job has a batch axis.
---@param job gpu.ConvJob
---@param scratch gpu.Array[] gets the arrays to free afterwards
return function(job, scratch)
  local x, groups, outs, operands = job.x, job.groups, job.outs, job.operands
  local filters, channels = #job.weights // groups, job.weights.shape[#job.axes + 2]
  local taps = job.weights.size // (#job.weights * channels)
  local weights = core.regroup(job.weights, { groups, filters, taps, channels }):permute { 1, 3, 2, 4 }
  if groups > 1 then
    x = by_groups(x, groups)
    for _, list in ipairs { outs, operands } do
      for n, array in ipairs(list) do
        list[n] = core.is_array(array) and by_groups(array, groups) or array
      end
    end
  else
    weights = weights:squeeze(1)
  end
  x, weights = plans.fitted(x, job.dtype, scratch), plans.fitted(weights, job.dtype, scratch)
  local plan = plans.product(outs[1], weights, groups, job.tf32)
  local phased = groups == 1 and in_phases(x, job.axes, plan.depth)
  local how = { axes = job.axes, sums = summings[job.dtype].sums, tf32 = job.tf32, has_groups = groups > 1 }
  how.in_phases = phased and true or false
  local ending = { outs = outs, epilogue = job.epilogue, operands = (described(operands, outs)) }
  kernel:launch(plan.grid, phased or x, weights, plan, how, ending)
end
