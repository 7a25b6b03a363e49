-- A loop's index, divided by what only the launch knows, against plain Lua.
local gpu = require "gpu"
local support = require "support"

local function bounded(x) return math.max(math.min(x, 1000), 0) end

local function walk(put, first, last, width, height)
  first, last, width, height = bounded(first), bounded(last), bounded(width), bounded(height)
  local hash = 0
  for k = first, last do
    if k % 3 ~= 1 and width > 0 then hash = hash * 31 + k // width * 7 + k % width end
    for j = 0, k % 4 do
      if height > 0 then hash = hash * 17 + (j + k) // height + (j + k) % height * 3 + (k + 2) % height end
    end
    if k == 40 then break end
  end
  put(hash)
end

support.each_device("a loop that divides its index", function()
  it("gives Lua's quotients and remainders from any start, in branches and in inner loops", function()
    local kernel = gpu.kernel(function(out, ...)
      walk(function(hash) out[1] = hash end, ...)
    end)
    local out = gpu.zeros(1, "i64")
    for _, case in ipairs { { 0, 30, 4, 3 }, { 7, 99, 5, 1 }, { 3, 9, 1, 50 }, { 5, 4, 2, 2 }, { 2, 20, 0, 6 } } do
      kernel:launch(1, out, table.unpack(case))
      walk(function(hash) assert.equal(hash, out[1]) end, table.unpack(case))
    end
  end)
end)

describe("such a loop", function()
  it("has no division in a GPU's code if it starts from 0", function()
    local kernel = gpu.kernel(function(a, out, count, width)
      local sum = gpu.zeros(32)
      width = bounded(width - 1) + 1
      for k = 0, bounded(count) do
        sum = sum + a:load({ k // width + 1, k % width + 1 }, { 1, 32 }, { pad = 0 }):reshape(32)
      end
      out:store(1, sum)
    end)
    local ptx =
      kernel:compile("sm_80", gpu.empty({ 4, 64 }, { device = "cpu" }), gpu.empty(32, { device = "cpu" }), 7, 2).ptx
    assert.not_matches("%sdiv%.", ptx)
    assert.not_matches("%srem%.", ptx)
  end)
end)
