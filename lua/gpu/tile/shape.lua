-- Rearrangements that are built on take_along.
local op = require "gpu.intrinsics"
local shape = {}

local MAX_RANK = 8

-- The values laid along one axis of a tile whose other sides are 1.
---@param values Tile
---@param axis integer
---@param rank integer
---@return Tile
function shape.line(values, axis, rank)
  local sides = {}
  for i in op.unroll(1, rank) do
    sides[i] = i == axis and values.size or 1
  end
  return op.reshape(values, sides)
end

---@param x Tile
---@param indices Tile
---@param axis integer? Without one, the tile is flattened
---@return Tile
function shape.take(x, indices, axis)
  op.check_tile("take", x, "the first argument")
  op.check_tile("take", indices, "the indices")
  if axis == nil then x = op.reshape(x, x.size) end
  axis = op.check_axis("take", axis or 1, x.ndim)
  local sides = {}
  for i, side in ipairs(x.shape) do
    for _, each in ipairs(i == axis and indices.shape or { side }) do
      sides[#sides + 1] = each
    end
  end
  return op.reshape(op.take_along(x, indices.ndim == 0 and indices or shape.line(indices, axis, x.ndim), axis), sides)
end

-- The parts from `first` to `last`, in their places. A loop would do, but its variable would drop the marks of padding.
---@param part fun(k: integer): Tile
---@param first integer
---@param last integer
---@param position Tile
---@param starts integer[] how much comes before each part
---@return Tile
local function joined(part, first, last, position, starts)
  if first == last then return part(first) end
  local middle = (first + last) // 2
  local before = joined(part, first, middle, position, starts)
  return op.join(op.gt(position, starts[middle + 1]), joined(part, middle + 1, last, position, starts), before)
end

-- Tiles of one shape are joined along a new axis, which is then merged with the next. No element need leave its thread.
---@param tiles Tile[]
---@param axis integer
---@return Tile
local function cat_alike(tiles, axis)
  local sides, starts = {}, {}
  for i, side in ipairs(tiles[1].shape) do
    sides[i] = i == axis and side * #tiles or side
  end
  for k in ipairs(tiles) do
    starts[k] = k - 1
  end
  local which = shape.line(op.arange(#tiles, "i32"), axis, #sides + 1)
  return op.reshape(joined(function(k) return op.unsqueeze(tiles[k], axis) end, 1, #tiles, which, starts), sides)
end

---@param tiles Tile[]
---@param axis integer?
---@return Tile
function shape.cat(tiles, axis)
  if op.kind(tiles) ~= "table" or #tiles == 0 then
    op.fail("cat takes a list of tiles, as in gpu.cat({a, b}, axis), not %s", tiles)
  end
  local first = op.check_tile("cat", tiles[1], "each item")
  axis = op.check_axis("cat", axis or 1, first.ndim)
  local starts, length = { 0 }, first.shape[axis]
  local alike = length & (length - 1) == 0 and first.ndim < MAX_RANK
  for k in op.unroll(1, #tiles) do
    local tile = tiles[k]
    local fits = op.check_tile("cat", tile, "each item").ndim == first.ndim
    for i, side in ipairs(tile.shape) do
      fits = fits and (i == axis or side == first.shape[i])
    end
    if not fits then op.fail("cat: %s and %s may differ only along axis %s", first, tile, axis) end
    starts[k + 1] = starts[k] + tile.shape[axis]
    alike = alike and tile.shape[axis] == length
  end
  tiles = { op.in_common_dtype(table.unpack(tiles)) }
  if alike then return cat_alike(tiles, axis) end
  local position = shape.line(op.arange(starts[#starts], "i32"), axis, first.ndim)
  return joined(function(k) return op.take_along(tiles[k], position - starts[k], axis) end, 1, #tiles, position, starts)
end

-- The list of part(1) to part(count). As in `joined`, a loop would drop the marks of padding.
---@param count integer
---@param part fun(k: integer): Tile
---@return Tile[]
local function list_of(count, part)
  local list = {}
  local function fill(first, last)
    if first == last then list[first] = part(first) end
    if first >= last then return end
    fill(first, (first + last) // 2)
    fill((first + last) // 2 + 1, last)
  end
  fill(1, op.constant(count, "the count of parts"))
  return list
end

-- Numbers and scalars take the shape of the others.
---@param tiles Tile[]
---@param axis integer?
---@return Tile
function shape.stack(tiles, axis)
  if op.kind(tiles) ~= "table" or #tiles == 0 then
    op.fail("stack takes a list of tiles, as in gpu.stack({a, b}, axis), not %s", tiles)
  end
  local sides = {}
  for k in op.unroll(1, #tiles) do
    local tile = tiles[k]
    if op.kind(tile) ~= "tile" then op.check_tile("stack", tile, "each item") end
    if #sides == 0 then sides = tile.shape end
    for i in op.unroll(1, tile.ndim > 0 and math.max(tile.ndim, #sides) or 0) do
      if tile.shape[i] ~= sides[i] then op.fail("stack: %s must have the shape %s, as the others do", tile, sides) end
    end
  end
  axis = op.check_axis("stack", axis or 1, #sides + 1)
  return op.cat(list_of(#tiles, function(k) return op.unsqueeze(op.broadcast(tiles[k], sides), axis) end), axis)
end

-- `unstack` and `split` serve arrays too.
---@return integer
local function axis_to_cut(name, x, axis)
  if op.kind(x) ~= "view" and op.kind(x) ~= "tile" then op.check_tile(name, x, "the first argument") end
  return op.check_axis(name, axis or 1, x.ndim)
end

---@param x Tile
---@param axis integer?
---@return Tile[]
function shape.unstack(x, axis)
  axis = axis_to_cut("unstack", x, axis)
  return list_of(x.shape[axis], function(i) return op.squeeze(op.slice(x, axis, i, i), axis) end)
end

---@param x Tile
---@param sizes any a count of equal parts, or a list of their sizes
---@param axis integer?
---@return Tile[]
function shape.split(x, sizes, axis)
  axis = axis_to_cut("split", x, axis)
  local extent, starts, fits = x.shape[axis], { 0 }, true
  if op.kind(sizes) ~= "table" then
    if sizes == nil then op.fail "split takes a count of parts or a list of their sizes, as in t:split(2, axis)" end
    local count = op.constant(op.check_tile("split", sizes, "the count of parts"), "the count of parts")
    if count < 1 or count % 1 ~= 0 then op.fail("split: the count of parts must be 1 or more, not %s", count) end
    if op.kind(x) == "tile" and extent % count ~= 0 then
      op.fail("split: axis %s of %s does not divide into %s equal parts; give a list of sizes", axis, x, count)
    end
    sizes = list_of(math.floor(count), function() return extent // math.floor(count) end)
  end
  for k, size in ipairs(sizes) do
    fits, starts[k + 1] = fits and op.check_tile("split", size, "each size") >= 0, starts[k] + size
  end
  fits = fits and starts[#starts] == extent
  if op.kind(x) == "view" then
    assert(fits, "split: the parts do not add up to the axis; give a count that divides it, or a list of sizes")
  elseif not op.constant(fits, "the sizes of a tile's parts") then
    op.fail("split: parts of %s do not add up to axis %s of %s", sizes, axis, x)
  end
  return list_of(#sizes, function(k) return op.slice(x, axis, starts[k] + 1, starts[k + 1]) end)
end

---@param array any
---@param sides integer|integer[]
---@return integer[]
function shape.tiles(array, sides)
  sides = op.kind(sides) == "table" and sides or { sides }
  ---@cast sides integer[]
  if op.kind(array) ~= "view" or #sides ~= array.ndim then
    op.fail("tiles takes an array and a side for each of its axes, not %s and %s", array, sides)
  end
  local counts = { 1 }
  for axis, side in ipairs(sides) do
    counts[axis] = op.cdiv(array.shape[axis], op.check_tile("tiles", side, "a side"))
  end
  return counts
end

return shape
