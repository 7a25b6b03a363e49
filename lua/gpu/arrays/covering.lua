-- The side of a tile for an extent: `least`, doubled until it covers the extent or reaches `most`.
---@param extent integer
---@param least integer? 1 by default
---@param most integer? no limit by default
---@return integer
return function(extent, least, most)
  local side = least or 1
  while side < extent and side < (most or extent) do
    side = 2 * side
  end
  return side
end
