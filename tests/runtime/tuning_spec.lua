local gpu = require "gpu"
local refuses = require "module.mistakes"
local script = require "runtime.script"
local shell = require "cli.shell"
local support = require "support"

-- Adds 1 to each element, and wastes `waste` steps on it.
local bump = gpu.kernel(function(a, waste)
  local t = a:load(1, 4)
  local junk = t
  for _ = 1, waste do
    junk = gpu.sqrt(junk * junk + 1)
  end
  if a[1] >= 3 then error "ran on its own output" end
  a:store(1, gpu.where(junk < 0, junk, t + 1))
end, { name = "bump" })
-- Enough to stand out where other processes take turns at the device.
local WASTE = support.standin and 20000 or gpu.devices()[1].id == "cpu" and 300000 or 1000000
local SLOW, FAST = { waste = WASTE }, { waste = 0 }

-- Whether `f` searched. A profile counts launches, which unlike Lua's variables are not put back.
local mark = gpu.kernel(function() end, { name = "mark" })
local function searches(f, ...) return gpu.profile(f, ...).mark.calls > 1 end

support.each_device("gpu.autotune", function(device)
  local path = shell.scratch()
  -- So that no earlier run is remembered.
  local function unseen(...) return { { waste = WASTE + 1, path() .. math.random() }, ... } end

  it("picks the fastest, once for each case, and leaves arrays and random numbers as after one run", function()
    local captured, used = gpu.zeros(4), {}
    local run = gpu.autotune(unseen(FAST, SLOW), function(config, a, scale)
      used[#used + 1] = config
      mark:launch(1)
      bump:launch(1, a, config.waste)
      bump:launch(1, captured, 0)
      a[1] = a[1] * scale
      return gpu.rand(4), "second"
    end)
    gpu.seed(1)
    local a, expected = gpu.zeros(4), gpu.rand(4):totable()
    gpu.seed(1)
    local random, second = run(a, 2)
    assert.same({ { 2, 1, 1, 1 }, { 1, 1, 1, 1 } }, { a:totable(), captured:totable() })
    assert.same({ expected, "second" }, { random:totable(), second })
    assert.same({ FAST }, used)
    assert.same({ false, true }, { searches(run, gpu.zeros(4), 3), searches(run, gpu.zeros(8), 3) })
    assert.same({ FAST, FAST, FAST }, used)
  end)

  it("tells sizes that are passed as integers apart, by powers of two", function()
    local run = gpu.autotune(unseen(FAST), function() mark:launch(1) end)
    assert.same({ true, false, true }, { searches(run, 1000, 0.5), searches(run, 1024, 1e9), searches(run, 1025, 0.5) })
  end)

  it("takes false as a config", function()
    local run = gpu.autotune({ false, true }, function(broken)
      mark:launch(1)
      assert(not broken)
    end)
    run()
    assert.is_false(searches(run))
  end)

  it("skips a config that does not compile, and says so if none does", function()
    local function work(config, a)
      bump:launch(1, a, 0)
      bump:launch(1, a, config.waste)
    end
    local a = gpu.zeros(4)
    gpu.autotune(unseen { waste = "no number" }, work)(a)
    assert.same({ 2, 2, 2, 2 }, a:totable())
    local ok, message = pcall(gpu.autotune({ { waste = "a" }, { waste = "b" } }, work), a:fill(0))
    assert.is_false(ok)
    assert.matches("tuning_spec.lua:%d+: .*every config failed", message)
    assert.same({ 0, 0, 0, 0 }, a:totable())
    refuses(function() gpu.autotune({}, work) end, "one or more configs")
    refuses(function() gpu.autotune { 1 } end, "function")
  end)

  it("tunes inside a capture, on what the work before it would have written", function()
    local a = gpu.full(4, 50)
    local run = gpu.autotune(unseen(FAST), function(config) bump:launch(1, a, config.waste) end)
    local graph = gpu.capture(function()
      a:fill(1)
      run()
    end)
    assert.same({ 50, 50, 50, 50 }, a:totable())
    graph:launch()
    assert.same({ 2, 2, 2, 2 }, a:totable())
  end)

  if device ~= "cpu" then return end

  local SOURCE = [[
    local calls, a, settings = 0, gpu.zeros(1), { add = 1 }
    local function helper(x) return x + settings.add end
    local step = gpu.kernel(function() a[1] = helper(a[1]) end, { name = "step" })
    local run = gpu.autotune({ 1, 2000000 }, function(steps)
      calls = calls + 1
      step:launch(1)
      assert(steps > 1 or not os.getenv "BROKEN")
      for _ = 1, steps do end
    end)
    print(gpu.profile(run).step.calls > 1, a[1], calls)]]

  local function searched(cache, source, more)
    local out, err = script(("GPUTILE_DEVICE=cpu GPUTILE_CACHE=%s %s"):format(path(cache), more or ""), source)
    return out .. err
  end
  local function edited(from, to, source) return ((source or SOURCE):gsub(from, to)) end

  it("remembers on disk, and searches again if the choice fails or is lost", function()
    assert.equal("true\t1.0\t1\n", searched("cache", SOURCE))
    assert.equal("false\t1.0\t1\n", searched("cache", SOURCE))
    assert.equal("true\t1.0\t1\n", searched("cache", SOURCE, "BROKEN=1"))
    shell.output(("for entry in %s/*; do echo damaged entry >$entry; done"):format(path "cache"))
    assert.equal("true\t1.0\t1\n", searched("cache", SOURCE))
  end)

  it("searches again when a kernel or its helper is edited, and not for a new name", function()
    local helper, kernel = edited("x %+ ", "x + 2 * "), edited("= helper", "= 3 * helper")
    assert.equal("true\t1.0\t1\n", searched("edits", SOURCE))
    assert.equal("true\t2.0\t1\n", searched("edits", helper))
    assert.equal("true\t3.0\t1\n", searched("edits", kernel))
    assert.equal("false\t2.0\t1\n", searched("edits", helper))
    assert.equal("false\t1.0\t1\n", searched("edits", edited("helper", "renamed")))
  end)

  it("searches again when a kernel's constant changes", function()
    assert.equal("true\t1.0\t1\n", searched("constants", SOURCE))
    assert.equal("true\t2.0\t1\n", searched("constants", edited("add = 1", "add = 2")))
    assert.equal("false\t1.0\t1\n", searched("constants", SOURCE))
  end)

  it("searches again when the kernel of a config that lost is edited", function()
    local source = [[
      Library = { value = function() return 1 end }
      local a = gpu.zeros(1)
      local kernels = { gpu.kernel(function() a[1] = 1 end), gpu.kernel(function() a[1] = Library.value() end) }
      gpu.autotune({ 1, 2 }, function(k)
        kernels[k]:launch(1)
        for _ = 1, (k - 1) * 2000000 do end
      end)()]]
    assert.equal("", searched("losers", source))
    assert.matches("disagree", searched("losers", edited("return 1", "return 2", source)))
  end)

  it("notices an edit inside a capture", function()
    local source = edited("gpu.profile%(run%)", "gpu.profile(function() gpu.capture(run):launch() end)")
    source = edited("calls > 1", "calls > 2", source)
    assert.equal("true\t1.0\t1\n", searched("captures", source))
    assert.equal("false\t1.0\t1\n", searched("captures", source))
    assert.equal("true\t2.0\t1\n", searched("captures", edited("add = 1", "add = 2", source)))
  end)

  it("searches one call late for a constant, if the state is too large to record", function()
    local source = "LARGE = table.pack(string.byte(('x'):rep(50000), 1, -1)) " .. SOURCE
    local changed = edited("add = 1", "add = 2", source)
    assert.equal("true\t1.0\t1\n", searched("large", source))
    assert.equal("false\t1.0\t1\n", searched("large", source))
    assert.equal("true\t3.0\t1\n", searched("large", edited("x %+ ", "x + 3 * ", source)))
    assert.equal("false\t2.0\t1\n", searched("large", changed))
    assert.equal("true\t2.0\t1\n", searched("large", changed))
    assert.matches("stdin:7: .*the next call tunes again", searched("large", changed, "BROKEN=1"))
    assert.equal("true\t2.0\t1\n", searched("large", changed, "BROKEN=1"))
  end)

  it("needs no debug library", function()
    local source = "debug, package.loaded.debug = nil " .. SOURCE
    assert.equal("true\t1.0\t1\n", searched("sandbox", source))
    assert.equal("false\t1.0\t1\n", searched("sandbox", source))
  end)

  it("shows its progress on a terminal, and nowhere else", function()
    local command = ("GPUTILE_CACHE=%%s %s --device cpu %s"):format(shell.gputile, shell.write(path "tune.lua", SOURCE))
    assert.equal("true\t1.0\t1\n", shell.output(command:format(path "piped") .. " 2>&1"))
    local shown = shell.output(("script -qec %s /dev/null"):format(shell.quote(command:format(path "shown"))))
    assert.matches("tuning, 2 of 2: 2000000", shown)
  end)
end)

support.each_device("gpu.profile", function(device)
  it("gives calls, time and compile time by kernel, in graphs and streams too", function()
    local a, fresh = gpu.zeros(4), gpu.kernel(function(a) a[1] = 0 end, { name = "fresh" })
    local graph = gpu.capture(function() bump:launch(1, a:fill(0), SLOW.waste) end)
    local inner
    local profile = gpu.profile(function()
      graph:launch()
      inner = gpu.profile(function() gpu.stream():run(graph.launch, graph) end)
      for _ = 1, 3 do
        fresh:launch(1, a)
      end
    end)
    assert.same({ 2, 2, 0 }, { #profile, profile.bump.calls, profile.bump.compile_seconds })
    assert.is_true(profile[1].seconds >= profile[2].seconds)
    assert.same({ 3, 1, 1 }, { profile.fresh.calls, #inner, inner.bump.calls })
    assert.is_true(profile.fresh.compile_seconds > 0 and profile.bump.seconds > inner.bump.seconds)
    local rows = ("%s +%d .*\n%s +%d .*"):format(profile[1].name, profile[1].calls, profile[2].name, profile[2].calls)
    assert.matches("^kernel +calls +time +share +each +compile\n" .. rows .. "\ntotal +5 ", tostring(profile))
    assert.same({ false, "inside" }, { pcall(gpu.profile, function() error("inside", 0) end) })
    refuses(function() gpu.profile(a) end, "takes a function")
  end)

  it("is printed at the end with --profile, also after os.exit", function()
    local source = [[
      local k = gpu.kernel(function(a) a[1] = 0 end, { name = "k" })
      for _ = 1, 1500 do k:launch(1, gpu.ones(4)) end
      os.exit(3)]]
    local _, report, status = shell.run(("%s --profile --device %s"):format(shell.gputile, device), source)
    assert.matches("\nk +1500 ", report)
    assert.equal(3, status)
  end)
end)
