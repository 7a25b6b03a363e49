// Puts the `gpu` table together.
#include <string.h>

#include "cpu/device.h"
#include "front/front.h"
#include "gputile.h"
#include "module/dlpack.h"
#include "module/fusion/fusion.h"
#include "module/host.h"
#include "module/requirements.h"
#include "runtime/graph.h"

static const char MODULE_KEY = 0, GPU_KEY = 0; // their addresses are keys in the registry

// Functions of `gpu` that are written in Lua and are no operations: the module, and the function's name there and here.
static const char *const in_lua[][2] = {
    {"gpu.arrays.sequences", "rand"},
    {"gpu.arrays.sequences", "randn"},
    {"gpu.arrays.sequences", "seed"},
    {"gpu.arrays.sequences", "random_state"},
    {"gpu.files", "read"},
    {"gpu.files", "write"},
    {"gpu.printing.show", "show"},
    {"gpu.printing.plot", "plot"},
    {"gpu.tuning", "autotune"},
    {"gpu.tuning.profiling", "profile"},
    {"gpu.fusion.explain", "explain"},
    {"gpu.fusion", "fuse"},
    {"gpu.gradients", "grad"},
    {"gpu.gradients", "differentiable"},
};

// The functions of `gpu.linalg`, from the module of that name.
static const char *const in_linalg[] = {
    "cholesky",    "cross", "det",  "diagonal", "eigh",    "eigvalsh", "inv", "lstsq",   "matrix_norm", "matrix_power",
    "matrix_rank", "outer", "pinv", "qr",       "slogdet", "solve",    "svd", "svdvals", "trace",       "vector_norm",
};
// And those that it shares with `gpu`: the name there, and here.
static const char *const also_in_linalg[][2] = {
    {"matmul", "matmul"}, {"transpose", "matrix_transpose"}, {"tensordot", "tensordot"}, {"vecdot", "vecdot"}};

// The functions of `gpu.fft` and `gpu.optim`, likewise.
static const char *const in_fft[] = {"fft",    "ifft", "fftn",  "ifftn",   "rfft",     "irfft",    "rfftn",
                                     "irfftn", "hfft", "ihfft", "fftfreq", "rfftfreq", "fftshift", "ifftshift"};
static const char *const in_optim[] = {"adamw", "sgd"};

// Functions of `gpu` that must see all the work of the function that they are given, and no other.
static const char *const unrecorded[] = {"capture", "time", "profile"};

// Modules that are written in C, for the library's own use.
static const luaL_Reg in_c[] = {
    {"gpu.core", open_core},
    {"gpu.codecs", open_codecs},
    {"gpu.lapack", open_lapack},
    {NULL, NULL},
};

Module *module_even_closed(lua_State *L) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &MODULE_KEY);
  Module *module = lua_touserdata(L, -1);
  lua_pop(L, 1);
  return module;
}

Module *module_of(lua_State *L) {
  Module *module = module_even_closed(L);
  if (!module->runtime.device_count) fail(L, "gputile has shut down, since the Lua state is closing");
  return module;
}

static int report_profile(lua_State *L) {
  library_call(L, "gpu.tuning.profiling", "report", 0, 0);
  return 0;
}

static int close_module(lua_State *L) {
  Module *module = lua_touserdata(L, 1);
  runtime_finish(&module->runtime);
  if (module->runtime.capture) graph_free(module->runtime.capture); // os.exit has cut it short
  module->runtime.capture = NULL;
  lua_pushcfunction(L, report_profile);
  if (module->runtime.report_profile) lua_pcall(L, 0, 0, 0);
  dlpack_reclaim(module, true);
  runtime_close(&module->runtime);
  return 0;
}

// The upvalue is the os.exit that was there before.
static int finish_and_exit(lua_State *L) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &MODULE_KEY);
  runtime_finish(&((Module *)lua_touserdata(L, -1))->runtime);
  lua_copy(L, lua_upvalueindex(1), -1);
  lua_insert(L, 1);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
  return lua_gettop(L);
}

// os.exit need not close the state, and a kernel's failure would then be lost. A handler for atexit would be too late
// for the driver, and could meet a state that another thread is running.
static void precede_exit(lua_State *L) {
  int top = lua_gettop(L);
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  if (lua_getfield(L, -1, "os") == LUA_TTABLE) {
    lua_pushliteral(L, "exit");
    lua_pushvalue(L, -1);
    if (lua_rawget(L, -3) == LUA_TFUNCTION) {
      lua_pushcclosure(L, finish_and_exit, 1);
      lua_rawset(L, -3);
    }
  }
  lua_settop(L, top);
}

static bool must_stop(void *context) {
  const Module *module = context;
  return lua_gethook(module->main_thread) != module->hook || is_interrupted(module);
}

static void open_runtime(lua_State *L) {
  Module *module = push_finalized(L, sizeof *module, close_module);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &MODULE_KEY);
  lua_rawgeti(L, LUA_REGISTRYINDEX, LUA_RIDX_MAINTHREAD);
  module->main_thread = lua_tothread(L, -1);
  lua_pop(L, 1);
  module->runtime.interrupted = must_stop;
  module->runtime.context = module;
  Error error;
  if (!runtime_open(&module->runtime, cpu_device_new, backends, &error)) fail_with(L, &error);
}

// Completes the table on top of the stack with the operations of one kind. One that C has not put there
// comes from lua/gpu/operations/init.lua.
static void add_operations(lua_State *L, OperationKind kind) {
  for (const Operation *operation = public_operations; operation->name; operation++) {
    if (operation->kind != kind) continue;
    if (lua_getfield(L, -1, operation->name) == LUA_TNIL) {
      lua_pop(L, 1);
      library_push(L, "gpu.operations", operation->name, operation->is_composed);
    }
    if (operation->is_recorded) make_recordable(L, operation);
    lua_pushvalue(L, -1);
    lua_setfield(L, -3, operation->name);
    if (operation->in_kernels)
      front_bind(L, operation->name);
    else
      lua_pop(L, 1);
  }
}

// Pushes a table of a module's functions. Those whose names contain `composed` are made of operations that gpu.fuse can
// join; none is if that is NULL.
static void push_functions(lua_State *L, const char *module, const char *const *names, int count,
                           const char *composed) {
  lua_createtable(L, 0, count);
  for (int i = 0; i < count; i++) {
    library_push(L, module, names[i], composed && strstr(names[i], composed));
    lua_setfield(L, -2, names[i]);
  }
}

static void add_namespaces(lua_State *L) {
  push_functions(L, "gpu.linalg", in_linalg, COUNT_OF(in_linalg), "");
  for (int i = 0; i < COUNT_OF(also_in_linalg); i++) {
    lua_getfield(L, -2, also_in_linalg[i][0]);
    lua_setfield(L, -2, also_in_linalg[i][1]);
  }
  lua_setfield(L, -2, "linalg");
  push_functions(L, "gpu.fft", in_fft, COUNT_OF(in_fft), "shift");
  lua_setfield(L, -2, "fft");
  push_functions(L, "gpu.optim", in_optim, COUNT_OF(in_optim), NULL);
  lua_setfield(L, -2, "optim");
}

static void push_gpu(lua_State *L) {
  open_runtime(L);
  precede_exit(L);
  kernel_open(L);
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
  luaL_setfuncs(L, in_c, 0);
  lua_pop(L, 1);

  // First the functions that are methods of arrays too.
  lua_newtable(L);
  luaL_setfuncs(L, view_functions, 0);
  luaL_setfuncs(L, move_functions, 0);
  library_open(L);
  add_operations(L, OPERATION_METHOD);
  push_copy(L, lua_gettop(L));
  lua_newtable(L);
  add_operations(L, OPERATION_OPERATOR);
  array_open(L);

  luaL_setfuncs(L, make_functions, 0);
  luaL_setfuncs(L, device_functions, 0);
  luaL_setfuncs(L, kernel_functions, 0);
  luaL_setfuncs(L, measure_functions, 0);
  luaL_setfuncs(L, bundle_functions, 0);
  trials_open(L);
  graph_open(L);
  streams_open(L);
  cuda_open(L);
  for (int i = 0; i < COUNT_OF(in_lua); i++) {
    library_push(L, in_lua[i][0], in_lua[i][1], false);
    lua_setfield(L, -2, in_lua[i][1]);
  }
  add_operations(L, OPERATION_FUNCTION);
  add_namespaces(L);
  for (int i = 0; i < COUNT_OF(unrecorded); i++) make_unrecorded(L, unrecorded[i]);
  lua_pushvalue(L, -1);
  front_bind_module(L);
}

int luaopen_gpu(lua_State *L) {
  check_host_lua(L);
  if (lua_rawgetp(L, LUA_REGISTRYINDEX, &GPU_KEY) == LUA_TNIL) {
    push_gpu(L);
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &GPU_KEY);
  }
  // The library's own Lua requires "gpu", under whatever name the host has opened it.
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  lua_pushvalue(L, -2);
  lua_setfield(L, -2, "gpu");
  lua_pop(L, 1);
  return 1;
}
