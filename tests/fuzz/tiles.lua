-- Seeded random scripts that each launch one kernel of tiles, with the same results on any device.
local Writer = require "fuzz.writer"
require "fuzz.arithmetic"
require "fuzz.memory"
require "fuzz.values"
require "fuzz.control"
require "fuzz.products"

local HELPERS = [[
local fold = function(x) return (x:astype "i32" % 13 - 6):astype(x.dtype) end
local fold_up = function(x) return (x:astype "i32" % 7):astype(x.dtype) end]]

local function choose_grid(w, crowd)
  local counts = w:pick { { 1 }, { 2 }, { 3 }, { 7 }, { 2, 3 }, { 3, 2 }, { 1, 4 }, { 2, 2, 2 }, { 3, 1, 2 } }
  if crowd then counts = w:pick { { 2 * crowd + 1 }, { crowd // 4 + 1, 9 }, { 17, 2, crowd // 16 + 1 } } end
  w.grid = Writer.map(counts, function(count, axis) return { name = ("xyz"):sub(axis, axis), most = count } end)
  w.jobs = Writer.size(counts)
  w:line "local x, y, z = gpu.bid(1), gpu.bid(2), gpu.bid(3)"
  w:line "local job = x + gpu.num_blocks(1) * (y - 1 + gpu.num_blocks(2) * (z - 1))"
  w.scope = { values = {}, indices = { { name = "job", most = w.jobs }, table.unpack(w.grid) }, loops = 0 }
  return counts
end

-- Mostly along axes that have several blocks.
local function cluster_for(w)
  if #w.grid == 1 and w:chance(90) then return w:pick { { 2 }, { 2, 1 }, { 4, 1 } } end
  return w:pick { { 2, 1 }, { 1, 2 }, { 2, 2 }, { 2, 2 }, { 4, 1 }, { 1, 4 } }
end

local function checks(w)
  w.most_bits = w:pick { 4, 5, 6, 7, 8, 8, 9, 9, 10, 10, 11, 12, 13 }
  local shape
  for _ = 1, w.most_bits > 11 and 1 or w:random(2, 3) do
    if not shape or w:chance(60) then
      shape = w:shape(w:pick { 0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4 }, w.most_bits - w:pick { 0, 0, 1, 2, 3, 5 })
    end
    w.fuel = w:random(1, w.most_bits > 10 and 3 or 5)
    if not (w:chance(7) and w:approximation(shape)) then w:observe(w:value(w:dtype(), shape)) end
  end
end

-- Some grids have more blocks than a device with this many multiprocessors runs at once.
return function(seed, multiprocessors)
  local w = Writer.new(seed)
  local of_products = w:chance(40)
  local crowded = of_products and w:chance(12)
  w.odd = w:pick(of_products and { 0, 0, 0, 30 } or { 0, 30, 60 }) -- how often a side is no power of two
  w.untidy = w:pick(of_products and { 0, 0, 0, 0, 0, 10, 20, 40 } or { 0, 40, 80 }) -- how often an access is awkward
  w.direct = of_products and w.odd + w.untidy == 0
  w.round = of_products and seed % 3 == 0 -- sides such as 96 and 192, whose padding products leave out
  w.splits = of_products and seed % 4 == 1 -- mostly plain sums, which the blocks of a cluster can share
  w.wide = w.direct and not crowded and seed % 5 == 0 -- loops that only two warpgroups have the registers for
  w.careless = w:pick { 0, 0, 0, 0, 30, 100, 100 } -- how often an index may stray, or an integer not fit
  w.unsaid = w:chance(of_products and 50 or 15) and 100 or w.careless -- how often a load has no pad
  w.asserts = of_products and w:pick { 0, 0, 30, 60 } or 0 -- how often, at each place round a loop of products
  w.inputs, w.largest = {}, 0
  local grid = choose_grid(w, crowded and multiprocessors)
  w.numbers = w:host("numbers", 'input("i32", { %d }, %d)', math.max(40, w.jobs), w:random(9999))
  if of_products then
    w.most_bits, w.fuel = crowded and 12 or w:pick { 11, 11, 12, 12, 12, 13, 13, 13, 14, 15 }, w:pick { 0, 0, 1, 2 }
    w:pipeline()
    if w.largest <= 12 and w:chance(15) then w:pipeline() end
  else
    checks(w)
  end
  local warps = w:pick { 1, 2, 3, 4, 4, 8, 8, 16, 32 }
  if w.direct then warps = w:pick { 4, 8 } end
  if w:chance(30) and warps << 10 >= 1 << w.largest then grid[#grid + 1] = "warps = " .. warps end
  if (of_products or w.streams) and w:chance(50) then grid[#grid + 1] = "stages = " .. w:random(5) end
  if of_products and w:chance(60) then grid[#grid + 1] = "cluster = " .. Writer.list(cluster_for(w)) end
  if w.splits then grid[#grid + 1] = "split = " .. w:pick { 2, 2, 3, 4, 5, 8 } end
  return ("%s\n%s\ngpu.kernel(function(one)\n%s\nend):launch(%s, 1)\n"):format(
    HELPERS,
    table.concat(w.head, "\n"),
    table.concat(w.body, "\n"),
    Writer.list(grid)
  )
end
