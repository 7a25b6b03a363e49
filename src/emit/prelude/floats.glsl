// Arithmetic that Vulkan leaves inexact or undefined.

real with_sign(real x, real of) { return from_bits((bits_of(x) & ~SIGN) | (bits_of(of) & SIGN)); }

// x * 2^n
real scaled(real x, i32 n) {
  n = clamp(n, 2 - 2 * BIAS, 2 * BIAS);
  return x * POWER(n >> 1) * POWER(n - (n >> 1));
}
// |x| is the result, in [1, 2), times 2^exponent. x is finite, and not 0.
real split(real x, out i32 exponent) {
  bool tiny = abs(x) < POWER(1 - BIAS);
  word bits = bits_of(abs(x) * choose(tiny, POWER(FRACTION), real(1)));
  exponent = i32(bits >> FRACTION) - BIAS - choose(tiny, FRACTION, 0);
  return from_bits((bits & ((word(1) << FRACTION) - 1)) | bits_of(real(1)));
}
bool is_ordinary(real x) { return all(bvec2(x != 0, abs(x) < INFINITY)); }

// SPIR-V puts -0 below 0, and leaves NaN open.
real minimum(real x, real y) { return choose(any(isnan(pair(x, y))), NAN, min(x, y)); }
real maximum(real x, real y) { return choose(any(isnan(pair(x, y))), NAN, max(x, y)); }

#if SOFTWARE
real divide_quickly(real x, real y) { return x / y; }
#else
// By way of a root, since NVIDIA's driver gives each `/` a branch once floats are strict.
real divide_quickly(real x, real y) {
  real root = choose(y == 0, INFINITY, inversesqrt(abs(y)));
  return x * root * with_sign(root, y);
}
#endif

#if SOFTWARE || (FAST_MATH && !DOUBLE)
real divide(real x, real y) { return divide_quickly(x, y); }
real real_sqrt(real x) { return sqrt(x); }
#else
// A GPU's quotient and root may be a few places off. Their remainders are exact, and mend that.
bool is_moderate(real x) { return all(bvec2(abs(x) > POWER(-BIAS / 3), abs(x) < POWER(BIAS / 3))); }
real divide(real x, real y) {
  i32 above = 0, below = 0;
  bool is_extreme = !all(bvec2(is_moderate(x), is_moderate(y)));
  if (is_extreme) {
    if (!is_ordinary(x) || !is_ordinary(y))
      return x * with_sign(y == 0 ? INFINITY : isinf(y) ? real(0) : isnan(y) ? y : real(1), y);
    x = with_sign(split(x, above), x), y = with_sign(split(y, below), y);
  }
  real inverse = 1 / y;
  UNROLL for (int i = 0; i <= DOUBLE; i++) inverse = fma(fma(-y, inverse, real(1)), inverse, inverse);
  real quotient = x * inverse;
  quotient = fma(fma(-y, quotient, x), inverse, quotient);
  if (is_extreme) quotient = scaled(quotient, above - below);
  return quotient;
}
real real_sqrt(real x) {
  bool tiny = x < POWER(-BIAS / 2);
  real y = x * choose(tiny, POWER(2 * (BIAS / 3)), real(1)), inverse = inversesqrt(y);
  if (DOUBLE == 1) inverse = fma(fma(-y * inverse, inverse, real(1)), inverse * 0.5, inverse);
  real root = y * inverse;
  root = fma(fma(-root, root, y), inverse * 0.5, root) * choose(tiny, POWER(-(BIAS / 3)), real(1));
  return choose(x < 0, NAN, choose(is_ordinary(x), root, x));
}
#endif

// Where subnormals are lost, a quotient that would be one is made larger, since its floor may be -1.
real floor_of_quotient(real x, real y) {
  bool tiny = all(bvec3(SUBNORMALS == 0, abs(x) < 4, abs(x) * POWER(FRACTION + 2) < abs(y)));
  return floor(divide(x * choose(tiny, POWER(FRACTION + 1), real(1)), y));
}

// Lavapipe's roundEven takes the ties of f64 towards 0.
real real_round(real x) {
  real whole = with_sign(abs(x) + POWER(FRACTION) - POWER(FRACTION), x);
  return EITHER(roundEven(x), choose(abs(x) < POWER(FRACTION), whole, x));
}

real real_rsqrt(real x) {
  real inverse = EITHER(inversesqrt(x), divide(real(1), real_sqrt(x)));
  return choose(x > 0, inverse, choose(x == 0, with_sign(INFINITY, x), NAN));
}

// A device's own conversion is undefined past the integer's range.
#define SATURATING(name, T, BITS, LEAST) \
  T name(real x) { \
    T within = T(choose(all(bvec2(x > real(LEAST), x < POWER(BITS))), x, real(0))); \
    return choose(x >= POWER(BITS), ~T(LEAST), choose(x <= real(LEAST), T(LEAST), within)); \
  }
SATURATING(saturate_i32, i32, 31, 1 << 31)
SATURATING(saturate_u32, u32, 32, 0)
SATURATING(saturate_i64, i64, 63, 1l << 63)
SATURATING(saturate_u64, u64, 64, 0)
