// Inside the back end. A device has one queue, whose commands run one after another, so it needs no streams of its own
// and freed memory can be used again at once.
#pragma once

#include "runtime/messages.h"
#include "vulkan/loader.h"
#include "vulkan/shaderc.h"

typedef struct VulkanBackend {
  Backend backend;
  Loader loader;
  Shaderc shaderc;
} VulkanBackend;

// One allocation of the driver's, with a buffer over all of it.
typedef struct Slab {
  struct Slab *next;
  VkDeviceMemory memory;
  VkBuffer buffer;
  uint64_t address, bytes;
  char *mapped;       // if it is the host's memory
  struct Hole *holes; // by offset; there is room for one more than it has `users`
  int hole_count, hole_capacity, users;
} Slab;

// A place in a slab.
typedef struct Spot {
  VkBuffer buffer;
  uint64_t offset;
} Spot;

// A command buffer that is being filled.
typedef struct Commands {
  VkCommandBuffer buffer;     // NULL if there is none
  VkPipelineStageFlags stage; // of the latest command; 0 if there has been none
  bool *writes;               // by RecordKind: its kernels may write there
} Commands;

enum { BATCHES = 16, QUERIES_A_POOL = 256 };
enum { ANY_STAGE = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT };

typedef struct Queue {
  VkQueue handle;
  VkCommandPool pool;
  VkCommandBuffer batches[BATCHES]; // a ring: the nth to be submitted is at n % BATCHES
  VkSemaphore progress;             // counts those that have finished
  uint64_t submitted, finished;
  int waiting; // commands that have not been submitted
  double submitted_at;
} Queue;

typedef struct VulkanDevice {
  Device device;
  const Loader *loader;
  VkPhysicalDevice physical;
  uint32_t family;
  uint32_t most_blocks; // along the first axis of a dispatch
  uint64_t largest_allocation;
  double seconds_a_tick;
  uint64_t tick_mask;

  // The rest is made when it is first used.
  VkDevice handle;
  bool broken; // it was lost, though that may not have been reported yet
  DeviceFunctions vk;
  VkPipelineLayout layout;
  uint32_t matrix_layout; // the latest that was found right
  Queue queue;
  Commands commands;             // the next batch, or a graph's
  struct VulkanGraph *capturing; // that graph, or NULL

  Slab *slabs;
  size_t reserved;
  Slab *staging; // for copies to and from the host. It starts with an alarm for each kind of record
  size_t staged; // its bytes that queued work may use
  uint64_t scratch, records[RECORD_KINDS];

  VkQueryPool *query_pools;
  uint32_t *idle_queries;
  int query_pool_count, idle_query_count;
} VulkanDevice;

// Below, the functions that have no comment are entries of DeviceOps. The others that return a VkResult need a device
// that has started.

// ---- physical.c

// Fills in what is known before it starts. False if it lacks something that every kernel needs.
bool vulkan_describe(VulkanDevice *gpu, Error *error);
// Sets gpu->handle.
VkResult vulkan_create_device(VulkanDevice *gpu);

// ---- device.c

extern const DeviceOps vulkan_device_ops;
// Starts the device if nothing has. False if it cannot be used.
bool vulkan_enter(VulkanDevice *gpu, Error *error);
// True for VK_SUCCESS.
bool vulkan_check(VulkanDevice *gpu, VkResult result, const char *doing, Error *error);
bool vulkan_is_forked(const Backend *backend);
VkResult vulkan_make_records(VulkanDevice *gpu, RecordKind kind);
// After a launch or a replay: submits the batch if that is due, and lets prints appear in their order.
bool vulkan_queued(VulkanDevice *gpu, VkResult result, const char *doing, Error *error);

// ---- memory.c

VkResult slab_new(VulkanDevice *gpu, uint64_t bytes, bool on_host, Slab **made);
void slab_free(VulkanDevice *gpu, Slab *slab);
VkResult memory_take(VulkanDevice *gpu, uint64_t bytes, uint64_t *address);
void memory_give(VulkanDevice *gpu, uint64_t address, uint64_t bytes);
Spot memory_spot(VulkanDevice *gpu, uint64_t address);

// ---- queue.c

VkResult queue_open(VulkanDevice *gpu);
// Makes gpu->commands ready for one more at that stage, which comes after all before it. With no stage, it orders
// nothing.
VkResult queue_next(VulkanDevice *gpu, VkPipelineStageFlags stage);
VkResult queue_submit_if_due(VulkanDevice *gpu);
// Submits, and waits for all.
VkResult queue_finish(VulkanDevice *gpu);
bool vulkan_set_timestamp(Device *device, Timestamp *mark, Error *error);
bool vulkan_elapsed(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error);
void vulkan_drop_timestamp(Device *device, Timestamp mark);

// ---- transfers.c

enum { STAGING_BYTES = 16 << 20, ALARM_BYTES = 256, SCRATCH_BYTES = MAX_PARAMETERS * 8 };

// The host's memory is free again when these return.
VkResult transfer_up(VulkanDevice *gpu, uint64_t to, const void *from, size_t bytes);
VkResult transfer_down(VulkanDevice *gpu, void *to, uint64_t from, size_t bytes);
// Repeats `word` as it would lie at a multiple of 4 bytes.
VkResult transfer_fill(VulkanDevice *gpu, uint64_t to, uint32_t word, size_t bytes);
bool vulkan_copy(Device *device, const Use *to, const Use *from, Error *error);
bool vulkan_fill(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error);

// ---- launch.c

Code *vulkan_load(Device *device, const Compilation *compilation, Error *error);
void vulkan_unload(Code *code);
bool vulkan_prepare(Device *device, const Launch *launch, Error *error);
bool vulkan_launch(Device *device, const Launch *launch, Error *error);

// ---- graph.c

// Puts bytes in the device's memory at once, for as long as the graph that is being made lasts.
VkResult graph_keep(VulkanDevice *gpu, const void *from, size_t bytes, uint64_t *address);
void *vulkan_create_graph(Device *device, const Work *run, int count, Error *error);
bool vulkan_launch_graph(void *made, Error *error);
void vulkan_destroy_graph(void *made);
