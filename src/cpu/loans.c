#include "cpu/access.h"

enum { MOST_GUARDED = 16 }; // loans that outlast a write

// ---- Running

void settle(const Loan *loan, const Thread *thread) {
  Lent *lent = &AT(Lent, loan->slot);
  if (!lent->first) return;
  const Shape *shape = &loan->tile.shape;
  char *tile = thread->frame + loan->tile.offset;
  Copy box;
  box.rank = shape->rank, box.bytes = loan->bytes;
  for (int axis = 0; axis < box.rank; axis++) {
    box.sides[axis] = shape->sides[axis];
    box.to[axis] = loan->tile.strides[axis] * box.bytes;
    box.from[axis] = 0;
  }
  // The padding is a box for each axis that is cut short.
  for (int axis = 0; axis < box.rank; axis++) {
    int64_t inside = lent->axes[axis].side;
    if ((box.sides[axis] -= inside)) copy_box(thread, tile + inside * box.to[axis], (char *)&lent->pad, &box);
    box.sides[axis] = inside;
  }
  for (int axis = 0; axis < box.rank; axis++) box.from[axis] = lent->axes[axis].stride;
  copy_box(thread, tile, lent->first, &box);
  lent->first = NULL;
}

static char *lent_strides(const Source *source, const Lent *lent, int64_t *strides) {
  for (int axis = 0; axis < source->shape.rank; axis++)
    strides[axis] = source->axes[axis] < 0 ? 0 : lent->axes[source->axes[axis]].stride;
  return lent->first;
}

char *source_part(const Source *source, const Thread *thread, const int64_t *sides, int64_t *strides) {
  const Lent *lent = &AT(Lent, source->loan->slot);
  if (!lent->first) return NULL;
  for (int axis = 0; axis < source->shape.rank && !lent->whole; axis++)
    if (source->axes[axis] >= 0 && sides[axis] > lent->axes[source->axes[axis]].side) return NULL;
  return lent_strides(source, lent, strides);
}

char *source_box(const Source *source, const Thread *thread, int64_t *strides) {
  if (source->loan) {
    const Lent *lent = &AT(Lent, source->loan->slot);
    if (lent->first && lent->whole) return lent_strides(source, lent, strides);
    settle(source->loan, thread);
  }
  for (int axis = 0; axis < source->shape.rank; axis++) strides[axis] = source->strides[axis];
  return thread->frame + source->offset;
}

bool find_rows_part(const Shape *shape, const int64_t *sides, const int64_t *strides, int bytes, int columns,
                    RowsPart *part) {
  int axis = shape->rank - 1, across = 1, down = 1, size = 1;
  // Within a row, and then among rows, only the outermost axis may be cut short.
  for (; axis >= 0 && size < columns; across *= (int)sides[axis], size *= shape->sides[axis--])
    if (sides[axis] > 1 && (across < size || strides[axis] != (int64_t)size * bytes)) return false;
  part->rows.pitch = (ptrdiff_t)across * bytes;
  for (size = 1; axis >= 0; down *= (int)sides[axis], size *= shape->sides[axis--]) {
    if (sides[axis] == 1) continue;
    if (size == 1) part->rows.pitch = strides[axis];
    if (down < size || strides[axis] != size * part->rows.pitch) return false;
  }
  part->count = down, part->columns = across;
  return true;
}

bool source_part_rows(const Source *source, const Thread *thread, int columns, RowsPart *part) {
  const Lent *lent = &AT(Lent, source->loan->slot);
  if (!lent->first) return false;
  int64_t sides[MAX_RANK] = {0}, strides[MAX_RANK] = {0};
  for (int axis = 0; axis < source->shape.rank; axis++)
    sides[axis] = source->axes[axis] < 0 ? 1 : lent->axes[source->axes[axis]].side;
  part->rows.first = lent_strides(source, lent, strides);
  return find_rows_part(&source->shape, sides, strides, source->bytes, columns, part);
}

Rows source_rows(const Source *source, const Thread *thread, int columns) {
  if (source->loan) {
    RowsPart part;
    if (AT(Lent, source->loan->slot).whole && source_part_rows(source, thread, columns, &part)) return part.rows;
    settle(source->loan, thread);
  }
  return (Rows){thread->frame + source->offset, (ptrdiff_t)columns * source->bytes};
}

// ---- Planning

Loan *new_loan(StepPlanner *p, const Location *tile) {
  Loan *loan = NEW(p->arena, Loan, 1);
  size_t slot = new_slot(p, sizeof(Lent) + tile->shape.rank * sizeof(struct LentAxis));
  *loan = (Loan){*tile, slot, dtype_bytes(tile->dtype), p->now};
  PUSH(p->arena, p->loans, loan);
  return loan;
}

static bool run_settle(const Step *step, Thread *thread) {
  settle(step->plan, thread);
  return true;
}

Location settled(StepPlanner *p, Location value) {
  if (value.loan) add_step(p, (Step){run_settle, .plan = value.loan}, 0);
  value.loan = NULL;
  return value;
}

// Those of the innermost region need never be settled again.
void settle_all(StepPlanner *p) {
  for (int i = 0; i < p->loans.count; i++)
    if (p->loans.items[i]->last_use > p->now) add_step(p, (Step){run_settle, .plan = p->loans.items[i]}, 0);
  p->loans.count = p->outer_loans;
}

static bool run_settle_overlapping(const Step *step, Thread *thread) {
  const Loan *loan = step->plan;
  const Lent *lent = &AT(Lent, loan->slot);
  const FrameView *view = &AT(FrameView, step->in[0]);
  if (!lent->first || !view->valid) return true;
  int64_t sides[MAX_RANK], strides[MAX_RANK];
  int rank = loan->tile.shape.rank;
  for (int axis = 0; axis < rank; axis++) sides[axis] = lent->axes[axis].side, strides[axis] = lent->axes[axis].stride;
  if (reaches_meet(reach_of(lent->first, rank, sides, strides, loan->bytes),
                   reach_of_view(view, (int)step->in[1], (int)step->in[2])))
    settle(loan, thread);
  return true;
}

void settle_overlapping(StepPlanner *p, size_t view, int rank, int bytes) {
  int kept = p->outer_loans;
  for (int i = kept; i < p->loans.count; i++)
    if (p->loans.items[i]->last_use > p->now) p->loans.items[kept++] = p->loans.items[i];
  p->loans.count = kept;
  if (kept > MOST_GUARDED) {
    settle_all(p);
    return;
  }
  for (int i = 0; i < kept; i++)
    if (p->loans.items[i]->last_use > p->now)
      add_step(p, (Step){run_settle_overlapping, .in = {view, (size_t)rank, (size_t)bytes}, .plan = p->loans.items[i]},
               0);
}

// Axes longer than 1 differ in their strides in the buffer.
Source source_at(const Location *value) {
  Source source = {value->loan, value->offset, value->shape, .bytes = dtype_bytes(value->dtype)};
  for (int axis = 0; axis < value->shape.rank; axis++) {
    source.strides[axis] = value->strides[axis] * source.bytes;
    source.axes[axis] = -1;
    const Location *tile = value->loan && value->shape.sides[axis] > 1 ? &value->loan->tile : NULL;
    for (int i = 0; tile && i < tile->shape.rank; i++)
      if (tile->shape.sides[i] > 1 && tile->strides[i] == value->strides[axis]) source.axes[axis] = (int8_t)i;
  }
  return source;
}
