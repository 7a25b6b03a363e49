// Turns each node into steps. Leaves and shapes are here; the other kinds have a file each.
#include "cpu/chain.h"
#include "cpu/elements.h"

// ---- Leaves

static bool run_leaf(const Step *step, Thread *thread) {
  const Node *node = step->plan;
  const Arguments *arguments = thread->launch->arguments;
  Scalar value = node->at.constant;
  switch (node->op) {
  case OP_NUMBER: value = arguments->numbers[node->at.index]; break;
  case OP_EXTENT: value.i = arguments->arrays[node->at.index]->shape[node->at.axis]; break;
  case OP_STRIDE: value.i = arguments->arrays[node->at.index]->strides[node->at.axis]; break;
  case OP_NUM_BLOCKS: value.i = thread->launch->grid->blocks[node->at.axis]; break;
  default: break;
  }
  scalar_write(node->type.dtype, value, thread->frame + step->out);
  return true;
}

Location lent_value_of(StepPlanner *p, const Node *node) {
  if (node->op == OP_BID) return (Location){.dtype = DTYPE_I64, .offset = node->at.axis * sizeof(int64_t)};
  if (op_has(node->op, LEAF) && !p->values[node->id].uniform) {
    Location value = new_value(p, node->type.dtype, &node->type.shape);
    value.uniform = true;
    add_setup_step(p, (Step){run_leaf, value.offset, .plan = node});
    bind_value(p, node, value);
  }
  return p->values[node->id];
}

Location value_of(StepPlanner *p, const Node *node) { return settled(p, lent_value_of(p, node)); }

// ---- Shapes

static bool run_iota(const Step *step, Thread *thread) {
  const Node *node = step->plan;
  I32 *out = &AT(I32, step->out);
  for (int i = 0, side = node->type.shape.sides[node->at.axis]; i < side; i += STRIP)
    for (int j = 0; j < STRIP; j++) out[i + j] = i + j;
  return true;
}

// Made once for a thread, in a place that is never handed on.
static Location plan_iota(StepPlanner *p, const Node *node) {
  Location value = {.dtype = DTYPE_I32, .shape = node->type.shape, .uniform = true};
  value.strides[node->at.axis] = 1;
  value.offset = new_slot(p, (value.shape.sides[node->at.axis] + STRIP) * sizeof(I32));
  add_setup_step(p, (Step){run_iota, value.offset, .plan = node});
  return value;
}

static Location plan_reshape(StepPlanner *p, Location value, const Shape *shape) {
  if (is_splat(&value)) {
    value.shape.rank = 0;
    return broadcast_value(value, shape);
  }
  int axes[MAX_RANK];
  if (shape_match_axes(&value.shape, shape, axes)) {
    Location same = value;
    same.shape = *shape;
    for (int axis = 0; axis < shape->rank; axis++) same.strides[axis] = axes[axis] < 0 ? 0 : value.strides[axes[axis]];
    return same;
  }
  value = dense_value(p, value);
  return dense_at(&value, value.dtype, shape);
}

// Only an operation on several operands reads a loan that repeats.
static Location plan_broadcast(StepPlanner *p, const Node *node, Location value) {
  const Node *user = p->lives[node->id].uses == 1 ? p->lives[node->id].user : NULL;
  bool lends = user && user->region == node->region && op_has(user->op, ELEMENTWISE) && user->operand_count > 1;
  return broadcast_value(lends ? value : settled(p, value), &node->type.shape);
}

// A product or a store takes any strides, and so saves the copy.
static Location plan_permute(StepPlanner *p, const Node *node, Location value) {
  const Node *user = p->lives[node->id].uses == 1 ? p->lives[node->id].user : NULL;
  value = permute_value(&value, node->at.axes);
  if (user && user->region == node->region && (user->op == OP_MMA || user->op == OP_STORE)) return value;
  Location compact = compact_value(value);
  return broadcast_value(is_dense(&compact) ? compact : dense_copy(p, &compact), &value.shape);
}

// ---- Regions

// Whether it takes no buffer, reads none, and writes no array.
static bool is_slight(const Node *node) {
  if (node->op == OP_VIEW || (node->op == OP_BROADCAST && !source_of(node)->type.shape.rank)) return true;
  if (node->op == OP_RESHAPE)
    return shape_match_axes(&source_of(node)->type.shape, &node->type.shape, (int[MAX_RANK]){0});
  return op_has(node->op, ELEMENTWISE) && !node->type.shape.rank;
}

// Whether the node's steps may come before the open chain, or join it.
static bool leaves_chain_open(StepPlanner *p, const Node *node) {
  if (node->op == OP_STORE) {
    Location mask = lent_value_of(p, node->operands[ACCESS_MASK]),
             tile = lent_value_of(p, node->operands[ACCESS_VALUES]);
    return is_splat(&mask) && ends_chain(p, &tile);
  }
  return op_has(node->op, ELEMENTWISE) || node->op == OP_LOAD || node->op == OP_VIEW || node->op == OP_BROADCAST ||
         node->op == OP_RESHAPE || node->op == OP_IOTA;
}

static void plan_node(StepPlanner *p, const Node *node) {
  if (!leaves_chain_open(p, node)) close_chain(p);
  p->links = op_has(node->op, ELEMENTWISE);
  Location first = node->operand_count ? lent_value_of(p, node->operands[0]) : (Location){0};
  if (!is_slight(node) && node->op != OP_STORE) p->tail = 0;
  switch (node->op) {
  case OP_IOTA: bind_value(p, node, plan_iota(p, node)); break;
  case OP_BROADCAST: bind_value(p, node, plan_broadcast(p, node, first)); break;
  case OP_RESHAPE: bind_value(p, node, plan_reshape(p, first, &node->type.shape)); break;
  case OP_PERMUTE: bind_value(p, node, plan_permute(p, node, first)); break;
  case OP_TAKE: bind_value(p, node, plan_take(p, node)); break;
  case OP_SORTED: bind_value(p, node, plan_sorted(p, node)); break;
  case OP_MMA: bind_value(p, node, plan_mma(p, node)); break;
  case OP_TEXTURE: bind_value(p, node, value_of(p, node->operands[1])); break;
  case OP_REDUCE:
  case OP_SCAN: plan_combine(p, node); break;
  case OP_VIEW: plan_view(p, node); break;
  case OP_IF: plan_if(p, node); break;
  case OP_FOR: plan_for(p, node); break;
  case OP_PRINT:
  case OP_TRAP: plan_report(p, node); break;
  case OP_CHECK: plan_check(p, node); break;
  default:
    if (!op_has(node->op, ELEMENTWISE))
      plan_access(p, node);
    else if (!leave_to_reduction(p, node))
      plan_elementwise(p, node);
  }
}

void plan_region(StepPlanner *p, const Region *region) {
  int outer_loans = p->outer_loans;
  p->outer_loans = p->loans.count;
  p->tail = 0;
  EACH_NODE (node, region) {
    p->now = p->lives[node->id].start;
    plan_node(p, node);
  }
  p->now++; // what the last node alone reads is no longer needed
  close_chain(p);
  p->links = false;
  p->loans.count = p->outer_loans;
  p->outer_loans = outer_loans;
  if (region->owner) p->now = p->lives[region->owner->id].finish;
}

const CpuProgram *cpu_prepare(Arena *arena, const Kernel *kernel, bool checked) {
  kernel = without_networks(arena, kernel);
  CpuProgram *program = NEW(arena, CpuProgram, 1);
  *program = (CpuProgram){.kernel = kernel, .checked = checked, .loops = loops_choose()};
  StepPlanner p = {.arena = arena,
                   .program = program,
                   .steps = &program->block,
                   .lives = NEW(arena, Life, kernel->node_count),
                   .values = NEW(arena, Location, kernel->node_count)};
  new_slot(&p, GRID_RANK * sizeof(int64_t));
  find_lives(&p, kernel);
  plan_region(&p, kernel->body);
  add_instruction(&p, CODE_END, (Step){0});
  PUSH(arena, program->setup.list, (Instruction){.code = CODE_END});
  program->pace = (int)LESSER(p.foreseen_bytes / GREATER(p.hints, 1) + 1, CACHE_LINE);
  // Hints for a small part of what is foreseen cost more than they bring.
  if (p.foreseen_bytes > 3 * CACHE_LINE * p.hints) program->foresights = 0;
  // A loop may read a strip from any slot.
  new_slot(&p, STRIP * sizeof(Scalar));
  return program;
}
