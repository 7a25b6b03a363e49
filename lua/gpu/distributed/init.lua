-- gpu.distributed: checks the arguments of collectives, and gives core.collective the row-major arrays, in the few
-- dtypes, that MPI and NCCL take.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local trees = require "gpu.arrays.trees"

local fail, show_shape = trees.fail, operands.show_shape

---@class gpu.distributed.Group
---@field rank integer of this process, from 1
---@field size integer the count of processes
---@field local_rank integer among those on this machine
local Group = { __name = "gpu.group" }
Group.__index = Group

local group ---@type gpu.distributed.Group
local turn ---@type gpu.Array see core.collective

-- What is reduced in place of a dtype. Open MPI's sums of narrow integers saturate, and it has no narrow floats.
local WIDER = { bool = "i32", i8 = "i32", i16 = "i32", u8 = "u32", u16 = "u32", f8e4m3 = "f32", f8e5m2 = "f32" }
local WIDER_ON_CPU = setmetatable({ f16 = "f32", bf16 = "f32" }, { __index = WIDER })
local PARTS = core.part_dtypes

-- ---- Arguments

local function check_self(self, name)
  if self ~= group then fail(name, "it is a method: write group:%s(...), with a colon", name) end
end

local function check_array(name, a)
  if not core.is_array(a) then fail(name, "it takes an array, not %s", core.show(a)) end
  return a
end

---@return integer
local function check_rank(name, what, rank)
  local whole = type(rank) == "number" and math.tointeger(rank)
  if whole and whole >= 1 and whole <= group.size then return whole end
  return fail(name, "%s must be a rank from 1 to %d, not %s", what, group.size, core.show(rank))
end

local function check_reduction(name, op, dtype)
  if not (op == "sum" or op == "mean" or op == "prod" or op == "min" or op == "max") then
    fail(name, 'the operation is "sum", "mean", "prod", "min" or "max", not %s', core.show(op))
  elseif PARTS[dtype] and op ~= "sum" and op ~= "mean" then
    fail(name, 'complex numbers take only "sum" and "mean"')
  elseif dtype == "bool" and op ~= "min" and op ~= "max" then
    fail(name, 'bool takes only "min" and "max": to count, convert it with astype')
  elseif op == "mean" and not (operands.is_float(dtype) or PARTS[dtype]) then
    fail(name, "the mean of %s would drop fractions: convert it with astype", dtype)
  end
end

-- ---- Moving

local function is_row_major(a)
  local stride, shape, strides = 1, a.shape, a.strides
  for axis = #shape, 1, -1 do
    if shape[axis] > 1 and strides[axis] ~= stride then return false end
    stride = stride * shape[axis]
  end
  return true
end

local function like(a, shape, dtype) return gpu.empty(shape, { dtype = dtype or a.dtype, device = a.device }) end

-- The copies end with the call, and the runtime frees them after the collective.
---@param kind string
---@param target gpu.Array
---@param source gpu.Array? nil in place
---@param op string?
---@param to integer?
---@param from integer?
local function move(kind, target, source, op, to, from)
  if group.size == 1 then return source and from ~= 0 and target:copy(source) end
  local packed_target <close> = not is_row_major(target) and target:clone() or nil
  local packed_source <close> = source
      and (not is_row_major(source) or core.overlap(source, false, target))
      and source:clone()
    or nil
  core.collective(
    packed_target or target,
    turn,
    packed_source or source or false,
    kind,
    op or "sum",
    to or 0,
    from or 0
  )
  if packed_target then target:copy(packed_target) end
end

---@param kind string
---@param target gpu.Array
---@param source gpu.Array? nil in place
---@param op string
local function reduce(kind, target, source, op)
  if group.size == 1 then return move(kind, target, source) end
  local x, dtype = source or target, target.dtype
  local wider = (x.device == "cpu" and WIDER_ON_CPU or WIDER)[dtype]
  if PARTS[dtype] then
    local parts <close> = gpu.stack({ x:real(), x:imag() }, x.ndim + 1)
    local sums <close> = source and like(parts, table.move({ 2 }, 1, 1, x.ndim + 1, target.shape))
    reduce(kind, sums or parts, sums and parts, op)
    local sides = (sums or parts):moveaxis(-1, 1)
    gpu.complex(sides:slice(1, 1, 1):squeeze(1), sides:slice(1, 2, 2):squeeze(1), { out = target })
  elseif wider then
    local wide <close> = x:astype(wider)
    local reduced <close> = source and like(target, target.shape, wider)
    reduce(kind, reduced or wide, reduced and wide, op)
    gpu.astype(reduced or wide, dtype, { out = target })
  elseif op == "mean" then
    -- First, so that the division joins the kernel that makes the array, and nothing waits for the collective.
    local share <close> = source and source / group.size
    if not source then target:copy(target / group.size) end
    move(kind, target, share, "sum")
  elseif (op == "min" or op == "max") and operands.is_float(dtype) then
    -- Neither library lets NaN win.
    local nans <close> = x:isnan()
    local any <close> = source and like(nans, target.shape)
    reduce(kind, any or nans, any and nans, "max")
    move(kind, target, source, op)
    gpu.where(any or nans, 0 / 0, target, { out = target })
  else
    move(kind, target, source, op)
  end
end

-- ---- The collectives

---@generic T: gpu.Array|table
---@param arrays T
---@param op string?
---@return T
function Group:all_reduce(arrays, op)
  check_self(self, "all_reduce")
  local leaves = trees.leaves("all_reduce", arrays)
  for _, leaf in ipairs(leaves) do
    check_reduction("all_reduce", op or "sum", leaf.array.dtype)
  end
  for _, leaf in ipairs(leaves) do
    reduce("all_reduce", leaf.array, nil, op or "sum")
  end
  return arrays
end

---@generic T: gpu.Array|table
---@param arrays T
---@param root integer?
---@return T
function Group:broadcast(arrays, root)
  check_self(self, "broadcast")
  root = check_rank("broadcast", "the root", root or 1)
  for _, leaf in ipairs(trees.leaves("broadcast", arrays)) do
    move("broadcast", leaf.array, nil, nil, nil, root)
  end
  return arrays
end

---@param a gpu.Array
---@return gpu.Array
function Group:all_gather(a)
  check_self(self, "all_gather")
  local shape = check_array("all_gather", a).shape
  shape[1] = (shape[1] or 1) * self.size
  local whole = like(a, shape)
  move("all_gather", whole, a)
  return whole
end

---@param a gpu.Array
---@param op string?
---@return gpu.Array
function Group:reduce_scatter(a, op)
  check_self(self, "reduce_scatter")
  local shape = check_array("reduce_scatter", a).shape
  check_reduction("reduce_scatter", op or "sum", a.dtype)
  if not shape[1] or shape[1] % self.size ~= 0 then
    fail("reduce_scatter", "%d ranks cannot share the first axis of %s evenly: pad it", self.size, show_shape(shape))
  end
  shape[1] = shape[1] // self.size
  local part = like(a, shape)
  reduce("reduce_scatter", part, a, op or "sum")
  return part
end

---@param out gpu.Array
---@param to integer?
---@param into gpu.Array
---@param from integer?
---@return gpu.Array into
function Group:exchange(out, to, into, from)
  check_self(self, "exchange")
  if check_array("exchange", out).device ~= check_array("exchange", into).device then
    fail("exchange", "the arrays are on %s and %s: move one with a:to", out.device, into.device)
  end
  to, from = to and check_rank("exchange", "to", to) or 0, from and check_rank("exchange", "from", from) or 0
  if
    self.size == 1
    and (to ~= from or to == 1 and out.dtype .. show_shape(out.shape) ~= into.dtype .. show_shape(into.shape))
  then
    fail("exchange", "a lone rank must receive just what it sends, into an array of that dtype and shape")
  end
  move("exchange", into, out, nil, to, from)
  return into
end

local function unchanged(a) return a end

-- A new array, since the gradient that comes in may be shared.
local function mean_of_ranks(gradient)
  local mean = gradient / group.size
  reduce("all_reduce", mean, nil, "sum")
  return mean
end

local replicated = gpu.differentiable(unchanged, mean_of_ranks)

---@param a gpu.Array
---@return gpu.Array
function Group:replicated(a)
  check_self(self, "replicated")
  check_array("replicated", a)
  return self.size > 1 and replicated(a) or a
end

function Group:barrier()
  check_self(self, "barrier")
  if not core.capturing() then gpu.sync() end
  if self.size > 1 then core.unrecorded(move, "barrier", turn) end
end

-- Every call gives the same group.
---@return gpu.distributed.Group
local function join()
  if not group then
    local rank, size, local_rank = core.join()
    group = setmetatable({ rank = rank, size = size, local_rank = local_rank }, Group)
    turn = core.uncaptured(gpu.zeros, 1, { dtype = "u8", device = "cpu" })
  end
  return group
end

return { join = join }
