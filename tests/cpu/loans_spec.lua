-- The CPU reads a tile in its array for as long as it can, and writes results straight to theirs. Nothing may show it.
local gpu = require "gpu"
local list = require("arrays.plain").list

describe("a tile that the CPU has not copied", function()
  local before = gpu.device().id
  before_each(function() gpu.use "cpu" end)
  teardown(function() gpu.use(before) end)

  it("may be stored over the elements that it came from", function()
    local makers = {
      function(x, side) return x:load_at(50, side) end,
      function(x, side) return x:load_at(50, side) + 1000 end,
      function(x, side) return x:gather(gpu.arange(side) + 49) end,
    }
    for number, make in ipairs(makers) do
      local move = gpu.kernel(function(x, side, to) x:store_at(to, make(x, side)) end)
      for _, side in ipairs { 7, 64, 75 } do
        for _, to in ipairs { 1, 47, 50, 51, 90, 200 } do
          local x = gpu.arange(300, "f32")
          move:launch(1, x, side, to)
          local added = number == 2 and 1000 or 0
          assert.are.same(
            list(300, function(i) return i >= to and i < to + side and i - to + 50 + added or i end),
            x:totable()
          )
        end
      end
    end
  end)

  it("keeps its values through a write in a branch or a loop", function()
    local kernel = gpu.kernel(function(x, out, trips)
      local t, sum = x:load(1, 64), gpu.zeros(64)
      for _ = 1, trips do
        sum = sum + t
        if trips > 1 then x:store(1, sum * 0) end
      end
      out:store(1, sum + t)
    end)
    for trips = 0, 3 do
      local out = gpu.empty(64)
      kernel:launch(1, gpu.arange(64, "f32"), out, trips)
      assert.are.same(list(64, function(i) return i * (trips + 1) end), out:totable())
    end
  end)

  it("is transposed in every size of element and of side", function()
    for _, dtype in ipairs { "u8", "i16", "f32", "i64" } do
      for _, sides in ipairs { { 2, 70 }, { 70, 3 }, { 5, 9 }, { 8, 15 }, { 16, 16 }, { 37, 19 } } do
        local m, n = table.unpack(sides)
        local function element(i, j) return (i * 31 + j * 7) % 251 end
        local x = gpu.array(
          list(m, function(i)
            return list(n, function(j) return element(i, j) end)
          end),
          dtype
        )
        local want = list(n, function(j)
          return list(m, function(i) return element(i, j) end)
        end)
        assert.are.same(want, x:transpose():clone():totable())
      end
    end
  end)

  it("counts its padding in a reduction, unless that is the identity", function()
    local kernel = gpu.kernel(
      function(x, out, pad) out:store({ 1, 1 }, x:load({ 1, 1 }, { 3, 96 }, { pad = pad }):sum(2)) end
    )
    for pad = 0, 2, 2 do
      local out = gpu.empty { 3, 1 }
      kernel:launch(1, gpu.ones { 2, 70 }, out, pad)
      assert.are.same({ { 70 + 26 * pad }, { 70 + 26 * pad }, { 96 * pad } }, out:totable())
    end
  end)

  it("leaves out the padding along k only where the other operand is finite", function()
    local kernel = gpu.kernel(
      function(a, b, c)
        c:store({ 1, 1 }, gpu.matmul(a:load({ 1, 1 }, { 2, 16 }), b:load({ 1, 1 }, { 16, 32 }, { pad = 0 })))
      end
    )
    for _, dtype in ipairs { "f32", "f64" } do
      for column = 6, 16 do
        local a, b, c = gpu.ones({ 2, 16 }, dtype), gpu.ones({ 5, 32 }, dtype), gpu.empty({ 2, 32 }, dtype)
        a[1][column], a[2][column] = 3e38, column % 2 == 0 and -math.huge or 0 / 0
        kernel:launch(1, a, b, c)
        assert.is_true(c[1]:eq(5):all() and c[2]:isnan():all())
        a[2][column] = 1
        kernel:launch(1, a, b, c)
        assert.is_true(c:eq(5):all())
      end
    end
  end)

  it("may be a batch of matrices in any layout, whose products are stored anywhere", function()
    local kernel = gpu.kernel(function(a, b, c)
      local function load(x) return x:load({ gpu.bid(1), 1, 1 }, { 2, 4, 4 }) end
      c:store({ gpu.bid(1), 1, 1 }, gpu.mma(load(a), load(b), gpu.ones { 2, 4, 4 }))
    end)
    local function batch(f)
      return list(3, function(n)
        return list(4, function(i)
          return list(4, function(j) return f(n, i, j) + 0.0 end)
        end)
      end)
    end
    local A, B = batch(function(n, i, j) return n + 2 * i - j end), batch(function(n, i, j) return n * i - j * j end)
    local want = batch(function(n, i, j)
      local a, b = A[n][i], B[n]
      return 1 + a[1] * b[1][j] + a[2] * b[2][j] + a[3] * b[3][j] + a[4] * b[4][j]
    end)
    for _, order in ipairs { { 1, 2, 3 }, { 1, 3, 2 }, { 2, 1, 3 } } do
      for target = 1, 3 do
        local arrays = list(3, function() return gpu.zeros({ 4, 4, 4 }):permute(order):slice(1, 1, 3) end)
        arrays[1]:copy(gpu.array(A))
        arrays[2]:copy(gpu.array(B))
        kernel:launch(2, arrays[1], arrays[2], arrays[target])
        assert.are.same(want, arrays[target]:totable())
      end
    end
  end)

  it("multiplies its padding by an infinity", function()
    local kernel = gpu.kernel(function(a, b, c)
      local function load(x) return x:load({ 1, 1 }, { 4, 4 }, { pad = 0 }) end
      c:store({ 1, 1 }, gpu.mma(load(a), load(b), gpu.ones { 4, 4 }))
    end)
    local a, b, c = gpu.ones { 2, 3 }, gpu.ones { 3, 2 }, gpu.empty { 4, 4 }
    kernel:launch(1, a, b, c)
    assert.are.same({ { 4, 4, 1, 1 }, { 4, 4, 1, 1 }, { 1, 1, 1, 1 }, { 1, 1, 1, 1 } }, c:totable())
    a[2][1], b[3][1] = math.huge, math.huge
    kernel:launch(1, a, b, c)
    local nans = { { 0, 0, 0, 0 }, { 0, 0, 1, 1 }, { 1, 0, 0, 0 }, { 1, 0, 0, 0 } }
    assert.are.same(nans, c:isnan():astype("i32"):totable())
  end)
end)
