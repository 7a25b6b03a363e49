-- A script that uses a little of everything and checks its results, for hosts and drivers that fail under it.
local gpu = require "gpu"
local settings = { scale = 2 }
local kernel = gpu.kernel(function(x, trips)
  local sum = 0
  for _ = 1, trips do
    sum = sum + x:load(1, 4) * settings.scale
  end
  assert(sum:min() > 0, "no trips")
  x:store(1, sum + sum:mean())
end)

-- Pinning starts a GPU's driver, which would take minutes over the CPU's hundreds of trials.
local a <close> = gpu.empty(4)
local staged <close> = gpu.array({ 1, 2, 3, 4 }, { device = "cpu", pinned = a.device ~= "cpu" })
local stream <close> = gpu.stream()
stream:run(a.copy, a, staged)
kernel:launch(1, a, 2)
assert(a[4] == 26)

local graph <close> = gpu.capture(function()
  a:fill(1)
  kernel:launch(1, a, 3)
end)
graph:launch()
assert(a:clone():totable()[2] == 12)
