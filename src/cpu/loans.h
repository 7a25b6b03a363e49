// A load copies nothing at first: its array lends it the tile. Steps that can work with any strides read the elements
// where they lie. Before any other step uses the tile, and before its memory may be written while it is still needed,
// the loan is settled: the tile is copied to its buffer, with its padding. Settling again does nothing.
#pragma once

#include "cpu/program.h"

// A loan at run time.
typedef struct Lent {
  char *first;  // NULL once it is settled
  bool whole;   // else only the first so many along each axis are in the array, and the rest is padding
  uint64_t pad; // in its first bytes
  struct LentAxis {
    int64_t side, stride; // the stride is in bytes
  } axes[];
} Lent;

typedef struct Loan {
  Location tile;
  size_t slot; // of the Lent
  int bytes, last_use;
} Loan;

// A Location as a step reads it. One that has a loan is the load's tile, at most with its axes in another order and
// with other axes of side 1.
typedef struct Source {
  const Loan *loan; // may be NULL
  size_t offset;
  Shape shape;
  int bytes;
  int strides[MAX_RANK]; // in the frame, in bytes
  int8_t axes[MAX_RANK]; // which of the loan's each is, or -1
} Source;

// ---- Planning

Loan *new_loan(StepPlanner *p, const Location *tile);
// Without its loan.
Location settled(StepPlanner *p, Location value);
// All that are needed after the present position.
void settle_all(StepPlanner *p);
// Likewise those that may share memory with the view of this rank in that slot.
void settle_overlapping(StepPlanner *p, size_t view, int rank, int bytes);
Source source_at(const Location *value);

// ---- Running

void settle(const Loan *loan, const Thread *thread);
// The first element and the strides in the array, if that has the first `sides` elements along each axis. Else NULL.
char *source_part(const Source *source, const Thread *thread, const int64_t *sides, int64_t *strides);
// Likewise for all of it, from the frame if need be.
char *source_box(const Source *source, const Thread *thread, int64_t *strides);
// Likewise as rows of so many elements. The source is dense in the frame.
Rows source_rows(const Source *source, const Thread *thread, int columns);

// The first `columns` elements of each of a tile's first `count` rows, which are evenly spaced.
typedef struct RowsPart {
  Rows rows;
  int count, columns;
} RowsPart;

// Whether a box of these sides and strides at a tile's start is such a part, if the tile's rows have `columns`
// elements. Leaves `part->rows.first` alone.
bool find_rows_part(const Shape *shape, const int64_t *sides, const int64_t *strides, int bytes, int columns,
                    RowsPart *part);
// Whether the source is still in its array, and what is there is such a part.
bool source_part_rows(const Source *source, const Thread *thread, int columns, RowsPart *part);

// The bytes from a box's lowest to past its highest.
typedef struct Reach {
  uintptr_t low, high;
} Reach;

static inline Reach reach_of(const char *first, int rank, const int64_t *sides, const int64_t *strides, int bytes) {
  Reach reach = {(uintptr_t)first, (uintptr_t)first + (uintptr_t)bytes};
  for (int axis = 0; axis < rank; axis++)
    *(strides[axis] < 0 ? &reach.low : &reach.high) += (uintptr_t)((sides[axis] - 1) * strides[axis]);
  return reach;
}

static inline Reach reach_of_rows(Rows rows, const RowsPart *part, int bytes) {
  return reach_of(rows.first, 2, (int64_t[]){part->count, part->columns}, (int64_t[]){rows.pitch, bytes}, bytes);
}

static inline bool reaches_meet(Reach a, Reach b) { return a.low < b.high && b.low < a.high; }
