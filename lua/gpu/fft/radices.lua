-- Factors a length into trips through memory, and each trip into passes. On a GPU the choice is the cheapest by a rough
-- count of instructions for each element.
local covering = require "gpu.arrays.covering"
local radices = {}

local LARGEST_RADIX, MOST_PASSES = 32, 4
local CPU_LINES = 512

local LEAST_THREADS, MOST_THREADS = 128, 1024
local SECTOR_BYTES, LINE_BYTES = 32, 128
local MEMORY_COST, TWIDDLE_COST, EXCHANGE_COST = 150, 8, 16

---@class fft.Block
---@field radices integer[]
---@field length integer their product
---@field lines integer
---@field warps integer?
---@field cost number?

---@class fft.Limits
---@field bytes integer of a complex number
---@field elements integer the most in a block

-- The prime factors that can be radices, and what is left of n.
---@param n integer
---@return integer[], integer
local function small_factors(n)
  local factors = {}
  for p = 2, LARGEST_RADIX do
    while n % p == 0 do
      factors[#factors + 1], n = p, n // p
    end
  end
  return factors, n
end

---@param n integer
---@return boolean
function radices.suffice(n) return select(2, small_factors(n)) == 1 end

local BUTTERFLY_COSTS = {}
for radix = 1, LARGEST_RADIX do
  BUTTERFLY_COSTS[radix] = 0
  for _, p in ipairs((small_factors(radix))) do
    BUTTERFLY_COSTS[radix] = BUTTERFLY_COSTS[radix] + (p == 2 and 3 or p + 3)
  end
end

-- ---- GPUs

-- The lines of a block, or nil if too few fit. Where memory runs across the lines, they must fill its sectors.
local function lines_for(size, fewest_lanes, across, limits)
  local lines = math.max(LEAST_THREADS // fewest_lanes, 1)
  if across then
    lines = math.max(lines, LINE_BYTES // limits.bytes)
    -- Half a cache line is worth more than a second block on the multiprocessor.
    if 2 * lines * size > limits.elements and lines == LINE_BYTES // limits.bytes then lines = lines // 2 end
    if lines * size > limits.elements then lines = lines // 2 end
    if lines * limits.bytes < SECTOR_BYTES then return nil end
  end
  return lines * size <= limits.elements and lines * fewest_lanes <= MOST_THREADS and lines or nil
end

---@param list integer[] the radices
---@param n integer their product
---@param reads_across boolean
---@param writes_across boolean
---@param limits fft.Limits
---@return fft.Block?
local function block_of(list, n, reads_across, writes_across, limits)
  local size, share = 1, covering(math.max(table.unpack(list))) -- of a line with its spare lanes; and a thread's part
  for _, radix in ipairs(list) do
    size = size * covering(radix)
  end
  local cost = MEMORY_COST + (#list - 1) * EXCHANGE_COST * size / n
  for k, radix in ipairs(list) do
    cost = cost + (BUTTERFLY_COSTS[radix] + (k > 1 and TWIDDLE_COST or 0)) * (size / covering(radix)) / (n / radix)
    -- Few lanes read or write scraps of cache lines.
    local ends = (k == 1 and not reads_across and 1 or 0) + (k == #list and not writes_across and 1 or 0)
    cost = cost + ends * LINE_BYTES / math.min(n // radix, LINE_BYTES // limits.bytes)
  end
  local across, fewest_lanes = reads_across or writes_across, size // share
  local lines = lines_for(size, fewest_lanes, across, limits)
  if not lines then return nil end
  -- With many registers, few warps hide the waits; and a block that is alone hides none.
  cost = cost + math.max(share * limits.bytes - 128, 0) * limits.bytes / 80
  if 2 * lines * size > limits.elements then cost = cost + MEMORY_COST / 4 end
  if across then cost = cost + MEMORY_COST * 0.1 * math.max(LINE_BYTES / (lines * limits.bytes) - 1, 0) end
  if lines * fewest_lanes == MOST_THREADS then cost = cost + MEMORY_COST / 4 end -- they have too few registers
  cost = cost + (math.max(table.unpack(list)) - list[1] / 2 - math.min(table.unpack(list))) / 64 -- to break ties
  return {
    radices = { table.unpack(list) },
    length = n,
    lines = lines,
    warps = lines * fewest_lanes // 32,
    cost = cost,
  }
end

-- The best way for one block to transform lines of n elements, if there is any.
---@param n integer
---@param reads_across boolean
---@param writes_across boolean
---@param limits fft.Limits
---@return fft.Block?
local function best_block(n, reads_across, writes_across, limits)
  local best, list = nil, {}
  local function consider(candidate)
    local block = block_of(candidate, n, reads_across, writes_across, limits)
    if block and not (best and best.cost <= block.cost) then best = block end
  end
  local function search(rest)
    if rest == 1 then return consider(list) end
    for radix = #list < MOST_PASSES and math.min(rest, LARGEST_RADIX) or 0, 2, -1 do
      if rest % radix == 0 then
        list[#list + 1] = radix
        search(rest // radix)
        list[#list] = nil
      end
    end
  end
  if n == 1 then consider { 1 } end
  if n > 1 and n <= limits.elements then search(n) end
  return best
end

---@param n integer
---@param reads_across boolean
---@param writes_across boolean
---@param limits fft.Limits
---@return fft.Block[]
function radices.for_gpu(n, reads_across, writes_across, limits)
  local whole = best_block(n, reads_across, writes_across, limits)
  if whole then return { whole } end
  local blocks, known = {}, { [1] = { cost = 0 } }
  for length = 2, limits.elements // 4 do
    blocks[#blocks + 1] = n % length == 0 and best_block(length, true, true, limits) or nil
  end
  local function cheapest(rest)
    if known[rest] then return known[rest] end
    known[rest] = { cost = math.huge }
    for _, block in ipairs(blocks) do
      local later = rest % block.length == 0 and cheapest(rest // block.length)
      if later and block.cost + later.cost <= known[rest].cost then
        known[rest] = { cost = block.cost + later.cost, block, table.unpack(later) }
      end
    end
    return known[rest]
  end
  local trips = cheapest(n)
  trips[1] = best_block(trips[1].length, true, writes_across, limits) or trips[1]
  return trips
end

-- ---- The CPU

-- Each pass is a trip, since an exchange within a tile costs as much.
---@param n integer
---@param count integer of transforms
---@return fft.Block[]
function radices.for_cpu(n, count)
  local factors, list, blocks = small_factors(n), { 1 }, {}
  for k = #factors, 1, -1 do
    local slot = 1
    while list[slot] and list[slot] * factors[k] > LARGEST_RADIX do
      slot = slot + 1
    end
    list[slot] = (list[slot] or 1) * factors[k]
  end
  for k, radix in ipairs(list) do
    blocks[k] = { radices = { radix }, length = radix, lines = math.min(covering(count * n // radix), CPU_LINES) }
  end
  return blocks
end

return radices
