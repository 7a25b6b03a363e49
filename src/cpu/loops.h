// The inner loops, built once for each instruction set from loops_body.h.
//
// They work in whole strips, so they have no remainder to handle and every element takes the same instructions. What
// they read and write past a tile's end is the padding that each buffer of a frame has.
#pragma once

#include <stddef.h>

#include "ir/ops.h"

enum { STRIP = 32 }; // elements
enum { CACHE_LINE = 64 };

// An operand is dense, or with a `step` of 0 it is one strip used again and again.
typedef struct Strips {
  const char *at;
  size_t step; // bytes from one strip to the next
} Strips;

// There are always three operands, of which the spare ones repeat the first. `out` may be one of them.
typedef void ElementLoop(char *out, const Strips *operands, int count);
// Reduces each of `rows` rows to one element, or scans it.
typedef void RowLoop(char *out, const char *in, int rows, int columns);
typedef struct Rows {
  const char *first;
  ptrdiff_t pitch; // in elements
} Rows;
// out = acc + a x b, for matrices of m x k and k x n, of which all but b are dense. `out` may be `acc`. It reads whole
// vectors of b.
typedef void MatrixLoop(char *out, const char *a, Rows b, const char *acc, int m, int n, int k);

typedef struct ElementEntry {
  Op op;
  DType from, to;
  ElementLoop *loop;
} ElementEntry;

typedef struct RowEntry {
  Op op, combiner; // REDUCE or SCAN, and with what
  DType dtype;
  RowLoop *loop;
} RowEntry;

typedef struct Loops {
  const ElementEntry *elements; // the first match is the best; ends with a NULL loop
  const RowEntry *rows;         // likewise
  MatrixLoop *matrix[DTYPE_COUNT];
  // Writes exactly `count` copies of an element of `bytes` bytes.
  void (*fill)(char *out, const char *element, int bytes, int64_t count);
  // Copies rows that are at least a cache line long; the steps between them are in bytes too.
  void (*copy_rows)(char *to, const char *from, int64_t rows, size_t bytes, ptrdiff_t to_step, ptrdiff_t from_step);
} Loops;

extern const Loops loops_baseline, loops_avx2, loops_avx512;

// The best that this processor runs.
const Loops *loops_choose(void);
