// Lays out shared memory: rings, the boxes of TMA stores and joins, which are busy throughout, then buffers, then the
// rings' barriers. Buffers that are never live together may share bytes.
#include "lower/passes.h"

enum { BARRIER_BYTES = 8, BARRIER_PAIR_BYTES = 16, FREELY_SPENT = 16 << 10 };
enum { RESERVED_BYTES = 1 << 10 }; // of a multiprocessor's shared memory, by the driver for each block

typedef struct Allocator {
  Lowering *l;
  Nodes buffers;
  int time;
} Allocator;

// A buffer that is used in a loop, and made before it, lives until the loop ends.
static void note_lifetimes(Allocator *a, Region *region) {
  EACH_NODE (node, region) {
    int start = ++a->time;
    if (node->op == OP_BUFFER) {
      buffer_of(node)->first_use = buffer_of(node)->last_use = start;
      PUSH(a->l->arena, a->buffers, node);
    }
    for (int i = 0; i < node->operand_count; i++)
      if (buffer_of(node->operands[i])) buffer_of(node->operands[i])->last_use = start;
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++) note_lifetimes(a, node->regions[i]);
    for (int i = 0; node->op == OP_FOR && i < a->buffers.count; i++) {
      SharedBuffer *buffer = buffer_of(a->buffers.items[i]);
      if (buffer->first_use < start && buffer->last_use > start) buffer->last_use = a->time;
    }
  }
}

// `live` is in the order of its offsets.
static int first_fit(const Nodes *live, const SharedBuffer *buffer, int offset) {
  offset = round_up(offset, buffer->alignment);
  for (int i = 0; i < live->count; i++) {
    const SharedBuffer *other = buffer_of(live->items[i]);
    if (other->offset >= offset + buffer->bytes || offset >= other->offset + other->bytes) continue;
    offset = round_up(other->offset + other->bytes, buffer->alignment);
  }
  return offset;
}

// Reusing bytes costs a barrier, so where `roomy` small buffers take fresh ones.
static int place_buffers(Allocator *a, int start, bool roomy) {
  Nodes live = {0};
  int end = start, largest = 0;
  for (int i = 0; i < a->buffers.count; i++) {
    SharedBuffer *buffer = buffer_of(a->buffers.items[i]);
    int kept = 0;
    for (int j = 0; j < live.count; j++)
      if (buffer_of(live.items[j])->last_use >= buffer->first_use) live.items[kept++] = live.items[j];
    live.count = kept;
    buffer->offset = first_fit(&live, buffer, roomy && end - start + buffer->bytes <= FREELY_SPENT ? end : start);
    end = max_int(end, buffer->offset + buffer->bytes);
    PUSH(a->l->arena, live, NULL);
    for (; kept && buffer_of(live.items[kept - 1])->offset > buffer->offset; kept--)
      live.items[kept] = live.items[kept - 1];
    live.items[kept] = a->buffers.items[i];
    if (buffer->bytes > largest) largest = buffer->bytes, a->l->hungriest = a->buffers.items[i]->where;
  }
  return round_up(end, BARRIER_PAIR_BYTES);
}

// The boxes of TMA stores, and the joins. Gives where they end.
static int place_epilogue(Lowering *l, int start) {
  l->store_stage = start;
  if (l->uses_tma_store) start += 2 * l->store_box_bytes * warps_of(l);
  for (int i = 0; i < l->joins.count; i++) {
    l->joins.items[i].data = start;
    start += owned_warps(l) * (l->plan.split - 1) * l->joins.items[i].bytes;
  }
  return start;
}

static void lay_out(Allocator *a) {
  Lowering *l = a->l;
  int start = 0, barriers = 0;
  for (int i = 0; i < l->rings.count; i++) {
    Ring *ring = l->rings.items[i];
    ring->data = start;
    start += ring->stages * ring->slot_bytes;
    barriers += ring->stages * BARRIER_PAIR_BYTES;
  }
  bool splits = l->has_producer && l->thread_bits > WARPGROUP_BITS && a->buffers.count; // see place_barriers
  barriers += splits * BARRIER_PAIR_BYTES;
  int joining = l->joins.count ? (l->joins.count * owned_warps(l) + 1) * BARRIER_BYTES : 0;
  barriers += joining;
  int after_rings = place_epilogue(l, start);
  l->reuses_rings = l->rings_fall_free && after_rings + barriers > l->target.shared_bytes;
  start = l->reuses_rings ? max_int(start, place_epilogue(l, 0)) : after_rings;
  int end = place_buffers(a, start, true);
  if (end + barriers > l->target.shared_bytes) end = place_buffers(a, start, false);
  for (int i = 0; i < l->rings.count; i++) {
    l->rings.items[i]->barriers = end;
    end += l->rings.items[i]->stages * BARRIER_PAIR_BYTES;
  }
  l->split_barrier = splits ? end : 0;
  end += splits * BARRIER_PAIR_BYTES;
  l->meeting = end;
  for (int i = 0; i < l->joins.count; i++) l->joins.items[i].barriers = end + (1 + i * owned_warps(l)) * BARRIER_BYTES;
  l->plan.shared_bytes = end + joining;
}

// The bytes that a block can take without leaving room for fewer blocks on a multiprocessor.
static int spare_bytes(const Lowering *l) {
  int all = l->target.shared_bytes + RESERVED_BYTES, taken = l->plan.shared_bytes + RESERVED_BYTES;
  int resident = l->thread_bits > WARPGROUP_BITS ? 1 : max_int(all / taken, 1); // two warpgroups take all the registers
  return all / resident - taken;
}

// The producer would wait at a ring of one slot until the job before ends. With two, it runs on into the next job. That
// is worth more than the deepest stages of the other rings. True if they got them.
static bool add_second_slots(Lowering *l) {
  enum { AMPLE_STAGES = 3 };
  int missing = -spare_bytes(l), deepest = 0, stage_bytes = 0;
  bool wanted = false;
  for (int i = 0; i < l->rings.count; i++) {
    const Ring *ring = l->rings.items[i];
    if (ring->stages == 1)
      wanted = true, missing += ring->slot_bytes + BARRIER_PAIR_BYTES;
    else
      deepest = ring->stages, stage_bytes += ring->slot_bytes;
  }
  int dropped = missing <= 0 ? 0 : stage_bytes ? divide_up(missing, stage_bytes) : 1;
  if (!wanted || (dropped && deepest - dropped < AMPLE_STAGES)) return false;
  for (int i = 0; i < l->rings.count; i++) {
    Ring *ring = l->rings.items[i];
    ring->stages = ring->stages == 1 ? 2 : ring->stages - dropped;
  }
  return true;
}

void allocate_shared(Lowering *l) {
  Allocator a = {.l = l};
  note_lifetimes(&a, l->kernel->body);
  lay_out(&a);
  if (l->plan.shared_bytes <= l->target.shared_bytes && add_second_slots(l)) lay_out(&a);
}
