#include "ir/dtype.h"

#include <math.h>
#include <string.h>

#define X(enumerator, name, bytes, kind) {name, bytes, kind},
const DTypeInfo dtype_info[DTYPE_COUNT] = {DTYPES(X)};
#undef X

bool dtype_parse(const char *name, DType *dtype) {
  for (DType each = 0; each < DTYPE_COUNT; each++)
    if (!strcmp(name, dtype_name(each))) {
      *dtype = each;
      return true;
    }
  return false;
}

bool dtype_common(DType a, DType b, DType *common) {
  DType wider = dtype_bytes(a) > dtype_bytes(b) ? a : b;
  if (a == b || b == DTYPE_BOOL) {
    *common = a;
  } else if (a == DTYPE_BOOL) {
    *common = b;
  } else if (dtype_is_float(a) != dtype_is_float(b)) {
    *common = dtype_is_float(a) ? a : b;
  } else if (dtype_info[a].kind == dtype_info[b].kind) {
    *common = dtype_bytes(a) == dtype_bytes(b) ? DTYPE_F32 : wider;
  } else {
    DType with_sign = dtype_is_signed(a) ? a : b;
    int bytes = dtype_bytes(dtype_is_signed(a) ? b : a);
    if (bytes == 8) return false;
    *common = dtype_bytes(with_sign) > bytes ? with_sign : bytes == 1 ? DTYPE_I16 : bytes == 2 ? DTYPE_I32 : DTYPE_I64;
  }
  return true;
}

// ---- Narrow floats. Codes are without the sign bit, and all ones is a NaN in each format.

typedef struct Format {
  int mantissa_bits, least_exponent;
  unsigned sign, greatest, infinity, overflow; // an infinity of 0 means that there is none
} Format;

static const Format formats[DTYPE_COUNT] = {
    [DTYPE_F16] = {10, -14, 0x8000, 0x7BFF, 0x7C00, 0x7C00},
    [DTYPE_BF16] = {7, -126, 0x8000, 0x7F7F, 0x7F80, 0x7F80},
    [DTYPE_F8E4M3] = {3, -6, 0x80, 0x7E, 0, 0x7E},
    [DTYPE_F8E5M2] = {2, -14, 0x80, 0x7B, 0x7C, 0x7B},
};

static unsigned encode(const Format *format, double value) {
  if (isnan(value)) return format->sign - 1;
  uint64_t bits = (uint64_t)(Scalar){.f = value}.i, one = (uint64_t)1 << 52;
  unsigned sign = bits >> 63 ? format->sign : 0;
  if (isinf(value) && format->infinity) return sign | format->infinity;
  int exponent = (int)(bits >> 52 & 0x7FF) - 1023 - format->least_exponent;
  int shift = 52 - format->mantissa_bits - (exponent < 0 ? exponent : 0);
  if (shift > 53) return sign;
  uint64_t mantissa = (bits & (one - 1)) | one;
  // A carry out of the mantissa runs into the exponent, as it should.
  uint64_t code = (mantissa + ((uint64_t)1 << (shift - 1)) - 1 + (mantissa >> shift & 1)) >> shift;
  if (exponent > 0) code += (uint64_t)exponent << format->mantissa_bits;
  return sign | (code > format->greatest ? format->overflow : (unsigned)code);
}

static double decode(const Format *format, unsigned bits) {
  unsigned code = bits & (format->sign - 1);
  double size = code == format->infinity ? INFINITY : NAN;
  if (code <= format->greatest) {
    unsigned exponent = code >> format->mantissa_bits;
    if (exponent) exponent--;
    int64_t power = (int)exponent + format->least_exponent - format->mantissa_bits;
    size = (code - (exponent << format->mantissa_bits)) * (Scalar){.i = (power + 1023) << 52}.f;
  }
  return bits & format->sign ? -size : size;
}

// ---- Conversions

static int64_t wrap(int64_t value, DType dtype) {
  int spare = 64 - 8 * dtype_bytes(dtype);
  uint64_t top = (uint64_t)value << spare;
  return dtype_is_signed(dtype) ? (int64_t)top >> spare : (int64_t)(top >> spare);
}

static int64_t saturate(double value, DType dtype) {
  uint64_t greatest = UINT64_MAX >> (64 - 8 * dtype_bytes(dtype) + dtype_is_signed(dtype));
  int64_t least = dtype_is_signed(dtype) ? (int64_t)~greatest : 0;
  if (isnan(value)) return 0;
  if (value >= (double)greatest) return (int64_t)greatest;
  if (value <= (double)least) return least;
  return value < 0 ? (int64_t)value : (int64_t)(uint64_t)value;
}

// For a narrower float the bits that a double would lose are kept as one sticky bit, so that only one rounding counts.
static double integer_as_double(int64_t value, DType from, DType to) {
  bool negative = value < 0 && from != DTYPE_U64;
  uint64_t size = negative ? -(uint64_t)value : (uint64_t)value;
  if (to != DTYPE_F64 && size >> 53 && size & 0x7FF) size = (size & ~(uint64_t)0x7FF) | 0x800;
  return negative ? -(double)size : (double)size;
}

Scalar scalar_convert(Scalar value, DType from, DType to) {
  if (from == to) return value;
  if (to == DTYPE_BOOL) return (Scalar){.i = dtype_is_float(from) ? value.f != 0 : value.i != 0};
  if (!dtype_is_float(to)) return (Scalar){.i = dtype_is_float(from) ? saturate(value.f, to) : wrap(value.i, to)};
  double real = dtype_is_float(from) ? value.f : integer_as_double(value.i, from, to);
  if (dtype_is_narrow(to)) return (Scalar){.f = decode(&formats[to], encode(&formats[to], real))};
  return (Scalar){.f = to == DTYPE_F32 ? (float)real : real};
}

typedef union Element {
  uint8_t u8;
  uint16_t u16;
  uint32_t u32;
  int64_t i64;
  float f32;
} Element;

Scalar scalar_read(DType dtype, const void *element) {
  Element held;
  int64_t bits;
  switch (dtype_bytes(dtype)) {
  case 1: bits = *(const uint8_t *)element; break;
  case 2: memcpy(&held, element, 2), bits = held.u16; break;
  case 4: memcpy(&held, element, 4), bits = held.u32; break;
  default: memcpy(&held, element, 8); return (Scalar){.i = held.i64};
  }
  if (dtype == DTYPE_F32) return (Scalar){.f = (Element){.u32 = (uint32_t)bits}.f32};
  if (dtype_is_float(dtype)) return (Scalar){.f = decode(&formats[dtype], (unsigned)bits)};
  return (Scalar){.i = dtype == DTYPE_BOOL ? bits != 0 : wrap(bits, dtype)};
}

void scalar_write(DType dtype, Scalar value, void *element) {
  int64_t bits = value.i;
  if (dtype == DTYPE_F32) bits = (Element){.f32 = (float)value.f}.u32;
  if (dtype_is_float(dtype) && dtype_is_narrow(dtype)) bits = encode(&formats[dtype], value.f);
  switch (dtype_bytes(dtype)) {
  case 1: *(uint8_t *)element = (uint8_t)bits; break;
  case 2: memcpy(element, &(uint16_t){(uint16_t)bits}, 2); break;
  case 4: memcpy(element, &(uint32_t){(uint32_t)bits}, 4); break;
  default: memcpy(element, &bits, 8);
  }
}
