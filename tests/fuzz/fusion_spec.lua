-- A short run of the fuzzer's array programs, with fixed seeds, and the parts that decide what counts as a failure.
local gpu = require "gpu"
local judge = require "fuzz.fusion.judge"
local support = require "support"

local function expect_agreement(device, first, count)
  local command = "GPUTILE_DEVICE=%s ${LUA:-lua5.4} tests/fuzz/run.lua fusion %d %d 2>&1"
  local pipe <close> = assert(io.popen(command:format(device, first, count)))
  assert.equal(count .. " agreed, 0 failed\n", pipe:read "a")
end

describe("random array programs", function()
  it("do fused what they do unfused", function() expect_agreement("cpu", 1, 300) end)
end)

support.each_gpu("random array programs", function(device)
  it("do fused what they do unfused on the CPU", function() expect_agreement(device, 301, 12) end)
end)

describe("the judge of array programs", function()
  -- The program's `fault` is 0 in a plain run.
  local function verdict(body, fault)
    local source = "local function f(a1)\n  local fault = fuse == gpu.fuse and %s or 0\n%s\nend\n%s\n"
    local device = gpu.device().id
    finally(function() gpu.use(device) end)
    return judge(source:format(fault, body, 'call(f, input("f32", { 3, 5 }, 1))'), "cpu")
  end

  it("allows an inexact result a little, and an exact one nothing", function()
    assert.is_nil(verdict("  r1 = a1:tanh() + fault\n  return r1", 1e-6))
    assert.matches("^wrong: result 1", verdict("  r1 = a1:tanh() + fault\n  return r1", 1e-3))
    assert.matches("^wrong: result 1", verdict("  v1 = a1 + fault\n  return v1", 1e-6))
  end)

  it("sees inputs, errors, random numbers and shared memory", function()
    assert.matches("^wrong: input 1", verdict("  a1[2][2] = fault", 9))
    assert.matches("^error: ", verdict("  assert(fault == 0)", 1))
    assert.matches("^wrong: the next random", verdict("  if fault > 0 then gpu.rand(4) end", 1))
    assert.matches("^wrong: input 1, once", verdict("  return fault > 0 and a1 or a1:clone()", 1))
  end)

  it(
    "refuses a program whose exact values are not",
    function() assert.matches("^invalid", verdict("  v1 = a1 / 7\n  return v1", 0)) end
  )
end)

describe("the shrinker of array programs", function()
  it("keeps only what a failure needs", function()
    local source = [[
local function f(a1, n2, a3)
  v4 = a1 * n2
  for _ = 1, 3 do
    v5 = v4:cumsum(1)
  end
  v6 = v5 + a3
  return a3, v6
end
call(f, input("f16", { 70, 2 }, 0), 2, input("f16", { 2 }, 1))
twice(f, input("f16", { 71, 2 }, 0):flip(-1), 3, input("f16", { 2 }, 1))
]]
    local smallest = [[
local function f(a1)
    v5 = a1:cumsum(1)
  return
end
call(f, input("f32", { 4, 2 }, 0))
]]
    local function fails(text)
      return text:find "v5 = %w+:cumsum" and text:find "input" and (text:find "v4 =" or not text:find "v4")
    end
    assert.equal(smallest, require "fuzz.fusion.shrink"(source, fails))
  end)
end)
