local gpu = require "gpu"
local plans = require "gpu.kernels.attention.plans"
local support = require "support"

local NAN, TOLERANCES = 0 / 0, { bf16 = 3e-2, f16 = 4e-3, f32 = 1e-4, f64 = 1e-12 }

local function random(shape, dtype) return gpu.randn(shape, { dtype = dtype, device = "cpu" }) end

local function here(array) return array and array:to(gpu.device().id) end

local function length_of(case, b)
  local lengths = case.lengths or { case.keys }
  return math.max(math.min(lengths[b] or lengths[1], case.keys), 0)
end

-- Deals the pages out backwards. The table has no page, and the pool has NaN, where no query looks.
local function paginate(case, k, v)
  local size, slots, pages = case.page, case.keys // case.page, {}
  local pools = {}
  for n, x in ipairs { k, v } do
    pools[n] = gpu.full({ #x * slots + 1, size, x.shape[2], x.shape[4] }, NAN, { dtype = x.dtype, device = "cpu" })
    pools[n] = pools[n]:permute { 1, 3, 2, 4 }
  end
  for b = 1, #k do
    pages[b] = {}
    for slot = 1, slots do
      local count = length_of(case, b)
      local is_behind = case.window and slot * size <= count - case.queries + 1 - case.window
      local page = #pools[1] - (slot - 1) * #k - b + 1
      pages[b][slot] = ((slot - 1) * size >= count or is_behind) and ({ 0, -1, 1, 1 << 30 })[slot % 4 + 1] or page
      for n, x in ipairs { k, v } do
        pools[n][page]:copy(x[b]:slice(2, (slot - 1) * size + 1, slot * size))
      end
    end
  end
  return pools[1], pools[2], gpu.array(pages, "i32")
end

-- The arguments of a call, and the same as nested tables.
local function arguments(case)
  gpu.seed(1)
  local batch, heads = case.batch or 1, case.heads or 1
  local scores = { batch, heads, case.queries, case.keys }
  local q = random({ batch, heads, case.queries, case.width }, case.dtype)
  local k = random({ batch, heads // (case.shared or 1), case.keys, case.width }, case.dtype)
  local v = random({ batch, heads // (case.shared or 1), case.keys, case.values or case.width }, case.dtype)
  local mask = case.mask and random(case.mask):gt(-0.5)
  local bias = case.bias and random(case.bias, case.bias_dtype or case.dtype)
  if case.edit then case.edit(mask, bias) end
  for b = 1, batch do
    k[b]:slice(2, length_of(case, b) + 1, -1):fill(NAN)
    v[b]:slice(2, length_of(case, b) + 1, -1):fill(NAN)
    if bias and bias.ndim == 4 and #bias == batch and bias.shape[4] > 1 then
      bias[b]:slice(3, length_of(case, b) + 1, -1):fill(NAN)
    end
  end
  local plain = { q = q:totable(), k = k:totable(), v = v:totable() }
  plain.mask, plain.bias = mask and mask:broadcast(scores):totable(), bias and bias:broadcast(scores):totable()
  local options = { causal = case.causal, scale = case.scale, window = case.window, logsumexp = case.logsumexp }
  options.mask, options.bias, options.length = here(mask), here(bias), case.lengths and gpu.array(case.lengths, "i64")
  if case.transposed then
    options.mask, options.bias = options.mask:transpose():clone():transpose(), options.bias:flip(-1):clone():flip(-1)
  end
  if case.page then
    k, v, options.pages = paginate(case, k, v)
  end
  return here(q), here(k), here(v), options, plain
end

local function attend(case, plain, b, h, i)
  local count, from = length_of(case, b), (h - 1) // (case.shared or 1) + 1
  local own, scores, top, total, result = i + count - case.queries, {}, -math.huge, 0, {}
  for j = 1, case.causal and own or count do
    if math.abs(own - j) < (case.window or math.huge) and (not plain.mask or plain.mask[b][h][i][j]) then
      local score, key = 0, plain.k[b][from][j]
      for d, x in ipairs(plain.q[b][h][i]) do
        score = score + x * key[d]
      end
      score = score * (case.scale or case.width ^ -0.5) + (plain.bias and plain.bias[b][h][i][j] or 0)
      scores[j], top = score > -math.huge and score or nil, math.max(top, score)
    end
  end
  for j, score in pairs(scores) do
    scores[j] = math.exp(score - top)
    total = total + scores[j]
  end
  for d = 1, case.values or case.width do
    result[d] = 0
    for j, weight in pairs(scores) do
      result[d] = result[d] + weight / total * plain.v[b][from][j][d]
    end
  end
  return result, top + math.log(total)
end

local function compare(case, plain, out, logsumexp)
  local got, logs = out:totable(), case.logsumexp and logsumexp:totable()
  local function near(want, x, tolerance, ...)
    if not (want == x or math.abs(want - x) <= tolerance) then
      error(("%s and not %s, at %s"):format(x, want, table.concat({ ... }, " ")))
    end
  end
  for b, heads in ipairs(plain.q) do
    for h, queries in ipairs(heads) do
      for i = 1, #queries do
        local result, log = attend(case, plain, b, h, i)
        for d, want in ipairs(result) do
          near(want, got[b][h][i][d], TOLERANCES[case.dtype], b, h, i, d)
        end
        local size = log > -math.huge and math.max(math.abs(log), 1) or 0
        if logs then near(log, logs[b][h][i], size * (case.dtype == "f64" and 1e-12 or 1e-4), b, h, i) end
      end
    end
  end
end

local function check(case)
  local q, k, v, options, plain = arguments(case)
  compare(case, plain, gpu.attention(q, k, v, options))
end

-- Reads a case from words such as "keys=70 lengths=3,70 causal".
local function case_of(text, more)
  local case = more or {}
  for name, value in text:gmatch "([%w_]+)=?(%S*)" do
    local is_list = name == "lengths" or name == "mask" or name == "bias"
    case[name] = is_list and load("return {" .. value .. "}")() or value == "" or tonumber(value) or value
  end
  return case
end

support.each_device("the options of gpu.attention", function(device)
  it("skip the tiles that a mask rules out, and give zeros to a row with no key", function()
    check(case_of("dtype=bf16 batch=2 heads=2 queries=70 keys=701 width=16 mask=2,1,70,701 logsumexp", {
      edit = function(mask)
        mask:slice(4, 100, 520):fill(false)
        mask[1][1][3]:fill(false)
        mask[2]:slice(2, 1, 64):fill(false)
      end,
    }))
  end)

  it(
    "gather small pages for shared heads, behind a window",
    function()
      check(
        case_of "dtype=f16 batch=3 heads=4 shared=4 queries=2 keys=312 page=24 width=16 values=24 lengths=1,290,0 \z
      window=100 causal mask=4,1,312 bias=4,2,312"
      )
    end
  )

  it(
    "join small pages for many queries",
    function()
      check(case_of "dtype=bf16 batch=2 heads=8 shared=8 queries=32 keys=480 page=16 width=8 lengths=470,50 window=20")
    end
  )

  it(
    "work together without tensor cores",
    function()
      check(case_of "dtype=f64 batch=2 queries=37 keys=50 width=5 lengths=20,99 window=9 scale=-0.5 mask=37,50 \z
      bias=2,1,37,50 transposed logsumexp")
    end
  )

  -- Which of Hopper's ways a call takes depends on the device's size, so these are asked for by name.
  local function check_by(tile, parts, case)
    local sizes = { batch = case.batch, heads = 1, queries = case.queries, width = 8, value_width = 8 }
    local choose = plans.choose
    finally(function() plans.choose = choose end)
    plans.choose = function() return plans.make(sizes, "wgmma", tile, 1, parts) end
    check(case)
  end
  if device == "cpu" or gpu.device(device).capabilities.wgmma then
    it("move the last tile back within its page, with its mask and its bias", function()
      local case = case_of "dtype=f16 batch=3 queries=135 keys=512 page=256 width=8 lengths=300,77,384 causal \z
        window=150 mask=135,512 bias=3,1,135,512"
      check_by({ rows = 128, keys = 128 }, 1, case)
    end)

    it("take the lowest floats as a bias, across split keys", function()
      local case = case_of "dtype=f16 batch=1 queries=5 keys=301 width=8 bias=5,301 bias_dtype=f32 logsumexp"
      function case.edit(_, bias)
        bias[1]:fill(-math.huge)
        bias[2]:fill(-0x1.fffffep127)
        bias[3]:slice(1, 1, 200):fill(-0x1.fffffep127)
        bias[4]:slice(1, 70, -1):fill(-1e9)
      end
      check_by({ rows = 64, keys = 64, stages = 2 }, 3, case)
    end)
  end

  it("are read anew in each run of a graph, where a page out of range is an error", function()
    local case =
      case_of "dtype=bf16 batch=2 heads=2 shared=2 queries=1 keys=640 page=128 width=16 lengths=200,5 mask=640"
    local q, k, v, options, plain = arguments(case)
    local out, pages = gpu.empty(q.shape, "bf16"), options.pages:clone()
    local halve = gpu.fuse(function() out:copy(gpu.attention(q, k, v, options) / 2) end)
    options.pages:fill(0)
    local graph <close> = gpu.capture(halve)
    options.pages:copy(pages)
    for _, lengths in ipairs { { 200, 5 }, { 128, -1 } } do
      case.lengths = lengths
      options.length:copy(lengths)
      graph:launch()
      compare(case, plain, out:to "cpu" * 2)
    end
    options.length:copy { 200, 129 }
    options.pages[2][2] = #k + 1
    assert.error_matches(function()
      graph:launch()
      gpu.sync()
    end, "a page that is in use is out of range")
  end)
end)

describe("the options of gpu.attention", function()
  before_each(function() gpu.use "cpu" end)

  it("work in every combination", function()
    local options = { "causal", "window=4", "lengths=9,0,30", "page=5", "mask=2,1,15", "bias=3,1,7,15", "shared=2" }
    for chosen = 0, (1 << #options) - 1 do
      local text = "dtype=f32 batch=3 heads=2 queries=7 keys=15 width=3 logsumexp"
      for n, option in ipairs(options) do
        if chosen >> (n - 1) & 1 == 1 then text = text .. " " .. option end
      end
      local passed, message = pcall(check, case_of(text))
      assert.is_true(passed, ("%s: %s"):format(text, message))
    end
  end)

  for _, text in ipairs {
    "queries=30 keys=20 window=3",
    "queries=100 keys=300 window=1 causal",
    "queries=5 keys=20 window=0x7fffffffffffffff lengths=0x7fffffffffffffff,0x8000000000000000",
    "queries=5 keys=20 mask=5,1 bias=2,1,1,1 lengths=11",
    "queries=100 keys=140 mask=140 bias=140",
    "queries=5 keys=20 mask= bias=",
    "queries=5 keys=0 mask=5,0 bias=0",
    "queries=0 keys=5 mask=5",
    "queries=5 keys=9 values=0 window=3",
    "queries=1 keys=40000 mask=40000 lengths=39000,100",
  } do
    it("take " .. text, function() check(case_of("dtype=f32 batch=2 width=2 logsumexp " .. text)) end)
  end

  it("take any dtype of integers for lengths", function()
    local case = case_of "dtype=f32 batch=2 queries=2 keys=300 width=2 lengths=300,7"
    local q, k, v, _, plain = arguments(case)
    compare(case, plain, gpu.attention(q, k, v, { length = gpu.array({ -1, 7 }, "i64"):astype "u64" }))
    case.lengths = { 127, 0 }
    compare(case, plain, gpu.attention(q, k, v, { length = gpu.array({ -128, 127 }, "i8"):flip(1) }))
    for queries = 1, 2 do
      case = case_of("dtype=f32 batch=2 keys=30 width=2 queries=" .. queries)
      q, k, v, _, plain = arguments(case)
      compare(case, plain, gpu.attention(q, k, v, { length = gpu.array({ -1 }, "u64") }))
    end
  end)

  it("join the work after them in gpu.fuse, and see the work before", function()
    local case = case_of "dtype=f32 batch=2 heads=2 queries=9 keys=20 width=4 lengths=9,20 mask=9,20 bias=2,9,20"
    local q, k, v, options, plain = arguments(case)
    local function layer(logsumexp)
      local given = { mask = ~(~options.mask), bias = options.bias * 1, length = options.length, logsumexp = logsumexp }
      local out, logs = gpu.attention(q, k, v, given)
      given.bias:fill(0)
      return out * 2, logs and logs + 1
    end
    compare(case, plain, gpu.fuse(layer)() / 2)
    assert.equal(#gpu.explain(layer, false) + 3, #gpu.explain(layer, true) + 1)
    local out, logs = gpu.fuse(layer)(true)
    case.logsumexp = true
    compare(case, plain, out / 2, logs - 1)
    options.logsumexp, options.out = true, gpu.empty(q.shape, "f64")
    compare(case, plain, gpu.fuse(gpu.attention)(q, k, v, options))
    for _, attention in ipairs { gpu.attention, gpu.fuse(gpu.attention) } do
      for _, dtype in ipairs { "f32", "f64" } do
        options.out = { gpu.zeros(q.shape, dtype), gpu.zeros({ 2, 2, 9 }, dtype) }
        assert.equal(options.out[2], select(2, attention(q, k, v, options)))
        compare(case, plain, table.unpack(options.out))
      end
    end
  end)

  it("are refused if they do not fit", function()
    local x = gpu.zeros { 2, 1, 3, 4 }
    for message, options in pairs {
      ["mask must be of bool"] = { mask = gpu.zeros(3) },
      ["mask must be an array"] = { mask = { true } },
      ["mask has the shape {2, 3}, which does not broadcast"] = { mask = gpu.zeros({ 2, 3 }, "bool") },
      ["bias must be of floats"] = { bias = gpu.zeros(3, "bool") },
      ["bias has the shape {1, 1, 1, 1, 3}"] = { bias = gpu.zeros { 1, 1, 1, 1, 3 } },
      ["window must be at least 1"] = { window = 0 },
      ["window must be an integer"] = { window = 1.5 },
      ["one for each of 2 entries, not {3}"] = { length = gpu.zeros(3, "i32") },
      ["not {2} of bool"] = { length = gpu.zeros(2, "bool") },
      ["false is a Lua boolean"] = { length = false },
      ['write gpu.array(3, "i32")'] = { length = 3 },
      ["so of 2 and not of 1"] = { logsumexp = true, out = { x } },
      ["pages must be a row of integers"] = { pages = gpu.ones(2, "i32") },
      ["under 2^31"] = { pages = gpu.ones(1, "i32"):broadcast { 2, 1 << 30 } },
      ["pages count from 1"] = { pages = gpu.zeros({ 2, 1 }, "i32") },
    } do
      assert.error_matches(function() gpu.attention(x, x, x, options) end, message, 1, true)
    end
    assert.error_matches(function() gpu.attention(x, x, x, nil, 0, true) end, "options go in one table")
    for message, shapes in pairs {
      ["each must be {batch, heads, length, width}"] = { { 1, 3, 4 } },
      ["k and v may differ only in width"] = { { 2, 1, 3, 4 }, { 2, 1, 2, 4 } },
      ["the batch must be the same"] = { { 1, 1, 3, 4 } },
      ["the same width"] = { { 2, 1, 3, 5 } },
      ["must be a multiple of those"] = { { 2, 2, 3, 4 } },
    } do
      local k, v = gpu.zeros(shapes[1]), gpu.zeros(shapes[#shapes])
      assert.error_matches(function() gpu.attention(x, k, v) end, message, 1, true)
    end
  end)
end)
