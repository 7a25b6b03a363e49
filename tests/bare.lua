-- As much of busted as the specs use, for a Lua that has none: Debian's busted needs modules in C, and Penlight, which
-- Lua 5.5 refuses. The assertions are still busted's own, from where they are installed for Lua 5.4.
--   lua tests/bare.lua [-o FORMAT] [--lazy] [--filter=PATTERN] SPEC...
package.cpath = "build/?.so;" .. package.cpath
package.path = "tests/?.lua;" .. package.path
for _, folder in ipairs { "/usr/local/share/lua/5.4", "/usr/share/lua/5.4" } do
  package.path = ("%s;%s/?.lua;%s/?/init.lua"):format(package.path, folder, folder)
end

local SKIP = {} -- the error with which `pending` leaves a spec
local counts = { successes = 0, failures = 0, pending = 0 }
local filter, block, cleanups = "", nil, nil

local function report_pending(title, why)
  counts.pending = counts.pending + 1
  print(("Pending -> here\n%s\n%s\n"):format(title, why or ""))
end

local function attempt(title, body)
  local ok, problem = xpcall(
    body,
    function(raised) return getmetatable(raised) == SKIP and raised or debug.traceback(tostring(raised), 2) end
  )
  if getmetatable(problem) == SKIP then
    report_pending(title, problem.why)
  elseif not ok then
    counts.failures = counts.failures + 1
    print(("Failure -> %s\n%s\n"):format(title, problem))
  end
  return ok
end

local function attempt_all(title, bodies)
  for _, body in ipairs(bodies) do
    if not attempt(title, body) then return false end
  end
  return true
end

-- Runs what comes before a spec, from the outermost block in. Every setup is lazy.
local function enter(around, title)
  if not around then return true end
  if not enter(around.outer, title) then return false end
  if around.ready == nil then around.ready = attempt_all(title, around.setup) end
  return around.ready
end

local function before(around, title)
  return not around or before(around.outer, title) and attempt_all(title, around.before_each)
end

local function run_spec(title, body)
  local around = block
  if not (title:find(filter) and enter(around, title) and before(around, title)) then return end
  cleanups = {}
  if attempt(title, body) then counts.successes = counts.successes + 1 end
  attempt_all(title, cleanups)
  cleanups = nil
  while around do
    attempt_all(title, around.after_each)
    around = around.outer
  end
end

local function run_block(title, body)
  block = { outer = block, title = title, children = {}, setup = {}, teardown = {}, before_each = {}, after_each = {} }
  if attempt(title, body) then
    for _, child in ipairs(block.children) do
      child.run(title .. " " .. child.title, child.body)
    end
  end
  if block.ready ~= nil then attempt_all(title, block.teardown) end
  block = block.outer
end

assert(package.searchpath("luassert", package.path), "busted is not installed: run make deps")
local busted = { assert = require "luassert" }
function busted.describe(title, body) table.insert(block.children, { run = run_block, title = title, body = body }) end
function busted.it(title, body) table.insert(block.children, { run = run_spec, title = title, body = body }) end
function busted.finally(body) table.insert(cleanups, body) end
function busted.pending(why)
  if cleanups then error(setmetatable({ why = why }, SKIP)) end
  report_pending(block.title, why)
end
for _, name in ipairs { "setup", "teardown", "before_each", "after_each" } do
  busted[name] = function(body) table.insert(block[name], body) end
end
busted.lazy_setup, busted.lazy_teardown = busted.setup, busted.teardown
package.loaded.busted = busted

local function run_file(path)
  local globals = setmetatable({}, { __index = function(_, name) return busted[name] or _G[name] end, __newindex = _G })
  run_block(path, function() assert(loadfile(path, "t", globals))() end)
end

for _, word in ipairs(arg) do
  filter = word:match "^%-%-filter=(.*)" or filter
end
for _, word in ipairs(arg) do
  if word:find "%.lua$" then run_file(word) end
end
local SUMMARY = "%d successes / %d failures / 0 errors / %d pending : %.3f seconds"
print(SUMMARY:format(counts.successes, counts.failures, counts.pending, os.clock()))
os.exit(counts.failures == 0, true)
