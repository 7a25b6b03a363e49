// Between Lua's values and the runtime's.
#include <math.h>
#include <string.h>

#include "front/complex.h"
#include "front/front.h"
#include "module/module.h"

// An array is let through, since it may be the indices that follow the values of a sort.
void refuse_surplus(lua_State *L, int most, const char *usage) {
  for (int i = most + 1; i <= lua_gettop(L); i++)
    if (!lua_isnil(L, i) && !lua_isuserdata(L, i)) fail(L, "too many arguments: write %s", usage);
}

int64_t check_integer(lua_State *L, int index, const char *what) {
  int whole = 0;
  lua_Integer value = lua_type(L, index) == LUA_TNUMBER ? lua_tointegerx(L, index, &whole) : 0;
  if (!whole) fail(L, "%s must be an integer, not %s", what, show_value(L, index));
  return value;
}

int check_list(lua_State *L, int index, const char *what, int64_t items[MAX_RANK]) {
  if (lua_type(L, index) == LUA_TNUMBER) {
    items[0] = check_integer(L, index, what);
    return 1;
  }
  if (!lua_istable(L, index))
    fail(L, "%s must be a table of integers, such as {2, 3}, or one integer, not %s", what, show_value(L, index));
  index = lua_absindex(L, index);
  size_t count = lua_rawlen(L, index);
  if (count > MAX_RANK) fail(L, "%s has %zu entries, and an array has at most %d axes", what, count, MAX_RANK);
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1)) {
    lua_Integer key = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
    if (key < 1 || (size_t)key > count)
      fail(L, "%s must be a plain list of integers, but has the key %s", what, show_value(L, -2));
  }
  for (int i = 0; i < (int)count; i++) {
    int whole = lua_rawgeti(L, index, i + 1) == LUA_TNUMBER;
    if (whole) items[i] = lua_tointegerx(L, -1, &whole);
    if (!whole) fail(L, "entry %d of %s must be an integer, not %s", i + 1, what, show_value(L, -1));
    lua_pop(L, 1);
  }
  return (int)count;
}

int64_t check_extents(lua_State *L, int rank, const int64_t *shape) {
  int64_t product = 1; // of the extents but 0, since strides are made of those
  bool empty = false;
  for (int axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0) fail(L, "the shape %s has a negative extent", show_list(L, rank, shape));
    if (shape[axis] > MAX_EXTENT / product)
      fail(L, "the shape %s is too large: an array has at most 2^48 elements", show_list(L, rank, shape));
    empty |= !shape[axis];
    if (shape[axis]) product *= shape[axis];
  }
  return empty ? 0 : product;
}

int resolve_axis(lua_State *L, int64_t axis, int rank) {
  if (!axis) fail(L, "there is no axis 0: axes count from 1");
  if (!rank) fail(L, "there is no axis %lld: the array has no axes", (long long)axis);
  if (axis > rank || axis < -rank)
    fail(L, "there is no axis %lld: use 1 to %d, or -1 to -%d from the last", (long long)axis, rank, rank);
  return (int)(axis > 0 ? axis - 1 : axis + rank);
}

DType check_dtype_name(lua_State *L, int index) {
  DType dtype;
  if (lua_type(L, index) == LUA_TSTRING && dtype_parse(lua_tostring(L, index), &dtype)) return dtype;
#define X(enumerator, name, ...) " " name
  fail(L, "%s is not a dtype: use one of" DTYPES(X), show_value(L, index));
#undef X
}

static bool is_listed(const char *key, const char *keys) {
  while (*keys) {
    size_t length = strcspn(keys, ",");
    if (length == strlen(key) && !strncmp(keys, key, length)) return true;
    keys += length + strspn(keys + length, ", ");
  }
  return false;
}

bool check_options(lua_State *L, int index, const char *keys) {
  if (lua_isnoneornil(L, index)) return false;
  if (!lua_istable(L, index)) fail(L, "expected a table of options (%s), not %s", keys, show_value(L, index));
  if (lua_rawlen(L, index))
    fail(L, "expected a table of options (%s), not a list: if that is data, make an array of it with gpu.array", keys);
  int key = lua_gettop(L) + 1;
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1))
    if (lua_type(L, key) != LUA_TSTRING || !is_listed(lua_tostring(L, key), keys))
      fail(L, "unknown option %s: the options are %s%s", show_value(L, key), keys,
           lua_type(L, key) == LUA_TSTRING ? option_advice(lua_tostring(L, key), keys) : "");
  return true;
}

Scalar check_scalar(lua_State *L, int index, DType dtype) {
  if (lua_isboolean(L, index)) return scalar_convert((Scalar){.i = lua_toboolean(L, index)}, DTYPE_BOOL, dtype);
  if (lua_type(L, index) != LUA_TNUMBER)
    fail(L, "an element must be a number or a boolean, not %s", show_value(L, index));
  bool is_integer = lua_isinteger(L, index);
  Scalar given = is_integer ? (Scalar){.i = lua_tointeger(L, index)} : (Scalar){.f = lua_tonumber(L, index)};
  Scalar held = scalar_convert(given, is_integer ? DTYPE_I64 : DTYPE_F64, dtype);
  Range range = integers_of_dtype(dtype);
  if (dtype_is_float(dtype) && (!is_integer || (given.i >= range.low && given.i <= range.high))) return held;
  // Lua has no unsigned integers: as in string.pack, a negative one stands for a u64 from 2^63 on.
  bool same = is_integer ? !dtype_is_float(dtype) && held.i == given.i
                         : scalar_convert(held, dtype, DTYPE_F64).f == given.f &&
                               given.f < (dtype == DTYPE_U64 ? 0x1p64 : 0x1p63);
  if (!same)
    fail(L, "%s cannot hold %s: %s", dtype_name(dtype), show_value(L, index),
         !is_integer && given.f != floor(given.f) ? "round it, or use a float dtype"
                                                  : "use a wider dtype, clamp it, or let it wrap with gpu.astype");
  return held;
}

void push_scalar(lua_State *L, DType dtype, Scalar value) {
  if (dtype == DTYPE_BOOL)
    lua_pushboolean(L, value.i != 0);
  else if (dtype_is_float(dtype))
    lua_pushnumber(L, value.f);
  else
    lua_pushinteger(L, value.i);
}

bool is_complex_number(lua_State *L, int index) {
  if (!lua_istable(L, index) || !luaL_getmetafield(L, index, COMPLEX_FIELD)) return false;
  return lua_pop(L, 1), true;
}

Element check_element(lua_State *L, int index, DType dtype) {
  Element element = {{0}};
  DType part = dtype_of_parts(dtype);
  if (!is_complex_number(L, index)) return scalar_write(part, check_scalar(L, index, part), element.bytes), element;
  if (part == dtype) fail(L, "%s cannot hold a complex number: use \"c64\" or \"c128\"", dtype_name(dtype));
  for (ptrdiff_t i = 0; i < 2; i++, lua_pop(L, 1)) {
    lua_getfield(L, index, i ? "im" : "re");
    scalar_write(part, check_scalar(L, -1, part), element.bytes + i * dtype_bytes(part));
  }
  return element;
}

void push_element_at(lua_State *L, DType dtype, const char *bytes) {
  if (!dtype_is_complex(dtype)) {
    push_scalar(L, dtype, scalar_read(dtype, bytes));
    return;
  }
  // Both are read first, since a finalizer may free the array.
  DType part = dtype_of_parts(dtype);
  double re = scalar_read(part, bytes).f, im = scalar_read(part, bytes + dtype_bytes(part)).f;
  luaL_checkstack(L, 2, NULL);
  lua_createtable(L, 0, 2);
  lua_pushnumber(L, re);
  lua_setfield(L, -2, "re");
  lua_pushnumber(L, im);
  lua_setfield(L, -2, "im");
  library_require(L, "gpu.operations.complex");
  lua_setmetatable(L, -2);
}
