// A host that is hard on gputile. It runs the script on standard input, and exits with 1 and a reason if gputile fails.
//   survivor lua STEP     runs out of Lua's memory at every STEPth allocation in turn, from `require "gpu"` on
//   survivor own STEP     likewise with gputile's own allocations
//   survivor threads N    runs it on N threads at once, each with several states, of which one is shared in turns
// After a failure the same state must run the script in full, and closing it must give every block back.
#include <lauxlib.h>
#include <lua.h>
#include <lualib.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gputile.h"

enum { MOST_THREADS = 16, STATES_PER_THREAD = 2 };

// Refuses `refusals` allocations, once `granted` more have been made.
typedef struct Ration {
  atomic_long granted, refusals, refused;
} Ration;

static Ration for_lua, for_own;
static atomic_long blocks;
static char script[1 << 16];

static bool refuses(Ration *ration) {
  if (ration->refused >= ration->refusals || ration->granted-- > 0) return false;
  ration->refused++;
  return true;
}

static void *counted(void *block) {
  blocks += block != NULL;
  return block;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
void *__real_realloc(void *block, size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
int __real_posix_memalign(void **block, size_t alignment, size_t bytes);
void __real_free(void *block);

void *__wrap_realloc(void *block, size_t bytes) {
  return refuses(&for_own) ? NULL : block ? __real_realloc(block, bytes) : counted(__real_realloc(NULL, bytes));
}

void *__wrap_malloc(size_t bytes) { return __wrap_realloc(NULL, bytes); }

void *__wrap_calloc(size_t count, size_t bytes) {
  return refuses(&for_own) ? NULL : counted(__real_calloc(count, bytes));
}

char *__wrap_strdup(const char *text) {
  char *copy = __wrap_malloc(strlen(text) + 1);
  return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

int __wrap_posix_memalign(void **block, size_t alignment, size_t bytes) {
  return refuses(&for_own) || __real_posix_memalign(block, alignment, bytes) || !counted(*block);
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
  void *block;
  return __wrap_posix_memalign(&block, alignment, bytes) ? NULL : block;
}

void __wrap_free(void *block) {
  blocks -= block != NULL;
  __real_free(block);
}
// NOLINTEND(bugprone-reserved-identifier)

static void *allocate_for_lua(void *context, void *block, size_t old_bytes, size_t bytes) {
  (void)context;
  if (bytes) return (!block || bytes > old_bytes) && refuses(&for_lua) ? NULL : __real_realloc(block, bytes);
  __real_free(block);
  return NULL;
}

static void require(bool holds, const char *what, long trial, const char *detail) {
  if (holds) return;
  fprintf(stderr, "%s, in trial %ld: %s\n", what, trial, detail);
  exit(1);
}

static int open_and_run(lua_State *L) {
  luaL_requiref(L, "gpu", luaopen_gpu, true);
  lua_pushvalue(L, 1);
  lua_call(L, 0, 0);
  return 0;
}

// NULL, or the error.
static const char *attempt(lua_State *L) {
  lua_settop(L, 1);
  lua_pushcfunction(L, open_and_run);
  lua_pushvalue(L, 1);
  return lua_pcall(L, 1, 0, 0) ? lua_tostring(L, -1) : NULL;
}

static void starve(Ration *ration, long step) {
  long trial = 0, errors = 0;
  for (bool reached = true; reached; trial++) {
#if LUA_VERSION_NUM == 504
    lua_State *L = lua_newstate(allocate_for_lua, NULL);
#else
    lua_State *L = lua_newstate(allocate_for_lua, NULL, 0);
#endif
    luaL_openlibs(L);
    require(!luaL_loadbuffer(L, script, strlen(script), "=script"), "no script", trial, "");
    // Lua and gputile both collect and try again, so two refusals are the least that is sure to be felt.
    ration->granted = trial / 2 * step;
    ration->refused = 0;
    ration->refusals = trial % 2 ? 1L << 30 : 2;
    const char *error = attempt(L);
    ration->refusals = 0;
    reached = ration->refused > 0;
    errors += error != NULL;
    require(!error || (reached && strstr(error, "memory")), "the error is not about memory", trial, error);
    if (error) error = attempt(L);
    require(!error, "the state did not recover", trial, error);
    lua_close(L);
    require(!blocks, "a leak", trial, "blocks outlive the state");
  }
  printf("%ld trials, %ld errors\n", trial, errors);
}

static void run(lua_State *L) {
  int status = gputile_run(L, script, NULL);
  require(!status, "the script failed", 0, gputile_error(L));
}

static void *work(void *shared) {
  static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
  lua_State *states[STATES_PER_THREAD];
  for (int i = 0; i < STATES_PER_THREAD; i++) run(states[i] = gputile_open());
  pthread_mutex_lock(&turn);
  run(shared);
  pthread_mutex_unlock(&turn);
  for (int i = 0; i < STATES_PER_THREAD; i++) {
    run(states[i]);
    gputile_close(states[i]);
  }
  return NULL;
}

static void crowd(long count) {
  pthread_t threads[MOST_THREADS];
  lua_State *shared = gputile_open();
  for (long i = 0; i < count; i++) require(!pthread_create(&threads[i], NULL, work, shared), "no thread", i, "");
  for (long i = 0; i < count; i++) pthread_join(threads[i], NULL);
  gputile_close(shared);
  require(!blocks, "a leak", 0, "blocks outlive the states");
  printf("%ld threads\n", count);
}

int main(int count, char **arguments) {
  long number = count == 3 ? strtol(arguments[2], NULL, 10) : 0;
  if (number < 1 || !fread(script, 1, sizeof script - 1, stdin)) return 2;
  if (!strcmp(arguments[1], "threads"))
    crowd(number < MOST_THREADS ? number : MOST_THREADS);
  else
    starve(strcmp(arguments[1], "lua") == 0 ? &for_lua : &for_own, number);
  return 0;
}
