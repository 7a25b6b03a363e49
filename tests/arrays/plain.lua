-- Arrays as flat Lua lists, and the operations' meanings as plain loops over them.
local assert = require "luassert"
local gpu = require "gpu"
local plain = {}

plain.NAN = 0 / 0
plain.INTEGERS = { "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64" }
plain.FLOATS = { "f16", "bf16", "f32", "f64", "f8e4m3", "f8e5m2" }
plain.DTYPES = { "bool", table.unpack(plain.INTEGERS) }
table.move(plain.FLOATS, 1, #plain.FLOATS, #plain.DTYPES + 1, plain.DTYPES)

local function flatten(nested, list)
  if type(nested) ~= "table" then return { nested } end
  if type(nested[1]) ~= "table" then return table.move(nested, 1, #nested, #list + 1, list) end
  for _, item in ipairs(nested) do
    flatten(item, list)
  end
  return list
end

-- The elements of an array or of nested tables, in row-major order.
function plain.flat(x)
  if type(x) == "userdata" then x = x:totable() end
  return flatten(x, {})
end

-- f(1) to f(count).
function plain.list(count, f)
  local values = {}
  for i = 1, count do
    values[i] = f(i)
  end
  return values
end

-- The sum of f(1) to f(count).
function plain.total(count, f)
  local sum = 0
  for i = 1, count do
    sum = sum + f(i)
  end
  return sum
end

-- Nested tables of f(i, j).
function plain.matrix(rows, columns, f)
  local a = {}
  for i = 1, rows do
    a[i] = {}
    for j = 1, columns do
      a[i][j] = f(i, j)
    end
  end
  return a
end

function plain.transpose(a)
  return plain.matrix(#a[1], #a, function(i, j) return a[j][i] end)
end

function plain.size_of(shape, first, last)
  local size = 1
  for axis = first or 1, last or #shape do
    size = size * shape[axis]
  end
  return size
end

-- Built on the host, so that making inputs compiles nothing.
function plain.array(shape, dtype, element)
  local values = plain.list(plain.size_of(shape), element)
  return gpu.empty(#values, dtype):copy(values):reshape(shape)
end

-- Small whole numbers with many ties, which every dtype holds.
function plain.small(shape, dtype)
  local offset = dtype:find "^u" and 0 or 4
  return plain.array(shape, dtype, function()
    if dtype == "bool" then return math.random(2) == 1 end
    return math.random(0, 8) - offset
  end)
end

function plain.reals(shape, dtype)
  return plain.array(shape, dtype or "f32", function() return 4 * math.random() - 2 end)
end

-- Arrays of this shape that are laid out in other ways.
function plain.views(shape, dtype)
  local reversed, order, doubled = {}, {}, {}
  for axis, extent in ipairs(shape) do
    reversed[#shape + 1 - axis], order[axis], doubled[axis] =
      extent, #shape + 1 - axis, (axis == #shape and 2 or 1) * extent + 1
  end
  local stepped = plain.small(doubled, dtype)
  for axis in ipairs(shape) do
    stepped = stepped:slice(axis, 2, -1, axis == #shape and 2 or 1)
  end
  local views = { plain.small(shape, dtype), plain.small(reversed, dtype):permute(order), stepped }
  if #shape > 0 then
    views[4] = plain.small(shape, dtype):flip(1):flip(-1)
    views[5] = plain.small({ shape[#shape] }, dtype):broadcast(shape)
  end
  return views
end

local function close(want, got, tolerance)
  if type(want) ~= "number" or type(got) ~= "number" then return want == got end
  if want ~= want or got ~= got then return want ~= want and got ~= got end
  return want == got or tolerance ~= nil and math.abs(want - got) <= tolerance * math.max(1, math.abs(want))
end

-- `want` is a flat or nested list, or one value.
function plain.same(want, got, tolerance, what)
  want, got = plain.flat(want), plain.flat(got)
  assert.equal(#want, #got, what)
  for i = 1, #want do
    if want[i] ~= got[i] and not close(want[i], got[i], tolerance) then
      error(("%s: element %d is %s, not %s"):format(what or "the result", i, got[i], want[i]), 2)
    end
  end
end

-- The flat result of replacing each line along an axis by the list that f makes of it.
function plain.along(x, axis, f)
  local values, shape, result = plain.flat(x), x.shape, {}
  local length, inner = shape[axis], plain.size_of(shape, axis + 1)
  for outer = 0, plain.size_of(shape, 1, axis - 1) - 1 do
    for j = 1, inner do
      local line = {}
      for i = 1, length do
        line[i] = values[(outer * length + i - 1) * inner + j]
      end
      line = f(line)
      for i, value in ipairs(line) do
        result[(outer * #line + i - 1) * inner + j] = value
      end
    end
  end
  return result
end

function plain.number(value) return value == true and 1 or value or 0 end

function plain.fails(pattern, f)
  local ok, message = pcall(f)
  assert.is_false(ok, pattern)
  assert.matches("^[^:]*_spec%.lua:%d+: .*" .. pattern, message)
end

-- Runs the body of a `describe` on the CPU, where a variant costs next to nothing, and with THOROUGH=1 on GPUs too.
function plain.on_cpu(title, body)
  local busted = require "busted"
  local function seeded()
    busted.before_each(function() math.randomseed(1) end)
    body()
  end
  if os.getenv "THOROUGH" then return require("support").each_device(title, seeded) end
  busted.describe(title, function()
    busted.before_each(function() gpu.use "cpu" end)
    seeded()
  end)
end

return plain
