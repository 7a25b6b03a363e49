-- gpu.explain(f, ...): the launches that a fused call makes.
local core = require "gpu.core"
local fusion = require "gpu.fusion"
local gpu = require "gpu"

local explain = {}

---@param lines integer[]
---@return string
local function show_lines(lines)
  local runs = {}
  for k, line in ipairs(lines) do
    if line - 1 ~= lines[k - 1] then
      runs[#runs + 1] = tostring(line)
    elseif line + 1 ~= lines[k + 1] then
      runs[#runs] = runs[#runs] .. "-" .. line
    end
  end
  return table.concat(runs, ",")
end

---@param bytes integer
---@return string
local function show_bytes(bytes)
  local power = bytes < 1000 and 0 or math.min(math.floor(math.log(bytes, 1000)), 4)
  return ("%.3g %s"):format(bytes / 1000 ^ power, ({ "bytes", "kB", "MB", "GB", "TB" })[power + 1])
end

local Explanation = {}

function Explanation:__tostring()
  local rows = { ("%d launch%s"):format(#self, #self == 1 and "" or "es") }
  for k, launch in ipairs(self) do
    local count, where = launch.operations, launch.file .. ":" .. show_lines(launch.lines)
    local work = ("%d operation%s, %s"):format(count, count == 1 and "" or "s", show_bytes(launch.bytes))
    rows[k + 1] = ("%3d. %s: %s; %s"):format(k, where, work, launch.reason)
  end
  return table.concat(rows, "\n")
end

---@param launch fusion.PlannedLaunch
---@param otherwise string
---@return gpu.ExplainedLaunch
local function describe(launch, otherwise)
  local file, lines, seen = core.line(launch.calls[1]), {}, {}
  for _, position in ipairs(launch.calls) do
    local chunk, line = core.line(position)
    if chunk == file and not seen[line] then
      lines[#lines + 1], seen[line] = line, true
    end
  end
  table.sort(lines)
  return {
    file = file,
    lines = lines,
    operations = launch.is_extra and 0 or #launch.calls,
    bytes = launch.bytes or select(3, core.line(launch.calls[1])),
    reason = launch.reason or otherwise,
  }
end

---@param f function
---@param ... any
---@return gpu.ExplainedLaunch[]
function explain.explain(f, ...)
  if type(f) ~= "function" then
    error("gpu.explain takes a function of arrays, and then its arguments, not " .. core.show(f))
  end
  local list, outer = setmetatable({}, Explanation), fusion.observer
  local _ <close> = setmetatable({}, { __close = function() fusion.observer = outer end })
  function fusion.observer(plan, partial)
    if outer then outer(plan, partial) end
    local needed = "the data is needed at "
      .. core.user_line():sub(1, -3)
      .. ", to be read or for work that is not recorded"
    local at_end = partial and needed or "the record ends here"
    for k, launch in ipairs(plan) do
      list[#list + 1] = describe(launch, "the next launch has another shape, or other data")
      if k == #plan then list[#list].reason = at_end end
    end
  end
  gpu.fuse(f)(...)
  return list
end

return explain
