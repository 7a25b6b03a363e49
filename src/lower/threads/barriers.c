// Puts a barrier between two accesses to the same memory, one of them a write, that different threads might make. That
// keeps a block's memory operations in program order, in shared memory and in arrays alike.
#include "lower/passes.h"

enum { MOST_PENDING = 128 };

typedef struct PendingAccess {
  const Node *node;
  const SharedBuffer *buffer; // NULL for an array
  bool writes;
  bool earlier; // in an earlier iteration of a loop
} PendingAccess;

// The accesses since the last barrier.
typedef VECTOR(PendingAccess) Pending;

// What a node does to its operand `base`, or to its array if that is negative. False for nothing that matters.
static bool access_of(const Lowering *l, const Node *node, int base, PendingAccess *access) {
  *access = (PendingAccess){.node = node};
  if (base >= 0) {
    access->buffer = node->op == OP_SLOT ? NULL : buffer_of(node->operands[base]);
    access->writes =
        node->op == OP_SHARED_WRITE || node->op == OP_SHARED_ADD || node->op == OP_COPY || node->op == OP_COPY_WAIT;
    return access->buffer;
  }
  access->writes = op_has(node->op, WRITES);
  return (access->writes || node->op == OP_READ) && !is_read_only(l, node->at.index);
}

static bool starts_on_tiles(const Node *access) {
  for (int axis = 0; axis < work_shape(access)->rank; axis++)
    if (access_coordinates(access)[axis]->range.zero_bits < axis_bits(work_shape(access), axis)) return false;
  return true;
}

// Whether an element that both touch is touched by one and the same thread.
static bool same_threads(const PendingAccess *before, const PendingAccess *after) {
  const Node *a = before->node->thread_notes ? before->node->thread_notes->access : NULL;
  const Node *b = after->node->thread_notes ? after->node->thread_notes->access : NULL;
  if (!a || !b || access_view(a) != access_view(b) || !shape_equal(work_shape(a), work_shape(b))) return false;
  if (!layout_equal(layout_of(a), layout_of(b))) return false;
  if (layout_copies(layout_of(a)) && !(before->writes && after->writes)) return false;
  if (before->earlier && enclosing_loop(access_view(a))) return false;
  bool same_starts = !before->earlier;
  for (int axis = 0; axis < work_shape(a)->rank; axis++)
    same_starts &= access_coordinates(a)[axis] == access_coordinates(b)[axis];
  return same_starts || (starts_on_tiles(a) && starts_on_tiles(b));
}

static bool is_blind_update(const Node *node) {
  return node->op == OP_UPDATE && !node->uses && node->at.atomic < ATOMIC_EXCHANGE;
}

static bool conflict(const Lowering *l, const PendingAccess *before, const PendingAccess *after) {
  const SharedBuffer *x = before->buffer, *y = after->buffer;
  if (!before->writes && !after->writes) return false;
  if (x || y) return x && y && x->offset < y->offset + y->bytes && y->offset < x->offset + x->bytes;
  const Node *a = before->node, *b = after->node;
  if (a->at.index != b->at.index) return l->facts.overlap;
  if (is_blind_update(a) && is_blind_update(b) && a->at.atomic == b->at.atomic) return false;
  return !same_threads(before, after);
}

// A copy must not start while its bytes are in use, but counts as written only at its wait; a product must not start
// before its bytes are written, and reads them until its wait.
static bool must_wait(const Lowering *l, const Pending *pending, const Node *node) {
  PendingAccess access;
  for (int base = -1; base < node->operand_count && node->op != OP_COPY_WAIT && node->op != OP_WGMMA_WAIT; base++)
    for (int i = 0; i < pending->count && access_of(l, node, base, &access); i++)
      if (conflict(l, &pending->items[i], &access)) return true;
  // One barrier before a loop saves one in each iteration.
  for (const Node *inner = node->op == OP_FOR ? node->regions[0]->first : NULL; inner; inner = inner->next) {
    if (inner->op == OP_BARRIER) break;
    if (must_wait(l, pending, inner)) return true;
  }
  return false;
}

static void add(Lowering *l, Pending *pending, PendingAccess access) {
  for (int i = 0; i < pending->count; i++) {
    if (pending->items[i].node != access.node || pending->items[i].buffer != access.buffer) continue;
    pending->items[i].earlier |= access.earlier;
    return;
  }
  PUSH(l->arena, *pending, access);
}

static void settle(Lowering *l, Pending *pending, Node *barrier) {
  for (int i = 0; i < pending->count; i++) note_thread(l, barrier)->orders_arrays |= !pending->items[i].buffer;
  pending->count = 0;
}

static Pending place_in_region(Lowering *l, Region *region, const Pending *entry, bool again);

// The second walk is for what one iteration leaves to the next. A loop that is met `again`, in the second walk of one
// around it, has had that already; repeating it would double the time with each level.
static void place_in_loop(Lowering *l, Node *loop, Pending *pending, bool again) {
  Pending left = place_in_region(l, loop->regions[0], pending, again);
  if (!left.count) return;
  for (int i = 0; i < left.count; i++) {
    left.items[i].earlier |= ir_is_inside(left.items[i].node, loop);
    if (left.items[i].buffer || !loop->thread_notes || !loop->thread_notes->job_loop) add(l, pending, left.items[i]);
  }
  if (!again) place_in_region(l, loop->regions[0], pending, true);
}

static Pending place_in_region(Lowering *l, Region *region, const Pending *entry, bool again) {
  Pending pending = {0};
  for (int i = 0; i < entry->count; i++) PUSH(l->arena, pending, entry->items[i]);
  EACH_NODE (node, region) {
    if (node->op == OP_BARRIER) {
      settle(l, &pending, node);
    } else if (node->op == OP_EXIT) {
      pending.count = 0;
    } else if (node->op == OP_SYNC_WARP) {
      continue; // it may end a branch that only some warps take
    } else if (pending.count > MOST_PENDING || (pending.count && must_wait(l, &pending, node))) {
      Builder b = ir_before(l->kernel, node);
      settle(l, &pending, statement(&b, OP_BARRIER, 0, NULL));
    }
    PendingAccess access;
    for (int base = -1; base < node->operand_count && node->op != OP_COPY; base++)
      if (access_of(l, node, base, &access)) add(l, &pending, access);
    if (node->op == OP_FOR) place_in_loop(l, node, &pending, again);
    if (node->op != OP_IF) continue;
    Pending other = place_in_region(l, node->regions[1], &pending, again);
    pending = place_in_region(l, node->regions[0], &pending, again);
    for (int i = 0; i < other.count; i++) add(l, &pending, other.items[i]);
  }
  return pending;
}

// Whether it makes no difference to other threads if a barrier comes before the node or after it.
static bool is_private(const Lowering *l, const Node *node) {
  PendingAccess access;
  for (int base = -1; base < node->operand_count; base++)
    if (access_of(l, node, base, &access)) return false;
  for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++)
    EACH_NODE (inner, node->regions[i])
      if (!is_private(l, inner)) return false;
  return node->op != OP_BARRIER && node->op != OP_AWAIT && node->op != OP_FENCE_ASYNC && node->op != OP_FENCE_DEVICE &&
         node->op != OP_COPY_WAIT;
}

// A barrier in a loop keeps two warpgroups in step, so that both want the tensor cores at once, and then neither. If a
// product comes between it and the accesses that it guards, each warp reports before that and waits after it.
static void split_barrier(Node *barrier, void *context) {
  Lowering *l = context;
  if (barrier->op != OP_BARRIER) return;
  Node *first = barrier;
  bool gains = false;
  for (; first->previous && is_private(l, first->previous); first = first->previous)
    gains |= first->previous->op == OP_WGMMA;
  if (!gains) return;
  Builder b = ir_before(l->kernel, first);
  statement(&b, OP_ARRIVE, 0, NULL);
  barrier->op = OP_AWAIT;
}

void place_barriers(Lowering *l) {
  ir_count_uses(l->kernel);
  place_in_region(l, l->kernel->body, &(Pending){0}, false);
  if (l->split_barrier) ir_walk(l->kernel->body, split_barrier, l);
}
