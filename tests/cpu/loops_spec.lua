-- The vector loops against plain Lua. processes_spec.lua runs this file again for each lesser instruction set.
local gpu = require "gpu"
local list = require("arrays.plain").list

local function f32(x) return (("f"):unpack(("f"):pack(x))) end
local function f32_of_bits(bits) return (("f"):unpack(("I4"):pack(bits))) end
local function same(a, b) return a ~= a and b ~= b or a == b and (a ~= 0 or 1 / a == 1 / b) end

local function map(f, dtype, x, y, side)
  side = side or 100
  local out = gpu.empty(#x, dtype)
  local apply = gpu.kernel(function(a, b)
    local i = gpu.bid(1)
    out:store(i, f(a:load(i, side), b:load(i, side)))
  end)
  apply:launch(gpu.cdiv(#x, side), x, y or x)
  return out
end

local function expect(got, want, title, inputs)
  assert.are.equal(#want, #got)
  for i = 1, #want do
    if not same(got[i], want[i]) then
      error(("%s of %s: got %s, not %s"):format(title, inputs and inputs[i] or i, got[i], want[i]), 2)
    end
  end
end

describe("the CPU's loops", function()
  local before = gpu.device().id
  before_each(function()
    gpu.use "cpu"
    math.randomseed(1)
  end)
  teardown(function() gpu.use(before) end)

  describe("keep f32 functions within CUDA's error", function()
    local function erf(x)
      if math.abs(x) > 6 then return x > 0 and 1.0 or -1.0 end
      local term, sum = x, x
      for n = 1, 150 do
        term = term * 2 * x * x / (2 * n + 1)
        sum = sum + term
      end
      return sum * math.exp(-x * x) * 2 / math.sqrt(math.pi)
    end
    local function tanh(x)
      if math.abs(x) < 1e-3 then return x * (1 - x * x / 3) end
      return 1 - 2 / (math.exp(2 * x) + 1)
    end
    local cases = {
      exp = { 2, math.exp },
      exp2 = { 2, function(x) return 2 ^ x end },
      log = { 1, math.log },
      expm1 = { 1, function(x) return math.abs(x) < 1e-5 and x * (1 + x / 2) or math.exp(x) - 1 end },
      log1p = { 1, function(x) return math.abs(x) < 1e-5 and x * (1 - x / 2) or math.log(1 + x) end },
      log2 = { 1, function(x) return math.log(x, 2) end },
      sin = { 2, math.sin },
      cos = { 2, math.cos },
      tanh = { 2, tanh },
      erf = { 2, erf },
      rsqrt = { 2, function(x) return 1 / math.sqrt(x) end },
    }
    local inputs = { 0.0, -0.0, 1.0, math.huge, -math.huge, 0 / 0, f32(math.pi), 88.75, 128.0, -103.5, -149.0, 1e6 + 1 }
    for i = 1, 4000 do
      table.insert(inputs, f32_of_bits(i * 1073741))
      table.insert(inputs, f32((i - 2000) / 411))
      table.insert(inputs, f32((i - 2000) / 13))
    end

    for name, case in pairs(cases) do
      it(name, function()
        local x = gpu.array(inputs)
        local function f(t) return gpu[name](t) end
        local out = map(f, "f32", x)
        for i, got in ipairs(out:totable()) do
          local want = case[2](inputs[i])
          local ulp = 2.0 ^ (math.max(math.log(math.abs(want), 2) // 1, -126) - 23)
          local near = want ~= 0 and math.abs(want) < 2 ^ 128 and math.abs(got - want) <= case[1] * ulp
          if not (near or same(got, f32(want))) then error(("of %a: got %a, not %a"):format(inputs[i], got, want)) end
        end
        assert.is_true(out:tobytes() == map(f, "f32", x, x, 37):tobytes(), "depends on the position in a tile")
      end)
    end
  end)

  for dtype, format in pairs {
    f16 = { width = 16, fraction = 10, top = 0x7bff, infinite = true, overflows = true },
    bf16 = { width = 16, fraction = 7, top = 0x7f7f, infinite = true, overflows = true },
    f8e4m3 = { width = 8, fraction = 3, top = 0x7e },
    f8e5m2 = { width = 8, fraction = 2, top = 0x7b, infinite = true },
  } do
    local sign, packing = 1 << format.width - 1, "I" .. format.width // 8
    local function finite(code)
      local exponent, fraction = code >> format.fraction, code % (1 << format.fraction) / (1 << format.fraction)
      local bias = (sign >> format.fraction + 1) - 1
      return (math.min(exponent, 1) + fraction) * 2.0 ^ (math.max(exponent, 1) - bias)
    end
    local function decode(code)
      local rest = code % sign
      local size = rest <= format.top and finite(rest) or rest == format.top + 1 and format.infinite and 1 / 0 or 0 / 0
      return code < sign and size or -size
    end

    it("widen every " .. dtype, function()
      local bytes = table.concat(list(2 * sign, function(i) return packing:pack(i - 1) end))
      local got = map(function(t) return t:astype "f32" end, "f32", gpu.frombytes(bytes, 2 * sign, dtype))
      expect(got:totable(), list(2 * sign, function(i) return decode(i - 1) end), "code")
    end)

    for _, from in ipairs(format.width == 16 and { "f32", "f64" } or { "f32" }) do
      local float, bits = from == "f32" and "f" or "d", from == "f32" and "I4" or "I8"
      local function beside(x, steps) return (float:unpack(bits:pack(bits:unpack(float:pack(x)) + steps))) end
      it(("round %s to %s at and beside every tie"):format(from, dtype), function()
        local inputs, want = { 0 / 0 }, { 0 / 0 }
        local function add(x, code)
          code = (format.overflows or format.infinite and x == math.huge) and code or math.min(code, format.top)
          local negative = #inputs % 2 == 0
          table.insert(inputs, negative and -x or x)
          table.insert(want, decode(negative and sign + code or code))
        end
        for code = 0, format.top do
          local tie = (finite(code) + finite(code + 1)) / 2
          add(beside(tie, -1), code)
          add(tie, code + code % 2)
          add(beside(tie, 1), code + 1)
        end
        add(math.huge, format.top + 1)
        local bytes = map(function(t) return t:astype(dtype) end, dtype, gpu.array(inputs, from)):tobytes()
        local got = list(
          #inputs,
          function(i) return decode((packing:unpack(bytes, (i - 1) * format.width // 8 + 1))) end
        )
        expect(got, want, "rounding", inputs)
      end)
    end
  end

  local integers = { i8 = 8, i16 = 16, i32 = 32, i64 = 64, u8 = 8, u16 = 16, u32 = 32 }
  local function wrap(n, dtype)
    local size = 1 << integers[dtype]
    n = n & size - 1
    return dtype:sub(1, 1) == "i" and size ~= 0 and n >= size // 2 and n - size or n
  end
  local function edges(dtype)
    local values = { 0, 1, -1, 2, -2, 3, 7, -7, 31, 32, -32, 63, 64, -64, 127, 128, 255, 256, 32768, 65535, 1234567 }
    for _, power in ipairs { 31, 32, 63 } do
      table.move({ (1 << power) - 1, 1 << power, (1 << power) + 1 }, 1, 3, #values + 1, values)
    end
    return list(#values, function(i) return wrap(values[i], dtype) end)
  end

  -- Below 1 by Lambert's continued fraction, which loses no digits there.
  local function tanh_of_f64(x)
    if math.abs(x) >= 1 then return 1 - 2 / (math.exp(2 * x) + 1) end
    local rest = 0
    for odd = 31, 3, -2 do
      rest = x * x / (odd + rest)
    end
    return x / (1 + rest)
  end

  for name, case in pairs {
    exp = { 1, math.exp },
    exp2 = { 1, function(x) return 2 ^ x end },
    log = { 1, math.log },
    tanh = { 3, tanh_of_f64 },
  } do
    it(("keep %s of f64 within %d ulp of Lua's"):format(name, case[1]), function()
      local function bits(x) return (("i8"):unpack(("d"):pack(x))) end
      local inputs = list(8000, function(i) return i <= 4000 and (i - 2000) / 1.85 or (i - 6000) / 1234.5 end)
      local ends = { math.huge, -math.huge, 709.78, 709.79, -745.1, -745.2, 1e-300, 1e-320, 1e308, 1023.9, -1074, -0.0 }
      table.move(ends, 1, #ends, 1, inputs)
      for i, got in ipairs(gpu[name](gpu.array(inputs, "f64")):totable()) do
        local want = case[2](inputs[i])
        assert.is_true(same(got, want) or math.abs(bits(got) - bits(want) + 0.0) <= case[1], inputs[i])
      end
      assert.is_true(gpu[name](gpu.full(9, 0 / 0, "f64")):isnan():all())
    end)
  end

  it("raise f32 to any power", function()
    local odd =
      { 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, -3.0, 10.0, 128.0, -140.0, 2 ^ -140, 2 ^ 127, 1 / 0, -1 / 0, 0 / 0 }
    local x = list(2000, function(i) return odd[(i - 1) // #odd + 1] or f32(math.exp(10 * math.random() - 5)) end)
    local y = list(
      2000,
      function(i) return i <= #odd * #odd and odd[(i - 1) % #odd + 1] or f32(40 * math.random() - 20) end
    )
    local got = map(function(a, b) return a ^ b end, "f32", gpu.array(x), gpu.array(y)):totable()
    expect(got, list(#x, function(i) return f32(x[i] ^ y[i]) end), "power", x)
  end)

  it("round i64 to 16 bits once", function()
    local tie = (1 << 60) + (1 << 52)
    local x = gpu.array({ 257, 259, -3, tie, tie + 1, -tie - 1, -tie + 1, math.mininteger, 2049, 65519 }, "i64")
    local above = 2 ^ 60 + 2 ^ 53
    local want = { 256, 260, -3, 2 ^ 60, above, -above, -2 ^ 60, -2 ^ 63, 2048, 65536 }
    assert.are.same(want, x:astype("bf16"):totable())
    assert.are.same({ 257, 259, -3, 1 / 0, 1 / 0, -1 / 0, -1 / 0, -1 / 0, 2048, 65504 }, x:astype("f16"):totable())
  end)

  it("round i32 and u32 to f16 once", function()
    local x = gpu.array({ 2049, 2051, -4099, 65519, 65520, (1 << 24) + 1, -1 << 31, (1 << 31) - 1 }, "i32")
    assert.are.same({ 2048, 2052, -4100, 65504, 1 / 0, 1 / 0, -1 / 0, 1 / 0 }, x:astype("f16"):totable())
    assert.are.same({ 2052, 1 / 0 }, gpu.array({ 2051, (1 << 32) - 1 }, "u32"):astype("f16"):totable())
  end)

  it("compare bytes without widening them", function()
    local x, y = list(700, function(i) return i % 256 end), list(700, function() return math.random(0, 255) end)
    local function choice(flag) return flag and 1 or 0 end
    for name, case in pairs {
      greater = { gpu.maximum, math.max },
      between = {
        function(a, b) return gpu.minimum(gpu.maximum(a, 100), b) end,
        function(a, b) return math.min(math.max(a, 100), b) end,
      },
      wider = {
        function(a, b) return gpu.maximum(a, b + 200) - 300 end,
        function(a, b) return math.max(a, b + 200) - 300 end,
      },
      summed = { function(a, b) return gpu.minimum(a, b) + b end, function(a, b) return math.min(a, b) + b end },
      less = { function(a, b) return a:lt(b):astype "i32" end, function(a, b) return choice(a < b) end },
      signed = {
        function(a) return gpu.maximum(a, 7):astype "i8" end,
        function(a) return wrap(math.max(a, 7), "i8") end,
      },
    } do
      local got = map(case[1], "f32", gpu.array(x, "u8"), gpu.array(y, "u8"), 128):totable()
      expect(got, list(#x, function(i) return case[2](x[i], y[i]) end), name, x)
    end
  end)

  it("round f64 to 16 bits once", function()
    for dtype, bits in pairs { f16 = 10, bf16 = 7 } do
      local last, nudge = 2.0 ^ -bits, 2.0 ^ -40
      local x = gpu.array({ 1 + last / 2, 1 + last / 2 + nudge, -1 - 1.5 * last + nudge, 1e300, 1e-300 }, "f64")
      assert.are.same({ 1, 1 + last, -1 - last, math.huge, 0 }, x:astype(dtype):totable())
    end
  end)

  it("wrap between integers, and saturate from floats", function()
    local floats = { 0 / 0, 1 / 0, -1 / 0, 0.75, -0.75, -1.5, 127.5, -128.5, 255.5, 256, 32768, -32769, 65536 }
    table.move({ 2 ^ 31, -2 ^ 31, 2 ^ 31 - 128, 2 ^ 32, 2 ^ 62, 2 ^ 63, -2 ^ 63, -2 ^ 64 }, 1, 8, #floats + 1, floats)
    for to, bits in pairs(integers) do
      local function convert(t) return t:astype(to) end
      for from in pairs(integers) do
        local x = edges(from)
        expect(map(convert, to, gpu.array(x, from)):totable(), list(#x, function(i) return wrap(x[i], to) end), to, x)
      end
      local high = (1 << (to:sub(1, 1) == "i" and bits - 1 or bits)) - 1
      local low = wrap(high + 1, to)
      local want = list(#floats, function(i)
        local x = floats[i]
        return x ~= x and 0 or x >= high and high or x <= low and low or x < 0 and math.ceil(x) or math.floor(x)
      end)
      expect(map(convert, to, gpu.array(floats, "f32")):totable(), want, to, floats)
      expect(map(convert, to, gpu.array(floats, "f64")):totable(), want, to, floats)
      local x = edges(to)
      local got = map(function(t) return t:astype "f64" end, "f64", gpu.array(x, to)):totable()
      expect(got, list(#x, function(i) return x[i] + 0.0 end), "f64", x)
    end
  end)

  -- Every pair of the values, as tiles and as scalars.
  local function check_pairs(dtype, values, name, f, reference)
    local n = #values
    local x = list(n * n, function(i) return values[(i - 1) // n + 1] end)
    local y = list(n * n, function(i) return values[(i - 1) % n + 1] end)
    local want = list(n * n, function(i) return reference(x[i], y[i]) end)
    local inputs = list(n * n, function(i) return ("%s and %s in %s"):format(x[i], y[i], dtype) end)
    for _, side in ipairs { 1, 100 } do
      expect(map(f, dtype, gpu.array(x, dtype), gpu.array(y, dtype), side):totable(), want, name, inputs)
    end
  end

  it("do Lua's integer arithmetic", function()
    for _, dtype in ipairs { "i32", "u32", "i64" } do
      for _, operator in ipairs { "+", "-", "*", "//", "%", "&", "|", "~", "<<", ">>", "<", "<=", "==", "~=" } do
        local f = load(("local a, b = ...; return a %s b"):format(operator))
        check_pairs(dtype, edges(dtype), operator, f, function(a, b)
          if b == 0 and (operator == "//" or operator == "%") then return 0 end
          local result = f((operator == "<<" or operator == ">>") and a & (1 << integers[dtype]) - 1 or a, b)
          return result == true and 1 or result == false and 0 or wrap(result, dtype)
        end)
      end
    end
  end)

  it("pass NaN through minimum and maximum, and order the zeros", function()
    local values = { 0 / 0, -(0 / 0), -1 / 0, -2.5, -0.0, 0.0, 1.0, 1.5, 1 / 0 }
    local function below(a, b) return a < b or a == b and 1 / a < 0 end
    local function least(a, b) return (a ~= a or b ~= b) and 0 / 0 or below(a, b) and a or b end
    for _, dtype in ipairs { "f32", "f64" } do
      check_pairs(dtype, values, "minimum", function(a, b) return a:minimum(b) end, least)
      check_pairs(
        dtype,
        values,
        "maximum",
        function(a, b) return a:maximum(b) end,
        function(a, b) return -least(-a, -b) end
      )
    end
  end)

  local function matrix(rows, columns)
    return list(rows, function()
      return list(columns, function() return math.random(-9, 9) end)
    end)
  end

  -- `start` gives what each sum starts from.
  local function plain_product(a, b, start)
    return list(#a, function(i)
      return list(#b[1], function(j)
        local sum = start and start(i, j) or 0
        for l = 1, #b do
          sum = sum + a[i][l] * b[l][j]
        end
        return sum
      end)
    end)
  end

  it("reduce along either axis, whatever its length", function()
    local functions = { sum = function(a, b) return a + b end, min = math.min, max = math.max }
    for _, length in ipairs { 2, 7, 31, 32, 33, 64, 95, 512, 513, 1500 } do
      local rows = matrix(3, length)
      for name, f in pairs(functions) do
        local reduce = gpu.kernel(function(x, out, axis)
          local t = x:load({ 1, 1 }, axis == 2 and { 3, length } or { length, 3 })
          out:store(1, t[name](t, axis, { keep = false }))
        end)
        local want = list(3, function(i)
          local total = rows[i][1]
          for j = 2, length do
            total = f(total, rows[i][j])
          end
          return total
        end)
        for _, dtype in ipairs { "f32", "f64", "i32", "i64" } do
          local x, across, down = gpu.array(rows, dtype), gpu.empty(3, dtype), gpu.empty(3, dtype)
          reduce:launch(1, x, across, 2)
          reduce:launch(1, x:transpose(), down, 1)
          assert.are.same({ want, want }, { across:totable(), down:totable() })
        end
      end
    end
  end)

  it("reduce columns, in any view and with any padding", function()
    local functions = { sum = function(a, b) return a + b end, min = math.min, max = math.max }
    local pads = { sum = { 0, 2 }, min = { 255, 1 }, max = { 0, 200 } }
    local dtypes, trial = { "f32", "bf16", "f16", "f64", "i32", "i64", "u8", "u64" }, 0
    -- The array's sides, and the tile's.
    for _, case in ipairs {
      { 1, 2, 32, 1, 2, 32 },
      { 2, 9, 45, 2, 9, 45 },
      { 2, 17, 70, 3, 20, 96 },
      { 1, 8, 9, 2, 8, 33 },
    } do
      local extents, sides = { table.unpack(case, 1, 3) }, { table.unpack(case, 4) }
      local values = list(extents[1], function()
        return list(extents[2], function()
          return list(extents[3], function() return math.random(3, 99) end)
        end)
      end)
      for name, f in pairs(functions) do
        local reduce = gpu.kernel(function(x, out, pad)
          local t = x:load({ 1, 1, 1 }, sides, { pad = pad })
          out:store({ 1, 1 }, t[name](t, 2, { keep = false }))
        end)
        for _, dtype in ipairs(dtypes) do
          trial = trial + 1
          local x, pad = gpu.array(values, dtype), pads[name][trial % 3 == 0 and 2 or 1]
          if trial % 5 == 0 then x = x:flip(3):clone():flip(3) end
          if trial % 7 == 0 then x = x:flip(2):clone():flip(2) end
          local out = gpu.empty({ sides[1], sides[3] }, "f64")
          reduce:launch(1, x, out, pad)
          local want = list(sides[1], function(i)
            return list(sides[3], function(k)
              local total
              for j = 1, sides[2] do
                local value = values[i] and values[i][j] and values[i][j][k] or pad
                total = total and f(total, value) or value
              end
              return total
            end)
          end)
          assert.are.same(want, out:totable(), name .. " " .. dtype)
        end
      end
    end
  end)

  it("keep NaN and the limits of integers in the extremes of columns", function()
    local reduce = gpu.kernel(function(x, out)
      local t = x:load({ 1, 1 }, { 11, 40 })
      out:store({ 1, 1 }, gpu.cat({ t:min(1), t:max(1) }, 1))
    end)
    for dtype, odd in pairs { f32 = 0 / 0, bf16 = 0 / 0, f64 = 0 / 0, i32 = -1 << 31, i64 = math.maxinteger } do
      local x, out = gpu.ones({ 11, 40 }, dtype), gpu.empty({ 2, 40 }, dtype)
      x[1][3], x[10][39] = odd, odd
      reduce:launch(1, x, out)
      for row, f in ipairs { math.min, math.max } do
        expect(out[row]:totable(), list(40, function(j) return (j == 3 or j == 39) and f(odd, 1) or 1 end), dtype)
      end
    end
  end)

  it("gather and scatter by indices that run on, stray or lie at the limits", function()
    local indices = list(70, function(j) return j + 40 end)
    table.move({ 0, 101, math.maxinteger, math.mininteger, 7, 1, 30, 29 }, 1, 8, 71, indices)
    local move = gpu.kernel(function(x, at, got, spread)
      local places = at:load(1, #indices)
      got:store(1, x:gather(places, { pad = 9 }))
      spread:scatter(places, gpu.arange(#indices), { outside = "drop" })
    end)
    local put = list(100, function() return 0 end)
    for j, index in ipairs(indices) do
      put[index] = put[index] and j
    end
    local want = list(#indices, function(j) return put[indices[j]] and indices[j] + 10 or 9 end)
    for _, dtype in ipairs { "u8", "bf16", "f32", "i64" } do
      for _, view in ipairs { function(x) return x end, function(x) return x:flip(1):clone():flip(1) end } do
        local got, spread = gpu.empty(#indices, dtype), view(gpu.zeros(100, dtype))
        move:launch(1, view(gpu.arange(11, 110, 1, dtype)), gpu.array(indices, "i64"), got, spread)
        assert.are.same({ want, put }, { got:totable(), spread:totable() })
      end
    end
  end)

  it("transpose squares of every size", function()
    for _, dtype in ipairs { "u8", "i16", "f32", "i64" } do
      for _, side in ipairs { 2, 5, 9, 19 } do
        local rows = list(side, function(i)
          return list(13 + side, function(j) return (i * 31 + j * 7) % 251 end)
        end)
        local want = list(13 + side, function(j)
          return list(side, function(i) return rows[i][j] end)
        end)
        assert.are.same(want, gpu.array(rows, dtype):transpose():clone():totable())
      end
    end
  end)

  it("multiply one or two rows, or one column, by a matrix that lies either way round", function()
    for trial = 1, 24 do
      local m, n, k = trial % 2 + 1, 7 * trial - 4, trial % 6 == 0 and 270 or math.random(70)
      if trial % 8 == 2 then
        m, n = n, m
      end
      local a, b, dtype = matrix(m, k), matrix(k, n), trial % 3 == 1 and "f64" or "f32"
      local want = plain_product(a, b)
      local x, y = gpu.array(a, dtype), gpu.array(b, dtype)
      assert.are.same(want, gpu.matmul(x, y):totable())
      assert.are.same(want, gpu.matmul(x, y:transpose():clone():transpose()):totable())
    end
  end)

  it("sum a long tile as closely as pairwise summation", function()
    local n, out = 1 << 18, gpu.empty(1)
    gpu.kernel(function(x) out[1] = x:load(1, n):sum() end):launch(1, gpu.full(n, 0.1))
    assert.is_near(n * f32(0.1), out[1], n * 0.1 * 2 ^ -21)
  end)

  it("multiply a few rows by a matrix in any view, as it was when it was loaded", function()
    local a, b = matrix(2, 5), matrix(5, 48)
    local multiply = gpu.kernel(function(x, y, z, overwrites)
      local acc = gpu.zeros { 2, 16 }
      for k = 1, 3 do
        local right = y:load({ k, gpu.bid(1) }, { 2, 16 })
        if overwrites then y:store({ k, gpu.bid(1) }, right * 0) end
        acc = gpu.mma(x:load({ 1, k }, { 2, 2 }), right, acc)
      end
      z:store({ 1, gpu.bid(1) }, acc)
    end)
    local function product(i, j)
      local sum = 0
      for l = 1, 5 do
        sum = sum + a[i][l] * b[l][j]
      end
      return sum
    end
    local function whole() return gpu.array(b) end
    local views =
      { whole(), whole():slice(2, 1, 40), whole():flip(1):clone():flip(1), whole():flip(2):clone():flip(2), whole() }
    for number, y in ipairs(views) do
      local z = gpu.zeros { 2, y.shape[2] }
      multiply:launch(3, gpu.array(a), y, z, number == #views)
      assert.are.same(
        list(2, function(i)
          return list(y.shape[2], function(j) return product(i, j) end)
        end),
        z:totable()
      )
    end
  end)

  it("multiply in panels, straight into a result that is cut short or is an operand", function()
    local multiply = gpu.kernel(
      function(x, y, z, m, n, k)
        z:store(
          { 1, 1 },
          gpu.mma(x:load({ 1, 1 }, { m, k }), y:load({ 1, 1 }, { k, n }), gpu.full({ m, n }, 3, z.dtype))
        )
      end
    )
    for m = 1, 32 do
      local n, k, dtype = math.random(2, 150), math.random(m % 3 == 0 and 600 or 70), m % 4 == 0 and "f64" or "f32"
      local a, b = matrix(m, k), matrix(k, n)
      local want = plain_product(a, b, function() return 3 end)
      local y = gpu.array(b, dtype)
      for _, right in ipairs { y, y:transpose():clone():transpose() } do
        local whole = gpu.zeros({ m, n + math.max(k, 9) }, dtype)
        local z = whole:slice(2, 1, n)
        multiply:launch(1, gpu.array(a, dtype), right, z, m + m % 2, n + m % 5, k + m % 7)
        assert.are.same(want, z:totable())
        assert.are.equal(0, whole:slice(2, n + 1, -1):abs():max())
        whole:slice(2, 1, k):copy(a)
        multiply:launch(1, whole:slice(2, 1, k), right, z, m, n, k)
        assert.are.same(want, z:totable())
      end
    end
  end)

  it("multiply matrices with every kind of edge", function()
    for _, sides in ipairs { { 1, 1, 1 }, { 1, 200, 9 }, { 15, 1, 33 }, { 9, 115, 5 }, { 13, 64, 64 } } do
      local m, n, k = table.unpack(sides)
      local a, b, c = matrix(m, k), matrix(k, n), matrix(m, n)
      local want = plain_product(a, b, function(i, j) return c[i][j] end)
      local multiply = gpu.kernel(
        function(x, y, z)
          z:store({ 1, 1 }, gpu.mma(x:load({ 1, 1 }, { m, k }), y:load({ 1, 1 }, { k, n }), z:load({ 1, 1 }, { m, n })))
        end
      )
      for dtype, wide in pairs { f32 = "f32", f64 = "f64", bf16 = "f32", i8 = "i32", i32 = "i32", i64 = "i64" } do
        local z = gpu.array(c, wide)
        multiply:launch(1, gpu.array(a, dtype), gpu.array(b, dtype), z)
        assert.are.same(want, z:totable())
      end
    end
  end)
end)
