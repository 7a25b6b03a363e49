// The part of the CUDA Driver API that gputile uses, declared here so that the build needs no toolkit.
// Functions are found in libcuda.so.1 under their exported names, whose signatures never change. All are in CUDA 12.0.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef int CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream; // NULL is the legacy default stream
typedef struct CUevent_st *CUevent;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUmemPoolHandle_st *CUmemoryPool;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef unsigned long long CUtexObject;

// Of the union in the middle, only pitch2D.
typedef struct CUDA_RESOURCE_DESC {
  int resType, padding;
  CUdeviceptr devPtr;
  int format;
  unsigned numChannels;
  size_t width, height, pitchInBytes;
  int reserved[22];
  unsigned flags, last_padding;
} CUDA_RESOURCE_DESC;

typedef struct CUDA_TEXTURE_DESC {
  int addressMode[3], filterMode;
  int unused[22];
} CUDA_TEXTURE_DESC;

typedef struct CUmemPoolProps {
  int allocType, handleTypes, locationType, locationId;
  void *win32SecurityAttributes;
  unsigned char reserved[64];
} CUmemPoolProps;

typedef struct CUmemAccessDesc {
  int locationType, locationId, flags;
} CUmemAccessDesc;

typedef struct CUlaunchAttribute {
  int id, padding;
  int value[16];
} __attribute__((aligned(8))) CUlaunchAttribute;

typedef struct CUlaunchConfig {
  unsigned grid[3], block[3], sharedMemBytes;
  CUstream hStream;
  const CUlaunchAttribute *attrs;
  unsigned numAttrs;
} CUlaunchConfig;

typedef struct CUtensorMap {
  uint64_t opaque[16];
} __attribute__((aligned(128))) CUtensorMap;

enum {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_NOT_INITIALIZED = 3,
  CUDA_ERROR_STUB_LIBRARY = 34,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,

  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  CU_EVENT_DEFAULT = 0,
  CU_EVENT_DISABLE_TIMING = 2,
  CU_STREAM_NON_BLOCKING = 1,
  CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  CU_MEMHOSTALLOC_PORTABLE = 1,
  CU_MEMHOSTALLOC_DEVICEMAP = 2,

  CU_MEM_ALLOCATION_TYPE_PINNED = 1,
  CU_MEM_LOCATION_TYPE_DEVICE = 1,
  CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
  CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4, // this and the next are uint64_t
  CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5,

  CU_RESOURCE_TYPE_PITCH2D = 3,
  CU_AD_FORMAT_UNSIGNED_INT8 = 0x01,
  CU_AD_FORMAT_UNSIGNED_INT16 = 0x02,
  CU_AD_FORMAT_HALF = 0x10,
  CU_AD_FORMAT_FLOAT = 0x20,
  CU_TR_ADDRESS_MODE_CLAMP = 1,
  CU_TR_FILTER_MODE_LINEAR = 1,

  CU_TENSOR_MAP_DATA_TYPE_UINT8 = 0,
  CU_TENSOR_MAP_DATA_TYPE_UINT16 = 1,
  CU_TENSOR_MAP_DATA_TYPE_UINT32 = 2,
  CU_TENSOR_MAP_DATA_TYPE_UINT64 = 4,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT16 = 6,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT32 = 7,
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 = 9,
  CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
  CU_TENSOR_MAP_SWIZZLE_NONE = 0,
  CU_TENSOR_MAP_SWIZZLE_32B = 1,
  CU_TENSOR_MAP_SWIZZLE_64B = 2,
  CU_TENSOR_MAP_SWIZZLE_128B = 3,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  CU_TENSOR_MAP_L2_PROMOTION_L2_256B = 3,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
};

// X(name, suffix of the exported name, parameters). Each returns a CUresult.
// clang-format off
#define DRIVER_FUNCTIONS(X) \
  X(cuInit, , (unsigned flags)) \
  X(cuDriverGetVersion, , (int *version)) \
  X(cuGetErrorName, , (CUresult result, const char **name)) \
  X(cuGetErrorString, , (CUresult result, const char **text)) \
  X(cuDeviceGetCount, , (int *count)) \
  X(cuDeviceGet, , (CUdevice *device, int ordinal)) \
  X(cuDeviceGetName, , (char *name, int length, CUdevice device)) \
  X(cuDeviceTotalMem, _v2, (size_t *bytes, CUdevice device)) \
  X(cuDeviceGetAttribute, , (int *value, int attribute, CUdevice device)) \
  X(cuDeviceCanAccessPeer, , (int *can, CUdevice device, CUdevice peer)) \
  X(cuDevicePrimaryCtxGetState, , (CUdevice device, unsigned *flags, int *active)) \
  X(cuDevicePrimaryCtxRetain, , (CUcontext *context, CUdevice device)) \
  X(cuDevicePrimaryCtxRelease, _v2, (CUdevice device)) \
  X(cuCtxGetCurrent, , (CUcontext *context)) \
  X(cuCtxSetCurrent, , (CUcontext context)) \
  X(cuCtxGetDevice, , (CUdevice *device)) \
  X(cuCtxEnablePeerAccess, , (CUcontext peer, unsigned flags)) \
  X(cuStreamCreate, , (CUstream *stream, unsigned flags)) \
  X(cuStreamDestroy, _v2, (CUstream stream)) \
  X(cuStreamBeginCapture, _v2, (CUstream stream, int mode)) \
  X(cuStreamEndCapture, , (CUstream stream, CUgraph *graph)) \
  X(cuStreamSynchronize, , (CUstream stream)) \
  X(cuStreamWaitEvent, , (CUstream stream, CUevent event, unsigned flags)) \
  X(cuEventCreate, , (CUevent *event, unsigned flags)) \
  X(cuEventDestroy, _v2, (CUevent event)) \
  X(cuEventRecord, , (CUevent event, CUstream stream)) \
  X(cuEventSynchronize, , (CUevent event)) \
  X(cuEventElapsedTime, , (float *milliseconds, CUevent start, CUevent end)) \
  X(cuGraphInstantiateWithFlags, , (CUgraphExec *executable, CUgraph graph, unsigned long long flags)) \
  X(cuGraphDestroy, , (CUgraph graph)) \
  X(cuGraphLaunch, , (CUgraphExec executable, CUstream stream)) \
  X(cuGraphExecDestroy, , (CUgraphExec executable)) \
  X(cuMemHostAlloc, , (void **address, size_t bytes, unsigned flags)) \
  X(cuMemFreeHost, , (void *address)) \
  X(cuMemAlloc, _v2, (CUdeviceptr *address, size_t bytes)) \
  X(cuMemFree, _v2, (CUdeviceptr address)) \
  X(cuMemPoolCreate, , (CUmemoryPool *pool, const CUmemPoolProps *properties)) \
  X(cuMemPoolDestroy, , (CUmemoryPool pool)) \
  X(cuMemPoolSetAttribute, , (CUmemoryPool pool, int attribute, void *value)) \
  X(cuMemPoolGetAttribute, , (CUmemoryPool pool, int attribute, void *value)) \
  X(cuMemPoolSetAccess, , (CUmemoryPool pool, const CUmemAccessDesc *list, size_t count)) \
  X(cuMemPoolTrimTo, , (CUmemoryPool pool, size_t bytes_to_keep)) \
  X(cuMemAllocFromPoolAsync, , (CUdeviceptr *address, size_t bytes, CUmemoryPool pool, CUstream stream)) \
  X(cuMemFreeAsync, , (CUdeviceptr address, CUstream stream)) \
  X(cuMemcpyHtoDAsync, _v2, (CUdeviceptr to, const void *from, size_t bytes, CUstream stream)) \
  X(cuMemcpyDtoHAsync, _v2, (void *to, CUdeviceptr from, size_t bytes, CUstream stream)) \
  X(cuMemcpyDtoDAsync, _v2, (CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)) \
  X(cuMemcpyPeerAsync, , \
    (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t bytes, CUstream stream)) \
  X(cuMemsetD8Async, , (CUdeviceptr to, unsigned char value, size_t count, CUstream stream)) \
  X(cuMemsetD16Async, , (CUdeviceptr to, unsigned short value, size_t count, CUstream stream)) \
  X(cuMemsetD32Async, , (CUdeviceptr to, unsigned value, size_t count, CUstream stream)) \
  X(cuModuleLoadData, , (CUmodule *module, const void *image)) \
  X(cuModuleUnload, , (CUmodule module)) \
  X(cuModuleGetFunction, , (CUfunction *function, CUmodule module, const char *name)) \
  X(cuFuncSetAttribute, , (CUfunction function, int attribute, int value)) \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, , \
    (int *blocks, CUfunction function, int threads, size_t shared_bytes)) \
  X(cuOccupancyMaxActiveClusters, , (int *clusters, CUfunction function, const CUlaunchConfig *config)) \
  X(cuLaunchKernelEx, , (const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra)) \
  X(cuTexObjectCreate, , \
    (CUtexObject *texture, const CUDA_RESOURCE_DESC *memory, const CUDA_TEXTURE_DESC *sampling, const void *view)) \
  X(cuTexObjectDestroy, , (CUtexObject texture)) \
  X(cuTensorMapEncodeTiled, , \
    (CUtensorMap *map, int data_type, uint32_t rank, void *address, const uint64_t *extents, \
     const uint64_t *stride_bytes, const uint32_t *box, const uint32_t *element_strides, int interleave, int swizzle, \
     int l2_promotion, int fill))
// clang-format on

typedef struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define X(name, suffix, parameters) CUresult(*name) parameters;
  DRIVER_FUNCTIONS(X)
#undef X
  int version; // 13000 for CUDA 13.0
} Driver;

// Loads and initialises the driver. On failure, `absent` tells a machine with no GPU from one whose GPU is unusable.
bool driver_open(Driver *driver, bool *absent, Error *error);
// Whether the context is lost, as when a kernel has faulted. The driver then answers every call in it with that result.
bool driver_is_fault(CUresult result);
// Sets the error to "<doing>: <name> (<text>)", and returns false.
bool driver_error(const Driver *driver, CUresult result, const char *doing, Error *error);
