// Kernels and their variants. A compile runs inside lua_pcall and owns only arenas, which are freed however it ends.
#include <lauxlib.h>
#include <stdlib.h>
#include <string.h>

#include "front/host.h"
#include "front/mistakes.h"
#include "front/table.h"

// Their addresses are keys in the registry.
static const char HOST_KEY, CODES_KEY, BINDINGS_KEY, METATABLE_KEY;

// ---- Messages

bool chunk_is_library(const char *source) { return !strncmp(source, LIBRARY_CHUNK, strlen(LIBRARY_CHUNK)); }

bool front_is_library(const Front *front) { return front->library; }

void front_push_function(lua_State *L, const Front *front) { front_push(L, front, FRONT_FUNCTION); }

bool find_user_frame(lua_State *L, int level, lua_Debug *frame) {
  for (; lua_getstack(L, level, frame) && lua_getinfo(L, "S", frame); level++) {
    if (*frame->what == 'C' || chunk_is_library(frame->source)) continue;
    if (lua_getinfo(L, "l", frame) && frame->currentline > 0) return true;
  }
  return false;
}

void push_user_line(lua_State *L) {
  lua_Debug frame;
  if (find_user_frame(L, 0, &frame))
    lua_pushfstring(L, "%s:%d: ", frame.short_src, frame.currentline);
  else
    lua_pushliteral(L, "");
}

void front_raise(lua_State *L, const char *format, ...) {
  push_user_line(L);
  va_list arguments;
  va_start(arguments, format);
  lua_pushvfstring(L, format, arguments);
  va_end(arguments);
  lua_concat(L, 2);
  lua_error(L);
  __builtin_unreachable();
}

// ---- Bindings

int front_push_binding(lua_State *L, int index) {
  index = lua_absindex(L, index);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &BINDINGS_KEY);
  lua_pushvalue(L, index);
  int type = lua_rawget(L, -2);
  lua_remove(L, -2);
  return type;
}

// Pops a value, and enters it in one of the registry's tables under the key below it.
static void enter(lua_State *L, const char *table_key) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, table_key);
  lua_pushvalue(L, -3);
  lua_pushvalue(L, -3);
  lua_rawset(L, -3);
  lua_pop(L, 2);
}

void front_bind(lua_State *L, const char *name) {
  luaL_checkstack(L, 4, NULL);
  lua_pushstring(L, name);
  enter(L, &BINDINGS_KEY);
  lua_pushinteger(L, (lua_Integer)hash_pair(LUA_TFUNCTION, hash_bytes(name, strlen(name))));
  enter(L, &CODES_KEY);
  lua_pop(L, 1);
}

void front_bind_module(lua_State *L) {
  luaL_checkstack(L, 4, NULL);
  lua_pushboolean(L, true);
  enter(L, &BINDINGS_KEY);
  lua_pop(L, 1);
}

static int call_outside_kernel(lua_State *L) {
  front_raise(L, "'%s' works only inside a kernel", lua_tostring(L, lua_upvalueindex(1)));
}

static int index_intrinsics(lua_State *L) {
  const char *name = luaL_checkstring(L, 2);
  lua_pushvalue(L, 2);
  lua_pushcclosure(L, call_outside_kernel, 1);
  lua_pushvalue(L, -1);
  front_bind(L, name);
  lua_pushvalue(L, -1);
  lua_setfield(L, 1, name);
  return 1;
}

static int open_intrinsics(lua_State *L) {
  lua_newtable(L);
  lua_newtable(L);
  lua_pushcfunction(L, index_intrinsics);
  lua_setfield(L, -2, "__index");
  lua_setmetatable(L, -2);
  lua_pushvalue(L, -1);
  front_bind_module(L);
  return 1;
}

// ---- Fronts

static int collect_front(lua_State *L) {
  Front *front = lua_touserdata(L, 1);
  front->collected = true;
  variants_free(front);
  free(front->retirement.dropped);
  front->retirement = (Retirement){0};
  return 0;
}

void front_open(lua_State *L, const FrontHost *host) {
  luaL_checkstack(L, 4, NULL);
  lua_pushlightuserdata(L, (void *)host);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &HOST_KEY);
  lua_newtable(L);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &BINDINGS_KEY);

  lua_newtable(L);
  lua_newtable(L);
  lua_pushliteral(L, "k");
  lua_setfield(L, -2, "__mode");
  lua_setmetatable(L, -2);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &CODES_KEY);

  lua_newtable(L);
  lua_pushcfunction(L, collect_front);
  lua_setfield(L, -2, "__gc");
  lua_rawsetp(L, LUA_REGISTRYINDEX, &METATABLE_KEY);

  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
  lua_pushcfunction(L, open_intrinsics);
  lua_setfield(L, -2, "gpu.intrinsics");
  luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  if (lua_getfield(L, -1, "math") == LUA_TTABLE)
    front_bind_module(L);
  else
    lua_pop(L, 1);
  lua_pop(L, 2);
}

// Such as "blur_12", for a function that starts on line 12 of blur.lua.
static const char *push_default_name(lua_State *L, const lua_Debug *info) {
  const char *stem = "kernel";
  if (*info->source == '@' || chunk_is_library(info->source)) {
    const char *slash = strrchr(info->source, '/');
    stem = slash ? slash + 1 : info->source + 1;
  }
  lua_pushlstring(L, stem, strcspn(stem, "."));
  lua_pushfstring(L, "_%d", info->linedefined);
  lua_concat(L, 2);
  return lua_tostring(L, -1);
}

Front *front_new(lua_State *L, int function, const char *name, bool fast_math) {
  luaL_checkstack(L, 8, NULL);
  function = lua_absindex(L, function);
  lua_Debug info;
  lua_pushvalue(L, function);
  lua_getinfo(L, ">S", &info);
  name = name ? lua_pushstring(L, name) : push_default_name(L, &info);
  size_t name_bytes = strlen(name) + 1;
  Front *front = lua_newuserdatauv(L, sizeof *front + name_bytes, 1);
  *front = (Front){.fast_math = fast_math, .library = chunk_is_library(info.source)};
  memcpy(front->name, name, name_bytes);
  lua_remove(L, -2);

  lua_rawgetp(L, LUA_REGISTRYINDEX, &HOST_KEY);
  front->host = lua_touserdata(L, -1);
  lua_pop(L, 1);
  front->values = lua_newthread(L);
  lua_pushvalue(L, function);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &CODES_KEY);
  lua_pushvalue(L, -4);
  lua_xmove(L, front->values, 3);
  lua_setiuservalue(L, -2, 1);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &METATABLE_KEY);
  lua_setmetatable(L, -2);
  return front;
}

// ---- Compiling

typedef struct Job {
  Compile compile;
  Compiled *compiled;
  Guards guards;
  Arena scratch;
  Error error;
  bool succeeded;
} Job;

static void attempt(void *context) {
  Job *job = context;
  Arena *arena = &job->compiled->arena;
  job->scratch.escape = job->compile.arena.escape = arena->escape;
  job->scratch.error = job->compile.arena.error = arena->error;

  const Front *front = job->compile.front;
  Kernel *kernel = ir_kernel(arena, arena_format(arena, "%s", front->name));
  kernel->fast_math = front->fast_math;
  kernel->in_f64 = job->compile.in_f64;
  job->compiled->variant.kernel = kernel;
  job->guards = (Guards){0};
  Eval e = {.compile = &job->compile,
            .scratch = &job->scratch,
            .b = {.kernel = kernel, .region = kernel->body},
            .guards = &job->guards,
            .compiled = job->compiled};
  e.heap = NEW(e.scratch, Heap, 1);
  Values arguments;
  Value function = host_begin(&e, &arguments);
  Value returned = value_at(eval_call(&e, function, arguments), 0);
  if (kernel->chose_f32 && ir_has_f64_array(kernel)) {
    job->compile.in_f64 = job->compile.restart = true;
    arena_escape(arena);
  }
  mistake_refuse_idle(&e, returned);
  if (returned.kind != VALUE_STRING) return;
  job->compiled->variant.answer = arena_format(arena, "%s", returned.string->bytes);
  ir_note_accesses(kernel);
}

// (job, arguments...)
static int run_attempts(lua_State *L) {
  Job *job = lua_touserdata(L, 1);
  luaL_checkstack(L, 2 * LUA_MINSTACK, NULL);
  do {
    lua_settop(L, FIRST_ARGUMENT - 1 + job->compile.argument_count);
    lua_newtable(L);
    lua_replace(L, ANCHORS);
    arena_free(&job->scratch);
    arena_free(&job->compiled->arena);
    *job->compiled = (Compiled){0};
    job->compile.restart = false;
    job->succeeded = arena_run(&job->compiled->arena, attempt, job, &job->error);
  } while (job->compile.restart);
  return 0;
}

static void warn_of_recompiling(lua_State *L, Front *front, const Compile *compile) {
  if (front->warned || front->library || compile->culprit_values < VALUES_FOR_WARNING ||
      front->variants.count < VALUES_FOR_WARNING)
    return;
  front->warned = true;
  lua_pushliteral(L, "gputile: ");
  push_user_line(L);
  lua_pushfstring(L,
                  "kernel '%s' has been compiled %d times, because %s keeps changing and must be known at compile time",
                  front->name, front->variants.count, compile->culprit);
  lua_concat(L, 3);
  lua_warning(L, lua_tostring(L, -1), false);
  lua_pop(L, 1);
}

// Gives the variant to the Front, or sets the job's error.
static bool keep_variant(Job *job, uint64_t signature) {
  const Compile *compile = &job->compile;
  Front *front = compile->front;
  bool blames = compile->culprit_values > 1;
  if (front->collected) return error_set(&job->error, "kernel '%s' has already been collected", front->name);
  if (!front->library && variants_in_family(&front->variants, job->compiled) == MAX_VARIANTS)
    return error_set(&job->error, "kernel '%.200s' has reached its limit of %d variants%s%s", front->name, MAX_VARIANTS,
                     blames ? "; what changes most is " : "", blames ? compile->culprit : "");
  return variants_add(front, job->compiled, signature, &job->guards) || error_no_memory(&job->error);
}

static _Noreturn void raise_failure(lua_State *L, const Job *job, int status) {
  if (status == LUA_OK && !job->error.located) front_raise(L, "%s", job->error.message);
  if (status == LUA_OK) lua_pushstring(L, job->error.message);
  if (status == LUA_OK && *job->compile.unfilled) { // it may be optional, or the others may be one place out
    lua_pushliteral(L, "\n\t");
    push_user_line(L);
    lua_pushfstring(L, "note that no argument is given for the parameter '%s'", job->compile.unfilled);
    lua_concat(L, 4);
  }
  lua_error(L);
  __builtin_unreachable();
}

// Not inlined, so that a launch does not pay for its frame.
__attribute__((noinline)) static void add_variant(lua_State *L, Front *front, int first, int count,
                                                  uint64_t signature) {
  luaL_checkstack(L, count + 4, NULL);
  Job job = {.compile = {.L = L, .front = front, .argument_count = count}};
  job.compiled = calloc(1, sizeof *job.compiled);
  if (!job.compiled) front_raise(L, "not enough memory");
  lua_pushcfunction(L, run_attempts);
  lua_pushlightuserdata(L, &job);
  for (int i = 0; i < count; i++) lua_pushvalue(L, first + i);
  int status = lua_pcall(L, count + 1, 0, 0);
  bool kept = status == LUA_OK && job.succeeded && keep_variant(&job, signature);
  arena_free(&job.scratch);
  arena_free(&job.compile.arena);
  if (!kept) {
    arena_free(&job.compiled->arena);
    free(job.compiled);
    raise_failure(L, &job, status);
  }
  retire_in_time(L, front, front->variants.newest);
  warn_of_recompiling(L, front, &job.compile);
}

Variant *front_variant(lua_State *L, Front *front, int first, int count, Arguments *arguments) {
  if (first < 0) first = lua_absindex(L, first);
  for (;;) {
    uint64_t signature = guard_arguments(L, front, first, count, arguments);
    Compiled *found = variants_find(L, front, signature, first, arguments);
    if (found) {
      arguments->array_count = found->variant.kernel->arrays.count;
      arguments->number_count = found->variant.kernel->numbers.count;
      return &found->variant;
    }
    add_variant(L, front, first, count, signature);
  }
}
