-- What gpu.grad promises, beyond the derivative of each operation.
local differences = require "gradients.differences"
local gpu = require "gpu"
local support = require "support"

local A, flat = differences.array, differences.flat

local function near(expected, array, tolerance)
  local found = flat(array)
  assert.equal(#expected, #found)
  for k, value in ipairs(expected) do
    assert.near(value, found[k], (tolerance or 1e-6) * (1 + math.abs(value)))
  end
end

local function gradient_of(f, ...) return (select(2, gpu.grad(f)(...))) end

-- The error must start with the line that is this far below f's first.
local function refuses(f, below, text, parameters)
  local ok, message = pcall(gpu.grad(f), parameters or gpu.array { 1, 2, 3 })
  assert.is_false(ok)
  assert.matches(("^[^:]*grad_spec.lua:%d: "):format(debug.getinfo(f, "S").linedefined + below), message)
  assert.matches(text, message, 1, true)
end

local cube = gpu.kernel(function(x, out) out:store(1, x:load(1, 4) ^ 3) end)

local function cubes(x)
  local out = x:empty_like()
  cube:launch(1, x, out)
  return out
end

describe("gpu.grad", function()
  before_each(function() gpu.use "cpu" end)

  it("gives the variance that f gives by itself, where f32 cannot hold the mean", function()
    local x = gpu.array { 2 ^ 23, 2 ^ 23 + 1 }
    near({ 0.25 }, (gpu.grad(gpu.var)(x)))
    near({ 0.5 }, (gpu.grad(gpu.std)(x)))
    local function first_slope(p) return gradient_of(gpu.var, p)[1] end
    near({ 0.375, -0.125, -0.125, -0.125 }, gradient_of(first_slope, gpu.zeros(4)))
  end)

  it("gives the value, the gradients in the form of the parameters, and the other results", function()
    local p =
      { w = gpu.array { 1, 2 }, layers = { { b = gpu.array(3, "f64") }, { unused = gpu.ones({ 2, 1 }, "f16") } } }
    local value, g, doubled, word = gpu.grad(function(q, k)
      assert.equal(p, q)
      return (q.w * q.w * k):sum() * q.layers[1].b, q.w * 2, "word"
    end)(p, 10)
    assert.same({ 0, 150, "word" }, { value.ndim, value:item(), word })
    assert.same(
      { { 60, 120 }, 50, { { 0 }, { 0 } } },
      { g.w:totable(), g.layers[1].b:item(), g.layers[2].unused:totable() }
    )
    assert.same({ "f32", "f64", "f16" }, { g.w.dtype, g.layers[1].b.dtype, g.layers[2].unused.dtype })
    assert.same({ 2, 4 }, doubled:totable())
  end)

  it("gives each parameter a writable array of its own", function()
    local g = gradient_of(
      function(p) return ((p[1] + p[2]) * 2):sum() + p[3]:sum() end,
      { gpu.ones(2), gpu.ones(2), gpu.ones(2) }
    )
    g[1]:fill(0)
    g[3][1] = 7
    assert.same({ { 2, 2 }, { 7, 1 } }, { g[2]:totable(), g[3]:totable() })
  end)

  it("knows a parameter by its memory", function()
    local memory = gpu.arange(8, "f32")
    local w, rest = memory:slice(1, 1, 4):reshape { 2, 2 }, memory:slice(1, 5)
    local tied = w:transpose()
    local g = gradient_of(function()
      assert.is_number(rest[1])
      return (tied[1] * 10):sum() + (memory:slice(1, 4, 5) ^ 2):sum()
    end, { w = w, again = w:reshape { 2, 2 }, tied = tied, column = tied[2] })
    assert.same({ { 10, 0 }, { 10, 8 } }, g.w:totable())
    assert.equal(g.w, g.again)
    assert.same({ { { 10, 10 }, { 0, 8 } }, { 0, 8 } }, { g.tied:totable(), g.column:totable() })
  end)

  it("follows any chain of views", function()
    math.randomseed(17)
    local function random_view(a)
      local axis, choice = math.random(a.ndim), math.random(7)
      local extent = a.shape[axis]
      local first, size, step = math.random(extent), math.random(extent), math.random(3)
      if choice == 1 and a.ndim > 1 then return gpu.transpose end
      if choice == 2 then
        return function(x) return x:flip(axis) end
      end
      if choice == 3 and a.ndim < 5 then
        return function(x) return x:windows(axis, size, step) end
      end
      if choice == 4 and a.ndim < 5 then
        return function(x) return x:unsqueeze(1):broadcast { 2, table.unpack(x.shape) } end
      end
      return function(x) return x:slice(axis, math.min(first, size), math.max(first, size), step) end
    end
    for _ = 1, 60 do
      local expected, reads = flat(gpu.zeros(60)), {}
      for k = 1, math.random(3) do
        local shape = ({ { 60 }, { 5, 12 }, { 3, 4, 5 }, { 6, 5, 2 } })[math.random(4)]
        local places, steps = gpu.arange(60):reshape(shape), {}
        for j = 1, math.random(0, 4) do
          steps[j] = random_view(places)
          places = steps[j](places)
        end
        for i, place in ipairs(flat(places)) do
          expected[place] = expected[place] + i
        end
        reads[k] = { shape = shape, steps = steps }
      end
      local g = gradient_of(function(x)
        local total = 0
        for _, read in ipairs(reads) do
          local view = x:reshape(read.shape)
          for _, step in ipairs(read.steps) do
            view = step(view)
          end
          total = total + (view * gpu.arange(view.size, "f32"):reshape(view.shape)):sum()
        end
        return total
      end, gpu.ones(60))
      assert.same(expected, g:totable())
    end
  end)

  it("gives arrays of rank 0 for numbers that depend on the parameters, and only for those", function()
    local other = gpu.array { 5, 6 }
    local g = gradient_of(function(x)
      for _, number in ipairs { x:sum(), x[2], gpu.dot(x, other), x:var(), x:totable()[1] } do
        assert.equal(0, number.ndim)
      end
      assert.same({ 11, 6, 2, 3, 3 }, { other:sum(), other[2], x:argmax(), x:floor():sum(), x:sum():item() })
      assert.is_nil(x[3])
      assert.same({ true, false, true, false }, { x[1] < x[2], x[1] > 1, 1 >= x[1], x[1] == 1 })
      assert.matches("[1.0 2.0]", tostring(x), 1, true)
      return x[2] < 0 and x[1] or x[2] * x[2] + x[1]:item() * x[1] + (x:detach() * x:round()):sum()
    end, gpu.array { 1, 2 })
    assert.same({ 1, 4 }, g:totable())
    local value, zeros = gpu.grad(function() return 3 end)(gpu.ones(1))
    assert.same({ 3, { 0 } }, { value:item(), zeros:totable() })
  end)

  it("differentiates through writes, and through out=", function()
    differences.check(function(x, w)
      local rows = gpu.zeros({ 4, 2 }, "f64")
      rows[1] = x
      for i = 2, 4 do
        gpu.tanh(gpu.matmul(w, rows[i - 1]), { out = rows[i] })
      end
      local total, product = gpu.empty({}, "f64"), gpu.empty({ 4, 2 }, "f64")
      gpu.matmul(rows, w, { out = product })
      gpu.exp(product, { out = product })
      product:var { out = total }
      return rows, total, gpu.empty(2, "f64"):fill(x:sum())
    end, A { 2 }, A { 2, 2 })
  end)

  it("refuses a write that spoils a derivative, at its line, and allows one that does not", function()
    refuses(function(x)
      local y = x:exp()
      y[2] = 0
      return y:sum()
    end, 2, "this write spoils an array that the derivative of exp at ")
    refuses(function(x)
      local data = gpu.ones(3)
      local y = x * data
      cube:launch(1, gpu.zeros(3), data)
      return y:sum()
    end, 3, "the derivative of mul")
    refuses(function(x)
      local y = x:unsqueeze(1) * 2
      return gpu.matmul(y, x:broadcast { 3, 3 }, { out = y }):sum()
    end, 2, "the derivative of matmul")
    refuses(function(x) x[1] = 0 end, 0, "a parameter cannot be written")
    refuses(function(x) cube:launch(1, gpu.ones(3), x + 1) end, 0, "written by a kernel")
    local g = gradient_of(function(x)
      local data = gpu.ones(2)
      local y = x + data
      data:fill(5)
      y:copy(y * data)
      return y:sum()
    end, gpu.ones(2))
    assert.same({ 5, 5 }, g:totable())
  end)

  it("refuses whatever else would lose a derivative", function()
    refuses(function(x) cube:launch(1, x, gpu.empty(3)) end, 0, "gpu.differentiable")
    refuses(function(x) gpu.fft.rfft(x) end, 0, "rfft has no derivative")
    refuses(function(x) gpu.linalg.svd(x:unsqueeze(1)) end, 0, "svd has no derivative")
    refuses(function(x) x:astype "c64" end, 0, "complex")
    refuses(function(x) x:bitcast "u8" end, 0, "bitcast has no derivative")
    local parameter = gpu.ones(2)
    local halves, graph = parameter:bitcast "f16", gpu.capture(function() parameter:clone() end)
    refuses(function() halves:sum() end, 0, "bitcast has no derivative", parameter)
    refuses(function() graph:launch() end, 0, "cannot see what a graph does")
    refuses(function(x)
      gpu.capture(function() return x * 2 end)
    end, 1, "gpu.capture")
    assert.equal(2, parameter:sum())
  end)

  it("gives an operation's own error for a number that depends on the parameters where it takes only Lua's", function()
    local image = gpu.ones { 2, 2 }
    refuses(function(x) gpu.conv2d(image, { { x[1] } }) end, 0, "gpu.array")
    refuses(function(x) gpu.conv2d(image, image, { pad = x[1] }) end, 0, "pad")
    refuses(function(x) image:sample(1, 1, { pad = x[1] }) end, 0, "pad")
    refuses(function(x) image:fill { x[1] } end, 0, "table")
  end)

  it("refuses wrong parameters and values", function()
    local function total(p) return p:sum() end
    assert.error_matches(function() gpu.grad(total) { a = { 0.5 } } end, "parameters.a%[1%] is 0.5")
    assert.error_matches(function() gpu.grad(total)(gpu.arange(2)) end, "parameters is i64")
    assert.error_matches(function() gpu.grad(gpu.exp)(gpu.ones(2)) end, "must have one element")
    assert.error_matches(function()
      gpu.grad(function() end)(gpu.ones(2))
    end, "not nil")
    assert.error_matches(function() gpu.grad(gpu.ones(2)) end, "takes a function")
    assert.error_matches(function() gpu.ones(2):item() end, "must have one element")
  end)

  it("nests to any depth, and keeps the levels apart", function()
    local function derivative(f)
      return function(x) return (select(2, gpu.grad(f)(x))) end
    end
    near({ -math.cos(0.5) }, derivative(derivative(derivative(gpu.sin)))(gpu.array(0.5)))
    local function outer(x)
      return x * derivative(function(y) return x * y * y end)(gpu.array(3))
    end
    near({ 2 * 6 * 5 }, derivative(outer)(gpu.array(5)))
  end)

  it("computes a chain of elementwise steps again, and stores none of them", function()
    local x, w = gpu.full({ 64, 512 }, 0.5), gpu.ones { 512, 8 }
    local function activation(v) return v * (1 + gpu.tanh(v + 0.1 * v ^ 3)) end
    local evaluate = gpu.grad(function(p) return (gpu.matmul(activation(p), w) ^ 2):sum() end)
    assert.equal(2 * 4 * x.size, gpu.explain(evaluate, x)[1].bytes)
    local t = 1 - 2 / (math.exp(1.025) + 1)
    local slope = 1 + t + 0.5 * (1 - t * t) * 1.075
    near({ 8 * 2 * 512 * 0.5 * (1 + t) * slope }, select(2, evaluate(x))[1]:slice(1, 1, 1), 1e-5)
  end)

  it("keeps only the inputs of elementwise work, whatever its shape", function()
    local x, w = gpu.full({ 2048, 8 }, 0.5), gpu.full({ 8, 8 }, 0.1)
    -- The arrays like x that each layer adds to the memory of a graph. One is what the products read.
    local function kept(f)
      local function needed(layers)
        local evaluate = gpu.grad(function(p)
          local y = x
          for _ = 1, layers do
            y = f(gpu.matmul(y, p), gpu.matmul(y, p + 1)):reshape(x.shape)
          end
          return y:sum()
        end)
        collectgarbage()
        local before = gpu.memory().used
        local _ <close> = gpu.capture(function() evaluate(w) end)
        return gpu.memory().used - before
      end
      return math.floor((needed(7) - needed(3)) / (4 * 4 * x.size) + 0.5)
    end
    local function gelu(v) return 0.5 * v * (1 + gpu.tanh(0.8 * (v + 0.04 * v ^ 3))) end
    assert.equal(2, kept(function(a) return gelu(a + w[1]) end))
    assert.equal(2, kept(function(a) return gelu(a:exp():reshape { 8, 256, 8 }):reshape(-1):sin() end))
    assert.equal(3, kept(function(a, b) return gelu(a) * b:sin() * (a * b):exp() end))
    assert.equal(2, kept(function(a, b) return gelu(0.5 * a + 0.1 * b) end))
  end)

  it("gives the same gradients where it computes again", function()
    local wide = A({ 2, 2100 }, 0.1, 1, 1)
    local function chain(v, steps)
      for _ = 1, steps do
        v = v + 0.1 * (v * v):sin()
      end
      return v
    end
    for _, f in ipairs {
      function(a, b) return chain(a * wide, 9):cumsum(2):sin() * (b * wide):exp() end,
      function(a, b)
        local u, v = (a * wide):sort(2), (b + wide):sort(2)
        return (u * v):tanh():flip(2):slice(2, 2) * (u + v):slice(2, 1, -2):sigmoid(), (u - v):exp():layer_norm(wide[1])
      end,
      function(a, b) -- what it is computed from changes before the backward pass
        local u = (a + wide):sort(2)
        local y = (u + b):sin()
        u:fill(1)
        return y * u
      end,
    } do
      local function sums(a, b)
        local y, z = f(a, b)
        return y:mean(2), z and (z * z * wide):mean(2)
      end
      differences.check(sums, A { 2, 1 }, A({}, 0.5, 1))
      differences.check_second(sums, A { 2, 1 }, A({}, 0.5, 1))
    end
  end)

  it("makes a large activation again for the product that reads it", function()
    local x = A({ 8192, 2 }, -1, 1):astype "f32"
    local p = { A({ 2, 1024 }, -1, 1, 1):astype "f32", (A({ 1024, 2 }, -1, 1, 2) / 32):astype "f32" }
    local evaluate = gpu.grad(function(w, y, layers)
      for _ = 1, layers do
        y = gpu.matmul((gpu.matmul(y, w[1]) ^ 2 + 1):rsqrt(), w[2])
      end
      return y:sum()
    end)
    local function needed(layers)
      collectgarbage()
      local before = gpu.memory().used
      local _ <close> = gpu.capture(function() evaluate(p, x, layers) end)
      return (gpu.memory().used - before) / (4 << 23)
    end
    assert.near(1, (needed(6) - needed(2)) / 4, 0.3)
    -- Half as many rows are too few for that.
    local _, whole = evaluate(p, x, 1)
    local _, first = evaluate(p, x:slice(1, 1, 4096), 1)
    local _, second = evaluate(p, x:slice(1, 4097), 1)
    for k = 1, 2 do
      assert.is_true(gpu.allclose(whole[k], first[k] + second[k], { rtol = 1e-3, atol = 1e-2 }))
    end
  end)

  it("finds the greatest element again, however the kernels round", function()
    local x = A({ 64, 128 }, 0.5, 1):astype "bf16"
    for _, f in ipairs { function(y) return y:max(2) end, function(y) return y:clamp(-9, 9):mean(2) end } do
      local found = gradient_of(function(p) return f((x * 1.37):exp():sin() * x * p[2] + p[1]):sum() end, {
        gpu.zeros({ 64, 1 }, "bf16"),
        gpu.ones(128, "bf16"),
      })
      assert.same(gpu.ones({ 64, 1 }):totable(), found[1]:totable())
    end
  end)

  it("adds up many gradients of a narrow parameter in f32", function()
    local g = gradient_of(function(x)
      local total = 0
      for _ = 1, 300 do
        total = total + x:sum()
      end
      return total
    end, gpu.ones(1, "bf16"))
    assert.same({ "bf16", 300 }, { g.dtype, g:item() })
  end)

  it("goes through gpu.linalg's norms and products, and the first call of a tuned function", function()
    local linalg = gpu.linalg
    differences.check(function(a, v)
      local norms = { linalg.vector_norm(a), linalg.vector_norm(a, 2, { ord = 3 }), linalg.matrix_norm(a) }
      return norms, linalg.trace(a), linalg.outer(v, v), linalg.cross(a[1], v), linalg.matrix_power(a, 3)
    end, A { 3, 3 }, A({ 3 }, 0, 1, 1))
    assert.same({ 0, 0 }, gradient_of(linalg.vector_norm, gpu.zeros(2)):totable())
    local square = gpu.autotune({ 1, 2 }, function(_, x) return x * x end)
    local cubed = gpu.differentiable(
      gpu.autotune({ 1, 2 }, function(_, x) return cubes(x) end),
      function(g, _, x) return 3 * x * x * g end
    )
    assert.same({ 16 }, gradient_of(function(x) return square(x) + cubed(x) end, gpu.array { 2 }):totable())
  end)

  it("goes through gpu.linalg's solvers, determinants and factorisations, twice over", function()
    local linalg, a = gpu.linalg, A { 2, 3, 3 } + 2.5 * gpu.eye(3, "f64")
    local function both(...)
      differences.check(...)
      differences.check_second(...)
    end
    both(function(m, b) return linalg.solve(m, b), linalg.solve(m[1], b), linalg.inv(m[2]) end, a, A { 3 })
    differences.check(function(m, b) return linalg.solve(m, b), linalg.solve(a, b[1]) end, a[1]:clone(), A { 2, 3, 2 })
    both(function(m) return linalg.cholesky(m), linalg.cholesky(m[1], { upper = true }) end, a)
    both(function(m) return linalg.det(m) / 9, linalg.det(m[1]) / 9, linalg.slogdet(-m, { keep = true }) end, a)
    differences.check(
      function(m) return linalg.inv(m, { out = gpu.empty({ 3, 3 }, "f64") }), (linalg.slogdet(m)) end,
      a[1]
    )
    refuses(function(m) return 2 * linalg.det(m) end, 0, "singular", gpu.ones { 2, 2 })
    refuses(function(m)
      local copy = m * 2
      local x = linalg.solve(copy, m)
      copy:fill(1)
      return x:sum()
    end, 3, "spoils", a)
    if not pcall(linalg.eigh, a) then return end -- there is no OpenBLAS
    both(function(m)
      local values, vectors = linalg.eigh(m)
      return values, vectors * vectors, linalg.eigvalsh(m[1])
    end, a)
    differences.check(linalg.svdvals, A { 2, 2, 3 })
  end)

  it("goes through a stack of many arrays as one record", function()
    local function sum(x)
      local list = {}
      for k = 1, 200 do
        list[k] = x * k
      end
      return (gpu.stack(list) ^ 2):sum()
    end
    assert.not_matches("the data is needed", tostring(gpu.explain(gpu.grad(sum), gpu.ones(1))))
    assert.same({ 200 * 201 * 401 // 3 }, gradient_of(sum, gpu.ones(1, "f64")):totable())
  end)

  it("leaves no memory behind, and in a graph its arrays share memory", function()
    local w = gpu.ones { 64, 64 }
    local evaluate = gpu.grad(function(p)
      local y = p
      for _ = 1, 8 do
        y = gpu.matmul(y, p):tanh()
      end
      return y:sum()
    end)
    local step = gpu.fuse(function() w:copy(w - 0.1 * select(2, evaluate(w))) end)
    local function used()
      collectgarbage()
      return gpu.memory().used
    end
    local before = used()
    for _ = 1, 3 do
      step()
    end
    assert.equal(before, used())
    local graph <close> = gpu.capture(step)
    local captured = used()
    graph:launch()
    assert.equal(captured, used())
    assert.is_true(captured - before < 20 * 4 * w.size) -- the products alone have 24 results
  end)

  it("survives reads and settling in the middle, and an error", function()
    assert.has_error(function()
      gpu.grad(function(x) error(x:exp():sum():item()) end)(gpu.ones(2))
    end)
    local g = gradient_of(function(x)
      local y = x:exp()
      assert.near(math.exp(1) + math.exp(2), y:sum():item(), 1e-5)
      y = y * y
      gpu.sync()
      return (y * x):sum()
    end, gpu.array { 1, 2 })
    near({ 3 * math.exp(2), 5 * math.exp(4) }, g)
  end)
end)

describe("a backward pass on a GPU", function()
  it("copies nothing from the host, which would wait for the step before", function()
    local source = "local w, ids = gpu.ones { 5, 4 }, gpu.ones(3, 'i32') \z
      gpu.grad(function() return w:take(ids, 1):cross_entropy(ids) end)(w)"
    local output, succeeded, calls =
      support.on_standin("env -u GPUTILE_DEVICE build/gputile -e " .. support.quote(source))
    assert(succeeded, output)
    assert.is_true(calls.cuLaunchKernelEx > 0)
    assert.equal(1, calls.cuMemcpyHtoDAsync) -- the header of the records of stray indices, once
  end)
end)

describe("gpu.differentiable", function()
  before_each(function() gpu.use "cpu" end)

  local cubed = gpu.differentiable(cubes, function(g, _, x) return 3 * x * x * g end)

  it("gives a kernel a derivative, and a second through that one's operations", function()
    assert.same({ 8 }, cubed(gpu.array { 2 }):totable())
    differences.check(function(x) return cubed(x:sin()) end, A { 3 })
    differences.check_second(cubed, A { 3 })
  end)

  it("takes several results, tables of arrays, and a result that is an argument", function()
    local pair = gpu.differentiable(function(t, k) return t.a, t.b * k end, function(g, results, _, k)
      assert.equal(2, #results)
      return { a = -g[1], b = g[2] * k }
    end)
    local g = gradient_of(
      function(p) return pair(p, 3):sum() + 10 * p.a:sum() end,
      { a = gpu.ones(1), b = gpu.ones(1) }
    )
    assert.same({ 9, 0 }, { g.a:item(), g.b:item() })
  end)

  describe("with an array that forward computes and does not return", function()
    local saved
    local function by_saved(g) return g * saved end
    local forwards = {
      function(x) saved = x:exp() end,
      function(x) saved = gpu.map(math.exp, x):slice(1, 1) end,
      function(x) saved = gpu.zeros(3):copy(x) end,
      function(x) saved = cubes(x) end,
      function(x)
        saved = gpu.ones(3) * 2
        cube:launch(1, x, saved)
      end,
      function(x)
        saved = gpu.zeros(3)
        saved:atomic_add(gpu.arange(3), x)
      end,
    }

    it("refuses to have it read by the function, or by a second derivative", function()
      local sum = gpu.differentiable(function(a, b) return a + b end, function(g) return g, g end)
      for _, forward in ipairs(forwards) do
        local f = gpu.differentiable(function(x) return forward(x) or x + 1 end, by_saved)
        refuses(function(x) return f(x):sum() + saved:sum() end, 0, "only its results have derivatives")
        refuses(function(x) return f(x), cube:launch(1, saved, gpu.empty(3)) end, 0, "only its results")
        refuses(function(x) return sum(f(x), saved):sum() end, 0, "only its results")
        for _, capturing in ipairs {
          function(y) return y + saved end,
          function(y) return y + gpu.maximum(saved, 0, { out = saved }) end,
          function(y) return y + saved:copy(saved) end,
          function(y) return cube:launch(1, saved, gpu.empty(3)) or y + 1 end,
        } do
          local later = gpu.differentiable(capturing, function(g) return g end)
          assert.error_matches(function()
            gradient_of(function(x) return later(f(x)):sum() end, gpu.ones(3))
          end, "only its results have derivatives")
        end
        assert.error_matches(function()
          gpu.grad(function(x)
            return gradient_of(function(y) return f(y):sum() end, x):sum()
          end)(gpu.ones(3))
        end, "only its results have derivatives")
      end
    end)

    it("lets each call clear, fill and read one scratch array", function()
      local scratch = gpu.zeros(3)
      local third = gpu.differentiable(function(x)
        scratch:fill(0):atomic_add(gpu.arange(3), x)
        cube:launch(1, scratch + 0, scratch)
        return gpu.maximum(scratch, 0, { out = scratch }) + 0
      end, function(g, _, x) return 3 * g * x * x end)
      near({ 9, 9, 9 }, gradient_of(function(x) return third(third(x)):sum() end, gpu.ones(3)))
    end)

    it("allows backward, detach, scratch memory and constants", function()
      local scratch, factor = gpu.zeros(1), nil
      local exp = gpu.differentiable(function(x)
        factor, saved = factor or gpu.ones(1) + x:ones_like(), scratch:copy(x):exp()
        return saved + 0
      end, by_saved)
      local g = gradient_of(function(x)
        exp(x)
        local y = exp(x) * factor + saved:detach() + saved:zeros_like()
        return y + scratch:fill(3) * x
      end, gpu.ones(1))
      near({ 2 * math.exp(1) + 3 }, g)
    end)
  end)

  it("refuses a missing or misshapen gradient, a captured parameter, and a spoiled argument", function()
    local silent = gpu.differentiable(cubes, function() end)
    local short = gpu.differentiable(cubes, function(g) return g:slice(1, 2) end)
    refuses(function(x) return silent(x):sum() end, 0, "backward must give an array of shape {3} for argument 1")
    refuses(function(x) return short(x):sum() end, 0, "gave one of shape {2}")
    refuses(function(x)
      return (gpu.differentiable(function(y) return y * x end, print)(x + 1))
    end, 1, "captures an array that is being differentiated")
    local scratch = gpu.zeros(3)
    local thrifty = gpu.differentiable(cubes, function(g) return scratch:copy(g) end)
    refuses(function(x) return (thrifty(x) + thrifty(x * 2)):sum() end, -1, "spoils a gradient")
    refuses(function(x)
      local y = x + 1
      local z = cubed(y)
      y:fill(0)
      return z:sum()
    end, 3, "this write spoils")
  end)
end)

describe("gpu.map inside gpu.grad", function()
  before_each(function() gpu.use "cpu" end)

  it("follows branches, loops and captured constants", function()
    local weights = gpu.array({ 0.5, 2, -1 }, "f64")
    local function f(x, y, count)
      if x < 0.3 then return y, 1.5 end
      local root, total = x + 1, 0
      while math.abs(root * root - x) > 1e-13 do
        root = (root + x / root) / 2
      end
      for i = 1, count do
        if i % 2 == 0 then total = total * y end
        total = total + math.sin(root * weights[i])
        if total > 1.2 then break end
      end
      return root, total + ({ x, y * y })[x > 1 and 1 or 2]
    end
    differences.check(function(a, b) return gpu.map(f, a, b, 3) end, A({ 2, 3 }, 0, 2), A { 3 })
    differences.check_second(function(a, b) return gpu.map(f, a, b, 3) end, A({ 3 }, 0, 2), A {})
  end)

  it("follows the start and the step of a loop over floats", function()
    local function f(first, step)
      local total = first * 0
      for t = first, 4.5, step do
        total = total + t * t
      end
      for t = 0.25, 1 do
        total = total * t
      end
      return total
    end
    differences.check(function(a, b) return gpu.map(f, a, b) end, A({ 4 }, 0, 2), A({ 4 }, 0.7, 1.3))
  end)

  it("has the slope at the points where a formula changes", function()
    local g = gradient_of(function(x) return gpu.map(gpu.asinh, x):sum() end, gpu.array { 0, 1, -1 })
    near({ 1, 0.5 ^ 0.5, 0.5 ^ 0.5 }, g)
    g = gradient_of(function(x)
      return gpu.map(function(v) return math.sqrt(math.max(v, 0)) end, x):sum()
    end, gpu.array({ -1, 4 }, "bf16"))
    assert.same({ 0, 0.25 }, g:totable())
  end)

  it("uses what the function captured at the time", function()
    local k = 2
    local function scaled(v) return k * v end
    local g = gradient_of(function(x)
      local y = gpu.map(scaled, x)
      k = 5
      return (y + gpu.map(function(a, b) return a * b * b end, x:detach(), x)):sum()
    end, gpu.array { 3 })
    assert.same({ 20 }, g:totable())
  end)

  it("refuses to capture what is being differentiated, to write, and to go through bits", function()
    refuses(function(x)
      gpu.map(function(v) return v * x[1] end, x)
    end, 1, "captures an array that is being differentiated")
    refuses(function(x)
      gpu.map(function(v) return v * x[1] end, gpu.ones(2))
    end, 1, "captured by gpu.map")
    local total = gpu.zeros(1)
    refuses(function(x)
      gpu.map(function(v) return total:atomic_add(1, v) end, x)
    end, 1, "a function that writes")
    refuses(function(x)
      gpu.map(function(v) return (v:bitcast "i32" & -2):bitcast "f32" end, x)
    end, 1, "bitcast has no derivative")
  end)
end)

support.each_device("gradients", function()
  it("are right for an embedding, a product in bf16 of f32 parameters, and gpu.map", function()
    local p = { rows = gpu.array { { 1, 2 }, { 3, -4 }, { 5, 6 } }, w = gpu.array { { 1, 0.5 }, { -1, 2 } } }
    local tokens = gpu.array({ 2, 1, 2 }, "i32")
    local value, g = gpu.grad(function(q)
      local y = gpu.matmul(q.rows:take(tokens, 1):astype "bf16", q.w:astype "bf16")
      return gpu.map(function(v) return v > 0 and v * v or 0 end, y):sum()
    end)(p)
    -- The rows of y are {7, -6.5}, {-1, 4.5} and {7, -6.5}.
    near({ 118 + 0.25 }, value, 1e-2)
    assert.same({ "f32", { { 84, 9 }, { -112, 18 } } }, { g.w.dtype, g.w:totable() })
    assert.same({ { 4.5, 18 }, { 28, -28 }, { 0, 0 } }, g.rows:totable())
  end)

  it("pass through a loop of gpu.map, and back from the CPU", function()
    local function root(a)
      local r = a
      while math.abs(r * r - a) > 1e-5 * a do
        r = (r + a / r) / 2
      end
      return r
    end
    local x = gpu.array { 4, 25, 100 }
    local g = gradient_of(function(p) return gpu.map(root, p):to("cpu"):sum() end, x)
    assert.equal(x.device, g.device)
    near({ 0.25, 0.1, 0.05 }, g, 1e-4)
  end)

  it("can be captured with their update, and each launch takes a step", function()
    local w, loss = gpu.array { 1, 2 }, gpu.zeros {}
    local evaluate = gpu.grad(function(p) return (p:take { 1, 2, 2 } ^ 2):sum() end)
    local graph = gpu.capture(gpu.fuse(function()
      local value, g = evaluate(w)
      w:copy(w - 0.125 * g)
      loss:copy(value)
    end))
    for _ = 1, 3 do
      graph:launch()
    end
    near({ 0.75 ^ 3, 2 * 0.5 ^ 3 }, w)
    near({ 0.75 ^ 4 + 2 * 0.25 }, loss)
  end)
end)
