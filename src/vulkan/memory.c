// The driver's allocations are slow and few, so arrays share slabs. Each takes the first hole that it fits.
#include <stdlib.h>
#include <string.h>

#include "vulkan/device.h"

enum { ALIGNMENT = 512, LEAST_SLAB = 32 << 20, IDLE_ALLOWANCE = 64 << 20 };

typedef struct Hole {
  uint64_t offset, bytes;
} Hole;

static uint64_t aligned(uint64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// ---- Slabs

// Types are listed with the plainest first. -1 if none has the flags.
static int memory_type(const VulkanDevice *gpu, uint32_t allowed, VkMemoryPropertyFlags flags) {
  VkPhysicalDeviceMemoryProperties memory;
  gpu->loader->GetPhysicalDeviceMemoryProperties(gpu->physical, &memory);
  for (uint32_t type = 0; type < memory.memoryTypeCount; type++)
    if (allowed >> type & 1 && (memory.memoryTypes[type].propertyFlags & flags) == flags) return (int)type;
  return -1;
}

static VkResult back_with_memory(VulkanDevice *gpu, Slab *slab, bool on_host) {
  const VkMemoryPropertyFlags mappable = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  VkMemoryRequirements needs;
  gpu->vk.GetBufferMemoryRequirements(gpu->handle, slab->buffer, &needs);
  int type = memory_type(gpu, needs.memoryTypeBits,
                         on_host ? mappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  if (type < 0) type = memory_type(gpu, needs.memoryTypeBits, mappable); // there always is one
  VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                     .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkMemoryAllocateInfo wanted = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size, (uint32_t)type};
  VkDeviceMemory memory;
  VkResult result = gpu->vk.AllocateMemory(gpu->handle, &wanted, NULL, &memory);
  if (result) return result;
  result = gpu->vk.BindBufferMemory(gpu->handle, slab->buffer, slab->memory = memory, 0);
  if (!result && on_host) result = gpu->vk.MapMemory(gpu->handle, memory, 0, VK_WHOLE_SIZE, 0, (void **)&slab->mapped);
  return result;
}

VkResult slab_new(VulkanDevice *gpu, uint64_t bytes, bool on_host, Slab **made) {
  VkBufferCreateInfo wanted = {VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = bytes,
                               .usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                        VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  Slab *slab = calloc(1, sizeof *slab);
  Hole *holes = malloc(sizeof *holes);
  VkBuffer buffer;
  VkResult result =
      slab && holes ? gpu->vk.CreateBuffer(gpu->handle, &wanted, NULL, &buffer) : VK_ERROR_OUT_OF_HOST_MEMORY;
  if (result) return free(slab), free(holes), result;
  *holes = (Hole){0, bytes};
  *slab = (Slab){.buffer = buffer, .bytes = bytes, .holes = holes, .hole_count = 1, .hole_capacity = 1};
  if ((result = back_with_memory(gpu, slab, on_host))) return slab_free(gpu, slab), result;
  slab->address = gpu->vk.GetBufferDeviceAddress(
      gpu->handle, &(VkBufferDeviceAddressInfo){VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer});
  *made = slab;
  return VK_SUCCESS;
}

void slab_free(VulkanDevice *gpu, Slab *slab) {
  gpu->vk.DestroyBuffer(gpu->handle, slab->buffer, NULL);
  gpu->vk.FreeMemory(gpu->handle, slab->memory, NULL);
  free(slab->holes);
  free(slab);
}

// Gives the driver the slabs that nothing uses.
static VkResult trim(VulkanDevice *gpu) {
  for (Slab **link = &gpu->slabs, *slab; (slab = *link);) {
    if (slab->users) {
      link = &slab->next;
      continue;
    }
    VkResult result = queue_finish(gpu);
    if (result) return result;
    *link = slab->next;
    gpu->reserved -= slab->bytes;
    slab_free(gpu, slab);
  }
  return VK_SUCCESS;
}

static VkResult add_slab(VulkanDevice *gpu, uint64_t bytes) {
  // Slabs are never joined, so an array that keeps growing would leave one of every size.
  VkResult result = gpu->reserved > 2 * gpu->device.peak + IDLE_ALLOWANCE ? trim(gpu) : VK_SUCCESS;
  Slab *slab = NULL;
  if (!result) result = slab_new(gpu, bytes < LEAST_SLAB ? LEAST_SLAB : bytes, false, &slab);
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY && !(result = trim(gpu))) result = slab_new(gpu, bytes, false, &slab);
  if (result) return result;
  Slab **link = &gpu->slabs; // the smallest first, so that small arrays keep out of large slabs
  while (*link && (*link)->bytes <= slab->bytes) link = &(*link)->next;
  slab->next = *link, *link = slab;
  gpu->reserved += slab->bytes;
  return VK_SUCCESS;
}

// ---- Holes

static void remove_hole(Slab *slab, Hole *hole) {
  memmove(hole, hole + 1, (size_t)(slab->holes + --slab->hole_count - hole) * sizeof *hole);
}

// Makes room for the hole that giving it back may leave, so that doing so cannot fail.
static VkResult take_from(Slab *slab, int index, uint64_t bytes, uint64_t *address) {
  if (slab->hole_capacity < slab->users + 2) {
    Hole *holes = realloc(slab->holes, 2 * (size_t)slab->hole_capacity * sizeof *holes);
    if (!holes) return VK_ERROR_OUT_OF_HOST_MEMORY;
    slab->holes = holes, slab->hole_capacity *= 2;
  }
  Hole *hole = &slab->holes[index];
  *address = slab->address + hole->offset;
  hole->offset += bytes, hole->bytes -= bytes;
  if (!hole->bytes) remove_hole(slab, hole);
  slab->users++;
  return VK_SUCCESS;
}

VkResult memory_take(VulkanDevice *gpu, uint64_t bytes, uint64_t *address) {
  bytes = aligned(bytes);
  for (;;) {
    for (Slab *slab = gpu->slabs; slab; slab = slab->next)
      for (int i = 0; i < slab->hole_count; i++)
        if (slab->holes[i].bytes >= bytes) return take_from(slab, i, bytes, address);
    VkResult result = add_slab(gpu, bytes);
    if (result) return result;
  }
}

static Slab *slab_at(const VulkanDevice *gpu, uint64_t address) {
  Slab *slab = gpu->slabs;
  while (address - slab->address >= slab->bytes) slab = slab->next;
  return slab;
}

void memory_give(VulkanDevice *gpu, uint64_t address, uint64_t bytes) {
  Slab *slab = slab_at(gpu, address);
  Hole freed = {address - slab->address, aligned(bytes)}, *hole = slab->holes, *end = hole + slab->hole_count;
  while (hole < end && hole->offset + hole->bytes < freed.offset) hole++;
  slab->users--;
  if (hole == end || hole->offset > freed.offset + freed.bytes) {
    memmove(hole + 1, hole, (size_t)(end - hole) * sizeof *hole);
    *hole = freed, slab->hole_count++;
    return;
  }
  if (hole->offset > freed.offset) hole->offset = freed.offset;
  hole->bytes += freed.bytes;
  if (hole + 1 == end || hole->offset + hole->bytes < hole[1].offset) return;
  hole->bytes += hole[1].bytes;
  remove_hole(slab, hole + 1);
}

Spot memory_spot(VulkanDevice *gpu, uint64_t address) {
  const Slab *slab = slab_at(gpu, address);
  return (Spot){slab->buffer, address - slab->address};
}
