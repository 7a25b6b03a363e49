-- Splits valid Lua into words, strings, comments, some operators, and single characters.

local PLAIN = { "^[%d.]+[eE][-+]%d+", "^[%w_]+", "^%-%-[^\n]*", "^%.+", "^//", "^<<", "^>>", "^~=" }

---@param text string
---@param at integer
---@return string token that starts there
return function(text, at)
  local level = text:match("^%[(=*)%[", at) or text:match("^%-%-%[(=*)%[", at)
  if level then return text:match(".-]" .. level .. "]", at) end
  local first = text:sub(at, at)
  if first == '"' or first == "'" then
    local last = at + 1
    while text:sub(last, last) ~= first do
      last = last + (text:sub(last, last) == "\\" and 2 or 1)
    end
    return text:sub(at, last)
  end
  for _, pattern in ipairs(PLAIN) do
    local token = text:match(pattern, at)
    if token then return token end
  end
  return first
end
