-- The expressions of Jinja that chat templates use. Each is parsed into a function of the variables.
--
-- An undefined value is nil, and a list is a table from 1. A filter, test or method that is not implemented is an error
-- only when it is reached: templates have branches for tools, which a chat never takes.

---@alias llama.Expression fun(scope: table): any

local NONE = setmetatable({}, { __tostring = function() return "None" end })
local CONSTANTS = { none = NONE, None = NONE, ["true"] = true, True = true, ["false"] = false, False = false }
local ESCAPES = { n = "\n", t = "\t", r = "\r", ["\\"] = "\\", ["'"] = "'", ['"'] = '"' }
local SPACES = {} -- what Python's strip takes off
for _, code in utf8.codes "\t\n\v\f\r\x1c\x1d\x1e\x1f \u{85}\u{a0}\u{1680}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}" do
  SPACES[code] = true
end

---@return any never
local function fail(format, ...) error(format:format(...), 0) end

local function is_list(x) return type(x) == "table" and x ~= NONE and (#x > 0 or not next(x)) end

local function list(x) return is_list(x) and x or fail("%s is not a list", x == nil and "an undefined value" or x) end

local function is_true(x) return x and x ~= "" and x ~= 0 and (type(x) ~= "table" or next(x) ~= nil) end

local function text_of(x)
  if type(x) == "table" and x ~= NONE then fail "writing a list or a mapping is not implemented" end
  return x == true and "True" or x == false and "False" or tostring(x or "")
end

local function trim(x, characters)
  if characters then fail "trimming other characters than spaces is not implemented" end
  local text, first, last = text_of(x), nil, 0
  for at, character in text:gmatch("()(" .. utf8.charpattern .. ")") do
    local code = utf8.codepoint(character)
    if not (SPACES[code] or code >= 0x2000 and code <= 0x200a) then
      first, last = first or at, at + #character - 1
    end
  end
  return text:sub(first or 1, last)
end

local function equal(a, b)
  if a == b or type(a) ~= "table" or type(b) ~= "table" or a == NONE or b == NONE then return a == b end
  for _, side in ipairs { a, b } do
    for key in pairs(side) do
      if not equal(a[key], b[key]) then return false end
    end
  end
  return true
end

local function contains(whole, part)
  if type(whole) == "string" then return whole:find(part, 1, true) ~= nil end
  for _, value in ipairs(whole or {}) do
    if equal(value, part) then return true end
  end
  return type(part) == "string" and whole ~= nil and whole[part] ~= nil
end

local function item(x, key)
  if x == nil then fail("an undefined value has no %s", key) end
  if math.type(key) == "integer" then return list(x)[key < 0 and #x + key + 1 or key + 1] end
  if type(x) == "table" then return x[key] end
end

local function slice(x, first, stop)
  local function place(i) return i < 0 and math.max(#x + i, 0) or math.min(i, #x) end
  return table.move(list(x), place(first or 0) + 1, place(stop or #x), 1, {})
end

local FILTERS = { trim = trim, string = text_of }
function FILTERS.length(x) return type(x) == "string" and utf8.len(x) or #list(x or {}) end

local METHODS = { strip = trim }
function METHODS.get(x, key, default) return x[key] == nil and (default == nil and NONE or default) or x[key] end

local TESTS = {
  defined = function(x) return x ~= nil end,
  undefined = function(x) return x == nil end,
  none = function(x) return x == NONE end,
  string = function(x) return type(x) == "string" end,
  mapping = function(x) return type(x) == "table" and x ~= NONE and not is_list(x) end,
  iterable = function(x) return x == nil or type(x) == "string" or type(x) == "table" and x ~= NONE end,
}

local function add(a, b)
  if type(a) == "string" and type(b) == "string" then return a .. b end
  if not (math.type(a) and math.type(b)) then fail("cannot add %s and %s", a, b) end
  return a + b
end

-- From the loosest to the tightest.
local OPERATORS = {
  {
    ["=="] = equal,
    ["!="] = function(a, b) return not equal(a, b) end,
    ["<"] = function(a, b) return a < b end,
    [">"] = function(a, b) return a > b end,
    ["<="] = function(a, b) return a <= b end,
    [">="] = function(a, b) return a >= b end,
    ["in"] = function(a, b) return contains(b, a) end,
    ["not in"] = function(a, b) return not contains(b, a) end,
  },
  { ["+"] = add, ["-"] = function(a, b) return a - b end },
  { ["~"] = function(a, b) return text_of(a) .. text_of(b) end },
  { ["%"] = function(a, b) return a % b end },
}

local function constant(value)
  return function() return value end
end

-- The expression that calls `f` with the values of others.
local function applied(f, ...)
  local operands = { ... }
  return function(scope)
    local values = {}
    for i, operand in ipairs(operands) do
      values[i] = operand(scope)
    end
    return (f(table.unpack(values, 1, #operands)))
  end
end

local function named(functions, kind, name)
  return functions[name] or function() fail("the %s '%s' is not implemented", kind, name) end
end

local function negation(x) return not is_true(x) end

---@class llama.Parser
---@field source string
---@field at integer where the next token starts, or the spaces before it
local Parser = {}
Parser.__index = Parser

-- stylua: ignore
local TOKENS = { "^not in%f[^%w_]", "^[%w_]+", "^%-?[%%}]}", "^[=!<>]=", "^." }

---@return string token
---@return integer after
function Parser:peek()
  local start = self.source:find("%S", self.at) or fail "a tag is not closed"
  local token
  for _, pattern in ipairs(TOKENS) do
    token = token or self.source:match(pattern, start)
  end
  return token, start + #token
end

---@return string
function Parser:next()
  local token
  token, self.at = self:peek()
  return token
end

function Parser:accept(token) return self:peek() == token and self:next() end

function Parser:expect(token) return self:accept(token) or fail("expected '%s', and found '%s'", token, self:peek()) end

function Parser:name() return self:peek():find "^[%a_]" and self:next() or fail("'%s' is unexpected", self:peek()) end

function Parser:string(quote)
  local parts = {}
  while true do
    local plain, mark, after = self.source:match("^([^\\" .. quote .. "]*)(.)()", self.at)
    if mark ~= quote and mark ~= "\\" then fail "a string is not closed" end
    parts[#parts + 1], self.at = plain, after
    if mark == quote then return table.concat(parts) end
    local escape = self.source:sub(after, after)
    parts[#parts + 1], self.at = ESCAPES[escape] or fail("the escape \\%s is not implemented", escape), after + 1
  end
end

-- Expressions with commas between, up to `close`.
function Parser:items(close)
  local items = {}
  while not self:accept(close) do
    local first = self:expression()
    items[#items + 1] = self:accept "=" and self:expression() and applied(named({}, "syntax", "name=value")) or first
    if self:peek() ~= close then self:expect "," end
  end
  return table.unpack(items)
end

function Parser:primary()
  local quote = self:accept "'" or self:accept '"'
  if quote then return constant(self:string(quote)) end
  if self:peek():find "^%d+$" then return constant(tonumber(self:next())) end
  if self:accept "-" then return applied(OPERATORS[2]["-"], constant(0), self:operand()) end
  if self:accept "[" then
    return applied(function(...) return { ... } end, self:items "]")
  end
  if self:accept "(" then return self:expression(), self:expect ")" end
  local name = self:name()
  if CONSTANTS[name] ~= nil then return constant(CONSTANTS[name]) end
  if not self:accept "(" then
    return function(scope) return scope[name] end
  end
  local function callee(scope) return named(scope, "function", name) end
  return applied(function(f, ...) return f(...) end, callee, self:items ")")
end

-- After the opening bracket.
function Parser:subscript(x)
  local first = self:peek() ~= ":" and self:expression() or constant(nil)
  if self:accept ":" then
    x = applied(slice, x, first, self:peek() ~= "]" and self:expression() or constant(nil))
  else
    x = applied(item, x, first)
  end
  self:expect "]"
  return x
end

-- A value with its subscripts, attributes, filters and tests.
function Parser:operand()
  local x = self:primary()
  while true do
    if self:accept "[" then
      x = self:subscript(x)
    elseif self:accept "." then
      local name = self:name()
      x = self:accept "(" and applied(named(METHODS, "method", name), x, self:items ")")
        or applied(item, x, constant(name))
    elseif self:accept "|" then
      local filter = named(FILTERS, "filter", self:name())
      x = self:accept "(" and applied(filter, x, self:items ")") or applied(filter, x)
    elseif self:accept "is" then
      local negated = self:accept "not"
      x = applied(named(TESTS, "test", self:name()), x)
      if negated then x = applied(negation, x) end
    else
      return x
    end
  end
end

function Parser:binary(level)
  if level > #OPERATORS then return self:operand() end
  local x = self:binary(level + 1)
  while OPERATORS[level][self:peek()] do
    x = applied(OPERATORS[level][self:next()], x, self:binary(level + 1))
    if level == 1 then break end -- comparisons would chain as Python's do
  end
  return x
end

function Parser:negation() return self:accept "not" and applied(negation, self:negation()) or self:binary(1) end

---@param word "and"|"or"
function Parser:logical(word)
  local left = word == "or" and self:logical "and" or self:negation()
  if not self:accept(word) then return left end
  local right = self:logical(word)
  return function(scope)
    local value = left(scope)
    if negation(value) == (word == "and") then return value end
    return right(scope)
  end
end

---@return llama.Expression
function Parser:expression()
  local value = self:logical "or"
  if not self:accept "if" then return value end
  local condition = self:logical "or"
  local other = self:accept "else" and self:expression() or constant(nil)
  return function(scope) return (is_true(condition(scope)) and value or other)(scope) end
end

---@param source string
---@return llama.Parser
local function parser(source) return setmetatable({ source = source, at = 1 }, Parser) end

return { parser = parser, is_true = is_true, text_of = text_of, list = list, NONE = NONE }
