-- Finds the quickest way to run 16-bit attention with wgmma, by a model of its time in microseconds that was fitted to
-- measurements on Hopper.
local gpu = require "gpu"

local cdiv, max, min = gpu.cdiv, math.max, math.min

---@class gpu.TimedTile: gpu.AttentionTile
---@field step number the time of a step along the keys, at the greatest width
---@field ends number that of a job's start and end
---@field resident integer? how many blocks a multiprocessor runs at once
---@field spare boolean? it is for when a page or a bias rules out longer steps, and its times are extrapolated

-- By the greatest width that they suit.
---@type table<integer, gpu.TimedTile[]>
local TILES = {
  [64] = {
    { rows = 128, keys = 128, step = 1.15, ends = 1.34 },
    { rows = 128, keys = 176, step = 1.49, ends = 1.49 },
    { rows = 128, keys = 96, step = 0.96, ends = 1.3 },
    { rows = 128, keys = 64, step = 0.77, ends = 1.26, spare = true },
    { rows = 64, keys = 128, step = 0.84, ends = 1.23 },
    { rows = 64, keys = 64, step = 0.58, ends = 1.0, stages = 2, resident = 3 },
  },
  [128] = {
    { rows = 128, keys = 128, step = 1.54, ends = 1.83 },
    { rows = 128, keys = 96, step = 1.25, ends = 1.6 },
    { rows = 128, keys = 64, step = 0.96, ends = 1.45, spare = true },
    { rows = 64, keys = 128, step = 1.07, ends = 1.6 },
    { rows = 64, keys = 64, step = 0.71, ends = 1.22, stages = 2, resident = 2 },
  },
  [256] = {
    { rows = 128, keys = 64, step = 1.28, ends = 2.58 },
    { rows = 64, keys = 64, step = 0.89, ends = 1.8 },
  },
}
local BY_WIDTH = 0.36 -- the share of those times that falls with the width, for a block that runs alone
local CROWDING = 0.31 -- what each further block on a multiprocessor adds to them
local RAGGED_CROWDING = 0.44 -- the same, if rows of keys end inside a sector of memory
local PACKING, PACKED_ELEMENT = 1.05, 2e-4 -- what gathering and scattering adds to a job, and for each element
local UNEVEN = 0.42 -- of a job, by which the last block ends late if jobs differ in length
local JOIN = 3.32 -- the launch that ends split-K
local BYTES, JOINED_BYTES = 3.35e6, 2.07e6 -- in a microsecond: of the operands and the result, and of the parts
local MOST_PARTS = 256
-- These two are not fitted.
local IN_USE = 0.6 -- the share of the keys that is expected to lie within lengths that differ
local ROOM = 224 << 10 -- in shared memory, for the queries and two stages

-- The most keys that a block of so many queries goes through.
---@param sizes gpu.AttentionSizes
---@param queries integer
---@return integer
local function keys_seen(sizes, queries)
  local band = sizes.demands and sizes.demands.band or 0
  return band > 0 and min(band + min(queries, sizes.queries) - 1, sizes.keys) or sizes.keys
end

-- A mask or a bias takes the room of one block, unless the rows are packed and so are not staged.
---@param sizes gpu.AttentionSizes
---@param tile gpu.TimedTile
---@param group integer
---@return integer
local function resident_of(sizes, tile, group)
  local is_crowded = sizes.demands and (sizes.demands.mask or sizes.demands.bias) and group == 1
  return tile.resident and tile.resident - (is_crowded and 1 or 0) or 1
end

-- Of two things that overlap, though not perfectly.
local function longer(x, y) return (x ^ 6 + y ^ 6) ^ (1 / 6) end

---@param sizes gpu.AttentionSizes
---@param units integer multiprocessors
---@param tile gpu.TimedTile
---@param scale number of the tile's times, at this width
---@param group integer
---@param parts integer
---@param jobs integer
---@return number
local function time_of(sizes, units, tile, scale, group, parts, jobs)
  local batch, rows, resident = sizes.batch, sizes.heads * sizes.queries, resident_of(sizes, tile, group)
  local keys = keys_seen(sizes, cdiv(tile.rows, group))
  local ragged = sizes.demands and sizes.demands.ragged and keys == sizes.keys
  local read = sizes.heads // sizes.sharing * keys_seen(sizes, sizes.queries) * (ragged and IN_USE or 1)
  local memory = 2 * batch * (sizes.width + sizes.value_width) * (rows + read) / BYTES
  local join = parts > 1 and JOIN + 4 * parts * batch * rows * sizes.value_width / JOINED_BYTES or 0
  local elements = min(sizes.queries * group, tile.rows) * sizes.value_width
  local packing = group > 1 and PACKING + PACKED_ELEMENT * elements or 0
  local crowding = sizes.width % 16 == 0 and CROWDING or RAGGED_CROWDING
  local function job(seen, together)
    local alone = (tile.ends + cdiv(cdiv(seen, tile.keys), parts) * tile.step) * scale + packing
    return alone * (1 + crowding * (min(cdiv(together, units), resident) - 1))
  end
  local wave = units * resident
  if ragged then
    -- The longest jobs cannot be started first, so one of them may come last.
    local longest, usual = job(keys, jobs), job(math.ceil(keys * IN_USE), jobs)
    return longer(longest + max(jobs / wave - 1, 0) * usual, memory) + join
  elseif sizes.causal and 2 * keys > sizes.keys then
    local earlier = max(sizes.keys - sizes.queries, 0) // 128 * 128 -- without what `keys` was rounded up by
    local first_sees = min(earlier + cdiv(tile.rows, group), keys)
    local longest, shortest = job(keys, jobs), job(first_sees, jobs)
    local shared_out = jobs > wave and (jobs / wave + UNEVEN) * (longest + shortest) / 2 or 0
    return longer(max(longest, shared_out), memory) + join
  end
  local function time_of_wave(count) return count > 0 and longer(job(keys, count), memory * count / jobs) or 0 end
  return jobs // wave * time_of_wave(wave) + time_of_wave(jobs % wave) + join
end

-- The quickest split of the keys for one tile and group.
---@return number time, integer parts
local function best_split(sizes, units, tile, scale, group)
  local jobs = cdiv(sizes.queries * group, tile.rows) * (sizes.heads // group) * sizes.batch
  local steps, wave =
    max(cdiv(keys_seen(sizes, cdiv(tile.rows, group)), tile.keys), 1), units * resident_of(sizes, tile, group)
  local least, best = time_of(sizes, units, tile, scale, group, 1, jobs), 1
  for _, wanted in ipairs { 2, 3, units // (2 * jobs), units // jobs, wave // jobs, 2 * wave // jobs } do
    local parts = wanted > 1 and cdiv(steps, cdiv(steps, min(wanted, MOST_PARTS))) or 1 -- no part is empty
    local time = parts > 1 and time_of(sizes, units, tile, scale, group, parts, jobs * parts) or least
    if time < least then
      least, best = time, parts
    end
  end
  return least, best
end

-- Whether the general kernel can use a tile for what is demanded of it.
---@param sizes gpu.AttentionSizes
---@param tile gpu.TimedTile
---@param class integer
---@return boolean
local function suits(sizes, tile, class)
  local demands = sizes.demands
  if not demands then return not tile.spare end
  if tile.rows == 64 and tile.keys == 64 then return true end
  if demands.page % tile.keys ~= 0 and tile.keys ~= 64 then return false end
  if (demands.mask or demands.bias or demands.band > 0) and tile.keys % 64 ~= 0 then return false end
  local stage = 4 * class * tile.keys + tile.rows * (demands.bias_bytes * tile.keys + (demands.mask and 16 or 0))
  return 2 * class * tile.rows + 2 * stage <= ROOM
end

---@param sizes gpu.AttentionSizes
---@param units integer multiprocessors
---@return gpu.AttentionTile tile, integer group, integer parts
return function(sizes, units)
  local widest, widths = max(sizes.width, sizes.value_width), cdiv(sizes.width + sizes.value_width, 32) * 32
  local class = widest <= 64 and 64 or widest <= 128 and 128 or 256
  local least, best_tile, best_group, best_parts = math.huge, TILES[class][1], 1, 1
  -- Heads that share their keys read them once if all their queries fit one small tile, which the model does not see.
  local all_rows = sizes.queries * sizes.sharing
  local has_scores = sizes.demands and (sizes.demands.bias or sizes.demands.mask) -- which packed rows would gather
  local groups = (sizes.sharing == 1 or all_rows <= 64) and { sizes.sharing }
    or { 1, all_rows < 1 << 31 and not has_scores and sizes.sharing or nil }
  for _, tile in ipairs(TILES[class]) do
    local scale = tile.resident and 1 or 1 - BY_WIDTH * (1 - widths / (2 * class))
    -- Tiles that are out of step with a causal mask's diagonal cross it twice, which costs more than they save.
    local in_step = tile.rows % tile.keys == 0 or tile.keys % tile.rows == 0 or sizes.keys <= tile.keys
    for _, group in ipairs((in_step or not sizes.causal) and suits(sizes, tile, class) and groups or {}) do
      local time, parts = best_split(sizes, units, tile, scale, group)
      if time < least then
        least, best_tile, best_group, best_parts = time, tile, group, parts
      end
    end
  end
  return best_tile, best_group, best_parts
end
