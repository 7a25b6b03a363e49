// What an intrinsic, an operation written in C, sees of the evaluator.
//
// Evaluation repeats, and visits branches that a block may never take, so an intrinsic keeps no state and does nothing
// but build IR. It may leave at any point, by ir_fail(call->b, ...) or by a demand, so it owns only arena memory.
//
// Lua in the module "gpu.tile" reaches every operation through `local op = require "gpu.intrinsics"`: op.NAME is the
// intrinsic NAME, hidden or not, or else that field of "gpu.tile". It also has the hidden intrinsics
//     op.fail(format, ...)   a compile-time error at the user's line; each %s shows a value as value_text does
//     op.kind(x)             "view"; "tile", of any rank; "number", for a Lua number; or else type(x)
// and op.check_tile, op.check_axis and op.check_options, which tile_math.c describes.
// Whatever that module captures is taken never to change.
#pragma once

#include "ir/build.h"

typedef struct Eval Eval;
typedef struct Table Table; // the kernel's own, or the host's
typedef struct Function Function;

typedef struct String {
  const char *bytes; // followed by a zero byte; gone after the compile
  size_t length;
  uint64_t hash;
} String;

typedef enum ValueKind {
  VALUE_NIL,
  VALUE_NODE, // a number, boolean or tile, known or not. Lua's numbers are weak, and its booleans are bool scalars.
  VALUE_VIEW, // an array: .node is a VIEW
  VALUE_STRING,
  VALUE_TABLE,
  VALUE_FUNCTION,
  VALUE_OPAQUE, // the host's userdata or coroutine
  VALUE_TEXT,   // a string with run-time numbers in it, good for messages
  // No intrinsic is given these.
  VALUE_OPTIONAL, // a number or table on some paths and nil or false on others
  VALUE_POISON,   // what paths that disagree leave behind; an error once it is used
  VALUE_CELL,     // a register whose variable a closure has captured
  VALUE_ABSENT,   // a slot of an object that this path never made
} ValueKind;

typedef struct Value {
  ValueKind kind;
  int argument; // for a nil that the launch gave or left out, its position from 1; else 0
  union {
    Node *node;
    const String *string;
    Table *table;
    Function *function;
    struct Host *opaque;
    const struct Values *parts; // of a text: strings and nodes
    const struct Poison *poison;
    struct {
      int cell;
      bool or_false;
    };
  };
} Value;

typedef struct Values {
  Value *items;
  int count;
} Values;

#define NIL ((Value){.kind = VALUE_NIL})
#define NO_VALUES ((Values){0})
static inline Value node_value(Node *node) {
  return (Value){.kind = node->op == OP_VIEW ? VALUE_VIEW : VALUE_NODE, .node = node};
}
static inline Value table_value(Table *table) { return (Value){.kind = VALUE_TABLE, .table = table}; }
static inline Value value_at(Values values, int index) { return index < values.count ? values.items[index] : NIL; }
Value string_value(Eval *e, const char *text);
// `count` nils, to fill in.
Values new_values(Eval *e, int count);
Values one_value(Eval *e, Value value);
// For messages: `nil`, `3`, `"wrap"`, `{128, 64}`, `a number`, `an f32 tile {128, 64}`, `an f32 array of rank 2`.
const char *value_text(Eval *e, Value value);

// ---- Intrinsics

typedef struct Call {
  Eval *e;
  Builder *b; // where nodes go, and the line that errors name
  const char *name;
  int data;         // from the Intrinsic
  Values arguments; // for a method, the object is the first
} Call;

typedef struct Intrinsic {
  const char *name;
  Values (*run)(const Call *call);
  int data;    // lets one function serve several names
  bool hidden; // no method has this name
} Intrinsic;

// The tile and memory intrinsics define these four. `object` is a node or a view.
const Intrinsic *tile_intrinsic(const char *name); // NULL if there is none
// object[key]. For a string that names no field, nil: the evaluator then looks for a method.
Value tile_index(Eval *e, Value object, Value key);
void tile_newindex(Eval *e, Value object, Value key, Value value);
Value tile_length(Eval *e, Value object);

// The same as Call.b.
Builder *eval_builder(Eval *e);
// Freed after the compile, unlike the kernel's arena.
Arena *eval_scratch(Eval *e);

// The bool tile, of rank 1 or more, of the elements that per-element branches and loops have let come here; NULL
// outside them. A store or an atomic must obey it, and a reduction must refuse it.
Node *eval_mask(Eval *e);

// Inlines a call.
Values eval_call(Eval *e, Value function, Values arguments);
// Likewise into `region`, with no mask, every branch turned into selects and every loop unrolled. The caller checks
// that the nodes which end up there are of kinds it can take.
Values eval_call_straight(Eval *e, Region *region, Value function, Values arguments);

// ---- Demands. If the value is not known yet, these mark the arguments, extents and loops that it depends on, and
// start the compile again. Where that cannot help, or the type is wrong, they fail; `what` is like "a tile's side".

// The CONSTANT that a scalar equals.
const Node *demand_constant(Eval *e, Node *node, const char *what);
// Takes a float with an integer's value too.
int64_t demand_integer(Eval *e, Value value, const char *what);
// Lua's truth: false for nil and false alone.
bool demand_truth(Eval *e, Value value, const char *what);
const char *demand_string(Eval *e, Value value, const char *what);

// ---- Tables, without their metamethods. Positions count from 1.

Table *table_new(Eval *e);
Table *table_of(Eval *e, Values items);
Value table_get(Eval *e, Table *table, Value key);
Value table_item(Eval *e, Table *table, int64_t position);
Value table_field(Eval *e, Table *table, const char *name);
void table_set(Eval *e, Table *table, Value key, Value value);
int table_length(Eval *e, Table *table);
// Those whose values are not nil: numbers in order, then strings in order, then the rest.
Values table_keys(Eval *e, Table *table);
