-- What a table of values cannot show: long inputs, fusion, out=, random draws, dtypes and mistakes.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"

local same, fails = plain.same, plain.fails

support.each_device("masks and draws", function()
  it("keep the order of elements across tiles", function()
    local a, kept, changed = plain.small({ 4500 }, "f32"), {}, {}
    for i, x in ipairs(a:totable()) do
      kept[#kept + 1], changed[i] = x > 1 and x or nil, x > 1 and -x or x
    end
    local mask = a:gt(1)
    same(kept, a[mask])
    a[mask] = -a[mask]
    same(changed, a)
  end)

  it("draw the same integers on every device", function()
    gpu.seed(5)
    local want = gpu.randint(-3, 1 << 62, 50, { device = "cpu" })
    gpu.seed(5)
    same(want, gpu.randint(-3, 1 << 62, 50))
  end)
end)

plain.on_cpu("windows", function()
  it("are read-only", function()
    local view = gpu.zeros(5):windows(1, 2)
    fails("read%-only", function() view:fill(1) end)
    fails("read%-only", function() view[1][1] = 1 end)
    fails("read%-only", function() view[view:eq(0)] = 1 end)
    fails("read%-only", function()
      gpu.fuse(function() gpu.exp(view, { out = view }) end)()
    end)
  end)

  local PROGRAMS = {
    function(a, size, step) return (a * 2):windows(2, size, step):sum(3) end,
    function(a, size, step) return (a + 1):windows(1, size, step):windows(2, size) * 3 end,
    function(a, size, step) return (a - a:max(2)):windows(2, size, step):max(2) + 1 end,
    function(a, size) return (a + 1):windows(2, size):softmax() end,
    function(a, size) return gpu.matmul((a * 2)[2]:windows(1, size), a[1]:slice(1, 1, size)) + 1 end,
    function(a, size) -- as many elements as its array has, and not all of those
      local b = (a * 2):reshape(a.size):slice(1, 1, size * size) + 1
      return b:slice(1, 1, 2 * size - 1):windows(1, size) + b:reshape { size, size }
    end,
    function(a, size) -- a write under the windows that it reads
      local view = a:windows(2, size)
      a:slice(2, 1, view.shape[2]):copy(view:sum(3, { keep = false }))
      return view + 1
    end,
    function(a, size, step) -- a read before a write
      local before = a:windows(1, size, step) * 2
      a:slice(1, 2):fill(9)
      return before + a:windows(1, size, step)
    end,
    function(a, size)
      local square = a[1]:slice(1, 1, 2 * size - 1):windows(1, size)
      a:slice(1, 1, size):slice(2, 1, size):copy(square + square:transpose())
      return a
    end,
  }

  it("give fused what they give unfused", function()
    for k, program in ipairs(PROGRAMS) do
      for _, case in ipairs { { 7, 13, 2, 1 }, { 9, 12, 3, 2 }, { 8, 8 * 40, 6, 1 }, { 12, 12, 6, 6 } } do
        local a = plain.small({ case[1], case[2] }, "f32")
        local b, what = a:clone(), ("program %d, case %s"):format(k, table.concat(case, " "))
        same(program(a, case[3], case[4]), gpu.fuse(program)(b, case[3], case[4]), 1e-6, what)
        same(a, b, nil, what)
      end
    end
  end)
end)

plain.on_cpu("the array library", function()
  it("joins its neighbours", function()
    local x, labels = plain.reals { 64, 40 }, gpu.ones(64, "i64")
    assert.equal(1, #gpu.explain(function() return (x - x:mean(2)) / x:std(2) end))
    assert.equal(1, #gpu.explain(function() return (x * 2):log_softmax():gelu() end))
    assert.equal(1, #gpu.explain(function() return (x * 2):softmax { axis = 2 } + 1 end))
    assert.equal(1, #gpu.explain(function() return x:cross_entropy(labels, { reduction = "none" }) * 2 end))
    assert.equal(1, #gpu.explain(function() return x:reshape({ 8, 8, 40 }):max_pool(2):relu() end))
  end)

  it("writes to out=, also over its input", function()
    local a, total = gpu.array { { 1, 2 }, { 3, 5 } }, gpu.zeros(1, "f64")
    assert.equal(total, a:var { out = total })
    same({ 2.1875 }, total)
    assert.equal(a, a:roll(1, 2, { out = a }))
    same({ 2, 1, 5, 3 }, a)
    same({ 2, 5, 1, 3 }, gpu.einsum("ij->ji", a, { out = a }))
    same({ 9, 25, 5, 14 }, gpu.einsum("ij,jk", a, a, { out = a }))
    same({ 1 / (1 + math.exp(-4)), 1 / (1 + math.exp(-11)) }, a:softmax({ axis = 1, out = a })[1], 1e-6)
  end)

  it("keeps a double's digits for plain numbers", function()
    assert.same({ -0.1, 5.0, 0.1 + 2 ^ -56 }, { gpu.copysign(0.1, -0.0), gpu.hypot(3, 4), gpu.nextafter(0.1, 1) })
    same({ -0.1 }, gpu.copysign(0.1, gpu.array({ -2 }, "f64")))
    assert.same({ true, false }, { gpu.signbit(-1e-300), gpu.logical_and(true, 0) })
  end)

  it("multiplies integers in i64 in each step of einsum", function()
    local a = gpu.array({ 100000, 1 }, "i32")
    assert.equal(1000000000000001, gpu.einsum("i,i,i", a, a, a))
    assert.equal(10000000000, gpu.einsum("i,j", a, a)[1][1])
  end)

  it("gives new arrays even where nothing moves", function()
    local a = gpu.ones(3)
    local results = { a:pad(0), a:tile(1), a:roll(0), a:diff { n = 0 }, gpu.einsum("i->i", a), gpu.stack { a } }
    for _, result in ipairs(results) do
      result:fill(0)
    end
    same({ 1, 1, 1 }, a)
  end)

  it("has constructors whose arrays outlive a fused call", function()
    local made
    gpu.fuse(function(a) made = { gpu.eye(1), gpu.linspace(1, 2, 1), a:ones_like(), gpu.randperm(1) } end)(gpu.zeros(1))
    for _, array in ipairs(made) do
      same({ 1 }, array)
    end
  end)

  it("refuses a tile's padding that would decide a result", function()
    local tile = gpu.array({ 3, 1, 2 }):load(1, 4)
    fails("padding", function() tile:var() end)
    fails("padding", function() tile:median() end)
    fails("padding", function() tile:unique() end)
    fails("padding", function() tile:unsqueeze(2):resize { 3 } end)
    fails("padding", function() tile:unsqueeze(2):avg_pool({ 2 }, { stride = 1 }) end)
    fails("padding", function() return tile[tile:lt(2)] end)
    same({ 3, 2 }, tile[tile:gt(1)])
  end)

  it("draws integers evenly, with both ends", function()
    gpu.seed(1)
    same({ 1, 1, 1, 1, 1, 1 }, gpu.randint(1, 6, { 300, 200 }, "u8"):bincount() / 1e4, 0.04)
    same({ -128, -128 }, gpu.randint(-128, -128, 2, "i8"))
    -- By a remainder of 64 bits, the first third of this span would come half of the time.
    local wide = gpu.randint(math.mininteger, (1 << 62) - 1, 20000)
    assert.near(1 / 3, wide:lt(-(1 << 62)):mean(), 0.015)
    assert.near(1 / 2, (wide & 1):mean(), 0.015)
    assert.near(1 / 2, gpu.randint(math.mininteger, math.maxinteger, 20000):lt(0):mean(), 0.015)
    assert.same({ 0, 2 }, gpu.randint(1, 2, { 0, 2 }).shape)
  end)

  it("draws permutations, and others at each launch of a graph", function()
    gpu.seed(1)
    local order = gpu.randperm(3000, "i32")
    same(gpu.arange(3000), (order:sort()))
    assert.near(0.5, order:diff():gt(0):mean(), 0.03)
    assert.equal(0, #gpu.randperm(0))
    local graph = gpu.capture(function() order:copy(gpu.randperm(3000)) end)
    graph:launch()
    local first = order:clone()
    graph:launch()
    assert.is_true(order:eq(first):sum() < 10)
  end)

  it("draws indices by weight", function()
    gpu.seed(1)
    local weights = gpu.array { { 0, 1, 3, 0 }, { 2, 0, 1, 1 } }
    local drawn = weights:multinomial(20000, { replace = true })
    same({ 0, 0.25, 0.75 }, drawn[1]:bincount() / 20000, 0.015)
    same({ 0.5, 0, 0.25, 0.25 }, drawn[2]:bincount() / 20000, 0.015)
    local pairs_drawn = weights[2]:broadcast({ 20000, 4 }):multinomial(2):transpose()
    same({ 0.5, 0, 0.25, 0.25 }, pairs_drawn[1]:bincount() / 20000, 0.015)
    same({ 1 / 3, 0, 1 / 3, 1 / 3 }, pairs_drawn[2]:bincount() / 20000, 0.015)
    assert.is_false(pairs_drawn[1]:eq(pairs_drawn[2]):any())
  end)

  it("describes each dtype as its arithmetic has it", function()
    for _, dtype in ipairs(plain.FLOATS) do
      local info = gpu.finfo(dtype)
      local steps = gpu.array({ 1, math.huge, 0 }, "f64"):astype(dtype):nextafter(2):totable()
      assert.equal(1 + info.eps, steps[1], dtype)
      assert.equal(dtype == "f8e4m3" and 416 or info.max, steps[2], dtype) -- which saturates, at 448
      assert.equal(info.smallest_normal * info.eps, steps[3], dtype)
    end
    assert.equal(448, gpu.finfo("f8e4m3").max)
    for _, dtype in ipairs(plain.INTEGERS) do
      local info = gpu.iinfo(gpu.zeros(1, dtype))
      same({ info.min, info.max }, gpu.array({ -math.huge, math.huge }):astype(dtype), nil, dtype)
    end
    for pair in ("bool>i8 u8>i16 u8>bf16 i16>f32 f16>f32 f8e4m3>f16 f8e5m2>bf16 i64>i64"):gmatch "%S+" do
      assert.is_true(gpu.can_cast(pair:match "(.*)>(.*)"), pair)
    end
    for pair in ("i8>bool u8>i8 i8>u64 i32>f32 bf16>f16 f16>bf16 f8e5m2>f8e4m3 f16>i64 i64>f64"):gmatch "%S+" do
      assert.is_false(gpu.can_cast(pair:match "(.*)>(.*)"), pair)
    end
    assert.same(
      { "i16", "f32", "f16" },
      { gpu.result_type("u8", "i8"), gpu.result_type("f16", "bf16"), gpu.result_type(2.5, "f16", "i8") }
    )
    assert.is_true(gpu.isdtype("bf16", { "bool", "real floating" }) and gpu.isdtype("u8", "integral"))
    assert.is_false(gpu.isdtype("bool", "numeric") or gpu.isdtype("bool", "real floating") or gpu.isdtype("u8", "i8"))
  end)

  it("explains mistakes at the user's line", function()
    local m, v, n = gpu.ones { 2, 3 }, gpu.ones(3), gpu.arange(0, 2)
    fails("the mask has the shape {3} and the array {2, 3}", function() return m[v:gt(0)] end)
    fails("a:eq%(b%)", function() return m[m == v] end)
    fails("rank 1, so the widths need as many entries, not 2", function() v:pad { 1, 2 } end)
    fails("chooses 3, and there are 2 values", function() v[v:gt(0)] = { 1, 2 } end)
    fails("0%.5", function() n[v:gt(0)] = 0.5 end)
    fails("axis 2 is named twice", function() m:var { 2, -1 } end)
    fails("ddof", function() m:std { ddof = 1 } end)
    fails("q must be a number from 0 to 1", function() m:quantile(50) end)
    fails("out has the shape {3}, and the result has {1, 3}", function() m:median(1, { out = v }) end)
    fails("there is no bin 0", function() n:bincount() end)
    fails("unique_counts", function() n:unique { return_counts = true } end)
    fails('side must be "left" or "right"', function() v:searchsorted(v, { side = "up" }) end)
    fails("shapes must be the same", function() gpu.stack { m, v } end)
    fails("each count must be at least 0", function() v:repeat_each(n - 1) end)
    fails('pad must be "clamp" or', function() m:pad(1, { pad = "edge" }) end)
    fails("a width must be at least 0", function() m:pad(-1) end)
    fails("a window's size must be from 1", function() v:windows(1, 4) end)
    fails("'j' names axes of 3 and of 2", function() gpu.einsum("ij,jk", m, m) end)
    fails("a letter for each axis", function() gpu.einsum("i", m) end)
    fails("each letter of the result", function() gpu.einsum("ij->k", m) end)
    fails("extents {3} and {2}", function() m:tensordot(m, 1) end)
    fails("cross_entropy: an index is outside 1 to 3", function() m:cross_entropy { 0, 1 } end)
    fails("cross_entropy: an index is outside 1 to 3", function()
      gpu.grad(function(x) return x:cross_entropy({ 1, 4 }, { keep = true }) end)(m)
      gpu.sync()
    end)
    fails("the sorter must have the shape {3}", function() m[1]:searchsorted(1, { sorter = { 1 } }) end)
    fails("channels come last", function() m:max_pool(2) end)
    fails("the size comes before the options", function() m:max_pool { size = 2 } end)
    fails("at most 2%^30 elements", function() m:unsqueeze(3):avg_pool(1 << 40, { padding = 1 << 39 }) end)
    fails("write { axis = %-1 }", function() m:log_softmax(-1) end)
    fails("u8 cannot hold", function() gpu.randint(0, 256, 1, "u8") end)
    fails("u8 cannot hold all of 1 to 256", function() gpu.randperm(256, "u8") end)
    fails("to pick rows", function() return m[m:sum(2):gt(0)] end)
    fails("the shape is missing", function() gpu.randint(5, 3) end)
    fails("each operand must be an array", function() gpu.einsum("ij,j", m, { 1, 2, 3 }) end)
    fails("no weight above 0", function() (v * 0):multinomial(1, { replace = true }):totable() end)
    fails("finite and not negative", function() (-v):multinomial(1):totable() end)
    fails("too few weights", function() n:multinomial(3):totable() end)
    fails("use gpu.iinfo", function() gpu.finfo "i8" end)
  end)
end)
