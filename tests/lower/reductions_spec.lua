-- Reductions and scans across lanes that each hold several rows, against plain Lua.
local gpu = require "gpu"
local harness = require "tile.harness"
local support = require "support"
local grid = harness.grid

local function at(i, j) return (i * 37 + j * j * 11 + i * j) % 101 end

-- The sum of f(1) to f(count), and the first place of the greatest.
local function survey(count, f)
  local sum, place = 0, 1
  for k = 1, count do
    sum, place = sum + f(k), f(k) > f(place) and k or place
  end
  return { sum = sum, place = place }
end

support.each_device("a reduction of many rows", function()
  for _, shape in ipairs { { 32, 16 }, { 256, 22 }, { 64, 128 }, { 24, 300 }, { 300, 4 } } do
    local rows, columns = table.unpack(shape)
    it(("is right either way through a tile of %d x %d"):format(rows, columns), function()
      local across = grid({ rows }, function(i)
        return survey(columns, function(j) return at(i, j) end)
      end)
      local down = grid({ columns }, function(j)
        return survey(rows, function(i) return at(i, j) end)
      end)
      local function case(f, dtype, surveys, field)
        return { f, dtype, harness.map(surveys, function(found) return found[field] end) }
      end
      harness.on_tiles({ gpu.array(grid(shape, at), "f32") }, {
        case(function(t) return t:sum(2, { keep = false }) end, "f32", across, "sum"),
        case(function(t) return t:astype("f64"):sum(1, { keep = false }) end, "f64", down, "sum"),
        case(function(t) return t:argmax(2, { keep = false }):astype "i32" end, "i32", across, "place"),
        case(function(t) return t:argmax(1, { keep = false }):astype "i32" end, "i32", down, "place"),
        { function(t) return t - t:sum(2) end, "f32", grid(shape, function(i, j) return at(i, j) - across[i].sum end) },
      })
    end)
  end
end)

support.each_device("a scan of many rows", function()
  for _, shape in ipairs { { 32, 16 }, { 128, 22 }, { 2, 2048 }, { 24, 300 } } do
    local rows, columns = table.unpack(shape)
    it(("keeps its order through a tile of %d x %d"):format(rows, columns), function()
      local function sparse(i, j) return at(i, j) % 7 == 0 and at(i, j) or 0 end
      local function latest(x, y) return gpu.where(y:ne(0), y, x) end
      -- The nearest element that is not 0, from each place back against a step.
      local function nearest(down, across)
        return grid(shape, function(i, j)
          while i >= 1 and i <= rows and j >= 1 and j <= columns do
            if sparse(i, j) ~= 0 then return sparse(i, j) end
            i, j = i - down, j - across
          end
          return 0
        end)
      end
      harness.on_tiles({ gpu.array(grid(shape, sparse), "i32") }, {
        { function(t) return gpu.scan(t, 2, latest, 0) end, "i32", nearest(0, 1) },
        { function(t) return gpu.scan(t, 2, latest, 0, { reverse = true }) end, "i32", nearest(0, -1) },
        { function(t) return gpu.scan(t:astype "i64", 1, latest, 0) end, "i64", nearest(1, 0) },
      })
    end)
  end
end)

describe("the code for a reduction of many rows", function()
  it("has about two shuffles for each row of a thread, and not one for each step", function()
    local sums = gpu.kernel(function(x, out) out:store(1, x:load({ 1, 1 }, { 128, 128 }):sum(2, { keep = false })) end)
    local x, out = gpu.empty({ 128, 128 }, { device = "cpu" }), gpu.empty(128, { device = "cpu" })
    local report = sums:compile("sm_80", x, out)
    local _, shuffles = report.ptx:gsub("shfl%.sync", "")
    assert.is_true(shuffles > 0 and shuffles < 3 * 128 // (report.threads // 32))
  end)
end)
