-- Decides what becomes of a call inside a fused function. src/module/fusion/lessons.c asks once for each signature.
local OPERATIONS = require "gpu.operations.table"
local core = require "gpu.core"
local gpu = require "gpu"
local lists = require "gpu.fusion.lists"
local operands = require "gpu.arrays.operands"

local treatments = {}
local is_array, bytes = core.is_array, core.element_bytes

-- Real or complex.
---@param dtype string
---@return boolean
local function is_float(dtype) return operands.is_float(dtype) or dtype:find "^c" ~= nil end

-- As in src/module/fusion/record.h.
local AT_ONCE <const>, AS_NUMBER <const>, OPAQUE <const>, FUSABLE <const>, CONSTANT <const> = 0, 1, 2, 3, 4

local CHEAP_POWERS = { [-2] = true, [-1] = true, [2] = true, [3] = true, [4] = true } -- a kernel multiplies them out
local LONGEST_CAT = 64
local BITWISE = lists.set_of_words "__band __bor __bxor __shl __shr"
local TAKE_ANY_INTEGER = lists.set_of_words "__add __sub __mul __band __bor __bxor __shl __div lt le gt ge eq ne"

-- Whether a store can fail, or convert otherwise than astype does.
---@param from string
---@param to string
---@return boolean
local function may_not_fit(from, to) return from ~= to and not is_float(to) end

-- Whether a Lua number among the operands may make the operation fail. It then runs at once, at its own line.
---@param name string
---@param ... any
---@return boolean
local function may_fail(name, ...)
  local given = table.pack(...)
  if BITWISE[name] and (math.type(given[1]) == "float" or math.type(given[2]) == "float") then return true end
  for k = 1, TAKE_ANY_INTEGER[name] and 0 or given.n do
    local number = math.type(given[k]) == "integer" and given[k]
    for j = 1, number and given.n or 0 do
      local dtype = is_array(given[j]) and given[j].dtype
      if dtype and not is_float(dtype) then
        if number == 0 and (name == "__idiv" or name == "__mod") then return true end
        if gpu.astype(number, dtype == "bool" and "i16" or dtype) ~= number or dtype == "u64" and number < 0 then
          return true
        end
      end
    end
  end
  return false
end

---@param ... any
---@return gpu.Array? out
local function out_of(...)
  local options = select(-1, ...)
  return type(options) == "table" and options.out or nil
end

-- By the rules' names. Each takes the operation's name, its result and its arguments, which have proved valid.
---@type table<string, fun(name: string, result: gpu.Array, ...: any): integer>
local JUDGES = {}

-- Only compiling finds that floats are to go to an `out` of integers, and a dry run compiles nothing.
function JUDGES.elementwise(name, result, ...)
  return (may_fail(name, ...) or out_of(...) and not is_float(result.dtype)) and AT_ONCE or FUSABLE
end

function JUDGES.power(_, _, _, exponent) return CHEAP_POWERS[exponent] and CONSTANT or FUSABLE end

function JUDGES.copy(name, result, _, source)
  if name == "clone" or type(source) == "number" or type(source) == "boolean" then return FUSABLE end
  if not is_array(source) or source.device ~= result.device then return AT_ONCE end
  return may_not_fit(source.dtype, result.dtype) and OPAQUE or FUSABLE
end

function JUDGES.reduction(name, result, x, ...)
  local is_odd = x.dtype == "bool" and name:find "m[ia][nx]" or name == "mean" and x.dtype:find "[iu]64"
  return (is_odd or x.size == 0 or out_of(nil, ...) and not is_float(result.dtype)) and OPAQUE or CONSTANT
end

function JUDGES.row(name, _, x, ...)
  local axis = name == "softmax" and ... and (...).axis or -1
  return (out_of(x, ...) or axis ~= -1 and axis ~= x.ndim) and OPAQUE or CONSTANT
end

function JUDGES.take(name, _, x, indices, axis, options)
  local along_axis = type(axis) == "number" or name == "take" and axis == nil and x.ndim == 1
  return along_axis and is_array(indices) and indices.dtype ~= "u64" and not out_of(options) and CONSTANT or OPAQUE
end

function JUDGES.gather(_, _, x, indices, options)
  return x.ndim == 1 and x.size > 0 and is_array(indices) and indices.dtype:find "^i" and not options and CONSTANT
    or OPAQUE
end

function JUDGES.scatter(_, _, target, indices, values, options)
  local has_floats = math.type(values) == "float" or is_array(values) and is_float(values.dtype)
  if has_floats and not is_float(target.dtype) then return AT_ONCE end -- as for an `out`
  if options or not is_array(values) or may_not_fit(values.dtype, target.dtype) then return OPAQUE end
  if target.size == 0 or values.size == 0 then return OPAQUE end
  for _, index in ipairs(type(indices) == "table" and indices or { indices }) do
    if not is_array(index) or index.size == 0 or not index.dtype:find "^i" then return OPAQUE end
  end
  return CONSTANT
end

function JUDGES.cat(_, _, list, ...)
  for _, x in ipairs(list) do
    if x.size == 0 then return OPAQUE end
  end
  return (#list > LONGEST_CAT or out_of(nil, ...)) and OPAQUE or CONSTANT
end

function JUDGES.product(_, _, a, b, options)
  local suits = a.dtype == b.dtype and operands.is_float(a.dtype) and bytes[a.dtype] > 1 and b.ndim <= 2 and b.size > 0
  return suits and not out_of(options) and FUSABLE or OPAQUE
end

-- Runs the operation, whose work is being dropped.
---@param name string
---@param operation function
---@param ... any its arguments
---@return integer treatment, any ... its results
function treatments.learn(name, operation, ...)
  if not OPERATIONS[name] then return OPAQUE, operation(...) end -- core.backward or core.collective
  local rule, x, axis, options = OPERATIONS[name].fusion or "elementwise", ...
  if rule == "reduction" and axis == nil and options == nil then
    return name == "mean" and not is_float(x.dtype) and AT_ONCE or AS_NUMBER
  end
  if name == "bitcast" and bytes[axis] ~= bytes[x.dtype] then return AT_ONCE end -- a view
  local results = table.pack(operation(...))
  local result, judge = results[1], JUDGES[rule]
  local treatment = judge and judge(name, result, ...) or OPAQUE
  if treatment > OPAQUE and result and result.size == 0 then treatment = OPAQUE end
  return treatment, table.unpack(results, 1, results.n)
end

---@param x gpu.Array
---@param name string
---@return number|boolean
function treatments.reduce_to_number(x, name)
  local reduced <close> = gpu[name](x, nil, { keep = true })
  return reduced:squeeze():totable()
end

-- For a list that is too long to be one call of the record.
---@param at_once function
---@param list any
---@param axis any
---@param options any
---@return gpu.Array
function treatments.cat_in_parts(at_once, list, axis, options)
  if type(list) ~= "table" or #list <= LONGEST_CAT then return at_once(list, axis, options) end
  axis, options = operands.axis_and_options(axis, options, "out")
  local parts, _, dtype = {}, require("gpu.arrays.rearranging").check_cat(list, axis)
  for first = 1, #list, LONGEST_CAT do
    local part = table.move(list, first, math.min(first + LONGEST_CAT - 1, #list), 1, {})
    for k, x in ipairs(part) do
      part[k] = x.dtype == dtype and x or x:astype(dtype)
    end
    parts[#parts + 1] = gpu.cat(part, axis)
  end
  return gpu.cat(parts, axis, options)
end

return treatments
