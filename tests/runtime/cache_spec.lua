local script = require "runtime.script"
local shell = require "cli.shell"
local support = require "support"

support.each_gpu("the cache", function(device)
  if not device:find "^cuda" then return end
  local path = shell.scratch()

  -- Whether NVRTC had to be loaded, and standard error.
  local function run(environment)
    local out, err, status = script(
      ("GPUTILE_DEVICE=%s %s"):format(device, environment),
      [[
      local a = gpu.zeros(1)
      gpu.kernel(function() a[1] = 42 end):launch(1)
      assert(a[1] == 42)
      print(io.open("/proc/self/maps"):read("a"):find "libnvrtc" ~= nil)]]
    )
    assert.equal(0, status, err)
    return out == "true\n", err
  end

  it("spares a second run NVRTC, is private, and rebuilds a damaged entry", function()
    local environment = "GPUTILE_CACHE=" .. path "new/cache"
    assert.is_true((run(environment)))
    local compiled, dump = run(environment .. " GPUTILE_DUMP=cuda")
    assert.is_false(compiled)
    assert.matches("__global__", dump)
    local entry = shell.output("ls -d " .. path "new/cache/*"):match "^(%S+)\n$"
    assert.equal("700\n600\n", shell.output(("stat -c %%a %s %s"):format(path "new/cache", entry)))

    local bytes = shell.read(entry)
    shell.write(entry, bytes:sub(1, -2) .. string.char(bytes:byte(-1) ~ 1))
    assert.is_true((run(environment)))
    assert.is_false((run(environment)))
  end)

  it("drops the entries used longest ago, and no other file", function()
    local older, old, other = ("0"):rep(32) .. ".gputile", ("1"):rep(32) .. ".gputile", "notes.txt"
    local commands =
      "mkdir %s && cd %s && truncate -s 200M %s %s %s && touch -d 2001-01-01 %s %s && touch -d 2002-01-01 %s"
    shell.output(commands:format(path "full", path "full", older, old, other, older, other, old))
    run("GPUTILE_CACHE=" .. path "full")
    local left = shell.output("ls " .. path "full")
    assert.is_nil(left:find(older, 1, true))
    assert.truthy(left:find(old, 1, true) and left:find(other, 1, true))
  end)

  it("may be unwritable or nowhere", function()
    assert.is_true((run("GPUTILE_CACHE=" .. shell.write(path "file", "") .. "/cache")))
    assert.matches("cache +none", (script("-u HOME -u XDG_CACHE_HOME -u GPUTILE_CACHE", "print(gpu.info())")))
  end)
end)
