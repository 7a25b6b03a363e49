// Follows padding from the loads that meet it to all that is computed from them.
#include "opt/marks.h"

typedef struct Tracker {
  Kernel *kernel;
  const Origins *origins;
  MarkTable table;
  MarkUse use;
  bool thorough;
} Tracker;

// ---- Marks by themselves

static Node *either(Builder *b, Node *x, Node *y) { return x && y ? fold_binary(b, OP_OR, x, y) : x ? x : y; }
static Node *or_false(Builder *b, Node *x) { return x ? x : ir_bool(b, false); }

static const Marks *kept(Builder *b, Marks marks) {
  bool any = marks.all || marks.tile;
  for (int axis = 0; axis < MAX_RANK; axis++) any |= marks.room[axis] != NULL;
  return any ? arena_copy(b->kernel->arena, &marks, sizeof marks) : NULL;
}

static const Marks *marks_from_tile(Builder *b, Node *tile) {
  if (ir_is_integer(tile, false)) return NULL;
  return kept(b, tile->type.shape.rank ? (Marks){.tile = tile, .any_in_tile = ir_bool(b, true)} : (Marks){.all = tile});
}

// Either may be NULL.
static const Marks *marks_join(Builder *b, const Marks *x, const Marks *y) {
  if (!x || !y || x == y) return x ? x : y;
  Marks marks = {.all = either(b, x->all, y->all),
                 .tile = either(b, x->tile, y->tile),
                 .any_in_tile = either(b, x->any_in_tile, y->any_in_tile)};
  for (int axis = 0; axis < MAX_RANK; axis++) {
    Node *first = x->room[axis], *second = y->room[axis];
    marks.room[axis] = first && second ? fold_binary(b, OP_MIN, first, second) : first ? first : second;
  }
  return kept(b, marks);
}

const Marks *marks_of_operands(Builder *b, const MarkTable *table, const Node *node, int first, int end) {
  const Marks *marks = NULL;
  for (int i = first; i < end; i++) marks = marks_join(b, marks, marks_of(table, node->operands[i]));
  return marks;
}

Node *marks_as_tile(Builder *b, const Marks *marks, const Shape *shape) {
  Node *tile = marks ? either(b, marks->all, marks->tile) : NULL;
  for (int axis = 0; marks && axis < shape->rank; axis++) {
    if (!marks->room[axis]) continue;
    Node *room = fold_convert(b, fold_clamp(b, marks->room[axis], 0, shape->sides[axis]), DTYPE_I32, false);
    tile = either(b, tile, fold_binary(b, OP_LE, room, ir_iota(b, shape, axis)));
  }
  return ir_broadcast(b, or_false(b, tile), shape);
}

Node *marks_split(Builder *b, const Marks *marks, const Shape *shape, unsigned axis_mask) {
  Node *split = marks->any_in_tile;
  for (int axis = 0; axis < shape->rank; axis++)
    if (axis_mask >> axis & 1 && marks->room[axis])
      split = either(b, split, fold_with(b, OP_LT, marks->room[axis], shape->sides[axis]));
  return or_false(b, split);
}

Node *values_differ(Builder *b, Node *x, Node *y) {
  Node *differ = ir_binary(b, OP_NE, x, y);
  return fold_binary(b, OP_AND, differ, either(b, ir_binary(b, OP_EQ, x, x), ir_binary(b, OP_EQ, y, y)));
}

Node *marks_any(Builder *b, const Marks *marks, const Shape *shape) {
  return marks ? either(b, marks_split(b, marks, shape, ~0U), marks->all) : ir_bool(b, false);
}

// An axis is about to go, or to be stretched: with no room along it, everything is marked.
static void close_axis(Builder *b, Marks *marks, int axis) {
  if (marks->room[axis]) marks->all = either(b, marks->all, fold_with(b, OP_LE, marks->room[axis], 0));
  marks->room[axis] = NULL;
}

static const Marks *with_zero(Builder *b, const Marks *marks, bool zero) {
  if (!marks || marks->zero == zero) return marks;
  Marks copy = *marks;
  copy.zero = zero;
  return kept(b, copy);
}

// ---- Through each kind of node

static const Marks *marks_at(const Tracker *t, const Node *node, int operand) {
  return marks_of(&t->table, node->operands[operand]);
}

static const Marks *of_load(const Tracker *t, Builder *b, const Node *load) {
  const Node *view = load->operands[0];
  const Shape *shape = &load->type.shape;
  Node **starts = access_coordinates(load), *indices[MAX_RANK];
  const Marks *inherited = t->use == MARKS_EXCUSE ? marks_at(t, load, 0) : NULL;
  if (load->at.edges == EDGES_KNOWN && t->use == MARKS_EXCUSE) {
    for (int axis = 0; axis < shape->rank; axis++) indices[axis] = ir_coordinates(b, starts[axis], shape, axis);
    Node *outside = ir_broadcast(b, fold_unary(b, OP_NOT, ir_inside(b, view, indices)), shape);
    return marks_join(b, inherited, marks_from_tile(b, outside));
  }
  if (load->at.edges != EDGES_UNSAID) return inherited;
  Marks marks = {.zero = true};
  for (int axis = 0; axis < shape->rank; axis++) {
    // A tile starts at a multiple of its side, so none straddles the array's first element.
    Node *room = fold_select(b, fold_with(b, OP_LT, starts[axis], 0), fold_integer(b, DTYPE_I64, 0),
                             fold_binary(b, OP_SUB, view_extent(view, axis), starts[axis]));
    if (room->range.low < shape->sides[axis]) marks.room[axis] = room;
  }
  return marks_join(b, inherited, kept(b, marks));
}

static const Marks *zeros_where(Builder *b, Node *tile, Node *any, const Shape *shape) {
  if (ir_is_integer(any, false)) return NULL;
  return kept(b, (Marks){.tile = ir_broadcast(b, tile, shape), .any_in_tile = any, .zero = true});
}

// What a gather fills in, as far as scalars can tell whether there is any. Other indices are errors if they stray.
static const Marks *of_filling(const Tracker *t, Builder *b, const Node *gather) {
  const Shape *shape = &gather->type.shape;
  const Node *view = gather->operands[0];
  const Marks *marks = NULL;
  Node *mask = gather->operands[1];
  if (gather->at.edges == EDGES_MASKED && !is_one_index(b, mask) && is_counted(t->origins, mask))
    marks = zeros_where(b, fold_unary(b, OP_NOT, mask), fold_unary(b, OP_NOT, envelope_of(b, mask).low), shape);
  for (int axis = 0; axis < view_rank(view); axis++) {
    Node *index = access_coordinates(gather)[axis], *extent = view_extent(view, axis);
    if (is_one_index(b, index) || was_read(t->origins, index) || !is_counted(t->origins, index)) continue;
    Envelope envelope = envelope_of(b, index);
    Node *any = either(b, fold_with(b, OP_LT, envelope.low, 0), fold_binary(b, OP_LE, extent, envelope.high));
    marks = marks_join(b, marks, zeros_where(b, ir_outside(b, index, extent), any, shape));
  }
  return with_zero(b, marks, true);
}

static const Marks *of_gather(const Tracker *t, Builder *b, const Node *gather) {
  const Marks *marks = NULL;
  if (t->use == MARKS_EXCUSE || gather->at.edges == EDGES_UNSAID)
    marks = with_zero(b, marks_of_operands(b, &t->table, gather, 0, gather->operand_count), false);
  if (t->use == MARKS_BLAME_LOADS || gather->at.edges == EDGES_MEANT) return marks;
  if (t->use == MARKS_BLAME) return marks_join(b, marks, of_filling(t, b, gather));
  Node *read =
      fold_binary(b, OP_AND, gather->operands[1], ir_inside(b, gather->operands[0], access_coordinates(gather)));
  return marks_join(b, marks, marks_from_tile(b, fold_unary(b, OP_NOT, read)));
}

// Only what is marked whichever side is taken.
static const Marks *common_marks(Builder *b, const Marks *x, const Marks *y) {
  if (!x || !y || x == y) return x == y ? x : NULL;
  Marks marks = {.all = x->all && y->all ? fold_binary(b, OP_AND, x->all, y->all) : NULL};
  for (int axis = 0; axis < MAX_RANK; axis++)
    if (x->room[axis] && y->room[axis]) marks.room[axis] = fold_binary(b, OP_MAX, x->room[axis], y->room[axis]);
  if (x->tile && y->tile) marks.tile = fold_binary(b, OP_AND, x->tile, y->tile), marks.any_in_tile = x->any_in_tile;
  return kept(b, marks);
}

// Takes out of both the scalar parts that they share, and gives those.
static Marks take_shared(Marks *x, Marks *y) {
  Marks shared = {0};
  if (x->all == y->all) shared.all = x->all, x->all = y->all = NULL;
  for (int axis = 0; axis < MAX_RANK; axis++)
    if (x->room[axis] == y->room[axis]) shared.room[axis] = x->room[axis], x->room[axis] = y->room[axis] = NULL;
  return shared;
}

// Each element has the mark of x where `x_counts`, that of y where `y_counts`, and any that the two have in common.
static const Marks *mixed_marks(Builder *b, const Marks *x, Node *x_counts, const Marks *y, Node *y_counts) {
  if (x == y) return x;
  const Shape *shape = &x_counts->type.shape;
  Marks first = x ? *x : (Marks){.zero = true}, second = y ? *y : (Marks){.zero = true};
  Marks marks = take_shared(&first, &second);
  Node *any = either(b, marks_any(b, &first, shape), marks_any(b, &second, shape));
  marks.zero = first.zero && second.zero;
  if (ir_is_integer(any, false)) return kept(b, marks);
  Node *in_x = marks_as_tile(b, &first, shape), *in_y = marks_as_tile(b, &second, shape);
  marks.tile =
      either(b, fold_binary(b, OP_AND, in_x, either(b, x_counts, in_y)), fold_binary(b, OP_AND, in_y, y_counts));
  marks.any_in_tile = any;
  return kept(b, marks);
}

static const Marks *of_joined(const Tracker *t, Builder *b, const Node *node) {
  Node *first = node->operands[1];
  return mixed_marks(b, marks_at(t, node, 2), first, marks_at(t, node, 3), fold_unary(b, OP_NOT, first));
}

// Padding has no say where the other operand settles the result, as in a:inside(...) & (t > 0).
static const Marks *of_logic(const Tracker *t, Builder *b, const Node *node) {
  if (!marks_at(t, node, 0) && !marks_at(t, node, 1)) return NULL;
  Node *open[2];
  for (int i = 0; i < 2; i++)
    open[i] = node->op == OP_AND ? node->operands[i] : fold_unary(b, OP_NOT, node->operands[i]);
  return with_zero(b, mixed_marks(b, marks_at(t, node, 0), open[1], marks_at(t, node, 1), open[0]), false);
}

static const Marks *of_elementwise(const Tracker *t, Builder *b, const Node *node) {
  Op op = node->op;
  if (op == OP_SELECT && t->use != MARKS_EXCUSE) {
    const Marks *of_both = common_marks(b, marks_at(t, node, 1), marks_at(t, node, 2));
    return with_zero(b, marks_join(b, marks_at(t, node, 0), of_both), false);
  }
  if ((op == OP_AND || op == OP_OR) && node->type.dtype == DTYPE_BOOL && t->use != MARKS_EXCUSE)
    return of_logic(t, b, node);
  bool zero = op == OP_MUL || op == OP_CONVERT || op == OP_ABS || op == OP_NEG;
  for (int i = 0; i < node->operand_count; i++) zero &= !marks_at(t, node, i) || marks_at(t, node, i)->zero;
  return with_zero(b, marks_of_operands(b, &t->table, node, 0, node->operand_count), zero);
}

static const Marks *of_broadcast(Builder *b, const Node *node, Marks marks) {
  const Shape *from = &node->operands[0]->type.shape;
  for (int axis = 0; axis < from->rank; axis++)
    if (from->sides[axis] != node->type.shape.sides[axis]) close_axis(b, &marks, axis);
  if (marks.tile) marks.tile = ir_broadcast(b, marks.tile, &node->type.shape);
  return kept(b, marks);
}

static const Marks *of_permute(Builder *b, const Node *node, const Marks *before) {
  Marks marks = *before;
  int axes[MAX_RANK];
  for (int axis = 0; axis < node->type.shape.rank; axis++)
    marks.room[axis] = before->room[axes[axis] = (uint8_t)node->at.axes[axis]];
  if (marks.tile) marks.tile = ir_permute(b, marks.tile, axes);
  return kept(b, marks);
}

static const Marks *of_reshape(Builder *b, const Node *node, Marks before) {
  const Shape *from = &node->operands[0]->type.shape, *to = &node->type.shape;
  for (int axis = 0; axis < from->rank; axis++)
    if (from->sides[axis] == 1) close_axis(b, &before, axis);
  Marks marks = {.all = before.all, .tile = before.tile, .any_in_tile = before.any_in_tile, .zero = before.zero};
  int axes[MAX_RANK];
  if (shape_match_axes(from, to, axes)) {
    for (int axis = 0; axis < to->rank; axis++) marks.room[axis] = axes[axis] < 0 ? NULL : before.room[axes[axis]];
  } else {
    before.all = NULL;
    marks.tile = marks_as_tile(b, &before, from);
    marks.any_in_tile = marks_split(b, &before, from, ~0U);
  }
  if (marks.tile) marks.tile = ir_reshape(b, marks.tile, to);
  return kept(b, marks);
}

// Marks move with their elements. But where one place of a line is picked, it is marked only if the whole line is,
// since the last place of a scan holds the total.
static const Marks *of_taken(Builder *b, const Node *take, const Marks *before) {
  const Shape *from = &take->operands[0]->type.shape, *to = &take->type.shape;
  Marks marks = *before;
  Node *beyond = NULL;
  unsigned picked = 0;
  for (int axis = 0; axis < from->rank; axis++) {
    Node *index = take->operands[1 + axis], *room = marks.room[axis];
    const Node *line = compact(b, index);
    bool aligned = from->rank == to->rank;
    if (aligned && line->op == OP_IOTA && line->at.axis == axis && from->sides[axis] == to->sides[axis]) continue;
    if (!line->type.shape.rank || (aligned && line->type.shape.sides[axis] == 1)) {
      picked |= 1U << axis;
      close_axis(b, &marks, axis);
    } else if (room) {
      marks.room[axis] = NULL;
      marks.any_in_tile = either(b, marks.any_in_tile, fold_with(b, OP_LT, room, from->sides[axis]));
      room = fold_convert(b, fold_clamp(b, room, 0, from->sides[axis]), DTYPE_I32, false);
      beyond = either(b, beyond, fold_binary(b, OP_LE, room, index));
    }
  }
  if (marks.tile) {
    Attributes at = {.axis_mask = (uint8_t)picked};
    Node *lines = ir_combine_with(b, OP_REDUCE, &at, marks_as_tile(b, before, from), OP_AND);
    marks.tile = ir_take(b, ir_broadcast(b, lines, from), take->operands + 1);
  }
  marks.tile = either(b, marks.tile, beyond);
  return kept(b, marks);
}

static const Marks *of_take(const Tracker *t, Builder *b, const Node *take) {
  const Marks *marks = with_zero(b, marks_of_operands(b, &t->table, take, 1, take->operand_count), false);
  if (!marks_at(t, take, 0)) return marks;
  if (t->use != MARKS_EXCUSE) return marks_join(b, marks, of_taken(b, take, marks_at(t, take, 0)));
  Node *tile = marks_as_tile(b, marks_at(t, take, 0), &take->operands[0]->type.shape);
  return marks_join(b, marks, marks_from_tile(b, ir_take(b, tile, take->operands + 1)));
}

// Padding along K is added up with the rest, and marks nothing.
static const Marks *of_product(const Tracker *t, Builder *b, const Node *mma) {
  const Marks *marks = marks_at(t, mma, 2);
  for (int i = 0; i < 2; i++) {
    if (!marks_at(t, mma, i)) continue;
    Marks outer = *marks_at(t, mma, i);
    int k = mma->type.shape.rank - 1 - i;
    outer.room[k] = NULL;
    // A tile of marks does not say which axis they came from. To excuse, a line that is all padding will do.
    if (outer.tile && t->use == MARKS_EXCUSE) {
      Node *lines = ir_combine_with(b, OP_REDUCE, &(Attributes){.axis_mask = (uint8_t)(1 << k)}, outer.tile, OP_AND);
      outer.tile = ir_broadcast(b, lines, &mma->type.shape);
    } else {
      outer.tile = outer.any_in_tile = NULL;
    }
    marks = marks_join(b, marks, kept(b, outer));
  }
  return with_zero(b, marks, false);
}

// A reduction's result is marked if all that went into it was. A scan's is where its operand is.
static const Marks *of_combination(const Tracker *t, Builder *b, const Node *node) {
  const Marks *given = marks_of_operands(b, &t->table, node, 0, node->results.count);
  if (!given || node->at.edges == EDGES_MEANT) return NULL;
  if (node->op == OP_SCAN) return with_zero(b, given, false);
  Marks marks = *given;
  marks.zero &= ir_combiner(node) == OP_ADD;
  if (marks.tile) {
    Node *tile = marks_as_tile(b, given, &node->operands[0]->type.shape);
    marks.tile = ir_combine_with(b, OP_REDUCE, &(Attributes){.axis_mask = node->at.axis_mask}, tile, OP_AND);
  }
  for (int axis = 0; axis < MAX_RANK; axis++)
    if (node->at.axis_mask >> axis & 1) close_axis(b, &marks, axis);
  return kept(b, marks);
}

// A variable is spoilt where padding has changed it. Adding zeros to it does not.
static Node *spoilt(Builder *b, Node *after, Node *marked, Node *before, Node *spoilt_before) {
  return fold_binary(b, OP_AND, marked, either(b, spoilt_before, values_differ(b, after, before)));
}

static const Marks *of_carry(const Tracker *t, Builder *b, const Node *carry) {
  const Marks *marks = marks_at(t, carry, 0);
  Node *after = carry->operands[0], *before = carry->operands[1];
  if (t->use != MARKS_EXCUSE && !t->thorough) return NULL;
  if (t->use == MARKS_EXCUSE || !marks || before == after) return marks;
  Node *spoilt_before = marks_as_tile(b, marks_at(t, carry, 1), &before->type.shape);
  return marks_from_tile(b, spoilt(b, after, marks_as_tile(b, marks, &after->type.shape), before, spoilt_before));
}

static const Marks *of_node(const Tracker *t, Builder *b, const Node *node) {
  const Marks *first = node->operand_count ? marks_at(t, node, 0) : NULL;
  switch (node->op) {
  case OP_LOAD: return of_load(t, b, node);
  case OP_GATHER: return of_gather(t, b, node);
  case OP_VIEW:
  case OP_ATOMIC: return t->use == MARKS_EXCUSE ? marks_of_operands(b, &t->table, node, 0, node->operand_count) : NULL;
  case OP_BROADCAST: return first ? of_broadcast(b, node, *first) : NULL;
  case OP_PERMUTE: return first ? of_permute(b, node, first) : NULL;
  case OP_RESHAPE: return first ? of_reshape(b, node, *first) : NULL;
  case OP_TAKE: return of_take(t, b, node);
  case OP_MMA: return of_product(t, b, node);
  case OP_REDUCE:
  case OP_SCAN: return of_combination(t, b, node);
  case OP_CARRY: return of_carry(t, b, node);
  case OP_JOINED: return of_joined(t, b, node);
  case OP_TEXTURE: return marks_at(t, node, 1);
  case OP_MARK: return with_zero(b, marks_at(t, node, 1), false);
  case OP_ORDERED: {
    Marks marks = marks_at(t, node, 1) ? *marks_at(t, node, 1) : (Marks){0};
    marks.tile = marks.any_in_tile = NULL, marks.zero = false;
    return kept(b, marks);
  }
  default: return op_has(node->op, ELEMENTWISE) ? of_elementwise(t, b, node) : NULL;
  }
}

// ---- Through branches and loops

static void track_region(Tracker *t, Region *region);
static Builder at_end(const Tracker *t, Region *region) {
  return (Builder){t->kernel, region, NULL, region->owner->where};
}

// A new result of the branch. A side that lacks the part gives `otherwise`.
static Node *bring_out(const Tracker *t, Node *branch, Node *first, Node *second, Node *otherwise) {
  if (first == second) return first;
  for (int side = 0; side < 2; side++) {
    Builder arm = at_end(t, branch->regions[side]);
    Node *given = side ? second : first, *other = side ? first : second;
    Node *value = given ? given : ir_broadcast(&arm, otherwise, &other->type.shape);
    PUSH(t->kernel->arena, arm.region->yields, plain(&arm, value));
  }
  Builder b = ir_before(t->kernel, branch);
  const Type *type = &(first ? first : second)->type;
  return ir_result(&b, branch, (Type){.dtype = type->dtype, .shape = type->shape});
}

// A branch of which one side drops the marks is taken to be there for the edges, as in `if last then t = where(...)`.
static void track_branch(Tracker *t, Node *branch) {
  for (int side = 0; side < 2; side++) track_region(t, branch->regions[side]);
  Builder b = ir_before(t->kernel, branch);
  for (int i = 0, count = branch->results.count; i < count; i++) {
    const Node *result = branch->results.items[i];
    const Marks *x = marks_of(&t->table, branch->regions[0]->yields.items[i]);
    const Marks *y = marks_of(&t->table, branch->regions[1]->yields.items[i]);
    if (result->id >= t->table.count || (t->use != MARKS_EXCUSE ? !x || !y : !x && !y)) continue;
    x = x ? x : &(Marks){0}, y = y ? y : &(Marks){0};
    Node *no = ir_bool(&b, false);
    Marks marks = {.all = bring_out(t, branch, x->all, y->all, no),
                   .tile = bring_out(t, branch, x->tile, y->tile, no),
                   .any_in_tile = bring_out(t, branch, x->any_in_tile, y->any_in_tile, no)};
    for (int axis = 0; axis < result->type.shape.rank; axis++)
      marks.room[axis] = bring_out(t, branch, x->room[axis], y->room[axis], fold_integer(&b, DTYPE_I64, MAX_EXTENT));
    t->table.by_id[result->id] = kept(&b, marks);
  }
}

// After the loop, an element of a variable is marked if it was spoilt, or if it met nothing but padding on every trip.
static void track_variables(Tracker *t, Node *loop) {
  Region *body = loop->regions[0];
  Builder before = ir_before(t->kernel, loop), inside = at_end(t, body), after = ir_after(t->kernel, loop);
  int count = loop->results.count;
  Node **spoilt_so_far = NEW(t->kernel->arena, Node *, count), **idle = NEW(t->kernel->arena, Node *, count);
  for (int i = 0; i < count; i++) {
    const Node *variable = body->parameters.items[1 + i];
    if (variable->id >= t->table.count || !loop->results.items[i]->from_padding) continue;
    const Shape *shape = &variable->type.shape;
    spoilt_so_far[i] = ir_add_carried(&before, loop, marks_as_tile(&before, marks_at(t, loop, 1 + i), shape));
    idle[i] =
        ir_add_carried(&before, loop, ir_broadcast(&before, fold_with(&before, OP_NE, loop->operands[0], 0), shape));
    t->table.by_id[variable->id] = marks_from_tile(&before, spoilt_so_far[i]);
  }
  track_region(t, body);
  for (int i = 0; i < count; i++) {
    if (!idle[i]) continue;
    Node *variable = body->parameters.items[1 + i], *next = body->yields.items[1 + i];
    Node *marked = marks_as_tile(&inside, marks_of(&t->table, next), &next->type.shape);
    Node *was_spoilt = ir_yield_carried(&after, loop, spoilt(&inside, next, marked, variable, spoilt_so_far[i]));
    Node *was_idle = ir_yield_carried(&after, loop, fold_binary(&inside, OP_AND, marked, idle[i]));
    t->table.by_id[loop->results.items[i]->id] = marks_from_tile(&after, either(&after, was_spoilt, was_idle));
  }
}

static void track_loop(Tracker *t, Node *loop) {
  if (t->use != MARKS_EXCUSE && t->thorough) {
    track_variables(t, loop);
    return;
  }
  // What was padding as the loop began stays excused.
  for (int i = 0; t->use == MARKS_EXCUSE && i < loop->results.count; i++) {
    int variable = loop->regions[0]->parameters.items[1 + i]->id, result = loop->results.items[i]->id;
    if (variable < t->table.count) t->table.by_id[variable] = t->table.by_id[result] = marks_at(t, loop, 1 + i);
  }
  track_region(t, loop->regions[0]);
}

static void track_region(Tracker *t, Region *region) {
  EACH_NODE (node, region) {
    if (node->id >= t->table.count) continue;
    if (node->op == OP_IF || node->op == OP_FOR) {
      (node->op == OP_IF ? track_branch : track_loop)(t, node);
      continue;
    }
    Builder b = ir_after(t->kernel, node);
    const Marks *marks = t->table.by_id[node->id] = of_node(t, &b, node);
    for (int i = 0; i < node->results.count; i++) t->table.by_id[node->results.items[i]->id] = marks;
  }
}

MarkTable find_marks(Kernel *kernel, const Origins *origins, MarkUse use, bool thorough) {
  Tracker t = {kernel, origins, {NEW(kernel->arena, const Marks *, origins->count), origins->count}, use, thorough};
  track_region(&t, kernel->body);
  return t.table;
}
