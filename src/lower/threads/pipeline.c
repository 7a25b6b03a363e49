// Runs a loop's asynchronous copies ahead of it, through buffers with several slots:
//
//     for n < stages - 1:  copy(n); commit
//     for n < count:       wait(stages - 2); barrier; copy(n + stages - 1); commit; the rest, on slot n
//
// The barrier both publishes slot n and frees the slot that the next copy overwrites. A copy can move if it is computed
// from the counter, from what the loop does not change, and from arrays that nothing writes.
//
// A loop that ends by starting a wgmma is turned round, so that all of this is done while the tensor cores work:
//
//     wait(stages - 2); barrier
//     for n < count:       the rest, on slot n; wait(stages - 3); barrier; copy(n + stages - 1); commit
//
// Relayed copies have one slot, and registers for their other stage:
//
//     words = fetch(0)
//     for n < count:       write(words); barrier; words = fetch(n + 1); the rest
#include "lower/loops.h"
#include "lower/passes.h"

typedef struct Pipeliner {
  Lowering *l;
  Node *loop;
  int ids, capacity;
  // By id. The loops share these, since a set for each would take memory that grows with their square.
  bool *movable, *needed;
  Node **map; // all NULL between uses
  Nodes copies;
} Pipeliner;

static bool is_movable(const Pipeliner *p, const Node *value) {
  return p->movable[value->id] || value == counter_of(p->loop) || !ir_is_inside(value, p->loop);
}

static bool can_move(const Pipeliner *p, const Node *node) {
  if (!op_has(node->op, LOWERED)) return !node->regions[0];
  if (node->op == OP_READ) return is_read_only(p->l, node->at.index);
  if (node->op == OP_COPY) return buffer_of(node->operands[SHARED_BASE]);
  return node->op == OP_PICK || node->op == OP_OPAQUE || node->op == OP_FETCH;
}

static bool is_copy(const Node *node) { return node->op == OP_COPY || node->op == OP_FETCH; }

static void find_copies(Pipeliner *p) {
  Region *body = p->loop->regions[0];
  EACH_NODE (node, body) {
    bool movable = can_move(p, node);
    for (int i = node->op == OP_COPY; i < node->operand_count; i++) movable &= is_movable(p, node->operands[i]);
    p->movable[node->id] = movable;
    p->needed[node->id] = false;
    if (movable && is_copy(node)) PUSH(p->l->arena, p->copies, node);
  }
  EACH_NODE_BACKWARDS (node, body) {
    if (!p->movable[node->id] || !(is_copy(node) || p->needed[node->id])) continue;
    p->needed[node->id] = true;
    for (int i = node->op == OP_COPY; i < node->operand_count; i++) p->needed[node->operands[i]->id] = true;
  }
}

// Repeats the copies and what they need, for another iteration.
static void copy_for(const Pipeliner *p, Builder *b, Node *iteration) {
  p->map[counter_of(p->loop)->id] = iteration;
  EACH_NODE (node, p->loop->regions[0])
    if (node->id < p->ids && p->needed[node->id]) ir_copy(b, node, p->map);
}

static void clear_map(const Pipeliner *p) {
  EACH_NODE (node, p->loop->regions[0])
    if (node->id < p->ids) p->map[node->id] = NULL;
  p->map[counter_of(p->loop)->id] = NULL;
}

// ---- Through slots

static Node *slot_of(Builder *b, Node *buffer, Node *slot, int stages) {
  Node *offset = with(b, OP_MUL, slot, buffer->thread_notes->buffer->bytes / stages);
  return ir_node(b, OP_SLOT, buffer->type, NULL, OPERANDS(buffer, offset));
}

static void start_copies(const Pipeliner *p, Builder *b, Node *iteration, Node *slot) {
  Node **map = p->map, *exists = ir_binary(b, OP_LT, iteration, p->loop->operands[FOR_COUNT]);
  Builder then = new_region(b);
  for (int i = 0; i < p->copies.count; i++) {
    Node *buffer = p->copies.items[i]->operands[SHARED_BASE];
    map[buffer->id] = slot_of(&then, buffer, slot, p->l->budget.stages);
  }
  copy_for(p, &then, iteration);
  clear_map(p);
  for (int i = 0; i < p->copies.count; i++) map[p->copies.items[i]->operands[SHARED_BASE]->id] = NULL;
  ir_if(b, exists, then.region, ir_region(b));
  statement(b, OP_COPY_COMMIT, 0, NULL);
}

static void start_early_copies(const Pipeliner *p) {
  Builder b = ir_before(p->l->kernel, p->loop), body = new_region(&b);
  Node *count = as_i64(&b, ir_integer(&b, p->l->budget.stages - 1)), *iteration = ir_counter(&body, body.region, count);
  start_copies(p, &body, iteration, as_i32(&body, iteration));
  yield(&body, ir_bool(&body, true));
  note_thread(p->l, ir_for(&b, count, NULL, body.region))->unroll = 1;
}

static void rename_base(Node *node, void *context) {
  const Pipeliner *p = context;
  for (int i = 0; i < node->operand_count && node->op != OP_SLOT; i++) {
    int id = node->operands[i]->id;
    if (id < p->ids && p->map[id]) node->operands[i] = p->map[id];
  }
}

static bool ends_with_wgmma(const Node *loop) {
  const Node *last = loop->regions[0]->last;
  while (last && !ir_has_trait(last, EFFECT)) last = last->previous;
  return last && last->op == OP_WGMMA && carried_as(loop, last);
}

static Node *wait_for_copies(Builder *b, int pending, int count, Node *const *bases) {
  Node *wait = ir_node(b, OP_COPY_WAIT, (Type){0}, &(Attributes){.pending = pending}, count, bases);
  statement(b, OP_BARRIER, 0, NULL);
  return wait;
}

static void rotate_slots(Pipeliner *p) {
  Lowering *l = p->l;
  Node *loop = p->loop;
  int stages = l->budget.stages;
  Node **buffers = NEW(l->arena, Node *, p->copies.count), **slots = NEW(l->arena, Node *, p->copies.count);
  for (int i = 0; i < p->copies.count; i++) {
    Node *copy = p->copies.items[i];
    SharedBuffer *buffer = buffer_of(buffers[i] = copy->operands[SHARED_BASE]);
    ir_remove(copy->thread_notes->wait);
    ir_remove(copy->thread_notes->commit);
    copy->thread_notes->copied->tile_notes->outcome.pipelined = true;
    ir_move(buffers[i], loop->region, loop);
    l->stage_bytes += max_int(buffer->bytes, buffer->alignment);
    buffer->bytes = stages * max_int(buffer->bytes, buffer->alignment);
  }
  start_early_copies(p);

  Region *body = loop->regions[0];
  Builder b = {l->kernel, body, body->first, loop->where};
  Node *counter = counter_of(loop), *ahead = with(&b, OP_ADD, as_i64(&b, counter), stages - 1);
  Node *slot = as_i32(&b, with(&b, OP_MOD, counter, stages));
  for (int i = 0; i < p->copies.count; i++) slots[i] = slot_of(&b, buffers[i], slot, stages);
  if (stages > 2 && ends_with_wgmma(loop)) {
    Builder before = ir_before(l->kernel, loop);
    wait_for_copies(&before, stages - 2, p->copies.count, buffers);
    b.before = NULL;
    note_thread(l, loop)->wait = wait_for_copies(&b, stages - 3, p->copies.count, slots);
  } else {
    wait_for_copies(&b, stages - 2, p->copies.count, slots);
  }
  start_copies(p, &b, ahead,
               with(&b, OP_SUB, ir_select(&b, with(&b, OP_EQ, slot, 0), ir_integer(&b, stages), slot), 1));
  for (int i = 0; i < p->copies.count; i++) {
    ir_remove(p->copies.items[i]);
    p->map[buffers[i]->id] = slots[i];
  }
  ir_walk(body, rename_base, p);
  for (int i = 0; i < p->copies.count; i++) p->map[buffers[i]->id] = NULL;
}

// ---- Through registers

// The words of some fetches in that iteration, if there is one, and else `otherwise`.
static Node **fetch_for(const Pipeliner *p, Builder *b, Node *iteration, Nodes fetches, Node *const *otherwise) {
  Node *exists = ir_binary(b, OP_LT, iteration, p->loop->operands[FOR_COUNT]);
  Builder then = new_region(b), none = new_region(b);
  copy_for(p, &then, iteration);
  for (int i = 0; i < fetches.count; i++) yield(&then, p->map[fetches.items[i]->id]), yield(&none, otherwise[i]);
  clear_map(p);
  return ir_if(b, exists, then.region, none.region)->results.items;
}

// The fetches start again before `next`, or at the trip's end if that is NULL.
static void relay(const Pipeliner *p, Nodes fetches, Node *next) {
  Builder before = ir_before(p->l->kernel, p->loop), b = {p->l->kernel, p->loop->regions[0], next, p->loop->where};
  Node **words = NEW(p->l->arena, Node *, fetches.count), *zero = ir_constant(&before, DTYPE_U32, (Scalar){0});
  for (int i = 0; i < fetches.count; i++) words[i] = ir_broadcast(&before, zero, &fetches.items[i]->type.shape);
  Node **first = fetch_for(p, &before, as_i64(&before, ir_integer(&before, 0)), fetches, words);
  for (int i = 0; i < fetches.count; i++) words[i] = ir_add_carried(&b, p->loop, first[i]);
  statement(&b, OP_BARRIER, 0, NULL); // here, so that no warp waits for another's addresses
  Node **later = fetch_for(p, &b, with(&b, OP_ADD, as_i64(&b, counter_of(p->loop)), 1), fetches, words);
  for (int i = 0; i < fetches.count; i++) {
    ir_yield_carried(&b, p->loop, later[i]);
    fetches.items[i]->thread_notes->copied->tile_notes->outcome.pipelined = true;
    p->needed[fetches.items[i]->id] = false;
    ir_replace(fetches.items[i], words[i]);
  }
}

// A GPU may wait for all its reads to use one. So fetches start again together, once the last of them is written,
// unless a product between them hides that wait.
static void relay_in_registers(Pipeliner *p) {
  enum { MOST_WORDS = 64 };
  Nodes fetches = {0};
  Node *reader = NULL; // the first node after those fetches that may read what was written
  int words = 0;
  EACH_NODE (node, p->loop->regions[0]) {
    if (node->op == OP_FETCH && p->needed[node->id] && (words += count_of(node)) <= MOST_WORDS) {
      PUSH(p->l->arena, fetches, node);
      reader = NULL;
    }
    if (!reader && (node->op == OP_SHARED_READ || node->regions[0])) reader = node;
    if (fetches.count && (node->op == OP_MMA_SYNC || node->op == OP_FOR || !node->next)) {
      relay(p, fetches, reader);
      fetches.count = 0;
    }
  }
  ir_walk(p->loop->regions[0], NULL, NULL);
}

// ---- The pass

static void pipeline_loop(Node *loop, void *context) {
  Pipeliner *shared = context;
  Lowering *l = shared->l;
  if (loop->op != OP_FOR || !runs_all_iterations(loop) || !(contains(loop, OP_COPY) || contains(loop, OP_FETCH)))
    return;
  int ids = l->kernel->node_count;
  if (ids > shared->capacity) {
    int capacity = shared->capacity = 2 * ids;
    shared->movable = NEW(l->arena, bool, capacity), shared->needed = NEW(l->arena, bool, capacity);
    shared->map = NEW(l->arena, Node *, capacity);
  }
  Pipeliner p = *shared;
  p.loop = loop, p.ids = ids;
  find_copies(&p);
  if (p.copies.count) (l->target.relayed_copies ? relay_in_registers : rotate_slots)(&p);
}

// wgmma reads shared memory behind the back of plain copies.
static void fence_copies(Node *node, void *context) {
  Builder b = ir_after(((Lowering *)context)->kernel, node);
  if (node->op == OP_COPY_WAIT) statement(&b, OP_FENCE_ASYNC, 0, NULL);
}

void pipeline_copies(Lowering *l) {
  if (l->target.wgmma) ir_count_uses(l->kernel);
  ir_walk(l->kernel->body, pipeline_loop, &(Pipeliner){.l = l});
  bool has_wgmma = false;
  EACH_NODE (node, l->kernel->body) has_wgmma |= contains(node, OP_WGMMA);
  if (has_wgmma) ir_walk(l->kernel->body, fence_copies, l);
}
