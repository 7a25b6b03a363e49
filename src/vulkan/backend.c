// Vulkan as a back end: its loader finds the devices, and shaderc compiles for them.
#include <stdlib.h>

#include "emit/glsl/emit.h"
#include "runtime/program.h"
#include "vulkan/device.h"
#include "vulkan/spirv.h"
#include "vulkan/target.h"
#include "vulkan/vulkan.h"

static void add_device(VulkanBackend *vulkan, VkPhysicalDevice physical, int ordinal) {
  Backend *backend = &vulkan->backend;
  VulkanDevice *gpu = calloc(1, sizeof *gpu);
  if (!gpu) {
    error_no_memory(&backend->problem);
    return;
  }
  gpu->device =
      (Device){.ops = &vulkan_device_ops, .runtime = backend->runtime, .backend = backend, .ordinal = ordinal};
  gpu->loader = &vulkan->loader, gpu->physical = physical;
  if (vulkan_describe(gpu, &backend->problem))
    runtime_add_device(backend->runtime, &gpu->device);
  else
    backend->unusable = true, free(gpu);
}

// Cards are numbered first, and software last.
static void find_devices(Backend *backend) {
  static const VkPhysicalDeviceType order[] = {
      VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
      VK_PHYSICAL_DEVICE_TYPE_OTHER, VK_PHYSICAL_DEVICE_TYPE_CPU};
  VulkanBackend *vulkan = (VulkanBackend *)backend;
  Loader *loader = &vulkan->loader;
  if (!loader_open(loader, &backend->problem)) return;
  VkPhysicalDevice all[MAX_DEVICES];
  uint32_t count = MAX_DEVICES;
  if (loader->EnumeratePhysicalDevices(loader->instance, &count, all) < 0 || !count) {
    error_set(&backend->problem, "Vulkan's drivers see no device");
    return;
  }
  for (int kind = 0, ordinal = 0; kind < COUNT_OF(order); kind++) {
    for (uint32_t i = 0; i < count; i++) {
      VkPhysicalDeviceProperties properties;
      loader->GetPhysicalDeviceProperties(all[i], &properties);
      if (properties.deviceType == order[kind]) add_device(vulkan, all[i], ordinal++);
    }
  }
}

static void describe(Backend *backend, Text *text) {
  const Runtime *runtime = backend->runtime;
  const Device *first = NULL;
  for (int i = runtime->device_count - 1; i > 0; i--)
    if (runtime->devices[i]->backend == backend) first = runtime->devices[i];
  if (backend->problem.message[0])
    text_add(text, "%-8s %s: %s\n", "Vulkan", backend->unusable ? "unusable" : "none", backend->problem.message);
  if (!first) return;
  if (!first->is_software && !runtime_first_gpu(backend->runtime))
    text_add(text, "%-8s is never the default: set GPUTILE_DEVICE=%s, or call gpu.use \"%s\"\n", "Vulkan", first->id,
             first->id);
  Error error;
  Shaderc *shaderc = &((VulkanBackend *)backend)->shaderc;
  if (shaderc_load(shaderc, &error))
    text_add(text, "%-8s %s\n", "shaderc", shaderc->path);
  else
    text_add(text, "%-8s none: %s\n", "shaderc", error.message);
}

static void close_backend(Backend *backend) {
  VulkanBackend *vulkan = (VulkanBackend *)backend;
  shaderc_close(&vulkan->shaderc);
  if (vulkan->loader.instance && !vulkan_is_forked(backend))
    vulkan->loader.DestroyInstance(vulkan->loader.instance, NULL);
}

// ---- Compiling

// Change the first word along with shaderc's options, or with what is added to its product.
static const char *identify_compiler(Backend *backend, Arena *arena, int index) {
  Shaderc *shaderc = &((VulkanBackend *)backend)->shaderc;
  if (!shaderc_load(shaderc, arena->error)) arena_escape(arena);
  return index ? NULL : arena_format(arena, "spirv1 %llx", (unsigned long long)shaderc->stamp);
}

static int load_compiler(Backend *backend, Arena *arena, const char *arch) {
  (void)arch;
  identify_compiler(backend, arena, 0);
  return 0;
}

static void build(const Backend *backend, Arena *arena, Compilation *compilation) {
  const Shaderc *shaderc = &((const VulkanBackend *)backend)->shaderc;
  Target target;
  vulkan_parse_target(compilation->arch, &target);
  size_t bytes;
  const char *module = shaderc_compile(arena, shaderc, compilation->source, false, &bytes);
  Text strict = spirv_with_strict_floats(arena, module, bytes, target.subnormals);
  compilation->binary = arena_copy(arena, strict.bytes, compilation->binary_bytes = strict.length);
  compilation->entry = compilation->log = "";
  if (compilation->report) compilation->assembly = shaderc_compile(arena, shaderc, compilation->source, true, &bytes);
}

const BackendOps vulkan_backend = {
    .name = "vulkan",
    .bytes = sizeof(VulkanBackend),
    .find_devices = find_devices,
    .describe = describe,
    .close = close_backend,
    .source_name = "glsl",
    .assembly_name = "spvasm",
    .binary_name = "spirv",
    .compiler_name = "shaderc",
    .architectures = "that of a Vulkan device, such as \"vk32_48_daw\"",
    .parse_target = vulkan_parse_target,
    .emit = emit_glsl,
    .identify_compiler = identify_compiler,
    .load_compiler = load_compiler,
    .build = build,
    .kinship = vulkan_kinship,
};
