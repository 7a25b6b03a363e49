#include "front/tile_arguments.h"

#include <inttypes.h>
#include <string.h>

#include "front/eval.h"

const Intrinsic *tile_intrinsic(const char *name) {
  const Intrinsic *const tables[] = {memory_intrinsics, math_intrinsics, reduction_intrinsics, shape_intrinsics};
  for (int i = 0; i < COUNT_OF(tables); i++)
    for (const Intrinsic *intrinsic = tables[i]; intrinsic->name; intrinsic++)
      if (!strcmp(intrinsic->name, name)) return intrinsic;
  return NULL;
}

Value lua_number_value(Builder *b, Node *node) {
  return node_value(ir_coerce(b, node, &(Type){.dtype = DTYPE_I64, .weak = true}));
}

void check_count(const Call *call, int most, const char *usage) {
  for (int i = most; i < call->arguments.count; i++)
    if (argument(call, i).kind != VALUE_NIL) ir_fail(call->b, "too many arguments: write %s%s", call->name, usage);
}

Node *to_tile(const Call *call, Value value, const char *what) {
  if (value.kind != VALUE_NODE)
    ir_fail(call->b, "%s: %s must be a tile or a number, not %s%s", call->name, what, value_text(call->e, value),
            value.kind == VALUE_VIEW ? "; in a kernel, :load() a tile from it first" : "");
  return value.node;
}

Node *to_view(const Call *call, Value value) {
  if (value.kind != VALUE_VIEW)
    ir_fail(call->b, "%s works on an array, as in a:%s(...), not on %s", call->name, call->name,
            value_text(call->e, value));
  return value.node;
}

Node *to_shaped(const Call *call, Value value) {
  if (value.kind != VALUE_VIEW && value.kind != VALUE_NODE)
    ir_fail(call->b, "%s works on a tile or an array, as in t:%s(...), not on %s", call->name, call->name,
            value_text(call->e, value));
  return value.node;
}

Values to_list(const Call *call, Value value, const char *what) {
  if (value.kind == VALUE_NIL) ir_fail(call->b, "%s: %s is missing or nil", call->name, what);
  if (value.kind != VALUE_TABLE) return one_value(call->e, value);
  Values items = new_values(call->e, table_length(call->e, value.table));
  if (table_keys(call->e, value.table).count != items.count)
    ir_fail(call->b, "%s: %s must be a list with no nil and no named field, not %s", call->name, what,
            value_text(call->e, value));
  for (int i = 0; i < items.count; i++) items.items[i] = table_item(call->e, value.table, i + 1);
  return items;
}

Values to_axis_list(const Call *call, Value value, const char *what) {
  Values items = to_list(call, value, what);
  if (items.count > MAX_RANK)
    ir_fail(call->b, "%s: %s has %d entries, but the greatest rank is %d", call->name, what, items.count, MAX_RANK);
  return items;
}

int to_side(const Call *call, Value value) {
  int64_t side = demand_integer(call->e, value, "a tile's side");
  if (side < 1 || side > MAX_TILE_ELEMENTS)
    ir_fail(call->b, "%s: a tile's side must be from 1 to %d, not %" PRId64 "%s", call->name, MAX_TILE_ELEMENTS, side,
            side < 1 ? "" : "; loop over smaller tiles");
  return (int)side;
}

Shape to_shape(const Call *call, Value value) {
  Values sides = to_axis_list(call, value, "the shape");
  Shape shape = {.rank = sides.count};
  for (int axis = 0; axis < shape.rank; axis++) shape.sides[axis] = to_side(call, sides.items[axis]);
  return shape;
}

int to_axis(const Call *call, Value value, int rank) {
  int64_t axis = demand_integer(call->e, value, "an axis");
  if (axis == 0) ir_fail(call->b, "%s: there is no axis 0; axes count from 1, or back from -1", call->name);
  if (axis > rank || axis < -rank)
    ir_fail(call->b, "%s: there is no axis %" PRId64 " at rank %d", call->name, axis, rank);
  return (int)(axis < 0 ? rank + axis : axis - 1);
}

bool is_literal_zero(const Call *call, int axis) {
  return proto_has_literal_zero(call->e->frame->proto, call->e->frame->pc, axis);
}

Node *to_index(const Call *call, Value value, bool allows_zero) {
  Node *index = to_tile(call, value, "an index");
  if (!allows_zero && index->type.weak && !index->type.shape.rank && ir_is_integer(index, 0))
    ir_fail(call->b, "%s: there is no index 0; indices count from 1", call->name);
  return ir_binary(call->b, OP_SUB, ir_index(call->b, index, "an index"), ir_integer(call->b, 1));
}

DType to_dtype(const Call *call, Value value) {
  DType dtype;
  if (value.kind == VALUE_STRING && strlen(value.string->bytes) == value.string->length &&
      dtype_parse(value.string->bytes, &dtype)) {
    if (dtype_is_complex(dtype))
      ir_fail(call->b, "%s: cannot give %s here; convert with :astype()", call->name, dtype_name(dtype));
    return dtype;
  }
#define X(enumerator, name, ...) " " name
  ir_fail(call->b, "%s: %s is not a dtype; the dtypes are the strings" DTYPES(X), call->name,
          value_text(call->e, value));
#undef X
}

static int find_word(Value value, const char *words) {
  for (int position = 0; value.kind == VALUE_STRING && *words; position++) {
    size_t length = strcspn(words, ",");
    if (length == value.string->length && !memcmp(words, value.string->bytes, length)) return position;
    words += length + strspn(words + length, ", ");
  }
  return -1;
}

int to_choice(const Call *call, Value value, const char *what, const char *choices) {
  int position = find_word(value, choices);
  if (position < 0)
    ir_fail(call->b, "%s: %s cannot be %s; the choices are: %s", call->name, what, value_text(call->e, value), choices);
  return position;
}

Table *to_options(const Call *call, Value value, const char *keys) {
  if (value.kind == VALUE_NIL) return NULL;
  if (value.kind != VALUE_TABLE)
    ir_fail(call->b, "%s: expected a table of options (%s) as the last argument, not %s", call->name, keys,
            value_text(call->e, value));
  Values given = table_keys(call->e, value.table);
  for (int i = 0; i < given.count; i++)
    if (find_word(given.items[i], keys) < 0)
      ir_fail(call->b, "%s: unknown option %s; the options are: %s%s", call->name, value_text(call->e, given.items[i]),
              keys, given.items[i].kind == VALUE_STRING ? option_advice(given.items[i].string->bytes, keys) : "");
  return value.table;
}

Value option(const Call *call, Table *options, const char *key) {
  return options ? table_field(call->e, options, key) : NIL;
}

bool option_flag(const Call *call, Table *options, const char *key, bool otherwise) {
  Value value = option(call, options, key);
  return value.kind == VALUE_NIL ? otherwise : demand_truth(call->e, value, key);
}
