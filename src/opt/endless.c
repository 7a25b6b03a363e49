// A `while` loop that changes neither memory nor what its test depends on ends on its first trip, or never. It is what
// someone writes who waits for another block by a plain read. Dead code elimination, ours and NVRTC's alike, would take
// it away and let the kernel go on, so a second trip is made an error.
#include "ir/build.h"
#include "opt/opt.h"

typedef struct Search {
  Kernel *kernel;
  const Node *loop;
  const Node **seen_in; // by id: the last loop whose search came to the node
  Nodes pending;
} Search;

static void visit(Search *s, Node *const *nodes, int count) {
  for (int i = 0; i < count; i++) {
    if (!ir_is_inside(nodes[i], s->loop) || s->seen_in[nodes[i]->id] == s->loop) continue;
    s->seen_in[nodes[i]->id] = s->loop;
    PUSH(s->kernel->arena, s->pending, nodes[i]);
  }
}

static bool test_changes(Search *s) {
  s->pending.count = 0;
  visit(s, &s->loop->regions[0]->yields.items[FOR_GOES_ON], 1);
  while (s->pending.count) {
    Node *node = s->pending.items[--s->pending.count];
    if (node->owner == s->loop) return true;
    if (node->owner) visit(s, &node->owner, 1);
    visit(s, node->operands, node->operand_count);
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++)
      visit(s, node->regions[i]->yields.items, node->regions[i]->yields.count);
  }
  return false;
}

static void find_exits(Node *node, void *context) {
  *(bool *)context |= node->op == OP_TRAP || op_has(node->op, WRITES);
}

static void stop_if_endless(Node *loop, void *context) {
  Search *s = context;
  if (loop->op != OP_FOR || !ir_is_integer(loop->operands[FOR_COUNT], FOREVER)) return;
  Region *body = loop->regions[0];
  bool may_end = false;
  s->loop = loop;
  if (test_changes(s)) return;
  ir_walk(body, find_exits, &may_end);
  if (may_end) return;
  Builder b = {s->kernel, body, NULL, loop->where};
  ir_require(&b, ir_unary(&b, OP_NOT, body->yields.items[FOR_GOES_ON]),
             "this loop never ends, since nothing in it changes its test; to wait for another block, use atomic_load");
  body->yields.items[FOR_GOES_ON] = ir_bool(&b, false);
}

void opt_stop_endless_loops(Kernel *kernel) {
  Search s = {kernel, .seen_in = NEW(kernel->arena, const Node *, kernel->node_count)};
  ir_walk(kernel->body, stop_if_endless, &s);
}
