-- A program's function while it is written. Each line is run as it is added, so shapes, dtypes and errors come from
-- gputile itself, and a line that fails or is not exact is left out.
local Writer = require "fuzz.writer"
local rounding = require "fuzz.fusion.rounding"
local script = require "fuzz.fusion.script"

local Draft = setmetatable({}, { __index = Writer })
Draft.__index = Draft

-- A value is { name =, inexact =, shape =, dtype =, ndim =, size =, kind = }, and prints as its name.
local Value = { __tostring = function(value) return value.name end }

function Draft.new(seed, budget)
  local draft = setmetatable(Writer.new(seed), Draft)
  draft.env = script.environment { device = "cpu", plain = true }
  draft.budget, draft.values, draft.parameters, draft.numbers = budget, {}, {}, {}
  return draft
end

function Draft:add_value(name, inexact)
  local x = self.env[name]
  local value = { name = name, inexact = inexact, shape = x.shape, dtype = x.dtype, ndim = x.ndim, size = x.size }
  value.kind = Writer.dtypes[x.dtype].kind
  self.values[#self.values + 1] = setmetatable(value, Value)
  return value
end

function Draft:forget(value)
  for i = #self.values, 1, -1 do
    if self.values[i] == value then table.remove(self.values, i) end
  end
end

-- ---- Lines

-- Gives whether the line ran, and the error if not.
function Draft:run(line)
  local ok, message = pcall(assert(load(line, "=script", "t", self.env)))
  return ok, message
end

local function is_nil(...)
  for i = 1, select("#", ...) do
    if not select(i, ...) then return true end
  end
end

-- Adds a line if it runs. Like `assign`, it does nothing if an operand is missing, so that calls may be nested.
function Draft:statement(format, ...)
  if is_nil(...) or not self:run(format:format(...)) then return nil end
  self:line(format, ...)
  return true
end

-- Adds `name = expression`, and gives the value. The class is a name's first letter; an inexact operand makes v into r.
function Draft:assign(class, format, ...)
  if is_nil(...) then return nil end
  local expression, inexact = format:format(...), class == "r"
  for _, value in ipairs(self.values) do
    inexact = inexact or value.inexact and expression:find("%f[%w]" .. value.name .. "%f[%W]") ~= nil
  end
  local name = self:name(class == "v" and inexact and "r" or class)
  local line = ("%s = %s"):format(name, expression)
  if not self:run(line) then return nil end
  local x = self.env[name]
  if not script.is_array(x) or x.size > self.most_elements or not rounding.holds(line, self.env) then return nil end
  self:line("%s", line)
  return self:add_value(name, inexact)
end

function Draft:exact(...) return self:assign("v", ...) end
function Draft:inexact(...) return self:assign("r", ...) end
function Draft:view(...) return self:assign("s", ...) end

-- ---- Arguments

local function reversed(list)
  return Writer.map(list, function(_, i) return list[#list + 1 - i] end)
end

-- The text of an argument: { dtype =, shape =, seed =, most =, layout = }, or { number = }.
function Draft.argument_text(argument)
  if argument.number then return tostring(argument.number) end
  local shape, layout, view = argument.shape, #argument.shape > 0 and argument.layout, ""
  local last = #shape
  if layout == "transposed" then
    local axes = Writer.map(shape, function(_, axis) return axis end)
    shape, view = reversed(shape), ":permute " .. Writer.list(reversed(axes))
  elseif layout == "flipped" then
    view = ":flip(-1)"
  elseif layout == "head" or layout == "tail" then
    shape, view = Writer.with(shape, last, shape[last] + 1), layout == "head" and ":slice(-1, 1, -2)" or ":slice(-1, 2)"
  elseif layout == "spaced" then
    shape, view = Writer.with(shape, last, shape[last] * 2), ":slice(-1, 1, -1, 2)"
  end
  local most = argument.most and ", " .. argument.most or ""
  return ("input(%q, %s, %d%s)%s"):format(argument.dtype, Writer.list(shape), argument.seed, most, view)
end

function Draft:layout() return self:chance(25) and self:pick "transposed transposed flipped head tail spaced" or nil end

function Draft:add_parameter(prefix, argument)
  argument.name = self:name(prefix)
  self.parameters[#self.parameters + 1] = argument
  assert(self:run(("%s = %s"):format(argument.name, Draft.argument_text(argument))))
  return argument.name
end

-- A new argument. With `most`, it holds indices up to that.
function Draft:argument(dtype, shape, most, inexact)
  if Writer.size(shape) > self.most_elements or most == 0 then return nil end
  local argument = { dtype = dtype, shape = shape, seed = self.names * 97 % 5000, most = most, layout = self:layout() }
  return self:add_value(self:add_parameter(inexact and "b" or "a", argument), inexact)
end

function Draft:small_number() return self:pick { 0, 1, 1, 2, 2, 3, -1, -2, 1.0, 2.0, -3.0, 5 } end

-- An argument, or a number that was read from an array.
function Draft:number_argument()
  if #self.numbers == 0 or self:chance(30) then
    self.numbers[#self.numbers + 1] = self:add_parameter("n", { number = self:small_number() })
  end
  return self:pick(self.numbers)
end

-- A test of an argument. A program that has one is called both ways, with all else the same.
function Draft:switch()
  self.switch_name = self.switch_name or self:add_parameter("n", { number = self:random(0, 1), is_switch = true })
  return self.switch_name .. " > 0"
end

function Draft:number()
  if self:chance(45) then return self:number_argument() end
  local literal = self:small_number()
  return (literal < 0 and "(%s)" or "%s"):format(literal)
end

-- ---- Operands

-- Most of a program's arrays share a few sides and a dtype, so that they fit together.
function Draft:any_side() return self:chance(8) and 1 or self:pick(self.sides) end

function Draft:any_dtype() return self:chance(75) and self.usual_dtype or self:dtype() end

function Draft:any_shape(rank)
  local shape = {}
  for axis = rank or self:pick { 0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 4, 5 }, 1, -1 do
    shape[axis] = self:any_side()
  end
  for _, axis in ipairs(self:shuffled(#shape)) do
    if Writer.size(shape) > self.most_elements // 4 then shape[axis] = math.min(shape[axis], self:random(3)) end
  end
  return shape
end

-- One that passes the test, most likely the newest, so that lines form chains.
function Draft:value(test)
  local found = {}
  for _, value in ipairs(self.values) do
    if not test or test(value) then found[#found + 1] = value end
  end
  return self:chance(60) and found[#found] or #found > 0 and self:pick(found) or nil
end

function Draft:exact_value(test)
  return self:value(function(x) return not x.inexact and (not test or test(x)) end)
end

function Draft:axis(x) return x.ndim > 0 and self:random(x.ndim) or nil end

-- Whether `shape` broadcasts to `to`; with `mutual`, whether the two broadcast together to a size that is allowed.
function Draft:fits(shape, to, mutual)
  local size = 1
  for back = 0, math.max(#shape, #to) - 1 do
    local side, other = shape[#shape - back] or 1, to[#to - back] or 1
    if side ~= other and side ~= 1 and not (mutual and other == 1) then return false end
    size = size * math.max(side, other)
  end
  return (mutual or #shape <= #to) and size <= self.most_elements
end

-- An array to combine with x, old or new. `rules` may have `exact`, `within` (it broadcasts to x) and `kind`.
function Draft:partner(x, rules)
  rules = rules or {}
  local found = {}
  for _, y in ipairs(self.values) do
    local allowed = not (rules.exact and y.inexact) and (rules.kind or y.kind) == y.kind
    if allowed and (y ~= x or self:chance(30)) and self:fits(y.shape, x.shape, not rules.within) then
      found[#found + 1] = y
    end
  end
  if #found > 0 and self:chance(65) then return self:pick(found) end
  local shape = Writer.map(x.shape, function(side) return self:chance(15) and 1 or side end)
  shape = { table.unpack(shape, self:chance(25) and self:random(#shape + 1) or 1) }
  local dtype = rules.kind == "bool" and "bool" or rules.kind == "integer" and self:integer_dtype()
  return self:argument(dtype or self:chance(75) and x.dtype or self:any_dtype(), shape)
end

function Draft:operand(x, rules) return self:chance(30) and self:number() or self:partner(x, rules) end

-- An argument of indices from 1 to `length`.
function Draft:indices(shape, length)
  return self:argument(self:pick(length < 100 and "i64 i64 i32 u8 i16" or "i64 i32 u32"), shape, length)
end

return Draft
