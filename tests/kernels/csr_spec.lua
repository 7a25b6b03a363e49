local gpu = require "gpu"
local list = require("arrays.plain").list
local support = require "support"

-- A matrix with rows of these lengths, as lists. Its small integers make every order of summing exact.
local function draw(lengths, width)
  math.randomseed(#lengths)
  local m = { offsets = { 1 }, columns = {}, values = {}, shape = { #lengths, width } }
  for i, length in ipairs(lengths) do
    for _ = 1, length do
      m.columns[#m.columns + 1], m.values[#m.values + 1] = math.random(width), math.random(-3, 3)
    end
    m.offsets[i + 1] = #m.values + 1
  end
  return m
end

local function csr_of(m, dtype, index_dtype)
  local offsets, columns = gpu.array(m.offsets, index_dtype or "i32"), gpu.array(m.columns, index_dtype or "i32")
  return gpu.csr(offsets, columns, gpu.array(m.values, dtype or "f32"), m.shape)
end

local function times(m, x)
  local y = {}
  for i = 1, m.shape[1] do
    y[i] = 0
    for n = m.offsets[i], m.offsets[i + 1] - 1 do
      y[i] = y[i] + m.values[n] * x[m.columns[n]]
    end
  end
  return y
end

local function whole_numbers(shape, dtype)
  return gpu.randint(-4, 4, shape, { device = "cpu" }):astype(dtype or "f32"):to(gpu.device().id)
end

local function check(m, a, x)
  local y = gpu.matmul(a, x)
  if x.ndim == 1 then return assert.same(times(m, x:totable()), y:totable()) end
  assert.same({ m.shape[1], x.shape[2] }, y.shape)
  local got = y:to("cpu"):transpose():totable()
  for j, column in ipairs(x:to("cpu"):transpose():totable()) do
    assert.same(times(m, column), got[j])
  end
end

local SKEWED = { 0, 0, 1024, 1, 1023, 0, 5000, 3, 0, 127, 1, 2048, 0 }

support.each_device("a sparse matrix", function()
  it("multiplies a vector, however its values fall into rows", function()
    for _, lengths in ipairs { SKEWED, { 1 }, { 1024 }, { 1025 }, list(700, function(i) return i % 7 + 1 end) } do
      local m = draw(lengths, 50)
      check(m, csr_of(m), whole_numbers(50))
    end
  end)

  it("multiplies a matrix, with a row whose tails fill several tiles", function()
    local m = draw({ 3, 0, 130, 34000, 2, 126 }, 20)
    check(m, csr_of(m), whole_numbers { 20, 9 })
  end)

  it("takes a row that goes through many blocks of several steps", function()
    local count = support.standin and 200000 or 9000000
    local offsets = gpu.array({ 1, 3, count - 4, count + 1 }, "i32")
    local a = gpu.csr(offsets, gpu.ones(count, "i32"), gpu.ones(count), { 3, 1 })
    assert.same({ 4, 2 * (count - 7), 10 }, a:matmul(gpu.array { 2 }):totable())
  end)

  it("keeps NaN and infinity in their rows, and gives the same bits each time, in a graph too", function()
    local m = draw(SKEWED, 50)
    local a, x, y = csr_of(m), gpu.randn(50), gpu.empty(#SKEWED)
    local first = gpu.matmul(a, x)
    local graph <close> = gpu.capture(function() gpu.matmul(a, x, { out = y }) end)
    graph:launch()
    assert.equal(first:tobytes(), y:tobytes())
    a.values[1024], a.values[m.offsets[7] + 2000] = 0 / 0, math.huge
    graph:launch()
    for i, sum in ipairs(y:totable()) do
      assert.is_true(i == 3 and sum ~= sum or i == 7 and math.abs(sum) == math.huge or sum == first[i], i)
    end
  end)
end)

describe("a sparse matrix", function()
  before_each(function() gpu.use "cpu" end)

  it("takes any widths and strides", function()
    local m = draw({ 300, 0, 5, 200 }, 6)
    local values = gpu.array(m.values):flip(1):clone():flip(1)
    local a = gpu.csr(gpu.array(m.offsets, "u64"), gpu.array(m.columns, "i8"), values, m.shape)
    for _, width in ipairs { 0, 1, 2, 33, 600 } do
      check(m, a, whole_numbers({ width, 6 }):transpose())
    end
    check(m, a, whole_numbers(1):broadcast(6))
  end)

  it("may be empty", function()
    for _, m in ipairs { draw({}, 3), draw({ 0, 0 }, 3), draw({ 0 }, 0) } do
      check(m, csr_of(m), whole_numbers(m.shape[2]))
    end
  end)

  it("gives the dtypes of a dense product, and sums in wider ones", function()
    local m = { offsets = { 1, 3001 }, shape = { 1, 1 } }
    m.columns, m.values = list(3000, function() return 1 end), list(3000, function(n) return n % 2 end)
    for dtypes, want in pairs { ["f16 f16"] = "f16", ["i8 i8"] = "i64", ["i32 f32"] = "f32", ["f32 f64"] = "f64" } do
      local left, right = dtypes:match "(%S+) (%S+)"
      local y = gpu.matmul(csr_of(m, left), gpu.array({ 16 }, right))
      assert.same({ want, 24000 }, { y.dtype, y[1] })
    end
    m.values[1] = math.maxinteger - 1499
    assert.equal(math.maxinteger, gpu.matmul(csr_of(m, "i64"), gpu.array({ 1 }, "i64"))[1])
  end)

  it("writes to an out that is its operand, or of another dtype", function()
    local m = draw({ 2, 0, 2000 }, 3)
    local a, x = csr_of(m), whole_numbers(3)
    local want = times(m, x:totable())
    assert.same(want, gpu.matmul(a, x, { out = gpu.ones(3, "f64") }):totable())
    assert.equal(x, gpu.matmul(a, x, { out = x }))
    assert.same(want, x:totable())
  end)

  it("is made and used in gpu.fuse, and outlives it and its indices", function()
    local m, x, a = draw(SKEWED, 50), whole_numbers(50), nil
    local offsets, columns = gpu.array(m.offsets, "i64"), gpu.array(m.columns, "i64")
    local y = gpu.fuse(function()
      a = gpu.csr(offsets, columns + 0, gpu.array(m.values, "f16") * 1, m.shape)
      return gpu.matmul(a, x * 2) / 2
    end)()
    offsets:fill(0)
    assert.same(times(m, x:totable()), y:totable())
    check(m, a, x)
    assert.equal("f16 csr {13, 50} with 9227 values on cpu", tostring(a))
  end)

  it("is refused if it is malformed", function()
    local function ints(...) return gpu.array({ ... }, "i64") end
    for message, changes in pairs {
      ["the first offset must be 1, not 0"] = { ints(0, 1, 3) },
      ["the last offset must be 4, one past the last value, not 3"] = { ints(1, 2, 3) },
      ["those of row 2 are 9223372036854775807 and 4"] = { ints(1, math.maxinteger, 4) },
      ["those of row 1 are 1 and 0"] = { ints(1, 0, 4) },
      ["2 rows need 3 offsets, not 2"] = { ints(1, 4) },
      ["offsets must be integers, not f32"] = { gpu.array { 1, 2, 4 } },
      ["offsets must be an array"] = { { 1, 2, 4 } },
      ["column 0, of value 2, is not from 1 to 5"] = { [2] = ints(1, 0, 2) },
      ["column 4294967297, of value 3"] = { [2] = ints(1, 5, (1 << 32) + 1) },
      ["there are 2 columns for 3 values"] = { [2] = ints(1, 2) },
      ["values must be a vector"] = { [3] = gpu.ones { 3, 1 } },
      ["the shape must be {rows, columns}"] = { [4] = 2 },
      ["a side must be an integer"] = { [4] = { 2, 5.5 } },
      ["from 0 to 2^30"] = { [4] = { 2, 1 << 31 } },
    } do
      local given = { ints(1, 2, 4), ints(1, 5, 2), gpu.ones(3), { 2, 5 } }
      for n, x in pairs(changes) do
        given[n] = x
      end
      assert.error_matches(function() gpu.csr(table.unpack(given)) end, message, 1, true)
    end
    local a = csr_of(draw({ 1, 2 }, 5))
    assert.error_matches(function() gpu.matmul(a, gpu.ones(4)) end, "of 5 rows, not {4}")
    assert.error_matches(function() gpu.matmul(a, gpu.ones { 5, 5, 5 }) end, "a vector or a matrix")
    assert.error_matches(function() gpu.matmul(gpu.ones(2), a) end, "sparse matrix must be the first argument")
    assert.matches("csr_spec.lua:%d+: csr: its fields cannot be set", select(2, pcall(function() a.values = 1 end)))
    assert.error_matches(function() return a * 2 end, "arithmetic on a gpu.csr value")
  end)
end)
