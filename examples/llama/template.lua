-- The statements of Jinja that chat templates use: if, for and set. As in `transformers`, a statement or a comment
-- takes with it the indent before it and the line break after it.
local expressions = require "llama.expressions"

local is_true, text_of = expressions.is_true, expressions.text_of

---@alias llama.Statement fun(scope: table, out: string[])

---@return any never
local function fail(format, ...) error(format:format(...), 0) end

-- Reads the end of a tag, and the white space that goes with it.
---@param parser llama.Parser
---@param close string
local function end_tag(parser, close)
  local spaces = parser:accept("-" .. close) and "^%s*()" or parser:expect(close) == "%}" and "^\n?()" or "^()"
  parser.at = parser.source:match(spaces, parser.at)
end

-- Reads up to and including the start of the next tag.
---@param parser llama.Parser
---@return string text
---@return string? kind "{", "%" or "#"
local function text_before_tag(parser)
  local source, from = parser.source, parser.at
  local start, last, kind, sign = source:find("{([{%%#])([-+]?)", from)
  if not start then return source:sub(from), nil end
  local text = source:sub(from, start - 1)
  parser.at = last + 1
  if sign == "-" then return (text:gsub("%s+$", "")), kind end
  local before = from == 1 and "\n" or source:sub(from - 1, from - 1)
  local indent = kind ~= "{" and sign == "" and (before .. text):match "\n([ \t]*)$"
  return indent and text:sub(1, #text - #indent) or text, kind
end

---@type table<string, fun(parser: llama.Parser): llama.Statement>
local STATEMENTS = {}

-- Reads statements up to and including one of the words that may end them. With none, it reads to the end.
---@param parser llama.Parser
---@param ... string
---@return llama.Statement, string?
local function block(parser, ...)
  local statements = {}
  local function run(scope, out)
    for _, statement in ipairs(statements) do
      statement(scope, out)
    end
  end
  while true do
    local text, kind = text_before_tag(parser)
    table.insert(statements, function(_, out) table.insert(out, text) end)
    if kind == "#" then
      local sign, after = parser.source:match("(%-?)#}()", parser.at)
      parser.at = parser.source:match(sign == "-" and "^%s*()" or "^\n?()", after or fail "a comment is not closed")
    elseif kind == "{" then
      local value = parser:expression()
      end_tag(parser, "}}")
      table.insert(statements, function(scope, out) table.insert(out, text_of(value(scope))) end)
    elseif kind == "%" then
      local word = parser:name()
      for _, last in ipairs { ... } do
        if word == last then return run, word end
      end
      table.insert(statements, (STATEMENTS[word] or fail("the statement '%s' is not implemented", word))(parser))
    else
      return run, ... and fail("'%s' is missing", ...)
    end
  end
end

function STATEMENTS.set(parser)
  local name = parser:name()
  parser:expect "="
  local value = parser:expression()
  end_tag(parser, "%}")
  return function(scope) scope[name] = value(scope) end
end

STATEMENTS["if"] = function(parser)
  local condition = parser:expression()
  end_tag(parser, "%}")
  local body, word = block(parser, "endif", "elif", "else")
  local other = word == "elif" and STATEMENTS["if"](parser) or end_tag(parser, "%}")
  if word == "else" then
    other = block(parser, "endif")
    end_tag(parser, "%}")
  end
  return function(scope, out)
    local branch = is_true(condition(scope)) and body or other
    if branch then branch(scope, out) end
  end
end

-- What a round of the loop sets ends with that round.
STATEMENTS["for"] = function(parser)
  local names = {}
  repeat
    table.insert(names, parser:name())
  until not parser:accept ","
  parser:expect "in"
  local sequence = parser:logical "or"
  end_tag(parser, "%}")
  local body = block(parser, "endfor")
  end_tag(parser, "%}")
  return function(scope, out)
    local items = expressions.list(sequence(scope) or {})
    for i, item in ipairs(items) do
      local loop = { index = i, index0 = i - 1, first = i == 1, last = i == #items, length = #items }
      setmetatable(loop, { __index = function(_, name) fail("loop.%s is not implemented", name) end })
      local inner = setmetatable({ loop = loop }, { __index = scope })
      for n, name in ipairs(names) do
        inner[name] = (#names == 1 and { item } or item)[n]
      end
      body(inner, out)
    end
  end
end

-- Parses a template, and gives the function that fills it in.
---@param source string
---@return fun(variables: table): string
return function(source)
  local parser = expressions.parser((source:gsub("\r\n?", "\n"):gsub("\n$", "")))
  local ok, run = pcall(block, parser)
  if not ok then fail("line %d: %s", select(2, parser.source:sub(1, parser.at):gsub("\n", "")) + 1, run) end
  return function(variables)
    local out = {}
    run(setmetatable({}, { __index = variables }), out)
    return table.concat(out)
  end
end
