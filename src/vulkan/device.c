// A device's start and end, its failures, and the records of its kernels.
#include "vulkan/device.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "emit/glsl/emit.h"

// ---- Forks

// A driver's threads do not survive one.
bool vulkan_is_forked(const Backend *backend) { return backend->searcher != getpid(); }

static atomic_int running_devices, their_process; // in all Lua states

// A child shares its parent's connection to the driver. There the exit handlers of NVIDIA's hang, or end the parent's
// device, whose work is then left undone with no error. This one is registered after them, so it runs before.
static void exit_if_forked(int status, void *unused) {
  (void)unused;
  if (!running_devices || their_process == getpid()) return;
  fflush(NULL);
  _exit(status);
}

// ---- Failures

bool vulkan_check(VulkanDevice *gpu, VkResult result, const char *doing, Error *error) {
  Device *device = &gpu->device;
  if (!result) return true;
  if (vulkan_is_forked(device->backend))
    return error_set(error, "%s cannot be used in a process that was forked after Vulkan had started", device->id);
  if (device->lost) return error_set(error, "%s was lost earlier, to %s", device->id, device->lost);
  error_set(error, "%s failed while %s: %s", device->id, doing, result_name(result));
  error->out_of_memory = result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY;
  if (result != VK_ERROR_DEVICE_LOST) return false;
  error_append(error, ". Its arrays are gone; a driver may end a kernel that runs for seconds");
  gpu->broken = true;
  if (error != &device->runtime->unheard) device->lost = result_name(result);
  return false;
}

// ---- Starting and stopping

static VkResult start(VulkanDevice *gpu) {
  gpu->matrix_layout = GLSL_LIKELIEST_LAYOUT;
  VkResult result = vulkan_create_device(gpu);
  if (result) return result;
  if (!running_devices++) their_process = getpid();
  if (on_exit(exit_if_forked, NULL)) return VK_ERROR_OUT_OF_HOST_MEMORY;
  VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0,
                                   8 * (uint32_t)glsl_constant_words(&gpu->device.target)};
  VkPipelineLayoutCreateInfo layout = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO, .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &constants};
  result = gpu->vk.CreatePipelineLayout(gpu->handle, &layout, NULL, &gpu->layout);
  if (!result) result = queue_open(gpu);
  if (!result) result = slab_new(gpu, ALARM_BYTES + STAGING_BYTES, true, &gpu->staging);
  if (!result) memset(gpu->staging->mapped, 0, ALARM_BYTES);
  return result ? result : memory_take(gpu, SCRATCH_BYTES, &gpu->scratch);
}

// Also after a start that failed part of the way.
static void stop(VulkanDevice *gpu) {
  const DeviceFunctions *vk = &gpu->vk;
  if (!gpu->handle) return;
  vk->DeviceWaitIdle(gpu->handle);
  vk->DestroyCommandPool(gpu->handle, gpu->queue.pool, NULL);
  vk->DestroySemaphore(gpu->handle, gpu->queue.progress, NULL);
  vk->DestroyPipelineLayout(gpu->handle, gpu->layout, NULL);
  for (int i = 0; i < gpu->query_pool_count; i++) vk->DestroyQueryPool(gpu->handle, gpu->query_pools[i], NULL);
  if (gpu->staging) slab_free(gpu, gpu->staging);
  for (Slab *slab; (slab = gpu->slabs);) gpu->slabs = slab->next, slab_free(gpu, slab);
  vk->DestroyDevice(gpu->handle, NULL);
  running_devices--;
  gpu->handle = NULL, gpu->layout = NULL, gpu->staging = NULL;
  gpu->queue = (Queue){0}, gpu->reserved = 0;
}

bool vulkan_enter(VulkanDevice *gpu, Error *error) {
  if (gpu->handle && !gpu->broken) return true;
  if (gpu->broken || vulkan_is_forked(gpu->device.backend))
    return vulkan_check(gpu, VK_ERROR_DEVICE_LOST, "running queued work", error);
  VkResult result = start(gpu);
  if (result) stop(gpu);
  return vulkan_check(gpu, result, "starting", error);
}

static void close_device(Device *device) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (!vulkan_is_forked(device->backend)) stop(gpu);
  free(gpu->query_pools);
  free(gpu->idle_queries);
  free(gpu);
}

// ---- Memory

static bool allocate(Buffer *buffer, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)buffer->device;
  const double mebibyte = 1 << 20;
  uint64_t largest = gpu->largest_allocation >> 20 << 20, address;
  if (buffer->bytes > largest)
    return error_set(error, "an array on %s can take at most %.0f MiB, and this one needs %.0f: split it",
                     gpu->device.id, (double)largest / mebibyte, ceil((double)buffer->bytes / mebibyte));
  if (!vulkan_enter(gpu, error) || !vulkan_check(gpu, memory_take(gpu, buffer->bytes, &address), "allocating", error))
    return false;
  buffer->data = (char *)(uintptr_t)address; // NOLINT(performance-no-int-to-ptr)
  return true;
}

static void release(Buffer *buffer) {
  memory_give((VulkanDevice *)buffer->device, (uintptr_t)buffer->data, buffer->bytes);
}

static size_t reserved(Device *device) { return ((VulkanDevice *)device)->reserved; }

// ---- Records and waiting

static VkResult clear_records(VulkanDevice *gpu, uint64_t records, size_t words) {
  return transfer_fill(gpu, records + offsetof(Records, used), 0, (1 + words) * sizeof(uint64_t));
}

VkResult vulkan_make_records(VulkanDevice *gpu, RecordKind kind) {
  if (gpu->records[kind]) return VK_SUCCESS;
  uint64_t records;
  VkResult result = memory_take(gpu, RECORDS_BYTES, &records);
  if (result) return result;
  Records header = {.alarm = gpu->staging->address + kind * sizeof(uint64_t), .capacity = RECORD_WORDS};
  result = transfer_up(gpu, records, &header, sizeof header);
  if (!result) result = clear_records(gpu, records, RECORD_WORDS);
  if (result)
    memory_give(gpu, records, RECORDS_BYTES);
  else
    gpu->records[kind] = records;
  return result;
}

static VkResult read_records(VulkanDevice *gpu, RecordKind kind) {
  uint64_t *alarm = (uint64_t *)gpu->staging->mapped + kind;
  if (!*alarm) return VK_SUCCESS;
  Records header;
  VkResult result = transfer_down(gpu, &header, gpu->records[kind], sizeof header);
  if (result) return result;
  size_t words = records_written(&header), bytes = sizeof header + words * sizeof(uint64_t);
  Records *records = malloc(bytes);
  result = records ? transfer_down(gpu, records, gpu->records[kind], bytes) : VK_ERROR_OUT_OF_HOST_MEMORY;
  if (!result) result = clear_records(gpu, gpu->records[kind], words);
  if (!result) *alarm = 0, messages_deliver(&gpu->device, kind, records);
  free(records);
  return result;
}

static bool drain(Device *device, bool all, Error *error) {
  (void)all;
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (!gpu->handle) return true;
  if (!vulkan_enter(gpu, error)) return false;
  VkResult result = queue_finish(gpu);
  for (RecordKind kind = 0; kind < RECORD_KINDS; kind++)
    if (!result && device->unread[kind] && !(result = read_records(gpu, kind))) device->unread[kind] = false;
  return vulkan_check(gpu, result, "running queued work", error);
}

bool vulkan_queued(VulkanDevice *gpu, VkResult result, const char *doing, Error *error) {
  if (!vulkan_check(gpu, result ? result : queue_submit_if_due(gpu), doing, error)) return false;
  return !gpu->device.unread[RECORDS_PRINTS] || gpu->capturing || drain(&gpu->device, true, error);
}

const DeviceOps vulkan_device_ops = {
    .allocate = allocate,
    .release = release,
    .reserved = reserved,
    .copy = vulkan_copy,
    .fill = vulkan_fill,
    .prepare = vulkan_prepare,
    .launch = vulkan_launch,
    .load = vulkan_load,
    .unload = vulkan_unload,
    .drain = drain,
    .set_timestamp = vulkan_set_timestamp,
    .elapsed = vulkan_elapsed,
    .drop_timestamp = vulkan_drop_timestamp,
    .close = close_device,
    .create_graph = vulkan_create_graph,
    .launch_graph = vulkan_launch_graph,
    .destroy_graph = vulkan_destroy_graph,
};
