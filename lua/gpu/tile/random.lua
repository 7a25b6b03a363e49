-- Counter-based random numbers: Philox-2x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
--
-- Every device gives the same bits. So there is no call to a device's own log or sin here, and no product that a
-- device could fuse with a sum: every multiply-add is spelled `fma`.
local op = require "gpu.intrinsics"
local random = {}

local MULTIPLIER <const>, KEY_STEP <const> = 0xD256D193, 0x9E3779B9

---@param name string
---@param x Tile
---@param what string
---@return Tile low, Tile high
local function halves(name, x, what)
  local kind = string.sub(op.check_tile(name, x, what).dtype, 1, 1)
  if kind ~= "i" and kind ~= "u" then op.fail(name .. ": " .. what .. " must be of integers, not %s", x) end
  local bits = op.astype(x, "u64")
  return op.astype(bits, "u32"), op.astype(bits >> 32, "u32")
end

---@param name string
---@param seed Tile
---@param counters Tile
---@return Tile, Tile
local function philox(name, seed, counters)
  local key, seed_high = halves(name, seed, "the seed")
  local left, right = halves(name, counters, "the counters")
  -- The key has room for half of the seed. The other half picks a distant stretch of the counters.
  right = right ~ seed_high * KEY_STEP
  for round in op.unroll(0, 9) do
    local product = op.astype(left, "u64") * MULTIPLIER
    left, right = op.astype(product >> 32, "u32") ~ (key + round * KEY_STEP) ~ right, op.astype(product, "u32")
  end
  return left, right
end

---@param seed Tile
---@param counters Tile
---@return Tile
function random.random(seed, counters) return op.astype(philox("random", seed, counters) >> 8, "f32") * 2 ^ -24 end

-- A u64 for each counter.
---@param seed Tile
---@param counters Tile
---@return Tile
function random.bits(seed, counters)
  local high, low = philox("random", seed, counters)
  return op.astype(high, "u64") << 32 | op.astype(low, "u64")
end

---@param x Tile
---@param coefficients number[] From the highest power down
---@return Tile
local function polynomial(x, coefficients)
  local value = coefficients[1]
  for i in op.unroll(2, #coefficients) do
    value = op.fma(value, x, coefficients[i])
  end
  return value
end

local ROOT_HALF_BITS <const> = 0x3F3504F3

-- sqrt(-2 log u) for u = word / 2^32. With word = m * 2^e and m near 1, log m is 2 atanh((m - 1) / (m + 1)).
---@param word Tile
---@return Tile
local function radius(word)
  local bits = op.bitcast(op.astype(word | 1, "f32"), "i32")
  local e = (bits - ROOT_HALF_BITS) >> 23
  local m = op.bitcast(bits - (e << 23), "f32")
  local s = (m - 1) / (m + 1)
  local series = polynomial(s * s, { -4 / 9, -4 / 7, -4 / 5, -4 / 3, -4.0 })
  return op.sqrt(op.fma(s, series, op.astype(32 - e, "f32") * (2 * math.log(2))))
end

-- An angle within a quarter turn either way.
---@param word Tile
---@return Tile
local function quarter_turn(word) return op.astype(op.astype(word, "i32"), "f32") * (math.pi / 2 ^ 32) end

---@param word Tile
---@return Tile
local function sine(word)
  local angle = quarter_turn(word)
  return angle * polynomial(angle * angle, { -1 / 39916800, 1 / 362880, -1 / 5040, 1 / 120, -1 / 6, 1.0 })
end

-- By Box and Muller's transform.
---@param seed Tile
---@param counters Tile
---@return Tile
function random.random_normal(seed, counters)
  local first, second = philox("random_normal", seed, counters)
  return radius(first) * sine(second)
end

-- Both numbers that the transform gives, for little more than the cost of one. The cosine's sign is the bit of the
-- first word that the radius leaves unused.
---@param seed Tile
---@param counters Tile
---@return Tile, Tile
function random.normal_pair(seed, counters)
  local first, second = philox("random_normal", seed, counters)
  local length, angle = radius(first), quarter_turn(second)
  local cosine = polynomial(angle * angle, { 1 / 479001600, -1 / 3628800, 1 / 40320, -1 / 720, 1 / 24, -1 / 2, 1.0 })
  return length * sine(second), op.bitcast(op.bitcast(length * cosine, "u32") ~ first << 31, "f32")
end

return random
