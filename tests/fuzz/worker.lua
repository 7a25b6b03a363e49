-- Runs scripts on the CPU and on TEST_DEVICE or the first GPU. trial.lua starts it and reads what it says.
--   lua5.4 tests/fuzz/worker.lua DEADLINE CASE...
-- A case is a seed or a file. Lines that start with @ are for the reader, and the rest are the kernels' own.
package.path, package.cpath = "tests/?.lua;" .. package.path, "build/?.so;" .. package.cpath
local gpu = require "gpu"
local script = require "fuzz.script"
local generate = require "fuzz.tiles"

local function say(...)
  io.write("@", table.concat({ ... }, " "):gsub("\n", " "):sub(1, 600), "\n")
  io.flush()
end

local device = gpu.device(os.getenv "TEST_DEVICE" or gpu.devices()[1])
script.subnormals = device.capabilities.subnormals
assert(device.id ~= "cpu", "there is no GPU: run this under tests/standin/run")
say("multiprocessors", device.multiprocessors)
for i = 2, #arg do
  if os.time() >= tonumber(arg[1]) then break end
  local source = tonumber(arg[i]) and generate(tonumber(arg[i]), device.multiprocessors)
    or assert(io.open(arg[i])):read "a"
  say("cpu", arg[i])
  local want = script.run(source, "cpu")
  if want.error and not want.error:find "%(in block " then
    say("verdict", "invalid: " .. want.error)
  else
    say "gpu"
    local got = script.run(source, device.id)
    local too_large = got.error and got.error:find "KB of shared memory"
    say("verdict", too_large and "too large" or script.difference(want, got) or want.error and "same error" or "same")
    if got.lost then break end
  end
  collectgarbage()
end
