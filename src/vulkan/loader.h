// Vulkan's loader, which is opened at run time.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "base/error.h"

#define INSTANCE_FUNCTIONS(X) \
  X(DestroyInstance) \
  X(EnumeratePhysicalDevices) \
  X(EnumerateDeviceExtensionProperties) \
  X(GetPhysicalDeviceProperties) \
  X(GetPhysicalDeviceProperties2) \
  X(GetPhysicalDeviceFeatures2) \
  X(GetPhysicalDeviceMemoryProperties) \
  X(GetPhysicalDeviceQueueFamilyProperties) \
  X(CreateDevice) \
  X(GetDeviceProcAddr)

#define DEVICE_FUNCTIONS(X) \
  X(DestroyDevice) \
  X(DeviceWaitIdle) \
  X(GetDeviceQueue) \
  X(QueueSubmit) \
  X(CreateSemaphore) \
  X(DestroySemaphore) \
  X(WaitSemaphores) \
  X(CreateBuffer) \
  X(DestroyBuffer) \
  X(GetBufferMemoryRequirements) \
  X(GetBufferDeviceAddress) \
  X(AllocateMemory) \
  X(FreeMemory) \
  X(BindBufferMemory) \
  X(MapMemory) \
  X(CreateShaderModule) \
  X(DestroyShaderModule) \
  X(CreatePipelineLayout) \
  X(DestroyPipelineLayout) \
  X(CreateComputePipelines) \
  X(DestroyPipeline) \
  X(CreateQueryPool) \
  X(DestroyQueryPool) \
  X(GetQueryPoolResults) \
  X(CreateCommandPool) \
  X(DestroyCommandPool) \
  X(AllocateCommandBuffers) \
  X(FreeCommandBuffers) \
  X(BeginCommandBuffer) \
  X(EndCommandBuffer) \
  X(CmdPipelineBarrier) \
  X(CmdBindPipeline) \
  X(CmdPushConstants) \
  X(CmdDispatch) \
  X(CmdDispatchBase) \
  X(CmdCopyBuffer) \
  X(CmdFillBuffer) \
  X(CmdUpdateBuffer) \
  X(CmdResetQueryPool) \
  X(CmdWriteTimestamp) \
  X(CmdExecuteCommands)

#define X(name) PFN_vk##name name;
typedef struct Loader {
  VkInstance instance; // NULL until it is open
  PFN_vkGetInstanceProcAddr GetInstanceProcAddr;
  INSTANCE_FUNCTIONS(X)
} Loader;

// Straight from one device's driver.
typedef struct DeviceFunctions {
  DEVICE_FUNCTIONS(X)
} DeviceFunctions;
#undef X

// The library stays loaded.
bool loader_open(Loader *loader, Error *error);
void loader_find_functions(const Loader *loader, VkDevice device, DeviceFunctions *functions);
const char *result_name(VkResult result);
