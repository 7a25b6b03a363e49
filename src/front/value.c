// Strings and texts, truth, and how values read in messages.
#include <stdio.h>
#include <string.h>

#include "base/format.h"
#include "front/complex.h"
#include "front/host.h"
#include "front/lookup.h"
#include "front/table.h"

Builder *eval_builder(Eval *e) { return &e->b; }
Arena *eval_scratch(Eval *e) { return e->scratch; }

Values new_values(Eval *e, int count) {
  spend(e, count / 8);
  return (Values){NEW(e->scratch, Value, count), count};
}

Values copy_values(Eval *e, Values values) {
  return (Values){arena_copy(e->scratch, values.items, sizeof(Value) * (size_t)values.count), values.count};
}

Values one_value(Eval *e, Value value) { return (Values){COPY(e, Value, value), 1}; }

const char *kept_name(Eval *e, const char *name) {
  if (!name) return NULL;
  char *kept = map_find(&e->names, (uintptr_t)name);
  if (kept) return kept;
  return map_put(e->scratch, &e->names, (uintptr_t)name, arena_copy(e->b.kernel->arena, name, strlen(name) + 1));
}

// ---- Strings

static void check_length(Eval *e, size_t length) {
  if (length > MAX_STRING_BYTES)
    FAIL(e, "a string in a kernel can have at most %d bytes, not %zu", MAX_STRING_BYTES, length);
}

Value bytes_value(Eval *e, const char *bytes, size_t length) {
  check_length(e, length);
  char *copy = memcpy(arena_alloc(e->scratch, length + 1), bytes, length);
  return (Value){.kind = VALUE_STRING, .string = COPY(e, String, {copy, length, hash_bytes(bytes, length)})};
}

Value string_value(Eval *e, const char *text) { return bytes_value(e, text, strlen(text)); }

// As tostring writes it.
static const char *constant_text(Eval *e, const Node *constant) {
  Scalar value = constant->at.constant;
  DType dtype = constant->type.dtype;
  if (dtype == DTYPE_BOOL) return value.i ? "true" : "false";
  if (dtype == DTYPE_U64) return arena_format(e->scratch, "%llu", (unsigned long long)value.i);
  if (!dtype_is_float(dtype)) return arena_format(e->scratch, "%lld", (long long)value.i);
  return format_float(value.f, arena_alloc(e->scratch, FLOAT_TEXT_BYTES));
}

typedef struct Joiner {
  VECTOR(Value) parts; // a piece, then any number of times a node and a piece
  Text pending;
  bool has_gaps; // so the pieces have marks
} Joiner;

static void end_piece(Eval *e, Joiner *joiner) {
  PUSH(e->scratch, joiner->parts, bytes_value(e, text_string(&joiner->pending), joiner->pending.length));
  joiner->pending = (Text){.arena = e->scratch};
}

// `marked` says that the parts are those of a text.
static void join_parts(Eval *e, Joiner *joiner, Values parts, bool marked) {
  spend(e, parts.count);
  for (int i = 0; i < parts.count; i++) {
    Value part = parts.items[i];
    const Node *known = known_scalar(part);
    if (part.kind == VALUE_TEXT) {
      join_parts(e, joiner, *part.parts, true);
    } else if (part.kind == VALUE_STRING) {
      check_length(e, joiner->pending.length + part.string->length);
      (joiner->has_gaps && !marked ? format_escape : text_add_bytes)(&joiner->pending, part.string->bytes,
                                                                     part.string->length);
    } else if (known && !marked) {
      text_add(&joiner->pending, "%s", constant_text(e, known));
    } else {
      end_piece(e, joiner);
      PUSH(e->scratch, joiner->parts, usable(e, part));
    }
  }
}

static Value text_value(Eval *e, Values parts) { return (Value){.kind = VALUE_TEXT, .parts = COPY(e, Values, parts)}; }

// The string that a text is, once all its gaps are known. Until then, the text.
static Value fill_gaps(Eval *e, Values parts) {
  for (int i = 1; i < parts.count; i += 2)
    if (!known_scalar(parts.items[i])) return text_value(e, parts);
  Formatter formatter = {.text.arena = e->scratch, .most = MAX_STRING_BYTES};
  for (int i = 0; i < parts.count; i += 2) {
    format_piece(&formatter, parts.items[i].string->bytes);
    const Node *known = known_scalar(value_at(parts, i + 1));
    if (!known) break;
    DType dtype = known->type.dtype;
    format_value(&formatter, &(Printable){constant_text(e, known), known->at.constant.i, known->at.constant.f,
                                          dtype_is_float(dtype), dtype == DTYPE_BOOL, dtype == DTYPE_U64});
  }
  return bytes_value(e, text_string(&formatter.text), formatter.text.length);
}

Value text_join(Eval *e, Values parts) {
  Joiner joiner = {.pending.arena = e->scratch};
  for (int i = 0; i < parts.count; i++)
    joiner.has_gaps |= parts.items[i].kind != VALUE_STRING && !known_scalar(parts.items[i]);
  join_parts(e, &joiner, parts, false);
  end_piece(e, &joiner);
  return joiner.has_gaps ? fill_gaps(e, (Values){joiner.parts.items, joiner.parts.count}) : joiner.parts.items[0];
}

Value text_converted(Eval *e, const char *conversion, Value value) {
  bool is_text = value.kind == VALUE_TEXT;
  Value before = string_value(e, is_text ? arena_format(e->scratch, "%%(%s", conversion + 1) : conversion);
  return text_join(e, VALUES(text_value(e, VALUES(before, value, string_value(e, is_text ? "%)" : "")))));
}

// ---- Using values

Value usable(Eval *e, Value value) {
  if (value.kind == VALUE_OPTIONAL) optional_refuse(e, value);
  if (value.kind == VALUE_POISON)
    blame_poison(e, value.poison, arena_format(e->scratch, "cannot use this value%s", variable_text(e, value)));
  return value;
}

Value definite(Eval *e, Value value) {
  if (value.kind != VALUE_TEXT) return usable(e, value);
  for (int i = 1; i < value.parts->count; i += 2)
    demand_constant(e, usable(e, value.parts->items[i]).node, "a number in a string that is not just a message");
  return fill_gaps(e, *value.parts);
}

Node *truth_of(Eval *e, Value value) {
  if (value.kind == VALUE_OPTIONAL) value = optional_part(e, e->heap, value, IS_THERE);
  return is_boolean(value) ? value.node : ir_bool(&e->b, usable(e, value).kind != VALUE_NIL);
}

Node *as_lua_number(Eval *e, Node *node) {
  Type type = {dtype_is_float(node->type.dtype) ? DTYPE_F64 : DTYPE_I64, true, node->type.shape};
  return ir_coerce(&e->b, node, &type);
}

static bool same_function(const Function *a, const Function *b) {
  if (a->operation && b->operation) return !strcmp(a->operation, b->operation);
  return a == b || (a->intrinsic && a->intrinsic == b->intrinsic);
}

bool same_value(Value a, Value b) {
  if (a.kind != b.kind) return false;
  switch (a.kind) {
  case VALUE_NODE:
  case VALUE_VIEW: return a.node == b.node;
  case VALUE_STRING: return a.string->hash == b.string->hash;
  case VALUE_TABLE: return a.table == b.table;
  case VALUE_FUNCTION: return same_function(a.function, b.function);
  case VALUE_OPAQUE: return a.opaque == b.opaque;
  case VALUE_TEXT: return a.parts == b.parts;
  case VALUE_POISON: return a.poison == b.poison;
  case VALUE_OPTIONAL:
  case VALUE_CELL: return a.cell == b.cell;
  default: return true;
  }
}

// ---- Naming values

const char *type_name(Value value) {
  switch (value.kind) {
  case VALUE_NODE: return is_boolean(value) ? "boolean" : "number";
  case VALUE_VIEW: return "userdata";
  case VALUE_STRING:
  case VALUE_TEXT: return "string";
  case VALUE_TABLE: return "table";
  case VALUE_FUNCTION: return "function";
  case VALUE_OPAQUE: return value.opaque->type;
  default: return "nil";
  }
}

static const char *node_text(Eval *e, const Node *node) {
  const Type *type = &node->type;
  const char *dtype = dtype_name(type->dtype), *article = *dtype == 'f' || *dtype == 'i' ? "an" : "a";
  if (node->op == OP_VIEW) return arena_format(e->scratch, "%s %s array of rank %d", article, dtype, view_rank(node));
  if (!is_scalar(node))
    return arena_format(e->scratch, "%s %s tile %s", article, dtype, shape_text(e->scratch, &type->shape));
  if (node->op == OP_CONSTANT) return constant_text(e, node);
  if (type->dtype == DTYPE_BOOL) return "a boolean";
  return type->weak ? "a number" : arena_format(e->scratch, "%s %s scalar", article, dtype);
}

// Short lists, such as shapes, are written out.
static const char *table_text(Eval *e, Table *table) {
  const char *complex = complex_kind(e, table_value(table));
  if (complex) return strcmp(complex, "view") ? "a complex tile" : "a complex array";
  Text text = {.arena = e->scratch};
  for (int position = 1; position <= MAX_RANK + 2; position++) {
    Value item = table_peek(e, e->heap, table, integer_value(e, position));
    if (item.kind == VALUE_NIL) return position == 1 ? "a table" : arena_format(e->scratch, "{%s}", text.bytes);
    text_add(&text, "%s%s", position > 1 ? ", " : "", item.kind == VALUE_TABLE ? "a table" : value_text(e, item));
  }
  return arena_format(e->scratch, "{%s, ...}", text.bytes);
}

const char *value_text(Eval *e, Value value) {
  switch (value.kind) {
  case VALUE_NODE:
  case VALUE_VIEW: return node_text(e, value.node);
  case VALUE_STRING:
    return arena_format(e->scratch, "\"%.60s%s\"", value.string->bytes, value.string->length > 60 ? "..." : "");
  case VALUE_TABLE: return is_row(e, value) ? "an array's row for each element" : table_text(e, value.table);
  case VALUE_OPTIONAL: return value.or_false ? "a value that may be false" : "a value that may be nil";
  case VALUE_POISON: return "a value that depends on the path taken";
  case VALUE_NIL:
  case VALUE_ABSENT: return "nil";
  default: return arena_format(e->scratch, "a %s", type_name(value));
  }
}
