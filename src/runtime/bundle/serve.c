// Running the kernels of the bundles that are loaded.
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "runtime/bundle/bundle.h"
#include "runtime/environment.h"

// ---- Keys

void bundle_write_source(Arena *arena, Compilation *compilation) {
  write_source(arena, compilation);
  if (compilation->program->source) return; // the user's own may depend on its lines
  Text bare = {.arena = arena};
  for (const char *line = compilation->source, *end; *line; line = end) {
    end = strchrnul(line, '\n');
    end += *end != 0;
    if (strncmp(line, "#line ", strlen("#line ")) != 0) text_add_bytes(&bare, line, (size_t)(end - line));
  }
  compilation->source = text_string(&bare);
}

CacheKey bundle_source_key(Arena *arena, const Compilation *compilation) { return source_key(arena, "", compilation); }

CacheKey bundle_note_key(const Device *device, const char *topic, size_t length) {
  char gpu[sizeof device->arch + 16];
  int gpu_length = snprintf(gpu, sizeof gpu, "%s:%d", device->arch, planned_multiprocessors(device));
  CacheKey both[] = {cache_key(gpu, (size_t)gpu_length), cache_key(topic, length)};
  return cache_key((const char *)both, sizeof both);
}

// ---- Devices

typedef struct Search {
  Backend *backend;
  Arena arena;
} Search;

static void identify(void *context) {
  Search *search = context;
  search->backend->ops->identify_compiler(search->backend, &search->arena, 0);
}

// If not, `error` says why.
static bool find_compiler(Backend *backend, Error *error) {
  Search search = {.backend = backend};
  bool found = arena_run(&search.arena, identify, &search, error);
  arena_free(&search.arena);
  return found;
}

bool can_compile(Backend *backend) {
  Error error;
  if (!backend->lacks_compiler && !find_compiler(backend, &error)) backend->lacks_compiler = !error.out_of_memory;
  return !backend->lacks_compiler;
}

// The library's plans depend on the count of multiprocessors. With a count that was recorded, they launch what is
// bundled. False if the architecture has none.
static bool plan_as_bundled(Device *device) {
  const Bundle *bundle = device->runtime->bundle;
  int least = INT_MAX;
  for (int i = 0; i < bundle->gpus.count; i++) {
    const BundledGpu *gpu = &bundle->gpus.items[i];
    int distance = abs(gpu->multiprocessors - device->multiprocessors);
    if (!strcmp(gpu->arch, device->arch) && distance < least)
      device->bundled.multiprocessors = gpu->multiprocessors, least = distance;
  }
  return least < INT_MAX;
}

// The device poses as the bundled architecture that suits it best, among those whose kernels all fit if there are any.
static bool pose_as_bundled(Device *device) {
  const Bundle *bundle = device->runtime->bundle;
  const BackendOps *ops = device->backend->ops;
  const char *best = NULL;
  int most = 0;
  for (int i = 0; ops->kinship && i < bundle->gpus.count; i++) {
    const char *arch = bundle->gpus.items[i].arch;
    Target target;
    bool portable;
    if (strlen(arch) >= sizeof device->arch || !ops->parse_target(arch, &target)) continue;
    int kinship = ops->kinship(device->arch, arch, &portable);
    if (kinship && target.shared_bytes <= device->target.shared_bytes) kinship += INT_MAX / 2;
    if (kinship > most) best = arch, most = kinship, device->bundled.portable = portable;
  }
  if (!best) return false;
  Target own = device->target;
  device->bundled.shared_bytes = own.shared_bytes;
  snprintf(device->arch, sizeof device->arch, "%s", best);
  ops->parse_target(best, &device->target);
  device->target.short_f8_sums |= own.short_f8_sums; // a weakness, which no pose hides
  return plan_as_bundled(device);
}

bool bundle_admits(Device *device) {
  const Runtime *runtime = device->runtime;
  Backend *backend = device->backend;
  if (!suits_choice(device)) return false;
  if (!runtime->bundle || plan_as_bundled(device) || can_compile(backend) || pose_as_bundled(device)) return true;
  if (backend == runtime->chosen_gpu.backend) return true; // its first launch will fail, where the CPU's would not
  Error why = {0};
  find_compiler(backend, &why);
  error_set(&backend->problem, "%s is %s, and the bundle is for", device->id, device->arch);
  for (int i = 0; i < runtime->bundle->gpus.count; i++)
    error_append(&backend->problem, " %s,", runtime->bundle->gpus.items[i].arch);
  error_append(&backend->problem, " which it cannot run; and %s", why.message);
  backend->unusable = true;
  return false;
}

// ---- Loading

static bool has_device(const Backend *backend) {
  for (int i = 0; i < backend->runtime->device_count; i++)
    if (backend->runtime->devices[i]->backend == backend) return true;
  return false;
}

bool bundle_load(Runtime *runtime, const char *path, const void *bytes, size_t length, Error *error) {
  if (runtime->recorder) return true;
  Bundle *bundle = runtime->bundle ? runtime->bundle : calloc(1, sizeof *bundle);
  if (!bundle) return error_no_memory(error);
  if (!(path ? bundle_add_file(bundle, path, error) : bundle_add_bytes(bundle, bytes, length, "in memory", error))) {
    if (!runtime->bundle) free(bundle);
    return false;
  }
  runtime->bundle = bundle;
  for (int i = 1; i < runtime->device_count; i++) plan_as_bundled(runtime->devices[i]);
  // A GPU may have been passed over for want of a compiler.
  for (int i = 0; i < runtime->backend_count; i++)
    if (runtime->backends[i]->unusable && !has_device(runtime->backends[i])) runtime->backends[i]->searcher = 0;
  return true;
}

bool bundles_open(Runtime *runtime, Error *error) {
  const char *recorded = environment("GPUTILE_RECORD"), *path = environment("GPUTILE_BUNDLE");
  const char *gpu = environment("GPUTILE_BUNDLE_ARCH");
  if ((recorded && !recorder_open(runtime, recorded, error)) || (gpu && !choose_gpu(runtime, gpu, error)))
    return recorder_close(runtime, false, error), false;
  Error why;
  return !path || bundle_load(runtime, path, NULL, 0, &why) || error_set(error, "GPUTILE_BUNDLE: %.2000s", why.message);
}

void bundles_close(Runtime *runtime) {
  recorder_close(runtime, false, &runtime->unheard);
  if (runtime->bundle) arena_free(&runtime->bundle->arena);
  free(runtime->bundle);
  runtime->bundle = NULL;
}

// ---- Finding a kernel

typedef struct Candidate {
  const BundledKernel *kernel;
  const Program *program;
  int cost;
} Candidate;
typedef VECTOR(Candidate) Candidates;

static void add_candidates(Arena *arena, Candidates *candidates, const Compilation *compilation,
                           const Program *program) {
  const Bundle *bundle = program->runtime->bundle;
  CacheKey digest = program_digest(arena, program);
  for (int i = 0; i < bundle->kernels.count; i++) {
    const BundledKernel *kernel = &bundle->kernels.items[i];
    if (!keys_equal(kernel->digest, digest) || strcmp(kernel->arch, compilation->device->arch) != 0) continue;
    Facts general;
    int cost = general_facts(program->kernel, compilation->facts, kernel->facts, &general);
    if (cost >= 0) PUSH(arena, *candidates, (Candidate){kernel, program, cost + (program != compilation->program)});
  }
}

static int cheapest_first(const void *a, const void *b) {
  const Candidate *x = a, *y = b;
  return x->cost != y->cost ? x->cost - y->cost : (x->kernel > y->kernel) - (x->kernel < y->kernel);
}

// A kernel's name follows from its file's, and says nothing of what it does. So it takes the name that it was bundled
// by.
static const Program *named_as(Arena *arena, const Program *program, const char *name) {
  if (program->source) return program;
  Program *copy = arena_copy(arena, program, sizeof *copy);
  Kernel *kernel = arena_copy(arena, program->kernel, sizeof *kernel);
  kernel->name = name, copy->kernel = kernel;
  return copy;
}

static bool take_candidate(Arena *arena, Compilation *compilation, Candidate candidate) {
  const BundledKernel *kernel = candidate.kernel;
  const Device *device = compilation->device;
  Field code = device->bundled.portable ? kernel->portable : kernel->binary;
  Facts *facts = NEW(arena, Facts, 1);
  general_facts(candidate.program->kernel, compilation->facts, kernel->facts, facts);
  Compilation bundled = {.program = named_as(arena, candidate.program, kernel->name), .facts = facts, .device = device};
  bundle_write_source(arena, &bundled);
  if (!code.length || !keys_equal(bundle_source_key(arena, &bundled), kernel->source)) return false;
  if (device->bundled.shared_bytes && bundled.plan->shared_bytes > device->bundled.shared_bytes)
    arena_fail(arena,
               "the bundle's kernel %s, for %s, needs %d KB of shared memory, and %s has %d: record for that GPU",
               compilation->program->kernel->name, device->arch, (bundled.plan->shared_bytes + 1023) >> 10, device->id,
               device->bundled.shared_bytes >> 10);
  bundled.program = compilation->program;
  bundled.binary = arena_copy(arena, code.bytes, code.length + 1); // to align it
  bundled.binary_bytes = code.length;
  bundled.entry = kernel->entry;
  bundled.assembly = kernel->portable.bytes;
  bundled.is_bundled = true;
  *compilation = bundled;
  return true;
}

bool bundle_serves(Arena *arena, Compilation *compilation) {
  const Program *program = compilation->program;
  Backend *backend = compilation->device->backend;
  Candidates candidates = {0};
  add_candidates(arena, &candidates, compilation, program);
  if (program->checked) add_candidates(arena, &candidates, compilation, program->checked);
  if (candidates.count) qsort(candidates.items, (size_t)candidates.count, sizeof(Candidate), cheapest_first);
  for (int i = 0; i < candidates.count; i++) {
    if (candidates.items[i].cost >= MUCH_SLOWER && can_compile(backend)) return false;
    if (take_candidate(arena, compilation, candidates.items[i])) return true;
  }
  if (can_compile(backend)) return false;
  Text text = {.arena = arena};
  const Bundle *bundle = program->runtime->bundle;
  bool has_arch = false;
  for (int i = 0; i < bundle->gpus.count; i++)
    has_arch |= !strcmp(bundle->gpus.items[i].arch, compilation->device->arch);
  if (has_arch) {
    traits_compare(&text, bundle, compilation);
  } else {
    text_add(&text, "\nIt was recorded only for");
    bundle_list_gpus(bundle, &text);
    text_add(&text, ".");
  }
  arena_fail(arena,
             "the bundle has no kernel %.200s for this launch on %s, and %s is not there to compile one.%s\n"
             "To add it, run gputile --bundle on a script that makes this launch.",
             program->kernel->name, compilation->device->arch, backend->ops->compiler_name, text_string(&text));
}
