-- The kernels of pooling and resizing. Each element of the result is made from a few that are gathered, so the source
-- is read from memory once, and nothing padded or half resized is stored.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local marks = require "gpu.arrays.marks"
local op = require "gpu.intrinsics"
local operands = require "gpu.arrays.operands"
local line = require("gpu.tile.shape").line

local resampling = {}

local THREADS, MOST_UNROLLED = 128, 5

-- Whole pixels, a stretch of a row, and a few rows, whose windows share what they read.
---@param out gpu.Array
---@return table grid, integer[] shape, integer[] counts of tiles along each axis
local function tiling(out)
  local extents, shape, counts, blocks = out.shape, {}, {}, 1
  local vector = groups.VECTOR // core.element_bytes[out.dtype]
  local on_cpu = out.device == "cpu"
  local area = on_cpu and cpu_tiles.AREA or THREADS * (extents[#extents] % vector == 0 and 2 * vector or 8)
  for axis = #extents, 1, -1 do
    local extent = extents[axis]
    local side = groups.covering(extent, axis >= #extents - 1 and math.max(area // 4, 1) or area)
    while side > 16 and gpu.cdiv(extent, side) * side > 1.2 * extent do
      side = side // 2
    end
    shape[axis], counts[axis] = on_cpu and math.min(side, extent) or side, gpu.cdiv(extent, side)
    area, blocks = area // side, blocks * counts[axis]
  end
  return { blocks, warps = THREADS // 32 }, shape, counts
end

---@param name string
---@param x gpu.Array
local function refuse_padding(name, x)
  local marked = marks.of(x)
  if marked then marks.refuse(name, marked, "would be taken for pixels") end
end

-- In a kernel: this block's tile, and its positions along each axis, from 0.
---@return integer[] index, Tile[] positions
local function own_tile(shape, counts)
  local index, positions, left = {}, {}, gpu.astype(gpu.bid(1) - 1, "u32")
  for axis in gpu.unroll(#shape, 1, -1) do
    local count = gpu.astype(counts[axis], "u32")
    local before = (axis > 1 and left % count or left):astype "i64"
    positions[axis] = before * shape[axis] + line(gpu.arange(0, shape[axis] - 1), axis, #shape)
    index[axis], left = before + 1, left // count
  end
  return index, positions
end

---@param positions Tile[]
---@return Tile[]
local function indices_of(positions)
  local indices = {}
  for axis, position in ipairs(positions) do
    indices[axis] = position + 1
  end
  return indices
end

---@class gpu.Window
---@field size integer
---@field stride integer
---@field padding integer

local pool = gpu.kernel(function(out, x, shape, counts, windows, pad, divisor)
  local index, positions = own_tile(shape, counts)
  local dtype, indices = divisor and (x.dtype == "f64" and "f64" or "f32") or x.dtype, indices_of(positions)
  if divisor and string.find(x.dtype, "^[iu][36]") then dtype = "f64" end
  local function over(axis, total)
    if axis == x.ndim then
      local tile = x:gather(indices, { pad = gpu.astype(pad, x.dtype) }):astype(dtype)
      return divisor and total + tile or gpu.maximum(total, tile)
    end
    local window = windows[axis]
    if not window then return over(axis + 1, total) end
    local function tap(offset)
      indices[axis] = positions[axis] * window.stride + (offset - window.padding)
      total = over(axis + 1, total)
    end
    if op.constant(window.size, "a window's size") <= MOST_UNROLLED then
      for offset in gpu.unroll(1, window.size) do
        tap(offset)
      end
    else
      for offset = 1, window.size do
        tap(offset)
      end
    end
    return total
  end
  local total = over(1, gpu.full(shape, gpu.astype(pad, dtype), dtype))
  out:store(index, gpu.astype(divisor and total * gpu.astype(1 / divisor, dtype) or total, out.dtype))
end, { name = "pool" })

-- The greatest of each window, or with a divisor its mean.
---@param out gpu.Array
---@param x gpu.Array
---@param windows table<integer, gpu.Window> by axis
---@param pad number
---@param divisor integer?
function resampling.pool(out, x, windows, pad, divisor)
  refuse_padding(divisor and "avg_pool" or "max_pool", x)
  if out.size == 0 then return end
  local grid, shape, counts = tiling(out)
  pool:launch(grid, out, x, shape, counts, windows, pad, divisor)
end

-- The centre of element i, from 0, lies at (i + 1/2) * from / to - 1/2 in the source. In integers that is exact.
local resize = gpu.kernel(function(out, x, shape, counts, first, integers, is_linear)
  local index, positions = own_tile(shape, counts)
  local dtype, indices, lasts, shares = x.dtype == "f64" and "f64" or "f32", indices_of(positions), {}, {}
  for axis in gpu.unroll(first, x.ndim - 1) do
    local from, to = gpu.astype(x.shape[axis], integers), gpu.astype(out.shape[axis], integers)
    local centres = (2 * gpu.minimum(positions[axis]:astype(integers), to - 1) + 1) * from
    if is_linear then centres = gpu.minimum(gpu.maximum(centres, to) - to, (from - 1) * 2 * to) end
    local below = centres // (2 * to)
    indices[axis], lasts[axis] = below:astype "i64" + 1, gpu.minimum(below + 1, from - 1):astype "i64" + 1
    shares[axis] = (centres - below * 2 * to):astype(dtype) / (2 * to):astype(dtype)
  end
  local function between(axis)
    if axis < first then return x:gather(indices, { pad = 0 }):astype(dtype) end
    local own, share, low = indices[axis], shares[axis], between(axis - 1)
    indices[axis] = lasts[axis]
    local high = between(axis - 1)
    indices[axis] = own
    return gpu.where(share:eq(0), low, low * (1 - share) + high * share) -- 0 times infinity would be NaN
  end
  out:store(index, is_linear and between(x.ndim - 1):astype(out.dtype) or x:gather(indices, { pad = 0 }))
end, { name = "resize" })

---@param out gpu.Array
---@param x gpu.Array
---@param first integer the first axis that changes
---@param is_linear boolean
function resampling.resize(out, x, first, is_linear)
  refuse_padding("resize", x)
  if out.size == 0 then return end
  local integers, from, to = "u32", x.shape, out.shape
  for axis = first, #from - 1 do
    local reach = 2.0 * from[axis] * to[axis]
    if reach >= 2 ^ 63 then operands.fail("resize", "axis %d is too long to be resized exactly", axis) end
    if reach >= 2 ^ 32 then integers = "i64" end
  end
  local grid, shape, counts = tiling(out)
  resize:launch(grid, out, x, shape, counts, first, integers, is_linear)
end

return resampling
