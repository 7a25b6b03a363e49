// Turns a Lua function and the arguments of a launch into tile IR, and remembers when that IR can be used again.
// These functions raise Lua errors, at the user's line.
#pragma once

#include <lua.h>

#include "ir/launch.h"

// What the front end needs from whoever owns arrays and compiled code.
typedef struct FrontHost {
  // The array at a stack index, or NULL for any other value. Raises for one that has been freed.
  const Strided *(*to_array)(lua_State *L, int index);
  // Called once for each Variant.compiled that is not NULL, before the variant's IR is freed. Must not raise.
  void (*release)(void *compiled);
  // Pushes one of the library's Lua modules.
  void (*require)(lua_State *L, const char *name);
} FrontHost;

// A kernel function for one choice of its compile-time values, dtypes and ranks.
typedef struct Variant {
  Kernel *kernel;     // as evaluated; the host runs the passes, inside arena_run on kernel->arena
  void *compiled;     // the host's own
  const char *answer; // the string that the function returned, or NULL
} Variant;

typedef struct Front Front;

// How the names of gputile's own Lua chunks start. Errors point past them.
#define LIBRARY_CHUNK "=gputile/"
bool chunk_is_library(const char *source);
bool front_is_library(const Front *front);
// Finds the innermost call that the user wrote, from that level of the stack on, and fills in its source and its line.
bool find_user_frame(lua_State *L, int level, lua_Debug *frame);
// Pushes "file:line: " for that call, or "" if there is none.
void push_user_line(lua_State *L);

// What to write in place of an option that is not among `keys`, such as "; give the axis ...", or "".
const char *option_advice(const char *key, const char *keys);

// Once for each Lua state, before the rest. `host` must outlive the state.
void front_open(lua_State *L, const FrontHost *host);

// Pops a host function. From now on, inside a kernel, calling it means the tile operation `name`: an intrinsic, or else
// that field of the Lua module "gpu.tile". Methods of tiles and views are looked up by the same names.
void front_bind(lua_State *L, const char *name);
// Pops the `gpu` table. Its bound functions are taken not to change, so kernels keep no guards on them.
void front_bind_module(lua_State *L);

// Pushes a userdata that owns the Front of the Lua function at `function`, and its variants. `name` is copied; if it is
// NULL the kernel is named after where it was defined.
Front *front_new(lua_State *L, int function, const char *name, bool fast_math);
// Pushes that Lua function.
void front_push_function(lua_State *L, const Front *front);

// Finds or makes the variant for the `count` arguments from stack index `first`, and fills `arguments` with their
// run-time parts and the arrays and numbers that the function captures. Finding one allocates nothing. Leaves the stack
// as it was. The variant lives as long as the Front, and the functions that the kernel was given or found, are alive.
Variant *front_variant(lua_State *L, Front *front, int first, int count, Arguments *arguments);
// Pushes a value that keeps the variant for as long as it lives itself, even if those functions do not.
void front_push_hold(lua_State *L, Front *front, Variant *variant);
