-- Numbers that a GPU or its compiler is known to get wrong.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid

support.each_device("a choice between the least subnormal and 0", function()
  it("keeps its value when it is widened", function()
    if support.lacks "subnormals" then return pending "the device does not keep them" end
    local CASES = { { "i16", "f16", "f32", 2.0 ^ -24 }, { "u32", "f32", "f64", 2.0 ^ -149 } }
    local kernel = gpu.kernel(function(x, out, bits, narrow, least)
      local differs = x:load(1, 32):ne(x:load_at(gpu.bid(1) - 9, 32, { pad = "mirror" }))
      local constant = gpu.where(differs, gpu.astype(least(), narrow), gpu.astype(0, narrow))
      out[1]:store(1, differs:astype(bits):bitcast(narrow))
      out[2]:store(1, constant)
    end)
    local function element(i) return math.max(i, 1 - i) // 20 end
    for _, case in ipairs(CASES) do
      local bits, narrow, wide, least = table.unpack(case)
      local out = gpu.ones({ 2, 32 }, wide)
      kernel:launch(1, gpu.array(grid({ 32 }, element), "i32"), out, bits, narrow, function() return least end)
      assert.same(grid({ 2, 32 }, function(_, i) return element(i) ~= element(i - 9) and least or 0 end), out:totable())
    end
  end)
end)

local LEAST = 2.0 ^ -149
local function f32(x) return (string.unpack("f", string.pack("f", x))) end

support.each_device("minimum and maximum", function()
  it("put -0 below 0, and pass NaN on from either side", function()
    local NAN = 0 / 0
    local function shown(array)
      local words = array:totable()
      for i, x in ipairs(words) do
        words[i] = x ~= x and "nan" or ("%g"):format(x)
      end
      return table.concat(words, " ")
    end
    for _, dtype in ipairs { "f16", "f32", "f64" } do
      local x, y = gpu.array({ 0.0, -0.0, -0.0, NAN, 1 }, dtype), gpu.array({ -0.0, 0.0, -0.0, 1, NAN }, dtype)
      assert.equal("-0 -0 -0 nan nan", shown(gpu.minimum(x, y)))
      assert.equal("0 0 -0 nan nan", shown(gpu.maximum(x, y)))
    end
  end)
end)

support.each_device("whole numbers", function()
  it("take ties to even", function()
    for _, dtype in ipairs { "f32", "f64" } do
      local rounded = gpu.array({ 0.5, 1.5, 2.5, 3.5, -1.5, -2.5, 2 ^ 60 }, dtype):round()
      assert.same({ 0, 2, 2, 4, -2, -2, 2 ^ 60 }, rounded:totable())
    end
  end)

  it("are -1 below a negative quotient that is subnormal", function()
    local quotients = gpu.array { 1e-20, 1, 1e-20, -3, 1e-30 } // gpu.array { -1e20, -3e38, 1e20, 1e3, -1e30 }
    assert.same({ -1, -1, 0, -1, 0 }, quotients:totable())
  end)
end)

support.each_device("subnormal numbers", function()
  it("go into and come out of the math functions", function()
    if support.lacks "subnormals" then return pending "the device does not keep them" end
    local function tiny(i) return (i * i * 7919 + 1) * LEAST end
    local function same(x) return x end
    local CASES = {
      { gpu.exp2, function(x) return 2 ^ x end, function(i) return -120 - i end },
      { gpu.exp2, function(x) return 2 ^ x end, function(i) return -125.3 - i * 0.77 end },
      { gpu.exp, math.exp, function(i) return -86 - i * 0.55 end },
      { function(x) return 0.5 ^ x end, function(x) return 0.5 ^ x end, function(i) return 120.5 + i end },
      { function(x) return x / 3 end, function(x) return x / 3 end, tiny },
      { function(x) return 1 / x end, function(x) return 1 / x end, function(i) return 1e37 * i end },
      { function(x) return gpu.maximum(x, -x) end, same, tiny },
      { gpu.sqrt, math.sqrt, tiny },
      { gpu.rsqrt, function(x) return x ^ -0.5 end, tiny },
      { gpu.log, math.log, tiny },
      { gpu.log2, function(x) return math.log(x, 2) end, tiny },
    }
    for name in ("expm1 log1p sin tan asin atan sinh tanh"):gmatch "%S+" do
      CASES[#CASES + 1] = { gpu[name], same, tiny }
    end
    CASES[#CASES + 1] = { gpu.erf, function(x) return 2 * x / math.sqrt(math.pi) end, tiny }
    local inputs = grid({ #CASES, 32 }, function(n, i) return f32(CASES[n][3](i)) end)
    local all = gpu.array(inputs, "f32")
    gpu
      .kernel(function()
        for n, case in ipairs(CASES) do
          all[n]:store(1, case[1](all[n]:load(1, 32)))
        end
      end)
      :launch(1)
    for n, row in ipairs(all:totable()) do
      for i, got in ipairs(row) do
        local wanted = CASES[n][2](inputs[n][i])
        assert.near(wanted, got, LEAST + math.abs(wanted) * 2 ^ -21, ("case %d of %a"):format(n, inputs[n][i]))
      end
    end
  end)

  it("are kept by an exp2 that is summed, or that is stored beside a product of weights", function()
    if support.lacks "subnormals" then return pending "the device does not keep them" end
    local kernel = gpu.kernel(function(x, v, sums, powers, out)
      local scores = x:load({ 1, 1 }, { 16, 16 })
      if gpu.bid(1) == 1 then sums:store({ 1, 1 }, gpu.exp2(scores - 1):sum(2)) end
      local weights = gpu.exp2(scores)
      powers:store({ 1, 1 }, weights)
      out:store({ 1, 1 }, gpu.matmul(weights:astype "bf16", v:load({ 1, 1 }, { 16, 16 })))
    end)
    local sums, powers = gpu.zeros { 16, 1 }, gpu.zeros { 16, 16 }
    kernel:launch(1, gpu.full({ 16, 16 }, -130.0), gpu.ones({ 16, 16 }, "bf16"), sums, powers, gpu.zeros { 16, 16 })
    assert.near(2 ^ -127, sums[3][1], 16 * LEAST)
    assert.near(2 ^ -130, powers[3][5], LEAST)
  end)

  it("are kept by atomic sums, and so is the sign of zero", function()
    if support.lacks "subnormals" then return pending "the device does not keep them" end
    local SIZES = { 0.0, LEAST, 2 ^ -126 - LEAST, 2 ^ -126, 1.5 * 2 ^ -126, 2 ^ -103, 2 ^ -102, 2 ^ -101, 1.0 }
    local values = {}
    for _, size in ipairs(SIZES) do
      for _, x in ipairs { size, f32(size * (1 - 2 ^ -24)), f32(size * (1 + 2 ^ -23)) } do
        table.move({ x, -x }, 1, 2, #values + 1, values)
      end
    end
    local N = #values
    local function bytes(f)
      local all = grid({ N * N }, function(n) return f(values[(n - 1) // N + 1], values[(n - 1) % N + 1]) end)
      return string.pack(("f"):rep(#all), table.unpack(all))
    end
    local olds, terms = bytes(function(old) return old end), bytes(function(_, x) return x end)
    local kernel = gpu.kernel(function(x, unread, read, returned)
      local i, term = (gpu.bid(1) - 1) * N + gpu.arange(N), x:load(gpu.bid(1), N)
      unread:atomic_add(i, term)
      returned:store(gpu.bid(1), read:atomic_add(i, term))
    end)
    local unread, read, returned =
      gpu.frombytes(olds, N * N, "f32"), gpu.frombytes(olds, N * N, "f32"), gpu.zeros(N * N)
    kernel:launch(N, gpu.frombytes(terms, N * N, "f32"), unread, read, returned)
    local sums = bytes(function(old, x) return old + x end)
    assert.same({ true, true, true }, { unread:tobytes() == sums, read:tobytes() == sums, returned:tobytes() == olds })
  end)

  it("add up when many blocks race for one element, and the lanes then meet again", function()
    if support.lacks "subnormals" then return pending "the device does not keep them" end
    local BLOCKS = 16
    local kernel = gpu.kernel(function(x, total, seen)
      local olds = total:atomic_add(1, x:load(1, 64))
      seen:store(gpu.bid(1), olds:astype("f64"):sum():reshape(1))
    end)
    for dtype, least in pairs { f32 = LEAST, f64 = 2.0 ^ -1074 } do
      local total, seen = gpu.zeros(1, dtype), gpu.zeros(BLOCKS, "f64")
      kernel:launch(BLOCKS, gpu.full(64, least, dtype), total, seen)
      local count, sum = 64 * BLOCKS, 0
      for _, part in ipairs(seen:totable()) do
        sum = sum + part
      end
      assert.same({ count * least, count * (count - 1) // 2 * least }, { total[1], sum })
    end
  end)
end)

describe("keeping subnormal numbers", function()
  it("leaves the weights of attention one instruction each", function()
    gpu.use "cpu"
    local kernel = gpu.kernel(function(q, k, out)
      local top, total, acc = gpu.full({ 64, 1 }, -1e30), gpu.zeros { 64, 1 }, gpu.zeros { 64, 64 }
      for j = 1, gpu.cdiv(#k, 64) do
        local keys = k:load({ j, 1 }, { 64, 64 })
        local scores = gpu.matmul(q:load({ 1, 1 }, { 64, 64 }), keys:transpose())
        local new = gpu.maximum(top, scores:max(2))
        local weights, fade = gpu.exp2(scores - new), gpu.exp2(top - new)
        top, total, acc = new, total * fade + weights:sum(2), gpu.mma(weights:astype "bf16", keys, acc * fade)
      end
      out:store({ 1, 1 }, acc / total)
    end)
    local x = gpu.zeros({ 128, 64 }, "bf16")
    local ptx = kernel:compile("sm_90a", x, x, gpu.zeros { 64, 64 }).ptx
    assert.matches("ex2.approx.ftz.f32", ptx, 1, true)
    assert.not_matches("ex2.approx.f32", ptx, 1, true)
  end)
end)

support.each_device("integers that are divided at run time", function()
  local kernel = gpu.kernel(function(x, y, out)
    local a, b = x:load(1, 256), y:load(1, 256)
    out[1]:store(1, a // b)
    out[2]:store(1, a % b)
  end)
  for dtype, greatest in pairs { i32 = 0x7fffffff, i64 = math.maxinteger } do
    it("follow Lua, as " .. dtype, function()
      local VALUES = { ~greatest, -greatest, -1000, -7, -6, -3, -2, -1, 1, 2, 3, 6, 7, 1000, greatest - 1, greatest }
      local function x(i) return VALUES[(i - 1) // 16 + 1] end
      local function y(i) return VALUES[(i - 1) % 16 + 1] end
      local function want(row, i)
        local exact = row == 1 and x(i) // y(i) or x(i) % y(i)
        return exact > greatest and ~greatest or exact
      end
      local out = gpu.empty({ 2, 256 }, dtype)
      kernel:launch(1, gpu.array(grid({ 256 }, x), dtype), gpu.array(grid({ 256 }, y), dtype), out)
      assert.same(grid({ 2, 256 }, want), out:totable())
    end)
  end
end)

support.each_device("a power in f64", function()
  it("is exact where it is a small whole number, or the exponent is 1", function()
    local bases, exponents, wanted = { 0.1, -7.3 }, { 1, 1 }, { 0.1, -7.3 }
    for base = -12, 12 do
      local product = 1
      for exponent = 1, 12 do
        product = product * base
        bases[#bases + 1], exponents[#exponents + 1], wanted[#wanted + 1] = base, exponent, product
      end
    end
    assert.same(wanted, (gpu.array(bases, "f64") ^ gpu.array(exponents, "f64")):totable())
  end)
end)
