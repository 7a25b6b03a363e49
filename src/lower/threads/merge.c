// Each ring costs a warp a wait and an arrival in every iteration. A loop that keeps its products running hides those,
// but one that waits for them does not. There, neighbouring rings that are let go of together become one, whose slot
// holds all their tiles behind one pair of barriers.
#include "lower/passes.h"

enum { FEWEST_STAGES = 3 }; // with fewer, the first tile must not wait for the last

// The statements that use a ring, if it has one of each.
typedef struct Ends {
  Node *load, *acquire, *release, *drain;
  bool has_more;
} Ends;

static void find_ends(Node *node, void *context) {
  const Ring *ring = node->thread_notes ? node->thread_notes->ring : NULL;
  if (!ring) return;
  Ends *ends = (Ends *)context + ring->index;
  Node **end = node->op == OP_ACQUIRE   ? &ends->acquire
               : node->op == OP_RELEASE ? &ends->release
               : node->op == OP_DRAIN   ? &ends->drain
                                        : &ends->load;
  ends->has_more |= *end != NULL;
  *end = node;
}

static bool is_used_once_a_trip(const Ends *ends) {
  if (!ends->load || !ends->acquire || !ends->release || ends->has_more) return false;
  const Region *body = ends->acquire->region;
  return ends->release->region == body && body->owner->op == OP_FOR &&
         ir_is_integer(ends->acquire->operands[RING_ENABLED], true) &&
         ir_is_integer(ends->release->operands[RING_ENABLED], true) && contains(body->owner, OP_WGMMA_WAIT);
}

static bool precedes(const Node *first, const Node *second) {
  while (first && first != second) first = first->next;
  return first;
}

static bool has_product_between(const Node *first, const Node *second) {
  for (; first != second; first = first->next)
    if (contains(first, OP_WGMMA)) return true;
  return false;
}

// A slot may be held past a product only if it is small.
static bool can_merge(const Ring *host, const Ends *ours, const Ring *guest, const Ends *theirs) {
  if (host->stages < FEWEST_STAGES || !is_used_once_a_trip(ours) || !is_used_once_a_trip(theirs)) return false;
  if (ours->load->region != theirs->load->region || ours->acquire->region != theirs->acquire->region) return false;
  if (guest->sharers > 1 && guest->shared_axes != host->shared_axes) return false;
  if (precedes(ours->release, theirs->release)) return !has_product_between(ours->release, theirs->release);
  return guest->slot_bytes <= OPERAND_ALIGNMENT || !has_product_between(theirs->release, ours->release);
}

static void merge(Lowering *l, Ring *host, Ends *ours, Ring *guest, const Ends *theirs) {
  Builder b = ir_before(l->kernel, theirs->load);
  Node **boxes = &theirs->load->operands[TMA_BOXES];
  *boxes = with(&b, OP_ADD, *boxes, host->slot_bytes);
  theirs->load->thread_notes->claimed_by = ours->load;

  b = ir_before(l->kernel, theirs->acquire);
  Node *offset = small_constant(&b, host->slot_bytes);
  ir_replace(theirs->acquire, ir_node(&b, OP_SLOT, offset->type, NULL, OPERANDS(ours->acquire, offset)));
  if (precedes(ours->release, theirs->release)) ir_move(ours->release, ours->release->region, theirs->release);
  ir_remove(theirs->release);
  if (theirs->drain) ir_remove(theirs->drain);
  host->slot_bytes += guest->slot_bytes, host->filled_bytes += guest->filled_bytes;
  guest->slot_bytes = 0;
}

// Only neighbours merge, so the producer never waits for another ring while a slot is half filled.
void merge_rings(Lowering *l) {
  if (!l->target.wgmma || l->rings.count < 2) return;
  Ring **rings = l->rings.items;
  Ends *ends = NEW(l->arena, Ends, l->rings.count);
  ir_walk(l->kernel->body, find_ends, ends);
  for (int host = 0, guest = 1; guest < l->rings.count; guest++) {
    bool by_tma = !rings[host]->by_copies && !rings[guest]->by_copies;
    if (by_tma && can_merge(rings[host], &ends[host], rings[guest], &ends[guest]))
      merge(l, rings[host], &ends[host], rings[guest], &ends[guest]);
    else
      host = guest;
  }
  ir_walk(l->kernel->body, NULL, NULL);
}
