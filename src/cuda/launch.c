// Launches a program on a GPU. Once there is code for a launch's facts, nothing allocates but a new texture.
#include <stdlib.h>
#include <string.h>

#include "cuda/device.h"
#include "runtime/program.h"

enum {
  SHARED_BYTES_WITHOUT_ASKING = 48 << 10,
  FIRST_DRIVER_TO_START_EARLY = 12030, // in graphs too
};

typedef struct CudaCode {
  Code code;
  CUmodule module;
  CUfunction function;
  unsigned threads, shared_bytes;
  int64_t most_workers; // blocks, or clusters of them
  int cluster_bits[CLUSTER_RANK], cluster_size;
  CUlaunchAttribute attributes[2];
  unsigned attribute_count;
  bool writes[RECORD_KINDS];
  TensorMapRecipe tensor_maps[MAX_TENSOR_MAPS];
  int parameter_count;
  Parameter parameters[];
} CudaCode;

// ---- Loading

static CUlaunchConfig launch_config(const CudaCode *code, int64_t workers) {
  return (CUlaunchConfig){.grid = {(unsigned)(workers * code->cluster_size), 1, 1},
                          .block = {code->threads, 1, 1},
                          .sharedMemBytes = code->shared_bytes,
                          .attrs = code->attributes,
                          .numAttrs = code->attribute_count};
}

// A persistent kernel gets as many workers as the GPU runs at once.
static CUresult count_workers(const CudaDevice *gpu, CudaCode *code, const Plan *plan) {
  const Driver *driver = gpu->driver;
  int workers = 0;
  CUresult result = CUDA_SUCCESS;
  if (plan->persistent && cluster_size(plan) > 1) {
    CUlaunchConfig config = launch_config(code, gpu->device.multiprocessors);
    result = driver->cuOccupancyMaxActiveClusters(&workers, code->function, &config);
  } else if (plan->persistent) {
    result = driver->cuOccupancyMaxActiveBlocksPerMultiprocessor(&workers, code->function, plan->threads,
                                                                 (size_t)plan->shared_bytes);
    workers *= gpu->device.multiprocessors;
  }
  code->most_workers = !plan->persistent ? INT32_MAX : workers ? workers : 1;
  return result;
}

static bool load_module(CudaDevice *gpu, CudaCode *code, const Compilation *compilation, Error *error) {
  const Driver *driver = gpu->driver;
  const Plan *plan = compilation->plan;
  CUcontext outer;

  if (!cuda_enter(gpu, &outer, error)) return false;
  CUresult result = driver->cuModuleLoadData(&code->module, compilation->binary);
  if (result) return cuda_leave(gpu, outer, result, "loading a kernel", error);
  result = driver->cuModuleGetFunction(&code->function, code->module, plan->entry ? plan->entry : compilation->entry);
  for (RecordKind kind = 0; kind < RECORD_KINDS; kind++)
    if (!result && code->writes[kind]) result = cuda_make_records(gpu, kind);
  // The limit counts static shared memory too, so ask well before it.
  if (!result && plan->shared_bytes > SHARED_BYTES_WITHOUT_ASKING / 2)
    result =
        driver->cuFuncSetAttribute(code->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, plan->shared_bytes);
  if (!result) result = count_workers(gpu, code, plan);
  if (result) driver->cuModuleUnload(code->module);
  return cuda_leave(gpu, outer, result, "loading a kernel", error);
}

Code *cuda_load(Device *device, const Compilation *compilation, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  const Plan *plan = compilation->plan;
  if (plan->parameters.count > MAX_PARAMETERS || plan->tensor_maps.count > MAX_TENSOR_MAPS) {
    error_set(error, "the kernel needs %d addresses, extents, strides and numbers, and the most is %d",
              plan->parameters.count, MAX_PARAMETERS);
    return NULL;
  }
  CudaCode *code = calloc(1, sizeof *code + (size_t)plan->parameters.count * sizeof(Parameter));
  if (!code) {
    error_no_memory(error);
    return NULL;
  }
  if (plan->starts_early && gpu->driver->version >= FIRST_DRIVER_TO_START_EARLY)
    code->attributes[code->attribute_count++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = {true}};
  if (cluster_size(plan) > 1) {
    code->attributes[code->attribute_count++] =
        (CUlaunchAttribute){CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {cluster_size(plan), 1, 1}};
    for (int axis = 0; axis < CLUSTER_RANK; axis++)
      code->cluster_bits[axis] = __builtin_ctz((unsigned)plan->cluster[axis]);
  }
  code->cluster_size = cluster_size(plan) > 1 ? cluster_size(plan) : 1; // the user's CUDA C has none
  code->threads = (unsigned)plan->threads;
  code->shared_bytes = (unsigned)plan->shared_bytes;
  for (int i = 0; i < plan->tensor_maps.count; i++) code->tensor_maps[i] = plan->tensor_maps.items[i];
  code->parameter_count = plan->parameters.count;
  for (int i = 0; i < plan->parameters.count; i++) {
    code->parameters[i] = plan->parameters.items[i];
    code->writes[RECORDS_PRINTS] |= code->parameters[i].kind == PARAMETER_PRINTS;
    code->writes[RECORDS_TRAPS] |= code->parameters[i].kind == PARAMETER_TRAPS;
  }
  if (load_module(gpu, code, compilation, error)) return &code->code;
  free(code);
  return NULL;
}

void cuda_unload(Code *code) {
  CudaDevice *gpu = (CudaDevice *)code->device;
  CUcontext outer;
  Error *unheard = &gpu->device.runtime->unheard;
  if (cuda_enter(gpu, &outer, unheard))
    cuda_leave(gpu, outer, gpu->driver->cuModuleUnload(((CudaCode *)code)->module), "unloading a kernel", unheard);
  free(code);
}

// ---- Launching

// TMA only moves and zeroes elements, so their size is all that it needs to know of the dtype.
static CUresult encode_tensor_map(const Driver *driver, const TensorMapRecipe *recipe, const Strided *array,
                                  CUtensorMap *map) {
  static const int type_of_size[] = {[1] = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                     [2] = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                     [4] = CU_TENSOR_MAP_DATA_TYPE_UINT32,
                                     [8] = CU_TENSOR_MAP_DATA_TYPE_UINT64};
  static const int type_of_float[DTYPE_COUNT] = {[DTYPE_F16] = CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                                                 [DTYPE_BF16] = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                                 [DTYPE_F32] = CU_TENSOR_MAP_DATA_TYPE_FLOAT32};
  static const int swizzle_of_span[] = {[0] = CU_TENSOR_MAP_SWIZZLE_NONE,
                                        [32 / 32] = CU_TENSOR_MAP_SWIZZLE_32B,
                                        [64 / 32] = CU_TENSOR_MAP_SWIZZLE_64B,
                                        [128 / 32] = CU_TENSOR_MAP_SWIZZLE_128B};
  static const uint32_t every_element[MAX_MAP_RANK] = {1, 1, 1, 1, 1};
  int size = dtype_bytes(array->dtype);
  uint64_t extents[MAX_MAP_RANK], strides[MAX_MAP_RANK] = {0};
  uint32_t box[MAX_MAP_RANK];
  for (int i = 0; i < recipe->rank; i++) {
    int axis = recipe->axes[i];
    extents[i] = (uint64_t)array->shape[axis];
    // The stride of an axis with one element may be anything, and must pass the driver's test of alignment.
    strides[i] = extents[i] == 1 ? 16 : (uint64_t)(array->strides[axis] * size);
    box[i] = (uint32_t)recipe->box[i];
  }
  int type = recipe->adds && dtype_is_float(array->dtype) ? type_of_float[array->dtype] : type_of_size[size];
  // Memory serves scattered short rows slowly, and the boxes that follow will want the rest of them.
  int promotion = recipe->box[0] * size < 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return driver->cuTensorMapEncodeTiled(map, type, (uint32_t)recipe->rank, array->data, extents, strides + 1, box,
                                        every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        swizzle_of_span[recipe->swizzle_bytes / 32], promotion,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

// The driver copies the parameters before it returns, so most are read from where they already lie.
static CUresult start(CudaDevice *gpu, const CudaCode *code, const Launch *launch) {
  const Strided *const *arrays = launch->arguments->arrays;
  const int64_t *blocks = launch->grid->blocks;
  CUtensorMap maps[MAX_TENSOR_MAPS];
  const void *values[MAX_PARAMETERS];
  for (int i = 0; i < code->parameter_count; i++) {
    int index = code->parameters[i].index, axis = code->parameters[i].axis;
    CUresult result = CUDA_SUCCESS;
    switch (code->parameters[i].kind) {
    case PARAMETER_DATA: values[i] = &arrays[index]->data; break;
    case PARAMETER_TEXTURE: {
      const CUtexObject *texture = NULL;
      result = cuda_texture(gpu, arrays[index], &texture);
      values[i] = texture;
      break;
    }
    case PARAMETER_EXTENT: values[i] = &arrays[index]->shape[axis]; break;
    case PARAMETER_STRIDE: values[i] = &arrays[index]->strides[axis]; break;
    case PARAMETER_NUMBER: values[i] = &launch->arguments->numbers[index]; break;
    case PARAMETER_NUM_BLOCKS: values[i] = &blocks[axis]; break;
    case PARAMETER_TAG: values[i] = &launch->program->tag; break;
    case PARAMETER_PRINTS:
    case PARAMETER_TRAPS: {
      RecordKind kind = code->parameters[i].kind == PARAMETER_PRINTS ? RECORDS_PRINTS : RECORDS_TRAPS;
      (gpu->capturing ? gpu->capturing : gpu->device.unread)[kind] = true;
      values[i] = &gpu->records[kind];
      break;
    }
    case PARAMETER_TENSOR_MAP: {
      const TensorMapRecipe *recipe = &code->tensor_maps[index];
      result = encode_tensor_map(gpu->driver, recipe, arrays[recipe->array], &maps[index]);
      values[i] = &maps[index];
      break;
    }
    }
    if (result) return result;
  }
  int64_t jobs = blocks[CLUSTER_RANK];
  for (int axis = 0; axis < CLUSTER_RANK; axis++) jobs *= ((blocks[axis] - 1) >> code->cluster_bits[axis]) + 1;
  CUlaunchConfig config = launch_config(code, jobs < code->most_workers ? jobs : code->most_workers);
  config.hStream = gpu->streams.current->handle;
  if (launch->program->source) {
    for (int axis = 0; axis < GRID_RANK; axis++)
      config.grid[axis] = (unsigned)blocks[axis], config.block[axis] = launch->threads[axis];
    config.sharedMemBytes = launch->shared_bytes;
  }
  return gpu->driver->cuLaunchKernelEx(&config, code->function, (void **)values, NULL);
}

// The user's CUDA C is told its shared memory launch by launch, so the function's limit grows to the most so far.
static bool allow_shared(CudaDevice *gpu, CudaCode *code, unsigned bytes, Error *error) {
  CUcontext outer;
  if (!cuda_enter(gpu, &outer, error)) return false;
  CUresult result =
      gpu->driver->cuFuncSetAttribute(code->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)bytes);
  if (!result) code->shared_bytes = bytes;
  return cuda_leave(gpu, outer, result, "giving a block that much shared memory", error);
}

static const CudaCode *code_for(CudaDevice *gpu, const Launch *launch, Error *error) {
  CudaCode *code = (CudaCode *)code_for_launch(&gpu->device, launch, error);
  if (!code) return NULL;
  return launch->shared_bytes <= code->shared_bytes || allow_shared(gpu, code, launch->shared_bytes, error) ? code
                                                                                                            : NULL;
}

bool cuda_prepare(Device *device, const Launch *launch, Error *error) {
  return code_for((CudaDevice *)device, launch, error);
}

bool cuda_launch(Device *device, const Launch *launch, Error *error) {
  CudaDevice *gpu = (CudaDevice *)device;
  const CudaCode *code = code_for(gpu, launch, error);
  if (gpu->textures.count > MOST_TEXTURES && !gpu->capturing) cuda_drop_textures(gpu, &gpu->textures);
  CUcontext outer;
  return code && cuda_enter(gpu, &outer, error) &&
         cuda_leave(gpu, outer, start(gpu, code, launch), "launching", error) && cuda_deliver_prints(gpu, error);
}
