-- An error says what to write, and what it says gives the right answer.
local gpu = require "gpu"
local helpers = require "rules.helpers"
local refuses = require("tile.harness").refuses

local fails = helpers.fails

describe("the advice in an error", function()
  local v, m, stamps
  before_each(function()
    gpu.use "cpu"
    v, m, stamps = gpu.array { 1, 2 }, gpu.array { { 1, 2 }, { 3, 4 } }, gpu.array({ 1700000001, 3 }, "i64")
  end)

  local function greatest(start)
    local best = start
    for i = 1, #stamps do
      if stamps[i] > best then best = stamps[i] end
    end
    return best
  end

  it("starts the greatest of integers from an integer", function()
    refuses("start from math.mininteger", function() stamps[2] = greatest(-math.huge) end)
    refuses("start from math.mininteger", function() stamps[2] = stamps:load(1, 2):maximum(-math.huge):max() end)
    refuses("t:round():astype", function() stamps[2] = (stamps:load(1, 2) / 2):max() end)
    gpu.kernel(function() stamps[2] = greatest(math.mininteger) end):launch(1)
    assert.equal(1700000001, stamps[2])
  end)

  it("divides a sum for the mean of a partial tile", function()
    helpers.each_case({
      { function(a) return a:load(1, 8):mean() end, "take t:sum() / n, where n counts the real elements" },
      { function(a) return a:load(1, 8):sum() / a:inside(1, 8):sum() end, 1.5 },
    }, v)
  end)

  it("translates other libraries' habits in a kernel", function()
    refuses("{keep = false}", function() v:store(1, m:load({ 1, 1 }, { 2, 2 }):sum(2)) end)
    refuses("axes count from 1", function() v[1] = m.shape[0] end)
    refuses("as in x:sum(1)", function() v[1] = v:load(1, 2):sum { axis = 1 } end)
    refuses("gpu.where(mask, tile, other)", function() v:store(1, v:load(1, 2, { mask = gpu.arange(2) < 2 })) end)
    refuses("an index for each axis", function() return m[gpu.arange(2)] * 2 end)
    gpu.kernel(function() v[1] = m.shape[m.ndim - 2] or 7 end):launch(1)
    assert.equal(7, v[1])
  end)

  it("and on whole arrays", function()
    fails("a:clone()", function() v:copy() end)
    fails("a:take(indices, 1)", function() local _ = m[gpu.array({ 2, 1 }, "i32")] end)
    fails("as in x:sum(1)", function() v:sum { axis = 1 } end)
    fails("gpu.where(mask, tile, other)", function() v:load(1, 2, { mask = v:gt(1) }) end)
    fails("gpu.layer_norm(x:transpose()):transpose()", function() m:layer_norm(nil, nil, nil, { axis = 1 }) end)
    fails("write { axis = 1 }", function() m:softmax(1) end)
    fails('let it wrap with :astype("u8")', function() gpu.zeros(2, "u8"):copy(stamps) end)
  end)
end)
