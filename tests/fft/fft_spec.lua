local gpu = require "gpu"
local plain = require "fft.plain"
local support = require "support"

local fft = gpu.fft

local function random(shape, dtype)
  if not dtype:find "^c" then return gpu.randn(shape, { dtype = dtype, device = "cpu" }):to(gpu.device().id) end
  shape = { table.unpack(shape) }
  shape[#shape + 1] = 2
  return random(shape, dtype == "c64" and "f32" or "f64"):bitcast(dtype)
end

-- The sums of the plain DFT round too, so in f64 it is the less exact of the two.
local function tolerance(dtype, n) return (dtype == "f64" or dtype == "c128") and 1e-15 + 1e-16 * n ^ 0.5 or 4e-7 end

local function check(name, x, options, every)
  options = options or {}
  local axes, lengths, longest = options.axes or { options.axis or x.ndim }, {}, 1
  for k, axis in ipairs(axes) do
    local is_half = k == #axes and (name:find "^irfft" or name == "hfft")
    lengths[k] = options.n or options.s and options.s[k] or is_half and 2 * x.shape[axis] - 2 or x.shape[axis]
    longest = math.max(longest, lengths[k])
  end
  local y, expected = fft[name](x, options), plain.transform(name, plain.of(x), axes, lengths, options.norm, every)
  local label = ("%s of %s %s to %s"):format(name, x.dtype, x.shape, y.shape)
  assert.same(expected.shape, y.shape, label)
  local wrong = plain.error(plain.of(y), expected)
  assert.is_true(wrong <= tolerance(y.dtype, longest), label .. ": the error is " .. wrong)
  return y
end

local function same(a, b) assert.equal(a:tobytes(), b:tobytes()) end

support.each_device("gpu.fft", function(device)
  local is_thorough = device == "cpu" or not support.standin
  local function some(few, more) return is_thorough and table.move(more, 1, #more, #few + 1, few) or few end
  before_each(function() gpu.seed(1) end)

  it("transforms each short length, and its real half", function()
    for n = 1, device == "cpu" and 70 or 2 do
      check("fft", random({ 3, n }, "c64"))
      check("rfft", random({ 3, n }, "f32"))
      check("irfft", random({ 3, n // 2 + 1 }, "c64"), { n = n })
    end
  end)

  it("transforms powers of two, mixed radices and primes", function()
    for _, n in ipairs(some({ 7, 360, 512, 101 }, { 31, 64, 1000, 1024, 1331, 2 * 1009, 4096, 5040, 8191, 16384 })) do
      check("fft", random({ 3, n }, "c64"), nil, n // 100 | 1)
    end
    for _, n in ipairs(some({ 96 }, { 37, 1024, 2310 })) do
      check("ifft", random({ 2, n }, "c128"), nil, n // 100 | 1)
    end
  end)

  it("transforms lengths that take several trips", function()
    for _, n in ipairs(some({ 1 << 15, 8209 }, { 44100, 1 << 17 })) do
      check("fft", random({ 2, n }, "c64"), nil, n // 12 | 1)
    end
    for _, n in ipairs(some({ 36000 }, { 2 * 8209, 3 ^ 10 // 1 | 0 })) do
      check("irfft", check("rfft", random({ n }, "f32"), nil, n // 20), { n = n }, n // 12 | 1)
    end
  end)

  it(
    "transforms a long line with a large prime factor, which takes the largest kernels",
    function() check("fft", random({ 1, 8 * 11549 }, "c64"), nil, 9001) end
  )

  it("transforms real and Hermitian lines of even, odd and prime lengths", function()
    for _, n in ipairs(some({ 120, 41 }, { 45, 74, 256 })) do
      for _, name in ipairs { "rfft", "ihfft" } do
        assert.equal("c64", check(name, random({ 5, n }, "f32")).dtype)
      end
      for _, name in ipairs { "irfft", "hfft" } do
        assert.equal("f32", check(name, random({ 5, n // 2 + 1 }, "c64"), { n = n }).dtype)
      end
    end
  end)

  it("scales by norm, and pads or cuts to n", function()
    local x, z = random({ 2, 10 }, "f64"), random({ 2, 10 }, "c128")
    for _, norm in ipairs { "backward", "ortho", "forward" } do
      for _, n in ipairs(some({ 24 }, { 1, 5, 8, 37, 74 })) do
        for name, input in pairs { fft = z, ifft = z, rfft = x, ihfft = x, irfft = z, hfft = z } do
          check(name, input, { n = n, norm = norm })
        end
      end
    end
  end)

  it("transforms along any axes", function()
    local x, z = random({ 6, 64, 5 }, "f32"), random({ 6, 64, 5 }, "c64")
    check("fftn", z, { axes = { 1, 2, 3 } })
    check("irfftn", check("rfftn", x, { axes = { 1, 2 } }), { axes = { 1, 2 }, norm = "ortho" })
    same(fft.fftn(z), fft.fftn(z, { axes = { 1, -2, -1 } }))
    same(fft.ifftn(z, { s = { -1, 5 } }), fft.ifftn(z, { axes = { 2, 3 } }))
    if not is_thorough then return end
    check("ifftn", z, { axes = { 3, 1 }, s = { 7, 4 } })
    check("rfftn", x, { axes = { 2, 3, 1 }, s = { 41, 3, 9 } })
    check("irfftn", z, { axes = { 3, 2 }, s = { 6, 15 } })
    check("fft", random({ 2, 1, 2, 1, 3, 1, 2, 2 }, "f64"), { axis = 5 })
    check("fft", random({ 8192, 3 }, "c64"), { axis = 1 }, 511)
  end)

  it("takes any strides", function()
    local x = random({ 51, 50 }, "f32")
    check("fft", random({ 50, 3 }, "c64"):transpose())
    check("rfft", x:slice(2, 2, 49)) -- its pairs are not aligned
    if not is_thorough then return end
    check("rfft", x:slice(2, 1, 49), { n = 50 })
    check("rfft", x:flip(2):slice(1, 1, -1, 7))
    check("fft", x[1]:broadcast { 4, 50 }, { axis = 1 })
    check("ifft", random({ 4, 5, 6 }, "c128"):permute { 2, 1, 3 })
  end)

  it("gives c64 from integers and narrow floats, and c128 from f64", function()
    for _, dtype in ipairs(some({ "i16" }, { "bool", "u8", "i64", "f16", "bf16", "f32", "f64" })) do
      local x = gpu.array({ 1, 0, 0, 1, 1, 1 }, { device = "cpu" }):astype(dtype):to(device)
      assert.equal(dtype == "f64" and "c128" or "c64", check("fft", x).dtype)
      assert.equal(dtype == "f64" and "f64" or "f32", check("irfft", x).dtype)
    end
    check("fft", gpu.array({ math.maxinteger, math.mininteger, 1 }, "i64"))
  end)

  it("takes empty arrays", function()
    assert.same({ 0, 5 }, fft.rfft(gpu.zeros { 0, 8 }).shape)
    assert.same({ 4, 0 }, fft.fftn(gpu.zeros { 4, 0 }, { axes = 1 }).shape)
    same(gpu.zeros({ 2, 1 }, "c64"), fft.fftn(gpu.zeros({ 0, 0 }, "c64"), { s = { 2, 1 } }))
  end)

  it("keeps a NaN within its line, and ignores the parts that must be 0", function()
    for _, n in ipairs(some({ 120 }, { 45, 41, 74 })) do
      local z = random({ 5, n // 2 + 1 }, "c64")
      local parts, expected = z:bitcast "f32", fft.irfft(z, { n = n }):totable()
      parts[1][1][2], parts[3][2][1] = 0 / 0, 0 / 0
      if n % 2 == 0 then parts[2][n // 2 + 1][2] = math.huge end
      local got = fft.irfft(z, { n = n }):totable()
      assert.is_true(got[3][1] ~= got[3][1])
      got[3] = expected[3]
      assert.same(expected, got)
    end
  end)

  it("writes to out, which may be the input", function()
    local z = random({ 3, 360 }, "c64")
    local expected = fft.fft(z)
    assert.equal(z, fft.fft(z, { out = z }))
    same(expected, z)
  end)

  it("filters inside gpu.fuse and gpu.capture, even at a length's first use", function()
    local function delay(x, turns) return fft.irfft(fft.rfft(x * 2) * turns, { n = #x }) + 1 end
    for _, n in ipairs(some({ 20 }, { 86, 40000 })) do
      local x, parts = random({ n }, "f32"), {}
      for k = 0, n // 2 do
        parts[k + 1] = { math.cos(2 * math.pi * k / n), -math.sin(2 * math.pi * k / n) }
      end
      local turns, y = gpu.array(parts):bitcast "c64", nil
      local function is_delayed(result)
        return gpu.allclose(result:to "cpu", x:to("cpu"):roll(1) * 2 + 1, { atol = 1e-5 })
      end
      local graph <close> = gpu.capture(function() y = gpu.fuse(delay)(x, turns) end)
      assert.is_true(is_delayed(gpu.fuse(delay)(x, turns)))
      x:copy(random({ n }, "f32"))
      graph:launch()
      assert.is_true(is_delayed(y))
    end
  end)

  it("keeps its tables right when it is first used in a tuned function", function()
    local z, out = random({ 2, 77 }, "c64"), gpu.empty({ 2, 77 }, "c64")
    gpu.autotune({ { 1 }, { 2 } }, function(_, from, to) fft.fft(from, { out = to }) end)(z, out)
    same(check("fft", z), out)
  end)

  it("lists the frequencies, and moves 0 to the middle and back", function()
    assert.same({ 0, 0.25, -0.5, -0.25 }, fft.fftfreq(4):totable())
    assert.same({ 0, 2, 4, -4, -2 }, fft.fftfreq(5, { d = 0.1, dtype = "f64" }):totable())
    assert.same({ 0, 2, 4 }, fft.rfftfreq(5, { d = 0.1 }):totable())
    assert.same({ 0, 0.25, 0.5 }, fft.rfftfreq(4):totable())
    local a = gpu.array { { 1, 2, 3 }, { 4, 5, 6 } }
    assert.same({ { 6, 4, 5 }, { 3, 1, 2 } }, fft.fftshift(a):totable())
    assert.same({ { 2, 3, 1 }, { 5, 6, 4 } }, fft.ifftshift(a, { axes = 2 }):totable())
    if not is_thorough then return end
    local z = random({ 5, 4 }, "c64")
    same(z, fft.ifftshift(fft.fftshift(z)))
    assert.same({ 0, 3 }, fft.fftshift(gpu.zeros { 0, 3 }).shape)
  end)
end)

describe("gpu.fft", function()
  it("says what is wrong, at the caller's line", function()
    local x = gpu.zeros({ 4, 1 }, { device = "cpu" })
    for words, f in pairs {
      ["write gpu.fft.fft(x, {n=, axis=, norm=, out=})"] = function() fft.fft(x, 8) end,
      ["must be an array"] = function() fft.ifft { 1, 2 } end,
      ["n must be at least 1, not 0"] = function() fft.fft(x, { n = 0 }) end,
      ["at most 2^30"] = function() fft.fft(x, { n = math.maxinteger }) end,
      ['"backward" or "ortho" or "forward"'] = function() fft.fft(x, { norm = "unit" }) end,
      ["must be real, not c64"] = function() fft.rfft(x:astype "c64") end,
      ["axis 2 of {4, 1} is too short for a transform: give n="] = function() fft.irfft(x) end,
      ["named twice"] = function() fft.fftn(x, { axes = { 1, 1 } }) end,
      ["a length for each axis, so 2 and not 3"] = function() fft.fftn(x, { s = { 1, 2, 3 } }) end,
      ["there must be an axis"] = function() fft.rfftn(x, { axes = {} }) end,
      ["out has the shape {4, 1}"] = function() fft.rfft(x, { axis = 1, out = x }) end,
      ["d must be a number other than 0"] = function() fft.fftfreq(4, { d = 0 }) end,
      ["must be a real float, not i32"] = function() fft.fftfreq(4, { dtype = "i32" }) end,
    } do
      local _, message = pcall(f)
      assert.matches(words, message, 1, true)
      assert.matches("^[^:]*fft_spec.lua:%d+: ", message)
    end
  end)

  it("finds trips on a GPU for any length with small factors, and at most two for powers of two up to 2^22", function()
    local radices = require "gpu.fft.radices"
    for _, limits in ipairs { { bytes = 8, elements = 1 << 14 }, { bytes = 16, elements = 1 << 12 } } do
      for _, n in ipairs {
        1,
        62,
        29 * 31 * 23,
        3 * 31 * 31 * 31,
        15120,
        1 << 14,
        1 << 22,
        1 << 30,
        3 ^ 18 // 1 | 0,
      } do
        local trips, product = radices.for_gpu(n, false, false, limits), 1
        for _, block in ipairs(trips) do
          product = product * block.length
          assert.is_true(block.lines * block.length <= limits.elements and block.warps <= 32)
        end
        assert.equal(n, product)
        if limits.bytes == 8 and n & (n - 1) == 0 and n <= 1 << 22 then assert.equal(n > 1 << 14 and 2 or 1, #trips) end
      end
    end
  end)
end)
