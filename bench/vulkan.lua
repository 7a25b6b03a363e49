-- Times the same work on one NVIDIA GPU through CUDA and through Vulkan, for rows_vulkan.py.
--   gputile bench/vulkan.lua GROUP
-- Each line has a case's name and its two times in seconds, with tabs. A case is timed only if its results agree.
local gpu = require "gpu"
package.path = arg[0]:match "^(.-)[^/]*$" .. "../examples/?.lua;" .. package.path

local DEVICES = { "cuda:0", "vulkan:0" }
local SIDE, ROUNDS, RUNS, LAUNCHES = 8192, 3, 100, 500

local function random(shape, dtype) return gpu.randn(shape):astype(dtype or "f32") end

-- Makes its arrays on the device in use, and gives a function that queues the work and returns its result.
---@alias bench.VulkanJob fun(): fun(): gpu.Array

---@return bench.VulkanJob
local function on_matrices(dtype, side, work)
  return function()
    local a, b = random({ side, side }, dtype), random({ side, side }, dtype)
    local out = work(a, b)
    return function() return work(a, b, out) end
  end
end

-- Work that makes its own result is replayed as a graph, so that no time goes to collecting garbage.
local function replayed(work)
  local result
  local graph = gpu.capture(function() result = work() end)
  return function()
    graph:launch()
    return result
  end
end

---@return bench.VulkanJob
local function on_rows(dtype, work)
  return function()
    local x, weight = random({ SIDE, SIDE }, dtype), random(SIDE, dtype)
    return replayed(function() return work(x, weight) end)
  end
end

---@return bench.VulkanJob
local function attention(width)
  return function()
    local shape = { 4, 16, 4096, width }
    local q, k, v = random(shape, "f16"), random(shape, "f16"), random(shape, "f16")
    return replayed(function() return gpu.attention(q, k, v) end)
  end
end

local function stencil()
  local reaction = require "simulation.reaction"
  local field = reaction.start(4096)
  local out = field:clone()
  return function()
    reaction.step(field, out)
    return out
  end
end

-- A decoding step in the shape of Llama 3.2 1B, with 512 tokens in the cache.
local function llama()
  local function matrix(rows, columns) return (gpu.randn { rows, columns } / columns ^ 0.5):astype "bf16" end
  local ones, layers, frequencies = gpu.ones(2048, "bf16"), {}, {}
  for i = 1, 16 do
    local layer = { norm1 = ones, norm2 = ones, q = matrix(2048, 2048), k = matrix(512, 2048), v = matrix(512, 2048) }
    layer.mix, layer.gate, layer.up = matrix(2048, 2048), matrix(8192, 2048), matrix(8192, 2048)
    layers[i], layer.down = layer, matrix(2048, 8192)
    collectgarbage()
  end
  for i = 1, 32 do
    frequencies[i] = 500000 ^ ((1 - i) / 32)
  end
  local tokens = matrix(128256, 2048)
  local weights = { tokens = tokens, head = tokens, layers = layers, norm = ones, epsilon = 1e-5 }
  weights.frequencies = frequencies
  local model = require("llama.model").new(weights, 1024)
  for i = 1, #layers do
    model.keys[i]:copy(gpu.randn(model.keys[i].shape))
    model.values[i]:copy(gpu.randn(model.values[i].shape))
  end
  local id, position = gpu.array({ 7 }, "i64"), gpu.array({ 512 }, "i64")
  return replayed(function() return model:step(id, position) end)
end

local function launch()
  local fill, a = gpu.kernel(function(x) x:store(1, gpu.arange(256)) end), gpu.zeros(256)
  return function()
    fill:launch(1, a)
    return a
  end
end

-- The processor's time for one call, in runs that are short enough for a driver's queue.
local function host_seconds(run)
  local spent = 0
  for _ = 1, RUNS do
    gpu.sync()
    local start = os.clock()
    for _ = 1, LAUNCHES do
      run()
    end
    spent = spent + os.clock() - start
  end
  return spent / (RUNS * LAUNCHES)
end

local function plus(x, y) return x + y end
local function add(a, b, out) return gpu.map(plus, a, b, { out = out }) end
local function matmul(a, b, out) return gpu.matmul(a, b, { out = out }) end
local swiglu = gpu.fuse(function(x, weight) return x * gpu.sigmoid(x) * weight end)

local GROUPS = {
  memory = {
    { "add, f32", on_matrices("f32", SIDE, add) },
    { "add, bf16", on_matrices("bf16", SIDE, add) },
    { "tanh, f32", on_rows("f32", function(x) return x:tanh() end) },
    { "transpose, f32", on_rows("f32", function(x) return x:transpose():clone() end) },
    { "sum of rows, f32", on_rows("f32", function(x) return x:sum(2) end) },
    { "sum of columns, f32", on_rows("f32", function(x) return x:sum(1) end) },
    { "cumsum of all, f32", on_rows("f32", function(x) return x:cumsum() end) },
    { "softmax, f32", on_rows("f32", function(x) return gpu.softmax(x) end) },
    { "softmax, f16", on_rows("f16", function(x) return gpu.softmax(x) end) },
    { "layer norm, bf16", on_rows("bf16", function(x, weight) return gpu.layer_norm(x, weight, weight) end) },
    { "fused SwiGLU, bf16", on_rows("bf16", swiglu) },
    { "stencil, f32", stencil },
  },
  products = {
    { "matmul 4096, f16", on_matrices("f16", 4096, matmul) },
    { "matmul 4096, bf16", on_matrices("bf16", 4096, matmul) },
    { "matmul 4096, f32", on_matrices("f32", 4096, matmul) },
    { "attention 64, f16", attention(64) },
    { "attention 128, f16", attention(128) },
  },
  llama = {
    { "Llama's step, bf16", llama },
  },
  launch = {
    { "launch, on the host", launch, timer = host_seconds },
    { "launch, on the device", launch },
  },
}

local function measure(case)
  local runs, results, seconds = {}, {}, { math.huge, math.huge }
  for i, device in ipairs(DEVICES) do
    gpu.use(device)
    gpu.seed(1)
    runs[i] = case[2]()
    results[i] = runs[i]():to(DEVICES[1])
  end
  gpu.use(DEVICES[1])
  local expected, got = results[1]:astype "f32", results[2]:astype "f32"
  local off = (got - expected):abs():max() / expected:abs():max()
  if off ~= off or off > (results[1].dtype == "f32" and 1e-4 or 3e-2) then
    error(("%s: the results differ by %g"):format(case[1], off), 0)
  end
  for _ = 1, ROUNDS do
    for i, device in ipairs(DEVICES) do
      gpu.use(device)
      seconds[i] = math.min(seconds[i], (case.timer or gpu.time)(runs[i]))
    end
  end
  return table.unpack(seconds)
end

for _, case in ipairs(assert(GROUPS[arg[1]], "the argument must be memory, products, llama or launch")) do
  print(case[1], measure(case))
  io.flush()
  collectgarbage()
end
