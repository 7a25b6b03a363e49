// What the files of the `gpu` module share. Unlike the runtime's, these functions raise Lua errors.
#pragma once

#include <lauxlib.h>
#include <lua.h>

#include "runtime/runtime.h"

// One for each Lua state. It is made first, so it is finalized after every array and kernel.
typedef struct Module {
  Runtime runtime;
  Device *current;               // NULL until one is chosen or needed
  struct Loan *loans;            // arrays that the host has as DLPack tensors
  struct Interrupts *interrupts; // NULL until a script is run through gputile.h
  lua_State *main_thread;
  lua_Hook hook;         // the main thread's, at the last launch
  struct Record *record; // of the innermost call of a fused function, or NULL
  bool watched;          // by gpu.grad
  bool dry_run;          // for both, see fusion/fusion.h
} Module;

// Before work that the CPU may take long over. An interpreter answers Ctrl-C by setting a hook, and nothing else sets
// one while a kernel runs.
static inline void watch_for_interrupts(Module *module) { module->hook = lua_gethook(module->main_thread); }

Module *module_of(lua_State *L);
// Likewise, but it does not fail once the module has shut down.
Module *module_even_closed(lua_State *L);
static inline Module *module_of_device(const Device *device) { return device->runtime->context; }
// Pushes the table `gpu.core`, which the module's own Lua may use and scripts may not.
int open_core(lua_State *L);
// Likewise `gpu.codecs` and `gpu.lapack`.
int open_codecs(lua_State *L);
int open_lapack(lua_State *L);

// ---- errors.c: each error starts with the line of the innermost call that the user wrote.

_Noreturn void fail(lua_State *L, const char *format, ...) PRINTF_LIKE(2);
_Noreturn void fail_with(lua_State *L, const Error *error);
// A message handler that moves an error from the library's Lua to the user's line.
int relocate_error(lua_State *L);
// Whether that error comes from gputile_interrupt or Ctrl-C. Code that catches errors to try another way passes it on.
bool is_interrupt_error(lua_State *L, int index);
// For messages. These push the string that they return.
const char *show_value(lua_State *L, int index);
const char *show_list(lua_State *L, int count, const int64_t *items);

// ---- arguments.c

// Fails at an argument after the first `most`, which would else be ignored in silence.
void refuse_surplus(lua_State *L, int most, const char *usage);
int64_t check_integer(lua_State *L, int index, const char *what);
// A table of up to MAX_RANK integers, or one bare. Returns their count.
int check_list(lua_State *L, int index, const char *what, int64_t items[MAX_RANK]);
// Fails unless the extents are those of a possible array. Returns its size.
int64_t check_extents(lua_State *L, int rank, const int64_t *shape);
// From the user's 1..rank or -rank..-1 to 0..rank-1.
int resolve_axis(lua_State *L, int64_t axis, int rank);
DType check_dtype_name(lua_State *L, int index);
// Whether there is a table of options. `keys` lists those allowed, as in "dtype, device".
bool check_options(lua_State *L, int index, const char *keys);
// A number or boolean that the dtype can hold; a float dtype rounds it.
Scalar check_scalar(lua_State *L, int index, DType dtype);
void push_scalar(lua_State *L, DType dtype, Scalar value);
// As it is in memory.
typedef struct Element {
  char bytes[2 * sizeof(Scalar)];
} Element;
// Whether it is a complex number of the host's: see lua/gpu/operations/complex.lua.
bool is_complex_number(lua_State *L, int index);
// Like the two above, for complex dtypes too.
Element check_element(lua_State *L, int index, DType dtype);
void push_element_at(lua_State *L, DType dtype, const char *bytes);

// ---- userdata.c

// A userdata of `bytes` that starts with the address `tag`, else NULL. Faster than comparing metatables.
void *to_tagged(lua_State *L, int index, size_t bytes, const void *tag);
// Makes a metatable, and keeps it in the registry under the address of `name`.
void define_type(lua_State *L, const char *name, const luaL_Reg *methods, const luaL_Reg *events);
// A shallow copy of the table at an absolute index.
void push_copy(lua_State *L, int table);
// Pushes a userdata of zeros, with that function as its __gc.
void *push_finalized(lua_State *L, size_t bytes, lua_CFunction finalize);
// Pushes a userdata that frees the arena when it is collected.
Arena *push_arena(lua_State *L);

// ---- backends.c

// Ends with NULL.
extern const BackendOps *const backends[];

// ---- bundles.c

extern const luaL_Reg bundle_functions[], bundle_core_functions[];

// ---- devices.c

Device *current_device(lua_State *L);
Device *host_device(lua_State *L);
// An id, or a table from gpu.devices().
Device *check_device(lua_State *L, int index);
// For messages.
static inline const char *device_in_words(const Device *device) { return device->is_host ? "the CPU" : device->id; }
void wait_for_all(lua_State *L);
extern const luaL_Reg device_functions[];

// ---- graphs.c, streams.c, cuda.c. Each of these defines a type, and adds its maker to the table on top of the stack.

void graph_open(lua_State *L);
void streams_open(lua_State *L);
void cuda_open(lua_State *L);
// `what` is such as "wait".
void refuse_in_capture(lua_State *L, const Runtime *runtime, const char *what);
// Inside a capture. The graph keeps the value alive.
void keep_in_capture(lua_State *L, int index);
// core.capturing(): the notes of the graph being captured, or nil.
int core_capturing(lua_State *L);
// core.uncaptured(f, ...): the result of f, whose work runs at once even inside a capture.
int core_uncaptured(lua_State *L);
// core.compiled_together(f, ...): the results of f, whose work is held back as by a capture, then compiled on several
// threads, and then queued. If f raises or a kernel does not compile, the work before that is still queued.
int core_compiled_together(lua_State *L);

// ---- distributed.c

// Adds its functions to the table on top of the stack.
void distributed_open(lua_State *L);

// ---- measure.c

// The median seconds of the function at index 1. Before each run a journal is undone, and the function at index 2
// called.
int push_time(lua_State *L, Device *device, const struct Journal *journal, double seconds_to_spend);
extern const luaL_Reg measure_functions[], measure_core_functions[];

// ---- trials.c, snapshot.c, distance.c: what tuning stands on.

// Has `empty`, of the table on top of the stack, give zeros to a run that is to be compared.
void trials_open(lua_State *L);
// Whether work that will be undone is under way, and began after this serial was taken.
bool outlives_rehearsal(lua_State *L, uint64_t serial);
// Defines the type, and adds its maker to the table on top of the stack.
void snapshot_open(lua_State *L);
extern const luaL_Reg trial_functions[], distance_functions[];

// ---- library.c: the Lua that is compiled in.

// Makes its modules known to `require`.
void library_open(lua_State *L);
// Pushes a module, as `require` would.
void library_require(lua_State *L, const char *name);
// Calls that field of a module, or the module itself if `field` is NULL, with the arguments on top of the stack.
// Its operations run at once, even inside a fused function.
void library_call(lua_State *L, const char *module, const char *field, int arguments, int results);
// Likewise, but they are recorded as the script's own are.
void library_call_recorded(lua_State *L, const char *module, const char *field, int arguments, int results);
// Pushes a function that does the one or the other, and loads the module when it is first called.
void library_push(lua_State *L, const char *module, const char *field, bool recorded);

// ---- kernel.c

void kernel_open(lua_State *L);
// core.ask(kernel, ...) evaluates the kernel and runs nothing. It gives the string that the kernel's function returns,
// the count of arrays that it takes or captures, and whether it writes to any.
int kernel_ask(lua_State *L);
extern const luaL_Reg kernel_functions[];
