// Elementwise steps. A tile is taken as rows, along which each operand is either dense or one repeated element.
#include "cpu/chain.h"
#include "cpu/elements.h"

enum { MOST_UNIFORM_BYTES = 512 << 10 };

// ---- Running

typedef struct Definition {
  Op op;
  DType from, to;
  Link link;
} Definition;

// For what has no loop: one element at a time.
static bool run_by_definition(const Step *step, Thread *thread) {
  const Definition *d = step->plan;
  const Link *link = &d->link;
  char *out = thread->frame + step->out;
  for (int row = 0; row < link->rows; row++)
    for (int column = 0; column < link->columns; column++, out += dtype_bytes(d->to)) {
      Scalar in[3] = {0};
      for (int i = 0; i < link->count; i++) {
        const LoopOperand *operand = &link->operands[i];
        in[i] = scalar_read(d->from,
                            thread->frame + operand->offset + row * operand->pitch + column * (operand->step / STRIP));
      }
      scalar_write(d->to, d->op == OP_CONVERT ? scalar_convert(in[0], d->from, d->to) : op_apply(d->op, d->from, in),
                   out);
    }
  return true;
}

static bool run_fill_strip(const Step *step, Thread *thread) {
  thread->loops->fill(thread->frame + step->out, thread->frame + step->in[0], (int)step->in[1], STRIP);
  return true;
}

// ---- Finding a loop

static DType unsigned_of_size(int bytes) {
  return bytes == 1 ? DTYPE_U8 : bytes == 2 ? DTYPE_U16 : bytes == 4 ? DTYPE_U32 : DTYPE_U64;
}

DType without_sign(DType dtype) { return dtype_is_signed(dtype) ? unsigned_of_size(dtype_bytes(dtype)) : dtype; }

static const ElementEntry *find_exactly(const StepPlanner *p, Op op, DType from, DType to) {
  for (const ElementEntry *entry = p->program->loops->elements; entry->loop; entry++)
    if (entry->op == op && entry->from == from && entry->to == to) return entry;
  return NULL;
}

// The table has a signed entry wherever the sign matters and there is an unsigned one.
static const ElementEntry *find_entry(const StepPlanner *p, Op op, DType from, DType to) {
  if (op == OP_SELECT) from = to = unsigned_of_size(dtype_bytes(to));
  const ElementEntry *entry = find_exactly(p, op, from, to);
  if (entry || dtype_is_float(from)) return entry;
  entry = find_exactly(p, op, from, without_sign(to));
  return entry || dtype_is_narrow(from) ? entry : find_exactly(p, op, without_sign(from), without_sign(to));
}

ElementLoop *find_loop(const StepPlanner *p, Op op, DType from, DType to) {
  const ElementEntry *entry = find_entry(p, op, from, to);
  return entry ? entry->loop : NULL;
}

// ---- Planning

// Whether axes first..end-1 go by a single stride, and which.
static bool is_one_axis(const Location *value, int first, int end, int *stride) {
  *stride = 0;
  for (int axis = end - 1, size = 1; axis >= first; size *= value->shape.sides[axis--]) {
    if (size == 1) *stride = value->strides[axis];
    if (value->shape.sides[axis] > 1 && value->strides[axis] != *stride * size) return false;
  }
  return true;
}

// Describes a value as rows that start at axis `split`, if it can be.
static bool as_rows(const Location *value, int split, LoopOperand *operand) {
  int bytes = dtype_bytes(value->dtype), per_row, per_column;
  if (!is_one_axis(value, 0, split, &per_row) || !is_one_axis(value, split, value->shape.rank, &per_column))
    return false;
  *operand = (LoopOperand){value->offset, per_column ? (size_t)bytes * STRIP : 0, per_row * bytes, value->buffer, NULL};
  return per_column <= 1;
}

// Rows must be whole strips, unless there is just one. Among such splits, the one that the most operands fit; then the
// one with the `wanted` columns; and then the last, which asks least of an array's strides.
static int choose_split(const Location *operands, Link *link, int wanted) {
  const Shape *shape = &operands[0].shape;
  int best = 0, most = -1, size = shape_size(shape);
  for (int split = 0, rows = 1, columns = size; !split || columns % STRIP == 0;
       rows *= shape->sides[split], columns /= shape->sides[split++]) {
    int score = columns == wanted;
    for (int i = 0; i < link->count; i++) score += 2 * as_rows(&operands[i], split, &link->operands[i]);
    if (score >= most) {
      most = score;
      best = split;
      link->rows = rows, link->columns = columns;
    }
    if (split == shape->rank) break;
  }
  return best;
}

static Step step_by_definition(StepPlanner *p, const Definition *d, size_t out) {
  const LoopOperand *in = d->link.operands;
  return (Step){run_by_definition, out, {in[0].offset, in[1].offset, in[2].offset}, arena_copy(p->arena, d, sizeof *d)};
}

static Location plan_scalar(StepPlanner *p, const Definition *d, const Location *operands) {
  int code = d->link.entry ? scalar_code(d->link.entry) : CODE_CALL;
  Location out = new_value(p, d->to, &operands[0].shape);
  Step step = step_by_definition(p, d, out.offset);
  out.uniform = true;
  for (int i = 0; i < d->link.count; i++) out.uniform &= operands[i].uniform;
  if (out.uniform)
    PUSH(p->arena, p->program->setup.list, (Instruction){code, .step = step});
  else
    add_instruction(p, code, step);
  return out;
}

// Spreads each row's element over a strip. A number that is the same for all blocks is spread once.
static LoopOperand plan_strips(StepPlanner *p, const Location *value, ptrdiff_t pitch, int rows) {
  size_t bytes = (size_t)dtype_bytes(value->dtype);
  if (!pitch || rows == 1) {
    Step step = {run_fill_strip, new_slot(p, STRIP * bytes), {value->offset, bytes}, NULL};
    if (value->uniform)
      add_setup_step(p, step);
    else
      add_step(p, step, 0);
    return (LoopOperand){.offset = step.out};
  }
  Location column = {value->dtype, {2, {rows, STRIP}}, {(int)((size_t)pitch / bytes)}, .offset = value->offset};
  Location strips = dense_copy(p, &column);
  return (LoopOperand){strips.offset, 0, (ptrdiff_t)(STRIP * bytes), strips.buffer, NULL};
}

// Working in place, above all on what a loop carries, saves cache and the copy at the loop's end.
static Location place_result(StepPlanner *p, DType dtype, const Location *operands, int count) {
  const Location *place = NULL;
  for (const Location *operand = operands; operand < operands + count; operand++)
    if (is_spent(p, operand) && dtype_bytes(operand->dtype) == dtype_bytes(dtype) &&
        (!place || operand->buffer->carried))
      place = operand;
  Location out = place ? dense_at(place, dtype, &place->shape) : new_value(p, dtype, &operands[0].shape);
  out.loan = NULL;
  return out;
}

// Positions and masks that are the same for all blocks are computed once for a thread, while there is room.
static bool is_for_setup(const StepPlanner *p, const Definition *d, const Location *operands) {
  size_t bytes = (size_t)shape_size(&operands->shape) * dtype_bytes(d->to);
  bool suits = d->link.entry && !dtype_is_float(d->from) && p->uniform_bytes + bytes <= MOST_UNIFORM_BYTES;
  for (int i = 0; i < d->link.count; i++)
    suits &= operands[i].uniform && (is_splat(&operands[i]) || is_dense(&operands[i]));
  return suits && shape_size(&operands->shape) > 1;
}

static Location plan_in_setup(StepPlanner *p, Definition *d, const Location *operands) {
  Link *link = &d->link;
  link->rows = 1, link->columns = shape_size(&operands->shape);
  for (int i = 0; i < 3; i++)
    if (i >= link->count)
      link->operands[i] = link->operands[0];
    else if (is_splat(&operands[i]))
      link->operands[i] = plan_strips(p, &operands[i], 0, 1);
    else
      as_rows(&operands[i], 0, &link->operands[i]);
  size_t bytes = (size_t)link->columns * dtype_bytes(d->to);
  p->uniform_bytes += bytes;
  Location out = dense_at(&(Location){.offset = new_slot(p, bytes + STRIP * sizeof(Scalar)), .uniform = true}, d->to,
                          &operands->shape);
  as_rows(&out, 0, &link->out);
  add_setup_step(p, step_of_link(p, link));
  return out;
}

// The operands have one shape, and along no axis do they all repeat.
static Location plan_compact(StepPlanner *p, Op op, DType dtype, Location *operands, int count) {
  Definition d = {op, operands[0].dtype, dtype, {find_entry(p, op, operands[0].dtype, dtype), .count = count}};
  if (is_for_setup(p, &d, operands)) return plan_in_setup(p, &d, operands);
  Link *link = &d.link;
  int wanted = link->entry ? chain_columns(p, operands, count) : 0;
  int split = choose_split(operands, link, wanted), size = link->rows * link->columns;
  bool in_strips = link->entry && link->columns >= STRIP, joins = link->columns == wanted;
  for (int i = 0; i < count && !joins; i++) close_chain_on(p, &operands[i]);
  for (int i = 0; i < count; i++) {
    LoopOperand *operand = &link->operands[i];
    while (!as_rows(&operands[i], split, operand)) operands[i] = dense_copy(p, &operands[i]);
    // One row that serves for all is lent too.
    Location own = operand->pitch ? operands[i] : compact_value(operands[i]);
    if (!in_strips || !operand->step || !is_dense(&own)) own = operands[i] = settled(p, operands[i]);
    Source source = source_at(&own);
    if (source.loan) operand->lent = arena_copy(p->arena, &source, sizeof source);
    if (link->entry && size > 1 && !operand->step) *operand = plan_strips(p, &operands[i], operand->pitch, link->rows);
  }
  for (int i = count; i < 3; i++) link->operands[i] = link->operands[0];
  if (size == 1) return plan_scalar(p, &d, operands);
  Location out = place_result(p, dtype, operands, count);
  as_rows(&out, split, &link->out);
  if (link->entry) {
    add_link(p, link, joins);
  } else {
    add_step(p, step_by_definition(p, &d, out.offset), STEP_COST * size);
    p->tail = 0;
  }
  return out;
}

// What is the same along an axis is computed once.
Location plan_operation(StepPlanner *p, Op op, DType dtype, Location *operands, int count) {
  Shape shape = operands[0].shape;
  for (int axis = 0; axis < shape.rank; axis++) {
    bool repeats = true;
    for (int i = 0; i < count; i++) repeats &= !operands[i].strides[axis];
    for (int i = 0; i < count && repeats; i++) operands[i].shape.sides[axis] = 1;
  }
  return broadcast_value(plan_compact(p, op, dtype, operands, count), &shape);
}

Location plan_conversion(StepPlanner *p, Location value, DType dtype) {
  DType from = value.dtype;
  if (without_sign(from) == without_sign(dtype)) {
    value.dtype = dtype;
    return value;
  }
  // What has no loop may go by way of 32 bits, if that loses nothing which the result would keep.
  if (!find_entry(p, OP_CONVERT, from, dtype)) {
    bool small = dtype_bytes(from) < 4, wraps = dtype_is_integer(from) && dtype_is_integer(dtype);
    // An integer that f32 would round is too large for f16.
    if (without_sign(from) == DTYPE_U32 && (dtype == DTYPE_F16 || dtype == DTYPE_BF16))
      return plan_conversion(p, plan_conversion(p, value, dtype == DTYPE_F16 ? DTYPE_F32 : DTYPE_F64), dtype);
    DType way = dtype_is_float(from) || dtype_is_float(dtype) ? DTYPE_F32 : DTYPE_I32;
    if (small && way == dtype) way = DTYPE_I32;
    if (small || wraps) value = plan_conversion(p, value, way);
    return value.dtype == from ? plan_operation(p, OP_CONVERT, dtype, &value, 1) : plan_conversion(p, value, dtype);
  }
  return plan_operation(p, OP_CONVERT, dtype, &value, 1);
}

// ---- Bytes
//
// The IR widens bytes before any operation. Those that only compare give the same on the bytes themselves, of which a
// vector holds four times as many. So a value that goes to one of those alone may stay narrower than its node.

static bool takes_bytes(const StepPlanner *p, const Node *node) {
  if (node->op == OP_CONVERT) return true;
  bool takes = (op_has(node->op, COMPARES) || node->op == OP_MIN || node->op == OP_MAX) && !p->lanes;
  for (int i = 0; takes && i < node->operand_count; i++) {
    const Node *operand = node->operands[i];
    takes = operand->type.dtype == DTYPE_I32 && operand->range.low >= 0 && operand->range.high <= UINT8_MAX;
  }
  return takes;
}

static bool may_stay_bytes(const StepPlanner *p, const Node *node) {
  const Life *life = &p->lives[node->id];
  return node->type.dtype == DTYPE_I32 && shape_size(&node->type.shape) >= STRIP && life->uses == 1 && life->user &&
         life->user->region == node->region && takes_bytes(p, life->user);
}

// ---- Halves of products
//
// Hashes and random numbers multiply 32-bit words into 64 bits, only to take the halves. Such a product is never made.
// Each half is computed from the words, which likewise need not be widened.

static bool is_word(const Node *node) { return node->range.low >= 0 && node->range.high <= UINT32_MAX; }

static bool is_halved(const StepPlanner *p, const Node *node) {
  return node->op == OP_MUL && node->type.dtype == DTYPE_U64 && is_word(node->operands[0]) &&
         is_word(node->operands[1]) && p->lives[node->id].half_uses == p->lives[node->id].uses &&
         shape_size(&node->type.shape) >= STRIP;
}

static Location plan_half(StepPlanner *p, const Node *node) {
  Location words[2];
  for (int i = 0; i < 2; i++) words[i] = plan_conversion(p, lent_value_of(p, source_of(node)->operands[i]), DTYPE_U32);
  return plan_operation(p, node->op == OP_SHR ? (Op)OP_HIGH_PRODUCT : OP_MUL, DTYPE_U32, words, 2);
}

static bool may_stay_words(const StepPlanner *p, const Node *node) {
  const Life *life = &p->lives[node->id];
  return node->type.dtype == DTYPE_U64 && shape_size(&node->type.shape) >= STRIP && life->uses == 1 && life->user &&
         (life->user->op == OP_CONVERT || is_halved(p, life->user));
}

// ---- Nodes

static Location plan_result(StepPlanner *p, const Node *node) {
  Location operands[3] = {0};
  int count = node->operand_count, first = node->op == OP_SELECT; // the loops take the condition last
  bool in_bytes = false;
  for (int i = 0; i < count; i++) {
    const Node *operand = node->operands[(first + i) % count];
    operands[i] = broadcast_value(lent_value_of(p, operand), p->lanes ? p->lanes : &node->type.shape);
    in_bytes |= operands[i].dtype == DTYPE_U8 && operand->type.dtype == DTYPE_I32;
  }
  for (int i = 0; i < count && in_bytes; i++) operands[i] = plan_conversion(p, operands[i], DTYPE_U8);
  DType dtype = node->type.dtype;
  Location result = operands[0];
  if (node->op == OP_BITCAST)
    result.dtype = dtype;
  else if (node->op != OP_CONVERT)
    result = plan_operation(p, node->op, in_bytes && dtype == DTYPE_I32 ? DTYPE_U8 : dtype, operands, count);
  return result;
}

void plan_elementwise(StepPlanner *p, const Node *node) {
  if (is_halved(p, node)) {
    for (int i = 0; i < 2; i++) {
      Location word = value_of(p, node->operands[i]);
      keep_until(&word, p->lives[node->id].last_use);
    }
    return;
  }
  Location result = is_halved(p, source_of(node)) ? plan_half(p, node) : plan_result(p, node);
  bool stays =
      result.dtype == DTYPE_U8 ? may_stay_bytes(p, node) : result.dtype == DTYPE_U32 && may_stay_words(p, node);
  bind_value(p, node, stays ? result : plan_conversion(p, result, node->type.dtype));
}
