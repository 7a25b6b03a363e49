// Tables, and the heap that holds their fields. intrinsic.h has the functions that intrinsics use too.
#pragma once

#include "front/eval.h"

// ---- The heap

// The fields of the kernel's tables and the variables that its closures capture, on one path. Slots are numbered once
// for all paths, and copies share pages until they write.
struct Heap {
  struct Page **pages;
  int page_count;
  int end; // no slot from here on has been set
  int id;
};

Heap *heap_copy(Eval *e, Heap *heap);
// A slot that exists wherever `owner` does; or, if that is negative, wherever it has been set itself.
int heap_new_slot(Eval *e, int owner);
Value heap_get(const Heap *heap, int slot);
// Stays valid until the heap is copied.
Value *heap_place(Eval *e, Heap *heap, int slot);
bool heap_has(const Eval *e, const Heap *heap, int slot);
// The first slot from `slot` on in which the heaps differ, or -1. It may skip objects that `a` lacks.
int heap_next_difference(Eval *e, const Heap *a, const Heap *b, int slot);

// ---- Tables

typedef struct Field {
  Value key;
  int slot;         // in the kernel's table
  Value value;      // in the host's
  int serial, rank; // in .fields and in .order
} Field;

struct Table {
  Host *host; // NULL for the kernel's own
  int slot;   // holds the metatable, and tells whether the table exists on a path
  VECTOR(Field *) fields;
  Field **order; // of `pairs`
  int ordered;   // how many fields that covers
  int border;    // the last length found
  bool by_axis;  // it is a shape, or strides
  bool listed;   // .fields has all of the host's keys
  // Where paths hold different tables, a new one stands for them all. None of them may change after that.
  const struct Poison *frozen;
  int stand_in_depth; // 0 unless it is such a table
};

// As table.pack makes.
Table *table_pack(Eval *e, Values items);
// The field for a key that is known and normalised. Without `create`, it is NULL if the kernel's table never had one.
Field *table_find(Eval *e, Table *table, Value key, bool create);
// As table_get, but it may give an optional.
Value table_fetch(Eval *e, Table *table, Value key);
// These two may give poison too.
Value table_peek(Eval *e, const Heap *heap, Table *table, Value key);
Value table_peek_metatable(Eval *e, const Heap *heap, Table *table);
// Gives the target, in heap `to`, the contents that `source` has in heap `from`.
void table_copy(Eval *e, Table *target, Heap *to, Table *source, const Heap *from);
// Makes .fields complete.
void table_list(Eval *e, Table *table);
// The key after `key` in the order of table_keys, or nil.
Value table_next(Eval *e, Table *table, Value key);
// The keys that are numbers, in order, with those whose item may be missing.
Values table_numbers(Eval *e, Table *table);
void table_set_metatable(Eval *e, Table *table, Value metatable);
// A field of the value's metatable, or nil.
Value metafield(Eval *e, Value value, const char *name);
// Tells objects apart as Lua's rawequal does.
uint64_t object_identity(Eval *e, Value object);
