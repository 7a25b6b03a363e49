-- The kernels that are measured. Each function takes a config and arrays, and returns a job.
local gpu = require "gpu"
local jobs = {}

---@class bench.Config
---@field [integer] integer the tile's sides
---@field warps? integer
---@field stages? integer
---@field cluster? integer[]

---@class bench.Job
---@field launch fun()
---@field compile? fun(arch: string): table

---@param config bench.Config
---@param grid table
---@return bench.Job
local function job(kernel, config, grid, ...)
  local args = { ... }
  grid.warps, grid.stages, grid.cluster = config.warps, config.stages, config.cluster
  return {
    launch = function() kernel:launch(grid, table.unpack(args)) end,
    compile = function(arch)
      local target = { arch, warps = config.warps, stages = config.stages, cluster = config.cluster }
      return kernel:compile(target, table.unpack(args))
    end,
  }
end

---A job with a block for each tile of the matrix `out`.
---@param config bench.Config
local function tiled(kernel, config, out, ...)
  return job(kernel, config, { gpu.cdiv(out.shape[1], config[1]), gpu.cdiv(out.shape[2], config[2]) }, ...)
end

---A job with a block for each tile of queries.
---@param config bench.Config
local function by_queries(kernel, config, q, ...)
  return job(kernel, config, { gpu.cdiv(q.shape[3], config[1]), q.shape[2], q.shape[1] }, q, ...)
end

---The first kernel of an example, which is run no further.
---@param example string
---@return gpu.Kernel
local function kernel_of(example)
  local path = debug.getinfo(1, "S").source:sub(2):gsub("kernels%.lua$", "../examples/" .. example .. ".lua")
  local kernel = gpu.kernel
  rawset(gpu, "kernel", coroutine.yield)
  local body = coroutine.wrap(assert(loadfile(path)))()
  rawset(gpu, "kernel", kernel)
  return kernel(body)
end

local function gelu(x) return 0.5 * x * (1 + gpu.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3))) end

-- Bound by memory

local add = kernel_of "vector_add"

function jobs.add(config, a, b, c) return job(add, config, { gpu.cdiv(#a, config[1]) }, a, b, c, config[1]) end

local apply = gpu.kernel(function(f, x, y, T)
  local i = gpu.bid(1)
  y:store(i, f(x:load(i, T)))
end)

function jobs.gelu(config, x, y) return job(apply, config, { gpu.cdiv(#x, config[1]) }, gelu, x, y, config[1]) end

local dot = kernel_of "dot"

---The config's second number counts the blocks for each multiprocessor.
function jobs.dot(config, a, b, out)
  return job(dot, config, { config[2] * gpu.device().multiprocessors }, a, b, out, config[1])
end

local invert = gpu.kernel(function(pixels, T)
  local i = gpu.bid(1)
  pixels:store(i, 255 - pixels:load(i, T))
end)

function jobs.invert(config, pixels) return job(invert, config, { gpu.cdiv(#pixels, config[1]) }, pixels, config[1]) end

local softmax = kernel_of "softmax"

function jobs.softmax(config, x, y) return job(softmax, config, { #x }, x, y, x.shape[2]) end

local convolve = kernel_of "convolve"

function jobs.convolve(config, image, weights, out)
  return tiled(convolve, config, out, image, weights, out, #weights, table.unpack(config))
end

-- Matrix products

---A job for a kernel that takes arrays, of which the last is the output, and then the tile's sides.
---@param config bench.Config
local function product(kernel, config, ...)
  local args = { ... }
  local out = args[#args]
  return tiled(kernel, config, out, table.unpack(table.move(config, 1, #config, #args + 1, args)))
end

local matmul = kernel_of "matmul"

function jobs.matmul(config, ...) return product(matmul, config, ...) end

local bias_gelu = gpu.kernel(function(a, b, bias, c, TM, TN, TK)
  local i, j = gpu.bid(1), gpu.bid(2)
  local acc = gpu.zeros { TM, TN }
  for k = 1, gpu.cdiv(a.shape[2], TK) do
    acc = gpu.mma(a:load({ i, k }, { TM, TK }), b:load({ k, j }, { TK, TN }), acc)
  end
  c:store({ i, j }, gelu(acc + bias:load(j, TN)))
end)

function jobs.bias_gelu(config, ...) return product(bias_gelu, config, ...) end

local gated = gpu.kernel(function(x, w_gate, w_up, y, TM, TN, TK)
  local i, j = gpu.bid(1), gpu.bid(2)
  local gate, up = gpu.zeros { TM, TN }, gpu.zeros { TM, TN }
  for k = 1, gpu.cdiv(x.shape[2], TK) do
    local t = x:load({ i, k }, { TM, TK })
    gate = gpu.mma(t, w_gate:load({ k, j }, { TK, TN }), gate)
    up = gpu.mma(t, w_up:load({ k, j }, { TK, TN }), up)
  end
  y:store({ i, j }, gate * gpu.sigmoid(gate) * up)
end)

function jobs.gated(config, ...) return product(gated, config, ...) end

-- Each `group` rows of w, a multiple of TK, share a row of scales.
local dequantise = gpu.kernel(function(x, w, scales, y, group, TM, TN, TK)
  local i, j = gpu.bid(1), gpu.bid(2)
  local acc = gpu.zeros { TM, TN }
  for k = 1, gpu.cdiv(x.shape[2], TK) do
    local scale = scales:load({ gpu.cdiv(k * TK, group), j }, { 1, TN })
    acc = gpu.mma(x:load({ i, k }, { TM, TK }), w:load({ k, j }, { TK, TN }):astype(x.dtype) * scale, acc)
  end
  y:store({ i, j }, acc)
end)

function jobs.dequantise(config, x, w, scales, y)
  return tiled(dequantise, config, y, x, w, scales, y, #w // #scales, table.unpack(config))
end

function jobs.library_matmul(_, a, b, c, tf32)
  return { launch = function() gpu.matmul(a, b, { out = c, tf32 = tf32 }) end }
end

-- The products of one decoding step of a Llama, as a graph. Each weight has an axis for the layers.
function jobs.decoding(_, start, logits, scales, q, k, v, o, gate, up, down, head)
  local fused, norm = require "gpu.kernels.matmul.fused", { weight = scales, eps = 1e-5 }
  local function row(weights) return gpu.empty({ 1, weights.shape[2] }, "bf16") end
  local function residual(sums, x) return (x + sums):astype "bf16" end
  local function swiglu(g, u) return (g * gpu.sigmoid(g) * u):astype "bf16" end
  local x, heads, hidden = row(o), { row(q), row(k), row(v) }, row(gate)
  local graph = gpu.capture(function()
    for layer = 1, #q do
      local function of(weights) return weights[layer]:transpose() end
      local input = layer == 1 and start or x
      fused { a = input, bs = { of(q), of(k), of(v) }, outs = heads, norm = norm }
      fused { a = heads[1], bs = { of(o) }, outs = { x }, epilogue = residual, operands = { input } }
      fused { a = x, bs = { of(gate), of(up) }, outs = { hidden }, epilogue = swiglu, norm = norm }
      fused { a = hidden, bs = { of(down) }, outs = { x }, epilogue = residual, operands = { x } }
    end
    fused { a = x, bs = { head:transpose() }, outs = { logits }, norm = norm }
  end)
  return { launch = function() graph:launch() end }
end

-- Attention. The length is a multiple of TN.

local causal = kernel_of "attention"

local full = gpu.kernel(function(q, k, v, out, TM, TN)
  local i, h, b = gpu.bid(1), gpu.bid(2), gpu.bid(3)
  local D = q.shape[4]
  local scale = 1 / (math.sqrt(D) * math.log(2))
  local queries = q[b][h]:load({ i, 1 }, { TM, D })
  local top, total, acc = gpu.full({ TM, 1 }, -math.huge), gpu.zeros { TM, 1 }, gpu.zeros { TM, D }
  for j = 1, gpu.cdiv(k.shape[3], TN) do
    local s = gpu.matmul(queries, k[b][h]:load({ j, 1 }, { TN, D }):transpose())
    local new = gpu.maximum(top, s:max(2) * scale)
    local p, fade = gpu.exp2(s * scale - new), gpu.exp2(top - new)
    acc = gpu.mma(p:astype(v.dtype), v[b][h]:load({ j, 1 }, { TN, D }), acc * fade)
    top, total = new, total * fade + p:sum(2)
  end
  out[b][h]:store({ i, 1 }, acc / total)
end)

function jobs.attention(config, q, k, v, out, is_causal)
  return by_queries(is_causal and causal or full, config, q, k, v, out, table.unpack(config))
end

-- A query sees the last `window` keys up to its own. `top` starts finite, as a row may see none of its first tile.
local windowed = gpu.kernel(function(q, k, v, bias, out, window, TM, TN)
  local i, h, b = gpu.bid(1), gpu.bid(2), gpu.bid(3)
  local D = q.shape[4]
  local scale, log2e = 1 / math.sqrt(D), 1 / math.log(2)
  local queries = q[b][h]:load({ i, 1 }, { TM, D })
  local first = (i - 1) * TM + 1
  local rows = (i - 1) * TM + gpu.arange(TM):unsqueeze(2)
  local top, total, acc = gpu.full({ TM, 1 }, -1e30), gpu.zeros { TM, 1 }, gpu.zeros { TM, D }
  for j = math.max(first - window, 0) // TN + 1, gpu.cdiv(i * TM, TN) do
    local s = gpu.matmul(queries, k[b][h]:load({ j, 1 }, { TN, D }):transpose())
    s = s * scale + bias:load({ i, j }, { TM, TN })
    if j * TN > first or (j - 1) * TN < i * TM - window then
      local keys = (j - 1) * TN + gpu.arange(TN)
      s = gpu.where((keys <= rows) & (keys > rows - window), s, -math.huge)
    end
    local new = gpu.maximum(top, s:max(2) * log2e)
    local p, fade = gpu.exp2(s * log2e - new), gpu.exp2(top - new)
    acc = gpu.mma(p:astype(v.dtype), v[b][h]:load({ j, 1 }, { TN, D }), acc * fade)
    top, total = new, total * fade + p:sum(2)
  end
  out[b][h]:store({ i, 1 }, acc / total)
end)

function jobs.windowed(config, q, k, v, bias, out, window)
  return by_queries(windowed, config, q, k, v, bias, out, window, table.unpack(config))
end

function jobs.library_attention(_, q, k, v, out, is_causal)
  return { launch = function() gpu.attention(q, k, v, { out = out, causal = is_causal }) end }
end

return jobs
