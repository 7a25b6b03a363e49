-- Chooses the tiles of attention from its shapes, and among how many blocks the keys are divided.
local bundles = require "gpu.bundles"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local quickest = require "gpu.kernels.attention.hopper"

local plans = {}
local cdiv = gpu.cdiv

local SHORTEST_PART, SHORTEST_CPU_PART, MOST_PARTS = 128, 512, 32 -- keys and blocks of split-K, without wgmma
local LONGEST_SUM = 1 << 14 -- keys, beyond which a running sum would drift by more than f32's users expect
local WIDEST_USUAL, MOST_KEPT = 256, 256

---@class gpu.AttentionSizes
---@field batch integer
---@field heads integer
---@field sharing integer the heads of q to one of k and v
---@field queries integer
---@field keys integer
---@field width integer
---@field value_width integer
---@field causal boolean
---@field demands gpu.AttentionDemands?

-- What the general kernel asks of a plan.
---@class gpu.AttentionDemands
---@field band integer the most keys that a window lets a query see, or 0
---@field page integer the keys in a page, or 0
---@field bias_bytes integer of an element of a bias that has a row for each query, or 0
---@field bias boolean
---@field mask boolean
---@field ragged boolean whether each entry of the batch has a length of its own

---@class gpu.AttentionTile
---@field rows integer on a GPU, 1 stands for the kernel for one query
---@field keys integer
---@field stages integer?
---@field warps integer?

---@class gpu.AttentionPlan
---@field grid table
---@field unit "wgmma"|"mma"|"fma"
---@field tile gpu.AttentionTile
---@field width integer of the tiles of q and k
---@field value_width integer
---@field lanes integer the threads that hold each row of scores, if that is known, or else 1
---@field causal boolean
---@field group integer? the heads that are packed into a block's rows
---@field all_rows integer of a head, or of such a group
---@field parts integer
---@field join { grid: integer[], parts: integer, rows: integer } the launch that ends split-K, and its tile

-- A tile of the join holds all the parts of a row. It takes more rows if those are few, and blocks would be many.
local function plan_join(rows, heads, batch, parts)
  local tile_parts = parts <= 4 and 4 or parts <= 16 and 16 or parts <= 64 and 64 or 256
  local tile_rows = math.max(32 // tile_parts, 1)
  if rows < tile_rows or rows * heads * batch < 1024 then tile_rows = 1 end
  return { grid = { cdiv(rows, tile_rows), heads, batch }, parts = tile_parts, rows = tile_rows }
end

---@param sizes gpu.AttentionSizes
---@param unit "wgmma"|"mma"|"fma" what multiplies
---@param tile gpu.AttentionTile
---@param group integer
---@param parts integer
---@return gpu.AttentionPlan
function plans.make(sizes, unit, tile, group, parts)
  local rows, heads = sizes.queries * group, sizes.heads // group
  -- The tensor cores take 16 elements at a time, and a tile that holds whole steps is fetched the fastest way.
  -- TMA stores a result in few pieces only if it is whole steps of 32.
  local step = unit == "fma" and 1 or 16
  local value_step = unit == "wgmma" and 32 or step
  return {
    grid = { cdiv(rows, tile.rows), heads, sizes.batch * parts, stages = tile.stages, warps = tile.warps },
    unit = unit,
    tile = tile,
    width = cdiv(sizes.width, step) * step,
    value_width = cdiv(sizes.value_width, value_step) * value_step,
    lanes = unit == "wgmma" and 4 or 1,
    causal = sizes.causal,
    group = group > 1 and group or nil,
    all_rows = rows,
    parts = parts,
    join = plan_join(rows, heads, sizes.batch, parts),
  }
end

---@param sizes gpu.AttentionSizes
---@param half boolean whether the elements have 16 bits
---@param one_query boolean
---@param can gpu.Capabilities
---@return gpu.AttentionTile
local function plain_tile(sizes, half, one_query, can)
  local width = math.max(sizes.width, sizes.value_width)
  if one_query then return { rows = 1, keys = width <= (half and 128 or 64) and 128 or 64, stages = 3, warps = 8 } end
  if not half and sizes.demands and sizes.queries * sizes.sharing <= 8 then return { rows = 8, keys = 32 } end
  if not half then return width > 128 and { rows = 16, keys = 16 } or { rows = 32, keys = 32 } end
  if width > 128 then return { rows = 64, keys = 32 } end
  -- Without ldmatrix, reading keys is dear, so each warp takes more rows where its registers can hold their sums.
  local warps = not can.ldmatrix and can.mma_sync and width <= 64 and not sizes.demands and 4 or nil
  return { rows = sizes.queries <= 64 and 64 or 128, keys = 64, warps = warps }
end

-- Wide heads take fewer keys and then fewer rows, until two steps of k and v fit in shared memory beside q.
---@param tile gpu.AttentionTile
---@param sizes gpu.AttentionSizes
---@param dtype string
---@param room integer
local function shrink(tile, sizes, dtype, room)
  local function padded(width) return core.element_bytes[dtype] << math.ceil(math.log(width, 2)) end
  local key, value = padded(sizes.width), padded(sizes.value_width)
  local least = tile.rows > 1 and core.element_bytes[dtype] == 2 and 16 or 4 -- the tensor cores take 16
  for _, side in ipairs { "keys", "rows" } do
    while tile[side] > least and tile.rows * key + 2 * tile.keys * (key + value) > room do
      tile[side], tile.stages = tile[side] // 2, nil
    end
  end
end

-- The side that wastes the least on padding, if starting a tile costs as much as `start` more elements.
local function best_side(extent, sides, start)
  local best, least = nil, math.huge
  for _, side in ipairs(sides) do
    local cost = cdiv(extent, side) * (side + start)
    if cost < least then
      best, least = side, cost
    end
  end
  return best
end

-- A CPU multiplies even one query faster than it takes sums along rows. Its products go six rows at a time.
---@param sizes gpu.AttentionSizes
---@return gpu.AttentionTile
local function cpu_tile(sizes)
  if math.max(sizes.width, sizes.value_width) > 512 then return { rows = 16, keys = 16 } end
  local rows = sizes.queries * sizes.sharing
  -- With few rows, each step's start counts.
  local is_short = sizes.keys <= 128 or sizes.demands and sizes.demands.mask
  local keys = is_short and 128 or rows == 1 and sizes.keys > 1024 and not sizes.demands and 512 or 256
  if rows <= 12 then return { rows = rows <= 2 and rows or rows <= 4 and 4 or 12, keys = keys } end
  if rows <= 24 or sizes.queries <= 48 or sizes.demands then
    return { rows = rows <= 24 and 24 or sizes.queries <= 48 and 48 or 96, keys = 128 }
  end
  return { rows = best_side(sizes.queries, { 72, 96, 120 }, 12), keys = best_side(sizes.keys, { 96, 128, 160 }, 16) }
end

---@param id string
---@param dtype string
---@param sizes gpu.AttentionSizes
---@param has_length boolean
---@return gpu.AttentionPlan
local function choose(id, dtype, sizes, has_length)
  local device, half = operands.devices[id], dtype:find "f16" ~= nil
  local wgmma = device.capabilities.wgmma and half and math.max(sizes.width, sizes.value_width) <= WIDEST_USUAL
  -- The kernel for one query starts soonest, which counts if few keys are in use, but reads shared keys once a head.
  local one_query = sizes.queries == 1
    and id ~= "cpu"
    and not sizes.demands
    and (not half or sizes.sharing == 1 and (has_length or not wgmma))
  if wgmma and not one_query then return plans.make(sizes, "wgmma", quickest(sizes, device.multiprocessors)) end

  local tile = id == "cpu" and cpu_tile(sizes) or plain_tile(sizes, half, one_query, device.capabilities)
  if id ~= "cpu" and math.max(sizes.width, sizes.value_width) > WIDEST_USUAL then
    shrink(tile, sizes, dtype, device.capabilities.shared_memory)
  end
  local group = not one_query and 2 * sizes.queries <= tile.rows and sizes.sharing or 1
  local blocks = cdiv(sizes.queries * group, tile.rows) * sizes.heads // group * sizes.batch
  local band = sizes.demands and sizes.demands.band or 0
  local seen = band > 0 and math.min(band, sizes.keys) or sizes.keys
  local possible = seen // (id == "cpu" and SHORTEST_CPU_PART or SHORTEST_PART)
  local parts = possible > 2 and math.min(device.multiprocessors // blocks, possible, MOST_PARTS) or 1
  if not half then parts = math.max(parts, math.min(seen // LONGEST_SUM, MOST_PARTS)) end
  return plans.make(sizes, half and not one_query and id ~= "cpu" and "mma" or "fma", tile, group, math.max(parts, 1))
end

-- With a bundle, the tiles are those of the nearest sizes that it was recorded with.
---@param id string
---@param dtype string
---@param sizes gpu.AttentionSizes
---@param has_length boolean
---@return gpu.AttentionPlan
local function choose_as_bundled(id, dtype, sizes, has_length)
  local traits = { dtype, has_length, sizes.queries == 1 }
  local like = bundles.nearest(id, "attention", sizes, { "queries", "keys", "batch" }, traits)
  local model = choose(id, dtype, like, has_length)
  if like == sizes then return model end
  local plan = plans.make(sizes, model.unit, model.tile, model.group or 1, model.parts)
  plan.join.rows, plan.join.grid[1] = model.join.rows, cdiv(plan.all_rows, model.join.rows)
  return plan
end

-- Choosing takes longer than a small call does, so plans are kept.
---@type table<string, gpu.AttentionPlan>
local kept = {}
local kept_count = 0

---@param id string the device's
---@param dtype string
---@param shape integer[] of the result, which is not empty
---@param K integer[] the shape of the keys
---@param causal boolean
---@param has_length boolean
---@param demands gpu.AttentionDemands?
---@return gpu.AttentionPlan
function plans.choose(id, dtype, shape, K, causal, has_length, demands)
  local step = K[3] <= 2048 and 16 or 128 -- keys that grow from call to call need few plans
  local batch, heads, queries, keys = shape[1], shape[2], shape[3], (K[3] + step - 1) // step * step
  local flags = (causal and 1 or 0) | (has_length and 2 or 0)
  local key = string.pack("zzjjjjjjjB", id, dtype, batch, heads, queries, shape[4], K[2], keys, K[4], flags)
  if demands then
    flags = (demands.bias and 1 or 0) | (demands.mask and 2 or 0) | (demands.ragged and 4 or 0)
    key = key .. string.pack("jjBB", demands.band, demands.page, demands.bias_bytes, flags)
  end
  if kept[key] then return kept[key] end
  if kept_count == MOST_KEPT then
    kept, kept_count = {}, 0
  end
  local sizes = { batch = batch, heads = heads, sharing = heads // K[2], queries = queries, keys = keys }
  sizes.width, sizes.value_width, sizes.causal, sizes.demands = K[4], shape[4], causal, demands
  kept[key], kept_count = choose_as_bundled(id, dtype, sizes, has_length), kept_count + 1
  return kept[key]
end

return plans
