local gpu = require "gpu"
local refuses = require "module.mistakes"
local support = require "support"
local flat = require("arrays.plain").flat

local function counting(shape, dtype)
  local size = 1
  for _, extent in ipairs(shape) do
    size = size * extent
  end
  return gpu.arange(size, dtype or "i32"):reshape(shape)
end

local function assert_elements(expected, array)
  assert.equal(table.concat(expected, " "), table.concat(flat(array:totable()), " "))
end

support.each_device("views", function()
  it("slice with the bounds of string.sub", function()
    local text = "abcde"
    local a = gpu.frombytes(text, #text, "u8")
    for first = -7, 7 do
      for last = -7, 7 do
        assert.equal(text:sub(first, last), string.char(table.unpack(a:slice(1, first, last):totable())))
      end
    end
    assert.same({ 98, 100 }, a:slice(-1, 2, -1, 2):totable())
    assert.same({ 97 }, a:slice(1, math.mininteger, math.maxinteger, math.maxinteger):totable())
  end)

  it("rearrange axes", function()
    local a = counting { 2, 3 }
    assert.same({ { 3, 2, 1 }, { 6, 5, 4 } }, a:flip(2):totable())
    assert.same({ { 1, 4 }, { 2, 5 }, { 3, 6 } }, gpu.transpose(a):totable())
    assert.same({ { { 1, 4 } }, { { 2, 5 } }, { { 3, 6 } } }, a:unsqueeze(1):permute({ -1, 1, 2 }):totable())
    assert.same({ 2, 3, 1 }, a:unsqueeze(-1).shape)
    assert.same({ 2, 3 }, a:reshape({ 1, 2, 1, 3 }):squeeze().shape)
    assert.same({ 1, 6 }, a:reshape({ 1, -1, 1 }):squeeze(3).shape)
    assert.same({ { 4, 5, 6 }, { 4, 5, 6 } }, a[2]:broadcast({ 2, 3 }):totable())
  end)

  it("share their memory", function()
    local a = counting { 2, 3 }
    a:transpose():flip(1)[1][2] = 0
    assert.same({ { 1, 2, 3 }, { 4, 5, 0 } }, a:totable())
  end)

  it("reshape wherever the strides allow", function()
    local a = counting { 4, 6, 2 }
    for _, case in ipairs {
      { a:slice(1, 1, 4, 2), { 2, 3, 4 } },
      { a:slice(3, 2, 2), { 3, 8 } },
      { a:flip(1):flip(2):flip(3), { 48 } },
      { a:permute { 3, 1, 2 }, { 2, 1, 8, 3 } },
      { a[1][1]:broadcast { 2, 3, 2 }, { 6, 2 } },
    } do
      local view, shape = case[1], case[2]
      assert.same(shape, view:reshape(shape).shape)
      assert_elements(flat(view:totable()), view:reshape(shape))
    end
    refuses(function() return a:transpose():reshape(48) end, ":clone()")
    refuses(function() return a:slice(2, 1, 3):reshape { 6, 4 } end, ":clone()")
  end)
end)

support.each_device("copies", function(device)
  it("pack any view", function()
    for _, view in ipairs {
      counting({ 5001 }):slice(1, 2, -1, 2),
      counting({ 70, 130 }):transpose(),
      counting({ 70, 130 }):slice(2, 3, 99):flip(1),
      counting({ 40, 50, 3 }):permute { 3, 1, 2 },
      counting({ 2, 3, 5, 7 }):permute { 1, 3, 2, 4 },
    } do
      local clone = view:clone()
      assert.equal(1, clone.strides[clone.ndim])
      assert_elements(flat(view:totable()), clone)
      assert.equal(clone:tobytes(), view:tobytes())
    end
  end)

  it("write to a view and nowhere else", function()
    local a = gpu.zeros(7, "i32")
    a:slice(1, 1, 7, 3):fill(5)
    a:slice(1, 2, 7, 3):flip(1):copy { 1, 2 }
    assert.same({ 5, 2, 0, 5, 1, 0, 5 }, a:totable())
    assert.same({ 8, 9 }, a:slice(1, 1, 2):copy(string.pack("<i4i4", 8, 9)):totable())
  end)

  it("act as if an overlapping source were copied first", function()
    local a = counting { 5 }
    a:slice(1, 2, 5):copy(a:slice(1, 1, 4))
    assert.same({ 1, 1, 2, 3, 4 }, a:totable())
    assert.same({ 4, 3, 2, 1, 1 }, a:copy(a:flip(1)):totable())
  end)

  it("convert as astype does", function()
    local a = gpu.array { -1.5, 2.9, 300, 0 / 0 }
    assert.same({ 0, 2, 255, 0 }, a:astype("u8"):totable())
    assert.same({ 2048, 2052 }, gpu.empty(2, "f16"):copy(gpu.array({ 2049, 2051 }, "i32")):totable())
  end)

  it("cross between devices", function()
    for _, other in ipairs(gpu.devices()) do
      local a = counting { 6 }
      local there = a:flip(1):to(other.id)
      assert.same({ other.id, { 6, 5, 4, 3, 2, 1 } }, { there.device, there:totable() })
      a:slice(1, 1, 6, 2):copy(there:slice(1, 2, 6, 2))
      assert.same({ device, { 5, 2, 3, 4, 1, 6 } }, { a.device, a:totable() })
    end
  end)

  it("read a sparse view of a large array", function()
    local a = gpu.zeros(1 << 20, "i32")
    a[1], a[1 + (1 << 19)] = 3, 4
    assert.same({ 3, 4 }, a:slice(1, 1, -1, 1 << 19):totable())
  end)
end)

describe("on the CPU", function()
  before_each(function() gpu.use "cpu" end)

  it("a copy between random views pairs the right elements", function()
    math.randomseed(1)
    local function scrambled(shape)
      local order, inverse, wider = {}, {}, {}
      for axis = 1, #shape do
        table.insert(order, math.random(axis), axis)
      end
      for place, axis in ipairs(order) do
        inverse[axis], wider[place] = place, shape[axis] * math.random(2)
      end
      local view = counting(wider):permute(inverse)
      for axis, extent in ipairs(shape) do
        view = view:slice(axis, 1, -1, view.shape[axis] // extent)
        if math.random(3) == 1 then view = view:flip(axis) end
      end
      return view
    end
    for _ = 1, 100 do
      local shape = {}
      for axis = 1, math.random(4) do
        shape[axis] = math.random(axis == 1 and 70 or 5)
      end
      local from = scrambled(shape)
      assert_elements(flat(from:totable()), scrambled(shape):copy(from))
    end
  end)

  it("a wrong view is refused", function()
    local a = gpu.zeros { 2, 3 }
    refuses(function() return a:flip(0) end, "count from 1")
    refuses(function() return a:flip(3) end, "axis 3", "1 to 2")
    refuses(function() return a:slice(1, 1, 2, -1) end, "a:flip")
    refuses(function() return a:slice(1, 1.5) end, "1.5")
    refuses(function() return a:permute { 1, 1 } end, "{1, 1}", "{2, 3}")
    refuses(function() return a:reshape { 4, -1 } end, "6 elements", "{4, -1}")
    refuses(function() return a:reshape(3, 2) end, "one table")
    refuses(function() return a:squeeze(1) end, "not 1")
    refuses(function() return a:broadcast { 2, 6 } end, "{2, 3}", "{2, 6}")
    refuses(function() return a[1]:transpose() end, "two axes")
  end)
end)
