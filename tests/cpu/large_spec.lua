-- The paths that large arrays take on the CPU, against plain Lua.
local gpu = require "gpu"
local by_lines = require("arrays.plain").along

local function flat(x) return x:clone():reshape(x.size):totable() end

-- Small integers, which every dtype holds and sums exactly. `order` gives the axes from the slowest in memory.
local function random(shape, dtype, order, most)
  local stored, back, size, values = {}, {}, 1, {}
  for place = 1, #shape do
    local axis = order and order[place] or place
    stored[place], back[axis], size = shape[axis], place, size * shape[axis]
  end
  for i = 1, size do
    values[i] = math.random(0, most or 99)
  end
  return gpu.array(values, dtype):reshape(stored):permute(back)
end

local function assert_elements(want, x, what)
  local got = flat(x)
  assert.are.equal(#want, #got, what)
  for i, value in ipairs(want) do
    if got[i] ~= value then assert.are.equal(value, got[i], ("%s, element %d"):format(what, i)) end
  end
end

local function plain_take(x, axis, chosen)
  return by_lines(x, axis, function(line)
    local taken = {}
    for i, index in ipairs(chosen) do
      taken[i] = line[index]
    end
    return taken
  end)
end

local function name_of(x, ...) return table.concat({ x.dtype, table.concat(x.shape, "x"), ... }, " ") end

describe("a large array on the CPU", function()
  local before = gpu.device().id
  before_each(function()
    gpu.use "cpu"
    math.randomseed(1)
  end)
  teardown(function() gpu.use(before) end)

  local function arrays()
    return {
      random({ 40001 }, "f32"),
      random({ 33, 1003 }, "bf16"),
      random({ 4700, 7 }, "i32", { 2, 1 }),
      random({ 5, 70, 97 }, "f64", { 2, 3, 1 }),
      random({ 300, 37, 4 }, "u8"):slice(2, 2, 36),
      random({ 9, 3700 }, "f32"):flip(2),
    }
  end

  it("is combined with an operand of any rank, whose axes lie in any order and may repeat", function()
    for trial = 1, 24 do
      local shape, own, order, size = {}, {}, {}, 1
      for axis = 1, 3 + trial % 3 do
        shape[axis] = math.random(2, trial % 2 == 0 and 5 or 19)
        size = size * shape[axis]
        table.insert(order, math.random(axis), axis)
      end
      local long = math.random(#shape)
      shape[long] = shape[long] * (33000 // size + 1)
      for axis, side in ipairs(shape) do
        own[axis] = trial % 3 == 0 and math.random(2) == 1 and 1 or side
      end
      local dtype = ({ "u8", "bf16", "f32", "i64" })[trial % 4 + 1]
      local x, y, want = random(shape, dtype), random(own, dtype, order), {}
      local function walk(a, b, axis)
        for i, item in ipairs(a) do
          if axis < #shape then
            walk(item, b[math.min(i, #b)], axis + 1)
          else
            want[#want + 1] = math.max(item, b[math.min(i, #b)])
          end
        end
      end
      walk(x:totable(), y:totable(), 1)
      assert_elements(want, gpu.maximum(x, y), name_of(x, table.unpack(order)))
    end
  end)

  it("is combined with an operand whose long rows lie in another order", function()
    local x, y = random({ 5, 70, 131 }, "f16"), random({ 5, 70, 131 }, "f16", { 2, 1, 3 })
    local want, right = flat(x), flat(y)
    for i, value in ipairs(want) do
      want[i] = value - right[i]
    end
    assert_elements(want, x - y, name_of(x))
  end)

  it("is combined with a transposed, a repeated and a sliced operand", function()
    for _, shape in ipairs { { 170, 201 }, { 5, 6700 }, { 6700, 5 }, { 1100, 33 } } do
      local x, row = random(shape, "f32"), random({ 1, shape[2] }, "f32")
      local others = { random(shape, "f32", { 2, 1 }), row, random({ shape[1], 1 }, "f16") }
      others[4] = random({ shape[1], shape[2] + 3 }, "f32"):slice(2, 3, -2)
      for number, y in ipairs(others) do
        local want, right = flat(x), y:broadcast(shape):totable()
        for i, value in ipairs(want) do
          want[i] = value - right[(i - 1) // shape[2] + 1][(i - 1) % shape[2] + 1]
        end
        assert_elements(want, x - y, name_of(x, number))
      end
    end
  end)

  it("is summed over any axes", function()
    local cube = random({ 6, 35, 3, 67 }, "f32", { 4, 1, 3, 2 })
    local gapped, wide = random({ 7, 9, 15, 41 }, "f32"):slice(3, 2, 14), random({ 3, 7, 40, 50 }, "f32"):slice(2, 1, 6)
    local twice = random({ 12, 9, 10, 50 }, "i32"):slice(2, 2, 9):slice(3, 1, 9):slice(4, 3, 44)
    for _, x in ipairs { cube, cube:clone(), gapped, wide, twice, table.unpack(arrays()) } do
      local shape, values = x.shape, flat(x)
      for chosen = 1, (1 << #shape) - 1 do
        local axes, sums = {}, {}
        for axis = 1, #shape do
          axes[#axes + 1] = chosen >> axis - 1 & 1 == 1 and axis or nil
        end
        for i, value in ipairs(values) do
          local rest, place, stride = i - 1, 1, 1
          for axis = #shape, 1, -1 do
            if chosen >> axis - 1 & 1 == 0 then
              place, stride = place + rest % shape[axis] * stride, stride * shape[axis]
            end
            rest = rest // shape[axis]
          end
          sums[place] = (sums[place] or 0) + value
        end
        assert_elements(sums, x:sum(axes), name_of(x, table.unpack(axes)))
        assert.is_near(sums[1] * #sums / x.size, flat(x:mean(axes))[1], 1e-4)
      end
    end
  end)

  it("gives the first place of each line's least element, or of its first NaN", function()
    local with_nans = random({ 20, 5000 }, "f32")
    with_nans[3][4500], with_nans[3][4700], with_nans[7][1] = 0 / 0, 0 / 0, 0 / 0
    local gapped = random({ 30, 40, 33 }, "f32"):slice(2, 1, 37)
    for _, x in ipairs { with_nans, gapped, gpu.full({ 3, 20001 }, math.huge), table.unpack(arrays()) } do
      for axis = 1, x.ndim do
        local want = by_lines(x, axis, function(line)
          local best = 1
          for i, value in ipairs(line) do
            if line[best] == line[best] and (value ~= value or value < line[best]) then best = i end
          end
          return { best }
        end)
        assert_elements(want, x:argmin(axis), name_of(x, axis))
      end
    end
  end)

  it("is scanned along any axis", function()
    for _, x in ipairs(arrays()) do
      for axis = 1, x.ndim do
        local want = by_lines(x, axis, function(line)
          for i = 2, #line do
            line[i] = line[i - 1] + line[i]
          end
          return line
        end)
        assert_elements(want, x:cumsum(axis), name_of(x, axis))
      end
    end
  end)

  it("gives up the elements that indices name, and refuses one that strays", function()
    for _, x in ipairs { random({ 2, 20, 1500 }, "f32"), table.unpack(arrays()) } do
      for axis, length in ipairs(x.shape) do
        local indices = random({ length + 1 }, "i64", nil, length - 1) + 1
        local chosen = indices:totable()
        local want = plain_take(x, axis, chosen)
        assert_elements(want, x:take(indices, axis), name_of(x, axis))
        local shape = { table.unpack({ 1, 1, 1 }, 1, x.ndim) }
        shape[axis] = #chosen
        assert_elements(want, x:take_along(indices:reshape(shape), axis), name_of(x, axis, "along"))
        for _, stray in ipairs { 0, length + 1 } do
          indices[#indices] = stray
          assert.error_matches(function() x:take(indices, axis) end, "an index is outside 1 to " .. length)
        end
      end
    end
  end)

  it("gives up the elements that each line's own indices name", function()
    for _, shape in ipairs { { 450, 90, 1 }, { 11, 40, 107 }, { 30, 1500, 1 } } do
      local x = random(shape, "f32")
      local indices = random({ shape[1], shape[2] * 5 // 6, shape[3] }, "i64", nil, shape[2] - 1) + 1
      local values, want = flat(x), flat(indices)
      for i, index in ipairs(want) do
        want[i] = values[((i - 1) // (#want // #x) * shape[2] + index - 1) * shape[3] + (i - 1) % shape[3] + 1]
      end
      assert_elements(want, x:take_along(indices, 2), name_of(x))
      indices[#x][indices.shape[2]][shape[3]] = math.mininteger
      assert.error_matches(function() x:take_along(indices, 2) end, "an index is outside 1 to " .. shape[2])
    end
  end)

  it("gives up a few of its slices, whatever the order of its axes", function()
    for _, order in ipairs { { 3, 1, 2, 4 }, { 4, 2, 3, 1 }, { 1, 4, 3, 2 } } do
      local x = random({ 6, 5, 33, 70 }, "f16", order)
      for axis, length in ipairs(x.shape) do
        local chosen = {}
        for i = 1, length * 2 // 3 do
          chosen[i] = math.random(length)
        end
        local want = plain_take(x, axis, chosen)
        assert_elements(want, x:take(gpu.array(chosen, "i32"), axis), name_of(x, axis))
      end
    end
  end)

  it("is sorted in runs whose merger keeps ties in order, NaN last and the limits of integers", function()
    local ends = { u8 = { 0, 255 }, i64 = { math.mininteger, math.maxinteger }, bf16 = { -math.huge, 0 / 0 } }
    for dtype, own in pairs(ends) do
      local levels, values, places, sorted = { own[1], 3, 5, own[2] }, {}, { {}, {}, {}, {} }, {}
      for i = 1, 70001 do
        local level = math.random(4)
        values[i] = levels[level]
        table.insert(places[level], i)
      end
      for _, some in ipairs(places) do
        table.move(some, 1, #some, #sorted + 1, sorted)
      end
      local x = gpu.array(values, dtype)
      local got, indices = x:sort()
      assert_elements(sorted, indices, dtype)
      assert.is_true(got:tobytes() == x:take(indices):tobytes())
    end
  end)

  it("is sorted by counting if its keys are bytes, along any axis and for the top many too", function()
    local length = 140001
    local x = ((gpu.arange(2 * length) * 7919) % 251 - 125):astype("i8"):reshape { length, 2 }
    local values, places = x:transpose()[2]:totable(), {}
    for value = 125, -125, -1 do
      places[value] = {}
    end
    for i, value in ipairs(values) do
      table.insert(places[value], i)
    end
    local order = {}
    for value = 125, -125, -1 do
      table.move(places[value], 1, #places[value], #order + 1, order)
    end
    assert_elements(order, select(2, x:sort(1, { descending = true })):transpose()[2], "all")
    assert_elements(table.move(order, 1, 90000, 1, {}), select(2, x:topk(90000, 1)):transpose()[2], "the top")
  end)

  it("is sorted stably, and gives its top few or many", function()
    local long, wide = random({ 140001 }, "f32", nil, 1 << 20), random({ 2, 17000 }, "i64", nil, 1 << 50)
    for _, x in ipairs { long, wide, random({ 66000, 2 }, "f16"), table.unpack(arrays()) } do
      for axis, length in ipairs(x.shape) do
        local places = gpu
          .array(
            by_lines(x, axis, function(line)
              local order = {}
              for i = 1, #line do
                order[i] = i
              end
              table.sort(order, function(i, j) return line[i] > line[j] or line[i] == line[j] and i < j end)
              return order
            end),
            "i64"
          )
          :reshape(x.shape)
        for _, k in ipairs { length, length // 3 + 1, length // 100 + 1, 1 } do
          local values, indices = x:topk(k, axis)
          assert_elements(flat(places:slice(axis, 1, k)), indices, name_of(x, axis, k))
          assert_elements(flat(x:take_along(indices, axis)), values, name_of(x, axis, k, "values"))
        end
      end
    end
  end)

  it("has its softmax taken, whatever its width", function()
    for _, shape in ipairs { { 7000, 5 }, { 700, 48 }, { 34, 1000 }, { 2, 20011 } } do
      local x = random(shape, "f32", nil, 9)
      local got = flat(gpu.softmax(x))
      local want = by_lines(x, 2, function(line)
        local sum = 0
        for _, value in ipairs(line) do
          sum = sum + math.exp(value)
        end
        for i, value in ipairs(line) do
          line[i] = math.exp(value) / sum
        end
        return line
      end)
      for i, value in ipairs(want) do
        local close = math.abs(got[i] / value - 1) < 1e-5
        if not close then assert.are.equal(value, got[i], name_of(x, i)) end
      end
    end
  end)

  it("is multiplied by a matrix that lies either way round", function()
    local sizes =
      { { 1, 1100, 500 }, { 3, 70, 300 }, { 13, 130, 290 }, { 50, 70, 530 }, { 300, 2, 90 }, { 390, 65, 9 } }
    for number, sides in ipairs(sizes) do
      local m, n, k = table.unpack(sides)
      local dtype = number % 3 == 0 and "f64" or "f32"
      local a, b = random({ m, k }, dtype, nil, 9), random({ k, n }, dtype, nil, 9)
      local left, right, want = a:totable(), b:totable(), {}
      for i = 0, m * n - 1 do
        local row, j, sum = left[i // n + 1], i % n + 1, 0
        for l = 1, k do
          sum = sum + row[l] * right[l][j]
        end
        want[i + 1] = sum
      end
      for _, x in ipairs { a, a:transpose():clone():transpose() } do
        for _, y in ipairs { b, b:transpose():clone():transpose() } do
          assert_elements(want, gpu.matmul(x, y), name_of(x, n, x.strides[1], y.strides[1]))
        end
      end
    end
  end)

  it("leaves its memory for the next, which counts as reserved", function()
    gpu.ones(3 << 20, "u8"):free()
    local held = gpu.memory()
    assert.is_true(held.reserved - held.used >= 3 << 20)
    local y <close> = gpu.full(3 << 19, 7, "u16")
    assert.are.same({ held.reserved, 7, 7 }, { gpu.memory().reserved, y[1], y[#y] })
    for mebibytes = 100, 900, 100 do
      gpu.empty(mebibytes << 20, "u8"):free()
    end
    assert.is_true(gpu.memory().reserved - gpu.memory().used <= 512 << 20)
  end)
end)
