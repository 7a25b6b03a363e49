-- Attention with an elementwise epilogue, for gpu.fuse. The kernel that would store the result runs it.
local attend = require "gpu.kernels.attention.attend"
local core = require "gpu.core"

-- The arguments are valid and not empty. The outs, and the operands that are arrays, have the result's shape and any
-- strides. No out overlaps an input, except that it may be the very same view as an operand. The epilogue also
-- meets the padding of partial tiles, so it must have no effects and end for any values.
---@class gpu.FusedAttention
---@field q gpu.Array
---@field k gpu.Array
---@field v gpu.Array
---@field options gpu.Attending? without `logsumexp`
---@field outs gpu.Array[]
---@field epilogue function from the result in f32 or f64 and then the operands, to a value for each of `outs`
---@field operands (gpu.Array|number)[]?

-- It has one of its first three fields.
---@class gpu.AttentionOperand
---@field number number?
---@field array gpu.Array?
---@field out integer? which of the outs it is
---@field same_rows boolean?
---@field same_columns boolean?

-- What a kernel takes. No array that it writes is passed twice, since such an overlap rules out the fast loads.
---@class gpu.AttentionFusion
---@field epilogue function
---@field operands gpu.AttentionOperand[]
---@field more_outs gpu.Array[] after the first

---@param x gpu.Array|number
---@param outs gpu.Array[]
---@return gpu.AttentionOperand
local function describe(x, outs)
  if not core.is_array(x) then return { number = x } end
  ---@cast x gpu.Array
  for n, out in ipairs(outs) do
    if core.overlap(out, false, x) and not core.overlap(out, true, x) and x.dtype == out.dtype then
      return { out = n }
    end
  end
  local strides = x.strides
  return { array = x, same_rows = strides[3] == 0, same_columns = strides[4] == 0 }
end

---@param job gpu.FusedAttention
return function(job)
  local outs, options, operands = job.outs, job.options or {}, {}
  for n, x in ipairs(job.operands or {}) do
    operands[n] = describe(x, outs)
  end
  local fusion = { epilogue = job.epilogue, operands = operands, more_outs = { table.unpack(outs, 2) } }
  attend(job.q, job.k, job.v, outs[1], outs[1].shape, job.k.shape, options, fusion)
end
