-- Batches of small matrices, of which one block multiplies many.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"

local small = {}

local LEAST_BATCH = 256 -- fewer have a block each at once anyway
local LONGEST_SIDE, LARGEST_RESULT, LONGEST_SUM = 64, 1024, 256
local AREA, DEEPEST = 2048, 32 -- of the largest of a block's three tiles, and their side along K
local WARPS = 4

local function multiply(a, b, c, count, rows, columns, depth, is_deep, sums, tf32)
  local i, acc = gpu.bid(1), gpu.zeros({ count, rows, columns }, sums)
  local function step(k)
    local left, right = a:load({ i, 1, k }, { count, rows, depth }), b:load({ i, k, 1 }, { count, depth, columns })
    acc = gpu.mma(sums == "i64" and left:astype(sums) or left, right, acc, { tf32 = tf32 })
  end
  if is_deep then
    for k = 1, gpu.cdiv(a.shape[3], depth) do
      step(k)
    end
  else
    step(1)
  end
  c:store({ i, 1, 1 }, acc)
end

local kernel, cpu_kernel = gpu.kernel(multiply, { name = "small_matmul" }), cpu_tiles.kernels(multiply, "small_matmul")

---@param m integer
---@param n integer
---@param k integer
---@param batch integer
---@return boolean
function small.suits(m, n, k, batch)
  if batch < LEAST_BATCH or k == 0 or k > LONGEST_SUM or math.max(m, n) > LONGEST_SIDE then return false end
  return covering(m, 1, LONGEST_SIDE) * covering(n, 1, LONGEST_SIDE) <= LARGEST_RESULT
end

-- With one axis for the whole batch of `c`. That is a copy only where a view cannot be.
---@param x gpu.Array
---@param c gpu.Array
---@return gpu.Array
local function batched(x, c)
  local shape, own = c.shape, x.shape
  local batch = c.size // (shape[#shape - 1] * shape[#shape])
  shape[#shape - 1], shape[#shape] = own[#own - 1], own[#own]
  return core.regroup(x:broadcast(shape), { batch, own[#own - 1], own[#own] })
end

-- The operands have one dtype, and `c` is row-major.
---@param a gpu.Array
---@param b gpu.Array
---@param c gpu.Array
---@param sums string the accumulator's dtype
---@param tf32 boolean
function small.multiply(a, b, c, sums, tf32)
  if a.ndim ~= 3 or b.ndim ~= 3 or #a ~= #b then
    a, b, c = batched(a, c), batched(b, c), c:reshape { -1, a.shape[a.ndim - 1], b.shape[b.ndim] }
  end
  if c.device == "cpu" then -- which gains nothing from powers of two
    local m, n, k = c.shape[2], c.shape[3], math.min(a.shape[3], LONGEST_SIDE)
    local count = cpu_tiles.rest(#c, cpu_tiles.AREA, math.max(m * n, m * k, k * n))
    return cpu_kernel({ m, n, k }):launch(gpu.cdiv(#c, count), a, b, c, count, m, n, k, a.shape[3] > k, sums, tf32)
  end
  local rows, columns = covering(c.shape[2], 1, LONGEST_SIDE), covering(c.shape[3], 1, LONGEST_SIDE)
  local depth = covering(a.shape[3], 1, DEEPEST)
  local count = math.max(AREA // math.max(rows * columns, rows * depth, depth * columns), 1)
  local grid = { gpu.cdiv(#c, count), warps = WARPS }
  kernel:launch(grid, a, b, c, count, rows, columns, depth, a.shape[3] > depth, sums, tf32)
end

return small
