-- Numbers that a GPU's compiler is known to get wrong.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid

support.each_device("a choice between the least subnormal and 0", function()
  it("keeps its value when it is widened", function()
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
