-- Attention with a mask, a bias, a window, a length for each entry, pages or the logarithm of its sums. What a call
-- does not use is not compiled. The sums are kept as in kernels.lua.
local blocks = require "gpu.kernels.attention.blocks"
local gpu = require "gpu"
local kernels = require "gpu.kernels.attention.kernels"
local masks = require "gpu.kernels.attention.masks"
local operands = require "gpu.arrays.operands"
local pages = require "gpu.kernels.attention.pages"
local steps = require "gpu.kernels.attention.steps"

local LOG2E = 1 / math.log(2)
local LOWEST = { f32 = -0x1.fffffep127, f64 = -0x1.fffffffffffffp1023 } -- as a bias, these stand for a mask

---@class gpu.AttentionExtras
---@field pages gpu.Array?
---@field gathers boolean a page is no whole number of tiles
---@field mask gpu.PackedMask?
---@field bias gpu.Array? of rank 4. Without a group, an axis before the last may have extent 1, and then repeats
---@field same_rows boolean whether its third axis is such
---@field logsumexp gpu.Array? of {batch, heads, queries, 1}

-- Gives a function that loads the tile of step j from k or v, and whether it meets a page that does not exist.
---@param walk gpu.AttentionSteps
---@param extras gpu.AttentionExtras
local function find_keys(k, walk, extras, b, head, j, passed, first, count)
  local TN = walk.TN
  if extras.gathers then return pages.gatherer(extras.pages[b], k, head, j, TN, first, count) end
  local entry, before, strays = b, 0, false
  if extras.pages then
    entry, before, strays = pages.of_step(extras.pages[b], walk.page, k, j, TN)
  end
  local function load(array, width)
    return array[entry][head]:load_at({ passed - before + 1, 1 }, { TN, width }, { pad = 0 })
  end
  return load, strays
end

---@param walk gpu.AttentionSteps
---@param extras gpu.AttentionExtras
local function load_bias(walk, extras, b, passed)
  local bias = extras.bias --[[@as gpu.Array]]
  local TM, TN = walk.TM, walk.TN
  if walk.group then
    local head, query = blocks.place_of(blocks.rows_of_block(TM), walk.group)
    return bias[b]:gather({ head, query, passed + gpu.arange(TN) }, { pad = 0 })
  end
  local plane = bias[math.min(b, #bias)][math.min(gpu.bid(2), bias.shape[2])]
  if extras.same_rows then return plane:load_at({ 1, passed + 1 }, { 1, TN }, { pad = 0 }) end
  return plane:load_at({ (gpu.bid(1) - 1) * TM + 1, passed + 1 }, { TM, TN }, { pad = 0 })
end

-- A tile that is moved back starts anywhere, so its bias cannot be fetched ahead as the others' are.
local function add_bias(s, scale, walk, extras, b, start, passed)
  local usual = load_bias(walk, extras, b, start)
  if walk.moves_last and passed < start then return s * scale + load_bias(walk, extras, b, passed):astype(s.dtype) end
  return s * scale + usual:astype(s.dtype)
end

-- The weights are 2 ^ (late * early * score), where `early` is a factor that is not positive, or false. With a bias
-- they are e ^ (early * score + bias), since a bias might overflow in other units.
---@param walk gpu.AttentionSteps
---@param extras gpu.AttentionExtras
return gpu.kernel(function(q, k, v, out, parts, walk, extras, late, early, D, DV, lanes, fusion)
  local TM, TN, group, mask, sums = walk.TM, walk.TN, walk.group, extras.mask, operands.working_float(q)
  local b = blocks.share_of(0, parts)
  local count, lists = steps.keys_in_use(walk, b), mask and mask.lists
  local first_step, last_step = steps.range(walk, count)
  local step_count = math.max(last_step - first_step + 1, 0)
  local _, first, last = blocks.share_of(lists and math.min(masks.listed(mask, b, 1), step_count) or step_count, parts)
  local from, to = steps.seen_by(walk, count, blocks.rows_of_block(TM))
  local any_from, all_to = steps.seen_by(walk, count, (gpu.bid(1) - 1) * TM + 1)
  local all_from = steps.seen_by(walk, count, math.min(gpu.bid(1) * TM, walk.queries * (group or 1)))
  local head = group and gpu.bid(2) or blocks.divide(gpu.bid(2) - 1, (blocks.divide(q.shape[2], k.shape[2]))) + 1
  local queries, strays = blocks.load_queries(q[b], group, TM, D), false
  local top, total = gpu.full({ TM, 1 }, LOWEST[sums], sums), gpu.zeros({ TM, lanes }, sums)
  local acc = gpu.zeros({ TM, DV }, sums)
  for n = first, last do
    local j = lists and masks.listed(mask, b, 1 + n) or first_step + n - 1
    local start, passed = (j - 1) * TN, steps.passed(walk, count, j)
    local load, stray = find_keys(k, walk, extras, b, head, j, passed, any_from, count)
    local s = gpu.matmul(queries, load(k, D):transpose())
    if extras.bias then
      s = add_bias(s, early, walk, extras, b, start, passed)
    elseif early then
      s = s * early
    end
    if mask then s = gpu.where(masks.load(mask, b, j, TM, TN), s, -math.huge) end
    if (walk.window or walk.moves_last) and passed < math.max(all_from - 1, start) then
      s = gpu.where(gpu.arange(TN) > gpu.clamp(math.max(from - 1, start) - passed, 0, TN), s, -math.huge)
    end
    if passed + TN > all_to then s = gpu.where(gpu.arange(TN) <= gpu.clamp(to - passed, 0, TN), s, -math.huge) end
    local high = extras.bias and s:max(2) or s:max(2) * late
    local unit = extras.bias and LOG2E or 1
    local new = gpu.where(high - top <= kernels.HEADROOM / unit, top, high)
    local p, fade = gpu.exp2(extras.bias and (s - new) * unit or s * late - new), gpu.exp2((top - new) * unit)
    acc = gpu.mma(p:astype(v.dtype), load(v, DV), acc * fade)
    top, total = new, total * fade + blocks.partial_sums(p, lanes)
    if extras.pages then strays = stray | strays end
  end
  pages.check(strays)
  total = total:sum(2)
  if parts then return blocks.store_part(parts, top, total, acc) end
  blocks.store_result(out, group, total, acc, fusion)
  if not extras.logsumexp then return end
  blocks.store_logsumexp(extras.logsumexp, group, top, total, extras.bias and 1 or 1 / LOG2E)
end, { name = "attention_general" })
