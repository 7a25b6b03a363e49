// Views of arrays (see "Views" in ir.h). Each function keeps one promise: an element that exists is inside the array.
//
// Origins and steps may wrap, but only where that cannot matter: an origin in a view that has no elements, and a step
// along an axis that has at most one.
#include "ir/fold.h"

typedef struct Axis {
  Node *extent, *step;
  int along; // the array's axis, or -1
} Axis;

typedef struct View {
  int array, rank;
  bool read_only;
  uint8_t overrun; // the array's axes past whose ends a reshape lets it run; in a VIEW, .axis_mask
  Node *valid, *origins[MAX_RANK];
  Axis axes[MAX_RANK];
} View;

static Node *number(Builder *b, int64_t value) { return fold_integer(b, DTYPE_I64, value); }
static Axis still_axis(Builder *b, Node *extent) { return (Axis){extent, number(b, 0), -1}; }
static Node *both(Builder *b, Node *x, Node *y) { return fold_binary(b, OP_AND, x, y); }

static View unpack(const Builder *b, const Node *node) {
  View view = {
      .array = node->at.index, .rank = view_rank(node), .read_only = node->at.read_only, .valid = view_valid(node)};
  view.overrun = node->at.axis_mask;
  for (int a = 0; a < b->kernel->arrays.items[view.array].rank; a++) view.origins[a] = view_origin(node, a);
  for (int j = 0; j < view.rank; j++) view.axes[j] = (Axis){view_extent(node, j), view_step(node, j), node->at.axes[j]};
  return view;
}

static Node *pack(Builder *b, const View *view) {
  const ArrayParameter *array = &b->kernel->arrays.items[view->array];
  Type type = {.dtype = array->dtype, .shape.rank = view->rank};
  Attributes at = {.index = view->array, .axis_mask = view->overrun, .read_only = view->read_only};
  Node *operands[1 + 3 * MAX_RANK] = {view->valid};
  int count = 1;
  for (int a = 0; a < array->rank; a++) operands[count++] = plain(b, view->origins[a]);
  for (int j = 0; j < view->rank; j++) {
    operands[count++] = plain(b, view->axes[j].extent);
    operands[count++] = plain(b, view->axes[j].step);
    at.axes[j] = (int8_t)view->axes[j].along;
    type.shape.sides[j] = 1;
  }
  return ir_node(b, OP_VIEW, type, &at, count, operands);
}

static Node *scalar_index(Builder *b, Node *x, const char *what) {
  if (x->type.shape.rank)
    ir_fail(b, "%s must be a scalar, not a tile of shape %s; to index by a tile, use :gather()", what,
            shape_text(b->kernel->arena, &x->type.shape));
  return ir_index(b, x, what);
}

static void advance(Builder *b, View *view, const Axis *axis, Node *count) {
  if (axis->along < 0) return;
  Node **origin = &view->origins[axis->along];
  *origin = fold_binary(b, OP_ADD, *origin, fold_binary(b, OP_MUL, count, axis->step));
}

static void fix_axis(Builder *b, View *view, const Axis *axis, Node *index) {
  Node *from_start = fold_binary(b, OP_LE, number(b, 0), index);
  view->valid = both(b, view->valid, both(b, from_start, fold_binary(b, OP_LT, index, axis->extent)));
  advance(b, view, axis, index);
}

Node *ir_view(Builder *b, int array, const int64_t *constant_extents) {
  View view = {.array = array, .rank = b->kernel->arrays.items[array].rank, .valid = ir_bool(b, true)};
  for (int a = 0; a < view.rank; a++) {
    bool known = constant_extents && constant_extents[a] >= 0;
    view.origins[a] = number(b, 0);
    view.axes[a] = (Axis){known ? number(b, constant_extents[a]) : ir_leaf(b, OP_EXTENT, array, a), number(b, 1), a};
  }
  return pack(b, &view);
}

Node *ir_view_index(Builder *b, Node *node, int axis, Node *index) {
  View view = unpack(b, node);
  fix_axis(b, &view, &view.axes[axis], scalar_index(b, index, "an index"));
  view.rank--;
  for (int j = axis; j < view.rank; j++) view.axes[j] = view.axes[j + 1];
  return pack(b, &view);
}

static Node *clipped(Builder *b, Node *bound, Node *extent) {
  return fold_binary(b, OP_MIN, fold_with(b, OP_MAX, scalar_index(b, bound, "a slice's bound"), 0), extent);
}

Node *ir_view_slice(Builder *b, Node *node, int axis, Node *first, Node *end, Node *step) {
  View view = unpack(b, node);
  Axis *cut = &view.axes[axis];
  // A slice that starts past the end is empty wherever it starts, and clipping it there would hide its alignment.
  first = clipped(b, first, number(b, MAX_EXTENT)), end = clipped(b, end, cut->extent);
  step = fold_with(b, OP_MAX, scalar_index(b, step, "a slice's step"), 1);
  Node *length = fold_with(b, OP_MAX, fold_binary(b, OP_SUB, end, first), 0);
  advance(b, &view, cut, first);
  cut->extent = fold_with(b, OP_ADD, fold_binary(b, OP_FLOOR_DIV, fold_with(b, OP_SUB, length, 1), step), 1);
  cut->step = fold_binary(b, OP_MUL, cut->step, step);
  return pack(b, &view);
}

Node *ir_view_flip(Builder *b, Node *node, int axis) {
  View view = unpack(b, node);
  Axis *turned = &view.axes[axis];
  advance(b, &view, turned, fold_with(b, OP_SUB, turned->extent, 1));
  turned->step = fold_unary(b, OP_NEG, turned->step);
  return pack(b, &view);
}

Node *ir_view_permute(Builder *b, Node *node, int rank, const int *axes) {
  View old = unpack(b, node), view = old;
  unsigned kept = 0;
  view.rank = rank;
  for (int j = 0; j < rank; j++) {
    view.axes[j] = axes[j] < 0 ? still_axis(b, number(b, 1)) : old.axes[axes[j]];
    if (axes[j] >= 0) kept |= 1U << axes[j];
  }
  for (int j = 0; j < old.rank; j++)
    if (!(kept >> j & 1)) fix_axis(b, &view, &old.axes[j], number(b, 0));
  return pack(b, &view);
}

static Node *checked_extent(Builder *b, Node *extent) {
  extent = scalar_index(b, extent, "an extent");
  Node *bounded = fold_clamp(b, extent, 0, MAX_EXTENT);
  ir_require(b, fold_binary(b, OP_EQ, bounded, extent), "a view's extents must be from 0 to 2^48");
  return plain(b, bounded);
}

Node *ir_view_broadcast(Builder *b, Node *node, int rank, Node *const *extents) {
  View old = unpack(b, node), view = old;
  if (rank < old.rank) ir_fail(b, "cannot broadcast an array of rank %d to rank %d", old.rank, rank);
  view.rank = rank, view.read_only = true;
  for (int j = 0, added = rank - old.rank; j < rank; j++) {
    Node *extent = checked_extent(b, extents[j]);
    if (j < added || ir_is_integer(old.axes[j - added].extent, 1)) {
      view.axes[j] = still_axis(b, extent);
      continue;
    }
    Axis axis = old.axes[j - added];
    Node *same = fold_binary(b, OP_EQ, axis.extent, extent);
    ir_require(b, fold_binary(b, OP_OR, same, fold_with(b, OP_EQ, axis.extent, 1)),
               "cannot broadcast the array: from the last axis back, each extent must be the same or 1");
    view.axes[j] = (Axis){extent, fold_select(b, same, axis.step, number(b, 0)), axis.along};
  }
  return pack(b, &view);
}

// ---- Reshaping

static Node *stride_of(Builder *b, const View *view, const Axis *axis) {
  if (axis->along < 0) return number(b, 0);
  return fold_binary(b, OP_MUL, axis->step, ir_leaf(b, OP_STRIDE, view->array, axis->along));
}

// As an f64, which cannot overflow, and is exact up to sizes that no array reaches.
static Node *size_of(Builder *b, const Axis *axes, int count) {
  Node *size = fold_integer(b, DTYPE_F64, 1);
  for (int j = 0; j < count; j++)
    size = fold_binary(b, OP_MUL, size, fold_convert(b, axes[j].extent, DTYPE_F64, false));
  return size;
}

// Makes the axes `to`, whose extents are set, run through the elements of the axes `from`, which must be evenly spaced.
static void regroup(Builder *b, const View *view, const Axis *from, int from_count, Axis *to, int to_count) {
  Node *size = size_of(b, from, from_count), *same_size = fold_binary(b, OP_EQ, size, size_of(b, to, to_count));
  ir_require(b, both(b, same_size, fold_with(b, OP_LE, size, MAX_EXTENT)),
             "cannot reshape the array: the new shape has another number of elements");
  Axis inner = still_axis(b, NULL);
  Node *even = ir_bool(b, true), *expected = NULL;
  for (int j = from_count - 1; j >= 0; j--) {
    if (ir_is_integer(from[j].extent, 1)) continue;
    Node *stride = stride_of(b, view, &from[j]);
    if (!expected) inner = from[j], expected = stride;
    Node *follows = fold_binary(b, OP_EQ, stride, expected);
    even = both(b, even, fold_binary(b, OP_OR, follows, fold_with(b, OP_EQ, from[j].extent, 1)));
    expected = fold_binary(b, OP_MUL, expected, from[j].extent);
  }
  ir_require(b, fold_binary(b, OP_OR, even, fold_with(b, OP_EQ, size, 0)),
             "cannot reshape the array without a copy: reshape it before the launch, or pass its :clone()");
  for (int j = to_count - 1; j >= 0; j--) {
    to[j].step = inner.step, to[j].along = inner.along;
    inner.step = fold_binary(b, OP_MUL, inner.step, to[j].extent);
  }
}

// Axes at either end that are known to keep their extents stay as they are, whatever their strides.
Node *ir_view_reshape(Builder *b, Node *node, int rank, Node *const *extents) {
  View old = unpack(b, node), view = old;
  view.rank = rank;
  for (int j = 0; j < rank; j++) view.axes[j].extent = checked_extent(b, extents[j]);
  int first = 0, from_end = old.rank, to_end = rank;
  for (; first < from_end && first < to_end && old.axes[first].extent == view.axes[first].extent; first++)
    view.axes[first] = old.axes[first];
  while (first < from_end && first < to_end && old.axes[from_end - 1].extent == view.axes[to_end - 1].extent)
    view.axes[--to_end] = old.axes[--from_end];
  regroup(b, &old, old.axes + first, from_end - first, view.axes + first, to_end - first);
  for (int j = first; j < to_end && from_end - first > 1; j++)
    if (view.axes[j].along >= 0) view.overrun |= (uint8_t)(1U << view.axes[j].along);
  return pack(b, &view);
}
