// What a launch tells the passes for a GPU about its arguments.
#pragma once

#include "ir/launch.h"

// Code is specialised on these and never on sizes, so a new length seldom compiles anything.
typedef struct ArrayFacts {
  int8_t unit_axis;   // the axis with stride 1, or -1
  bool aligned;       // the base and the stride of every other axis longer than 1 are multiples of 16 bytes
  bool whole_vectors; // aligned, and so is the extent of the unit axis
  bool mappable;      // aligned, and within the limits of a tensor map
  // Its rows have 2^row_bits elements, which are less than a vector, and lie end to end. The base and the strides of
  // the other axes are multiples of 16 bytes. 0 if not.
  uint8_t row_bits;
  bool texturable; // the kernel would sample it as a texture, and it can be one
} ArrayFacts;

// Compare the first facts_bytes(kernel) bytes to tell whether two launches can share their code.
typedef struct Facts {
  uint8_t warps, stages;         // hints
  uint8_t cluster[CLUSTER_RANK]; // likewise, but at least 1
  uint8_t split;                 // likewise
  uint8_t grid_rank;             // the axes after these have one block
  bool overlap;                  // an array that is written shares memory with another
  ArrayFacts arrays[MAX_ARRAYS];
} Facts;

void facts_of_launch(const Kernel *kernel, const Grid *grid, const Arguments *arguments, Facts *facts);
static inline size_t facts_bytes(const Kernel *kernel) {
  return offsetof(Facts, arrays) + (size_t)kernel->arrays.count * sizeof(ArrayFacts);
}

enum { TEXTURE_ALIGNMENT = 512 };
// The height of an array as a texture, with its planes one below another; 0 if it cannot be one.
int64_t texture_rows(const Strided *array);

enum { MAX_MAP_RANK = 5, MAX_MAP_EXTENT = 1 << 30 }; // of a tensor map
