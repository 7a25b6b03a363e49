// The part of `gpu.core` that readies the operands of operations on whole arrays. Every `a + b` comes through here, so
// it is in C.
#include "module/array.h"

typedef struct Joint {
  Device *device; // NULL if there is no array
  int rank;
  int64_t shape[MAX_RANK];
} Joint;

// The device of the arrays from stack index `first` on, and the shape to which they broadcast.
static Joint join(lua_State *L, int first) {
  Joint joint = {0};
  for (int i = first, top = lua_gettop(L); i <= top; i++) {
    const Array *array = to_array(L, i);
    if (!array) continue;
    if (joint.device && joint.device != array_device(array))
      fail(L, "one array is on %s and another on %s: move one with a:to(\"%s\")", joint.device->id,
           array_device(array)->id, joint.device->id);
    const Strided *view = &array->view;
    Joint wider = {array_device(array), view->rank > joint.rank ? view->rank : joint.rank, {0}};
    for (int back = 1; back <= wider.rank; back++) {
      int64_t old = back <= joint.rank ? joint.shape[joint.rank - back] : 1;
      int64_t own = back <= view->rank ? view->shape[view->rank - back] : 1;
      if (old != own && old != 1 && own != 1)
        fail(L, "cannot broadcast %s with %s: counting from the last, the extents must be the same or one must be 1",
             show_list(L, joint.rank, joint.shape), show_list(L, view->rank, view->shape));
      wider.shape[wider.rank - back] = old == 1 ? own : old;
    }
    joint = wider;
  }
  return joint;
}

// core.result(dtype, ...): a new array, of the shape to which the arrays among the rest broadcast, on their device.
static int core_result(lua_State *L) {
  Joint joint = join(L, 2);
  array_new(L, joint.device ? joint.device : current_device(L), check_dtype_name(L, 1), joint.rank, joint.shape);
  return 1;
}

static bool same_elements(const Strided *a, const Strided *b) {
  bool same = a->data == b->data && a->rank == b->rank && dtype_bytes(a->dtype) == dtype_bytes(b->dtype);
  for (int axis = 0; same && axis < a->rank; axis++)
    same = a->shape[axis] == b->shape[axis] && (a->strides[axis] == b->strides[axis] || a->shape[axis] == 1);
  return same;
}

// core.align(...): the count of elements, the rank, and the arguments with their arrays broadcast together and
// simplified, with the first in the lead. At rank 1, any other that repeats one element has rank 0.
static int core_align(lua_State *L) {
  Joint joint = join(L, 1);
  int64_t size = check_extents(L, joint.rank, joint.shape);
  Strided views[MAX_ARRAYS], *pointers[MAX_ARRAYS];
  int places[MAX_ARRAYS], count = 0, top = lua_gettop(L);
  for (int i = 1; i <= top && size; i++) {
    const Array *array = to_array(L, i);
    if (!array) continue;
    if (count == MAX_ARRAYS) fail(L, "an operation takes at most %d arrays", MAX_ARRAYS);
    views[count] = array->view, pointers[count] = &views[count], places[count] = i;
    strided_broadcast(&views[count++], joint.rank, joint.shape);
  }
  if (count) strided_simplify(count, pointers);
  for (int i = 0; i < count; i++) {
    if (i && views[i].rank == 1 && !views[i].strides[0]) views[i].rank = 0;
    if (same_elements(&views[i], &to_array(L, places[i])->view) && size > 1) continue;
    array_push_view(L, places[i], &views[i]);
    lua_replace(L, places[i]);
  }
  lua_pushinteger(L, size);
  lua_pushinteger(L, count ? views[0].rank : 0);
  lua_rotate(L, 1, 2);
  return top + 2;
}

// core.overlap(out, in_place, ...): whether `out` may share memory with an array among the rest. With `in_place`, one
// whose elements are exactly those of `out` does not count.
static int core_overlap(lua_State *L) {
  const Array *out = check_live_array(L, 1);
  bool found = false;
  for (int i = 3; i <= lua_gettop(L) && !found; i++) {
    const Array *other = to_array(L, i);
    found = other && array_device(other) == array_device(out) && strided_overlap(&out->view, &other->view) &&
            !(lua_toboolean(L, 2) && same_elements(&out->view, &other->view));
  }
  lua_pushboolean(L, found);
  return 1;
}

// core.check_target(name, out, ...): fails unless `out` is an array that can be written, on the device of the arrays
// among the rest, and they broadcast to its shape. Returns whether it is row-major.
static int core_check_target(lua_State *L) {
  const char *name = lua_tostring(L, 1);
  const Array *out = to_array(L, 2);
  if (!out) fail(L, "%s: out must be an array, not %s", name, show_value(L, 2));
  check_writable(L, out);
  Joint joint = join(L, 2);
  bool fits = joint.rank == out->view.rank;
  for (int axis = 0; fits && axis < joint.rank; axis++) fits = joint.shape[axis] == out->view.shape[axis];
  if (!fits)
    fail(L, "%s: out has the shape %s, and the result has %s", name, show_list(L, out->view.rank, out->view.shape),
         show_list(L, joint.rank, joint.shape));
  lua_pushboolean(L, strided_is_row_major(&out->view));
  return 1;
}

// core.regroup(a, shape): as a:reshape(shape), but from a copy where it cannot be a view. The size is the same.
static int core_regroup(lua_State *L) {
  int64_t shape[MAX_RANK];
  int rank = check_list(L, 2, "the shape", shape);
  array_push_reshaped(L, 1, rank, shape);
  return 1;
}

// core.span(a): a view of rank 1 of the memory from the array's lowest element to its highest. It is not empty.
static int core_span(lua_State *L) {
  const Strided *view = &check_live_array(L, 1)->view;
  Strided span = *view;
  span.shape[0] = (int64_t)strided_span(view, &span.data) / dtype_bytes(view->dtype);
  span.rank = 1, span.strides[0] = 1;
  array_push_view(L, 1, &span);
  return 1;
}

// core.layouts_key(...): a string that stands for the places, dtypes, shapes and strides of the arrays among the rest.
static int core_layouts_key(lua_State *L) {
  int top = lua_gettop(L);
  luaL_Buffer key;
  luaL_buffinit(L, &key);
  for (int i = 1; i <= top; i++) {
    const Array *array = to_array(L, i);
    luaL_addchar(&key, (char)(array ? array->view.rank : -1));
    if (!array) continue;
    luaL_addchar(&key, (char)array->view.dtype);
    luaL_addlstring(&key, (const char *)array->view.shape, (size_t)array->view.rank * sizeof(int64_t));
    luaL_addlstring(&key, (const char *)array->view.strides, (size_t)array->view.rank * sizeof(int64_t));
  }
  luaL_pushresult(&key);
  return 1;
}

// core.elements(a): a string that is the same for all views of just a's elements, or nil if it has none. Then the
// address of the lowest, and that of the highest if a has all those between.
static int core_elements(lua_State *L) {
  const Array *array = check_live_array(L, 1);
  Strided view = array->view;
  if (!strided_size(&view)) return lua_pushnil(L), lua_pushinteger(L, 0), 2;
  strided_simplify(1, (Strided *[]){&view});
  int64_t first = (int64_t)(uintptr_t)view.data, bytes = dtype_bytes(view.dtype);
  int64_t words[3 + 2 * MAX_RANK] = {(int64_t)(uintptr_t)array_device(array), first, bytes};
  for (int axis = 0; axis < view.rank; axis++)
    words[3 + 2 * axis] = view.shape[axis], words[4 + 2 * axis] = view.shape[axis] > 1 ? view.strides[axis] : 1;
  lua_pushlstring(L, (const char *)words, (size_t)(3 + 2 * view.rank) * sizeof *words);
  lua_pushinteger(L, first);
  lua_pushinteger(L, first + (view.shape[0] - 1) * bytes);
  return view.rank == 1 && words[4] == 1 ? 3 : 2;
}

// core.kind(...): "tile" if there is a tile among the arguments, else "array" if there is an array, else nil. And
// whether any of them is complex.
static int core_kind(lua_State *L) {
  const char *kind = NULL;
  bool has_complex = false;
  for (int i = lua_gettop(L); i > 0; i--) {
    const Array *array = to_array(L, i);
    if (array && (array->is_tile || !kind)) kind = array->is_tile ? "tile" : "array";
    has_complex |= array ? dtype_is_complex(array->view.dtype) : is_complex_number(L, i);
  }
  lua_pushstring(L, kind);
  lua_pushboolean(L, has_complex);
  return 2;
}

// core.dtypes_key(a, b): an integer that stands for the dtypes of two arrays or numbers; nil for anything else.
static int core_dtypes_key(lua_State *L) {
  lua_Integer key = 0;
  for (int i = 1; i <= 2; i++) {
    const Array *array = to_array(L, i);
    if (!array && lua_type(L, i) != LUA_TNUMBER) return lua_pushnil(L), 1;
    key = key << 8 | (array ? 2 + (int)array->view.dtype : lua_isinteger(L, i));
  }
  lua_pushinteger(L, key);
  return 1;
}

// core.freeze(...): the arguments, with each array, which must be new, turned into a tile.
static int core_freeze(lua_State *L) {
  for (int i = lua_gettop(L); i > 0; i--) {
    Array *array = to_array(L, i);
    if (array) array->is_tile = array->view.read_only = true;
  }
  return lua_gettop(L);
}

// core.check_options(options, keys): fails at a key that is not listed.
static int core_check_options(lua_State *L) {
  check_options(L, 1, luaL_checkstring(L, 2));
  return 0;
}

// core.check_axis(axis, rank): the axis, counted from the first.
static int core_check_axis(lua_State *L) {
  lua_pushinteger(L, resolve_axis(L, check_integer(L, 1, "the axis"), (int)luaL_checkinteger(L, 2)) + 1);
  return 1;
}

static int core_show(lua_State *L) {
  show_value(L, 1);
  return 1;
}

const luaL_Reg operand_functions[] = {
    {"result", core_result},
    {"align", core_align},
    {"overlap", core_overlap},
    {"check_target", core_check_target},
    {"regroup", core_regroup},
    {"span", core_span},
    {"layouts_key", core_layouts_key},
    {"elements", core_elements},
    {"kind", core_kind},
    {"dtypes_key", core_dtypes_key},
    {"freeze", core_freeze},
    {"check_options", core_check_options},
    {"check_axis", core_check_axis},
    {"show", core_show},
    {"ask", kernel_ask},
    {NULL, NULL},
};
