-- Llama on whole arrays, for one text at a time.
local gpu = require "gpu"

-- How many tokens one step on a GPU may take. A prompt is padded to one of these, since any other length would be
-- planned anew, which takes longer than the step. The last bounds the temporary arrays.
local LENGTHS = { 1, 16, 32, 64, 128, 256, 384, 512 }
local CHUNK = LENGTHS[#LENGTHS]

---@class llama.Model
---@field weights llama.Weights
---@field context integer the most tokens that it can look at
---@field keys gpu.Array[] the cache: {key heads, context, head width} for each layer, and
---@field values gpu.Array[] likewise
---@field cos gpu.Array {context, head width / 2}, and
---@field sin gpu.Array likewise: the rotation at each position
---@field heads gpu.Array {key heads, 1, 1}, and
---@field columns gpu.Array {head width}: every index along those axes of the cache
---@field seen integer[] the ids of the tokens in the cache
---@field decoding { id: gpu.Array, position: gpu.Array, logits: gpu.Array, graph: gpu.Graph }? a captured step
local Model = {}
Model.__index = Model

local function linear(x, weight) return gpu.matmul(x, weight:transpose()) end

-- The rotary embedding: an element in the first half of a head turns with its match in the second.
local function rotate(x, cos, sin)
  local half = x.shape[3] // 2
  local a, b = x:slice(3, 1, half), x:slice(3, half + 1)
  return gpu.cat({ a * cos - b * sin, b * cos + a * sin }, 3):astype(x.dtype)
end

-- Takes tokens into the cache, and gives the logits of the next. It reads nothing back from the device, and all that
-- differs between two steps of as many tokens is in its arrays, so a graph of it serves at any position.
---@param ids gpu.Array {n}; as in the files, they count from 0
---@param positions gpu.Array {n}, consecutive, from 1 for a text's first token
---@param last gpu.Array? {1}: the place among them of the text's last token, if padding may follow it
---@return gpu.Array logits {vocabulary}
function Model:step(ids, positions, last)
  local weights, n = self.weights, #ids
  local function by_head(x) return x:reshape({ n, -1, #self.columns }):permute { 2, 1, 3 } end
  local cos, sin = self.cos:take(positions, 1), self.sin:take(positions, 1)
  local places = { self.heads, positions:unsqueeze(2), self.columns }
  local so_far = { causal = true, length = positions:slice(1, n) }

  local x = weights.tokens:take(ids + 1, 1)
  for i, layer in ipairs(weights.layers) do
    local keys, values = self.keys[i], self.values[i]
    local h = gpu.rms_norm(x, layer.norm1, weights.epsilon)
    local q, k, v = by_head(linear(h, layer.q)), by_head(linear(h, layer.k)), by_head(linear(h, layer.v))
    keys:scatter(places, rotate(k, cos, sin))
    values:scatter(places, v)
    local attended = gpu.attention(rotate(q, cos, sin):unsqueeze(1), keys:unsqueeze(1), values:unsqueeze(1), so_far)
    x = x + linear(attended[1]:permute({ 2, 1, 3 }):clone():reshape { n, -1 }, layer.mix)

    h = gpu.rms_norm(x, layer.norm2, weights.epsilon)
    local gate, up = linear(h, layer.gate), linear(h, layer.up)
    x = x + linear(gate * gpu.sigmoid(gate) * up, layer.down)
  end
  x = last and x:take(last, 1) or x:slice(1, n)
  return linear(gpu.rms_norm(x, weights.norm, weights.epsilon), weights.head)[1]
end
Model.step = gpu.fuse(Model.step)

-- One step, for the text's tokens from `first` to `last`. Padding leaves keys that later tokens overwrite unseen; where
-- the context has no room for it, the step starts earlier.
---@param model llama.Model
---@param ids integer[]
---@param first integer
---@param last integer
---@return gpu.Array logits
local function read_chunk(model, ids, first, last)
  local length, padded = last - first + 1, {}
  for _, allowed in ipairs(model.cos.device == "cpu" and {} or LENGTHS) do
    if allowed >= length then
      length = math.min(allowed, model.context)
      break
    end
  end
  first = math.min(first, model.context - length + 1)
  for i = 1, length do
    padded[i] = ids[first + i - 1] or 0
  end
  local place = length > 1 and gpu.array({ last - first + 1 }, "i64") or nil
  return model:step(gpu.array(padded, "i64"), gpu.arange(first, first + length - 1), place)
end

-- Plans and compiles a step of each length, so that no later prompt waits for that. Nothing runs, since the steps are
-- only captured.
function Model:warm_up()
  for _, length in ipairs(LENGTHS) do
    gpu.capture(function() read_chunk(self, {}, 1, math.min(length, self.context)) end):free()
  end
end

-- Takes in a whole text, but for the start that the cache holds already, as it does of a chat's earlier turns.
---@param ids integer[]
---@return gpu.Array logits
function Model:read(ids)
  if #ids < 1 or #ids > self.context then
    error(("the text has %d tokens, and the context holds 1 to %d"):format(#ids, self.context), 0)
  end
  local kept, known, logits = 0, #self.weights.tokens, nil
  for i, id in ipairs(ids) do
    if id >= known then error(("the text has token %d, and this model knows only %d"):format(id, known), 0) end
    if kept == i - 1 and i < #ids and self.seen[i] == id then kept = i end
  end
  for first = kept + 1, #ids, CHUNK do
    logits = read_chunk(self, ids, first, math.min(first + CHUNK - 1, #ids))
  end
  self.seen = table.move(ids, 1, #ids, 1, {})
  return logits
end

-- Takes in one more token, by a step that is captured once. The next call overwrites the logits.
---@param id integer
---@return gpu.Array logits
function Model:append(id)
  if #self.seen == self.context then error("the context is full", 2) end
  if not self.decoding then
    local new = { id = gpu.zeros(1, "i64"), position = gpu.ones(1, "i64") }
    new.graph = gpu.capture(function() new.logits = self:step(new.id, new.position) end)
    self.decoding = new
  end
  table.insert(self.seen, id)
  self.decoding.id[1], self.decoding.position[1] = id, #self.seen
  self.decoding.graph:launch()
  return self.decoding.logits
end

---@param weights llama.Weights
---@param context integer
---@return llama.Model
local function new(weights, context)
  local width = 2 * #weights.frequencies
  local heads, keys, values = #weights.layers[1].k // width, {}, {}
  for i = 1, #weights.layers do
    keys[i] = gpu.empty({ heads, context, width }, weights.tokens.dtype)
    values[i] = gpu.empty({ heads, context, width }, weights.tokens.dtype)
  end
  local angles = gpu.arange(0, context - 1, "f32"):unsqueeze(2) * gpu.array(weights.frequencies)
  return setmetatable({
    weights = weights,
    context = context,
    keys = keys,
    values = values,
    cos = angles:cos(),
    sin = angles:sin(),
    heads = gpu.arange(heads):reshape { heads, 1, 1 },
    columns = gpu.arange(width),
    seen = {},
  }, Model)
end

return { new = new }
