-- a:sample(y, x, {texture = true}), against bilinear interpolation in plain Lua.
local gpu = require "gpu"
local support = require "support"
local grid = require("tile.harness").grid

local HEIGHT, WIDTH = 6, 32
local function pixel(plane, y, x) return (plane * 89 + y * 37 + x * x * 11) % 200 + 20 end

-- The stand-in's arrays start 256 bytes past a multiple of 512, and a GPU's on one.
local function image_of(dtype, value)
  local skipped = support.standin and 256 // #gpu.zeros(1, dtype):tobytes() or 0
  local image = gpu.empty(skipped + 3 * HEIGHT * WIDTH, dtype):slice(1, skipped + 1, -1):reshape { 3, HEIGHT, WIDTH }
  image:copy(grid(image.shape, value or pixel))
  return image
end

local function bilinear(element, height, width, y, x, pad)
  local sum, top, left = 0, math.floor(y), math.floor(x)
  for row = top, top + 1 do
    for column = left, left + 1 do
      local weight = (1 - math.abs(y - row)) * (1 - math.abs(x - column))
      local i, j = math.min(math.max(row, 1), height), math.min(math.max(column, 1), width)
      if weight > 0 then
        sum = sum + weight * ((pad == "clamp" or i == row and j == column) and element(i, j) or pad)
      end
    end
  end
  return sum
end

local function y_of(i) return i * 0.6017 - 1.3 end
local function x_of(j) return j * 1.3709 - 2.1 end
local warp = gpu.kernel(function(image, out, view_of, pad)
  local y, x = y_of(gpu.arange(#out)):unsqueeze(2), x_of(gpu.arange(out.shape[2]))
  out:store({ 1, 1 }, view_of(image):sample(y, x, { pad = pad, texture = true }))
end)

local function check(image, view_of, height, width, element, pad)
  local out = gpu.zeros { 15, 28 }
  warp:launch(1, image, out, view_of, pad)
  for i, row in ipairs(out:totable()) do
    for j, got in ipairs(row) do
      local want = bilinear(element, height, width, y_of(i), x_of(j), pad)
      if got ~= want then assert.near(want, got, 2 * 200 / 256, ("at %d, %d"):format(i, j)) end
    end
  end
end

local function second_plane(image) return image[2] end
local function in_second_plane(y, x) return pixel(2, y, x) end

support.each_device("a sample by texture", function()
  it("is within the unit's precision, for each dtype and pad", function()
    for dtype, pad in pairs { f32 = math.huge, f16 = "clamp", u8 = 7, u16 = "clamp", i16 = 0 } do
      check(image_of(dtype), second_plane, HEIGHT, WIDTH, in_second_plane, pad)
    end
  end)

  it("sees nothing of the array round its view", function()
    local image = image_of(
      "f32",
      function(plane, y, x)
        return plane == 2 and y >= 2 and y <= 5 and x >= 4 and x <= 20 and pixel(plane, y, x) or 0 / 0
      end
    )
    local function window(whole) return whole[2]:slice(1, 2, 5):slice(2, 4, 20) end
    for _, pad in ipairs { "clamp", 3 } do
      check(image, window, 4, 17, function(y, x) return pixel(2, y + 1, x + 3) end, pad)
    end
    check(image, function(whole) return whole[gpu.bid(1) + 3] end, HEIGHT, WIDTH, function() return 5 end, 5)
  end)

  it("takes views that the unit cannot", function()
    local image = image_of "f32"
    local function turned(whole) return whole[2]:transpose() end
    check(image, turned, WIDTH, HEIGHT, function(y, x) return pixel(2, x, y) end, "clamp")
    check(image:slice(3, 2, -1), second_plane, HEIGHT, WIDTH - 1, function(y, x) return pixel(2, y, x + 1) end, 0)
    check(
      image:flip(1),
      function(whole) return whole[1] end,
      HEIGHT,
      WIDTH,
      function(y, x) return pixel(3, y, x) end,
      0
    )
  end)

  it("follows a row that is made of several planes", function()
    local function joined(all) return all:permute({ 2, 1, 3 }):reshape { all.shape[2], #all * all.shape[3] } end
    local image = image_of("f32")[1][1]:reshape { 4, 1, WIDTH // 4 }
    check(image, joined, 1, WIDTH, function(_, x) return pixel(1, 1, x) end, "clamp")
  end)

  it("works on whole arrays, and gives NaN where a coordinate is not finite", function()
    for dtype, far in pairs { f32 = 1e30, f64 = 1e300 } do
      local y, x = gpu.array({ 2, 0 / 0, 2, far }, dtype), gpu.array({ 3, 1, math.huge, -far }, dtype)
      local got = image_of("f32")[1]:sample(y, x, { pad = "clamp", texture = true }):totable()
      assert.same(
        { pixel(1, 2, 3), true, true, pixel(1, HEIGHT, 1) },
        { got[1], got[2] ~= got[2], got[3] ~= got[3], got[4] }
      )
    end
  end)

  it("sees what was written just before, through hundreds of textures and in a graph", function()
    local corner = gpu.kernel(function(image, out, at) out[at] = image:sample(1, 1.5, { texture = true }) end)
    local put = gpu.kernel(function(image, value) image[1]:store(1, gpu.full(2, value)) end)
    local wide, out = image_of("f32"):reshape { 1, 3 * HEIGHT * WIDTH }, gpu.zeros(301)
    local graph = gpu.capture(function() corner:launch(1, wide, out, 301) end)
    for i = 1, 300 do
      put:launch(1, wide, i + 0.0)
      corner:launch(1, wide:slice(2, 1, 1 + i), out, i)
    end
    put:launch(1, wide, 301.0)
    graph:launch()
    assert.same(grid({ 301 }, function(i) return i end), out:totable())
  end)
end)

describe("the code of a sample", function()
  it("uses the texture unit only where it is asked for and can serve", function()
    gpu.use "cpu"
    local kernel = gpu.kernel(function(image, out, options) out[1] = image:sample(1.5, 2.5, options) end)
    local function fetches(image, options, out)
      return kernel:compile("sm_75", image, out or gpu.zeros(1), options).ptx:find "tex%.2d" ~= nil
    end
    local image = gpu.zeros { 4, 8 }
    assert.is_true(fetches(image, { texture = true }))
    assert.is_false(fetches(image, {}))
    assert.is_false(fetches(image, { texture = true, pad = "wrap" }))
    assert.is_false(fetches(image, { texture = true }, image[1]))
    assert.is_false(fetches(gpu.zeros { 4, 7 }, { texture = true }))
  end)
end)
