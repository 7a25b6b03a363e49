-- A complex tile is a table of two real ones, `re` and `im`, of one float dtype and one shape. This is its metatable,
-- with the operators. The parts of a complex number from the host are Lua's numbers, and follow their rules.
local gpu = require "gpu"
local op = require "gpu.intrinsics"

local Complex = { __complex = "tile" }

---@param x any
---@return boolean
function Complex.is(x) return op.kind(x) == "tile" and type(x) == "table" end

local function as_float(x, is_wide)
  if op.kind(x) == "number" then return x * 1.0 end
  return op.astype(op.check_tile("complex arithmetic", x, "each operand"), is_wide and "f64" or "f32")
end

local function is_wide(x)
  if Complex.is(x) then x = x.re end
  return op.kind(x) == "tile" and x.dtype == "f64"
end

-- The parts of x, in the dtype in which it meets `other`. A real x has no second part.
---@param x Tile
---@param other Tile?
---@return Tile re, Tile? im
function Complex.parts(x, other)
  local wide = is_wide(x) or is_wide(other)
  if not Complex.is(x) then return as_float(x, wide) end
  return as_float(x.re, wide), as_float(x.im, wide)
end
local parts = Complex.parts

---@param re Tile
---@param im Tile
---@return any
function Complex.new(re, im)
  re, im = parts(re, im), parts(im, re)
  local both = re + im
  if op.kind(both) == "tile" then
    re, im = op.astype(re, both.dtype):broadcast(both.shape), op.astype(im, both.dtype):broadcast(both.shape)
  end
  return setmetatable({ re = re, im = im }, Complex)
end
local new = Complex.new

-- The function on each part.
---@param f function
---@param z Tile
---@param ... any its other arguments
---@return Tile
function Complex.each(f, z, ...) return new(f(z.re, ...), f(z.im, ...)) end

-- A function of two real operands that is linear in each, extended to complex ones.
---@param product function
---@return function
function Complex.bilinear(product)
  return function(x, y, ...)
    local a, b = parts(x, y)
    local c, d = parts(y, x)
    if not b then return new(product(a, c, ...), product(a, d, ...)) end
    if not d then return new(product(a, c, ...), product(b, c, ...)) end
    return new(product(a, c, ...) - product(b, d, ...), product(a, d, ...) + product(b, c, ...))
  end
end

Complex.__mul = Complex.bilinear(function(x, y) return x * y end)

function Complex.__unm(z) return new(-z.re, -z.im) end

function Complex.__add(x, y)
  local a, b = parts(x, y)
  local c, d = parts(y, x)
  return new(a + c, b and d and b + d or b or d)
end

function Complex.__sub(x, y)
  local a, b = parts(x, y)
  local c, d = parts(y, x)
  return new(a - c, b and d and b - d or b or -d)
end

-- By Smith's method, which squares nothing and so does not overflow early.
function Complex.__div(x, y)
  local a, b = parts(x, y)
  local c, d = parts(y, x)
  if not d then return new(a / c, b / c) end
  b = b or 0
  local is_steep = op.lt(op.abs(c), op.abs(d))
  local long, short = op.where(is_steep, d, c), op.where(is_steep, c, d)
  local slope = op.where(op.eq(short, 0), 0, short / long)
  local size = long + short * slope
  return new(
    op.where(is_steep, a * slope + b, a + b * slope) / size,
    op.where(is_steep, b * slope - a, b - a * slope) / size
  )
end

-- Whole powers are multiplied out, so that i ^ 2 is exactly -1.
function Complex.__pow(x, y)
  if op.kind(y) == "number" and math.type(y) == "integer" then
    local power, left = new(op.where(true, 1, x.re), 0), math.abs(y)
    if y < 0 then x = 1 / x end
    local is_first = true -- 1 times an infinity has a NaN in it
    while left ~= 0 do
      if left & 1 == 1 then
        power, is_first = gpu.where(is_first, x, power * x), false
      end
      x, left = x * x, left >> 1
    end
    return power
  end
  local a, b = parts(x, y)
  x = new(a, b or 0)
  local is_zero = gpu.eq(x, 0) & op.gt(gpu.real(y), 0)
  return gpu.where(gpu.eq(y, 0), 1, gpu.where(is_zero, 0, gpu.exp(y * gpu.log(x))))
end

function Complex.__eq(x, y) return op.eq(gpu.real(x), gpu.real(y)) & op.eq(gpu.imag(x), gpu.imag(y)) end

local function refuse() op.fail "complex numbers have no order, remainder or bits; use z:real() or z:abs()" end
for event in ("__lt __le __idiv __mod __band __bor __bxor __shl __shr __bnot"):gmatch "%S+" do
  rawset(Complex, event, refuse)
end

-- A method must be the function of `gpu`, since that of a real tile may not look for complex arguments.
---@param real any a tile or a view
---@param key string
---@return any
function Complex.field(real, key) return op.kind(real[key]) == "function" and gpu[key] or real[key] end

local function item(x, index) return x[index] end

function Complex.__index(z, key)
  if op.kind(key) ~= "string" then return Complex.each(item, z, key) end
  if key == "dtype" then return z.re.dtype == "f64" and "c128" or "c64" end
  return Complex.field(z.re, key)
end

function Complex.__newindex() op.fail "cannot assign into a complex tile: tiles do not change" end

function Complex.__len(z) return #z.re end

function Complex.__tostring(z) return "complex(" .. tostring(z.re) .. ", " .. tostring(z.im) .. ")" end

return Complex
