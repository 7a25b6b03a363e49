-- The tile operations that are composed from others, by name. They run only inside kernels, where they are inlined.
-- Each is loaded on first use, so a kernel pays only for those that it calls.
local OPERATIONS = require "gpu.operations.table"
local op = require "gpu.intrinsics"

local ARGUMENTS = { "the first argument", "the second argument", "the third argument" }

-- The formula, with bad arguments refused under the operation's own name.
---@param name string
---@param count integer of its arguments
---@param formula function
---@return function
local function checked(name, count, formula)
  return function(...)
    for k in op.unroll(1, math.max(count, select("#", ...))) do
      local x = select(k, ...)
      if k <= count then
        op.check_tile(name, x, count == 1 and "the argument" or ARGUMENTS[k])
      elseif op.kind(x) ~= "nil" then
        op.fail(name .. ": too many arguments: it takes %s", count)
      end
    end
    return formula(...)
  end
end

-- A kernel is one launch already, so there a fused function is just called.
local function call_fused(f, ...) return f(...) end

---@type table<string, function?>
return setmetatable({ call_fused = call_fused }, {
  __index = function(composed, name)
    if name == "bitcast_between_sizes" then return require("gpu.tile.bits")[name] end -- for the intrinsic
    local row = OPERATIONS[name]
    if not row or name:find "^__" then return nil end -- the front end knows Lua's operators itself
    if row.formula then composed[name] = checked(name, row.elementwise, row.formula) end
    if row.kernel then composed[name] = require(row.kernel)[name] end
    return rawget(composed, name)
  end,
})
