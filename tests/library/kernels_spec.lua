-- The library's own kernels, across their tiles, against plain Lua.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"
local take_every_size = require "arrays.take_every_size"

local same = plain.same

local function quantile_of(q)
  return function(line)
    for i, x in ipairs(line) do
      if x ~= x then return { x } end
      line[i] = plain.number(x)
    end
    table.sort(line)
    local place = q * (#line - 1)
    local below, share = math.floor(place) + 1, place % 1
    return { share == 0 and line[below] or line[below] * (1 - share) + line[below + 1] * share }
  end
end

local function check_quantile(x, q, axis)
  same(plain.along(x, axis, quantile_of(q)), x:quantile(q, axis), 1e-6, ("%s of %s"):format(q, x.dtype))
end

-- Applies a function of lines along axes 2 and 3 in turn, and gives the flat result.
local function separably(x, ...)
  for k, f in ipairs { ... } do
    local values, shape = plain.along(x, k + 1, f), x.shape
    shape[k + 1] = #values * shape[k + 1] // x.size
    x = plain.array(shape, "f64", function(i) return values[i] end)
  end
  return x
end

local function pooled(size, stride, padding, combine, pad)
  return function(line)
    local result = {}
    for first = 1 - padding, #line + padding - size + 1, stride do
      local total = pad
      for i = first, first + size - 1 do
        total = combine(total, line[i] or pad)
      end
      result[#result + 1] = total
    end
    return result
  end
end

local function check_max_pool(x, size, stride, padding)
  local greatest = pooled(size, stride, padding, math.max, -math.huge)
  same(separably(x, greatest, greatest), x:max_pool(size, { stride = stride, padding = padding }))
end

local function check_avg_pool(x, size, stride, padding)
  local mean = pooled(size, stride, padding, function(total, each) return total + each / size end, 0)
  same(separably(x, mean, mean), x:avg_pool(size, { stride = stride, padding = padding }), 1e-5)
end

local function resized(to, mode)
  return function(line)
    local result = {}
    for i = 1, to do
      local place = math.min(math.max((i - 0.5) * #line / to + 0.5, 1), #line)
      local below = math.floor(place)
      result[i] = mode == "nearest" and line[(2 * i - 1) * #line // (2 * to) + 1]
        or line[below] + ((line[below + 1] or 0) - line[below]) * (place - below)
    end
    return result
  end
end

local function check_resize(x, height, width, mode)
  same(separably(x, resized(height, mode), resized(width, mode)), x:resize({ height, width }, { mode = mode }), 1e-5)
end

local function distinct(values)
  local seen, list = {}, {}
  for _, value in ipairs(values) do
    list[#list + 1], seen[value] = not seen[value] and value or nil, true
  end
  table.sort(list)
  return list
end

local function check_search(sorted, values)
  local items, before, after = sorted:totable(), {}, {}
  for k, value in ipairs(plain.flat(values)) do
    before[k], after[k] = 1, 1
    for _, item in ipairs(items) do
      local is_less, is_greater = item < value or value ~= value and item == item, item > value or item ~= item
      before[k], after[k] = before[k] + (is_less and 1 or 0), after[k] + (is_greater and value == value and 0 or 1)
    end
  end
  same(before, sorted:searchsorted(values))
  same(after, sorted:searchsorted(values, { side = "right" }))
end

support.each_device("the library's kernels", function()
  before_each(function() math.randomseed(1) end)

  it("select quantiles of short, long and very long lines", function()
    check_quantile(plain.reals { 19, 150 }, 0.5, 1)
    check_quantile(plain.reals { 70, 45 }, 0.3, 2)
    check_quantile(plain.reals { 3, 1500 }, 0.3, 2)
    check_quantile(plain.reals { 17001 }, 0.5, 1)
  end)

  it("find the distinct elements of a long line, some of whose bytes never vary", function()
    local x = plain.array({ 9000 }, "i16", function(i) return math.random(i > 5000 and -90 or 1, 200) end)
    same(distinct(x:totable()), x:unique())
  end)

  it("search short and long lines that end in NaN", function()
    local values = plain.reals { 110, 10 }
    values[3][4] = plain.NAN
    for _, length in ipairs { 0, 64, 4100 } do
      local items = gpu.cat { plain.reals { length }, values[3]:slice(1, 1, length) }
      check_search(items:sort(), length > 64 and values:slice(1, 1, 30) or values:transpose())
    end
  end)

  it("pool and resize images of several tiles", function()
    check_max_pool(plain.small({ 2, 19, 37, 8 }, "bf16"), 3, 2, 1)
    check_resize(plain.reals { 2, 9, 30, 3 }, 13, 70, "linear")
  end)
end)

plain.on_cpu("the library's kernels", function()
  it("select from short lines as a GPU does, for any dtype and strides", function()
    local function check(x, k)
      local sorted, length = x:sort(2), x.shape[2]
      local kth, above, last = require("gpu.arrays.selecting").kth(x, k)
      same(sorted:slice(2, k, k), kth)
      same(sorted:slice(2, -1), last)
      if k < length then same(sorted:slice(2, k + 1, k + 1), above) end
    end
    for _, dtype in ipairs { "i8", "u32", "i64", "bf16", "f64" } do
      for _, x in ipairs(plain.views({ 3, 7, 2 }, dtype)) do
        check(x, 3)
      end
    end
    for _, shape in ipairs { { 130, 1, 1 }, { 2, 32, 131 }, { 70, 33, 1 }, { 5, 1000, 1 } } do
      local x = plain.reals(shape)
      x[1][1][1], x[2][1][1] = plain.NAN, math.huge
      check(x, shape[2] // 2 + 1)
    end
  end)

  it("select quantiles of any dtype and strides", function()
    for _, dtype in ipairs(plain.DTYPES) do
      for _, x in ipairs(plain.views({ 17, 40 }, dtype)) do
        check_quantile(x, 0.37, 2)
        check_quantile(x, 0.5, 1)
      end
      check_quantile(plain.small({ 2, 1100, 2 }, dtype), 0.37, 2)
      check_quantile(plain.small({ 17000, 2 }, dtype), 0.11, 1)
    end
  end)

  it("select among infinities, NaN and the limits of integers", function()
    for _, length in ipairs { 5, 1100, 20000 } do
      local x = plain.reals({ 3, length }, "f64")
      x[1][2], x[2][1], x[2][3], x[2][4] = plain.NAN, math.huge, math.huge, -math.huge
      local limits = plain.array({ length }, "i64", function(i) return i > 2 and math.maxinteger or math.mininteger end)
      for _, q in ipairs { 0, 0.1, 0.5, 0.99999, 1 } do
        check_quantile(x, q, 2)
        check_quantile(limits, q, 1)
      end
    end
  end)

  it("sort for many quantiles", function()
    local x, qs = plain.reals { 2, 5000, 2 }, { 0, 0.2, 0.4, 0.9, 1 }
    local got = x:quantile(qs, 2)
    for k, q in ipairs(qs) do
      same(plain.along(x, 2, quantile_of(q)), got[k], 1e-6)
    end
  end)

  it("search lines of every short length", function()
    for length = 0, 17 do
      check_search(plain.small({ length }, "i32"):sort(), gpu.arange(-5, 5))
    end
  end)

  it("pool and resize any strides and dtypes", function()
    for _, dtype in ipairs { "f32", "f64", "i8", "u64" } do
      for _, x in ipairs(plain.views({ 2, 9, 21, 3 }, dtype)) do
        check_max_pool(x, 3, 2, 1)
        check_avg_pool(x, 7, 1, 3)
        check_resize(x, 4, 50, "linear")
        check_resize(x, 20, 8, "nearest")
      end
    end
    same(
      { true, true, false },
      gpu.array({ { true }, { false }, { false } }):max_pool({ 3 }, { stride = 1, padding = 1 })
    )
    check_resize(plain.reals { 1, 1, 70000, 1 }, 1, 40000, "linear")
    assert.same({ 0, 2, 2, 3 }, gpu.empty({ 0, 4, 4, 3 }):max_pool(3, { stride = 2, padding = 1 }).shape)
  end)
end)

support.each_gpu("the distinct elements of a long array", function()
  local LENGTH = 66000
  local function check(dtype, any, special)
    local x = plain.array({ LENGTH }, dtype, function(i) return i == LENGTH and special or any() end)
    local want, got = distinct(x:totable()), x:unique()
    assert.equal(dtype, got.dtype)
    same(want, got)
  end

  it("are found among floats, and among integers at the limits", function()
    check("f32", function() return math.random(-900, 2000) * 0.37 + 1000 end, -math.huge)
    check("i64", function() return math.mininteger + math.random(0, 99) end)
    check("i64", function() return math.maxinteger - math.random(0, 99) end)
  end)

  it("are found where one element suits no bitmap", function()
    local zeros = gpu.full(LENGTH, -0.0, "f32")
    same({ -math.huge }, 1 / zeros:unique())
    zeros[7] = plain.NAN
    same({ 0, plain.NAN }, zeros:unique())
  end)
end)

-- Only a GPU's long arrays go by a bitmap, but its kernels run anywhere.
plain.on_cpu("a bitmap of keys", function()
  local mapped = require "gpu.library.distinct"
  local function drawn(dtype, any, last)
    return plain.array({ 2500 }, dtype, function(i) return i == 2500 and last or any() end)
  end
  local function check(x) same(distinct(x:totable()), mapped(x, false)) end
  local function stamp() return 1700000001 + math.random(-5000, 5000) end

  it("gives the distinct elements of any dtype and stride", function()
    for _, dtype in ipairs { "i8", "u16", "i32", "u64", "bf16", "f8e4m3", "f64" } do
      check(drawn(dtype, function() return math.random(dtype:find "u" and 0 or -99, 99) end):flip(1))
    end
    same({ false, true }, mapped(gpu.array { true, false, true }, false))
    check(drawn("i32", function() return math.random(65500, 65600) end, -0x80000000))
    check(drawn("u32", function() return math.random(0, 9) end, 0xFFFFFFFF))
    check(gpu.arange(70000, 1, -1, "i32"))
    check(drawn("f64", stamp))
    check(drawn("i64", stamp, 1 << 30))
  end)

  it("merges NaNs, or leaves them to a sort", function()
    for _, dtype in ipairs { "f32", "f64" } do
      local x = gpu.array({ plain.NAN, 2.5, -plain.NAN, math.huge, 2.5 }, { dtype = dtype })
      same({ 2.5, math.huge, plain.NAN }, mapped(x, false))
      assert.is_nil(mapped(x, true))
    end
  end)

  it("refuses what its keys cannot hold, and keys that lie far apart", function()
    for _, last in ipairs { 1700000001.5, plain.NAN, 1e10, -0.0 } do
      assert.is_nil(mapped(drawn("f64", stamp, last), false))
    end
    assert.is_nil(mapped(drawn("f64", function() return 0.5 end, 0.1), false))
    assert.is_nil(mapped(gpu.array({ math.maxinteger, math.mininteger }, { dtype = "i64" }), false))
    assert.is_nil(mapped(gpu.array({ math.mininteger, math.maxinteger }, { dtype = "i64" }), false))
    assert.is_nil(mapped(drawn("i64", stamp, 1 << 40), false))
    assert.is_nil(mapped(drawn("i32", function() return math.random(-1 << 31, 0) end), false))
    assert.is_nil(mapped((gpu.arange(9000) << 16):astype "i32", false))
  end)
end)

support.each_device("the kernels for large images", function()
  take_every_size()

  it("pool and resize three channels", function()
    local x = plain.reals({ 3, 19, 37, 3 }):flip(3)
    check_max_pool(x, 3, 2, 1)
    check_avg_pool(x, 3, 2, 0)
    check_resize(x, 13, 70, "linear")
  end)
end)

plain.on_cpu("the kernels for large images", function()
  take_every_size()

  it("pool and resize any strides, dtypes and ranks", function()
    for dtype, channels in pairs { f32 = 1, f64 = 5, i8 = 3, u64 = 3 } do
      for _, x in ipairs(plain.views({ 2, 9, 21, channels }, dtype)) do
        check_max_pool(x, 3, 2, 1)
        check_avg_pool(x, 7, 1, 3)
        check_resize(x, 4, 50, "linear")
        check_resize(x, 20, 8, "nearest")
      end
    end
    local line = plain.reals { 1500, 3 }
    same(plain.along(line, 1, pooled(3, 1, 1, math.max, -math.huge)), line:max_pool({ 3 }, { stride = 1, padding = 1 }))
    same(plain.along(line, 1, resized(700, "linear")), line:resize { 700 }, 1e-5)
    check_resize(plain.reals { 1, 1, 70000, 1 }, 1, 40000, "linear")
  end)
end)

support.each_gpu("the variance of a large array", function()
  it("loses no digits to a large mean, or to a first element that lies far out", function()
    local x = gpu.full({ 2, 1 << 19 }, 1e7)
    x[1][5], x[2][1] = 1e7 + 1, 0
    local share = (x.shape[2] - 1) / x.shape[2] ^ 2
    for _, got in ipairs { plain.flat(x:var(2)), plain.flat(x:transpose():var(1)) } do
      same({ 1, 1 }, { got[1] / share, got[2] / (1e14 * share) }, 1e-6)
    end
  end)
end)

support.each_device("the variance of huge f32 elements one place apart", function()
  it("is right where only the square of their distances' sum overflows, and infinite where it does itself", function()
    local function alternating(exponent)
      return ((gpu.arange(1 << 16) % 2):astype "f32" * 2.0 ^ (exponent - 23) + 2.0 ^ exponent):var()
    end
    assert.near(1, alternating(74) / 2.0 ^ 100, 1e-3)
    assert.equal(math.huge, alternating(100))
  end)
end)
