local shell = require "cli.shell"
local gputile, lua = shell.gputile, os.getenv "LUA" or "lua5.4"

describe("the interpreter", function()
  local path = shell.scratch()

  lazy_setup(function()
    shell.write(path "args.lua", "print(select('#', ...), #arg, arg[0], arg[-1] == '--', ...)")
    shell.write(path "fails.lua", "local function inner() error 'boom' end\ninner()")
    shell.write(path "marked.lua", "\xEF\xBB\xBF#!/nowhere\r\nprint(debug.getinfo(1, 'l').currentline)\r\n")
    shell.write(path "compiled.luac", string.dump(load "print('compiled', ...)"))
    shell.write(path "answer.lua", "return 42")
    shell.write(path "-dash.lua", "print 'dash'")
  end)

  -- Each command runs under both interpreters, with "LUA" standing for either.
  for _, case in ipairs {
    { "LUA args.lua one '' 'two words' -e --help" },
    { "LUA -- args.lua --" },
    { "LUA -- -dash.lua" },
    { "LUA -e 'arg[1] = \"changed\"' args.lua one" },
    { "LUA -e 'x = 1' -e'print(x, #arg)'" },
    { "LUA - one two", "print(arg[0], ...)" },
    { "LUA", "print 'piped' return 3" },
    { "LUA -e 'print(io.read())'", "not code" },
    { "LUA marked.lua" },
    { "LUA compiled.luac one" },
    { "LUA -l answer -lother=answer -e 'print(answer, other)'" },
    { "LUA_INIT='x = 1' LUA -e 'print(x)'" },
    { "LUA_INIT='x = 1' LUA_INIT_5_4='x = 2' LUA_INIT_5_5='x = 3' LUA -e 'print(x)'" },
    { "LUA_INIT=@marked.lua LUA -e ''" },
    { "LUA_INIT='error()' LUA -e 'print(1)'" },
    { "LUA_INIT='x = 1' LUA_PATH=only LUA -E -e 'print(x, package.path == \"only\")'" },
    { "LUA fails.lua" },
    { "LUA missing.lua" },
    { "LUA -e 'x = = 1' -e 'print(1)'" },
    { "LUA -e 'error {}'" },
    { "LUA -e 'error(setmetatable({}, {__tostring = function() return \"told\" end}))'" },
    { "LUA -e 'os.exit(7)'" },
    { 'LUA -e \'kept = setmetatable({}, {__gc = function() print "collected" end}) error "x"\'' },
    { 'LUA -e \'warn "hidden" warn "@on" warn("a", "b") warn "@off" warn "hidden"\'' },
    { "LUA -e 'warn \"hidden\"' -W -e 'warn \"shown\"'" },
    { "LUA -e 'print(collectgarbage \"incremental\")'" },
  } do
    it("does as Lua's own does: " .. case[1], function()
      local function under(program)
        local command = case[1]:gsub("LUA%f[^%w_]", function() return program end)
        local out, err, status = shell.run(("cd %s && %s"):format(path(), command), case[2])
        return { out = out, err = err:gsub("^" .. lua:gsub("%p", "%%%0") .. ":", "gputile:"), status = status }
      end
      assert.same(under(lua), under(gputile))
    end)
  end

  it("has the module as a global", function()
    local code = [[print(gpu == require "gpu", gpu.array({1, 2, 3})[2])]]
    assert.equal("true\t2.0\n", shell.output(gputile .. " -e " .. shell.quote(code)))
  end)

  it("runs from a shebang line", function()
    shell.write(path "tool", ("#!%s/build/gputile\nprint(type(gpu), ...)"):format(shell.root))
    assert.equal("table\tone\n", shell.output(("chmod +x %s && %s one"):format(path "tool", path "tool")))
  end)

  it("fails when piped input does", function()
    local _, err, status = shell.run(gputile, "error 'boom'")
    assert.matches("^gputile: stdin:1: boom\nstack traceback:", err)
    assert.equal(1, status)
  end)

  it("fails when the last kernel does, though nothing waits for it", function()
    local code = "gpu.kernel(function(a) assert(a[1] > 0, 'not positive') end):launch(1, gpu.zeros(1))"
    for _, ending in ipairs { "", " os.exit(0)", " os.exit(true, true)" } do
      local _, err, status = shell.run(gputile .. " -e " .. shell.quote(code .. ending))
      assert.matches("^gputile: %(command line%):1: .*not positive", err)
      assert.equal(1, status)
    end
  end)

  it("shows the module's warnings unless they are turned off", function()
    local code = "local k = gpu.kernel(function(n) gpu.zeros(n) end) for n = 1, 40 do k:launch(1, n) end"
    local function warnings(before)
      return (select(2, shell.run(gputile .. " --device cpu -e " .. shell.quote(before .. code))))
    end
    assert.matches("^gputile: %(command line%):1: kernel [^\n]* keeps changing[^\n]*\n$", warnings "")
    assert.equal("", warnings "warn '@off' ")
  end)

  it("lists in --help the options that the man page has", function()
    local manual = shell.read("docs/gputile.1"):gsub("\\%-", "-")
    local count = 0
    for option in shell.output(gputile .. " --help"):gmatch "\n  (%-%S*)" do
      assert.matches("\n%.B[IR]? [^\n]*" .. option:gsub("%-", "%%-") .. "%s", manual)
      count = count + 1
    end
    assert.is_true(count >= 13)
  end)

  it("gives its version and its devices without reading input", function()
    assert.matches("^gputile %d+%.%d+%.%d+ %(" .. _VERSION .. "%.%d+%)\n$", shell.output(gputile .. " -v", "error()"))
    local info = shell.output(gputile .. " --info", "error()")
    assert.matches("cpu", info)
    assert.matches("NVRTC", info)
  end)

  it("hands --device, --check and --dump to the module", function()
    local code = [[print(gpu.device().id, os.getenv "GPUTILE_CHECK") gpu.kernel(function() end):launch(1)]]
    local out, err = shell.run(gputile .. " --device cpu --check --dump=ir -e " .. shell.quote(code))
    assert.equal("cpu\t1\n", out)
    assert.not_equal("", err)
  end)

  it("refuses a bad command line before running any of it", function()
    for words, message in pairs {
      ["-x"] = "unrecognized option '-x'",
      ["--devices=cpu"] = "unrecognized option '--devices=cpu'",
      ["-vi"] = "unrecognized option '-vi'",
      ["-l"] = "'-l' needs an argument",
      ["--device"] = "'--device' needs an argument",
      ["--dump ir,x.lua"] = "--dump takes ir, ir:PASS, cuda, ptx, glsl or spvasm, "
        .. "or several with commas, not 'ir,x.lua'",
      ["--dump -i"] = "'--dump' needs an argument",
    } do
      local out, err, status = shell.run(gputile .. " -e 'print(1)' " .. words)
      assert.same({ "", "gputile: " .. message, 1 }, { out, err:match "[^\n]*", status })
    end
  end)
end)
