// The evaluator's state, and what all of its files use. It runs a function's instructions on values that are either
// known or IR nodes.
//     proto.h     the instructions, decoded from Lua's     execute.c   running them
//     call.c      inlining calls                           frame.c     lines, and the names of variables
//     flow.h      branches, and joining paths              loop.h      rolled and unrolled loops
//     value.c     strings, and describing values           table.h     tables and the heap
//     operate.c   operators, indexing and metamethods      optional.c  numbers and tables that may be nil
//     host.h      reading the host, by guards              demand.c    making a value known by starting again
//     builtin.h   Lua's own library                        mistakes.h  explaining errors
//     lookup.h    indexing by run-time keys
#pragma once

#include "front/proto.h"
#include "front/variants.h"

// docs/limits.md states these.
enum {
  MAX_UNROLLED_TRIPS = 4096,
  MAX_CALL_DEPTH = 100,
  MAX_NESTING = 500, // of calls, branches and loops together: this bounds the C stack
  MAX_STEPS = 1 << 22,
  MAX_NODES = 1 << 18,
  MAX_COMPILE_BYTES = 128 << 20,
  MAX_STRING_BYTES = 1 << 20,
  MAX_HOST_READS = 1 << 14,
  MAX_VARIANTS = 2048,        // with the same functions
  MAX_MERGED_DEPTH = 6,       // of tables within tables that differ between paths
  MAX_LOOKUP_ITEMS = 1024,    // among which a run-time key chooses
  VALUES_BEFORE_RUN_TIME = 2, // that a captured number may have had
  VALUES_FOR_WARNING = 16,
};

typedef struct Heap Heap;
typedef struct Host Host;

// ---- Functions and their calls

// One call of a Lua function.
typedef struct Frame {
  Proto *proto;
  const Function *function;
  Values varargs;
  uint64_t site; // the calls that lead here
  const Where *caller;
  int depth;
  // Of the edge being executed.
  int pc;
  Value *registers;
  int *writers; // for each register, the instruction that last set it, which names it in errors
  Values open;  // from a call or `...` whose results all go to the next instruction that takes a list
  // The innermost loop.
  const Loop *loop;
  bool counted; // its trips are counted outside the registers
} Frame;

typedef struct Upvalue {
  const Function *owner; // the host's function that has it as upvalue .index; if NULL, .index is a heap slot
  int index;
} Upvalue;

struct Function {
  Proto *proto;
  Upvalue *upvalues;          // of a closure that the kernel made
  Host *host;                 // of any other, but for methods and iterators
  const char *operation;      // the name that it was bound to
  const Intrinsic *intrinsic; // what that name or .native means, once it is known
  lua_CFunction native;
};

// ---- One compile

// Why a value cannot be used: the two that met, and where.
typedef struct Poison {
  const Where *where;
  Value sides[2];
  Node *condition; // of the branch; NULL for a loop
  uint64_t loop;   // its site
  bool by_key;     // the condition is a table's key, and the two are items
} Poison;

// The run-time conditions that lead to the current instruction, innermost first.
typedef struct Condition {
  Node *node;
  bool holds;
  const struct Condition *outer;
} Condition;

// An argument or captured value that became a parameter of the kernel.
typedef struct Source {
  uint64_t path;
  const char *name;
  bool quiet;
} Source;

// What outlasts an attempt.
typedef struct Compile {
  lua_State *L;
  Front *front;
  int argument_count;
  Arena arena;
  Map marks;  // from the path of a number or extent to fix, or the site of a loop to unroll, to the reason
  Map protos; // by outline
  int steps;
  bool restart;
  bool in_f64;       // see Kernel
  char culprit[128]; // the compile-time value that has changed most often
  int culprit_values;
  char unfilled[80]; // the first parameter past the launch's arguments, or ""
} Compile;

// The stack of Compile.L.
enum { ANCHORS = 1, FIRST_ARGUMENT };

// One attempt.
struct Eval {
  Compile *compile;
  Arena *scratch;
  Builder b;
  Guards *guards;
  Compiled *compiled;

  Frame *frame;
  Heap *heap;
  Node *mask;
  const Condition *conditions;
  bool straight; // see eval_call_straight
  bool ended;    // the current path has met an `error`
  int nesting;
  int rolled_depth;
  const Error *deferred;  // from an arm of a branch in a rolled loop: see walk_arm
  const Function *callee; // of the intrinsic that is running

  const char **parameters;  // the names of the kernel's
  bool reports;             // the user's print, assert or error can act
  bool may_be_switched_off; // something known at compile time has chosen what the user's code does

  VECTOR(int) owners; // for each heap slot, the one that tells whether it exists
  int heap_count;
  VECTOR(Source) arrays, numbers;
  VECTOR(Host *) compared;
  int anchor_count;
  Map fields;     // by table and key
  Map hosts;      // Values, by address
  Map host_reads; // Values, by host and read
  Map operations; // Values, by name
  Map places;     // Wheres, by caller, chunk and line
  Map names;      // copies in the kernel's arena, by address
  Map loops;      // the sites of rolled loops, by the ids of their parameters and results
};

#define ABSENT ((Value){.kind = VALUE_ABSENT})
#define COPY(e, type, ...) ((type *)arena_copy((e)->scratch, (type[]){__VA_ARGS__}, sizeof(type)))
#define VALUES(...) ((Values){(Value[]){__VA_ARGS__}, sizeof((Value[]){__VA_ARGS__}) / sizeof(Value)})
#define FAIL(e, ...) ir_fail(&(e)->b, __VA_ARGS__)

static inline Value integer_value(Eval *e, int64_t value) { return node_value(ir_integer(&e->b, value)); }
static inline Value boolean_value(Eval *e, bool value) { return node_value(ir_bool(&e->b, value)); }
static inline Value function_value(Function *function) { return (Value){.kind = VALUE_FUNCTION, .function = function}; }
static inline bool is_scalar(const Node *node) { return node->type.shape.rank == 0; }
static inline bool is_boolean(Value value) { return value.kind == VALUE_NODE && value.node->type.dtype == DTYPE_BOOL; }
static inline bool is_numeric(Value value) { return value.kind == VALUE_NODE && !is_boolean(value); }
// The CONSTANT that a known number or boolean is, or NULL.
static inline const Node *known_scalar(Value value) {
  return value.kind == VALUE_NODE && is_scalar(value.node) ? ir_as_constant(value.node) : NULL;
}

static inline bool is_false(Value value) {
  return is_boolean(value) && is_scalar(value.node) && ir_is_integer(value.node, false);
}

// Something known at compile time has chosen what the current function does.
static inline void note_known_choice(Eval *e) { e->may_be_switched_off |= !e->frame->proto->source.library; }

// ---- frame.c

// Makes it the line of new nodes and of errors.
void move_to(Eval *e, int pc);
// The value of a register of the edge being executed, seen through its cell if it has one. Poison passes.
Value frame_peek(const Eval *e, const Frame *frame, int reg);
// Such as " (local 'x')", if the current instruction uses that value; else "".
const char *variable_text(Eval *e, Value value);
// Such as " (upvalue 'x')", or "" in a stripped chunk.
const char *upvalue_text(Eval *e, int index);
// The GET_METHOD that gave the current instruction its callee, or NULL.
const Instruction *method_lookup(const Eval *e);

// ---- value.c

Values copy_values(Eval *e, Values values);
Value bytes_value(Eval *e, const char *bytes, size_t length);
// Joins strings, texts and nodes: a string if all are known, else a text.
Value text_join(Eval *e, Values parts);
// A node or a text under a conversion such as "%5s", which format_is_conversion has passed.
Value text_converted(Eval *e, const char *conversion, Value value);
// Refuses poison and optionals.
Value usable(Eval *e, Value value);
// Likewise, and makes a text a string.
Value definite(Eval *e, Value value);
// A bool node: whether Lua takes the value as true.
Node *truth_of(Eval *e, Value value);
// The same number as one of Lua's own: a weak i64 or f64.
Node *as_lua_number(Eval *e, Node *node);
// Whether they are one and the same at compile time.
bool same_value(Value a, Value b);
const char *type_name(Value value);
// A copy in the kernel's arena of text that lasts for the attempt.
const char *kept_name(Eval *e, const char *name);

// ---- optional.c

typedef enum OptionalPart { IS_THERE, CONTENT } OptionalPart; // heap slots, counted from Value.cell

// Whether an optional can stand for both, and whether it would be false, not nil, where it is missing.
bool optional_unites(Value a, Value b, bool *or_false);
// Whether one is a table, and the other certainly is not.
bool optional_is_table_or_none(Value a, Value b);
// `content` where `there` holds, and elsewhere nil.
Value optional_of(Eval *e, Node *there, Value content);
// Whether it is certainly nil or false.
bool optional_is_missing(Eval *e, const Heap *heap, Value value);
// Its two slots are still to be set.
Value optional_new(Eval *e, bool or_false);
// Of an optional, or of any value that one can stand for.
Value optional_part(Eval *e, const Heap *heap, Value value, OptionalPart part);
// These three pass other values through. The first gives what an optional is where a test of it has given `truth`.
Value optional_given(Eval *e, Value value, bool truth);
// The same if the branches that lead here have tested it.
Value optional_settle(Eval *e, Value value);
// The content. Where there is none, the block ends with an error.
Value optional_require(Eval *e, Value value);
// Likewise for the items of a list, where data decides whether they are there.
Value optional_require_items(Eval *e, Value list);
_Noreturn void optional_refuse(Eval *e, Value value);

// ---- demand.c

// Whether the number or extent at a path is to be fixed, or the loop at a site unrolled.
bool marked(const Eval *e, uint64_t key);
// Whether `node` is a tile, or depends on a block id or an array's contents: so that no mark is likely to make it
// known.
bool depends_on_data(Eval *e, Node *node);
// Marks what `node` depends on and starts again, unless nothing new would be marked. If `modest`, it also returns when
// fixing numbers and extents alone would not make the node known.
void blame(Eval *e, Node *node, const char *reason, bool modest);
// Likewise, for what stops a loop from being unrolled, and for the same reason as that.
void blame_for_loop(Eval *e, uint64_t site, Node *node, bool modest);
// `problem` says what cannot be done, if starting again does not help.
_Noreturn void blame_poison(Eval *e, const Poison *poison, const char *problem);
// Tells `blame` that a parameter or result belongs to a rolled loop.
void note_loop_value(Eval *e, const Node *value, uint64_t site);
// Fails for a loop that was to be unrolled and cannot be, naming the demand that wanted it.
_Noreturn void fail_to_unroll(Eval *e, uint64_t site, const char *obstacle);
// Counts work against the limits.
void spend(Eval *e, int steps);

// ---- operate.c

// A unary operator takes its operand twice.
Value operate(Eval *e, Event event, Value x, Value y);
Node *operate_raw_equal(Eval *e, Value x, Value y);
Node *operate_equal(Eval *e, Value x, Value y);
// `op` is LT or LE.
Node *operate_order(Eval *e, Op op, Value x, Value y);
Value operate_length(Eval *e, Value x);
Value operate_concat(Eval *e, Value x, Value y);
Value operate_index(Eval *e, Value object, Value key);
void operate_newindex(Eval *e, Value object, Value key, Value value);
