// Intrinsics for the grid, new tiles, elementwise operations and matrix products.
#include <inttypes.h>
#include <math.h>

#include "front/flow.h"
#include "front/host.h"
#include "front/tile_arguments.h"

static Node *operand(const Call *call, int position) {
  static const char *const names[] = {"the first argument", "the second argument", "the third argument"};
  return to_tile(call, argument(call, position), names[position]);
}

// ---- The grid

static Values grid_value(const Call *call) {
  check_count(call, 1, "(axis)");
  int64_t axis = demand_integer(call->e, argument(call, 0), "a grid's axis");
  if (axis < 1 || axis > GRID_RANK)
    ir_fail(call->b, "%s: a grid has no axis %" PRId64 "; its axes count from 1 to %d", call->name, axis, GRID_RANK);
  Node *leaf = ir_leaf(call->b, call->data, 0, (int)axis - 1);
  return one_node(call, ir_binary(call->b, OP_ADD, leaf, ir_integer(call->b, call->data == OP_BID)));
}

static Values cdiv(const Call *call) {
  check_count(call, 2, "(a, b)");
  Builder *b = call->b;
  Node *x = operand(call, 0), *y = operand(call, 1), *zero = ir_integer(b, 0), *one = ir_integer(b, 1);
  if (x->type.dtype == DTYPE_I64 && y->type.dtype == DTYPE_I64 && y->range.low > 0 &&
      x->range.high <= INT64_MAX - y->range.high)
    return one_node(call, ir_binary(b, OP_FLOOR_DIV, ir_binary(b, OP_SUB, ir_binary(b, OP_ADD, x, y), one), y));
  Node *inexact = ir_binary(b, OP_NE, ir_binary(b, OP_MOD, x, y), zero);
  return one_node(call, ir_binary(b, OP_ADD, ir_binary(b, OP_FLOOR_DIV, x, y), ir_select(b, inexact, one, zero)));
}

// ---- New tiles

// A dtype's name, or a table with one.
static DType optional_dtype(const Call *call, Value value, DType otherwise) {
  if (value.kind == VALUE_TABLE) value = option(call, to_options(call, value, "dtype"), "dtype");
  return value.kind == VALUE_NIL ? otherwise : to_dtype(call, value);
}

static Node *made_as(const Call *call, Node *value, DType dtype) {
  if (dtype != DTYPE_BOOL) ir_check_fits(call->b, value, dtype, NULL);
  return ir_astype(call->b, value, dtype);
}

static Values filled(const Call *call, Node *value, Value dtype) {
  Shape shape = to_shape(call, argument(call, 0));
  DType wanted = optional_dtype(call, dtype, value->type.weak ? DTYPE_F32 : value->type.dtype);
  return one_node(call, ir_broadcast(call->b, made_as(call, value, wanted), &shape));
}

static Values zeros_or_ones(const Call *call) {
  check_count(call, 2, "(shape, dtype?)");
  return filled(call, ir_integer(call->b, call->data), argument(call, 1));
}

static Values full(const Call *call) {
  check_count(call, 3, "(shape, value, dtype?)");
  return filled(call, to_tile(call, argument(call, 1), "the value"), argument(call, 2));
}

static double demand_real(const Call *call, Node *x) {
  const Node *constant = demand_constant(call->e, x, "the length of an arange");
  return scalar_convert(constant->at.constant, constant->type.dtype, DTYPE_F64).f;
}

// Lua's `for` adds up its steps, so rounding may give it a trip more or fewer than the quotient says.
static int count_as_lua(const Call *call, Node *first, Node *last, double step) {
  int count = 0;
  double value = demand_real(call, first), limit = demand_real(call, last);
  while (count <= MAX_TILE_ELEMENTS && (step > 0 ? value <= limit : value >= limit)) value += step, count++;
  return count;
}

// Only the length must be known, so `first` may be a run-time value, as in arange(n + 1, n + 16).
static Values arange(const Call *call) {
  Builder *b = call->b;
  Node *bounds[] = {ir_integer(b, 1), NULL, ir_integer(b, 1)};
  int count = 1;
  while (count < 3 && argument(call, count).kind == VALUE_NODE) count++;
  int dtype_position = count;
  while (dtype_position < 3 && argument(call, dtype_position).kind == VALUE_NIL) dtype_position++;
  check_count(call, dtype_position + 1, "(n, dtype?) or arange(first, last, step?, dtype?)");
  for (int i = 0; i < count; i++) bounds[count == 1 ? 1 : i] = operand(call, i);
  bool real = dtype_is_float(bounds[0]->type.dtype) || dtype_is_float(bounds[2]->type.dtype);
  DType dtype = optional_dtype(call, argument(call, dtype_position), real ? DTYPE_F32 : DTYPE_I64);
  double step = demand_real(call, bounds[2]);
  if (step == 0) ir_fail(b, "arange: the step cannot be 0");
  double length = floor(demand_real(call, ir_binary(b, OP_SUB, bounds[1], bounds[0])) / step) + 1;
  if (real && length <= MAX_TILE_ELEMENTS && ir_as_constant(bounds[0]) && ir_as_constant(bounds[1]))
    length = count_as_lua(call, bounds[0], bounds[1], step);
  if (!(length >= 1 && length <= MAX_TILE_ELEMENTS))
    ir_fail(b, "arange: a tile has from 1 to %d elements, but this range has %.0f", MAX_TILE_ELEMENTS, fmax(length, 0));
  Node *steps = ir_astype(b, ir_iota(b, &(Shape){1, {(int)length}}, 0), real ? DTYPE_F64 : DTYPE_I64);
  return one_node(call, made_as(call, ir_binary(b, OP_ADD, ir_binary(b, OP_MUL, steps, bounds[2]), bounds[0]), dtype));
}

// ---- Elementwise

static Values unary(const Call *call) {
  check_count(call, 1, "(x)");
  return one_node(call, ir_unary(call->b, call->data, operand(call, 0)));
}

static Values binary(const Call *call) {
  check_count(call, 2, "(x, y)");
  Node *x = operand(call, 0), *y = operand(call, 1);
  return one_node(call, ir_operator(call->b, call->data, x, y, eval_mask(call->e)));
}

static Values swapped(const Call *call) {
  check_count(call, 2, "(x, y)");
  Node *x = operand(call, 0), *y = operand(call, 1);
  return one_node(call, ir_operator(call->b, call->data, y, x, eval_mask(call->e)));
}

static Values ternary(const Call *call) {
  check_count(call, 3, call->data == OP_FMA ? "(x, y, z)" : "(condition, x, y)");
  Node *x = operand(call, 0), *y = operand(call, 1), *z = operand(call, 2);
  return one_node(call, (call->data == OP_FMA ? ir_fma : ir_select)(call->b, x, y, z));
}

static Values cast(const Call *call) {
  check_count(call, 2, "(x, dtype)");
  Node *x = operand(call, 0);
  DType from = x->type.dtype, to = to_dtype(call, argument(call, 1));
  if (call->data == OP_CONVERT) return one_node(call, ir_astype(call->b, x, to));
  if (x->type.weak || from == DTYPE_BOOL || to == DTYPE_BOOL || dtype_bytes(from) == dtype_bytes(to))
    return one_node(call, ir_bitcast(call->b, x, to));
  return eval_call(call->e, host_operation(call->e, "bitcast_between_sizes", true), call->arguments);
}

// ---- Matrix products

static bool wants_tf32(const Call *call, int position) {
  return option_flag(call, to_options(call, argument(call, position), "tf32"), "tf32", false);
}

static Values mma(const Call *call) {
  check_count(call, 4, "(a, b, acc, options?)");
  Node *x = operand(call, 0), *y = operand(call, 1), *acc = to_tile(call, argument(call, 2), "the accumulator");
  return one_node(call, ir_mma(call->b, x, y, acc, wants_tf32(call, 3)));
}

// A vector is a row on the left and a column on the right, and that axis is not in the result.
static Values matmul(const Call *call) {
  check_count(call, 3, "(a, b, options?)");
  Builder *b = call->b;
  Node *x = operand(call, 0), *y = operand(call, 1);
  bool row = x->type.shape.rank == 1, column = y->type.shape.rank == 1;
  if (row) x = ir_reshape(b, x, &(Shape){2, {1, x->type.shape.sides[0]}});
  if (column) y = ir_reshape(b, y, &(Shape){2, {y->type.shape.sides[0], 1}});
  Node *product = ir_mma(b, x, y, ir_integer(b, 0), wants_tf32(call, 2));
  Shape shape = product->type.shape;
  if (row) shape.sides[shape.rank - 2] = shape.sides[shape.rank - 1];
  shape.rank -= row + column;
  return one_node(call, ir_reshape(b, product, &shape));
}

// ---- For the operations written in Lua. Their first argument is the name that errors go under.

static Call renamed(const Call *call) {
  Call named = *call;
  named.name = demand_string(call->e, argument(call, 0), "a name");
  return named;
}

// op.check_tile(name, x, what): x, which must be a tile or a number.
static Values check_tile(const Call *call) {
  Call named = renamed(call);
  return one_node(call, to_tile(&named, argument(call, 1), demand_string(call->e, argument(call, 2), "a name")));
}

// op.check_axis(name, axis, rank): the axis, counted from the first.
static Values check_axis(const Call *call) {
  Call named = renamed(call);
  int axis = to_axis(&named, argument(call, 1), (int)demand_integer(call->e, argument(call, 2), "a rank"));
  return one_node(call, ir_integer(call->b, axis + 1));
}

// op.check_options(name, options, keys): the options, or an empty table.
static Values check_options(const Call *call) {
  Call named = renamed(call);
  Table *options = to_options(&named, argument(call, 1), demand_string(call->e, argument(call, 2), "the keys"));
  return one_value(call->e, table_value(options ? options : table_new(call->e)));
}

// op.mark(x, source): x, counted as padding just where `source` is. That has x's shape, or is a number.
// op.ordered(places, x, axis): the places, which are the first of x sorted along the axis.
static Values annotate(const Call *call) {
  Node *operands[] = {operand(call, 0), operand(call, 1)};
  Attributes at = {0};
  if (call->data == OP_ORDERED) at.axis = (int8_t)to_axis(call, argument(call, 2), operands[0]->type.shape.rank);
  if (!operands[0]->type.shape.rank || ir_as_constant(operands[0])) return one_node(call, operands[0]);
  return one_node(call, ir_node(call->b, call->data, operands[0]->type, &at, 2, operands));
}

// op.sorted(keys, axis, places): the first places in the keys' order, which the CPU finds in a way of its own. A kernel
// that only the CPU runs may give their count in place of them.
static Values sorted(const Call *call) {
  Node *operands[] = {operand(call, 0), operand(call, 2)};
  Type type = {DTYPE_I32, .shape = operands[SORTED_KEYS]->type.shape};
  Attributes at = {.axis = (int8_t)to_axis(call, argument(call, 1), type.shape.rank)};
  bool given = operands[SORTED_PLACES]->type.shape.rank;
  type.shape.sides[at.axis] = given ? operands[SORTED_PLACES]->type.shape.sides[at.axis]
                                    : (int)demand_integer(call->e, argument(call, 2), "the count of places");
  return one_node(call, ir_node(call->b, OP_SORTED, type, &at, 1 + given, operands));
}

// op.join(condition, x, y): as `where`, but each element that is chosen keeps its mark.
static Values join(const Call *call) {
  Builder *b = call->b;
  Node *operands[] = {NULL, operand(call, 0), operand(call, 1), operand(call, 2)};
  Node *chosen = operands[0] = ir_select(b, operands[1], operands[2], operands[3]);
  if (!operands[2]->from_padding && !operands[3]->from_padding) return one_node(call, chosen);
  for (int i = 1; i < COUNT_OF(operands); i++) operands[i] = ir_broadcast(b, operands[i], &chosen->type.shape);
  return one_node(call, ir_node(b, OP_JOINED, chosen->type, NULL, COUNT_OF(operands), operands));
}

// op.variable(x) and op.tangent(y, variable): see ir_tangent.
static Values variable(const Call *call) { return one_node(call, ir_variable(call->b, operand(call, 0))); }

static Values tangent(const Call *call) {
  return one_node(call, ir_tangent(call->b, operand(call, 0), operand(call, 1)));
}

// op.in_common_dtype(...): the tiles, each in the dtype that holds them all.
static Values common_dtype(const Call *call) {
  Values tiles = copy_values(call->e, call->arguments);
  for (int i = 0; i < tiles.count; i++) tiles.items[i] = node_value(to_tile(call, argument(call, i), "each item"));
  return in_common_dtype(call->e, tiles);
}

#define UNARY(context, enumerator, function) {#function, unary, OP_##enumerator, false},

const Intrinsic math_intrinsics[] = {
    {"bid", grid_value, OP_BID, true},
    {"num_blocks", grid_value, OP_NUM_BLOCKS, true},
    {"cdiv", cdiv, 0, false},
    {"zeros", zeros_or_ones, 0, true},
    {"ones", zeros_or_ones, 1, true},
    {"full", full, 0, true},
    {"arange", arange, 0, true},
    {"astype", cast, OP_CONVERT, false},
    {"bitcast", cast, OP_BITCAST, false},
    {"where", ternary, OP_SELECT, false},
    {"fma", ternary, OP_FMA, false},
    {"mma", mma, 0, false},
    {"matmul", matmul, 0, false},
    {"minimum", binary, OP_MIN, false},
    {"maximum", binary, OP_MAX, false},
    {"atan2", binary, OP_ATAN2, false},
    {"eq", binary, OP_EQ, false},
    {"ne", binary, OP_NE, false},
    {"lt", binary, OP_LT, false},
    {"le", binary, OP_LE, false},
    {"gt", swapped, OP_LT, false},
    {"ge", swapped, OP_LE, false},
    {"abs", unary, OP_ABS, false},
    {"round", unary, OP_ROUND, false},
    {"rsqrt", unary, OP_RSQRT, false},
    {"mark", annotate, OP_MARK, true},
    {"sorted", sorted, 0, true},
    {"ordered", annotate, OP_ORDERED, true},
    {"join", join, 0, true},
    {"variable", variable, 0, true},
    {"tangent", tangent, 0, true},
    {"in_common_dtype", common_dtype, 0, true},
    {"check_tile", check_tile, 0, true},
    {"check_axis", check_axis, 0, true},
    {"check_options", check_options, 0, true},
    MATH_FUNCTIONS(UNARY, ) // a row for each
    {0},
};
