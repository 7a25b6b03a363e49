// Tiles into and out of shared memory. Barriers come later, from place_barriers.
#include "lower/distribute/distribute.h"

Shared new_shared(Distributor *d, const Linear *offsets, DType dtype, int alignment) {
  Node *base = ir_node(d->b, OP_BUFFER, (Type){.dtype = DTYPE_I32}, NULL, 0, NULL);
  SharedBuffer *buffer = note_thread(d->l, base)->buffer = NEW(d->l->arena, SharedBuffer, 1);
  *buffer = (SharedBuffer){.bytes = (int)linear_span(offsets) + dtype_bytes(dtype), .alignment = alignment};
  return (Shared){.base = base, .offsets = *offsets};
}

static Linear masked(Linear map, uint32_t mask) {
  for (int bit = 0; bit < map.count; bit++) map.images[bit] &= mask;
  return map;
}

// The register bits that no thread touches are added, not XORed, so that they fit in the instructions.
Node *shared_offsets(Distributor *d, const Shared *shared, const Layout *offsets) {
  Builder *b = d->b;
  uint32_t touched = linear_span(&offsets->threads), fixed = 0;
  Node *start = over_threads(d, &offsets->threads);
  if (shared->moved && ir_as_constant(shared->moved)) {
    fixed = (uint32_t)ir_as_constant(shared->moved)->at.constant.i;
    touched |= fixed & linear_span(&offsets->registers);
  } else if (shared->moved) {
    start = ir_binary(b, OP_XOR, start, shared->moved);
    touched |= shared->moved_span;
  }
  Linear mixed = masked(offsets->registers, touched), added = masked(offsets->registers, ~touched);
  start = ir_binary(b, OP_XOR, with(b, OP_XOR, start, fixed & touched), over_registers(d, &mixed));
  start = ir_binary(b, OP_ADD, start, with(b, OP_ADD, over_registers(d, &added), fixed & ~touched));
  return repeated(d, start, 1 << offsets->registers.count);
}

static Layout offsets_of(const Shared *shared, const Layout *layout, int vector_bits) {
  Linear vectors = linear_from(&layout->registers, vector_bits);
  return (Layout){linear_compose(&shared->offsets, &vectors), linear_compose(&shared->offsets, &layout->threads)};
}

static Layout in_vectors(const Shared *shared, const Layout *layout, DType dtype, int *bits) {
  *bits = most_vector_bits(dtype);
  uint32_t moving = shared->moved_span;
  if (shared->moved && ir_as_constant(shared->moved)) moving = (uint32_t)ir_as_constant(shared->moved)->at.constant.i;
  if (moving) *bits = min_int(*bits, __builtin_ctz(moving) - log2_ceil(dtype_bytes(dtype)));
  return vectors_first(layout, &shared->offsets, dtype_bytes(dtype), bits);
}

Node *read_shared(Distributor *d, const Shared *shared, const Layout *layout, DType dtype) {
  int bits;
  Layout ordered = in_vectors(shared, layout, dtype, &bits), offsets = offsets_of(shared, &ordered, bits);
  Node *x = ir_node(d->b, OP_SHARED_READ, register_type(dtype, 1 << layout->registers.count), NULL,
                    OPERANDS(shared->base, shared_offsets(d, shared, &offsets)));
  return reorder(d, x, &ordered.registers, &layout->registers);
}

// Whether the layout is that of ldmatrix and stmatrix: a word for each lane, with four lanes to a row of 16 bytes, or
// the transpose. If so, `rows` gets the offsets of the rows that the lanes name.
static bool match_matrices(const Shared *shared, const Layout *layout, DType dtype, Layout *rows, Attributes *how) {
  int bytes = dtype_bytes(dtype), in_word = log2_ceil(4 / bytes);
  if (bytes > 4 || layout->registers.count <= in_word) return false;
  Layout offsets = offsets_of(shared, layout, 0);
  const uint32_t *reg = offsets.registers.images, *lane = offsets.threads.images;
  bool plain = lane[0] == 4 && lane[1] == 8;
  for (int bit = 0; bit < in_word; bit++) plain &= reg[bit] == (uint32_t)bytes << bit;
  how->transposed = bytes == 2 && lane[2] == 2 && lane[3] == 4 && lane[4] == 8;
  if (!plain && !how->transposed) return false;
  how->matrices = offsets.registers.count > in_word + 1 ? 4 : 2;
  *rows = (Layout){linear_from(&offsets.registers, in_word + 2), offsets.threads};
  const uint32_t row_bits[2][3] = {{lane[2], lane[3], lane[4]}, {reg[0], lane[0], lane[1]}};
  for (int bit = 0; bit < 3; bit++) rows->threads.images[bit] = row_bits[how->transposed][bit];
  rows->threads.images[3] = reg[in_word];
  rows->threads.images[4] = how->matrices == 4 ? reg[in_word + 1] : 0;
  return (linear_span(&rows->registers) | linear_span(&rows->threads)) % VECTOR_BYTES == 0;
}

Node *read_shared_words(Distributor *d, const Shared *shared, const Layout *layout, DType dtype) {
  Layout rows;
  Attributes how = {0};
  if (!d->l->target.ldmatrix || !match_matrices(shared, layout, dtype, &rows, &how))
    return packed(d, read_shared(d, shared, layout, dtype));
  return ir_node(d->b, OP_SHARED_READ, register_type(DTYPE_U32, how.matrices << rows.registers.count), &how,
                 OPERANDS(shared->base, shared_offsets(d, shared, &rows)));
}

void write_shared(Distributor *d, const Shared *shared, const Layout *layout, Node *x) {
  DType dtype = x->type.dtype;
  Layout offsets;
  Attributes how = {0};
  // Each warp stages a store in a box of its own, so there the warps make no copies.
  Node *owner = shared->base->op == OP_STORE_BOX ? ir_bool(d->b, true) : is_owner(d, layout);
  if (d->l->target.stmatrix && ir_is_integer(owner, true) && match_matrices(shared, layout, dtype, &offsets, &how) &&
      how.matrices == 4) {
    x = packed(d, x);
  } else {
    int bits;
    Layout ordered = in_vectors(shared, layout, dtype, &bits);
    how = (Attributes){0};
    offsets = offsets_of(shared, &ordered, bits);
    x = reorder(d, x, &layout->registers, &ordered.registers);
    if (dtype_bytes(dtype) == 2 && bits) x = packed(d, x);
  }
  ir_node(d->b, OP_SHARED_WRITE, (Type){0}, &how,
          OPERANDS(shared->base, shared_offsets(d, shared, &offsets), owner, x));
}

Node *exchange(Distributor *d, Node *x, const Layout *from, const Layout *to) {
  Linear offsets = offsets_for_exchange(from, to, x->type.dtype);
  Shared shared = new_shared(d, &offsets, x->type.dtype, VECTOR_BYTES);
  write_shared(d, &shared, from, x);
  return read_shared(d, &shared, to, x->type.dtype);
}

Node *convert_layout(Distributor *d, Node *x, const Layout *from, const Layout *to) {
  if (linear_equal(&from->threads, &to->threads)) return reorder(d, x, &from->registers, &to->registers);
  // A large tile goes in parts, split on the position bits that both layouts keep in registers.
  enum { LARGEST_EXCHANGE = 32 << 10 };
  int bits = __builtin_popcount(linear_span(&from->registers) | linear_span(&from->threads));
  for (int bit = from->registers.count - 1; bit >= 0 && dtype_bytes(x->type.dtype) << bits > LARGEST_EXCHANGE; bit--) {
    int other = linear_find(&to->registers, from->registers.images[bit]);
    if (other < 0) continue;
    Layout from_part = {linear_without(&from->registers, bit), from->threads};
    Layout to_part = {linear_without(&to->registers, other), to->threads};
    Linear picks = linear_locate(&from->registers, &from_part.registers), which = {.count = to->registers.count};
    Node *parts[2];
    for (uint32_t half = 0; half < 2; half++) {
      parts[half] = convert_layout(d, pick(d, x, &picks, half << bit), &from_part, &to_part);
      parts[half] = reorder(d, parts[half], &to_part.registers, &to->registers);
    }
    which.images[other] = 1;
    return ir_select(d->b, with(&d->top, OP_EQ, over_registers(d, &which), 0), parts[0], parts[1]);
  }
  return exchange(d, x, from, to);
}

// The registers that hold wanted(i) ^ fixed, from other lanes if need be. NULL unless this thread's warp has them all.
static Node *excerpt_in_warp(Distributor *d, const Node *source, const Layout *held, const Layout *wanted,
                             uint32_t fixed) {
  int lane_bits = d->l->target.lane_bits;
  Linear lanes = held->threads, wanted_lanes = wanted->threads;
  lanes.count = wanted_lanes.count = lane_bits;
  Linear warps = linear_from(&held->threads, lane_bits), wanted_warps = linear_from(&wanted->threads, lane_bits);
  if (!linear_equal(&warps, &wanted_warps) || fixed & linear_span(&warps) ||
      linear_span(&wanted_lanes) & ~linear_span(&lanes) ||
      linear_span(&wanted->registers) & ~linear_span(&held->registers))
    return NULL;
  Linear all = linear_identity(position_bits(&source->type.shape));
  Linear register_of = linear_locate(&held->registers, &all), lane_of = linear_locate(&lanes, &all);
  Linear picks = linear_compose(&register_of, &wanted->registers), from = linear_compose(&lane_of, &wanted->threads);
  Node *x = pick(d, registers_in(d, source, held), &picks, linear_apply(&register_of, fixed));
  if (linear_equal(&lanes, &wanted_lanes) && !linear_apply(&lane_of, fixed)) return x;
  Node *lane = with(&d->top, OP_XOR, over_threads(d, &from), linear_apply(&lane_of, fixed));
  return ir_node(d->b, OP_SHUFFLE, register_type(x->type.dtype, count_of(x)), NULL, OPERANDS(x, lane));
}

// If the source's layout does not suit, it is converted to one that does, which its other excerpts can share.
static Node *distribute_excerpt(Distributor *d, const Node *take, const Excerpt *excerpt) {
  const Node *source = take->operands[TAKE_TILE];
  Layout wanted = layout_map(layout_of(take), &excerpt->positions), whole = wanted;
  layout_complete(&whole, &source->type.shape);
  Node *x = excerpt_in_warp(d, source, layout_of(source), &wanted, excerpt->fixed);
  if (x || whole.registers.count > layout_of(source)->registers.count) return x;
  return excerpt_in_warp(d, source, &whole, &wanted, excerpt->fixed);
}

Node *distribute_take(Distributor *d, const Node *take) {
  Node *excerpt = take->tile_notes->excerpt ? distribute_excerpt(d, take, take->tile_notes->excerpt) : NULL;
  if (excerpt) return excerpt;
  const Node *source = take->operands[TAKE_TILE];
  const Shape *shape = &source->type.shape;
  const Layout *from = layout_of(source), *layout = layout_of(take);
  DType dtype = take->type.dtype;
  int count = 1 << layout->registers.count;
  Linear row_major = {0};
  for (int bit = 0; bit < position_bits(shape); bit++) linear_push(&row_major, (uint32_t)dtype_bytes(dtype) << bit);
  Node *x = registers_in(d, source, from), *offsets = small_constant(d->b, 0);
  for (int axis = 0; axis < shape->rank; axis++) {
    Linear along = {0}; // it also masks the indices of padding, which may be anything
    for (int bit = 0; bit < axis_bits(shape, axis); bit++)
      linear_push(&along, linear_apply(&row_major, axis_bit(shape, axis, bit)));
    offsets = ir_binary(d->b, OP_ADD, offsets,
                        linear_of(d->b, &along, registers_in(d, take->operands[TAKE_INDICES + axis], layout)));
  }
  Shared shared = new_shared(d, &row_major, dtype, VECTOR_BYTES);
  write_shared(d, &shared, from, x);
  return ir_node(d->b, OP_SHARED_READ, register_type(dtype, count), NULL,
                 OPERANDS(shared.base, repeated(d, offsets, count)));
}
