-- A forward transform along one axis. The others are this with a conjugate before it, after it, or both.
local common = require "gpu.library.common"
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local plans = require "gpu.fft.plans"
local tables = require "gpu.fft.tables"

local MOST_FOR_I32 = 1 << 29 -- elements; a convolution has up to four times as many
local MANY = 512 -- on the CPU, this many transforms fill any tile

-- An array of three axes, as a kernel takes it.
---@class fft.Operand
---@field array gpu.Array
---@field form "complex"|"real"|"pairs" in pairs, two real numbers in a row are the parts of a complex one
---@field sign number of the imaginary parts
---@field scale number of a result

---@class fft.Step
---@field kind "complex"|"real"|"hermitian" as in fft.Problem
---@field axis integer
---@field n integer
---@field is_inverse boolean
---@field scale number

---@param array gpu.Array
---@param in_pairs boolean
---@param sign number
---@param scale number
---@return fft.Operand
local function operand(array, in_pairs, sign, scale)
  local form = array.dtype:find "^c" and "complex" or in_pairs and "pairs" or "real"
  local outer, length, inner = table.unpack(array.shape)
  if form == "pairs" and tables.COMPLEX[array.dtype] and inner == 1 and length % 2 == 0 then
    -- If the strides and the address allow, one access moves both.
    local is_view, view = pcall(gpu.bitcast, array:reshape { outer, length // 2, 2 }, tables.COMPLEX[array.dtype])
    if is_view then
      array, form = view:reshape { outer, length // 2, 1 }, "complex"
    end
  end
  return { array = array, form = form, sign = sign, scale = scale }
end

---@param plan fft.Plan
---@param source fft.Operand
---@param target fft.Operand
local function run(plan, source, target)
  local outer, _, inner = table.unpack(target.array.shape)
  local placement = { dtype = tables.COMPLEX[plan.problem.dtype], device = plan.problem.device }
  for k, trip in ipairs(plan) do
    local to = k == #plan and target or operand(gpu.empty({ outer, trip.size, inner }, placement), false, 1.0, 1.0)
    local grid = { gpu.cdiv(outer * inner * (trip.columns or 1), trip.lines), warps = trip.warps }
    plan.kernel:launch(grid, trip, source, to, inner)
    if k > 1 then source.array:free() end
    source = to
  end
end

---@param x gpu.Array no longer along the axis than the step reads
---@param y gpu.Array row-major, apart from x, and not empty
---@param step fft.Step
return function(x, y, step)
  local shape, outer, inner = x.shape, 1, 1
  for axis, extent in ipairs(shape) do
    outer, inner = outer * (axis < step.axis and extent or 1), inner * (axis > step.axis and extent or 1)
  end
  x, y = common.reshaped(x, { outer, shape[step.axis], inner }), y:reshape { outer, -1, inner }
  local strides, is_cpu = x.strides, x.device == "cpu"
  local plan = plans.find {
    device = x.device,
    dtype = (y.dtype == "f64" or y.dtype == "c128") and "f64" or "f32",
    kind = step.kind,
    n = step.n,
    count = is_cpu and covering(math.min(outer * inner, MANY)) or 0,
    index = outer * inner * step.n < MOST_FOR_I32 and "i32" or "i64",
    has_inner = inner > 1,
    reads_across = outer * inner > 1 and math.abs(strides[inner > 1 and 3 or 1]) < math.abs(strides[2]),
  }
  local sign, is_real = step.is_inverse and -1.0 or 1.0, step.kind == "real"
  local source = operand(x, is_real and plan.halves, is_real and 1.0 or sign, 1.0)
  local scale = is_real and plan.halves and step.scale / 2 or step.scale
  local target = operand(y, plan.halves, step.kind == "hermitian" and 1.0 or sign, scale)
  if plan.has_run or is_cpu or #plan == 1 then return run(plan, source, target) end
  plan.has_run = true
  core.compiled_together(run, plan, source, target)
end
