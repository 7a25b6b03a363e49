-- Which operations on whole arrays take complex ones. Each elementwise operation has the compiler's answer instead.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

-- A function that stands in for the operation, or true if its own will do.
---@type table<string, function|true>
local complex = {}

for name in
  ([[map take take_along cat load load_at store store_at inside gather scatter allclose
    count_nonzero nonzero diff moveaxis broadcast_arrays stack unstack split roll tile repeat_each pad tril triu
    empty_like zeros_like ones_like full_like meshgrid finfo iinfo isdtype can_cast result_type
    einsum tensordot vecdot linspace unique unique_values unique_counts unique_inverse unique_all]]):gmatch "%S+"
do
  complex[name] = true
end

-- A real view, with a last axis for the two parts.
---@param z gpu.Array
---@return gpu.Array
local function pairs_of(z) return z:bitcast(core.part_dtypes[z.dtype]) end

---@param z gpu.Array
---@return gpu.Array re, gpu.Array im views
local function parts_of(z)
  local both = pairs_of(z)
  return both:slice(-1, 1, 1):squeeze(-1), both:slice(-1, 2, 2):squeeze(-1)
end

-- The axes, counted from the first, so that they mean the same with another at the end.
local function from_first(axes, rank)
  local list = {}
  for k, axis in ipairs(type(axes) == "table" and axes or axes and { axes } or {}) do
    list[k] = core.check_axis(axis, rank)
  end
  for axis = 1, axes and 0 or rank do
    list[axis] = axis
  end
  return list
end

-- A new array of that shape, which `fill` is given; or the user's `out`.
local function deliver(name, z, shape, out, fill)
  local result = operands.result(name, out, shape, z.dtype, z)
  fill(result)
  return operands.deliver(result, out)
end

local function multiply(a, b, c, d) return a * c - b * d, a * d + b * c end

local function reduce_products(z, axes, result)
  local re, im = gpu.reduce({ parts_of(z) }, axes, multiply, { 1, 0 }, { keep = true })
  gpu.complex(re, im, { out = result })
  re:free()
  im:free()
end

for _, name in ipairs { "sum", "mean", "prod" } do
  complex[name] = function(z, axes, options)
    axes, options = operands.axis_and_options(axes, options, "keep, out")
    local list, keep = from_first(axes, operands.array(name, z).ndim), options.keep or options.keep == nil and axes
    local kept, shape, named = z.shape, {}, {}
    for _, axis in ipairs(list) do
      kept[axis], named[axis] = 1, true
    end
    for axis, extent in ipairs(kept) do
      shape[#shape + 1] = (keep or not named[axis]) and extent or nil
    end
    local total = deliver(name, z, shape, options.out, function(result)
      if #list == 0 then return result:copy(z) end
      if name == "prod" then return reduce_products(z, list, result:reshape(kept)) end
      gpu[name](pairs_of(z), list, { out = pairs_of(result:reshape(kept)) })
    end)
    if axes or keep or options.out then return total end
    local _ <close> = total
    return total:totable()
  end
end

for _, name in ipairs { "cumsum", "cumprod" } do
  complex[name] = function(z, axis, options)
    axis, options = operands.axis_and_options(axis, options, "reverse, out")
    operands.array(name, z)
    z = axis and z or core.regroup(z, z.size)
    axis = core.check_axis(axis or 1, z.ndim)
    return deliver(name, z, z.shape, options.out, function(result)
      if name == "cumsum" then
        return pairs_of(z):cumsum(axis, { reverse = options.reverse, out = pairs_of(result) })
      end
      local re <close>, im = gpu.scan({ parts_of(z) }, axis, multiply, { 1, 0 }, { reverse = options.reverse })
      gpu.complex(re, im, { out = result })
      im:free()
    end)
  end
end

for _, name in ipairs { "any", "all" } do
  complex[name] = function(z, ...)
    local truths <close> = operands.array(name, z):ne(0)
    return gpu[name](truths, ...)
  end
end

-- As four real products, of parts that are copied so that their rows are contiguous.
function complex.matmul(x, y, options)
  options = operands.options(options, "tf32, out")
  local dtype = gpu.result_type(operands.array("matmul", x), operands.array("matmul", y, "the second argument"))
  local part = core.part_dtypes[dtype]
  local function split(z) return gpu.real(z):astype(part), gpu.imag(z):astype(part) end
  local function product(p, q) return gpu.matmul(p, q, { tf32 = options.tf32 }) end
  local a, b = split(x)
  local c, d = split(y)
  local function combine(ac, bd, ad, bc) return gpu.complex(ac - bd, ad + bc) end
  return gpu.map(combine, product(a, c), product(b, d), product(a, d), product(b, c), { out = options.out })
end

function complex.dot(x, y)
  if operands.array("dot", x).ndim ~= 1 or operands.array("dot", y, "the second argument").ndim ~= 1 or #x ~= #y then
    operands.fail("dot", "it takes two vectors of one length, not %s and %s", x.shape, y.shape)
  end
  local products <close> = x * y
  return products:sum()
end

return complex
