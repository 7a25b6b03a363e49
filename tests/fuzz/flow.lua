-- Seeded random functions of two integers, made of nothing but control flow and exact arithmetic. They always end.
-- `flow.source(seed)` is a chunk that returns one.
local flow = {}

local Writer = {}
Writer.__index = Writer

function Writer:random(n)
  self.state = self.state * 6364136223846793005 + 1442695040888963407
  return (self.state >> 33) % n + 1
end

function Writer:pick(list) return list[self:random(#list)] end

function Writer:fresh(prefix)
  self.count = self.count + 1
  return prefix .. self.count
end

-- Fills each <name> of a template, picked from the list, with what the method of that name writes.
function Writer:expand(templates, scope)
  local inner = setmetatable({ depth = scope.depth - 1 }, { __index = scope })
  local id = self:fresh ""
  return (self:pick(templates):gsub("@", id):gsub("<(%l+)>", function(name) return self[name](self, inner, id) end))
end

function Writer:place() return self:pick { "a", "b", "c", "d", "t.x", "t[1]" } end

function Writer:maybe() return self:pick { "m", "t.m" } end

function Writer:small() return tostring(self:random(5) - 1) end

function Writer:number(scope)
  if scope.depth <= 0 or self:random(3) == 1 then
    return self:pick { self:place(), self:place(), self:small(), "p.x", "p.y", scope.counter }
  end
  return self:expand({
    "(<number> + <number>)",
    "(<number> - <number>)",
    "(<number> * 3 % 11)",
    "(<number> // 2)",
    "(<number> ~ <number>)",
    "(<condition> and <number> or <number>)",
    "math.min(<number>, <number>)",
    "fold(<number>, <number>)",
    "(<maybe> or <number>)",
  }, scope)
end

function Writer:condition(scope)
  local comparisons = {
    "<number> < <number>",
    "<place> >= <small>",
    "<place> % 3 == 1",
    "<place> ~= <number>",
    "flag",
    "<maybe> == nil",
    "<maybe> ~= <place>",
  }
  local compounds = { "(<condition> and <condition>)", "(<condition> or <condition>)", "not (<condition>)" }
  return self:expand((scope.depth <= 0 or self:random(2) == 1) and comparisons or compounds, scope)
end

function Writer:value(scope) return self:number(setmetatable({ depth = 2 }, { __index = scope })) end

function Writer:test(scope) return self:condition(setmetatable({ depth = 2 }, { __index = scope })) end

function Writer:leave(scope)
  local ways = { "return <value> + 1000" }
  if scope.label then
    ways = { "break", "break", "goto " .. scope.label, "goto " .. scope.label, "goto done", ways[1] }
  end
  if scope.outer_label then ways[#ways + 1] = "goto " .. scope.outer_label end
  return self:expand(ways, scope)
end

local simple = {
  "<place> = <value>",
  "<place> = <value>",
  "a, b = b, a + 1",
  "flag = <test>",
  "p = { x = <value>, y = p.x }",
  "bump(<value>)",
  "<maybe> = find(<value>)",
  "if not m or m < <value> then m = <value> end",
  "if t.m then c = c + t.m; t.m = nil end",
  "log(<value>)",
  "if <test> then <leave> end",
  "do local z = <value>; local function f() z = z + 1; return z end; if <test> then f() end; <place> = f() end",
}
local compound = {
  "if <test> then <block> end",
  "if <test> then <block> else <block> end",
  "if <test> then <block> elseif <test> then <block> <leave> else <block> end",
  "for i@ = 1, <value> % 4 do <body> end",
  "for i@ = <value> % 5, 1, -2 do <body> end",
  "for i@ = 1, 3 do <body> end",
  "do local n@ = <value> % 3 + 1; for i@ = <value> % 4, 4 do d = d + i@ // n@ * 5 + i@ % n@ <body> end end",
  "for i@ in ipairs { 5, 6 } do <body> end",
  "for i@ = 1, 2 do d = d + ({ 7, 9 })[i@] <body> end",
  "do local i@ = 0; while i@ < 3 and <test> do i@ = i@ + 1 <body> end end",
  "do local i@ = 0; repeat i@ = i@ + 1 <body> until i@ > 2 or <test> end",
  "do local i@ = 0; while true do i@ = i@ + 1; if i@ > 3 then break end <body> end; c = c + i@ end",
}

function Writer:block(scope)
  local lines = {}
  for i = 1, self:random(3) do
    lines[i] = self:expand(scope.depth > 0 and self:random(2) == 1 and compound or simple, scope) .. ";"
  end
  return "\n" .. table.concat(lines, "\n") .. "\n"
end

function Writer:body(scope, id)
  local inner = { counter = "i" .. id, label = "continue" .. id, outer_label = scope.label }
  return (" do %s end ::%s:: "):format(self:block(setmetatable(inner, { __index = scope })), inner.label)
end

-- The function's third argument is called with numbers, as an effect whose order and masking can be checked.
function flow.source(seed)
  local writer = setmetatable({ state = seed, count = 0 }, Writer)
  return ([[
local function fold(x, y)
  if x > y then return x - y elseif x == y then return 7 end
  return y %% 5
end
local function find(x)
  if x %% 3 > 0 then return x end
end
return function(a, b, log)
  local c, d, flag, t, p, m = 1, a, b > 2, { 3, x = b }, { x = 0, y = 1 }
  local function bump(n) if n %% 2 == 0 then d = d + n end end
  do %s %s end
  ::done::
  return a + 3 * b + 5 * c + 7 * d + 11 * t.x + 13 * t[1] + 17 * p.x + 19 * p.y + (flag and 23 or m or 0)
end]]):format(writer:block { depth = 3 }, writer:block { depth = 2 })
end

return flow
