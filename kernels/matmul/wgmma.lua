-- Plans a product for wgmma. It estimates the time of each tile, either way round, in each cluster and with split-K,
-- and takes the least.
--
-- The estimate is in microseconds. Its constants were fitted to some 70,000 timings of bf16 products of random sizes on
-- an H100 and an H200, each with a cold L2 cache.
local core = require "gpu.core"
local gpu = require "gpu"

local cdiv, max, min = gpu.cdiv, math.max, math.min

local STEP = 128 -- bytes of K: the unit of the estimate, and one row of a tile in shared memory
local MOST_PARTS, FEWEST_STEPS = 16, 4 -- of split-K, and in each part

-- Rows, columns, and steps in one tile of K. Columns that are no power of two fill the last wave better. The largest
-- come first, since a good estimate rules most others out.
-- stylua: ignore
local TILES = {
  { 128, 256, 1 }, { 256, 176, 1 }, { 256, 160, 1 }, { 256, 144, 1 }, { 256, 128, 1 }, { 128, 224, 1 },
  { 128, 208, 1 }, { 128, 192, 1 }, { 128, 176, 1 }, { 128, 160, 1 }, { 128, 144, 1 }, { 128, 128, 1 },
  { 128, 112, 1 }, { 128, 96, 1 }, { 128, 80, 1 }, { 64, 128, 1 }, { 64, 80, 2 }, { 64, 64, 2 },
  { 128, 32, 2 }, { 64, 32, 2 }, { 128, 16, 2 }, { 64, 16, 2 },
}
local ALONE = { 1, 1 }
local CLUSTERS = { ALONE, { 2, 1 }, { 1, 2 }, { 2, 2 } }

-- For one step of one block.
local MMA, MMA_WHEN_ALL_BUSY = 1.486e-5, 0.249 -- for each sum; the clock falls as more multiprocessors work
local SHARED_READS, LANDING = 0.709e-5, 0.798e-3 -- for each sum; for each row that comes to shared memory
local FETCH, OUTSIDE, L2 = 0.438e-3, 0.973e-3, 0.848e-3 -- for each row that the block asks for
local SHORTEST_STEP = { 0.159, 0.087 } -- by the steps in a tile
-- For one tile, and for the launch.
local TILE, STORE = 0.257, 0.453e-4 -- the second for each sum
local MEMORY = 0.389e-6 -- for each byte
local DEEP_START, CLUSTER_START = 0.257, 0.165 -- the second for each doubling
local SPLIT, PART, PARTIAL_SUM = 2.725, 0.106, 0.825e-6

-- A row of STEP bytes costs more the less its start is aligned, since it then spans more sectors.
---@param pitch integer in bytes
---@return number
local function row_cost(pitch)
  if pitch % 16 ~= 0 then return 12 end -- not by TMA, but an element at a time
  return pitch % 128 == 0 and 1 or pitch % 64 == 0 and 1.3 or pitch % 32 == 0 and 1.52 or 2.66
end

-- An operand, as the rows of a tile or as its columns.
---@class gpu.MatmulSide
---@field length integer
---@field along_k boolean whether its memory runs along K
---@field row_cost number
---@field is_direct boolean TMA can fetch it, and wgmma read it where it lands; else it goes through registers

---@param product gpu.Product
---@return gpu.MatmulSide
local function side(product, length, along_k, pitch)
  local transposes = core.element_bytes[product.dtype] == 2 -- as wgmma does no other size
  local is_direct = pitch % 16 == 0 and (along_k or transposes)
  return { length = length, along_k = along_k, row_cost = row_cost(pitch), is_direct = is_direct }
end

---@param product gpu.Product
---@param left gpu.MatmulSide
---@param right gpu.MatmulSide
---@param plan gpu.MatmulPlan
---@param units integer
---@return number
local function estimate(product, left, right, plan, units)
  local rows, columns, split_k, bytes = plan.rows, plan.columns, plan.split_k, core.element_bytes[product.dtype]
  local down, across = plan.cluster[1], plan.cluster[2]
  local clustered, deep, sums = down * across, plan.depth * bytes // STEP, rows * columns
  local blocks = cdiv(left.length, rows * down)
    * cdiv(right.length, columns * across)
    * clustered
    * split_k
    * product.batch
  local waves = cdiv(blocks, clustered > 2 and units * 10 // 11 or units) -- clusters of four leave some out
  local busy = blocks / (waves * units)

  -- Each limit is a time, and the greatest counts most.
  local asked = min(rows, left.length) * left.row_cost / across
    + min(columns, right.length) * right.row_cost / down * ((right.along_k or columns >= 64) and 1 or 2)
  local outside = max(rows - left.length, 0) + max(columns - right.length, 0)
  local mma = MMA * sums * (1 + MMA_WHEN_ALL_BUSY * busy) * (clustered > 1 and 1.024 or 1) * (rows > 128 and 1.015 or 1)
  local step = mma ^ 4
    + (SHARED_READS * rows * (columns + 64)) ^ 4
    + (FETCH * asked + OUTSIDE * outside) ^ 4
    + (LANDING * (rows + columns)) ^ 4
    + (L2 * asked * busy) ^ 4
    + SHORTEST_STEP[deep] ^ 4
  local steps = waves * cdiv(cdiv(product.k, plan.depth), split_k) * deep
  local results = product.m * product.n
  local memory = MEMORY * product.batch * ((product.m + product.n) * product.k * bytes + 1.37 * results)

  -- Stores are slower in narrow boxes, and where rows of the result start inside a sector.
  local store = 1 + (product.n % 16 == 0 and 0 or plan.transposed and 0.67 or 0.41)
  store = plan.transposed and 1.28 * store or columns % 32 == 0 and store or store + 0.46
  local loops = (step * steps ^ 4 + memory ^ 4) ^ 0.25
  local epilogues = waves * (TILE + STORE * sums * store)
  local start = (deep - 1) * DEEP_START + math.floor(clustered / 2) * CLUSTER_START
  local joining = split_k > 1 and SPLIT + split_k * (PART + PARTIAL_SUM * results) or 0
  return start + loops + epilogues + joining
end

-- Whether the tile can be used at all, and is not mostly padding.
---@param product gpu.Product
---@param left gpu.MatmulSide
---@param right gpu.MatmulSide
---@return boolean
local function suits(product, left, right, rows, columns)
  -- A side that cannot fill one wgmma's rows does far better as its columns, which may be few.
  if left.length < min(64, right.length) then return false end
  -- Only the left side can stay in registers.
  if left.is_direct and not right.is_direct and right.length >= min(64, left.length) then return false end
  if not right.is_direct and columns > rows then return false end
  if not left.is_direct and (rows > 128 or columns & columns - 1 ~= 0) then return false end
  local narrowest = right.along_k and 16 or 32
  if rows >= 2 * max(left.length, 64) or columns >= 2 * max(right.length, narrowest) then return false end
  -- The compiler takes a large product of f8 in halves, which fit beside the total.
  local halves = product.spare_sums == 1 and product.dtype:find "f8" and left.is_direct and right.is_direct
  local most_sums = halves and 128 * 256 or 128 * 256 >> product.spare_sums
  if product.spare_sums > 0 and rows * columns > most_sums then return false end
  return right.along_k or columns % 64 == 0 or columns == 32 -- its rows then come STEP bytes at a time
end

-- Calls `consider` with the plan set in turn to each way of using its tile.
---@param product gpu.Product
---@param plan gpu.MatmulPlan
---@param consider fun()
local function each_use(product, plan, down, across, deep, units, consider)
  local step = STEP // core.element_bytes[product.dtype]
  -- Each tile of f8 ends by adding one accumulator to the other, so those are as deep as there is room for.
  if product.dtype:find "f8" and plan.rows + plan.columns <= 256 then deep = 2 end
  if product.k <= step then deep = 1 end
  plan.depth, plan.split_k = deep * step, 1
  local most_blocks = (product.a_pitch | product.b_pitch) % 16 ~= 0 and 1 or min(plan.rows < 256 and 4 or 2, units)
  for _, cluster in ipairs(CLUSTERS) do
    local fits = cluster[1] <= down and cluster[2] <= across and cluster[1] * cluster[2] <= most_blocks
    if cluster == ALONE or fits and plan.columns > 16 then
      plan.cluster = cluster
      consider()
    end
  end
  if product.batch > 1 or plan.rows > 128 or plan.columns & plan.columns - 1 ~= 0 then return end
  plan.depth, plan.cluster = step, ALONE
  for _, blocks in ipairs { units // 2, units, 2 * units } do
    plan.split_k = min(blocks // (down * across), cdiv(product.k, step) // FEWEST_STEPS, MOST_PARTS)
    if plan.split_k > 1 then consider() end
  end
end

---@param product gpu.Product
---@param units integer the device's multiprocessors
---@return gpu.MatmulPlan
return function(product, units)
  local a = side(product, product.m, product.a_along_k, product.a_pitch)
  local b = side(product, product.n, product.b_along_k, product.b_pitch)
  local steps = product.k * core.element_bytes[product.dtype] / STEP
  local plan, best, least, left, right = { overlap = true }, {}, math.huge, a, b
  local function consider()
    local time = estimate(product, left, right, plan, units)
    if time >= least then return end
    least = time
    for key, value in pairs(plan) do
      best[key] = value
    end
  end
  for _, tile in ipairs(TILES) do
    for turn = 1, 2 do
      left, right = turn == 1 and a or b, turn == 1 and b or a
      local rows, columns = tile[1], tile[2]
      local down, across = cdiv(left.length, rows), cdiv(right.length, columns)
      local at_best = MMA * rows * columns * steps * down * across * product.batch / units
      if at_best < least and suits(product, left, right, rows, columns) then
        plan.rows, plan.columns, plan.transposed = rows, columns, turn == 2
        each_use(product, plan, down, across, tile[3], units, consider)
      end
    end
  end
  return best
end
