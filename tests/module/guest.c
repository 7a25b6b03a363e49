// A host with threads, DLPack tensors, and a CUDA context and stream of its own. Prints "ok", or what went wrong.
//   guest threads|dlpack|context DEVICE
#include <dlfcn.h>
#include <gputile.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"

static _Thread_local struct lua_State *L;
static const char *device;

#define CHECK(condition) check(condition, #condition)
static void check(bool holds, const char *condition) {
  if (holds) return;
  printf("%s: %s\n", condition, L ? gputile_error(L) : "");
  exit(1);
}

static void *work(void *unused) {
  for (int round = 0; round < 2; round++) {
    L = gputile_open();
    CHECK(!gputile_run(L,
                       "local add = gpu.kernel(function(a) a:store(1, a:load(1, 8) + 1) end)\n"
                       "local a, stream = gpu.zeros(8), gpu.stream()\n"
                       "for i = 1, 50 do\n"
                       "  local graph = gpu.capture(function() add:launch(1, a) add:launch(1, a) end)\n"
                       "  stream:run(graph.launch, graph)\n"
                       "  assert(a:clone()[8] == 2 * i)\n"
                       "end",
                       NULL));
    gputile_close(L);
  }
  return unused;
}

static void threads(void) {
  pthread_t all[4];
  for (int i = 0; i < COUNT_OF(all); i++) pthread_create(&all[i], NULL, work, NULL);
  for (int i = 0; i < COUNT_OF(all); i++) pthread_join(all[i], NULL);
}

// As dlpack.h nests it.
typedef struct DLManagedTensorVersioned {
  uint32_t version[2];
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *);
  uint64_t flags;
  struct {
    void *data;
    int32_t device[2], ndim;
    struct {
      uint8_t code, bits;
      uint16_t lanes;
    } dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
  } dl_tensor;
} Tensor;

static void count_deletion(Tensor *tensor) { ++*(int *)tensor->manager_ctx; }

static void dlpack(void) {
  int16_t values[] = {1, 2, 3, 4, 5};
  int deletions = 0;
  Tensor given = {
      {1, 3}, &deletions, count_deletion, 1, {values, {1, 0}, 1, {0, 16, 1}, (int64_t[]){2}, (int64_t[]){2}, 2}};
  Tensor wrong = given, *lent, *late;
  L = gputile_open();
  CHECK(!gputile_from_dlpack(L, "a", &given));
  CHECK(!gputile_run(L, "assert(a.dtype == 'i16' and a[1] == 2 and a[2] == 4 and not pcall(a.fill, a, 0))", NULL));
  wrong.dl_tensor.dtype.code = 5;
  CHECK(gputile_from_dlpack(L, "b", &wrong) && strstr(gputile_error(L), "type code 5"));
  wrong.version[0] = 2;
  CHECK(gputile_from_dlpack(L, "b", &wrong) && strstr(gputile_error(L), "DLPack 2") && !deletions);
  CHECK(!gputile_run(L, "a:free()", NULL) && deletions == 1);

  CHECK(!gputile_run(L, "a = gpu.array({{1, 2, 3}, {4, 5, 6}}, 'bf16'); t = a:transpose()", NULL));
  CHECK(!gputile_to_dlpack(L, "t", &lent) && lent->version[0] == 1 && !lent->flags);
  CHECK(lent->dl_tensor.device[0] == (strcmp(device, "cpu") ? 2 : 1) && lent->dl_tensor.dtype.code == 4);
  CHECK(lent->dl_tensor.shape[0] == 3 && lent->dl_tensor.strides[0] == 1 && lent->dl_tensor.strides[1] == 3);
  CHECK(!gputile_run(L, "a:free(); assert(gpu.memory().used == 12)", NULL) && !gputile_from_dlpack(L, "b", lent));
  CHECK(!gputile_run(L, "assert(b[3][2] == 6); b:free()", NULL));
  CHECK(!gputile_run(L, "a = gpu.full(2, gpu.complex(1, 2), 'c128')", NULL) && !gputile_to_dlpack(L, "a", &lent));
  CHECK(lent->dl_tensor.dtype.code == 5 && lent->dl_tensor.dtype.bits == 128 && !gputile_from_dlpack(L, "b", lent));
  CHECK(!gputile_run(L, "assert(b[2] == gpu.complex(1, 2)); a:free(); b:free()", NULL));
  CHECK(!gputile_run(L, "assert(gpu.memory().used == 0); a = gpu.ones(1)", NULL));
  CHECK(gputile_to_dlpack(L, "b", &late) && !gputile_to_dlpack(L, "a", &late));
  gputile_close(L);
  late->deleter(late);
}

static void context(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  Driver d;
#define X(name, suffix, parameters) *(void **)&d.name = dlsym(library, #name #suffix);
  DRIVER_FUNCTIONS(X)
  CUresult (*create)(CUcontext *, unsigned, CUdevice);
  *(void **)&create = dlsym(library, "cuCtxCreate_v2");
  CUcontext own = NULL, current;
  CUstream stream = NULL;
  CUmemoryPool pool;
  CUdeviceptr memory;
  CHECK(!d.cuInit(0) && !create(&own, 0, 0) && !d.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  CHECK(!d.cuMemPoolCreate(&pool, &(CUmemPoolProps){.allocType = 1, .locationType = 1}));
  CHECK(!d.cuMemAllocFromPoolAsync(&memory, 8, pool, stream));

  L = gputile_open();
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  gputile_array array = {(void *)(uintptr_t)memory, "cuda:0", "i32", (int64_t[]){2}, NULL, 1, 0};
  CHECK(!gputile_run(L, "one = gpu.ones(1, 'i32'); stream = gpu.stream()", NULL));
  CHECK(!gputile_set_stream(L, "cuda:0", stream) && !gputile_wrap(L, "a", &array, NULL, NULL));
  for (int round = 7; round < 9; round++) {
    int seen[2], active;
    CHECK(!d.cuMemsetD32Async(memory, round, 2, stream));
    CHECK(!gputile_run(L, "stream:run(a.copy, a:slice(1, 2, 2), one)", NULL));
    CHECK(!d.cuMemcpyDtoHAsync(seen, memory, 8, stream) && !d.cuStreamSynchronize(stream));
    CHECK(seen[0] == round && seen[1] == 1);
    CHECK(!d.cuDevicePrimaryCtxGetState(0, &(unsigned){0}, &active) && !active);
  }
  CHECK(!gputile_run(L, "for _, other in ipairs(gpu.devices()) do assert(a:to(other)[2] == 1) end", NULL));
  CHECK(!d.cuCtxGetCurrent(&current) && current == own);
  gputile_close(L);
  L = NULL;
  CHECK(!d.cuCtxGetCurrent(&current) && current == own && !d.cuMemFreeAsync(memory, stream));
  CHECK(!d.cuStreamSynchronize(stream) && !d.cuStreamDestroy(stream) && !d.cuMemPoolDestroy(pool));
}

int main(int count, char **words) {
  if (count != 3) return 2;
  setenv("GPUTILE_DEVICE", device = words[2], 1);
  (!strcmp(words[1], "threads") ? threads : !strcmp(words[1], "dlpack") ? dlpack : context)();
  puts("ok");
  return 0;
}
