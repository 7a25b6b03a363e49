-- For control.c, which lends a 64 by 64 mask whose bytes are 255, 2, 0, 128, 1, 0 and 254 in turn.
local gpu = require "gpu"
local N = 64

---@param i integer
local function bit(i) return (i % 7 == 3 or i % 7 == 6) and 0 or 1 end

---@param a gpu.Array
---@param expected fun(i: integer): number
local function check(a, expected)
  for i, x in ipairs(a:reshape(-1):totable()) do
    assert((x == true and 1 or x or 0) == expected(i), i)
  end
end

local scalars = gpu.kernel(function(m, out)
  for i = 1, out.shape[1] do
    out[i] = gpu.astype(m[i], "i32") + gpu.astype(m:load(i, 1), "i32"):sum()
  end
end)

return function(lent)
  local square = lent:to(gpu.device())
  local mask, count, places = square:reshape(-1), 0, {}
  for i = 1, N * N do
    count = count + bit(i)
    places[#places + 1] = bit(i) == 1 and i or nil
  end
  assert(mask:sum() == count and mask:slice(1, 1, 2):all() and mask[2] == true)
  check(~mask, function(i) return 1 - bit(i) end)
  check(mask & mask:flip(1), function(i) return bit(i) & bit(N * N + 1 - i) end)
  check(mask:clone():astype "f32", bit)
  check(mask[gpu.arange(N)]:astype "i32", bit)
  check(gpu.fuse(function(m) return gpu.where(~m, 0.5, 2) + m end)(mask), function(i) return 0.5 + 2.5 * bit(i) end)
  local chosen = gpu.arange(N * N)[mask]
  assert(chosen.shape[1] == count)
  check(chosen, function(i) return places[i] end)
  check(gpu.matmul(square, square:transpose()):astype "i32", function(i)
    local sum = 0
    for k = 1, N do
      sum = sum + bit((i - 1) // N * N + k) * bit((i - 1) % N * N + k)
    end
    return sum
  end)
  local out = gpu.empty(7, "i32")
  scalars:launch(1, mask, out)
  check(out, function(i) return 2 * bit(i) end)
end
