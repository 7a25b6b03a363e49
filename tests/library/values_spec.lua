-- The array library against what NumPy and PyTorch give, which make_expected.py has written down.
local gpu = require "gpu"
local plain = require "arrays.plain"
local support = require "support"

local EXPECTED = gpu.read "tests/library/expected.json"
local TOLERANCES = { f16 = 2e-3, f32 = 3e-6, f64 = 1e-14 }

local function put(a, mask, values)
  a = a:clone()
  a[mask] = values
  return a
end

local function row_major(x)
  return plain.array(x.shape, x.dtype, function(i) return x.values[i] end)
end

-- Column-major, backwards along the first axis, and with a gap after each element.
local function strided(x)
  local shape, order = { [#x.shape + 1] = 2 }, {}
  for axis, extent in ipairs(x.shape) do
    shape[#x.shape + 1 - axis], order[axis] = extent, #x.shape + 1 - axis
  end
  local view = gpu.empty(shape, x.dtype):slice(-1, 2):squeeze(-1):permute(order)
  return (#order > 0 and view:flip(1) or view):copy(row_major(x))
end

local function check(case, lay_out, run)
  local scope = setmetatable({ gpu = gpu, put = put, math = math, table = table }, {
    __index = function(_, name) return lay_out(EXPECTED.inputs[name]) end,
  })
  local results = { run(assert(load("return " .. case[1], "=case", "t", scope))) }
  assert.equal(#case[2], #results)
  for k, want in ipairs(case[2]) do
    local got, what = results[k], "result " .. k
    if type(want) == "table" then
      assert.equal(want.dtype, got.dtype, what)
      assert.same(want.shape, got.shape, what)
      plain.same(want.values, got.size > 0 and got or {}, TOLERANCES[want.dtype], what)
    else
      assert.equal(math.type(want), math.type(got), what)
      plain.same(want, got, TOLERANCES.f32, what)
    end
  end
end

local function at_once(f) return f() end
local function fused(f) return gpu.fuse(f)() end

plain.on_cpu("the array library", function()
  for _, case in ipairs(EXPECTED.cases) do
    it("gives its peer's " .. case[1], function()
      check(case, row_major, at_once)
      check(case, strided, at_once)
      check(case, strided, fused)
    end)
  end
end)

-- Those with a kernel of their own, and a few that are composed.
local QUICK = { "m:var()", "n:unique_all()", "odd:sort():searchsorted", "odd:slice(1, 2):nextafter", "image:avg_pool" }

support.each_gpu("the array library", function()
  for _, start in ipairs(QUICK) do
    it("gives its peer's " .. start, function()
      local count = 0
      for _, case in ipairs(EXPECTED.cases) do
        if case[1]:sub(1, #start) == start then
          check(case, row_major, at_once)
          count = count + 1
        end
      end
      assert.equal(1, count)
    end)
  end
end)
