-- A tile moves as a few boxes, in ways that depend on its strides and on how it hangs over the edges.
local gpu = require "gpu"
local grid = require("arrays.plain").matrix

local folds = {
  [-1] = function(i) return i end,
  clamp = function(i, n) return math.min(math.max(i, 1), n) end,
  wrap = function(i, n) return (i - 1) % n + 1 end,
  mirror = function(i, n)
    local phase = (i - 1) % (2 * n)
    return phase < n and phase + 1 or 2 * n - phase
  end,
}

local views = {
  function(a) return a end,
  function(a) return a:transpose() end,
  function(a) return a:flip(1):flip(2) end,
  function(a) return a:slice(2, 1, -1, 2) end,
}

describe("boxes on the CPU", function()
  local H, W = 11, 70
  local function each_case(dtype, check)
    for _, sides in ipairs { { 1, 1 }, { 2, 3 }, { 19, 90 } } do
      for _, view in ipairs(views) do
        for _, start in ipairs { { 1, 1 }, { -3, -5 }, { 2, 15 }, { 12, 40 }, { -1000, 1 << 60 } } do
          local values = grid(sides[1], sides[2], function(i, j) return (i * 31 + j) % 101 end)
          local a = view(gpu.array(values, { dtype = dtype, device = "cpu" }))
          check(a, a:totable(), start[1], start[2])
        end
      end
    end
  end

  for _, dtype in ipairs { "i8", "f16", "f32", "i64" } do
    for pad, fold in pairs(folds) do
      it(("load %s with the pad %s"):format(dtype, pad), function()
        local out = gpu.empty({ H, W }, { dtype = dtype, device = "cpu" })
        local read = gpu.kernel(function(a, y, x) out:store({ 1, 1 }, a:load_at({ y, x }, { H, W }, { pad = pad })) end)
        each_case(dtype, function(a, values, y, x)
          read:launch(1, a, y, x)
          local function want(i, j) return (values[fold(y + i - 1, #a)] or {})[fold(x + j - 1, a.shape[2])] or pad end
          assert.are.same(grid(H, W, want), out:totable())
        end)
      end)
    end

    it(("store %s, masked or not"):format(dtype), function()
      local store = gpu.kernel(function(a, y, x, gap)
        local column = gpu.arange(W):unsqueeze(1):broadcast { H, W }
        a:store_at({ y, x }, -column, { mask = column ~= gap })
      end)
      for gap = 0, 2, 2 do
        each_case(dtype, function(a, values, y, x)
          store:launch(1, a, y, x, gap)
          local function want(i, j)
            local row, column = i - y + 1, j - x + 1
            return row >= 1 and row <= H and column >= 1 and column <= W and column ~= gap and -column or values[i][j]
          end
          assert.are.same(grid(#a, a.shape[2], want), a:totable())
        end)
      end
    end)
  end
end)
