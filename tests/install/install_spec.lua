local shell = require "cli.shell"

local SCRIPT = [[
local gpu = require "gpu"
local a = gpu.array { 1, 2, 3 }
gpu.kernel(function(x) x:store(1, x:load(1, 3) ^ 2) end):launch(1, a)
print(a[3])
]]
local RESULT = "9.0\n"
local VERSION = _VERSION:match "%d.*"
local MODULE = ("lua/%s/gpu.so"):format(VERSION)

local HOST = [[
#include <gputile.h>
int main(int count, char **words) {
  struct lua_State *L = gputile_open();
  int failed = gputile_run(L, words[count - 1], "host");
  gputile_close(L);
  return failed;
}
]]

-- A make that is started here is no part of the one that runs the specs.
local ALONE = "unset MAKEFLAGS MAKELEVEL; export GPUTILE_DEVICE=cpu; "

-- Runs the script under both interpreters, from a folder in which only the installed module can be found.
local function check_tree(tree)
  local outside = ALONE .. ("cd %s && LUA_CPATH='lib/lua/%s/?.so' LUA_PATH='' "):format(tree, VERSION)
  assert.equal(RESULT, shell.output(outside .. "${LUA:-lua5.4} -", SCRIPT))
  assert.equal(RESULT, shell.output(outside .. "bin/gputile -", SCRIPT))
end

describe("make install", function()
  local path = shell.scratch()
  local function make(goal) shell.output(ALONE .. ("make %s LDCONFIG=true"):format(goal)) end
  lazy_setup(function() make("install PREFIX=" .. path "usr") end)

  it("installs the interpreter and the module", function() check_tree(path "usr") end)

  it("exports what the header declares and nothing else", function()
    local public = {}
    for name in shell.read("src/gputile.h"):gmatch "\nGPUTILE_API [^(]-([%w_]+)%(" do
      public[name] = true
    end
    assert.is_true(public.luaopen_gpu)
    for file, flag in pairs { ["libgputile.a"] = "-g", ["libgputile.so"] = "-D", [MODULE] = "-D" } do
      local exported = {}
      for name in shell.output(("nm --defined-only %s %s/%s"):format(flag, path "usr/lib", file)):gmatch " %a (%S+)" do
        exported[name] = true
      end
      assert.same(public, exported, file)
    end
  end)

  it("installs the library with a private Lua, which exports the same but for luaopen_gpu", function()
    if select(3, shell.run "test -e build/libgputile-private.so") ~= 0 then
      return pending "Lua has no static library"
    end
    local names = "nm -D --defined-only %s/%s | cut -d' ' -f3"
    assert.equal(
      (shell.output(names:format(path "usr/lib", "libgputile.so")):gsub("luaopen_gpu\n", "")),
      shell.output(names:format(path "usr/lib", "libgputile-private.so"))
    )
  end)

  it(
    "leaves Lua to the module's host",
    function() assert.not_matches("NEEDED +liblua", shell.output("objdump -p " .. path("usr/lib/" .. MODULE))) end
  )

  it("serves C and C++ hosts through pkg-config, shared or static", function()
    shell.write(path "host.c", HOST)
    local inside = ALONE .. ("cd %s && export PKG_CONFIG_PATH=usr/lib/pkgconfig:$PKG_CONFIG_PATH && "):format(path())
    for _, build in ipairs {
      "cc -std=c99 host.c $(pkg-config --cflags --libs gputile) -Wl,-rpath,$PWD/usr/lib",
      "g++ -x c++ host.c $(pkg-config --static --cflags --libs gputile | sed s/-lgputile/-l:libgputile.a/)",
    } do
      assert.equal(RESULT, shell.output(inside .. build .. " -Wall -Wextra -Werror && ./a.out " .. shell.quote(SCRIPT)))
    end
    assert.equal(
      shell.output(shell.gputile .. " -v"):match " (%S+)" .. "\n",
      shell.output(inside .. "pkg-config --modversion gputile")
    )
  end)

  it("serves them through CMake, from a tree that has been moved", function()
    if select(3, shell.run "command -v cmake") ~= 0 then return pending "needs cmake" end
    make(("install PREFIX=/opt LIBDIR=/opt/lib/x DESTDIR=%s"):format(path "moved"))
    shell.write(path "host.c", HOST)
    shell.write(
      path "CMakeLists.txt",
      [[
      cmake_minimum_required(VERSION 3.10)
      project(hosts C)
      find_package(gputile ${WANTED} REQUIRED)
      message(STATUS "for Lua ${gputile_LUA_VERSION}")
      add_executable(shared host.c)
      target_link_libraries(shared gputile::gputile)
      add_executable(static host.c)
      target_link_libraries(static gputile::static ${LUA_LIBS})]]
    )
    local configure = ALONE
      .. ('cmake -S %s -B %s -Dgputile_DIR=%s -DLUA_LIBS="$(tools/lua libs | xargs)" -DWANTED='):format(
        path(),
        path "cmake",
        path "moved/opt/lib/x/cmake/gputile"
      )
    local release = shell.output(shell.gputile .. " -v"):match " ([%d.]+)"
    assert.matches("for Lua " .. VERSION, shell.output(configure .. release), 1, true)
    shell.output(ALONE .. "cmake --build " .. path "cmake")
    for _, host in ipairs { "cmake/shared", "cmake/static" } do
      assert.equal(RESULT, shell.output(("%s %s %s"):format(ALONE, path(host), shell.quote(SCRIPT))))
    end
    assert.matches("version: " .. release, select(2, shell.run(configure .. "999")), 1, true)
  end)

  it("stages under DESTDIR, and is undone by make uninstall", function()
    local place = (" PREFIX=/opt/gputile DESTDIR='%s'"):format(path "a stage")
    make("install" .. place)
    assert.matches("^prefix=/opt/gputile\n", shell.read(path "a stage/opt/gputile/lib/pkgconfig/gputile.pc"))
    assert.matches("^%.TH GPUTILE 1", shell.read(path "a stage/opt/gputile/share/man/man1/gputile.1"))
    make("uninstall" .. place)
    assert.equal("", shell.output(("find '%s' ! -type d"):format(path "a stage")))
  end)

  it("says why it cannot build for another Lua", function()
    shell.write(path "lua.h", "#define LUA_VERSION_NUM 503\n")
    local _, err, status = shell.run(ALONE .. "make LUA_CFLAGS=-I" .. path())
    assert.matches("needs the headers of Lua " .. VERSION, err)
    assert.not_equal(0, status)
    _, err, status = shell.run(ALONE .. "make LUA=false")
    assert.matches("needs Lua 5.4 or 5.5, and false has neither", err)
    assert.not_equal(0, status)
  end)
end)

describe("LuaRocks", function()
  local LUAROCKS = ("luarocks --lua-version %s "):format(VERSION)
  if select(3, shell.run("git --version && " .. LUAROCKS .. "config lua_version")) ~= 0 then
    return pending("needs git, and a LuaRocks that is set up for " .. _VERSION)
  end
  local path = shell.scratch()

  local function install(folder, tree, words)
    local command = 'cd %s && MAKEFLAGS="-j$(nproc) LOOP_CFLAGS=" ' .. LUAROCKS .. "--tree %s %s CFLAGS=-O0"
    shell.output(ALONE .. command:format(shell.quote(folder), path(tree), words))
    check_tree(path(tree))
  end

  -- A repository of the working tree, so that uncommitted changes are tested too.
  lazy_setup(function()
    local copy = path "gputile"
    shell.output(([[
      mkdir %s && cp -r $(ls | grep -vx build) %s && cd %s && git init -q && git add . &&
      git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm test
    ]]):format(copy, copy, copy))
    local rockspec = shell.read("rocks/gputile-dev-1.rockspec"):gsub("file://%.", "file://" .. copy)
    shell.write(path "gputile-dev-1.rockspec", rockspec)
  end)

  it("installs from the checkout", function() install(shell.root, "made", "make rocks/gputile-dev-1.rockspec") end)

  it("installs from a git URL", function() install(path(), "cloned", "install gputile-dev-1.rockspec") end)

  it("installs a packed source rock", function()
    shell.output(("cd %s && %s pack gputile-dev-1.rockspec"):format(path(), LUAROCKS))
    install(path(), "unpacked", "install gputile-dev-1.src.rock")
  end)
end)
