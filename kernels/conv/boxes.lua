-- What the kernels of gpu.conv share. Each block makes a *box* of the result: a few images, by a few places along each
-- spatial axis, by some channels. All that one tap needs of the input is then a box too, shifted.
local gpu = require "gpu"
local with_operands = require("gpu.kernels.epilogue").with_operands

local boxes = {}
local cdiv = gpu.cdiv

-- ---- On the host

-- The powers of two, with this product, whose boxes cover those extents in the fewest. Later axes are preferred, since
-- neighbours there share more of their input.
---@param extents integer[]
---@param rank integer how many of the extents count
---@param size integer
---@return integer[] sides, integer count
function boxes.choose(extents, rank, size)
  if rank == 1 then return { size }, cdiv(extents[1], size) end
  local best, fewest, side = {}, math.maxinteger, 1
  repeat
    local sides, count = boxes.choose(extents, rank - 1, size // side)
    sides[rank], count = side, count * cdiv(extents[rank], side)
    if count <= fewest then
      best, fewest = sides, count
    end
    side = 2 * side
  until side > size or side >= 2 * extents[rank]
  return best, fewest
end

-- ---- In a kernel

-- The first element of a box.
---@param shape integer[] the result's
---@param box integer[]
---@param place integer counts the boxes along all axes but the last
---@param channels integer and this along the last
---@return integer[]
function boxes.corner(shape, box, place, channels)
  local corner, rest = {}, place - 1
  for axis in gpu.unroll(#box - 1, 2, -1) do
    local count = cdiv(shape[axis], box[axis])
    corner[axis], rest = rest % count * box[axis] + 1, rest // count
  end
  corner[1], corner[#box] = rest * box[1] + 1, (channels - 1) * box[#box] + 1
  return corner
end

-- Stores the sums of a box, or what the epilogue makes of them.
---@param sums any
---@param corner integer[]
---@param ending gpu.ConvEnding
---@param group integer? if the arrays have a first axis for the groups
function boxes.finish(sums, corner, ending, group)
  local function own(x) return group and x[math.min(group, #x)] or x end
  local function load(x, ...)
    local repeats, first, sides = { table.unpack({ ... }, group and 2 or 1) }, {}, {}
    for axis, side in ipairs(sums.shape) do
      first[axis], sides[axis] = repeats[axis] and 1 or corner[axis], repeats[axis] and 1 or side
    end
    return own(x):load_at(first, sides)
  end
  local tiles = { sums }
  if ending.epilogue then tiles = { ending.epilogue(with_operands(tiles, ending.operands, load, ending.outs)) } end
  for n, tile in ipairs(tiles) do
    local out = group and ending.outs[n][group] or ending.outs[n]
    out:store_at(corner, gpu.broadcast(tile, sums.shape))
  end
end

-- What a kernel does with its sums.
---@class gpu.ConvEnding
---@field outs gpu.Array[]
---@field epilogue function?
---@field operands gpu.FusedOperand[]

return boxes
