-- Runs commands and scripts on the CPU, in processes of their own.
local function shell(command)
  local pipe = assert(io.popen("GPUTILE_DEVICE=cpu timeout -s KILL 120 env " .. command .. " 2>&1"))
  local output = pipe:read "a"
  return output, pipe:close()
end

-- Runs a script, named "script" in what it prints.
local function run(prefix, source)
  local path = os.tmpname()
  assert(io.open(path, "w")):write(source):close()
  local output = shell(("%s build/gputile %s"):format(prefix, path))
  os.remove(path)
  return (output:gsub(path:gsub("%p", "%%%0"), "script"))
end

return { shell = shell, run = run }
