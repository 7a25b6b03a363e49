// The threads that help the calling one. It is member 0 of the pool, and they are members 1, 2, and so on.
#pragma once

#include "cpu/cpu.h"

// Costs are roughly in elements handled, of which a microsecond has about 10,000.
enum {
  SHARE_COST = 1 << 16, // work below this is over before a worker that is awake would be of use
  WAKE_COST = 1 << 19,  // likewise for one that sleeps
};

// Some items of work, to be done in any order by any members.
typedef struct PoolJob {
  CpuPool *pool;
  // Takes items by pool_claim until there are none.
  void (*run)(struct PoolJob *job, int member);
  // May be NULL. Called now and then on the calling thread, while that waits.
  void (*idle)(struct PoolJob *job);
  int64_t items, claim;  // so many are claimed together
  int64_t spared;        // at the end of a stretch, which a member that is at work does sooner than any other
  bool in_order;         // they must start in rising order
  int members;           // that have been offered it
  _Atomic bool deserted; // a worker has left items that were spared for it
} PoolJob;

// Zeroed but for `member`, it has claimed nothing yet.
typedef struct Claim {
  int member, passed;
  int64_t first, end;
} Claim;

// Returns when all is done. The caller starts alone, unless the cost is known to be worth sharing.
void pool_run(PoolJob *job, int64_t cost);
// From the caller's `run`, which has found that its work costs at least this much.
void pool_share(PoolJob *job, int64_t cost);
bool pool_claim(PoolJob *job, Claim *claim);
// A member's scratch memory, which starts on a cache line. NULL if memory ran out.
char *pool_frame(CpuPool *pool, int index, size_t bytes);
