-- Reads and checks the config.json and the safetensors of a Hugging Face folder.
local gpu = require "gpu"

---@alias llama.Layer table<"norm1"|"q"|"k"|"v"|"mix"|"norm2"|"gate"|"up"|"down", gpu.Array>

---@class llama.Weights
---@field tokens gpu.Array {vocabulary, width}
---@field layers llama.Layer[] their matrices are {outputs, inputs}
---@field norm gpu.Array
---@field head gpu.Array {vocabulary, width}; it is `tokens` if the two are tied
---@field epsilon number of the norms
---@field frequencies number[] of the rotary embedding, in radians for each position: one for each pair in a head
---@field context integer the most tokens that the model was trained on

-- The settings that would change the arithmetic, with the only values that are implemented.
local FIXED = { hidden_act = "silu", attention_bias = false, mlp_bias = false, partial_rotary_factor = 1 }

---@return any never
local function fail(format, ...) error(format:format(...), 0) end

local function exists(path)
  local file <close> = io.open(path)
  return file ~= nil
end

-- Llama 3 slows the long waves by `factor`, leaves the short ones, and blends the two in between.
local function frequencies_of(config, head_width, path)
  local rope = config.rope_scaling or config.rope_parameters or {}
  if type(rope) ~= "table" then fail("%s: the rope scaling is %s, not an object", path, rope) end
  local function setting(name, default)
    local value = rope[name] or default or "missing"
    if not math.type(value) or value <= 0 then fail("%s: %s is %s, not a positive number", path, name, value) end
    return value
  end
  local kind, frequencies = rope.rope_type or rope.type or "default", {}
  for i = 1, head_width // 2 do
    local frequency = setting("rope_theta", config.rope_theta or 10000) ^ (-2 * (i - 1) / head_width)
    if kind == "llama3" then
      local turns = setting "original_max_position_embeddings" * frequency / (2 * math.pi)
      local low, high = setting "low_freq_factor", setting "high_freq_factor"
      local kept = turns <= low and 0 or turns >= high and 1 or (turns - low) / (high - low)
      frequency = frequency * (kept + (1 - kept) / setting "factor")
    elseif kind == "linear" then
      frequency = frequency / setting "factor"
    elseif kind ~= "default" then
      fail("%s: the rope scaling is %s, and only linear and llama3 are implemented", path, kind)
    end
    frequencies[i] = frequency
  end
  return frequencies
end

-- Gives the config with its defaults filled in, and with `frequencies`.
---@param config table
---@param path string what a message calls it
---@return table
local function check_config(config, path)
  if config.model_type ~= "llama" then fail("%s: model_type is %s, not llama", path, config.model_type or "missing") end
  if config.quantization_config then fail("%s: quantised weights are not implemented", path) end
  for name, value in pairs(FIXED) do
    if config[name] and config[name] ~= value then
      fail("%s: %s is %s, and only %s is implemented", path, name, config[name], value)
    end
  end
  local function count(name, default)
    local size = config[name] or default or "missing"
    if math.type(size) ~= "integer" or size < 1 then fail("%s: %s is %s, not a count", path, name, size) end
    config[name] = size
    return size
  end
  for name in ("num_hidden_layers intermediate_size vocab_size"):gmatch "%S+" do
    count(name)
  end
  count("max_position_embeddings", 2048)
  local heads = count "num_attention_heads"
  if heads % count("num_key_value_heads", heads) ~= 0 then
    fail("%s: num_key_value_heads does not divide num_attention_heads", path)
  end
  if count("head_dim", count "hidden_size" // heads) % 2 ~= 0 then fail("%s: the width of a head is odd", path) end
  config.rms_norm_eps = config.rms_norm_eps or 1e-6
  if not math.type(config.rms_norm_eps) then fail("%s: rms_norm_eps is not a number", path) end
  config.frequencies = frequencies_of(config, config.head_dim, path)
  return config
end

-- Picks the weights out of tensors that have the names which `transformers` gives them.
---@param config table from check_config
---@param tensors table<string, gpu.Array>
---@param path string what a message calls them
---@return llama.Weights
local function assemble(config, tensors, path)
  local used = {}
  local function tensor(name, ...)
    name = name .. ".weight"
    local found = tensors[name]
    if type(found) ~= "userdata" then fail("%s has no tensor %s", path, name) end
    if not found.dtype:find "^b?f" then fail("%s: %s holds %s, not floats", path, name, found.dtype) end
    local shape, wanted = table.concat(found.shape, " x "), table.concat({ ... }, " x ")
    if shape ~= wanted then fail("%s: %s is %s, but config.json makes it %s", path, name, shape, wanted) end
    used[name] = true
    return found
  end

  local width, inner, layers = config.hidden_size, config.intermediate_size, {}
  local queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
  for i = 1, config.num_hidden_layers do
    local prefix = ("model.layers.%d."):format(i - 1)
    layers[i] = {
      norm1 = tensor(prefix .. "input_layernorm", width),
      q = tensor(prefix .. "self_attn.q_proj", queries, width),
      k = tensor(prefix .. "self_attn.k_proj", keys, width),
      v = tensor(prefix .. "self_attn.v_proj", keys, width),
      mix = tensor(prefix .. "self_attn.o_proj", width, queries),
      norm2 = tensor(prefix .. "post_attention_layernorm", width),
      gate = tensor(prefix .. "mlp.gate_proj", inner, width),
      up = tensor(prefix .. "mlp.up_proj", inner, width),
      down = tensor(prefix .. "mlp.down_proj", width, inner),
    }
  end
  local tied = config.tie_word_embeddings and not tensors["lm_head.weight"]
  local weights = {
    tokens = tensor("model.embed_tokens", config.vocab_size, width),
    layers = layers,
    norm = tensor("model.norm", width),
    head = tensor(tied and "model.embed_tokens" or "lm_head", config.vocab_size, width),
    epsilon = config.rms_norm_eps,
    frequencies = config.frequencies,
    context = config.max_position_embeddings,
  }
  for name in pairs(tensors) do
    -- Old files hold the frequencies too, which `transformers` also works out anew.
    if not used[name] and not name:find "rotary_emb%.inv_freq$" then
      fail("%s has a tensor that the model of config.json has no use for: %s", path, name)
    end
  end
  return weights
end

---@param folder string
---@param dtype string
---@return llama.Weights
local function read(folder, dtype)
  local config = check_config(gpu.read(folder .. "/config.json"), folder .. "/config.json")
  local path = folder .. "/model.safetensors"
  local index = path .. ".index.json"
  if not exists(path) and exists(index) then path = index end
  local tensors = gpu.read(path, { dtype = dtype })
  return assemble(config, tensors, path)
end

return { read = read, check_config = check_config, assemble = assemble }
