-- Lets a backward pass launch kernels without making the record run early, which would keep every array that had been
-- stored so far until the fused call ends.
local core = require "gpu.core"

local recorded = {}
local functions = {}

-- Gives a function that is recorded as one call of f, which runs by itself as `sort` does.
--
-- f is first called in a dry run, where launches are dropped and reading data is an error, and later to do the work.
-- Its arguments are arrays, numbers, booleans, short strings and plain tables of those; it must depend on nothing else.
-- It writes to none of them, and returns one to four new row-major arrays.
---@param f function
---@return function
function recorded.define(f)
  local number = #functions + 1
  functions[number] = core.with_recipes(f)
  return function(...) return core.backward(number, ...) end
end

---@param number integer
---@return gpu.Array ...
function recorded.run(number, ...) return functions[number](...) end

return recorded
