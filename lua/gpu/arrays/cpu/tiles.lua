-- Tiles for large arrays on the CPU. A GPU's are powers of two, and its threads pass over padding; a CPU works through
-- all of it. Here a variant costs about a millisecond, so tiles can be cut to fit.
local gpu = require "gpu"

local tiles = {}
local cdiv = gpu.cdiv

tiles.AREA = 4096 -- a few such tiles fit in a core's first cache
tiles.LARGE = 1 << 18 -- from here on, work that needs no room in the cache has blocks enough with long tiles

local LEAST_SIZE = 1 << 15 -- below this, fewer variants are worth more
local LONGEST_EXACT, STRIP = 64, 32
local MOST_SHAPES = 256

---@param size integer the elements that the work handles
---@param x gpu.Array
---@return boolean
function tiles.pay(size, x) return size >= LEAST_SIZE and x.device == "cpu" end

-- The greatest power of two up to n, and at least 1.
---@param n integer
---@return integer
local function power_within(n) return n < 2 and 1 or 1 << math.floor(math.log(n, 2)) end
tiles.power_within = power_within

-- A side that covers the extent in the fewest tiles of at most about `most`, a power of two, with an eighth to spare.
---@param extent integer
---@param most integer
---@return integer
function tiles.side(extent, most)
  if extent > most then
    if extent > 8 * most or most <= STRIP then return most end
    extent = cdiv(cdiv(extent, cdiv(extent, most)), STRIP) * STRIP
  end
  if extent <= LONGEST_EXACT then return extent end
  local grain = math.max(power_within(extent) // 8, STRIP // 2)
  return cdiv(extent, grain) * grain
end

-- For a last axis along which some operand repeats. Only if rows are whole strips is that not spread out first.
---@param extent integer
---@param most integer
---@return integer
function tiles.row_side(extent, most)
  local side = tiles.side(extent, most)
  return side > LONGEST_EXACT and cdiv(side, STRIP) * STRIP or side
end

-- The side that fills the rest of an area. Unlike the others, it is a power of two.
---@param extent integer
---@param area integer
---@param used integer
---@return integer
function tiles.rest(extent, area, used) return power_within(math.min(area // used, 2 * extent - 1)) end

-- Gives a kernel of the function for each shape of tile, since one kernel's variants are limited.
---@param f function
---@param name string
---@return fun(shape: integer[]): gpu.Kernel
function tiles.kernels(f, name)
  local kernels, count = {}, 0
  return function(shape)
    local key = 0
    for _, side in ipairs(shape) do
      key = key * 1000003 + side
    end
    if not kernels[key] then
      if count == MOST_SHAPES then
        kernels, count = {}, 0
      end
      kernels[key], count = gpu.kernel(f, { name = name }), count + 1
    end
    return kernels[key]
  end
end

local LINE, LONG_LINE = { tiles.AREA }, { 4 * tiles.AREA }

-- The shape for work along one axis.
---@param is_long boolean
---@return integer[]
function tiles.line(is_long) return is_long and LONG_LINE or LINE end

-- For an array of the shape {outer, length, inner} that lies in that order.
---@param outer integer
---@param length integer
---@param inner integer
---@param area integer
---@param widest integer? a power of two
---@return integer[] shape, integer[] grid
function tiles.of_lines(outer, length, inner, area, widest)
  local across = tiles.side(inner, widest or area)
  local along = tiles.side(length, power_within(area // across))
  local down = tiles.rest(outer, area, along * across)
  return { down, along, across }, { cdiv(outer, down), cdiv(length, along), cdiv(inner, across) }
end

-- The widest tile that leaves each core some lines.
---@param lines integer
---@return integer
function tiles.widest_for(lines) return math.min(math.max(power_within(lines // 32), 128), 2048) end

return tiles
