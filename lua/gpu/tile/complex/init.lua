-- What the operations mean in a kernel when an argument is complex, or names a complex dtype. The front end calls these
-- in their place, and refuses any operation that is not here.
local Complex = require "gpu.tile.complex.tile"
local View = require "gpu.tile.complex.view"
local gpu = require "gpu"
local op = require "gpu.intrinsics"

local complex = {}
local is, new, each, parts = Complex.is, Complex.new, Complex.each, Complex.parts

local PARTS = require("gpu.core").part_dtypes

local function tile(name, x)
  if not is(x) then op.check_tile(name, x, "the argument") end
  return x
end

local function only(name, x, surplus)
  if op.kind(surplus) ~= "nil" then op.fail(name .. ": too many arguments: it takes 1") end
  return tile(name, x)
end

for name, f in pairs(require "gpu.tile.complex.functions") do
  complex[name] = function(...) return f(only(name, ...)) end
end

-- ---- These take real tiles too

function complex.complex(re, im)
  return new(op.check_tile("complex", re, "the real part"), op.check_tile("complex", im, "the imaginary part"))
end

function complex.real(x, surplus)
  if is(only("real", x, surplus)) then return x.re end
  return x
end

function complex.imag(x, surplus)
  if is(only("imag", x, surplus)) then return x.im end
  if x.dtype == "bool" then return x & false end
  return op.where(true, 0, x)
end

function complex.conj(x, surplus)
  if is(only("conj", x, surplus)) then return new(x.re, -x.im) end
  return x
end

function complex.angle(x, surplus)
  if is(only("angle", x, surplus)) then return op.atan2(x.im, x.re) end
  return op.atan2(0, 1.0 * x)
end

-- ---- Elementwise

function complex.astype(x, dtype)
  if PARTS[dtype] then return each(op.astype, is(x) and x or { re = tile("astype", x), im = 0 }, PARTS[dtype]) end
  if dtype == "bool" then return gpu.ne(x, 0) end
  op.fail("astype: %s would drop the imaginary parts; use z:real(), z:imag() or z:abs()", dtype)
end

function complex.bitcast(x, dtype)
  if tile("bitcast", x).dtype == dtype then return x end
  if x.dtype == "c128" or dtype == "c128" then op.fail "bitcast: no other dtype has the size of c128" end
  if is(x) then return op.bitcast(View.pack(x, "c64"), dtype) end
  return View.unpack(op.bitcast(x, "u64"))
end

complex.eq = Complex.__eq
function complex.ne(x, y) return ~Complex.__eq(x, y) end
function complex.fma(x, y, z) return x * y + z end

for _, name in ipairs { "where", "join" } do
  complex[name] = function(condition, x, y)
    op.check_tile("where", condition, "the condition")
    local a, b = parts(x, y)
    local c, d = parts(y, x)
    return new(op[name](condition, a, c), op[name](condition, b or 0, d or 0))
  end
end

-- ---- New tiles

function complex.full(shape, value, dtype)
  if op.kind(dtype) == "table" then dtype = op.check_options("full", dtype, "dtype").dtype end
  value = gpu.astype(value, dtype or op.kind(value.re) == "number" and "c64" or value.dtype)
  return gpu.broadcast(value, shape)
end

function complex.zeros(shape, dtype) return complex.full(shape, 0, dtype) end
function complex.ones(shape, dtype) return complex.full(shape, 1, dtype) end

-- ---- Operations on each part

local function by_parts(name)
  return function(z, ...)
    if op.kind(z) == "view" and type(z) == "table" then return View.each(op[name], z, ...) end
    if not is(z) then op.fail(name .. ": only its first argument may be complex") end
    return each(op[name], z, ...)
  end
end

for name in
  ("reshape transpose permute squeeze unsqueeze broadcast slice flip take take_along sum mean cumsum"):gmatch "%S+"
do
  complex[name] = by_parts(name)
end

function complex.cat(tiles, ...)
  if op.kind(tiles) ~= "table" then op.fail("cat takes a list of tiles, as in gpu.cat({a, b}, axis), not %s", tiles) end
  local res, ims, widest = {}, {}, nil
  for _, x in ipairs(tiles) do
    widest = parts(x, widest)
  end
  -- In a loop, the tiles would lose the marks on their padding.
  local function split(first, last)
    if first < last then
      split(first, (first + last) // 2)
      return split((first + last) // 2 + 1, last)
    end
    local re, im = parts(tiles[first], widest)
    res[first], ims[first] = re, im or complex.imag(re)
  end
  split(1, #tiles)
  return new(op.cat(res, ...), op.cat(ims, ...))
end

for _, name in ipairs { "stack", "unstack", "split" } do
  complex[name] = require("gpu.tile.shape")[name]
end

-- ---- Products and other reductions

complex.matmul = Complex.bilinear(op.matmul)
function complex.mma(a, b, acc, options) return acc + gpu.matmul(a, b, options) end

local function multiply(a, b, c, d) return a * c - b * d, a * d + b * c end

for name, combine in pairs { prod = op.reduce, cumprod = op.scan } do
  complex[name] = function(z, axis, options)
    if op.kind(axis) == "table" and #axis == 0 and not options then
      axis, options = nil, axis
    end
    return new(combine({ tile(name, z).re, z.im }, axis, multiply, { 1, 0 }, options))
  end
end

function complex.any(z, ...) return op.any(gpu.ne(z, 0), ...) end
function complex.all(z, ...) return op.all(gpu.ne(z, 0), ...) end

-- ---- Memory

complex.load, complex.load_at = View.reading("load", 3), View.reading("load_at", 3)
complex.gather = View.reading("gather", 2)
complex.store, complex.store_at, complex.scatter = View.writing "store", View.writing "store_at", View.writing "scatter"
complex.inside, complex.tiles = View.asking(op.inside), View.asking(op.tiles)

function complex.call_fused(f, ...) return f(...) end

return complex
