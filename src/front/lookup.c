// `palette[i]` is what a chain of branches on `i` would give: a choice among numbers, or a table of such choices. Where
// there is no such key it is nil, so the result is an optional.
#include "front/lookup.h"

#include "front/builtin.h"
#include "front/flow.h"

enum { MOST_SELECTED = 8 }; // from more items, a take is faster than a select for each

typedef struct Lookup {
  Node *key;
  Values keys;      // the table's numbers, in order
  bool consecutive; // they and the key are integers, and there is no gap
} Lookup;

static Node *compare(Eval *e, Op op, Node *x, Node *y) { return ir_operator(&e->b, op, x, y, e->mask); }

static Node *selected(Eval *e, const Lookup *l, Node *key, const Value *items, int first, int last) {
  spend(e, 1);
  if (first == last) return items[first].node;
  int middle = (first + last) / 2;
  Node *low = selected(e, l, key, items, first, middle), *high = selected(e, l, key, items, middle + 1, last);
  return ir_select(&e->b, compare(e, OP_LE, key, l->keys.items[middle].node), low, high);
}

static Node *chosen_node(Eval *e, const Lookup *l, const Value *items) {
  Builder *b = &e->b;
  int count = l->keys.count;
  items = in_common_dtype(e, copy_values(e, (Values){(Value *)items, count})).items;
  bool takes = l->consecutive && count > MOST_SELECTED && !is_scalar(l->key);
  for (int i = 0; i < count; i++) takes &= is_scalar(items[i].node);
  if (!takes) return selected(e, l, l->key, items, 0, count - 1);
  Node *first = l->keys.items[0].node;
  Node *keys = ir_binary(b, OP_ADD, ir_astype(b, ir_iota(b, &(Shape){1, {count}}, 0), DTYPE_I64), first);
  Node *index = ir_binary(b, OP_SUB, ir_index(b, l->key, "a key"), first);
  return ir_take(b, selected(e, l, keys, items, 0, count - 1), &index);
}

static const Poison *poison_of(Eval *e, const Lookup *l, Value a, Value b) {
  if (a.kind == VALUE_POISON || b.kind == VALUE_POISON) return a.kind == VALUE_POISON ? a.poison : b.poison;
  return COPY(e, Poison, {e->b.where, {a, b}, .condition = l->key, .by_key = true});
}

static Value chosen(Eval *e, const Lookup *l, const Value *items, int depth);

// As where paths meet, a new table stands for them all, and none may change from then on.
static Value chosen_table(Eval *e, const Lookup *l, const Value *items, int depth) {
  int count = l->keys.count;
  Table *stand_in = table_new(e);
  stand_in->stand_in_depth = depth;
  stand_in->frozen = poison_of(e, l, items[0], items[count - 1]);
  Value *parts = new_values(e, count).items;
  for (int i = 0; i < count; i++) {
    Table *table = items[i].table;
    table->frozen = stand_in->frozen;
    table_list(e, table);
    for (int j = 0; j < table->fields.count; j++) table_find(e, stand_in, table->fields.items[j]->key, true);
    parts[i] = table_peek_metatable(e, e->heap, table);
  }
  Value metatable = chosen(e, l, parts, depth);
  *heap_place(e, e->heap, stand_in->slot) = metatable;
  for (int j = 0; j < stand_in->fields.count; j++) {
    const Field *field = stand_in->fields.items[j];
    for (int i = 0; i < count; i++) parts[i] = table_peek(e, e->heap, items[i].table, field->key);
    Value value = chosen(e, l, parts, depth);
    *heap_place(e, e->heap, field->slot) = value;
  }
  return table_value(stand_in);
}

// An optional that is there must be true.
static bool may_be_false(Value value) { return is_boolean(value) && !ir_is_integer(value.node, true); }

// Some items are nil or false, as `glow` is in `{ { glow = 2 }, {} }`. The result is nil if that makes no optional.
static Value chosen_optional(Eval *e, const Lookup *l, const Value *items, int depth) {
  int count = l->keys.count, nils = 0, falses = 0;
  Value *truths = new_values(e, count).items, *contents = new_values(e, count).items, filler = NIL;
  for (int i = 0; i < count; i++) {
    Value item = optional_settle(e, items[i]), missing = optional_given(e, item, false);
    if (item.kind == VALUE_POISON) return NIL;
    nils += missing.kind == VALUE_NIL, falses += is_false(missing);
    truths[i] = node_value(truth_of(e, item));
    contents[i] = is_false(item) ? NIL : optional_given(e, item, true);
    if (contents[i].kind != VALUE_NIL) filler = contents[i];
  }
  if (!nils == !falses || (falses && is_boolean(filler))) return NIL;
  for (int i = 0; i < count; i++)
    if (contents[i].kind == VALUE_NIL) contents[i] = filler;
  Value content = chosen(e, l, contents, depth);
  if ((content.kind != VALUE_NODE && content.kind != VALUE_TABLE) || may_be_false(content)) return NIL;
  Value optional = optional_of(e, chosen_node(e, l, truths), content);
  if (optional.kind == VALUE_OPTIONAL) optional.or_false = falses;
  return optional;
}

static Value chosen(Eval *e, const Lookup *l, const Value *items, int depth) {
  bool differ = false;
  spend(e, l->keys.count);
  for (int i = 1; i < l->keys.count; i++) {
    Value a = items[0], b = items[i];
    if (same_value(a, b)) continue;
    differ = true;
    Type common;
    bool nodes_meet = a.kind == VALUE_NODE && b.kind == VALUE_NODE && meeting_type(e, a.node, b.node, &common);
    bool tables_meet = a.kind == VALUE_TABLE && b.kind == VALUE_TABLE && depth < MAX_MERGED_DEPTH;
    if (nodes_meet || tables_meet) continue;
    Value optional = chosen_optional(e, l, items, depth);
    return optional.kind != VALUE_NIL ? optional : (Value){.kind = VALUE_POISON, .poison = poison_of(e, l, a, b)};
  }
  if (!differ) return items[0];
  return items[0].kind == VALUE_NODE ? node_value(chosen_node(e, l, items)) : chosen_table(e, l, items, depth + 1);
}

static Node *has_key(Eval *e, const Lookup *l) {
  Node *first = l->keys.items[0].node, *last = l->keys.items[l->keys.count - 1].node;
  bool is_certain = l->key->range.low >= first->at.constant.i && l->key->range.high <= last->at.constant.i;
  if (l->consecutive && is_certain && l->key->type.dtype != DTYPE_U64) return ir_bool(&e->b, true);
  if (l->consecutive)
    return ir_binary(&e->b, OP_AND, compare(e, OP_LE, first, l->key), compare(e, OP_LE, l->key, last));
  Node *any = ir_bool(&e->b, false);
  for (int i = 0; i < l->keys.count; i++)
    any = ir_binary(&e->b, OP_OR, any, compare(e, OP_EQ, l->key, l->keys.items[i].node));
  return any;
}

static Lookup lookup_of(Eval *e, Table *table, Node *key) {
  Lookup l = {key, table_numbers(e, table), dtype_is_integer(key->type.dtype)};
  for (int i = 0; i < l.keys.count; i++) {
    const Node *own = l.keys.items[i].node, *first = l.keys.items[0].node;
    l.consecutive &=
        own->type.dtype == DTYPE_I64 && (uint64_t)own->at.constant.i - (uint64_t)first->at.constant.i == (uint64_t)i;
  }
  return l;
}

bool lookup_item(Eval *e, Table *table, Value key, Value *result) {
  // A key that is missing, as `labels[i]` may be in `colors[labels[i]]`, finds nothing.
  Value given = key;
  key = optional_given(e, given, true);
  if (!is_numeric(key) || (known_scalar(key) && given.kind != VALUE_OPTIONAL)) return false;
  if (!depends_on_data(e, key.node) && !depends_on_data(e, truth_of(e, given))) return false;
  if (metafield(e, table_value(table), "__index").kind != VALUE_NIL) return false;
  Lookup l = lookup_of(e, table, key.node);
  if (given.kind == VALUE_OPTIONAL && given.or_false) return false;
  *result = NIL;
  if (!l.keys.count) return true;
  if (l.keys.count > MAX_LOOKUP_ITEMS) {
    if (is_scalar(key.node)) blame(e, key.node, "the key of so long a table must be known at compile time", false);
    FAIL(e, "a key that is known only at run time can choose among at most %d items, not %d; put them in an array",
         MAX_LOOKUP_ITEMS, l.keys.count);
  }
  Values items = new_values(e, l.keys.count);
  for (int i = 0; i < items.count; i++) items.items[i] = table_fetch(e, table, l.keys.items[i]);
  Value item = chosen(e, &l, items.items, 0);
  if (item.kind == VALUE_POISON) blame_poison(e, item.poison, "cannot use this table's item");
  if (item.kind != VALUE_NODE && item.kind != VALUE_TABLE && item.kind != VALUE_OPTIONAL) return false;
  Node *there = ir_binary(&e->b, OP_AND, truth_of(e, given), has_key(e, &l));
  if (may_be_false(item) || (item.kind == VALUE_OPTIONAL && item.or_false)) {
    report_trap(
        e, ir_unary(&e->b, OP_NOT, there),
        string_value(e, "this table lacks the key, and a kernel cannot choose among false, nil and other values"));
    *result = item;
  } else {
    *result = optional_of(e, ir_binary(&e->b, OP_AND, there, truth_of(e, item)), optional_given(e, item, true));
  }
  return true;
}
