-- Runs spec files, each in a process of its own, and adds up their results. `make test` calls it.
--   lua5.4 tests/runner.lua JOBS CAPABILITIES SPEC...
-- With "lavapipe" for the capabilities, it runs the specs of devices there, and no others.
package.cpath = "build/?.so;" .. package.cpath
local LOGS, SECONDS_ALLOWED = "build/test-logs", 600
local lua, parallel, capabilities = arg[-1], arg[1], arg[2]

local function output_of(command)
  local pipe <close> = assert(io.popen(command))
  return pipe:read "a"
end

local function content_of(path)
  local file <close> = io.open(path)
  return file and file:read "a" or ""
end

-- Debian's busted starts Lua 5.1 if it is left to choose.
local busted = package.searchpath("busted.runner", package.path) and output_of("command -v busted"):match "[^\n]+"
  or "tests/bare.lua"
-- For the processes that specs start. They set LUA_CPATH, which a variable for this version would hide.
local settings = ("unset LUA_CPATH_5_%s; LUA=%s BUSTED='%s'"):format(_VERSION:sub(-1), lua, busted)
local on_lavapipe = capabilities == "lavapipe"
local has_gpu = on_lavapipe or require("gpu").devices()[1].id:find "^cuda"

local jobs = {}
local function add(title, prefix, arguments)
  local command = ("%s %s timeout %d %s '%s' -o plainTerminal %s"):format(
    settings,
    prefix,
    SECONDS_ALLOWED,
    lua,
    busted,
    arguments
  )
  jobs[#jobs + 1] = { title = title, command = command, log = ("%s/%d"):format(LOGS, #jobs + 1) }
end
-- The stand-in's jobs are the longest, so they start first.
for capability in (has_gpu and "" or capabilities):gmatch "%S+" do
  for _, spec in ipairs { table.unpack(arg, 3) } do
    local prefix = ("STANDIN_CAPABILITY=%s tests/standin/run"):format(capability)
    add(("%s on the stand-in %s"):format(spec, capability), prefix, "--lazy --filter=' on cuda:%d' " .. spec)
  end
end
for _, spec in ipairs { table.unpack(arg, 3) } do
  if on_lavapipe then
    add(spec .. " on lavapipe", "tests/vulkan/run", "--lazy --filter=' on vulkan:%d' " .. spec)
  else
    add(spec, "", spec)
  end
end

assert(os.execute(("rm -rf %s && mkdir -p %s"):format(LOGS, LOGS)))
assert(has_gpu or capabilities == "" or os.execute "tests/standin/run true", "the stand-in does not build")
local queue = assert(io.popen(("xargs -0 -r -n 1 -P %d sh -c"):format(parallel), "w"))
for _, job in ipairs(jobs) do
  queue:write(("%s >%s.txt 2>&1; echo $? >%s.status; times >%s.times\0"):format(job.command, job.log, job.log, job.log))
end
queue:close()

-- Unlike the time on the clock, this says what a spec costs even on a busy machine.
local function cpu_seconds(job)
  local total = 0
  for minutes, seconds in content_of(job.log .. ".times"):gmatch "(%d+)m([%d.]+)s" do
    total = total + 60 * minutes + seconds
  end
  return total
end

local passed, failed, skipped = 0, 0, 0
for _, job in ipairs(jobs) do
  local log, status = content_of(job.log .. ".txt"), tonumber(content_of(job.log .. ".status"))
  local successes, failures, errors, pending =
    log:match ".*%f[%d](%d+) success%a* / (%d+) failures? / (%d+) errors? / (%d+) pending : %S+ seconds"
  local wrong = successes and tonumber(failures) + tonumber(errors) or 0
  if wrong == 0 and (status ~= 0 or not successes) then wrong = 1 end
  passed, failed, skipped = passed + tonumber(successes or 0), failed + wrong, skipped + tonumber(pending or 0)
  if wrong > 0 then
    print(
      ("FAILED %s (%s)\n%s"):format(job.title, status == 124 and "out of time" or "status " .. tostring(status), log)
    )
  elseif successes ~= "0" or pending ~= "0" then
    print(("%5.1f s of CPU %4d passed  %s"):format(cpu_seconds(job), successes, job.title))
    for name, why in (log .. "\n"):gmatch "Pending %-> [^\n]*\n([^\n]*)\n?(.-)\n\n" do
      print(("        skipped: %s (%s)"):format(name, (why:gsub("^%S+:%d+: ", ""))))
    end
  end
end
print(("%d passed, %d failed, %d skipped"):format(passed, failed, skipped))
os.exit(failed == 0 and passed > 0, true)
