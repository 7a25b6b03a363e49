local gpu = require "gpu"
local kernels = require "front.kernels"

-- The body starts on line 2. `x` holds 1 to 8, `n` is 3 and `t` is a tile of x.
local function script(body)
  return "local host, up = {}, 0; local k = gpu.kernel(function(x, n) local t = x:load(1, 8)\n"
    .. body
    .. "\nend)\nk:launch(1, gpu.array { 1, 2, 3, 4, 5, 6, 7, 8 }, 3)"
end

local function fails(body, line, ...)
  local message = kernels.error_of(script(body))
  assert.matches("^test:" .. line .. ": ", message)
  for _, words in ipairs { ... } do
    assert.matches(words, message, 1, true)
  end
end

describe("a mistake in a kernel", function()
  setup(function() gpu.use "cpu" end)

  it("reads as it does in Lua", function()
    for _, body in ipairs {
      "local y = missing.field",
      "local y; y = y + n",
      "host.f()",
      "local y = host.a.b",
      "host:method()",
      "local y = n .. host",
      "local y = #n",
      "local y = host < n",
      "local y = host <= {}",
      "local y = n & host",
      "local y = {}; y[nil] = 1",
      "for _ = 1, 2, 0 do end",
      "local function f(v) return v.a.b end f {}",
      "local y = select(0)",
      "for i = 1, n do\nif i > 1 then local y = n + host.a end end",
      "table.insert({}, 5, 1)",
    } do
      local plain = "local host, up = {}, 0; local n = 3; (function()\n" .. body .. "\nend)()"
      assert.equal(kernels.error_of(plain):gsub("upvalue 'n'", "local 'n'"), (kernels.error_of(script(body))))
    end
  end)

  it("says what a kernel cannot do", function()
    fails("up = 1", 2, "cannot assign to the host's variable (upvalue 'up')")
    fails("\ntotal = 1", 3, "cannot assign to the global 'total'")
    fails("host.x = 1", 2, "cannot change the host's table 'host'")
    fails("table.insert(host, 1)", 2, "cannot change the host's table 'host'")
    fails("x[1] = math.random()", 2, "C function 'math.random'", "gpu.random")
    fails("x[1] = os.time()", 2, "C function 'os.time'")
    fails("gpu.sync()", 2, "'gpu.sync'")
    fails("gpu.softmax(t)", 2, "'gpu.softmax'", "write it from tile operations")
    fails("x:fill(0)", 2, "(method 'fill')", "an f32 array of rank 1 has only the tile operations")
    fails("host:load(1, 8)", 2, "(method 'load')", "a table is not an array")
    fails("gpu.max(t, 0)", 2, "gpu.maximum")
    fails("t:min(t)", 2, "gpu.minimum")
    fails("pcall(print)", 2, "cannot catch errors")
    fails("local c <close> = nil", 2, "<close>")
    fails("local y = x + 1", 2, "whole array (local 'x')", "a:load")
    fails("if t > 2 then x[1] = t:sum() end", 2, "gpu.where")
    fails(
      "if n > 0 then goto inside end\n::top:: n = n + 1 ::inside:: if n < 5 then goto top end",
      2,
      "middle of a loop"
    )
    fails("local s = 0; t:reduce(1, function(a, b) s = a; return b end, 0)", 2, "cannot assign to anything outside")
  end)

  it("is a result that is returned and not stored", function()
    fails("return t + t", 4, "returns an f32 tile {8} and stores nothing", "out:store(index, tile)")
    fails("return t:sum()", 4, "returns an f32 scalar")
    kernels.run(script "if n > 0 then return x:atomic_add(1, 1) end; return t[1]")
  end)

  it("points past the library, at the user's line", function()
    fails("\nlocal y = t:topk(99, 1)", 3)
    fails("local function f(v)\nreturn v + gpu.zeros(5) end\nf(t)", 3, "{8}", "{5}")
  end)

  it("in a helper gives the user's calls that led there, at compile time and at run time", function()
    local function callers(inner, outer)
      local body = "local function inner(v) %s end\nlocal function middle(v)\nreturn inner(v) end\n%s"
      return kernels.error_of(script(body:format(inner, outer))):match "^test:2: [^\n]*(.*)$"
    end
    local chain = "\n\tcalled from test:4\n\tcalled from test:5"
    for _, inner in ipairs {
      "return v + gpu.zeros(5)",
      "return v:topk(99, 1)",
      "if x[1] > 0 then return v.a.b end",
      "assert(v < 5, 'large')",
      "error 'always'",
      "for _ = 1, 2, n - 3 do x[1] = 0 end",
    } do
      assert.equal(chain, callers(inner, "middle(t)"), inner)
      assert.equal(chain, callers(inner, "for i = 1, x[2] do if i > 1 then middle(t) end end"), inner)
    end
    assert.equal(chain, callers("return v.a.b", "t:reduce(1, function(a) return middle(a) end, 0)"))
    local deep = kernels.error_of(script "local g; local function f() g() end\nfunction g() f() end\nf()")
    assert.matches("^test:%d: calls are nested[^\n]*" .. ("\n\tcalled from test:%d"):rep(4) .. "\n\t%.%.%.\n", deep)
    assert.matches("called from test:4$", deep)
  end)

  it("in a helper gives those calls too when the loop that it needs cannot be unrolled", function()
    local helpers = "local function inner(i) return gpu.zeros(i) end\nlocal function middle(i)\nreturn inner(i) end\n"
    for loop, obstacle in pairs {
      ["for i = 1, x[1] do"] = "its number of trips is not known until run time",
      ["for j = 1, 5000 do local i = j % 2 + 1"] = "it does not end within the limit of 4096 trips",
      ["for i = 1, x[1] + n do"] = "its number of trips is not known until run time", -- once n is fixed
    } do
      assert.equal(
        "test:2: a tile's side must be known at compile time; that needs the loop at test:5 to be unrolled, but "
          .. obstacle
          .. "\n\tcalled from test:4\n\tcalled from test:6",
        kernels.error_of(script(helpers .. loop .. "\nmiddle(i) end"))
      )
    end
  end)

  it("is the launch's if it leaves out an argument that is needed", function()
    local function failure(body, arguments)
      local source = "local k = gpu.kernel(function(x, n, out)\n%s\nend, { name = 'k' })\nk:launch(1, %s)"
      return kernels.error_of(source:format(body, arguments))
    end
    for _, body in ipairs {
      "out:store(1, x:load(1, 4))",
      "x[1] = n * out",
      "x:store(1, out)",
      "for i = 1, out do x[i] = 0 end",
      "x[1] = n < out",
      "print('a' .. out)",
      "local function f(a) a[1] = 0 end f(out)",
      "local function f() return #out end f()",
      "for i = 1, #x do if i > 1 then out[i] = 0 end end",
      "x[1] = gpu.cat(out)",
    } do
      local cause = " for its parameter 'out'\n\ttest:2: [^\n]*$"
      assert.matches("^test:4: kernel 'k' is given no argument" .. cause, failure(body, "gpu.ones(4), 1"))
      assert.matches("^test:4: kernel 'k' is given nil" .. cause, failure(body, "gpu.ones(4), 1, misspelt"))
    end
    assert.matches(
      "^test:2: .*whole array.*\n\ttest:4: note that no argument is given for the parameter 'out'$",
      failure("local y = x[1] * n; out[1] = y", "gpu.ones(4), gpu.ones(4)")
    )
    assert.matches("^test:2: attempt to index a nil", failure("local y; x[1] = out or y.a", "gpu.ones(4), 1"))
  end)

  it("is to load and do nothing, unless the work may be switched off", function()
    for _, body in ipairs {
      "t = t * 2",
      "for i = 1, n do t = t + x[i] end",
      "if t > n then t = -t end",
      "local function twice(v) return v * 2 end local y = twice(t:mean())",
      "for _, k in ipairs { 1, 2 } do t = t * k end",
    } do
      fails(body, 1, "reads 'x' and has no effect", "a:store(index, tile)")
    end
    for _, body in ipairs {
      "if host.write then x:store(1, t) end",
      "if #t < 16 then return end x:store(1, t)",
      "for i = 1, #t // 16 do x[i] = 0 end",
      "for _, out in ipairs(host) do out:store(1, t) end",
      "x:store(1, t, { mask = #t > 8 })",
      "if gpu.arange(8) > 8 then x[gpu.arange(8)] = t end",
      "local sink = host.verbose and print or function() end sink(t)",
      "assert(t.ndim == 1)",
      "assert(t > 0)",
      "x:atomic_add(1, 0)",
    } do
      kernels.run(script(body))
    end
    kernels.run "gpu.kernel(function(x, f) f(x[1]) end):launch(1, gpu.ones(1), function(v) return v end)"
    kernels.run "gpu.kernel(function(x) local _ = #x end):launch(1, gpu.ones(1))"
  end)

  it("is a shape without braces, as on the host", function()
    fails("gpu.zeros(2, 4)", 2, "gpu.zeros({2, 4})")
    fails("gpu.ones(2, n, 5, 'f16')", 2, "gpu.ones({2, n, 5})")
    fails("gpu.full(2, 4, 0.5)", 2, "gpu.full({2, 4}, value)")
    fails("gpu.full(2, 4, true)", 2, "gpu.full({2, 4}, value)")
    fails("t:reshape(2, 4)", 2, "x:reshape({2, 4})")
    fails("t:broadcast(2, 8)", 2, "x:broadcast({2, 8})")
    fails("t:reshape { 2, 4 }:permute(2, 1)", 2, "x:permute({2, 1})")
    for call, advice in pairs {
      ["zeros(2, 3)"] = "gpu.zeros{2, 3}",
      ["ones(2, 3, 4, 'i32')"] = "gpu.ones{2, 3, 4}",
      ["empty(5, 1)"] = "{5, 1}",
      ["randn(4, 2)"] = "{4, 2}",
      ["full(2, 3, 7)"] = "gpu.full({2, 3}, value)",
      ["full(2, 3, true, 'bool')"] = "gpu.full({2, 3}, value)",
      ["frombytes('abcdef', 2, 3, 'u8')"] = "gpu.frombytes(bytes, {2, 3}, dtype)",
      ["array(4, 5.5, 6)"] = "gpu.array{4, 5.5, 6}",
      ["array(1, 2, 3, 4, 5, 6, 7, 8, 9, 10)"] = "gpu.array{1, 2, 3, 4, 5, 6, 7, 8, 9, ...}",
      ["array({ 1, 2 }, { 3, 4 })"] = "its rows in one table",
      ["zeros({ 2, 3 }, 4)"] = "dtype",
    } do
      assert.matches(advice, kernels.error_of("gpu." .. call), 1, true)
    end
  end)

  it("points at the launch if the kernel was stripped", function()
    local stripped = load(string.dump(function(x) return x.a.b end, true))
    assert.equal(
      "test:2: attempt to index a nil value (field 'a')",
      kernels.error_of("local f = ...\ngpu.kernel(f):launch(1, {})", stripped)
    )
  end)

  it("explains a value that cannot be known or chosen", function()
    fails("gpu.zeros(gpu.bid(1))", 2, "must be known at compile time", "block id")
    fails("local y = ({ 'a', 'b' })[x[1]]", 2, '"a" or "b" depending on a run-time key')
    fails(
      "local f = math.sin\nif x[1] > 0 then f = 1 end\nx[1] = f",
      4,
      "(local 'f')",
      "1 or a function",
      "branch at test:3"
    )
    fails("local y = t\nif t > 1 then y = gpu.zeros(5) end\nx:store(1, y)", 4, "(local 'y')", "{5}", "{8}")
    fails(
      "local s = 'a'\nfor i = 1, x[1] do s = t end\nx:store(1, s)",
      4,
      "(local 's')",
      '"a" to an f32 tile {8}',
      "loop at test:3"
    )
    fails(
      "local s\nif x[1] > 0 then s = 1 end\nlocal kind = type(s)",
      4,
      "(local 's') is nil must be known at compile time"
    )
    fails("local a, b = {}, {}\nlocal c = x[1] > 0 and a or b\nc.v = 1; x[1] = a.v", 4, "cannot change this table")
    fails(
      "for i = 1, x[1] do\ngpu.zeros(i) end",
      3,
      "must be known at compile time",
      "loop at test:2",
      "not known until run time"
    )
  end)

  it("past a limit is refused", function()
    fails("for _ in gpu.unroll(1, 4097) do end", 2, "at most 4096 trips")
    fails("local list = {}\nfor i = 1, 1e9 do\nlist[i] = i end", 4, "a table's key", "limit of 4096 trips")
    fails("for _ in function() return 1 end do end", 2, "limit of 4096 trips")
    fails("local function f(v) if v > 0 then return f(v - 1) end end\nf(x[1])", 2, "more than 100 deep")
    fails("for _ in gpu.unroll(1, 4000) do for _ in gpu.unroll(1, 4000) do t = t * t end end", 2, "too large")
    fails("local function f(d) if d > 0 then f(d - 1); f(d - 1) end end; f(60)", 2, "too large")
    fails("local s = 'ab'; for _ in gpu.unroll(1, 64) do s = s .. s end", 2, "at most 1048576 bytes")
    fails("local s = ('ab'):rep(1 << 40)", 2, "at most 1048576 bytes")
    fails(("if x[1] == 0 then return end "):rep(600), 2, "nested more than 500 deep")
    assert.matches(
      "^test:2: kernel 'wide' has reached its limit of 2048 variants; what changes most is 'n'",
      kernels.error_of [[local k = gpu.kernel(function(n) return ({})[n] end, { name = "wide" })
        for n = 1, 3000 do k:launch(1, n) end]]
    )
    assert.matches(
      "^test:1: .*at most 64 arrays",
      kernels.error_of("gpu.kernel(function() end):launch(1, " .. ("gpu.zeros(1), "):rep(65) .. "1)")
    )
  end)

  it("leaves the kernel usable", function()
    local kernel, out = gpu.kernel(function(x, t) x[1] = t.value + 1 end), gpu.zeros(1)
    assert.has_error(function() kernel:launch(1, out, {}) end)
    kernel:launch(1, out, { value = 2 })
    assert.equal(3, out[1])
  end)
end)

describe("a report from a kernel", function()
  setup(function() gpu.use "cpu" end)

  it("carries run-time numbers, and comes only from where it is reached", function()
    fails("for i = 1, 9 do\nassert(x[i] < 5, 'too big at ' .. i) end", 3, "too big at 5")
    fails("if t > 7 then\nerror(('%d of %s'):format(n, 'them')) end", 3, "3 of them")
    fails("local s\nfor i = 2, x[1] do s = t end\nx:store(1, s)", 4, "attempt to use a nil value (local 's')")
    fails("assert(t < 8)", 2, "assertion failed!")
    fails("local function f() error('mine', 2) end\nf()", 3, "mine")
    fails("for _ = 1, 2, n - 3 do x[1] = 0 end", 2, "'for' step is zero")
    kernels.run(script "if t > 8 then error 'no' end; if t < 3 then assert(t ~= 5) end; if n > 3 then error 'no' end")
    gpu.sync()
  end)

  it("is printed as Lua would", function()
    local source =
      script "print('n', n, n / 2, nil, n > 2); if t > 8 then print 'no' end; if t > 7 then print('%d' .. n) end"
    assert.equal("n\t3\t1.5\tnil\ttrue\n%d3\n", kernels.output_of(source .. "; gpu.sync()"))
  end)

  it("shows the numbers in a shape", function()
    assert.equal("{8}\t{8, 3}\n", kernels.output_of(script "print(x.shape, { #t, n })"))
    assert.equal("{2}\n", kernels.output_of "gpu.kernel(function(s) print(s) end):launch(1, gpu.ones(2).shape)")
  end)
end)
