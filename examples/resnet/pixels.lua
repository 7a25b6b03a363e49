-- Prepares a photograph as the model's preprocessor_config.json says: a bicubic resize, its centre, and normalisation.
local gpu = require "gpu"

-- The matrix that resizes an axis of `from` elements to `to`, and keeps the middle `kept`. As in Pillow, the filter is
-- widened where it shrinks, so that no pixel is skipped.
local function resizing(from, to, kept)
  local centres = (gpu.arange(kept):unsqueeze(2) + ((to - kept) // 2 - 0.5)) * (from / to)
  local d = ((gpu.arange(from) - 0.5 - centres) / math.max(from / to, 1)):abs()
  local weights = gpu.where(d:lt(1), (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d:minimum(2) - 2) ^ 2)
  return weights / weights:sum(2)
end

local function as_bytes(x) return (x + 0.5):floor():clamp(0, 255) end

---@param photo gpu.Array {height, width, channels} from 0 to 1, in grey or colour, with or without alpha
---@param settings { size: integer|table, crop_pct: number?, image_mean: number[], image_std: number[] }
---@return gpu.Array pixels {size, size, 3}
return gpu.fuse(function(photo, settings)
  local height, width, channels = table.unpack(photo.shape)
  local size = type(settings.size) == "table" and settings.size.shortest_edge or settings.size
  local short, shortest = math.floor(size / (settings.crop_pct or 0.875)), math.min(height, width)
  local planes = (255 * photo:slice(3, 1, channels < 3 and 1 or 3)):permute { 3, 1, 2 }
  planes = as_bytes(gpu.matmul(planes, resizing(width, short * width // shortest, size):transpose()))
  planes = as_bytes(gpu.matmul(resizing(height, short * height // shortest, size), planes))
  return (planes:permute { 2, 3, 1 } / 255 - gpu.array(settings.image_mean)) / gpu.array(settings.image_std)
end)
