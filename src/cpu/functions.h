// Elementary functions that a compiler can do many of at once, each within the error that CUDA allows its own:
// 1 ulp for logarithms, 2 for the rest of f32's. The includer defines MULTIPLY_ADD and
// MULTIPLY_ADD_DOUBLES, which need not fuse.
// The polynomials interpolate their functions at Chebyshev nodes, or are Taylor's where those are as short.
#pragma once

#include "base/error.h"
#include "cpu/elements.h"

// The constant term comes first.
#define POLYNOMIAL(x, ...) horner(x, (const F32[]){__VA_ARGS__}, COUNT_OF(((const F32[]){__VA_ARGS__})))

INLINE F32 horner(F32 x, const F32 *coefficients, int count) {
  F32 sum = coefficients[count - 1];
#pragma GCC unroll 16
  for (int i = count - 2; i >= 0; i--) sum = MULTIPLY_ADD(sum, x, coefficients[i]);
  return sum;
}

// Added to a float, this rounds it to an integer and leaves that in the low bits.
#define ROUNDER 0x1.8p23f
// The high part is short, so its product with an exponent is exact.
#define LN2_HIGH 0.693359375f
#define LN2_LOW (-2.12194440e-4f)

// x * 2^n, given n + ROUNDER. Two factors reach the subnormals and infinity, rounding once.
INLINE F32 scale(F32 x, F32 rounded) {
  I32 n = (I32)(bits_of_F32(rounded) - bits_of_F32(ROUNDER)), half = n >> 1;
  return x * F32_of_bits((U32)(half + 127) << 23) * F32_of_bits((U32)(n - half + 127) << 23);
}

// Masked attention scores are minus infinity, and a product that underflows is very slow. So it is not computed.
INLINE F32 unless(bool vanishes, F32 x) { return F32_of_bits(bits_of_F32(x) & -(U32)!vanishes); }

#define EXP_TERMS 0.5f, 0.166665766f, 0.0416665541f, 0.00836324667f, 0.00139262681f
#define EXP2_TERMS 1, 0.693147188f, 0.240226508f, 0.0555035711f, 0.00961808256f, 0.00133908634f, 1.54531629e-4f

// Likewise, if that is known to be normal.
INLINE F32 scale_to_normal(F32 x, F32 rounded) { return F32_of_bits(bits_of_F32(x) + (bits_of_F32(rounded) << 23)); }

INLINE F32 exp_turns(F32 x) { return MULTIPLY_ADD(x, (F32)M_LOG2E, ROUNDER); }

// exp(x) / 2^n, given n + ROUNDER.
INLINE F32 exp_rest(F32 x, F32 rounded) {
  F32 n = rounded - ROUNDER, r = MULTIPLY_ADD(n, -LN2_LOW, MULTIPLY_ADD(n, -LN2_HIGH, x));
  F32 rest = POLYNOMIAL(r, EXP_TERMS);
  return 1 + MULTIPLY_ADD(rest, r * r, r);
}

// For -104 <= x <= 89, or NaN.
INLINE F32 exp_in_range(F32 x) { return scale(exp_rest(x, exp_turns(x)), exp_turns(x)); }

// For |x| <= 86.
INLINE F32 exp_normal(F32 x) { return scale_to_normal(exp_rest(x, exp_turns(x)), exp_turns(x)); }

INLINE F32 exp_F32(F32 x) { return unless(x < -104, exp_in_range(unless(x < -104, LESSER(89, x)))); }

INLINE F32 exp2_rest(F32 x) { return POLYNOMIAL(x - (x + ROUNDER - ROUNDER), EXP2_TERMS); }

INLINE F32 exp2_F32(F32 x) {
  F32 bounded = unless(x < -150, LESSER(129, x));
  return unless(x < -150, scale(exp2_rest(bounded), bounded + ROUNDER));
}

// x is 2^exponent * (1 + f), and log(1 + f) is f - shortfall.
typedef struct Logarithm {
  F32 exponent, f, shortfall;
} Logarithm;

INLINE Logarithm split_logarithm(F32 x, bool subnormal) {
  U32 root_half = 0x3f3504f3, bits = bits_of_F32(x * (subnormal ? 0x1p23f : 1)) - root_half;
  F32 f = F32_of_bits((bits & 0x7fffff) + root_half) - 1;
  // log(1 + f) = 2 atanh(s), and 2s = f - s f.
  F32 s = f / (2 + f), z = s * s, half_square = 0.5f * f * f;
  F32 rest = MULTIPLY_ADD(z, POLYNOMIAL(z, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f), half_square);
  return (Logarithm){(F32)(((I32)bits >> 23) - (subnormal ? 23 : 0)), f, MULTIPLY_ADD(-s, rest, half_square)};
}

INLINE F32 finish_logarithm(F32 x, F32 y) {
  y = x < INFINITY ? y : x;
  y = x == 0 ? -INFINITY : y;
  return x < 0 ? NAN : y;
}

INLINE F32 log_of_split(Logarithm l) {
  return MULTIPLY_ADD(l.exponent, LN2_HIGH, l.f - MULTIPLY_ADD(l.exponent, -LN2_LOW, l.shortfall));
}

INLINE F32 log_F32(F32 x) { return finish_logarithm(x, log_of_split(split_logarithm(x, x < 0x1p-126f))); }

INLINE F32 log2_F32(F32 x) {
  Logarithm l = split_logarithm(x, x < 0x1p-126f);
  return finish_logarithm(x, (F32)(((F64)l.f - l.shortfall) * M_LOG2E + l.exponent));
}

// For an x whose sign is clear. NaN gives the limit.
INLINE F32 at_most(F32 x, F32 limit) {
  I32 bits = (I32)bits_of_F32(x), most = (I32)bits_of_F32(limit);
  return F32_of_bits((U32)LESSER(bits, most));
}

#define TANH_TERMS -0.333333289f, 0.133327697f, -0.0538509096f, 0.020997179f, -0.00609671416f

INLINE F32 tanh_F32(F32 x) {
  F32 size = fabsf(x), z = size * size;
  F32 rest = z * POLYNOMIAL(z, TANH_TERMS);
  F32 near = MULTIPLY_ADD(rest, size, size), far = 1 - 2 / (exp_normal(at_most(2 * size, 20)) + 1);
  return copysignf(size >= 0.625f ? far : near, x);
}

INLINE F32 erf_F32(F32 x) {
  F32 size = at_most(fabsf(x), 4), z = x * x;
  F32 rest = POLYNOMIAL(z, 0.128379166f, -0.376126267f, 0.112835947f, -0.026854212f, 0.00518908742f, -8.01686428e-4f,
                        7.87587505e-5f);
  // log(erfc(x)) + x^2
  F32 tail = POLYNOMIAL(size - 1, -0.849605507f, -0.6389677f, 0.156895258f, -0.0415757404f, 0.010077808f,
                        -0.00205430096f, 3.20239567e-4f, -3.29608314e-5f, 1.63715142e-6f);
  F32 near = MULTIPLY_ADD(rest, size, size), far = 1 - exp_normal(MULTIPLY_ADD(-size, size, tail));
  return copysignf(fabsf(x) >= 1 ? far : near, x);
}

// Beyond this the two parts of pi / 2 below are too few.
#define SINE_LIMIT 1e6f

// sin(x + quarters * pi / 2)
INLINE F32 sine_F32(F32 x, U32 quarters) {
  F64 rounded = x * M_2_PI + 0x1.8p52, n = rounded - 0x1.8p52;
  F32 r = (F32)(x - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34), z = r * r;
  F32 sine = MULTIPLY_ADD(z * POLYNOMIAL(z, -1 / 6.0f, 1 / 120.0f, -1 / 5040.0f, 1 / 362880.0f), r, r);
  F32 cosine = POLYNOMIAL(z, 1, -0.5f, 1 / 24.0f, -1 / 720.0f, 1 / 40320.0f, -1 / 3628800.0f);
  quarters += (U32)bits_of_F64(rounded);
  return F32_of_bits(bits_of_F32(quarters & 1 ? cosine : copysignf(sine, r)) ^ (quarters & 2) << 30);
}

// ---- f64, by Taylor's polynomials

#define ROUNDER_F64 0x1.8p52
#define LN2_HIGH_F64 0x1.62e42feep-1
#define LN2_LOW_F64 0x1.a39ef35793c76p-33

// exp(high - low) - 1, within half of log(2) from 0.
INLINE F64 expm1_near(F64 high, F64 low) {
  F64 r = high - low, rest = 0, factorial = 6227020800;
#pragma GCC unroll 16
  for (int power = 13; power >= 2; power--) {
    rest = MULTIPLY_ADD_DOUBLES(rest, r, 1 / factorial);
    factorial /= power;
  }
  return high + MULTIPLY_ADD_DOUBLES(rest, r * r, -low);
}

// These are as for f32.
INLINE F64 scale_F64(F64 x, F64 rounded) {
  U64 biased = bits_of_F64(rounded) - bits_of_F64(ROUNDER_F64) + 2 * 1023, half = biased >> 1;
  return x * F64_of_bits(half << 52) * F64_of_bits((biased - half) << 52);
}

INLINE F64 unless_F64(bool vanishes, F64 x) { return F64_of_bits(bits_of_F64(x) & -(U64)!vanishes); }

INLINE F64 exp_F64(F64 x) {
  F64 bounded = unless_F64(x < -746, LESSER(710, x));
  F64 rounded = bounded * M_LOG2E + ROUNDER_F64, n = rounded - ROUNDER_F64;
  return unless_F64(x < -746, scale_F64(1 + expm1_near(bounded - n * LN2_HIGH_F64, n * LN2_LOW_F64), rounded));
}

INLINE F64 exp2_F64(F64 x) {
  F64 bounded = unless_F64(x < -1076, LESSER(1025, x)), rounded = bounded + ROUNDER_F64;
  F64 r = bounded - (rounded - ROUNDER_F64), top = r + 0x1.8p32 - 0x1.8p32; // whose product is exact
  F64 low = top * LN2_LOW_F64 + (r - top) * M_LN2;
  return unless_F64(x < -1076, scale_F64(1 + expm1_near(top * LN2_HIGH_F64, -low), rounded));
}

// For |x| < 700, or NaN.
INLINE F64 expm1_in_range(F64 x) {
  F64 rounded = x * M_LOG2E + ROUNDER_F64, n = rounded - ROUNDER_F64;
  F64 power = F64_of_bits((bits_of_F64(rounded) + 1023) << 52);
  return MULTIPLY_ADD_DOUBLES(power, expm1_near(x - n * LN2_HIGH_F64, n * LN2_LOW_F64), power - 1);
}

INLINE F64 tanh_F64(F64 x) {
  F64 grown = expm1_in_range(LESSER(40, 2 * fabs(x)));
  return copysign(grown / (grown + 2), x);
}

// For a normal, positive and finite x, less the logarithm of 2^scaled.
INLINE F64 log_in_range(F64 x, F64 scaled) {
  U64 root_half = 0x3fe6a09e667f3bcd, bits = bits_of_F64(x) - root_half + bits_of_F64(1);
  F64 exponent = F64_of_bits(bits >> 52 | bits_of_F64(0x1p52)) - (0x1p52 + 1023) - scaled;
  F64 f = F64_of_bits((bits & (((U64)1 << 52) - 1)) + root_half) - 1;
  F64 s = f / (2 + f), z = s * s, half_square = 0.5 * f * f, rest = 0;
#pragma GCC unroll 16
  for (int power = 21; power >= 3; power -= 2) rest = MULTIPLY_ADD_DOUBLES(rest, z, 2.0 / power);
  F64 shortfall =
      half_square - MULTIPLY_ADD_DOUBLES(s, MULTIPLY_ADD_DOUBLES(z, rest, half_square), exponent * LN2_LOW_F64);
  return MULTIPLY_ADD_DOUBLES(exponent, LN2_HIGH_F64, f - shortfall);
}

INLINE F64 log_F64(F64 x) {
  F64 y = log_in_range(x * (x < 0x1p-1022 ? 0x1p52 : 1), x < 0x1p-1022 ? 52 : 0);
  y = x < INFINITY ? y : x;
  y = x == 0 ? -INFINITY : y;
  return x < 0 ? NAN : y;
}

// ---- f32 by way of f64

INLINE F32 expm1_F32(F32 x) { return copysignf((F32)expm1_in_range(GREATER(-30, LESSER(89, x))), x); }

INLINE F32 log1p_F32(F32 x) {
  F32 y = finish_logarithm(1 + x, (F32)log_in_range(1 + (F64)x, 0));
  return fabsf(x) < 0x1p-25f ? x : y;
}

// For a positive and finite x, and a finite y.
INLINE F32 pow_F32(F32 x, F32 y) { return (F32)exp_F64(GREATER(-110, y * log_in_range(x, 0))); }

// In the form of ELEMENTS.
#define FUNCTIONS(X) \
  X(EXPM1, F32, F32, expm1_F32(a)) \
  X(LOG2, F32, F32, log2_F32(a)) \
  X(LOG1P, F32, F32, log1p_F32(a)) \
  X(TANH, F32, F32, tanh_F32(a)) \
  X(ERF, F32, F32, erf_F32(a)) \
  X(EXP, F64, F64, exp_F64(a)) \
  X(EXP2, F64, F64, exp2_F64(a)) \
  X(LOG, F64, F64, log_F64(a)) \
  X(TANH, F64, F64, tanh_F64(a))

// X(operation, expression, a shorter one with the same bits, a u32 that is at most the limit where that holds, the
// limit)
#define SHORTENED_FUNCTIONS(X) \
  X(EXP, exp_F32(a), exp_normal(a), bits_of_F32(fabsf(a)), bits_of_F32(86)) \
  X(EXP2, exp2_F32(a), scale_to_normal(exp2_rest(a), a + ROUNDER), bits_of_F32(fabsf(a)), bits_of_F32(125)) \
  X(LOG, log_F32(a), log_of_split(split_logarithm(a, false)), bits_of_F32(a) - 0x800000, 0x7effffff)

// X(operation, expression, whether that holds for a and b, the C library's for where it does not), all of f32
#define PARTIAL_FUNCTIONS(X) \
  X(SIN, sine_F32(a, 0), !(fabsf(a) > SINE_LIMIT), sinf(a)) \
  X(COS, sine_F32(a, 1), !(fabsf(a) > SINE_LIMIT), cosf(a)) \
  X(POW, pow_F32(a, b), (a > 0) & (a < INFINITY) & (fabsf(b) < INFINITY), powf(a, b))

// These go one by one, but the C library's are quick beside the cost of op_apply.
#define LIBRARY_FUNCTIONS(X) \
  X(ATAN2, F32, F32, atan2f(a, b)) \
  X(ATAN2, F64, F64, atan2(a, b)) \
  X(POW, F64, F64, pow(a, b)) \
  X(LOG1P, F64, F64, log1p(a)) \
  X(EXPM1, F64, F64, expm1(a)) \
  X(SIN, F64, F64, sin(a)) \
  X(COS, F64, F64, cos(a))
