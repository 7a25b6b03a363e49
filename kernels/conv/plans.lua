-- Chooses the boxes of gpu.conv's kernels, by rule.
local boxes = require "gpu.kernels.conv.boxes"
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local memory = require("gpu.kernels.matmul.plans").memory
local operands = require "gpu.arrays.operands"

local plans = {}
local cdiv = gpu.cdiv

local VECTOR, STEP = 16, 128 -- bytes; a step along K is one row of a tile in shared memory

-- Rows and columns. In each list the largest come first.
local WGMMA_TILES = { { 128, 256 }, { 256, 128 }, { 128, 128 }, { 256, 64 }, { 128, 64 }, { 64, 128 }, { 64, 64 } }
local OTHER_TILES = { { 128, 128 }, { 128, 64 }, { 64, 128 }, { 64, 64 }, { 32, 64 }, { 32, 32 } }
-- In microseconds, as in matmul/wgmma.lua: a step's time for each sum and for each row that it fetches, and a tile's
-- own time, with that for each sum that it stores. Other devices are taken to have the same proportions.
local MMA, FETCH, TILE, STORE = 1.7e-5, 1.09e-3, 0.143, 4.99e-5

local MOST_UNROLLED = 16 -- taps along the last axis of a depthwise convolution

---@class gpu.ConvPlan
---@field box integer[] of the result
---@field grid table
---@field rows integer? of a product: the places in a box
---@field columns integer? its channels
---@field depth integer? the input channels in a step
---@field unrolled boolean[]? of a depthwise convolution, by spatial axis

-- The elements in the unit that rows should start on.
---@param dtype string
---@param device string
---@return integer
function plans.vector(dtype, device) return device == "cpu" and 1 or VECTOR // core.element_bytes[dtype] end

-- The array in that dtype, with its last axis contiguous and, on a GPU, starting on whole vectors. A kernel reads
-- each element many times, so that repays a copy.
---@param x gpu.Array
---@param dtype string
---@param scratch gpu.Array[]
---@return gpu.Array
function plans.fitted(x, dtype, scratch)
  local shape, strides, last = x.shape, x.strides, x.ndim
  local vector, length = plans.vector(dtype, x.device), shape[last]
  local fits = x.dtype == dtype and (strides[last] == 1 or length == 1)
  for axis = 1, last - 1 do
    fits = fits and (shape[axis] == 1 or strides[axis] % vector == 0)
  end
  if fits then return x end
  shape[last] = cdiv(length, vector) * vector
  scratch[#scratch + 1] = gpu.empty(shape, { dtype = dtype, device = x.device })
  return scratch[#scratch]:slice(last, 1, length):copy(x)
end

-- Estimates the time of each tile, given that blocks run in waves, and takes the least.
---@param shape integer[] the result's, for one group
---@param weights gpu.Array
---@param groups integer
---@param tf32 boolean
---@return gpu.ConvPlan
local function new_product(shape, weights, groups, tf32)
  local device, bytes = operands.devices[weights.device], core.element_bytes[weights.dtype]
  local taps, filters, channels = table.unpack(weights.shape, weights.ndim - 2)
  local on_cpu = device.id == "cpu"
  local has_wgmma = not on_cpu and device.capabilities.wgmma and (bytes == 2 or weights.dtype == "f32" and tf32)
  local depth = on_cpu and covering(channels, 4, 256) or covering(channels, math.max(32 // bytes, 8), STEP // bytes)
  local steps = taps * cdiv(channels, depth) * depth * bytes / STEP
  local best, least = nil, math.huge
  for _, tile in ipairs(has_wgmma and WGMMA_TILES or OTHER_TILES) do
    local rows, columns = tile[1], covering(filters, 16, tile[2])
    local box, count = boxes.choose(shape, #shape - 1, rows)
    local grid = { count, cdiv(filters, columns), groups }
    local step = ((MMA * rows * columns) ^ 4 + (FETCH * (rows + columns)) ^ 4) ^ 0.25
    local time = cdiv(count * grid[2] * groups, device.multiprocessors) * (steps * step + TILE + STORE * rows * columns)
    if time < least and (bytes < 8 or on_cpu or rows * columns <= 128 * 64) then
      box[#shape] = columns
      best, least = { box = box, grid = grid, rows = rows, columns = columns, depth = depth }, time
    end
  end
  return assert(best)
end

-- On a GPU, each thread makes a strip along the last spatial axis, of one vector of channels.
---@param shape integer[] the result's
---@param weights gpu.Array
---@param axes gpu.ConvAxis[]
---@return gpu.ConvPlan
local function new_depthwise(shape, weights, axes)
  local rank, channels, threads = #axes, shape[#shape], 128
  local across, strip = covering(channels, 1, 64), covering(shape[rank + 1], 1, 4)
  while across > 16 and cdiv(channels, across) * across > 1.15 * channels do
    across = across // 2
  end
  local size = threads * strip * math.min(across, VECTOR // core.element_bytes[weights.dtype])
  if across < 8 or rank == 1 then strip = covering(shape[rank + 1], 1, size // across) end
  local box, count = boxes.choose(shape, rank, size // (across * strip))
  box[rank + 1], box[rank + 2] = strip, across
  local unrolled = {}
  for k, axis in ipairs(axes) do
    unrolled[k] = k == rank and axis.side <= MOST_UNROLLED
  end
  -- Blocks that start together share places, since the channels of one may be only part of a cache line.
  local grid = { cdiv(channels, across), count * cdiv(shape[rank + 1], strip), warps = threads // 32 }
  return { box = box, grid = grid, unrolled = unrolled }
end

local recent, recall = memory()

---@param out gpu.Array with a first axis for the groups, if there are several
---@param weights gpu.Array {taps, out, in}, likewise
---@param groups integer
---@param tf32 boolean
---@return gpu.ConvPlan
function plans.product(out, weights, groups, tf32)
  local key = (tf32 and "tf32" or "product") .. core.layouts_key(out, weights) .. out.device
  return recent[key] or recall(key, new_product, { table.unpack(out.shape, weights.ndim - 2) }, weights, groups, tf32)
end

---@param out gpu.Array
---@param weights gpu.Array
---@param axes gpu.ConvAxis[]
---@return gpu.ConvPlan
function plans.depthwise(out, weights, axes)
  local key = "depthwise" .. core.layouts_key(out, weights) .. out.device
  return recent[key] or recall(key, new_depthwise, out.shape, weights, axes)
end

-- The input of a depthwise convolution, with each channel given once for each of its filters.
---@param x gpu.Array
---@param filters integer
---@return gpu.Array
function plans.channel_for_each(x, filters)
  local shape, repeated = x.shape, x.shape
  if filters <= shape[#shape] then return x end
  shape[#shape], repeated[#shape + 1] = filters, filters // shape[#shape]
  return core.regroup(x:unsqueeze(-1):broadcast(repeated), shape)
end

return plans
