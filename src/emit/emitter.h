// Inside the emitter. A thread's tile is a C array, and an operation on it is an unrolled loop over `i`.
#pragma once

#include "lower/lowering.h"

// How a value appears in the source.
typedef struct Form {
  const char *name; // of its variable, if it has one
  int fixed_size;   // of its expression, if that is a function of `i` alone; such an expression is always written out
  int depth;        // of its expression, with what is folded into it
  bool pinned;      // it must be computed where it stands
  bool folded;      // its expression is written where it is used
} Form;

typedef struct Emitter Emitter;

// What differs between CUDA C and GLSL. They share the choice of variables, their declarations, and control flow.
typedef struct Language {
  // Element `i` of an expression node, from its operands.
  const char *(*expression)(Emitter *e, const Node *node);
  // Any node but an IF or a FOR.
  void (*statement)(Emitter *e, const Node *node);
  // What goes before a FOR that is to be unrolled so many times.
  const char *(*unrolled)(Emitter *e, const Node *loop, int times);
  const char *reserved; // no name may start so; may be NULL
} Language;

struct Emitter {
  const Lowering *l;
  Arena *arena;
  Form *forms; // by id
  Text body, parameters, wrappers;
  const char **parameter_names; // in the plan's order
  int indent, temporaries;
  const Where *where; // of the node being printed
  const char *file;   // of the last #line
  bool uses[OP_COUNT];
  const Language *language;
};

#define FORMAT(...) arena_format(e->arena, __VA_ARGS__)

// ---- emit.c

// Stands inside the kernel's function, and has chosen the forms.
Emitter new_emitter(const Lowering *l, const Language *language);
// A file of the folder `prelude`.
void add_prelude_file(Text *source, const char *name);
// The name of one of the plan's parameters.
const char *parameter(Emitter *e, ParameterKind kind, int index, int axis);
void line(Emitter *e, const char *format, ...) PRINTF_LIKE(2);

// ---- expression.c

void choose_forms(Emitter *e);
bool is_expression(const Node *node);
// Element `i` of the value: by its variable, or written out.
const char *element(Emitter *e, const Node *value);
// The same in parentheses, if an operator could split it.
const char *operand(Emitter *e, const Node *value);
// Of the node's operands.
const char *call(Emitter *e, const char *function, const Node *node);
const char *infix(Emitter *e, const char *symbol, const Node *node);
// A finite f32 or f64, with a point or an exponent and no suffix.
const char *float_digits(Emitter *e, DType dtype, double value);
const char *cuda_expression(Emitter *e, const Node *node);

// ---- statement.c

void emit_region(Emitter *e, const Region *region);
// A variable that holds the value now; one is declared if need be.
const char *variable(Emitter *e, const Node *value);
// Declares the node's variable without a value.
const char *declare(Emitter *e, const Node *node);
// Likewise, and sets each element.
void define_node(Emitter *e, const Node *node, const char *elements);
void assign(Emitter *e, const char *name, const Node *value);
// The head of a loop over `count` elements, or nothing for one.
const char *each(Emitter *e, int count);
// The operands from `first` up to `end`, with commas.
const char *list(Emitter *e, const Node *node, int first, int end);
void cuda_statement(Emitter *e, const Node *node);
static inline const char *type_name(const Node *value) { return dtype_name(value->type.dtype); }

// ---- mma.c

void emit_mma_sync(Emitter *e, const Node *node);
void emit_wgmma(Emitter *e, const Node *node);
void emit_wgmma_wait(Emitter *e, const Node *node);
void emit_take_turn(Emitter *e, const Node *node);
