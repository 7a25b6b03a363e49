-- Uses each part of a bundle: a kernel as it was recorded, a more general one, a tuned choice and a plan's sizes. With
-- an argument, it also asks for a kernel that is not there. Only the bundle's own errors are allowed.
local gpu = require "gpu"
local is_recording = not ...

local double = gpu.kernel(function(a, T) a:store(gpu.bid(1), 2 * a:load(gpu.bid(1), T)) end, { name = "double" })
local tuned = gpu.autotune({ 32, 64 }, function(T, a) double:launch(a:tiles(T), a, T) end, { compare = false })
local planned = require("gpu.bundles").nearest(gpu.device().id, "seed", { m = is_recording and 8 or 9 }, { "m" }, {})
assert(math.type(planned.m) == "integer")

for _, a in ipairs {
  gpu.ones(64),
  not is_recording and gpu.ones(63) or nil,
  not is_recording and gpu.ones(8, "i32") or nil,
} do
  local ok, problem = pcall(tuned, a)
  assert(ok and a[#a] == 2 or not ok and tostring(problem):find "bundle", problem)
end
