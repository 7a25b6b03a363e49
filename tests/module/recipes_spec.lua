-- From its third time on, a call follows a recipe in place of planning.
local gpu = require "gpu"
local support = require "support"

local TIMES = 4

local function counting(rows, columns, first)
  local numbers = {}
  for i = 1, rows do
    numbers[i] = {}
    for j = 1, columns do
      numbers[i][j] = (first + 7 * i + 3 * j) % 11
    end
  end
  return gpu.array(numbers), numbers
end

support.each_device("a repeated call", function(device)
  it("works on the arrays that it is given each time", function()
    for time = 1, TIMES do
      local whole, x = counting(9, 5, time)
      local b, y = counting(5, 3, 2 * time)
      local a = whole:slice(1, time, time + 3)
      local product, sums, joined = gpu.matmul(a, b):totable(), a:sum(2):totable(), gpu.cat({ a, a }, 1):totable()
      for i = 1, 4 do
        local row, total = x[time + i - 1], 0
        for j = 1, 3 do
          local dot = 0
          for k = 1, 5 do
            dot = dot + row[k] * y[k][j]
          end
          assert.equal(dot, product[i][j])
        end
        for k = 1, 5 do
          total = total + row[k]
        end
        assert.same({ { total }, row, row }, { sums[i], joined[i], joined[i + 4] })
      end
    end
  end)

  it("tells apart numbers, options, strides and arrays that share memory", function()
    local a, b = gpu.array { 3, 1, 2 }, gpu.array { 10, 20, 30 }
    local long, integers = gpu.array { 1, 2, 4, 8, 16 }, gpu.array({ 1 }, "i32")
    for _ = 1, TIMES do
      assert.same({ { 6, 2, 4 }, { 13, 21, 32 } }, { (a + a):totable(), (a + b):totable() })
      assert.same({ 33, 21, 12 }, (a + b:flip(1)):totable())
      assert.same({ 3, 6, 12 }, (long:slice(1, 1, 3) + long:slice(1, 2, 4)):totable())
      assert.same({ 5, 10, 20 }, (long:slice(1, 1, 3) + long:slice(1, 3, 5)):totable())
      assert.same({ { 6, 2, 4 }, { 9, 3, 6 } }, { (a * 2):totable(), (a * 3):totable() })
      assert.same({ "i32", "f32" }, { (integers * 2).dtype, (integers * 2.0).dtype })
      local values, indices = a:sort(1, { descending = true })
      assert.same({ { 3, 2, 1 }, { 1, 3, 2 } }, { values:totable(), indices:totable() })
      assert.same({ 1, 2, 3 }, a:sort(1, { descending = false }):totable())
    end
  end)

  it("copies between the views that it is given each time, and still refuses what does not fit", function()
    for time = 1, TIMES do
      local whole, x = counting(9, 2, time)
      whole:slice(1, time + 2, time + 3):copy(whole:slice(1, 1, 2):transpose())
      assert.same({ { x[1][1], x[2][1] }, { x[1][2], x[2][2] } }, whole:slice(1, time + 2, time + 3):totable())
      local wide, narrow = gpu.array({ time, time == TIMES and 300 or 7 }, "i32"), gpu.zeros(2, "u8")
      assert.same({ time, time == TIMES and 44 or 7 }, wide:astype("u8"):totable())
      local fits = pcall(function() narrow:copy(wide):totable() end)
      assert.equal(time < TIMES, fits)
    end
  end)

  it("reads data anew, and writes to out=", function()
    for time = 1, TIMES do
      local a, out = gpu.full(5, time), gpu.zeros(5)
      assert.equal(5 * time, a:sum())
      assert.equal(out, gpu.maximum(a, 2, { out = out }))
      assert.equal(math.max(time, 2), out[5])
    end
  end)

  it("frees what it makes on the way", function()
    local a, before = gpu.ones(1 << 20), nil
    for _ = 1, TIMES do
      local total = a:sum(1)
      assert.equal(1 << 20, total[1])
      total:free()
      collectgarbage()
      before = before or gpu.memory(device).used
      assert.equal(before, gpu.memory(device).used)
    end
  end)

  it("reports a stray index at the caller's line", function()
    local a = gpu.array { 5, 6, 7 }
    local function take(index) return (a:take(gpu.array({ index }, "i64"), 1)) end
    for time = 1, TIMES do
      assert.equal(5 + time % 3, take(1 + time % 3)[1])
    end
    assert.matches("recipes_spec.lua:%d+: .*outside 1 to 3", select(2, pcall(function() return take(4)[1] end)))
    assert.equal(7, take(3)[1])
  end)

  it("is right at every alignment, and on another stream", function()
    local long, stream = gpu.arange(80, "f16"), gpu.stream()
    for time = 1, TIMES do
      for first = 1, 9 do
        local part = long:slice(1, first, first + 63)
        local sum = time % 2 == 0 and stream:run(function() return part + part end) or part + part
        assert.same({ 2 * first, 2 * first + 126 }, { sum[1], sum[64] })
      end
    end
  end)

  it("takes far fewer of Lua's instructions", function()
    local a = gpu.ones { 3, 37 }
    local function instructions()
      local count = 0
      debug.sethook(function() count = count + 1 end, "", 1)
      a:mean(2)
      debug.sethook()
      return count
    end
    instructions()
    assert.is_true(instructions() > 5 * instructions())
  end)
end)

describe("a recipe", function()
  local CPU = { device = "cpu" }

  it("outlives the kernels that the library drops", function()
    local a = gpu.ones({ 1024, 33 }, CPU)
    for _ = 1, TIMES do
      a:sum(2):free()
    end
    for across = 2, 20 do
      for along = 2, 17 do
        gpu.ones({ (1 << 15) // (along * across) + 1, 8 * along, across }, CPU):sum(2):free()
        gpu.ones({ (1 << 15) // (along * across) + 1, along, across + 20 }, CPU):sum(2):free()
      end
      collectgarbage()
    end
    assert.equal(33, a:sum(2)[1024][1])
  end)

  it("stays with its device", function()
    for _ = 1, TIMES do
      for _, device in ipairs(gpu.devices()) do
        local a = gpu.full(7, 2, { device = device.id })
        local sum = a + a
        assert.same({ device.id, 4 }, { sum.device, sum[7] })
      end
    end
  end)
end)
