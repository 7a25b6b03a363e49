// Lua's base, table and string functions inside a kernel, and the evaluator's own operations.
#include <string.h>

#include "front/builtin.h"
#include "front/complex.h"
#include "front/host.h"
#include "front/lookup.h"
#include "front/loop.h"
#include "front/table.h"

// ---- Arguments

void builtin_refuse(const Call *call, int index, const char *expected) {
  const char *dot = strchr(call->name, '.');
  FAIL(call->e, "bad argument #%d to '%s' (%s expected, got %s)", index + 1, dot ? dot + 1 : call->name, expected,
       index < call->arguments.count ? value_text(call->e, call->arguments.items[index]) : "no value");
}

Values builtin_fold(const Call *call) {
  return host_fold(call->e, call->e->callee->native, call->name, call->arguments);
}

static Value any_at(const Call *call, int index) {
  if (index >= call->arguments.count) builtin_refuse(call, index, "value");
  return call->arguments.items[index];
}

static Table *table_at(const Call *call, int index) {
  if (value_at(call->arguments, index).kind != VALUE_TABLE) builtin_refuse(call, index, "table");
  return call->arguments.items[index].table;
}

static int64_t integer_at(const Call *call, int index) {
  if (!is_numeric(value_at(call->arguments, index))) builtin_refuse(call, index, "number");
  const char *what = arena_format(call->e->scratch, "argument #%d to '%s'", index + 1, call->name);
  return demand_integer(call->e, call->arguments.items[index], what);
}

static int64_t length_of(Eval *e, Value list) {
  return demand_integer(e, operate_length(e, list), "the length of a list");
}

static Value item_of(Eval *e, Value list, int64_t position) {
  spend(e, 1);
  return operate_index(e, list, integer_value(e, position));
}

static void set_item(Eval *e, Value list, int64_t position, Value value) {
  operate_newindex(e, list, integer_value(e, position), value);
}

static Values iterate(const Call *call, const Intrinsic *iterator, Value state, Value control) {
  return copy_values(call->e, VALUES(function_value(COPY(call->e, Function, {.intrinsic = iterator})), state, control));
}

// ---- Base

// A short list of numbers, such as a shape, with their run-time values. Nil for any other table.
static Value list_text(Eval *e, Table *table) {
  VECTOR(Value) parts = {0};
  for (int position = 1; position <= MAX_RANK + 1; position++) {
    Value item = table_peek(e, e->heap, table, integer_value(e, position));
    if (item.kind != VALUE_NODE && (item.kind != VALUE_NIL || position == 1)) break;
    PUSH(e->scratch, parts, string_value(e, item.kind == VALUE_NIL ? "}" : position == 1 ? "{" : ", "));
    if (item.kind == VALUE_NIL) return text_join(e, (Values){parts.items, parts.count});
    PUSH(e->scratch, parts, item);
  }
  return NIL;
}

Value builtin_tostring(Eval *e, Value value) {
  Value method = metafield(e, value, "__tostring");
  // One in C cannot run here. That of an array's shape is such.
  if (method.kind == VALUE_FUNCTION && method.function->native && !method.function->intrinsic) method = NIL;
  if (method.kind != VALUE_NIL) value = usable(e, value_at(eval_call(e, method, VALUES(value)), 0));
  if (value.kind == VALUE_STRING || value.kind == VALUE_TEXT || value.kind == VALUE_NODE)
    return text_join(e, VALUES(value));
  Value list = value.kind == VALUE_TABLE ? list_text(e, value.table) : NIL;
  return list.kind != VALUE_NIL ? list : string_value(e, value_text(e, value));
}

static Values run_tostring(const Call *call) { return one_value(call->e, builtin_tostring(call->e, any_at(call, 0))); }

static Values run_tonumber(const Call *call) {
  Value value = any_at(call, 0);
  if (value.kind == VALUE_STRING || value.kind == VALUE_TEXT || is_given(call, 1)) return builtin_fold(call);
  return one_value(call->e, is_numeric(value) ? value : NIL);
}

static Values run_type(const Call *call) {
  return one_value(call->e, string_value(call->e, type_name(any_at(call, 0))));
}

static Values run_select(const Call *call) {
  Value which = any_at(call, 0);
  int count = call->arguments.count - 1;
  if (which.kind == VALUE_STRING && which.string->bytes[0] == '#')
    return one_value(call->e, integer_value(call->e, count));
  int64_t first = integer_at(call, 0);
  if (first < 0) first += count + 1;
  if (first < 1) FAIL(call->e, "bad argument #1 to 'select' (index out of range)");
  return first > count ? NO_VALUES : (Values){call->arguments.items + first, count + 1 - (int)first};
}

static Values run_next(const Call *call) {
  Table *table = table_at(call, 0);
  Value key = table_next(call->e, table, value_at(call->arguments, 1));
  return key.kind == VALUE_NIL ? one_value(call->e, NIL)
                               : copy_values(call->e, VALUES(key, table_get(call->e, table, key)));
}

static Values run_pairs(const Call *call) {
  static const Intrinsic iterator = {"next", .run = run_next};
  Value method = metafield(call->e, any_at(call, 0), "__pairs");
  if (method.kind != VALUE_NIL) return eval_call(call->e, method, (Values){call->arguments.items, 1});
  return iterate(call, &iterator, table_value(table_at(call, 0)), NIL);
}

// In a kernel an array or tile gives no nil past its end, so its length stops the loop.
static Values next_item(const Call *call) {
  Eval *e = call->e;
  Value list = any_at(call, 0);
  int64_t position = (int64_t)((uint64_t)integer_at(call, 1) + 1);
  bool ends_at_nil = list.kind == VALUE_TABLE && !is_row(e, list);
  Value item = ends_at_nil || position <= length_of(e, list) ? item_of(e, list, position) : NIL;
  return usable(e, item).kind == VALUE_NIL ? one_value(e, NIL)
                                           : copy_values(e, VALUES(integer_value(e, position), item));
}

static Values run_ipairs(const Call *call) {
  static const Intrinsic iterator = {"ipairs", .run = next_item};
  Value list = any_at(call, 0);
  if (list.kind != VALUE_VIEW && (list.kind != VALUE_NODE || is_scalar(list.node))) table_at(call, 0);
  return iterate(call, &iterator, list, integer_value(call->e, 0));
}

static Values run_rawget(const Call *call) {
  return one_value(call->e, table_get(call->e, table_at(call, 0), any_at(call, 1)));
}

static Values run_rawset(const Call *call) {
  table_set(call->e, table_at(call, 0), any_at(call, 1), any_at(call, 2));
  return (Values){call->arguments.items, 1};
}

static Values run_rawequal(const Call *call) {
  return one_value(call->e, node_value(operate_raw_equal(call->e, any_at(call, 0), any_at(call, 1))));
}

static Values run_rawlen(const Call *call) {
  if (any_at(call, 0).kind != VALUE_TABLE) return builtin_fold(call);
  return one_value(call->e, integer_value(call->e, table_length(call->e, table_at(call, 0))));
}

static Values run_getmetatable(const Call *call) {
  Eval *e = call->e;
  Value value = any_at(call, 0), shown = metafield(e, value, "__metatable");
  return one_value(
      e, shown.kind != VALUE_NIL || value.kind != VALUE_TABLE ? shown : table_peek_metatable(e, e->heap, value.table));
}

static Values run_setmetatable(const Call *call) {
  Table *table = table_at(call, 0);
  Value metatable = any_at(call, 1);
  if (metatable.kind != VALUE_NIL && metatable.kind != VALUE_TABLE) builtin_refuse(call, 1, "nil or table");
  if (metafield(call->e, table_value(table), "__metatable").kind != VALUE_NIL)
    FAIL(call->e, "cannot change a protected metatable");
  table_set_metatable(call->e, table, metatable);
  return (Values){call->arguments.items, 1};
}

static Values run_pcall(const Call *call) {
  FAIL(call->e, "a kernel cannot catch errors with '%s'; test the condition with `if`", call->name);
}

// ---- Tables

// Items `first` to `last` of the first argument, with the defaults of table.unpack.
static Values items_between(const Call *call, int bounds_index) {
  Eval *e = call->e;
  Value list = any_at(call, 0);
  int64_t first = is_given(call, bounds_index) ? integer_at(call, bounds_index) : 1;
  int64_t last = is_given(call, bounds_index + 1) ? integer_at(call, bounds_index + 1) : length_of(e, list);
  if (first > last) return NO_VALUES;
  if ((uint64_t)last - (uint64_t)first >= MAX_HOST_READS)
    FAIL(e, "in a kernel '%s' takes at most %d items", call->name, MAX_HOST_READS);
  Values items = new_values(e, (int)(last - first + 1));
  for (int i = 0; i < items.count; i++) items.items[i] = item_of(e, list, first + i);
  return items;
}

static Values run_unpack(const Call *call) { return items_between(call, 1); }

static Values run_pack(const Call *call) {
  return one_value(call->e, table_value(table_pack(call->e, call->arguments)));
}

// The sizes are only hints.
static Values run_create(const Call *call) {
  if (!is_numeric(value_at(call->arguments, 0))) builtin_refuse(call, 0, "number");
  return one_value(call->e, table_value(table_new(call->e)));
}

static Values run_concat(const Call *call) {
  Eval *e = call->e;
  table_at(call, 0);
  Value separator =
      is_given(call, 1) ? operate_concat(e, call->arguments.items[1], string_value(e, "")) : string_value(e, "");
  Values items = items_between(call, 2), parts = new_values(e, items.count ? 2 * items.count - 1 : 0);
  for (int i = 0; i < parts.count; i++) {
    Value part = parts.items[i] = i % 2 ? separator : usable(e, items.items[i / 2]);
    if (part.kind != VALUE_STRING && part.kind != VALUE_TEXT && !is_numeric(part))
      FAIL(e, "invalid value (%s) in table for 'concat'", type_name(part));
  }
  return one_value(e, text_join(e, parts));
}

static Values run_insert(const Call *call) {
  Eval *e = call->e;
  Value list = table_value(table_at(call, 0));
  int count = call->arguments.count;
  if (count != 2 && count != 3) FAIL(e, "wrong number of arguments to 'insert'");
  int64_t end = length_of(e, list) + 1, position = count == 3 ? integer_at(call, 1) : end;
  if (position < 1 || position > end) FAIL(e, "bad argument #2 to 'insert' (position out of bounds)");
  for (int64_t i = end; i > position; i--) set_item(e, list, i, item_of(e, list, i - 1));
  set_item(e, list, position, call->arguments.items[count - 1]);
  return NO_VALUES;
}

static Values run_remove(const Call *call) {
  Eval *e = call->e;
  Value list = table_value(table_at(call, 0));
  int64_t last = length_of(e, list), position = is_given(call, 1) ? integer_at(call, 1) : last;
  if (position != last && (position < 1 || position > last + 1))
    FAIL(e, "bad argument #2 to 'remove' (position out of bounds)");
  Value removed = item_of(e, list, position);
  for (; position < last; position++) set_item(e, list, position, item_of(e, list, position + 1));
  set_item(e, list, position, NIL);
  return one_value(e, removed);
}

static Values run_move(const Call *call) {
  Eval *e = call->e;
  table_at(call, 0);
  integer_at(call, 1);
  integer_at(call, 2);
  uint64_t to = (uint64_t)integer_at(call, 3);
  Value target = table_value(table_at(call, is_given(call, 4) ? 4 : 0));
  Values items = items_between(call, 1);
  for (int i = 0; i < items.count; i++) set_item(e, target, (int64_t)(to + (uint64_t)i), items.items[i]);
  return one_value(e, target);
}

static Values run_sort(const Call *call) {
  Eval *e = call->e;
  Value list = table_value(table_at(call, 0));
  Values items = items_between(call, 2);
  for (int sorted = 1; sorted < items.count; sorted++) {
    Value item = items.items[sorted];
    int low = 0, high = sorted;
    while (low < high) {
      int middle = (low + high) / 2;
      Value other = items.items[middle];
      Value less = is_given(call, 1) ? value_at(eval_call(e, call->arguments.items[1], VALUES(item, other)), 0)
                                     : node_value(operate_order(e, OP_LT, item, other));
      if (demand_truth(e, less, "the order of the items that table.sort compares"))
        high = middle;
      else
        low = middle + 1;
    }
    memmove(items.items + low + 1, items.items + low, sizeof(Value) * (size_t)(sorted - low));
    items.items[low] = item;
  }
  for (int i = 0; i < items.count; i++) set_item(e, list, i + 1, items.items[i]);
  return NO_VALUES;
}

// ---- Strings

static Values run_rep(const Call *call) {
  int64_t count = integer_at(call, 1);
  size_t length = 1;
  for (int index = 0; index <= 2; index += 2)
    if (value_at(call->arguments, index).kind == VALUE_STRING) length += call->arguments.items[index].string->length;
  if (count > 0 && (uint64_t)count > 2 * (size_t)MAX_STRING_BYTES / length)
    FAIL(call->e, "a string in a kernel can have at most %d bytes", MAX_STRING_BYTES);
  return builtin_fold(call);
}

#define FOLDED(name) \
  { name, .run = builtin_fold }
const Intrinsic base_builtins[] = {
    {"type", .run = run_type},
    {"select", .run = run_select},
    {"ipairs", .run = run_ipairs},
    {"pairs", .run = run_pairs},
    {"next", .run = run_next},
    {"table.unpack", .run = run_unpack},
    {"table.pack", .run = run_pack},
    {"table.create", .run = run_create},
    {"table.insert", .run = run_insert},
    {"table.remove", .run = run_remove},
    {"table.move", .run = run_move},
    {"table.concat", .run = run_concat},
    {"table.sort", .run = run_sort},
    {"tostring", .run = run_tostring},
    {"tonumber", .run = run_tonumber},
    {"rawget", .run = run_rawget},
    {"rawset", .run = run_rawset},
    {"rawequal", .run = run_rawequal},
    {"rawlen", .run = run_rawlen},
    {"getmetatable", .run = run_getmetatable},
    {"setmetatable", .run = run_setmetatable},
    {"pcall", .run = run_pcall},
    {"xpcall", .run = run_pcall},
    {"string.format", .run = builtin_format},
    {"string.rep", .run = run_rep},
    FOLDED("string.byte"),
    FOLDED("string.char"),
    FOLDED("string.find"),
    FOLDED("string.gsub"),
    FOLDED("string.len"),
    FOLDED("string.lower"),
    FOLDED("string.match"),
    FOLDED("string.pack"),
    FOLDED("string.packsize"),
    FOLDED("string.reverse"),
    FOLDED("string.sub"),
    FOLDED("string.unpack"),
    FOLDED("string.upper"),
    {0},
};

// ---- The evaluator's own operations

// The state is {first, step, count, trips made}.
static Values next_unrolled(const Call *call) {
  Eval *e = call->e;
  Table *state = table_at(call, 0);
  int64_t trip = demand_integer(e, table_item(e, state, 4), "the position in gpu.unroll");
  Trips trips = {table_item(e, state, 1).node, table_item(e, state, 2).node, table_item(e, state, 3).node};
  if (ir_is_integer(trips.count, trip)) return one_value(e, NIL);
  table_set(e, state, integer_value(e, 4), integer_value(e, trip + 1));
  return one_value(e, node_value(loop_trip_value(e, &trips, ir_integer(call->b, trip))));
}

static Values run_unroll(const Call *call) {
  static const Intrinsic iterator = {"unroll", .run = next_unrolled};
  Eval *e = call->e;
  Node *bounds[3];
  for (int i = 0; i < 3; i++) {
    Value bound = i == 2 && !is_given(call, i) ? integer_value(e, 1) : value_at(call->arguments, i);
    if (!is_numeric(bound) || !is_scalar(bound.node)) builtin_refuse(call, i, "number");
    if (i != 1 && dtype_is_float(bound.node->type.dtype)) bound = integer_value(e, integer_at(call, i));
    bounds[i] = loop_bound(e, bound, i == 2 ? "step" : "limit");
  }
  Trips trips = loop_trips(e, bounds[0], bounds[1], bounds[2], true);
  int64_t count = demand_integer(e, node_value(trips.count), "the number of trips of gpu.unroll");
  if (count > MAX_UNROLLED_TRIPS)
    FAIL(e, "gpu.unroll can make at most %d trips, not %lld; use a plain `for`", MAX_UNROLLED_TRIPS, (long long)count);
  Table *state = table_of(
      e, VALUES(node_value(trips.first), node_value(trips.step), integer_value(e, count), integer_value(e, 0)));
  return iterate(call, &iterator, table_value(state), NIL);
}

static Values run_fail(const Call *call) {
  Eval *e = call->e;
  const char *format = demand_string(e, any_at(call, 0), "the format");
  Text message = {.arena = e->scratch};
  int index = 1;
  for (const char *gap; (gap = strstr(format, "%s")); format = gap + 2)
    text_add(&message, "%.*s%s", (int)(gap - format), format, value_text(e, value_at(call->arguments, index++)));
  FAIL(e, "%s%s", text_string(&message), format);
}

static void demand_value(Eval *e, Value value, const char *what, int depth) {
  if (value.kind == VALUE_NODE) demand_constant(e, value.node, what);
  if (value.kind == VALUE_VIEW || is_row(e, value))
    FAIL(e, "%s must be known at compile time, so it cannot be an array; its .shape can", what);
  if (value.kind != VALUE_TABLE) return;
  if (depth == MAX_MERGED_DEPTH) FAIL(e, "%s has tables nested more than %d deep", what, MAX_MERGED_DEPTH);
  Values keys = table_keys(e, value.table);
  for (int i = 0; i < keys.count; i++)
    demand_value(e, definite(e, table_get(e, value.table, keys.items[i])), what, depth + 1);
}

static Values run_constant(const Call *call) {
  Eval *e = call->e;
  Value value = definite(e, value_at(call->arguments, 0));
  demand_value(e, value,
               is_given(call, 1) ? demand_string(e, call->arguments.items[1], "a constant's name") : "this value", 0);
  return one_value(e, value);
}

static Values run_kind(const Call *call) {
  Value value = value_at(call->arguments, 0);
  if (complex_kind(call->e, value)) return one_value(call->e, string_value(call->e, complex_kind(call->e, value)));
  bool is_tile = value.kind == VALUE_NODE && (!is_scalar(value.node) || !(value.node->type.weak || is_boolean(value)));
  return one_value(call->e, string_value(call->e, value.kind == VALUE_VIEW ? "view"
                                                  : is_tile                ? "tile"
                                                                           : type_name(value)));
}

const Intrinsic own_operations[] = {
    {"unroll", run_unroll, .hidden = true},
    {"fail", run_fail, .hidden = true},
    {"constant", run_constant, .hidden = true},
    {"kind", run_kind, .hidden = true},
    {0},
};
