-- What follows from the order of elements: argsort, searchsorted, the distinct elements, and their counts.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local masks = require "gpu.library.masks"
local marks = require "gpu.arrays.marks"
local operands = require "gpu.arrays.operands"
local sorting = require "gpu.arrays.sorting"

local searching = {}

function searching.argsort(x, axis, options)
  axis, options = operands.axis_and_options(axis, options, "descending, out")
  local _, order = operands.array("argsort", x):sort(axis, { descending = options.descending })
  return common.deliver("argsort", order, options.out)
end

local THREADS, CACHED = 256, 1 << 14 -- the second in bytes: a line that stays in a GPU's first cache

-- The answer lies from `count` to `count + left`. Steps of powers of two would all meet in a few sets of the cache.
local function place_of(value, start, sorted, length, steps, integers, after_equals)
  local count, left = gpu.where(value:eq(value), 0, 0):astype(integers), gpu.astype(length, integers)
  start = gpu.astype(start, integers)
  if integers == "u32" then sorted = groups.bounded(sorted) end
  for _ = 1, steps do
    local skipped = count + (left - 1 >> 1)
    local item = sorted:gather((start + skipped):astype "i64" + 1, { pad = 0 })
    local precedes = ~item:ge(value) & item:eq(item)
    if after_equals then precedes = item:le(value) | value:isnan() end
    count, left = gpu.where(precedes, skipped + 1, count), left >> 1
  end
  return count:astype "i64" + 1
end

local search = gpu.kernel(function(out, values, side, ...)
  local i = gpu.bid(1)
  out:store(i, place_of(values:load(i, side, { pad = 0 }), 0, ...))
end, { name = "search" })

-- For each value, 1 more than the count of the elements of its line that come before it. NaN is greatest.
---@param sorted gpu.Array of rank 1: lines, one after another
---@param length integer of a line
---@param values gpu.Array
---@param starts gpu.Array|integer the count of elements before each value's line
---@param after_equals boolean
---@return gpu.Array
function searching.search(sorted, length, values, starts, after_equals)
  local integers, steps = groups.can_reach(sorted) and "u32" or "i64", 0
  while length >> steps > 0 do
    steps = steps + 1
  end
  if starts ~= 0 or values.device == "cpu" or values.device ~= sorted.device or core.kind(values) == "tile" then
    local function each(value, start, size, count)
      return place_of(value, start, sorted, size, count, integers, after_equals)
    end
    return (gpu.map(each, values, starts, length, steps))
  end
  -- The last steps of a search read one cache line, which is still there only if few searches are under way.
  local side = length * core.element_bytes[sorted.dtype] > CACHED and THREADS or 4 * THREADS
  local out = gpu.empty(values.shape, { dtype = "i64", device = values.device })
  local grid = { gpu.cdiv(out.size, side), warps = THREADS // 32 }
  search:launch(grid, out:reshape(out.size), common.flat(values), side, sorted, length, steps, integers, after_equals)
  return out
end

function searching.searchsorted(sorted, values, options)
  options = operands.options(options, "side, sorter, out")
  if operands.array("searchsorted", sorted).ndim ~= 1 then
    operands.fail("searchsorted", "the sorted array must have rank 1, not %d", sorted.ndim)
  end
  local side, is_number = common.choice("searchsorted", options, "side", "left", "right"), type(values) == "number"
  if options.sorter ~= nil then
    local length = #sorted
    sorted = sorted:take(options.sorter, 1)
    if sorted.ndim ~= 1 or #sorted ~= length then
      operands.fail("searchsorted", "the sorter must have the shape {%d}, not %s", length, sorted.shape)
    end
  end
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

-- ---- The unique functions

local FEWEST_MAPPED = 1 << 16 -- fewer elements are sorted as fast

-- By the real parts and then the imaginary, with NaN last.
local function sort_complex(z)
  local order = z:imag():argsort()
  order = order:take(gpu.where(z:isnan(), 0 / 0, z:real()):take(order):argsort())
  return z:take(order), order
end

-- The elements in order, their places if those are needed, and where each run of equal ones starts.
---@param name string
---@param x gpu.Array of rank 1
---@return gpu.Array sorted, gpu.Array order, gpu.Array is_first
local function runs(name, x)
  local needs_places = name == "unique_inverse" or name == "unique_all"
  local sorted, order = (operands.is_complex(x) and sort_complex or needs_places and gpu.sort or sorting.values)(x)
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
    if select("#", ...) > 0 then
      operands.fail(name, "it takes one array: for counts or indices use unique_counts, unique_inverse or unique_all")
    end
    local line = common.flat(operands.array(name, x))
    local may_map = (name == "unique" or name == "unique_values") and x.device ~= "cpu" and x.size >= FEWEST_MAPPED
    may_map = may_map and not marks.of(x) and not operands.is_complex(x)
    local mapped = may_map and require "gpu.library.distinct"(line, name == "unique_values")
    if mapped then return mapped end
    local sorted, order, is_first = runs(name, line)
    local _ <close> = sorted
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
