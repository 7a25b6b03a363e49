-- The host outlives whatever happens to gputile. THOROUGH=1 makes every trial, where `make test` makes a sample.
local script = require "runtime.script"
local shell = require "cli.shell"
local support = require "support"

local THOROUGH = os.getenv "THOROUGH" ~= nil
local WORKLOAD = "tests/survival/workload.lua"

support.each_device("a host", function(device)
  local function survivor(words, source)
    local command = ("GPUTILE_DEVICE=%s build/survivor %s"):format(device, words)
    return shell.output(command, source or shell.read(WORKLOAD))
  end
  local function run(source, environment)
    local out, err, status = script(("GPUTILE_DEVICE=%s %s"):format(device, environment or ""), source)
    assert.same({ 0, "" }, { status, err })
    return out
  end
  local COUNTER = [[
    local a = gpu.zeros(64, "i32")
    local count = gpu.kernel(function(x) x:store(1, x:load(1, 64) + 1) end)
  ]]
  -- Each state of a real GPU makes a context, which takes a good part of a second.
  local sparse = THOROUGH and 1 or device == "cpu" and 13 or support.standin and 97 or 401

  it(
    "gets an error, no leak and a working state when Lua's memory runs out",
    function() assert.matches("^%d+ trials, [1-9]%d* errors", survivor("lua " .. sparse)) end
  )

  it(
    "gets the same when gputile's own memory runs out",
    function() assert.matches("^%d+ trials, [1-9]%d* errors", survivor("own " .. sparse // 97 + 1)) end
  )

  it("runs states on several threads, and one state on each in turn", function()
    local busy = device == "cpu" and "assert(gpu.ones(1 << 20):sum() == 1 << 20)" or ""
    assert.equal("4 threads\n", survivor("threads 4", shell.read(WORKLOAD) .. busy))
  end)

  it("stays at flat memory through launches, dropped arrays and dropped kernels", function()
    if (os.getenv "VK_INSTANCE_LAYERS" or "") ~= "" then return pending "Vulkan's validation layer keeps memory" end
    local scale = (support.standin or support.sanitized) and 5000 or THOROUGH and 1 or 20
    local grown = run(COUNTER .. "local scale = " .. scale .. [[

      local function resident() return io.open("/proc/self/statm"):read("a"):match " (%d+)" * 4096 end
      local function work(share)
        for _ = 1, 1000000 // share do count:launch(1, a) end
        for _ = 1, 100000 // share do gpu.empty(100 << 20, "u8") end
        for _ = 1, 10000 // share do gpu.kernel(function(x) x:store(1, x:load(1, 64) + 1) end):launch(1, a) end
        collectgarbage()
        return resident()
      end
      local before, after = work(10 * scale), work(scale)
      assert(a[64] == 1010000 // (10 * scale) + 1010000 // scale)
      assert(gpu.memory().peak < 1 << 30 and gpu.memory().used == 256)
      print((after - before) // (1 << 20))]])
    -- A sanitizer holds freed memory back on purpose.
    assert.is_true(tonumber(grown) < 32 or support.sanitized, grown .. " MiB")
  end)

  it("may drop arrays and kernels that queued work still uses", function()
    local out = run(COUNTER .. [[
      local results, stream = gpu.empty({ 8, 64 }, "i32"), gpu.stream()
      for i = 1, 8 do
        stream:run(function()
          local staged = gpu.full(64, i, { dtype = "i32", device = "cpu", pinned = true })
          local x = gpu.empty(64, "i32"):copy(staged)
          gpu.kernel(function(x) x:store(1, x:load(1, 64) + 1) end):launch(1, x)
          results[i]:copy(x)
          if i % 2 == 0 then x:free() staged:free() end
        end)
        collectgarbage()
        gpu.full(64, -1, "i32")
      end
      for i = 1, 8 do io.write(results[i][64]) end]])
    assert.equal("23456789", out)
  end)

  it("may collect at every step, in a capture too, and launch from finalizers", function()
    local out = run(COUNTER .. [[
      collectgarbage("incremental", 1, 1000)
      local other, finalized = gpu.zeros(64, "i32"), 0
      local graph = gpu.capture(function()
        for _ = 1, 3 do
          local x = a:clone()
          count:launch(1, x)
          a:copy(x)
          collectgarbage()
        end
      end)
      for _ = 1, 50 do
        setmetatable({}, { __gc = function() count:launch(1, other) finalized = finalized + 1 end })
        graph:launch()
        count:launch(1, a:slice(1, 1, 64))
      end
      collectgarbage()
      print(a[1], other[1], finalized)]])
    assert.equal("200\t50\t50\n", out)
  end)

  it("may free an array from a finalizer, at any moment of its use", function()
    local folder = shell.output("mktemp -d"):match "%S+"
    finally(function() shell.output("rm -r " .. folder) end)
    local source = [[
      local function written(name)
        return function(a)
          gpu.write(os.getenv "FOLDER" .. name, a)
          return gpu.read(os.getenv "FOLDER" .. name, { device = "cpu" })[16][4][3]
        end
      end
      local png, jpeg = written "/a.png", written "/a.jpg"
      local uses = {
        { "u8", function(a) return a:totable()[16][4][3] end },
        { "u8", function(a) return a:tobytes():byte(-1) end },
        { "u8", function(a) return a:clone()[16][4][3] end },
        { "u8", function(a) return a[16]:flip(1)[1][3] end },
        { "u8", written "/a.npy" }, { "u8", png }, { "u8", jpeg }, { "i32", png },
      }
      local function free_later(a, cycles)
        setmetatable({}, { __gc = function() if cycles == 0 then a:free() else free_later(a, cycles - 1) end end })
      end
      collectgarbage("incremental", 1, 1000, 40) -- a whole cycle at each chance
      for _, use in ipairs(uses) do
        local cycles, ok, result = 0, false, nil
        while not ok do
          local a = gpu.full({ 16, 4, 3 }, 7, use[1])
          free_later(a, cycles)
          ok, result = pcall(use[2], a)
          assert(result == 7 or not ok and result:find "freed", result)
          cycles = cycles + 1
        end
      end]]
    run(source, "MALLOC_PERTURB_=1 FOLDER=" .. folder)
  end)

  it("may close with work queued, while its finalizers still use the module", function()
    local source = [[
      local late = {}
      EARLY = setmetatable({}, { __gc = function() for _, f in ipairs(late) do pcall(f) end print "done" end })
      local gpu = require "gpu"
    ]] .. COUNTER .. [[
      local stream, graph = gpu.stream(), gpu.capture(function() count:launch(1, a) count:launch(1, a) end)
      late = {
        function() count:launch(1, a) end, function() graph:launch() end, function() return a[1] end,
        function() stream:sync() end, function() gpu.ones(9):free() end, gpu.sync,
      }
      stream:run(graph.launch, graph)
      count:launch(1, a)]]
    assert.equal(
      "done\n",
      shell.output(("GPUTILE_DEVICE=%s LUA_CPATH='build/?.so' ${LUA:-lua5.4} -"):format(device), source)
    )
  end)

  it("may work in coroutines, and abandon them", function()
    local out = run(COUNTER .. [[
      local kernels = {}
      for i = 1, 3 do
        coroutine.wrap(function()
          kernels[i] = gpu.kernel(function(x) x:store(1, x:load(1, 64) + 1) end)
          local _ <close> = gpu.ones(9)
          kernels[i]:launch(1, a)
          coroutine.yield()
        end)()
      end
      collectgarbage()
      for _, kernel in ipairs(kernels) do kernel:launch(1, a) end
      assert(not pcall(coroutine.wrap(function() gpu.capture(coroutine.yield) end)))
      assert(not pcall(coroutine.wrap(function() gpu.stream():run(coroutine.yield) end)))
      assert(not pcall(coroutine.wrap(function() gpu.kernel(function() coroutine.yield() end):launch(1) end)))
      print(a[1], gpu.memory().used)]])
    assert.equal("6\t256\n", out)
  end)

  it("may fork before first use, and after it for the CPU's sake", function()
    local library = os.tmpname()
    finally(function() os.remove(library) end)
    shell.output("cc -shared -fPIC $(tools/lua cflags) tests/cpu/fork.c -o " .. library)
    local source = [[
      local fork = package.loadlib(os.getenv "LIBRARY", "fork_and_wait")
      local first = fork()
      dofile(os.getenv "WORKLOAD")
      if not first then return end
      local second = fork()
      if not second then gpu.use "cpu" end
      assert(gpu.ones(4):clone()[4] == 1)
      gpu.sync()
      if second then print(first, second) end]]
    -- A child cannot call the driver to give back what its parent took.
    local leaks = device == "cpu" and "" or "LSAN_OPTIONS=detect_leaks=0"
    assert.equal("0\t0\n", run(source, ("LIBRARY=%s WORKLOAD=%s %s"):format(library, WORKLOAD, leaks)))
  end)
end)

describe("a sandbox", function()
  it("may take away require, load, package, io, os and debug", function()
    local out, err = script(
      "GPUTILE_DEVICE=cpu",
      [[
      require, load, loadfile, dofile, package, io, os, debug = nil
      local a = gpu.arange(4, "f32") + 0 * gpu.rand(4)
      gpu.kernel(function() a:store(1, (a:load(1, 4):sort(1, { descending = true }))) end):launch(1)
      local product = gpu.matmul(gpu.ones { 2, 3 }, gpu.ones { 3, 2 })
      print(a[1], a:argmax(), gpu.softmax(a - a)[1], product[2][2], #tostring(a) > 0)]]
    )
    assert.same({ "4.0\t1\t0.25\t3.0\ttrue\n", "" }, { out, err })
  end)
end)

describe("a driver that runs out of memory", function()
  local path = shell.scratch()
  local UNDOERS = {
    cuMemAllocFromPoolAsync = "cuMemFreeAsync",
    cuMemHostAlloc = "cuMemFreeHost",
    cuMemPoolCreate = "cuMemPoolDestroy",
    cuModuleLoadData = "cuModuleUnload",
    cuEventCreate = "cuEventDestroy",
    cuStreamCreate = "cuStreamDestroy",
    cuGraphInstantiateWithFlags = "cuGraphExecDestroy",
    cuDevicePrimaryCtxRetain = "cuDevicePrimaryCtxRelease",
  }

  it("at each call that takes some, gives an error, no leak and a working device", function()
    local twice = ("local ok, why = pcall(dofile, %q) assert(ok or why:find 'memory', why) dofile %q"):format(
      WORKLOAD,
      WORKLOAD
    )
    local function trial(source, failure)
      local command = "GPUTILE_DEVICE=cuda:0 build/gputile -e " .. support.quote(source)
      local output, succeeded, calls = support.on_standin(command, { STANDIN_FAIL = failure, GPUTILE_CACHE = path() })
      assert.is_true(succeeded, ("%s: %s"):format(failure, output))
      for name, undoer in pairs(UNDOERS) do
        local made = (calls[name] or 0) - (failure and failure:match "%w+" == name and 1 or 0)
        assert.equal(made, calls[undoer] or 0, ("%s after %s"):format(undoer, failure))
      end
      return calls
    end
    local calls = trial(("dofile %q"):format(WORKLOAD))
    local names = { "cuLaunchKernelEx", "cuGraphLaunch", "cuMemsetD8Async", "cuMemsetD32Async", "cuMemcpyHtoDAsync" }
    for name in pairs(UNDOERS) do
      names[#names + 1] = name
    end
    for _, name in ipairs(names) do
      for n = 1, assert(calls[name], name) do
        trial(twice, name .. ":" .. n)
      end
    end
  end)
end)
