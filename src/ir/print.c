// The IR as text, a node to a line:  %12 = add %9, 1 : i64{128} [1, 128]  -- rows, line 7
#include <inttypes.h>

#include "ir/ir.h"

typedef struct Printer {
  Text *text;
  const Kernel *kernel;
  void (*annotate)(Text *text, const Node *node);
} Printer;

static void print_constant(Text *text, const Node *node) {
  DType dtype = node->type.dtype;
  if (dtype == DTYPE_BOOL)
    text_add(text, node->at.constant.i ? "true" : "false");
  else if (dtype_is_float(dtype))
    text_add(text, "%.*g_%s", dtype == DTYPE_F64 ? 17 : 9, node->at.constant.f, dtype_name(dtype));
  else if (dtype == DTYPE_I64)
    text_add(text, "%" PRId64, node->at.constant.i);
  else
    text_add(text, dtype == DTYPE_U64 ? "%" PRIu64 "_%s" : "%" PRId64 "_%s", node->at.constant.i, dtype_name(dtype));
}

static void print_value(Text *text, const Node *node) {
  const char *name = op_info[node->op].name;
  switch (node->op) {
  case OP_CONSTANT: print_constant(text, node); break;
  case OP_NUMBER: text_add(text, "%s(%d)", name, node->at.index); break;
  case OP_EXTENT:
  case OP_STRIDE: text_add(text, "%s(%d, %d)", name, node->at.index, node->at.axis); break;
  case OP_BID:
  case OP_NUM_BLOCKS: text_add(text, "%s(%d)", name, node->at.axis); break;
  default: text_add(text, "%%%d", node->id);
  }
}

static void print_values(Text *text, Node *const *values, int count) {
  for (int i = 0; i < count; i++) {
    text_add(text, i ? ", " : " ");
    print_value(text, values[i]);
  }
}

static void print_type(Text *text, const Node *node) {
  const Range *range = &node->range;
  text_add(text, " : %s", dtype_name(node->type.dtype));
  if (node->op == OP_VIEW) return;
  if (node->type.shape.rank) text_add(text, "%s", shape_text(text->arena, &node->type.shape));
  if (!dtype_is_integer(node->type.dtype)) return;
  if (range->low > INT32_MIN) text_add(text, " [%" PRId64 ", %" PRId64 "]", range->low, range->high);
  if (range->zero_bits) text_add(text, " by 2^%d", range->zero_bits);
}

const char *atomic_name(AtomicKind kind) {
  static const char *const names[] = {"add", "min", "max", "and", "or", "xor", "exchange", "cas", "load", "store"};
  return names[kind];
}

static void print_attributes(Text *text, const Node *node) {
  static const char *const pads[] = {"", ".clamp", ".wrap", ".mirror"};
  static const char *const orders[] = {"", ".acquire", ".release", ".acq_rel"};
  const Attributes *at = &node->at;
  Op op = node->op;
  if (op == OP_ATOMIC) text_add(text, ".%s", atomic_name(at->atomic));
  text_add(text, "%s%s%s%s%s%s%s", pads[at->pad_mode], orders[at->order], at->loose ? ".loose" : "",
           at->reverse ? ".reverse" : "", at->tf32 ? ".tf32" : "", at->fails ? ".fails" : "",
           at->approximate ? ".approximate" : "");
  if (op == OP_NARROW_PAIR || op == OP_FMA_PAIR || op == OP_MMA_SYNC || op == OP_WGMMA)
    text_add(text, ".%s", dtype_name(at->dtype));
  if (at->matrices) text_add(text, ".x%d%s", at->matrices, at->transposed ? ".transposed" : "");
  if (op == OP_COPY_WAIT || op == OP_WGMMA_WAIT) text_add(text, " pending=%d", at->pending);
  if (at->instructions) text_add(text, " instructions=%d", at->instructions);
  if (at->registers) text_add(text, " registers=%d", at->registers);
  bool is_access = op_has(op, LOWERED) && op_has(op, READS | WRITES);
  if (op == OP_VIEW || op == OP_PRINT || op == OP_TRAP || op == OP_CHECK || is_access || at->index)
    text_add(text, " #%d", at->index);
  if (op == OP_IOTA || op == OP_SCAN || at->axis) text_add(text, " axis=%d", at->axis);
  if (at->axis_mask) text_add(text, " axis_mask=%#x", at->axis_mask);
  for (int i = 0; (op == OP_VIEW || op == OP_PERMUTE) && i < node->type.shape.rank; i++)
    text_add(text, i ? ",%d" : " axes=%d", at->axes[i]);
}

// Names are the user's text, which must not break a line.
static void print_name(Text *text, const char *name) {
  for (; name && *name; name++) text_add_bytes(text, (unsigned char)*name < ' ' ? "?" : name, 1);
}

static void end_line(const Printer *printer, const Node *node) {
  const Where *where = where_of_user(node->where);
  if (printer->annotate) printer->annotate(printer->text, node);
  if (node->name || where) text_add(printer->text, "  -- ");
  print_name(printer->text, node->name);
  if (where) text_add(printer->text, "%sline %d", node->name ? ", " : "", where->line);
  text_add(printer->text, "\n");
}

static void print_region(const Printer *printer, const Region *region, int indent);

static bool gives_value(const Node *node) {
  switch (node->op) {
  case OP_ATOMIC:
  case OP_UPDATE:
  case OP_WGMMA:
  case OP_ACQUIRE:
  case OP_STORE_BOX:
  case OP_ELECT:
  case OP_RESERVE: return true;
  default: return !node->regions[0] && !op_has(node->op, EFFECT);
  }
}

static void print_node(const Printer *printer, const Node *node, int indent) {
  Text *text = printer->text;
  Op op = node->op;
  bool has_value = gives_value(node);
  text_add(text, "%*s", indent, "");
  if (has_value) text_add(text, "%%%d = ", node->id);
  text_add(text, "%s", op_info[op].name);
  print_attributes(text, node);
  print_values(text, node->operands, node->operand_count);
  if (has_value) print_type(text, node);
  end_line(printer, node);
  for (int i = 0; i < 2 && node->regions[i]; i++) {
    if (i && (node->regions[i]->first || node->results.count)) text_add(text, "%*selse\n", indent, "");
    print_region(printer, node->regions[i], indent + 2);
  }
  for (int i = 0; i < node->results.count; i++) print_node(printer, node->results.items[i], indent);
}

static void print_region(const Printer *printer, const Region *region, int indent) {
  for (int i = 0; i < region->parameters.count; i++) print_node(printer, region->parameters.items[i], indent);
  EACH_NODE (node, region) print_node(printer, node, indent);
  if (!region->yields.count) return;
  text_add(printer->text, "%*syield", indent, "");
  print_values(printer->text, region->yields.items, region->yields.count);
  text_add(printer->text, "\n");
}

void ir_print(Text *text, const Kernel *kernel, void (*annotate)(Text *text, const Node *node)) {
  text_add(text, "kernel ");
  print_name(text, kernel->name);
  for (int i = 0; i < kernel->arrays.count; i++) {
    const ArrayParameter *array = &kernel->arrays.items[i];
    text_add(text, "\n  array #%d : %s, rank %d%s  -- ", i, dtype_name(array->dtype), array->rank,
             array->written ? ", written" : "");
    print_name(text, array->name);
  }
  for (int i = 0; i < kernel->numbers.count; i++) {
    text_add(text, "\n  number(%d) : %s  -- ", i, dtype_name(kernel->numbers.items[i].dtype));
    print_name(text, kernel->numbers.items[i].name);
  }
  text_add(text, "\n");
  print_region(&(Printer){text, kernel, annotate}, kernel->body, 2);
}
