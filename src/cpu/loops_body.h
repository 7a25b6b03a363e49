// Defines LOOPS, a Loops. The includer also gives TARGET, the attribute that names the instruction set; VECTOR_BYTES
// and VECTOR_REGISTERS; MULTIPLY_ADD and MULTIPLY_ADD_DOUBLES; and MULTIPLY_ADD_F32 and MULTIPLY_ADD_F64 for whole
// vectors. OWN_ELEMENTS lists the elementwise loops that it writes better than a compiler does. It may give LOAD_PART
// and STORE_PART, and what loops_registers.h needs.
#include "cpu/functions.h"
#include "cpu/loops.h"

#define UNROLL _Pragma("GCC unroll 16")
#define EACH_OF_LANES(vector) UNROLL for (int lane = 0; lane < (int)(sizeof(vector) / sizeof((vector)[0])); lane++)

// SHUFFLE sets each lane of `to` to that one of a's and then b's which `index`, an expression in `lane`, names. Lanes
// is the vector of integers that is like them.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" // 64-bit division has no vector form
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define SHUFFLE(to, a, b, Lanes, index) \
  do { \
    __typeof__(to) chosen = a; \
    enum { COUNT = sizeof(Lanes) / sizeof(chosen[0]) }; \
    EACH_OF_LANES(chosen) chosen[lane] = (index) < COUNT ? (a)[(index) % COUNT] : (b)[(index) % COUNT]; \
    (to) = chosen; \
  } while (0)
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#define SHUFFLE(to, a, b, Lanes, index) \
  do { \
    Lanes lane; \
    memcpy(&lane, \
           _Generic(lane[0], U8 \
                    : counting_U8, U16 \
                    : counting_U16, U32 \
                    : counting_U32, U64 \
                    : counting_U64), \
           sizeof lane); \
    (to) = __builtin_shuffle(a, b, (Lanes){0} + (index)); \
  } while (0)
#define COUNTING(T) static const T counting_##T[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
COUNTING(U8)
COUNTING(U16)
COUNTING(U32)
COUNTING(U64)
#endif

// Of the first so many bytes of a vector. A load makes the rest zeros.
#ifndef LOAD_PART
#define LOAD_PART(vector, from, bytes) \
  do { \
    __typeof__(vector) whole, part = {0}; \
    (vector) = \
        (bytes) == VECTOR_BYTES ? (memcpy(&whole, from, VECTOR_BYTES), whole) : (memcpy(&part, from, bytes), part); \
  } while (0)
#define STORE_PART(to, vector, bytes) \
  ((bytes) == VECTOR_BYTES ? memcpy(to, &(vector), VECTOR_BYTES) : memcpy(to, &(vector), bytes))
#endif

// clang-format off
#include "cpu/loops_elements.h"
#ifdef X86
#include "cpu/loops_registers.h"
#endif
#include "cpu/loops_moves.h"
#include "cpu/loops_rows.h"
#include "cpu/loops_matrix.h"
#include "cpu/loops_keys.h"
// clang-format on

const Loops LOOPS = {
    elements,
    pairs,
    row_loops,
    {
        [DTYPE_F32] = {by_rows_F32, by_dots_F32, LANES_F32, PANEL_F32},
        [DTYPE_F64] = {by_rows_F64, by_dots_F64, LANES_F64, PANEL_F64},
        [DTYPE_U32] = {by_rows_U32, NULL, LANES_U32, PANEL_U32},
        [DTYPE_U64] = {by_rows_U64, NULL, LANES_U64, PANEL_U64},
    },
    {{rank_U32, minima_U32, below_U32}, {rank_U64, minima_U64, below_U64}},
    fill,
    copy,
    transpose,
    .offsets = offsets,
#ifdef X86
    run_formula,
    actions,
    HELD_STRIPS *STRIP,
#endif
};
