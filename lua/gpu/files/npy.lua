-- NumPy's .npy: a magic string, a version, the header's length, a Python dictionary, then the elements.
local common = require "gpu.files.common"
local elements = require "gpu.files.elements"
local fail = common.fail

local MAGIC = "\x93NUMPY"
local MAX_HEADER_BYTES = 1 << 20
local ALIGNMENT = 64

-- stylua: ignore
local DTYPES = {
  b1 = "bool", i1 = "i8", i2 = "i16", i4 = "i32", i8 = "i64", u1 = "u8", u2 = "u16", u4 = "u32", u8 = "u64",
  f2 = "f16", f4 = "f32", f8 = "f64", c8 = "c64", c16 = "c128",
}

---@param input gpu.files.Input
---@return string header
---@return integer data_offset
local function read_header(input)
  if input:read(0, #MAGIC) ~= MAGIC then fail "it is not a .npy file" end
  local start = input:read(#MAGIC, 6)
  if #start < 6 then fail "it is truncated within its header" end
  local version = start:byte()
  if version < 1 or version > 3 then fail("it is of .npy version %d, and only 1 to 3 are known", version) end
  local length, after = string.unpack(version == 1 and "<I2" or "<I4", start, 3)
  local offset = #MAGIC + after - 1
  if offset + length > #input then fail("it is truncated: its header claims %d bytes of its %d", length, #input) end
  if length > MAX_HEADER_BYTES then fail("its header has %d bytes, and the limit is %d", length, MAX_HEADER_BYTES) end
  return input:read(offset, length), offset + length
end

---@param header string
---@param key string
---@param pattern string
---@return string
local function field(header, key, pattern)
  return header:match("['\"]" .. key .. "['\"]%s*:%s*" .. pattern) or fail("its header has no valid '%s'", key)
end

---@param header string
---@return integer[]
local function parse_shape(header)
  local shape = {}
  for item in field(header, "shape", "%(([%d%sL,]*)%)"):gmatch "[^%s,]+" do
    local side = tonumber(item:match "^(%d+)L?$" or "")
    if math.type(side) ~= "integer" then fail "its header has no valid 'shape'" end
    shape[#shape + 1] = side
  end
  return shape
end

---@param input gpu.files.Input
---@param is_member boolean? of an archive; else other arrays may follow it
---@return gpu.files.Stored
local function describe(input, is_member)
  local header, offset = read_header(input)
  if field(header, "descr", "(.)") == "[" then fail "it holds records: save each field as an array of its own" end
  local descr = field(header, "descr", "['\"]([^'\"]*)['\"]")
  local dtype = DTYPES[descr:match "^[<>|=]?(.*)"]
  if not dtype then
    fail(
      "its dtype is '%s', and only booleans, integers, and floats of 16 to 64 bits or their complex numbers are read%s",
      common.excerpt(descr),
      is_member and ": name the arrays that you need with {only = {...}}" or ""
    )
  end
  local order = field(header, "fortran_order", "(%a+)")
  if order ~= "True" and order ~= "False" then fail "its header has no valid 'fortran_order'" end
  local shape = parse_shape(header)

  local needed, present = common.byte_count(shape, dtype), #input - offset
  if needed > present or needed < present and not (not is_member and input:read(offset + needed, #MAGIC) == MAGIC) then
    local problem = needed > present and "it is truncated" or "it is longer than its header says"
    fail("%s: %s %.99s takes %.0f bytes, and it has %d", problem, dtype, common.shape_text(shape), needed, present)
  end

  local stored = { offset = offset, dtype = dtype, shape = shape }
  stored.big_endian, stored.column_major = descr:sub(1, 1) == ">", order == "True" and #shape > 1
  return stored
end

-- NumPy can append further arrays to a file; as there, the first is the one read.
---@param input gpu.files.Input
---@param device string
---@param wanted string?
---@return any
local function read(input, device, wanted) return elements.load(input, describe(input), device, wanted) end

---@param array gpu.Array
---@return string bytes all that goes before the elements
local function encode_header(array)
  common.check_array(array, "the value")
  local code = common.key_of(DTYPES, array.dtype)
    or fail('NumPy has no %s: write a .safetensors file, or use :astype "f32"', array.dtype)
  local header = ("{'descr': '%s%s', 'fortran_order': False, 'shape': (%s%s), }"):format(
    code:find "1$" and "|" or "<",
    code,
    table.concat(array.shape, ", "),
    array.ndim == 1 and "," or ""
  )
  local padding = -(#MAGIC + 4 + #header + 1) % ALIGNMENT
  return MAGIC .. string.pack("<BBs2", 1, 0, header .. (" "):rep(padding) .. "\n")
end

---@param output gpu.files.Output
---@param array gpu.Array
local function write(output, array)
  output:write(encode_header(array))
  common.on_host(array, function(data) output:write(data) end)
end

return { options = {}, read = read, write = write, describe = describe, header = encode_header }
