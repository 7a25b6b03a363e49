-- Random integers, permutations and choices, from the generator of gpu.rand.
local common = require "gpu.library.common"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local random = require "gpu.tile.random"
local search = require("gpu.library.searching").search
local sequences = require "gpu.arrays.sequences"

local drawing = {}

local TILE = 2048

-- The upper 64 bits of the product of two u64.
local function high_product(a, b)
  local a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
  local middle = a_high * b_low + (a_low * b_low >> 32)
  return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFFFFFF) >> 32)
end

-- A fraction of 128 random bits times the span, so that no span has a bias that could be seen. A span of 0 is 2^64.
local draw_integers = gpu.kernel(function(out, least, span, ...)
  local key, first = sequences.from_origin(...)
  local i = gpu.bid(1)
  local counters = first + (i - 1) * TILE + gpu.arange(TILE):astype "i64"
  local upper, lower = random.bits(key, counters), random.bits(key, ~counters)
  span = gpu.astype(span, "u64")
  local low = upper * span
  local offsets = high_product(upper, span) + (low + high_product(lower, span)):lt(low):astype "u64"
  out:store(i, (gpu.where(span:eq(0), upper, offsets):astype "i64" + least):astype(out.dtype))
end, { name = "randint" })

---@param name string
---@param placement any
---@return table
local function integer_placement(name, placement)
  local options = type(placement) == "string" and { dtype = placement } or operands.options(placement, "dtype, device")
  local dtype = options.dtype or "i64"
  if not gpu.isdtype(dtype, "integral") then
    operands.fail(name, "the dtype must be one of integers, not %s: convert the result with astype", dtype)
  end
  return { dtype = dtype, device = options.device }
end

---@param name string
---@param dtype string
---@param first integer
---@param last integer
local function check_range(name, dtype, first, last)
  local range = gpu.iinfo(dtype)
  if first < range.min or last > range.max and dtype ~= "u64" then
    operands.fail(name, "%s cannot hold all of %d to %d: ask for a wider dtype", dtype, first, last)
  end
end

function drawing.randint(first, last, shape, placement)
  if shape == nil then operands.fail("randint", "the shape is missing: write gpu.randint(first, last, shape)") end
  first = operands.integer("randint", first, "the first value")
  last, placement = common.at_least("randint", last, "the last value", first), integer_placement("randint", placement)
  check_range("randint", placement.dtype, first, last)
  local out = gpu.empty(shape, placement)
  draw_integers:launch(
    gpu.cdiv(out.size, TILE),
    out:reshape(out.size),
    first,
    last - first + 1,
    sequences.reserve(out.size)(out.device)
  )
  return out
end

function drawing.randperm(count, placement)
  count, placement = common.at_least("randperm", count, "the count", 0), integer_placement("randperm", placement)
  check_range("randperm", placement.dtype, 1, count)
  local keys = drawing.randint(math.mininteger, math.maxinteger, count, { device = placement.device })
  return gpu.empty(count, placement):copy(gpu.argsort(keys))
end

local function check_row(is_sound, positive, needed)
  if not is_sound then error "multinomial: the weights must be finite and not negative" end
  if positive == 0 then error "multinomial: a row has no weight above 0" end
  if positive < needed then
    error "multinomial: a row has too few weights above 0; without replace = true, each is drawn at most once"
  end
  return is_sound
end

function drawing.multinomial(weights, count, options)
  local name = "multinomial"
  count, options = operands.axis_and_options(count, options, "replace, out")
  local shape, placement = operands.array(name, weights).shape, { dtype = "f64", device = weights.device }
  local length = shape[#shape] or 0
  count = common.at_least(name, count or 1, "the count", 1)
  local needed = options.replace and 1 or count
  if length == 0 then operands.fail(name, "the shape %s has no weights to draw by", operands.show_shape(shape)) end
  if length < needed then
    operands.fail(
      name,
      "cannot draw %d from rows of %d: without replace = true, each is drawn at most once",
      count,
      length
    )
  end
  weights = common.as(weights, "f64")
  gpu.map(check_row, (weights:ge(0) & weights:lt(math.huge)):all(-1), weights:gt(0):sum(-1), needed):free()
  if not options.replace then
    -- The greatest keys are a draw without replacement (Efraimidis and Spirakis, 2006).
    local waits = 2 ^ -60 - gpu.log1p(-gpu.rand(shape, placement))
    return common.deliver(name, select(2, (weights:log() - gpu.log(waits)):topk(count)), options.out)
  end
  local ends = (weights / weights:max(-1)):cumsum(-1)
  shape[#shape] = 1
  local starts = gpu.arange(0, weights.size - 1, length, { device = weights.device }):reshape(shape)
  shape[#shape] = count
  local points = gpu.rand(shape, placement) * ends:slice(-1, -1)
  return common.deliver(name, search(common.flat(ends), length, points, starts, true), options.out)
end

return drawing
