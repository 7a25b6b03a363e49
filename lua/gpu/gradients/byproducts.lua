-- A *byproduct* is what the forward function of gpu.differentiable computes from tracked arrays and does not return,
-- but leaves in an upvalue or an argument. It depends on the parameters and has no derivative, so its tape refuses to
-- have it read. It is not tracked, since the next such function may use it again as scratch memory.
local common = require "gpu.gradients.common"
local core = require "gpu.core"
local operands = require "gpu.arrays.operands"
local regions = require "gpu.fusion.regions"

local byproducts = {}

-- The key of a memory may be used again once its owner has been collected. So a byproduct counts only while its owner
-- lives, or if a launch did not show the owner, for the buffer with the same serial number.
---@class gradients.Byproduct
---@field region gradients.Region
---@field holder { owner: gpu.Array? } weak
---@field line string
---@field seal table of the call that made it

local WEAK = { __mode = "v" }

---@param tape gradients.Tape
---@param region gradients.Region
---@param seal table? only those that this call made count
---@return gradients.Byproduct?
function byproducts.find(tape, region, seal)
  for _, byproduct in ipairs(tape.byproducts[region.buffer] or {}) do
    local is_current = byproduct.holder.owner or region.serial and region.serial == byproduct.region.serial
    if is_current and (seal or byproduct.seal) == byproduct.seal and common.overlap(byproduct.region, region) then
      return byproduct
    end
  end
  return nil
end

-- Forgets those that lie wholly in a region.
---@param tape gradients.Tape
---@param region gradients.Region
function byproducts.remove(tape, region)
  local list = tape.byproducts[region.buffer] or {}
  for k = #list, 1, -1 do
    local own = list[k].region
    local is_within = region.is_row_major and region.low <= own.low and own.high <= region.high
    if own.dtype == region.dtype and (is_within or regions.same(own, region)) then table.remove(list, k) end
  end
  if #list == 0 then tape.byproducts[region.buffer] = nil end
end

---@param tape gradients.Tape
---@param region gradients.Region
---@param owner gpu.Array?
function byproducts.add(tape, region, owner)
  if not (operands.is_float(region.dtype) or region.dtype:find "^c") then return end
  byproducts.remove(tape, region)
  local list = tape.byproducts[region.buffer] or {}
  local holder = setmetatable({ owner = owner }, WEAK)
  list[#list + 1] = { region = region, holder = holder, line = core.user_line(), seal = tape.seal }
  tape.byproducts[region.buffer] = list
end

---@param byproduct gradients.Byproduct
---@param line string? of the read, if that is not the script's present one
function byproducts.refuse(byproduct, line)
  common.fail_at(
    line or core.user_line(),
    "this reads an array that gpu.differentiable's forward wrote at %s, and only its results have derivatives: %s",
    byproduct.line:sub(1, -3),
    "return the array and use the result, or to leave the derivative behind on purpose, pass a:detach()"
  )
end

return byproducts
