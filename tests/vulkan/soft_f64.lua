-- Prints each f64 operation whose result on the device in use is not plain Lua's. device_spec.lua runs it without f64.
local gpu = require "gpu"

local COUNT, GREATEST = 2048, 0x1.fffffffffffffp1023
local SPECIAL =
  { 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -3.5, 0.1, 3.0, 1 / 0, -1 / 0, 0 / 0, 2 ^ -1074, 2 ^ -1022 }
for _, x in ipairs { GREATEST, 2 ^ 52 - 0.5, 2 ^ 53, 2 ^ 63, -2 ^ 63, 2 ^ 64, 1 + 2 ^ -52, 709.7, -740.0 } do
  table.insert(SPECIAL, x)
end

-- Every pair of those, and then pairs of like sizes and of any.
math.randomseed(1)
local lists = { {}, {} }
for i = 0, COUNT - 1 do
  for side, list in ipairs(lists) do
    local reach = ({ 1, 9, 60, 1060 })[i % 4 + 1]
    local special = i < #SPECIAL * #SPECIAL and SPECIAL[(side == 1 and i or i // #SPECIAL) % #SPECIAL + 1]
    list[i + 1] = special or (2 * math.random() - 1) / 0.7 * 2.0 ^ math.random(-reach, reach)
  end
end

local function flag(holds) return holds and 1.0 or 0.0 end
local function floor(x) return x ~= x + 1 and x ~= 0 and x // 1 or x end
local function round(x)
  local below = floor(math.abs(x))
  local over = math.abs(x) - below
  return ((x < 0 or 1 / x < 0) and -1 or 1) * ((over > 0.5 or over == 0.5 and below % 2 == 1) and below + 1 or below)
end
local function whole(x, low, high)
  return x ~= x and 0.0 or math.min(math.max(x < 0 and -floor(-x) or floor(x), low), high) + 0.0
end
local function log1p(x)
  if x ~= x or math.abs(x) > 0.5 then return math.log(1 + x) end
  local sum = 0
  for k = 60, 1, -1 do
    sum = 1 / k - x * sum
  end
  return x * sum
end
local function bits(x) return (string.unpack("i8", string.pack("d", x))) end

-- In a kernel, in Lua if that differs, and the places by which it may be off.
local CASES = {
  add = { function(x, y) return x + y end },
  sub = { function(x, y) return x - y end },
  mul = { function(x, y) return x * y end },
  div = { function(x, y) return x / y end },
  floor_div = { function(x, y) return x // y end },
  neg = { function(x) return -math.abs(x) end },
  sqrt = { function(x) return math.sqrt(x) end },
  exp = { function(x) return math.exp(x) end, nil, 2 },
  log = { function(x) return math.log(x) end, nil, 3 },
  log1p = { gpu.log1p, log1p, 5 },
  floor = { gpu.floor, floor },
  ceil = { gpu.ceil, function(x) return -floor(-x) end },
  round = { gpu.round, round },
  lt = { function(x, y) return x:lt(y) end, function(x, y) return flag(x < y) end },
  le = { function(x, y) return x:le(y) end, function(x, y) return flag(x <= y) end },
  ne = { function(x, y) return x:ne(y) end, function(x, y) return flag(x ~= y) end },
  bool = { function(x) return x:astype "bool" end, function(x) return flag(x ~= 0) end },
  maximum = {
    function(x, y) return gpu.maximum(x, y) end,
    function(x, y) return (x ~= x or x > y or x == y and 1 / x > 0) and x or y end,
  },
  i32 = { function(x) return x:astype "i32" end, function(x) return whole(x, -2 ^ 31, 2 ^ 31 - 1) end },
  i64 = { function(x) return x:astype "i64" end, function(x) return whole(x, -2 ^ 63, 2 ^ 63) end },
  u64 = { function(x) return x:astype "u64" end, function(x) return whole(x, 0, 2 ^ 64) end },
  of_i64 = { function(x) return x:bitcast "i64" end, function(x) return bits(x) + 0.0 end },
}

local given, out = gpu.array(lists, "f64"), gpu.empty(COUNT, "f64")
local function apply(f, count)
  local x, y = given[1]:load(gpu.bid(1), 32), given[2]:load(gpu.bid(1), 32)
  out:store(gpu.bid(1), f(table.unpack({ x, y }, 1, count)):astype "f64")
end
local counted = gpu.array({ 1, 2, 1 }, "i32"):bincount { weights = gpu.array({ 0.1, 5, 0.2 }, "f64") }
if counted:max() ~= 5 or counted:eq(0.1 + 0.2):sum() ~= 1 then print("atomic sums are", counted) end
for name, case in pairs(CASES) do
  local count = debug.getinfo(case[2] or case[1], "u").nparams
  gpu.kernel(function() apply(case[1], count) end):launch(COUNT // 32)
  for i, got in ipairs(out:totable()) do
    local want = (case[2] or case[1])(lists[1][i], lists[2][i])
    if (got == got or want == want) and math.ult(case[3] or 0, math.abs(bits(got) - bits(want))) then
      print(("%s(%a, %a) is %a, and not %a"):format(name, lists[1][i], lists[2][i], got, want))
      break
    end
  end
end
