local shell = require "cli.shell"

describe("the analysis of tides", function()
  local path = shell.scratch()
  local command = shell.gputile .. " examples/tides/main.lua examples/tides/tides.csv "

  it("finds what make_data.lua put in the readings", function()
    local output, good = shell.output(command .. path "spectrum.svg"), 0
    for line in io.lines "examples/tides/tides.csv" do
      good = good + (line:find "^%d+,%d%.%d+$" and 1 or 0)
    end
    assert.matches(("^%d of 720 readings are good\n"):format(good), output)
    local figures =
      { output:match "at (%S+) m.* by (%S+) cm.* of (%S+) m.* every (%S+) h.* of (%S+) m.* every (%S+) h" }
    for k, made in ipairs { { 3, 0.05 }, { 1, 0.2 }, { 1.2, 0.03 }, { 12.42, 0.1 }, { 0.4, 0.03 }, { 23.93, 0.4 } } do
      assert.near(made[1], tonumber(figures[k]), made[2])
    end
    local picture <close> = assert(io.open(path "spectrum.svg"))
    assert.matches("<svg.*cycles a day", picture:read "a")
  end)

  it("plots in the terminal without a file", function() assert.matches("cycles a day", shell.output(command)) end)
end)
