// Tiles on their way between arrays and the tensor cores.

// A queue of STAGES slots that the producer fills and every other warp reads. Each slot has a `full`
// barrier, which opens when its bytes have landed, and an `empty` one, which opens when each warp has let go of it.
template <int DATA, int SLOT_BYTES, int STAGES, int BARRIERS> struct Ring {
  u32 head = 0, parity = 0, tail = 0;

  static METHOD u32 full(u32 slot) { return BARRIERS + 16 * slot; }
  static METHOD u32 empty(u32 slot) { return BARRIERS + 16 * slot + 8; }
  static METHOD void init(u32 fillers, u32 warps) {
    UNROLL for (int slot = 0; slot < STAGES; slot++) {
      barrier_init(full(slot), fillers);
      barrier_init(empty(slot), warps);
    }
  }
  METHOD i32 advance() {
    i32 data = DATA + head * SLOT_BYTES;
    if (++head == STAGES) head = 0, parity ^= 1;
    return data;
  }

  // Returns the slot's data, and sets the barrier that its copies must report to.
  METHOD i32 claim(u32 &barrier, u32 bytes) {
    barrier_wait(empty(head), parity ^ 1);
    barrier_arrive_expecting(barrier = full(head), bytes);
    return advance();
  }
  // For a ring that the producer's threads fill by copy_async.
  METHOD i32 claim() {
    barrier_wait(empty(head), parity ^ 1);
    return DATA + head * SLOT_BYTES;
  }
  METHOD void fill() {
    barrier_arrive_after_copies(full(head));
    advance();
  }
  METHOD i32 acquire() {
    barrier_wait(full(head), parity);
    return advance();
  }
  // Lets go of the oldest slot that this warp holds.
  METHOD void release() {
    if (elect_one()) barrier_arrive(empty(tail));
    if (++tail == STAGES) tail = 0;
  }
};

// A barrier among warps, each of which may do other work between its arrival and its wait.
template <int BARRIER> struct SplitBarrier {
  u32 parity = 0;

  static METHOD void init(u32 warps) { barrier_init(BARRIER, warps); }
  static METHOD void arrive() {
    sync_warp();
    if (elect_one()) barrier_arrive(BARRIER);
  }
  METHOD void await() {
    barrier_wait(BARRIER, parity);
    parity ^= 1;
  }
};

// Stages the TMA stores of an epilogue. A warp stores through two boxes of its own in turn, so it needs no barrier with
// other warps.
template <int DATA, int BOX_BYTES> struct StoreStage {
  u32 turn = 0;

  METHOD i32 open() {
    tensor_store_wait<1>();
    sync_warp();
    turn ^= 1;
    return DATA + (thread_id() / 32 * 2 + turn) * BOX_BYTES;
  }
  template <bool ADDS = false, int RANK>
  METHOD void send(i32 box, const TensorMap &map, const i32 (&coordinates)[RANK]) {
    fence_async();
    sync_warp();
    if (elect_one()) {
      if constexpr (ADDS) tensor_add(box, map, coordinates);
      if constexpr (!ADDS) tensor_store(box, map, coordinates);
      tensor_store_commit();
    }
  }
};
