// Making and recognising the module's kinds of userdata.
#include <string.h>

#include "base/fields.h"
#include "module/module.h"

void *to_tagged(lua_State *L, int index, size_t bytes, const void *tag) {
  const void **memory = lua_touserdata(L, index);
  return memory && lua_rawlen(L, index) == bytes && *memory == tag ? memory : NULL;
}

void define_type(lua_State *L, const char *name, const luaL_Reg *methods, const luaL_Reg *events) {
  lua_newtable(L);
  luaL_setfuncs(L, events, 0);
  lua_newtable(L);
  luaL_setfuncs(L, methods, 0);
  lua_setfield(L, -2, "__index");
  set_string(L, "__name", name);
  lua_rawsetp(L, LUA_REGISTRYINDEX, name);
}

static int collect_arena(lua_State *L) {
  arena_free(lua_touserdata(L, 1));
  return 0;
}

void *push_finalized(lua_State *L, size_t bytes, lua_CFunction finalize) {
  void *memory = memset(lua_newuserdatauv(L, bytes, 0), 0, bytes);
  lua_createtable(L, 0, 1);
  lua_pushcfunction(L, finalize);
  lua_setfield(L, -2, "__gc");
  lua_setmetatable(L, -2);
  return memory;
}

Arena *push_arena(lua_State *L) { return push_finalized(L, sizeof(Arena), collect_arena); }

void push_copy(lua_State *L, int table) {
  lua_newtable(L);
  for (lua_pushnil(L); lua_next(L, table); lua_rawset(L, -4)) {
    lua_pushvalue(L, -2);
    lua_insert(L, -2);
  }
}
