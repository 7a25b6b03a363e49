// Translates the instructions of Lua 5.4 or 5.5 into those of proto.h. Lua's lopcodes.h describes them.
#include "front/bytecode.h"

// clang-format off
typedef enum Opcode {
  BC_MOVE, BC_LOADI, BC_LOADF, BC_LOADK, BC_LOADKX, BC_LOADFALSE, BC_LFALSESKIP, BC_LOADTRUE, BC_LOADNIL,
  BC_GETUPVAL, BC_SETUPVAL, BC_GETTABUP, BC_GETTABLE, BC_GETI, BC_GETFIELD,
  BC_SETTABUP, BC_SETTABLE, BC_SETI, BC_SETFIELD, BC_NEWTABLE, BC_SELF,
  BC_ADDI, BC_ADDK, BC_SUBK, BC_MULK, BC_MODK, BC_POWK, BC_DIVK, BC_IDIVK, BC_BANDK, BC_BORK, BC_BXORK,
  BC_SHRI, BC_SHLI, // 5.5 swaps these two, which add_binary does not tell apart
  BC_ADD, BC_SUB, BC_MUL, BC_MOD, BC_POW, BC_DIV, BC_IDIV, BC_BAND, BC_BOR, BC_BXOR, BC_SHL, BC_SHR,
  BC_MMBIN, BC_MMBINI, BC_MMBINK, BC_UNM, BC_BNOT, BC_NOT, BC_LEN, BC_CONCAT, BC_CLOSE, BC_TBC, BC_JMP,
  BC_EQ, BC_LT, BC_LE, BC_EQK, BC_EQI, BC_LTI, BC_LEI, BC_GTI, BC_GEI, BC_TEST, BC_TESTSET,
  BC_CALL, BC_TAILCALL, BC_RETURN, BC_RETURN0, BC_RETURN1,
  BC_FORLOOP, BC_FORPREP, BC_TFORPREP, BC_TFORCALL, BC_TFORLOOP,
  BC_SETLIST, BC_CLOSURE, BC_VARARG,
#if LUA_VERSION_NUM == 505
  BC_GETVARG, BC_ERRNNIL, BC_VARARGPREP, BC_EXTRAARG,
#else
  BC_VARARGPREP, BC_EXTRAARG, BC_GETVARG, BC_ERRNNIL, // the last two never occur
#endif
} Opcode;
// clang-format on

// By the numbers that Lua's ltm.h gives them.
static const Event binary_events[] = {[6] = EVENT_ADD, EVENT_SUB,  EVENT_MUL, EVENT_MOD,  EVENT_POW, EVENT_DIV,
                                      EVENT_IDIV,      EVENT_BAND, EVENT_BOR, EVENT_BXOR, EVENT_SHL, EVENT_SHR};

// ---- Words

// The fields of an instruction, in each of the ways that its bits can be read.
typedef struct Word {
  Opcode op;
  int a, b, c, bx, ax;
  bool k;
} Word;

// A signed field is stored plus its bias.
enum { B_BIAS = 127, BX_BIAS = 65535, JUMP_BIAS = (1 << 24) - 1 };

static Word unpack(uint32_t bits) {
  return (Word){.op = bits & 127,
                .a = (int)(bits >> 7 & 255),
                .k = bits >> 15 & 1,
                .b = (int)(bits >> 16 & 255),
                .c = (int)(bits >> 24),
                .bx = (int)(bits >> 15),
                .ax = (int)(bits >> 7)};
}

typedef struct Translator {
  Arena *arena;
  const Bytecode *bytecode;
  int parameter_count;
  int next;          // the word to take next. Lua's jumps count from here, and targets are words until all are taken.
  int open_register; // where Lua has the values of the last open list
  VECTOR(Instruction) code;
} Translator;

static Word take(Translator *t) { return unpack(t->bytecode->words[t->next++]); }

// Valid until the next one is added.
static Instruction *add(Translator *t, InstructionKind kind) {
  Instruction blank = {kind, t->bytecode->lines[t->next - 1], .first_clobbered = MAX_REGISTERS, .target = -1};
  PUSH(t->arena, t->code, blank);
  return &t->code.items[t->code.count - 1];
}

// ---- Operands

static Operand in_register(int index) { return (Operand){OPERAND_REGISTER, .index = index}; }
static Operand in_upvalue(int index) { return (Operand){OPERAND_UPVALUE, .index = index}; }
static Operand boolean(bool value) { return (Operand){OPERAND_BOOLEAN, .number.i = value}; }
static Operand integer(int value) { return (Operand){OPERAND_INTEGER, .number.i = value}; }
static Operand whole_float(int value) { return (Operand){OPERAND_FLOAT, .number.f = value}; }
static Operand constant(const Translator *t, int index) { return t->bytecode->constants[index]; }
static Operand operand_c(const Translator *t, Word w) { return w.k ? constant(t, w.c) : in_register(w.c); }

static RegisterList registers(int first, int count) { return (RegisterList){first, .count = count}; }

// In these two, a negative count stands for values up to the top of Lua's stack.
static RegisterList list_written(Translator *t, int first, int count) {
  if (count >= 0) return registers(first, count);
  t->open_register = first;
  return (RegisterList){first, .open = true};
}

static RegisterList list_read(const Translator *t, int first, int count) {
  return count >= 0 ? registers(first, count) : (RegisterList){first, t->open_register - first, .open = true};
}

// ---- Instructions that go straight on

static Instruction *add_assignment(Translator *t, InstructionKind kind, int result) {
  Instruction *i = add(t, kind);
  i->results = registers(result, 1);
  return i;
}

static void add_move(Translator *t, int result, Operand source) { add_assignment(t, DO_MOVE, result)->source = source; }

static Instruction *add_get(Translator *t, InstructionKind kind, int result, Operand object, Operand key) {
  Instruction *i = add_assignment(t, kind, result);
  i->object = object;
  i->key = key;
  return i;
}

static void add_set(Translator *t, Operand object, Operand key, Operand value) {
  Instruction *i = add(t, DO_SET_INDEX);
  i->object = object;
  i->key = key;
  i->value = value;
}

static void add_operation(Translator *t, int result, Event event, Operand left, Operand right) {
  Instruction *i = add_assignment(t, DO_OPERATE, result);
  i->event = event;
  i->left = left;
  i->right = right;
}

// Lua turns `x - 1` into an addition and `2 * x` into `x * 2`, which only numbers allow. The MMBIN that follows, for
// metamethods, has the operator and the operands as they were written.
static void add_binary(Translator *t, int result) {
  Word written = take(t);
  Operand x = in_register(written.a);
  Operand y = written.op == BC_MMBIN    ? in_register(written.b)
              : written.op == BC_MMBINK ? constant(t, written.b)
                                        : integer(written.b - B_BIAS);
  add_operation(t, result, binary_events[written.c], written.k ? y : x, written.k ? x : y);
}

static void add_set_upvalue(Translator *t, Word w) {
  Instruction *i = add(t, DO_SET_UPVALUE);
  i->upvalue = w.b;
  i->source = in_register(w.a);
}

static void add_set_list(Translator *t, Word w) {
  Instruction *i = add(t, DO_SET_LIST);
  i->object = in_register(w.a);
  int lent = IS_LUA_55 ? 2 : 0; // bits that B gives to C
  int count = w.b & 255 >> lent, before = w.c << lent | w.b >> (8 - lent);
  i->list = list_read(t, w.a + 1, count ? count : -1);
  i->items_before = before + (w.k ? take(t).ax << (8 + lent) : 0);
}

// A tail call is a plain one, since Lua follows it with a RETURN of its results.
static void add_call(Translator *t, Word w) {
  Instruction *i = add(t, DO_CALL);
  i->callee = in_register(w.a);
  i->list = list_read(t, w.a + 1, w.b - 1);
  i->results = list_written(t, w.a, w.op == BC_TAILCALL ? -1 : w.c - 1);
  i->first_clobbered = w.a;
}

static void add_vararg(Translator *t, Word w) {
  Instruction *i = add(t, DO_VARARG);
  i->results = list_written(t, w.a, w.c - 1);
  if (i->results.open) i->first_clobbered = w.a;
  if (w.k) i->source = in_register(w.b);
}

// 5.5 can name `...`, as a table in the register after the parameters. Where the function only reads its items, Lua
// leaves the table unmade and uses GETVARG; here it is made all the same.
static void add_vararg_table(Translator *t) {
  bool is_used = t->bytecode->has_vararg_table;
  for (int i = 0; i < t->bytecode->count; i++) is_used |= unpack(t->bytecode->words[i]).op == BC_GETVARG;
  if (is_used) add_assignment(t, DO_PACK_VARARG, t->parameter_count);
}

// ---- Branches

static int jump_target(const Translator *t, Word jump) { return t->next + jump.ax - JUMP_BIAS; }

// A test is followed by a JMP, which is taken if the test gives k.
static Instruction *add_branch(Translator *t, Word w, Test test) {
  Instruction *i = add(t, DO_BRANCH);
  Word jump = take(t);
  i->test = test;
  i->jump_if = w.k;
  i->target = jump_target(t, jump);
  return i;
}

static void add_comparison(Translator *t, Word w, Test test, Operand left, Operand right) {
  Instruction *i = add_branch(t, w, test);
  i->left = left;
  i->right = right;
}

static void add_truth_test(Translator *t, Word w) {
  Instruction *i = add_branch(t, w, TEST_TRUTH);
  i->source = in_register(w.op == BC_TESTSET ? w.b : w.a);
  if (w.op == BC_TESTSET) i->results = registers(w.a, 1);
}

// Of a comparison. C says that it was written as a float.
static Operand immediate(Word w) { return w.c ? whole_float(w.b - B_BIAS) : integer(w.b - B_BIAS); }

// ---- For loops

static Instruction *add_for(Translator *t, InstructionKind kind, ForRegisters layout, int target) {
  Instruction *i = add(t, kind);
  i->for_registers = arena_copy(t->arena, &layout, sizeof layout);
  i->target = target;
  return i;
}

// In 5.5 the first variable of a `for` cannot be assigned, so it serves as the index, or the control, itself.
static Instruction *add_numeric(Translator *t, InstructionKind kind, int base, int target) {
  ForRegisters layout = {base, registers(base + 3, 1), .index = base, .limit = base + 1, .step = base + 2};
  if (IS_LUA_55)
    layout = (ForRegisters){base, registers(base + 2, 1), .index = base + 2, .limit = base, .step = base + 1};
  Instruction *i = add_for(t, kind, layout, target);
  i->first_clobbered = base + 3;
  return i;
}

static void add_numeric_start(Translator *t, Word w) {
  Instruction *i = add_numeric(t, DO_NUMERIC_START, w.a, t->next + w.bx + 1);
  i->first = in_register(w.a);
  i->limit = in_register(w.a + 1);
  i->step = in_register(w.a + 2);
}

// One of the first four registers holds a value to close, which kernels ignore.
static ForRegisters generic_layout(Word call) {
  return (ForRegisters){call.a, registers(call.a + (IS_LUA_55 ? 3 : 4), call.c), .iterator = call.a,
                        .state = call.a + 1, .control = call.a + (IS_LUA_55 ? 3 : 2)};
}

static void add_generic_start(Translator *t, Word w) {
  int call = t->next + w.bx;
  if (IS_LUA_55) add_move(t, w.a + 3, in_register(w.a + 2));
  add_for(t, DO_GENERIC_START, generic_layout(unpack(t->bytecode->words[call])), call);
}

// A TFORCALL is followed by the TFORLOOP that tests its first result.
static void add_generic_next(Translator *t, Word call) {
  Word loop = take(t);
  Instruction *i = add_for(t, DO_GENERIC_NEXT, generic_layout(call), t->next - loop.bx);
  i->callee = in_register(call.a);
  i->first_clobbered = call.a + 3;
}

// ---- Functions

// Takes the words of one step.
static void translate_step(Translator *t) {
  Word w = take(t);
  Operand a = in_register(w.a), b = in_register(w.b);
  switch (w.op) {
  case BC_MOVE: add_move(t, w.a, b); break;
  case BC_LOADI: add_move(t, w.a, integer(w.bx - BX_BIAS)); break;
  case BC_LOADF: add_move(t, w.a, whole_float(w.bx - BX_BIAS)); break;
  case BC_LOADK: add_move(t, w.a, constant(t, w.bx)); break;
  case BC_LOADKX: add_move(t, w.a, constant(t, take(t).ax)); break;
  case BC_LOADFALSE: add_move(t, w.a, boolean(false)); break;
  case BC_LOADTRUE: add_move(t, w.a, boolean(true)); break;
  case BC_LFALSESKIP:
    add_move(t, w.a, boolean(false));
    add(t, DO_JUMP)->target = t->next + 1;
    break;
  case BC_LOADNIL: add(t, DO_CLEAR)->results = registers(w.a, w.b + 1); break;
  case BC_GETUPVAL: add_move(t, w.a, in_upvalue(w.b)); break;
  case BC_SETUPVAL: add_set_upvalue(t, w); break;

  case BC_GETTABUP: add_get(t, DO_GET_INDEX, w.a, in_upvalue(w.b), constant(t, w.c)); break;
  case BC_GETVARG:
  case BC_GETTABLE: add_get(t, DO_GET_INDEX, w.a, b, in_register(w.c)); break;
  case BC_GETI: add_get(t, DO_GET_INDEX, w.a, b, integer(w.c)); break;
  case BC_GETFIELD: add_get(t, DO_GET_INDEX, w.a, b, constant(t, w.c)); break;
  case BC_SELF:
    add_get(t, DO_GET_METHOD, w.a, b, IS_LUA_55 ? constant(t, w.c) : operand_c(t, w))->results.count = 2;
    break;
  case BC_SETTABUP: add_set(t, in_upvalue(w.a), constant(t, w.b), operand_c(t, w)); break;
  case BC_SETTABLE: add_set(t, a, b, operand_c(t, w)); break;
  case BC_SETI: add_set(t, a, integer(w.b), operand_c(t, w)); break;
  case BC_SETFIELD: add_set(t, a, constant(t, w.b), operand_c(t, w)); break;
  case BC_NEWTABLE: add_assignment(t, DO_NEW_TABLE, w.a); break;
  case BC_SETLIST: add_set_list(t, w); break;

  case BC_UNM: add_operation(t, w.a, EVENT_UNM, b, b); break;
  case BC_BNOT: add_operation(t, w.a, EVENT_BNOT, b, b); break;
  case BC_NOT: add_assignment(t, DO_NOT, w.a)->source = b; break;
  case BC_LEN: add_assignment(t, DO_LENGTH, w.a)->source = b; break;
  case BC_CONCAT: add_assignment(t, DO_CONCAT, w.a)->list = registers(w.a, w.b); break;

  case BC_JMP: add(t, DO_JUMP)->target = jump_target(t, w); break;
  case BC_EQ: add_comparison(t, w, TEST_EQUAL, a, b); break;
  case BC_LT: add_comparison(t, w, TEST_LESS, a, b); break;
  case BC_LE: add_comparison(t, w, TEST_LESS_EQUAL, a, b); break;
  case BC_EQK: add_comparison(t, w, TEST_EQUAL, a, constant(t, w.b)); break;
  case BC_EQI: add_comparison(t, w, TEST_EQUAL, a, immediate(w)); break;
  case BC_LTI: add_comparison(t, w, TEST_LESS, a, immediate(w)); break;
  case BC_LEI: add_comparison(t, w, TEST_LESS_EQUAL, a, immediate(w)); break;
  case BC_GTI: add_comparison(t, w, TEST_LESS, immediate(w), a); break;
  case BC_GEI: add_comparison(t, w, TEST_LESS_EQUAL, immediate(w), a); break;
  case BC_TEST:
  case BC_TESTSET: add_truth_test(t, w); break;

  case BC_FORPREP: add_numeric_start(t, w); break;
  case BC_FORLOOP: add_numeric(t, DO_NUMERIC_NEXT, w.a, t->next - w.bx); break;
  case BC_TFORPREP: add_generic_start(t, w); break;
  case BC_TFORCALL: add_generic_next(t, w); break;

  case BC_CALL:
  case BC_TAILCALL: add_call(t, w); break;
  case BC_RETURN: add(t, DO_RETURN)->list = list_read(t, w.a, w.b - 1); break;
  case BC_RETURN0: add(t, DO_RETURN); break;
  case BC_RETURN1: add(t, DO_RETURN)->list = registers(w.a, 1); break;
  case BC_VARARG: add_vararg(t, w); break;
  case BC_CLOSURE: add_assignment(t, DO_CLOSURE, w.a)->child = &t->bytecode->children[w.bx]; break;
  case BC_CLOSE: add(t, DO_CLOSE)->first_closed = w.a; break;
  case BC_TBC: add(t, DO_REFUSE)->feature = "<close> variables"; break;
  case BC_ERRNNIL: add(t, DO_REFUSE)->feature = "definitions of globals"; break;

  case BC_VARARGPREP: add_vararg_table(t); break;
  case BC_EXTRAARG: break; // the size of a new table
  default: add_binary(t, w.a);
  }
}

void bytecode_translate(Arena *arena, const Bytecode *bytecode, Proto *proto) {
  Translator t = {arena, bytecode, proto->parameter_count,
                  .code = {NEW(arena, Instruction, bytecode->count), .capacity = bytecode->count}};
  // No jump lands, and no scope starts or ends, between the words of a step.
  int *pc_of_word = NEW(arena, int, bytecode->count + 1);
  while (t.next < bytecode->count) {
    translate_step(&t);
    pc_of_word[t.next] = t.code.count;
  }
  for (Instruction *i = t.code.items; i < t.code.items + t.code.count; i++)
    if (i->target >= 0) i->target = pc_of_word[i->target];
  for (Local *local = proto->locals; local < proto->locals + proto->local_count; local++) {
    local->start = pc_of_word[local->start];
    local->end = pc_of_word[local->end];
  }
  proto->code = t.code.items;
  proto->code_count = t.code.count;
  proto->is_empty = bytecode->count == 1;
}
