// Where each operand stands, for the operations whose operands differ in kind. ops.h says what they mean. Arithmetic
// takes x and y in that order, and an operation with one operand has source_of.
#pragma once

// LOAD, STORE, GATHER, SCATTER, ATOMIC and TEXTURE start with their view, and end with access_coordinates.
enum { ACCESS_VIEW, ACCESS_MASK, ACCESS_VALUES, ACCESS_EXPECTED };
enum { LOAD_PAD = 1, GATHER_PAD = 2, TEXTURE_EXACT = 1, TEXTURE_PAD = 2 };

enum { SELECT_CONDITION, SELECT_TRUE, SELECT_FALSE };
enum { TAKE_TILE, TAKE_INDICES };
enum { COMBINED_TILES }; // of a REDUCE or SCAN
enum { SORTED_KEYS, SORTED_PLACES };
enum { MMA_A, MMA_B, MMA_ACC };

enum { IF_CONDITION };
// A loop's operands, parameters and yields line up: one for its control, and then those that it carries.
enum { FOR_COUNT = 0, FOR_COUNTER = 0, FOR_GOES_ON = 0, FOR_CARRIED };

enum { CHECK_SUSPECT, CHECK_ACTIVE, CHECK_VALUES, MOST_CHECK_VALUES = 2 };
enum { BOUNDS_VIEW, BOUNDS_ACTIVE, BOUNDS_VALUES, BOUNDS_INDICES };

// ---- Of lowered_ops.h

enum { PICK_REGISTERS, PICK_INDICES };
enum { SHUFFLE_VALUE, SHUFFLE_LANE };
enum { WRAP_INDEX, WRAP_EXTENT };
enum { FILTER_Y, FILTER_X };

// READ, FETCH, WRITE and UPDATE.
enum { GLOBAL_OFFSETS, GLOBAL_INSIDE, GLOBAL_VALUES, GLOBAL_EXPECTED, FETCH_BYTES = 1, READ_PAD = 2 };
// SLOT, SHARED_READ, SHARED_WRITE, SHARED_ADD and COPY.
enum { SHARED_BASE, SHARED_OFFSETS, SHARED_ENABLED, SHARED_VALUES, COPY_SOURCES = 3, COPY_BYTES };

enum { MMA_SYNC_ACC, MMA_SYNC_A, MMA_SYNC_B, MMA_SYNC_A_AT, MMA_SYNC_B_AT };
enum {
  WGMMA_ACC,
  WGMMA_A, // a base, or packed words
  WGMMA_B,
  WGMMA_A_START, // this warpgroup's offset from the base
  WGMMA_B_START,
  WGMMA_ACC_AT, // for each instruction: its first register or, over 16, its further offset
  WGMMA_A_AT,
  WGMMA_B_AT,
  WGMMA_ADDS, // false where it overwrites the accumulator
  WGMMA_ENABLED,
  WGMMA_OPERANDS,
};

// TMA_LOAD has the offsets of its boxes in the slot, and TMA_STORE its STORE_BOX.
enum { TMA_BOXES, TMA_COORDINATES };
enum { RING_ENABLED }; // of an ACQUIRE or RELEASE

enum { RESERVE_OWNER, RESERVE_WORDS, RESERVE_BLOCK_IDS };
enum { RECORD_POSITIONS, RECORD_OWNER, RECORD_VALUES };
