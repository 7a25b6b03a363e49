local shell = require "cli.shell"

-- Runs Lua under the stock interpreter in a process of its own, with `environment` as arguments to env.
-- Returns standard output, standard error and the exit status.
return function(environment, source)
  local command = "env %s LUA_CPATH=%s ${LUA:-lua5.4} -W -l gpu -"
  return shell.run(command:format(environment, shell.quote(shell.root .. "/build/?.so")), source)
end
