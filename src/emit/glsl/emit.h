// Prints lowered IR as a compute shader for Vulkan.
#pragma once

#include "lower/lower.h"

// The bits of a target's `dialect`.
typedef enum GlslDialect {
  GLSL_FLOAT_ATOMICS = 1 << 0,  // the device adds f32 atomically
  GLSL_WIDE_CONSTANTS = 1 << 1, // it has 256 bytes of push constants, and not only 128
  GLSL_SOFTWARE = 1 << 2,       // it is a CPU, whose division and square root are exact
} GlslDialect;

// A launch with more blocks than a device allows along one axis is dispatched in rows of this many.
enum { GLSL_ROW_OF_BLOCKS = 65535 };

// Each parameter is a word of 8 bytes among the push constants. If there are too many, the last word is the address of
// those that are left.
static inline int glsl_constant_words(const Target *target) { return target->dialect & GLSL_WIDE_CONSTANTS ? 32 : 16; }
static inline int glsl_pushed_parameters(const Target *target, int count) {
  return count <= glsl_constant_words(target) ? count : glsl_constant_words(target) - 1;
}

// A shader with cooperative matrices counts on which lane holds which element, and Vulkan does not say. So it has these
// specialisation constants, in this order.
typedef struct GlslConstants {
  uint64_t probe;  // unless it is 0, the shader only tries a product, and sets the u32 there to 1 if that is wrong
  uint32_t layout; // which of those that it knows
} GlslConstants;
enum { GLSL_MATRIX_LAYOUTS = 8, GLSL_LIKELIEST_LAYOUT = 5 }; // that of NVIDIA's driver 580

// Inside arena_run, on the lowering's arena. The source counts on each float operation being done as it is written,
// which GLSL does not promise: whoever compiles it must mark them all as NoContraction.
void emit_glsl(Text *source, const Lowering *lowering);
