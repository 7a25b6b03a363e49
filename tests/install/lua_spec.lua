-- tools/lua, on systems that are made up here: each has a script for an interpreter, and the files that are listed.
local shell = require "cli.shell"

describe("the search for Lua", function()
  local path = shell.scratch()
  local count, root = 0, nil

  local function add(name, text)
    shell.output(("mkdir -p $(dirname %s/%s)"):format(root, name))
    shell.output("chmod +x " .. shell.write(root .. "/" .. name, text or ""))
  end
  local function add_lua(name, version) add(name, "#!/bin/sh\nprintf " .. version) end
  local function add_package(name, version, cflags, libs)
    add(name, ("Name: Lua\nDescription: Lua\nVersion: %s\nCflags: %s\nLibs: %s\n"):format(version, cflags, libs))
  end

  before_each(function()
    count = count + 1
    root = path(tostring(count))
    for _, tool in ipairs { "pkg-config", "readlink", "sed" } do
      shell.output(("mkdir -p %s/tools && ln -s $(command -v %s) %s/tools"):format(root, tool, root))
    end
  end)

  -- The interpreter, the version and the flags, with the system's folder written as @.
  local function found(settings)
    local command = "env -i PATH=@/env/bin:@/bin:@/tools PKG_CONFIG_LIBDIR=@/pc %s /bin/sh -c \z
      'for fact in interpreter version cflags libs; do tools/lua $fact || exit; done'"
    command = command:format(settings or ""):gsub("@", root)
    local out, _, status = shell.run(command)
    return status == 0 and out:gsub(root:gsub("%p", "%%%0"), "@"):gsub(" *\n", "|") or nil
  end

  it("knows Fedora's names", function()
    add_lua("bin/lua", "5.4")
    add_package("pc/lua.pc", "5.4.6", "", "-llua -lm")
    assert.equal("lua|5.4||-llua -lm|", found())
  end)

  it("knows Arch's, and takes 5.4 unless it is told otherwise", function()
    add_lua("bin/lua", "5.5")
    add_package("pc/lua.pc", "5.5.0", "", "-llua")
    add_lua("bin/lua5.4", "5.4")
    add_package("pc/lua54.pc", "5.4.8", "-I/include/lua5.4", "-llua5.4")
    assert.equal("lua5.4|5.4|-I/include/lua5.4|-llua5.4|", found())
    assert.equal("lua|5.5||-llua|", found "LUA_VERSION=5.5")
    assert.equal("lua|5.5||-llua|", found "LUA=lua")
  end)

  it("takes conda's own files before the system's, and links its library by path", function()
    add_package("pc/lua5.4.pc", "5.4.4", "-I/system", "-llua5.4")
    add_lua("env/bin/lua", "5.4")
    add_package("env/lib/pkgconfig/lua.pc", "5.4.8", "-I" .. root .. "/env/include", "-L" .. root .. "/env/lib -llua")
    add "env/lib/liblua.so"
    assert.equal("lua|5.4|-I@/env/include|@/env/lib/liblua.so -Wl,-rpath,@/env/lib|", found())
  end)

  it("finds a Lua that was installed from its source", function()
    add_package("pc/lua5.4.pc", "5.4.4", "-I/system", "-llua5.4")
    add_lua("env/bin/lua", "5.4")
    add "env/include/lua.h"
    add "env/lib/liblua.a"
    assert.equal("lua|5.4|-I@/env/include|@/env/lib/liblua.a -Wl,-rpath,@/env/lib|", found())
  end)

  it("follows the variables of LuaRocks", function()
    add_lua("own/lua", "5.4")
    add "libs/libmine.so"
    assert.equal(
      "@/own/lua|5.4|-I/headers|@/libs/libmine.so -Wl,-rpath,@/libs|",
      found "LUA=@/own/lua LUA_INCDIR=/headers LUA_LIBDIR=@/libs LUALIB=libmine.so"
    )
  end)

  it("takes neither an older Lua nor the headers of another", function()
    add_lua("bin/lua", "5.3")
    add_package("pc/lua.pc", "5.3.6", "", "-llua")
    assert.is_nil(found())
    add_lua("bin/lua5.4", "5.4")
    assert.is_nil(found())
  end)
end)
