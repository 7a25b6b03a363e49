// Intrinsics that read and write arrays. Under a branch taken per element, only the elements that took it write.
#include <string.h>

#include "front/complex.h"
#include "front/tile_arguments.h"

enum { BY_TILE, BY_ELEMENT };

// ---- Arguments

static void to_indices(const Call *call, const Node *view, Value value, bool allows_zero, Node **indices) {
  Values listed = to_axis_list(call, value, "the index");
  if (listed.count != view_rank(view))
    ir_fail(call->b, "%s: an array of rank %d takes an index with as many entries, not %s", call->name, view_rank(view),
            value_text(call->e, value));
  for (int axis = 0; axis < listed.count; axis++)
    indices[axis] = to_index(call, listed.items[axis], allows_zero || !is_literal_zero(call, axis));
}

// Where a tile of this shape starts, from the call's index.
static void to_starts(const Call *call, const Node *view, const Shape *shape, bool padded, Node **starts) {
  int ones = 0;
  for (int axis = 0; axis < shape->rank; axis++) ones += shape->sides[axis] == 1;
  bool may_be_kept =
      !strncmp(call->name, "store", 5) && shape->rank > view_rank(view) && shape->rank - ones <= view_rank(view);
  if (shape->rank != view_rank(view))
    ir_fail(call->b, "%s: the tile has shape %s, but the array has rank %d; %s", call->name,
            shape_text(eval_scratch(call->e), shape), view_rank(view),
            may_be_kept ? "a reduction keeps its axis unless it is given {keep = false}, and :squeeze(axis) drops one"
                        : "index the array, or give the tile that rank");
  to_indices(call, view, argument(call, 1), padded || call->data == BY_ELEMENT, starts);
  for (int axis = 0; axis < shape->rank; axis++) {
    if (starts[axis]->type.shape.rank)
      ir_fail(call->b, "%s: the index must be made of scalars, not of tiles; use :gather() or :scatter()", call->name);
    if (call->data == BY_TILE) starts[axis] = ir_tile_start(call->b, starts[axis], shape->sides[axis]);
  }
}

// The pad's value, or NULL.
static Node *to_pad(const Call *call, Table *options, Attributes *at) {
  Value pad = option(call, options, "pad");
  if (pad.kind == VALUE_NIL || pad.kind == VALUE_NODE) return pad.node;
  at->pad_mode = (uint8_t)(PAD_CLAMP + to_choice(call, pad, "pad, if not a number,", "clamp, wrap, mirror"));
  return NULL;
}

static Node *to_mask(const Call *call, Table *options) {
  Value mask = option(call, options, "mask");
  if (mask.kind == VALUE_NIL) return NULL;
  if (mask.kind != VALUE_NODE || mask.node->type.dtype != DTYPE_BOOL)
    ir_fail(call->b, "%s: the mask must be a bool tile, such as x:ne(0), not %s", call->name,
            value_text(call->e, mask));
  return mask.node;
}

// Either may be NULL, for true.
static Node *both(Builder *b, Node *x, Node *y) { return x && y ? ir_binary(b, OP_AND, x, y) : x ? x : y; }
static Node *write_mask(const Call *call, Table *options) {
  return both(call->b, to_mask(call, options), eval_mask(call->e));
}

static bool spreads_to(const Node *x, const Shape *shape) {
  Shape joined;
  return shape_join(&x->type.shape, shape, &joined) && shape_equal(&joined, shape);
}

// ---- Edges

// The library sees to its own edges, and is checked only where it asks to be.
static bool is_library(const Call *call) { return complex_caller(call->b->where)->library; }

static EdgeRule edge_rule(const Call *call, bool known) {
  return is_library(call) ? EDGES_MEANT : known ? EDGES_KNOWN : EDGES_UNSAID;
}

static bool may_stray(const Call *call, Table *options) {
  Value outside = option(call, options, "outside");
  return outside.kind == VALUE_NIL ? is_library(call) : to_choice(call, outside, "outside", "error, drop");
}

// An access that must not have strayed.
typedef struct Bounds {
  Node *view;
  Node **indices; // NULL if only those that made the view count
  Node *mask, *values;
  bool writes;
  EdgeRule edges;
} Bounds;

static void require_bounds(const Call *call, Bounds bounds) {
  Builder *b = call->b;
  int rank = bounds.indices ? view_rank(bounds.view) : 0;
  if (!rank && ir_is_integer(view_valid(bounds.view), true)) return;
  Node *operands[BOUNDS_INDICES + MAX_RANK] = {
      [BOUNDS_VIEW] = bounds.view,
      [BOUNDS_ACTIVE] = bounds.mask ? bounds.mask : ir_bool(b, true),
      [BOUNDS_VALUES] = bounds.values ? bounds.values : ir_integer(b, 0),
  };
  for (int axis = 0; axis < rank; axis++) operands[BOUNDS_INDICES + axis] = bounds.indices[axis];
  // A read under a branch taken per element need not have that branch's shape.
  Node *branch = bounds.writes ? NULL : eval_mask(call->e);
  Shape shape = operands[BOUNDS_ACTIVE]->type.shape;
  for (int axis = 0; axis < rank; axis++) shape_join(&shape, &bounds.indices[axis]->type.shape, &shape);
  if (branch && !shape_join(&shape, &branch->type.shape, &shape)) branch = ir_any(b, branch);
  operands[BOUNDS_ACTIVE] = both(b, operands[BOUNDS_ACTIVE], branch);
  Attributes at = {.edges = (uint8_t)bounds.edges, .writes = bounds.writes};
  ir_node(b, OP_BOUNDS, (Type){0}, &at, BOUNDS_INDICES + rank, operands);
}

// ---- By tile and by element

static Values load(const Call *call) {
  check_count(call, 4, "(index, shape, options?), where an index or shape with several entries is a table");
  Node *view = to_view(call, argument(call, 0)), *starts[MAX_RANK];
  if (call->arguments.count < 3) ir_fail(call->b, "too few arguments: write a:%s(index, shape)", call->name);
  Shape shape = to_shape(call, argument(call, 2));
  Table *options = to_options(call, argument(call, 3), "pad");
  Attributes at = {0};
  Node *pad = to_pad(call, options, &at);
  bool padded = pad || at.pad_mode;
  to_starts(call, view, &shape, padded, starts);
  if (!padded) at.edges = (uint8_t)edge_rule(call, call->data == BY_ELEMENT);
  Node *tile = ir_load(call->b, view, starts, &shape, pad, &at);
  if (at.edges != EDGES_MEANT) require_bounds(call, (Bounds){.view = view});
  return one_node(call, tile);
}

// Tiles past the end are how a grid covers an array, but one before the first comes of counting from 0.
static void refuse_early_tile(const Call *call, Node *const *starts, const Shape *shape, Node *mask) {
  Builder *b = call->b;
  static const char *const pieces[] = {
      "there is no tile ", " to store to; indices count from 1. If that is meant, give outside = \"drop\" or a mask"};
  for (int axis = 0; axis < shape->rank; axis++) {
    Node *number = ir_binary(b, OP_FLOOR_DIV, starts[axis], ir_integer(b, shape->sides[axis]));
    number = ir_binary(b, OP_ADD, number, ir_integer(b, 1));
    ir_check(b, ir_binary(b, OP_LT, starts[axis], ir_integer(b, 0)), mask, 1, pieces, &number);
  }
}

static Values store(const Call *call) {
  check_count(call, 4, "(index, tile, options?), where an index with several entries is a table");
  Builder *b = call->b;
  Node *view = to_view(call, argument(call, 0)), *starts[MAX_RANK];
  if (call->arguments.count < 3) ir_fail(b, "too few arguments: write a:%s(index, tile)", call->name);
  Node *tile = to_tile(call, argument(call, 2), "the value");
  const Shape *shape = &tile->type.shape;
  if (!shape->rank && view_rank(view))
    ir_fail(b, "%s: a scalar has no shape to say how much it covers; store gpu.full(shape, value)", call->name);
  if (argument(call, 3).kind == VALUE_NODE)
    ir_fail(b, "%s: takes one tile and got two; to keep only a call's first result, put it in parentheses", call->name);
  Table *options = to_options(call, argument(call, 3), "mask, atomic, outside");
  bool strays = may_stray(call, options);
  to_starts(call, view, shape, strays && !is_library(call), starts);
  Node *mask = write_mask(call, options);
  if (mask && !spreads_to(mask, shape))
    ir_fail(b, "%s: the tile has shape %s, but its mask, or the branch that it is under, has shape %s", call->name,
            shape_text(eval_scratch(call->e), shape), shape_text(eval_scratch(call->e), &mask->type.shape));
  Value atomic = option(call, options, "atomic");
  if (atomic.kind == VALUE_NIL) {
    ir_store(b, view, starts, tile, mask, NULL);
  } else {
    Attributes at = {.atomic = (uint8_t)(ATOMIC_ADD + to_choice(call, atomic, "atomic", "add, min, max")),
                     .edges = (uint8_t)edge_rule(call, to_mask(call, options))};
    Node *indices[MAX_RANK];
    for (int axis = 0; axis < shape->rank; axis++) indices[axis] = ir_coordinates(b, starts[axis], shape, axis);
    ir_atomic(b, view, indices, tile, NULL, mask, &at);
  }
  if (!strays) require_bounds(call, (Bounds){.view = view, .mask = mask, .writes = true});
  if (!strays && call->data == BY_TILE) refuse_early_tile(call, starts, shape, mask);
  return NO_VALUES;
}

static Values inside(const Call *call) {
  check_count(call, 3, "(index, shape)");
  Builder *b = call->b;
  Node *view = to_view(call, argument(call, 0)), *starts[MAX_RANK], *mask = view_valid(view);
  Shape shape = to_shape(call, argument(call, 2));
  to_starts(call, view, &shape, false, starts);
  for (int axis = 0; axis < shape.rank; axis++) {
    // A tile starts at a multiple of its side, so none straddles the array's first element.
    mask = both(b, mask, ir_binary(b, OP_LE, ir_integer(b, 0), starts[axis]));
    mask = both(b, mask, ir_binary(b, OP_LT, ir_coordinates(b, starts[axis], &shape, axis), view_extent(view, axis)));
  }
  return one_node(call, ir_broadcast(b, mask, &shape));
}

// ---- Scattered

// A branch taken per element masks a read that has its shape. Any other is made for all.
static Node *gather_from(const Call *call, Node *view, Value index, Table *options) {
  Attributes at = {0};
  Node *indices[MAX_RANK], *pad = to_pad(call, options, &at), *mask = to_mask(call, options),
                           *branch = eval_mask(call->e);
  bool padded = pad || at.pad_mode;
  if (!padded) at.edges = (uint8_t)edge_rule(call, mask);
  to_indices(call, view, index, padded || mask, indices);
  // The least integer, which is what a float far below 0 becomes, has wrapped round in being counted from 0.
  for (int axis = 0; at.pad_mode == PAD_CLAMP && axis < view_rank(view); axis++) {
    Node *one = ir_integer(call->b, 1), *given = ir_binary(call->b, OP_ADD, indices[axis], one);
    indices[axis] = ir_binary(call->b, OP_SUB, ir_binary(call->b, OP_MAX, given, one), one);
  }
  Shape shape = {0};
  for (int axis = 0; axis < view_rank(view); axis++) shape_join(&shape, &indices[axis]->type.shape, &shape);
  Node *taken = branch && spreads_to(branch, &shape) ? both(call->b, mask, branch) : mask;
  if (at.edges == EDGES_KNOWN && taken == mask) at.edges = EDGES_MASKED;
  Node *tile = ir_gather(call->b, view, indices, taken, pad, &at);
  if (!padded && !may_stray(call, options))
    require_bounds(call, (Bounds){view, indices, mask, .edges = branch && taken == mask ? EDGES_KNOWN : at.edges});
  return tile;
}

static void scatter_to(const Call *call, Node *view, Value index, Value values, Table *options) {
  Node *indices[MAX_RANK], *mask = write_mask(call, options), *tile = to_tile(call, values, "the value");
  bool masked = to_mask(call, options), strays = may_stray(call, options);
  Attributes at = {.edges = (uint8_t)edge_rule(call, masked)};
  to_indices(call, view, index, masked || strays, indices);
  ir_scatter(call->b, view, indices, tile, mask, &at);
  if (!strays) require_bounds(call, (Bounds){view, indices, mask, tile, true, at.edges});
}

static Values gather(const Call *call) {
  check_count(call, 3, "(indices, options?), where the indices for several axes are a table");
  Node *view = to_view(call, argument(call, 0));
  Table *options = to_options(call, argument(call, 2), is_library(call) ? "pad, mask, outside" : "pad, mask");
  return one_node(call, gather_from(call, view, argument(call, 1), options));
}

// (array, y, x, samples, options), for `sample` alone, which has checked them.
static Values texture(const Call *call) {
  Attributes at = {0};
  Node *view = to_view(call, argument(call, 0)), *pad = to_pad(call, to_options(call, argument(call, 4), "pad"), &at);
  Node *y = to_tile(call, argument(call, 1), "y"), *x = to_tile(call, argument(call, 2), "x");
  return one_node(call, ir_texture(call->b, view, to_tile(call, argument(call, 3), "the samples"), y, x, pad, &at));
}

static Values scatter(const Call *call) {
  check_count(call, 4, "(indices, values, options?), where the indices for several axes are a table");
  Node *view = to_view(call, argument(call, 0));
  scatter_to(call, view, argument(call, 1), argument(call, 2), to_options(call, argument(call, 3), "mask, outside"));
  return NO_VALUES;
}

static Values atomic(const Call *call) {
  AtomicKind kind = call->data;
  int value_count = kind == ATOMIC_LOAD ? 0 : kind == ATOMIC_CAS ? 2 : 1;
  static const char *const usages[] = {"(indices, options?)", "(indices, values, options?)",
                                       "(indices, expected, values, options?)"};
  check_count(call, 3 + value_count, usages[value_count]);
  Node *view = to_view(call, argument(call, 0)), *indices[MAX_RANK];
  Node *expected = kind == ATOMIC_CAS ? to_tile(call, argument(call, 2), "the expected value") : NULL;
  Node *values = value_count ? to_tile(call, argument(call, 1 + value_count), "the value") : NULL;
  Table *options =
      to_options(call, argument(call, 2 + value_count), values ? "mask, order, outside" : "mask, order, outside, pad");
  Value pad = option(call, options, "pad");
  bool masked = to_mask(call, options), strays = may_stray(call, options) || pad.kind != VALUE_NIL;
  to_indices(call, view, argument(call, 1), masked || strays, indices);
  MemoryOrder order = kind == ATOMIC_LOAD                             ? ORDER_ACQUIRE
                      : kind == ATOMIC_STORE                          ? ORDER_RELEASE
                      : kind == ATOMIC_EXCHANGE || kind == ATOMIC_CAS ? ORDER_ACQ_REL
                                                                      : ORDER_RELAXED;
  Value named = option(call, options, "order");
  if (named.kind != VALUE_NIL) {
    MemoryOrder chosen = to_choice(call, named, "order", "relaxed, acquire, release, acq_rel");
    if ((kind == ATOMIC_LOAD || kind == ATOMIC_STORE) && chosen != ORDER_RELAXED && chosen != order)
      ir_fail(call->b, "%s: order must be \"relaxed\" or \"%s\"", call->name,
              kind == ATOMIC_LOAD ? "acquire" : "release");
    order = chosen;
  }
  Builder *b = call->b;
  Attributes at = {.atomic = (uint8_t)kind, .order = (uint8_t)order, .edges = (uint8_t)edge_rule(call, masked)};
  Node *mask = write_mask(call, options), *old = ir_atomic(b, view, indices, values, expected, mask, &at);
  if (!strays) require_bounds(call, (Bounds){view, indices, mask, values, values != NULL, EDGES_KNOWN});
  if (pad.kind != VALUE_NIL)
    old = ir_select(b, both(b, ir_inside(b, view, indices), mask), old,
                    ir_nearest(b, to_tile(call, pad, "pad"), view->type.dtype));
  return kind == ATOMIC_STORE ? NO_VALUES : one_node(call, old);
}

// ---- a[i] and a[i] = v

Node *index_view(const Call *call, Node *view, Value key) {
  Node *index = to_index(call, key, !is_literal_zero(call, 0));
  if (view_rank(view) > 1) return ir_view_index(call->b, view, 0, index);
  if (index->type.shape.rank) return gather_from(call, view, key, NULL);
  Node *element = ir_load(call->b, ir_view_index(call->b, view, 0, index), NULL, &(Shape){0}, NULL, NULL);
  if (!is_library(call)) require_bounds(call, (Bounds){.view = view, .indices = &index});
  return element;
}

void tile_newindex(Eval *e, Value object, Value key, Value value) {
  const Call call = {.e = e, .b = eval_builder(e), .name = "assignment"};
  Node *view = object.node;
  if (object.kind != VALUE_VIEW)
    ir_fail(call.b, "cannot assign into %s: tiles do not change; make a new one with gpu.where", value_text(e, object));
  if (key.kind != VALUE_NODE) ir_fail(call.b, "cannot assign to %s of an array", value_text(e, key));
  if (view_rank(view) != 1)
    ir_fail(call.b, "in a kernel, a[i] = v sets elements of an array of rank 1, but this has rank %d; use :store()",
            view_rank(view));
  Node *index = to_index(&call, key, !is_literal_zero(&call, 0)), *stored = to_tile(&call, value, "the value");
  if (index->type.shape.rank || eval_mask(e)) {
    scatter_to(&call, view, key, value, NULL);
    return;
  }
  if (shape_size(&stored->type.shape) > 1)
    ir_fail(call.b, "cannot put %s into one element; reduce it first, or use :store()", value_text(e, value));
  stored = ir_reshape(call.b, stored, &(Shape){0});
  ir_store(call.b, ir_view_index(call.b, view, 0, index), NULL, stored, NULL, NULL);
  if (!is_library(&call)) require_bounds(&call, (Bounds){view, &index, .values = stored, .writes = true});
}

const Intrinsic memory_intrinsics[] = {
    {"load", load, BY_TILE, false},
    {"store", store, BY_TILE, false},
    {"load_at", load, BY_ELEMENT, false},
    {"store_at", store, BY_ELEMENT, false},
    {"inside", inside, BY_TILE, false},
    {"gather", gather, 0, false},
    {"texture", texture, 0, false},
    {"scatter", scatter, 0, false},
    {"atomic_add", atomic, ATOMIC_ADD, false},
    {"atomic_min", atomic, ATOMIC_MIN, false},
    {"atomic_max", atomic, ATOMIC_MAX, false},
    {"atomic_and", atomic, ATOMIC_AND, false},
    {"atomic_or", atomic, ATOMIC_OR, false},
    {"atomic_xor", atomic, ATOMIC_XOR, false},
    {"atomic_exchange", atomic, ATOMIC_EXCHANGE, false},
    {"atomic_cas", atomic, ATOMIC_CAS, false},
    {"atomic_load", atomic, ATOMIC_LOAD, false},
    {"atomic_store", atomic, ATOMIC_STORE, false},
    {0},
};
