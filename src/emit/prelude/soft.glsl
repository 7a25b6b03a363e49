// The arithmetic of f64 on its bits, for a device that has none. Lua's floats are f64, so kernels of f32 need it too.
// Each result is rounded as IEEE 754 says.

const u64 SOFT_SIGN = 1ul << 63, SOFT_INFINITY = 0x7fful << 52, SOFT_NAN = ~SOFT_SIGN, SOFT_ONE = 0x3fful << 52;

f64 soft_neg(f64 x) { return x ^ SOFT_SIGN; }
f64 soft_abs(f64 x) { return x & ~SOFT_SIGN; }
bool is_ordered(f64 x, f64 y) { return max(soft_abs(x), soft_abs(y)) <= SOFT_INFINITY; }
i64 soft_rank(f64 x) { return i64(x) < 0 ? -i64(soft_abs(x)) : i64(x); }
bool soft_lt(f64 x, f64 y) { return is_ordered(x, y) && soft_rank(x) < soft_rank(y); }
bool soft_le(f64 x, f64 y) { return is_ordered(x, y) && soft_rank(x) <= soft_rank(y); }
bool soft_eq(f64 x, f64 y) { return is_ordered(x, y) && soft_rank(x) == soft_rank(y); }
bool soft_ne(f64 x, f64 y) { return !soft_eq(x, y); }
f64 soft_minimum(f64 x, f64 y) { return soft_lt(x, y) ? x : soft_lt(y, x) ? y : is_ordered(x, y) ? x | y : SOFT_NAN; }
f64 soft_maximum(f64 x, f64 y) { return soft_neg(soft_minimum(soft_neg(x), soft_neg(y))); }

// ---- Between a float and digits * 2^exponent

// The last bit of the result is set if any that were shifted out were.
u64 shift_stickily(u64 digits, i32 count) {
  return count > 63 ? u64(digits != 0) : digits >> count | u64(digits << 1 << (63 - count) != 0);
}

// Drops the last two bits, rounding to even.
u64 round_off(u64 digits) { return (digits + 1 + (digits >> 2 & 1)) >> 2; }

// With the sign of `signed_like`.
f64 soft_compose(u64 signed_like, u64 digits, i32 exponent) {
  u64 sign = signed_like & SOFT_SIGN;
  if (digits == 0) return sign;
  i32 field = max(exponent + top_bit(digits) + 1023, 1), cut = field - 1077 - exponent;
  if (field > 2046) return sign | SOFT_INFINITY;
  return sign | ((u64(field - 1) << 52) + round_off(cut > 0 ? shift_stickily(digits, cut) : digits << -cut));
}

// Of a finite x. Unless that is 0, the top digit is bit 52.
u64 soft_digits(f64 x, out i32 exponent) {
  i32 field = i32(soft_abs(x) >> 52);
  u64 digits = soft_abs(x) - (u64(max(field - 1, 0)) << 52);
  i32 up = 52 - top_bit(digits);
  exponent = max(field, 1) - 1075 - up;
  return digits << up;
}

f64 soft_of(u64 x) { return soft_compose(0ul, x, 0); }
f64 soft_of(i64 x) { return soft_compose(u64(x), magnitude(x), 0); }

u64 saturate_u64(f64 x) {
  i32 exponent;
  u64 digits = soft_digits(x, exponent);
  return !soft_le(SOFT_ONE, x) ? 0ul : exponent > 11 ? ~0ul : exponent < 0 ? digits >> -exponent : digits << exponent;
}
i64 saturate_i64(f64 x) {
  u64 size = saturate_u64(soft_abs(x));
  return i64(i64(x) < 0 ? -min(size, SOFT_SIGN) : min(size, ~SOFT_SIGN));
}
u32 saturate_u32(f64 x) { return u32(min(saturate_u64(x), 0xfffffffful)); }
i32 saturate_i32(f64 x) { return i32(clamp(saturate_i64(x), -0x80000000l, 0x7fffffffl)); }

// ---- Arithmetic

f64 soft_add(f64 x, f64 y) {
  f64 large = soft_abs(x) < soft_abs(y) ? y : x, small = x ^ y ^ large;
  if (soft_abs(large) >= SOFT_INFINITY) return small == soft_neg(large) ? SOFT_NAN : large;
  i32 high, low;
  u64 sum = soft_digits(large, high) << 9, term = soft_digits(small, low) << 9;
  term = shift_stickily(term, high - low);
  sum = i64(x ^ y) < 0 ? sum - term : sum + term;
  return soft_compose(sum == 0 ? x & y : large, sum, high - 9);
}
f64 soft_sub(f64 x, f64 y) { return soft_add(x, soft_neg(y)); }

f64 soft_mul(f64 x, f64 y) {
  u64 large = max(soft_abs(x), soft_abs(y)), small = min(soft_abs(x), soft_abs(y));
  if (large >= SOFT_INFINITY) return small == 0 ? SOFT_NAN : large | ((x ^ y) & SOFT_SIGN);
  i32 m, n;
  u64 a = soft_digits(x, m), b = soft_digits(y, n), a0 = u32(a), a1 = a >> 32, b0 = u32(b), b1 = b >> 32;
  u64 middle = a1 * b0 + a0 * b1 + (a0 * b0 >> 32);
  return soft_compose(x ^ y, (a1 * b1 << 20) + shift_stickily(middle, 12) | u64(u32(a0 * b0) != 0), m + n + 44);
}

f64 soft_div(f64 x, f64 y) {
  u64 sign = (x ^ y) & SOFT_SIGN, above = soft_abs(x), below = soft_abs(y);
  if (!is_ordered(x, y) || (above == below && (above == 0 || above == SOFT_INFINITY))) return SOFT_NAN;
  if (above == SOFT_INFINITY || below == 0) return sign | SOFT_INFINITY;
  if (below == SOFT_INFINITY) return sign;
  i32 m, n;
  u64 rest = soft_digits(x, m), divisor = soft_digits(y, n), quotient = 0;
  for (int bit = 0; bit < 57; bit++) {
    quotient = quotient << 1 | u64(rest >= divisor);
    rest = (rest >= divisor ? rest - divisor : rest) << 1;
  }
  return soft_compose(sign, quotient | u64(rest != 0), m - n - 56);
}

f64 soft_sqrt(f64 x) {
  if (soft_abs(x) == 0 || x >= SOFT_INFINITY) return soft_abs(x) == 0 || x == SOFT_INFINITY ? x : SOFT_NAN;
  i32 exponent;
  u64 rest = soft_digits(x, exponent), root = 0;
  rest <<= 3 + (exponent & 1);
  for (u64 bit = 1ul << 55; bit != 0; bit >>= 1) {
    if (rest >= 2 * root + bit) rest -= 2 * root + bit, root += bit;
    rest <<= 1;
  }
  return soft_compose(0ul, root | u64(rest != 0), (exponent >> 1) - 29);
}
f64 soft_rsqrt(f64 x) { return soft_div(SOFT_ONE, soft_sqrt(x)); }

// ---- Whole numbers

f64 soft_round(f64 x) {
  i32 exponent;
  u64 digits = soft_digits(x, exponent);
  return exponent >= 0 ? x : soft_compose(x, round_off(shift_stickily(digits << 2, -exponent)), 0);
}
f64 soft_floor(f64 x) {
  f64 nearest = soft_round(x);
  return soft_lt(x, nearest) ? soft_sub(nearest, SOFT_ONE) : nearest;
}
f64 soft_ceil(f64 x) { return soft_neg(soft_floor(soft_neg(x))); }
f64 soft_trunc(f64 x) { return soft_floor(soft_abs(x)) | (x & SOFT_SIGN); }
f64 soft_floor_div(f64 x, f64 y) { return soft_floor(soft_div(x, y)); }

// ---- The functions that the library needs, right to a few places in the last

const u64 SOFT_LN2_HIGH = 0x3fe62e42fee00000ul, SOFT_LN2_LOW = 0x3dea39ef35793c76ul; // the first has 32 digits

f64 soft_exp(f64 x) {
  if (!soft_lt(soft_abs(x), soft_of(800l))) return soft_lt(x, 0ul) ? 0ul : soft_add(x, SOFT_INFINITY);
  f64 n = soft_round(soft_div(x, SOFT_LN2_HIGH)), sum = 0;
  x = soft_sub(soft_sub(x, soft_mul(n, SOFT_LN2_HIGH)), soft_mul(n, SOFT_LN2_LOW));
  for (i64 k = 14; k > 0; k--) sum = soft_add(SOFT_ONE, soft_div(soft_mul(sum, x), soft_of(k)));
  i32 exponent;
  u64 digits = soft_digits(sum, exponent);
  return soft_compose(0ul, digits, exponent + saturate_i32(n));
}

// Of a number near 1, it is 2 atanh((x - 1) / (x + 1)).
f64 soft_log(f64 x) {
  if (soft_abs(x) == 0) return soft_neg(SOFT_INFINITY);
  if (x >= SOFT_INFINITY) return x == SOFT_INFINITY ? x : SOFT_NAN;
  i32 exponent;
  u64 digits = soft_digits(x, exponent);
  i32 point = digits < 0x16ul << 48 ? 52 : 53;
  f64 near = soft_compose(0ul, digits, -point), n = soft_of(i64(exponent + point)), sum = 0;
  f64 ratio = soft_div(soft_sub(near, SOFT_ONE), soft_add(near, SOFT_ONE)), square = soft_mul(ratio, ratio);
  for (i64 k = 25; k > 0; k -= 2) sum = soft_add(soft_mul(sum, square), soft_div(soft_of(2l), soft_of(k)));
  return soft_add(soft_mul(n, SOFT_LN2_HIGH), soft_add(soft_mul(n, SOFT_LN2_LOW), soft_mul(sum, ratio)));
}
f64 soft_log1p(f64 x) {
  f64 sum = soft_add(SOFT_ONE, x);
  return sum == SOFT_ONE || x == SOFT_INFINITY ? x : soft_mul(soft_log(sum), soft_div(x, soft_sub(sum, SOFT_ONE)));
}
