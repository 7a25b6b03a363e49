-- The metatable of a complex number on the host, which is a table of `re` and `im`. A kernel on the CPU computes with
-- it, so each operation is written once, in gpu/tile/complex.
local OPERATIONS = require "gpu.operations.table"
local gpu = require "gpu"

local Complex = { __complex = "tile", __name = "complex number" }

function Complex.__index(_, key) return OPERATIONS[key] and OPERATIONS[key].elementwise and gpu[key] or nil end

function Complex.__eq(x, y) return getmetatable(x) == getmetatable(y) and x.re == y.re and x.im == y.im end

function Complex.__tostring(z)
  local im = tostring(z.im ~= z.im and "nan" or z.im)
  return (z.re ~= z.re and "nan" or z.re) .. (im:find "^%-" and "" or "+") .. im .. "i"
end

-- An array's own operators take any operands.
local ARRAY = getmetatable(gpu.empty(0, { device = "cpu" }))
for event in pairs(OPERATIONS) do
  if event:find "^__" then Complex[event] = ARRAY[event] end
end

return Complex
