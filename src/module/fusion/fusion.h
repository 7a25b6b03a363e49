// What the rest of the module needs to know of gpu.fuse.
//
// While a fused function runs, its operations are recorded, and their results are *pending*: they have a shape and a
// provisional address, but no memory. So whatever touches an array's memory must await it first.
#pragma once

#include "module/array.h"
#include "module/operations.h"

// core.call_fused(f, ...): the results of f, whose operations are recorded and then run.
int core_call_fused(lua_State *L);
int array_keep(lua_State *L);
extern const luaL_Reg replay_functions[];

// Replaces the operation's C function, on top of the stack, with one that records it inside a fused function.
void make_recordable(lua_State *L, const Operation *operation);
bool is_recording(const Module *module);
// A plan frees its own temporary arrays, so garbage is looked for only before it starts.
bool is_running_plan(const Module *module);
// Of module/interrupts.c. It must follow the run of a plan, in which an interrupt drops its hook.
void resume_interrupt(lua_State *L, const Module *module);
// Has operations run at once until the matching resume. NULL is allowed.
void record_pause(struct Record *record);
void record_resume(struct Record *record);

// Whether work could have to wait for some that is recorded, or be dropped.
bool must_await(const Module *module);
// Whether recorded work may use its memory.
bool is_in_record(lua_State *L, Module *module, const Array *array);
// Runs the recorded work that must come before these arrays are read, or written. Their addresses are then real.
void await_arrays(lua_State *L, Module *module, int count, const Array *const *arrays, const bool *written);
static inline void array_await(lua_State *L, Module *module, const Array *array, bool written) {
  if (module->record) await_arrays(L, module, 1, &array, &written);
}
// Runs all recorded work that could still matter, before something whose uses of memory are not known.
void record_settle(lua_State *L, Module *module);
// core.unrecorded(f, ...): settles, and gives the results of f, whose operations run at once.
int core_unrecorded(lua_State *L);
// Has that function, of the table on top of the stack, be called so.
void make_unrecorded(lua_State *L, const char *name);

// In a dry run an operation only checks its arguments and shapes its results. Its work is dropped.
static inline bool is_dry_run(const Module *module) { return module->dry_run; }
// Pushes a pending array that belongs to the innermost record.
Array *push_pending(lua_State *L, Module *module, Device *device, const Strided *view);
// Whether the fused call that made this owner, which has no memory, is over.
bool has_ended(const Module *module, const Array *owner);

// ---- watch.c. While gpu.grad runs a function, its watcher is offered each operation, and each use of memory that no
// operation that it has taken explains. There is then always a record.

static inline bool is_watched(const Module *module) { return module->watched && !module->dry_run; }
// Offers the C function that is running, with its arguments. Gives the count of the results that the watcher has pushed
// in its place, or -1, with the stack as it was, if it is to go on. `composed_in` names the module of an operation that
// is written in others.
int offer_call(lua_State *L, const char *name, const char *composed_in);
#define RETURN_IF_TAKEN(L, module, name, composed_in) \
  do { \
    int taken = is_watched(module) ? offer_call(L, name, composed_in) : -1; \
    if (taken >= 0) return taken; \
  } while (0)
void offer_use(lua_State *L, const Array *array, bool written);
// Adds to `gpu.core`, which is on top of the stack.
void watch_open(lua_State *L);
