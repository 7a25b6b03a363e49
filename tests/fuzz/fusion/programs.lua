-- Writes the array program of a seed: a function, and calls of it that a cache of plans might confuse.
local Draft = require "fuzz.fusion.draft"
local Writer = require "fuzz.writer"
local computing = require "fuzz.fusion.computing"
local effects = require "fuzz.fusion.effects"
local rounding = require "fuzz.fusion.rounding"
local script = require "fuzz.fusion.script"

-- What a device can afford: the most steps, calls and trips of a loop, and the chances in a hundred of large arrays and
-- of a long axis.
local BUDGETS = {
  cpu = { steps = 12, calls = 4, trips = 6000, large = 1, long = 4, longest = 70000 },
  gpu = { steps = 4, calls = 2, trips = 20, large = 2, long = 10, longest = 70000 },
  standin = { steps = 4, calls = 2, trips = 20, large = 0, long = 8, longest = 17000 },
}

local function choose_sides(w)
  w.topic = w:chance(50) and (computing.topics[w:pick "views views axes axes library updates"] or effects.updates)
  w.most_elements = 20000
  w.sides = { w:random(2, 6), w:random(2, 9), w:pick { 3, 4, 8, 16, 17 } }
  if w:chance(w.budget.large) then
    w.most_elements, w.sides = 5000000, w:pick { { 1031, 1100, 1024 }, { 300007, 4 }, { 70001, 16, 17 } }
  elseif w:chance(w.budget.long) then -- axes that take a loop, or several blocks
    w.topic, w.most_elements = w:chance(65) and computing.topics.axes or effects.updates, 8 * w.budget.longest
    w.sides = w:chance(70) and { w.budget.longest + w:random(0, 9), w:random(2, 6) } or { 300, w:random(200, 280), 7 }
    w.first_shape = Writer.map(w:shuffled(w:random(2)), function(k) return w.sides[k] end)
  elseif w:chance(35) then
    w.sides[1] = w:pick { 31, 32, 33, 64, 70, 128, 130, 257 }
    w.sides[2] = w:chance(40) and w:pick { 24, 40, 64, 65 } or w.sides[2]
  elseif w:chance(12) then
    w.most_elements, w.sides[1] = 200000, w:pick { 1024, 1100, 2049, 5000, 16411 }
  elseif w:chance(6) then
    w.sides[1] = 0
  end
end

-- Puts some lines in a block.
local function enclose(w)
  local first = w:random(#w.body)
  local last = w:random(first, math.min(#w.body, first + 3))
  local opening, closing = table.unpack(w:pick {
    { "fuse(function()", "end)()" },
    { "aside:run(function()", "end)" },
    { "for _ = 1, 3 do", "end" },
  })
  for i = first, last do
    w.body[i] = "  " .. w.body[i]
  end
  table.insert(w.body, last + 1, "  " .. closing)
  table.insert(w.body, first, "  " .. opening)
end

-- The newest value, and some that no line uses or that several do.
local function results(w)
  local names, body = {}, table.concat(w.body, "\n")
  for i, value in ipairs(w.values) do
    local _, mentions = body:gsub("%f[%w]" .. value.name .. "%f[%W]", "")
    local unused = mentions == 1 and not value.name:find "^[ab]"
    if i == #w.values or w:chance(unused and 80 or 10) then
      names[#names + 1] = (w:chance(10) and "{ %s }" or "%s"):format(value)
    elseif value.name:find "^[vr]" and w:chance(5) then
      names[#names + 1] = ("%s and %s"):format(w:switch(), value)
    end
  end
  return table.concat(names, ", ")
end

-- Gives the function's text, and the arguments that it was written for.
local function write_function(w)
  choose_sides(w)
  w.usual_dtype = w:chance(50) and "f32" or w:dtype()
  w:argument(w.usual_dtype, w.first_shape or w:any_shape())
  local ways = { table.unpack(computing) }
  for _, way in ipairs(w.topic or {}) do
    ways[#ways + 1] = { 6 * way[1], way[2] }
  end
  local orderly = w:pick { 0, 0, 25, 25, 50 }
  for _ = 1, w.most_elements > 500000 and w:random(4) or w:random(w.budget.steps) do
    w:try(w:chance(orderly) and effects or ways)
    if #w.values == 0 then w:argument(w.usual_dtype, w:any_shape()) end
  end
  if #w.body > 0 and w:chance(20) then enclose(w) end
  local body, names, arguments = table.concat(w.body, "\n") .. "\n  return " .. results(w), {}, {}
  for _, parameter in ipairs(w.parameters) do
    if body:find("%f[%w]" .. parameter.name .. "%f[%W]") then
      names[#names + 1], arguments[#arguments + 1] = parameter.name, parameter
    end
  end
  return ("local function f(%s)\n%s\nend\n"):format(table.concat(names, ", "), body), arguments
end

-- ---- Changes to the arguments. Each takes the list, and one of its items.

local changes = {}

changes[1] = function(w, arguments) -- sizes
  local more, factor = w:pick { 0, 1, 1, -1, 7, 30 }, w:pick { 1, 1, 1, 2 }
  local only = w:chance(50) and w:pick(w.sides)
  local function changed(side) return side > 1 and (only or side) == side and side * factor + more or side end
  for _, argument in ipairs(arguments) do
    argument.shape = argument.shape and Writer.map(argument.shape, changed)
    argument.most = argument.most and changed(argument.most)
  end
end
changes[2] = changes[1]

changes[3] = function(w, arguments) -- numbers and elements
  for _, argument in ipairs(arguments) do
    argument.number = argument.number and (w:chance(10) and 1 << 30 or w:small_number())
    argument.seed = argument.seed and argument.seed + 1
  end
end

changes[4] = function(w, _, one) one.layout = w:pick "none transposed flipped head tail spaced" end

changes[5] = function(w, _, one) one.dtype = one.dtype and (one.most and "i32" or w:dtype()) end

changes[6] = function(w, arguments, one) -- the same memory, in the same places or in others
  local layouts = w:pick { { "none" }, { "none" }, { "none", "flipped" }, { "head", "tail" }, { "none", "transposed" } }
  for _, other in ipairs(arguments) do
    local alike = one.shape and other.shape and Writer.list(one.shape) == Writer.list(other.shape)
    if alike and one.most == other.most and one.name:byte() == other.name:byte() then
      other.dtype, other.seed, other.layout = one.dtype, one.seed, w:pick(layouts)
    end
  end
end
changes[7] = changes[6]

local function copied(arguments)
  return Writer.map(arguments, function(argument)
    local copy = {}
    for key, value in pairs(argument) do
      copy[key] = value
    end
    return copy
  end)
end

local function switched(arguments)
  arguments = copied(arguments)
  for _, argument in ipairs(arguments) do
    if argument.is_switch then
      argument.number = 1 - argument.number
      return arguments
    end
  end
end

local function changed(w, arguments)
  arguments = copied(arguments)
  for _ = 1, #arguments > 0 and w:random(2) or 0 do
    w:pick(changes)(w, arguments, w:pick(arguments))
  end
  for _, argument in ipairs(arguments) do
    if argument.shape and Writer.size(argument.shape) > w.most_elements then return nil end
  end
  return arguments
end

local function call_text(w, definition, arguments)
  local way = w:pick "call call call call call call twice captured captured streamed"
  local fails = w.fails_late or definition:find "do error" or definition:find "do local _ =" or definition:find "note"
  if way == "captured" and (w.reads or fails or definition:find "later") then way = "call" end
  return ("%s(%s)\n"):format(way, table.concat({ "f", table.unpack(Writer.map(arguments, Draft.argument_text)) }, ", "))
end

-- An error from a kernel is allowed only where it is meant, since fusion need not compute what nothing uses.
local function allowed(w, call, text)
  if not call.error then return true end
  if script.is_late(call.error) then return w.fails_late end
  return not text:find "^captured"
end

-- Gives the program's text, and the calls of rounding.reference. `device` is a key of BUDGETS.
return function(seed, device)
  local budget = BUDGETS[device]
  for attempt = 0, math.maxinteger do
    local w = Draft.new(seed * 64 + attempt, budget)
    local definition, arguments = write_function(w)
    local texts = { call_text(w, definition, arguments) }
    local other_way = switched(arguments)
    texts[2] = other_way and call_text(w, definition, other_way)
    for _ = #texts + 1, w:random(budget.calls) do
      local others = changed(w, arguments)
      texts[#texts + 1] = others and call_text(w, definition, others)
    end
    for count = #texts, 1, -1 do
      local source = definition .. table.concat(texts, "", 1, count)
      local calls = rounding.reference(source, device == "cpu")
      for i, call in ipairs(calls or {}) do
        calls = allowed(w, call, texts[i]) and calls
      end
      if calls then return source, calls end
    end
  end
end
