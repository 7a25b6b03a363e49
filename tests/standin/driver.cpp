// libcuda.so.1. Work is checked when it is queued and done later, as streams.cpp says; a fault shows from then on.
#include <chrono>
#include <cmath>
#include <dlfcn.h>
#include <link.h>
#include <mutex>
#include <pthread.h>

#include "streams.h"

using namespace standin;

namespace {

struct Function : Module {
  int shared_limit = 48 << 10;
};
struct Event {
  bool timed;
  Point point;
  std::shared_ptr<std::chrono::steady_clock::time_point> time; // zero until it is reached
};
struct StreamHandle : std::shared_ptr<Stream> {};
struct Graph : std::vector<Task> {};
struct Executable : Graph {};
struct Pool {};
struct LaunchAttribute {
  int id, padding, value[16];
};
struct LaunchConfig {
  Shape grid, block;
  u32 shared_bytes;
  StreamHandle *stream;
  const LaunchAttribute *attributes;
  u32 attribute_count;
};

// What has been handed out, and the context that it belongs to.
template <class T> std::map<T *, Context *> handles;

const int SM = (int)lround(10 * setting("STANDIN_CAPABILITY", 9));
const int DEVICES = std::min((int)setting("STANDIN_DEVICES", 1), 16);
const size_t MEMORY = (size_t)setting("STANDIN_MEMORY", 8.0 * (1 << 30));
const int MULTIPROCESSOR_COUNT = (int)setting("STANDIN_MULTIPROCESSORS", 3);
const bool HAS_POOLS = setting("STANDIN_POOLS", 1) != 0;
const bool HAS_PEERS = setting("STANDIN_PEERS", 1) != 0;
const int SHARED_LIMIT = (SM >= 90 && SM < 120 ? 227 : SM == 80 ? 163 : SM > 80 ? 99 : 64) << 10;

std::mutex mutex;
bool initialised, forked;
Context contexts[16];
thread_local Context *current;
bool may_read[16][16]; // by the reader, and then by the device whose memory it is

enum Needs { NOTHING, INIT, CONTEXT };

template <class Body> int call(const char *name, Needs needs, Body body) {
  std::lock_guard lock(mutex);
  if (int failure = note_call(name)) return failure;
  if (needs >= INIT && (!initialised || forked)) return NOT_INITIALIZED;
  if (needs == CONTEXT && !current) return refuse(INVALID_CONTEXT, "%s has no context", name);
  // Another thread may have ended it, and a failing call is the only way to find that out, so this says nothing.
  if (needs == CONTEXT && !current->retained) return INVALID_CONTEXT;
  return needs == CONTEXT && current->sticky ? current->sticky : body(name);
}

template <class T> Result create(T **handle, const T &value) {
  handles<T>[ *handle = new T(value)] = current;
  return SUCCESS;
}
template <class T> Result destroy(T *handle) {
  handles<T>.erase(handle);
  delete handle;
  return SUCCESS;
}
template <class T, class U> Result give(T *to, U value) { return *to = value, SUCCESS; }

Stream &stream_of(StreamHandle *handle) {
  if (!current->legacy) current->legacy = make_stream(current);
  return handle ? **handle : *current->legacy;
}

Result queue(StreamHandle *stream, const std::string &what, std::function<Result()> run) {
  stream_of(stream).add({what, std::move(run), {}, {}});
  return SUCCESS;
}

// Checks the memory again when the work runs, since it may have been freed on another stream.
Result touch_device(const char *call, const void *at, size_t bytes, bool writes) {
  std::string problem = range_problem(-1, at, bytes);
  note_touch(at, bytes, writes);
  return problem.empty() ? SUCCESS : refuse(ILLEGAL_ADDRESS, "%s of %s", call, problem.c_str());
}

template <class T> Result fill(const char *call, T *to, T value, size_t count, StreamHandle *stream) {
  if (!count) return SUCCESS;
  std::string problem = range_problem(current->device, to, count * sizeof(T));
  if (!problem.empty() || (uintptr_t)to % sizeof(T))
    return refuse(INVALID_VALUE, "%s of %s", call, problem.empty() ? "a misaligned address" : problem.c_str());
  return queue(stream, call, [=] {
    Result result = touch_device(call, to, count * sizeof(T), true);
    if (!result) std::fill_n(to, count, value);
    return result;
  });
}

// Pageable memory is read before the call returns, and a copy to it is waited for.
Result copy(const char *call, void *to, const void *from, size_t bytes, const void *on_host, StreamHandle *stream) {
  if (!bytes) return SUCCESS;
  for (const void *at : {(const void *)to, from})
    if (std::string problem = range_problem(-1, at, bytes); at != on_host && !problem.empty())
      return refuse(INVALID_VALUE, "%s of %s", call, problem.c_str());
  if ((size_t)std::abs((char *)to - (const char *)from) < bytes) return refuse(INVALID_VALUE, "%s overlaps", call);
  bool pageable = on_host && !range_problem(PINNED, on_host, bytes).empty();
  if (pageable && stream_of(stream).captured)
    return refuse(STREAM_CAPTURE_UNSUPPORTED, "%s is of pageable memory", call);
  auto staged = std::make_shared<std::string>((const char *)from, pageable && from == on_host ? bytes : 0);
  queue(stream, call, [=] {
    for (const void *at : {(const void *)to, from}) {
      if (at != on_host && touch_device(call, at, bytes, at == to)) return ILLEGAL_ADDRESS;
      if (at == on_host && !pageable && !range_problem(PINNED, at, bytes).empty())
        return refuse(ILLEGAL_ADDRESS, "%s of pinned memory that has been freed", call);
      if (at == on_host) note_touch(at, pageable ? 0 : bytes, at == to);
    }
    memcpy(to, staged->empty() ? from : staged->data(), bytes);
    return SUCCESS;
  });
  if (pageable && to == on_host) reach(stream_of(stream).point());
  return current->sticky;
}

int find_extent(dl_phdr_info *object, size_t, void *data) {
  Module &module = *(Module *)data;
  uintptr_t start = object->dlpi_addr, end = start, inside = (uintptr_t)module.entry;
  for (int i = 0; i < object->dlpi_phnum; i++)
    end = std::max(end, start + object->dlpi_phdr[i].p_vaddr + object->dlpi_phdr[i].p_memsz);
  module.start = start, module.end = end;
  return start && inside >= start && inside < end;
}

constexpr struct {
  int result;
  const char *name, *text;
} ERRORS[] = {
#define ERROR(name, text) \
  { name, "CUDA_ERROR_" #name, text }
    {SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, "initialization error"),
    ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_IMAGE, "device kernel image is invalid"),
    ERROR(INVALID_CONTEXT, "invalid device context"),
    ERROR(NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR(INVALID_HANDLE, "invalid resource handle"),
    ERROR(NOT_FOUND, "named symbol not found"),
    ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    ERROR(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    ERROR(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR(CONTAINED, "an exception on the device was contained"),
    ERROR(TENSOR_MEMORY_LEAK, "a kernel kept its tensor memory"),
    ERROR(MPS_CLIENT_TERMINATED, "the server ended this client"),
    ERROR(EXTERNAL_DEVICE, "another device failed"),
    ERROR(INVALID_CLUSTER_SIZE, "a kernel launch error has occurred due to cluster misconfiguration"),
    ERROR(NOT_SUPPORTED, "operation not supported"),
    ERROR(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
};

Result explain(int result, const char **out, bool name) {
  for (const auto &error : ERRORS)
    if (error.result == result) return give(out, name ? error.name : error.text);
  return *out = nullptr, INVALID_VALUE;
}

} // namespace

// The body sees its own name, without the suffix, as `call`.
#define API(name, suffix, needs, parameters, ...) \
  extern "C" __attribute__((visibility("default"))) int name##suffix parameters { \
    return call(#name, needs, [&]([[maybe_unused]] const char *call) -> Result __VA_ARGS__); \
  }
#define REQUIRE(result, condition) \
  if (!(condition)) return refuse(result, "%s needs %s", call, #condition)
#define DEVICE(device) REQUIRE(INVALID_DEVICE, device >= 0 && device < DEVICES)
#define LIVE(T, handle) REQUIRE(INVALID_HANDLE, handles<T>.count(handle))
#define OWNED(T, handle) REQUIRE(INVALID_HANDLE, handles<T>.count(handle) && handles<T>[handle] == current)
#define STREAM(handle) \
  if (handle) OWNED(StreamHandle, handle)
#define NOT_CAPTURING(handle) \
  STREAM(handle); \
  REQUIRE(STREAM_CAPTURE_UNSUPPORTED, !stream_of(handle).captured)

// ---- Devices and contexts

API(cuInit, , NOTHING, (unsigned), {
  if (!DEVICES) return NO_DEVICE;
  if (!initialised) pthread_atfork(nullptr, nullptr, [] { forked = true; });
  initialised = true;
  return forked ? NOT_INITIALIZED : SUCCESS;
})
API(cuDriverGetVersion, , NOTHING, (int *version), { return give(version, 13000); })
API(cuGetErrorName, , NOTHING, (int result, const char **name), { return explain(result, name, true); })
API(cuGetErrorString, , NOTHING, (int result, const char **text), { return explain(result, text, false); })
API(cuDeviceGetCount, , INIT, (int *count), { return give(count, DEVICES); })
API(cuDeviceGet, , INIT, (int *device, int ordinal), {
  DEVICE(ordinal);
  return give(device, ordinal);
})
API(cuDeviceGetName, , INIT, (char *name, int length, int device), {
  DEVICE(device);
  snprintf(name, length, "Stand-in sm_%d", SM);
  return SUCCESS;
})
API(cuDeviceTotalMem, _v2, INIT, (size_t * bytes, int device), {
  DEVICE(device);
  return give(bytes, MEMORY);
})
API(cuDeviceGetAttribute, , INIT, (int *value, int attribute, int device), {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_OPT_IN = 97, POOLS = 115 };
  DEVICE(device);
  switch (attribute) {
  case MULTIPROCESSORS: return give(value, MULTIPROCESSOR_COUNT);
  case MAJOR: return give(value, SM / 10);
  case MINOR: return give(value, SM % 10);
  case SHARED_OPT_IN: return give(value, SHARED_LIMIT);
  case POOLS: return give(value, HAS_POOLS);
  default: return refuse(NOT_SUPPORTED, "device attribute %d is not modelled", attribute);
  }
})
API(cuDeviceCanAccessPeer, , INIT, (int *can, int device, int peer), {
  DEVICE(device);
  DEVICE(peer);
  return give(can, HAS_PEERS && device != peer);
})
API(cuDevicePrimaryCtxGetState, , INIT, (int device, unsigned *flags, int *active), {
  DEVICE(device);
  *flags = 0;
  return give(active, contexts[device].retained > 0);
})
API(cuDevicePrimaryCtxRetain, , INIT, (Context * *context, int device), {
  DEVICE(device);
  contexts[device].device = device, contexts[device].retained++;
  return give(context, &contexts[device]);
})
API(cuDevicePrimaryCtxRelease, _v2, INIT, (int device), {
  DEVICE(device);
  REQUIRE(INVALID_CONTEXT, contexts[device].retained);
  if (--contexts[device].retained) return SUCCESS;
  run_all(&contexts[device]);
  deallocate_all(device);
  return give(&contexts[device].sticky, SUCCESS);
})
API(cuCtxCreate, _v2, INIT, (Context * *context, unsigned, int device), {
  DEVICE(device);
  return give(context, current = new Context{device, 1, SUCCESS, nullptr});
})
API(cuCtxGetCurrent, , INIT, (Context * *context), { return give(context, current); })
API(cuCtxSetCurrent, , INIT, (Context * context), { return give(&current, context); })
API(cuCtxGetDevice, , INIT, (int *device), { return current ? give(device, current->device) : INVALID_CONTEXT; })
API(cuCtxEnablePeerAccess, , CONTEXT, (Context * peer, unsigned flags), {
  REQUIRE(INVALID_VALUE, HAS_PEERS && peer && peer->device != current->device && !flags);
  return give(&may_read[current->device][peer->device], !HAS_POOLS); // it does not reach a pool's memory
})

// ---- Streams and events

API(cuStreamCreate, , CONTEXT, (StreamHandle * *stream, unsigned flags), {
  enum { NON_BLOCKING = 1 };
  REQUIRE(NOT_SUPPORTED, flags == NON_BLOCKING);
  return create(stream, {make_stream(current)});
})
API(cuStreamDestroy, _v2, INIT, (StreamHandle * stream), {
  LIVE(StreamHandle, stream);
  return destroy(stream);
})
API(cuStreamSynchronize, , CONTEXT, (StreamHandle * stream), {
  NOT_CAPTURING(stream);
  reach(stream_of(stream).point());
  return current->sticky;
})
API(cuStreamWaitEvent, , CONTEXT, (StreamHandle * stream, Event *event, unsigned), {
  NOT_CAPTURING(stream);
  LIVE(Event, event);
  REQUIRE(INVALID_HANDLE, event->point.stream); // legal, but it would wait for nothing
  stream_of(stream).add({call, nullptr, event->point, {}});
  return SUCCESS;
})
API(cuEventCreate, , CONTEXT, (Event * *event, unsigned flags), { return create(event, {!(flags & 2), {}, {}}); })
API(cuEventDestroy, _v2, INIT, (Event * event), {
  LIVE(Event, event);
  return destroy(event);
})
API(cuEventRecord, , CONTEXT, (Event * event, StreamHandle *stream), {
  NOT_CAPTURING(stream);
  OWNED(Event, event);
  auto time = event->time = std::make_shared<std::chrono::steady_clock::time_point>();
  queue(stream, call, [=] { return give(time.get(), std::chrono::steady_clock::now()); });
  return give(&event->point, stream_of(stream).point());
})
API(cuEventSynchronize, , CONTEXT, (Event * event), {
  OWNED(Event, event);
  REQUIRE(INVALID_HANDLE, event->point.stream);
  reach(event->point);
  return current->sticky;
})
API(cuEventElapsedTime, , INIT, (float *milliseconds, Event *start, Event *end), {
  for (Event *event : {start, end}) {
    LIVE(Event, event);
    REQUIRE(INVALID_HANDLE, event->timed && event->time && event->time->time_since_epoch().count());
  }
  return give(milliseconds, std::chrono::duration<float, std::milli>(*end->time - *start->time).count());
})

// ---- Graphs

API(cuStreamBeginCapture, _v2, CONTEXT, (StreamHandle * stream, int), {
  REQUIRE(STREAM_CAPTURE_UNSUPPORTED, stream);
  NOT_CAPTURING(stream);
  (*stream)->captured = std::make_unique<std::vector<Task>>();
  return SUCCESS;
})
API(cuStreamEndCapture, , CONTEXT, (StreamHandle * stream, Graph **graph), {
  OWNED(StreamHandle, stream);
  auto captured = std::move((*stream)->captured);
  REQUIRE(INVALID_VALUE, captured);
  return create(graph, {*captured});
})
API(cuGraphInstantiateWithFlags, , CONTEXT, (Executable * *executable, Graph *graph, u64), {
  OWNED(Graph, graph);
  return create(executable, {*graph});
})
API(cuGraphDestroy, , INIT, (Graph * graph), {
  LIVE(Graph, graph);
  return destroy(graph);
})
API(cuGraphExecDestroy, , INIT, (Executable * executable), {
  LIVE(Executable, executable);
  return destroy(executable);
})
API(cuGraphLaunch, , CONTEXT, (Executable * executable, StreamHandle *stream), {
  NOT_CAPTURING(stream);
  OWNED(Executable, executable);
  for (const Task &task : *executable) stream_of(stream).add(task);
  return SUCCESS;
})

// ---- Memory

API(cuMemAlloc, _v2, CONTEXT, (char **address, size_t bytes), {
  REQUIRE(INVALID_VALUE, bytes);
  if (bytes > MEMORY - memory_in_use(current->device)) return OUT_OF_MEMORY;
  return (*address = allocate(current->device, bytes)) ? SUCCESS : OUT_OF_MEMORY;
})
// The real one may wait for the device, and need not.
API(cuMemFree, _v2, CONTEXT, (void *address), {
  REQUIRE(INVALID_VALUE, retire(current->device, address));
  deallocate(address);
  return SUCCESS;
})
API(cuMemPoolCreate, , CONTEXT, (Pool * *pool, const int *properties), {
  REQUIRE(NOT_SUPPORTED, HAS_POOLS);
  REQUIRE(INVALID_VALUE, properties[0] == 1 && properties[2] == 1 && properties[3] == current->device);
  return create(pool, {});
})
API(cuMemPoolDestroy, , INIT, (Pool * pool), {
  LIVE(Pool, pool);
  return destroy(pool);
})
API(cuMemPoolSetAttribute, , INIT, (Pool * pool, int, void *), {
  LIVE(Pool, pool);
  return SUCCESS;
})
API(cuMemPoolGetAttribute, , INIT, (Pool * pool, int attribute, uint64_t *value), {
  enum { RESERVED_NOW = 5 };
  LIVE(Pool, pool);
  REQUIRE(NOT_SUPPORTED, attribute == RESERVED_NOW);
  return give(value, memory_in_use(handles<Pool>[pool] -> device));
})
API(cuMemPoolSetAccess, , INIT, (Pool * pool, const int *access, size_t count), {
  LIVE(Pool, pool);
  REQUIRE(INVALID_VALUE, HAS_PEERS && count == 1 && access[0] == 1 && access[2] == 3);
  DEVICE(access[1]);
  return give(&may_read[access[1]][handles<Pool>[pool] -> device], true);
})
API(cuMemPoolTrimTo, , INIT, (Pool * pool, size_t), {
  LIVE(Pool, pool);
  return SUCCESS;
})
API(cuMemAllocFromPoolAsync, , CONTEXT, (char **address, size_t bytes, Pool *pool, StreamHandle *stream), {
  NOT_CAPTURING(stream);
  OWNED(Pool, pool);
  if (bytes > MEMORY - memory_in_use(current->device)) return OUT_OF_MEMORY;
  char *at = *address = bytes ? allocate(current->device, bytes) : nullptr;
  if (at) queue(stream, call, [=] { return touch_device(call, at, bytes, true); });
  return at || !bytes ? SUCCESS : OUT_OF_MEMORY;
})
API(cuMemFreeAsync, , CONTEXT, (void *address, StreamHandle *stream), {
  REQUIRE(NOT_SUPPORTED, HAS_POOLS);
  NOT_CAPTURING(stream);
  size_t bytes = retire(current->device, address);
  if (!bytes) return refuse(INVALID_VALUE, "%s of %p, which starts no live allocation of this device", call, address);
  return queue(stream, call, [=] {
    note_touch(address, bytes, true);
    bool ordered = settle_touches();
    deallocate(address);
    return ordered ? SUCCESS : LAUNCH_FAILED;
  });
})
API(cuMemHostAlloc, , CONTEXT, (char **address, size_t bytes, unsigned flags), {
  constexpr unsigned DEVICEMAP = 2;
  if (!(*address = allocate(PINNED, bytes))) return OUT_OF_MEMORY;
  if (flags & DEVICEMAP) map_for_kernels(*address);
  return SUCCESS;
})
API(cuMemFreeHost, , CONTEXT, (void *address), {
  REQUIRE(INVALID_VALUE, retire(PINNED, address));
  deallocate(address);
  return SUCCESS;
})
#define COPY(name, on_host) \
  API(name, _v2, CONTEXT, (void *to, const void *from, size_t bytes, StreamHandle *stream), { \
    STREAM(stream); \
    return copy(call, to, from, bytes, on_host, stream); \
  })
COPY(cuMemcpyHtoDAsync, from)
COPY(cuMemcpyDtoHAsync, to)
COPY(cuMemcpyDtoDAsync, nullptr)
// Without access the real one would go through the host, and say nothing.
API(cuMemcpyPeerAsync, , CONTEXT,
    (void *to, Context *reader, const void *from, Context *owner, size_t bytes, StreamHandle *stream), {
      NOT_CAPTURING(stream);
      REQUIRE(INVALID_VALUE, range_problem(reader->device, to, bytes).empty());
      REQUIRE(INVALID_VALUE, range_problem(owner->device, from, bytes).empty());
      REQUIRE(NOT_SUPPORTED, may_read[reader->device][owner->device]);
      return copy(call, to, from, bytes, nullptr, stream);
    })
// For nccl.cpp: queues work that reads one range of memory and writes another.
API(standinQueue, , CONTEXT,
    (StreamHandle * stream, const void *from, size_t read, void *to, size_t written, const std::function<void()> *work),
    {
      NOT_CAPTURING(stream);
      REQUIRE(INVALID_VALUE, !read || range_problem(current->device, from, read).empty());
      REQUIRE(INVALID_VALUE, !written || range_problem(current->device, to, written).empty());
      return queue(stream, "a collective", [=, run = *work] {
        if ((read && touch_device(call, from, read, false)) || (written && touch_device(call, to, written, true)))
          return ILLEGAL_ADDRESS;
        run();
        return SUCCESS;
      });
    })
#define FILL(name, T) \
  API(name, , CONTEXT, (T * to, T value, size_t count, StreamHandle * stream), { \
    STREAM(stream); \
    return fill(call, to, value, count, stream); \
  })
FILL(cuMemsetD8Async, u8)
FILL(cuMemsetD16Async, u16)
FILL(cuMemsetD32Async, u32)

// ---- Kernels. A module has one, and the two share a handle.

API(cuModuleLoadData, , CONTEXT, (Function * *module, const char *image), {
  bool is_ptx = !strncmp(image, Image::PTX, strlen(Image::PTX));
  std::string assembled;
  for (const char *digit = image + strlen(Image::PTX); is_ptx && *digit; digit += 2)
    assembled += (char)std::stoi(std::string(digit, 2), nullptr, 16);
  if (is_ptx) image = assembled.data();
  REQUIRE(INVALID_IMAGE, !memcmp(image, Image::MAGIC, sizeof Image::MAGIC));
  Image header;
  memcpy(&header, image, sizeof header);
  REQUIRE(NO_BINARY_FOR_GPU, (is_ptx || header.sm / 10 == SM / 10) && header.sm <= SM);
  Function function;
  function.object.assign(image + sizeof header, header.object_bytes);
  function.source.assign(image + sizeof header + header.object_bytes, header.source_bytes);
  function.library = dlopen(TemporaryFile(function.object).path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!function.library) return refuse(INVALID_IMAGE, "%s", dlerror());
  function.entry = (const Entry *)dlsym(function.library, "standin_entry");
  dl_iterate_phdr(find_extent, (Module *)&function);
  return create(module, function);
})
API(cuModuleUnload, , CONTEXT, (Function * module), {
  OWNED(Function, module);
  run_all(current);
  dlclose(module->library);
  return destroy(module);
})
API(cuModuleGetFunction, , CONTEXT, (Function * *function, Function *module, const char *name), {
  OWNED(Function, module);
  return strcmp(name, module->entry->name) ? NOT_FOUND : give(function, module);
})
API(cuFuncSetAttribute, , CONTEXT, (Function * function, int attribute, int value), {
  enum { MAX_DYNAMIC_SHARED = 8 };
  OWNED(Function, function);
  REQUIRE(NOT_SUPPORTED, attribute == MAX_DYNAMIC_SHARED);
  REQUIRE(INVALID_VALUE, value >= 0 && value <= SHARED_LIMIT);
  return give(&function->shared_limit, value);
})

// As if the kernel used all the registers that its launch bounds allow.
static int resident_blocks(const Function &function, int threads, size_t shared_bytes) {
  if (threads > function.entry->threads || shared_bytes > (size_t)function.shared_limit) return 0;
  return std::min<int>(std::max(function.entry->blocks, 1), (SHARED_LIMIT + 1024) / (shared_bytes + 1024));
}

static Result read_attributes(const char *call, const LaunchConfig &config, Launch &what) {
  enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_SERIALIZATION = 6 };
  for (u32 i = 0; i < config.attribute_count; i++) {
    auto [id, padding, value] = config.attributes[i];
    REQUIRE(NOT_SUPPORTED, SM >= 90 && (id == CLUSTER_DIMENSION || id == PROGRAMMATIC_SERIALIZATION));
    if (id == PROGRAMMATIC_SERIALIZATION) {
      what.starts_early = value[0];
      continue;
    }
    int cluster = what.cluster = value[0];
    REQUIRE(NOT_SUPPORTED, value[1] == 1 && value[2] == 1);
    REQUIRE(INVALID_CLUSTER_SIZE, cluster >= 1 && cluster <= MAX_CLUSTER);
    REQUIRE(INVALID_CLUSTER_SIZE, config.grid.x % cluster == 0);
  }
  return SUCCESS;
}

API(cuOccupancyMaxActiveBlocksPerMultiprocessor, , CONTEXT,
    (int *blocks, Function *function, int threads, size_t shared_bytes), {
      OWNED(Function, function);
      return give(blocks, resident_blocks(*function, threads, shared_bytes));
    })
// The multiprocessors are rounded up to whole clusters, so that the few that there are still hold some.
API(cuOccupancyMaxActiveClusters, , CONTEXT, (int *clusters, Function *function, const LaunchConfig *config), {
  OWNED(Function, function);
  Launch what = {};
  if (Result result = read_attributes(call, *config, what)) return result;
  REQUIRE(INVALID_CLUSTER_SIZE, what.cluster);
  int each = resident_blocks(*function, config->block.x * config->block.y * config->block.z, config->shared_bytes);
  return give(clusters, each * ((MULTIPROCESSOR_COUNT + what.cluster - 1) / what.cluster));
})
API(cuLaunchKernelEx, , CONTEXT, (const LaunchConfig *config, Function *function, void **parameters, void **extra), {
  OWNED(Function, function);
  STREAM(config->stream);
  const Entry &entry = *function->entry;
  Shape grid = config->grid, block = config->block;
  u64 blocks = (u64)grid.x * grid.y * grid.z, threads = (u64)block.x * block.y * block.z;
  REQUIRE(NOT_SUPPORTED, !extra && blocks < 1u << 31);
  REQUIRE(INVALID_VALUE, blocks >= 1 && grid.y < 1 << 16 && grid.z < 1 << 16);
  REQUIRE(INVALID_VALUE, threads >= 1 && threads <= MAX_THREADS && threads <= (u32)entry.threads);
  REQUIRE(INVALID_VALUE, config->shared_bytes <= (u32)function->shared_limit);
  std::vector<TensorMap> values(entry.parameter_count); // as large and as aligned as any parameter
  for (int i = 0; i < entry.parameter_count; i++) memcpy(&values[i], parameters[i], entry.parameter_bytes[i]);
  Launch what = {
      function, current->device, (int)threads, (u32)blocks, 0, config->shared_bytes, nullptr, grid, block, false, 1};
  if (Result result = read_attributes(call, *config, what)) return result;
  return queue(config->stream, std::string("kernel ") + entry.name, [=]() mutable {
    if (!handles<Function>.count(function)) return refuse(LAUNCH_FAILED, "a graph launches an unloaded kernel");
    std::vector<void *> addresses;
    for (TensorMap &value : values) addresses.push_back(&value);
    what.parameters = addresses.data();
    return run_grid(what);
  });
})
API(cuTexObjectCreate, , CONTEXT, (u64 * texture, const void *memory, const int *sampling, const void *view), {
  REQUIRE(NOT_SUPPORTED, !view);
  return create_texture(texture, memory, sampling);
})
API(cuTexObjectDestroy, , CONTEXT, (u64 texture), { return destroy_texture(texture); })
API(cuTensorMapEncodeTiled, , INIT,
    (void *map, int data_type, u32 rank, void *address, const uint64_t *extents, const uint64_t *strides,
     const u32 *box, const u32 *element_strides, int interleave, int swizzle, int l2_promotion, int fill),
    {
      REQUIRE(NOT_SUPPORTED, SM >= 90);
      return encode_tensor_map(map, data_type, rank, address, extents, strides, box, element_strides, interleave,
                               swizzle, l2_promotion, fill);
    })
