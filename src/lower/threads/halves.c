// A loop that adds each product to its total by plain arithmetic, as those of f8 do, needs registers for both. Where
// they would not fit, the product is taken in halves, which use the same registers in turn:
//
//     t = a x b;  total += scale * t     becomes     t = a1 x b;  total1 += scale1 * t;  t = a2 x b;  total2 += ...
//
// One warpgroup then adds while the tensor cores work for the other.
#include "lower/loops.h"
#include "lower/passes.h"

enum { MOST_SUMS = 192, LONGEST_CHAIN = 8 };

// Each node is the only user of the one before, from a product to a value that its loop carries.
typedef struct Chain {
  Node *nodes[LONGEST_CHAIN];
  int count;
} Chain;

static bool find_chain(Node *wgmma, Chain *chain) {
  *chain = (Chain){{wgmma}, 1};
  Node *last = wgmma;
  for (Node *node = wgmma->next; node && last->uses == 1 && !contains(node, OP_WGMMA); node = node->next) {
    if (!touches(node, last)) continue;
    if (!op_has(node->op, ELEMENTWISE) || chain->count == LONGEST_CHAIN) return false;
    chain->nodes[chain->count++] = last = node;
    if (carried_as(wgmma->region->owner, last)) return true;
  }
  return false;
}

static Node *numbers(Builder *b, int count) {
  return count > 1 ? ir_iota(b, &(Shape){1, {count}}, 0) : small_constant(b, 0);
}

static Node *picked(Builder *b, Node *x, Node *indices) {
  if (!is_tile(x)) return x;
  if (x->op == OP_BROADCAST) return ir_broadcast(b, source_of(x), &indices->type.shape);
  return ir_node(b, OP_PICK, (Type){.dtype = x->type.dtype, .shape = indices->type.shape}, NULL, OPERANDS(x, indices));
}

// The sums of one instruction, with their padding.
static int part_size(const Node *wgmma) { return 1 << log2_ceil(wgmma->thread_notes->mma->columns / 2); }

// Half of the instructions, or if each spans all the sums, half of its columns.
static Node *start_half(Lowering *l, Builder *b, const Node *wgmma, Node *registers, int half) {
  Type type = {.dtype = wgmma->type.dtype, .shape = registers->type.shape};
  int parts = count_of(wgmma) / part_size(wgmma);
  Node *operands[WGMMA_OPERANDS];
  for (int i = 0; i < WGMMA_OPERANDS; i++) operands[i] = wgmma->operands[i];
  operands[WGMMA_ACC] = picked(b, operands[WGMMA_ACC], registers);
  operands[WGMMA_ACC_AT] = small_constant(b, 0);
  ThreadNotes how = *wgmma->thread_notes;
  if (parts == 1) {
    MmaPlan *plan = NEW(l->arena, MmaPlan, 1);
    int first_columns = count_of(wgmma);
    *plan = *how.mma;
    plan->columns = half ? plan->columns - first_columns : first_columns;
    how.mma = plan;
    uint32_t offset = linear_apply(&how.swizzles[1].offsets, (uint32_t)(half * first_columns));
    operands[WGMMA_B_START] = with(b, OP_ADD, operands[WGMMA_B_START], offset);
  } else {
    Node *own = with(b, OP_ADD, with(b, OP_MUL, numbers(b, wgmma->at.instructions / 2), 2), half);
    for (int i = WGMMA_A_AT; i <= WGMMA_ADDS; i++) operands[i] = picked(b, operands[i], own);
  }
  Node *started = ir_node(b, OP_WGMMA, type, &wgmma->at, WGMMA_OPERANDS, operands);
  started->at.instructions /= parts;
  *note_thread(l, started) = how;
  return started;
}

static Node *finish_half(Builder *b, const Chain *chain, Node *x, Node *registers) {
  for (int link = 1; link < chain->count; link++) {
    const Node *node = chain->nodes[link];
    Node *operands[3];
    for (int i = 0; i < node->operand_count; i++)
      operands[i] = node->operands[i] == chain->nodes[link - 1] ? x : picked(b, node->operands[i], registers);
    x = ir_node(b, node->op, (Type){.dtype = node->type.dtype, .shape = x->type.shape}, &node->at, node->operand_count,
                operands);
  }
  return x;
}

static void halve(Lowering *l, Node *wgmma) {
  const Node *loop = wgmma->region->owner;
  if (!loop || loop->op != OP_FOR || !ir_as_constant(wgmma->operands[WGMMA_ACC])) return;
  int count = count_of(wgmma), parts = count / part_size(wgmma);
  Chain chain;
  if (parts * wgmma->thread_notes->mma->columns <= MOST_SUMS || parts > 2 || !find_chain(wgmma, &chain)) return;

  Node *last = chain.nodes[chain.count - 1], *halves[2];
  Builder first = ir_before(l->kernel, wgmma), b = ir_before(l->kernel, last);
  Node *low = numbers(&first, count / 2), *high = with(&first, OP_ADD, low, count / 2);
  halves[0] = finish_half(&b, &chain, start_half(l, &first, wgmma, low, 0), low);
  statement(&b, OP_SETTLE, OPERANDS(halves[0]));
  halves[1] = finish_half(&b, &chain, start_half(l, &b, wgmma, high, 1), high);
  Node *all = numbers(&b, count), *within = with(&b, OP_AND, all, count / 2 - 1);
  Node *whole =
      ir_node(&b, OP_SELECT, last->type, NULL,
              OPERANDS(with(&b, OP_LT, all, count / 2), picked(&b, halves[0], within), picked(&b, halves[1], within)));
  wgmma->region->yields.items[carried_as(loop, last)] = whole;
  whole->uses = 1;
  ir_remove(wgmma);
  for (int link = 1; link < chain.count; link++) ir_remove(chain.nodes[link]);
}

static void halve_in(Lowering *l, Region *region) {
  Node *last = NULL;
  EACH_NODE (node, region) {
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++) halve_in(l, node->regions[i]);
    if (node->op == OP_WGMMA) last = node;
  }
  if (last) halve(l, last);
}

void halve_products(Lowering *l) {
  if (!l->target.wgmma) return;
  ir_count_uses(l->kernel);
  halve_in(l, l->kernel->body);
}
