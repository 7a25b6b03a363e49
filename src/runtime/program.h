// A kernel's IR, and the code that devices have made from it.
#pragma once

#include "opt/proof.h"
#include "runtime/runtime.h"

// What one device has made from a program. It starts a struct of the device's own.
struct Code {
  Code *next;
  Device *device;
  Facts facts;   // of the launches that a GPU's serves
  bool recorded; // for a bundle
};

struct Program {
  Runtime *runtime;
  const Kernel *kernel;
  // If the user wrote it in the language of one back end: that, the source, and its parameters. The kernel then has a
  // name and arrays but no body.
  const BackendOps *language;
  const char *source;
  const Plan *plan;
  // The same kernel without the checks that the proof is about, or NULL. It shares this one's messages.
  Proof *proof;
  Program *proven;
  const Program *checked; // of such a twin: the program that it was made from
  Code *code;             // a list, in which a GPU has an entry for each set of facts
  // If the kernel has messages: its records are tagged from here up, and it is in runtime->reporting.
  uint64_t tag;
  Program *next;
  VECTOR(Facts) explained; // by explain_launch
};

// Runs the passes that hold for any device. The program lives in the kernel's arena.
Program *program_new(Runtime *runtime, Kernel *kernel, Error *error);
// It, or its twin with fewer checks if those cannot fail in this launch.
Program *program_for_launch(Program *program, const Grid *grid, const Arguments *arguments);
static inline void program_add_code(Program *program, Device *device, Code *code) {
  *code = (Code){.next = program->code, .device = device};
  program->code = code;
}
// Inside arena_run. A hash of what it does, whatever its names and lines are.
CacheKey program_digest(Arena *arena, const Program *program);
// Before that arena is freed. Work that uses the program may still be queued.
void program_release(Program *program);

// The pass for a GPU, or "all", after which GPUTILE_DUMP wants the IR. NULL if there is none.
const char *dumped_gpu_pass(const Runtime *runtime);

// ---- compile.c

struct Compilation {
  const Program *program;
  const Facts *facts;
  const Device *device; // NULL to compile for `arch`, with whichever back end knows that name
  const char *arch;
  bool report;       // pass the cache by, and give all of the results
  bool to_bundle;    // give `portable` too, and leave out what only debuggers need
  bool past_bundles; // take nothing from those that are loaded

  // Results.
  Backend *backend;
  const Plan *plan;
  const char *ir, *source;
  Remarks remarks; // for a report
  double own_seconds, compiler_seconds;
  // Those of the back end's `build`, or of the cache.
  const char *binary;
  size_t binary_bytes;
  const char *entry; // the name in the binary of a kernel that the user wrote, else ""
  // A text that later GPUs' drivers load as they would a binary; NULL if there is none.
  const char *portable;
  bool is_bundled; // the binary came from a bundle
  // Those of `build` for a report.
  const char *assembly, *log;
  int registers, spill_bytes, static_shared_bytes;
};

// A compilation with memory of its own.
typedef struct Wanted {
  Facts facts;
  Arena scratch;
  Compilation compilation;
  bool failed;
  Error error;
} Wanted;

// Inside arena_run. The first step: gives the compilation its back end, its plan and its source.
void write_source(Arena *arena, Compilation *compilation);
// After that, a hash of all that this compiler would build a binary from.
CacheKey source_key(Arena *arena, const char *compiler, const Compilation *compilation);
// Up to 64, for one architecture, on several threads. They may have their sources already.
void compile_wanted(const Runtime *runtime, Wanted *const *wanted, int count);
// For a GPU. The results live in `scratch`.
bool program_compile(Arena *scratch, Compilation *compilation, Error *error);
// For a GPU's `prepare` and `launch`. If the program has no code for the launch's facts, compiles and loads that.
Code *code_for_launch(Device *device, const Launch *launch, Error *error);
// Does the same for all of this GPU's launches among the work, on several threads. What fails is left without code, so
// its launch tries again and gets the error.
void compile_together(Device *device, const Work *works, int count);

// ---- explain.c

// For GPUTILE_EXPLAIN: a report's remarks on the user's lines, to standard error.
void explain_compilation(const Compilation *compilation);
// Compiles a launch on the CPU for the usual GPU as well, if remarks or dumps want that. A failure is only
// printed.
void explain_launch(const Launch *launch);
