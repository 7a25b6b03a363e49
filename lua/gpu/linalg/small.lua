-- Tile kernels for batches of small square matrices. They compute in f64 and follow LAPACK's pivoting, so a result does
-- not depend on which of the two made it, but for rounding.
--
-- A tile is {row, column, matrix}, so that the CPU's vectors run along the batch. Its side is a power of two, with
-- zeros beyond the matrix. Rows and columns are picked by a mask and a sum, so the steps stay a loop.
local common = require "gpu.library.common"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local matrices = require "gpu.linalg.matrices"

local small = { LONGEST_SIDE = 16 }

local EPSILON, NAN, ZEROS = 2.0 ^ -52, 0.0 / 0.0, { pad = 0 }
local TILE_ELEMENTS, MOST_MATRICES = 2048, 128
local SUSPECT_LOSS = 2.0 ^ -20 -- of what would make a pivot noise
local where = gpu.where

local function load(a, column, shape)
  return a:permute({ 2, 3, 1 }):load({ 1, column, gpu.bid(1) }, shape, ZEROS):astype "f64"
end

local function store(a, column, tile) a:permute({ 2, 3, 1 }):store({ 1, column, gpu.bid(1) }, tile) end

local function places(side)
  return gpu.arange(side, "i32"):reshape { side, 1, 1 }, gpu.arange(side, "i32"):reshape { 1, side, 1 }
end

local function pick(t, mask, axis) return where(mask, t, 0):sum(axis) end

local function is_broken(t) return (t:isnan() | t:isinf()):any { 1, 2 } end

-- Whether a pivot is no more than the rounding error of the terms that were taken from it, as in src/module/lapack.c.
local function is_lost(pivot, terms, n) return pivot:abs() <= n * EPSILON * terms end

-- Finds the vector x with x[last] = 1 that the rows of an upper triangle before `last` send to 0. Gives the greatest
-- term that each row has with it.
local function reach(upper, last, n)
  local i, j = places(#upper)
  local x = where(j == last, 1, gpu.zeros({}, "f64"))
  for k = n - 1, 1, -1 do
    local row = pick(upper, i == k, 1)
    x = where((j == k) & last:gt(k), -(row * x):sum(2) / pick(row, j == k, 2), x)
  end
  return (upper * x):abs():max(2)
end

-- Likewise for a pivot's rounding errors from all earlier steps, each weighed by how far it moves that pivot. Only the
-- pivot with the greatest loss is tested, and only if that is large. `right` is `left` unless it is given.
local function is_noise(losses, tolerance, n, left, right)
  local noise, weakest = gpu.zeros({ 1, 1, losses.shape[3] }, "bool"), losses:argmax(1)
  if gpu.any(gpu.gt(losses * tolerance, SUSPECT_LOSS)) then
    local terms = reach(left, weakest, n)
    terms = terms * (right and reach(right, weakest, n) or terms)
    local total = terms:sum(1)
    noise = total:isfinite() & (pick(terms, places(#left) == weakest, 1) <= tolerance * total)
  end
  return noise
end

-- Gaussian elimination with partial pivoting. Gives L and U in one tile, what the same steps make of b, the pivots as a
-- column, each negated if it took a swap, and whether the matrix is singular.
local function eliminate(lu, b, n, tolerance)
  local side, _, count = table.unpack(lu.shape)
  local i, j = places(side)
  local pivots, singular = gpu.zeros({ side, 1, count }, "f64"), gpu.zeros({ 1, 1, count }, "bool")
  local losses = pivots
  for k = 1, n do
    local column = pick(lu, j == k, 2)
    local best = where((i >= k) & (i <= n), column:abs(), -1):argmax(1)
    local function swap(t)
      local row = pick(t, i == best, 1)
      return where(i == k, row, where(i == best, pick(t, i == k, 1), t)), row
    end
    local swapped, row = swap(lu)
    local below, pivot = swap(column)
    local terms = pick((row:permute { 2, 1, 3 } * below):abs(), i < k, 1)
    local factors = below / pivot
    singular, losses = singular | is_lost(pivot, terms, n), where(i == k, terms / pivot:abs(), losses)
    pivots = where(i == k, where(best == k, pivot, -pivot), pivots)
    lu = where((i > k) & (j >= k), where(j == k, factors, swapped - factors * row), swapped)
    if b then
      local swapped_b, row_b = swap(b)
      b = where(i > k, swapped_b - factors * row_b, swapped_b)
    end
  end
  local lower = where(i > j, lu, where(i == j, 1, 0)):permute { 2, 1, 3 }
  -- The second trip tests the least pivot, which may be a noisy element from which nothing was taken.
  for _ = 1, 2 do
    singular = singular | is_noise(losses, tolerance, n, lower, where(i <= j, lu, 0))
    losses = where(i <= n, pivots:abs():max(1) / pivots:abs(), 0)
  end
  return lu, b, pivots, singular
end

-- Each block along the grid's second axis factors the matrices again, for its own columns of b.
local solve = gpu.kernel(function(a, b, x, failed, side, width, count, tolerance)
  local n, i, j = a.shape[2], places(side)
  local t = load(a, 1, { side, side, count })
  local lu, y, _, singular = eliminate(t, load(b, gpu.bid(2), { side, width, count }), n, tolerance)
  for k = n, 1, -1 do
    local column = pick(lu, j == k, 2)
    local row = pick(y, i == k, 1) / pick(column, i == k, 1)
    y = where(i == k, row, where(i < k, y - column * row, y))
  end
  local broken = is_broken(t)
  store(x, gpu.bid(2), where(broken, NAN, y))
  if gpu.bid(2) == 1 then failed:store(gpu.bid(1), (singular & ~broken):reshape { count }) end
end, { name = "linalg_solve" })

local find_pivots = gpu.kernel(function(a, out, side, count, tolerance)
  local t = load(a, 1, { side, side, count })
  local _, _, pivots, singular = eliminate(t, nil, a.shape[2], tolerance)
  store(out, 1, where(is_broken(t), NAN, where(singular, 0, pivots)))
end, { name = "linalg_pivots" })

local cholesky = gpu.kernel(function(a, lower, failed, side, count, tolerance)
  local n, i, j = a.shape[2], places(side)
  local t = where(i >= j, load(a, 1, { side, side, count }), 0)
  local broken, diagonal = is_broken(t), pick(t, i == j, 2)
  local indefinite = gpu.zeros({ 1, 1, count }, "bool")
  for k = 1, n do
    local column = pick(t, j == k, 2)
    local pivot = pick(column, i == k, 1)
    indefinite = indefinite | ~(pivot > 0) | is_lost(pivot, pick(diagonal, i == k, 1), n)
    column = where(i == k, pivot:sqrt(), column / pivot:sqrt())
    t = where((i >= j) & (j >= k), where(j == k, column, t - column * column:permute { 2, 1, 3 }), t)
  end
  local losses = where(i <= n, diagonal / pick(t, i == j, 2) ^ 2, 0)
  indefinite = indefinite | is_noise(losses, tolerance, n, t:permute { 2, 1, 3 })
  store(lower, 1, where(broken, NAN, t))
  failed:store(gpu.bid(1), (indefinite & ~broken):reshape { count })
end, { name = "linalg_cholesky" })

-- With one batch axis; a copy if the strides allow no view.
---@param a gpu.Array
---@return gpu.Array
local function flat(a)
  local batch, rows, columns = matrices.split("linalg", a)
  return common.reshaped(a, { matrices.count(batch), rows, columns })
end

-- The side of the tile, and how many matrices it holds.
---@param a gpu.Array
---@return integer side, integer count
local function tile_for(a)
  local side = covering(a.shape[a.ndim], 2)
  return side, math.min(TILE_ELEMENTS // (side * side), MOST_MATRICES)
end

---@param a gpu.Array with one batch axis
---@return gpu.Array
local function no_failures(a) return gpu.zeros(#a, { dtype = "bool", device = a.device }) end

---@param _ string the caller's name, for which there is no use where nothing is refused
---@param a gpu.Array
---@param b gpu.Array of the same batch
---@param dtype string
---@return gpu.Array x, gpu.Array failed
function small.solve(_, a, b, dtype)
  local x, side, count = gpu.empty(b.shape, { dtype = dtype, device = a.device }), tile_for(a)
  a, b = flat(a), flat(b)
  local failed, width = no_failures(a), b.shape[3] == 1 and 1 or side
  local grid = { gpu.cdiv(#a, count), math.max(gpu.cdiv(b.shape[3], width), 1) }
  if a.size > 0 then solve:launch(grid, a, b, flat(x), failed, side, width, count, matrices.tolerance(a)) end
  return x, failed
end

-- For each matrix, a vector whose product is its determinant.
---@param name string
---@param a gpu.Array
---@return gpu.Array
function small.pivots(name, a)
  local batch, n = matrices.split(name, a)
  local out, side, count = gpu.empty({ matrices.count(batch), n, 1 }, { dtype = "f64", device = a.device }), tile_for(a)
  if a.size > 0 then
    find_pivots:launch(gpu.cdiv(#out, count), flat(a), out, side, count, matrices.tolerance(a, true))
  end
  return out:reshape(matrices.shape(batch, n))
end

---@param _ string
---@param a gpu.Array
---@param dtype string
---@return gpu.Array lower, gpu.Array failed
function small.cholesky(_, a, dtype)
  local lower, side, count = gpu.empty(a.shape, { dtype = dtype, device = a.device }), tile_for(a)
  a = flat(a)
  local failed = no_failures(a)
  if a.size > 0 then
    cholesky:launch(gpu.cdiv(#a, count), a, flat(lower), failed, side, count, matrices.tolerance(a))
  end
  return lower, failed
end

return small
