// What a device offers, and what is asked of it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emit/glsl/emit.h"
#include "lower/layout.h"
#include "runtime/environment.h"
#include "vulkan/device.h"
#include "vulkan/matrices.h"
#include "vulkan/target.h"

enum {
  MOST_THREADS = 1024,
  MOST_WARPS = 32,
  NVIDIA = 0x10de,
  MOST_SHAPES = 256,
  MOST_FAMILIES = 16,
  GUESSED_MULTIPROCESSORS = 32
};

// A chain of what a device offers, or of what is asked of it.
typedef struct Features {
  VkPhysicalDeviceFeatures2 core;
  VkPhysicalDeviceVulkan11Features v11;
  VkPhysicalDeviceVulkan12Features v12;
  VkPhysicalDeviceVulkan13Features v13;
  VkPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR layouts;
  VkPhysicalDeviceShaderAtomicFloatFeaturesEXT atomics;
  MatrixFeatures matrices;
  Bf16Features bf16;
} Features;

// X(the part of Features, the feature)
#define NEEDED_FEATURES(X) \
  X(core.features, shaderInt64) \
  X(core.features, shaderInt16) \
  X(v11, storageBuffer16BitAccess) \
  X(v12, storageBuffer8BitAccess) \
  X(v12, shaderInt8) \
  X(v12, shaderFloat16) \
  X(v12, shaderBufferInt64Atomics) \
  X(v12, shaderSubgroupExtendedTypes) \
  X(v12, timelineSemaphore) \
  X(v12, bufferDeviceAddress) \
  X(v12, vulkanMemoryModel) \
  X(v12, vulkanMemoryModelDeviceScope) \
  X(v13, subgroupSizeControl) \
  X(v13, computeFullSubgroups) \
  X(v13, maintenance4) \
  X(layouts, workgroupMemoryExplicitLayout) \
  X(layouts, workgroupMemoryExplicitLayout8BitAccess) \
  X(layouts, workgroupMemoryExplicitLayout16BitAccess)

typedef struct Properties {
  VkPhysicalDeviceProperties2 core;
  VkPhysicalDeviceVulkan11Properties v11;
  VkPhysicalDeviceVulkan12Properties v12;
  VkPhysicalDeviceVulkan13Properties v13;
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia;
  VkPhysicalDeviceShaderCorePropertiesAMD amd;
} Properties;

// Puts a struct into the chain that starts at `head`.
static void chain(void *head, void *added, VkStructureType type) {
  VkBaseOutStructure link = {type, NULL}, first;
  memcpy(&first, head, sizeof first);
  link.pNext = first.pNext, first.pNext = added;
  memcpy(added, &link, sizeof link);
  memcpy(head, &first, sizeof first);
}

static void chain_features(Features *f, bool atomics, bool matrices, bool bf16) {
  *f = (Features){.core.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  chain(f, &f->v11, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES);
  chain(f, &f->v12, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES);
  chain(f, &f->v13, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES);
  chain(f, &f->layouts, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_FEATURES_KHR);
  if (atomics) chain(f, &f->atomics, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_ATOMIC_FLOAT_FEATURES_EXT);
  if (matrices) chain(f, &f->matrices, TYPE_MATRIX_FEATURES);
  if (bf16) chain(f, &f->bf16, TYPE_BF16_FEATURES);
}

// ---- Describing

typedef struct Survey {
  VulkanDevice *gpu;
  VkExtensionProperties *extensions;
  uint32_t extension_count;
  Properties properties;
  Features features;
} Survey;

static bool has_extension(const Survey *s, const char *name) {
  for (uint32_t i = 0; i < s->extension_count; i++)
    if (!strcmp(s->extensions[i].extensionName, name)) return true;
  return false;
}

static void ask(Survey *s) {
  Properties *p = &s->properties;
  p->core.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2;
  chain(p, &p->v11, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES);
  chain(p, &p->v12, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES);
  chain(p, &p->v13, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES);
  if (has_extension(s, VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME))
    chain(p, &p->nvidia, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV);
  if (has_extension(s, VK_AMD_SHADER_CORE_PROPERTIES_EXTENSION_NAME))
    chain(p, &p->amd, VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_AMD);
  s->gpu->loader->GetPhysicalDeviceProperties2(s->gpu->physical, &p->core);
  chain_features(&s->features, has_extension(s, VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME),
                 has_extension(s, MATRIX_EXTENSION), has_extension(s, BF16_EXTENSION));
  s->gpu->loader->GetPhysicalDeviceFeatures2(s->gpu->physical, &s->features.core);
}

// The lowering suits 32 best.
static int lanes_of(const Properties *p) {
  if (!(p->v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT)) return 0;
  return min_int(max_int(32, (int)p->v13.minSubgroupSize), (int)p->v13.maxSubgroupSize);
}

static bool choose_family(VulkanDevice *gpu) {
  VkQueueFamilyProperties families[MOST_FAMILIES];
  uint32_t count = MOST_FAMILIES;
  gpu->loader->GetPhysicalDeviceQueueFamilyProperties(gpu->physical, &count, families);
  for (gpu->family = 0; gpu->family < count; gpu->family++) {
    uint32_t bits = families[gpu->family].timestampValidBits;
    if (!(families[gpu->family].queueFlags & VK_QUEUE_COMPUTE_BIT) || !bits) continue;
    gpu->tick_mask = UINT64_MAX >> (64 - bits);
    return true;
  }
  return false;
}

// NULL if it lacks nothing.
static const char *first_lack(Survey *s) {
  const Properties *p = &s->properties;
  const VkPhysicalDeviceLimits *limits = &p->core.properties.limits;
  if (p->core.properties.apiVersion < VK_API_VERSION_1_3) return "Vulkan 1.3";
  if (!has_extension(s, VK_KHR_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_EXTENSION_NAME))
    return VK_KHR_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_EXTENSION_NAME;
  ask(s);
#define X(part, feature) \
  if (!s->features.part.feature) return #feature;
  NEEDED_FEATURES(X)
#undef X
  if (!(p->v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT)) return "subgroup shuffles";
  int lanes = lanes_of(p);
  if (lanes < 8 || lanes > 64) return "subgroups of a chosen size from 8 to 64";
  uint32_t threads = (uint32_t)min_int(MOST_THREADS, MOST_WARPS * lanes);
  if (limits->maxComputeWorkGroupInvocations < threads || limits->maxComputeWorkGroupSize[0] < threads ||
      p->v13.maxComputeWorkgroupSubgroups < threads / (uint32_t)lanes)
    return "workgroups of 32 subgroups or 1024 invocations";
  if (!p->v12.shaderSignedZeroInfNanPreserveFloat16 || !p->v12.shaderSignedZeroInfNanPreserveFloat32)
    return "floats that keep NaN and the infinities";
  if (!p->v12.shaderRoundingModeRTEFloat16 || !p->v12.shaderRoundingModeRTEFloat32) return "rounding to even";
  return choose_family(s->gpu) ? NULL : "a compute queue with timestamps";
}

// Only NVIDIA's matrices are known to lie in the lanes as the lowering wants them.
static bool multiplies(const Survey *s, uint32_t component, uint32_t columns) {
  const Loader *loader = s->gpu->loader;
  if (!s->features.matrices.matrices || s->properties.core.properties.vendorID != NVIDIA) return false;
  MatrixShape shapes[MOST_SHAPES];
  uint32_t count = MOST_SHAPES;
  for (uint32_t i = 0; i < count; i++) shapes[i] = (MatrixShape){.sType = TYPE_MATRIX_SHAPE};
  ListMatrixShapes list = (ListMatrixShapes)loader->GetInstanceProcAddr(
      loader->instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  if (!list || list(s->gpu->physical, &count, shapes) < 0) return false;
  for (const MatrixShape *shape = shapes; shape < shapes + count; shape++)
    if (shape->m == 16 && shape->n == columns && shape->k == 16 && shape->a == component && shape->b == component &&
        shape->c == COMPONENT_F32 && shape->result == COMPONENT_F32 && shape->scope == SCOPE_SUBGROUP)
      return true;
  return false;
}

static void name_arch(const Survey *s) {
  const Properties *p = &s->properties;
  const VkPhysicalDeviceLimits *limits = &p->core.properties.limits;
  Device *device = &s->gpu->device;
  bool f64 = s->features.core.features.shaderFloat64 && p->v12.shaderSignedZeroInfNanPreserveFloat64 &&
             p->v12.shaderRoundingModeRTEFloat64;
  bool products = lanes_of(p) == 32 && multiplies(s, COMPONENT_F16, 8);
  const struct {
    char letter;
    bool offered;
  } letters[] = {
      {'d', f64},
      {'s', p->v12.shaderDenormPreserveFloat16 && p->v12.shaderDenormPreserveFloat32 &&
                (p->v12.shaderDenormPreserveFloat64 || !f64)},
      {'a', s->features.atomics.shaderBufferFloat32AtomicAdd},
      {'w', limits->maxPushConstantsSize >= 256},
      {'c', device->is_software},
      {'m', products},
      {'b', products && s->features.bf16.matrices && multiplies(s, COMPONENT_BF16, 16)},
  };
  int length = snprintf(device->arch, sizeof device->arch, "vk%d_%d_", lanes_of(p),
                        min_int((int)(limits->maxComputeSharedMemorySize >> 10), VULKAN_MOST_KILOBYTES));
  for (int i = 0; i < COUNT_OF(letters); i++)
    if (letters[i].offered) device->arch[length++] = letters[i].letter;
  vulkan_parse_target(device->arch, &device->target);
}

// Vulkan itself does not tell.
static int count_multiprocessors(const Survey *s) {
  const Properties *p = &s->properties;
  const Device *device = &s->gpu->device;
  uint32_t units = p->amd.shaderEngineCount * p->amd.shaderArraysPerEngineCount * p->amd.computeUnitsPerShaderArray;
  if (p->nvidia.shaderSMCount || units) return (int)(p->nvidia.shaderSMCount + units);
  return device->is_software ? device->runtime->devices[0]->multiprocessors : GUESSED_MULTIPROCESSORS;
}

static size_t largest_heap(const VulkanDevice *gpu) {
  VkPhysicalDeviceMemoryProperties memory;
  gpu->loader->GetPhysicalDeviceMemoryProperties(gpu->physical, &memory);
  size_t largest = 0;
  for (const VkMemoryHeap *heap = memory.memoryHeaps; heap < memory.memoryHeaps + memory.memoryHeapCount; heap++)
    if (heap->flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT && heap->size > largest) largest = heap->size;
  return largest;
}

// A device may be used as if it had less.
static bool limit_target(Device *device, Error *error) {
  const char *chosen = environment("GPUTILE_VULKAN_ARCH");
  if (!chosen) return true;
  bool portable;
  if (!vulkan_kinship(device->arch, chosen, &portable))
    return error_set(
        error,
        "GPUTILE_VULKAN_ARCH is '%.100s', but must be %s, as %s (%s) is, or that with less memory or fewer letters%s",
        chosen, device->arch, device->id, device->name, device->is_software ? ". It must keep the letter c" : "");
  snprintf(device->arch, sizeof device->arch, "%s", chosen);
  return vulkan_parse_target(chosen, &device->target);
}

bool vulkan_describe(VulkanDevice *gpu, Error *error) {
  Device *device = &gpu->device;
  const Loader *loader = gpu->loader;
  Survey s = {.gpu = gpu};
  const VkPhysicalDeviceProperties *basic = &s.properties.core.properties;
  loader->GetPhysicalDeviceProperties(gpu->physical, &s.properties.core.properties);
  snprintf(device->id, sizeof device->id, "vulkan:%d", device->ordinal);
  snprintf(device->name, sizeof device->name, "%.127s", basic->deviceName);
  device->is_software = basic->deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU;

  if (loader->EnumerateDeviceExtensionProperties(gpu->physical, NULL, &s.extension_count, NULL) ||
      !(s.extensions = calloc(s.extension_count + 1, sizeof *s.extensions)))
    return error_no_memory(error);
  loader->EnumerateDeviceExtensionProperties(gpu->physical, NULL, &s.extension_count, s.extensions);
  const char *lack = first_lack(&s);
  free(s.extensions);
  if (lack) return error_set(error, "%s (%s) lacks %s", device->id, device->name, lack);

  name_arch(&s);
  if (!limit_target(device, error)) return false;
  device->memory = largest_heap(gpu);
  device->multiprocessors = count_multiprocessors(&s);
  gpu->most_blocks = basic->limits.maxComputeWorkGroupCount[0];
  gpu->seconds_a_tick = 1e-9 * basic->limits.timestampPeriod;
  gpu->largest_allocation = s.properties.v11.maxMemoryAllocationSize;
  if (gpu->largest_allocation > s.properties.v13.maxBufferSize)
    gpu->largest_allocation = s.properties.v13.maxBufferSize;
  return true;
}

// ---- Creating

VkResult vulkan_create_device(VulkanDevice *gpu) {
  const Target *target = &gpu->device.target;
  const char *extensions[4] = {VK_KHR_WORKGROUP_MEMORY_EXPLICIT_LAYOUT_EXTENSION_NAME};
  uint32_t count = 1;
  bool atomics = target->dialect & GLSL_FLOAT_ATOMICS;
  if (atomics) extensions[count++] = VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME;
  if (target->mma_sync) extensions[count++] = MATRIX_EXTENSION;
  if (target->bf16_mma) extensions[count++] = BF16_EXTENSION;
  Features features;
  chain_features(&features, atomics, target->mma_sync, target->bf16_mma);
#define X(part, feature) features.part.feature = true;
  NEEDED_FEATURES(X)
#undef X
  features.core.features.shaderFloat64 = target->f64;
  features.atomics.shaderBufferFloat32AtomicAdd = true;
  features.matrices.matrices = features.bf16.type = features.bf16.matrices = true;

  VkDeviceQueueCreateInfo queue = {VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, .queueFamilyIndex = gpu->family,
                                   .queueCount = 1, .pQueuePriorities = &(float){1}};
  VkDeviceCreateInfo wanted = {VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                               &features,
                               .queueCreateInfoCount = 1,
                               .pQueueCreateInfos = &queue,
                               .enabledExtensionCount = count,
                               .ppEnabledExtensionNames = extensions};
  VkDevice handle;
  VkResult result = gpu->loader->CreateDevice(gpu->physical, &wanted, NULL, &handle);
  if (!result) loader_find_functions(gpu->loader, gpu->handle = handle, &gpu->vk);
  return result;
}
