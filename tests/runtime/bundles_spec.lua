local shell = require "cli.shell"
local support = require "support"

-- sum(n) adds 1 to n to themselves, and gives the last element, and whether all are right.
local PRELUDE = [[
  SCALE = 1
  local add = gpu.kernel(function(a, b, c, T)
    local i = gpu.bid(1)
    c:store(i, a:load(i, T) + gpu.constant(SCALE) * b:load(i, T))
  end)
  local function sum(n, options)
    options = options or {}
    local values, skipped = {}, options.skipped or 0
    for i = 1, n + skipped do values[i] = i - skipped end
    local a, c = gpu.array(values, options.dtype or "f32"):slice(1, skipped + 1), gpu.empty(n)
    add:launch(c:tiles(options.tile or 128), a, a, c, options.tile or 128)
    for i, x in ipairs(c:totable()) do assert(x == (1 + SCALE) * i) end
    return c[n]
  end
  local mark = gpu.kernel(function(a) a[gpu.bid(1)] = 7 end, { name = "mark" })
]]
local HIDDEN = "GPUTILE_NVRTC=/nowhere "

describe("a bundle", function()
  local path = shell.scratch()

  -- On the stand-in, where $G is the interpreter and $S a script of the source.
  local function attempt(line, source, environment)
    local settings = { G = shell.root .. "/build/gputile", S = shell.write(path "script.lua", PRELUDE .. source) }
    for name, value in pairs(environment or {}) do
      settings[name] = value
    end
    return support.on_standin(("unset GPUTILE_DEVICE; cd %s; %s"):format(path(), line), settings)
  end

  local function run(...)
    local output, succeeded, calls = attempt(...)
    assert.is_true(succeeded, output)
    return output, calls
  end

  local function refusal(...)
    local output, succeeded = attempt(...)
    assert.is_false(succeeded, output)
    return output
  end

  local function served(source, environment, name)
    local output, calls = run(HIDDEN .. "GPUTILE_BUNDLE=" .. (name or "app") .. ".kernels $G $S", source, environment)
    assert.is_nil(calls.nvrtcCompileProgram)
    return output, calls
  end

  local recording, recording_calls
  lazy_setup(function()
    local source = [[
      gpu.bundle "app.kernels"
      local device = gpu.device()
      mark:launch(4, gpu.zeros(4))
      print(device.id, device.arch, device.multiprocessors, device.capabilities.wgmma, sum(256))
      os.exit(0)]]
    recording, recording_calls = run("$G --bundle app.kernels --arch sm_80,sm_90a $S", source, { STANDIN_DEVICES = 0 })
  end)

  it("is recorded for each architecture by the CPU, which reports that GPU", function()
    local expected = "^cuda:0\tsm_80\t108\tfalse\t512.0\n.*app.kernels has 4 kernels.*\z
      cuda:0\tsm_90a\t132\ttrue\t512.0\n.* has 8 kernels, 4 of them new, .* for sm_80:108,sm_90a:132\n$"
    assert.matches(expected, recording)
    assert.is_nil(recording_calls.cuLaunchKernelEx)
  end)

  it("runs on the GPU with no NVRTC and no cache, at other sizes and alignments too", function()
    local output, calls = served "print(gpu.device().arch, sum(256), sum(1001), sum(3), sum(300, { skipped = 1 }))"
    assert.equal("sm_90a\t512.0\t2002.0\t6.0\t600.0\n", output)
    assert.equal(4, calls.cuLaunchKernelEx)
  end)

  it(
    "still finds a stray index, where the recorded launch needed no check",
    function()
      assert.matches("index 5 .*block 5 of kernel mark", (served "mark:launch(5, gpu.zeros(4)) print(pcall(gpu.sync))"))
    end
  )

  it("is loaded by gpu.bundle, even after the GPU was passed over", function()
    local source = 'print(gpu.devices()[1].id:find "cuda") gpu.bundle "app.kernels" '
      .. "print(sum(5), gpu.device().id, gpu.info())"
    assert.matches(
      "^nil\n10.0\tcuda:0\t.*bundle +8 kernels, for sm_80:108,sm_90a:132",
      (run(HIDDEN .. "$G $S", source))
    )
  end)

  it("counts once, however often it is loaded", function()
    local output = served 'gpu.bundle "app.kernels" print(gpu.info())'
    assert.matches("bundle +8 kernels, for sm_80:108,sm_90a:132\n", output)
  end)

  it("names its architectures to one that it lacks", function()
    local output = refusal("GPUTILE_BUNDLE=app.kernels $G --arch sm_75 $S", "sum(5)")
    assert.matches("on sm_75.*recorded only for sm_80:108,sm_90a:132%.", output)
  end)

  it("is loaded by a host from memory, for a script with another name and other lines", function()
    local flags = "-Isrc -Lbuild -Wl,-rpath,$PWD/build -lgputile"
    shell.output(("cc -Wall -Werror tests/runtime/bundle_host.c -o %s %s"):format(path "host", flags))
    local output, calls = run(HIDDEN .. './host app.kernels "$(echo; cat $S)"', "print(sum(200))")
    assert.matches("the bundle is NULL\n.*in memory: it is damaged: its checksum is wrong\n400.0\n$", output)
    assert.equal(1, calls.cuLaunchKernelEx)
  end)

  it("says what differs from the nearest kernel, and never runs that instead", function()
    local output = served [[
      print(pcall(sum, 256, { dtype = "f16" }))
      print(pcall(sum, 256, { tile = 64 }))
      print(pcall(mark.launch, mark, { 4, warps = 2 }, gpu.zeros(4)))
      print(pcall(gpu.sin, gpu.zeros(4)))
      SCALE = 3
      print(pcall(sum, 256))]]
    local expected = {
      "script.lua:11: the bundle has no kernel script_2 for this launch on sm_90a",
      "array 1 %('a'%) is f16 of rank 1 here, and f32 of rank 1 there",
      "the shape of what it loads is {64} here, and {128} there",
      "the hint warps is 2 here, and not given there",
      "no kernel sin .-No bundled kernel has that name or that code",
      "a value that is compiled into it",
    }
    assert.matches(table.concat(expected, ".*"), output)
    assert.not_matches("true", output)
  end)

  it("runs a binary only for the very source that it was built from", function()
    local source = "gpu.kernel(function(other) other[gpu.bid(1)] = 7 end):launch(4, gpu.zeros(4))"
    assert.matches("variables have other names", refusal(HIDDEN .. "GPUTILE_BUNDLE=app.kernels $G $S", source))
  end)

  it("is refused a kernel that needs more shared memory than the GPU has", function()
    local source = [[
      local a = gpu.zeros({ 128, 128 }, "f16")
      gpu.kernel(function(x, y, c)
        local sums = gpu.zeros { 128, 128 }
        for k = 1, x.shape[2] // 64 do
          sums = gpu.mma(x:load({ 1, k }, { 128, 64 }), y:load({ k, 1 }, { 64, 128 }), sums)
        end
        c:store({ 1, 1 }, sums)
      end):launch({ 1, stages = 4 }, a, a, gpu.empty { 128, 128 })]]
    local line = "$G --bundle large.kernels --arch sm_80 $S && GPUTILE_BUNDLE=large.kernels $G --arch sm_89 $S"
    assert.matches("needs 128 KB of shared memory, and cuda:0 has 99", refusal(line, source))
  end)

  it("leaves to NVRTC what it lacks, and what it has only in a much slower form", function()
    local source = "print(sum(256), sum(1001), sum(256, { tile = 64 }))"
    local output, calls = run("GPUTILE_BUNDLE=app.kernels $G $S", source)
    assert.same({ "512.0\t2002.0\t512.0\n", 2 }, { output, calls.nvrtcCompileProgram })
  end)

  it("serves later GPUs, by binary or by PTX, and no earlier one", function()
    local source = "print(gpu.device().arch, sum(256))"
    for _, capability in ipairs { "8.9", "12.0" } do
      assert.equal("sm_80\t512.0\n", (served(source, { STANDIN_CAPABILITY = capability })))
    end
    local output = served(source, { STANDIN_CAPABILITY = "7.5" })
    assert.matches("using cpu.*cuda:0 is sm_75, and the bundle is for sm_80, sm_90a, which it cannot run", output)
  end)

  it("can be tried for a GPU that is absent", function()
    local line = "GPUTILE_BUNDLE=app.kernels $G --arch sm_80,sm_100 $S"
    assert.equal("14.0\n14.0\n", (run(line, "print(sum(7))")))
    assert.matches("{64} here, and {128} there", refusal(line, "sum(7, { tile = 64 })"))
    assert.matches("there is no bundle to try for sm_80", refusal("$G --arch sm_80 $S", "sum(7)"))
  end)

  it("is refused by name if it is damaged, or from another release", function()
    local bytes, lines = shell.read(path "app.kernels"), {}
    local cases = {
      { bytes:sub(1, -2), "it is damaged: its checksum is wrong" },
      { bytes:sub(1, 999) .. string.char(bytes:byte(1000) ~ 1) .. bytes:sub(1001), "it is damaged: its checksum" },
      { bytes:sub(1, 30), "it is damaged: it ends too soon" },
      { bytes:sub(1, 32) .. "9" .. bytes:sub(34), "gputile 9%.%S+ made it, in format 1, and this is 0%." },
      { bytes:sub(1, 24) .. "\2" .. bytes:sub(26), "gputile %S+ made it, in format 2" },
      { "", "it is not one that gputile %-%-bundle made" },
    }
    for k, case in ipairs(cases) do
      shell.write(path("bad" .. k), case[1])
      lines[k] = ("'bad%d': %s"):format(k, case[2])
    end
    local source = [[
      for _, name in ipairs { "bad1", "bad2", "bad3", "bad4", "bad5", "bad6", "none", ".", 5 } do
        print(pcall(gpu.bundle, name))
      end
      print(sum(9))]]
    local rest = ".*'none': No such file.*'.': it is not a file.*takes the path.*\n18.0\n$"
    assert.matches(table.concat(lines, ".*") .. rest, (served(source)))
    assert.matches("GPUTILE_BUNDLE: cannot load the bundle 'bad1'", refusal("GPUTILE_BUNDLE=bad1 $G $S", ""))
    assert.matches("'bad1': it is damaged.*delete that file", refusal("$G --bundle bad1 --arch sm_80 $S", "sum(1)"))
    assert.equal(cases[1][1], shell.read(path "bad1"))
  end)

  it("is added to by replacing its file, and left alone by a run that fails", function()
    local bytes = shell.read(path "app.kernels")
    shell.write(path "more.kernels", bytes)
    local line = "$G --bundle more.kernels --arch sm_90a $S"
    for _, ending in ipairs { "error 'no'", "os.exit(3)" } do
      refusal(line, "sum(256, { tile = 64 }) " .. ending)
      assert.is_true(bytes == shell.read(path "more.kernels"))
    end
    local reader <close> = assert(io.open(path "more.kernels", "rb"))
    local output, calls = run(line, "sum(256) sum(256, { tile = 64 })", { STANDIN_DEVICES = 0 })
    assert.matches("has 10 kernels, 2 of them new", output)
    assert.equal(2, calls.nvrtcCompileProgram)
    assert.is_true(bytes == reader:read "a")
    assert.equal("6.0\t8.0\n", (served("print(sum(3), sum(4, { tile = 64 }))", nil, "more")))
    assert.not_matches("part", shell.output("ls " .. path()))
  end)

  it("keeps what another process added meanwhile", function()
    local source = [[
      mark:launch(1, gpu.zeros(1))
      assert(os.execute "$G -e 'gpu.kernel(function(a) a[1] = 2 end):launch(1, gpu.zeros(1))'")]]
    assert.matches("has 2 kernels.*has 4 kernels, 2 of them new", (run("$G --bundle both --arch sm_80 $S", source)))
  end)

  it("is not recorded in vain", function()
    for line, message in pairs {
      ["$G --bundle x --arch sm_8 $S"] = "'sm_8' is not an architecture",
      ["$G --bundle x --arch sm_80:0 $S"] = "must count multiprocessors",
      ["$G --bundle none/x --arch sm_80 $S"] = "cannot write the bundle '.*none/x': No such file",
      ["$G --bundle x --device cpu $S"] = "nothing to bundle, since no kernel ran on a GPU",
      ["$G --bundle x --arch sm_80,sm_90 <$S"] = "name a script",
      [HIDDEN .. "$G --bundle x --arch sm_80 $S"] = "cannot bundle the kernel script_2: GPUTILE_NVRTC",
    } do
      assert.matches(message, refusal(line, "sum(1)"))
    end
    assert.is_nil(io.open(path "x"))
  end)

  it("has CUDA C, which an absent GPU does not run", function()
    local source = [[
      local a = gpu.zeros(1)
      gpu.cuda("__global__ void five(float *a) { *a = 5; }", "five", { "f32*" }):launch({ 1, block = 1 }, a)
      print(a[1])]]
    assert.matches("five is not run.*0.0\n", (run("$G --bundle raw.kernels --arch sm_90a:4 $S", source)))
    assert.equal("5.0\n", (served(source, nil, "raw")))
    assert.matches(
      "no kernel five",
      (attempt(HIDDEN .. "GPUTILE_BUNDLE=raw.kernels $G $S", source:gsub("5", "6"), nil))
    )
  end)

  it("keeps tuning's choice: the GPU's, or the cache's, or else the first config", function()
    local source = [[
      local tuned = gpu.autotune({ 1, 2 }, function(config, a)
        if config == 1 and gpu.device().name:find "CPU" == nil then error "unsuitable" end
        mark:launch(config, a)
      end, { compare = false })
      local a = gpu.zeros(N or 4)
      tuned(a)
      print(a[2])]]
    local absent = "STANDIN_DEVICES=0 $G --bundle %s.kernels --arch sm_90a:3 $S 2>/dev/null"
    local line = absent:format "first" .. " && $G --bundle real.kernels $S 2>/dev/null && " .. absent:format "cached"
    assert.equal("0.0\n7.0\n7.0\n", (run(line, source)))
    for _, name in ipairs { "real", "cached" } do
      local output, calls = served("N = 50 " .. source, { STANDIN_MULTIPROCESSORS = 5 }, name)
      assert.same({ "7.0\n", 1 }, { output, calls.cuLaunchKernelEx })
    end
  end)

  it("serves products and attention of other sizes, on a GPU with other multiprocessors", function()
    local source = [[
      local function filled(rows, columns, f)
        local t = {}
        for i = 1, rows do
          t[i] = {}
          for j = 1, columns do t[i][j] = f(i, j) end
        end
        return gpu.array(t, { dtype = "f16", device = "cpu" }):to(gpu.device())
      end
      for _, m in ipairs(SIZES) do
        local a, b = filled(m, 128, function(i) return i % 5 end), filled(128, 64, function(_, j) return j % 3 end)
        local c = gpu.matmul(a, b)
        for i, row in ipairs(c:totable()) do
          for j, x in ipairs(row) do assert(x == 128 * (i % 5) * (j % 3)) end
        end
        -- All keys are alike, so a query gets the mean of the values up to its own.
        local q, v = filled(m, 64, function() return 0 end), filled(m, 64, function(i) return i end)
        q, v = q:reshape { 1, 1, m, 64 }, v:reshape { 1, 1, m, 64 }
        for i, row in ipairs(gpu.attention(q, q, v, { causal = true })[1][1]:totable()) do
          assert(math.abs(row[64] - (i + 1) / 2) < 0.2)
        end
      end
      print(gpu.device().multiprocessors)]]
    run("$G --bundle library.kernels --arch sm_90a $S", "SIZES = { 100 } " .. source, { STANDIN_DEVICES = 0 })
    assert.equal("3\n", (served("SIZES = { 2, 37, 270 } " .. source, nil, "library")))
  end)

  it("serves a second back end", function()
    local toy = ("GPUTILE_DEVICE=toy:0 LUA_CPATH='%s/build/toy/?.so' ${LUA:-lua5.4} -l gpu $S"):format(shell.root)
    local line = "GPUTILE_RECORD=toy.kernels "
      .. toy
      .. " && GPUTILE_CACHE=/dev/null GPUTILE_BUNDLE=toy.kernels "
      .. toy
    local output = run(line, 'print(sum(256), gpu.info():match "%d+ built")')
    assert.matches("^512.0\t1 built\n.*toy_1:1\n512.0\t0 built\n$", output)
  end)
end)
