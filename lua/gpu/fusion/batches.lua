-- Lets small kernels that follow each other, and do not depend on each other, share a launch: each has a range of its
-- blocks.
local Bindings = require "gpu.fusion.bindings"
local core = require "gpu.core"
local gpu = require "gpu"
local lists = require "gpu.fusion.lists"
local remembering = require "gpu.fusion.remembering"

local MOST_MEMBERS, MOST_ARRAYS, MOST_NUMBERS, MOST_PARAMETERS = 16, 64, 200, 480
local MOST_KERNELS = 256

local kernels = remembering(MOST_KERNELS)

-- A member's arguments are its first block, its grid's first two counts, and then those of its function.
---@param members { f: function, count: integer, rank: integer }[]
---@return gpu.Kernel
local function new_kernel(members)
  local function bounded(count) return math.max(math.min(count, 1 << 30), 1) end
  local function from(k, first, ...)
    local member = members[k]
    local job, rest = gpu.bid(1) - first, { ... }
    local after = member.rank + member.count
    if k < #members and job >= rest[after] - first then
      return from(k + 1, table.unpack(rest, after, select("#", ...)))
    end
    local ids, left = { 1, 1, 1 }, bounded(job + 1) - 1
    for axis in gpu.unroll(1, member.rank - 1) do
      ids[axis], left = left % bounded(rest[axis]) + 1, left // bounded(rest[axis])
    end
    ids[member.rank] = left + 1
    member.f(ids[1], ids[2], ids[3], table.unpack(rest, member.rank, after - 1))
  end
  return gpu.kernel(function(...) from(1, ...) end, { name = "fused" })
end

---@param batch fusion.Launch[]
---@return fusion.Launch
local function combine(batch)
  local joint, members, key, parts, blocks = { nodes = {}, reads = {}, writes = {} }, {}, {}, {}, 0
  for k, launch in ipairs(batch) do
    local program = launch.program --[[@as fusion.Program]]
    local grid = program.grid
    members[k] = { f = program.f, count = #program.bindings, rank = #grid }
    key[k] = ("%p"):format(program.f)
    parts[k] = Bindings.pack { blocks + 1, table.unpack(grid, 1, #grid - 1) } .. program.bindings:packed()
    blocks = blocks + grid[1] * (grid[2] or 1) * (grid[3] or 1)
    for field, list in pairs(joint) do
      lists.extend(list, launch[field])
    end
  end
  -- The kernel keeps its functions, so their addresses stay theirs.
  local name, packed = table.concat(key), table.concat(parts)
  local kernel = kernels:get(name) or kernels:put(name, new_kernel(members))
  local grid = { blocks, warps = batch[1].program.grid.warps }
  joint.reason = batch[#batch].reason
  joint.run = function(arrays) kernel:launch(grid, core.bind(arrays, packed)) end
  return joint
end

---@param batch table
---@param launch fusion.Launch
---@return boolean
local function admits(batch, launch)
  local bindings = launch.program and launch.program.bindings
  if not bindings or #batch == MOST_MEMBERS then return false end
  for _, x in ipairs(launch.reads) do
    if batch.written[x.buffer] then return false end
  end
  for _, x in ipairs(launch.writes) do
    if batch.written[x.buffer] or batch.read[x.buffer] then return false end
  end
  return batch.arrays + bindings.array_count <= MOST_ARRAYS
    and batch.numbers + #bindings - bindings.array_count + 3 <= MOST_NUMBERS
    and batch.parameters + bindings.parameter_count + 3 <= MOST_PARAMETERS
end

---@param launches fusion.Launch[]
---@return fusion.Launch[]
return function(launches)
  local batches, batch = {}, nil
  for _, launch in ipairs(launches) do
    if not (batch and batch[1].program and admits(batch, launch)) then
      batch = { read = {}, written = {}, arrays = 0, numbers = 0, parameters = 0 }
      batches[#batches + 1] = batch
    end
    batch[#batch + 1] = launch
    local bindings = launch.program and launch.program.bindings
    if bindings then
      batch.arrays, batch.numbers =
        batch.arrays + bindings.array_count, batch.numbers + #bindings - bindings.array_count + 3
      batch.parameters = batch.parameters + bindings.parameter_count + 3
      for _, x in ipairs(launch.reads) do
        batch.read[x.buffer] = true
      end
      for _, x in ipairs(launch.writes) do
        batch.written[x.buffer] = true
      end
    end
  end
  for k, members in ipairs(batches) do
    batches[k] = #members > 1 and combine(members) or members[1]
  end
  return batches
end
