-- Numbers keep their values.
local gpu = require "gpu"
local exact = require "fuzz.exact"
local harness = require "tile.harness"
local helpers = require "rules.helpers"
local support = require "support"

local DOES_NOT_FIT = "does not fit in"

-- The last of the arguments, so that one function serves any of the inputs.
local function on(k, f)
  return function(...) return f((select(k, ...))) end
end

support.each_device("numbers in a kernel", function()
  it("meet a narrow float as f32, and keep its dtype", function()
    harness.on_tiles({ gpu.full(1, 1000, "f16"), gpu.full(1, 256, "bf16"), gpu.full(1, 2, "f8e4m3") }, {
      { function(h) return h / 100000 end, "f16", { 0.01 }, tolerance = 1e-5 },
      { function(h) return h * 1e-8 end, "f16", { 1e-5 }, tolerance = 1e-7 },
      { function(_, b) return b - 257 end, "bf16", { -1 } },
      { function(_, _, q) return q / 1024 end, "f8e4m3", { 2 ^ -9 } },
    })
  end)

  it("compare with integers exactly", function()
    local elements = {
      i8 = { 1, -128, 127 },
      u8 = { 1, 0, 255 },
      i32 = { 0, 1, 1700000001 },
      u32 = { 1, 0, 0xFFFFFFFF },
      i64 = { 1700000001, (1 << 53) + 1, math.maxinteger },
      u64 = { 1, 0, math.maxinteger },
      f32 = { 2 ^ 24, 2 ^ 63, 0 / 0 },
    }
    local integers = { 256, -19, -1, (1 << 24) + 1, 1 << 31, 3000000000, 1 << 32, math.maxinteger }
    local numbers = { 1.7e9, 0.5, 2 ^ 53, 2 ^ 63, -math.huge, 0 / 0, table.unpack(integers) }
    local function relations(x, n) return (x < n and 1 or 0) + (x == n and 2 or 0) + (n < x and 4 or 0) end
    local kernel = gpu.kernel(function(out, inputs, n)
      for k, a in ipairs(inputs) do
        out[k]:store(1, relations(a:load(1, 3), n))
      end
    end)
    local inputs, lists = {}, {}
    for _, dtype in ipairs { "i8", "u8", "i32", "u32", "i64", "u64", "f32" } do
      inputs[#inputs + 1], lists[#lists + 1] = gpu.array(elements[dtype], dtype), elements[dtype]
    end
    local out = gpu.empty({ #inputs, 3 }, "i32")
    for _, n in ipairs(numbers) do
      kernel:launch(1, out, inputs, n)
      assert.same(harness.grid(out.shape, function(k, i) return relations(lists[k][i], n) end), out:totable(), n)
    end
  end)

  it("round a Lua float to the tile that it is compared with, unless it would be lost", function()
    harness.on_tiles({ gpu.array({ 0.1, 0, math.huge }, "f16"), gpu.array { 0.1, 0, math.huge } }, {
      { function(h) return h == 0.1 end, "bool", { true, false, false } },
      { function(h) return h < 1e-10 end, "bool", { false, true, false } },
      { function(h) return h > 1e5 end, "bool", { false, false, true } },
      { function(_, f) return f == 0.1 end, "bool", { true, false, false } },
      { function(_, f) return f < 1e-60 end, "bool", { false, true, false } },
      { function(_, f) return f > 1e60 end, "bool", { false, false, true } },
    })
  end)

  it("round a Lua float to the greatest f8, unless it lies beyond that", function()
    harness.on_tiles({ gpu.array({ 448, -448 }, "f8e4m3"), gpu.array({ 57344 }, "f8e5m2"), 460.0 }, {
      { function(q) return q == 440.0 end, "bool", { true, false } },
      { function(q, _, n) return q == n end, "bool", { true, false } },
      { function(q) return q == -464.0 end, "bool", { false, true } },
      { function(q) return q < 464.5 end, "bool", { true, true } },
      { function(_, q) return q == 61439.0 end, "bool", { true } },
      { function(_, q) return q < 61440.0 end, "bool", { true } },
    })
  end)

  it("wrap an integer that does not fit only where hashes need that", function()
    local BIG = (1 << 32) + 3
    harness.on_arrays({ gpu.array({ 5, 7, 9 }, "i32"), gpu.full(1, 5, "u32"), gpu.full(1, 1, "u8") }, {
      { function(a) return a[1] + BIG end, "i32", 8 },
      { function(a) return a[1] - BIG end, "i32", 2 },
      { function(a) return a[1] * BIG end, "i32", 15 },
      { function(a) return (a[1] | BIG) ~ (a[1] & BIG) end, "i32", 6 },
      { function(a) return BIG << a[1] end, "i32", 96 },
      { function(a) return a:load(1, 4, { pad = math.maxinteger }) end, "i32", { 5, 7, 9, (1 << 31) - 1 } },
      { on(3, function(a) return a:load(1, 2, { pad = -1 }) end), "u8", { 1, 0 } },
      { function(a) return a[1] // (1 << 31) end, "i64", 0 },
      { function(a) return a[1] % 4294967291 end, "i64", 5 },
      { function(a) return a[1]:astype "i16" // 32768 end, "i32", 0 },
      { function(_, a) return a[1] % (1 << 32) end, "i64", 5 },
      { function(a) return gpu.where(a[1] < 0, a[1], math.maxinteger) end, "i64", math.maxinteger },
      { on(3, function(a) return gpu.where(a[1] < 0, a[1], -1) end), "i32", -1 },
      { on(3, function(a) return gpu.astype(a[1] < 0 and a[1] or 300, "i64") end), "i64", 300 },
    })
  end)

  it("never wrap 8- and 16-bit integers", function()
    harness.on_arrays({ gpu.full(1, 200, "u8"), gpu.full(1, 60000, "u16"), gpu.full(1, -32768, "i16") }, {
      { function(b) return b[1] * 1103515245 end, "i64", 200 * 1103515245 },
      { function(b) return 0x85ebca6b * b[1] & 0xffffffff end, "i64", 0x85ebca6b * 200 & 0xffffffff },
      { function(b) return b[1] << 24 end, "i64", 200 << 24 },
      { function(b) return 1 << b[1]:minimum(40) end, "i64", 1 << 40 },
      { function(b) return b[1] ~ 0x811c9dc5 end, "i64", 200 ~ 0x811c9dc5 },
      { function(b) return b[1] + 0x7fffffff end, "i64", 200 + 0x7fffffff },
      { function(_, p) return p[1] * p[1] end, "i64", 60000 * 60000 },
      { function(b) return b[1] << 23 end, "i32", 200 << 23 },
      { function(b) return b[1] & 0xffffffff end, "i32", 200 },
      { function(b, p) return b[1] * p[1] end, "i32", 200 * 60000 },
      { function(_, p, s) return p[1] * s[1] + s[1] * s[1] end, "i32", 60000 * -32768 + 32768 * 32768 },
    })
    helpers.each_case({
      { function(b, n) return b[1] * n end, "with the integer 16777216, the result does not fit in i32" },
      { function(b, n) return b[1] << n // 700000 + 1 end, "does not fit in i32" },
      { function(b, n) return b[2] * n end, 100 << 24 },
      { function(b, n) return b[1]:astype "i64" * n end, 200 << 24 },
      { function(b, n) return b[1]:astype "i32" * n end, (200 << 24) - (1 << 32) },
      {
        function(b, n)
          local t = b:load(1, 2)
          return (t < 128 and t * n or 0):sum()
        end,
        100 << 24,
      },
    }, gpu.array({ 200, 100 }, "u8"), 1 << 24)
  end)

  it("do not wrap them in whole arrays either", function()
    local bytes, p = gpu.array({ 200, 1 }, "u8"), gpu.array({ 60000, 50000, 1000 }, "u16")
    assert.near((60000 ^ 2 + 50000 ^ 2 + 1000 ^ 2) / 3, (p * p):mean(), 1e-3)
    assert.same({ 200 * 1103515245, 1103515245 }, (1103515245 * bytes):totable())
    assert.same({ 200 << 24, 1 << 24 }, (bytes << 24):totable())
    assert.same({ -0x7fffffff - 200, -0x7fffffff - 1 }, (-0x7fffffff - bytes):totable())
    assert.same({ "i32", "i32" }, { (bytes << 23).dtype, (bytes * 1000).dtype })
  end)

  it("refuse an integer that does not fit, where it shows only at run time", function()
    helpers.each_case({
      { function(a, _, n) return a[1] // n end, DOES_NOT_FIT .. " i32" },
      { function(a, _, n) return a[1] % n end, DOES_NOT_FIT .. " i32" },
      { function(a, _, n) return gpu.where(a[1] < 0, a[1], n) end, "the integer 4294967296 " .. DOES_NOT_FIT },
      { function(a, _, n) return gpu.where(a[1] > 0, a[1], n) end, 300 },
      { function(a, bytes) bytes[1] = a[1] end, "300 does not fit in u8; clamp it first, or let it wrap with :astype" },
      { function(a, bytes) bytes:store(1, -a:load(1, 1)) end, "the integer -300 does not fit in u8" },
      { function(a, bytes) bytes:scatter(gpu.arange(1), a[1]) end, DOES_NOT_FIT },
      { function(a, bytes) bytes[1] = a[1]:clamp(0, 255) end, 0 },
      { function(a, bytes) bytes[1] = a[1]:astype "u8" end, 0 },
      { function(a, bytes) bytes:store(1, a:load(1, 1), { mask = a[1] < 256 }) end, 0 },
      { function(a, bytes) bytes:store(1, 300 - a:load(1, 4)) end, 0 },
      { function(a) return a[1]:astype "u8" end, 44 },
    }, gpu.full(1, 300, "i32"), gpu.zeros(1, "u8"), 1 << 32)
  end)

  it("refuse Lua's own zero as an integer's divisor, where it is reached", function()
    local BY_ZERO = "an integer is divided by zero"
    local function guarded(a, n)
      local t = a:load(1, 2, { pad = 0 })
      if t > 1000 then t = t // n end
      return t:sum()
    end
    helpers.each_case({
      { function(a, n) return a[1] // n end, BY_ZERO },
      { function(a) return (a:load(1, 2) % 0):sum() end, BY_ZERO },
      { function(_, n) return gpu.bid(1) // n end, BY_ZERO },
      { function(_, n) return math.fmod(7, n) end, BY_ZERO },
      { function(a, n) return n ~= 0 and a[1] // n or 5 end, 5 },
      { function(a, n) return a[1] // (n + 0.0) > 1e30 and 1 end, 1 },
      { function(a) return (600 // a:load(1, 2)):sum() end, 2 },
      { guarded, 300 },
    }, gpu.full(1, 300, "i32"), 0)
  end)

  for _, real in ipairs { "f32", "f64" } do
    it("lose nothing where an integer meets a Lua float, in " .. real, function()
      local times = { 1700000003, 1699999999, -1700000003 }
      local tolerance, cases = real == "f32" and 2 ^ -22 or 2 ^ -51, {}
      for _, f in ipairs {
        function(t) return t - 1.7e9 end,
        function(t) return 1700000002.75 - t end,
        function(t) return t % 1e3 end,
        function(t) return t % -0.3 end,
        function(t) return math.fmod(t, 60.5) end,
        function(t) return 1e12 % t end,
        function(t) return t // 1e9 end,
        function(t) return t * 0.1 end,
        function(t) return t / 7 end,
      } do
        cases[#cases + 1] = { f, real, harness.map(times, f), tolerance = tolerance }
        cases[#cases + 1] = { on(2, f), real, harness.map(times, f), tolerance = tolerance }
      end
      harness.on_tiles({ gpu.array(times, "i64"), gpu.array(times, "i32"), gpu.zeros(1, real) }, cases)
    end)
  end

  it("keep a Lua float that f32 cannot hold, and the sign of a high power", function()
    local function exactly(f, ...) return { f, "f32", { ... } } end
    harness.on_tiles(
      { gpu.array({ 0, -(1 << 40) }, "i64"), gpu.full(1, -3, "u64"), gpu.full(1, (1 << 24) + 1, "i32") },
      {
        exactly(function(n) return n:abs() * 2 ^ -160 end, 0, 2 ^ -120),
        exactly(function(n) return n:abs() * 1e300 end, 0, math.huge),
        exactly(function(n) return n / 2 ^ 140 end, 0, -2 ^ -100),
        exactly(function(n) return 2 ^ 140 / n end, math.huge, -2 ^ 100),
        exactly(function(n) return n // 1e300 end, 0, -1),
        exactly(function(n) return (1e-50 % (n - 1)) end, -1, -2 ^ 40),
        exactly(function(n) return 0.99999999 ^ -n end, 1, 0),
        exactly(function(_, u) return u - 2 ^ 64 end, -3),
        exactly(function(_, u) return u // 2 ^ 64 end, 0),
        exactly(function(_, u) return u % -2 ^ 64 end, -3),
        exactly(function(_, u) return u % -(2 ^ 64 + 4096) end, -4099),
        exactly(function(_, _, odd) return 2 ^ 70 // (odd - 1) end, 2 ^ 46),
        exactly(function(_, _, odd) return (-0.0) ^ odd end, -0.0),
        exactly(function(_, _, odd) return (odd * 0 - 1) ^ odd end, -1),
        exactly(function(_, _, odd) return (odd * 0 - 1):astype "f32" ^ odd end, -1),
        exactly(function(_, _, odd) return (-1) ^ odd end, -1),
        exactly(function(_, _, odd) return (-1.0) ^ (odd + 1) end, 1),
      }
    )
    helpers.fails("too large for a remainder in f32", function() local _ = 1e25 % gpu.full(1, 7, "i32") end)
    local divisors = gpu.array({ (1 << 62) + 1024, 1 << 62, (1 << 62) - 512, -(1 << 62), -(1 << 62) + 512 }, "i64")
    assert.same({ 3, 4, 4, -4, -5 }, (2 ^ 64 // divisors):totable())
    assert.same({ -2 ^ 20, -2 ^ 20, -2 ^ 20 - 1, 2 ^ 20, 2 ^ 20 }, (-2 ^ 82 // divisors):totable())
    local quotient = gpu.map(
      function(n) return -2 ^ 63 // n end,
      gpu.full(1, (1 << 31) - 1, "i64"),
      gpu.zeros(1, "f64")
    )
    assert.equal(-2 ^ 63 // ((1 << 31) - 1), quotient[1])
  end)

  it("give Lua's powers, whatever f32 would make of the exponent or the base", function()
    if support.lacks "subnormals" then return pending "some of them are subnormal" end
    local function expect(integers, f, numbers)
      local a = gpu.array(integers, "i64")
      for _, number in ipairs(numbers) do
        local constant = assert(load(("local f = ... return function(x) return f(x, (%q)) end"):format(number)))(f)
        for _, powers in ipairs { f(a, number):totable(), gpu.map(constant, a):totable() } do
          for i, integer in ipairs(integers) do
            local got, want = powers[i], f(integer, number)
            assert(exact.is_near(got, want, "f32", 4), ("%d and %a give %a, not %a"):format(integer, number, got, want))
          end
        end
      end
    end
    local exponents = { 1e-300, -1e-300, 3 + 1e-9, 2 ^ 24 + 1, 2 ^ 30 + 0.5, -3, -8.0 }
    expect({ 0, 1, -1, -2, 70000, 1 << 45 }, function(x, c) return x ^ c end, exponents)
    local bases = { 1 + 2 ^ -20, 1 + 0.6 * 2 ^ -23, -0.99999999, 0.9999, 1e39 }
    expect({ -1, 0, 7, (1 << 24) + 1, 80000001, 1000000007 }, function(x, c) return c ^ x end, bases)
    harness.on_tiles({ gpu.array { 2 ^ 45, -2 ^ -10, 10 }, gpu.full(1, 2 ^ 535, "f64") }, {
      { function(x) return x ^ -3 end, "f32", { 2 ^ -135, -2 ^ 30, exact.rounded(1e-3, "f32") } },
      { function(_, x) return x ^ -2 end, "f64", { 2 ^ -1070 } },
    })
  end)

  it("are numbers and booleans to `type`", function()
    helpers.each_case({
      { function(a) return type(a:load(1, 2)) == "number" and 1 end, 1 },
      { function(a) return type(a:load(1, 2) > 0) == "boolean" and 1 end, 1 },
      { function(a) return type(a[1]) == "number" and type(a) ~= "number" and 1 end, 1 },
    }, gpu.zeros(2))
    assert.equal(6, gpu.map(function(s) return type(s) == "number" and 2 * s or -s end, gpu.array { 3 })[1])
  end)
end)
