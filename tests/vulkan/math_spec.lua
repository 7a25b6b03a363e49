-- Vulkan's math functions are gputile's own, so each is compared with the C library's over all of its range.
local gpu = require "gpu"
local support = require "support"

local COUNT = 1 << 14
local DIGITS, LEAST = { f32 = 24, f64 = 53 }, { f32 = -126, f64 = -1022 }
local SPECIAL = { 0.0, -0.0, 1, -1, 2, -2, 0.5, 3, -3, 10, 1000, 27, 1 / 0, -1 / 0, 0 / 0, math.pi, 88.5, -87, 709.5 }

-- The most places in the last by which each may be off.
local OF_ONE = { sqrt = 0, rsqrt = 2, cbrt = 1, exp = 3, exp2 = 3, expm1 = 2, log = 1, log2 = 2, log10 = 2, log1p = 2 }
local CURVES = { sin = 3, cos = 3, tan = 5, asin = 4, acos = 4, atan = 3, sinh = 3, cosh = 3, tanh = 4, erf = 3 }
local OF_TWO = { div = 0, fmod = 0, mod = 0, pow = 2, atan2 = 3, minimum = 0, maximum = 0 }

local OPERATORS = {
  div = function(x, y) return x / y end,
  mod = function(x, y) return x % y end,
  pow = function(x, y) return x ^ y end,
  fmod = math.fmod,
}

-- Every pair of the special numbers, and then a third each of small, middling and any sizes. None is subnormal.
local function inputs(dtype)
  math.randomseed(1)
  local lists = { {}, {} }
  for i = 0, COUNT - 1 do
    for side, list in ipairs(lists) do
      local reach = ({ 2, 9, -LEAST[dtype] - 1 })[i % 3 + 1]
      local special = i < #SPECIAL * #SPECIAL and SPECIAL[(side == 1 and i or i // #SPECIAL) % #SPECIAL + 1]
      list[i + 1] = special or (1 + math.random()) * 2.0 ^ math.random(-reach, reach) * (math.random(4) > 1 and 1 or -1)
    end
  end
  return gpu.array(lists, { dtype = dtype, device = "cpu" })
end

local function places_off(got, want, dtype)
  if got ~= got or want ~= want then return got ~= got and want ~= want and 0 or math.huge end
  if got == want then return 1 / got == 1 / want and 0 or math.huge end
  local size = math.max(math.abs(got), math.abs(want))
  if size <= 2.0 ^ LEAST[dtype] then return 0 end
  if size == math.huge then return math.huge end
  return math.abs(got - want) / 2.0 ^ (math.floor(math.log(size, 2)) + 1 - DIGITS[dtype])
end

local apply = gpu.kernel(function(out, given, name, count)
  local x, y = given[1]:load(gpu.bid(1), 32), given[2]:load(gpu.bid(1), 32)
  out:store(gpu.bid(1), (OPERATORS[name] or gpu[name])(table.unpack({ x, y }, 1, count)))
end)

support.each_gpu("the math functions", function(device)
  for dtype in pairs(DIGITS) do
    it("are right to a few places of " .. dtype, function()
      if not device:find "^vulkan" then return pending "they are CUDA's own" end
      if dtype == "f64" and not gpu.device().capabilities.f64 then return pending "the device has no f64" end
      local given, wrong = inputs(dtype), {}
      local wide, there, out = given:astype "f64", given:to(device), gpu.empty(COUNT, dtype)
      for _, bounds in ipairs { OF_ONE, CURVES, OF_TWO } do
        for name, most in pairs(bounds) do
          local count, expected = bounds == OF_TWO and 2 or 1, gpu.empty(COUNT, { dtype = dtype, device = "cpu" })
          apply:launch(COUNT // 32, expected, wide, name, count)
          apply:launch(COUNT // 32, out, there, name, count)
          local divisors = name == "mod" and given[2]:totable()
          local got, want, worst, at = out:totable(), expected:totable(), 0, 1
          for i = 1, COUNT do
            local off = places_off(got[i], want[i], dtype)
            -- So small a divisor may leave a subnormal remainder, which a device can take for 0.
            if divisors and math.abs(divisors[i]) < 2.0 ^ (LEAST[dtype] + DIGITS[dtype]) then off = 0 end
            if off > worst then
              worst, at = off, i
            end
          end
          local format = "%s(%a, %a) is %a, and not %a: off by %g"
          if worst > most then
            table.insert(wrong, format:format(name, wide[1][at], wide[2][at], got[at], want[at], worst))
          end
        end
      end
      assert.equal("", table.concat(wrong, "\n"))
    end)
  end
end)
