// `P[i][2]`, where `i` is a tile. The array and the indices so far are items of the row's metatable, so they cross
// branches and loops as the fields of any table do.
#include "front/lookup.h"
#include "front/table.h"
#include "front/tile_arguments.h"

static Value row_of(Eval *e, Values items);

void row_refuse(Eval *e) {
  FAIL(e, "an array that is indexed by a tile needs an index for each axis, as in a[i][2]; for a tile of whole rows, "
          "write a:gather { i:unsqueeze(2), gpu.arange(width) }");
}

// The array, and then its indices, with room for one more.
static Values items_of(const Call *call) {
  Eval *e = call->e;
  if (!is_row(e, argument(call, 0))) row_refuse(e);
  Table *metatable = table_peek_metatable(e, e->heap, argument(call, 0).table).table;
  Values items = new_values(e, table_length(e, metatable) + 2);
  items.count -= 2;
  for (int i = 0; i < items.count; i++) items.items[i] = table_item(e, metatable, i + 1);
  return items;
}

static Values with_key(const Call *call) {
  if (argument(call, 1).kind != VALUE_NODE) row_refuse(call->e);
  to_index(call, argument(call, 1), !is_literal_zero(call, 0));
  Values items = items_of(call);
  items.items[items.count++] = argument(call, 1);
  return items;
}

static bool is_whole(Values items) { return items.count - 1 == view_rank(items.items[0].node); }

static Values access(const Call *call, const char *name, Values items, Value value) {
  Value indices = table_value(table_of(call->e, (Values){items.items + 1, items.count - 1}));
  return tile_intrinsic(name)->run(&(Call){call->e, call->b, call->name, 0, VALUES(items.items[0], indices, value)});
}

static Values run_index(const Call *call) {
  Values items = with_key(call);
  return is_whole(items) ? access(call, "gather", items, NIL) : one_value(call->e, row_of(call->e, items));
}

static Values run_newindex(const Call *call) {
  Values items = with_key(call);
  if (!is_whole(items)) row_refuse(call->e);
  return access(call, "scatter", items, argument(call, 2));
}

static Values run_length(const Call *call) {
  Values items = items_of(call);
  return one_value(call->e, lua_number_value(call->b, view_extent(items.items[0].node, items.count - 1)));
}

static Values run_pairs(const Call *call) { row_refuse(call->e); }

static const Intrinsic metamethods[] = {
    {"indexing", .run = run_index},
    {"assignment", .run = run_newindex},
    {"length", .run = run_length},
    {"pairs", .run = run_pairs},
};

static Value row_of(Eval *e, Values items) {
  static const char *const events[] = {"__index", "__newindex", "__len", "__pairs"};
  Table *row = table_new(e), *metatable = table_of(e, items);
  for (int i = 0; i < COUNT_OF(events); i++) {
    Function *function = COPY(e, Function, {.operation = metamethods[i].name, .intrinsic = &metamethods[i]});
    table_set(e, metatable, string_value(e, events[i]), function_value(function));
  }
  table_set_metatable(e, row, table_value(metatable));
  return table_value(row);
}

Value row_new(Eval *e, Node *view, Value index) { return row_of(e, VALUES(node_value(view), index)); }

bool is_row(Eval *e, Value value) {
  if (value.kind != VALUE_TABLE || value.table->host) return false;
  Value metatable = table_peek_metatable(e, e->heap, value.table);
  if (metatable.kind != VALUE_TABLE || metatable.table->host) return false;
  Value index = table_peek(e, e->heap, metatable.table, string_value(e, "__index"));
  return index.kind == VALUE_FUNCTION && index.function->intrinsic == metamethods;
}
