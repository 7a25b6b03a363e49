// `mma`, by the loops of the instruction set in use.
//
// Operands are read where they lie, and the zeros that pad them are left out. The first rows to use a panel of b copy
// it into memory that stays in the cache, and the others have the processor fetch the next panel.
#include "cpu/access.h"
#include "cpu/elements.h"

enum {
  PANEL_DEPTH = 256,     // along k
  STREAMS = 16,          // rows of b that a processor follows side by side
  LEAST_PART = 32 << 10, // bytes of b that are worth a pass over the result
  MOST_DOTS = 16,        // along the shorter side of a result that is taken as dot products
};

typedef struct MmaPlan {
  const MatrixLoops *loops;
  DType dtype;
  int batch, m, n, k, bytes;
  Source a, b;
  ptrdiff_t acc_pitch;
  size_t panel, copy;      // scratch memory for a part of b, and for all of a
  const TileAccess *store; // that takes the result, if the step does that too
} MmaPlan;

typedef struct Matrix {
  char *first;
  int64_t down, across; // strides in bytes
  int rows, columns;    // beyond which there are only zeros
  bool lent;
} Matrix;

static Matrix matrix_of(const Source *source, const Thread *thread) {
  int64_t strides[2], sides[2] = {source->shape.sides[0], source->shape.sides[1]};
  const Lent *lent = source->loan ? &AT(Lent, source->loan->slot) : NULL;
  bool padded = lent && lent->first && !lent->whole && !lent->pad;
  for (int axis = 0; axis < 2 && padded; axis++)
    if (source->axes[axis] >= 0) sides[axis] = lent->axes[source->axes[axis]].side;
  char *first = padded ? source_part(source, thread, sides, strides) : source_box(source, thread, strides);
  // The stride along a side of 1 is whatever suits.
  return (Matrix){first,
                  sides[0] > 1 ? strides[0] : source->bytes,
                  sides[1] > 1 ? strides[1] : source->bytes,
                  (int)sides[0],
                  (int)sides[1],
                  lent && lent->first};
}

static Matrix with_padding(const Source *source, const Thread *thread) {
  if (source->loan) settle(source->loan, thread);
  return matrix_of(source, thread);
}

static Matrix part_of(Matrix x, int row, int column, int rows, int columns) {
  return (Matrix){x.first + row * x.down + column * x.across, x.down, x.across, rows, columns, x.lent};
}

static Matrix transposed(Matrix x) { return (Matrix){x.first, x.across, x.down, x.columns, x.rows, x.lent}; }

static Rows pack(const MmaPlan *x, const Thread *thread, size_t offset, Matrix from, int columns) {
  Rows to = {thread->frame + offset, (ptrdiff_t)columns * x->bytes};
  thread->loops->copy(to.first, from.first, &(CopyAxis){from.rows, to.pitch, from.down},
                      &(CopyAxis){from.columns, x->bytes, from.across}, x->bytes, false);
  return to;
}

static Foresight foresight_of(const MmaPlan *x, Matrix panel, int m) {
  int chances = GREATER(m / PATCH_ROWS - 1, 1) * ((panel.rows - 1) / PATCH_STEPS + 1);
  if (panel.across != x->bytes) panel = transposed(panel);
  if (!panel.lent || panel.across != x->bytes) return (Foresight){0};
  int before = (int)((uintptr_t)panel.first % CACHE_LINE), bytes = before + panel.columns * x->bytes;
  return (Foresight){(uintptr_t)panel.first - before, (uintptr_t)panel.down, panel.rows, bytes,
                     .pace = panel.rows * ((bytes - 1) / CACHE_LINE + 1) / chances + 1};
}

static Rows from_column(const MmaPlan *x, Rows rows, int column) {
  return (Rows){rows.first + column * x->bytes, rows.pitch};
}

// The size of even parts of a count, with at most `most` in each.
static int even_part(int count, int most) { return (count - 1) / ((count - 1) / most + 1) + 1; }

// Where a result goes, and where its sums wait in between.
typedef struct Targets {
  Rows out, sums, acc;
} Targets;

// The part of a product from column j and step k on.
static Product part_from(const MmaPlan *x, const Targets *to, const Product *whole, Matrix b, int j, int k) {
  return (Product){from_column(x, k + b.rows < whole->k ? to->sums : to->out, j),
                   from_column(x, k ? to->sums : to->acc, j),
                   from_column(x, whole->a, k),
                   {b.first, b.down},
                   whole->m,
                   b.columns,
                   .k = b.rows};
}

// Few rows do little with each part of b, so they take it in the order of its memory.
static void by_panels(const MmaPlan *x, const Thread *thread, const Targets *to, const Product *p, Matrix b) {
  bool in_rows = b.across == x->bytes, keeps = p->m >= 2 * PATCH_ROWS,
       streams = b.lent && thread->streams && p->m > 2; // fewer rows never pause
  int lanes = x->loops->lanes, depth = PANEL_DEPTH;
  int width = in_rows && !keeps ? p->n : lanes * even_part((p->n - 1) / lanes + 1, x->loops->panel / lanes);
  if (in_rows && p->m <= 4 * PATCH_ROWS)
    depth = GREATER(LEAST_PART / (p->n * x->bytes), p->m > PATCH_ROWS ? 4 * STREAMS : p->m > 2 ? STREAMS : STREAMS / 2);
  depth = even_part(p->k, keeps ? LESSER(depth, PANEL_DEPTH) : depth);
  for (int k = 0; k < p->k; k += depth)
    for (int j = 0; j < p->n; j += width) {
      Matrix panel = part_of(b, k, j, LESSER(depth, p->k - k), LESSER(width, p->n - j)), next = panel;
      // After the last comes, most likely, the first of the next tile along k.
      U64 onward = j + width < p->n ? (U64)(width * b.across) : (U64)(panel.rows * b.down - j * b.across);
      next.first = (char *)((uintptr_t)panel.first + onward);
      next.columns = LESSER(width, p->n);
      Product part = part_from(x, to, p, panel, j, k);
      if (keeps || !in_rows) part.panel = thread->frame + x->panel;
      if (!in_rows) {
        // A panel that ends within a vector has zeros there, which are quick to multiply.
        int columns = (panel.columns + lanes - 1) / lanes * lanes;
        if (columns > panel.columns) memset(part.panel, 0, (size_t)panel.rows * columns * x->bytes);
        part.b = pack(x, thread, x->panel, panel, columns);
      }
      if (in_rows && p->m <= 4 * PATCH_ROWS)
        part.lead = !streams ? 0 : keeps ? onward : (uintptr_t)b.down * LESSER(depth, 2 * STREAMS);
      else
        part.next = foresight_of(x, next, p->m);
      x->loops->by_rows(&part);
    }
}

static void multiply(const MmaPlan *x, const Thread *thread, Targets to, Matrix a, Matrix b) {
  Product p = {to.out, to.acc, {a.first, a.down}, {b.first, b.down}, a.rows, b.columns, .k = a.columns};
  if (a.across != x->bytes) p.a = pack(x, thread, x->copy, a, a.columns);
  int lanes = x->loops->lanes, thin = LESSER(p.m, p.n);
  bool few_columns = 2 * p.n <= lanes && p.n * p.k <= x->loops->panel * PANEL_DEPTH && p.m > p.n;
  if (x->loops->by_dots && thin <= MOST_DOTS && 3 * p.k >= GREATER(thin, 6) * lanes &&
      (b.down == x->bytes || few_columns)) {
    p.b = b.down == x->bytes ? (Rows){b.first, b.across} : pack(x, thread, x->panel, transposed(b), p.k);
    p.lead = thread->streams && thin > 1; // one row never pauses
    x->loops->by_dots(&p);
  } else {
    by_panels(x, thread, &to, &p, b);
  }
}

static bool is_finite(const MmaPlan *x, const char *first, int count, ptrdiff_t step) {
  if (!dtype_is_float(x->dtype)) return true;
  // One more than an exponent of all ones carries into the sign.
  typedef U64 Words __attribute__((vector_size(2 * sizeof(U64))));
  bool single = x->dtype == DTYPE_F32;
  const U64 exponents = single ? 0x7f8000007f800000 : 0x7ff0000000000000, ones = exponents & ~(exponents << 1);
  Words carries = {0}, words;
  for (int each = single ? 4 : 2; step == x->bytes && count >= each; count -= each, first += sizeof words) {
    memcpy(&words, first, sizeof words);
    carries |= (words & exponents) + ones;
  }
  bool finite = !((carries[0] | carries[1]) & (exponents + ones));
  for (; count; count--, first += step)
    finite &= single ? isfinite(*(const F32 *)first) : isfinite(*(const F64 *)first);
  return finite;
}

// Whether all of it is, from that column on.
static bool is_finite_from(const MmaPlan *x, Matrix a, int column) {
  bool finite = true;
  for (int i = 0; i < a.rows && finite; i++)
    finite = is_finite(x, a.first + i * a.down + column * a.across, a.columns - column, a.across);
  return finite;
}

// Zeros times an infinity are no zeros. An operand that has one shows it in the result's first row or column.
static bool padding_is_idle(const MmaPlan *x, Rows out, int m, int n) {
  return (m == x->m || is_finite(x, out.first, n, x->bytes)) && (n == x->n || is_finite(x, out.first, m, out.pitch));
}

static Rows rows_at(const MmaPlan *x, Rows rows, int row, int column) {
  return from_column(x, (Rows){rows.first + row * rows.pitch, rows.pitch}, column);
}

static bool is_apart(const MmaPlan *x, Matrix operand, const RowsPart *part) {
  I64 sides[] = {operand.rows, operand.columns, part->count, part->columns};
  I64 strides[] = {operand.down, operand.across, part->rows.pitch, x->bytes};
  return !reaches_meet(reach_of(operand.first, 2, sides, strides, x->bytes),
                       reach_of(part->rows.first, 2, sides + 2, strides + 2, x->bytes));
}

static bool run_mma(const Step *step, Thread *thread) {
  const MmaPlan *x = step->plan;
  Rows out = {thread->frame + step->out, (ptrdiff_t)x->n * x->bytes}, acc = {thread->frame + step->in[2], x->acc_pitch};
  Matrix a = matrix_of(&x->a, thread), b = matrix_of(&x->b, thread);
  if (a.columns > b.rows && b.columns >= x->loops->lanes && is_finite_from(x, a, b.rows)) a.columns = b.rows;
  if (a.columns != b.rows) {
    if (a.columns < x->k) a = part_of(with_padding(&x->a, thread), 0, 0, a.rows, x->k);
    if (b.rows < x->k) b = part_of(with_padding(&x->b, thread), 0, 0, x->k, b.columns);
  }
  int m = a.rows, n = b.columns;
  RowsPart part;
  if (x->store && store_rows(x->store, thread, x->n, &part) && part.count <= m && part.columns <= n &&
      is_apart(x, a, &part) && is_apart(x, b, &part)) {
    a.rows = part.count, b.columns = part.columns;
    multiply(x, thread, (Targets){part.rows, out, acc}, a, b);
    return true;
  }
  if ((m < x->m || n < x->n) && out.first != acc.first) {
    thread->loops->copy(out.first, acc.first, &(CopyAxis){x->m, out.pitch, acc.pitch},
                        &(CopyAxis){x->n, x->bytes, x->bytes}, x->bytes, false);
    acc = out;
  }
  multiply(x, thread, (Targets){out, out, acc}, a, b);
  if (!padding_is_idle(x, out, m, n)) {
    a = with_padding(&x->a, thread), b = with_padding(&x->b, thread);
    Rows below = rows_at(x, out, m, 0), beside = rows_at(x, out, 0, n);
    if (m < x->m) multiply(x, thread, (Targets){below, below, below}, part_of(a, m, 0, x->m - m, x->k), b);
    if (n < x->n)
      multiply(x, thread, (Targets){beside, beside, beside}, part_of(a, 0, 0, m, x->k),
               part_of(b, 0, n, x->k, x->n - n));
  }
  if (x->store) store_box(x->store, thread);
  return true;
}

// Gives the first matrix, and the stride to the next. Rows are dense, and so is a column that is all there is.
static Rows batch_of(const Source *source, const Thread *thread, I64 *stride, Reach *reach) {
  I64 strides[3], sides[3] = {source->shape.sides[0], source->shape.sides[1], source->shape.sides[2]};
  char *first = source_box(source, thread, strides);
  int last = sides[2] > 1 ? 2 : 1;
  if (sides[last] > 1 && strides[last] != source->bytes) {
    settle(source->loan, thread);
    first = source_box(source, thread, strides);
  }
  *stride = strides[0], *reach = reach_of(first, 3, sides, strides, source->bytes);
  return (Rows){first, strides[1]};
}

static bool run_batch(const Step *step, Thread *thread) {
  const MmaPlan *x = step->plan;
  I64 a_stride, b_stride;
  Reach a, b;
  Product p = {{thread->frame + step->out, (ptrdiff_t)x->n * x->bytes},
               {thread->frame + step->in[2], x->acc_pitch},
               batch_of(&x->a, thread, &a_stride, &a),
               batch_of(&x->b, thread, &b_stride, &b),
               x->m,
               x->n,
               .k = x->k};
  RowsPart part;
  bool stored =
      x->store && store_rows(x->store, thread, x->n, &part) && part.count == x->batch * x->m && part.columns == x->n;
  if (stored) {
    Reach written = reach_of_rows(part.rows, &part, x->bytes);
    stored = !reaches_meet(written, a) && !reaches_meet(written, b);
  }
  if (stored) p.out = part.rows;
  bool by_dots = x->loops->by_dots && x->n == 1 && 2 * x->k >= x->loops->lanes;
  for (int i = 0; i < x->batch; i++) {
    if (i)
      p.out.first += x->m * p.out.pitch, p.acc.first += x->m * p.acc.pitch, p.a.first += a_stride,
          p.b.first += b_stride;
    if (by_dots)
      x->loops->by_dots(&p);
    else
      x->loops->by_rows(&p);
  }
  if (x->store && !stored) store_box(x->store, thread);
  return true;
}

static size_t new_scratch(StepPlanner *p, DType dtype, int size) {
  return new_value(p, dtype, &(Shape){1, {size + 1}}).offset;
}

Location plan_mma(StepPlanner *p, const Node *node) {
  DType dtype = node->type.dtype;
  const Shape *shape = &node->type.shape;
  int last = shape->rank - 1;
  Location in[3];
  for (int i = 0; i < 2; i++) {
    in[i] = lent_value_of(p, node->operands[i]);
    // A conversion between sizes never works in place, so the two cannot disturb each other.
    in[i] = plan_conversion(p, in[i], dtype);
    if (last == 2 && !is_dense(&in[i])) in[i] = dense_value(p, in[i]);
  }
  // An accumulator that starts as one number is one row of it.
  in[MMA_ACC] = lent_value_of(p, node->operands[MMA_ACC]);
  bool splat = is_splat(&in[MMA_ACC]);
  for (int axis = 0; axis < last && splat; axis++) in[MMA_ACC].shape.sides[axis] = 1;
  in[MMA_ACC] = dense_value(p, in[MMA_ACC]);
  bool in_place = !splat && is_spent(p, &in[2]) && in[2].buffer != in[0].buffer && in[2].buffer != in[1].buffer;
  Location out = in_place ? in[MMA_ACC] : new_value(p, dtype, shape);
  MmaPlan *x = NEW(p->arena, MmaPlan, 1);
  *x = (MmaPlan){.loops = &p->program->loops->matrix[without_sign(dtype)],
                 .dtype = dtype,
                 .batch = last == 2 ? shape->sides[0] : 1,
                 .m = shape->sides[last - 1],
                 .n = shape->sides[last],
                 .k = in[MMA_A].shape.sides[last],
                 .bytes = dtype_bytes(dtype),
                 .a = source_at(&in[MMA_A]),
                 .b = source_at(&in[MMA_B])};
  x->acc_pitch = splat ? 0 : x->n * x->bytes;
  if (last == 1) {
    x->panel = new_scratch(p, dtype, x->loops->panel * LESSER(x->k, PANEL_DEPTH));
    x->copy = new_scratch(p, dtype, x->m * x->k);
  }
  add_step(p, (Step){last == 2 ? run_batch : run_mma, out.offset, {in[0].offset, in[1].offset, in[2].offset}, x},
           (int64_t)(shape_size(shape) + 8 * x->batch * x->n) * x->k / 8);
  p->tail = 0;
  if (x->n > 1) offer_tail(p, &x->store, shape_size(shape));
  return out;
}
