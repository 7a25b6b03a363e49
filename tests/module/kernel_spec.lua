local gpu = require "gpu"
local refuses = require "module.mistakes"
local support = require "support"

local count_blocks = gpu.kernel(function(out, step) out[gpu.bid(3)][gpu.bid(2)]:atomic_add(gpu.bid(1), step) end)

local double = gpu.kernel(function(from, to)
  local i = gpu.bid(1)
  to:store(i, from:load(i, 256) * 2)
end)

support.each_device("a launch", function(device)
  it("runs each block of its grid once", function()
    local out = gpu.zeros({ 2, 2, 3 }, "i32")
    count_blocks:launch({ 3, 2, 2 }, out, 1)
    count_blocks:launch({ 2.0, 1, 2, warps = 1, stages = 2 }, out, 10)
    count_blocks:launch({ 3, 0, 2 }, out, 100)
    count_blocks:launch(0, out, 100)
    assert.same({ { { 11, 11, 1 }, { 1, 1, 1 } }, { { 11, 11, 1 }, { 1, 1, 1 } } }, out:totable())
  end)

  it("runs where its arrays are, and may outlive them", function()
    local from, to = gpu.full(1000, 3), gpu.zeros(1000)
    gpu.use "cpu"
    double:launch(4, from, to)
    from:free()
    gpu.zeros(1000, { device = device })
    assert.equal(string.pack("f", 6):rep(1000), to:tobytes())
    refuses(function() double:launch(4, from, to) end, "freed")
  end)

  it("allocates nothing", function()
    local from, to, grid = gpu.zeros(1000), gpu.zeros(1000), { 4 }
    local function kilobytes_after_launching()
      for _ = 1, 10 do
        double:launch(grid, from, to)
      end
      return collectgarbage "count"
    end
    collectgarbage "stop"
    local before, after = kilobytes_after_launching(), kilobytes_after_launching()
    collectgarbage "restart"
    assert.equal(before, after)
  end)

  if device ~= "cpu" then
    it("refuses arrays on two devices", function()
      local from, to = gpu.zeros(4), gpu.zeros(4, { device = "cpu" })
      refuses(function() double:launch(1, from, to) end, "'from' is on " .. device, "'to' is on cpu", ":to(")
    end)
  end
end)

describe("a kernel", function()
  before_each(function() gpu.use "cpu" end)

  it("reads a read-only array, and never writes one", function()
    local threes, to = gpu.full(1, 3):broadcast(2), gpu.zeros(2)
    double:launch(1, threes, to)
    assert.same({ 6, 6 }, to:totable())
    refuses(function() double:launch(1, to, threes) end, "'to'", "read-only")
  end)

  it("names the right spelling", function()
    local a = gpu.zeros(4)
    refuses(function() double(a) end, "k:launch(grid, ...)")
    refuses(function() double.launch(1, a, a) end, "colon")
    refuses(function() double:launch(a, a) end, "grid", "gpu.array")
    refuses(function() double:launch(2.5, a, a) end, "2.5", "gpu.cdiv")
    refuses(function() double:launch(-1, a, a) end, "-1")
    refuses(function() double:launch({}, a, a) end, "one to three")
    refuses(function() double:launch({ 1, nil, 1 }, a, a) end, "nil")
    refuses(function() double:launch({ 1, 1, 1, 1 }, a, a) end, "one to three")
    refuses(function() double:launch({ 1, wraps = 4 }, a, a) end, "'wraps'", "warps=")
    refuses(function() double:launch({ 1, warps = 64 }, a, a) end, "1 to 32")
    refuses(function() double:launch({ 1 << 16, 1 << 15 }, a, a) end, "2^31 - 1")
    refuses(function() gpu.kernel(print) end, "written in Lua")
    refuses(function() gpu.kernel(refuses, { fastmath = true }) end, "'fastmath'", "fast_math")
  end)

  it("rounds warps up to a power of two", function()
    local a = gpu.zeros(4096)
    assert.equal(256, gpu.kernel(function() a:store(1, a:load(1, #a) + 1) end):compile({ "sm_80", warps = 6 }).threads)
  end)

  it("compiles for a GPU from arrays on the CPU", function()
    if gpu.info():find "NVRTC +none" then return pending "NVRTC is not installed" end
    local a = gpu.zeros(1024)
    local report = double:compile({ "sm_80", warps = 2 }, a, gpu.zeros(1024))
    assert.same({ 64, 0 }, { report.threads, report.spills })
    assert.matches("f32", report.ir)
    assert.matches("__global__", report.cuda)
    assert.equal("\127ELF", report.cubin:sub(1, 4))
    assert.is_true(report.seconds.own > 0 and report.seconds.nvrtc > 0)
    assert.equal(tonumber(report.log:match "Used (%d+) registers" or 0), report.registers)
    refuses(function() double:compile("hopper", a, a) end, "'hopper'", "sm_90a")
    refuses(function() double:compile(a, a) end, "architecture")
  end)
end)
