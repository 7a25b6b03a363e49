-- Faults that the fuzzer found, cut down.
local gpu = require "gpu"
local support = require "support"

local function run(f, grid, ...)
  gpu.kernel(f):launch(grid, ...)
  gpu.sync()
end

support.each_device("what the fuzzer found:", function()
  it("indices from arange meet padding in tiles of one element too", function()
    local a, out = gpu.array({ 5, 6, 7 }, "i32"), gpu.zeros(3, "i32")
    run(function()
      local i = gpu.arange(1) + (gpu.bid(1) - 1)
      out[i] = a[i + 1] - a[i]
    end, 4)
    assert.same({ 1, 1, -7 }, out:totable())
  end)

  it("a branch may follow at once on a choice between booleans", function()
    local x = gpu.array({ 1, 0, 0, 5 }, "i32")
    run(function()
      if gpu.where(x[1] > 0, x[2] > 0, x[3] > 0) then x[4] = 9 end
    end, 1)
    assert.equal(5, x[4])
  end)

  it("a tile that repeats one stray index is still an error", function()
    local a, out = gpu.ones(4), gpu.zeros(4)
    local function repeated() out:store(1, a[gpu.full(4, gpu.bid(1) - 1, "i32")]) end
    assert.error_matches(function() run(repeated, 1) end, "index 0 .* count from 1")
  end)

  it("padding that leaves a mean as it is raises nothing", function()
    local function mean(a, out) out[1] = (a:load(1, 4) + 2):mean() end
    for _, dtype in ipairs { "i32", "f32" } do
      local out = gpu.zeros(1)
      run(mean, 1, gpu.array({ -1, 0, 1 }, dtype), out)
      assert.equal(2, out[1])
      assert.error_matches(function() run(mean, 1, gpu.array({ 1, 0, 1 }, dtype), out) end, "padding")
    end
  end)

  it("errors may leave a loop of products unreachable", function()
    local function contradicts(one, x, b)
      local job = gpu.bid(1)
      if #x >= 40 * one then error("job " .. job .. " has too many") end
      if #x < 40 * one then error("job " .. job .. " has too few") end
      local sums = gpu.full({ 56, 112 }, 2, "f32")
      for k = 1, (job + 2) % 7 do
        local a = (gpu.arange(56 * 64) % 5):reshape({ 56, 64 }):astype "f16"
        sums = sums + gpu.matmul(a, b:load({ k, job }, { 64, 112 }, { pad = 4 }))
        if sums:eq(0.5 * one):any() then error("job " .. job) end
      end
    end
    assert.error_matches(function() run(contradicts, 3, 1, gpu.ones(40), gpu.ones({ 380, 336 }, "f16")) end, "too many")
  end)
end)
