// The part of `gpu.core` that runs work on trial: undoing it, and telling what it did.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/fields.h"
#include "front/front.h"
#include "module/array.h"
#include "runtime/graph.h"
#include "runtime/journal.h"
#include "runtime/trace.h"

// ---- Work that is undone

// Calls `body` with this call's arguments, outside any capture, and undoes all that it wrote to older arrays,
// `always` or if it fails.
static int call_undone(lua_State *L, lua_CFunction body, bool always) {
  Runtime *runtime = &module_of(L)->runtime;
  Error error;
  if (!runtime_wait(runtime, &error)) fail_with(L, &error); // an earlier kernel's failure is not the body's
  collect_if_limited(L);
  Graph *capture = runtime->capture;
  WorkTrace *trace = runtime->trace;
  lua_pushcfunction(L, body);
  lua_insert(L, 1);
  lua_pushlightuserdata(L, capture);
  Journal *outer = runtime->journal, journal = {.outer = always ? NULL : outer, .newest = runtime->last_serial};
  runtime->rehearsals += always;
  runtime->capture = NULL, runtime->journal = &journal, runtime->trace = always ? NULL : trace;
  int status = lua_pcall(L, lua_gettop(L) - 1, 1, 0);
  if (status != LUA_OK || always) runtime_wait(runtime, &runtime->unheard);
  bool undone = (status == LUA_OK && !always) || journal_undo(&journal, &error);
  runtime->capture = capture, runtime->journal = outer, runtime->trace = trace;
  runtime->rehearsals -= always;
  journal_free(&journal);
  if (status != LUA_OK) lua_error(L);
  if (!undone) fail_with(L, &error);
  return 1;
}

static int time_undoing(lua_State *L) { return push_time(L, check_device(L, 3), module_of(L)->runtime.journal, 0.03); }

// core.trial(f, prepare, device): as gpu.time, but each run of `f` follows one of `prepare`, which is not timed, and
// starts from the arrays as they are now. So they are left.
static int core_trial(lua_State *L) { return call_undone(L, time_undoing, true); }

static int catch_up_and_call(lua_State *L) {
  const Graph *capture = lua_touserdata(L, 2);
  Error error;
  if (capture && !graph_launch(capture, &module_of(L)->runtime, &error)) fail_with(L, &error);
  lua_settop(L, 1);
  lua_call(L, 0, 1);
  return 1;
}

// core.rehearse(f): calls `f` and undoes its work. Inside a capture it runs for real, on the arrays as the work
// recorded so far would leave them.
static int core_rehearse(lua_State *L) { return call_undone(L, catch_up_and_call, true); }

// core.attempt(f), outside a capture: calls `f`, and undoes its work if it fails.
static int core_attempt(lua_State *L) { return call_undone(L, catch_up_and_call, false); }

bool outlives_rehearsal(lua_State *L, uint64_t serial) {
  const Runtime *runtime = &module_of(L)->runtime;
  return runtime->rehearsals && serial <= runtime->journal->newest;
}

// ---- Traces

static int free_trace(lua_State *L) {
  trace_free(lua_touserdata(L, 1));
  return 0;
}

static void push_written(lua_State *L, const Written *written) {
  const Use *use = &written->use;
  lua_newtable(L);
  Strided bytes = {.data = use->first, .dtype = DTYPE_U8, .rank = 1, .shape = {(int64_t)use->bytes}, .strides = {1}};
  Array *array = array_push(L, &bytes);
  array->owned = buffer_hold(use->buffer);
  lua_setfield(L, -2, "array");
  set_integer(L, "first", (intptr_t)use->first);
  if (use->buffer->data) set_integer(L, "base", (intptr_t)use->buffer->data);
  set_string(L, "dtype", written->dtype == DTYPE_COUNT ? NULL : dtype_name(written->dtype));
  set_string(L, "name", written->name);
  set_boolean(L, "consumed", written->consumed);
}

// core.trace(f, jitter?): calls `f`, waits, and gives the fields of its WorkTrace. That is thorough if `jitter` is
// given, even as 0. The writes are keyed by their buffers' serials.
static int core_trace(lua_State *L) {
  Runtime *runtime = &module_of(L)->runtime;
  WorkTrace settings = {.outer = runtime->trace,
                        .thorough = !lua_isnoneornil(L, 2),
                        .newest = runtime->last_serial,
                        .jitter = (uint64_t)luaL_optinteger(L, 2, 0)};
  WorkTrace *trace = push_finalized(L, sizeof *trace, free_trace);
  *trace = settings;
  runtime->trace = trace;
  lua_pushvalue(L, 1);
  int status = lua_pcall(L, 0, 0, 0);
  runtime->trace = trace->outer;
  Error error;
  if (status != LUA_OK || !runtime_wait(runtime, &error)) {
    trace_free(trace);
    if (status != LUA_OK) lua_error(L);
    fail_with(L, &error);
  }
  lua_newtable(L);
  set_integer(L, "code", (lua_Integer)trace->code);
  set_integer(L, "largest", (lua_Integer)trace->largest);
  set_integer(L, "chain", (lua_Integer)trace->chain);
  set_boolean(L, "unordered", trace->unordered);
  lua_pushnumber(L, trace->roundoff);
  lua_setfield(L, -2, "roundoff");
  lua_newtable(L);
  for (int i = 0; i < trace->writes.count; i++) {
    push_written(L, &trace->writes.items[i]);
    lua_rawseti(L, -2, (lua_Integer)trace->writes.items[i].use.buffer->serial);
  }
  lua_setfield(L, -2, "writes");
  trace_free(trace);
  return 1;
}

// What is never written must be the same in the runs that are compared.
static int empty_or_zeroed(lua_State *L) {
  lua_tocfunction(L, lua_upvalueindex(1))(L);
  const WorkTrace *trace = array_device(lua_touserdata(L, -1))->runtime->trace;
  while (trace && !trace->thorough) trace = trace->outer;
  if (trace) array_fill(L, lua_gettop(L), (Element){0});
  return 1;
}

void trials_open(lua_State *L) {
  lua_getfield(L, -1, "empty");
  lua_pushcclosure(L, empty_or_zeroed, 1);
  lua_setfield(L, -2, "empty");
}

// ---- The rest of what tuning needs

// core.closure(f or kernel): the user's Lua function and a list of its upvalues that are not nil, or else nothing.
static int core_closure(lua_State *L) {
  lua_settop(L, 1);
  if (lua_type(L, 1) == LUA_TUSERDATA && luaL_getmetafield(L, 1, "__name") == LUA_TSTRING &&
      !strcmp(lua_tostring(L, 2), "gpu.kernel") && lua_getiuservalue(L, 1, 1) == LUA_TUSERDATA) {
    front_push_function(L, lua_touserdata(L, -1));
    lua_replace(L, 1);
  }
  lua_settop(L, 1);
  lua_Debug info;
  lua_pushvalue(L, 1);
  if (!lua_isfunction(L, 1) || lua_iscfunction(L, 1) || !lua_getinfo(L, ">S", &info) || chunk_is_library(info.source))
    return 0;
  lua_newtable(L);
  for (int i = 1; lua_getupvalue(L, 1, i); i++) lua_rawseti(L, 2, (lua_Integer)lua_rawlen(L, 2) + 1);
  return 2;
}

// core.compilations(): how many times code has been made or loaded so far.
static int core_compilations(lua_State *L) {
  lua_pushinteger(L, module_of(L)->runtime.profile.compilations);
  return 1;
}

// core.progress(text): replaces the last line of a terminal. It goes past `io`, which a snapshot mutes.
static int core_progress(lua_State *L) {
  if (isatty(STDERR_FILENO)) fprintf(stderr, "\r\33[K%.79s", luaL_checkstring(L, 1));
  return 0;
}

// core.fail(message): for the library's Lua that the user calls with no C in between.
static int core_fail(lua_State *L) { fail(L, "%s", luaL_checkstring(L, 1)); }

const luaL_Reg trial_functions[] = {
    {"trial", core_trial},       {"rehearse", core_rehearse}, {"attempt", core_attempt},
    {"trace", core_trace},       {"fail", core_fail},         {"compilations", core_compilations},
    {"progress", core_progress}, {"closure", core_closure},   {NULL, NULL},
};
