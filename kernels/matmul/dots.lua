-- Plans the product of one row and columns that lie along K, as in a language model's decoding. That is bound by
-- reading b, which many small blocks with plain loads start soonest and share out best.
local core = require "gpu.core"

local BLOCK_BYTES, ROW_BYTES = 16 << 10, 2 << 10 -- of b in one step of a block, and the most in one of its rows
local SHORTEST_STEP = 64

---@param product gpu.Product
---@param units integer the device's multiprocessors
---@return gpu.MatmulPlan? plan nil for any other product
return function(product, units)
  local bytes = core.element_bytes[product.dtype]
  local is_wide_float = bytes > 1 and product.dtype:find "f"
  if product.m > 1 or not product.b_along_k or not is_wide_float or product.b_pitch % 16 ~= 0 then return nil end
  local depth = SHORTEST_STEP
  while depth < product.k and depth * bytes < ROW_BYTES do
    depth = 2 * depth
  end
  local rows = BLOCK_BYTES // (depth * bytes) >> (product.paired and 1 or 0)
  while rows > 1 and product.n * product.batch < 2 * units * rows do
    rows = rows // 2
  end
  if product.n * product.batch < units and product.k > 8 * depth then return nil end -- which wants split-K
  return { rows = rows, columns = 1, depth = depth, split_k = 1, transposed = true, dots = true, warps = 4, stages = 3 }
end
