-- Random runs of elementwise operations, which the CPU takes a piece of the tile at a time, against plain Lua.
local gpu = require "gpu"
local grid = require("arrays.plain").matrix

local function arithmetic(x, y) return (x * y - x) * 2 + (300 - (x - y)) * y + (x + y) * (y + 1) - (x + 2 + y) end

-- Each has its meaning on tiles and on numbers, and keeps its results from 0 to 255.
local OPERATIONS = {
  { "(%s + %s) & 255", function(x, y) return x + y & 255 end },
  { "%s ~ %s", function(x, y) return x ~ y end },
  { "gpu.minimum(%s, %s)", math.min },
  { "gpu.where(%s:lt(99), %s, 7)", function(x, y) return x < 99 and y or 7 end },
  { "(%s:astype 'f64' * 0.5 + %s:astype 'bf16' * 0.5):astype 'i32'", function(x, y) return (x + y) // 2 end },
  {
    "arithmetic(%s:astype 'f32', %s:astype 'f32'):astype 'i32' & 255",
    function(x, y) return arithmetic(x, y) & 255 end,
  },
  { "gpu.maximum(%s:astype 'u8', %s:astype 'u8'):astype 'i32'", math.max },
}

-- The views are the whole, a row, a column and another whole. Gives the kernel's text and what it should store.
local function draw(inputs, rows, columns, length)
  local lines = {
    "local TM, TN, x, row, column, y, outs = ...",
    "local at, shape = { gpu.bid(1), gpu.bid(2) }, { TM, TN }",
    "local v = { x:load(at, shape), row:load({ 1, at[2] }, { 1, TN }), column:load({ at[1], 1 }, { TM, 1 }) }",
  }
  local values, stored = {}, {}
  for k, input in ipairs(inputs) do
    values[k] = grid(rows, columns, function(i, j) return input[math.min(i, #input)][math.min(j, #input[1])] end)
  end
  lines[4] = "v[4] = y:load(at, shape)"
  for k = 5, 4 + length do
    local a, b, operation = k - math.random(2), math.random(k - 1), OPERATIONS[math.random(#OPERATIONS)]
    lines[#lines + 1] = ("v[%d] = " .. operation[1]):format(k, ("v[%d]"):format(a), ("v[%d]"):format(b))
    values[k] = grid(rows, columns, function(i, j) return operation[2](values[a][i][j], values[b][i][j]) end)
    if k == 4 + length or #stored < 2 and math.random(12) == 1 then
      local which = math.random(3) == 1 and a or k
      stored[#stored + 1] = values[which]
      lines[#lines + 1] = ("outs[%d]:store(at, v[%d]:broadcast(shape))"):format(#stored, which)
    end
  end
  return table.concat(lines, "\n"), stored
end

describe("a chain on the CPU", function()
  local INTEGERS = { dtype = "i32", device = "cpu" }

  it("goes on through a reshape, and stores what has been reshaped", function()
    local x = gpu.array(grid(12, 128, function(i, j) return (i - 1) * 128 + j end), INTEGERS)
    for _, shape in ipairs { { 6, 256 }, { 24, 64 }, { 16, 96 }, { 1, 1536 }, { 512, 3 } } do
      local rows, columns = table.unpack(shape)
      for more = 0, 1 do
        local adds = more == 1
        local out = gpu.zeros({ rows, columns + 5 }, INTEGERS):slice(2, 1, columns)
        local kernel = gpu.kernel(function()
          local doubled = (x:load({ 1, 1 }, { 12, 128 }) * 2):reshape(shape)
          if adds then doubled = doubled + out:load({ 1, 1 }, shape) + 1 end
          out:store({ 1, 1 }, doubled)
        end)
        kernel:launch(1)
        assert.are.same(
          grid(rows, columns, function(i, j) return 2 * ((i - 1) * columns + j) + more end),
          out:totable()
        )
      end
    end
  end)

  for _, sides in ipairs { { 1, 2100 }, { 2, 1088 }, { 6, 288 }, { 24, 96 }, { 70, 32 }, { 40, 27 }, { 2, 16 } } do
    local TM, TN = table.unpack(sides)
    it(("is right for tiles of %d x %d, whole or cut short"):format(TM, TN), function()
      for seed = 1, 24 do
        math.randomseed(seed, TN)
        local rows, columns = TM + seed % 2 * math.random(TM), TN + (seed % 3 == 0 and 0 or math.random(-TN // 2, 40))
        local inputs, arrays = {}, {}
        for k, shape in ipairs { { rows, columns }, { 1, columns }, { rows, 1 }, { rows, columns } } do
          inputs[k] = grid(shape[1], shape[2], function() return math.random(0, 255) end)
          arrays[k] = gpu.array(inputs[k], INTEGERS)
        end
        local text, stored = draw(inputs, rows, columns, seed % 8 == 0 and 30 or math.random(6))
        local outs = {}
        for k in ipairs(stored) do
          local in_place = k == 1 and seed % 4 == 1
          outs[k] = in_place and arrays[1] or gpu.zeros({ rows, columns + seed % 5 }, INTEGERS):slice(2, 1, columns)
        end
        local kernel = gpu.kernel(assert(load(text, "chain", "t", { gpu = gpu, arithmetic = arithmetic })))
        arrays[5] = outs
        kernel:launch({ gpu.cdiv(rows, TM), gpu.cdiv(columns, TN) }, TM, TN, table.unpack(arrays))
        for k, want in ipairs(stored) do
          assert.is_true(gpu.array(want, INTEGERS):tobytes() == outs[k]:tobytes(), ("store %d of\n%s"):format(k, text))
        end
      end
    end)
  end
end)
