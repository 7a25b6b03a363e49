-- A complex array in a kernel is a table of real views of its shape, its *planes*: for c64 one of u64, and for c128 two
-- of f64. This is its metatable, with the accesses. The front end gives an argument as its `words`: see complex_words.
local Complex = require "gpu.tile.complex.tile"
local gpu = require "gpu"
local op = require "gpu.intrinsics"

local View = { __complex = "view" }

local function planes_of(view)
  local words = rawget(view, "words")
  if not words then return view.planes end
  if words.dtype == "u64" then return { words } end
  return { words:slice(-1, 1, 1):squeeze(-1), words:slice(-1, 2, 2):squeeze(-1) }
end

-- The words of a value, one for each plane of that dtype.
---@param x Tile
---@param dtype string
---@return Tile, Tile?
function View.pack(x, dtype)
  local z = gpu.astype(x, dtype)
  if dtype == "c128" then return z.re, z.im end
  return z.re:bitcast("u32"):astype "u64" | z.im:bitcast("u32"):astype "u64" << 32
end

---@param first Tile
---@param second Tile?
---@return Tile
function View.unpack(first, second)
  if second then return Complex.new(first, second) end
  return Complex.new(first:astype("u32"):bitcast "f32", (first >> 32):astype("u32"):bitcast "f32")
end

-- The view that f makes of each plane.
---@param f function
---@param view any
---@param ... any its other arguments
---@return any
function View.each(f, view, ...)
  local planes = planes_of(view)
  return setmetatable({ planes = { f(planes[1], ...), planes[2] and f(planes[2], ...) } }, View)
end

-- Of the first plane.
---@param f function
---@return function
function View.asking(f)
  return function(view, ...) return f(op.kind(view) == "view" and planes_of(view)[1] or view, ...) end
end

local function check(name, view, value)
  if op.kind(view) ~= "view" then op.fail(name .. " works on an array, not on %s", view) end
  if type(view) ~= "table" then
    op.fail(name .. ": %s cannot hold %s; use z:real(), z:imag() or z:abs()", view, value)
  end
end

-- The operation `name`, whose options are its argument `last` after the array.
---@param name string
---@param last integer
---@return function
function View.reading(name, last)
  return function(view, ...)
    local arguments, count = { ... }, math.max(last, select("#", ...))
    local options = arguments[last]
    local pad = op.kind(options) == "table" and options.pad or nil
    check(name, view, pad)
    local function read(plane, k)
      if op.kind(pad) == "number" or op.kind(pad) == "tile" then
        local own = {}
        for key, value in pairs(options) do
          own[key] = value
        end
        own.pad, arguments[last] = select(k, View.pack(pad, view.dtype)), own
      end
      return op[name](plane, table.unpack(arguments, 1, count))
    end
    -- In a loop, the tiles would lose the marks on their padding.
    local planes = planes_of(view)
    return View.unpack(read(planes[1], 1), planes[2] and read(planes[2], 2))
  end
end

---@param name string
---@return function
function View.writing(name)
  return function(view, index, x, options, ...)
    check(name, view, x)
    if op.kind(options) == "table" and options.atomic then op.fail(name .. ": complex numbers have no atomics") end
    for k, plane in ipairs(planes_of(view)) do
      op[name](plane, index, (select(k, View.pack(x, view.dtype))), options, ...)
    end
  end
end

function View.__index(view, key)
  local planes = planes_of(view)
  if op.kind(key) ~= "string" then
    if planes[1].ndim > 1 then
      return View.each(function(plane) return plane[key] end, view)
    end
    return View.unpack(planes[1][key], planes[2] and planes[2][key])
  end
  if key == "dtype" then return planes[2] and "c128" or "c64" end
  local field = Complex.field(planes[1], key)
  for axis in op.unroll(1, key == "strides" and planes[2] and #field or 0) do
    field[axis] = field[axis] // 2
  end
  return field
end

function View.__newindex(view, key, x)
  for k, plane in ipairs(planes_of(view)) do
    plane[key] = select(k, View.pack(x, view.dtype))
  end
end

function View.__len(view) return #planes_of(view)[1] end

function View.__eq() op.fail "attempt to compare a whole array; in a kernel, load a tile of it" end

return View
