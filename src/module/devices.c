// Choosing a device, waiting for it, and describing it.
#include "base/fields.h"
#include "module/fusion/fusion.h"

Device *current_device(lua_State *L) {
  Module *module = module_of(L);
  if (module->current) return module->current;
  Error error;
  if (!(module->current = runtime_default_device(&module->runtime, &error))) fail_with(L, &error);
  const char *problem = runtime_unusable_gpu(&module->runtime);
  if (problem) {
    lua_warning(L, "gputile is using ", true);
    lua_warning(L, module->current->id, true);
    lua_warning(L, ", and cannot use a GPU that is there: ", true);
    lua_warning(L, problem, false);
  }
  return module->current;
}

Device *host_device(lua_State *L) { return module_of(L)->runtime.devices[0]; }

Device *check_device(lua_State *L, int index) {
  if (lua_istable(L, index))
    lua_getfield(L, index, "id");
  else if (lua_isnone(L, index))
    lua_pushnil(L);
  else
    lua_pushvalue(L, index);
  if (lua_type(L, -1) != LUA_TSTRING) {
    lua_pop(L, 1);
    fail(L, "a device is named by its id, such as \"cpu\" or \"%s:0\", not by %s", backends[0]->name,
         show_value(L, index));
  }
  Error error;
  Device *device = runtime_device(&module_of(L)->runtime, lua_tostring(L, -1), &error);
  if (!device) fail_with(L, &error);
  lua_pop(L, 1);
  return device;
}

void wait_for_all(lua_State *L) {
  Runtime *runtime = &module_of(L)->runtime;
  refuse_in_capture(L, runtime, "wait");
  record_settle(L, module_of(L));
  Error error;
  if (!runtime_wait(runtime, &error)) fail_with(L, &error);
}

static Device *given_or_current(lua_State *L) { return lua_isnoneornil(L, 1) ? current_device(L) : check_device(L, 1); }

// The CPU's are none.
static void push_capabilities(lua_State *L, const Device *device) {
  const Target *target = &device->target;
  lua_newtable(L);
  if (device->is_host) return;
  set_integer(L, "lanes", target_lanes(target));
  set_integer(L, "shared_memory", target->shared_bytes);
#define X(capability) set_boolean(L, #capability, target->capability);
  CAPABILITIES(X)
#undef X
}

static void push_device(lua_State *L, const Device *device) {
  lua_createtable(L, 0, 4);
  set_string(L, "id", device->id);
  set_string(L, "name", device->name);
  if (*device->arch) set_string(L, "arch", device->arch);
  push_capabilities(L, device);
  lua_setfield(L, -2, "capabilities");
  set_integer(L, "memory", (lua_Integer)device->memory);
  set_integer(L, "multiprocessors", device->multiprocessors);
}

static int gpu_device(lua_State *L) {
  push_device(L, given_or_current(L));
  return 1;
}

static int gpu_devices(lua_State *L) {
  Device *list[MAX_DEVICES];
  int count = runtime_list_devices(&module_of(L)->runtime, list);
  lua_createtable(L, count, 0);
  for (int i = 0, listed = 0; i < count; i++) {
    if (list[i]->is_software) continue;
    push_device(L, list[i]);
    lua_rawseti(L, -2, ++listed);
  }
  return 1;
}

static int gpu_use(lua_State *L) {
  module_of(L)->current = check_device(L, 1);
  return 0;
}

static int gpu_sync(lua_State *L) {
  wait_for_all(L);
  return 0;
}

static int gpu_memory(lua_State *L) {
  Device *device = given_or_current(L);
  lua_createtable(L, 0, 3);
  set_integer(L, "used", (lua_Integer)device->used);
  set_integer(L, "peak", (lua_Integer)device->peak);
  set_integer(L, "reserved", (lua_Integer)device->ops->reserved(device));
  return 1;
}

typedef struct Description {
  Runtime *runtime;
  Text text;
} Description;

static void describe(void *context) {
  Description *description = context;
  runtime_describe(description->runtime, &description->text);
}

static int gpu_info(lua_State *L) {
  Description description = {&module_of(L)->runtime, {.arena = push_arena(L)}};
  Error error;
  if (!arena_run(description.text.arena, describe, &description, &error)) fail_with(L, &error);
  lua_pushstring(L, text_string(&description.text));
  return 1;
}

const luaL_Reg device_functions[] = {
    {"device", gpu_device}, {"devices", gpu_devices}, {"use", gpu_use}, {"sync", gpu_sync},
    {"memory", gpu_memory}, {"info", gpu_info},       {NULL, NULL},
};
