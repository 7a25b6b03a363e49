-- Lines of array programs that make new values. Each way is { weight, function }, as Writer:try takes them. The
-- list has them all, and `topics` has lists of those on which a program may dwell.
local Writer = require "fuzz.writer"
local operations = require "gpu.operations.table"
local ways = { topics = { views = {}, axes = {}, library = {} } }

local topic
local function way(weight, write)
  ways[#ways + 1] = { weight, write }
  if topic then table.insert(topic, ways[#ways]) end
end

local function is_float(x) return x.kind == "float" end
local function has_axes(x) return x.ndim > 0 end
local function can_be_rough(x) return is_float(x) and not x.dtype:find "f8" end

local EXACT = { exact = true }

-- ---- Elementwise

way(14, function(w)
  local x = w:value()
  local y = w:operand(x)
  if w:chance(30) then
    x, y = y, x
  end
  local operator = w:pick "+ + - - * *"
  return w:exact("%s %s %s", x, operator, y) or w:chance(50) and w:inexact("%s %s %s", x, operator, y)
end)

way(5, function(w)
  local x = w:value()
  local format = w:pick { "-%s", "%s:abs()", "%s:clone()", "%s ^ 2", "%s:clamp(-1, 2)", "%s * 0.5", "%s / 2", "%s + 0" }
  return w:exact(format, x)
end)

way(3, function(w)
  local x = w:value()
  if w:chance(70) then return w:exact("gpu.%s(%s, %s)", w:pick "minimum maximum", x, w:operand(x)) end
  return w:exact("gpu.fma(%s, %s, %s)", x, w:operand(x, { within = true }), w:operand(x, { within = true }))
end)

way(4, function(w)
  local x = w:exact_value()
  if not x then return end
  if w:chance(30) then return w:exact("%s:%s()", x, w:pick "floor ceil round trunc sign isnan isinf") end
  if w:chance(30) then return w:exact("%s %s %s", x, w:pick "// %", w:pick "2 3 5 2.0 (-2)") end
  return w:exact("%s:%s(%s)", x, w:pick "lt le gt ge eq ne", w:operand(x, EXACT))
end)

way(3, function(w)
  local x = w:exact_value(function(x) return not is_float(x) end)
  if not x then return end
  if w:chance(15) then return w:exact("~%s", x) end
  if w:chance(15) then return w:exact("%s:bitcast %q", x, (x.dtype:gsub("^.", { i = "u", u = "i" }))) end
  local y = w:chance(15) and w:pick "24 255 1000000000" or w:operand(x, { kind = x.kind })
  return w:exact("%s %s %s", x, w:pick "& | ~ << >> // % *", y)
end)

way(4, function(w)
  local x = w:value()
  local mask = w:partner(x, { kind = "bool", within = true })
  local other = w:chance(10) and "-math.huge" or w:operand(x, { within = true })
  return w:exact(w:chance(50) and "gpu.where(%s, %s, %s)" or "gpu.where(~%s, %s, %s)", mask, x, other)
end)

way(4, function(w) return w:exact("%s:astype %q", w:value(), w:dtype()) end)

-- A conversion or a store must round, even if the value never leaves a register.
way(1, function(w)
  local odd = w:exact("%s + 2051", w:exact("%s:astype 'f32'", w:exact_value()))
  local format = w:pick { "%s:astype %q", "(function(x) return gpu.zeros(x.shape, D):copy(x) end)(%s)" }
  local dtype = w:pick "f16 bf16"
  local rounded = w:exact(format:gsub("D", ("%q"):format(dtype)), odd, dtype)
  return w:exact("%s - 2048", w:exact("%s:astype 'f32'", rounded))
end)

-- Any other function of one array in the table of operations is taken to be smooth.
local smooth = {}
for name, row in pairs(operations) do
  local known = name:find "^__" or (" abs floor ceil round trunc sign isnan isinf "):find(" " .. name .. " ")
  if row.elementwise == 1 and not known then smooth[#smooth + 1] = name end
end
table.sort(smooth)

local function positive(w, x) return w:exact("%s + 1", w:exact("%s:abs()", x)) end

way(5, function(w)
  local x, name = w:value(), w:chance(30) and w:pick "exp tanh sigmoid" or w:pick(smooth)
  return w:inexact("%s:%s()", x, name)
    or w:inexact("%s:%s()", name:find "^a" and w:inexact("%s / 8", x) or positive(w, x), name)
end)

way(2, function(w)
  local x = w:value()
  if w:chance(30) then return w:inexact("%s %s %s", x, w:pick "* / + -", w:pick "0.1 1.7 3") end
  local y = positive(w, w:partner(x))
  return w:chance(70) and w:inexact("%s / %s", x, y) or w:inexact(w:pick { "gpu.atan2(%s, %s)", "%s ^ 0.7" }, y, x)
end)

way(3, function(w)
  local x = w:exact_value()
  if not x then return end
  local format, y = table.unpack(w:pick {
    { "gpu.map(function(x, y) if x > y then return x - y end return y end, %s, %s)", w.operand },
    { "gpu.map(function(x, y) for _ = 1, 2 do x = x + y end return x end, %s, %s)", w.operand },
    { "select(2, gpu.map(function(x, y) return x * y, x - y end, %s, %s))", w.operand },
    -- What f captures counts as it is at the call.
    { "(function(a, k) local y = gpu.map(function(x) return x + k end, a); k = 9; return y end)(%s, %s)", w.number },
    { "(function(a, t) return gpu.map(function(x) return x + t[1] end, a) end)(%s, %s)" },
  })
  return w:exact(format, x, y and y(w, x, EXACT) or w:exact_value(function(t) return t.ndim == 1 end))
end)

-- A record whose structure depends on an argument.
way(4, function(w)
  local x = w:value()
  local y, test = w:partner(x), w:switch()
  local format = w:pick {
    "$ and X + Y or X - Y",
    "$ and X - Y or Y - X",
    "X * ($ and X or Y)",
    "X:sum($ and 1 or -1)",
    "X:slice(1, $ and 2 or 1, $ and -1 or -2) + X:slice(1, 2)",
    "X:flip($ and 1 or -1) + X",
    "X:astype 'i8' * ($ and 1 << 30 or 3)",
    "X ^ ($ and 2 or 1)",
    "X:astype($ and 'f32' or 'f64')",
  }
  return y and w:exact("%s", (format:gsub("[$XY]", { ["$"] = test, X = x.name, Y = y.name })))
end)

-- A long record.
way(1, function(w)
  local x = w:exact_value(function(x) return x.size < 500 end)
  local trips = math.min(w:chance(3) and 6000 or w:pick { 5, 20, 70, 300 }, w.budget.trips)
  local step = w:pick { "x + y", "x + y + x:flip(1)", "x + y + x:max(-1)" }
  local format = "(function(x, y) for _ = 1, %d do x = (%s) %% 3 end return x end)(%s, %s)"
  return w:exact(format, trips, step, x, x and w:operand(x, { exact = true, within = true }))
end)

-- ---- Constructors

way(3, function(w)
  local x, dtype = w:value(), w:any_dtype()
  return w:try {
    { 2, function() return w:exact("gpu.%s(%s.shape, %q)", w:pick "zeros ones", x, dtype) or true end },
    { 1, function() return w:exact("gpu.full(%s.shape, %s, %q)", x, w:number(), dtype) end },
    { 2, function() return w:exact("gpu.arange(%s.shape[%s], %q)", x, w:axis(x), dtype) end },
    { 1, function() return w:exact("gpu.array(%s, %q)", w:number(), dtype) end },
    { 1, function() return w:exact("gpu.empty(%s.shape, %s.dtype):copy(%s)", x, x, x) end },
    { 1, function() return w:exact("%s:to(%s.device)", x, x) end },
  }
end)

way(2, function(w)
  local x = w:value()
  if w:chance(50) then return w:exact("gpu.rand(%s.shape):lt(0.5)", x) end
  if w:chance(70) then return w:inexact("gpu.%s(%s.shape, %q)", w:pick "rand randn", x, w:pick "f32 f32 f64 bf16") end
  return w:inexact(
    "gpu.%s(7, %s)",
    w:pick "random random_normal",
    w:exact_value(function(c) return not is_float(c) end)
  )
end)

-- ---- Views

topic = ways.topics.views

local function slice(w, x)
  if not x then return nil end
  local step = w:chance(25) and ", " .. w:random(2, 3) or ""
  return w:view("%s:slice(%s, %s, %s%s)", x, w:axis(x), w:pick "1 1 2 2 3 -2", w:pick "-1 -1 -2 -2 -3 2", step)
end

way(4, function(w) return slice(w, w:value()) end)

way(7, function(w)
  local x = w:value()
  return w:try {
    { 3, function() return w:view("%s:transpose()", x) end },
    { 2, function() return w:view("%s:permute %s", x, Writer.list(w:shuffled(x.ndim))) end },
    { 3, function() return w:view("%s:flip(%s)", x, w:axis(x)) end },
    { 2, function() return w:view("%s:unsqueeze(%d)", x, w:random(x.ndim + 1)) or true end },
    { 1, function() return w:view("%s:squeeze()", x) end },
    { 1, function() return w:view("%s[%s]", x, w:pick { 1, 2, "#" .. x.name }) end },
    { 1, function() return w:view("%s:reshape(%s)", x, w:pick { "-1", "{ 2, -1 }", "{ -1, 3 }", "{ -1, 2, 2 }" }) end },
    { 2, function() return w:view("%s:reshape { -1, %s.shape[%s] }", x, x, w:axis(x)) end },
    { 1, function() return w:view("%s:broadcast { %d, table.unpack(%s.shape) }", x, w:random(3), x) end },
    { 1, function() return w:view("%s:broadcast(%s.shape)", x, w:value()) end },
  }
end)

-- A result whose operands have other strides, read with its axes merged or cut anew.
way(5, function(w)
  local x = w:value(function(x) return x.ndim > 1 end)
  local last = x and w:argument(x.dtype, w:chance(50) and { x.shape[x.ndim] } or Writer.with(x.shape, x.ndim, 1))
  local result = w:exact("%s %s %s", x, w:pick "+ *", last)
  local shape = w:pick { "-1", "{ #X, -1 }", "{ -1, X.shape[X.ndim] }", "{ -1, #X }", "{ 2, -1 }", "{ -1, 2 }" }
  local regrouped = result and w:view("%s:reshape(%s)", result, (shape:gsub("X", result.name)))
  regrouped = w:chance(25) and slice(w, regrouped) or regrouped
  return regrouped and w:exact("%s - %s", regrouped, w:operand(regrouped, { within = true }))
end)

-- Shifted slices of one array.
way(4, function(w)
  local x = w:value(has_axes)
  if not x then return end
  local first, second, reach, total = w:axis(x), w:axis(x), w:pick { 1, 2, 2, 4 }, nil
  for _ = 1, w:random(2, 4) do
    local window = x.name
    for _, axis in ipairs { first, second ~= first and second or nil } do
      local shift = w:random(0, reach)
      window = ("%s:slice(%d, %d, %d)"):format(window, axis, 1 + shift, shift - reach - 1)
    end
    total = total and w:exact("%s %s %s", total, w:pick "+ - *", window) or w:view("%s", window)
  end
  return total
end)

-- ---- Rearrangements

way(4, function(w)
  local x = w:value(has_axes)
  if not x then return end
  local axis, parts = w:axis(x), { x.name }
  local function joins(y)
    return y.ndim == x.ndim and Writer.list(Writer.with(y.shape, axis, x.shape[axis])) == Writer.list(x.shape)
  end
  for _ = 1, w:pick { 0, 1, 1, 1, 2, 4 } do
    local part = w:chance(60) and w:value(joins) or w:argument(w:any_dtype(), Writer.with(x.shape, axis, w:any_side()))
    table.insert(parts, w:random(#parts + 1), (part or x).name)
  end
  return w:exact("gpu.cat(%s, %d)", Writer.list(parts), axis)
end)

local function indices(w, x, axis, shape)
  local computed = w:chance(30) and w:exact_value(function(i) return i.kind == "integer" and i.ndim == #shape end)
  if computed then return w:exact("%s + 1", w:exact("%s %% %s.shape[%d]", computed, x, axis)) end
  return w:indices(shape, x.shape[axis])
end

way(5, function(w)
  local x = w:value(has_axes)
  if not x then return end
  local axis, few = w:axis(x), w:any_shape(w:random(0, 2))
  local lines = x.size // math.max(1, x.shape[axis])
  if lines * Writer.size(few) > w.most_elements then few = { 2 } end
  return w:try {
    { 5, function() return w:exact("%s:take(%s, %d)", x, indices(w, x, axis, few), axis) or true end },
    { 1, function() return w:exact("%s:take(%s)", x, w:indices(few, x.size)) end },
    {
      3,
      function()
        local shape = Writer.with(x.shape, axis, w:random(3))
        return w:exact("%s:take_along(%s, %d)", x, indices(w, x, axis, shape), axis)
      end,
    },
    {
      1,
      function() -- the table counts as it is at the call
        return w:exact("(function(t) local y = %s:take(t, %d); t[1] = 1; return y end) { 2, 1, 2 }", x, axis)
      end,
    },
    {
      2,
      function()
        local list = Writer.list(Writer.map(x.shape, function(side) return tostring(w:indices(few, side)) end))
        return w:exact(w:pick { "%s:gather %s", "%s:gather(%s, { pad = 1 })", "%s:atomic_load %s" }, x, list)
      end,
    },
  }
end)

-- ---- Along axes

topic = ways.topics.axes

local function axes_of(w, x)
  if x.ndim < 2 or w:chance(75) then return w:chance(40) and x.ndim > 0 and -1 or w:axis(x) end
  return Writer.list { table.unpack(w:shuffled(x.ndim), 1, w:random(2, x.ndim)) }
end

local function reduce(w, x, axes, keep)
  local name = w:pick "sum sum sum sum mean mean max max min prod any all argmin argmax reduce"
  local options = keep and "" or ", { keep = false }"
  if name == "mean" then return w:inexact("%s:mean(%s%s)", x, axes, options) end
  if name == "reduce" then return w:exact("%s:reduce(%s, function(x, y) return x + y end, 0%s)", x, axes, options) end
  if x.inexact and not name:find "^[sm]" then return nil end
  if name == "prod" then x = w:exact("%s:sign()", x) end
  if (name == "any" or name == "all") and x.kind ~= "bool" then x = w:exact("%s:gt(0)", x) end
  return w:exact("%s:%s(%s%s)", x, name, axes, options)
end

way(9, function(w)
  local x = w:value(has_axes)
  return x and reduce(w, x, axes_of(w, x), w:chance(70))
end)

-- Several along one axis, each put back into what it came from.
way(4, function(w)
  local x = w:value(has_axes)
  local axes = x and axes_of(w, x)
  for _ = 1, w:random(2) do
    x = x and w:exact("%s %s %s", x, w:pick "- - + *", reduce(w, x, axes, true))
  end
  return x
end)

-- Over a broadcast that need not be stored.
way(2, function(w)
  local x = w:value(function(x) return x.ndim == 2 end)
  local y = x and w:argument(x.dtype, { math.min(w:any_side(), w.most_elements // (x.size + 1)), x.shape[2] })
  local all = w:exact("%s:unsqueeze(2) %s %s", x, w:pick "- *", y)
  if not all then return end
  local result = reduce(w, w:chance(50) and w:exact("%s:abs()", all) or all, w:pick { 1, 2, 3, 3 }, w:chance(70))
  if result and result.ndim == 3 and w:chance(40) then
    result = w:exact("%s * %s", all, w:exact("%s:sign()", result))
  end
  return result and w:chance(50) and reduce(w, result, w:random(2), w:chance(50)) or result
end)

way(2, function(w)
  local x = w:exact_value(has_axes)
  local format = w:pick {
    "%s:cumsum(%s)",
    "%s:cumsum(%s, { reverse = true })",
    "%s:sign():cumprod(%s)",
    "%s:scan(%s, function(x, y) return x + y end, 0)",
    "(%s:sort(%s))",
    "select(2, %s:sort(%s, { descending = true }))",
    "select(2, %s:topk(1, %s))",
  }
  return x and w:exact(format, x, w:axis(x))
end)

-- ---- The kernel library

topic = ways.topics.library

local function last_side(x) return x.shape[x.ndim] end

local function product(w, x)
  local depth, columns = last_side(x), w:any_side()
  if x.size // math.max(depth, 1) * columns > w.most_elements then columns = 2 end
  local function follows(y) return y.dtype == x.dtype and y.shape[math.max(1, y.ndim - 1)] == depth and y.size < 999 end
  local y = w:chance(30) and w:value(follows)
  if not y and w:chance(50) then
    return w:exact("gpu.matmul(%s, %s:transpose())", x, w:argument(x.dtype, { columns, depth }))
  end
  y = y or w:argument(x.dtype, w:chance(10) and { depth } or { depth, columns })
  return w:exact(w:chance(8) and "gpu.mma(%s, %s, 1)" or "gpu.matmul(%s, %s)", x, y)
end

way(7, function(w)
  local x = w:value(has_axes)
  if x and w:chance(15) then
    x = w:inexact("gpu.rms_norm(%s, %s)", x, w:chance(50) and "nil" or w:argument(x.dtype, { last_side(x) }))
  end
  local result = x and product(w, x)
  if not result then return end
  if w:chance(20) then w:exact("%s:fill(1)", x) end -- which the product must not be moved past
  if w:chance(30) then -- a sibling
    local y = w:argument(x.dtype, { last_side(x), w:chance(60) and last_side(result) or w:random(40) })
    local sibling = w:exact("gpu.matmul(%s, %s)", x, y)
    return sibling and w:fits(sibling.shape, result.shape) and w:exact("%s - %s", result, sibling) or result
  end
  return w:chance(50) and w:exact("%s + %s", result, w:partner(result, { within = true })) or result
end)

way(4, function(w)
  local x = w:value(has_axes)
  if not x then return end
  local function row() return w:argument(x.dtype, { last_side(x) }) end
  return w:try {
    { 2, function() return w:inexact("gpu.softmax(%s)", x) or true end },
    { 1, function() return w:inexact("gpu.%s(%s)", w:pick "layer_norm rms_norm", x) end },
    { 1, function() return w:inexact("gpu.rms_norm(%s, %s, 0.01)", x, row()) end },
    { 1, function() return w:inexact("gpu.layer_norm(%s, %s, %s, 0.01)", x, row(), row()) end },
  }
end)

way(1, function(w)
  local dtype, batch, shared, width = w:pick "f32 f16 bf16", w:random(2), w:random(2), w:pick { 8, 16, 40, 64 }
  local queries, keys = w:pick { 1, 1, 5, 20 }, w:pick { 20, 33, 70 }
  local q = w:argument(dtype, { batch, shared * w:random(2), queries, width })
  local k, v = w:argument(dtype, { batch, shared, keys, width }), w:argument(dtype, { batch, shared, keys, width })
  q = w:chance(50) and w:exact("%s * %s", q, w:number()) or q
  local options = w:pick { "", ", { causal = true }", ", { scale = 0.05 }", ", { length = gpu.array({ 20 }, 'i32') }" }
  local result = w:inexact("gpu.attention(%s, %s, %s%s)", q, k, v, options)
  return w:chance(50) and w:view("%s:permute { 1, 3, 2, 4 }", result) or result
end)

way(2, function(w)
  local x = w:exact_value(function(x) return x.ndim == 2 end)
  if w:chance(20) then return w:exact("gpu.histogram(%s, 4, -2, 2)", w:exact_value()) end
  if w:chance(20) then return w:inexact("%s:sample(gpu.arange(3) * 0.6, 1.5)", x and can_be_rough(x) and x) end
  if w:chance(20) then return w:exact("gpu.where(%s:inside({ 1, 1 }, { 4, 4 }), 1, 2):clone()", x) end
  if w:chance(30) then return w:exact("%s:%s({ 1, 2 }, { 2, 4 }, { pad = 1 }):clone()", x, w:pick "load load_at") end
  return w:exact("gpu.conv2d(%s, { { 1, 0, -1 }, { 2, 1, 0 } })", x)
end)

return ways
