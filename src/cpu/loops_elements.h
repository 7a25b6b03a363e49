// The elementwise loops, as a part of loops_body.h.

#define FORESEE(address) __builtin_prefetch((const char *)(address), 0, 2)

// Gives the next hint.
TARGET INLINE uintptr_t take_hints(uintptr_t hint, uintptr_t step, int count) {
  if (__builtin_expect(!hint, 1)) return 0;
  UNROLL for (int i = 0; i < count; i++, hint += step) FORESEE(hint);
  return hint;
}

// Its body has the strips' addresses as x, y, z and `to`.
#define DEFINE_STRIPS(name, To, slow, ...) \
  TARGET static void name(const Strips *out, const Strips *first, const Strips *second, const Strips *third, \
                          const Span *span) { \
    const size_t x_step = first->step, y_step = second->step, z_step = third->step, \
                 length = span->columns * sizeof(To); \
    uintptr_t hint = span->hint, hint_step = span->hint_step; \
    for (ptrdiff_t row = 0; row < span->rows; row++) \
      for (char *x = first->at + row * first->pitch, *y = second->at + row * second->pitch, \
                *z = third->at + row * third->pitch, *to = out->at + row * out->pitch, *end = to + length; \
           to < end; x += x_step, y += y_step, z += z_step, to += STRIP * sizeof(To)) { \
        hint = take_hints(hint, hint_step, (slow) ? SLOW_HINTS : 1); \
        __VA_ARGS__ \
      } \
  }

// A short body is unrolled, once the vectoriser has seen it.
#define EACH_ELEMENT_true INDEPENDENT for (int j = 0; j < STRIP; j++)
#define EACH_ELEMENT_false _Pragma("GCC unroll 8") EACH_ELEMENT_true
#define DEFINE_LOOP(op, From, To, expression, slow) \
  DEFINE_STRIPS(op##_##From##_##To, To, slow, EACH_ELEMENT_##slow APPLY_ELEMENT(From, To, expression, to, x, y, z, j);)
#define X(op, From, To, expression) DEFINE_LOOP(op, From, To, expression, false)
ELEMENTS(X)
#undef X
#define X(op, From, To, expression) DEFINE_LOOP(op, From, To, expression, true)
FUNCTIONS(X)
LIBRARY_FUNCTIONS(X)
#undef X

#define X(op, expression, holds, otherwise) \
  TARGET INLINE void op##_strip(F32 *to, const F32 *x, const F32 *y) { \
    F32 result[STRIP]; \
    int failing = 0; \
    for (int j = 0; j < STRIP; j++) { \
      __attribute__((unused)) F32 a = x[j], b = y[j]; \
      result[j] = (expression); \
      failing |= !(holds); \
    } \
    for (int j = 0; failing && j < STRIP; j++) { \
      __attribute__((unused)) F32 a = x[j], b = y[j]; \
      if (!(holds)) result[j] = (otherwise); \
    } \
    memcpy(to, result, sizeof result); \
  } \
  DEFINE_STRIPS(op##_F32_F32, F32, true, op##_strip((F32 *)to, (F32 *)x, (F32 *)y);)
PARTIAL_FUNCTIONS(X)
#undef X

// Whether no lane of a comparison's result is true.
#ifndef IS_NOWHERE
#define IS_NOWHERE(mask) (!memcmp((const char *)&(mask), (const char[sizeof(mask)]){0}, sizeof(mask)))
#endif

#define X(op, expression, shorter, measure, limit) \
  TARGET INLINE bool is_usual_for_##op(const F32 *x) { \
    enum { LANES = VECTOR_BYTES / sizeof(U32) }; \
    U32 worst[LANES]; \
    _Pragma("GCC unroll 1") for (int j = 0; j < LANES; j++) { \
      U32 most = 0; \
      UNROLL for (int i = 0; i < STRIP; i += LANES) { \
        F32 a = x[i + j]; \
        most = GREATER(most, measure); \
      } \
      worst[j] = most > (limit) ? UINT32_MAX : 0; \
    } \
    long long __attribute__((vector_size(VECTOR_BYTES))) unusual; \
    memcpy(&unusual, worst, sizeof unusual); \
    return IS_NOWHERE(unusual); \
  } \
  DEFINE_STRIPS(op##_F32_F32, F32, true, \
                if (is_usual_for_##op((F32 *)x)) EACH_ELEMENT_false APPLY_ELEMENT(F32, F32, shorter, to, x, y, z, j); \
                else EACH_ELEMENT_true APPLY_ELEMENT(F32, F32, expression, to, x, y, z, j);)
SHORTENED_FUNCTIONS(X)
#undef X

// The includer's own statements do a vector of the wider dtype at a time, from `a`, `b` and `c` to `result`. A
// selection's `c` is its condition.
#define X(op, From, To, slow, ...) \
  DEFINE_STRIPS( \
      own_##op##_##From##_##To, To, slow, \
      UNROLL for (size_t j = 0; j < STRIP; j += VECTOR_BYTES / GREATER(sizeof(From), sizeof(To))) { \
        __attribute__((unused)) void *a = (From *)x + j, *b = (From *)y + j, *c = z + j, *result = (To *)to + j; \
        __VA_ARGS__; \
      })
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
#define X(op, ...) {OP_##op, DTYPE_F32, DTYPE_F32, op##_F32_F32, true},
    PARTIAL_FUNCTIONS(X)
#undef X
#define X(op, From, To, slow, ...) {OP_##op, DTYPE_##From, DTYPE_##To, own_##op##_##From##_##To, slow},
        OWN_ELEMENTS(X)
#undef X
#define X(op, ...) {OP_##op, DTYPE_F32, DTYPE_F32, op##_F32_F32, true},
            SHORTENED_FUNCTIONS(X)
#undef X
#define X(op, From, To, expression) {OP_##op, DTYPE_##From, DTYPE_##To, op##_##From##_##To, true},
                FUNCTIONS(X) LIBRARY_FUNCTIONS(X)
#undef X
#define X(op, From, To, expression) {(Op)OP_##op, DTYPE_##From, DTYPE_##To, op##_##From##_##To, false},
                    ELEMENTS(X){0},
#undef X
};

// X(first, second, swapped, expression)
#define PAIRS_AFTER(X, first, t) \
  X(first, ADD, 0, t + c) X(first, MUL, 0, t *c) X(first, SUB, 0, t - c) X(first, SUB, 1, c - t)
#define PAIRS(X) PAIRS_AFTER(X, ADD, (a + b)) PAIRS_AFTER(X, SUB, (a - b)) PAIRS_AFTER(X, MUL, (a * b))
#define X(first, second, swapped, expression) DEFINE_LOOP(first##_##second##_##swapped, F32, F32, expression, false)
PAIRS(X)
#undef X

#define X(first, second, swapped, expression) \
  {OP_##first, OP_##second, swapped, first##_##second##_##swapped##_F32_F32},
static const PairEntry pairs[] = {PAIRS(X){0}};
#undef X
