-- The public operations, a row for each. Its name is a function of `gpu`, a method of arrays and tiles, and a call that
-- a kernel may make. The build lists the names for src/module/module.c, so this file is parsed only on first use, and
-- may call nothing of `gpu` while it loads.
--
-- Whatever else a part of gputile must know about each operation, such as a rule for its result's shape or its
-- derivative, is one more field of the row, and may be a function that calls other operations as `formula` does.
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

local ARITHMETIC, ORDER, RANDOM, SHAPE = "gpu.tile.arithmetic", "gpu.tile.order", "gpu.tile.random", "gpu.tile.shape"
local ACCESSES, COMPOSED, REARRANGING = "gpu.arrays.accesses", "gpu.arrays.composed", "gpu.arrays.rearranging"
local REDUCTIONS, SCANS, SORTING = "gpu.arrays.reductions", "gpu.arrays.scans", "gpu.arrays.sorting"
local BITS = "gpu.tile.bits"
local COMPLEX = "gpu.tile.complex"

-- The row of an operation on whole arrays that is written in others, in a file of gpu/library.
---@param file string
---@param method false?
---@return gpu.Operation
local function composed(file, method)
  return { kernel = false, host = "gpu.library." .. file, fusion = "composed", method = method }
end

---@type table<string, gpu.Operation>
return {
  -- Operators, under the names of their metamethods
  __add = { elementwise = 2, formula = function(x, y) return x + y end },
  __sub = { elementwise = 2, formula = function(x, y) return x - y end },
  __mul = { elementwise = 2, formula = function(x, y) return x * y end },
  __div = { elementwise = 2, formula = function(x, y) return x / y end },
  __idiv = { elementwise = 2, formula = function(x, y) return x // y end },
  __mod = { elementwise = 2, formula = function(x, y) return x % y end },
  __pow = { elementwise = 2, formula = function(x, y) return x ^ y end, fusion = "power" },
  __band = { elementwise = 2, formula = function(x, y) return x & y end },
  __bor = { elementwise = 2, formula = function(x, y) return x | y end },
  __bxor = { elementwise = 2, formula = function(x, y) return x ~ y end },
  __shl = { elementwise = 2, formula = function(x, y) return x << y end },
  __shr = { elementwise = 2, formula = function(x, y) return x >> y end },
  __unm = { elementwise = 1, formula = function(x) return -x end },
  __bnot = { elementwise = 1, formula = function(x) return ~x end },

  -- Elementwise primitives
  abs = { elementwise = 1 },
  floor = { elementwise = 1 },
  ceil = { elementwise = 1 },
  round = { elementwise = 1 },
  trunc = { elementwise = 1 },
  sqrt = { elementwise = 1 },
  rsqrt = { elementwise = 1 },
  cbrt = { elementwise = 1 },
  exp = { elementwise = 1 },
  exp2 = { elementwise = 1 },
  expm1 = { elementwise = 1 },
  log = { elementwise = 1 },
  log2 = { elementwise = 1 },
  log10 = { elementwise = 1 },
  log1p = { elementwise = 1 },
  sin = { elementwise = 1 },
  cos = { elementwise = 1 },
  tan = { elementwise = 1 },
  asin = { elementwise = 1 },
  acos = { elementwise = 1 },
  atan = { elementwise = 1 },
  sinh = { elementwise = 1 },
  cosh = { elementwise = 1 },
  tanh = { elementwise = 1 },
  erf = { elementwise = 1 },
  atan2 = { elementwise = 2 },
  minimum = { elementwise = 2 },
  maximum = { elementwise = 2 },
  lt = { elementwise = 2 },
  le = { elementwise = 2 },
  gt = { elementwise = 2 },
  ge = { elementwise = 2 },
  eq = { elementwise = 2 },
  ne = { elementwise = 2 },
  astype = { elementwise = 2 },
  bitcast = { elementwise = 2 },
  fma = { elementwise = 3 },
  where = { elementwise = 3 },

  -- Elementwise, composed of others
  isnan = { elementwise = 1, formula = function(x) return gpu.ne(x, x) end },
  sigmoid = { elementwise = 1, formula = function(x) return 1 / (1 + gpu.exp(-1.0 * x)) end },
  softplus = {
    elementwise = 1,
    -- As log(1 + exp(x)) it would overflow for a large x, and round to 0 for a very negative one.
    formula = function(x)
      x = 1.0 * x
      return gpu.maximum(x, 0) + gpu.log1p(gpu.exp(-gpu.abs(x)))
    end,
  },
  square = { elementwise = 1, formula = function(x) return x * x end },
  reciprocal = { elementwise = 1, formula = function(x) return 1 / x end },
  isfinite = { elementwise = 1, formula = function(x) return gpu.where(gpu.isinf(x), false, gpu.eq(x, x)) end },
  relu = { elementwise = 1, formula = function(x) return gpu.maximum(x, 0) end },
  silu = { elementwise = 1, formula = function(x) return x * gpu.sigmoid(x) end },
  gelu = { elementwise = 1, formula = function(x) return 0.5 * x * (1 + gpu.erf(x * 0.5 ^ 0.5)) end },
  -- These five square no large number, and take no logarithm near 1.
  asinh = {
    elementwise = 1,
    formula = function(x)
      local a = gpu.abs(1.0 * x)
      local is_large = gpu.gt(a, 1)
      local small = gpu.where(is_large, 1 / a, a)
      local root = gpu.sqrt(1 + small * small)
      local rest = gpu.log1p(gpu.where(is_large, root, a + a * a / (1 + root)))
      return gpu.sign(1.0 * x) * (gpu.log(gpu.maximum(a, 1)) + rest)
    end,
  },
  acosh = {
    elementwise = 1,
    formula = function(x)
      x = 1.0 * x
      return gpu.log(x) + gpu.log1p(gpu.sqrt(gpu.where(gpu.isinf(x), 1, (x - 1) / x) * (1 + 1 / x)))
    end,
  },
  atanh = { elementwise = 1, formula = function(x) return 0.5 * (gpu.log1p(1.0 * x) - gpu.log1p(-1.0 * x)) end },
  hypot = {
    elementwise = 2,
    formula = function(x, y)
      x, y = gpu.abs(1.0 * x), gpu.abs(1.0 * y)
      local long = gpu.maximum(x, y)
      local ratio = gpu.where(gpu.eq(long, 0), 0, gpu.minimum(x, y) / long)
      return gpu.where(gpu.isinf(x), x, gpu.where(gpu.isinf(y), y, long * gpu.sqrt(1 + ratio * ratio)))
    end,
  },
  logaddexp = {
    elementwise = 2,
    formula = function(x, y)
      x, y = 1.0 * x, 1.0 * y
      return gpu.maximum(x, y) + gpu.log1p(gpu.exp(gpu.where(gpu.eq(x, y), 0, -gpu.abs(x - y))))
    end,
  },
  signbit = { elementwise = 1, kernel = BITS },
  copysign = { elementwise = 2, kernel = BITS },
  nextafter = { elementwise = 2, kernel = BITS },
  logical_not = { elementwise = 1, kernel = BITS },
  logical_and = { elementwise = 2, kernel = BITS },
  logical_or = { elementwise = 2, kernel = BITS },
  logical_xor = { elementwise = 2, kernel = BITS },
  complex = { elementwise = 2, kernel = COMPLEX },
  real = { elementwise = 1, kernel = COMPLEX },
  imag = { elementwise = 1, kernel = COMPLEX },
  conj = { elementwise = 1, kernel = COMPLEX },
  angle = { elementwise = 1, kernel = COMPLEX },
  sign = { elementwise = 1, kernel = ARITHMETIC },
  isinf = { elementwise = 1, kernel = ARITHMETIC },
  clamp = { elementwise = 3, kernel = ARITHMETIC },
  random = { elementwise = 2, kernel = RANDOM, method = false },
  random_normal = { elementwise = 2, kernel = RANDOM, method = false },
  map = { kernel = false, host = COMPOSED, method = false },

  -- Along an axis
  sum = { host = REDUCTIONS, fusion = "reduction" },
  prod = { host = REDUCTIONS, fusion = "reduction" },
  min = { host = REDUCTIONS, fusion = "reduction" },
  max = { host = REDUCTIONS, fusion = "reduction" },
  any = { host = REDUCTIONS, fusion = "reduction" },
  all = { host = REDUCTIONS, fusion = "reduction" },
  reduce = { host = REDUCTIONS },
  mean = { kernel = ARITHMETIC, host = REDUCTIONS, fusion = "reduction" },
  argmin = { kernel = ORDER, host = REDUCTIONS, fusion = "reduction" },
  argmax = { kernel = ORDER, host = REDUCTIONS, fusion = "reduction" },
  cumsum = { host = SCANS, fusion = "call" },
  cumprod = { host = SCANS, fusion = "call" },
  scan = { host = SCANS },
  sort = { kernel = ORDER, host = SORTING, fusion = "call" },
  topk = { kernel = ORDER, host = SORTING, fusion = "call" },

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
  take = { kernel = SHAPE, host = REARRANGING, fusion = "take" },
  take_along = { host = REARRANGING, fusion = "take" },
  cat = { kernel = SHAPE, host = REARRANGING, method = false, fusion = "cat" },

  -- Memory
  load = { host = ACCESSES },
  load_at = { host = ACCESSES },
  store = { host = ACCESSES },
  store_at = { host = ACCESSES },
  inside = { host = ACCESSES },
  gather = { host = ACCESSES, fusion = "gather" },
  scatter = { host = ACCESSES, fusion = "scatter" },
  sample = { kernel = ARITHMETIC, host = ACCESSES, fusion = "call" },
  atomic_add = { host = ACCESSES },
  atomic_min = { host = ACCESSES },
  atomic_max = { host = ACCESSES },
  atomic_and = { host = ACCESSES },
  atomic_or = { host = ACCESSES },
  atomic_xor = { host = ACCESSES },
  atomic_exchange = { host = ACCESSES },
  atomic_cas = { host = ACCESSES },
  atomic_load = { host = ACCESSES },
  atomic_store = { host = ACCESSES },
  copy = { kernel = false, fusion = "copy" },
  fill = { kernel = false, fusion = "copy" },
  clone = { kernel = false, fusion = "copy" },
  to = { kernel = false },
  totable = { kernel = false },
  tobytes = { kernel = false },
  free = { kernel = false },
  keep = { kernel = false },

  -- New tiles and arrays
  zeros = { method = false },
  ones = { method = false },
  full = { method = false },
  arange = { host = "gpu.arrays.sequences", method = false },

  -- The array library
  var = composed "statistics",
  std = composed "statistics",
  count_nonzero = composed "statistics",
  logsumexp = composed "statistics",
  median = composed "statistics",
  quantile = composed "statistics",
  diff = composed "statistics",
  nonzero = composed "masks",
  argsort = composed "searching",
  searchsorted = composed "searching",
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
  multinomial = composed "drawing",
  log_softmax = composed "layers",
  cross_entropy = composed "layers",
  max_pool = composed "layers",
  avg_pool = composed "layers",
  resize = { kernel = false, host = "gpu.library.layers", fusion = "call" },

  -- Grids and loops
  bid = { host = false, method = false },
  num_blocks = { host = false, method = false },
  tiles = { kernel = SHAPE },
  cdiv = { method = false },
  constant = { host = "gpu.operations.numbers", method = false },
  unroll = { host = "gpu.operations.numbers", method = false },

  -- Matrix products, and the kernel library
  mma = { host = COMPOSED, fusion = "call" },
  matmul = { host = "gpu.kernels.matmul", fusion = "product" },
  allclose = { kernel = false, host = COMPOSED },
  attention = { kernel = false, host = "gpu.kernels.attention", fusion = "attention" },
  conv = { kernel = false, host = "gpu.kernels.conv", fusion = "call" },
  conv2d = { kernel = false, host = "gpu.kernels.conv2d", fusion = "call" },
  csr = { kernel = false, host = "gpu.kernels.sparse", method = false },
  dot = { kernel = false, host = "gpu.kernels.dot" },
  histogram = { kernel = false, host = "gpu.kernels.histogram", fusion = "call" },
  layer_norm = { kernel = false, host = "gpu.kernels.layer_norm", fusion = "row" },
  rms_norm = { kernel = false, host = "gpu.kernels.rms_norm", fusion = "row" },
  softmax = { kernel = false, host = "gpu.kernels.softmax", fusion = "row" },
}
