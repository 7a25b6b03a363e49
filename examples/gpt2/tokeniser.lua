-- Reads GPT-2's tokeniser from the vocab.json and merges.txt of a Hugging Face folder.
local bpe = require "tokeniser.bpe"
local gpu = require "gpu"
local split = require("tokeniser.words").gpt2

local END_OF_TEXT = "<|endoftext|>"

---@class gpt2.Tokeniser: tokeniser.Tokeniser
---@field end_of_text integer

---@param folder string
---@return gpt2.Tokeniser
local function load(folder)
  local ids, ranks = gpu.read(folder .. "/vocab.json"), {}
  local end_of_text = ids[END_OF_TEXT]
  if math.type(end_of_text) ~= "integer" then
    error(("%s/vocab.json is not GPT-2's: it has no id for %s"):format(folder, END_OF_TEXT), 0)
  end

  local path, number = folder .. "/merges.txt", 0
  local file <close>, problem = io.open(path)
  if not file then error("cannot read " .. problem, 0) end
  for line in file:lines() do
    number = number + 1
    local text = number == 1 and line:gsub("^\u{feff}", "") or line
    local left, right = text:match "^(%S+) (%S+)\r?$"
    if left and ids[left .. right] then
      ranks[left .. " " .. right] = number
    elseif text:find "%S" and not text:find "^#version" then
      error(("%s:%d: these are not two halves of a token in vocab.json"):format(path, number), 0)
    end
  end
  if not next(ranks) and end_of_text > 256 then error(path .. " has no merges", 0) end
  local special = { { [END_OF_TEXT] = end_of_text } }
  local tokeniser = bpe.new { ids = ids, ranks = ranks, special = special, splitters = { split } }
  ---@cast tokeniser gpt2.Tokeniser
  tokeniser.end_of_text = end_of_text
  return tokeniser
end

return { load = load, split = split }
