-- The derivatives of the layers: a gradients.Rule (see tapes.lua) under the name of each row of the table that names
-- this file. Without one, a composed operation is differentiated through its parts, and any other is an error.
--
-- A rule's `forward` may make another call than the script's, and save values for its `backward`. Kernels are launched
-- through recorded.lua. They have no derivatives themselves, so a rule with kernels gives `composed` too, if the
-- layer is to have a second derivative.
local core = require "gpu.core"
local gpu = require "gpu"
local library = require "gpu.library.common"
local operands = require "gpu.arrays.operands"

local layers = {}
local floats = library.floats

layers.softmax = {
  function(g, y, _, options)
    local weights = floats(y)
    return weights * (g - (g * weights):sum(options and options.axis or -1))
  end,
}

-- The gradients of x and of the weight. The normalised rows are computed again.
---@param call gradients.Call
---@param centres boolean
---@return gpu.Array, gpu.Array
local function of_norm(call, centres, x, weight, eps)
  local g, rows = floats(call.gradients[1]), floats(x)
  if centres then rows = rows - rows:mean(-1) end
  local scale = gpu.rsqrt((rows * rows):mean(-1) + (eps or 1e-5))
  rows = rows * scale
  local weighted = core.is_array(weight) and g * weight or g
  local along = weighted - rows * (weighted * rows):mean(-1)
  return (centres and along - weighted:mean(-1) or along) * scale, g * rows
end

layers.layer_norm = {
  backward = function(call, x, ...)
    local _, weight, _, eps = operands.options_first(...)
    local of_x, of_weight = of_norm(call, true, x, weight, eps)
    return of_x, of_weight, call.gradients[1]
  end,
}

layers.rms_norm = {
  backward = function(call, x, ...) return of_norm(call, false, x, select(2, operands.options_first(...))) end,
}

return layers
