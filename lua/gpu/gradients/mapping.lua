-- The derivative of gpu.map. One kernel gives the function's results and, by forward mode in the compiler, their slopes
-- along each tracked argument. They are found at once because what the function captures may change before the
-- backward pass.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local gpu = require "gpu"
local op = require "gpu.intrinsics"
local operands = require "gpu.arrays.operands"
local tapes = require "gpu.gradients.tapes"

-- Kernel code: f's results, and then for each of the `places` among its arguments, the slopes of the `outputs`.
---@param f function
---@param places integer[]
---@param outputs integer[]
---@return function
local function with_slopes(f, places, outputs)
  return function(...)
    local arguments = table.pack(...)
    for _, place in ipairs(places) do
      arguments[place] = op.variable(arguments[place])
    end
    local results = { f(table.unpack(arguments, 1, arguments.n)) }
    for _, place in ipairs(places) do
      for _, output in ipairs(outputs) do
        results[#results + 1] = op.tangent(results[output], arguments[place])
      end
    end
    return table.unpack(results)
  end
end

local BY_SLOPES = {
  backward = function(call)
    local places, outputs, slopes = table.unpack(call.saved)
    local gradients = {}
    for k, place in ipairs(places) do
      local total = false
      for j, output in ipairs(outputs) do
        local term = call.gradients[output] and call.gradients[output] * slopes[(k - 1) * #outputs + j]
        total = total and term and total + term or total or term or false
      end
      gradients[place] = total
    end
    return table.unpack(gradients, 1, places[#places])
  end,
}

-- Serves the innermost tape that tracks an argument. To those outside it, the kernel is one more gpu.map.
local function map(f, ...)
  if type(f) ~= "function" then common.fail("gpu.map takes a function first, not %s", core.show(f)) end
  local arguments = table.pack(select(2, operands.options_first(...)))
  core.check_options((operands.options_first(...)), "out")
  operands.refuse_booleans("map", table.unpack(arguments, 1, arguments.n))
  local tape, wants
  for k = #tapes.stack, 1, -1 do
    tape, wants = tapes.stack[k], tapes.tracked(tapes.stack[k], core.list_arrays({}, arguments))
    if wants then break end
  end
  assert(wants)
  local dtypes, captured, writes = operands.dtypes(f, true, table.unpack(arguments, 1, arguments.n))
  if writes then common.fail "map: a function that writes to an array has no derivative: return the values instead" end
  local places, outputs, allowed, given = {}, {}, {}, table.move(arguments, 1, arguments.n, 1, {})
  for k, dtype in ipairs(dtypes) do
    outputs[#outputs + 1] = operands.is_float(dtype) and k or nil
  end
  for k = 1, arguments.n do
    if core.is_array(given[k]) then
      places[#places + 1], allowed[core.memory(given[k])], captured = wants[given[k]] and k or nil, true, captured - 1
    end
  end

  tape.seal = { name = "map", allowed = allowed }
  local _ <close> = tapes.on_close(function() tape.seal = nil end)
  -- The function may capture the very memory that it is given.
  if captured > 0 then
    for _, place in ipairs(places) do
      given[place] = given[place]:clone()
    end
    tape.seal.allowed = {}
  end
  -- The last table keeps any before it from being taken for the options.
  given[arguments.n + 1] = {}
  local all = { gpu.map(with_slopes(f, places, outputs), table.unpack(given, 1, arguments.n + 1)) }
  local results, slopes = { table.unpack(all, 1, #dtypes) }, { table.unpack(all, #dtypes + 1) }
  tapes.add_entry(
    "map",
    BY_SLOPES,
    { [tape] = wants },
    arguments,
    core.list_arrays({}, arguments),
    results,
    { places, outputs, slopes }
  )
  return table.unpack(results)
end

return { map = { composed = map } }
