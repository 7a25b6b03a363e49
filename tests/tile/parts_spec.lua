-- Taking tiles apart and putting them together: split, stack, unstack, and bitcast between sizes.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"

local FORMATS =
  { u8 = "I1", i8 = "i1", u16 = "I2", i16 = "i2", i32 = "i4", u32 = "I4", i64 = "i8", f32 = "f", f64 = "d" }

-- A kernel that stores each of f's results, given tiles of the arrays.
local run = gpu.kernel(function(outs, f, ...)
  local function origin(x) return { table.unpack({ 1, 1, 1, 1 }, 1, x.ndim) } end
  local tiles = {}
  for k, x in ipairs { ... } do
    tiles[k] = x:load(origin(x), x.shape)
  end
  for k, tile in ipairs { f(table.unpack(tiles)) } do
    if tile.size ~= outs[k].size or tile.dtype ~= outs[k].dtype then error("result " .. k .. " has another type") end
    outs[k]:store(origin(tile), tile)
  end
end)

local function check_bitcast(narrow, wide, count)
  local ratio, bytes = string.packsize(FORMATS[wide]) // string.packsize(FORMATS[narrow]), ""
  for _ = 1, count * string.packsize(FORMATS[wide]) do
    bytes = bytes .. string.char(math.random(0, 0x7e) | math.random(0, 1) << 7) -- none makes a NaN
  end
  local function read(dtype, shape)
    local format = FORMATS[dtype]
    return plain.array(
      shape,
      dtype,
      function(i) return (string.unpack("<" .. format, bytes, (i - 1) * string.packsize(format) + 1)) end
    )
  end
  local parts, wholes = read(narrow, { count, ratio }), read(wide, { count })
  local outs = { wholes:zeros_like(), parts:zeros_like() }
  run:launch(1, outs, function(x, y) return x:bitcast(wide), y:bitcast(narrow) end, parts, wholes)
  plain.same(wholes, outs[1], nil, wide)
  plain.same(parts, outs[2], nil, narrow)
end

support.each_device("parts of tiles", function()
  it("are split and stacked", function()
    local x = gpu.arange(18, "f32"):reshape { 3, 6 }
    local outs = { gpu.empty { 3, 2 }, gpu.empty { 3, 5 }, gpu.empty { 6, 2 }, gpu.empty { 2, 3 }, gpu.empty(3) }
    run:launch(1, outs, function(t)
      local rows, columns = t:unstack(), gpu.unstack(t, -1)
      return t:split(3, 2)[3],
        t:split({ 1, 5 }, -1)[2],
        gpu.stack({ rows[3], rows[1] }, 2),
        gpu.stack { 0.5, columns[2] },
        gpu.stack { rows[1][2], 7, t:sum() }
    end, x)
    plain.same({ 5, 6, 11, 12, 17, 18 }, outs[1])
    plain.same({ 2, 3, 4, 5, 6, 8, 9, 10, 11, 12, 14, 15, 16, 17, 18 }, outs[2])
    plain.same({ 13, 1, 14, 2, 15, 3, 16, 4, 17, 5, 18, 6 }, outs[3])
    plain.same({ 0.5, 0.5, 0.5, 2, 8, 14 }, outs[4])
    plain.same({ 2, 7, 171 }, outs[5])
  end)

  it("are the bytes of wider elements", function()
    check_bitcast("u8", "i32", 300)
    check_bitcast("i16", "f64", 5)
  end)
end)

plain.on_cpu("parts of tiles", function()
  it("are the parts of any wider dtype", function()
    for narrow, format in pairs(FORMATS) do
      for wide, other in pairs(FORMATS) do
        if string.packsize(format) < string.packsize(other) then check_bitcast(narrow, wide, 7) end
      end
    end
  end)

  it("are views of an array, in a kernel and outside one", function()
    local function swap(x)
      local left, right = table.unpack(x:split(2, 2))
      right:unstack()[2]:store(1, left:split({ 1, 0, 1 })[1]:load({ 1, 1 }, { 1, 2 }):reshape(2))
    end
    for _, call in ipairs { swap, function(x) gpu.kernel(swap):launch(1, x) end } do
      local x = gpu.arange(8):reshape { 2, 4 }
      call(x)
      plain.same({ 1, 2, 3, 4, 5, 6, 1, 2 }, x)
    end
    assert.equal(3, #gpu.empty(0):split(3))
  end)

  it("may be complex", function()
    local z, out = gpu.complex(gpu.arange(4, "f32"), 1), gpu.empty({ 2, 2 }, "c64")
    run:launch(1, { out }, function(t) return gpu.stack(t:split(2), 2) end, z)
    plain.same({ 1, 3, 2, 4 }, out:real())
    plain.same({ 3, 4 }, z:split(2)[2]:real())
  end)

  it("meet in one dtype, and are not rounded to their neighbour's on the way", function()
    local whole, half, single = gpu.array({ 2049, 70001 }, "i32"), gpu.array({ 1, 2 }, "f16"), gpu.array { 3, 4 }
    local outs = { gpu.zeros { 3, 2 }, gpu.zeros { 3, 2 }, gpu.zeros(5), gpu.zeros(2) }
    run:launch(1, outs, function(i, h, s)
      local chosen = ({ i, h, s })[gpu.arange(1, 3, 2)]
      return gpu.stack { i, h, s }, gpu.stack { h, 1e5, s }, gpu.cat { i, h, s:slice(1, 1, 1) }, chosen
    end, whole, half, single)
    assert.same({ { 2049, 70001 }, { 1, 2 }, { 3, 4 } }, outs[1]:totable())
    assert.same({ { 1, 2 }, { 1e5, 1e5 }, { 3, 4 } }, outs[2]:totable())
    assert.same({ 2049, 70001, 1, 2, 3 }, outs[3]:totable())
    assert.same({ 2049, 4 }, outs[4]:totable())
  end)

  it("keep the marks of padding", function()
    for _, f in ipairs {
      function(t) return gpu.stack(t:split(2)) end,
      function(t) return gpu.stack({ t, t:astype "i64", t }):astype "i32" end,
      function(t) return t:bitcast("u8"):bitcast "i32" end,
    } do
      plain.fails("padding", function()
        gpu.kernel(function(x) x[1] = f(x:load(1, 4)):min() end):launch(1, gpu.full(3, 0x01010101, "i32"))
        gpu.sync()
      end)
    end
  end)

  it("must fit", function()
    local function fails(pattern, f)
      plain.fails(pattern, function()
        gpu.kernel(function(x) x[1] = f(x:load(1, 6), x) and 1 end):launch(1, gpu.ones(6, "u8"))
        gpu.sync()
      end)
    end
    fails("does not divide into 4 equal parts", function(t) return t:split(4) end)
    fails("takes a count of parts", function(t) return t:split() end)
    fails("stack: each item must be", function(t) return gpu.stack { t, nil, t } end)
    fails("cat: each item must be", function(t) return gpu.cat { t, nil, t } end)
    fails("do not add up", function(t) return t:split { 7, -1 } end)
    fails("do not add up", function(_, x) return x:split(4) end)
    fails("must be 1 or more", function(t) return t:split(0) end)
    fails("must have the shape {6}", function(t) return gpu.stack { t, t:slice(1, 1, 1) } end)
    fails("takes a list", function(t) return gpu.stack(t, t) end)
    fails("a last axis of 4 elements", function(t) return t:bitcast "i32" end)
    plain.fails("the parts add up to 4", function() gpu.ones(6):split(4) end)
  end)
end)
