local shell = require "cli.shell"
local support = require "support"

describe("gputile.h", function()
  local path = shell.scratch()

  lazy_setup(function()
    local flags = "-Isrc -Lbuild -Wl,-rpath,$PWD/build -lgputile $(pkg-config --cflags --libs lua5.4)"
    for _, name in ipairs { "host", "guest" } do
      shell.output(("cc -Wall -Werror tests/module/%s.c -o %s -pthread -ldl %s"):format(name, path(name), flags))
    end
  end)

  it("is C++ too, and needs no other header", function()
    local complaints = shell.output "c++ -Wall -Wextra -pedantic -fsyntax-only -x c++ src/gputile.h 2>&1"
    assert.equal("", complaints)
  end)

  support.each_device("a C host", function(device)
    local function guest(part)
      assert.equal("ok\n", shell.output(("STANDIN_DEVICES=2 %s %s %s 2>&1"):format(path "guest", part, device)))
    end
    it("runs states on several threads at once", function() guest "threads" end)
    it("exchanges tensors by DLPack", function() guest "dlpack" end)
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
        stream = device == "cpu" and "no CUDA stream" or "^ok$",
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
