local shell = require "cli.shell"
local support = require "support"

describe("gputile.h", function()
  local path = shell.scratch()

  lazy_setup(function()
    local flags = "-Isrc -Lbuild -Wl,-rpath,$PWD/build -lgputile $(tools/lua cflags) $(tools/lua libs)"
    -- The first two know only the header as it was first released, like a program that has not been rebuilt.
    for name, include in pairs { host = "-Itests/module/first", guest = "-Itests/module/first", control = "" } do
      local command = "cc -Wall -Werror tests/module/%s.c -o %s -pthread -ldl %s %s"
      shell.output(command:format(name, path(name), include, flags))
    end
  end)

  it("is C++ too, and needs no other header", function()
    local complaints = shell.output "c++ -Wall -Wextra -pedantic -fsyntax-only -x c++ src/gputile.h 2>&1"
    assert.equal("", complaints)
  end)

  it(
    "keeps the name by which older programs load the library",
    function() assert.matches("NEEDED +libgputile%.so%.0\n", shell.output("objdump -p " .. path "host")) end
  )

  support.each_device("a host in control", function(device)
    for _, case in ipairs {
      { "values", "passes values to a script's function, and takes its results" },
      { "arrays", "lends arrays for one call" },
      { "foreign", "lends masks of any bytes, and arrays that repeat elements" },
      { "exits", "outlives os.exit, and is told why a state does not open" },
      { "tracebacks", "is told where a script failed" },
      { "output", "takes what scripts and kernels print", "back again\n" },
      { "limit", "caps the memory of arrays" },
      { "interrupts", "stops endless scripts and kernels from another thread" },
      { "storm", "interrupts at any moment, and gets right results afterwards" },
      { "own", "does all that in a state of its own" },
    } do
      it(case[2], function()
        local command = "GPUTILE_DEVICE=%s timeout 200 %s %s 2>&1"
        assert.equal((case[3] or "") .. "ok\n", shell.output(command:format(device, path "control", case[1])))
      end)
    end
  end)

  it("caps the memory of a GPU for which the CPU stands", function()
    local command = "GPUTILE_BUNDLE_ARCH=sm_80 GPUTILE_DEVICE=cuda:0 %s limit 2>&1"
    assert.equal("ok\n", shell.output(command:format(path "control")))
  end)

  it("leaves coroutines as Lua has them", function()
    local script = "tests/module/coroutines.lua"
    local plain = shell.output("${LUA:-lua5.4} " .. script)
    assert.equal(plain .. "ok\n", shell.output(path "control" .. " file " .. script))
  end)

  support.each_device("a C host", function(device)
    local function guest(part)
      assert.equal("ok\n", shell.output(("STANDIN_DEVICES=2 %s %s %s 2>&1"):format(path "guest", part, device)))
    end
    it("runs states on several threads at once", function() guest "threads" end)
    if not device:find "^vulkan" then it("exchanges tensors by DLPack", function() guest "dlpack" end) end
    if device == "cuda:0" then it("keeps its own context and stream", function() guest "context" end) end

    it("shares memory, runs scripts and hears of failures", function()
      local seen = {}
      for step, text in shell.output(path "host" .. " " .. device):gmatch "([^:\n]+): ([^\n]*)" do
        seen[step] = text
      end
      for step, pattern in pairs {
        wrap = "^ok$",
        run = "^ok$",
        pixels = "^4 5 6 0$",
        column = "^cpu f32 1 2 4 1$",
        ["releases with a view left"] = "^0$",
        ["releases with none"] = "^1$",
        read = "^ok$",
        write = "^frame:1: .*read%-only",
        stream = device:find "^cuda" and "^ok$" or "no CUDA stream",
        fused = "^ok$",
        launch = "^ok$",
        sync = "^k:1: not zero",
        misaligned = "not aligned",
        missing = "^nothing is nil, not an array",
        syntax = "^script:1: ",
        ["releases at the end"] = "^2$",
        flipped = "^3 %-1$",
        stack = "^1$",
      } do
        assert.matches(pattern, seen[step])
      end
    end)
  end)
end)
