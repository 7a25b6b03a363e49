// New arrays, from a shape, a table or bytes.
#include <string.h>

#include "base/format.h"
#include "front/front.h"
#include "module/array.h"

typedef struct Placement {
  DType dtype;
  Device *device;
  Device *pinner; // NULL unless the array is to be pinned, and there is a GPU to do it
} Placement;

static Device *gpu_for_pinning(lua_State *L) {
  Module *module = module_of(L);
  if (module->current && module->current->ops->pin) return module->current;
  Device *gpu = runtime_first_gpu(&module->runtime);
  return gpu && gpu->ops->pin ? gpu : NULL;
}

static Array *place(lua_State *L, Placement placement, int rank, const int64_t *shape) {
  return array_new_pinned(L, placement.device, placement.pinner, placement.dtype, rank, shape);
}

// Refuses two or more numbers from `first` on, which were meant as one table. The last `others` of them are not its.
static void refuse_loose_numbers(lua_State *L, int first, int others, const char *before, const char *after) {
  int end = first;
  while (end <= first + MAX_RANK && lua_type(L, end) == LUA_TNUMBER) end++;
  end -= others;
  if (end - first < 2) return;
  luaL_checkstack(L, 2 * MAX_RANK + 2, NULL);
  int top = lua_gettop(L);
  for (int index = first; index < end; index++) {
    lua_pushstring(L, index > first ? ", " : "");
    show_value(L, index);
  }
  if (end + others <= top && lua_type(L, end + others) == LUA_TNUMBER) lua_pushliteral(L, ", ...");
  lua_concat(L, lua_gettop(L) - top);
  fail(L, "%s{%s}%s", before, lua_tostring(L, -1), after);
}

// The last argument: a dtype, or {dtype=, device=, pinned=}. The default dtype is DTYPE_COUNT if there is none.
static Placement check_placement(lua_State *L, int index, DType dtype) {
  Device *device = NULL, *pinner = NULL;
  refuse_surplus(L, index, "the dtype last, or {dtype = ..., device = ...} in its place");
  if (lua_istable(L, index)) {
    check_options(L, index, "dtype, device, pinned");
    if (lua_getfield(L, index, "dtype") != LUA_TNIL) dtype = check_dtype_name(L, -1);
    if (lua_getfield(L, index, "device") != LUA_TNIL) device = check_device(L, lua_gettop(L));
    lua_getfield(L, index, "pinned");
    if (lua_toboolean(L, -1)) {
      if (device && !device->is_host) fail(L, "pinned memory is on the CPU, and cannot be on %s", device->id);
      device = host_device(L), pinner = gpu_for_pinning(L);
    }
    lua_pop(L, 3);
  } else if (!lua_isnoneornil(L, index)) {
    dtype = check_dtype_name(L, index);
  }
  if (dtype == DTYPE_COUNT) fail(L, "bytes need a dtype, as in gpu.frombytes(bytes, shape, \"u8\")");
  return (Placement){dtype, device ? device : current_device(L), pinner};
}

// Gives the array on top of the stack, which is on the CPU, from where it is wanted. In a capture that is always a
// copy, so that each replay starts with the same elements.
static int deliver(lua_State *L, Placement placement) {
  if (placement.device->is_host && !placement.pinner && !placement.device->runtime->capture) return 1;
  int staged = lua_gettop(L);
  const Strided *view = &check_live_array(L, staged)->view;
  place(L, placement, view->rank, view->shape);
  array_assign(L, staged + 1, staged);
  lua_insert(L, -2);
  array_discard(L);
  return 1;
}

static DType default_dtype(lua_State *L, int element) {
  return lua_isboolean(L, element) ? DTYPE_BOOL : is_complex_number(L, element) ? DTYPE_C64 : DTYPE_F32;
}

// ---- From a shape

static int make_empty(lua_State *L) {
  refuse_loose_numbers(L, 1, 0, "a shape is one table, as in gpu.zeros", ""); // gpu.rand comes here too
  int64_t shape[MAX_RANK];
  int rank = check_list(L, 1, "the shape", shape);
  Placement placement = check_placement(L, 2, DTYPE_F32);
  place(L, placement, rank, shape);
  return 1;
}

static int make_full(lua_State *L) {
  int last = 1;
  while (last < lua_gettop(L) && lua_type(L, last) == LUA_TNUMBER) last++;
  refuse_loose_numbers(L, 1, default_dtype(L, last) == DTYPE_F32, "a shape is one table, as in gpu.full(", ", value)");
  int64_t shape[MAX_RANK];
  int rank = check_list(L, 1, "the shape", shape);
  Placement placement = check_placement(L, 3, default_dtype(L, 2));
  Element value = check_element(L, 2, placement.dtype);
  place(L, placement, rank, shape);
  array_fill(L, lua_gettop(L), value);
  return 1;
}

static int make_constant(lua_State *L, int value) {
  refuse_loose_numbers(L, 1, 0,
                       value ? "a shape is one table, as in gpu.ones" : "a shape is one table, as in gpu.zeros", "");
  if (!lua_gettop(L)) lua_pushnil(L);
  lua_pushinteger(L, value);
  lua_insert(L, 2);
  return make_full(L);
}

static int make_zeros(lua_State *L) { return make_constant(L, 0); }
static int make_ones(lua_State *L) { return make_constant(L, 1); }

// ---- From a table

// Follows first entries down, and leaves the first element, or nil, on the stack.
static int measure_table(lua_State *L, int index, int64_t shape[MAX_RANK]) {
  int rank = 0;
  for (lua_pushvalue(L, index); lua_istable(L, -1) && !is_complex_number(L, -1); lua_remove(L, -2)) {
    if (rank == MAX_RANK) fail(L, "the table is nested more than %d deep, the most axes of an array", MAX_RANK);
    shape[rank++] = (int64_t)lua_rawlen(L, -1);
    lua_rawgeti(L, -1, 1);
  }
  return rank;
}

typedef struct TableReader {
  const Strided *view;
  bool exactly;
  Range integers;   // that the dtype holds
  int element_type; // Lua's, once one has been read
  char *next;
  int64_t path[MAX_RANK];
} TableReader;

static _Noreturn void refuse_element(lua_State *L, const TableReader *reader) {
  const char *cure = to_array(L, -1) ? ": gpu.cat joins arrays" : "", *shown = show_value(L, -1);
  fail(L, "the element at %s must be a number or a boolean, not %s%s", show_list(L, reader->view->rank, reader->path),
       shown, cure);
}

// Of the table on top of the stack: entries that its length does not count would be lost.
static void refuse_unlisted(lua_State *L) {
  if (lua_rawgeti(L, -1, 0) != LUA_TNIL) fail(L, "the table has an entry at index 0, and arrays count from 1");
  if (lua_rawlen(L, -2))
    lua_pop(L, 1);
  else if (lua_next(L, -2))
    fail(L, "the elements must be a list, as in {1, 2}, but the table has only keys such as %s", show_value(L, -2));
}

static void read_element(lua_State *L, TableReader *reader) {
  DType dtype = reader->view->dtype;
  int type = is_complex_number(L, -1) ? LUA_TNUMBER : lua_type(L, -1);
  if (type != LUA_TNUMBER && type != LUA_TBOOLEAN) refuse_element(L, reader);
  if (reader->element_type && reader->element_type != type)
    fail(L, "the element at %s is %s, among %ss: replace the one kind or the other (JSON's null reads as false)",
         show_list(L, reader->view->rank, reader->path), show_value(L, -1), lua_typename(L, reader->element_type));
  reader->element_type = type;
  Element element = check_element(L, -1, dtype);
  DType part = dtype_of_parts(dtype);
  if (reader->exactly && dtype_is_float(part) && lua_isinteger(L, -1)) {
    double held = scalar_read(part, element.bytes).f;
    if (!float_is_integer(held) || (int64_t)held != lua_tointeger(L, -1))
      fail(L, "%s cannot hold the integer %s: name a dtype that can, such as \"i64\", or write a float to round it",
           dtype_name(dtype), show_value(L, -1));
  }
  memcpy(reader->next, element.bytes, (size_t)dtype_bytes(dtype));
  reader->next += dtype_bytes(dtype);
}

// Most elements are numbers that need no thought. False if the one on top of the stack may not be such.
static bool read_plain_number(lua_State *L, TableReader *reader) {
  DType dtype = reader->view->dtype;
  Scalar value;
  if (lua_isinteger(L, -1)) {
    value.i = lua_tointeger(L, -1);
    if (!dtype_is_integer(dtype) || value.i < reader->integers.low || value.i > reader->integers.high) return false;
  } else {
    if (dtype != DTYPE_F32 && dtype != DTYPE_F64) return false;
    value.f = lua_tonumber(L, -1);
  }
  scalar_write(dtype, value, reader->next);
  reader->next += dtype_bytes(dtype);
  return true;
}

// Pops the value.
static void read_nested(lua_State *L, TableReader *reader, int axis) {
  const Strided *view = reader->view;
  if (axis == view->rank) {
    read_element(L, reader);
  } else if (!lua_istable(L, -1) || (int64_t)lua_rawlen(L, -1) != view->shape[axis]) {
    fail(L, "the table is ragged: the entry at %s must be a table of %lld, as the first is",
         show_list(L, axis, reader->path), (long long)view->shape[axis]);
  } else {
    refuse_unlisted(L);
    for (reader->path[axis] = 1; reader->path[axis] <= view->shape[axis]; reader->path[axis]++) {
      bool among_numbers = lua_rawgeti(L, -1, reader->path[axis]) == LUA_TNUMBER && reader->element_type == LUA_TNUMBER;
      if (among_numbers && axis + 1 == view->rank && read_plain_number(L, reader))
        lua_pop(L, 1);
      else
        read_nested(L, reader, axis + 1);
    }
  }
  lua_pop(L, 1);
}

Array *array_from_table(lua_State *L, int index, DType dtype, bool exactly) {
  int64_t shape[MAX_RANK];
  luaL_checkstack(L, 2 * MAX_RANK, NULL);
  int rank = measure_table(L, index, shape);
  lua_pop(L, 1);
  Array *array = array_new_staged(L, dtype, rank, shape);
  lua_pushvalue(L, index);
  read_nested(L,
              &(TableReader){&array->view, exactly, integers_of_dtype(dtype_is_complex(dtype) ? DTYPE_F64 : dtype),
                             .next = array->view.data},
              0);
  return array;
}

static int make_array(lua_State *L) {
  if (!lua_istable(L, 1) && lua_type(L, 1) != LUA_TNUMBER && !lua_isboolean(L, 1))
    fail(L, "gpu.array takes nested tables of numbers or booleans, not %s%s", show_value(L, 1),
         to_array(L, 1) ? ": a:clone() copies an array" : "");
  refuse_loose_numbers(L, 1, 0, "gpu.array takes its elements in one table, as in gpu.array", "");
  if (lua_istable(L, 1) && lua_istable(L, 2) && lua_rawlen(L, 2))
    fail(L, "gpu.array takes its rows in one table, as in gpu.array{{1, 2}, {3, 4}}");
  int64_t shape[MAX_RANK];
  measure_table(L, 1, shape);
  DType dtype = default_dtype(L, -1);
  lua_pop(L, 1);
  Placement placement = check_placement(L, 2, dtype);
  array_from_table(L, 1, placement.dtype, true);
  return deliver(L, placement);
}

// ---- From bytes

Array *array_from_bytes(lua_State *L, int index, DType dtype, int rank, const int64_t *shape) {
  size_t given, needed = (size_t)(check_extents(L, rank, shape) * dtype_bytes(dtype));
  const char *bytes = lua_tolstring(L, index, &given);
  if (given != needed)
    fail(L, "the shape %s of %s takes %zu bytes, and the string has %zu", show_list(L, rank, shape), dtype_name(dtype),
         needed, given);
  Array *array = array_new_staged(L, dtype, rank, shape);
  if (needed) memcpy(array->view.data, bytes, needed);
  // Kernels count on a bool being 0 or 1.
  for (size_t i = 0; dtype == DTYPE_BOOL && i < needed; i++) array->view.data[i] = (char)(bytes[i] != 0);
  return array;
}

static int make_frombytes(lua_State *L) {
  if (lua_type(L, 1) != LUA_TSTRING) fail(L, "gpu.frombytes takes a string, not %s", show_value(L, 1));
  refuse_loose_numbers(L, 2, 0, "a shape is one table, as in gpu.frombytes(bytes, ", ", dtype)");
  int64_t shape[MAX_RANK];
  int rank = check_list(L, 2, "the shape", shape);
  Placement placement = check_placement(L, 3, DTYPE_COUNT);
  array_from_bytes(L, 1, placement.dtype, rank, shape);
  return deliver(L, placement);
}

const luaL_Reg make_functions[] = {
    {"array", make_array}, {"empty", make_empty},         {"zeros", make_zeros}, {"ones", make_ones},
    {"full", make_full},   {"frombytes", make_frombytes}, {NULL, NULL},
};
