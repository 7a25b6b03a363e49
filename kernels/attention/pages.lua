-- Finds keys and values that lie in pages. A page that does not exist reads as zeros, and is an error if it is in use.
local blocks = require "gpu.kernels.attention.blocks"
local gpu = require "gpu"
local steps = require "gpu.kernels.attention.steps"

local pages = {}

local COPIED = 64 -- keys, by one block
local LONGEST_TILE = 256 -- of the general kernel

local function is_stray(page, pool) return (page < 1) | (page > #pool) end

-- In a kernel: fails if any of `strays` is true.
function pages.check(strays)
  assert(gpu.logical_not(strays), "attention: a page that is in use is out of range; pages count from 1")
end

-- In a kernel, for a tile of step j that lies in one page: that page, the keys before it, and whether it strays.
---@param list gpu.Array the pages of one entry
---@param size integer the keys in a page
function pages.of_step(list, size, pool, j, TN)
  local slot = (j - 1) // (gpu.constant(size) // TN) -- dividing by a constant is much faster
  local page = list:gather(slot + 1, { pad = 0 }):astype "i64"
  return page, slot * size, is_stray(page, pool)
end

-- In a kernel, for the tile of step j and pages of any size: a function that gathers it from a pool, with zeros for the
-- keys that are not from `first` to `last`; and which of the others stray.
---@param list gpu.Array the pages of one entry
function pages.gatherer(list, pool, head, j, TN, first, last)
  local size, start = gpu.constant(pool.shape[3]), (j - 1) * TN
  local function find(columns)
    local slot, row = blocks.divide(TN % size == 0 and columns - 1 or start + columns - 1, size)
    if TN % size == 0 then slot = slot + (j - 1) * (TN // size) end -- and the rest is the same in each step
    local used = (columns >= gpu.clamp(first - start, 0, TN + 1)) & (columns <= gpu.clamp(last - start, 0, TN))
    return list:gather(slot + 1, { pad = 0, mask = used }):astype "i64", row + 1, used
  end
  local page, row = find(gpu.arange(TN):unsqueeze(2))
  local checked, _, used = find(gpu.arange(TN)) -- so a thread has one of them, and not one for each of its rows
  local function gather(array, width) return array:gather({ page, head, row, gpu.arange(width) }, { pad = 0 }) end
  return gather, used & is_stray(checked, pool)
end

local copy = gpu.kernel(function(k, v, all_k, all_v, table, walk)
  local j, head, b = gpu.bid(1), gpu.bid(2), gpu.bid(3)
  local count = steps.keys_in_use(walk, b)
  local first = steps.seen_by(walk, count, 1)
  if (j - 1) * COPIED >= count or j * COPIED + LONGEST_TILE < first then return end
  local gather, strays = pages.gatherer(table[b], k, head, j, COPIED, first, count)
  all_k[b][head]:store({ j, 1 }, gather(k, k.shape[4]))
  all_v[b][head]:store({ j, 1 }, gather(v, v.shape[4]))
  pages.check(strays)
end, { name = "attention_pages" })

-- Copies the keys and values that the general kernel will read into arrays of {batch, heads, keys, width}.
---@param k gpu.Array
---@param v gpu.Array
---@param table gpu.Array
---@param walk gpu.AttentionSteps
---@return gpu.Array, gpu.Array
function pages.join(k, v, table, walk)
  local like, heads = { dtype = k.dtype, device = k.device }, k.shape[2]
  local all_k = gpu.empty({ #table, heads, walk.keys, k.shape[4] }, like)
  local all_v = gpu.empty({ #table, heads, walk.keys, v.shape[4] }, like)
  copy:launch({ gpu.cdiv(walk.keys, COPIED), heads, #table }, k, v, all_k, all_v, table, walk)
  return all_k, all_v
end

return pages
