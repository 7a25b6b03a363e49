-- Writes a group as a tile kernel: a Lua function of three block ids and the bound arguments, `a`.
--
-- A loop is a pass over the looped axes. A value that varies along them is computed anew in each pass that needs it,
-- and any other once, before the first. Stores come after all loads of the same elements.
local Bindings = require "gpu.fusion.bindings"
local expressions = require "gpu.fusion.expressions"
local gpu = require "gpu"
local lists = require "gpu.fusion.lists"
local operands = require "gpu.arrays.operands"
local tiles = require "gpu.fusion.tiles"

local cast, concat, REDUCTIONS = expressions.cast, table.concat, expressions.REDUCTIONS
local set_of = lists.set_of

local ALIGNMENT = 8 -- elements: a kernel is told if a stretch starts on a multiple of so many
local NARROW = 1 << 29 -- it is told that positions are below this, if they are, and then tests them in 32 bits

-- Where statements go: the kernel's body, or a loop's.
---@class fusion.Scope
---@field table string which holds its values
---@field lines string[]
---@field names table<any, string>

---@class fusion.ValueFacts
---@field moves table<integer, boolean> the axes along which it varies
---@field is_looped boolean a loop runs along one of them
---@field passes integer that must end before it can be computed
---@field ends_pass boolean? it is a reduction that the last of those makes

---@class fusion.SourceWriter
---@field group fusion.Group
---@field tiles fusion.Tiles
---@field places table<integer, integer> of the axes in a tile
---@field bindings fusion.Bindings
---@field bound table<any, string>
---@field body fusion.Scope
---@field loop fusion.Scope?
---@field facts table<fusion.Value, fusion.ValueFacts>
local Source = {}
Source.__index = Source

---@param x any
---@param key any? under which it is bound only once
---@return string
function Source:bind(x, key)
  if key and self.bound[key] then return self.bound[key] end
  local name = ("a[%d]"):format(self.bindings:add(x))
  if key then self.bound[key] = name end
  return name
end

-- A count whose range the compiler knows. Arithmetic on it is then short, and compiles in half the time.
---@param count integer
---@param key string
---@return string
function Source:bounded(count, key)
  return ("math.max(math.min(%s, 1 << %d), 1)"):format(self:bind(count, key), count < 1 << 16 and 16 or 48)
end

---@param scope fusion.Scope
---@param key any
---@param text string
---@return string
local function define(scope, key, text)
  local name = ("%s[%d]"):format(scope.table, #scope.lines + 1)
  scope.lines[#scope.lines + 1], scope.names[key] = name .. " = " .. text, name
  return name
end

-- ---- Axes

-- A table with a text for each of the axes; with no axis, `{ 1 }`.
---@param axes integer[]
---@param text_of fun(axis: integer): any
---@return string
local function list_of(axes, text_of)
  local texts = { 1 }
  for k, axis in ipairs(axes) do
    texts[k] = text_of(axis)
  end
  return "{ " .. concat(texts, ", ") .. " }"
end

function Source:index(axis) return "i" .. self.places[axis] end

function Source:shape(moves)
  return list_of(self.tiles.order, function(axis) return moves[axis] and self.tiles.sides[axis] or 1 end)
end

function Source:narrow(number, key, most)
  local name = self:bind(number, key)
  return number < most and ("math.max(math.min(%s, %d), 0)"):format(name, most) or name
end

function Source:extent(axis) return self:narrow(self.group.extents[axis], "extent" .. axis, NARROW) end

function Source:start(stretch)
  local start = self.group.starts[stretch]
  if start == 0 then return "0" end
  if start % ALIGNMENT ~= 0 then return self:narrow(start, "start" .. stretch, NARROW) end
  return ("%s * %d"):format(self:narrow(start // ALIGNMENT, "start" .. stretch, NARROW // ALIGNMENT), ALIGNMENT)
end

function Source:along(axis, helper, last, run)
  local scope, key = self.tiles.looped[axis] and self.loop or self.body, helper .. axis .. (last or "")
  local arguments = { self:index(axis), self.tiles.sides[axis], self:shape { [axis] = true }, last, run }
  return scope.names[key] or define(scope, key, ("helpers.%s(%s)"):format(helper, concat(arguments, ", ")))
end

-- True where the tile is inside the group along all these axes.
---@param axes table<integer, boolean>
---@return string
function Source:inside(axes)
  local tests, order = {}, self.tiles.order
  for _, axis in ipairs(order) do
    if axes[axis] and axis ~= self.group.part_axis then
      local run = axis == order[#order] and self.tiles.run or nil
      tests[#tests + 1] = self:along(axis, "up_to", self:extent(axis), run)
    end
  end
  return #tests > 0 and "(" .. concat(tests, " & ") .. ")" or "true"
end

function Source:axis_list(axes)
  return #axes == 1 and self.places[axes[1]] or list_of(axes, function(axis) return self.places[axis] end)
end

---@param value fusion.Value
---@return fusion.ValueFacts
function Source:facts_of(value)
  if self.facts[value] then return self.facts[value] end
  local group, node, moves, passes = self.group, value.node, {}, 0
  local function depend_on(other)
    local facts = self:facts_of(other)
    passes = math.max(passes, facts.passes)
    for axis in pairs(facts.moves) do
      moves[axis] = true
    end
  end
  for _, operand in ipairs(value.operands or {}) do
    if type(operand) == "table" and operand.group then depend_on(operand) end
  end
  for axis in pairs(not node and value.access.strides or {}) do
    if group.pickers[axis] then
      depend_on(group.pickers[axis])
    else
      moves[group.parents[axis] or axis] = true
    end
  end
  for _, axis in ipairs(node and node.kind ~= "take" and value.axes or {}) do
    moves[group.parents[axis] or axis] = not value.node.reduced or nil
  end
  if node and node.is_partial then moves[group.part_axis] = true end
  local facts = { moves = moves, passes = passes, is_looped = false }
  for axis in pairs(self.tiles.looped) do
    facts.is_looped = facts.is_looped or moves[axis] or false
    if node and node.kind == "reduce" and set_of(value.axes)[axis] then
      facts.passes, facts.ends_pass = passes + 1, true
    end
  end
  self.facts[value] = facts
  return facts
end

-- ---- Memory

-- An access as a kernel makes it. Each test of bounds costs as much as an operation on the tile, so the view has only
-- the axes along which it moves, and those with a side of 1 are picked by an index.
---@class fusion.Reach
---@field view string
---@field axes integer[] the view's, as the tile has them
---@field own table<integer, integer> for each of the tile's axes, the access's: it, or a stretch of it
---@field sides string

---@param buffer fusion.Buffer
---@param access fusion.Access
---@param key any under which the view is bound
---@param spread table<integer, integer>? what a window adds to each extent
---@return fusion.Reach
function Source:reach(buffer, access, key, spread)
  local group, sides, own, picked, axes = self.group, self.tiles.sides, {}, {}, {}
  for axis in pairs(access.strides) do
    own[group.parents[axis] or axis] = axis
  end
  for _, axis in ipairs(self.tiles.order) do
    if own[axis] then table.insert(own[axis] == axis and sides[axis] == 1 and not spread and picked or axes, axis) end
  end
  axes[1] = axes[1] or table.remove(picked)
  local view = { buffer = buffer, offset = access.offset, shape = { 1 }, strides = { 1 } }
  for k, axis in ipairs(lists.extend({ table.unpack(picked) }, axes)) do
    view.shape[k], view.strides[k] =
      group.extents[own[axis]] + (spread and spread[axis] or 0), access.strides[own[axis]]
  end
  local text = self:bind(view, key)
  for _, axis in ipairs(picked) do
    text = ("%s[%s]"):format(text, self:index(axis))
  end
  return { view = text, axes = axes, own = own, sides = list_of(axes, function(axis) return sides[axis] end) }
end

function Source:gather(value)
  local group, axes, shape, strides, indices = self.group, {}, {}, {}, {}
  for axis in pairs(value.access.strides) do
    axes[#axes + 1] = axis
  end
  table.sort(axes, function(a, b)
    local x, y = self.places[group.parents[a] or a] or 0, self.places[group.parents[b] or b] or 0
    return x < y or x == y and a < b
  end)
  for k, axis in ipairs(axes) do
    shape[k], strides[k] = group.extents[axis], value.access.strides[axis]
    indices[k] = group.pickers[axis] and self:value(group.pickers[axis])
      or group.parents[axis] and self:along(group.parents[axis], "positions") .. " - " .. self:start(axis)
      or self:along(axis, "positions")
  end
  local view =
    self:bind({ buffer = value.buffer, offset = value.access.offset, shape = shape, strides = strides }, value)
  return ("%s:gather({ %s }, { pad = 0 })"):format(view, concat(indices, ", "))
end

function Source:load(value)
  local group, window = self.group, value.window
  for axis in pairs(value.access.strides) do
    if group.pickers[axis] then return self:gather(value) end
  end
  local reach =
    self:reach(value.buffer, window and window.access or value.access, window or value, window and window.spread)
  local is_tiled = not window and group:is_plain(value.access)
  local where = list_of(reach.axes, function(axis)
    if is_tiled then return self:index(axis) end
    local own = reach.own[axis]
    local shift = window and "+ " .. value.shifts[axis] or "- " .. (own == axis and 0 or self:start(own))
    return ("(%s - 1) * %d + 1 %s"):format(self:index(axis), self.tiles.sides[axis], shift)
  end)
  local form = "%s:%s(%s, %s, { pad = 0 }):reshape %s"
  return form:format(reach.view, is_tiled and "load" or "load_at", where, reach.sides, self:shape(reach.own))
end

---@param store fusion.Store
---@return string
function Source:store(store)
  local value = store.value
  if value.node.kind == "scatter" then
    local indices, all = {}, set_of(self.group.axes)
    for k = 2, #value.operands do
      local length = self:bind(store.region.shape[k - 1])
      indices[k - 1] = ('helpers.checked("scatter", %s, %s, %s)'):format(
        self:value(value.operands[k]),
        self:inside(all),
        length
      )
    end
    local tile, mask =
      self:value(value.operands[1]), ("gpu.broadcast(%s, %s)"):format(self:inside(all), self:shape(all))
    local form = '%s:scatter({ %s }, %s, { mask = %s, outside = "drop" })'
    return form:format(self:bind(store.region), concat(indices, ", "), tile, mask)
  end
  -- An array that is both read and written is passed once, since two that overlap rule out the fastest accesses.
  local reach = self:reach(store.buffer or value.buffer, store.access or value.access, store.load or store)
  local index = list_of(reach.axes, function(axis) return self:index(axis) end)
  local form = "%s:store(%s, gpu.broadcast(%s, %s):reshape %s)"
  return form:format(reach.view, index, self:value(value), self:shape(reach.own), reach.sides)
end

-- ---- Values

function Source:masked(value)
  local op, operand = value.node.op, value.operands[1]
  local dtype = tiles.working_dtype(op, operand.buffer.dtype)
  local identity, axes = cast(REDUCTIONS[op].identity, dtype), set_of(value.axes)
  local tile = cast(self:value(operand), dtype)
  for axis in pairs(axes) do
    axes[axis] = self.tiles.sides[axis] > 1 or nil
  end
  return next(axes) and ("gpu.where(%s, %s, %s)"):format(self:inside(axes), tile, identity) or tile, identity, dtype
end

function Source:finish(value, tile)
  local node = value.node
  -- A tile that came of numbers alone has no axes yet.
  if not next(self:facts_of(value.operands[1]).moves) then
    tile = ("gpu.broadcast(%s, %s)"):format(tile, self:shape(set_of(value.axes)))
  end
  local text = ("%s:%s(%s)"):format(tile, node.op == "mean" and "sum" or node.op, self:axis_list(value.axes))
  if node.op == "mean" then text = text .. " / " .. self:bind(node.count) end
  return cast(text, value.buffer.dtype)
end

-- By the kind of node: the text of a value.
local WRITERS = {}

function WRITERS.map(self, value)
  local texts = {}
  for k, x in ipairs(value.operands) do
    texts[k] = x.group and self:value(x) or x.text or self:bind(x, x)
  end
  return expressions.of(value.node, texts)
end

function WRITERS.reduce(self, value) return self:finish(value, (self:masked(value))) end

function WRITERS.row(self, value)
  local x, eps = value.operands[1], value.operands[2]
  local axes, count = set_of(value.axes), value.node.shape[#value.node.shape]
  local tile = cast(self:value(x), operands.working_float(x.buffer))
  local all = setmetatable(axes, { __index = self:facts_of(x).moves })
  local arguments = {
    ("gpu.broadcast(%s, %s)"):format(tile, self:shape(all)),
    self:inside(set_of(value.axes)),
    self:axis_list(value.axes),
  }
  if eps then table.move({ self:bind(count), self:bind(eps) }, 1, 2, 4, arguments) end
  return cast(("helpers.%s(%s)"):format(value.node.op, concat(arguments, ", ")), value.buffer.dtype)
end

function WRITERS.take(self, value)
  local index = value.operands[1]
  local facts = self:facts_of(index)
  local check = ("helpers.checked(%q, %s, %s, %s)"):format(
    value.node.caller or value.node.call.name,
    self:value(index),
    self:inside(facts.moves),
    self:extent(value.axes[1])
  )
  define(facts.is_looped and self.loop or self.body, check, check)
  return self:value(value.operands[2])
end

function WRITERS.cat(self, value)
  local text, dtype = nil, value.buffer.dtype
  for k = #value.axes, 1, -1 do
    local piece, next_stretch = self:value(value.operands[k]), value.axes[k + 1]
    if value.operands[k].buffer.dtype ~= dtype then piece = cast(piece, dtype) end
    local is_own = text and self:along(self.group.parents[next_stretch], "up_to", self:start(next_stretch))
    text = text and ("gpu.where(%s, %s, %s)"):format(is_own, piece, text) or piece
  end
  return text
end

---@param value fusion.Value
---@return string
function Source:value(value)
  local scope = self:facts_of(value).is_looped and self.loop or self.body
  if scope.names[value] then return scope.names[value] end
  return define(scope, value, value.node and WRITERS[value.node.kind](self, value) or self:load(value))
end

-- ---- Loops

-- Adds the reduction to the loop, and returns a function that ends it afterwards.
---@param value fusion.Value
---@return function
function Source:accumulate(value)
  local op, lines, moves = assert(value.node.op), self.loop.lines, set_of(value.axes)
  local tile, identity, dtype = self:masked(value)
  local shape = self:shape(setmetatable(moves, { __index = self:facts_of(value.operands[1]).moves }))
  local total = define(self.body, {}, ('gpu.full(%s, %s, "%s")'):format(shape, identity, dtype))
  if not op:find "^arg" then
    lines[#lines + 1] = total .. " = " .. REDUCTIONS[op].combine:format(total, tile)
    return function() define(self.body, value, self:finish(value, total)) end
  end
  -- Positions have 32 bits where they can, and each element starts with the first that it will meet.
  local axis = value.axes[1]
  local along, kind = self:shape { [axis] = true }, self.group.extents[axis] < 1 << 30 and "i32" or "i64"
  local first = ('gpu.arange(%d, "%s"):reshape %s'):format(self.tiles.sides[axis], kind, along)
  local both = total .. ", " .. define(self.body, {}, ("gpu.broadcast(%s, %s)"):format(first, shape))
  local positions = ("%s + %s"):format(
    first,
    cast(("(%s - 1) * %d"):format(self:index(axis), self.tiles.sides[axis]), kind)
  )
  lines[#lines + 1] = ("%s = helpers.keep_better(%q, %s, %s, %s)"):format(both, op, both, tile, positions)
  local ending = ("select(2, gpu.reduce({ %s }, %d, helpers.better.%s, { %s, math.maxinteger }))"):format(
    both,
    self.places[axis],
    op,
    identity
  )
  return function() define(self.body, value, cast(ending, "i64")) end
end

-- Declares the indices of the axes, of which the last counts fastest, from a number that starts at 1.
---@param lines string[]
---@param axes integer[]
---@param counter string
---@return integer count
function Source:count_through(lines, axes, counter)
  local total, left = 1, "(" .. counter .. " - 1)"
  for k = #axes, 1, -1 do
    local axis = axes[k]
    local side, extent = self.tiles.sides[axis], self.group.extents[axis]
    local count, index = gpu.cdiv(extent, side), left
    if k > 1 then
      local bounded = self:bounded(count, "tiles" .. axis)
      index, left = ("%s %% %s"):format(left, bounded), ("(%s // %s)"):format(left, bounded)
    end
    if extent < NARROW then index = ("math.min(%s, %d)"):format(index, NARROW // side) end
    lines[#lines + 1], total = ("local %s = %s + 1"):format(self:index(axis), index), total * count
  end
  return total
end

---@param pass integer
---@param stores fusion.Store[] those to make in it
function Source:write_pass(pass, stores)
  local group, looped, endings = self.group, {}, {}
  for _, axis in ipairs(self.tiles.order) do
    looped[#looped + 1] = self.tiles.looped[axis] and axis or nil
  end
  local head = {}
  local steps = self:count_through(head, looped, "step")
  self.loop = { table = "w", lines = {}, names = {} }
  for _, value in ipairs(group.reductions) do
    local facts = self:facts_of(value)
    if facts.ends_pass and facts.passes == pass then endings[#endings + 1] = self:accumulate(value) end
  end
  local statements = {}
  for k, store in ipairs(stores) do
    statements[k] = self:store(store)
  end
  local last = self:bounded(steps, "steps")
  local range = "1, " .. last
  if group.part_axis then
    local parts = group.extents[group.part_axis]
    local part = ("math.min(%s, %s)"):format(self:index(group.part_axis), self:bounded(parts, "parts"))
    local each = self:bounded(gpu.cdiv(steps, parts), "each")
    range = ("(%s - 1) * %s + 1, math.min(%s * %s, %s)"):format(part, each, part, each, last)
  end
  local form = "for step = %s do\nlocal w = {}\n%s\n%s\n%s\nend"
  table.insert(
    self.body.lines,
    form:format(range, concat(head, "\n"), concat(self.loop.lines, "\n"), concat(statements, "\n"))
  )
  self.loop = nil
  for _, ending in ipairs(endings) do
    ending()
  end
end

-- The two innermost axes of the grid get a block id each, and the others share the third.
---@return string[] lines, table grid
function Source:write_grid()
  local lines, axes = {}, {}
  for k, axis in ipairs(self.tiles.order) do
    local is_spanned = k > 1 and k == #self.tiles.order and self.group.extents[axis] <= self.tiles.sides[axis]
    if not (self.group.reduced[axis] or is_spanned) then
      axes[#axes + 1] = axis
    elseif not self.tiles.looped[axis] then
      lines[#lines + 1] = ("local %s = 1"):format(self:index(axis))
    end
  end
  local grid = {}
  for k = 1, 3 do
    local own = k < 3 and { table.remove(axes) } or axes
    grid[k] = (k == 1 or #own > 0) and self:count_through(lines, own, "b" .. k) or nil
  end
  return lines, grid
end

-- A load that came after a reduction would start its wait for memory only then. Those that repeat are in the cache.
---@param loads fusion.Value[]
function Source:load_early(loads)
  if self.group.device == "cpu" or #self.group.reductions == 0 or next(self.tiles.looped) then return end
  for _, load in ipairs(loads) do
    local repeats = false
    for _, axis in ipairs(self.group.axes) do
      repeats = repeats or not load.access.strides[axis]
    end
    if not repeats and self.group:is_plain(load.access) then self:value(load) end
  end
end

---@class fusion.Program
---@field f function
---@field bindings fusion.Bindings
---@field grid table

---@param group fusion.Group
---@param chosen fusion.Tiles
---@param loads fusion.Value[]
---@return fusion.Program
return function(group, chosen, loads)
  local self = setmetatable({ group = group, tiles = chosen, places = {}, bound = {}, facts = {} }, Source)
  self.bindings, self.body = Bindings.new(), { table = "v", lines = {}, names = {} }
  for k, axis in ipairs(chosen.order) do
    self.places[axis] = k
  end
  local head, grid = self:write_grid()
  self:load_early(loads)
  local in_loop, after, passes = {}, {}, 0
  for _, store in ipairs(group.stores) do
    local facts, is_looped = self:facts_of(store.value), false
    for axis in pairs(chosen.looped) do
      is_looped = is_looped or not store.value.access or store.value.access.strides[axis] ~= nil
    end
    table.insert(is_looped and in_loop or after, store)
    passes = math.max(passes, facts.passes + (is_looped and 1 or 0))
  end
  for pass = 1, passes do
    self:write_pass(pass, pass == passes and in_loop or {})
  end
  for k, store in ipairs(after) do
    after[k] = self:store(store)
  end
  local form = "(b1, b2, b3, ...)\nlocal a, v = { ... }, {}\n%s\n%s\n%s\nend"
  grid.warps = chosen.warps
  local text = form:format(concat(head, "\n"), concat(self.body.lines, "\n"), concat(after, "\n"))
  return { f = expressions.compile(text), bindings = self.bindings, grid = grid }
end
