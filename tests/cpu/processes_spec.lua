-- What needs a process of its own: threads, signals and instruction sets.
local process = require "cpu.process"
local run, shell = process.run, process.shell

local cores = tonumber((shell "-u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc"))

describe("the CPU's threads", function()
  local prelude = [[
    local pid = io.open("/proc/self/stat"):read "n"
    local function threads() return tonumber(io.open("/proc/self/status"):read("a"):match "Threads:%s*(%d+)") end
    local x = gpu.frombytes(("\0"):rep(4 << 20), 1 << 20, "f32")
    local count = gpu.kernel(function() x:store(gpu.bid(1), x:load(gpu.bid(1), 256) + 1) end)
  ]]

  it("start only for a launch that is worth it, one for each core allowed", function()
    local source = prelude .. "count:launch(4) print(threads()) count:launch(4096) print(threads(), x[1], x[#x])"
    assert.are.equal(("1\n%d\t2.0\t1.0\n"):format(cores), run("", source))
    local core = io.open("/proc/self/status"):read("a"):match "Cpus_allowed_list:%s*(%d+)"
    assert.are.equal("1\n1\t2.0\t1.0\n", run("taskset -c " .. core, source))
  end)

  it("leave signals to the host", function()
    local output = run("", prelude .. [[
      count:launch(4096)
      local blocking = 0
      for mask in io.popen("cat /proc/" .. pid .. "/task/*/status"):read("a"):gmatch "SigBlk:%s*%x*(%x%x%x%x)\n" do
        if mask == "feff" then blocking = blocking + 1 end
      end
      print(blocking >= threads() - 1)
    ]])
    assert.are.equal("true\n", output)
  end)

  it("start again in a forked child, and are joined there", function()
    local library = os.tmpname()
    finally(function() os.remove(library) end)
    assert.are.equal("", (shell("cc -shared -fPIC $(tools/lua cflags) tests/cpu/fork.c -o " .. library)))
    local output = run("LIBRARY=" .. library, prelude .. [[
      count:launch(4096)
      local status = package.loadlib(os.getenv "LIBRARY", "fork_and_wait")()
      count:launch(4096)
      print(status, threads(), x[#x])
    ]])
    assert.are.equal(("nil\t%d\t2.0\n0\t%d\t2.0\n"):format(cores, cores), output)
  end)

  it("stop at an interrupt, in an endless loop too", function()
    local output = run("", prelude .. [[
      local flag = gpu.zeros(1, "i32")
      local forever = gpu.kernel(function() while flag:atomic_load(1) == 0 do end end)
      forever:launch(0)
      os.execute(("(sleep 0.5; kill -INT %d) &"):format(pid))
      print(select(2, pcall(function() forever:launch(64) gpu.sync() end)))
    ]])
    assert.matches("interrupted", output)
  end)

  it("let a block wait for one that started before it", function()
    local output = run(
      "",
      [[
      local n = 3000
      local ticket, done, totals = gpu.zeros(1, "i32"), gpu.zeros(n, "i32"), gpu.zeros(n, "i64")
      gpu.kernel(function()
        local i = ticket:atomic_add(1, 1) + 1
        if i > 1 then
          while done:atomic_load(i - 1) == 0 do end
        end
        totals[i] = totals:gather(i - 1, { pad = 0 }) + i
        done:atomic_store(i, 1)
      end):launch(n)
      print(totals[n])
    ]]
    )
    assert.are.equal(3000 * 3001 // 2 .. "\n", output)
  end)

  it("run each block of a grid once, and lose no atomic", function()
    local output = run(
      "",
      [[
      local seen, total = gpu.zeros({ 7, 11, 130 }, "i32"), gpu.zeros(1)
      gpu.kernel(function()
        local row, k = seen[gpu.bid(1)][gpu.bid(2)], gpu.bid(3)
        row:store(k, row:load(k, 1) + 1)
        total:atomic_add(1, gpu.ones(100))
      end):launch { 7, 11, 130 }
      print(seen:tobytes() == ("i4"):pack(1):rep(seen.size), total[1])
    ]]
    )
    assert.are.equal("true\t1001000.0\n", output)
  end)
end)

describe("the CPU's loops", function()
  for name, without in pairs { AVX2 = "-AVX512BW", ["the baseline"] = "-AVX2" } do
    it("are right with no more than " .. name, function()
      local tunables = "GLIBC_TUNABLES=glibc.cpu.hwcaps=" .. without
      for _, spec in ipairs { "loops", "formulas" } do
        local output, passed = shell(("%s %s %s tests/cpu/%s_spec.lua"):format(tunables, arg[-1], arg[0], spec))
        assert.is_true(passed, output)
      end
    end)
  end
end)
