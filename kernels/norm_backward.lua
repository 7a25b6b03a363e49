-- The backward pass of layer_norm and rms_norm, which reads each row once. A block steps through its share of the rows,
-- and keeps its own sums for the gradients of the weight and the bias, so there are no atomics.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local normalised = require("gpu.fusion.helpers").normalised
local operands = require "gpu.arrays.operands"

local norm_backward = {}
local working_float = operands.working_float

-- In bytes of working floats: the widest row, the usual tile, and a warp's part of that.
local ON_GPU = { widest = 1 << 15, tile = 1 << 12, for_a_warp = 1 << 11 }
local ON_CPU = { widest = 1 << 19, tile = 1 << 14 }
local MOST_BLOCKS, MOST_WARPS = 4, 16 -- for each multiprocessor
local STAGES = 3 -- a block waits at each of a row's sums, so its loads must run ahead

---@class gpu.NormBackward
---@field x gpu.Array
---@field gradient gpu.Array of the result
---@field weight gpu.Array?
---@field addend gpu.Array? is added to the gradient of x
---@field eps number
---@field centres boolean
---@field wanted { x: boolean, weight: boolean, bias: boolean }

local function by_rows(job, of_x, sums, shape)
  local x, dtype, width = job.x, working_float(job.x), job.x.shape[2]
  local columns = gpu.arange(shape[2], "i32"):le(gpu.astype(width, "i32")):unsqueeze(1)
  local weight = job.weight and job.weight:load(1, shape[2], { pad = 0 }):astype(dtype)
  local of_weight, of_bias = gpu.zeros(shape, dtype), gpu.zeros(shape, dtype)
  for step = gpu.bid(1), gpu.cdiv(#x, shape[1]), gpu.num_blocks(1) do
    local function load(array) return array:load({ step, 1 }, shape, { pad = 0 }):astype(dtype) end
    local tile, g, addend = load(x), load(job.gradient), job.addend and load(job.addend)
    local normal, scale = normalised(tile, columns, 2, width, job.eps, job.centres)
    -- With an eps of 0, a row of padding is all NaN.
    if shape[1] > 1 then
      normal = gpu.where(gpu.arange(shape[1]):le(#x - (step - 1) * shape[1]):unsqueeze(2), normal, 0)
    end
    of_weight, of_bias = of_weight + g * normal, of_bias + g
    if of_x then
      if weight then g = g * weight end
      local along = g - normal * ((g * normal):sum(2) / width)
      if job.centres then along = along - g:sum(2) / width end
      of_x:store({ step, 1 }, addend and along * scale + addend or along * scale)
    end
  end
  if job.wanted.weight then sums[1]:store({ gpu.bid(1), 1 }, of_weight:sum(1)) end
  if job.wanted.bias then sums[#sums]:store({ gpu.bid(1), 1 }, of_bias:sum(1)) end
end

local kernels = cpu_tiles.kernels(by_rows, "norm_backward")

---@param x gpu.Array
---@return boolean
function norm_backward.suits(x)
  local limits = x.device == "cpu" and ON_CPU or ON_GPU
  return x.size > 0 and x.shape[x.ndim] * core.element_bytes[working_float(x)] <= limits.widest
end

---@param x gpu.Array a matrix
---@return integer[] shape, integer[] grid
local function tiles_for(x)
  local count, width = table.unpack(x.shape)
  local units, bytes = operands.devices[x.device].multiprocessors, core.element_bytes[working_float(x)]
  if x.device == "cpu" then
    local side = cpu_tiles.row_side(width, ON_CPU.widest)
    local rows = cpu_tiles.rest(count, ON_CPU.tile // bytes, side)
    return { rows, side }, { math.min(gpu.cdiv(count, rows), MOST_BLOCKS * units) }
  end
  local side = covering(width, 16, ON_GPU.widest)
  local rows = math.max(ON_GPU.tile // (side * bytes), 1)
  local warps = rows * side * bytes // ON_GPU.for_a_warp
  local blocks = math.min(MOST_WARPS // warps, MOST_BLOCKS) * units
  return { rows, side }, { math.min(gpu.cdiv(count, rows), blocks), warps = warps, stages = STAGES }
end

-- Gives the gradient of x, and then an array of parts whose sum along the first axis has a row for the gradient of the
-- weight and one for that of the bias. What is not wanted is left out.
---@param job gpu.NormBackward
---@return gpu.Array ...
function norm_backward.run(job)
  local x, wanted, made = job.x, job.wanted, {}
  local width = x.shape[x.ndim]
  local flat, own = { x.size // width, width }, { weight = job.weight, eps = job.eps, centres = job.centres }
  own.x, own.gradient, own.wanted = core.regroup(x, flat), core.regroup(job.gradient, flat), wanted
  own.addend = job.addend and core.regroup(job.addend, flat)
  local shape, grid = tiles_for(own.x)
  local count = (wanted.weight and 1 or 0) + (wanted.bias and 1 or 0)
  local of_x = wanted.x and gpu.empty(x.shape, { dtype = x.dtype, device = x.device })
  local parts = count > 0 and gpu.empty({ grid[1], count, width }, { dtype = working_float(x), device = x.device })
  kernels(shape):launch(grid, own, of_x and of_x:reshape(flat), parts and parts:permute { 2, 1, 3 }, shape)
  made[#made + 1] = of_x or nil
  made[#made + 1] = parts or nil
  return table.unpack(made)
end

return norm_backward
