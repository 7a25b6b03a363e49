-- What the file formats share. They raise the bare cause of a failure, and init.lua says where and on which file.
local codecs = require "gpu.codecs"
local core = require "gpu.core"
local gpu = require "gpu"

---@class gpu.files.Input
---@field read fun(self: gpu.files.Input, offset: integer, bytes: integer): string
---@field array fun(self, offset: integer, dtype: string, shape: integer[], big_endian?: boolean, into?: any): any
---@operator len: integer

---@class gpu.files.Output
---@field write fun(self: gpu.files.Output, data: any)

---@class gpu.files.Format
---@field options table<string, true> those of `write`
---@field read_options table<string, true>? besides those of every format
---@field read fun(input: gpu.files.Input, device: string, dtype: string?, options: table, path: string): any, table?
---@field write fun(output: gpu.files.Output, value: any, options: table, path: string)

local common = {}

common.LFS_POINTER = "^version %a+://git%-lfs"
common.LFS_CURE = "it is a Git LFS pointer: fetch the file itself with 'git lfs pull'"

---@param format string
---@return any never so that it can end an `or`
function common.fail(format, ...) error(format:format(...), 0) end

-- An error without the user's line, which the module's own start with, and which ours gain as they leave the library.
---@param problem any
---@return string
function common.cause(problem) return (tostring(problem):gsub("^[^\n]-:%d+: ", "")) end

-- Text from a file, fit for a message: short, and with nothing that a terminal would obey.
---@param text string
---@return string
function common.excerpt(text)
  local unsafe = utf8.len(text) and "%c" or "[%c\128-\255]"
  local shown = text:sub(1, 200):gsub(unsafe, function(c) return ("\\x%02x"):format(c:byte()) end)
  return #text > 200 and shown .. "..." or shown
end

-- What a value is, for a message.
---@param value any
---@return string
function common.kind(value) return core.is_array(value) and "an array" or "a " .. type(value) end

-- Calls `work`, and says in which part of the file it failed.
---@param kind string
---@param name string
---@param work function
---@return any
function common.within(kind, name, work, ...)
  local ok, result = pcall(work, ...)
  if not ok then common.fail("%s '%s': %s", kind, common.excerpt(name), common.cause(result)) end
  return result
end

---@param map table<string, any>
---@return string[]
function common.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    keys[#keys + 1] = key
  end
  table.sort(keys)
  return keys
end

---@param options any
---@param allowed table<string, any>
---@return table
function common.check_options(options, allowed)
  if options == nil then return {} end
  local names = table.concat(common.sorted_keys(allowed), ", "):gsub(", (%w+)$", " and %1")
  local choice = names ~= "" and "the options are " .. names or "this format has none"
  if type(options) ~= "table" then common.fail("options must be a table, not %s: %s", common.kind(options), choice) end
  for name in pairs(options) do
    if not allowed[name] then common.fail("unknown option '%s': %s", name, choice) end
  end
  return options
end

---@param options table
---@param name string
function common.check_flag(options, name)
  local value = options[name]
  if value ~= nil and type(value) ~= "boolean" then common.fail("%s must be true or false, not %s", name, value) end
end

---@param shape integer[]
---@return string
function common.shape_text(shape) return "{" .. table.concat(shape, ", ") .. "}" end

---@param shape integer[]
---@param dtype string
---@return number bytes a float, so that no header can make it wrap
function common.byte_count(shape, dtype)
  local bytes = core.element_bytes[dtype] + 0.0
  for _, side in ipairs(shape) do
    bytes = side == 0 and 0.0 or bytes * side
  end
  return bytes
end

---@param map table<string, string>
---@param value string
---@return string?
function common.key_of(map, value)
  for key, candidate in pairs(map) do
    if candidate == value then return key end
  end
end

---@param dtype string
---@return boolean
function common.is_float(dtype) return dtype:find "f" ~= nil end

---@param dtype string
---@return boolean
function common.is_complex(dtype) return dtype:find "^c" ~= nil end

-- What `dtype=` makes of one array among many: indices, masks and complex numbers keep their dtypes when weights change
-- theirs.
---@param stored string
---@param wanted string?
---@return string?
function common.dtype_among_many(stored, wanted)
  if wanted and common.is_complex(wanted) then return common.is_complex(stored) and wanted or stored end
  return wanted and common.is_float(wanted) and not common.is_float(stored) and stored or wanted
end

---@param value any
---@param what string
function common.check_array(value, what)
  if core.is_array(value) then return end
  local hint = type(value) == "table" and ": gpu.array makes one from a table of numbers" or ""
  common.fail("%s must be an array, not a %s%s", what, type(value), hint)
end

---@param dtype string?
function common.check_real(dtype)
  if dtype and common.is_complex(dtype) then common.fail("an image must be real, not %s: use z:abs()", dtype) end
end

-- Refuses an image that is on another scale than its dtype's, and so would come out white.
---@param pixels gpu.Array {height, width, channels}, in row-major order on the CPU
function common.check_exposure(pixels)
  local greatest = codecs.overexposure(pixels)
  if not greatest then return end
  local white, cure = 255, 'use :astype "u16" if 65535 is white, or scale them'
  if common.is_float(pixels.dtype) then
    white, cure = 1, ("divide by what stands for white, as in image / %d"):format(greatest < 1024 and 255 or 65535)
  end
  local problem = ("white is %d in %s, but most of the image's values lie far past that"):format(white, pixels.dtype)
  common.fail("%s, up to %g: %s; or use :clamp(0, %d) if they are meant to be white", problem, greatest, cure, white)
end

-- Whether the array's elements lie in row-major order on the CPU, where the codecs can reach them.
---@param array gpu.Array
---@return boolean
function common.is_on_host(array)
  local shape, strides, step, in_order = array.shape, array.strides, 1, true
  for axis = #shape, 1, -1 do
    in_order = in_order and (strides[axis] == step or shape[axis] == 1)
    step = step * shape[axis]
  end
  return in_order and array.device == "cpu"
end

-- Calls `use` with the array, or with a copy that is on the host.
---@param array gpu.Array
---@param use fun(elements: gpu.Array)
function common.on_host(array, use)
  if common.is_on_host(array) then return use(array) end
  local copy <close> = gpu.empty(array.shape, { dtype = array.dtype, device = "cpu" })
  copy:copy(array)
  use(copy)
end

return common
