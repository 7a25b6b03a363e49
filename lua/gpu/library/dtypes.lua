-- Questions about dtypes. Wherever one is wanted, an array stands for its own.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local dtypes = {}

-- The bits after the point, and the least and greatest exponents of normal numbers.
local FORMATS = {
  f8e4m3 = { 3, -6, 8 },
  f8e5m2 = { 2, -14, 15 },
  f16 = { 10, -14, 15 },
  bf16 = { 7, -126, 127 },
  f32 = { 23, -126, 127 },
  f64 = { 52, -1022, 1023 },
}

local PARTS = core.part_dtypes

local KINDS = {
  ["signed integer"] = "^i",
  ["unsigned integer"] = "^u",
  integral = "^[iu]",
  ["real floating"] = "^b?f",
  ["complex floating"] = "^c",
  numeric = "%d",
}

---@param name string
---@param x any
---@return string
local function dtype_of(name, x)
  if core.is_array(x) then return x.dtype end
  if not core.element_bytes[x] then
    operands.fail(name, 'it takes an array or a dtype such as "f32", not %s', core.show(x))
  end
  return x
end

function dtypes.finfo(x)
  local dtype = dtype_of("finfo", x)
  dtype = PARTS[dtype] or dtype
  local format = FORMATS[dtype] or operands.fail("finfo", "%s is no float dtype: for integers use gpu.iinfo", dtype)
  local eps = 2.0 ^ -format[1]
  local max = (2 - (dtype == "f8e4m3" and 2 or 1) * eps) * 2.0 ^ format[3] -- its last pattern is NaN
  local bits = 8 * core.element_bytes[dtype]
  return { dtype = dtype, bits = bits, eps = eps, max = max, min = -max, smallest_normal = 2.0 ^ format[2] }
end

function dtypes.iinfo(x)
  local dtype = dtype_of("iinfo", x)
  if not dtype:find "^[iu]" then operands.fail("iinfo", "%s is no integer dtype: for floats use gpu.finfo", dtype) end
  local bits, is_signed = 8 * core.element_bytes[dtype], dtype:find "^i"
  local max = (1 << (is_signed and bits - 1 or bits)) - 1
  return { dtype = dtype, bits = bits, max = max, min = is_signed and -max - 1 or 0 }
end

function dtypes.isdtype(x, kinds)
  local dtype, found = dtype_of("isdtype", x), false
  for _, kind in ipairs(type(kinds) == "table" and kinds or { kinds or false }) do
    if not (KINDS[kind] or core.element_bytes[kind]) then
      local known = '"signed integer", "unsigned integer", "integral", "real floating", "complex floating" or "numeric"'
      operands.fail("isdtype", "the kind must be a dtype, %s, not %s", known, core.show(kinds))
    end
    found = found or kind == dtype or KINDS[kind] ~= nil and dtype:find(KINDS[kind]) ~= nil
  end
  return found
end

-- The binary digits that the dtype's values may have.
local function digits(dtype)
  return FORMATS[dtype] and FORMATS[dtype][1] + 1 or 8 * core.element_bytes[dtype] - (dtype:find "^i" and 1 or 0)
end

function dtypes.can_cast(from, to)
  from, to = dtype_of("can_cast", from), dtype_of("can_cast", to)
  if PARTS[from] and not PARTS[to] then return false end
  from, to = PARTS[from] or from, PARTS[to] or to
  if from == "bool" or to == "bool" then return from == "bool" end
  if FORMATS[from] and not (FORMATS[to] and FORMATS[from][3] <= FORMATS[to][3]) then return false end
  return digits(from) <= digits(to) and not (from:find "^i" and to:find "^u")
end

local function is_number(x) return type(x) == "number" or type(x) == "table" and operands.is_complex(x) end

function dtypes.result_type(...)
  local arguments, result = table.pack(...), nil
  local function sample(dtype) return gpu.empty(0, { dtype = dtype, device = "cpu" }) end
  for k = 1, arguments.n do
    local own = not is_number(arguments[k]) and dtype_of("result_type", arguments[k]) or result
    result = result and result ~= own and operands.common_dtype(result, sample(own)) or own
  end
  if not result then operands.fail("result_type", "it needs at least one array or dtype") end
  for _, number in ipairs(arguments) do
    if is_number(number) then result = operands.common_dtype(result, number) end
  end
  return result
end

return dtypes
