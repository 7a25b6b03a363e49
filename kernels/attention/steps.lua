-- Which keys the blocks of the general kernel go through. Step j is for the j-th tile of keys.
local blocks = require "gpu.kernels.attention.blocks"
local gpu = require "gpu"

local steps = {}

---@class gpu.AttentionSteps
---@field TM integer the rows of a block
---@field TN integer the keys of a step
---@field group integer?
---@field queries integer
---@field keys integer that there is room for
---@field page integer the keys in a page, or 0 if they are not read from pages
---@field length gpu.Array? a count for each entry of the batch
---@field causal boolean
---@field window integer?
--- What lies past a length may be NaN, which a weight of 0 would not hide. So unless the keys are gathered, the last
--- tile is moved back to end with the last key.
---@field moves_last boolean

---@param walk gpu.AttentionSteps
function steps.keys_in_use(walk, b)
  if not walk.length then return walk.keys end
  return blocks.clamp_length(walk.length[b], walk.keys)
end

-- The first and the last key that a row sees, of `count`. The first may be below 1.
---@param walk gpu.AttentionSteps
function steps.seen_by(walk, count, row)
  local own = select(2, blocks.place_of(row, walk.group)) + count - walk.queries
  local last = walk.causal and own or walk.window and own + walk.window - 1
  return walk.window and own - walk.window + 1 or 1, last and math.min(last, count) or count
end

-- The first and the last step of the block's rows.
---@param walk gpu.AttentionSteps
function steps.range(walk, count)
  local first = steps.seen_by(walk, count, (gpu.bid(1) - 1) * walk.TM + 1)
  local _, last = steps.seen_by(walk, count, gpu.bid(1) * walk.TM)
  return math.max(first - 1, 0) // walk.TN + 1, gpu.cdiv(math.max(last, 0), walk.TN)
end

-- How many keys lie before the tile of step j. It is below 0 if that is moved back past the first.
---@param walk gpu.AttentionSteps
function steps.passed(walk, count, j)
  return walk.moves_last and math.min((j - 1) * walk.TN, count - walk.TN) or (j - 1) * walk.TN
end

return steps
