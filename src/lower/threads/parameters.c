// Finishes the plan: the kernel's name, and a parameter for each thing of the launch's that its code reads.
#include <string.h>

#include "lower/passes.h"

const char *name_like(Arena *arena, const char *users, const char *suffix) {
  enum { LONGEST = 40 };
  char stem[LONGEST + 1];
  int length = 0;
  for (const char *at = users ? users : ""; *at && length < LONGEST; at++) {
    bool upper = *at >= 'A' && *at <= 'Z', letter = upper || (*at >= 'a' && *at <= 'z');
    if (letter || (length && *at >= '0' && *at <= '9'))
      stem[length++] = (char)(upper ? *at - 'A' + 'a' : *at);
    else if (length && stem[length - 1] != '_')
      stem[length++] = '_';
  }
  if (length && stem[length - 1] == '_') length--;
  return length ? arena_format(arena, "%.*s_%s", length, stem, suffix) : arena_format(arena, "v%s", suffix);
}

int find_parameter(const Plan *plan, Parameter wanted) {
  for (int i = 0; i < plan->parameters.count; i++)
    if (!memcmp(&plan->parameters.items[i], &wanted, sizeof wanted)) return i;
  return -1;
}

static void add(Lowering *l, ParameterKind kind, int index, int axis) {
  Parameter wanted = {kind, index, axis};
  if (find_parameter(&l->plan, wanted) >= 0) return;
  if (l->plan.parameters.count == MAX_PARAMETERS)
    arena_fail(l->arena, "the kernel needs more than %d numbers, extents and strides; pass fewer arrays",
               MAX_PARAMETERS);
  PUSH(l->arena, l->plan.parameters, wanted);
}

static void add_for_node(Lowering *l, const Node *node) {
  const Attributes *at = &node->at;
  switch (node->op) {
  case OP_NUMBER: add(l, PARAMETER_NUMBER, at->index, 0); break;
  case OP_EXTENT: add(l, PARAMETER_EXTENT, at->index, at->axis); break;
  case OP_STRIDE: add(l, PARAMETER_STRIDE, at->index, at->axis); break;
  case OP_NUM_BLOCKS: add(l, PARAMETER_NUM_BLOCKS, 0, at->axis); break;
  case OP_FILTER: add(l, PARAMETER_TEXTURE, at->index, 0); break;
  case OP_READ:
  case OP_FETCH:
  case OP_WRITE:
  case OP_UPDATE:
  case OP_COPY: add(l, PARAMETER_DATA, at->index, 0); break;
  case OP_RESERVE: // each RECORD has one
    add(l, at->fails ? PARAMETER_TRAPS : PARAMETER_PRINTS, 0, 0);
    add(l, PARAMETER_TAG, 0, 0);
    break;
  default: break;
  }
}

static void add_for_leaves(Lowering *l, Node *const *values, int count) {
  for (int i = 0; i < count; i++)
    if (op_has(values[i]->op, LEAF)) add_for_node(l, values[i]);
}

static void visit_node(Node *node, void *context) {
  add_for_leaves(context, node->operands, node->operand_count);
  add_for_node(context, node);
  for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++)
    add_for_leaves(context, node->regions[i]->yields.items, node->regions[i]->yields.count);
}

// Without wgmma, four warps alone leave a multiprocessor idle whenever they wait for their operands.
static int resident_blocks(const Lowering *l) {
  if (!l->has_producer) return 0;
  return l->light_mmas && l->thread_bits <= WARPGROUP_BITS && 2 * l->plan.shared_bytes < l->target.shared_bytes ? 2 : 1;
}

void finish_plan(Lowering *l) {
  l->plan.resident_blocks = resident_blocks(l);
  l->plan.entry = name_like(l->arena, l->kernel->name, "kernel");
  l->plan.starts_early = l->target.early_start;
  for (int map = 0; map < l->plan.tensor_maps.count; map++) add(l, PARAMETER_TENSOR_MAP, map, 0);
  ir_walk(l->kernel->body, visit_node, l);
}
