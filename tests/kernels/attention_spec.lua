local gpu = require "gpu"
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

local function check(case)
  gpu.seed(1)
  local heads, shared, dtype, used = case.heads or 1, case.shared or 1, case.dtype, case.length or case.keys
  local q = random({ 1, heads, case.queries, case.width }, dtype)
  local k = random({ 1, heads // shared, case.keys, case.width }, dtype)
  local v = random({ 1, heads // shared, case.keys, case.values or case.width }, dtype)
  local options = { causal = case.causal, scale = case.scale, length = case.length and gpu.array({ used }, "i32") }
  for h = 1, case.length and heads // shared or 0 do
    k[1][h]:slice(1, used + 1, -1):fill(0 / 0)
    v[1][h]:slice(1, used + 1, -1):fill(0 / 0)
  end
  local got, Q, K, V = gpu.attention(q, k, v, options):totable()[1], q:totable()[1], k:totable()[1], v:totable()[1]
  local tolerance = ({ bf16 = 3e-2, f16 = 4e-3, f32 = 1e-4, f64 = 1e-12 })[dtype]
  for h = 1, heads do
    local from = (h - 1) // shared + 1
    for i = 1, case.queries do
      local count = case.causal and used - case.queries + i or used
      for d, want in ipairs(attend(Q[h][i], K[from], V[from], count, case.scale or case.width ^ -0.5)) do
        local close = math.abs(got[h][i][d] - want) <= tolerance
        if not close then assert.near(want, got[h][i][d], tolerance) end
      end
    end
  end
end

support.each_device("gpu.attention", function(device)
  for title, case in pairs {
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
  } do
    it(title, function() check(case) end)
  end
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

  it("names what does not fit", function()
    gpu.use "cpu"
    local x = gpu.zeros { 1, 2, 3, 4 }
    assert.error_matches(function() gpu.attention(x, x[1], x) end, "{2, 3, 4}")
    assert.error_matches(function() gpu.attention(x, x, x:astype "f16") end, "one float dtype")
    assert.error_matches(function() gpu.attention(x, x, x, { length = 3 }) end, "length must be an array")
  end)
end)
