local shell = require "cli.shell"
local support = require "support"

local STOCK = ("env LUA_CPATH=%s ${LUA:-lua5.4} -l gpu"):format(shell.quote(shell.root .. "/build/?.so"))
local FAILING = "gpu.kernel(function() error 'bad' end, { name = 'k' }):launch(1)\n"
local REPORT = "gputile: stdin:1: bad (in block 1 of kernel k)\n"

support.each_device("a failure that nobody waited for", function(device)
  local function run(interpreter, source)
    local _, err, status = shell.run(("GPUTILE_DEVICE=%s %s -"):format(device, interpreter), source)
    return { err, status }
  end

  for ending, status in pairs {
    [""] = 0,
    ["os.exit(3)"] = 3,
    ["os.exit(true, true)"] = 0,
    ["coroutine.wrap(os.exit)(3)"] = 3,
    ["gpu.capture(function() os.exit(3) end)"] = 3,
    ["gpu.capture(function() gpu.ones(4) os.exit(3, true) end)"] = 3,
  } do
    it(("reaches standard error once, after '%s'"):format(ending), function()
      assert.same({ REPORT, status }, run(STOCK, FAILING .. ending))
      assert.same({ REPORT, 1 }, run(shell.gputile, FAILING .. ending))
      assert.same({ "", status }, run(shell.gputile, ending))
    end)
  end

  it("is not doubled by -W, nor hidden by the script's own error", function()
    assert.same({ REPORT, 0 }, run(STOCK .. " -W", FAILING))
    assert.equal(REPORT, run(STOCK, FAILING .. "error 'later'")[1]:sub(-#REPORT))
  end)

  it(
    "is not repeated once it has been caught",
    function() assert.same({ "", 0 }, run(STOCK, FAILING .. "pcall(gpu.sync) os.exit(0)")) end
  )
end)
