-- gpu.read and gpu.write: choosing the format, and saying which file failed.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local csv = require "gpu.files.csv"
local gpu = require "gpu"
local image = require "gpu.files.image"
local json = require "gpu.files.json"
local npy = require "gpu.files.npy"
local npz = require "gpu.files.npz"
local safetensors = require "gpu.files.safetensors"
local fail = common.fail

local KNOWN = ".npy, .npz, .safetensors, .png or .jpg"

---@type table<string, gpu.files.Format>
local EXTENSIONS = {
  npy = npy,
  npz = npz,
  csv = csv,
  tsv = csv,
  safetensors = safetensors,
  png = image.png,
  jpg = image.jpeg,
  jpeg = image.jpeg,
}

-- How a file starts, and its format or what to tell its owner. A .safetensors file starts with a length, which can
-- look like any short signature, so it comes first.
local SIGNATURES = {
  { safetensors.SIGNATURE, safetensors },
  { "^\x93NUMPY", npy },
  { "^PK\3\4", npz },
  { "^PK\5\6", npz },
  { "^\x89PNG\r\n\x1a\n", image.png },
  { "^\xff\xd8\xff", image.jpeg },
  { "^%s*[{[]", json },
  { "^%s+$", json },
  { "^\u{feff}", json },
  { "^\xff\xfe", "it is text in UTF-16: save it as UTF-8" },
  { "^\xfe\xff", "it is text in UTF-16: save it as UTF-8" },
  { "^\x1f\x8b", "it is compressed by gzip: unpack it first" },
  { common.LFS_POINTER, common.LFS_CURE },
  { "^RIFF....WEBP", "it is a WebP image: convert it to PNG or JPEG" },
  { "^\0...ftyp", "it is a HEIC or AVIF image, or a video: convert it to PNG or JPEG" },
  { "^GIF8", "it is a GIF image: convert it to PNG" },
}

---@param input gpu.files.Input
---@param named gpu.files.Format? what it is if it is text
---@return gpu.files.Format
local function sniff(input, named)
  local start = input:read(0, 32)
  for _, signature in ipairs(SIGNATURES) do
    local pattern, format = signature[1], signature[2]
    if start:find(pattern) then
      if type(format) == "string" then fail("%s", format) end
      return format == json and named or format --[[@as gpu.files.Format]]
    end
  end
  return named or fail('its content is not .json, %s; if it is a table, pass {format = "csv"}', KNOWN)
end

-- The second results of `read`, so that gpu.write(to, gpu.read(from)) does not take one for its options.
local is_metadata = setmetatable({}, { __mode = "k" })

-- The format of a file whose content does not tell it.
---@param path string
---@return string?
local function format_by_name(path)
  local name = path:lower()
  if name:find "%.[ct]sv$" then return "csv" end
  return name:find "%.safetensors%.index%.[%w.]*json$" and "shards" or nil
end

---@param path string
---@return gpu.files.Format?
local function format_by_extension(path) return EXTENSIONS[path:lower():match "%.(%w+)$"] end

---@param path string
---@param options any
---@return any value
---@return table? metadata
local function read(path, options)
  local chosen = type(options) == "table" and options.format or nil
  if chosen and chosen ~= "json" and chosen ~= "csv" then fail('format must be "csv" or "json", not %s', chosen) end
  local name = chosen or format_by_name(path)
  local named = name and require("gpu.files." .. name)
  local allowed = { device = true, dtype = true, format = true }
  local expected = named or format_by_extension(path)
  for option in pairs(expected and expected.read_options or {}) do
    allowed[option] = true
  end
  for option in pairs(not expected and type(options) == "table" and options or {}) do
    if csv.read_options[option] then fail('%s is an option for tables: pass {format = "csv"} too', option) end
  end
  options = common.check_options(options, allowed)
  -- An empty array has the module check both options, and settle the device, before any work is done.
  local sample <close> = gpu.empty(0, { device = options.device, dtype = options.dtype })
  local input <close> = codecs.open(path)
  local value, metadata = sniff(input, named).read(input, sample.device, options.dtype, options, path)
  if not metadata then return value end
  is_metadata[metadata] = true
  return value, metadata
end

---@param path string
---@param value any
---@param options any
local function write(path, value, options)
  local format = format_by_extension(path) or fail("its name must end in .csv, .tsv, %s", KNOWN)
  if is_metadata[options] then options = format.options.metadata and { metadata = options } or nil end
  options = common.check_options(options, format.options)
  local output <close> = codecs.create(path)
  format.write(output, value, options, path)
  output:commit()
end

---@param verb string
---@param work fun(path: string, ...): any
---@return function
local function naming_the_file(verb, work)
  return function(path, ...)
    if type(path) ~= "string" or path:find "\0" then
      local given = type(path) == "string" and "a string with a zero byte" or common.kind(path)
      error(("gpu.%s takes a file's name first, not %s"):format(verb, given))
    end
    local results = table.pack(pcall(work, path, ...))
    if results[1] then return table.unpack(results, 2, math.max(results.n, 2)) end
    error(("cannot %s '%s': %s"):format(verb, path, common.cause(results[2])))
  end
end

return { read = naming_the_file("read", read), write = naming_the_file("write", write) }
