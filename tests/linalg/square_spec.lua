-- solve, inv, det, slogdet and cholesky: by the tile kernels, and by LAPACK.
local gpu = require "gpu"
local plain = require "linalg.plain"
local support = require "support"

local linalg, near, random, refuses = gpu.linalg, plain.near, plain.random, plain.refuses
local NAN = 0 / 0

local function filled(n, value)
  return plain.matrix(n, n, function() return value end)
end

-- A lower triangle with a positive diagonal, and the product of that diagonal.
local function triangle(n, seed)
  local elements, product = random({ n, n }, seed):totable(), 1
  local lower = plain.matrix(n, n, function(i, j) return i < j and 0 or elements[i][j] + (i == j and 3 or 0) end)
  for k = 1, n do
    product = product * lower[k][k]
  end
  return lower, product
end

local function identities(shape)
  local n = shape[#shape]
  return gpu.array(plain.identity(n), "f64"):broadcast(shape):clone()
end

local function check_side(n, count)
  local a, b = random({ count, n, n }, n):transpose():flip(1), random({ count, n, 2 * n + 2 }, 7):slice(3, 1, -1, 2)
  local x, inverses, left, right = linalg.solve(a, b):totable(), linalg.inv(a):totable(), a:totable(), b:totable()
  for k = 1, count do
    near(right[k], plain.product(left[k], x[k]), 1e-8)
    near(plain.identity(n), plain.product(left[k], inverses[k]), 1e-8)
  end
  local lower, root = triangle(n, n)
  local positive = gpu.array(plain.product(lower, plain.transpose(lower)), "f64")
  near(lower, linalg.cholesky(positive))
  near((-1) ^ (n // 2) * root ^ 2, linalg.det(positive:flip(1)))
end

support.each_device("gpu.linalg", function()
  it("solves, inverts and factors a strided batch in tile kernels", function()
    check_side(3, 130)
    check_side(16, 2)
  end)

  it("says which matrix is singular, also from a graph", function()
    local a = identities { 2, 3, 3, 3 }
    local graph <close> = gpu.capture(function() a[1][1]:copy(linalg.inv(a * 2)[1][1]) end)
    graph:launch()
    near({ 0.5, 0, 0 }, a[1][1][1])
    a[2][1] = { { 1, 2, 3 }, { 4, 5, 6 }, { 7, 8, 9 } }
    refuses("inv: matrix {2, 1} of the batch is singular", linalg.inv, a)
    local ran, why = pcall(function()
      graph:launch()
      gpu.sync()
    end)
    assert.is_false(ran)
    assert.matches("inv: matrix 4 of the batch is singular", why)
  end)

  plain.with_lapack("takes a larger matrix through the host, and back", function()
    check_side(17, 2)
    assert.equal(gpu.device().id, linalg.inv(identities { 17, 17 }).device)
  end)
end)

describe("gpu.linalg's square matrices", function()
  before_each(function() gpu.use "cpu" end)

  it("have any side that a tile holds", function()
    for _, n in ipairs { 1, 2, 4, 5, 8, 9, 15 } do
      check_side(n, 9)
    end
  end)

  for n, test in pairs { [3] = it, [20] = plain.with_lapack } do
    local function spec(title, body) test(("of side %d %s"):format(n, title), body) end

    spec("broadcast with their right sides", function()
      local a, b, vector = random { 2, 1, n, n }, random({ 3, n, 2 }, 2), random({ n }, 3)
      local x, shared, y = linalg.solve(a, b), linalg.solve(a[1][1], b), linalg.solve(a, vector)
      assert.same({ { 2, 3, n, 2 }, { 2, 1, n } }, { { table.unpack(x.shape) }, { table.unpack(y.shape) } })
      near(b[3], plain.product(a[2][1]:totable(), x[2][3]:totable()))
      near(x[1], shared)
      near({ vector:totable() }, plain.product(y[2]:totable(), a[2][1]:transpose():totable()))
    end)

    spec("are refused if singular, by their place in their own batch", function()
      local a = identities { 3, 1, n, n }
      a[2][1] = plain.matrix(n, n, function(i, j) return (i * n + j) / 10 end)
      a[3]:fill(0)
      refuses("solve: matrix {2, 1} of the batch is singular", linalg.solve, a, gpu.ones { 2, 1, 4, n, 1 })
      refuses("inv: matrix 2 of the batch is singular", linalg.inv, a:squeeze(2))
      refuses("matrix_power: the matrix is singular", linalg.matrix_power, a[3][1], -1)
      near({ { 1 }, { 0 }, { 0 } }, linalg.det(a), 0)
      assert.same({ 0, -math.huge }, { linalg.slogdet(a[2][1]) })
    end)

    spec("are refused if only rounding keeps them from being singular", function()
      local function some(side, share)
        return (gpu.randn({ side, side - 1 }, "f64") * 3):round() * gpu.rand({ side, side - 1 }):lt(share)
      end
      gpu.seed(1)
      for _ = 1, 100 do
        for _, share in ipairs { 1, 4 / (n + 3) } do
          local left = some(n + 4, share)
          refuses("singular", linalg.inv, gpu.matmul(left, some(n + 4, share):transpose()))
          refuses("not positive definite", linalg.cholesky, gpu.matmul(left, left:transpose()))
        end
      end
      local tenths =
        gpu.array(plain.matrix(n, n, function(i, j) return (i * n + j) / 10 + (i == j and i > 3 and 1 or 0) end), "f32")
      refuses("singular", linalg.inv, tenths)
      assert.is_true(linalg.inv(tenths:astype "f64"):isfinite():all())
    end)

    spec("are not singular for being ill conditioned", function()
      local u, v = linalg.qr(gpu.randn({ n, n }, "f64")), linalg.qr(gpu.randn({ n, n }, "f64"))
      for dtype, digits in pairs { f32 = 5, f64 = 13 } do
        local scaled = u * 10 ^ gpu.linspace(0, -digits, n, "f64")
        linalg.inv(gpu.matmul(scaled, v):astype(dtype))
        linalg.cholesky(gpu.matmul(scaled, u:transpose()):astype(dtype))
      end
      local scales = 10 ^ gpu.linspace(-90, 90, n, "f64")
      linalg.inv(u * scales)
      linalg.inv(u * scales:unsqueeze(2))
    end)

    spec("are not singular for being badly scaled", function()
      local a = identities { n, n }
      a[1][1], a[2][2], a[3][3] = 1e200, -1e200, 1e-300
      near(1e300, linalg.inv(a)[3][3])
      near(-1e100, linalg.det(a))
      near({ -1, math.log(1e100) }, { linalg.slogdet(a) })
    end)

    spec("give cholesky one triangle, and must be positive definite", function()
      local lower = triangle(n, 5)
      local a = gpu.array(plain.product(lower, plain.transpose(lower)), "f64")
      a[1][n] = NAN
      near(lower, linalg.cholesky(a))
      near(plain.transpose(lower), linalg.cholesky(a:transpose(), { upper = true }))
      local batch = identities { 3, n, n }
      batch[3][n][n] = -1
      refuses("cholesky: matrix 3 of the batch is not positive definite", linalg.cholesky, batch)
      refuses("cholesky: the matrix is not positive definite", linalg.cholesky, gpu.full({ n, n }, 0.7, "f64"))
    end)

    spec("give NaN for a matrix that is not finite, and for no other", function()
      local a = identities { 3, n, n }
      a[1][2][1], a[3][n][n] = NAN, math.huge
      local expected = { filled(n, NAN), plain.identity(n), filled(n, NAN) }
      near(expected, linalg.inv(a))
      near(expected, linalg.cholesky(a))
      near({ NAN, 1, NAN }, linalg.det(a))
      near({ { NAN, 1, NAN }, { NAN, 0, NAN } }, { linalg.slogdet(a) })
      local b = gpu.ones({ n, 2 }, "f64")
      b[1][1] = NAN
      near({ NAN, 1 }, linalg.solve(a[2], b)[1])
    end)

    spec("give f32 unless an input is f64, and leave their input alone", function()
      for _, dtype in ipairs { "i32", "bool", "bf16", "f32" } do
        local a = identities({ n, n }):astype(dtype)
        assert.same({ "f32", "f64" }, { linalg.inv(a).dtype, linalg.solve(a, gpu.ones(n, "f64")).dtype })
        near(plain.identity(n), linalg.cholesky(a))
      end
      local a = random { n, n }
      linalg.inv(a:transpose())
      near(random { n, n }, a, 0)
    end)

    spec("work inside a fused function, and with out=", function()
      local a, b = random { 2, n, n }, random({ n }, 2)
      local expected = linalg.solve(a, b)
      near(expected + 1, gpu.fuse(function() return linalg.solve(a * 2, b + b) + 1 end)())
      local inverse = linalg.inv(a)
      assert.equal(a, linalg.inv(a, { out = a }))
      near(inverse, a, 0)
    end)

    spec("may be none, or have no right side", function()
      assert.equal(("{0, %d, %d}"):format(n, n), tostring(linalg.inv(gpu.zeros { 0, n, n }).shape))
      assert.equal("{2, 0}", tostring(linalg.det(gpu.zeros { 2, 0, n, n }).shape))
      assert.equal(0, linalg.cholesky(gpu.zeros { 0, n, n }).size)
      assert.equal(("{%d, 0}"):format(n), tostring(linalg.solve(identities { n, n }, gpu.zeros { n, 0 }).shape))
    end)
  end

  it("may have no rows", function()
    local a = gpu.zeros { 2, 0, 0 }
    near({ 1, 1 }, linalg.det(a))
    assert.same({ 1, 0 }, { linalg.slogdet(a[1]) })
    local power = linalg.matrix_power
    for _, result in ipairs { linalg.inv(a), linalg.cholesky(a), power(a, 0), power(a, -2) } do
      assert.equal("{2, 0, 0}", tostring(result.shape))
    end
  end)

  it("give a Lua number for one determinant, unless it is kept", function()
    local a = gpu.array { { 1, 2 }, { 3, 4 } }
    assert.equal(-2, linalg.det(a))
    near({ { -2 } }, linalg.det(a, { keep = true }))
    near({ -2 }, linalg.det(a, { out = gpu.zeros(1) }))
  end)

  it("have powers", function()
    local fibonacci = gpu.array({ { 1, 1 }, { 1, 0 } }, "i8")
    assert.equal(2880067194370816120, linalg.matrix_power(fibonacci, 90)[1][2])
    near({ { -1, 2 }, { 2, -3 } }, linalg.matrix_power(fibonacci, -3), 1e-6)
    near({ plain.identity(2) }, linalg.matrix_power(fibonacci:unsqueeze(1), 0))
    linalg.matrix_power(fibonacci, 1):fill(0)
    assert.equal(1, fibonacci[1][1])
  end)

  it("refuse what does not suit them", function()
    local a = gpu.ones { 2, 3, 3 }
    refuses("inv: the first argument must be an array", linalg.inv, { { 1 } })
    refuses("det: a matrix needs two axes, and the shape is {3}", linalg.det, gpu.ones(3))
    refuses("must be square, and the shape is {2, 3}", linalg.cholesky, gpu.ones { 2, 3 })
    refuses("for a batch of vectors, write b:unsqueeze(-1)", linalg.solve, a, gpu.ones { 2, 3 })
    refuses("cannot broadcast the batches of {2, 3, 3} and {4, 3, 1}", linalg.solve, a, gpu.ones { 4, 3, 1 })
    refuses("the right side must be an array", linalg.solve, a)
    refuses("write gpu.linalg.cholesky(a, {upper=, out=})", linalg.cholesky, a, true)
    refuses("upper must be true or false, not 1", linalg.cholesky, a, { upper = 1 })
    refuses("lower", linalg.cholesky, a, { lower = true })
    refuses("the power must be an integer, not 0.5", linalg.matrix_power, a, 0.5)
    refuses("out has the shape {3}, and the result has {2}", linalg.det, a, { out = gpu.ones(3) })
  end)
end)
