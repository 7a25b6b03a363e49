// Which elements of a tile are padding, or were computed from it. Inside opt_check.
//
// Marks are IR, built beside the value that they describe and swept away unless a check uses them. Nearly always they
// are a few scalars: `a:load(i, 128)` has room for #a - (i - 1) * 128 elements, and the rest are marked.
#pragma once

#include "opt/origins.h"

// An element is marked if any part says so. A NULL part marks nothing.
typedef struct Marks {
  Node *room[MAX_RANK]; // i64: the elements from this coordinate on, along that axis
  Node *all;            // a bool scalar
  Node *tile;           // a bool for each element
  Node *any_in_tile;    // a bool scalar that is true if any of those is, and that takes no tile to work out
  bool zero;            // the marked elements are known to hold 0
} Marks;

// Marks blame: padding that decides a result is an error. That must not happen to a right program, so they are dropped
// wherever it may have dealt with its edges. They also excuse an index that strays, and for that they reach further.
typedef enum MarkUse {
  MARKS_BLAME,
  MARKS_BLAME_LOADS, // the same, without what gathers fill in
  MARKS_EXCUSE,
} MarkUse;

typedef struct MarkTable {
  const Marks **by_id; // NULL where nothing is marked
  int count;
} MarkTable;

static inline const Marks *marks_of(const MarkTable *table, const Node *node) {
  return node->id < table->count ? table->by_id[node->id] : NULL;
}

// Of the nodes that have origins. With `thorough`, marks that blame go through loop variables too.
MarkTable find_marks(Kernel *kernel, const Origins *origins, MarkUse use, bool thorough);
// Those of all a node's operands from `first` up to `end`.
const Marks *marks_of_operands(Builder *b, const MarkTable *table, const Node *node, int first, int end);
// A bool for each element.
Node *marks_as_tile(Builder *b, const Marks *marks, const Shape *shape);
// A bool scalar that is true if a line along the axes in the mask can have both marked and unmarked elements.
Node *marks_split(Builder *b, const Marks *marks, const Shape *shape, unsigned axis_mask);
// Likewise if any element can be marked. `marks` may be NULL.
Node *marks_any(Builder *b, const Marks *marks, const Shape *shape);
// True where two values differ. A NaN is the same as another.
Node *values_differ(Builder *b, Node *x, Node *y);

// padding.c: checks that marked elements decide nothing.
void check_padding(Kernel *kernel, const Origins *origins, const MarkTable *marks, const MarkTable *of_loads);
// sink.c: gives each check its own copy of the tiles of marks that it uses. Those have ids from `first`.
void sink_marks(Kernel *kernel, int first);
// bounds.c: turns each BOUNDS into checks. With `thorough`, so do tiles of indices that no load could stand for.
void check_bounds(Kernel *kernel, const Origins *origins, const MarkTable *excuses, bool thorough);
