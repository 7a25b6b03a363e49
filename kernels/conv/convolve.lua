-- Runs a convolution, with any epilogue, by the kernel that suits it.
local core = require "gpu.core"
local folding = require "gpu.kernels.conv.folding"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

---@param job gpu.ConvJob
local function add_batch_axis(job)
  job.x = job.x:unsqueeze(1)
  for _, list in ipairs { job.outs, job.operands } do
    for n, x in ipairs(list) do
      list[n] = core.is_array(x) and x:unsqueeze(1) or x
    end
  end
end

-- An input with no elements is all padding, as one zero is.
---@param job gpu.ConvJob
local function replace_empty(job)
  local shape, sides, placement = job.x.shape, job.weights.shape, { dtype = job.dtype, device = job.x.device }
  for k = 2, #shape do
    shape[k], sides[k] = 1, 1
  end
  for _, axis in ipairs(job.axes) do
    axis.side, axis.stride, axis.before = 1, 1, 0
  end
  job.x, job.weights, job.groups = gpu.zeros(shape, placement), gpu.zeros(sides, placement), 1
end

-- A single tap with no padding before it reads only a slice. Gives whether each result then reads its own place alone.
---@param job gpu.ConvJob
---@return boolean
local function slice_single_taps(job)
  local is_pointwise = true
  for k, axis in ipairs(job.axes) do
    local is_single = axis.side == 1 and axis.before == 0
    if is_single and axis.stride > 1 then
      job.x, axis.stride = job.x:slice(k + 1, 1, -1, axis.stride), 1
    end
    is_pointwise = is_pointwise and is_single and axis.length == job.x.shape[k + 1]
  end
  return is_pointwise
end

-- Views with a row for each of `rows` places, or one for them all; nil if some array's strides do not allow that.
---@param list (gpu.Array|number)[]
---@param rows integer
---@return (gpu.Array|number)[]?
local function as_matrices(list, rows)
  local matrices = {}
  for n, x in ipairs(list) do
    local is_view, matrix = true, x
    if core.is_array(x) then
      is_view, matrix = pcall(gpu.reshape, x, { -1, x.shape[x.ndim] })
      is_view = is_view and (#matrix == rows or #matrix == 1)
    end
    if not is_view then return nil end
    matrices[n] = matrix
  end
  return matrices
end

-- Gives whether the matrix product's kernel could do the job.
---@param job gpu.ConvJob
---@return boolean
local function multiply(job)
  local x, weights = job.x, job.weights
  if job.groups > 1 or not operands.is_float(job.dtype) or x.dtype ~= job.dtype or weights.dtype ~= job.dtype then
    return false
  end
  local rows = x.size // x.shape[x.ndim]
  local a, outs, others = as_matrices({ x }, rows), as_matrices(job.outs, rows), as_matrices(job.operands, rows)
  if not (a and outs and others) then return false end
  local b = weights:reshape({ #weights, -1 }):transpose()
  -- stylua: ignore
  require "gpu.kernels.matmul.fused" {
    a = a[1], bs = { b }, outs = outs, tf32 = job.tf32, epilogue = job.epilogue, operands = others,
  }
  return true
end

-- The job is used up.
---@param job gpu.ConvJob
return function(job)
  if job.x.ndim < job.weights.ndim then add_batch_axis(job) end
  if job.x.size == 0 then replace_empty(job) end
  if slice_single_taps(job) and multiply(job) then return end
  local scratch = {}
  if job.weights.shape[job.weights.ndim] == 1 and (job.groups > 1 or #job.weights == 1) then
    require "gpu.kernels.conv.depthwise"(job, scratch)
  else
    if folding.suits(job) then folding.fold(job, scratch) end
    require "gpu.kernels.conv.product"(job, scratch)
  end
  for _, array in ipairs(scratch) do
    array:free()
  end
end
