-- model.safetensors.index.json: a JSON object whose `weight_map` says which file beside it holds each tensor.
local codecs = require "gpu.codecs"
local common = require "gpu.files.common"
local json = require "gpu.files.json"
local safetensors = require "gpu.files.safetensors"
local excerpt, fail = common.excerpt, common.fail

---@param places any
---@return table<string, string[]> names the tensors of each shard
local function group_by_shard(places)
  if type(places) ~= "table" then fail "it has no weight_map" end
  local names = {}
  for name, shard in pairs(places) do
    if type(name) ~= "string" or type(shard) ~= "string" then fail "its weight_map must give a file for each name" end
    -- An index comes with a download, and must not choose among the user's other files.
    if shard:find "^/" or shard:find "%c" or ("/" .. shard .. "/"):find "/%.%./" then
      fail("its shard '%s' is not a file in its own folder", excerpt(shard))
    end
    names[shard] = names[shard] or {}
    table.insert(names[shard], name)
  end
  return names
end

---@param path string
---@param names string[]
---@param use fun(input: gpu.files.Input, entry: gpu.files.Tensor)?
local function visit(path, names, use)
  local input <close> = codecs.open(path)
  local start = input:read(0, 32)
  if start:find(common.LFS_POINTER) then fail(common.LFS_CURE) end
  if not start:find(safetensors.SIGNATURE) then fail "it is not a .safetensors file" end
  local wanted = {}
  for _, name in ipairs(names) do
    wanted[name] = true
  end
  for _, entry in ipairs((safetensors.list(input))) do
    if wanted[entry.name] and use then use(input, entry) end
    wanted[entry.name] = nil
  end
  local absent = common.sorted_keys(wanted)[1]
  if absent then fail("it has no tensor '%s'", excerpt(absent)) end
end

---@param input gpu.files.Input
---@param device string
---@param dtype string?
---@param _ table
---@param path string
---@return table<string, any> tensors
---@return table? metadata
local function read(input, device, dtype, _, path)
  local index, tensors = json.read(input), {}
  local names, folder = group_by_shard(index.weight_map), path:match "^.*/" or ""
  local function each_shard(use)
    for _, shard in ipairs(common.sorted_keys(names)) do
      common.within("shard", shard, visit, folder .. shard, names[shard], use)
    end
  end
  each_shard() -- so that a download that broke off is found before gigabytes are loaded
  each_shard(function(shard, entry) tensors[entry.name] = safetensors.load(shard, entry, device, dtype) end)
  return tensors, type(index.metadata) == "table" and index.metadata or nil
end

return { read = read }
