// Views: new shapes and strides over the same memory.
#include "module/array.h"

static int give(lua_State *L, const Strided *view) {
  array_push_view(L, 1, view);
  return 1;
}

int keep_marks(lua_State *L, const char *method) {
  if (!check_live_array(L, 1)->is_tile) return 1;
  lua_pushstring(L, method);
  lua_rotate(L, 1, 2);
  library_call(L, "gpu.arrays.marks", "rearranged", lua_gettop(L), 1);
  return 1;
}

static int give_marked(lua_State *L, const Strided *view, const char *method) {
  give(L, view);
  return keep_marks(L, method);
}

static const char *show_shape(lua_State *L, const Strided *view) { return show_list(L, view->rank, view->shape); }

static int check_axis(lua_State *L, int rank) { return resolve_axis(L, check_integer(L, 2, "the axis"), rank); }

static int check_only_list(lua_State *L, const char *method, const char *what, int64_t items[MAX_RANK]) {
  if (!lua_isnoneornil(L, 3)) fail(L, "a:%s takes %s as one table: write a:%s{...}, with braces", method, what, method);
  return check_list(L, 2, what, items);
}

static int view_slice(lua_State *L) {
  Strided view = check_live_array(L, 1)->view;
  int axis = check_axis(L, view.rank);
  refuse_surplus(L, 5, "a:slice(axis, first, last, step)");
  int64_t extent = view.shape[axis], first = check_integer(L, 3, "the first index of a slice");
  int64_t last = lua_isnoneornil(L, 4) ? -1 : check_integer(L, 4, "the last index of a slice");
  int64_t step = lua_isnoneornil(L, 5) ? 1 : check_integer(L, 5, "the step of a slice");
  if (step < 1) fail(L, "the step of a slice is %lld and must be at least 1: a:flip(axis) reverses", (long long)step);
  if (first < 0) first += extent + 1;
  if (last < 0) last += extent + 1;
  if (first < 1) first = 1;
  if (last > extent) last = extent;
  view.shape[axis] = first > last ? 0 : (last - first) / step + 1;
  if (strided_size(&view)) view.data += (first - 1) * view.strides[axis] * dtype_bytes(view.dtype);
  if (view.shape[axis] > 1) view.strides[axis] *= step;
  return give_marked(L, &view, "slice");
}

static int view_flip(lua_State *L) {
  refuse_surplus(L, 2, "a:flip(axis), once for each axis");
  Strided view = check_live_array(L, 1)->view;
  strided_flip(&view, check_axis(L, view.rank));
  return give_marked(L, &view, "flip");
}

static void take_axis(Strided *to, int axis, const Strided *from, int from_axis) {
  to->shape[axis] = from->shape[from_axis];
  to->strides[axis] = from->strides[from_axis];
}

static int view_transpose(lua_State *L) {
  const Strided *base = &check_live_array(L, 1)->view;
  if (!lua_isnoneornil(L, 2)) fail(L, "a:transpose() swaps the last two axes: for others, write a:permute(axes)");
  if (base->rank < 2) fail(L, "a:transpose() needs two axes, and the shape is %s", show_shape(L, base));
  Strided view = *base;
  take_axis(&view, view.rank - 1, base, view.rank - 2);
  take_axis(&view, view.rank - 2, base, view.rank - 1);
  return give_marked(L, &view, "transpose");
}

static int view_permute(lua_State *L) {
  const Strided *base = &check_live_array(L, 1)->view;
  int64_t axes[MAX_RANK];
  int count = check_only_list(L, "permute", "the order of axes", axes);
  Strided view = *base;
  unsigned taken = 0;
  for (int i = 0; i < count && count == base->rank; i++) {
    int axis = resolve_axis(L, axes[i], base->rank);
    taken |= 1U << axis;
    take_axis(&view, i, base, axis);
  }
  if (count != base->rank || taken != (1U << count) - 1)
    fail(L, "%s does not name each axis of the shape %s once", show_list(L, count, axes), show_shape(L, base));
  return give_marked(L, &view, "permute");
}

void array_push_reshaped(lua_State *L, int index, int rank, const int64_t *shape) {
  const Array *array = check_live_array(L, index);
  Strided view = array->view;
  if (strided_reshape(&view, rank, shape)) {
    array_push_view(L, index, &view);
    return;
  }
  Array *copy = array_clone(L, index, array_device(array), view.dtype);
  strided_reshape(&copy->view, rank, shape);
  copy->is_tile = copy->view.read_only = array->is_tile;
}

static int view_reshape(lua_State *L) {
  const Array *array = check_live_array(L, 1);
  Strided view = array->view;
  int64_t shape[MAX_RANK], size = strided_size(&view);
  int rank = check_only_list(L, "reshape", "the shape", shape), inferred = 0;
  while (inferred < rank && shape[inferred] != -1) inferred++;
  if (inferred < rank) {
    shape[inferred] = 1;
    int64_t others = check_extents(L, rank, shape);
    shape[inferred] = others && size % others == 0 ? size / others : -1;
  }
  if ((inferred < rank && shape[inferred] < 0) || check_extents(L, rank, shape) != size)
    fail(L, "cannot reshape %s, which has %lld elements, to %s", show_shape(L, &view), (long long)size,
         show_list(L, rank, shape));
  if (array->is_tile) { // nothing can tell a tile from its copy
    array_push_reshaped(L, 1, rank, shape);
    return keep_marks(L, "reshape");
  }
  if (!strided_reshape(&view, rank, shape))
    fail(L, "the shape %s with strides %s cannot be viewed as %s: copy it first, with a:clone():reshape(shape)",
         show_shape(L, &view), show_list(L, view.rank, view.strides), show_list(L, rank, shape));
  return give(L, &view);
}

static int view_squeeze(lua_State *L) {
  refuse_surplus(L, 2, "a:squeeze(axis), once for each axis");
  Strided view = check_live_array(L, 1)->view;
  if (lua_isnoneornil(L, 2)) {
    for (int axis = view.rank - 1; axis >= 0; axis--)
      if (view.shape[axis] == 1) strided_drop_axis(&view, axis);
  } else {
    int axis = check_axis(L, view.rank);
    if (view.shape[axis] != 1)
      fail(L, "cannot squeeze axis %d of the shape %s: its extent is not 1", axis + 1, show_shape(L, &view));
    strided_drop_axis(&view, axis);
  }
  return give_marked(L, &view, "squeeze");
}

static int view_unsqueeze(lua_State *L) {
  refuse_surplus(L, 2, "a:unsqueeze(axis), once for each axis");
  const Strided *base = &check_live_array(L, 1)->view;
  if (base->rank == MAX_RANK) fail(L, "cannot unsqueeze: an array has at most %d axes", MAX_RANK);
  int axis = check_axis(L, base->rank + 1);
  Strided view = *base;
  view.rank++;
  for (int i = axis; i < base->rank; i++) take_axis(&view, i + 1, base, i);
  view.shape[axis] = 1;
  view.strides[axis] = axis < base->rank ? base->shape[axis] * base->strides[axis] : 1;
  return give_marked(L, &view, "unsqueeze");
}

static int view_broadcast(lua_State *L) {
  Strided view = check_live_array(L, 1)->view;
  int64_t shape[MAX_RANK];
  int rank = check_only_list(L, "broadcast", "the shape", shape);
  check_extents(L, rank, shape);
  if (!strided_broadcast(&view, rank, shape))
    fail(L, "cannot broadcast %s to %s: counting from the last, each extent must be the same or 1",
         show_shape(L, &view), show_list(L, rank, shape));
  view.read_only = true;
  return give_marked(L, &view, "broadcast");
}

// Read-only, since windows may share elements.
static int view_windows(lua_State *L) {
  refuse_surplus(L, 4, "a:windows(axis, size, step)");
  Strided view = check_live_array(L, 1)->view;
  if (view.rank == MAX_RANK) fail(L, "cannot add an axis for the windows: an array has at most %d axes", MAX_RANK);
  int axis = check_axis(L, view.rank);
  int64_t extent = view.shape[axis], size = check_integer(L, 3, "the size of a window");
  int64_t step = lua_isnoneornil(L, 4) ? 1 : check_integer(L, 4, "the step between windows");
  if (size < 1 || size > extent)
    fail(L, "a window's size must be from 1 to the axis's extent, %lld, and not %lld", (long long)extent,
         (long long)size);
  if (step < 1) fail(L, "the step between windows is %lld and must be at least 1", (long long)step);
  view.shape[view.rank] = size, view.strides[view.rank] = view.strides[axis];
  view.rank++;
  view.shape[axis] = (extent - size) / step + 1;
  if (view.shape[axis] > 1) view.strides[axis] *= step;
  check_extents(L, view.rank, view.shape);
  view.read_only = true;
  return give_marked(L, &view, "windows");
}

// Gives the view of wider elements, each of which is a row of the last axis.
static void join_last_axis(lua_State *L, Strided *view, DType dtype) {
  int64_t count = dtype_bytes(dtype) / dtype_bytes(view->dtype);
  if (!view->rank || view->shape[view->rank - 1] != count)
    fail(L, "bitcast: from %s to %s the last axis must have %lld elements, and the shape is %s",
         dtype_name(view->dtype), dtype_name(dtype), (long long)count, show_shape(L, view));
  bool fits = view->strides[view->rank - 1] == 1 && (uintptr_t)view->data % (uintptr_t)dtype_bytes(dtype) == 0;
  for (int axis = 0; axis < view->rank - 1; axis++) fits &= view->shape[axis] == 1 || view->strides[axis] % count == 0;
  if (!fits && strided_size(view))
    fail(L, "bitcast: each row must be contiguous and aligned to the %d bytes of %s: copy it first, with a:clone()",
         dtype_bytes(dtype), dtype_name(dtype));
  view->rank--;
  for (int axis = 0; axis < view->rank; axis++) view->strides[axis] /= count;
}

static void split_elements(lua_State *L, Strided *view, DType dtype) {
  int64_t count = dtype_bytes(view->dtype) / dtype_bytes(dtype);
  if (view->rank == MAX_RANK) fail(L, "bitcast: cannot add an axis, since an array has at most %d", MAX_RANK);
  for (int axis = 0; axis < view->rank; axis++) view->strides[axis] *= count;
  view->shape[view->rank] = count, view->strides[view->rank++] = 1;
  check_extents(L, view->rank, view->shape);
}

// Between dtypes of one size it is an elementwise operation, and no view.
static int view_bitcast(lua_State *L) {
  const Array *array = to_array(L, 1);
  DType dtype = array ? check_dtype_name(L, 2) : DTYPE_BOOL;
  if (!array || dtype_bytes(dtype) == dtype_bytes(array->view.dtype))
    return library_call(L, "gpu.operations", "bitcast", lua_gettop(L), 1), 1;
  refuse_surplus(L, 2, "a:bitcast(dtype), which between sizes gives a view");
  Strided view = array->view;
  if (dtype == DTYPE_BOOL || view.dtype == DTYPE_BOOL)
    fail(L, "bitcast: bool has no bits to share: use a:astype(dtype)");
  (dtype_bytes(dtype) > dtype_bytes(view.dtype) ? join_last_axis : split_elements)(L, &view, dtype);
  view.dtype = dtype;
  return give_marked(L, &view, "bitcast");
}

static int view_tiles(lua_State *L) {
  const Strided *view = &check_live_array(L, 1)->view;
  int64_t sides[MAX_RANK];
  int rank = check_only_list(L, "tiles", "a tile's shape", sides);
  bool fits = rank == view->rank;
  for (int axis = 0; axis < rank; axis++) fits &= sides[axis] > 0;
  if (!fits)
    fail(L, "a tile of an array of shape %s needs a positive side for each axis, so it cannot be %s",
         show_shape(L, view), show_list(L, rank, sides));
  for (int axis = 0; axis < rank; axis++)
    sides[axis] = view->shape[axis] ? (view->shape[axis] - 1) / sides[axis] + 1 : 0;
  // A grid has one to three axes, and a tile often spans those after them.
  while (rank > GRID_RANK && sides[rank - 1] == 1) rank--;
  if (!rank) sides[rank++] = 1;
  push_list(L, rank, sides);
  return 1;
}

const luaL_Reg view_functions[] = {
    {"tiles", view_tiles},         {"slice", view_slice},     {"flip", view_flip},       {"transpose", view_transpose},
    {"permute", view_permute},     {"reshape", view_reshape}, {"squeeze", view_squeeze}, {"unsqueeze", view_unsqueeze},
    {"broadcast", view_broadcast}, {"windows", view_windows}, {"bitcast", view_bitcast}, {NULL, NULL},
};
