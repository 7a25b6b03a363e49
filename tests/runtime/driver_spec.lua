-- What only a driver that can be told to misbehave shows.
local support = require "support"

local function run(source, environment)
  local command = "env -u GPUTILE_DEVICE build/gputile -e " .. support.quote(source)
  local output, succeeded, calls = support.on_standin(command, environment)
  assert.is_true(succeeded, output)
  return output, calls
end

describe("the runtime", function()
  local WHERE = "print(gpu.zeros(1).device, gpu.zeros(1).device)"

  it(
    "takes the CPU quietly when the driver has no GPU",
    function() assert.equal("cpu\tcpu\n", (run(WHERE, { STANDIN_DEVICES = 0 }))) end
  )

  it("says once why a GPU is unusable", function()
    for reason, environment in pairs {
      ["sm_75 or later"] = { STANDIN_CAPABILITY = "6.1" },
      ["did not start"] = { STANDIN_FAIL = "cuInit:1:999" },
    } do
      local output = run(WHERE, environment)
      assert.matches("cpu\tcpu\n", output)
      assert.equal(1, select(2, output:gsub(reason, "")), output)
    end
  end)

  it("makes no context to list devices", function()
    local _, calls = run "gpu.devices(); gpu.device(); gpu.memory(); gpu.sync(); gpu.info()"
    assert.equal(1, calls.cuInit)
    assert.is_nil(calls.cuDevicePrimaryCtxRetain)
  end)

  it("compiles nothing to make, fill, copy and read contiguous arrays", function()
    local _, calls = run "print(gpu.ones({ 2, 3 }):clone():transpose(), gpu.arange(5):to('cpu'))"
    assert.is_nil(calls.nvrtcCompileProgram)
  end)

  it("collects garbage when the device is full, and tries again", function()
    local source = [[
      collectgarbage "stop"
      for _ = 1, 20 do gpu.empty(3 << 20, "u8") end
      local kept = gpu.empty(6 << 20, "u8")
      print(pcall(gpu.empty, 6 << 20, "u8"))
      kept:free()
      print(gpu.ones(6 << 20, "u8")[1])]]
    assert.matches(
      "^false\t.*not enough memory on cuda:0 for 6.0 MiB.*\n1\n$",
      (run(source, { STANDIN_MEMORY = 10 << 20 }))
    )
    assert.equal("1.0\n", (run("print(gpu.ones(1)[1])", { STANDIN_FAIL = "cuMemAllocFromPoolAsync:1" })))
  end)

  it("names a fault, and closes cleanly after it", function()
    local output = run("local a = gpu.ones(1); print(pcall(gpu.sync))", { STANDIN_FAIL = "cuStreamSynchronize:1:700" })
    assert.matches("cuda:0 failed .*CUDA_ERROR_ILLEGAL_ADDRESS.*restarts", output)
  end)

  it("gives a device up after just those errors that CUDA says end a context", function()
    local source = "local a = gpu.ones(1); print(pcall(gpu.sync))"
    for code, lost in pairs { [226] = true, [721] = true, [810] = true, [911] = true, [701] = false, [712] = false } do
      local output = run(source, { STANDIN_FAIL = "cuStreamSynchronize:1:" .. code })
      assert.matches("^false\t.*cuda:0 failed", output)
      assert.equal(lost, output:find "the device is lost" ~= nil, output)
    end
  end)

  local INCREMENT = "local k = gpu.kernel(function(a) a:store(1, a:load(1, 64) + 1) end)\n"

  it("makes two driver calls for a launch, and keeps its code for a new length", function()
    local function calls_for(launches)
      local source = INCREMENT .. "local a = gpu.zeros(4096); for n = 1, %d do k:launch(1, a:slice(1, 1, 64 * n)) end"
      return select(2, run(source:format(launches)))
    end
    local few, many = calls_for(1), calls_for(51)
    few.cuLaunchKernelEx, few.cuCtxGetCurrent = few.cuLaunchKernelEx + 50, few.cuCtxGetCurrent + 50
    assert.same(few, many)
    assert.equal(many.cuModuleLoadData, many.cuModuleUnload)
    assert.equal(many.cuMemAllocFromPoolAsync, many.cuMemFreeAsync)
  end)

  it("copies between two GPUs directly if they are peers, in order with the work of both", function()
    local source = [[
      local a, b = gpu.zeros(4), gpu.zeros(4, { device = "cuda:1" })
      gpu.stream "cuda:0":run(a.fill, a, 1)
      gpu.stream "cuda:1":run(b.fill, b, 9)
      b:copy(a)
      a:fill(2)
      local back = b:to "cuda:0"
      b:free()
      print(a[1], back[4], a:to("cuda:1")[2])]]
    for _, case in ipairs { { "STANDIN_POOLS", 1, 3 }, { "STANDIN_POOLS", 0, 3 }, { "STANDIN_PEERS", 0 } } do
      local output, calls = run(source, { STANDIN_DEVICES = 2, [case[1]] = case[2] })
      assert.same({ "2.0\t1.0\t2.0\n", 2, case[3] }, { output, calls.cuDeviceCanAccessPeer, calls.cuMemcpyPeerAsync })
      assert.equal(case[3] and 3 or 6, calls.cuMemcpyDtoHAsync)
    end
  end)

  it("recovers from a kernel that failed to load, and works on two GPUs", function()
    local source = INCREMENT
      .. [[
      local a = gpu.zeros(2)
      assert(not pcall(k.launch, k, 1, a))
      k:launch(1, a)
      local b = a:to "cuda:1"
      k:launch(1, b)
      k:launch(1, a:copy(b))
      print(a[2], b[2], b.device)]]
    assert.equal("3.0\t2.0\tcuda:1\n", (run(source, { STANDIN_DEVICES = 2, STANDIN_FAIL = "cuModuleLoadData:1" })))
  end)
end)
