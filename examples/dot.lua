-- A run-time loop, a reduction and an atomic.
local gpu = require "gpu"

local dot = gpu.kernel(function(a, b, out, T)
  local acc = gpu.zeros(T)
  for i = gpu.bid(1), gpu.cdiv(#a, T), gpu.num_blocks(1) do
    acc = acc + a:load(i, T) * b:load(i, T)
  end
  out:atomic_add(1, acc:sum())
end)

for _, n in ipairs { 10, 3000017 } do
  local a, b, out = gpu.rand(n), gpu.rand(n), gpu.zeros(1)
  dot:launch(8 * gpu.device().multiprocessors, a, b, out, 2048)
  local x, y, want = a:totable(), b:totable(), 0
  for i = 1, n do
    want = want + x[i] * y[i]
  end
  assert(want > 0 and math.abs(out[1] - want) < 1e-4 * want)
end
print "ok"
