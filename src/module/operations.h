// The rows of lua/gpu/operations/table.lua, as far as opening the module needs them. list_operations.lua writes them
// out at build time, so that `require "gpu"` parses no Lua.
#pragma once

#include <stdbool.h>

// A method is a function of `gpu` too.
typedef enum OperationKind { OPERATION_FUNCTION, OPERATION_METHOD, OPERATION_OPERATOR } OperationKind;

typedef struct Operation {
  const char *name;
  OperationKind kind;
  bool in_kernels;
  bool is_recorded;      // inside a fused function
  bool is_composed;      // it is not, but the operations that it calls are
  bool takes_any_number; // with floats, no number's value changes its result's dtype or how it is fused
  bool has_parts;        // a list that is too long for one call of the record is recorded as several
} Operation;

// In order of name. Ends with one whose name is NULL.
extern const Operation public_operations[];
