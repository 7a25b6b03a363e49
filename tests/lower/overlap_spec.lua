-- Loops whose other work must overlap their products, against plain Lua. The data are small, so every sum is exact.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid
local transposed = require("arrays.plain").transpose

local function numbers(rows, columns, salt, span)
  return grid({ rows, columns }, function(i, j) return (i * 5 + j * salt + i * j // 3) % span - span // 2 end)
end

-- a times the transpose of b. `weight` multiplies each term.
local function product(a, b, weight)
  return grid({ #a, #b }, function(i, j)
    local sum, left, right = 0, a[i], b[j]
    for k = 1, #left do
      sum = sum + left[k] * right[k] * (weight and weight(i, j, k) or 1)
    end
    return sum
  end)
end

local function on_cpu(dtype, ...) return gpu.empty({ ... }, { dtype = dtype, device = "cpu" }) end

local TK = 32

local scaled = gpu.kernel(function(a, b, row_scales, column_scales, c, TM, TN)
  local i, j, acc = gpu.bid(1), gpu.bid(2), gpu.zeros { TM, TN }
  for k = 1, gpu.cdiv(a.shape[2], TK) do
    local t = gpu.matmul(a:load({ i, k }, { TM, TK }), b:load({ k, j }, { TK, TN }))
    acc = acc + t * row_scales[k]:load(i, TM):unsqueeze(2) * column_scales[k]:load(j, TN)
  end
  c:store({ i, j }, acc)
end)

support.each_device("a loop that scales each product before it adds it", function()
  local M, N, K = 264, 272, 3 * TK
  local a, b, rows, columns = numbers(M, K, 3, 5), numbers(N, K, 2, 5), numbers(3, M, 1, 7), numbers(3, N, 4, 5)
  local expected = product(a, b, function(i, j, k)
    local step = (k - 1) // TK + 1
    return rows[step][i] * columns[step][j]
  end)

  for _, case in ipairs {
    { 256, 128, "f8e4m3" },
    { 128, 256, "f8e4m3", cluster = { 2, 1 } },
    { 128, 208, "bf16" },
    { 128, 256, "f16", b_by_rows = true },
  } do
    local TM, TN, dtype = table.unpack(case)
    it(("takes a tile of %d x %d of %s"):format(TM, TN, dtype), function()
      local c = gpu.zeros { M, N }
      local right = case.b_by_rows and gpu.array(transposed(b), dtype) or gpu.array(b, dtype):transpose()
      local blocks = { gpu.cdiv(M, TM), gpu.cdiv(N, TN), cluster = case.cluster }
      scaled:launch(blocks, gpu.array(a, dtype), right, gpu.array(rows, "f32"), gpu.array(columns, "f32"), c, TM, TN)
      assert.same(expected, c:totable())
    end)
  end
end)

-- As in attention's backward pass, the last product needs the results of both warpgroups.
local gradients = gpu.kernel(function(k, q, dk, dq, TM, D)
  local j = gpu.bid(1)
  local keys, acc = k:load({ j, 1 }, { 128, D }), gpu.zeros { 128, D }
  for i = j, gpu.cdiv(#q, TM) do
    local queries = q:load({ i, 1 }, { TM, D })
    local s = gpu.matmul(keys, queries:transpose()):astype "f16"
    acc = gpu.mma(s, queries, acc)
    dq:store({ i, 1 }, gpu.matmul(s:transpose(), keys), { atomic = "add" })
  end
  dk:store({ j, 1 }, acc)
end, { fast_math = true })

support.each_device("a loop whose warpgroups trade their results", function()
  for _, sides in ipairs { { 64, 64 }, { 64, 128 }, { 128, 64 } } do
    local TM, D = table.unpack(sides)
    it(("takes %d queries of width %d at a time"):format(TM, D), function()
      if support.lacks_room(64) then return pending "it needs 64 KB" end
      local k, q = numbers(3 * 128, D, 3, 3), numbers(2 * TM + 40, D, 2, 3)
      local s = product(k, q, function(key, query) return (query - 1) // TM >= (key - 1) // 128 and 1 or 0 end)
      local dk, dq = gpu.zeros { #k, D }, gpu.zeros { #q, D }
      gradients:launch(3, gpu.array(k, "f16"), gpu.array(q, "f16"), dk, dq, TM, D)
      assert.same(product(s, transposed(q)), dk:totable())
      assert.same(product(transposed(s), transposed(k)), dq:totable())
    end)
  end
end)

support.each_device("a product of gathered rows", function()
  it("divides their numbers as Lua does", function()
    if support.lacks_room(64) then return pending "it needs 64 KB" end
    local kernel = gpu.kernel(function(a, b, c, TM, width)
      local at, acc = gpu.arange(TM, "i32"):unsqueeze(2) - 20, gpu.zeros { TM, 32 }
      local row = at // width + 9 + at % width * 5
      for k = 1, 2 do
        local x = a:gather({ row + k, (k - 1) * 64 + gpu.arange(64) }, { pad = 0 })
        acc = gpu.mma(x, b:load({ 1, k }, { 32, 64 }):transpose(), acc)
      end
      c:store({ 1, 1 }, acc)
    end)
    local a, b = numbers(50, 128, 3, 7), numbers(32, 128, 2, 5)
    for _, case in ipairs { { 64, 7 }, { 256, 7 }, { 256, -3 } } do
      local TM, width = table.unpack(case)
      local rows = grid({ TM, 128 }, function(i, j)
        local row = a[(i - 20) // width + 9 + (i - 20) % width * 5 + (j - 1) // 64 + 1]
        return row and row[j] or 0
      end)
      local c = gpu.zeros { TM, 32 }
      kernel:launch(1, gpu.array(a, "f16"), gpu.array(b, "f16"), c, TM, width)
      assert.same(product(rows, b), c:totable())
    end
  end)
end)

describe("Hopper's code", function()
  it("holds a total of 128 sums and its product without spilling", function()
    local kernel = gpu.kernel(function(a, b, c, TM, TN)
      local i, j, acc = gpu.bid(1), gpu.bid(2), gpu.zeros { TM, TN }
      for k = 1, gpu.cdiv(a.shape[2], 128) do
        acc = gpu.mma(a:load({ i, k }, { TM, 128 }), b:load({ j, k }, { TN, 128 }):transpose(), acc)
      end
      c:store({ i, j }, acc)
    end)
    local x = on_cpu("f8e4m3", 512, 512)
    for _, tile in ipairs { { 256, 128 }, { 128, 256 } } do
      local built = kernel:compile("sm_90a", x, x, on_cpu("bf16", 512, 512), tile[1], tile[2])
      assert.matches("m64n128k32", built.ptx, 1, true)
      for _, remark in ipairs(built.remarks) do
        assert.is_true(remark.fast, remark.text)
      end
    end
  end)

  it("gives the tiles and the scales of a step one pair of barriers", function()
    local a, scales = on_cpu("bf16", 512, 512), on_cpu("f32", 16, 512)
    local built = scaled:compile("sm_90a", a, a, scales, scales, on_cpu("f32", 512, 512), 128, 128)
    assert.equal(5, select(2, built.ptx:gsub("cp.async.bulk.tensor.2d.shared::cluster", ""))) -- b has two boxes
    assert.equal(1, select(2, built.ptx:gsub("mbarrier.arrive.expect_tx", "")))
  end)

  it("keeps warpgroups that trade results from waiting for each other at once", function()
    local x, sums = on_cpu("f16", 512, 128), on_cpu("f32", 512, 128)
    assert.not_matches("bar.sync 1", gradients:compile("sm_90a", x, x, sums, sums, 64, 128).ptx, 1, true)
  end)
end)
