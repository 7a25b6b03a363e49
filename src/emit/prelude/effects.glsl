// What atomics are made of, and the records of `print` and `assert`.

#define RELAXED gl_ScopeQueueFamily, 0, 0
AT_ADDRESS(4) buffer Atomic4 { u32 at; };
AT_ADDRESS(8) buffer Atomic8 { u64 at; };
AT_ADDRESS(4) buffer Signed4 { i32 at; };
AT_ADDRESS(8) buffer Signed8 { i64 at; };

u32 load_atomically4(u64 at) { return atomicLoad(Atomic4(at).at, RELAXED); }
u64 load_atomically8(u64 at) { return atomicLoad(Atomic8(at).at, RELAXED); }
// Two bytes are reached through the word that holds them.
u32 load_atomically2(u64 at) { return bitfieldExtract(load_atomically4(at & ~3ul), i32(at & 2) * 8, 16); }

// Replace the bits `old`, at `at`, with those that `changed` makes of them.
#define RETRY(T, bytes, address, extracted, replaced) \
  T old, seen = load_atomically##bytes(address); \
  for (;;) { \
    T whole = seen; \
    old = extracted; \
    T wanted = replaced; \
    if (wanted == whole) break; \
    seen = atomicCompSwap(Atomic##bytes(address).at, whole, wanted, RELAXED, 0, 0); \
    if (seen == whole) break; \
  }
#define RETRY8(changed) RETRY(u64, 8, at, whole, changed)
#define RETRY4(changed) RETRY(u32, 4, at, whole, changed)
#define RETRY2(changed) \
  i32 shift = i32(at & 2) * 8; \
  RETRY(u32, 4, at & ~3ul, bitfieldExtract(whole, shift, 16), bitfieldInsert(whole, changed, shift, 16))

// The instruction may flush. From 2^-101 up, y rounds a subnormal away and cancels to none, so there it is exact.
#if FLOAT_ATOMICS
AT_ADDRESS(4) buffer Float4 { f32 at; };
#define ADD_NATIVELY(address, y) \
  if (FAST_MATH == 1 || !(abs(y) < 3.9443045e-31)) return atomicAdd(Float4(address).at, y, RELAXED)
#else
#define ADD_NATIVELY(address, y)
#endif

// As in the host's records.h.
AT_ADDRESS(8) buffer Records {
  u64 alarm, capacity, used, words[];
};
// Where the record's values go, or -1 if it does not fit.
i64 reserve_record(Records records, i64 values, u64 tag, i64 x, i64 y, i64 z) {
  u64 at = atomicAdd(records.used, u64(4 + values), RELAXED);
  if (at == 0) Bytes4(records.alarm).at = 1;
  if (at + 4 + values > records.capacity) return -1;
  u32 first = u32(at);
  records.words[first] = tag;
  records.words[first + 1] = u64(x), records.words[first + 2] = u64(y), records.words[first + 3] = u64(z);
  return i64(at + 4);
}
