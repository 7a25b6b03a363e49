// What one launch gives a kernel, on any device.
#pragma once

#include "ir/ir.h"

typedef struct Strided {
  char *data; // element (0, 0, ...), in the device's address space and aligned to the dtype
  DType dtype;
  int rank;
  bool read_only;
  int64_t shape[MAX_RANK], strides[MAX_RANK]; // strides count elements, and may be 0 or negative
} Strided;

// The real array that a kernel gets for a complex one. A c64 is one u64, so that it moves in one access however its
// rows are aligned. A c128 is two f64, along a further axis.
static inline Strided complex_words(const Strided *array) {
  Strided words = *array;
  words.dtype = array->dtype == DTYPE_C64 ? DTYPE_U64 : DTYPE_F64;
  if (array->dtype == DTYPE_C64) return words;
  for (int axis = 0; axis < words.rank; axis++) words.strides[axis] *= 2;
  words.shape[words.rank] = 2, words.strides[words.rank++] = 1;
  return words;
}

// In the order of the kernel's array and number parameters.
typedef struct Arguments {
  int array_count, number_count;
  const Strided *arrays[MAX_ARRAYS];
  Scalar numbers[MAX_NUMBERS];
} Arguments;

enum { CLUSTER_RANK = 2, LARGEST_CLUSTER = 4 }; // a cluster lies along the first axes of the grid
enum { MOST_SPLIT = 8 };                        // of a job's sums, and the most blocks of a cluster with such parts

typedef struct Grid {
  int64_t blocks[GRID_RANK];                       // each at least 1, and below 2^31 multiplied together
  int warps, stages, split, cluster[CLUSTER_RANK]; // the user's hints, or 0
} Grid;
