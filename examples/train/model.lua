-- GPT-2's loss and one step of its training, in whole-array code. Parameters have Hugging Face's names.
local gpu = require "gpu"
local group = require("gpu.distributed").join()

local model = {}

-- Random parameters, as the GPT-2 paper has them.
---@param config table as in config.json
---@return table<string, gpu.Array>
function model.new(config)
  local parameters, width, inner = {}, config.n_embd, config.n_inner or (4 * config.n_embd)
  local function norm(name)
    parameters[name .. ".weight"], parameters[name .. ".bias"] = gpu.ones(width), gpu.zeros(width)
  end
  local function matrix(name, rows, columns, scale)
    local drawn <close> = gpu.randn { rows, columns }
    parameters[name .. ".weight"] = drawn * (0.02 * (scale or 1))
  end
  local function linear(name, inputs, outputs, scale)
    matrix(name, inputs, outputs, scale)
    parameters[name .. ".bias"] = gpu.zeros(outputs)
  end
  matrix("wte", config.vocab_size, width)
  matrix("wpe", config.n_positions, width)
  for i = 0, config.n_layer - 1 do
    local layer, residual = ("h.%d."):format(i), (2 * config.n_layer) ^ -0.5
    norm(layer .. "ln_1")
    linear(layer .. "attn.c_attn", width, 3 * width)
    linear(layer .. "attn.c_proj", width, width, residual)
    norm(layer .. "ln_2")
    linear(layer .. "mlp.c_fc", width, inner)
    linear(layer .. "mlp.c_proj", inner, width, residual)
  end
  norm "ln_f"
  return parameters
end

-- GPT-2 has this approximation of gpu.gelu.
local function gelu(x) return x * gpu.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x ^ 3)) end

-- The mean loss of predicting each token of the rows from those before it.
---@param parameters table<string, gpu.Array>
---@param rows gpu.Array {batch, length + 1} of ids, which count from 0
---@param config table
---@param dtype string of the products; all else is f32
---@return gpu.Array
function model.loss(parameters, rows, config, dtype)
  local batch, length, width = #rows, rows.shape[2] - 1, config.n_embd
  local function get(name) return group:replicated(parameters[name]) end
  local function norm(name, x)
    return x:layer_norm(get(name .. ".weight"), get(name .. ".bias"), config.layer_norm_epsilon):astype(dtype)
  end
  local function linear(name, x)
    return gpu.matmul(x, get(name .. ".weight"):astype(dtype)) + get(name .. ".bias"):astype(dtype)
  end

  local tokens = get "wte.weight"
  local x = (tokens:take(rows:slice(2, 1, -2) + 1, 1) + get("wpe.weight"):slice(1, 1, length)):reshape { -1, width }
  for i = 0, config.n_layer - 1 do
    local layer = ("h.%d."):format(i)
    local qkv = linear(layer .. "attn.c_attn", norm(layer .. "ln_1", x))
    qkv = qkv:reshape({ batch, length, 3, config.n_head, -1 }):permute { 3, 1, 4, 2, 5 }
    local attended = gpu.attention(qkv[1], qkv[2], qkv[3], { causal = true })
    x = x + linear(layer .. "attn.c_proj", attended:permute({ 1, 3, 2, 4 }):clone():reshape { -1, width })
    x = x + linear(layer .. "mlp.c_proj", gelu(linear(layer .. "mlp.c_fc", norm(layer .. "ln_2", x))))
  end

  -- The tensor cores want aligned rows, so the vocabulary gains tokens that are never likely.
  local spare = -#tokens % 64
  local head = tokens:astype(dtype):pad { { 0, spare }, { 0, 0 } }
  local unlikely = gpu.zeros(#head, dtype)
  unlikely:slice(1, #tokens + 1):fill(-1e4)
  local logits = gpu.matmul(norm("ln_f", x), head:transpose()) + unlikely
  return logits:cross_entropy((rows:slice(2, 2) + 1):reshape(-1), { keep = true })
end

-- Gives the optimiser, and a function that takes a step on `rows` and writes the mean of all ranks' losses to `loss`.
---@param parameters table<string, gpu.Array>
---@param config table
---@param dtype string
---@param lr gpu.Array
---@return gpu.Optimiser, fun(rows: gpu.Array, loss: gpu.Array)
function model.trainer(parameters, config, dtype, lr)
  local function decay(parameter) return parameter.ndim == 2 and 0.1 or 0 end
  local optimiser = gpu.optim.adamw(parameters, { lr = lr, betas = { 0.9, 0.95 }, weight_decay = decay, max_norm = 1 })
  local evaluate = gpu.grad(model.loss)
  local step = gpu.fuse(function(rows, loss)
    local value, gradients = evaluate(parameters, rows, config, dtype)
    optimiser:step(gradients)
    group:all_reduce(loss:copy(value), "mean")
  end)
  return optimiser, step
end

return model
