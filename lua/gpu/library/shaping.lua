-- Operations that move, repeat or surround elements.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local shaping = {}

local function as_list(x) return type(x) == "table" and x or { x } end

function shaping.moveaxis(x, from, to)
  if from == nil or to == nil then operands.fail("moveaxis", "it needs both axes, as in a:moveaxis(1, -1)") end
  from, to = common.axes("moveaxis", x, from), common.axes("moveaxis", x, to)
  if #from ~= #to then operands.fail("moveaxis", "%d axes need as many places, not %d", #from, #to) end
  local order, sources = {}, common.joined(from, common.other_axes(x, from))
  for k, place in ipairs(common.joined(to, common.other_axes(x, to))) do
    order[place] = sources[k]
  end
  return x:permute(order)
end

function shaping.broadcast_arrays(...)
  local views, shape = table.pack(...), {}
  for k = 1, views.n do
    local own = operands.array("broadcast_arrays", views[k], "each argument").shape
    while #shape < #own do
      table.insert(shape, 1, 1)
    end
    for axis, extent in ipairs(own) do
      if extent ~= 1 then shape[#shape - #own + axis] = extent end
    end
  end
  for k = 1, views.n do
    views[k] = views[k]:broadcast(shape)
  end
  return table.unpack(views, 1, views.n)
end

function shaping.stack(arrays, axis, options)
  axis, options = operands.axis_and_options(axis, options, "out")
  if type(arrays) == "table" and next(arrays) == nil then operands.fail("stack", "the list is empty") end
  if type(arrays) ~= "table" or #arrays == 0 then
    error(("stack takes a list of arrays, as in gpu.stack({a, b}, axis), not %s"):format(core.show(arrays)))
  end
  local pieces, wanted = {}, nil
  for k, x in ipairs(arrays) do
    local own = operands.show_shape(operands.array("stack", x, "each item").shape)
    wanted = wanted or own
    if own ~= wanted then operands.fail("stack", "the shapes must be the same, and not %s and %s", wanted, own) end
    pieces[k] = x:unsqueeze(axis or 1)
  end
  return common.deliver("stack", gpu.cat(pieces, axis or 1), options.out)
end

function shaping.unstack(x, axis)
  axis = core.check_axis(axis or 1, operands.array("unstack", x).ndim)
  local views = {}
  for i = 1, x.shape[axis] do
    views[i] = x:slice(axis, i, i):squeeze(axis)
  end
  return views
end

function shaping.split(x, sizes, axis)
  axis = core.check_axis(axis or 1, operands.array("split", x).ndim)
  local extent, views, passed = x.shape[axis], {}, 0
  local count = type(sizes) == "table" and #sizes or common.at_least("split", sizes, "the count of parts", 1)
  for k = 1, count do
    local size = type(sizes) == "table" and common.at_least("split", sizes[k], "each size", 0) or extent // count
    views[k], passed = x:slice(axis, passed + 1, passed + size), passed + size
  end
  if passed ~= extent then
    local advice = "give a count that divides it, or a list of sizes"
    operands.fail("split", "the parts add up to %d, and axis %d has %d: %s", passed, axis, extent, advice)
  end
  return views
end

function shaping.roll(x, shift, axis, options)
  axis, options = operands.axis_and_options(axis, options, "out")
  local rolled = operands.array("roll", x)
  if axis == nil then rolled = common.flat(x) end
  local axes = as_list(axis or 1)
  if type(shift) == "table" and #shift ~= #axes then
    operands.fail("roll", "%d shifts need as many axes, not %d", #shift, axis and #axes or 0)
  end
  for k, given in ipairs(axes) do
    local along = core.check_axis(given, rolled.ndim)
    local length = rolled.shape[along]
    local by = operands.integer("roll", type(shift) == "table" and shift[k] or shift, "the shift") % math.max(length, 1)
    rolled = gpu.cat({ rolled:slice(along, length - by + 1), rolled:slice(along, 1, length - by) }, along)
  end
  return common.deliver("roll", (rolled == x and x:clone() or rolled):reshape(x.shape), options.out)
end

-- Repeats each stretch that the axes after `last` span, which makes `axis` that many times as long.
---@param x gpu.Array
---@param last integer
---@param axis integer
---@param times integer
---@return gpu.Array
local function repeated(x, last, axis, times)
  local shape, outer, inner = x.shape, 1, 1
  for k, extent in ipairs(shape) do
    outer, inner = outer * (k <= last and extent or 1), inner * (k > last and extent or 1)
  end
  local copies = common.reshaped(x, { outer, 1, inner }):broadcast { outer, times, inner }
  shape[axis] = shape[axis] * times
  return copies:clone():reshape(shape)
end

function shaping.tile(x, repetitions, options)
  local out, result = operands.options(options, "out").out, operands.array("tile", x)
  repetitions = as_list(repetitions or false)
  while result.ndim < #repetitions do
    result = result:unsqueeze(1)
  end
  for k = #repetitions, 1, -1 do
    local axis, times = result.ndim - #repetitions + k, common.at_least("tile", repetitions[k] or nil, "a count", 0)
    if times ~= 1 or k == 1 then result = repeated(result, axis - 1, axis, times) end
  end
  return common.deliver("tile", result == x and x:clone() or result, out)
end

function shaping.repeat_each(x, counts, axis, options)
  local name = "repeat_each"
  axis, options = operands.axis_and_options(axis, options, "out")
  operands.array(name, x)
  if axis == nil then x = common.flat(x) end
  axis = core.check_axis(axis or 1, x.ndim)
  if type(counts) == "table" then counts = gpu.array(counts, { dtype = "i64", device = x.device }) end
  if not core.is_array(counts) then
    return common.deliver(name, repeated(x, axis, axis, common.at_least(name, counts, "the count", 0)), options.out)
  end
  local length = x.shape[axis]
  if common.integers(name, counts, "the counts").ndim > 1 or counts.size ~= length and counts.size ~= 1 then
    local given = operands.show_shape(counts.shape)
    operands.fail(name, "the counts have the shape %s, and must have {%d}, as the axis does", given, length)
  end
  if counts.size > 0 then common.at_least(name, counts:min(), "each count", 0) end
  local ends = counts:broadcast(length):cumsum(1)
  local places = gpu.arange(length > 0 and ends[length] or 0, { device = x.device })
  return common.deliver(name, x:take(ends:searchsorted(places), axis), options.out)
end

function shaping.pad(x, widths, options)
  options = operands.options(options, "pad, out")
  local result, pad = operands.array("pad", x), options.pad or 0
  if type(pad) == "string" then common.choice("pad", options, "pad", "clamp", "wrap", "mirror") end
  if type(widths) == "table" and #widths ~= x.ndim then
    local advice = "each is a number or {before, after}, as in a:pad { { 1, 2 } } for a vector"
    operands.fail(
      "pad",
      "the array has rank %d, so the widths need as many entries, not %d: %s",
      x.ndim,
      #widths,
      advice
    )
  end
  for axis, length in ipairs(x.shape) do
    local width = type(widths) == "table" and widths[axis] or widths
    if type(width) ~= "table" then width = { width, width } end
    local before, after = common.at_least("pad", width[1], "a width", 0), common.at_least("pad", width[2], "a width", 0)
    if before + after ~= 0 and type(pad) == "string" then
      if length == 0 then operands.fail("pad", 'axis %d is empty, so "%s" has nothing to repeat', axis, pad) end
      local placement = { device = x.device }
      local places =
        gpu.arange(length, placement):gather(gpu.arange(1 - before, length + after, placement), { pad = pad })
      result = result:take(places, axis)
    elseif before + after ~= 0 then
      local function border(extent)
        local shape = result.shape
        shape[axis] = extent
        return common.constant(x, pad --[[@as number]], shape)
      end
      result = gpu.cat({ border(before), result, border(after) }, axis)
    end
  end
  return common.deliver("pad", result == x and x:clone() or result, options.out)
end

for name, keeps in pairs { tril = gpu.le, triu = gpu.ge } do
  shaping[name] = function(x, k, options)
    k, options = operands.axis_and_options(k, options, "out")
    local shape, placement = operands.array(name, x).shape, { device = x.device }
    if #shape < 2 then operands.fail(name, "it needs two axes, and the shape is %s", operands.show_shape(shape)) end
    local diagonals = gpu.arange(shape[#shape], placement) - gpu.arange(shape[#shape - 1], placement):unsqueeze(2)
    local kept = keeps(diagonals, operands.integer(name, k or 0, "the diagonal"))
    return common.deliver(name, gpu.where(kept, x, common.constant(x, 0)), options.out)
  end
end

return shaping
