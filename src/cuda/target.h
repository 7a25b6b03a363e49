// NVIDIA's architectures, as capabilities.
#pragma once

#include "lower/target.h"

// 90 for "sm_90" and "sm_90a". 0 if the name is none, or older than sm_75.
int cuda_arch_number(const char *arch);
// False if that is 0.
bool cuda_parse_target(const char *arch, Target *target);
// Whether GPUs of later major versions can run its PTX.
bool cuda_has_successors(const char *arch);
// These two are entries of BackendOps.
int cuda_usual_multiprocessors(const char *arch);
int cuda_kinship(const char *own, const char *other, bool *portable);
