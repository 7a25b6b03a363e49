#include "runtime/runtime.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "runtime/bundle/bundle.h"
#include "runtime/environment.h"

static bool is_on(const char *variable) {
  const char *value = environment(variable);
  return value && strcmp(value, "0") != 0;
}

// The word of a list with commas that is `word`, or starts so if that ends in a colon. NULL if there is none.
static const char *find_word(const char *list, const char *word) {
  size_t wanted = strlen(word);
  for (size_t length; list && *list; list += length + (list[length] != 0)) {
    length = strcspn(list, ", ");
    if ((length == wanted || word[wanted - 1] == ':') && !strncmp(list, word, wanted)) return list;
  }
  return NULL;
}

bool runtime_open(Runtime *runtime, Device *(*new_host)(Runtime *runtime), const BackendOps *const *backends,
                  Error *error) {
  runtime->check = is_on("GPUTILE_CHECK");
  runtime->verify = is_on("GPUTILE_VERIFY");
  runtime->explain = is_on("GPUTILE_EXPLAIN");
  runtime->profile.users = runtime->report_profile = is_on("GPUTILE_PROFILE");
  const char *dump = environment("GPUTILE_DUMP");
  runtime->dump_ir = find_word(dump, "ir");
  const char *after = find_word(dump, "ir:");
  if (after) sscanf(after, "ir:%31[^, ]", runtime->dump_after);
  for (const BackendOps *ops; (ops = *backends); backends++) {
    Backend *backend = calloc(1, ops->bytes);
    if (!backend) return error_no_memory(error);
    backend->ops = ops;
    backend->runtime = runtime;
    backend->dump_source = find_word(dump, ops->source_name);
    backend->dump_assembly = find_word(dump, ops->assembly_name);
    runtime->backends[runtime->backend_count++] = backend;
  }
  if (!(runtime->devices[0] = new_host(runtime))) return error_no_memory(error);
  runtime->device_count = 1;
  return bundles_open(runtime, error);
}

static void close_device(Device *device) {
  free(device->borrowed.items);
  device->ops->close(device);
}

void runtime_close(Runtime *runtime) {
  bundles_close(runtime);
  profile_free(&runtime->profile);
  while (runtime->device_count) close_device(runtime->devices[--runtime->device_count]);
  while (runtime->backend_count) {
    Backend *backend = runtime->backends[--runtime->backend_count];
    if (backend->ops->close) backend->ops->close(backend);
    free(backend);
  }
  team_free(runtime->team);
  runtime->team = NULL;
}

// ---- Finding devices

Backend *runtime_backend_for(const Runtime *runtime, const BackendOps *only, const char *arch, Target *target,
                             Error *error) {
  Error advice = {0};
  for (int i = 0; i < runtime->backend_count; i++) {
    const BackendOps *ops = runtime->backends[i]->ops;
    if (only && only != ops) continue;
    if (ops->parse_target(arch, target)) return runtime->backends[i];
    error_append(&advice, "%s%s", *advice.message ? "; or " : "", ops->architectures);
  }
  error_set(error, "'%.100s' is not an architecture: write %.1800s", arch, advice.message);
  return NULL;
}

void runtime_add_device(Runtime *runtime, Device *device) {
  device_limit_memory(device, runtime->memory_limit);
  if (runtime->device_count < MAX_DEVICES && bundle_admits(device))
    runtime->devices[runtime->device_count++] = device;
  else
    close_device(device);
}

// Looks for the back end's devices if nobody has, and lists them. Returns the count.
static int list_devices_of(Backend *backend, Device **list) {
  Runtime *runtime = backend->runtime;
  if (!backend->searcher) {
    backend->searcher = getpid();
    backend->unusable = false;
    backend->problem = (Error){0};
    int known = runtime->device_count;
    backend->ops->find_devices(backend);
    if (runtime->chosen_gpu.backend == backend && runtime->device_count == known) add_absent_device(backend);
  }
  int count = 0;
  for (int i = 0; i < runtime->device_count; i++)
    if (runtime->devices[i]->backend == backend) list[count++] = runtime->devices[i];
  // Running out of memory says nothing about the GPU, so the next call looks again.
  if (!count && backend->problem.out_of_memory) backend->searcher = 0;
  return count;
}

int runtime_list_devices(Runtime *runtime, Device *list[MAX_DEVICES]) {
  int count = 0;
  for (int i = 0; i < runtime->backend_count; i++) count += list_devices_of(runtime->backends[i], list + count);
  list[count] = runtime->devices[0];
  return count + 1;
}

static Device *device_of(Backend *backend, const char *id, Error *error) {
  Device *list[MAX_DEVICES];
  int count = list_devices_of(backend, list);
  for (int i = 0; i < count; i++)
    if (!strcmp(list[i]->id, id)) return list[i];
  if (backend->problem.message[0] || !count)
    error_set(error, "device '%.100s' is not available: %.1800s", id, backend->problem.message);
  else
    error_set(error, "there is no device '%.100s': the last GPU is \"%s\"", id, list[count - 1]->id);
  return NULL;
}

Device *runtime_device(Runtime *runtime, const char *id, Error *error) {
  for (int i = 0; i < runtime->device_count; i++)
    if (!strcmp(runtime->devices[i]->id, id)) return runtime->devices[i];
  for (int i = 0; i < runtime->backend_count; i++) {
    const char *name = runtime->backends[i]->ops->name;
    if (!strncmp(id, name, strlen(name)) && id[strlen(name)] == ':') return device_of(runtime->backends[i], id, error);
  }
  error_set(error, "'%.100s' is not a device: ids are \"cpu\"", id);
  for (int i = 0; i < runtime->backend_count; i++)
    error_append(error, ", \"%s:0\", \"%s:1\"", runtime->backends[i]->ops->name, runtime->backends[i]->ops->name);
  error_append(error, " and so on");
  return NULL;
}

Device *runtime_first_gpu(Runtime *runtime) {
  Device *list[MAX_DEVICES];
  for (int i = 0; i < runtime->backend_count; i++)
    if (runtime->backends[i]->ops->may_be_default && list_devices_of(runtime->backends[i], list)) return list[0];
  return NULL;
}

Device *runtime_default_device(Runtime *runtime, Error *error) {
  const char *id = environment("GPUTILE_DEVICE");
  if (id) {
    Error why;
    Device *device = runtime_device(runtime, id, &why);
    if (!device) error_set(error, "GPUTILE_DEVICE: %.2000s", why.message);
    return device;
  }
  const Backend *chosen = runtime->chosen_gpu.backend;
  if (chosen && !chosen->ops->may_be_default) { // naming its architecture asks for it
    char first[sizeof runtime->devices[0]->id];
    snprintf(first, sizeof first, "%s:0", chosen->ops->name);
    return runtime_device(runtime, first, error);
  }
  Device *gpu = runtime_first_gpu(runtime);
  if (gpu) return gpu;
  for (int i = 0; i < runtime->backend_count; i++)
    if (runtime->backends[i]->ops->may_be_default && !runtime->backends[i]->searcher)
      return error_no_memory(error), NULL;
  return runtime->devices[0];
}

const char *runtime_unusable_gpu(const Runtime *runtime) {
  for (int i = 0; i < runtime->backend_count; i++) {
    const Backend *backend = runtime->backends[i];
    if (backend->ops->may_be_default && backend->unusable) return backend->problem.message;
  }
  return NULL;
}

// ---- Waiting

static bool can_wait_for(const Device *device) {
  return !device->lost && (!device->backend || device->backend->searcher == getpid());
}

bool runtime_wait(Runtime *runtime, Error *error) {
  for (int i = 0; i < runtime->device_count; i++)
    if (can_wait_for(runtime->devices[i]) && !device_wait(runtime->devices[i], true, error)) return false;
  return true;
}

void runtime_finish(Runtime *runtime) {
  Error error;
  for (int i = 0; i < runtime->device_count; i++) {
    if (!can_wait_for(runtime->devices[i]) || device_wait(runtime->devices[i], true, &error)) continue;
    fflush(stdout);
    fprintf(stderr, "gputile: %s\n", error.message);
  }
  if (!recorder_close(runtime, true, &error)) fprintf(stderr, "gputile: %s\n", error.message);
  Team *team = runtime->team;
  if (!team) return;
  team->broken |= team->gpu && team->gpu->lost; // and with it, perhaps, collectives that it had queued
  fflush(stdout);
  team_leave(team);
}

// ---- Describing

static void describe_device(Text *text, const Device *device) {
  text_add(text, "%-8s %s, %.1f GiB, %d ", device->id, device->name, (double)device->memory / (1 << 30),
           device->multiprocessors);
  if (device->is_host)
    text_add(text, "threads\n");
  else
    text_add(text, "multiprocessors, %s%s\n", device->arch, device->is_software ? ", in software" : "");
}

void runtime_describe(Runtime *runtime, Text *text) {
  Device *list[MAX_DEVICES];
  for (int i = 0, count = runtime_list_devices(runtime, list); i < count; i++) describe_device(text, list[i]);
  for (int i = 0; i < runtime->backend_count; i++) runtime->backends[i]->ops->describe(runtime->backends[i], text);
  if (runtime->bundle) {
    int count = runtime->bundle->kernels.count;
    text_add(text, "%-8s %d kernel%s, for", "bundle", count, count == 1 ? "" : "s");
    bundle_list_gpus(runtime->bundle, text);
    text_add(text, "\n");
  }
  const char *folder = cache_folder(text->arena);
  text_add(text, "%-8s %s\n", "cache", folder ? folder : "none: set HOME or GPUTILE_CACHE");
}
