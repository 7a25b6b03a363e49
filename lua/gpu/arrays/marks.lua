-- Marks on the padding of tiles outside a kernel. They follow the rules that src/opt has for kernels, so that what is
-- tried at the prompt fails as it would there.
local core = require "gpu.core"
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"

local marks = {}

local CURE =
  "; give the load a pad= that does no harm (pad = 0 if zeros are meant), or leave those elements out with \z
  a:inside"
local COUNTED = "the padding of a partial tile is counted in this mean; take t:sum() / n, where n counts the real \z
  elements, as a:inside(index, shape):sum() does. If the zeros are to count, give pad = 0"

-- For each tile that has marks, a bool tile of its shape.
---@type table<any, gpu.Array?>
local held = setmetatable({}, { __mode = "k" })

---@param marked gpu.Array? broadcasts to each tile's shape
---@param ... any tiles, or other results, which get no marks
---@return any ... the same
function marks.put(marked, ...)
  for _, tile in ipairs(marked and { ... } or {}) do
    ---@cast marked gpu.Array
    if core.kind(tile) == "tile" then held[tile] = core.freeze(marked:broadcast(tile.shape)) end
  end
  return ...
end

---@param x gpu.Array?
---@param y gpu.Array?
---@return gpu.Array?
local function either(x, y) return x and y and x | y or x or y end

-- Where any of the values is marked, or nil if none has marks.
---@param ... any
---@return gpu.Array?
function marks.of(...)
  local marked
  for k = 1, select("#", ...) do
    marked = either(marked, held[select(k, ...)])
  end
  return marked
end

-- For C, which has made `view` by that method of `tile`.
---@param view gpu.Array
---@param method string
---@param tile gpu.Array
---@param ... any the method's arguments
---@return gpu.Array view
function marks.rearranged(view, method, tile, ...)
  local marked, axis = held[tile], ...
  if not marked then return view end
  -- One place of a line is marked only if the whole line is, since the last place of a scan holds the total.
  if method == "index" then
    held[view] = marked:all(1, { keep = false })
  elseif method == "bitcast" then
    held[view] = view.ndim < tile.ndim and marked:any(-1, { keep = false })
      or marked:unsqueeze(-1):broadcast(view.shape)
  elseif method == "slice" and view.shape[core.check_axis(axis, view.ndim)] == 1 then
    held[view] = marked:all(axis)
  else
    held[view] = gpu[method](marked, ...)
  end
  return view
end

---@param name string
---@param fails gpu.Array
---@param deed string?
function marks.refuse(name, fails, deed)
  if fails:any() then operands.fail(name, "the padding of a partial tile %s%s", deed or "changes the result", CURE) end
end

---@param x any
---@param y any
---@return any
function marks.differ(x, y) return gpu.ne(x, y) & (gpu.eq(x, x) | gpu.eq(y, y)) end

-- ---- A rule takes an operation's name and arguments, refuses padding that decides a result, and gives the marks of
-- the results. It runs before the operation, whose out= it must leave alone.

---@type table<string, fun(name: string, ...: any): gpu.Array?>
local RULES = {}

function RULES.map(_, _, ...) return marks.of(...) end

function RULES.where(_, condition, x, y) return either(held[condition], held[x] and held[y] and held[x] & held[y]) end

-- Padding has no say where the other operand settles the result, as in a:inside(...) & t:gt(0).
for event, settling in pairs { __band = false, __bor = true } do
  local function settles(x)
    local does = settling and x:clone() or ~x:clone()
    return held[x] and does & ~held[x]:clone() or does
  end
  RULES[event] = function(_, x, y)
    local marked = marks.of(x, y)
    if not (core.is_array(x) and core.is_array(y) and x.dtype == "bool" and y.dtype == "bool") then return marked end
    return marked & ~(settles(x) | settles(y))
  end
end

function RULES.cat(_, tiles, axis)
  local parts = {}
  for k, tile in ipairs(tiles) do
    if not core.is_array(tile) then return nil end -- a mistake, which the operation explains
    parts[k] = held[tile] or gpu.array(false, { device = tile.device }):broadcast(tile.shape)
  end
  return gpu.cat(parts, type(axis) ~= "table" and axis or nil)
end

function RULES.sample(_, _, y, x) return marks.of(y, x) end

local function with_and_without(how, k, marked, x)
  x = x:astype(how.dtypes[k])
  return x, gpu.where(marked, lines.typed(how).identities[k], x)
end

-- Combines the tiles as they are, and again with identities for their padding.
---@param combine fun(tiles: gpu.Array[]): gpu.Array, ...
---@return gpu.Array changed
local function try_without(combine, marked, tiles, f, identities)
  local how, given, clean = lines.combiner(gpu.reduce, tiles, f, identities), {}, {}
  for k, tile in ipairs(tiles) do
    given[k], clean[k] = gpu.map(with_and_without, how, k, marked, tile:clone())
  end
  local changed, results = nil, { combine(given) }
  for k, other in ipairs { combine(clean) } do
    changed = either(changed, marks.differ(results[k], other))
  end
  return changed --[[@as gpu.Array]]
end

---@param tiles gpu.Array[]
---@param combine fun(tiles: gpu.Array[], axes: any, options: table): gpu.Array, ...
---@return gpu.Array?
local function combined(name, tiles, axes, options, combine, f, identities)
  local marked = marks.of(table.unpack(tiles)) --[[@as gpu.Array]]
  local scans, kept = name == "scan" or name:find "^cum", { keep = true }
  local how = scans and { reverse = options.reverse } or kept
  local changed = try_without(function(list) return combine(list, axes, how) end, marked, tiles, f, identities)
  -- Even zeros change a mean, by being counted.
  if name == "mean" then changed = changed | marked:any(axes, kept) & combine(tiles, axes, kept):ne(0) end
  changed = changed & ~(scans and marked:reshape(changed.shape) or marked:all(axes, kept))
  if name == "mean" and changed:any() then operands.fail(name, "%s", COUNTED) end
  marks.refuse(name, changed)
  if scans then return marked:reshape(changed.shape) end
  return (axes ~= nil or options.keep) and marked:all(axes, { keep = options.keep }) or nil
end

local IDENTITIES = { sum = 0, mean = 0, cumsum = 0, any = 0, prod = 1, cumprod = 1, all = 1 }
IDENTITIES.min, IDENTITIES.argmin, IDENTITIES.max, IDENTITIES.argmax = math.huge, math.huge, -math.huge, -math.huge

for operation, identity in pairs(IDENTITIES) do
  local function combine(tiles, axes, options) return gpu[operation](tiles[1]:clone(), axes, options) end
  RULES[operation] = function(name, tile, axes, options)
    axes, options = operands.axis_and_options(axes, options, name:find "^cum" and "reverse, out" or "keep, out")
    if not held[tile] or core.is_array(axes) then return nil end -- a mistake, which the operation explains
    if tile.dtype == "bool" then tile = tile:astype "u8" end
    if operands.is_complex(tile) then tile = name == "all" and tile:abs() or (tile - identity):abs() + identity end
    return combined(name, { tile }, axes, options, combine, gpu.minimum, { identity })
  end
end

function RULES.reduce(name, tiles, axes, f, identities, options)
  tiles, identities = lines.together(name, tiles, identities)
  options = operands.options(options, name == "scan" and "reverse, out" or "keep, out")
  local function combine(list, along, how) return gpu[name](list, along, f, identities, how) end
  return combined(name, tiles, axes, options, combine, f, identities)
end
RULES.scan = RULES.reduce

-- A line with n real elements must have them in its first n places.
---@param places gpu.Array
---@return gpu.Array
local function ordered(name, tile, places, axis)
  local marked = held[tile]:take_along(places, axis)
  local rank = gpu.ones(places.shape, { dtype = "i32", device = tile.device }):cumsum(axis)
  marks.refuse(name, marked & rank:le((~held[tile]):sum(axis)), "is sorted in among its elements")
  return marked
end

function RULES.sort(name, tile, axis, options)
  axis, options = operands.axis_and_options(axis, options, "descending, out")
  return ordered(name, tile, select(2, tile:clone():sort(axis, { descending = options.descending })), axis or -1)
end

function RULES.topk(name, tile, k, axis, options)
  axis = operands.axis_and_options(axis, options, "out")
  return ordered(name, tile, select(2, tile:clone():topk(k, axis)), axis or -1)
end

-- The marks of the elements that are taken, and of the indices, as they lie in the result.
function RULES.take(name, tile, indices, axis)
  if not core.is_array(tile) then return nil end
  if type(axis) == "table" then axis = nil end
  local marked, of_indices = held[tile], held[indices]
  local along = axis and core.check_axis(axis, tile.ndim)
  if marked then
    local places = of_indices and gpu.where(of_indices, 1, indices) or indices
    local taken = gpu[name](marked, places, axis)
    local count = name == "take" and (core.is_array(places) and places or gpu.array(places, "i64")).size
    if (count or taken.shape[along]) == 1 then
      taken = gpu[name](marked:all(axis, { keep = true }):broadcast(tile.shape), places, axis)
    end
    marked = taken
  end
  if not of_indices then return marked end
  for _ = 1, name == "take" and along and tile.ndim - along or 0 do
    of_indices = of_indices:unsqueeze(-1)
  end
  return either(marked, of_indices)
end
RULES.take_along = RULES.take

-- t[indices], which is a take in a kernel.
function RULES.gather(_, tile, indices, options)
  if held[tile] and tile.ndim == 1 and core.is_array(indices) and not options then
    return RULES.take("take", tile, indices)
  end
  if options == nil or type(options) == "table" and options.pad == nil and options.mask == nil then
    return marks.of(table.unpack(type(indices) == "table" and indices or { indices }))
  end
end

-- Padding along K is added up with the rest, and marks nothing.
function RULES.matmul(name, a, b, acc)
  local left, right = operands.array(name, a).ndim > 1, operands.array(name, b, "the second argument").ndim > 1
  local rows = left and held[a] and held[a]:all(-1, { keep = right }) or nil
  local columns = right and held[b] and held[b]:all(-2, { keep = left }) or nil
  return either(either(rows, columns), held[acc])
end
RULES.mma = RULES.matmul

function RULES.dot(name, a, b)
  if core.is_array(a) and core.is_array(b) and a.size == b.size then RULES.sum(name, a * b) end
end

function RULES.layer_norm(name, tile, ...)
  if held[tile] then marks.refuse(name, held[tile]:any(-1) & ~held[tile]:all(-1)) end
  return marks.of(tile, ...)
end
RULES.rms_norm = RULES.layer_norm

function RULES.softmax(name, tile, options)
  local axis = type(options) == "table" and options.axis or -1
  marks.refuse(name, held[tile] & ~held[tile]:all(axis) & tile:clone():softmax({ axis = axis }):ne(0))
  return held[tile]
end

function RULES.histogram(name, tile, _, low, high)
  if type(low) ~= "number" or type(high) ~= "number" then return nil end
  marks.refuse(name, held[tile] & tile:clone():ge(low) & tile:clone():le(high), "is counted")
end

-- The marks of an operation's results.
---@param name string
---@param by_element boolean
---@param ... any its arguments
---@return gpu.Array?
function marks.check(name, by_element, ...)
  local first, any = ..., false
  for _, argument in pairs(type(first) == "table" and first or { ... }) do
    any = any or held[argument] ~= nil
  end
  if not any then return nil end
  if RULES[name] then return RULES[name](name, ...) end
  return by_element and marks.of(...) or nil
end

return marks
