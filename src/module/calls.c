// gputile_run and gputile_call.
#include <string.h>

#include "module/dlpack.h"
#include "module/fusion/fusion.h"
#include "module/host.h"

static const char RESULTS_KEY = 0; // in the registry: the strings and arrays that the latest call gave, or nil

static void begin(lua_State *L) {
  interrupts_open(L);
  dlpack_reclaim(module_of(L), false);
  join_all_streams(L);
}

static void end(lua_State *L, int status) {
  join_all_streams(L);
  if (status != LUA_OK) lua_error(L);
}

static int outcome(int status, Stop stop) {
  return !status || !stop ? status : stop == STOP_INTERRUPT ? GPUTILE_INTERRUPTED : GPUTILE_EXITED;
}

// ---- gputile_run

// Lua would cut a long name at its end, which is the part of a path that tells most.
static const char *push_chunk_name(lua_State *L, const char *name) {
  size_t length = strlen(name);
  if (length < LUA_IDSIZE) return lua_pushfstring(L, "=%s", name);
  name += length - (LUA_IDSIZE - sizeof "...");
  while ((*name & 0xc0) == 0x80) name++; // within a character
  return lua_pushfstring(L, "=...%s", name);
}

// What Lua skips in a file. The line's end stays, to be counted.
static const char *skip_preamble(const char *source) {
  static const char MARK[] = "\xef\xbb\xbf";
  if (!strncmp(source, MARK, strlen(MARK))) source += strlen(MARK);
  return *source == '#' ? strchrnul(source, '\n') : source;
}

static void run(lua_State *L, const Request *request) {
  const char *source = skip_preamble(required(L, request->text, "the source"));
  const char *chunk = push_chunk_name(L, request->name ? request->name : "script");
  if (luaL_loadbufferx(L, source, strlen(source), chunk, "t")) lua_error(L);
  begin(L);
  Stop *stop = request->pointer;
  int status = call_interruptibly(L, 0, stop);
  if (*stop == STOP_EXIT_SUCCESS) {
    *stop = STOP_NONE, status = LUA_OK;
    lua_pushnil(L);
    note_traceback(L);
  }
  end(L, status);
}

int gputile_run(lua_State *L, const char *source, const char *name) {
  Stop stop = STOP_NONE;
  int status = protect(L, (Request){.work = run, .text = source, .name = name, .pointer = &stop}, 0);
  return outcome(status, stop);
}

// ---- gputile_call

// An argument that is the host's memory. Its array has no finalizer, since the call's end frees it.
typedef struct Lent {
  Array *array;
  Device *device;
  Buffer *buffer; // a hold of the call's own, as the script may free the array
  bool waits;     // the host is to have it back with no work queued
} Lent;

typedef struct HostCall {
  const char *name;
  const gputile_value *arguments;
  int count, wanted, lent_count;
  bool has_results;
  Stop stop;
  Lent lent[GPUTILE_MAX_VALUES];
  gputile_value results[GPUTILE_MAX_VALUES];
} HostCall;

static void push_function(lua_State *L, const char *name) {
  lua_pushglobaltable(L);
  for (const char *part = name;; part++) {
    size_t length = strcspn(part, ".");
    lua_pushlstring(L, part, length);
    int type = lua_gettable(L, -2);
    lua_remove(L, -2);
    part += length;
    if (!*part) break;
    if (type != LUA_TTABLE && type != LUA_TUSERDATA)
      fail(L, "%.*s is %s, not a table", (int)(part - name), name, show_value(L, -1));
  }
  if (lua_isfunction(L, -1)) return;
  if (luaL_getmetafield(L, -1, "__call") == LUA_TNIL) fail(L, "%s is %s, not a function", name, show_value(L, -1));
  lua_pop(L, 1);
}

// Pushes the live array among the earlier results that `given` describes, if there is one.
static bool push_earlier_result(lua_State *L, int earlier, const gputile_array *given) {
  for (int i = 1; lua_istable(L, earlier) && lua_rawgeti(L, earlier, i) != LUA_TNIL; i++, lua_pop(L, 1)) {
    const Array *array = is_array(L, -1) ? lua_touserdata(L, -1) : NULL;
    if (!array || given->shape != array->view.shape || given->strides != array->view.strides) continue;
    const Strided *view = &array->view;
    // One with no buffer was either a view of the host's own memory, or has been freed, as using it will say.
    if (!array_owner(array)->was_lent && given->data == view->data && given->ndim == view->rank &&
        given->dtype == dtype_name(view->dtype) && given->flags == (view->read_only ? GPUTILE_READ_ONLY : 0))
      return true;
  }
  if (lua_istable(L, earlier)) lua_pop(L, 1);
  return false;
}

static void push_lent(lua_State *L, HostCall *call, const gputile_value *value) {
  int top = lua_gettop(L);
  Strided view = check_description(L, &value->array);
  Device *device = device_named(L, value->array.device);
  lua_settop(L, top);
  call->lent[call->lent_count++] =
      (Lent){array_push_unplaced(L, &view), device, .waits = value->release || !device->streams};
}

static void push_argument(lua_State *L, HostCall *call, int earlier, int place) {
  const gputile_value *value = &call->arguments[place];
  switch (value->type) {
  case GPUTILE_NIL: lua_pushnil(L); break;
  case GPUTILE_BOOLEAN: lua_pushboolean(L, value->integer != 0); break;
  case GPUTILE_INTEGER: lua_pushinteger(L, value->integer); break;
  case GPUTILE_FLOAT: lua_pushnumber(L, value->number); break;
  case GPUTILE_STRING:
    if (!value->string && value->length) fail(L, "the string of argument %d is NULL", place + 1);
    lua_pushlstring(L, value->string, value->length == GPUTILE_STRLEN ? strlen(value->string) : value->length);
    break;
  case GPUTILE_ARRAY:
    if (!push_earlier_result(L, earlier, &value->array)) push_lent(L, call, value);
    break;
  default: fail(L, "the type of argument %d is %d, which is none of gputile.h's", place + 1, value->type);
  }
}

static gputile_value read_result(lua_State *L, const HostCall *call, int index, int place) {
  gputile_value value = {0};
  const Array *array;
  if (lua_isinteger(L, index)) {
    value.type = GPUTILE_INTEGER, value.integer = lua_tointeger(L, index), value.number = (double)value.integer;
  } else if (lua_type(L, index) == LUA_TNUMBER) {
    value.type = GPUTILE_FLOAT, value.number = lua_tonumber(L, index);
  } else if (lua_isboolean(L, index)) {
    value.type = GPUTILE_BOOLEAN, value.integer = lua_toboolean(L, index);
  } else if (lua_isstring(L, index)) {
    value.type = GPUTILE_STRING, value.string = lua_tolstring(L, index, &value.length);
  } else if ((array = to_array(L, index))) {
    value.type = GPUTILE_ARRAY, value.array = hand_over(L, array);
  } else if (!lua_isnil(L, index)) {
    fail(L, "result %d of %s is %s: a host takes nil, booleans, numbers, strings and arrays", place + 1, call->name,
         show_value(L, index));
  }
  return value;
}

// (call, function, arguments...)
static int lend_and_call(lua_State *L) {
  enum { FIRST_RESULT = 2 };
  HostCall *call = lua_touserdata(L, 1);
  for (Lent *lent = call->lent; lent < call->lent + call->lent_count; lent++) {
    Error error;
    if (!(lent->buffer = buffer_borrow(lent->device, &error))) fail_with(L, &error);
    lent->array->owned = buffer_hold(lent->buffer);
  }
  luaL_checkstack(L, call->wanted + LUA_MINSTACK, NULL);
  lua_call(L, call->count, call->wanted);
  if (call->lent_count) record_settle(L, module_of(L)); // the host may itself have been called by a fused function

  int kept = 0;
  for (int i = 0; i < call->wanted; i++) {
    call->results[i] = read_result(L, call, FIRST_RESULT + i, i);
    if (call->results[i].type != GPUTILE_STRING && call->results[i].type != GPUTILE_ARRAY) continue;
    if (!kept) lua_createtable(L, call->wanted - i, 0);
    lua_pushvalue(L, FIRST_RESULT + i);
    lua_rawseti(L, -2, ++kept);
  }
  if (!kept) lua_pushnil(L);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &RESULTS_KEY);
  return 0;
}

// False if the work that was waited for has failed.
static bool recall(const HostCall *call, Error *error) {
  bool sound = true;
  for (const Lent *lent = call->lent; lent < call->lent + call->lent_count && lent->buffer; lent++) {
    Device *device = lent->device;
    if (lent->waits && !device_wait(device, true, sound ? error : &device->runtime->unheard)) sound = false;
    buffer_drop(lent->array->owned);
    lent->array->owned = NULL, lent->array->was_lent = true;
    buffer_recall(lent->buffer);
  }
  return sound;
}

static void check_values(lua_State *L, bool given, int count, const char *what) {
  if (count < 0 || count > GPUTILE_MAX_VALUES)
    fail(L, "the count of %s is %d, and must be from 0 to %d", what, count, GPUTILE_MAX_VALUES);
  if (count && !given) fail(L, "the %s are NULL", what);
}

static void call_function(lua_State *L, const Request *request) {
  HostCall *call = request->pointer;
  check_values(L, call->arguments != NULL, call->count, "arguments");
  check_values(L, call->has_results, call->wanted, "results");
  luaL_checkstack(L, 2 * call->count + LUA_MINSTACK, NULL);
  // The earlier results and the arguments stay here, which keeps them alive to the end.
  lua_rawgetp(L, LUA_REGISTRYINDEX, &RESULTS_KEY);
  int earlier = lua_gettop(L);
  for (int i = 0; i < call->count; i++) push_argument(L, call, earlier, i);
  lua_pushcfunction(L, lend_and_call);
  lua_pushlightuserdata(L, call);
  push_function(L, required(L, call->name, "the name"));
  for (int i = 1; i <= call->count; i++) lua_pushvalue(L, earlier + i);

  begin(L);
  int status = call_interruptibly(L, call->count + 2, &call->stop);
  Error error;
  bool sound = recall(call, &error);
  end(L, status);
  if (!sound) fail_with(L, &error);
}

int gputile_call(lua_State *L, const char *name, const gputile_value *arguments, int count, gputile_value *results,
                 int wanted) {
  HostCall call; // whose lists are too long to zero at each call
  call.name = name, call.arguments = arguments, call.count = count, call.wanted = wanted;
  call.lent_count = 0, call.stop = STOP_NONE, call.has_results = results != NULL;
  int status = protect(L, (Request){.work = call_function, .pointer = &call}, 0);
  for (int i = 0; arguments && count <= GPUTILE_MAX_VALUES && i < count; i++)
    if (arguments[i].type == GPUTILE_ARRAY && arguments[i].release) arguments[i].release(arguments[i].context);
  for (int i = 0; results && wanted <= GPUTILE_MAX_VALUES && i < wanted; i++)
    results[i] = status ? (gputile_value){0} : call.results[i];
  return outcome(status, call.stop);
}
