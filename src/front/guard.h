// When a variant can be used again.
//
// Evaluation sees the host only through reads that start at the kernel's function or an argument. Each read leaves a
// guard, which repeats it at a launch and checks that the result is of the same sort, or collects it as a run-time
// argument. Guards hold no Lua value, so they keep nothing alive, and an equal table or closure passes as well as the
// first. For `function(x) ... cfg.scale ... end` they are
//     1: upvalue 1 of slot 0 is a table;  2: field "scale" of slot 1 is the float 0.5
// where slot 0 is the kernel's function, slot n is what guard n read, and slot ~n is argument n.
#pragma once

#include "front/front.h"

// The stack of Front.values. A thread's stack is the quickest place from which C can fetch a Lua value.
enum {
  FRONT_FUNCTION = 1,
  FRONT_CODES, // weak, and shared by the state: from a function to its outline
  FRONT_SELF,  // the Front's userdata
};

typedef enum Read {
  READ_SLOT,
  READ_UPVALUE, // number .key
  READ_AT_STRING,
  READ_AT_INTEGER,
  READ_AT_FLOAT,
  READ_AT_BOOLEAN,
  READ_AT_SLOT,
  READ_METATABLE,
  READ_LENGTH,
  READ_KEY_COUNT,
  READ_EQUALITY, // with slot .key
  READ_PIN, // no slot, but a run-time value that is fixed: the launch's number .from, or extent .key >= 0 of that array
} Read;

typedef enum Check {
  CHECK_OUTLINE,
  CHECK_NUMBER, // the outline, and the bits .expected
  TAKE_NUMBER,  // the outline; it is the kernel's number .expected
  TAKE_ARRAY,   // likewise
  CHECK_MODULE, // it is the table at address .expected, which is never collected
  CHECK_SAME,   // as slot .expected
} Check;

typedef struct Guard {
  Read read;
  Check check;
  int from; // a slot
  Scalar key;
  const char *key_bytes; // .key is their count
  uint64_t outline;
  int64_t expected;
} Guard;

typedef struct Guards {
  VECTOR(Guard) reads, pins;
} Guards;

// What a launch learns of a value at a glance.
typedef struct Sight {
  // Tells apart types, integers from floats, booleans, strings, the dtypes and ranks of arrays, and functions' code.
  uint64_t outline;
  Scalar number;
  const Strided *array;
  bool is_complex; // a number: see complex.h
} Sight;

Sight guard_look(lua_State *L, const Front *front, int index);
// Pushes what the guard reads. `from`, and `other` for a .key that is a slot, are absolute stack indices.
void guard_read(lua_State *L, const Guard *guard, int from, int other);
// Puts the arrays and numbers among the arguments themselves in `arguments`, and returns a hash of all the outlines.
uint64_t guard_arguments(lua_State *L, const Front *front, int first, int count, Arguments *arguments);
// Repeats the read, which lands at stack index `index` unless it is a pin, and puts what it takes in `taken`. The
// arguments start at index `first`, and slot 0 is at `base`. The guard holds if this returns its expectation.
uint64_t guard_ask(lua_State *L, const Front *front, const Guard *guard, int first, int base, int index,
                   Arguments *taken);
uint64_t guard_expectation(const Guard *guard);
// A hash of the read alone, and one that is equal for guards which differ only in their expectation.
uint64_t guard_step(const Guard *guard);
uint64_t guard_question(const Guard *guard);

// Raises a Lua error at the innermost line on the stack that the user wrote.
_Noreturn void front_raise(lua_State *L, const char *format, ...);
// Pushes the name that front_bind gave the value, true for a module, or else nil. Returns the type of that.
int front_push_binding(lua_State *L, int index);
