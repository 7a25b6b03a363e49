-- Prepares a mask for the general kernel, which would be slowed by a byte for each score, and more by odd strides.
-- Each tile of it is packed into four words a row, and the steps whose tiles are all false are left out.
local blocks = require "gpu.kernels.attention.blocks"
local gpu = require "gpu"
local steps = require "gpu.kernels.attention.steps"

local masks = {}

local WORDS = 4 -- one for each thread that holds a part of a row of scores
local FEW_STEPS = 4 -- leaving some of these out would not pay for a launch
local LISTED_AT_ONCE = 256

-- The first three axes of its arrays are the grid's, backwards, but of extent 1 where nothing differs along them.
---@class gpu.PackedMask
---@field words gpu.Array then the words of each step
---@field lists gpu.Array? then the count of the steps to take, and those steps
---@field run integer how many neighbouring columns are in one word

-- The place of the block's entries in such an array.
local function own(array, b)
  return array[math.min(b, #array)][math.min(gpu.bid(2), array.shape[2])][math.min(gpu.bid(1), array.shape[3])]
end

-- TMA fetches rows of 128 bytes the fastest.
local function shape_of_words(TM) return TM % 8 == 0 and { TM // 8, 8 * WORDS } or { 1, TM * WORDS } end

-- The bit for each column, when a row is taken as {any, WORDS, run}.
local function bits_of(TN, run) return 1 << (gpu.arange(TN // WORDS, "u32") - 1):reshape { 1, -1, 1, run } end

local pack = gpu.kernel(function(mask, words, any, walk, run)
  local TM, TN, b, j = walk.TM, walk.TN, blocks.divide(gpu.bid(3) - 1, any.shape[4])
  b, j = b + 1, j + 1
  local passed = steps.passed(walk, steps.keys_in_use(walk, b), j)
  local tile
  if walk.group then
    local head, query = blocks.place_of(blocks.rows_of_block(TM), walk.group)
    tile = mask[b]:gather({ head, query, passed + gpu.arange(TN) }, { pad = false })
  elseif passed == (j - 1) * TN then
    tile = mask[b][gpu.bid(2)]:load({ gpu.bid(1), j }, { TM, TN }, { pad = false })
  else
    tile = mask[b][gpu.bid(2)]:load_at({ (gpu.bid(1) - 1) * TM + 1, passed + 1 }, { TM, TN }, { pad = false })
  end
  local bits = gpu.where(tile:reshape { TM, -1, WORDS, run }, bits_of(TN, run), 0)
  local packed = bits:reduce({ 2, 4 }, function(x, y) return x | y end, 0):reshape(shape_of_words(TM))
  own(words, b):store({ j, 1 }, packed)
  own(any, b)[j] = packed:ne(0):any()
end, { name = "attention_mask" })

local list = gpu.kernel(function(any, lists, walk)
  local b = gpu.bid(3)
  local first, last = steps.range(walk, steps.keys_in_use(walk, b))
  local listed, count = own(lists, b), 0
  for start = first, last, LISTED_AT_ONCE do
    local j = start - 1 + gpu.arange(LISTED_AT_ONCE)
    local taken = own(any, b):load_at(start, LISTED_AT_ONCE, { pad = false }) & (j <= last)
    listed:scatter(1 + count + taken:cumsum(), j:astype "i32", { mask = taken })
    count = count + taken:sum()
  end
  listed[1] = gpu.astype(count, "i32")
end, { name = "attention_steps" })

---@param mask gpu.Array of {batch, heads, queries, keys}, which is not empty
---@param walk gpu.AttentionSteps
---@param grid integer[] of the general kernel
---@return gpu.PackedMask
function masks.prepare(mask, walk, grid)
  local shape, strides, varies = mask.shape, mask.strides, {}
  for axis = 1, 3 do
    varies[axis] = shape[axis] > 1 and strides[axis] ~= 0
  end
  local batch, heads = (varies[1] or walk.length) and shape[1] or 1, varies[2] and grid[2] or 1
  local tiles, count = (varies[3] or walk.group and varies[2]) and grid[1] or 1, gpu.cdiv(walk.keys, walk.TN)
  local function empty(dtype, ...) return gpu.empty({ batch, heads, ... }, { dtype = dtype, device = mask.device }) end
  local rows, width = table.unpack(shape_of_words(walk.TM))
  local packed =
    { words = empty("u32", tiles, count * rows, width), run = mask.device == "cpu" and walk.TN // WORDS or 2 }
  local any <close> = empty("bool", tiles, count)
  pack:launch({ tiles, heads, batch * count, warps = 8 }, mask, packed.words, any, walk, packed.run)
  if count <= FEW_STEPS then return packed end
  tiles = (walk.causal or walk.window) and grid[1] or tiles
  packed.lists = empty("i32", tiles, 1 + count)
  list:launch({ tiles, heads, batch }, any, packed.lists, walk)
  return packed
end

-- In a kernel: entry n of the block's list.
---@param mask gpu.PackedMask
function masks.listed(mask, b, n) return own(mask.lists, b):gather(n, { pad = 0 }):astype "i64" end

-- In a kernel: the tile of step j.
---@param mask gpu.PackedMask
function masks.load(mask, b, j, TM, TN)
  local words = own(mask.words, b):load({ j, 1 }, shape_of_words(TM), { pad = 0 }):reshape { TM, 1, WORDS, 1 }
  return (words & bits_of(TN, mask.run)):ne(0):reshape { TM, TN }
end

return masks
