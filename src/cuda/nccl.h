// The part of NCCL that gputile uses, declared here so that the build needs none. All of it is in version 2.10.
#pragma once

#include "cuda/driver.h"

typedef struct ncclComm *ncclComm_t;
typedef struct ncclUniqueId {
  char internal[128];
} ncclUniqueId;

enum { NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN };
enum { NCCL_U8 = 1, NCCL_I32, NCCL_U32, NCCL_I64, NCCL_U64, NCCL_F16, NCCL_F32, NCCL_F64, NCCL_BF16 };

// X(name, parameters). Each returns 0, or the code of an error.
// clang-format off
#define NCCL_FUNCTIONS(X) \
  X(ncclGetUniqueId, (ncclUniqueId *id)) \
  X(ncclCommInitRank, (ncclComm_t *comm, int size, ncclUniqueId id, int rank)) \
  X(ncclCommDestroy, (ncclComm_t comm)) \
  X(ncclGroupStart, (void)) \
  X(ncclGroupEnd, (void)) \
  X(ncclAllReduce, (const void *from, void *to, size_t count, int type, int op, ncclComm_t comm, CUstream stream)) \
  X(ncclReduceScatter, (const void *from, void *to, size_t count, int type, int op, ncclComm_t comm, CUstream stream)) \
  X(ncclAllGather, (const void *from, void *to, size_t count, int type, ncclComm_t comm, CUstream stream)) \
  X(ncclBroadcast, (const void *from, void *to, size_t count, int type, int root, ncclComm_t comm, CUstream stream)) \
  X(ncclSend, (const void *from, size_t count, int type, int peer, ncclComm_t comm, CUstream stream)) \
  X(ncclRecv, (void *to, size_t count, int type, int peer, ncclComm_t comm, CUstream stream))
// clang-format on

typedef struct Nccl {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define X(name, parameters) int(*name) parameters;
  NCCL_FUNCTIONS(X)
#undef X
  const char *(*ncclGetErrorString)(int code);
  ncclComm_t comm; // NULL until the first collective
} Nccl;
