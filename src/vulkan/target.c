#include "vulkan/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emit/glsl/emit.h"

bool vulkan_parse_target(const char *arch, Target *target) {
  if (strncmp(arch, "vk", 2) != 0 || strlen(arch) >= sizeof target->name) return false;
  char *rest;
  long lanes = strtol(arch + 2, &rest, 10), kilobytes = *rest == '_' ? strtol(rest + 1, &rest, 10) : 0;
  if (lanes < 8 || lanes > 64 || !is_power_of_two(lanes) || kilobytes < 16 || kilobytes > VULKAN_MOST_KILOBYTES)
    return false;
  if (*rest && (*rest != '_' || rest[1 + strspn(rest + 1, "dsawcmb")])) return false;
  if (strpbrk(rest, "mb") && (lanes != 32 || !strchr(rest, 'm'))) return false;
  *target = (Target){
      .lane_bits = __builtin_ctzl((unsigned long)lanes),
      .shared_bytes = (int)kilobytes << 10,
      .dialect = (strchr(rest, 'a') ? GLSL_FLOAT_ATOMICS : 0) | (strchr(rest, 'w') ? GLSL_WIDE_CONSTANTS : 0) |
                 (strchr(rest, 'c') ? GLSL_SOFTWARE : 0),
      .async_copy = true,
      .relayed_copies = true,
      .mma_sync = strchr(rest, 'm'),
      .bf16_mma = strchr(rest, 'b'),
      .subnormals = strchr(rest, 's'),
      .f64 = strchr(rest, 'd'),
  };
  snprintf(target->name, sizeof target->name, "%s", arch);
  return true;
}

int vulkan_kinship(const char *own, const char *other, bool *portable) {
  Target mine, theirs;
  *portable = false;
  if (!vulkan_parse_target(own, &mine) || !vulkan_parse_target(other, &theirs)) return 0;
  const char *letters = other + strspn(other, "vk0123456789_");
  if (mine.lane_bits != theirs.lane_bits || mine.shared_bytes < theirs.shared_bytes || letters[strspn(letters, own)])
    return 0;
  if (mine.dialect & ~theirs.dialect & GLSL_SOFTWARE) return 0; // a CPU needs the guards that this adds
  return (int)strlen(letters) * VULKAN_MOST_KILOBYTES + (theirs.shared_bytes >> 10);
}
