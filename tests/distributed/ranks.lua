-- What each rank runs for distributed_spec.lua. Expected values follow from the ranks' numbers, in plain Lua.
--   gputile tests/distributed/ranks.lua [few]
local gpu = require "gpu"
local group = require("gpu.distributed").join()
local rank, size, few = group.rank, group.size, ... == "few"
local SUM = size * (size + 1) // 2

local function text(x)
  if type(x) == "userdata" then return text(x:totable()) end
  if type(x) == "number" then return x ~= x and "NaN" or tostring(math.tointeger(x) or x) end
  if type(x) ~= "table" then return tostring(x) end
  local items = {}
  for k, item in ipairs(x) do
    items[k] = text(item)
  end
  return "{" .. table.concat(items, " ") .. "}"
end

local function same(want, got)
  if text(want) ~= text(got) then error(("rank %d has %s, and not %s"):format(rank, text(got), text(want)), 2) end
end

local function of_each_rank(f)
  local list = {}
  for r = 1, size do
    list[r] = f(r)
  end
  return list
end

local function refuses(words, f, ...)
  local ran, message = pcall(f, ...)
  if ran or not message:find "^[^:]*ranks.lua:%d+: " or not message:find(words, 1, true) then
    error(("rank %d wants '%s', and has %s"):format(rank, words, message), 2)
  end
end

local after, before = rank % size + 1, (rank - 2) % size + 1

-- Each collective.
local a = gpu.array { rank, -1 }
assert(group:all_reduce(a) == a)
same({ SUM, -size }, a)
same(of_each_rank(function(r) return { r, 7 } end), group:all_gather(gpu.array({ { rank, 7 } }, "u8")))
same(of_each_rank(function(r) return r end), group:all_gather(gpu.array(rank)))
same({ { rank * SUM, size } }, group:reduce_scatter(gpu.array(of_each_rank(function(r) return { r * rank, 1 } end))))
same({ size, size }, group:broadcast(gpu.full(2, rank, "f16"), size))
same({ before }, group:exchange(gpu.full(1, rank), after, gpu.zeros(1), before))
group:barrier()

-- An open chain, whose links differ in length.
local into = gpu.zeros(rank - 1)
group:exchange(gpu.full(rank, rank), rank < size and after or nil, into, rank > 1 and before or nil)
gpu.sync() -- the first rank reads nothing, and the stand-in sends only what its host waits for
same({ table.unpack(of_each_rank(function() return before end), 1, rank - 1) }, into)
same({}, group:all_reduce(gpu.zeros(0)))

-- The types that the libraries reduce themselves.
for _, dtype in ipairs { "i32", "u32", "i64", "u64", "f32", "f64" } do
  same({ SUM }, group:all_reduce(gpu.full(1, rank, dtype)))
  same({ 1 << size }, group:all_reduce(gpu.full(1, 2, dtype), "prod"))
end
same({ size, -1 }, group:all_reduce(gpu.array({ rank, -rank }, "i64"), "max"))
same({ 1, -size }, group:all_reduce(gpu.array({ rank, -rank }, "i32"), "min"))

-- Order: with the work before and after, on other streams, and in a graph.
local x, total, stream = gpu.zeros(4), gpu.zeros(4), gpu.stream()
stream:run(x.fill, x, rank)
group:all_reduce(x)
stream:run(total.copy, total, x)
x:fill(0)
same({ SUM, SUM, SUM, SUM }, total)
local graph = gpu.capture(gpu.fuse(function() total:copy(group:all_reduce(x * 2, "mean") + 1) end))
same(SUM, total[1])
for round = 1, 2 do
  x:fill(rank * round * size)
  graph:launch()
  same(2 * SUM * round + 1, total[4])
end

-- A fused function runs every collective in order, although only some ranks use the results, or read between them.
local first, second = gpu.fuse(function()
  local p, q = group:all_reduce(x * 1), group:all_reduce(x * 2)
  if rank == 1 and x.device == "cpu" then same(4 * size * SUM, q[1]) end
  return rank == 1 and p or nil, rank == size and q or nil
end)()
gpu.sync()
same(rank == 1 and 2 * size * SUM or nil, first and first[1])
same(rank == size and 4 * size * SUM or nil, second and second[1])

if not few then
  -- Each gradient is reduced as soon as the backward pass has it.
  local weights = { gpu.full({ 2, 2 }, 1), gpu.full({ 2, 2 }, 2) }
  local evaluate = gpu.grad(function(w)
    local hidden = gpu.matmul(gpu.full({ 1, 2 }, rank), group:replicated(w[1]))
    return gpu.matmul(hidden, group:replicated(w[2])):sum()
  end)
  local _, gradients = evaluate(weights)
  same({ 2 * (size + 1), size + 1 }, { gradients[1][1][2], gradients[2][2][1] })
  if size > 1 then
    local launches = tostring(gpu.explain(evaluate, weights))
    assert(launches:find "this collective runs by itself\n[^\n]*\n", launches)
    refuses("no derivative", function()
      gpu.grad(function(w) return group:all_reduce(w * 2):sum() end)(x)
    end)
    local function spoiling(w) return (w * x):sum(), group:all_reduce(x) end
    refuses("spoils", function() gpu.grad(spoiling)(total) end)
  end

  -- Views, tables, and the other dtypes.
  local matrix = gpu.array { { rank, 0 }, { 1, 0 } }
  group:all_reduce { column = matrix:transpose()[1], again = { matrix:slice(2, 1, 1) } }
  same({ { SUM, 0 }, { size, 0 } }, matrix)
  same(of_each_rank(function(r) return r end), group:all_gather(gpu.array({ { 0, rank } }):transpose()[2]))
  local ring = gpu.full(3, rank)
  same({ before, before, before }, group:exchange(ring, after, ring, before))
  same({ SUM }, group:all_reduce(gpu.full(1, rank, "bf16")))
  same({ (size + 1) / 2 }, group:all_reduce(gpu.full(1, rank, "f16"), "mean"))
  same(200 * size % 256, group:all_reduce(gpu.full(100, 200, "u8"))[99])
  same({ -SUM }, group:reduce_scatter(gpu.full(size, -rank, "i16")))
  same({ (size + 1) / 2 }, group:reduce_scatter(gpu.full(size, rank, "f64"), "mean"))
  same({ true, false }, group:all_reduce(gpu.array { rank == size, false }, "max"))
  same(-1, group:all_reduce(gpu.full(100, rank == 1 and -1 or 1, "i64"):astype "u64", "max"):astype("i64")[99])
  same({ 0 / 0, size }, group:all_reduce(gpu.array({ rank == size and 0 / 0 or 1, rank }, "f32"), "max"))
  same({ 1 }, group:reduce_scatter(gpu.full(size, rank, "f32"), "min"))
  local z = gpu.complex(gpu.full(size, rank, "f32"), gpu.ones(size))
  same({ size }, group:reduce_scatter(z):imag())
  same(SUM, group:all_reduce(z):real()[1])
  same(size, group:broadcast(z):imag()[1])
end

refuses("with a colon", function() group.all_reduce(x) end)
refuses('"sum", "mean"', function() group:all_reduce(x, "add") end)
refuses("would drop fractions", function() group:all_reduce(a:astype "i32", "mean") end)
refuses("a rank from 1 to " .. size, function() group:broadcast(x, 0) end)
refuses("share the first axis", function() group:reduce_scatter(gpu.array(1)) end)

-- Every rank gets the error, and the group can go on.
if size > 1 then
  local odd = rank == size
  refuses(
    ("f32 {4} on %s, and rank %d calls all_reduce by sum of f32 {2, 2}"):format(
      x.device == "cpu" and "the CPU" or "a GPU",
      size
    ),
    function() group:all_reduce(odd and x:reshape { 2, 2 } or x) end
  )
  refuses("by prod", function() group:all_reduce(x, odd and "prod" or "sum") end)
  refuses("calls broadcast from rank 2", function() group:broadcast(x, odd and 2 or 1) end)
  refuses("calls barrier", gpu.fuse(function() group[odd and "barrier" or "all_reduce"](group, x) end))
  refuses("does not receive", function() group:exchange(x, after, total, not odd and before or nil) end)
  refuses("receives it into i64", function() group:exchange(x, after, gpu.zeros(4, "i64"), before) end)
  local tuned = gpu.autotune({ 1, 2 }, function() group:all_reduce(x) end)
  refuses("its own trials", function() tuned() end)
end
same({ SUM }, group:all_reduce(gpu.full(1, rank)))
io.write(("rank %d of %d is right on %s\n"):format(rank, size, x.device))
