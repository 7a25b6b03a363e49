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
