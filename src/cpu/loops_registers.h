// The loop that runs a formula, as a part of loops_body.h. For x86-64, where the includer gives X86(name), the
// intrinsic for whole vectors, and BLEND, LOAD_BYTES, LOAD_HALVES, STORE_BYTES and STORE_HALVES.
//
// Eight vectors of 32-bit lanes are held: enough that their arithmetic hides the jump from one action to the next.
// There a bool is a mask, and a float of 16 bits is an f32 that has yet to be rounded.

typedef F32 HeldF32 __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef I32 HeldI32 __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef U32 HeldU32 __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef long long HeldBits __attribute__((vector_size(VECTOR_BYTES))); // as intrinsics take integers
typedef U64 HeldPairs __attribute__((vector_size(VECTOR_BYTES)));
typedef HeldI32 HeldBOOL, HeldU8;
typedef HeldF32 HeldF16, HeldBF16;

enum { HELD = 8, HELD_LANES = VECTOR_BYTES / sizeof(U32), HELD_STRIPS = HELD * HELD_LANES / STRIP };

#define SIGN_BIT 0x80000000u

TARGET INLINE HeldU32 fetch(const char *from, DType dtype) {
  switch (dtype) {
  case DTYPE_BOOL: return (HeldU32)((HeldI32)X86(cvtepu8_epi32)(LOAD_BYTES(from)) > 0);
  case DTYPE_U8: return (HeldU32)X86(cvtepu8_epi32)(LOAD_BYTES(from));
  case DTYPE_F16: return (HeldU32)X86(cvtph_ps)(LOAD_HALVES(from));
  case DTYPE_BF16: return (HeldU32)X86(cvtepu16_epi32)(LOAD_HALVES(from)) << 16;
  default: return *(const HeldU32 *)from;
  }
}

// These four give the bits of their namesakes in elements.h.
TARGET INLINE HeldU32 min_held(HeldF32 a, HeldF32 b) { return (HeldU32)X86(min_ps)(a, b) | (HeldU32)X86(min_ps)(b, a); }

TARGET INLINE HeldU32 max_held(HeldF32 a, HeldF32 b) {
  HeldU32 x = (HeldU32)X86(max_ps)(a, b), y = (HeldU32)X86(max_ps)(b, a);
  return (x | y) ^ ((x ^ y) & SIGN_BIT);
}

TARGET INLINE HeldU32 narrow_held_to_BF16(HeldU32 bits) {
  HeldU32 is_nan = (HeldU32)((HeldF32)bits != (HeldF32)bits); // NOLINT(misc-redundant-expression)
  return BLEND(is_nan, (HeldU32){0} + 0x7fff, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

TARGET INLINE HeldU32 high_product_held(HeldU32 a, HeldU32 b) {
  HeldPairs even = (HeldPairs)X86(mul_epu32)((HeldBits)a, (HeldBits)b),
            odd = (HeldPairs)X86(mul_epu32)((HeldBits)((HeldPairs)a >> 32), (HeldBits)((HeldPairs)b >> 32));
  HeldU32 high;
  SHUFFLE(high, (HeldU32)(even >> 32), (HeldU32)odd, HeldU32, lane + lane % 2 * HELD_LANES);
  return high;
}

TARGET INLINE void put_strip(char *to, const HeldU32 *values, DType dtype) {
  enum { VECTORS = STRIP / HELD_LANES };
  HeldBits narrow[VECTORS];
  UNROLL for (int i = 0; i < VECTORS; i++) {
    narrow[i] = (HeldBits)(values[i] & (dtype == DTYPE_BOOL ? 1 : UINT8_MAX));
    if (dtype == DTYPE_BF16) narrow[i] = (HeldBits)narrow_held_to_BF16(values[i]);
    if (dtype == DTYPE_U32) ((HeldU32 *)to)[i] = values[i];
    if (dtype != DTYPE_F16) continue;
    __auto_type halves = X86(cvtps_ph)((HeldF32)values[i], _MM_FROUND_TO_NEAREST_INT);
    memcpy(to + i * sizeof halves, &halves, sizeof halves);
  }
  if (dtype == DTYPE_BF16) STORE_HALVES(to, narrow);
  if (dtype == DTYPE_BOOL || dtype == DTYPE_U8) STORE_BYTES(to, narrow);
}

TARGET INLINE bool are_all_true(char *const *strips) {
  __m256i least = _mm256_loadu_si256((const void *)strips[0]);
  UNROLL for (int k = 1; k < HELD_STRIPS; k++) least =
      _mm256_min_epu8(least, _mm256_loadu_si256((const void *)strips[k]));
  return !_mm256_movemask_epi8(_mm256_cmpeq_epi8(least, _mm256_setzero_si256()));
}

// X(copy, operation, dtype of the operands, dtype of the result, their count, which is held, expression)
#define HELD_UNARY(X, op, From, To, ...) X(0, op, From, To, 1, FIRST, __VA_ARGS__)
#define HELD_BINARY(X, op, From, To, ...) \
  X(0, op, From, To, 2, FIRST, __VA_ARGS__) X(0, op, From, To, 2, SECOND, __VA_ARGS__)
#define HELD_TERNARY(X, op, T, ...) \
  X(0, op, T, T, 3, FIRST, __VA_ARGS__) X(0, op, T, T, 3, SECOND, __VA_ARGS__) X(0, op, T, T, 3, THIRD, __VA_ARGS__)
#define HELD_COMMON(X, T) \
  HELD_BINARY(X, ADD, T, T, a + b) \
  HELD_BINARY(X, SUB, T, T, a - b) \
  HELD_BINARY(X, MUL, T, T, (a * b)) \
  HELD_BINARY(X, EQ, T, BOOL, a == b) \
  HELD_BINARY(X, NE, T, BOOL, a != b) \
  HELD_UNARY(X, NEG, T, T, -a)
#define HELD_BITWISE(X, T) \
  HELD_BINARY(X, AND, T, T, (a & b)) \
  HELD_BINARY(X, OR, T, T, a | b) \
  HELD_BINARY(X, XOR, T, T, a ^ b) \
  HELD_UNARY(X, NOT, T, T, ~a)
#define SHIFTED(direction, a, count) X86(direction##v_epi32)((HeldBits)(a), (HeldBits)(count))
// A processor foresees where a jump goes from the last few, so in a long formula the commonest take turns with copies.
#define COPIED_ACTIONS(X, copy) \
  X(copy, CONVERT, U32, U32, 1, NONE, a) \
  X(copy, ADD, F32, F32, 2, FIRST, a + b) \
  X(copy, SUB, F32, F32, 2, FIRST, a - b) \
  X(copy, MUL, F32, F32, 2, FIRST, (a * b)) \
  X(copy, XOR, U32, U32, 2, FIRST, a ^ b)
#define ACTIONS(X) \
  COPIED_ACTIONS(X, 1) \
  COPIED_ACTIONS(X, 2) \
  COPIED_ACTIONS(X, 3) \
  X(0, CONVERT, U32, U32, 1, NONE, a) \
  X(0, CONVERT, BOOL, BOOL, 1, NONE, a) \
  X(0, CONVERT, U8, I32, 1, NONE, a) \
  X(0, CONVERT, F16, F32, 1, NONE, a) \
  X(0, CONVERT, BF16, F32, 1, NONE, a) \
  HELD_COMMON(X, F32) \
  HELD_COMMON(X, U32) \
  HELD_BITWISE(X, U32) \
  HELD_BITWISE(X, BOOL) \
  X(0, MUL, F32, F32, 2, ALL, (a * b)) \
  X(0, NE, F32, BOOL, 2, ALL, a != b) \
  HELD_BINARY(X, DIV, F32, F32, a / b) \
  HELD_BINARY(X, MIN, F32, F32, min_held(a, b)) \
  HELD_BINARY(X, MAX, F32, F32, max_held(a, b)) \
  HELD_BINARY(X, LT, F32, BOOL, a < b) \
  HELD_BINARY(X, LE, F32, BOOL, a <= b) \
  HELD_BINARY(X, LT, I32, BOOL, a < b) \
  HELD_BINARY(X, LE, I32, BOOL, a <= b) \
  HELD_BINARY(X, MIN, I32, I32, X86(min_epi32)((HeldBits)a, (HeldBits)b)) \
  HELD_BINARY(X, MAX, I32, I32, X86(max_epi32)((HeldBits)a, (HeldBits)b)) \
  HELD_BINARY(X, HIGH_PRODUCT, U32, U32, high_product_held(a, b)) \
  X(0, SHL, U32, U32, 2, FIRST, SHIFTED(sll, a, b)) \
  X(0, SHR, U32, U32, 2, FIRST, SHIFTED(srl, a, b)) \
  X(0, SHL, I32, I32, 2, FIRST, SHIFTED(sll, a, b) | SHIFTED(srl, a, -(HeldU32)b)) \
  X(0, SHR, I32, I32, 2, FIRST, SHIFTED(srl, a, b) | SHIFTED(sll, a, -(HeldU32)b)) \
  HELD_TERNARY(X, FMA, F32, MULTIPLY_ADD_F32(a, b, c)) \
  HELD_TERNARY(X, SELECT, U32, BLEND(c, a, b)) \
  X(0, ADD_TO_PRODUCT, F32, F32, 3, THIRD, a *b + c) \
  X(0, TAKE_FROM_PRODUCT, F32, F32, 3, THIRD, a *b - c) \
  X(0, TAKE_PRODUCT, F32, F32, 3, THIRD, c - a * b) \
  HELD_UNARY(X, ABS, F32, F32, (HeldU32)a & ~SIGN_BIT) \
  HELD_UNARY(X, SQRT, F32, F32, X86(sqrt_ps)(a)) \
  HELD_UNARY(X, RSQRT, F32, F32, 1 / X86(sqrt_ps)(a)) \
  HELD_UNARY(X, CONVERT, BOOL, I32, a & 1) \
  HELD_UNARY(X, CONVERT, I32, F32, __builtin_convertvector(a, HeldF32)) \
  HELD_UNARY(X, CONVERT, U32, F32, __builtin_convertvector(a, HeldF32)) \
  HELD_UNARY(X, CONVERT, F32, U8, X86(cvttps_epi32)(X86(min_ps)(X86(max_ps)(a, (HeldF32){0}), (HeldF32){0} + 255))) \
  HELD_UNARY(X, CONVERT, U32, U8, a) \
  HELD_UNARY(X, CONVERT, F32, F16, a) \
  HELD_UNARY(X, CONVERT, F32, BF16, a)
#define PUTS(X) X(0, U32) X(1, U32) X(2, U32) X(3, U32) X(0, BOOL) X(0, U8) X(0, F16) X(0, BF16)

static const ActionEntry actions[] = {
#define X(copy, op, From, To, count, held, ...) {(Op)OP_##op, DTYPE_##From, DTYPE_##To, count, HOLDS_##held},
    ACTIONS(X)
#undef X
#define X(copy, T) {OP_STORE, DTYPE_##T, DTYPE_##T, 1, HOLDS_NONE},
        PUTS(X){0}
#undef X
};

// An action for one row.
typedef struct Cursor {
  const void *label;
  char *row;
  size_t moves; // the bits of a column that its address depends on
  ptrdiff_t pitch;
} Cursor;

TARGET INLINE void find_strips(char **strips, const Cursor *cursor, const size_t *columns, size_t bytes) {
  UNROLL for (int k = 0; k < HELD_STRIPS; k++) strips[k] = cursor->row + (columns[k] & cursor->moves) * bytes;
}

#define IS_HELD(held, operand) (HOLDS_##held == (operand) || HOLDS_##held == HOLDS_ALL)
#define IS_CONDITION(op, operand) ((Op)OP_##op == OP_SELECT && (operand) == 2)

TARGET static void run_formula(const Formula *formula, const Strips *ports, const Span *span) {
  static const void *const labels[] = {
#define X(copy, op, From, To, count, held, ...) &&op##_##From##_##To##_##held##_##copy,
      ACTIONS(X)
#undef X
#define X(copy, T) &&STORE_##T##_##copy,
          PUTS(X)
#undef X
  };
  HeldBits locals[MOST_LOCALS][HELD];
  Cursor cursors[MOST_ACTIONS + 1], *end = cursors + formula->count;
  for (int i = 0; i < formula->count; i++) {
    const Action *action = &formula->actions[i];
    const Strips *port = &ports[action->port];
    cursors[i] = action->local
                     ? (Cursor){labels[action->entry], (char *)locals[action->local - 1], HELD * HELD_LANES - 1, 0}
                     : (Cursor){labels[action->entry], port->at, port->step ? SIZE_MAX : 0, port->pitch};
  }
  end->label = &&next;
  const Cursor *at;
  HeldU32 held[HELD] = {0};
  const size_t last = (size_t)(span->columns - 1) / STRIP * STRIP, hint_step = span->hint_step;
  size_t columns[HELD_STRIPS], column = 0;
  uintptr_t hint = span->hint;
  int rows = span->rows;
next:
  if (column > last) {
    if (!--rows) return;
    for (Cursor *cursor = cursors; cursor < end; cursor++) cursor->row += cursor->pitch;
    column = 0;
  }
  // Past the end of a row its last strip is taken again, at the same time and so with the same result.
  UNROLL for (int k = 0; k < HELD_STRIPS; k++, column += STRIP) columns[k] = LESSER(column, last);
  for (int i = 0; hint && i < formula->hints; i++) hint = take_hints(hint, hint_step, HELD_STRIPS);
  goto *(at = cursors)->label;

  // Most selections hide padding, of which most strips have none.
#define X(copy, op, From, To, count, holds, ...) \
  op##_##From##_##To##_##holds##_##copy : { \
    char *strips[3][HELD_STRIPS]; \
    int read = 0; \
    UNROLL for (int j = 0; j < (count); j++) if (!IS_HELD(holds, j)) \
        find_strips(strips[j], at + read++, columns, IS_CONDITION(op, j) ? sizeof(BOOL) : sizeof(From)); \
    at += GREATER(read, 1); \
    if (IS_CONDITION(op, 2) && HOLDS_##holds == HOLDS_FIRST && are_all_true(strips[2])) goto * at->label; \
    UNROLL for (int i = 0; i < HELD; i++) { \
      HeldU32 in[3] = {held[i], held[i], held[i]}; \
      UNROLL for (int j = 0; j < (count); j++) if (!IS_HELD(holds, j)) in[j] = \
          fetch(strips[j][i * HELD_LANES / STRIP] + \
                    i * HELD_LANES % STRIP * (IS_CONDITION(op, j) ? sizeof(BOOL) : sizeof(From)), \
                IS_CONDITION(op, j) ? DTYPE_BOOL : DTYPE_##From); \
      __attribute__((unused)) Held##From a = (Held##From)in[0], b = (Held##From)in[1], c = (Held##From)in[2]; \
      held[i] = (HeldU32)(__VA_ARGS__); \
    } \
    goto * at->label; \
  }
  ACTIONS(X)
#undef X
#define X(copy, T) \
  STORE_##T##_##copy : { \
    char *strips[HELD_STRIPS]; \
    find_strips(strips, at++, columns, sizeof(T)); \
    UNROLL for (int k = 0; k < HELD_STRIPS; k++) put_strip(strips[k], held + k * (HELD / HELD_STRIPS), DTYPE_##T); \
    goto * at->label; \
  }
  PUTS(X)
#undef X
}
