// Copies and fills. What comes from the host or goes there passes through the staging slab, a piece at a time.
#include <string.h>

#include "vulkan/device.h"

enum { STAGING_ALIGNMENT = 256 };

static VkResult copy_between(VulkanDevice *gpu, Spot to, Spot from, size_t bytes) {
  VkResult result = queue_next(gpu, VK_PIPELINE_STAGE_TRANSFER_BIT);
  if (!result)
    gpu->vk.CmdCopyBuffer(gpu->commands.buffer, from.buffer, to.buffer, 1,
                          &(VkBufferCopy){from.offset, to.offset, bytes});
  return result;
}

// Room for as much of `wanted` as the slab can hold at all, which it may first have to wait for.
static VkResult stage(VulkanDevice *gpu, size_t wanted, Spot *spot, size_t *bytes) {
  *bytes = wanted < STAGING_BYTES ? wanted : STAGING_BYTES;
  VkResult result = gpu->staged + *bytes > STAGING_BYTES ? queue_finish(gpu) : VK_SUCCESS;
  if (result) return result;
  *spot = (Spot){gpu->staging->buffer, ALARM_BYTES + gpu->staged};
  gpu->staged += (*bytes + STAGING_ALIGNMENT - 1) / STAGING_ALIGNMENT * STAGING_ALIGNMENT;
  return VK_SUCCESS;
}

VkResult transfer_up(VulkanDevice *gpu, uint64_t to, const void *from, size_t bytes) {
  for (size_t done = 0, piece; done < bytes; done += piece) {
    Spot spot;
    VkResult result = stage(gpu, bytes - done, &spot, &piece);
    if (!result) result = copy_between(gpu, memory_spot(gpu, to + done), spot, piece);
    if (result) return result;
    memcpy(gpu->staging->mapped + spot.offset, (const char *)from + done, piece);
  }
  return VK_SUCCESS;
}

VkResult transfer_down(VulkanDevice *gpu, void *to, uint64_t from, size_t bytes) {
  for (size_t done = 0, piece; done < bytes; done += piece) {
    Spot spot;
    VkResult result = stage(gpu, bytes - done, &spot, &piece);
    if (!result) result = copy_between(gpu, spot, memory_spot(gpu, from + done), piece);
    if (!result) result = queue_finish(gpu);
    if (result) return result;
    memcpy((char *)to + done, gpu->staging->mapped + spot.offset, piece);
  }
  return VK_SUCCESS;
}

bool vulkan_copy(Device *device, const Use *to, const Use *from, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  if (!vulkan_enter(gpu, error)) return false;
  uint64_t target = (uintptr_t)to->first, source = (uintptr_t)from->first;
  VkResult result;
  if (from->buffer->device->is_host)
    result = transfer_up(gpu, target, from->first, to->bytes);
  else if (to->buffer->device->is_host)
    result = transfer_down(gpu, to->first, source, to->bytes);
  else
    result = copy_between(gpu, memory_spot(gpu, target), memory_spot(gpu, source), to->bytes);
  return vulkan_queued(gpu, result, "copying", error);
}

static VkResult fill_words(VulkanDevice *gpu, uint64_t to, uint32_t word, size_t bytes) {
  Spot spot = memory_spot(gpu, to);
  VkResult result = queue_next(gpu, VK_PIPELINE_STAGE_TRANSFER_BIT);
  if (!result) gpu->vk.CmdFillBuffer(gpu->commands.buffer, spot.buffer, spot.offset, bytes, word);
  return result;
}

// The device fills only whole words, so the bytes at either end are copied from one.
VkResult transfer_fill(VulkanDevice *gpu, uint64_t to, uint32_t word, size_t bytes) {
  size_t head = -to % 4 < bytes ? -to % 4 : bytes, tail = (bytes - head) % 4, middle = bytes - head - tail;
  VkResult result = head || tail ? fill_words(gpu, gpu->scratch, word, 4) : VK_SUCCESS;
  if (!result && head) result = copy_between(gpu, memory_spot(gpu, to), memory_spot(gpu, gpu->scratch + to % 4), head);
  if (!result && middle) result = fill_words(gpu, to + head, word, middle);
  if (!result && tail)
    result = copy_between(gpu, memory_spot(gpu, to + head + middle), memory_spot(gpu, gpu->scratch), tail);
  return result;
}

bool vulkan_fill(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  uint32_t word = width == 1 ? (pattern & 0xff) * 0x01010101 : width == 2 ? (pattern & 0xffff) * 0x10001 : pattern;
  return vulkan_enter(gpu, error) &&
         vulkan_queued(gpu, transfer_fill(gpu, (uintptr_t)to, word, count * (size_t)width), "filling", error);
}
