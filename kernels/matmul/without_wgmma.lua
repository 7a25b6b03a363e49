-- Plans a product that wgmma does not do: one of f64, of true f32 or of wide integers, or any on a GPU that lacks it.
-- It estimates the time of each tile, with and without split-K, and takes the least.
--
-- The estimate is in microseconds. Its constants were fitted to timings of f64 and f32 products of random sizes on an
-- H200, with a cold L2 cache. Those for mma.sync come from a few bf16 products there.
local core = require "gpu.core"
local gpu = require "gpu"

local cdiv, max, min = gpu.cdiv, math.max, math.min

local MOST_PARTS, FEWEST_STEPS = 64, 2 -- of split-K, and in each part
local NARROW = 32 -- with fewer columns, the transposed product suits the tiles better
local MOST_SUMS_BESIDE_SPARE = 64 * 64 -- in a block that shares its multiprocessor's registers with another
local AMPLE_SHARED_MEMORY, LARGEST_STAGE = 200 << 10, 48 << 10

local MEMORY = 0.31e-6 -- for each byte
local SPLIT, PART, PARTIAL_SUM = 1.7, 0.02, 0.24e-6 -- the last two for each byte of a sum

-- In each list, the largest comes first.
---@class gpu.MatmulTile
---@field [1] integer rows
---@field [2] integer columns
---@field [3] integer? warps
---@field [4] integer? stages, with TMA
---@field [5] integer the blocks that a multiprocessor then holds
---@field [6] number the multiply-adds that it does in a microsecond, in thousands
---@field [7] number how much longer a block takes if it has no other beside it
---@field deeper integer? multiplies the tiling's depth

---@type gpu.MatmulTile[]
local WIDE_TILES = {
  { 128, 128, 8, nil, 1, 232, 0 },
  { 128, 64, 8, nil, 1, 221, 0 },
  { 64, 128, 8, nil, 1, 222, 0 },
  { 64, 64, 8, nil, 1, 201, 0 },
  { 32, 128, 8, nil, 1, 199, 0 },
  { 32, 64, 4, 4, 2, 189, 0.34 },
  { 64, 32, 4, 4, 2, 188, 0.34 },
  { 32, 32, 4, 3, 3, 164, 0.65 },
  { 16, 64, 4, 4, 2, 146, 0.48 },
  { 16, 32, 4, 4, 4, 88, 0.57 },
}
---@type gpu.MatmulTile[]
local FMA_TILES = {
  { 128, 128, 8, nil, 1, 180, 0 },
  { 64, 128, 4, 3, 2, 175, 0.71 },
  { 128, 64, 4, 3, 2, 174, 0.73 },
  { 64, 64, 4, 3, 3, 161, 0.18 },
  { 32, 128, 4, 4, 2, 158, 0.17 },
  { 32, 64, 4, 4, 4, 139, 0.15 },
  { 16, 128, 4, 3, 3, 136, 0.16 },
  { 16, 64, 2, 4, 4, 117, 0.7 },
  { 32, 32, 4, 4, 4, 86, 0.1 },
  { 8, 128, 4, 3, 4, 88, 0.08 },
}
-- The speeds are for 16 bits. The compiler chooses the warps, since it takes more with TMA than without.
---@type gpu.MatmulTile[]
local MMA_SYNC_TILES = {
  { 128, 256, nil, nil, 1, 1930, 0 },
  { 128, 128, nil, nil, 1, 1580, 0 },
  { 64, 128, nil, 3, 2, 1520, 0.3 },
  { 64, 64, nil, 3, 3, 1250, 0.3 },
  { 32, 64, nil, 4, 4, 790, 0.3 },
  { 16, 64, nil, 4, 2, 570, 0.3, deeper = 2 }, -- a short step would be spent on its barriers
}
-- Likewise where copies wait in registers, as measured through Vulkan. A longer step hides more of that wait.
---@type gpu.MatmulTile[]
local RELAYED_TILES = {
  { 128, 256, nil, nil, 1, 1000, 0, deeper = 2 },
  { 128, 128, nil, nil, 2, 920, 0.3 },
  { 64, 128, nil, nil, 2, 735, 0.3, deeper = 2 },
  { 64, 64, nil, nil, 3, 675, 0.3, deeper = 2 },
  { 32, 64, nil, nil, 4, 505, 0.3, deeper = 2 },
  { 16, 64, nil, nil, 4, 245, 0.3, deeper = 4 },
}

-- How a kind of product is tiled.
---@class gpu.MatmulTiling
---@field tiles gpu.MatmulTile[]
---@field depth integer
---@field speed number multiplies the tiles'
---@field ending number what a tile's start and store cost, as so many more elements along K

---@param product gpu.Product
---@param can gpu.Capabilities
---@return gpu.MatmulTiling
local function tiling_for(product, can)
  local dtype, bytes = product.dtype, core.element_bytes[product.dtype]
  if bytes == 8 then return { tiles = WIDE_TILES, depth = 32, speed = 1e3, ending = 29 } end
  local has_cores = dtype == "f16" and can.mma_sync or dtype == "bf16" and can.bf16_mma or can.other_mma
  if not has_cores or dtype == "bool" or dtype == "f32" and not product.tf32 then
    return { tiles = FMA_TILES, depth = 32, speed = 1e3, ending = 10 }
  end
  local tiles = can.relayed_copies and RELAYED_TILES or MMA_SYNC_TILES
  return { tiles = tiles, depth = (can.tma and 128 or 64) // bytes, speed = 2e3 / bytes, ending = 100 }
end

---@param tiling gpu.MatmulTiling
---@param tile gpu.MatmulTile
---@return integer
local function depth_of(tiling, tile) return tiling.depth * (tile.deeper or 1) end

-- The largest tile needs TMA or relayed copies, room for its stages, and nearly all of a thread's registers.
---@param product gpu.Product
---@param can gpu.Capabilities
---@return boolean
local function affords_largest(product, can)
  local has_room = can.tma and can.shared_memory >= AMPLE_SHARED_MEMORY
    or can.relayed_copies and can.shared_memory >= LARGEST_STAGE
  if not has_room or (product.a_pitch | product.b_pitch) % 16 ~= 0 then return false end
  local dtype, trades = product.dtype, can.register_trading == true
  if dtype == "f64" then return trades and can.f64_mma == true end
  if dtype == "f32" and not product.tf32 then return trades or product.spare_sums == 0 end
  return product.spare_sums == 0 and (dtype == "f16" or dtype == "bf16")
end

---@param product gpu.Product
---@param tiling gpu.MatmulTiling
---@param tile gpu.MatmulTile
---@param count integer of the tiles in the result
---@param split_k integer
---@param units integer
---@return number
local function estimate(product, tiling, tile, count, split_k, units)
  local rows, columns, _, _, resident, speed, alone = table.unpack(tile, 1, 7)
  local bytes, results = core.element_bytes[product.dtype], product.m * product.n
  local turns = cdiv(count * split_k, units)
  local depth = depth_of(tiling, tile)
  local length = cdiv(cdiv(product.k, depth), split_k) * depth + tiling.ending
  local arithmetic = (turns + (turns % resident == 1 and alone or 0)) / (speed * tiling.speed) * rows * columns * length
  local memory = MEMORY * bytes * product.batch * ((product.m + product.n) * product.k + results)
  local reduction = split_k > 1 and SPLIT + split_k * max(bytes, 4) * (PART + PARTIAL_SUM * results) or 0
  return (arithmetic ^ 3 + memory ^ 3) ^ (1 / 3) + reduction -- of two limits, the greater counts most
end

-- Calls `consider` with the numbers of parts that come near to filling whole waves. No part is empty.
---@param steps integer along K
---@param count integer of the tiles in the result
---@param units integer
---@param consider fun(split_k: integer)
local function each_split(steps, count, units, consider)
  local last = 1
  for half_waves = 1, 12 do
    local parts = min(half_waves * units // (2 * count), steps // FEWEST_STEPS, MOST_PARTS)
    if parts > last then consider(cdiv(steps, cdiv(steps, parts))) end
    last = max(parts, 1)
  end
end

---@param product gpu.Product
---@param device gpu.Device
---@return gpu.MatmulPlan
return function(product, device)
  local can, units = device.capabilities, device.multiprocessors
  local tiling, transposed = tiling_for(product, can), product.n < min(product.m, NARROW)
  local height, width = transposed and product.n or product.m, transposed and product.m or product.n
  local best, best_split, least = nil, 1, math.huge
  for number = affords_largest(product, can) and 1 or 2, #tiling.tiles do
    local tile = tiling.tiles[number]
    local count = cdiv(height, tile[1]) * cdiv(width, tile[2]) * product.batch
    local function consider(split_k)
      local time = estimate(product, tiling, tile, count, split_k, units)
      if time < least then
        best, best_split, least = tile, split_k, time
      end
    end
    local at_best = count / units * tile[1] * tile[2] * product.k / (tile[6] * tiling.speed)
    local spills = product.spare_sums > 0 and tile[5] > 1 and tile[1] * tile[2] > MOST_SUMS_BESIDE_SPARE
    if at_best < least and not spills then
      consider(1)
      if product.batch == 1 then each_split(cdiv(product.k, depth_of(tiling, tile)), count, units, consider) end
    end
  end
  ---@cast best gpu.MatmulTile
  return {
    rows = best[1],
    columns = best[2],
    depth = depth_of(tiling, best),
    split_k = best_split,
    transposed = transposed,
    warps = best[3],
    stages = can.tma and best[4] or nil,
    overlap = can.tma,
  }
end
