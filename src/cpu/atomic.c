// Atomics. All are sequentially consistent, which is as strong as any order that a kernel may ask for.
#include "cpu/access.h"
#include "cpu/elements.h"

#define ORDER __ATOMIC_SEQ_CST

// The sum, minimum or maximum of two elements. A double's sum rounds to a narrower float as their own would.
static void combine(AtomicKind kind, DType dtype, size_t size, void *out, const void *a, const void *b) {
  if (size == sizeof(F32) && kind == ATOMIC_ADD && dtype == DTYPE_F32) {
    F32 x, y;
    memcpy(&x, a, sizeof x);
    memcpy(&y, b, sizeof y);
    x += y;
    memcpy(out, &x, sizeof x);
    return;
  }
  DType wide = dtype_is_float(dtype) ? DTYPE_F64 : dtype == DTYPE_U64 ? DTYPE_U64 : DTYPE_I64;
  Op op = kind == ATOMIC_ADD ? OP_ADD : kind == ATOMIC_MIN ? OP_MIN : OP_MAX;
  Scalar result = op_apply(op, wide, (Scalar[]){scalar_read(dtype, a), scalar_read(dtype, b)});
  scalar_write(dtype, scalar_convert(result, wide, dtype), out);
}

#define DEFINE_ATOMIC(T) \
  static T atomic_##T(AtomicKind kind, DType dtype, T *address, T value, T expected) { \
    switch (kind) { \
    case ATOMIC_AND: return __atomic_fetch_and(address, value, ORDER); \
    case ATOMIC_OR: return __atomic_fetch_or(address, value, ORDER); \
    case ATOMIC_XOR: return __atomic_fetch_xor(address, value, ORDER); \
    case ATOMIC_LOAD: return __atomic_load_n(address, ORDER); \
    case ATOMIC_STORE: \
    case ATOMIC_EXCHANGE: return __atomic_exchange_n(address, value, ORDER); \
    case ATOMIC_CAS: __atomic_compare_exchange_n(address, &expected, value, false, ORDER, ORDER); return expected; \
    default: break; \
    } \
    if (kind == ATOMIC_ADD && !dtype_is_float(dtype)) return __atomic_fetch_add(address, value, ORDER); \
    T old = __atomic_load_n(address, __ATOMIC_RELAXED), combined; \
    do combine(kind, dtype, sizeof(T), &combined, &old, &value); \
    while (!__atomic_compare_exchange_n(address, &old, combined, true, ORDER, __ATOMIC_RELAXED)); \
    return old; \
  } \
  static void atomics_##T(const TileAccess *access, Thread *thread, int first, int count, char *const *addresses) { \
    const Node *node = access->node; \
    for (int i = first; i < first + count; i++, addresses++) { \
      T value = AT(T, access->values.offset + i * access->values.step); \
      T expected = AT(T, access->expected.offset + i * access->expected.step); \
      AT(T, access->tile.offset + i * sizeof(T)) = \
          *addresses ? atomic_##T(node->at.atomic, node->type.dtype, (T *)*addresses, value, expected) : 0; \
    } \
  }
DEFINE_ATOMIC(U16)
DEFINE_ATOMIC(U32)
DEFINE_ATOMIC(U64)

bool run_atomic(const Step *step, Thread *thread) {
  const TileAccess *access = step->plan;
  char *addresses[BATCH];
  for (int first = 0; first < access->size; first += BATCH) {
    int count = locate(access, thread, first, addresses);
    (access->bytes == 2   ? atomics_U16
     : access->bytes == 4 ? atomics_U32
                          : atomics_U64)(access, thread, first, count, addresses);
  }
  return true;
}
