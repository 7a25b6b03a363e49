-- Tables of roots of unity. They are worked out on the CPU in f64, so that a GPU compiles nothing for them.
local gpu = require "gpu"

local tables = { DIGIT = 4, COMPLEX = { f32 = "c64", f64 = "c128" } }

local TILE = 1024
local where = gpu.where

-- exp(-2 pi i k / order). Whole quarter turns are exact, and the rest is a small angle with a small rounding error.
local function root(k, order)
  k = k % order
  local quarters = (8 * k + order) // (2 * order)
  local angle = (4 * k - quarters * order):astype "f64" * math.pi / (2 * order)
  local c, s, is_odd = angle:cos(), angle:sin(), quarters % 2 == 1
  local sign = where(quarters % 4 >= 2, -1, 1)
  return gpu.complex(sign * where(is_odd, -s, c), -sign * where(is_odd, c, s))
end

-- `digit` is nil for a chirp, 0 for a row to each power, and else DIGIT.
local fill = gpu.kernel(function(roots, order, digit)
  local tile, row = gpu.bid(1), gpu.bid(2)
  local k = (tile - 1) * TILE + gpu.arange(0, TILE - 1):unsqueeze(1)
  local power = not digit and k or digit == 0 and row - 1 or row < digit and row or (row - digit + 1) * digit
  roots:store({ row, tile }, root(power * k, order))
end, { name = "fft_roots" })

local function filled(dtype, rows, columns, order, digit)
  local roots = gpu.empty({ rows, columns }, { dtype = tables.COMPLEX[dtype], device = "cpu" })
  fill:launch({ gpu.cdiv(columns, TILE), rows }, roots, order, digit)
  return roots
end

-- The dtype is that of the parts. With w = exp(-2 pi i / order), and columns k from 0:

-- w ^ (j * k), in rows j from 0.
---@param dtype string
---@param order integer
---@param rows integer
---@param columns integer
---@return gpu.Array
function tables.powers(dtype, order, rows, columns) return filled(dtype, rows, columns, order, 0) end

-- The same, but only for the j from 1 that are below DIGIT or are its multiples. Two of those add up to any other.
---@param dtype string
---@param order integer
---@param radix integer j stays below this
---@param columns integer
---@return gpu.Array
function tables.twiddles(dtype, order, radix, columns)
  local rows = math.min(radix, tables.DIGIT) - 1 + (radix - 1) // tables.DIGIT
  return filled(dtype, rows, columns, order, tables.DIGIT)
end

-- w ^ (k * k) for the order 2 * n, in one row of n.
---@param dtype string
---@param n integer
---@return gpu.Array
function tables.chirp(dtype, n) return filled(dtype, 1, n, 2 * n, nil) end

-- The transform of that chirp's conjugate, for k from 1 - n to n - 1 round a circle of `size`, over that size.
---@param dtype string
---@param n integer
---@param size integer
---@return gpu.Array
function tables.chirp_spectrum(dtype, n, size)
  local chirp <close> = tables.chirp("f64", n)
  local circle <close> = gpu.zeros({ 1, size }, { dtype = "c128", device = "cpu" })
  gpu.conj(chirp, { out = circle:slice(2, 1, n) })
  gpu.conj(chirp:slice(2, 2):flip(2), { out = circle:slice(2, size - n + 2) })
  local spectrum <close> = gpu.fft.fft(circle, { norm = "forward" })
  return spectrum:astype(tables.COMPLEX[dtype])
end

return tables
