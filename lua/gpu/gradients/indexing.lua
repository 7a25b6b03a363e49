-- The derivatives of the operations that move elements.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local elementwise = require "gpu.arrays.elementwise"
local gpu = require "gpu"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"
local recorded = require "gpu.gradients.recorded"
local watcher = require "gpu.gradients.watcher"

local indexing = {}

local function same(g) return g end
local function flat() return false end

-- ---- Copies

indexing.clone = { same, is_exact = true }
indexing.to = { function(g, _, x) return g:to(x.device) end }
-- The value may be what would have been a Lua number.
indexing.fill = {
  composed = function(a, value, ...)
    if core.is_array(value) and value.ndim > 0 then
      common.fail "fill takes a number, or an array of rank 0: to write an array, use a:copy(source)"
    elseif type(value) == "table" or type(value) == "string" then
      a:detach():fill(common.constant(value)) -- which fails
    end
    return a:copy(value, ...)
  end,
}
indexing.copy = {
  flat,
  function(g, _, _, source) return g.device == source.device and g or g:to(source.device) end,
  writes = true,
}

local function nested(a)
  if a.ndim == 0 then return a end
  local list = {}
  for i = 1, #a do
    list[i] = nested(a:slice(1, i, i):squeeze(1))
  end
  return list
end

indexing.totable = { composed = function(a) return nested(a:clone()) end }

indexing.cat = {
  is_exact = true,
  backward = function(call, list, axis)
    local g, gradients, done = call.gradients[1], {}, 0
    axis = core.check_axis(type(axis) == "number" and axis or 1, g.ndim)
    for k, x in ipairs(list) do
      local length = x.shape[axis]
      gradients[k], done = length > 0 and g:slice(axis, done + 1, done + length), done + length
    end
    return gradients
  end,
}

-- ---- Adding at indices, which is what undoes a gather

local function add_element(target, mask, value, ...)
  target.array:atomic_add({ ... }, value, { mask = mask, outside = "drop" })
end

local add_at = recorded.define(function(shape, indices, values, mask)
  local total = gpu.zeros(shape, { dtype = operands.working_float(values), device = values.device })
  elementwise.launch("scatter", add_element, "mask", 0, { array = total }, mask, values, table.unpack(indices))
  return total
end)

local ADDING =
  { flat, flat, function(g, _, _, indices, _, mask) return g:gather(indices, { pad = 0, mask = mask }) end }

-- Zeros of that shape, plus the values at the indices. Those outside are dropped.
---@param shape integer[]
---@param indices (gpu.Array|integer)[] for each axis
---@param values gpu.Array
---@param mask gpu.Array?
---@return gpu.Array
local function added_at(shape, indices, values, mask)
  return watcher.apply("scatter", ADDING, add_at, { table.unpack(shape) }, indices, values, mask)
end

-- Likewise, with indices as take_along has them.
---@param shape integer[]
---@param along gpu.Array
---@param axis integer
---@param values gpu.Array
---@return gpu.Array
function indexing.added_along(shape, along, axis, values)
  local indices = {}
  for k, extent in ipairs(shape) do
    indices[k] = k == axis and along or extent == 1 and 1 or common.positions(values, extent, k, #shape)
  end
  return added_at(shape, indices, values)
end

local function as_array(indices, like)
  return core.is_array(indices) and indices or gpu.array(indices, { dtype = "i64", device = like.device })
end

indexing.take = {
  function(g, _, x, indices, axis)
    local shape, before, length = x.shape, 1, x.size
    if type(axis) == "number" then
      axis = core.check_axis(axis, x.ndim)
      length = shape[axis]
      for k = 1, axis - 1 do
        before = before * shape[k]
      end
    end
    if g.size == 0 then return false end
    local after, along = x.size // (before * length), library.flat(as_array(indices, g))
    local values = library.reshaped(g, { before, #along, after })
    return indexing.added_along({ before, length, after }, along:reshape { 1, #along, 1 }, 2, values):reshape(shape)
  end,
}

local MOST_COMPARISONS = 4 -- up to this many indices in a line are compared with each position, which fuses

indexing.take_along = {
  function(g, _, x, indices, axis)
    indices, axis = as_array(indices, g), core.check_axis(axis, x.ndim)
    if g.shape[axis] > MOST_COMPARISONS then return indexing.added_along(x.shape, indices, axis, g) end
    local positions, total = common.positions(g, x.shape[axis], axis, x.ndim), nil
    for k = 1, g.shape[axis] do
      local part = gpu.where(positions:eq(indices:slice(axis, k, k)), g:slice(axis, k, k), 0)
      total = total and total + part or part
    end
    return total
  end,
}

local function list_of(indices) return type(indices) == "table" and { table.unpack(indices) } or { indices } end

-- The element that an index outside an axis of `n` stands for.
local FOLDS = {
  clamp = function(i, n) return gpu.clamp(i, 1, n) end,
  wrap = function(i, n) return (i - 1) % n + 1 end,
  mirror = function(i, n)
    local place = (i - 1) % (2 * n)
    return gpu.minimum(place, 2 * n - 1 - place) + 1
  end,
}

indexing.gather = {
  function(g, _, x, indices, options)
    local list, fold = list_of(indices), options and FOLDS[options.pad]
    for axis, extent in ipairs(fold and x.shape or {}) do
      list[axis] = fold(core.is_array(list[axis]) and list[axis]:astype "i64" or list[axis], extent)
    end
    return added_at(x.shape, list, g, options and options.mask)
  end,
}

indexing.sample = {
  composed = function(image, y, x, options)
    -- The call itself makes the checks. Nothing uses its result, so it never runs.
    local dtype = image:detach():sample(table.unpack(common.constant { y, x, options }, 1, 3)).dtype
    local padding, top, left = { pad = options and options.pad or 0 }, gpu.floor(y), gpu.floor(x)
    if not core.kind(y, x) then top = gpu.full({}, top, { dtype = dtype, device = image.device }) end
    local row, column = gpu.astype(top, "i64"), gpu.astype(left, "i64")
    local function across(at)
      local first = library.floats(image:gather({ at, column }, padding))
      return first + (image:gather({ at, column + 1 }, padding) - first) * (x - left)
    end
    local above = across(row)
    return library.as(above + (across(row + 1) - above) * (y - top), dtype)
  end,
}

-- ---- Writing at indices. Each is done to a copy, which then replaces the array.

local function gathered(g, indices, options)
  return g:gather(list_of(indices), { pad = 0, mask = options and options.mask })
end

-- Which of several writes to one element stays is not defined, so the places of the values are scattered first, and
-- those that stay choose the values.
local function scatter(a, indices, values, options)
  local all = list_of(indices)
  all[#all + 1] = core.is_array(values) and values or nil
  all[#all + 1] = options and options.mask
  local probe = core.result("bool", table.unpack(all))
  local shape, placement = probe.shape, { dtype = "i64", device = a.device }
  probe:free()
  local places = gpu.zeros(a.shape, placement)
  local numbers = gpu.arange(require("gpu.fusion.regions").size(shape), placement):reshape(shape)
  places:scatter(indices, numbers, options)
  if numbers.size == 0 then return end
  if core.is_array(values) then values = library.flat(values:broadcast(shape)):take(places:maximum(1), 1) end
  a:copy(gpu.where(places:gt(0), values, a))
end

indexing.scatter = { composed = scatter }

local ATOMIC_ADD = {
  backward = function(call, _, indices, _, options)
    if call.gradients[2] then common.fail_at(call.line, "the old values that atomic_add returns have no derivative") end
    return call.gradients[1], nil, gathered(call.gradients[1], indices, options)
  end,
}

local function added_to_copy(a, ...)
  local copy = a:clone()
  return copy, copy:atomic_add(...)
end

indexing.atomic_add = {
  composed = function(a, ...)
    local sum, old = watcher.apply("atomic_add", ATOMIC_ADD, added_to_copy, a, ...)
    a:copy(sum)
    return old
  end,
}

return indexing
