-- A stray index is an error.
local gpu = require "gpu"
local helpers = require "rules.helpers"
local process = require "cpu.process"
local support = require "support"

local fails = helpers.fails
local lua_assert = package.loaded._G.assert -- busted has one of its own
local FROM_ONE = "indices count from 1"

local function total_from(first, a)
  local total = 0
  for i = first, #a - 1 + first do
    total = total + a[i]
  end
  return total
end

support.each_device("an index in a kernel", function()
  it("must name an element if it is a scalar or was read, unless that is waived", function()
    -- stylua: ignore
    helpers.each_case({
      { function(a) return a[gpu.bid(1) - 1] end, "index 0 " },
      { function(a) return a[#a + 1] end, "is out of range for the length 3; indices count from 1" },
      { function(a) return a:unsqueeze(1)[gpu.bid(1) + 1]:load(1, 2):sum() end, FROM_ONE },
      { function(a, ids) return a[ids:load(1, 4)]:sum() end, "give pad= or a mask" },
      { function(a, ids) return a:gather(ids:load(1, 4) + 2):sum() end, "index 4 " },
      { function(a, ids) return gpu.where(ids:load(1, 4) > 0, a[ids:load(1, 4)], 0):sum() end, FROM_ONE },
      { function(_, _, n) n[#n + 1] = 1 end, 'give outside = "drop" or a mask' },
      { function(_, ids, n) n:scatter(ids:load(1, 4), 1) end, "index 0 " },
      { function(_, ids, n) n:atomic_add(ids:load(1, 4), 1) end, FROM_ONE },
      { function(_, _, n) n:store(gpu.bid(1) - 1, gpu.ones(2, "i32")) end, "there is no tile 0 to store to" },

      { function(a) return total_from(1, a) end, 60 },
      { function(a) return a[gpu.arange(8) - 2]:sum() end, 60 },
      { function(a) return a:gather(#a + 1, { pad = 7 }) end, 7 },
      { function(a, ids) return a:gather(ids:load(1, 4), { pad = 0 }):sum() end, 30 },
      { function(a, ids) return a:gather(ids:load(1, 4), { mask = ids:load(1, 4) > 0 }):sum() end, 30 },
      { function(a, ids) local i = ids:load(1, 4) return (i > 0 and a[i] or 0):sum() end, 30 },
      { function(a) if #a > 3 then return a[4] end return 1 end, 1 },
      { function(a, ids) return a[ids:slice(1, 2, 3):load(1, 4)]:sum() end, 30 },
      { function(a, ids)
        local rows = ids:slice(1, 2, 3):unsqueeze(2):load({ 1, 1 }, { 4, 2 }):flip(2)
        return a[rows:matmul(gpu.ones(2, "i32"))]:sum()
      end, 30 },
      { function(a) return a:load(9, 4):sum() + a:load_at(-1, 4):sum() end, 30 },
      { function(a) return a:unsqueeze(1):sample(-5.0, 9.0) end, 0 },
      { function(_, ids, n) n:scatter(ids:load(1, 4), 1, { outside = "drop" }) end, 0 },
      { function(_, ids, n) n:atomic_add(ids:load(1, 4), 1, { outside = "drop" }) end, 0 },
      { function(_, ids, n) local i = ids:load(1, 4) if i > 0 then n[i] = 1 end end, 0 },
      { function(_, _, n) n:store(gpu.bid(1) - 1, gpu.ones(2, "i32"), { outside = "drop" }) end, 0 },
      { function(_, _, n) n:store(9, gpu.ones(2, "i32")) n:store_at(-1, gpu.ones(4, "i32")) end, 0 },
    }, gpu.array { 10, 20, 30 }, gpu.array({ 0, 1, 2, 0 }, "i32"), gpu.zeros(3, "i32"))
  end)

  it("is checked in a loop, on every launch", function()
    local kernel, a = gpu.kernel(function(x, first) x[1] = total_from(first[1], x) end), gpu.ones(3)
    kernel:launch(1, a, gpu.array({ 1 }, "i64"))
    assert.equal(3, a[1])
    helpers.fails_at(helpers.line_of(total_from) + 3, "index 0 ", kernel.launch, kernel, 1, a, gpu.zeros(1, "i64"))
  end)

  it("is found after launches whose sizes kept it inside", function()
    local function number(a) a[gpu.bid(1)] = gpu.bid(1) end
    local kernel, a = gpu.kernel(number), gpu.zeros(4)
    kernel:launch(4, a)
    helpers.fails_at(helpers.line_of(number), "index 5 ", kernel.launch, kernel, 5, a)
    assert.same({ 1, 2, 3, 4 }, a:totable())
  end)

  it("is found on the last trip of a loop that starts at its block", function()
    for _, step in ipairs { 1, 3 } do
      local function mark(a, limits)
        for i = (gpu.bid(1) - 1) * 6 + 1, #limits - 2, step do
          a[gpu.bid(1)][i] = 1
        end
      end
      local kernel, a = gpu.kernel(mark), gpu.zeros { 2, 10 }
      kernel:launch(2, a, gpu.zeros(12))
      assert.equal(step == 1 and 10 + 4 or 4 + 2, a:sum())
      helpers.fails_at(helpers.line_of(mark) + 2, " is out of range", kernel.launch, kernel, 2, a, gpu.zeros(12 + step))
    end
  end)

  it("ends a `while` that runs off the array", function()
    -- stylua: ignore
    helpers.each_case({
      { function(a) local i = 1 while a[i] ~= 7 do i = i + 1 end return i end, FROM_ONE },
      { function(a) local i = a:load(1, 2) while a[i] ~= 7 do i = i + 1 end return i:sum() end, FROM_ONE },
      { function(a) local i = 1 while i <= #a and a[i] ~= 7 do i = i + 1 end return i end, 4 },
    }, gpu.array({ 1, 2, 3 }, "i32"))
  end)
end)

describe("a loop that starts at its block and ends with its array", function()
  it("runs without checks", function()
    for _, step in ipairs { 1, 3 } do
      local script =
        "gpu.kernel(function(a) for i = 2 * gpu.bid(1), #a, %d do a[i] = 1 end end):launch(4, gpu.zeros(9))"
      local source = process.run("GPUTILE_DUMP=cuda", script:format(step))
      assert.matches("KERNEL(", source, 1, true)
      assert.not_matches("reserve_record", source, 1, true)
    end
  end)
end)

describe("a tile of indices under GPUTILE_CHECK", function()
  it("may hang over the end as a load's tile does, but not be off by one", function()
    local output = process.run(
      "GPUTILE_CHECK=1",
      [[
local a, o = gpu.arange(5, "f32"), gpu.zeros(5)
local function run(f)
  local ok, message = pcall(function()
    gpu.kernel(function() f((gpu.bid(1) - 1) * 4 + gpu.arange(4)) end):launch(2)
    gpu.sync()
  end)
  print(ok and o:sum() or message:match "index %d+")
end
run(function(i) o[i] = 2 * a[i] end)
run(function(i) o[i] = i end)
run(function(i) o[i] = a[i - 1] end)
run(function(i) o[i] = a[i + 1] end)
run(function(i) o[i + 1] = a[i] end)
run(function(i) o[i] = a:gather(i + 1, { pad = 0 }) end)
]]
    )
    assert.matches("30.0\n15.0\nindex 0\nindex 6\nindex 6\n14.0\n", output, 1, true)
  end)
end)

support.each_device("an index of a whole array", function()
  it("must name an element, however it was made", function()
    local a, ids = gpu.array { 10, 20, 30 }, gpu.array({ 0, 1, 2 }, "i32")
    fails(FROM_ONE, function() local _ = a[ids] end)
    fails("index 4 ", function() a:gather(gpu.array({ 2, 3, 4 }, "i32")) end)
    fails(FROM_ONE, function() a:clone()[ids] = 1 end)
    fails(FROM_ONE, function() a:clone():atomic_add(ids, 1) end)
    fails(FROM_ONE, function() a:store(-1, a) end)
    assert.is_nil(a[0])
    assert.is_nil(a[4])
    assert.same({ -1, 10, 20 }, a:gather(ids, { pad = -1 }):totable())
    a:scatter(ids, 5, { outside = "drop" })
    assert.same({ 5, 5, 30 }, a:totable())
  end)
end)

describe("a:tiles", function()
  it("is the grid that covers the array", function()
    gpu.use "cpu"
    assert.same({ 3 }, gpu.zeros(9):tiles(4))
    assert.same({ 2, 1 }, gpu.tiles(gpu.zeros { 8, 3 }, { 4, 4 }))
    assert.same({ 0 }, gpu.zeros(0):tiles(4))
    fails("a positive side for each axis", function() gpu.zeros({ 2, 2 }):tiles(4) end)
    fails("a positive side for each axis", function() gpu.zeros(2):tiles(0) end)
    helpers.each_case({ { function(a) return a:tiles({ 4, 2 })[2] end, 3 } }, gpu.zeros { 8, 5 })
  end)
end)

-- Block {2, 1} fails at the stage that `stage` names.
local function product(a, b, c, stage)
  local i, j = gpu.bid(1), gpu.bid(2)
  local spared = i ~= 2 or j ~= 1
  lua_assert(a.shape[2] == b.shape[1], "the shapes differ")
  lua_assert(spared or stage[1] ~= 1, "before the loop")
  local acc = gpu.zeros { 64, 64 }
  for k = 1, gpu.cdiv(a.shape[2], 32) do
    lua_assert(spared or stage[1] ~= 2 or k ~= 2, "in the loop")
    acc = gpu.mma(a:load({ i, k }, { 64, 32 }), b:load({ k, j }, { 32, 64 }), acc)
  end
  lua_assert(spared or stage[1] ~= 3 or acc:max() < 0, "after the loop")
  c:store({ i, j }, acc)
end

local function filled(rows, columns, value, dtype)
  return gpu.full({ rows, columns }, value, { dtype = dtype, device = "cpu" })
end

describe("a product that can fail", function()
  it("keeps TMA and its producer warp", function()
    gpu.use "cpu"
    local a = filled(256, 256, 1, "bf16")
    local result = gpu.kernel(product):compile("sm_90a", a, a, filled(256, 256, 0, "f32"), gpu.zeros(1, "i32"))
    assert.matches("cp.async.bulk.tensor", result.ptx, 1, true)
    assert.matches("wgmma.mma_async", result.ptx, 1, true)
    assert.is_true(result.threads > 128, "one warp group multiplies, and more threads copy")
  end)
end)

support.each_device("a product that fails", function(device)
  it("says where, and leaves the other blocks' results", function()
    local kernel, first = gpu.kernel(product), helpers.line_of(product)
    local a, b = filled(256, 256, 1, "bf16"):to(device), filled(256, 128, 2, "bf16"):to(device)
    for stage, case in ipairs { { 4, "before the loop" }, { 7, "in the loop" }, { 10, "after the loop" }, {} } do
      local c = gpu.full({ 256, 128 }, -1)
      local function launch() kernel:launch(c:tiles { 64, 64 }, a, b, c, gpu.array({ stage }, "i32")) end
      if case[1] then
        helpers.fails_at(first + case[1], case[2], launch)
      else
        launch()
      end
      local expected = filled(256, 128, 512, "f32")
      if case[1] then expected:slice(1, 65, 128):slice(2, 1, 64):fill(-1) end
      assert.is_true(expected:tobytes() == c:tobytes(), case[2])
    end
    local c, stage = gpu.zeros { 256, 128 }, gpu.zeros(1, "i32")
    helpers.fails_at(first + 3, "the shapes differ", kernel.launch, kernel, { 4, 2 }, a, b:slice(1, 1, 128), c, stage)
  end)
end)
