local gpu = require "gpu"
local list = require("arrays.plain").list
local refuses = require "module.mistakes"
local support = require "support"
local unseen = require "runtime.unseen"

local function tuned(f, options) return gpu.autotune(unseen(4, 64), f, options) end

-- Right only if a row fits in a tile.
local first_tiles = gpu.kernel(function(x, out, T) out[gpu.bid(1)] = x[gpu.bid(1)]:load(1, T):sum() end)
local row_sums = gpu.kernel(function(x, out, T)
  local row, sum = x[gpu.bid(1)], gpu.zeros(T)
  for k = 1, gpu.cdiv(#row, T) do
    sum = sum + row:load(k, T, { pad = 0 })
  end
  out[gpu.bid(1)] = sum:sum():astype(out.dtype)
end)
local tile_sums = gpu.kernel(function(x, out, T) out[gpu.bid(1)] = x:load(gpu.bid(1), T, { pad = 0 }):sum() end)
local copy = gpu.kernel(function(x, out, T) out:store(gpu.bid(1), x:load(gpu.bid(1), T)) end)

local function sum_rows(kernel, config, x, out)
  out = out or gpu.empty(#x)
  kernel:launch(#x, x, out, config.T)
  return out
end

support.each_device("configs that disagree", function()
  local x
  before_each(function() x = gpu.ones { 3, 64 } end)

  it("are named, with an element, and change nothing", function()
    local out, calls = gpu.zeros(3), 0
    local run = tuned(function(config)
      calls = calls + 1
      sum_rows(first_tiles, config, x, out)
    end)
    refuses(function() run() end, "configs 1 ({ T = 4 ", "2 ({ T = 64 })", "'out' at [1] is 4.0 and 64.0", "compare=")
    assert.same({ { 0, 0, 0 }, 0 }, { out:totable(), calls })
  end)

  it("are found in results of every form, and in arrays that are kept", function()
    local s = {}
    for words, deliver in pairs {
      ["result 1 at [1] is"] = function(out) return out end,
      ["result 2 is 4.0 and 64.0"] = function(out) return nil, out[1] end,
      ["result 1.sums at [1]"] = function(out) return { sums = out:totable() } end,
      ["result 1 is false and true"] = function(out) return out[1] > 9 end,
      ["the new kept[1] at [1]"] = function(out) s.kept = { out } end,
    } do
      local run = tuned(function(config) return deliver(sum_rows(first_tiles, config, x)) end)
      refuses(function() run() end, words)
    end
    assert.same({}, s)
  end)

  it("are found if one leaves out a tail, or everything", function()
    local run = tuned(function(config, a, out) copy:launch(#a // config.T, a, out or gpu.empty(#a), config.T) end)
    refuses(function() run(gpu.ones(68), gpu.zeros(68)) end, "argument 2 at [65] is 1.0 and 0.0", "3 more")
    refuses(function() run(gpu.ones(8), gpu.zeros(8)) end, "argument 2 at [1] is 1.0 and 0.0")
  end)

  it("are found beside masks, in narrow floats, and by a NaN", function()
    gpu.seed(1)
    local masked = gpu.rand { 3, 64 }
    masked[1]:fill(0)[1] = -1e30
    local poisoned = gpu.zeros { 1, 64 }
    poisoned[1][9] = 0 / 0
    local run = tuned(function(config, a) return sum_rows(first_tiles, config, a, gpu.empty(#a, a.dtype)) end)
    refuses(function() run(masked) end, "disagree")
    refuses(function() run(gpu.rand({ 3, 64 }, "bf16")) end, "disagree")
    refuses(function() run(poisoned) end, "nan")
  end)

  it("count only where compare= says", function()
    local good, bad = gpu.zeros(3), gpu.zeros(3)
    local function both(config, first, second)
      sum_rows(row_sums, config, x, first)
      return sum_rows(first_tiles, config, x, second)
    end
    for _, compare in ipairs { false, {}, { good }, { 1 } } do
      tuned(both, { compare = compare })(good:fill(0), bad)
      assert.same({ 64, 64, 64 }, good:totable())
    end
    for _, compare in ipairs { { good, bad }, { 2 }, { "results" } } do
      refuses(function() tuned(both, { compare = compare })(good, bad) end, "disagree")
    end
    refuses(function() tuned(both, { compare = { 3 } })(good, bad) end, "argument 3, which is nil")
    refuses(function() gpu.autotune({ 1 }, both, { compare = good }) end, "a list of arrays")
    refuses(function() gpu.autotune({ 1 }, both, { compare = { 0 } }) end, "not 0")
    refuses(function() gpu.autotune({ 1 }, both, { check = false }) end, "check")
  end)
end)

support.each_device("configs agree", function()
  local function sums(config, x, dtype) return sum_rows(row_sums, config, x, gpu.empty(#x, dtype)) end

  it("on sums in another order, in every float dtype", function()
    gpu.seed(2)
    local x = gpu.randn { 16, 500 }
    for _, dtype in ipairs { "f32", "f64", "bf16", "f8e4m3" } do
      tuned(sums)(x, dtype)
    end
  end)

  it("on a sum that cancels, of an input or of an array that they make", function()
    local values = list(2000, function(i) return 1e4 * math.sin(i % 1000) * (i > 1000 and -1 or 1) end)
    local x = gpu.array { values }
    assert.not_equal(sums({ T = 4 }, x)[1], sums({ T = 64 }, x)[1])
    assert.near(0, tuned(sums)(x)[1], 1)
    assert.near(0, tuned(function(config) return sums(config, gpu.array { values })[1] end)(), 1)
  end)

  it("on NaN and infinity", function()
    local x = gpu.array { { 0 / 0, 1 }, { 1 / 0, 1 }, { 1 / 0, -1 / 0 } }
    assert.equal(math.huge, tuned(sums)(x)[2])
  end)

  it("whatever scratch they use, if its shape is the config's", function()
    local x, out, shared, own = gpu.ones(256), gpu.zeros(1), gpu.zeros(64), { [4] = gpu.zeros(64), [64] = gpu.zeros(4) }
    local kept = {}
    for _, scratch_for in ipairs {
      function(count) return gpu.empty(count) end,
      function(count) return shared:slice(1, 1, count) end,
      function(count) return own[256 // count] end,
      function(count)
        kept.parts = gpu.empty(count)
        return kept.parts
      end,
    } do
      tuned(function(config)
        local parts = scratch_for(256 // config.T)
        tile_sums:launch(#parts, x, parts, config.T)
        first_tiles:launch(1, parts:unsqueeze(1), out, 64)
        return parts, config, config.T
      end)()
      assert.equal(256, out[1])
    end
  end)

  it("on padding that is never written", function()
    local x = gpu.ones(64)
    local padded = tuned(function(config)
      gpu.full(128, config.T):free()
      local out = gpu.empty(128)
      copy:launch(64 // config.T, x, out, config.T)
      return out
    end)()
    assert.equal(1, padded[64])
  end)

  it("on random numbers", function()
    tuned(function(config) return sums(config, gpu.randn { 2, 100 }), math.random() end)()
  end)

  it("on results whose order is that of atomics", function()
    local append = gpu.kernel(function(count, out, step) out[count:atomic_add(1, 1) + 1] = gpu.bid(1) * step % 8 end)
    tuned(function(config)
      local out = gpu.empty(8, "i64")
      append:launch(8, gpu.zeros(1, "i32"), out, config.T == 4 and 1 or 3)
      return out
    end)()
  end)
end)

local CPU = { device = "cpu" }

describe("configs agree", function()
  it("on a tie that rounding breaks, and on what grows from rounding", function()
    local rows = list(50, function(row)
      return list(512, function(i) return math.sin((i + 7 * row) % 512) ^ 2 end)
    end)
    local x = gpu.array(rows, CPU)
    tuned(function(config)
      local sums = sum_rows(row_sums, config, x, gpu.empty(#x, CPU))
      local chaotic = sums / 700
      for _ = 1, 100 do
        chaotic = 3.9 * chaotic * (1 - chaotic)
      end
      return sums:argmax(), chaotic
    end)()
  end)

  it("inside a capture that draws, with --check", function()
    local source = [[
      local run = gpu.autotune({ 1, 2 }, function(_, x) return x + 1 end)
      gpu.capture(function() run(gpu.rand(4)) end):launch()]]
    assert.same({ "", "", 0 }, { require "runtime.script"("GPUTILE_DEVICE=cpu GPUTILE_CHECK=1", source) })
  end)
end)

describe("a long sum", function()
  local total = gpu.kernel(function(x, out, T) out:atomic_add(1, x:load(gpu.bid(1), T, { pad = 0 }):sum()) end)
  local function sum(blocks)
    return function(config, x)
      local out = gpu.zeros(1, CPU)
      total:launch(blocks(#x, config.T), x, out, config.T)
      return out[1]
    end
  end

  it(
    "may drift when it is added in order",
    function() assert.near(2e4, gpu.autotune(unseen(1, 1024), sum(gpu.cdiv))(gpu.full(200000, 0.1, CPU)), 100) end
  )

  it("may not lose its tail", function()
    local run = gpu.autotune(unseen(256, 1024), sum(function(n, T) return n // T end))
    refuses(function() run(gpu.ones(1000000, CPU)) end, "999936.0 and 999424.0")
  end)
end)
