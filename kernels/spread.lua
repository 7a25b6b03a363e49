-- The derivatives of pooling and resizing. Each element adds up what it gathers from a few places of another array, so
-- there are no atomics. Places count from 0, and the last axis, of channels, is never resampled.
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"

local cdiv = gpu.cdiv

local AREA, MOST_CHANNELS = 1024, 128 -- of a tile

-- How places are related along one axis.
---@class gpu.Reach
--- "window": a result's place reaches those in its window. "pool": the other way round. "linear" and "nearest": a place
--- of an image reaches those that resizing made from it.
---@field kind "window"|"pool"|"linear"|"nearest"
---@field size integer? with the next two, the window
---@field stride integer?
---@field padding integer?

-- Gives the first place that may count, how many follow from there, and a function from one of them to its weight.
---@param reach gpu.Reach
---@param from integer the extent along which `own` lies
---@param to integer the other array's
local function reached(reach, own, from, to, dtype)
  reach = gpu.constant(reach, "a window")
  if reach.kind == "window" then
    return own * reach.stride - reach.padding, reach.size, function() return 1 end
  end
  if reach.kind == "pool" then
    local padded, count = own + reach.padding, cdiv(reach.size, reach.stride)
    local function covers(place) return gpu.astype(padded - place * reach.stride < reach.size, dtype) end
    return padded // reach.stride - count + 1, count, covers
  end
  -- As in resampling.lua, the centre of a result's place lies at `centre / (2 * to) - 1 / 2` in the source.
  local function weight(place)
    local centre = (2 * place + 1) * from
    if reach.kind == "nearest" then return ((centre >= 2 * to * own) & (centre < 2 * to * (own + 1))):astype(dtype) end
    local distance = (gpu.clamp(centre - to, 0, (from - 1) * 2 * to) - own * 2 * to):abs()
    return gpu.maximum(2 * to - distance, 0):astype(dtype) / (2 * to)
  end
  return gpu.maximum(((2 * own - 1) * to - from) // (2 * from) + 1, 0), math.min(2 * to // from + 1, to), weight
end

-- `out` is {places, channels}, and `shape` is what it stands for.
local kernel = gpu.kernel(function(out, shape, source, reaches, ties, factor, tile, integers)
  local dtype = out.dtype == "f64" and "f64" or "f32"
  local rest = ((gpu.bid(1) - 1) * tile[1] + gpu.arange(0, tile[1] - 1):unsqueeze(2)):astype(integers)
  local indices, extents = { [#shape] = (gpu.bid(2) - 1) * tile[2] + gpu.arange(tile[2]) }, (source or ties.other).shape
  for axis in gpu.unroll(#shape - 1, 1, -1) do
    local extent = gpu.astype(shape[axis], integers)
    indices[axis], rest = (axis > 1 and rest % extent or rest):astype "i64" + 1, rest // extent
  end
  local own = ties and ties.own:gather(indices, { pad = 0 })
  local function over(axis, places, weight, total)
    if axis == #shape then
      local counts = gpu.ne(weight, 0) -- 0 times infinity would be NaN
      if ties then counts = ties.other:gather(places, { pad = 0 / 0 }):eq(own) & counts end
      return total + gpu.where(counts, source and source:gather(places, { pad = 0 }):astype(dtype) * weight or 1, 0)
    end
    if not reaches[axis] then return over(axis + 1, places, weight, total) end
    local first, count, weight_of = reached(reaches[axis], indices[axis] - 1, shape[axis], extents[axis], dtype)
    for step = 0, count - 1 do
      local moved = { table.unpack(places, 1, #shape) }
      moved[axis] = first + step + 1
      total = over(axis + 1, moved, weight * weight_of(first + step), total)
    end
    return total
  end
  out:store({ gpu.bid(1), gpu.bid(2) }, over(1, indices, 1, gpu.zeros(tile, dtype)) * factor)
end, { name = "spread" })

-- A new array, each of whose elements is `factor` times the weighted sum of those that it reaches in `source`.
---@param shape integer[]
---@param dtype string
---@param source gpu.Array? without it, ones
---@param reaches table<integer, gpu.Reach|false> by axis
--- Floats of that shape and of the source's: only places where these two are equal count.
---@param ties { own: gpu.Array, other: gpu.Array }?
---@param factor number
---@return gpu.Array
return function(shape, dtype, source, reaches, ties, factor)
  local out = gpu.empty(shape, { dtype = dtype, device = (source or assert(ties).own).device })
  if out.size == 0 then return out end
  local channels = shape[#shape]
  local places, across = out.size // channels, covering(channels, 1, MOST_CHANNELS)
  local tile, integers = { AREA // across, across }, places < 1 << 31 and "u32" or "i64"
  local grid = { cdiv(places, tile[1]), cdiv(channels, across) }
  kernel:launch(grid, out:reshape { places, channels }, shape, source, reaches, ties, factor + 0.0, tile, integers)
  return out
end
