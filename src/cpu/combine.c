// REDUCE and SCAN. The common ones along the last axes have loops of their own, and so do reductions of columns.
//
// For the rest, the axes to combine are moved to the front of a working copy, which makes it `length` slices of `width`
// elements. A reduction then folds the later half of the slices onto the earlier half until one is left, and a scan
// combines each slice with the one before. Either way the work is elementwise over long runs, and the combining region
// runs as ordinary steps on several lanes at once.
#include "cpu/elements.h"
#include "cpu/loans.h"

enum { MOST_LANES = 8 * STRIP, SHORTEST_SCAN = 8 };
enum { LONGEST_COLUMN = 256 }; // that is summed in order, and not by halves

typedef struct Track {
  int bytes;
  size_t work, a, b, result; // the copy, and its parameters and yield in the region
} Track;

typedef struct Combine {
  int length, width, lanes, count;
  bool scans, reverse;
  RowLoop *rows;
  ColumnLoop *columns;
  Source source; // of either. For `columns`, it is planes of rows
  DType from, to;
  size_t mask;       // if not 0, bools of which the first so many are true; only those of each row count
  ElementLoop *loop; // stands in for the region, if that is one operation
  Steps region;
  Track *tracks;
} Combine;

// ---- Running

static bool is_identity(const Combine *c, const Lent *lent, const char *identity) {
  if (c->from == c->to) return !memcmp(&lent->pad, identity, (size_t)c->source.bytes);
  return scalar_read(c->from, &lent->pad).i == scalar_read(c->to, identity).i;
}

static bool run_rows(const Step *step, Thread *thread) {
  const Combine *c = step->plan;
  const Source *source = &c->source;
  char *out = thread->frame + step->out;
  const char *identity = thread->frame + step->in[0], *mask = thread->frame + c->mask,
             *hidden = c->mask ? memchr(mask, false, (size_t)c->length) : NULL;
  int length = hidden ? (int)(hidden - mask) : c->length;
  RowsPart part;
  if (!c->scans && source->loan && source_part_rows(source, thread, c->length, &part) &&
      LESSER(part.columns, length) >= STRIP) {
    // Padding that is the identity is left out.
    if ((part.count == c->width && part.columns >= length) || is_identity(c, &AT(Lent, source->loan->slot), identity)) {
      int bytes = dtype_bytes(c->to);
      c->rows(out, part.rows, part.count, LESSER(part.columns, length));
      if (part.count < c->width) thread->loops->fill(out + part.count * bytes, identity, bytes, c->width - part.count);
      return true;
    }
  }
  if (source->loan && (length % STRIP || !length)) settle(source->loan, thread);
  c->rows(out, source_rows(source, thread, c->length), c->width, length);
  return true;
}

// Padding that is the identity is left out.
static bool run_columns(const Step *step, Thread *thread) {
  const Combine *c = step->plan;
  const Source *source = &c->source;
  const char *identity = thread->frame + step->in[0];
  const int *all = source->shape.sides, bytes = dtype_bytes(c->to);
  I64 sides[3] = {all[0], all[1], all[2]}, strides[3];
  const Lent *lent = source->loan ? &AT(Lent, source->loan->slot) : NULL;
  for (int axis = 0; lent && lent->first && axis < 3; axis++)
    if (source->axes[axis] >= 0) sides[axis] = lent->axes[source->axes[axis]].side;
  char *first = lent ? source_part(source, thread, sides, strides) : NULL;
  if (!first || sides[2] < STRIP || strides[2] != source->bytes || !(lent->whole || is_identity(c, lent, identity))) {
    if (lent) settle(source->loan, thread);
    first = source_box(source, thread, strides);
    for (int axis = 0; axis < 3; axis++) sides[axis] = all[axis];
  }
  char *out = thread->frame + step->out;
  for (int plane = 0; plane < all[0]; plane++, out += all[2] * bytes) {
    int columns = plane < sides[0] ? (int)sides[2] : 0;
    if (columns) c->columns(out, (Rows){first + plane * strides[0], strides[1]}, (int)sides[1], columns);
    if (columns < all[2]) thread->loops->fill(out + columns * bytes, identity, bytes, all[2] - columns);
  }
  return true;
}

// Combines `count` elements from a with as many from b, into `out`, which is one of the two.
static void combine_runs(const Combine *c, Thread *thread, int out, int a, int b, int count) {
  char *frame = thread->frame;
  if (c->loop) {
    size_t bytes = c->tracks->bytes, rest = count % STRIP, whole = count - rest;
    char *work = frame + c->tracks->work;
    Strips first = {work + a * bytes, STRIP * bytes, 0}, second = {work + b * bytes, STRIP * bytes, 0};
    c->loop(&(Strips){.at = work + out * bytes}, &first, &second, &first, &(Span){1, .columns = (int)whole});
    if (!rest) return;
    _Alignas(64) char last[STRIP * sizeof(Scalar)];
    first.at += whole * bytes;
    second.at += whole * bytes;
    c->loop(&(Strips){.at = last}, &first, &second, &first, &(Span){1, .columns = STRIP});
    memcpy(work + (out + whole) * bytes, last, rest * bytes);
    return;
  }
  for (int done = 0; done < count; done += c->lanes) {
    size_t lanes = LESSER(c->lanes, count - done);
    for (const Track *t = c->tracks; t < c->tracks + c->count; t++) {
      memcpy(frame + t->a, frame + t->work + (a + done) * t->bytes, lanes * t->bytes);
      memcpy(frame + t->b, frame + t->work + (b + done) * t->bytes, lanes * t->bytes);
    }
    run_steps(&c->region, thread);
    for (const Track *t = c->tracks; t < c->tracks + c->count; t++)
      memcpy(frame + t->work + (out + done) * t->bytes, frame + t->result, lanes * t->bytes);
  }
}

static bool run_reduce(const Step *step, Thread *thread) {
  const Combine *c = step->plan;
  for (int left = c->length; left > 1; left -= left / 2)
    combine_runs(c, thread, 0, 0, (left - left / 2) * c->width, left / 2 * c->width);
  return true;
}

static bool run_scan(const Step *step, Thread *thread) {
  const Combine *c = step->plan;
  int stride = c->reverse ? -c->width : c->width, previous = c->reverse ? (c->length - 1) * c->width : 0;
  for (int i = 1; i < c->length; i++, previous += stride)
    combine_runs(c, thread, previous + stride, previous, previous + stride, c->width);
  return true;
}

// For slices too narrow to fill a vector: each takes in the one 1, 2, 4, ... before it. The far end goes first, while
// what it needs is unchanged.
static bool run_doubling_scan(const Step *step, Thread *thread) {
  const Combine *c = step->plan;
  int size = c->length * c->width;
  for (int distance = c->width; distance < size; distance *= 2)
    for (int done = 0, count; (count = LESSER(c->lanes, size - distance - done)) > 0; done += count) {
      int at = c->reverse ? done : size - done - count;
      combine_runs(c, thread, at, c->reverse ? at + distance : at - distance, at, count);
    }
  return true;
}

static RowEntry find_entry(const StepPlanner *p, const Node *node, DType from, bool squares) {
  Op combiner = ir_combiner(node);
  DType to = node->operands[0]->type.dtype;
  if (combiner == OP_ADD) from = without_sign(from), to = without_sign(to);
  const RowEntry *entry = p->program->loops->rows;
  while (entry->loop && (entry->op != node->op || entry->combiner != combiner || entry->from != from ||
                         entry->to != to || entry->squares != squares))
    entry++;
  return *entry;
}

// Whether it reduces the columns of long rows, of which there may be several planes. Gives those three axes, or -1.
static bool reduces_columns(const Node *node, int *axes) {
  const Shape *shape = &node->operands[0]->type.shape;
  int place = 3;
  axes[0] = -1;
  for (int axis = shape->rank; node->op == OP_REDUCE && !node->at.reverse && axis-- > 0;) {
    if (shape->sides[axis] == 1) continue;
    if (!place || (node->at.axis_mask >> axis & 1) != (place == 2)) return false;
    axes[--place] = axis;
  }
  return place < 2 && shape->sides[axes[2]] >= STRIP && shape->sides[axes[1]] <= LONGEST_COLUMN;
}

// ---- What a reduction does on its way

static const Node *without_shaping(const Node *node) {
  while (node->op == OP_BROADCAST || node->op == OP_RESHAPE) node = source_of(node);
  return node;
}

// Whether it compares a count along one axis with one number, and so is true only at the start of that axis.
static bool is_leading(const Node *mask) {
  mask = without_shaping(mask);
  if ((mask->op != OP_LE && mask->op != OP_LT) || without_shaping(mask->operands[1])->type.shape.rank) return false;
  const Node *count = without_shaping(mask->operands[0]);
  if (count->op == OP_ADD && ir_is_integer(count->operands[1], 1)) count = without_shaping(count->operands[0]);
  if (count->op != OP_IOTA) return false;
  int side = count->type.shape.sides[count->at.axis];
  return shape_size(&count->type.shape) == side && shape_size(&mask->type.shape) == side;
}

// Whether it sets the end of each row, along that axis, to the reduction's identity.
static bool hides_ends(const Node *select, const Node *identity, int axis) {
  const Node *mask = select->operands[0], *other = ir_as_constant(select->operands[2]);
  if (!other || identity->op != OP_CONSTANT || other->at.constant.i != identity->at.constant.i || !is_leading(mask))
    return false;
  if (mask->op == OP_BROADCAST) mask = source_of(mask);
  int side = select->type.shape.sides[axis];
  return mask->type.shape.rank == select->type.shape.rank && mask->type.shape.sides[axis] == side &&
         shape_size(&mask->type.shape) == side && shape_size(&without_shaping(mask)->type.shape) == side;
}

static const Node *sole_user(const StepPlanner *p, const Node *node) {
  const Life *life = &p->lives[node->id];
  return life->uses == 1 && life->user && life->user->region == node->region ? life->user : NULL;
}

// The reduction of long rows that alone uses the node, or NULL. A selection must hide just the ends of the rows.
static const Node *reduction_of(const StepPlanner *p, const Node *node) {
  const Node *user = sole_user(p, node);
  const Shape *shape = &node->type.shape;
  int last = shape->rank - 1;
  while (last > 0 && shape->sides[last] == 1) last--;
  if (!user || user->op != OP_REDUCE || user->at.reverse || user->results.count != 1 || last < 0 ||
      shape->sides[last] < STRIP)
    return NULL;
  for (int axis = 0; axis <= last; axis++)
    if (shape->sides[axis] > 1 && (user->at.axis_mask >> axis & 1) != (axis == last)) return NULL;
  return node->op != OP_SELECT || hides_ends(node, user->operands[1], last) ? user : NULL;
}

bool leave_to_reduction(StepPlanner *p, const Node *node) {
  bool squares = node->op == OP_MUL && node->operands[0] == node->operands[1], masks = node->op == OP_SELECT;
  const Node *user = sole_user(p, node), *operand = node->operands[masks];
  if (!user || !(squares || masks || node->op == OP_CONVERT)) return false;
  const Node *reduction = reduction_of(p, squares && user->op == OP_SELECT ? user : node);
  if (node->op == OP_CONVERT && node == user->operands[0] && reduces_columns(user, (int[3]){0})) reduction = user;
  Location tile = lent_value_of(p, operand);
  if (!reduction || !find_entry(p, reduction, tile.dtype, squares).loop) return false;
  Life *life = &p->lives[node->id];
  if (masks) keep_until(&p->values[node->operands[0]->id], life->last_use);
  life->masks_rows = masks, life->squares_rows = squares || p->lives[operand->id].squares_rows;
  bind_value(p, node, tile);
  return true;
}

// ---- Planning

static void plan_combining_region(StepPlanner *p, const Node *node, Combine *c, int useful) {
  const Region *region = node->regions[0];
  c->lanes = GREATER(1, LESSER(useful, MOST_LANES));
  Shape lanes = {1, {c->lanes}};
  for (int i = 0; i < 2 * c->count; i++) {
    const Node *parameter = region->parameters.items[i];
    Location value = new_value(p, parameter->type.dtype, &lanes);
    bind_value(p, parameter, value);
    *(i < c->count ? &c->tracks[i].a : &c->tracks[i - c->count].b) = value.offset;
  }
  Steps *outer = p->steps;
  p->landing = 0;
  p->steps = &c->region;
  p->lanes = &lanes;
  plan_region(p, region);
  for (int i = 0; i < c->count; i++)
    c->tracks[i].result = dense_value(p, broadcast_value(value_of(p, region->yields.items[i]), &lanes)).offset;
  add_instruction(p, CODE_END, (Step){0});
  p->lanes = NULL;
  p->steps = outer;
  p->landing = outer->list.count;
}

static void plan_rows(StepPlanner *p, const Node *node, Combine *c) {
  Location in = lent_value_of(p, node->operands[0]);
  int8_t order[MAX_RANK], inverse[MAX_RANK]; // which bring a scan's axis to the end, and back
  int last = in.shape.rank - 1;
  move_axis_last(last + 1, node->op == OP_SCAN ? (uint8_t)node->at.axis : last, order, inverse);
  in = permute_value(&in, order);
  if (!is_dense(&in) || c->length < STRIP) in = dense_value(p, in);
  c->source = source_at(&in);
  c->from = in.dtype, c->to = node->operands[0]->type.dtype;
  if (p->lives[node->operands[0]->id].masks_rows) c->mask = value_of(p, node->operands[0]->operands[0]).offset;
  Location out = new_value(p, c->to, node->op == OP_SCAN ? &in.shape : &node->results.items[0]->type.shape);
  size_t identity = value_of(p, node->operands[1]).offset;
  add_step(p, (Step){run_rows, out.offset, {identity}, c}, c->length * c->width);
  bind_value(p, node->results.items[0], dense_value(p, permute_value(&out, inverse)));
}

static bool plan_columns(StepPlanner *p, const Node *node, Combine *c) {
  Location in = lent_value_of(p, node->operands[0]);
  int axes[3];
  if (!reduces_columns(node, axes) || !(c->columns = find_entry(p, node, in.dtype, false).columns)) return false;
  if (!is_dense(&in)) in = dense_copy(p, &in);
  Location planes = in;
  planes.shape.rank = 3;
  for (int i = 0; i < 3; i++) {
    planes.shape.sides[i] = axes[i] < 0 ? 1 : in.shape.sides[axes[i]];
    planes.strides[i] = axes[i] < 0 ? 0 : in.strides[axes[i]];
  }
  c->source = source_at(&planes);
  c->from = in.dtype, c->to = node->operands[0]->type.dtype;
  Location out = new_value(p, c->to, &node->results.items[0]->type.shape);
  add_step(p, (Step){run_columns, out.offset, {value_of(p, node->operands[1]).offset}, c}, c->length * c->width);
  bind_value(p, node->results.items[0], out);
  return true;
}

void plan_combine(StepPlanner *p, const Node *node) {
  const Shape *shape = &node->operands[0]->type.shape;
  bool scan = node->op == OP_SCAN, trailing = true;
  unsigned mask = scan ? 1u << node->at.axis : node->at.axis_mask;
  Combine *c = NEW(p->arena, Combine, 1);
  *c = (Combine){.length = 1, .width = 1, .count = node->results.count, .scans = scan, .reverse = node->at.reverse};
  int8_t order[MAX_RANK], inverse[MAX_RANK];
  for (int axis = 0, front = 0, back = __builtin_popcount(mask); axis < shape->rank; axis++) {
    bool combined = mask >> axis & 1;
    if (!combined && c->length > 1 && shape->sides[axis] > 1) trailing = false;
    *(combined ? &c->length : &c->width) *= shape->sides[axis];
    inverse[axis] = (int8_t)(combined ? front++ : back++);
    order[inverse[axis]] = (int8_t)axis;
  }
  if (plan_columns(p, node, c)) return;
  int size = c->length * c->width;
  Op combiner = ir_combiner(node);
  DType dtype = node->operands[0]->type.dtype;

  // Many short rows are quicker to combine side by side, unless they can be halved where they are. A few lines that
  // lie side by side are quicker to scan as rows.
  bool short_rows = c->width >= STRIP && (scan ? c->length < (trailing ? SHORTEST_SCAN : STRIP / 2)
                                               : c->length < STRIP / 2 && !is_power_of_two(c->length));
  if (!c->reverse && c->length > 1 && !short_rows && (trailing || (scan && c->width < STRIP)))
    c->rows =
        find_entry(p, node, lent_value_of(p, node->operands[0]).dtype, p->lives[node->operands[0]->id].squares_rows)
            .loop;
  if (c->rows) {
    plan_rows(p, node, c);
    return;
  }

  c->tracks = NEW(p->arena, Track, c->count);
  Location *work = NEW(p->arena, Location, c->count);
  for (int i = 0; i < c->count; i++) {
    Location tile = lent_value_of(p, node->operands[i]), moved = permute_value(&tile, order);
    work[i] = is_spent(p, &moved) ? settled(p, moved) : dense_copy(p, &moved);
    keep_until(&work[i], p->lives[node->id].finish);
    c->tracks[i] = (Track){dtype_bytes(tile.dtype), .work = work[i].offset};
  }
  bool doubling = scan && c->width < STRIP / 2;
  if (size > 1 && combiner != OP_COUNT && !doubling) c->loop = find_loop(p, combiner, dtype, dtype);
  if (!c->loop) plan_combining_region(p, node, c, doubling ? size : scan ? c->width : size / 2);
  add_step(p,
           (Step){doubling ? run_doubling_scan
                  : scan   ? run_scan
                           : run_reduce,
                  .plan = c},
           size + (c->loop ? 0 : size / c->lanes * c->region.cost));
  p->now = p->lives[node->id].finish;
  for (int i = 0; i < c->count; i++) {
    const Node *result = node->results.items[i];
    bind_value(p, result,
               scan ? dense_value(p, permute_value(&work[i], inverse))
                    : dense_at(&work[i], work[i].dtype, &result->type.shape));
  }
}
