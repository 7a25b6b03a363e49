// Values as expressions of GLSL.
#include <inttypes.h>
#include <math.h>

#include "emit/glsl/emitter.h"
#include "ir/fold.h"

static bool is_narrow_float(DType dtype) { return dtype_is_float(dtype) && dtype_is_narrow(dtype); }

bool computes_in_f64(const Node *node) {
  DType to = node->type.dtype;
  if (node->op == OP_UPDATE) return to == DTYPE_F64 && node->at.atomic < ATOMIC_EXCHANGE;
  if (node->op != OP_CONVERT) return op_has(node->op, ON_FLOAT) && source_of(node)->type.dtype == DTYPE_F64;
  DType from = source_of(node)->type.dtype;
  return (from == DTYPE_F64 && !dtype_is_float(to)) || (to == DTYPE_F64 && !dtype_is_float(from));
}

// ---- Bits

const char *to_bits(Emitter *e, DType dtype, const char *value) {
  int bytes = dtype_bytes(dtype);
  if (dtype == DTYPE_F32 || dtype == DTYPE_F64) return FORMAT("bits_of(%s)", value);
  if (dtype_is_signed(dtype) && bytes < 4) return FORMAT("(u32(%s) & %#xu)", value, (1U << 8 * bytes) - 1);
  return FORMAT("%s(%s)", bytes == 8 ? "u64" : "u32", value);
}

const char *from_bits(Emitter *e, DType dtype, const char *bits) {
  if (dtype == DTYPE_F32 || dtype == DTYPE_F64) return FORMAT("from_bits(%s)", bits);
  if (dtype_is_signed(dtype) && dtype_is_narrow(dtype))
    return FORMAT("bitfieldExtract(i32(%s), 0, %d)", bits, 8 * dtype_bytes(dtype));
  return FORMAT("%s(%s)", dtype_name(dtype), bits);
}

static const char *literal(Emitter *e, DType dtype, Scalar value) {
  if (dtype == DTYPE_BOOL) return value.i ? "true" : "false";
  const char *wide = dtype_bytes(dtype) == 8 ? "l" : "";
  if (dtype_is_signed(dtype) && value.i != INT32_MIN && value.i != INT64_MIN)
    return FORMAT("%" PRId64 "%s", value.i, wide);
  uint64_t bits = 0;
  scalar_write(dtype, value, &bits);
  if (dtype_is_unsigned(dtype)) return FORMAT("%" PRIu64 "u%s", bits, wide);
  bool is_plain = dtype == DTYPE_F32 ? isnormal((float)value.f) : dtype == DTYPE_F64 && e->l->target.f64;
  if (is_plain && isnormal(value.f)) return FORMAT("%s%sf", float_digits(e, dtype, value.f), wide);
  return from_bits(e, dtype, FORMAT("%#" PRIx64 "u%s", bits, wide));
}

// ---- Conversions

const char *widened(Emitter *e, DType dtype, const char *value) {
  return is_narrow_float(dtype) ? FORMAT("widen_%s(%s)", dtype_name(dtype), value) : value;
}

const char *narrowed(Emitter *e, DType dtype, const char *value) {
  return is_narrow_float(dtype) ? FORMAT("narrow_%s(%s)", dtype_name(dtype), value) : value;
}

static const char *to_integer(Emitter *e, const Node *source, DType from, DType to, const char *x) {
  if (!dtype_is_narrow(to)) return FORMAT(dtype_is_float(from) ? "saturate_%s(%s)" : "%s(%s)", dtype_name(to), x);
  Range range = integers_of_dtype(to);
  if (dtype_is_float(from))
    return FORMAT("%s(clamp(saturate_i32(%s), %d, %d))", dtype_name(to), x, (int)range.low, (int)range.high);
  x = FORMAT("%s(%s)", dtype_name(to), x);
  return range_fits(source, to) ? x : FORMAT("bitfieldExtract(%s, 0, %d)", x, 8 * dtype_bytes(to));
}

static const char *conversion(Emitter *e, const Node *node) {
  const Node *source = source_of(node);
  DType from = source->type.dtype, to = node->type.dtype;
  const char *x = element(e, source);
  if (from == to) return x;
  if (is_narrow_float(from)) x = widened(e, from, x), from = DTYPE_F32;
  if (dtype_is_integer(to)) return to_integer(e, source, from, to, x);
  if (!e->l->target.f64 && computes_in_f64(node))
    return to == DTYPE_BOOL ? FORMAT("soft_ne(%s, 0ul)", x)
                            : FORMAT("soft_of(%s(%s))", dtype_is_signed(from) ? "i64" : "u64", x);
  if (!is_narrow_float(to)) {
    bool between_floats = dtype_is_float(from) && dtype_is_float(to) && from != to;
    return FORMAT(between_floats ? "to_%s(%s)" : "%s(%s)", dtype_name(to), x);
  }
  if (from == DTYPE_F64)
    x = FORMAT("round_to_odd(%s)", x);
  else if (dtype_is_integer(from) && !range_is_exact_in(source, DTYPE_F32))
    x = FORMAT("integer_to_odd(%s(%s))", dtype_is_signed(from) ? "i64" : "u64", x);
  return narrowed(e, to, FORMAT("f32(%s)", x));
}

// ---- Arithmetic

// NVIDIA's driver 580 miscomputes some kernels that have a remainder by a constant, as in k % 3 beside k & 1. So it is
// shown nothing of such a result, nor of a divisor of 64 bits. What depends on the thread alone is left in sight.
static const char *hidden(Emitter *e, const Node *x, const char *result) {
  return e->forms[x->id].fixed_size || x->op == OP_THREAD ? result : FORMAT("opaque(%s)", result);
}

static const char *division(Emitter *e, const Node *node) {
  const Node *x = node->operands[0], *y = node->operands[1];
  bool quotient = node->op == OP_FLOOR_DIV;
  if (node->op != OP_FMOD && y->range.low == y->range.high && is_power_of_two(y->range.low)) {
    if (quotient) return FORMAT("%s >> %d", operand(e, x), log2_ceil(y->range.low));
    return hidden(e, x, FORMAT("%s & %s", operand(e, x), literal(e, x->type.dtype, (Scalar){.i = y->range.low - 1})));
  }
  bool is_natural = x->range.low >= 0 && y->range.low >= 0;
  DType as = !is_natural ? x->type.dtype : range_fits(x, DTYPE_U32) && range_fits(y, DTYPE_U32) ? DTYPE_U32 : DTYPE_U64;
  const char *left = FORMAT("%s(%s)", dtype_name(as), element(e, x));
  const char *right = FORMAT("%s(%s)", dtype_name(as), element(e, y));
  if (dtype_bytes(as) == 8) right = hidden(e, x, right);
  const char *result = is_natural && y->range.low ? FORMAT("%s %s %s", left, quotient ? "/" : "%", right)
                                                  : FORMAT("integer_%s(%s, %s)", op_info[node->op].name, left, right);
  return hidden(e, x, FORMAT("%s(%s)", type_name(node), result));
}

// Integers wrap by themselves.
static const char *integer_arithmetic(Emitter *e, const Node *node) {
  const Node *x = node->operands[0], *y = node->operands[node->operand_count - 1];
  bool is_unsigned = dtype_is_unsigned(x->type.dtype);
  switch (node->op) {
  case OP_SHL:
  case OP_SHR:
    if (y->range.low < 0 || y->range.high >= 8 * dtype_bytes(x->type.dtype) ||
        (node->op == OP_SHR && !is_unsigned && x->range.low < 0))
      return call(e, op_info[node->op].name, node);
    return infix(e, node->op == OP_SHL ? "<<" : ">>", node);
  case OP_MIN: return call(e, "min", node);
  case OP_MAX: return call(e, "max", node);
  case OP_ABS: return is_unsigned ? element(e, x) : call(e, "abs", node);
  default: return division(e, node);
  }
}

// The driver may not join a product and a sum, so that is done here. NULL if neither term is a product of its own.
static const char *multiply_add(Emitter *e, const Node *node) {
  for (int i = 0; i < 2; i++) {
    const Node *product = node->operands[i];
    if (product->op != OP_MUL || product->uses > 1 || !e->forms[product->id].folded) continue;
    const char *sign = node->op == OP_SUB ? "-" : "", *x = operand(e, product->operands[0]);
    const char *y = element(e, product->operands[1]), *z = operand(e, node->operands[!i]);
    return FORMAT("fma(%s%s, %s, %s%s)", i ? sign : "", x, y, i ? "" : sign, z);
  }
  return NULL;
}

static const char *float_arithmetic(Emitter *e, const Node *node) {
  switch (node->op) {
  case OP_DIV: return call(e, node->at.approximate ? "divide_quickly" : "divide", node);
  case OP_FLOOR_DIV: return call(e, "floor_of_quotient", node);
  case OP_EXP2: return call(e, node->at.approximate ? "exp2_flush" : "real_exp2", node);
  case OP_FMA:
  case OP_ABS:
  case OP_FLOOR:
  case OP_CEIL:
  case OP_TRUNC:
  case OP_MIN:
  case OP_MAX: return call(e, op_info[node->op].name, node);
  default: return call(e, FORMAT("real_%s", op_info[node->op].name), node);
  }
}

// A Lua number that is too small for the tile that it is compared with stands as a subnormal, which must not be 0.
static bool compares_bits(const Emitter *e, const Node *node) {
  if (e->l->target.subnormals || !op_has(node->op, COMPARES) || source_of(node)->type.dtype != DTYPE_F32) return false;
  for (int i = 0; i < 2; i++) {
    const Node *x = node->operands[i], *constant = ir_as_constant(x);
    if (constant ? fpclassify((float)constant->at.constant.f) == FP_SUBNORMAL : x->op == OP_BROADCAST || !is_tile(x))
      return true;
  }
  return false;
}

// Both operands are computed first, so that nothing branches.
static const char *logic(Emitter *e, const Node *node) {
  if (node->op == OP_XOR) return infix(e, "!=", node);
  return FORMAT("%s(%s)", node->op == OP_AND ? "all" : "any", call(e, "bvec2", node));
}

// Beside products, halves go as such: see Vectors.
static const char *pack(Emitter *e, const Node *node) {
  if (node->operand_count == 2 && e->uses[OP_MMA_SYNC]) return FORMAT("pack32(u16vec2(%s))", list(e, node, 0, 2));
  const char *word = "";
  for (int i = 0; i < node->operand_count; i++) {
    const char *bits = to_bits(e, node->operands[i]->type.dtype, element(e, node->operands[i]));
    word = i ? FORMAT("%s | %s << %d", word, bits, i * 32 / node->operand_count) : bits;
  }
  return word;
}

const char *glsl_expression(Emitter *e, const Node *node) {
  static const char *const symbols[OP_COUNT] = {
      [OP_ADD] = "+", [OP_SUB] = "-", [OP_MUL] = "*", [OP_AND] = "&", [OP_OR] = "|",  [OP_XOR] = "^",
      [OP_EQ] = "==", [OP_NE] = "!=", [OP_LT] = "<",  [OP_LE] = "<=", [OP_SLOT] = "+"};
  DType dtype = node->type.dtype;
  switch (node->op) {
  case OP_CONSTANT: return literal(e, dtype, node->at.constant);
  case OP_NUMBER:
  case OP_EXTENT:
  case OP_STRIDE:
  case OP_NUM_BLOCKS:
  case OP_IOTA:
  case OP_BROADCAST:
  case OP_THREAD:
  case OP_BLOCK:
  case OP_BUFFER:
  case OP_PICK:
  case OP_WRAP:
  case OP_NOT: return cuda_expression(e, node); // these read the same in both
  case OP_PACK: return pack(e, node);
  case OP_SPREAD_PAIR: return call(e, "spread_pair", node);
  case OP_NARROW_PAIR:
  case OP_FMA_PAIR: return call(e, FORMAT("%s_%s", op_info[node->op].name, dtype_name(node->at.dtype)), node);
  case OP_SELECT: return call(e, "choose", node);
  case OP_BITCAST: return from_bits(e, dtype, to_bits(e, source_of(node)->type.dtype, element(e, source_of(node))));
  case OP_CONVERT: return conversion(e, node);
  default: break;
  }
  if (!e->l->target.f64 && computes_in_f64(node)) return call(e, FORMAT("soft_%s", op_info[node->op].name), node);
  if (node->op == OP_NEG) return FORMAT("-%s", operand(e, source_of(node)));
  if (compares_bits(e, node)) return call(e, FORMAT("exact_%s", op_info[node->op].name), node);
  if (dtype == DTYPE_BOOL && !op_has(node->op, COMPARES)) return logic(e, node);
  const char *fused =
      dtype_is_float(dtype) && (node->op == OP_ADD || node->op == OP_SUB) ? multiply_add(e, node) : NULL;
  if (fused) return fused;
  if (node->op == OP_AND && ir_as_constant(node->operands[1])) return hidden(e, source_of(node), infix(e, "&", node));
  if (symbols[node->op]) return infix(e, symbols[node->op], node);
  return (dtype_is_float(dtype) ? float_arithmetic : integer_arithmetic)(e, node);
}
