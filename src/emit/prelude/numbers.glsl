// Integers with Lua's meaning, and the floats that are only for storage.

// A device's remainder is undefined for negative numbers, so signed division goes by magnitudes.
#define INTEGERS(I, U, BITS) \
  U opaque(U x) { return x ^ U(unknown_zero()); } \
  I opaque(I x) { return I(opaque(U(x))); } \
  \
  U integer_floor_div(U x, U y) { return choose(y == 0, U(0), x / max(y, U(1))); } \
  U integer_mod(U x, U y) { return x % max(y, U(1)); } \
  U integer_fmod(U x, U y) { return integer_mod(x, y); } \
  U magnitude(I x) { return opaque(choose(x < 0, -U(x), U(x))); } \
  I integer_fmod(I x, I y) { \
    I rest = I(integer_mod(magnitude(x), magnitude(y))); \
    return choose(x < 0, -rest, rest); \
  } \
  I integer_mod(I x, I y) { \
    I rest = integer_fmod(x, y); \
    return choose(all(bvec2(rest != 0, (x ^ y) < 0)), rest + y, rest); \
  } \
  I integer_floor_div(I x, I y) { \
    U up = choose((x ^ y) < 0, magnitude(y) - 1, U(0)); \
    I quotient = I(integer_floor_div(magnitude(x) + up, magnitude(y))); \
    return choose((x ^ y) < 0, -quotient, quotient); \
  } \
  U shl(U x, U count) { return choose(count < BITS, x << (u32(count) % BITS), U(0)); } \
  U shr(U x, U count) { return choose(count < BITS, x >> (u32(count) % BITS), U(0)); } \
  I shl(I x, I count) { return I(choose(count < 0, shr(U(x), -U(count)), shl(U(x), U(count)))); } \
  I shr(I x, I count) { return I(choose(count < 0, shl(U(x), -U(count)), shr(U(x), U(count)))); }
INTEGERS(i32, u32, 32)
INTEGERS(i64, u64, 64)

// The index that a padding mode reads in place of one outside 0 .. extent - 1.
i64 wrap(i64 index, i64 extent, bool mirror) {
  if (u64(index) < u64(extent)) return index;
  i64 turn = opaque(integer_mod(index, mirror ? 2 * extent : extent));
  return turn < extent ? turn : 2 * extent - 1 - turn;
}

u32 bits_of(f32 x) { return floatBitsToUint(x); }
f32 from_bits(u32 bits) { return uintBitsToFloat(bits); }
#if HAS_F64
u64 bits_of(f64 x) { return doubleBitsToUint64(x); }
f64 from_bits(u64 bits) { return uint64BitsToDouble(bits); }
#else
u64 bits_of(f64 x) { return x; }
f64 from_bits(u64 bits) { return bits; }
#endif

// Comparisons that tell subnormals from 0 on any device.
i32 rank_of(f32 x) { return choose(i32(bits_of(x)) < 0, i32(0x80000000u - bits_of(x)), i32(bits_of(x))); }
bool exact_lt(f32 x, f32 y) { return all(bvec3(!isnan(x), !isnan(y), rank_of(x) < rank_of(y))); }
bool exact_le(f32 x, f32 y) { return all(bvec3(!isnan(x), !isnan(y), rank_of(x) <= rank_of(y))); }
bool exact_eq(f32 x, f32 y) { return all(bvec2(!isnan(x), rank_of(x) == rank_of(y))); }
bool exact_ne(f32 x, f32 y) { return !exact_eq(x, y); }

// The bits of the f32 that is x with its fraction cut off, and in `rest` what was cut, from the top bit down.
u32 cut_to_f32(f64 x, out u64 rest) {
  u64 bits = bits_of(x), fraction = bits & 0xffffffffffffful;
  i32 exponent = i32(bits >> 52) % 2048 - 896, cut = 29 + clamp(1 - exponent, 0, 34);
  u32 sign = u32(bits >> 63) << 31;
  rest = 0;
  if (exponent > 254) return sign | (bits << 1 > 0xffe0000000000000ul ? 0x7fc00000u : 0x7f800000u);
  if (exponent > -896) fraction |= 1ul << 52;
  rest = fraction << (64 - cut);
  return sign | ((u32(max(exponent - 1, 0)) << 23) + u32(fraction >> cut));
}

#if HAS_F64
f32 to_f32(f64 x) { return from_bits(bits_of(f32(x)) ^ unknown_zero()); }
f64 to_f64(f32 x) { return f64(x); }
#else
f32 to_f32(f64 x) {
  u64 rest;
  u32 bits = cut_to_f32(x, rest);
  return from_bits(bits + u32((rest | (bits & 1)) > 1ul << 63));
}
f64 to_f64(f32 x) {
  u32 size = bits_of(x) & 0x7fffffffu;
  i32 up = max(23 - findMSB(size), 0); // to where a subnormal's leading bit is implied
  u64 wide = (u64(size << up) << 29) + (u64(size >= 0x7f800000u ? 2 * 896 : 896 - up) << 52);
  return u64(bits_of(x) >> 31) << 63 | (size == 0 ? 0ul : wide);
}
#endif

// These keep a sticky last bit, so that rounding the result again equals rounding x once.
f32 round_to_odd(f64 x) {
  u64 rest;
  u32 bits = cut_to_f32(x, rest);
  // What overflows only here must still saturate where infinity does not.
  if (bits << 1 == 0xff000000u && bits_of(x) << 1 != 0xffe0000000000000ul) bits--;
  return from_bits(bits | u32(rest != 0));
}
i32 top_bit(u64 x) { return x >> 32 != 0 ? 32 + findMSB(u32(x >> 32)) : findMSB(u32(x)); }
f32 integer_to_odd(u64 x) {
  i32 cut = max(top_bit(x) - 23, 0);
  return f32(u32(x >> cut) | u32(x >> cut << cut != x)) * from_bits(u32(127 + cut) << 23);
}
f32 integer_to_odd(i64 x) { return choose(x < 0, -1.0, 1.0) * integer_to_odd(magnitude(x)); }

f32 widen_f16(f16 x) { return f32(unpackFloat2x16(x).x); }
f32 widen_bf16(bf16 x) { return from_bits(x << 16); }
f32 widen_f8e5m2(f8e5m2 x) { return widen_f16(x << 8); }
f32 widen_f8e4m3(f8e4m3 x) {
  u32 size = x & 0x7fu;
  return 256 * widen_f16(choose(size == 0x7f, 0x7fffu, (x & 0x80u) << 8 | size << 7));
}

// Rounding is to even. A pair has the first in its low half. A driver would skip a rounding that it saw widened again.
u32 narrow_pair_f16(f32 x, f32 y) { return packFloat2x16(f16vec2(x, y)) ^ unknown_zero(); }
f16 narrow_f16(f32 x) { return narrow_pair_f16(x, 0); }
// Not by VK_KHR_shader_bfloat16, with which NVIDIA's driver rounds towards zero.
bf16 narrow_bf16(f32 x) { return choose(isnan(x), 0x7fffu, (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16); }
u32 narrow_pair_bf16(f32 x, f32 y) { return narrow_bf16(x) | narrow_bf16(y) << 16; }

u32 narrow_to_byte(f32 x, i32 fraction, i32 bias, f32 greatest) {
  f32 size = min(abs(x), greatest);
  i32 exponent = max(i32(bits_of(size) >> 23) - 127, 1 - bias);
  i32 steps = i32(roundEven(size * from_bits(u32(127 + fraction - exponent) << 23)));
  return choose(isnan(x), 0x7fu, (bits_of(x) >> 24 & 0x80u) | u32(((exponent + bias - 1) << fraction) + steps));
}
f8e4m3 narrow_f8e4m3(f32 x) { return narrow_to_byte(x, 3, 7, 448); }
f8e5m2 narrow_f8e5m2(f32 x) { return narrow_to_byte(x, 2, 15, 57344); }

// Either the product or the sum is exact, so it is all one whether the device fuses them.
u32 fma_pair_f16(u32 x, u32 y, u32 z) {
  return packFloat2x16(fma(unpackFloat2x16(x), unpackFloat2x16(y), unpackFloat2x16(z)));
}
vec2 widen_pair(u32 x) { return vec2(from_bits(x << 16), from_bits(x & 0xffff0000u)); }
u32 fma_pair_bf16(u32 x, u32 y, u32 z) {
  vec2 sums = fma(widen_pair(x), widen_pair(y), widen_pair(z));
  return narrow_pair_bf16(sums.x, sums.y);
}
u32 spread_pair(u8 x, u8 y) { return x | y << 16; }
