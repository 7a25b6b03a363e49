local gpu = require "gpu"
local support = require "support"

local NAN, TOLERANCES = 0 / 0, { f8e4m3 = 7e-2, bf16 = 3e-2, f16 = 4e-3, f32 = 1e-4, f64 = 1e-11 }
local ALL = { q = true, k = true, v = true, bias = true }

local function random(shape, dtype) return gpu.randn(shape, { dtype = dtype, device = "cpu" }) end

local function here(array) return array and array:to(gpu.device().id) end

local function zeros_like(list)
  local zeros = {}
  for n, item in ipairs(list) do
    zeros[n] = type(item) == "table" and zeros_like(item) or 0
  end
  return zeros
end

local function dot(x, y)
  local sum = 0
  for d = 1, #x do
    sum = sum + x[d] * y[d]
  end
  return sum
end

local function add(to, factor, x)
  for d = 1, #x do
    to[d] = to[d] + factor * x[d]
  end
end

-- The row of nested tables of rank 4 that serves a score, and the place in it.
local function place(list, b, h, i, j)
  for _, n in ipairs { b, h, i } do
    list = list[math.min(n, #list)]
  end
  return list, math.min(j, #list)
end

local function at(...)
  local row, j = place(...)
  return row[j]
end

local function count_of(case, b) return case.lengths and math.min(case.lengths[b], case.keys) or case.keys end

-- Adds one query's share to the gradients, by the derivative of a softmax.
local function differentiate(case, x, want, b, h, i)
  local count, head, scale = count_of(case, b), (h - 1) // case.sharing + 1, case.scale or case.width ^ -0.5
  local function row(pool, j)
    if not case.page then return pool[b][head][j] end
    return pool[x.pages[b][(j - 1) // case.page + 1]][head][(j - 1) % case.page + 1]
  end
  local own, weights, top, total, mean = i + count - case.queries, {}, -math.huge, 0, 0
  for j = 1, case.causal and own or count do
    if math.abs(own - j) < (case.window or math.huge) and (not x.mask or at(x.mask, b, h, i, j)) then
      local score = dot(x.q[b][h][i], row(x.k, j)) * scale + (x.bias and at(x.bias, b, h, i, j) or 0)
      weights[j], top = score > -math.huge and score or nil, math.max(top, score)
    end
  end
  for j, score in pairs(weights) do
    weights[j] = math.exp(score - top)
    total, mean = total + weights[j], mean + weights[j] * dot(x.g[b][h][i], row(x.v, j))
  end
  for j, weight in pairs(weights) do
    local ds = weight / total * (dot(x.g[b][h][i], row(x.v, j)) - mean / total + (x.gl and x.gl[b][h][i] or 0))
    add(row(want.v, j), weight / total, x.g[b][h][i])
    add(row(want.k, j), ds * scale, x.q[b][h][i])
    add(want.q[b][h][i], ds * scale, row(x.k, j))
    if x.bias then
      local list, n = place(want.bias, b, h, i, j)
      list[n] = list[n] + ds
    end
  end
end

local function arrays_of(case)
  gpu.seed(1)
  local batch, heads, dtype, values = case.batch, case.heads, case.dtype, case.values or case.width
  local function tensor(entries, count, length, width)
    if not case.side_by_side then return random({ entries, count, length, width }, dtype) end
    return random({ entries, length, count, width }, dtype):permute { 1, 3, 2, 4 }
  end
  local x = { q = tensor(batch, heads, case.queries, case.width), g = tensor(batch, heads, case.queries, values) }
  local entries, length = case.page and case.keys // case.page + 2 or batch, case.page or case.keys
  x.k = tensor(entries, heads // case.sharing, length, case.width)
  x.v = tensor(entries, heads // case.sharing, length, values)
  x.mask, x.bias = case.mask and random(case.mask):gt(-0.5), case.bias and random(case.bias, dtype)
  x.gl = case.logsumexp and random({ batch, heads, case.queries }, dtype == "f64" and dtype or "f32")
  if case.page then -- the entries share pages, the last page is NaN, and a slot past a length names none
    local rows = {}
    for b = 1, batch do
      rows[b] = {}
      for slot = 1, entries - 2 do
        rows[b][slot] = (slot - 1) * case.page < count_of(case, b) and (b - slot) % (entries - 1) + 1 or 0
      end
    end
    x.pages = gpu.array(rows, { dtype = "i32", device = "cpu" })
  end
  for _, pool in ipairs { x.k, x.v } do
    for b = case.page and entries or 1, entries do
      pool[b]:slice(2, case.page and 1 or count_of(case, b) + 1, -1):fill(NAN)
    end
  end
  if case.edit then case.edit(x) end
  return x
end

local function check(case)
  case.batch, case.heads, case.sharing = case.batch or 1, case.heads or 1, case.sharing or 1
  local x, plain, want = arrays_of(case), {}, {}
  for name, array in pairs(x) do
    plain[name] = array:totable()
    local is_turned = case.side_by_side and array.ndim == 4
    x[name] = is_turned and here(array:permute { 1, 3, 2, 4 }):permute { 1, 3, 2, 4 } or here(array)
    want[name] = ALL[name] and zeros_like(plain[name]) or nil
  end
  for b = 1, case.batch do
    for h = 1, case.heads do
      for i = 1, case.queries do
        differentiate(case, plain, want, b, h, i)
      end
    end
  end
  local parameters, lengths = {}, case.lengths and gpu.array(case.lengths, "i32")
  for name in pairs(case.wanted or ALL) do
    parameters[name] = x[name]
  end
  local _, got = gpu.grad(function()
    local options = { causal = case.causal, scale = case.scale, window = case.window, logsumexp = case.logsumexp }
    options.mask, options.bias, options.pages, options.length = x.mask, x.bias, x.pages, lengths
    local result, logsumexp = gpu.attention(x.q, x.k, x.v, options)
    return (result * x.g):sum() + (logsumexp and (logsumexp * x.gl):sum() or 0)
  end)(parameters)
  local limits = { rtol = TOLERANCES[case.dtype], atol = TOLERANCES[case.dtype] }
  for name in pairs(parameters) do
    assert(got[name].size == 0 or gpu.allclose(got[name]:to "cpu", want[name], limits), name)
  end
end

local function hide_rows(x)
  x.bias[1][1][2]:fill(-math.huge)
  x.bias[1][1][3]:fill(gpu.finfo(x.bias.dtype).min)
end

-- stylua: ignore
local ON_EVERY_DEVICE = {
  causal = { dtype = "bf16", queries = 150, keys = 150, width = 16, heads = 2, causal = true, side_by_side = true },
  ["shared heads, lengths and a window"] = {
    dtype = "f16", batch = 2, heads = 2, sharing = 2, queries = 70, keys = 140, width = 72, values = 8,
    lengths = { 133, 40 }, window = 30,
  },
  ["pages, a mask and a bias"] = {
    dtype = "f32", batch = 2, queries = 35, keys = 42, width = 5, page = 7, lengths = { 40, 17 }, causal = true,
    mask = { 2, 1, 35, 42 }, bias = { 1, 1, 35, 42 }, edit = hide_rows, logsumexp = true,
  },
}

-- stylua: ignore
local ON_THE_CPU = {
  ["few keys for many queries"] = { dtype = "f64", queries = 600, keys = 5, width = 3, scale = -0.5 },
  ["more queries than keys"] = { dtype = "f64", heads = 3, queries = 130, keys = 100, width = 3, causal = true },
  ["a causal window"] = { dtype = "f64", queries = 200, keys = 230, width = 3, causal = true, window = 9 },
  ["a bias for each score"] = {
    dtype = "bf16", queries = 70, keys = 100, width = 3, bias = { 1, 1, 70, 100 }, causal = true, edit = hide_rows,
  },
  ["a bias for each key"] = {
    dtype = "f64", batch = 2, heads = 2, queries = 70, keys = 9, width = 3, bias = { 1, 2, 1, 9 },
    mask = { 2, 1, 1, 9 }, wanted = { bias = true, v = true },
  },
  ["a bias that is NaN past the length"] = {
    dtype = "f64", queries = 4, keys = 9, width = 3, bias = { 1, 1, 1, 9 }, lengths = { 6 }, causal = true,
    edit = function(x) x.bias:slice(4, 7):fill(NAN) end,
  },
  ["pages behind a window"] = { dtype = "f64", queries = 3, keys = 200, width = 3, page = 8, window = 20 },
  ["scores far below 0"] = {
    dtype = "f32", queries = 3, keys = 5, width = 3, wanted = { q = true },
    edit = function(x) x.q:fill(-1); x.k:fill(60) end,
  },
  ["a great width"] = { dtype = "f32", queries = 18, keys = 18, width = 520 },
  ["values of no width"] = { dtype = "f64", queries = 3, keys = 5, width = 3, values = 0, logsumexp = true },
  ["8-bit floats"] = { dtype = "f8e4m3", queries = 3, keys = 40, width = 4, wanted = { v = true, k = true } },
  ["no keys"] = { dtype = "f64", queries = 3, keys = 0, width = 3 },
}

support.each_device("attention's backward pass", function(id)
  for _, cases in ipairs { ON_EVERY_DEVICE, id == "cpu" and ON_THE_CPU or nil } do
    for name, case in pairs(cases) do
      it("is right with " .. name, function() check(case) end)
    end
  end
end)

describe("attention's backward pass, compiled for Hopper,", function()
  local backward, devices = require "gpu.kernels.attention.backward", require("gpu.arrays.operands").devices
  local methods = debug.getmetatable(gpu.kernel(function() end)).__index
  local cpu, launch = devices.cpu, methods.launch
  after_each(function()
    devices.cpu, methods.launch = cpu, launch
  end)

  for _, width in ipairs { 64, 128 } do
    it(("uses only wgmma and TMA at a width of %d, and spills nothing"):format(width), function()
      local paths = {}
      devices.cpu = { id = "cuda:0", multiprocessors = 1, capabilities = { wgmma = true } }
      methods.launch = function(kernel, grid, ...)
        if not grid.warps then return end
        for _, remark in ipairs(kernel:compile({ "sm_90a", warps = grid.warps }, ...).remarks) do
          paths[remark.operation .. " " .. remark.path] = true
        end
      end
      local x = gpu.empty({ 2, 2, 256, width }, { dtype = "bf16", device = "cpu" })
      backward(x, x, x, { causal = true }, { x, gpu.empty({ 2, 2, 256 }, { device = "cpu" }) }, { x }, ALL)
      assert.same({ ["load tma"] = true, ["mma wgmma"] = true, ["atomic tma"] = true, ["store tma"] = true }, paths)
    end)
  end
end)
