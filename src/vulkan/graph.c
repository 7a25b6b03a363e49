// A run of work, as a secondary command buffer that batches can call.
#include <stdlib.h>

#include "runtime/work.h"
#include "vulkan/device.h"

typedef struct Kept {
  struct Kept *next;
  uint64_t address, bytes;
} Kept;

typedef struct VulkanGraph {
  VulkanDevice *gpu;
  VkCommandBuffer buffer;
  bool writes[RECORD_KINDS];
  Commands aside; // while it is made: its own or the batch's, whichever the device is not filling
  Kept *kept;
} VulkanGraph;

static void switch_commands(VulkanGraph *graph) {
  VulkanDevice *gpu = graph->gpu;
  Commands filled = gpu->commands;
  gpu->commands = graph->aside, graph->aside = filled;
  gpu->capturing = gpu->capturing ? NULL : graph;
}

VkResult graph_keep(VulkanDevice *gpu, const void *from, size_t bytes, uint64_t *address) {
  VulkanGraph *graph = gpu->capturing;
  Kept *kept = malloc(sizeof *kept);
  if (!kept) return VK_ERROR_OUT_OF_HOST_MEMORY;
  switch_commands(graph);
  VkResult result = memory_take(gpu, bytes, address);
  if (result) {
    free(kept);
  } else {
    *kept = (Kept){graph->kept, *address, bytes}, graph->kept = kept;
    result = transfer_up(gpu, *address, from, bytes);
  }
  switch_commands(graph);
  return result;
}

static bool record(VulkanGraph *graph, const Work *run, int count, Error *error) {
  VulkanDevice *gpu = graph->gpu;
  VkCommandBufferInheritanceInfo nothing = {.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_INHERITANCE_INFO};
  VkCommandBufferBeginInfo often = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, NULL,
                                    VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT, &nothing};
  bool issued = vulkan_check(gpu, gpu->vk.BeginCommandBuffer(graph->buffer, &often), "making a graph", error);
  graph->aside = (Commands){graph->buffer, 0, graph->writes};
  switch_commands(graph);
  for (int i = 0; issued && i < count; i++) issued = work_issue(&run[i], error);
  switch_commands(graph);
  return issued && vulkan_check(gpu, gpu->vk.EndCommandBuffer(graph->buffer), "making a graph", error);
}

void *vulkan_create_graph(Device *device, const Work *run, int count, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (!vulkan_enter(gpu, error)) return NULL;
  VulkanGraph *graph = calloc(1, sizeof *graph);
  if (!graph) return error_no_memory(error), NULL;
  graph->gpu = gpu;
  VkCommandBufferAllocateInfo wanted = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL, gpu->queue.pool,
                                        VK_COMMAND_BUFFER_LEVEL_SECONDARY, 1};
  if (vulkan_check(gpu, gpu->vk.AllocateCommandBuffers(gpu->handle, &wanted, &graph->buffer), "making a graph",
                   error) &&
      record(graph, run, count, error))
    return graph;
  vulkan_destroy_graph(graph);
  return NULL;
}

bool vulkan_launch_graph(void *made, Error *error) {
  const VulkanGraph *graph = made;
  VulkanDevice *gpu = graph->gpu;
  if (!vulkan_enter(gpu, error)) return false;
  VkResult result = queue_next(gpu, ANY_STAGE);
  if (!result) {
    gpu->vk.CmdExecuteCommands(gpu->commands.buffer, 1, &graph->buffer);
    for (int kind = 0; kind < RECORD_KINDS; kind++) gpu->device.unread[kind] |= graph->writes[kind];
  }
  return vulkan_queued(gpu, result, "launching a graph", error);
}

void vulkan_destroy_graph(void *made) {
  VulkanGraph *graph = made;
  VulkanDevice *gpu = graph->gpu;
  if (gpu->device.ops->drain(&gpu->device, true, &gpu->device.runtime->unheard) &&
      !vulkan_is_forked(gpu->device.backend))
    gpu->vk.FreeCommandBuffers(gpu->handle, gpu->queue.pool, 1, &graph->buffer);
  for (Kept *kept; (kept = graph->kept);) {
    graph->kept = kept->next;
    memory_give(gpu, kept->address, kept->bytes);
    free(kept);
  }
  free(graph);
}
