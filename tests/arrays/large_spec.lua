-- The kernels for large arrays on a GPU. On the CPU they are given arrays of every size, to try many layouts quickly.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"
local take_every_size = require "arrays.take_every_size"

local flat, same, number = plain.flat, plain.same, plain.number

local SIDES = { 1, 2, 3, 4, 5, 7, 8, 16, 19, 32, 48, 70, 128, 300, 1001, 2048, 9000 }
local DTYPES = { "f32", "bf16", "u8", "i64", "f64", "i16" }

local function any_of(list) return list[math.random(#list)] end

local function any_shape(most)
  local shape
  repeat
    shape = {}
    for axis = 1, math.random(5) do
      shape[axis] = any_of(SIDES)
    end
  until plain.size_of(shape) <= most and plain.size_of(shape) >= most // 100
  return shape
end

-- Stored with its axes in any order, and some of them stepped, cut, flipped or repeated.
local function any_view(shape, dtype)
  local order, stored, kinds, back = {}, {}, {}, {}
  local is_permuted = math.random(2) == 1
  for axis in ipairs(shape) do
    table.insert(order, is_permuted and math.random(axis) or axis, axis)
  end
  for place, axis in ipairs(order) do
    kinds[axis], back[axis] = math.random(20), place
    stored[place] = ({ 2 * shape[axis], shape[axis] + 1, shape[axis] + 16, 1 })[kinds[axis]] or shape[axis]
  end
  local x = plain.small(stored, dtype):permute(back)
  for axis, kind in ipairs(kinds) do
    if kind == 1 then x = x:slice(axis, 1, -1, 2) end
    if kind == 2 or kind == 3 then x = x:slice(axis, -shape[axis]) end
    if kind == 5 then x = x:flip(axis) end
  end
  return x:broadcast(shape)
end

local function describe_view(x) return ("%s %s by %s"):format(x.dtype, x.shape, x.strides) end

local function check_elementwise(most)
  local shape, dtype, other = any_shape(most), any_of(DTYPES), {}
  for axis, extent in ipairs(shape) do
    other[axis] = math.random(3) == 1 and 1 or extent
  end
  local a, b = any_view(shape, dtype), any_view(other, any_of { dtype, "f32" })
  local what, left, right, sums = describe_view(a) .. ", " .. describe_view(b), flat(a), flat(b:broadcast(shape)), {}
  for i in ipairs(left) do
    sums[i] = left[i] + right[i]
  end
  same(left, a:clone(), nil, what)
  same(sums, a + b, nil, what)

  if #shape > 1 then
    local out = gpu.zeros(shape, "f64"):transpose():clone()
    gpu.map(function(x, y) return x + y end, a, b, { out = out:transpose() })
    same(sums, out:transpose(), nil, what)
  end
end

-- The elements that go into each result, in order.
local function lines_of(x, named)
  local shape, result = x.shape, {}
  for i, value in ipairs(flat(x)) do
    local left, place, pitch = i - 1, 1, 1
    for axis = #shape, 1, -1 do
      if not named[axis] then
        place, pitch = place + left % shape[axis] * pitch, pitch * shape[axis]
      end
      left = left // shape[axis]
    end
    result[place] = result[place] or {}
    table.insert(result[place], number(value))
  end
  return result
end

local function check_reductions(x, axes)
  local named, want = {}, { sum = {}, mean = {}, min = {}, argmax = {}, var = {}, std = {} }
  for axis = 1, x.ndim do
    named[axis] = axes == nil
  end
  for _, axis in ipairs(axes or {}) do
    named[axis] = true
  end
  for i, line in ipairs(lines_of(x, named)) do
    local sum, least, best = 0, line[1], 1
    for j, value in ipairs(line) do
      sum, least = sum + value, (value < least or value ~= value) and value or least
      if line[best] == line[best] and (value > line[best] or value ~= value) then best = j end
    end
    want.sum[i], want.mean[i], want.min[i], want.argmax[i] = sum, sum / #line, least, best
    local squares = 0
    for _, value in ipairs(line) do
      squares = squares + (value - sum / #line) ^ 2
    end
    want.var[i], want.std[i] = squares / #line, math.sqrt(squares / #line)
  end
  if axes and #axes > 1 then want.argmax = nil end
  for name, values in pairs(want) do
    local what = ("%s over {%s} of %s"):format(name, table.concat(axes or {}, ", "), describe_view(x))
    same(
      values,
      x[name](x, name == "argmax" and axes and axes[1] or axes),
      (name == "var" or name == "std") and 1e-5 or 1e-6,
      what
    )
  end
end

local function check_any_reduction(most)
  local x, axes = any_view(any_shape(most), any_of(DTYPES)), {}
  for axis = 1, x.ndim do
    axes[#axes + 1] = math.random(2) == 1 and axis or nil
  end
  check_reductions(x, axes[1] and axes)
end

local function check_take(most)
  local x = any_view(any_shape(most), any_of(DTYPES))
  local axis, shape = math.random(x.ndim), x.shape
  local length = shape[axis]
  shape[axis] = any_of { 1, length, length // 2 + 3 }
  local function any_index() return math.random(length) end
  local list = plain.array({ shape[axis] }, any_of { "i32", "i64" }, any_index)
  local each = plain.array(shape, "i64", any_index)
  local lists, line = {}, 0
  plain.along(each, axis, function(indices)
    lists[#lists + 1] = indices
    return {}
  end)
  local function pick(values, indices)
    local picked = {}
    for i, index in ipairs(indices) do
      picked[i] = values[index]
    end
    return picked
  end
  local what, indices = ("axis %d of %s"):format(axis, describe_view(x)), flat(list)
  same(plain.along(x, axis, function(values) return pick(values, indices) end), x:take(list, axis), nil, what)
  local want = plain.along(x, axis, function(values)
    line = line + 1
    return pick(values, lists[line])
  end)
  same(want, x:take_along(each, axis), nil, what)
end

plain.on_cpu("the kernels for large arrays", function()
  take_every_size()
  local trials = tonumber(os.getenv "TRIALS") or 60

  for title, check in pairs { ["map and copy"] = check_elementwise, reduce = check_any_reduction, take = check_take } do
    it(title .. " any shape and strides", function()
      for _ = 1, trials do
        check(30000)
      end
    end)
  end

  it("transpose bytes whose few rows are one vector", function()
    local x = plain.small({ 251, 16 }, "u8"):transpose()
    same(flat(x), x:clone())
  end)

  it("find the first NaN, and the first of equal infinities", function()
    for _, shape in ipairs { { 3, 40000 }, { 500, 7 }, { 40, 300 } } do
      local low = gpu.full(shape, -math.huge)
      local spotted = plain.array(shape, "f32", function() return math.random(200) == 1 and plain.NAN or 1 end)
      for axis = 1, 2 do
        check_reductions(low, { axis })
        check_reductions(spotted, { axis })
      end
    end
  end)

  it("reduce several arrays, and with a user's function", function()
    local wide = gpu.full({ 30, 50 }, math.maxinteger, "i64"):slice(2, 1, 40)
    same(2.0 ^ 63, wide:mean(), 1e-15)
    local x = gpu.arange(6 * 50 * 7):reshape { 6, 50, 7 }
    local function both(sum, least, other_sum, other_least) return sum + other_sum, math.min(least, other_least) end
    local sums, leasts = gpu.reduce({ gpu.ones(7), x }, { 1, 3 }, both, { 0, math.maxinteger })
    same({ flat(gpu.full(50, 42)), flat(gpu.arange(1, 344, 7)) }, { flat(sums), flat(leasts) })
  end)

  it("give a user's function only elements that belong together", function()
    local row = gpu.arange(8, "f32")
    local function difference(a, b)
      if a ~= b then error "strangers" end
      return a - b
    end
    same(0, gpu.map(difference, row:broadcast({ 5, 8 }):clone(), row):max())
  end)

  it("refuse a stray index", function()
    for _, index in ipairs { 0, 6, (1 << 32) + 1 } do
      local indices = gpu.array({ 1, index }, "i64")
      plain.fails("an index is outside 1 to 5", function() gpu.ones({ 5, 8 }):take(indices, 1):totable() end)
    end
  end)
end)

support.each_device("the kernels for large arrays", function()
  take_every_size()
  before_each(function() math.randomseed(2) end)

  it("copy through a transposed tile, in vectors and not", function()
    for _, shape in ipairs { { 72, 3, 100 }, { 5, 7, 33, 9 } } do
      local x = plain.small(shape, "f32"):permute(#shape == 3 and { 3, 2, 1 } or { 4, 3, 1, 2 })
      same(flat(x), x:clone())
    end
  end)

  it("transpose rows that lie in parts of vectors", function()
    for _, rows in ipairs { 66, 20 } do
      local x = plain.small({ 37, 3, rows }, "bf16"):permute { 3, 2, 1 }
      same(flat(x), x:clone())
    end
  end)

  it("transpose to columns that lie in parts of vectors", function()
    for _, columns in ipairs { 66, 20 } do
      local x, row = plain.small({ columns, 72 }, "bf16"):transpose(), plain.small({ columns }, "bf16")
      local values, terms = flat(x), flat(row)
      for i, value in ipairs(values) do
        values[i] = value + terms[(i - 1) % columns + 1]
      end
      same(values, x + row)
    end
  end)

  it("transpose pixels whole, and channels that are too few for a tile's rows", function()
    for _, case in ipairs {
      { { 70, 41, 3 }, { 2, 1, 3 } },
      { { 9, 70, 4 }, { 1, 3, 2 } },
      { { 33, 5, 9, 2 }, { 4, 2, 3, 1 } },
    } do
      local x = plain.small(case[1], "f32"):permute(case[2])
      same(flat(x), x:clone())
    end
  end)

  it("transpose four long rows", function()
    local x = plain.small({ 1500, 4 }, "f32"):transpose()
    same(flat(x), x:clone())
  end)

  it("join pieces that start anywhere in a vector", function()
    local pieces, want = {}, {}
    for k, length in ipairs { 4104, 5001, 0, 3, 9000, 2 } do
      pieces[k] = k == 5 and plain.small({ length }, "f16"):flip(1) or plain.small({ length }, "f16")
      table.move(flat(pieces[k]), 1, length, #want + 1, want)
    end
    same(want, gpu.cat(pieces))
  end)

  it("scan short lines", function()
    for dtype, length in pairs { f64 = 65, f32 = 1025 } do
      local x = plain.small({ 11, length }, dtype)
      local want = flat(x)
      for i = 2, #want do
        if i % length ~= 1 then want[i] = want[i] + want[i - 1] end
      end
      same(want, x:cumsum(2))
    end
  end)

  it("reduce axes that are apart", function() check_reductions(plain.small({ 6, 40, 24 }, "bf16"), { 1, 3 }) end)

  it("take any shape and strides", function()
    for _, check in ipairs { check_elementwise, check_any_reduction, check_take } do
      check(5000)
    end
  end)
end)
