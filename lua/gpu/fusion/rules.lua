-- Turns recorded calls into nodes, which are of the few kinds that the planner knows.
local OPERATIONS = require "gpu.operations.table"
local lists = require "gpu.fusion.lists"
local operands = require "gpu.arrays.operands"
local regions = require "gpu.fusion.regions"
local tiles = require "gpu.fusion.tiles"

local broadcast, row_major, size_of = regions.broadcast, regions.row_major, regions.size

local LONGEST_FOLD = 4 -- a reduction of up to this many elements is elementwise work on that many slices
local MOST_PIECES = 3 -- of a cat that is one node, in which each element is computed for every piece
local THIN = 16 -- up to this many rows, each block of a product can afford to prepare the left operand

-- A call as src/module/fusion/replay.c describes it. Arrays are regions, and numbers whose values a plan may not depend
-- on are tables of `call` and `operand`.
---@class fusion.RecordedCall
---@field name string
---@field position integer
---@field results fusion.Region[] the new arrays
---@field targets fusion.Region[] those that it writes in place
---@field arguments any[]? unless it is opaque
---@field sources fusion.Region[]? if it is
---@field is_backward boolean? it is part of a backward pass
---@field node_count integer

-- A node of the kinds "map", "reduce", "row", "take", "cat" and "scatter" can be part of a tile kernel. Its regions
-- have its shape, and so does its target, but for a reduction's and a scatter's. The others run by themselves.
---@class fusion.Node
---@field kind "map"|"reduce"|"row"|"take"|"cat"|"scatter"|"call"|"product"|"norm"
---@field call fusion.RecordedCall
---@field op string?
---@field shape integer[]
---@field inputs any[] regions, numbers, and pieces of source text as `{ text = ... }`
---@field targets fusion.Region[]
---@field reduced table<integer, boolean>? by axis
---@field kept integer[]? its shape, with 1 for those
---@field count integer? what a mean divides by
---@field is_partial boolean? the first axis counts the parts into which the reduced axes are divided
---@field [string] any

---@class fusion.Lowering
---@field nodes fusion.Node[]
---@field buffers fusion.Buffer[]
---@field call fusion.RecordedCall the one in hand
---@field origins table<fusion.Buffer, { target: fusion.Region, origin: fusion.Region }>
---@field for_thin_products table<fusion.Buffer, boolean> whether only those read it

---@param shape integer[]
---@param reduced table<integer, boolean>
---@return integer[]
local function kept_of(shape, reduced)
  local kept = {}
  for axis, extent in ipairs(shape) do
    kept[axis] = reduced[axis] and 1 or extent
  end
  return kept
end

---@param lowering fusion.Lowering
---@param node table
---@param target fusion.Region?
---@return fusion.Region target
local function add(lowering, node, target)
  node.call, node.targets = lowering.call, node.targets or { target }
  if node.reduced then node.kept = kept_of(node.shape, node.reduced) end
  node.call.node_count = node.call.node_count + 1
  lowering.nodes[#lowering.nodes + 1] = node
  return node.targets[1]
end

---@param lowering fusion.Lowering
---@param like fusion.Region on whose device it is
---@param shape integer[]
---@param dtype string
---@return fusion.Region
local function scratch(lowering, like, shape, dtype)
  local buffers = lowering.buffers
  local buffer = { number = #buffers + 1, dtype = dtype, device = like.buffer.device, shape = shape }
  buffers[buffer.number], buffer.is_new, buffer.is_scratch = buffer, true, true
  return { buffer = buffer, offset = 0, shape = shape, strides = row_major(shape) }
end

local function is_region(x) return type(x) == "table" and x.buffer ~= nil end

-- What a kernel is likely to read in place of the region, if that is elementwise work which it does on the way.
local function origin_of(lowering, x)
  local made = lowering.origins[x.buffer]
  return made and regions.same(made.target, x) and made.origin or x
end

local function map(lowering, op, inputs, target)
  lowering.origins[target.buffer] = nil
  for k, x in ipairs(inputs) do
    if is_region(x) then
      inputs[k] = broadcast(x, target.shape)
      if not lowering.origins[target.buffer] and regions.same_list(x.shape, target.shape) then
        lowering.origins[target.buffer] = { target = target, origin = origin_of(lowering, x) }
      end
    end
  end
  return add(lowering, { kind = "map", op = op, shape = target.shape, inputs = inputs }, target)
end

local function target_of(call) return call.results[1] or call.targets[1] end

---@param x fusion.Region
---@param shape integer[]
---@param strides integer[]
---@param shift integer?
---@return fusion.Region
local function view(x, shape, strides, shift)
  return { buffer = x.buffer, offset = x.offset + (shift or 0), shape = shape, strides = strides }
end

local function copy_of(list) return { table.unpack(list) } end

local function axis_of(axis, rank) return math.tointeger(axis < 0 and axis + rank + 1 or axis) end

local function list_regions(list, x)
  if is_region(x) then
    list[#list + 1] = x
  elseif type(x) == "table" then
    for _, item in pairs(x) do
      list_regions(list, item)
    end
  end
  return list
end

-- Each takes the call's arguments after the lowering and the call.
---@type table<string, fun(lowering: fusion.Lowering, call: fusion.RecordedCall, ...: any): any>
local RULES = {}

function RULES.call(lowering, call)
  local inputs = call.sources or list_regions({}, call.arguments)
  local targets = lists.extend(copy_of(call.results), call.targets)
  add(lowering, { kind = "call", inputs = inputs, targets = targets })
end

-- Strings are dtypes here, which the dry run has checked.
local function as_input(x)
  if type(x) == "table" then return x end
  return { text = type(x) == "string" and ("%q"):format(x) or tostring(x) }
end

function RULES.elementwise(lowering, call, ...)
  local inputs = {}
  for k = 1, call.name == "atan" and 2 or OPERATIONS[call.name].elementwise do
    local x = select(k, ...)
    if type(x) == "table" and not (x.buffer or x.operand) then break end -- the options
    inputs[k] = as_input(x)
  end
  while inputs[#inputs].text == "nil" do
    inputs[#inputs] = nil
  end
  map(lowering, call.name, inputs, target_of(call))
end

RULES.power = RULES.elementwise

function RULES.copy(lowering, call, x, source)
  map(lowering, "copy", { as_input(call.name == "clone" and x or source) }, target_of(call))
end

local function fold(lowering, op, x, reduced, target)
  local shape, shifts = copy_of(x.shape), { 0 }
  for axis in pairs(reduced) do
    local before = #shifts
    for k = before + 1, before * shape[axis] do
      shifts[k] = shifts[k - before] + x.strides[axis]
    end
    shape[axis] = 1
  end
  local slices = {}
  for k, shift in ipairs(shifts) do
    slices[k] = view(x, shape, x.strides, shift)
  end
  add(
    lowering,
    { kind = "map", op = op, folds = true, shape = shape, inputs = slices },
    view(target, shape, row_major(shape))
  )
end

-- Where the results are too few to occupy the device, each part of the reduced axes gets one of its own first.
local function reduce_in_parts(lowering, node, parts, target)
  local x, op = node.inputs[1], node.op == "mean" and "sum" or node.op
  local shape, reduced = { parts, table.unpack(x.shape) }, table.move(node.reduced, 1, #x.shape, 2, {})
  local kept = kept_of(shape, reduced)
  local partial = { kind = "reduce", op = op, shape = shape, reduced = reduced, is_partial = true }
  partial.inputs = { view(x, shape, { 0, table.unpack(x.strides) }) }
  node.inputs = { add(lowering, partial, scratch(lowering, x, kept, tiles.working_dtype(op, x.buffer.dtype))) }
  node.shape, node.reduced, node.combines_parts = kept, { true }, true
  add(lowering, node, target)
end

-- What stands in the place of the axes may be the options.
local function named_axes(axes, options, rank)
  if type(axes) == "number" then return { axes } end
  if axes and (axes[1] or options) then return axes end
  return { table.unpack({ 1, 2, 3, 4, 5, 6, 7, 8 }, 1, rank) }
end

function RULES.reduction(lowering, call, x, axes, options)
  local op, reduced, length, rank = call.name, {}, 1, #x.shape
  for _, axis in ipairs(named_axes(axes, options, rank)) do
    axis = axis_of(axis, rank)
    reduced[axis], length = x.shape[axis] > 1 or nil, length * x.shape[axis]
  end
  local finds_place, parts = op:find "^arg", tiles.parts(origin_of(lowering, x), reduced, length)
  if finds_place and (length == 1 or parts > 1 or next(reduced, (next(reduced)))) or parts > 1 and rank == 8 then
    return RULES.call(lowering, call)
  end
  local out = call.targets[1]
  local target = out and scratch(lowering, x, out.shape, out.buffer.dtype) or call.results[1]
  local node = { kind = "reduce", op = op, shape = x.shape, inputs = { x }, reduced = reduced, count = length }
  if length <= LONGEST_FOLD and not finds_place then
    fold(lowering, op, x, reduced, target)
  elseif parts > 1 then
    reduce_in_parts(lowering, node, parts, target)
  else
    add(lowering, node, target)
  end
  if out then map(lowering, "copy", { target }, out) end
end

function RULES.row(lowering, call, x, ...)
  local op, target, shape = call.name, call.results[1], x.shape
  local weight, bias, eps = ...
  if op == "rms_norm" then
    bias, eps = nil, bias
  end
  weight, bias = is_region(weight) and weight or nil, is_region(bias) and bias or nil
  eps = type(eps) == "number" and eps + 0.0 or 1e-5
  local matrix = op == "rms_norm" and lowering.for_thin_products[target.buffer] and regions.as_matrix(x)
  if matrix and x.buffer.dtype == target.buffer.dtype then
    return add(lowering, { kind = "norm", inputs = { matrix, weight }, eps = eps }, target)
  end
  if shape[#shape] == 1 or not tiles.holds_row(shape[#shape], x.buffer.device) then
    return RULES.call(lowering, call)
  end
  local dtype = operands.working_float(x.buffer)
  local function next_target(is_last) return is_last and target or scratch(lowering, x, shape, dtype) end
  local node = { kind = "row", op = op, shape = shape, inputs = { x, op ~= "softmax" and eps or nil } }
  x = add(lowering, node, next_target(not (weight or bias)))
  if weight then x = map(lowering, "__mul", { x, weight }, next_target(not bias)) end
  if bias then map(lowering, "__add", { x, bias }, target) end
end

---@param caller string? the composed operation under whose name a stray index is reported
function RULES.take(lowering, call, x, indices, axis, _, caller)
  axis = axis_of(axis or 1, #x.shape)
  local target = call.results[1]
  local shape, source_strides, index_strides = target.shape, {}, {}
  local extra = call.name ~= "take_along" and #indices.shape - 1 or 0
  for k = 1, #shape do
    local own = k < axis and k or k > axis + extra and k - extra
    source_strides[k] = own and x.shape[own] > 1 and x.strides[own] or 0
    index_strides[k] = not own and indices.strides[k - axis + 1] or 0
  end
  indices = call.name ~= "take_along" and view(indices, shape, index_strides) or broadcast(indices, shape)
  local node = { kind = "take", shape = shape, inputs = { indices, x }, start = view(x, shape, source_strides) }
  node.length, node.stride, node.caller = x.shape[axis], x.strides[axis], caller
  add(lowering, node, target)
end

RULES.gather = RULES.take

function RULES.scatter(lowering, call, target, indices, values)
  local inputs, shape = { values, table.unpack(is_region(indices) and { indices } or indices) }, {}
  for _, x in ipairs(inputs) do
    if x.buffer == target.buffer then return RULES.call(lowering, call) end
    for back = 0, #x.shape - 1 do
      shape[back + 1] = math.max(shape[back + 1] or 1, x.shape[#x.shape - back])
    end
  end
  lists.reverse(shape)
  for k, x in ipairs(inputs) do
    inputs[k] = broadcast(x, shape)
  end
  add(lowering, { kind = "scatter", shape = shape, inputs = inputs }, target)
end

function RULES.cat(lowering, call, pieces, axis)
  local target = call.results[1]
  axis = axis_of(type(axis) == "number" and axis or 1, #target.shape)
  if #pieces > 1 and #pieces <= MOST_PIECES then
    return add(lowering, { kind = "cat", shape = target.shape, inputs = pieces, axis = axis }, target)
  end
  local done = 0
  for _, piece in ipairs(pieces) do
    map(lowering, "copy", { piece }, view(target, piece.shape, target.strides, done * target.strides[axis]))
    done = done + piece.shape[axis]
  end
end

function RULES.product(lowering, call, a, b, options)
  local matrix = regions.as_matrix(a)
  if not matrix then return RULES.call(lowering, call) end
  b = #b.shape == 1 and view(b, { b.shape[1], 1 }, { b.strides[1], 1 }) or b
  local shape = { matrix.shape[1], b.shape[2] }
  local node = { kind = "product", inputs = { matrix, b }, tf32 = options and options.tf32 and true or false }
  add(lowering, node, view(call.results[1], shape, row_major(shape)))
end

---@param calls fusion.RecordedCall[]
---@return table<fusion.Buffer, boolean>
local function find_thin_operands(calls)
  local found = {}
  for _, call in ipairs(calls) do
    local a = call.name == "matmul" and call.arguments and call.arguments[1]
    if a and size_of(a.shape) <= THIN * a.shape[#a.shape] then found[a.buffer] = not a.buffer.is_wanted end
  end
  for _, call in ipairs(next(found) and calls or {}) do
    for _, x in ipairs(call.sources or list_regions({}, call.arguments)) do
      if found[x.buffer] and not (call.name == "matmul" and call.arguments and x == call.arguments[1]) then
        found[x.buffer] = false
      end
    end
  end
  return found
end

-- Adds to the buffers the scratch that the nodes need.
---@param buffers fusion.Buffer[]
---@param calls fusion.RecordedCall[]
---@param one_by_one boolean every call is to run by itself
---@return fusion.Node[]
return function(buffers, calls, one_by_one)
  local lowering = { nodes = {}, buffers = buffers, origins = {}, for_thin_products = find_thin_operands(calls) }
  for _, call in ipairs(calls) do
    lowering.call, call.node_count = call, 0
    for _, result in ipairs(call.results) do
      result.buffer.shape = result.shape
    end
    local arguments = not one_by_one and call.arguments
    if arguments then
      RULES[OPERATIONS[call.name].fusion or "elementwise"](lowering, call, table.unpack(arguments, 1, 5))
    else
      RULES.call(lowering, call)
    end
  end
  return lowering.nodes
end
