-- The functions of gpu.linalg that are written in other operations.
local gpu = require "gpu"
local plain = require "linalg.plain"
local support = require "support"

local linalg, near, random, refuses = gpu.linalg, plain.near, plain.random, plain.refuses
local HUGE, NAN = math.huge, 0 / 0

local function norm(list, ord)
  local total = ord == -HUGE and HUGE or 0
  for _, x in ipairs(list) do
    if math.abs(ord) == HUGE then
      total = (ord > 0 and math.max or math.min)(total, math.abs(x))
    else
      total = total + (ord == 0 and (x ~= 0 and 1 or 0) or math.abs(x) ^ ord)
    end
  end
  return (ord == 0 or math.abs(ord) == HUGE) and total or total ^ (1 / ord)
end

support.each_device("gpu.linalg", function()
  it("joins a norm to the work round it", function()
    local x = gpu.array { { 3, 4 }, { 5, 12 } }
    local function unit() return (x + x) / linalg.vector_norm(x + x, 2) end
    near({ { 0.6, 0.8 }, { 5 / 13, 12 / 13 } }, gpu.fuse(unit)(), 1e-6)
    assert.equal(1, #gpu.explain(unit))
  end)
end)

describe("gpu.linalg", function()
  before_each(function() gpu.use "cpu" end)

  it("has the standard's functions and lstsq, each defined for editors and named in the manual", function()
    local names = "cholesky cross det diagonal eigh eigvalsh inv lstsq matmul matrix_norm matrix_power matrix_rank \z
      matrix_transpose outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm"
    local function read(path)
      local file <close> = assert(io.open(path))
      return file:read "a"
    end
    local present, defined, manual = {}, {}, read "docs/linalg.md"
    for name in pairs(linalg) do
      present[#present + 1] = name
      assert.matches("`" .. name .. "[`(]", manual)
    end
    for name in read("lua/gpu.d.lua"):match("@class gpu.Linalg.-\n\n"):gmatch "@field (%S+)" do
      defined[#defined + 1] = name
    end
    table.sort(present)
    table.sort(defined)
    assert.same({ names, names }, { table.concat(present, " "), table.concat(defined, " ") })
  end)

  it("gives vector norms of any order, along any axes", function()
    local x = random({ 7, 3 }):transpose():flip(2)
    x[2][3] = 0
    local rows, all = x:totable(), x:clone():reshape(-1):totable()
    for _, ord in ipairs { 2, 1, 0, 3, 0.5, -1, -2.5, HUGE, -HUGE } do
      local expected = { norm(rows[1], ord), norm(rows[2], ord), norm(rows[3], ord) }
      near(plain.transpose { expected }, linalg.vector_norm(x, -1, { ord = ord }))
      near(expected, linalg.vector_norm(x:astype "f32", 2, { ord = ord, keep = false }), 1e-5)
      near(norm(all, ord), linalg.vector_norm(x, { ord = ord }))
      near({ norm(all, ord) }, linalg.vector_norm(x:unsqueeze(2), { 3, 1 }, { ord = ord, keep = false }))
      near(norm({}, ord), linalg.vector_norm(gpu.zeros(0), { ord = ord }))
      near(ord == 0 and 2 or NAN, linalg.vector_norm(gpu.array { 1, NAN }, { ord = ord }))
      near(norm({ 2, HUGE }, ord), linalg.vector_norm(gpu.array { 2, HUGE }, { ord = ord }), 1e-6)
    end
    assert.equal(3, linalg.vector_norm(gpu.array(-3)))
    assert.equal(128, linalg.vector_norm(gpu.array({ -128 }, "i8"), { ord = 1 }))
    near({ { norm(all, 2) } }, linalg.vector_norm(x, { keep = true }))
  end)

  it("gives norms whose squares would overflow or vanish", function()
    for dtype, scales in pairs { f32 = { 2.0 ^ 120, 2.0 ^ -140 }, f64 = { 2.0 ^ 1000, 2.0 ^ -520, 2.0 ^ -1060 } } do
      for _, scale in ipairs(scales) do
        local x = gpu.array({ 3 * scale, -4 * scale }, dtype)
        assert.equal(5 * scale, linalg.vector_norm(x))
        near(91 ^ (1 / 3), linalg.vector_norm(x, { ord = 3 }) / scale, 1e-3)
      end
    end
  end)

  it("gives matrix norms", function()
    local a = gpu.array({ { 1, -2, 2 }, { -4, 0, 12 } }, "i32")
    for ord, expected in pairs { fro = 13, [1] = 14, [-1] = 2, [HUGE] = 16, [-HUGE] = 5 } do
      assert.equal(expected, linalg.matrix_norm(a, { ord = ord }))
      near({ expected, expected }, linalg.matrix_norm(a:broadcast { 2, 2, 3 }, { ord = ord }))
    end
    near({ { 13 } }, linalg.matrix_norm(a:transpose(), { keep = true }))
    assert.equal(0, linalg.matrix_norm(gpu.zeros { 0, 3 }, { ord = HUGE }))
  end)

  it("gives diagonals and traces", function()
    local a = gpu.arange(24):reshape { 2, 3, 4 }
    for offset, expected in pairs { [0] = { 13, 18, 23 }, [2] = { 15, 20 }, [-1] = { 17, 22 }, [4] = {}, [-9] = {} } do
      near(expected, linalg.diagonal(a, { offset = offset })[2])
      near(expected, linalg.diagonal(a[2]:transpose(), { offset = -offset }))
      near(norm(expected, 1), linalg.trace(a, { offset = offset })[2])
    end
    assert.equal("integer", math.type(linalg.trace(a[1])))
    assert.equal("f64", linalg.trace(a, { dtype = "f64" }).dtype)
    assert.equal(2, linalg.trace(gpu.array { { 1, NAN }, { HUGE, 1 } }))
    assert.equal("{0, 2}", tostring(linalg.diagonal(gpu.zeros { 0, 2, 2 }).shape))
  end)

  it("gives outer and cross products", function()
    local x, axes = gpu.arange(3), gpu.array(plain.identity(3), "i32")
    near({ { 3, 2, 1 }, { 6, 4, 2 } }, linalg.outer(x:slice(1, 1, 2), x:flip(1)))
    assert.equal("{0, 3}", tostring(linalg.outer(gpu.zeros(0), x).shape))
    local expected = { { 0, 3, -2 }, { -3, 0, 1 }, { 2, -1, 0 } }
    near(expected, linalg.cross(x, axes))
    near(plain.transpose(expected), linalg.cross(x:unsqueeze(2), axes, 1))
    near(expected, linalg.cross(x, axes, { out = gpu.zeros { 3, 3 } }))
    assert.equal("{0, 3}", tostring(linalg.cross(gpu.zeros { 0, 3 }, x).shape))
  end)

  it("refuses wrong shapes, axes and orders", function()
    local a = gpu.ones { 2, 3 }
    refuses("outer: both must be vectors", linalg.outer, a, a)
    refuses("cross: axis 1 must have the extent 3", linalg.cross, a, a, 1)
    refuses("the shape {2, 3} has no axis 0", linalg.vector_norm, a, 0)
    refuses("axis 2 is named twice", linalg.vector_norm, a, { 2, -1 })
    refuses("vector_norm: ord must be a number", linalg.vector_norm, a, { ord = "fro" })
    refuses('matrix_norm: ord must be "fro"', linalg.matrix_norm, a, { ord = 3 })
    refuses("offset must be an integer", linalg.trace, a, { offset = 0.5 })
  end)
end)
