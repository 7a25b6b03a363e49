-- What derivatives share.
local core = require "gpu.core"
local gpu = require "gpu"
local recorded = require "gpu.gradients.recorded"
local regions = require "gpu.fusion.regions"

local common = {}
local bytes = core.element_bytes

-- Where an array's elements lie. `buffer` is what core.memory gives.
---@class gradients.Region: fusion.Region
---@field dtype string
---@field size integer
---@field low integer the least offset of an element
---@field high integer
---@field is_row_major boolean
---@field serial integer? of the buffer, if there is one yet
---@field gradient gpu.Array? of a parameter, at the end

-- Whether two regions of one memory may share a byte.
---@param a gradients.Region
---@param b gradients.Region
---@return boolean
function common.overlap(a, b)
  if a.size == 0 or b.size == 0 then return false end
  local a_bytes, b_bytes = bytes[a.dtype], bytes[b.dtype]
  if a.low * a_bytes >= (b.high + 1) * b_bytes or b.low * b_bytes >= (a.high + 1) * a_bytes then return false end
  if a_bytes ~= b_bytes or a.low == b.low or a.is_row_major and a.low < b.low or b.is_row_major and b.low < a.low then
    return true
  end
  return regions.overlap(a, b) and regions.overlap(b, a)
end

-- `line` is as core.user_line gives it.
---@param line string
---@param format string
function common.fail_at(line, format, ...) error(line .. format:format(...), 0) end

---@param format string
function common.fail(format, ...) common.fail_at(core.user_line(), format, ...) end

-- Turns a gradient that has the shape to which an argument was broadcast into one of the argument's own shape.
---@param g gpu.Array
---@param shape integer[]
---@return gpu.Array
function common.summed_to(g, shape)
  local own = g.shape
  if regions.same_list(own, shape) then return g end
  local extra, axes = #own - #shape, {}
  for axis, extent in ipairs(own) do
    if extent ~= 1 and (shape[axis - extra] or 1) == 1 then axes[#axes + 1] = axis end
  end
  if #axes > 0 then g = g:sum(axes) end
  for _ = 1, extra do
    g = g:squeeze(1)
  end
  return regions.same_list(g.shape, shape) and g or g:broadcast(shape)
end

-- The value with each array in it detached. A rule that does without its operation still calls it on these, for its
-- errors; a tracked array that was left among the options would bring that call back to the rule.
---@param value any
---@param level integer?
---@return any
function common.constant(value, level)
  if core.is_array(value) then return value:detach() end
  if type(value) ~= "table" or (level or 0) > core.deepest_table then return value end
  local copy = {}
  for key, item in next, value do
    copy[key] = common.constant(item, (level or 0) + 1)
  end
  return copy
end

-- Zeros that take no memory until the record needs them, unlike those of gpu.zeros. They are read-only.
---@param like gpu.Array
---@param shape integer[]?
---@return gpu.Array
function common.zeros(like, shape)
  return gpu.zeros({}, { dtype = like.dtype, device = like.device }):broadcast(shape or like.shape)
end

local TILE = 1024

local count_up = gpu.kernel(
  function(out) out:store(gpu.bid(1), ((gpu.bid(1) - 1) * TILE + gpu.arange(TILE)):astype(out.dtype)) end,
  { name = "positions" }
)

-- gpu.arange would count in Lua, and its copy to the device would wait there for the step before. Its
-- kernel for long ranges takes any start and step, which makes it slower than this one on the CPU.
local counted = recorded.define(function(like, extent)
  local out = gpu.empty(extent, { dtype = like.dtype, device = like.device })
  if extent > 0 then count_up:launch(out:tiles(TILE), out) end
  return out
end)

-- The positions along one axis, shaped to broadcast against an array of that rank.
---@param like gpu.Array on whose device they are
---@param extent integer
---@param axis integer
---@param rank integer
---@param dtype string? i64 by default
---@return gpu.Array
function common.positions(like, extent, axis, rank, dtype)
  local shape = { table.unpack({ 1, 1, 1, 1, 1, 1, 1, 1 }, 1, rank) }
  shape[axis] = extent
  return counted(gpu.empty(0, { dtype = dtype or "i64", device = like.device }), extent):reshape(shape)
end

return common
