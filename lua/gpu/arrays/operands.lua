-- What the operations on whole arrays share: checking arguments, working out dtypes, and the rules for `out=`.
local core = require "gpu.core"
local gpu = require "gpu"
local op = require "gpu.intrinsics"

local operands = {}

local NO_OPTIONS = {}

---@param name string
---@param format string
---@param ... any
function operands.fail(name, format, ...) error(name .. ": " .. format:format(...)) end

---@param shape integer[]
---@return string
function operands.show_shape(shape) return "{" .. table.concat(shape, ", ") .. "}" end

---@param options table?
---@param keys string as in "out, keep"
---@return table
function operands.options(options, keys)
  core.check_options(options, keys)
  return options or NO_OPTIONS
end

-- Whether it is a complex array or number.
---@param x any
---@return boolean
function operands.is_complex(x) return (select(2, core.kind(x))) end

-- The last argument if it is a table, or else nil, and then the others.
---@return table? options, any ...
function operands.options_first(...)
  local count = select("#", ...)
  local options = count > 0 and select(count, ...)
  if type(options) ~= "table" or operands.is_complex(options) then return nil, ... end
  return options, table.unpack({ ... }, 1, count - 1)
end

-- The arguments of a call whose axis may be left out, as in a:sum { out = total }.
---@param axis any
---@param options table?
---@param keys string
---@return any axis, table options
function operands.axis_and_options(axis, options, keys)
  if type(axis) == "table" and axis[1] == nil and options == nil then return nil, operands.options(axis, keys) end
  return axis, operands.options(options, keys)
end

---@param name string
---@param x any
---@param what string?
---@return gpu.Array
function operands.array(name, x, what)
  if core.is_array(x) then return x end
  operands.refuse_booleans(name, x)
  operands.fail(
    name,
    "%s must be an array, not %s: make one with gpu.array",
    what or "the first argument",
    core.show(x)
  )
  return x
end

-- A Lua boolean among arrays is most likely what `a == b` gave.
---@param name string
---@param ... any
function operands.refuse_booleans(name, ...)
  for k = 1, select("#", ...) do
    local x = select(k, ...)
    if type(x) == "boolean" then
      operands.fail(
        name,
        "%s is a Lua boolean, which is what a == b and a ~= b give for arrays: compare elements with a:eq(b) or \z
          a:ne(b), or write gpu.array(%s) if it is meant",
        x,
        x
      )
    end
  end
end

---@param name string
---@param value any
---@param what string
---@return integer
function operands.integer(name, value, what)
  local whole = type(value) == "number" and math.tointeger(value)
  if not whole then operands.fail(name, "%s must be an integer, not %s", what, core.show(value)) end
  return whole --[[@as integer]]
end

-- What gpu.device gives, by id; but with a bundle, the count of multiprocessors is one that it was recorded for.
---@type table<string, gpu.Device>
operands.devices = setmetatable({}, {
  __index = function(devices, id)
    devices[id] = gpu.device(id)
    devices[id].multiprocessors = core.planned_multiprocessors(id)
    return devices[id]
  end,
})

-- ---- Dtypes

local FLOATS = { f8e4m3 = true, f8e5m2 = true, f16 = true, bf16 = true, f32 = true, f64 = true }

---@param dtype string
---@return boolean
function operands.is_float(dtype) return FLOATS[dtype] or false end

-- The float in which an array's arithmetic is done.
---@param x gpu.Array|Tile|fusion.Buffer
---@return "f32"|"f64"
function operands.working_float(x) return x.dtype == "f64" and "f64" or "f32" end

-- The dtype in which a narrow one is combined.
---@type table<string, string?>
operands.widened =
  { i8 = "i32", i16 = "i32", u8 = "i32", u16 = "i32", f16 = "f32", bf16 = "f32", f8e4m3 = "f32", f8e5m2 = "f32" }

local function dtypes_in(first, ...)
  if op.kind(first) ~= "tile" and op.kind(first) ~= "number" and op.kind(first) ~= "boolean" then
    op.fail("map: the function must return numbers or booleans, not %s", first)
  end
  if select("#", ...) == 0 then return first.dtype end
  return first.dtype .. " " .. dtypes_in(...)
end

-- Never run. With `by_element` it also calls f under a branch on a tile, which refuses whatever combines elements, and
-- on scalars, which refuse whatever looks at an axis.
local probe = gpu.kernel(function(f, by_element, ...)
  local tiles, scalars, count = { ... }, { ... }, select("#", ...)
  for k in gpu.unroll(1, count) do
    local x = tiles[k]
    if op.kind(x) == "view" then
      tiles[k] = x:gather({ table.unpack(x.shape) }, { mask = gpu.arange(2) > gpu.bid(1) })
      scalars[k] = tiles[k][1]
    end
  end
  if by_element and gpu.arange(2) > gpu.bid(1) then f(table.unpack(tiles, 1, count)) end
  if by_element and gpu.bid(1) > 1 then f(table.unpack(scalars, 1, count)) end
  return dtypes_in(f(table.unpack(tiles, 1, count)))
end, { name = "probe" })

---@type table<string, string[]>
local words = setmetatable({}, {
  __index = function(words, text)
    local list = {}
    for word in text:gmatch "%S+" do
      list[#list + 1] = word
    end
    words[text] = list
    return list
  end,
})

-- The dtypes of what f returns for tiles of these arrays: the rules for numbers are the compiler's alone. Also gives
-- the count of the arrays that f is given or captures, and whether it writes to one.
---@param f function
---@param by_element boolean
---@param ... any
---@return string[] dtypes, integer arrays, boolean writes
function operands.dtypes(f, by_element, ...)
  local answer, arrays, writes = core.ask(probe, f, by_element, ...)
  if not answer then error "map: the function never returns" end
  return words[answer], arrays, writes
end

local function either(x, y) return gpu.where(true, x, y) end

-- The dtype that holds the elements of both.
---@param dtype string
---@param other gpu.Array|gpu.Complex|number
---@return string
function operands.common_dtype(dtype, other)
  return operands.dtypes(either, false, gpu.empty(0, { dtype = dtype, device = "cpu" }), other)[1]
end

-- ---- out=

-- The arrays that `out` names, for an operation with `count` results.
---@param name string
---@param out any
---@param count integer
---@return gpu.Array[]
function operands.outs(name, out, count)
  local outs = out == nil and NO_OPTIONS or type(out) == "table" and out or { out }
  if out ~= nil and #outs ~= count then
    operands.fail(name, "out must be a list of one array for each result, so of %d and not of %d", count, #outs)
  end
  return outs
end

---@param a integer[]
---@param b integer[]
---@return boolean
local function same_shape(a, b)
  for axis = 1, math.max(#a, #b) do
    if a[axis] ~= b[axis] then return false end
  end
  return true
end

---@param any_strides boolean
---@param name string
---@param out gpu.Array?
---@param shape integer[]
---@param dtype string
---@param ... any the inputs
---@return gpu.Array
local function result_array(any_strides, name, out, shape, dtype, ...)
  local device = (...).device
  local row_major = out ~= nil and core.check_target(name, out)
  for _, other in pairs { out, ... } do
    if core.is_array(other) and other.device ~= device then
      operands.fail(
        name,
        'one array is on %s and another on %s: move one with a:to("%s")',
        device,
        other.device,
        device
      )
    end
  end
  if out then
    if not same_shape(out.shape, shape) and (#shape > 0 or out.size ~= 1) then
      local given, wanted = operands.show_shape(out.shape), operands.show_shape(shape)
      operands.fail(name, "out has the shape %s, and the result has %s", given, wanted)
    end
    if (row_major or any_strides) and out.dtype == dtype and not core.overlap(out, false, ...) then return out end
  end
  return gpu.empty(shape, { dtype = dtype, device = device })
end

-- A row-major array for a result, on the device of the inputs and apart from them: `out` itself where that will do.
-- The inputs follow the dtype, and the first is an array.
---@type fun(name: string, out: gpu.Array?, shape: integer[], dtype: string, ...: any): gpu.Array
function operands.result(...) return result_array(false, ...) end

-- Likewise, for a kernel that can write through any strides.
---@type fun(name: string, out: gpu.Array?, shape: integer[], dtype: string, ...: any): gpu.Array
function operands.strided_result(...) return result_array(true, ...) end

-- What the user gets, once the array from operands.result has been filled.
---@param result gpu.Array
---@param out gpu.Array?
---@return gpu.Array
function operands.deliver(result, out)
  if out == nil or out == result then return result end
  out:copy(result)
  result:free()
  return out
end

return operands
