// A family of devices, such as CUDA's: how to find them, and how to compile for them. The runtime is handed a table of
// back ends, and knows none by name.
#pragma once

#include "base/text.h"
#include "lower/lower.h"
#include "runtime/device.h"

typedef struct BackendOps {
  const char *name;    // its devices are "name:0", "name:1" and so on
  size_t bytes;        // of its own struct, which starts with a Backend and is zeroed
  bool may_be_default; // else it is not even loaded to choose the default device

  // Hands each usable device to runtime_add_device, and says in backend->problem why another is missing. With
  // runtime->bundle, a device is usable without the compiler.
  void (*find_devices)(Backend *backend);
  // Inside arena_run, after find_devices. Its lines of gpu.info().
  void (*describe)(Backend *backend, Text *text);
  // May be NULL. After its devices have been closed.
  void (*close)(Backend *backend);

  // ---- Compiling. It runs inside arena_run, and needs no device and no find_devices.

  // What k:compile and GPUTILE_DUMP call its products, and the compiler that makes the last two from the first.
  const char *source_name, *assembly_name, *binary_name, *compiler_name;
  const char *architectures; // ends the advice "write ..."
  const char *usual_arch;    // what kernels that run on the CPU are explained for; may be NULL
  // False unless `arch` names one of its architectures.
  bool (*parse_target)(const char *arch, Target *target);
  void (*emit)(Text *source, const Lowering *lowering);
  // What binaries are cached under, besides their source: a text for each compiler that `build` might use, the
  // preferred first, and NULL past the last. It should load none of them, and fails if there is none.
  const char *(*identify_compiler)(Backend *backend, Arena *arena, int index);
  // Makes `build` ready for that architecture, until the next call. Returns the index of the compiler that it will use.
  int (*load_compiler)(Backend *backend, Arena *arena, const char *arch);
  // From the source to the binary. Several threads call it at once, each with an arena of its own.
  void (*build)(const Backend *backend, Arena *arena, Compilation *compilation);

  // ---- Bundles. Either may be NULL.
  // Of a common GPU of that architecture.
  int (*usual_multiprocessors)(const char *arch);
  // 0 if a GPU of the first architecture cannot run code for the second, and else the greater the better. It may need
  // the `portable` form of that code.
  int (*kinship)(const char *own, const char *other, bool *portable);
} BackendOps;

struct Backend {
  const BackendOps *ops;
  Runtime *runtime;
  int searcher;                    // the process that looked for its devices, or 0: its forked children cannot use them
  bool unusable;                   // it has a GPU that is not among the devices
  Error problem;                   // why that is, or why it has none
  bool lacks_compiler;             // as can_compile has found
  bool dump_source, dump_assembly; // GPUTILE_DUMP
};
