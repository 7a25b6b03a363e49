-- Operations along an axis see any array as {outer, length, inner}, and work along the middle.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local op = require "gpu.intrinsics"
local operands = require "gpu.arrays.operands"
local groups = require "gpu.arrays.large.groups"
local side_for = require("gpu.arrays.elementwise").side_for

local lines = {}

local LEAST_RUN = 64 -- the elements of a long line that one tile holds

-- The elements before these axes, along them and after them.
---@param x gpu.Array
---@param first integer
---@param last integer
---@return integer[]
local function folded_shape(x, first, last)
  local folded = { 1, 1, 1 }
  for axis, extent in ipairs(x.shape) do
    local part = axis < first and 1 or axis <= last and 2 or 3
    folded[part] = folded[part] * extent
  end
  return folded
end

-- The array with the axes from `first` to `last` as its middle one. It is a copy only where it cannot be a view.
---@param x gpu.Array
---@param first integer
---@param last integer
---@return gpu.Array
function lines.fold(x, first, last) return core.regroup(x, folded_shape(x, first, last)) end

-- Whether folding round one axis gives a view.
---@param x gpu.Array
---@param axis integer
---@return boolean
function lines.folds_in_place(x, axis) return (pcall(x.reshape, x, folded_shape(x, axis, axis))) end

-- The shape of tiles for a folded array. The axes are served in the order of their strides, and the last takes what
-- is left of the area, so arrays of many shapes share a variant.
---@param x gpu.Array
---@param area integer a power of two
---@return integer[]
function lines.tile(x, area)
  local shape, strides, axes = x.shape, x.strides, {}
  for axis = 3, 1, -1 do
    strides[axis] = strides[axis] == 0 and math.maxinteger or math.abs(strides[axis])
    local place = #axes + 1
    while place > 1 and strides[axes[place - 1]] > strides[axis] do
      place = place - 1
    end
    if shape[axis] > 1 then table.insert(axes, place, axis) end
  end
  local sides, last = { 1, 1, 1 }, table.remove(axes) or 2
  local kept = side_for(shape[2], 1, LEAST_RUN) -- for the middle axis, until it has been served
  for _, axis in ipairs(axes) do
    if axis == 2 then kept = 1 end
    -- Powers of four share more variants, and powers of two waste less.
    local side = groups.pays(x.size, x) and covering(shape[axis], 1, area) or side_for(shape[axis], 1, area)
    sides[axis] = math.min(side, area // kept)
    area = area // sides[axis]
  end
  sides[last] = area
  return sides
end

---@param x gpu.Array
---@param shape integer[] of a tile
---@return table
function lines.grid(x, shape)
  local grid = x.shape
  for axis, extent in ipairs(grid) do
    grid[axis] = gpu.cdiv(extent, shape[axis])
  end
  return grid
end

-- The arguments of gpu.reduce or gpu.scan as lists: the arrays, broadcast together, and their identities.
---@param name string
---@param arrays gpu.Array|gpu.Array[]
---@param identities any
---@return gpu.Array[], any[]
function lines.together(name, arrays, identities)
  if type(arrays) ~= "table" then arrays = { arrays } end
  local shape, broadcast = {}, {}
  for k = 1, math.max(#arrays, 1) do
    local own = operands.array(name, arrays[k]).shape
    for _ = #shape + 1, #own do
      table.insert(shape, 1, 1)
    end
    for back = 0, #own - 1 do
      if shape[#shape - back] == 1 then shape[#shape - back] = own[#own - back] end
    end
  end
  for k, x in ipairs(arrays) do
    broadcast[k] = x:broadcast(shape)
  end
  return broadcast, type(identities) == "table" and identities or { identities }
end

-- How elements are combined, by a reduction or a scan.
---@class gpu.Combiner
---@field combine function associative, as f(a1, a2, b1, b2)
---@field identities any[]
---@field dtypes string[] in which it works
---@field results string[] the dtypes that the user gets

local COMBINERS = {
  sum = { function(a, b) return a + b end, 0 },
  prod = { function(a, b) return a * b end, 1 },
}

-- That of a sum or a product of this dtype.
---@param name "sum"|"prod"
---@param dtype string
---@return gpu.Combiner
function lines.accumulating(name, dtype)
  dtype = (dtype == "f64" or dtype == "u64") and dtype or operands.is_float(dtype) and "f32" or "i64"
  local combine, identity = table.unpack(COMBINERS[name])
  return { combine = combine, identities = { identity }, dtypes = { dtype }, results = { dtype } }
end

local function on_tiles(operation, f, identities, ...) return operation({ ... }, 1, f, identities) end

-- That of the user's function, which is checked as it would be in a kernel.
---@param operation function gpu.reduce or gpu.scan
---@param arrays gpu.Array[]
---@param f function
---@param identities any[]
---@return gpu.Combiner
function lines.combiner(operation, arrays, f, identities)
  local results, dtypes = operands.dtypes(on_tiles, false, operation, f, identities, table.unpack(arrays)), {}
  for k, dtype in ipairs(results) do
    dtypes[k] = operands.widened[dtype] or dtype
  end
  return { combine = f, identities = identities, dtypes = dtypes, results = results }
end

-- In a kernel: the combiner with identities of its own dtypes.
---@param how gpu.Combiner
---@return gpu.Combiner
function lines.typed(how)
  local samples = {}
  for k, dtype in ipairs(how.dtypes) do
    samples[k] = gpu.zeros({}, dtype)
  end
  local identities = { op.identities(samples, nil, how.combine, how.identities) }
  return { combine = how.combine, identities = identities, dtypes = how.dtypes, results = how.results }
end

-- In a kernel: a tile in the given dtype, with a padding that the array's own dtype need not hold.
---@param x gpu.Array
---@param index integer[]
---@param shape integer[]
---@param dtype string
---@param padding any
---@return Tile
function lines.load(x, index, shape, dtype, padding)
  padding = gpu.astype(padding, dtype)
  local pad = padding:astype(x.dtype)
  local tile = x:load(index, shape, { pad = pad }):astype(dtype)
  if pad:astype(dtype) ~= padding then tile = gpu.where(x:inside(index, shape), tile, padding) end
  return tile
end

-- In a kernel: the positions, from 1, of a tile's elements along an axis.
---@param index integer[]
---@param shape integer[]
---@param axis integer
---@return Tile
function lines.positions(index, shape, axis)
  local sides = { 1, 1, 1 }
  sides[axis] = shape[axis]
  return (index[axis] - 1) * shape[axis] + gpu.arange(shape[axis]):reshape(sides)
end

-- In a kernel: the combiner's function on two lists of tiles, giving a third.
---@param how gpu.Combiner
---@param first Tile[]
---@param second Tile[]
---@return Tile[]
function lines.combine(how, first, second)
  local both = { table.unpack(first) }
  table.move(second, 1, #second, #first + 1, both)
  local combined = { how.combine(table.unpack(both)) }
  for k, dtype in ipairs(how.dtypes) do
    combined[k] = combined[k]:astype(dtype):broadcast(second[k].shape)
  end
  return combined
end

-- In a kernel: result k of a reduction. Only the last stage of one that averages has a divisor.
---@param how gpu.Reduction
---@param totals Tile[]
---@param k integer
---@param divisor integer?
---@return Tile
function lines.finished(how, totals, k, divisor)
  if divisor and how.of_moments then return how:of_moments(table.unpack(totals)) end
  return divisor and totals[k] / divisor or totals[k]
end

return lines
