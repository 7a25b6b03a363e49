-- From a file's elements to an array on any device, in any dtype, with little memory besides that array's own.
local common = require "gpu.files.common"
local core = require "gpu.core"
local gpu = require "gpu"

local PIECE_BYTES = 2 << 20

-- An array as a file holds it.
---@class gpu.files.Stored
---@field offset integer
---@field dtype string
---@field shape integer[]
---@field big_endian boolean?
---@field column_major boolean?

local elements = {}

---@param source gpu.Array
---@param dtype string
---@return gpu.Array
local function from_floats(source, dtype)
  if dtype == "bool" then return source:astype(dtype) end
  local problem = ("a float does not fit in %s; read it as it is, then round or clamp, and use :astype()"):format(dtype)
  return gpu.map(function(x)
    assert(x:astype(dtype) == x, problem)
    return x:astype(dtype)
  end, source)
end

-- Copies an array on the CPU into one of any device and dtype. Integers are made on the CPU, where a value that does
-- not fit is an error at once.
---@param target gpu.Array
---@param source gpu.Array
function elements.put(target, source)
  local dtype, from_float = target.dtype, common.is_float(source.dtype)
  if dtype == source.dtype or from_float and common.is_float(dtype) or common.is_complex(dtype) then
    target:copy(source)
  else
    local converted <close> = from_float and from_floats(source, dtype)
      or gpu.empty(source.shape, { dtype = dtype, device = "cpu" }):copy(source)
    target:copy(converted)
  end
end

-- Fills a view in row-major order, a piece at a time.
---@param target gpu.Array
---@param input gpu.files.Input
---@param stored gpu.files.Stored
---@param offset integer
---@param room gpu.Array? for a piece: making each anew would fragment the heap
local function fill(target, input, stored, offset, room)
  local row_bytes = target.size // #target * core.element_bytes[stored.dtype]
  local rows = PIECE_BYTES // row_bytes
  for first = 1, #target, math.max(rows, 1) do
    local start = offset + (first - 1) * row_bytes
    if rows == 0 then
      fill(target[first], input, stored, start, room)
    else
      local part = target:slice(1, first, math.min(first + rows - 1, #target))
      local into = room and room:slice(1, 1, part.size):reshape(part.shape)
      local piece <close> = input:array(start, stored.dtype, part.shape, stored.big_endian, into)
      elements.put(part, piece)
    end
  end
end

---@param input gpu.files.Input
---@param stored gpu.files.Stored
---@param device string
---@param dtype string?
---@return gpu.Array
function elements.load(input, stored, device, dtype)
  dtype = dtype or stored.dtype
  if device == "cpu" and dtype == stored.dtype and not stored.column_major then
    return input:array(stored.offset, dtype, stored.shape, stored.big_endian)
  end
  local array = gpu.empty(stored.shape, { dtype = dtype, device = device })
  if array.size == 0 then return array end
  local backwards = {}
  for axis = array.ndim, 1, -1 do
    backwards[#backwards + 1] = axis
  end
  -- A graph reads each piece again when it is launched.
  local count = math.min(array.size, PIECE_BYTES // core.element_bytes[stored.dtype])
  local room <close> = not core.capturing() and gpu.empty(count, { dtype = stored.dtype, device = "cpu" }) or nil
  local target = stored.column_major and array:permute(backwards) or array:reshape(array.size)
  fill(target, input, stored, stored.offset, room)
  return array
end

return elements
