// Repeats the work of an operation without planning it again.
#pragma once

#include "front/front.h"
#include "module/array.h"

// core.with_recipes(operation, writes_apart): a function that does the same. What the operation does must depend only
// on its arguments, and on the elements of arrays among them only by way of kernels.
int core_with_recipes(lua_State *L);
// While the runtime has an observer: the recipe keeps the variant alive.
void keep_in_recipe(lua_State *L, Runtime *runtime, Front *front, Variant *variant);
