local gpu = require "gpu"
local refuses = require "module.mistakes"
local script = require "runtime.script"
local support = require "support"

describe("devices", function()
  local devices = gpu.devices()

  it("are listed with the CPU last", function()
    assert.equal("cpu", devices[#devices].id)
    for _, device in ipairs(devices) do
      gpu.use(device.id)
      assert.same(device, gpu.device())
      assert.is_true(#device.name > 0 and device.memory > 0 and device.multiprocessors > 0)
      assert.truthy(gpu.info():find(device.id, 1, true))
    end
  end)

  it("default to GPUTILE_DEVICE, else the first", function()
    assert.equal(devices[1].id .. "\n", (script("-u GPUTILE_DEVICE", "print(gpu.zeros(1).device)")))
    assert.equal("cpu\n", (script("GPUTILE_DEVICE=cpu", "print(gpu.zeros(1).device)")))
    assert.matches(
      "stdin:1: GPUTILE_DEVICE: 'gpu' is not a device",
      (select(2, script("GPUTILE_DEVICE=gpu", "gpu.zeros(1)")))
    )
  end)

  it("that are not there are refused", function()
    gpu.use "cpu"
    refuses(function() gpu.use "cuda:99" end, "'cuda:99'")
    refuses(function() gpu.use(0) end, '"cuda:0"')
    assert.equal("cpu", gpu.device().id)
  end)

  it("are not touched by loading the module, nor by work on the CPU", function()
    local source = "gpu.use 'cpu'; gpu.rand(9):totable(); gpu.sync(); print(io.open('/proc/self/maps'):read 'a')"
    local maps = script("", source)
    assert.matches("gpu%.so", maps)
    assert.not_matches("libcuda", maps)
    assert.not_matches("libnvrtc", maps)
  end)
end)

support.each_device("gpu.time", function()
  it("runs the function several times and gives seconds", function()
    local a, runs = gpu.empty(1000), 0
    local seconds = gpu.time(function()
      runs = runs + 1
      a:fill(runs)
    end)
    assert.is_true(runs >= 5 and seconds > 0)
    assert.equal(runs, a[1000])
  end)

  it("passes an error on", function()
    assert.same({ false, "inside" }, { pcall(gpu.time, function() error("inside", 0) end) })
    refuses(function() gpu.time(1) end, "function")
  end)
end)

support.each_device("memory", function()
  local MEBIBYTE = 1 << 20

  it("is counted", function()
    collectgarbage()
    local before = gpu.memory().used
    local a = gpu.empty(MEBIBYTE, "u8")
    local memory = gpu.memory()
    assert.equal(before + MEBIBYTE, memory.used)
    assert.is_true(memory.peak >= memory.used and memory.reserved >= memory.used)
    a:free()
    assert.equal(before, gpu.memory().used)
  end)

  it("of dropped arrays is collected though Lua's heap is still", function()
    collectgarbage()
    local before, most = gpu.memory().used, 0
    for _ = 1, 200 do
      gpu.empty(50 * MEBIBYTE, "u8")
      most = math.max(most, gpu.memory().used - before)
    end
    assert.is_true(most <= 1000 * MEBIBYTE)
  end)

  it("that cannot be had is an error, and no more", function()
    refuses(function() gpu.empty(1 << 46) end, "not enough memory on " .. gpu.device().id)
    assert.same({ 1, 1 }, gpu.ones(2):totable())
  end)
end)
