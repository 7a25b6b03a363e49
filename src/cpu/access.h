// A memory operation, as its steps see it.
#pragma once

#include "cpu/loans.h"

// A VIEW at run time. One that is not valid has no elements.
typedef struct FrameView {
  char *origin;
  bool valid;
  struct ViewAxis {
    int64_t extent, stride; // the stride is in bytes
  } axes[];
} FrameView;

// Of a valid one.
static inline Reach reach_of_view(const FrameView *view, int rank, int bytes) {
  int64_t sides[MAX_RANK], strides[MAX_RANK];
  for (int axis = 0; axis < rank; axis++)
    sides[axis] = view->axes[axis].extent, strides[axis] = view->axes[axis].stride;
  return reach_of(view->origin, rank, sides, strides, bytes);
}

// In a checked program, the coordinates of a view's origin in its array follow the view.
static inline int64_t *view_coordinates(FrameView *view, int rank) { return (int64_t *)(view->axes + rank); }

// An operand whose element i lies at offset + i * step in the frame.
typedef struct Series {
  size_t offset, step;
} Series;

typedef struct TileAccess {
  const Node *node;
  int rank, bytes, size; // of the view, of an element and of the tile
  bool boxed;            // the coordinates are a box's starts, not an index for each element
  size_t previous;       // if it foresees, the slot that has where it last started
  Location tile;         // what is read, or for a write what is written
  Source source;         // of a store's tile
  const Loan *loan;      // that a load makes, if any
  size_t view, pad;
  Series mask, values, expected, coordinates[MAX_RANK];
} TileAccess;

enum { BATCH = 256 };

// The addresses of the tile's elements from `first` on: NULL for one that is masked, or outside the view after the pad
// mode. Returns how many, at most BATCH.
int locate(const TileAccess *access, const Thread *thread, int first, char **addresses);

// Where the pad mode takes a coordinate; outside the extent if nowhere.
static inline int64_t fold_index(int64_t index, int64_t extent, PadMode mode) {
  if ((uint64_t)index < (uint64_t)extent || mode == PAD_VALUE) return index;
  if (mode == PAD_CLAMP) return index < 0 ? 0 : extent - 1;
  int64_t period = mode == PAD_WRAP ? extent : 2 * extent, phase = index % period;
  if (phase < 0) phase += period;
  return phase < extent ? phase : period - 1 - phase;
}

// These two are for a store whose mask is one bool.
void store_box(const TileAccess *store, Thread *thread);
// Whether what goes to the array is such a part of the tile's rows, which have `columns` elements.
bool store_rows(const TileAccess *store, Thread *thread, int columns, RowsPart *part);

// Says that the step which was added last can write its result straight to an array. If a store of it follows, the step
// moves to that one's place and finds it in `*store`.
void offer_tail(StepPlanner *p, const TileAccess **store, int size);

// Gives a node the tile that it has read from an array. There, as a host may have it, any byte but 0 is true; in a
// frame a bool is 0 or 1.
void bind_read(StepPlanner *p, const Node *node, Location tile);

// gather.c
void plan_gather_or_scatter(StepPlanner *p, const Node *node);

// atomic.c
bool run_atomic(const Step *step, Thread *thread);
