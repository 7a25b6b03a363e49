// Linear maps as arithmetic on a thread's number and on the numbers of its registers.
#include "lower/distribute/distribute.h"

Node *repeated(Distributor *d, Node *x, int count) {
  Shape shape = register_shape(count);
  return ir_broadcast(d->b, x, &shape);
}

Node *register_numbers(Distributor *d, int count) {
  Shape shape = register_shape(count);
  return count > 1 ? ir_iota(&d->top, &shape, 0) : small_constant(&d->top, 0);
}

// One mask and shift for all the bits that move the same distance.
Node *linear_of(Builder *b, const Linear *map, Node *x) {
  Node *sum = small_constant(b, 0);
  uint32_t filled = 0;
  for (int distance = 1 - map->count; distance < 31; distance++) {
    uint32_t moving = 0;
    for (int bit = max_int(0, -distance); bit < map->count && bit + distance < 31; bit++)
      moving |= (map->images[bit] >> (bit + distance) & 1) << bit;
    if (!moving) continue;
    uint32_t dropped = distance < 0 ? (1U << -distance) - 1 : 0,
             landing = distance < 0 ? moving >> -distance : moving << distance;
    bool needs_mask = x->range.low < 0 || (((uint64_t)1 << log2_ceil(x->range.high + 1)) - 1) & ~(moving | dropped);
    Node *term = needs_mask ? with(b, OP_AND, x, moving) : x;
    term = distance < 0 ? with(b, OP_SHR, term, -distance) : with(b, OP_MUL, term, 1 << distance);
    sum = ir_binary(b, filled & landing ? OP_XOR : OP_ADD, sum, term);
    filled |= landing;
  }
  return sum;
}

Node *over_registers(Distributor *d, const Linear *map) {
  return linear_of(&d->top, map, register_numbers(d, 1 << map->count));
}

Node *over_threads(Distributor *d, const Linear *map) {
  bool by_lane = false;
  for (int bit = 0; bit < d->l->target.lane_bits; bit++) by_lane |= map->images[bit];
  return linear_of(&d->top, map, by_lane || !d->l->has_producer ? d->thread : d->warp_thread);
}

Node *over_layout(Distributor *d, const Layout *layout, const Linear *map) {
  Linear registers = linear_compose(map, &layout->registers), threads = linear_compose(map, &layout->threads);
  return ir_binary(d->b, OP_ADD, over_threads(d, &threads), over_registers(d, &registers));
}

Node *is_owner(Distributor *d, const Layout *layout) {
  return with(&d->top, OP_EQ, with(&d->top, OP_AND, d->thread, layout_copies(layout)), 0);
}

// An unsigned comparison tests both ends. It needs only 32 bits if no two values of the index agree in those.
Node *is_within(Builder *b, Node *index, Node *extent) {
  Range range = index->range;
  bool narrow = is_tile(index) && range.high >= 0 && range.high < UINT32_MAX && range.low > range.high - UINT32_MAX - 1;
  if (narrow) extent = with(b, OP_MIN, extent, range.high + 1);
  narrow |= is_tile(index) && range.low >= 0 && range.high <= UINT32_MAX && extent->range.high <= UINT32_MAX;
  DType dtype = narrow ? DTYPE_U32 : DTYPE_U64;
  return ir_binary(b, OP_LT, ir_astype(b, index, dtype), ir_astype(b, extent, dtype));
}

Node *pick(Distributor *d, Node *x, const Linear *picks, uint32_t fixed) {
  int count = 1 << picks->count;
  Linear all = linear_identity(picks->count);
  if (count == count_of(x) && !fixed && linear_equal(picks, &all)) return x;
  if (x->op == OP_BROADCAST) x = source_of(x);
  if (!is_tile(x)) return repeated(d, x, count);
  if (count > 1 && !linear_span(picks)) return repeated(d, pick(d, x, &(Linear){0}, fixed), count);
  Type type = register_type(x->type.dtype, count);
  if (is_rounding(x)) // stays outermost, where `packed` can round two at once
    return ir_node(d->b, OP_CONVERT, type, &x->at, OPERANDS(pick(d, source_of(x), picks, fixed)));
  if (x->op == OP_PICK && x->thread_notes && x->thread_notes->is_linear) {
    Linear both = linear_compose(&x->thread_notes->picks, picks);
    return pick(d, x->operands[PICK_REGISTERS], &both,
                linear_apply(&x->thread_notes->picks, fixed) ^ x->thread_notes->picks_fixed);
  }
  Node *indices = with(&d->top, fixed & linear_span(picks) ? OP_XOR : OP_ADD, over_registers(d, picks), fixed);
  Node *picked = ir_node(d->b, OP_PICK, type, NULL, OPERANDS(x, indices));
  picked->range = x->range;
  *note_thread(d->l, picked) = (ThreadNotes){.is_linear = true, .picks = *picks, .picks_fixed = fixed};
  return picked;
}

Node *reorder(Distributor *d, Node *x, const Linear *from, const Linear *to) {
  Linear picks = linear_locate(from, to);
  return pick(d, x, &picks, 0);
}

Node *is_low_lane(Distributor *d, int lane) {
  return with(&d->top, OP_EQ, with(&d->top, OP_AND, d->thread, 1 << lane), 0);
}

Node *trade(Distributor *d, Node *x, int lane) {
  return ir_node(d->b, OP_SHUFFLE_XOR, x->type, NULL, OPERANDS(x, small_constant(d->b, 1 << lane)));
}

Node *swap_with_lanes(Distributor *d, Node *x, Layout *layout, int bit, int lane) {
  Linear all = linear_identity(layout->registers.count), half = linear_without(&all, bit), which = {.count = all.count};
  Node *is_low = is_low_lane(d, lane), *low = pick(d, x, &half, 0), *high = pick(d, x, &half, 1U << bit);
  Node *got = trade(d, ir_select(d->b, is_low, high, low), lane);
  uint32_t position = layout->registers.images[bit];
  layout->registers.images[bit] = layout->threads.images[lane], layout->threads.images[lane] = position;
  which.images[bit] = 1;
  return ir_select(d->b, with(&d->top, OP_EQ, over_registers(d, &which), 0),
                   reorder(d, ir_select(d->b, is_low, low, got), &half, &all),
                   reorder(d, ir_select(d->b, is_low, got, high), &half, &all));
}

Layout vectors_first(const Layout *layout, const Linear *offsets, int unit, int *bits) {
  Layout ordered = {.threads = layout->threads};
  Linear rest = layout->registers, threads = linear_compose(offsets, &layout->threads);
  for (uint32_t step = (uint32_t)unit; ordered.registers.count < *bits; step *= 2) {
    Linear steps = linear_compose(offsets, &rest);
    int bit = linear_find(&steps, step);
    Linear others = linear_without(&steps, bit);
    if (bit < 0 || (linear_span(&others) | linear_span(&threads)) & step) break;
    linear_push(&ordered.registers, rest.images[bit]);
    rest = linear_without(&rest, bit);
  }
  *bits = ordered.registers.count;
  for (int bit = 0; bit < rest.count; bit++) linear_push(&ordered.registers, rest.images[bit]);
  return ordered;
}
