// What GLSL cannot say about floats is added to its SPIR-V.
#pragma once

#include "base/text.h"

// Inside arena_run. Left alone, a driver may reorder float arithmetic, round it either way, and assume that there is
// no NaN, infinity or -0. This forbids all that, and with `subnormals` has those kept too.
Text spirv_with_strict_floats(Arena *arena, const char *module, size_t bytes, bool subnormals);
// Whether it uses cooperative matrices.
bool spirv_has_matrices(const char *module);
