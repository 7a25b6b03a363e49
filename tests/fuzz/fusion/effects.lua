-- Lines of array programs whose order matters: writes, reads, kernels, ends of arrays and errors.
local Writer = require "fuzz.writer"
local script = require "fuzz.fusion.script"
local ways = {}

local function way(weight, write) ways[#ways + 1] = { weight, write } end

local OWN_SHAPE = { within = true, exact = true }

local function has_axes(x) return x.ndim > 0 end

-- Any array is as likely as the newest, since the older ones have readers that must go first.
local function target(w, test)
  local x = w:pick(w.values)
  return (not test or test(x)) and x or nil
end

local function exact_target(w, test)
  return target(w, function(x) return not x.inexact and (not test or test(x)) end)
end

-- What may be written to x: nothing inexact goes to an array that is taken as exact.
local function source(w, x) return w:partner(x, { within = true, exact = not x.inexact }) end

-- ---- Writes

way(4, function(w)
  local x = target(w)
  return w:exact("%s:copy(%s)", x, source(w, x))
end)

-- The newest value, into an argument.
way(3, function(w)
  local x = w:value()
  return w:exact("%s:copy(%s)", w:argument(w:chance(80) and x.dtype or w:dtype(), x.shape, nil, x.inexact), x)
end)

-- An update from the array's own elements, in the same places or in others.
local function update(w)
  local x = target(w)
  local to, from = x, x
  if x.ndim > 0 and w:chance(60) then
    local axis = w:axis(x)
    local views = w:pick {
      { ":slice(%d, 2)", ":slice(%d, 1, -2)" },
      { ":slice(%d, 1, -2)", ":slice(%d, 2)" },
      { ":slice(%d, 2, -2)", ":slice(%d, 2, -2)" },
      { ":slice(%d, 1, -2, 2)", ":slice(%d, 2, -1, 2)" },
      { "", ":flip(%d)" },
      { "", ":slice(%d, 1, 1)" },
      { "", ":transpose()" },
      { "", ":max(%d)" },
    }
    to = views[1] == "" and x or w:view("%s" .. views[1], x, axis)
    from = w:assign(views[2]:find "max" and "v" or "s", "%s" .. views[2], x, axis)
  end
  if not (to and from) then return end
  if w:chance(25) then return w:exact("gpu.maximum(%s, %s, { out = %s })", from, source(w, to), to) end
  if w:chance(75) then
    from = w:exact("%s %s %s", from, w:pick "+ - *", w:chance(40) and w:number() or source(w, to))
  end
  return w:exact("%s:copy(%s)", to, from)
end
way(6, update)

-- The ways on which a program may dwell.
ways.updates = { { 20, update } }

way(3, function(w)
  local x = target(w)
  if w:chance(40) then x = w:view("%s:slice(%s, 2, -1, %d)", x, w:axis(x), w:random(2)) end
  return x and w:exact("%s:fill(%s)", x, x.kind == "bool" and "true" or w:number())
end)

way(3, function(w)
  local x = exact_target(w, has_axes)
  if not x then return end
  local index = w:pick { 1, 2, "#" .. x.name }
  if x.ndim > 1 and w:chance(50) then
    return w:statement("%s[%s] = %s[1]", x, index, w:exact_value(function(y) return y.ndim > 1 end))
  end
  if x.ndim == 1 and w:chance(40) then -- the table counts as it is at the call
    return w:statement("do local t = { 1, 0 }; %s:slice(1, 1, 2):copy(t); t[1] = 3 end", x)
  end
  return w:statement("%s%s[%s] = %s", x, ("[1]"):rep(w:random(0, x.ndim - 1)), index, w:number())
end)

-- Many small updates, which are independent unless they read the row before.
way(2, function(w)
  local x = target(w, function(x) return x.ndim > 1 and x.shape[1] <= w.budget.trips end)
  local row = w:pick { "x[i] + i %% 3", "x[i] * 2 - x[1]", "x[i]:max(1)", "x[math.max(i - 1, 1)] - x[i]:sign()" }
  return w:exact("(function(x) for i = 1, #x do x[i]:copy(" .. row .. ") end return x end)(%s)", x)
end)

-- With `out=`, which may be an operand too.
way(4, function(w)
  local x = w:value()
  local call = w:pick {
    "gpu.abs(%s, ",
    "gpu.minimum(%s, 1, ",
    "gpu.map(function(x) return x + x end, %s, ",
    "gpu.sum(%s, 1, ",
    "gpu.max(%s, -1, ",
    "gpu.cumsum(%s, -1, ",
    "gpu.cat({ %s, %s }, 1, ",
    "gpu.take(%s, { 2, 1 }, 1, ",
    "gpu.matmul(%s, %s:transpose(), ",
    "gpu.softmax(%s, ",
  }
  if call:find "matmul" and x.size > 300 then return end
  call = call:format(x, x)
  if not w:run(("trial = %s{})"):format(call)) then return end
  local shape, inexact = Writer.list(w.env.trial.shape), x.inexact or call:find "softmax" ~= nil
  local out = w:value(function(y) return Writer.list(y.shape) == shape and (y.inexact or not inexact) end)
    or w:argument(w:chance(70) and w.env.trial.dtype or w:dtype(), w.env.trial.shape, nil, inexact)
  return w:exact("%s{ out = %s })", call, out)
end)

-- No two of these indices are equal, so the order of the writes does not matter.
way(2, function(w)
  local x = exact_target(w, function(x) return x.ndim == 1 end) or w:argument(w:integer_dtype(), w:any_shape(1))
  local at = x and w:exact("gpu.arange(#%s, 1, -2)", x)
  if at and w:chance(30) then at = w:view("%s:unsqueeze(%d)", at, w:random(2)) end
  local values = at and w:exact("%s:astype(%s.dtype)", w:partner(at, OWN_SHAPE), x)
  if w:chance(60) then return w:statement(w:pick { "%s[%s] = %s", "%s:scatter(%s, %s)" }, x, at, values) end
  local name = w:pick "add add min max and or xor exchange cas store"
  if name == "store" then return w:statement("%s:atomic_store(%s, %s)", x, at, values) end
  return w:exact("%s:atomic_%s(%s, %s%s)", x, name, at, name == "cas" and "1, " or "", values)
end)

local function is_matrix(x) return x.ndim == 2 end

way(2, function(w)
  local x = exact_target(w, is_matrix)
  local rows, columns = w:exact("gpu.arange(#%s, 1, -2):unsqueeze(2)", x), w:exact("gpu.arange(%s.shape[2])", x)
  local values = rows and columns and w:partner({ shape = { rows.size, columns.size }, dtype = x.dtype }, OWN_SHAPE)
  values = w:chance(60) and w:exact("(%s + 1):astype(%s.dtype)", values, x) or values
  return w:statement("%s:scatter({ %s, %s }, %s)", x, rows, columns, values)
end)

way(3, function(w)
  local x = w:chance(50) and exact_target(w, is_matrix) or w:exact_value(is_matrix)
  if w:chance(15) then
    return w:statement("%s:%s({ 1, 1 }, gpu.ones({ 2, 2 }, %s.dtype))", x, w:pick "store store_at", x)
  end
  return w:exact("%s(%s)", w:pick "halved copied", x)
end)

-- ---- Reads

way(4, function(w)
  local x = w:exact_value()
  if not x or w.unread then return end
  w.reads = true
  if w:chance(30) then return w:statement("note(%s)", w:value()) end
  if w:chance(30) and x.kind ~= "bool" then
    local name = w:name "n"
    w.numbers[#w.numbers + 1] = w:statement("%s = %s:%s() %% 4", name, x, w:pick "max min sum") and name
    return true
  end
  local format = w:pick {
    "note(%s:sum())",
    "note(%s:argmax())",
    "note(%s" .. ("[1]"):rep(x.ndim) .. ")",
    "note(gpu.dot(%s, %s))",
    "note(gpu.allclose(%s, 1))",
    "note(#gpu.array(%s:totable(), 'f64'))",
    "note(%s:to 'cpu')",
  }
  return w:statement(format, x, x)
end)

-- ---- Lives

way(2, function(w) return w:statement("later(%s)", w:value()) end)

way(2, function(w)
  local x = target(w)
  if #w.values < 3 then return end
  w:forget(x)
  if w:chance(30) then
    w:line("%s = nil; collectgarbage 'step'", x)
    return true
  end
  return w:statement(w:pick { "%s:free()", "do local _ <close> = %s end" }, x)
end)

-- ---- Errors

way(2, function(w)
  local x = w:value()
  local mistake = w:pick({
    "error 'stop'",
    "local _ = %s + gpu.zeros { 11, 13 }",
    "local _ = %s:sum(7)",
    "local _ = %s:astype 'f32' & 1",
    "local _ = %s:take({ 0 }, 1)",
    "local _ = gpu.where(%s == 1, 1, 2) + %s:eq(true)",
    "local _ = gpu.matmul(%s, gpu.zeros { 11, 13 })",
    "local _ = gpu.cat { %s, gpu.zeros { 11, 13 } }",
    "local _ = %s:reshape { 11, 13 }",
    "local _ = %s:slice(1, 2, 1):max(1)",
    "local y = %s + 1; y:free(); local _ = y + 1",
    "gpu.zeros(%s.shape, 'i32'):copy(%s * 1.0)",
    "%s:broadcast { 2, table.unpack(%s.shape) }:fill(1)",
    "gpu.abs(%s, { out = gpu.zeros { 11, 13 } })",
  }):format(x, x)
  if w:run(mistake) then return end
  w:line(w:chance(60) and "note(select(2, pcall(function() %s end)))" or "do %s end", mistake)
  return true
end)

-- An error that only a kernel can find. Its result is kept, so that it must be computed.
way(1, function(w)
  local x = w:chance(50) and w:value(has_axes)
  if not x then return end
  local mistake = w:pick({
    "later(%s:take(gpu.arange(3) + #%s - 2, 1) * 2)",
    "later(%s:take_along(gpu.zeros(%s.shape, 'i32'), 1))",
    "later(gpu.zeros(%s.shape, 'u8'):copy(%s:astype 'i32' + 300))",
  }):format(x, x)
  local ok, message = w:run(mistake)
  if ok or not script.is_late(message) then return end
  w:line("%s", mistake)
  w.fails_late = true
  return true
end)

return ways
