// Questions about loops that the passes which rearrange them share.
#pragma once

#include "lower/lowering.h"

static inline bool runs_all_iterations(const Node *loop) {
  return ir_is_integer(loop->regions[0]->yields.items[0], true);
}

// The number, among the loop's parameters, of the one that takes this value and is its only user; else 0.
static inline int carried_as(const Node *loop, const Node *value) {
  const Nodes *yields = &loop->regions[0]->yields;
  for (int i = 1; i < yields->count && value->uses == 1; i++)
    if (yields->items[i] == value) return i;
  return 0;
}

static inline bool is_own_slot(const Node *loop, const Node *base) {
  return base->op == OP_ACQUIRE && base->region == loop->regions[0] && ir_is_integer(base->operands[0], true);
}

static inline Node *has_run(Builder *b, Node *count) { return with(b, OP_NE, count, 0); }
