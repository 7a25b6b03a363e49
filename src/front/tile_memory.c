// Intrinsics that read and write arrays. Under a branch taken per element, only the elements that took it write.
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
  if (shape->rank != view_rank(view))
    ir_fail(call->b,
            "%s: the tile has shape %s, but the array has rank %d; index the array, or give the tile that rank",
            call->name, shape_text(eval_scratch(call->e), shape), view_rank(view));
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
    ir_fail(call->b, "%s: the mask must be a bool tile, such as x ~= 0, not %s", call->name, value_text(call->e, mask));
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

// ---- By tile and by element

static Node *coordinates(Builder *b, Node *start, const Shape *shape, int axis) {
  return ir_binary(b, OP_ADD, ir_astype(b, ir_iota(b, shape, axis), DTYPE_I64), start);
}

static Values load(const Call *call) {
  check_count(call, 4, "(index, shape, options?), where an index or shape with several entries is a table");
  Node *view = to_view(call, argument(call, 0)), *starts[MAX_RANK];
  if (call->arguments.count < 3) ir_fail(call->b, "too few arguments: write a:%s(index, shape)", call->name);
  Shape shape = to_shape(call, argument(call, 2));
  Table *options = to_options(call, argument(call, 3), "pad");
  Attributes at = {0};
  Node *pad = to_pad(call, options, &at);
  to_starts(call, view, &shape, pad || at.pad_mode, starts);
  return one_node(call, ir_load(call->b, view, starts, &shape, pad, &at));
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
  Table *options = to_options(call, argument(call, 3), "mask, atomic");
  to_starts(call, view, shape, false, starts);
  Node *mask = write_mask(call, options);
  if (mask && !spreads_to(mask, shape))
    ir_fail(b, "%s: the tile has shape %s, but its mask, or the branch that it is under, has shape %s", call->name,
            shape_text(eval_scratch(call->e), shape), shape_text(eval_scratch(call->e), &mask->type.shape));
  Value atomic = option(call, options, "atomic");
  if (atomic.kind == VALUE_NIL) {
    ir_store(b, view, starts, tile, mask, NULL);
    return NO_VALUES;
  }
  Attributes at = {.atomic = (uint8_t)(ATOMIC_ADD + to_choice(call, atomic, "atomic", "add, min, max"))};
  for (int axis = 0; axis < shape->rank; axis++) starts[axis] = coordinates(b, starts[axis], shape, axis);
  ir_atomic(b, view, starts, tile, NULL, mask, &at);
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
    mask = both(b, mask, ir_binary(b, OP_LT, coordinates(b, starts[axis], &shape, axis), view_extent(view, axis)));
  }
  return one_node(call, ir_broadcast(b, mask, &shape));
}

// ---- Scattered

// A branch taken per element masks a read that has its shape. Any other is made for all, and may stray.
static Node *gather_from(const Call *call, Node *view, Value index, Table *options) {
  Attributes at = {0};
  Node *indices[MAX_RANK], *pad = to_pad(call, options, &at), *mask = to_mask(call, options),
                           *branch = eval_mask(call->e);
  at.checked = !pad && !at.pad_mode && !mask;
  to_indices(call, view, index, !at.checked, indices);
  // The least integer, which is what a float far below 0 becomes, has wrapped round in being counted from 0.
  for (int axis = 0; at.pad_mode == PAD_CLAMP && axis < view_rank(view); axis++) {
    Node *one = ir_integer(call->b, 1), *given = ir_binary(call->b, OP_ADD, indices[axis], one);
    indices[axis] = ir_binary(call->b, OP_SUB, ir_binary(call->b, OP_MAX, given, one), one);
  }
  Shape shape = {0};
  for (int axis = 0; axis < view_rank(view); axis++) shape_join(&shape, &indices[axis]->type.shape, &shape);
  if (branch && spreads_to(branch, &shape))
    mask = both(call->b, mask, branch);
  else if (branch)
    at.checked = false;
  return ir_gather(call->b, view, indices, mask, pad, &at);
}

static void scatter_to(const Call *call, Node *view, Value index, Value values, Table *options) {
  Node *indices[MAX_RANK];
  Attributes at = {.checked = !to_mask(call, options)};
  to_indices(call, view, index, !at.checked, indices);
  ir_scatter(call->b, view, indices, to_tile(call, values, "the value"), write_mask(call, options), &at);
}

static Values gather(const Call *call) {
  check_count(call, 3, "(indices, options?), where the indices for several axes are a table");
  Node *view = to_view(call, argument(call, 0));
  return one_node(call, gather_from(call, view, argument(call, 1), to_options(call, argument(call, 2), "pad, mask")));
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
  scatter_to(call, view, argument(call, 1), argument(call, 2), to_options(call, argument(call, 3), "mask"));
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
  Table *options = to_options(call, argument(call, 2 + value_count), "mask, order");
  to_indices(call, view, argument(call, 1), to_mask(call, options), indices);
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
  Attributes at = {.atomic = (uint8_t)kind, .order = (uint8_t)order};
  Node *old = ir_atomic(call->b, view, indices, values, expected, write_mask(call, options), &at);
  return kind == ATOMIC_STORE ? NO_VALUES : one_node(call, old);
}

// ---- a[i] and a[i] = v

Node *index_view(const Call *call, Node *view, Value key) {
  Node *index = to_index(call, key, !is_literal_zero(call, 0));
  if (view_rank(view) > 1) return ir_view_index(call->b, view, 0, index);
  if (index->type.shape.rank) return gather_from(call, view, key, NULL);
  Attributes at = {.checked = !eval_mask(call->e)};
  return ir_load(call->b, ir_view_index(call->b, view, 0, index), NULL, &(Shape){0}, NULL, &at);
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
  if (index->type.shape.rank || eval_mask(e))
    scatter_to(&call, view, key, value, NULL);
  else if (shape_size(&stored->type.shape) > 1)
    ir_fail(call.b, "cannot put %s into one element; reduce it first, or use :store()", value_text(e, value));
  else
    ir_store(call.b, ir_view_index(call.b, view, 0, index), NULL, ir_reshape(call.b, stored, &(Shape){0}), NULL,
             &(Attributes){.checked = true});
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
