-- The fuzzer's command line, which docs/trust.md describes. Run it from the project's root.
--   run.lua tiles FIRST COUNT [PROCESSES [SECONDS]]    random kernels of tiles, on the GPU against the CPU
--   run.lua scalars FIRST COUNT                        random functions, on the CPU against plain Lua
--   run.lua edges FIRST COUNT                          padding and indices, on the default device against a model
--   run.lua numbers FIRST COUNT                        the rules for numbers, on the default device against plain Lua
--   run.lua fusion FIRST COUNT [PROCESSES [SECONDS]]   array programs, on the default device, fused against unfused
--   run.lua fusion FILE                                such a program again, made smaller if it fails
--   run.lua try FILE...                                scripts that failed, again
--   run.lua shrink FILE                                prints a smaller script that fails likewise
package.path, package.cpath = "tests/?.lua;" .. package.path, "build/?.so;" .. package.cpath
local trial = require "fuzz.trial"
local FOLDER = "build/fuzz"
local commands = {}

-- One process's share: every `step`th seed. Prints a line for each verdict.
function commands.share(first, last, step, deadline)
  local seeds = {}
  for seed = tonumber(first), tonumber(last), tonumber(step) do
    seeds[#seeds + 1] = seed
  end
  trial.run(seeds, tonumber(deadline), function(seed, verdict, multiprocessors)
    if verdict:find ":" then
      local file <close> = assert(io.open(("%s/%d.lua"):format(FOLDER, seed), "w"))
      file:write(require "fuzz.tiles"(seed, multiprocessors))
      io.stderr:write(("%s/%d.lua: %s\n"):format(FOLDER, seed, verdict))
    end
    print(verdict:match "^[^:]*")
  end)
  return true
end

function commands.tiles(first, count, processes, seconds)
  assert(os.execute("mkdir -p " .. FOLDER))
  local deadline = seconds and os.time() + tonumber(seconds) or math.maxinteger
  local share = "${LUA:-lua5.4} tests/fuzz/run.lua share {} %d %s %d"
  local command = ("seq %d %d | xargs -P 0 -I {} " .. share):format(
    first,
    first + (processes or 1) - 1,
    first + count - 1,
    processes or 1,
    deadline
  )
  local shares, counts = assert(io.popen(command)), { same = 0, ["same error"] = 0, ["too large"] = 0, failed = 0 }
  for line in shares:lines() do
    local verdict = counts[line] and line or "failed"
    counts[verdict] = counts[verdict] + 1
  end
  print(
    ("%d agreed, %d failed, %d were refused for their shared memory; %d agreed on an error"):format(
      counts.same + counts["same error"],
      counts.failed,
      counts["too large"],
      counts["same error"]
    )
  )
  return shares:close() and counts.failed == 0
end

-- `check(seed, counts)` gives what went wrong, or nil, and may count the outcomes of its launches.
local function against_lua(check, first, count)
  local failed, counts, outcomes = 0, {}, {}
  for seed = tonumber(first), first + count - 1 do
    local wrong = check(seed, counts)
    if wrong then io.stderr:write(wrong, "\n") end
    failed = failed + (wrong and 1 or 0)
  end
  for outcome, launches in pairs(counts) do
    outcomes[#outcomes + 1] = ("; %s: %d"):format(outcome, launches)
  end
  table.sort(outcomes)
  print(("%d agreed, %d failed%s"):format(count - failed, failed, table.concat(outcomes)))
  return failed == 0
end

function commands.scalars(...) return against_lua(require "fuzz.scalars", ...) end
function commands.edges(...) return against_lua(require "fuzz.edges", ...) end
function commands.numbers(...) return against_lua(require "fuzz.numbers", ...) end
function commands.fusion(...) return require("fuzz.fusion.command").command(...) end

function commands.try(...)
  local agreed = true
  trial.run({ ... }, math.maxinteger, function(case, verdict)
    print(("%s: %s"):format(case, verdict))
    agreed = agreed and verdict:find "^same" ~= nil
  end)
  return agreed
end

function commands.shrink(path)
  local source = assert(io.open(path)):read "a"
  local function kind(text) return trial.verdict_of(text):match "^%a+:" end
  local failure = assert(kind(source), "the script does not fail")
  source = require "fuzz.shrink"(source, function(text) return kind(text) == failure end)
  print(("%s-- %s"):format(source, trial.verdict_of(source):gsub("\n", "\n-- ")))
  return true
end

os.exit(
  assert(commands[arg[1]], "the first argument must be tiles, scalars, edges, numbers, fusion, try or shrink")(
    table.unpack(arg, 2)
  ) == true
)
