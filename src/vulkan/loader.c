#include "vulkan/loader.h"

#include <dlfcn.h>
#include <string.h>

const char *result_name(VkResult result) {
  switch (result) {
#define NAME(result) \
  case result: return #result
    NAME(VK_ERROR_OUT_OF_HOST_MEMORY);
    NAME(VK_ERROR_OUT_OF_DEVICE_MEMORY);
    NAME(VK_ERROR_INITIALIZATION_FAILED);
    NAME(VK_ERROR_DEVICE_LOST);
    NAME(VK_ERROR_MEMORY_MAP_FAILED);
    NAME(VK_ERROR_LAYER_NOT_PRESENT);
    NAME(VK_ERROR_EXTENSION_NOT_PRESENT);
    NAME(VK_ERROR_FEATURE_NOT_PRESENT);
    NAME(VK_ERROR_TOO_MANY_OBJECTS);
#undef NAME
  default: return "VK_ERROR_UNKNOWN";
  }
}

bool loader_open(Loader *loader, Error *error) {
  if (loader->instance) return true;
  void *library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL);
  void *symbol = library ? dlsym(library, "vkGetInstanceProcAddr") : NULL;
  if (!symbol) return error_set(error, "Vulkan's loader, libvulkan.so.1, is not installed");
  memcpy(&loader->GetInstanceProcAddr, &symbol, sizeof symbol);

  VkApplicationInfo application = {VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "gputile",
                                   .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo wanted = {VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  PFN_vkCreateInstance create = (PFN_vkCreateInstance)loader->GetInstanceProcAddr(NULL, "vkCreateInstance");
  VkInstance instance;
  VkResult result = create(&wanted, NULL, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) return error_set(error, "no driver for Vulkan is installed");
  if (result) return error_set(error, "Vulkan does not start: %s", result_name(result));
  loader->instance = instance;
#define X(name) loader->name = (PFN_vk##name)loader->GetInstanceProcAddr(instance, "vk" #name);
  INSTANCE_FUNCTIONS(X)
#undef X
  return true;
}

void loader_find_functions(const Loader *loader, VkDevice device, DeviceFunctions *functions) {
#define X(name) functions->name = (PFN_vk##name)loader->GetDeviceProcAddr(device, "vk" #name);
  DEVICE_FUNCTIONS(X)
#undef X
}
