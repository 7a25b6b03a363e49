-- Plans a product for wgmma. It estimates the time of each tile, either way round, in each cluster and with each
-- split-K, and takes the least.
--
-- The estimate is in microseconds. Its constants were fitted to some 20,000 timings of bf16 products of random sizes on
-- an H100, each with a cold L2 cache. Those for operands that go through registers come from a few dozen.
local core = require "gpu.core"
local gpu = require "gpu"

local cdiv, max, min = gpu.cdiv, math.max, math.min

local STEP = 128 -- bytes of K: the unit of the estimate, and one row of a tile in shared memory
local MOST_PARTS, FEWEST_STEPS = 32, 2 -- of a split-K that a second launch ends, and in each part
local BAND = 16 -- the compiler walks a grid that is narrower a row at a time

-- Rows, columns, and steps in one tile of K. Columns that are no power of two fill the last wave better. The largest
-- come first, since a good estimate rules most others out.
-- stylua: ignore
local TILES = {
  { 128, 256, 1 }, { 256, 176, 1 }, { 256, 160, 1 }, { 256, 144, 1 }, { 256, 128, 1 }, { 128, 224, 1 },
  { 128, 208, 1 }, { 128, 192, 1 }, { 128, 176, 1 }, { 128, 160, 1 }, { 128, 144, 1 }, { 128, 128, 1 },
  { 128, 112, 1 }, { 128, 96, 1 }, { 128, 80, 1 }, { 128, 64, 1 }, { 64, 128, 1 }, { 128, 48, 1 }, { 64, 96, 2 },
  { 64, 80, 2 }, { 64, 64, 2 }, { 128, 32, 2 }, { 64, 48, 2 }, { 64, 32, 2 }, { 128, 16, 2 }, { 64, 16, 2 },
}
local ALONE = { 1, 1 }
local CLUSTERS = { ALONE, { 2, 1 }, { 1, 2 }, { 2, 2 } }
local SPLITS = { 2, 3, 4, 8 }
-- The multiprocessors in 132 that clusters of each size can use, since each must lie within one group of them.
local USABLE = { 132, 132, 117, 120, [8] = 120 }

-- For one step of one block.
local MMA, MMA_WHEN_ALL_BUSY = 1.61e-5, 0.0568 -- for each sum; the clock falls as more multiprocessors work
local CLUSTERED, TALL = 1.03, 1.03 -- how much longer it takes in a cluster, and with 256 rows
local FETCH, OUTSIDE, L2 = 5.91e-4, 2.77e-3, 9e-4 -- for each row that the block asks for
local ROW_COSTS, NARROW = { [64] = 1.71, [32] = 1.68, [16] = 2.75 }, 1.35 -- by its alignment; if it is short
local LANDING = 1.09e-3 -- for each row that comes to shared memory
local SHORTEST_STEP = { 0.142, 0.0832 } -- by the steps in a tile
-- For each byte of an operand, and each element of the result.
local MEMORY, FAR, RESULT = 4.39e-7, 2.42e-7, 1.92e-7
local TOGETHER, IDLE = 0.0738, 0.047 -- what is left of FAR among neighbours; the loss if few multiprocessors ask
-- What is left of FAR and of LANDING in a batch, by 2,700 timings of 140 such products.
local BATCH_FAR, BATCH_LANDING = 0.33, 0.8
-- For one tile, and for the launch.
local TILE, STORE, LAST_STORE = 0.143, 4.99e-5, 0.454 -- the second for each sum; the share that the last adds
local RAGGED, RAGGED_TRANSPOSED, TRANSPOSED, NARROW_BOXES = 0.166, 0.353, 1.36, 0.572
local DEEP_START, CLUSTER_START, FIRST_FETCH = 0.0636, 0.228, 5.96e-4 -- the second for each doubling
local JOIN, JOIN_PART, JOINED_SUM = 0.104, 0.137, 1.14e-4
local SECOND_LAUNCH, PART, PARTIAL_SUM = 3.19, 0.106, 7.78e-7
-- For an operand that goes through registers.
local UNALIGNED_STEP, UNALIGNED_ROW = 2.1, 3.6e-3 -- if TMA cannot fetch it
local UNALIGNED_RESIDENT = 3 -- blocks of 64 rows that then run side by side
local TRANSPOSING = 7.5e-3 -- for each row, over the bytes of an element

-- An operand, as the rows of a tile or as its columns.
---@class gpu.MatmulSide
---@field length integer
---@field along_k boolean whether its memory runs along K
---@field row_cost number
---@field is_direct boolean wgmma can read it where TMA puts it

-- A row of STEP bytes costs more the less its start is aligned, since it then spans more sectors.
---@param product gpu.Product
---@param pitch integer in bytes
---@return gpu.MatmulSide
local function side(product, length, along_k, pitch)
  local row_cost = ROW_COSTS[pitch & -pitch] or 1
  local can_transpose = core.element_bytes[product.dtype] == 2
  local is_direct = pitch % 16 == 0 and (along_k or can_transpose)
  return { length = length, along_k = along_k, row_cost = row_cost, is_direct = is_direct }
end

---@param product gpu.Product
---@return boolean
local function is_unaligned(product) return (product.a_pitch | product.b_pitch) % 16 ~= 0 end

-- The share of an operand that both halves of the L2 cache must get, if that many blocks or clusters ask for it.
local function far_reads(readers) return 1 - 2 ^ (1 - readers) end

---@param product gpu.Product
---@param left gpu.MatmulSide
---@param right gpu.MatmulSide
---@param plan gpu.MatmulPlan
---@param units integer
---@return number
local function estimate(product, left, right, plan, units)
  local rows, columns, split, bytes = plan.rows, plan.columns, plan.split or 1, core.element_bytes[product.dtype]
  local down, across = cdiv(left.length, rows), cdiv(right.length, columns)
  local tall, wide = plan.cluster[1], plan.cluster[2]
  local clustered, deep, sums = tall * wide, plan.depth * bytes // STEP, rows * columns
  local clusters_down, clusters_across = cdiv(down, tall), cdiv(across, wide)
  local blocks = clusters_down * clusters_across * clustered * split * plan.split_k * product.batch
  local room = max(units * USABLE[clustered * split] // 132, 1)
  if split > 1 and blocks > room then return math.huge end -- its blocks do not stay for a second job
  if is_unaligned(product) and rows == 64 then room = room * UNALIGNED_RESIDENT end
  local waves = cdiv(blocks, room)
  local busy = min(blocks / (waves * units), 1)

  -- Each limit on a step is a time, and the greatest counts most.
  local asked = min(rows, left.length) * left.row_cost / wide
    + min(columns, right.length) * right.row_cost / tall * ((right.along_k or columns >= 64) and 1 or NARROW)
  local outside = max(rows - left.length, 0) + max(columns - right.length, 0)
  local mma = MMA
    * sums
    * (1 + MMA_WHEN_ALL_BUSY * busy)
    * (clustered > 1 and CLUSTERED or 1)
    * (rows > 128 and TALL or 1)
  local step = mma ^ 4
    + (FETCH * asked + OUTSIDE * outside) ^ 4
    + (LANDING * (product.batch > 1 and BATCH_LANDING or 1) * (rows + columns)) ^ 4
    + (L2 * asked * busy) ^ 4
    + SHORTEST_STEP[deep] ^ 4
    + (is_unaligned(product) and UNALIGNED_STEP + UNALIGNED_ROW * (rows + columns) or 0) ^ 4
    + (left.is_direct and 0 or TRANSPOSING * rows / bytes) ^ 4
  local steps = waves * cdiv(cdiv(product.k, plan.depth), split * plan.split_k) * deep * (product.paired and 2 or 1)

  -- Blocks that are neighbours in the launch, and in no cluster, have their reads of one operand served together.
  local far_left, far_right = far_reads(clusters_across), far_reads(clusters_down)
  if clustered * split == 1 and across < min(down, BAND) then
    far_left = far_left * TOGETHER
  elseif clustered * split == 1 then
    far_right = far_right * TOGETHER
  end
  if product.batch > 1 then
    far_left, far_right = far_left * BATCH_FAR, far_right * BATCH_FAR
  end
  local results = product.m * product.n
  local lines = left.length * (MEMORY + FAR * far_left) + right.length * (MEMORY + FAR * far_right)
  local memory = product.batch * (lines * product.k * bytes + RESULT * results) * (1 + IDLE * (1 - busy))

  -- Stores are slower in narrow boxes, and where rows of the result start inside a sector.
  local store = 1 + (product.n % 16 == 0 and 0 or plan.transposed and RAGGED_TRANSPOSED or RAGGED)
  store = STORE * sums * (plan.transposed and TRANSPOSED * store or columns % 32 == 0 and store or store + NARROW_BOXES)
  local start = (deep - 1) * DEEP_START + clustered // 2 * CLUSTER_START + FIRST_FETCH * asked * deep
  local time = start + (step * steps ^ 4 + memory ^ 4) ^ 0.25 + waves * (TILE + store) + LAST_STORE * store / split
  if split > 1 then
    local warps = rows // 16
    return time + JOIN + JOIN_PART * split + JOINED_SUM * sums * cdiv(warps, split) * (split - 1) / warps
  end
  return time + (plan.split_k > 1 and SECOND_LAUNCH + plan.split_k * (PART + PARTIAL_SUM * results) or 0)
end

-- Whether the tile can be used at all, and is not mostly padding.
---@param product gpu.Product
---@param left gpu.MatmulSide
---@param right gpu.MatmulSide
---@return boolean
local function suits(product, left, right, rows, columns)
  -- A side that cannot fill one wgmma's rows does far better as its columns, which may be few.
  if left.length < min(64, right.length) then return false end
  -- Only the left side can stay in registers, and it needs many.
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
local function each_use(product, plan, down, across, units, consider)
  local count, steps = down * across * product.batch, cdiv(product.k, plan.depth)
  local most_blocks = is_unaligned(product) and 1 or min(plan.rows < 256 and 4 or 2, units)
  local can_split = plan.rows <= 128 and 2 * count <= units and not product.in_runs and not is_unaligned(product)
  plan.split_k = 1
  for _, cluster in ipairs(CLUSTERS) do
    local size = cluster[1] * cluster[2]
    if
      cluster == ALONE or cluster[1] <= down and cluster[2] <= across and size <= most_blocks and plan.columns > 16
    then
      plan.cluster, plan.split = cluster, nil
      consider()
      for _, split in ipairs(can_split and SPLITS or {}) do
        plan.split = split
        if USABLE[size * split] and split <= steps then consider() end
      end
    end
  end
  if product.batch > 1 or plan.rows > 128 or plan.columns & plan.columns - 1 ~= 0 then return end
  plan.cluster, plan.split = ALONE, nil
  for waves = 1, is_unaligned(product) and UNALIGNED_RESIDENT or 1 do
    plan.split_k = min(waves * units // count, steps // FEWEST_STEPS, MOST_PARTS)
    if plan.split_k > 1 then consider() end
  end
end

-- The steps in one tile of K.
---@param product gpu.Product
---@return integer
local function deep_for(product, tile)
  if product.k * core.element_bytes[product.dtype] <= STEP then return 1 end
  -- Each tile of f8 ends by adding one accumulator to the other, so those are as deep as there is room for.
  return product.dtype:find "f8" and tile[1] + tile[2] <= 256 and 2 or tile[3]
end

---@param product gpu.Product
---@param units integer the device's multiprocessors
---@return gpu.MatmulPlan
return function(product, units)
  local a = side(product, product.m, product.a_along_k, product.a_pitch)
  local b = side(product, product.n, product.b_along_k, product.b_pitch)
  local step = STEP // core.element_bytes[product.dtype]
  local plan, best, least, left, right = { overlap = true }, {}, math.huge, a, b
  local function consider()
    local time = estimate(product, left, right, plan, units)
    if time >= least then return end
    least, best = time, {}
    for key, value in pairs(plan) do
      best[key] = value
    end
  end
  for _, tile in ipairs(TILES) do
    for turn = 1, 2 do
      left, right = turn == 1 and a or b, turn == 1 and b or a
      local rows, columns = tile[1], tile[2]
      local down, across = cdiv(left.length, rows), cdiv(right.length, columns)
      local at_best = MMA * rows * columns * product.k / step * down * across * product.batch / units
      if at_best < least and suits(product, left, right, rows, columns) then
        plan.rows, plan.columns, plan.transposed = rows, columns, turn == 2
        plan.depth = step * deep_for(product, tile)
        each_use(product, plan, down, across, units, consider)
      end
    end
  end
  return best
end
