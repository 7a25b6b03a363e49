-- The mode `fusion` of run.lua. Programs run in worker processes, since a fault can crash one or hang it.
local shrink = require "fuzz.fusion.shrink"
local fusion = {}

local SECONDS_OF_SILENCE = os.getenv "STANDIN" and 180 or 60

-- Passes the worker's lines on, and ends it if it falls silent.
local WATCHED = [[bash -c 'exec 3< <(exec ${LUA:-lua5.4} tests/fuzz/fusion/worker.lua %s 2>&1); worker=$!
  while IFS= read -r -t %d -u 3 line; do printf "%%s\n" "$line"; done; kill -KILL $worker 2>/dev/null']]

-- Calls `report(seed, verdict)` for each program. Gives the last seed that was begun.
local function watch(arguments, report)
  local worker <close> = assert(io.popen(WATCHED:format(arguments, SECONDS_OF_SILENCE)))
  local seed, judged, said = nil, false, {}
  for line in worker:lines() do
    local word, rest = line:match "^@(%a+) (.*)"
    if word == "seed" then
      seed, judged, said = tonumber(rest), false, {}
    elseif word == "verdict" then
      judged = true
      report(seed, rest)
    else
      said[#said + 1] = line
    end
  end
  if not judged and (seed or said[1] or not arguments:find " ") then
    report(seed, "died: " .. table.concat(said, " "):sub(1, 600))
  end
  return seed
end

local function verdict_of(source)
  local path, verdict = os.tmpname(), nil
  assert(io.open(path, "w")):write(source):close()
  watch(path, function(_, given) verdict = given end)
  os.remove(path)
  return verdict
end

-- Prints the least program that fails as the file's does, and gives whether that passes.
function fusion.file(path)
  local source = assert(io.open(path)):read("a"):gsub("%f[^\n%z]%-%-[^\n]*\n?", "")
  local verdict = verdict_of(source)
  if verdict ~= "same" then
    -- The kind of failure and the start of any message, or a smaller program could fail for another reason.
    local function kind(text) return (text:match "^.-error: .-: %a+ ?%a*" or text:match "^[^:]*"):gsub("%d", "") end
    source = shrink(source, function(text) return kind(verdict_of(text)) == kind(verdict) end)
    verdict = verdict_of(source)
  end
  print(("%s-- %s"):format(source, verdict))
  return verdict == "same"
end

-- One process's share: every `step`th seed. Prints a line for each verdict.
function fusion.share(first, last, step, deadline)
  first, last = tonumber(first), tonumber(last)
  while first and first <= last do
    local reached = watch(
      ("%d %d %d %d"):format(first, last, step, deadline),
      function(seed, verdict) io.stdout:write(("%s %s\n"):format(seed, verdict)):flush() end
    )
    first = reached and reached + tonumber(step)
  end
  return true
end

function fusion.seeds(first, count, processes, seconds)
  assert(os.execute "mkdir -p build/fuzz")
  local deadline = seconds and os.time() + tonumber(seconds) or math.maxinteger
  local command = "seq %d %d | xargs -P 0 -I {} ${LUA:-lua5.4} tests/fuzz/run.lua fusion share {} %d %d %d"
  processes = processes or 1
  local shares = assert(io.popen(command:format(first, first + processes - 1, first + count - 1, processes, deadline)))
  local agreed, failed, first_failure = 0, 0, nil
  for line in shares:lines() do
    local seed, verdict = line:match "^(%S+) (.*)"
    local path = ("build/fuzz/fusion-%s.lua"):format(seed)
    if verdict == "same" then
      agreed = agreed + 1
    else
      io.stderr:write(("%s: %s\n"):format(path, verdict))
      failed, first_failure = failed + 1, first_failure or io.open(path) and path
    end
  end
  print(("%d agreed, %d failed"):format(agreed, failed))
  io.flush()
  if first_failure then fusion.file(first_failure) end
  return shares:close() and failed == 0
end

function fusion.command(first, ...)
  if first == "share" then return fusion.share(...) end
  if tonumber(first) then return fusion.seeds(first, ...) end
  return fusion.file(first)
end

return fusion
