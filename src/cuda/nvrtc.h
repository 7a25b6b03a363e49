// Finds NVRTC, and compiles CUDA C with it. Finding does not load it, so a run served by the cache never pays for that.
#pragma once

#include <stdint.h>

#include "base/arena.h"

enum { PATH_BYTES = 4096, MOST_NVRTCS = 16 };

typedef struct NvrtcProgram NvrtcProgram;

// X(name, result, parameters)
#define NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion, int, (int *, int *)) \
  X(nvrtcGetNumSupportedArchs, int, (int *)) \
  X(nvrtcGetSupportedArchs, int, (int *)) \
  X(nvrtcGetErrorString, const char *, (int)) \
  X(nvrtcCreateProgram, int, (NvrtcProgram **, const char *, const char *, int, const char **, const char **)) \
  X(nvrtcDestroyProgram, int, (NvrtcProgram **)) \
  X(nvrtcAddNameExpression, int, (NvrtcProgram *, const char *)) \
  X(nvrtcGetLoweredName, int, (NvrtcProgram *, const char *, const char **)) \
  X(nvrtcCompileProgram, int, (NvrtcProgram *, int, const char *const *)) \
  X(nvrtcGetProgramLogSize, int, (NvrtcProgram *, size_t *)) \
  X(nvrtcGetProgramLog, int, (NvrtcProgram *, char *)) \
  X(nvrtcGetPTXSize, int, (NvrtcProgram *, size_t *)) \
  X(nvrtcGetPTX, int, (NvrtcProgram *, char *)) \
  X(nvrtcGetCUBINSize, int, (NvrtcProgram *, size_t *)) \
  X(nvrtcGetCUBIN, int, (NvrtcProgram *, char *))

typedef struct NvrtcFile {
  char path[PATH_BYTES];
  // A hash of this build and of those that are preferred to it. So code that is kept under it shows, with nothing
  // loaded, that this is the one to compile for that architecture.
  uint64_t stamp;
} NvrtcFile;

// Zeroed, none is yet found.
typedef struct Nvrtc {
  NvrtcFile files[MOST_NVRTCS]; // the first that knows an architecture compiles for it
  int count;
  int next_major, next_place; // where the search for more goes on
  char gpu_arch[32];          // of the first GPU, or ""
  // The one that was last loaded.
  const char *path;
  int major, minor;
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define X(name, result, parameters) result(*name) parameters;
  NVRTC_FUNCTIONS(X)
#undef X
} Nvrtc;

// Passes over versions whose code a driver of `driver_version` cannot load; 0 takes any.
bool nvrtc_find(Nvrtc *nvrtc, int driver_version, Error *error);
// After nvrtc_find. Searches no further than it must, since that takes milliseconds. NULL past the last.
const NvrtcFile *nvrtc_file(Nvrtc *nvrtc, int index);
// After nvrtc_find. Loads the first that works and knows `arch`, which may be NULL. If there is none, the error is
// about the first.
const NvrtcFile *nvrtc_load(Nvrtc *nvrtc, const char *arch, Error *error);

typedef struct NvrtcJob {
  const char *source, *arch;
  const char *function; // if the source is the user's: the kernel, as C++ names it
  bool fast_math;
  bool report;    // also give `ptx`, and have ptxas count registers in `log`
  bool to_bundle; // also give `ptx`, and leave out the table of lines
  const char *cubin, *ptx, *log;
  const char *entry; // the function's name in the cubin
  size_t cubin_bytes;
} NvrtcJob;

// Inside arena_run, after nvrtc_load for the job's architecture, and on any thread. Fills the job's results.
void nvrtc_compile(Arena *arena, const Nvrtc *nvrtc, NvrtcJob *job);
