// Stands in front of Vulkan's loader, which is at LOADER, and makes a healthy device misbehave.
//   FAULT=card            it is a discrete GPU
//   FAULT=old             it has only Vulkan 1.2
//   FAULT=small           it has 100 MiB to allocate
//   FAULT=submit, wait    it is lost at that call, once the file at FAULT_FILE exists
#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#define WRAPPED(X) \
  X(GetDeviceProcAddr) X(GetPhysicalDeviceProperties) X(AllocateMemory) X(FreeMemory) X(QueueSubmit) X(WaitSemaphores)
#define X(name) static PFN_vk##name real_##name;
WRAPPED(X)
#undef X

enum { MOST_ALLOCATIONS = 64, SMALL_BYTES = 100 << 20 };
static struct {
  VkDeviceMemory memory;
  VkDeviceSize bytes;
} allocations[MOST_ALLOCATIONS];

static const char *setting(const char *name) {
  const char *value = getenv(name);
  return value ? value : "";
}

static bool has(const char *fault) { return !strcmp(setting("FAULT"), fault); }
static bool is_lost(const char *fault) { return has(fault) && !access(setting("FAULT_FILE"), F_OK); }

static void GetPhysicalDeviceProperties(VkPhysicalDevice physical, VkPhysicalDeviceProperties *properties) {
  real_GetPhysicalDeviceProperties(physical, properties);
  if (has("card")) properties->deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  if (has("old")) properties->apiVersion = VK_API_VERSION_1_2;
}

static VkResult AllocateMemory(VkDevice device, const VkMemoryAllocateInfo *wanted,
                               const VkAllocationCallbacks *callbacks, VkDeviceMemory *memory) {
  VkDeviceSize total = wanted->allocationSize;
  int unused = 0;
  for (int i = 0; i < MOST_ALLOCATIONS; i++) total += allocations[i].bytes, unused = allocations[i].bytes ? unused : i;
  if (has("small") && total > SMALL_BYTES) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
  VkResult result = real_AllocateMemory(device, wanted, callbacks, memory);
  if (!result) allocations[unused].memory = *memory, allocations[unused].bytes = wanted->allocationSize;
  return result;
}

static void FreeMemory(VkDevice device, VkDeviceMemory memory, const VkAllocationCallbacks *callbacks) {
  for (int i = 0; i < MOST_ALLOCATIONS; i++)
    if (allocations[i].memory == memory) allocations[i].bytes = 0;
  real_FreeMemory(device, memory, callbacks);
}

static VkResult QueueSubmit(VkQueue queue, uint32_t count, const VkSubmitInfo *batches, VkFence fence) {
  return is_lost("submit") ? VK_ERROR_DEVICE_LOST : real_QueueSubmit(queue, count, batches, fence);
}

static VkResult WaitSemaphores(VkDevice device, const VkSemaphoreWaitInfo *wait, uint64_t timeout) {
  VkResult result = real_WaitSemaphores(device, wait, timeout);
  return is_lost("wait") ? VK_ERROR_DEVICE_LOST : result;
}

static PFN_vkVoidFunction wrap(const char *wanted, PFN_vkVoidFunction found);

static PFN_vkVoidFunction GetDeviceProcAddr(VkDevice device, const char *name) {
  return wrap(name, real_GetDeviceProcAddr(device, name));
}

static PFN_vkVoidFunction wrap(const char *wanted, PFN_vkVoidFunction found) {
#define X(name) \
  if (!strcmp(wanted, "vk" #name)) return real_##name = (PFN_vk##name)found, (PFN_vkVoidFunction)(name);
  WRAPPED(X)
#undef X
  return found;
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char *name) {
  void *symbol = dlsym(dlopen(setting("LOADER"), RTLD_NOW), "vkGetInstanceProcAddr");
  PFN_vkGetInstanceProcAddr find;
  memcpy(&find, &symbol, sizeof find);
  return wrap(name, find(instance, name));
}
