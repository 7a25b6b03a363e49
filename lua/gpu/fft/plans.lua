-- The trips that transform lines of one length, with their tables. The plans that were used lately are kept.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local gpu = require "gpu"
local lists = require "gpu.fusion.lists"
local operands = require "gpu.arrays.operands"
local radices = require "gpu.fft.radices"
local remembering = require "gpu.fusion.remembering"
local run_trip = require "gpu.fft.kernel"
local tables = require "gpu.fft.tables"

local plans = {}

local MOST_BYTES, PLAN_BYTES = 64 << 20, 1 << 18 -- of the tables that are kept; and what a plan counts for besides
local REGISTER_BYTES = 128 << 10 -- half of a multiprocessor's

-- All that a plan depends on.
---@class fft.Problem
---@field device string
---@field dtype "f32"|"f64"
---@field kind "complex"|"real"|"hermitian" the input; a Hermitian one is its first half, and has a real result
---@field n integer
---@field count integer of transforms, rounded up to a power of two; 0 if that makes no difference
---@field index "i32"|"i64" holds any position and any line's number
---@field has_inner boolean
---@field reads_across boolean the next line is nearer in the input than a line's next element

---@class fft.Pass
---@field radix integer
---@field across boolean
---@field roots gpu.Array?

-- What a kernel takes. Tables say by their presence that a step is wanted.
---@class fft.Trip
---@field dtype string
---@field index string
---@field has_inner boolean
---@field lines integer in a block
---@field warps integer?
---@field passes fft.Pass[]
---@field size integer the length of the array that it writes, unless that is the result
---@field columns integer? the lines that one transform makes, if several
---@field done integer? the product of the earlier trips' lengths, if there are any
---@field roots gpu.Array? the twiddles that follow from that, as a factor for each tile
---@field lane_roots gpu.Array? and one for each lane
---@field n integer? the length of the complex transform, for the next three
---@field tangle gpu.Array? the input is Hermitian, and the result's pairs of real numbers come as complex ones
---@field mirrors boolean? the input is Hermitian, and is extended
---@field untangle_first gpu.Array? the input is the transform of pairs of real numbers
---@field untangle gpu.Array? the result is
---@field chirp_before gpu.Array?
---@field spectrum gpu.Array?
---@field passes_back fft.Pass[]?
---@field chirp_after gpu.Array?

---@class fft.Plan
---@field [integer] fft.Trip
---@field problem fft.Problem
---@field kernel gpu.Kernel its own, so that variants end with it
---@field halves boolean the real side is taken as pairs
---@field weight integer
---@field has_run boolean?

---@param plan fft.Plan
---@param roots gpu.Array
---@return gpu.Array
local function placed(plan, roots)
  plan.weight = plan.weight + roots.size * core.element_bytes[roots.dtype]
  return plan.problem.device == "cpu" and roots or roots:to(plan.problem.device)
end

---@param plan fft.Plan
---@param list integer[] the radices
---@param across boolean
---@param last_across boolean
---@return fft.Pass[]
local function passes_of(plan, list, across, last_across)
  local passes, done = {}, 1
  for k, radix in ipairs(list) do
    passes[k] = { radix = radix, across = across }
    if k > 1 then passes[k].roots = placed(plan, tables.twiddles(plan.problem.dtype, done * radix, radix, done)) end
    done = done * radix
  end
  if #passes > 1 then passes[#passes].across = last_across end
  return passes
end

---@param plan fft.Plan
---@param block fft.Block
---@param size integer
---@param done integer
---@return fft.Trip
local function add_trip(plan, block, size, done)
  local problem, length, radix = plan.problem, block.length, block.radices[1]
  local trip = { dtype = problem.dtype, index = problem.index, has_inner = problem.has_inner, size = size }
  trip.lines, trip.warps, trip.columns = block.lines, block.warps, size > length and size // length or nil
  local is_cpu = problem.device == "cpu"
  local across = is_cpu or size > length or problem.reads_across
  trip.passes = passes_of(plan, block.radices, across, is_cpu or done > 1 or problem.has_inner)
  if done > 1 then
    trip.done, trip.roots = done, placed(plan, tables.twiddles(problem.dtype, done * radix, radix, done))
    if length > radix then
      trip.lane_roots = placed(plan, tables.powers(problem.dtype, done * length, length // radix, done))
    end
  end
  plan[#plan + 1] = trip
  return trip
end

---@param plan fft.Plan
---@param n integer
---@return fft.Block[]
local function add_trips(plan, n)
  local problem, done = plan.problem, 1
  local blocks
  if problem.device == "cpu" then
    blocks = radices.for_cpu(n, problem.count)
  else
    local bytes, shared =
      2 * core.element_bytes[problem.dtype], operands.devices[problem.device].capabilities.shared_memory
    local limits = { bytes = bytes, elements = math.min(REGISTER_BYTES, covering(shared + 1) // 2) // bytes }
    blocks = radices.for_gpu(n, problem.reads_across, problem.has_inner, limits)
  end
  for _, block in ipairs(blocks) do
    add_trip(plan, block, n, done)
    done = done * block.length
  end
  return blocks
end

-- Bluestein's algorithm: between two chirps, a transform is a convolution, which may have any length from 2 n - 1 on.
---@param plan fft.Plan
---@param n integer
local function add_convolution(plan, n)
  local size, problem = covering(2 * n - 1), plan.problem
  local blocks = add_trips(plan, size)
  local middle, done = plan[#plan], blocks[#blocks].length
  middle.spectrum = placed(plan, tables.chirp_spectrum(problem.dtype, n, size))
  local across = middle.passes[#middle.passes].across
  local backwards = lists.reverse { table.unpack(blocks[#blocks].radices) }
  middle.passes_back = passes_of(plan, backwards, across, problem.has_inner)
  for k = #blocks - 1, 1, -1 do
    add_trip(plan, blocks[k], size, done)
    done = done * blocks[k].length
  end
  plan[1].chirp_before = placed(plan, tables.chirp(problem.dtype, n))
  plan[#plan].chirp_after = plan[1].chirp_before
end

local UNTANGLING = { radices = { 1 }, length = 1, lines = 512, warps = 4 }

---@param problem fft.Problem
---@return fft.Plan
local function new_plan(problem)
  local halves = problem.kind ~= "complex" and problem.n % 2 == 0
  local n = halves and problem.n // 2 or problem.n
  local plan = { problem = problem, halves = halves, weight = PLAN_BYTES }
  plan.kernel = gpu.kernel(run_trip, { name = "fft" })
  local add = radices.suffice(n) and add_trips or add_convolution
  add(plan, n)
  local roots = halves and placed(plan, tables.twiddles(problem.dtype, 2 * n, 2, n + 1)) or nil
  if problem.kind == "hermitian" then
    plan[1].n, plan[1].tangle, plan[1].mirrors = n, roots, not halves
  elseif halves and #plan == 1 and not plan[1].spectrum then
    plan[1].untangle = roots
  elseif halves then
    plan[#plan].size = n
    local trip = add_trip(plan, UNTANGLING, n + 1, 1)
    trip.n, trip.untangle_first = n, roots
  end
  return plan
end

local kept = remembering(MOST_BYTES)

---@param problem fft.Problem
---@return fft.Plan
function plans.find(problem)
  local p = problem
  local key = ("%s %s %s %d %d %s %s %s"):format(
    p.device,
    p.dtype,
    p.kind,
    p.n,
    p.count,
    p.index,
    p.has_inner,
    p.reads_across
  )
  return kept:get(key) or kept:put(key, core.uncaptured(new_plan, problem))
end

return plans
