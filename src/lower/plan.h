// What the passes for a GPU tell the launcher.
#pragma once

#include "lower/facts.h"

// How to describe an array to TMA: tiled, not interleaved, element strides 1, zero fill. The stride of an
// axis of extent 1 may be anything, so the launcher must put a legal one in its place.
typedef struct TensorMapRecipe {
  int array, rank;
  int axes[MAX_MAP_RANK], box[MAX_MAP_RANK]; // innermost first: the array's axis, and the box's side along it
  int swizzle_bytes;                         // 0, 32, 64 or 128
  bool adds; // stores through it add to the array, so it must know the dtype, and not only its size
} TensorMapRecipe;

typedef enum ParameterKind {
  PARAMETER_TENSOR_MAP, // of recipe .index: 128 bytes, where all others are 8
  PARAMETER_DATA,       // of array .index
  PARAMETER_TEXTURE,    // likewise
  PARAMETER_EXTENT,     // of array .index along .axis
  PARAMETER_STRIDE,
  PARAMETER_NUMBER,     // .index
  PARAMETER_NUM_BLOCKS, // along .axis
  PARAMETER_PRINTS,     // the device's address of a Records
  PARAMETER_TRAPS,
  PARAMETER_TAG,
} ParameterKind;

typedef struct Parameter {
  ParameterKind kind;
  int index, axis;
} Parameter;

enum { MAX_TENSOR_MAPS = 16, MAX_PARAMETERS = 512 };

// Launches are one-dimensional: a job is one block of the user's grid, and the kernel works out which.
typedef struct Plan {
  const char *entry; // the kernel's name in the source
  int threads;
  int shared_bytes;    // dynamic
  bool persistent;     // blocks loop over the jobs: start no more of them than the device runs at once
  int resident_blocks; // that the registers of a multiprocessor must hold at once; 0 leaves it to the back end
  bool starts_early;   // it waits for the kernel before it by itself, before it touches global memory
  // The blocks of a cluster along the grid's first axes. A job is then a cluster, and its blocks are neighbours in the
  // launch.
  int cluster[CLUSTER_RANK];
  int split; // the cluster holds this many such sets of blocks, one after another, which share the trips of their sums
  VECTOR(Parameter) parameters;
  VECTOR(TensorMapRecipe) tensor_maps;
} Plan;

static inline int cluster_size(const Plan *plan) { return plan->cluster[0] * plan->cluster[1] * plan->split; }

// Its place among the plan's parameters, or -1.
int find_parameter(const Plan *plan, Parameter wanted);
// A name for generated source that only hints at the user's, which may be NULL. Only plain letters and digits get
// through, so no text of the user's becomes code. They are lower-cased to stay clear of macros, and the suffix keeps
// names apart from each other and from keywords.
const char *name_like(Arena *arena, const char *users, const char *suffix);
