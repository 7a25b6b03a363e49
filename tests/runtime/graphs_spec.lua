local gpu = require "gpu"
local refuses = require "module.mistakes"
local support = require "support"

local add = gpu.kernel(function(to, from, n) to:store(1, from:load(1, 4) + n) end)

support.each_device("gpu.capture", function(device)
  it("records without running, freezes numbers, and sees what arrays hold at each replay", function()
    local a, b, n, calls = gpu.zeros(4), gpu.zeros(4), 1, 0
    local graph = gpu.capture(function()
      calls = calls + 1
      add:launch(1, a, a, n)
      b:copy(a)
      b[1] = 9
    end)
    assert.same({ 0, 0, 0, 0 }, b:totable())
    n = 100
    graph:launch()
    graph:launch()
    assert.same({ 9, 2, 2, 2 }, b:totable())
    a:fill(10)
    graph:launch()
    assert.same({ { 9, 11, 11, 11 }, 1 }, { b:totable(), calls })
  end)

  it("keeps its arrays and kernels alive, and lets them go", function()
    collectgarbage()
    local before, out = gpu.memory().used, nil
    local graph = gpu.capture(function()
      local sums <close> = gpu.array { 1, 2, 3, 4 }
      gpu.kernel(function(a) a:store(1, a:load(1, 4) * 2) end):launch(1, sums)
      local dropped = sums:clone()
      gpu.empty(1000)
      collectgarbage()
      out = gpu.empty(4)
      add:launch(1, out, dropped, 1)
    end)
    for _ = 1, 2 do
      collectgarbage()
      gpu.ones(4)
      graph:launch()
      assert.same({ 3, 5, 7, 9 }, out:totable())
    end
    out:free()
    graph:launch()
    graph:free()
    refuses(function() graph:launch() end, "freed")
    collectgarbage()
    assert.equal(before, gpu.memory().used)
  end)

  it("holds three arrays of a chain that frees its steps", function()
    local a, out = gpu.array { 1, 2, 3, 4 }, nil
    collectgarbage()
    local before, most = gpu.memory().used, 0
    local graph <close> = gpu.capture(function()
      for i = 1, 200 do
        local last <close> = out
        out = gpu.empty(1024)
        add:launch(1, out:slice(1, 9, 12), i == 1 and a or last:slice(1, 9, 12), 1)
      end
      most = gpu.memory().used
    end)
    assert.equal(3 * 4096, most - before)
    for n = 0, 1 do
      graph:launch()
      assert.same({ 201 + 200 * n, 202 + 200 * n, 203 + 200 * n, 204 + 200 * n }, out:slice(1, 9, 12):totable())
      a:copy(out:slice(1, 9, 12))
    end
  end)

  it("shares no memory of an array that outlives it, or that is filled outside it", function()
    local core = require "gpu.core"
    local input, out = nil, gpu.zeros { 4, 4 }
    local function scribble() gpu.full(4, -99):free() end
    local graph <close> = gpu.capture(function()
      scribble()
      input = gpu.empty(4)
      add:launch(1, out[1], input, 1)
      scribble()
      out[2]:copy { 5, 6, 7, 8 }
      scribble()
      for row, make in pairs {
        [3] = function() return core.uncaptured(gpu.ones, 4) end,
        [4] = function() return core.uncaptured(gpu.fill, gpu.empty(4), 1) end,
      } do
        local counts <close> = make()
        add:launch(1, counts, counts, 1)
        out[row]:copy(counts)
      end
      scribble()
    end)
    input:fill(3)
    for n = 2, 3 do
      graph:launch()
      assert.same({ { 4, 4, 4, 4 }, { 5, 6, 7, 8 }, { n, n, n, n }, { n, n, n, n } }, out:totable())
    end
  end)

  it("gives what plain Lua does, however arrays are made and freed", function()
    local together = require("gpu.core").compiled_together
    for seed = 1, 20 do
      math.randomseed(seed)
      local live, values = { gpu.zeros(16) }, { 0 }
      local function view(i) return live[i]:slice(1, 9, 12) end
      local function step()
        local from, length, n = math.random(#live), 16 * math.random(5), math.random(9)
        live[#live + 1], values[#live + 1] = gpu.empty(length), values[from] + n
        if n <= 2 then
          add:launch(1, view(#live), view(#live):copy(view(from)), n)
        else
          add:launch(1, view(#live), view(from), n)
        end
        while #live > math.random(2, 8) do
          local dead = math.random(2, #live)
          table.remove(values, dead)
          table.remove(live, dead):free()
        end
      end
      local graph <close> = gpu.capture(function()
        for i = 1, 60 do
          if i % 3 == 0 then
            together(step)
          elseif i % 17 == 0 then
            local inner <close> = gpu.capture(step)
            inner:launch()
          else
            step()
          end
        end
      end)
      for _ = 1, 2 do
        graph:launch()
        for i, value in ipairs(values) do
          assert.same({ value, value, value, value }, view(i):totable(), "seed " .. seed)
        end
      end
    end
  end)

  it("draws at each replay what a call would, also inside another graph", function()
    local a, b = gpu.empty(4), gpu.empty(3)
    local function step()
      a:copy(gpu.rand(4))
      b:copy(gpu.rand(3))
    end
    local graph = gpu.capture(step)
    local twice = gpu.capture(function()
      graph:launch()
      gpu.rand(4)
      graph:launch()
    end)
    local function drawn(once, again)
      gpu.seed(5)
      once()
      local first = { a:totable(), b:totable() }
      again()
      return { first, { a:totable(), b:totable() }, gpu.rand(4):totable() }
    end
    local expected = drawn(step, function()
      step()
      gpu.rand(4)
      step()
    end)
    assert.not_same(expected[1], expected[2])
    assert.same(expected, drawn(function() graph:launch() end, function() twice:launch() end))
  end)

  it("seeds at each replay and not before, also inside another graph", function()
    local before, after, last = gpu.empty(3), gpu.empty(4), gpu.empty(2)
    local function step()
      before:copy(gpu.rand(3))
      gpu.seed(1)
      after:copy(gpu.rand(4))
    end
    local function around(inner)
      gpu.rand(5)
      inner()
      inner()
      last:copy(gpu.rand(2))
    end
    local function only_seed() gpu.seed(9) end
    local function history(make)
      gpu.seed(5)
      local once, seen = make(step), {}
      for _, f in ipairs { once, once, make(function() around(once) end), make(only_seed), once } do
        f()
        seen[#seen + 1] = { before:totable(), after:totable(), gpu.rand(2):totable() }
      end
      return { seen, last:totable() }
    end
    local function captured(f)
      local graph = gpu.capture(f)
      return function() graph:launch() end
    end
    assert.same(history(function(f) return f end), history(captured))
  end)

  it("copies from and to the host at each replay", function()
    for _, placement in ipairs { { pinned = true }, { device = "cpu" } } do
      local input, output, a = gpu.zeros(4, placement), gpu.zeros(4, placement), gpu.empty(4)
      local graph = gpu.capture(function()
        add:launch(1, a, a:copy(input), 1)
        output:copy(a)
      end)
      for i = 1, 3 do
        input:fill(i)
        graph:launch()
        input:fill(-1)
        assert.equal(i + 1, output[4])
      end
    end
  end)

  it("takes operations on plain numbers and on tables of indices", function()
    local a, out, random = gpu.array { 5, 6, 7 }, gpu.zeros(2), gpu.random(1, 2)
    local graph = gpu.capture(function()
      assert.same({ 0x3f800000, random }, { gpu.bitcast(1.0, "i32"), gpu.random(1, 2) })
      a:take({ 3, 1 }, { out = out })
    end)
    graph:launch()
    assert.same({ 7, 5 }, out:totable())
  end)

  it("refuses to read or wait, and leaves everything usable", function()
    local a, stream, path = gpu.ones(4), gpu.stream(), os.tmpname()
    local function refused(f, what)
      local ok, message = pcall(gpu.capture, function()
        a:fill(7)
        f()
      end)
      assert.is_false(ok)
      assert.matches("graphs_spec.lua:%d+: .*cannot " .. what .. " inside gpu.capture", message)
    end
    refused(function() return a[1] end, "read data")
    refused(function() a:totable() end, "read data")
    refused(function() a:to("cpu"):tobytes() end, "read data")
    refused(function() tostring(a) end, "read data")
    refused(function() gpu.write(path .. ".npy", a) end, "read data")
    refused(gpu.sync, "wait")
    refused(function() stream:sync() end, "wait")
    refused(function() gpu.time(print) end, "time work")
    os.remove(path)
    assert.same({ 1, 1, 1, 1 }, a:totable())
    refuses(function() gpu.capture(a) end, "takes a function")
    refuses(function() gpu.capture(os.time):launch(a) end, "no arguments")
    gpu.capture(os.time):launch()
  end)

  it("prints and fails at each replay, not before", function()
    local source = [[
      local k = gpu.kernel(function(a) print(a[1]) assert(a[1] < 2, "too many") a[1] = a[1] + 1 end)
      local a = gpu.zeros(2, "i32")
      local graph = gpu.capture(function() a[2] = 0; k:launch(1, a) end)
      for _ = 1, 3 do print "launch"; graph:launch(); print(pcall(gpu.sync)) end]]
    local output = require "runtime.script"("GPUTILE_DEVICE=" .. device, source)
    assert.matches("^launch\n0\ntrue\nlaunch\n1\ntrue\nlaunch\n2\nfalse\tstdin:1: too many", output)
  end)
end)
