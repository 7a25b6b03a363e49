// A GPU that the machine lacks, to record a bundle for or to try one as. The library plans for it as for the real one,
// and the CPU runs the kernels, in the host's memory. It has none of a device's optional parts.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/bundle/bundle.h"

enum { USUAL_MULTIPROCESSORS = 64, MOST_MULTIPROCESSORS = 4096 };

static Device *host_of(const Device *device) { return device->runtime->devices[0]; }

static bool allocate(Buffer *buffer, Error *error) {
  Buffer on_host = {.device = host_of(buffer->device), .bytes = buffer->bytes};
  if (!on_host.device->ops->allocate(&on_host, error)) return false;
  buffer->data = on_host.data;
  return true;
}

static void release(Buffer *buffer) {
  Buffer on_host = {.device = host_of(buffer->device), .data = buffer->data, .bytes = buffer->bytes};
  on_host.device->ops->release(&on_host);
}

static size_t reserved(Device *device) { return device->used; }

static bool copy(Device *device, const Use *to, const Use *from, Error *error) {
  return host_of(device)->ops->copy(host_of(device), to, from, error);
}

static bool fill(Device *device, char *to, uint32_t pattern, int width, size_t count, Error *error) {
  return host_of(device)->ops->fill(host_of(device), to, pattern, width, count, error);
}

static bool prepare(Device *device, const Launch *launch, Error *error) {
  return code_for_launch(device, launch, error);
}

static Code *load(Device *device, const Compilation *compilation, Error *error) {
  (void)device;
  const Program *program = compilation->program;
  if (program->source)
    fprintf(stderr, "gputile: %s is not run, since the CPU stands for its GPU\n", program->kernel->name);
  Code *code = malloc(sizeof *code);
  if (!code) error_no_memory(error);
  return code;
}

static void unload(Code *code) { free(code); }

static bool launch(Device *device, const Launch *launch, Error *error) {
  Device *host = host_of(device);
  if (!prepare(device, launch, error)) return false;
  if (launch->program->source) return true;
  bool had_failed = host->trapped;
  if (!host->ops->launch(host, launch, error)) return false;
  Error trap;
  if (!had_failed && !device_report(host, &trap) && !device->trapped) device->trapped = true, device->trap = trap;
  return true;
}

static bool drain(Device *device, bool all, Error *error) {
  return host_of(device)->ops->drain(host_of(device), all, error);
}

static bool set_timestamp(Device *device, Timestamp *mark, Error *error) {
  return host_of(device)->ops->set_timestamp(host_of(device), mark, error);
}

static bool elapsed(Device *device, Timestamp from, Timestamp to, double *seconds, Error *error) {
  return host_of(device)->ops->elapsed(host_of(device), from, to, seconds, error);
}

static void drop_timestamp(Device *device, Timestamp mark) {
  host_of(device)->ops->drop_timestamp(host_of(device), mark);
}

static void close_device(Device *device) { free(device); }

static const DeviceOps ops = {
    .allocate = allocate,
    .release = release,
    .reserved = reserved,
    .copy = copy,
    .fill = fill,
    .prepare = prepare,
    .launch = launch,
    .load = load,
    .unload = unload,
    .drain = drain,
    .set_timestamp = set_timestamp,
    .elapsed = elapsed,
    .drop_timestamp = drop_timestamp,
    .close = close_device,
};

// ---- Choosing it

bool choose_gpu(Runtime *runtime, const char *name, Error *error) {
  __typeof__(runtime->chosen_gpu) *gpu = &runtime->chosen_gpu;
  size_t length = strcspn(name, ":");
  char arch[101]; // all that an error shows; no architecture is too long for gpu->arch
  snprintf(arch, sizeof arch, "%.*s", (int)length, name);
  Target target;
  if (!(gpu->backend = runtime_backend_for(runtime, NULL, arch, &target, error))) return false;
  snprintf(gpu->arch, sizeof gpu->arch, "%.*s", (int)sizeof gpu->arch - 1, arch);
  gpu->backend->lacks_compiler = !runtime->recorder;
  if (!name[length]) return true;
  char *end;
  long count = strtol(name + length + 1, &end, 10);
  gpu->multiprocessors = (int)count;
  return (!*end && count >= 1 && count <= MOST_MULTIPROCESSORS) ||
         error_set(error, "in '%.100s', what follows the colon must count multiprocessors, from 1 to %d", name,
                   MOST_MULTIPROCESSORS);
}

bool suits_choice(const Device *device) {
  const __typeof__(device->runtime->chosen_gpu) *gpu = &device->runtime->chosen_gpu;
  if (device->backend != gpu->backend) return true;
  return !strcmp(device->arch, gpu->arch) && (!gpu->multiprocessors || device->multiprocessors == gpu->multiprocessors);
}

void add_absent_device(Backend *backend) {
  Runtime *runtime = backend->runtime;
  const char *arch = runtime->chosen_gpu.arch;
  int count = runtime->chosen_gpu.multiprocessors;
  if (!count && backend->ops->usual_multiprocessors) count = backend->ops->usual_multiprocessors(arch);
  backend->unusable = false;
  backend->problem = (Error){0};
  Device *device = malloc(sizeof *device);
  if (!device) {
    error_no_memory(&backend->problem);
    return;
  }
  *device = (Device){.ops = &ops,
                     .runtime = runtime,
                     .backend = backend,
                     .is_absent = true,
                     .memory = runtime->devices[0]->memory,
                     .whole_memory = runtime->devices[0]->whole_memory,
                     .multiprocessors = count ? count : USUAL_MULTIPROCESSORS};
  snprintf(device->id, sizeof device->id, "%s:0", backend->ops->name);
  snprintf(device->name, sizeof device->name, "CPU in place of %s", arch);
  snprintf(device->arch, sizeof device->arch, "%s", arch);
  backend->ops->parse_target(arch, &device->target);
  runtime_add_device(runtime, device);
}
