-- An input of few channels, such as a photograph, would leave most of each step of the product empty. But once it is
-- padded, the pixels under one row of taps lie end to end. A view of those overlapping windows has that many times the
-- channels, and needs a single tap along the last spatial axis.
local boxes = require "gpu.kernels.conv.boxes"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local plans = require "gpu.kernels.conv.plans"

local folding = {}
local cdiv = gpu.cdiv

local FEW = 16 -- channels
local MOST_SKIPPED = 4096 -- of padding in a row, which would all be copied though the strides pass over it
local COPIED = 2048 -- elements, by one block

local copy_shifted = gpu.kernel(function(to, from, box, shift)
  local corner = boxes.corner(to.shape, box, gpu.bid(1), gpu.bid(2))
  local first = { table.unpack(corner) }
  first[#box - 1] = first[#box - 1] - shift
  to:store_at(corner, from:load_at(first, box):astype(to.dtype))
end, { name = "conv_padding" })

-- A copy of x, in zeros that make up those last two extents, with these two axes as one.
---@param x gpu.Array
---@param dtype string
---@param before integer the zeros at the start of the last axis but one
---@param width integer
---@param channels integer
---@param scratch gpu.Array[]
---@return gpu.Array
local function padded(x, dtype, before, width, channels, scratch)
  local shape, last = x.shape, x.ndim
  shape[last - 1], shape[last] = width, channels
  local copy = gpu.empty(shape, { dtype = dtype, device = x.device })
  scratch[#scratch + 1] = copy
  local across = covering(channels, 1, FEW)
  local box, count = boxes.choose(shape, last - 1, covering(copy.size, 256, COPIED) // across)
  box[last] = across
  copy_shifted:launch(count, copy, x, box, before)
  shape[last - 1], shape[last] = width * channels, nil
  return copy:reshape(shape)
end

---@param job gpu.ConvJob
---@return boolean
function folding.suits(job)
  local axis = job.axes[#job.axes]
  local zeros = (axis.length - 1) * axis.stride - job.x.shape[job.x.ndim - 1]
  if axis.stride > axis.side and zeros > MOST_SKIPPED then return false end
  return job.groups == 1 and job.x.shape[job.x.ndim] < FEW and axis.side > 1 and axis.dilation == 1
end

-- Changes the job, which has a batch axis, to the folded one.
---@param job gpu.ConvJob
---@param scratch gpu.Array[] gets the arrays to free afterwards
function folding.fold(job, scratch)
  local rank, vector = #job.axes, plans.vector(job.dtype, job.x.device)
  local axis, channels = job.axes[rank], job.x.shape[rank + 2]
  while channels * axis.stride % vector ~= 0 do -- each window starts on a whole vector
    channels = channels + 1
  end
  local span, width = axis.side * channels, (axis.length - 1) * axis.stride + axis.side
  local x = padded(job.x, job.dtype, axis.before, cdiv(width, vector) * vector, channels, scratch)
  local weights = padded(job.weights, job.dtype, 0, cdiv(axis.side, vector) * vector, channels, scratch)
  job.x = x:slice(-1, 1, width * channels):windows(rank + 1, span, axis.stride * channels)
  job.weights = weights:slice(-1, 1, span):unsqueeze(rank + 1)
  job.axes[rank] = { side = 1, stride = 1, dilation = 1, before = 0, length = axis.length }
end

return folding
