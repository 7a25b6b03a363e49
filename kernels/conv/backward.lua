-- The gradients of a convolution. With a stride, it is the sum of convolutions with none: one for each *phase* of the
-- input, with the taps that read that phase. The input's gradient in a phase is then a convolution too, of the result's
-- gradient with those taps mirrored. The weights' is correlate.lua's.
local convolve = require "gpu.kernels.conv.convolve"
local correlate = require "gpu.kernels.conv.correlate"
local folding = require "gpu.kernels.conv.folding"
local gpu = require "gpu"
local jobs = require "gpu.kernels.conv.jobs"
local plans = require "gpu.kernels.conv.plans"

local backward = {}

local function common_divisor(a, b) return b == 0 and a or common_divisor(b, a % b) end

-- Calls f with the views of each phase that has elements and taps, and its axes. Both arrays have the same rank.
---@param x gpu.Array
---@param weights gpu.Array
---@param axes gpu.ConvAxis[]
---@param f fun(x: gpu.Array, weights: gpu.Array, axes: gpu.ConvAxis[])
local function each_phase(x, weights, axes, f)
  local function along(k, part, taps, done)
    local axis = axes[k]
    if not axis then return f(part, taps, done) end
    local stride, divisor = axis.stride, common_divisor(axis.stride, axis.dilation)
    for tap = 0, math.min(stride // divisor, axis.side) - 1 do
      local offset = tap * axis.dilation - axis.before
      local own, phase = taps:slice(k + 1, tap + 1, -1, stride // divisor), offset % stride
      done[k] = { side = own.shape[k + 1], stride = 1, dilation = axis.dilation // divisor, length = axis.length }
      done[k].before = -(offset // stride)
      if phase < part.shape[k + 1] then along(k + 1, part:slice(k + 1, phase + 1, -1, stride), own, done) end
    end
  end
  along(1, x, weights, {})
end

-- The job of the convolution, and the arrays with a batch axis.
---@return gpu.ConvJob, gpu.Array
local function job_of(gradient, x, weights, options)
  local job = jobs(x, weights, options)
  if job.x.ndim == weights.ndim then return job, gradient end
  job.x = x:unsqueeze(1)
  return job, gradient:unsqueeze(1)
end

-- Weights in which the channels that come in and those that go out have changed places, in each group.
---@param weights gpu.Array
---@param groups integer
---@param dtype string
---@return gpu.Array
local function transposed(weights, groups, dtype)
  local shape, rank = weights.shape, weights.ndim
  local grouped = weights:reshape { groups, shape[1] // groups, table.unpack(shape, 2) }
  shape[1], shape[rank] = groups * shape[rank], shape[1] // groups
  local result, order = gpu.empty(shape, { dtype = dtype, device = weights.device }), { 1, rank + 1 }
  for axis = 3, rank + 1 do
    order[axis] = axis <= rank and axis or 2
  end
  grouped = grouped:permute(order)
  result:reshape(grouped.shape):copy(grouped)
  return result
end

-- All that is needed of the array whose gradient is made.
---@alias gpu.Form { shape: integer[], dtype: string }

---@param form gpu.Form
---@param id string the device's
---@return gpu.Array
local function unset(form, id) return gpu.empty({}, { dtype = form.dtype, device = id }):broadcast(form.shape) end

---@param gradient gpu.Array of the result
---@param weights gpu.Array
---@param form gpu.Form of the input
---@param options table?
---@return gpu.Array
function backward.of_input(gradient, weights, form, options)
  local x = unset(form, gradient.device)
  local job, given = job_of(gradient, x, weights, options)
  local is_covered = given.size > 0
  for _, axis in ipairs(job.axes) do
    is_covered = is_covered and axis.side >= axis.stride and common_divisor(axis.stride, axis.dilation) == 1
  end
  local result = (is_covered and gpu.empty or gpu.zeros)(x.shape, { dtype = x.dtype, device = x.device })
  if given.size == 0 or x.size == 0 then return result end
  local filters <close> = transposed(weights, job.groups, job.dtype)
  each_phase(result:reshape(job.x.shape), filters, job.axes, function(out, taps, axes)
    local mirrored = {}
    for k, axis in ipairs(axes) do
      mirrored[k] = { side = axis.side, stride = 1, dilation = axis.dilation, length = out.shape[k + 1] }
      mirrored[k].before, taps = (axis.side - 1) * axis.dilation - axis.before, taps:flip(k + 1)
    end
    local copy <close> = taps:clone()
    -- stylua: ignore
    convolve {
      x = given, weights = copy, axes = mirrored, groups = job.groups, dtype = job.dtype, tf32 = job.tf32,
      outs = { out }, operands = {},
    }
  end)
  return result
end

---@param gradient gpu.Array of the result
---@param x gpu.Array
---@param form gpu.Form of the weights
---@param options table?
---@return gpu.Array
function backward.of_weights(gradient, x, form, options)
  local weights = unset(form, x.device)
  local job, given = job_of(gradient, x, weights, options)
  local like, scratch = { dtype = weights.dtype, device = x.device }, {}
  if given.size == 0 or x.size == 0 then return gpu.zeros(weights.shape, like) end
  if folding.suits(job) then
    job.weights = gpu.zeros(form.shape, like)
    folding.fold(job, scratch)
  end
  local is_covered = true
  for k, axis in ipairs(job.axes) do
    is_covered = is_covered and job.x.shape[k + 1] >= axis.stride
  end
  local result = (is_covered and gpu.empty or gpu.zeros)(job.weights.shape, like)
  given = plans.fitted(given, job.dtype, scratch)
  each_phase(
    plans.fitted(job.x, job.dtype, scratch),
    result,
    job.axes,
    function(part, taps, axes) correlate(taps, given, part, axes, job.groups, job.tf32) end
  )
  for _, array in ipairs(scratch) do
    array:free()
  end
  if job.weights == weights then return result end
  local folded <close>, shape = result, weights.shape
  shape[#shape] = -1
  return folded:reshape(shape):slice(-1, 1, weights.shape[#shape]):clone()
end

return backward
