-- take and take_along of large arrays on the CPU.
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local tiles = require "gpu.arrays.cpu.tiles"

local LONG_ROW = 1024

local function check(along, x)
  if (along - 1):astype("u64"):max():ge(gpu.astype(x.shape[2], "u64")) then
    error("take: an index is outside 1 to " .. x.shape[2] .. "; indices count from 1")
  end
end

local by_rows_for = tiles.kernels(function(out, x, indices, shape)
  local along = indices[gpu.bid(2)]:astype "i64"
  check(along, x)
  out[gpu.bid(3)][gpu.bid(2)]:store(gpu.bid(1), x[gpu.bid(3)][along]:load(gpu.bid(1), shape))
end, "take")

local kernel_for = tiles.kernels(function(out, x, indices, shape)
  local index = { gpu.bid(1), gpu.bid(2), gpu.bid(3) }
  local along = indices.ndim == 1 and indices:load(index[2], shape[2], { pad = 1 }):reshape { 1, shape[2], 1 }
    or indices:load(index, shape, { pad = 1 })
  along = along:astype "i64"
  check(along, x)
  out:store(index, x:gather({ lines.positions(index, shape, 1), along, lines.positions(index, shape, 3) }, { pad = 0 }))
end, "take")

-- On arrays of the shape {outer, length, inner}. Indices of rank 1 serve every line.
---@param out gpu.Array
---@param x gpu.Array
---@param indices gpu.Array
local function take_folded(out, x, indices)
  local outer, count, inner = table.unpack(out.shape)
  if indices.ndim == 1 and inner >= LONG_ROW then
    local side = tiles.side(inner, 4 * tiles.AREA)
    return by_rows_for({ side }):launch({ gpu.cdiv(inner, side), count, outer }, out, x, indices, { side })
  end
  -- Rows go from array to array, so that only their offsets need room in the cache.
  local row = indices.ndim > 1 and 1 or inner > 1 and inner or outer > 1 and count or 1
  local area = math.max(tiles.power_within(math.min(row, 16)) // 2, 1) * tiles.AREA
  local shape, grid = tiles.of_lines(outer, count, inner, area, LONG_ROW)
  -- Indices are read where they lie only if their rows are long, or have no padding.
  if indices.ndim > 1 and inner <= LONG_ROW then
    shape[3], shape[2] = inner, inner == 1 and count <= LONG_ROW and count or shape[2]
  end
  if outer > 1 and out.strides[1] < out.strides[2] then -- only rows with one pitch are written in place
    shape[1], shape[2] = tiles.rest(outer, area, shape[3]), 1
    grid[1], grid[2] = gpu.cdiv(outer, shape[1]), count
  end
  kernel_for(shape):launch(grid, out, x, indices, shape)
end

-- If the axes are out of order, either x or the result has to be rearranged, and it is the smaller.
---@param out gpu.Array that folds in place
---@param x gpu.Array
---@param indices gpu.Array of the result's shape, or of rank 1 to serve every line
---@param axis integer
local function take(out, x, indices, axis)
  if indices.ndim == 1 and out.size < x.size and not lines.folds_in_place(x, axis) then
    local order, strides, place = {}, x.strides, axis
    for k = 1, x.ndim do
      order[k] = k
    end
    table.sort(order, function(a, b) return math.abs(strides[a]) > math.abs(strides[b]) end)
    for k, own in ipairs(order) do
      if own == axis then place = k end
    end
    if lines.folds_in_place(x:permute(order), place) then
      local target = out:permute(order)
      if order[x.ndim] == x.ndim and lines.folds_in_place(target, place) then
        return take(target, x:permute(order), indices, place)
      end
      local taken <close> = gpu.empty(target.shape, { dtype = x.dtype, device = "cpu" })
      take(taken, x:permute(order), indices, place)
      target:copy(taken)
      return
    end
  end
  x = lines.fold(x, axis, axis)
  take_folded(out:reshape { #x, -1, x.shape[3] }, x, indices.ndim > 1 and lines.fold(indices, axis, axis) or indices)
end

return take
