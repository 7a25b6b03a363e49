// The loops of `mma`, as a part of loops_body.h.

// ---- By rows

// A patch of the result stays in registers while all of k goes by. One or two rows take wider patches, since each sum
// has to wait for its last addition.
enum { PATCH_VECTORS = VECTOR_REGISTERS / 8, THIN_VECTORS = 8 };

#define MULTIPLY_ADD_INTEGERS(a, b, c) ((a) * (b) + (c))
#define ROW(T, matrix, i) ((T *)((matrix).first + (i) * (matrix).pitch))

// Asks for a few more lines: few enough not to hold up the arithmetic.
TARGET INLINE void foresee(Foresight *next) {
  if (!next->rows) return;
  Foresight now = *next;
  for (int i = 0; i < now.pace && now.rows; i++) {
    FORESEE(now.first + now.done);
    if ((now.done += CACHE_LINE) >= now.bytes) now.done = 0, now.first += now.pitch, now.rows--;
  }
  *next = now;
}

// A patch either reads just its own part of b and may keep that, or reads whole vectors of what has been kept.
#define DEFINE_BY_ROWS(T, MULTIPLY_ADD_VECTORS, tall, wide) \
  typedef T Vector##T __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias)); \
  enum { LANES_##T = VECTOR_BYTES / sizeof(T), PANEL_##T = (wide)*LANES_##T }; \
  TARGET INLINE void add_products_##T(Vector##T sums[][THIN_VECTORS], const char *a, ptrdiff_t pitch, \
                                      const Vector##T *right, int rows, int vectors) { \
    UNROLL for (int i = 0; i < rows; i++) { \
      Vector##T left = *(const T *)(a + i * pitch) - (Vector##T){0}; \
      UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = MULTIPLY_ADD_VECTORS(left, right[j], sums[i][j]); \
    } \
  } \
  /* Of the last vector, `bytes` bytes belong to the result. What lies beyond may be subnormal, and slow. */ \
  TARGET INLINE void load_row_##T(Vector##T *row, const char *from, int vectors, size_t bytes) { \
    UNROLL for (int j = 0; j < vectors - 1; j++) row[j] = ((const Vector##T *)from)[j]; \
    LOAD_PART(row[vectors - 1], from + (vectors - 1) * VECTOR_BYTES, bytes); \
  } \
  TARGET INLINE void patch_##T(Product *p, int row, int column, int rows, int vectors, size_t bytes, bool kept) { \
    Vector##T sums[PATCH_ROWS][THIN_VECTORS], *panel = (Vector##T *)p->panel; \
    const Rows acc = p->acc, out = p->out; \
    UNROLL for (int i = 0; i < rows; i++) \
        load_row_##T(sums[i], (char *)(ROW(T, acc, row + i) + column), vectors, bytes); \
    const ptrdiff_t a_pitch = p->a.pitch; \
    const char *a = p->a.first + row * a_pitch, *end = a + p->k * sizeof(T); \
    if (kept) { \
      for (uintptr_t target = (uintptr_t)(ROW(T, out, row) + column), left = rows; a < end;) { \
        UNROLL for (int i = 0; i < rows; i++) FORESEE((uintptr_t)a + (rows + i) * a_pitch); \
        foresee(&p->next); \
        for (int twice = 0; twice < 2 && left; twice++, left--, target += out.pitch) \
          UNROLL for (int j = 0; j < vectors * VECTOR_BYTES; j += CACHE_LINE) \
              __builtin_prefetch((char *)target + j, 1); \
        for (const char *stop = a + LESSER(PATCH_STEPS * sizeof(T), (size_t)(end - a)); a < stop; \
             a += sizeof(T), panel += vectors) \
          add_products_##T(sums, a, a_pitch, panel, rows, vectors); \
      } \
    } else { \
      const uintptr_t lead = row ? 0 : p->lead; \
      const ptrdiff_t b_pitch = row && panel ? vectors * VECTOR_BYTES : p->b.pitch; \
      const char *b = row && panel ? p->panel : p->b.first + column * sizeof(T); \
      for (bool keeps = rows == (tall) && panel && b != p->panel; a < end; a += sizeof(T), b += b_pitch) { \
        Vector##T right[THIN_VECTORS]; \
        if (lead) \
          UNROLL for (int j = 0; j < vectors * VECTOR_BYTES; j += CACHE_LINE) FORESEE((uintptr_t)b + lead + j); \
        load_row_##T(right, b, vectors, bytes); \
        if (keeps) UNROLL for (int j = 0; j < vectors; j++) *panel++ = right[j]; \
        add_products_##T(sums, a, a_pitch, right, rows, vectors); \
      } \
    } \
    UNROLL for (int i = 0; i < rows; i++) { \
      Vector##T *to = (Vector##T *)(ROW(T, out, row + i) + column), last = sums[i][vectors - 1]; \
      UNROLL for (int j = 0; j < vectors - 1; j++) to[j] = sums[i][j]; \
      STORE_PART(to + vectors - 1, last, bytes); \
    } \
  } \
  /* These do most of a product. Only in a function of its own does such a loop get all the registers. */ \
  TARGET static __attribute__((noinline)) void first_patch_##T(Product *p, int row, int column) { \
    patch_##T(p, row, column, tall, wide, VECTOR_BYTES, false); \
  } \
  TARGET static __attribute__((noinline)) void later_patch_##T(Product *p, int row, int column) { \
    patch_##T(p, row, column, tall, wide, VECTOR_BYTES, true); \
  } \
  TARGET INLINE void panel_##T(Product *p, int column, int vectors, size_t bytes) { \
    int i = 0, m = p->m; \
    bool whole = vectors == (wide) && bytes == VECTOR_BYTES; \
    for (; i + (tall) <= m && (!p->panel || (!i && p->panel != p->b.first)); i += (tall)) \
      whole ? first_patch_##T(p, i, column) : patch_##T(p, i, column, tall, vectors, bytes, false); \
    for (; i + (tall) <= m; i += (tall)) \
      whole ? later_patch_##T(p, i, column) : patch_##T(p, i, column, tall, vectors, bytes, true); \
    UNROLL for (int rows = 1; rows < (tall); rows++) if (m - i == rows) \
        patch_##T(p, i, column, rows, vectors, bytes, false); \
  } \
  /* In panels of up to `most` vectors, each of which is one patch if that has its `rows`. */ \
  TARGET INLINE void panels_##T(Product *p, int rows, int most) { \
    for (int j = 0, n = p->n; j < n; j += most * LANES_##T) { \
      int columns = LESSER(n - j, most * LANES_##T), vectors = (columns - 1) / LANES_##T + 1; \
      size_t bytes = (size_t)(columns - (vectors - 1) * LANES_##T) * sizeof(T); \
      UNROLL for (int count = 1; count <= most; count++) { \
        if (vectors == count && rows) patch_##T(p, 0, j, rows, count, bytes, false); \
        if (vectors == count && !rows) panel_##T(p, j, count, bytes); \
      } \
    } \
  } \
  TARGET static __attribute__((noinline)) void by_thin_rows_##T(Product *p) { \
    if (p->m == 1) \
      panels_##T(p, 1, THIN_VECTORS); \
    else \
      panels_##T(p, 2, THIN_VECTORS / 2); \
  } \
  TARGET static void by_rows_##T(Product *p) { \
    if ((tall) > 2 && p->m <= 2) \
      by_thin_rows_##T(p); \
    else \
      panels_##T(p, 0, wide); \
  }
DEFINE_BY_ROWS(F32, MULTIPLY_ADD_F32, PATCH_ROWS, PATCH_VECTORS)
DEFINE_BY_ROWS(F64, MULTIPLY_ADD_F64, PATCH_ROWS, PATCH_VECTORS)
DEFINE_BY_ROWS(U32, MULTIPLY_ADD_INTEGERS, 2, 2)
DEFINE_BY_ROWS(U64, MULTIPLY_ADD_INTEGERS, 2, 1)

// ---- By dot products

// The result's short side is taken up to MOST_SHORT at a time, and its long side DOTS at a time, or twice that if the
// short side is 1 and the dots are short. Long ones, side by side, would fight over a few sets of the cache.
enum { DOTS = 4, MOST_SHORT = VECTOR_REGISTERS / 8, LONG_DOT = 1024 /* bytes */ };

// Adds neighbouring groups of `size` lanes, within each `span` of lanes. Those of `a` fill the first half of that.
#define EVEN_LANE(size, span, lanes) \
  (lane / (span) * (span) + lane % ((span) / 2) / (size)*2 * (size) + lane % (size) + lane / ((span) / 2) % 2 * (lanes))
#define ADD_PAIRS(vectors, count, size, span, T, Lanes) \
  do { \
    UNROLL for (int i = 0; i < MOST_SHORT * DOTS; i += 2) if (i < (count)) { \
      Vector##T a = (vectors)[i], b = (vectors)[LESSER(i + 1, (count)-1)], even, odd; \
      SHUFFLE(even, a, b, Lanes, EVEN_LANE(size, span, LANES_##T)); \
      SHUFFLE(odd, a, b, Lanes, EVEN_LANE(size, span, LANES_##T) + (size)); \
      (vectors)[i / 2] = even + odd; \
    } \
  } while (0)

#define DEFINE_BY_DOTS(T, MULTIPLY_ADD_VECTORS, Lanes) \
  TARGET INLINE void add_to_dots_##T(Vector##T *sums, const char **few, const char **many, int count, int each, \
                                     size_t at, size_t bytes) { \
    Vector##T right[2 * DOTS], left; \
    UNROLL for (int j = 0; j < each; j++) LOAD_PART(right[j], many[j] + at, bytes); \
    UNROLL for (int i = 0; i < count; i++, sums += each) { \
      LOAD_PART(left, few[i] + at, bytes); \
      UNROLL for (int j = 0; j < each; j++) sums[j] = MULTIPLY_ADD_VECTORS(left, right[j], sums[j]); \
    } \
  } \
  /* Gives `each` sums for one row after another. `lead`, if not 0, is from each of `many` to a row that comes soon. \
   */ \
  TARGET INLINE void dots_##T(T *dots, const char **few, const char **many, int count, int each, size_t bytes, \
                              uintptr_t lead) { \
    Vector##T sums[MOST_SHORT * DOTS]; \
    UNROLL for (int i = 0; i < MOST_SHORT * DOTS; i++) sums[i] = (Vector##T){0}; \
    size_t at = 0; \
    for (; lead && at + CACHE_LINE <= bytes; at += CACHE_LINE) { \
      UNROLL for (int j = 0; j < each; j++) FORESEE((uintptr_t)many[j] + at + lead); \
      UNROLL for (int i = 0; i < CACHE_LINE; i += VECTOR_BYTES) \
          add_to_dots_##T(sums, few, many, count, each, at + i, VECTOR_BYTES); \
    } \
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) \
      add_to_dots_##T(sums, few, many, count, each, at, VECTOR_BYTES); \
    if (at < bytes) add_to_dots_##T(sums, few, many, count, each, at, bytes - at); \
    /* Shuffles are cheapest within 16 bytes. */ \
    enum { NEAR = 16 / sizeof(T) }; \
    const int all = count * each; \
    UNROLL for (int round = 0; round < __builtin_ctz(NEAR); round++) ADD_PAIRS(sums, all >> round, 1, NEAR, T, Lanes); \
    UNROLL for (int round = __builtin_ctz(NEAR); round < __builtin_ctz(LANES_##T); round++) \
        ADD_PAIRS(sums, ((all - 1) >> round) + 1, NEAR, LANES_##T, T, Lanes); \
    UNROLL for (int i = 0; i * LANES_##T < all; i++)((Vector##T *)dots)[i] = sums[i]; \
  } \
  TARGET INLINE void all_dots_##T(const Product *p, int width, int each) { \
    typedef T Few __attribute__((vector_size(DOTS * sizeof(T)), aligned(sizeof(T)), may_alias)); \
    bool tall = p->m > p->n; \
    const Rows shorter = tall ? p->b : p->a, longer = tall ? p->a : p->b, out = p->out, acc = p->acc; \
    int length = GREATER(p->m, p->n); \
    size_t bytes = p->k * sizeof(T); \
    uintptr_t lead = p->lead ? (uintptr_t)longer.pitch * DOTS * (bytes < LONG_DOT ? 4 : 1) : 0; \
    for (int along = 0; along < length; along += each) \
      for (int across = 0, count; across < width; across += count) { \
        const char *few[MOST_SHORT], *many[2 * DOTS]; \
        count = width - across == MOST_SHORT + 1 ? MOST_SHORT - 1 : LESSER(MOST_SHORT, width - across); \
        UNROLL for (int i = 0; i < MOST_SHORT; i++) few[i] = ROW(char, shorter, LESSER(across + i, width - 1)); \
        UNROLL for (int j = 0; j < each; j++) many[j] = ROW(char, longer, LESSER(along + j, length - 1)); \
        T dots[MOST_SHORT * DOTS]; \
        UNROLL for (int rows = 1; rows <= MOST_SHORT * DOTS / each; rows++) if (count == rows) \
            dots_##T(dots, few, many, rows, each, bytes, across ? 0 : lead); \
        for (int i = 0; i < count; i++) \
          if (!tall && along + each <= length) \
            UNROLL for (int j = 0; j < each; j += DOTS) * (Few *)(ROW(T, out, across + i) + along + j) = \
                *(Few *)(ROW(T, acc, across + i) + along + j) + *(Few *)(dots + i * each + j); \
          else \
            for (int j = 0; j < each && along + j < length; j++) { \
              int row = tall ? along + j : across + i, column = tall ? across + i : along + j; \
              ROW(T, out, row)[column] = ROW(T, acc, row)[column] + dots[i * each + j]; \
            } \
      } \
  } \
  TARGET static void by_dots_##T(const Product *p) { \
    if (LESSER(p->m, p->n) == 1 && GREATER(p->m, p->n) > DOTS && p->k * sizeof(T) < LONG_DOT) \
      all_dots_##T(p, 1, 2 * DOTS); \
    else \
      all_dots_##T(p, LESSER(p->m, p->n), DOTS); \
  }
DEFINE_BY_DOTS(F32, MULTIPLY_ADD_F32, VectorU32)
DEFINE_BY_DOTS(F64, MULTIPLY_ADD_F64, VectorU64)
