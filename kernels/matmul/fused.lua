-- Matrix products with what gpu.fuse joins to them. Whatever would be slower inside the product's kernel is launched
-- by itself.
local core = require "gpu.core"
local epilogue = require "gpu.kernels.epilogue"
local gpu = require "gpu"
local kernel = require "gpu.kernels.matmul.kernel"
local operands = require "gpu.arrays.operands"
local plans = require "gpu.kernels.matmul.plans"
local rows = require "gpu.arrays.rows"

local described, with_operands = epilogue.described, epilogue.with_operands

local FEWEST_STAGES = 3 -- that each of the products in one launch must have room for
local FEW_ROWS_ON_CPU = 12
local RESCALING = { f32 = 2.0 ^ 100, f64 = 2.0 ^ 600 } -- brings any square that is out of range into it

-- The arrays are matrices on one device, with any strides, and none is empty. No result overlaps an input, except that
-- it may be the very same view as an operand. An operand is a number, or an array that broadcasts to what it meets.
---@class gpu.FusedProduct
---@field a gpu.Array
---@field bs gpu.Array[] of one float dtype, which the left operand has too. With an epilogue, one or two of one shape
---@field outs gpu.Array[] with no epilogue, one for each of `bs`
---@field tf32 boolean?
---@field epilogue function? elementwise, from each product's sums and then the operands, to a value for each of `outs`
---@field operands (gpu.Array|number)[]?
---@field prologue function? elementwise, from `a` and its operands to the left operand
---@field prologue_operands (gpu.Array|number)[]?
---@field norm { weight: gpu.Array?, eps: number }? the left operand is gpu.rms_norm of `a`, after any prologue

-- ---- In the kernel

-- A norm's factor is applied to the sums, so that no load waits for it. As in gpu.rms_norm, a row whose squares are out
-- of range is done again, scaled.
local function normalised_row(fusion, row, depth, dot_products)
  local dtype, weight = row.dtype == "f64" and "f64" or "f32", fusion.norm.weight
  local function load(x, step) return x:load(step, depth, { pad = 0 }):astype(dtype) end
  local scale = 1.0
  while true do
    local sums, squares = dot_products(function(step)
      local x = load(row, step) * scale
      return weight and x * load(weight, step) or x, x * x
    end)
    local square = squares / #row + fusion.norm.eps * scale * scale
    if scale ~= 1 or not rows.is_out_of_range(square) then
      return { sums[1] * gpu.rsqrt(square), sums[2] and sums[2] * gpu.rsqrt(square) }
    end
    scale = square < 1 and RESCALING[dtype] or 1 / RESCALING[dtype]
  end
end

local function computed_row(fusion, row, depth, dot_products)
  return dot_products(function(step)
    local function load(x, _, repeats)
      if repeats then return x[1][1] end
      return x[1]:load(step, depth)
    end
    local x = fusion.prologue(with_operands({ row:load(step, depth) }, fusion.prologue_operands, load))
    return gpu.where(row:inside(step, depth), x, 0)
  end)
end

local function finish(fusion, outs, sums, load)
  return { fusion.epilogue(with_operands({ table.unpack(sums) }, fusion.operands, load, outs)) }
end

-- ---- On the host

-- Each product that lies beside others has loads of its own, which share the block's memory and cannot be multicast.
---@param plan gpu.MatmulPlan
---@param job gpu.FusedProduct
---@return boolean
local function suits_siblings(plan, job)
  if job.a.device == "cpu" then return #job.a <= FEW_ROWS_ON_CPU end
  if plan.dots then return true end
  local stage = (plan.rows + plan.columns) * plan.depth * core.element_bytes[job.bs[1].dtype]
  local joined = plan.split and plan.rows * plan.columns * 4 or 0
  local room = operands.devices[job.a.device].capabilities.shared_memory
  return (not plan.cluster or plan.cluster[1] * plan.cluster[2] == 1)
    and #job.bs * (FEWEST_STAGES * stage + joined) < room
end

-- How a job is run: by a kernel, or in the simpler jobs that `apart` names.
---@class gpu.FusedRecipe
---@field apart ("left"|"siblings"|"sums")?
---@field launch fun(a: gpu.Array, bs: gpu.Array[], cs: gpu.Array[], fusion: gpu.MatmulFusion)?
---@field rooms table<integer, function>? for copies of `bs`, and at 0 of `a`

---@param job gpu.FusedProduct
---@param in_place boolean
---@return gpu.FusedRecipe
local function new_recipe(job, in_place)
  local a, bs, has_left = job.a, job.bs, job.prologue or job.norm
  local product = plans.describe(a, bs[1], job.tf32 or false, 1, job.epilogue and #bs > 1)
  local dtype, shortest, widths, rooms = bs[1].dtype, math.min(#a, product.n), {}, {}
  local alike = true
  for n, b in ipairs(bs) do
    widths[job.epilogue and 1 or n], rooms[n] = b.shape[2], plans.room_for(b, dtype, 1, shortest)
    local own = plans.describe(a, b, false, 1)
    alike = alike and own.b_along_k == product.b_along_k and (own.b_pitch % 16 == 0) == (product.b_pitch % 16 == 0)
  end
  rooms[0] = not has_left and plans.room_for(a, dtype, 0, shortest) or nil
  if rooms[0] or rooms[1] then
    local a_copy <close>, b_copy = rooms[0] and rooms[0](a), rooms[1] and rooms[1](bs[1])
    local _ <close> = b_copy
    product = plans.describe(a_copy or a, b_copy or bs[1], product.tf32, 1, product.paired)
  end
  for n = 2, #widths do
    product.n = product.n + widths[n]
  end
  local plan = plans.launch_for(product, a.device, true)
  if has_left and not (plan.dots and alike and not (job.prologue and job.norm)) then return { apart = "left" } end
  if #widths > 1 and (plan.steps or not alike or not suits_siblings(plan, job)) then return { apart = "siblings" } end
  if plan.steps then return { apart = "sums" } end
  plan.overlap = plan.overlap and not in_place
  return { launch = kernel.fused(plan, #a, widths), rooms = rooms }
end

local recipes, recall = plans.memory()

---@param job gpu.FusedProduct
---@param changes table
---@return gpu.FusedProduct
local function without_left(job, changes)
  for _, key in ipairs { "a", "bs", "outs", "tf32", "epilogue", "operands" } do
    changes[key] = changes[key] or job[key]
  end
  return changes
end

---@param job gpu.FusedProduct
---@return gpu.Array
local function left_operand(job)
  local a = job.a
  local computed <close> = job.prologue
    and job.norm
    and gpu.map(job.prologue, a, table.unpack(job.prologue_operands or {}))
  if job.norm then return gpu.rms_norm(computed or a, job.norm.weight, job.norm.eps) end
  return gpu.map(job.prologue, a, table.unpack(job.prologue_operands or {}))
end

-- For a plan whose sums a second launch ends.
---@param job gpu.FusedProduct
local function finish_apart(job)
  if not job.epilogue then return gpu.matmul(job.a, job.bs[1], { out = job.outs[1], tf32 = job.tf32 }) end
  local values = {}
  for n, b in ipairs(job.bs) do
    local sums = gpu.empty({ #job.a, b.shape[2] }, { dtype = plans.summings[b.dtype].sums, device = b.device })
    values[n] = gpu.matmul(job.a, b, { out = sums, tf32 = job.tf32 })
  end
  table.move(job.operands or {}, 1, #(job.operands or {}), #values + 1, values)
  values[#values + 1] = { out = job.outs }
  gpu.map(job.epilogue, table.unpack(values))
  for n = 1, #job.bs do
    values[n]:free()
  end
end

---@param job gpu.FusedProduct
local function run(job)
  local a, bs = job.a, job.bs
  local fusion, in_place = { epilogue = job.epilogue, finish = job.epilogue and finish }, false
  if job.epilogue then
    fusion.operands, in_place = described(job.operands, job.outs)
  end
  local flags = (job.tf32 and 1 or 0) | (job.epilogue and 2 or 0) | (in_place and 4 or 0)
  flags = flags | (job.prologue and 8 or 0) | (job.norm and 16 or 0)
  local key = string.char(flags, #bs) .. core.layouts_key(a, table.unpack(bs)) .. a.device
  ---@type gpu.FusedRecipe
  local recipe = recipes[key] or recall(key, new_recipe, job, in_place)
  if recipe.apart == "left" then
    local computed <close> = left_operand(job)
    run(without_left(job, { a = computed }))
  elseif recipe.apart == "siblings" then
    for n, b in ipairs(bs) do
      run(without_left(job, { bs = { b }, outs = { job.outs[n] } }))
    end
  elseif recipe.apart == "sums" then
    finish_apart(job)
  else
    if job.norm then
      fusion.row, fusion.norm = normalised_row, job.norm
    elseif job.prologue then
      fusion.row, fusion.prologue = computed_row, job.prologue
      fusion.prologue_operands = described(job.prologue_operands, {})
    end
    local fitted = {}
    for n, b in ipairs(bs) do
      fitted[n] = plans.fitted(recipe.rooms[n], b)
    end
    recipe.launch(plans.fitted(recipe.rooms[0], a), fitted, job.outs, fusion)
  end
end

return run
