-- Tries cases in worker processes, since a faulty kernel can crash its process, hang it or cost it the GPU.
local trial = {}

local SECONDS_OF_SILENCE = (os.getenv "STANDIN" or os.getenv "TEST_DEVICE") and 120 or 25
local CASES_A_WORKER = 400

-- Passes the worker's lines on, and ends it if it falls silent.
local WATCHED = [[bash -c 'exec 3< <(exec ${LUA:-lua5.4} tests/fuzz/worker.lua %d %s 2>&1); worker=$!
  while IFS= read -r -t %d -u 3 line; do printf "%%s\n" "$line"; done; kill -KILL $worker 2>/dev/null']]

-- Blocks print in any order, and a NaN may have either sign.
local function printed(lines)
  table.sort(lines)
  return table.concat(lines, "\n")
end

-- Calls `report(case, verdict, multiprocessors)` for each case, until the deadline. A verdict is "same", "same error",
-- "too large" for a kernel that was refused for its shared memory, or a word for the kind of failure, a colon, and the
-- details.
function trial.run(cases, deadline, report)
  local next_case = 1
  while next_case <= #cases and os.time() < deadline do
    local batch = table.concat(cases, " ", next_case, math.min(#cases, next_case + CASES_A_WORKER - 1))
    local worker <close> = assert(io.popen(WATCHED:format(deadline, batch, SECONDS_OF_SILENCE)))
    local first_case = next_case
    local said, side, multiprocessors = { start = {} }, "start", nil
    local function finish(verdict)
      report(cases[next_case], verdict, multiprocessors)
      next_case, side = next_case + 1, "start"
    end
    for line in worker:lines() do
      local word, rest = line:match "^@(%a+) ?(.*)"
      if word == "multiprocessors" then
        multiprocessors = tonumber(rest)
      elseif word == "verdict" then
        local want, got = printed(said.cpu), side == "gpu" and table.concat(said.gpu, "\n")
        if rest:find "^same" and want ~= printed(said.gpu) then
          rest = "printed: " .. got:sub(1, 200) .. "\nand not\n" .. want:sub(1, 200)
        end
        finish(rest:find "^error" and rest .. "\n" .. got:sub(-1500) or rest)
      elseif word then
        side, said[word] = word, {}
      else
        table.insert(said[side], (line:gsub("%-nan", "nan")))
      end
    end
    assert(multiprocessors, table.concat(said.start, "\n"))
    if side ~= "start" or next_case == first_case and os.time() < deadline then
      finish(("died: at @%s\n%s"):format(side, table.concat(said[side], "\n"):sub(-1500)))
    end
  end
end

function trial.verdict_of(source)
  local path, verdict = os.tmpname(), nil
  assert(io.open(path, "w")):write(source):close()
  trial.run({ path }, math.maxinteger, function(_, given) verdict = given end)
  os.remove(path)
  return verdict
end

return trial
