local gpu = require "gpu"

local fused = require "gpu.kernels.matmul.fused"
local plans = require "gpu.kernels.matmul.plans"
local support = require "support"
local tabulate = require("arrays.plain").matrix

local seed = 1

-- Small whole numbers, whose sums of products are exact.
local function matrix(m, n, dtype, transposed)
  local list = {}
  for i = 1, transposed and n or m do
    list[i] = {}
    for j = 1, transposed and m or n do
      seed = (seed * 75 + 74) % 65537
      list[i][j] = seed % 7 - 3
    end
  end
  return transposed and gpu.array(list, dtype):transpose() or gpu.array(list, dtype)
end

local function product(a, array)
  local b = array:totable()
  return tabulate(#a, #b[1], function(i, j)
    local sum = 0
    for k, x in ipairs(a[i]) do
      sum = sum + x * b[k][j]
    end
    return sum
  end)
end

local function launches(job)
  local count = 0
  for _, row in ipairs(gpu.profile(fused, job)) do
    count = count + row.calls
  end
  return count
end

local function gated(gate, up, residual, bias, scale, one, number)
  return residual + gpu.maximum(gate, 0) * up + bias * scale + one + number, (gate > up)
end

local function check_epilogue(m, n, k, dtype, transposed)
  local a, gate, up = matrix(m, k, dtype), matrix(k, n, dtype, transposed), matrix(k, n, dtype, transposed)
  local sums = dtype == "f64" and "f64" or "f32"
  local given = { matrix(m, n, sums), matrix(1, n, sums), matrix(m, 1, sums), matrix(1, 1, sums), 5 }
  local residual, bias, scale, one = given[1]:totable(), given[2]:totable(), given[3]:totable(), given[4]:totable()
  local greater = gpu.empty({ n, m }, "bool"):transpose()
  local count = launches { a = a, bs = { gate, up }, outs = { given[1], greater }, epilogue = gated, operands = given }
  local x, y = product(a:totable(), gate), product(a:totable(), up)
  local function want(i, j)
    return residual[i][j] + math.max(x[i][j], 0) * y[i][j] + bias[1][j] * scale[i][1] + one[1][1] + 5
  end
  assert.same(tabulate(m, n, want), given[1]:totable())
  assert.same(tabulate(m, n, function(i, j) return x[i][j] > y[i][j] end), greater:totable())
  return count
end

local function check_siblings(m, k, dtype, transposed)
  local a, bs, outs = matrix(m, k, dtype), {}, {}
  for i, n in ipairs { 136, 24, 41 } do
    bs[i], outs[i] = matrix(k, n, dtype, transposed), gpu.empty({ m, n }, "f32")
  end
  local count = launches { a = a, bs = bs, outs = outs }
  for i, b in ipairs(bs) do
    assert.same(product(a:totable(), b), outs[i]:totable())
  end
  return count
end

local function normalised(a, weight, eps)
  return tabulate(#a, #a[1], function(i, j)
    local squares = 0
    for _, x in ipairs(a[i]) do
      squares = squares + x * x
    end
    return a[i][j] / math.sqrt(squares / #a[i] + eps) * (weight and weight[j] or 1)
  end)
end

local function assert_near(want, got, tolerance)
  for i, row in ipairs(got:totable()) do
    for j, x in ipairs(row) do
      assert.near(want[i][j], x, tolerance)
    end
  end
end

support.each_device("a fused product", function()
  for _, case in ipairs {
    { 1, 70, 136, "bf16", true },
    { 1, 40, 72, "f16", false },
    { 75, 136, 72, "bf16", true },
    { 20, 37, 45, "f32", false },
    { 9, 24, 40, "f64", true },
  } do
    local size = ("%d x %d x %d in %s"):format(table.unpack(case))
    it("of " .. size .. " ends in its epilogue", function() assert.equal(1, check_epilogue(table.unpack(case))) end)
    it("of " .. size .. " has siblings", function() check_siblings(case[1], table.unpack(case, 3)) end)
  end

  it("takes the siblings of one row in one launch", function() assert.equal(1, check_siblings(1, 72, "bf16", true)) end)

  for _, m in ipairs { 1, 20 } do
    it(("of %d rows adds nothing for a prologue's padding"):format(m), function()
      local a, b, out = matrix(m, 72, "i32"), matrix(72, 24, "f32", true), gpu.empty { m, 24 }
      local function prologue(x, columns, rows, number) return (x + rows + number) * (12 / columns) end
      local columns, rows = matrix(1, 72, "f32"):abs() + 1, matrix(m, 1, "f32")
      fused { a = a, bs = { b }, outs = { out }, prologue = prologue, prologue_operands = { columns, rows, 2 } }
      local x, by_column, by_row = a:totable(), columns:totable()[1], rows:totable()
      local left = tabulate(m, 72, function(i, j) return prologue(x[i][j], by_column[j], by_row[i][1], 2) end)
      assert_near(product(left, b), out, 1e-3)
    end)

    it(("of %d rows normalises them, however large"):format(m), function()
      local b, weight, out = matrix(1100, 12, "f32", true), matrix(1, 1100, "f32")[1], gpu.empty { m, 12 }
      for _, case in ipairs { { 1, 0.5, weight }, { 1e30, 1e-5, weight }, { 1e-30, 0 } } do
        local a, norm = matrix(m, 1100, "f32") * case[1], { eps = case[2], weight = case[3] }
        fused { a = a, bs = { b }, outs = { out }, norm = norm }
        assert_near(product(normalised(a:totable(), case[3] and weight:totable(), case[2]), b), out, 1e-2)
      end
    end)
  end

  it("normalises what its prologue gives", function()
    local a, b, out = matrix(1, 40, "f32"), matrix(40, 12, "f32", true), gpu.empty { 1, 12 }
    fused { a = a, bs = { b }, outs = { out }, prologue = function(x) return x + 1 end, norm = { eps = 0 } }
    assert_near(product(normalised((a + 1):totable(), nil, 0), b), out, 1e-3)
  end)
end)

support.each_gpu("a fused product by a given plan", function()
  local choose = plans.choose
  after_each(function() plans.choose = choose end)

  -- Plans are remembered by shape, so each has a K of its own.
  for title, case in pairs {
    ["a transposed tile in a cluster"] = { 80, { rows = 64, columns = 32, transposed = true, cluster = { 2, 1 } } },
    ["sums that a cluster splits"] = { 264, { rows = 64, columns = 64, split = 3 } },
    ["sums that a second launch ends"] = { 272, { rows = 64, columns = 64, split_k = 2 } },
  } do
    it("is right with " .. title, function()
      plans.choose = function()
        local plan = { depth = 64, split_k = 1, overlap = true }
        for key, value in pairs(case[2]) do
          plan[key] = value
        end
        return plan
      end
      check_epilogue(41, 152, case[1], "bf16", true)
      check_siblings(41, case[1], "bf16", true)
    end)
  end

  it("normalises one row, and takes its siblings, in one launch", function()
    local a, bs = matrix(1, 96, "bf16"), { matrix(96, 40, "bf16", true), matrix(96, 9, "bf16", true) }
    local outs = { gpu.empty { 1, 40 }, gpu.empty { 1, 9 } }
    assert.equal(1, launches { a = a, bs = bs, outs = outs, norm = { eps = 1e-5 } })
    local left = normalised(a:totable(), nil, 1e-5)
    for i, b in ipairs(bs) do
      assert_near(product(left, b), outs[i], 1e-3)
    end
  end)
end)
