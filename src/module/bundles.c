// gpu.bundle, and the part of `gpu.core` by which the library's choices get into a bundle and out again.
#include <string.h>

#include "gputile.h"
#include "module/module.h"
#include "runtime/bundle/bundle.h"

const char bundle_version[] = GPUTILE_VERSION;

static int gpu_bundle(lua_State *L) {
  refuse_surplus(L, 1, "gpu.bundle(path)");
  if (lua_type(L, 1) != LUA_TSTRING || strlen(lua_tostring(L, 1)) != lua_rawlen(L, 1))
    fail(L, "gpu.bundle takes the path of a file that gputile --bundle made, not %s", show_value(L, 1));
  Error error;
  if (!bundle_load(&module_of(L)->runtime, lua_tostring(L, 1), NULL, 0, &error)) fail_with(L, &error);
  return 0;
}

// core.bundling(device): "recording", "absent" if it is being recorded for and is not there, "loaded", or nil.
static int core_bundling(lua_State *L) {
  const Device *device = check_device(L, 1);
  const Runtime *runtime = device->runtime;
  if (device->is_host || !(runtime->recorder || runtime->bundle)) return 0;
  lua_pushstring(L, !runtime->recorder ? "loaded" : device->is_absent ? "absent" : "recording");
  return 1;
}

static int core_can_compile(lua_State *L) {
  const Device *device = check_device(L, 1);
  lua_pushboolean(L, device->is_host || can_compile(device->backend));
  return 1;
}

static int core_planned_multiprocessors(lua_State *L) {
  lua_pushinteger(L, planned_multiprocessors(check_device(L, 1)));
  return 1;
}

static CacheKey check_topic(lua_State *L) {
  size_t length;
  const char *topic = luaL_checklstring(L, 2, &length);
  return bundle_note_key(check_device(L, 1), topic, length);
}

// core.bundled_notes(device, topic): a list of texts, with the latest last.
static int core_bundled_notes(lua_State *L) {
  CacheKey key = check_topic(L);
  const Runtime *runtime = &module_of(L)->runtime;
  const Bundle *bundle = runtime->recorder ? recorder_contents(runtime) : runtime->bundle;
  lua_newtable(L);
  for (int i = 0, count = 0; bundle && i < bundle->notes.count; i++) {
    if (!keys_equal(bundle->notes.items[i].key, key)) continue;
    lua_pushstring(L, bundle->notes.items[i].text);
    lua_rawseti(L, -2, ++count);
  }
  return 1;
}

// core.note_in_bundle(device, topic, text), if one is being recorded.
static int core_note_in_bundle(lua_State *L) {
  Runtime *runtime = &module_of(L)->runtime;
  Error error;
  if (runtime->recorder && !recorder_note(runtime, check_topic(L), luaL_checkstring(L, 3), &error))
    fail_with(L, &error);
  return 0;
}

// core.end_recording(keep), for the interpreter, which knows whether the script succeeded.
static int core_end_recording(lua_State *L) {
  Error error;
  if (recorder_close(&module_of(L)->runtime, lua_toboolean(L, 1), &error)) return 0;
  lua_pushstring(L, error.message);
  return lua_error(L);
}

const luaL_Reg bundle_functions[] = {{"bundle", gpu_bundle}, {NULL, NULL}};
const luaL_Reg bundle_core_functions[] = {
    {"bundling", core_bundling},
    {"can_compile", core_can_compile},
    {"planned_multiprocessors", core_planned_multiprocessors},
    {"bundled_notes", core_bundled_notes},
    {"note_in_bundle", core_note_in_bundle},
    {"end_recording", core_end_recording},
    {NULL, NULL},
};
