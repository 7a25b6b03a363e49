// What the nodes of a thread's program carry beside their attributes: links to each other, and to the tiles' plans.
#pragma once

#include "lower/tile_notes.h"

typedef struct SharedBuffer {
  int bytes, alignment, offset;
  int first_use, last_use;
} SharedBuffer;

typedef struct ThreadNotes {
  // Of a READ or WRITE: the LOAD or STORE behind it, if its layout says which thread touches what.
  const Node *access;
  // Of a PICK, if it `is_linear`: its indices are picks(i) ^ picks_fixed.
  bool is_linear;
  Linear picks;
  uint32_t picks_fixed;
  SharedBuffer *buffer;   // of a BUFFER
  Ring *ring;             // of a TMA_LOAD, CLAIM, FILL, ACQUIRE or RELEASE
  const Node *claimed_by; // of a TMA_LOAD whose ring is merged into another: the one that claims the slot
  bool orders_arrays;     // of a BARRIER: it does more than order shared memory
  // Of a COPY or FETCH: the LOAD or GATHER behind it. Of the former, the statements that finish it until it is
  // pipelined.
  const Node *copied;
  Node *commit, *wait; // a FOR that starts its copies after its last wgmma has their wait
  // Of a WGMMA; the first also of a loop's result that is its sums.
  const MmaPlan *mma;
  Swizzle swizzles[2];
  bool delayed; // it belongs to the iteration before, and arithmetic is meant to run beside it
  // Of a FOR.
  int unroll;    // 0 leaves it to the back end
  bool job_loop; // its iterations are different blocks of the user's grid
} ThreadNotes;

// The BUFFER behind a base, or NULL.
static inline SharedBuffer *buffer_of(const Node *base) {
  if (base->op == OP_SLOT) base = base->operands[SHARED_BASE];
  return base->op == OP_BUFFER ? base->thread_notes->buffer : NULL;
}
