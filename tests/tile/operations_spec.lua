local gpu = require "gpu"
local harness = require "tile.harness"
local support = require "support"
local total = require("arrays.plain").total
local grid, map = harness.grid, harness.map
local NAN, INF = 0 / 0, math.huge

local function trips(first, last, step)
  local count = 0
  for _ = first, last, step do
    count = count + 1
  end
  return count
end

support.each_device("tile operations", function()
  it("make tiles and work on elements", function()
    local x = { -2.5, -0.0, 0.5, 1.5, 7, INF, NAN }
    local logistic = map(x, function(v) return 1 / (1 + math.exp(-v)) end)
    harness.on_tiles({ gpu.array(x), 40 }, {
      { function() return gpu.zeros { 2, 1 } end, "f32", { { 0 }, { 0 } } },
      { function() return gpu.ones(2, { dtype = "u8" }) end, "u8", { 1, 1 } },
      { function() return gpu.full(2, true) end, "bool", { true, true } },
      { function(_, n) return gpu.full(2, n, "i16") end, "i16", { 40, 40 } },
      { function() return gpu.arange(3) end, "i64", { 1, 2, 3 } },
      { function() return gpu.arange(3, "f64") end, "f64", { 1, 2, 3 } },
      { function() return gpu.arange(9, 2, -3, "i32") end, "i32", { 9, 6, 3 } },
      { function() return gpu.arange(0, 1, 0.5) end, "f32", { 0, 0.5, 1 } },
      { function() return gpu.arange(1, 2, 0.1).size end, "i64", trips(1, 2, 0.1) },
      { function() return gpu.arange(0, 0.7, 0.1).size end, "i64", trips(0, 0.7, 0.1) },
      { function(_, n) return gpu.bitcast(0x3f800000 + n, "f32") end, "f32", 1 + 40 * 2 ^ -23 },
      { function(_, n) return gpu.arange(n + 1, n + 3) end, "i64", { 41, 42, 43 } },
      { function(_, n) return gpu.cdiv(gpu.arange(-1, 2) * n, n - 24) end, "i64", { -2, 0, 3, 5 } },
      { function(t) return t:round() end, "f32", { -2, -0.0, 0, 2, 7, INF, NAN } },
      { function(t) return t:sign() end, "f32", { -1, -0.0, 1, 1, 1, 1, NAN } },
      { function(t) return t:isnan() end, "bool", map(x, function(v) return v ~= v end) },
      { function(t) return (t:astype "f16" * 1e4):isinf() end, "bool", map(x, function(v) return v >= 7 end) },
      { function(t) return t:clamp(-1, 1) end, "f32", { -1, -0.0, 0.5, 1, 1, 1, NAN } },
      { function(t) return t:clamp(nil, 1) end, "f32", { -2.5, -0.0, 0.5, 1, 1, 1, NAN } },
      { function(t) return t:maximum(0) end, "f32", { 0, 0, 0.5, 1.5, 7, INF, NAN } },
      { function(t) return t:ge(1.5) end, "bool", map(x, function(v) return v >= 1.5 end) },
      { function(t) return t:fma(2, 1) end, "f32", map(x, function(v) return v * 2 + 1 end) },
      { function(t) return t:astype "u8" end, "u8", { 0, 0, 0, 1, 7, 255, 0 } },
      { function(t) return t[4]:bitcast "u32" end, "u32", 0x3FC00000 },
      { function(t) return t:sigmoid() end, "f32", logistic, tolerance = 1e-6 },
    })
  end)

  it("take cube roots and softplus of any dtype", function()
    local x, whole = { -200, -8, -0.0, 0.125, 3, 200, INF, -INF, NAN }, { 0, 1, 27, 100 }
    local function cbrt(v) return v < 0 and -(-v) ^ (1 / 3) or v ^ (1 / 3) end
    local function softplus(v) return math.log(1 + math.exp(v)) end
    harness.on_tiles({ gpu.array(x, "f64"), gpu.array(whole, "u32") }, {
      { function(t) return gpu.cbrt(t) end, "f64", map(x, cbrt), tolerance = 1e-15 },
      { function(t) return t:astype("f32"):cbrt() end, "f32", map(x, cbrt), tolerance = 2e-7 },
      { function(t) return t:astype("f16"):cbrt() end, "f16", map(x, cbrt), tolerance = 2 ^ -11 },
      { function(_, u) return u:cbrt() end, "f64", map(whole, cbrt), tolerance = 1e-15 },
      { function(t) return gpu.softplus(t) end, "f64", map(x, softplus), tolerance = 1e-15 },
      { function(t) return t:astype("f32"):softplus() end, "f32", map(x, softplus), tolerance = 3e-7 },
      { function(t) return t:astype("bf16"):softplus() end, "bf16", map(x, softplus), tolerance = 2 ^ -8 },
      { function(_, u) return u:softplus() end, "f64", map(whole, softplus), tolerance = 1e-15 },
      { function(t) return t[1]:softplus() / math.exp(-200) end, "f64", 1, tolerance = 1e-15 },
    })
  end)

  it("reduce and scan", function()
    local x = { { 3, -1, 4, 4, 0 }, { -5, 9, 2, -5, 1 }, { 5, 3, 5, 8, 1 } }
    local function add(a, b) return a + b end
    local function extremes(a1, a2, b1, b2) return gpu.minimum(a1, b1), gpu.maximum(a2, b2) end
    local function compose(a1, a2, b1, b2) return a1 * b1, a2 * b1 + b2 end
    local inputs = { gpu.array(x), gpu.array({ 250, 251, 252 }, "u8"), gpu.array({ 1, NAN, 7, NAN }, "f16") }
    harness.on_tiles(inputs, {
      { function(t) return t:sum() end, "f32", 34 },
      { function(t) return t:sum(2) end, "f32", { { 10 }, { 2 }, { 22 } } },
      { function(t) return t:max(-2, { keep = false }) end, "f32", { 5, 9, 5, 8, 1 } },
      { function(t) return t:min { keep = true } end, "f32", { { -5 } } },
      { function(t) return t:sum { 1, 2 } end, "f32", { { 34 } } },
      { function(t) return t:mean(2) end, "f32", { { 2 }, { 0.4 }, { 4.4 } }, tolerance = 1e-6 },
      { function(t) return t:gt(0):sum() end, "i64", 11 },
      { function(t) return t:any(2) end, "bool", { { true }, { true }, { true } } },
      { function(t) return t:gt(-2):all(2) end, "bool", { { true }, { false }, { true } } },
      { function(t) return t:argmax(2) end, "i64", { { 3 }, { 2 }, { 4 } } },
      { function(t) return t:argmin() end, "i64", 6 },
      { function(_, p) return p:sum() end, "i64", 753 },
      { function(_, p) return p:prod() end, "i64", 250 * 251 * 252 },
      { function(_, p) return p:max() end, "u8", 252 },
      { function(_, p) return p:mean() end, "f32", 251 },
      { function(_, p) return p:cumsum(1, { reverse = true }) end, "i64", { 753, 503, 252 } },
      { function(_, _, h) return h:max() end, "f16", NAN },
      { function(_, _, h) return h:argmin() + 10 * h:argmax() end, "i64", 22 },
      { function(_, _, h) return h:cumprod(1) end, "f32", { 1, NAN, NAN, NAN } },
      { function(t) return t:cumsum(1)[3] end, "f32", { 3, 11, 11, 7, 2 } },
      { function(t) return t:reduce(1, add, 0) end, "f32", { { 3, 11, 11, 7, 2 } } },
      { function(t) return add(gpu.reduce({ t, t }, nil, extremes, { INF, -INF })) end, "f32", 4 },
      { function(t) return select(2, gpu.scan({ 2.0, t[1] }, 1, compose, { 1, 0 })) end, "f32", { 3, 5, 14, 32, 64 } },
    })
  end)

  it("rearrange", function()
    local function at(i, j) return 10 * i + j end
    local x = grid({ 3, 5 }, at)
    harness.on_tiles({ gpu.array(x, "i32"), 2, gpu.array({ { 5, 1 }, { 2, 2 }, { 9, -4 } }, "i64") }, {
      { function(t) return t:transpose() end, "i32", grid({ 5, 3 }, function(j, i) return at(i, j) end) },
      { function(t) return t:reshape({ -1, 3 })[2] end, "i32", { 14, 15, 21 } },
      { function(t) return t:unsqueeze(2):permute({ 3, 1, 2 }):squeeze()[4] end, "i32", { 14, 24, 34 } },
      { function(t) return t[1]:broadcast { 2, 5 } end, "i32", { x[1], x[1] } },
      { function(t, i) return t[i][i + 1] end, "i32", 23 },
      { function(t) return t:slice(2, -4, 9, 3) end, "i32", { { 12, 15 }, { 22, 25 }, { 32, 35 } } },
      { function(t) return t:flip(1) end, "i32", { x[3], x[2], x[1] } },
      { function(t, _, k) return t:take_along(k, 2) end, "i32", { { 15, 11 }, { 22, 22 }, { 35, 31 } } },
      { function(t, _, k) return t[2]:take(k, 1) end, "i32", { { 25, 21 }, { 22, 22 }, { 25, 21 } } },
      { function(t, i) return t:take(i, 2) end, "i32", { 12, 22, 32 } },
      { function(t) return t:take(gpu.arange(5, 6)) end, "i32", { 15, 21 } },
      { function(t, _, k) return gpu.cat({ k, t, k }, 2)[1] end, "i64", { 5, 1, 11, 12, 13, 14, 15, 5, 1 } },
      { function(t) return gpu.arange(#t) * t.size + t.shape[2] * t.ndim end, "i64", { 25, 40, 55 } },
    })
  end)

  it("sort stably, with NaN greatest", function()
    local x = grid({ 2, 21 }, function(i, j) return j % 9 == i and NAN or (i * j * 7) % 11 - 4 end)
    local function ranking(row, descending)
      local indices = map(row, function(_, i) return i end)
      table.sort(indices, function(i, j)
        local a, b = row[i] ~= row[i] and INF or row[i], row[j] ~= row[j] and INF or row[j]
        if a == b then return i < j end
        return (a > b) == descending
      end)
      return indices
    end
    local up, down = map(x, function(row) return ranking(row, false) end), ranking(x[1], true)
    harness.on_tiles({ gpu.array(x) }, {
      { function(t) return (t:sort(2)) end, "f32", grid({ 2, 21 }, function(i, j) return x[i][up[i][j]] end) },
      { function(t) return select(2, t:transpose():sort(1)):transpose() end, "i64", up },
      { function(t) return select(2, t[1]:sort { descending = true }) end, "i64", down },
      { function(t) return select(2, t[1]:topk(5, 1)) end, "i64", { table.unpack(down, 1, 5) } },
    })
  end)

  it("multiply matrices of any sides", function()
    local x = grid({ 3, 5 }, function(i, k) return i * k - 6 end)
    local y = grid({ 5, 2 }, function(k, j) return k - 3 * j end)
    local function product(scale, add)
      return grid({ 3, 2 }, function(i, j)
        return add + scale * total(5, function(k) return x[i][k] * y[k][j] end)
      end)
    end
    local function batch(a) return a * gpu.arange(2):reshape { 2, 1, 1 } end
    local cases = {
      { function(a, b) return a:matmul(b) end, "f32", product(1, 0) },
      { function(a, b) return gpu.mma(a:astype "bf16", b:astype "bf16", 0.5) end, "f32", product(1, 0.5) },
      { function(a, b) return gpu.matmul(a:astype "i8", b:astype "i8") end, "i32", product(1, 0) },
      { function(a, b) return gpu.mma(a, b, gpu.ones(2, "f64")) end, "f64", product(1, 1) },
      { function(a, b) return gpu.matmul(batch(a), b, { tf32 = true }) end, "f32", { product(1, 0), product(2, 0) } },
      { function(a, b) return gpu.matmul(a[2], b) end, "f32", product(1, 0)[2] },
    }
    harness.on_tiles({ gpu.array(x), gpu.array(y) }, cases)
  end)

  it("draw random numbers by Philox", function()
    local function philox(left, right, key)
      for _ = 1, 10 do
        local product = left * 0xD256D193
        left, right, key = (product >> 32) ~ key ~ right, product & 0xFFFFFFFF, (key + 0x9E3779B9) & 0xFFFFFFFF
      end
      return left, right
    end
    -- A known answer that the generator's authors publish.
    assert.same({ 0xDD7CE038, 0xF62A4C12 }, { philox(0x243F6A88, 0x85A308D3, 0x13198A2E) })
    local counters = grid({ 200 }, function(i) return i < 100 and i or (i - 150) << 40 end)
    local uniform = map(counters, function(c) return (philox(c & 0xFFFFFFFF, c >> 32, 77) >> 8) / 2 ^ 24 end)
    local normal = map(counters, function(c)
      local first, second = philox(c & 0xFFFFFFFF, c >> 32, 77)
      local turn = (second < 2 ^ 31 and second or second - 2 ^ 32) / 2 ^ 32
      return math.sqrt(-2 * math.log((first | 1) / 2 ^ 32)) * math.sin(math.pi * turn)
    end)
    harness.on_tiles({ gpu.array(counters, "i64"), 77 }, {
      { function(c, seed) return gpu.random(seed, c) end, "f32", uniform },
      { function(c, seed) return gpu.random_normal(seed, c) end, "f32", normal, tolerance = 2e-6 },
      { function(c, seed) return gpu.random(seed + (1 << 32), c):eq(gpu.random(seed, c)):any() end, "bool", false },
    })
  end)
end)
