// Reading the host's values. Each read leaves a guard, which a launch repeats.
#pragma once

#include "front/eval.h"

// A table, function or userdata of the host.
struct Host {
  const void *address;
  int anchor;    // its key in the table at stack index ANCHORS
  int slot;      // of the guards, unless it is fixed
  bool fixed;    // taken never to change, as is all that it leads to
  bool module;   // its bound functions are fixed
  bool argument; // the numbers in it are run-time
  bool quiet;    // it is gputile's own, so its changes earn the user no warning
  bool compared;
  bool is_complex; // see complex.h
  uint64_t path;   // how it was reached, which means the same in every attempt and launch
  const char *name, *type;
};

// The kernel's function, with its arguments.
Value host_begin(Eval *e, Values *arguments);
Value host_upvalue(Eval *e, const Function *function, int index);
Value host_field(Eval *e, Host *table, Value key);
// READ_METATABLE, READ_LENGTH or READ_KEY_COUNT.
Value host_property(Eval *e, Host *table, Read read);
Values host_keys(Eval *e, Host *table);
// Guards that the object stays distinct from the others whose identity has mattered.
void host_compare(Eval *e, Host *object);
// A function of one of the library's modules, or nil.
Value host_library_field(Eval *e, const char *module, const char *name);
// An intrinsic or a function of "gpu.tile", or nil.
Value host_operation(Eval *e, const char *name, bool hidden_too);
Value host_string_method(Eval *e, Value key);
// Calls a pure C function on strings, numbers, booleans and nils, demanding them.
Values host_fold(Eval *e, lua_CFunction function, const char *name, Values arguments);
// The same, but it returns the function's error, or NULL.
const char *host_try_fold(Eval *e, lua_CFunction function, const char *name, Values arguments, Values *results);
