local gpu = require "gpu"
local script = require "runtime.script"
local shell = require "cli.shell"
local support = require "support"

local core = require "gpu.core" -- which `gpu` makes known
local together = core.compiled_together

-- A new kernel, which appends a digit to each element.
local function append(a, digit)
  gpu.kernel(function(to) to:store(1, to:load(1, 4) * 10 + digit) end, { name = "append" }):launch(1, a)
end

local function all(x) return { x, x, x, x } end

support.each_device("core.compiled_together", function(device)
  it("runs the work in order, and passes arguments and results", function()
    local a, b = gpu.zeros(4), gpu.zeros(4)
    local results = table.pack(together(function(first, _, last)
      append(a, first)
      b:copy(a)
      together(append, a, 2)
      append(a, last)
      return "x", nil
    end, 1, nil, 3))
    assert.same({ { "x", n = 2 }, all(123), all(1) }, { results, a:totable(), b:totable() })
    assert.equal(0, select("#", together(function() end)))
  end)

  it("runs the work before an error, and raises that", function()
    local a, thrown = gpu.zeros(4), {}
    local ok, caught = pcall(together, function()
      append(a, 1)
      append(a, 2)
      error(thrown)
    end)
    assert.is_true(not ok and caught == thrown)
    assert.is_nil(core.capturing())
    assert.same(all(12), a:totable())
  end)

  it("compiles nothing that a plain call will not use, and draws the same numbers", function()
    local function draw() return gpu.rand(5) + gpu.randn(5) end
    gpu.seed(3)
    local held, compilations = together(draw), core.compilations()
    local after = draw()
    assert.equal(compilations, core.compilations())
    gpu.seed(3)
    assert.same({ held:totable(), after:totable() }, { draw():totable(), draw():totable() })
  end)

  it("keeps kernels alive, and holds few of its temporaries", function()
    local a = gpu.zeros(4)
    collectgarbage()
    local before = gpu.memory().used
    together(function()
      append(a, 7)
      collectgarbage()
      for _ = 1, 50 do
        local copy <close> = a:clone()
        a:copy(copy)
      end
      assert.equal(16, gpu.memory().used - before)
    end)
    assert.same({ all(7), before }, { a:totable(), gpu.memory().used })
  end)

  it("adds to a capture, and runs on the current stream", function()
    local a = gpu.zeros(4)
    local function two()
      append(a, 2)
      append(a, 3)
    end
    local graph <close> = gpu.capture(function()
      append(a, 1)
      together(two)
    end)
    assert.same(all(0), a:totable())
    graph:launch()
    gpu.stream():run(together, two)
    assert.same(all(12323), a:totable())
  end)

  it("is undone by tuning's trials, may tune, and shows in a profile", function()
    local a = gpu.zeros(4)
    local function two(_, to)
      append(to, 1)
      append(to, 2)
    end
    gpu.autotune({ 1, 2 }, function(...) together(two, ...) end)(a)
    together(gpu.autotune({ 3, 4 }, two), a)
    local profile = gpu.profile(together, two, nil, a)
    assert.same({ all(121212), 2 }, { a:totable(), profile.append.calls })
    assert.is_true(profile.append.compile_seconds > 0)
  end)

  it("reports a failed check at the call", function()
    local source = [[
      local k = gpu.kernel(function(a) assert(a[1] > 0, "too few") end)
      print(pcall(require("gpu.core").compiled_together, k.launch, k, 1, gpu.zeros(2)))]]
    assert.matches("^false\tstdin:1: too few", (script("GPUTILE_CHECK=1 GPUTILE_DEVICE=" .. device, source)))
  end)

  if device == "cpu" then return end

  it("stops at a kernel that does not compile, also in a capture", function()
    local a, wide = gpu.zeros(4), gpu.zeros { 512, 512 }
    local greedy = gpu.kernel(function(x)
      local tile = x:load({ 1, 1 }, { 256, 256 })
      x:store({ 2, 2 }, tile + tile:transpose())
    end)
    local function work()
      append(a, 1)
      greedy:launch(1, wide)
      append(a, 2)
    end
    assert.matches("together_spec.lua:%d+: .*shared memory", select(2, pcall(together, work)))
    assert.same(all(1), a:totable())
    local graph <close> = gpu.capture(function()
      assert.is_false(pcall(together, work))
      append(a, 3)
    end)
    graph:launch()
    assert.same(all(113), a:totable())
  end)

  it("builds each source once with no cache, and leaves no thread", function()
    if not os.getenv "STANDIN" then return end
    local log = os.tmpname()
    local source = [[
      local function threads() return io.open("/proc/self/status"):read("a"):match "Threads:%s*(%d+)" end
      local a = gpu.zeros(4)
      gpu.sync()
      local before = threads()
      require("gpu.core").compiled_together(function()
        for _, n in ipairs { 1, 2, 1, 3 } do
          gpu.kernel(load("return function(a) a[1] = a[1] * 10 + " .. n .. " end", "=k")()):launch(1, a)
        end
      end)
      print(a[1], threads() == before)]]
    local output = script("GPUTILE_CACHE=/dev/null/none STANDIN_LOG=" .. shell.quote(log), source)
    local file <close> = assert(io.open(log))
    local _, builds = file:read("a"):gsub("nvrtcCompileProgram", "")
    os.remove(log)
    assert.same({ "1213.0\ttrue\n", 3 }, { output, builds })
  end)
end)

-- Unlike the stand-in, this back end can run under ThreadSanitizer.
it("core.compiled_together serves any back end, with more kernels than one batch holds", function()
  local source = [[
    local a = gpu.zeros(1)
    require("gpu.core").compiled_together(function()
      for n = 1, 150 do gpu.kernel(function(to) to[1] = to[1] + n end):launch(1, a) end
    end)
    print(a[1])]]
  local command = "env GPUTILE_DEVICE=toy:2 GPUTILE_CACHE=/dev/null/none LUA_CPATH=%s ${LUA:-lua5.4} -l gpu -"
  local output = shell.run(command:format(shell.quote(shell.root .. "/build/toy/?.so")), source)
  assert.equal(150 * 151 / 2, tonumber(output))
end)
