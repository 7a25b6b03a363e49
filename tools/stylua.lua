-- Formats Lua 5.4 with a StyLua that parses only Lua 5.1, as conda-forge's does. From the project's root:
--
--   lua5.4 tools/stylua.lua [--check] FILE...
--
-- Each newer token goes to StyLua as an older one of the same width. StyLua keeps tokens in order, so the n-th `..`
-- that comes back is the n-th `..` or `//` that went in.

local plain_token_at = require "tools.token"

local OPERATORS = { ["//"] = "..", ["<<"] = "..", [">>"] = "..", ["&"] = "+", ["|"] = "+", ["~"] = "-" }
local STATEMENTS = { "^goto%s+[%w_]+", "^::[%w_]+::", "^___+%(%)" }
local VALUES = { "^[%a_][%w_]* ?<const>", "^[%a_][%w_]* ?<close>", "^0[xX][%x.]+[pP][-+]?%d+", "^0[xX]%x*%.%x+" }

---@param text string
---@param at integer
---@param patterns string[]
---@return string?
local function match_any(text, at, patterns)
  for _, pattern in ipairs(patterns) do
    local token = text:match(pattern, at)
    if token then return token end
  end
end

---@param text string
---@param at integer
---@return string token
---@return string disguise
local function token_at(text, at)
  local token = match_any(text, at, STATEMENTS)
  if token then return token, ("_"):rep(#token - 2) .. "()" end
  token = match_any(text, at, VALUES)
  if token then return token, ("_"):rep(#token) end
  token = plain_token_at(text, at)
  if token:find "^['\"].*\\z%s*\n" then return token, '"' .. ("_"):rep(#token:match "[^\n]*") .. '"' end
  return token, OPERATORS[token] or token
end

---@param text string
---@param replace fun(token: string, disguise: string): string
---@return string
local function rewrite(text, replace)
  local pieces = { text:match "^#![^\n]*" or "" }
  local at = #pieces[1] + 1
  while at <= #text do
    local token, disguise = token_at(text, at)
    pieces[#pieces + 1] = replace(token, disguise)
    at = at + #token
  end
  return table.concat(pieces)
end

---@param path string
---@param text string
local function write(path, text)
  local file <close> = assert(io.open(path, "w"))
  assert(file:write(text))
end

---@param text string valid Lua
---@return string
local function format(text)
  local originals = {} ---@type table<string, string[]>
  local scratch = os.tmpname()
  local disguised = rewrite(text, function(token, disguise)
    originals[disguise] = originals[disguise] or {}
    table.insert(originals[disguise], token)
    return OPERATORS[token] and " " .. disguise .. " " or disguise
  end)
  write(scratch, disguised)
  local stylua = assert(io.popen("stylua --config-path stylua.toml - <" .. scratch))
  local formatted = stylua:read "a"
  os.remove(scratch)
  assert(stylua:close(), "stylua failed")
  return rewrite(formatted, function(token) return table.remove(originals[token] or {}, 1) or token end)
end

local check = arg[1] == "--check" and table.remove(arg, 1)
local clean = true
for _, path in ipairs(arg) do
  assert(loadfile(path))
  local file <close> = assert(io.open(path))
  local text = file:read "a"
  local formatted = format(text)
  if formatted ~= text and check then
    io.stderr:write(path, " is not formatted: run make format\n")
    clean = false
  elseif formatted ~= text then
    write(path, formatted)
  end
end
os.exit(clean)
