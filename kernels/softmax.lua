-- gpu.softmax(x, {axis=, out=}?). A summary is the greatest element, and the sum of exp(x - that).
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local rows = require "gpu.arrays.rows"

local LOG2_E <const> = 1 / math.log(2)

---@param exp fun(x: Tile): Tile
---@return fun(x: gpu.Array, options: table?): gpu.Array
local function define(exp)
  -- A stretch of a row may be all -inf, and must then add 0.
  ---@return any
  local function scaled_exp(x, greatest) return exp(x - gpu.where(greatest == -math.huge, 0, greatest)) end
  return rows.define {
    name = "softmax",
    pad = -math.huge,
    identities = { -math.huge, 0 },
    summarize = function(tile)
      local greatest = tile:max(2)
      return greatest, scaled_exp(tile, greatest):sum(2)
    end,
    merge = function(a, a_sum, b, b_sum)
      local greatest = gpu.maximum(a, b)
      return greatest, a_sum * scaled_exp(a, greatest) + b_sum * scaled_exp(b, greatest)
    end,
    apply = function(tile, _, greatest, sum) return scaled_exp(tile, greatest) * (1 / sum) end,
  }
end

local on_cpu = define(function(x) return gpu.exp2(x * LOG2_E) end)
-- A square needs no subnormal result from exp2, which would cost a GPU three more instructions.
local on_gpu = define(function(x) return gpu.exp2(x * (LOG2_E / 2)) ^ 2 end)

return function(x, options)
  local along_rows = operands.array("softmax", x).device == "cpu" and on_cpu or on_gpu
  if type(options) == "number" then
    operands.fail("softmax", "the axis goes in its table of options: write { axis = %s }", options)
  end
  options = operands.options(options, "axis, out")
  local axis = options.axis ~= nil and core.check_axis(options.axis, x.ndim) or x.ndim
  if axis == x.ndim then return along_rows(x, { out = options.out }) end
  local swap = { table.unpack({ 1, 2, 3, 4, 5, 6, 7, 8 }, 1, x.ndim) }
  swap[axis], swap[x.ndim] = x.ndim, axis
  local result = operands.result("softmax", options.out, x.shape, operands.is_float(x.dtype) and x.dtype or "f32", x)
  along_rows(x:permute(swap), { out = result:permute(swap) })
  return operands.deliver(result, options.out)
end
