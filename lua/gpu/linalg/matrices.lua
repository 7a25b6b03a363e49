-- What the functions of gpu.linalg share: an array as a batch of matrices in its last two axes.
local core = require "gpu.core"
local gpu = require "gpu"
local operands = require "gpu.arrays.operands"

local matrices = {}
local fail = operands.fail

---@param name string
---@param a any
---@return integer[] batch, integer rows, integer columns
function matrices.split(name, a)
  local shape = operands.array(name, a).shape
  if #shape < 2 then fail(name, "a matrix needs two axes, and the shape is %s", shape) end
  return { table.unpack(shape, 1, #shape - 2) }, shape[#shape - 1], shape[#shape]
end

---@param name string
---@param a any
---@return integer[] batch, integer side
function matrices.square(name, a)
  local batch, rows, columns = matrices.split(name, a)
  if rows ~= columns then fail(name, "the matrix must be square, and the shape is %s", a.shape) end
  return batch, rows
end

-- The shape of the batch's axes and then these.
---@param batch integer[]
---@param ... integer
---@return integer[]
function matrices.shape(batch, ...)
  local last = { ... }
  return table.move(last, 1, #last, #batch + 1, { table.unpack(batch) })
end

---@param batch integer[]
---@return integer
function matrices.count(batch)
  local count = 1
  for _, extent in ipairs(batch) do
    count = count * extent
  end
  return count
end

-- The dtype of the elements, or of their parts.
---@param a gpu.Array
---@return string
local function part_dtype(a) return core.part_dtypes[a.dtype] or a.dtype end

---@param a gpu.Array
---@return boolean
function matrices.has_floats(a) return operands.is_float(part_dtype(a)) end

-- Of real results that are computed in floats.
---@param a gpu.Array
---@param b gpu.Array?
---@return string
function matrices.real_dtype(a, b) return (part_dtype(a) == "f64" or part_dtype(b or a) == "f64") and "f64" or "f32" end

-- A float dtype, or its complex one if either array is complex.
---@param dtype string
---@param a gpu.Array
---@param b gpu.Array?
---@return string
function matrices.of_kind(dtype, a, b)
  if not (operands.is_complex(a) or operands.is_complex(b)) then return dtype end
  return dtype == "f64" and "c128" or "c64"
end

-- Of other results that are computed in floats.
---@param a gpu.Array
---@param b gpu.Array?
---@return string
function matrices.dtype(a, b) return matrices.of_kind(matrices.real_dtype(a, b), a, b) end

-- The conjugate transposes.
---@param a gpu.Array
---@return gpu.Array
function matrices.adjoint(a) return (operands.is_complex(a) and a:conj() or a):transpose() end

---@param n integer
---@param like gpu.Array gives the device
---@return gpu.Array of u8, which every dtype holds
function matrices.identity(n, like) return gpu.eye(n, { dtype = "u8", device = like.device }) end

-- A pivot is taken for 0 up to this share of the terms that rounding has touched: a few places of the elements' dtype.
---@param a gpu.Array
---@param as_exact boolean? the elements are meant as they stand, whatever their dtype
---@return number
function matrices.tolerance(a, as_exact)
  local is_rounded = not as_exact and matrices.has_floats(a) and part_dtype(a) ~= "f64"
  return is_rounded and 2.0 ^ -22 or 2.0 ^ -49
end

-- The right side of a system, as matrices.
---@param name string
---@param a gpu.Array
---@param b any
---@return gpu.Array b
---@return integer[] batch the broadcast of both
---@return boolean was_vector
function matrices.right_side(name, a, b)
  local batch, rows = matrices.split(name, a)
  local shape = operands.array(name, b, "the right side").shape
  if a.device ~= b.device then
    fail(name, 'one array is on %s and another on %s: move one with a:to("%s")', a.device, b.device, a.device)
  end
  if shape[math.max(#shape - 1, 1)] ~= rows then
    local advice = #shape > 1 and shape[#shape] == rows and ": for a batch of vectors, write b:unsqueeze(-1)" or ""
    fail(name, "the right side must have %d rows to suit %s, and its shape is %s%s", rows, a.shape, shape, advice)
  end
  local common, rank = {}, math.max(#batch, #shape - 2)
  for axis = 1, rank do
    local left, right = batch[axis - rank + #batch] or 1, shape[axis - rank + #shape - 2] or 1
    if left ~= right and left ~= 1 and right ~= 1 then
      fail(name, "cannot broadcast the batches of %s and %s", a.shape, shape)
    end
    common[axis] = left == 1 and right or left
  end
  return #shape == 1 and b:unsqueeze(2) or b, common, #shape == 1
end

-- Of one real value for each matrix. As in a mean, a Lua number that comes from integers has all of a double's digits.
---@param a gpu.Array
---@param options { keep: boolean?, out: any }
---@return string
function matrices.value_dtype(a, options)
  local gives_number = a.ndim == 2 and options.keep == nil and options.out == nil
  return gives_number and not matrices.has_floats(a) and "f64" or matrices.real_dtype(a)
end

-- One value for each matrix, as the user gets it. As for a reduction, one matrix gives a Lua number.
---@param values gpu.Array of the batch's shape
---@param options { keep: boolean?, out: any }
---@return gpu.Array|number
function matrices.per_matrix(values, options)
  if options.keep then return values:unsqueeze(-1):unsqueeze(-1) end
  if values.ndim > 0 or options.keep == false or options.out ~= nil then return values end
  return values:totable() --[[@as number]]
end

---@param batch integer[]
---@param place integer in row-major order
---@return string
local function in_words(batch, place)
  if #batch == 0 then return "the matrix" end
  local indices, rest = {}, place - 1
  for axis = #batch, 1, -1 do
    indices[axis], rest = rest % batch[axis] + 1, rest // batch[axis]
  end
  return ("matrix %s of the batch"):format(#batch == 1 and place or operands.show_shape(indices))
end

local refuse_in_graph = gpu.kernel(function(any, first, name, problem)
  if any[1] then error(name .. ": matrix " .. first[1] .. " of the batch " .. problem) end
end, { name = "linalg_check" })

-- Raises an error about the first matrix that has failed, if one has. A capture cannot wait, so there a kernel does.
---@param name string
---@param failed gpu.Array a bool for each matrix, on one axis
---@param batch integer[]
---@param problem string as in "is singular"
function matrices.refuse(name, failed, batch, problem)
  if #failed == 0 then return end
  if core.capturing() then
    refuse_in_graph:launch(1, failed:any(1), failed:astype("u8"):argmax(1), name, problem)
  elseif #failed == 1 and failed[1] or #failed > 1 and failed:any() then
    fail(name, "%s %s", in_words(batch, failed:astype("u8"):argmax()), problem)
  end
end

return matrices
