-- Arrays whose elements follow from their places: gpu.arange, gpu.rand and gpu.randn.
local core = require "gpu.core"
local gpu = require "gpu"
local normal_pair = require("gpu.tile.random").normal_pair

local sequences = {}

local TILE = 2048
local LONGEST_COUNTED = 1 << 22 -- of a range with fractions, step by step
local LONGEST_IN_LUA = 1 << 16 -- a range up to this long is made sooner than its kernel would compile

local count_up = gpu.kernel(function(out, first, step, exact)
  local i = gpu.bid(1)
  local places = (i - 1) * TILE - 1 + gpu.arange(TILE):astype "i64"
  out:store(i, (first + places:astype(exact) * step):astype(out.dtype))
end, { name = "arange" })

---@param placement gpu.Placement?
---@param dtype string
---@return gpu.Placement
local function with_default(placement, dtype)
  if type(placement) ~= "table" then return placement or dtype end
  local copy = { dtype = dtype }
  for key, value in pairs(placement) do
    copy[key] = value
  end
  return copy
end

-- The trips of Lua's `for`, from the quotient `steps`, which has been rounded.
---@return integer
local function count_trips(first, last, step, steps)
  local count = math.floor(math.max(steps, -1)) + 1
  local bound = step > 0 and math.floor(last) or math.ceil(last)
  if math.type(first) == "integer" and math.type(step) == "integer" and math.type(bound) == "integer" then
    if count > 0 then count = count + (bound - (first + (count - 1) * step)) // step end
  elseif
    steps < LONGEST_COUNTED
    and (first % 1 ~= 0 or step % 1 ~= 0)
    and last + step ~= last
    and first + step ~= first
  then
    count = 0
    for _ = first, last, step do -- its own sums are rounded too
      count = count + 1
    end
  end
  return math.max(count, 0)
end

-- gpu.arange(n, dtype?) or gpu.arange(first, last, step?, dtype?)
---@return gpu.Array
function sequences.arange(...)
  local bounds, placement = {}, nil
  for k = 1, select("#", ...) do
    local argument = select(k, ...)
    if type(argument) == "number" and k == #bounds + 1 and k <= 3 then
      bounds[k] = argument
    elseif argument ~= nil then
      if placement or type(argument) == "number" then bounds = {} end
      placement = argument
    end
  end
  if #bounds == 0 then error "gpu.arange takes a count, or the first and last values and a step, and then a dtype" end
  local first, last, step = #bounds == 1 and 1 or bounds[1], bounds[2] or bounds[1], bounds[3] or 1
  if step == 0 then error "the step of gpu.arange is 0" end
  local whole = math.type(first) == "integer" and math.type(step) == "integer"
  placement = with_default(placement, whole and "i64" or "f32")

  local steps = (last + 0.0 - first) / step
  if steps >= 2 ^ 48 or steps ~= steps then
    error(("the range from %s to %s by %s is too long"):format(first, last, step))
  end
  if steps < LONGEST_IN_LUA and first + step ~= first and last + step ~= last then
    local values = {}
    for value = first, last, step do
      values[#values + 1] = value
    end
    return gpu.empty(#values, placement):copy(values)
  end
  local out = gpu.empty(count_trips(first, last, step, steps), placement)
  if #out == 0 then return out end
  out[1], out[#out] = first, first + (#out - 1) * step -- refused if the dtype cannot hold them
  count_up:launch(gpu.cdiv(#out, TILE), out, first, step, whole and "i64" or "f64")
  return out
end

-- Counters follow from the elements' places, so the numbers depend on neither the device nor the tile size.
local generator = { seed = (os and os.time() or 0) ~ (tonumber(("%p"):format(sequences)) or 0) << 16, drawn = 0 }

-- Returns a function that takes back whatever is drawn or seeded from now on.
---@return function
function sequences.bookmark()
  local seed, drawn = generator.seed, generator.drawn
  return function()
    generator.seed, generator.drawn = seed, drawn
  end
end

-- A graph's numbers are frozen, so until it seeds, its draws count from an origin: an array of the key and a counter,
-- on each device that draws, which is set before each launch. A replay then draws what calling the function would.
local function from_origin(key, first, origin)
  if not origin then return key, first end
  return origin[1], origin[2] + first
end

local set_origin = gpu.kernel(function(origin, ...)
  origin[1], origin[2] = from_origin(...)
end, { name = "set_origin" })

local reserve

-- The generator in use. A graph that is being captured has its own, with no seed until the graph gives it one.
---@return { seed: integer?, drawn: integer, from_origins: integer?, origins: table<string, gpu.Array>? }
local function current()
  local notes = core.capturing()
  if not notes or notes.runs_once then return generator end
  if notes.generator then return notes.generator end
  local own = { drawn = 0, from_origins = 0, origins = {} }
  notes.generator = own
  function notes.before_launch()
    local start = reserve(own.from_origins)
    for device, origin in pairs(own.origins) do
      set_origin:launch(1, origin, start(device))
    end
    if not own.seed then return end
    local outer = current()
    outer.seed, outer.drawn = own.seed, own.drawn
  end
  return own
end

-- Takes `count` counters. Returns a function from a device to the arguments of from_origin.
---@param count integer
---@return fun(device: string): integer, integer, gpu.Array?
function reserve(count)
  local source = current()
  local key, first = source.seed, source.drawn
  source.drawn = first + count
  if key then
    return function() return key, first end
  end
  source.from_origins = source.drawn
  local origins = source.origins --[[@as table]]
  return function(device)
    -- With values from the start, since tuning runs the work that has been recorded so far.
    origins[device] = origins[device] or core.uncaptured(gpu.zeros, 2, { dtype = "i64", device = device })
    return 0, first, origins[device]
  end
end

sequences.reserve, sequences.from_origin = reserve, from_origin

---@param n integer
function sequences.seed(n)
  local whole = type(n) == "number" and math.tointeger(n)
  if not whole then error(("a seed must be an integer, not %s"):format(n)) end
  local source = current()
  source.seed, source.drawn = whole, 0
end

-- Gives the state from before the call.
---@param state gpu.Array?
---@return gpu.Array
function sequences.random_state(state)
  if core.capturing() then error "gpu.random_state cannot be used inside gpu.capture: call it between launches" end
  local before = gpu.array({ generator.seed, generator.drawn }, { dtype = "i64", device = "cpu" })
  if state == nil then return before end
  if not core.is_array(state) or state.dtype ~= "i64" or state.ndim ~= 1 or #state ~= 2 then
    error(("gpu.random_state takes the two i64 that it gave, not %s: a seed goes to gpu.seed"):format(core.show(state)))
  end
  generator.seed, generator.drawn = table.unpack(state:totable())
  return before
end

-- Of each float dtype: the steps from 0 to 1 that it holds exactly.
local STEPS = { f8e5m2 = 2 ^ 3, f8e4m3 = 2 ^ 4, bf16 = 2 ^ 8, f16 = 2 ^ 11, f32 = 2 ^ 24, f64 = 2 ^ 24 }

local function uniform(key, counters, dtype)
  local x = gpu.random(key, counters(1))
  if dtype == "f32" then return x end
  -- Down, since rounding to the nearest could give 1.
  x = gpu.floor(x * STEPS[dtype])
  if dtype == "f64" then x = x:astype "f64" + gpu.random(key, ~counters(1)) end
  return x / STEPS[dtype]
end

-- Two neighbours share the first one's counter.
local function normal(key, counters)
  local sine, cosine = normal_pair(key, counters(2):unsqueeze(2))
  return gpu.where(gpu.arange(2):eq(1), sine, cosine):reshape(TILE)
end

local draw = gpu.kernel(function(out, distribution, ...)
  local key, first = from_origin(...)
  local i = gpu.bid(1)
  local function counters(step) return first + (i - 1) * TILE + gpu.arange(1, TILE, step) end
  out:store(i, distribution(key, counters, out.dtype))
end, { name = "draw" })

---@param distribution function
---@return fun(shape: integer|integer[], placement: gpu.Placement?): gpu.Array
local function drawing(distribution)
  return function(...)
    local out = gpu.empty(...)
    if not STEPS[out.dtype] then
      error(("random arrays are of a float dtype, not %s: scale one, and convert it with astype"):format(out.dtype))
    end
    draw:launch(gpu.cdiv(out.size, TILE), out:reshape(out.size), distribution, reserve(out.size)(out.device))
    return out
  end
end

sequences.rand, sequences.randn = drawing(uniform), drawing(normal)

return sequences
