// A table knows its keys for all paths at once, and each path's heap holds the values. So fields merge at the end of a
// branch, and are carried round a loop, just as registers are.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/format.h"
#include "front/host.h"
#include "front/table.h"

enum { PAGE_SLOTS = 64 };

typedef struct Page {
  int writer; // the id of the one heap that may change it
  Value slots[PAGE_SLOTS];
} Page;

// ---- Heaps

Heap *heap_copy(Eval *e, Heap *heap) {
  spend(e, heap->page_count / 16);
  heap->id = ++e->heap_count;
  Page **pages = arena_copy(e->scratch, heap->pages, sizeof(Page *) * (size_t)heap->page_count);
  return COPY(e, Heap, {pages, heap->page_count, heap->end, ++e->heap_count});
}

int heap_new_slot(Eval *e, int owner) {
  PUSH(e->scratch, e->owners, owner < 0 ? e->owners.count : owner);
  return e->owners.count - 1;
}

static Page *page_of(const Heap *heap, int slot) {
  return slot / PAGE_SLOTS < heap->page_count ? heap->pages[slot / PAGE_SLOTS] : NULL;
}

Value heap_get(const Heap *heap, int slot) {
  const Page *page = page_of(heap, slot);
  return page ? page->slots[slot % PAGE_SLOTS] : ABSENT;
}

Value *heap_place(Eval *e, Heap *heap, int slot) {
  while (slot / PAGE_SLOTS >= heap->page_count)
    heap->pages = arena_grow(e->scratch, heap->pages, &heap->page_count, sizeof(Page *));
  if (slot >= heap->end) heap->end = slot + 1;
  Page *page = page_of(heap, slot);
  if (!page || page->writer != heap->id) {
    Page *own = NEW(e->scratch, Page, 1);
    own->writer = heap->id;
    for (int i = 0; i < PAGE_SLOTS; i++) own->slots[i] = page ? page->slots[i] : ABSENT;
    page = heap->pages[slot / PAGE_SLOTS] = own;
  }
  return &page->slots[slot % PAGE_SLOTS];
}

bool heap_has(const Eval *e, const Heap *heap, int slot) {
  return heap_get(heap, e->owners.items[slot]).kind != VALUE_ABSENT;
}

int heap_next_difference(Eval *e, const Heap *a, const Heap *b, int slot) {
  for (; slot < e->owners.count; slot++) {
    if (e->owners.items[slot] >= a->end) continue;
    if (page_of(a, slot) == page_of(b, slot))
      slot |= PAGE_SLOTS - 1;
    else if (!same_value(heap_get(a, slot), heap_get(b, slot)))
      return slot;
    else if (slot % 8 == 0)
      spend(e, 1);
  }
  return -1;
}

// ---- Keys

uint64_t object_identity(Eval *e, Value object) {
  Host *host = NULL;
  const void *address = NULL;
  if (object.kind == VALUE_TABLE) {
    if (object.table->stand_in_depth)
      blame_poison(e, object.table->frozen, "cannot compare this table, or use it as a key");
    address = object.table;
    host = object.table->host;
  } else if (object.kind == VALUE_FUNCTION) {
    const Function *function = object.function;
    if (function->operation)
      return hash_pair(VALUE_FUNCTION, hash_bytes(function->operation, strlen(function->operation)));
    address = function->intrinsic ? (const void *)function->intrinsic : function;
    host = function->intrinsic ? NULL : function->host;
  } else {
    host = object.opaque;
  }
  if (host) host_compare(e, host);
  return hash_pair(object.kind, (uintptr_t)(host ? host->address : address));
}

// Numbers become constants of Lua's own, and floats with an integer's value become that integer.
static Value normal_key(Eval *e, Value key) {
  key = definite(e, key);
  if (key.kind == VALUE_VIEW) FAIL(e, "an array cannot be a table's key in a kernel");
  if (key.kind != VALUE_NODE) return key;
  const Node *known = demand_constant(e, key.node, "unlike an array's index, a table's key");
  Scalar value = known->at.constant;
  if (known->type.dtype == DTYPE_BOOL) return boolean_value(e, value.i);
  if (!dtype_is_float(known->type.dtype)) return integer_value(e, value.i);
  if (float_is_integer(value.f)) return integer_value(e, (int64_t)value.f);
  return node_value(ir_float(&e->b, value.f));
}

Field *table_find(Eval *e, Table *table, Value key, bool create) {
  uint64_t hash = key.kind == VALUE_STRING ? key.string->hash
                  : key.kind == VALUE_NODE ? hash_pair(key.node->type.dtype, (uint64_t)key.node->at.constant.i)
                                           : object_identity(e, key);
  hash = hash_pair((uintptr_t)table, hash);
  Field *field = map_find(&e->fields, hash);
  if (field || !(create || table->host)) return field;
  field = COPY(e, Field, {key, .serial = table->fields.count});
  if (table->host)
    field->value = host_field(e, table->host, key);
  else
    field->slot = heap_new_slot(e, table->slot);
  PUSH(e->scratch, table->fields, field);
  return map_put(e->scratch, &e->fields, hash, field);
}

// ---- Reading and writing

Table *table_new(Eval *e) {
  Table *table = COPY(e, Table, {.slot = heap_new_slot(e, -1)});
  *heap_place(e, e->heap, table->slot) = NIL;
  return table;
}

Table *table_of(Eval *e, Values items) {
  Table *table = table_new(e);
  for (int i = 0; i < items.count; i++) table_set(e, table, integer_value(e, i + 1), items.items[i]);
  table->border = items.count;
  return table;
}

Table *table_pack(Eval *e, Values items) {
  Table *table = table_of(e, items);
  table_set(e, table, string_value(e, "n"), integer_value(e, items.count));
  return table;
}

static Value field_value(const Heap *heap, const Table *table, const Field *field) {
  Value value = !field ? NIL : table->host ? field->value : heap_get(heap, field->slot);
  return value.kind == VALUE_ABSENT ? NIL : value;
}

Value table_peek(Eval *e, const Heap *heap, Table *table, Value key) {
  return field_value(heap, table, table_find(e, table, key, false));
}

Value table_peek_metatable(Eval *e, const Heap *heap, Table *table) {
  return table->host ? host_property(e, table->host, READ_METATABLE) : heap_get(heap, table->slot);
}

void table_copy(Eval *e, Table *target, Heap *to, Table *source, const Heap *from) {
  table_list(e, source);
  for (int i = 0; i < source->fields.count; i++) table_find(e, target, source->fields.items[i]->key, true);
  spend(e, target->fields.count);
  for (int i = 0; i < target->fields.count; i++) {
    const Field *field = target->fields.items[i];
    Value value = table_peek(e, from, source, field->key);
    *heap_place(e, to, field->slot) = value;
  }
  Value metatable = table_peek_metatable(e, from, source);
  *heap_place(e, to, target->slot) = metatable;
}

Value table_fetch(Eval *e, Table *table, Value key) {
  spend(e, 1);
  if (key.kind == VALUE_NIL) return NIL;
  key = normal_key(e, key);
  Value value = optional_settle(e, table_peek(e, e->heap, table, key));
  if (value.kind == VALUE_POISON)
    blame_poison(e, value.poison, arena_format(e->scratch, "cannot use this table's field %s", value_text(e, key)));
  return value;
}

Value table_get(Eval *e, Table *table, Value key) { return usable(e, table_fetch(e, table, key)); }

Value table_item(Eval *e, Table *table, int64_t position) { return table_get(e, table, integer_value(e, position)); }

Value table_field(Eval *e, Table *table, const char *name) { return table_get(e, table, string_value(e, name)); }

Value metafield(Eval *e, Value value, const char *name) {
  if (value.kind != VALUE_TABLE) return NIL;
  Value metatable = usable(e, table_peek_metatable(e, e->heap, value.table));
  return metatable.kind == VALUE_TABLE ? table_field(e, metatable.table, name) : NIL;
}

static void check_writable(Eval *e, const Table *table) {
  if (table->host)
    FAIL(e, "a kernel cannot change the host's table '%s'; keep results in a local, or store them in an array",
         table->host->name);
  if (table->frozen) blame_poison(e, table->frozen, "cannot change this table");
}

void table_set(Eval *e, Table *table, Value key, Value value) {
  spend(e, 1);
  if (table->host && key.kind == VALUE_STRING && !strcmp(table->host->name, "_ENV"))
    FAIL(e, "a kernel cannot assign to the global '%s'; declare it local, or store it in an array", key.string->bytes);
  check_writable(e, table);
  key = normal_key(e, key);
  if (key.kind == VALUE_NIL) FAIL(e, "table index is nil");
  if (key.kind == VALUE_NODE && dtype_is_float(key.node->type.dtype) && isnan(key.node->at.constant.f))
    FAIL(e, "table index is NaN");
  *heap_place(e, e->heap, table_find(e, table, key, true)->slot) = value;
}

void table_set_metatable(Eval *e, Table *table, Value metatable) {
  check_writable(e, table);
  *heap_place(e, e->heap, table->slot) = metatable;
}

int table_length(Eval *e, Table *table) {
  if (table->host) return (int)host_property(e, table->host, READ_LENGTH).node->at.constant.i;
  while (table->border > 0 && table_item(e, table, table->border).kind == VALUE_NIL) table->border--;
  while (table_item(e, table, table->border + 1).kind != VALUE_NIL) table->border++;
  return table->border;
}

// ---- Going through the keys, in an order that is the same in every process

void table_list(Eval *e, Table *table) {
  if (!table->host || table->listed) return;
  table->listed = true;
  Values keys = host_keys(e, table->host);
  for (int i = 0; i < keys.count; i++) table_find(e, table, keys.items[i], true);
}

static int key_class(Value key) { return is_numeric(key) ? 0 : key.kind == VALUE_STRING ? 1 : is_boolean(key) ? 2 : 3; }

static long double key_number(const Node *key) {
  return dtype_is_float(key->type.dtype) ? (long double)key->at.constant.f : (long double)key->at.constant.i;
}

static int compare_fields(const void *first, const void *second) {
  const Field *a = *(Field *const *)first, *b = *(Field *const *)second;
  if (key_class(a->key) != key_class(b->key)) return key_class(a->key) - key_class(b->key);
  int order = 0;
  if (a->key.kind == VALUE_STRING) order = strcmp(a->key.string->bytes, b->key.string->bytes);
  if (a->key.kind == VALUE_NODE)
    order = (key_number(a->key.node) > key_number(b->key.node)) - (key_number(a->key.node) < key_number(b->key.node));
  return order ? order : a->serial - b->serial;
}

static void order_fields(Eval *e, Table *table) {
  if (table->ordered == table->fields.count) return;
  table->ordered = table->fields.count;
  spend(e, table->ordered);
  table->order = arena_copy(e->scratch, table->fields.items, sizeof(Field *) * (size_t)table->ordered);
  qsort(table->order, (size_t)table->ordered, sizeof(Field *), compare_fields);
  for (int i = 0; i < table->ordered; i++) table->order[i]->rank = i;
}

Value table_next(Eval *e, Table *table, Value key) {
  table_list(e, table);
  const Field *previous = key.kind == VALUE_NIL ? NULL : table_find(e, table, normal_key(e, key), false);
  if (!previous && key.kind != VALUE_NIL) FAIL(e, "invalid key to 'next'");
  order_fields(e, table);
  for (int i = previous ? previous->rank + 1 : 0; i < table->ordered; i++)
    if (table_get(e, table, table->order[i]->key).kind != VALUE_NIL) return table->order[i]->key;
  return NIL;
}

Values table_numbers(Eval *e, Table *table) {
  table_list(e, table);
  order_fields(e, table);
  VECTOR(Value) keys = {0};
  for (int i = 0; i < table->ordered && is_numeric(table->order[i]->key); i++)
    if (table_fetch(e, table, table->order[i]->key).kind != VALUE_NIL) PUSH(e->scratch, keys, table->order[i]->key);
  return (Values){keys.items, keys.count};
}

Values table_keys(Eval *e, Table *table) {
  VECTOR(Value) keys = {0};
  for (Value key = table_next(e, table, NIL); key.kind != VALUE_NIL; key = table_next(e, table, key))
    PUSH(e->scratch, keys, key);
  return (Values){keys.items, keys.count};
}
