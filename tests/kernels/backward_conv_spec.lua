local gpu = require "gpu"
local size_of = require("arrays.plain").size_of
local support = require "support"

-- Small whole numbers, whose sums are exact in any order.
local function numbers(shape, dtype)
  local values = {}
  for n = 1, size_of(shape) do
    values[n] = math.random(-2, 2)
  end
  return values, (#values > 0 and gpu.array(values, dtype) or gpu.zeros(0, dtype)):reshape(shape)
end

local function zeros(count)
  local list = {}
  for n = 1, count do
    list[n] = 0
  end
  return list
end

-- Goes through the products that the convolution adds up, and hands each one's gradient to its two factors.
local function expected(case, x, w, g, Y)
  local X, W, rank = case.x, case.w, #case.w - 2
  local dx, dw, channels, filters = zeros(#x), zeros(#w), W[#W], W[1] // (case.groups or 1)
  local function option(key, default, k) return type(case[key]) == "table" and case[key][k] or case[key] or default end
  local function along(k, place, pixel, tap)
    if k > rank then
      for f = 0, W[1] - 1 do
        local given = g[place * W[1] + f + 1]
        local i, j = pixel * X[#X] + f // filters * channels, (f * size_of(W, 2, rank + 1) + tap) * channels
        for c = 1, channels do
          dx[i + c], dw[j + c] = dx[i + c] + given * w[j + c], dw[j + c] + given * x[i + c]
        end
      end
      return
    end
    for i = 0, Y[k + 1] - 1 do
      for t = 0, W[k + 1] - 1 do
        local at = i * option("stride", 1, k) + t * option("dilation", 1, k) - option("padding", 0, k)
        if at >= 0 and at < X[k + 1] then
          along(k + 1, place * Y[k + 1] + i, pixel * X[k + 1] + at, tap * W[k + 1] + t)
        end
      end
    end
  end
  for b = 0, X[1] - 1 do
    along(1, b, b, 0)
  end
  return { dx, dw }
end

local function check(case)
  math.randomseed(1)
  local dtype = case.dtype or "f32"
  local options = { stride = case.stride, padding = case.padding, dilation = case.dilation, groups = case.groups }
  local x, input = numbers(case.x, dtype)
  local w, weights = numbers(case.w, case.weights or dtype)
  local want
  local _, got = gpu.grad(function()
    local result = gpu.conv(case.single and input[1] or input, weights, options)
    local shape = (case.single and result:unsqueeze(1) or result).shape
    local g, given = numbers(shape, result.dtype)
    want = expected(case, x, w, g, shape)
    return (result * given):sum()
  end) { input, weights }
  for n, found in ipairs(got) do
    local rounded = found.size > 0 and gpu.array(want[n], { dtype = found.dtype, device = "cpu" }):totable() or {}
    assert.same(rounded, found:reshape(found.size):totable())
  end
end

local ON_EVERY_DEVICE = {
  ["the tensor cores"] = { dtype = "bf16", x = { 9, 8, 9, 16 }, w = { 24, 3, 1, 16 }, padding = { 1, 0 } },
  ["a stride and groups"] = { dtype = "f16", x = { 2, 9, 6 }, w = { 4, 4, 3 }, stride = 2, groups = 2 },
  ["a filter for each channel"] = { x = { 2, 5, 6, 8 }, w = { 8, 2, 3, 1 }, padding = 1, groups = 8 },
}

local ON_THE_CPU = {
  ["few channels"] = { x = { 2, 9, 8, 3 }, w = { 5, 3, 5, 3 }, stride = 2, padding = 2 },
  ["three axes and no batch"] = { x = { 1, 4, 3, 5, 2 }, w = { 2, 2, 3, 2, 2 }, dilation = { 1, 1, 2 }, single = true },
  ["a stride that shares a factor with the dilation"] = {
    x = { 1, 23, 17 },
    w = { 3, 4, 17 },
    stride = 6,
    dilation = 4,
  },
  ["a stride that skips elements"] = { x = { 2, 7, 7, 17 }, w = { 3, 1, 1, 17 }, stride = 3 },
  ["one tap"] = { x = { 2, 5, 17 }, w = { 3, 1, 17 }, weights = "f64" },
  ["more padding than taps"] = { x = { 1, 2, 17 }, w = { 3, 3, 17 }, padding = 5, stride = 3 },
  ["several filters for each channel"] = { x = { 2, 12, 3 }, w = { 6, 9, 1 }, groups = 3, padding = 2 },
  ["one channel"] = { x = { 1, 6, 7, 1 }, w = { 1, 3, 3, 1 }, stride = 2 },
  ["many places"] = { x = { 1, 3000, 2 }, w = { 2, 1, 2 } },
  ["several tiles of weights"] = { x = { 1, 3, 260 }, w = { 260, 1, 130 }, groups = 2 },
  ["an empty batch"] = { x = { 0, 3, 2 }, w = { 2, 2, 2 } },
}

support.each_device("the gradients of a convolution", function(id)
  for _, cases in ipairs { ON_EVERY_DEVICE, id == "cpu" and ON_THE_CPU or nil } do
    for name, case in pairs(cases) do
      it("are right with " .. name, function() check(case) end)
    end
  end
end)
