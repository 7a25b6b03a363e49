-- Writes the sequel of a text, token by token.
local gpu = require "gpu"

---@alias llama.Options { tokens: integer, top_k: integer, temperature: number }

-- Draws among the likeliest by the softmax of their logits: the greatest after adding Gumbel noise.
---@param logits gpu.Array
---@param options llama.Options
---@return integer id
local function draw(logits, options)
  local best, candidates = logits:topk(math.min(options.top_k, #logits))
  local noise = -gpu.log(-gpu.log(gpu.rand(#best)))
  return candidates[(best:astype "f32" / options.temperature + noise):argmax()] - 1
end

-- Iterates over the ids that follow the prompt, until there are enough or the context is full.
---@param model llama.Model
---@param prompt integer[]
---@param options llama.Options
---@return fun(): integer?
return function(model, prompt, options)
  local logits, count, id = model:read(prompt), 0, nil
  return function()
    if count == options.tokens or #prompt + count > model.context then return nil end
    if id then logits = model:append(id) end
    id, count = draw(logits, options), count + 1
    return id
  end
end
