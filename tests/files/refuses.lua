local assert = require "luassert"
local gpu = require "gpu"

-- gpu[verb](file, ...) must fail, and its error must give the caller's line, the file and the cause.
return function(verb, cause, file, ...)
  local line
  local ok, message = pcall(function(...)
    line = debug.getinfo(1, "l").currentline + 1
    gpu[verb](file, ...)
  end, ...)
  assert.is_false(ok, cause)
  assert.matches(("refuses.lua:%d: cannot %s '%s': "):format(line, verb, file), message, 1, true)
  assert.matches(cause, message, 1, true)
end
