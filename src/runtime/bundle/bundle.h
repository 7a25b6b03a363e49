// Bundles: kernels that were compiled ahead of time, so that a GPU needs neither its back end's compiler nor the cache.
//
// A bundle holds binaries and no plans. A launch is lowered as ever, and runs a binary only if that was built from the
// very source that lowering gives. So nothing that the code depends on can be missing from the key.
#pragma once

#include "runtime/bundle/contents.h"
#include "runtime/program.h"

// ---- serve.c

// Reads GPUTILE_RECORD, GPUTILE_BUNDLE_ARCH and GPUTILE_BUNDLE.
bool bundles_open(Runtime *runtime, Error *error);
void bundles_close(Runtime *runtime);
// The file at `path`, or if that is NULL the bytes. While recording, it does nothing.
bool bundle_load(Runtime *runtime, const char *path, const void *bytes, size_t length, Error *error);
// Has a device that was just found run and plan as the nearest GPU that is bundled. False if the runtime cannot use it,
// and then the back end's `problem` says why.
bool bundle_admits(Device *device);
// Whether the back end's compiler is installed.
bool can_compile(Backend *backend);
// Inside arena_run, for a device. Gives the compilation its plan and binary, which may be those of a more general
// variant. If there are none: false if the kernel can be compiled, and else an error.
bool bundle_serves(Arena *arena, Compilation *compilation);
// A hash of all that the back end builds a binary from, after bundle_write_source.
CacheKey bundle_source_key(Arena *arena, const Compilation *compilation);
// As write_source, but with no word of where the script lay.
void bundle_write_source(Arena *arena, Compilation *compilation);
// That of a note, for this device as it plans.
CacheKey bundle_note_key(const Device *device, const char *topic, size_t length);

// ---- general.c

// Whether code for the `bundled` facts, which may be any bytes, is right for a launch with these. If so, gives them in
// `general`, and returns how much speed that may cost: 0 if none. Else -1.
int general_facts(const Kernel *kernel, const Facts *launch, Field bundled, Facts *general);
enum { MUCH_SLOWER = 1 << 10 }; // the least such cost, if vectors or TMA are lost
// Those under which to bundle a launch: the usual ones cost it nothing, and the general ones serve other sizes too.
void facts_to_record(const Kernel *kernel, const Facts *launch, Facts *usual, Facts *general);

// ---- traits.c

// Inside arena_run. All that a message may say of a variant.
const char *traits_of(Arena *arena, const Program *program, const Facts *facts);
// Says how the compilation differs from the nearest bundled kernel.
void traits_compare(Text *text, const Bundle *bundle, const Compilation *compilation);

// ---- record.c

bool recorder_open(Runtime *runtime, const char *path, Error *error);
// Adds the kernel, and a variant of it for other sizes. Both are built later.
bool recorder_add(Device *device, const Program *program, const Facts *facts, Error *error);
// Builds what has been added, before a program goes. A failure is kept for recorder_close.
void recorder_build(Runtime *runtime);
bool recorder_note(Runtime *runtime, CacheKey key, const char *text, Error *error);
// What the file held, and what has been added.
const Bundle *recorder_contents(const Runtime *runtime);
// Ends the recording, if there is one. If it is to be kept, replaces the file and says so on standard error.
bool recorder_close(Runtime *runtime, bool keep, Error *error);

// ---- absent.c

// Sets runtime->chosen_gpu from "ARCH" or "ARCH:MULTIPROCESSORS". Unless a bundle is being recorded, it cannot compile.
bool choose_gpu(Runtime *runtime, const char *name, Error *error);
// False if its back end has a chosen GPU, and it is not that.
bool suits_choice(const Device *device);
// For a back end that has not found the chosen GPU: the CPU will do its work.
void add_absent_device(Backend *backend);
