// The life of an array, its fields, and indexing.
#include "module/array.h"

#include <string.h>

#include "base/fields.h"
#include "module/dlpack.h"
#include "module/fusion/fusion.h"

static const char ARRAY[] = "gpu.array"; // its address tags the userdata, and keys the metatable in the registry
static const char VIEW = 0;   // keys a copy of the metatable without __gc, which would double what a view costs
static const char LIST = 0;   // keys the metatable of shapes and strides, which makes them print
static const char KEEPER = 0; // keys that of the table which finalizes an array that was once pending

enum { KEEPERS_CHUNK = 1, KEEPERS_ARRAY };
enum { LEAST_GARBAGE_BYTES = 256 << 20, HEAPS_OF_GARBAGE = 8 };

bool is_array(lua_State *L, int index) { return to_tagged(L, index, sizeof(Array), ARRAY); }

void array_push_owner(lua_State *L, int index) {
  index = lua_absindex(L, index);
  if (lua_getiuservalue(L, index, 1) != LUA_TUSERDATA) lua_copy(L, index, -1);
}

// Of an array with no buffer.
static void check_pending(lua_State *L, int index, const Array *array) {
  const Array *owner = array_owner(array);
  if (owner->pending.device && !has_ended(module_of(L), owner)) return;
  luaL_checkstack(L, 4, NULL);
  array_push_owner(L, index);
  if (lua_getiuservalue(L, -1, 1) == LUA_TTABLE) lua_rawgeti(L, -1, KEEPERS_CHUNK);
  const char *chunk = lua_tostring(L, -1), *dtype = dtype_name(array->view.dtype);
  const char *shape = show_list(L, array->view.rank, array->view.shape);
  if (owner->was_lent)
    fail(L, "the host lent this %s array of shape %s for one call, which has ended: keep a:clone() instead", dtype,
         shape);
  if (!owner->pending.device)
    fail(L, "this %s array of shape %s has been freed, or is a view of one that has", dtype, shape);
  fail(L,
       "this %s array of shape %s was made at %s:%d in a fused function, and ended with that call: return it from the "
       "function, or mark it there with a:keep()",
       dtype, shape, chunk ? chunk : "?", owner->pending.line);
}

Array *to_array(lua_State *L, int index) {
  Array *array = to_tagged(L, index, sizeof(Array), ARRAY);
  if (array && !*array->buffer) check_pending(L, index, array);
  if (array) array_place(array);
  return array;
}

Array *check_live_array(lua_State *L, int index) {
  Array *array = to_array(L, index);
  if (!array)
    fail(L, "expected an array, not %s: make one with gpu.array, and call its methods with ':'", show_value(L, index));
  return array;
}

static Array *push_userdata(lua_State *L, const Strided *view, const char *metatable) {
  luaL_checkstack(L, 8, NULL);
  Array *array = lua_newuserdatauv(L, sizeof *array, 1);
  *array = (Array){.tag = ARRAY, .view = *view, .buffer = &array->owned};
  lua_rawgetp(L, LUA_REGISTRYINDEX, metatable);
  lua_setmetatable(L, -2);
  return array;
}

Array *array_push(lua_State *L, const Strided *view) { return push_userdata(L, view, ARRAY); }

Array *array_push_unplaced(lua_State *L, const Strided *view) { return push_userdata(L, view, &VIEW); }

void array_give_memory(lua_State *L, int index, Buffer *buffer, ptrdiff_t shift) {
  index = lua_absindex(L, index);
  Array *array = lua_touserdata(L, index);
  // To give the array a finalizer now, Lua would search all newer objects. So a new one has it, and each holds the
  // other.
  luaL_checkstack(L, 2, NULL);
  lua_createtable(L, 2, 0);
  lua_getiuservalue(L, index, 1);
  lua_rawseti(L, -2, KEEPERS_CHUNK);
  lua_pushvalue(L, index);
  lua_rawseti(L, -2, KEEPERS_ARRAY);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &KEEPER);
  lua_setmetatable(L, -2);
  lua_setiuservalue(L, index, 1);
  array->owned = buffer_hold(buffer), array->pending.shift = shift;
}

void array_push_view(lua_State *L, int index, const Strided *view) {
  const Array *base = lua_touserdata(L, index);
  Buffer **buffer = base->buffer; // before a finalizer can free the base, and point that into the base itself
  Array *array = push_userdata(L, view, &VIEW);
  array->buffer = buffer, array->is_tile = base->is_tile;
  array_push_owner(L, index);
  lua_setiuservalue(L, -2, 1);
}

static void collect_garbage(lua_State *L, Device *device) {
  lua_gc(L, LUA_GCCOLLECT);
  dlpack_reclaim(module_of(L), false);
  device->settled = device->held;
}

// To the collector an array is a few bytes. So collect whenever a device's bytes have doubled, as Lua does for its own;
// a floor that grows with Lua's heap keeps the cost of that small beside the cost of writing those bytes.
void collect_if_due(lua_State *L, Device *device) {
  size_t grown = device->held - device->settled;
  if (grown > LEAST_GARBAGE_BYTES && grown > device->settled && lua_gc(L, LUA_GCISRUNNING) == 1 &&
      grown / 1024 > HEAPS_OF_GARBAGE * (size_t)lua_gc(L, LUA_GCCOUNT))
    collect_garbage(L, device);
}

void collect_if_limited(lua_State *L) {
  const Runtime *runtime = &module_of(L)->runtime;
  for (int i = 0; i < runtime->device_count; i++) {
    Device *device = runtime->devices[i];
    if (device->whole_memory && device->held > device->settled) collect_garbage(L, device);
  }
}

static Strided row_major_view(lua_State *L, DType dtype, int rank, const int64_t *shape) {
  check_extents(L, rank, shape);
  Strided view = {.dtype = dtype, .rank = rank};
  memcpy(view.shape, shape, (size_t)rank * sizeof *shape);
  strided_make_row_major(&view);
  return view;
}

static Array *allocate(lua_State *L, Device *device, Device *pinner, const Strided *view) {
  size_t bytes = (size_t)(strided_size(view) * dtype_bytes(view->dtype));
  Array *array = array_push(L, view);
  if (!is_running_plan(module_of_device(device))) collect_if_due(L, device);
  // The host's memory is promised before it exists, so waiting for an allocation to fail there would be too late.
  if (device->used + bytes > device->memory) collect_garbage(L, device);
  Error error;
  if (!(array->owned = buffer_allocate(device, pinner, bytes, &error))) {
    if (!error.out_of_memory) fail_with(L, &error);
    collect_garbage(L, device);
    if (!(array->owned = buffer_allocate(device, pinner, bytes, &error))) fail_with(L, &error);
  }
  array->view.data = array->owned->data;
  return array;
}

Array *array_new(lua_State *L, Device *device, DType dtype, int rank, const int64_t *shape) {
  return array_new_pinned(L, device, NULL, dtype, rank, shape);
}

Array *array_new_staged(lua_State *L, DType dtype, int rank, const int64_t *shape) {
  Strided view = row_major_view(L, dtype, rank, shape);
  return allocate(L, host_device(L), NULL, &view);
}

Array *array_new_pinned(lua_State *L, Device *device, Device *pinner, DType dtype, int rank, const int64_t *shape) {
  Strided view = row_major_view(L, dtype, rank, shape);
  Module *module = module_of_device(device);
  return is_dry_run(module) ? push_pending(L, module, device, &view) : allocate(L, device, pinner, &view);
}

static void release(Array *array) {
  Buffer *owned = array->owned;
  array->owned = NULL, array->pending.device = NULL;
  array->buffer = &array->owned;
  buffer_drop(owned);
}

void array_discard(lua_State *L) {
  release(lua_touserdata(L, -1));
  lua_pop(L, 1);
}

static int collect_array(lua_State *L) {
  Array *array = to_tagged(L, 1, sizeof(Array), ARRAY);
  release(array ? array : check_live_array(L, 1));
  return 0;
}

static int collect_keeper(lua_State *L) {
  lua_rawgeti(L, 1, KEEPERS_ARRAY);
  release(lua_touserdata(L, -1));
  return 0;
}

// A record holds what it uses, but the host may reuse the memory that it lent as soon as this returns.
int array_free(lua_State *L) {
  const Array *array = to_tagged(L, 1, sizeof(Array), ARRAY);
  if (array) RETURN_IF_TAKEN(L, *array->buffer ? module_of_array(array) : module_even_closed(L), "free", NULL);
  if (array && array->owned && array->owned->borrowed) record_settle(L, module_of_device(array->owned->device));
  return collect_array(L);
}

Use array_use(const Array *array, bool writes) {
  Use use = {*array->buffer, array->view.data, 0, writes};
  if (strided_size(&array->view)) use.bytes = strided_span(&array->view, &use.first);
  return use;
}

// ---- Fields and indexing

void push_list(lua_State *L, int count, const int64_t *items) {
  lua_createtable(L, count, 0);
  for (int i = 0; i < count; i++) {
    lua_pushinteger(L, items[i]);
    lua_rawseti(L, -2, i + 1);
  }
  lua_rawgetp(L, LUA_REGISTRYINDEX, &LIST);
  lua_setmetatable(L, -2);
}

// The script may have changed the list since.
static int list_tostring(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  lua_pushliteral(L, "{");
  for (lua_Integer i = 1; lua_rawgeti(L, 1, i) != LUA_TNIL; i++) {
    lua_pushstring(L, i > 1 ? ", " : "");
    show_value(L, -2);
    lua_remove(L, -3);
    lua_concat(L, 3);
  }
  lua_pushfstring(L, "%s}", lua_tostring(L, -2));
  return 1;
}

static void push_field(lua_State *L, const char *name) {
  const Array *array = check_live_array(L, 1);
  const Strided *view = &array->view;
  if (!strcmp(name, "shape"))
    push_list(L, view->rank, view->shape);
  else if (!strcmp(name, "dtype"))
    lua_pushstring(L, dtype_name(view->dtype));
  else if (!strcmp(name, "size"))
    lua_pushinteger(L, strided_size(view));
  else if (!strcmp(name, "ndim"))
    lua_pushinteger(L, view->rank);
  else if (!strcmp(name, "device"))
    lua_pushstring(L, array_device(array)->id);
  else if (!strcmp(name, "strides"))
    push_list(L, view->rank, view->strides);
  else
    lua_pushnil(L);
}

static const Array *check_indexable(lua_State *L) {
  const Array *array = check_live_array(L, 1);
  if (!array->view.rank) fail(L, "an array of rank 0 has no axis: read it with a:totable(), and set it with a:fill(v)");
  return array;
}

// The view that a number at stack index 2 picks. False if it is out of range.
static bool pick(lua_State *L, const Array *array, Strided *part) {
  lua_Integer i = lua_type(L, 2) == LUA_TNUMBER ? lua_tointeger(L, 2) : 0;
  if (i < 1 || i > array->view.shape[0]) return false;
  *part = array->view;
  if (strided_size(part)) part->data += (i - 1) * part->strides[0] * dtype_bytes(part->dtype);
  strided_drop_axis(part, 0);
  return true;
}

// Calls the method of that name, from the upvalue, on the whole stack.
static int call_method(lua_State *L, const char *name) {
  lua_getfield(L, lua_upvalueindex(1), name);
  lua_insert(L, 1);
  lua_call(L, lua_gettop(L) - 1, 1);
  return 1;
}

static bool is_mask(lua_State *L, int index) {
  const Array *array = to_array(L, index);
  return array && array->view.dtype == DTYPE_BOOL;
}

static int array_index(lua_State *L) {
  if (lua_type(L, 2) == LUA_TSTRING) {
    lua_pushvalue(L, 2);
    if (lua_rawget(L, lua_upvalueindex(1)) == LUA_TNIL) push_field(L, lua_tostring(L, 2));
    return 1;
  }
  const Array *array = check_indexable(L);
  Strided part;
  if (is_mask(L, 2)) return library_call_recorded(L, "gpu.library.masks", "get", 2, 1), 1;
  if (to_array(L, 2) || lua_isboolean(L, 2)) return call_method(L, "gather");
  if (lua_istable(L, 2)) fail(L, "an array takes one index at a time: write a[i][j]");
  if (array->view.rank == 1) {
    RETURN_IF_TAKEN(L, module_of_array(array), "__index", NULL);
    array_await(L, module_of_array(array), array, false);
  }
  if (!pick(L, array, &part))
    lua_pushnil(L);
  else if (!part.rank)
    push_element(L, array, part.data);
  else {
    array_push_view(L, 1, &part);
    keep_marks(L, "index");
  }
  return 1;
}

static int array_newindex(lua_State *L) {
  if (lua_type(L, 2) == LUA_TSTRING) fail(L, "cannot set an array's field %s", show_value(L, 2));
  const Array *array = check_indexable(L);
  if (is_mask(L, 2)) return library_call_recorded(L, "gpu.library.masks", "set", 3, 0), 0;
  if (to_array(L, 2) || lua_isboolean(L, 2)) {
    return call_method(L, "scatter");
  }
  int64_t i = check_integer(L, 2, "an index");
  Strided part;
  if (!pick(L, array, &part))
    fail(L, "index %lld is out of range for an axis of %lld%s", (long long)i, (long long)array->view.shape[0],
         i < 1 ? ": indices count from 1" : "");
  check_writable(L, array);
  if (!part.rank && lua_type(L, 3) == LUA_TNUMBER && !is_in_record(L, module_of_array(array), array)) {
    set_element(L, array, part.data, check_element(L, 3, part.dtype));
    return 0;
  }
  array_push_view(L, 1, &part);
  lua_replace(L, 1);
  lua_remove(L, 2);
  return call_method(L, "copy");
}

static int array_length(lua_State *L) {
  lua_pushinteger(L, check_indexable(L)->view.shape[0]);
  return 1;
}

static int array_tostring(lua_State *L) {
  const Array *array = to_tagged(L, 1, sizeof(Array), ARRAY);
  RETURN_IF_TAKEN(L, module_even_closed(L), "__tostring", NULL);
  if (array && !array_device(array))
    lua_pushstring(L, "a freed array");
  else
    library_call(L, "gpu.printing.format", NULL, lua_gettop(L), 1);
  return 1;
}

static int compare(lua_State *L, const char *event) {
  RETURN_IF_TAKEN(L, module_of(L), event, NULL);
  fail(L, "outside a kernel Lua makes one boolean of a comparison: for one by element, write a:lt(b), le, gt or ge");
}

static int array_less(lua_State *L) { return compare(L, "__lt"); }
static int array_at_most(lua_State *L) { return compare(L, "__le"); }

void array_open(lua_State *L) {
  static const luaL_Reg events[] = {
      {"__close", array_free}, {"__len", array_length}, {"__tostring", array_tostring},
      {"__lt", array_less},    {"__le", array_at_most}, {NULL, NULL},
  };
  static const luaL_Reg with_methods[] = {{"__index", array_index}, {"__newindex", array_newindex}, {NULL, NULL}};
  lua_insert(L, -2);
  luaL_setfuncs(L, with_methods, 1);
  luaL_setfuncs(L, events, 0);
  set_string(L, "__name", ARRAY);
  push_copy(L, lua_gettop(L));
  lua_rawsetp(L, LUA_REGISTRYINDEX, &VIEW);
  lua_pushcfunction(L, collect_array);
  lua_setfield(L, -2, "__gc");
  lua_rawsetp(L, LUA_REGISTRYINDEX, ARRAY);
  lua_newtable(L);
  lua_pushcfunction(L, collect_keeper);
  lua_setfield(L, -2, "__gc");
  lua_rawsetp(L, LUA_REGISTRYINDEX, &KEEPER);
  lua_newtable(L);
  lua_pushcfunction(L, list_tostring);
  lua_setfield(L, -2, "__tostring");
  lua_rawsetp(L, LUA_REGISTRYINDEX, &LIST);
}
