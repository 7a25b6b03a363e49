-- Arithmetic on the strided parts of buffers that operations read and write.
local regions = {}
local abs = math.abs

-- A piece of memory: one slot of the record, or scratch that the planner has added.
---@class fusion.Buffer
---@field number integer its place in the table of arrays that a plan is run with
---@field dtype string
---@field device string
---@field is_new boolean it has no memory before the plan runs
---@field is_wanted boolean its contents must be there afterwards
---@field shape integer[]? if it is new
---@field is_scratch boolean?
---@field [string] any what survey.lua and planner.lua note of it

---@class fusion.Region
---@field buffer fusion.Buffer
---@field offset integer in elements, from the buffer's anchor
---@field shape integer[]
---@field strides integer[]

---@param shape integer[]
---@return integer
function regions.size(shape)
  local size = 1
  for axis = 1, #shape do
    size = size * shape[axis]
  end
  return size
end

---@param shape integer[]
---@return integer[]
function regions.row_major(shape)
  local strides, stride = { table.unpack(shape) }, 1
  for axis = #shape, 1, -1 do
    strides[axis], stride = stride, stride * shape[axis]
  end
  return strides
end

---@param a integer[]
---@param b integer[]
---@return boolean
function regions.same_list(a, b)
  if #a ~= #b then return false end
  for k = 1, #a do
    if a[k] ~= b[k] then return false end
  end
  return true
end

-- Axes of extent 1 that the region has too many of, at the front, are dropped.
---@param region fusion.Region
---@param shape integer[]
---@return fusion.Region
function regions.broadcast(region, shape)
  local own = region.shape
  if regions.same_list(own, shape) then return region end
  local strides, missing = {}, #shape - #own
  for axis = 1, #shape do
    strides[axis] = (own[axis - missing] or 1) > 1 and region.strides[axis - missing] or 0
  end
  return { buffer = region.buffer, offset = region.offset, shape = shape, strides = strides }
end

-- The same part of another buffer.
---@param region fusion.Region
---@param buffer fusion.Buffer
---@return fusion.Region
function regions.moved(region, buffer)
  return { buffer = buffer, offset = region.offset, shape = region.shape, strides = region.strides }
end

-- Of two regions of one buffer: whether they pair the same elements.
---@param a fusion.Region
---@param b fusion.Region
---@return boolean
function regions.same(a, b)
  if a.offset ~= b.offset or not regions.same_list(a.shape, b.shape) then return false end
  for axis, extent in ipairs(a.shape) do
    if extent > 1 and a.strides[axis] ~= b.strides[axis] then return false end
  end
  return true
end

-- The elements that it covers, counting one that it repeats once.
---@param region fusion.Region
---@return integer
function regions.footprint(region)
  local size = 1
  for axis, extent in ipairs(region.shape) do
    if region.strides[axis] ~= 0 then size = size * extent end
  end
  return size
end

-- The least and greatest offsets, leaving out axes whose strides are multiples of `period`.
---@param region fusion.Region
---@param period integer?
---@return integer, integer
function regions.span(region, period)
  local low, high = region.offset, region.offset
  for axis, stride in ipairs(region.strides) do
    local reach = period and stride % period == 0 and 0 or stride * (region.shape[axis] - 1)
    low, high = low + math.min(reach, 0), high + math.max(reach, 0)
  end
  return low, high
end

-- Of two regions of one buffer: whether they may share an element. One with no shape is all of the buffer.
---@param a fusion.Region
---@param b fusion.Region
---@return boolean
function regions.overlap(a, b)
  if not (a.shape and b.shape) then return true end
  local a_low, a_high = regions.span(a)
  local b_low, b_high = regions.span(b)
  if a_high < b_low or b_high < a_low then return false end
  -- Columns, and halves of rows, interleave: modulo a stride they lie apart.
  for axis, stride in ipairs(a.strides) do
    local period = abs(stride)
    if period > 1 and a.shape[axis] > 1 then
      a_low, a_high = regions.span(a, period)
      b_low, b_high = regions.span(b, period)
      local gap = (b_low - a_low) % period
      if gap > a_high - a_low and gap + b_high - b_low < period then return false end
    end
  end
  return true
end

-- The region as a matrix whose columns are its last axis, or nil if the others are not evenly spaced.
---@param region fusion.Region
---@return fusion.Region?
function regions.as_matrix(region)
  local shape, strides, rows, stride = region.shape, region.strides, 1, 0
  for axis = #shape - 1, 1, -1 do
    if shape[axis] > 1 then
      if rows > 1 and strides[axis] ~= rows * stride then return nil end
      rows, stride = rows * shape[axis], rows > 1 and stride or strides[axis]
    end
  end
  local columns, step = shape[#shape], strides[#shape]
  stride = rows > 1 and stride or columns * step
  return { buffer = region.buffer, offset = region.offset, shape = { rows, columns }, strides = { stride, step } }
end

return regions
