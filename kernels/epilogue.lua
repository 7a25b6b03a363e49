-- The operands of the elementwise functions that gpu.fuse joins to products and convolutions.
local core = require "gpu.core"

local epilogue = {}

---@class gpu.FusedOperand
---@field value (gpu.Array|number)? nil if it is the result numbered `out`
---@field out integer?
---@field repeats boolean[]? by axis, for an array: whether its extent is 1

-- What a kernel takes for these operands.
---@param list (gpu.Array|number)[]?
---@param outs gpu.Array[]
---@return gpu.FusedOperand[], boolean in_place
function epilogue.described(list, outs)
  local result, in_place = {}, false
  for n, x in ipairs(list or {}) do
    local repeats = core.is_array(x) and {} or nil
    for axis, extent in ipairs(repeats and x.shape or {}) do
      repeats[axis] = extent == 1
    end
    result[n] = { value = x, repeats = repeats }
    for number, out in ipairs(outs) do
      -- The compiler can then tell that each element is read where it is written.
      if core.overlap(out, false, x) and not core.overlap(out, true, x) and x.dtype == out.dtype then
        result[n], in_place = { out = number }, true
      end
    end
  end
  return result, in_place
end

-- In a kernel: appends the operands' tiles to `values`, and gives them all.
---@param values any[]
---@param list gpu.FusedOperand[]
---@param load fun(x: gpu.Array, ...: boolean): any it is told along which axes the array repeats
---@param outs gpu.Array[]?
---@return any ...
function epilogue.with_operands(values, list, load, outs)
  for _, operand in ipairs(list) do
    -- Not by `and` and `or`, to which a tile of bools would be a condition.
    if operand.out then
      values[#values + 1] = load(assert(outs)[operand.out])
    elseif operand.repeats then
      values[#values + 1] = load(operand.value --[[@as gpu.Array]], table.unpack(operand.repeats))
    else
      values[#values + 1] = operand.value
    end
  end
  return table.unpack(values)
end

return epilogue
