// A loop that walks several axes with one index divides it on every trip, by a size that only the launch knows. That is
// some thirty instructions, each of which waits for the last. This pass has the loop carry the quotient and the
// remainder, and count them up.
#include "ir/fold.h"
#include "lower/loops.h"
#include "lower/passes.h"

typedef struct Counter {
  Node *dividend, *divisor, *quotient, *remainder;
} Counter;

typedef struct Counting {
  Lowering *l;
  Node *loop;
  VECTOR(Counter) counters;
} Counting;

static bool is_natural(const Node *x) { return !is_tile(x) && x->range.low >= 0 && x->range.high <= INT32_MAX; }

// If x rises by 1 on each trip, its value on the first, in i64. Else NULL.
static Node *first_value(Builder *before, Node *x, const Node *loop) {
  if (x == counter_of(loop)) return as_i64(before, ir_integer(before, 0));
  if (!ir_is_inside(x, loop) || !dtype_is_integer(x->type.dtype)) return NULL;
  if (x->op == OP_CONVERT && range_fits(source_of(x), x->type.dtype)) return first_value(before, source_of(x), loop);
  for (int i = 0; i < 2 && x->op == OP_ADD && range_is_exact(x); i++) {
    Node *rising = ir_is_inside(x->operands[!i], loop) ? NULL : first_value(before, x->operands[i], loop);
    if (rising) return ir_binary(before, OP_ADD, rising, as_i64(before, x->operands[!i]));
  }
  return NULL;
}

// A divisor of 0 gives 0 for both, as it does in a division.
static const Counter *counter_for(Counting *c, Node *dividend, Node *divisor) {
  for (int i = 0; i < c->counters.count; i++)
    if (c->counters.items[i].dividend == dividend && c->counters.items[i].divisor == divisor)
      return &c->counters.items[i];
  Builder before = ir_before(c->l->kernel, c->loop), end = {c->l->kernel, c->loop->regions[0], NULL, c->loop->where};
  Node *first = first_value(&before, dividend, c->loop);
  if (!first) return NULL;
  Node *period = as_i32(&before, divisor), *step = with(&before, OP_MIN, period, 1);
  first = as_i32(&before, first);
  Node *quotient = ir_add_carried(&end, c->loop, ir_binary(&before, OP_FLOOR_DIV, first, period));
  Node *remainder = ir_add_carried(&end, c->loop, ir_binary(&before, OP_MOD, first, period));
  Node *next = with(&end, OP_ADD, remainder, 1), *wraps = ir_binary(&end, OP_LE, period, next);
  ir_yield_carried(&end, c->loop, ir_select(&end, wraps, ir_binary(&end, OP_ADD, quotient, step), quotient));
  ir_yield_carried(&end, c->loop, ir_select(&end, wraps, small_constant(&end, 0), next));
  PUSH(c->l->arena, c->counters, (Counter){dividend, divisor, quotient, remainder});
  return &c->counters.items[c->counters.count - 1];
}

static void count_division(Node *node, void *context) {
  Counting *c = context;
  if ((node->op != OP_FLOOR_DIV && node->op != OP_MOD) || !dtype_is_integer(node->type.dtype)) return;
  Node *dividend = node->operands[0], *divisor = node->operands[1];
  if (!is_natural(dividend) || !is_natural(divisor) || ir_as_constant(divisor) || ir_is_inside(divisor, c->loop))
    return;
  const Counter *counter = counter_for(c, dividend, divisor);
  if (!counter) return;
  Builder b = ir_before(c->l->kernel, node);
  Node *counted = node->op == OP_MOD ? counter->remainder : counter->quotient;
  if (node->type.dtype != DTYPE_I32) counted = ir_node(&b, OP_CONVERT, node->type, NULL, OPERANDS(counted));
  counted->range = node->range;
  ir_replace(node, counted);
}

static void count_in_loop(Node *loop, void *l) {
  if (loop->op == OP_FOR) ir_walk(loop->regions[0], count_division, &(Counting){.l = l, .loop = loop});
}

void count_divisions(Lowering *l) { ir_walk(l->kernel->body, count_in_loop, l); }
