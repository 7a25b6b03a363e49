-- The prompt: reads entries, runs them and prints their results.
--
-- A top-level local outlives its entry as the upvalue of a closure, its "cell". With `a` declared earlier, the entry
-- `local b = a + 1` runs as
--
--   local KEEP, a = ... return function(...) local b = a + 1
--   ;KEEP { a = function() return a end, b = function() return b end } end
--
-- with `a` joined to its cell. So Lua itself decides which names are locals, and closures share them as in a file.
-- Lines are numbered from the first entry on, so that "stdin:7:" names one typed line.

local guarded = ... ---@type fun(f: function, ...): boolean, ...
local edit = select(2, ...) ---@type (fun(prompt: string, complete: function): string|false|nil)?

-- The prompt must keep working whatever is done to the globals.
local _G, debug, io, load, next, pcall, rawget, select, table, tostring, type =
  _G, debug, io, load, next, pcall, rawget, select, table, tostring, type

local gpu = require "gpu"

local KEEP = "_PROMPT_KEEP"
local SCREEN_WIDTH = 80
local MOST_SHOWN, DEEPEST_SHOWN = 10, 3 -- of the entries of a table, and of tables within tables
local NAME = "%f[%w_][%a_][%w_]*"

local keywords = {}
local RESERVED = [[and break do else elseif end false for function goto if in local nil not or repeat return then true
until while]]
for word in RESERVED:gmatch "%a+" do
  keywords[word] = true
end

local cells = {} ---@type table<string, function>
local typed = {} ---@type string[]

-- Completion

---@param value any
---@param found table<string, any> gains the fields of `value`, inherited ones too
local function collect_fields(value, found)
  local seen = {}
  while value ~= nil and not seen[value] do
    seen[value] = true
    if type(value) == "table" then
      for key, field in next, value do
        if type(key) == "string" and found[key] == nil then found[key] = field end
      end
    end
    local metatable = debug.getmetatable(value)
    local index = metatable and rawget(metatable, "__index")
    if type(index) == "function" then
      -- Such a function cannot list its names, so it is asked for those that an array may have.
      local candidates = { shape = 1, strides = 1, dtype = 1, ndim = 1, size = 1, device = 1 }
      if type(value) ~= "userdata" then return end
      collect_fields(gpu, candidates)
      for key in next, candidates do
        local ok, field = pcall(index, value, key)
        if ok and found[key] == nil then found[key] = field end
      end
      return
    end
    value = index
  end
end

---@param path string such as "gpu." or "a.b:", or empty
---@return table<string, any> names
local function names_after(path)
  local names = {}
  for name, cell in next, cells do
    names[name] = cell() or false
  end
  collect_fields(_G, names)
  if path == "" then collect_fields(keywords, names) end
  for name in path:gmatch(NAME) do
    local value = names[name]
    names = {}
    collect_fields(value, names)
  end
  return names
end

---@param names string[]
---@return string
local function columns(names)
  local width = 0
  for i = 1, #names do
    if #names[i] + 2 > width then width = #names[i] + 2 end
  end
  local per_row, text = width < SCREEN_WIDTH and SCREEN_WIDTH // width or 1, ""
  for i = 1, #names do
    text = text .. names[i] .. (i == #names and "" or i % per_row == 0 and "\n" or (" "):rep(width - #names[i]))
  end
  return text
end

---@param before string the line up to the cursor
---@return string? insert
---@return string? list
local function complete(before)
  if not before:find "%S" then return "  " end
  local path, start = before:match("[%w_.:]*$"):gsub("^.*%.%.", ""):match "^(.-)([%w_]*)$"
  local matches = {}
  for name, value in next, names_after(path) do
    local fits = name:sub(1, #start) == start and name:find("^" .. NAME .. "$") and (start ~= "" or name:find "^%a")
    if fits and (path:sub(-1) ~= ":" or type(value) == "function") then matches[#matches + 1] = name end
  end
  if #matches == 0 then return end
  table.sort(matches)
  local common = matches[1]
  for i = 2, #matches do
    while matches[i]:sub(1, #common) ~= common do
      common = common:sub(1, -2)
    end
  end
  if #common > #start then return common:sub(#start + 1) end
  return nil, #matches > 1 and columns(matches) or nil
end

-- Compiling

---@param probes table<string, function> for each name of an entry, a closure that reads it at the entry's end
local function keep(probes)
  for name, probe in next, probes do
    local upvalue = debug.getupvalue(probe, 1)
    if upvalue == name then
      cells[name] = probe
    elseif not upvalue then -- Lua folded a <const> into the code
      local value = probe()
      cells[name] = function() return value end
    end
  end
end

---@param code string
---@param first integer the number of its first line
---@return function? chunk
---@return string? problem
local function load_at(code, first) return load(("\n"):rep(first - 1) .. code, "=stdin", "t") end

---@param code string
---@param first integer
---@return function? chunk
---@return string? problem
local function compile(code, first)
  local alone, problem = load_at(code, first)
  if not alone then return nil, problem end

  local known, probes, seen = { KEEP }, {}, { _ENV = true }
  for name in code:gmatch(NAME) do
    if not (keywords[name] or seen[name]) then
      seen[name] = true
      probes[#probes + 1] = ("%s = function() return %s end"):format(name, name)
      if cells[name] then known[#known + 1] = name end
    end
  end
  local opening = ("local %s = ... return function(...) %s\n"):format(table.concat(known, ", "), code)
  -- Nothing may follow a `return`.
  local maker = load_at(("%s;%s { %s } end"):format(opening, KEEP, table.concat(probes, ", ")), first)
  if not maker then
    maker, problem = load_at(opening .. "end", first)
  end
  if not maker then return nil, problem end

  local chunk = maker(keep)
  for i = 1, debug.getinfo(chunk, "u").nups do
    local cell = cells[debug.getupvalue(chunk, i)]
    if cell then debug.upvaluejoin(chunk, i, cell, 1) end
  end
  return chunk
end

-- Reading and printing

---@param continuing boolean
---@return string|false|nil line false after Ctrl-C, nil at the end of input
local function read_line(continuing)
  local prompt = tostring(rawget(_G, continuing and "_PROMPT2" or "_PROMPT") or continuing and ">> " or "> ")
  if edit then
    io.stdout:flush()
    return edit(prompt, complete)
  end
  io.stdout:write(prompt):flush()
  return io.stdin:read "l"
end

-- Shows the typed line that the message points at, unless the user has only just typed it alone.
---@param message string
---@param first integer
local function report(message, first)
  message = message:gsub("\n\t%[C%]: in [^\n]*\n\tprompt:.*", "")
  local number = (message:match "^stdin:(%d+):" or 0) + 0
  if typed[number] and not (number == first and first == #typed) then
    local headline, traceback = message:match "^(.-)(\nstack traceback:.*)$"
    message = ("%s\n%5d | %s%s"):format(headline or message, number, typed[number], traceback or "")
  end
  io.stdout:flush()
  io.stderr:write(message, "\n")
end

-- A plain table by its first entries, on one line.
---@param value any
---@param depth integer
---@return string
local function outline(value, depth)
  if type(value) == "string" then return '"' .. value .. '"' end
  if type(value) ~= "table" or debug.getmetatable(value) then return tostring(value):match "[^\n]*" end
  if depth == DEEPEST_SHOWN then return "{...}" end
  local keys, entries = {}, {}
  for i = 1, #value do
    if i > MOST_SHOWN + 1 then break end
    entries[i] = outline(value[i], depth + 1)
  end
  for key in next, value do
    if not (type(key) == "number" and key >= 1 and key <= #value and key % 1 == 0) then keys[#keys + 1] = key end
  end
  table.sort(keys, function(a, b) return tostring(a) < tostring(b) end)
  for i = 1, #keys do
    if #entries > MOST_SHOWN then break end
    local key = keys[i]
    local name = type(key) == "string" and key:match("^" .. NAME .. "$") or "[" .. outline(key, depth + 1) .. "]"
    entries[#entries + 1] = name .. " = " .. outline(value[key], depth + 1)
  end
  if #entries > MOST_SHOWN then entries[#entries] = "..." end
  return "{" .. table.concat(entries, ", ") .. "}"
end

local function print_results(...)
  local results = table.pack(...)
  for i = 1, results.n do
    if type(results[i]) == "table" and not debug.getmetatable(results[i]) then results[i] = outline(results[i], 0) end
  end
  return rawget(_G, "print")(table.unpack(results, 1, results.n))
end

---@param first integer
---@param ok boolean
local function show(first, ok, ...)
  if not ok then return report(tostring((...)), first) end
  if select("#", ...) == 0 then return end
  local printed, problem = guarded(print_results, ...)
  if not printed then report(problem, first) end
end

---@return boolean more false at the end of input
local function run_entry()
  local first = #typed + 1
  while true do
    local line = read_line(#typed >= first)
    if not line then
      io.stdout:write "\n"
      return line == false
    end
    typed[#typed + 1] = #typed < first and line:gsub("^=", "return ") or line
    local code = table.concat(typed, "\n", first)
    local chunk, problem = compile("return " .. code, first)
    local may_be_expression = problem and problem:find "<eof>$"
    if not chunk then
      chunk, problem = compile(code, first)
    end
    if chunk then
      show(first, guarded(chunk))
      return true
    end
    ---@cast problem string
    if not (may_be_expression or problem:find "<eof>$") then
      report(problem, first)
      return true
    end
  end
end

while run_entry() do
end
