-- Linear algebra on nested Lua tables, which the specs of gpu.linalg compare with.
local arrays = require "arrays.plain"
local assert = require "luassert"
local busted = require "busted"
local gpu = require "gpu"

local plain = { matrix = arrays.matrix, transpose = arrays.transpose }

-- Asserts that numbers, nested tables or arrays agree. NaN agrees with NaN.
function plain.near(expected, actual, tolerance)
  if type(expected) == "userdata" then expected = expected:totable() end
  if type(actual) == "userdata" then actual = actual:totable() end
  if type(expected) == "table" then
    if #expected ~= #actual then error(("expected %d elements, got %d"):format(#expected, #actual), 2) end
    for k = 1, #expected do
      plain.near(expected[k], actual[k], tolerance)
    end
  elseif expected ~= actual and (expected == expected or actual == actual) then
    local close = math.abs(expected - actual) / math.max(1, math.abs(expected)) <= (tolerance or 1e-10)
    if not close then error(("expected %.17g, got %.17g"):format(expected, actual), 2) end
  end
end

function plain.diagonal(values, rows, columns)
  return plain.matrix(rows, columns, function(i, j) return i == j and values[i] or 0 end)
end

function plain.identity(n)
  return plain.matrix(n, n, function(i, j) return i == j and 1 or 0 end)
end

function plain.product(a, b, ...)
  if not b then return a end
  local function element(i, j)
    local sum = 0
    for k = 1, #b do
      sum = sum + a[i][k] * b[k][j]
    end
    return sum
  end
  return plain.product(plain.matrix(#a, #b[1], element), ...)
end

-- Seeded f64 elements in [-1, 1), made on the host.
function plain.random(shape, seed)
  local state, bytes, size = seed or 1, {}, 1
  for _, extent in ipairs(shape) do
    size = size * extent
  end
  for k = 1, size do
    state = state * 6364136223846793005 + 1442695040888963407
    bytes[k] = ("<d"):pack((state >> 11) / 2.0 ^ 52 - 1)
  end
  return gpu.frombytes(table.concat(bytes), shape, "f64")
end

-- Asserts an error with these words, at a line of the spec.
function plain.refuses(words, f, ...)
  local arguments = table.pack(...)
  local ran, why = pcall(function() f(table.unpack(arguments, 1, arguments.n)) end)
  assert.is_false(ran, words)
  assert.matches(words, why, 1, true)
  assert.matches("^[^:]*tests/linalg/[%w_]+%.lua:%d+: ", why)
end

local has_lapack, reason = require("gpu.lapack").open()

-- As `it`, but skipped where there is no OpenBLAS.
function plain.with_lapack(title, body)
  if has_lapack then return busted.it(title, body) end
  busted.pending(("%s (needs OpenBLAS: %s)"):format(title, reason))
end

return plain
