-- a[mask], a[mask] = v and nonzero.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"

local masks = {}

local TILE = 2048

local count_chosen = gpu.kernel(function(counts, mask)
  local i = gpu.bid(1)
  counts[i] = mask:load(i, TILE, { pad = 0 }):astype("i32"):sum()
end, { name = "count_chosen" })

-- `ends` has the count of chosen elements up to the end of each tile. With no values, it writes their places.
local compact = gpu.kernel(function(out, mask, ends, values, first)
  local i = gpu.bid(1)
  local chosen = mask:load(i, TILE, { pad = 0 })
  local ranks = chosen:astype("i32"):scan(1, function(a, b) return a + b end, 0)
  local tile = values and values:load(i, TILE, { pad = 0 })
  if not values then tile = (first + (i - 1) * TILE + gpu.arange(0, TILE - 1):astype "i64"):astype(out.dtype) end
  out:scatter(ends:gather(i - 1, { pad = 0 }) + ranks:astype "i64", tile, { mask = chosen })
end, { name = "compact" })

-- The values where the mask is true, in row-major order; with none, the places in the flattened mask.
---@param mask gpu.Array
---@param values gpu.Array? of the mask's shape
---@param first integer? the number of the first place, 1 by default
---@param dtype string? of the places, i64 by default
---@return gpu.Array
function masks.compacted(mask, values, first, dtype)
  local placement = { dtype = values and values.dtype or dtype or "i64", device = mask.device }
  if mask.size == 0 then return gpu.empty(0, placement) end
  mask = common.flat(mask)
  local blocks = gpu.cdiv(#mask, TILE)
  local counts <close> = gpu.empty(blocks, { dtype = "i64", device = mask.device })
  count_chosen:launch(blocks, counts, mask)
  local ends <close> = counts:cumsum(1)
  local out = gpu.empty(ends[blocks], placement)
  if #out > 0 then compact:launch(blocks, out, mask, ends, values and common.flat(values), first or 1) end
  return out
end

---@param name string
---@param mask gpu.Array
local function refuse_padding(name, mask)
  local marked = marks.of(mask)
  if marked then marks.refuse(name, marked:clone() & mask:clone(), "is chosen") end
end

-- The extents of the axes that the mask does not cover.
---@param a gpu.Array
---@param mask gpu.Array
---@return integer[]
local function check_mask(a, mask)
  local shape, own = a.shape, operands.show_shape(mask.shape)
  if own ~= operands.show_shape { table.unpack(shape, 1, math.min(mask.ndim, #shape)) } then
    local advice = "it must have the array's shape, or that of its first axes"
    if mask.ndim > 1 and mask.size == mask.shape[1] and #mask == shape[1] then
      advice = advice .. "; to pick rows, write a[mask:reshape(-1)], or reduce with {keep = false}"
    end
    operands.fail("a[mask]", "the mask has the shape %s and the array %s: %s", own, operands.show_shape(shape), advice)
  end
  if a.device ~= mask.device then
    operands.fail("a[mask]", "the array is on %s and the mask on %s: move one with a:to", a.device, mask.device)
  end
  refuse_padding("a[mask]", mask)
  return { table.unpack(shape, mask.ndim + 1) }
end

masks.get = gpu.fuse(function(a, mask)
  local rest = check_mask(a, mask)
  if #rest == 0 and not common.is_tracked(a) then return masks.compacted(mask, a) end
  return common.reshaped(a, { mask.size, table.unpack(rest) }):take(masks.compacted(mask), 1)
end)

masks.set = gpu.fuse(function(a, mask, values)
  local rest, placement = check_mask(a, mask), { dtype = a.dtype, device = a.device }
  core.check_target("a[mask]", a)
  if type(values) == "table" then
    values = gpu.array(values, placement)
  elseif not core.is_array(values) then
    values = gpu.empty({}, placement):fill(values)
  elseif values.dtype ~= a.dtype or values.device ~= a.device then
    values = gpu.empty(values.shape, placement):copy(values)
  end
  if values.ndim > #rest and #values ~= 1 then
    local count = mask:sum()
    if #values ~= count then
      operands.fail("a[mask]", "the mask chooses %d, and there are %d values: give as many, or one", count, #values)
    end
    if count == 0 then return end
    local ranks = common.flat(mask):cumsum(1):maximum(1):reshape(mask.shape)
    values = values:broadcast({ count, table.unpack(rest) }):take(ranks, 1)
  else
    values = values:broadcast(values.ndim > #rest and { 1, table.unpack(rest) } or rest)
  end
  for _ in ipairs(rest) do
    mask = mask:unsqueeze(-1)
  end
  a:copy(gpu.where(mask, values, a))
end)

function masks.nonzero(x)
  if operands.array("nonzero", x).ndim == 0 then
    operands.fail("nonzero", "an array of rank 0 has no indices: write a:reshape(1):nonzero()")
  end
  local mask = x.dtype == "bool" and x or x:ne(0)
  refuse_padding("nonzero", mask)
  local places, shape, indices = masks.compacted(mask), x.shape, {}
  if #shape == 1 then return places end
  places = places - 1
  for axis = #shape, 1, -1 do
    local extent = math.max(shape[axis], 1)
    indices[axis], places = places % extent + 1, places // extent
  end
  return table.unpack(indices)
end

return masks
