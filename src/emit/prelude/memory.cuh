// Moves COUNT neighbouring elements in one instruction. They travel as whole words, which keeps narrow ones packed.

template <class T> INLINE T from_bits(Bits<T> bits, As<T>) { return bitcast<T>(bits); }
INLINE bool from_bits(u8 bits, As<bool>) { return bits != 0; }

template <class T, int COUNT> struct alignas(sizeof(T) * COUNT) Vector {
  static constexpr int BYTES = sizeof(T), SHARING = BYTES >= 4 ? 1 : BYTES * COUNT >= 4 ? 4 / BYTES : COUNT;
  typedef typename Word<BYTES * SHARING>::Type Part;
  Part parts[COUNT / SHARING];

  METHOD void get(T *to) const {
    UNROLL for (int i = 0; i < COUNT; i++) to[i] = from_bits(parts[i / SHARING] >> i % SHARING * 8 * BYTES, As<T>());
  }
  METHOD void set(const T *from, int step) {
    UNROLL for (int i = 0; i < COUNT; i++) {
      Part bits = (Part)bitcast<Bits<T>>(from[i * step]) << i % SHARING * 8 * BYTES;
      parts[i / SHARING] = i % SHARING ? parts[i / SHARING] | bits : bits;
    }
  }
};

// An offset that is not `inside` may be anything at all.
template <int COUNT, class T> INLINE void read(T *to, const T *array, i64 offset, bool inside, T pad) {
  Vector<T, COUNT> vector;
  vector.set(&pad, 0);
  if (inside) vector = *(const Vector<T, COUNT> *)(array + offset);
  vector.get(to);
}
// `from` may hold words of packed elements.
template <int COUNT, class From, class T> INLINE void write(const From *from, T *array, i64 offset, bool inside) {
  Vector<From, COUNT> vector;
  vector.set(from, 1);
  if constexpr (COUNT > 1 && sizeof vector >= 8)
    store_words((void *)((u64)array + offset * sizeof(T)), bitcast<Vector<u32, sizeof vector / 4>>(vector).parts,
                inside);
  else if (inside)
    *(Vector<From, COUNT> *)(array + offset) = vector;
}
// Only the offset is hidden, since NVRTC must still see which array this is to use the read-only cache.
template <class T> INLINE T *moved(T *array, i64 offset) {
  return (T *)((char *)array + opaque((u64)offset * sizeof(T)));
}
template <int COUNT, class T> INLINE void read_shared(T *to, i32 offset) {
  Vector<T, COUNT> vector = *(const Vector<T, COUNT> *)(shared_memory() + offset);
  vector.get(to);
}
template <int COUNT, class T> INLINE void write_shared(const T *from, i32 offset, bool owner) {
  Vector<T, COUNT> vector;
  vector.set(from, 1);
  if (owner) *(Vector<T, COUNT> *)(shared_memory() + offset) = vector;
}

OUTLINE u32 add_tiny(u32 *at, f32 x) {
  for (u32 seen = native_load(at);;) {
    u32 old = seen, sum = bitcast<u32>(bitcast<f32>(old) + x);
    if (sum == old || (seen = native_cas(at, old, sum)) == old) return old;
  }
}
// From 2^-101 up, x rounds a subnormal away and cancels to none, so the instruction is exact. Zero changes only -0.
INLINE f32 native_add(f32 *at, f32 x) {
  if (!(fabsf(x) < 0x1p-101f)) return add_flush(at, x);
  return bitcast<f32>(x == 0 ? native_cas((u32 *)at, 0x80000000u, bitcast<u32>(x)) : add_tiny((u32 *)at, x));
}

// The index that a padding mode reads in place of one outside 0 .. extent - 1. Seldom needed, and long.
OUTLINE i64 wrap_far(i64 index, i64 extent, bool mirror) {
  i64 turn = mod(index, mirror ? 2 * extent : extent);
  return turn < extent ? turn : 2 * extent - 1 - turn;
}
INLINE i64 wrap(i64 index, i64 extent, bool mirror) {
  return (u64)index < (u64)extent ? index : wrap_far(index, extent, mirror);
}
