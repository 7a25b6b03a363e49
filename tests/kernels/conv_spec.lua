local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"

local flat, same, fails, small = plain.flat, plain.same, plain.fails, plain.small

local function for_axis(option, axis, default)
  if type(option) == "table" then return option[axis] end
  return option or default
end

-- The definition, in plain Lua, for an x with a batch axis. Gives the flat result and its shape.
local function convolved(x, weights, options)
  local X, W, shape, sides = flat(x), flat(weights), x.shape, weights.shape
  local rank, filters, channels = #sides - 2, sides[1], sides[#sides]
  local result, lengths, taps = {}, { shape[1] }, 1
  local places = {} -- for each result, the pixel under each tap, from 0, or false
  for n = 1, shape[1] do
    places[n] = { n - 1 }
  end
  for axis = 1, rank do
    local stride, dilation = for_axis(options.stride, axis, 1), for_axis(options.dilation, axis, 1)
    local padding, extent, side = for_axis(options.padding, axis, 0), shape[axis + 1], sides[axis + 1]
    local before, after = for_axis(padding, 1), for_axis(padding, 2)
    local length, longer = (extent + before + after - (side - 1) * dilation - 1) // stride + 1, {}
    for _, pixels in ipairs(places) do
      for i = 0, length - 1 do
        local under = {}
        for tap = 0, taps * side - 1 do
          local pixel, at = pixels[tap // side + 1], i * stride + tap % side * dilation - before
          under[tap + 1] = pixel and at >= 0 and at < extent and pixel * extent + at
        end
        longer[#longer + 1] = under
      end
    end
    places, taps, lengths[axis + 1] = longer, taps * side, length
  end
  for _, pixels in ipairs(places) do
    for filter = 0, filters - 1 do
      local sum, first = 0, filter // (filters // (options.groups or 1)) * channels
      for tap, pixel in ipairs(pixels) do
        local from, weight = pixel and pixel * shape[#shape] + first, (filter * taps + tap - 1) * channels
        for c = 1, pixel and channels or 0 do
          sum = sum + plain.number(X[from + c]) * plain.number(W[weight + c])
        end
      end
      result[#result + 1] = sum
    end
  end
  lengths[rank + 2] = filters
  return result, lengths
end

-- Sums of small whole numbers are exact in f32, whatever their order.
local function check(x, weights, options)
  local want, shape = convolved(x, weights, options)
  options.out = gpu.full(shape, 0 / 0, x.dtype == "f64" and "f64" or "f32")
  same(want, gpu.conv(x, weights, options), 0, table.concat(x.shape, "x") .. " by " .. table.concat(weights.shape, "x"))
end

local function check_shapes(dtype, shape, sides, options) check(small(shape, dtype), small(sides, dtype), options) end

-- A layer of a residual network, whose epilogue has an operand for each channel, element and image.
local function check_layer(dtype, shape, sides, options, in_place)
  local x, weights = small(shape, dtype), small(sides, dtype)
  local want, lengths = convolved(x, weights, options)
  local bias, residual, scales = small({ sides[1] }, "f32"), small(lengths, "f32"), small({ #x, 1, 1, 1 }, "f32")
  local B, R, S = flat(bias), flat(residual), flat(scales)
  for i, sum in ipairs(want) do
    want[i] = math.max(sum + B[(i - 1) % #B + 1] + R[i], 0) * (in_place and 2 or S[(i - 1) // (#want // #S) + 1])
  end
  local got
  local launches = gpu.explain(function()
    got = (gpu.conv(x, weights, options) + bias + residual):relu()
    got = in_place and residual:copy(got * 2) or got * scales
    return got
  end)
  assert.equal(1, #launches, tostring(launches))
  same(want, got, dtype == "bf16" and 2 ^ -5 or 0)
end

support.each_device("gpu.conv", function()
  before_each(function() math.randomseed(16) end)

  it(
    "multiplies shifted boxes, with ragged sides and channels",
    function() check_shapes("bf16", { 3, 6, 7, 72 }, { 40, 3, 3, 72 }, { padding = 1 }) end
  )

  it("takes strides that divide the sides, and those that do not", function()
    check_shapes("bf16", { 2, 8, 6, 32 }, { 16, 3, 3, 32 }, { stride = 2, padding = 1 })
    check_shapes("f16", { 2, 7, 9, 24 }, { 9, 2, 3, 24 }, { stride = { 3, 2 }, padding = 2, dilation = { 2, 1 } })
  end)

  it("folds the taps of an image with few channels, and keeps a NaN to its windows", function()
    local x = small({ 2, 12, 21, 3 }, "bf16")
    x[2][5][10][2] = 0 / 0
    check(x, small({ 16, 7, 7, 3 }, "bf16"), { stride = 2, padding = 3 })
  end)

  it("keeps groups apart", function()
    check_shapes("bf16", { 2, 5, 6, 48 }, { 24, 3, 3, 16 }, { groups = 3, padding = 1 })
    check_shapes("bf16", { 2, 9, 11, 24 }, { 24, 3, 3, 1 }, { groups = 24, padding = 1, stride = 2 })
  end)

  it("joins the elementwise work after it", function()
    check_layer("f16", { 2, 5, 5, 16 }, { 24, 3, 3, 16 }, { padding = 1 })
    check_layer("f32", { 2, 5, 9, 8 }, { 8, 3, 3, 1 }, { padding = 1, groups = 8 }, true)
  end)
end)

plain.on_cpu("gpu.conv", function()
  before_each(function() math.randomseed(61) end)

  it("agrees with the definition for random shapes and options", function()
    local random = math.random
    local function one_of(...) return (select(random(select("#", ...)), ...)) end
    for _ = 1, 150 do
      local groups, channels = one_of(1, 1, 1, 2, 5), one_of(1, 1, 3, 16, 20)
      local shape, sides = { random(3) }, { groups * one_of(1, 2, 19) }
      local options, rank = { groups = groups, stride = {}, dilation = {}, padding = {} }, random(3)
      for axis = 1, rank do
        local side, dilation, before, after = random(5 - rank), one_of(1, 1, 2), one_of(0, 0, 1, 3), one_of(0, 0, 1, 2)
        options.stride[axis], options.dilation[axis] = one_of(1, 1, 2, 3), dilation
        options.padding[axis], sides[axis + 1] = { before, after }, side
        shape[axis + 1] = math.max((side - 1) * dilation - before - after, 0) + random(rank == 3 and 2 or 12 // rank)
      end
      shape[rank + 2], sides[rank + 2] = groups * channels, channels
      check_shapes(one_of("f32", "bf16", "f64"), shape, sides, options)
    end
  end)

  it("takes any strides", function()
    for _, case in ipairs { { 16, 3, 1 }, { 16, 1, 1 }, { 2, 3, 1 }, { 1, 3, 4 }, { 2, 2, 2 } } do
      local channels, side, groups = table.unpack(case)
      local filters = plain.views({ 4, side, side, channels }, "f32")
      for n, x in ipairs(plain.views({ 2, 4, 6, groups * channels }, "f32")) do
        check(x, filters[n], { groups = groups, stride = n % 2 + 1, padding = side // 2 })
      end
    end
  end)

  it("runs long filters, and tiles that come in several steps and columns", function()
    check_shapes("f32", { 1, 700, 1 }, { 1, 101, 1 }, { padding = 50 })
    check_shapes("f32", { 1, 40, 300 }, { 150, 2, 300 }, {})
  end)

  it("joins an epilogue to every kind of convolution", function()
    for _, in_place in ipairs { false, true } do
      check_layer("f32", { 2, 4, 6, 20 }, { 6, 1, 1, 20 }, {}, in_place)
      check_layer("f32", { 2, 4, 6, 20 }, { 6, 1, 1, 20 }, { stride = 2 }, in_place)
      check_layer("f32", { 2, 4, 6, 3 }, { 6, 3, 3, 3 }, { stride = 2, padding = 1 }, in_place)
      check_layer("f32", { 2, 4, 6, 6 }, { 6, 3, 3, 2 }, { groups = 3 }, in_place)
      check_layer("f32", { 2, 4, 6, 3 }, { 6, 3, 3, 1 }, { groups = 3 }, in_place)
      check_layer("f32", { 2, 4, 6, 0 }, { 6, 3, 3, 0 }, {}, in_place)
    end
  end)

  it("may write over its input, fused or not", function()
    local weights = small({ 16, 3, 16 }, "f32")
    local function in_place(x) return x:copy(gpu.conv(x, weights, { padding = 1 }) + 0) end
    local function by_out(x) return gpu.conv(x, weights, { padding = 1, out = x }) end
    for _, f in ipairs { gpu.fuse(in_place), by_out, gpu.fuse(by_out) } do
      local x = small({ 1, 300, 16 }, "f32")
      same(convolved(x, weights, { padding = 1 }), f(x), 0)
    end
  end)

  it("tells apart the options of fused calls", function()
    local x, weights = small({ 1, 9, 2 }, "f32"), small({ 2, 3, 2 }, "f32")
    local layer = gpu.fuse(function(options) return gpu.conv(x, weights, options) + 0 end)
    for before = 0, 2 do
      local options = { padding = { { before, 2 - before } } }
      same(convolved(x, weights, options), layer(options), 0)
    end
  end)

  it('takes an image with no batch axis, and pads to the "same" size', function()
    local x, weights = small({ 1, 7, 8, 2 }, "f32"), small({ 3, 4, 3, 2 }, "f32")
    local got = x[1]:conv(weights, { padding = "same", stride = { 1, 2 } })
    assert.same({ 7, 4, 3 }, got.shape)
    same(convolved(x, weights, { padding = { { 1, 2 }, { 0, 1 } }, stride = { 1, 2 } }), got, 0)
  end)

  it("gives the dtypes of gpu.matmul, and exact integers", function()
    for _, case in ipairs { "bf16 bf16", "u8 f16", "f16 bf16", "f8e4m3 f8e4m3", "i8 u8", "bool bool", "u64 u64" } do
      local left, right = case:match "(%S+) (%S+)"
      for _, sides in ipairs { { 2, 2, 2 }, { 2, 1, 2 }, { 2, 2, 1 } } do
        local x, weights, options = small({ 1, 5, 2 }, left), small(sides, right), { groups = 3 - sides[3] }
        local got = gpu.conv(x, weights, options)
        assert.equal(gpu.matmul(x[1][1], weights[1][1]:slice(1, 1, 1):broadcast(2)).dtype, got.dtype)
        same(convolved(x, weights, options), got, 0, case)
      end
    end
    local least = gpu.full({ 1, 3, 2 }, -(1 << 31), "i32")
    local sum = gpu.conv(least, gpu.full({ 1, 3, 2 }, (1 << 29) + 1, "i32"))
    assert.same({ { { -6 * (1 << 31) * ((1 << 29) + 1) } } }, sum:totable())
  end)

  it("gives nothing or zeros for empty operands", function()
    assert.same({ 0, 3, 4 }, gpu.conv(gpu.zeros { 0, 5, 2 }, gpu.ones { 4, 3, 2 }).shape)
    assert.same({ 2, 3, 0 }, gpu.conv(gpu.zeros { 2, 5, 2 }, gpu.ones { 0, 3, 2 }).shape)
    check_shapes("f32", { 2, 5, 0 }, { 4, 3, 0 }, {})
    check_shapes("f32", { 2, 0, 2 }, { 4, 3, 2 }, { padding = 2 })
    for stride = 1, 3 do
      local options = { padding = "same", stride = stride }
      assert.same({ 2, 0, 4 }, gpu.conv(gpu.zeros { 2, 0, 2 }, gpu.ones { 4, 2, 2 }, options).shape)
    end
  end)

  it("stores no padding that its strides pass over", function()
    local options = { stride = 1 << 30, padding = 1 << 30 }
    local result = gpu.conv(gpu.ones { 64, 2, 2 }, gpu.array { { { 1, 2 }, { 30, 40 } } }, options)
    assert.same({ { 0 }, { 73 }, { 0 } }, result[64]:totable())
  end)

  it("says what is wrong with its arguments", function()
    local x, weights = gpu.zeros { 1, 8, 8, 4 }, gpu.zeros { 6, 3, 3, 4 }
    local function refuses(pattern, ...)
      local arguments = { ... }
      fails(pattern, function() gpu.conv(table.unpack(arguments)) end)
    end
    refuses("channels come last in both", x:permute { 1, 4, 2, 3 }, weights)
    refuses("with 1 to 3 sides", x, gpu.zeros { 3, 3 })
    refuses("need {batch, height, width, channels}", x[1][1], weights)
    refuses("6 output channels do not divide into 4 groups", x, gpu.zeros { 6, 3, 3, 1 }, { groups = 4 })
    refuses("span 9 along spatial axis 2", x, weights, { dilation = { 1, 4 } })
    refuses("the stride must be from 1", x, weights, { stride = 0 })
    refuses("a list of 2, and not of 3", x, weights, { padding = { 1, 1, 1 } })
    refuses('zeros or "same"', x, weights, { padding = "valid" })
    refuses("a side of the weights", x, gpu.zeros { 6, 0, 3, 4 })
    refuses("a bias is added", x, weights, gpu.zeros(6))
    fails("options go in one table", function() gpu.conv(x, weights, nil, 2) end)
    refuses("out has the shape", x, weights, { out = x })
    refuses("the weights must be an array", x, { 1 })
  end)
end)
