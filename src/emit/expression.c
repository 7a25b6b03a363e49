// Values as C expressions. One that is used once is written where it is used, so a chain of elementwise operations
// becomes one loop.
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "emit/emitter.h"
#include "ir/fold.h"

enum { DEEPEST = 8, LARGEST_FIXED = 256 };

bool is_expression(const Node *node) {
  switch (node->op) {
  case OP_IOTA:
  case OP_BROADCAST:
  case OP_THREAD:
  case OP_BLOCK:
  case OP_BLOCKS:
  case OP_PART:
  case OP_PICK:
  case OP_PACK:
  case OP_NARROW_PAIR:
  case OP_SPREAD_PAIR:
  case OP_FMA_PAIR:
  case OP_WRAP:
  case OP_BUFFER:
  case OP_SLOT: return true;
  default: return op_has(node->op, ELEMENTWISE | LEAF);
  }
}

// ---- Which values get variables

static bool has_loop(const Node *node) {
  bool loop = is_tile(node);
  for (int i = 0; i < node->operand_count; i++) loop |= is_tile(node->operands[i]);
  return loop;
}

// Whether the user reads this operand as a whole array, more than once, or later than it stands.
static bool wants_variable(const Node *user, int i) {
  switch (user->op) {
  case OP_PICK: return i == PICK_REGISTERS;
  case OP_WRITE: return i == GLOBAL_VALUES;
  case OP_SHARED_WRITE: return i == SHARED_VALUES;
  case OP_MMA_SYNC: return i == MMA_SYNC_A || i == MMA_SYNC_B;
  case OP_WGMMA: return i == WGMMA_A || i == WGMMA_B;
  case OP_FOR: return i == FOR_COUNT;
  case OP_TAKE_TURN:
  case OP_SETTLE: return true;
  default: return false;
  }
}

static void pin_operands(Node *node, void *context) {
  Emitter *e = context;
  e->uses[node->op] = true;
  for (int i = 0; i < node->operand_count; i++) {
    const Node *value = node->operands[i];
    e->forms[value->id].pinned |=
        value->region != node->region || wants_variable(node, i) || (!is_tile(value) && has_loop(node));
  }
  for (int i = 0; node->op == OP_FOR && i < node->regions[0]->yields.count; i++)
    e->forms[node->regions[0]->yields.items[i]->id].pinned = true;
  for (int arm = 0; node->op == OP_IF && arm < 2; arm++) {
    for (int i = 0; i < node->results.count; i++) {
      const Node *value = node->regions[arm]->yields.items[i];
      e->forms[value->id].pinned |= value->region != node->regions[arm];
    }
  }
}

static void choose_form(Node *node, void *context) {
  Emitter *e = context;
  Form *form = &e->forms[node->id];
  if (!is_expression(node)) return;
  bool fixed = !op_has(node->op, LOWERED) || node->op == OP_BUFFER;
  int size = 1;
  for (int i = 0; i < node->operand_count; i++) {
    const Form *of_operand = &e->forms[node->operands[i]->id];
    fixed &= of_operand->fixed_size || node->operands[i]->op == OP_CONSTANT;
    size += of_operand->fixed_size;
    if (of_operand->folded && !of_operand->fixed_size) form->depth = max_int(form->depth, of_operand->depth + 1);
  }
  form->fixed_size = fixed && size <= LARGEST_FIXED ? size : 0;
  bool is_free =
      form->fixed_size || node->op == OP_BROADCAST ||
      (node->op == OP_CONVERT && op_has(source_of(node)->op, LEAF) && node->type.dtype == source_of(node)->type.dtype);
  form->folded = is_free || (!form->pinned && !node->name && node->uses == 1 && form->depth < DEEPEST);
}

void choose_forms(Emitter *e) {
  ir_count_uses(e->l->kernel);
  ir_walk(e->l->kernel->body, pin_operands, e);
  ir_walk(e->l->kernel->body, choose_form, e);
}

// ---- Their text

// ptxas 13.0 converts a choice between the bits 1 and 0 as an integer even where those are a float's, and so makes 1.0
// of the least subnormal. It must not know such bits.
static const char *float_from_bits(Emitter *e, DType dtype, const char *bits) {
  return FORMAT("bitcast<%s>(Bits<%s>(%s ^ unknown_zero()))", dtype_name(dtype), dtype_name(dtype), bits);
}

const char *float_digits(Emitter *e, DType dtype, double value) {
  char *digits = FORMAT("%.*g", dtype == DTYPE_F32 ? 9 : 17, value), *comma = strchr(digits, ',');
  if (comma) *comma = '.'; // the host's locale is its own business
  return strpbrk(digits, ".e") ? digits : FORMAT("%s.0", digits);
}

static const char *literal(Emitter *e, DType dtype, Scalar value) {
  if (dtype == DTYPE_BOOL) return value.i ? "true" : "false";
  uint64_t bits = 0;
  scalar_write(dtype, value, &bits);
  const char *name = dtype_name(dtype);
  if (dtype_is_float(dtype)) {
    if (bits == 1) return float_from_bits(e, dtype, "1");
    if (dtype_is_narrow(dtype)) return FORMAT("%s{%#" PRIx64 "}", name, bits);
    if (!isfinite(value.f)) return FORMAT("bitcast<%s>(%#" PRIx64 "%s)", name, bits, dtype == DTYPE_F32 ? "u" : "ull");
    return FORMAT("%s%s", float_digits(e, dtype, value.f), dtype == DTYPE_F32 ? "f" : "");
  }
  const char *suffix = dtype_bytes(dtype) == 8 ? "ll" : "";
  if (dtype_is_narrow(dtype)) return FORMAT("%s(%" PRId64 ")", name, value.i);
  if (dtype_is_unsigned(dtype)) return FORMAT("%" PRIu64 "u%s", bits, suffix);
  if (value.i == (dtype == DTYPE_I32 ? INT32_MIN : INT64_MIN)) return FORMAT("%s(%#" PRIx64 "ull)", name, bits);
  return FORMAT("%" PRId64 "%s", value.i, suffix);
}

const char *element(Emitter *e, const Node *value) {
  const Form *form = &e->forms[value->id];
  if (!form->name) return e->language->expression(e, value);
  return is_tile(value) ? FORMAT("%s[i]", form->name) : form->name;
}

const char *operand(Emitter *e, const Node *value) {
  const char *text = element(e, value);
  bool splits = text[0] == '-';
  int depth = 0;
  for (const char *at = text; *at; at++) {
    depth += (*at == '(' || *at == '[') - (*at == ')' || *at == ']');
    splits |= !depth && *at == ' ';
  }
  return splits ? FORMAT("(%s)", text) : text;
}

static const char *arguments(Emitter *e, const Node *node) {
  const char *list = element(e, node->operands[0]);
  for (int i = 1; i < node->operand_count; i++) list = FORMAT("%s, %s", list, element(e, node->operands[i]));
  return list;
}

const char *call(Emitter *e, const char *function, const Node *node) {
  return FORMAT("%s(%s)", function, arguments(e, node));
}

const char *infix(Emitter *e, const char *symbol, const Node *node) {
  const char *left = operand(e, node->operands[0]);
  return FORMAT("%s %s %s", left, symbol, operand(e, node->operands[1]));
}

static const char *conversion(Emitter *e, const Node *node) {
  DType from = source_of(node)->type.dtype, to = node->type.dtype;
  const char *x = element(e, source_of(node));
  if (from != to && dtype_is_float(from) && dtype_is_narrow(from)) x = FORMAT("widen(%s)", x), from = DTYPE_F32;
  if (dtype_is_narrow(from) && dtype_is_integer(from) && dtype_is_float(to) && to != DTYPE_F64)
    x = FORMAT("small_to_f32(%s)", x), from = DTYPE_F32;
  if (from == to) return x;
  if (dtype_is_float(to) && dtype_is_narrow(to)) {
    bool is_exact = from == DTYPE_BOOL || (dtype_is_integer(from) && range_is_exact_in(source_of(node), DTYPE_F32));
    if (from != DTYPE_F32) x = FORMAT(is_exact ? "f32(%s)" : "round_to_odd(%s)", x);
    return FORMAT("narrow(%s, As<%s>())", x, dtype_name(to));
  }
  return FORMAT(dtype_is_float(from) && dtype_is_integer(to) ? "saturate<%s>(%s)" : "%s(%s)", dtype_name(to), x);
}

static const char *division(Emitter *e, const Node *node) {
  const Node *x = node->operands[0], *y = node->operands[1];
  bool quotient = node->op == OP_FLOOR_DIV;
  if (node->op != OP_FMOD && y->range.low == y->range.high && is_power_of_two(y->range.low)) {
    if (quotient) return FORMAT("%s >> %d", operand(e, x), log2_ceil(y->range.low));
    return FORMAT("%s & %s", operand(e, x), literal(e, x->type.dtype, (Scalar){.i = y->range.low - 1}));
  }
  if (quotient && dtype_is_unsigned(x->type.dtype) && y->range.low >= 1) return infix(e, "/", node);
  if (node->op != OP_FMOD && x->type.dtype != DTYPE_U32 && y->range.low == 0 && range_fits(x, DTYPE_U32) &&
      range_fits(y, DTYPE_U32))
    return FORMAT("%s(%s)", type_name(node), call(e, FORMAT("%s<u32>", op_info[node->op].name), node));
  if (x->range.low < 0 || y->range.low < 1)
    return call(e, node->op == OP_FMOD ? "integer_fmod" : op_info[node->op].name, node);
  const char *as = x->range.high <= UINT32_MAX && y->range.high <= UINT32_MAX ? "u32" : "u64", *left = element(e, x);
  // NVRTC 13.0 takes the 1 out of (k + 1) % 3 in an address, and then widens what is left as if it could not be
  // negative.
  if (!quotient && !e->forms[node->id].fixed_size) left = FORMAT("opaque(%s(%s))", as, left);
  return FORMAT("%s(%s(%s) %s %s(%s))", type_name(node), as, left, quotient ? "/" : "%", as, element(e, y));
}

// C's own operators serve where the ranges rule out what C leaves undefined.
static const char *integer_arithmetic(Emitter *e, const Node *node) {
  const Node *x = node->operands[0], *y = node->operands[node->operand_count - 1];
  bool is_unsigned = dtype_is_unsigned(x->type.dtype);
  bool short_shift = y->range.low >= 0 && y->range.high < 8 * dtype_bytes(x->type.dtype);
  switch (node->op) {
  case OP_ADD:
  case OP_SUB:
  case OP_MUL:
    if (is_unsigned || range_is_exact(node))
      return infix(e, node->op == OP_ADD ? "+" : node->op == OP_SUB ? "-" : "*", node);
    break;
  case OP_SHL:
  case OP_SHR:
    if (short_shift && (is_unsigned || (node->op == OP_SHR && x->range.low >= 0)))
      return infix(e, node->op == OP_SHL ? "<<" : ">>", node);
    break;
  case OP_FLOOR_DIV:
  case OP_MOD:
  case OP_FMOD: return division(e, node);
  case OP_ABS: return call(e, "magnitude", node);
  default: break;
  }
  return call(e, op_info[node->op].name, node);
}

static const char *float_arithmetic(Emitter *e, const Node *node) {
  const char *name = op_info[node->op].name;
  switch (node->op) {
  case OP_ADD: return infix(e, "+", node);
  case OP_SUB: return infix(e, "-", node);
  case OP_MUL: return infix(e, "*", node);
  case OP_DIV: return node->at.approximate ? call(e, "divide_quickly", node) : infix(e, "/", node);
  case OP_NEG: return FORMAT("-%s", operand(e, source_of(node)));
  case OP_FLOOR_DIV:
  case OP_MOD:
  case OP_MIN:
  case OP_MAX: return call(e, name, node);
  case OP_EXP2:
    if (node->at.approximate) return call(e, "exp2_flush", node);
    break;
  case OP_POW:
    if (node->type.dtype == DTYPE_F64) name = "power";
    break;
  case OP_ABS: name = "fabs"; break;
  case OP_ROUND: name = "rint"; break;
  default: break;
  }
  return call(e, FORMAT("%s%s", name, node->type.dtype == DTYPE_F32 ? "f" : ""), node);
}

// ptxas makes two instructions of (x & a) | b where both a and b are constants.
static bool sets_masked_bits(const Emitter *e, const Node *node) {
  const Node *masked = node->operands[0];
  return node->op == OP_OR && node->type.dtype == DTYPE_U32 && masked->op == OP_AND && e->forms[masked->id].folded &&
         !e->forms[masked->id].fixed_size && ir_as_constant(node->operands[1]) && ir_as_constant(masked->operands[1]);
}

const char *cuda_expression(Emitter *e, const Node *node) {
  static const char *const symbols[OP_COUNT] = {
      [OP_AND] = "&", [OP_OR] = "|", [OP_XOR] = "^", [OP_EQ] = "==", [OP_NE] = "!=", [OP_LT] = "<", [OP_LE] = "<="};
  Node *const *operands = node->operands;
  const Attributes *at = &node->at;
  switch (node->op) {
  case OP_CONSTANT: return literal(e, node->type.dtype, at->constant);
  case OP_NUMBER: return parameter(e, PARAMETER_NUMBER, at->index, 0);
  case OP_EXTENT: return parameter(e, PARAMETER_EXTENT, at->index, at->axis);
  case OP_STRIDE: return parameter(e, PARAMETER_STRIDE, at->index, at->axis);
  case OP_NUM_BLOCKS: return parameter(e, PARAMETER_NUM_BLOCKS, 0, at->axis);
  case OP_IOTA: return "i";
  case OP_BROADCAST: return element(e, source_of(node));
  case OP_THREAD: return "thread_id()";
  case OP_BLOCK: return "block_id()";
  case OP_BLOCKS: return "block_count()";
  case OP_PART: return FORMAT("i32(cluster_rank() / %d)", cluster_size(&e->l->plan) / e->l->plan.split);
  case OP_BUFFER: return FORMAT("%d", node->thread_notes->buffer->offset);
  case OP_SLOT: return infix(e, "+", node);
  case OP_PICK: {
    const char *registers = variable(e, operands[PICK_REGISTERS]);
    return is_tile(operands[PICK_REGISTERS]) ? FORMAT("%s[%s]", registers, element(e, operands[PICK_INDICES]))
                                             : registers;
  }
  case OP_FILTER: {
    const char *texture = parameter(e, PARAMETER_TEXTURE, at->index, 0), *y = element(e, operands[FILTER_Y]);
    return FORMAT("filter(%s, %s, %s)", texture, y, element(e, operands[FILTER_X]));
  }
  case OP_PACK:
  case OP_SPREAD_PAIR: return call(e, op_info[node->op].name, node);
  case OP_NARROW_PAIR:
  case OP_FMA_PAIR:
    return FORMAT("%s(%s, As<%s>())", op_info[node->op].name, arguments(e, node), dtype_name(at->dtype));
  case OP_WRAP: {
    const char *index = element(e, operands[WRAP_INDEX]), *extent = element(e, operands[WRAP_EXTENT]);
    return FORMAT("wrap(%s, %s, %s)", index, extent, at->pad_mode == PAD_MIRROR ? "true" : "false");
  }
  case OP_SELECT: return call(e, FORMAT("choose<%s>", type_name(node)), node);
  case OP_BITCAST:
    if (dtype_is_float(node->type.dtype) && dtype_is_integer(source_of(node)->type.dtype) &&
        source_of(node)->range.low <= 1)
      return float_from_bits(e, node->type.dtype, operand(e, source_of(node)));
    return call(e, FORMAT("bitcast<%s>", type_name(node)), node);
  case OP_CONVERT: return conversion(e, node);
  case OP_NOT: return FORMAT("%s%s", node->type.dtype == DTYPE_BOOL ? "!" : "~", operand(e, source_of(node)));
  default:
    if (sets_masked_bits(e, node)) {
      const char *masked = arguments(e, operands[0]);
      return FORMAT("and_or(%s, %s)", masked, element(e, operands[1]));
    }
    if (symbols[node->op]) return infix(e, symbols[node->op], node);
    return (dtype_is_float(node->type.dtype) ? float_arithmetic : integer_arithmetic)(e, node);
  }
}
