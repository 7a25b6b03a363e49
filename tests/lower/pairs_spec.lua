-- f16 and bf16 that are made two at a time, against plain Lua.
local gpu = require "gpu"
local harness = require "tile.harness"
local support = require "support"
local grid = harness.grid

local FORMATS =
  { f16 = { digits = 11, least = -24, limit = 2 ^ 16 }, bf16 = { digits = 8, least = -133, limit = 2 ^ 128 } }

local function rounded(x, dtype)
  local format, size = FORMATS[dtype], math.abs(x + 0.0)
  if size == 0 or size == math.huge or x ~= x then return x * 1.0 end
  local unit = 2.0 ^ format.least
  while size >= unit * 2 ^ format.digits do
    unit = unit * 2
  end
  local steps, rest = size // unit, size / unit % 1
  size = (steps + ((rest > 0.5 or rest == 0.5 and steps % 2 == 1) and 1 or 0)) * unit
  return (size < format.limit and size or math.huge) * (x < 0 and -1 or 1)
end

local SIDE = 256

-- Row n of the result is functions[n] of the inputs, each of which is one tile.
local apply = gpu.kernel(function(out, functions, x, y)
  for n, f in ipairs(functions) do
    out[n]:store(1, f(x:load(1, SIDE), y:load(1, SIDE), out.dtype))
  end
end)

-- A case is a function of tiles, and the exact value for two elements.
local function check(dtype, cases, x, y)
  local out, xs, ys = gpu.empty({ #cases, SIDE }, dtype), x:totable(), y:totable()
  apply:launch({ 1, warps = 1 }, out, harness.map(cases, function(case) return case[1] end), x, y)
  local want = grid({ #cases, SIDE }, function(n, i) return rounded(cases[n][2](xs[i], ys[i]), dtype) end)
  harness.same(want, out:totable(), dtype)
end

local function array(dtype, f) return gpu.array(grid({ SIDE }, f), dtype) end

local function converted(f)
  return { function(x, y, dtype) return f(x, y):astype(dtype) end, f }
end

support.each_device("pairs of 16-bit floats", function()
  for dtype, format in pairs(FORMATS) do
    it("come from the fields of bytes, as " .. dtype, function()
      check(dtype, {
        converted(function(x) return (x & 15) - 8 end),
        converted(function(x) return (x >> 4) - 8 end),
        converted(function(x) return (x >> 2 & 15 ~ 8) - 8 end),
        converted(function(x) return x >> 1 | 3 end),
        converted(function(x) return x // 2 + 128 end),
        converted(function(x) return x end),
        converted(function(x, y) return (x & 15) - (y >> 4) end),
      }, array("u8", function(i) return i - 1 end), array("u8", function(i) return i * 37 % 256 end))
    end)

    it("come from signed and wide integers, as " .. dtype, function()
      check(
        dtype,
        {
          converted(function(x) return x end),
          converted(function(x) return x & 63 end),
          converted(function(x) return x // 16 end),
          converted(function(_, y) return y >> 12 & 15 end),
          converted(function(_, y) return (y & 0xffff) >> 10 end),
          converted(function(_, y) return y % 1000 - 1000 end),
          converted(function(_, y) return y end),
        },
        array("i8", function(i) return i - 129 end),
        array("i32", function(i)
          return (i % 2 * 2 - 1) * ((257 + i // 64 * 2 << i // 3 % 23) + i % 3 - 1) -- ties, and their neighbours
        end)
      )
    end)

    it("are added and multiplied with one rounding, as " .. dtype, function()
      local tiny = dtype == "bf16" and support.lacks "subnormals" and 2 ^ -40 or 2 ^ format.least
      local special = { 0.0, -0.0, math.huge, -math.huge, 0 / 0, tiny, 0.5, -1.5, format.limit * 0.75 }
      local function operand(salt, choose)
        return array(
          dtype,
          function(i)
            return i <= #special * #special and special[choose(i - 1) + 1] or math.sin(i * salt) * 2 ^ (i * salt % 9)
          end
        )
      end
      local function same(f) return { f, f } end
      check(dtype, {
        same(function(x, y) return x + y end),
        same(function(x, y) return x - y end),
        same(function(x, y) return x * y end),
        same(function(x) return 3 - x end),
        {
          function(x, y) return (x * y):astype(dtype) + x end,
          function(x, y) return rounded(x * y, dtype) + x end,
        },
      }, operand(5, function(i) return i % #special end), operand(7, function(i) return i // #special end))
    end)

    it("scale small integers, as " .. dtype, function()
      check(dtype, {
        {
          function(x, y) return ((x >> 4) - 8):astype(dtype) * y end,
          function(x, y) return ((x >> 4) - 8) * y end,
        },
      }, array("u8", function(i) return i - 1 end), array(dtype, math.sin))
    end)
  end
end)

describe("the code for integers that become bf16", function()
  local function ptx_of(dtype, f)
    local x, out =
      gpu.empty(SIDE, { dtype = dtype, device = "cpu" }), gpu.empty({ 1, SIDE }, { dtype = "bf16", device = "cpu" })
    return apply:compile({ "sm_80", warps = 1 }, out, { f }, x, x).ptx
  end

  it("converts nothing where they are small", function()
    local ptx = ptx_of("u8", function(x) return ((x >> 4) - 8):astype "bf16" end)
    assert.matches("fma.rn.bf16x2", ptx, 1, true)
    assert.is_nil(ptx:find "cvt%.rn")
  end)

  it("needs no f64", function()
    assert.is_nil(ptx_of("i32", function(x) return x:astype "bf16" end):find "f64")
  end)
end)
