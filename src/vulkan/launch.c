// Makes pipelines of binaries, and dispatches them.
#include <stdlib.h>
#include <string.h>

#include "emit/glsl/emit.h"
#include "runtime/program.h"
#include "vulkan/device.h"
#include "vulkan/spirv.h"

typedef struct VulkanCode {
  Code code;
  VkPipeline pipeline;
  int parameter_count;
  Parameter parameters[];
} VulkanCode;

static RecordKind records_of(ParameterKind kind) { return kind == PARAMETER_PRINTS ? RECORDS_PRINTS : RECORDS_TRAPS; }

// ---- Loading

static VkResult make_pipeline(VulkanDevice *gpu, const Compilation *compilation, uint64_t probe, VkPipeline *pipeline) {
  static const VkSpecializationMapEntry entries[] = {{0, offsetof(GlslConstants, probe), sizeof(uint64_t)},
                                                     {1, offsetof(GlslConstants, layout), sizeof(uint32_t)}};
  GlslConstants values = {probe, gpu->matrix_layout};
  VkSpecializationInfo constants = {COUNT_OF(entries), entries, sizeof values, &values};
  VkShaderModuleCreateInfo binary = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = compilation->binary_bytes,
                                     .pCode = (const uint32_t *)compilation->binary};
  VkShaderModule module;
  VkResult result = gpu->vk.CreateShaderModule(gpu->handle, &binary, NULL, &module);
  if (result) return result;
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes = {
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = (uint32_t)target_lanes(&gpu->device.target)};
  // It slows every launch, and only `dispatch` in rows needs it.
  VkPipelineCreateFlags flags = gpu->most_blocks < INT32_MAX ? VK_PIPELINE_CREATE_DISPATCH_BASE_BIT : 0;
  VkComputePipelineCreateInfo wanted = {VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO, .flags = flags,
                                        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, &lanes,
                                                  VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                                                  VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &constants},
                                        .layout = gpu->layout};
  result = gpu->vk.CreateComputePipelines(gpu->handle, NULL, 1, &wanted, NULL, pipeline);
  gpu->vk.DestroyShaderModule(gpu->handle, module, NULL);
  return result;
}

static VkResult run_probe(VulkanDevice *gpu, VkPipeline pipeline, uint32_t *wrong) {
  VkResult result = transfer_fill(gpu, gpu->scratch, 0, sizeof *wrong);
  if (!result) result = queue_next(gpu, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
  if (result) return result;
  static const uint64_t unused[MAX_PARAMETERS];
  gpu->vk.CmdBindPipeline(gpu->commands.buffer, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
  gpu->vk.CmdPushConstants(gpu->commands.buffer, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                           (uint32_t)glsl_constant_words(&gpu->device.target) * sizeof *unused, unused);
  gpu->vk.CmdDispatch(gpu->commands.buffer, 1, 1, 1);
  return transfer_down(gpu, wrong, gpu->scratch, sizeof *wrong);
}

// Leaves gpu->matrix_layout at one with which the kernel multiplies rightly.
static bool choose_matrix_layout(VulkanDevice *gpu, const Compilation *compilation, Error *error) {
  if (!spirv_has_matrices(compilation->binary)) return true;
  for (int tries = 0; tries < GLSL_MATRIX_LAYOUTS; tries++) {
    VkPipeline pipeline = NULL;
    uint32_t wrong = 0;
    VkResult result = make_pipeline(gpu, compilation, gpu->scratch, &pipeline);
    if (!result) result = run_probe(gpu, pipeline, &wrong);
    gpu->vk.DestroyPipeline(gpu->handle, pipeline, NULL);
    if (result || !wrong) return vulkan_check(gpu, result, "loading a kernel", error);
    gpu->matrix_layout = (gpu->matrix_layout + 1) % GLSL_MATRIX_LAYOUTS;
  }
  const char *arch = gpu->device.arch;
  return error_set(error,
                   "the cooperative matrices of %s are not laid out as gputile expects: to do without them, set "
                   "GPUTILE_VULKAN_ARCH=%.*s",
                   gpu->device.id, (int)strcspn(arch, "mb"), arch);
}

Code *vulkan_load(Device *device, const Compilation *compilation, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  const Plan *plan = compilation->plan;
  if (!vulkan_enter(gpu, error) || !choose_matrix_layout(gpu, compilation, error)) return NULL;
  VulkanCode *code = calloc(1, sizeof *code + (size_t)plan->parameters.count * sizeof(Parameter));
  if (!code) return error_no_memory(error), NULL;
  VkResult result = VK_SUCCESS;
  code->parameter_count = plan->parameters.count;
  for (int i = 0; i < plan->parameters.count && !result; i++) {
    ParameterKind kind = (code->parameters[i] = plan->parameters.items[i]).kind;
    if (kind == PARAMETER_PRINTS || kind == PARAMETER_TRAPS) result = vulkan_make_records(gpu, records_of(kind));
  }
  if (!result) result = make_pipeline(gpu, compilation, 0, &code->pipeline);
  if (vulkan_check(gpu, result, "loading a kernel", error)) return &code->code;
  free(code);
  return NULL;
}

void vulkan_unload(Code *code) {
  VulkanDevice *gpu = (VulkanDevice *)code->device;
  if (!vulkan_is_forked(gpu->device.backend))
    gpu->vk.DestroyPipeline(gpu->handle, ((VulkanCode *)code)->pipeline, NULL);
  free(code);
}

// ---- Launching

static uint64_t value_of(VulkanDevice *gpu, const Launch *launch, Parameter parameter) {
  const Arguments *arguments = launch->arguments;
  switch (parameter.kind) {
  case PARAMETER_DATA: return (uintptr_t)arguments->arrays[parameter.index]->data;
  case PARAMETER_EXTENT: return (uint64_t)arguments->arrays[parameter.index]->shape[parameter.axis];
  case PARAMETER_STRIDE: return (uint64_t)arguments->arrays[parameter.index]->strides[parameter.axis];
  case PARAMETER_NUMBER: return (uint64_t)arguments->numbers[parameter.index].i;
  case PARAMETER_NUM_BLOCKS: return (uint64_t)launch->grid->blocks[parameter.axis];
  case PARAMETER_PRINTS:
  case PARAMETER_TRAPS:
    gpu->commands.writes[records_of(parameter.kind)] = true;
    return gpu->records[records_of(parameter.kind)];
  default: return launch->program->tag;
  }
}

static VkResult write_scratch(VulkanDevice *gpu, const uint64_t *words, size_t bytes) {
  Spot spot = memory_spot(gpu, gpu->scratch);
  VkResult result = queue_next(gpu, VK_PIPELINE_STAGE_TRANSFER_BIT);
  if (!result) gpu->vk.CmdUpdateBuffer(gpu->commands.buffer, spot.buffer, spot.offset, bytes, words);
  return result;
}

// Replaces the first of the words by the address of them all. The copy takes the device as long as several launches, so
// a graph makes it only once.
static VkResult spill(VulkanDevice *gpu, uint64_t *words, int count) {
  size_t bytes = (size_t)count * sizeof *words;
  uint64_t address = gpu->scratch;
  VkResult result = gpu->capturing ? graph_keep(gpu, words, bytes, &address) : write_scratch(gpu, words, bytes);
  words[0] = address;
  return result;
}

static void dispatch(VulkanDevice *gpu, uint32_t blocks) {
  VkCommandBuffer buffer = gpu->commands.buffer;
  uint32_t rows = blocks / GLSL_ROW_OF_BLOCKS, rest = blocks % GLSL_ROW_OF_BLOCKS;
  if (blocks <= gpu->most_blocks) {
    gpu->vk.CmdDispatch(buffer, blocks, 1, 1);
    return;
  }
  gpu->vk.CmdDispatch(buffer, GLSL_ROW_OF_BLOCKS, rows, 1);
  if (rest) gpu->vk.CmdDispatchBase(buffer, 0, rows, 0, rest, 1, 1);
}

static VkResult start(VulkanDevice *gpu, const VulkanCode *code, const Launch *launch) {
  uint64_t words[MAX_PARAMETERS];
  int count = code->parameter_count, pushed = glsl_pushed_parameters(&gpu->device.target, count);
  for (int i = 0; i < count; i++) words[i] = value_of(gpu, launch, code->parameters[i]);
  VkResult result = VK_SUCCESS;
  if (pushed < count) {
    result = spill(gpu, words + pushed, count - pushed);
    pushed++;
  }
  if (!result) result = queue_next(gpu, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
  if (result) return result;
  gpu->vk.CmdBindPipeline(gpu->commands.buffer, VK_PIPELINE_BIND_POINT_COMPUTE, code->pipeline);
  if (pushed)
    gpu->vk.CmdPushConstants(gpu->commands.buffer, gpu->layout, VK_SHADER_STAGE_COMPUTE_BIT, 0,
                             (uint32_t)pushed * sizeof *words, words);
  const int64_t *blocks = launch->grid->blocks;
  dispatch(gpu, (uint32_t)(blocks[0] * blocks[1] * blocks[2]));
  return VK_SUCCESS;
}

bool vulkan_prepare(Device *device, const Launch *launch, Error *error) {
  return code_for_launch(device, launch, error);
}

bool vulkan_launch(Device *device, const Launch *launch, Error *error) {
  VulkanDevice *gpu = (VulkanDevice *)device;
  const VulkanCode *code = (VulkanCode *)code_for_launch(device, launch, error);
  return code && vulkan_enter(gpu, error) && vulkan_queued(gpu, start(gpu, code, launch), "launching", error);
}
