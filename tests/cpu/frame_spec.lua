-- Tiles share and hand on their buffers. Random programs of loops, branches, swaps and broadcasts run both as kernels
-- and on matrices of plain Lua, which share nothing.
local gpu = require "gpu"
local plain = require "arrays.plain"

local Matrix = {}
Matrix.__index = Matrix

local function matrix(side, f) return setmetatable(plain.matrix(side, side, f), Matrix) end

local function elementwise(f)
  return function(a, b)
    return matrix(#a, function(i, j) return f(a[i][j], type(b) == "table" and b[i][j] or b) end)
  end
end

local function add(a, b) return a + b end
Matrix.__add = elementwise(add)
Matrix.__sub = elementwise(function(a, b) return a - b end)
Matrix.__mul = elementwise(function(a, b) return a * b end)
Matrix.__bxor = elementwise(function(a, b) return a ~ b end)
Matrix.minimum = elementwise(math.min)

function Matrix:transpose()
  return matrix(#self, function(i, j) return self[j][i] end)
end

function Matrix:flip()
  return matrix(#self, function(i, j) return self[#self + 1 - i][j] end)
end

function Matrix:scan(axis, f)
  if axis == 1 then return self:transpose():scan(2, f):transpose() end
  local total
  return matrix(#self, function(i, j)
    total = j == 1 and self[i][j] or f(total, self[i][j])
    return total
  end)
end

-- A reduction here is broadcast already.
function Matrix:reduce(axis, f)
  local side, totals = #self, self:scan(axis, f)
  return matrix(side, function(i, j) return axis == 1 and totals[side][j] or totals[i][side] end)
end

function Matrix:broadcast() return self end
function Matrix:cumsum(axis) return self:scan(axis, add) end
function Matrix:sum(axis) return self:reduce(axis, add) end
function Matrix:max(axis) return self:reduce(axis, math.max) end

function Matrix:mma(b, acc)
  return matrix(#self, function(i, j)
    local sum = acc[i][j]
    for k = 1, #self do
      sum = sum + self[i][k] * b[k][j]
    end
    return sum
  end)
end

-- $E is an expression, $V a variable, $A an axis and $B a block.
local grammar = {
  A = { "1", "2" },
  V = { "a", "b", "c", "d" },
  E = {
    "$V",
    "$V",
    "($E + $E)",
    "($E - $E)",
    "($E ~ $E)",
    "($E * 3)",
    "($E + n)",
    "$E:minimum($E)",
    "$E:transpose()",
    "$E:flip(1)",
    "$E:sum($A):broadcast(shape)",
    "$E:max($A):broadcast(shape)",
    "$E:reduce($A, function(x, y) return x + y + x * y end, 0):broadcast(shape)",
    "$E:cumsum($A)",
    "$E:scan($A, function(x, y) return y ~= 0 and y or x end, 0)",
    "$V:mma($V, $E)",
  },
  B = {
    "$V = $E",
    "$B $B",
    "$B $B $B",
    "a, b = b, $E",
    "b, c, d = c, d, b",
    "for i = 1, n - 1 do $B $B end",
    "for i = 1, 3 do $B if i == n then break end end",
    "if n % 2 == 0 then $B else $B end",
    "if n > 1 then $B end",
  },
}

local function expand(symbol, depth)
  local rules = grammar[symbol]
  local rule = rules[depth > 3 and #rules > 4 and 1 or math.random(#rules)]
  return (rule:gsub("%$(%u)", function(inner) return expand(inner, inner == symbol and depth + 1 or depth) end))
end

describe("a CPU frame", function()
  for side, programs in pairs { [5] = 100, [32] = 10 } do
    it(("keeps every tile of side %d that is still needed"):format(side), function()
      for seed = 1, programs do
        math.randomseed(seed, side)
        local body = expand("B", 0) .. "\n" .. expand("B", 0) .. "\n" .. expand("B", 0)
        local f = assert(load("local shape, n, a, b, c, d = ...\n" .. body .. "\nreturn a, b, c"))
        local inputs = {}
        for i = 1, 4 do
          inputs[i] = matrix(side, function() return math.random(-3, 3) end)
        end
        local shape = { side, side }
        local x = gpu.array(inputs, { dtype = "i64", device = "cpu" })
        local out = gpu.empty({ 3, 3, side, side }, { dtype = "i64", device = "cpu" })
        local kernel = gpu.kernel(function()
          local function input(i) return x[i]:load({ 1, 1 }, shape) end
          local n = gpu.bid(1)
          for i, t in ipairs { f(shape, n, input(1), input(2), input(3), input(4)) } do
            out[n][i]:store({ 1, 1 }, t)
          end
        end)
        local launched, problem = pcall(kernel.launch, kernel, 3)
        assert.is_true(launched, ("%s\n%s"):format(problem, body))
        for n, got in ipairs(out:totable()) do
          assert.are.same({ f(shape, n, table.unpack(inputs)) }, got, body)
        end
      end
    end)
  end
end)
