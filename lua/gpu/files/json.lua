-- .json, for reading only: the settings and vocabularies that lie beside a model's weights.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"

local MAX_VALUES = 1 << 23 -- room for a tokenizer of a million tokens and as many merges
local BYTE_ORDER_MARK = "\u{feff}"

---@param input gpu.files.Input
---@return table
local function read(input)
  local first = input:read(0, #BYTE_ORDER_MARK) == BYTE_ORDER_MARK and #BYTE_ORDER_MARK or 0
  local value, problem = codecs.decode_json(input:read(first, #input - first), MAX_VALUES)
  return value or common.fail("it is not valid JSON: %s", common.excerpt(problem))
end

return { read = read }
