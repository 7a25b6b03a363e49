-- The kernels of pooling and resizing. Each element of the result is made from a few that are gathered, so the source
-- is read from memory once, and nothing padded or half resized is stored.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local marks = require "gpu.arrays.marks"
local op = require "gpu.intrinsics"
local operands = require "gpu.arrays.operands"
local line = require("gpu.tile.shape").line

local resampling = {}

local THREADS, MOST_UNROLLED = 128, 5
local FEWEST_COLUMNS, MOST_COLUMNS, AREA = 32, 256, 8 * THREADS -- of a tile of groups

-- How tiles cover the result: as boxes with a side for each axis, or with two sides that are groups of axes.
---@class gpu.Cover
---@field shape integer[] of a tile
---@field counts integer[] of tiles along each of its sides
---@field extents integer[] of the source
---@field groups gpu.Group[]? the rows and the columns
---@field strides integer[]? with `origin`, how the source lies in its span
---@field origin integer?

-- The longest side up to `most` that wastes little.
local function side_for(extent, least, most)
  local side = covering(extent, 1, most)
  while side > least and gpu.cdiv(extent, side) * side > 1.2 * extent do
    side = side // 2
  end
  return side
end

-- Whole pixels, a stretch of a row, and a few rows, whose windows share what they read.
---@param out gpu.Array
---@param has_vectors boolean
---@return table
local function boxes(out, has_vectors)
  local extents, shape, counts, on_cpu = out.shape, {}, {}, out.device == "cpu"
  local area = has_vectors and 2 * THREADS * groups.VECTOR // core.element_bytes[out.dtype] or AREA
  area = on_cpu and cpu_tiles.AREA or area
  for axis = #extents, 1, -1 do
    local extent = extents[axis]
    local side = side_for(extent, 16, axis >= #extents - 1 and math.max(area // 4, 1) or area)
    shape[axis], counts[axis] = on_cpu and math.min(side, extent) or side, gpu.cdiv(extent, side)
    area = area // side
  end
  return { shape = shape, counts = counts }
end

-- Where each element is read by itself, the instructions are the cost. The last two axes are the columns and the others
-- the rows, so that three channels or a small image fill a tile; and offsets have 32 bits.
---@param out gpu.Array
---@param x gpu.Array
---@return table
local function rows_and_columns(out, x)
  local lists, extents, strides, origin = { {}, {} }, out.shape, x.strides, 0
  for axis = #extents, 1, -1 do
    table.insert(lists[axis >= #extents - 1 and 2 or 1], { extent = extents[axis] })
    origin = origin - math.min(strides[axis], 0) * (x.shape[axis] - 1)
  end
  local rows, columns = groups.new(lists[1], 1), groups.new(lists[2], 1)
  local height = covering(rows.size, 1, AREA // side_for(columns.size, FEWEST_COLUMNS, MOST_COLUMNS))
  local counts = { gpu.cdiv(rows.size, height), gpu.cdiv(columns.size, AREA // height) }
  local shape = { height, AREA // height }
  return { shape = shape, counts = counts, groups = { rows, columns }, strides = strides, origin = origin }
end

---@param kernel gpu.Kernel
---@param out gpu.Array row-major
---@param x gpu.Array
---@param ... any the kernel's own arguments
local function launch(kernel, out, x, ...)
  local has_vectors = out.shape[out.ndim] * core.element_bytes[x.dtype] % groups.VECTOR == 0
  local is_grouped = not has_vectors and groups.pays(math.max(out.size, x.size), x) and x.size > 0
  is_grouped = is_grouped and groups.can_reach(out) and groups.can_reach(x)
  local cover, blocks = is_grouped and rows_and_columns(out, x) or boxes(out, has_vectors), 1
  for _, count in ipairs(cover.counts) do
    blocks = blocks * count
  end
  cover.extents = x.shape
  if is_grouped then
    out, x = out:reshape(out.size), core.span(x)
  end
  kernel:launch({ blocks, warps = THREADS // 32 }, out, x, cover, ...)
end

---@param name string
---@param x gpu.Array
local function refuse_padding(name, x)
  local marked = marks.of(x)
  if marked then marks.refuse(name, marked, "would be taken for pixels") end
end

-- In a kernel: this block's tile. Places count from 0, and there is one for each axis.
---@class gpu.Patch
---@field places Tile[] in the result
---@field read fun(places: Tile[], pad: number?): Tile from the source; without a pad, those that matter are inside it
---@field write fun(tile: Tile)

---@return gpu.Patch
local function patch_of_box(out, x, shape, index)
  local patch = { places = {} }
  for axis, side in ipairs(shape) do
    patch.places[axis] = (index[axis] - 1) * side + line(gpu.arange(0, side - 1), axis, #shape)
  end
  function patch.read(places, pad)
    local indices = {}
    for axis, place in ipairs(places) do
      indices[axis] = place:astype "i64" + 1
    end
    return x:gather(indices, { pad = gpu.astype(pad or 0, x.dtype) })
  end
  function patch.write(tile) out:store(index, tile) end
  return patch
end

---@return gpu.Patch
local function patch_of_groups(out, x, cover, index)
  local patch, rank, shape = { places = {} }, #cover.extents, cover.shape
  local function u32(number) return gpu.astype(number, "u32") end
  local down, is_row = groups.digits(cover.groups[1], index[1], shape[1])
  local across, is_column = groups.digits(cover.groups[2], index[2], shape[2])
  for axis in gpu.unroll(1, rank) do
    patch.places[axis] = axis >= rank - 1 and across[rank + 1 - axis]:transpose() or down[rank - 1 - axis]
  end
  function patch.read(places, pad)
    local offsets, inside = { u32(cover.origin), u32(0) }, { true, true }
    for axis, place in ipairs(places) do
      local side = axis >= rank - 1 and 2 or 1
      offsets[side] = offsets[side] + u32(place) * u32(cover.strides[axis])
      if axis < rank then inside[side] = gpu.lt(u32(place), u32(cover.extents[axis])) & inside[side] end
    end
    local options = { pad = gpu.astype(pad or 0, x.dtype), mask = pad and inside[1] & inside[2] }
    return groups.bounded(x):gather(groups.indices(offsets[1] + offsets[2]), options)
  end
  function patch.write(tile)
    local rows = u32((index[1] - 1) * shape[1]) + line(gpu.arange(0, shape[1] - 1, 1, "u32"), 1, 2)
    local columns = u32((index[2] - 1) * shape[2]) + line(gpu.arange(0, shape[2] - 1, 1, "u32"), 2, 2)
    local indices = groups.indices(rows * u32(cover.groups[2].size) + columns)
    groups.bounded(out):scatter(indices, tile, { mask = is_row & is_column:transpose(), outside = "drop" })
  end
  return patch
end

---@param cover gpu.Cover
---@return gpu.Patch
local function own_patch(out, x, cover)
  local index, left = {}, gpu.astype(gpu.bid(1) - 1, "u32")
  for axis in gpu.unroll(#cover.shape, 1, -1) do
    local count = gpu.astype(cover.counts[axis], "u32")
    index[axis], left = (axis > 1 and left % count or left):astype "i64" + 1, left // count
  end
  if cover.groups then return patch_of_groups(out, x, cover, index) end
  return patch_of_box(out, x, cover.shape, index)
end

---@class gpu.Window
---@field size integer
---@field stride integer
---@field padding integer

local pool = gpu.kernel(function(out, x, cover, windows, pad, is_padded, share)
  local patch = own_patch(out, x, cover)
  local dtype, places = share and operands.working_float(x) or x.dtype, { table.unpack(patch.places) }
  if share and string.find(x.dtype, "^[iu][36]") then dtype = "f64" end
  local function over(axis, total)
    if axis == #places then
      local tile = patch.read(places, is_padded and pad or nil):astype(dtype)
      return share and total + tile or gpu.maximum(total, tile)
    end
    local window, own = windows[axis], patch.places[axis]
    if not window then return over(axis + 1, total) end
    local function tap(offset)
      places[axis] = own * gpu.astype(window.stride, own.dtype) + gpu.astype(offset - window.padding, own.dtype)
      total = over(axis + 1, total)
    end
    if op.constant(window.size, "a window's size") <= MOST_UNROLLED then
      for offset in gpu.unroll(0, window.size - 1) do
        tap(offset)
      end
    else
      for offset = 0, window.size - 1 do
        tap(offset)
      end
    end
    return total
  end
  local total = over(1, gpu.full(cover.shape, gpu.astype(pad, dtype), dtype))
  patch.write(gpu.astype(share and total * gpu.astype(share, dtype) or total, out.dtype))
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
  local is_padded = false
  for _, window in pairs(windows) do
    is_padded = is_padded or window.padding > 0
  end
  launch(pool, out, x, windows, pad, is_padded, divisor and 1 / divisor)
end

-- The centre of element i, from 0, lies at (i + 1/2) * from / to - 1/2 in the source. In integers that is exact.
local resize = gpu.kernel(function(out, x, cover, sides, first, integers, is_linear)
  local patch = own_patch(out, x, cover)
  local dtype, places, lasts, shares = operands.working_float(x), { table.unpack(patch.places) }, {}, {}
  for axis in gpu.unroll(first, #places - 1) do
    local from, to = gpu.astype(cover.extents[axis], integers), gpu.astype(sides[axis], integers)
    local centres = (2 * gpu.minimum(places[axis]:astype(integers), to - 1) + 1) * from
    if is_linear then centres = gpu.minimum(gpu.maximum(centres, to) - to, (from - 1) * 2 * to) end
    local below = centres // (2 * to)
    places[axis], lasts[axis] = below, gpu.minimum(below + 1, from - 1)
    shares[axis] = (centres - below * 2 * to):astype(dtype) / (2 * to):astype(dtype)
  end
  local function between(axis)
    if axis < first then return patch.read(places):astype(dtype) end
    local own, share, low = places[axis], shares[axis], between(axis - 1)
    places[axis] = lasts[axis]
    local high = between(axis - 1)
    places[axis] = own
    return gpu.where(share:eq(0), low, low * (1 - share) + high * share) -- 0 times infinity would be NaN
  end
  patch.write(is_linear and between(#places - 1):astype(out.dtype) or patch.read(places))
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
  launch(resize, out, x, to, first, integers, is_linear)
end

return resampling
