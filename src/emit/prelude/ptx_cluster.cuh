// Clusters: blocks that run together and reach each other's shared memory. A block's rank is its id modulo their
// number.

// It orders nothing but the barrier_init before a fence_barrier_init.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

INLINE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A release to the whole cluster would cost a third of a matmul's speed, and reads that are done need none.
INLINE void barrier_arrive_in(u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }" ::"r"(
          shared_address(barrier)),
      "r"(rank)
      : "memory");
}

// Sends 16 bytes to the shared memory of the block of that rank, and reports them to a barrier there.
INLINE void send_words(u32 to, const u32 (&x)[4], u32 barrier, u32 rank) {
  asm volatile(
      "{ .reg .b32 at, bar; mapa.shared::cluster.u32 at, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [at], {%3, %4, %5, %6}, [bar]; }" ::"r"(
          shared_address(to)),
      "r"(shared_address(barrier)), "r"(rank), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
      : "memory");
}

// As tensor_load, to the same offset, and the barrier at the same offset, in each block whose bit is set in `ranks`.
template <int RANK>
INLINE void tensor_multicast(u32 to, const TensorMap &map, const i32 (&c)[RANK], u32 barrier, u16 ranks) {
#define MULTICAST(rank, list, ...) \
  if constexpr (RANK == rank) \
  asm volatile("cp.async.bulk.tensor." #rank \
               "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster" \
               " [%0], [%1, {" list "}], [%2], %3;" ::"r"(shared_address(to)), \
               "l"(&map), "r"(shared_address(barrier)), "h"(ranks), __VA_ARGS__ \
               : "memory")
  MULTICAST(2, "%4, %5", "r"(c[0]), "r"(c[1]));
  MULTICAST(3, "%4, %5, %6", "r"(c[0]), "r"(c[1]), "r"(c[2]));
  MULTICAST(4, "%4, %5, %6, %7", "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]));
  MULTICAST(5, "%4, %5, %6, %7, %8", "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]));
}
