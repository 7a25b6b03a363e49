-- A group is several axes that one side of a tile counts through as if they were one. So short, odd and many axes fill
-- a tile as well as a long one does, whatever their strides. A kernel turns each position into a digit for each axis,
-- and the digits into offsets, by which it gathers from the array's span: all of its memory as one axis.
local core = require "gpu.core"
local gpu = require "gpu"
local op = require "gpu.intrinsics"

local groups = {}

local LEAST_SIZE = 1 << 20 -- below this the launch takes longer than the work, and fewer variants are worth more
local LONGEST_SPAN = 1 << 30 -- positions and offsets have 32 bits
local MOST_PLANS = 256
local STILL = setmetatable({}, { __index = function() return 0 end }) -- the strides of an axis of extent 1

groups.VECTOR, groups.SECTOR = 16, 32 -- in bytes: what a thread of a GPU moves at once, and what its memory does

-- Whether work of this size is worth a plan of its own, on the device of the first array among the rest.
---@param size integer
---@param x any
---@param ... any
---@return boolean
function groups.pays(size, x, ...)
  if size < LEAST_SIZE then return false end
  if not core.is_array(x) then return groups.pays(size, ...) end
  return x.device ~= "cpu"
end

---@param x gpu.Array
---@return boolean
function groups.can_reach(x) return x.size <= LONGEST_SPAN and core.span(x).size <= LONGEST_SPAN end

-- A function that calls `plan` once for each key, since planning takes longer than a launch.
---@param plan fun(...): table|false
---@return fun(key: string, ...): any
function groups.remembering(plan)
  local plans, count = {}, 0
  return function(key, ...)
    if plans[key] == nil then
      if count == MOST_PLANS then
        plans, count = {}, 0
      end
      plans[key], count = plan(...), count + 1
    end
    return plans[key]
  end
end

---@class gpu.Axis
---@field extent integer
---@field strides table<integer, integer> by operand
---@field place integer? in the shape, unless it has been merged
---@field picks integer? the operand whose place along it is read from an array of indices

-- The axes of arrays of one shape, from the last. Operands that are no arrays have no strides.
---@param operands any[]
---@param count integer
---@return gpu.Axis[]
function groups.axes(operands, count)
  local axes = {}
  for k = 1, count do
    if core.is_array(operands[k]) then
      local shape, strides = operands[k].shape, operands[k].strides
      for place = 1, #shape do
        axes[place] = axes[place] or { extent = shape[#shape + 1 - place], strides = {}, place = #shape + 1 - place }
        axes[place].strides[k] = strides[#shape + 1 - place]
      end
    end
  end
  return axes
end

-- The fewest axes that count through the same elements in the same order, and at least one.
---@param axes gpu.Axis[] the first counts fastest
---@return gpu.Axis[]
function groups.merged(axes)
  local merged = {}
  for _, axis in ipairs(axes) do
    local last = merged[#merged]
    local continues = last and not last.picks and not axis.picks
    for k, stride in pairs(axis.strides) do
      continues = continues and stride == last.strides[k] * last.extent
    end
    if continues then
      merged[#merged] = { extent = last.extent * axis.extent, strides = last.strides }
    elseif axis.extent > 1 or axis.picks then
      merged[#merged + 1] = axis
    end
  end
  merged[1] = merged[1] or { extent = 1, strides = STILL }
  return merged
end

-- Those of the axes along which operand k moves, from its smallest stride; and then the others.
---@param axes gpu.Axis[]
---@param k integer
---@return gpu.Axis[]
function groups.in_memory_order(axes, k)
  local function distance(axis) return axis.strides[k] == 0 and math.maxinteger or math.abs(axis.strides[k]) end
  local sorted = {}
  for _, axis in ipairs(axes) do
    local place = #sorted + 1
    while place > 1 and distance(sorted[place - 1]) > distance(axis) do
      place = place - 1
    end
    table.insert(sorted, place, axis)
  end
  return sorted
end

-- Whether operand k lies along `along` in whole vectors of this many elements, which all start on multiples of that.
---@param axes gpu.Axis[]
---@param along gpu.Axis
---@param k integer
---@param vector integer
---@return boolean
function groups.has_vectors(axes, along, k, vector)
  for _, axis in ipairs(axes) do
    if axis ~= along and axis.strides[k] % vector ~= 0 then return false end
  end
  return along.strides[k] == 1 and along.picks ~= k and along.extent % vector == 0
end

---@class gpu.Group
---@field size integer in elements
---@field vector integer the neighbours along the first axis that share their other digits
---@field divisors {by: integer, magic: integer, shift: integer}[] the extents but the last, the first in vectors

---@param axes gpu.Axis[] the first counts fastest
---@param vector integer
---@return gpu.Group
function groups.new(axes, vector)
  local group = { size = 1, vector = vector, divisors = {} }
  for place, axis in ipairs(axes) do
    group.size = group.size * axis.extent
    -- Granlund and Montgomery's: below 2^31, n // by is n * magic >> shift.
    local by, shift = place == 1 and axis.extent // vector or axis.extent, 31
    while 1 << shift - 31 < by do
      shift = shift + 1
    end
    group.divisors[place] = place < #axes and { by = by, magic = gpu.cdiv(1 << shift, by), shift = shift } or nil
  end
  return group
end

-- How an operand lies along some groups. Strides and the origin count in units.
---@class gpu.Path
---@field unit integer
---@field origin integer the offset of its first element in its span
---@field strides (integer|boolean)[][] by group and axis: false for 0, and true for the axis of its vectors

---@param lists gpu.Axis[][] the axes of each group
---@param k integer the operand
---@param vector integer
---@param along gpu.Axis? the axis of its vectors
---@return gpu.Path
function groups.path(lists, k, vector, along)
  local path = { unit = along and vector or 1, origin = 0, strides = {} }
  for group, axes in ipairs(lists) do
    path.strides[group] = {}
    for place, axis in ipairs(axes) do
      local stride = axis.picks == k and 0 or axis.strides[k] // path.unit
      path.strides[group][place] = axis == along or stride ~= 0 and stride
      path.origin = path.origin - math.min(stride, 0) * (axis.extent - 1)
    end
  end
  return path
end

-- In a kernel: the digits of tile `index` of a group, each of the shape {side / vector, 1}, but the first, which has
-- {side / vector, vector}, and is the sum of the fields `start` and `within`; and which of them are inside the group.
-- Those outside repeat the last that is inside.
---@param group gpu.Group
---@param index integer
---@param side integer
---@return table digits, Tile inside
function groups.digits(group, index, side)
  local vectors, last = side // group.vector, gpu.astype(group.size // group.vector - 1, "u32")
  local position = gpu.astype((index - 1) * vectors, "u32") + gpu.arange(0, vectors - 1, 1, "u32"):unsqueeze(2)
  local digits, left = {}, gpu.minimum(position, last)
  for place, divisor in ipairs(group.divisors) do
    local product = left:astype "u64" * gpu.astype(divisor.magic, "u32"):astype "u64"
    local quotient = (product >> (divisor.shift & 63)):astype "u32"
    digits[place], left = left - quotient * gpu.astype(divisor.by, "u32"), quotient
  end
  digits[#digits + 1] = left
  digits.start = digits[1] * gpu.astype(group.vector, "u32")
  digits.within = gpu.arange(0, group.vector - 1, 1, "u32"):unsqueeze(1)
  digits[1] = digits.start + digits.within
  return digits, position:le(last)
end

-- In a kernel: a tile of the shape that groups.digits gives, on axes 2 * place - 1 and 2 * place of four.
---@param tile Tile
---@param place integer
---@return Tile
function groups.laid(tile, place)
  local vectors, vector = table.unpack(tile.shape)
  return tile:reshape(place == 1 and { vectors, vector, 1, 1 } or { 1, 1, vectors, vector })
end

-- In a kernel: the offsets in an operand's span, for the digits of two groups. The group `last` gets the last two of
-- the tile's four axes. Where the operand does not move, the tile has a side of 1.
---@param path gpu.Path
---@param digits table[] by group
---@param last integer
---@return Tile offsets from 0, as u32
function groups.offsets(path, digits, last)
  local unit, offsets = gpu.astype(op.constant(path.unit, "the unit"), "u32"), {}
  for group, strides in ipairs(path.strides) do
    local offset = gpu.full({ 1, 1 }, gpu.astype(group == 1 and path.origin or 0, "u32"), "u32")
    local own = digits[group]
    for place = #strides, 1, -1 do
      local stride, digit = strides[place], place == 1 and own.start or own[place]
      if stride and stride ~= true then offset = offset + digit * gpu.astype(stride, "u32") end
    end
    -- What differs within a vector comes last, so that the rest is worked out once for each.
    if strides[1] and strides[1] ~= true then offset = offset + own.within * gpu.astype(strides[1], "u32") end
    offset = offset * unit
    offsets[group] = groups.laid(strides[1] == true and offset + own[1] or offset, group == last and 2 or 1)
  end
  return offsets[1] + offsets[2]
end

-- In a kernel: the span, with an extent that the compiler knows to have 32 bits, so that its tests are short.
---@param x gpu.Array
---@return gpu.Array
function groups.bounded(x) return x:slice(1, 1, LONGEST_SPAN) end

-- In a kernel: the indices for a gather or a scatter.
---@param offsets Tile
---@return Tile
function groups.indices(offsets) return offsets:astype "i64" + 1 end

return groups
