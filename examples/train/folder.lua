-- The folder of a model in training. It is laid out as Hugging Face's are, with checkpoint.safetensors beside.
--
-- gpu.write replaces a file whole or not at all, and the checkpoint holds all that changes, so a run may be killed at
-- any moment.
local bpe = require "tokeniser.bpe"
local gpu = require "gpu"

local folder = {}

folder.SIZES = {
  tiny = { n_layer = 2, n_head = 2, n_embd = 64, n_positions = 64 },
  small = { n_layer = 12, n_head = 12, n_embd = 768, n_positions = 1024 },
}

---@param path string
---@return string
function folder.read_text(path)
  local file <close>, problem = io.open(path, "rb")
  return file and file:read "a" or error("cannot read " .. (problem or path), 0)
end

local function write_text(path, text)
  local file <close>, problem = io.open(path, "wb")
  if not (file and file:write(text)) then error("cannot write " .. (problem or path), 0) end
end

local function exists(path)
  local file <close> = io.open(path)
  return file ~= nil
end

---@param path string
---@return boolean
function folder.has_checkpoint(path) return exists(path .. "/checkpoint.safetensors") end

-- Each byte is a token.
local function write_byte_vocabulary(path)
  local members = {}
  for byte = 0, 255 do
    members[byte + 1] = ('"\\u%04x": %d'):format(utf8.codepoint(bpe.SPELLING[string.char(byte)]), byte)
  end
  write_text(path .. "/vocab.json", ('{%s, "<|endoftext|>": 256}\n'):format(table.concat(members, ", ")))
  write_text(path .. "/merges.txt", "#version: 0.2\n")
end

-- Writes the files that never change.
---@param path string
---@param options { size: string, from: string?, vocabulary: string? }
function folder.create(path, options)
  if exists(path .. "/model.safetensors") then
    error(("%s holds a model and no checkpoint: train into another folder, with --from %s"):format(path, path), 0)
  end
  os.execute(("mkdir -p -- '%s'"):format(path:gsub("'", [['\'']])))
  local source = options.from or options.vocabulary
  if not source then write_byte_vocabulary(path) end
  for _, name in ipairs(source and { "/vocab.json", "/merges.txt", options.from and "/config.json" } or {}) do
    write_text(path .. name, folder.read_text(source .. name))
  end
  if options.from then return end
  local last, size = gpu.read(path .. "/vocab.json")["<|endoftext|>"] or 0, folder.SIZES[options.size]
  local config = '{"model_type": "gpt2", "n_layer": %d, "n_head": %d, "n_embd": %d, "n_positions": %d, \z
    "vocab_size": %d, "bos_token_id": %d, "eos_token_id": %d}\n'
  config = config:format(size.n_layer, size.n_head, size.n_embd, size.n_positions, last + 1, last, last)
  write_text(path .. "/config.json", config)
end

-- Copies the tensors of a file into the parameters, and gives them all.
---@param file string
---@param parameters table<string, gpu.Array>
---@return table<string, gpu.Array>
function folder.load_weights(file, parameters)
  local tensors = gpu.read(file, { device = "cpu" })
  for name, parameter in pairs(parameters) do
    local tensor = tensors[name] or tensors["transformer." .. name]
    if not tensor or tensor.size ~= parameter.size then error(("%s has no %s that fits"):format(file, name), 0) end
    parameter:copy(tensor)
  end
  return tensors
end

---@param path string
---@param parameters table<string, gpu.Array>
---@param optimiser gpu.Optimiser
---@return number[] losses of the steps so far
function folder.resume(path, parameters, optimiser)
  local tensors = folder.load_weights(path .. "/checkpoint.safetensors", parameters)
  optimiser:load(tensors)
  return tensors.losses:totable()
end

---@param path string
---@param parameters table<string, gpu.Array>
---@param optimiser gpu.Optimiser
---@param losses number[]
function folder.save(path, parameters, optimiser, losses)
  local tensors = optimiser:state()
  for name, parameter in pairs(parameters) do
    tensors[name] = parameter
  end
  tensors.losses = gpu.array(losses, { dtype = "f32", device = "cpu" })
  gpu.write(path .. "/checkpoint.safetensors", tensors)
end

---@param path string
---@param parameters table<string, gpu.Array>
function folder.export(path, parameters)
  gpu.write(path .. "/model.safetensors", parameters, { metadata = { format = "pt" } })
end

return folder
