-- einsum, tensordot and vecdot. Each sum over an axis that two operands share is a matrix product.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local contractions = {}

-- An array with a character for each axis. The axes of an ellipsis are digits, counted from the last.
---@class gpu.Term
---@field array gpu.Array
---@field labels string

local ELLIPSIS = "87654321"

local function has(labels, label) return labels:find(label, 1, true) ~= nil end

-- The labels that are among the others, and those that are not.
---@param labels string
---@param others string
---@return string, string
local function divide(labels, others)
  local among = labels:gsub(".", function(label) return not has(others, label) and "" end)
  local apart = labels:gsub(".", function(label) return has(others, label) and "" end)
  return among, apart
end

---@param term gpu.Term
---@param labels string
---@return integer[]
local function axes_of(term, labels)
  local axes = {}
  for label in labels:gmatch "." do
    axes[#axes + 1] = term.labels:find(label, 1, true)
  end
  return axes
end

-- With each label that repeats taken along its diagonal.
---@param term gpu.Term
---@return gpu.Term
local function diagonals(term)
  local first, label, second = term.labels:match "()(.).-()%2"
  if not first then return term end
  local x, pair = term.array, { first, second }
  local others, side = common.other_axes(x, pair), x.shape[first]
  if side ~= x.shape[second] then
    operands.fail("einsum", "'%s' names axes of %d and of %d in one operand", label, side, x.shape[second])
  end
  x = common.reshaped(x:permute(common.joined(others, pair)), common.joined(common.extents(x, others), { side * side }))
  local labels = term.labels:sub(1, first - 1) .. term.labels:sub(first + 1, second - 1) .. term.labels:sub(second + 1)
  return diagonals { array = x:slice(-1, 1, -1, side + 1), labels = labels .. label }
end

-- With the sum taken over the labels that are not needed.
---@param term gpu.Term
---@param needed string
---@return gpu.Term
local function summed(term, needed)
  local kept, dropped = divide(term.labels, needed)
  if dropped == "" then return term end
  return { array = term.array:sum(axes_of(term, dropped), { keep = false }), labels = kept }
end

-- The term with an axis for each of three groups of labels.
local function grouped(term, first, second, third)
  local function size(labels) return (select(2, common.extents(term.array, axes_of(term, labels)))) end
  local ordered = term.array:permute(axes_of(term, first .. second .. third))
  return common.reshaped(ordered, { size(first), size(second), size(third) })
end

---@param a gpu.Term
---@param b gpu.Term
---@param needed string the labels of the result and of the operands to come
---@return gpu.Term
local function contracted(a, b, needed)
  a, b = summed(a, needed .. b.labels), summed(b, needed .. a.labels)
  local shared, rows = divide(a.labels, b.labels)
  local batch, inner = divide(shared, needed)
  local _, columns = divide(b.labels, a.labels)
  local dtype = gpu.result_type(a.array, b.array)
  local left, right = grouped(a, batch, rows, inner), grouped(b, batch, inner, columns)
  local product
  if inner == "" then
    -- Integers are as wide as in the other products, since a later operand may sum these.
    local wide = dtype:find "^[iu]" and dtype ~= "u64" and "i64" or dtype
    product = common.as(left, wide) * common.as(right, wide)
  elseif rows == "" and columns == "" then
    product = contractions.vecdot(operands.is_complex(left) and left:conj() or left, right:transpose())
  else
    if batch == "" then
      left, right = left[1], right[1]
    end
    product = gpu.matmul(common.as(left, dtype), common.as(right, dtype))
  end
  local shape =
    common.joined(common.extents(a.array, axes_of(a, batch .. rows)), (common.extents(b.array, axes_of(b, columns))))
  return { array = product:reshape(shape), labels = batch .. rows .. columns }
end

-- Contracts from left to right. A result with no axis is a Lua number, as that of `sum` is.
---@param name string
---@param terms gpu.Term[]
---@param wanted string
---@param out gpu.Array?
---@return any
local function evaluate(name, terms, wanted, out)
  local result = terms[1]
  for k = 2, #terms do
    local needed = wanted
    for later = k + 1, #terms do
      needed = needed .. terms[later].labels
    end
    result = contracted(result, terms[k], needed)
  end
  result = summed(result, wanted)
  local array = result.array:permute(axes_of(result, wanted))
  if wanted == "" and out == nil then return array:totable() end
  if out == nil and (#terms == 1 or result.labels ~= wanted) then return array:clone() end
  return common.deliver(name, array, out)
end

-- The labels, with a digit for each of `count` axes in the place of an ellipsis.
local function spelt_out(text, count)
  if not (text:find "^%a*$" or text:find "^%a*%.%.%.%a*$") then
    operands.fail("einsum", "'%s' must be letters, with at most one '...', as in 'ij,jk->ik'", text)
  end
  return (text:gsub("%.%.%.", ELLIPSIS:sub(#ELLIPSIS + 1 - count)))
end

-- Gives each label one extent in all of the terms, by broadcasting.
---@param terms gpu.Term[]
local function broadcast(terms)
  local extents = {}
  for _, term in ipairs(terms) do
    for axis, extent in ipairs(term.array.shape) do
      local label = term.labels:sub(axis, axis)
      local known = extents[label] or 1
      if known ~= 1 and extent ~= 1 and known ~= extent then
        operands.fail("einsum", "'%s' names axes of %d and of %d", label:gsub("%d", "..."), known, extent)
      end
      extents[label] = known == 1 and extent or known
    end
  end
  for _, term in ipairs(terms) do
    local shape = {}
    for label in term.labels:gmatch "." do
      shape[#shape + 1] = extents[label]
    end
    term.array = term.array:broadcast(shape)
  end
end

local function einsum(options, subscripts, ...)
  if type(subscripts) ~= "string" then
    operands.fail(
      "einsum",
      "it takes subscripts first, as in gpu.einsum('ij,jk->ik', a, b), not %s",
      core.show(subscripts)
    )
  end
  if options and options[1] ~= nil then operands.array("einsum", options, "each operand") end
  subscripts = subscripts:gsub("%s", "")
  local inputs, wanted = subscripts:match "^(.-)%->(.*)$"
  local terms, all, widest, count = {}, "", 0, select(2, (inputs or subscripts):gsub(",", "")) + 1
  if count ~= select("#", ...) then
    operands.fail("einsum", "'%s' is for %d arrays, and there are %d", subscripts, count, select("#", ...))
  end
  for text in (inputs or subscripts):gmatch "[^,]*" do
    local x = operands.array("einsum", (select(#terms + 1, ...)), "each operand")
    local unnamed = math.max(x.ndim - #text:gsub("%.", ""), 0)
    local labels = spelt_out(text, unnamed)
    if #labels ~= x.ndim then
      operands.fail(
        "einsum",
        "'%s' does not fit the shape %s: give a letter for each axis",
        text,
        operands.show_shape(x.shape)
      )
    end
    terms[#terms + 1], all, widest = diagonals { array = x, labels = labels }, all .. labels, math.max(widest, unnamed)
  end
  if not wanted then
    wanted = "..."
    for byte = ("A"):byte(), ("z"):byte() do
      local label = string.char(byte)
      if label:find "%a" and select(2, all:gsub(label, "")) == 1 then wanted = wanted .. label end
    end
  end
  wanted = spelt_out(wanted, widest)
  if wanted:find "(.).*%1" or select(2, divide(wanted, all)) ~= "" then
    operands.fail("einsum", "in '%s', each letter of the result must come once, and be in an operand", subscripts)
  end
  broadcast(terms)
  return evaluate("einsum", terms, wanted, operands.options(options, "out").out)
end

function contractions.einsum(...) return einsum(operands.options_first(...)) end

function contractions.tensordot(a, b, axes, options)
  axes, options = operands.axis_and_options(axes, options, "out")
  operands.array("tensordot", a)
  operands.array("tensordot", b, "the second argument")
  if type(axes) ~= "table" then
    local count = common.at_least("tensordot", axes or 2, "the count of axes", 0)
    if count > math.min(a.ndim, b.ndim) then
      operands.fail("tensordot", "arrays of rank %d and %d cannot share %d axes", a.ndim, b.ndim, count)
    end
    axes = { {}, {} }
    for k = 1, count do
      axes[1][k], axes[2][k] = a.ndim - count + k, k
    end
  end
  if #axes ~= 2 then operands.fail("tensordot", "the axes must be a count, or two lists as in {{1, 2}, {2, 1}}") end
  local of_a, of_b = common.axes("tensordot", a, axes[1]), common.axes("tensordot", b, axes[2])
  local own, other = operands.show_shape((common.extents(a, of_a))), operands.show_shape((common.extents(b, of_b)))
  if own ~= other then operands.fail("tensordot", "the axes to be summed have the extents %s and %s", own, other) end
  local left, right = ("abcdefgh"):sub(1, a.ndim), ("ABCDEFGH"):sub(1, b.ndim)
  for k, axis in ipairs(of_b) do
    right = right:sub(1, axis - 1) .. left:sub(of_a[k], of_a[k]) .. right:sub(axis + 1)
  end
  local wanted = select(2, divide(left, right)) .. select(2, divide(right, left))
  return evaluate("tensordot", { { array = a, labels = left }, { array = b, labels = right } }, wanted, options.out)
end

function contractions.vecdot(a, b, axis, options)
  axis, options = operands.axis_and_options(axis, options, "keep, out")
  local rank = math.max(operands.array("vecdot", a).ndim, operands.array("vecdot", b, "the second argument").ndim)
  local back = rank - core.check_axis(axis or -1, rank)
  local own, other = a.shape[a.ndim - back], b.shape[b.ndim - back]
  if own ~= other then
    local shapes = operands.show_shape(a.shape) .. " and " .. operands.show_shape(b.shape)
    operands.fail("vecdot", "%s must have one extent along axis %d", shapes, rank - back)
  end
  local dtype = gpu.result_type(a, b)
  if not dtype:find "^c" then
    dtype = operands.is_float(dtype) and (operands.widened[dtype] or dtype) or dtype == "u64" and dtype or "i64"
  end
  if operands.is_complex(a) then a = a:conj() end
  local sums = (common.as(a, dtype) * common.as(b, dtype)):sum(rank - back)
  return common.reduced("vecdot", sums, { rank - back }, axis ~= nil or rank > 1, options)
end

return contractions
