-- Walks the table of operations. Each row has a derivative that agrees with central differences in f64, or is an error
-- at its line, or takes no array of floats.
local gpu = require "gpu"
local OPERATIONS = require "gpu.operations.table"
local differences = require "gradients.differences"

local A, check = differences.array, differences.check

local function set_of(text)
  local set = {}
  for word in text:gmatch "%S+" do
    set[word] = true
  end
  return set
end

local function integers(list) return gpu.array(list, "i64") end
local function mask() return gpu.array { { true, false, true }, { false, false, true } } end

local TAKE_NO_FLOATS =
  set_of "__band __bor __bxor __shl __shr __bnot random random_normal zeros ones full arange eye \z
  linspace randint randperm iinfo bid num_blocks cdiv constant unroll atomic_and atomic_or atomic_xor"

-- Leaving the derivative behind is their purpose, and grad_spec.lua has them.
local DETACH = set_of "item detach"

-- Each takes a matrix of 2 x 3.
local HAVE_NONE = {
  bitcast = function(a) return (a:bitcast "i64") end,
  complex = function(a) return (gpu.complex(a, a)) end,
  reduce = function(a) return (a:reduce(1, gpu.maximum, 0)) end,
  scan = function(a) return (a:scan(1, gpu.maximum, 0)) end,
  load = function(a) return (a:load({ 1, 1 }, { 2, 2 })) end,
  load_at = function(a) return (a:load_at({ 1, 1 }, { 2, 2 })) end,
  store = function(a) a:zeros_like():store({ 1, 1 }, a) end,
  store_at = function(a) a:zeros_like():store_at({ 1, 1 }, a) end,
  atomic_min = function(a) a:clone():atomic_min({ 1, 1 }, 0) end,
  atomic_max = function(a) a:clone():atomic_max({ 1, 1 }, 0) end,
  atomic_exchange = function(a) a:clone():atomic_exchange({ 1, 1 }, 0) end,
  atomic_cas = function(a) a:clone():atomic_cas({ 1, 1 }, 0, 1) end,
  atomic_load = function(a) a:atomic_load { 1, 1 } end,
  atomic_store = function(a) a:clone():atomic_store({ 1, 1 }, 0) end,
  tobytes = function(a) a:tobytes() end,
  csr = function(a) gpu.csr(integers { 1, 4 }, integers { 1, 2, 3 }, a[1], { 1, 3 }) end,
  unique = function(a) a:unique() end,
  unique_values = function(a) a:unique_values() end,
  unique_counts = function(a) a:unique_counts() end,
  unique_inverse = function(a) a:unique_inverse() end,
  unique_all = function(a) a:unique_all() end,
}

-- For each other row that is not elementwise: a function, and the shapes of its arrays, by default one matrix of 2 x 3.
local CASES = {
  astype = { function(a) return a:astype "f64", a:astype "i32" end },
  where = { function(a, b) return gpu.where(mask(), a, b), gpu.where(mask(), 1, b) end, { 2, 3 }, { 3 } },
  clamp = {
    function(a, b, c) return gpu.clamp(a, b - 0.3, c + 0.2), a:clamp(nil, b), a:clamp(-0.5), a:clamp(-0.5, 0.5) end,
    { 2, 3 },
    { 3 },
    { 2, 1 },
  },
  map = {
    function(a, b)
      return gpu.map(function(x, y, k) return x * y * k, x > y end, a, b, 3)
    end,
    { 2, 3 },
    { 3 },
  },

  cumsum = { function(a) return a:cumsum(), a:cumsum(2), a:cumsum(1, { reverse = true }) end },
  cumprod = { function(a) return a:cumprod(), (a - a[1][2]):cumprod(2), a:cumprod(-1, { reverse = true }) end },
  sort = { function(a) return a:sort(), (a:sort(1, { descending = true })) end },
  topk = { function(a) return a:topk(2), (a:topk(1, 1)) end },

  reshape = { function(a) return a:reshape { 3, 2 }, a:reshape(6):slice(1, 2, 5):reshape { 2, 2 } end },
  permute = { function(a) return a:permute { 3, 1, 2 } end, { 2, 3, 2 } },
  squeeze = { function(a) return a:squeeze() end, { 2, 1, 3 } },
  unsqueeze = { function(a) return a:unsqueeze(2) end },
  broadcast = { function(a) return a:broadcast { 2, 3, 2 } end, { 3, 1 } },
  slice = { function(a) return a:slice(2, 2), a:slice(2, 1, 3, 2):slice(1, 2), a:slice(1, 2, 1) end, { 3, 3 } },
  flip = { function(a) return a:flip(1), a:flip(2):slice(2, 2) end },
  windows = { function(a) return a:windows(2, 3), a:windows(2, 3, 2):windows(1, 2), a:windows(2, 2, 3) end, { 3, 5 } },
  take = {
    function(a) return a:take({ 3, 1, 3 }, 2), a:take { { 6, 2 } }, a:take(integers { { 2, 2 } }, 1), a:take(2, 1) end,
  },
  take_along = { function(a) return a:take_along({ { 3 }, { 1 } }, 2), a:take_along({ { 1, 1, 3, 2, 1 } }, 2) end },
  cat = { function(a, b) return gpu.cat { a, b, a }, gpu.cat({ b, b:zeros_like() }, -1) end, { 2, 3 }, { 1, 3 } },

  inside = { function(a) return a:inside({ 1, 1 }, { 2, 2 }) end },
  gather = {
    function(a)
      local found, far = { a[2][integers { 3, 3, 1 }], a:gather { 1, 2 } }, integers { -1, 2, 5, 9 }
      for _, pad in ipairs { 7, "clamp", "wrap", "mirror" } do
        found[#found + 1] = a:gather({ 2, far }, { pad = pad })
      end
      return found, a:gather({ integers { { 1 }, { 1 } }, integers { 2, 2, 3 } }, { mask = mask() }), a[mask()]
    end,
  },
  scatter = {
    function(a, b)
      local c, d = a:clone(), a:clone()
      c:scatter({ integers { 1, 2, 3 }, 2 }, b, { outside = "drop" })
      c[1][integers { 3 }] = 5
      d[mask()] = b
      return c, d
    end,
    { 2, 3 },
    { 3 },
  },
  sample = {
    function(a, y, x) return a:sample(y + 1.5, x + 2), a:sample(1.25, 2.5, { pad = "clamp" }) end,
    { 2, 3 },
    { 3 },
    { 3 },
  },
  atomic_add = {
    function(a, b)
      local c = a:clone()
      c:atomic_add({ 2, integers { 1, 3, 1 } }, b)
      return c
    end,
    { 2, 3 },
    { 3 },
  },
  copy = {
    function(a, b)
      local c = a * 2
      c:slice(2, 2):copy(b)
      c[1] = c[2]:flip(1)
      c[2][1] = 4
      return c
    end,
    { 2, 3 },
    { 2 },
  },
  fill = {
    function(a)
      local c = a + 1
      local before = c * 3
      c:slice(2, 1, 3, 2):fill(1)
      return before, c
    end,
  },
  to = { function(a) return a:to "cpu" end },
  totable = { function(a) return a:totable(), a[1][2] end },
  free = {
    function(a)
      local b <close> = a:exp()
      return b * b
    end,
  },

  quantile = { function(a) return a:quantile(0.3), a:quantile({ 0.25, 1 }, 2) end, { 2, 9 } },
  diff = { function(a, b) return a:diff(2, { n = 2, prepend = b }) end, { 2, 3 }, { 2, 1 } },
  searchsorted = { function(a) return a[1]:sort():searchsorted(a[2]) end },
  bincount = { function(a) return integers({ 1, 3, 1 }):bincount { weights = a } end, { 3 } },
  moveaxis = { function(a) return a:moveaxis(1, 2) end },
  broadcast_arrays = { gpu.broadcast_arrays, { 2, 1 }, { 3 } },
  stack = { function(a, b) return gpu.stack({ a, b }, 2) end, { 2 }, { 2 } },
  split = { function(a) return a:split({ 1, 2 }, 2) end },
  roll = { function(a) return a:roll(1), a:roll({ 1, -1 }, { 1, 2 }) end },
  tile = { function(a) return a:tile { 2, 2 } end },
  repeat_each = { function(a) return a:repeat_each(2, 2), a:repeat_each({ 2, 0, 1 }, 2) end },
  pad = { function(a) return a:pad(1), a:pad({ 0, 2 }, { pad = "mirror" }) end },
  empty_like = { function(a) return a:empty_like():fill(1) end },
  full_like = { function(a) return a:full_like(2) end },
  meshgrid = { gpu.meshgrid, { 2 }, { 3 } },
  isdtype = { function(a) return gpu.isdtype(a, "numeric") end },
  can_cast = { function(a) return gpu.can_cast(a, "f32") end },
  einsum = {
    function(a, b) return gpu.einsum("ij,jk->ki", a, b), gpu.einsum("jj", b), gpu.einsum("ij,ij->i", a, a) end,
    { 2, 3 },
    { 3, 3 },
  },
  tensordot = { function(a, b) return a:tensordot(b, 1), a:tensordot(a) end, { 2, 3 }, { 3, 2 } },
  vecdot = { function(a, b) return a:vecdot(b), b:vecdot(b) end, { 2, 3 }, { 3 } },
  multinomial = { function(a) return a:exp():multinomial() end },
  tiles = { function(a) return a:tiles { 2, 2 } end },
  allclose = { function(a) return a:allclose(1) end },
  histogram = { function(a) return a:histogram(2, -1, 1) end },

  mma = { function(a, b, c) return gpu.mma(a, b, c) end, { 2, 2, 3 }, { 3, 2 }, { 2 } },
  matmul = {
    function(a, b, v)
      local found = { gpu.matmul(a, b:transpose()), gpu.matmul(b, a:transpose()), gpu.matmul(a:transpose(), a) }
      return found, gpu.matmul(a, v), gpu.matmul(v, a:transpose()), gpu.matmul(v, v)
    end,
    { 2, 2, 3 },
    { 1, 3 },
    { 3 },
  },
  dot = { gpu.dot, { 3 }, { 3 } },

  -- layers_spec.lua has their options.
  cross_entropy = { function(a) return a:cross_entropy { 3, 1 } end },
  max_pool = { function(a) return a:max_pool { 2 }, a:max_pool({ 2 }, { stride = 1 }) end, { 4, 2 } },
  avg_pool = { function(a) return a:avg_pool { 2 }, a:avg_pool({ 2 }, { stride = 1 }) end, { 4, 2 } },
  resize = { function(a) return a:resize { 3 } end },
  attention = { gpu.attention, { 1, 1, 2, 2 }, { 1, 1, 3, 2 }, { 1, 1, 3, 2 } },
  conv = { gpu.conv, { 3, 2 }, { 2, 2, 2 } },
  conv2d = { gpu.conv2d, { 2, 3 }, { 2, 2 } },
  layer_norm = { gpu.layer_norm, { 2, 3 }, { 3 }, { 3 } },
  rms_norm = { gpu.rms_norm, { 2, 3 }, { 3 } },
}

for name in pairs(set_of "sum prod min max mean var std logsumexp median") do
  local f = gpu[name]
  CASES[name] =
    { function(a) return f(a), f(a, 2), f(a, { 1, 3 }, { keep = false }), f(a, { keep = true }) end, { 2, 3, 2 } }
end

local DOMAINS = { acosh = { 1.2, 3 } }
for name in pairs(set_of "sqrt rsqrt log log2 log10 log1p __pow __idiv __mod") do
  DOMAINS[name] = { 0.3, 2 }
end

local function case_of(name, row)
  local case, arrays = CASES[name] or {}, {}
  local f = case[1] or name:find "^__" and row.formula or gpu[name]
  local shapes = case[2] and { table.unpack(case, 2) } or { { 2, 3 } }
  if row.elementwise and not case[1] then
    shapes = { table.unpack({ { 2, 3 }, { 3 }, { 2, 1 } }, 1, row.elementwise) }
  end
  local low, high = table.unpack(DOMAINS[name] or { -0.9, 0.95 })
  for k, shape in ipairs(shapes) do
    arrays[k] = A(shape, low, high, k)
  end
  return f, arrays
end

local names = {}
for name in pairs(OPERATIONS) do
  names[#names + 1] = not (TAKE_NO_FLOATS[name] or DETACH[name]) and name or nil
end
table.sort(names)

describe("the derivative of", function()
  before_each(function() gpu.use "cpu" end)

  for _, name in ipairs(names) do
    local row = OPERATIONS[name]
    if HAVE_NONE[name] then
      it(name .. " is an error at its line", function()
        local ok, message = pcall(gpu.grad(HAVE_NONE[name]), A { 2, 3 })
        local line = debug.getinfo(HAVE_NONE[name], "S").linedefined
        assert.is_false(ok)
        assert.matches(("table_spec.lua:%d: %s has no derivative"):format(line, name), message, 1, true)
      end)
    else
      it(name .. " agrees with differences, and so does the second", function()
        local f, arrays = case_of(name, row)
        check(f, table.unpack(arrays))
        differences.check_second(f, table.unpack(arrays))
      end)
    end
    if row.elementwise and not (HAVE_NONE[name] or CASES[name] or name == "nextafter") then
      it(name .. " agrees with differences inside gpu.map, and with a Lua number as an operand", function()
        local f, arrays = case_of(name, row)
        check(function(...) return gpu.map(f, ...) end, table.unpack(arrays))
        if row.elementwise == 2 then check(function(a) return f(a, 0.7), f(0.7, a), f(a, 2) end, arrays[1]) end
      end)
    end
  end
end)
