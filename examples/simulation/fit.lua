-- Recovers the rates of the reaction and diffusion from one picture of it, by differentiating through all of its steps.
local gpu = require "gpu"

local USAGE = [=[
usage: gputile fit.lua PICTURE.png STEPS [ROUNDS]
The picture is what `main.lua reaction PICTURE.png SIZE STEPS` wrote. Try 96 and 50.
]=]

local steps, rounds = math.tointeger(tonumber(arg[2] or "")), math.tointeger(tonumber(arg[3] or 200))
if not (steps and rounds and steps > 0 and rounds > 0) then
  io.stderr:write(USAGE)
  os.exit(2)
end

local reaction = dofile(arg[0]:match "^(.-)[^/]*$" .. "reaction.lua")
local picture = gpu.read(arg[1]) / 255
local start = reaction.start(#picture)
assert(start[2]:max() > 0, "a field of this size starts with no V, so its picture tells nothing")

local function inflow(a) return a:roll(1, 1) + a:roll(-1, 1) + a:roll(1, 2) + a:roll(-1, 2) - 4 * a end

-- The kernel of reaction.lua, in whole-array operations, which have derivatives.
local function simulate(rates)
  local u, v = start[1], start[2]
  for _ = 1, steps do
    local eaten = u * v * v
    u, v =
      u + rates.u_spread * inflow(u) - eaten + rates.feed * (1 - u),
      v + rates.v_spread * inflow(v) + eaten - (rates.feed + rates.kill) * v
  end
  return gpu.stack { u, v }
end

-- Each rate is a share of its limit, so none can become negative. With spreads near 1/4 the steps would blow up.
local LIMITS = { feed = 0.1, kill = 0.1, u_spread = 0.22, v_spread = 0.22 }
local parameters = {}
for name in pairs(LIMITS) do
  parameters[name] = gpu.zeros {}
end

local evaluate = gpu.grad(function()
  local rates = {}
  for name, limit in pairs(LIMITS) do
    rates[name] = limit * parameters[name]:sigmoid()
  end
  return ((reaction.draw(simulate(rates)) - picture) ^ 2):mean(), rates
end)

-- A round is thousands of operations, so it is captured once, and then costs one call.
local lr, report = gpu.zeros {}, gpu.zeros(5)
local optimiser = gpu.optim.adamw(parameters, { lr = lr, betas = { 0.9, 0.9 }, eps = 1e-12, weight_decay = 0 })
local round = gpu.capture(gpu.fuse(function()
  local loss, gradients, rates = evaluate(parameters)
  report:copy(gpu.stack { loss, rates.feed, rates.kill, rates.u_spread, rates.v_spread })
  optimiser:step(gradients)
end))

for count = 1, rounds do
  lr:fill(0.1 * (1 - count / rounds) + 0.002)
  round:launch()
  if count % 20 == 0 or count == 1 or count == rounds then
    print(("%4d  error %.2e  feed %.4f  kill %.4f  spreads %.4f %.4f"):format(count, table.unpack(report:totable())))
  end
end
