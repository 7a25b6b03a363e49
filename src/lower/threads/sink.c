// Orders the products of a loop in which two warpgroups trade results through shared memory, as attention's backward
// pass does. Those that only accumulate can run at any time, so they go where the tensor cores would wait:
//
//     dv += p x g;  write ds;  dk += ds x q;  barrier;  dq = ds' x k;  store dq
//
// becomes
//
//     write ds;  dv += p x g;  barrier;  dq = ds' x k;  dk += ds x q;  store dq
//
// The first then runs while the other warpgroup comes to the barrier, and the last beside the store.
#include "lower/loops.h"
#include "lower/passes.h"

static bool reads_new_buffer(const Node *wgmma) {
  for (int i = WGMMA_A; i <= WGMMA_B; i++)
    if (wgmma->operands[i]->op == OP_BUFFER && wgmma->operands[i]->region == wgmma->region) return true;
  return false;
}

// Its `a` is then held for longer, so it must be small.
static bool can_sink(const Node *loop, const Node *wgmma) {
  enum { MOST_REGISTERS = 32 };
  const Node *a = wgmma->operands[WGMMA_A];
  return carried_as(loop, wgmma) && wgmma->operands[WGMMA_B]->op == OP_ACQUIRE &&
         (is_tile(a) ? count_of(a) <= MOST_REGISTERS : a->op == OP_ACQUIRE);
}

static void sink_in_loop(Node *loop, void *context) {
  (void)context;
  if (loop->op != OP_FOR) return;
  Node *reader = loop->regions[0]->last;
  while (reader && !(reader->op == OP_WGMMA && reads_new_buffer(reader))) reader = reader->previous;
  if (!reader) return;
  bool is_needed = !carried_as(loop, reader); // in this iteration
  Node *place = reader;
  for (Node *node = reader->previous, *previous; node; node = previous) {
    previous = node->previous;
    if (node->op != OP_WGMMA || !can_sink(loop, node)) continue;
    ir_move(node, node->region, is_needed ? reader->next : place);
    if (!is_needed) place = node;
    is_needed = false;
  }
}

void sink_products(Lowering *l) {
  if (!l->has_producer || l->thread_bits <= WARPGROUP_BITS) return;
  ir_count_uses(l->kernel);
  ir_walk(l->kernel->body, sink_in_loop, NULL);
}
