// gpu.grad: offers calls and uses of memory to lua/gpu/gradients/watcher.lua, and tells it where an array lies.
#include <stdlib.h>

#include "base/fields.h"
#include "module/fusion/record.h"

static const char WATCHER[] = "gpu.gradients.watcher";

static void push_running_function(lua_State *L) {
  lua_Debug frame;
  if (lua_getstack(L, 0, &frame))
    lua_getinfo(L, "f", &frame);
  else
    lua_pushnil(L);
}

int offer_call(lua_State *L, const char *name, const char *composed_in) {
  int count = lua_gettop(L);
  luaL_checkstack(L, count + 3, NULL);
  lua_pushstring(L, name);
  push_running_function(L);
  lua_pushstring(L, composed_in);
  for (int index = 1; index <= count; index++) lua_pushvalue(L, index);
  library_call_recorded(L, WATCHER, "call", count + 3, LUA_MULTRET);
  return lua_gettop(L) - count - 1;
}

// The host may lend one piece of memory as several arrays, so all that it has lent on a device counts as one.
static void *memory_of(const Array *array) {
  const Buffer *buffer = *array->buffer;
  return buffer && buffer->borrowed ? (void *)buffer->device : (void *)array_owner(array);
}

static void push_region(lua_State *L, const Array *array) {
  const Strided *view = &array_place(array)->view;
  const Array *owner = array_place(array_owner(array));
  uintptr_t origin = memory_of(array) == owner ? (uintptr_t)owner->view.data : 0;
  luaL_checkstack(L, 4, NULL);
  lua_createtable(L, 0, 10);
  lua_pushlightuserdata(L, memory_of(array));
  lua_setfield(L, -2, "buffer");
  set_string(L, "dtype", dtype_name(view->dtype));
  int64_t offset = (int64_t)((uintptr_t)view->data - origin) / dtype_bytes(view->dtype), low = offset, high = offset;
  for (int axis = 0; axis < view->rank; axis++)
    *(view->strides[axis] < 0 ? &low : &high) += view->strides[axis] * (view->shape[axis] - 1);
  if (*array->buffer) set_integer(L, "serial", (int64_t)(*array->buffer)->serial);
  set_integer(L, "offset", offset);
  set_integer(L, "low", low);
  set_integer(L, "high", high);
  set_integer(L, "size", strided_size(view));
  set_boolean(L, "is_row_major", strided_is_row_major(view));
  push_list(L, view->rank, view->shape);
  lua_setfield(L, -2, "shape");
  push_list(L, view->rank, view->strides);
  lua_setfield(L, -2, "strides");
}

// Pushes the owner of an array that has no memory yet, and nil for any other.
static void push_pending_owner(lua_State *L, const Array *array) {
  const Array *owner = array_owner(array);
  push_table(L, &module_of(L)->record->tables.owners);
  lua_rawgeti(L, -1, *array->buffer ? 0 : owner->pending.slot + 1);
  if (lua_touserdata(L, -1) != owner) lua_pop(L, 1), lua_pushnil(L);
  lua_remove(L, -2);
}

void offer_use(lua_State *L, const Array *array, bool written) {
  push_region(L, array);
  luaL_checkstack(L, 4, NULL);
  lua_pushboolean(L, written);
  push_pending_owner(L, array);
  push_running_function(L);
  library_call_recorded(L, WATCHER, "use", 4, 0);
}

// core.watch(on?): whether the watcher was on before.
static int core_watch(lua_State *L) {
  Module *module = module_of(L);
  bool was_on = module->watched;
  if (lua_isboolean(L, 1)) module->watched = lua_toboolean(L, 1);
  lua_pushboolean(L, was_on);
  return 1;
}

// core.blame(line, is_backward): the calls that are recorded from now on count as made at what core.user_line gave, and
// perhaps as part of a backward pass. With no line, each is where it is.
static int core_blame(lua_State *L) {
  Record *record = module_of(L)->record;
  size_t length = 0;
  const char *line = lua_tolstring(L, 1, &length), *digits = length > 2 ? line + length - 2 : line;
  while (digits != line && *--digits != ':') {
  }
  record->is_backward = lua_toboolean(L, 2);
  record->blamed_line = digits == line ? 0 : (int)strtol(digits + 1, NULL, 10);
  lua_pushlstring(L, line, (size_t)(digits - line));
  lua_rawsetp(L, LUA_REGISTRYINDEX, &record->tables.blamed);
  return 0;
}

enum { DEEPEST_TABLE = 4 }; // in which gpu.grad looks for arrays, among the arguments of a call

static void append_arrays(lua_State *L, int index, int level, lua_Integer *length) {
  enum { LIST = 1 };
  if (lua_istable(L, index) && level <= DEEPEST_TABLE) {
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) append_arrays(L, lua_gettop(L), level + 1, length);
  } else if (is_array(L, index) && array_device(lua_touserdata(L, index))) {
    lua_pushvalue(L, index);
    lua_rawseti(L, LIST, ++*length);
  }
}

// core.list_arrays(list, ...): appends the arrays among the values, at any reasonable depth, and gives the list.
static int core_list_arrays(lua_State *L) {
  lua_Integer length = (lua_Integer)lua_rawlen(L, 1);
  for (int index = 2, last = lua_gettop(L); index <= last; index++) append_arrays(L, index, 0, &length);
  lua_settop(L, 1);
  return 1;
}

// core.memory(x): a light userdata that the views of one array share, for as long as it lives; nil for no array.
static int core_memory(lua_State *L) {
  const Array *array = is_array(L, 1) ? lua_touserdata(L, 1) : NULL;
  if (!array || !array_device(array)) return lua_pushnil(L), 1;
  lua_pushlightuserdata(L, memory_of(array));
  return 1;
}

// core.owner(a): the array whose memory it views, or itself.
static int core_owner(lua_State *L) {
  check_live_array(L, 1);
  array_push_owner(L, 1);
  return 1;
}

// core.region(a): a gradients.Region.
static int core_region(lua_State *L) {
  push_region(L, check_live_array(L, 1));
  return 1;
}

// core.is_whole(a): whether it is all of its memory, in row-major order, and writable; and whether it is pending.
static int core_is_whole(lua_State *L) {
  const Array *array = check_live_array(L, 1);
  const Strided *view = &array->view, *all = &array_owner(array)->view;
  lua_pushboolean(L, !view->read_only && strided_is_row_major(view) && strided_size(view) == strided_size(all));
  lua_pushboolean(L, !*array->buffer);
  return 2;
}

// core.strided(a, offset, shape, strides): that view of the elements of a row-major vector, which must hold it.
static int core_strided(lua_State *L) {
  Strided view = check_live_array(L, 1)->view;
  view.data += luaL_checkinteger(L, 2) * dtype_bytes(view.dtype);
  view.rank = check_list(L, 3, "the shape", view.shape);
  check_list(L, 4, "the strides", view.strides);
  array_push_view(L, 1, &view);
  return 1;
}

// core.backward(number, ...): the results of the function of that number in lua/gpu/gradients/recorded.lua. The record
// takes it as one call, so its kernels do not make the record run early.
static void add_backward(lua_State *L) {
  static const Operation backward = {.name = "backward", .is_recorded = true};
  library_push(L, "gpu.gradients.recorded", "run", false);
  make_recordable(L, &backward);
  lua_setfield(L, -2, "backward");
}

void watch_open(lua_State *L) {
  static const luaL_Reg functions[] = {{"watch", core_watch},
                                       {"blame", core_blame},
                                       {"memory", core_memory},
                                       {"owner", core_owner},
                                       {"region", core_region},
                                       {"is_whole", core_is_whole},
                                       {"strided", core_strided},
                                       {"list_arrays", core_list_arrays},
                                       {NULL, NULL}};
  luaL_setfuncs(L, functions, 0);
  set_integer(L, "deepest_table", DEEPEST_TABLE);
  add_backward(L);
}
