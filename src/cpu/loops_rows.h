// The loops that reduce and scan rows, and reduce columns, as a part of loops_body.h.

// A run of up to this many elements is combined strip by strip, and a longer one as two halves. So rounding errors grow
// with the logarithm of the length, and the order is the same for every instruction set.
enum { RUN = 16 * STRIP };

#define PLUS(a, b) ((a) + (b))
#define EITHER(a, b) ((a) | (b))
#define BOTH(a, b) ((a) & (b))

// X(combiner, dtype of the elements, that of the result, function, identity, how a row is brought down to a strip)
#define FLOAT_REDUCTIONS(X, From) \
  X(ADD, From, F32, PLUS, 0, IN_RUNS) \
  X(MIN, From, F32, min_F32, INFINITY, BY_BITS) \
  X(MAX, From, F32, max_F32, -INFINITY, BY_BITS)
#define REDUCTIONS(X) \
  FLOAT_REDUCTIONS(X, F32) \
  FLOAT_REDUCTIONS(X, F16) \
  FLOAT_REDUCTIONS(X, BF16) \
  X(ADD, F64, F64, PLUS, 0, IN_RUNS) \
  X(MIN, F64, F64, min_F64, INFINITY, IN_RUNS) \
  X(MAX, F64, F64, max_F64, -INFINITY, IN_RUNS) \
  X(ADD, U32, U32, PLUS, 0, IN_RUNS) \
  X(MIN, I32, I32, LESSER, INT32_MAX, IN_RUNS) \
  X(MAX, I32, I32, GREATER, INT32_MIN, IN_RUNS) \
  X(ADD, U64, U64, PLUS, 0, IN_RUNS) \
  X(MAX, U64, U64, GREATER, 0, IN_RUNS) \
  X(MIN, U8, I32, LESSER, INT32_MAX, AS_BYTES) \
  X(MAX, U8, I32, GREATER, INT32_MIN, AS_BYTES) \
  X(MIN, I64, I64, LESSER, INT64_MAX, IN_RUNS) \
  X(MAX, I64, I64, GREATER, INT64_MIN, IN_RUNS) \
  X(OR, BOOL, BOOL, EITHER, 0, IN_RUNS) \
  X(AND, BOOL, BOOL, BOTH, 1, IN_RUNS)

// Kept a loop until the vectoriser has seen it.
#define EACH_LANE(count) _Pragma("GCC unroll 8") for (int j = 0; j < (count); j++)

// Reads a strip into the result's dtype. Left to itself, a compiler would copy it in halves of vectors, for which the
// next load of a whole one has to wait.
#define READ_STRIP(T, to, From, from) \
  do { \
    enum { LANES = LESSER(VECTOR_BYTES / sizeof(T), STRIP) }; \
    typedef T Vector __attribute__((vector_size(LANES * sizeof(T)), aligned(sizeof(T)))); \
    UNROLL for (int k = 0; k < STRIP; k += LANES) * (Vector *)((to) + k) = VECTOR_OF_##From((from) + k); \
  } while (0)
#define VECTOR_OF_F32(from) *(const Vector *)(from)
typedef F32 SQUARED;
#define VECTOR_OF_SQUARED(from) (VECTOR_OF_F32(from) * VECTOR_OF_F32(from))
#define VECTOR_OF_F64 VECTOR_OF_F32
#define VECTOR_OF_U32 VECTOR_OF_F32
#define VECTOR_OF_I32 VECTOR_OF_F32
#define VECTOR_OF_U64 VECTOR_OF_F32
#define VECTOR_OF_I64 VECTOR_OF_F32
#define VECTOR_OF_BOOL VECTOR_OF_F32
#ifdef X86
#define VECTOR_OF_F16(from) (Vector) fetch((const char *)(from), DTYPE_F16)
#define VECTOR_OF_U8(from) (Vector) fetch((const char *)(from), DTYPE_U8)
#define VECTOR_OF_BF16(from) (Vector) fetch((const char *)(from), DTYPE_BF16)
#else
#define FOUR(widen, from) \
  (Vector) { widen((from)[0]), widen((from)[1]), widen((from)[2]), widen((from)[3]) }
#define WIDEN_F16(code) widen_float(code, 16, 10, 0x7c00, true)
#define WIDEN_BF16(code) F32_of_bits((U32)(code) << 16)
#define VECTOR_OF_F16(from) FOUR(WIDEN_F16, from)
#define VECTOR_OF_U8(from) FOUR(+, from)
#define VECTOR_OF_BF16(from) FOUR(WIDEN_BF16, from)
#endif

// These three define a function that brings a row of a strip or more down to a strip.
#define IN_RUNS(name, combiner, From, T, COMBINE, identity) \
  TARGET INLINE void run_##name(T *restrict lanes, const From *restrict in, int count) { \
    READ_STRIP(T, lanes, From, in); \
    for (; count >= 2 * STRIP; count -= STRIP, in += STRIP) { \
      T next[STRIP]; \
      READ_STRIP(T, next, From, in + STRIP); \
      EACH_LANE(STRIP) lanes[j] = COMBINE(lanes[j], next[j]); \
    } \
    if (count == STRIP) return; \
    T last[STRIP]; \
    READ_STRIP(T, last, From, in + count - STRIP); \
    EACH_LANE(STRIP) { \
      T element = last[j]; \
      last[j] = count - STRIP + j >= STRIP ? element : (identity); \
    } \
    EACH_LANE(STRIP) lanes[j] = COMBINE(lanes[j], last[j]); \
  } \
  TARGET static void runs_##name(T *restrict out, const From *restrict in, int count) { \
    int half = count / (2 * STRIP) * STRIP; \
    T earlier[STRIP], later[STRIP]; \
    if (count - half <= RUN) \
      run_##name(earlier, in, half), run_##name(later, in + half, count - half); \
    else \
      runs_##name(earlier, in, half), runs_##name(later, in + half, count - half); \
    EACH_LANE(STRIP) out[j] = COMBINE(earlier[j], later[j]); \
  } \
  TARGET INLINE void name(T *restrict out, const From *restrict in, int count) { \
    if (count <= RUN) \
      run_##name(out, in, count); \
    else \
      runs_##name(out, in, count); \
  }

// As signed integers, floats with no sign are in their order, and come after those with one, which are in reverse. So
// three extremes of the bits give both of the floats', and any NaN, for less than max_F32 takes.
#define BY_BITS(name, combiner, From, T, COMBINE, identity) \
  TARGET INLINE void name(F32 *restrict out, const From *restrict in, int count) { \
    I32 highest[STRIP / 2], lowest[STRIP / 2]; \
    U32 highest_unsigned[STRIP / 2]; \
    EACH_LANE(STRIP / 2) highest[j] = INT32_MIN, lowest[j] = INT32_MAX, highest_unsigned[j] = 0; \
    for (int done = 0; done < count; done += STRIP) { \
      F32 next[STRIP]; \
      READ_STRIP(F32, next, From, in + LESSER(done, count - STRIP)); \
      _Pragma("GCC unroll 2") for (int j = 0; j < STRIP / 2; j++) { \
        I32 a = (I32)bits_of_F32(next[j]), b = (I32)bits_of_F32(next[STRIP / 2 + j]); \
        I32 high = GREATER(a, b), low = LESSER(a, b); \
        U32 high_unsigned = GREATER((U32)a, (U32)b); \
        highest[j] = GREATER(highest[j], high), lowest[j] = LESSER(lowest[j], low); \
        highest_unsigned[j] = GREATER(highest_unsigned[j], high_unsigned); \
      } \
    } \
    EACH_LANE(STRIP / 2) { \
      U32 high = (U32)highest[j], low = (U32)lowest[j], high_unsigned = highest_unsigned[j]; \
      U32 greatest = high_unsigned > bits_of_F32(-INFINITY) ? high_unsigned : (I32)high >= 0 ? high : low; \
      U32 least = (I32)high > (I32)bits_of_F32(INFINITY) ? high : (I32)low < 0 ? high_unsigned : low; \
      out[j] = out[STRIP / 2 + j] = F32_of_bits(OP_##combiner == OP_MAX ? greatest : least); \
    } \
  }

// The extremes of bytes are widened only at the end.
#define AS_BYTES(name, combiner, From, T, COMBINE, identity) \
  TARGET INLINE void name(T *restrict out, const U8 *restrict in, int count) { \
    U8 lanes[STRIP]; \
    READ_STRIP(U8, lanes, BOOL, in + count - STRIP); \
    for (; count > STRIP; count -= STRIP, in += STRIP) EACH_LANE(STRIP) lanes[j] = COMBINE(lanes[j], in[j]); \
    READ_STRIP(T, out, U8, lanes); \
  }

// Each row is first brought down to a strip, and that to a FEW elements; it is read past its end only if it is shorter
// than a strip. Then neighbours are combined, in so many elements of several rows at once, until one is left of each.
enum { FEW = STRIP / 4, FOLDED = 32 * STRIP };

#define X(combiner, From, T, COMBINE, identity, DEFINE_STRIP) \
  DEFINE_STRIP(strip_##combiner##_##From, combiner, From, T, COMBINE, identity) \
  TARGET INLINE void few_##combiner##_##From(T *restrict out, const From *restrict in, int count) { \
    T lanes[STRIP]; \
    if (count < STRIP) { \
      READ_STRIP(T, lanes, From, in); \
      EACH_LANE(STRIP) { \
        T element = lanes[j]; \
        lanes[j] = j < count ? element : (identity); \
      } \
    } else { \
      strip_##combiner##_##From(lanes, in, count); \
    } \
    _Pragma("GCC unroll 1") for (int j = 0; j < FEW; j++) { \
      T even = COMBINE(lanes[j], lanes[2 * FEW + j]), odd = COMBINE(lanes[FEW + j], lanes[3 * FEW + j]); \
      out[j] = COMBINE(even, odd); \
    } \
  } \
  TARGET static void reduce_##combiner##_##From(char *out, Rows in, int rows, int columns) { \
    _Alignas(CACHE_LINE) T work[FOLDED + STRIP]; \
    bool halves = sizeof(From) == sizeof(T) && columns < STRIP && !(columns & (columns - 1)); \
    int width = halves && in.pitch == columns * (int)sizeof(T) ? columns : 0; \
    for (int count; rows; rows -= count, out += count * sizeof(T), in.first += count * in.pitch) { \
      count = LESSER(rows, FOLDED / (width ? width : FEW)); \
      const T *from = width ? (const T *)in.first : work; \
      int size = count * (width ? width : FEW); \
      for (int i = 0; i < count && !width; i++) \
        few_##combiner##_##From(work + i * FEW, (const From *)(in.first + i * in.pitch), columns); \
      /* What lay on the stack might be subnormal, and slow. */ \
      if (!width) memset(work + size, 0, (STRIP - FEW) * sizeof(T)); \
      for (; size > count; size /= 2, from = work) \
        for (int i = 0; i < size; i += STRIP) { \
          T halved[STRIP / 2]; \
          EACH_LANE(STRIP / 2) halved[j] = COMBINE(from[i + 2 * j], from[i + 2 * j + 1]); \
          EACH_LANE(STRIP / 2) work[i / 2 + j] = halved[j]; \
        } \
      memcpy(out, from, count * sizeof(T)); \
    } \
  }
REDUCTIONS(X)
X(ADD, SQUARED, F32, PLUS, 0, IN_RUNS)
#undef X

// So many rows are combined in registers. A ragged end is taken as a row's last STRIP elements, in a place of its own.
enum { STACKED = 8 };

#define X(combiner, From, T, COMBINE, ...) \
  TARGET static void columns_##combiner##_##From(char *out, Rows in, int rows, int columns) { \
    for (int first = 0; first < rows; first += STACKED) \
      for (int column = 0, end = LESSER(first + STACKED, rows); column < columns; column += STRIP) { \
        const char *from = in.first + LESSER(column, columns - STRIP) * sizeof(From); \
        T lanes[STRIP], next[STRIP], *to = (T *)out + column; \
        READ_STRIP(T, lanes, From, (const From *)(from + first * in.pitch)); \
        for (int row = first + 1; row < end; row++) { \
          READ_STRIP(T, next, From, (const From *)(from + row * in.pitch)); \
          EACH_LANE(STRIP) lanes[j] = COMBINE(lanes[j], next[j]); \
        } \
        if (first) EACH_LANE(STRIP) lanes[j] = COMBINE(to[j], lanes[j]); \
        READ_STRIP(T, to, T, lanes); \
      } \
    T *ragged = (T *)out + columns / STRIP * STRIP; \
    memmove(ragged, ragged + STRIP - columns % STRIP, columns % STRIP * sizeof(T)); \
  }
REDUCTIONS(X)
#undef X

// X(dtype, that of the running sum, the integer of that one's size)
#define RUNNING_SUMS(X) X(F32, F64, U64) X(F64, F64, U64) X(U32, U32, U32) X(U64, U64, U64)

// Within a vector each element takes in the one 1, 2, 4, ... before it.
#define X(T, Sum, Integer) \
  TARGET static void scan_##T(char *out, Rows in, int rows, int columns) { \
    enum { LANES = VECTOR_BYTES / sizeof(Sum) }; \
    typedef Sum Sums __attribute__((vector_size(VECTOR_BYTES))); \
    typedef Integer Lanes __attribute__((vector_size(VECTOR_BYTES))); \
    typedef T Elements __attribute__((vector_size(LANES * sizeof(T)), aligned(1), may_alias)); \
    for (int i = 0; i < rows; i++) { \
      T *to = (T *)out + i * columns; \
      const T *from = (const T *)(in.first + i * in.pitch); \
      const Sums nothing = -(Sums){0}; \
      Sums before = nothing, moved; \
      for (int j = 0; j < columns; j += LANES) { \
        Sums sums = nothing; \
        UNROLL for (int lane = 0; lane < LANES; lane++) sums[lane] = from[j + lane]; \
        UNROLL for (int distance = 1; distance < LANES; distance *= 2) { \
          SHUFFLE(moved, nothing, sums, Lanes, lane + (Integer)(LANES - distance)); \
          sums += moved; \
        } \
        *(Elements *)(to + j) = __builtin_convertvector(before + sums, Elements); \
        SHUFFLE(moved, sums, sums, Lanes, LANES - 1); \
        before += moved; \
      } \
    } \
  }
RUNNING_SUMS(X)
#undef X

#define REDUCTION_ENTRY(combiner, From, T, ...) \
  {OP_REDUCE, OP_##combiner, DTYPE_##From, DTYPE_##T, reduce_##combiner##_##From, false, columns_##combiner##_##From},
#define SCAN_ENTRY(T, ...) {OP_SCAN, OP_ADD, DTYPE_##T, DTYPE_##T, scan_##T, false, NULL},
static const RowEntry row_loops[] = {{OP_REDUCE, OP_ADD, DTYPE_F32, DTYPE_F32, reduce_ADD_SQUARED, true, NULL},
                                     REDUCTIONS(REDUCTION_ENTRY) RUNNING_SUMS(SCAN_ENTRY){0}};
