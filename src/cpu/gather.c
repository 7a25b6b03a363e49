// GATHER, SCATTER and TAKE. An element's offset is a sum with a term for each index, and each term is worked out only
// along the axes on which its index varies. Terms that are the same all along a row of the tile are kept apart from the
// rest, so that a row whose elements are neighbours is found cheaply, and moves as a whole. If the rest
// is one index with an element for each of the tile's, its term is worked out as the elements move.
#include <stdlib.h>

#include "cpu/access.h"
#include "cpu/elements.h"

// ---- Offsets

typedef struct Term {
  int size, axis;
  size_t view;    // 0 for a TAKE
  int64_t stride; // of a TAKE
  PadMode mode;
} Term;

static struct ViewAxis axis_of(const Term *term, const Thread *thread) {
  struct ViewAxis along = {MAX_EXTENT, term->stride};
  if (term->view) along = AT(FrameView, term->view).axes[term->axis];
  along.extent = GREATER(along.extent, 0);
  return along;
}

static bool run_term(const Step *step, Thread *thread) {
  const Term *term = step->plan;
  struct ViewAxis along = axis_of(term, thread);
  I64 *out = &AT(I64, step->out);
  const I64 *indices = &AT(I64, step->in[0]);
  if (term->mode != PAD_VALUE && along.extent) {
    for (int i = 0; i < term->size; i++)
      out[i] = (I64)((U64)fold_index(indices[i], along.extent, term->mode) * (U64)along.stride);
  } else if (term->size == 1) {
    *out = (U64)*indices < (U64)along.extent ? (I64)((U64)*indices * (U64)along.stride) : OUTSIDE;
  } else {
    thread->loops->offsets(out, indices, term->size, along.extent, along.stride);
  }
  return true;
}

static bool run_mask_term(const Step *step, Thread *thread) {
  I64 *out = &AT(I64, step->out);
  const BOOL *mask = &AT(BOOL, step->in[0]);
  for (int i = 0, size = ((const Term *)step->plan)->size; i < size; i++) out[i] = OUTSIDE & ((I64)(mask[i] != 0) - 1);
  return true;
}

// The sums of the terms so far: those that are the same along a row, and the others.
typedef struct Offsets {
  Shape shape;
  int last; // the axis of a row
  Location sums[2];
  bool any[2];
  const Term *waiting; // if not NULL, the second sum is still this term's indices
} Offsets;

static Offsets start_offsets(const Shape *shape) {
  Offsets offsets = {*shape, .last = shape->rank - 1};
  while (offsets.last > 0 && shape->sides[offsets.last] == 1) offsets.last--;
  return offsets;
}

static Location plan_term(StepPlanner *p, const Term *term, const Location *in) {
  Location out = new_value(p, DTYPE_I64, &in->shape);
  add_step(p, (Step){in->dtype == DTYPE_BOOL ? run_mask_term : run_term, out.offset, {in->offset}, term}, term->size);
  return out;
}

static void add_to_sum(StepPlanner *p, Offsets *offsets, int which, Location term) {
  Location *sum = &offsets->sums[which];
  if (which && offsets->waiting) *sum = plan_term(p, offsets->waiting, sum), offsets->waiting = NULL;
  *sum = offsets->any[which] ? plan_operation(p, OP_ADD, DTYPE_I64, (Location[]){*sum, term}, 2) : term;
  offsets->any[which] = true;
}

// `index` is a mask, or of integers.
static void add_term(StepPlanner *p, Offsets *offsets, const Node *index, Term term) {
  Location in = dense_value(p, compact_value(lent_value_of(p, index)));
  bool is_mask = in.dtype == DTYPE_BOOL, varies = in.shape.rank && in.shape.sides[offsets->last] > 1;
  if (!is_mask) in = plan_conversion(p, in, DTYPE_I64);
  term.size = shape_size(&in.shape);
  const Term *plan = arena_copy(p->arena, &term, sizeof term);
  bool waits =
      varies && !offsets->any[1] && !is_mask && term.mode == PAD_VALUE && term.size == shape_size(&offsets->shape);
  add_to_sum(p, offsets, varies, waits ? in : broadcast_value(plan_term(p, plan, &in), &offsets->shape));
  if (waits) offsets->waiting = plan;
}

// ---- Moving the elements

enum { SHORT_ROW = 16, ROWS_AHEAD = 4, LINES_AHEAD = 4, FEW_COLUMNS = 8, ROWS_TOGETHER = 64 };
enum { NEAR_BYTES = 16 << 10 }; // of a line that soon lies in the first cache

typedef struct Scattered {
  bool writes;
  size_t view; // 0 for a TAKE, whose tile is at in[0]
  int bytes, rows, columns;
  Series starts;    // an offset for each row
  Series offsets;   // those within a row, with a step from row to row
  const Term *term; // if not NULL, they are its indices instead
  size_t pad;
  int rank;                // of the view
  const TileAccess *store; // that takes the result, if the step does that too
} Scattered;

// How many of the first numbers rise by that step.
INLINE int count_neighbours(const I64 *numbers, int count, I64 step) {
  if (count < 2 || numbers[1] != *numbers + step) return 1;
  int i = 0;
  for (I64 differs = 0; i + STRIP <= count; i += STRIP) {
    for (int j = 0; j < STRIP; j++) differs |= numbers[i + j] ^ (*numbers + (i + j) * step);
    if (differs) break;
  }
  while (i < count && numbers[i] == *numbers + i * step) i++;
  return i;
}

// Between a row of the tile and the elements that its indices name. It reads a strip past their end, if it `foresees`.
INLINE void move_indexed(char *tile, char *line, const I64 *indices, int count, struct ViewAxis along, const char *pad,
                         bool writes, bool foresees, size_t bytes) {
#pragma GCC unroll 4
  for (int j = 0; j < count; j++, tile += bytes) {
    if (foresees) __builtin_prefetch((char *)((uintptr_t)line + (U64)indices[j + STRIP] * (U64)along.stride));
    if (__builtin_expect((U64)indices[j] < (U64)along.extent, 1)) {
      char *element = line + indices[j] * along.stride;
      memcpy(writes ? element : tile, writes ? tile : element, bytes);
    } else if (!writes) {
      memcpy(tile, pad, bytes);
    }
  }
}

INLINE void move_by_indices(const Scattered *s, const Thread *thread, RowsPart part, char *origin, size_t bytes) {
  const struct ViewAxis along = axis_of(s->term, thread);
  const char *pad = thread->frame + s->pad;
  const bool is_far = s->view && thread->streams && along.extent * llabs(along.stride) > NEAR_BYTES;
  for (int row = 0; row < part.count; row++) {
    const I64 start = AT(I64, s->starts.offset + row * s->starts.step);
    const I64 *indices = &AT(I64, s->offsets.offset + row * s->offsets.step);
    char *tile = part.rows.first + row * part.rows.pitch;
    if (start < FAR_OUTSIDE) {
      if (!s->writes) thread->loops->fill(tile, pad, (int)bytes, part.columns);
      continue;
    }
    int count = part.columns, neighbours = 0;
    if (along.stride == (I64)bytes && (U64)*indices < (U64)along.extent)
      neighbours = count_neighbours(indices, (int)LESSER(count, along.extent - *indices), 1);
    if (neighbours * bytes >= SHORT_ROW) {
      char *first = origin + start + *indices * along.stride;
      memcpy(s->writes ? first : tile, s->writes ? tile : first, neighbours * bytes);
      tile += neighbours * bytes, indices += neighbours, count -= neighbours;
    }
    if (s->writes)
      move_indexed(tile, origin + start, indices, count, along, pad, true, false, bytes);
    else if (is_far)
      move_indexed(tile, origin + start, indices, count, along, pad, false, true, bytes);
    else
      move_indexed(tile, origin + start, indices, count, along, pad, false, false, bytes);
  }
}

// A gather whose rows have a few elements, all at the same offsets, goes down the columns.
INLINE void pick_columns(const Scattered *s, const Thread *thread, RowsPart part, const char *origin, size_t bytes) {
  const I64 *starts = &AT(I64, s->starts.offset);
  const char *pad = thread->frame + s->pad;
  for (int first = 0; first < part.count; first += ROWS_TOGETHER)
    for (int j = 0, end = LESSER(first + ROWS_TOGETHER, part.count); j < part.columns; j++) {
      I64 offset = AT(I64, s->offsets.offset + j * sizeof(I64));
      char *to = part.rows.first + j * bytes;
      for (int i = first; i < end; i++)
        memcpy(to + i * part.rows.pitch, starts[i] + offset < FAR_OUTSIDE ? pad : origin + (starts[i] + offset), bytes);
    }
}

INLINE void move_rows(const Scattered *s, const Thread *thread, RowsPart part, char *origin, size_t bytes) {
  if (s->term) {
    move_by_indices(s, thread, part, origin, bytes);
    return;
  }
  if (!s->writes && !s->offsets.step && s->starts.step && part.columns < FEW_COLUMNS) {
    pick_columns(s, thread, part, origin, bytes);
    return;
  }
  const char *pad = thread->frame + s->pad;
  const int rows = part.count, columns = part.columns;
  char *tile = part.rows.first;
  const bool writes = s->writes;
  int neighbours = 0, inside = 0; // none from there on is
  for (int row = 0; row < rows; row++, tile += part.rows.pitch) {
    const I64 start = AT(I64, s->starts.offset + row * s->starts.step);
    const I64 *offsets = &AT(I64, s->offsets.offset + row * s->offsets.step);
    if (!row || s->offsets.step) {
      neighbours = *offsets < FAR_OUTSIDE ? 0 : count_neighbours(offsets, columns, (I64)bytes);
      if (neighbours * bytes < SHORT_ROW) neighbours = 0;
      for (inside = columns; inside && offsets[inside - 1] < FAR_OUTSIDE;) inside--;
    }
    int end = start < FAR_OUTSIDE ? 0 : inside;
    if (end && neighbours) {
      I64 next = AT(I64, s->starts.offset + LESSER(row + ROWS_AHEAD, rows - 1) * s->starts.step) + *offsets;
      for (size_t i = 0; i < LESSER(neighbours * bytes, (size_t)LINES_AHEAD * CACHE_LINE); i += CACHE_LINE)
        __builtin_prefetch((char *)((uintptr_t)origin + (U64)next + i));
      char *first = origin + (start + *offsets);
      memcpy(writes ? first : tile, writes ? tile : first, neighbours * bytes);
    }
    if (writes) {
      for (int j = neighbours; j < end; j++)
        if (offsets[j] >= FAR_OUTSIDE) memcpy(origin + (start + offsets[j]), tile + j * bytes, bytes);
      continue;
    }
#pragma GCC unroll 4
    for (int j = neighbours; j < end; j++)
      memcpy(tile + j * bytes, offsets[j] < FAR_OUTSIDE ? pad : origin + (start + offsets[j]), bytes);
    if (end < columns) thread->loops->fill(tile + end * bytes, pad, (int)bytes, columns - end);
  }
}

// Whether a gather can write there while it reads its view.
static bool can_write(const Scattered *s, const FrameView *view, const RowsPart *part) {
  return !reaches_meet(reach_of_rows(part->rows, part, s->bytes), reach_of_view(view, s->rank, s->bytes));
}

static bool run_scattered(const Step *step, Thread *thread) {
  const Scattered *s = step->plan;
  const FrameView *view = s->view ? &AT(FrameView, s->view) : NULL;
  char *tile = thread->frame + step->out;
  RowsPart part;
  bool valid = !view || view->valid;
  bool stored =
      valid && s->store && store_rows(s->store, thread, s->columns, &part) && (!view || can_write(s, view, &part));
  if (!stored) part = (RowsPart){{tile, (ptrdiff_t)s->columns * s->bytes}, s->rows, s->columns};
  if (valid) {
    WITH_CONSTANT_BYTES(s->bytes, move_rows, s, thread, part, view ? view->origin : thread->frame + step->in[0]);
  } else if (!s->writes) {
    thread->loops->fill(tile, thread->frame + s->pad, s->bytes, s->rows * s->columns);
  }
  if (s->store && !stored) store_box(s->store, thread);
  return true;
}

static bool run_zeros(const Step *step, Thread *thread) {
  memset(thread->frame + step->out, 0, step->in[0]);
  return true;
}

static Location zero_offset(StepPlanner *p, const Shape *shape) {
  Location zero = new_value(p, DTYPE_I64, &(Shape){0});
  add_setup_step(p, (Step){run_zeros, zero.offset, {sizeof(I64)}, NULL});
  return broadcast_value(zero, shape);
}

// `tile` is dense. `source` is where a TAKE's operand is.
static void plan_moving(StepPlanner *p, Offsets *offsets, Scattered s, const Location *tile, size_t source) {
  for (int i = 0; i < 2; i++)
    if (!offsets->any[i]) offsets->sums[i] = zero_offset(p, &offsets->shape);
  int size = shape_size(&offsets->shape);
  s.bytes = dtype_bytes(tile->dtype);
  s.columns = size > 1 ? offsets->shape.sides[offsets->last] : 1;
  Location starts = offsets->sums[0], within = offsets->sums[1], compact = compact_value(within);
  bool shared = offsets->any[1] && shape_size(&compact.shape) == s.columns; // by all rows
  if (!shared && s.columns < SHORT_ROW) {                                   // then all is one row
    if (offsets->any[0]) add_to_sum(p, offsets, 1, starts);
    starts = zero_offset(p, &offsets->shape);
    within = offsets->sums[1];
    s.columns = size;
  }
  s.rows = size / s.columns;
  s.term = offsets->waiting;
  if (size > 1) starts.shape.sides[offsets->last] = 1;
  s.starts = is_splat(&starts) ? (Series){starts.offset, 0} : (Series){dense_value(p, starts).offset, sizeof(I64)};
  s.offsets = (Series){dense_value(p, shared ? compact : within).offset, shared ? 0 : s.columns * sizeof(I64)};
  Scattered *plan = NEW(p->arena, Scattered, 1);
  *plan = s;
  add_step(p, (Step){run_scattered, tile->offset, {source}, plan}, 8 * size);
  p->tail = 0;
  if (!s.writes && size > 1) offer_tail(p, &plan->store, size);
}

void plan_gather_or_scatter(StepPlanner *p, const Node *node) {
  const Node *mask = node->operands[ACCESS_MASK];
  Scattered s = {node->op == OP_SCATTER, .view = value_of(p, access_view(node)).offset,
                 .rank = view_rank(access_view(node))};
  Offsets offsets = start_offsets(&mask->type.shape);
  if (!ir_is_integer(mask, true)) add_term(p, &offsets, mask, (Term){0});
  for (int axis = 0; axis < view_rank(access_view(node)); axis++)
    add_term(p, &offsets, access_coordinates(node)[axis],
             (Term){.axis = axis, .view = s.view, .mode = node->at.pad_mode});
  if (!s.writes) s.pad = value_of(p, node->operands[GATHER_PAD]).offset;
  Location tile = s.writes ? dense_value(p, lent_value_of(p, node->operands[ACCESS_VALUES]))
                           : new_value(p, node->type.dtype, &node->type.shape);
  plan_moving(p, &offsets, s, &tile, 0);
  if (!s.writes) bind_read(p, node, tile);
}

Location plan_take(StepPlanner *p, const Node *node) {
  Location source = value_of(p, node->operands[TAKE_TILE]);
  Offsets offsets = start_offsets(&node->type.shape);
  for (int axis = 0; axis < source.shape.rank; axis++)
    if (source.shape.sides[axis] > 1 && source.strides[axis])
      add_term(p, &offsets, node->operands[TAKE_INDICES + axis],
               (Term){.stride = source.strides[axis] * dtype_bytes(source.dtype)});
  Location tile = new_value(p, node->type.dtype, &node->type.shape);
  plan_moving(p, &offsets, (Scattered){0}, &tile, source.offset);
  return tile;
}
