-- One function on the elements of broadcast arrays, as one kernel: gpu.map, the elementwise operations, and copies.
--
-- core.align leaves the fewest axes. One axis is cut into lines. With more, tiles cover the last two, and the grid's
-- third axis counts through the others; or, for large arrays, elementwise.lua in large/ or cpu/ takes over.
local core = require "gpu.core"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local op = require "gpu.intrinsics"
local operands = require "gpu.arrays.operands"

local elementwise = {}

local LINE, AREA, SQUARE = 2048, 4096, 64 -- in elements: a tile of rank 1, one of rank 2, and that one's side

-- What the function meets beyond the arrays' ends. Zeros are the cheapest. A user's function might fail or loop for
-- ever on those, so it gets copies of the edge; and one that writes must not run there at all.
---@alias gpu.Edges "zeros"|"clamp"|"mask"

-- The first `count` operands take the results. Bits 2k and 2k + 1 of `still` say that operand k is the same in every
-- row, or in every column.
local function over_elements(f, edges, count, shape, still, ...)
  local values, total = { ... }, select("#", ...)
  local index = #shape == 1 and { gpu.bid(1) } or { gpu.bid(1), gpu.bid(2) }
  local outer, plane = {}, gpu.bid(3) - 1
  local lead ---@type any
  for k in gpu.unroll(1, total) do
    local x = values[k]
    if op.kind(x) == "view" then
      for axis in gpu.unroll(1, x.ndim - 2) do
        if not lead then
          outer[axis], plane = plane % #x + 1, plane // #x
        end
        x = x[outer[axis]]
      end
      lead = lead or x
      local at, sides = {}, {}
      for axis in gpu.unroll(1, x.ndim) do
        local repeats = op.constant(still, "the repeating axes") >> (2 * k + axis - 1) & 1 == 1
        at[axis], sides[axis] = repeats and 1 or index[axis], repeats and 1 or shape[axis]
      end
      if k > op.constant(count, "the count of results") then
        x = x:load(at, sides, { pad = edges == "clamp" and edges or 0 })
        -- To a user's function all are elements, so its loops may swap one for another.
        if edges ~= "zeros" and x.ndim > 0 then x = x:broadcast(shape) end
      end
      values[k] = x
    end
  end
  if edges ~= "mask" or lead:inside(index, shape) then
    local results = { f(table.unpack(values, count + 1, total)) }
    for k in gpu.unroll(1, count) do
      values[k]:store(index, gpu.broadcast(results[k], shape))
    end
  end
end

-- One for each operation, to give it a name in profiles and a short list of variants.
local kernels = setmetatable({}, {
  __index = function(kernels, name)
    kernels[name] = gpu.kernel(over_elements, { name = name })
    return kernels[name]
  end,
})

-- The least power of four from `least` to `most` that covers the extent: other sides would only add variants.
---@param extent integer
---@param least integer
---@param most integer
---@return integer
function elementwise.side_for(extent, least, most)
  local side = least
  while side < extent and side < most do
    side = side * 4
  end
  return side
end

-- The axis for a tile's rows, and whether some array's memory runs along it rather than along the last.
---@param shape integer[]
---@param all_strides table<integer, integer[]>
---@param total integer
---@param least integer the elements of a plane that is worth a block
---@return integer
---@return boolean
local function choose_rows(shape, all_strides, total, least)
  local last = #shape
  local nearest, longest = last, last - 1
  for axis = last - 1, 1, -1 do
    if shape[axis] > shape[longest] then longest = axis end
    for k = 1, total do
      local strides = all_strides[k]
      if strides and strides[axis] ~= 0 and math.abs(strides[axis]) < math.abs(strides[nearest]) then nearest = axis end
    end
  end
  local transposing = nearest ~= last
  local axis = transposing and nearest or last - 1
  if shape[axis] * shape[last] < least then return longest, transposing and longest == nearest end
  return axis, transposing
end

local LINE_SHAPE = { LINE }

local function launch_aligned(name, f, edges, count, size, last, ...)
  local kernel = kernels[name]
  if size == 0 then return end
  local on_cpu = count > 0 and cpu_tiles.pay(size, (...))
  if on_cpu and last == 1 then
    local line = cpu_tiles.line(name == "copy" or size >= cpu_tiles.LARGE)
    return kernel:launch((size - 1) // line[1] + 1, f, edges, count, line, 0, ...)
  end
  if last == 1 then return kernel:launch((size - 1) // LINE + 1, f, edges, count, LINE_SHAPE, 0, ...) end

  if on_cpu and edges ~= "mask" then return require "gpu.arrays.cpu.elementwise"(name, f, edges, count, ...) end
  if edges ~= "mask" and groups.pays(size, ...) then
    if require("gpu.arrays.large.elementwise").launch(name, f, edges, count, ...) then return end
  end

  local values, total, all_strides = { ... }, select("#", ...), {}
  local shape ---@type integer[]
  for k = 1, total do
    if core.is_array(values[k]) then
      shape, all_strides[k] = shape or values[k].shape, values[k].strides
    end
  end
  local axis, transposing = choose_rows(shape, all_strides, total, AREA // 4)
  local order, still = { table.unpack({ 1, 2, 3, 4, 5, 6, 7, 8 }, 1, last) }, 0
  order[axis], order[last - 1] = last - 1, axis
  for k, strides in pairs(all_strides) do
    still = still | ((strides[axis] == 0 and 1 or 0) | (strides[last] == 0 and 2 or 0)) << 2 * k
    if axis ~= last - 1 then values[k] = values[k]:permute(order) end
  end
  local height, width = shape[axis], shape[last]
  local columns = elementwise.side_for(width, 4, AREA // (transposing and elementwise.side_for(height, 4, SQUARE) or 4))
  local rows = (transposing and AREA or LINE) // columns
  local grid = { gpu.cdiv(height, rows), gpu.cdiv(width, columns), size // (height * width) }
  kernel:launch(grid, f, edges, count, { rows, columns }, still, table.unpack(values, 1, total))
end

-- Runs f on all but the first `count` operands, which take its results. There is at least one array.
---@param name string
---@param f function
---@param edges gpu.Edges
---@param count integer
---@param ... any
function elementwise.launch(name, f, edges, count, ...) launch_aligned(name, f, edges, count, core.align(...)) end

local function identity(x) return x end

-- Choosing a CPU's box takes as long as copying a hundred thousand elements, so there the launch is remembered.
---@param copy fun(to: gpu.Array, from: gpu.Array)
---@return fun(to: gpu.Array, from: gpu.Array)
local function remembered_on_cpu(copy)
  local remembered = core.with_recipes(copy, true)
  return function(to, from) (to.device == "cpu" and remembered or copy)(to, from) end
end

-- Between arrays of one shape on one device that do not overlap, of any strides and dtypes. An integer must fit.
elementwise.copy = remembered_on_cpu(function(to, from) elementwise.launch("copy", identity, "zeros", 1, to, from) end)

-- Likewise, as astype.
elementwise.convert = remembered_on_cpu(
  function(to, from) elementwise.launch("copy", gpu.astype, "zeros", 1, to, from, to.dtype) end
)

-- An array for each result of f: new ones, or those that `out` names.
---@param name string
---@param f function
---@param edges gpu.Edges
---@param out (gpu.Array|gpu.Array[])?
---@param ... any
---@return gpu.Array ...
function elementwise.map(name, f, edges, out, ...)
  local dtypes, arrays, writes = operands.dtypes(f, edges ~= "zeros", ...)
  local count = #dtypes
  if writes then edges = "mask" end
  if out == nil and count == 1 then
    local result = core.result(dtypes[1], ...)
    launch_aligned(name, f, edges, 1, core.align(result, ...))
    return result
  end

  local outs, given = operands.outs(name, out, count), table.pack(...)
  local all = table.move(given, 1, given.n, count + 1, {})
  for k = 1, given.n do
    if core.is_array(given[k]) then arrays = arrays - 1 end
  end
  for k = 1, count do
    local target = outs[k]
    if target ~= nil then core.check_target(name, target, ...) end
    -- An array that f has captured may be read anywhere.
    local in_place = target and arrays == 0 and not core.overlap(target, true, ...)
    all[k] = in_place and target or core.result(dtypes[k], target, ...)
  end
  elementwise.launch(name, f, edges, count, table.unpack(all, 1, count + given.n))
  for k = 1, count do
    all[k] = operands.deliver(all[k], outs[k])
  end
  return table.unpack(all, 1, count)
end

local function map_with_options(name, f, edges, options, ...)
  operands.refuse_booleans(name, ...)
  return elementwise.map(name, f, edges, operands.options(options, "out").out, ...)
end

-- Likewise, for arguments as the user gives them: the operands, and perhaps a table of options.
---@param name string
---@param f function
---@param edges gpu.Edges
---@param ... any
---@return gpu.Array ...
function elementwise.call(name, f, edges, ...) return map_with_options(name, f, edges, operands.options_first(...)) end

local NARROW = { bool = { 0, 1 }, i8 = { -128, 127 }, u8 = { 0, 255 }, i16 = { -32768, 32767 }, u16 = { 0, 65535 } }
local WRAPPING = { add = true, sub = true, mul = true, band = true, bor = true, bxor = true, shl = true }

---@param x integer
---@return boolean
local function beyond_i32(x) return x < -0x80000000 or x > 0x7fffffff end

-- Whether a Lua integer can take narrow integers out of i32. A kernel asks the same of a constant.
---@param name string
---@param f fun(a: any, b: any): any
---@param a any
---@param b any
---@return boolean
local function leaves_i32(name, f, a, b)
  local number = math.type(a) == "integer" and a or math.type(b) == "integer" and b
  local ends = number and NARROW[(rawequal(number, a) and b or a).dtype]
  if not ends then return false end
  for k = 1, 2 do
    local x, y = ends[k], number
    if rawequal(number, a) then
      x, y = y, x
    end
    if name == "shl" then y = math.max(0, math.min(y, 32)) end
    if beyond_i32(f(x, y)) or (name == "shl" or name == "mul") and (beyond_i32(x) or beyond_i32(y)) then return true end
  end
  return false
end

-- An operator such as `+`. On small arrays, asking the compiler for the result's dtype is a fifth of its time.
---@param name string
---@param f fun(a: any, b: any): any whose result's dtype follows from those of its operands alone
---@return fun(a: any, b: any): gpu.Array
function elementwise.operator(name, f)
  local dtypes, wraps = {}, WRAPPING[name]
  local function in_i64(a, b) return f(gpu.astype(a, "i64"), gpu.astype(b, "i64")) end
  return function(a, b)
    local key = core.dtypes_key(a, b)
    if not key then
      operands.refuse_booleans(name, a, b)
      return (elementwise.map(name, f, "zeros", nil, a, b))
    end
    dtypes[key] = dtypes[key] or operands.dtypes(f, false, a, b)[1]
    local widens = wraps and dtypes[key] == "i32" and leaves_i32(name, f, a, b)
    local result = core.result(widens and "i64" or dtypes[key], a, b)
    launch_aligned(name, widens and in_i64 or f, "zeros", 1, core.align(result, a, b))
    return result
  end
end

return elementwise
