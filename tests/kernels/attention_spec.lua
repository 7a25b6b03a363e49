local gpu = require "gpu"
local plans = require "gpu.kernels.attention.plans"
local support = require "support"

local function attend(query, keys, values, count, scale)
  local scores, top, total, result = {}, -math.huge, 0, {}
  for j = 1, count do
    local score = 0
    for d, x in ipairs(query) do
      score = score + x * keys[j][d]
    end
    scores[j], top = score * scale, math.max(top, score * scale)
  end
  for j = 1, count do
    scores[j] = math.exp(scores[j] - top)
    total = total + scores[j]
  end
  for d = 1, #values[1] do
    result[d] = 0
    for j = 1, count do
      result[d] = result[d] + scores[j] / total * values[j][d]
    end
  end
  return result
end

local function random(shape, dtype) return gpu.randn(shape, { dtype = dtype, device = "cpu" }):to(gpu.device().id) end

-- With `side_by_side`, the heads of each position lie together, as they come out of a linear layer.
local function operand(case, heads, length, width)
  if not case.side_by_side then return random({ case.batch or 1, heads, length, width }, case.dtype) end
  return random({ case.batch or 1, length, heads, width }, case.dtype):permute { 1, 3, 2, 4 }
end

local function operands(case)
  gpu.seed(1)
  local heads, values = case.heads or 1, case.values or case.width
  local shared = heads // (case.shared or 1)
  return operand(case, heads, case.queries, case.width),
    operand(case, shared, case.keys, case.width),
    operand(case, shared, case.keys, values),
    operand(case, heads, case.queries, values)
end

local function compare(case, used, q, k, v, out)
  local got, Q, K, V = out:totable(), q:totable(), k:totable(), v:totable()
  local tolerance = ({ bf16 = 3e-2, f16 = 4e-3, f32 = 1e-4, f64 = 1e-12 })[case.dtype]
  for b = 1, #Q do
    for h, queries in ipairs(Q[b]) do
      local from = (h - 1) // (case.shared or 1) + 1
      for i, query in ipairs(queries) do
        local count = case.causal and used - case.queries + i or used
        for d, want in ipairs(attend(query, K[b][from], V[b][from], count, case.scale or case.width ^ -0.5)) do
          local close = math.abs(got[b][h][i][d] - want) <= tolerance
          if not close then assert.near(want, got[b][h][i][d], tolerance) end
        end
      end
    end
  end
end

local function check(case)
  local q, k, v, out = operands(case)
  local used = case.length or case.keys
  if case.length then
    k:slice(3, used + 1, -1):fill(0 / 0)
    v:slice(3, used + 1, -1):fill(0 / 0)
  end
  local length = case.length and gpu.array({ used }, "i32")
  gpu.attention(q, k, v, { causal = case.causal, scale = case.scale, length = length, out = out })
  compare(case, used, q, k, v, out)
end

-- The first out is an operand too, and the others are of other dtypes, one with nothing from the result.
local function check_fused(case)
  local q, k, v, updated = operands(case)
  local shape = updated.shape
  local by_row, by_column = random({ shape[1], shape[2], shape[3], 1 }, "f32"), random({ shape[2], 1, shape[4] }, "f16")
  local counts = gpu.arange(updated.size):astype("i32"):reshape(shape)
  local plain = gpu.empty({ shape[1], shape[2], shape[4], shape[3] }, case.dtype == "f64" and "f64" or "f32")
  local copied, before = gpu.empty(shape, "f16"), updated:totable()
  plain = plain:permute { 1, 2, 4, 3 }
  require "gpu.kernels.attention.fused" {
    q = q,
    k = k,
    v = v,
    options = { causal = case.causal, scale = case.scale, length = case.length and gpu.array({ case.length }, "i32") },
    outs = { updated, plain, copied },
    operands = { updated, 0.5, by_row:broadcast(shape), by_column:broadcast(shape), counts },
    epilogue = function(x, old, factor, row, column, count)
      return (x * factor + old * row - column + count % 3):astype(old.dtype), x, column
    end,
  }
  compare(case, case.length or case.keys, q, k, v, plain)
  local X, U, C, rows, columns =
    plain:totable(), updated:totable(), copied:totable(), by_row:totable(), by_column:totable()
  local rounding, count = ({ bf16 = 2 ^ -8, f16 = 2 ^ -10 })[case.dtype] or 1e-6, 0
  for b, heads in ipairs(X) do
    for h, queries in ipairs(heads) do
      for i, query in ipairs(queries) do
        for d, x in ipairs(query) do
          count = count + 1
          local want = x * 0.5 + before[b][h][i][d] * rows[b][h][i][1] - columns[h][1][d] + count % 3
          local tolerance = rounding * math.abs(want) + 1e-5
          local close = math.abs(U[b][h][i][d] - want) <= tolerance
          if not close then assert.near(want, U[b][h][i][d], tolerance) end
        end
        assert.same(columns[h][1], C[b][h][i])
      end
    end
  end
end

support.each_device("attention with an epilogue", function()
  for title, case in pairs {
    ["whole tiles"] = { dtype = "bf16", batch = 2, heads = 2, queries = 130, keys = 150, width = 64, causal = true },
    ["a ragged width"] = { dtype = "f16", heads = 2, queries = 70, keys = 90, width = 40, side_by_side = true },
    ["doubles"] = { dtype = "f64", queries = 37, keys = 40, width = 9, scale = -0.5 },
    ["one query"] = { dtype = "f32", batch = 2, heads = 3, queries = 1, keys = 300, length = 200, width = 24 },
    ["one query's split keys"] = { dtype = "f32", queries = 1, keys = 2100, width = 16 },
    ["packed heads"] = { dtype = "f16", batch = 2, heads = 6, shared = 3, queries = 5, keys = 60, width = 24 },
    ["packed heads' split keys"] = { dtype = "bf16", heads = 3, shared = 3, queries = 2, keys = 4000, width = 16 },
    ["many queries' split keys"] = { dtype = "f16", queries = 40, keys = 4000, width = 8, scale = 1 },
  } do
    it("takes " .. title, function() check_fused(case) end)
  end
end)

support.each_device("gpu.attention", function(device)
  for title, case in pairs {
    ["takes very wide heads"] = {
      dtype = "bf16",
      heads = 4,
      shared = 1,
      queries = 1,
      keys = 40,
      width = 2100,
      values = 520,
    },
    ["aligns the last query with the last key"] = {
      dtype = "bf16",
      queries = 130,
      keys = 290,
      width = 64,
      causal = true,
    },
    ["rescales when scores spread"] = { dtype = "f16", queries = 70, keys = 300, width = 128, scale = 1.5 },
    ["gives zeros to a query before every key"] = { dtype = "f32", queries = 40, keys = 25, width = 20, causal = true },
    ["ignores what lies past the length"] = {
      dtype = "f16",
      queries = 9,
      keys = 160,
      length = 70,
      width = 64,
      causal = true,
    },
    ["shares heads, with values of another width"] = {
      dtype = "bf16",
      queries = 20,
      keys = 70,
      width = 80,
      values = 32,
      heads = 4,
      shared = 2,
    },
    ["takes a width that ends inside a step"] = { dtype = "bf16", queries = 70, keys = 140, width = 72 },
    ["takes many narrow heads"] = {
      dtype = "bf16",
      queries = 250,
      keys = 70,
      width = 16,
      heads = device == "cpu" and 2 or gpu.device().multiprocessors,
    },
    ["takes wide heads"] = { dtype = "f16", queries = 70, keys = 140, width = 192, causal = true },
    ["takes a negative scale"] = { dtype = "f64", queries = 5, keys = 40, width = 8, scale = -0.5 },
    ["takes one query"] = { dtype = "bf16", queries = 1, keys = 300, length = 200, width = 64, heads = 2 },
    ["splits one query's keys"] = { dtype = "f32", queries = 1, keys = 2100, width = 16 },
    ["packs the heads that share keys"] = {
      dtype = "bf16",
      batch = 2,
      heads = 14,
      shared = 7,
      queries = 1,
      keys = 200,
      width = 40,
    },
    ["packs a few queries of each head"] = {
      dtype = "f16",
      heads = 6,
      shared = 3,
      queries = 5,
      keys = 150,
      width = 64,
      causal = true,
      side_by_side = true,
    },
    ["packs more rows than a tile has"] = {
      dtype = "f16",
      heads = 9,
      shared = 9,
      queries = 30,
      keys = 140,
      length = 135,
      width = 16,
      causal = true,
    },
    ["packs without tensor cores"] = {
      dtype = "f32",
      heads = 4,
      shared = 4,
      queries = 3,
      keys = 50,
      width = 12,
      causal = true,
    },
    ["splits the keys of packed heads"] = {
      dtype = "f16",
      heads = 3,
      shared = 3,
      queries = 2,
      keys = 4000,
      width = 16,
      values = 24,
      scale = 1,
      causal = true,
    },
    ["splits keys of which few are in use"] = {
      dtype = "f16",
      heads = 2,
      shared = 2,
      queries = 1,
      keys = 4000,
      length = 100,
      width = 16,
    },
    ["splits the keys of many queries"] = { dtype = "f16", queries = 40, keys = 4000, width = 8, scale = 1 },
    ["gives zeros if no key is in use"] = {
      dtype = "bf16",
      heads = 2,
      shared = 2,
      queries = 1,
      keys = 4000,
      length = 0,
      width = 8,
    },
  } do
    it(title, function() check(case) end)
  end

  -- Which of Hopper's ways a call takes depends on the device's size, so each is asked for by name.
  local ways = {
    ["two warpgroups that take turns"] = { tile = { rows = 128, keys = 176 } },
    ["two warpgroups, packed and split"] = { tile = { rows = 128, keys = 128 }, group = 3, parts = 2 },
    ["small tiles and many parts"] = { tile = { rows = 64, keys = 64, stages = 2 }, parts = 5 },
    ["parts that are joined several rows at a time"] = {
      tile = { rows = 64, keys = 128 },
      group = 3,
      parts = 2,
      batch = 3,
    },
  }
  for title, way in pairs((device == "cpu" or gpu.device(device).capabilities.wgmma) and ways or {}) do
    it("gives the same by " .. title, function()
      local case =
        { dtype = "f16", batch = way.batch, heads = 3, shared = 3, queries = 135, keys = 260, width = 8, causal = true }
      local sizes = { batch = way.batch or 1, heads = 3, queries = 135, width = 8, value_width = 8, causal = true }
      local choose = plans.choose
      finally(function() plans.choose = choose end)
      plans.choose = function() return plans.make(sizes, "wgmma", way.tile, way.group or 1, way.parts or 1) end
      check(case)
    end)
  end

  it("reads the length anew in each run of a graph", function()
    local case = { dtype = "f16", heads = 4, shared = 4, queries = 1, keys = 4000, width = 16, scale = 1 }
    local q, k, v, out = operands(case)
    local length = gpu.zeros(1, "i32")
    local graph <close> = gpu.capture(function() gpu.attention(q, k, v, { scale = 1, length = length, out = out }) end)
    for _, used in ipairs { 1, 128, 2500, 5000 } do
      length:fill(used)
      graph:launch()
      compare(case, math.min(used, case.keys), q, k, v, out)
    end
  end)
end)

describe("gpu.attention", function()
  it("writes straight into an out whose heads lie side by side", function()
    gpu.use "cpu"
    local x, out = gpu.randn { 1, 2, 3, 4 }, gpu.zeros({ 1, 3, 2, 4 }):permute { 1, 3, 2, 4 }
    local empty, rows = gpu.empty, x:totable()[1][2]
    finally(function() gpu.empty = empty end)
    gpu.empty = function() error "a temporary array" end
    gpu.attention(x, x, x, { out = out })
    for d, want in ipairs(attend(rows[1], rows, rows, 3, 0.5)) do
      assert.near(want, out[1][2][1][d], 1e-5)
    end
  end)

  it("packs shared heads and splits keys to fill a large GPU, and not otherwise", function()
    local quickest = require "gpu.kernels.attention.hopper"
    local sizes = { batch = 1, heads = 32, sharing = 4, queries = 1, keys = 16384, width = 128, value_width = 128 }
    local _, group, parts = quickest(sizes, 132)
    assert.equal(4, group)
    assert.is_true(8 * parts >= 66, parts)
    sizes.queries = 16384
    assert.same({ 1, 1 }, { select(2, quickest(sizes, 132)) })
  end)

  it("does not drift over very many keys", function()
    local keys = support.standin and 1 << 16 or 1 << 19
    local values = gpu.full({ 1, 1, keys, 4 }, 0.1)
    assert.near(0.1, gpu.attention(gpu.zeros { 1, 1, 1, 4 }, gpu.zeros { 1, 1, keys, 4 }, values)[1][1][1][1], 3e-5)
  end)

  it("names what does not fit", function()
    gpu.use "cpu"
    local x = gpu.zeros { 1, 2, 3, 4 }
    assert.error_matches(function() gpu.attention(x, x[1], x) end, "{2, 3, 4}")
    assert.error_matches(function() gpu.attention(x, x, x:astype "f16") end, "one float dtype")
    assert.error_matches(function() gpu.attention(x, x, x, { length = 3 }) end, "length must be an array")
  end)
end)
