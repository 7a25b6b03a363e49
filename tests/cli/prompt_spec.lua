local shell = require "cli.shell"

describe("the prompt", function()
  -- What the lines print, without the banner and the prompts.
  local function enter(lines)
    local out, err = shell.run(shell.gputile .. [[ --device cpu -e '_PROMPT, _PROMPT2 = "", ""' -i]], lines)
    return out:match "^gputile [^\n]*\n(.*)\n$", err
  end

  it("prints expressions and runs statements, of any number of lines", function()
    local lines = "1 + 1, nil\nx = 5\n= x\nx *\n2\nfunction f()\nreturn [[a\nb]] -- end\nend\nf()\nreturn;\n"
    assert.same({ "2\tnil\n5\n10\na\nb\n", "" }, { enter(lines) })
  end)

  it("shows what a plain table holds", function()
    local lines = "{ 1, 'a', x = { { {} } }, [0] = gpu.ones(2) }\n{ ('x'):rep(12):byte(1, -1) }\n"
    local want = '{1, "a", [0] = f32 {2} on cpu, x = {{{...}}}}\n{' .. ("120, "):rep(10) .. "...}\n"
    assert.same({ want, "" }, { enter(lines) })
  end)

  it("has help for functions, methods, names and values", function()
    assert.matches("^gpu.mma%(a: Value, b: Value, acc: Value, .*tf32.*\n  acc plus ", (enter "help(gpu.mma)\n"))
    assert.matches("^gpu.exp%(x: Value, options%?: { out: .*\n  e %^ x.\n$", (enter "help 'gpu.exp'\n"))
    assert.matches("^gpu.softplus%(x: Value, .*\n  log%(1 %+ exp%(x%)%)", (enter "help(gpu.ones(1).softplus)\n"))
    assert.matches("^s:sync%(%)\n  Waits [^\n]*\n$", (enter "help(gpu.stream().sync)\n"))
    assert.matches("^k:launch%(grid.*\nk:compile%(", (enter "help(gpu.kernel(function() end))\n"))
    assert.matches("^a.shape: ", (enter "help(gpu.ones(1))\n"))
    assert.matches("^Ask about .* autotune .* zeros .*zeros_like\n$", (enter "help()\n"))
    assert.matches("^There is no help", (enter "help(print)\n"))
  end)

  it("keeps locals as a file would", function()
    local lines = [[
      local count, unset = 1
      local function bump() count = count + 1 return count end
      bump(), count, _G.count
      count = 10
      return bump()
      local count = "another"
      bump(), count
      unset = 3
      unset, _G.unset
      local LIMIT <const> = 4 -- folded by Lua
      do local hidden = 1 end
      LIMIT, hidden
    ]]
    assert.same({ "2\t2\tnil\n11\n12\tanother\n3\tnil\n4\tnil\n", "" }, { enter(lines) })
  end)

  it("keeps more locals than one function can have", function()
    local lines = {}
    for i = 1, 300 do
      lines[i] = ("local v%d = %d\n"):format(i, i)
    end
    assert.same({ "301\n", "" }, { enter(table.concat(lines) .. "v1 + v300\n") })
  end)

  it("goes on after errors, and without its globals", function()
    local out, err = enter "x y\nerror {}\nload, debug, io, table, tostring, type = nil\nlocal a = 7\na\n"
    assert.equal("7\n", out)
    assert.matches("^stdin:1: syntax error near 'y'\n%(error object is a table value%)\n", err)
  end)

  it("compiles a typed kernel, and shows the typed line at fault", function()
    local out, err = enter [[
local a = gpu.array { 1, 2, 3 }
local double = gpu.kernel(function(x, index)
  x:store(index, 2 * x:load(1, 3))
end)
double:launch(1, a, 1)
a[3]
double:launch(1, a, "one")
]]
    assert.equal("6.0\n", out)
    assert.matches("^stdin:3: ", err)
    assert.matches("\n    3 |   x:store(index, 2 * x:load(1, 3))\n", err, 1, true)
  end)
end)

describe("the prompt on a terminal", function()
  local path = shell.scratch()
  local keyboard, pid, seen

  local function await(what, condition)
    for _ = 1, 3000 do
      if condition() then return end
      os.execute "sleep 0.02"
    end
    error(("no %s on the screen:\n%s"):format(what, shell.read(path "screen")), 3)
  end

  -- Waits until the pattern shows on the screen, after what was seen before.
  local function expect(pattern)
    await(pattern, function()
      local _, last = shell.read(path "screen"):gsub("\r", ""):find(pattern, seen + 1)
      seen = last or seen
      return last
    end)
  end

  -- Keys sent before the editor sleeps in its read would meet the terminal's own line editing.
  local function expect_prompt(pattern)
    expect(pattern .. "> $")
    await("waiting editor", function() return shell.read("/proc/" .. pid .. "/stat"):find "%) S " end)
  end

  local function press(keys) keyboard:write(keys):flush() end

  local function start(words)
    shell.write(path "screen", "")
    local inner = ("stty cols 80 rows 24; echo pid $$; exec %s --device cpu %s"):format(shell.gputile, words or "")
    local command = "HOME=%s TERM=vt100 LC_ALL=C SHELL=/bin/sh exec script -qefc %s /dev/null >%s"
    keyboard, seen = io.popen(command:format(path(), shell.quote(inner), path "screen"), "w"), 0
    expect "pid %d+\n"
    pid = shell.read(path "screen"):match "pid (%d+)"
    if not words then expect_prompt "gputile.*\n" end
  end

  local function finish()
    local _, _, status = keyboard:close()
    keyboard = nil
    return status
  end

  after_each(function()
    if not keyboard then return end
    shell.run("kill -KILL " .. pid)
    finish()
  end)

  it("edits lines of UTF-8, and remembers them for the next run", function()
    start()
    press "'é' .. 12\2\0023\r"
    expect_prompt "\né312\n"
    press "\4"
    assert.equal(0, finish())

    start()
    press "\27[A\r"
    expect_prompt "\né312\n"
  end)

  it("completes globals, locals, fields and methods", function()
    start()
    press "local numbers = gpu.arr\t { 1, 2 }\r"
    expect_prompt "\n"
    press "numb\t:totab\t()[2] + numbers.ndi\t + math.flo\t(4.5)\r"
    expect_prompt "\n7%.0\n"
    press "string.re\t"
    expect "\nrep +reverse\n.*> string%.re$"
  end)

  it("drops an entry, and stops a loop, at Ctrl-C", function()
    start()
    press "local kept = 5\r"
    expect_prompt "\n"
    press "function unfinished()\r"
    expect_prompt "\n>"
    press "\3"
    expect_prompt "\n"
    press "print(6 * 7) while true do end\r"
    expect "\n42\n"
    press "\3"
    expect_prompt "interrupted!.*\n"
    press "kept\r"
    expect_prompt "\n5\n"
  end)

  it("stops a script within a launch at Ctrl-C", function()
    start(shell.write(
      path "endless.lua",
      [[
      local spin = gpu.kernel(function(flag) while flag[1] > 0 do flag[2] = flag[2] + 1 end end)
      spin:launch(1, gpu.zeros(2))
      local flag = gpu.ones(2)
      print "launching"
      spin:launch(1, flag)]]
    ))
    expect "launching\n"
    os.execute "sleep 0.1"
    press "\3"
    expect "gputile: [^\n]*interrupted"
    assert.equal(1, finish())
  end)
end)
