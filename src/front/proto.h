// A Lua function in the evaluator's own instructions, which do not depend on the version of Lua.
//
// The decoder (dump.c and bytecode.c) alone knows Lua's opcodes, their operands, and which registers go together. Here
// one instruction is one step of the program as it was written, and every register that it touches has a name. So
//     if t[1] > 0 then t.n = t.n - 1 end
// which is seven of Lua's instructions, becomes
//     0  GET_INDEX  r1 = r0[1]
//     1  BRANCH     to 5 if (0 < r1) is false
//     2  GET_INDEX  r1 = r0["n"]
//     3  OPERATE    r1 = r1 - 1
//     4  SET_INDEX  r0["n"] = r1
#pragma once

#include "front/intrinsic.h"

enum { MAX_REGISTERS = 256 };

typedef enum OperandKind {
  OPERAND_NONE,
  OPERAND_REGISTER,
  OPERAND_UPVALUE,
  OPERAND_NIL,
  OPERAND_BOOLEAN,
  OPERAND_INTEGER,
  OPERAND_FLOAT,
  OPERAND_STRING,
} OperandKind;

typedef struct Operand {
  OperandKind kind;
  union {
    int index;     // of a register or an upvalue
    Scalar number; // or a boolean
    const String *string;
  };
} Operand;

// Registers in a row. A call or `...` can give any number of values: those are the open list, which takes no registers
// and goes to the next instruction.
typedef struct RegisterList {
  int first, count;
  bool open; // the open list follows them
} RegisterList;

// An operator, by the name of its metamethod.
typedef enum Event {
  EVENT_ADD,
  EVENT_SUB,
  EVENT_MUL,
  EVENT_MOD,
  EVENT_POW,
  EVENT_DIV,
  EVENT_IDIV,
  EVENT_BAND,
  EVENT_BOR,
  EVENT_BXOR,
  EVENT_SHL,
  EVENT_SHR,
  EVENT_UNM,
  EVENT_BNOT,
} Event;

// TEST_TRUTH is of a source, and the others compare left with right.
typedef enum Test { TEST_TRUTH, TEST_EQUAL, TEST_LESS, TEST_LESS_EQUAL } Test;

// Where a `for` keeps its state.
typedef struct ForRegisters {
  int base;               // the registers below it were there before the loop
  RegisterList variables; // those that the user named. The first may share a register with the index or the control.
  union {
    struct {
      int index, limit, step;
    };
    struct {
      int iterator, state, control;
    };
  };
} ForRegisters;

typedef enum LoopKind { LOOP_JUMPS /* while, repeat or goto */, LOOP_NUMERIC_FOR, LOOP_GENERIC_FOR } LoopKind;

// Instructions `start` to `end`. Loops nest, and are entered at their start alone. A `for` is started by the
// instruction before it, and its last instruction is its NEXT.
typedef struct Loop {
  LoopKind kind;
  int start, end;
  int depth;
  const ForRegisters *registers; // NULL for LOOP_JUMPS
  struct Loop *inner;            // the next one with the same start
} Loop;

typedef enum InstructionKind {
  DO_MOVE,        // results = source
  DO_CLEAR,       // results = nil, ...
  DO_SET_UPVALUE, // upvalue = source
  DO_GET_INDEX,   // results = object[key]
  DO_SET_INDEX,   // object[key] = value
  DO_GET_METHOD,  // results = object[key], object
  DO_NEW_TABLE,   // results = {}
  DO_SET_LIST,    // object[items_before + 1], ... = list
  DO_OPERATE,     // results = left event right. A unary operator has its operand twice.
  DO_NOT,         // results = not source
  DO_LENGTH,      // results = #source
  DO_CONCAT,      // results = list[1] .. list[2] ...
  DO_CALL,        // results = callee(list)
  DO_VARARG,      // results = ..., which are the items of the source if there is one
  DO_PACK_VARARG, // results = table.pack(...)
  DO_CLOSURE,     // results = a closure of child
  DO_CLOSE,       // the variables from first_closed up go out of scope
  DO_REFUSE,      // it needs a feature that kernels lack
  // The rest choose where to go.
  DO_JUMP,          // to target
  DO_BRANCH,        // to target if the test gives jump_if, and on that way alone, results = source
  DO_RETURN,        // list
  DO_NUMERIC_START, // for _ = first, limit, step. To target, which is past the loop, if it makes no trip.
  DO_NUMERIC_NEXT,  // steps the index, and goes back to target while that is within the limit
  DO_GENERIC_START, // has the NEXT at target make the first call
  DO_GENERIC_NEXT,  // variables = callee(state, control), and back to target unless the first is nil
} InstructionKind;

enum { MAX_OPERANDS = 3 };

// It reads its operands and its list, and writes its results. The instructions of a `for` also use its registers.
typedef struct Instruction {
  InstructionKind kind;
  int line;
  union {
    Operand operands[MAX_OPERANDS];
    Operand source;
    Operand callee;
    struct {
      Operand left, right;
    };
    struct {
      Operand object, key, value;
    };
    struct {
      Operand first, limit, step;
    };
  };
  RegisterList list, results;
  int first_clobbered; // what the registers from here up held before it is lost; MAX_REGISTERS if there are none
  int target;          // or -1
  union {
    Event event;
    int upvalue, items_before, first_closed;
    struct Proto *child;
    const char *feature; // such as "<close> variables"
    const ForRegisters *for_registers;
    struct {
      Test test;
      bool jump_if;
    };
  };
  Loop *opens;   // the outermost loop that starts here
  Loop *repeats; // the loop whose start this jumps back to
} Instruction;

typedef struct Capture {
  bool in_register; // else among the enclosing function's upvalues
  int index;
  const char *name;
} Capture;

typedef struct Local {
  const char *name; // NULL for one that Lua made for itself
  int start, end;
} Local;

typedef struct Proto {
  Where source;  // .line is where it was defined
  bool is_empty; // it has no statements and no `...`
  int parameter_count, register_count;
  int code_count, capture_count, local_count;
  Instruction *code;
  Capture *captures;
  Local *locals;
  int tangle;               // the index of an instruction that jumps into the middle of a loop, or -1
  struct RegisterSet *live; // before each instruction; made on first use
} Proto;

static inline bool chooses_where_to_go(const Instruction *i) { return i->kind >= DO_JUMP; }

// ---- dump.c

// From what lua_dump wrote. `source` names the chunk, for the function and all those inside it.
Proto *proto_read(Arena *arena, const char *dump, const Where *source);

// ---- proto.c

// Sets .opens, .repeats and .tangle from the jumps.
void proto_find_loops(Arena *arena, Proto *proto);
// The loop that the NUMERIC_START at `pc` starts.
const Loop *proto_numeric_loop(const Proto *proto, int pc);
// NULL for a temporary, and in a stripped chunk.
const char *proto_local_name(const Proto *proto, int pc, int reg);
// Whether the instruction at `pc` indexes an array with a 0 that the user wrote as such: as the key in `a[0]`, or for
// this axis of the argument after the array, as in `a:load({i, 0}, shape)`.
bool proto_has_literal_zero(const Proto *proto, int pc, int axis);

// ---- liveness.c

// Whether any path from `pc` reads what the register holds before it.
bool proto_is_live(Arena *arena, Proto *proto, int pc, int reg);
