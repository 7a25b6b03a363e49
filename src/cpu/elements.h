// What happens to one element, written without branches or calls so that a compiler can do many at once.
// The meaning is op_apply's and scalar_convert's, which also serve for whatever the table here leaves out.
#pragma once

#include <math.h>
#include <string.h>

#include "ir/ops.h"

// Inlined, a function takes on its caller's instruction set.
#define INLINE static inline __attribute__((always_inline))

// How each dtype is stored.
typedef uint8_t BOOL, U8, F8E4M3, F8E5M2;
typedef uint16_t U16, F16, BF16;
typedef uint32_t U32;
typedef uint64_t U64;
typedef int8_t I8;
typedef int16_t I16;
typedef int32_t I32;
typedef int64_t I64;
typedef float F32;
typedef double F64;

#define DEFINE_FLOAT_HELPERS(F, U) \
  INLINE U bits_of_##F(F x) { \
    U bits; \
    memcpy(&bits, &x, sizeof x); \
    return bits; \
  } \
  INLINE F F##_of_bits(U bits) { \
    F x; \
    memcpy(&x, &bits, sizeof x); \
    return x; \
  } \
  /* Comparing both ways round disagrees only for NaN and for zeros, where merging the bits gives the answer. */ \
  INLINE F min_##F(F a, F b) { return F##_of_bits(bits_of_##F(a < b ? a : b) | bits_of_##F(b < a ? b : a)); } \
  INLINE F max_##F(F a, F b) { \
    U x = bits_of_##F(a > b ? a : b), y = bits_of_##F(b > a ? b : a); \
    return F##_of_bits((x | y) ^ ((x ^ y) & bits_of_##F(-0.0))); \
  }
DEFINE_FLOAT_HELPERS(F32, U32)
DEFINE_FLOAT_HELPERS(F64, U64)

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

// Gives 0 past the width, and so for a negative count. Both operands are read as U.
#define SHIFT(U, a, direction, count) ((U)(count) < 8 * sizeof(U) ? (U)(a)direction((U)(count) % (8 * sizeof(U))) : 0)

// A double holds the quotient of 32-bit integers closely enough to truncate, and divides many at once.
INLINE U32 floor_div_I32(I32 a, I32 b) {
  bool plain = (b != 0) & (b != -1);
  I32 quotient = (I32)((F64)a / (plain ? b : 1));
  U32 rest = (U32)a - (U32)quotient * (U32)b;
  return plain ? (U32)quotient - ((rest != 0) & ((a ^ b) < 0)) : (U32)a * (U32)b;
}

INLINE U64 floor_div_I64(I64 a, I64 b) {
  if (b == 0 || b == -1) return (U64)a * (U64)b;
  if (!((a | b) >> 32)) return (U32)a / (U32)b; // several times faster on many processors
  return a / b - (a % b != 0 && (a ^ b) < 0);
}

// `limit` is the first power of two that the integer type cannot hold.
#define SATURATE(a, T, low, high, limit) ((a) >= (limit) ? (high) : (a) > (low) ? (T)(a) : (a) <= (low) ? (low) : 0)

// Between f32 and a float of `width` bits, `fraction` of them after the point. Codes above `top` are NaN, and `top`
// itself is infinity if `infinite`.
INLINE F32 widen_float(U32 code, int width, int fraction, U32 top, bool infinite) {
  int bias = (1 << (width - fraction - 2)) - 1;
  U32 sign = code >> (width - 1), magnitude = code & ((1u << (width - 1)) - 1);
  U32 bits = (magnitude << (23 - fraction)) + ((U32)(127 - bias) << 23);
  F32 subnormal = (F32)(I32)magnitude * F32_of_bits((U32)(128 - bias - fraction) << 23);
  bits = magnitude >> fraction ? bits : bits_of_F32(subnormal);
  bits = magnitude > top ? 0x7fc00000 : infinite && magnitude == top ? 0x7f800000 : bits;
  return F32_of_bits(bits | sign << 31);
}

// Saturates at the code `top`.
INLINE U32 narrow_float(F32 x, int width, int fraction, U32 top) {
  int bias = (1 << (width - fraction - 2)) - 1, cut = 23 - fraction;
  U32 bits = bits_of_F32(fabsf(x));
  U32 normal = (bits - ((U32)(127 - bias) << 23) + (1u << (cut - 1)) - 1 + (bits >> cut & 1)) >> cut;
  // Adding a number whose last place is the least subnormal makes the processor round to that place.
  U32 anchor = (U32)(128 - bias + cut) << 23;
  U32 subnormal = bits_of_F32(fabsf(x) + F32_of_bits(anchor)) - anchor;
  U32 code = bits < (U32)(128 - bias) << 23 ? subnormal : LESSER(normal, top);
  return bits > 0x7f800000 ? (1u << (width - 1)) - 1 : code | bits_of_F32(x) >> 31 << (width - 1);
}

INLINE U32 narrow_to_BF16(F32 x) {
  U32 bits = bits_of_F32(x);
  return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to odd, so that a later rounding to f16 or bf16 gives what a single one would. It keeps only 13 bits, which
// f32 holds exactly even where bf16 is subnormal.
INLINE F32 sticky_F32(F64 x) {
  const U64 dropped = ((U64)1 << 40) - 1, bits = bits_of_F64(x);
  return (F32)F64_of_bits((bits | ((bits & dropped) + dropped)) & ~dropped);
}

INLINE F64 sticky_F64(I64 x) {
  bool exact = (U64)x + ((U64)1 << 53) < (U64)1 << 54;
  return (F64)(exact ? x : (x | ((x & 0x7ff) + 0x7ff)) & ~(I64)0x7ff);
}

#define COMMON_ELEMENTS(X, T) \
  X(ADD, T, T, a + b) \
  X(SUB, T, T, a - b) \
  X(MUL, T, T, (a * b)) \
  X(NEG, T, T, -a) \
  X(EQ, T, BOOL, a == b) \
  X(NE, T, BOOL, a != b) \
  X(LT, T, BOOL, a < b) \
  X(LE, T, BOOL, a <= b) \
  X(CONVERT, T, BOOL, a != 0)

#define UNSIGNED_ELEMENTS(X, T) \
  COMMON_ELEMENTS(X, T) \
  X(MIN, T, T, LESSER(a, b)) \
  X(MAX, T, T, GREATER(a, b)) \
  X(AND, T, T, (a & b)) \
  X(OR, T, T, a | b) \
  X(XOR, T, T, a ^ b) \
  X(NOT, T, T, ~a) \
  X(SHL, T, T, SHIFT(T, a, <<, b)) \
  X(SHR, T, T, SHIFT(T, a, >>, b)) \
  X(SELECT, T, T, chosen ? a : b) \
  X(CONVERT, T, F32, a) \
  X(CONVERT, T, F64, a)

#define SIGNED_ELEMENTS(X, T, U) \
  X(MIN, T, T, LESSER(a, b)) \
  X(MAX, T, T, GREATER(a, b)) \
  X(LT, T, BOOL, a < b) \
  X(LE, T, BOOL, a <= b) \
  X(ABS, T, T, a < 0 ? -(U)a : (U)a) \
  X(SHL, T, T, SHIFT(U, a, <<, b) | SHIFT(U, a, >>, -(U)b)) \
  X(SHR, T, T, SHIFT(U, a, >>, b) | SHIFT(U, a, <<, -(U)b)) \
  X(FLOOR_DIV, T, T, floor_div_##T(a, b)) \
  X(MOD, T, T, b ? (U)a - floor_div_##T(a, b) * (U)b : 0) \
  X(CONVERT, T, F32, a) \
  X(CONVERT, T, F64, a)

#define FLOAT_ELEMENTS(X, T, f) \
  COMMON_ELEMENTS(X, T) \
  X(DIV, T, T, a / b) \
  X(MIN, T, T, min_##T(a, b)) \
  X(MAX, T, T, max_##T(a, b)) \
  X(ABS, T, T, fabs##f(a)) \
  X(FLOOR, T, T, floor##f(a)) \
  X(CEIL, T, T, ceil##f(a)) \
  X(ROUND, T, T, rint##f(a)) \
  X(TRUNC, T, T, trunc##f(a)) \
  X(SQRT, T, T, sqrt##f(a)) \
  X(RSQRT, T, T, 1 / sqrt##f(a)) \
  X(FMA, T, T, fma##f(a, b, c)) \
  X(CONVERT, T, I32, SATURATE(a, I32, INT32_MIN, INT32_MAX, 0x1p31f)) \
  X(CONVERT, T, I64, SATURATE(a, I64, INT64_MIN, INT64_MAX, 0x1p63f))

// X(operation, dtype of the operands, dtype of the result, expression). The operands are a, b and c, and `chosen` is a
// selection's condition. What does not depend on sign is listed as unsigned only, and so is a selection of any dtype.
#define ELEMENTS(X) \
  UNSIGNED_ELEMENTS(X, U32) \
  UNSIGNED_ELEMENTS(X, U64) \
  SIGNED_ELEMENTS(X, I32, U32) \
  SIGNED_ELEMENTS(X, I64, U64) \
  FLOAT_ELEMENTS(X, F32, f) \
  FLOAT_ELEMENTS(X, F64, ) \
  X(HIGH_PRODUCT, U32, U32, (U64)a *b >> 32) \
  X(AND, BOOL, BOOL, (a & b)) \
  X(OR, BOOL, BOOL, a | b) \
  X(XOR, BOOL, BOOL, a ^ b) \
  X(EQ, BOOL, BOOL, a == b) \
  X(NE, BOOL, BOOL, a != b) \
  X(NOT, BOOL, BOOL, a ^ 1) \
  X(MIN, U8, U8, LESSER(a, b)) \
  X(MAX, U8, U8, GREATER(a, b)) \
  X(EQ, U8, BOOL, a == b) \
  X(NE, U8, BOOL, a != b) \
  X(LT, U8, BOOL, a < b) \
  X(LE, U8, BOOL, a <= b) \
  X(SELECT, U8, U8, chosen ? a : b) \
  X(SELECT, U16, U16, chosen ? a : b) \
  X(CONVERT, BOOL, I32, a) \
  X(CONVERT, I8, I32, (I32)a) \
  X(CONVERT, U8, I32, a) \
  X(CONVERT, I16, I32, a) \
  X(CONVERT, U16, I32, a) \
  X(CONVERT, U32, U8, a) \
  X(CONVERT, U32, U16, a) \
  X(CONVERT, U32, U64, a) \
  X(CONVERT, I32, U64, a) \
  X(CONVERT, U64, U32, a) \
  X(CONVERT, F32, U8, SATURATE(a, I32, 0, UINT8_MAX, 0x1p8f)) \
  X(CONVERT, F32, I8, SATURATE(a, I32, INT8_MIN, INT8_MAX, 0x1p7f)) \
  X(CONVERT, F32, U16, SATURATE(a, I32, 0, UINT16_MAX, 0x1p16f)) \
  X(CONVERT, F32, I16, SATURATE(a, I32, INT16_MIN, INT16_MAX, 0x1p15f)) \
  X(CONVERT, F32, F64, a) \
  X(CONVERT, F64, F32, a) \
  X(CONVERT, F32, F16, narrow_float(a, 16, 10, 0x7c00)) \
  X(CONVERT, F32, BF16, narrow_to_BF16(a)) \
  X(CONVERT, F32, F8E4M3, narrow_float(a, 8, 3, 0x7e)) \
  X(CONVERT, F32, F8E5M2, narrow_float(a, 8, 2, 0x7b)) \
  X(CONVERT, F64, F16, narrow_float(sticky_F32(a), 16, 10, 0x7c00)) \
  X(CONVERT, F64, BF16, narrow_to_BF16(sticky_F32(a))) \
  X(CONVERT, I64, F16, narrow_float((F32)a, 16, 10, 0x7c00)) \
  X(CONVERT, I64, BF16, narrow_to_BF16(sticky_F32(sticky_F64(a)))) \
  X(CONVERT, F16, F32, widen_float(a, 16, 10, 0x7c00, true)) \
  X(CONVERT, BF16, F32, F32_of_bits((U32)a << 16)) \
  X(CONVERT, F8E4M3, F32, widen_float(a, 8, 3, 0x7e, false)) \
  X(CONVERT, F8E5M2, F32, widen_float(a, 8, 2, 0x7c, true))

// Stores an entry's result for element j of the operands at x, y and z. A selection has its condition at z.
#define APPLY_ELEMENT(From, To, expression, out, x, y, z, j) \
  do { \
    typedef From Third __attribute__((aligned(1))); /* a condition may be anywhere */ \
    __attribute__((unused)) From a = ((const From *)(x))[j], b = ((const From *)(y))[j], c = ((const Third *)(z))[j]; \
    __attribute__((unused)) BOOL chosen = ((const BOOL *)(z))[j]; \
    ((To *)(out))[j] = (To)(expression); \
  } while (0)
