local gpu = require "gpu"
local shell = require "cli.shell"
local support = require "support"

local WIDTH, HEIGHT = 1200, 720

-- The SVG's text, and each series as its style and the commands of its path.
local function drawn(file, y, options)
  options = options or {}
  options.file = file
  gpu.plot(y, options)
  local svg, paths = shell.read(file), {}
  for style, commands in svg:gmatch '<path class="(%a+)"[^>]- d="([^"]*)"' do
    paths[#paths + 1] = style .. " " .. commands:gsub("\n", "")
  end
  return paths, svg
end

local function texts(svg, anchor)
  local found = {}
  for text in svg:gmatch('text%-anchor="' .. anchor .. '">([^<]*)') do
    found[#found + 1] = text
  end
  return found
end

support.each_device("gpu.plot", function()
  local path = shell.scratch()

  it("draws a view of any dtype, and a matrix's columns", function()
    local expected = { "lines M0 720h0L600 0L1200 360" }
    for _, dtype in ipairs { "f32", "bf16", "u8", "i64" } do
      assert.same(expected, (drawn(path "a.svg", gpu.array({ 2, 4, 0 }, dtype):flip(1))))
    end
    assert.same({ "lines M0 0h0L1200 720" }, (drawn(path "a.svg", gpu.array { true, false })))
    assert.same({ "lines M0 0h0L1200 720" }, (drawn(path "a.svg", gpu.array({ -1, 0 }, "i64"):astype "u64")))
    local two = drawn(path "a.svg", gpu.array { { 0, 4 }, { 1, 2 } }, { x = gpu.array { 5, 3 } })
    assert.same({ "lines M1200 720h0L0 540", "lines M1200 0h0L0 360" }, two)
  end)
end)

describe("gpu.plot", function()
  local path = shell.scratch()
  before_each(function() gpu.use "cpu" end)
  local function command(code) return ("%s --device cpu -e %s"):format(shell.gputile, shell.quote(code)) end

  it("breaks a line where a value is not finite", function()
    local paths = drawn(path "a.svg", { 0, 1, 0 / 0, 2, math.huge, 3, 4 })
    assert.same({ "lines M0 720h0L200 540M600 360h0M1000 180h0L1200 0" }, paths)
  end)

  it("gives each series its own x, style and name", function()
    local paths, svg = drawn(
      path "a.svg",
      { seen = { y = { 1, 3 }, style = "points" }, fit = { y = { 0, 4 }, x = { 0, 4 } } },
      { x = { 1, 2 } }
    )
    assert.same({ "lines M0 720h0L1200 0", "points M300 540h0M600 180h0" }, paths)
    assert.same({ "fit", "seen" }, texts(svg, "start"))
    local _, ordered = drawn(path "a.svg", gpu.read(shell.write(path "a.csv", "z,a\n1,2\n")))
    assert.same({ "z", "a" }, texts(ordered, "start"))
  end)

  it("takes a lone {x=, y=} for one series", function()
    assert.same({ "lines M1200 720h0L0 0" }, (drawn(path "a.svg", { x = { 4, 0 }, y = { 0, 4 } })))
    assert.same({ "points M0 720h0M1200 0h0" }, (drawn(path "a.svg", { y = { 0, 4 }, style = "points" })))
    assert.equal(2, #drawn(path "a.svg", { x = { 4, 0 }, y = { 0, 4 } }, { x = { 1, 2 } }))
    assert.equal(3, #drawn(path "a.svg", { x = { 4, 0 }, y = { 0, 4 }, z = { 1, 1 } }))
    assert.equal(2, #drawn(path "a.svg", gpu.read(shell.write(path "a.csv", "x,y\n1,2\n"))))
    assert.error_matches(function() gpu.plot(gpu.ones(2), gpu.ones(2)) end, "write gpu.plot(y, {x = x})", 1, true)
  end)

  it("stands bars on zero, side by side, above their labels", function()
    local paths, svg = drawn(path "a.svg", { { 3, -1 }, { 1, 2 } }, { style = "bars", x = { "Oslo", "Bodø" } })
    assert.same(
      { "bars M60 0H300V540H60zM660 540H900V720H660z", "bars M300 360H540V540H300zM900 180H1140V540H900z" },
      paths
    )
    assert.same({ "Oslo", "Bodø" }, texts(svg, "middle"))
  end)

  it("puts ticks at round values, each in its place, on any scale", function()
    for _, range in ipairs {
      { 0, 1 },
      { -7, 93 },
      { 1e-12, 4e-12 },
      { 1e9, 1e9 + 3 },
      { -1e300, 1e300 },
      { 0.1, 0.100001 },
    } do
      local _, svg = drawn(path "a.svg", range, { x = range })
      local count = 0
      for y, text in svg:gmatch 'd="M%-26 (%d+)H%d+"/>\n<text[^>]*>([^<]*)' do
        assert.near((range[2] - tonumber(text)) / (range[2] - range[1]) * HEIGHT, tonumber(y), 0.51)
        count = count + 1
      end
      for x, text in svg:gmatch 'd="M(%d+) %-16V%d+"/>\n<text[^>]*>([^<]*)' do
        assert.near((tonumber(text) - range[1]) / (range[2] - range[1]) * WIDTH, tonumber(x), 0.51)
        count = count + 1
      end
      assert.is_true(count >= 6 and count <= 22, count)
    end
    assert.same({ "0", "0.2", "0.4", "0.6", "0.8", "1.0" }, texts(select(2, drawn(path "a.svg", { 0, 1.1 })), "end"))
    for _, value in ipairs { 0, 5, -1e-320, 1e200 } do
      assert.same({ "lines M600 360h0" }, (drawn(path "a.svg", { value })))
    end
  end)

  it("keeps every peak of a long signal in a small file", function()
    local y = gpu.zeros(240001)
    y[100001], y[200001] = 1, -1
    local paths, svg = drawn(path "a.svg", y)
    assert.matches("L500 0L500 360", paths[1])
    assert.matches("L1000 720L1000 360", paths[1])
    assert.is_true(#svg < 20000)
    assert.is_true(#select(2, drawn(path "a.svg", y, { style = "points" })) < 20000)
  end)

  it("keeps text as text", function()
    local text = "</text><script>&%d\27\0"
    local _, svg = drawn(
      path "a.svg",
      { [text] = { 1 } },
      { title = text, xlabel = text, ylabel = "\xff", x = { text } }
    )
    assert.equal(5, select(2, svg:gsub(">&lt;/text&gt;&lt;script&gt;&amp;%%d  <", "")))
    assert.is_true(utf8.len(svg) and not svg:find "<script" and not svg:find "[\0\27]")
    assert.not_matches(
      "\27",
      shell.output(command [[gpu.plot({ ["\27[2J"] = { 1 } }, { title = "\27[2J", x = { "\27" } })]])
    )
  end)

  it("draws in plain characters through a pipe", function()
    local lines = {}
    for line in shell.output(command "gpu.plot({ up = { 0, 15 } }, { title = 'Rise' })"):gmatch "[^\n]+" do
      lines[#lines + 1] = line
    end
    assert.equal((" "):rep(36) .. "Rise", lines[1])
    for row = 0, 15 do
      local tick, first, after = lines[17 - row]:match "^ *(%d*) [|+] *()%*+()$"
      assert.equal(row % 5 == 0 and tostring(row) or "", tick)
      -- The 68 columns start at the fifth.
      assert.is_true(first - 5 <= row / 15 * 67 + 0.5 and row / 15 * 67 < after - 5 and after - first <= 5)
    end
    assert.same(
      { "   ++" .. ("-"):rep(66) .. "+", "    1" .. (" "):rep(66) .. "2", "    * up" },
      { table.unpack(lines, 18) }
    )
  end)

  it("draws in Braille dots, as large as the terminal allows", function()
    local inner = "stty cols 14 rows 11; " .. command "gpu.plot({ 0, 8 }, { style = 'points' })"
    local shown = shell.output("script -qec " .. shell.quote(inner) .. " /dev/null")
    assert.matches(
      "^[^\n]*" .. (" "):rep(10) .. "\27%[34m⠈\27%[0m\r\n[^\n]*\n[^\n]*\n0 ┤\27%[34m⡀\27%[0m\r\n  └",
      shown
    )
  end)

  it("writes no file in a sandbox that has removed gpu.write", function()
    local _, err = shell.run(command(("gpu.write = nil; gpu.plot({ 1 }, { file = %q })"):format(path "new.svg")))
    assert.matches("the host has removed gpu.write", err)
    assert.is_nil((io.open(path "new.svg")))
  end)

  it("says what is wrong, and leaves an old file whole", function()
    for _, case in ipairs {
      { "y must be an array or a list of numbers, not a string", "y" },
      { "y must have one axis, not {1, 1, 1}", gpu.zeros { 1, 1, 1 } },
      { "series 'a' must hold numbers, but entry 1 is a string", { a = { "x" } } },
      { "x has 1 values, and y has 2", { 1, 2 }, { x = { 1 } } },
      { 'style must be "lines", "points" or "bars"', { 1 }, { style = "pie" } },
      { "unknown option 'colour'", { { y = { 1 }, colour = "red" } } },
      { "title must be a string", { 1 }, { title = 1 } },
      { "no finite point", {} },
      { "no finite point", { 0 / 0 } },
      { "past the limit of 1e+300", { 1e308 } },
      { "more series than the limit of 64", gpu.zeros { 1, 65 } },
      { "the limit is 16777216", gpu.zeros(1):broadcast { (1 << 24) + 1 } },
    } do
      local file = shell.write(path "old.svg", "old")
      local _, message = pcall(drawn, file, case[2], case[3])
      assert.matches("plot_spec.lua:%d+: cannot plot: ", message)
      assert.matches(case[1], message, 1, true)
      assert.equal("old", shell.read(file))
    end
    assert.error_matches(function() gpu.plot({ 1 }, { file = path "a.png" }) end, "must end in .svg")
    assert.error_matches(function() gpu.plot({ 1 }, { file = path "no/a.svg" }) end, "no/a.svg': No such file")
  end)
end)
