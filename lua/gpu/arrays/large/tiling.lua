-- How tiles cover operands of one shape and any strides. A tile's rows and its columns are each a group of axes.
--
-- Where all the operands lie in the order of the first, every axis is among the columns, and a tile is one long row.
-- Otherwise the columns are the first operand's innermost axes, and the rows are the rest, in the order of the operand
-- that differs, the guide. So a tile covers long runs of both.
local gpu = require "gpu"
local groups = require "gpu.arrays.large.groups"
local op = require "gpu.intrinsics"

local tiling = {}

local ROWS <const>, COLUMNS <const> = 1, 2
local AREA = 2048 -- twice that if a tile is transposed, and half if it has no vectors
local FEWEST_COLUMNS = 8 -- narrower axes are better read as that many streams than transposed
local LANES = 32
local LONG_RUN = 256 -- bytes: what is wasted at the ends of such a run does not matter

---@class gpu.TiledPath: gpu.Path
---@field dense boolean? the tile is a plain stretch of the operand
---@field transposed boolean? it is read along the rows

---@class gpu.Tiling
---@field groups gpu.Group[] the rows and the columns
---@field sides integer[]
---@field paths table<integer, gpu.TiledPath> by operand
---@field grid table
---@field rows_first integer 1 if the grid's first axis, which counts fastest, is that of the rows

-- The largest operand that does not lie in the order of the axes, which is that of the first.
---@param axes gpu.Axis[]
---@param bytes table<integer, integer> by operand
---@param total integer
---@return integer?
local function choose_guide(axes, bytes, total)
  local guide, largest = nil, 0
  for k = 1, total do
    local size, stride, in_order = bytes[k], 0, true
    for _, axis in ipairs(size and axes or {}) do
      if axis.strides[k] ~= 0 then
        in_order = in_order and math.abs(axis.strides[k]) >= stride
        size, stride = size * axis.extent, math.abs(axis.strides[k])
      end
    end
    local repeats = size and axes[1].strides[k] == 0 and axes[1].extent * bytes[k] >= groups.SECTOR
    if not in_order and not repeats and size > largest then
      guide, largest = k, size
    end
  end
  return guide
end

-- The elements in the first axes, as far as those are in the set or, if not `wanted`, outside it; and the next axis.
---@param axes gpu.Axis[]
---@param set table<gpu.Axis, boolean>
---@param wanted boolean
---@return integer, gpu.Axis?
local function leading_run(axes, set, wanted)
  local run = 1
  for _, axis in ipairs(axes) do
    if (set[axis] or false) ~= wanted then return run, axis end
    run = run * axis.extent
  end
  return run, nil
end

-- The elements in the axes before one of them.
---@param axes gpu.Axis[]
---@param axis gpu.Axis
---@return integer
local function run_before(axes, axis) return (leading_run(axes, { [axis] = true }, false)) end

-- Whether the guide is best read along the rows.
---@param own_order gpu.Axis[] the guide's
---@param taken table<gpu.Axis, boolean> for the columns
---@param bytes integer
---@param first gpu.Axis of the columns
---@return boolean
local function transposes(own_order, taken, bytes, first)
  local common, after = leading_run(own_order, taken, true)
  if common > 1 then -- as a pixel's channels are; lanes along the columns would then each read a line of their own
    return common * bytes < groups.VECTOR and after ~= nil and after.extent >= FEWEST_COLUMNS
  end
  local run, following = leading_run(own_order, taken, false)
  return run * bytes >= groups.VECTOR and (run >= FEWEST_COLUMNS or following ~= first)
end

-- The axes of the rows and of the columns. The columns end early at an axis that the guide needs to fill its sectors.
---@param axes gpu.Axis[]
---@param guide integer
---@param bytes integer of its elements
---@return gpu.Axis[] rows, gpu.Axis[] columns, boolean transposing
local function divide(axes, guide, bytes)
  local own_order, taken, columns, width = groups.in_memory_order(axes, guide), {}, {}, 1
  for _, axis in ipairs(axes) do
    local run, wanted = leading_run(own_order, taken, true)
    if run * bytes >= LONG_RUN then return {}, axes, false end
    local is_near = run_before(own_order, axis) * bytes < 2 * groups.SECTOR
    if width >= (axis == wanted and FEWEST_COLUMNS or is_near and LANES or LONG_RUN) then break end
    taken[axis], columns[#columns + 1], width = true, axis, width * axis.extent
  end
  local rows = {}
  for _, axis in ipairs(own_order) do
    rows[#rows + 1] = not taken[axis] and axis or nil
  end
  return rows, columns, transposes(own_order, taken, bytes, columns[1])
end

-- The share of a side that does useful work. Each cut of a run may waste a sector.
---@param size integer
---@param side integer
---@param bytes number
---@return number
local function efficiency(size, side, bytes)
  local tiles = gpu.cdiv(size, side)
  return size / (tiles * side + (tiles - 1) * groups.SECTOR / bytes)
end

---@param height integer
---@param width integer
---@param area integer
---@param bytes integer
---@param transposing boolean
---@param least_rows integer
---@return integer[]
local function choose_sides(height, width, area, bytes, transposing, least_rows)
  local best, best_score = {}, 0
  for _, columns in ipairs { 64, 128, 32, 256, 16, 512, 1024 } do
    local score = efficiency(width, columns, bytes / 2) -- a cut costs double where it is written
      * efficiency(height, area // columns, transposing and bytes or groups.SECTOR)
    if score > 1.1 * best_score and area // columns >= least_rows then
      best, best_score = { area // columns, columns }, score
    end
  end
  return best
end

-- Whether an operand is row-major, with no gap.
---@param axes gpu.Axis[]
---@param k integer
---@return boolean
local function is_dense(axes, k)
  local size = 1
  for _, axis in ipairs(axes) do
    if axis.strides[k] ~= size or axis.picks == k then return false end
    size = size * axis.extent
  end
  return true
end

-- The widest part of a vector in which all that are read or written along one side lie, or 1.
---@param axes gpu.Axis[]
---@param side integer
---@param first gpu.Axis of that side
---@param side_of table<integer, integer> by operand
---@param vector integer
---@return integer
local function widest_part(axes, side, first, side_of, vector)
  for k, own in pairs(side_of) do
    while own == side and first.strides[k] ~= 0 and vector > 1 and not groups.has_vectors(axes, first, k, vector) do
      vector = vector // 2
    end
  end
  return first.extent % vector == 0 and vector or 1
end

-- The first `count` operands are written.
---@param axes gpu.Axis[]
---@param bytes table<integer, integer> of an element, by operand
---@param count integer
---@param total integer the operands, among them any that are no arrays
---@return gpu.Tiling
function tiling.plan(axes, bytes, count, total)
  local guide, rows, columns, transposing = choose_guide(axes, bytes, total), {}, axes, false
  if guide then
    rows, columns, transposing = divide(axes, guide, bytes[guide])
  end

  local widest = 1
  for k in pairs(bytes) do
    if columns[1].strides[k] ~= 0 then widest = math.max(widest, bytes[k]) end
  end

  -- A group has vectors if every operand that is read along it has, or repeats.
  local lists, vector, side_of = { rows, columns }, groups.VECTOR // widest, {}
  local in_vectors = { transposing, columns[1].extent % vector == 0 }
  for k in pairs(bytes) do
    side_of[k] = transposing and k > count and (k == guide or groups.in_memory_order(axes, k)[1] == rows[1]) and ROWS
      or COLUMNS
    local first = lists[side_of[k]][1]
    if first.strides[k] ~= 0 and not groups.has_vectors(axes, first, k, vector) then in_vectors[side_of[k]] = false end
  end
  in_vectors[ROWS] = in_vectors[ROWS] and rows[1].extent % vector == 0

  -- Dense operands give a thread whole vectors. Written an element at a time, those would fill no sector.
  local allows_dense = #rows == 0
  for k = 1, in_vectors[COLUMNS] and 0 or count do
    allows_dense = allows_dense and is_dense(axes, k)
  end
  local area = (transposing and 2 * AREA or AREA) // ((in_vectors[ROWS] or in_vectors[COLUMNS]) and 1 or 2)

  -- Transposing is bound by its instructions, so there a part of a vector is worth having too.
  local widths = { in_vectors[ROWS] and vector or 1, in_vectors[COLUMNS] and vector or 1 }
  for side, list in ipairs(transposing and lists or {}) do
    if not in_vectors[side] then widths[side] = widest_part(axes, side, list[1], side_of, vector) end
  end

  local plan = { groups = {}, paths = {}, sides = { 1, area } }
  for side, list in ipairs(lists) do
    plan.groups[side] = groups.new(list, widths[side])
  end
  for k, side in pairs(side_of) do
    local first = lists[side][1]
    local path = groups.path(lists, k, widths[side], widths[side] > 1 and first.strides[k] == 1 and first or nil)
    ---@cast path gpu.TiledPath
    plan.paths[k], path.dense, path.transposed = path, allows_dense and is_dense(axes, k), side == ROWS
  end
  local height, width = plan.groups[ROWS].size, plan.groups[COLUMNS].size
  if #rows > 0 then plan.sides = choose_sides(height, width, area, widest, transposing, math.max(widths[ROWS], 2)) end
  -- With the shorter axis fastest, all of a tile's neighbours run while the sectors that they share are cached.
  local down, across = gpu.cdiv(height, plan.sides[ROWS]), gpu.cdiv(width, plan.sides[COLUMNS])
  plan.rows_first = #rows > 0 and down < across and 1 or 0
  plan.grid = plan.rows_first == 1 and { down, across } or { across, down }
  return plan
end

-- In a kernel: this block's tile, whose shape is {rows / vector, vector, columns / vector, vector}.
---@class gpu.Place
---@field column integer the tile's index along the columns
---@field shape integer[]
---@field digits Tile[][]
---@field inside Tile

---@param plan gpu.Tiling
---@return gpu.Place
function tiling.place(plan)
  local index, digits, inside, shape = { 1, gpu.bid(1) }, {}, {}, {}
  if op.constant(plan.sides[ROWS], "a side") > 1 then
    index[ROWS] = plan.rows_first == 1 and gpu.bid(1) or gpu.bid(2)
    index[COLUMNS] = plan.rows_first == 1 and gpu.bid(2) or gpu.bid(1)
  end
  for side, group in ipairs(plan.groups) do
    digits[side], inside[side] = groups.digits(group, index[side], plan.sides[side])
    shape[2 * side - 1], shape[2 * side] = table.unpack(digits[side][1].shape)
  end
  local both = groups.laid(inside[ROWS], ROWS) & groups.laid(inside[COLUMNS], COLUMNS)
  return { column = index[COLUMNS], shape = shape, digits = digits, inside = both }
end

-- In a kernel: the tile of an operand's span, with sides of 1 where it repeats. Beyond the edge are zeros or copies.
---@param x gpu.Array
---@param path gpu.TiledPath
---@param place gpu.Place
---@param pad 0|"clamp"
---@param further Tile? units to add to the offsets
---@return Tile
function tiling.read(x, path, place, pad, further)
  local shape, turn = place.shape, path.transposed and { 3, 4, 1, 2 } or { 1, 2, 3, 4 }
  -- A load would copy the last element, and a gather the last vector, so together they would pair strangers.
  if path.dense and (pad == 0 or shape[4] == 1) then
    return x:load(place.column, shape[3] * shape[4], { pad = pad }):reshape(shape)
  end
  local offsets = groups.offsets(path, place.digits, path.transposed and ROWS or COLUMNS)
  if further then offsets = offsets + further:permute(turn) * gpu.astype(path.unit, "u32") end
  return groups.bounded(x):gather(groups.indices(offsets), { pad = 0 }):permute(turn)
end

-- In a kernel.
---@param x gpu.Array
---@param path gpu.TiledPath
---@param place gpu.Place
---@param tile Tile
function tiling.write(x, path, place, tile)
  tile = gpu.broadcast(tile, place.shape)
  if path.dense then return x:store(place.column, tile:reshape(tile.size)) end
  local indices = groups.indices(groups.offsets(path, place.digits, COLUMNS))
  groups.bounded(x):scatter(indices, tile, { mask = place.inside, outside = "drop" })
end

return tiling
