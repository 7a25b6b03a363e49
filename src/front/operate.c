// Lua's operators. The builder has the rules for numbers and tiles; here are those for everything else.
#include <string.h>

#include "front/complex.h"
#include "front/host.h"
#include "front/lookup.h"
#include "front/table.h"

enum { MAX_METATABLE_CHAIN = 100 };

static const struct {
  Op op;
  const char *metamethod;
} events[] = {
    [EVENT_ADD] = {OP_ADD, "__add"},         [EVENT_SUB] = {OP_SUB, "__sub"},   [EVENT_MUL] = {OP_MUL, "__mul"},
    [EVENT_MOD] = {OP_MOD, "__mod"},         [EVENT_POW] = {OP_POW, "__pow"},   [EVENT_DIV] = {OP_DIV, "__div"},
    [EVENT_IDIV] = {OP_FLOOR_DIV, "__idiv"}, [EVENT_BAND] = {OP_AND, "__band"}, [EVENT_BOR] = {OP_OR, "__bor"},
    [EVENT_BXOR] = {OP_XOR, "__bxor"},       [EVENT_SHL] = {OP_SHL, "__shl"},   [EVENT_SHR] = {OP_SHR, "__shr"},
    [EVENT_UNM] = {OP_NEG, "__unm"},         [EVENT_BNOT] = {OP_NOT, "__bnot"},
};

static _Noreturn void refuse(Eval *e, const char *action, Value value) {
  if (is_row(e, value)) row_refuse(e);
  const char *variable = variable_text(e, value);
  if (value.kind == VALUE_VIEW || complex_kind(e, value)) // a complex tile has all its metamethods
    FAIL(e, "attempt to %s a whole array%s; in a kernel, load a tile of it with a:load(index, shape)", action,
         variable);
  FAIL(e, "attempt to %s a %s value%s", action,
       value.kind == VALUE_NODE && !is_scalar(value.node) ? "tile" : type_name(value), variable);
}

static Value call_for_one(Eval *e, Value function, Values arguments) {
  return value_at(eval_call(e, function, arguments), 0);
}

static bool try_metamethod(Eval *e, const char *name, Value x, Value y, Value *result) {
  Value method = metafield(e, x, name);
  if (method.kind == VALUE_NIL) method = metafield(e, y, name);
  if (method.kind != VALUE_NIL) *result = call_for_one(e, method, VALUES(x, y));
  return method.kind != VALUE_NIL;
}

static bool may_be_table(Eval *e, Value value) { return optional_given(e, value, true).kind == VALUE_TABLE; }

// Only a metamethod could take a nil, and one that takes a table is hardly meant to.
static void require_both(Eval *e, Value *x, Value *y) {
  if (may_be_table(e, *x)) *x = optional_require(e, *x);
  if (may_be_table(e, *y)) *y = optional_require(e, *y);
  if (x->kind == VALUE_TABLE || y->kind == VALUE_TABLE) return;
  *x = optional_require(e, *x);
  *y = optional_require(e, *y);
}

Value operate(Eval *e, Event event, Value x, Value y) {
  Op op = events[event].op;
  require_both(e, &x, &y);
  if (x.kind == VALUE_NODE && y.kind == VALUE_NODE)
    return node_value(event >= EVENT_UNM ? ir_unary(&e->b, op, x.node)
                                         : ir_operator(&e->b, op, x.node, y.node, e->mask));
  Value result;
  if (try_metamethod(e, events[event].metamethod, usable(e, x), usable(e, y), &result)) return result;
  refuse(e, op_has(op, ON_FLOAT) ? "perform arithmetic on" : "perform bitwise operation on",
         x.kind == VALUE_NODE ? y : x);
}

static Node *optional_equals(Eval *e, Value optional, bool there, Value other) {
  Value value = optional_given(e, optional, there);
  if (value.kind == VALUE_NODE && other.kind == VALUE_NODE && is_boolean(value) != is_boolean(other))
    return ir_bool(&e->b, false);
  return other.kind == VALUE_OPTIONAL ? operate_raw_equal(e, other, value) : operate_raw_equal(e, value, other);
}

Node *operate_raw_equal(Eval *e, Value x, Value y) {
  if (x.kind == VALUE_OPTIONAL)
    return ir_select(&e->b, truth_of(e, x), optional_equals(e, x, true, y), optional_equals(e, x, false, y));
  if (y.kind == VALUE_OPTIONAL) return operate_raw_equal(e, y, x);
  if (usable(e, x).kind == VALUE_NIL || usable(e, y).kind == VALUE_NIL)
    return ir_bool(&e->b, x.kind == usable(e, y).kind);
  x = definite(e, x);
  y = definite(e, y);
  if (x.kind == VALUE_NODE && y.kind == VALUE_NODE) {
    bool lua_values = is_scalar(x.node) && is_scalar(y.node);
    return lua_values && is_boolean(x) != is_boolean(y) ? ir_bool(&e->b, false)
                                                        : ir_operator(&e->b, OP_EQ, x.node, y.node, e->mask);
  }
  if (same_value(x, y)) return ir_bool(&e->b, true);
  if (x.kind == VALUE_VIEW && (y.kind == VALUE_VIEW || is_numeric(y))) refuse(e, "compare", x);
  if (y.kind == VALUE_VIEW && is_numeric(x)) refuse(e, "compare", y);
  if (x.kind != y.kind || x.kind == VALUE_STRING) return ir_bool(&e->b, false);
  return ir_bool(&e->b, object_identity(e, x) == object_identity(e, y));
}

Node *operate_equal(Eval *e, Value x, Value y) {
  if (is_row(e, x) != is_row(e, y) && (is_numeric(x) || is_numeric(y))) row_refuse(e);
  // A metamethod may decide, so a table that may be missing can be compared only with nil and booleans.
  bool tests_presence = x.kind == VALUE_NIL || y.kind == VALUE_NIL || is_boolean(x) || is_boolean(y);
  if (!tests_presence && may_be_table(e, x)) usable(e, x);
  if (!tests_presence && may_be_table(e, y)) usable(e, y);
  Value result;
  bool distinct_tables = x.kind == VALUE_TABLE && y.kind == VALUE_TABLE && x.table != y.table;
  bool compares_complex = (complex_kind(e, x) && (is_numeric(y) || y.kind == VALUE_OPTIONAL || complex_kind(e, y))) ||
                          (complex_kind(e, y) && (is_numeric(x) || x.kind == VALUE_OPTIONAL));
  if ((distinct_tables || compares_complex) && try_metamethod(e, "__eq", x, y, &result)) return truth_of(e, result);
  return operate_raw_equal(e, x, y);
}

Node *operate_order(Eval *e, Op op, Value x, Value y) {
  require_both(e, &x, &y);
  if (x.kind == VALUE_NODE && y.kind == VALUE_NODE) return ir_operator(&e->b, op, x.node, y.node, e->mask);
  x = definite(e, x);
  y = definite(e, y);
  if (x.kind == VALUE_STRING && y.kind == VALUE_STRING) {
    int order = strcoll(x.string->bytes, y.string->bytes);
    return ir_bool(&e->b, op == OP_LT ? order < 0 : order <= 0);
  }
  Value result;
  if (try_metamethod(e, op == OP_LT ? "__lt" : "__le", x, y, &result)) return truth_of(e, result);
  if (x.kind == VALUE_VIEW || y.kind == VALUE_VIEW) refuse(e, "compare", x.kind == VALUE_VIEW ? x : y);
  const char *first = x.kind == VALUE_NODE && !is_scalar(x.node) ? "tile" : type_name(x);
  const char *second = y.kind == VALUE_NODE && !is_scalar(y.node) ? "tile" : type_name(y);
  if (!strcmp(first, second)) FAIL(e, "attempt to compare two %s values", first);
  FAIL(e, "attempt to compare %s with %s", first, second);
}

Value operate_length(Eval *e, Value x) {
  x = definite(e, optional_require(e, x));
  Value result;
  if (x.kind == VALUE_VIEW || (x.kind == VALUE_NODE && !is_scalar(x.node))) return tile_length(e, x);
  if (x.kind == VALUE_STRING) return integer_value(e, (int64_t)x.string->length);
  if (try_metamethod(e, "__len", x, x, &result)) return result;
  if (x.kind != VALUE_TABLE) refuse(e, "get length of", x);
  return integer_value(e, table_length(e, x.table));
}

static bool concatenates(Value value) {
  return value.kind == VALUE_STRING || value.kind == VALUE_TEXT || is_numeric(value);
}

Value operate_concat(Eval *e, Value x, Value y) {
  require_both(e, &x, &y);
  if (concatenates(x) && concatenates(y)) return text_join(e, VALUES(x, y));
  Value result;
  if (try_metamethod(e, "__concat", usable(e, x), usable(e, y), &result)) return result;
  refuse(e, "concatenate", concatenates(x) ? y : x);
}

static Value index_tile(Eval *e, Value object, Value key) {
  key = definite(e, optional_require(e, key));
  if (object.kind == VALUE_VIEW && view_rank(object.node) > 1 && key.kind == VALUE_NODE && !is_scalar(key.node))
    return row_new(e, object.node, key);
  Value field = tile_index(e, object, key);
  return field.kind == VALUE_NIL && key.kind == VALUE_STRING ? host_operation(e, key.string->bytes, false) : field;
}

// A row, or a complex array or tile, is a table with no entries by number, so the index need not be known.
static bool stands_for_array(Eval *e, Value object, Value key) {
  return key.kind == VALUE_NODE && (complex_kind(e, object) || is_row(e, object));
}

Value operate_index(Eval *e, Value object, Value key) {
  object = optional_require(e, object);
  for (int link = 0; link < MAX_METATABLE_CHAIN; link++) {
    if (object.kind == VALUE_NODE || object.kind == VALUE_VIEW) return index_tile(e, object, key);
    if (object.kind == VALUE_STRING || object.kind == VALUE_TEXT) return host_string_method(e, definite(e, key));
    if (usable(e, object).kind != VALUE_TABLE) refuse(e, "index", object);
    if (object.table->by_axis && key.kind == VALUE_NODE && ir_is_integer(key.node, 0) &&
        proto_has_literal_zero(e->frame->proto, e->frame->pc, 0))
      FAIL(e, "there is no axis 0; axes count from 1, so the first extent is a.shape[1]");
    Value value = NIL;
    if (lookup_item(e, object.table, key, &value)) return value;
    if (!stands_for_array(e, object, key)) value = table_fetch(e, object.table, key);
    bool may_be_nil = value.kind == VALUE_NIL || (value.kind == VALUE_OPTIONAL && !value.or_false);
    Value handler = may_be_nil ? metafield(e, object, "__index") : NIL;
    if (handler.kind == VALUE_NIL) return value;
    usable(e, value);
    if (handler.kind == VALUE_FUNCTION) return call_for_one(e, handler, VALUES(object, key));
    object = handler;
  }
  FAIL(e, "'__index' chain too long; possible loop");
}

void operate_newindex(Eval *e, Value object, Value key, Value value) {
  object = optional_require(e, object);
  for (int link = 0; link < MAX_METATABLE_CHAIN; link++) {
    if (object.kind == VALUE_NODE || object.kind == VALUE_VIEW) {
      require_both(e, &key, &value);
      tile_newindex(e, object, definite(e, key), usable(e, value));
      return;
    }
    if (usable(e, object).kind != VALUE_TABLE) refuse(e, "index", object);
    Value handler = metafield(e, object, "__newindex");
    bool has_entries = !complex_kind(e, object) && !is_row(e, object);
    if (handler.kind == VALUE_NIL || (has_entries && table_get(e, object.table, key).kind != VALUE_NIL)) {
      table_set(e, object.table, key, value);
      return;
    }
    if (handler.kind == VALUE_FUNCTION) {
      eval_call(e, handler, VALUES(object, key, value));
      return;
    }
    object = handler;
  }
  FAIL(e, "'__newindex' chain too long; possible loop");
}
