// The host's version of src/emit/prelude/ptx_*.cuh. Kernels include it, so it includes no system header.
// What is only declared here is defined in the stand-in driver.
#pragma once

#include "emit/prelude/types.cuh"

#pragma GCC visibility push(default)

namespace standin {

enum class Input { F16, BF16, TF32, I8, U8, E4M3, E5M2 };
struct MmaForm {
  Input input;
  int columns;
  bool a_across, b_across;
};

template <class T> struct Operand;
#define OPERAND(T, NAME, SumType) \
  template <> struct Operand<T> { \
    static constexpr Input INPUT = Input::NAME; \
    typedef SumType Sum; \
  };
OPERAND(f16, F16, f32)
OPERAND(bf16, BF16, f32)
OPERAND(tf32, TF32, f32)
OPERAND(i8, I8, i32)
OPERAND(u8, U8, i32)
OPERAND(f8e4m3, E4M3, f32)
OPERAND(f8e5m2, E5M2, f32)
#undef OPERAND

void sync_first(int count);
void arrive_for_turn(int group, bool waits);
void before_atomic(const void *at, int bytes, bool polls);
void copy_wait(int pending);
void load_matrices(int count, bool transposed, u32 *to, u32 row);
void store_matrices(bool transposed, u32 row, const u32 *from);
void mma(Input input, bool short_f8_sums, void *d, const u32 *a, const u32 *b);
void wgmma(MmaForm form, void *d, const u32 *a_registers, u64 a, u64 b, bool add);
void wgmma_wait(int pending);
void set_registers(int count, bool more);
void tensor_load(int rank, u32 to, const TensorMap &map, const i32 *coordinates, u32 barrier);
void tensor_multicast(int rank, u32 to, const TensorMap &map, const i32 *coordinates, u32 barrier, u32 blocks);
void tensor_store(int rank, u32 from, const TensorMap &map, const i32 *coordinates, bool adds);
void tensor_store_wait(int pending);

// What a compiled kernel exports, as `standin_entry`.
struct Entry {
  const char *name;
  int threads, blocks, parameter_count;
  const int *parameter_bytes;
  void (*call)(void **parameters);
};

// For a kernel that the user wrote in CUDA C.
struct Shape {
  u32 x, y, z;
};
Shape thread_index(), block_index(), block_shape(), grid_shape();

constexpr u32 SHARED_START = 1024;

} // namespace standin

char *shared_memory();
inline u32 shared_address(u32 offset) { return standin::SHARED_START + offset; }
i32 thread_id();
u32 block_id();
u32 block_count();

void wait_for_earlier_kernels();
void sync_block();
template <int THREADS> void sync_first() {
  static_assert(THREADS > 0 && THREADS % 32 == 0, "a barrier counts whole warps");
  standin::sync_first(THREADS);
}
void sync_warp();
inline void fence_device() {}
u32 shuffle_word(u32 x, i32 lane);
u32 shuffle_word_xor(u32 x, i32 lanes);

inline bool any_lane(bool x) {
  for (i32 lanes = 1; lanes < 32; lanes *= 2) x = shuffle_word_xor(x, lanes) | x;
  return x;
}
inline u32 unknown_zero() { return 0; }
template <class T> T opaque(T x) { return x; }
template <class T> T opaque_here(T x) { return x; }
template <int COUNT> void store_words(void *to, const u32 (&x)[COUNT], bool enabled) {
  struct alignas(4 * COUNT) Words {
    u32 words[COUNT];
  } copy;
  for (int i = 0; i < COUNT; i++) copy.words[i] = x[i];
  if (enabled) *(Words *)to = copy;
}
f32 filter(u64 handle, f32 y, f32 x);
inline f32 divide_quickly(f32 x, f32 y) { return x / y; }
f32 exp2_flush(f32 x);
f32 minimum(f32 x, f32 y);
f32 maximum(f32 x, f32 y);
f32 widen(f16 x);
f32 widen(bf16 x);
f32 widen(f8e4m3 x);
f32 widen(f8e5m2 x);
f16 narrow(f32 x, As<f16>);
bf16 narrow(f32 x, As<bf16>);
f8e4m3 narrow(f32 x, As<f8e4m3>);
f8e5m2 narrow(f32 x, As<f8e5m2>);
u32 narrow_pair(f32 x, f32 y, As<f16>);
u32 narrow_pair(f32 x, f32 y, As<bf16>);
u32 fma_pair(u32 x, u32 y, u32 z, As<f16>);
u32 fma_pair(u32 x, u32 y, u32 z, As<bf16>);
inline u32 and_or(u32 x, u32 kept, u32 set) { return (x & kept) | set; }
inline u32 spread_pair(u8 x, u8 y) { return x | y << 16; }

inline f32 flush(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
// Only the dtypes that have an instruction are allowed, as on the device.
#define ATOMIC(name, allowed, polls, value, ...) \
  template <class T> __attribute__((no_sanitize_thread)) T name(T *at, ##__VA_ARGS__) { \
    static_assert(allowed, "no atomic instruction for this dtype"); \
    standin::before_atomic(at, sizeof(T), polls); \
    T old = *at; \
    *at = value; \
    return old; \
  }
#define IS(Type) __is_same(T, Type)
ATOMIC(native_add, IS(i32) || IS(u32) || IS(u64) || IS(f64), false, old + x, T x)
ATOMIC(add_flush, IS(f32), false, flush(flush(old) + flush(x)), T x)
ATOMIC(native_min, IS(i32) || IS(u32) || IS(i64) || IS(u64), false, x < old ? x : old, T x)
ATOMIC(native_max, IS(i32) || IS(u32) || IS(i64) || IS(u64), false, x > old ? x : old, T x)
ATOMIC(native_and, IS(i32) || IS(u32) || IS(i64) || IS(u64), false, (old & x), T x)
ATOMIC(native_or, IS(i32) || IS(u32) || IS(i64) || IS(u64), false, old | x, T x)
ATOMIC(native_xor, IS(i32) || IS(u32) || IS(i64) || IS(u64), false, old ^ x, T x)
ATOMIC(native_exchange, IS(i32) || IS(u32) || IS(u64) || IS(f32), true, x, T x)
ATOMIC(native_cas, IS(u16) || IS(i32) || IS(u32) || IS(u64), true, old == expected ? x : old, T expected, T x)
ATOMIC(native_load, true, true, old)
ATOMIC(native_store, true, false, x, T x)
#undef IS
#undef ATOMIC

#if STANDIN_AMPERE
void copy_async(u32 to, const void *from, i32 bytes);
void copy_commit();
template <int PENDING> void copy_wait() { standin::copy_wait(PENDING); }
template <int COUNT, bool TRANSPOSED> void load_matrices(u32 *to, u32 row) {
  static_assert(COUNT == 2 || COUNT == 4);
  standin::load_matrices(COUNT, TRANSPOSED, to, row);
}
void mma(As<f64>, f64 *d, const f64 *a, const f64 *b);
#define F8_MMA (STANDIN_SM >= 89)
template <class T> void mma(As<T>, typename standin::Operand<T>::Sum *d, const u32 *a, const u32 *b) {
  static_assert(F8_MMA || standin::Operand<T>::INPUT < standin::Input::E4M3, "an f8 mma needs sm_89");
  standin::mma(standin::Operand<T>::INPUT, STANDIN_SM == 89, d, a, b);
}
#endif

#if STANDIN_TMA
bool elect_one();
template <int COUNT> void give_up_registers() { standin::set_registers(COUNT, false); }
template <int COUNT> void claim_registers() { standin::set_registers(COUNT, true); }
void fence_async();

void barrier_init(u32 offset, u32 arrivals);
void fence_barrier_init();
inline void prefetch_map(const TensorMap &) {}
void barrier_arrive(u32 offset);
void barrier_arrive_expecting(u32 offset, u32 bytes);
void barrier_arrive_after_copies(u32 offset);
void barrier_wait(u32 offset, u32 parity);

template <int RANK> void tensor_load(u32 to, const TensorMap &map, const i32 (&c)[RANK], u32 barrier) {
  static_assert(RANK >= 2 && RANK <= 5);
  standin::tensor_load(RANK, to, map, c, barrier);
}
template <int RANK> void tensor_store(u32 from, const TensorMap &map, const i32 (&c)[RANK]) {
  static_assert(RANK >= 2 && RANK <= 5);
  standin::tensor_store(RANK, from, map, c, false);
}
template <int RANK> void tensor_add(u32 from, const TensorMap &map, const i32 (&c)[RANK]) {
  static_assert(RANK >= 2 && RANK <= 5);
  standin::tensor_store(RANK, from, map, c, true);
}
void tensor_store_commit();
template <int PENDING> void tensor_store_wait() { standin::tensor_store_wait(PENDING); }
template <bool TRANSPOSED> void store_matrices(u32 row, const u32 *from) {
  standin::store_matrices(TRANSPOSED, row, from);
}
#endif

#if STANDIN_WGMMA
void wgmma_fence();
void wgmma_commit();
template <int PENDING> void wgmma_wait() { standin::wgmma_wait(PENDING); }
template <int COLUMNS, class T, bool A, bool B>
void wgmma(Wgmma<COLUMNS, T, A, B>, typename standin::Operand<T>::Sum *d, u64 a, u64 b, bool add) {
  standin::wgmma({standin::Operand<T>::INPUT, COLUMNS, A, B}, d, nullptr, a, b, add);
}
template <int COLUMNS, class T, bool B>
void wgmma(Wgmma<COLUMNS, T, false, B>, typename standin::Operand<T>::Sum *d, const u32 *a, u64 b, bool add) {
  standin::wgmma({standin::Operand<T>::INPUT, COLUMNS, false, B}, d, a, 0, b, add);
}
inline void take_turn(i32 group) { standin::arrive_for_turn(group, true); }
inline void pass_turn(i32 group) { standin::arrive_for_turn(1 - group, false); }
inline void end_basic_block() {}
inline void pin(f32 &) {}
inline void pin(i32 &) {}
inline void pin(u32 &) {}
#endif

#if STANDIN_CLUSTERS
void sync_cluster();
u32 cluster_rank();
void barrier_arrive_in(u32 offset, u32 rank);
void send_words(u32 to, const u32 (&x)[4], u32 offset, u32 rank);
template <int RANK> void tensor_multicast(u32 to, const TensorMap &map, const i32 (&c)[RANK], u32 barrier, u16 ranks) {
  static_assert(RANK >= 2 && RANK <= 5);
  standin::tensor_multicast(RANK, to, map, c, barrier, ranks);
}
#endif

#pragma GCC visibility pop
