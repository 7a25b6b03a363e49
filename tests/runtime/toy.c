// A second back end, linked in place of src/module/backends.c, to show that one needs no edit to the runtime.
//
// toy:0 and toy:1 are peers and have streams, whose work runs only when something waits for it, so a missing order
// gives a wrong result. toy:2 has no optional entry at all. The CPU runs their kernels, and a binary is a copy of its
// source.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/cuda.h"
#include "cuda/target.h"
#include "emit/emit.h"
#include "module/module.h"
#include "runtime/program.h"
#include "runtime/streams.h"

enum { TOYS = 3, TOYS_WITH_STREAMS = 2 };

// Also an event: the first `count` tasks of the queue.
typedef struct Point {
  struct Queue *queue;
  int count;
} Point;

// It waits, then copies, then frees. Each part may be missing.
typedef struct Task {
  struct Task *next;
  Point after;
  void *to, *from;
  size_t bytes;
  void *garbage;
} Task;

typedef struct Queue {
  Task *first, *last;
  int queued, done;
} Queue;

typedef struct ToyDevice {
  Device device;
  Streams streams;
  Queue queues[MAX_STREAMS];
} ToyDevice;

typedef struct ToyBackend {
  Backend backend;
  ToyDevice toys[TOYS];
  int built, loaded, peer_copies;
} ToyBackend;

static ToyBackend *backend_of(const Device *device) { return (ToyBackend *)device->backend; }
static Device *host_of(const Device *device) { return device->runtime->devices[0]; }

static void *take(size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory) abort();
  return memory;
}

// ---- Queues

static void reach(Point point);

static void run(Task task) {
  reach(task.after);
  if (task.bytes) memcpy(task.to, task.from, task.bytes);
  free(task.garbage);
}

static void reach(Point point) {
  for (Queue *queue = point.queue; queue && queue->done < point.count; queue->done++) {
    Task *task = queue->first;
    run(*task);
    queue->first = task->next;
    free(task);
  }
}

static Point end_of(const Stream *stream) { return (Point){stream->handle, ((Queue *)stream->handle)->queued}; }

// With no stream, it runs now.
static void add(Stream *stream, Task task) {
  if (!stream) {
    run(task);
    return;
  }
  Queue *queue = stream->handle;
  Task *added = memcpy(take(sizeof task), &task, sizeof task);
  queue->last = *(queue->first ? &queue->last->next : &queue->first) = added;
  queue->queued++;
}

static Stream *current(const Device *device) { return device->streams ? device->streams->current : NULL; }

static void catch_up(const Device *device) {
  if (device->streams) reach(end_of(current(device)));
}

static bool create_stream(Stream *stream, Error *error) {
  (void)error;
  ToyDevice *toy = (ToyDevice *)stream->device;
  stream->handle = &toy->queues[stream - toy->streams.all];
  return true;
}

static bool record_event(Stream *stream, void **event, Error *error) {
  (void)error;
  if (!*event) *event = take(sizeof(Point));
  *(Point *)*event = end_of(stream);
  return true;
}

static bool await_event(Stream *stream, void *event, Error *error) {
  (void)error;
  add(stream, (Task){.after = *(Point *)event});
  return true;
}

static bool finish_event(Device *device, void *event, Error *error) {
  (void)device, (void)error;
  reach(*(Point *)event);
  return true;
}

static bool drain(Device *device, bool all, Error *error) {
  (void)error;
  for (int i = 0; device->streams && i < device->streams->count; i++) {
    Stream *stream = &device->streams->all[i];
    if (!all && stream != current(device)) continue;
    reach(end_of(stream));
    stream_drained(stream);
  }
  return true;
}

// ---- Work

static bool allocate(Buffer *buffer, Error *error) {
  (void)error;
  buffer->data = take(buffer->bytes);
  return true;
}

static void release(Buffer *buffer) {
  add(buffer->device->streams ? streams_before_free(buffer) : NULL, (Task){.garbage = buffer->data});
}

static size_t reserved(Device *device) { return device->used; }

static bool has_peer(Device *device, Device *other) { return device->streams && other->streams; }

static bool copy(Device *device, const Use *to, const Use *from, Error *error) {
  (void)error;
  const Device *source = from->buffer->device;
  Task task = {.to = to->first, .from = from->first, .bytes = to->bytes};
  if (source->is_host) task.from = task.garbage = memcpy(take(task.bytes), task.from, task.bytes);
  backend_of(device)->peer_copies += !source->is_host && source != device;
  add(current(device), task);
  return true;
}

static bool fill(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error) {
  size_t bytes = count * (size_t)width;
  char *filled = take(bytes);
  bool done = host_of(device)->ops->fill(host_of(device), filled, pattern, width, count, error);
  add(current(device), (Task){.to = to, .from = filled, .bytes = bytes, .garbage = filled});
  return done;
}

static bool prepare(Device *device, const Launch *launch, Error *error) {
  return code_for_launch(device, launch, error);
}

static Code *load(Device *device, const Compilation *compilation, Error *error) {
  (void)compilation, (void)error;
  backend_of(device)->loaded++;
  return take(sizeof(Code));
}

static void unload(Code *code) {
  backend_of(code->device)->loaded--;
  free(code);
}

static bool launch(Device *device, const Launch *launch, Error *error) {
  Device *host = host_of(device);
  catch_up(device);
  if (!prepare(device, launch, error) || !host->ops->launch(host, launch, error)) return false;
  if (!device_report(host, &device->trap)) device->trapped = true;
  return true;
}

static bool set_timestamp(Device *device, Timestamp *mark, Error *error) {
  catch_up(device);
  return host_of(device)->ops->set_timestamp(host_of(device), mark, error);
}

static bool elapsed(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error) {
  return host_of(device)->ops->elapsed(host_of(device), from, to, seconds, error);
}

static void drop_timestamp(Device *device, Timestamp mark) { (void)device, (void)mark; }

static void close_device(Device *device) {
  drain(device, true, NULL);
  for (int i = 0; device->streams && i < device->streams->count; i++)
    for (int j = 0; j < STREAM_EVENTS; j++) free(device->streams->all[i].ends[j]);
}

// ---- The back end

#define REQUIRED_OPS \
  .allocate = allocate, .release = release, .reserved = reserved, .copy = copy, .fill = fill, .prepare = prepare, \
  .launch = launch, .load = load, .unload = unload, .drain = drain, .set_timestamp = set_timestamp, \
  .elapsed = elapsed, .drop_timestamp = drop_timestamp, .close = close_device

static bool parse_target(const char *arch, Target *target) {
  return !strcmp(arch, "toy_1") && cuda_parse_target("sm_75", target);
}

static void find_devices(Backend *backend) {
  static const DeviceOps least = {REQUIRED_OPS};
  static const DeviceOps more = {REQUIRED_OPS,
                                 .create_stream = create_stream,
                                 .record_event = record_event,
                                 .await_event = await_event,
                                 .finish_event = finish_event,
                                 .has_peer = has_peer};
  for (int i = 0; i < TOYS; i++) {
    ToyDevice *toy = &((ToyBackend *)backend)->toys[i];
    Device *device = &toy->device;
    *device = (Device){.ops = i < TOYS_WITH_STREAMS ? &more : &least,
                       .runtime = backend->runtime,
                       .backend = backend,
                       .ordinal = i,
                       .name = "Toy",
                       .arch = "toy_1",
                       .memory = 1 << 30,
                       .multiprocessors = 1};
    snprintf(device->id, sizeof device->id, "toy:%d", i);
    parse_target(device->arch, &device->target);
    if (device->ops->create_stream) {
      streams_init(device, &toy->streams);
      create_stream(toy->streams.all, NULL);
    }
    runtime_add_device(backend->runtime, device);
  }
}

static void describe(Backend *backend, Text *text) {
  const ToyBackend *toy = (ToyBackend *)backend;
  text_add(text, "toys     %d built, %d loaded, %d direct\n", toy->built, toy->loaded, toy->peer_copies);
}

static const char *identify_compiler(Backend *backend, Arena *arena, int index) {
  (void)backend, (void)arena;
  return index ? NULL : "toy";
}

static int load_compiler(Backend *backend, Arena *arena, const char *arch) {
  (void)arena, (void)arch;
  ((ToyBackend *)backend)->built++;
  return 0;
}

static void build(const Backend *backend, Arena *arena, Compilation *compilation) {
  (void)backend, (void)arena;
  compilation->binary = compilation->assembly = compilation->source;
  compilation->binary_bytes = strlen(compilation->source);
  compilation->entry = compilation->log = "";
}

static const BackendOps toy_backend = {
    .name = "toy",
    .bytes = sizeof(ToyBackend),
    .find_devices = find_devices,
    .describe = describe,
    .source_name = "toy_source",
    .assembly_name = "toy_assembly",
    .binary_name = "toy_binary",
    .compiler_name = "toy_compiler",
    .architectures = "\"toy_1\"",
    .parse_target = parse_target,
    .emit = emit_cuda,
    .identify_compiler = identify_compiler,
    .load_compiler = load_compiler,
    .build = build,
};

const BackendOps *const backends[] = {&cuda_backend, &toy_backend, NULL};
