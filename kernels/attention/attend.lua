-- Plans and launches attention, on arguments that have been checked and a result that is not empty.
local gpu = require "gpu"
local kernels = require "gpu.kernels.attention.kernels"
local operands = require "gpu.arrays.operands"
local plans = require "gpu.kernels.attention.plans"

local by_tiles, one_query, join_parts = kernels.by_tiles, kernels.one_query, kernels.join_parts

local LOG2E = 1 / math.log(2)

---@param plan gpu.AttentionPlan
---@param q gpu.Array
---@return table
local function empty_parts(plan, q)
  local like, parts = { dtype = operands.working_float(q), device = q.device }, { count = plan.parts }
  for n, width in ipairs { 1, 1, plan.value_width } do
    parts[n] = gpu.empty({ plan.grid[3], plan.grid[2], plan.all_rows, width }, like)
  end
  return parts
end

---@param q gpu.Array
---@param k gpu.Array
---@param v gpu.Array
---@param out gpu.Array
---@param shape integer[] of `out`
---@param keys integer[] the shape of `k`
---@param options gpu.Attending
---@param fusion gpu.AttentionFusion?
---@param logsumexp gpu.Array? of {batch, heads, queries, 1}
return function(q, k, v, out, shape, keys, options, fusion, logsumexp)
  local length, natural = options.length, options.bias ~= nil
  local scale = (options.scale or keys[4] ^ -0.5) * (natural and 1.0 or LOG2E)
  local late, early = scale > 0 and scale or 1.0, (natural or scale <= 0 or scale ~= scale) and scale
  local causal = options.causal and shape[3] > 1 or false -- the last query sees every key
  local extras, plan, walk
  if natural or options.mask or options.window or options.pages or logsumexp or length and length.size > 1 then
    extras = require "gpu.kernels.attention.extras"
    plan, walk = extras.plan(q, shape, keys, causal, options)
  else
    plan, length = plans.choose(q.device, q.dtype, shape, keys, causal, length ~= nil), length and length:reshape(1)
  end
  local parts = plan.parts > 1 and empty_parts(plan, q) or nil
  local grid, TM, TN, D, DV, group = plan.grid, plan.tile.rows, plan.tile.keys, plan.width, plan.value_width, plan.group
  local unsplit = not parts and fusion or nil
  if extras then
    extras.launch(plan, walk, q, k, v, out, parts, late, early, options, unsplit, not parts and logsumexp or nil)
  elseif TM == 1 and q.device ~= "cpu" then
    one_query:launch(grid, q, k, v, out, length, parts, scale, TN, unsplit)
  else
    by_tiles:launch(
      grid,
      q,
      k,
      v,
      out,
      length,
      parts,
      group,
      plan.causal,
      late,
      early,
      TM,
      TN,
      D,
      DV,
      plan.lanes,
      unsplit
    )
  end
  if not parts then return end
  local join = plan.join
  join_parts:launch(join.grid, parts, out, group, join.parts, join.rows, DV, fusion, natural, logsumexp)
  for _, array in ipairs(parts) do
    array:free()
  end
end
