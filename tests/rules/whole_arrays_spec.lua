-- The rules on whole arrays, and in the kernel library.
local gpu = require "gpu"
local harness = require "tile.harness"
local helpers = require "rules.helpers"
local support = require "support"

local fails = helpers.fails
local FIXTURES = "tests/files/fixtures/"

-- For specs of many kernels: the stand-in takes only the first few of a list.
local function some(count, list) return support.standin and { table.unpack(list, 1, count) } or list end

support.each_device("whole arrays", function()
  it("keep the values of numbers", function()
    local times = gpu.array({ 1700000001, 1700000003 }, "i64")
    assert.same({ true, true }, times:gt(1.7e9):totable())
    assert.same({ 1, 3 }, (times - 1.7e9):totable())
    assert.equal(1700000002, times:mean())
    assert.equal(2 ^ 63, gpu.full(2, math.maxinteger, "i64"):mean())
    assert.near(0.01, (gpu.full(1, 1000, "f16") / 100000)[1], 1e-5)
    local function seconds(t) return t - math.floor(t / 60) * 60.0 end
    assert.equal(21.25, gpu.map(seconds, gpu.array({ 1700000001.25 }, "f64"))[1])
  end)

  it("refuse an integer that does not fit", function()
    local bytes, words = gpu.full(1, 200, "u8"), gpu.full(1, 300, "i32")
    fails("300 does not fit in u8; clamp it first, or let it wrap with :astype", function() bytes:copy(words) end)
    fails("300 does not fit in u8", function() words:abs { out = bytes } end)
    fails("does not fit in i32", function() local _ = words // (1 << 31) end)
    fails("divided by zero", function() local _ = words // 0 end)
    assert.equal(44, words:astype("u8")[1])
    assert.equal(255, bytes:copy(words:fill(255))[1])
  end)

  it("refuse it from a file too", function()
    fails("does not fit in i8; clamp", function() gpu.read(FIXTURES .. "rgb8.png", { dtype = "i8" }) end)
    fails("does not fit in u8; clamp", function() gpu.read(FIXTURES .. "i16.npy", { dtype = "u8" }) end)
    assert.same({ { -2, -1, 0 }, { 1, 2, 3 } }, gpu.read(FIXTURES .. "i16.npy", { dtype = "i8" }):totable())
  end)

  it("read floats as integers only if they are those", function()
    local path = os.tmpname()
    local function read(values, dtype)
      gpu.write(path .. ".npy", gpu.array(values, "f64"))
      local ok, result = pcall(gpu.read, path .. ".npy", { dtype = dtype })
      os.remove(path .. ".npy")
      return ok and result:totable() or result
    end
    os.remove(path)
    assert.same({ 0, 3, 255 }, read({ -0.0, 3, 255 }, "u8"))
    assert.matches("a float does not fit in i32; .*clamp.*astype", read({ 1, 2.5 }, "i32"))
    assert.matches("does not fit in u8", read({ 256 }, "u8"))
    assert.matches("does not fit in i64", read({ 2 ^ 63 }, "i64"))
    assert.matches("does not fit in i64", read({ 0 / 0 }, "i64"))
  end)

  it("refuse a Lua boolean, which is what == gives", function()
    local a, ids = gpu.array { 3, 1 }, gpu.array({ 1, 2 }, "i32")
    fails("a:eq(b)", function() gpu.where(a == 1, 0, a) end)
    fails("a:eq(b)", function() local _ = a * (a ~= 1) end)
    fails("a:eq(b)", function() local _ = a[a == 1] end)
    fails("a:eq(b)", function() a[a == 1] = 0 end)
    fails("a:eq(b)", function() a[ids] = a == 1 end)
    fails("a:eq(b)", function() a:unsqueeze(1):sample(a == 1, 1) end)
    fails("a:eq(b)", function() a:take(a == 1) end)
    fails("a:eq(b)", function() a:gather(ids, { mask = a == 1 }) end)
    fails("a:eq(b)", function() a:store(1, a, { mask = a == 1 }) end)
    fails("a:eq(b)", function() gpu.map(math.abs, a, a == 1) end)
    fails("a:eq(b)", function() a:fill(a == 1) end)
    fails("a:eq(b)", function() a:copy(a == 1) end)
    fails("a:eq(b)", function() a:unsqueeze(1)[1] = a == 1 end)
    assert.same({ true, true }, a:eq(1):fill(true):totable())
    fails("a:eq(b)", function() gpu.sum(a == 1) end)
    fails("a:eq(b)", function() gpu.any(a == 1) end)
    assert.same({ 3, 0 }, gpu.where(a:eq(1), 0, a):totable())
  end)

  it("are not made of booleans among numbers", function()
    fails("{2} is false, among numbers", function() gpu.array { 1, false, 3 } end)
    fails("among", function() gpu.array { true, 2 } end)
    assert.equal("bool", gpu.array({ true, false }).dtype)
  end)
end)

support.each_device("gpu.matmul", function()
  local function dot(length, x, y, dtype, options)
    local c = gpu.matmul(gpu.full({ 1, length }, x, dtype), gpu.full({ length, 1 }, y, dtype), options)
    return c[1][1], c.dtype
  end

  it("gives i64 from integers, and bf16 from f8", function()
    for _, case in ipairs {
      { 40000, 255, "u8", "i64" },
      { 64, 4, "f8e4m3", "bf16" },
      { 140000, -128, "i8", "i64" },
      { 5, -32768, "i16", "i64" },
      { 5, 65535, "u16", "i64" },
      { 2, 2000000000, "i32", "i64" },
    } do
      local length, x, dtype, result = table.unpack(case)
      assert.same({ length * x * x, result }, { dot(length, x, x, dtype) })
    end
  end)

  it("gives what out= says, if that holds it", function()
    local out = gpu.zeros({ 1, 1 }, "i16")
    assert.same({ 400, "i16" }, { dot(4, 10, 10, "u8", { out = out }) })
    local a = gpu.full({ 1, 4 }, 255, "u8")
    fails("does not fit in i16", function() gpu.matmul(a, a:reshape { 4, 1 }, { out = out }) end)
  end)

  it("does not drift in a long sum", function()
    local length = 1000000
    assert.near(length / 10, dot(length, 0.1, 1, "f32"), length * 1e-5)
  end)
end)

support.each_device("the norms", function()
  local function check(name, rows, centres, tolerance)
    local x = gpu.array(rows)
    local results = gpu[name](x):totable()
    for r, row in ipairs(x:totable()) do
      local origin, mean, squares = centres and row[1] or 0, 0, 0
      for _, v in ipairs(centres and row or {}) do
        mean = mean + (v - origin) / #row
      end
      for _, v in ipairs(row) do
        squares = squares + (v - origin - mean) ^ 2
      end
      local spread = math.sqrt(squares / #row + 1e-5)
      for i, got in ipairs(results[r]) do
        local want = (row[i] - origin - mean) / spread
        if got ~= got or math.abs(got - want) > tolerance * (centres and 1 or math.abs(want)) then
          error(("%s, row %d of width %d: element %d is %g, not %g"):format(name, r, #row, i, got, want))
        end
      end
    end
  end

  -- A row is a mean and a spread.
  local ROWS = { { 2000, 1 }, { 40000, 1 }, { 0, 1e20 }, { 0, 1e37 }, { 0, 1e-25 }, { 0, 0 } }
  for _, constant in ipairs { 100.1, 1000.1, 3000.7, 10000.1, 100000.1, 1.2345e10, 1e20, -3e38, 1e-30 } do
    ROWS[#ROWS + 1] = { constant, 0 }
  end

  for _, width in ipairs(some(2, { 9, 20011, 4, 8, 768, 5120, 100003 })) do
    it("are right on huge, tiny and constant rows of " .. width, function()
      local rows = harness.map(ROWS, function(kind)
        local row = {}
        for i = 1, width do
          row[i] = kind[1] + kind[2] * math.sin(i * 1.7)
        end
        return row
      end)
      check("layer_norm", rows, true, 0.02)
      check("rms_norm", rows, false, 1e-4)
    end)
  end

  it("are right where many short rows of all those kinds share a tile", function()
    local rows = harness.grid({ 700, 5 }, function(r, i)
      local kind = ROWS[r % #ROWS + 1]
      return kind[1] + kind[2] * math.sin(r + i * 1.7)
    end)
    check("layer_norm", rows, true, 0.02)
  end)
end)

support.each_device("gpu.histogram", function(device)
  local function check_edges(edges, dtype)
    local expected = harness.grid({ #edges - 1 }, function(i) return i == #edges - 1 and 2 or 1 end)
    local counts = gpu.histogram(gpu.array(edges, dtype), #edges - 1, edges[1], edges[#edges])
    assert.same(expected, counts:totable(), ("%s from %s to %s"):format(dtype, edges[1], edges[#edges]))
  end

  it("counts a whole edge in the bin above", function()
    for _, dtype in ipairs { "f32", "u8", "i32", "f16", "f64" } do
      for _, bins in ipairs { 3, 49, 126, 255 } do
        check_edges(harness.grid({ bins + 1 }, function(i) return i - 1 end), dtype)
      end
    end
    check_edges(harness.grid({ 25 }, function(i) return 1700000000 + (i - 1) * 3600 end), "i64")
  end)

  it("does so with decimal edges", function()
    for _, dtype in ipairs { "f32", "f64" } do
      for _, range in ipairs { { 0, 11, 10 }, { 0, 101, 1 }, { -100, 21, 10 }, { 900, 11, 10 }, { 3600, 21, 10 } } do
        local first, count, step = table.unpack(range) -- in hundredths
        check_edges(harness.grid({ count }, function(i) return (first + (i - 1) * step) / 100 end), dtype)
      end
    end
  end)

  it("counts the ends of the data's own range", function()
    for _, dtype in ipairs { "f16", "bf16", "f32", "f64" } do
      local function counted(x, ...) return gpu.histogram(x:to(device), ...):to("cpu"):sum() end
      local on_cpu = { dtype = dtype, device = "cpu" }
      local x = gpu.randn(10001, on_cpu) * 37 + 1000
      assert.equal(10001, counted(x, 97, x:min(), x:max()), dtype)
      assert.equal(2, counted(gpu.array({ 0.1, 0.3 }, on_cpu), 2, 0.1, 0.3), dtype)
    end
  end)
end)
