-- NumPy's .npz: a ZIP archive with a .npy file for each array.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local core = require "gpu.core"
local elements = require "gpu.files.elements"
local gpu = require "gpu"
local npy = require "gpu.files.npy"
local excerpt, fail = common.excerpt, common.fail

local MAX_MEMBERS = 1 << 16
local MAX_NAME_BYTES = 1024
local MAX_INFLATED_BYTES = 1 << 34
local STORED, DEFLATED = 0, 8 -- the two methods that NumPy uses
local BEST_RATIO = 1032 -- of deflate, which needs two bits for its longest match, of 258 bytes
local PIECE_BYTES = 1 << 16
local EMPTY_ARCHIVE = "PK\5\6" .. ("\0"):rep(18) -- which libzip does not write

---@class gpu.files.Member
---@field name string
---@field bytes number
---@field packed_bytes number
---@field method integer
---@field encrypted boolean

---@param member gpu.files.Member
local function check_member(member)
  if member.encrypted then fail "it is encrypted" end
  if member.method ~= STORED and member.method ~= DEFLATED then
    fail("it is packed by ZIP's method %d, and only deflate is read", member.method)
  end
  local bytes, packed = member.bytes, member.packed_bytes
  if member.method == STORED and bytes ~= packed or bytes > packed * BEST_RATIO then
    fail("it claims %.0f bytes, which its %.0f in the archive cannot give", bytes, packed)
  end
end

-- Checks the archive's directory, and gives the arrays' names by their places in it.
---@param members gpu.files.Member[]
---@param file_bytes integer
---@return (string|false)[] names false for what an archiver has added
local function check_directory(members, file_bytes)
  local names, taken, packed, inflated = {}, {}, 0, 0
  for i, member in ipairs(members) do
    names[i] = false
    if not (member.name:find "/$" or member.name:find "^__MACOSX/") then
      local name = member.name:match "^(.*)%.npy$"
      if not name then
        local cure = "save a PyTorch file as .safetensors, and a workbook as .csv"
        fail("it is a ZIP archive, but no .npz, since it holds '%s': %s", excerpt(member.name), cure)
      end
      if taken[name] then fail("it has two arrays named '%s'", excerpt(name)) end
      common.within("array", name, check_member, member)
      names[i], taken[name] = name, true
      packed, inflated = packed + member.packed_bytes, inflated + (member.method == DEFLATED and member.bytes or 0)
    end
  end
  -- Members that share their bytes could unpack to any size.
  if packed > file_bytes then fail("its members claim %.0f bytes of its %d", packed, file_bytes) end
  if inflated > MAX_INFLATED_BYTES then
    fail("its compressed arrays have %.0f bytes, and the limit is %d", inflated, MAX_INFLATED_BYTES)
  end
  return names
end

-- Applies the option `only`.
---@param names (string|false)[]
---@param only any
local function keep_only(names, only)
  local chosen, problem = {}, "only must be a list of arrays' names"
  for key, name in pairs(type(only) == "table" and only or fail(problem)) do
    if math.type(key) ~= "integer" or type(name) ~= "string" then fail(problem) end
    chosen[name] = true
  end
  for i, name in ipairs(names) do
    if name then
      names[i], chosen[name] = chosen[name] and name or false, nil
    end
  end
  if next(chosen) then fail("it has no array '%s'", excerpt(common.sorted_keys(chosen)[1])) end
end

---@param input gpu.files.Input
---@param device string
---@param wanted string?
---@param options table
---@return table<string, any>
local function read(input, device, wanted, options)
  local archive <close>, members = codecs.open_archive(input, MAX_MEMBERS)
  local names, headers, arrays = check_directory(members, #input), {}, {}
  if options.only ~= nil then keep_only(names, options.only) end
  for i, name in ipairs(names) do
    codecs.select_member(archive, i)
    headers[i] = name and common.within("array", name, npy.describe, archive, true)
  end
  for i, name in ipairs(names) do
    if name then
      codecs.select_member(archive, i)
      local dtype = common.dtype_among_many(headers[i].dtype, wanted)
      arrays[name] = common.within("array", name, elements.load, archive, headers[i], device, dtype)
    end
  end
  return arrays
end

-- A member's copy on the host lasts only while libzip reads that member.
---@param name string
---@param array gpu.Array
---@param room { copy: gpu.Array? }
---@return { name: string, bytes: integer, next_piece: fun(): string? }
local function member_of(name, array, room)
  local header, width = npy.header(array), core.element_bytes[array.dtype]
  local size, done, flat = array.size, 0, nil
  local function next_piece()
    if not flat then
      if room.copy then room.copy:free() end
      room.copy = nil
      if not common.is_on_host(array) then
        room.copy = gpu.empty(array.shape, { dtype = array.dtype, device = "cpu" }):copy(array)
      end
      flat = (room.copy or array):reshape(size)
      return header
    end
    if done == size then return nil end
    local first = done + 1
    done = math.min(done + PIECE_BYTES // width, size)
    return flat:slice(1, first, done):tobytes()
  end
  return { name = name .. ".npy", bytes = #header + size * width, next_piece = next_piece }
end

---@param output gpu.files.Output
---@param arrays any
---@param options table
local function write(output, arrays, options)
  if type(arrays) ~= "table" then fail "this format takes a table of arrays by name, such as {x = a}" end
  common.check_flag(options, "compress")
  for name in pairs(arrays) do
    if type(name) ~= "string" then fail("an array's name must be a string, not a %s", type(name)) end
    if not utf8.len(name) or name:find "%c" or #name > MAX_NAME_BYTES then
      fail("an array's name must be UTF-8 text of up to %d bytes, and '%s' is not", MAX_NAME_BYTES, excerpt(name))
    end
  end
  local room <close> = setmetatable({}, { __close = function(room) return room.copy and room.copy:free() end })
  local members, bytes = {}, 0
  for i, name in ipairs(common.sorted_keys(arrays)) do
    members[i] = common.within("array", name, member_of, name, arrays[name], room)
    bytes = bytes + members[i].bytes
  end
  if #members > MAX_MEMBERS then fail("there are %d arrays, and the limit is %d", #members, MAX_MEMBERS) end
  if options.compress and bytes > MAX_INFLATED_BYTES then
    fail("the arrays have %d bytes, and the limit with compress is %d", bytes, MAX_INFLATED_BYTES)
  end
  if #members == 0 then return output:write(EMPTY_ARCHIVE) end
  codecs.write_archive(output, members, options.compress)
end

---@type gpu.files.Format
return { read_options = { only = true }, options = { compress = true }, read = read, write = write }
