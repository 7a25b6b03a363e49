-- The elementary functions of a complex tile. On a branch cut, the sign of a zero picks the side, as in C.
local Complex = require "gpu.tile.complex.tile"
local gpu = require "gpu"

local functions = {}
local new, where = Complex.new, gpu.where

local function times_i(z) return new(-z.im, z.re) end
local function over_i(z) return new(z.im, -z.re) end

-- A product that is 0 where `share` is, even beside an infinity. The size may have overflowed where the product would
-- not: it then stands for `factor` times e to the `power`.
local function grown(size, share, power, factor)
  local root = gpu.exp(power / 4)
  local product = where(gpu.isinf(size), share * root * factor * root * root * root, size * share)
  return where(gpu.eq(share, 0), share, product)
end

function functions.abs(z) return gpu.hypot(z.re, z.im) end

-- An even power of two, times which the magnitude neither overflows nor loses digits; and its logarithm.
local function scale_for(z)
  local long = gpu.maximum(gpu.abs(z.re), gpu.abs(z.im))
  local is_huge, is_tiny = gpu.gt(long, 2.0 ^ 100), gpu.lt(long, 2.0 ^ -100)
  local function choose(huge, tiny, usual)
    return gpu.astype(where(is_huge, huge, where(is_tiny, tiny, usual)), z.re.dtype)
  end
  return choose(0.25, 2.0 ^ 54, 1.0), choose(math.log(0.25), math.log(2.0 ^ 54), 0.0)
end

local function times(z, scale) return new(z.re * scale, z.im * scale) end

function functions.sign(z)
  z = times(z, (scale_for(z)))
  local size = functions.abs(z)
  return where(gpu.eq(size, 0), 0, z / size)
end

function functions.exp(z)
  local size = gpu.exp(z.re)
  local turn = where(gpu.eq(z.re, -math.huge), 0, z.im)
  return new(grown(size, gpu.cos(turn), z.re, 1), grown(size, gpu.sin(turn), z.re, 1))
end

function functions.expm1(z)
  local half = gpu.sin(z.im / 2)
  local re = grown(gpu.expm1(z.re), gpu.cos(z.im), z.re, 1) - 2 * half * half
  return new(re, grown(gpu.exp(z.re), gpu.sin(z.im), z.re, 1))
end

-- Near the unit circle, the magnitude would round away what its logarithm is made of.
function functions.log(z)
  local long, short = gpu.maximum(gpu.abs(z.re), gpu.abs(z.im)), gpu.minimum(gpu.abs(z.re), gpu.abs(z.im))
  local excess = (long - 1) * (long + 1) + short * short
  local scale, its_log = scale_for(z)
  local far = gpu.log(functions.abs(times(z, scale))) - its_log
  local size = where(gpu.lt(gpu.abs(excess), 0.5), gpu.log1p(excess) / 2, far)
  return new(size, gpu.atan2(z.im, z.re))
end

function functions.log2(z) return functions.log(z) / math.log(2) end
function functions.log10(z) return functions.log(z) / math.log(10) end

function functions.log1p(z)
  local far = functions.log(z + 1)
  local is_near = gpu.lt(gpu.abs(z.re) + gpu.abs(z.im), 0.5)
  return new(where(is_near, gpu.log1p(z.re * (2 + z.re) + z.im * z.im) / 2, far.re), far.im)
end

-- The larger part comes of a sum in which nothing cancels, and the smaller one from it.
function functions.sqrt(z)
  local scale = scale_for(z)
  local half = times(z, scale / 2)
  local large = gpu.sqrt(gpu.abs(half.re) + functions.abs(half)) / gpu.sqrt(scale)
  local small = where(gpu.eq(large, 0), 0, gpu.abs(z.im) / (2 * large))
  local is_steep, is_left = gpu.isinf(z.im), gpu.lt(z.re, 0)
  large, small = where(is_steep, math.huge, large), where(is_steep, math.huge, small)
  return new(where(is_left, small, large), gpu.copysign(where(is_left, large, small), z.im))
end
local sqrt = functions.sqrt ---@type fun(z: Tile): Tile

local function times_sinh(x, share) return grown(gpu.sinh(x), share, gpu.abs(x), gpu.sign(x) / 2) end
local function times_cosh(x, share) return grown(gpu.cosh(x), share, gpu.abs(x), 0.5) end

function functions.sinh(z) return new(times_sinh(z.re, gpu.cos(z.im)), times_cosh(z.re, gpu.sin(z.im))) end
function functions.cosh(z) return new(times_cosh(z.re, gpu.cos(z.im)), times_sinh(z.re, gpu.sin(z.im))) end

-- By the formula for a sum, with 1 - tanh^2 as 1 / cosh^2, so that nothing cancels.
function functions.tanh(z)
  local x, y, cosh = gpu.tanh(z.re), gpu.tan(z.im), gpu.cosh(z.re)
  local size = 1 + x * x * y * y
  return new(x * (1 + y * y) / size, y / cosh / cosh / size)
end

-- These three are Kahan's, from the roots of 1 - z and 1 + z.
function functions.asin(z)
  local p, q = sqrt(1 - z), sqrt(1 + z)
  return new(gpu.atan2(z.re, p.re * q.re - p.im * q.im), gpu.asinh(p.re * q.im - p.im * q.re))
end

function functions.acos(z)
  local p, q = sqrt(1 - z), sqrt(1 + z)
  return new(2 * gpu.atan2(p.re, q.re), gpu.asinh(q.re * p.im - q.im * p.re))
end

function functions.acosh(z)
  local p, q = sqrt(z - 1), sqrt(z + 1)
  return new(gpu.asinh(p.re * q.re + p.im * q.im), 2 * gpu.atan2(p.im, q.re))
end

-- The real parts of the two logarithms would cancel, except next to a pole.
function functions.atanh(z)
  local plain, distance = (functions.log1p(z) - functions.log1p(-z)) / 2, gpu.hypot(1 - gpu.abs(z.re), z.im)
  local re = gpu.copysign(gpu.log1p(gpu.abs(z.re) / distance / distance * 4) / 4, z.re)
  return new(where(gpu.isfinite(re), re, plain.re), plain.im)
end

function functions.cos(z) return functions.cosh(times_i(z)) end
for name, other in pairs { sin = "sinh", tan = "tanh", asinh = "asin", atan = "atanh" } do
  functions[name] = function(z) return over_i(functions[other](times_i(z))) end
end

function functions.square(z) return z * z end
function functions.reciprocal(z) return 1 / z end
function functions.round(z) return Complex.each(gpu.round, z) end
function functions.isnan(z) return gpu.isnan(z.re) | gpu.isnan(z.im) end
function functions.isinf(z) return gpu.isinf(z.re) | gpu.isinf(z.im) end
function functions.isfinite(z) return gpu.isfinite(z.re) & gpu.isfinite(z.im) end

return functions
