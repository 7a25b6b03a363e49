-- Judges array programs on the default device. command.lua starts it and reads what it says.
--   lua5.4 tests/fuzz/fusion/worker.lua FIRST LAST STEP DEADLINE    seeds
--   lua5.4 tests/fuzz/fusion/worker.lua FILE
-- Each program is written to its file before it runs, and removed if it passes, so that a crash leaves it behind.
package.path, package.cpath = "tests/?.lua;" .. package.path, "build/?.so;" .. package.cpath
local gpu = require "gpu"
local device = gpu.device().id
local generate = require "fuzz.fusion.programs"
local judge = require "fuzz.fusion.judge"

local function say(word, text)
  io.write("@", word, " ", tostring(text):gsub("\n", " "):sub(1, 600), "\n")
  io.flush()
end

local function verdict(failure) say("verdict", failure or "same") end

if #arg == 1 then return verdict(judge(assert(io.open(arg[1])):read "a", device)) end

local budget = device == "cpu" and "cpu" or os.getenv "STANDIN" and "standin" or "gpu"
for seed = tonumber(arg[1]), tonumber(arg[2]), tonumber(arg[3]) do
  if os.time() >= tonumber(arg[4]) then break end
  say("seed", seed)
  local path = ("build/fuzz/fusion-%d.lua"):format(seed)
  local source, reference = generate(seed, budget)
  assert(io.open(path, "w")):write(source):close()
  local failure = judge(source, device, reference)
  if not failure then os.remove(path) end
  verdict(failure)
  if failure and not pcall(gpu.sync) then break end
end
