// The kinds of GPU that this build has, the preferred first.
#include "cuda/cuda.h"
#include "module/module.h"
#include "vulkan/vulkan.h"

#ifdef WITHOUT_VULKAN
const BackendOps *const backends[] = {&cuda_backend, NULL};
#else
const BackendOps *const backends[] = {&cuda_backend, &vulkan_backend, NULL};
#endif
_Static_assert(COUNT_OF(backends) - 1 <= MAX_BACKENDS, "the runtime has no room for so many back ends");
