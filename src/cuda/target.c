#include "cuda/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

int cuda_arch_number(const char *arch) {
  if (strncmp(arch, "sm_", 3) != 0 || arch[3] < '1' || arch[3] > '9') return 0;
  char *suffix;
  long sm = strtol(arch + 3, &suffix, 10);
  bool known_suffix = !*suffix || !strcmp(suffix, "a") || !strcmp(suffix, "f");
  return sm >= 75 && sm <= 999 && known_suffix ? (int)sm : 0;
}

bool cuda_parse_target(const char *arch, Target *target) {
  int sm = cuda_arch_number(arch);
  if (!sm) return false;
  bool hopper = !strcmp(arch, "sm_90a"), specific = strpbrk(arch, "af") != NULL;
  int kilobytes = sm == 75 ? 64 : sm == 80 || sm == 87 ? 163 : sm >= 90 && sm < 120 ? 227 : 99;
  *target = (Target){
      .lane_bits = 5,
      .shared_bytes = kilobytes << 10,
      .async_copy = sm >= 80,
      .mma_sync = sm >= 80,
      .bf16_mma = sm >= 80,
      .other_mma = sm >= 80,
      .ldmatrix = sm >= 80,
      // From sm_90 to sm_110 the instruction becomes ones on f16, and sm_120 is known to keep 25 bits.
      .short_f8_sums = sm < 90 || (sm > 110 && sm != 120),
      .f64_mma = sm == 80 || sm == 90 || sm == 100, // the others have it at the pace of their few f64 units
      .stmatrix = sm >= 90,
      .tma = sm >= 90,
      .clusters = hopper, // PTX warns that multicast may be much slower without the "a"
      .wgmma = hopper,
      .register_trading = sm >= 90 && specific,
      .early_start = sm >= 90,
      .textures = true,
      .progress = true,
      .subnormals = true,
      .f64 = true,
  };
  snprintf(target->name, sizeof target->name, "sm_%d", sm);
  return true;
}

bool cuda_has_successors(const char *arch) { return !strpbrk(arch, "af"); }

int cuda_usual_multiprocessors(const char *arch) {
  static const struct {
    int sm, count;
  } gpus[] = {{75, 40}, {80, 108}, {86, 82}, {87, 16}, {89, 128}, {90, 132}, {100, 148}, {120, 170}};
  int sm = cuda_arch_number(arch), count = 0;
  for (int i = 0; i < COUNT_OF(gpus) && gpus[i].sm <= sm; i++) count = gpus[i].count;
  return count;
}

// A cubin also runs on the later GPUs of its major version, unless it ends in "a" or they are embedded ones.
int cuda_kinship(const char *own, const char *other, bool *portable) {
  enum { ORIN = 87 };
  int ours = cuda_arch_number(own), theirs = cuda_arch_number(other);
  bool takes_cubin =
      ours == theirs || (ours / 10 == theirs / 10 && !strchr(other, 'a') && ours != ORIN && theirs != ORIN);
  *portable = !takes_cubin;
  if (theirs > ours || !(takes_cubin || cuda_has_successors(other))) return 0;
  return 2 * theirs + !cuda_has_successors(other);
}
