-- What a cell's text means, to us and to a spreadsheet.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"

local APOSTROPHE = ("'"):byte()

local cells = { MAX_COLUMNS = 1 << 16 }

---@param text string
---@return boolean
function cells.is_number(text) return (codecs.read_numeral(text, ".") or codecs.read_numeral(text, ",")) ~= nil end

-- Whether a spreadsheet would run the text as a formula, or turn it into a number. Apostrophes before such text count
-- as part of it, so that guarding can be undone.
---@param text string
---@return boolean
local function needs_guard(text)
  text = text:match "^'*(.*)"
  return text:find "^%s*[=+@-]" ~= nil or text:find "^[\t\r]" ~= nil or cells.is_number(text)
end

---@param text string
---@return string
function cells.guard(text) return needs_guard(text) and "'" .. text or text end

---@param text string
---@return string
function cells.unguard(text) return text:byte() == APOSTROPHE and needs_guard(text) and text:sub(2) or text end

---@param path string
---@param decimal string?
---@return string
function cells.usual_separator(path, decimal)
  return path:lower():find "%.tsv$" and "\t" or decimal == "," and ";" or ","
end

-- Checks the options that reading and writing share.
---@param options table
function cells.check_marks(options)
  local separator, decimal = options.separator, options.decimal
  if separator ~= nil and not (type(separator) == "string" and separator:find "^[,;\t|: ^~]$") then
    common.fail("separator must be a tab, a space or one of , ; | : ^ ~, not '%s'", separator)
  end
  if decimal ~= nil and decimal ~= "." and decimal ~= "," then
    common.fail('decimal must be "." or ",", not \'%s\'', decimal)
  end
end

return cells
