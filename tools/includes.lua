-- Checks that the folders of src include each other in one direction only, and that CUDA stays in its own.
--
--   lua5.4 tools/includes.lua src/FOLDER/FILE...

-- A folder may include its own headers and those of earlier rows, but not those of a folder in its own row.
local LAYERS = {
  { "base" },
  { "ir" },
  { "opt" },
  { "lower" },
  { "emit", "distributed" },
  { "runtime", "front", "files" },
  { "cpu", "cuda", "vulkan" },
  { "module" },
  { "cli" },
}

-- The one header of CUDA's that other folders see, and the files that ask for CUDA by name.
local CUDA_HEADER = "cuda/cuda.h"
local MAY_NAME_CUDA = {
  ["src/module/backends.c"] = true,
  ["src/module/cuda.c"] = true,
  ["src/module/dlpack.c"] = true,
  ["src/module/host.c"] = true,
}

---@type table<string, integer>
local level = {}
for row, folders in ipairs(LAYERS) do
  for _, folder in ipairs(folders) do
    level[folder] = row
  end
end

---@param header string as an #include spells it
---@return string?
local function folder_of(header) return header == "gputile.h" and "module" or header:match "^([^/]+)/" end

---@param path string
---@param header string
---@return string? problem
local function check(path, header)
  local from, to = folder_of(path:match "src/(.*)"), folder_of(header)
  if not level[from] then return ("src/%s has no place in the layers of tools/includes.lua"):format(from) end
  if not level[to] or header:find("..", 1, true) then return header .. " is not the path from src of a known folder" end
  if from == to then return nil end
  if level[to] >= level[from] then return ("src/%s may not include %s, which is not below it"):format(from, header) end
  if to == "cuda" and not (header == CUDA_HEADER and MAY_NAME_CUDA[path:match "src/.*"]) then
    return header .. " is CUDA's own: go through runtime/device.h or runtime/backend.h"
  end
end

local clean = true
for _, path in ipairs(arg) do
  local number = 0
  for line in io.lines(path) do
    number = number + 1
    local header = line:match '^%s*#%s*include%s*"(.-)"'
    local problem = header and check(path, header)
    if problem then
      io.stderr:write(("%s:%d: %s\n"):format(path, number, problem))
      clean = false
    end
  end
end
os.exit(clean)
