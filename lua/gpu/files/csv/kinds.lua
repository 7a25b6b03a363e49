-- Whether each column is text, integers or floats, and which decimal mark it has.
local common = require "gpu.files.common"
local excerpt, fail = common.excerpt, common.fail

-- So many cells of text, or this share of a column, are flaws in numbers rather than a column of text.
local FEW_STRAYS, SMALL_SHARE = 3, 0.1
-- Numbers as accountants write them, or with spaces between thousands.
local LOOKALIKES = { "^%(%d[%d.,]*%)$", "^%d[%d.,]*%-$", "^%-?%d%d?%d? %d%d%d[%d .,]*$" }

---@alias gpu.files.Example { line: integer, text: string }

-- A column's cells under one decimal mark.
---@class gpu.files.Reading
---@field numbers integer
---@field integers integer
---@field stray gpu.files.Example? the first that is no number
---@field proof gpu.files.Example? the first that has this mark, and is no number with the other
---@field beyond_f64 boolean whether an integer is too large for f64 to hold exactly
---@field beyond_i64 boolean

---@class gpu.files.Survey
---@field filled integer the cells that are not missing
---@field ambiguous gpu.files.Example? the first such as 1,234, whose value depends on the mark
---@field [string] gpu.files.Reading by mark

---@class gpu.files.Kind
---@field dtype string? none for text
---@field mark string?

-- The mark that a column's own cells show.
---@param survey gpu.files.Survey
---@return string?
local function proved_mark(survey)
  local point, comma = survey["."], survey[","]
  local mark = comma.numbers > point.numbers and "," or "."
  return survey[mark].proof and 2 * survey[mark].numbers > survey.filled and mark or nil
end

---@param surveys gpu.files.Survey[]
---@param as_text table<integer, true>
---@return string?
local function shared_mark(surveys, as_text)
  local seen = {}
  for i, survey in ipairs(surveys) do
    seen[not as_text[i] and proved_mark(survey) or "none"] = true
  end
  return seen["."] ~= seen[","] and (seen["."] and "." or ",") or nil
end

---@param name string|integer
---@param example gpu.files.Example
---@param problem string in which %s stands for the option that makes the column text
local function refuse(name, example, problem)
  local quoted = type(name) == "string" and '"' .. excerpt(name) .. '"' or name
  local place = ("line %d has '%s' in column %s, "):format(example.line, excerpt(example.text), quoted)
  fail("%s", place .. problem:format(("{text = {%s}}"):format(quoted)))
end

---@param survey gpu.files.Survey
---@param name string|integer
---@param separator string
---@param shared string?
---@return string
local function choose_mark(survey, name, separator, shared)
  local point, comma, own = survey["."], survey[","], proved_mark(survey)
  -- Between commas, "1,2" is as likely to be a list.
  if own == "," and separator == "," then
    refuse(name, assert(comma.proof), 'which may have a decimal comma: pass {decimal = ","} if so, or else %s')
  end
  if own or shared then
    return own or shared --[[@as string]]
  end
  if point.numbers ~= comma.numbers then return separator == ";" and comma.numbers > point.numbers and "," or "." end
  local example = survey.ambiguous
  if example and 2 * point.numbers > survey.filled and (separator == ";" or example.text:find ",") then
    refuse(name, example, 'which may be a fraction or thousands: pass {decimal = ","}, {decimal = "."} or %s')
  end
  return "."
end

---@param reading gpu.files.Reading
---@param filled integer
---@return boolean
local function is_flawed(reading, filled)
  local strays = filled - reading.numbers
  if reading.numbers > strays and strays <= math.max(FEW_STRAYS, SMALL_SHARE * filled) then return true end
  for _, pattern in ipairs(LOOKALIKES) do
    if reading.numbers > 0 and #reading.stray.text < 100 and reading.stray.text:find(pattern) then return true end
  end
  return false
end

---@param survey gpu.files.Survey
---@param name string|integer
---@param mark string
---@param rows integer
---@return gpu.files.Kind
local function kind_of(survey, name, mark, rows)
  local reading = survey[mark]
  local stray = reading.stray
  if stray and is_flawed(reading, survey.filled) then
    local cures = "pass {missing = {...}} to read it as NaN, {skip = {%d}} to leave the line out, or %%s for strings"
    refuse(name, stray, "among numbers: " .. cures:format(stray.line))
  end
  if stray then return {} end
  local whole = reading.integers == survey.filled
  local dtype = whole and survey.filled == rows and rows > 0 and "i64" or "f64"
  -- Such integers are identifiers, which rounding would ruin.
  if whole and reading["beyond_" .. dtype] then return {} end
  return { dtype = dtype, mark = mark }
end

---@param surveys gpu.files.Survey[]
---@param rows integer
---@param names string[]?
---@param settings { separator: string, decimal: string?, as_text: table<integer, true> }
---@return gpu.files.Kind[]
return function(surveys, rows, names, settings)
  local kinds, shared = {}, shared_mark(surveys, settings.as_text)
  for i, survey in ipairs(surveys) do
    local name = names and names[i] or i
    kinds[i] = settings.as_text[i] and {}
      or kind_of(survey, name, settings.decimal or choose_mark(survey, name, settings.separator, shared), rows)
  end
  return kinds
end
