// Collectives on a GPU's memory, through NCCL, which is opened for the first of them.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "cuda/device.h"
#include "runtime/environment.h"

// A toolkit and conda put it beside NVRTC, and pip in a package beside NVRTC's. It is never closed.
static void *load_library(CudaBackend *cuda) {
  static const char *const folders[] = {".", "../../nccl/lib"};
  const char *chosen = environment("GPUTILE_NCCL"), *nvrtc = cuda->nvrtc.files[0].path;
  void *library = dlopen(chosen ? chosen : "libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  for (int i = 0; !library && !chosen && i < COUNT_OF(folders); i++) {
    char path[PATH_BYTES + 64];
    snprintf(path, sizeof path, "%.*s/%s/libnccl.so.2", (int)(strrchr(nvrtc, '/') - nvrtc), nvrtc, folders[i]);
    library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  }
  return library;
}

static bool open_nccl(CudaDevice *gpu, Error *error) {
  void *library = load_library((CudaBackend *)gpu->device.backend);
  if (!library)
    return error_set(
        error, "cannot load NCCL: %s; run 'pip install nvidia-nccl-cu%d', or set GPUTILE_NCCL to the library's path",
        dlerror(), gpu->driver->version < 13000 ? 12 : 13);
#define X(name, parameters) \
  if (!(*(void **)&gpu->nccl.name = dlsym(library, #name))) \
    return error_set(error, "this is not NCCL 2.10 or later: it lacks " #name);
  NCCL_FUNCTIONS(X)
  X(ncclGetErrorString, )
#undef X
  return true;
}

static bool check(const CudaDevice *gpu, int code, const char *doing, Error *error) {
  return !code || error_set(error, "NCCL failed on %s while %s: %s; NCCL_DEBUG=WARN makes it say why", gpu->device.id,
                            doing, gpu->nccl.ncclGetErrorString(code));
}

static bool connect_ranks(CudaDevice *gpu, Team *team, Error *error) {
  Nccl *nccl = &gpu->nccl;
  ncclUniqueId id = {0};
  ncclComm_t comm = NULL;
  if (!open_nccl(gpu, error) || (team->rank == 0 && !check(gpu, nccl->ncclGetUniqueId(&id), "starting", error)) ||
      !team_share(team, &id, sizeof id, error) ||
      !check(gpu, nccl->ncclCommInitRank(&comm, team->size, id, team->rank), "joining the other ranks' GPUs", error))
    return false;
  nccl->comm = comm;
  return true;
}

static int exchange(const Nccl *nccl, const Collective *call, void *to, const void *from, CUstream stream) {
  size_t sent = payload_bytes(&call->sent), received = payload_bytes(&call->received);
  int code = nccl->ncclGroupStart();
  if (code) return code;
  if (call->to != NOBODY && sent) code = nccl->ncclSend(from, sent, NCCL_U8, call->to, nccl->comm, stream);
  if (call->from != NOBODY && received && !code)
    code = nccl->ncclRecv(to, received, NCCL_U8, call->from, nccl->comm, stream);
  int ended = nccl->ncclGroupEnd();
  return code ? code : ended;
}

static int enqueue(const Nccl *nccl, const Collective *call, void *to, const void *from, CUstream stream) {
  static const int types[DTYPE_COUNT] = {
      [DTYPE_I32] = NCCL_I32, [DTYPE_U32] = NCCL_U32,   [DTYPE_I64] = NCCL_I64, [DTYPE_U64] = NCCL_U64,
      [DTYPE_F16] = NCCL_F16, [DTYPE_BF16] = NCCL_BF16, [DTYPE_F32] = NCCL_F32, [DTYPE_F64] = NCCL_F64};
  static const int ops[] = {
      [REDUCE_SUM] = NCCL_SUM, [REDUCE_PROD] = NCCL_PROD, [REDUCE_MAX] = NCCL_MAX, [REDUCE_MIN] = NCCL_MIN};
  if (call->kind == COLLECTIVE_EXCHANGE) return exchange(nccl, call, to, from, stream);
  int type = types[call->sent.dtype], op = ops[call->reduction];
  size_t count = payload_size(&call->received), bytes = payload_bytes(&call->sent);
  if (!bytes) return 0;
  switch (call->kind) {
  case COLLECTIVE_ALL_REDUCE: return nccl->ncclAllReduce(from, to, count, type, op, nccl->comm, stream);
  case COLLECTIVE_REDUCE_SCATTER: return nccl->ncclReduceScatter(from, to, count, type, op, nccl->comm, stream);
  case COLLECTIVE_ALL_GATHER: return nccl->ncclAllGather(from, to, bytes, NCCL_U8, nccl->comm, stream);
  default: return nccl->ncclBroadcast(from, to, bytes, NCCL_U8, call->from, nccl->comm, stream);
  }
}

bool cuda_collective(Device *device, const Collective *collective, const Use *to, const Use *from, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  CUstream stream = gpu->streams.current->handle;
  CUcontext outer;
  if (!cuda_enter(gpu, &outer, error)) return false;
  bool queued =
      (gpu->nccl.comm || connect_ranks(gpu, device->runtime->team, error)) &&
      check(gpu, enqueue(&gpu->nccl, collective, to->first, from->first, stream), "queueing a collective", error);
  cuda_leave(gpu, outer, CUDA_SUCCESS, "", error);
  return queued;
}

// It may wait for the other ranks, which a broken team cannot count on.
void cuda_disconnect(CudaDevice *gpu) {
  if (gpu->nccl.comm && team_is_whole(gpu->device.runtime->team)) gpu->nccl.ncclCommDestroy(gpu->nccl.comm);
}
