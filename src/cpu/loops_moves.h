// The loops that fill and copy, as a part of loops_body.h. None touches a byte beyond its elements, so the last vector
// of a row overlaps the one before.

// ---- Fills

#define FILL_ROWS(T, BYTES) \
  if (VECTOR_BYTES >= (BYTES) && (BYTES) >= sizeof(T) && length >= (BYTES)) { \
    typedef T Vector __attribute__((vector_size((BYTES) > sizeof(T) ? (BYTES) : sizeof(T)), aligned(1), may_alias)); \
    for (I64 i = 0; i < rows.side; i++, to += rows.to, from += rows.from) { \
      T value; \
      memcpy(&value, from, sizeof value); \
      Vector spread = (Vector){0} + value; \
      for (size_t done = 0; done < length - (BYTES); done += (BYTES)) *(Vector *)(to + done) = spread; \
      *(Vector *)(to + length - (BYTES)) = spread; \
    } \
    return; \
  }

#define X(T) \
  TARGET static void fill_rows_##T(char *to, const char *from, CopyAxis rows, size_t length) { \
    FILL_ROWS(T, 64) FILL_ROWS(T, 32) FILL_ROWS(T, 16) FILL_ROWS(T, 8) FILL_ROWS(T, 4) FILL_ROWS(T, 2) FILL_ROWS(T, 1) \
  }
X(U8)
X(U16)
X(U32)
X(U64)
#undef X

#define BY_SIZE(bytes, name) \
  ((bytes) == 4 ? name##_U32 : (bytes) == 2 ? name##_U16 : (bytes) == 8 ? name##_U64 : name##_U8)

TARGET static void fill(char *out, const char *element, int bytes, I64 count) {
  BY_SIZE(bytes, fill_rows)(out, element, (CopyAxis){.side = 1}, (size_t)(count * bytes));
}

// ---- Rows

// Memory answers faster when several rows are read TOGETHER. The processor does not foresee a jump to another row, so
// what will be read FORESIGHT bytes later is asked for; past the last row, that is likely to be the next tile.
enum { TOGETHER = 8, FORESIGHT = 4096 };
enum { LONG_ROW = 512 }; // bytes, from which it pays that memcpy keeps its stores within cache lines

TARGET INLINE void copy_together(char *to, const char *from, int rows, size_t bytes, ptrdiff_t to_step,
                                 ptrdiff_t from_step, uintptr_t lead) {
  typedef char Vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
  for (size_t done = 0; done < bytes; done += CACHE_LINE) {
    char *target = to + LESSER(done, bytes - CACHE_LINE);
    const char *source = from + (target - to);
    UNROLL for (int i = 0; i < rows; i++) {
      if (lead) FORESEE((uintptr_t)source + i * from_step + lead);
      UNROLL for (int j = 0; j < CACHE_LINE; j += VECTOR_BYTES) * (Vector *)(target + i * to_step + j) =
          *(const Vector *)(source + i * from_step + j);
    }
  }
}

TARGET static void copy_rows(char *to, const char *from, int64_t rows, size_t bytes, ptrdiff_t to_step,
                             ptrdiff_t from_step, bool streams) {
  if (bytes >= LONG_ROW && ((uintptr_t)to | (rows > 1 ? (uintptr_t)to_step : 0)) % CACHE_LINE) {
    for (int64_t i = 0; i < rows; i++) memcpy(to + i * to_step, from + i * from_step, bytes);
    return;
  }
  uintptr_t lead = !streams ? 0 : rows == 1 ? FORESIGHT : GREATER(FORESIGHT / (unsigned)bytes, TOGETHER) * from_step;
  int64_t i = 0;
  for (; streams && i + TOGETHER <= rows; i += TOGETHER)
    copy_together(to + i * to_step, from + i * from_step, TOGETHER, bytes, to_step, from_step, lead);
  for (; i < rows; i++) copy_together(to + i * to_step, from + i * from_step, 1, bytes, 0, 0, lead);
}

#define COPY_SHORT_ROWS(BYTES) \
  if (length >= (BYTES)) { \
    for (I64 i = 0; i < rows.side; i++, to += rows.to, from += rows.from) { \
      memcpy(to, from, BYTES); \
      memcpy(to + length - (BYTES), from + length - (BYTES), BYTES); \
    } \
    return; \
  }

TARGET static void copy_short_rows(char *to, const char *from, CopyAxis rows, size_t length) {
  COPY_SHORT_ROWS(64)
  COPY_SHORT_ROWS(32) COPY_SHORT_ROWS(16) COPY_SHORT_ROWS(8) COPY_SHORT_ROWS(4) COPY_SHORT_ROWS(2) COPY_SHORT_ROWS(1)
}

// ---- Transpositions, and all else

// Interleaves groups of `size` lanes of two vectors of N, from one half of each `span` of lanes.
#define ZIP(to, a, b, Vector, N, size, span, half) \
  SHUFFLE(to, a, b, Vector, \
          lane / (span) * (span) + lane % (span) / (2 * (size)) * (size) + lane % (size) + lane / (size) % 2 * (N) + \
              (__typeof__((to)[0]))((half) * (span) / 2))

// In squares of N x N. A square is transposed by interleaving its halves log2(N) times: first each small one of 16
// bytes a side, where shuffles are cheapest, and then the square of those. ROW_AT and COLUMN_AT give the offset of a
// row in the target and of a column in the source.
#define TRANSPOSE(T, N, height, width, ROW_AT, COLUMN_AT) \
  if ((N) * sizeof(T) <= VECTOR_BYTES && (N) * sizeof(T) >= (sizeof(T) < 4 ? 8 : 16) && side >= (N)) { \
    typedef T Vector __attribute__((vector_size((N) * sizeof(T)), aligned(1), may_alias)); \
    enum { NEAR = LESSER(16 / sizeof(T), N) }; \
    for (I64 column = 0; column < (width); column += (N)) \
      for (I64 row = 0; row < (height); row += (N)) { \
        I64 i = LESSER(row, (height) - (N)), j = LESSER(column, (width) - (N)); \
        Vector now[N], next[N]; \
        UNROLL for (int n = 0; n < (N); n++) now[n] = *(const Vector *)(from + COLUMN_AT(j + n) + i * sizeof(T)); \
        UNROLL for (int done = 1; done < (N); done *= 2) { \
          UNROLL for (int n = 0; n < (N); n++) { \
            int near = n / NEAR * NEAR + n % NEAR / 2, far = n / NEAR / 2 * NEAR + n % NEAR; \
            if (done < NEAR) \
              ZIP(next[n], now[near], now[near + NEAR / 2], Vector, N, 1, NEAR, n % 2); \
            else \
              ZIP(next[n], now[far], now[far + (N) / 2], Vector, N, NEAR, N, n / NEAR % 2); \
          } \
          UNROLL for (int n = 0; n < (N); n++) now[n] = next[n]; \
        } \
        UNROLL for (int n = 0; n < (N); n++) * (Vector *)(to + ROW_AT(i + n) + j * sizeof(T)) = now[n]; \
      } \
    return; \
  }
#define TRANSPOSE_IN_SQUARES(T, ...) \
  TRANSPOSE(T, 16, __VA_ARGS__) TRANSPOSE(T, 8, __VA_ARGS__) TRANSPOSE(T, 4, __VA_ARGS__) TRANSPOSE(T, 2, __VA_ARGS__)
#define EVEN_ROW(i) (i) * rows.to
#define EVEN_COLUMN(j) (j) * columns.from
#define LISTED_ROW(i) rows->offsets[i]
#define LISTED_COLUMN(j) columns->offsets[j]

// Such as planes into pixels, or one plane into all their channels.
#define INTERLEAVE(T, COUNT) \
  if (side == (COUNT) && columns.side == (COUNT) && rows.to == (COUNT) * sizeof(T) && rows.side >= STRIP) { \
    INDEPENDENT for (I64 i = 0; i < rows.side; i++) { \
      UNROLL for (int j = 0; j < (COUNT); j++)((T *)to)[i * (COUNT) + j] = ((const T *)(from + j * columns.from))[i]; \
    } \
    return; \
  }

// Such as one channel of pixels. With the step a constant, a compiler picks the elements from whole vectors.
#define COPY_EVERY(T, STEP) \
  if (columns.from == (STEP) * sizeof(T) && columns.to == sizeof(T) && columns.side > 2 * STRIP) { \
    for (I64 i = 0; i < rows.side; i++) { \
      T *target = (T *)(to + i * rows.to); \
      const T *source = (const T *)(from + i * rows.from); \
      INDEPENDENT for (I64 j = 0; j < columns.side; j++) target[j] = source[j * (STEP)]; \
    } \
    return; \
  }

// Elements go in bands of this many columns, so that cache lines are reused on both sides.
enum { BAND = 64 };

#define X(T) \
  TARGET static void transpose_##T(char *to, const char *from, const Listed *rows, const Listed *columns) { \
    I64 height = rows->count, width = columns->count, side = LESSER(height, width); \
    TRANSPOSE_IN_SQUARES(T, height, width, LISTED_ROW, LISTED_COLUMN) \
    for (I64 i = 0; i < height; i++) \
      for (I64 j = 0; j < width; j++) ((T *)(to + LISTED_ROW(i)))[j] = ((const T *)(from + LISTED_COLUMN(j)))[i]; \
  } \
  TARGET static void copy_apart_##T(char *to, const char *from, CopyAxis rows, CopyAxis columns) { \
    I64 side = columns.to == sizeof(T) && rows.from == sizeof(T) ? LESSER(rows.side, columns.side) : 0; \
    INTERLEAVE(T, 2) \
    INTERLEAVE(T, 3) \
    INTERLEAVE(T, 4) \
    TRANSPOSE_IN_SQUARES(T, rows.side, columns.side, EVEN_ROW, EVEN_COLUMN) \
    COPY_EVERY(T, 2) COPY_EVERY(T, 3) COPY_EVERY(T, 4) if (columns.side < 8 && rows.side > columns.side) { \
      CopyAxis longer = rows; \
      rows = columns; \
      columns = longer; \
    } \
    for (I64 first = 0, band = rows.side > 1 ? BAND : columns.side; first < columns.side; first += band) \
      for (I64 i = 0, count = LESSER(band, columns.side - first); i < rows.side; i++) { \
        char *target = to + i * rows.to + first * columns.to; \
        const char *source = from + i * rows.from + first * columns.from; \
        _Pragma("GCC unroll 4") for (I64 j = 0; j < count; j++, target += columns.to, source += columns.from) \
            memcpy(target, source, sizeof(T)); \
      } \
  }
X(U8)
X(U16)
X(U32)
X(U64)
#undef X

TARGET static void transpose(char *to, const char *from, const Listed *rows, const Listed *columns, int bytes) {
  BY_SIZE(bytes, transpose)(to, from, rows, columns);
}

TARGET static void copy(char *to, const char *from, const CopyAxis *rows, const CopyAxis *columns, int bytes,
                        bool streams) {
  size_t length = (size_t)(columns->side * bytes);
  bool repeats_each = !columns->from && columns->side <= 4 && rows->from == bytes && rows->to == (I64)length;
  if (columns->to != bytes || (columns->from && columns->from != bytes) || repeats_each)
    BY_SIZE(bytes, copy_apart)(to, from, *rows, *columns);
  else if (!columns->from)
    BY_SIZE(bytes, fill_rows)(to, from, *rows, length);
  else if (length > 2 * CACHE_LINE)
    copy_rows(to, from, rows->side, length, rows->to, rows->from, streams);
  else
    copy_short_rows(to, from, *rows, length);
}
