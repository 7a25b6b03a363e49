-- gpu.csr(offsets, columns, values, shape): a matrix in compressed sparse rows, which gpu.matmul takes on its left.
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"
local product = require "gpu.kernels.sparse.product"

local LONGEST_SIDE = 1 << 30

local function fail(...) operands.fail("csr", ...) end

---@param x any
---@param name string
---@param like gpu.Array? on whose device it must be
local function check_vector(x, name, like)
  if operands.array("csr", x, name).ndim ~= 1 then
    fail("%s must be a vector, not of %s", name, operands.show_shape(x.shape))
  end
  if not like then return end
  if not x.dtype:find "^[iu]" then fail("%s must be integers, not %s", name, x.dtype) end
  if x.device ~= like.device then fail("%s are on %s and values on %s", name, x.device, like.device) end
end

---@param shape any
---@return integer rows, integer columns
local function check_shape(shape)
  if type(shape) ~= "table" or #shape ~= 2 then fail "the shape must be {rows, columns}" end
  local rows, columns = operands.integer("csr", shape[1], "a side"), operands.integer("csr", shape[2], "a side")
  if math.min(rows, columns) < 0 or math.max(rows, columns) > LONGEST_SIDE then
    fail("the sides must be from 0 to 2^30, not %d and %d", rows, columns)
  end
  return rows, columns
end

---@param wrong gpu.Array of bool
---@return integer? index
local function first_of(wrong) return #wrong > 0 and wrong:any() and wrong:argmax() or nil end

---@param offsets gpu.Array
---@param columns gpu.Array
---@param count integer of the values
---@param height integer
---@param width integer
local function check_pattern(offsets, columns, count, height, width)
  if #columns ~= count then fail("there are %d columns for %d values", #columns, count) end
  if #offsets ~= height + 1 then fail("%d rows need %d offsets, not %d", height, height + 1, #offsets) end
  if offsets[1] ~= 1 then fail("the first offset must be 1, not %d: indices count from 1", offsets[1]) end
  if offsets[#offsets] ~= count + 1 then
    fail("the last offset must be %d, one past the last value, not %d", count + 1, offsets[#offsets])
  end
  local row = first_of(offsets:slice(1, 2, -1):lt(offsets:slice(1, 1, -2)))
  if row then
    fail("the offsets must not fall, but those of row %d are %d and %d", row, offsets[row], offsets[row + 1])
  end
  local n = first_of(columns:lt(1) | columns:gt(width))
  if n then fail("column %d, of value %d, is not from 1 to %d", columns[n], n, width) end
end

local pattern_of = gpu.fuse(function(offsets, columns, ...)
  check_pattern(offsets, columns, ...)
  return product.encode(offsets:astype "i64", columns)
end)

---@param offsets gpu.Array
---@param columns gpu.Array
---@param values gpu.Array
---@param shape integer[]
---@return gpu.Csr
return function(offsets, columns, values, shape)
  check_vector(values, "values")
  check_vector(offsets, "offsets", values)
  check_vector(columns, "columns", values)
  local height, width = check_shape(shape)
  local pattern = pattern_of(offsets, columns, #values, height, width)
  for _, array in pairs(pattern) do
    array:keep() -- past a fused function that this is called in
  end
  local fields = { values = values:keep(), dtype = values.dtype, device = values.device, matmul = gpu.matmul }
  return setmetatable({}, {
    __index = function(_, key) return key == "shape" and { height, width } or fields[key] end,
    __name = "gpu.csr",
    __newindex = function() error("csr: its fields cannot be set; write into its values, or make another", 2) end,
    __tostring = function()
      return ("%s csr {%d, %d} with %d values on %s"):format(fields.dtype, height, width, #pattern.codes, fields.device)
    end,
    multiply = function(x, out) return product.multiply(pattern, values, height, width, x, out) end,
  })
end
