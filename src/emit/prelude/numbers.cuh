// Arithmetic with Lua's meaning, where C's differs.

template <class To, class From> INLINE To bitcast(From x) {
  union {
    From from;
    To to;
  } both = {x};
  return both.to;
}

// Both sides are computed first, so that nothing branches.
template <class T> INLINE T choose(bool first, T x, T y) { return first ? x : y; }

template <int BYTES> struct Word;
template <> struct Word<1> { typedef u8 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<8> { typedef u64 Type; };
template <class T> using Bits = typename Word<sizeof(T)>::Type;

// Overflow of a signed integer is undefined in C.
template <class T> INLINE T add(T x, T y) { return (Bits<T>)x + (Bits<T>)y; }
template <class T> INLINE T sub(T x, T y) { return (Bits<T>)x - (Bits<T>)y; }
template <class T> INLINE T mul(T x, T y) { return (Bits<T>)x * (Bits<T>)y; }
template <class T> INLINE T neg(T x) { return 0 - (Bits<T>)x; }
template <class T> INLINE T magnitude(T x) { return x > 0 ? x : neg(x); }
template <class T> INLINE bool is_minus_one(T x) { return (T)-1 < (T)1 && x == (T)-1; }

// Nothing branches, so that the elements of a tile can share the reciprocal of their divisor.
template <class T> INLINE T safe_divisor(T y) { return choose<T>((y == 0) | is_minus_one(y), 1, y); }
template <class T> INLINE T integer_fmod(T x, T y) { return (T)opaque((Bits<T>)x) % safe_divisor(y); }
template <class T> INLINE T mod(T x, T y) {
  T rest = integer_fmod(x, y);
  return rest != 0 && (rest > 0) != (y > 0) ? rest + y : rest;
}
template <class T> INLINE T floor_div(T x, T y) {
  T divisor = safe_divisor(y), quotient = x / divisor, rest = x - quotient * divisor;
  if ((T)-1 < (T)1) quotient -= (rest != 0) & ((rest > 0) != (y > 0));
  return choose(divisor == y, quotient, mul(x, y));
}
template <class T> INLINE T floored(T rest, T y) { return (rest > 0 ? y < 0 : rest < 0 && y > 0) ? rest + y : rest; }
INLINE f32 mod(f32 x, f32 y) { return floored(fmodf(x, y), y); }
INLINE f64 mod(f64 x, f64 y) { return floored(fmod(x, y), y); }
INLINE f32 floor_div(f32 x, f32 y) { return floorf(x / y); }
INLINE f64 floor_div(f64 x, f64 y) { return floor(x / y); }
// CUDA's pow may be two places off in the last, which would show where the power is a whole number, or x itself.
INLINE f64 power(f64 x, f64 y) {
  f64 near = pow(x, y);
  return y == 1 ? x : x == rint(x) && y == rint(y) && y > 0 && fabs(near) < 0x1p50 ? rint(near) : near;
}

template <class T> INLINE T shift(T x, T count, bool left) {
  if ((T)-1 < (T)1 && count < (T)1) count = neg(count), left = !left;
  return (Bits<T>)count >= 8 * sizeof(T) ? 0 : left ? (Bits<T>)x << count : (Bits<T>)x >> count;
}
template <class T> INLINE T shl(T x, T count) { return shift(x, count, true); }
template <class T> INLINE T shr(T x, T count) { return shift(x, count, false); }

template <class T> INLINE T minimum(T x, T y) { return x < y ? x : y; }
template <class T> INLINE T maximum(T x, T y) { return x > y ? x : y; }
INLINE f64 minimum(f64 x, f64 y) { return x != x || x < y || (x == y && bitcast<i64>(x) < 0) ? x : y; }
INLINE f64 maximum(f64 x, f64 y) { return x != x || x > y || (x == y && bitcast<i64>(y) < 0) ? x : y; }

template <class To, class From> INLINE To saturate(From x) {
  constexpr int BITS = 8 * sizeof(To) - ((To)-1 < (To)1);
  constexpr To GREATEST = (To)(~0ull >> (64 - BITS)), LEAST = (To)~GREATEST;
  return x != x ? (To)0 : x >= (From)GREATEST ? GREATEST : x <= (From)LEAST ? LEAST : (To)x;
}

// An integer of 8 or 16 bits, placed in the fraction of 2^23: the instruction that converts one is four times slower.
template <class T> INLINE f32 small_to_f32(T x) {
  constexpr u32 SIGN = (T)-1 < (T)1 ? 1u << (8 * sizeof(T) - 1) : 0;
  return bitcast<f32>((Bits<T>)x ^ (0x4b000000 | SIGN)) - (8388608.0f + SIGN);
}

// These keep a sticky last bit, so that rounding the result again equals rounding x once.
INLINE f32 round_to_odd(f64 x) {
  f32 nearest = (f32)x;
  if (nearest == x || x != x) return nearest;
  return bitcast<f32>((bitcast<u32>(nearest) - (fabs((f64)nearest) > fabs(x))) | 1);
}
INLINE f32 round_to_odd(u32 x) { return (f32)(x >> 24 ? (x & ~0xffu) | (x & 0xff ? 0x100 : 0) : x); }
INLINE f32 round_to_odd(i32 x) { return x < 0 ? -round_to_odd(0 - (u32)x) : round_to_odd((u32)x); }
INLINE f32 round_to_odd(u64 x) { return round_to_odd((f64)(x >> 53 ? (x & ~0x7ffull) | (x & 0x7ff ? 0x800 : 0) : x)); }
INLINE f32 round_to_odd(i64 x) { return x < 0 ? -round_to_odd(0 - (u64)x) : round_to_odd((u64)x); }

// Elements that share a register, the first lowest.
template <class T> INLINE u32 pack(T x) { return bitcast<Bits<T>>(x); }
template <class T> INLINE u32 pack(T x, T y) { return pack(x) | pack(y) << 16; }
template <class T> INLINE u32 pack(T x, T y, T z, T w) {
  return pack(x) | pack(y) << 8 | pack(z) << 16 | pack(w) << 24;
}

// The x of lane `lanes`, or with XOR of the lane that differs from this one in those bits.
template <bool XOR, class T> INLINE T shuffle(T x, i32 lanes) {
  u64 bits = bitcast<Bits<T>>(x), moved = 0;
  UNROLL for (int at = 0; at < 8 * (int)sizeof(T); at += 32) {
    moved |= (u64)(XOR ? shuffle_word_xor((u32)(bits >> at), lanes) : shuffle_word((u32)(bits >> at), lanes)) << at;
  }
  return bitcast<T>((Bits<T>)moved);
}

template <int COUNT, class T> INLINE void copy(T (&to)[COUNT], const T (&from)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) to[i] = from[i];
}
