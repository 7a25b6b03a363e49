// The driver's streams and events, which runtime/streams.c puts in order.
#include "cuda/cuda.h"
#include "cuda/device.h"

bool cuda_create_stream(Stream *stream, Error *error) {
  CudaDevice *gpu = (CudaDevice *)stream->device;
  CUcontext outer;
  CUstream handle = NULL;
  if (!cuda_enter(gpu, &outer, error)) return false;
  CUresult result = gpu->driver->cuStreamCreate(&handle, CU_STREAM_NON_BLOCKING);
  stream->handle = handle;
  return cuda_leave(gpu, outer, result, "making a stream", error);
}

CUresult cuda_make_event(CudaDevice *gpu, void **event, unsigned flags) {
  if (*event) return CUDA_SUCCESS;
  CUevent made;
  CUresult result = gpu->driver->cuEventCreate(&made, flags);
  if (!result) *event = made;
  return result;
}

bool cuda_record_event(Stream *stream, void **event, Error *error) {
  CudaDevice *gpu = (CudaDevice *)stream->device;
  CUcontext outer;
  if (!cuda_enter(gpu, &outer, error)) return false;
  CUresult result = cuda_make_event(gpu, event, CU_EVENT_DISABLE_TIMING);
  if (!result) result = gpu->driver->cuEventRecord(*event, stream->handle);
  return cuda_leave(gpu, outer, result, "ordering streams", error);
}

bool cuda_await_event(Stream *stream, void *event, Error *error) {
  CudaDevice *gpu = (CudaDevice *)stream->device;
  CUcontext outer;
  return cuda_enter(gpu, &outer, error) &&
         cuda_leave(gpu, outer, gpu->driver->cuStreamWaitEvent(stream->handle, event, 0), "ordering streams", error);
}

bool cuda_finish_event(Device *device, void *event, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  CUcontext outer;
  return cuda_enter(gpu, &outer, error) &&
         cuda_leave(gpu, outer, gpu->driver->cuEventSynchronize(event), "running queued work", error);
}

CUresult cuda_synchronize(CudaDevice *gpu, bool all) {
  Streams *streams = &gpu->streams;
  for (Stream *stream = streams->all; stream < streams->all + streams->count; stream++) {
    if (!all && stream != streams->current) continue;
    CUresult result = gpu->driver->cuStreamSynchronize(stream->handle);
    if (result) return result;
    stream_drained(stream);
  }
  return CUDA_SUCCESS;
}

void cuda_destroy_streams(CudaDevice *gpu) {
  Stream *main = gpu->streams.all;
  for (Stream *stream = main; stream < main + gpu->streams.count; stream++) {
    for (int i = 0; i < STREAM_EVENTS; i++)
      if (stream->ends[i]) gpu->driver->cuEventDestroy(stream->ends[i]);
    if (stream != main) gpu->driver->cuStreamDestroy(stream->handle);
  }
}

bool cuda_set_stream(Device *device, void *stream, Error *error) {
  if (device->is_absent) return true;
  if (((CudaDevice *)device)->context) return streams_adopt(device, stream, error);
  // There is no work to come after, and the choice of a context can still wait.
  device->streams->all->handle = stream;
  return true;
}
