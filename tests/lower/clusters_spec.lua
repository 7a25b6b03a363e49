-- Clusters against plain Lua. The data are small integers, so every sum is exact.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid
local transposed = require("arrays.plain").transpose

local TM, TN, TK = 64, 32, 32
local CLUSTERS = { { 2, 1 }, { 1, 2 }, { 2, 2 }, { 4, 1 }, { 1, 4 } }
local lua_assert = package.loaded._G.assert -- busted has one of its own

local function numbers(rows, columns, salt)
  return grid({ rows, columns }, function(i, j) return (i * 5 + j * salt + i * j // 3) % 7 - 3 end)
end

-- `depth(i, j)` is the number of terms in each sum, if that is not all.
local function product(a, b, depth)
  return grid({ #a, #b[1] }, function(i, j)
    local sum = 0
    for k = 1, math.min(#b, depth and depth(i, j) or #b) do
      sum = sum + a[i][k] * b[k][j]
    end
    return sum
  end)
end

local function sum_tiles(a, b, trips)
  local i, j = gpu.bid(1), gpu.bid(2)
  local acc = gpu.zeros { TM, TN }
  for k = 1, trips or gpu.cdiv(a.shape[2], TK) do
    acc = gpu.mma(a:load({ i, k }, { TM, TK }), b:load({ k, j }, { TK, TN }), acc)
  end
  return acc
end

local multiply = gpu.kernel(function(a, b, c) c:store({ gpu.bid(1), gpu.bid(2) }, sum_tiles(a, b)) end)

-- Each block of rows stops at the diagonal.
local causal = gpu.kernel(function(a, b, c) c:store({ gpu.bid(1), gpu.bid(2) }, sum_tiles(a, b, 2 * gpu.bid(1))) end)

-- As attention, with exact weights. The second axis of the grid counts heads, which share the keys and values.
local attend = gpu.kernel(function(q, keys, values, out)
  local i, head = gpu.bid(1), gpu.bid(2)
  local queries, acc = q:load({ i, head }, { 64, 32 }), gpu.zeros { 64, 32 }
  for k = 1, gpu.cdiv(keys.shape[1], 32) do
    local scores = gpu.matmul(queries, keys:load({ k, 1 }, { 32, 32 }):transpose())
    acc = gpu.mma((scores % 4):astype "f16", values:load({ k, 1 }, { 32, 32 }), acc)
  end
  out:store({ i, head }, acc)
end)

describe("the hint cluster=", function()
  local function matrix(dtype) return gpu.empty({ 256, 256 }, { dtype = dtype, device = "cpu" }) end
  local function arrays() return matrix "f16", matrix "f16", matrix "f32" end

  -- The blocks that share each load, in the kernel's order.
  local function sharers(kernel, arch, cluster, ...)
    local counts = {}
    for _, remark in ipairs(kernel:compile({ arch, cluster = cluster }, ...).remarks) do
      if remark.operation == "load" then counts[#counts + 1] = tonumber(remark.text:match "multicast to (%d)" or 1) end
    end
    return counts
  end

  it("shares each load along the axes that it does not depend on", function()
    for _, cluster in ipairs(CLUSTERS) do
      assert.same({ cluster[2], cluster[1] }, sharers(multiply, "sm_90a", cluster, arrays()))
    end
    local q, keys, out = arrays()
    assert.same({ 1, 4, 4 }, sharers(attend, "sm_90a", { 2, 2 }, q, keys, keys, out))
  end)

  it("shares nothing in a loop whose trips differ within a cluster", function()
    assert.same({ 1, 1 }, sharers(causal, "sm_90a", { 2, 1 }, arrays()))
    assert.same({ 2, 1 }, sharers(causal, "sm_90a", { 1, 2 }, arrays()))
  end)

  it(
    "is ignored by a GPU without clusters",
    function() assert.same({ 1, 1 }, sharers(multiply, "sm_80", { 2, 2 }, arrays())) end
  )

  it("must make 1, 2 or 4 blocks, along two axes", function()
    local a, b, c = arrays()
    for _, cluster in ipairs {
      { 3 },
      { 0, 1 },
      { -2, 1 },
      { 4, 2 },
      { 8 },
      { 1, 1, 2 },
      { 1 << 32, 1 },
      { math.mininteger },
    } do
      assert.error_matches(
        function() multiply:launch({ 4, 8, cluster = cluster }, a, b, c) end,
        "cluster is .* 1, 2 or 4"
      )
    end
    for _, cluster in ipairs { "wide", true, { 1.5 }, { "x" } } do
      assert.error_matches(function() multiply:launch({ 4, 8, cluster = cluster }, a, b, c) end, "cluster")
    end
  end)
end)

support.each_device("a cluster", function(device)
  local function operands(M, N, K)
    local a, b = numbers(M, K, 3), numbers(K, N, 2)
    return a, b, gpu.array(a, "f16"), gpu.array(b, "f16")
  end

  for _, cluster in ipairs(CLUSTERS) do
    it(("of %d x %d multiplies, on whole and ragged grids"):format(table.unpack(cluster)), function()
      for _, sizes in ipairs { { 256, 128, 136 }, { 300, 72, 40 }, { 72, 152, 8 } } do
        local a, b, x, y = operands(table.unpack(sizes))
        local c = gpu.empty { #a, #b[1] }
        multiply:launch({ gpu.cdiv(#a, TM), gpu.cdiv(#b[1], TN), cluster = cluster, stages = 2 }, x, y, c)
        assert.same(product(a, b), c:totable(), table.concat(sizes, " x "))
      end
    end)
  end

  it("has spare blocks that write, add and fail nothing", function()
    local kernel = gpu.kernel(function(a, b, c, rows, visits, count)
      local i, j = gpu.bid(1), gpu.bid(2)
      lua_assert(i <= 3, "a spare row")
      local acc = sum_tiles(a, b, rows[i])
      c:store({ i, j }, acc)
      visits[i][j] = count:atomic_add(1, 1) * 0 + 1
      lua_assert(j <= 3, "a spare column")
    end)
    local a, b, x, y = operands(4 * TM, 4 * TN, 2 * TK)
    local sums = product(a, b)
    for _, cluster in ipairs { { 2, 2 }, { 1, 4 } } do
      local c, visits, count = gpu.full({ #a, #b[1] }, 99.0), gpu.zeros({ 4, 4 }, "i32"), gpu.zeros(1, "i32")
      kernel:launch({ 3, 3, cluster = cluster }, x, y, c, gpu.full(3, 2, "i32"), visits, count)
      assert.equal(9, count[1])
      assert.same(grid({ 4, 4 }, function(i, j) return i <= 3 and j <= 3 and 1 or 0 end), visits:totable())
      assert.same(
        grid(c.shape, function(i, j) return i <= 3 * TM and j <= 3 * TN and sums[i][j] or 99 end),
        c:totable()
      )
    end
  end)

  it("has spare blocks that print nothing", function()
    local source = [[
      gpu.kernel(function(a)
        local sums = gpu.matmul(a:load({ gpu.bid(1), 1 }, { 64, 32 }), a:load({ 1, 1 }, { 32, 32 }))
        print(gpu.bid(1), sums:max())
      end):launch({ 3, cluster = { 4 } }, gpu.frombytes(("\0\60"):rep(256 * 32), { 256, 32 }, "f16"))]]
    local pipe <close> =
      assert(io.popen(("build/gputile --device %s -e %s 2>&1 | sort"):format(device, support.quote(source))))
    assert.equal("1\t32.0\n2\t32.0\n3\t32.0\n", pipe:read "a")
  end)

  it("has spare blocks that leave a loop which only real ones would end", function()
    local kernel = gpu.kernel(function(a, b, c, tickets)
      local acc, i = sum_tiles(a, b), gpu.bid(1)
      while tickets:atomic_add(i, 1) < 2 do
        acc = acc + 1
      end
      for _ = 1, i <= gpu.num_blocks(1) and 1 or 1 << 40 do
        acc = acc * 2 - acc // 1
      end
      c:store({ i, 1 }, acc - 2)
    end)
    local a, b, x, y = operands(3 * TM, TN, TK)
    local c = gpu.empty { #a, TN }
    kernel:launch({ 3, cluster = { 2 } }, x, y, c, gpu.zeros(3, "i32"))
    assert.same(product(a, b), c:totable())
  end)

  it("adds to a residual in place, once, and again from a graph", function()
    local kernel = gpu.kernel(function(a, b, c)
      local at = { gpu.bid(1), gpu.bid(2) }
      c:store(at, sum_tiles(a, b) + c:load(at, { TM, TN }))
    end)
    local a, b, x, y = operands(3 * TM, 3 * TN, 3 * TK)
    local sums, residual = product(a, b), numbers(#a, #b[1], 4)
    local c = gpu.array(residual, "f32")
    local function launch() kernel:launch({ 3, 3, cluster = { 2, 2 } }, x, y, c) end
    launch()
    assert.same(grid(c.shape, function(i, j) return residual[i][j] + sums[i][j] end), c:totable())
    local graph = gpu.capture(launch)
    graph:launch()
    graph:launch()
    assert.same(grid(c.shape, function(i, j) return residual[i][j] + 3 * sums[i][j] end), c:totable())
  end)

  it("goes on when one of its blocks fails an assert, and leaves the device usable", function()
    local kernel = gpu.kernel(function(a, b, c, bad_trip)
      local i, j = gpu.bid(1), gpu.bid(2)
      local acc = gpu.zeros { TM, TN }
      for k = 1, 6 do
        lua_assert(k ~= bad_trip or i ~= 2 or j ~= 3, "trip " .. k)
        acc = gpu.mma(a:load({ i, k }, { TM, TK }), b:load({ k, j }, { TK, TN }), acc)
      end
      c:store({ i, j }, acc)
    end)
    local a, b, x, y = operands(2 * TM, 3 * TN, 6 * TK)
    local c = gpu.empty { #a, #b[1] }
    local function run(bad_trip)
      kernel:launch({ 2, 3, cluster = { 2, 2 }, stages = 2 }, x, y, c, bad_trip)
      return c:totable()
    end
    assert.error_matches(function() run(1) end, "trip 1")
    assert.error_matches(function() run(4) end, "trip 4")
    assert.same(product(a, b), run(0))
  end)

  it("runs causal loops, whose trips depend on one of its axes", function()
    local a, b, x, y = operands(3 * TM, 3 * TN, 3 * TM)
    local sums = product(a, b, function(i) return gpu.cdiv(i, TM) * TM end)
    for _, cluster in ipairs { { 2, 1 }, { 1, 2 }, { 2, 2 } } do
      local c = gpu.empty { #a, #b[1] }
      causal:launch({ 3, 3, cluster = cluster, stages = 2 }, x, y, c)
      assert.same(sums, c:totable(), table.concat(cluster, " x "))
    end
  end)

  it("shares the keys and values of attention", function()
    local q, keys, values = numbers(3 * 64, 3 * 32, 3), numbers(150, 32, 2), numbers(150, 32, 4)
    local heads = {}
    for head = 1, 3 do
      local queries = grid({ #q, 32 }, function(i, j) return q[i][32 * (head - 1) + j] end)
      local scores = product(queries, transposed(keys))
      heads[head] = product(grid({ #q, #keys }, function(i, j) return scores[i][j] % 4 end), values)
    end
    local expected = grid({ #q, 3 * 32 }, function(i, j) return heads[gpu.cdiv(j, 32)][i][(j - 1) % 32 + 1] end)
    for _, cluster in ipairs { { 2, 1 }, { 2, 2 } } do
      local out = gpu.empty { #q, 3 * 32 }
      local blocks = { 3, 3, cluster = cluster, stages = 2 }
      attend:launch(blocks, gpu.array(q, "f16"), gpu.array(keys, "f16"), gpu.array(values, "f16"), out)
      assert.same(expected, out:totable(), table.concat(cluster, " x "))
    end
  end)
end)

describe("the hint split=", function()
  local function verdict(kernel, arch, side)
    local function matrix(dtype) return gpu.empty({ side or 256, 256 }, { dtype = dtype, device = "cpu" }) end
    for _, remark in ipairs(kernel:compile({ arch, split = 3 }, matrix "f16", matrix "f16", matrix "f32").remarks) do
      if remark.operation == "kernel" then return remark.text end
    end
  end

  it("shares out a plain sum, where there are clusters", function()
    assert.equal("3 blocks share each sum", verdict(multiply, "sm_90a"))
    assert.is_nil(verdict(multiply, "sm_80"))
  end)

  for reason, body in pairs {
    ["more than elementwise"] = function(a, b, c) c:store({ gpu.bid(1), 1 }, sum_tiles(a, b):sum(2)) end,
    ["more than store one tile"] = function(a, b, c) c:store({ 1, 1 }, sum_tiles(a, b), { atomic = "add" }) end,
    ["at another place"] = function(a, b, c) c:store({ 1, 1 }, sum_tiles(a, b) + c:load({ 2, 1 }, { TM, TN })) end,
    ["leave a branch"] = function(a, b, c)
      local sums = gpu.bid(1) > 1 and sum_tiles(a, b) or gpu.ones { TM, TN }
      c:store({ 1, 1 }, sums)
    end,
    ["no loop only adds"] = function(a, _, c) c:store({ 1, 1 }, a:load({ 1, 1 }, { TM, TN })) end,
  } do
    it(
      "is overruled for " .. reason,
      function() assert.matches("^No split.*" .. reason, verdict(gpu.kernel(body), "sm_90a")) end
    )
  end

  it("must be from 1 to 8", function()
    local a = gpu.empty({ 64, 64 }, "f16")
    for _, split in ipairs { 0, 9 } do
      assert.error_matches(function() multiply:launch({ 1, split = split }, a, a, a) end, "split is .* from 1 to 8")
    end
  end)
end)

support.each_device("a split sum", function()
  for _, hints in ipairs { { 2 }, { 3 }, { 8 }, { 2, { 2, 2 } }, { 3, { 1, 2 } }, { 5, { 2, 1 } } } do
    it(
      ("of %d parts%s is right, also where some have no trips"):format(hints[1], hints[2] and " in a cluster" or ""),
      function()
        for _, K in ipairs { 9 * TK + 8, TK } do
          local a, b = numbers(2 * TM + 8, K, 3), numbers(K, 3 * TN - 8, 2)
          local c = gpu.empty { #a, #b[1] }
          multiply:launch({ 3, 3, split = hints[1], cluster = hints[2] }, gpu.array(a, "f16"), gpu.array(b, "f16"), c)
          assert.same(product(a, b), c:totable())
        end
      end
    )
  end

  it("adds to a residual in place once, on streams and from a graph", function()
    local kernel = gpu.kernel(function(a, b, c)
      local at = { gpu.bid(1), gpu.bid(2) }
      c:store(at, sum_tiles(a, b) + c:load(at, { TM, TN }))
    end)
    local a, b = numbers(2 * TM, 5 * TK, 3), numbers(5 * TK, TN, 2)
    local x, y, sums = gpu.array(a, "f16"), gpu.array(b, "f16"), product(a, b)
    local results = { gpu.ones { #a, TN }, gpu.ones { #a, TN } }
    for _, c in ipairs(results) do
      local graph, stream = gpu.capture(function() kernel:launch({ 2, split = 4 }, x, y, c) end), gpu.stream()
      stream:run(function()
        graph:launch()
        graph:launch()
      end)
    end
    for _, c in ipairs(results) do
      assert.same(grid(c.shape, function(i, j) return 1 + 2 * sums[i][j] end), c:totable())
    end
  end)

  it("is right where it takes the memory of the loads", function()
    local kernel = gpu.kernel(function(a, b, c)
      local acc = gpu.zeros { 128, 144 }
      for k = 1, gpu.cdiv(#b, 64) do
        acc = gpu.mma(a:load({ gpu.bid(1), k }, { 128, 64 }), b:load({ k, 1 }, { 64, 144 }), acc)
      end
      c:store({ gpu.bid(1), 1 }, acc)
    end)
    local a, b, c = numbers(136, 392, 3), numbers(392, 144, 2), gpu.empty { 136, 144 }
    kernel:launch({ 2, split = 3, cluster = { 2 } }, gpu.array(a, "f16"), gpu.array(b, "f16"), c)
    assert.same(product(a, b), c:totable())
  end)

  it("is right in tiles that leave a thread under one vector, or over 64", function()
    local kernel = gpu.kernel(function(a, b, c, rows, columns)
      local acc = gpu.zeros({ rows, columns }, c.dtype)
      for k = 1, gpu.cdiv(#b, 8) do
        acc = gpu.mma(a:load({ 1, k }, { rows, 8 }), b:load({ k, 1 }, { 8, columns }), acc)
      end
      c:store({ 1, 1 }, acc)
    end)
    for _, case in ipairs { { 4, 4, "i32" }, { 64, 120, "f64" } } do
      local a, b, c = numbers(case[1], 40, 3), numbers(40, case[2], 2), gpu.empty({ case[1], case[2] }, case[3])
      kernel:launch({ 1, split = 2, warps = 1 }, gpu.array(a, case[3]), gpu.array(b, case[3]), c, case[1], case[2])
      assert.same(product(a, b), c:totable())
    end
  end)
end)

support.each_gpu("split sums", function()
  it("take a count of trips from an argument", function()
    local kernel = gpu.kernel(function(a, c, n)
      local acc = gpu.zeros { 128, 128 }
      for k = 1, n do
        acc = gpu.mma(a:load({ 1, k }, { 128, 64 }), a:load({ k, 1 }, { 64, 128 }), acc)
      end
      c:store({ 1, 1 }, acc)
    end)
    local a, c = gpu.ones({ 192, 192 }, "bf16"), gpu.empty { 128, 128 }
    for _, n in ipairs { math.mininteger, -1, 0, 1, 3 } do
      kernel:launch({ 1, split = 2 }, a, c, n)
      assert.same({ 64 * math.max(n, 0), 64 * math.max(n, 0) }, { c:min(), c:max() })
    end
  end)
end)
