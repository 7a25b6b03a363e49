-- Walks the table of public operations: each row has the meanings that it claims, and is documented.
local gpu = require "gpu"
local OPERATIONS = require "gpu.operations.table"
local plain = require "arrays.plain"
local shell = require "cli.shell"

local function set_of(text)
  local set = {}
  for word in text:gmatch "[%w_]+" do
    set[word] = true
  end
  return set
end

local function is_operator(name) return name:find "^__" ~= nil end

local function function_of(name) return is_operator(name) and getmetatable(gpu.zeros(1))[name] or gpu[name] end

local function add(x, y) return x + y end

-- The arguments that follow an f32 matrix of 2 x 2, where the operation takes any.
local AFTER_MATRIX = {
  reduce = { 1, add, 0 },
  scan = { 1, add, 0 },
  topk = { 1 },
  split = { 2 },
  reshape = { 4 },
  permute = { { 2, 1 } },
  unsqueeze = { 1 },
  broadcast = { { 3, 2, 2 } },
  slice = { 1, 1, 1 },
  flip = { 1 },
  load = { { 1, 1 }, { 2, 2 } },
  load_at = { { 1, 1 }, { 2, 2 } },
  inside = { { 1, 1 }, { 2, 2 } },
  tiles = { { 2, 2 } },
  gather = { { 1, 2 } },
  scatter = { { 1, 2 }, 5 },
  sample = { 1.5, 1.5 },
  copy = { { { 1, 2 }, { 3, 4 } } },
  fill = { 1 },
  to = { "cpu" },
  histogram = { 2, 0, 4 },
  windows = { 1, 2 },
  quantile = { 0.25 },
  moveaxis = { 1, 2 },
  roll = { 1 },
  tile = { 2 },
  repeat_each = { 2 },
  pad = { 1 },
  full_like = { 7 },
  isdtype = { "numeric" },
  can_cast = { "f64" },
  cross_entropy = { { 1, 2 } },
  max_pool = { { 2 } },
  avg_pool = { { 2 } },
  resize = { { 3 } },
  conv = { gpu.ones({ 1, 1, 2 }, { device = "cpu" }) },
  conv2d = { { { 1 } } },
}

-- For the rest, a function from an array of that form, and a tile of it, to all the arguments.
local function twice(_, t) return t, t end
local function with_indices(_, t) return t, t:astype "i64" // 3 + 1, 1 end
local function storing(a, t) return a, { 1, 1 }, t end
local function shape_alone() return 2 end
local OFFSETS = gpu.array({ 1, 2 }, { dtype = "i32", device = "cpu" })
local ARGUMENTS = {
  take = with_indices,
  take_along = with_indices,
  cat = function(_, t) return { t, t } end,
  store = storing,
  store_at = storing,
  zeros = shape_alone,
  ones = shape_alone,
  arange = shape_alone,
  full = function() return 2, 7 end,
  bid = function() return 1 end,
  num_blocks = function() return 1 end,
  cdiv = function() return 7, 2 end,
  unroll = function() return 1, 2 end,
  map = function(a) return add, a, a end,
  mma = function(_, t) return t, t, t end,
  item = function(a) return a[1]:slice(1, 1, 1) end,
  matmul = twice,
  tensordot = twice,
  vecdot = twice,
  einsum = function(a) return "ij->j", a end,
  stack = function(_, t) return { t, t } end,
  constant = shape_alone,
  searchsorted = function(a) return a[1], a end,
  meshgrid = function(a) return a[1], a[2] end,
  bincount = function(_, t) return t:astype "i64" end,
  iinfo = function() return "i8" end,
  eye = shape_alone,
  randperm = shape_alone,
  linspace = function() return 0, 1, 3 end,
  randint = function() return 1, 6, 3 end,
  allclose = twice,
  csr = function(a) return OFFSETS, OFFSETS:slice(1, 1, 1), a[1]:slice(1, 1, 1), { 1, 1 } end,
  dot = function(a) return a[1], a[2] end,
  attention = function(a)
    local heads = a:reshape { 1, 1, 2, 2 }
    return heads, heads, heads
  end,
  atomic_load = function(a) return a, { 1, 2 } end,
  atomic_cas = function(a) return a, { 1, 2 }, 2, 5 end,
}

local function atomic_arguments(a) return a, { 1, 2 }, 5 end

local TAKES_ARRAY = set_of "load load_at inside tiles gather scatter sample"

local function arguments_of(name, row)
  if ARGUMENTS[name] then return ARGUMENTS[name] end
  if name:find "^atomic_" then return atomic_arguments end
  local takes_array, rest = TAKES_ARRAY[name] or row.kernel == false, AFTER_MATRIX[name] or {}
  return function(a, t) return takes_array and a or t, table.unpack(rest) end
end

describe("the table of operations", function()
  before_each(function() gpu.use "cpu" end)

  it("has a row for each method of arrays, and says which rows are methods", function()
    local array = gpu.zeros(1)
    for name, f in pairs(gpu) do
      if array[name] == f then assert.is_table(OPERATIONS[name], name) end
    end
    for name, row in pairs(OPERATIONS) do
      assert.is_function(function_of(name), name)
      assert.equal(row.method ~= false and gpu[name] or nil, array[name], name)
    end
  end)

  it("gives an elementwise operation one meaning on numbers, whole arrays, tiles and in kernels", function()
    local ON_INTEGERS = set_of "__band __bor __bxor __shl __shr __bnot random random_normal"
    local SECOND = { astype = "i32", bitcast = "i64" }
    for name, row in pairs(OPERATIONS) do
      if row.elementwise then
        local whole, f = ON_INTEGERS[name], function_of(name)
        local numbers = { table.unpack(whole and { 12, 2 } or { 0.75, 1.5, 2.5 }, 1, row.elementwise) }
        numbers[2] = SECOND[name] or numbers[2]
        if name == "where" then numbers[1] = true end
        -- A seed is one number, so the last operand is the array there.
        local place = row.method == false and #numbers or 1
        local array = gpu.array({ numbers[place] }, name == "where" and "bool" or whole and "i64" or "f64")
        local function on(x, g)
          local arguments = { table.unpack(numbers) }
          arguments[place] = x
          return g(table.unpack(arguments))
        end
        local meaning = is_operator(name) and row.formula or f
        local want = on(numbers[place], meaning)
        plain.same(want, on(array, f), 1e-15, name .. " on an array")
        plain.same(want, on(array:load(1, 1), f), 1e-15, name .. " on a tile")
        plain.same(want, gpu.map(function(x) return on(x, meaning) end, array), 1e-15, name .. " in a kernel")
        if row.method ~= false and not is_operator(name) then
          plain.same(want, gpu.map(function(x) return on(x, x[name]) end, array), 1e-15, name .. " as a method")
        end
      end
    end
  end)

  it("lets each other operation be called just where its row says", function()
    for name, row in pairs(OPERATIONS) do
      if not row.elementwise then
        local f, arguments = gpu[name], arguments_of(name, row)
        local function call(a) f(arguments(a, a:load({ 1, 1 }, { 2, 2 }))) end
        local function matrix() return gpu.array({ { 1, 2 }, { 3, 4 } }, name:find "^atomic_" and "i32" or "f32") end
        local kernel = gpu.kernel(function(a)
          call(a)
          a:scatter({ 1, 1 }, 0)
        end)
        for where, case in pairs {
          host = { call, "only inside a kernel" },
          kernel = { function(a) return kernel:launch(1, a), gpu.sync() end, "call it on the host" },
        } do
          local ok, message = pcall(case[1], matrix())
          assert.equal(row[where] ~= false, ok, ("%s, %s: %s"):format(name, where, message))
          if not ok then assert.matches(case[2], message, 1, true) end
        end
      end
    end
  end)

  it("has each row in gpu.d.lua and in the manual", function()
    local definitions, named = shell.read "lua/gpu.d.lua", {}
    local manual = shell.output "cat $(ls docs/*.md | grep -v architecture.md)"
    for code in manual:gsub("```.-```", ""):gmatch "`([^`]+)`" do
      for word in code:gmatch "[%w_]+" do
        named[word] = true
      end
    end
    for name in pairs(OPERATIONS) do
      if is_operator(name) then
        assert.truthy(definitions:find("\n%-%-%-@operator " .. name:sub(3) .. "%A"), name)
      else
        assert.truthy(definitions:find("\n%-%-%-@field " .. name .. " "), name)
        assert.is_true(named[name], name)
      end
    end
  end)

  it("is not parsed by require", function()
    local script = "require 'gpu' for name in pairs(package.loaded) do io.write(name:match '^gpu%..*' or '') end"
    assert.equal("done", shell.output(('build/gputile -e "%s io.write [[done]]"'):format(script)))
  end)
end)
