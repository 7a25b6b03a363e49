// Compiling for a GPU, from a program to code that is loaded.
//
// Nearly all of the time goes to the back end's compiler. So a batch of jobs has three steps, and only the second runs
// on several threads: lower each and look in the bundles and the disk cache, build the rest, and store them.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "runtime/bundle/bundle.h"
#include "runtime/environment.h"
#include "runtime/work.h"

enum { MOST_JOBS = 64, MOST_THREADS = 32, STACK_BYTES = 16 << 20 };

typedef struct Job {
  Arena *arena;
  Compilation *compilation;
  Error *error;
  bool failed, missed;
  CacheKey key;               // after a miss
  const struct Job *original; // an earlier job with that key, which builds for both
} Job;

static void take_step(Job *job, void (*step)(void *job)) {
  job->failed = job->failed || !arena_run(job->arena, step, job, job->error);
}

// ---- Up to the source

static const char *translate(Arena *arena, Compilation *compilation, const Target *target) {
  const Runtime *runtime = compilation->program->runtime;
  double start = seconds_now();
  Text ir = {.arena = arena}, source = {.arena = arena}, dumped = {.arena = arena};
  LowerOptions options = {runtime->verify, compilation->report, dumped_gpu_pass(runtime), &dumped};
  Lowering *lowering = lower_kernel(arena, compilation->program->kernel, target, compilation->facts, &options);
  compilation->plan = lower_plan(lowering);
  compilation->remarks = lower_remarks(lowering);
  compilation->own_seconds = seconds_now() - start;
  if (compilation->report || runtime->dump_ir) lower_print(&ir, lowering);
  compilation->ir = text_string(&ir);
  if (options.dump) fputs(text_string(&dumped), stderr);
  if (runtime->dump_ir) fputs(compilation->ir, stderr);

  start = seconds_now();
  compilation->backend->ops->emit(&source, lowering);
  compilation->own_seconds += seconds_now() - start;
  return text_string(&source);
}

static bool wants_report(const Backend *backend) { return backend->dump_assembly || backend->runtime->explain; }

void write_source(Arena *arena, Compilation *compilation) {
  const Program *program = compilation->program;
  const Device *device = compilation->device;
  Target target;
  if (device) compilation->arch = device->arch, target = device->target;
  compilation->backend =
      device ? device->backend
             : runtime_backend_for(program->runtime, program->language, compilation->arch, &target, arena->error);
  if (!compilation->backend) arena_escape(arena);
  compilation->report |= wants_report(compilation->backend) && !compilation->to_bundle;
  compilation->plan = program->plan;
  compilation->source = program->source ? program->source : translate(arena, compilation, &target);
  if (compilation->backend->dump_source) fputs(compilation->source, stderr);
}

CacheKey source_key(Arena *arena, const char *compiler, const Compilation *compilation) {
  const Program *program = compilation->program;
  Text all = {.arena = arena};
  text_add(&all, "%s %s %d %s\n%s", compiler, compilation->arch, program->kernel->fast_math,
           program->source ? program->kernel->name : "", compilation->source);
  return cache_key(all.bytes, all.length);
}

static CacheKey key_of(Arena *arena, const char *compiler, const Compilation *compilation) {
  return source_key(arena, compilation->to_bundle ? arena_format(arena, "bundle %s", compiler) : compiler, compilation);
}

// An entry of the cache is `entry`, a zero byte and the binary. For a bundle, `portable` and a zero byte come between.
static bool find_in_cache(Arena *arena, Compilation *compilation) {
  Backend *backend = compilation->backend;
  const char *compiler;
  for (int i = 0; (compiler = backend->ops->identify_compiler(backend, arena, i)); i++) {
    size_t bytes;
    const char *kept = cache_load(arena, key_of(arena, compiler, compilation), &bytes);
    if (!kept) continue;
    const char *binary = kept + strlen(kept) + 1;
    if (compilation->to_bundle) compilation->portable = binary, binary += strlen(binary) + 1;
    compilation->entry = kept;
    compilation->binary_bytes = bytes - (size_t)(binary - kept);
    compilation->binary = arena_copy(arena, binary, compilation->binary_bytes); // to align it
    return true;
  }
  return false;
}

static void store_in_cache(Arena *arena, const Compilation *compilation, CacheKey key) {
  const char *portable = compilation->portable ? compilation->portable : "";
  Text kept = {.arena = arena};
  text_add_bytes(&kept, compilation->entry, strlen(compilation->entry) + 1);
  if (compilation->to_bundle) text_add_bytes(&kept, portable, strlen(portable) + 1);
  text_add_bytes(&kept, compilation->binary, compilation->binary_bytes);
  cache_store(arena, &compilation->program->runtime->cache, key, kept.bytes, kept.length);
}

static void start(void *context) {
  Job *job = context;
  Arena *arena = job->arena;
  Compilation *compilation = job->compilation;
  const Device *device = compilation->device;
  bool asks_bundles = device && device->runtime->bundle && !compilation->past_bundles &&
                      !(wants_report(device->backend) && can_compile(device->backend));
  if (asks_bundles && bundle_serves(arena, compilation)) return;
  if (device && device->is_absent && !compilation->to_bundle)
    arena_fail(arena, "there is no bundle to try for %s: record one with --bundle, or load one with GPUTILE_BUNDLE",
               device->arch);
  if (!compilation->source) write_source(arena, compilation);

  Backend *backend = compilation->backend;
  double began = seconds_now();
  if (compilation->report || !find_in_cache(arena, compilation)) {
    int chosen = backend->ops->load_compiler(backend, arena, compilation->arch);
    job->key = key_of(arena, backend->ops->identify_compiler(backend, arena, chosen), compilation);
    job->missed = true;
  }
  compilation->compiler_seconds = seconds_now() - began;
}

// ---- From the source to the binary

typedef struct Builds {
  Job *jobs[MOST_JOBS];
  int count;
  atomic_int next;
} Builds;

static void build(void *context) {
  Job *job = context;
  Compilation *compilation = job->compilation;
  double began = seconds_now();
  compilation->backend->ops->build(compilation->backend, job->arena, compilation);
  compilation->compiler_seconds += seconds_now() - began;
}

static void *take_builds(void *context) {
  Builds *builds = context;
  for (int i; (i = builds->next++) < builds->count;) take_step(builds->jobs[i], build);
  return NULL;
}

// Signals are for the host's own threads. A thread that cannot start is done without.
static int start_threads(pthread_t *threads, int wanted, Builds *builds) {
  pthread_attr_t attributes;
  if (wanted < 1 || pthread_attr_init(&attributes)) return 0;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int started = 0;
  while (started < wanted && !pthread_create(&threads[started], &attributes, take_builds, builds)) started++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return started;
}

static void build_missed(Job *jobs, int count, int cores) {
  Builds builds = {0};
  for (Job *job = jobs; job < jobs + count; job++) {
    if (!job->missed) continue;
    for (int i = 0; i < builds.count && !job->compilation->report; i++)
      if (!memcmp(&builds.jobs[i]->key, &job->key, sizeof job->key)) job->original = builds.jobs[i];
    if (!job->original) builds.jobs[builds.count++] = job;
  }
  pthread_t threads[MOST_THREADS];
  int at_once = builds.count < cores ? builds.count : cores;
  int started = start_threads(threads, (at_once < MOST_THREADS ? at_once : MOST_THREADS) - 1, &builds);
  take_builds(&builds);
  while (started) pthread_join(threads[--started], NULL);
}

static void finish(void *context) {
  Job *job = context;
  Arena *arena = job->arena;
  Compilation *compilation = job->compilation;
  Runtime *runtime = compilation->program->runtime;
  if (job->original) {
    if (job->original->failed) *job->error = *job->original->error, arena_escape(arena);
    const Compilation *built = job->original->compilation;
    // The original's arena may go first.
    compilation->binary = arena_copy(arena, built->binary, compilation->binary_bytes = built->binary_bytes);
    compilation->entry = arena_copy(arena, built->entry, strlen(built->entry) + 1);
    if (built->portable) compilation->portable = arena_copy(arena, built->portable, strlen(built->portable) + 1);
  } else if (job->missed && !compilation->report) {
    store_in_cache(arena, compilation, job->key);
  }
  profile_compiled(&runtime->profile, compilation->program->kernel->name,
                   compilation->own_seconds + compilation->compiler_seconds);
  if (compilation->backend->dump_assembly && compilation->assembly) fputs(compilation->assembly, stderr);
}

// The jobs are for one architecture.
static void run_jobs(const Runtime *runtime, Job *jobs, int count) {
  for (int i = 0; i < count; i++) take_step(&jobs[i], start);
  build_missed(jobs, count, runtime->devices[0]->multiprocessors);
  for (int i = 0; i < count; i++) {
    take_step(&jobs[i], finish);
    // Without the back end's compiler, the remarks of our own passes still stand.
    if (runtime->explain) explain_compilation(jobs[i].compilation);
  }
}

bool program_compile(Arena *scratch, Compilation *compilation, Error *error) {
  Job job = {.arena = scratch, .compilation = compilation, .error = error};
  run_jobs(compilation->program->runtime, &job, 1);
  return !job.failed;
}

void compile_wanted(const Runtime *runtime, Wanted *const *wanted, int count) {
  Job jobs[MOST_JOBS];
  for (int i = 0; i < count; i++)
    jobs[i] = (Job){.arena = &wanted[i]->scratch, .compilation = &wanted[i]->compilation, .error = &wanted[i]->error};
  run_jobs(runtime, jobs, count);
  for (int i = 0; i < count; i++) wanted[i]->failed = jobs[i].failed;
}

// ---- The code for launches

static void find_facts(const Launch *launch, Facts *facts) {
  const Program *program = launch->program;
  if (program->source)
    memset(facts, 0, facts_bytes(program->kernel));
  else
    facts_of_launch(program->kernel, launch->grid, launch->arguments, facts);
}

static Code *find_code(const Device *device, const Program *program, const Facts *facts) {
  size_t bytes = facts_bytes(program->kernel);
  Code *code = program->code;
  while (code && (code->device != device || memcmp(&code->facts, facts, bytes) != 0)) code = code->next;
  return code;
}

static Code *load_code(Device *device, Program *program, Wanted *wanted) {
  Code *code = wanted->failed ? NULL : device->ops->load(device, &wanted->compilation, &wanted->error);
  arena_free(&wanted->scratch);
  if (!code) return NULL;
  program_add_code(program, device, code);
  code->facts = wanted->facts;
  return code;
}

static void want(Wanted *wanted, const Device *device, const Program *program, const Facts *facts) {
  *wanted = (Wanted){.facts = *facts, .compilation = {.program = program, .facts = &wanted->facts, .device = device}};
}

// Out of line, so that a launch does not pay for its stack.
static __attribute__((noinline)) Code *add_code(Device *device, Program *program, const Facts *facts, bool past_bundles,
                                                Error *error) {
  Wanted wanted, *all = &wanted;
  want(&wanted, device, program, facts);
  wanted.compilation.past_bundles = past_bundles;
  if (!device->is_absent || !device->runtime->recorder) compile_wanted(device->runtime, &all, 1);
  Code *code = load_code(device, program, &wanted);
  if (code) return code;
  // The driver may be too old for the compiler that made the bundle.
  if (wanted.compilation.is_bundled && can_compile(device->backend))
    return add_code(device, program, facts, true, error);
  *error = wanted.error;
  if (wanted.compilation.is_bundled && !error->out_of_memory)
    error_append(error, " (it is from a bundle, which a later %s than the driver knows may have made)",
                 device->backend->ops->compiler_name);
  return NULL;
}

Code *code_for_launch(Device *device, const Launch *launch, Error *error) {
  const Runtime *runtime = device->runtime;
  Facts facts;
  find_facts(launch, &facts);
  Code *code = find_code(device, launch->program, &facts);
  if (!code) code = add_code(device, launch->program, &facts, false, error);
  // The configs that tuning only tries are not recorded.
  if (!runtime->recorder || !code || code->recorded || runtime->rehearsals) return code;
  return (code->recorded = recorder_add(device, launch->program, &facts, error)) ? code : NULL;
}

static bool is_among(const Wanted *wanted, int count, const Program *program, const Facts *facts) {
  for (int i = 0; i < count; i++)
    if (wanted[i].compilation.program == program && !memcmp(&wanted[i].facts, facts, facts_bytes(program->kernel)))
      return true;
  return false;
}

void compile_together(Device *device, const Work *works, int work_count) {
  Wanted *wanted = device->is_absent ? NULL : malloc(MOST_JOBS * sizeof *wanted), *all[MOST_JOBS];
  Program *programs[MOST_JOBS];
  for (const Work *work = works, *end = works + work_count; wanted && work < end;) {
    int count = 0;
    for (; work < end && count < MOST_JOBS; work++) {
      if (work->kind != WORK_LAUNCH || work->device != device) continue;
      Program *program = work->launch.program;
      Facts facts;
      find_facts(&work->launch, &facts);
      if (find_code(device, program, &facts) || is_among(wanted, count, program, &facts)) continue;
      want(all[count] = &wanted[count], device, program, &facts);
      programs[count++] = program;
    }
    compile_wanted(device->runtime, all, count);
    for (int i = 0; i < count; i++) load_code(device, programs[i], all[i]);
  }
  free(wanted);
}
