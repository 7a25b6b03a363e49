-- What a Hugging Face folder says of a conversation: how it is written out, and which tokens end a reply.
local NONE = require("llama.expressions").NONE
local gpu = require "gpu"
local parse = require "llama.template"

---@alias llama.Message { role: string, content: string }

local function contents(path)
  local file <close> = io.open(path, "rb")
  return file and file:read "a"
end

local function settings(path) return contents(path) and gpu.read(path) or {} end

local function special_token(config, name)
  return type(config[name]) == "table" and config[name].content or config[name] or nil
end

-- Gives the function that writes out the messages so far, and the start of the assistant's reply.
---@param folder string
---@return fun(messages: llama.Message[]): string
local function template(folder)
  local config = settings(folder .. "/tokenizer_config.json")
  local source = contents(folder .. "/chat_template.jinja") or config.chat_template
  for _, named in ipairs(type(source) == "table" and source or {}) do
    if named.name == "default" then source = named.template end
  end
  if type(source) ~= "string" then error(folder .. " has no chat template; --continue needs none", 0) end
  local function guarded(f, argument)
    local ok, result = pcall(f, argument)
    if not ok then error(("the chat template of %s: %s"):format(folder, result), 0) end
    return result
  end
  local render = guarded(parse, source)
  return function(messages)
    local variables = { messages = messages, add_generation_prompt = true, tools = NONE, documents = NONE }
    variables.strftime_now, variables.raise_exception = os.date, function(message) error(message, 0) end
    for name in ("bos_token eos_token pad_token unk_token"):gmatch "%S+" do
      variables[name] = special_token(config, name)
    end
    return guarded(render, variables)
  end
end

-- The ids that any of the folder's files calls the end of a text.
---@param folder string
---@param tokeniser tokeniser.Tokeniser
---@return table<integer, boolean>
local function stops(folder, tokeniser)
  local found, text = {}, special_token(settings(folder .. "/tokenizer_config.json"), "eos_token")
  for id, special in pairs(tokeniser.texts) do
    if special == text then found[id] = true end
  end
  for _, file in ipairs { "/config.json", "/generation_config.json" } do
    local ids = settings(folder .. file).eos_token_id
    for _, id in ipairs(type(ids) == "table" and ids or { ids or nil }) do
      found[id] = true
    end
  end
  return found
end

return { template = template, stops = stops }
