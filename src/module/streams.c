// gpu.stream, and the stream userdata. The CPU's work is done as it is queued, so its streams have nothing to hold.
#include "runtime/streams.h"

#include "module/fusion/fusion.h"

static const char STREAM[] = "gpu.stream"; // its address tags the userdata, and keys the metatable in the registry

typedef struct LuaStream {
  const void *tag;
  Device *device; // NULL once it is closed
  Stream *stream; // NULL on a device that has none
  uint64_t serial;
} LuaStream;

static int gpu_stream(lua_State *L) {
  Device *device = lua_isnoneornil(L, 1) ? current_device(L) : check_device(L, 1);
  LuaStream *stream = lua_newuserdatauv(L, sizeof *stream, 0);
  *stream = (LuaStream){.tag = STREAM, .serial = ++device->runtime->last_serial};
  lua_rawgetp(L, LUA_REGISTRYINDEX, STREAM);
  lua_setmetatable(L, -2);
  Error error;
  if (device->streams && !(stream->stream = stream_open(device, &error))) fail_with(L, &error);
  stream->device = device;
  return 1;
}

static LuaStream *check_stream(lua_State *L, const char *method) {
  LuaStream *stream = to_tagged(L, 1, sizeof *stream, STREAM);
  if (!stream) fail(L, "'%s' is a method of a stream: write s:%s(...), with a colon", method, method);
  return stream;
}

static const LuaStream *check_open_stream(lua_State *L, const char *method) {
  const LuaStream *stream = check_stream(L, method);
  if (!stream->device) fail(L, "this stream has been closed: make another with gpu.stream()");
  return stream;
}

static int stream_run(lua_State *L) {
  Module *module = module_of(L);
  const LuaStream *stream = check_open_stream(L, "run");
  if (!lua_isfunction(L, 2)) fail(L, "s:run takes a function that queues the work, not %s", show_value(L, 2));
  Device *device = module->current;
  Stream *outer = stream->stream ? stream_switch(stream->stream) : NULL;
  module->current = stream->device;
  int status = lua_pcall(L, lua_gettop(L) - 2, LUA_MULTRET, 0);
  module->current = device;
  if (outer) stream_switch(outer);
  return status == LUA_OK ? lua_gettop(L) - 1 : lua_error(L);
}

static int stream_sync(lua_State *L) {
  refuse_in_capture(L, &module_of(L)->runtime, "wait");
  const LuaStream *stream = check_open_stream(L, "sync");
  record_settle(L, module_of(L));
  Stream *outer = stream->stream ? stream_switch(stream->stream) : NULL;
  Error error;
  bool finished = device_wait(stream->device, false, &error);
  if (outer) stream_switch(outer);
  if (!finished) fail_with(L, &error);
  return 0;
}

static int collect_stream(lua_State *L) {
  LuaStream *stream = check_stream(L, "close");
  if (stream->stream) stream_close(stream->stream);
  *stream = (LuaStream){.tag = STREAM};
  return 0;
}

static int lua_stream_close(lua_State *L) {
  return outlives_rehearsal(L, check_stream(L, "close")->serial) ? 0 : collect_stream(L);
}

void streams_open(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"run", stream_run}, {"sync", stream_sync}, {"close", lua_stream_close}, {NULL, NULL}};
  static const luaL_Reg events[] = {{"__gc", collect_stream}, {"__close", lua_stream_close}, {NULL, NULL}};
  define_type(L, STREAM, methods, events);
  lua_pushcfunction(L, gpu_stream);
  lua_setfield(L, -2, "stream");
}
