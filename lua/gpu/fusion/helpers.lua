-- What generated kernels call. A tile there has one axis for each of its group's, with a side of 1 where it repeats.
local gpu = require "gpu"
local order = require "gpu.tile.order"
local rows = require "gpu.arrays.rows"

local helpers = { better = order.better }

local LARGEST_MEAN <const> = 32 -- in deviations, as in gpu.layer_norm

-- The positions, from 1, of tile `index` along the one axis of `shape` that is not 1.
---@param index integer
---@param side integer
---@param shape integer[]
---@return Tile
function helpers.positions(index, side, shape) return (index - 1) * side + gpu.arange(side):reshape(shape) end

-- Whether those are at most `last`, tested in 32 bits.
---@param index integer
---@param side integer
---@param shape integer[]
---@param last integer
---@param run integer? a power of two that divides `side` and `last`, so that as many neighbours can share a test
---@return Tile
function helpers.up_to(index, side, shape, last, run)
  local count = math.max(math.min(last - (index - 1) * side, side), 0)
  local positions = gpu.arange(1, side, run or 1, "i32")
  if run then positions = positions:reshape({ side // run, 1 }):broadcast { side // run, run } end
  return positions:reshape(shape):le(gpu.astype(count, "i32"))
end

---@param name string
---@param indices Tile
---@param inside Tile|boolean
---@param length integer
---@return Tile
function helpers.checked(name, indices, inside, length)
  indices = indices:astype "i64"
  if inside and (indices < 1 or indices > length) then
    error(name .. ": an index is outside 1 to " .. length .. "; indices count from 1")
  end
  return indices
end

-- A step of argmin or argmax, in which the candidates come after the best so far. The first NaN beats all.
---@param op string
---@param best Tile
---@param place Tile
---@param candidates Tile
---@param places Tile
---@return Tile best, Tile place
function helpers.keep_better(op, best, place, candidates, places)
  local stays = (op == "argmin" and gpu.ge or gpu.le)(candidates, best) | best:ne(best)
  return gpu.where(stays, best, candidates), gpu.where(stays, place, places)
end

-- ---- Functions of whole rows, which lie along `axes`. The tile is of f32 or f64.

---@param x Tile
---@param inside Tile
---@param axes integer[]
---@return Tile
function helpers.softmax(x, inside, axes)
  x = gpu.where(inside, x, -math.huge)
  local greatest = x:max(axes)
  local powers = gpu.exp(x - gpu.where(greatest == -math.huge, 0, greatest))
  return powers * (1 / powers:sum(axes))
end

---@return Tile normal, Tile scale, Tile doubted
local function normalise(x, inside, axes, count, eps, centres)
  local mean = centres and gpu.where(inside, x, 0):sum(axes) / count
  if mean then x = x - mean end
  local square = gpu.where(inside, x * x, 0):sum(axes) / count + eps
  local scale, doubted = gpu.rsqrt(square), rows.is_out_of_range(square)
  return x * scale, scale, mean and doubted | (mean * mean):gt(square * LARGEST_MEAN ^ 2) or doubted
end

-- As in gpu.arrays.rows, a row whose squares are out of range, or whose mean hides its spread, is moved and scaled.
---@param x Tile
---@param inside Tile
---@param axes integer|integer[]
---@param count integer
---@param eps number
---@param centres boolean
---@return Tile normal, Tile scale by which each row has been multiplied
local function normalised(x, inside, axes, count, eps, centres)
  local normal, scale, doubted = normalise(x, inside, axes, count, eps, centres)
  if not doubted:any() then return normal, scale end
  x = centres and x / 2 - gpu.where(inside, x, -math.huge):max(axes) / 2 or x / 2
  local limit, size = x.dtype == "f64" and 2.0 ^ 1000 or 2.0 ^ 120, gpu.where(inside, x:abs(), 0):max(axes)
  local first = 1 / gpu.clamp(gpu.maximum(size, math.sqrt(math.abs(eps))), 1 / limit, limit)
  normal, scale = normalise(x * first, inside, axes, count, eps * first * first / 4, centres)
  return normal, scale * first / 2
end
helpers.normalised = normalised

---@param x Tile
---@param inside Tile
---@param axes integer[]
---@param count integer
---@param eps number
---@return Tile
function helpers.rms_norm(x, inside, axes, count, eps) return (normalised(x, inside, axes, count, eps, false)) end

---@param x Tile
---@param inside Tile
---@param axes integer[]
---@param count integer
---@param eps number
---@return Tile
function helpers.layer_norm(x, inside, axes, count, eps) return (normalised(x, inside, axes, count, eps, true)) end

return helpers
