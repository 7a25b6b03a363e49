-- The memory operations outside a kernel. Each is a gather, a scatter or an atomic for every element of its operands,
-- so the array itself travels inside a table, where it is not cut into tiles.
local core = require "gpu.core"
local elementwise = require "gpu.arrays.elementwise"
local gpu = require "gpu"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"

local accesses = {}

local MOST_TILE_ELEMENTS = 1 << 18

---@class gpu.Access
---@field array gpu.Array
---@field operation function
---@field offsets integer[]? added to the indices
---@field pad (number|string)?
---@field order string?
---@field outside string?

-- The indices come first among the rest, and then the operation's values.
local function on_elements(access, mask, ...)
  local array, indices, rest = access.array, {}, table.pack(select(access.array.ndim + 1, ...))
  for axis in gpu.unroll(1, array.ndim) do
    indices[axis] = access.offsets and select(axis, ...) + access.offsets[axis] or select(axis, ...)
  end
  rest[rest.n + 1] = { mask = mask, pad = access.pad, order = access.order, outside = access.outside }
  return access.operation(array, indices, table.unpack(rest, 1, rest.n + 1))
end

---@param name string
---@param a gpu.Array
---@param list any
---@param what string
---@return any[]
local function one_for_each_axis(name, a, list, what)
  local rank = operands.array(name, a).ndim
  if list == nil then operands.fail(name, "%s is missing", what) end
  list = type(list) == "table" and { table.unpack(list) } or { list }
  if #list ~= rank then
    operands.fail(name, "the array has rank %d, so %s needs as many entries, not %d", rank, what, #list)
  end
  return list
end

---@param name string
---@param indices any[]
local function refuse_zero(name, indices)
  for _, index in ipairs(indices) do
    if index == 0 then operands.fail(name, "there is no index 0: indices count from 1") end
  end
end

---@param name string
---@param access gpu.Access
---@param indices any[]
---@param options table
---@param ... any the values
---@return gpu.Array?
local function run(name, access, indices, options, ...)
  local a, writes = access.array, access.operation ~= gpu.gather and access.operation ~= gpu.atomic_load
  local all = table.move({ ... }, 1, select("#", ...), #indices + 2, { options.mask, table.unpack(indices) })
  local count = 1 + #indices + select("#", ...)
  access.pad, access.order, access.outside = options.pad, options.order, options.outside or "error"
  if writes then core.check_target(name, a) end
  for k = 1, count do
    if writes and core.overlap(a, false, all[k]) then all[k] = all[k]:clone() end
  end
  -- One array at least must say where the work is.
  if not core.kind(table.unpack(all, 1, count)) then all[1] = gpu.array(true, { device = a.device }) end
  if access.operation == gpu.scatter or access.operation == gpu.atomic_store or writes and access.offsets then
    return elementwise.launch(name, on_elements, "mask", 0, access, table.unpack(all, 1, count))
  end
  return elementwise.map(name, on_elements, "clamp", options.out, access, table.unpack(all, 1, count))
end

-- True where the indices name an element.
---@param access gpu.Access
---@param indices any[]
---@return gpu.Array
local function lands(access, indices)
  local everywhere = gpu.array(true, { device = access.array.device }):broadcast(access.array.shape)
  local probe = { array = everywhere, operation = gpu.gather, offsets = access.offsets }
  return run("inside", probe, indices, { pad = 0 }) --[[@as gpu.Array]]
end

-- ---- Padding among the operands

local IDLE = { [gpu.atomic_add] = 0, [gpu.atomic_or] = 0, [gpu.atomic_xor] = 0, [gpu.atomic_and] = -1 }

-- Where a write of the elements that are `marked`, beside those that are `real`, would change something.
---@param access gpu.Access
---@return gpu.Array
local function takes_effect(name, access, indices, marked, real, values)
  local a, operation = access.array, access.operation
  if IDLE[operation] then
    local idle = gpu.astype(IDLE[operation], a.dtype)
    if core.is_array(values) then
      return marked & values:astype(a.dtype):ne(gpu.full({}, idle, { dtype = a.dtype, device = a.device }))
    end
    return gpu.astype(values, a.dtype) == idle and marked & ~marked or marked
  end
  if operation ~= gpu.atomic_min and operation ~= gpu.atomic_max then return marked end
  local trial = { array = a:clone(), operation = operation, offsets = access.offsets }
  run(name, trial, indices, { mask = real }, values)
  local before = trial.array:clone()
  run(name, trial, indices, { mask = marked }, values)
  return marks.differ(before, trial.array)
end

-- As `run`, but marked elements may stray, and must not be written.
---@param name string
---@param access gpu.Access
---@param indices any[]
---@param options table
---@param ... any the values
---@return gpu.Array?
local function run_marked(name, access, indices, options, ...)
  local marked = marks.of(options.mask, (...), (select(2, ...)), table.unpack(indices))
  if not marked then return run(name, access, indices, options, ...) end
  local inside, mask = lands(access, indices), options.mask
  -- Whoever gives a mask has chosen the elements, unless padding went into that choice.
  local blamed = mask == nil and marked or marks.of(mask)
  if blamed and select("#", ...) > 0 then
    local active = mask and mask & inside or inside
    local effect = takes_effect(name, access, indices, active & blamed, active & ~blamed, select(-1, ...))
    marks.refuse(name, effect:clone(), "is written")
  end
  local allowed = { mask = mask and mask & (inside | ~marked) or inside | ~marked }
  if options.pad ~= nil or options.outside == "drop" then allowed.mask = mask end
  return run(name, access, indices, setmetatable(allowed, { __index = options }), ...)
end

-- ---- Scattered

-- How many values each takes after its indices, and its options.
local SCATTERED = {
  gather = { 0, "pad, mask, out" },
  scatter = { 1, "mask, outside" },
  atomic_cas = { 2, "mask, order, outside, out" },
  atomic_load = { 0, "mask, order, outside, pad, out" },
  atomic_store = { 1, "mask, order, outside" },
}
for kind in ("add min max and or xor exchange"):gmatch "%S+" do
  SCATTERED["atomic_" .. kind] = { 1, "mask, order, outside, out" }
end

for name, form in pairs(SCATTERED) do
  accesses[name] = function(a, indices, ...)
    local options = operands.options(select(form[1] + 1, ...), form[2])
    if name == "gather" and core.is_array(indices) and operands.array(name, a).ndim > 1 then
      local advice = "to pick rows, write a:take(indices, 1); to pick elements, a:gather { rows, columns }"
      operands.fail(name, "the array has rank %d, so one array of indices is not enough: %s", a.ndim, advice)
    end
    operands.refuse_booleans(name, indices)
    indices = one_for_each_axis(name, a, indices, "the index")
    operands.refuse_booleans(name, options.mask, table.unpack(indices))
    if a.dtype ~= "bool" then operands.refuse_booleans(name, ...) end
    if options.pad == nil and options.mask == nil and options.outside ~= "drop" then refuse_zero(name, indices) end
    return run_marked(name, { array = a, operation = gpu[name] }, indices, options, table.unpack({ ... }, 1, form[1]))
  end
end

local function sample(access, y, x) return access.array:sample(y, x, { pad = access.pad, texture = access.texture }) end

---@param a gpu.Array
---@param y gpu.Array|number
---@param x gpu.Array|number
---@param options table?
---@return gpu.Array
function accesses.sample(a, y, x, options)
  options = operands.options(options, "pad, texture, out")
  operands.refuse_booleans("sample", y, x)
  local access = { array = operands.array("sample", a), pad = options.pad, texture = options.texture }
  if not core.kind(y, x) then y = gpu.full({}, y, { device = a.device }) end
  return elementwise.map("sample", sample, "zeros", options.out, access, y, x)
end

-- ---- By tile and by element

-- The access to a tile, and the positions in that tile along each axis.
---@param name string
---@param operation function
---@param a gpu.Array
---@param index any
---@param shape any
---@param padded boolean
---@return gpu.Access, gpu.Array[]
local function tile_at(name, operation, a, index, shape, padded)
  index, shape = one_for_each_axis(name, a, index, "the index"), one_for_each_axis(name, a, shape, "the tile's shape")
  local by_tile, offsets, positions, size = not name:find "_at$", {}, {}, 1
  if by_tile and not padded then refuse_zero(name, index) end
  for axis, given in ipairs(shape) do
    local side, at = operands.integer(name, given, "a tile's side"), operands.integer(name, index[axis], "an index")
    if side < 1 or side > MOST_TILE_ELEMENTS // size then
      operands.fail(name, "a tile has from 1 to 2^18 elements, so not the shape %s", operands.show_shape(shape))
    end
    local step, sides = by_tile and side or 1, { table.unpack({ 1, 1, 1, 1, 1, 1, 1, 1 }, 1, #shape) }
    local farthest = (1 << 62) // step
    size, sides[axis], offsets[axis] = size * side, side, (math.min(math.max(at, -farthest), farthest) - 1) * step
    positions[axis] = gpu.arange(side, { device = a.device }):reshape(sides)
  end
  return { array = a, operation = operation, offsets = offsets }, positions
end

for _, name in ipairs { "load", "load_at" } do
  accesses[name] = function(a, index, shape, options)
    local pad = operands.options(options, "pad").pad
    local access, positions = tile_at(name, gpu.gather, a, index, shape, pad ~= nil)
    local tile, has_edge = core.freeze(run(name, access, positions, { pad = pad or 0 })), false
    for axis, offset in ipairs(access.offsets) do
      has_edge = has_edge or offset < 0 or offset + tile.shape[axis] > a.shape[axis]
    end
    return marks.put(has_edge and pad == nil and name == "load" and ~lands(access, positions) or nil, tile)
  end
end

---@param a gpu.Array
---@param index any
---@param shape any
---@return gpu.Array
function accesses.inside(a, index, shape)
  return core.freeze(lands(tile_at("inside", gpu.gather, a, index, shape, false)))
end

local STORES = { add = gpu.atomic_add, min = gpu.atomic_min, max = gpu.atomic_max }

for _, name in ipairs { "store", "store_at" } do
  accesses[name] = function(a, index, tile, options)
    options = operands.options(options, "mask, atomic, outside")
    operands.refuse_booleans(name, options.mask)
    local operation = options.atomic == nil and gpu.scatter or STORES[options.atomic]
    if not operation then
      operands.fail(name, 'atomic must be "add", "min" or "max", not %s', core.show(options.atomic))
    end
    local shape = type(tile) == "number" and {} or operands.array(name, tile, "the value").shape
    local drops = options.outside == "drop"
    if not drops and options.outside ~= nil and options.outside ~= "error" then
      operands.fail(name, 'outside must be "error" or "drop", not %s', core.show(options.outside))
    end
    local access, positions = tile_at(name, operation, a, index, shape, drops)
    for _, offset in ipairs(name == "store" and not drops and access.offsets or {}) do
      if offset < 0 then operands.fail(name, "there is no tile before the first: indices count from 1") end
    end
    local write = options.atomic and run_marked or run
    write(name, access, positions, { mask = options.mask, outside = "drop" }, tile)
  end
end

return accesses
