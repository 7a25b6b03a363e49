-- The side of a tile for an extent: `least`, doubled until it covers the extent or reaches `most`.
-- Kernels call it too. It has no loop, since the translator would start again for each call to unroll that.
---@param extent integer
---@param least integer? 1 by default
---@param most integer? no limit by default
---@return integer
local function covering(extent, least, most)
  local side = least or 1
  if side >= extent or side >= (most or extent) then return side end
  return covering(extent, 2 * side, most)
end

return covering
