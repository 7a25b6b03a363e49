// A GPU, through the Driver API.
#pragma once

#include "cuda/heap.h"
#include "cuda/nccl.h"
#include "cuda/nvrtc.h"
#include "runtime/messages.h"
#include "runtime/streams.h"

enum { MOST_SPARES = 1024, LARGEST_SPARE = 16 << 10, MOST_TEXTURES = 256 };

typedef struct CudaBackend {
  Backend backend;
  Driver driver;
  Nvrtc nvrtc;
} CudaBackend;

typedef struct Spare {
  CUdeviceptr address;
  size_t bytes;
} Spare;

typedef struct Textures {
  struct Texture *first;
  int count;
} Textures;

typedef struct CudaDevice {
  Device device;
  const Driver *driver;
  CUdevice handle;
  int has_pools;

  // Made when the device is first used.
  CUcontext context;
  CUcontext primary; // if we hold it
  CUmemoryPool pool;
  CudaHeap heap; // in place of the pool, if it can have none
  // Small buffers that the main stream has done with. Going through the pool would take as long as a launch.
  int spare_count;
  Spare spares[MOST_SPARES];

  // In device memory, where atomics are fast; made for the first kernel with messages.
  CUdeviceptr records[RECORD_KINDS];
  uint64_t *alarms; // one for each kind, in pinned memory
  bool *capturing;  // while the driver captures a graph, what stands for device.unread

  Textures textures;
  Textures *graph_textures; // while the driver captures a graph, which keeps its own

  Streams streams;
  Nccl nccl;
  signed char peers[MAX_DEVICES]; // by ordinal: 1 if it can read that GPU's memory, -1 if not, and 0 until it is asked
} CudaDevice;

// Asks what the GPU is, but makes no context. NULL if it is unusable.
Device *cuda_device_new(CudaBackend *cuda, int ordinal, Error *error);

// Driver calls go between these two, which make the device's context current and put back the one that the host had.
// cuda_leave turns the calls' result into an error that says what they were `doing`.
bool cuda_enter(CudaDevice *gpu, CUcontext *outer, Error *error);
bool cuda_leave(CudaDevice *gpu, CUcontext outer, CUresult result, const char *doing, Error *error);
// Between those. Makes sure that there is a buffer of this kind.
CUresult cuda_make_records(CudaDevice *gpu, RecordKind kind);
// After a launch. Waiting keeps a kernel's prints in order with the script's own, and safe from os.exit.
static inline bool cuda_deliver_prints(CudaDevice *gpu, Error *error) {
  return !gpu->device.unread[RECORDS_PRINTS] || gpu->capturing || gpu->device.ops->drain(&gpu->device, true, error);
}

// Below, the functions that have no comment are entries of DeviceOps.

// ---- streams.c

bool cuda_create_stream(Stream *stream, Error *error);
bool cuda_record_event(Stream *stream, void **event, Error *error);
bool cuda_await_event(Stream *stream, void *event, Error *error);
bool cuda_finish_event(Device *device, void *event, Error *error);
// These three go between cuda_enter and cuda_leave. This one leaves an event that is there already.
CUresult cuda_make_event(CudaDevice *gpu, void **event, unsigned flags);
// Waits for the current stream or for `all`.
CUresult cuda_synchronize(CudaDevice *gpu, bool all);
// And their events. The main stream is not ours to destroy.
void cuda_destroy_streams(CudaDevice *gpu);

// ---- launch.c

bool cuda_prepare(Device *device, const Launch *launch, Error *error);
bool cuda_launch(Device *device, const Launch *launch, Error *error);
Code *cuda_load(Device *device, const Compilation *compilation, Error *error);
void cuda_unload(Code *code);

// ---- collectives.c

bool cuda_collective(Device *device, const Collective *collective, const Use *to, const Use *from, Error *error);
// Between cuda_enter and cuda_leave, after a wait.
void cuda_disconnect(CudaDevice *gpu);

// ---- texture.c

// Between cuda_enter and cuda_leave. The handle stays where it is until the textures are dropped.
CUresult cuda_texture(CudaDevice *gpu, const Strided *array, const CUtexObject **handle);
// Waits for the device, if there are any.
void cuda_drop_textures(CudaDevice *gpu, Textures *textures);

// ---- graph.c

void *cuda_create_graph(Device *device, const Work *run, int count, Error *error);
bool cuda_launch_graph(void *made, Error *error);
void cuda_destroy_graph(void *made);
