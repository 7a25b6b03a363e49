-- .safetensors: the header's length, a JSON object that describes each tensor, then their elements with no gaps.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local core = require "gpu.core"
local excerpt, fail = common.excerpt, common.fail

local LENGTH_BYTES = 8
local MAX_HEADER_BYTES = 100000000
local MAX_HEADER_VALUES = 1 << 20 -- a tensor takes about eight
local METADATA = "__metadata__"

-- stylua: ignore
local DTYPES = {
  BOOL = "bool", I8 = "i8", I16 = "i16", I32 = "i32", I64 = "i64", U8 = "u8", U16 = "u16", U32 = "u32", U64 = "u64",
  F16 = "f16", BF16 = "bf16", F32 = "f32", F64 = "f64", F8_E4M3 = "f8e4m3", F8_E5M2 = "f8e5m2",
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
  local header, problem = codecs.decode_json(input:read(LENGTH_BYTES, length), MAX_HEADER_VALUES)
  return header or fail("its header is not valid JSON: %s", excerpt(problem)), LENGTH_BYTES + length
end

---@param list any
---@return boolean
local function is_sizes(list)
  if type(list) ~= "table" then return false end
  for key, size in pairs(list) do
    if math.type(key) ~= "integer" or math.type(size) ~= "integer" or size < 0 then return false end
  end
  return true
end

---@param name string
---@param entry any
---@return {name: string, dtype: string, shape: integer[], first: integer, after: integer}
local function parse_entry(name, entry)
  local offsets = type(entry) == "table" and entry.data_offsets or {}
  if not (is_sizes(offsets) and #offsets == 2 and is_sizes(entry.shape) and type(entry.dtype) == "string") then
    fail("tensor '%s' has no valid dtype, shape and data_offsets", excerpt(name))
  end
  local dtype = DTYPES[entry.dtype]
    or fail("tensor '%s' has dtype %s, which arrays do not have", excerpt(name), excerpt(entry.dtype))
  local needed, given = common.byte_count(entry.shape, dtype), offsets[2] - offsets[1]
  if needed ~= given then
    local shape = common.shape_text(entry.shape)
    fail("tensor '%s' is %s %.99s, which takes %.0f bytes, but is given %d", excerpt(name), dtype, shape, needed, given)
  end
  return { name = name, dtype = dtype, shape = entry.shape, first = offsets[1], after = offsets[2] }
end

---@param input gpu.files.Input
---@param device string
---@param wanted string?
---@return table<string, any>
local function read(input, device, wanted)
  local header, offset = read_header(input)
  local entries = {}
  for name, entry in pairs(header) do
    if name ~= METADATA then entries[#entries + 1] = parse_entry(name, entry) end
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

  local tensors = {}
  for _, entry in ipairs(entries) do
    -- A model's indices and masks keep their dtypes when its weights change theirs.
    local kept = wanted and common.is_float(wanted) and not common.is_float(entry.dtype)
    local stored = input:array(offset + entry.first, entry.dtype, entry.shape, "share")
    tensors[entry.name] = common.deliver(stored, device, kept and entry.dtype or wanted)
  end
  return tensors
end

---@param text any
---@param what string
---@return string json
local function quote(text, what)
  if type(text) ~= "string" then fail("%s must be a string, not a %s", what, type(text)) end
  if not utf8.len(text) or text:find "\0" then fail("%s must be UTF-8 text, and %q is not", what, text) end
  local escaped = text:gsub('["\\]', "\\%0"):gsub("[\1-\31]", function(c) return ("\\u%04x"):format(c:byte()) end)
  return '"' .. escaped .. '"'
end

---@param metadata any
---@return string json
local function encode_metadata(metadata)
  if type(metadata) ~= "table" then fail("metadata must be a table of strings, not a %s", type(metadata)) end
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
    common.on_host(entry.array, function(elements) output:write(elements) end)
  end
end

---@type gpu.files.Format
return { options = { metadata = true }, read = read, write = write }
