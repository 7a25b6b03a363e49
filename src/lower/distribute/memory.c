// Loads and stores as a thread's reads and writes. Each tests its vector against bounds that are worked out once, in
// 32 bits, from the tile's start; where a vector could straddle an edge, a branch for the whole block takes single
// elements instead.
#include "lower/distribute/distribute.h"

#define FAR (2 * MAX_EXTENT) // a start beyond this is outside every array, and arithmetic within it cannot overflow

// The elements that a thread touches: those of its registers, or its window's box.
typedef struct Walk {
  const Node *access, *view;
  int rank, inner;
  Node *starts[MAX_RANK];
  int limits[MAX_RANK]; // coordinates count from the starts, and stay below these
  Layout layout;        // with the vector's registers first
  int box[MAX_RANK];    // zeros if it is no window
  int vector_bits, count;
  bool interior; // the view is valid, and has all of these elements
} Walk;

static Node *array_stride(Distributor *d, int array, int axis) {
  bool unit = axis == d->l->facts.arrays[array].unit_axis;
  return as_i64(d->b, axis < 0 || unit ? ir_integer(d->b, axis >= 0) : ir_leaf(d->b, OP_STRIDE, array, axis));
}

static Node *view_stride(Distributor *d, const Node *view, int axis) {
  return ir_binary(d->b, OP_MUL, scalar_of(d, view_step(view, axis)),
                   array_stride(d, view->at.index, view->at.axes[axis]));
}

static Node *view_offset(Distributor *d, const Node *view) {
  Node *offset = as_i64(d->b, ir_integer(d->b, 0));
  for (int axis = 0; axis < d->l->kernel->arrays.items[view->at.index].rank; axis++) {
    Node *term = ir_binary(d->b, OP_MUL, scalar_of(d, view_origin(view, axis)), array_stride(d, view->at.index, axis));
    offset = ir_binary(d->b, OP_ADD, offset, term);
  }
  return offset;
}

static bool lies_within(const Node *x, int64_t low, int64_t high) {
  return x->range.low >= low && x->range.high <= high;
}

Reach reach_by_index(Distributor *d, const Node *access, Node *const *indices, bool wrapped) {
  Builder *b = d->b;
  const Node *view = access_view(access);
  PadMode mode = access->at.pad_mode;
  Reach reach = {view_offset(d, view), scalar_of(d, view_valid(view)), NULL};
  for (int axis = 0; axis < view_rank(view); axis++) {
    Node *index = indices[axis], *extent = scalar_of(d, view_extent(view, axis));
    Node *inside = mode == PAD_VALUE ? is_within(b, index, extent) : with(b, OP_NE, extent, 0);
    if (mode == PAD_CLAMP) index = ir_binary(b, OP_MIN, with(b, OP_MAX, index, 0), with(b, OP_SUB, extent, 1));
    if (!wrapped && (mode == PAD_WRAP || mode == PAD_MIRROR))
      index = ir_node(b, OP_WRAP, as_i64(b, index)->type, &(Attributes){.pad_mode = mode},
                      OPERANDS(index, with(b, OP_MAX, extent, 1)));
    reach.inside = ir_binary(b, OP_AND, reach.inside, inside);
    reach.offsets = ir_binary(b, OP_ADD, reach.offsets, ir_binary(b, OP_MUL, index, view_stride(d, view, axis)));
  }
  return reach;
}

// The registers in one step along `axis` of a window's box, whose inner axis is last.
static int box_pitch(const Walk *w, int axis) {
  int pitch = axis == w->inner ? 1 : w->box[w->inner];
  for (int later = axis + 1; axis != w->inner && later < w->rank; later++)
    if (later != w->inner) pitch *= w->box[later];
  return pitch;
}

static Node *thread_coordinate(Distributor *d, const Walk *w, int axis) {
  Linear coordinate = axis_coordinate(work_shape(w->access), axis);
  coordinate = linear_compose(&coordinate, &w->layout.threads);
  return over_threads(d, &coordinate);
}

static Node *register_coordinates(Distributor *d, const Walk *w, int axis, int vector_bits) {
  if (w->box[axis]) {
    Node *first = with(&d->top, OP_MUL, register_numbers(d, w->count >> vector_bits), 1 << vector_bits);
    return with(&d->top, OP_MOD, with(&d->top, OP_FLOOR_DIV, first, box_pitch(w, axis)), w->box[axis]);
  }
  Linear coordinate = axis_coordinate(work_shape(w->access), axis),
         vectors = linear_from(&w->layout.registers, vector_bits);
  coordinate = linear_compose(&coordinate, &vectors);
  return over_registers(d, &coordinate);
}

// The coordinates from *low up to the result are inside the view.
static Node *bounds(Distributor *d, const Walk *w, int axis, Node **low) {
  Builder *b = d->b;
  Node *start = clamped(b, w->starts[axis], -FAR, FAR), *extent = scalar_of(d, view_extent(w->view, axis));
  if (lies_within(start, 0, INT32_MAX) && lies_within(extent, 0, INT32_MAX))
    start = as_i32(b, start), extent = as_i32(b, extent);
  *low = as_i32(b, clamped(b, ir_unary(b, OP_NEG, start), 0, w->limits[axis]));
  return as_i32(b, clamped(b, ir_binary(b, OP_SUB, extent, start), 0, w->limits[axis]));
}

static Reach reach_by_bounds(Distributor *d, const Walk *w, int vector_bits, bool wholly_inside) {
  Builder *b = d->b;
  Reach reach = {view_offset(d, w->view), w->interior ? ir_bool(b, true) : scalar_of(d, view_valid(w->view)), NULL};
  Node *steps = as_i64(b, ir_integer(b, 0));
  for (int axis = 0; axis < w->rank; axis++) {
    Node *thread = thread_coordinate(d, w, axis), *registers = register_coordinates(d, w, axis, vector_bits);
    Node *stride = view_stride(d, w->view, axis), *first = ir_binary(b, OP_ADD, w->starts[axis], as_i64(b, thread));
    reach.offsets = ir_binary(b, OP_ADD, reach.offsets, ir_binary(b, OP_MUL, first, stride));
    steps = ir_binary(b, OP_ADD, steps, ir_binary(b, OP_MUL, as_i64(b, registers), stride));
    Node *low = small_constant(b, 0),
         *high = wholly_inside ? small_constant(b, w->limits[axis]) : bounds(d, w, axis, &low);
    high = ir_binary(b, OP_SUB, high, thread);
    reach.inside = ir_binary(b, OP_AND, reach.inside, ir_binary(b, OP_LT, registers, high));
    reach.inside =
        ir_binary(b, OP_AND, reach.inside, ir_binary(b, OP_LE, ir_binary(b, OP_SUB, low, thread), registers));
    if (axis == w->inner) reach.room = ir_binary(b, OP_SUB, high, registers);
  }
  reach.offsets = repeated(d, ir_binary(b, OP_ADD, reach.offsets, steps), w->count >> vector_bits);
  return reach;
}

// The start is wrapped once, and the coordinates in 32 bits. So no element branches, and all the reads can overlap.
static Node *wrapped_index(Distributor *d, const Walk *w, int axis, Node *coordinates) {
  Builder *b = d->b;
  bool mirror = w->access->at.pad_mode == PAD_MIRROR;
  Node *extent = with(b, OP_MAX, scalar_of(d, view_extent(w->view, axis)), 1);
  Node *period = with(b, OP_MUL, extent, 1 + mirror), *start = as_i64(b, w->starts[axis]);
  start = ir_node(b, OP_WRAP, start->type, &(Attributes){.pad_mode = PAD_WRAP}, OPERANDS(start, period));
  coordinates = ir_binary(b, OP_MOD, coordinates, as_i32(b, with(b, OP_MIN, period, w->limits[axis])));
  Node *index = ir_binary(b, OP_ADD, start, as_i64(b, coordinates));
  index = ir_select(b, ir_binary(b, OP_LT, index, period), index, ir_binary(b, OP_SUB, index, period));
  return mirror ? ir_binary(b, OP_MIN, index, ir_binary(b, OP_SUB, with(b, OP_SUB, period, 1), index)) : index;
}

static Reach reach_by_element(Distributor *d, const Walk *w) {
  if (w->access->at.pad_mode == PAD_VALUE) return reach_by_bounds(d, w, 0, false);
  Node *indices[MAX_RANK] = {0};
  for (int axis = 0; axis < w->rank; axis++) {
    Node *coordinates = ir_binary(d->b, OP_ADD, thread_coordinate(d, w, axis), register_coordinates(d, w, axis, 0));
    indices[axis] = w->access->at.pad_mode == PAD_CLAMP
                        ? ir_binary(d->b, OP_ADD, with(d->b, OP_MIN, w->starts[axis], FAR), as_i64(d->b, coordinates))
                        : wrapped_index(d, w, axis, coordinates);
  }
  Reach reach = reach_by_index(d, w->access, indices, true);
  reach.offsets = repeated(d, reach.offsets, w->count);
  return reach;
}

static bool has_whole_vectors(Distributor *d, const Walk *w) {
  return !w->vector_bits || (scalar_of(d, view_extent(w->view, w->inner))->range.zero_bits >= w->vector_bits &&
                             w->limits[w->inner] % (1 << w->vector_bits) == 0);
}

// When vectors, with no padding mode, give the right result.
static Node *vectors_suffice(Distributor *d, const Walk *w) {
  Builder *b = d->b;
  Node *suffice = ir_bool(b, true), *low;
  if (w->interior) return suffice;
  if (w->access->at.pad_mode == PAD_VALUE) {
    if (has_whole_vectors(d, w)) return suffice;
    return with(b, OP_EQ, with(b, OP_AND, bounds(d, w, w->inner, &low), (1 << w->vector_bits) - 1), 0);
  }
  for (int axis = 0; axis < w->rank; axis++) {
    suffice = ir_binary(b, OP_AND, suffice, with(b, OP_EQ, bounds(d, w, axis, &low), w->limits[axis]));
    suffice = ir_binary(b, OP_AND, suffice, with(b, OP_EQ, low, 0));
  }
  return suffice;
}

static Node *move(Distributor *d, const Walk *w, bool in_vectors, Node *values, Node *mask);

static bool masks_whole_rows(const Walk *w) {
  const Node *mask = w->access->operands[ACCESS_MASK];
  return mask->op == OP_BROADCAST && (!is_tile(source_of(mask)) || source_of(mask)->type.shape.sides[w->inner] == 1);
}

// Which vectors the mask wants whole. What it wants of the others is written here, an element at a time.
static Node *mask_of_vectors(Distributor *d, const Walk *w, Node *values, Node *mask) {
  Linear all = linear_identity(w->layout.registers.count), firsts = linear_from(&all, w->vector_bits), vector_of = {0};
  Node *whole = pick(d, mask, &firsts, 0);
  if (masks_whole_rows(w)) return whole;
  for (uint32_t i = 1; i < 1U << w->vector_bits; i++) whole = ir_binary(d->b, OP_AND, whole, pick(d, mask, &firsts, i));
  for (int bit = 0; bit < all.count; bit++) linear_push(&vector_of, 1U << bit >> w->vector_bits);
  move(d, w, false, values, ir_binary(d->b, OP_AND, mask, ir_unary(d->b, OP_NOT, pick(d, whole, &vector_of, 0))));
  return whole;
}

// Reads, or writes `values` where `mask` holds.
static Node *move(Distributor *d, const Walk *w, bool in_vectors, Node *values, Node *mask) {
  Builder *b = d->b;
  const Node *access = w->access;
  int bits = in_vectors ? w->vector_bits : 0;
  Attributes array = {.index = access_array(access)};
  bool wholly_inside = w->interior || access->at.pad_mode != PAD_VALUE;
  Reach reach = in_vectors ? reach_by_bounds(d, w, bits, wholly_inside) : reach_by_element(d, w);
  Node *moved;
  if (values) {
    if (bits) mask = mask_of_vectors(d, w, values, mask);
    Node *owner = ir_binary(&d->top, OP_AND, is_owner(d, &w->layout), d->stores);
    Node *inside = ir_binary(b, OP_AND, ir_binary(b, OP_AND, owner, reach.inside), mask);
    if (bits && dtype_bytes(values->type.dtype) == 2) values = packed(d, values);
    moved = ir_node(b, OP_WRITE, (Type){0}, &array, OPERANDS(reach.offsets, inside, values));
  } else {
    moved = ir_node(b, OP_READ, register_type(access->type.dtype, w->count), &array,
                    OPERANDS(reach.offsets, reach.inside, registers_in(d, access->operands[LOAD_PAD], NULL)));
  }
  if (!access->tile_notes->window && access->at.pad_mode == PAD_VALUE) note_thread(d->l, moved)->access = access;
  return moved;
}

static Node *move_either_way(Distributor *d, const Walk *w, Node *values, Node *mask) {
  Node *suffice = vectors_suffice(d, w);
  if (ir_as_constant(suffice)) return move(d, w, ir_is_integer(suffice, true), values, mask);
  Builder outer = *d->b;
  Region *arms[2];
  for (int arm = 0; arm < 2; arm++) {
    *d->b = new_region(&outer);
    Node *moved = move(d, w, arm == 0, values, mask);
    if (!values) yield(d->b, moved);
    arms[arm] = d->b->region;
  }
  *d->b = outer;
  Node *branch = ir_if(d->b, suffice, arms[0], arms[1]);
  return values ? NULL : branch->results.items[0];
}

static Walk start_walk(Distributor *d, const Node *access, const Layout *layout, int most_vector_bits) {
  const Shape *shape = work_shape(access);
  Walk w = {access,
            access_view(access),
            shape->rank,
            access_inner_axis(d->l, access),
            .layout = *layout,
            .count = 1 << layout->registers.count};
  for (int axis = 0; axis < w.rank; axis++) {
    w.starts[axis] = scalar_of(d, access_coordinates(access)[axis]);
    w.limits[axis] = shape->sides[axis];
  }
  if (w.inner < 0) return w;
  w.vector_bits = min_int(most_vector_bits, access_vector_bits(d->l, access, access_coordinates(access)[w.inner]));
  Linear coordinate = axis_coordinate(shape, w.inner);
  w.layout = vectors_first(layout, &coordinate, 1, &w.vector_bits);
  return w;
}

// A side that is no power of two ends on a whole vector.
static int vector_bits_in_side(const Lowering *l, const Node *access) {
  int inner = access_inner_axis(l, access);
  return inner < 0 ? 0 : __builtin_ctz((unsigned)work_shape(access)->sides[inner]);
}

static Node *load_from_window(Distributor *d, const Node *load, Window *window) {
  const Shape *shape = &load->type.shape;
  Walk w = start_walk(d, load, &window->layout, 0);
  Node *picks = small_constant(d->b, 0);
  Linear patches[MAX_RANK];
  int64_t offset, firsts[MAX_RANK];
  w.count = 1;
  for (int axis = 0; axis < w.rank; axis++) {
    Linear coordinate = axis_coordinate(shape, axis);
    patches[axis] = linear_compose(&coordinate, &window->layout.registers);
    int patch = (int)linear_span(&patches[axis]) + 1, vector = 1;
    if (axis == w.inner) {
      w.vector_bits = min_int(log2_ceil(patch), access_vector_bits(d->l, load, window->bases[axis]));
      vector <<= w.vector_bits;
    }
    firsts[axis] = window->low[axis] & -vector;
    w.box[axis] = (int)((window->high[axis] - firsts[axis] + patch + vector - 1) & -vector);
    w.limits[axis] = (1 << axis_bits(shape, axis)) - patch + w.box[axis];
    w.count *= w.box[axis];
    Node *base = window->bases[axis] ? scalar_of(d, window->bases[axis]) : as_i64(d->b, ir_integer(d->b, 0));
    w.starts[axis] = with(d->b, OP_ADD, base, firsts[axis]);
  }
  Node **registers = &d->held[window->first->id].window;
  if (!*registers) *registers = move_either_way(d, &w, NULL, NULL);
  load->tile_notes->outcome.vector_bits = w.vector_bits;
  for (int axis = 0; axis < w.rank; axis++) {
    ir_split_offset(access_coordinates(load)[axis], &offset);
    Node *coordinates = with(&d->top, OP_ADD, over_registers(d, &patches[axis]), offset - firsts[axis]);
    picks = ir_binary(&d->top, OP_ADD, picks, with(&d->top, OP_MUL, coordinates, box_pitch(&w, axis)));
  }
  Type type = register_type(load->type.dtype, 1 << window->layout.registers.count);
  return ir_node(d->b, OP_PICK, type, NULL, OPERANDS(*registers, picks));
}

Node *distribute_load(Distributor *d, const Node *load) {
  Window *window = load->tile_notes->window;
  return window ? load_from_window(d, load, window) : load_in_layout(d, load, layout_of(load));
}

Node *load_in_layout(Distributor *d, const Node *load, const Layout *layout) {
  Walk w = start_walk(d, load, layout, vector_bits_in_side(d->l, load));
  w.interior = load->tile_notes->interior;
  load->tile_notes->outcome.vector_bits = w.vector_bits;
  return reorder(d, move_either_way(d, &w, NULL, NULL), &w.layout.registers, &layout->registers);
}

// Without vectors, a warp would write scraps of eight rows of an mma's result at a time, which takes several times as
// long. So its lanes first trade elements, until they hold neighbours. That changes the store's layout.
static Node *values_to_store(Distributor *d, const Node *store) {
  Layout *layout = &store->tile_notes->layout;
  Node *values = registers_in(d, store->operands[ACCESS_VALUES], layout);
  Contiguity contiguous = access_contiguity(d->l, store);
  bool is_masked = !ir_is_integer(store->operands[ACCESS_MASK], true);
  if (!store->tile_notes->for_mma || contiguous.axis < 0 || contiguous.bits || is_masked) return values;
  int lanes = d->l->target.lane_bits;
  uint32_t run = 0;
  for (int bit = 0; bit < lanes; bit++) run |= axis_bit(work_shape(store), contiguous.axis, bit);
  for (int lane = 0; lane < lanes; lane++) {
    uint32_t missing = run & linear_span(&layout->registers);
    if (missing && layout->threads.images[lane] & ~run)
      values = swap_with_lanes(d, values, layout, linear_find(&layout->registers, missing & -missing), lane);
  }
  return values;
}

void distribute_store(Distributor *d, const Node *store) {
  Node *values = values_to_store(d, store);
  const Layout *layout = layout_of(store);
  const Node *mask = store->operands[ACCESS_MASK];
  Walk w = start_walk(d, store, layout, vector_bits_in_side(d->l, store));
  store->tile_notes->outcome.vector_bits = w.vector_bits;
  values = reorder(d, values, &layout->registers, &w.layout.registers);
  move_either_way(d, &w, values, reorder(d, registers_in(d, mask, layout), &layout->registers, &w.layout.registers));
}

static Reach reach_of_copy(Distributor *d, const Node *load, const Layout *layout, int bits, Node **bytes) {
  Walk w = start_walk(d, load, layout, bits);
  Reach reach = reach_by_bounds(d, &w, bits, false);
  if (!has_whole_vectors(d, &w))
    *bytes = with(d->b, OP_MUL, with(d->b, OP_MIN, reach.room, 1 << bits), dtype_bytes(load->type.dtype));
  return reach;
}

// As it stands the copy is waited for at once; pipeline_copies moves it ahead.
Shared distribute_copy(Distributor *d, const Node *read) {
  Builder *b = d->b;
  const Shape *shape = &read->type.shape;
  int inner = access_contiguity(d->l, read).axis, bits = most_vector_bits(read->type.dtype);
  Swizzle swizzle = swizzle_for_operand(shape, read->type.dtype, inner);
  Shared shared = new_shared(d, &swizzle.offsets, read->type.dtype, OPERAND_ALIGNMENT);
  Layout layout = layout_coalesced(shape, inner, bits, threads_of(d->l), 0);
  Layout vectors = {linear_from(&layout.registers, bits), layout.threads};
  Node *bytes = small_constant(b, VECTOR_BYTES);
  Reach reach = read->op == OP_LOAD ? reach_of_copy(d, read, &layout, bits, &bytes)
                                    : reach_of_indexed(d, read, &layout, &vectors.registers, true);
  Layout offsets = {linear_compose(&shared.offsets, &vectors.registers),
                    linear_compose(&shared.offsets, &vectors.threads)};
  Node *places = shared_offsets(d, &shared, &offsets), *owner = is_owner(d, &layout);
  bytes = ir_select(b, reach.inside, bytes, ir_integer(b, 0));
  Attributes array = {.index = access_array(read)};
  if (d->l->target.relayed_copies) {
    Type type = register_type(DTYPE_U32, VECTOR_BYTES / 4 << vectors.registers.count);
    Node *words = ir_node(b, OP_FETCH, type, &array, OPERANDS(reach.offsets, bytes));
    note_thread(d->l, words)->copied = read;
    statement(b, OP_SHARED_WRITE, OPERANDS(shared.base, places, owner, words));
    return shared;
  }
  Node *copy = ir_node(b, OP_COPY, (Type){0}, &array, OPERANDS(shared.base, places, owner, reach.offsets, bytes));
  Node *commit = statement(b, OP_COPY_COMMIT, 0, NULL), *wait = statement(b, OP_COPY_WAIT, OPERANDS(shared.base));
  *note_thread(d->l, copy) = (ThreadNotes){.copied = read, .commit = commit, .wait = wait};
  return shared;
}
