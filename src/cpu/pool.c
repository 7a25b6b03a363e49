// Shares a job between the calling thread and a pool of workers.
//
// Each member starts on a stretch of the items that is its own, and so meets the same memory in one job after another;
// then it helps with the others' stretches, but for their last few items, whose memory is likely in their owner's
// cache. The caller takes back an offer that a worker has not yet accepted, so it never waits for one to wake. Waking
// costs more than many a job, so a worker spins for a moment before it sleeps.
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "cpu/elements.h"
#include "cpu/loops.h"
#include "runtime/environment.h"

#define SPIN_SECONDS 300e-6
enum { SPINS_A_YIELD = 512, WAIT_NANOSECONDS = 20000000, USUAL_CACHE_BYTES = 1 << 20 };

typedef enum MemberState { IDLE, OFFERED, WORKING, CLOSING } MemberState;

typedef struct Member {
  _Alignas(CACHE_LINE) _Atomic MemberState state;
  atomic_bool sleeps;
  PoolJob *job;
  CpuPool *pool;
  pthread_t thread;
  char *frame;
  size_t frame_bytes;
  _Alignas(CACHE_LINE) _Atomic int64_t next; // of its stretch
  int64_t end;
} Member;

struct CpuPool {
  int threads, started; // both count the caller
  size_t cache_bytes;
  pid_t process;    // that the workers belong to
  int64_t unshared; // the cost of the jobs that have just run alone, one hard on another
  double last_alone;
  atomic_int awake;       // workers
  atomic_int waking_core; // on which the caller last woke them
  atomic_bool caller_sleeps;
  pthread_mutex_t lock; // for going to sleep
  pthread_cond_t offered, finished;
  Member members[];
};

// False if the state stays the same for too long. A thread that is waited for may need this very core.
static bool spin_while(const Member *member, MemberState state) {
  for (double until = 0;; sched_yield()) {
    for (int i = 0; i < SPINS_A_YIELD; i++) {
      if (atomic_load_explicit(&member->state, memory_order_acquire) != state) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
    double now = seconds_now();
    if (until == 0) until = now + SPIN_SECONDS;
    if (now > until) return false;
  }
}

// Whoever has decided to sleep holds the lock until it does.
static void wake(CpuPool *pool, pthread_cond_t *condition) {
  pthread_mutex_lock(&pool->lock);
  pthread_mutex_unlock(&pool->lock);
  pthread_cond_broadcast(condition);
}

// ---- Workers

// Linux may wake a thread on its waker's core though others are idle, and leave the two there for many milliseconds.
static void leave_core(int core) {
  cpu_set_t allowed, others;
  if (core < 0 || sched_getcpu() != core || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  others = allowed;
  CPU_CLR((size_t)core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

static void *work(void *context) {
  Member *self = context;
  CpuPool *pool = self->pool;
  for (MemberState state = IDLE; state != CLOSING;) {
    if (!spin_while(self, IDLE)) {
      pthread_mutex_lock(&pool->lock);
      self->sleeps = true;
      pool->awake--;
      if (self->state == IDLE) pthread_cond_wait(&pool->offered, &pool->lock);
      pool->awake++;
      self->sleeps = false;
      pthread_mutex_unlock(&pool->lock);
      if (self->state != CLOSING) leave_core(pool->waking_core);
    }
    state = OFFERED;
    if (!atomic_compare_exchange_strong(&self->state, &state, WORKING)) continue;
    self->job->run(self->job, (int)(self - pool->members));
    if (self->next < self->end && !self->job->in_order) self->job->deserted = true;
    self->state = IDLE;
    if (pool->caller_sleeps) wake(pool, &pool->finished);
  }
  return NULL;
}

// A forked child has none of its parent's workers, and their lock in any state.
static void adopt(CpuPool *pool) {
  pid_t process = getpid();
  if (pool->process == process) return;
  pool->process = process;
  pool->started = 1;
  pool->awake = 0;
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->offered, NULL);
  pthread_cond_init(&pool->finished, NULL);
}

// Signals are for the host's own threads. A worker that cannot start is done without.
static void start_workers(CpuPool *pool, int members) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; pool->started < members; pool->started++) {
    Member *member = &pool->members[pool->started];
    member->pool = pool;
    member->sleeps = false;
    if (pthread_create(&member->thread, NULL, work, member)) break;
    pool->awake++;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// ---- Jobs

// Many short jobs in a row are together worth waking the workers for.
static bool is_worth_sharing(CpuPool *pool, int64_t cost) {
  if (cost < SHARE_COST) return false;
  if (cost >= WAKE_COST || pool->awake) return true;
  double now = seconds_now();
  pool->unshared = cost + (now - pool->last_alone < SPIN_SECONDS ? pool->unshared : 0);
  pool->last_alone = now;
  return pool->unshared >= 4 * WAKE_COST;
}

static bool any_sleeps(const CpuPool *pool, int members) {
  for (int i = 1; i < members; i++)
    if (pool->members[i].sleeps) return true;
  return false;
}

void pool_share(PoolJob *job, int64_t cost) {
  CpuPool *pool = job->pool;
  if (job->members > 1) return;
  int64_t first = pool->members[0].next, left = job->items - first;
  int members = (int)LESSER(pool->threads, left + (first > 0));
  if (members < 2 || !is_worth_sharing(pool, cost)) return;
  job->members = members;
  for (int i = 0; i < members && !job->in_order; i++) {
    atomic_store_explicit(&pool->members[i].next, first + left * i / members, memory_order_relaxed);
    pool->members[i].end = first + left * (i + 1) / members;
  }
  for (int i = 1; i < members; i++) {
    pool->members[i].job = job;
    atomic_store_explicit(&pool->members[i].state, OFFERED, memory_order_release);
  }
  adopt(pool);
  // Having read this late, a worker that is about to sleep sees its offer.
  if (atomic_fetch_add(&pool->awake, 0) < pool->started - 1 && any_sleeps(pool, members)) {
    pool->waking_core = sched_getcpu();
    wake(pool, &pool->offered);
  }
  if (pool->started < members) start_workers(pool, members);
}

bool pool_claim(PoolJob *job, Claim *claim) {
  for (int stretches = job->in_order ? 1 : job->members; claim->passed < stretches; claim->passed++) {
    Member *owner = &job->pool->members[(claim->member + claim->passed) % stretches];
    // The other cores' lines are slow to come, so all are asked for at once.
    for (int i = 0; claim->passed == 1 && i < stretches; i++) __builtin_prefetch(&job->pool->members[i].next);
    int64_t left = owner->end - atomic_load_explicit(&owner->next, memory_order_relaxed);
    if (left <= 0) continue;
    if (claim->passed && left <= job->spared && (owner == job->pool->members || owner->state == WORKING)) continue;
    claim->first = atomic_fetch_add(&owner->next, job->claim);
    claim->end = LESSER(claim->first + job->claim, owner->end);
    if (claim->first < claim->end) return true;
  }
  return false;
}

static void sleep_for(PoolJob *job, const Member *member) {
  CpuPool *pool = job->pool;
  pthread_mutex_lock(&pool->lock);
  pool->caller_sleeps = true;
  while (member->state == WORKING) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += WAIT_NANOSECONDS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    if (pthread_cond_timedwait(&pool->finished, &pool->lock, &until) && job->idle) job->idle(job);
  }
  pool->caller_sleeps = false;
  pthread_mutex_unlock(&pool->lock);
}

void pool_run(PoolJob *job, int64_t cost) {
  Member *members = job->pool->members;
  job->members = 1;
  atomic_store_explicit(&members[0].next, 0, memory_order_relaxed);
  members[0].end = job->items;
  pool_share(job, cost);
  job->run(job, 0);
  for (int i = 1; i < job->members; i++) __builtin_prefetch(&members[i].state);
  for (Member *member = members + 1; member < members + job->members; member++) {
    MemberState state = member->state;
    if (state == OFFERED && atomic_compare_exchange_strong(&member->state, &state, IDLE)) continue;
    if (!spin_while(member, WORKING)) sleep_for(job, member);
  }
  if (!job->deserted) return;
  job->spared = 0;
  job->run(job, 0);
}

// Pages are touched only as they are used, and the buffer of a tile that stays in its array never is.
char *pool_frame(CpuPool *pool, int index, size_t bytes) {
  Member *member = &pool->members[index];
  if (bytes > member->frame_bytes) {
    char *memory = calloc(1, bytes + CACHE_LINE);
    if (!memory) return NULL;
    free(member->frame);
    member->frame = memory, member->frame_bytes = bytes;
  }
  return member->frame + (-(uintptr_t)member->frame & (CACHE_LINE - 1));
}

// ---- The pool

CpuPool *cpu_pool_new(void) {
  cpu_set_t allowed;
  int threads = sched_getaffinity(0, sizeof allowed, &allowed) ? CPU_SETSIZE : CPU_COUNT(&allowed);
  size_t bytes = sizeof(CpuPool) + (size_t)threads * sizeof(Member);
  CpuPool *pool = aligned_alloc(CACHE_LINE, bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->threads = threads;
  pool->cache_bytes = USUAL_CACHE_BYTES;
#ifdef _SC_LEVEL2_CACHE_SIZE
  long cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (cache > 0) pool->cache_bytes = (size_t)cache / 4 * 3;
#endif
  return pool;
}

void cpu_pool_free(CpuPool *pool) {
  if (!pool) return;
  adopt(pool);
  for (int i = 1; i < pool->started; i++) pool->members[i].state = CLOSING;
  wake(pool, &pool->offered);
  for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].thread, NULL);
  for (int i = 0; i < pool->threads; i++) free(pool->members[i].frame);
  pthread_mutex_destroy(&pool->lock);
  pthread_cond_destroy(&pool->offered);
  pthread_cond_destroy(&pool->finished);
  free(pool);
}

int cpu_pool_threads(const CpuPool *pool) { return pool->threads; }
size_t cpu_pool_cache_bytes(const CpuPool *pool) { return pool->cache_bytes; }
