local shell = require "cli.shell"

describe("a Lua with 32-bit numbers", function()
  local path = shell.scratch()

  it("is refused by the build", function()
    local headers = shell.output "echo | cc $(tools/lua cflags) -include lua.h -M -x c -"
    local folder = headers:match "(%S+)/lua%.h"
    local narrow = "#define LUA_32BITS 1\n" .. shell.read(folder .. "/luaconf.h"):gsub("#define LUA_32BITS%s+0", "")
    shell.write(path "luaconf.h", narrow)
    shell.output(("cp %s/lua.h %s/lauxlib.h %s"):format(folder, folder, path()))
    local _, errors, status =
      shell.run(("cc -fsyntax-only -Isrc -I%s src/module/requirements.c"):format(shell.quote(path())))
    assert.not_equal(0, status)
    assert.matches("needs a Lua with 64-bit integers and floats", errors, 1, true)
  end)
end)

describe("the module, in a Lua that it was not built for,", function()
  for command, name in pairs {
    ["lua5.1"] = "Lua 5.1",
    ["lua5.2"] = "Lua 5.2",
    ["lua5.3"] = "Lua 5.3",
    ["lua5.4"] = "Lua 5.4",
    [os.getenv "LUA_55" or "lua5.5"] = "Lua 5.5",
    luajit = "LuaJIT",
  } do
    if name ~= _VERSION then
      it("says that this is " .. name, function()
        if select(3, shell.run(command .. " -v")) ~= 0 then return pending("there is no " .. command) end
        local script = [[package.cpath = "build/?.so" print(pcall(require, "gpu"))]]
        local expected = ("^false\t.*gputile was built for %s, and this is %s[,;]"):format(_VERSION, name)
        assert.matches(expected, shell.output(command .. " -", script))
      end)
    end
  end
end)
