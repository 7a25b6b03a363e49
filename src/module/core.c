// `gpu.core`: what the library's Lua needs from C and scripts are not promised.
#include <string.h>

#include "base/fields.h"
#include "module/fusion/fusion.h"
#include "module/recipes.h"

static int core_is_array(lua_State *L) {
  lua_pushboolean(L, to_array(L, 1) != NULL);
  return 1;
}

// core.pass_interrupt(problem): raises it again if it is an interrupt.
static int core_pass_interrupt(lua_State *L) {
  lua_settop(L, 1);
  return is_interrupt_error(L, 1) ? lua_error(L) : 0;
}

// core.apply(name, x, ...): that operation of the IR on doubles, so that the host and kernels agree on its meaning.
static int core_apply(lua_State *L) {
  const char *name = luaL_checkstring(L, 1);
  for (Op op = 0; op < OP_COUNT; op++) {
    if (!op_has(op, ON_FLOAT) || op_has(op, COMPARES) || strcmp(op_info[op].name, name) != 0) continue;
    Scalar operands[3] = {0};
    for (int i = 0; i < op_info[op].operand_count; i++) operands[i].f = luaL_checknumber(L, 2 + i);
    lua_pushnumber(L, op_apply(op, DTYPE_F64, operands).f);
    return 1;
  }
  return luaL_argerror(L, 1, "no such operation");
}

int open_core(lua_State *L) {
  static const luaL_Reg functions[] = {{"is_array", core_is_array},
                                       {"apply", core_apply},
                                       {"capturing", core_capturing},
                                       {"uncaptured", core_uncaptured},
                                       {"with_recipes", core_with_recipes},
                                       {"pass_interrupt", core_pass_interrupt},
                                       {NULL, NULL}};
  luaL_newlib(L, functions);
  lua_pushcfunction(L, core_compiled_together);
  lua_setfield(L, -2, "compiled_together");
  luaL_setfuncs(L, operand_functions, 0);
  luaL_setfuncs(L, measure_core_functions, 0);
  luaL_setfuncs(L, trial_functions, 0);
  luaL_setfuncs(L, bundle_core_functions, 0);
  luaL_setfuncs(L, distance_functions, 0);
  luaL_setfuncs(L, replay_functions, 0);
  lua_pushcfunction(L, core_call_fused);
  lua_pushvalue(L, -1);
  lua_setfield(L, -3, "call_fused");
  front_bind(L, "call_fused");
  snapshot_open(L);
  watch_open(L);
  distributed_open(L);
  lua_newtable(L);
  for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++) set_integer(L, dtype_name(dtype), dtype_bytes(dtype));
  lua_setfield(L, -2, "element_bytes");
  lua_newtable(L);
  for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
    if (dtype_is_complex(dtype)) set_string(L, dtype_name(dtype), dtype_name(dtype_of_parts(dtype)));
  lua_setfield(L, -2, "part_dtypes"); // of the complex dtypes alone
  return 1;
}
