// Submitting takes far longer than recording, so commands go to the device in batches.
#include <stdlib.h>

#include "runtime/environment.h"
#include "vulkan/device.h"

enum { LARGEST_BATCH = 256 };
static const double SECONDS_BETWEEN_BATCHES = 200e-6;

VkResult queue_open(VulkanDevice *gpu) {
  Queue *queue = &gpu->queue;
  gpu->vk.GetDeviceQueue(gpu->handle, gpu->family, 0, &queue->handle);
  VkSemaphoreTypeCreateInfo counting = {VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                        .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  VkSemaphoreCreateInfo semaphore = {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &counting};
  VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                  VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, gpu->family};
  VkResult result = gpu->vk.CreateSemaphore(gpu->handle, &semaphore, NULL, &queue->progress);
  if (!result) result = gpu->vk.CreateCommandPool(gpu->handle, &pool, NULL, &queue->pool);
  VkCommandBufferAllocateInfo batches = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, queue->pool,
                                         VK_COMMAND_BUFFER_LEVEL_PRIMARY, BATCHES};
  gpu->commands = (Commands){.writes = gpu->device.unread};
  return result ? result : gpu->vk.AllocateCommandBuffers(gpu->handle, &batches, queue->batches);
}

static VkResult wait_for(VulkanDevice *gpu, uint64_t batch) {
  Queue *queue = &gpu->queue;
  if (batch <= queue->finished) return VK_SUCCESS;
  VkSemaphoreWaitInfo wait = {VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, NULL, 0, 1, &queue->progress, &batch};
  VkResult result = gpu->vk.WaitSemaphores(gpu->handle, &wait, UINT64_MAX);
  if (!result) queue->finished = batch;
  return result;
}

static VkResult begin_batch(VulkanDevice *gpu) {
  if (vulkan_is_forked(gpu->device.backend)) return VK_ERROR_DEVICE_LOST;
  uint64_t next = gpu->queue.submitted + 1;
  VkCommandBuffer buffer = gpu->queue.batches[next % BATCHES];
  VkCommandBufferBeginInfo once = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                   .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  VkResult result = next > BATCHES ? wait_for(gpu, next - BATCHES) : VK_SUCCESS;
  if (!result) result = gpu->vk.BeginCommandBuffer(buffer, &once);
  if (!result) gpu->commands.buffer = buffer;
  return result;
}

static VkAccessFlags reads_at(VkPipelineStageFlags stages) {
  return (stages & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT ? VK_ACCESS_SHADER_READ_BIT : 0) |
         (stages & VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_READ_BIT : 0);
}

static VkAccessFlags writes_at(VkPipelineStageFlags stages) {
  return (stages & VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT ? VK_ACCESS_SHADER_WRITE_BIT : 0) |
         (stages & VK_PIPELINE_STAGE_TRANSFER_BIT ? VK_ACCESS_TRANSFER_WRITE_BIT : 0);
}

static void barrier(VulkanDevice *gpu, VkPipelineStageFlags from, VkPipelineStageFlags to, VkAccessFlags access) {
  VkMemoryBarrier memory = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes_at(from), access};
  gpu->vk.CmdPipelineBarrier(gpu->commands.buffer, from, to, 0, 1, &memory, 0, NULL, 0, NULL);
}

// Barriers form a chain, also from one batch to the next, so each need only name the stage of the command before it.
VkResult queue_next(VulkanDevice *gpu, VkPipelineStageFlags stage) {
  Commands *commands = &gpu->commands;
  VkResult result = commands->buffer ? VK_SUCCESS : begin_batch(gpu);
  if (result) return result;
  gpu->queue.waiting += !gpu->capturing;
  if (!stage) return VK_SUCCESS;
  if (commands->stage) barrier(gpu, commands->stage, stage, reads_at(stage) | writes_at(stage));
  commands->stage = stage;
  return VK_SUCCESS;
}

// If it fails, work that was accepted will never be done, so the device is as good as lost.
static VkResult submit(VulkanDevice *gpu) {
  Queue *queue = &gpu->queue;
  VkCommandBuffer buffer = gpu->commands.buffer;
  if (!buffer) return VK_SUCCESS;
  gpu->commands.buffer = NULL;
  uint64_t number = queue->submitted + 1;
  VkTimelineSemaphoreSubmitInfo count = {VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                         .signalSemaphoreValueCount = 1, .pSignalSemaphoreValues = &number};
  VkSubmitInfo batch = {VK_STRUCTURE_TYPE_SUBMIT_INFO, &count,
                        .commandBufferCount = 1,       .pCommandBuffers = &buffer,
                        .signalSemaphoreCount = 1,     .pSignalSemaphores = &queue->progress};
  if (vulkan_is_forked(gpu->device.backend) || gpu->vk.EndCommandBuffer(buffer) ||
      gpu->vk.QueueSubmit(queue->handle, 1, &batch, NULL))
    return VK_ERROR_DEVICE_LOST;
  queue->submitted = number, queue->waiting = 0, queue->submitted_at = seconds_now();
  return VK_SUCCESS;
}

// So a lone launch starts at once, and a run of them goes in batches.
VkResult queue_submit_if_due(VulkanDevice *gpu) {
  const Queue *queue = &gpu->queue;
  if (gpu->capturing) return VK_SUCCESS;
  bool due = queue->waiting >= LARGEST_BATCH || seconds_now() - queue->submitted_at > SECONDS_BETWEEN_BATCHES;
  return due ? submit(gpu) : VK_SUCCESS;
}

VkResult queue_finish(VulkanDevice *gpu) {
  if (!gpu->commands.buffer && gpu->queue.finished == gpu->queue.submitted) return VK_SUCCESS;
  VkResult result = queue_next(gpu, 0);
  if (result) return result;
  barrier(gpu, ANY_STAGE, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT);
  result = submit(gpu);
  if (!result) result = wait_for(gpu, gpu->queue.submitted);
  if (!result) gpu->staged = 0;
  return result;
}

// ---- Timestamps. One holds 1 plus the number of its query, counted through all the pools.

static VkResult add_query_pool(VulkanDevice *gpu) {
  size_t count = (size_t)gpu->query_pool_count + 1;
  VkQueryPool *pools = realloc(gpu->query_pools, count * sizeof(VkQueryPool));
  if (pools) gpu->query_pools = pools;
  uint32_t *idle = realloc(gpu->idle_queries, count * QUERIES_A_POOL * sizeof *idle);
  if (idle) gpu->idle_queries = idle;
  if (!pools || !idle) return VK_ERROR_OUT_OF_HOST_MEMORY;
  VkQueryPoolCreateInfo wanted = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO, .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                  .queryCount = QUERIES_A_POOL};
  VkResult result = gpu->vk.CreateQueryPool(gpu->handle, &wanted, NULL, &pools[count - 1]);
  if (result) return result;
  for (int i = 0; i < QUERIES_A_POOL; i++)
    idle[gpu->idle_query_count++] = (uint32_t)(gpu->query_pool_count * QUERIES_A_POOL + i);
  gpu->query_pool_count++;
  return VK_SUCCESS;
}

static uint32_t query_of(Timestamp mark) { return (uint32_t)((uintptr_t)mark.event - 1); }

bool vulkan_set_timestamp(Device *device, Timestamp *mark, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (!vulkan_enter(gpu, error)) return false;
  VkResult result = mark->event || gpu->idle_query_count ? VK_SUCCESS : add_query_pool(gpu);
  if (!result) result = queue_next(gpu, 0);
  if (result) return vulkan_check(gpu, result, "timing", error);
  if (!mark->event) // NOLINTNEXTLINE(performance-no-int-to-ptr)
    mark->event = (void *)((uintptr_t)gpu->idle_queries[--gpu->idle_query_count] + 1);
  VkQueryPool pool = gpu->query_pools[query_of(*mark) / QUERIES_A_POOL];
  uint32_t query = query_of(*mark) % QUERIES_A_POOL;
  gpu->vk.CmdResetQueryPool(gpu->commands.buffer, pool, query, 1);
  gpu->vk.CmdWriteTimestamp(gpu->commands.buffer, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, query);
  return true;
}

static VkResult read_ticks(VulkanDevice *gpu, Timestamp mark, uint64_t *ticks) {
  return gpu->vk.GetQueryPoolResults(gpu->handle, gpu->query_pools[query_of(mark) / QUERIES_A_POOL],
                                     query_of(mark) % QUERIES_A_POOL, 1, sizeof *ticks, ticks, sizeof *ticks,
                                     VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT);
}

bool vulkan_elapsed(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (!vulkan_enter(gpu, error)) return false;
  uint64_t start = 0, end = 0;
  VkResult result = read_ticks(gpu, from, &start);
  if (!result) result = read_ticks(gpu, to, &end);
  *seconds = (double)((end - start) & gpu->tick_mask) * gpu->seconds_a_tick;
  return vulkan_check(gpu, result, "timing", error);
}

void vulkan_drop_timestamp(Device *device, Timestamp mark) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (mark.event) gpu->idle_queries[gpu->idle_query_count++] = query_of(mark);
}
