-- A second back end, toy.c, beside the stand-in's CUDA.
local support = require "support"

local PRELUDE = [[
  local increment = gpu.kernel(function(a) a:store(1, a:load(1, 4) + 1) end)
  local function count(what) return tonumber(gpu.info():match("(%d+) " .. what)) end
]]

local function command(source)
  return "env -u GPUTILE_DEVICE LUA_CPATH='build/toy/?.so' ${LUA:-lua5.4} -W -l gpu -e "
    .. support.quote(PRELUDE .. source)
end

local function run(source, environment)
  local output, succeeded, calls = support.on_standin(command(source), environment)
  assert.is_true(succeeded, output)
  return output, calls
end

describe("a second back end", function()
  it("is listed in the table's order, and is not the default", function()
    local source = [[
      gpu.device "toy:1"
      for _, device in ipairs(gpu.devices()) do io.write(device.id, " ") end
      print(gpu.device().id)]]
    assert.equal("cuda:0 toy:0 toy:1 toy:2 cpu cuda:0\n", (run(source)))
    assert.equal("toy:0 toy:1 toy:2 cpu cpu\n", (run(source, { STANDIN_DEVICES = 0 })))
  end)

  it("is named by the errors for a wrong device or architecture", function()
    local output = run [[
      print(pcall(gpu.use, "toys"))
      print(pcall(gpu.use, "toy:3"))
      print(pcall(increment.compile, increment, "toy_2", gpu.zeros(4)))]]
    assert.matches('"cuda:1", "toy:0", "toy:1" and so on\n.*the last GPU is "toy:2"\n.*"sm_90a"; or "toy_1"\n', output)
  end)

  for _, id in ipairs { "toy:0", "toy:2" } do
    it("runs arrays, streams, graphs and timing on " .. id .. " with no call to CUDA", function()
      local source = [[
        local a, b, stream = gpu.array { 1, 2, 3, 4 }, gpu.zeros(4), gpu.stream()
        stream:run(function() b:copy(a) end)
        local graph = gpu.capture(function() increment:launch(1, b); a:copy(b) end)
        graph:launch()
        graph:launch()
        print(a.device, a[4], (a * b):sum(), gpu.time(function() increment:launch(1, b) end) > 0)]]
      local output, calls = run(("gpu.use %q\n"):format(id) .. source)
      assert.equal(("%s\t6.0\t%.1f\ttrue\n"):format(id, 3 * 3 + 4 * 4 + 5 * 5 + 6 * 6), output)
      assert.same({}, calls)
    end)
  end

  it("has its binaries cached, and its code unloaded", function()
    local source = [[
      increment:launch(1, gpu.zeros(4, { device = "toy:0" }))
      increment:launch(1, gpu.zeros(4, { device = "toy:1" }))
      print(count "built", count "loaded")
      increment = nil
      for _ = 1, 3 do collectgarbage() end
      print(count "loaded")]]
    local output = support.on_standin(command(source) .. " && " .. command(source))
    assert.equal("1\t2\n0\n0\t2\n0\n", output)
  end)

  it("gives k:compile's results under its own names", function()
    local source = [[
      local made = increment:compile("toy_1", gpu.zeros(4))
      print(#made.toy_source > 0, made.toy_binary == made.toy_source, made.seconds.toy_compiler >= 0, made.cubin)]]
    assert.equal("true\ttrue\ttrue\tnil\n", (run(source)))
  end)

  it("is refused CUDA C", function()
    local output = run [[
      gpu.use "toy:0"
      local k = gpu.cuda("__global__ void f() {}", "f", {})
      print(pcall(k.launch, k, { 1, block = 1 }))
      print(pcall(k.compile, k, "toy_1"))]]
    assert.matches("only on a CUDA device, and this launch is on toy:0.*\n.*'toy_1' is not an architecture", output)
  end)

  it("shares CUDA's pinned memory in order", function()
    local source = [[
      local pinned, on_cuda = gpu.zeros(4, { pinned = true }), gpu.full(4, 7.0)
      local on_toy = gpu.zeros(4, { device = "toy:0" })
      pinned:copy(on_cuda)
      increment:launch(1, on_toy:copy(pinned))
      pinned:copy(on_toy)
      print(on_cuda:copy(pinned)[1], on_toy[1])]]
    assert.equal("8.0\t8.0\n", (run(source)))
  end)
end)

describe("a copy between two GPUs", function()
  it("is direct for peers alone, whatever the strides and dtypes", function()
    local source = [[
      local a = gpu.array({ { 1, 2 }, { 3, 4 } }, { device = "toy:0" })
      for _, id in ipairs { "toy:2", "cuda:0", "toy:1" } do
        local wide = gpu.zeros({ 2, 2 }, { dtype = "f64", device = id })
        print(a:to(id)[1][2], wide:copy(a:transpose())[1][2], count "direct")
      end]]
    assert.equal("2.0\t3.0\t0\n2.0\t3.0\t0\n2.0\t3.0\t2\n", (run(source)))
  end)

  -- Nothing runs before a read needs it, so each order of the two reads shows other missing waits.
  for _, reads in ipairs { "later(), copied()", "copied(), later()" } do
    it("comes between the earlier and later work of any stream, read as " .. reads, function()
      local source = [[
        local function at_once(_, f) return f() end
        local function on_a_stream(array, f) return gpu.stream(array.device):run(f) end
        for round, queue in ipairs { at_once, on_a_stream } do
          local a, b = gpu.zeros(4, { device = "toy:0" }), gpu.zeros(4, { device = "toy:1" })
          queue(a, function() a:fill(round) end)
          queue(b, function() b:fill(9) end)
          b:copy(a)
          local function later() assert(queue(a, function() return a:fill(-1)[1] end) == -1) end
          local function copied() print(queue(b, function() return b[1] end)) end
          local _ = %s
        end]]
      assert.equal("1.0\n2.0\n", (run(source:format(reads))))
    end)
  end

  it("reports the failure of the kernel that made its source", function()
    local source = [[
      local a = gpu.zeros(4, { device = "toy:0" })
      gpu.kernel(function(x) assert(x:load(1, 4):sum() > 0, "no good") end):launch(1, a)
      print(pcall(a.to, a, "toy:1"))]]
    assert.matches("^false\t.*no good", (run(source)))
  end)
end)
