-- Runs an array program, fused or not, and keeps all that its calls let the host see.
--
-- A program defines a function and calls it. Its variables are globals, so that any line can be dropped or put in a
-- block, and their first letters say what they hold:
--   a, b, n   arguments: exact arrays, arrays that may take inexact values, and numbers
--   v         a result that is exact, in whatever order and precision it is computed
--   r         a result that depends on rounding
--   s         a view
-- Beside `gpu` it has these:
--   input(dtype, shape, seed, most?)    integers from -3 to 3, or from 1 to `most`. Equal arguments give the same array
--   call(f, ...)                        calls f under gpu.fuse. So do twice, captured (and launched twice) and streamed
--   fuse, aside                         gpu.fuse, and a stream
--   note(x)                             reads a value now
--   later(a)                            keeps an array, and reads it after the call
--   halved(a), copied(a)                launch a kernel on a matrix: in place, and into a new array
local Writer = require "fuzz.writer"
local gpu = require "gpu"
local script = {}

local POOL_SIZE = 10007
local TILE = { 8, 32 }

local pools = {}
local function filled(dtype, shape, seed, most)
  local info, key = Writer.dtypes[dtype], dtype .. (most or "")
  if not pools[key] then
    local wide = gpu.random(1, gpu.arange(POOL_SIZE, { device = "cpu" }))
    local low, high = most and 1 or (info.unsigned or dtype == "bool") and 0 or -3, most or dtype == "bool" and 1 or 3
    pools[key] = (wide * (high - low + 1) // 1 + low):astype(dtype):tobytes()
  end
  local size = Writer.size(shape)
  local bytes = pools[key]:rep((seed + size) // POOL_SIZE + 1):sub(seed * info.bytes + 1, (seed + size) * info.bytes)
  return gpu.frombytes(bytes, shape, dtype)
end

local halve = gpu.kernel(function(x)
  local at = { gpu.bid(1), gpu.bid(2) }
  x:store(at, (x:load(at, TILE) // 2):astype(x.dtype))
end, { name = "halve" })

local copy = gpu.kernel(function(to, from)
  local at = { gpu.bid(1), gpu.bid(2) }
  to:store(at, from:load(at, TILE))
end, { name = "copied" })

local function halved(x)
  halve:launch(x:tiles(TILE), x)
  return x
end

local function copied(x)
  local result = gpu.empty(x.shape, x.dtype)
  copy:launch(x:tiles(TILE), result, x)
  return result
end

function script.is_array(x) return type(x) == "userdata" end

-- Whether a kernel raised the error, so that it may come as late as the return.
function script.is_late(message) return message:find "%(in block " ~= nil end

-- A value as plain data. A stride along fewer than two elements means nothing.
local function observed(x)
  if not script.is_array(x) then return { value = x } end
  local readable, bytes = pcall(gpu.tobytes, x)
  if not readable then return { error = bytes } end
  local strides = Writer.map(x.shape, function(side, axis) return x.size > 0 and side > 1 and x.strides[axis] or 0 end)
  local form = ("%s %s with strides %s"):format(x.dtype, Writer.list(x.shape), Writer.list(strides))
  return { bytes = bytes, dtype = x.dtype, form = form }
end

local function flattened(values, list)
  for _, value in ipairs(values) do
    if type(value) == "table" then
      flattened(value, list)
    else
      list[#list + 1] = value
    end
  end
  return list
end

local function identity(f) return f end

local streams = setmetatable({}, {
  __index = function(streams, device)
    streams[device] = { gpu.stream(device), gpu.stream(device) }
    return streams[device]
  end,
})

-- The ways to call. Each gives the results of the last run in a list. A plain run has no graph or stream.
local ways = {}

function ways.call(_, f, ...) return { f(...) } end

function ways.twice(_, f, ...)
  f(...)
  return { f(...) }
end

function ways.captured(options, f, ...)
  if options.plain then return ways.twice(options, f, ...) end
  local arguments, results = { ... }, nil
  local graph <close> = gpu.capture(function() results = { f(table.unpack(arguments)) } end)
  graph:launch()
  graph:launch()
  return results
end

function ways.streamed(options, f, ...)
  if options.plain then return { f(...) } end
  return { streams[options.device][2]:run(f, ...) }
end

-- Gives a program's globals, and a list that gains { error =, seen = } with each call. The options are:
--   device
--   fused      whether gpu.fuse is used
--   plain      whether to do without graphs
--   probing    whether to look at every variable too, and at which arrays share memory. On a GPU that compiles kernels
function script.environment(options)
  local env, calls = { gpu = gpu, halved = halved, copied = copied, aside = streams[options.device][1] }, {}
  local inputs, seen, kept = {}, {}, {}
  local function see(what, x, may_end)
    seen[#seen + 1] = observed(x)
    seen[#seen].what, seen[#seen].may_end = what, may_end
  end
  local function see_all(what, values)
    for i, x in ipairs(values) do
      see(what:format(i), x)
    end
  end
  local function variables()
    local names = {}
    for name in pairs(env) do
      names[#names + 1] = name:match "^[vrsn]%d+$"
    end
    table.sort(names)
    return names
  end

  env.fuse = options.fused and gpu.fuse or identity
  function env.input(dtype, shape, seed, most)
    local key = ("%s %s %d %s"):format(dtype, Writer.list(shape), seed, most)
    if not inputs[key] then
      inputs[key] = filled(dtype, shape, seed, most)
      inputs[#inputs + 1] = inputs[key]
    end
    return inputs[key]
  end
  function env.note(x)
    local line = debug.getinfo(2, "l").currentline
    see("the value noted on line " .. line, x)
    if seen[#seen].error then error(table.remove(seen).error, 0) end
  end
  function env.later(x)
    kept[#kept + 1] = x
    if options.fused then pcall(function() x:keep() end) end -- it may have been freed
  end

  local function probe(results)
    for _, name in ipairs(variables()) do
      see(name, env[name], true)
    end
    for i, x in ipairs(results) do
      pcall(function() x:fill(x.dtype == "bool" or i % 3 + 1) end)
    end
    see_all("result %d, once all were filled in turn,", results)
    see_all("input %d, once the results were filled,", inputs)
  end

  local wrapped = {}
  for name, way in pairs(ways) do
    env[name] = function(f, ...)
      wrapped[f] = wrapped[f] or env.fuse(f)
      gpu.seed(#calls + 1)
      local ok, results = pcall(way, options, wrapped[f], ...)
      local waited, late = pcall(gpu.sync)
      calls[#calls + 1] = { error = not ok and tostring(results) or not waited and late or nil, seen = seen }
      results = ok and flattened(results, {}) or {}
      see_all("result %d", results)
      see_all("input %d", inputs)
      see_all("kept array %d", kept)
      see("the next random number", gpu.rand(1))
      if options.probing then probe(results) end
      for _, variable in ipairs(variables()) do
        env[variable] = nil
      end
      inputs, seen, kept = {}, {}, {}
    end
  end
  for name, value in pairs(_G) do
    env[name] = env[name] or value
  end
  gpu.use(options.device)
  return env, calls
end

-- Gives the list of calls. `globals` are more of those.
function script.run(source, options, globals)
  local env, calls = script.environment(options)
  for name, value in pairs(globals or {}) do
    env[name] = value
  end
  assert(load(source, "=script", "t", env))()
  return calls
end

return script
