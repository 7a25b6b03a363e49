-- What rounding may do to a program's results.
--
-- Fusion may keep more bits and add in another order. That cannot change a result that is a small whole number, made of
-- such, so a run checks that each `v` is one. Each `r` gets noise well above its rounding error in three more runs, and
-- how far an array then moves is its tolerance. What depends on no `r` does not move, and must be equal.
local Writer = require "fuzz.writer"
local gpu = require "gpu"
local script = require "fuzz.fusion.script"
local rounding = {}

local GREATEST = 2 ^ 20 -- so that partial sums stay exact in f32
local GREATEST_INEXACT = 1e4
local NOISE = { f64 = 2 ^ -34, f32 = 2 ^ -16, f16 = 2 ^ -9, bf16 = 2 ^ -6 } -- as a share of the greatest element
local MARGIN = 4

local function is_float(x) return script.is_array(x) and Writer.dtypes[x.dtype].kind == "float" end

local function greatest(f, ...)
  local values <close> = gpu.map(f, ...)
  return values.size > 0 and values:max() or 0
end

local function magnitude(x) return gpu.abs(gpu.astype(x, "f64")) end

-- An infinity or NaN can be exact only where it is no overflow.
local function whole_magnitude(x, overflows)
  local size = magnitude(x)
  if size ~= size or size == math.huge then return size:astype("bool"):astype "f64" * overflows end
  return gpu.where(size == size // 1, size, math.huge)
end

-- From half of `whole` on, a half could have been rounded away.
local function is_exact(x, ...)
  local limit = GREATEST
  for _, operand in ipairs { ... } do
    if is_float(operand) then limit = math.min(limit, Writer.dtypes[operand.dtype].whole / 2) end
  end
  local overflows = x.dtype == "f16" or x.dtype:find "f8"
  return greatest(whole_magnitude, x, overflows and GREATEST or 0.0) < limit
end

-- Whether the value that a line has just assigned is what its name says.
function rounding.holds(line, env)
  local name, class = line:match "^%s*(([vr])%d+) ="
  local x = env[name]
  if not script.is_array(x) then return true end
  if class == "r" then return NOISE[x.dtype] and greatest(magnitude, x) < GREATEST_INEXACT end
  if not is_float(x) then return true end
  if line:find "astype" or line:find ":copy" then return is_exact(x) end -- these always round
  local operands = { x }
  for operand in (line:find "out =" and line or ""):gmatch "%f[%w][avs]%d+" do
    operands[#operands + 1] = env[operand] -- the result passes through their dtype
  end
  return is_exact(x, table.unpack(operands))
end

-- Runs on the CPU, and calls `after(line, env)` after each line that computes. Lines keep their numbers.
local function run_watched(source, probing, after)
  local lines = {}
  local watched = source:gsub("%f[^\n] +[vr]%d+ = [^\n]*", function(line)
    lines[#lines + 1] = line
    return ("%s; after(%d, _ENV)"):format(line, #lines)
  end)
  local globals = { after = function(number, env) after(lines[number], env) end }
  return script.run(watched, { device = "cpu", plain = true, probing = probing }, globals)
end

local function shaken(x, amount, direction, counter)
  return x + amount * (direction ~= 0 and direction or 2 * gpu.random(1, counter) - 1)
end

local function run_noisy(source, probing, direction)
  local finite, count = true, 0
  local calls = run_watched(source, probing, function(line, env)
    local x = env[line:match "^%s*(r%d+)"]
    if not x then return end
    finite = finite and rounding.holds(line, env)
    if not finite then return end
    local amount = NOISE[x.dtype] * math.max(1, greatest(magnitude, x))
    gpu.map(shaken, x, amount, direction, (gpu.arange(x.size) + count):reshape(x.shape), { out = x })
    count = count + x.size
  end)
  return finite and calls
end

local function distance(x, y)
  x, y = gpu.astype(x, "f64"), gpu.astype(y, "f64")
  return gpu.where(x == y or x ~= x and y ~= y, 0, gpu.where(x ~= x or y ~= y, math.huge, gpu.abs(x - y)))
end

-- Of two observed arrays of one form: how far they are apart, where, and the elements there.
function rounding.distance(a, b)
  if a.bytes == b.bytes then return 0 end
  local size, placement = #a.bytes // Writer.dtypes[a.dtype].bytes, { dtype = a.dtype, device = "cpu" }
  local x <close>, y = gpu.frombytes(a.bytes, size, placement), gpu.frombytes(b.bytes, size, placement)
  local distances <close> = Writer.dtypes[a.dtype].kind == "float" and gpu.map(distance, x, y) or x:ne(y):astype "f32"
  local at = distances:argmax()
  return distances[at], at, x[at], y[at]
end

-- The calls of a plain run on the CPU, with a `tolerance` for each array seen. Nil if the program breaks the rules.
function rounding.reference(source, probing)
  local holds = true
  local calls = run_watched(source, probing, function(line, env) holds = holds and rounding.holds(line, env) end)
  if not holds then return nil end
  for direction = -1, source:find "r%d+ =" and 1 or -2 do
    local noisy = run_noisy(source, probing, direction)
    if not noisy then return nil end
    for i, call in ipairs(calls) do
      for k, want in ipairs(call.seen) do
        local moved = noisy[i].seen[k]
        if want.bytes then want.tolerance = math.max(want.tolerance or 0, MARGIN * rounding.distance(want, moved)) end
      end
    end
  end
  return calls
end

return rounding
