// Element types, and one element of any of them.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum DTypeKind { KIND_BOOL, KIND_SIGNED, KIND_UNSIGNED, KIND_FLOAT, KIND_COMPLEX } DTypeKind;

// X(enumerator, name, bytes, kind)
#define DTYPES(X) \
  X(BOOL, "bool", 1, KIND_BOOL) \
  X(I8, "i8", 1, KIND_SIGNED) \
  X(I16, "i16", 2, KIND_SIGNED) \
  X(I32, "i32", 4, KIND_SIGNED) \
  X(I64, "i64", 8, KIND_SIGNED) \
  X(U8, "u8", 1, KIND_UNSIGNED) \
  X(U16, "u16", 2, KIND_UNSIGNED) \
  X(U32, "u32", 4, KIND_UNSIGNED) \
  X(U64, "u64", 8, KIND_UNSIGNED) \
  X(F16, "f16", 2, KIND_FLOAT) \
  X(BF16, "bf16", 2, KIND_FLOAT) \
  X(F32, "f32", 4, KIND_FLOAT) \
  X(F64, "f64", 8, KIND_FLOAT) \
  X(F8E4M3, "f8e4m3", 1, KIND_FLOAT) \
  X(F8E5M2, "f8e5m2", 1, KIND_FLOAT) \
  X(C64, "c64", 8, KIND_COMPLEX) \
  X(C128, "c128", 16, KIND_COMPLEX)

#define X(enumerator, ...) DTYPE_##enumerator,
typedef enum DType { DTYPES(X) DTYPE_COUNT } DType;
#undef X

typedef struct DTypeInfo {
  const char *name;
  int bytes;
  DTypeKind kind;
} DTypeInfo;
extern const DTypeInfo dtype_info[DTYPE_COUNT];

static inline const char *dtype_name(DType dtype) { return dtype_info[dtype].name; }
static inline int dtype_bytes(DType dtype) { return dtype_info[dtype].bytes; }
static inline bool dtype_is_float(DType dtype) { return dtype_info[dtype].kind == KIND_FLOAT; }
static inline bool dtype_is_signed(DType dtype) { return dtype_info[dtype].kind == KIND_SIGNED; }
static inline bool dtype_is_unsigned(DType dtype) { return dtype_info[dtype].kind == KIND_UNSIGNED; }
static inline bool dtype_is_integer(DType dtype) { return dtype_is_signed(dtype) || dtype_is_unsigned(dtype); }
// Only arrays are complex. No node of the IR is, and no Scalar: see front/complex.h.
static inline bool dtype_is_complex(DType dtype) { return dtype_info[dtype].kind == KIND_COMPLEX; }
// A real dtype is its own.
static inline DType dtype_of_parts(DType dtype) {
  return dtype == DTYPE_C64 ? DTYPE_F32 : dtype == DTYPE_C128 ? DTYPE_F64 : dtype;
}
// Narrow dtypes are for storage: the IR moves, selects, converts and multiplies matrices of them, and nothing else.
static inline bool dtype_is_narrow(DType dtype) { return dtype != DTYPE_BOOL && dtype_bytes(dtype) < 4; }

bool dtype_parse(const char *name, DType *dtype);
// The dtype in which two meet. False for a signed integer with u64.
bool dtype_common(DType a, DType b, DType *common);

// `i` for bool (0 or 1) and integers (extended as their sign says); `f` for floats, already rounded to the dtype.
typedef union Scalar {
  int64_t i;
  double f;
} Scalar;

// As astype: integers wrap; floats round once, to even; float to integer truncates and saturates, with 0 for NaN;
// anything but zero is true. The two f8 dtypes saturate, but f8e5m2 keeps infinities.
Scalar scalar_convert(Scalar value, DType from, DType to);
// An element in memory, at any alignment.
Scalar scalar_read(DType dtype, const void *element);
void scalar_write(DType dtype, Scalar value, void *element);
