// All that one Lua state holds of devices and compiled code. Nothing is loaded or started before it is needed.
#pragma once

#include "distributed/team.h"
#include "runtime/backend.h"
#include "runtime/cache.h"
#include "runtime/profile.h"

enum { MAX_BACKENDS = 4, MAX_DEVICES = 1 + 64 };

// Is told of all work that is queued, and with NULL of each time that the host waits or reads data.
typedef struct WorkObserver {
  void (*note)(struct WorkObserver *observer, const Work *work);
} WorkObserver;

// Where prints go. Zeroed, that is standard output.
typedef struct Output {
  void (*write)(void *context, const char *text, size_t length);
  void *context;
} Output;

struct Runtime {
  bool check, verify;  // GPUTILE_CHECK and GPUTILE_VERIFY
  bool report_profile; // GPUTILE_PROFILE
  bool explain;        // GPUTILE_EXPLAIN
  bool dump_ir;        // GPUTILE_DUMP has "ir"
  char dump_after[32]; // the PASS of its "ir:PASS", or ""

  Backend *backends[MAX_BACKENDS];
  int backend_count;
  Device *devices[MAX_DEVICES]; // the CPU, then the usable GPUs in the order in which they were found
  int device_count;

  size_t memory_limit; // for devices that are yet to be found, or 0
  int recalled;        // buffers that outlive their loan
  Output output;

  Team *team; // NULL unless the process has joined others

  Cache cache;
  struct Bundle *bundle;     // all that are loaded, or NULL
  struct Recorder *recorder; // of a bundle, or NULL
  struct {
    Backend *backend; // NULL if there is none
    char arch[sizeof((Device *)0)->arch];
    int multiprocessors; // 0 for any
  } chosen_gpu;          // to record a bundle for, or to try one as
  Program *reporting;    // the programs that have messages
  uint64_t last_tag, last_serial;

  // What work_queue answers to.
  struct Graph *capture;   // may be NULL
  struct Journal *journal; // may be NULL
  struct WorkTrace *trace; // may be NULL
  WorkObserver *observer;  // may be NULL
  int rehearsals;          // under way: their work will be undone, so it prints nothing
  Profile profile;
  // Asked now and then while the calling thread runs a kernel; true abandons it.
  bool (*interrupted)(void *context);
  void *context;

  Error unheard; // for the failures of what cannot fail, such as freeing
};

// `runtime` is zeroed, and will not move. `backends` ends with NULL, and is in the order of preference.
// `new_host` makes the CPU's device, or gives NULL if memory ran out.
bool runtime_open(Runtime *runtime, Device *(*new_host)(Runtime *runtime), const BackendOps *const *backends,
                  Error *error);
// After every buffer and program has been freed.
void runtime_close(Runtime *runtime);

// The back end that has that architecture, or NULL. If `only` is not NULL, no other is asked.
Backend *runtime_backend_for(const Runtime *runtime, const BackendOps *only, const char *arch, Target *target,
                             Error *error);
// For find_devices. Takes the device over.
void runtime_add_device(Runtime *runtime, Device *device);
// Looks for all GPUs, and lists them by back end, with the CPU last. Returns the count.
int runtime_list_devices(Runtime *runtime, Device *list[MAX_DEVICES]);
// From an id such as "cpu". Only the back end that the id names is loaded.
Device *runtime_device(Runtime *runtime, const char *id, Error *error);
// The first GPU of a back end that may be the default, or NULL.
Device *runtime_first_gpu(Runtime *runtime);
// GPUTILE_DEVICE, else that GPU, else the CPU.
Device *runtime_default_device(Runtime *runtime, Error *error);
// Why a GPU that was looked for and might have been the default cannot be used, or NULL.
const char *runtime_unusable_gpu(const Runtime *runtime);

// As device_wait, for every stream of every device that is not lost.
bool runtime_wait(Runtime *runtime, Error *error);
// The last wait, when nobody is left to take an error: each device's goes to standard error. Leaves the team.
void runtime_finish(Runtime *runtime);
// Inside arena_run. The devices, what their back ends need, the cache, and why one is missing.
void runtime_describe(Runtime *runtime, Text *text);
