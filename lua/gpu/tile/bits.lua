-- Elementwise operations on truth values, and on the bits of floats.
local op = require "gpu.intrinsics"
local element_bytes = require("gpu.core").element_bytes
local bits = {}

local SIGNED = { f8e4m3 = "i8", f8e5m2 = "i8", f16 = "i16", bf16 = "i16", f32 = "i32", f64 = "i64" }

local function truth(name, x) return op.ne(op.astype(op.check_tile(name, x, "each argument"), x.dtype), 0) end

function bits.logical_not(x) return ~truth("logical_not", x) end

function bits.logical_and(x, y) return truth("logical_and", x) & truth("logical_and", y) end

function bits.logical_or(x, y) return truth("logical_or", x) | truth("logical_or", y) end

function bits.logical_xor(x, y) return truth("logical_xor", x) ~ truth("logical_xor", y) end

---@param x Tile
---@return Tile
function bits.signbit(x)
  local signed = SIGNED[op.check_tile("signbit", x, "the argument").dtype]
  return op.lt(signed and op.bitcast(x, signed) or x, 0)
end

---@param x Tile
---@param y Tile
---@return Tile
function bits.copysign(x, y)
  local size = op.abs(1.0 * op.check_tile("copysign", x, "the first argument"))
  op.check_tile("copysign", y, "the second argument")
  if op.kind(x) == "number" and op.kind(y) == "tile" then size = op.astype(size, (1.0 * y).dtype) end
  return op.where(bits.signbit(y), -size, size)
end

-- In the dtype of x, unless that is a Lua number. The magnitudes of floats are in the order of their bits.
---@param x Tile
---@param y Tile
---@return Tile
function bits.nextafter(x, y)
  op.check_tile("nextafter", y, "the second argument")
  local dtype = (1.0 * op.check_tile("nextafter", x, "the first argument")).dtype
  if op.kind(x) == "number" then dtype = op.kind(y) == "number" and "f64" or (1.0 * y).dtype end
  x = op.astype(x, dtype)
  local signed, rises = SIGNED[dtype], op.lt(x, y)
  local pattern = op.bitcast(op.abs(x), signed) + op.where(op.eq(x, 0) | op.eq(rises, op.gt(x, 0)), 1, -1)
  local size = op.bitcast(op.astype(pattern, signed), dtype)
  local moved = op.where(op.lt(x, 0) | op.eq(x, 0) & ~rises, -size, size)
  return op.where(op.ne(x, x), x, op.where(rises | op.gt(x, y), moved, op.astype(y, dtype)))
end

-- The parts of a wider element lie along the last axis, the least significant first, as they do in memory.
---@param x Tile
---@param dtype string
---@return Tile
function bits.bitcast_between_sizes(x, dtype)
  local from, to = 8 * element_bytes[x.dtype], 8 * element_bytes[dtype]
  local word = math.max(from, to) == 64 and "u64" or "u32"
  local whole = op.astype(op.bitcast(x, "u" .. from), word)
  if from > to then
    whole = op.unsqueeze(whole, -1) >> op.arange(0, from - 1, to, word)
  elseif x.ndim == 0 or x.shape[x.ndim] ~= to // from then
    local advice = ": that takes a last axis of %s elements, which make one; :astype() converts values"
    op.fail("cannot bitcast %s to " .. dtype .. advice, x, to // from)
  else
    local function joined(count)
      local part = op.squeeze(op.slice(whole, -1, count, count), -1) << (count - 1) * from
      return count > 1 and joined(count - 1) | part or part
    end
    whole = joined(to // from)
  end
  return op.bitcast(op.astype(whole, "u" .. to), dtype)
end

return bits
