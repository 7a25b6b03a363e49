-- Reductions, scans and sorting.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"

local NAN, along, flat, same, fails, number = plain.NAN, plain.along, plain.flat, plain.same, plain.fails, plain.number

local function running(f, total)
  return function(line)
    local totals, so_far = {}, total
    for i, value in ipairs(line) do
      so_far = f(so_far, number(value))
      totals[i] = so_far
    end
    return totals, so_far
  end
end
local cumsum, cumprod = running(function(a, b) return a + b end, 0), running(function(a, b) return a * b end, 1)

local function best(sign)
  return function(line)
    local at = 1
    for i, value in ipairs(line) do
      if line[at] == line[at] and (value ~= value or sign * number(value) > sign * number(line[at])) then at = i end
    end
    return at
  end
end
local argmax, argmin = best(1), best(-1)

local function nonzero(line)
  return select(2, running(function(n, value) return n + (value ~= 0 and 1 or 0) end, 0)(line))
end

local REDUCTIONS = {
  sum = function(line) return select(2, cumsum(line)) end,
  mean = function(line) return select(2, cumsum(line)) / #line end,
  argmax = argmax,
  argmin = argmin,
  max = function(line) return line[argmax(line)] end,
  min = function(line) return line[argmin(line)] end,
  any = function(line) return nonzero(line) > 0 end,
  all = function(line) return nonzero(line) == #line end,
}

local function check_reduction(name, x, axis)
  local what = ("%s of %s {%s} along %s"):format(name, x.dtype, table.concat(x.shape, ", "), axis)
  local f, tolerance = REDUCTIONS[name], name == "mean" and 1e-6 or nil
  if not axis then return same(f(flat(x)), x[name](x), tolerance, what) end
  same(along(x, axis, function(line) return { f(line) } end), x[name](x, axis), tolerance, what)
end

local function reversed(list)
  local result = {}
  for i = 1, #list do
    result[i] = list[#list + 1 - i]
  end
  return result
end

local function check_order(x, axis, descending, k)
  local function places(line)
    local order = {}
    for i in ipairs(line) do
      order[i] = i
    end
    table.sort(order, function(i, j)
      local a, b = number(line[descending and j or i]), number(line[descending and i or j])
      if a == b or a ~= a and b ~= b then return i < j end
      return b ~= b or a < b
    end)
    return table.move(order, 1, k or #order, 1, {})
  end
  local function values(line)
    local order = places(line)
    for i, place in ipairs(order) do
      order[i] = line[place]
    end
    return order
  end
  local what = ("%s {%s} along %d"):format(x.dtype, table.concat(x.shape, ", "), axis)
  local got, indices
  if k then
    got, indices = x:topk(k, axis)
  else
    got, indices = x:sort(axis, { descending = descending })
  end
  assert.same({ x.dtype, "i64" }, { got.dtype, indices.dtype })
  same(along(x, axis, places), indices, nil, what)
  same(along(x, axis, values), got, nil, what)
end

local SPECIAL = { 0.0, -0.0, 1.5, -1.5, math.huge, -math.huge, NAN, -NAN }
local function special(shape, dtype)
  return plain.array(shape, dtype, function() return SPECIAL[math.random(#SPECIAL)] end)
end

-- Composes x -> a * x + b, so the order matters.
local function affine(a1, b1, a2, b2) return a1 * a2, b1 * a2 + b2 end
local function check_affine_scan(shape, axis)
  local a = plain.array(shape, "i64", function() return 2 * math.random(0, 2) - 1 end)
  local b = plain.small(shape, "i64")
  local factors, line = along(a, axis, function(values) return values end), 0
  local places = plain.array(shape, "i64", function(i) return i end)
  local terms = flat(b)
  local want = along(places, axis, function(at)
    local x, states = 0, {}
    for i, place in ipairs(at) do
      x = x * factors[place] + terms[place]
      states[i] = x
    end
    line = line + 1
    return states
  end)
  assert.is_true(line > 0)
  same(want, (select(2, gpu.scan({ a, b }, axis, affine, { 1, 0 }))))
end

local SHAPES =
  { { 1 }, { 5 }, { 20000 }, { 3, 4 }, { 700, 3 }, { 2, 9000 }, { 300, 70 }, { 5, 33, 6 }, { 2, 3, 1, 4, 5 } }

plain.on_cpu("reductions of arrays", function()
  it("take every dtype", function()
    for _, dtype in ipairs(plain.DTYPES) do
      local x = plain.small({ 7, 19 }, dtype)
      for name in pairs(REDUCTIONS) do
        check_reduction(name, x, 1)
        check_reduction(name, x)
      end
      local float = dtype:find "f"
      local total = (dtype == "f64" or dtype == "u64") and dtype or float and "f32" or "i64"
      assert.same(
        { total, total, dtype, "i64" },
        { x:sum(1).dtype, x:prod(1).dtype, x:max(1).dtype, x:argmin(1).dtype }
      )
      assert.equal(dtype == "f64" and "f64" or "f32", x:mean(1).dtype)
    end
  end)

  it("take any shape and strides", function()
    for _, shape in ipairs(SHAPES) do
      for _, x in ipairs(plain.views(shape, "f32")) do
        for axis = 0, #shape do
          check_reduction("sum", x, axis > 0 and axis or nil)
          check_reduction("argmax", x, axis > 0 and axis or nil)
        end
      end
    end
  end)

  it("pass NaN on, and keep infinities and the integers' limits", function()
    for _, dtype in ipairs { "f16", "f32", "f64" } do
      for _, name in ipairs { "min", "max", "argmin", "argmax", "sum", "any", "all" } do
        check_reduction(name, special({ 200, 3 }, dtype), 2)
      end
    end
    local infinite = gpu.frombytes("\x7c\x7c\x7c", 3, "f8e5m2")
    assert.same({ 1, math.huge, -math.huge }, { infinite:argmin(), infinite:min(), (-infinite):max() })
    local low, high = gpu.full(3, math.mininteger, "i64"), gpu.full(3, math.maxinteger, "i64")
    assert.same({ math.mininteger, 1, math.maxinteger, 1 }, { low:max(), low:argmax(), high:min(), high:argmin() })
    assert.same({ math.maxinteger - 2, 2 ^ 63 }, { high:sum(), high:mean() })
    local unsigned = gpu.array({ 5, -1, 7 }, "u64")
    assert.same({ -1, 5, 2 }, { unsigned:max(), unsigned:min(), unsigned:argmax() })
    assert.equal(3 * 0x7FFFFFFF, gpu.full(3, 0x7FFFFFFF, "i32"):sum())
    assert.equal(1 << 40, gpu.full(40, 2, "u8"):prod())
  end)

  it(
    "do not lose small elements in a large sum",
    function() same(0.1 * 2 ^ 26, gpu.full({}, 0.1):broadcast(1 << 26):sum(), 1e-6) end
  )

  it("keep or drop axes, take several, and write to out=", function()
    local x = gpu.arange(24, "f32"):reshape { 2, 3, 4 }
    assert.same({ { 2, 1, 4 }, { 2, 3 } }, { x:sum(2).shape, x:sum(-1, { keep = false }).shape })
    assert.same({ { { 300 } } }, x:sum({ keep = true }):totable())
    assert.same({ 68, 100, 132 }, x:sum({ 3, 1 }, { keep = false }):totable())
    for _, out in ipairs { gpu.empty {}, gpu.empty(1, "f64") } do
      assert.equal(out, x:sum { out = out })
      same(300, out)
    end
    same({ 14, 16, 18, 20, 22, 24, 26, 28, 30, 32, 34, 36 }, x:sum(1, { out = x:slice(1, 2, 2) }))
    fails("out has the shape {3}, and the result has {2, 1, 4}", function() x:sum(2, { out = gpu.empty(3) }) end)
    fails("axes count from 1", function() x:sum(0) end)
    fails("axis 3 is named twice", function() x:sum { 3, -1 } end)
    fails("must be an array", function() gpu.sum { 1, 2 } end)
  end)

  it("take rank 0 and empty arrays", function()
    assert.same({ 3, 3, 1 }, { gpu.array(3):sum(), gpu.array(3):max(), gpu.array(3):argmax() })
    local empty = gpu.empty { 0, 2 }
    same({ 0, 1, NAN, false, true }, { empty:sum(), empty:prod(), empty:mean(), empty:any(), empty:all() })
    assert.same({ { { 0, 0 } }, { 0, 1 } }, { empty:sum(1):totable(), empty:max(2).shape })
    fails("no element to choose from", function() empty:argmax(1) end)
  end)

  it("take the user's function", function()
    local x = plain.small({ 3, 20000 }, "u8")
    local function larger(a, b) return a > b and a or b end
    same(along(x, 2, function(line) return { REDUCTIONS.max(line) } end), x:reduce(2, larger, 0))
    local function both(a, b, c, d) return a + c, math.min(b, d) end
    assert.same(
      { 21, 10 },
      { gpu.reduce({ gpu.array { { 1, 2, 3 }, { 4, 5, 6 } }, gpu.array { 30, 10, 20 } }, nil, both, { 0, math.huge }) }
    )
    assert.equal("f16", gpu.ones(3, "f16"):reduce(1, larger, 0).dtype)
    fails("expected a function", function() x:reduce(1, 0, 0) end)
    fails("an identity for each", function() gpu.reduce({ x, x }, 1, both, 0) end)
  end)
end)

plain.on_cpu("scans of arrays", function()
  it("take every dtype, shape and strides", function()
    for _, dtype in ipairs(plain.DTYPES) do
      local x = plain.small({ 3, 9 }, dtype)
      same(along(x, 2, cumsum), x:cumsum(2), nil, dtype)
      same(along(x, 1, cumprod), x:cumprod(1), nil, dtype)
    end
    for _, shape in ipairs(SHAPES) do
      for _, x in ipairs(plain.views(shape, "f32")) do
        same(cumsum(flat(x)), x:cumsum())
        for axis = 1, #shape do
          same(along(x, axis, cumsum), x:cumsum(axis))
          local backwards = along(x, axis, function(line) return reversed((cumsum(reversed(line)))) end)
          same(backwards, x:cumsum(axis, { reverse = true }))
        end
      end
    end
  end)

  it("run through many groups of tiles", function()
    local n = 5000000
    assert.is_true(gpu.ones(n, "u8"):cumsum(1):eq(gpu.arange(n)):all())
    check_affine_scan({ 30000 }, 1)
    check_affine_scan({ 2, 1100, 70 }, 2)
  end)

  it("take empty arrays, NaN and out=", function()
    assert.same({ 2, 0 }, gpu.empty({ 2, 0 }):cumsum(2).shape)
    same({ 1, math.huge, NAN, NAN }, gpu.array({ 1, math.huge, -math.huge, 1 }):cumsum(1))
    local x = gpu.ones(20000)
    assert.equal(x, x:flip(1):cumsum { out = x })
    same(gpu.arange(20000):totable(), x)
  end)
end)

plain.on_cpu("sorting arrays", function()
  it("is stable, for every dtype", function()
    for _, dtype in ipairs(plain.DTYPES) do
      for _, length in ipairs { 50, 5000 } do
        check_order(plain.small({ length }, dtype), 1, false)
        check_order(plain.small({ length }, dtype), 1, true)
      end
    end
  end)

  it("puts NaN last, takes the zeros as equal, and uses every bit", function()
    for _, length in ipairs { 60, 9000 } do
      for _, dtype in ipairs { "bf16", "f32", "f64" } do
        check_order(special({ length }, dtype), 1, dtype == "f32")
        check_order(plain.reals({ length }, dtype), 1, false)
      end
      local limits = { math.mininteger, math.maxinteger }
      check_order(plain.array({ length }, "i64", function(i) return limits[i % 9] or math.random(0) end), 1, false)
    end
    same({ 1, math.maxinteger, -1 }, (gpu.array({ -1, 1, math.maxinteger }, "u64"):sort()))
    same({ math.huge, -math.huge, math.huge }, 1 / gpu.array({ 0.0, -0.0, 0.0 }):sort())
  end)

  it("takes any shape and strides", function()
    for _, shape in ipairs { { 1 }, { 4096 }, { 4097 }, { 70, 3 }, { 2, 4200, 2 } } do
      for _, x in ipairs(plain.views(shape, "i16")) do
        check_order(x, math.min(2, #shape), false)
      end
    end
    check_order(plain.small({ 70, 3 }, "i16"), 1, false)
    assert.same({ 2, 0 }, gpu.empty({ 2, 0 }):sort().shape)
  end)

  it("selects the top k of long lines, with ties, for keys of every width", function()
    for _, dtype in ipairs { "bool", "u8", "bf16", "i32", "f64" } do
      check_order(plain.small({ 2, 9000 }, dtype), 2, true, 1500)
    end
    check_order(special({ 12000, 2 }, "f32"), 1, true, 5000)
    check_order(plain.array({ 20000 }, "i64", function() return math.random(0) end), 1, true, 4500)
    check_order(plain.reals { 30, 9000 }, 2, true, 1)
  end)

  it("finds the top k", function()
    for _, case in ipairs {
      { 9, 9 },
      { 9, 1 },
      { 1025, 5 },
      { 9000, 200 },
      { 9000, 1000 },
      { 3000, 2000 },
      { 9000, 2000 },
    } do
      check_order(plain.array({ 2, case[1] }, "f32", function() return math.random(999) end), 2, true, case[2])
    end
    check_order(special({ 3000, 2 }, "f64"), 1, true, 7)
    local x, outs = gpu.array { 1, 3, 2 }, { gpu.empty(2), gpu.empty(2, "i32") }
    x:topk(2, { out = outs })
    same({ 3, 2, 2, 3 }, { outs[1]:totable(), outs[2]:totable() })
    assert.equal(0, #x:topk(0))
    fails("k must be from 0 to 3", function() x:topk(4) end)
    fails("k must be an integer", function() x:topk() end)
  end)
end)

support.each_device("operations along an axis", function()
  it("reduce in several passes", function()
    check_reduction("sum", plain.small({ 40000 }, "f32"))
    check_reduction("argmax", special({ 300, 70 }, "f32"), 1)
  end)

  it("scan along chains of tiles", function()
    local x = plain.small({ 30000 }, "f32")
    same(cumsum(flat(x)), x:cumsum(1))
    check_affine_scan({ 1100, 40 }, 1)
  end)

  it("sort within tiles and across them", function()
    check_order(special({ 5, 13 }, "f32"), 2, true)
    check_order(plain.reals({ 9000 }, "bf16"), 1, false)
    check_order(plain.reals({ 2, 1000 }, "f64"), 2, false)
  end)

  it("sort by whichever bytes the keys differ in", function()
    local kinds = {
      function() return 7 end,
      function() return math.random(-100, 100) end,
      function() return math.random(0, 255) << 24 end,
      function() return math.random(0, 3) << 56 | math.random(0, 255) << 32 | math.random(0, 255) << 8 end,
      function(i) return i == 4100 and math.mininteger or math.random(0, 1) end,
      function() return math.random(0) end,
    }
    local x = plain.array(
      { #kinds, 4100 },
      "i64",
      function(i) return kinds[(i - 1) // 4100 + 1]((i - 1) % 4100 + 1) end
    )
    check_order(x, 2, false)
  end)

  it("sort lines of many tiles", function()
    check_order(plain.array({ 18 * 4096 + 5 }, "bf16", function() return math.random(-999, 999) end), 1, false)
    if support.standin then return end -- which has few multiprocessors, so that those were many
    local x = gpu.randint(-1 << 20, 1 << 20, 3000001, "i32")
    local values, places = x:sort()
    local function steps(y) return y:slice(1, 2) - y:slice(1, 1, -2) end
    assert.is_true(gpu.where(steps(values):eq(0), steps(places), steps(values)):gt(0):all())
    assert.is_true(x:take(places):eq(values):all())
  end)

  it("select the top k", function()
    check_order(plain.array({ 9000 }, "i16", function() return math.random(-300, 300) end), 1, true, 1100)
  end)
end)
