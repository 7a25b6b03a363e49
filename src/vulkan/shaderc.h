// From GLSL to SPIR-V, by the library shaderc, which is opened at run time.
#pragma once

#include <stdint.h>

#include "base/arena.h"

// X(result, name, parameters). Compilers, options and results are opaque, and its enumerations are ints.
#define SHADERC_FUNCTIONS(X) \
  X(void *, compiler_initialize, (void)) \
  X(void, compiler_release, (void *compiler)) \
  X(void *, compile_options_initialize, (void)) \
  X(void, compile_options_release, (void *options)) \
  X(void, compile_options_set_target_env, (void *options, int environment, uint32_t version)) \
  X(void, compile_options_set_target_spirv, (void *options, int version)) \
  X(void *, compile_into_spv, SHADERC_COMPILE) \
  X(void *, compile_into_spv_assembly, SHADERC_COMPILE) \
  X(int, result_get_compilation_status, (void *result)) \
  X(const char *, result_get_error_message, (void *result)) \
  X(size_t, result_get_length, (void *result)) \
  X(const char *, result_get_bytes, (void *result)) \
  X(void, result_release, (void *result))
#define SHADERC_COMPILE \
  (void *compiler, const char *source, size_t length, int stage, const char *file, const char *entry, void *options)

// Zeroed, it is not loaded.
typedef struct Shaderc {
#define X(result, name, parameters) result(*name) parameters; // NOLINT(bugprone-macro-parentheses)
  SHADERC_FUNCTIONS(X)
#undef X
  const char *path;
  uint64_t stamp; // changes with the file
  void *compiler, *options;
} Shaderc;

bool shaderc_load(Shaderc *shaderc, Error *error);
void shaderc_close(Shaderc *shaderc);
// Inside arena_run, on any thread. SPIR-V, or with `as_text` its listing, which ends in a zero byte.
char *shaderc_compile(Arena *arena, const Shaderc *shaderc, const char *source, bool as_text, size_t *bytes);
