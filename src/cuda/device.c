#include "cuda/device.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/target.h"
#include "lower/layout.h"
#include "runtime/environment.h"

// ---- The context

static bool is_live_context_of(CudaDevice *gpu) {
  CUdevice device;
  return !gpu->driver->cuCtxGetDevice(&device) && device == gpu->handle &&
         !cuda_make_event(gpu, gpu->streams.all->ends, CU_EVENT_DISABLE_TIMING);
}

// Takes the host's context if it is on this device. That is most often the primary one, which must then be held, or
// another of its users could end it; but holding a primary context that nobody uses would create it.
static CUresult choose_context(CudaDevice *gpu, CUcontext current) {
  const Driver *driver = gpu->driver;
  bool adopt = current && is_live_context_of(gpu);
  unsigned flags;
  int active = 1;
  CUcontext primary = NULL;
  CUresult result = adopt ? driver->cuDevicePrimaryCtxGetState(gpu->handle, &flags, &active) : CUDA_SUCCESS;
  if (!result && active) result = driver->cuDevicePrimaryCtxRetain(&primary, gpu->handle);
  if (result) return result;
  gpu->primary = primary;
  gpu->context = adopt ? current : primary;
  return CUDA_SUCCESS;
}

bool cuda_enter(CudaDevice *gpu, CUcontext *outer, Error *error) {
  *outer = NULL;
  CUresult result = gpu->driver->cuCtxGetCurrent(outer);
  if (!result && !gpu->context) result = choose_context(gpu, *outer);
  if (!result && *outer != gpu->context) result = gpu->driver->cuCtxSetCurrent(gpu->context);
  return !result || cuda_leave(gpu, NULL, result, "starting", error);
}

// A thread that had no context keeps ours, as it would the CUDA runtime's, and its next call has nothing to switch.
bool cuda_leave(CudaDevice *gpu, CUcontext outer, CUresult result, const char *doing, Error *error) {
  if (outer && outer != gpu->context) gpu->driver->cuCtxSetCurrent(outer);
  if (!result) return true;
  if (gpu->device.lost) return error_set(error, "%s was lost earlier, to %s", gpu->device.id, gpu->device.lost);
  if (driver_is_fault(result) && error != &gpu->device.runtime->unheard)
    gpu->driver->cuGetErrorName(result, &gpu->device.lost);
  char prefix[128];
  snprintf(prefix, sizeof prefix, "%s failed while %s", gpu->device.id, doing);
  return driver_error(gpu->driver, result, prefix, error);
}

// ---- Memory

// A pool of our own can keep freed memory across waits without changing how the host's pool behaves.
static CUresult make_pool(CudaDevice *gpu) {
  CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                               .locationType = CU_MEM_LOCATION_TYPE_DEVICE,
                               .locationId = gpu->handle};
  uint64_t keep_all = UINT64_MAX;
  CUresult result = gpu->driver->cuMemPoolCreate(&gpu->pool, &properties);
  return result ? result : gpu->driver->cuMemPoolSetAttribute(gpu->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all);
}

static CUresult take(CudaDevice *gpu, size_t bytes, CUdeviceptr *address) {
  if (!gpu->has_pools) return heap_take(gpu, bytes, address);
  // compute-sanitizer takes an asynchronous copy of a vector's first bytes for a read of all of it.
  bytes = (bytes + VECTOR_BYTES - 1) / VECTOR_BYTES * VECTOR_BYTES;
  return gpu->driver->cuMemAllocFromPoolAsync(address, bytes, gpu->pool, gpu->streams.current->handle);
}

static CUresult give(CudaDevice *gpu, CUdeviceptr address, size_t bytes, Stream *stream) {
  return gpu->has_pools ? gpu->driver->cuMemFreeAsync(address, stream->handle) : heap_give(gpu, address, bytes, stream);
}

static CUresult trim(CudaDevice *gpu) {
  if (!gpu->has_pools) return heap_trim(gpu);
  CUresult result = cuda_synchronize(gpu, true);
  return result ? result : gpu->driver->cuMemPoolTrimTo(gpu->pool, 0);
}

static void free_spares(CudaDevice *gpu) {
  while (gpu->spare_count) {
    Spare spare = gpu->spares[--gpu->spare_count];
    give(gpu, spare.address, spare.bytes, gpu->streams.all);
  }
}

// Only the latest few are looked at. 0 if none has this size.
static CUdeviceptr take_spare(CudaDevice *gpu, size_t bytes) {
  enum { SEARCHED = 16 };
  for (int i = gpu->spare_count - 1;
       gpu->streams.current == gpu->streams.all && i >= 0 && i >= gpu->spare_count - SEARCHED; i--) {
    if (gpu->spares[i].bytes != bytes) continue;
    CUdeviceptr address = gpu->spares[i].address;
    gpu->spares[i] = gpu->spares[--gpu->spare_count];
    return address;
  }
  return 0;
}

static CUresult take_memory(CudaDevice *gpu, size_t bytes, CUdeviceptr *address) {
  CUresult result = gpu->has_pools && !gpu->pool ? make_pool(gpu) : CUDA_SUCCESS;
  if (result) return result;
  result = take(gpu, bytes, address);
  if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  free_spares(gpu);
  result = trim(gpu);
  if (!result) result = take(gpu, bytes, address);
  if (result) trim(gpu); // a pool's failed attempt may keep all that it gathered
  return result;
}

static void release(Buffer *buffer) {
  CudaDevice *gpu = (CudaDevice *)buffer->device;
  Error *unheard = &gpu->device.runtime->unheard;
  Stream *stream = streams_before_free(buffer);
  bool spare = stream == gpu->streams.all && buffer->bytes <= LARGEST_SPARE;
  CUcontext outer;
  if (spare && gpu->spare_count < MOST_SPARES) {
    gpu->spares[gpu->spare_count++] = (Spare){(uintptr_t)buffer->data, buffer->bytes};
  } else if (stream && cuda_enter(gpu, &outer, unheard)) {
    if (spare) free_spares(gpu);
    cuda_leave(gpu, outer, give(gpu, (uintptr_t)buffer->data, buffer->bytes, stream), "freeing", unheard);
  }
}

// The memory is ours only from this point of the current stream on, so to other streams that is a write.
static bool allocate(Buffer *buffer, Error *error) {
  CudaDevice *gpu = (CudaDevice *)buffer->device;
  CUcontext outer;
  CUdeviceptr address = take_spare(gpu, buffer->bytes);
  if (!address && (!cuda_enter(gpu, &outer, error) ||
                   !cuda_leave(gpu, outer, take_memory(gpu, buffer->bytes, &address), "allocating", error)))
    return false;
  buffer->data = (char *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
  if (streams_order(buffer->device, &(Use){buffer, buffer->data, buffer->bytes, true}, 1, error)) return true;
  release(buffer);
  return false;
}

static bool pin(Buffer *buffer, Error *error) {
  CudaDevice *gpu = (CudaDevice *)buffer->pinner;
  CUcontext outer;
  return cuda_enter(gpu, &outer, error) &&
         cuda_leave(gpu, outer,
                    gpu->driver->cuMemHostAlloc((void **)&buffer->data, buffer->bytes, CU_MEMHOSTALLOC_PORTABLE),
                    "pinning memory", error);
}

static void unpin(Buffer *buffer) {
  CudaDevice *gpu = (CudaDevice *)buffer->pinner;
  Error *unheard = &gpu->device.runtime->unheard;
  CUcontext outer;
  if (cuda_enter(gpu, &outer, unheard))
    cuda_leave(gpu, outer, gpu->driver->cuMemFreeHost(buffer->data), "freeing", unheard);
}

static size_t reserved(Device *device) {
  CudaDevice *gpu = (CudaDevice *)device;
  uint64_t bytes = gpu->heap.reserved;
  if (gpu->pool) gpu->driver->cuMemPoolGetAttribute(gpu->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  return bytes;
}

// A pool is opened to other GPUs by itself, and all other memory of a context together.
static bool open_to(CudaDevice *owner, CudaDevice *reader) {
  const Driver *driver = owner->driver;
  Error *unheard = &owner->device.runtime->unheard;
  CUcontext outer;
  if (!cuda_enter(owner, &outer, unheard)) return false;
  CUmemAccessDesc access = {CU_MEM_LOCATION_TYPE_DEVICE, reader->handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUresult result = owner->has_pools && !owner->pool ? make_pool(owner) : CUDA_SUCCESS;
  if (!result && owner->has_pools) result = driver->cuMemPoolSetAccess(owner->pool, &access, 1);
  if (!cuda_leave(owner, outer, result, "sharing memory", unheard)) return false;
  if (owner->has_pools) return true;
  if (!cuda_enter(reader, &outer, unheard)) return false;
  result = driver->cuCtxEnablePeerAccess(owner->context, 0);
  if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) result = CUDA_SUCCESS;
  return cuda_leave(reader, outer, result, "sharing memory", unheard);
}

static bool has_peer(Device *device, Device *other) {
  CudaDevice *gpu = (CudaDevice *)device, *owner = (CudaDevice *)other;
  if (other->ordinal >= MAX_DEVICES) return false;
  signed char *known = &gpu->peers[other->ordinal];
  int can = 0;
  if (!*known)
    *known =
        !gpu->driver->cuDeviceCanAccessPeer(&can, gpu->handle, owner->handle) && can && open_to(owner, gpu) ? 1 : -1;
  return *known > 0;
}

static bool copy(Device *device, const Use *to, const Use *from, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  const Driver *driver = gpu->driver;
  CUstream stream = gpu->streams.current->handle;
  CUdeviceptr target = (uintptr_t)to->first, source = (uintptr_t)from->first;
  CUcontext outer;
  if (!cuda_enter(gpu, &outer, error)) return false;
  const Device *owner = from->buffer->device;
  CUresult result;
  if (owner->is_host)
    result = driver->cuMemcpyHtoDAsync(target, from->first, to->bytes, stream);
  else if (to->buffer->device->is_host)
    result = driver->cuMemcpyDtoHAsync(to->first, source, to->bytes, stream);
  else if (owner == device)
    result = driver->cuMemcpyDtoDAsync(target, source, to->bytes, stream);
  else
    result = driver->cuMemcpyPeerAsync(target, gpu->context, source, ((const CudaDevice *)owner)->context, to->bytes,
                                       stream);
  return cuda_leave(gpu, outer, result, "copying", error);
}

static bool fill(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  const Driver *driver = gpu->driver;
  CUcontext outer;
  if (!cuda_enter(gpu, &outer, error)) return false;
  CUstream stream = gpu->streams.current->handle;
  CUresult result = width == 1   ? driver->cuMemsetD8Async((uintptr_t)to, (uint8_t)pattern, count, stream)
                    : width == 2 ? driver->cuMemsetD16Async((uintptr_t)to, (uint16_t)pattern, count, stream)
                                 : driver->cuMemsetD32Async((uintptr_t)to, pattern, count, stream);
  return cuda_leave(gpu, outer, result, "filling", error);
}

// ---- Records and waiting

// It waits, since the next kernel may be on any stream.
static CUresult clear_records(CudaDevice *gpu, CUdeviceptr records, size_t words) {
  CUstream stream = gpu->streams.current->handle;
  CUresult result =
      gpu->driver->cuMemsetD8Async(records + offsetof(Records, used), 0, (1 + words) * sizeof(uint64_t), stream);
  return result ? result : gpu->driver->cuStreamSynchronize(stream);
}

CUresult cuda_make_records(CudaDevice *gpu, RecordKind kind) {
  if (gpu->records[kind]) return CUDA_SUCCESS;
  const Driver *driver = gpu->driver;
  CUresult result = CUDA_SUCCESS;
  if (!gpu->alarms)
    result = driver->cuMemHostAlloc((void **)&gpu->alarms, RECORD_KINDS * sizeof(uint64_t),
                                    CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  if (result) return result;
  gpu->alarms[kind] = 0;
  CUdeviceptr records = 0;
  Records header = {.alarm = (uintptr_t)&gpu->alarms[kind], .capacity = RECORD_WORDS};
  result = take_memory(gpu, RECORDS_BYTES, &records);
  if (!result) result = driver->cuMemcpyHtoDAsync(records, &header, sizeof header, gpu->streams.current->handle);
  if (!result) result = clear_records(gpu, records, RECORD_WORDS);
  if (!result)
    gpu->records[kind] = records;
  else if (records)
    give(gpu, records, RECORDS_BYTES, gpu->streams.current);
  return result;
}

static CUresult read_now(CudaDevice *gpu, void *to, CUdeviceptr from, size_t bytes) {
  CUresult result = gpu->driver->cuMemcpyDtoHAsync(to, from, bytes, gpu->streams.current->handle);
  return result ? result : gpu->driver->cuStreamSynchronize(gpu->streams.current->handle);
}

static CUresult read_records(CudaDevice *gpu, RecordKind kind) {
  if (!gpu->alarms[kind]) return CUDA_SUCCESS;
  Records header;
  CUresult result = read_now(gpu, &header, gpu->records[kind], sizeof header);
  if (result || !header.used) return result;
  size_t words = records_written(&header), bytes = sizeof header + words * sizeof(uint64_t);
  Records *records = malloc(bytes);
  if (!records) return CUDA_ERROR_OUT_OF_MEMORY;
  result = read_now(gpu, records, gpu->records[kind], bytes);
  if (!result) messages_deliver(&gpu->device, kind, records);
  free(records);
  if (!result) result = clear_records(gpu, gpu->records[kind], words);
  if (!result) gpu->alarms[kind] = 0;
  return result;
}

static bool drain(Device *device, bool all, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  CUcontext outer;
  if (!gpu->context) return true;
  if (!cuda_enter(gpu, &outer, error)) return false;
  // All streams share the records.
  CUresult result =
      cuda_synchronize(gpu, all || gpu->device.unread[RECORDS_PRINTS] || gpu->device.unread[RECORDS_TRAPS]);
  for (RecordKind kind = 0; kind < RECORD_KINDS; kind++)
    if (!result && gpu->device.unread[kind] && !(result = read_records(gpu, kind))) gpu->device.unread[kind] = false;
  return cuda_leave(gpu, outer, result, "running queued work", error);
}

// ---- Timing

static bool set_timestamp(Device *device, Timestamp *mark, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  CUcontext outer;
  if (!cuda_enter(gpu, &outer, error)) return false;
  CUresult result = cuda_make_event(gpu, &mark->event, CU_EVENT_DEFAULT);
  if (!result) result = gpu->driver->cuEventRecord(mark->event, gpu->streams.current->handle);
  return cuda_leave(gpu, outer, result, "timing", error);
}

static bool elapsed(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  CUcontext outer;
  float milliseconds = 0;
  if (!cuda_enter(gpu, &outer, error)) return false;
  CUresult result = gpu->driver->cuEventElapsedTime(&milliseconds, from.event, to.event);
  *seconds = 1e-3 * milliseconds;
  return cuda_leave(gpu, outer, result, "timing", error);
}

static void drop_timestamp(Device *device, Timestamp mark) {
  if (mark.event) ((CudaDevice *)device)->driver->cuEventDestroy(mark.event);
}

// ---- Opening and closing

static void close_device(Device *device) {
  CudaDevice *gpu = (CudaDevice *)device;
  const Driver *driver = gpu->driver;
  CUcontext outer = NULL;
  cuda_drop_textures(gpu, &gpu->textures);
  if (gpu->context && cuda_enter(gpu, &outer, &device->runtime->unheard)) {
    cuda_synchronize(gpu, true);
    cuda_disconnect(gpu);
    free_spares(gpu);
    for (int kind = 0; kind < RECORD_KINDS; kind++)
      if (gpu->records[kind]) give(gpu, gpu->records[kind], RECORDS_BYTES, gpu->streams.current);
    if (gpu->alarms) driver->cuMemFreeHost(gpu->alarms);
    if (gpu->has_pools)
      driver->cuStreamSynchronize(gpu->streams.current->handle);
    else
      heap_trim(gpu);
    cuda_destroy_streams(gpu);
    if (gpu->pool) driver->cuMemPoolDestroy(gpu->pool);
    driver->cuCtxSetCurrent(outer);
  }
  if (gpu->primary) {
    unsigned flags;
    int active = 1;
    driver->cuDevicePrimaryCtxRelease(gpu->handle);
    driver->cuDevicePrimaryCtxGetState(gpu->handle, &flags, &active);
    if (!active && outer == gpu->primary) driver->cuCtxSetCurrent(NULL); // it has just ended
  }
  free(gpu);
}

static bool describe(CudaDevice *gpu, Error *error) {
  const Driver *driver = gpu->driver;
  Device *device = &gpu->device;
  int major = 0, minor = 0;
  const struct {
    int *value, attribute;
  } questions[] = {{&device->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
                   {&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
                   {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
                   {&gpu->has_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED}};
  snprintf(device->id, sizeof device->id, "cuda:%d", device->ordinal);
  CUresult result = driver->cuDeviceGet(&gpu->handle, device->ordinal);
  if (!result) result = driver->cuDeviceGetName(device->name, sizeof device->name - 1, gpu->handle);
  if (!result) result = driver->cuDeviceTotalMem(&device->memory, gpu->handle);
  for (int i = 0; !result && i < COUNT_OF(questions); i++)
    result = driver->cuDeviceGetAttribute(questions[i].value, questions[i].attribute, gpu->handle);
  if (result) return driver_error(driver, result, device->id, error);

  int sm = 10 * major + minor;
  snprintf(device->arch, sizeof device->arch, "sm_%d%s", sm, sm == 90 ? "a" : "");

  const char *chosen = environment("GPUTILE_ARCH");
  if (chosen) {
    if (strlen(chosen) >= sizeof device->arch || cuda_arch_number(chosen) != sm)
      return error_set(error, "GPUTILE_ARCH is '%s', but %s (%s) runs sm_%d", chosen, device->id, device->name, sm);
    snprintf(device->arch, sizeof device->arch, "%s", chosen);
  }
  if (!cuda_parse_target(device->arch, &device->target))
    return error_set(error, "%s (%s) is %s, and gputile needs sm_75 or later", device->id, device->name, device->arch);
  return true;
}

static const DeviceOps ops = {
    .allocate = allocate,
    .release = release,
    .reserved = reserved,
    .copy = copy,
    .fill = fill,
    .prepare = cuda_prepare,
    .launch = cuda_launch,
    .load = cuda_load,
    .unload = cuda_unload,
    .drain = drain,
    .set_timestamp = set_timestamp,
    .elapsed = elapsed,
    .drop_timestamp = drop_timestamp,
    .close = close_device,
    .create_stream = cuda_create_stream,
    .record_event = cuda_record_event,
    .await_event = cuda_await_event,
    .finish_event = cuda_finish_event,
    .create_graph = cuda_create_graph,
    .launch_graph = cuda_launch_graph,
    .destroy_graph = cuda_destroy_graph,
    .pin = pin,
    .unpin = unpin,
    .has_peer = has_peer,
    .collective = cuda_collective,
};

Device *cuda_device_new(CudaBackend *cuda, int ordinal, Error *error) {
  CudaDevice *gpu = calloc(1, sizeof *gpu);
  if (!gpu) {
    error_no_memory(error);
    return NULL;
  }
  gpu->device = (Device){.ops = &ops, .runtime = cuda->backend.runtime, .backend = &cuda->backend, .ordinal = ordinal};
  gpu->driver = &cuda->driver;
  streams_init(&gpu->device, &gpu->streams);
  if (!describe(gpu, error)) return free(gpu), NULL;
  if (!*cuda->nvrtc.gpu_arch) snprintf(cuda->nvrtc.gpu_arch, sizeof cuda->nvrtc.gpu_arch, "%s", gpu->device.arch);
  return &gpu->device;
}
