-- Running commands and handling scratch files, for the specs that test from outside.
local busted = require "busted"
local shell = { quote = require("support").quote }

function shell.read(path)
  local file <close> = assert(io.open(path, "rb"))
  return file:read "a"
end

function shell.write(path, bytes)
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(bytes))
  return path
end

-- Returns standard output, standard error and the exit status.
function shell.run(command, input)
  local source, errors = shell.write(os.tmpname(), input or ""), os.tmpname()
  local process = io.popen(("(%s) <%s 2>%s"):format(command, source, errors))
  local out = process:read "a"
  local _, _, status = process:close()
  local err = shell.read(errors)
  os.remove(source)
  os.remove(errors)
  return out, err, status
end

-- The standard output of a command that must succeed.
function shell.output(command, input)
  local out, err, status = shell.run(command, input)
  if status ~= 0 then error(("%s\nexited with %d:\n%s%s"):format(command, status, out, err), 2) end
  return out
end

shell.root = shell.output("pwd"):sub(1, -2)
shell.gputile = shell.quote(shell.root .. "/build/gputile")

-- Inside a `describe`: a function from a name to a path in a folder that lasts as long as the block runs.
function shell.scratch()
  local folder
  busted.lazy_setup(function() folder = shell.output("mktemp -d"):sub(1, -2) end)
  busted.lazy_teardown(function() shell.output("rm -rf " .. shell.quote(folder)) end)
  return function(name) return name and folder .. "/" .. name or folder end
end

return shell
