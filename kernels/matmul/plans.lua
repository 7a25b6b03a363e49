-- Describes a matrix product, and has the planner for its device choose the tiles.
local bundles = require "gpu.bundles"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local plans = {}
local cdiv = gpu.cdiv

local KEPT = 512
local VECTOR, SECTOR = 16, 32 -- bytes
local LARGE = 256 -- a result with sides so long repays a copy of an operand

-- How the products of a dtype are summed.
---@class gpu.Summing
---@field dtype string in which the operands meet
---@field sums string the accumulator's
---@field result string
---@field longest number the most terms that one accumulator takes: integers would then overflow, and floats drift
---@field is_float boolean

---@type table<string, gpu.Summing>
plans.summings = {}
for dtypes, row in pairs {
  ["bool i8 u8"] = { "i32", "i64", 1 << 15 },
  ["i16 u16 i32 u32 i64"] = { "i64", "i64", math.huge },
  u64 = { "u64", "u64", math.huge },
  ["f8e4m3 f8e5m2 bf16"] = { "f32", "bf16", 1 << 16 },
  f16 = { "f32", "f16", 1 << 16 },
  f32 = { "f32", "f32", 1 << 13 },
  f64 = { "f64", "f64", math.huge },
} do
  for dtype in dtypes:gmatch "%S+" do
    plans.summings[dtype] =
      { dtype = dtype, sums = row[1], result = row[2], longest = row[3], is_float = operands.is_float(dtype) }
  end
end

-- All that a plan depends on.
---@class gpu.Product
---@field dtype string of the operands; "i64" for integers that are summed in it
---@field tf32 boolean
---@field m integer
---@field n integer
---@field k integer
---@field batch integer
---@field a_along_k boolean whether a's memory runs along K
---@field b_along_k boolean
---@field a_pitch integer the bytes from one of a's rows in memory to the next, modulo 128; 1 if it has no such rows
---@field b_pitch integer
---@field in_runs boolean? the sum is so long that it is taken in runs
---@field paired boolean? each block multiplies its rows of a by two right operands
---@field spare_sums integer the accumulators that it needs beside the first

---@class gpu.MatmulPlan
---@field rows integer
---@field columns integer
---@field depth integer
---@field split_k integer among how many jobs K is divided, whose sums a second launch adds
---@field split integer? among how many blocks of a cluster it is divided
---@field transposed boolean? the tile is one of the transposed result, so its rows come from b
---@field dots boolean? the tile is transposed and has one column, and is worked out with no mma
---@field cluster integer[]? of blocks that share their loads
---@field warps integer?
---@field stages integer?
---@field one_step boolean? the depth covers K, so there is no loop, and a CPU multiplies straight into the result
---@field overlap boolean? the last tile each way moves back, to end where the result does

-- A table that forgets what has not been put in it for long. Planning takes longer than a small product does.
---@return table<string, any> recent, fun(key: string, make: function, ...: any): any recall for what `recent` lacks
function plans.memory()
  local recent, older, count = {}, {}, 0
  return recent,
    function(key, make, ...)
      local value = older[key] or make(...)
      if count == KEPT then
        older, count = {}, 0
        for old_key, old in pairs(recent) do
          older[old_key], recent[old_key] = old, nil
        end
      end
      recent[key], count = value, count + 1
      return value
    end
end

-- Says how to copy an operand that is not of the dtype, or would be slow where it lies.
---@param x gpu.Array
---@param dtype string
---@param k_axis integer counted back from the last, which is 0
---@param shortest integer of the result's sides
---@return (fun(like: gpu.Array): gpu.Array)? room makes an array for the copy; nil if there is no need
function plans.room_for(x, dtype, k_axis, shortest)
  local large = shortest >= LARGE and x.device ~= "cpu"
  local shape, strides, bytes = x.shape, x.strides, core.element_bytes[dtype]
  local last = #shape
  local inner = strides[last - 1] == 1 and strides[last] ~= 1 and last - 1 or last
  if large and bytes == 1 then inner = last - k_axis end -- the tensor cores cannot transpose bytes
  local fit = strides[inner] == 1
  for axis = 1, last do
    fit = fit and (axis == inner or shape[axis] == 1 or strides[axis] * bytes % VECTOR == 0)
  end
  if x.dtype == dtype and (fit or not large) then return nil end
  local length = shape[inner]
  shape[last - 1], shape[last] = shape[2 * last - 1 - inner], cdiv(length * bytes, SECTOR) * SECTOR // bytes
  return function(like)
    local room = gpu.empty(shape, { dtype = dtype, device = like.device }):slice(last, 1, length)
    return inner == last and room or room:transpose()
  end
end

---@param room (fun(like: gpu.Array): gpu.Array)?
---@param x gpu.Array
---@return gpu.Array
function plans.fitted(room, x)
  if not room then return x end
  local copy = room(x)
  copy:copy(x)
  return copy
end

-- Gives a gpu.Product's `along_k` and `pitch` for an operand.
---@param x gpu.Array
---@param k_axis integer counted back from the last, which is 0
---@return boolean, integer
local function memory_of(x, k_axis)
  local strides = x.strides
  local k, other = strides[#strides - k_axis], strides[#strides - 1 + k_axis]
  local pitch = k == 1 and other or other == 1 and k
  return k == 1, pitch and pitch * core.element_bytes[x.dtype] % 128 or 1
end

-- Only the operands' layouts count.
---@param a gpu.Array
---@param b gpu.Array
---@param tf32 boolean
---@param batch integer
---@param paired boolean?
---@return gpu.Product
function plans.describe(a, b, tf32, batch, paired)
  local summing, left, right = plans.summings[b.dtype], a.shape, b.shape
  local dtype, k = summing.sums == "i64" and "i64" or b.dtype, left[#left]
  local in_runs = k > summing.longest
  local a_along_k, a_pitch = memory_of(a, 0)
  local b_along_k, b_pitch = memory_of(b, 1)
  -- Each of these doubles the accumulators, and a total of integers is twice as wide.
  local spare_sums = (dtype:find "f8" and 1 or 0) + (paired and 1 or 0)
  if in_runs then spare_sums = spare_sums + (summing.is_float and 1 or 2) end
  -- stylua: ignore
  return {
    dtype = dtype, tf32 = tf32, m = left[#left - 1], n = right[#right], k = k, batch = batch,
    a_along_k = a_along_k, a_pitch = a_pitch, b_along_k = b_along_k, b_pitch = b_pitch,
    in_runs = in_runs, paired = paired, spare_sums = spare_sums,
  }
end

---@param device gpu.Device
---@param product gpu.Product
---@return boolean?
local function has_wgmma(device, product)
  local dtype = product.dtype
  local is_narrow = core.element_bytes[dtype] <= 2 and dtype ~= "bool"
  return device.capabilities.wgmma and (is_narrow or dtype == "f32" and product.tf32)
end

---@param product gpu.Product
---@param device gpu.Device
---@return gpu.MatmulPlan
function plans.choose(product, device)
  if device.id == "cpu" then return require "gpu.kernels.matmul.cpu"(product, device.multiprocessors) end
  return require "gpu.kernels.matmul.dots"(product, device.multiprocessors)
    or has_wgmma(device, product) and require "gpu.kernels.matmul.wgmma"(product, device.multiprocessors)
    or require "gpu.kernels.matmul.without_wgmma"(product, device)
end

-- With a bundle, one that it has kernels for. So on a GPU, a plan must be right for any sizes with more than one row,
-- or else for any with one.
---@param product gpu.Product
---@param id string the device's
---@return gpu.Product
local function bundled_like(product, id)
  local traits = { product.m == 1, product.batch == 1, product.a_pitch % 16 == 0, product.b_pitch % 16 == 0 }
  return bundles.nearest(id, "matmul", product, { "m", "n", "k", "batch" }, traits, { "a_pitch", "b_pitch" })
end

-- The plan, with all else that its kernel must know.
---@param product gpu.Product
---@param id string the device's
---@param in_parts boolean whether a second launch may end the sum
---@return gpu.MatmulLaunch
function plans.launch_for(product, id, in_parts)
  local summing = plans.summings[product.dtype]
  local plan = plans.choose(bundled_like(product, id), operands.devices[id]) --[[@as gpu.MatmulLaunch]]
  plan.sums, plan.tf32, plan.a_along_k = summing.sums, product.tf32, product.a_along_k
  plan.of_bytes = core.element_bytes[product.dtype] == 1
  plan.steps = in_parts and plan.split_k > 1 and cdiv(cdiv(product.k, plan.depth), plan.split_k) or nil
  if (plan.steps and plan.steps * plan.depth or product.k) > summing.longest then
    -- Runs of about the root of a long sum's length keep both levels of it short.
    local terms = summing.is_float and math.max(summing.longest // 8, math.floor(math.sqrt(product.k)))
    plan.run = math.max((terms or summing.longest) // plan.depth, 1) --[[@as integer]]
  end
  return plan
end

return plans
