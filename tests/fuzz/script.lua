-- Runs a generated script on a device, and compares what two runs left in their arrays.
--
-- Beside `gpu`, a script has these globals:
--   input(dtype, shape, seed)               an array of integers from -4 to 4, or from 0 if the dtype has no sign
--   wild(dtype, shape, seed)                one of any values: extremes, fractions, infinities and NaN
--   output(dtype, shape, seed, tolerance?)  like an input, and compared afterwards
local gpu = require "gpu"
local Writer = require "fuzz.writer"
local script = {}

-- Without them, no input is one, and an output that is one may be 0.
script.subnormals = true

local POOL_SIZE = 10007

local function wild_number(w, info)
  if info.kind == "float" then
    if w:chance(10) then
      local tiny = script.subnormals and 1e-40 or 1e-30
      return w:pick { 0.0, -0.0, 1 / 0, -1 / 0, 0 / 0, 0.5, -2.5, 65504.0, 2.0 ^ 31, -2.0 ^ 63, tiny }
    end
    return w:random(-1 << 28, 1 << 28)
      * (1 + 2.0 ^ -30)
      * 2.0 ^ (w:chance(85) and w:random(-30, -22) or w:random(-70, 50))
  end
  local edge = (1 << w:random(0, 63)) * w:pick { 1, -1 } + w:random(-1, 1)
  return w:pick { edge, w:random(-9, 9), w.state, w.state >> w:random(63) }
end

local pools = {}
local function pool_of(dtype, wild)
  local key, info = dtype .. tostring(wild), Writer.dtypes[dtype]
  if not pools[key] then
    local w, numbers = Writer.new(1), {}
    for i = 1, POOL_SIZE do
      numbers[i] = dtype == "bool" and w:random(0, 1)
        or wild and wild_number(w, info)
        or w:random(info.unsigned and 0 or -4, 4)
    end
    local wide = gpu.array(numbers, { dtype = wild and info.kind == "float" and "f64" or "i64", device = "cpu" })
    pools[key] = wide:astype(dtype):tobytes()
  end
  return pools[key], info.bytes
end

local function filled(dtype, shape, seed, wild)
  local pool, bytes = pool_of(dtype, wild)
  local size = Writer.size(shape)
  return gpu.frombytes(
    pool:rep((seed + size) // POOL_SIZE + 1):sub(seed * bytes + 1, (seed + size) * bytes),
    shape,
    dtype
  )
end

-- Gives { error =, outputs = }.
function script.run(source, device)
  local arrays, outputs = {}, {}
  local function keep(array)
    arrays[#arrays + 1] = array
    return array
  end
  local globals = {
    gpu = gpu,
    input = function(dtype, shape, seed) return keep(filled(dtype, shape, seed, false)) end,
    wild = function(dtype, shape, seed) return keep(filled(dtype, shape, seed, true)) end,
    output = function(dtype, shape, seed, tolerance)
      local array, line = keep(filled(dtype, shape, seed, false)), debug.getinfo(2, "l").currentline
      outputs[#outputs + 1] = { array = array, dtype = dtype, shape = shape, tolerance = tolerance or 0, line = line }
      return array
    end,
  }
  gpu.use(device)
  local ok, message = pcall(function()
    assert(load(source, "=script", "t", setmetatable(globals, { __index = _G })))()
    gpu.sync()
  end)
  local read, why = pcall(function()
    for _, output in ipairs(outputs) do
      output.bytes = output.array:tobytes()
    end
    for _, array in ipairs(arrays) do
      array:free()
    end
  end)
  return { error = not ok and message or not read and why or nil, lost = not read, outputs = outputs }
end

local function elements(output)
  gpu.use "cpu"
  return gpu.frombytes(output.bytes, Writer.size(output.shape), output.dtype):totable()
end

local function close(x, y, tolerance)
  return x == y
    or x ~= x and y ~= y
    or not script.subnormals and y == 0 and math.abs(x) < 2.0 ^ -126
    or tolerance > 0 and math.abs(x - y) <= tolerance * math.max(math.abs(x), 1e-4) and x - x == 0
end

local function coordinates(shape, number)
  local at = {}
  for axis = #shape, 1, -1 do
    at[axis], number = number % shape[axis] + 1, number // shape[axis]
  end
  return Writer.list(at)
end

-- How the second run differs from the first, or nil.
function script.difference(want, got)
  if want.error ~= got.error then return "error: " .. (got.error or "none, but expected " .. want.error) end
  for i, output in ipairs(want.outputs) do
    if output.bytes ~= got.outputs[i].bytes then
      local xs, ys, wrong, first = elements(output), elements(got.outputs[i]), 0, nil
      for at, x in ipairs(xs) do
        if not close(x, ys[at], output.tolerance) then
          wrong, first = wrong + 1, first or at
        end
      end
      if first then
        local format = "wrong: %d of %d elements of the array on line %d; at %s, %s and not %s"
        return format:format(wrong, #xs, output.line, coordinates(output.shape, first - 1), ys[first], xs[first])
      end
    end
  end
end

return script
