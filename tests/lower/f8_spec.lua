-- Products of f8 tiles against plain Lua. Some tensor cores keep 14 bits of such a sum, and these need up to 22.
local gpu = require "gpu"
local grid = require("tile.harness").grid
local support = require "support"

local K, START = 512, 1 << 20
local function left(i, k) return (i * 5 + k * 3 + i * k) % 9 - 1 end
local function right(j, k) return (j * 3 + k * 7 + j * k) % 7 - 1 end

local kernel = gpu.kernel(function(a, b, c, T)
  local function step(k, acc)
    local x, y = a:load({ 1, k }, { T, 64 }), b:load({ 1, k }, { T, 64 })
    return gpu.mma(x, y:transpose(), acc)
  end
  local acc = step(1, gpu.full({ T, T }, START + 1, "f32"))
  for k = 2, a.shape[2] // 64 do
    acc = step(k, acc)
  end
  c:store({ 1, 1 }, acc)
end)

local function operands(T, dtype)
  return gpu.array(grid({ T, K }, left), dtype), gpu.array(grid({ T, K }, right), dtype), gpu.zeros { T, T }, T
end

support.each_device("a sum of f8 products", function()
  for _, case in ipairs { { 32, "f8e4m3" }, { 32, "f8e5m2" }, { 64, "f8e4m3" } } do
    it(("has all the bits of f32, in tiles of %d %s"):format(table.unpack(case)), function()
      local a, b, c, T = operands(table.unpack(case))
      kernel:launch(1, a, b, c, T)
      local wanted = grid({ T, T }, function(i, j)
        local sum = START + 1
        for k = 1, K do
          sum = sum + left(i, k) * right(j, k)
        end
        return sum
      end)
      assert.same(wanted, c:totable())
    end)
  end

  it("takes every f8 at its value", function()
    local product = gpu.kernel(
      function(a, b, c) c:store({ 1, 1 }, gpu.matmul(a:load({ 1, 1 }, { 256, 32 }), b:load({ 1, 1 }, { 32, 8 }))) end
    )
    for dtype, bits in pairs { f8e4m3 = 3, f8e5m2 = 2 } do
      local function value(code)
        local exponent, fraction = code % 128 >> bits, code % (1 << bits)
        local size = (math.min(exponent, 1) + fraction / 2 ^ bits) * 2 ^ (math.max(exponent, 1) - (64 >> bits) + 1)
        if code % 128 > (bits == 3 and 126 or 124) then return "nan" end
        return (code < 128 and 1 or -1) * (bits == 2 and exponent == 31 and math.huge or size)
      end
      local codes = gpu.array(grid({ 256, 32 }, function(i, k) return k == i % 32 + 1 and i - 1 or 0 end), "u8")
      local out = gpu.zeros { 256, 8 }
      product:launch(1, gpu.frombytes(codes:tobytes(), { 256, 32 }, dtype), gpu.ones({ 32, 8 }, dtype), out)
      for i, row in ipairs(out:totable()) do
        assert.equal(value(i - 1), row[8] ~= row[8] and "nan" or row[8], ("%s %d"):format(dtype, i - 1))
      end
    end
  end)
end)

describe("a sum of f8 products", function()
  for capability, what in pairs { ["8.0"] = "with no instruction for it", ["8.9"] = "whose instruction is short" } do
    it("is as exact for a GPU " .. what, function()
      local command = "${LUA:-lua5.4} ${BUSTED:-$(command -v busted)} -o plainTerminal --lazy \z
        --filter=' on cuda:0' tests/lower/f8_spec.lua"
      local output = support.on_standin(command, { STANDIN_CAPABILITY = capability })
      assert.matches("4 successes / 0 failures / 0 errors", output)
    end)
  end

  it("compiles for each architecture, with the tensor cores", function()
    gpu.use "cpu"
    for _, arch in ipairs { "sm_80", "sm_89", "sm_90" } do
      assert.matches("mma%.sync", kernel:compile(arch, operands(32, "f8e4m3")).ptx)
    end
  end)
end)
