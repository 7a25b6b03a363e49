// The language's rules for numbers: in which dtype operands meet, in which the work is done, and what comes out.
//
// Arithmetic never sees a narrow dtype. For f16 tiles, a * b + 1 is
//     convert.loose(add(mul(convert(a), convert(b)), 1))
// since widening the product's loose conversion gave back the f32 product.
#include <math.h>

#include "ir/numbers.h"

enum { GREATEST_MULTIPLIED_POWER = 8, DEEPEST_CHOICE = 4 };

static bool is_small_integer(DType dtype) { return !dtype_is_float(dtype) && dtype_bytes(dtype) < 4; }
static bool may_be_loose(DType dtype) { return dtype == DTYPE_F16 || dtype == DTYPE_BF16; }

DType ir_real_dtype(Builder *b) {
  Kernel *kernel = b->kernel;
  if (kernel->in_f64 || ir_has_f64_array(kernel)) return DTYPE_F64;
  kernel->chose_f32 = true;
  return DTYPE_F32;
}

bool ir_has_f64_array(const Kernel *kernel) {
  for (int i = 0; i < kernel->arrays.count; i++)
    if (kernel->arrays.items[i].dtype == DTYPE_F64) return true;
  return false;
}

// Leaves the shape alone.
static bool meet(Builder *b, const Type *x, const Type *y, Type *met) {
  met->weak = x->weak && y->weak;
  if (x->weak == y->weak) return dtype_common(x->dtype, y->dtype, &met->dtype);
  DType number = (x->weak ? x : y)->dtype, tile = (x->weak ? y : x)->dtype;
  met->dtype = dtype_is_float(tile)     ? tile
               : dtype_is_float(number) ? ir_real_dtype(b)
               : tile == DTYPE_BOOL     ? DTYPE_I32
                                        : tile;
  return true;
}

Type meeting_type_of(Builder *b, const Type *x, const Type *y) {
  Type met = {0};
  if (!meet(b, x, y, &met))
    ir_fail(b, "no dtype holds both %s and %s; convert one of them with :astype()", dtype_name(x->dtype),
            dtype_name(y->dtype));
  return met;
}

// A constant, or a choice among constants.
static bool is_literal(Builder *b, Node *x, int depth) {
  x = compact(b, x);
  if (x->op != OP_SELECT || !depth) return x->op == OP_CONSTANT;
  return is_literal(b, x->operands[1], depth - 1) && is_literal(b, x->operands[2], depth - 1);
}

// An integer dtype that holds x too, if that is a Lua integer which is known now. A dtype cannot depend on one that
// is known only at run time, so that is checked then.
static DType making_room(Builder *b, DType dtype, Node *x) {
  if (!dtype_is_integer(dtype) || dtype == DTYPE_U64 || !x->type.weak || range_fits(x, dtype) ||
      !is_literal(b, x, DEEPEST_CHOICE))
    return dtype;
  return is_small_integer(dtype) && range_fits(x, DTYPE_I32) ? DTYPE_I32 : DTYPE_I64;
}

bool ir_common_type(Builder *b, Node *x, Node *y, Type *common) {
  Type met = {0};
  if (!meet(b, &x->type, &y->type, &met) || !shape_join(&x->type.shape, &y->type.shape, &met.shape)) return false;
  met.dtype = making_room(b, making_room(b, met.dtype, x), y);
  *common = met;
  return true;
}

// ---- Conversions

// What a loose x was rounded from, else NULL.
static Node *unrounded(Builder *b, Node *x) {
  Node *small = compact(b, x);
  return small->op == OP_CONVERT && small->at.loose ? ir_broadcast(b, small->operands[0], &x->type.shape) : NULL;
}

Node *widened_to(Builder *b, Node *x, DType dtype) {
  Node *exact = dtype_is_float(dtype) && !dtype_is_narrow(dtype) ? unrounded(b, x) : NULL;
  return fold_convert(b, exact ? exact : x, dtype, false);
}

// x as an operand of arithmetic whose operands meet in `dtype`.
static Node *operand(Builder *b, Node *x, DType dtype) { return widened_to(b, x, working_dtype(dtype)); }

static Node *result(Builder *b, Node *x, const Type *type, int first_fresh) {
  return with_weakness(b, fold_convert(b, x, type->dtype, may_be_loose(type->dtype)), type->weak, first_fresh);
}

Node *ir_astype(Builder *b, Node *x, DType dtype) {
  int fresh = b->kernel->node_count;
  Node *exact = unrounded(b, x);
  if (exact) x = fold_convert(b, exact, x->type.dtype, false);
  return with_weakness(b, fold_convert(b, x, dtype, false), false, fresh);
}

Node *ir_bitcast(Builder *b, Node *x, DType dtype) {
  // A Lua number has the bits of the dtype of its own kind that is as wide as the one asked for.
  static const DType integers[] = {[1] = DTYPE_I8, [2] = DTYPE_I16, [4] = DTYPE_I32, [8] = DTYPE_I64};
  if (x->type.weak && !dtype_is_float(x->type.dtype)) x = ir_astype(b, x, integers[dtype_bytes(dtype)]);
  if (x->type.weak && dtype_bytes(dtype) != 8) x = ir_astype(b, x, DTYPE_F32);
  DType from = x->type.dtype;
  if (dtype_bytes(from) != dtype_bytes(dtype) || (from == DTYPE_BOOL) != (dtype == DTYPE_BOOL))
    ir_fail(
        b,
        "cannot bitcast %s to %s: it takes number dtypes, and for a scalar two of one size; :astype() converts values",
        dtype_name(from), dtype_name(dtype));
  return ir_astype(b, fold_bitcast(b, ir_astype(b, x, from), dtype), dtype);
}

Node *ir_settle(Builder *b, Node *x) {
  return x->type.weak ? ir_astype(b, x, dtype_is_float(x->type.dtype) ? ir_real_dtype(b) : DTYPE_I64) : x;
}

Node *ir_coerce(Builder *b, Node *x, const Type *type) {
  int fresh = b->kernel->node_count;
  if (x->type.dtype != type->dtype) x = widened_to(b, x, type->dtype);
  return with_weakness(b, ir_broadcast(b, x, &type->shape), type->weak, fresh);
}

// A Lua integer that is to keep its value in a dtype of integers.
static void check_held(Builder *b, Node *x, DType dtype, Node *active) {
  if (x->type.weak && dtype_is_integer(dtype)) ir_check_fits(b, x, dtype, active);
}

Node *ir_coerce_chosen(Builder *b, Node *x, const Type *type) {
  check_held(b, x, type->dtype, NULL);
  return ir_coerce(b, x, type);
}

Node *ir_index(Builder *b, Node *x, const char *what) {
  if (dtype_is_float(x->type.dtype))
    ir_fail(b, "%s must be an integer, not a float; divide with //, or round with math.floor", what);
  if (x->type.dtype == DTYPE_BOOL) ir_fail(b, "%s must be an integer, not a bool; to choose, use gpu.where", what);
  return fold_convert(b, x, DTYPE_I64, false);
}

// As in Lua, a number that is a whole float counts as an integer in a bitwise operation.
static Node *as_bits(Builder *b, Node *x) {
  if (!dtype_is_float(x->type.dtype)) return x;
  if (!x->type.weak || x->type.shape.rank)
    ir_fail(b, "bitwise operations take integers and bools, not %s; use :astype() or :bitcast() first",
            dtype_name(x->type.weak ? DTYPE_F32 : x->type.dtype));
  Node *whole = ir_coerce(b, x, &(Type){.dtype = DTYPE_I64, .weak = true});
  ir_require(b, ir_binary(b, OP_EQ, whole, x), "number has no integer representation");
  return whole;
}

// ---- Operations

// Adjusts the type in which the operands met to one that the operation takes.
static Type operation_type(Builder *b, Op op, Type type) {
  bool keeps_dtype = op == OP_MIN || op == OP_MAX || op == OP_ABS;
  if (!op_has(op, ON_INTEGER) && !dtype_is_float(type.dtype))
    type.dtype = type.weak ? DTYPE_F64 : ir_real_dtype(b);
  else if (is_small_integer(type.dtype) && !keeps_dtype)
    type.dtype = DTYPE_I32;
  return type;
}

Node *ir_unary(Builder *b, Op op, Node *x) {
  int fresh = b->kernel->node_count;
  bool rounds = op == OP_FLOOR || op == OP_CEIL || op == OP_ROUND || op == OP_TRUNC;
  if (rounds && !dtype_is_float(x->type.dtype)) return x;
  if (op == OP_NOT && x->type.dtype == DTYPE_BOOL) return with_weakness(b, fold_unary(b, op, x), false, fresh);
  if (op == OP_NOT) x = as_bits(b, x);
  Type type = operation_type(b, op, x->type);
  return result(b, fold_unary(b, op, operand(b, x, type.dtype)), &type, fresh);
}

static Node *multiplied_power(Builder *b, Node *x, int n) {
  if (n < 2) return n ? x : ir_broadcast(b, fold_integer(b, x->type.dtype, 1), &x->type.shape);
  Node *half = multiplied_power(b, x, n / 2), *square = fold_binary(b, OP_MUL, half, half);
  return n % 2 ? fold_binary(b, OP_MUL, square, x) : square;
}

// x ^ -n. Where that is subnormal, x ^ n would overflow, so both sides of the quotient are scaled by a power of two.
static Node *reciprocal_power(Builder *b, Node *x, int n) {
  DType dtype = x->type.dtype;
  Node *one = fold_integer(b, dtype, 1);
  if (n == 1) return fold_binary(b, OP_DIV, one, x);
  int shift = 64 / n;
  Node *large = fold_binary(b, OP_LT, one, fold_unary(b, OP_ABS, x));
  x = fold_binary(b, OP_MUL, x, fold_select(b, large, fold_real(b, dtype, ldexp(1, -shift)), one));
  Node *dividend = fold_select(b, large, fold_real(b, dtype, ldexp(1, -shift * n)), one);
  return fold_binary(b, OP_DIV, dividend, multiplied_power(b, x, n));
}

// Lua itself multiplies only to square.
static Node *power(Builder *b, Node *x, Node *y, bool weak) {
  const Node *constant = ir_as_constant(y);
  double n = constant ? constant->at.constant.f : NAN;
  if (weak ? n != 2 : n != floor(n) || fabs(n) > GREATEST_MULTIPLIED_POWER) return fold_binary(b, OP_POW, x, y);
  Shape shape = joined_shape(b, &x->type.shape, &y->type.shape);
  return ir_broadcast(b, n < 0 ? reciprocal_power(b, x, (int)-n) : multiplied_power(b, x, (int)n), &shape);
}

static Op opposite_shift(Op op) { return op == OP_SHL ? OP_SHR : OP_SHL; }

// A Lua number below zero turns a shift round, though x's dtype is unsigned and cannot hold it.
static Node *shift_either_way(Builder *b, Op op, Node *x, Node *y) {
  Node *back = ir_binary(b, opposite_shift(op), x, ir_astype(b, ir_unary(b, OP_NEG, y), x->type.dtype));
  Node *forth = ir_binary(b, op, x, ir_astype(b, y, x->type.dtype));
  return ir_select(b, ir_binary(b, OP_LT, y, ir_integer(b, 0)), back, forth);
}

// What stands for an operand, if it is a Lua integer, beside integers of `dtype`. It wraps in the operations that
// hashes are made of, and must fit in the others. Here it comes nearer to fitting where that changes no result.
static Node *brought_near(Builder *b, Op op, Node *x, bool is_right, DType dtype) {
  if (!x->type.weak) return x;
  Range range = range_of_dtype(dtype);
  Node *near = x;
  if ((op == OP_SHL || op == OP_SHR) && is_right) near = fold_clamp(b, x, -64, 64);
  if (op == OP_MIN) near = fold_with(b, OP_MIN, x, range.high);
  if (op == OP_MAX) near = fold_with(b, OP_MAX, x, dtype == DTYPE_U64 ? 0 : range.low);
  return with_weakness(b, near, true, b->kernel->node_count);
}

static bool may_wrap(Op op, bool is_right) {
  return op == OP_ADD || op == OP_SUB || op == OP_MUL || op == OP_SHL || (op == OP_SHR && is_right) ||
         op_has(op, ON_BOOL);
}

// Prepares the operands of an operation on integer tiles, and gives its dtype.
static DType keep_lua_integers(Builder *b, Op op, Node **operands, DType dtype) {
  for (int i = 0; i < 2; i++) {
    Node *x = operands[i] = brought_near(b, op, operands[i], i, dtype);
    if (!x->type.weak || may_wrap(op, i)) continue;
    dtype = making_room(b, dtype, x);
    if (dtype == DTYPE_U64 && op != OP_SHR)
      ir_check(
          b, fold_with(b, OP_LT, x, 0), NULL, 1,
          (const char *[]){"the integer ", " does not fit in u64; clamp it first, or take its bits with :astype()"},
          &x);
    check_held(b, x, dtype, NULL);
  }
  return dtype;
}

// ---- Narrow integers must not wrap in an i32 that nobody chose

static bool is_narrow_arithmetic(Op op, const Node *x, const Node *y) {
  for (int i = 0; i < 2; i++) {
    const Type *type = &(i ? y : x)->type;
    if (type->weak ? !dtype_is_integer(type->dtype) : !is_small_integer(type->dtype)) return false;
  }
  return may_wrap(op, false) && !op_has(op, COMPARES) && !(x->type.weak && y->type.weak);
}

static bool is_known_late(Builder *b, Node *x) { return x->type.weak && !is_literal(b, x, DEEPEST_CHOICE); }

// The least or greatest value of an operand, as far as its dtype says. One that is known late stands for itself.
static Node *extreme(Builder *b, Node *x, bool greatest) {
  if (is_known_late(b, x)) return plain(b, x);
  Range range = x->type.weak ? x->range : range_of_dtype(x->type.dtype);
  return fold_integer(b, DTYPE_I64, greatest ? range.high : range.low);
}

static Node *beyond_i32(Builder *b, Node *x) { return ir_overflows(b, x, DTYPE_I32); }

// A constant, unless an operand is known late.
static Node *may_leave_i32(Builder *b, Op op, Node *x, Node *y) {
  Node *leaves = ir_bool(b, false);
  for (int corner = 0; corner < 4; corner++) {
    Node *left = extreme(b, x, corner & 1), *right = extreme(b, y, corner & 2);
    // The result must not wrap in i64 either.
    if (op == OP_SHL) right = fold_clamp(b, right, 0, 32);
    if (op == OP_SHL || op == OP_MUL)
      leaves = fold_binary(b, OP_OR, leaves, fold_binary(b, OP_OR, beyond_i32(b, left), beyond_i32(b, right)));
    leaves = fold_binary(b, OP_OR, leaves, beyond_i32(b, fold_binary(b, op, left, right)));
  }
  return leaves;
}

static bool needs_i64(Builder *b, Op op, Node *x, Node *y) {
  return is_narrow_arithmetic(op, x, y) && !is_known_late(b, x) && !is_known_late(b, y) &&
         ir_is_integer(may_leave_i32(b, op, x, y), true);
}

// A dtype cannot depend on a number that is known late. Mostly the number alone shows that all is well.
static void check_stays_in_i32(Builder *b, Op op, Node *x, Node *y, Node *active) {
  if (!is_narrow_arithmetic(op, x, y) || !(is_known_late(b, x) || is_known_late(b, y))) return;
  Node *suspect = may_leave_i32(b, op, x, y);
  if (ir_is_integer(suspect, false)) return;
  Node *wraps =
      beyond_i32(b, fold_binary(b, op, fold_convert(b, x, DTYPE_I64, false), fold_convert(b, y, DTYPE_I64, false)));
  static const char *const pieces[] = {"with the integer ",
                                       ", the result does not fit in i32; convert the tile first, with "
                                       ":astype(\"i64\"), or with :astype(\"i32\") to let it wrap"};
  ir_check(b, suspect, active ? fold_binary(b, OP_AND, wraps, active) : wraps, 1, pieces, x->type.weak ? &x : &y);
}

// ---- Operators

Node *ir_binary(Builder *b, Op op, Node *x, Node *y) {
  int fresh = b->kernel->node_count;
  if (!op_has(op, ON_FLOAT)) x = as_bits(b, x), y = as_bits(b, y);
  if (op_has(op, ON_BOOL) && x->type.dtype == DTYPE_BOOL && y->type.dtype == DTYPE_BOOL)
    return with_weakness(b, fold_binary(b, op, x, y), false, fresh);
  if (op_has(op, COMPARES)) return with_weakness(b, compare_numbers(b, op, x, y), false, fresh);
  if ((op == OP_SHL || op == OP_SHR) && y->type.weak && y->range.low < 0) {
    if (y->range.high < 0 && y->range.low > INT64_MIN)
      return ir_binary(b, opposite_shift(op), x, ir_unary(b, OP_NEG, y));
    if (x->type.dtype == DTYPE_U32 || x->type.dtype == DTYPE_U64)
      return shift_either_way(b, op, x, brought_near(b, op, y, true, x->type.dtype));
  }
  Type type = operation_type(b, op, meeting_type_of(b, &x->type, &y->type));
  if (needs_i64(b, op, x, y)) type.dtype = DTYPE_I64;
  Node *operands[] = {x, y}, *value = NULL;
  const Node *number = x->type.weak ? x : y, *tile = x->type.weak ? y : x;
  if (x->type.weak != y->type.weak && dtype_is_integer(type.dtype))
    type.dtype = keep_lua_integers(b, op, operands, type.dtype);
  else if (op == OP_POW && !type.weak)
    value = mixed_power(b, x, y, working_dtype(type.dtype));
  else if (x->type.weak != y->type.weak && dtype_is_float(number->type.dtype) && !dtype_is_float(tile->type.dtype))
    value = mixed_arithmetic(b, op, x, y, type.dtype);
  if (!value) {
    x = operand(b, operands[0], type.dtype), y = operand(b, operands[1], type.dtype);
    value = op == OP_POW ? power(b, x, y, type.weak) : fold_binary(b, op, x, y);
  }
  return result(b, value, &type, fresh);
}

static bool divides(Op op) { return op == OP_FLOOR_DIV || op == OP_MOD || op == OP_FMOD; }

// Folding may leave an operand out, as in x ^ 0. Its padding still counts.
static Node *with_marks_of(Builder *b, Node *value, Node *x, Node *y) {
  Node *source = x->from_padding ? x : y;
  if (!source->from_padding || !value->type.shape.rank || value->from_padding) return value;
  Node *operands[] = {plain(b, value), plain(b, ir_broadcast(b, source, &value->type.shape))};
  Node *marked = ir_node(b, OP_MARK, value->type, NULL, 2, operands);
  marked->range = range_of_dtype(value->type.dtype); // or its users would fold it away in turn
  return marked;
}

Node *ir_operator(Builder *b, Op op, Node *x, Node *y, Node *active) {
  Node *value = ir_binary(b, op, x, y);
  // A zero in a tile may be padding, but one of Lua's own is the error that it is in Lua.
  if (divides(op) && dtype_is_integer(value->type.dtype) && y->type.weak && !y->type.shape.rank) {
    const char *message = "an integer is divided by zero; test the divisor first, with `if`";
    ir_check(b, fold_with(b, OP_EQ, y, 0), active, 0, &message, NULL);
  }
  check_stays_in_i32(b, op, x, y, active);
  return with_marks_of(b, value, x, y);
}

Node *ir_fma(Builder *b, Node *x, Node *y, Node *z) {
  int fresh = b->kernel->node_count;
  Type type = meeting_type_of(b, &x->type, &y->type);
  type = meeting_type_of(b, &type, &z->type);
  if (!dtype_is_float(type.dtype)) return ir_binary(b, OP_ADD, ir_binary(b, OP_MUL, x, y), z);
  x = operand(b, x, type.dtype), y = operand(b, y, type.dtype), z = operand(b, z, type.dtype);
  return result(b, fold_fma(b, x, y, z), &type, fresh);
}

Node *ir_select(Builder *b, Node *condition, Node *x, Node *y) {
  int fresh = b->kernel->node_count;
  if (condition->type.dtype != DTYPE_BOOL)
    ir_fail(b, "a condition must be bool, not %s; compare it, as in x:ne(0)", dtype_name(condition->type.dtype));
  Type type = meeting_type_of(b, &x->type, &y->type);
  type.dtype = making_room(b, making_room(b, type.dtype, x), y);
  if (x->type.weak != y->type.weak)
    check_held(b, x->type.weak ? x : y, type.dtype, x->type.weak ? condition : fold_unary(b, OP_NOT, condition));
  // Choosing among unrounded values saves rounding them on the way.
  if (may_be_loose(type.dtype) && (unrounded(b, x) || unrounded(b, y)))
    x = operand(b, x, type.dtype), y = operand(b, y, type.dtype);
  else
    x = widened_to(b, x, type.dtype), y = widened_to(b, y, type.dtype);
  return result(b, fold_select(b, condition, x, y), &type, fresh);
}

// ---- Products and reductions

static Shape product_shape(Builder *b, const Shape *x, const Shape *y) {
  Arena *arena = b->kernel->arena;
  if (x->rank < 2 || x->rank > 3 || y->rank < 2 || y->rank > 3)
    ir_fail(b, "a matrix product takes tiles of rank 2, or 3 with a batch axis, not %s and %s; use :reshape()",
            shape_text(arena, x), shape_text(arena, y));
  if (x->sides[x->rank - 1] != y->sides[y->rank - 2])
    ir_fail(b, "cannot multiply %s by %s: the first must have as many columns as the second has rows",
            shape_text(arena, x), shape_text(arena, y));
  Shape rows = *x, columns = *y, shape;
  rows.sides[x->rank - 1] = columns.sides[y->rank - 2] = 1;
  if (!shape_join(&rows, &columns, &shape))
    ir_fail(b, "cannot multiply %s by %s: their batch axes differ", shape_text(arena, x), shape_text(arena, y));
  return shape;
}

Node *ir_mma(Builder *b, Node *x, Node *y, Node *acc, bool tf32) {
  Type type = {.shape = product_shape(b, &x->type.shape, &y->type.shape)};
  x = ir_settle(b, x), y = ir_settle(b, y);
  DType dtype = meeting_type_of(b, &x->type, &y->type).dtype;
  type.dtype = working_dtype(dtype);
  if (dtype == DTYPE_BOOL) dtype = DTYPE_I8;
  if (dtype == DTYPE_I16 || dtype == DTYPE_U16) dtype = DTYPE_I32;
  Shape left = type.shape, right = type.shape;
  left.sides[left.rank - 1] = right.sides[right.rank - 2] = x->type.shape.sides[x->type.shape.rank - 1];
  Shape joined = joined_shape(b, &type.shape, &acc->type.shape);
  bool accumulates = meeting_type_of(b, &type, &acc->type).dtype == type.dtype && shape_equal(&joined, &type.shape);
  Node *operands[] = {plain(b, ir_broadcast(b, widened_to(b, x, dtype), &left)),
                      plain(b, ir_broadcast(b, widened_to(b, y, dtype), &right)),
                      plain(b, ir_coerce(b, accumulates ? acc : ir_integer(b, 0), &type))};
  Node *mma = ir_node(b, OP_MMA, type, &(Attributes){.tf32 = tf32 && dtype == DTYPE_F32}, 3, operands);
  return accumulates ? mma : ir_binary(b, OP_ADD, acc, mma);
}

static Node *identity_of(Builder *b, Op combiner, DType dtype) {
  if (combiner != OP_MIN && combiner != OP_MAX)
    return fold_integer(b, dtype, combiner == OP_MUL ? 1 : combiner == OP_AND ? -1 : 0);
  return ir_constant(b, dtype,
                     scalar_convert((Scalar){.f = combiner == OP_MIN ? INFINITY : -INFINITY}, DTYPE_F64, dtype));
}

Node *ir_combine_with(Builder *b, Op op, const Attributes *at, Node *tile, Op combiner) {
  int fresh = b->kernel->node_count;
  tile = ir_settle(b, tile);
  Type type = tile->type, scalar = {.dtype = type.dtype == DTYPE_BOOL ? DTYPE_BOOL : working_dtype(type.dtype)};
  bool combines = false;
  for (int axis = 0; axis < type.shape.rank; axis++)
    combines |= type.shape.sides[axis] > 1 && (op == OP_SCAN ? axis == at->axis : at->axis_mask >> axis & 1);
  if (!combines) return tile;
  if (type.dtype == DTYPE_BOOL && !op_has(combiner, ON_BOOL))
    combiner = combiner == OP_MIN || combiner == OP_MUL ? OP_AND : OP_OR;
  Builder inner = {.kernel = b->kernel, .region = ir_region(b), .where = b->where};
  Node *first = ir_parameter(b, inner.region, scalar), *second = ir_parameter(b, inner.region, scalar);
  PUSH(b->kernel->arena, inner.region->yields, ir_node(&inner, combiner, scalar, NULL, 2, (Node *[]){first, second}));
  Node *wide = widened_to(b, tile, scalar.dtype), *identity = identity_of(b, combiner, scalar.dtype);
  return result(b, ir_combine(b, op, at, &wide, &identity, inner.region)->results.items[0], &type, fresh);
}
