-- Finds what Lua 5.4 takes and 5.5 refuses, with no need for 5.5. From the project's root:
--
--   lua5.4 tools/portable.lua FILE...
--
-- 5.5 reserves the word `global`, and makes the first variable of a `for` read-only. Lua finds assignments to that
-- itself, once the loop's body starts with `local i <const> = i`.
local token_at = require "tools.token"

local OPENS = { ["for"] = true, ["while"] = true, ["function"] = true, ["if"] = true, ["do"] = true }

---@param text string
---@return string
local function stricter(text)
  local pieces, open = { "" }, {}
  local at = #(text:match "^#![^\n]*" or "") + 1
  while at <= #text do
    local token = text:match("^%s+", at) or token_at(text, at)
    at = at + #token
    local block = open[#open]
    if token == "do" and block and block.awaits_do then
      block.awaits_do = false
      if block.variable then token = ("do local %s <const> = %s;"):format(block.variable, block.variable) end
    elseif OPENS[token] then
      local variable = token == "for" and text:match("^%s*([%w_]+)", at)
      open[#open + 1] = { awaits_do = token == "for" or token == "while", variable = variable }
    elseif token == "end" then
      open[#open] = nil
    elseif token == "global" then
      token = "`global"
    end
    pieces[#pieces + 1] = token
  end
  return table.concat(pieces)
end

local clean = true
for _, path in ipairs(arg) do
  local file <close> = assert(io.open(path))
  local _, problem = load(stricter(file:read "a"), "@" .. path)
  if problem then
    io.stderr:write(problem:gsub(": .* near '`'$", ": 'global' is a reserved word"), " (in Lua 5.5)\n")
    clean = false
  end
end
os.exit(clean)
