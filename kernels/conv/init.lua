-- gpu.conv(x, weights, {stride=, padding=, dilation=, groups=, tf32=, out=}?): the convolution of neural networks, with
-- channels last.
local convolve = require "gpu.kernels.conv.convolve"
local core = require "gpu.core"
local jobs = require "gpu.kernels.conv.jobs"
local operands = require "gpu.arrays.operands"
local summings = require("gpu.kernels.matmul.plans").summings

---@param x gpu.Array
---@param weights gpu.Array
---@param options table?
---@param surplus any as PyTorch's stride would be
---@return gpu.Array
return function(x, weights, options, surplus)
  if surplus ~= nil or core.is_array(options) then
    operands.fail("conv", "options go in one table, and a bias is added: gpu.conv(x, weights, { stride = 2 }) + bias")
  end
  local job, shape = jobs(x, weights, options)
  local out, summing = options and options.out, summings[job.dtype]
  local dtype = summing.result
  -- Sums go straight into an `out` that takes them, so that they are rounded once.
  if out and operands.is_float(operands.array("conv", out, "out").dtype) then dtype = out.dtype end
  local result = operands.result("conv", out, shape, dtype, x, weights)
  job.outs, job.operands = { result }, {}
  if result.size > 0 then convolve(job) end
  return operands.deliver(result, out)
end
