#include "cuda/nvrtc.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "runtime/environment.h"

enum {
  NEWEST_MAJOR = 13,
  OLDEST_MAJOR = 12,
  LOG_BYTES_SHOWN = 1800,
  INVALID_OPTION = 5,
  MOST_ARCHS = 256,
  MOST_OPTIONS = 32
};

#define UNKNOWN_ARCH "NVRTC %d.%d does not know %s: install a newer one, or name it in GPUTILE_NVRTC"

// ---- Finding

static bool take(Nvrtc *nvrtc, const char *path) {
  struct stat status;
  NvrtcFile *file = &nvrtc->files[nvrtc->count];
  if (nvrtc->count == MOST_NVRTCS || stat(path, &status) || !S_ISREG(status.st_mode) || !realpath(path, file->path))
    return false;
  for (const NvrtcFile *earlier = nvrtc->files; earlier < file; earlier++)
    if (!strcmp(earlier->path, file->path)) return false;
  const int64_t build[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
  file->stamp = XXH3_64bits_withSeed(build, sizeof build, nvrtc->count ? file[-1].stamp : 0);
  file->stamp = XXH3_64bits_withSeed(file->path, strlen(file->path), file->stamp);
  nvrtc->count++;
  return true;
}

// Globs `pattern` under a folder, whose name is taken literally. The caller frees `found` if this returns true.
static bool glob_under(const char *folder, size_t length, const char *pattern, glob_t *found) {
  char full[2 * PATH_BYTES + 256], *end = full;
  if (length >= PATH_BYTES) return false;
  for (size_t i = 0; i < length; i++) {
    if (strchr("\\*?[{", folder[i])) *end++ = '\\';
    *end++ = folder[i];
  }
  snprintf(end, (size_t)(full + sizeof full - end), "/%s", pattern);
  if (!glob(full, GLOB_BRACE, NULL, found)) return true;
  globfree(found);
  return false;
}

// `folders` is NULL or a list like PATH. Relative entries would let the working directory choose the code we load.
static void search(Nvrtc *nvrtc, const char *folders, const char *below, int major) {
  char pattern[256];
  snprintf(pattern, sizeof pattern, "%slibnvrtc.so.%d", below, major);
  for (const char *folder = folders; folder && *folder; folder += strspn(folder, ":")) {
    size_t length = strcspn(folder, ":");
    glob_t found;
    if (*folder == '/' && glob_under(folder, length, pattern, &found)) {
      for (size_t i = 0; i < found.gl_pathc; i++) take(nvrtc, found.gl_pathv[i]);
      globfree(&found);
    }
    folder += length;
  }
}

// Where a toolkit, conda and pip put the library under their prefix.
#define UNDER_PREFIX "{lib64,lib,lib/*-linux-gnu,lib/python3*/{site,dist}-packages/nvidia/{cu13,cuda_nvrtc}/lib}/"

// Every place is searched for one major version, and then for the next older.
const NvrtcFile *nvrtc_file(Nvrtc *nvrtc, int index) {
  static const struct {
    const char *folders, *below; // the first is a list, or the variable that holds one
  } places[] = {
      {"LD_LIBRARY_PATH", ""},
      {"CUDA_HOME", UNDER_PREFIX},
      {"CUDA_PATH", UNDER_PREFIX},
      {"CONDA_PREFIX", UNDER_PREFIX},
      {"VIRTUAL_ENV", UNDER_PREFIX},
      {"PATH", "../" UNDER_PREFIX},
      {"HOME", ".local/" UNDER_PREFIX},
      {"HOME", ".local/share/gputile/nvidia/{cu13,cuda_nvrtc}/lib/"}, // where `make deps` puts it
      {"/usr/local:/opt", "{cuda,cuda-*}/lib64/"},
      {"/usr/local:/usr", UNDER_PREFIX},
  };
  while (index >= nvrtc->count && nvrtc->next_major >= OLDEST_MAJOR) {
    const char *folders = places[nvrtc->next_place].folders;
    search(nvrtc, *folders == '/' ? folders : environment(folders), places[nvrtc->next_place].below, nvrtc->next_major);
    if (++nvrtc->next_place == COUNT_OF(places)) nvrtc->next_place = 0, nvrtc->next_major--;
  }
  return index < nvrtc->count ? &nvrtc->files[index] : NULL;
}

// The last resort, since it loads the library to learn where it is.
static bool ask_the_loader(Nvrtc *nvrtc, int major) {
  char name[32];
  snprintf(name, sizeof name, "libnvrtc.so.%d", major);
  void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  Dl_info info;
  return library && dladdr(dlsym(library, "nvrtcVersion"), &info) && take(nvrtc, info.dli_fname);
}

bool nvrtc_find(Nvrtc *nvrtc, int driver_version, Error *error) {
  if (nvrtc->count) return true;
  const char *chosen = environment("GPUTILE_NVRTC");
  if (chosen) return take(nvrtc, chosen) || error_set(error, "GPUTILE_NVRTC is '%s', which is not a file", chosen);
  int newest = driver_version && driver_version / 1000 < NEWEST_MAJOR ? driver_version / 1000 : NEWEST_MAJOR;
  nvrtc->next_major = newest;
  if (nvrtc_file(nvrtc, 0)) return true;
  for (int major = newest; major >= OLDEST_MAJOR; major--)
    if (ask_the_loader(nvrtc, major)) return true;
  return error_set(error,
                   "libnvrtc.so.%d was not found: install the CUDA toolkit, run 'pip install %s', or set GPUTILE_NVRTC "
                   "to the library's path",
                   newest, newest == OLDEST_MAJOR ? "nvidia-cuda-nvrtc-cu12" : "nvidia-cuda-nvrtc");
}

// ---- Loading

static int version_of(const Nvrtc *nvrtc) { return 100 * nvrtc->major + nvrtc->minor; }
static int folder_length(const Nvrtc *nvrtc) { return (int)(strrchr(nvrtc->path, '/') - nvrtc->path); }

// A library is never closed, so to open it again is quick.
static bool open_file(Nvrtc *nvrtc, const NvrtcFile *file, Error *error) {
  nvrtc->path = file->path;
  void *library = dlopen(nvrtc->path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return error_set(error, "cannot load NVRTC: %s", dlerror());
#define X(name, ...) \
  if (!(*(void **)&nvrtc->name = dlsym(library, #name))) \
    return error_set(error, "%s is not NVRTC 12 or later: it lacks " #name, nvrtc->path);
  NVRTC_FUNCTIONS(X)
#undef X
  nvrtc->nvrtcVersion(&nvrtc->major, &nvrtc->minor);
  if (nvrtc->major < OLDEST_MAJOR)
    return error_set(error, "%s is NVRTC %d; 12 or later is needed", nvrtc->path, nvrtc->major);
  // NVRTC opens its built-ins by name alone, which fails outside the loader's path unless they are loaded already.
  char builtins[PATH_BYTES + 64];
  snprintf(builtins, sizeof builtins, "%.*s/libnvrtc-builtins.so.%d.%d", folder_length(nvrtc), nvrtc->path,
           nvrtc->major, nvrtc->minor);
  dlopen(builtins, RTLD_NOW | RTLD_LOCAL);
  return true;
}

// NVRTC lists only numbers. Families, such as sm_100f, came a version after the first of theirs.
static bool knows(const Nvrtc *nvrtc, const char *arch, Error *error) {
  char *suffix;
  long sm = strtol(arch + strlen("sm_"), &suffix, 10);
  int count = 0, known[MOST_ARCHS];
  if (nvrtc->nvrtcGetNumSupportedArchs(&count) || count > MOST_ARCHS || nvrtc->nvrtcGetSupportedArchs(known)) count = 0;
  for (int i = 0; i < count; i++)
    if (known[i] == sm && (*suffix != 'f' || version_of(nvrtc) >= 1209)) return true;
  return error_set(error, UNKNOWN_ARCH " (this one is %s)", nvrtc->major, nvrtc->minor, arch, nvrtc->path);
}

const NvrtcFile *nvrtc_load(Nvrtc *nvrtc, const char *arch, Error *error) {
  Error later;
  const NvrtcFile *file;
  for (int i = 0; (file = nvrtc_file(nvrtc, i)); i++, error = &later)
    if (open_file(nvrtc, file, error) && (!arch || knows(nvrtc, arch, error))) return file;
  return NULL;
}

// ---- Compiling

typedef struct Running {
  Arena *arena;
  const Nvrtc *nvrtc;
  NvrtcJob *job;
  NvrtcProgram *program;
} Running;

static const char *fetch(const Running *running, int (*get_size)(NvrtcProgram *, size_t *),
                         int (*get)(NvrtcProgram *, char *), size_t *bytes) {
  if (get_size(running->program, bytes)) *bytes = 0;
  char *result = arena_alloc(running->arena, *bytes + 1);
  if (*bytes && get(running->program, result)) *bytes = 0;
  return result;
}

// For the user's source: the folders of headers that may be installed beside the library. Returns how many.
static int add_headers(const Running *running, const char **options) {
  static const char *const folders[] = {
      "../include",                 // a toolkit, conda, and pip from CUDA 13
      "../include/cccl",            // from CUDA 13, CUB, Thrust and the cuda/ that cooperative groups need
      "../../cuda_runtime/include", // pip for CUDA 12 has a folder for each package
      "../../cuda_cccl/include",
      "../../cuda_nvcc/include",
  };
  const Nvrtc *nvrtc = running->nvrtc;
  for (int i = 0; i < COUNT_OF(folders); i++)
    options[i] = arena_format(running->arena, "-I%.*s/%s", folder_length(nvrtc), nvrtc->path, folders[i]);
  return COUNT_OF(folders);
}

static void compile(void *context) {
  Running *running = context;
  const Nvrtc *nvrtc = running->nvrtc;
  NvrtcJob *job = running->job;
  // Warnings 177 and 550 are about what goes unused, as most of the prelude does, and would bury an error.
  const char *options[MOST_OPTIONS] = {arena_format(running->arena, "-arch=%s", job->arch), "-std=c++17",
                                       "--diag-suppress=177,550"};
  int count = 3, version = version_of(nvrtc);
  if (!job->to_bundle) options[count++] = "-lineinfo";
  if (!job->function && version >= 1204) options[count++] = "--minimal";
  if (version >= 1209) options[count++] = "--no-cache"; // its cache starts the driver, and loses the log
  if (job->fast_math) options[count++] = "--use_fast_math";
  if (job->report) options[count++] = "--ptxas-options=-v";
  if (job->function) count += add_headers(running, options + count);

  int result = nvrtc->nvrtcCreateProgram(&running->program, job->source, "kernel.cu", 0, NULL, NULL);
  if (result) arena_fail(running->arena, "NVRTC did not start: %s", nvrtc->nvrtcGetErrorString(result));
  if (job->function) result = nvrtc->nvrtcAddNameExpression(running->program, job->function);
  if (!result) result = nvrtc->nvrtcCompileProgram(running->program, count, options);
  size_t bytes;
  job->log = fetch(running, nvrtc->nvrtcGetProgramLogSize, nvrtc->nvrtcGetProgramLog, &bytes);
  if (result == INVALID_OPTION)
    arena_fail(running->arena, UNKNOWN_ARCH "\n%.*s", nvrtc->major, nvrtc->minor, job->arch, LOG_BYTES_SHOWN, job->log);
  if (result)
    arena_fail(running->arena, "NVRTC %d.%d cannot compile this kernel for %s: %s\n%.*s", nvrtc->major, nvrtc->minor,
               job->arch, nvrtc->nvrtcGetErrorString(result), LOG_BYTES_SHOWN, job->log);
  job->cubin = fetch(running, nvrtc->nvrtcGetCUBINSize, nvrtc->nvrtcGetCUBIN, &job->cubin_bytes);
  if (!job->cubin_bytes) arena_fail(running->arena, "NVRTC gave no code for %s", job->arch);
  const char *entry = "";
  if (job->function) nvrtc->nvrtcGetLoweredName(running->program, job->function, &entry);
  job->entry = arena_format(running->arena, "%s", entry);
  if (job->report || job->to_bundle) job->ptx = fetch(running, nvrtc->nvrtcGetPTXSize, nvrtc->nvrtcGetPTX, &bytes);
}

void nvrtc_compile(Arena *arena, const Nvrtc *nvrtc, NvrtcJob *job) {
  Running running = {arena, nvrtc, job, NULL};
  bool compiled = arena_run(arena, compile, &running, arena->error);
  if (running.program) nvrtc->nvrtcDestroyProgram(&running.program);
  if (!compiled) arena_escape(arena);
}
