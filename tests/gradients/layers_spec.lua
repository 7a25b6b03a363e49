local gpu = require "gpu"
local support = require "support"

local differences = require "gradients.differences"

local array, check, check_second = differences.array, differences.check, differences.check_second

local EXPECTED = gpu.read "tests/gradients/layers_expected.json" -- by make_layers_expected.py, from PyTorch

local function calling(name, ...)
  local rest = table.pack(...)
  return function(...)
    local given = table.pack(...)
    return gpu[name](table.unpack(table.move(rest, 1, rest.n, given.n + 1, given), 1, given.n + rest.n))
  end
end

local function gradient(f, x) return (select(2, gpu.grad(f)(x))) end

describe("the layers' derivatives", function()
  before_each(function() gpu.use "cpu" end)

  local function both(f, ...)
    check(f, ...)
    check_second(f, ...)
  end

  it("of rows agree with central differences, twice over", function()
    local x, weight, bias = array { 2, 5 }, array({ 5 }, 0.5, 2), array({ 5 }, -1, 1, 1)
    both(gpu.layer_norm, x, weight, bias)
    both(gpu.rms_norm, x, weight)
    both(calling("log_softmax", { axis = 1 }), x)
    for _, options in ipairs { {}, { reduction = "sum", keep = true }, { reduction = "none" } } do
      both(calling("cross_entropy", gpu.array({ 5, 2 }, "u8"), options), x)
    end
    both(calling("cross_entropy", 3), weight)
  end)

  it("of the norms add to what a residual connection has given, and leave out what is constant", function()
    local x, weight, bias = array { 3, 1, 4 }, array({ 4 }, 0.5, 2), array({ 4 }, -1, 1, 1)
    both(function(a, w, b) return a:layer_norm(w, b, 0.1) * 3 + a:rms_norm(w, 0.2) + a:sin() end, x, weight, bias)
    check(function(a) return a:permute({ 3, 2, 1 }):layer_norm() + a:permute { 3, 2, 1 }, a:rms_norm(a[2][1]) end, x)
    check(
      function(w) return x:layer_norm(w, bias), x:layer_norm(nil, w), w:broadcast({ 2, 4 }):rms_norm() + w end,
      weight
    )
    check(function(a) return a:layer_norm(nil, nil, nil, { out = a:clone() }):sum() * a end, x)
  end)

  it("have a second derivative along what only their gradient depends on", function()
    local x = array { 1, 1, 2, 3 }
    for _, f in ipairs { gpu.layer_norm, gpu.rms_norm, function(a) return gpu.attention(a, a, a) end } do
      check(function(w)
        return gradient(function(a) return (f(a) * w):sum() end, x)
      end, array({ 2, 3 }, -1, 1, 1))
    end
  end)

  it("of attention do", function()
    local q, k, v = array { 2, 2, 2, 2 }, array({ 2, 1, 3, 2 }, -1, 1, 1), array({ 2, 1, 3, 1 }, -1, 1, 2)
    both(calling("attention", { causal = true, logsumexp = true }), q, k, v)
    both(function(x, keys, values, bias)
      local options = { bias = bias, window = 3, scale = 0.7, length = gpu.array({ 5, 0 }, "i32") }
      options.pages, options.mask = gpu.array({ { 2, 1 }, { 0, 0 } }, "i32"), gpu.arange(6):ne(3)
      return gpu.attention(x, keys, values, options)
    end, q, k, v, array { 2, 6 })
  end)

  it("of attention follow one array in all three places, into an out", function()
    both(function(x)
      local heads, out = x:permute { 1, 3, 2, 4 }, gpu.empty(x.shape, "f64")
      gpu.attention(heads, heads, heads, { out = out:permute { 1, 3, 2, 4 } })
      return out
    end, array { 1, 3, 2, 2 })
  end)

  it("of convolutions do", function()
    both(calling("conv", { stride = 2, padding = 1 }), array { 1, 4, 3, 2 }, array { 2, 3, 2, 2 })
    both(calling("conv2d", { pad = "mirror" }), array { 3, 3, 2 }, array { 2, 3 })
    check(calling("conv2d", { { 1, 2, 3 } }, { pad = 0.5 }), array { 2, 3 })
  end)

  it("of pools and resizing do", function()
    local x = array { 5, 4, 2 }
    for _, name in ipairs { "max_pool", "avg_pool" } do
      both(calling(name, 3, { stride = 2, padding = 1 }), x)
      check(calling(name, 2), x)
      check(calling(name, { 2 }, { stride = 3, padding = 1 }), x)
    end
    for _, mode in ipairs { "linear", "nearest" } do
      both(calling("resize", { 2, 11 }, { mode = mode }), x)
      for _, size in ipairs { { 5, 4 }, { 1, 8 }, { 13, 3 }, { 4, 5 } } do
        check(calling("resize", size, { mode = mode }), x)
      end
    end
  end)

  local function attend(q, k, v, bias) return gpu.attention(q, k, v, { bias = bias, causal = true, scale = 0.7 }) end
  for name, f in pairs {
    attention = attend,
    conv = calling("conv", { stride = { 2, 1 }, padding = 1, dilation = { 1, 2 }, groups = 2 }),
    layer_norm = gpu.layer_norm,
    rms_norm = gpu.rms_norm,
    cross_entropy = calling("cross_entropy", { 4, 1, 4 }),
    max_pool = calling("max_pool", 3, { stride = 2, padding = 1 }),
    avg_pool = calling("avg_pool", 3, { stride = 2, padding = 1 }),
    linear = calling("resize", { 7, 2 }),
    nearest = calling("resize", { 7, 2 }, { mode = "nearest" }),
  } do
    it(("of %s are PyTorch's"):format(name), function()
      local arrays = {}
      for n, want in ipairs(EXPECTED[name]) do
        arrays[n] = array(gpu.array(want).shape, -1, 1, n)
      end
      local found = gradient(function()
        local result = f(table.unpack(arrays))
        return (result * array(result.shape)):sum()
      end, arrays)
      for n, want in ipairs(EXPECTED[name]) do
        assert(gpu.allclose(found[n], want, { rtol = 0, atol = 1e-8 }), n)
      end
    end)
  end

  it("report bad arguments as they do outside", function()
    local x = array { 1, 1, 2, 2 }
    for message, f in pairs {
      ["the labels have the shape"] = function() return gpu.cross_entropy(x, { 1 }) end,
      ["reduction must be"] = function() return gpu.cross_entropy(x[1][1][1], 1, { reduction = "max" }) end,
      ["window must be at least 1"] = function() return gpu.attention(x, x, x, { window = 0 }) end,
      ["must fit the padded axis"] = function() return gpu.max_pool(x, 9) end,
      ["and not empty"] = function() return gpu.conv2d(x[1], gpu.zeros(3)) end,
    } do
      assert.matches("layers_spec.lua:%d+: .*" .. message, select(2, pcall(function() gpu.grad(f)(x) end)))
    end
  end)
end)

support.each_device("the derivatives of the norms", function()
  -- By the formula, in plain Lua.
  local function expected(x, g, weight, eps, centres)
    local of_x, of_weight, of_bias, width = {}, {}, {}, #weight
    for i, row in ipairs(x) do
      local mean, square, along, sum = 0, 0, 0, 0
      for j = 1, centres and width or 0 do
        mean = mean + row[j] / width
      end
      for j = 1, width do
        local weighted = g[i][j] * weight[j]
        square, along, sum = square + (row[j] - mean) ^ 2, along + weighted * (row[j] - mean), sum + weighted
      end
      local scale = (square / width + eps) ^ -0.5
      of_x[i] = {}
      for j = 1, width do
        local normal = (row[j] - mean) * scale
        of_x[i][j] = (g[i][j] * weight[j] - (normal * along * scale + (centres and sum or 0)) / width) * scale
        of_weight[j], of_bias[j] = (of_weight[j] or 0) + g[i][j] * normal, (of_bias[j] or 0) + g[i][j]
      end
    end
    return of_x, of_weight, centres and of_bias or nil
  end

  local function compare(name, x, eps, tolerance, size)
    local device, centres = x.device, name == "layer_norm"
    gpu.use "cpu"
    local g = array(x.shape, -1, 1, 2):astype "bf16"
    local weight = array({ x.shape[2] }, 0.5, 2):astype "f32"
    local want = { expected(x:totable(), g:totable(), weight:totable(), eps, centres) }
    gpu.use(device)
    local found = gradient(function(p)
      local y = centres and p[1]:layer_norm(p[2], p[3], eps) or p[1]:rms_norm(p[2], eps)
      return (y:astype "bf16" * g:to(device)):sum() + (size and 0 or p[1]:sum())
    end, { x, weight:to(device), centres and gpu.zeros(#weight) or nil })
    for k, values in ipairs(want) do
      local own = found[k]:to("cpu"):astype "f64" - (k == 1 and not size and 1 or 0)
      local options = { rtol = tolerance, atol = tolerance / (k == 1 and size or 1) }
      assert(gpu.allclose(own, gpu.array(values, { dtype = "f64", device = "cpu" }), options), name .. " " .. k)
    end
  end

  it("follow the formula for many short rows, a few long ones, and those too long for a tile", function()
    compare("layer_norm", gpu.randn { 1203, 24 }, 0, 1e-4)
    compare("layer_norm", gpu.randn { 45, 768 } + 3, 1e-5, 1e-4)
    compare("rms_norm", gpu.randn({ 5, 3001 }, "bf16"), 0.5, 2e-2)
    if gpu.device().id == "cpu" then compare("rms_norm", gpu.randn { 1, 140000 }, 1e-5, 1e-4) end
  end)

  it("are the same when a call comes again and again", function()
    for _ = 1, 4 do
      compare("layer_norm", gpu.randn { 7, 24 }, 0, 1e-4)
    end
  end)

  it("follow it where the squares are out of range, or the mean hides the spread", function()
    compare("layer_norm", gpu.randn { 3, 24 } * 1e25, 0, 1e-4, 1e25)
    compare("layer_norm", gpu.randn { 3, 24 } * 1e-25, 0, 1e-4, 1e-25)
    compare("layer_norm", gpu.randn { 3, 24 } + 1e5, 0, 1e-4, 1)
  end)
end)

support.each_device("the derivatives of pools and resizing", function()
  it("share a window's gradient among its ties", function()
    local x = gpu.array({ 1, 3, 3, 0, -math.huge, -math.huge }, "bf16"):unsqueeze(2)
    local found = gradient(function() return gpu.max_pool(x, { 3 }, { stride = 1, padding = 1 }):sum() end, x)
    assert.same({ 0, 2, 2, 1, 0.5, 0.5 }, found:squeeze():totable())
  end)

  it("weigh each element by what it went into", function()
    local x, weights = gpu.zeros { 2, 3 }, gpu.array { { 4 }, { 8 }, { 16 }, { 32 } }
    local found = gradient(function() return (gpu.resize(x, { 4 }) * weights):sum() end, x)
    assert.same({ { 14, 14, 14 }, { 46, 46, 46 } }, found:totable())
  end)
end)
