-- gpu.linalg on complex matrices. Results must satisfy their definitions, in products of plain Lua, or equal NumPy's.
local gpu = require "gpu"
local on_cpu = require("arrays.plain").on_cpu
local plain = require "linalg.plain"
local support = require "support"

local C, linalg, refuses, it = gpu.complex, gpu.linalg, plain.refuses, plain.with_lapack

local function random(shape, seed) return C(plain.random(shape, seed), plain.random(shape, seed + 100)) end

-- The real matrix in which each element is a block {{re, -im}, {im, re}}. It multiplies as the complex one does, and
-- its transpose is that of the conjugate.
local function blocks(z)
  local re, im = z:real():totable(), z:imag():totable()
  return plain.matrix(
    2 * #re,
    2 * #re[1],
    function(i, j)
      return i % 2 == j % 2 and re[(i + 1) // 2][(j + 1) // 2] or (j % 2 - i % 2) * im[(i + 1) // 2][(j + 1) // 2]
    end
  )
end

local function diagonal(values) return blocks(gpu.array(plain.diagonal(values:totable(), #values, #values), "f64")) end
local function adjoint(z) return plain.transpose(blocks(z)) end
local function is_unitary(z) plain.near(plain.identity(2 * z.shape[2]), plain.product(adjoint(z), blocks(z))) end
local function parts(z) return type(z) == "table" and { z.re, z.im } or z:bitcast "f64" end

local function example(dtype)
  return gpu.array({ { C(1, 2), C(0, -1), 3 }, { C(4, 1), 2, C(-1, 1) }, { C(0, 1), C(2, -3), C(1, 1) } }, dtype)
end

support.each_device("complex linear algebra", function()
  it("solves systems", function()
    local a, b = random({ 2, 5, 5 }, 1):transpose(), random({ 5, 2 }, 2)
    plain.near(blocks(b), plain.product(blocks(a[2]), blocks(linalg.solve(a, b)[2])))
    plain.near(plain.identity(10), plain.product(blocks(a[2]), blocks(linalg.inv(a)[2])))
    plain.near(blocks(b), plain.product(blocks(a[1]:real()), blocks(linalg.solve(a[1]:real(), b))))
    plain.near(blocks(b:real()), plain.product(blocks(a[1]), blocks(linalg.solve(a[1], b:real()))))
  end)

  it("has NumPy's determinants and spectra", function()
    local a = example "c128"
    plain.near({ 34, -33 }, parts(linalg.det(a)))
    local sign, logarithm = linalg.slogdet(a)
    plain.near({ { 0.7175806916283, -0.6964753771687 }, 3.858230400088 }, { parts(sign), logarithm })
    plain.near({ 5.429584482521, 4.56846539389, 1.910166561323 }, linalg.svdvals(a))
    plain.near({ -4.426221108376, 1.672641540783, 6.753579567593 }, linalg.eigvalsh(a))
  end)

  it("factors", function()
    for _, shape in ipairs { { 7, 3 }, { 3, 6 } } do
      local a = random(shape, 3)
      local q, r = linalg.qr(a, { mode = "complete" })
      is_unitary(q)
      plain.near(blocks(a), plain.product(blocks(q), blocks(r)))
      plain.near({ 0, 0 }, parts(r[3][2]))
      local u, values, vt = linalg.svd(a, { full_matrices = false })
      is_unitary(u)
      plain.near(blocks(a), plain.product(blocks(u), diagonal(values), blocks(vt)))
    end
    local root = random({ 6, 4 }, 4)
    local a = gpu.matmul(root:conj():transpose(), root)
    local lower, upper = linalg.cholesky(a:tril()), linalg.cholesky(a:triu(), { upper = true })
    plain.near(blocks(a), plain.product(blocks(lower), adjoint(lower)))
    plain.near(blocks(a), plain.product(adjoint(upper), blocks(upper)))
    local values, vectors = linalg.eigh(a:tril())
    plain.near(blocks(a), plain.product(blocks(vectors), diagonal(values), adjoint(vectors)))
  end)
end)

on_cpu("complex linear algebra", function()
  it("fits by least squares", function()
    local a, b = random({ 6, 3 }, 5), random({ 6, 2 }, 6)
    local normal = plain.product(adjoint(a), blocks(a))
    plain.near(plain.product(adjoint(a), blocks(b)), plain.product(normal, blocks(linalg.lstsq(a, b))))
    plain.near(adjoint(a), plain.product(normal, blocks(linalg.pinv(a))))
    plain.near(parts(b:slice(1, 1, 3)), parts(linalg.lstsq(gpu.eye(6, 3), b)))
    assert.equal(1, linalg.matrix_rank(linalg.outer(a[1], b[1]):astype "c64"))
  end)

  it("has NumPy's norms, traces and powers", function()
    local a = example "c128"
    for ord, norm in pairs {
      fro = 7.34846922835,
      nuc = 11.90821643773,
      [1] = 7.359173603117,
      [2] = 5.429584482521,
      [-2] = 1.910166561323,
      [math.huge] = 7.537319187991,
    } do
      plain.near(norm, linalg.matrix_norm(a, { ord = ord }))
    end
    assert.equal(C(4, 3), linalg.trace(a))
    assert.same({ { 0, -1 }, { -1, 1 } }, parts(linalg.diagonal(a, { offset = 1 })):totable())
    plain.near(plain.product(blocks(a), blocks(a), blocks(a)), blocks(linalg.matrix_power(a, 3)))
    plain.near(plain.identity(6), plain.product(blocks(a), blocks(a), blocks(linalg.matrix_power(a, -2))))
    plain.near(plain.identity(6), blocks(linalg.matrix_power(a, 0)))
  end)

  it("gives real values and complex vectors, in the precision of its input", function()
    for dtype, part in pairs { c64 = "f32", c128 = "f64" } do
      local a, keep = example(dtype), { keep = true }
      local function dtypes(...)
        local list = { ... }
        for k, x in ipairs(list) do
          list[k] = x.dtype
        end
        return list
      end
      assert.same({ dtype, part, dtype }, dtypes(linalg.svd(a)))
      assert.same({ part, dtype }, dtypes(linalg.eigh(a)))
      assert.same({ dtype, dtype, dtype, dtype }, dtypes(linalg.inv(a), linalg.pinv(a), linalg.qr(a)))
      assert.same({ dtype, dtype, part }, dtypes(linalg.det(a, keep), linalg.slogdet(a, keep)))
      assert.same({ part, dtype }, dtypes(linalg.matrix_norm(a, keep), linalg.matrix_power(a, 0)))
      assert.same({ "c128", dtype }, dtypes(linalg.solve(a, gpu.ones(3, "f64")), linalg.lstsq(gpu.eye(3), a)))
    end
  end)

  it("refuses singular matrices, passes NaN on, and takes empty ones", function()
    for _, dtype in ipairs { "c64", "c128" } do
      local left = random({ 4, 3 }, 7)
      refuses("is singular", linalg.inv, gpu.matmul(left, random({ 3, 4 }, 8)):astype(dtype))
      refuses("not positive definite", linalg.cholesky, gpu.matmul(left, left:conj():transpose()):astype(dtype))
    end
    local sign, logarithm = linalg.slogdet(gpu.array { { C(0, 1), 1 }, { -1, C(0, 1) } })
    assert.same({ { 0, 0 }, -math.huge }, { parts(sign), logarithm })
    local a = gpu.stack { example "c128", example "c128" }
    a[1][2][1] = C(1, 0 / 0)
    assert.same({ true, false }, linalg.inv(a):isnan():all({ 2, 3 }, { keep = false }):totable())
    assert.same({ true, false }, linalg.svdvals(a):isnan():all(2, { keep = false }):totable())
    assert.equal(C(1, 0), linalg.det(gpu.empty({ 0, 0 }, "c64")))
    plain.near(plain.identity(4), blocks((linalg.svd(gpu.empty({ 2, 0 }, "c64")))))
    assert.same({ 0, 2, 2 }, { table.unpack(linalg.inv(gpu.empty({ 0, 2, 2 }, "c64")).shape) })
  end)
end)
