-- Reads and checks the config.json of a Hugging Face folder.
local gpu = require "gpu"

-- The settings that would change the arithmetic, with the only values that are implemented.
local FIXED = { activation_function = "gelu_new", scale_attn_weights = true, scale_attn_by_inverse_layer_idx = false }

local function fail(format, ...) error(format:format(...), 0) end

---@param path string
---@return table
return function(path)
  local config = gpu.read(path)
  if config.model_type ~= "gpt2" then fail("%s: model_type is %s, not gpt2", path, config.model_type or "missing") end
  for name, value in pairs(FIXED) do
    if config[name] ~= nil and config[name] ~= value then
      fail("%s: %s is %s, and only %s is implemented", path, name, config[name], value)
    end
  end
  config.n_inner = config.n_inner or (4 * (tonumber(config.n_embd) or 0))
  for name in ("n_layer n_head n_embd n_inner n_positions vocab_size"):gmatch "%S+" do
    local size = config[name] or "missing"
    if math.type(size) ~= "integer" or size < 1 then fail("%s: %s is %s, not a count", path, name, size) end
  end
  if config.n_embd % config.n_head ~= 0 then fail("%s: n_head does not divide n_embd", path) end
  return config
end
