// Names for what differs between f32 and f64, so that the file after this one serves either.

#undef real
#undef pair
#undef word
#undef EITHER
#if DOUBLE
#define real f64
#define pair dvec2
#define word u64
#define EITHER(single, twice) twice
#else
#define real f32
#define pair vec2
#define word u32
#define EITHER(single, twice) single
#endif
#define FRACTION EITHER(23, 52)
#define BIAS EITHER(127, 1023)
#define SIGN (word(1) << EITHER(31, 63))
#define INFINITY from_bits(word(2 * BIAS + 1) << FRACTION)
#define NAN from_bits(~SIGN)
// For the n of a normal number.
#define POWER(n) from_bits(word(BIAS + (n)) << FRACTION)
