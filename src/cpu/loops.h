// The inner loops, built once for each instruction set from loops_body.h.
//
// Most work in whole strips, so they have no remainder to handle and every element takes the same instructions. What
// they read and write past a tile's end is the padding that each buffer of a frame has. An array has no such padding,
// so they are given only those rows of one that are whole strips. Steps and pitches are in bytes.
#pragma once

#include <stddef.h>

#include "ir/ops.h"

enum { STRIP = 32 }; // elements
enum { CACHE_LINE = 64 };

typedef struct Rows {
  char *first;
  ptrdiff_t pitch;
} Rows;

// Along a row an operand is dense, or with a `step` of 0 it is one strip used again and again.
typedef struct Strips {
  char *at;
  size_t step; // from one strip to the next
  ptrdiff_t pitch;
} Strips;

// As it goes, a loop asks for the memory at `hint`, unless that is 0, and so on in steps: one for each strip, or
// SLOW_HINTS if the loop is slow. That memory may lie outside any array.
enum { SLOW_HINTS = 4 };
typedef struct Span {
  int rows, columns;
  uintptr_t hint, hint_step;
} Span;

// There are always three operands, of which the spare ones repeat the first. `out` may be one of them.
typedef void ElementLoop(const Strips *out, const Strips *first, const Strips *second, const Strips *third,
                         const Span *span);
// Reduces each of `rows` rows to one element, or scans it. Rows shorter than a strip follow one another.
typedef void RowLoop(char *out, Rows in, int rows, int columns);
// Reduces each column. There is at least a strip of them, and it may write a strip past their end.
typedef void ColumnLoop(char *out, Rows in, int rows, int columns);

enum { PATCH_ROWS = 6, PATCH_STEPS = 16 }; // `by_rows` takes so many rows at a time

// Memory that will be read soon: `rows` rows of `bytes` bytes, of which the first has been asked for up to `done`.
typedef struct Foresight {
  uintptr_t first, pitch;
  int rows, bytes, done;
  int pace; // the lines to ask for in every PATCH_STEPS along k
} Foresight;

// out = acc + a x b, for matrices of m x k and k x n. `out` may be `acc`.
typedef struct Product {
  Rows out, acc, a, b;
  int m, n, k;
  // If not NULL, where `by_rows` keeps a panel of b while it goes down the rows, in whole vectors and with no gap. It
  // may be b itself, if that is such a panel.
  char *panel;
  Foresight next;
  uintptr_t lead; // if not 0, from each row of b to one that will be read soon
} Product;

typedef struct MatrixLoops {
  // Each element adds its products in order.
  void (*by_rows)(Product *product);
  // For a thin result. The rows of `b` are its columns. NULL for integers.
  void (*by_dots)(const Product *product);
  int lanes, panel; // the columns in a vector, and those that `by_rows` takes at once
} MatrixLoops;

typedef struct CopyAxis {
  int64_t side, to, from;
} CopyAxis;

// Axes along which the elements are neighbours on one side of a copy, and the offset of each on the other side.
enum { MOST_LISTED = 512 };
typedef struct Listed {
  int count;
  int64_t offsets[MOST_LISTED];
} Listed;

// An offset that stays below FAR_OUTSIDE when a few others, of any kind, are added to it.
#define OUTSIDE (-((int64_t)1 << 59))
#define FAR_OUTSIDE (OUTSIDE / 2)

// Operations that the IR lacks: the upper half of a product of u32s; and a * b + c, a * b - c and c - a * b, in which
// the product is rounded.
enum { OP_HIGH_PRODUCT = OP_COUNT + 1, OP_ADD_TO_PRODUCT, OP_TAKE_FROM_PRODUCT, OP_TAKE_PRODUCT };

typedef struct ElementEntry {
  Op op;
  DType from, to;
  ElementLoop *loop;
  bool slow;
} ElementEntry;

// Two operations of f32 in one loop, each rounded: (a `first` b) `second` c, or c `second` (a `first` b) if `swapped`.
typedef struct PairEntry {
  Op first, second;
  bool swapped;
  ElementLoop *loop;
} PairEntry;

// A formula is a list of actions on a value that is held in registers. An action replaces that with the result of an
// operation, which `holds` it as some of its operands and reads the rest. A conversion that holds none loads a value,
// and a STORE stores it.
typedef enum Holds { HOLDS_FIRST, HOLDS_SECOND, HOLDS_THIRD, HOLDS_ALL, HOLDS_NONE } Holds;

typedef struct ActionEntry {
  Op op;
  DType from, to;
  int count; // of operands
  Holds holds;
} ActionEntry;

// There is one for each operand that is read, and at least one.
typedef struct Action {
  uint8_t entry, port;
  uint8_t local; // if not 0, the value never leaves the formula, and waits in that place of its own instead
} Action;

enum { MOST_ACTIONS = 256, MOST_LOCALS = 16 };
typedef struct Formula {
  Action *actions;
  int count;
  int hints; // for each strip
} Formula;

typedef struct RowEntry {
  Op op, combiner; // REDUCE or SCAN, and with what
  DType from, to;
  RowLoop *loop;
  bool squares;        // each element first
  ColumnLoop *columns; // may be NULL
} RowEntry;

// Over unsigned keys of one size.
typedef struct KeyLoops {
  // Sets each key's place, from 0, in the stable order of all. It takes the square of their number.
  void (*rank)(uint32_t *ranks, const char *keys, int count);
  // Sets each of `lanes` minima, which are whole strips, from every `lanes`th key. Keys left over are ignored.
  void (*minima)(char *minima, int lanes, const char *keys, int count);
  // Lists the positions of the keys below `*bound`, and of the first `ties` that equal it. Returns how many.
  int (*below)(uint32_t *positions, const char *keys, int count, const char *bound, int ties);
} KeyLoops;

typedef struct Loops {
  const ElementEntry *elements; // the first match is the best; ends with a NULL loop
  const PairEntry *pairs;       // likewise
  const RowEntry *rows;         // likewise
  MatrixLoops matrix[DTYPE_COUNT];
  KeyLoops keys[2]; // of 32 and of 64 bits
  // Writes exactly `count` copies of an element of `bytes` bytes.
  void (*fill)(char *out, const char *element, int bytes, int64_t count);
  // Writes exactly these elements. No axis has a shorter step in `to` than `columns`. If the source `streams`, it is
  // prefetched.
  void (*copy)(char *to, const char *from, const CopyAxis *rows, const CopyAxis *columns, int bytes, bool streams);
  // Each row's elements are neighbours in `to`, and each column's in `from`.
  void (*transpose)(char *to, const char *from, const Listed *rows, const Listed *columns, int bytes);
  // Each index times the stride, or OUTSIDE if it is not below the extent.
  void (*offsets)(int64_t *out, const int64_t *indices, int count, int64_t extent, int64_t stride);
  // NULL where formulas would not pay, as they do not for rows of less than `formula_columns`.
  void (*run_formula)(const Formula *formula, const Strips *ports, const Span *span);
  const ActionEntry *actions; // ends with a count of 0
  int formula_columns;
} Loops;

extern const Loops loops_baseline, loops_avx2, loops_avx512;

// The best that this processor runs.
const Loops *loops_choose(void);
