// GPUs of any maker, through Vulkan.
#pragma once

#include "runtime/backend.h"

extern const BackendOps vulkan_backend;
