// The loops of `mma`, as a part of loops_body.h.

// ---- By rows

// A patch of the result stays in registers while all of k goes by.
enum { PATCH_VECTORS = VECTOR_REGISTERS / 8 };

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
  TARGET INLINE void add_products_##T(Vector##T sums[][PATCH_VECTORS], const char *a, ptrdiff_t pitch, \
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
    Vector##T sums[PATCH_ROWS][PATCH_VECTORS], *panel = (Vector##T *)p->panel; \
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
        Vector##T right[PATCH_VECTORS]; \
        load_row_##T(right, b, vectors, bytes); \
        if (lead) \
          UNROLL for (int j = 0; j < vectors * VECTOR_BYTES; j += CACHE_LINE) FORESEE((uintptr_t)b + lead + j); \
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
  TARGET INLINE void panel_##T(Product *p, int column, int vectors, size_t bytes) { \
    int i = 0, m = p->m; \
    for (; i + (tall) <= m && (!p->panel || (!i && p->panel != p->b.first)); i += (tall)) \
      patch_##T(p, i, column, tall, vectors, bytes, false); \
    for (; i + (tall) <= m; i += (tall)) patch_##T(p, i, column, tall, vectors, bytes, true); \
    UNROLL for (int rows = 1; rows < (tall); rows++) if (m - i == rows) \
        patch_##T(p, i, column, rows, vectors, bytes, false); \
  } \
  TARGET static void by_rows_##T(Product *p) { \
    for (int j = 0, n = p->n; j < n; j += PANEL_##T) { \
      int columns = LESSER(n - j, PANEL_##T), vectors = (columns - 1) / LANES_##T + 1; \
      size_t bytes = (size_t)(columns - (vectors - 1) * LANES_##T) * sizeof(T); \
      UNROLL for (int count = 1; count <= (wide); count++) if (vectors == count) panel_##T(p, j, count, bytes); \
    } \
  }
DEFINE_BY_ROWS(F32, MULTIPLY_ADD_F32, PATCH_ROWS, PATCH_VECTORS)
DEFINE_BY_ROWS(F64, MULTIPLY_ADD_F64, PATCH_ROWS, PATCH_VECTORS)
DEFINE_BY_ROWS(U32, MULTIPLY_ADD_INTEGERS, 2, 2)
DEFINE_BY_ROWS(U64, MULTIPLY_ADD_INTEGERS, 2, 1)

// ---- By dot products

// The result's long side is taken DOTS at a time, and its short side up to MOST_SHORT at a time.
enum { DOTS = 4, MOST_SHORT = VECTOR_REGISTERS / 8 };

// Adds neighbours. Those of `a` fill the first half.
#define ADD_PAIRS(to, a, b, T, Lanes) \
  do { \
    Vector##T even, odd; \
    SHUFFLE(even, a, b, Lanes, 2 * lane); \
    SHUFFLE(odd, a, b, Lanes, 2 * lane + 1); \
    (to) = even + odd; \
  } while (0)

#define DEFINE_BY_DOTS(T, MULTIPLY_ADD_VECTORS, Lanes) \
  TARGET INLINE void add_to_dots_##T(Vector##T sums[][DOTS], const char **few, const char **many, int count, \
                                     size_t at, size_t bytes) { \
    Vector##T right[DOTS], left; \
    UNROLL for (int j = 0; j < DOTS; j++) LOAD_PART(right[j], many[j] + at, bytes); \
    UNROLL for (int i = 0; i < count; i++) { \
      LOAD_PART(left, few[i] + at, bytes); \
      UNROLL for (int j = 0; j < DOTS; j++) sums[i][j] = MULTIPLY_ADD_VECTORS(left, right[j], sums[i][j]); \
    } \
  } \
  /* Gives each row's DOTS sums in turn. `lead`, if not 0, is from each of `many` to the row that will take its place. \
   */ \
  TARGET INLINE void dots_##T(T *dots, const char **few, const char **many, int count, size_t bytes, uintptr_t lead) { \
    Vector##T sums[MOST_SHORT][DOTS]; \
    UNROLL for (int i = 0; i < MOST_SHORT; i++) UNROLL for (int j = 0; j < DOTS; j++) sums[i][j] = (Vector##T){0}; \
    size_t at = 0; \
    for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) { \
      if (lead) UNROLL for (int j = 0; j < DOTS; j++) FORESEE((uintptr_t)many[j] + at + lead); \
      add_to_dots_##T(sums, few, many, count, at, VECTOR_BYTES); \
    } \
    if (at < bytes) add_to_dots_##T(sums, few, many, count, at, bytes - at); \
    Vector##T left[MOST_SHORT * DOTS]; \
    UNROLL for (int i = 0; i < count * DOTS; i++) left[i] = sums[i / DOTS][i % DOTS]; \
    UNROLL for (int round = 0; round < __builtin_ctz(LANES_##T); round++) { \
      const int last = (count * DOTS - 1) >> round; \
      UNROLL for (int i = 0; i < MOST_SHORT * DOTS; i += 2) if (i <= last) \
          ADD_PAIRS(left[i / 2], left[i], left[LESSER(i + 1, last)], T, Lanes); \
    } \
    UNROLL for (int i = 0; i * LANES_##T < count * DOTS; i++)((Vector##T *)dots)[i] = left[i]; \
  } \
  TARGET static void by_dots_##T(const Product *p) { \
    typedef T Few __attribute__((vector_size(DOTS * sizeof(T)), aligned(sizeof(T)), may_alias)); \
    bool tall = p->m > p->n; \
    const Rows shorter = tall ? p->b : p->a, longer = tall ? p->a : p->b, out = p->out, acc = p->acc; \
    int width = LESSER(p->m, p->n), length = GREATER(p->m, p->n); \
    size_t bytes = p->k * sizeof(T); \
    uintptr_t lead = p->lead ? (uintptr_t)longer.pitch * DOTS * (bytes < 1024 ? 4 : 1) : 0; \
    for (int along = 0; along < length; along += DOTS) \
      for (int across = 0, count; across < width; across += count) { \
        const char *few[MOST_SHORT], *many[DOTS]; \
        count = width - across == MOST_SHORT + 1 ? MOST_SHORT - 1 : LESSER(MOST_SHORT, width - across); \
        UNROLL for (int i = 0; i < MOST_SHORT; i++) few[i] = ROW(char, shorter, LESSER(across + i, width - 1)); \
        UNROLL for (int j = 0; j < DOTS; j++) many[j] = ROW(char, longer, LESSER(along + j, length - 1)); \
        T dots[MOST_SHORT * DOTS]; \
        UNROLL for (int rows = 1; rows <= MOST_SHORT; rows++) if (count == rows) \
            dots_##T(dots, few, many, rows, bytes, across ? 0 : lead); \
        for (int i = 0; i < count; i++) \
          if (!tall && along + DOTS <= length) \
            *(Few *)(ROW(T, out, across + i) + along) = *(Few *)(ROW(T, acc, across + i) + along) + ((Few *)dots)[i]; \
          else \
            for (int j = 0; j < DOTS && along + j < length; j++) { \
              int row = tall ? along + j : across + i, column = tall ? across + i : along + j; \
              ROW(T, out, row)[column] = ROW(T, acc, row)[column] + dots[i * DOTS + j]; \
            } \
      } \
  }
DEFINE_BY_DOTS(F32, MULTIPLY_ADD_F32, VectorU32)
DEFINE_BY_DOTS(F64, MULTIPLY_ADD_F64, VectorU64)
