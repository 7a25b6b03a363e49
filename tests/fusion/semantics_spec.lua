-- A fused function behaves as the function itself does.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"

local core = require "gpu.core" -- which `gpu` makes known

local function here(offset) return debug.getinfo(2, "l").currentline + offset end

local function counting(n) return gpu.arange(n, "f32") end

local double = gpu.kernel(function(a) a:store(1, 2 * a:load(1, 8)) end)

support.each_device("a fused function", function(device)
  it("is called every time, with its arguments, and gives all its results", function()
    local calls, factor = 0, 2
    local f = gpu.fuse(function(x, _, last)
      calls = calls + 1
      return calls > 1 and x - factor or x * factor, nil, last
    end)
    local results = table.pack(f(counting(2), nil, "z"))
    assert.same({ 3, { 2, 4 }, "z" }, { results.n, results[1]:totable(), results[3] })
    factor = 10
    assert.same({ -9, -8 }, f(counting(2)):totable())
    factor = 0.5
    assert.same({ 0.5, 1.5 }, f(counting(2)):totable())
  end)

  it("draws the same random numbers", function()
    local function draw() return gpu.rand(5) * 2, gpu.randn(3):abs() end
    gpu.seed(4)
    local a, b = draw()
    gpu.seed(4)
    local c, d = gpu.fuse(draw)()
    assert.same({ a:totable(), b:totable() }, { c:totable(), d:totable() })
  end)

  it("keeps writes in order, through views that overlap", function()
    local x = counting(6)
    local old, moved = gpu.fuse(function()
      local before = x * 10
      x:slice(1, 2):copy(x:slice(1, 1, 5) + 100)
      x[1] = -1
      local after = x + 0
      x:copy(x:flip(1))
      return before + 1, after
    end)()
    assert.same({ 11, 21, 31, 41, 51, 61 }, old:totable())
    assert.same({ -1, 101, 102, 103, 104, 105 }, moved:totable())
    assert.same({ 105, 104, 103, 102, 101, -1 }, x:totable())
  end)

  it("tells the same array given twice from two", function()
    local f = gpu.fuse(function(a, b)
      a:copy(a + 1)
      return b * 1
    end)
    local x = counting(2)
    assert.same({ 1, 2 }, f(counting(2), x):totable())
    assert.same({ 2, 3 }, f(x, x):totable())
  end)

  it("takes a table as it is when it is given", function()
    local picks, x = { 1, 3 }, counting(3)
    local first, second = gpu.fuse(function()
      local taken = (x * 2):take(picks, 1)
      picks[1] = 2
      return taken, (x * 2):take(picks, 1)
    end)()
    assert.same({ { 2, 6 }, { 4, 6 } }, { first:totable(), second:totable() })
  end)

  it("runs what a read or a kernel needs, and can still compute the rest", function()
    local x = counting(3)
    local results = gpu.fuse(function()
      local squares, y = x * x, x + 1
      local sum = (squares + 1):sum()
      double:launch(1, x)
      double:launch(1, y)
      return { sum, y[3], squares * sum, gpu.map(function(v) return v + sum end, x - 1) }
    end)()
    assert.same(
      { 17, 8, { 17, 68, 153 }, { 18, 20, 22 } },
      { results[1], results[2], results[3]:totable(), results[4]:totable() }
    )
  end)

  it("compiles nothing for new numbers, and stops compiling for new sizes", function()
    local f = gpu.fuse(function(x, k)
      local y = x * k + 1
      return y - y:mean(2)
    end)
    local compilations
    for n = 33, 64 do
      if n == 38 then compilations = core.compilations() end
      local x = plain.array({ n + 70, n }, "f32", function(i) return i % n end)
      assert.near((1 - (n - 1) / 2) * n / 4, f(x, n / 4)[n + 70][1], 1e-3)
    end
    assert.equal(compilations, core.compilations())
  end)

  it("fuses a record that is new at nearly every call only when it comes again", function()
    local function steps(x, count)
      for _ = 1, count do
        x = x:abs() + 1
      end
      return x
    end
    local x = counting(2)
    for count = 1, 30 do
      assert.equal(1 + count, gpu.fuse(steps)(x, count)[1])
    end
    assert.same({ 62, 1 }, { #gpu.explain(steps, x, 31), #gpu.explain(steps, x, 31) })
  end)

  it("is just called in a kernel", function()
    local twice = gpu.fuse(function(v) return v * 2 end)
    assert.same({ 3, 5 }, gpu.map(function(v) return twice(v) + 1 end, counting(2)):totable())
  end)

  it("does not let a chain grow from one read to the next", function()
    local launches = gpu.explain(function(x)
      for step = 1, 30 do
        x = x + 1
        assert.equal(6 + 3 * step, x:sum())
      end
    end, counting(3))
    assert.is_true(launches[#launches].operations <= 3)
  end)

  it("nests, and works in a graph and on a stream", function()
    local inner = gpu.fuse(function(x) return x + 1 end)
    local outer = gpu.fuse(function(x) return inner(inner(x) * 2) end)
    local x = counting(2)
    assert.equal(1, #gpu.explain(outer, x))
    local stream <close> = gpu.stream()
    assert.same({ 5, 7 }, stream:run(outer, x):totable())
    local graph <close> = gpu.capture(function() x:copy(outer(x)) end)
    graph:launch()
    graph:launch()
    assert.same({ 13, 17 }, x:totable())
  end)

  it("may capture, time and tune", function()
    local tuned = gpu.autotune({ 1, 2 }, function(_, a) double:launch(1, a) end)
    local got = gpu.fuse(function(x)
      local y = x + 1
      local graph <close> = gpu.capture(function() y:copy(y * 3) end)
      local z = y + 0
      graph:launch()
      assert.is_true(gpu.time(function() return y * 2 end) >= 0)
      tuned(y)
      return y + z
    end)(counting(2))
    assert.same({ 14, 21 }, got:totable())
  end)

  describe("ends", function()
    it("its results, but for those that it returns or keeps, and constructors' arrays", function()
      local x, left, made = counting(2), {}, here(2)
      local returned = gpu.fuse(function()
        left.lost, left.read, left.kept, left.zeros = x + 1, x + 2, (x + 3):keep(), gpu.zeros(2)
        left.view, left.base = left.lost:slice(1, 1), x + 4
        assert.equal(3, left.read[1])
        local cycle = { deep = { [x * 5] = left.base:slice(1, 2) } }
        cycle.again = cycle
        return cycle
      end)()
      local key, view = next(returned.deep)
      assert.same({ { 5, 10 }, { 6 }, { 5, 6 } }, { key:totable(), view:totable(), left.base:totable() })
      assert.same({ { 4, 5 }, { 0, 0 } }, { left.kept:totable(), left.zeros:totable() })
      for _, name in ipairs { "lost", "read", "view" } do
        local message = ("made at .*semantics_spec.lua:%d in a fused function.*return it.*a:keep%%(%%)"):format(made)
        plain.fails(message, function() return left[name] + 1 end)
      end
      left.lost:free()
    end)

    it("nothing before the outermost call returns", function()
      local leaked
      local inner = gpu.fuse(function(x) leaked = x + 1 end)
      local outer = gpu.fuse(function(x)
        inner(x)
        return leaked * 2
      end)
      assert.same({ 4, 6 }, outer(counting(2)):totable())
    end)

    it("a freed array only after its last use", function()
      local got = gpu.fuse(function(x)
        local y <close> = x + 1
        x:free()
        plain.fails("has been freed", function() return x + 1 end)
        return y * 2
      end)(counting(2))
      assert.same({ 4, 6 }, got:totable())
    end)
  end)

  describe("reports", function()
    it("a mistake at its line, after the writes before it", function()
      local x, wrong = counting(3), here(3)
      local ok, message = pcall(gpu.fuse(function()
        x:copy(x * 2)
        x:copy(x + counting(2))
      end))
      assert.is_false(ok)
      assert.matches(("^[^:]*semantics_spec.lua:%d: cannot broadcast"):format(wrong), message)
      assert.same({ 2, 4, 6 }, x:totable())
      assert.same({ 3, 5, 7 }, gpu.fuse(function() return x + 1 end)():totable())
    end)

    it("a stray index, on the CPU at its line", function()
      local x, ids, stray = counting(3), gpu.array({ 1, 4 }, "i32"), here(3)
      local ok, message = pcall(function()
        gpu.fuse(function()
          local taken = (x * 2):take(ids, 1)
          return taken + 1
        end)()
        gpu.sync()
      end)
      assert.is_false(ok)
      assert.matches("take: an index is outside 1 to 3; indices count from 1", message)
      if device == "cpu" then assert.matches(("^[^:]*semantics_spec.lua:%d: take"):format(stray), message) end
    end)

    it("a fraction in a bitwise operation", function()
      local x = gpu.array({ 1 }, "i64")
      assert.has_error(function()
        return gpu.fuse(function() return (x << 0.5) + 1 end)():totable()
      end)
      assert.same({ 5 }, gpu.fuse(function() return (x << 2.0) + 1 end)():totable())
    end)

    it("with the whole traceback, and leaves no record open in a coroutine that dies", function()
      local function helper() return (counting(2) + counting(3)) end
      local wrong = gpu.fuse(function() return (helper()) end)
      assert.matches("helper", select(2, xpcall(wrong, debug.traceback)))
      assert.is_false((coroutine.resume(coroutine.create(wrong))))
      local lasting = counting(2) + 1
      assert.equal(1, #gpu.explain(function() return lasting * 2 end))
      assert.same({ 2, 3 }, lasting:totable())
    end)

    it("an error of any type as it is, and a yield", function()
      local thrown = {}
      assert.equal(thrown, select(2, pcall(gpu.fuse(function() error(thrown) end))))
      assert.matches("yield", select(2, coroutine.resume(coroutine.create(gpu.fuse(coroutine.yield)))))
      plain.fails("gpu.fuse takes a function", function() gpu.fuse(counting(1)) end)
      plain.fails("write gpu.fuse%(f%)%(x%)", function() gpu.fuse(print, 1) end)
    end)
  end)

  describe("holds", function()
    local N = 1 << 12
    local function chain(x, steps)
      for _ = 1, steps do
        x = x:cumsum(1) * 0 + x:flip(1) + 1
      end
      return x
    end

    it("few temporaries at once, in a graph too", function()
      local x = gpu.zeros(N)
      collectgarbage()
      local before, result = gpu.memory().used, nil
      local graph <close> = gpu.capture(function() result = gpu.fuse(chain)(x, 100) end)
      assert.is_true(gpu.memory().used - before <= 8 * 4 * N)
      graph:launch()
      assert.same({ 100, 100 }, { result[1], result[N] })
    end)

    it("nothing after the call", function()
      local x = gpu.zeros(N)
      collectgarbage()
      local before, left = gpu.memory().used, nil
      gpu.fuse(function()
        left = chain(x, 3)
        assert.equal(3, left[1])
      end)()
      assert.equal(before, gpu.memory().used)
    end)
  end)

  it("is not upset by finalizers that use its arrays", function()
    local finalized = 0
    local function litter(x)
      setmetatable({}, {
        __gc = function()
          finalized = finalized + 1
          pcall(function() return gpu.fuse(gpu.abs)(x * 2 + x):totable() end) -- it may have ended by now
          pcall(gpu.totable, x)
        end,
      })
    end
    local f = gpu.fuse(function(x)
      for step = 1, 20 do
        x = x + 1
        litter(x)
        if step % 10 == 0 then assert.equal(step, x[1]) end
      end
      return x
    end)
    collectgarbage "generational"
    finally(function() collectgarbage "incremental" end)
    while finalized < (device == "cpu" and 2000 or 20) do
      assert.same({ 20, 20 }, f(gpu.zeros(2)):totable())
    end
  end)

  it("puts off the collector for a long record, but neither for good nor against the script's wish", function()
    local x, mode = gpu.ones(1), collectgarbage "incremental"
    local long = gpu.fuse(function()
      local y = x
      for _ = 1, 300 do
        y = y + 1
      end
      return y
    end)
    finally(function()
      collectgarbage "restart"
      collectgarbage(mode)
    end)
    for _, how in ipairs { "incremental", "generational" } do
      collectgarbage(how)
      long()
      collectgarbage()
      local before, most = collectgarbage "count", 0
      for _ = 1, 100 do
        assert.equal(301, long()[1])
        local _ = ("x"):rep(math.floor(100 * before))
        most = math.max(most, collectgarbage "count")
      end
      assert.is_true(most < 5 * before, how)
    end
    collectgarbage "stop"
    local weak = setmetatable({ {} }, { __mode = "v" })
    long()
    assert.is_table(weak[1])
    assert.is_false(collectgarbage "isrunning")
  end)

  it("collects the results of earlier calls, but does not look for garbage while a plan runs", function()
    local x = gpu.zeros({}, { dtype = "u8", device = "cpu" }):broadcast(150 << 20)
    local copies = gpu.fuse(function() return x:clone(), x:clone() end)
    local function used() return gpu.memory("cpu").used end
    copies()
    collectgarbage()
    local before, weak = used(), setmetatable({ {} }, { __mode = "v" })
    copies()
    assert.is_table(weak[1])
    copies()
    assert.is_true(used() - before < 3 * x.size)
    collectgarbage()
  end)

  it("records a cat of any number of arrays", function()
    local x, expected = gpu.ones { 2, 1 }, {}
    local function joined(last, options)
      local list = {}
      for k = 1, 300 do
        list[k], expected[k] = (k % 2 == 0 and x or x:astype "i16") * k, k
      end
      list[300] = last or list[300]
      return gpu.cat(list, 2, options)
    end
    assert.not_matches("the data is needed", tostring(gpu.explain(joined)))
    assert.same({ joined():totable(), "f32" }, { gpu.fuse(joined)():totable(), gpu.fuse(joined)().dtype })
    assert.same(expected, gpu.fuse(joined)()[2]:totable())
    for _, mistake in ipairs { { gpu.ones(3) }, { 7 }, { x, { into = x } }, { x, { out = x } } } do
      local succeeded, expected_error = pcall(joined, table.unpack(mistake))
      assert.is_false(succeeded)
      assert.equal(expected_error, select(2, pcall(gpu.fuse(joined), table.unpack(mistake))))
    end
  end)

  it("takes no error for an interrupt because of the script's name", function()
    local greatest = assert(load("local x = ... local most = x:max(nil, {}) return most", "=interrupted.lua"))
    assert.equal(6, gpu.fuse(greatest)(counting(6)))
  end)

  it("runs a very long record in parts", function()
    local got = gpu.fuse(function(x)
      local early = x * 3
      for _ = 1, 20000 do
        x = x + 1
      end
      return x + early
    end)(counting(2))
    assert.same({ 20004, 20008 }, got:totable())
  end)
end)
