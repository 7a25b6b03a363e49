local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"
local each = require("tile.harness").map

local NAN, along, flat, same, fails = plain.NAN, plain.along, plain.flat, plain.same, plain.fails

local function total(line, f)
  local sum = 0
  for i, value in ipairs(line) do
    sum = sum + f(value, i)
  end
  return sum
end

local function check_softmax(x, tolerance)
  local want = along(x, x.ndim, function(row)
    local greatest = -math.huge
    for _, value in ipairs(row) do
      greatest = math.max(greatest, value)
    end
    local sum = total(row, function(value) return math.exp(value - greatest) end)
    return each(row, function(value) return #row * math.exp(value - greatest) / sum end)
  end)
  local width = x.shape[x.ndim]
  same(want, each(flat(x:softmax()), function(value) return value * width end), tolerance, "softmax")
end

local function check_norm(name, x, tolerance)
  local width = x.shape[x.ndim]
  local weight, bias = plain.reals { width }, name == "layer_norm" and plain.reals { width } or nil
  local w, b = flat(weight), bias and flat(bias) or {}
  local want = along(x, x.ndim, function(row)
    local mean = bias and total(row, function(value) return value end) / width or 0
    local deviation = math.sqrt(total(row, function(value) return (value - mean) ^ 2 end) / width + 0.01)
    return each(row, function(value, i) return (value - mean) / deviation * w[i] + (b[i] or 0) end)
  end)
  same(want, bias and gpu.layer_norm(x, weight, bias, 0.01) or gpu.rms_norm(x, weight, 0.01), tolerance, name)
end

local function check_rows(x, tolerance)
  check_softmax(x, tolerance)
  check_norm("layer_norm", x, tolerance)
  check_norm("rms_norm", x, tolerance)
end

local function check_histogram(x, bins, low, high)
  local want = each(flat(gpu.zeros(bins, "i64")), math.abs)
  for _, value in ipairs(flat(x)) do
    local edge = math.floor((value - low) * bins / (high - low) + 0.5)
    local rounded = string.unpack("f", string.pack("f", low + edge * (high - low) / bins))
    if x.dtype == "f32" and value == rounded and edge >= 0 and edge <= bins then
      want[math.min(edge + 1, bins)] = want[math.min(edge + 1, bins)] + 1
    elseif value >= low and value <= high then
      local bin = math.min(math.floor((value - low) * bins / (high - low)) + 1, bins)
      want[bin] = want[bin] + 1
    end
  end
  same(want, gpu.histogram(x, bins, low, high))
end

local PLACES = {
  clamp = function(i, n) return math.min(math.max(i, 1), n) end,
  wrap = function(i, n) return (i - 1) % n + 1 end,
  mirror = function(i, n) return math.min((i - 1) % (2 * n), -i % (2 * n)) + 1 end,
}

local function check_conv2d(image, rows, columns, pad)
  local weights = plain.small({ rows, columns }, "f32")
  local pixels, w, want = flat(image), weights:totable(), {}
  local height, width, channels = image.shape[1], image.shape[2], image.shape[3] or 1
  local place = PLACES[pad] or function(i) return i end
  for i = 0, #pixels - 1 do
    local sum = 0
    for dy = 1, rows do
      for dx = 1, columns do
        local y, x =
          place(i // channels // width + dy - rows // 2, height),
          place(i // channels % width + dx - columns // 2, width)
        local inside = y >= 1 and y <= height and x >= 1 and x <= width
        sum = sum + w[dy][dx] * (inside and pixels[((y - 1) * width + x - 1) * channels + i % channels + 1] or pad or 0)
      end
    end
    want[i + 1] = sum
  end
  local got = gpu.conv2d(image, weights, { pad = pad })
  assert.same(image.shape, got.shape)
  same(want, got, nil, ("%d x %d, pad %s"):format(rows, columns, pad))
end

plain.on_cpu("softmax and the norms", function()
  it("take rows of any width, dtype and strides", function()
    for _, shape in ipairs { { 1 }, { 300, 5 }, { 2, 3, 768 }, { 2, 16384 }, { 3, 24575 }, { 2, 140001 } } do
      check_rows(plain.reals(shape), 1e-5)
    end
    for dtype, tolerance in pairs { f16 = 2e-3, bf16 = 1e-2, f64 = 1e-13, i8 = 1e-5, u8 = 1e-5 } do
      for _, x in ipairs(plain.views({ 3, 37 }, dtype)) do
        check_rows(x, tolerance)
        assert.equal(dtype:find "f" and dtype or "f32", x:softmax().dtype)
      end
    end
    assert.same({ { 0, 3 }, { 3, 0 } }, { gpu.empty({ 0, 3 }):softmax().shape, gpu.empty({ 3, 0 }):rms_norm().shape })
  end)

  it("survive large values and infinities", function()
    for _, width in ipairs { 4, 20000, 140000 } do
      check_softmax(
        plain.array({ width }, "f32", function(i) return i < width - 1 and -math.huge or 1e4 + i % 2 end),
        1e-5
      )
      check_norm("layer_norm", plain.array({ width }, "f32", function(i) return 1e4 + i % 2 end), 1e-2)
    end
    local x = gpu.array { { -math.huge, -math.huge }, { NAN, 1 }, { math.huge, 1 } }
    assert.is_true(x:softmax():isnan():all())
  end)

  it("have defaults, write to out= and check their arguments", function()
    local x = gpu.array { { 1, 3 } }
    same({ -1 / math.sqrt(1 + 1e-5), 1 / math.sqrt(1 + 1e-5) }, gpu.layer_norm(x), 1e-6)
    assert.equal(x, gpu.rms_norm(x, gpu.array { 1, 2 }, { out = x }))
    same({ 1 / math.sqrt(5), 6 / math.sqrt(5) }, x, 1e-5)
    fails("the bias has the shape {3}, and must have {2}", function() gpu.layer_norm(x, nil, gpu.ones(3)) end)
    fails("eps must be a number", function() gpu.rms_norm(x, x[1], x[1]) end)
    fails("has none", function() gpu.softmax(gpu.array(1)) end)
    fails("table of options", function() gpu.softmax(x, 1) end)
  end)
end)

plain.on_cpu("gpu.dot", function()
  it("takes vectors of any length, dtype and strides", function()
    for _, length in ipairs { 0, 1, 40000 } do
      for _, a in ipairs(plain.views({ length }, "i8")) do
        local b = plain.small({ length }, length == 1 and "u8" or "bf16")
        local right = flat(b)
        assert.equal(total(flat(a), function(value, i) return value * right[i] end), gpu.dot(a, b))
      end
    end
    local large = gpu.full(4, 1 << 30, "i32")
    same(1 << 62, gpu.dot(large, large, { out = gpu.empty(1, "i64") }))
    fails("two vectors of one length, not {4} and {3}", function() gpu.dot(large, gpu.ones(3)) end)
  end)
end)

plain.on_cpu("gpu.histogram", function()
  it("counts any array", function()
    for _, bins in ipairs { 1, 7, 256, 5000 } do
      check_histogram(plain.reals { 20000 }, bins, -1.5, 1)
    end
    for _, x in ipairs(plain.views({ 30, 7 }, "i16")) do
      check_histogram(x, 6, -3, 3)
    end
    check_histogram(gpu.array { NAN, math.huge, -math.huge, -0.0, 1 }, 2, 0, 1)
    check_histogram(gpu.array(0.5), 2, 0, 1)
    same({ 0, 0 }, gpu.histogram(gpu.empty(0), 2, 0, 1, { out = gpu.ones(2, "i32") }))
  end)

  it("puts an element on an edge into the bin above", function()
    for bins = 1, 60 do
      check_histogram(gpu.arange(0, 49 * bins), bins, 0, 49 * bins)
    end
  end)

  it("takes the f32 that is nearest to an edge as on it", function()
    same({ 1, 1, 1, 1, 1, 1, 1, 1, 1, 2 }, gpu.histogram(gpu.arange(0, 10) / 10, 10, 0, 1))
    same({ 1, 1 }, gpu.histogram(gpu.array { 0.6999999, 0.7, 0.8, 0.8000001 }, 2, 0.7, 0.8))
    same({ 0, 1 }, gpu.histogram(gpu.array { -math.huge, 1e-9, math.huge }, 2, -1e300, 1e300))
  end)

  it("checks its arguments", function()
    fails("from 1 to 2^30 bins", function() gpu.histogram(gpu.ones(1), 0, 0, 1) end)
    fails("finite and rising, not 1 and 1", function() gpu.histogram(gpu.ones(1), 2, 1, 1) end)
    fails("finite and rising", function() gpu.histogram(gpu.ones(1), 2) end)
  end)
end)

plain.on_cpu("gpu.conv2d", function()
  it("takes any image, weights and padding", function()
    for _, pad in ipairs { 0, 3, "clamp", "wrap", "mirror" } do
      check_conv2d(plain.small({ 18, 131 }, "f32"), 3, 3, pad)
      check_conv2d(plain.small({ 17, 140, 3 }, "u8"), 2, 5, pad)
      check_conv2d(plain.small({ 2, 3, 2 }, "i16"), 7, 7, pad)
    end
    for _, image in ipairs(plain.views({ 5, 9, 2 }, "f64")) do
      check_conv2d(image, 13, 12)
    end
    check_conv2d(plain.small({ 2, 80 }, "f32"), 2, 71)
    assert.same({ 0, 3 }, gpu.conv2d(gpu.empty { 0, 3 }, { { 1 } }).shape)
  end)

  it("writes to out= and checks its arguments", function()
    local image = gpu.array { { 1, 2, 3 } }
    same({ 2, 3, 0 }, gpu.conv2d(image, { { 0, 0, 1 } }, { out = image }))
    fails("u8 cannot hold %-1", function() gpu.conv2d(image:astype "u8", image, { pad = -1 }) end)
    fails("an image is", function() gpu.conv2d(image[1], image) end)
    fails("the weights must be", function() gpu.conv2d(image, image[1]) end)
    fails("pad must be", function() gpu.conv2d(image, image, { pad = "edge" }) end)
  end)
end)

support.each_device("the kernel library", function()
  it("works on rows", function()
    check_norm("layer_norm", plain.reals({ 5, 768 }, "bf16"), 1e-2)
    check_softmax(plain.reals { 2, 20001 }, 1e-5)
    check_norm("layer_norm", plain.reals({ 3, 16411 }, "bf16"), 1e-2)
  end)

  it("works on rows of f64", function()
    check_softmax(plain.reals({ 21, 50 }, "f64"), 1e-13)
    check_softmax(plain.reals({ 2, 8201 }, "f64"), 1e-13)
    check_norm("layer_norm", plain.reals({ 2, 8201 }, "f64"), 1e-13)
  end)

  it("counts", function() check_histogram(plain.reals { 20000 }, 100, -1.5, 1) end)

  it("relies on a block's additions being gathered without loss", function()
    local add = gpu.kernel(function(totals, x)
      local values = x:load(gpu.bid(1), 1500)
      totals:atomic_add(values, values, { mask = values:ne(2), outside = "drop" })
    end)
    local x, totals, want = plain.small({ 4000 }, "i8"), gpu.zeros(3, "i32"), { 0, 0, 0 }
    for _, value in ipairs(flat(x)) do
      if value == 1 or value == 3 then want[value] = want[value] + value end
    end
    add:launch(3, totals, x)
    same(want, totals)
  end)

  it("convolves", function() check_conv2d(plain.small({ 17, 144, 3 }, "u8"), 3, 3, "mirror") end)
end)

describe("the kernel library, with 99 KB of shared memory", function()
  it("does without stages that do not fit", function()
    local source = [[
      local keys = gpu.ones({ 1, 1, 100, 128 }, "f32")
      print(gpu.softmax(gpu.ones({ 1, 32768 }, "f64")):sum(), gpu.attention(keys:slice(3, 1, 1), keys, keys):sum())]]
    local command = "env -u GPUTILE_DEVICE build/gputile -e " .. support.quote(source)
    assert.equal("1.0\t128.0\n", (support.on_standin(command, { STANDIN_CAPABILITY = "8.6" })))
  end)
end)

support.each_gpu("operands on two devices", function(device)
  it("are refused at the user's line, in either order", function()
    local here, there = gpu.ones({ 2, 2 }, { device = "cpu" }), gpu.ones({ 2, 2 }, { device = device })
    fails("one array is on cpu", function() gpu.matmul(here, there) end)
    fails("another on cpu", function() gpu.matmul(there, here) end)
  end)
end)
