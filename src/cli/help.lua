-- The prompt's `help`, which reads gpu.d.lua. Returns that function.
local definitions = ... ---@type string
local gpu = require "gpu"

-- What a name follows, for each class that has help.
local PREFIXES = {
  ["gpu"] = "gpu.",
  ["gpu.Operations"] = "gpu.",
  ["gpu.Linalg"] = "gpu.linalg.",
  ["gpu.Fft"] = "gpu.fft.",
  ["gpu.Optim"] = "gpu.optim.",
  ["gpu.Optimiser"] = "o:",
  ["gpu.Array"] = "a.",
  ["gpu.Kernel"] = "k:",
  ["gpu.Stream"] = "s:",
  ["gpu.Graph"] = "g:",
}
local CLASSES =
  { ["gpu.array"] = "a.", ["gpu.kernel"] = "k:", ["gpu.cuda"] = "k:", ["gpu.stream"] = "s:", ["gpu.graph"] = "g:" }

---@return { prefix: string, name: string, text: string }[]
local function read_entries()
  local entries, aliases, prefix, above = {}, {}, nil, nil
  for name, meaning in definitions:gmatch "%-%-%-@alias (%S+) ([^\n]*)" do
    if meaning:find "^fun%(" or meaning:find "^%b{}" then aliases[name] = meaning:match "^%b{}" or meaning end
  end
  for line in definitions:gmatch "[^\n]+" do
    local class, name, rest = line:match "^%-%-%-@class ([%w.]+)", line:match "^%-%-%-@field ([%w_]+) (.*)"
    if class then
      prefix = PREFIXES[class]
    elseif name and prefix then
      local form, words = rest:match "^(.-) # (.*)"
      form = (form or rest):gsub("gpu%.%w+", aliases):gsub("gpu%.%w+", aliases):gsub("gpu%.", "")
      if prefix:find ":" then form = form:gsub("^fun%(%w+: %w+,? ?", "fun(") end
      form = form:find "^fun%(" and form:sub(4) or ": " .. form
      entries[#entries + 1] =
        { prefix = prefix, name = name, text = ("%s%s%s\n  %s"):format(prefix, name, form, words or above) }
    end
    above = line:match "^%-%-%- (.+)"
  end
  return entries
end

-- The functions of userdata that only a value of that type can show.
---@param topic function
---@return string? prefix
---@return string? name
local function find_method(topic)
  for _, metatable in next, debug.getregistry() do
    local prefix = type(metatable) == "table" and CLASSES[rawget(metatable, "__name")] or nil
    for name, method in next, prefix and type(metatable.__index) == "table" and metatable.__index or {} do
      if method == topic then return prefix, name end
    end
  end
end

---@param topic any a function of `gpu`, a method, the name of either, or an array, kernel, stream or graph
return function(topic)
  local metatable = debug.getmetatable(topic)
  local prefix = metatable and CLASSES[rawget(metatable, "__name")] ---@type string?
  local name ---@type string?
  if type(topic) == "function" then
    prefix, name = find_method(topic)
  end
  if type(topic) == "string" then name = topic:match "[%w_]*$" end
  local found, names = {}, {}
  for _, entry in ipairs(read_entries()) do
    local fits = (prefix or name) and (prefix or entry.prefix) == entry.prefix and (name or entry.name) == entry.name
    if entry.prefix == "gpu." then
      names[#names + 1] = entry.name
      fits = fits or topic ~= nil and rawequal(gpu[entry.name], topic)
    end
    local owner = gpu[entry.prefix:match "^gpu%.(%a+)%.$"]
    if owner then fits = fits or rawequal(owner, topic) or rawequal(owner[entry.name], topic) end
    if fits then found[#found + 1] = entry.text end
  end
  if #found > 0 then return print(table.concat(found, "\n")) end
  if topic ~= nil and topic ~= gpu then return print "There is no help for that. help() lists what has some." end
  table.sort(names)
  print 'Ask about one of these, as in help(gpu.mma) or help "mma", or about an array, a kernel, a stream or a graph:'
  local line = " "
  for _, each in ipairs(names) do
    if #line + #each >= 80 then
      print(line)
      line = " "
    end
    line = line .. " " .. each
  end
  print(line)
end
