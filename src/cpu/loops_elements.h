// The elementwise loops, as a part of loops_body.h.

// Its body has the strips' addresses as x, y, z and `to`.
#define EACH_STRIP(To) \
  const Strips first = operands[0], second = operands[1], third = operands[2]; \
  for (ptrdiff_t row = 0; row < rows; row++) \
    for (char *x = (char *)first.at + row * first.pitch, *y = (char *)second.at + row * second.pitch, \
              *z = (char *)third.at + row * third.pitch, *to = out.first + row * out.pitch, \
              *end = to + columns * sizeof(To); \
         to < end; x += first.step, y += second.step, z += third.step, to += STRIP * sizeof(To))

#define PREFETCH_SPARES(T) \
  UNROLL for (size_t line = 0; line < STRIP * sizeof(T); line += CACHE_LINE) { \
    __builtin_prefetch(y + line, 0, 2); \
    __builtin_prefetch(z + line, 0, 2); \
  }

#define DEFINE_LOOP(op, From, To, expression, start, b_at, c_at) \
  TARGET static void op##_##From##_##To(Rows out, const Strips *operands, int rows, int columns) { \
    EACH_STRIP(To) { \
      start INDEPENDENT for (int j = 0; j < STRIP; j++) APPLY_ELEMENT(From, To, expression, to, x, b_at, c_at, j); \
    } \
  }
#define X(op, From, To, expression) DEFINE_LOOP(op, From, To, expression, , y, z)
ELEMENTS(X)
LIBRARY_FUNCTIONS(X)
#undef X
// Here y and z are only hints, which may lie outside any array, so nothing may read through them.
#define X(op, From, To, expression) DEFINE_LOOP(op, From, To, expression, PREFETCH_SPARES(From), x, x)
FUNCTIONS(X)
#undef X

#define X(op, expression, holds, otherwise) \
  TARGET static void op##_F32_F32(Rows out, const Strips *operands, int rows, int columns) { \
    EACH_STRIP(F32) { \
      F32 result[STRIP]; \
      int failing = 0; \
      for (int j = 0; j < STRIP; j++) { \
        __attribute__((unused)) F32 a = ((F32 *)x)[j], b = ((F32 *)y)[j]; \
        result[j] = (expression); \
        failing |= !(holds); \
      } \
      for (int j = 0; failing && j < STRIP; j++) { \
        __attribute__((unused)) F32 a = ((F32 *)x)[j], b = ((F32 *)y)[j]; \
        if (!(holds)) result[j] = (otherwise); \
      } \
      memcpy(to, result, sizeof result); \
    } \
  }
PARTIAL_FUNCTIONS(X)
#undef X

// The includer's own statements do a vector of the wider dtype at a time, from `a`, `b` and `c` to `result`. A
// selection's `c` is its condition.
#define X(op, From, To, slow, ...) \
  TARGET static void own_##op##_##From##_##To(Rows out, const Strips *operands, int rows, int columns) { \
    EACH_STRIP(To) { \
      if (slow) PREFETCH_SPARES(From) \
      UNROLL for (size_t j = 0; j < STRIP; j += VECTOR_BYTES / GREATER(sizeof(From), sizeof(To))) { \
        __attribute__((unused)) void *a = (From *)x + j, *b = (From *)y + j, *c = z + j, *result = (To *)to + j; \
        __VA_ARGS__; \
      } \
    } \
  }
OWN_ELEMENTS(X)
#undef X

TARGET static void offsets(I64 *out, const I64 *indices, int count, I64 extent, I64 stride) {
  for (; count > 0; count -= STRIP, out += STRIP, indices += STRIP) {
    INDEPENDENT for (int j = 0; j < STRIP; j++) {
      U64 index = (U64)indices[j];
      out[j] = index < (U64)extent ? (I64)(index * (U64)stride) : OUTSIDE;
    }
  }
}

static const ElementEntry elements[] = {
#define X(op, ...) {OP_##op, DTYPE_F32, DTYPE_F32, op##_F32_F32, false},
    PARTIAL_FUNCTIONS(X)
#undef X
#define X(op, From, To, slow, ...) {OP_##op, DTYPE_##From, DTYPE_##To, own_##op##_##From##_##To, slow},
        OWN_ELEMENTS(X)
#undef X
#define X(op, From, To, expression) {OP_##op, DTYPE_##From, DTYPE_##To, op##_##From##_##To, true},
            FUNCTIONS(X)
#undef X
#define X(op, From, To, expression) {OP_##op, DTYPE_##From, DTYPE_##To, op##_##From##_##To, false},
                ELEMENTS(X) LIBRARY_FUNCTIONS(X){0},
#undef X
};
