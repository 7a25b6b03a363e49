-- What only Vulkan's back end has: its memory, its batches, its limits and its failures.
local gpu = require "gpu"
local grid = require("tile.harness").grid
local script = require "runtime.script"
local shell = require "cli.shell"
local support = require "support"

local function each_vulkan(title, body)
  support.each_gpu(title, function(device)
    if device:find "^vulkan" then body(device) end
  end)
end

local function run(device, environment, source)
  local out, err, status = script(("GPUTILE_DEVICE=%s %s"):format(device, environment), source)
  assert.equal(0, status, out .. err)
  return out, err
end

-- The least that the device in use can pose as.
local function least_arch()
  local arch = gpu.device().arch
  return arch:match "^vk%d+_" .. (arch:find "c" and "16_c" or "16")
end

each_vulkan("Vulkan's work", function(device)
  local path = shell.scratch()

  it("keeps arrays apart while their memory is split, joined and used again", function()
    math.randomseed(1)
    local held = {}
    for step = 1, 600 do
      local place = math.random(40)
      if held[place] then
        local bytes = held[place].array:tobytes()
        assert.is_true(bytes == string.char(held[place].byte):rep(#bytes))
        held[place].array:free()
      end
      held[place] = { byte = step % 256, array = gpu.full(math.random(1 << math.random(21)), step % 256, "u8") }
    end
    for _, one in pairs(held) do
      one.array:free()
    end
    local reserved = gpu.memory().reserved
    gpu.empty(20 << 20, "u8"):free()
    assert.equal(reserved, gpu.memory().reserved)
  end)

  it("fills any stretch of bytes, also in a graph", function()
    for first = 1, 5 do
      for last = first, 12 do
        local a = gpu.zeros(12, "u8")
        gpu.capture(function() a:slice(1, first, last):fill(9):fill(7) end):launch()
        assert.same(grid({ 12 }, function(i) return i >= first and i <= last and 7 or 0 end), a:totable())
      end
    end
  end)

  it("copies more than it can stage at once", function()
    local bytes = ("0123456789abcdefg"):rep(2200000)
    local a <close> = gpu.frombytes(bytes, #bytes, "u8")
    assert.is_true(a:tobytes() == bytes)
  end)

  it("stays in order across many batches", function()
    local a, step = gpu.ones(1, "i64"), gpu.kernel(function(x, i) x[1] = (x[1] * 3 + i) % 1000003 end)
    local expected = 1
    for i = 1, 1000 do
      step:launch(1, a, i)
      expected = (expected * 3 + i) % 1000003
    end
    assert.equal(expected, a[1])
  end)

  it("takes more blocks than one axis of a dispatch holds", function()
    local BLOCKS = 2 * 65535 + 7
    local a <close> = gpu.zeros(BLOCKS + 1, "i32")
    gpu.kernel(function(x) x[gpu.bid(1)] = x[gpu.bid(1)] + gpu.bid(1) end):launch(BLOCKS, a)
    assert.same(grid({ BLOCKS + 1 }, function(i) return i % (BLOCKS + 1) end), a:totable())
  end)

  it("takes more parameters than the push constants hold, also in a graph", function()
    local kernel = gpu.kernel(function(out, arrays, gl)
      for i, array in ipairs(arrays) do
        gl = gl + i * array[2]
      end
      if gl < 0 then error "negative" end
      out[1] = gl
    end)
    local arrays, out = grid({ 40 }, function(i) return gpu.array { 0, i } end), gpu.zeros { 2, 1 }
    local graph = gpu.capture(function()
      kernel:launch(1, out[1], arrays, 1)
      kernel:launch(1, out[2], arrays, 2)
    end)
    graph:launch()
    assert.same({ { 40 * 41 * 81 / 6 + 1 }, { 40 * 41 * 81 / 6 + 2 } }, out:totable())
  end)

  it("scans long lines in order, with no block waiting for another", function()
    local LENGTH = 20000
    local function factor(i) return i % 5 * 2 + 1 end
    local a = gpu.array(grid({ LENGTH }, factor), "i64")
    local _, got = gpu.scan({ a, a }, 1, function(m, c, n, d) return m * n, c * n + d end, { 1, 0 })
    local total = 0
    local function expected(i)
      total = total * factor(i) + factor(i)
      return total
    end
    assert.same(grid({ LENGTH }, expected), got:totable())
    assert.is_false(gpu.device().capabilities.progress)
  end)

  it("indexes by the remainder of a sum", function()
    local kernel = gpu.kernel(function(a, out)
      local x, y = gpu.bid(1), gpu.bid(2)
      local job = x + gpu.num_blocks(1) * (y - 1)
      out[job]:store(1, a:load(job % 2 + 1, 3) + a:load((job & 1) + 1, 3) + a:load(job % 3 + 1, 3))
    end)
    local out = gpu.zeros { 6, 3 }
    kernel:launch({ 3, 2 }, gpu.arange(9):astype "f32", out)
    assert.same(grid({ 6, 3 }, function(job, i) return job % 2 * 6 + job % 3 * 3 + 3 * i end), out:totable())
  end)

  it("reads nothing where a load or a loop comes to no element", function()
    local out = gpu.zeros(2)
    local kernel = gpu.kernel(function(a, empty, far)
      out[1] = a:load_at(far, 1, { pad = 5 }):sum()
      for k = 1, #empty do
        out[2] = out[2] + empty[k]
      end
    end)
    kernel:launch(1, gpu.ones(4), gpu.empty(0), 1 << 40)
    assert.same({ 5, 0 }, out:totable())
  end)

  it("converts Lua's numbers without f64, and names it where it is needed", function()
    local out = run(
      device,
      "GPUTILE_VULKAN_ARCH=" .. least_arch(),
      [[
      local numbers = { 0.1, -1 / 3, 1e-40, 1 + 2 ^ -24, 1 + 3 * 2 ^ -24, 2 ^ -150, 1.5 * 2 ^ -150, 1e300, -0.0, 1 / 0 }
      local narrow = gpu.array(numbers, "f64"):astype "f32"
      local wide = narrow:astype("f64"):totable()
      for i, x in ipairs(numbers) do
        local rounded = x == 1e300 and 1 / 0 or string.unpack("f", string.pack("f", x))
        assert(string.pack("fd", narrow[i], wide[i]) == string.pack("fd", rounded, rounded), x)
      end
      local a = gpu.array { 1, 2 }
      gpu.kernel(function(x, scale) print(x:load(1, 2) * scale) x:atomic_add(1, 2) end):launch(1, a, 0.25)
      print((a * 1.5):sum(), pcall(gpu.sin, gpu.ones(2, "f64")))]]
    )
    assert.matches("^{0.25, 0.5}\n7.5\tfalse\t.*this device has no f64, which 'sin' needs here", out)
  end)

  it(
    "does the arithmetic of f64 on its bits where it has none",
    function()
      assert.equal("", (run(device, "GPUTILE_VULKAN_ARCH=" .. least_arch(), shell.read "tests/vulkan/soft_f64.lua")))
    end
  )

  it("is the default of a script that records or tries a bundle for its architecture", function()
    local bundle, source = path "asked.kernels", "print(gpu.device().id, (gpu.ones(3) * 2)[1])"
    local function as_absent(setting, text)
      return script(("GPUTILE_DEVICE= GPUTILE_BUNDLE_ARCH=vk64_32 %s=%s"):format(setting, bundle), text)
    end
    assert.equal("vulkan:0\t2.0\n", (as_absent("GPUTILE_RECORD", source)))
    assert.matches("the bundle has no kernel", (select(2, as_absent("GPUTILE_BUNDLE", "print(gpu.ones(3):exp())"))))
  end)

  it("runs from a bundle for a lesser device, without shaderc", function()
    local source, bundle = "print((gpu.arange(100):astype 'f32' / 4):sqrt()[100])", path "kernels"
    local arch = least_arch()
    assert.equal("5.0\n", (run("vulkan:0", ("GPUTILE_RECORD=%s GPUTILE_BUNDLE_ARCH=%s"):format(bundle, arch), source)))
    assert.equal("5.0\n", (run(device, "GPUTILE_SHADERC=/nowhere GPUTILE_BUNDLE=" .. bundle, source)))
  end)

  it("takes no architecture that leaves out what a CPU's kernels need", function()
    local arch = gpu.device().arch
    local out = run("cpu", "GPUTILE_VULKAN_ARCH=" .. arch:gsub("c", ""), ("print(pcall(gpu.use, %q))"):format(device))
    assert.matches(arch:find "c" and "^false.*keep the letter c" or "^true", out)
  end)

  it("fetches a product's operands ahead, with room for only one step of them", function()
    local kernel = gpu.kernel(function(a, b, c)
      local sums = gpu.zeros { 128, 256 }
      for k = 1, gpu.cdiv(#b, 64) do
        sums = gpu.mma(a:load({ 1, k }, { 128, 64 }), b:load({ k, 1 }, { 64, 256 }), sums)
      end
      c:store({ 1, 1 }, sums)
    end)
    local x = gpu.zeros({ 256, 256 }, "f16")
    local report, ahead = kernel:compile("vk32_48_m", x, x, x:clone()), 0
    for _, remark in ipairs(report.remarks) do
      ahead = ahead + (remark.text:find "relay, in 2 stages" and 1 or 0)
    end
    assert.same({ 48 << 10, 2 }, { report.shared, ahead })
  end)

  it("orders an array's accesses at a barrier only if the kernel needs that", function()
    local function barriers(f) return gpu.kernel(f):compile("vk32_32", gpu.zeros(512)).glsl:match "void main.*" end
    local through_array = barriers(function(x)
      x:store(1, gpu.arange(256))
      x:store(2, x:load_at(2, 256))
    end)
    assert.matches("sync_block", through_array)
    local through_shared = barriers(function(x) x[1] = gpu.arange(1024):astype("f32"):sin():sum() end)
    assert.matches("sync_shared", through_shared)
    assert.is_nil(through_shared:find "sync_block")
  end)

  it("lets a forked child exit with its output and status, and carries on", function()
    local library = path "fork.so"
    shell.output("cc -shared -fPIC $(tools/lua cflags) tests/cpu/fork.c -o " .. library)
    local source = [[
      assert(gpu.ones(4)[4] == 1)
      local status = package.loadlib(os.getenv "LIBRARY", "fork_and_wait")()
      if not status then io.write "child " os.exit(3) end
      print(status >> 8, (gpu.ones(4) * 5)[4])]]
    assert.equal("child 3\t5.0\n", (run(device, "LIBRARY=" .. library, source)))
  end)

  it("compiles for a device that is not there", function()
    local kernel = gpu.kernel(
      function(x) x:store({ 1, 1 }, gpu.matmul(x:load({ 1, 1 }, { 32, 32 }), x:load({ 2, 2 }, { 32, 32 }))) end
    )
    for arch, on_cores in pairs { vk64_64_dsa = false, vk16_48 = false, vk32_48_dawm = true } do
      local report = kernel:compile(arch, gpu.zeros({ 64, 64 }, "f16"))
      assert.equal(0x07230203, (string.unpack("I4", report.spirv)))
      assert.equal(on_cores, report.spvasm:find "OpCooperativeMatrixMulAddKHR" ~= nil)
    end
    assert.error_matches(function() kernel:compile("vk16_48_m", gpu.zeros { 64, 64 }) end, "is not an architecture")
  end)
end)

each_vulkan("Vulkan's failures", function(device)
  local path = shell.scratch()

  local function faulty(fault, source)
    local loader = shell.output("cc -print-file-name=libvulkan.so.1"):match "[^\n]+"
    assert(os.execute(("cc -shared -fPIC -o %s tests/vulkan/faulty.c -ldl"):format(path "libvulkan.so.1")))
    os.remove(path "lost")
    local format = "FAULT=%s FAULT_FILE=%s LOADER=%s LD_LIBRARY_PATH=%s:$LD_LIBRARY_PATH"
    return run(device, format:format(fault, path "lost", loader, path ""), source)
  end

  local function on_lavapipe(title, body)
    it(title, function()
      if not gpu.device().name:find "^llvmpipe" then return pending "only lavapipe is made to fail" end
      body()
    end)
  end

  on_lavapipe("list a card and say how to choose it, but leave software out", function()
    local source = 'for _, one in ipairs(gpu.devices()) do io.write(one.id, " ") end print(gpu.info())'
    assert.matches("^cpu vulkan:0 [^\n]*, in software\n", (run(device, "", source)))
    local out = faulty("card", source)
    assert.matches("^vulkan:0 cpu ", out)
    assert.matches("Vulkan   is never the default: set GPUTILE_DEVICE=vulkan:0", out, 1, true)
  end)

  on_lavapipe("name what is missing", function()
    assert.matches(
      "not available: vulkan:0 %(llvmpipe.*%) lacks Vulkan 1.3",
      (faulty("old", "print(pcall(gpu.zeros, 1))"))
    )
    local source = "print(pcall(gpu.exp, gpu.zeros(1)))"
    assert.matches("are compiled by shaderc: install it", (run(device, "GPUTILE_SHADERC=/nowhere", source)))
    source = "print(pcall(gpu.zeros, 1))"
    assert.matches("no driver for Vulkan is installed", (run(device, "VK_DRIVER_FILES=/nowhere", source)))
  end)

  on_lavapipe("refuse an array past the limit, and one that memory has no room for", function()
    assert.error_matches(function() gpu.empty(3 << 30, "u8") end, "an array on vulkan:0 can take at most 2048 MiB")
    local out = faulty(
      "small",
      [[
      local kept = gpu.full(10, 3)
      gpu.empty(40 << 20, "u8"):free()
      local large = gpu.empty(50 << 20, "u8")
      print(pcall(gpu.empty, 40 << 20, "u8"))
      print(kept[10], #large)]]
    )
    assert.matches("^false\t.*not enough memory on vulkan:0 for 40.0 MiB.*\n3.0\t52428800\n$", out)
  end)

  for _, fault in ipairs { "submit", "wait" } do
    on_lavapipe(("report a device that is lost at a %s, and the CPU carries on"):format(fault), function()
      local out = faulty(
        fault,
        [[
        local a = gpu.ones(4)
        local graph = gpu.capture(function() a:fill(2):fill(3) end)
        gpu.sync()
        io.open(os.getenv "FAULT_FILE", "w"):close()
        print(pcall(function() return graph:launch(), a[1] end))
        print(pcall(gpu.zeros, 1))
        gpu.use "cpu"
        gpu.sync()
        print(gpu.ones(4):sum())]]
      )
      assert.matches("vulkan:0 failed while [%a ]+: VK_ERROR_DEVICE_LOST.*\n.*vulkan:0 was lost earlier.*\n4.0\n$", out)
    end)
  end
end)
