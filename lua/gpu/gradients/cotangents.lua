-- The gradient of the value with respect to one piece of memory, while a backward pass adds it up.
--
-- Each read of the memory leaves a *share*: a gradient, and the region that was read. Nothing is added up until the
-- gradient of some region is asked for. The shares are then laid out as the memory is, by views and `cat` alone, so
-- that this fuses with what makes and uses them. For the three thirds of each row of a matrix, that is one `cat`.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local gpu = require "gpu"
local library = require "gpu.library.common"
local regions = require "gpu.fusion.regions"

local cotangents = {}
local reshaped = library.reshaped

local MOST_PIECES = 64 -- in a cat that gpu.fuse joins

---@class gradients.Share
---@field region gradients.Region which is not broadcast
---@field gradient gpu.Array of the region's shape, and of a dtype that `fitted` allows

-- A share with no axis of extent 1, whose strides are positive and fall, and in which no element comes twice.
---@class gradients.Piece
---@field gradient gpu.Array
---@field offset integer
---@field shape integer[]
---@field strides integer[]
---@field rows integer? once it is a band: it has this many evenly spaced stretches of `length` neighbours
---@field length integer?

-- In the region's dtype; but 16 bits may stand for f32. Widening them early would only double what has to be stored.
---@param gradient gpu.Array
---@param region gradients.Region
---@return gpu.Array
local function fitted(gradient, region)
  return region.dtype == "f32" and gradient.dtype:find "f16" and gradient or library.as(gradient, region.dtype)
end

-- Narrow floats are added in f32, or a long sum would stop growing.
local function sum_of(a, b) return library.floats(a) + b end

---@param pieces gradients.Piece[]
---@param g gpu.Array
---@param offset integer
---@param shape integer[]
---@param strides integer[]
local function add_pieces(pieces, g, offset, shape, strides)
  local order, steps, units = {}, {}, {}
  for axis, extent in ipairs(shape) do
    local stride = strides[axis]
    if extent > 1 and stride < 0 then
      g, offset = g:flip(axis), offset + stride * (extent - 1)
    end
    table.insert(extent > 1 and order or units, axis)
    steps[axis] = math.abs(stride)
  end
  table.sort(order, function(a, b) return steps[a] > steps[b] or steps[a] == steps[b] and a < b end)
  local piece = { gradient = g:permute(library.joined(order, units)):squeeze(), offset = offset }
  piece.shape, piece.strides = {}, {}
  for k, axis in ipairs(order) do
    piece.shape[k], piece.strides[k] = shape[axis], steps[axis]
  end
  -- Windows overlap: the shorter of two axes that do so is taken an entry at a time.
  local length = 1
  for k = #order, 1, -1 do
    if piece.strides[k] < length then
      local axis = piece.shape[k] < piece.shape[k + 1] and k or k + 1
      local count, stride = table.remove(piece.shape, axis), table.remove(piece.strides, axis)
      for i = 1, count do
        local entry = piece.gradient:slice(axis, i, i):squeeze(axis)
        add_pieces(pieces, entry, offset + (i - 1) * stride, piece.shape, piece.strides)
      end
      return
    end
    length = length + piece.strides[k] * (piece.shape[k] - 1)
  end
  pieces[#pieces + 1] = piece
end

---@param list gpu.Array[]
---@param axis integer
---@return gpu.Array
local function joined(list, axis)
  if #list <= MOST_PIECES then return #list == 1 and list[1] or gpu.cat(list, axis) end
  local parts = {}
  for first = 1, #list, MOST_PIECES do
    parts[#parts + 1] = joined({ table.unpack(list, first, math.min(first + MOST_PIECES - 1, #list)) }, axis)
  end
  return joined(parts, axis)
end

-- Fills the gaps in a piece with zeros, until it is one stretch, or one in each row of a matrix of `size` elements.
---@param piece gradients.Piece
---@param size integer
---@param zeros fun(shape: integer[]): gpu.Array
local function make_band(piece, size, zeros)
  local g, shape, strides, length = piece.gradient, piece.shape, piece.strides, 1
  for k = #shape, 1, -1 do
    local stride = strides[k]
    if stride > length then
      local rows, is_even, is_aligned = 1, true, true
      for outer = k, 1, -1 do
        is_even, is_aligned = is_even and strides[outer] == rows * stride, is_aligned and strides[outer] % stride == 0
        rows = rows * shape[outer]
      end
      if is_even and rows * stride == size and piece.offset + length <= stride then
        piece.gradient, piece.rows, piece.length = g, rows, length
        return
      end
      local before, parts = is_aligned and math.min(piece.offset % stride, stride - length) or 0, {}
      if before > 0 then parts[1] = zeros { rows, before } end
      parts[#parts + 1] = reshaped(g, { rows, length })
      if before + length < stride then parts[#parts + 1] = zeros { rows, stride - before - length } end
      g, piece.offset = gpu.cat(parts, 2), piece.offset - before
    elseif stride < length then -- the zeros after the last entry of the axis before reach into the next
      g = reshaped(g, { -1, length }):slice(2, 1, stride)
    end
    length = stride * shape[k]
  end
  if piece.offset + length > size then
    length = size - piece.offset
    g = library.flat(g):slice(1, 1, length)
  end
  piece.gradient, piece.rows, piece.length = g, 1, length
end

-- Bands with as many rows that do not overlap go side by side in a lane.
---@param pieces gradients.Piece[]
---@return gradients.Piece[][]
local function lanes_of(pieces)
  local lanes, places = {}, {}
  for k, piece in ipairs(pieces) do
    places[piece] = k
  end
  table.sort(pieces, function(a, b) return a.offset < b.offset or a.offset == b.offset and places[a] < places[b] end)
  for _, piece in ipairs(pieces) do
    local chosen
    for _, lane in ipairs(lanes) do
      local last = lane[#lane]
      chosen = chosen or last.rows == piece.rows and last.offset + last.length <= piece.offset and lane
    end
    if chosen then
      chosen[#chosen + 1] = piece
    else
      lanes[#lanes + 1] = { piece }
    end
  end
  return lanes
end

-- The sum of the shares, as an array whose elements in row-major order stand for the memory from `first` on.
---@param shares gradients.Share[]
---@param first integer
---@param shape integer[]
---@return gpu.Array
local function laid_out(shares, first, shape)
  local size, pieces, total, zero = regions.size(shape), {}, nil, nil
  local function zeros(extents)
    zero = zero or common.zeros(shares[1].gradient, {})
    return zero:broadcast(extents)
  end
  for _, share in ipairs(shares) do
    add_pieces(pieces, share.gradient, share.region.offset - first, share.region.shape, share.region.strides)
  end
  for _, piece in ipairs(pieces) do
    make_band(piece, size, zeros)
  end
  for _, lane in ipairs(lanes_of(pieces)) do
    local rows, parts, done = lane[1].rows, {}, 0
    local width = size // rows
    for _, piece in ipairs(lane) do
      if piece.offset > done then parts[#parts + 1] = zeros { rows, piece.offset - done } end
      parts[#parts + 1] = piece.length == width and piece.gradient or reshaped(piece.gradient, { rows, piece.length })
      done = piece.offset + piece.length
    end
    if done < width then parts[#parts + 1] = zeros { rows, width - done } end
    local sum = reshaped(joined(parts, 2), shape)
    total = total and sum_of(total, sum) or sum
  end
  return total
end

-- The place of a recent share of just that region.
---@param shares gradients.Share[]
---@param region gradients.Region
---@return integer?
local function find_share(shares, region)
  for k = #shares, math.max(#shares - MOST_PIECES, 1), -1 do
    local own = shares[k].region
    if own == region or own.dtype == region.dtype and regions.same(own, region) then return k end
  end
  return nil
end

---@param shares gradients.Share[]
---@param region gradients.Region
---@param gradient gpu.Array
---@param is_final boolean? it is a parameter's. Widening it at the end would put off the product that makes it
function cotangents.add(shares, region, gradient, is_final)
  gradient = common.summed_to(gradient, region.shape)
  if not region.is_row_major and regions.footprint(region) < region.size then
    local shape = {}
    for axis, extent in ipairs(region.shape) do
      shape[axis] = region.strides[axis] == 0 and 1 or extent
    end
    region = setmetatable({ shape = shape, size = regions.size(shape) }, { __index = region })
    gradient = common.summed_to(gradient, shape)
  end
  gradient = is_final and library.as(gradient, region.dtype) or fitted(gradient, region)
  local place = find_share(shares, region)
  if place then gradient = sum_of(shares[place].gradient, gradient) end
  shares[place or #shares + 1] = { region = region, gradient = gradient }
end

-- Removes the share of just that region, if there is one, and gives its gradient.
---@param shares gradients.Share[]
---@param region gradients.Region
---@return gpu.Array?
function cotangents.withdraw(shares, region)
  local place = find_share(shares, region)
  return place and table.remove(shares, place).gradient
end

-- The gradient of a region, or nil if nothing has read it. If it `clears`, the region is then as if nothing had.
---@param shares gradients.Share[]
---@param region gradients.Region
---@param clears boolean?
---@return gpu.Array?
function cotangents.take(shares, region, clears)
  local met, count, low, high = {}, #shares, region.low, region.high
  for k = 1, count do
    local share = shares[k]
    shares[k] = nil
    if share.region.dtype == region.dtype and common.overlap(share.region, region) then
      met[#met + 1], low, high = share, math.min(low, share.region.low), math.max(high, share.region.high)
    else
      shares[k - #met] = share
    end
  end
  if #met == 0 then return nil end
  local size = high - low + 1
  if region.is_row_major and region.size == size then
    local is_alone = #met == 1 and regions.same(met[1].region, region)
    local gradient = is_alone and met[1].gradient or laid_out(met, low, region.shape)
    shares[#shares + 1] = not clears and { region = region, gradient = gradient } or nil
    return fitted(gradient, region)
  end
  local all = fitted(laid_out(met, low, { size }), region)
  if all.strides[1] ~= 1 then all = all:clone() end
  local gradient = core.strided(all, region.offset - low, region.shape, region.strides)
  if clears then
    all = all:clone()
    core.strided(all, region.offset - low, region.shape, region.strides):fill(0)
  end
  local span = { buffer = region.buffer, dtype = region.dtype, offset = low, shape = { size }, strides = { 1 } }
  span.size, span.low, span.high, span.is_row_major = size, low, high, true
  shares[#shares + 1] = { region = span, gradient = all }
  return gradient
end

return cotangents
