// A ring whose tiles are the same in SHARERS blocks of a cluster, with ranks STEP apart. Each producer fetches a part
// of a tile for all of them, so a slot is free only when the warps of all have let go of it.
template <int SHARERS, int STEP, int DATA, int SLOT_BYTES, int STAGES, int BARRIERS>
struct SharedRing : Ring<DATA, SLOT_BYTES, STAGES, BARRIERS> {
  static METHOD u32 first_rank() { return cluster_rank() & ~((SHARERS - 1) * STEP); }
  static METHOD u16 sharers() { return ((1 << SHARERS * STEP) - 1) / ((1 << STEP) - 1) << first_rank(); }

  METHOD void release() {
    sync_warp();
    u32 lane = thread_id() % 32;
    if (lane < SHARERS) barrier_arrive_in(this->empty(this->tail), first_rank() + lane * STEP);
    if (++this->tail == STAGES) this->tail = 0;
  }
  METHOD void drain() {
    NO_UNROLL for (int slot = 0; slot < STAGES; slot++) {
      barrier_wait(this->empty(this->head), this->parity ^ 1);
      this->advance();
    }
  }
};

// Adds up an accumulator over the PARTS blocks of a split job, whose ranks are STEP apart. Each warp sends SENT bytes
// to the same warp of its owner, which adds them in the order of the parts. VECTORS is as in lowering.h.
template <int PARTS, int STEP, int DATA, int BARRIERS, int SENT, u64 VECTORS> struct Join {
  static constexpr int ROW = 32 * 16; // one vector of each lane

  static METHOD bool is_sent(int vector) { return VECTORS >> (vector < 63 ? vector : 63) & 1; }
  static METHOD void init(u32 warps) {
    for (u32 warp = 0; warp < warps; warp++) barrier_init(BARRIERS + 8 * warp, 1);
  }
  // Waits until every warp of every part has come here.
  static METHOD void meet(u32 barrier) {
    sync_warp();
    u32 lane = thread_id() % 32;
    if (lane < PARTS) barrier_arrive_in(barrier, lane * STEP + cluster_rank() % STEP);
    barrier_wait(barrier, 0);
  }
  template <int COUNT, class T> static METHOD void sum(T *x) {
    constexpr int LENGTH = 16 / sizeof(T);
    u32 warp = shuffle_word(thread_id() / 32, 0), owner = warp % PARTS, part = cluster_rank() / STEP;
    u32 barrier = BARRIERS + 8 * (warp / PARTS), at = DATA + warp / PARTS * (PARTS - 1) * SENT + thread_id() % 32 * 16;
    T term[LENGTH], total[LENGTH];
    if (owner != part) {
      at += (part - (part > owner)) * SENT;
      UNROLL for (int i = 0; i < COUNT; i += LENGTH) {
        if (!is_sent(i / LENGTH)) continue;
        UNROLL for (int j = 0; j < LENGTH; j++) term[j] = x[(i + j) % COUNT];
        Vector<T, LENGTH> vector;
        vector.set(term, 1);
        send_words(at, bitcast<Vector<u32, 4>>(vector).parts, barrier, owner * STEP + cluster_rank() % STEP);
        at += ROW;
      }
      return;
    }
    if (elect_one()) barrier_arrive_expecting(barrier, (PARTS - 1) * SENT);
    barrier_wait(barrier, 0);
    UNROLL for (int i = 0; i < COUNT; i += LENGTH) {
      if (!is_sent(i / LENGTH)) continue;
      UNROLL for (u32 from = 0; from < PARTS; from++) {
        UNROLL for (int j = 0; j < LENGTH; j++) term[j] = x[(i + j) % COUNT];
        if (from != part) read_shared<LENGTH>(term, at + (from - (from > part)) * SENT);
        UNROLL for (int j = 0; j < LENGTH; j++) total[j] = from ? plus(total[j], term[j]) : term[j];
      }
      UNROLL for (int j = 0; j < LENGTH && j < COUNT; j++) x[i + j] = total[j];
      at += ROW;
    }
  }
  template <class T> static METHOD T plus(T x, T y) { return add(x, y); }
  static METHOD f32 plus(f32 x, f32 y) { return x + y; }
  static METHOD f64 plus(f64 x, f64 y) { return x + y; }
};
