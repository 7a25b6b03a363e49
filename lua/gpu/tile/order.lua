-- Operations that put a tile's elements in order. Ties go to the lower index.
local covering = require "gpu.arrays.covering"
local op = require "gpu.intrinsics"
local element_bytes = require("gpu.core").element_bytes
local line = require("gpu.tile.shape").line
local order = {}

local LAST_INDEX <const> = 0x7FFFFFFF

---@alias Beats fun(a: Tile, b: Tile): Tile

---@type Beats
local function greater_or_nan(a, b) return op.gt(a, b) | op.ne(a, a) & op.eq(b, b) end
---@type Beats
local function less_or_nan(a, b) return op.lt(a, b) | op.ne(a, a) & op.eq(b, b) end

-- Whether element `i`, of value `a`, comes before element `j`, of value `b`.
---@param beats Beats
---@return Tile
local function precedes(beats, a, i, b, j) return beats(a, b) | ~beats(b, a) & op.lt(i, j) end

-- A tile with its own dtype, rounded to it.
---@param name string
---@param x Tile
---@return Tile
local function rounded(name, x) return op.astype(x, op.check_tile(name, x, "the first argument").dtype) end

-- What argmax and argmin reduce values and their indices by.
---@type table<string, function>
order.better = {}
for name, beats in pairs { argmax = greater_or_nan, argmin = less_or_nan } do
  order.better[name] = function(a, i, b, j)
    local first = precedes(beats, a, i, b, j)
    return op.where(first, a, b), op.where(first, i, j)
  end
end

---@param name string
---@param worst number
---@return fun(x: Tile, axis: integer?, options: {keep: boolean?}?): Tile
local function index_of_best(name, worst)
  return function(x, axis, options)
    x = rounded(name, x)
    if x.dtype == "bool" then x = op.astype(x, "i32") end
    if op.kind(axis) == "table" and options == nil then
      axis, options = nil, axis
    end
    op.check_options(name, options, "keep")
    local index
    if axis == nil then
      index = op.reshape(op.arange(x.size, "i32"), x.shape)
    else
      axis = op.check_axis(name, axis, x.ndim)
      index = line(op.arange(x.shape[axis], "i32"), axis, x.ndim)
    end
    local _, best = op.reduce({ x, index }, axis, order.better[name], { worst, LAST_INDEX }, options)
    return op.astype(best, "i64")
  end
end

order.argmax = index_of_best("argmax", -math.huge)
order.argmin = index_of_best("argmin", math.huge)

---@param dtype string
---@return integer
function order.key_bits(dtype) return 8 * element_bytes[dtype] end

-- Unsigned integers of that many bits, as u32 or u64, in the order in which sorting puts the elements.
---@param x Tile
---@param descending boolean
---@return Tile
function order.key(x, descending)
  local bits, kind = order.key_bits(x.dtype), string.sub(x.dtype, 1, 1)
  if x.dtype == "bool" then return order.key(op.astype(x, "u8"), descending) end
  local key = op.astype(op.bitcast(x, "u" .. bits), bits == 64 and "u64" or "u32")
  local sign, all = op.astype(1 << bits - 1, key.dtype), op.astype((1 << bits) - 1, key.dtype)
  if kind == "i" then
    key = key ~ sign
  elseif kind ~= "u" then
    key = op.where(op.gt(key, sign), key ~ all, key | sign) -- which makes the two zeros one
    key = op.where(op.ne(x, x), all, key)
  end
  return descending and key ~ all or key
end

-- The elements that rising keys stand for.
---@param key Tile
---@param dtype string
---@return Tile
function order.value(key, dtype)
  if dtype == "bool" then return op.ne(key, 0) end
  local bits, kind = order.key_bits(dtype), string.sub(dtype, 1, 1)
  local sign = op.astype(1 << bits - 1, key.dtype)
  if kind == "i" then
    key = key ~ sign
  elseif kind ~= "u" then
    key = op.where(op.ge(key, sign), key ~ sign, ~key)
  end
  return op.bitcast(op.astype(key, "u" .. bits), dtype)
end

-- The keys where `real`, and elsewhere one that comes after them all.
---@param real Tile
---@param key Tile
---@return Tile
function order.or_last(real, key) return op.where(real, key, op.astype(-1, key.dtype)) end

local function exclusive_or(a, b) return a ~ b end

-- Each element's partner is the one whose position along axis 2 differs in `bit`. Finding it by a reduction lets a GPU
-- do it within a thread, or with one shuffle, wherever the two lie that close.
---@param keys Tile
---@param position Tile
---@param bit integer
---@return Tile
local function compare_and_exchange(keys, position, bit)
  local before, length, after = table.unpack(keys.shape)
  local couples = op.reshape(keys, { before, length >> bit + 1, 2, 1 << bit, after })
  local partners = op.reshape(op.reduce(couples, 3, exclusive_or, 0) ~ couples, keys.shape)
  return op.where(op.eq(position & 1 << bit, 0), op.minimum(keys, partners), op.maximum(keys, partners))
end

local function log2(power) return math.floor(math.log(power, 2) + 0.5) end

-- How a GPU's block holds a tile that it has loaded: its threads take turns to get a vector.
---@class gpu.Holding
---@field threads integer
---@field vector integer

-- A bitonic network on unsigned keys, along axis 2 of 3, whose side is a power of two. Runs that must fall are held
-- complemented, so that every exchange is in rising order. The levels within a thread are unrolled, and in the others
-- all of a thread's keys turn alike.
---@param keys Tile
---@param holding gpu.Holding? if order.by_thread has dealt the keys
---@return Tile
function order.network(keys, holding)
  local length = keys.shape[2]
  local levels, position = log2(length), line(op.arange(0, length - 1, 1, "i32"), 2, 3)
  local own = op.constant(holding and log2(length // holding.threads) or 0, "a thread's levels")
  local function merge(level, turned, most_bits)
    keys = keys ~ op.astype(-(turned & 1), keys.dtype)
    for bit in op.unroll(most_bits - 1, 0, -1) do
      if bit < own or bit < level then keys = compare_and_exchange(keys, position, bit) end
    end
  end
  -- Bit `level` of the turns is set where a run's direction differs from that at the level before.
  local turns = position ~ (position & ~1) << 1
  for level in op.unroll(1, own) do
    merge(level, turns >> level, level)
  end
  if own > 0 then turns = (position >> own ~ (position >> own) << 1) << own end
  for level = own + 1, levels do
    merge(level, turns >> (level & 31), levels)
  end
  return keys
end

-- The network takes its keys in any order, and exchanges neighbours most often. So it gets those of one thread side by
-- side.
---@param tile Tile of the shape {1, length, 1}
---@param holding gpu.Holding?
---@return Tile
function order.by_thread(tile, holding)
  if not holding then return tile end
  return op.reshape(op.permute(op.reshape(tile, { -1, holding.threads, holding.vector }), { 2, 1, 3 }), tile.shape)
end

-- The places, from 1, of the elements in the order of their keys, along axis 2 of 3. A network on 32 bits is several
-- times as fast as one on 64, so the keys are sorted a digit at a time, from the lowest, with their positions below.
---@param key Tile
---@param bits integer that the keys have
---@param holding gpu.Holding? of a tile that is one line, whose side is a power of two
---@return Tile
function order.places(key, bits, holding)
  local length, padded = key.shape[2], covering(key.shape[2])
  local position, place_bits = line(op.arange(0, padded - 1, 1, "u32"), 2, 3), log2(padded)
  if padded > length then key = order.or_last(op.lt(position, length), op.take_along(key, position + 1, 2)) end
  local tags, places = order.by_thread(op.astype(key, "u32") << place_bits | position, holding), nil
  local rounds = op.cdiv(bits, 32 - place_bits)
  for round = 1, rounds do
    local moves = op.astype(order.network(tags, holding) & padded - 1, "i32") + 1
    places = places and op.take_along(places, moves, 2) or moves
    if round < rounds then
      tags = op.astype(op.take_along(key, places, 2) >> round * (32 - place_bits), "u32") << place_bits | position
    end
  end
  return op.slice(places, 2, 1, length)
end

-- Padding is judged by the order that it ends up in, and not by the steps that find that order.
---@param x Tile
---@param descending boolean
---@return Tile
local function unmarked_key(x, descending) return order.key(op.mark(x, 0), descending) end

---@param x Tile
---@param axis integer
---@param descending boolean
---@return Tile
local function sorted_places(x, axis, descending)
  local folded = { 1, x.shape[axis], 1 }
  for other, side in ipairs(x.shape) do
    if other ~= axis then folded[other < axis and 1 or 3] = folded[other < axis and 1 or 3] * side end
  end
  return op.reshape(order.places(op.reshape(unmarked_key(x, descending), folded), order.key_bits(x.dtype)), x.shape)
end

---@param x Tile
---@param places Tile
---@param axis integer
---@param descending boolean
---@return Tile values, Tile indices
local function in_order(x, places, axis, descending)
  places = op.ordered(op.sorted(unmarked_key(x, descending), axis, places), x, axis)
  return op.mark(op.take_along(x, places, axis), places), op.astype(places, "i64")
end

---@param x Tile
---@param axis integer? The last by default
---@param options {descending: boolean?}?
---@return Tile values, Tile indices
function order.sort(x, axis, options)
  x = rounded("sort", x)
  if op.kind(axis) == "table" and options == nil then
    axis, options = nil, axis
  end
  local descending = op.constant(op.check_options("sort", options, "descending").descending or false, "descending")
  axis = op.check_axis("sort", axis or -1, x.ndim)
  return in_order(x, sorted_places(x, axis, descending), axis, descending)
end

-- The places of the k least keys, found one after another. One that is taken moves behind all the others.
---@param key Tile
---@param k integer
---@param axis integer
---@return Tile
local function places_of_least(key, k, axis)
  local position = op.broadcast(line(op.arange(key.shape[axis], "i32"), axis, key.ndim), key.shape)
  local ranks, places = line(op.arange(k, "i32"), axis, key.ndim), op.astype(0, "i32")
  for rank = 1, k do
    local best = op.min(op.where(op.eq(key, op.min(key, axis)), position, LAST_INDEX), axis)
    local taken = op.eq(position, best)
    key, position = order.or_last(~taken, key), op.where(taken, LAST_INDEX, position)
    places = op.where(op.eq(ranks, rank), best, places)
  end
  return places
end

---@param x Tile
---@param k integer
---@param axis integer? The last by default
---@return Tile values, Tile indices
function order.topk(x, k, axis)
  x = rounded("topk", x)
  k, axis = op.constant(k, "topk's k"), op.check_axis("topk", axis or -1, x.ndim)
  if k < 1 or k > x.shape[axis] then op.fail("topk: k must be from 1 to %s, not %s", x.shape[axis], k) end
  if 3 * k <= math.log(x.shape[axis], 2) ^ 2 then -- about where the two ways cost the same
    return in_order(x, places_of_least(unmarked_key(x, true), k, axis), axis, true)
  end
  return in_order(x, op.slice(sorted_places(x, axis, true), axis, 1, k), axis, true)
end

return order
