// Gathers that fill a ring. TMA cannot do them, so the producer is a whole warpgroup, whose threads start asynchronous
// copies. They hold none of the consumers' tiles, and work out the indices anew, in a layout of their own.
#include "lower/distribute/distribute.h"

// The lanes that copy one row would all make the same divisions, at some thirty instructions each. They share them
// out instead, and trade the results. NULL if the value is not of that kind.
static Node *divided_by_lanes(Distributor *d, const Node *value, const Layout *layout) {
  if ((value->op != OP_FLOOR_DIV && value->op != OP_MOD) || ir_as_constant(value->operands[1])) return NULL;
  Layout spread = *layout;
  Linear lanes = linear_identity(d->l->target.lane_bits);
  for (int bit = 0; bit < lanes.count && spread.registers.count; bit++) {
    if (spread.threads.images[bit]) continue;
    spread.threads.images[bit] = spread.registers.images[--spread.registers.count];
    lanes.images[bit] = 0;
  }
  if (spread.registers.count == layout->registers.count) return NULL;
  Linear holders = linear_locate(&spread.threads, &layout->registers);
  Node *x = reorder(d, producer_registers(d, value, &spread), &spread.registers, &layout->registers);
  Node *lane = ir_binary(d->b, OP_ADD, over_threads(d, &lanes), over_registers(d, &holders));
  Node *traded = ir_node(d->b, OP_SHUFFLE, x->type, NULL, OPERANDS(x, lane));
  traded->range = x->range;
  return traded;
}

// Each value is computed in its own region, so outside the loops that do not change it. Those loops are still being
// built, and will follow it.
Node *producer_registers(Distributor *d, const Node *value, const Layout *layout) {
  Held *held = &d->held[value->id];
  for (int i = 0; i < held->for_producer.count; i++)
    if (layout_equal(&held->for_producer.items[i].layout, layout)) return held->for_producer.items[i].registers;
  Builder outer = *d->b;
  d->b->region = held->region;
  Node *registers = value->op == OP_LOAD     ? load_in_layout(d, value, layout)
                    : value->op == OP_GATHER ? distribute_indexed(d, value, layout)
                                             : divided_by_lanes(d, value, layout);
  if (!registers) registers = compute_in_layout(d, value, layout);
  *d->b = outer;
  PUSH(d->l->arena, held->for_producer, (Version){*layout, registers});
  return registers;
}

static Node *on_ring(Distributor *d, Op op, Ring *ring, int count, Node *const *operands) {
  Node *node = ir_node(d->b, op, op == OP_FILL ? (Type){0} : (Type){.dtype = DTYPE_I32}, NULL, count, operands);
  note_thread(d->l, node)->ring = ring;
  return node;
}

// Both ends of the ring, side by side, as for TMA.
Shared distribute_ring_gather(Distributor *d, const Node *gather) {
  const Shape *shape = &gather->type.shape;
  Ring *ring = gather->tile_notes->ring;
  int inner = access_contiguity(d->l, gather).axis, bits = most_vector_bits(gather->type.dtype);
  Distributor producer = *d;
  Node *thread = ir_node(&d->top, OP_THREAD, (Type){.dtype = DTYPE_I32}, NULL, 0, NULL);
  producer.thread = producer.warp_thread = with(&d->top, OP_AND, thread, WARPGROUP_SIZE - 1);
  producer.is_producer = true;

  Layout layout = layout_coalesced(shape, inner, bits, (Threads){WARPGROUP_BITS, d->l->target.lane_bits}, 0);
  Linear vectors = linear_from(&layout.registers, bits);
  // The slot comes first, so that no test of bounds is held across the wait for it.
  Shared slot = {.base = on_ring(d, OP_CLAIM, ring, 0, NULL),
                 .offsets = swizzle_for_operand(shape, gather->type.dtype, inner).offsets};
  Reach reach = reach_of_indexed(&producer, gather, &layout, &vectors, true);
  Node *bytes = ir_select(d->b, reach.inside, small_constant(d->b, VECTOR_BYTES), ir_integer(d->b, 0));
  Layout offsets = {linear_compose(&slot.offsets, &vectors), linear_compose(&slot.offsets, &layout.threads)};
  Node *places = shared_offsets(&producer, &slot, &offsets);
  ir_node(d->b, OP_COPY, (Type){0}, &(Attributes){.index = access_array(gather)},
          OPERANDS(slot.base, places, is_owner(&producer, &layout), reach.offsets, bytes));
  on_ring(d, OP_FILL, ring, 0, NULL);

  slot.base = on_ring(d, OP_ACQUIRE, ring, OPERANDS(ir_bool(d->b, true)));
  statement(d->b, OP_FENCE_ASYNC, 0, NULL); // wgmma reads shared memory behind the back of plain copies
  gather->tile_notes->outcome.pipelined = true;
  return slot;
}
