-- .json, for reading only: the settings and vocabularies that lie beside a model's weights.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"

local MAX_VALUES = 1 << 23 -- room for a tokenizer of a million tokens and as many merges

---@param input gpu.files.Input
---@return table
local function read(input)
  local value, problem = codecs.decode_json(input:read(0, #input), MAX_VALUES)
  return value or common.fail("it is not valid JSON: %s", common.excerpt(problem))
end

return { read = read }
