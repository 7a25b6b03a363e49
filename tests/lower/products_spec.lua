-- Loops of products against plain Lua. The data are small integers, so every sum is exact.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid

local TM, TN, TK = 64, 32, 32
local lua_assert = package.loaded._G.assert -- busted has one of its own

local function numbers(rows, columns, salt)
  return grid({ rows, columns }, function(i, j) return (i * 5 + j * salt + i * j) % 7 - 3 end)
end

-- The first `depth` terms of a x b, where whatever lies outside either is `pad`.
local function product(a, b, depth, pad)
  return grid({ #a, #b[1] }, function(i, j)
    local sum = 0
    for k = 1, depth do
      sum = sum + (a[i][k] or pad) * (b[k] and b[k][j] or pad)
    end
    return sum
  end)
end

-- An array of these rows inside a larger one of 99s, whose rows are aligned. `skip` columns come first.
local function framed(rows, dtype, skip)
  skip = skip or 0
  local width = #rows[1]
  local whole = grid(
    { #rows + 1, (skip + width) // 16 * 16 + 16 },
    function(i, j) return rows[i] and rows[i][j - skip] or 99 end
  )
  whole = gpu.array(whole, dtype)
  return whole:slice(1, 1, #rows):slice(2, skip + 1, skip + width), whole
end

local function unframed(whole, rows, columns)
  local all = whole:totable()
  for i, row in ipairs(all) do
    for j, element in ipairs(row) do
      assert(i <= rows and j <= columns or element == 99, ("element {%d, %d} is outside the view"):format(i, j))
    end
  end
  return grid({ rows, columns }, function(i, j) return all[i][j] end)
end

local function blank(rows, columns)
  return framed(grid({ rows, columns }, function() return 99 end), "f32")
end

local function multiplier(pad, during)
  return gpu.kernel(function(a, b, c, trips)
    local i, j = gpu.bid(1), gpu.bid(2)
    local acc = gpu.zeros { TM, TN }
    for k = 1, trips do
      acc = gpu.mma(a:load({ i, k }, { TM, TK }, { pad = pad }), b:load({ k, j }, { TK, TN }, { pad = pad }), acc)
      if during then during(k) end
    end
    c:store({ i, j }, acc)
  end)
end

support.each_device("a loop of products", function(device)
  local plain = multiplier(0)

  local function check(kernel, M, N, K, case)
    local a, b, trips = numbers(M, K, 3), numbers(K, N, 2), case.trips or gpu.cdiv(K, TK)
    local c, whole = blank(M, N)
    local blocks = { gpu.cdiv(M, TM), gpu.cdiv(N, TN), stages = 3 }
    kernel:launch(blocks, framed(a, "f16", case.skip), framed(b, "f16", case.skip), c, trips)
    assert.same(product(a, b, trips * TK, case.pad or 0), unframed(whole, M, N), ("%d trips"):format(trips))
  end

  it("runs any number of trips, from none to past its stages", function()
    for trips = 0, 8 do
      check(plain, 128, 64, 224, { trips = trips })
    end
  end)

  it("reads and writes past the end of an axis that the kernel has merged with another", function()
    local kernel = gpu.kernel(function(a, b, c)
      local i, acc = gpu.bid(1), gpu.zeros { 64, 64 }
      for k = 1, gpu.cdiv(#b, 64) do
        acc = gpu.mma(a:reshape({ 4, 64, a.shape[4] })[i]:load({ 1, k }, { 64, 64 }), b:load({ k, 1 }, { 64, 64 }), acc)
      end
      c:reshape({ 4, c.shape[3], c.shape[4] })[i]:store({ 1, 1 }, acc)
    end)
    local a, b, c = numbers(256, 64, 3), numbers(64, 64, 2), gpu.zeros { 2, 2, 64, 64 }
    kernel:launch(4, gpu.array(a, "f16"):reshape { 2, 2, 64, 64 }, gpu.array(b, "f16"), c)
    assert.same(product(a, b, 64, 0), c:reshape({ 256, 64 }):totable())
  end)

  it("takes ragged edges on every axis, and writes nothing beyond them", function()
    for _, sizes in ipairs { { 130, 72, 104 }, { 65, 61, 75 }, { 3, 33, 1 } } do
      check(plain, sizes[1], sizes[2], sizes[3], {})
    end
  end)

  it("takes tile sides that are no power of two, with the operands in either order", function()
    local kernel = gpu.kernel(function(a, b, c, rows, columns, depth, turned)
      local i, j = gpu.bid(1), gpu.bid(2)
      local acc = gpu.zeros { rows, columns }
      for k = 1, gpu.cdiv(a.shape[2], depth) do
        local right = turned and b:load({ j, k }, { columns, depth }):transpose()
          or b:load({ k, j }, { depth, columns })
        acc = gpu.mma(a:load({ i, k }, { rows, depth }), right, acc)
      end
      c:store({ i, j }, acc)
    end)
    for n, tile in ipairs { { 64, 96, 48 }, { 96, 48, 80 }, { 64, 160, 32 }, { 80, 40, 24 } } do
      local rows, columns, depth = table.unpack(tile)
      local M, N, K = rows + 8, columns + 16, 2 * depth + 8
      local a, b = numbers(M, K, 3), numbers(K, N, 2)
      local turned, c, whole = n % 2 == 0, blank(M, N)
      local right = framed(turned and grid({ N, K }, function(j, k) return b[k][j] end) or b, "f16")
      kernel:launch({ 2, 2 }, framed(a, "f16"), right, c, rows, columns, depth, turned)
      assert.same(product(a, b, K, 0), unframed(whole, M, N), table.concat(tile, " x "))
      -- One block must leave its neighbours' elements alone.
      c, whole = blank(M, N)
      kernel:launch({ 1, 1 }, framed(a, "f16"), right, c, rows, columns, depth, turned)
      unframed(whole, rows, columns)
    end
  end)

  it("pads with a number other than zero", function() check(multiplier(2), 70, 40, 75, { pad = 2, trips = 4 }) end)

  it("may be unrolled further than shared memory would hold at once", function()
    local unrolled = gpu.kernel(function(a, b, c, trips)
      local acc = gpu.zeros { TM, TN }
      for k in gpu.unroll(1, trips // 8) do
        acc = gpu.mma(a:load({ 1, k }, { TM, 8 * TK }), b:load({ k, 1 }, { 8 * TK, TN }), acc)
      end
      c:store({ 1, 1 }, acc)
    end)
    check(unrolled, TM, TN, 48 * TK, {})
  end)

  it("may be one of more than shared memory would hold at once", function()
    local LOOPS, DEPTH = 6, 4 * TK
    local several = gpu.kernel(function(a, b, c, trips)
      local acc, each = gpu.zeros { TM, TN }, trips * TK // DEPTH // LOOPS
      for loop in gpu.unroll(1, LOOPS) do
        for k = (loop - 1) * each + 1, loop * each do
          acc = gpu.mma(a:load({ gpu.bid(1), k }, { TM, DEPTH }), b:load({ k, 1 }, { DEPTH, TN }), acc)
        end
      end
      c:store({ gpu.bid(1), 1 }, acc)
    end)
    check(several, TM + 6, TN, 3 * LOOPS * DEPTH, {})
  end)

  it("takes misaligned views", function() check(plain, 70, 40, 100, { skip = 1 }) end)

  it("runs more blocks than the device has multiprocessors", function()
    local M = (2 * gpu.device().multiprocessors + 1) * TM
    local a, b, c = numbers(TM + 7, 64, 3), numbers(64, TN, 2), gpu.zeros { M, TN }
    local function repeated(rows)
      return grid({ M }, function(i) return rows[(i - 1) % #rows + 1] end)
    end
    plain:launch({ M // TM, 1, stages = 3 }, gpu.array(repeated(a), "f16"), gpu.array(b, "f16"), c, 2)
    assert.same(repeated(product(a, b, 64, 0)), c:totable())
  end)

  it("sees its own stores through an argument that overlaps", function()
    local kernel = gpu.kernel(function(a, b, same_as_b)
      for k = 1, 3 do
        local step = gpu.matmul(a:load({ 1, 1 }, { 64, 64 }), b:load({ k, 1 }, { 64, 32 }))
        same_as_b:store({ k + 1, 1 }, step % 5)
      end
    end)
    local a, want = numbers(64, 64, 3), numbers(256, 32, 2)
    local b = gpu.array(want, "f16")
    kernel:launch(1, gpu.array(a, "f16"), b, b:slice(1, 1, -1))
    for k = 1, 3 do
      local step = product(a, table.move(want, k * 64 - 63, k * 64, 1, {}), 64)
      for i = 1, 64 do
        want[k * 64 + i] = grid({ 32 }, function(j) return step[i][j] % 5 end)
      end
    end
    assert.same(want, b:totable())
  end)

  it("ends at a failed assert, and leaves the device usable", function()
    local kernel = multiplier(0, function(k) lua_assert(k < 5 or gpu.bid(1) == 1, "trip " .. k) end)
    check(kernel, 128, 32, 128, {})
    assert.error_matches(function() check(kernel, 128, 32, 256, {}) end, "trip 5")
    check(kernel, 128, 32, 96, {})
  end)

  it("prints each trip's sums in order", function()
    local source = [[
      gpu.kernel(function(a)
        local acc = gpu.zeros { 64, 64 }
        for k = 1, 5 do
          acc = gpu.mma(a:load({ 1, k }, { 64, 32 }), a:load({ 1, k }, { 64, 32 }):transpose(), acc)
          print(k, acc:max())
        end
      end):launch({ 1, stages = 2 }, gpu.frombytes(("\0\60"):rep(64 * 160), { 64, 160 }, "f16"))]]
    local pipe <close> =
      assert(io.popen(("build/gputile --device %s -e %s 2>&1"):format(device, support.quote(source))))
    assert.equal("1\t32.0\n2\t64.0\n3\t96.0\n4\t128.0\n5\t160.0\n", pipe:read "a")
  end)

  it("keeps an operand that was computed before it, beside one that each trip computes", function()
    if support.lacks_room(48) then return pending "it needs 48 KB" end
    local kernel = gpu.kernel(function(q, keys, values, out, trips)
      local queries, acc = q:load({ 1, 1 }, { 64, 64 }) + 1, gpu.zeros { 64, 64 }
      for k = 1, trips do
        local scores = gpu.matmul(queries, keys:load({ k, 1 }, { 64, 64 }, { pad = 1 }), { tf32 = true })
        acc = gpu.mma(scores % 4, values:load({ k, 1 }, { 64, 64 }) + 1, acc, { tf32 = true })
      end
      out:store({ 1, 1 }, acc)
    end)
    local q, keys, values, out = numbers(64, 64, 3), numbers(192, 64, 2), numbers(192, 64, 4), gpu.zeros { 64, 64 }
    kernel:launch(1, gpu.array(q), gpu.array(keys), gpu.array(values), out, 3)
    local queries, scores = grid({ 64, 64 }, function(i, j) return q[i][j] + 1 end), {}
    for k = 1, 3 do
      scores[k] = product(queries, table.move(keys, k * 64 - 63, k * 64, 1, {}), 64)
    end
    local weights = grid({ 64, 192 }, function(i, j) return scores[(j + 63) // 64][i][(j - 1) % 64 + 1] % 4 end)
    assert.same(product(weights, grid({ 192, 64 }, function(i, j) return values[i][j] + 1 end), 192), out:totable())
  end)

  it("multiplies tiles that are too deep for shared memory", function()
    local kernel = gpu.kernel(
      function(a, b, c)
        c:store({ 1, 1 }, gpu.matmul(a:load({ 1, 1 }, { 24, 1536 }), b:load({ 1, 1 }, { 20, 1536 }):transpose()))
      end
    )
    local a, b, c = numbers(24, 1500, 3), numbers(1500, 20, 2), gpu.zeros { 24, 20 }
    kernel:launch(1, gpu.array(a), gpu.array(b):transpose(), c)
    assert.same(product(a, b, 1500, 0), c:totable())
  end)

  it("finds a tile whose number is a remainder of the counter", function()
    local kernel = gpu.kernel(function(a, b, c, trips)
      local acc = gpu.zeros({ 53, 16 }, "i32")
      for k = 1, trips % 12 do
        local part = b[1]:reshape({ 18, 364 }):flip(1):slice(2, 1, 363):load({ k % 3 + 1, k }, { 16, 33 })
        acc = gpu.mma(a:load({ 1, 1 }, { 53, 33 }), part:transpose():astype "i8", acc)
      end
      c:store({ 1, 1 }, acc)
    end)
    local a, b, c = numbers(53, 33, 3), numbers(18, 364, 2), gpu.zeros({ 53, 16 }, "i32")
    kernel:launch(1, gpu.array(a, "i8"), gpu.array(b):reshape { 1, 18, 2, 182 }, c, 7)
    local parts = grid({ 33, 16 }, function(i, j)
      local sum = 0
      for k = 1, 7 do
        local row = b[19 - k % 3 * 16 - j]
        sum = sum + (row and row[(k - 1) * 33 + i] or 0)
      end
      return sum
    end)
    assert.same(product(a, parts, 33), c:totable())
  end)

  it("does each job once when the jobs differ in length", function()
    local kernel = gpu.kernel(function(a, b, c)
      local i, y, z, acc = gpu.bid(1), gpu.bid(2), gpu.bid(3), gpu.zeros { TM, 16 }
      local left = a:load({ i, 1 }, { TM, 16 })
      for k = 1, i do
        acc = gpu.mma(left, b:load({ k, 1 }, { 16, 16 }), acc)
      end
      c[z][y]:store({ i, 1 }, acc, { atomic = "add" })
    end)
    for _, blocks in ipairs { { 3, 2, 1 }, { 7, 1, 2 }, { 11, 3, 1 }, { 19, 2, 2 } } do
      local rows = blocks[1] * TM
      local c = gpu.zeros { blocks[3], blocks[2], rows, 16 }
      kernel:launch(blocks, gpu.ones({ rows, 16 }, "f16"), gpu.ones({ rows, 16 }, "f16"), c)
      local sums = grid({ blocks[3], blocks[2], rows }, function(_, _, row) return 16 * 16 * gpu.cdiv(row, TM) end)
      assert.same(sums, c:sum(4, { keep = false }):totable())
    end
  end)
end)
