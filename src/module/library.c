// The Lua that is compiled in: lua/gpu/NAME.lua or lua/gpu/NAME/init.lua is the module "gpu.NAME", and kernels/NAME.lua
// is "gpu.kernels.NAME". None is parsed before it is used.
#include <string.h>

#include "base/embedded.h"
#include "front/front.h"
#include "module/fusion/fusion.h"

static int require_in_library(lua_State *L) {
  library_require(L, luaL_checkstring(L, 1));
  return 1;
}

// Each file gets a `require` of its own, since a sandbox may have taken the global away.
static int load_file(lua_State *L) {
  const EmbeddedFile *file = lua_touserdata(L, lua_upvalueindex(1));
  const char *chunk = lua_pushfstring(L, LIBRARY_CHUNK "%s", file->path);
  lua_pushliteral(L, "local require = ...; ");
  lua_pushlstring(L, file->bytes, file->length);
  lua_concat(L, 2);
  if (luaL_loadbufferx(L, lua_tostring(L, -1), lua_rawlen(L, -1), chunk, "t")) return lua_error(L);
  lua_pushcfunction(L, require_in_library);
  lua_call(L, 1, 1);
  return 1;
}

// Pushes the name of the file's module. False, with nothing pushed, if it is not Lua.
static bool push_module_name(lua_State *L, const char *path) {
  const char *end = strstr(path, "/init.lua");
  if (!end && !(end = strstr(path, ".lua"))) return false;
  bool in_lua = !strncmp(path, "lua/", strlen("lua/"));
  luaL_Buffer name;
  luaL_buffinit(L, &name);
  if (!in_lua) luaL_addstring(&name, "gpu.");
  for (path += in_lua ? strlen("lua/") : 0; path < end; path++) luaL_addchar(&name, *path == '/' ? '.' : *path);
  luaL_pushresult(&name);
  return true;
}

void library_require(lua_State *L, const char *name) {
  luaL_checkstack(L, 4, NULL);
  lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  if (lua_getfield(L, -1, name) == LUA_TNIL) {
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    if (lua_getfield(L, -1, name) != LUA_TFUNCTION) fail(L, "gputile's module '%s' is not in package.preload", name);
    lua_call(L, 0, 1);
    lua_replace(L, -3);
    lua_pop(L, 1);
    lua_pushvalue(L, -1);
    lua_setfield(L, -3, name);
  }
  lua_remove(L, -2);
}

static void call_pausing(lua_State *L, struct Record *record, const char *module, const char *field, int arguments,
                         int results) {
  luaL_checkstack(L, 6, NULL);
  int handler = lua_gettop(L) - arguments + 1;
  lua_pushcfunction(L, relocate_error);
  library_require(L, module);
  if (field) {
    lua_getfield(L, -1, field);
    lua_remove(L, -2);
  }
  lua_rotate(L, handler, 2);
  record_pause(record);
  int status = lua_pcall(L, arguments, results, handler);
  record_resume(record);
  if (status) lua_error(L);
  lua_remove(L, handler);
}

void library_call(lua_State *L, const char *module, const char *field, int arguments, int results) {
  call_pausing(L, module_even_closed(L)->record, module, field, arguments, results);
}

void library_call_recorded(lua_State *L, const char *module, const char *field, int arguments, int results) {
  call_pausing(L, NULL, module, field, arguments, results);
}

// Being C, this also keeps the user's line on the stack when the call is a tail call.
static int call_library(lua_State *L) {
  const char *module = lua_tostring(L, lua_upvalueindex(1)), *field = lua_tostring(L, lua_upvalueindex(2));
  const Module *state = lua_touserdata(L, lua_upvalueindex(4));
  bool recorded = lua_toboolean(L, lua_upvalueindex(3));
  RETURN_IF_TAKEN(L, state, field, recorded ? module : NULL);
  call_pausing(L, recorded ? NULL : state->record, module, field, lua_gettop(L), LUA_MULTRET);
  return lua_gettop(L);
}

void library_push(lua_State *L, const char *module, const char *field, bool recorded) {
  lua_pushstring(L, module);
  lua_pushstring(L, field);
  lua_pushboolean(L, recorded);
  lua_pushlightuserdata(L, module_even_closed(L));
  lua_pushcclosure(L, call_library, 4);
}

void library_open(lua_State *L) {
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
  for (const EmbeddedFile *file = embedded_files; file->path; file++) {
    if (!push_module_name(L, file->path)) continue;
    lua_pushlightuserdata(L, (void *)file);
    lua_pushcclosure(L, load_file, 1);
    lua_rawset(L, -3);
  }
  lua_pop(L, 1);
}
