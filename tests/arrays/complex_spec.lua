-- c64 and c128. Expected values come from arithmetic on pairs of Lua numbers, and from NumPy.
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local plain = require "arrays.plain"
local support = require "support"

local C, fails = gpu.complex, plain.fails
local PARTS = { c64 = "f32", c128 = "f64" }

local function times(x, y) return { x[1] * y[1] - x[2] * y[2], x[1] * y[2] + x[2] * y[1] } end
local function plus(x, y) return { x[1] + y[1], x[2] + y[2] } end

-- The elements in row-major order, as pairs.
local function pairs_of(z, list)
  list = list or {}
  if type(z) == "userdata" then z = z:totable() end
  if type(z) == "number" or z.re then
    list[#list + 1] = type(z) == "number" and { z, 0 } or { z.re, z.im }
  else
    for _, item in ipairs(z) do
      pairs_of(item, list)
    end
  end
  return list
end

local function same(want, got, tolerance, what) plain.same(want, pairs_of(got), tolerance, what) end

local function each(f, x, y)
  local xs, ys = pairs_of(x), y and pairs_of(y:broadcast(x.shape)) or {}
  for k, z in ipairs(xs) do
    xs[k] = f(z, ys[k])
  end
  return xs
end

-- Small whole parts, so that sums and products are exact.
local function small(shape, dtype)
  return plain.array(shape, dtype, function() return C(math.random(-4, 4), math.random(-4, 4)) end)
end

local function layouts(rows, columns, dtype)
  return {
    small({ rows, columns }, dtype),
    small({ columns, rows }, dtype):transpose(),
    small({ rows + 1, 2 * columns + 1 }, dtype):slice(1, 2):slice(2, 2, -1, 2):flip(1),
    small({ columns }, dtype):broadcast { rows, columns },
  }
end

local function sums_of_rows(z)
  local sums, running = {}, {}
  for i, row in ipairs(z:totable()) do
    sums[i] = { 0, 0 }
    for _, element in ipairs(pairs_of(row)) do
      sums[i] = plus(sums[i], element)
      running[#running + 1] = sums[i]
    end
  end
  return sums, running
end

local function check_operations(z, dtype)
  local h = small({ z.shape[2] }, dtype)
  local products, sums, running = each(times, z, h), sums_of_rows(z)
  same(products, z * h)
  same(products, gpu.fuse(function() return (z:conj() * h:conj()):conj() end)())
  same(pairs_of(z), z:clone())
  same(sums, z:sum(-1))
  same(sums, gpu.fuse(function() return (z + h - h):sum(2) end)())
  same(running, z:cumsum(2))
  same(pairs_of { z[2], z[1] }, z:take({ 2, 1 }, 1))
end

local function with_large_kernels(f)
  local pays = groups.pays
  groups.pays = function(size) return size > 1 end
  local ok, message = pcall(f)
  groups.pays = pays
  assert(ok, message)
end

support.each_device("complex arrays", function()
  before_each(function() math.randomseed(1) end)

  it("are made, written and read", function()
    for dtype, part in pairs(PARTS) do
      local z = gpu.array({ { C(1, 2), 3 }, { 4.5, C(0, -1) } }, dtype)
      assert.equal(dtype, z.dtype)
      same({ 1, 2, 3, 0, 4.5, 0, 0, -1 }, z)
      z[1][2], z[2][1] = C(5, 6), 7
      assert.equal(C(5, 6), z[1][2])
      assert.equal(string.pack(part == "f32" and "ffff" or "dddd", 7, 0, 0, -1), z[2]:tobytes())
      same({ 0, 0, 0, 0 }, gpu.zeros(2, dtype))
      same({ 1, 0, 1, 0 }, gpu.ones(2, dtype))
      same({ 1, 2, 1, 2 }, gpu.full(2, C(1, 2), dtype))
    end
  end)

  it("are multiplied, summed and moved", function()
    check_operations(small({ 3, 37 }, "c64"), "c64")
    check_operations(small({ 37, 3 }, "c128"):transpose(), "c128")
  end)

  it("go through the kernels for large arrays", function()
    with_large_kernels(function()
      for dtype in pairs(PARTS) do
        local z, h = small({ 19, 33 }, dtype), small({ 19 }, dtype)
        same(each(times, z:transpose(), h), z:transpose() * h)
      end
    end)
  end)

  it("are loaded, carried round loops and stored by kernels", function()
    local escape = gpu.kernel(function(cs, zs, counts, shift)
      local c = cs:load(gpu.bid(1), 8) + shift
      local z, count = C(0, 0), 0
      while z:abs() < 100 and count < 3 do
        z, count = z * z + c, count + 1
      end
      zs:store(gpu.bid(1), z)
      counts:store(gpu.bid(1), count)
    end)
    for dtype in pairs(PARTS) do
      local cs, zs, counts = small({ 13 }, dtype), gpu.empty(13, dtype), gpu.empty(13, "i32")
      escape:launch(2, cs, zs, counts, C(0, 9))
      local steps = {}
      local want = each(function(c)
        local z, count = { 0, 0 }, 0
        while z[1] ^ 2 + z[2] ^ 2 < 1e4 and count < 3 do
          z, count = plus(times(z, z), plus(c, { 0, 9 })), count + 1
        end
        steps[#steps + 1] = count
        return z
      end, cs)
      same(want, zs)
      plain.same(steps, counts)
    end
  end)

  it("are indexed by values that only a launch knows", function()
    local reverse = gpu.kernel(function(from, to)
      local i, places = gpu.bid(1), gpu.arange(3)
      to[i][4 - places] = from[i][places]
      to[i][4] = from[i]:load(1, 4)[i]
    end)
    for dtype in pairs(PARTS) do
      local from, to = small({ 2, 4 }, dtype), gpu.empty({ 2, 4 }, dtype)
      reverse:launch(2, from, to)
      local a, b = table.unpack(from:totable())
      same(pairs_of { a[3], a[2], a[1], a[1], b[3], b[2], b[1], b[2] }, to)
    end
  end)

  it("join a real product's epilogue", function()
    local a, b, z = plain.small({ 20, 16 }, "f32"), plain.small({ 16, 8 }, "f32"), small({ 20, 8 }, "c64")
    same(each(times, z, gpu.matmul(a, b)), gpu.fuse(function() return gpu.matmul(a, b) * z end)())
  end)
end)

plain.on_cpu("complex arrays", function()
  it("take any layout and size", function()
    for dtype in pairs(PARTS) do
      for _, z in ipairs(layouts(5, 37, dtype)) do
        check_operations(z, dtype)
        with_large_kernels(function() check_operations(z, dtype) end)
      end
      check_operations(small({ 300, 257 }, dtype):transpose(), dtype)
      local cube, line = small({ 3, 4, 5 }, dtype):permute { 3, 1, 2 }, small({ 3, 1 }, dtype)
      same(each(times, cube, line), cube * line)
      local empty = gpu.zeros({ 0, 3 }, dtype)
      assert.same({ 0, 3 }, { table.unpack((empty * empty):exp():cumsum(1).shape) })
      assert.equal(C(0, 0), empty:sum())
      assert.equal(C(1, 0), empty:prod())
    end
  end)

  it("meet other dtypes as their parts would", function()
    local z = gpu.ones(1, "c64")
    for other, want in pairs { bool = "c64", u8 = "c64", i64 = "c64", f16 = "c64", f64 = "c128", c128 = "c128" } do
      local x = gpu.ones(1, other)
      for _, result in ipairs { z + x, x - z, x * z, x / z, z ^ x, gpu.where(z:eq(1), x, z), gpu.cat { x, z } } do
        assert.equal(want, result.dtype, other)
      end
      assert.equal(want, (x * C(0, 1)).dtype, other)
      assert.equal(want, gpu.result_type(z, other), other)
    end
    assert.equal("c64", (z * 0.1).dtype)
    same({ 0, 0.1 }, gpu.ones(1, "f64") * C(0, 0.1))
    same({ 0, 100000 }, gpu.ones(1, "f16") * C(0, 100000))
    assert.equal("c128", C(gpu.ones(1), gpu.ones(1, "f64")).dtype)
    assert.equal("f64", gpu.ones(1, "c128"):abs().dtype)
    assert.same({ true, false, false }, { gpu.can_cast("f32", z), gpu.can_cast("f64", z), gpu.can_cast(z, "f64") })
    assert.equal(32, gpu.finfo(z).bits)
    plain.same({ false, true }, gpu.array({ 0, C(0, 1) }, "c64"):astype "bool")
  end)

  it("keep their digits at the ends of the range", function()
    for dtype, x in pairs { c64 = 90, c128 = 711 } do
      local function grown(share) return math.exp(x / 2) * share * math.exp(x / 2) end
      local near, turn, tolerance = 1.5, 2.0 ^ -20, dtype == "c64" and 2e-6 or 1e-14
      local function check(want, name, z)
        local got = gpu[name](gpu.array({ z }, dtype)):bitcast(PARTS[dtype])[1]
        for part, value in pairs(want) do
          plain.same({ 1 }, { got[part] / value }, tolerance, name)
        end
      end
      check({ grown(math.cos(near)) }, "exp", C(x, near))
      check({ [2] = grown(math.sin(turn)) }, "exp", C(x, turn))
      check({ grown(math.cos(near)) }, "expm1", C(x, near))
      check({ -grown(math.cos(near) / 2) }, "sinh", C(-x, near))
      check({ [2] = -grown(math.sin(turn) / 2) }, "cosh", C(-x, turn))
      check({ grown(math.sin(turn) / 2) }, "sin", C(turn, x))
      local most = gpu.finfo(dtype).max
      check({ math.log(most) + math.log(2) / 2, math.pi / 4 }, "log", C(most, most))
      check({ math.sqrt(0.5), math.sqrt(0.5) }, "sign", C(most, most))
      check({ math.sqrt(most) * 2 ^ 0.25 * math.cos(math.pi / 8) }, "sqrt", C(most, most))
      local least = dtype == "c64" and 2.0 ^ -149 or 2.0 ^ -1074
      check({ math.sqrt(least) }, "sqrt", C(least, 0))
      check({ math.log(least) + math.log(2) / 2 }, "log", C(least, least))
      check({ 2.0 ^ -40 }, "atanh", C(2.0 ^ 40, 1)) -- the first terms of their series
      check({ 2.0 ^ -41 }, "atanh", C(2.0 ^ -40, 1))
      same({ math.huge, 0, math.huge, -math.huge }, gpu.array({ C(9 * x, 0), C(math.huge, -1) }, dtype):exp())
    end
  end)

  it("have distinct elements, and even spaces", function()
    local z = gpu.array { C(2, 1), C(1, 0 / 0), C(1, 5), C(2, -1), C(2, 1), C(0 / 0, 0), C(1, 5) }
    local values, first, inverse, counts = z:unique_all()
    same({ 1, 5, 2, -1, 2, 1 }, values:slice(1, 1, 3))
    plain.same({ 3, 4, 1, 6, 2 }, first)
    plain.same({ 3, 5, 1, 2, 3, 4, 1 }, inverse)
    plain.same({ 2, 1, 2, 1, 1 }, counts)
    plain.same({ false, false, false, true }, z:unique():isnan())
    same({ 1, 0, 2, 1, 3, 2 }, gpu.linspace(1, C(3, 2), 3))
    same({ 0, 0.1, 0, 0.2 }, gpu.linspace(C(0, 0.1), C(0, 0.3), 2, { dtype = "c128", endpoint = false }), 1e-15)
    fails("z:real", function() gpu.linspace(1, C(3, 2), 3, "f32") end)
  end)

  it("have NumPy's elementary functions", function()
    local values = gpu.read "tests/arrays/complex.npz"
    for name, want in pairs(values) do
      for dtype, tolerance in pairs(name ~= "z" and { c64 = 2e-6, c128 = 4e-15 } or {}) do
        same(pairs_of(want), gpu[name](values.z:astype(dtype)), tolerance, name)
      end
    end
    same(pairs_of(values.sqrt), values.z ^ 0.5, 4e-15)
    same(pairs_of(values.reciprocal), values.z ^ -1, 4e-15)
    same({ -1, 0, 0, 0 }, gpu.array { C(0, 1), 0 } ^ 2)
    same({ 1, 0, 1, 0 }, gpu.array { C(0, 1), 0 } ^ C(0, 0))
  end)

  it("keep their range, and pass NaN on", function()
    local z = gpu.array { C(3e30, 4e30), C(3e-30, 4e-30) }
    plain.same({ 1, 1 }, z:abs() / gpu.array { 5e30, 5e-30 }, 1e-6)
    same({ 1, 0, 1, 0 }, z / z, 1e-6)
    local odd = gpu.array { C(1, plain.NAN), C(math.huge, 0), C(1, 2) }
    plain.same({ true, false, false }, odd:isnan())
    plain.same({ false, true, false }, odd:isinf())
    plain.same({ false, true, true }, odd:eq(odd))
    plain.same({ false, true, true }, gpu.map(function(x) return x == x end, odd))
    plain.same({ true, false }, gpu.map(function(x) return x == 2 end, gpu.array { C(2, 0), C(2, 1) }))
    same({ math.huge, math.huge }, gpu.array(C(1, 1)) / C(0, 0))
  end)

  it("take part in the array library", function()
    local z = gpu.array { { C(1, 1), 2 }, { C(0, 3), C(4, -1) } }
    for _, run in ipairs { function(f) return f() end, function(f) return gpu.fuse(f)() end } do
      same({ 7, 3 }, run(function() return z:sum() end))
      same({ 0.5, 2, 3, -0.5 }, run(function() return z:mean(1) end))
      same({ -18, 30 }, run(function() return z:prod() end))
      same({ 1, 1, 2, 2, 0, 3, 3, 12 }, run(function() return z:cumprod(2) end))
      same({ 0, 8, 10, 0, 0, 15, 15, -2 }, run(function() return z:matmul(z) end))
      same({ 0, 8, 10, 0, 0, 15, 15, -2 }, run(function() return gpu.einsum("ij,jk", z, z) end))
      same({ 4, 2 }, run(function() return gpu.einsum("i,i", z[1], z[1]) end))
      same({ 4, 2 }, run(function() return gpu.dot(z[1], z[1]) end))
      same({ 6, 0 }, run(function() return z[1]:vecdot(z[1]) end))
      same({ 0, 3, 4, -1 }, run(function() return z[z:abs():gt(2)] end))
      same({ 2, 0, 1, 1, 4, -1, 0, 3 }, run(function() return z:roll(1, 2) end))
      same({ 0, 3, 1, 1, 4, -1, 2, 0 }, run(function() return gpu.stack({ z[2], z[1] }, 2) end))
      same({ 0, 1, 1, 1, 2, 0 }, run(function() return z[1]:pad({ { 1, 0 } }, { pad = C(0, 1) }) end))
      same({ 1, -1 }, run(function() return z[1]:diff() end))
      same({ 1, 1, 0, 0, 0, 3, 4, -1 }, run(function() return z:tril() end))
      assert.is_true(run(function() return z:all() end))
    end
    same({ 0.5, 0, 1, 0 }, gpu.linspace(0.5, 1, 2, "c64"))
    assert.near(32 ^ 0.5, gpu.linalg.vector_norm(z), 1e-6)
    assert.is_true(gpu.allclose(z[1], { C(1, 1), 2 }))
    assert.is_false(gpu.allclose(z, z:conj()))
    z[z:imag():gt(0)] = C(9, 9)
    same({ 9, 9, 2, 0, 9, 9, 4, -1 }, z)
  end)

  it("fuse into one launch", function()
    local x, z = plain.small({ 6, 40 }, "f32"), small({ 40 }, "c64")
    assert.equal(1, #gpu.explain(function() return ((C(x, x * 2) * z):conj() / 3 + x):abs():sum(2) end))
    local viewed = gpu.zeros({ 40, 2 }):bitcast "c64"
    assert.equal(1, #gpu.explain(function() return viewed * z + viewed end))
  end)

  it("have tiles with the rules of real ones", function()
    for dtype in pairs(PARTS) do
      local z = gpu.array({ { C(1, 1), 2, C(0, 3) } }, dtype)
      local function run(f)
        local out = gpu.zeros({}, dtype)
        gpu.kernel(function() out:store({}, f(z)) end):launch(1)
        return out:totable()
      end
      same({ 3, 5 }, run(function(a) return a[1]:load(1, 4, { pad = C(0, 1) }):sum() end))
      same({ 0, 3 }, run(function(a) return a:transpose():flip(1)[1][1] end))
      same({ -6, 6 }, run(function(a) return a:load({ 1, 1 }, { 1, 3 }):prod() end))
      same({ 3, 1 }, run(function(a) return gpu.cat({ a[1]:load(1, 1), gpu.ones(2) }):cumsum()[3] end))
      same({ -5, 2 }, run(function(a) return a[1]:load(1, 3):matmul(a[1]:load(1, 3)) end))
      same({ 1, 1.5 }, run(function(a) return a[1]:load(1, 3):take(gpu.arange(2, 3)):mean():conj():conj() end))
      same({ 3, 1 }, run(function(a) return C(a.strides[1], a.strides[2]) end))
      fails("padding", function()
        run(function(a) return (a[1]:load(1, 4) + 1):sum() end)
      end)
      fails("padding", function()
        run(function(a) return gpu.cat({ a[1]:load(1, 4) + 1, gpu.ones(4) }):sum() end)
      end)
      fails("padding", function() local _ = (z[1]:load(1, 4) + 1):sum() end)
      fails("index 4", function()
        run(function(a) return a[1][4] end)
      end)
      fails("no atomics", function()
        run(function(a) a[1]:store(1, gpu.ones(2), { atomic = "add" }) end)
      end)
    end
  end)

  it("are refused by every other operation, fused or not", function()
    local z, x = small({ 2, 2 }, "c64"), gpu.ones { 2, 2 }
    for _, run in ipairs { function(f) f() end, function(f) gpu.fuse(f)() end } do
      for name in ("floor erf relu sort max argmin var median softmax"):gmatch "%S+" do
        fails(name .. " does not take complex", function()
          run(function() gpu[name](z) end)
        end)
      end
      for name in ("lt maximum hypot atan2 copysign complex searchsorted"):gmatch "%S+" do
        fails("complex", function()
          run(function() gpu[name](x, z) end)
        end)
      end
      for _, f in ipairs {
        function() return z % 2 end,
        function() return z:atomic_add({ 1, 1 }, 1) end,
        function()
          return gpu.map(function(v) return v > 0 end, z)
        end,
        function() return gpu.map(math.abs, z) end,
        function() return x:fill(C(1, 1)) end,
        function() return x:scatter({ 1, 1 }, z[1]) end,
        function() return gpu.array { 1, C(1, 1) } end,
      } do
        fails("", function()
          run(function() local _ = f() end)
        end)
      end
      fails("imaginary parts", function()
        run(function() z:astype "f32" end)
      end)
      fails("imaginary parts", function()
        run(function() x:copy(z) end)
      end)
      fails("z:real", function()
        run(function() z:exp { out = x } end)
      end)
      fails("must be integers", function()
        run(function() x:take(z) end)
      end)
    end
    fails("float dtype", function() gpu.rand(2, "c64") end)
    plain.same({ 1, 1, 1, 1 }, x)
  end)

  it("are printed", function()
    local z = gpu.array { { C(1, -2), 0.5 }, { C(plain.NAN, 10), C(0, math.huge) } }
    assert.equal("c64 {2, 2} on " .. z.device .. "\n[[ 1.0-2.0i  0.5+0.0i]\n [nan+10.0i  0.0+infi]]", tostring(z))
    assert.matches("0.0+0.0i ... 0.0+0.0i", tostring(gpu.zeros(2000, "c128")), 1, true)
    assert.equal("1.5-2.0i", tostring(C(1.5, -2)))
  end)

  it("are written to files, and read back", function()
    local stem = os.tmpname()
    finally(function()
      for _, ending in ipairs { "", ".npy", ".safetensors" } do
        os.remove(stem .. ending)
      end
    end)
    local z = small({ 3, 2 }, "c64"):transpose()
    gpu.write(stem .. ".npy", z)
    same(pairs_of(z), gpu.read(stem .. ".npy", { dtype = "c128" }))
    fails("imaginary parts", function() gpu.read(stem .. ".npy", { dtype = "f32" }) end)
    gpu.write(stem .. ".safetensors", { z = z })
    same(pairs_of(z), gpu.read(stem .. ".safetensors", { dtype = "bf16" }).z)
    fails("c128", function() gpu.write(stem .. ".safetensors", { z = z:astype "c128" }) end)
    fails("must be real", function() gpu.write(stem .. ".png", z) end)
  end)

  it("may differ by rounding between tuned configs, and no more", function()
    local z = small({ 8 }, "c64") + 10
    local function tuned(factor)
      return gpu.autotune({ { 1 }, { factor } }, function(config, a) return a * config[1] end)(z)
    end
    tuned(1 + 2 ^ -23)
    assert.is_false((pcall(tuned, 1.5)))
  end)
end)

plain.on_cpu("complex numbers", function()
  it("take Lua's arithmetic and the elementwise operations, in doubles", function()
    local z = C(3, 4)
    assert.same({ 3, 4, 3, 4, 5 }, { z.re, z.im, z:real(), z:imag(), z:abs() })
    assert.equal(C(-5, 10), z * C(1, 2))
    assert.equal(C(-2.9, -4), -z + 0.1)
    assert.equal(C(3, -4), 25 / z)
    assert.equal(C(-7, 24), z ^ 2)
    assert.equal(math.atan(4, 3), z:angle())
    same({ math.cos(1), math.sin(1) }, gpu.exp(C(0, 1)), 1e-15)
    assert.not_equal(z, z:conj())
  end)
end)

plain.on_cpu("a bitcast between sizes", function()
  it("is a view that gains or loses a last axis", function()
    local bytes = gpu.array({ { 1, 0, 0, 0 }, { 0, 1, 0, 0 }, { 255, 255, 255, 255 } }, "u8")
    local words = bytes:bitcast "i32"
    assert.same({ 1, 256, -1 }, words:totable())
    words[1] = 0x01020304
    assert.same({ 4, 3, 2, 1 }, bytes[1]:totable())
    assert.same({ { -1, -1 }, { 0x0304, 0x0102 } }, words:flip(1):slice(1, 1, -1, 2):bitcast("i16"):totable())
    assert.same({ { 1, 2 }, { 3, 0 } }, gpu.array({ C(1, 2), 3 }):bitcast("f32"):totable())
    assert.equal(C(1, 2), gpu.array({ 1, 2 }, "f64"):bitcast("c128"):totable())
    assert.equal(C(1, 2), gpu.array({ C(1, 2) }):bitcast("i64"):bitcast("c64")[1])
    assert.equal(0, gpu.zeros({ 0, 2 }):bitcast("c64").size)
  end)

  it("refuses rows that are no whole elements", function()
    fails("last axis must have 4", function() gpu.zeros(8, "u8"):bitcast "i32" end)
    fails("contiguous and aligned", function() gpu.zeros({ 2, 2 }):transpose():bitcast "c64" end)
    fails("contiguous and aligned", function() gpu.zeros({ 2, 3 }):slice(2, 1, 2):bitcast "c64" end)
    fails("contiguous and aligned", function() gpu.zeros({ 2, 4 }):slice(2, 2, 3):bitcast "c64" end)
    fails("bool", function() gpu.zeros(2, "i16"):bitcast "bool" end)
    fails("at most 8", function() gpu.zeros({ 1, 1, 1, 1, 1, 1, 1, 1 }):bitcast "u8" end)
  end)

  it("keeps the order of reads and writes in a fused function", function()
    local function f(z)
      local w = z * 2
      local before = w + 0
      w:bitcast("f32"):slice(2, 2, 2):fill(7)
      z:bitcast("f32"):copy(z:bitcast "f32" + 1)
      return before, w + z, z:bitcast("f32"):sum(2) * z:unsqueeze(2)
    end
    local before, after, mixed = gpu.fuse(f)(gpu.array { C(1, 2) })
    same({ 2, 4 }, before)
    same({ 4, 10 }, after)
    same({ 10, 15 }, mixed)
  end)
end)
