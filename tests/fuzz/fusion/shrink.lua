-- Makes a failing array program smaller while it still fails in the same way.
local Writer = require "fuzz.writer"

local function split(text, pattern)
  local list = {}
  for item in text:gmatch(pattern) do
    list[#list + 1] = item
  end
  return list
end

local function without(list, at) return table.move(list, at + 1, #list + 1, at, Writer.with(list, 0)) end

local function renamed(lines, old, new)
  return Writer.map(lines, function(line) return (line:gsub("%f[%w]" .. old .. "%f[%W]", new)) end)
end

-- The arguments of a call, which have commas only inside brackets.
local function arguments_of(line)
  local function hidden(text) return (text:gsub(",", "\0")) end
  local inner = line:match("^%a+%(f(.*)%)$"):gsub("%b()", hidden):gsub("%b{}", hidden)
  return Writer.map(split(inner, ", ([^,]*)"), function(text) return (text:gsub("\0", ",")) end)
end

local function is_call(line) return line:find "^%a+%(f[,)]" end

local function without_unused_parameters(lines)
  local names, body = split(lines[1], "[abn]%d+"), table.concat(lines, "\n", 2)
  for k = #names, 1, -1 do
    if not body:find("%f[%w]" .. names[k] .. "%f[%W]") then
      names = without(names, k)
      lines = Writer.map(lines, function(line)
        if not is_call(line) then return line end
        return ("%s(%s)"):format(
          line:match "^%a+",
          table.concat({ "f", table.unpack(without(arguments_of(line), k)) }, ", ")
        )
      end)
    end
  end
  return Writer.with(lines, 1, ("local function f(%s)"):format(table.concat(names, ", ")))
end

-- Simpler programs that differ at line i.
local function candidates(lines, i)
  local line, list = lines[i], {}
  local function add(text) list[#list + 1] = Writer.with(lines, i, text) end
  if is_call(line) then
    list[1] = without(lines, i)
    add((line:gsub("^%a+", "call")))
    for _, view in ipairs { ":flip%(%-1%)", ":permute %b{}" } do
      add((line:gsub(view, "")))
    end
    for dtype in line:gmatch '"%w+"' do
      add((line:gsub(dtype, '"f32"')))
    end
    for shape in line:gmatch '", (%b{})' do
      for side in shape:gmatch "%d%d+" do
        add((line:gsub('", %b{}', function(text) return (text:gsub("%f[%d]" .. side .. "%f[%D]", "4")) end)))
      end
    end
  elseif line:find "^  return" then
    local names = split(line:sub(#"  return " + 1), " ?([^,]+)")
    for k in ipairs(names) do
      add((("  return " .. table.concat(without(names, k), ", ")):gsub(" $", "")))
    end
  elseif line:find "function%(%)$" or line:find " do$" then
    for last = i + 1, #lines do
      if lines[last]:find "^  end" then return { without(without(lines, last), i) } end
    end
  elseif line:find "^  " then
    list[1] = without(lines, i)
    local name, expression = line:match "(%a%d+) = (.*)"
    for operand in (expression or ""):gmatch "%f[%w][abvrs]%d+" do
      list[#list + 1] = renamed(list[1], name, operand)
    end
  end
  return list
end

-- `fails(source)` tells whether a program still shows the fault.
return function(source, fails)
  local lines, tried = split(source, "[^\n]+"), { [source] = true }
  local function simplify(i)
    for _, candidate in ipairs(candidates(lines, i)) do
      candidate = without_unused_parameters(candidate)
      local text = table.concat(candidate, "\n") .. "\n"
      if not tried[text] and load(text) then
        tried[text] = true
        if fails(text) then
          lines, source = candidate, text
          return true
        end
      end
    end
  end
  repeat
    local before = source
    for i = #lines, 2, -1 do
      while lines[i] and simplify(i) do
      end
    end
  until source == before
  return source
end
