-- Functions of the last axis that first sum up each row and then change each element: softmax and the norms.
local core = require "gpu.core"
local covering = require "gpu.arrays.covering"
local cpu_tiles = require "gpu.arrays.cpu.tiles"
local gpu = require "gpu"
local lines = require "gpu.arrays.lines"
local operands = require "gpu.arrays.operands"

local rows = {}
local working_float = operands.working_float

-- In elements: a tile of narrow rows, and a row that is held whole.
local USUAL = { area = 4096, widest = 16384, elements_a_warp = 1024 }
local WIDEST_ON_CPU = 1 << 17
local MOST_WARPS, ALIGNMENT = 16, 64

-- A wider row is read twice, a stretch at a time. On a GPU each lane keeps its own summary, so threads meet once in a
-- row; and many stages leave room for few blocks, whose rows are then still in the cache for the second reading.
local SHORT_STRETCH = { length = 2048, lanes = 1, warps = 4 }
local LONG_STRETCH = { length = 8192, lanes = 256, warps = 8, stages = 6 }
-- A summary about the mean takes more arithmetic, and smaller blocks keep more of them busy.
local MIDDLE_STRETCH = { length = 4096, lanes = 128, warps = 4, stages = 6 }
-- f64 takes twice the registers and several times the arithmetic. Only many warps with few elements each hide that.
local F64 = { area = 1024, widest = 8192, elements_a_warp = 256 }
local F64_STRETCH = { length = 2048, lanes = 256, warps = 8, stages = 4 }
local TURNS = { f16 = 8, bf16 = 8, f64 = 2, i64 = 2, u64 = 2 } -- elements in 16 bytes; the rest are written as f32

-- Tiles have the shape {rows, columns}, and what sums them up {rows, 1}.
---@class gpu.RowFunction
---@field name string
---@field pad number
---@field summarize fun(tile: Tile, inside: Tile, count: Tile): ...
---@field merge function two summaries into one, as for gpu.reduce
---@field identities number[]
---@field apply fun(tile: Tile, eps: Tile, ...: Tile): Tile takes the whole row's summary
---@field doubts (fun(eps: Tile, ...: Tile): Tile)? whether, by that summary, range or precision ran out
---@field centres boolean? adding one number to all of a row changes nothing

-- Whether a mean square, with eps in it, has overflowed or lost digits by being so small.
---@param square Tile
---@return Tile
function rows.is_out_of_range(square)
  return ~(square:ge(square.dtype == "f64" and 2.0 ^ -960 or 2.0 ^ -96) & square:lt(math.huge))
end

local function empty_summary(how, lanes, dtype)
  local summary = {}
  for k, identity in ipairs(how.identities) do
    summary[k] = gpu.full({ lanes, 1 }, identity, dtype)
  end
  return summary
end

local function merged(how, summary, other)
  return { how.merge(table.unpack(table.move(summary, 1, #other, #other + 1, other))) }
end

-- `first` is the column at which the tile starts.
local function finish(how, tile, first, summary, eps, weight, bias)
  tile = how.apply(tile, eps, table.unpack(summary))
  if weight then tile = tile * weight:load_at(first, tile.shape[2]):astype(tile.dtype) end
  if bias then tile = tile + bias:load_at(first, tile.shape[2]):astype(tile.dtype) end
  return tile
end

local CAREFUL_AREA, CAREFUL_STRETCH = 512, 1024 -- small, so that this rare work needs no more registers than the usual

-- Squares of f32 overflow from 1e19 on and vanish below 1e-19, and a large mean hides a small spread. Rows among which
-- that matters are done again, each moved and scaled to lie between -1 and 1. These are the `i`th shape[1] of x's.
local function careful_rows(how, shape, i, out, x, eps, ...)
  local dtype, width, each = working_float(x), x.shape[2], { shape[1], 1 }
  local steps, origin = gpu.cdiv(width, shape[2]), how.centres and x:load({ i, 1 }, each):astype(dtype) / 2 or 0
  local function halved(step) -- a whole difference might overflow
    return gpu.where(x:inside({ i, step }, shape), x:load({ i, step }, shape):astype(dtype) / 2 - origin, 0)
  end
  local sizes = gpu.zeros(shape, dtype)
  for step = 1, steps do
    sizes = gpu.maximum(sizes, gpu.abs(halved(step)))
  end
  local limit = dtype == "f64" and 2.0 ^ 1000 or 2.0 ^ 120
  local scale = 1 / gpu.clamp(gpu.maximum(sizes:max(2), math.sqrt(math.abs(eps))), 1 / limit, limit)

  local summary = empty_summary(how, shape[1], dtype)
  for step = 1, steps do
    local count = gpu.full(each, math.min(width - (step - 1) * shape[2], shape[2]), dtype)
    summary = merged(how, summary, { how.summarize(halved(step) * scale, x:inside({ i, step }, shape), count) })
  end
  for step = 1, steps do
    local first = (step - 1) * shape[2] + 1
    out:store({ i, step }, finish(how, halved(step) * scale, first, summary, eps * scale * scale / 4, ...))
  end
end

local function is_doubted(how, summary, eps) return how.doubts and how.doubts(eps, table.unpack(summary)):any() end

-- A CPU says whether the tile's rows are `exact`, since it would work out a mask anew for each.
local function whole_rows(how, exact, out, x, shape, ...)
  local index = { gpu.bid(1), 1 }
  local tile = lines.load(x, index, shape, working_float(x), how.pad)
  local inside = x:inside(index, shape)
  if exact then
    inside = gpu.full({ 1, 1 }, true)
  elseif exact == false then
    inside = gpu.arange(0, shape[2] - 1, 1, "i32"):lt(gpu.astype(x.shape[2], "i32")):unsqueeze(1)
  end
  local summary = { how.summarize(tile, inside, gpu.full({ shape[1], 1 }, x.shape[2], tile.dtype)) }
  out:store(index, finish(how, tile, 1, summary, ...))
  if not is_doubted(how, summary, ...) then return end
  local first, last = (index[1] - 1) * shape[1] + 1, math.min(index[1] * shape[1], #x)
  local part = { math.max(CAREFUL_AREA // shape[2], 1), math.min(shape[2], CAREFUL_STRETCH) }
  for i = 1, gpu.cdiv(last - first + 1, part[1]) do
    careful_rows(how, part, i, out:slice(1, first, last), x:slice(1, first, last), ...)
  end
end

-- Wide rows lie end to end in arrays of rank 1. A row's first stretch starts a little early, so that all of them move
-- in aligned vectors whatever the width. Gives the elements before that stretch in the array and before the row in it.
local function start_of(width, row)
  local before = math.max((row - 1) * width, 0) -- which tells a slice that it does not count from the end
  return before // ALIGNMENT * ALIGNMENT, before % ALIGNMENT
end

-- Gives the tile, which of its elements are the row's own, and how many come before those and up to their last.
local function load_stretch(length, x, width, row, step)
  local before, early = start_of(width, row)
  local passed, place = (step - 1) * length, gpu.arange(0, length - 1, 1, "i32")
  local skipped, used = math.max(early - passed, 0), math.min(math.max(early + width - passed, 0), length)
  local own = place:ge(gpu.astype(skipped, "i32")) & place:lt(gpu.astype(used, "i32"))
  return x:load_at(before + passed + 1, length):astype(working_float(x)), own, skipped, used
end

-- The lanes take turns to get 16 bytes, as a block's threads do in a load.
local function summarize_stretch(how, stretch, x, ...)
  local tile, own, skipped, used = load_stretch(stretch.length, x, ...)
  if used - skipped < stretch.length then tile = gpu.where(own, tile, how.pad) end
  local lanes = stretch.lanes
  local turn = lanes == 1 and stretch.length or TURNS[x.dtype] or 4
  local function deal(elements)
    local rounds = elements:reshape { stretch.length // (lanes * turn), lanes, turn }
    return rounds:permute({ 2, 1, 3 }):reshape { lanes, stretch.length // lanes }
  end
  local function dealt_of(count)
    local before_turn = (gpu.arange(lanes, "i32"):unsqueeze(2) - 1) * turn
    return count // (lanes * turn) * turn + gpu.clamp(count % (lanes * turn) - before_turn, 0, turn)
  end
  return { how.summarize(deal(tile), deal(own), (dealt_of(used) - dealt_of(skipped)):astype(tile.dtype)) }
end

local function finish_stretch(how, stretch, out, x, width, row, step, ...)
  local before, early = start_of(width, row)
  local tile, own, skipped = load_stretch(stretch.length, x, width, row, step)
  tile = finish(how, tile:unsqueeze(1), (step - 1) * stretch.length - early + 1, ...):squeeze(1)
  out = out:slice(1, before + 1, row * width)
  if skipped == 0 then
    out:store(step, tile)
  else
    out:store(step, tile, { mask = own })
  end
end

local function careful_wide_row(how, out, x, width, ...)
  local first, last = (gpu.bid(1) - 1) * width + 1, gpu.bid(1) * width
  local function row(array) return array:slice(1, first, last):unsqueeze(1) end
  careful_rows(how, { 1, CAREFUL_STRETCH }, 1, row(out), row(x), ...)
end

-- The second reading runs backwards, and so starts with what is most likely still in the cache.
local function wide_rows(how, stretch, out, x, width, steps, ...)
  local summary = empty_summary(how, stretch.lanes, working_float(x))
  for step = 1, steps do
    summary = merged(how, summary, summarize_stretch(how, stretch, x, width, gpu.bid(1), step))
  end
  if stretch.lanes > 1 then summary = { gpu.reduce(summary, 1, how.merge, how.identities) } end
  if is_doubted(how, summary, ...) then return careful_wide_row(how, out, x, width, ...) end
  for step = steps, 1, -1 do
    finish_stretch(how, stretch, out, x, width, gpu.bid(1), step, summary, ...)
  end
end

-- For rows too few to occupy the device, these two take a stretch each, with a reduction between them.
local function summarize_parts(how, parts, x, width)
  for k, value in ipairs(summarize_stretch(how, SHORT_STRETCH, x, width, gpu.bid(1), gpu.bid(2))) do
    parts[k]:store({ gpu.bid(1), gpu.bid(2) }, value)
  end
end

local function finish_parts(how, out, x, width, summaries, ...)
  local summary = {}
  for k, array in ipairs(summaries) do
    summary[k] = array:load({ gpu.bid(1), 1 }, { 1, 1 })
  end
  if not is_doubted(how, summary, ...) then
    finish_stretch(how, SHORT_STRETCH, out, x, width, gpu.bid(1), gpu.bid(2), summary, ...)
  elseif gpu.bid(2) == 1 then
    careful_wide_row(how, out, x, width, ...)
  end
end

---@param how gpu.RowFunction
---@param out gpu.Array
---@param x gpu.Array
---@param kernels table
local function launch(how, kernels, out, x, ...)
  local count, width = table.unpack(x.shape)
  if cpu_tiles.pay(x.size, x) and width <= WIDEST_ON_CPU then
    local side = cpu_tiles.row_side(width, WIDEST_ON_CPU)
    -- What is done once for each tile takes many small steps.
    local area = math.min(math.max(x.size // 16, 2 * cpu_tiles.AREA), 8 * cpu_tiles.AREA)
    local shape = { cpu_tiles.rest(count, area, side), side }
    return kernels.on_cpu(shape):launch(gpu.cdiv(count, shape[1]), side == width, out, x, shape, ...)
  end
  local limits = x.dtype == "f64" and F64 or USUAL
  if width <= limits.widest then
    local side = covering(width, 4)
    local shape = { math.max(limits.area // side, 1), side }
    local grid = { gpu.cdiv(count, shape[1]), warps = math.min(shape[1] * side // limits.elements_a_warp, MOST_WARPS) }
    return kernels.whole:launch(grid, nil, out, x, shape, ...)
  end
  local span = width + (width % ALIGNMENT > 0 and ALIGNMENT or 0)
  local steps = gpu.cdiv(span, SHORT_STRETCH.length)
  out, x = out:reshape(out.size), core.regroup(x, x.size)
  if steps <= 64 or count >= 256 then
    local stretch = x.device == "cpu" and SHORT_STRETCH
      or limits == F64 and F64_STRETCH
      or how.centres and MIDDLE_STRETCH
      or LONG_STRETCH
    local grid = { count, warps = stretch.warps, stages = stretch.stages }
    return kernels.wide:launch(grid, stretch, out, x, width, gpu.cdiv(span, stretch.length), ...)
  end
  local grid, parts = { count, steps, warps = SHORT_STRETCH.warps }, {}
  for k in ipairs(how.identities) do
    parts[k] = gpu.empty({ count, steps }, { dtype = working_float(x), device = x.device })
  end
  kernels.summarize:launch(grid, parts, x, width)
  kernels.finish:launch(grid, out, x, width, { gpu.reduce(parts, 2, how.merge, how.identities) }, ...)
end

---@param how gpu.RowFunction
---@return fun(x: gpu.Array, options: table?, eps: number?, weight: gpu.Array?, bias: gpu.Array?): gpu.Array
function rows.define(how)
  local name, kernels = how.name, {}
  for key, f in pairs { whole = whole_rows, wide = wide_rows, summarize = summarize_parts, finish = finish_parts } do
    -- As an upvalue `how` has constant numbers; an argument's would be read at run time.
    kernels[key] = gpu.kernel(function(...) return f(how, ...) end, { name = name })
  end
  kernels.on_cpu = cpu_tiles.kernels(function(...) return whole_rows(how, ...) end, name)
  return function(x, options, eps, weight, bias)
    local axis_like = options ---@type any
    if type(axis_like) == "number" or type(axis_like) == "table" and (axis_like.axis or axis_like.dim) then
      local advice = "for the first of two, write gpu.%s(x:transpose()):transpose()"
      operands.fail(
        name,
        "it works along the last axis, and takes no axis in or before its table of options; " .. advice,
        name
      )
    end
    local shape, out = operands.array(name, x).shape, operands.options(options, "out").out
    local width = shape[#shape] or operands.fail(name, "it works along the last axis, and this array has none")
    for what, factor in pairs { weight = weight, bias = bias } do
      if operands.array(name, factor, "the " .. what).ndim ~= 1 or #factor ~= width then
        local given = operands.show_shape(factor.shape)
        operands.fail(name, "the %s has the shape %s, and must have {%d}, as the rows do", what, given, width)
      end
    end
    if eps ~= nil and type(eps) ~= "number" then operands.fail(name, "eps must be a number, not %s", core.show(eps)) end
    local result = operands.result(name, out, shape, operands.is_float(x.dtype) and x.dtype or "f32", x, weight, bias)
    if x.size > 0 then
      local flat = { x.size // width, width }
      launch(how, kernels, result:reshape(flat), core.regroup(x, flat), eps and eps + 0.0, weight, bias)
    end
    return operands.deliver(result, out)
  end
end

return rows
