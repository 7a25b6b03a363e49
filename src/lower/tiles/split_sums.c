// Split-K within a cluster, which the hint `split` asks for. That many blocks do one job together, each with its share
// of the trips of the loops that only add up mmas:
//
//     for k = 1, n do acc = mma(a[k], b[k], acc) end        for k = n * part // parts + 1, n * (part + 1) // parts ...
//     store(f(acc))                                    =>   acc = the sum of all blocks' acc, in the order of their
//     parts
//                                                           store(f(acc)), in the warps that this block owns
//
// The blocks run together, so the sum needs no second launch and no memory of the device's. Each warp's sums go only to
// the block that owns that warp, and are rubbish in the others. So they may reach nothing but a store, element by
// element, and the kernel may have no other effect.
#include "ir/fold.h"
#include "lower/loops.h"
#include "lower/passes.h"

typedef struct Survey {
  Lowering *l;
  Nodes loops;
  bool *partial; // by node: it is right only in the warps that the block owns
  const Node *stores[MAX_ARRAYS];
  const char *obstacle;
} Survey;

static void overrule(Survey *s, const char *reason) {
  if (!s->obstacle) s->obstacle = reason;
}

static bool only_sums(const Node *loop) {
  const Region *body = loop->regions[0];
  if (!loop->results.count || enclosing_loop(loop) || !runs_all_iterations(loop) || ir_has_trait(loop, EFFECT))
    return false;
  for (int i = FOR_CARRIED; i < loop->operand_count; i++) {
    const Node *first = ir_as_constant(loop->operands[i]), *mma = body->yields.items[i];
    if (!first || first->at.constant.i != 0 || mma->op != OP_MMA || mma->uses != 1 ||
        mma->operands[MMA_ACC] != body->parameters.items[i] || mma->operands[MMA_ACC]->uses != 1)
      return false;
  }
  return true;
}

static bool same_place(const Node *load, const Node *store) {
  bool same = access_view(load) == access_view(store) && shape_equal(work_shape(load), work_shape(store));
  for (int axis = 0; same && axis < view_rank(access_view(load)); axis++)
    same = access_coordinates(load)[axis] == access_coordinates(store)[axis];
  return same && load->at.pad_mode == PAD_VALUE;
}

static void survey_effect(Node *node, void *context) {
  Survey *s = context;
  if (!op_has(node->op, EFFECT) || node->op == OP_TRAP || node->op == OP_CHECK) return;
  if (node->op != OP_STORE || enclosing_loop(node) || s->stores[access_array(node)] || s->l->facts.overlap)
    overrule(s, "the kernel does more than store one tile to each of some separate arrays");
  else
    s->stores[access_array(node)] = node;
}

// What a block reads of an array that is written is sure only where that block does the writing.
static void survey_node(Node *node, void *context) {
  Survey *s = context;
  bool takes_partial = false;
  for (int i = 0; i < node->operand_count; i++) takes_partial |= s->partial[node->operands[i]->id];
  s->partial[node->id] = takes_partial;
  if (takes_partial && !op_has(node->op, ELEMENTWISE) && node->op != OP_STORE)
    overrule(s, "the sums go through more than elementwise work on their way to a store");
  const Node *store = op_has(node->op, READS) ? s->stores[access_array(node)] : NULL;
  if (store && (node->op != OP_LOAD || !is_tile(node) || !same_place(node, store)))
    overrule(s, "the kernel reads an array that it writes, at another place");
  s->partial[node->id] |= store != NULL;
  if (node->op != OP_FOR || !only_sums(node)) return;
  PUSH(s->l->arena, s->loops, node);
  for (int i = 0; i < node->results.count; i++) s->partial[node->results.items[i]->id] = true;
}

static void survey_yields(Node *node, void *context) {
  Survey *s = context;
  for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++)
    for (int j = 0; j < node->regions[i]->yields.count; j++)
      if (s->partial[node->regions[i]->yields.items[j]->id])
        overrule(s, "the sums leave a branch or go round a loop on their way to a store");
}

// Whether all that uses rings comes before the loop's end, and all stores after it.
static bool ends_the_loads(const Node *loop) {
  if (loop->region->owner) return false;
  for (const Node *node = loop->previous; node; node = node->previous)
    if (contains(node, OP_STORE)) return false;
  for (const Node *node = loop->next; node; node = node->next)
    if (contains(node, OP_MMA)) return false;
  return true;
}

static Node *trips_before(Lowering *l, Builder *b, Node *count, Node *part) {
  // No loop of so many trips ends, and the product stays in range.
  count = with(b, OP_MIN, count, INT64_MAX / MOST_SPLIT);
  return with(b, OP_FLOOR_DIV, ir_binary(b, OP_MUL, count, part), l->plan.split);
}

static void split_loop(Lowering *l, Node *loop) {
  Builder b = ir_before(l->kernel, loop), body = new_region(&b);
  const Region *old = loop->regions[0];
  Node **map = NEW(l->arena, Node *, l->kernel->node_count);
  Node *part = as_i64(&b, split_part(l, &b)), *all = as_i64(&b, loop->operands[FOR_COUNT]);
  Node *first = trips_before(l, &b, all, part), *end = trips_before(l, &b, all, with(&b, OP_ADD, part, 1));
  Node *count = with(&b, OP_MAX, ir_binary(&b, OP_SUB, end, first), 0), *counter = counter_of(loop);
  Node *trip = ir_node(&body, OP_ADD, counter->type, NULL, OPERANDS(ir_counter(&body, body.region, count), first));
  trip->range = counter->range;
  map[counter->id] = trip;
  for (int i = FOR_CARRIED; i < old->parameters.count; i++)
    map[old->parameters.items[i]->id] = ir_parameter(&body, body.region, old->parameters.items[i]->type);
  EACH_NODE (node, old) ir_copy(&body, node, map);
  for (int i = 0; i < old->yields.count; i++) yield(&body, stand_in(old->yields.items[i], loop, map));
  Node *shorter = ir_for(&b, count, loop->operands + FOR_CARRIED, body.region);
  note_tile(l, shorter)->is_split = true;
  for (int i = 0; i < loop->results.count; i++) ir_replace(loop->results.items[i], shorter->results.items[i]);
  ir_remove(loop);
}

Node *split_part(const Lowering *l, Builder *b) {
  Node *part = ir_node(b, OP_PART, (Type){.dtype = DTYPE_I32}, NULL, 0, NULL);
  part->range = (Range){0, l->plan.split - 1, 0};
  return part;
}

void split_sums(Lowering *l) {
  if (l->facts.split == 1 || !l->target.clusters) return;
  Survey s = {l, .partial = NEW(l->arena, bool, l->kernel->node_count)};
  ir_count_uses(l->kernel);
  ir_walk(l->kernel->body, survey_effect, &s);
  ir_walk(l->kernel->body, survey_node, &s);
  ir_walk(l->kernel->body, survey_yields, &s);
  if (!s.loops.count) overrule(&s, "no loop only adds mmas to zeros");
  if (!l->budget.split) overrule(&s, "shared memory has no room for the sums; use smaller tiles");
  l->split_obstacle = s.obstacle;
  if (s.obstacle) return;
  l->plan.split = l->facts.split;
  l->rings_fall_free = s.loops.count == 1 && ends_the_loads(s.loops.items[0]);
  for (int i = 0; i < s.loops.count; i++) split_loop(l, s.loops.items[i]);
  ir_walk(l->kernel->body, NULL, NULL);
}
