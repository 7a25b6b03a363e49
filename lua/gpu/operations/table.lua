-- The public operations, a row for each. Its name is a function of `gpu`, a method of arrays and tiles, and a call that
-- a kernel may make. The build lists the names for src/module/module.c, so this file is parsed only on first use, and
-- may call nothing of `gpu` while it loads.
--
-- Whatever else a part of gputile must know about each operation, such as its derivative, is one more field of the
-- row, and may be a function that calls other operations as `formula` does.
local gpu = require "gpu"

-- A field that names a module means that module's function of the row's name, or the module if it is a function.
---@class gpu.Operation
--- The count of its arguments, if it works on each element of broadcast operands. Its meaning in a kernel then serves
--- whole arrays and plain numbers too, but for the exceptions in numbers.lua.
---@field elementwise integer?
---@field formula function? an elementwise operation's meaning, written in other operations
--- The module with its meaning in a kernel, or false if it has none. With neither this nor a formula, it is the front
--- end's intrinsic of that name.
---@field kernel (string|false)?
--- The module with its meaning outside a kernel, or false if it has none. Without this, an operation that is not
--- elementwise is the C function of that name in src/module.
---@field host (string|false)?
--- The rule in gpu/fusion/rules.lua by which gpu.fuse plans it; "call" if it is recorded but runs by itself. An
--- elementwise operation needs none. Any other with none runs at once. "composed" says that its host function is
--- written in other operations: it always runs fused, and joins what is round it.
---@field fusion string?
---@field method false? if its first argument is no array
--- For gpu.grad: a gradients.Rule, or the module that has one. Without it a composed operation is differentiated
--- through those that it calls, and any other is an error. An elementwise operation's rule lists a function for each
--- argument, which takes a gradient, the result and the arguments.
---@field derivative (gradients.Rule|string)?

local ARITHMETIC, ORDER, RANDOM, SHAPE = "gpu.tile.arithmetic", "gpu.tile.order", "gpu.tile.random", "gpu.tile.shape"
local ACCESSES, COMPOSED, REARRANGING = "gpu.arrays.accesses", "gpu.arrays.composed", "gpu.arrays.rearranging"
local REDUCTIONS, SCANS, SORTING = "gpu.arrays.reductions", "gpu.arrays.scans", "gpu.arrays.sorting"
local BITS = "gpu.tile.bits"
local COMPLEX = "gpu.tile.complex"
local D_LINES, D_INDEXING = "gpu.gradients.lines", "gpu.gradients.indexing"
local D_PRODUCTS, D_LAYERS = "gpu.gradients.products", "gpu.gradients.layers"

-- The derivative of an operation whose results do not change with a small change in its arguments.
local FLAT = { is_flat = true }

local LN_2 <const>, LN_10 <const>, ROOT_PI <const> = 0.6931471805599453, 2.302585092994046, 1.772453850905516

local function same(g) return g end
local function negated(g) return -g end
local function flat() return false end

-- The share of the first of two in the greater of them: a tie is split.
local function as_greater(g, x, y) return gpu.where(gpu.gt(x, y), g, gpu.where(gpu.eq(x, y), 0.5 * g, 0)) end

-- 1, but 0 for 0.
local function unless_zero(x) return gpu.abs(gpu.sign(x)) end

local function of_base(g, _, x, y)
  if y == 2 then return g * 2 * x end
  return g * y * x ^ (y - unless_zero(y))
end

-- A quotient that is 0 for 0 / 0.
local function ratio_of(x, y) return x / gpu.where(gpu.eq(y, 0), 1, y) end

-- The row of an operation on whole arrays that is written in others, in a file of gpu/library.
---@param file string
---@param method false?
---@param derivative (gradients.Rule|string)?
---@return gpu.Operation
local function composed(file, method, derivative)
  local host = "gpu.library." .. file
  return { kernel = false, host = host, fusion = "composed", method = method, derivative = derivative }
end

-- The row of an elementwise operation on one argument.
---@param derivative fun(g: any, y: any, x: any): any
---@param formula function?
---@return gpu.Operation
local function unary(derivative, formula) return { elementwise = 1, formula = formula, derivative = { derivative } } end

---@type table<string, gpu.Operation>
return {
  -- Operators, under the names of their metamethods
  __add = { elementwise = 2, formula = function(x, y) return x + y end, derivative = { same, same, is_exact = true } },
  __sub = {
    elementwise = 2,
    formula = function(x, y) return x - y end,
    derivative = { same, negated, is_exact = true },
  },
  __mul = {
    elementwise = 2,
    formula = function(x, y) return x * y end,
    derivative = { function(g, _, _, y) return g * y end, function(g, _, x) return g * x end },
  },
  __div = {
    elementwise = 2,
    formula = function(x, y) return x / y end,
    derivative = { function(g, _, _, y) return g / y end, function(g, z, _, y) return -g * z / y end },
  },
  __idiv = { elementwise = 2, formula = function(x, y) return x // y end, derivative = FLAT },
  __mod = {
    elementwise = 2,
    formula = function(x, y) return x % y end,
    derivative = { same, function(g, _, x, y) return -g * (x // y) end },
  },
  __pow = {
    elementwise = 2,
    formula = function(x, y) return x ^ y end,
    fusion = "power",
    derivative = { of_base, function(g, z, x) return g * z * gpu.log(x + (1.0 - unless_zero(x))) end },
  },
  __band = { elementwise = 2, formula = function(x, y) return x & y end, derivative = FLAT },
  __bor = { elementwise = 2, formula = function(x, y) return x | y end, derivative = FLAT },
  __bxor = { elementwise = 2, formula = function(x, y) return x ~ y end, derivative = FLAT },
  __shl = { elementwise = 2, formula = function(x, y) return x << y end, derivative = FLAT },
  __shr = { elementwise = 2, formula = function(x, y) return x >> y end, derivative = FLAT },
  -- Lua passes the operand of these twice.
  __unm = { elementwise = 1, formula = function(x) return -x end, derivative = { negated, flat, is_exact = true } },
  __bnot = { elementwise = 1, formula = function(x) return ~x end, derivative = FLAT },

  -- Elementwise primitives
  abs = unary(function(g, _, x) return g * gpu.sign(x) end),
  floor = { elementwise = 1, derivative = FLAT },
  ceil = { elementwise = 1, derivative = FLAT },
  round = { elementwise = 1, derivative = FLAT },
  trunc = { elementwise = 1, derivative = FLAT },
  sqrt = unary(function(g, y) return 0.5 * g / y end),
  rsqrt = unary(function(g, y) return -0.5 * g * y * y * y end),
  cbrt = unary(function(g, y) return g / (3 * y * y) end),
  exp = unary(function(g, y) return g * y end),
  exp2 = unary(function(g, y) return g * y * LN_2 end),
  expm1 = unary(function(g, _, x) return g * gpu.exp(x) end),
  log = unary(function(g, _, x) return g / x end),
  log2 = unary(function(g, _, x) return g / (x * LN_2) end),
  log10 = unary(function(g, _, x) return g / (x * LN_10) end),
  log1p = unary(function(g, _, x) return g / (1 + x) end),
  sin = unary(function(g, _, x) return g * gpu.cos(x) end),
  cos = unary(function(g, _, x) return -g * gpu.sin(x) end),
  tan = unary(function(g, y) return g * (1 + y * y) end),
  asin = unary(function(g, _, x) return g * gpu.rsqrt((1 - x) * (1 + x)) end),
  acos = unary(function(g, _, x) return -g * gpu.rsqrt((1 - x) * (1 + x)) end),
  atan = unary(function(g, _, x) return g / (1 + x * x) end),
  sinh = unary(function(g, _, x) return g * gpu.cosh(x) end),
  cosh = unary(function(g, _, x) return g * gpu.sinh(x) end),
  tanh = unary(function(g, y) return g * (1 - y * y) end),
  erf = unary(function(g, _, x) return g * gpu.exp(-x * x) * (2 / ROOT_PI) end),
  atan2 = {
    elementwise = 2,
    derivative = {
      function(g, _, y, x) return g * x / (x * x + y * y) end,
      function(g, _, y, x) return -g * y / (x * x + y * y) end,
    },
  },
  minimum = {
    elementwise = 2,
    derivative = {
      function(g, _, x, y) return as_greater(g, y, x) end,
      function(g, _, x, y) return as_greater(g, x, y) end,
    },
  },
  maximum = {
    elementwise = 2,
    derivative = {
      function(g, _, x, y) return as_greater(g, x, y) end,
      function(g, _, x, y) return as_greater(g, y, x) end,
    },
  },
  lt = { elementwise = 2, derivative = FLAT },
  le = { elementwise = 2, derivative = FLAT },
  gt = { elementwise = 2, derivative = FLAT },
  ge = { elementwise = 2, derivative = FLAT },
  eq = { elementwise = 2, derivative = FLAT },
  ne = { elementwise = 2, derivative = FLAT },
  astype = { elementwise = 2, derivative = { same, is_exact = true } },
  bitcast = { elementwise = 2 },
  fma = {
    elementwise = 3,
    derivative = { function(g, _, _, y) return g * y end, function(g, _, x) return g * x end, same },
  },
  where = {
    elementwise = 3,
    derivative = {
      flat,
      function(g, _, condition) return gpu.where(condition, g, 0) end,
      function(g, _, condition) return gpu.where(condition, 0, g) end,
    },
  },

  -- Elementwise, composed of others
  isnan = { elementwise = 1, formula = function(x) return gpu.ne(x, x) end, derivative = FLAT },
  sigmoid = {
    elementwise = 1,
    formula = function(x) return 1 / (1 + gpu.exp(-1.0 * x)) end,
    derivative = { function(g, y) return g * y * (1 - y) end },
  },
  softplus = {
    elementwise = 1,
    -- As log(1 + exp(x)) it would overflow for a large x, and round to 0 for a very negative one.
    formula = function(x)
      x = 1.0 * x
      return gpu.maximum(x, 0) + gpu.log1p(gpu.exp(-gpu.abs(x)))
    end,
    derivative = { function(g, _, x) return g * gpu.sigmoid(x) end },
  },
  square = {
    elementwise = 1,
    formula = function(x) return x * x end,
    derivative = { function(g, _, x) return g * 2 * x end },
  },
  reciprocal = {
    elementwise = 1,
    formula = function(x) return 1 / x end,
    derivative = { function(g, y) return -g * y * y end },
  },
  isfinite = {
    elementwise = 1,
    formula = function(x) return gpu.where(gpu.isinf(x), false, gpu.eq(x, x)) end,
    derivative = FLAT,
  },
  relu = {
    elementwise = 1,
    formula = function(x) return gpu.maximum(x, 0) end,
    derivative = { function(g, y) return gpu.where(gpu.gt(y, 0), g, 0) end },
  },
  silu = {
    elementwise = 1,
    formula = function(x) return x * gpu.sigmoid(x) end,
    derivative = {
      function(g, _, x)
        local s = gpu.sigmoid(x)
        return g * s * (1 + x * (1 - s))
      end,
    },
  },
  gelu = {
    elementwise = 1,
    formula = function(x) return 0.5 * x * (1 + gpu.erf(x * 0.5 ^ 0.5)) end,
    derivative = {
      function(g, _, x)
        local z = x * 0.5 ^ 0.5
        return g * (0.5 + 0.5 * gpu.erf(z) + z * gpu.exp(-z * z) * (1 / ROOT_PI))
      end,
    },
  },
  -- These five square no large number, and take no logarithm near 1.
  asinh = {
    elementwise = 1,
    formula = function(x)
      local a = gpu.abs(1.0 * x)
      local is_large = gpu.gt(a, 1)
      local small = gpu.where(is_large, 1 / a, a)
      local root = gpu.sqrt(1 + small * small)
      local rest = gpu.log1p(gpu.where(is_large, root, a + a * a / (1 + root)))
      -- gpu.map differentiates this formula, so it has the right slope at 0 and 1 too.
      local size = gpu.log(gpu.where(is_large, a, 1)) + rest
      return gpu.where(gpu.eq(x, 0), 1.0 * x, gpu.sign(1.0 * x) * size)
    end,
    derivative = { function(g, _, x) return g / gpu.hypot(x, 1) end },
  },
  acosh = {
    elementwise = 1,
    formula = function(x)
      x = 1.0 * x
      return gpu.log(x) + gpu.log1p(gpu.sqrt(gpu.where(gpu.isinf(x), 1, (x - 1) / x) * (1 + 1 / x)))
    end,
    derivative = { function(g, _, x) return g * gpu.rsqrt(x - 1) * gpu.rsqrt(x + 1) end },
  },
  atanh = {
    elementwise = 1,
    formula = function(x) return 0.5 * (gpu.log1p(1.0 * x) - gpu.log1p(-1.0 * x)) end,
    derivative = { function(g, _, x) return g / ((1 - x) * (1 + x)) end },
  },
  hypot = {
    elementwise = 2,
    formula = function(x, y)
      x, y = gpu.abs(1.0 * x), gpu.abs(1.0 * y)
      local long = gpu.maximum(x, y)
      local ratio = gpu.where(gpu.eq(long, 0), 0, gpu.minimum(x, y) / long)
      return gpu.where(gpu.isinf(x), x, gpu.where(gpu.isinf(y), y, long * gpu.sqrt(1 + ratio * ratio)))
    end,
    derivative = {
      function(g, z, x) return g * ratio_of(x, z) end,
      function(g, z, _, y) return g * ratio_of(y, z) end,
    },
  },
  logaddexp = {
    elementwise = 2,
    formula = function(x, y)
      x, y = 1.0 * x, 1.0 * y
      return gpu.maximum(x, y) + gpu.log1p(gpu.exp(gpu.where(gpu.eq(x, y), 0, -gpu.abs(x - y))))
    end,
    derivative = {
      function(g, _, x, y) return g * gpu.sigmoid(x - y) end,
      function(g, _, x, y) return g * gpu.sigmoid(y - x) end,
    },
  },
  signbit = { elementwise = 1, kernel = BITS, derivative = FLAT },
  copysign = {
    elementwise = 2,
    kernel = BITS,
    derivative = { function(g, z, x) return g * gpu.sign(x) * gpu.sign(z) end, flat },
  },
  nextafter = { elementwise = 2, kernel = BITS, derivative = { same, flat } },
  logical_not = { elementwise = 1, kernel = BITS, derivative = FLAT },
  logical_and = { elementwise = 2, kernel = BITS, derivative = FLAT },
  logical_or = { elementwise = 2, kernel = BITS, derivative = FLAT },
  logical_xor = { elementwise = 2, kernel = BITS, derivative = FLAT },
  complex = { elementwise = 2, kernel = COMPLEX },
  real = { elementwise = 1, kernel = COMPLEX, derivative = { same } },
  imag = { elementwise = 1, kernel = COMPLEX, derivative = FLAT },
  conj = { elementwise = 1, kernel = COMPLEX, derivative = { same } },
  angle = { elementwise = 1, kernel = COMPLEX, derivative = FLAT },
  sign = { elementwise = 1, kernel = ARITHMETIC, derivative = FLAT },
  isinf = { elementwise = 1, kernel = ARITHMETIC, derivative = FLAT },
  clamp = {
    elementwise = 3,
    kernel = ARITHMETIC,
    derivative = {
      function(g, z, x) return gpu.where(gpu.eq(z, x), g, 0) end,
      function(g, z, x, low) return gpu.where(gpu.ne(z, x) & gpu.eq(z, low), g, 0) end,
      function(g, z, x, low) return gpu.where(gpu.ne(z, x) & gpu.ne(z, low or x), g, 0) end,
    },
  },
  random = { elementwise = 2, kernel = RANDOM, method = false, derivative = FLAT },
  random_normal = { elementwise = 2, kernel = RANDOM, method = false, derivative = FLAT },
  map = { kernel = false, host = COMPOSED, method = false, derivative = "gpu.gradients.mapping" },

  -- Along an axis
  sum = { host = REDUCTIONS, fusion = "reduction", derivative = D_LINES },
  prod = { host = REDUCTIONS, fusion = "reduction", derivative = D_LINES },
  min = { host = REDUCTIONS, fusion = "reduction", derivative = D_LINES },
  max = { host = REDUCTIONS, fusion = "reduction", derivative = D_LINES },
  any = { host = REDUCTIONS, fusion = "reduction", derivative = FLAT },
  all = { host = REDUCTIONS, fusion = "reduction", derivative = FLAT },
  reduce = { host = REDUCTIONS },
  mean = { kernel = ARITHMETIC, host = REDUCTIONS, fusion = "reduction", derivative = D_LINES },
  argmin = { kernel = ORDER, host = REDUCTIONS, fusion = "reduction", derivative = FLAT },
  argmax = { kernel = ORDER, host = REDUCTIONS, fusion = "reduction", derivative = FLAT },
  cumsum = { host = SCANS, fusion = "call", derivative = D_LINES },
  cumprod = { host = SCANS, fusion = "call", derivative = D_LINES },
  scan = { host = SCANS },
  sort = { kernel = ORDER, host = SORTING, fusion = "call", derivative = D_LINES },
  topk = { kernel = ORDER, host = SORTING, fusion = "call", derivative = D_LINES },

  -- Views and rearrangements
  reshape = {},
  transpose = {},
  permute = {},
  squeeze = {},
  unsqueeze = {},
  broadcast = {},
  slice = {},
  flip = {},
  windows = { kernel = false },
  take = { kernel = SHAPE, host = REARRANGING, fusion = "take", derivative = D_INDEXING },
  take_along = { host = REARRANGING, fusion = "take", derivative = D_INDEXING },
  cat = { kernel = SHAPE, host = REARRANGING, method = false, fusion = "cat", derivative = D_INDEXING },

  -- Memory
  load = { host = ACCESSES },
  load_at = { host = ACCESSES },
  store = { host = ACCESSES },
  store_at = { host = ACCESSES },
  inside = { host = ACCESSES, derivative = FLAT },
  gather = { host = ACCESSES, fusion = "gather", derivative = D_INDEXING },
  scatter = { host = ACCESSES, fusion = "scatter", derivative = D_INDEXING },
  sample = { kernel = ARITHMETIC, host = ACCESSES, fusion = "call", derivative = D_INDEXING },
  atomic_add = { host = ACCESSES, derivative = D_INDEXING },
  atomic_min = { host = ACCESSES },
  atomic_max = { host = ACCESSES },
  atomic_and = { host = ACCESSES },
  atomic_or = { host = ACCESSES },
  atomic_xor = { host = ACCESSES },
  atomic_exchange = { host = ACCESSES },
  atomic_cas = { host = ACCESSES },
  atomic_load = { host = ACCESSES },
  atomic_store = { host = ACCESSES },
  copy = { kernel = false, fusion = "copy", derivative = D_INDEXING },
  fill = { kernel = false, fusion = "copy", derivative = D_INDEXING },
  clone = { kernel = false, fusion = "copy", derivative = D_INDEXING },
  to = { kernel = false, derivative = D_INDEXING },
  totable = { kernel = false, derivative = D_INDEXING },
  tobytes = { kernel = false },
  free = { kernel = false },
  keep = { kernel = false },
  item = { kernel = false, host = COMPOSED, derivative = FLAT },
  detach = { kernel = false, host = COMPOSED, fusion = "composed", derivative = FLAT },

  -- New tiles and arrays
  zeros = { method = false },
  ones = { method = false },
  full = { method = false },
  arange = { host = "gpu.arrays.sequences", method = false },

  -- The array library
  var = composed "statistics",
  std = composed "statistics",
  count_nonzero = composed("statistics", nil, FLAT),
  logsumexp = composed "statistics",
  median = composed "statistics",
  quantile = composed "statistics",
  diff = composed "statistics",
  nonzero = composed("masks", nil, FLAT),
  argsort = composed("searching", nil, FLAT),
  searchsorted = composed("searching", nil, FLAT),
  unique = composed "searching",
  unique_values = composed "searching",
  unique_counts = composed "searching",
  unique_inverse = composed "searching",
  unique_all = composed "searching",
  bincount = composed "searching",
  moveaxis = composed "shaping",
  broadcast_arrays = composed "shaping",
  stack = { kernel = SHAPE, host = "gpu.library.shaping", fusion = "composed", method = false },
  unstack = { kernel = SHAPE, host = "gpu.library.shaping", fusion = "composed" },
  split = { kernel = SHAPE, host = "gpu.library.shaping", fusion = "composed" },
  roll = composed "shaping",
  tile = composed "shaping",
  repeat_each = composed "shaping",
  pad = composed "shaping",
  tril = composed "shaping",
  triu = composed "shaping",
  empty_like = composed "creation",
  zeros_like = composed "creation",
  ones_like = composed "creation",
  full_like = composed "creation",
  eye = composed("creation", false),
  linspace = composed("creation", false),
  meshgrid = composed "creation",
  finfo = composed "dtypes",
  iinfo = composed "dtypes",
  isdtype = composed "dtypes",
  can_cast = composed "dtypes",
  result_type = composed "dtypes",
  einsum = composed("contractions", false),
  tensordot = composed "contractions",
  vecdot = composed "contractions",
  randint = composed("drawing", false),
  randperm = composed("drawing", false),
  multinomial = composed("drawing", nil, FLAT),
  log_softmax = composed("layers", nil, D_LAYERS),
  cross_entropy = composed("layers", nil, D_LAYERS),
  max_pool = composed("layers", nil, D_LAYERS),
  avg_pool = composed("layers", nil, D_LAYERS),
  resize = { kernel = false, host = "gpu.library.layers", fusion = "call", derivative = D_LAYERS },

  -- Grids and loops
  bid = { host = false, method = false },
  num_blocks = { host = false, method = false },
  tiles = { kernel = SHAPE },
  cdiv = { method = false },
  constant = { host = "gpu.operations.numbers", method = false },
  unroll = { host = "gpu.operations.numbers", method = false },

  -- Matrix products, and the kernel library
  mma = { host = COMPOSED, fusion = "call", derivative = D_PRODUCTS },
  matmul = { host = "gpu.kernels.matmul", fusion = "product", derivative = D_PRODUCTS },
  allclose = { kernel = false, host = COMPOSED, derivative = FLAT },
  attention = { kernel = false, host = "gpu.kernels.attention", fusion = "attention", derivative = D_LAYERS },
  conv = { kernel = false, host = "gpu.kernels.conv", fusion = "call", derivative = D_LAYERS },
  conv2d = { kernel = false, host = "gpu.kernels.conv2d", fusion = "call", derivative = D_LAYERS },
  csr = { kernel = false, host = "gpu.kernels.sparse", method = false },
  dot = { kernel = false, host = "gpu.kernels.dot", derivative = D_PRODUCTS },
  histogram = { kernel = false, host = "gpu.kernels.histogram", fusion = "call", derivative = FLAT },
  layer_norm = { kernel = false, host = "gpu.kernels.layer_norm", fusion = "row", derivative = D_LAYERS },
  rms_norm = { kernel = false, host = "gpu.kernels.rms_norm", fusion = "row", derivative = D_LAYERS },
  softmax = { kernel = false, host = "gpu.kernels.softmax", fusion = "row", derivative = D_LAYERS },
}
