// VK_KHR_cooperative_matrix and VK_KHR_shader_bfloat16, which are newer than the headers that the build may have.
#pragma once

#include "vulkan/loader.h"

#define MATRIX_EXTENSION "VK_KHR_cooperative_matrix"
#define BF16_EXTENSION "VK_KHR_shader_bfloat16"

#define TYPE_MATRIX_FEATURES ((VkStructureType)1000506000)
#define TYPE_MATRIX_SHAPE ((VkStructureType)1000506001)
#define TYPE_BF16_FEATURES ((VkStructureType)1000141000)

enum { COMPONENT_F16 = 0, COMPONENT_F32 = 1, COMPONENT_BF16 = 1000141000, SCOPE_SUBGROUP = 3 };

typedef struct MatrixFeatures {
  VkStructureType sType;
  void *pNext;
  VkBool32 matrices, robust;
} MatrixFeatures;

typedef struct Bf16Features {
  VkStructureType sType;
  void *pNext;
  VkBool32 type, dot_products, matrices;
} Bf16Features;

typedef struct MatrixShape {
  VkStructureType sType;
  void *pNext;
  uint32_t m, n, k, a, b, c, result;
  VkBool32 saturates;
  uint32_t scope;
} MatrixShape;

// vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR
typedef VkResult (*ListMatrixShapes)(VkPhysicalDevice physical, uint32_t *count, MatrixShape *shapes);
