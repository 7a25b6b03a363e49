-- A short run of the fuzzer, with fixed seeds. `make fuzz` runs more.
local gpu = require "gpu"
local support = require "support"

describe("random functions of scalars", function()
  it("do in a kernel what they do in Lua", function()
    for seed = 1, 1000 do
      assert.is_nil(require "fuzz.scalars"(seed))
    end
  end)
end)

-- In a process of its own, since GPUTILE_CHECK is read once.
local function expect_agreement(command)
  local pipe <close> = assert(io.popen(command:gsub("run", "${LUA:-lua5.4} tests/fuzz/run.lua") .. " 2>&1"))
  local output = pipe:read "a"
  assert.matches("^%d+ agreed, 0 failed.*; right: %d+", output)
end

describe("against plain Lua,", function()
  it("random numbers keep their values", function() expect_agreement "GPUTILE_DEVICE=cpu run numbers 1 1500" end)

  it("padding and stray indices are errors just where they matter", function()
    expect_agreement "GPUTILE_DEVICE=cpu run edges 1 80"
    expect_agreement "GPUTILE_DEVICE=cpu GPUTILE_CHECK=1 run edges 81 40"
  end)
end)

describe("the shrinker", function()
  it("keeps only what a failure needs", function()
    local source = [[
local a = input("f32", { 4 }, 1)
local b = output("f32", { 4 }, 2)
local c = output("f32", { 4 }, 3)
gpu.kernel(function(one)
  local v1 = a:load(1, 4) -- f32 { 4 }
  for k = 1, 3 do
    local v2 = v1:flip(1) -- f32 { 4 }
    b:store(1, v2)
  end
  c:store(1, v1)
end):launch({ 1, warps = 2 }, 1)
]]
    local smallest = [[
local b = output("f32", { 4 }, 2)
gpu.kernel(function(one)
  local v1 = (gpu.arange(4) % 5):reshape { 4 }:astype "f32"
    local v2 = v1:flip(1) -- f32 { 4 }
    b:store(1, v2)
end):launch({ 1 }, 1)
]]
    assert.equal(smallest, require "fuzz.shrink"(source, function(text) return text:find "flip" end))
  end)
end)

support.each_gpu("random kernels of tiles", function(device)
  it("agree with the CPU, and with plain Lua", function()
    if device ~= (support.only or gpu.devices()[1].id) then return pending "only the first GPU is fuzzed" end
    local count = gpu.device().name:find "^llvmpipe" and 24 or 58 -- which compiles slowly
    local pipe <close> = assert(io.popen(("${LUA:-lua5.4} tests/fuzz/run.lua tiles 1 %d 2>&1"):format(count)))
    local output = pipe:read "a"
    assert.is_true(tonumber(output:match "^(%d+) agreed, 0 failed" or 0) >= count - 3, output)
    expect_agreement "run edges 121 4"
    expect_agreement "run numbers 1501 6"
  end)
end)
