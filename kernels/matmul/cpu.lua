-- Chooses the tiles of a matrix product on the CPU. Times are in multiply-adds of the dtype, about 100,000 of f32 to a
-- microsecond.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"

local cdiv = gpu.cdiv

local THIN = 16 -- up to this many rows or columns, a product is bound by reading the other operand
local SHORTEST_PART = 64 -- of K in split-K, which gives the cores longer rows of b
local CACHED_BYTES = 1 << 20 -- of b, for each core; while b stays there, split-K costs more than it saves

-- Rows come in the sixes that stay in registers, and columns in vectors.
local ROWS = { 504, 384, 288, 252, 192, 144, 120, 96, 72, 60, 48, 36, 24, 18, 12 }
local COLUMNS = { 2048, 1024, 768, 512, 384, 320, 256, 192, 128, 96, 64, 48, 32, 16 }
local PASSING, COPYING, TRANSPOSING = 5, 8, 16 -- an element of b that is read once, packed, or packed from along K
local READING = 12 -- an element of a
local BLOCK, SHARING = 4e4, 3e5 -- starting a block or a step along K, and calling the other cores
local STRAGGLING = 0.2 -- the share of a block's time by which the last core is late

-- Operands are read where they lie, so tiles may be as large as any. Those that are converted must stay in the cache.
local AREA, CONVERTED_AREA, LARGEST_RESULT = 1 << 18, 1 << 16, 512 << 10

---@param product gpu.Product
---@param rows integer
---@param columns integer
---@param k integer what a block sums
---@return gpu.MatmulPlan
local function plan(product, rows, columns, k)
  local area = (product.dtype == "f32" or product.dtype == "f64") and AREA or CONVERTED_AREA
  local depth = covering(k, 16, math.min(area // covering(math.max(rows, columns), 1, area), 4096))
  if depth > 64 and 4 * k <= 3 * depth then depth = depth // 4 * 3 end
  return { rows = rows, columns = columns, depth = depth, split_k = 1, one_step = depth >= product.k }
end

-- Given that blocks run in waves.
---@param product gpu.Product
---@param tile gpu.MatmulPlan
---@param cores integer
---@return number
local function time_of(product, tile, cores)
  local m, n, k, batch = product.m, product.n, product.k, product.batch
  local down, across, steps = cdiv(m, tile.rows), cdiv(n, tile.columns), cdiv(k, tile.depth)
  local lanes = 64 // math.max(core.element_bytes[product.dtype], 4)
  local copying = m <= THIN and PASSING or product.b_along_k and TRANSPOSING or COPYING
  local function time_for(rows, columns)
    -- With fewer than four vectors to a row, the arithmetic waits for its operands.
    local width = m > THIN and math.max(columns + READING, 3 * lanes) or columns + (product.b_along_k and 0 or lanes)
    return (rows + copying) * width * k + (steps + 1) * BLOCK + (steps > 1 and 32 * rows * columns or 0)
  end
  local blocks, largest = down * across * batch, time_for(math.min(tile.rows, m), math.min(tile.columns, n))
  local all = blocks * time_for(m / down, n / across)
  local shared = math.min(all / cores + largest, cdiv(blocks, cores) * largest) + STRAGGLING * largest + SHARING
  return math.min(all, shared)
end

---@param product gpu.Product
---@param cores integer
---@return gpu.MatmulPlan
return function(product, cores)
  local m, n, k = product.m, product.n, product.k
  local bytes = math.max(core.element_bytes[product.dtype], 4)
  if n <= THIN and n < m then return plan(product, covering(m // (4 * cores), 16, 256), n, k) end

  local parts = math.min(cores, k // SHORTEST_PART)
  -- Short rows that lie a round distance apart have only a small share of a cache.
  local streams = n * k * bytes > CACHED_BYTES * (n * bytes % 2048 == 0 and 2 or cores)
  if m <= THIN and not product.b_along_k and product.batch == 1 and streams and parts > 1 then
    -- Long rows of b stream best, but each part has a result to write.
    local columns = covering(n * parts // cores, 64, covering(n, 16, m <= 4 and 2048 or m <= 8 and 512 or 256))
    parts = math.min(parts, cores // cdiv(n, columns))
    if parts > 1 then
      local chosen = plan(product, m, columns, k // (8 * parts))
      chosen.split_k = parts
      return chosen
    end
  end

  local best, least = nil, math.huge
  for _, rows in ipairs(m <= THIN and { m } or ROWS) do
    for _, columns in ipairs(COLUMNS) do
      if rows * columns * bytes <= LARGEST_RESULT and rows < 2 * m and columns < 2 * n + 16 then
        local tile = plan(product, rows, columns, k)
        local time = time_of(product, tile, cores)
        if time <= least then
          best, least = tile, time
        end
      end
    end
  end
  return assert(best)
end
