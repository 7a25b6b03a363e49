// A module is a header and a list of instructions, in sections whose order is fixed. The first word of an instruction
// holds its length and its operation.
#include "vulkan/spirv.h"

#include <stdint.h>

enum { HEADER_WORDS = 5, NO_CONTRACTION = 42, COOPERATIVE_MATRICES = 6022 };
enum {
  EXTENDED = 12,
  EXECUTION_MODE = 16,
  CAPABILITY = 17,
  TYPE_FLOAT = 22,
  DECORATE = 71,
  SIGNED_TO_FLOAT = 111,
  UNSIGNED_TO_FLOAT = 112,
  FLOAT_ADD = 129,
  FLOAT_SUBTRACT = 131,
  FLOAT_MULTIPLY = 133,
  FLOAT_DIVIDE = 136,
  VECTOR_TIMES_SCALAR = 142,
  EXTENDED_FMA = 50,
};

typedef struct FloatMode {
  uint32_t capability, mode;
} FloatMode;
// The one that keeps subnormals is last.
static const FloatMode MODES[] = {{4466, 4461}, {4467, 4462}, {4464, 4459}};

typedef struct Module {
  const uint32_t *first, *end;
  Text out;
  int mode_count;
} Module;

#define EACH_INSTRUCTION(at, m) for (const uint32_t *at = (m)->first; at < (m)->end; at += *at >> 16)
static uint32_t operation(const uint32_t *instruction) { return *instruction & 0xffff; }

static void add(Module *m, uint32_t op, const uint32_t *operands, uint32_t count) {
  uint32_t head = (count + 1) << 16 | op;
  text_add_bytes(&m->out, (const char *)&head, sizeof head);
  text_add_bytes(&m->out, (const char *)operands, count * sizeof *operands);
}

static void add_capabilities(Module *m) {
  for (int i = 0; i < m->mode_count; i++) add(m, CAPABILITY, &MODES[i].capability, 1);
}

// For each of IEEE's floats that the module has. The type of any other has a further word.
static void add_modes(Module *m, uint32_t entry) {
  EACH_INSTRUCTION(at, m)
  for (int i = 0; i < m->mode_count && operation(at) == TYPE_FLOAT && *at >> 16 == 3; i++)
    add(m, EXECUTION_MODE, (uint32_t[]){entry, MODES[i].mode, at[2]}, 3);
}

static void add_decorations(Module *m) {
  EACH_INSTRUCTION(at, m) {
    uint32_t op = operation(at);
    if (op == FLOAT_ADD || op == FLOAT_SUBTRACT || op == FLOAT_MULTIPLY || op == FLOAT_DIVIDE ||
        op == VECTOR_TIMES_SCALAR || op == SIGNED_TO_FLOAT || op == UNSIGNED_TO_FLOAT ||
        (op == EXTENDED && at[4] == EXTENDED_FMA))
      add(m, DECORATE, (uint32_t[]){at[2], NO_CONTRACTION}, 2);
  }
}

// Each addition goes before the first instruction of its kind. A compute shader has all three kinds.
Text spirv_with_strict_floats(Arena *arena, const char *module, size_t bytes, bool subnormals) {
  const uint32_t *words = (const uint32_t *)module;
  Module m = {words + HEADER_WORDS, words + bytes / sizeof *words, {.arena = arena}, COUNT_OF(MODES) - !subnormals};
  text_add_bytes(&m.out, module, HEADER_WORDS * sizeof *words);
  add_capabilities(&m);
  bool has_modes = false, has_decorations = false;
  EACH_INSTRUCTION(at, &m) {
    if (operation(at) == EXECUTION_MODE && !has_modes) add_modes(&m, at[1]), has_modes = true;
    if (operation(at) == DECORATE && !has_decorations) add_decorations(&m), has_decorations = true;
    add(&m, operation(at), at + 1, (*at >> 16) - 1);
  }
  return m.out;
}

bool spirv_has_matrices(const char *module) {
  for (const uint32_t *at = (const uint32_t *)module + HEADER_WORDS; operation(at) == CAPABILITY; at += 2)
    if (at[1] == COOPERATIVE_MATRICES) return true;
  return false;
}
