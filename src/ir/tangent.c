// Forward-mode differentiation, for gpu.map inside gpu.grad. The tangent of a node is built just after it, on demand,
// and branches and loops get one more result for each tangent that passes through them. Tangents are at least f32.
#include <math.h>

#include "ir/build.h"

enum { LONGEST_CHAIN = 10000 }; // of operations that depend on each other, since each takes a frame of C's stack

typedef struct Tangents {
  Kernel *kernel;
  const Node *variable;
  Node **of; // by id; NULL stands for zero
  bool *is_known;
  int depth;
} Tangents;

static Type tangent_type(const Node *node) {
  return (Type){.dtype = node->type.dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32, .shape = node->type.shape};
}

static Node *filled_like(Builder *b, const Node *node, double value) {
  Type type = tangent_type(node);
  return ir_coerce(b, ir_float(b, value), &type);
}

static Node *or_zero(Builder *b, Node *tangent, const Node *node) {
  return tangent ? tangent : filled_like(b, node, 0);
}

// What does not change stays so beside an infinite slope, such as that of sqrt(max(x, 0)) for a negative x.
static Node *scaled(Builder *b, Node *tangent, Node *slope) {
  Node *zero = ir_float(b, 0), *is_finite = ir_binary(b, OP_LT, ir_unary(b, OP_ABS, slope), ir_float(b, INFINITY));
  Node *counts = ir_binary(b, OP_OR, is_finite, ir_binary(b, OP_NE, tangent, zero));
  return ir_binary(b, OP_MUL, tangent, ir_select(b, counts, slope, zero));
}

#define K(value) ir_float(b, value)
#define OF(op, x) ir_unary(b, OP_##op, x)
#define BY(op, x, y) ir_binary(b, OP_##op, x, y)

// The slope of an arithmetic node along its operand i, or NULL if that is zero.
static Node *slope_of(Builder *b, Node *node, int i) {
  static const double LN_2 = 0.6931471805599453, LN_10 = 2.302585092994046, ROOT_PI = 1.772453850905516;
  Node *x = node->operands[0], *y = node->operands[node->operand_count > 1];
  Node *own = i ? y : x, *other = i ? x : y;
  switch (node->op) {
  case OP_FLOOR:
  case OP_CEIL:
  case OP_TRUNC:
  case OP_ROUND:
  case OP_FLOOR_DIV: return NULL;
  case OP_ADD: return K(1);
  case OP_SUB: return K(i ? -1 : 1);
  case OP_NEG: return K(-1);
  case OP_MUL: return other;
  case OP_FMA: return i == 2 ? K(1) : other;
  case OP_DIV: return BY(DIV, i ? OF(NEG, node) : K(1), y);
  case OP_MOD:
  case OP_FMOD: return i ? OF(ROUND, BY(DIV, BY(SUB, node, x), y)) : K(1);
  case OP_POW:
    if (i) return BY(MUL, node, OF(LOG, ir_select(b, BY(EQ, x, K(0)), K(1), x)));
    return BY(MUL, y, BY(POW, x, ir_select(b, BY(EQ, y, K(0)), y, BY(SUB, y, K(1)))));
  case OP_ATAN2: return BY(DIV, i ? OF(NEG, x) : y, BY(ADD, BY(MUL, x, x), BY(MUL, y, y)));
  case OP_MIN: return ir_select(b, BY(LT, own, other), K(1), ir_select(b, BY(EQ, x, y), K(0.5), K(0)));
  case OP_MAX: return ir_select(b, BY(LT, other, own), K(1), ir_select(b, BY(EQ, x, y), K(0.5), K(0)));
  case OP_ABS: return ir_select(b, BY(LT, K(0), x), K(1), ir_select(b, BY(LT, x, K(0)), K(-1), K(0)));
  case OP_SQRT: return BY(DIV, K(0.5), node);
  case OP_RSQRT: return BY(MUL, BY(MUL, K(-0.5), node), BY(MUL, node, node));
  case OP_CBRT: return BY(DIV, K(1.0 / 3), BY(MUL, node, node));
  case OP_EXP: return node;
  case OP_EXP2: return BY(MUL, node, K(LN_2));
  case OP_EXPM1: return OF(EXP, x);
  case OP_LOG: return BY(DIV, K(1), x);
  case OP_LOG2: return BY(DIV, K(1 / LN_2), x);
  case OP_LOG10: return BY(DIV, K(1 / LN_10), x);
  case OP_LOG1P: return BY(DIV, K(1), BY(ADD, K(1), x));
  case OP_SIN: return OF(COS, x);
  case OP_COS: return OF(NEG, OF(SIN, x));
  case OP_TAN: return BY(ADD, K(1), BY(MUL, node, node));
  case OP_ASIN: return OF(RSQRT, BY(MUL, BY(SUB, K(1), x), BY(ADD, K(1), x)));
  case OP_ACOS: return OF(NEG, OF(RSQRT, BY(MUL, BY(SUB, K(1), x), BY(ADD, K(1), x))));
  case OP_ATAN: return BY(DIV, K(1), BY(ADD, K(1), BY(MUL, x, x)));
  case OP_SINH: return OF(COSH, x);
  case OP_COSH: return OF(SINH, x);
  case OP_TANH: return BY(SUB, K(1), BY(MUL, node, node));
  case OP_ERF: return BY(MUL, OF(EXP, OF(NEG, BY(MUL, x, x))), K(2 / ROOT_PI));
  default: ir_fail(b, "%s has no derivative inside gpu.map", op_info[node->op].name);
  }
}

static Node *tangent_of(Tangents *t, Node *node);

static Node *of_branches(Tangents *t, Node *result) {
  Node *owner = result->owner, *tangents[2];
  for (int i = 0; i < 2; i++) tangents[i] = tangent_of(t, owner->regions[i]->yields.items[result->at.index]);
  if (!tangents[0] && !tangents[1]) return NULL;
  for (int i = 0; i < 2; i++) {
    Builder inside = {t->kernel, owner->regions[i], NULL, owner->where};
    Node *yield = or_zero(&inside, tangents[i], result);
    PUSH(t->kernel->arena, owner->regions[i]->yields, yield);
  }
  Builder b = ir_after(t->kernel, owner);
  return ir_result(&b, owner, tangent_type(result));
}

// Finds the tangents of a loop's parameter and of its result. They must be known before that of the yield is asked for.
static void carry(Tangents *t, Node *loop, int place) {
  Region *body = loop->regions[0];
  Node *parameter = body->parameters.items[place], *result = loop->results.items[place - FOR_CARRIED];
  Node *first = tangent_of(t, loop->operands[place]);
  t->is_known[parameter->id] = t->is_known[result->id] = true;
  int added = body->yields.count;
  if (dtype_is_float(parameter->type.dtype)) {
    Builder before = ir_before(t->kernel, loop);
    t->of[parameter->id] = ir_add_carried(&before, loop, or_zero(&before, first, parameter));
    t->of[result->id] = ir_yield_carried(&before, loop, t->of[parameter->id]);
  }
  Node *next = tangent_of(t, body->yields.items[place]);
  Builder inside = {t->kernel, body, NULL, loop->where};
  if (t->of[parameter->id]) body->yields.items[added] = or_zero(&inside, next, parameter);
}

static Node *of_region_value(Tangents *t, Node *node) {
  Node *owner = node->owner;
  if (owner->op == OP_IF) return of_branches(t, node);
  if (owner->op == OP_FOR) {
    carry(t, owner, node->at.index + (node->op == OP_RESULT));
    return t->of[node->id];
  }
  Builder b = ir_after(t->kernel, owner);
  for (int i = 0; i < owner->operand_count; i++)
    if (tangent_of(t, owner->operands[i])) ir_fail(&b, "%s has no derivative inside gpu.map", op_info[owner->op].name);
  return NULL;
}

// An integer has no tangent. Its operands are visited all the same, in case it holds the bits of a float that has.
static Node *of_operation(Tangents *t, Node *node) {
  Op op = node->op;
  if (op == OP_TEXTURE) return tangent_of(t, node->operands[TEXTURE_EXACT]);
  if (op_has(op, ANNOTATES)) return tangent_of(t, source_of(node));
  Node **tangents = NEW(t->kernel->arena, Node *, node->operand_count);
  bool changes = false;
  for (int i = 0; i < node->operand_count; i++) changes |= (tangents[i] = tangent_of(t, node->operands[i])) != NULL;
  if (!changes || (op == OP_CONVERT && !dtype_is_float(node->type.dtype))) return NULL;

  Builder after = ir_after(t->kernel, node), *b = &after;
  Type type = tangent_type(node);
  Node *sum = NULL;
  if (op == OP_BROADCAST || op == OP_CONVERT) {
    sum = tangents[0];
  } else if (op == OP_SELECT) {
    sum = ir_select(b, node->operands[SELECT_CONDITION], or_zero(b, tangents[SELECT_TRUE], node),
                    or_zero(b, tangents[SELECT_FALSE], node));
  } else if (op == OP_RESHAPE || op == OP_PERMUTE || op == OP_TAKE) {
    sum = ir_node(b, op, type, &node->at, node->operand_count, node->operands);
    sum->operands[0] = tangents[0];
  } else {
    for (int i = 0; i < node->operand_count; i++) {
      Node *slope = tangents[i] ? slope_of(b, node, i) : NULL;
      Node *term = slope ? scaled(b, tangents[i], slope) : NULL;
      sum = sum && term ? BY(ADD, sum, term) : sum ? sum : term;
    }
  }
  return sum ? ir_coerce(b, sum, &type) : NULL;
}

static Node *tangent_of(Tangents *t, Node *node) {
  // A Lua float may well depend on the variable, as the counter of a loop that starts there does.
  bool is_count = node->type.weak && !dtype_is_float(node->type.dtype);
  bool is_constant = is_count || node->type.dtype == DTYPE_BOOL || op_has(node->op, LEAF);
  if (node->id < t->variable->id || is_constant) return NULL;
  if (t->is_known[node->id]) return t->of[node->id];
  if (++t->depth > LONGEST_CHAIN)
    ir_fail(&(Builder){.kernel = t->kernel, .where = node->where},
            "gpu.map cannot differentiate a chain of more than %d operations: use a loop that does not unroll",
            LONGEST_CHAIN);
  Node *tangent = node->op == OP_PARAMETER || node->op == OP_RESULT ? of_region_value(t, node) : of_operation(t, node);
  t->depth--, t->is_known[node->id] = true;
  return t->of[node->id] = tangent;
}

Node *ir_variable(Builder *b, Node *x) {
  Node *always = ir_broadcast(b, ir_bool(b, true), &x->type.shape);
  return ir_node(b, OP_SELECT, x->type, NULL, 3, (Node *[]){always, x, x});
}

Node *ir_tangent(Builder *b, Node *y, Node *variable) {
  Kernel *kernel = b->kernel;
  int count = kernel->node_count;
  Tangents t = {kernel, variable, NEW(kernel->arena, Node *, count), NEW(kernel->arena, bool, count), 0};
  Builder after = ir_after(kernel, variable);
  t.of[variable->id] = filled_like(&after, variable, 1), t.is_known[variable->id] = true;
  return or_zero(b, tangent_of(&t, y), y);
}
