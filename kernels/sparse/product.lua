-- A sparse matrix times a vector or a matrix. Each block takes the same count of values, however they fall into rows,
-- and adds up their products by a segmented scan. It writes the rows that end there, and leaves its *tail*, the sum for
-- the row that goes on. A second launch adds the tails to their rows. With no atomics, the order of the sums is fixed.
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local summings = require("gpu.kernels.matmul.plans").summings

local product = {}
local cdiv = gpu.cdiv

local STARTS, ENDS = 2, 1 -- a row, as bits of a value's code
local GRAIN = 128 -- values; each block takes a multiple of it
local LONGEST = 4096 -- the most values of a block
local BLOCKS_A_MULTIPROCESSOR = 128 -- several times what runs at once, so that the last to end hold up little
local WIDEST, WIDEST_SLAB = 128, 512 -- columns of a tile, and of a launch, which bounds the room for the tails

-- A row's *rank* is its number among those that are not empty.
---@class gpu.SparsePattern
---@field codes gpu.Array for each value, four times its column from 0, and those two bits
---@field ranks gpu.Array of the last value of each whole grain
---@field rows gpu.Array? by rank, if some are empty

---@param offsets gpu.Array valid, and of i64
---@param columns gpu.Array valid
---@return gpu.SparsePattern
function product.encode(offsets, columns)
  local starts, ends = offsets:slice(1, 1, -2), offsets:slice(1, 2, -1) - 1
  local rows = ends:ge(starts):nonzero()
  starts, ends = starts[rows], ends[rows]
  local codes = (columns:astype "u32" - 1) << 2
  codes[starts] = codes[starts] | STARTS
  codes[ends] = codes[ends] | ENDS
  local grain_ends = gpu.arange(#codes // GRAIN, { device = codes.device }) * GRAIN
  local ranks = starts:searchsorted(grain_ends, { side = "right" }) - 1
  return { codes = codes, ranks = ranks:astype "i32", rows = #rows < #offsets - 1 and rows:astype "i32" or nil }
end

-- Adds down the columns, and starts again at each row of `starts` that is 1. Also gives the count of those so far.
local function segmented_sums(terms, starts)
  local function add(x, m, y, n) return gpu.where(n > 0, y, x + y), m + n end
  local sums, counts = gpu.scan({ terms, starts:broadcast(terms.shape) }, 1, add, { 0, 0 })
  return sums, terms.shape[2] == 1 and counts or starts:cumsum(1):astype "i32"
end

-- The indices of these rows in a vector, or in the block's W columns of a matrix.
local function place_in(array, rows, W)
  if array.ndim == 1 then return rows end
  return { rows, (gpu.bid(1) - 1) * W + gpu.arange(W) }
end

local function row_of(pattern, ranks, wanted)
  return pattern.rows and pattern.rows:gather(ranks, { mask = wanted, pad = 0 }) or ranks
end

-- The block takes `steps` tiles of T values, and W columns. Each tile is loaded while the one before is added up.
local sum_rows = gpu.kernel(function(pattern, values, x, y, tails, steps, T, W)
  local function load(i)
    return pattern.codes:load(i, T, { pad = 0 }):unsqueeze(2), values:load(i, T, { pad = 0 }):unsqueeze(2)
  end
  local passed = (gpu.bid(2) - 1) * steps
  local next_codes, next_values = load(passed + 1)
  local rank, tail = pattern.ranks:gather(passed * T // GRAIN, { pad = 0 }), gpu.zeros({ 1, W }, y.dtype)
  for step = 1, steps do
    local codes, factors = next_codes, next_values:astype(y.dtype)
    next_codes, next_values = load(step < steps and passed + step + 1 or 0)
    local terms = factors * x:gather(place_in(x, (codes >> 2) + 1, W), { pad = 0 }):astype(y.dtype)
    local sums, counts = segmented_sums(terms, ((codes & STARTS) // STARTS):astype "i32")
    local ends = (codes & ENDS):ne(0)
    sums = gpu.where(counts > 0, sums, tail + sums)
    y:scatter(place_in(y, row_of(pattern, rank + counts, ends), W), sums, { mask = ends, outside = "drop" })
    rank, tail = rank + counts[T][1], gpu.where(ends, 0, sums):slice(1, T, T)
  end
  tails:store({ gpu.bid(2), gpu.bid(1) }, tail)
end, { name = "csr" })

-- `ranks` has the row of each tail. The block adds to the rows whose last tails are among its T.
local add_tails = gpu.kernel(function(pattern, ranks, tails, y, T, W)
  local i, j = gpu.bid(2), gpu.bid(1)
  local function ranks_from(first) return ranks:load_at(first, T, { pad = 0 }):unsqueeze(2) end
  local first = (i - 1) * T + 1
  local own, before, after = ranks_from(first), ranks_from(first - 1), ranks_from(first + 1)
  local sums, counts = segmented_sums(tails:load({ i, j }, { T, W }, { pad = 0 }), own:ne(before):astype "i32")
  local rank, earlier = ranks[first], gpu.zeros({ T, W }, y.dtype)
  if ranks:gather(first - 1, { pad = 0 }) == rank and ranks:gather(first + T, { pad = 0 }) ~= rank then
    for back = i - 1, 1, -1 do
      local is_same = ranks_from((back - 1) * T + 1):eq(rank)
      earlier = earlier + gpu.where(is_same, tails:load({ back, j }, { T, W }, { pad = 0 }), 0)
      if ranks[(back - 1) * T + 1] ~= rank then break end
    end
  end
  local ends = own:ne(after)
  local place = place_in(y, row_of(pattern, own, ends), W)
  sums = gpu.where(counts > 0, sums, earlier:sum(1) + sums) + y:gather(place, { mask = ends, pad = 0 })
  y:scatter(place, sums, { mask = ends, outside = "drop" })
end, { name = "csr_tails" })

---@param pattern gpu.SparsePattern
---@param values gpu.Array not empty
---@param x gpu.Array a vector, or a matrix of 1 to WIDEST_SLAB columns
---@param y gpu.Array in the dtype of the sums
local function launch(pattern, values, x, y)
  local width = x.shape[2] or 1
  local W = covering(width, 1, WIDEST)
  local on_cpu = y.device == "cpu"
  local T = on_cpu and math.max(1024 // W, 64) or W == 1 and 256 or math.max(512 // W, 8)
  local least = math.max(T, GRAIN)
  local wanted = operands.devices[y.device].multiprocessors * (on_cpu and 4 or BLOCKS_A_MULTIPROCESSOR)
  local each = least * math.max(math.min(#values // (least * wanted), LONGEST // least), 1)
  local blocks, grains = cdiv(#values, each), each // GRAIN
  local tails <close> = gpu.empty({ blocks, width }, { dtype = y.dtype, device = y.device })
  -- In one warp, a scan needs neither shared memory nor a barrier.
  sum_rows:launch({ cdiv(width, W), blocks, warps = 1 }, pattern, values, x, y, tails, each // T, T, W)
  if blocks == 1 then return end
  local ranks = pattern.ranks:slice(1, grains, (blocks - 1) * grains, grains) -- the last block has no tail
  W = math.min(W, 16)
  T = math.max(512 // W, 128)
  add_tails:launch({ cdiv(width, W), cdiv(#ranks, T), warps = 8 }, pattern, ranks, tails, y, T, W)
end

---@param pattern gpu.SparsePattern
---@param values gpu.Array
---@param height integer
---@param width integer
---@param x gpu.Array
---@param out gpu.Array?
---@return gpu.Array
function product.multiply(pattern, values, height, width, x, out)
  local shape = x.shape
  if #shape < 1 or #shape > 2 or shape[1] ~= width then
    local sides, given = operands.show_shape { height, width }, operands.show_shape(shape)
    operands.fail("matmul", "a sparse matrix of %s takes a vector or a matrix of %d rows, not %s", sides, width, given)
  end
  shape[1] = height
  local summing = summings[values.dtype == x.dtype and x.dtype or operands.dtypes(gpu.maximum, false, values, x)[1]]
  local dtype = summing.is_float and summing.sums or summing.result
  local y = operands.strided_result("matmul", out, shape, dtype, values, x)
  if pattern.rows then y:fill(0) end
  if #values > 0 and #shape == 1 then launch(pattern, values, x, y) end
  for first = 1, #values > 0 and shape[2] or 0, WIDEST_SLAB do
    local last = first + WIDEST_SLAB - 1
    launch(pattern, values, x:slice(2, first, last), y:slice(2, first, last))
  end
  if not out and dtype ~= summing.result then out = gpu.empty(shape, { dtype = summing.result, device = y.device }) end
  return operands.deliver(y, out)
end

return product
