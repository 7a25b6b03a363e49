// The conditions of the checks are copied, with all that they are computed from, into a list of terms. A launch gives
// the leaves their ranges, and the builder's own rules for ranges do the rest.
#include "opt/proof.h"

#include <string.h>

#include "ir/fold.h"

enum { MEMORIES = 4, DEEPEST = 64 };
#define MODERATE ((int64_t)1 << 60) // sums of a few such numbers cannot wrap

// A condition, and the value with which its check passes.
typedef struct Claim {
  Node *term;
  bool value;
} Claim;

struct Proof {
  Nodes leaves, terms; // the terms are in order of use, and in no region
  VECTOR(Claim) claims;
  // The leaves of the latest launches, with each one's verdict after them: sizes mostly repeat.
  int64_t *memories;
  int remembered;
};

// ---- Finding the claims

typedef enum Knowledge { UNSEEN, KNOWN_AT_LAUNCH, UNKNOWN_AT_LAUNCH } Knowledge;

typedef struct Finder {
  Kernel *kernel; // the copy, from which the checks are taken
  Proof *proof;
  // By id.
  uint8_t *knowledge;
  Node **terms;
} Finder;

// The values that a node's range follows from. Returns how many, or -1 if a launch tells nothing about it.
static int sources_of(const Node *node, Node **sources) {
  const Node *owner = node->owner;
  if (dtype_is_float(node->type.dtype)) return -1;
  if (node->op == OP_PARAMETER && owner->op == OP_FOR && node->at.index == 0) {
    sources[0] = owner->operands[0];
    return ir_is_integer(sources[0], FOREVER) ? -1 : 1;
  }
  if (node->op == OP_RESULT && owner->op == OP_IF) {
    sources[0] = owner->operands[0];
    for (int side = 0; side < 2; side++) sources[1 + side] = owner->regions[side]->yields.items[node->at.index];
    return 3;
  }
  bool rearranges = node->op == OP_IOTA || node->op == OP_BROADCAST || node->op == OP_RESHAPE || node->op == OP_PERMUTE;
  if (!op_has(node->op, LEAF | ELEMENTWISE) && !rearranges) return -1;
  for (int i = 0; i < node->operand_count; i++) sources[i] = node->operands[i];
  return node->operand_count;
}

static bool is_known_at_launch(Finder *f, Node *node, int depth) {
  if (f->knowledge[node->id] == UNSEEN) {
    Node *sources[3];
    int count = depth < DEEPEST ? sources_of(node, sources) : -1;
    bool known = count >= 0;
    for (int i = 0; i < count && known; i++) known = is_known_at_launch(f, sources[i], depth + 1);
    f->knowledge[node->id] = known ? KNOWN_AT_LAUNCH : UNKNOWN_AT_LAUNCH;
  }
  return f->knowledge[node->id] == KNOWN_AT_LAUNCH;
}

static Node *without_offset(Node *x, int64_t *offset) {
  x = ir_split_offset(x, offset);
  return x && *offset >= -INT32_MAX && *offset <= INT32_MAX ? x : NULL;
}

static bool is_moderate(const Node *x) { return x->range.low >= -MODERATE && x->range.high <= MODERATE; }

// Ranges do not know that a loop which starts later makes fewer trips. If the node is a loop's variable,
// first + trip * step, with (last - first) // step trips, both but for constants, it is at most last + *slack.
static Node *last_of_loop(const Node *node, int64_t *slack) {
  if (node->op != OP_ADD || node->type.dtype != DTYPE_I64) return NULL;
  int64_t step = 1, more_trips, offset = 0;
  const Node *first = node->operands[0], *trip = node->operands[1];
  if (trip->op == OP_MUL && trip->operands[1]->op == OP_CONSTANT)
    step = trip->operands[1]->at.constant.i, trip = trip->operands[0];
  while (is_alias(trip)) trip = source_of(trip);
  if (trip->op != OP_PARAMETER || trip->owner->op != OP_FOR || trip->at.index != FOR_COUNTER) return NULL;
  const Node *count = trip->owner->operands[FOR_COUNT];
  if (count->op != OP_MAX || !ir_is_integer(count->operands[1], 0) || step < 1 || step > INT32_MAX) return NULL;
  Node *span = without_offset(count->operands[0], &more_trips);
  if (span && step > 1)
    span = span->op == OP_FLOOR_DIV && ir_is_integer(span->operands[1], step) ? without_offset(source_of(span), &offset)
                                                                              : NULL;
  if (!span || span->op != OP_SUB || span->operands[1] != first) return NULL;
  *slack = offset + (more_trips - 1) * step;
  return is_moderate(first) && is_moderate(span->operands[0]) ? span->operands[0] : NULL;
}

static Node *new_term(Finder *f, const Node *like, Op op, int count, Node *const *sources) {
  Arena *arena = f->kernel->arena;
  Node *term = NEW(arena, Node, 1), **operands = NEW(arena, Node *, count);
  for (int i = 0; i < count; i++) operands[i] = sources[i];
  *term = (Node){.op = op, .type = like->type, .at = like->at, .operand_count = count, .operands = operands};
  if (op_has(op, LEAF))
    PUSH(arena, f->proof->leaves, term);
  else
    PUSH(arena, f->proof->terms, term);
  return term;
}

static Node *term_for(Finder *f, Node *node) {
  if (node->op == OP_CONSTANT || node->op == OP_IOTA) return node;
  if (f->terms[node->id]) return f->terms[node->id];
  int64_t slack;
  Node *sources[3], *last = last_of_loop(node, &slack);
  int count = sources_of(node, sources);
  for (int i = 0; i < count; i++) sources[i] = term_for(f, sources[i]);
  Node *term = new_term(f, node, node->op == OP_RESULT ? OP_SELECT : node->op, count, sources);
  if (last) {
    Node *more = ir_integer(&(Builder){.kernel = f->kernel}, slack);
    Node *most = new_term(f, node, OP_ADD, 2, (Node *[]){term_for(f, last), more});
    term = new_term(f, node, OP_MIN, 2, (Node *[]){term, most});
  }
  return f->terms[node->id] = term;
}

// Whether this side of a branch is there only to fail, or to find out whether it must.
static bool is_for_failing(const Node *branch, int side) {
  const Region *arm = branch->regions[side];
  return arm->last && (arm->last->op == OP_TRAP || (branch->at.guards && !side));
}

static void inline_arm(Node *branch, int side) {
  const Region *arm = branch->regions[side];
  EACH_NODE (node, arm) ir_move(node, branch->region, branch);
  for (int i = 0; i < branch->results.count; i++) ir_replace(branch->results.items[i], arm->yields.items[i]);
  ir_remove(branch);
}

static bool claim(Finder *f, Node *condition, bool value) {
  if (!is_known_at_launch(f, condition, 0)) return false;
  PUSH(f->kernel->arena, f->proof->claims, (Claim){term_for(f, condition), value});
  return true;
}

static void find_claims(Finder *f, Region *region, Nodes *settled) {
  EACH_NODE (node, region) {
    if (node->op == OP_CHECK && claim(f, node->operands[CHECK_SUSPECT], false)) PUSH(f->kernel->arena, *settled, node);
    int failing = node->op != OP_IF ? -1 : is_for_failing(node, 0) ? 0 : is_for_failing(node, 1) ? 1 : -1;
    if (failing >= 0 && !claim(f, node->operands[0], failing)) failing = -1;
    for (int i = 0; i < 2 && node->regions[i]; i++)
      if (i != failing) find_claims(f, node->regions[i], settled);
    if (failing >= 0) PUSH(f->kernel->arena, *settled, node);
  }
}

Proof *proof_new(Kernel *kernel, Kernel **without) {
  if (!kernel->messages.count) return NULL;
  Arena *arena = kernel->arena;
  Kernel *copy = *without = ir_copy_kernel(arena, kernel);
  int count = copy->node_count;
  Finder f = {copy, NEW(arena, Proof, 1), NEW(arena, uint8_t, count), NEW(arena, Node *, count)};
  Nodes settled = {0};
  find_claims(&f, copy->body, &settled);
  for (int i = 0; i < settled.count; i++) {
    Node *node = settled.items[i];
    if (node->op == OP_IF)
      inline_arm(node, is_for_failing(node, 0));
    else
      ir_remove(node);
  }
  f.proof->memories = NEW(arena, int64_t, MEMORIES * (f.proof->leaves.count + 1));
  return settled.count ? f.proof : NULL;
}

// ---- At a launch

static int64_t leaf_value(const Node *leaf, const Grid *grid, const Arguments *arguments) {
  switch (leaf->op) {
  case OP_NUMBER: return arguments->numbers[leaf->at.index].i;
  case OP_EXTENT: return arguments->arrays[leaf->at.index]->shape[leaf->at.axis];
  case OP_STRIDE: {
    const Strided *array = arguments->arrays[leaf->at.index];
    return array->dtype == DTYPE_C128 ? complex_words(array).strides[leaf->at.axis] : array->strides[leaf->at.axis];
  }
  default: return grid->blocks[leaf->at.axis];
  }
}

static bool is_one_value(const Node *term) { return term->range.low == term->range.high; }

static Range range_of_term(const Node *term) {
  Node *const *operands = term->operands;
  if (term->op == OP_PARAMETER) return range_of_counter(operands[0]);
  if (term->op == OP_SELECT && is_one_value(operands[0])) return operands[operands[0]->range.low ? 1 : 2]->range;
  if (!op_has(term->op, ON_INTEGER | ON_BOOL) || !is_one_value(operands[0]) ||
      !is_one_value(operands[term->operand_count - 1]) || term->type.dtype == DTYPE_U64)
    return range_of_node(term);
  Scalar values[] = {{.i = operands[0]->range.low}, {.i = operands[term->operand_count - 1]->range.low}};
  int64_t value = op_apply(term->op, operands[0]->type.dtype, values).i;
  return (Range){value, value, 0};
}

static bool prove(const Proof *proof, const int64_t *leaves) {
  for (int i = 0; i < proof->leaves.count; i++) {
    Node *leaf = proof->leaves.items[i];
    leaf->range = leaf->op == OP_BID ? (Range){0, leaves[i] - 1, 0} : (Range){leaves[i], leaves[i], 0};
  }
  for (int i = 0; i < proof->terms.count; i++) proof->terms.items[i]->range = range_of_term(proof->terms.items[i]);
  for (int i = 0; i < proof->claims.count; i++) {
    const Claim *claim = &proof->claims.items[i];
    if (!is_one_value(claim->term) || claim->term->range.low != claim->value) return false;
  }
  return true;
}

bool proof_holds(Proof *proof, const Grid *grid, const Arguments *arguments) {
  int count = proof->leaves.count;
  int64_t leaves[MAX_NUMBERS + 2 * MAX_ARRAYS * MAX_RANK + 2 * GRID_RANK];
  for (int i = 0; i < count; i++) leaves[i] = leaf_value(proof->leaves.items[i], grid, arguments);
  size_t bytes = sizeof(int64_t) * (size_t)count;
  for (int i = 0; i < MEMORIES && i < proof->remembered; i++) {
    const int64_t *memory = proof->memories + i * (count + 1);
    if (!memcmp(memory, leaves, bytes)) return memory[count];
  }
  if (proof->remembered == 2 * MEMORIES) proof->remembered = MEMORIES;
  int64_t *memory = proof->memories + proof->remembered++ % MEMORIES * (count + 1);
  memcpy(memory, leaves, bytes);
  return (memory[count] = prove(proof, leaves));
}
