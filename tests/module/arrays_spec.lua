local gpu = require "gpu"
local refuses = require "module.mistakes"
local support = require "support"

support.each_device("arrays", function(device)
  it("describe themselves", function()
    local a = gpu.empty({ 2, 3, 4 }, "i16")
    assert.same({ { 2, 3, 4 }, { 12, 4, 1 } }, { a.shape, a.strides })
    assert.same({ "i16", 3, 24, device, 2 }, { a.dtype, a.ndim, a.size, a.device, #a })
    assert.equal("f32", gpu.empty(5).dtype)
    assert.equal("bool", gpu.array({ { true } }).dtype)
    assert.equal("cpu", gpu.zeros(1, { device = "cpu" }).device)
    assert.is_nil(a.colour)
  end)

  it("have shapes and strides that print", function()
    local a = gpu.empty { 2, 3 }
    assert.equal("{2, 3} {3, 1} {}", ("%s %s %s"):format(a.shape, a.strides, gpu.empty({}).shape))
  end)

  it("hold the extremes of every dtype", function()
    for dtype, values in pairs {
      bool = { true, false },
      i8 = { -128, 127 },
      i16 = { -32768, 32767 },
      i32 = { -(1 << 31), (1 << 31) - 1 },
      i64 = { math.mininteger, math.maxinteger },
      u8 = { 0, 255 },
      u16 = { 0, 65535 },
      u32 = { 0, (1 << 32) - 1 },
      u64 = { 0, 0xffffffffffffffff },
      f8e4m3 = { -448.0, 2.0 ^ -9 },
      f8e5m2 = { -57344.0, 2.0 ^ -16 },
      f16 = { -65504.0, 2.0 ^ -24, math.huge },
      bf16 = { -255 * 2.0 ^ 120, 2.0 ^ -133 },
      f32 = { 16777215.0, 2.0 ^ -149, -math.huge },
      f64 = { math.pi, 2.0 ^ -1074 },
    } do
      local a = gpu.array(values, dtype)
      assert.same(values, a:totable())
      assert.equal(math.type(values[2]), math.type(a[2]))
      assert.same(values, gpu.frombytes(a:tobytes(), #values, dtype):totable())
    end
  end)

  it("are filled whatever bytes repeat in the value", function()
    for _, case in ipairs {
      { 0, "f64" },
      { -1, "i64" },
      { 0x0102030401020304, "i64" },
      { 0.1, "f64" },
      { 1.5, "f32" },
      { 1.5, "f16" },
      { 0x01020102, "u32" },
      { 200, "u8" },
      { true },
    } do
      local value = case[1]
      assert.same({ { value, value, value } }, gpu.full({ 1, 3 }, value, case[2]):totable())
    end
    assert.same({ 0, 0 }, gpu.zeros(2):totable())
    assert.same({ true }, gpu.ones(1, "bool"):totable())
  end)

  it("keep their bytes little-endian and row-major", function()
    assert.equal(string.pack("<i2i2i2i2", 1, -2, 3, 4), gpu.array({ { 1, -2 }, { 3, 4 } }, "i16"):tobytes())
    assert.equal("\0\1\1", gpu.frombytes("\0\1\7", 3, "bool"):tobytes())
  end)

  it("may have no axes or no elements", function()
    local scalar = gpu.array(2.5)
    assert.same({ {}, 1, 2.5 }, { scalar.shape, scalar.size, scalar:totable() })
    assert.equal(4, scalar:fill(4):clone():totable())
    local none = gpu.zeros { 2, 0, 3 }
    assert.same({ {}, {} }, none:clone():astype("i8"):flip(2):totable())
    assert.equal("", none[2]:tobytes())
    assert.same({ 2, 0 }, gpu.array({ {}, {} }).shape)
  end)

  it("are read and written by element and by row", function()
    local a = gpu.zeros({ 4, 2 }, "i32")
    a[1][2] = 7
    a[2] = { 1, 2 }
    a[3] = a[2]
    a[4] = 9
    assert.same({ { 0, 7 }, { 1, 2 }, { 1, 2 }, { 9, 9 } }, a:totable())
    assert.same({}, { a[0], a[5], a[-1], a[1.5], a[1][3] })
    local sum = 0
    for _, x in ipairs(a[2]) do
      sum = sum + x
    end
    assert.equal(3, sum)
  end)

  it("count as Lua's for does", function()
    assert.same({ 1, 2, 3 }, gpu.arange(3):totable())
    assert.same(
      { "i64", "f32", "u8" },
      { gpu.arange(3).dtype, gpu.arange(0, 1, 0.5).dtype, gpu.arange(2, 3, "u8").dtype }
    )
    assert.same({ 10, 7, 4 }, gpu.arange(10, 2, -3):totable())
    assert.same({ 0, 0.25, 0.5 }, gpu.arange(0, 0.6, 0.25, { dtype = "f64" }):totable())
    assert.same({}, gpu.arange(0):totable())
    for _, range in ipairs {
      { 0, 1, 1e-5 },
      { 1 << 60, (1 << 60) + 100000, 1 },
      { 1 << 62, (1 << 62) - 210001, -3 },
    } do
      local trips = 0
      for _ = range[1], range[2], range[3] do
        trips = trips + 1
      end
      assert.equal(trips, #gpu.arange(table.unpack(range)))
    end
    local long = gpu.arange(-5, 300000, 3, "i32"):totable()
    assert.equal(100002, #long)
    for i, value in ipairs(long) do
      if value ~= 3 * i - 8 then assert.equal(3 * i - 8, value) end
    end
  end)

  it("end with their owner, while a view ends alone", function()
    local a = gpu.ones { 2, 2 }
    local first, second = a[1], a[2]
    first:free()
    refuses(function() return first[1] end, "freed")
    assert.equal(1, second[1])
    do
      local _ <close> = a
    end
    refuses(function() return second:totable() end, "freed")
    refuses(function() return a.shape end, "freed")
    assert.equal("a freed array", tostring(a:free() or a))
  end)

  it("live as long as any view", function()
    local view = gpu.array({ { 1, 2 }, { 3, 4 } }):flip(1)[1]
    collectgarbage()
    collectgarbage()
    gpu.zeros { 2, 2 }
    assert.same({ 3, 4 }, view:totable())
  end)
end)

describe("a mistake with an array", function()
  before_each(function() gpu.use "cpu" end)

  it("in making it", function()
    local loop = {}
    loop[1] = loop
    refuses(function() return gpu.zeros(3, 3) end, "gpu.zeros{3, 3}")
    refuses(function() return gpu.rand(3, 3) end, "gpu.zeros{3, 3}")
    refuses(function() return gpu.zeros { 2, -1 } end, "{2, -1}", "negative")
    refuses(function() return gpu.zeros { 2, 1.5 } end, "entry 2", "1.5")
    refuses(function() return gpu.zeros { 2, dtype = "f32" } end, "'dtype'")
    refuses(function() return gpu.zeros { 1, 1, 1, 1, 1, 1, 1, 1, 1 } end, "at most 8")
    refuses(function() return gpu.zeros { 1 << 40, 1 << 40 } end, "too large")
    refuses(function() return gpu.zeros(1, "float") end, "'float'", "f32")
    refuses(function() return gpu.zeros(1, { dtpye = "f32" }) end, "'dtpye'", "dtype, device, pinned")
    refuses(function() return gpu.zeros(1, { device = "tpu" }) end, "'tpu'", "cuda:0")
    refuses(function() return gpu.array { { 1, 2 }, { 3 } } end, "ragged", "{2}")
    refuses(function() return gpu.array { { 1, "2" } } end, "{1, 2}")
    refuses(function() return gpu.array(loop) end, "nested")
    refuses(function() return gpu.array({ 256 }, "u8") end, "u8 cannot hold 256")
    refuses(function() return gpu.array({ -1 }, "u32") end, "u32 cannot hold -1")
    refuses(function() return gpu.array({ 0.5 }, "i32") end, "round")
    refuses(function() return gpu.array({ 2.0 ^ 63 }, "i64") end, "i64 cannot hold")
    refuses(function() return gpu.array { 16777217 } end, "f32 cannot hold", "i64")
    refuses(function() return gpu.frombytes("abc", 1, "f32") end, "4 bytes", "has 3")
    refuses(function() return gpu.frombytes("abc", 3) end, "dtype")
    refuses(function() return gpu.arange(1, 2, 0) end, "step")
    refuses(function() return gpu.arange(math.huge) end, "too long")
    refuses(function() return gpu.arange(100000, "u16") end, "u16 cannot hold 100000")
    refuses(function() return gpu.randn(3, "i32") end, "float dtype")
    refuses(function() return gpu.seed "one" end, "integer")
    refuses(function() return gpu.array { { 1 }, { [0] = 1, 2 } } end, "index 0", "count from 1")
    refuses(function() return gpu.array { x = 1 } end, "list", "'x'")
    refuses(function() return gpu.array { gpu.ones(2) } end, "gpu.cat")
  end)

  it("that would pass in silence as an argument too many", function()
    local a, device = gpu.zeros { 2, 2 }, { device = "cpu" }
    for _, make in ipairs { gpu.empty, gpu.zeros, gpu.array, gpu.rand } do
      refuses(function() return make(3, "f16", device) end, "{dtype = ..., device = ...}")
    end
    refuses(function() return gpu.arange(3, "f16", device) end, "then a dtype")
    refuses(function() return gpu.arange(3, nil, 2) end, "then a dtype")
    refuses(function() return a:to("cpu", "f16") end, "astype")
    refuses(function() return a:clone "f16" end, "astype")
    refuses(function() return a:flip(1, 2) end, "once for each axis")
    refuses(function() return a:copy(a, { mask = a:gt(0) }) end, "no options")
    refuses(function() return a:rms_norm(a[1], 1e-5, 1) end, "too many")
    assert.equal("f16", gpu.arange(3, nil, "f16").dtype)
    assert.same({ 2, 2 }, gpu.clone(a:sort()).shape)
  end)

  it("in using it", function()
    local a, bytes = gpu.zeros(3), gpu.zeros(3, "u8")
    refuses(function() a[0] = 1 end, "count from 1")
    refuses(function() a[4] = 1 end, "index 4", "axis of 3")
    refuses(function() a.shape = {} end, "'shape'")
    refuses(function() bytes[1] = 300 end, "u8 cannot hold 300")
    refuses(function() bytes:copy(a) end, ':round():astype("u8")')
    refuses(function() a:copy(gpu.zeros(2)) end, "{2}", "{3}")
    refuses(function() a:broadcast({ 2, 3 })[1][1] = 1 end, "read-only")
    refuses(function() a:broadcast({ 2, 3 }):fill(1) end, "read-only")
    refuses(function() return a:to "f16" end, 'a:astype("f16")')
    refuses(function() return gpu.max(a, 0) end, "gpu.maximum")
    refuses(function() return gpu.min(a, a) end, "gpu.minimum")
    refuses(function() return a:layer_norm { 1, 2, 3 } end, "gpu.array")
    refuses(function() return a < a end, "a:lt(b)")
    refuses(function() return a[{ 1, 1 }] end, "a[i][j]")
    refuses(function() return a.clone() end, "':'")
    refuses(function() return #gpu.zeros {} end, "rank 0")
    refuses(function() return gpu.bid(1) end, "inside a kernel")
  end)
end)
