-- cat, take and take_along on whole arrays.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local elementwise = require "gpu.arrays.elementwise"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local lines = require "gpu.arrays.lines"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"

local rearranging = {}

local AREA <const> = 2048
local MOST_JOINED = 3 -- pieces in one launch: each doubles the variants

-- Tiles lie on the vectors of `out`, wherever the pieces start: a piece that is out of step is read by elements, which
-- the cache serves far better than it would such writes. The grid starts after `skipped` tiles.
local join = gpu.kernel(function(out, pieces, done, skipped, vector)
  local i = skipped + gpu.bid(1)
  vector = gpu.constant(vector)
  for _, x in ipairs(pieces) do
    local before = (i - 1) * AREA - done
    if before >= 0 and before + AREA <= #x then
      if done % vector == 0 then
        out:store(i, x:load_at(before // vector * vector + 1, AREA, { pad = 0 }))
      else
        out:store(i, x:load_at(before + 1, AREA, { pad = 0 }))
      end
    elseif before + AREA > 0 and before < #x then
      local own = out:slice(1, done + 1, done + #x)
      own:store_at(before + 1, x:load_at(before + 1, AREA, { pad = 0 }), { outside = "drop" })
    end
    done = done + #x
  end
end, { name = "cat" })

-- For pieces that each fill one stretch of the result. False if they do not, or if one is no line in memory.
---@param result gpu.Array
---@param arrays gpu.Array[]
---@param axis integer
---@return boolean
local function join_stretches(result, arrays, axis)
  local pieces, vector = {}, groups.VECTOR // core.element_bytes[result.dtype]
  if result.strides[axis] * result.shape[axis] ~= result.size then return false end
  for k, x in ipairs { result, table.unpack(arrays) } do
    local is_line, line = pcall(gpu.reshape, x, x.size)
    if not is_line or x.dtype ~= result.dtype or x.device ~= result.device then return false end
    pieces[k] = line
  end
  local done = 0
  for first = 2, #pieces, MOST_JOINED do
    local some, length = { table.unpack(pieces, first, math.min(first + MOST_JOINED - 1, #pieces)) }, 0
    for _, piece in ipairs(some) do
      length = length + #piece
    end
    join:launch(gpu.cdiv(done + length, AREA) - done // AREA, pieces[1], some, done, done // AREA, vector)
    done = done + length
  end
  return true
end

-- Raises whatever is wrong with the list or the axis.
---@param arrays gpu.Array[]
---@param axis integer?
---@return integer[] shape, string dtype, integer axis of the result
function rearranging.check_cat(arrays, axis)
  if type(arrays) ~= "table" or #arrays == 0 then
    error(("cat takes a list of arrays, as in gpu.cat({a, b}, axis), not %s"):format(core.show(arrays)))
  end
  local first = operands.array("cat", arrays[1], "each item")
  local shape, dtype, length = first.shape, first.dtype, 0
  axis = core.check_axis(axis or 1, #shape)
  for _, x in ipairs(arrays) do
    local own = operands.array("cat", x, "each item").shape
    shape[axis] = own[axis] or 0
    if operands.show_shape(own) ~= operands.show_shape(shape) then
      local a, b = operands.show_shape(first.shape), operands.show_shape(own)
      operands.fail("cat", "%s and %s may differ only along axis %d", a, b, axis)
    end
    length = length + own[axis]
    if x.dtype ~= dtype then dtype = operands.common_dtype(dtype, x) end
  end
  shape[axis] = length
  return shape, dtype, axis
end

---@param arrays gpu.Array[]
---@param axis integer?
---@param options table?
---@return gpu.Array
function rearranging.cat(arrays, axis, options)
  axis, options = operands.axis_and_options(axis, options, "out")
  local shape, dtype
  shape, dtype, axis = rearranging.check_cat(arrays, axis)
  local result, done = operands.result("cat", options.out, shape, dtype, table.unpack(arrays)), 0
  if groups.pays(result.size, result) and join_stretches(result, arrays, axis) then
    return operands.deliver(result, options.out)
  end
  for _, x in ipairs(arrays) do
    local part = result:slice(axis, done + 1, done + x.shape[axis])
    if x.dtype == dtype and groups.pays(result.size, x) then
      elementwise.copy(part, x) -- kernels overlap at their ends, and the driver's copies do not
    else
      part:copy(x)
    end
    done = done + x.shape[axis]
  end
  return operands.deliver(result, options.out)
end

local take = gpu.kernel(function(out, x, indices, shape)
  local index = { gpu.bid(1), gpu.bid(2), gpu.bid(3) }
  local along = indices.ndim == 1 and indices:load(index[2], shape[2]):reshape { 1, shape[2], 1 }
    or indices:load(index, shape)
  along = along:astype "i64"
  local stray = out:inside(index, shape) & (along:lt(1) | along:gt(x.shape[2]))
  if stray:any() then error("take: an index is outside 1 to " .. x.shape[2] .. "; indices count from 1") end
  out:store(index, x:gather({ lines.positions(index, shape, 1), along, lines.positions(index, shape, 3) }, { pad = 0 }))
end, { name = "take" })

---@param name string
---@param indices any
---@param length integer
local function check_range(name, indices, length)
  if type(indices) == "table" then
    for _, item in ipairs(indices) do
      check_range(name, item, length)
    end
  elseif type(indices) == "number" and (indices < 1 or indices > length) then
    operands.fail(name, "there is no index %s: indices count from 1 to %d", indices, length)
  end
end

-- As an array; from Lua, nested tables and a number will do too.
---@param name string
---@param indices any
---@param x gpu.Array
---@param length integer of the lines
---@return gpu.Array
local function check_indices(name, indices, x, length)
  if type(indices) == "table" or type(indices) == "number" then
    local array = gpu.array(indices, { dtype = "i64", device = x.device })
    if length > 0 then check_range(name, indices, length) end
    return array
  end
  operands.refuse_booleans(name, indices)
  if operands.array(name, indices, "the indices").dtype == "bool" then
    operands.fail(name, "the indices must be integers, not a mask: write a[mask], or gpu.where(mask, a, other)")
  elseif not indices.dtype:find "^[iu]" then
    operands.fail(name, 'the indices must be integers, not %s: convert them with :astype("i64")', indices.dtype)
  end
  local marked = marks.of(indices) -- padding is no stray index
  return marked and gpu.where(marked, indices:clamp(1, length), indices) or indices
end

-- A source counts too if it would have to be copied whole to be folded.
---@param result gpu.Array
---@param x gpu.Array
---@param axis integer
---@return boolean
local function is_large(result, x, axis)
  return groups.pays(result.size, x) or groups.pays(x.size, x) and not lines.folds_in_place(x, axis)
end

---@param name string
---@param x gpu.Array
---@param indices gpu.Array of the result's shape, or of rank 1 to serve every line
---@param axis integer
---@param shape integer[]
---@param out gpu.Array?
---@return gpu.Array
local function run(name, x, indices, axis, shape, out)
  local result = operands.result(name, out, shape, x.dtype, x, indices)
  if result.size > 0 then
    if x.size == 0 then operands.fail(name, "there is nothing to take from an empty axis") end
    if cpu_tiles.pay(result.size, x) then
      require "gpu.arrays.cpu.take"(result, x, indices, axis)
    elseif not (is_large(result, x, axis) and require("gpu.arrays.large.take").launch(result, x, indices, axis)) then
      x = lines.fold(x, axis, axis)
      local folded = result:reshape { #x, -1, x.shape[3] }
      if indices.ndim > 1 then indices = lines.fold(indices, axis, axis) end
      local tile = lines.tile(folded, AREA)
      take:launch(lines.grid(folded, tile), folded, x, indices, tile)
    end
  end
  return operands.deliver(result, out)
end

---@param x gpu.Array
---@param indices any
---@param axis integer? Without one, the array is flattened
---@param options table?
---@return gpu.Array
function rearranging.take(x, indices, axis, options)
  axis, options = operands.axis_and_options(axis, options, "out")
  operands.array("take", x)
  local first = axis == nil and 1 or core.check_axis(axis, x.ndim)
  local last = axis == nil and x.ndim or first
  indices = check_indices("take", indices, x, axis == nil and x.size or x.shape[first])
  local shape = table.move(indices.shape, 1, indices.ndim, first, table.move(x.shape, 1, first - 1, 1, {}))
  table.move(x.shape, last + 1, x.ndim, #shape + 1, shape)
  return run(
    "take",
    axis and x or core.regroup(x, x.size),
    core.regroup(indices, indices.size),
    first,
    shape,
    options.out
  )
end

---@param x gpu.Array
---@param indices any
---@param axis integer
---@param options table?
---@return gpu.Array
function rearranging.take_along(x, indices, axis, options)
  axis = core.check_axis(axis, operands.array("take_along", x).ndim)
  indices = check_indices("take_along", indices, x, x.shape[axis])
  local own, shape = x.shape, indices.shape
  if #shape ~= #own then
    operands.fail("take_along", "the indices have rank %d, and must have the array's, %d; or use take", #shape, #own)
  end
  for other = 1, #own do
    if other ~= axis then
      own[other] = own[other] == 1 and shape[other] or own[other]
      shape[other] = own[other]
    end
  end
  local out = operands.options(options, "out").out
  return run("take_along", x:broadcast(own), indices:broadcast(shape), axis, shape, out)
end

return rearranging
