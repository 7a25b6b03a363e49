// Vulkan has no architectures, so what a device offers is spelt out as one. "vk32_48_daw" has subgroups of 32 lanes,
// 48 KB of shared memory, and a letter for each further thing that changes the code.
#pragma once

#include "lower/target.h"

enum { VULKAN_MOST_KILOBYTES = 99 };

bool vulkan_parse_target(const char *arch, Target *target);
// For BackendOps. A device runs the code of any architecture that has its lanes, and nothing that it lacks.
int vulkan_kinship(const char *own, const char *other, bool *portable);
