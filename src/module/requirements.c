// What the Lua that gputile is built for must be like, and whether the host's is that one.
#include <lauxlib.h>

#include "module/requirements.h"

// Kernels are read from bytecode, and mean what 64-bit arithmetic does.
_Static_assert(LUA_VERSION_NUM == 504 || LUA_VERSION_NUM == 505, "gputile needs Lua 5.4 or 5.5");
_Static_assert(sizeof(lua_Integer) == 8 && LUA_FLOAT_TYPE == LUA_FLOAT_DOUBLE,
               "gputile needs a Lua with 64-bit integers and floats: build Lua without LUA_32BITS");

// Each is NULL in a Lua that lacks it. So are the others in gpu.so, but for luaL_error: see the Makefile.
#pragma weak lua_newuserdatauv
#pragma weak lua_rotate
#pragma weak lua_callk
__attribute__((weak)) int luaJIT_setmode(lua_State *L, int index, int mode);

// Before 5.4, lua_version is missing or has another type, so each Lua is known by a function that it added.
static int host_version(lua_State *L) {
  if (lua_newuserdatauv) return (int)lua_version(L);
  return lua_rotate ? 503 : lua_callk ? 502 : 501;
}

void check_host_lua(lua_State *L) {
  int version = host_version(L);
  if (version == 501 && luaJIT_setmode)
    luaL_error(L, "gputile was built for " LUA_VERSION ", and this is LuaJIT, which can use its C library instead");
  if (version != LUA_VERSION_NUM)
    luaL_error(L, "gputile was built for " LUA_VERSION ", and this is Lua %d.%d; it can be built for 5.4 or 5.5",
               version / 100, version % 100);
  luaL_checkversion(L);
}

// Both Luas are loaded then, so their symbols tell nothing. These two functions are the same in all, and so the
// older's.
const char *clash_of_luas(lua_State *L) {
  int status = luaL_loadstring(L, "local _ <const> = 0");
  lua_settop(L, 0);
  if (status != LUA_ERRSYNTAX) return NULL;
  return "libgputile.so needs " LUA_VERSION
         ", and this process has LuaJIT or an older Lua, whose symbols clash with it: "
         "use libgputile-private.so";
}
