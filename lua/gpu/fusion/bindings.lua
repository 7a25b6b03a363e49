-- The arguments of a launch, packed so that core.bind can make them all in one call.
local core = require "gpu.core"

local pack = string.pack

local VIEW <const>, RECORDED_NUMBER <const>, INTEGER <const>, FLOAT <const> = 0, 1, 2, 3 -- as in fusion/replay.c

---@class fusion.Bindings
---@field [integer] string
---@field array_count integer
---@field parameter_count integer the most addresses, extents, strides and numbers that a kernel could use
local Bindings = {}
Bindings.__index = Bindings

---@return fusion.Bindings
function Bindings.new() return setmetatable({ array_count = 0, parameter_count = 0 }, Bindings) end

-- Adds a region, a recorded number or a plain one, and gives its place.
---@param x any
---@return integer
function Bindings:add(x)
  local packed
  if math.type(x) then
    packed = math.type(x) == "integer" and pack("jj", INTEGER, x) or pack("jd", FLOAT, x)
  elseif x.operand then
    packed = pack("jjj", RECORDED_NUMBER, x.call, x.operand)
  else
    packed = pack("jjjj", VIEW, x.buffer.number, x.offset * core.element_bytes[x.buffer.dtype], #x.shape)
    for axis, extent in ipairs(x.shape) do
      packed = packed .. pack("jj", extent, x.strides[axis])
    end
    self.array_count, self.parameter_count = self.array_count + 1, self.parameter_count + 2 * #x.shape
  end
  self[#self + 1], self.parameter_count = packed, self.parameter_count + 1
  return #self
end

---@return string
function Bindings:packed() return table.concat(self) end

---@param list any[]
---@return string
function Bindings.pack(list)
  local bindings = Bindings.new()
  for _, x in ipairs(list) do
    bindings:add(x)
  end
  return bindings:packed()
end

return Bindings
