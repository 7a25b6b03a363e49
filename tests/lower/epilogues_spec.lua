-- What becomes of the results of products: stores and atomic additions by TMA, and operands of further products. The
-- data are small integers, so every sum is exact.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid

local T = 64

local function left(i, k) return (i * 5 + k * 3 + i * k) % 3 - 1 end
local function right(k, j) return (k * 7 + j * 2 + k * j // 3) % 3 - 1 end
local function operands(rows, depth, columns)
  return gpu.array(grid({ rows, depth }, left), "bf16"), gpu.array(grid({ depth, columns }, right), "bf16")
end

local function sum(first, last, f)
  local total = 0
  for k = first, last do
    total = total + f(k)
  end
  return total
end

local function product(depth)
  return function(i, j)
    return sum(1, depth, function(k) return left(i, k) * right(k, j) end)
  end
end

-- A block takes a stretch of K and of the columns, and adds its products to all the rows.
local function add_products(a, b, out, factor)
  local k, j = gpu.bid(1), gpu.bid(2)
  for i = 1, gpu.cdiv(#a, T) do
    local t = gpu.matmul(a:load({ i, k }, { T, T }), b:load({ k, j }, { T, T })) * factor
    out:store({ i, j }, t:astype(out.dtype), { atomic = "add" })
  end
end
local exact, fast = gpu.kernel(add_products), gpu.kernel(add_products, { fast_math = true })

local store_in_loop = gpu.kernel(function(a, b, out, step)
  for i = 1, gpu.cdiv(#a, T) do
    out:store({ step() * (i - 1) + 1, 1 }, gpu.matmul(a:load({ i, 1 }, { T, T }), b:load({ 1, 1 }, { T, T })))
  end
end)
local function moving() return 1 end
local function still() return 0 end

local store_reshaped = gpu.kernel(function(a, b, out)
  local i = gpu.bid(1)
  out:store({ i, 1, 1, 1 }, gpu.matmul(a:load({ i, 1 }, { T, T }), b:load({ 1, 1 }, { T, T })):reshape { 2, 8, 4, T })
end)

support.each_device("the result of a product", function()
  for _, case in ipairs { { "f32", exact }, { "f32", fast }, { "bf16", exact }, { "f16", exact }, { "i32", exact } } do
    local dtype, kernel = table.unpack(case)
    it(("is added to an array of %s%s"):format(dtype, kernel == fast and ", with fast_math" or ""), function()
      local a, b = operands(150, 128, 72)
      local whole, want = gpu.full({ 152, 80 }, 3, dtype), product(128)
      kernel:launch({ 2, 2 }, a, b, whole:slice(1, 1, 150):slice(2, 1, 72), 1)
      local expected = grid({ 152, 80 }, function(i, j) return 3 + (i <= 150 and j <= 72 and want(i, j) or 0) end)
      assert.same(expected, whole:totable())
    end)
  end

  it("is added without the loss of subnormal numbers", function()
    if support.lacks "subnormals" then return pending "the device does not keep them" end
    local LEAST = 2.0 ^ -149
    local a, b = gpu.ones({ T, T }, "bf16"), gpu.ones({ T, T }, "bf16")
    for _, factor in ipairs { 0.0, LEAST, 2.0 ^ -100, 0.5 } do
      local out = gpu.full({ T, T }, 5 * LEAST)
      exact:launch({ 1, 1 }, a, b, out, factor)
      local want = string.unpack("f", string.pack("f", 5 * LEAST + T * factor))
      assert.same(grid({ T, T }, function() return want end), out:totable())
    end
  end)

  it("is stored in each trip of a loop, where the last store to a place wins", function()
    local a, b = operands(3 * T, T, T)
    local out, want = gpu.zeros { 3 * T, T }, product(T)
    store_in_loop:launch(1, a, b, out, moving)
    assert.same(grid(out.shape, want), out:totable())
    store_in_loop:launch(1, a, b, out, still)
    assert.same(grid(out.shape, function(i, j) return want(i <= T and i + 2 * T or i, j) end), out:totable())
  end)

  it("is reshaped and stored", function()
    local a, b = operands(2 * T, T, T)
    local out, want = gpu.zeros({ 3, 7, 4, 56 }, "bf16"), product(T)
    store_reshaped:launch(2, a, b, out)
    assert.same(grid(out.shape, function(n, y, x, j) return want((n - 1) * 32 + (y - 1) * 4 + x, j) end), out:totable())
  end)

  it("feeds further products either way round, beside one that needs none of it", function()
    local kernel = gpu.kernel(function(a, b, out)
      local B, total = b:load({ 1, 1 }, { T, T }), gpu.zeros { T, T }
      for i = 1, #a // T do
        local A = a:load({ i, 1 }, { T, T })
        local s = (gpu.matmul(A, B) % 3):astype "bf16"
        total = gpu.mma(s:transpose(), B, total) + gpu.mma(A, s, gpu.matmul(A, B:transpose()))
      end
      out:store({ 1, 1 }, total)
    end)
    local a, b = operands(2 * T, T, T)
    local out, first = gpu.zeros { T, T }, product(T)
    local s = grid({ 2 * T, T }, function(i, j) return first(i, j) % 3 end)
    kernel:launch(1, a, b, out)
    local function want(i, j)
      return sum(0, 1, function(trip)
        local above = trip * T
        return sum(
          1,
          T,
          function(k) return s[above + k][i] * right(k, j) + left(above + i, k) * (s[above + k][j] + right(j, k)) end
        )
      end)
    end
    assert.same(grid({ T, T }, want), out:totable())
  end)

  it("is summed over gathered rows, however few the trips", function()
    local kernel = gpu.kernel(function(a, b, out, period, trips)
      local rows, acc = (gpu.arange(T, "i32") + gpu.bid(1)):unsqueeze(2) % period, gpu.zeros { T, T }
      for k = 1, trips do
        acc = gpu.mma(a:gather({ rows + k - 2, gpu.arange(T) }, { pad = 0 }), b:load({ k, 1 }, { T, T }), acc)
      end
      out:store({ gpu.bid(1), 1 }, acc)
    end)
    local a, b = operands(20, 7 * T, T)
    for _, case in ipairs { { 0, 3 }, { 1, 4 }, { 7, 2 }, { 7, 3 }, { 7, 4 } } do
      local trips, stages = table.unpack(case)
      local out = gpu.ones { 2 * T, T }
      kernel:launch({ 2, stages = stages }, a, b, out, 19, trips)
      local function want(i, j)
        return sum(1, trips, function(k)
          local row = ((i - 1) % T + 2 + (i - 1) // T) % 19 + k - 2
          return row >= 1 and row <= 20 and sum(1, T, function(c) return left(row, c) * right((k - 1) * T + c, j) end)
            or 0
        end)
      end
      assert.same(grid(out.shape, want), out:totable())
    end
  end)

  for _, height in ipairs { 64, 128 } do
    it(("is summed over %d rows that lists pick, in more jobs than run at once"):format(height), function()
      local kernel = gpu.kernel(function(a, b, rows, pages, out, M)
        local i = gpu.bid(1)
        local picked, acc = rows:load(i, M):unsqueeze(2), gpu.zeros { M, T }
        for k = 1, #pages do
          local columns = (k - 1) * T + gpu.arange(T)
          local page = pages:gather(gpu.full({ T, 1 }, k, "i32")) * T + gpu.arange(T):unsqueeze(2)
          local x = a:gather({ picked, columns }, { pad = 0, mask = picked:ne(3) })
          acc = gpu.mma(x, b:gather { page, gpu.arange(T) }, acc)
        end
        out:store({ i, 1 }, acc)
      end)
      local jobs, pages = support.standin and gpu.device().multiprocessors + 1 or 3, { 2, 0, 1 }
      local function row(i) return i * 7 % 11 end
      local a, b = operands(9, 3 * T, T)
      local out, rows = gpu.ones { jobs * height, T }, gpu.array(grid({ jobs * height }, row), "i32")
      kernel:launch(jobs, a, b, rows, gpu.array(pages, "i32"), out, height)
      local by_row = grid({ 9, T }, function(i, j)
        return sum(
          1,
          3 * T,
          function(k) return left(i, k) * right(pages[(k - 1) // T + 1] * T + (k - 1) % T + 1, j) end
        )
      end)
      by_row[3] = nil
      assert.same(grid(out.shape, function(i, j) return by_row[row(i)] and by_row[row(i)][j] or 0 end), out:totable())
    end)
  end

  it("is added once where two warpgroups both hold it", function()
    local a, b = operands(T, T, T)
    local out = gpu.zeros { T, T }
    fast:launch({ 1, 1, warps = 8 }, a, b, out, 1)
    assert.same(grid(out.shape, product(T)), out:totable())
  end)
end)

describe("the remark on such a result", function()
  local function cpu(shape, dtype) return gpu.empty(shape, { dtype = dtype, device = "cpu" }) end
  local function last_remark(kernel, out, ...)
    local report = kernel:compile("sm_90a", cpu({ 256, 256 }, "bf16"), cpu({ 256, 256 }, "bf16"), out, ...)
    return report.remarks[#report.remarks], report.ptx
  end

  it("names TMA where the code has it", function()
    local remark, ptx = last_remark(fast, cpu { 256, 256 }, 1)
    assert.same({ "atomic", "tma" }, { remark.operation, remark.path })
    assert.matches("cp.reduce.async.bulk.tensor.2d", ptx, 1, true)
    remark, ptx = last_remark(store_reshaped, cpu { 8, 8, 4, T })
    assert.equal("tma", remark.path)
    assert.matches("cp.async.bulk.tensor.4d.global", ptx, 1, true)
    assert.equal("tma", last_remark(store_in_loop, cpu { 256, T }, moving).path)
  end)

  it("says why a loop's stores must stay in order", function()
    local remark, ptx = last_remark(store_in_loop, cpu { 256, T }, still)
    assert.matches("two trips of its loop may write to one place", remark.text, 1, true)
    assert.is_nil(ptx:find("tensor.2d.global", 1, true))
  end)
end)

local store_and_reread = gpu.kernel(function(a, b, out, again, columns)
  local index, shape = { gpu.bid(1), gpu.bid(2) }, { T, columns }
  local t = gpu.matmul(a:load({ index[1], 1 }, { T, T }), b:load({ 1, index[2] }, { T, columns }))
  out:store(index, t)
  again:store(index, out:load(index, shape):astype "f32" + t)
end)

support.each_device("a product that is stored to rows that are not aligned", function()
  for _, case in ipairs { { "bf16", 64 }, { "f32", 48 }, { "f16", 16, transposed = true } } do
    local dtype, columns = table.unpack(case)
    it(("is right in %s, and when it is read back"):format(dtype), function()
      local a, b = operands(77, T, 101)
      local function empty(of)
        return case.transposed and gpu.empty({ 101, 77 }, of):transpose() or gpu.empty({ 77, 101 }, of)
      end
      local out, again, want = empty(dtype), empty "f32", grid({ 77, 101 }, product(T))
      store_and_reread:launch(out:tiles { T, columns }, a, b, out, again, columns)
      assert.same(want, out:totable())
      assert.same(want, (again / 2):totable())
    end)
  end
end)
