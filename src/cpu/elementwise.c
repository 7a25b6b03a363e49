// Elementwise steps. A tile is taken as rows, along which each operand is either dense or one repeated element.
#include "cpu/access.h"
#include "cpu/elements.h"

typedef struct LoopOperand {
  DType dtype;
  size_t step;     // bytes from one strip to the next; 0 if it repeats along a row, and has a strip for each
  ptrdiff_t pitch; // in the frame
  Source *lent;    // NULL if it has no loan
} LoopOperand;

typedef struct Elementwise {
  Op op;
  DType dtype; // of the result
  ElementLoop *loop;
  int bytes, rows, columns, count;
  bool prefetches;
  LoopOperand operands[3];
  const TileAccess *store; // that takes the result, if the step does that too
} Elementwise;

// ---- Running

static Reach reach_of_rows(const char *first, ptrdiff_t pitch, const RowsPart *part, size_t bytes) {
  return reach_of(first, 2, (int64_t[]){part->count, part->columns}, (int64_t[]){pitch, (int64_t)bytes}, (int)bytes);
}

static Strips strips_in_frame(const Step *step, const Thread *thread, int i) {
  const Elementwise *e = step->plan;
  if (i >= e->count && e->prefetches)
    return (Strips){thread->ahead[i - 1], (size_t)e->bytes * STRIP, (ptrdiff_t)e->columns * e->bytes};
  return (Strips){thread->frame + step->in[i], e->operands[i].step, e->operands[i].pitch};
}

// Rows that follow one another in every operand are one.
static void run_rows(const Elementwise *e, Rows out, const Strips *strips, int rows, int columns) {
  bool flat = out.pitch == (ptrdiff_t)columns * e->bytes;
  for (int i = 0; i < e->count; i++) flat &= (size_t)strips[i].pitch == strips[i].step / STRIP * (size_t)columns;
  e->loop(out, strips, flat ? 1 : rows, flat ? rows * columns : columns);
}

// Computes only what the store keeps, and straight into its array. A row's last strip overlaps the one before.
static bool run_into_array(const Step *step, Thread *thread) {
  const Elementwise *e = step->plan;
  RowsPart target;
  if (!store_rows(e->store, thread, e->columns, &target) || target.columns < STRIP) return false;
  int rest = target.columns % STRIP;
  Reach written = reach_of_rows(target.rows.first, target.rows.pitch, &target, (size_t)e->bytes);
  Strips strips[3];
  for (int i = 0; i < 3; i++) {
    strips[i] = strips_in_frame(step, thread, i);
    const Source *source = e->operands[i].lent;
    if (!source) continue;
    RowsPart in;
    bool lent =
        source_part_rows(source, thread, e->columns, &in) && in.count >= target.count && in.columns >= target.columns;
    bool in_place = lent && !rest && in.rows.first == target.rows.first && in.rows.pitch == target.rows.pitch &&
                    source->bytes == e->bytes;
    if (in_place ||
        (lent && !reaches_meet(written, reach_of_rows(in.rows.first, in.rows.pitch, &target, (size_t)source->bytes))))
      strips[i].at = in.rows.first, strips[i].pitch = in.rows.pitch;
    else
      settle(source->loan, thread);
  }
  run_rows(e, target.rows, strips, target.count, target.columns - rest);
  if (!rest) return true;
  size_t last = (size_t)target.columns - STRIP;
  for (int i = 0; i < e->count; i++) strips[i].at += strips[i].step / STRIP * last;
  e->loop((Rows){target.rows.first + last * e->bytes, target.rows.pitch}, strips, target.count, STRIP);
  return true;
}

static bool run_loop(const Step *step, Thread *thread) {
  const Elementwise *e = step->plan;
  if (e->store && run_into_array(step, thread)) return true;
  Strips strips[3];
  for (int i = 0; i < 3; i++) {
    strips[i] = strips_in_frame(step, thread, i);
    const Source *source = e->operands[i].lent;
    if (source && e->columns % STRIP) {
      settle(source->loan, thread);
    } else if (source) {
      Rows rows = source_rows(source, thread, e->columns);
      strips[i].at = rows.first, strips[i].pitch = rows.pitch;
    }
  }
  run_rows(e, (Rows){thread->frame + step->out, (ptrdiff_t)e->columns * e->bytes}, strips, e->rows, e->columns);
  if (e->store) store_box(e->store, thread);
  return true;
}

// For what has no loop: one element at a time, by the definition.
static bool run_by_definition(const Step *step, Thread *thread) {
  const Elementwise *e = step->plan;
  DType from = e->operands[0].dtype;
  char *out = thread->frame + step->out;
  for (int row = 0; row < e->rows; row++)
    for (int column = 0; column < e->columns; column++, out += e->bytes) {
      Scalar in[3] = {0};
      for (int i = 0; i < e->count; i++) {
        const LoopOperand *operand = &e->operands[i];
        in[i] =
            scalar_read(from, thread->frame + step->in[i] + row * operand->pitch + column * (operand->step / STRIP));
      }
      scalar_write(e->dtype, e->op == OP_CONVERT ? scalar_convert(in[0], from, e->dtype) : op_apply(e->op, from, in),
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
  *operand = (LoopOperand){value->dtype, per_column ? (size_t)bytes * STRIP : 0, per_row * bytes, NULL};
  return per_column <= 1;
}

// Rows must be whole strips, unless there is just one. Among such splits, the one that the most operands fit, and
// then the last, which asks least of an array's strides.
static int choose_split(const Location *operands, Elementwise *e) {
  const Shape *shape = &operands[0].shape;
  int best = 0, most = -1, size = shape_size(shape);
  for (int split = 0, columns = size; !split || columns % STRIP == 0; columns /= shape->sides[split++]) {
    int fitting = 0;
    for (int i = 0; i < e->count; i++) fitting += as_rows(&operands[i], split, &e->operands[i]);
    if (fitting >= most) {
      most = fitting;
      best = split;
      e->columns = columns;
    }
    if (split == shape->rank) break;
  }
  e->rows = size / e->columns;
  return best;
}

static Location plan_scalar(StepPlanner *p, Step step, const ElementEntry *entry, const Location *operands) {
  const Elementwise *e = step.plan;
  int code = entry ? scalar_code(entry) : CODE_CALL;
  Location out = new_value(p, e->dtype, &operands[0].shape);
  step.run = run_by_definition;
  step.out = out.offset;
  out.uniform = true;
  for (int i = 0; i < e->count; i++) out.uniform &= operands[i].uniform;
  if (out.uniform)
    PUSH(p->arena, p->program->setup.list, (Instruction){code, .step = step});
  else
    add_instruction(p, code, step);
  return out;
}

// Spreads each row's element over a strip, and returns where. A number that is the same for all blocks is spread once.
static size_t plan_strips(StepPlanner *p, const Location *value, LoopOperand *operand, int rows) {
  size_t bytes = (size_t)dtype_bytes(value->dtype);
  if (!operand->pitch || rows == 1) {
    Step step = {run_fill_strip, new_slot(p, STRIP * bytes), {value->offset, bytes}, NULL};
    if (value->uniform)
      add_setup_step(p, step);
    else
      add_step(p, step, 0);
    operand->pitch = 0;
    return step.out;
  }
  Location column = {
      value->dtype, {2, {rows, STRIP}}, {(int)((size_t)operand->pitch / bytes)}, .offset = value->offset};
  operand->pitch = (ptrdiff_t)(STRIP * bytes);
  return dense_copy(p, &column).offset;
}

// The operands have one shape, and along no axis do they all repeat.
static Location plan_compact(StepPlanner *p, Op op, DType dtype, Location *operands, int count) {
  const ElementEntry *entry = find_entry(p, op, operands[0].dtype, dtype);
  Elementwise *e = NEW(p->arena, Elementwise, 1);
  *e = (Elementwise){op,
                     dtype,
                     entry ? entry->loop : NULL,
                     dtype_bytes(dtype),
                     .count = count,
                     .prefetches = entry && entry->prefetches};
  Step step = {entry ? run_loop : run_by_definition, .plan = e};
  int split = choose_split(operands, e), size = e->rows * e->columns;
  bool in_strips = entry && e->columns >= STRIP;
  for (int i = 0; i < count; i++) {
    LoopOperand *operand = &e->operands[i];
    while (!as_rows(&operands[i], split, operand)) operands[i] = dense_copy(p, &operands[i]);
    if (!in_strips || !is_dense(&operands[i])) operands[i] = settled(p, operands[i]);
    if (operands[i].loan) *(operand->lent = NEW(p->arena, Source, 1)) = source_at(&operands[i]);
    bool spread = entry && size > 1 && !operand->step;
    step.in[i] = spread ? plan_strips(p, &operands[i], operand, e->rows) : operands[i].offset;
  }
  for (int i = count; i < 3; i++) step.in[i] = step.in[0];
  if (size == 1) return plan_scalar(p, step, entry, operands);

  // Working in place, above all on what a loop carries, saves cache and the copy at the loop's end.
  const Location *place = NULL;
  for (const Location *operand = operands; operand < operands + count; operand++)
    if (is_spent(p, operand) && dtype_bytes(operand->dtype) == dtype_bytes(dtype) &&
        (!place || operand->buffer->carried))
      place = operand;
  Location out = place ? dense_at(place, dtype, &place->shape) : new_value(p, dtype, &operands[0].shape);
  out.loan = NULL;
  step.out = out.offset;
  add_step(p, step, entry ? size : STEP_COST * size);
  p->tail = 0;
  if (in_strips) offer_tail(p, &e->store, size);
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
    if (without_sign(from) == DTYPE_U32 && (dtype == DTYPE_F16 || dtype == DTYPE_BF16))
      return plan_conversion(p, plan_conversion(p, value, DTYPE_F64), dtype);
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

void plan_elementwise(StepPlanner *p, const Node *node) {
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
  bind_value(p, node, result.dtype == DTYPE_U8 && may_stay_bytes(p, node) ? result : plan_conversion(p, result, dtype));
}
