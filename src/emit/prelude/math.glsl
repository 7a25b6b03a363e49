// The functions of floats. Vulkan has none of them for f64, and allows its f32 ones thousands of places of error. Each
// here reduces its argument to where a Taylor series is short, and is right to a few places in the last.

#if !defined(LN2)
#define LN2 0.6931471805599453lf
#define LOG2_E 1.4426950408889634lf
#define PI 3.141592653589793lf
// With few enough bits that its product with an exponent is exact, and the rest.
#define LN2_HIGH real(EITHER(0.693115234375lf, 0.6931471805601177lf))
#define LN2_LOW real(EITHER(3.1946184945309415e-05lf, -1.7239444525614835e-13lf))
// The fraction of 2 / pi, after a word of zeros.
const u32 TWO_OVER_PI[] = {
    0u,          0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu,
    0xdebbc561u, 0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu, 0xfe1deb1cu, 0xb129a73eu, 0xe88235f5u,
    0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u, 0x3991d639u, 0x835339f4u, 0x9c845f8bu, 0xbdf9283bu, 0x1ff897ffu,
    0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu, 0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du, 0x7527bac7u,
    0xebe5f17bu, 0x3d0739f7u, 0x8a5292eau, 0x6bfb5fb1u, 0x1f8d5d08u, 0x56033046u, 0xfc7b6babu, 0xf0cfbc20u};
// Horner's rule, two terms at a time: `sum` takes the terms c(k) * x^k from k = 2 * n + 1 down to 2 * n.
#define TERMS(c, n) sum = fma(fma(sum, x, real(c((2.0lf * n + 1)))), x, real(c((2.0lf * n))));
#define TERMS_4(c, n) TERMS(c, (n + 1)) TERMS(c, n)
// Likewise one at a time, where c(k) is 1 / k!.
#define TERM(factorial) sum = fma(sum, x, real(1.0lf / (factorial)));
#define ODD(k) (1 / (2 * k + 3))
#endif

// ---- Sums of two floats, for the steps that need twice the digits

pair exact_sum(real x, real y) {
  real sum = x + y, taken = sum - x;
  return pair(sum, (x - (sum - taken)) + (y - taken));
}
pair halves(real x) {
  real spread = x * (POWER(FRACTION / 2 + 1) + 1), high = spread - (spread - x);
  return pair(high, x - high);
}
pair exact_product(real x, real y) {
  pair a = halves(x), b = halves(y);
  real product = x * y;
  return pair(product, a.x * b.x - product + a.x * b.y + a.y * b.x + a.y * b.y);
}
pair times(pair x, pair y) { return exact_product(x.x, y.x) + pair(0, x.x * y.y + x.y * y.x); }
pair plus(pair x, pair y) { return exact_sum(x.x, y.x) + pair(0, x.y + y.y); }

// ---- Exponentials

// NaN stays.
real limited(real x, real most) { return choose(abs(x) > most, with_sign(most, x), x); }

// exp(x + low) - 1, for |x| up to log(2) / 2 and a far smaller `low`.
real expm1_near_zero(real x, real low) {
  real sum = 0;
#if DOUBLE
  sum = real(1.0lf / 6227020800l);
  TERM(479001600) TERM(39916800) TERM(3628800) TERM(362880) TERM(40320) TERM(5040)
#else
  sum = real(1.0lf / 5040);
#endif
  TERM(720) TERM(120) TERM(24) TERM(6) TERM(2)
  return x + fma(x * x, sum, fma(x, low, low));
}
// exp(x + low) is 1 plus the result, times 2^n.
real reduced_exp(real x, real low, out i32 n) {
  real steps = roundEven(x * real(LOG2_E)), high = fma(steps, -LN2_HIGH, x);
  low = fma(steps, -LN2_LOW, low);
  n = i32(steps);
  real sum = high + low;
  return expm1_near_zero(sum, (high - sum) + low);
}
#define EXP_LIMIT real(EITHER(110, 760))

#if FAST_MATH && !DOUBLE
real real_exp(real x) { return exp(x); }
real real_exp2(real x) { return exp2(x); }
#elif !DOUBLE && !SOFTWARE
// A GPU's own exp2 is good near 0, but gives no subnormals.
real real_exp(real x) {
  const real offset = 12582912.0 + BIAS; // a sum with it is whole, and ends in the exponent bits of a power
  real shifted = fma(clamp(x, -87.0, 87.0), real(LOG2_E), offset), n = shifted - offset;
  return exp2(fma(x, 1.925963e-08, fma(x, real(LOG2_E), -n))) * from_bits(bits_of(shifted) << FRACTION);
}
real real_exp2(real x) {
  real power = exp2(x * choose(x < -126, 0.5, 1.0));
  return power * choose(x < -126, power, 1.0);
}
#else
real real_exp(real x) {
  i32 n;
  real near = reduced_exp(limited(x, EXP_LIMIT), real(0), n);
  return scaled(1 + near, n);
}
real real_exp2(real x) {
  x = limited(x, real(BIAS + FRACTION + 8));
  real n = roundEven(x);
  return scaled(1 + expm1_near_zero((x - n) * real(LN2), real(0)), i32(n));
}
#endif
#if !DOUBLE
real exp2_flush(real x) { return exp2(x); }
#endif

real real_expm1(real x) {
  i32 n;
  real near = reduced_exp(limited(x, EXP_LIMIT), real(0), n), power = POWER(clamp(n, -FRACTION - 4, FRACTION + 4));
  return choose(x == 0, x, choose(n > FRACTION + 4, scaled(1 + near, n), fma(power, near, power - 1)));
}
// From here on, exp(-x) is lost beside exp(x).
#define FAR real(EITHER(10, 20))
real half_exp(real x) {
  i32 n;
  real near = reduced_exp(limited(x, EXP_LIMIT), real(0), n);
  return scaled(1 + near, n - 1);
}
real real_sinh(real x) {
  if (abs(x) > FAR) return with_sign(half_exp(abs(x)), x);
  real above = real_expm1(abs(x));
  return with_sign(0.5 * (above + divide(above, above + 1)), x);
}
real real_cosh(real x) {
  real rising = half_exp(abs(x));
  return rising + divide(real(0.25), rising);
}
#if DOUBLE
real real_tanh(real x) {
  real above = real_expm1(2 * abs(limited(x, FAR)));
  return with_sign(divide(above, above + 2), x);
}
#else
real real_tanh(real given) {
  real x = given * given, sum = 21844.0 / 6081075 - x * (929569.0 / 638512875);
  sum = fma(fma(fma(fma(fma(sum, x, -1382.0 / 155925), x, 62.0 / 2835), x, -17.0 / 315), x, 2.0 / 15), x, -1.0 / 3);
  real far = 1 - 2 / (exp2(min(abs(given), FAR) * real(2 * LOG2_E)) + 1);
  return with_sign(choose(abs(given) > 0.55, far, fma(sum * x, given, given)), given);
}
#endif

// ---- Logarithms, by log(1 + f) = 2 * atanh(s) with s = f / (2 + f)

// x is 1 plus the result, times 2^exponent, and 1 plus the result is within a factor of sqrt(2) of 1.
real reduced_log(real x, out real exponent) {
  i32 n;
  real m = split(x, n);
  bool high = m > real(1.4142135623730951lf);
  exponent = real(n + i32(high));
  return choose(high, m * 0.5, m) - 1;
}
// 1/5 + x/7 + x^2/9 + ...
real atanh_tail(real x) {
  real sum = 0;
#define AFTER_THIRD(k) (1 / (2 * k + 5))
#if DOUBLE
  TERMS_4(AFTER_THIRD, 4) TERMS_4(AFTER_THIRD, 2)
#endif
  TERMS_4(AFTER_THIRD, 0)
  return sum;
}
real log1p_near_zero(real f) {
  real s = EITHER(f / (2 + f), divide(f, 2 + f)), square = s * s;
  return f - s * (f - 2 * square * fma(square, atanh_tail(square), real(1.0lf / 3)));
}
pair long_log(real x) {
  real exponent, f = reduced_log(x, exponent);
  pair divisor = exact_sum(real(2), f);
  real s = f / divisor.x;
  pair back = exact_product(s, divisor.x), ratio = pair(s, ((f - back.x) - back.y - s * divisor.y) / divisor.x);
  pair square = times(ratio, ratio), third = pair(real(1.0lf / 3), EITHER(-9.9341075e-09, 1.850371707708594e-17lf));
  pair series = times(times(square, ratio), plus(third, pair(square.x * atanh_tail(square.x), 0)));
  pair sum = plus(plus(pair(exponent * LN2_HIGH, 0), exact_product(exponent, LN2_LOW)), 2 * plus(ratio, series));
  return exact_sum(sum.x, sum.y);
}
// `usual` where x has a finite logarithm.
real log_or_limit(real x, real usual) {
  return choose(x < 0, NAN, choose(x == 0, -INFINITY, choose(x < INFINITY, usual, x)));
}

#if FAST_MATH && !DOUBLE
real real_log(real x) { return log_or_limit(x, log(x)); }
#else
real real_log(real x) {
  real exponent, f = reduced_log(x, exponent);
  return log_or_limit(x, fma(exponent, LN2_HIGH, fma(exponent, LN2_LOW, log1p_near_zero(f))));
}
#endif
real real_log2(real x) {
  real exponent, f = reduced_log(x, exponent);
  return log_or_limit(x, fma(log1p_near_zero(f), real(LOG2_E), exponent));
}
real real_log10(real x) {
  pair result = times(long_log(x), pair(real(0.4342944819032518lf), EITHER(-1.010305e-08, 1.098319650216765e-17lf)));
  return log_or_limit(x, result.x + result.y);
}
real real_log1p(real x) {
  real sum = 1 + x, exponent, f = reduced_log(sum, exponent);
  real lost = choose(sum < POWER(FRACTION + 2), (x - (sum - 1)) / sum, real(0));
  real result = fma(exponent, LN2_HIGH, log1p_near_zero(f) + fma(exponent, LN2_LOW, lost));
  return choose(sum == 1, x, log_or_limit(sum, result));
}

real real_pow(real x, real y) {
  pair power = times(long_log(abs(x)), pair(limited(y, POWER(FRACTION + 16)), 0));
  i32 n;
  real near = reduced_exp(limited(power.x, EXP_LIMIT), choose(abs(power.x) < EXP_LIMIT, power.y, real(0)), n);
  real size = choose(is_ordinary(x), scaled(1 + near, n), choose((x == 0) == (y < 0), INFINITY, real(0)));
  bool whole = floor(y) == y, odd = all(bvec2(whole, floor(y * 0.5) != y * 0.5));
  bool is_integer = all(bvec4(whole, y > 0, floor(x) == x, size < POWER(FRACTION - 3)));
  size = choose(y == 1, abs(x), choose(is_integer, floor(size + 0.5), size));
  real result = choose(odd, with_sign(size, x), size);
  result = choose(any(bvec3(isnan(x), isnan(y), all(bvec3(x < 0, x > -INFINITY, !whole)))), NAN, result);
  return choose(any(bvec2(y == 0, x == 1)), real(1), result);
}

real real_cbrt(real x) {
  i32 exponent;
  real m = split(x, exponent);
  i32 third = (exponent + 1200) / 3 - 400;
  m *= POWER(exponent - 3 * third);
  real root = real(exp2(log2(f32(m)) * 0.33333334));
  UNROLL for (int i = 0; i <= 2 * DOUBLE; i++) {
    pair cube = times(exact_product(root, root), pair(root, 0));
    root -= ((cube.x - m) + cube.y) / (3 * root * root);
  }
  return choose(is_ordinary(x), with_sign(root * POWER(third), x), x);
}

// ---- Remainders

// A positive x is the result times 2^exponent.
u64 significand(real x, out i32 exponent) { return u64(bits_of(split(x, exponent)) - bits_of(real(0.5))); }

real real_fmod(real x, real y) {
  if (!(abs(x) < INFINITY && abs(y) > 0)) return NAN;
  if (abs(x) < abs(y)) return x;
  i32 above, below;
  u64 rest = significand(x, above), divisor = significand(y, below);
  i32 left = above - below;
  do {
    i32 step = min(left, 62 - FRACTION);
    rest = (rest << step) % divisor, left -= step;
  } while (left > 0);
  return with_sign(scaled(real(i64(rest)), below - FRACTION), x);
}
real real_mod(real x, real y) {
  real rest = real_fmod(x, y);
  return choose(choose(rest > 0, y < 0, all(bvec2(rest < 0, y > 0))), rest + y, rest);
}

// ---- Angles

// For a large x. Only 192 bits of 2 / pi matter: those before them make whole turns, and those after them nothing.
real reduced_far_angle(real x, out i32 quarters) {
  i32 exponent;
  u64 m = significand(x, exponent), high = 0, low = 0, carry = 0;
  i32 first = clamp(exponent - FRACTION + 30, 0, 1024);
  u32 previous = 0;
  for (int i = 5; i >= 0; i--) {
    i32 at = first / 32 + i;
    u32 digit = u32((u64(TWO_OVER_PI[at]) << 32 | TWO_OVER_PI[at + 1]) << (first % 32) >> 32);
    u64 near = (m & 0xfffffffful) * digit, sum = (near & 0xfffffffful) + (m >> 32) * previous + carry;
    carry = (sum >> 32) + (near >> 32), previous = digit;
    low = low >> 32 | high << 32, high = high >> 32 | sum << 32;
  }
  quarters = i32((high + (1ul << 61)) >> 62);
  real part = real(i64(high << 2 | low >> 62)) + real(low << 2) * POWER(-64);
  return part * POWER(-64) * real(PI / 2);
}
// |x| is the result, within pi / 4 of 0, and so many quarter turns.
real reduced_angle(real x, out i32 quarters) {
  x = abs(x);
  if (x > POWER(EITHER(13, 23))) return reduced_far_angle(x, quarters) + x * 0;
  // pi / 2, in parts whose products with `steps` are exact
  const real PARTS[] = EITHER(real[](1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.5633441e-12),
                              real[](1.5707963276654482lf, -8.705515692000731e-10lf, -3.503434396954818e-19lf,
                                     -1.1351118607522202e-28lf));
  real steps = roundEven(x * real(2 / PI));
  quarters = i32(steps);
  return x - steps * PARTS[0] - steps * PARTS[1] - steps * PARTS[2] - steps * PARTS[3];
}
real sin_near_zero(real angle) {
  real x = -angle * angle, sum = 0;
#if DOUBLE
  TERM(355687428096000l) TERM(1307674368000l) TERM(6227020800l) TERM(39916800)
#endif
  TERM(362880) TERM(5040) TERM(120) TERM(6)
  return fma(angle * x, sum, angle);
}
real cos_near_zero(real angle) {
  real x = -angle * angle, sum = 0;
#if DOUBLE
  TERM(20922789888000l) TERM(87178291200l) TERM(479001600)
#endif
  TERM(3628800) TERM(40320) TERM(720) TERM(24) TERM(2)
  return fma(x, sum, real(1));
}
real sin_after(real angle, i32 quarters) {
  real size = choose((quarters & 1) == 0, sin_near_zero(angle), cos_near_zero(angle));
  return choose((quarters & 2) == 0, size, -size);
}

#if FAST_MATH && !DOUBLE && !SOFTWARE
real real_sin(real x) { return sin(x); }
real real_cos(real x) { return cos(x); }
#else
real real_sin(real x) {
  i32 quarters;
  real angle = reduced_angle(x, quarters);
  return sin_after(angle, quarters) * with_sign(real(1), x);
}
real real_cos(real x) {
  i32 quarters;
  real angle = reduced_angle(x, quarters);
  return sin_after(angle, quarters + 1);
}
#endif
real real_tan(real x) {
  i32 quarters;
  real angle = reduced_angle(x, quarters);
  return divide(sin_after(angle, quarters), sin_after(angle, quarters + 1)) * with_sign(real(1), x);
}

// Of a number that is not negative. The addition theorem takes it to within tan(pi / 8) of 0.
real positive_atan(real ratio) {
  bool steep = ratio > real(2.414213562373095lf), shallow = ratio < real(0.41421356237309503lf);
  real near = divide(choose(steep, real(-1), choose(shallow, ratio, ratio - 1)),
                     choose(steep, ratio, choose(shallow, real(1), ratio + 1)));
  real eighths = choose(steep, real(2), choose(shallow, real(0), real(1))), x = -near * near, sum = 0;
#if DOUBLE
  TERMS_4(ODD, 8) TERMS_4(ODD, 6) TERMS_4(ODD, 4)
#endif
  TERMS_4(ODD, 2) TERMS_4(ODD, 0)
  real low = eighths * EITHER(-2.1855695e-08, 3.061616997868383e-17lf);
  return eighths * real(PI / 4) + (near + fma(near * x, sum, low));
}
real real_atan(real x) { return with_sign(positive_atan(abs(x)), x); }
real real_atan2(real y, real x) {
  real angle = positive_atan(choose(abs(x) == abs(y), real(x != 0), divide(abs(y), abs(x))));
  return with_sign(choose((bits_of(x) & SIGN) == 0, angle, real(PI) - angle), y);
}
real real_asin(real x) { return real_atan2(x, real_sqrt((1 - x) * (1 + x))); }
real real_acos(real x) { return real_atan2(real_sqrt((1 - x) * (1 + x)), x); }

// ---- The error function

real erf_near_zero(real given) {
  real x = -given * given, sum = 0;
#define ERF_TERM(k, factorial) sum = fma(sum, x, real(1.1283791670955126lf / (2 * k + 1) / (factorial)));
#if DOUBLE
  ERF_TERM(17, 355687428096000l) ERF_TERM(16, 20922789888000l) ERF_TERM(15, 1307674368000l) ERF_TERM(14, 87178291200l)
  ERF_TERM(13, 6227020800l) ERF_TERM(12, 479001600) ERF_TERM(11, 39916800) ERF_TERM(10, 3628800)
#endif
  ERF_TERM(9, 362880) ERF_TERM(8, 40320) ERF_TERM(7, 5040) ERF_TERM(6, 720) ERF_TERM(5, 120) ERF_TERM(4, 24)
  ERF_TERM(3, 6) ERF_TERM(2, 2) ERF_TERM(1, 1)
  return fma(given, fma(sum, x, real(0.12837916709551256lf)), given);
}
real real_erf(real x) {
  // Chebyshev's fit to erfc(x) * exp(x^2), from 1 to where erf rounds to 1, in powers of (x - 2.5) / (x + 2.5).
  const real FIT[] = EITHER(
      real[](-0.00311584981, -0.00398635031, 0.0399643866, -0.125030181, 0.251712217, -0.371736785, 0.210806368),
      real[](3.3657006736237105e-07lf, 1.2966926825389414e-07lf, -1.79706306540687e-06lf, -2.3140931150942177e-06lf,
             7.5513017799442535e-06lf, 1.8617072081910595e-05lf, -3.4182063549802165e-05lf, -0.00012887741536369735lf,
             0.00022838036598153182lf, 0.0008759154630794508lf, -0.002642365963784453lf, -0.003993701166223159lf,
             0.039922539075574935lf, -0.1250330523788247lf, 0.2517131932174494lf, -0.3717367339489734lf,
             0.2108063640611436lf));
  real size = abs(limited(x, real(EITHER(4, 6))));
  real t = EITHER((size - 2.5) / (size + 2.5), divide(size - 2.5, size + 2.5));
  real sum = FIT[0];
  UNROLL for (int i = 1; i < FIT.length(); i++) sum = fma(sum, t, FIT[i]);
  real falling = EITHER(exp2(size * size * real(-LOG2_E)), real_exp(-size * size));
  return choose(size >= 1, with_sign(fma(-falling, sum, real(1)), x), erf_near_zero(x));
}
