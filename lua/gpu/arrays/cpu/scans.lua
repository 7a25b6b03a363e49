-- Scans of large arrays on the CPU, where there are lines enough for a block to take its own from end to end.
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"
local tiles = require "gpu.arrays.cpu.tiles"

local FEW_STEPS, MOST_STEPS, LEAST_BLOCKS = 32, 512, 4

local kernel_for = tiles.kernels(function(outs, xs, how, shape, goes_on)
  how = lines.typed(how)
  local i, j = gpu.bid(1), gpu.bid(2)
  local function scanned(step)
    local loaded = {}
    for k, x in ipairs(xs) do
      loaded[k] = x:load({ i, step, j }, shape, { pad = 0 }):astype(how.dtypes[k])
    end
    return { gpu.scan(loaded, 2, how.combine, how.identities) }
  end
  local function stored(step, results)
    local totals = {}
    for k, tile in ipairs(results) do
      outs[k]:store({ i, step, j }, tile)
      totals[k] = tile:slice(2, shape[2], shape[2])
    end
    return totals
  end
  local totals = stored(1, scanned(1))
  if not goes_on then return end
  for step = 2, gpu.cdiv(xs[1].shape[2], shape[2]) do
    totals = stored(step, lines.combine(how, totals, scanned(step)))
  end
end, "scan")

-- On arrays of the shape {outer, length, inner}. Does nothing, and gives false, unless it suits.
---@param outs gpu.Array[]
---@param xs gpu.Array[]
---@param how gpu.Combiner
---@return boolean
return function(outs, xs, how)
  local outer, length, inner = table.unpack(xs[1].shape)
  local shape, grid = tiles.of_lines(outer, length, inner, tiles.AREA, tiles.widest_for(outer * inner) // 2)
  -- Blocks that share a line do twice the work.
  local is_few = grid[1] * grid[3] < math.min(LEAST_BLOCKS, gpu.cdiv(operands.devices.cpu.multiprocessors, 2))
  if grid[2] > (is_few and FEW_STEPS or MOST_STEPS) then return false end
  kernel_for(shape):launch({ grid[1], grid[3] }, outs, xs, how, shape, grid[2] > 1)
  return true
end
