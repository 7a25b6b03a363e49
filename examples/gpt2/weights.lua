-- Reads and checks the weights of a Hugging Face folder.
local gpu = require "gpu"
local read_config = require "gpt2.config"

---@alias gpt2.Affine { weight: gpu.Array, bias: gpu.Array?, epsilon: number? }
---@alias gpt2.Layer table<"norm1"|"qkv"|"mix"|"norm2"|"up"|"down", gpt2.Affine>

---@class gpt2.Weights
---@field heads integer
---@field tokens gpu.Array {vocabulary, width}
---@field positions gpu.Array {context, width}
---@field layers gpt2.Layer[] their matrices are {outputs, inputs}
---@field norm gpt2.Affine
---@field head gpt2.Affine

local function fail(format, ...) error(format:format(...), 0) end

---@param folder string
---@param dtype string
---@return gpt2.Weights
return function(folder, dtype)
  local config, path = read_config(folder .. "/config.json"), folder .. "/model.safetensors"
  local tensors, width, inner = gpu.read(path, { dtype = dtype }), config.n_embd, config.n_inner

  local function find(name) return tensors[name] or tensors["transformer." .. name] end
  local function tensor(name, ...)
    local found = find(name)
    if type(found) ~= "userdata" then fail("%s has no tensor %s", path, name) end
    local shape, wanted = table.concat(found.shape, " x "), table.concat({ ... }, " x ")
    if shape ~= wanted then fail("%s: %s is %s, but config.json makes it %s", path, name, shape, wanted) end
    return found
  end
  local function norm(name)
    local weight, bias = tensor(name .. ".weight", width), tensor(name .. ".bias", width)
    return { weight = weight, bias = bias, epsilon = config.layer_norm_epsilon or 1e-5 }
  end
  -- Transposed, so that the weights of one output lie together.
  local function linear(name, inputs, outputs)
    local stored <close> = tensor(name .. ".weight", inputs, outputs)
    return { weight = stored:transpose():clone(), bias = tensor(name .. ".bias", outputs) }
  end

  local layers = {}
  for i = 1, config.n_layer do
    local prefix = ("h.%d."):format(i - 1)
    layers[i] = {
      norm1 = norm(prefix .. "ln_1"),
      qkv = linear(prefix .. "attn.c_attn", width, 3 * width),
      mix = linear(prefix .. "attn.c_proj", width, width),
      norm2 = norm(prefix .. "ln_2"),
      up = linear(prefix .. "mlp.c_fc", width, inner),
      down = linear(prefix .. "mlp.c_proj", inner, width),
    }
  end
  if find("h." .. #layers .. ".ln_1.weight") then
    fail("%s has more layers than the %d of config.json", path, #layers)
  end
  local head = config.tie_word_embeddings == false and "lm_head.weight" or "wte.weight"
  return {
    heads = config.n_head,
    tokens = tensor("wte.weight", config.vocab_size, width),
    positions = tensor("wpe.weight", config.n_positions, width),
    layers = layers,
    norm = norm "ln_f",
    head = { weight = tensor(head, config.vocab_size, width) },
  }
end
