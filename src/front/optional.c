// A number, tile or table on some paths, and nil or false on the others, as `best` is in
//     local best
//     for i = 1, n do if not best or x[i] > best then best = x[i] end end
// It is two slots of the heap, which cross branches and loops as any others do: whether it is there, and its value.
#include "front/builtin.h"
#include "front/table.h"

static bool is_present(Value value) { return is_numeric(value) || value.kind == VALUE_TABLE; }

bool optional_unites(Value a, Value b, bool *or_false) {
  int present = 0, nils = 0, falses = 0;
  for (int side = 0; side < 2; side++) {
    Value value = side ? b : a;
    bool optional = value.kind == VALUE_OPTIONAL;
    if (optional || is_present(value)) present++;
    if (optional ? value.or_false : is_false(value))
      falses++;
    else if (optional || value.kind == VALUE_NIL)
      nils++;
    else if (!is_present(value))
      return false;
  }
  *or_false = falses;
  return present && !nils != !falses;
}

bool optional_is_table_or_none(Value a, Value b) {
  return (a.kind == VALUE_TABLE) != (b.kind == VALUE_TABLE) && a.kind != VALUE_OPTIONAL && b.kind != VALUE_OPTIONAL;
}

Value optional_new(Eval *e, bool or_false) {
  int cell = heap_new_slot(e, -1);
  heap_new_slot(e, cell);
  return (Value){.kind = VALUE_OPTIONAL, .cell = cell, .or_false = or_false};
}

Value optional_of(Eval *e, Node *there, Value content) {
  if (ir_is_integer(there, true)) return content;
  Value optional = optional_new(e, false);
  *heap_place(e, e->heap, optional.cell + IS_THERE) = node_value(there);
  *heap_place(e, e->heap, optional.cell + CONTENT) = content;
  return optional;
}

bool optional_is_missing(Eval *e, const Heap *heap, Value value) {
  Value there = optional_part(e, heap, value, IS_THERE);
  return there.kind == VALUE_NODE && ir_is_integer(there.node, false);
}

// A missing value is 0, since a Lua number takes the type of whatever it meets.
Value optional_part(Eval *e, const Heap *heap, Value value, OptionalPart part) {
  if (value.kind == VALUE_OPTIONAL) return heap_get(heap, value.cell + (int)part);
  if (part == IS_THERE) return boolean_value(e, is_present(value));
  return is_present(value) ? value : integer_value(e, 0);
}

Value optional_given(Eval *e, Value value, bool truth) {
  if (value.kind != VALUE_OPTIONAL) return value;
  return truth ? optional_part(e, e->heap, value, CONTENT) : value.or_false ? boolean_value(e, false) : NIL;
}

Value optional_settle(Eval *e, Value value) {
  if (value.kind != VALUE_OPTIONAL) return value;
  const Node *there = truth_of(e, value), *known = ir_as_constant(there);
  if (known) return optional_given(e, value, known->at.constant.i);
  for (const Condition *condition = e->conditions; condition; condition = condition->outer) {
    const Node *node = condition->node;
    if (node == there) return optional_given(e, value, condition->holds);
    if (node->op == OP_NOT && node->operands[0] == there) return optional_given(e, value, !condition->holds);
  }
  return value;
}

Value optional_require(Eval *e, Value value) {
  if (value.kind != VALUE_OPTIONAL) return value;
  const char *message =
      arena_format(e->scratch, "attempt to use a %s value%s as a %s", value.or_false ? "boolean" : "nil",
                   variable_text(e, value), optional_given(e, value, true).kind == VALUE_TABLE ? "table" : "number");
  report_trap(e, ir_unary(&e->b, OP_NOT, truth_of(e, value)), string_value(e, message));
  return usable(e, optional_given(e, value, true));
}

Value optional_require_items(Eval *e, Value list) {
  if (list.kind != VALUE_TABLE || list.table->host) return list;
  const Table *table = list.table;
  Table *copy = NULL;
  for (int i = 0; i < table->fields.count; i++) {
    const Field *field = table->fields.items[i];
    Value item = heap_get(e->heap, field->slot);
    if (item.kind != VALUE_OPTIONAL || !is_numeric(field->key) || !depends_on_data(e, truth_of(e, item))) continue;
    if (!copy) {
      copy = table_new(e);
      table_copy(e, copy, e->heap, list.table, e->heap);
    }
    table_set(e, copy, field->key, optional_require(e, optional_settle(e, item)));
  }
  return copy ? table_value(copy) : list;
}

void optional_refuse(Eval *e, Value value) {
  const char *reason = arena_format(e->scratch, "whether this value%s is %s must be known at compile time",
                                    variable_text(e, value), value.or_false ? "false" : "nil");
  blame(e, truth_of(e, value), reason, false);
  FAIL(e, "%s, but it depends on a block id or an array's contents; test it first, or give it a default with `or`",
       reason);
}
