-- From its third time on, a call on the CPU follows a recipe in place of planning.
local gpu = require "gpu"

local CPU, TIMES = { device = "cpu" }, 4

local function counting(rows, columns, first)
  local numbers = {}
  for i = 1, rows do
    numbers[i] = {}
    for j = 1, columns do
      numbers[i][j] = (first + 7 * i + 3 * j) % 11
    end
  end
  return gpu.array(numbers, CPU), numbers
end

describe("a repeated call on the CPU", function()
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
    local a, b = gpu.array({ 3, 1, 2 }, CPU), gpu.array({ 10, 20, 30 }, CPU)
    local long, integers = gpu.array({ 1, 2, 4, 8, 16 }, CPU), gpu.array({ 1 }, { dtype = "i32", device = "cpu" })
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

  it("reads data anew, and writes to out=", function()
    for time = 1, TIMES do
      local a, out = gpu.full(5, time, CPU), gpu.zeros(5, CPU)
      assert.equal(5 * time, a:sum())
      assert.equal(out, gpu.maximum(a, 2, { out = out }))
      assert.equal(math.max(time, 2), out[5])
    end
  end)

  it("frees what it makes on the way", function()
    local a, before = gpu.ones(1 << 20, CPU), nil
    for _ = 1, TIMES do
      local total = a:sum(1)
      assert.equal(1 << 20, total[1])
      total:free()
      collectgarbage()
      before = before or gpu.memory("cpu").used
      assert.equal(before, gpu.memory("cpu").used)
    end
  end)

  it("reports a stray index at the caller's line", function()
    local a = gpu.array({ 5, 6, 7 }, CPU)
    local function take(index) return (a:take(gpu.array({ index }, { dtype = "i64", device = "cpu" }), 1)) end
    for time = 1, TIMES do
      assert.equal(5 + time % 3, take(1 + time % 3)[1])
    end
    assert.matches("recipes_spec.lua:%d+: .*outside 1 to 3", select(2, pcall(take, 4)))
    assert.equal(7, take(3)[1])
  end)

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

  it("takes far fewer of Lua's instructions", function()
    local a = gpu.ones({ 3, 37 }, CPU)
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
