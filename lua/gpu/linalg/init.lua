-- gpu.linalg. Each function runs fused, and here has its options checked and its `out=` filled. src/module/module.c
-- lists the names again, so that nothing is parsed before it is used.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

-- The module's function of the row's name is given the arguments, and then a table of options.
---@type table<string, { module: string, arguments: string, options: string? }>
local FUNCTIONS = {
  cholesky = { module = "square", arguments = "a", options = "upper" },
  det = { module = "square", arguments = "a", options = "keep" },
  inv = { module = "square", arguments = "a" },
  matrix_power = { module = "square", arguments = "a, n" },
  slogdet = { module = "square", arguments = "a", options = "keep" },
  solve = { module = "square", arguments = "a, b" },

  eigh = { module = "factors", arguments = "a" },
  eigvalsh = { module = "factors", arguments = "a" },
  lstsq = { module = "factors", arguments = "a, b", options = "rtol" },
  matrix_rank = { module = "factors", arguments = "a", options = "rtol, keep" },
  pinv = { module = "factors", arguments = "a", options = "rtol" },
  qr = { module = "factors", arguments = "a", options = "mode" },
  svd = { module = "factors", arguments = "a", options = "full_matrices" },
  svdvals = { module = "factors", arguments = "a" },

  matrix_norm = { module = "norms", arguments = "a", options = "ord, keep" },
  vector_norm = { module = "norms", arguments = "x, axis", options = "ord, keep" },

  cross = { module = "products", arguments = "x, y, axis" },
  diagonal = { module = "products", arguments = "a", options = "offset" },
  outer = { module = "products", arguments = "x, y" },
  trace = { module = "products", arguments = "a", options = "offset, dtype, keep" },
}

local FLAGS = { "upper", "keep", "full_matrices" }

---@param name string
---@param out any
---@param ... gpu.Array the results
---@return gpu.Array ...
local function deliver(name, out, ...)
  if out == nil then return ... end
  local results, outs = { ... }, operands.outs(name, out, select("#", ...))
  for k, result in ipairs(results) do
    core.check_target(name, outs[k])
    local given, wanted = tostring(outs[k].shape), tostring(result.shape)
    if given ~= wanted and (result.ndim > 0 or outs[k].size ~= 1) then
      operands.fail(name, "out has the shape %s, and the result has %s", given, wanted)
    end
    if outs[k].device ~= result.device then
      operands.fail(name, "out is on %s, and the result on %s", outs[k].device, result.device)
    end
  end
  for k, result in ipairs(results) do
    outs[k]:copy(result)
  end
  return table.unpack(outs)
end

---@param name string
---@return function
local function public(name)
  local row = FUNCTIONS[name]
  local f = require("gpu.linalg." .. row.module)[name]
  local count, keys = select(2, row.arguments:gsub("%a+", "")), row.options and row.options .. ", out" or "out"
  local ends_in_axis = row.arguments:find "axis$"
  return gpu.fuse(function(...)
    local arguments = table.pack(...)
    local last, options = arguments[count], arguments[count + 1]
    if ends_in_axis and options == nil and type(last) == "table" and last[1] == nil then
      arguments[count], options = nil, last
    end
    if arguments.n > count + 1 or options ~= nil and type(options) ~= "table" then
      operands.fail(name, "write gpu.linalg.%s(%s, {%s=})", name, row.arguments, (keys:gsub(",", "=,")))
    end
    options = operands.options(options, keys)
    for _, flag in ipairs(FLAGS) do
      if options[flag] ~= nil and type(options[flag]) ~= "boolean" then
        operands.fail(name, "%s must be true or false, not %s", flag, core.show(options[flag]))
      end
    end
    arguments[count + 1] = options
    return deliver(name, options.out, f(table.unpack(arguments, 1, count + 1)))
  end)
end

return setmetatable({}, {
  __index = function(linalg, name)
    linalg[name] = FUNCTIONS[name] and public(name)
    return rawget(linalg, name)
  end,
})
