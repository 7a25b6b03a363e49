// Complex numbers, of which the IR knows nothing. In a kernel a complex tile is a table of two real ones, and a complex
// array is a table of real views. lua/gpu/tile/complex has their metatables, and what each operation means for them.
#pragma once

#include "front/eval.h"

// The field that marks the metatable of a complex value, in a kernel or on the host. It is "tile" or "view".
#define COMPLEX_FIELD "__complex"

// That field of the value's metatable, or NULL if it is not complex. It leaves no guard.
const char *complex_kind(Eval *e, Value value);
// The function that stands in for an operation, if the arguments hold a complex value or name a complex dtype; or nil.
Value complex_operation(Eval *e, const char *name, Values arguments);
// The place that counts as the caller of an intrinsic. Complex accesses are checked as those of whoever made them are.
const Where *complex_caller(const Where *where);
