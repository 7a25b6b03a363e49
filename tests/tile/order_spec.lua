local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid

support.each_device("a tile's topk", function()
  local KINDS = {
    f32 = { 0 / 0, math.huge, 2, 0, -math.huge },
    u32 = { 0xFFFFFFFF, 9, 2, 1, 0 },
    i64 = { math.maxinteger, 1 << 32, 0, -1, math.mininteger },
  }
  -- The place of an element in its kind. The last row has only the least.
  local function rank(i, j) return i == 3 and 5 or math.min(1 + (j * j + 5 * i) % 23, 5) end

  it("is stable for a small k and for a large, along either axis", function()
    local kernel = gpu.kernel(function(x, indices, k, axis)
      local tile = x:load({ 1, 1 }, x.shape)
      local _, found = (axis == 1 and tile:transpose() or tile):topk(k, axis)
      indices:store({ 1, 1 }, axis == 1 and found:transpose() or found)
    end)
    for _, case in ipairs { { "f32", 9, 2 }, { "u32", 3, 1 }, { "i64", 5, 1 }, { "f32", 30, 2 } } do
      local dtype, k, axis = table.unpack(case)
      local x = gpu.array(grid({ 3, 50 }, function(i, j) return KINDS[dtype][rank(i, j)] end), dtype)
      local indices = gpu.zeros({ 3, k }, "i32")
      kernel:launch(1, x, indices, k, axis)
      for i, got in ipairs(indices:totable()) do
        local order = grid({ 50 }, function(j) return j end)
        table.sort(order, function(a, b) return rank(i, a) * 50 + a < rank(i, b) * 50 + b end)
        assert.same({ table.unpack(order, 1, k) }, got)
      end
    end
  end)
end)
