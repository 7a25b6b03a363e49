-- The kernel of matrix products, by any plan, and with what gpu.fuse joins to them.
local core = require "gpu.core"
local gpu = require "gpu"

local kernel = {}

local cdiv = gpu.cdiv
local PART_TILE = 512 -- a vector for each thread of four warps

-- All that a launch needs beside its arrays.
---@class gpu.MatmulLaunch : gpu.MatmulPlan
---@field sums string the accumulator's dtype
---@field tf32 boolean
---@field a_along_k boolean
---@field of_bytes boolean the operands' elements are single bytes
---@field steps integer? in each part of a split-K that a second launch ends
---@field run integer? the accumulator starts anew after this many steps, and those sums are added up

-- What a fused kernel does beside multiplying. Both are methods.
---@class gpu.MatmulFusion
---@field row function? for `dots`: gives the sums, from a's one row, the depth, and a function that works them out
--- from a function that gives the left operand's tile at each step
---@field finish function? from the results, the sums and a function that loads an array there, gives the results' tiles

-- The first row or column of a tile. TMA takes several times as long over what lies outside an array. So the last tile
-- may move back by a multiple of `unit`, to overlap the one before, which gets the same bits there.
local function first_of(index, side, extent, unit)
  local before = (index - 1) * side
  return (unit and math.min(before, cdiv(math.max(extent - side, 0), unit) * unit) or before) + 1
end

-- The elements that make whole vectors, in the operands and in any likely result. As a field of the plan, the number
-- would be known only at run time, and prove no alignment.
local function vector_of(plan) return plan.of_bytes and 16 or 8 end

local function each(count, f)
  local list = {}
  for n = 1, count do
    list[n] = f(n)
  end
  return list
end

-- One row times `count` tiles of columns that lie along K. Each thread adds up its own vectors, and they meet once, at
-- the end. A second tile that `row_step` gives is added up too.
local function dot_products(plan, count, steps, row_step, right)
  local lanes = plan.depth // vector_of(plan)
  local function by_lane(terms) return terms:reshape({ #terms, lanes, vector_of(plan) }):sum(3, { keep = false }) end
  local sums = each(count, function() return gpu.zeros({ plan.rows, lanes }, plan.sums) end)
  local beside = gpu.zeros({ 1, lanes }, plan.sums)
  for step = 1, steps do
    local x, other = row_step(step)
    for n = 1, count do
      sums[n] = sums[n] + by_lane(right(n, step):astype(plan.sums) * x:astype(plan.sums))
    end
    if other then beside = beside + by_lane(other:unsqueeze(1)) end
  end
  return each(count, function(n) return sums[n]:sum(2) end), beside:sum()
end

-- Tile {i, j} of a times each of `bs`, from step `first` to `last` along K. A transposed plan swaps every pair of axes.
local function multiply(a, bs, cs, plan, i, j, first, last, fusion)
  local function pair(x, y)
    if plan.transposed then return y, x end
    return x, y
  end
  local function facing(x) return plan.transposed and x:transpose() or x end
  local TM, TN = pair(plan.rows, plan.columns)
  local top = first_of(i, TM, #a, plan.overlap and (plan.a_along_k and 1 or vector_of(plan)))
  local left = first_of(j, TN, bs[1].shape[2], plan.overlap and vector_of(plan))
  local function load(x, row, column, height, width)
    return facing(x):load_at({ pair(row, column) }, { pair(height, width) })
  end

  local function right(n, step) return load(bs[n], (step - 1) * plan.depth + 1, left, plan.depth, TN) end
  local function sum(from, to)
    local sums = each(#bs, function() return gpu.zeros({ plan.rows, plan.columns }, plan.sums) end)
    local function step(k)
      local x = load(a, top, (k - 1) * plan.depth + 1, TM, plan.depth)
      for n = 1, #bs do
        local p, q = pair(plan.sums == "i64" and x:astype "i64" or x, right(n, k))
        sums[n] = gpu.mma(p, q, sums[n], { tf32 = plan.tf32 })
      end
    end
    if plan.one_step then
      step(1)
    else
      for k = from, to do
        step(k)
      end
    end
    return sums
  end

  local sums
  if plan.dots then
    local function by(row_step) return dot_products(plan, #bs, last, row_step, right) end
    sums = fusion.row and fusion:row(a[1], plan.depth, by)
      or by(function(step) return a[1]:load(step, plan.depth, { pad = 0 }) end)
  elseif plan.run then
    sums = each(#bs, function() return 0 end)
    for step = first, last, plan.run do
      for n, part in ipairs(sum(step, math.min(step + plan.run - 1, last))) do
        sums[n] = sums[n] + part
      end
    end
  else
    sums = sum(first, last)
  end
  local function load_beside(x, repeats_down, repeats_across)
    local row, height, column, width = top, TM, left, TN
    if repeats_down then
      row, height = 1, 1
    end
    if repeats_across then
      column, width = 1, 1
    end
    return load(x, row, column, height, width)
  end
  for n, tile in ipairs(fusion.finish and fusion:finish(cs, sums, load_beside) or sums) do
    facing(cs[n]):store_at({ pair(top, left) }, gpu.broadcast(tile, { plan.rows, plan.columns }))
  end
end

-- The block's place down the result and across it.
local function place(plan)
  if plan.transposed then return gpu.bid(2), gpu.bid(1) end
  return gpu.bid(1), gpu.bid(2)
end

-- The grid's third axis counts through the batch, or with `steps` through the parts of K, for each of which the first
-- axis of `c` has an entry.
local plain = gpu.kernel(function(a, b, c, plan)
  local batch = gpu.bid(3) - 1
  local first, last = 1, cdiv(a.shape[a.ndim], plan.depth)
  if plan.steps then
    first, last = batch * plan.steps + 1, math.min((batch + 1) * plan.steps, last)
  end
  for _ in gpu.unroll(3, c.ndim) do
    local at = (c.ndim == 3 and batch or batch % #c) + 1
    if a.ndim == c.ndim then a = a[math.min(at, #a)] end
    if b.ndim == c.ndim then b = b[math.min(at, #b)] end
    batch, c = batch // #c, c[at]
  end
  local i, j = place(plan)
  multiply(a, { b }, { c }, plan, i, j, first, last, {})
end, { name = "matmul" })

-- Without a `finish`, the tiles of each product follow those of the one before across the grid.
local fused = gpu.kernel(function(a, bs, cs, plan, fusion)
  local i, j = place(plan)
  local steps = cdiv(a.shape[2], plan.depth)
  if fusion.finish then return multiply(a, bs, cs, plan, i, j, 1, steps, fusion) end
  for n, b in ipairs(bs) do
    local across = cdiv(b.shape[2], plan.transposed and plan.rows or plan.columns)
    if n == #bs or j <= across then return multiply(a, { b }, { cs[n] }, plan, i, j, 1, steps, fusion) end
    j = j - across
  end
end, { name = "fused_matmul" })

-- The reduction that ends split-K. It takes several parts at a time, so that their loads overlap.
local add_parts = gpu.kernel(function(parts, c, AT_ONCE)
  local i, sum = gpu.bid(1), 0
  for group = 1, cdiv(#parts, AT_ONCE) do
    sum = sum + parts:load({ group, i }, { AT_ONCE, PART_TILE }, { pad = 0 }):sum(1, { keep = false })
  end
  c:store(i, sum)
end, { name = "matmul_parts" })

---@param plan gpu.MatmulPlan
---@param m integer
---@param widths integer[] of the products that lie side by side
---@param count integer along the third axis
---@return table
local function grid_for(plan, m, widths, count)
  local down, across = cdiv(m, plan.transposed and plan.columns or plan.rows), 0
  for _, n in ipairs(widths) do
    across = across + cdiv(n, plan.transposed and plan.rows or plan.columns)
  end
  local grid = plan.transposed and { across, down, count } or { down, across, count }
  grid.warps, grid.stages, grid.cluster, grid.split = plan.warps, plan.stages, plan.cluster, plan.split
  return grid
end

-- Gives a function of `a`, `b` and a row-major `c` that multiplies them by the plan.
---@param plan gpu.MatmulLaunch
---@param product gpu.Product
---@return fun(a: gpu.Array, b: gpu.Array, c: gpu.Array)
function kernel.plain(plan, product)
  local m, n, count = product.m, product.n, plan.split_k
  local grid = grid_for(plan, m, { n }, plan.steps and count or product.batch)
  if not plan.steps then
    return function(a, b, c) plain:launch(grid, a, b, c, plan) end
  end
  local shape, flat, adding = { count, m, n }, { count, m * n }, { cdiv(m * n, PART_TILE), warps = 4 }
  return function(a, b, c)
    local parts <close> = gpu.empty(shape, { dtype = plan.sums == "i32" and "i64" or plan.sums, device = c.device })
    plain:launch(grid, a, b, parts, plan)
    add_parts:launch(adding, parts:reshape(flat), core.regroup(c, m * n), count <= 4 and 4 or 16)
  end
end

-- Likewise for matrices of any strides, by a plan that has no `steps`.
---@param plan gpu.MatmulLaunch
---@param m integer
---@param widths integer[] of each product; with a `finish`, only one
---@return fun(a: gpu.Array, bs: gpu.Array[], cs: gpu.Array[], fusion: gpu.MatmulFusion)
function kernel.fused(plan, m, widths)
  local grid = grid_for(plan, m, widths, 1)
  return function(a, bs, cs, fusion) fused:launch(grid, a, bs, cs, plan, fusion) end
end

return kernel
