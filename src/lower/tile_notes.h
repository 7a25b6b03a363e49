// What the passes on tiles decide about a node, for distribution to follow.
#pragma once

#include "lower/layout.h"

typedef enum MmaUnit { UNIT_FMA, UNIT_MMA_SYNC, UNIT_WGMMA } MmaUnit;

typedef struct MmaPlan {
  MmaUnit unit;
  bool a_in_registers;
  bool across[2]; // a or b is contiguous in shared memory across K, not along it
  Layout sums;    // of the accumulator
  Layout a;       // if in registers
  int columns;    // of one wgmma, which may leave out padding
} MmaPlan;

// Loads of one view at constant distances, which each thread serves from one patch and its halo.
typedef struct Window {
  Node *bases[MAX_RANK]; // the starts without their constants; NULL for 0
  int64_t low[MAX_RANK], high[MAX_RANK];
  Layout layout;
  Node *first;
  int loads;
} Window;

// A take whose element at position p is its tile's at positions(p) ^ fixed. Each image is a bit that no other has.
typedef struct Excerpt {
  Linear positions;
  uint32_t fixed;
} Excerpt;

// How a load reaches shared memory without passing through registers.
typedef enum Staging { STAGING_NONE, STAGING_ASYNC_COPY, STAGING_TMA } Staging;

// The slots in shared memory that the producer fills for one load, and the other warps read in turn.
typedef struct Ring {
  int index, stages;
  int filled_bytes, slot_bytes; // the second is 0 once it is merged into the ring before
  // Multicast: this many blocks of the cluster, whose ranks are `rank_step` apart, each fetch a part of every tile for
  // all of them. They are those that differ only along the grid's axes in the mask `shared_axes`.
  int sharers, rank_step;
  unsigned shared_axes;
  bool by_copies;     // each thread of a warpgroup copies a part, where TMA cannot
  int data, barriers; // offsets in shared memory
} Ring;

// What came of an access in the later passes. Only the remarks read it.
typedef struct Outcome {
  int vector_bits;
  bool pipelined;  // its asynchronous copies run ahead of their loop
  bool privatised; // the block adds up its atomics first
} Outcome;

typedef struct TileNotes {
  Layout layout;
  bool for_mma; // the layout comes from an mma
  int cost;     // of recomputing it from scalars, or 0 if that is not worth it
  Staging staging;
  Ring *ring;        // if the producer stages it
  bool zero_padding; // a LOAD must give zeros past its sides, which windows and TMA do not
  bool interior;     // a LOAD whose tile is known to lie wholly inside its view
  bool by_tma;       // a STORE or an ATOMIC that TMA may do
  Node *addition;    // of an ATOMIC that adds a tile: the STORE of the same places and values
  bool goes_on;      // a TRAP leaves it to the code after it to do nothing
  bool is_split;     // a FOR makes only this block's share of its trips
  int unroll;        // of a FOR; 0 leaves it to the back end
  Window *window;
  Excerpt *excerpt;
  MmaPlan *mma;
  const char *obstacle; // what keeps an access or an mma from a faster path of the target's, in a user's words
  Outcome outcome;
} TileNotes;

static inline const Layout *layout_of(const Node *value) { return &value->tile_notes->layout; }
