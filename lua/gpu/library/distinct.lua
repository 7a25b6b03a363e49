-- The distinct elements of a long array, with no sort: each sets the bit that its key of 32 bits names, and the bits
-- are read back in order. Most data falls in few pages of that bitmap, and only those get a slot in memory. The device
-- finds out whether they fit, and the host learns that with the result's length.
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local order = require "gpu.tile.order"

local PAGE_BITS, WORD_BITS = 16, 11 -- those of a key that choose a bit in a page, and a word in it
local PAGES, WORDS = 1 << 32 - PAGE_BITS, 1 << WORD_BITS
local SLOTS = 6144 -- 48 MB: once the bitmap outgrows a GPU's second cache, sorting is faster
local TILE, READ = 1024, 512 -- the elements that a block takes, and that it gives at a time
local GLANCE, SAMPLE = 32, 1 << 16
local SKEW = 4 -- the fullest pages have several times the mean count of bits

-- How elements become keys in the same order, and back. They go by way of another dtype; if that has 64 bits, the keys
-- count from 2^31 below x's first element.
---@param x gpu.Array
---@param via string
---@return function to_keys
---@return function from_keys
local function coding(x, via)
  local base = gpu.astype(0, "u32")
  if order.key_bits(via) == 64 then
    base = order.key(x:load(1, 1):astype(via), false):clamp(1 << 31, gpu.astype(-1 << 31, "u64")) - (1 << 31)
  end
  local function to_keys(values) return (order.key(values:astype(via), false) - base):astype "u32" end
  return to_keys, function(keys) return order.value(keys + base, via):astype(x.dtype) end
end

---@return Tile
local function at(array, offsets) return groups.bounded(array):gather(groups.indices(offsets), { pad = 0 }) end

-- Writes to one place would queue up, so here and in set_bits, what is seen to be set is left alone. An element that
-- does not come back from its key, bit for bit, sets one more flag, which counts as too many pages.
local flag_pages = gpu.kernel(function(flags, part, x, via, keeps_nans)
  local to_keys, from_keys = coding(x, via)
  -- Integers whose first few lie too far apart, as hashes do, are not worth reading.
  local first = via:find "^[iu]32" and to_keys(x:load(1, GLANCE, { pad = x[1] })) >> PAGE_BITS
  if first and first:max() - first:min() >= SLOTS then
    if gpu.bid(1) == 1 then flags[PAGES + 1] = SLOTS + 1 end
    return
  end
  local values, bits = part:load(gpu.bid(1), TILE, { pad = x[1] }), "u" .. order.key_bits(x.dtype)
  local keys = to_keys(values)
  local back = from_keys(keys)
  local is_lost = via ~= "bool" and gpu.where(back:ne(back), keeps_nans, back:bitcast(bits):ne(values:bitcast(bits)))
  local pages = gpu.where(is_lost, PAGES, keys >> PAGE_BITS)
  local wanted = { mask = at(flags, pages):eq(0), outside = "drop" }
  flags:scatter(groups.indices(pages), gpu.where(is_lost, SLOTS + 1, 1), wanted)
end, { name = "flag_pages" })

-- `slots` has the running sums of the flags. Where the pages are too many, no slot is used.
local function slots_used(slots) return slots[PAGES + 1] <= SLOTS and slots[PAGES + 1] or 0 end

local clear_pages = gpu.kernel(function(bitmap, slots)
  if gpu.bid(1) <= slots_used(slots) then bitmap:store(gpu.bid(1), gpu.zeros(WORDS, "u32")) end
end, { name = "clear_pages" })

local set_bits = gpu.kernel(function(bitmap, part, x, via, slots)
  if slots_used(slots) == 0 then return end
  local keys = coding(x, via)(part:load(gpu.bid(1), TILE, { pad = x[1] }))
  local slot = at(slots, keys >> PAGE_BITS):astype "u32"
  local words, bits = (slot - 1) * WORDS + (keys >> 5 & WORDS - 1), 1 << (keys & 31)
  local wanted = { mask = (at(bitmap, words) & bits):eq(0), outside = "drop" }
  groups.bounded(bitmap):atomic_or(groups.indices(words), bits, wanted)
end, { name = "set_bits" })

local function add(a, b) return a + b end

-- Item n has, in each field of 2^n bits, the count of those that are set.
---@param words Tile of u32
---@return Tile[]
local function field_counts(words)
  local counts = { [0] = words }
  for n, mask in ipairs { 0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF } do
    counts[n] = (counts[n - 1] & mask) + (counts[n - 1] >> (1 << n - 1) & mask)
  end
  return counts
end

-- `before` gets the count of a page's bits before each word. `counts` gets that of them all, with a 1 in its high half,
-- so that one sum counts both bits and pages.
local count_bits = gpu.kernel(function(counts, before, bitmap, slots)
  local slot, count = gpu.bid(1), 0
  if slot <= slots_used(slots) then
    local own = field_counts(bitmap:load(slot, WORDS))[5]
    before:store(slot, (own:scan(1, add, 0) - own):astype "u16")
    count = own:reduce(1, add, 0):astype("i64")[1] + (1 << 32)
  end
  counts[slot] = count
end, { name = "count_bits" })

-- Each element of the result looks for its word, and then its bit, by halves. So neighbouring threads write
-- neighbouring elements, however full the page is. The blocks along the grid's first axis share a page.
local read_bits = gpu.kernel(function(out, ends, before, bitmap, slots, x, via)
  local slot, _, from_keys = gpu.bid(2), coding(x, via)
  out = out:slice(1, (ends:gather(slot - 1, { pad = 0 }) & 0xFFFFFFFF) + 1, ends[slot] & 0xFFFFFFFF)
  if #out <= (gpu.bid(1) - 1) * READ then return end
  local coarse = slots:slice(1, 256, PAGES, 256):load(1, PAGES // 256):lt(slot):sum()
  local page = 256 * coarse + slots:load(coarse + 1, 256):lt(slot):sum()
  for step = gpu.bid(1), gpu.cdiv(#out, READ), gpu.num_blocks(1) do
    local rank = gpu.astype((step - 1) * READ, "u32") + gpu.arange(0, READ - 1, 1, "u32")
    local word, bit = gpu.astype((slot - 1) * WORDS, "u32"), gpu.zeros(READ, "u32")
    for n in gpu.unroll(WORD_BITS - 1, 0, -1) do
      word = gpu.where(at(before, word + (1 << n)):le(rank), word + (1 << n), word)
    end
    local fields = field_counts(at(bitmap, word))
    rank = rank - at(before, word)
    for n in gpu.unroll(4, 0, -1) do
      local lower = fields[n] >> bit & (2 << n) - 1
      if lower <= rank then
        bit, rank = bit + (1 << n), rank - lower
      end
    end
    out:store(step, from_keys(gpu.astype(page << PAGE_BITS, "u32") + 32 * (word & WORDS - 1) + bit))
  end
end, { name = "read_bits" })

-- A sample goes first. Or else all the threads that start together would find the commonest places unset.
local function launch_twice(kernel, target, x, ...)
  for _, part in ipairs { x:slice(1, 1, -1, #x // SAMPLE | 1), x } do
    kernel:launch(gpu.cdiv(#part, TILE), target, part, x, ...)
  end
end

-- The dtype by way of which the elements may become keys. Those of 64 bits mostly show at a glance that there is none.
---@param x gpu.Array
---@return string?
local function way_of(x)
  if order.key_bits(x.dtype) < 64 then return x.dtype end
  local first, is_float = x:slice(1, 1, GLANCE):totable(), x.dtype == "f64"
  local are_narrow, are_near = is_float, true
  for _, value in ipairs(first) do
    are_narrow = are_narrow and (value ~= value or gpu.astype(value, "f32") == value)
    are_near = are_near and value % 1 == 0 and math.abs(value - first[1]) < 1 << 31
  end
  return are_narrow and "f32" or are_near and (is_float and "i64" or x.dtype) or nil
end

-- The distinct elements in order, or nil if they do not suit a bitmap.
---@param x gpu.Array of rank 1, not empty
---@param keeps_nans boolean each NaN is distinct
---@return gpu.Array?
return function(x, keeps_nans)
  ---@return gpu.Array
  local function empty(size, dtype) return gpu.empty(size, { dtype = dtype, device = x.device }) end
  local via = way_of(x)
  if not via then return nil end
  local flags <close> = gpu.zeros(PAGES + 1, { dtype = "i32", device = x.device })
  launch_twice(flag_pages, flags, x, via, keeps_nans)
  local slots <close> = flags:cumsum(1)
  local counts <close> = empty(SLOTS, "i64")
  local bitmap <close> = empty(SLOTS * WORDS, "u32")
  local before <close> = empty(SLOTS * WORDS, "u16")
  clear_pages:launch(SLOTS, bitmap, slots)
  launch_twice(set_bits, bitmap, x, via, slots)
  count_bits:launch(SLOTS, counts, before, bitmap, slots)
  local ends <close> = counts:cumsum(1)
  local both = ends[SLOTS]
  local pages, length = both >> 32, both & 0xFFFFFFFF
  if pages == 0 then return nil end
  local out = empty(length, x.dtype)
  read_bits:launch(
    { gpu.cdiv(SKEW * length, pages * READ), pages, warps = 4 },
    out,
    ends,
    before,
    bitmap,
    slots,
    x,
    via
  )
  return out
end
