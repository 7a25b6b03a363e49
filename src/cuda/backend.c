// CUDA as a back end: the driver finds the GPUs, and NVRTC compiles for them.
#include <stdlib.h>
#include <string.h>

#include "cuda/cuda.h"
#include "cuda/device.h"
#include "cuda/target.h"
#include "emit/emit.h"
#include "runtime/program.h"

static void find_devices(Backend *backend) {
  CudaBackend *cuda = (CudaBackend *)backend;
  Error *problem = &backend->problem;
  bool absent;
  if (!driver_open(&cuda->driver, &absent, problem)) {
    backend->unusable = !absent;
    return;
  }
  int count = 0;
  if (cuda->driver.cuDeviceGetCount(&count) || !count) {
    error_set(problem, "the NVIDIA driver sees no GPU");
    return;
  }
  backend->unusable = !backend->runtime->bundle && !nvrtc_find(&cuda->nvrtc, cuda->driver.version, problem);
  if (backend->unusable) return;
  for (int ordinal = 0; ordinal < count; ordinal++) {
    Device *device = cuda_device_new(cuda, ordinal, problem);
    if (device)
      runtime_add_device(backend->runtime, device);
    else
      backend->unusable = true;
  }
}

static void describe(Backend *backend, Text *text) {
  CudaBackend *cuda = (CudaBackend *)backend;
  if (backend->problem.message[0])
    text_add(text, "%-8s %s: %s\n", "GPU", backend->unusable ? "unusable" : "none", backend->problem.message);

  int version = cuda->driver.version;
  if (version)
    text_add(text, "%-8s CUDA %d.%d\n", "driver", version / 1000, version % 1000 / 10);
  else
    text_add(text, "%-8s none\n", "driver");

  Error error;
  Nvrtc *nvrtc = &cuda->nvrtc;
  if (nvrtc_find(nvrtc, version, &error) && nvrtc_load(nvrtc, *nvrtc->gpu_arch ? nvrtc->gpu_arch : NULL, &error))
    text_add(text, "%-8s %d.%d, %s\n", "NVRTC", nvrtc->major, nvrtc->minor, nvrtc->path);
  else
    text_add(text, "%-8s none: %s\n", "NVRTC", error.message);
}

// ---- Compiling

static Nvrtc *require_nvrtc(Backend *backend, Arena *arena) {
  CudaBackend *cuda = (CudaBackend *)backend;
  if (!nvrtc_find(&cuda->nvrtc, cuda->driver.version, arena->error)) arena_escape(arena);
  return &cuda->nvrtc;
}

// Change the first word along with NVRTC's options.
static const char *identify_compiler(Backend *backend, Arena *arena, int index) {
  const NvrtcFile *file = nvrtc_file(require_nvrtc(backend, arena), index);
  return file ? arena_format(arena, "cubin3 %llx", (unsigned long long)file->stamp) : NULL;
}

static int load_compiler(Backend *backend, Arena *arena, const char *arch) {
  Nvrtc *nvrtc = require_nvrtc(backend, arena);
  const NvrtcFile *file = nvrtc_load(nvrtc, arch, arena->error);
  if (!file) arena_escape(arena);
  return (int)(file - nvrtc->files);
}

// The sum of the numbers that come just before `unit` in ptxas' log, as in "Used 32 registers".
static int count_in_log(const char *log, const char *unit) {
  long total = 0;
  for (const char *end = log; (end = strstr(end, unit)); end++) {
    const char *digits = end;
    while (digits > log && digits[-1] >= '0' && digits[-1] <= '9') digits--;
    if (digits < end) total += strtol(digits, NULL, 10);
  }
  return (int)total;
}

// What only ptxas knows. Its log has a line such as "wgmma.mma_async instructions are serialized due to ... in the
// function 'f'".
static void add_remarks(Arena *arena, Compilation *compilation) {
  static const char SERIALISED[] = "instructions are serialized due to ";
  if (compilation->spill_bytes) {
    enum { THREADS_THAT_USE_ALL_REGISTERS = 256 }; // from here on, more threads get fewer registers each
    const char *text =
        arena_format(arena, "registers: each thread has %d, and spills %d bytes to memory; use smaller tiles%s",
                     compilation->registers, compilation->spill_bytes,
                     compilation->plan->threads < THREADS_THAT_USE_ALL_REGISTERS ? ", or more warps=" : "");
    PUSH(arena, compilation->remarks, (Remark){.operation = "kernel", .path = "spills", .text = text});
  }
  const char *cause = strstr(compilation->log, SERIALISED);
  if (!cause) return;
  cause += strlen(SERIALISED);
  const char *end = strstr(cause, " in the function"), *line_end = cause + strcspn(cause, "\n");
  const char *text = arena_format(arena,
                                  "wgmma serialised: ptxas waits for each instruction, due to %.*s; "
                                  "use a smaller accumulator, or keep other work out of its loop",
                                  (int)((end && end < line_end ? end : line_end) - cause), cause);
  PUSH(arena, compilation->remarks, (Remark){.operation = "kernel", .path = "serialised", .text = text});
}

static void build(const Backend *backend, Arena *arena, Compilation *compilation) {
  const Program *program = compilation->program;
  NvrtcJob job = {.source = compilation->source,
                  .function = program->source ? program->kernel->name : NULL,
                  .arch = compilation->arch,
                  .fast_math = program->kernel->fast_math,
                  .report = compilation->report,
                  .to_bundle = compilation->to_bundle};
  nvrtc_compile(arena, &((const CudaBackend *)backend)->nvrtc, &job);
  compilation->binary = job.cubin;
  compilation->binary_bytes = job.cubin_bytes;
  compilation->entry = job.entry;
  compilation->assembly = job.ptx;
  compilation->portable = compilation->to_bundle && cuda_has_successors(job.arch) ? job.ptx : NULL;
  compilation->log = job.log;
  compilation->registers = count_in_log(job.log, " registers");
  compilation->spill_bytes = count_in_log(job.log, " bytes spill stores");
  compilation->static_shared_bytes = count_in_log(job.log, " bytes smem");
  add_remarks(arena, compilation);
}

const BackendOps cuda_backend = {
    .name = "cuda",
    .bytes = sizeof(CudaBackend),
    .may_be_default = true,
    .find_devices = find_devices,
    .describe = describe,
    .source_name = "cuda",
    .assembly_name = "ptx",
    .binary_name = "cubin",
    .compiler_name = "nvrtc",
    .usual_arch = "sm_90a",
    .architectures = "one from \"sm_75\" on, such as \"sm_80\" or \"sm_90a\"",
    .parse_target = cuda_parse_target,
    .emit = emit_cuda,
    .identify_compiler = identify_compiler,
    .load_compiler = load_compiler,
    .build = build,
    .usual_multiprocessors = cuda_usual_multiprocessors,
    .kinship = cuda_kinship,
};
