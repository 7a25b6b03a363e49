-- What follows from the order of elements: argsort, searchsorted, the distinct elements, and their counts.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local masks = require "gpu.library.masks"
local operands = require "gpu.arrays.operands"
local sorting = require "gpu.arrays.sorting"

local searching = {}

function searching.argsort(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "descending, out")
  local _, order = operands.array("argsort", x):sort(axis, { descending = options.descending })
  return common.deliver("argsort", order, options.out)
end

-- For each value, 1 more than the count of the elements of its line that come before it. NaN is greatest.
---@param sorted gpu.Array of rank 1: lines, one after another
---@param length integer of a line
---@param values gpu.Array
---@param starts gpu.Array|integer the count of elements before each value's line
---@param after_equals boolean
---@return gpu.Array
function searching.search(sorted, length, values, starts, after_equals)
  -- The answer lies from `count` to `count + left`. Steps of powers of two would all meet in a few sets of the cache.
  local function search(value, start, left, integers)
    local count = gpu.where(value:eq(value), 0, 0):astype(integers)
    while left > 0 do
      local probe = count + gpu.astype(left - left // 2, integers)
      local item = sorted:gather(start + probe:astype "i64", { pad = 0 })
      local precedes = item:lt(value) | value:isnan() & ~item:isnan()
      if after_equals then precedes = item:le(value) | value:isnan() end
      count, left = gpu.where(precedes, probe, count), left // 2
    end
    return count:astype "i64" + 1
  end
  return (gpu.map(search, values, starts, length, length < 1 << 32 and "u32" or "i64"))
end

function searching.searchsorted(sorted, values, options)
  options = operands.options(options, "side, sorter, out")
  if operands.array("searchsorted", sorted).ndim ~= 1 then
    operands.fail("searchsorted", "the sorted array must have rank 1, not %d", sorted.ndim)
  end
  local side, is_number = common.choice("searchsorted", options, "side", "left", "right"), type(values) == "number"
  if options.sorter ~= nil then sorted = sorted:take(options.sorter, 1) end
  if is_number then
    -- As in a comparison, a Lua float is rounded to a float array's dtype.
    local dtype = math.type(values) == "integer" and "i64" or operands.is_float(sorted.dtype) and sorted.dtype or "f64"
    local held = gpu.astype(values, dtype)
    local is_lost = math.abs(held) == math.huge or held == 0 or core.element_bytes[dtype] == 1
    values = gpu.full({}, values, { dtype = is_lost and dtype ~= "i64" and "f64" or dtype, device = sorted.device })
  end
  local places =
    searching.search(sorted, #sorted, operands.array("searchsorted", values, "the values"), 0, side == "right")
  if is_number and options.out == nil then return places:totable() end
  return common.deliver("searchsorted", places, options.out)
end

-- The elements in order, their places if those are needed, and where each run of equal ones starts.
---@param name string
---@param x gpu.Array
---@return gpu.Array sorted, gpu.Array order, gpu.Array is_first
local function runs(name, x, ...)
  if select("#", ...) > 0 then
    operands.fail(name, "it takes one array: for counts or indices use unique_counts, unique_inverse or unique_all")
  end
  local needs_places = name == "unique_inverse" or name == "unique_all"
  local sorted, order = (needs_places and gpu.sort or sorting.values)(common.flat(operands.array(name, x)))
  local earlier = sorted:slice(1, 1, -2)
  local differs = sorted:slice(1, 2):ne(earlier)
  if name == "unique" then differs = differs & earlier:eq(earlier) end
  return sorted, order, gpu.cat { common.constant(differs, true, math.min(#sorted, 1)), differs }
end

local function counts_of(is_first) return masks.compacted(is_first):diff { append = #is_first + 1 } end

local function inverse_of(x, order, is_first)
  local inverse = gpu.empty(x.size, { dtype = "i64", device = x.device })
  inverse:scatter(order, is_first:cumsum(1))
  return inverse:reshape(x.shape)
end

for _, name in ipairs { "unique", "unique_values", "unique_counts", "unique_inverse", "unique_all" } do
  searching[name] = function(x, ...)
    local sorted, order, is_first = runs(name, x, ...)
    local values = masks.compacted(is_first, sorted)
    if name == "unique_counts" then return values, counts_of(is_first) end
    if name == "unique_inverse" then return values, inverse_of(x, order, is_first) end
    if name ~= "unique_all" then return values end
    return values, masks.compacted(is_first, order), inverse_of(x, order, is_first), counts_of(is_first)
  end
end

function searching.bincount(x, options)
  options = operands.options(options, "weights, minlength, out")
  common.integers("bincount", x, "the elements")
  local bins, weights = common.at_least("bincount", options.minlength or 0, "minlength", 0), options.weights
  if x.size > 0 then
    local least, greatest = x:min(), x:max()
    if least < 1 or greatest < 1 or greatest > 1 << 30 then
      local advice = "bins count from 1 to at most 2^30, so for labels from 0 write (a + 1):bincount()"
      operands.fail("bincount", "there is no bin %d: %s", least < 1 and least or greatest, advice)
    end
    bins = math.max(bins, greatest)
  end
  if weights == nil and x.size > 0 then return gpu.histogram(x, bins, 1, bins + 1, { out = options.out }) end
  local dtype = "i64"
  if weights ~= nil then
    local given, wanted = operands.show_shape(operands.array("bincount", weights, "weights").shape), x.shape
    if given ~= operands.show_shape(wanted) then
      operands.fail("bincount", "the weights have the shape %s, and must have %s", given, operands.show_shape(wanted))
    end
    -- Sums in f32, made one element at a time, would drift.
    dtype = operands.is_float(weights.dtype) and "f64" or weights.dtype == "u64" and "u64" or "i64"
  end
  local totals = gpu.zeros(bins, { dtype = dtype, device = x.device })
  if x.size > 0 then totals:atomic_add(x, common.as(weights, dtype)):free() end
  if dtype == "f64" and weights.dtype ~= "f64" then totals = totals:astype "f32" end
  return common.deliver("bincount", totals, options.out)
end

return searching
