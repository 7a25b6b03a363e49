// Inside the emitter of GLSL. A narrow integer is held as an int or a uint, and a narrow float as a uint of its bits.
// So no function can be overloaded on those dtypes, and its name says which is meant.
#pragma once

#include "emit/emitter.h"

// ---- expression.c

const char *glsl_expression(Emitter *e, const Node *node);
// Moving an f64 does not count, nor does converting it from or to another float.
bool computes_in_f64(const Node *node);
// Between a value and its bits, which are a u64 for a dtype of 8 bytes and else a u32 with zeros above them.
const char *to_bits(Emitter *e, DType dtype, const char *value);
const char *from_bits(Emitter *e, DType dtype, const char *bits);
// Between a float and the f32 or f64 in which it is computed.
const char *widened(Emitter *e, DType dtype, const char *value);
const char *narrowed(Emitter *e, DType dtype, const char *value);

// ---- statement.c

void glsl_statement(Emitter *e, const Node *node);
