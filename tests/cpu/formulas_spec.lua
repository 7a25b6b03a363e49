-- What the CPU does in one go: operations that pass values in registers, halves of products, and reductions that widen
-- or mask their rows. processes_spec.lua runs this file again for each lesser instruction set.
local gpu = require "gpu"
local list = require("arrays.plain").list

local NAN, INF = 0 / 0, math.huge

local function f32(x) return (("f"):unpack(("f"):pack(x))) end
local function same(a, b) return a ~= a and b ~= b or a == b and (a ~= 0 or 1 / a == 1 / b) end
local function signed(x) return (x + (1 << 31)) % (1 << 32) - (1 << 31) end

local function on_cpu(values, dtype) return gpu.array(values, { dtype = dtype, device = "cpu" }) end

local function expect(got, want, title)
  assert.are.equal(#want, #got)
  for i = 1, #want do
    if not same(got[i], want[i]) then error(("%s, at %d: got %s, not %s"):format(title, i, got[i], want[i]), 2) end
  end
end

local function least(a, b) return (a ~= a or b ~= b) and NAN or (a < b or a == b and 1 / a < 0) and a or b end
local function greatest(a, b) return -least(-a, -b) end

-- To so many bits after the point, for a number in the normal range.
local function rounded(x, bits)
  if x == 0 or x ~= x or math.abs(x) == INF then return x end
  local anchor = 1.5 * 2.0 ^ (math.floor(math.log(math.abs(x), 2)) + 52 - bits)
  return x + anchor - anchor
end

-- Tries an expression in a, b and c on all triples of the values. Each operand in turn has just been computed, by
-- `neutral`, and so is in registers. A row is five strips, which no group of them divides.
local function try(text, meaning, dtype, values, neutral, result)
  local count = #values
  local inputs = list(3, function(k)
    return list(count ^ 3, function(i) return values[(i - 1) // count ^ (k - 1) % count + 1] end)
  end)
  local want = list(count ^ 3, function(i) return meaning(inputs[1][i], inputs[2][i], inputs[3][i]) end)
  for _, held in ipairs { "a", "b", "c" } do
    local source = [[
      local out, x, y, z, neutral = ...
      local i = gpu.bid(1)
      local a, b, c = x:load(i, 160), y:load(i, 160), z:load(i, 160)
      %s = %s %s neutral[1]
      out:store(i, %s)]]
    local kernel = gpu.kernel(assert(load(source:format(held, held, neutral[1], text), text, "t", { gpu = gpu })))
    local out = gpu.empty(#want, { dtype = result or dtype, device = "cpu" })
    local x, y, z = on_cpu(inputs[1], dtype), on_cpu(inputs[2], dtype), on_cpu(inputs[3], dtype)
    kernel:launch(gpu.cdiv(#want, 160), out, x, y, z, on_cpu({ neutral[2] }, dtype))
    expect(out:totable(), want, text .. ", with " .. held .. " held")
  end
end

describe("operations in a row on the CPU", function()
  it("give what f32 gives", function()
    local values = { 0.0, -0.0, 1.00390625, f32(-2.7), 254.5, 300.25, INF, -INF, NAN }
    local function byte(x) return x > 255 and 255 or x > 0 and math.floor(x) or 0 end
    for _, case in ipairs {
      { "a + b - c", function(a, b, c) return f32(f32(a + b) - c) end },
      { "c - a * b", function(a, b, c) return f32(c - f32(a * b)) end },
      { "a * b - c", function(a, b, c) return f32(f32(a * b) - c) end },
      { "a * b + c", function(a, b, c) return f32(f32(a * b) + c) end },
      { "a * a + a", function(a) return f32(f32(a * a) + a) end },
      { "-(a / b):abs()", function(a, b) return -math.abs(f32(a / b)) end },
      { "a:sqrt() - b:rsqrt()", function(a, b) return f32(f32(math.sqrt(a)) - f32(1 / f32(math.sqrt(b)))) end },
      { "gpu.fma(a, b, c)", function(a, b, c) return f32(a * b + c) end },
      { "gpu.minimum(a, b)", least },
      { "gpu.maximum(a, b)", greatest },
      { "gpu.where(a:lt(b), c, a)", function(a, b, c) return a < b and c or a end },
      { "gpu.where(a:ne(a), b, c)", function(a, b, c) return a ~= a and b or c end },
      { "a:le(b) & ~b:eq(c)", function(a, b, c) return a <= b and b ~= c end, "bool" },
      { "a:ne(b) | b:lt(c)", function(a, b, c) return a ~= b or b < c end, "bool" },
      { "a:lt(b):astype 'i32'", function(a, b) return a < b and 1 or 0 end, "i32" },
      { "a:astype 'u8'", byte, "u8" },
      { "a:astype 'u8':astype 'f32' + b", function(a, b) return f32(byte(a) + b) end },
      { "a:astype 'bf16'", function(a) return rounded(a, 7) end, "bf16" },
      { "a:astype 'f16'", function(a) return rounded(a, 10) end, "f16" },
      { "a:astype 'bf16':astype 'f32' - b", function(a, b) return f32(rounded(a, 7) - b) end },
      { "a:astype 'f16':astype 'f32' - b", function(a, b) return f32(rounded(a, 10) - b) end },
    } do
      try(case[1], case[2], "f32", values, { "*", 1 }, case[3])
    end
  end)

  it("give what 32-bit integers give", function()
    local values = { 0, 1, -1, 5, -7, 31, 32, 0x12345678, -(1 << 31) }
    local WORD = 0xffffffff
    for _, case in ipairs {
      { "a * b - c", function(a, b, c) return signed(a * b - c) end },
      { "-(a ~ b) + c", function(a, b, c) return signed(c - (a ~ b)) end },
      { "~(a & b) | c", function(a, b, c) return ~(a & b) | c end },
      { "a << b", function(a, b) return signed((a & WORD) << b) end },
      { "a >> b", function(a, b) return signed((a & WORD) >> b) end },
      { "gpu.maximum(gpu.minimum(a, b), c)", function(a, b, c) return math.max(math.min(a, b), c) end },
      { "gpu.where(a:le(b), c, b)", function(a, b, c) return a <= b and c or b end },
      { "a:lt(b):eq(a:eq(c))", function(a, b, c) return (a < b) == (a == c) end, "bool" },
      { "a:astype 'f32'", f32, "f32" },
      { "a:bitcast 'u32':astype 'f32'", function(a) return f32(a & WORD) end, "f32" },
      { "a:astype 'u8'", function(a) return a & 255 end, "u8" },
    } do
      try(case[1], case[2], "i32", values, { "~", 0 }, case[3])
    end
  end)

  it("take the halves of a product of words", function()
    local values, product = { 0, 1, 3, 0xffff, 0x10001, 0xD256D193, 0xffffffff }, "(a:astype 'u64' * b:astype 'u64')"
    for _, case in ipairs {
      {
        "(P >> 32):astype 'u32' ~ c ~ P:astype 'u32'",
        function(a, b, c) return a * b >> 32 ~ c ~ a * b & 0xffffffff end,
      },
      { "(P >> 32) + c:astype 'u64'", function(a, b, c) return (a * b >> 32) + c end, "u64" },
      { "(P >> 32):astype 'f64'", function(a, b) return a * b >> 32 end, "f64" },
      { "(P >> 32) + (P >> 31)", function(a, b) return (a * b >> 32) + (a * b >> 31) end, "u64" },
    } do
      try(case[1]:gsub("P", product), case[2], "u32", values, { "~", 0 }, case[3])
    end
  end)

  it("give exp, exp2 and log the same bits whatever lies beside", function()
    for name, range in pairs { exp = { -90, 90 }, exp2 = { -128, 128 }, log = { 0, 1e-36 } } do
      local x = on_cpu(list(4096, function(i) return range[1] + (range[2] - range[1]) * i / 4096 end), "f32")
      local mixed = gpu.full({ 4096, 2 }, NAN, { dtype = "f32", device = "cpu" })
      mixed:slice(2, 1, 1):copy(x:unsqueeze(2))
      expect(gpu[name](x):totable(), gpu[name](mixed):transpose()[1]:totable(), name)
    end
  end)
end)

describe("a reduction of rows on the CPU", function()
  local KINDS = { sum = { function(a, b) return a + b end, 0 }, min = { least, INF }, max = { greatest, -INF } }

  local function reduced(row, name, count)
    local total = KINDS[name][2] + 0.0
    for j = 1, count do
      total = KINDS[name][1](total, row[j] or 0)
    end
    return total
  end

  it("finds the extremes of floats of any signs, with zeros and NaNs of both", function()
    local values = { -3.0, -0.5, -0.0, 0.0, 2.0, INF, -INF, NAN, -NAN }
    for _, dtype in ipairs { "f32", "f16", "bf16" } do
      for _, width in ipairs { 32, 75 } do
        local rows = list(#values * #values, function(i)
          local row = list(width, function() return values[(i - 1) // #values + 1] end)
          row[i % width + 1] = values[i % #values + 1]
          return row
        end)
        for _, name in ipairs { "min", "max" } do
          local x, out = on_cpu(rows, dtype), gpu.empty({ #rows, 1 }, { device = "cpu" })
          local kernel = gpu.kernel(function()
            local tile = x:load({ gpu.bid(1), 1 }, { 3, width }):astype "f32"
            out:store({ gpu.bid(1), 1 }, gpu[name](tile, 2))
          end)
          kernel:launch(#rows // 3)
          expect(out:reshape(-1):totable(), list(#rows, function(i) return reduced(rows[i], name, width) end), name)
        end
      end
    end
  end)

  it("finds the extremes of bytes and of 64-bit integers at any place", function()
    for dtype, extremes in pairs { u8 = { min = 3, max = 250 }, i64 = { min = -(1 << 60), max = 1 << 60 } } do
      for name, extreme in pairs(extremes) do
        for _, width in ipairs { 32, 75 } do
          local rows = list(width, function(i)
            return list(width, function(j) return i == j and extreme or 100 + j end)
          end)
          local x, out = on_cpu(rows, dtype), gpu.empty({ width, 1 }, { dtype = dtype, device = "cpu" })
          local function reduce() out:store({ 1, 1 }, gpu[name](x:load({ 1, 1 }, { width, width }), 2)) end
          gpu.kernel(reduce):launch(1)
          expect(out:reshape(-1):totable(), list(width, function() return extreme end), name .. " of " .. dtype)
        end
      end
    end
  end)

  it("sums squares, with a mask or without, and with any padding", function()
    local rows = list(3, function(i)
      return list(70, function(j) return j - 20.0 * i end)
    end)
    for _, count in ipairs { 0, 8, 64, 80, false } do
      for pad = 0, 3, 3 do
        local x, out = on_cpu(rows, "f32"), gpu.empty({ 4, 1 }, { device = "cpu" })
        local kernel = gpu.kernel(function()
          local tile = x:load({ 1, 1 }, { 4, 96 }, { pad = pad })
          local shown = count and gpu.arange(96, "i32"):unsqueeze(1):le(count)
          out:store({ 1, 1 }, (count and gpu.where(shown, tile * tile, 0) or tile * tile):sum(2))
        end)
        kernel:launch(1)
        local want = list(4, function(i)
          return reduced(list(96, function(j) return (rows[i] and rows[i][j] or pad) ^ 2 end), "sum", count or 96)
        end)
        expect(out:reshape(-1):totable(), want, ("%s squares"):format(count))
      end
    end
  end)

  it("leaves out what a mask of positions hides, and no more", function()
    math.randomseed(1)
    for _, dtype in ipairs { "f32", "bf16" } do
      for name, kind in pairs(KINDS) do
        local identity = kind[2]
        local kernel = gpu.kernel(function(out, x, count)
          local tile, places = x:load({ gpu.bid(1), 1 }, { 2, 1088 }, { pad = 0 }):astype "f32", gpu.arange(1088, "i32")
          local shown = places:unsqueeze(1):le(gpu.astype(count, "i32"))
          out:store({ gpu.bid(1), 1 }, gpu[name](gpu.where(shown, tile, identity), 2))
        end)
        for _, width in ipairs { 20, 70, 1088 } do
          local rows = list(3, function(i)
            return list(width, function() return math.random(100) * (i == 2 and -1.0 or 1.0) end)
          end)
          for _, count in ipairs { 0, 1, 31, 32, 64, 70, 71, 1030, 1088 } do
            local out = gpu.empty({ 3, 1 }, { device = "cpu" })
            kernel:launch(2, out, on_cpu(rows, dtype), count)
            local want = list(3, function(i) return reduced(rows[i], name, count) end)
            expect(out:reshape(-1):totable(), want, ("%s of %d of %d"):format(name, count, width))
          end
        end
      end
    end
  end)
end)
