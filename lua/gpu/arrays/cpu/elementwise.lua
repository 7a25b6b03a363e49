-- Elementwise work on large arrays of several axes. A tile is a box that has long runs of every operand's memory.
local core = require "gpu.core"
local gpu = require "gpu"
local op = require "gpu.intrinsics"
local tiles = require "gpu.arrays.cpu.tiles"

local LEAST_BLOCKS, LONGEST_EXACT = 64, 128
-- Once what is read has runs of so many elements, those of the result matter more: past the end of each, a core fetches
-- lines that another is writing.
local LONG_RUN = 64
local LONG_ROW = 256 -- bytes. Such rows are read where they lie, in any order, by a box that is one plane of them

-- The first `count` operands take the results. Bit a of still[k] says that operand k repeats along axis a.
local function over_boxes(f, edges, count, shape, still, ...)
  local values, total, index, rest = { ... }, select("#", ...), {}, gpu.bid(1) - 1
  for axis in gpu.unroll(#shape, 1, -1) do
    local across = gpu.cdiv(values[1].shape[axis], shape[axis])
    index[axis], rest = (axis > 1 and rest % across or rest) + 1, rest // across
  end
  for k in gpu.unroll(op.constant(count, "the count of results") + 1, total) do
    if op.kind(values[k]) == "view" then
      local at, sides = {}, {}
      for axis in gpu.unroll(1, #shape) do
        local repeats = op.constant(still[k], "the repeating axes") >> axis & 1 == 1
        at[axis], sides[axis] = repeats and 1 or index[axis], repeats and 1 or shape[axis]
      end
      local tile = values[k]:load(at, sides, { pad = edges == "clamp" and edges or 0 })
      values[k] = edges == "zeros" and tile or tile:broadcast(shape)
    end
  end
  local results = { f(table.unpack(values, count + 1, total)) }
  for k in gpu.unroll(1, count) do
    values[k]:store(index, gpu.broadcast(results[k], shape))
  end
end

local kernels = setmetatable({}, {
  __index = function(kernels, name)
    kernels[name] = tiles.kernels(over_boxes, name)
    return kernels[name]
  end,
})

-- The axes along which an array moves, from the least stride; whether that is from the last; and the bits of the rest.
---@param x gpu.Array
---@return integer[] order, boolean in_order, integer still
local function memory_order(x)
  local strides, order, in_order, still = x.strides, {}, true, 0
  for axis = #strides, 1, -1 do
    local place = #order + 1
    while strides[axis] ~= 0 and place > 1 and math.abs(strides[order[place - 1]]) > math.abs(strides[axis]) do
      place, in_order = place - 1, false
    end
    if strides[axis] == 0 then
      still = still | 1 << axis
    else
      table.insert(order, place, axis)
    end
  end
  return order, in_order, still
end

-- The axis that cuts short the shortest run of a box, in any of the orders. Nil if the box is the whole.
---@param orders integer[][]
---@param sides integer[]
---@param extents integer[]
---@return integer?
local function axis_to_grow(orders, sides, extents)
  local chosen, shortest = nil, math.huge
  for k, order in ipairs(orders) do
    local run = 1
    for _, axis in ipairs(order) do
      run = run * sides[axis]
      if sides[axis] < extents[axis] then
        if k > 1 and run >= LONG_RUN then run = run * 4 end
        if run < shortest then
          chosen, shortest = axis, run
        end
        break
      end
    end
  end
  return chosen
end

---@param orders integer[][]
---@param extents integer[]
---@param area integer a power of two, which the box may exceed by half
---@return integer[]
local function choose_box(orders, extents, area)
  local sides, size = {}, 1
  for axis in ipairs(extents) do
    sides[axis] = 1
  end
  for axis in function() return axis_to_grow(orders, sides, extents) end do
    local side = extents[axis] <= 3 * sides[axis] and extents[axis] or 2 * sides[axis]
    size = size // sides[axis] * side
    if 2 * size > 3 * area then break end
    sides[axis] = side
  end
  for axis, side in ipairs(sides) do
    local is_whole = side == extents[axis]
    if axis == #sides or not is_whole or side > LONGEST_EXACT then
      local side_for = axis == #sides and #orders == 1 and tiles.row_side or tiles.side
      sides[axis] = side_for(extents[axis], is_whole and math.maxinteger or side)
    end
  end
  return sides
end

-- For operands that core.align has left with several axes.
---@param name string
---@param f function
---@param edges "zeros"|"clamp"
---@param count integer at least 1
---@param ... any
return function(name, f, edges, count, ...)
  local values, orders, still = { ... }, {}, {}
  for k = 1, select("#", ...) do
    still[k] = 0
    if core.is_array(values[k]) then
      local order, in_order, bits = memory_order(values[k])
      local x = values[k]
      local has_rows = order[1] == x.ndim and x.shape[x.ndim] * core.element_bytes[x.dtype] >= LONG_ROW
      still[k], orders[#orders + 1] = bits, (k == 1 or not (in_order or has_rows and name ~= "copy")) and order or nil
    end
  end
  local extents, blocks = values[1].shape, 1
  local area = tiles.line(name == "copy" or #orders > 1 or values[1].size >= tiles.LARGE)[1]
  local shape = choose_box(orders, extents, math.max(tiles.AREA, math.min(area, values[1].size // LEAST_BLOCKS)))
  for axis, side in ipairs(shape) do
    blocks = blocks * gpu.cdiv(extents[axis], side)
  end
  kernels[name](shape):launch(blocks, f, edges, count, shape, still, ...)
end
