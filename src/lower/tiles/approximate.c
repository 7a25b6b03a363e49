// Cheaper forms of division and exp2, where the uses of a result allow them.
#include "lower/passes.h"

#include <math.h>

#include "opt/opt.h"

// ---- Quotients
//
// An exact f32 division is ten instructions and a branch. Where an operand is already an inexact result, and the
// quotient is only multiplied and then rounded to 16 bits or fewer, one that is right to a few places in the last is as
// good: its error is about a thousandth of that rounding's. A divisor that many elements share is inverted once.

static Node *f32_constant(Builder *b, double value) { return ir_constant(b, DTYPE_F32, (Scalar){.f = value}); }

static bool is_given(const Node *x) {
  while (is_rearrangement(x)) x = source_of(x);
  return x->op == OP_CONVERT || op_has(x->op, READS | LEAF);
}

static void divide_quickly(Lowering *l, Node *quotient) {
  Node *x = quotient->operands[0], *divisor = quotient->operands[1];
  if (is_given(x) && is_given(divisor)) return;
  Builder b = ir_before(l->kernel, quotient);
  if (divisor->op != OP_BROADCAST) {
    quotient->at.approximate = true;
    return;
  }
  // Scaling both by a power of two keeps the reciprocal of a huge or tiny divisor in range.
  Node *size = ir_unary(&b, OP_ABS, divisor), *tiny = ir_binary(&b, OP_LT, size, f32_constant(&b, ldexp(1, -126)));
  Node *scale = ir_select(&b, tiny, f32_constant(&b, ldexp(1, 24)), f32_constant(&b, 1));
  scale = ir_select(&b, ir_binary(&b, OP_LT, f32_constant(&b, ldexp(1, 126)), size), f32_constant(&b, 0.25), scale);
  Node *reciprocal = ir_binary(&b, OP_DIV, f32_constant(&b, 1), ir_binary(&b, OP_MUL, divisor, scale));
  ir_replace(quotient, ir_binary(&b, OP_MUL, ir_binary(&b, OP_MUL, x, scale), reciprocal));
}

// rounded[id] counts the uses of a value that keep no more than 16 bits of it.
static void search_region(Lowering *l, Region *region, int *rounded) {
  EACH_NODE_BACKWARDS (node, region) {
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++) search_region(l, node->regions[i], rounded);
    DType dtype = node->type.dtype;
    bool scales = dtype == DTYPE_F32 && (node->op == OP_MUL || node->op == OP_DIV) && rounded[node->id] == node->uses;
    bool rounds = node->op == OP_CONVERT && dtype_is_float(dtype) && dtype_is_narrow(dtype);
    for (int i = 0; i < node->operand_count && (scales || rounds); i++) rounded[node->operands[i]->id]++;
    if (scales && node->op == OP_DIV) divide_quickly(l, node);
  }
}

// ---- Weights
//
// An exp2 is one instruction, and four if it is to give subnormals. The tensor cores wait for those where the powers,
// once rounded, are an operand of theirs, as in attention. So beside such a product, a power that is only a term of
// sums is 0 below 2^-126.

static bool is_rounded_power(const Node *x) {
  if (!dtype_is_narrow(x->type.dtype)) return false;
  while (is_rearrangement(x) || x->op == OP_CONVERT || x->op == OP_SELECT)
    x = x->op == OP_SELECT ? x->operands[SELECT_TRUE] : source_of(x);
  return x->op == OP_EXP2;
}

static bool is_sum(const Node *node) {
  if (node->op == OP_REDUCE) return node->results.count == 1 && node->regions[0]->yields.items[0]->op == OP_ADD;
  return node->op == OP_ADD || node->op == OP_FMA || node->op == OP_MMA;
}

// terms[id] counts the uses of a value that add it, or a multiple of it, to something.
static void flush_weights(Region *region, int *terms) {
  bool weighs = false;
  EACH_NODE (node, region) {
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++) flush_weights(node->regions[i], terms);
    weighs |=
        node->op == OP_MMA && (is_rounded_power(node->operands[MMA_A]) || is_rounded_power(node->operands[MMA_B]));
  }
  if (!weighs) return;
  EACH_NODE_BACKWARDS (node, region) {
    bool is_term = dtype_is_float(node->type.dtype) && terms[node->id] == node->uses;
    bool scales = node->op == OP_MUL || node->op == OP_CONVERT || node->op == OP_SELECT || is_rearrangement(node);
    for (int i = 0; i < node->operand_count && (is_sum(node) || (is_term && scales)); i++)
      terms[node->operands[i]->id]++;
    if (node->op == OP_EXP2) node->at.approximate = is_term && node->type.dtype == DTYPE_F32;
  }
}

// The square of a subnormal number is 0 in any case.
static void flush_squared(Node *node, void *context) {
  (void)context;
  if (node->op != OP_MUL || node->type.dtype != DTYPE_F32) return;
  Node *root = node->operands[0];
  if (root->op == OP_EXP2 && root == node->operands[1] && root->uses == 2) root->at.approximate = true;
}

void approximate_math(Lowering *l) {
  ir_count_uses(l->kernel);
  flush_weights(l->kernel->body, NEW(l->arena, int, l->kernel->node_count));
  ir_walk(l->kernel->body, flush_squared, NULL);
  search_region(l, l->kernel->body, NEW(l->arena, int, l->kernel->node_count));
  opt_dce(l->kernel);
}
