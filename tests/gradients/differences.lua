-- Checks gpu.grad against central differences, which need only the function's values.
local gpu = require "gpu"

local differences = {}

local STEP = 1e-6

-- An f64 array of distinct values between `low` and `high`, in no order.
function differences.array(shape, low, high, phase)
  local size, values = 1, {}
  for _, extent in ipairs(shape) do
    size = size * extent
  end
  low, high = low or -1, high or 1
  for k = 1, size do
    values[k] = low + (high - low) * ((k * 0.6180339887 + (phase or 0) * 0.2137) % 1)
  end
  return gpu.array(values, "f64"):reshape(shape)
end

local function flat(a)
  local bytes = a:astype("f64"):tobytes()
  local values = { string.unpack(("d"):rep(#bytes // 8), bytes) }
  values[#values] = nil
  return values
end
differences.flat = flat

-- A function of a list of arrays, to which each element of each float result of f(...) matters by another weight.
function differences.weighed(f)
  return function(list)
    local total = 0
    local function add(result, k)
      if type(result) == "number" then
        total = total + result * differences.array({}, 0.5, 1.5, k):item()
      elseif type(result) == "table" then
        for j, item in ipairs(result) do
          add(item, k + j / 3)
        end
      elseif type(result) == "userdata" and result.dtype:find "^f" then
        total = total + (result * differences.array(result.shape, 0.5, 1.5, k)):sum()
      end
    end
    add({ f(table.unpack(list)) }, 1)
    return total
  end
end

-- `f` takes the list and gives one number. Fails unless its gradients agree with central differences.
function differences.check_scalar(f, list, tolerance)
  local value, gradients = gpu.grad(f)(list)
  local function at(k, values)
    local moved = { table.unpack(list) }
    moved[k] = gpu.array(values, "f64"):reshape(list[k].shape)
    return gpu.item(f(moved))
  end
  local expected = gpu.item(f(list))
  assert(math.abs(value:item() - expected) <= 1e-9 * (1 + math.abs(expected)), "the value differs inside gpu.grad")
  for k, x in ipairs(list) do
    assert(tostring(gradients[k].shape) == tostring(x.shape) and gradients[k].dtype == x.dtype, "a gradient's form")
    local values, found = flat(x), flat(gradients[k])
    for i, centre in ipairs(values) do
      values[i] = centre + STEP
      local above = at(k, values)
      values[i] = centre - STEP
      local slope = (above - at(k, values)) / (2 * STEP)
      values[i] = centre
      local is_near = math.abs(found[i] - slope) <= (tolerance or 1e-6) * (1 + math.abs(slope))
      assert(is_near, ("element %d of array %d has the gradient %s, and the slope %s"):format(i, k, found[i], slope))
    end
  end
end

function differences.check(f, ...) differences.check_scalar(differences.weighed(f), { ... }) end

-- Likewise for the derivatives of the gradients. The square makes them depend on the arrays even if f is linear.
function differences.check_second(f, ...)
  local weighed = differences.weighed(f)
  local first = gpu.grad(function(list) return weighed(list) ^ 2 / 16 end)
  differences.check_scalar(differences.weighed(function(...) return (select(2, first { ... })) end), { ... }, 1e-5)
end

return differences
