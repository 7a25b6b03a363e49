local gpu = require "gpu"
local grid = require("tile.harness").grid
local shell = require "cli.shell"
local support = require "support"

-- Runs two steps of a model and of `reference`, which gives one element of the next state.
local function compare(model, shape, start, reference, tolerance)
  local want = grid(shape, start)
  local state, spare = gpu.array(want), gpu.empty(shape)
  for _ = 1, 2 do
    model.step(state, spare)
    local before = want
    state, spare, want = spare, state, grid(shape, function(...) return reference(before, ...) end)
  end
  local function check(a, b)
    if type(a) == "number" then return assert(math.abs(a - b) <= tolerance, b .. " should be " .. a) end
    for i = 1, #a do
      check(a[i], b[i])
    end
  end
  check(want, state:totable())
end

support.each_device("the simulations", function()
  it("react and diffuse as plain Lua does, across the edges", function()
    local reaction, height, width = dofile "examples/simulation/reaction.lua", 35, 268
    compare(reaction, { 2, height, width }, function() return math.random() end, function(field, plane, y, x)
      local own, u, v, inflow = field[plane], field[1][y][x], field[2][y][x], 0
      for _, to in ipairs { { -1, 0 }, { 1, 0 }, { 0, -1 }, { 0, 1 } } do
        inflow = inflow + own[(y + to[1] - 1) % height + 1][(x + to[2] - 1) % width + 1] - own[y][x]
      end
      if plane == 1 then return u + 0.2 * inflow - u * v ^ 2 + reaction.feed * (1 - u) end
      return v + 0.1 * inflow + u * v ^ 2 - (reaction.feed + reaction.kill) * v
    end, 1e-5)
  end)

  it("draw the bodies in the picture, and leave out those that have flown off", function()
    local bodies = gpu.zeros { 7, 3 }
    bodies[1][2], bodies[2][3] = 1.6, -40
    assert.equal(1, dofile("examples/simulation/nbody.lua").draw(bodies):max(3):gt(0):sum())
  end)

  it("move bodies as plain Lua does", function()
    local nbody, count = dofile "examples/simulation/nbody.lua", 150
    compare(nbody, { 7, count }, function() return math.random() end, function(bodies, row, i)
      if row == 4 then return bodies[4][i] end
      local axis, pull, x, y, z = row % 4, 0, table.unpack(bodies)
      for j = 1, count do
        local squared = (x[j] - x[i]) ^ 2 + (y[j] - y[i]) ^ 2 + (z[j] - z[i]) ^ 2 + nbody.softening ^ 2
        pull = pull + bodies[4][j] * (bodies[axis][j] - bodies[axis][i]) / squared ^ 1.5
      end
      local velocity = bodies[4 + axis][i] + nbody.dt * pull
      return row > 4 and velocity or bodies[axis][i] + nbody.dt * velocity
    end, 2e-4)
  end)
end)

describe("examples/simulation/main.lua", function()
  local path = shell.scratch()
  local command = shell.gputile .. " --device cpu examples/simulation/main.lua "

  for name, side in pairs { reaction = 200, nbody = 512 } do
    it("draws and saves " .. name, function()
      assert.matches("#%] step 20 of 20 on ", shell.output(("%s%s %s 200 20"):format(command, name, path "out.png")))
      local image = gpu.read(path "out.png", { device = "cpu" })
      assert.same({ side, side, 3 }, image.shape)
      assert.is_true(image:max() > 200 and image:min() < 20)
    end)
  end

  it("refuses a wrong name or size", function()
    for _, words in ipairs { "", "weather out.png", "nbody", "nbody out.png 0", "nbody out.png 9 many" } do
      local _, message, status = shell.run(command .. words)
      assert.matches("^usage", message)
      assert.equal(2, status)
    end
  end)
end)

describe("examples/simulation/fit.lua", function()
  local path = shell.scratch()
  local command = shell.gputile .. " --device cpu examples/simulation/"

  it("recovers the rates from a picture", function()
    shell.output(("%smain.lua reaction %s 40 30"):format(command, path "out.png"))
    local output = shell.output(("%sfit.lua %s 30"):format(command, path "out.png"))
    local found = { output:match " 200  error %S+  feed (%S+)  kill (%S+)  spreads (%S+) (%S+)\n" }
    for k, rate in ipairs { 0.037, 0.06, 0.2, 0.1 } do
      assert.near(rate, tonumber(found[k]), 0.03 * rate)
    end
  end)

  it("refuses wrong arguments", function()
    local _, message, status = shell.run(command .. "fit.lua out.png")
    assert.matches("^usage", message)
    assert.equal(2, status)
  end)
end)
