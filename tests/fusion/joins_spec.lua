-- What joins into one launch, and that it gives what plain Lua does.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"
local tabulate = require("tile.harness").grid
local total = plain.total

local small, reals = plain.small, plain.reals

-- Runs f once, and gives its results if that took so many launches.
local function in_launches(count, f, ...)
  local results
  local launches = gpu.explain(function(...)
    results = table.pack(f(...))
    return results
  end, ...)
  assert.equal(count, #launches, tostring(launches))
  return table.unpack(results, 1, results.n)
end

local function expect(got, element, tolerance) plain.same(tabulate(got.shape, element), got, tolerance) end

support.each_device("gpu.fuse", function(device)
  before_each(function() math.randomseed(15) end)

  it("stores a running sum now and then, and does not add it up anew for each reader", function()
    if support.standin then return pending "the stand-in would compile too much" end
    local x, last = gpu.ones { 4, 8 }, nil
    local launches = gpu.explain(function()
      local sum = x * 1
      for _ = 1, 12 do
        sum = sum + (sum * 0 + 1):sort(2)
      end
      last = sum
      return sum
    end)
    for _, launch in ipairs(launches) do
      assert.is_true(launch.bytes <= 6 * 4 * x.size, tostring(launches))
    end
    expect(last, function() return 13 end)
  end)

  it("joins a chain through broadcasts, transposes, flips and reshapes", function()
    local a, b, c = small({ 6, 10 }, "f32"), small({ 6 }, "i32"), small({ 2, 5, 1 }, "f32")
    local A, B, C = a:totable(), b:totable(), c:totable()
    local got = in_launches(1, function() return ((a:flip(2):transpose() * 2 + b):reshape { 2, 5, 6 } - c):abs() end)
    expect(got, function(h, i, j) return math.abs(A[j][11 - (5 * (h - 1) + i)] * 2 + B[j] - C[h][i][1]) end)
  end)

  it("splits an axis to see through a reshape that merges two", function()
    local a, b = small({ 7, 3 }, "f32"), small({ 3 }, "f32")
    local A, B = a:totable(), b:totable()
    local got = in_launches(1, function() return (a + b):reshape(21) * 2 end)
    expect(got, function(i) return 2 * (A[(i + 2) // 3][(i - 1) % 3 + 1] + B[(i - 1) % 3 + 1]) end)
  end)

  it("gives each result the dtype that it has alone", function()
    local bytes, doubles = gpu.array({ 1, 200, 255 }, "u8"), gpu.array({ 1, 2, 3 }, "f64")
    local wide, half, mixed, rounded = in_launches(
      1,
      function() return bytes << 24, bytes / 2, bytes / 3 + doubles, (bytes:astype "bf16" + 0.25):floor() + bytes end
    )
    assert.same({ "i64", "f32", "f64", "bf16" }, { wide.dtype, half.dtype, mixed.dtype, rounded.dtype })
    assert.same({ 1 << 24, 200 << 24, 255 << 24 }, wide:totable())
    assert.equal(gpu.astype(200 / 3, "f32") + 2, gpu.astype(mixed[2] - 2, "f32") + 2)
  end)

  it("shares a plane among the heads of a large array", function()
    local length = 2801
    local x = gpu.arange(length * 400):reshape({ length, 5, 80 }):permute { 2, 1, 3 }
    local plane = gpu.arange(length * 80):reshape { length, 80 }
    local got = in_launches(1, function() return gpu.cat({ x:slice(3, 41), -x:slice(3, 1, 40) }, 3) + plane end)
    for _, i in ipairs { 1, 2, 9, length } do
      expect(
        got:slice(2, i, i),
        function(h, _, j)
          return (j <= 40 and 1 or -1) * ((i - 1) * 400 + (h - 1) * 80 + (j + 39) % 80 + 1) + (i - 1) * 80 + j
        end
      )
    end
  end)

  it("stores a costly plane where computing it for each tile would cost more than a launch", function()
    local x, plane = gpu.zeros { 4, 4, 64, 128 }, gpu.full({ 64, 128 }, 0.5)
    local got = in_launches(device == "cpu" and 2 or 1, function() return x + plane:exp():sin():tanh() end)
    local power = math.exp(2 * math.sin(math.exp(0.5)))
    assert.near((power - 1) / (power + 1), got[4][3][64][7], 1e-6)
  end)

  it("has shifted slices share their loads", function()
    local u = small({ 19, 45 }, "f32")
    local U = u:totable()
    local function at(y, x) return u:slice(1, 2 + y, -2 + y):slice(2, 2 + x, -2 + x) end
    local function laplacian() return at(-1, 0) + at(1, 0) + at(0, -1) + at(0, 1) - 4 * at(0, 0) end
    expect(
      in_launches(1, laplacian),
      function(i, j) return U[i][j + 1] + U[i + 2][j + 1] + U[i + 1][j] + U[i + 1][j + 2] - 4 * U[i + 1][j + 1] end
    )
    assert.equal(2 * 17 * 43 * 4, gpu.explain(laplacian)[1].bytes)
  end)

  it("reads no corner of a window that is outside the array", function()
    local flat = small({ 28 }, "f32")
    local F = flat:totable()
    local function from(first) return flat:slice(1, first, first + 23):reshape({ 4, 6 }):slice(2, 1, 3) end
    local add = gpu.fuse(function(first) return from(first) + from(first + 4) end)
    expect(add(1), function(i, j) return F[6 * (i - 1) + j] + F[6 * (i - 1) + j + 4] end)
  end)

  it("joins cat with the work on both sides of it", function()
    local x, scale = small({ 5, 3, 32 }, "f32"), small({ 3, 32 }, "f32")
    local X, S = x:totable(), scale:totable()
    local got = in_launches(1, function() return x + gpu.cat({ -x:slice(3, 17), x:slice(3, 1, 16) }, 3) * scale end)
    expect(got, function(h, i, j) return X[h][i][j] + (j <= 16 and -X[h][i][j + 16] or X[h][i][j - 16]) * S[i][j] end)
    local rolled = in_launches(
      1,
      function() return gpu.cat({ x:slice(1, -1), x:slice(1, 1, -2) }):slice(1, 1, 4) * 3 end
    )
    expect(rolled, function(h, i, j) return 3 * X[(h - 2) % 5 + 1][i][j] end)
  end)

  it("joins take and scatter with the work on their indices and values", function()
    local rows, ids, out = small({ 9, 20 }, "f32"), gpu.array({ 8, 0, 3 }, "i32"), gpu.zeros { 3, 4 }
    local R, I = rows:totable(), ids:totable()
    local got = in_launches(1, function() return (rows * 2):take(ids + 1, 1) + 1 end)
    expect(got, function(i, j) return 2 * R[I[i] + 1][j] + 1 end)
    expect(in_launches(1, function() return -(rows[2] * 2)[ids + 1] end), function(i) return -2 * R[2][I[i] + 1] end)
    local first = gpu.arange(3)
    in_launches(1, function() out:scatter({ first, ids // 3 + 1 }, ids * 0.5) end)
    assert.same({ { 0, 0, 4, 0 }, { 0, 0, 0, 0 }, { 0, 1.5, 0, 0 } }, out:totable())
  end)

  for _, width in ipairs { 3, 100, 70001 } do
    it(("joins reductions of rows of %d with the work round them"):format(width), function()
      local count = width > 1000 and 2 or 7
      local x = small({ count, width }, "f32")
      local X = x:totable()
      local got = gpu.fuse(function()
        local shifted = x - x:max(2)
        return shifted * 2 - (shifted * shifted):sum(2)
      end)()
      local greatest = tabulate({ count }, function(i) return math.max(table.unpack(X[i], 1, math.min(width, 200))) end)
      local squares = tabulate({ count }, function(i)
        return total(width, function(k) return (X[i][k] - greatest[i]) ^ 2 end)
      end)
      expect(got, function(i, j) return 2 * (X[i][j] - greatest[i]) - squares[i] end)
    end)
  end

  it("takes several reductions of one axis in one launch", function()
    local x = small({ 40, 50 }, "i32")
    local X = x:totable()
    local sums, least, any = in_launches(1, function() return (x + 1):sum(2), x:min(2), x:gt(3):any(2) end)
    expect(sums, function(i)
      return total(50, function(k) return X[i][k] + 1 end)
    end)
    expect(least, function(i) return math.min(table.unpack(X[i])) end)
    expect(any, function(i) return math.max(table.unpack(X[i])) > 3 end)
  end)

  it("divides a long axis among many blocks", function()
    local x = small({ 60000, 5 }, "f32")
    local X = x:totable()
    local sums, all = gpu.fuse(function() return (x * 2):sum(1), (x + 1):sum() end)()
    expect(sums, function(_, j)
      return total(#X, function(k) return 2 * X[k][j] end)
    end)
    assert.equal(total(5, function(j) return sums[1][j] / 2 + #X end), all)
  end)

  it("never stores a broadcast that it reduces", function()
    local points, centres = small({ 300, 12 }, "f32"), small({ 40, 12 }, "f32")
    local P, C = points:totable(), centres:totable()
    local function nearest()
      local offsets = points:unsqueeze(2) - centres
      return (offsets * offsets):sum(3, { keep = false }):argmin(2, { keep = false })
    end
    expect(in_launches(1, nearest), function(i)
      local best, least = 0, math.huge
      for j = 1, #C do
        local distance = total(12, function(k) return (P[i][k] - C[j][k]) ^ 2 end)
        if distance < least then
          best, least = j, distance
        end
      end
      return best
    end)
    assert.equal((300 * 12 + 40 * 12) * 4 + 300 * 8, gpu.explain(nearest)[1].bytes)
  end)

  it("joins softmax and the norms, and keeps their care for huge rows", function()
    local x = gpu.array { { 1, 2, 3, 6, 8 }, { 1e30, -1e30, 0, 0, 0 }, { 1e6 + 1, 1e6 - 1, 1e6, 1e6, 1e6 } }
    local normal = in_launches(1, function() return gpu.layer_norm(x * 1) + 1 end)
    local root = math.sqrt(2.5)
    plain.same({ 1 + root, 1 - root, 1, 1, 1 }, normal[2], 1e-5)
    plain.same({ 1 + root, 1 - root, 1, 1, 1 }, normal[3], 1e-4)
    plain.same({ root, -root, 0, 0, 0 }, in_launches(1, function() return -gpu.rms_norm(-x) end)[2], 1e-5)
    local sum = total(5, function(k) return math.exp(x[1][k] / 2) end)
    local shares = in_launches(1, function() return gpu.softmax(x:slice(1, 1, 1) / 2) * 3 end)
    expect(shares, function(_, j) return 3 * math.exp(x[1][j] / 2) / sum end, 1e-5)
  end)

  for _, rows in ipairs { 1, 40 } do
    it(("gives products of %d rows their epilogues and siblings"):format(rows), function()
      local x, bias = small({ rows, 32 }, "f32"), small({ 24 }, "f32")
      local gate, up, other = small({ 32, 24 }, "f32"), small({ 32, 24 }, "f32"), small({ 32, 8 }, "f32")
      local X, B = x:totable(), bias:totable()
      local function product(weights)
        local W = weights:totable()
        return function(i, j)
          return total(32, function(k) return X[i][k] * W[k][j] end)
        end
      end
      local G, U = product(gate), product(up)
      local gated = in_launches(1, function() return gpu.matmul(x, gate):maximum(0) * gpu.matmul(x, up) + bias end)
      expect(gated, function(i, j) return math.max(G(i, j), 0) * U(i, j) + B[j] end)
      local q, k, v = in_launches(1, function() return gpu.matmul(x, gate), gpu.matmul(x, other), gpu.matmul(x, up) end)
      expect(
        in_launches(1, function() return 1 - gpu.matmul(x, up:transpose()[2]) end),
        function(i) return 1 - U(i, 2) end
      )
      expect(q, G)
      expect(k, product(other))
      expect(v, U)
    end)
  end

  it("gives a thin product what prepares its left operand", function()
    local x, weight, w = reals { 2, 32 }, reals { 32 }, reals { 32, 24 }
    local X, G, W = x:totable(), weight:totable(), w:totable()
    expect(in_launches(1, function() return gpu.matmul(gpu.rms_norm(x, weight, 0.5), w) end), function(i, j)
      local root = math.sqrt(total(32, function(k) return X[i][k] ^ 2 end) / 32 + 0.5)
      return total(32, function(k) return X[i][k] / root * G[k] * W[k][j] end)
    end, 1e-4)
    expect(in_launches(1, function() return gpu.matmul(x * weight + 1, w) end), function(i, j)
      return total(32, function(k) return (X[i][k] * G[k] + 1) * W[k][j] end)
    end, 1e-4)
  end)

  it("gives attention its epilogue", function()
    local q, k, v, gate = gpu.zeros { 1, 2, 3, 16 }, reals { 1, 2, 5, 16 }, reals { 1, 2, 5, 16 }, reals { 3, 32 }
    local V, G = v:totable(), gate:totable()
    local got = in_launches(
      1,
      function() return gpu.attention(q, k, v)[1]:permute({ 2, 1, 3 }):clone():reshape { 3, 32 } * gate end
    )
    expect(got, function(i, j) -- all scores are 0, so each query gets the mean of the values
      return total(5, function(key) return V[1][(j + 15) // 16][key][(j - 1) % 16 + 1] end) / 5 * G[i][j]
    end, 1e-4)
  end)

  it("leaves the padding out of a million elements in rows of whole vectors", function()
    local rows, width = 2700, 392
    local x = (gpu.arange(width) + gpu.arange(rows):unsqueeze(2) % 5):astype "f32"
    local got = in_launches(1, function() return (x - x:min(2) + 1):sum(2) end)
    expect(got, function() return width * (width + 1) / 2 end)
  end)

  it("updates parameters in place, several in a launch on a GPU", function()
    local parameters, moments, before = {}, {}, {}
    for i = 1, 20 do
      parameters[i], moments[i] = small({ i, 7 }, "f32"), gpu.ones { i, 7 }
      before[i] = parameters[i]:totable()
    end
    in_launches(device == "cpu" and 20 or 2, function()
      for i, p in ipairs(parameters) do
        moments[i]:copy(moments[i] * 2 + p)
        p:copy(p - moments[i] * i)
      end
    end)
    for n, p in ipairs(parameters) do
      expect(moments[n], function(i, j) return 2 + before[n][i][j] end)
      expect(p, function(i, j) return before[n][i][j] - (2 + before[n][i][j]) * n end)
    end
  end)

  it("says which lines a launch has, and why it ends", function()
    local x = reals { 4, 9 }
    local line = debug.getinfo(1, "l").currentline
    local launches = gpu.explain(function()
      local y = x + 1
      y = (y * y):cumsum(2)
      return y:totable()
    end)
    assert.same({ { line + 2, line + 3 }, { line + 3 } }, { launches[1].lines, launches[2].lines })
    assert.same({ 2, 2 * 36 * 4 }, { launches[1].operations, launches[1].bytes })
    assert.matches("cumsum reads its result from memory", launches[1].reason)
    assert.matches("needed at .*joins_spec.lua:" .. line + 4, launches[2].reason)
    assert.matches("^2 launches\n  1%. .*joins_spec.lua:%d+%-%d+: 2 operations, 288 bytes; ", tostring(launches))
  end)
end)

support.each_device("large elementwise work", function()
  it("writes over a temporary array that it is the last to read, and over no other", function()
    if support.standin then return pending "the arrays are too large for the stand-in" end
    local x = (gpu.arange(9 << 20, "i32") % 7):astype("f32"):reshape { 3, 3 << 20 }
    -- Gives how many arrays like x a graph of it holds.
    local function held(f)
      local expected <close> = f(x:cumsum(1))
      local fused, result = gpu.fuse(function() return f(x:cumsum(1)) end), nil
      collectgarbage()
      local before = gpu.memory().used
      local graph <close> = gpu.capture(function() result = fused() end)
      local count = (gpu.memory().used - before) // (4 * x.size)
      graph:launch()
      assert.is_true(result:eq(expected):all())
      return count
    end
    assert.equal(1, held(function(t) return t * t + x[1] end))
    assert.equal(2, held(function(t) return t + t:flip(1) end))
    assert.equal(2, held(function(t) return t:flip(1) * 2 end))
    held(function(t) return t:copy(t * t) + x[1] end)
    held(function(t) return (t + x[1]):cumsum(1) + t end)
    held(function(t) return (t + 1):cumsum(1) * (t + 2):cumsum(1) end)
  end)
end)
