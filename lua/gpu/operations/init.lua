-- What the rows of table.lua do outside a kernel, by their names ("exp", "__add"). Those that C provides never come
-- here. Each is made, and its module loaded, on first use.
local OPERATIONS = require "gpu.operations.table"
local core = require "gpu.core"
local gpu = require "gpu"

local kind_of = core.kind

---@param event string
---@param row gpu.Operation
---@return function
local function operator(event, row)
  local elementwise, name, f = require "gpu.arrays.elementwise", event:sub(3), assert(row.formula)
  if row.elementwise == 2 then return elementwise.operator(name, f) end
  -- Lua passes the operand of a unary one twice.
  return function(a) return elementwise.map(name, f, "zeros", nil, a) end
end

---@param name string
---@param row gpu.Operation
---@return function
local function on_arrays(name, row)
  if name:find "^__" then return operator(name, row) end
  if row.elementwise then
    local call, f = require("gpu.arrays.elementwise").call, gpu[name]
    return function(...) return call(name, f, "zeros", ...) end
  end
  if not row.host then error(("gpu.%s works only inside a kernel: see gpu.kernel"):format(name)) end
  local module = require(row.host)
  return type(module) == "function" and module or module[name]
end

-- Results are tiles if an operand is, unless they are the user's own out=.
local function as_tiles(name, operation, ...)
  local marks, options = require "gpu.arrays.marks", select(-1, ...)
  local marked = marks.check(name, OPERATIONS[name].elementwise ~= nil, ...)
  if type(options) == "table" and options.out ~= nil then return operation(...) end
  return marks.put(marked, core.freeze(operation(...)))
end

-- What stands in for an operation that is not elementwise when an array is complex, or nil if its own function does.
---@param name string
---@return function?
local function on_complex(name)
  local f = require("gpu.arrays.complex")[name]
  if not f then error(("%s does not take complex numbers; use z:real(), z:imag() or z:abs()"):format(name)) end
  return f ~= true and f or nil
end

---@param name string
---@param row gpu.Operation
---@return function
local function dispatcher(name, row)
  local on_numbers, operation
  return function(...)
    local first = ...
    local kind, has_complex = kind_of(...)
    if type(first) == "table" and kind_of(table.unpack(first)) then
      local own, holds_complex = kind_of(table.unpack(first))
      kind, has_complex = own, has_complex or holds_complex
    end
    if not kind and row.elementwise then
      if has_complex then return require("gpu.operations.numbers").on_complex(name, row, ...) end
      on_numbers = on_numbers or require("gpu.operations.numbers").meaning(name, row)
      return on_numbers(...)
    end
    operation = operation or (row.fusion == "composed" and gpu.fuse or core.with_recipes)(on_arrays(name, row))
    local chosen = has_complex and not row.elementwise and on_complex(name) or operation
    if kind == "tile" then return as_tiles(name, chosen, ...) end
    return chosen(...)
  end
end

return setmetatable({}, {
  __index = function(operations, name)
    operations[name] = dispatcher(name, OPERATIONS[name])
    return operations[name]
  end,
})
