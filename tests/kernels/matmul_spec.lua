local gpu = require "gpu"
local support = require "support"

-- Small whole numbers, whose sums of products are exact in every dtype that sums them.
local function filled(shape, dtype, seed)
  local function nest(axis)
    if axis > #shape then
      seed = (seed * 75 + 74) % 65537
      return dtype:find "^u" and seed % 5 or seed % 7 - 3
    end
    local list = {}
    for i = 1, shape[axis] do
      list[i] = nest(axis + 1)
    end
    return list
  end
  return gpu.array(nest(1), dtype)
end

local function product(a, b)
  local c = {}
  for i, row in ipairs(a) do
    c[i] = {}
    for j = 1, #b[1] do
      local sum = 0
      for k, x in ipairs(row) do
        sum = sum + x * b[k][j]
      end
      c[i][j] = sum
    end
  end
  return c
end

local function check(m, n, k, dtype, layout, options)
  local a = layout:sub(1, 1) == "n" and filled({ m, k }, dtype, 1) or filled({ k, m }, dtype, 1):transpose()
  local b = layout:sub(2, 2) == "n" and filled({ k, n }, dtype, 2) or filled({ n, k }, dtype, 2):transpose()
  options = options or {}
  options.out = gpu.empty({ m, n }, dtype:find "f" and "f32" or "i64")
  assert.same(product(a:totable(), b:totable()), gpu.matmul(a, b, options):totable())
end

support.each_device("gpu.matmul", function()
  for _, case in ipairs {
    { 136, 72, 200, "bf16", "nn" },
    { 72, 136, 72, "f16", "tt" },
    { 67, 131, 45, "bf16", "nt" },
    { 70, 68, 36, "f32", "nn" },
    { 70, 68, 72, "f32", "nn", { tf32 = true } },
    { 33, 20, 18, "f64", "tn" },
    { 132, 140, 72, "f64", "nt" },
    { 20, 30, 1000, "f64", "nn" },
    { 150, 6, 300, "f32", "nn" },
    { 70, 1, 90, "f64", "nn" },
    { 80, 80, 144, "i8", "nt" },
    { 80, 80, 144, "u8", "nn" },
    { 80, 80, 272, "f8e4m3", "nt" },
    { 1, 72, 520, "bf16", "nn" },
    { 1, 75, 2600, "bf16", "nt" },
    { 1, 20, 72, "f64", "nt" },
    { 70, 88, 136, "i8", "nn" },
    { 3, 40, 300, "f32", "nt" },
    { 2, 8, 4200, "f16", "nt" },
  } do
    it(
      ("multiplies %d x %d x %d in %s, laid out %s"):format(table.unpack(case)),
      function() check(table.unpack(case)) end
    )
  end

  it("broadcasts batches", function()
    local a, b = filled({ 2, 1, 20, 16 }, "f16", 3), filled({ 3, 16, 24 }, "f16", 4)
    local c = gpu.matmul(a, b)
    assert.same({ 2, 3, 20, 24 }, c.shape)
    assert.equal("f16", c.dtype)
    for i = 1, 2 do
      for j = 1, 3 do
        assert.same(product(a[i][1]:totable(), b[j]:totable()), c[i][j]:totable())
      end
    end
  end)
end)

describe("gpu.matmul", function()
  before_each(function() gpu.use "cpu" end)

  it("takes vectors as NumPy does", function()
    local m, v = gpu.array { { 1, 2 }, { 3, 4 } }, gpu.array { 5, 6 }
    assert.same({ 17, 39 }, gpu.matmul(m, v):totable())
    assert.same({ 23, 34 }, gpu.matmul(v, m):totable())
    assert.equal(61, gpu.matmul(v, v):totable())
    assert.same({ { 17, 39 } }, gpu.matmul(m:unsqueeze(1), v):totable())
  end)

  it("promotes dtypes, and sums integers in i64", function()
    local a = gpu.array({ { 100, 100 } }, "i8")
    local c = gpu.matmul(a, a:transpose())
    assert.same({ "i64", { { 20000 } } }, { c.dtype, c:totable() })
    c = gpu.matmul(a, gpu.array { { 0.5 }, { 0.25 } })
    assert.same({ "f32", { { 75 } } }, { c.dtype, c:totable() })
  end)

  it("does not round integers to the narrow float that they meet", function()
    for _, case in ipairs {
      { "f8e5m2", "i8", 100, -90, "bf16" },
      { "bf16", "i32", 1001, -1000, "bf16" },
      { "f16", "i32", 70000, -69000, "f16" },
    } do
      local floats, integers, x, y, result = table.unpack(case)
      local a, b = gpu.ones({ 1, 2 }, floats), gpu.array({ { x }, { y } }, integers)
      for _, c in ipairs { gpu.matmul(a, b), gpu.matmul(b:transpose(), a:transpose()) } do
        assert.same({ result, { { x + y } } }, { c.dtype, c:totable() })
      end
    end
  end)

  it("gives zeros for an empty sum, and nothing for an empty side", function()
    assert.same({ { 0, 0 } }, gpu.matmul(gpu.empty { 1, 0 }, gpu.empty { 0, 2 }):totable())
    assert.same({ 0, 2 }, gpu.matmul(gpu.empty { 0, 3 }, gpu.empty { 3, 2 }).shape)
  end)

  it("gives tiles a tile of at least f32, as in a kernel", function()
    local t = gpu.array({ { 255, 1 }, { 0, 255 } }, "bf16"):load({ 1, 1 }, { 2, 2 })
    local c = t:matmul(t)
    assert.same({ "f32", { { 65025, 510 }, { 0, 65025 } } }, { c.dtype, c:totable() })
    assert.matches("^f32 tile", tostring(c))
  end)

  it("may write over an operand", function()
    local a = filled({ 200, 200 }, "f32", 5)
    local want = product(a:totable(), a:totable())
    assert.same(want, gpu.matmul(a, a, { out = a }):totable())
  end)

  it("names shapes that do not fit", function()
    assert.error_matches(function() gpu.matmul(gpu.zeros { 2, 3 }, gpu.zeros { 2, 3 }) end, "{2, 3} and {2, 3}")
    assert.error_matches(function() gpu.matmul(gpu.zeros { 2, 3, 3 }, gpu.zeros { 3, 3, 3 }) end, "do not fit")
  end)
end)

-- Which plan a size gets depends on the device, so each kind is given outright.
support.each_gpu("gpu.matmul by a given plan", function()
  local plans = require "gpu.kernels.matmul.plans"
  local choose = plans.choose
  after_each(function() plans.choose = choose end)

  local function follow(plan)
    plan.depth, plan.split_k, plan.overlap = plan.depth or 64, plan.split_k or 1, true
    plans.choose = function() return plan end
  end

  for title, case in pairs {
    ["tiles that overlap both ways"] = { 75, 200, 72, "nt", { rows = 64, columns = 80, depth = 128 } },
    ["a transposed result in a cluster"] = {
      41,
      152,
      136,
      "nn",
      { rows = 64, columns = 32, transposed = true, cluster = { 2, 2 } },
    },
    ["144 sums for each thread"] = { 264, 152, 24, "nt", { rows = 256, columns = 144, cluster = { 1, 2 } } },
    ["more parts of K than are added at once"] = {
      3,
      72,
      1128,
      "nt",
      { rows = 64, columns = 16, transposed = true, split_k = 18 },
    },
    ["a sum that a cluster splits"] = {
      40,
      136,
      392,
      "nn",
      { rows = 64, columns = 48, transposed = true, cluster = { 2, 1 }, split = 3 },
    },
    ["parts of K that are empty"] = { 24, 64, 320, "tn", { rows = 64, columns = 64, split_k = 4 } },
  } do
    it("is right with " .. title, function()
      local m, n, k, layout, plan = table.unpack(case)
      if plan.rows > 128 and not gpu.device().capabilities.wgmma then plan.rows = 128 end
      follow(plan)
      check(m, n, k, "bf16", layout)
    end)
  end

  it("is right with a transposed batch", function()
    follow { rows = 64, columns = 32, transposed = true, cluster = { 1, 2 } }
    local a, b = filled({ 2, 40, 16 }, "f16", 3), filled({ 2, 16, 72 }, "f16", 4)
    local c = gpu.matmul(a, b)
    for i = 1, 2 do
      assert.same(product(a[i]:totable(), b[i]:totable()), c[i]:totable())
    end
  end)
end)

describe("gpu.matmul's kernel", function()
  local plans = require "gpu.kernels.matmul.plans"
  local methods = debug.getmetatable(gpu.kernel(function() end)).__index
  local choose, launch = plans.choose, methods.launch
  after_each(function()
    plans.choose, methods.launch = choose, launch
  end)

  for _, case in ipairs { { "bf16", false }, { "bf16", true }, { "i8", true } } do
    it(("moves %s by TMA in tiles that overlap%s"):format(case[1], case[2] and ", transposed" or ""), function()
      local dtype, transposed, paths = case[1], case[2], {}
      plans.choose = function()
        return { rows = 128, columns = 128, depth = 128, split_k = 1, overlap = true, transposed = transposed }
      end
      methods.launch = function(kernel, _, ...)
        for _, remark in ipairs(kernel:compile("sm_90a", ...).remarks) do
          paths[#paths + 1] = remark.path
        end
      end
      local on_cpu, m = { dtype = dtype, device = "cpu" }, transposed and 301 or 302
      gpu.matmul(gpu.empty({ m, 272 }, on_cpu), gpu.empty({ 272, 400 }, on_cpu))
      assert.same({ "tma", "tma", "wgmma", "tma" }, paths)
    end)
  end
end)

describe("the plans for wgmma", function()
  local plan_for = require "gpu.kernels.matmul.wgmma"

  it("exist for any size, and keep their accumulators in registers", function()
    math.randomseed(14)
    local function side() return math.floor(2 ^ (math.random() * 17)) end
    for _ = 1, 2000 do
      local dtype, pitches = ({ "f8e4m3", "bf16", "bf16", "f32" })[math.random(4)], { 0, 0, 16, 96, 1, 6 }
      local wanted = { dtype = dtype, m = side(), n = side(), k = side() - 1, batch = math.random(2) }
      wanted.a_along_k, wanted.b_along_k = math.random(2) == 1, math.random(2) == 1
      wanted.a_pitch, wanted.b_pitch = pitches[math.random(6)], pitches[math.random(6)]
      wanted.spare_sums = (dtype == "f8e4m3" and 1 or 0) + math.random(0, 1)
      local plan = plan_for(wanted, math.random(132))
      local in_halves = dtype == "f8e4m3" and wanted.spare_sums == 1 and wanted.a_along_k and wanted.b_along_k
      assert.is_true(plan.rows * plan.columns * (in_halves and 1.5 or 1 + wanted.spare_sums) <= 256 * 192)
      assert.is_true(plan.split_k == 1 or wanted.batch == 1)
    end
  end)
end)

describe("a plan for wgmma", function()
  local function plan(m, n, k, dtype, b_along_k)
    local wanted = { dtype = dtype, m = m, n = n, k = k, batch = 1, spare_sums = 0, a_pitch = 0, b_pitch = 0 }
    wanted.a_along_k, wanted.b_along_k = true, b_along_k
    return require "gpu.kernels.matmul.wgmma"(wanted, 132)
  end

  it("splits a long sum with a small result, and no other", function()
    assert.is_true(plan(64, 1024, 8192, "bf16", true).split > 1)
    assert.is_nil(plan(4096, 4096, 8192, "bf16", true).split)
  end)

  it(
    "puts on the left an operand that wgmma cannot transpose",
    function() assert.is_true(plan(4096, 4096, 4096, "f32", false).transposed) end
  )
end)

describe("the plans without wgmma", function()
  local plan_for = require "gpu.kernels.matmul.without_wgmma"
  local AMPERE = { mma_sync = true, f64_mma = true, shared_memory = 163 << 10 }
  local HOPPER = { mma_sync = true, f64_mma = true, tma = true, register_trading = true, shared_memory = 227 << 10 }

  local function plan(capabilities, dtype, m, n, k, batch)
    local wanted = { dtype = dtype, m = m, n = n, k = k, batch = batch or 1, a_pitch = 0, b_pitch = 0, spare_sums = 0 }
    return plan_for(wanted, { capabilities = capabilities, multiprocessors = 132 })
  end

  it("exist for any size, and split K only into parts that have work", function()
    math.randomseed(14)
    local function side() return math.floor(2 ^ (math.random() * 17)) end
    for _, dtype in ipairs { "f64", "f32", "bf16", "i8", "i64", "bool" } do
      for _ = 1, 100 do
        local k, batch = side() - 1, math.random(2)
        local chosen = plan(({ {}, AMPERE, HOPPER })[math.random(3)], dtype, side(), side(), k, batch)
        local steps, parts = gpu.cdiv(k, chosen.depth), chosen.split_k
        assert.is_true(parts == 1 or batch == 1 and (parts - 1) * gpu.cdiv(steps, parts) < steps)
      end
    end
  end)

  it("take the largest tile of f64 only where the registers hold it", function()
    local function sums(chosen) return chosen.rows * chosen.columns end
    assert.equal(128 * 128, sums(plan(HOPPER, "f64", 8192, 8192, 8192)))
    assert.equal(128 * 64, sums(plan(AMPERE, "f64", 8192, 8192, 8192)))
  end)

  it("give most multiprocessors a part of a thin product, either way round", function()
    for _, sizes in ipairs { { 4, 512 }, { 512, 4 } } do
      local chosen = plan(HOPPER, "f32", sizes[1], sizes[2], 8192)
      assert.equal(sizes[2] == 4, chosen.transposed)
      assert.is_true(chosen.rows <= 16 and 512 // chosen.columns * chosen.split_k > 132 // 2)
    end
  end)
end)
