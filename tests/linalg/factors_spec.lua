-- What only LAPACK does, by its defining identities; and how OpenBLAS behaves in the host.
local gpu = require "gpu"
local plain = require "linalg.plain"
local shell = require "cli.shell"
local support = require "support"

local linalg, near, random, refuses = gpu.linalg, plain.near, plain.random, plain.refuses
local product, transpose, with_lapack = plain.product, plain.transpose, plain.with_lapack

local SHAPES = { { 1, 1 }, { 5, 3 }, { 3, 5 }, { 4, 4 }, { 40, 2 }, { 33, 35 } }

local function strided_batch(m, n) return random({ 2, n, 2 * m }, m):slice(3, 1, -1, 2):transpose():flip(2) end
local function orthonormal(columns) near(plain.identity(#columns[1]), product(transpose(columns), columns)) end

local function shapes(...)
  local list = { ... }
  for k, array in ipairs(list) do
    list[k] = tostring(array.shape)
  end
  return table.concat(list, " ")
end

support.each_device("gpu.linalg", function(id)
  with_lapack("fits a line by least squares", function()
    local fit = linalg.lstsq(gpu.array { { 0, 1 }, { 1, 1 }, { 2, 1 }, { 3, 1 } }, gpu.array { -1, 0.2, 0.9, 2.1 })
    near({ 1, -0.95 }, fit, 1e-6)
    assert.same({ id, "f32" }, { fit.device, fit.dtype })
  end)
end)

describe("gpu.linalg", function()
  before_each(function() gpu.use "cpu" end)

  with_lapack("gives QR, reduced and complete", function()
    for _, shape in ipairs(SHAPES) do
      local m, n = table.unpack(shape)
      for mode, k in pairs { reduced = math.min(m, n), complete = m } do
        local a = strided_batch(m, n)
        local q, r = linalg.qr(a, { mode = mode })
        assert.equal(("{2, %d, %d} {2, %d, %d}"):format(m, k, k, n), shapes(q, r))
        q, r = q[2]:totable(), r[2]:totable()
        orthonormal(q)
        near(a[2], product(q, r))
        near(r, plain.matrix(k, n, function(i, j) return i <= j and r[i][j] or 0 end), 0)
      end
    end
  end)

  with_lapack("gives the SVD, full and reduced", function()
    for _, shape in ipairs(SHAPES) do
      local m, n = table.unpack(shape)
      for full, sides in pairs { [true] = shape, [false] = { math.min(m, n), math.min(m, n) } } do
        local a = strided_batch(m, n)
        local u, s, vt = linalg.svd(a, not full and { full_matrices = false } or nil)
        assert.equal(("{2, %d, %d} {2, %d, %d}"):format(m, sides[1], sides[2], n), shapes(u, vt))
        near(s, linalg.svdvals(a))
        u, s, vt = u[2]:totable(), s[2]:totable(), vt[2]:totable()
        orthonormal(u)
        orthonormal(transpose(vt))
        near(a[2], product(u, plain.diagonal(s, sides[1], sides[2]), vt))
        for k = 1, #s do
          assert.is_true(s[k] >= (s[k + 1] or 0))
        end
      end
    end
  end)

  with_lapack("gives rising eigenvalues, and their vectors, from the lower triangle", function()
    for _, n in ipairs { 1, 4, 30 } do
      -- Second differences, whose eigenvalues are known.
      local a = plain.matrix(n, n, function(i, j) return i == j and 2 or math.abs(i - j) == 1 and -1 or 0 end)
      local expected = plain.matrix(1, n, function(_, k) return 2 - 2 * math.cos(k * math.pi / (n + 1)) end)[1]
      local lower = gpu.array(plain.matrix(n, n, function(i, j) return i >= j and a[i][j] or 0 / 0 end), "f64")
      local values, vectors = linalg.eigh(lower:broadcast { 2, n, n })
      near({ expected, expected }, values)
      near(expected, linalg.eigvalsh(lower))
      vectors = vectors[2]:totable()
      orthonormal(vectors)
      near(product(a, vectors), product(vectors, plain.diagonal(expected, n, n)))
    end
  end)

  with_lapack("gives the pseudo-inverse, the rank and the least solution where the rank is short", function()
    local a = product(random({ 6, 2 }):totable(), random({ 2, 4 }, 2):totable())
    local array, b = gpu.array(a, "f64"), random({ 3, 6, 2 }, 3)
    local p = linalg.pinv(array):totable()
    near(a, product(a, p, a))
    near(p, product(p, a, p))
    near(product(a, p), transpose(product(a, p)))
    near(product(p, a), transpose(product(p, a)))
    near(product(p, b[3]:totable()), linalg.lstsq(array, b)[3])
    assert.same({ 2, 2 }, { linalg.matrix_rank(array), linalg.matrix_rank(array:astype "f32") })
    near(plain.matrix(3, 2, function() return 0 end), linalg.pinv(gpu.zeros { 2, 3 }))
  end)

  with_lapack("takes rtol as a number, or one for each matrix", function()
    local a = gpu.array(plain.diagonal({ 8, 2, 0.5 }, 3, 3)):broadcast { 2, 3, 3 }
    local rtol = gpu.array { 0.1, 0.5 }
    near({ 2, 1 }, linalg.matrix_rank(a, { rtol = rtol }))
    near({ plain.diagonal({ 0.125, 0.5 }, 3, 3), plain.diagonal({ 0.125 }, 3, 3) }, linalg.pinv(a, { rtol = rtol }))
    near({ 0.125, 0.5, 0 }, linalg.lstsq(a[1], gpu.ones(3), { rtol = 0.1 }))
    near({ { 10.5, 10.5 }, 8, 0.5 }, {
      linalg.matrix_norm(a, { ord = "nuc" }),
      linalg.matrix_norm(a[1], { ord = 2 }),
      linalg.matrix_norm(a[1], { ord = -2 }),
    })
  end)

  with_lapack("factors inside a fused function", function()
    local a, out = gpu.array { { 3, 0 }, { 0, 4 } }, { gpu.zeros(2), gpu.zeros { 2, 2 } }
    local values = gpu.fuse(function()
      linalg.eigh(a + a, { out = out })
      a:copy(a * 3)
      return linalg.svdvals(a) + 1
    end)()
    near({ { 13, 10 }, { 6, 8 } }, { values, out[1] })
  end)

  with_lapack("fits whatever the units of the columns", function()
    local seconds = gpu.arange(0, 999, "f64") * 60
    for _, unit in ipairs { 1, 1e9 } do
      local terms = gpu.stack({ (seconds + 1.7e9) * unit, seconds:ones_like() }, 2)
      local fit = linalg.lstsq(terms, seconds * 1e-4 + 5)
      near({ 1, 1 }, { fit[1] * unit / 1e-4, fit[2] / (5 - 1.7e5) }, 1e-8)
    end
    local years = gpu.arange(1990, 2020, "f64")
    local cubic = linalg.lstsq(gpu.stack({ years ^ 3, years ^ 2, years, years ^ 0 }, 2), (years - 2000) ^ 3)
    near({ 1, 1, 1, 1 }, cubic / gpu.array({ 1, -6e3, 12e6, -8e9 }, "f64"), 1e-6)
  end)

  with_lapack("keeps the shortest solution of a batch's matrix whose rank is short", function()
    local a = gpu.array({ { { 1, 8 }, { 2, 16 } }, { { 1, 0 }, { 0, 1e-20 } }, { { 2, 0 }, { 4, 0 } } }, "f64")
    local b = gpu.array({ { { 65 }, { 130 } }, { { 3 }, { 4e-20 } }, { { 1 }, { 2 } } }, "f64")
    near({ { 1, 8 }, { 3, 4 }, { 0.5, 0 } }, linalg.lstsq(a, b):squeeze(-1))
    near({ { 3 }, { 0 } }, linalg.lstsq(a[2], b[2], { rtol = 1e-15 }))
  end)

  with_lapack("takes integers as exact", function()
    local a = gpu.array({ { 1, 0 }, { 0, 16777217 } }, "i64")
    assert.same({ 2, 1 }, { linalg.matrix_rank(a), linalg.pinv(a)[1][1] })
    local row = a:slice(1, 2)
    local values =
      { linalg.det(a), linalg.vector_norm(row), linalg.matrix_norm(row), linalg.matrix_norm(a, { ord = 1 }) }
    assert.same({ 16777217, 16777217, 16777217, 16777217 }, values)
    near(math.log(16777217), select(2, linalg.slogdet(a)))
    assert.same({ "f32", "f32" }, { linalg.det(a, { keep = true }).dtype, linalg.vector_norm(a, 1).dtype })
  end)

  with_lapack("has no rank for a matrix that is not finite", function()
    local a = gpu.array { { { 1 } }, { { 0 / 0 } } }
    refuses("matrix_rank: matrix 2 of the batch is not finite", linalg.matrix_rank, a)
  end)

  it("factors empty matrices", function()
    local tall = gpu.zeros { 2, 3, 0 }
    assert.equal("{2, 3, 0} {2, 0, 0}", shapes(linalg.qr(tall)))
    assert.equal("{2, 3, 3} {2, 0} {2, 0, 0}", shapes(linalg.svd(tall)))
    assert.equal("{0, 3} {0, 3, 3}", shapes(linalg.eigh(gpu.zeros { 0, 3, 3 })))
    assert.equal("{2, 0, 3} {2, 0}", shapes(linalg.pinv(tall), linalg.lstsq(tall, gpu.ones(3))))
    near(plain.identity(3), linalg.qr(tall, { mode = "complete" })[2])
    near(plain.identity(3), select(3, linalg.svd(tall:transpose()))[2])
    near({ 0, 0, 0 }, linalg.lstsq(tall[1]:transpose(), gpu.ones(0)))
    near({ { 0, 0 }, { 0, 0 } }, { linalg.matrix_rank(tall), linalg.matrix_norm(tall, { ord = 2 }) })
  end)

  it("refuses sizes that LAPACK cannot count, a capture, and wrong options", function()
    local one = gpu.ones(1)
    refuses("{65536, 32768} is too large", linalg.qr, one:broadcast { 65536, 32768 })
    refuses("{50000, 50000} is too large", linalg.svd, one:broadcast { 50000, 1 })
    refuses("a shorter side of up to 20000", linalg.eigh, one:broadcast { 20001, 20001 })
    refuses("gpu.capture cannot record it", gpu.capture, function() linalg.qr(one:unsqueeze(1)) end)
    refuses('mode must be "reduced" or "complete"', linalg.qr, one:unsqueeze(1), { mode = "r" })
    refuses("rtol must be", linalg.pinv, one:unsqueeze(1), { rtol = -1 })
  end)
end)

describe("OpenBLAS", function()
  local path = shell.scratch()
  local function run(before, script)
    shell.write(path "script.lua", script)
    return shell.output(("%s %s --device cpu %s 2>&1"):format(before, shell.gputile, path "script.lua"))
  end

  with_lapack("is opened on first use, starts no thread, and leaves the host its processors", function()
    local script = [[
      local function loaded() return io.open("/proc/self/maps"):read("a"):find "openblas" ~= nil end
      local function status()
        return io.open("/proc/self/status"):read("a"):match "Threads:%s*(%d+).*Cpus_allowed:%s*(%S+)"
      end
      local a = gpu.array { { 2 } }
      gpu.linalg.inv(a)
      local before, was_loaded = table.concat({ status() }, " "), loaded()
      gpu.linalg.svd(a)
      print(was_loaded, loaded(), before == table.concat({ status() }, " "))]]
    assert.equal("false\ttrue\ttrue\n", run("env -u OPENBLAS_NUM_THREADS", script))
  end)

  with_lapack("prints nothing for NaN, infinity or huge numbers", function()
    local script = [[
      for _, bad in ipairs { 0 / 0, math.huge, 1.7e308 } do
        local a = gpu.ones({ 2, 30, 30 }, "f64")
        a[1]:slice(1, 2):fill(bad)
        for _, name in ipairs { "svd", "svdvals", "eigh", "eigvalsh", "qr", "pinv" } do
          for _, result in ipairs { gpu.linalg[name](a) } do
            assert((bad == 1.7e308 or result[1]:isnan():all()) and not result[2]:isnan():any(), name)
          end
        end
      end]]
    assert.equal("", run("", script))
  end)

  if not support.sanitized then -- ASan maps terabytes
    with_lapack("is not called without room for its buffer", function()
      local printed = run("ulimit -v 150000; timeout 20", "print(pcall(gpu.linalg.qr, gpu.ones { 200, 200 }))")
      assert.matches("^false\t.*out of memory on the CPU: OpenBLAS needs", printed)
    end)
  end

  it("is named in an error if it does not load, and small systems do without", function()
    shell.output("mkdir -p " .. path "lib")
    shell.write(path "lib/libopenblas.so.0", "")
    local before = ("LD_LIBRARY_PATH=%s:$LD_LIBRARY_PATH"):format(path "lib")
    local printed = run(before, "print(gpu.linalg.det(gpu.array { { 2 } }), pcall(gpu.linalg.qr, gpu.ones { 2, 2 }))")
    assert.matches("^2.0\tfalse\t.*script.lua:1: qr: this needs OpenBLAS, which 'make deps' installs: ", printed)
  end)
end)
