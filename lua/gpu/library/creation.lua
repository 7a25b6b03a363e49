-- Constructors. As those of gpu.zeros, their results outlive a fused call.
local common = require "gpu.library.common"
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local creation = {}

-- The options, of which a bare dtype is the short form.
---@param given any
---@param keys string
---@return table
local function options_of(given, keys)
  return type(given) == "string" and { dtype = given } or operands.options(given, keys)
end

local function like(name, x, given)
  local options = options_of(given, "dtype, device")
  return operands.array(name, x).shape, { dtype = options.dtype or x.dtype, device = options.device or x.device }
end

function creation.empty_like(x, placement) return gpu.empty(like("empty_like", x, placement)) end

function creation.zeros_like(x, placement) return gpu.zeros(like("zeros_like", x, placement)) end

function creation.ones_like(x, placement) return gpu.ones(like("ones_like", x, placement)) end

function creation.full_like(x, value, placement)
  local shape, own = like("full_like", x, placement)
  return gpu.full(shape, value, own)
end

function creation.eye(rows, columns, options)
  if type(columns) ~= "number" and options == nil then
    columns, options = nil, columns
  end
  options = options_of(options, "k, dtype, device")
  rows = common.at_least("eye", rows, "the count of rows", 0)
  columns = common.at_least("eye", columns or rows, "the count of columns", 0)
  local k = math.max(math.min(operands.integer("eye", options.k or 0, "k"), columns), -rows)
  local result = gpu.zeros({ rows, columns }, { dtype = options.dtype, device = options.device })
  local length, first = math.min(rows + math.min(k, 0), columns - math.max(k, 0)), k < 0 and 1 - k * columns or 1 + k
  if length > 0 then
    result:reshape(result.size):slice(1, first, first + (length - 1) * (columns + 1), columns + 1):fill(1)
  end
  return result
end

function creation.linspace(first, last, count, options)
  options = options_of(options, "endpoint, dtype, device")
  local function is_number(x) return type(x) == "number" or type(x) == "table" and operands.is_complex(x) end
  if not (is_number(first) and is_number(last)) then
    operands.fail("linspace", "the ends must be numbers, not %s and %s", core.show(first), core.show(last))
  end
  count = common.at_least("linspace", count, "the count", 0)
  local steps = options.endpoint == false and count or count - 1
  local dtype = options.dtype or (operands.is_complex(first) or operands.is_complex(last)) and "c64" or "f32"
  local places = gpu.arange(0, count - 1, { dtype = "f64", device = options.device })
  local values = places * ((last + 0.0 - first) / math.max(steps, 1)) + (first + 0.0)
  if steps > 0 then values = gpu.where(places:eq(steps), last + 0.0, values) end
  local result = gpu.empty(count, { dtype = dtype, device = options.device })
  return result:copy(
    (operands.is_float(dtype) or operands.is_complex(result)) and values
      or values:floor():astype(dtype == "u64" and "u64" or "i64")
  )
end

local function meshgrid(options, ...)
  local indexing = common.choice("meshgrid", operands.options(options, "indexing"), "indexing", "xy", "ij")
  local vectors = table.pack(...)
  for k = 1, vectors.n do
    if operands.array("meshgrid", vectors[k], "each argument").ndim ~= 1 then
      operands.fail("meshgrid", "each array must have rank 1, not %d", vectors[k].ndim)
    end
    local axis = indexing == "xy" and vectors.n > 1 and k <= 2 and 3 - k or k
    for _ = axis + 1, vectors.n do
      vectors[k] = vectors[k]:unsqueeze(-1)
    end
  end
  return gpu.broadcast_arrays(table.unpack(vectors, 1, vectors.n))
end

function creation.meshgrid(...) return meshgrid(operands.options_first(...)) end

return creation
