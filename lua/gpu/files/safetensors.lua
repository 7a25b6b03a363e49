-- .safetensors: the header's length, a JSON object that describes each tensor, then their elements with no gaps.
local common = require "gpu.files.common"
local core = require "gpu.core"
local elements = require "gpu.files.elements"
local json = require "gpu.files.json"
local excerpt, fail = common.excerpt, common.fail

local LENGTH_BYTES = 8
local MAX_HEADER_BYTES = 100000000
local MAX_HEADER_VALUES = 1 << 20 -- a tensor takes about eight
local METADATA = "__metadata__"

-- stylua: ignore
local DTYPES = {
  BOOL = "bool", I8 = "i8", I16 = "i16", I32 = "i32", I64 = "i64", U8 = "u8", U16 = "u16", U32 = "u32", U64 = "u64",
  F16 = "f16", BF16 = "bf16", F32 = "f32", F64 = "f64", F8_E4M3 = "f8e4m3", F8_E5M2 = "f8e5m2", C64 = "c64",
}

---@param input gpu.files.Input
---@return table<string, any> header
---@return integer data_offset
local function read_header(input)
  local length = string.unpack("<I8", input:read(0, LENGTH_BYTES))
  if math.ult(#input - LENGTH_BYTES, length) then
    fail("it is truncated: its header claims %.0f bytes of its %d", length % 2 ^ 64, #input)
  end
  if length > MAX_HEADER_BYTES then fail("its header has %d bytes, and the limit is %d", length, MAX_HEADER_BYTES) end
  return json.decode(input:read(LENGTH_BYTES, length), MAX_HEADER_VALUES, "its header"), LENGTH_BYTES + length
end

---@param sizes any
---@return boolean
local function is_sizes(sizes)
  if type(sizes) ~= "table" then return false end
  for key, size in pairs(sizes) do
    if math.type(key) ~= "integer" or math.type(size) ~= "integer" or size < 0 then return false end
  end
  return true
end

-- The shape of a tensor's bytes: its own with the last axis counted in bytes, unless rows end within a byte.
---@param shape integer[]
---@param bytes integer
---@return integer[]
local function shape_of_bytes(shape, bytes)
  local rows = table.move(shape, 1, #shape - 1, 1, {})
  local count = math.tointeger(common.byte_count(rows, "u8"))
  if not count or count == 0 or bytes % count ~= 0 then return { bytes } end
  rows[#rows + 1] = bytes // count
  return rows
end

---@class gpu.files.Tensor: gpu.files.Stored
---@field name string
---@field first integer
---@field after integer
---@field raw boolean whether arrays lack its dtype, so that it comes as its bytes

---@param name string
---@param entry any
---@param data_offset integer
---@return gpu.files.Tensor
local function parse_entry(name, entry, data_offset)
  local offsets = type(entry) == "table" and entry.data_offsets or {}
  local placed = is_sizes(offsets) and #offsets == 2 and offsets[1] <= offsets[2]
  if not (placed and is_sizes(entry.shape) and type(entry.dtype) == "string") then
    fail("tensor '%s' has no valid dtype, shape and data_offsets", excerpt(name))
  end
  local first, after, raw = offsets[1], offsets[2], not DTYPES[entry.dtype]
  local dtype, given = DTYPES[entry.dtype] or "u8", after - first
  local shape = raw and shape_of_bytes(entry.shape, given) or entry.shape
  local needed = common.byte_count(shape, dtype)
  if needed ~= given then
    local text = common.shape_text(shape)
    fail("tensor '%s' is %s %.99s, which takes %.0f bytes, but is given %d", excerpt(name), dtype, text, needed, given)
  end
  local offset = data_offset + first
  return { name = name, offset = offset, dtype = dtype, shape = shape, first = first, after = after, raw = raw }
end

---@param input gpu.files.Input
---@return gpu.files.Tensor[] entries in the file's order
---@return table? metadata
local function list(input)
  local header, offset = read_header(input)
  local entries = {}
  for name, entry in pairs(header) do
    if name ~= METADATA then entries[#entries + 1] = parse_entry(name, entry, offset) end
  end
  table.sort(entries, function(a, b) return a.first < b.first or a.first == b.first and a.after < b.after end)
  local needed, present = 0, #input - offset
  for _, entry in ipairs(entries) do
    if entry.first ~= needed then
      fail("tensor '%s' starts at byte %d, but those before it end at %d", excerpt(entry.name), entry.first, needed)
    end
    needed = entry.after
  end
  if needed ~= present then
    local problem = needed > present and "it is truncated" or "it is longer than its header says"
    fail("%s: its tensors take %d bytes, and it has %d", problem, needed, present)
  end
  return entries, type(header[METADATA]) == "table" and header[METADATA] or nil
end

---@param input gpu.files.Input
---@param entry gpu.files.Tensor
---@param device string
---@param wanted string?
---@return gpu.Array
local function load_tensor(input, entry, device, wanted)
  local dtype = entry.raw and entry.dtype or common.dtype_among_many(entry.dtype, wanted)
  return common.within("tensor", entry.name, elements.load, input, entry, device, dtype)
end

---@param input gpu.files.Input
---@param device string
---@param wanted string?
---@return table<string, any> tensors
---@return table? metadata
local function read(input, device, wanted)
  local tensors, entries, metadata = {}, list(input)
  for _, entry in ipairs(entries) do
    tensors[entry.name] = load_tensor(input, entry, device, wanted)
  end
  return tensors, metadata
end

---@param text any
---@param what string
---@return string json
local function quote(text, what)
  if type(text) ~= "string" then fail("%s must be a string, not %s", what, common.kind(text)) end
  if not utf8.len(text) or text:find "\0" then fail("%s must be UTF-8 text, and %q is not", what, text) end
  local escaped = text:gsub('["\\]', "\\%0"):gsub("[\1-\31]", function(c) return ("\\u%04x"):format(c:byte()) end)
  return '"' .. escaped .. '"'
end

---@param metadata any
---@return string json
local function encode_metadata(metadata)
  if type(metadata) ~= "table" then fail("metadata must be a table of strings, not %s", common.kind(metadata)) end
  local members = {}
  for key, value in pairs(metadata) do
    members[#members + 1] = quote(key, "a key of metadata") .. ":" .. quote(value, "metadata." .. key)
  end
  table.sort(members)
  return ('"%s":{%s}'):format(METADATA, table.concat(members, ","))
end

---@param output gpu.files.Output
---@param tensors any
---@param options table
local function write(output, tensors, options)
  if type(tensors) ~= "table" then fail "this format takes a table of arrays by name, such as {weight = a}" end
  local entries = {}
  for name, array in pairs(tensors) do
    local key = quote(name, "a tensor's name")
    if name == METADATA then fail("'%s' cannot name a tensor: use the option {metadata = ...}", name) end
    common.check_array(array, ("tensor '%s'"):format(name))
    if array.dtype == "c128" then
      fail("tensor '%s' is c128, which this format lacks: write a .npz file, or use :astype \"c64\"", name)
    end
    entries[#entries + 1] = { key = key, array = array, width = core.element_bytes[array.dtype] }
  end
  -- With the widest elements first, every tensor is aligned.
  table.sort(entries, function(a, b) return a.width > b.width or a.width == b.width and a.key < b.key end)

  local members, offset = { options.metadata and encode_metadata(options.metadata) or nil }, 0
  for _, entry in ipairs(entries) do
    local array = entry.array
    local after = offset + array.size * entry.width
    members[#members + 1] = ('%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]}'):format(
      entry.key,
      common.key_of(DTYPES, array.dtype),
      table.concat(array.shape, ","),
      offset,
      after
    )
    offset = after
  end
  local header = "{" .. table.concat(members, ",") .. "}"
  output:write(string.pack("<s8", header .. (" "):rep(-#header % 8)))
  for _, entry in ipairs(entries) do
    common.on_host(entry.array, function(data) output:write(data) end)
  end
end

return {
  SIGNATURE = "^....\0\0\0\0{",
  options = { metadata = true },
  read = read,
  write = write,
  list = list,
  load = load_tensor,
}
