// The kernel userdata: k:launch and k:compile.
#include "module/kernel.h"

#include <string.h>

#include "base/fields.h"
#include "front/front.h"
#include "module/fusion/fusion.h"
#include "module/recipes.h"
#include "runtime/environment.h"
#include "runtime/work.h"

static const char KERNEL[] = "gpu.kernel"; // its address tags the userdata, and keys the metatable in the registry

enum { MOST_WARPS = 32, MOST_STAGES = 16, FIRST_ARGUMENT = 3 };

typedef struct LuaKernel {
  const void *tag;
  Front *front; // kept alive as the user value
  Module *module;
} LuaKernel;

static int gpu_kernel(lua_State *L) {
  if (!lua_isfunction(L, 1) || lua_iscfunction(L, 1))
    fail(L, "gpu.kernel takes a function written in Lua, not %s",
         lua_iscfunction(L, 1) ? "one in C" : show_value(L, 1));
  lua_settop(L, 2);
  const char *name = NULL;
  bool fast_math = false;
  if (check_options(L, 2, "name, fast_math")) {
    int type = lua_getfield(L, 2, "name");
    if (type != LUA_TNIL && type != LUA_TSTRING) fail(L, "a kernel's name must be a string, not %s", show_value(L, -1));
    name = lua_tostring(L, -1);
    type = lua_getfield(L, 2, "fast_math");
    if (type != LUA_TNIL && type != LUA_TBOOLEAN) fail(L, "fast_math must be a boolean, not %s", show_value(L, -1));
    fast_math = lua_toboolean(L, -1);
  }
  Module *module = module_of(L);
  LuaKernel *kernel = lua_newuserdatauv(L, sizeof *kernel, 1);
  *kernel = (LuaKernel){KERNEL, front_new(L, 1, name, fast_math), module};
  lua_setiuservalue(L, -2, 1);
  lua_rawgetp(L, LUA_REGISTRYINDEX, KERNEL);
  lua_setmetatable(L, -2);
  return 1;
}

static const LuaKernel *check_kernel(lua_State *L, const char *method) {
  const LuaKernel *kernel = to_tagged(L, 1, sizeof *kernel, KERNEL);
  if (!kernel) fail(L, "'%s' is a method of a kernel: write k:%s(...), with a colon", method, method);
  if (!kernel->module->runtime.device_count) module_of(L); // which fails
  return kernel;
}

static Program *find_program(lua_State *L, const LuaKernel *kernel, Arguments *arguments) {
  Runtime *runtime = &kernel->module->runtime;
  double start = runtime->profile.users ? seconds_now() : 0;
  Variant *variant = front_variant(L, kernel->front, FIRST_ARGUMENT, lua_gettop(L) - FIRST_ARGUMENT + 1, arguments);
  if (runtime->capture) {
    front_push_hold(L, kernel->front, variant);
    keep_in_capture(L, -1);
    lua_pop(L, 1);
  }
  if (runtime->observer) keep_in_recipe(L, runtime, kernel->front, variant);
  if (variant->compiled) return variant->compiled;
  Error error;
  if (!(variant->compiled = program_new(runtime, variant->kernel, &error))) fail_with(L, &error);
  profile_compiled(&runtime->profile, variant->kernel->name, seconds_now() - start);
  return variant->compiled;
}

// ---- The grid

// The value is on top of the stack.
static void read_cluster(lua_State *L, Grid *grid) {
  int64_t sides[MAX_RANK], size = 1;
  int rank = check_list(L, lua_gettop(L), "cluster", sides);
  for (int axis = 0; axis < rank && size <= LARGEST_CLUSTER; axis++) {
    bool possible = axis < CLUSTER_RANK && is_power_of_two(sides[axis]) && sides[axis] <= LARGEST_CLUSTER;
    size *= possible ? (grid->cluster[axis] = (int)sides[axis]) : LARGEST_CLUSTER + 1;
  }
  if (size > LARGEST_CLUSTER)
    fail(L, "cluster is %s, and must count blocks along the grid's first two axes that make 1, 2 or %d in all",
         show_list(L, rank, sides), LARGEST_CLUSTER);
}

// Takes the key and value on top of the stack.
static void read_hint(lua_State *L, Grid *grid, const char *table) {
  const char *key = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : "";
  if (!strcmp(key, "cluster")) {
    read_cluster(L, grid);
    return;
  }
  bool is_warps = !strcmp(key, "warps"), is_split = !strcmp(key, "split");
  if (!is_warps && !is_split && strcmp(key, "stages") != 0)
    fail(L, "unknown key %s: %s, warps=, stages=, cluster= and split=", show_value(L, -2), table);
  int64_t value = check_integer(L, -1, key);
  int most = is_warps ? MOST_WARPS : is_split ? MOST_SPLIT : MOST_STAGES;
  if (value < 1 || value > most) fail(L, "%s is %lld, and must be from 1 to %d", key, (long long)value, most);
  *(is_warps ? &grid->warps : is_split ? &grid->split : &grid->stages) = (int)value;
}

static void read_grid_hint(lua_State *L, void *grid) {
  read_hint(L, grid, "a grid holds one to three counts of blocks");
}

static int64_t check_blocks(lua_State *L, int index) {
  int whole = 0;
  int64_t blocks = lua_type(L, index) == LUA_TNUMBER ? lua_tointegerx(L, index, &whole) : 0;
  if (!whole || blocks < 0)
    fail(L, "the grid must count blocks, and has %s: write k:launch(gpu.cdiv(n, tile), ...) or k:launch({x, y}, ...)",
         show_value(L, index));
  return blocks;
}

bool read_grid(lua_State *L, Grid *grid, void (*read_other)(lua_State *L, void *context), void *context) {
  *grid = (Grid){.blocks = {1, 1, 1}};
  int64_t *blocks = grid->blocks;
  if (!lua_istable(L, 2)) {
    blocks[0] = check_blocks(L, 2);
  } else {
    unsigned given = 0;
    for (lua_pushnil(L); lua_next(L, 2); lua_pop(L, 1)) {
      lua_Integer axis = lua_isinteger(L, -2) ? lua_tointeger(L, -2) : 0;
      if (axis < 1 || axis > GRID_RANK) {
        read_other(L, context);
      } else {
        blocks[axis - 1] = check_blocks(L, -1);
        given |= 1U << (axis - 1);
      }
    }
    if (!given || given & (given + 1)) fail(L, "a grid holds one to three counts of blocks, and this one has a nil");
  }
  double jobs = (double)blocks[0] * (double)blocks[1] * (double)blocks[2];
  if (jobs > INT32_MAX)
    fail(L, "the grid %s has more than 2^31 - 1 blocks: use larger tiles, or a loop in the kernel",
         show_list(L, GRID_RANK, blocks));
  return jobs > 0;
}

// In C, because most launches call it.
static int gpu_cdiv(lua_State *L) {
  if (lua_type(L, 1) != LUA_TNUMBER || lua_type(L, 2) != LUA_TNUMBER || lua_tonumber(L, 2) == 0) {
    lua_settop(L, 2);
    fail(L, "gpu.cdiv takes a number and a divisor other than 0, not %s and %s", show_value(L, 1), show_value(L, 2));
  }
  lua_pushvalue(L, 1);
  lua_arith(L, LUA_OPUNM);
  lua_pushvalue(L, 2);
  lua_arith(L, LUA_OPIDIV);
  lua_arith(L, LUA_OPUNM);
  return 1;
}

// ---- k:launch

static const char *array_name(lua_State *L, const Kernel *kernel, int index) {
  const char *name = kernel->arrays.items[index].name;
  return name ? lua_pushfstring(L, "'%s'", name) : lua_pushfstring(L, "array %d", index + 1);
}

Device *check_arrays(lua_State *L, const Kernel *kernel, const Arguments *arguments) {
  if (!arguments->array_count) return current_device(L);
  Device *device = array_device(array_of_view(arguments->arrays[0]));
  for (int i = 0; i < arguments->array_count; i++) {
    const Strided *view = arguments->arrays[i];
    const Device *other = array_device(array_of_view(view));
    if (!other || !device) fail(L, "%s has been freed", array_name(L, kernel, other ? 0 : i));
    if (other != device)
      fail(L, "%s is on %s and %s is on %s: a launch runs on one device, so move one with a:to(\"%s\")",
           array_name(L, kernel, 0), device->id, array_name(L, kernel, i), other->id, device->id);
    if (view->read_only && kernel->arrays.items[i].written)
      fail(L, "the kernel writes to %s, which is read-only: pass a:clone()", array_name(L, kernel, i));
  }
  return device;
}

static void await_arguments(lua_State *L, Module *module, const Launch *launch) {
  const Array *arrays[MAX_ARRAYS];
  bool written[MAX_ARRAYS];
  for (int i = 0; i < launch->arguments->array_count; i++)
    arrays[i] = array_of_view(launch->arguments->arrays[i]),
    written[i] = launch->program->kernel->arrays.items[i].written;
  await_arrays(L, module, launch->arguments->array_count, arrays, written);
}

// Has the arguments name real arrays, in `words`, in place of complex ones.
static void pass_words(const Kernel *kernel, Arguments *arguments, Strided words[MAX_ARRAYS]) {
  for (int i = 0; i < arguments->array_count; i++) {
    if (!kernel->arrays.items[i].is_complex) continue;
    words[i] = complex_words(arguments->arrays[i]);
    arguments->arrays[i] = &words[i];
  }
}

// Out of line, so that other launches do not pay for its frame.
static __attribute__((noinline)) bool queue_with_words(Work work, Error *error) {
  Arguments arguments = *work.launch.arguments;
  Strided words[MAX_ARRAYS];
  pass_words(work.launch.program->kernel, &arguments, words);
  work.launch.arguments = &arguments;
  return work_queue(&work, error);
}

void queue_launch(lua_State *L, Device *device, const Launch *launch) {
  const Arguments *arguments = launch->arguments;
  if (module_of_device(device)->record) await_arguments(L, module_of_device(device), launch);
  if (device->runtime->capture) keep_in_capture(L, 1);
  Use uses[MAX_ARRAYS];
  bool has_complex = false;
  for (int i = 0; i < arguments->array_count; i++) {
    const ArrayParameter *parameter = &launch->program->kernel->arrays.items[i];
    uses[i] = array_use(array_of_view(arguments->arrays[i]), parameter->written);
    has_complex |= parameter->is_complex;
  }
  Work work = {WORK_LAUNCH, device, uses, arguments->array_count, .launch = *launch};
  Error error;
  if (!(has_complex ? queue_with_words(work, &error) : work_queue(&work, &error))) fail_with(L, &error);
}

static int kernel_launch(lua_State *L) {
  const LuaKernel *kernel = check_kernel(L, "launch");
  Grid grid;
  if (!read_grid(L, &grid, read_grid_hint, &grid) || is_dry_run(kernel->module)) return 0;
  Arguments arguments;
  Program *program = program_for_launch(find_program(L, kernel, &arguments), &grid, &arguments);
  Device *device = check_arrays(L, program->kernel, &arguments);
  watch_for_interrupts(kernel->module);
  queue_launch(L, device, &(Launch){.program = program, .grid = &grid, .arguments = &arguments});
  // The library's kernels have no line of the user's to name, so where they can they fail in the user's call.
  Error error;
  if (device->trapped && device->is_host && program->tag && front_is_library(kernel->front) &&
      !device_report(device, &error))
    fail_with(L, &error);
  return 0;
}

// ---- k:compile

static void push_remarks(lua_State *L, const Remarks *remarks) {
  lua_createtable(L, remarks->count, 0);
  for (int i = 0; i < remarks->count; i++) {
    const Remark *remark = &remarks->items[i];
    lua_createtable(L, 0, 6);
    set_string(L, "operation", remark->operation);
    set_string(L, "path", remark->path);
    set_string(L, "text", remark->text);
    set_boolean(L, "fast", remark->fast);
    if (remark->where) {
      set_string(L, "file", remark->where->chunk);
      set_integer(L, "line", remark->where->line);
    }
    lua_rawseti(L, -2, i + 1);
  }
}

static void push_report(lua_State *L, const Compilation *compilation) {
  const BackendOps *backend = compilation->backend->ops;
  const struct {
    const char *key, *text;
  } texts[] = {{"ir", compilation->ir},
               {backend->source_name, compilation->source},
               {backend->assembly_name, compilation->assembly},
               {"log", compilation->log}};
  const struct {
    const char *key;
    lua_Integer count;
  } counts[] = {{"threads", compilation->plan->threads},
                {"registers", compilation->registers},
                {"shared", compilation->plan->shared_bytes + compilation->static_shared_bytes},
                {"spills", compilation->spill_bytes}};
  lua_newtable(L);
  for (int i = 0; i < COUNT_OF(texts); i++) set_string(L, texts[i].key, texts[i].text);
  push_remarks(L, &compilation->remarks);
  lua_setfield(L, -2, "remarks");
  for (int i = 0; i < COUNT_OF(counts); i++) set_integer(L, counts[i].key, counts[i].count);
  lua_pushlstring(L, compilation->binary, compilation->binary_bytes);
  lua_setfield(L, -2, backend->binary_name);
  lua_newtable(L);
  lua_pushnumber(L, compilation->own_seconds);
  lua_setfield(L, -2, "own");
  lua_pushnumber(L, compilation->compiler_seconds);
  lua_setfield(L, -2, backend->compiler_name);
  lua_setfield(L, -2, "seconds");
}

bool push_compiled(lua_State *L, Compilation *compilation, double seconds, Error *error) {
  Arena *scratch = push_arena(L);
  compilation->report = true;
  bool compiled = program_compile(scratch, compilation, error);
  compilation->own_seconds += seconds;
  if (compiled) push_report(L, compilation);
  arena_free(scratch);
  return compiled;
}

// Leaves the name in place of a table.
static const char *read_arch(lua_State *L, Grid *grid) {
  if (lua_istable(L, 2)) {
    for (lua_pushnil(L); lua_next(L, 2); lua_pop(L, 1))
      if (!lua_isinteger(L, -2) || lua_tointeger(L, -2) != 1) read_hint(L, grid, "the table holds an architecture");
    lua_rawgeti(L, 2, 1);
    lua_replace(L, 2);
  }
  if (lua_type(L, 2) != LUA_TSTRING)
    fail(L, "k:compile takes an architecture first, such as \"sm_90a\", not %s", show_value(L, 2));
  return lua_tostring(L, 2);
}

static int kernel_compile(lua_State *L) {
  const LuaKernel *kernel = check_kernel(L, "compile");
  Grid grid = {.blocks = {2, 2, 2}}; // code that serves any grid
  const char *arch = read_arch(L, &grid);
  Arguments arguments;
  double start = seconds_now();
  // Whether a check can fail depends on the grid too, which is taken to be right.
  const Program *program =
      program_for_launch(find_program(L, kernel, &arguments), &(Grid){.blocks = {1, 1, 1}}, &arguments);
  double evaluating = seconds_now() - start;
  Strided words[MAX_ARRAYS];
  pass_words(program->kernel, &arguments, words);
  Facts facts;
  facts_of_launch(program->kernel, &grid, &arguments, &facts);
  Error error;
  if (!push_compiled(L, &(Compilation){.program = program, .facts = &facts, .arch = arch}, evaluating, &error))
    fail_with(L, &error);
  return 1;
}

int kernel_ask(lua_State *L) {
  Arguments arguments;
  Variant *variant = front_variant(L, check_kernel(L, "ask")->front, 2, lua_gettop(L) - 1, &arguments);
  bool writes = false;
  for (int i = 0; i < arguments.array_count; i++) writes |= variant->kernel->arrays.items[i].written;
  lua_pushstring(L, variant->answer);
  lua_pushinteger(L, arguments.array_count);
  lua_pushboolean(L, writes);
  return 3;
}

int kernel_call(lua_State *L) { fail(L, "a kernel is launched, not called: write k:launch(grid, ...)"); }

static const Strided *view_for_front(lua_State *L, int index) {
  const Array *array = to_array(L, index);
  return array ? &array->view : NULL;
}

static void release_for_front(void *compiled) { program_release(compiled); }

void kernel_open(lua_State *L) {
  static const FrontHost host = {.to_array = view_for_front, .release = release_for_front, .require = library_require};
  static const luaL_Reg methods[] = {{"launch", kernel_launch}, {"compile", kernel_compile}, {NULL, NULL}};
  static const luaL_Reg events[] = {{"__call", kernel_call}, {NULL, NULL}};
  front_open(L, &host);
  define_type(L, KERNEL, methods, events);
}

const luaL_Reg kernel_functions[] = {{"kernel", gpu_kernel}, {"cdiv", gpu_cdiv}, {NULL, NULL}};
