-- What operations mean for plain numbers outside a kernel, so that a kernel's helper functions run on the host too.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local numbers = {}

-- An elementwise operation is its formula, or else the IR's operation on doubles. These are not: they keep integers
-- whole, give booleans, or are written for tiles alone.
---@type table<string, function>
local exceptions = { abs = math.abs }

for _, name in ipairs { "floor", "ceil", "round", "trunc" } do
  exceptions[name] = function(x) return math.type(x) == "integer" and x or core.apply(name, x) end
end

for name, on_integers in pairs { minimum = math.min, maximum = math.max } do
  exceptions[name] = function(x, y)
    if math.type(x) == "integer" and math.type(y) == "integer" then return on_integers(x, y) end
    return core.apply(name, x, y)
  end
end

function exceptions.lt(x, y) return x < y end
function exceptions.le(x, y) return x <= y end
function exceptions.gt(x, y) return x > y end
function exceptions.ge(x, y) return x >= y end
function exceptions.eq(x, y) return x == y end
function exceptions.ne(x, y) return x ~= y end
function exceptions.isinf(x) return math.abs(x) == math.huge end
function exceptions.signbit(x) return string.pack(">d", x):byte() >= 0x80 end
function exceptions.copysign(x, y) return (exceptions.signbit(y) and -1.0 or 1.0) * math.abs(x + 0.0) end
function exceptions.clamp(x, low, high)
  x = exceptions.maximum(x, low or x)
  return exceptions.minimum(x, high or x)
end

function exceptions.complex(re, im)
  return setmetatable({ re = re * 1.0, im = im * 1.0 }, require "gpu.operations.complex")
end
function exceptions.real(x) return x end
function exceptions.imag(x) return math.type(x) == "float" and 0.0 or 0 end
function exceptions.angle(x) return math.atan(0, x) end
exceptions.conj = exceptions.real

function exceptions.sign(x)
  local one = math.type(x) == "float" and 1.0 or 1
  return x > 0 and one or x < 0 and -one or x
end

function exceptions.where(condition, x, y)
  if condition then return x end
  return y
end

-- These work on bits, so a kernel on the CPU does it.
local ON_BITS = { bitcast = true, random = true, random_normal = true }
for name in ("nextafter logical_not logical_and logical_or logical_xor"):gmatch "%S+" do
  ON_BITS[name] = true
end

local evaluate = gpu.kernel(function(out, f, ...) out:store({}, f(...)) end, { name = "evaluate" })

local function by_kernel(f, ...)
  local out <close> = gpu.empty({}, { dtype = operands.dtypes(f, false, ...)[1], device = "cpu" })
  evaluate:launch(1, out, f, ...)
  return out:totable()
end

local WIDEST = { f32 = "f64", c64 = "c128" }

local function in_doubles(f, ...)
  local dtype = operands.dtypes(f, false, ...)[1]
  local out <close> = gpu.empty({}, { dtype = WIDEST[dtype] or dtype, device = "cpu" })
  evaluate:launch(1, out, f, ...)
  return out:totable()
end

-- An elementwise operation on numbers, of which some are complex.
---@param name string
---@param row gpu.Operation
---@param ... any
---@return any
function numbers.on_complex(name, row, ...)
  local f = name:find "^__" and row.formula or gpu[name]
  return core.uncaptured(in_doubles, f, table.unpack({ ... }, 1, name == "__unm" and 1 or select("#", ...)))
end

-- The type that an operation takes beside numbers.
local ALSO = { where = "boolean", eq = "boolean", ne = "boolean", clamp = "nil" }

---@param name string
---@param row gpu.Operation an elementwise one
---@return function
function numbers.meaning(name, row)
  if ON_BITS[name] then
    -- The result is wanted now, also inside gpu.capture.
    return function(...) return core.uncaptured(by_kernel, gpu[name], ...) end
  end
  local count = assert(row.elementwise)
  local f = exceptions[name] or row.formula or function(...) return core.apply(name, ...) end
  return function(...)
    for k = 1, math.max(count, select("#", ...)) do
      local x = select(k, ...)
      if k > count then
        if x ~= nil then operands.fail(name, "too many arguments: it takes %d", count) end
      elseif type(x) ~= "number" and type(x) ~= ALSO[name] then
        local cure = type(x) == "table" and ": make an array with gpu.array" or ""
        error(("gpu.%s takes numbers or arrays, not %s%s"):format(name, core.show(x), cure))
      end
    end
    return f(...)
  end
end

function numbers.constant(x) return x end

function numbers.unroll(first, last, step)
  if type(first) ~= "number" or type(last) ~= "number" then
    error "gpu.unroll takes the first and last values, and an optional step"
  end
  return coroutine.wrap(function()
    for i = first, last, step or 1 do
      coroutine.yield(i)
    end
  end)
end

return numbers
