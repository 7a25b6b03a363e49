// Runs a launch's blocks, and copies and fills of memory, on the pool's threads.
//
// A thread runs each block to its end, so a block may wait for any that has started. What a block's loops cost shows
// only as they run, so a launch may be shared after it has begun.
#include <stdatomic.h>

#include "cpu/check.h"
#include "cpu/elements.h"
#include "cpu/pool.h"

enum {
  POLL_COST = 1 << 22,   // between looks at whether to stop
  CLAIM_COST = 1 << 15,  // of the blocks that are claimed together
  SPARED_COST = 1 << 17, // of the blocks that are left to their owner
};

typedef struct LaunchJob {
  PoolJob job;
  const CpuLaunch *launch;
  RaceCheck *check;
  int64_t spent; // by the caller, at its next poll
  bool streams;
  atomic_bool abandoned;
} LaunchJob;

static void run_blocks(PoolJob *shared, int member) {
  LaunchJob *job = (LaunchJob *)shared;
  const CpuProgram *program = job->launch->program;
  const int64_t *sides = job->launch->grid->blocks;
  char *frame = pool_frame(shared->pool, member, program->frame_bytes);
  if (!frame) return;
  Foreseen foreseen[FORESEEN];
  Thread thread = {frame,       job->launch,  program->loops,      SHARE_COST,          job,
                   member == 0, job->streams, .check = job->check, .foreseen = foreseen};
  run_steps(&program->setup, &thread);
  int64_t *ids = (int64_t *)frame;
  int fastest = program->may_wait ? 0 : program->fastest_axis;
  const int order[GRID_RANK] = {fastest, fastest == 0, fastest == 2 ? 1 : 2};
  for (Claim claim = {.member = member}; pool_claim(shared, &claim);) {
    for (uint32_t i = 0, rest = (uint32_t)claim.first; i < GRID_RANK; rest /= (uint32_t)sides[order[i++]])
      ids[order[i]] = rest % (uint32_t)sides[order[i]];
    for (int64_t block = claim.first; block < claim.end; block++) {
      if (atomic_load_explicit(&job->abandoned, memory_order_relaxed)) return;
      run_steps(&program->block, &thread);
      thread_spend(&thread, STEP_COST + program->block.cost);
      for (int i = 0; i < GRID_RANK && ++ids[order[i]] == sides[order[i]]; i++) ids[order[i]] = 0;
    }
  }
}

static void ask_host(PoolJob *shared) {
  LaunchJob *job = (LaunchJob *)shared;
  const CpuLaunch *launch = job->launch;
  if (!job->abandoned && launch->interrupted && launch->interrupted(launch->context)) job->abandoned = true;
}

bool thread_poll(Thread *thread) {
  LaunchJob *job = thread->job;
  int64_t spent = thread->calling ? job->spent - thread->budget : 0;
  thread->budget = POLL_COST;
  if (thread->calling) {
    if (!job->check) pool_share(&job->job, spent);
    if (spent < WAKE_COST) thread->budget = WAKE_COST - spent;
    job->spent = WAKE_COST;
    ask_host(&job->job);
  }
  return !job->abandoned;
}

void thread_abandon(Thread *thread) { thread->job->abandoned = true; }

static double bytes_of(const Arguments *arguments) {
  double total = 0;
  for (int i = 0; i < arguments->array_count; i++) {
    const Strided *array = arguments->arrays[i];
    double bytes = dtype_bytes(array->dtype);
    for (int axis = 0; axis < array->rank; axis++) bytes *= array->strides[axis] ? (double)array->shape[axis] : 1;
    total += bytes;
  }
  return total;
}

bool cpu_launch(CpuPool *pool, const CpuLaunch *launch, Error *error) {
  const CpuProgram *program = launch->program;
  if (!pool_frame(pool, 0, program->frame_bytes)) return error_no_memory(error);
  const int64_t *sides = launch->grid->blocks;
  int64_t blocks = sides[0] * sides[1] * sides[2], cost = STEP_COST + program->block.cost + program->loops_cost;
  // A claim is small beside a thread's share, so that they finish together. A block that others may wait for is never
  // left queued behind one that is running.
  int64_t claim = program->may_wait ? 1 : LESSER(CLAIM_COST / cost, blocks / (16 * cpu_pool_threads(pool)));
  LaunchJob job = {
      {pool, run_blocks, ask_host, blocks, GREATER(claim, 1), SPARED_COST / cost, .in_order = program->may_wait},
      launch,
      .spent = SHARE_COST,
      .streams = bytes_of(launch->arguments) >
                 (double)cpu_pool_cache_bytes(pool) * (double)LESSER(cpu_pool_threads(pool), blocks)};
  if (program->checked && !(job.check = check_new(launch, error))) return error_no_memory(error);
  pool_run(&job.job, job.check ? 0 : blocks * LESSER(cost, WAKE_COST));
  if (job.check && !check_free(job.check)) return false;
  return !job.abandoned || error_set(error, "interrupted");
}

// ---- Copies and fills

enum { PIECE_BYTES = 1 << 15, BYTES_A_COST = 2 };

typedef struct MemoryJob {
  PoolJob job;
  char *to;
  const char *from;
  size_t bytes;
  int width; // of the element at `from` that is repeated; 0 for a copy
} MemoryJob;

static void write_memory(const MemoryJob *job, size_t first, size_t end) {
  if (job->width)
    loops_choose()->fill(job->to + first, job->from, job->width, (int64_t)(end - first) / job->width);
  else
    memcpy(job->to + first, job->from + first, end - first);
}

static void write_pieces(PoolJob *shared, int member) {
  const MemoryJob *job = (MemoryJob *)shared;
  for (Claim claim = {.member = member}; pool_claim(shared, &claim);)
    write_memory(job, (size_t)claim.first * PIECE_BYTES, LESSER((size_t)claim.end * PIECE_BYTES, job->bytes));
}

void cpu_write(CpuPool *pool, char *to, const char *from, int width, size_t bytes) {
  int64_t pieces = (int64_t)((bytes - 1) / PIECE_BYTES + 1), cost = (int64_t)(bytes / BYTES_A_COST);
  MemoryJob job = {{pool, write_pieces, .items = pieces, .spared = SPARED_COST * BYTES_A_COST / PIECE_BYTES},
                   to,
                   from,
                   bytes,
                   width};
  if (cost < SHARE_COST) {
    write_memory(&job, 0, bytes);
    return;
  }
  job.job.claim = pieces / (16 * cpu_pool_threads(pool)) + 1;
  pool_run(&job.job, cost);
}
