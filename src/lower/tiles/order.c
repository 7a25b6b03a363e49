// The order of the blocks. A launch is a line of jobs, and neighbouring jobs run together, so they should share what
// they read: a band of rows and a few columns for a matrix product, else neighbouring memory.
#include "lower/access.h"
#include "lower/passes.h"

typedef struct OrderSurvey {
  Lowering *l;
  uint8_t *axes;     // by node: the block ids that its value depends on
  uint8_t *rising;   // likewise, those that it rises with
  int first, second; // the grid's fastest axis, and the one that makes bands with it or -1
  int next;          // otherwise, the one that comes after it, or -1
  int largest;       // the elements of the access that chose `first`
  bool settled;      // by an mma, which counts for more than any access
} OrderSurvey;

static unsigned axes_of(const OrderSurvey *s, const Node *node) {
  if (node->op == OP_BID) return node->at.axis < s->l->facts.grid_rank ? 1U << node->at.axis : 0;
  return s->axes[node->id];
}

static unsigned rising_axes(const OrderSurvey *s, const Node *node) {
  return node->op == OP_BID ? axes_of(s, node) : s->rising[node->id];
}

// The block ids that the value plainly rises with, as the trip count of a causal loop does.
static unsigned rises_with(const OrderSurvey *s, const Node *node) {
  if (!node->operand_count) return 0;
  const Node *x = node->operands[0], *y = node->operands[node->operand_count - 1];
  switch (node->op) {
  case OP_ADD:
  case OP_MIN:
  case OP_MAX: return rising_axes(s, x) | rising_axes(s, y);
  case OP_SUB:
  case OP_CONVERT: return rising_axes(s, x);
  case OP_MUL:
  case OP_SHL:
  case OP_SHR:
  case OP_FLOOR_DIV: return y->range.low >= 0 ? rising_axes(s, x) : 0;
  default: return 0;
  }
}

// The blocks along an axis that only one operand depends on all read the same tiles of the other.
static void follow_mma(OrderSurvey *s, const Node *mma) {
  unsigned a = axes_of(s, mma->operands[MMA_A]), b = axes_of(s, mma->operands[MMA_B]);
  unsigned only_a = a & ~b, only_b = b & ~a;
  if (!only_a && !only_b) return;
  s->first = __builtin_ctz(only_a ? only_a : only_b);
  s->second = only_a && only_b ? __builtin_ctz(only_b) : -1;
  s->next = -1;
  s->settled = true;
}

// The axis that moves the largest tile along its contiguous side goes fastest, and then that of the side next to it.
static void follow_access(OrderSurvey *s, const Node *access) {
  int inner = access_inner_axis(s->l, access), size = shape_size(work_shape(access));
  unsigned along = inner < 0 ? 0 : axes_of(s, access_coordinates(access)[inner]);
  if (!along || size < s->largest) return;
  s->first = __builtin_ctz(along), s->largest = size;
  int beside = inner ? inner - 1 : 1;
  unsigned across = beside < view_rank(access_view(access)) ? axes_of(s, access_coordinates(access)[beside]) : 0;
  across &= ~(1U << s->first);
  s->next = across ? __builtin_ctz(across) : -1;
}

static void survey_node(OrderSurvey *s, const Node *node) {
  unsigned axes = 0;
  for (int i = 0; i < node->operand_count; i++) axes |= axes_of(s, node->operands[i]);
  s->axes[node->id] = (uint8_t)axes;
  s->rising[node->id] = (uint8_t)rises_with(s, node);
  for (int i = 0; i < node->results.count; i++) s->axes[node->results.items[i]->id] = (uint8_t)axes;

  for (int axis = 0; node->op == OP_FOR && axis < GRID_RANK; axis++)
    s->l->order.reversed[axis] |= rising_axes(s, node->operands[FOR_COUNT]) >> axis & 1; // the longest jobs start first
  if (s->settled) return;
  if (node->op == OP_MMA) follow_mma(s, node);
  if (node->op == OP_LOAD || node->op == OP_STORE) follow_access(s, node);
}

static void survey_region(OrderSurvey *s, Region *region) {
  EACH_NODE (node, region) {
    survey_node(s, node);
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++) {
      survey_region(s, node->regions[i]);
      for (int j = 0; node->op == OP_IF && j < node->results.count; j++)
        s->axes[node->results.items[j]->id] |= (uint8_t)axes_of(s, node->regions[i]->yields.items[j]);
    }
  }
}

void choose_order(Lowering *l) {
  int nodes = l->kernel->node_count;
  OrderSurvey s = {l, NEW(l->arena, uint8_t, nodes), NEW(l->arena, uint8_t, nodes), .second = -1, .next = -1};
  survey_region(&s, l->kernel->body);
  int count = 0;
  l->order.axes[count++] = s.first;
  l->order.grouped = s.second >= 0;
  int second = l->order.grouped ? s.second : s.next;
  if (second >= 0) l->order.axes[count++] = second;
  for (int axis = 0; axis < GRID_RANK; axis++)
    if (axis != s.first && axis != second) l->order.axes[count++] = axis;
}
