-- Reductions of whole arrays. A block combines a few tiles along the axis; where that leaves several partial results
-- for each line, they are reduced in turn. The order is fixed by the shapes, so the same call gives the same bits.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"

local reductions = {}

local AREA = 4096
local BLOCKS, LEAST_STEPS, MOST_STEPS = 4096, 4, 64 -- a block takes more tiles once there would be more blocks

-- `lift` makes what is combined from the elements' positions along the axis and the loaded tiles.
local reduce = gpu.kernel(function(outs, xs, how, shape, steps, lift, divisor)
  local given, as_given = how, lift and how.lifts_as_given
  how = lines.typed(how)
  local i, part, j = gpu.bid(1), gpu.bid(2), gpu.bid(3)
  local totals = {}
  for k, dtype in ipairs(how.dtypes) do
    totals[k] = gpu.full(shape, how.identities[k], dtype)
  end
  for step = (part - 1) * steps + 1, math.min(part * steps, gpu.cdiv(xs[1].shape[2], shape[2])) do
    local tiles = {}
    for k, x in ipairs(xs) do
      local own = math.min(k, #how.dtypes)
      local dtype = as_given and x.dtype or how.dtypes[own]
      tiles[k] = lines.load(x, { i, step, j }, shape, dtype, how.identities[own])
    end
    if lift then tiles = { lift(lines.positions({ i, step, j }, shape, 2):broadcast(shape), table.unpack(tiles)) } end
    totals = lines.combine(how, totals, tiles)
  end
  totals = { gpu.reduce(totals, 2, how.combine, how.identities) }
  for k, out in pairs(outs) do
    out:store({ i, part, j }, lines.finished(given, totals, k, divisor):astype(out.dtype))
  end
end, { name = "reduce" })

local reduce_parts

-- From folded arrays into others whose middle extent is 1. A result with no array is dropped.
---@param outs table<integer, gpu.Array>
---@param xs gpu.Array[]
---@param how gpu.Combiner
---@param lift function?
---@param divisor integer?
local function reduce_folded(outs, xs, how, lift, divisor)
  local outer, _, inner = table.unpack(xs[1].shape)
  if outer * inner == 0 then return end
  local shape = lines.tile(xs[1], #how.dtypes == 1 and AREA or AREA // 2)
  local grid = lines.grid(xs[1], shape)
  local steps = math.min(math.max(grid[1] * grid[2] * grid[3] // BLOCKS, LEAST_STEPS), MOST_STEPS)
  grid[2] = math.max(gpu.cdiv(grid[2], steps), 1)
  if grid[2] == 1 then return reduce:launch(grid, outs, xs, how, shape, steps, lift, divisor) end
  reduce_parts(
    outs,
    { outer, grid[2], inner },
    xs[1].device,
    how,
    divisor,
    function(parts) reduce:launch(grid, parts, xs, how, shape, steps, lift, nil) end
  )
end

-- Has `fill` write partial results of this shape, and reduces those.
---@param outs table<integer, gpu.Array>
---@param shape integer[]
---@param device string
---@param how gpu.Combiner
---@param divisor integer?
---@param fill fun(parts: gpu.Array[])
function reduce_parts(outs, shape, device, how, divisor, fill)
  local parts = {}
  for k, dtype in ipairs(how.dtypes) do
    parts[k] = gpu.empty(shape, { dtype = dtype, device = device })
  end
  fill(parts)
  reduce_folded(outs, parts, how, nil, divisor)
  for _, part in ipairs(parts) do
    part:free()
  end
end

-- Which axes are named, and the order that brings them together, from position `first` on.
---@param name string
---@param axes (integer|integer[])?
---@param rank integer
---@return table<integer, boolean> named, integer[] order, integer first, integer last
local function gather_axes(name, axes, rank)
  local named, order, count = {}, {}, 0
  for _, axis in ipairs(type(axes) == "table" and axes or { axes }) do
    axis = core.check_axis(axis, rank)
    if named[axis] then operands.fail(name, "axis %d is named twice", axis) end
    named[axis] = true
  end
  local first
  for axis = 1, rank do
    named[axis] = named[axis] or axes == nil
    if named[axis] then
      first, count = first or axis, count + 1
    end
    table.insert(order, named[axis] and first + count - 1 or axis, axis)
  end
  return named, order, first or 1, (first or 1) + count - 1
end

---@class gpu.Reduction: gpu.Combiner
---@field lift function? see the kernel
---@field lifts_as_given boolean? `lift` takes elements in their own dtype
---@field beats (fun(a: Tile, b: Tile): Tile)? with `choose`, of argmin and argmax: whether a later a displaces b
---@field choose function? the reduction that finds the best value
---@field averages boolean?
---@field of_moments function? gives the result from the two sums that large/reductions.lua calls moments
---@field needs_elements boolean?

-- Into row-major arrays, by their place among what is combined.
---@param outs table<integer, gpu.Array>
---@param xs gpu.Array[]
---@param how gpu.Reduction
---@param plan gpu.ReductionPlan
local function reduce_large(outs, xs, how, plan)
  local large, divisor, targets = require "gpu.arrays.large.reductions", how.averages and plan.length or nil, {}
  local outer, count, inner = table.unpack(plan.parts)
  for k, out in pairs(outs) do
    targets[k] = plan.out_order and gpu.empty({ outer, 1, inner }, { dtype = out.dtype, device = out.device })
      or out:reshape { outer, 1, inner }
  end
  if count == 1 then
    large.launch(plan, targets, xs, how, divisor)
  else
    reduce_parts(
      targets,
      plan.parts,
      xs[1].device,
      how,
      divisor,
      function(parts) large.launch(plan, parts, xs, how, nil) end
    )
  end
  for k, out in pairs(plan.out_order and outs or {}) do
    out = out:reshape(plan.out_shape):permute(plan.out_order)
    out:copy(targets[k]:reshape(out.shape))
    targets[k]:free()
  end
end

-- The arrays have one shape. With no axis and no out=, the results are Lua values.
---@param name string
---@param xs gpu.Array[]
---@param axes (integer|integer[])?
---@param options table
---@param how gpu.Reduction its last results are the user's, as many as how.results has
---@return any ...
function reductions.run(name, xs, axes, options, how)
  local before, after, keep = xs[1].shape, {}, options.keep or options.keep == nil and axes ~= nil
  local named, order, first, last = gather_axes(name, axes, #before)
  for axis, extent in ipairs(before) do
    if keep or not named[axis] then after[#after + 1] = named[axis] and 1 or extent end
  end
  local length = 1
  for axis = first, last do
    length = length * before[order[axis]]
  end
  if length == 0 and how.needs_elements then
    operands.fail(name, "there is no element to choose from, since the shape is %s", operands.show_shape(before))
  end
  local outs, results, targets = operands.outs(name, options.out, #how.results), {}, {}
  for k, dtype in ipairs(how.results) do
    results[k] = operands.result(name, outs[k], after, dtype, table.unpack(xs))
    targets[#how.dtypes - #how.results + k] = results[k]
  end
  local plan = groups.pays(xs[1].size, xs[1]) and require("gpu.arrays.large.reductions").plan(xs, named, how)
  if plan then
    reduce_large(targets, xs, how, plan)
  elseif not (cpu_tiles.pay(xs[1].size, xs[1]) and require "gpu.arrays.cpu.reductions"(targets, xs, named, how)) then
    local folded = {}
    if axes == nil and #xs == 1 and not how.lift and xs[1].size > 0 then -- any order will do, so take that of memory
      folded[1] = lines.fold(select(3, core.align(xs[1])), 1, #before + 1)
    else
      for k, x in ipairs(xs) do
        folded[k] = lines.fold(x:permute(order), first, last)
      end
    end
    for k, target in pairs(targets) do
      targets[k] = target:reshape { #folded[1], 1, folded[1].shape[3] }
    end
    reduce_folded(targets, folded, how, how.lift, how.averages and length or nil)
  end
  for k, result in ipairs(results) do
    results[k] = operands.deliver(result, outs[k])
    if axes == nil and not keep and not outs[k] then
      results[k] = result:totable()
      result:free()
    end
  end
  return table.unpack(results)
end

-- ---- The named ones: each makes its description from the array's dtype

---@type table<string, fun(dtype: string): gpu.Reduction>
local NAMED = {}

function NAMED.sum(dtype)
  return lines.accumulating("sum", dtype) --[[@as gpu.Reduction]]
end
function NAMED.prod(dtype)
  return lines.accumulating("prod", dtype) --[[@as gpu.Reduction]]
end

function NAMED.mean(dtype)
  -- A sum of 64-bit integers could wrap.
  local how = NAMED.sum((dtype == "i64" or dtype == "u64") and "f32" or dtype)
  how.results, how.averages = { dtype == "f64" and "f64" or "f32" }, true
  return how
end

for name, identity in pairs { any = false, all = true } do
  local combine = identity and function(a, b) return a & b end or function(a, b) return a | b end
  NAMED[name] = function()
    return { combine = combine, identities = { identity }, dtypes = { "bool" }, results = { "bool" } }
  end
end

for name, worst in pairs { min = math.huge, max = -math.huge } do
  NAMED[name] = function(dtype)
    local held = dtype == "bool" and "u8" or dtype
    return {
      combine = name == "min" and gpu.minimum or gpu.maximum,
      identities = { (operands.is_float(dtype) or dtype == "u64") and worst or gpu.astype(worst, held) },
      dtypes = { operands.widened[held] or held },
      results = { dtype },
      needs_elements = true,
    }
  end

  local function numbered(positions, values) return values, positions end
  local no_better = name == "min" and gpu.ge or gpu.le
  local function beats(a, b) return ~no_better(a, b) & b:eq(b) end
  NAMED["arg" .. name] = function(dtype)
    local how = NAMED[name](dtype)
    how.combine, how.lift = require("gpu.tile.order").better["arg" .. name], numbered
    how.beats, how.choose = beats, gpu[name]
    how.identities[2], how.dtypes[2], how.results[1] = math.maxinteger, "i64", "i64"
    return how
  end
end

local function halves(_, x)
  x = x.dtype == "u64" and x or x:astype "i64"
  local low = x & 0xFFFFFFFF
  return ((x - low) // (1 << 32)):astype "i64", low:astype "i64"
end

---@type gpu.Reduction
local SUM_OF_HALVES = {
  lift = halves,
  lifts_as_given = true,
  combine = function(a_high, a_low, b_high, b_low)
    local low = a_low + b_low
    return a_high + b_high + (low >> 32), low & 0xFFFFFFFF
  end,
  identities = { 0, 0 },
  dtypes = { "i64", "i64" },
  results = { "i64", "i64" },
}

-- As a Lua float, with all of its digits. A sum that could wrap is taken in two halves.
---@param x gpu.Array of integers or bool
---@return number
local function mean_of_integers(x)
  if core.element_bytes[x.dtype] < 8 and x.size < 1 << 31 then return reductions.sum(x) / x.size end
  local high, low = reductions.run("mean", { x }, nil, {}, SUM_OF_HALVES)
  return (high * 2.0 ^ 32 + low) / x.size
end

local function add_both(a1, a2, b1, b2) return a1 + b1, a2 + b2 end

-- The sums of squared distances from the mean, from the sums of distances from another point and of their squares, as
-- tiles or arrays. From a line's first element, the two terms cancel by at most its length: f64 has bits to spare.
---@param share number 1 over that length
function reductions.centred(sums, squares, share) return gpu.maximum(squares - sums * sums * share, 0) end

local function spread_of_moments(how, sums, squares)
  local variance = (reductions.centred(sums, squares, how.share) * how.scale):astype "f32"
  return how.takes_root and variance:sqrt() or variance
end

-- The variances of a large array's lines, or their roots, as f32 and in one reading. Nil if the array gets no plan.
---@param x gpu.Array
---@param axes integer[]
---@param freedom number what the sums of squares are divided by
---@param takes_root boolean
---@return gpu.Array?
function reductions.spread(x, axes, freedom, takes_root)
  local how = { combine = add_both, identities = { 0, 0 }, dtypes = { "f64", "f64" }, results = { "f32" } }
  how.averages, how.of_moments, how.takes_root = true, spread_of_moments, takes_root
  local named = gather_axes("var", axes, x.ndim)
  local plan = groups.pays(x.size, x) and require("gpu.arrays.large.reductions").plan({ x }, named, how)
  if not plan then return nil end
  how.share, how.scale = 1 / plan.length, 1 / freedom
  return reductions.run("var", { x }, axes, {}, how)
end

-- As in gpu.max(a, 0) or gpu.max(a, b).
local function mistaken_for_elementwise(x, axis)
  return type(x) == "number" or core.is_array(axis) or type(axis) == "number" and (axis == 0 or axis % 1 ~= 0)
end

for name, describe in pairs(NAMED) do
  reductions[name] = function(x, axes, options)
    if (name == "min" or name == "max") and mistaken_for_elementwise(x, axes) then
      operands.fail(name, "it reduces an axis, and those count from 1: to choose between two, use gpu.%simum", name)
    end
    axes, options = operands.axis_and_options(axes, options, "keep, out")
    local gives_number = axes == nil and not options.keep and not options.out
    local is_float = operands.is_float(operands.array(name, x).dtype)
    if name == "mean" and gives_number and not is_float then return mean_of_integers(x) end
    return reductions.run(name, { x }, axes, options, describe(x.dtype))
  end
end

---@param arrays gpu.Array|gpu.Array[]
---@param axes (integer|integer[])?
---@param f function
---@param identities any
---@param options table?
---@return any ...
function reductions.reduce(arrays, axes, f, identities, options)
  arrays, identities = lines.together("reduce", arrays, identities)
  local how = lines.combiner(gpu.reduce, arrays, f, identities) --[[@as gpu.Reduction]]
  return reductions.run("reduce", arrays, axes, operands.options(options, "keep, out"), how)
end

return reductions
