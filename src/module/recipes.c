// An operation on whole arrays plans its work in Lua, which takes longer than a device needs for a small array. The
// plan depends only on the layouts of the arrays and on the other arguments. So when such a call comes a second time,
// the arrays that it makes and the work that it queues are noted as a recipe, and later calls follow that.
//
// A call has no recipe if it reads data on the host, or uses an array that it was neither given nor made. Nor has one
// that writes to an argument, unless the operation is known to do so apart from its inputs.
#include "module/recipes.h"

#include <string.h>
#include <xxhash.h>

#include "module/fusion/fusion.h"
#include "runtime/program.h"
#include "runtime/work.h"

static const char HOLDS_KEY = 0; // in the registry: what keeps alive the variants of the recipe being noted

enum {
  OPERATION = 1,
  WRITES_APART,
  CALLS,
  CALL_COUNT
}; // upvalues; `calls` has true, false or a recipe for the hash of each key
enum { MOST_CALLS = 256, KEY_WORDS = 96, MOST_GIVEN = 8, MOST_MADE = 12 };
enum { MOST_STEPS = 20, MOST_USES = 8, MOST_NUMBERS = 32 }; // a sort of 64-bit keys has 18 steps
enum { WIDEST_ALIGNMENT = 16 };                             // that a GPU's plan may depend on
enum { MOST_BYTES = 64 << 20 }; // that a recipe makes, all at once; beside more, planning takes no time

typedef struct Key {
  int length;
  int64_t words[KEY_WORDS];
} Key;

typedef struct Call {
  Key key;
  bool writes_apart;
  Device *device; // of all that are given
  int given_count;
  const Array *given[MOST_GIVEN];
} Call;

// Memory that a step uses, by its distance from the first element of an array: one that is given, or after those, made.
typedef struct Ingredient {
  int array;
  ptrdiff_t first, data;
  Use use;
  Strided view; // for a launch
} Ingredient;

typedef struct RecipeStep {
  Work work;
  Grid grid;
  Ingredient ingredients[MOST_USES];
  int number_count;
  Scalar numbers[MOST_NUMBERS];
} RecipeStep;

typedef struct Recipe {
  Key key;
  int made_count, result_count, step_count;
  Strided made[MOST_MADE]; // their dtypes and shapes
  int results[MOST_MADE];  // among those
  RecipeStep steps[MOST_STEPS];
} Recipe;

// ---- Keys

static bool add_words(Key *key, const int64_t *words, int count) {
  if (key->length + count > KEY_WORDS) return false;
  memcpy(key->words + key->length, words, (size_t)count * sizeof *words);
  key->length += count;
  return true;
}

static bool add_array(Call *call, const Array *array) {
  const Strided *view = &array->view;
  if (array->is_tile || !*array->buffer || call->given_count == MOST_GIVEN) return false;
  if (!call->given_count) call->device = array_device(array);
  if (array_device(array) != call->device) return false;
  // Which earlier argument shares its memory, if any.
  int64_t twin = 0;
  while (twin < call->given_count && *call->given[twin]->buffer != *array->buffer) twin++;
  int64_t distance = twin < call->given_count ? view->data - call->given[twin]->view.data : 0;
  call->given[call->given_count++] = array;
  int64_t misalignment = call->device->is_host ? 0 : (int64_t)((uintptr_t)view->data % WIDEST_ALIGNMENT);
  int64_t kind = view->dtype | view->rank << 8 | twin << 16 | misalignment << 24;
  return add_words(&call->key, (int64_t[]){kind, distance}, 2) && add_words(&call->key, view->shape, view->rank) &&
         add_words(&call->key, view->strides, view->rank);
}

// False if the value can be no part of a key.
static bool add_value(lua_State *L, Call *call, int index, bool in_table) {
  int64_t words[3] = {lua_type(L, index)};
  switch (words[0]) {
  case LUA_TNIL:
  case LUA_TBOOLEAN: words[1] = lua_toboolean(L, index); return add_words(&call->key, words, 2);
  case LUA_TNUMBER: {
    words[1] = lua_isinteger(L, index);
    Scalar number = words[1] ? (Scalar){.i = lua_tointeger(L, index)} : (Scalar){.f = lua_tonumber(L, index)};
    words[2] = number.i;
    return add_words(&call->key, words, 3);
  }
  case LUA_TSTRING: {
    size_t length;
    const char *text = lua_tolstring(L, index, &length);
    if (length > 2 * sizeof *words) return false;
    words[0] |= (int64_t)length << 8;
    memcpy(words + 1, text, length);
    return add_words(&call->key, words, 3);
  }
  case LUA_TUSERDATA: {
    const Array *array = to_array(L, index);
    return array && add_words(&call->key, words, 1) && add_array(call, array);
  }
  case LUA_TTABLE:
    if (in_table || lua_getmetatable(L, index) || !add_words(&call->key, words, 1)) return false;
    for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1))
      if (!add_value(L, call, -2, true) || !add_value(L, call, -1, true)) return false;
    return add_words(&call->key, words, 1);
  default: return false;
  }
}

static bool describe_call(lua_State *L, Call *call) {
  int top = lua_gettop(L);
  bool described = true;
  call->key.length = call->given_count = 0;
  for (int i = 1; i <= top && described; i++) described = add_value(L, call, i, false);
  lua_settop(L, top);
  return described && call->given_count && add_words(&call->key, (int64_t[]){(int64_t)(intptr_t)call->device}, 1);
}

static size_t key_bytes(const Key *key) { return (size_t)key->length * sizeof *key->words; }

// ---- Noting a recipe

typedef struct Notes {
  WorkObserver observer;
  const Call *call;
  bool spoiled;
  uint64_t last_serial; // before the call
  uint64_t serials[MOST_MADE];
  size_t bytes;
  Recipe recipe;
} Notes;

static int find_made(const Notes *notes, const Buffer *buffer) {
  int i = 0;
  while (i < notes->recipe.made_count && notes->serials[i] != buffer->serial) i++;
  return i;
}

// Gives the first element of the ingredient's array. NULL if the use can be no ingredient.
static const char *find_array(Notes *notes, const Use *use, Ingredient *ingredient) {
  const Buffer *buffer = use->buffer;
  const Call *call = notes->call;
  for (int i = 0; i < call->given_count; i++)
    if (*call->given[i]->buffer == buffer)
      return ingredient->array = i, use->writes && !call->writes_apart ? NULL : call->given[i]->view.data;
  Recipe *recipe = &notes->recipe;
  int made = find_made(notes, buffer);
  if (made == recipe->made_count) {
    // What is read before any work has written it was filled in by the host.
    bool fresh = buffer->serial > notes->last_serial && use->writes && buffer->device == call->device;
    if (!fresh || made == MOST_MADE || (notes->bytes += buffer->bytes) > MOST_BYTES) return NULL;
    notes->serials[recipe->made_count++] = buffer->serial;
    recipe->made[made] = (Strided){.dtype = DTYPE_U8, .rank = 1, .shape = {(int64_t)buffer->bytes}};
  }
  ingredient->array = call->given_count + made;
  return buffer->data;
}

static bool add_step(Notes *notes, const Work *work) {
  Recipe *recipe = &notes->recipe;
  if (work->kind >= WORK_REPLAY || recipe->step_count == MOST_STEPS || work->use_count > MOST_USES) return false;
  RecipeStep *step = &recipe->steps[recipe->step_count++];
  step->work = *work;
  const Arguments *arguments = work->kind == WORK_LAUNCH ? work->launch.arguments : NULL;
  if (arguments) {
    if ((step->number_count = arguments->number_count) > MOST_NUMBERS) return false;
    memcpy(step->numbers, arguments->numbers, (size_t)step->number_count * sizeof(Scalar));
    step->grid = *work->launch.grid;
  }
  for (int i = 0; i < work->use_count; i++) {
    Ingredient *ingredient = &step->ingredients[i];
    const Use *use = &work->uses[i];
    const char *origin = use->bytes ? find_array(notes, use, ingredient) : NULL;
    if (!origin) return false;
    ingredient->use = *use, ingredient->first = use->first - origin;
    if (arguments) ingredient->view = *arguments->arrays[i], ingredient->data = ingredient->view.data - origin;
  }
  return true;
}

static void note_work(WorkObserver *observer, const Work *work) {
  Notes *notes = (Notes *)observer;
  notes->spoiled = notes->spoiled || !work || !add_step(notes, work);
}

void keep_in_recipe(lua_State *L, Runtime *runtime, Front *front, Variant *variant) {
  if (!front_is_library(front)) note_work(runtime->observer, NULL); // a finalizer's
  lua_rawgetp(L, LUA_REGISTRYINDEX, &HOLDS_KEY);
  front_push_hold(L, front, variant);
  lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
  lua_pop(L, 1);
}

// The stack has the call's results. Each must be all of an array that the work wrote.
static bool add_results(lua_State *L, Notes *notes) {
  Recipe *recipe = &notes->recipe;
  if (notes->spoiled || !recipe->step_count || lua_gettop(L) > recipe->made_count) return false;
  for (unsigned taken = 0; recipe->result_count < lua_gettop(L); recipe->result_count++) {
    const Array *array = to_array(L, recipe->result_count + 1);
    if (!array || array->view.read_only || !array->owned || !strided_is_row_major(&array->view)) return false;
    int made = find_made(notes, array->owned);
    if (made == recipe->made_count || taken >> made & 1) return false;
    taken |= 1U << made;
    recipe->made[made] = array->view;
    recipe->results[recipe->result_count] = made;
  }
  return true;
}

// Calls the operation, and pushes the recipe or false after its results. Out of line for the size of its notes.
static __attribute__((noinline)) void call_and_note(lua_State *L, Runtime *runtime, const Call *call) {
  Notes notes = {{note_work}, call, .last_serial = runtime->last_serial, .recipe.key = call->key};
  lua_newtable(L);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &HOLDS_KEY);
  // The arguments stay on the stack, which keeps them alive.
  int count = lua_gettop(L);
  luaL_checkstack(L, count + 1, NULL);
  lua_pushvalue(L, lua_upvalueindex(OPERATION));
  for (int i = 1; i <= count; i++) lua_pushvalue(L, i);
  runtime->observer = &notes.observer;
  int status = lua_pcall(L, count, LUA_MULTRET, 0);
  runtime->observer = NULL;
  if (status != LUA_OK) lua_error(L);
  lua_rotate(L, 1, -count);
  lua_pop(L, count);
  luaL_checkstack(L, 4, NULL);
  bool has_recipe = add_results(L, &notes);
  lua_rawgetp(L, LUA_REGISTRYINDEX, &HOLDS_KEY);
  if (has_recipe) {
    size_t bytes = offsetof(Recipe, steps) + (size_t)notes.recipe.step_count * sizeof(RecipeStep);
    memcpy(lua_newuserdatauv(L, bytes, 1), &notes.recipe, bytes);
    lua_insert(L, -2);
    lua_setiuservalue(L, -2, 1);
  } else {
    lua_pop(L, 1);
    lua_pushboolean(L, false);
  }
}

// ---- Following one

static void queue_step(lua_State *L, const RecipeStep *step, const Array *const *arrays) {
  Work work = step->work;
  Use uses[MOST_USES];
  Strided views[MOST_USES];
  Arguments arguments;
  for (int i = 0; i < work.use_count; i++) {
    const Ingredient *ingredient = &step->ingredients[i];
    const Array *array = arrays[ingredient->array];
    uses[i] = ingredient->use;
    uses[i].buffer = *array->buffer, uses[i].first = array->view.data + ingredient->first;
    if (work.kind != WORK_LAUNCH) continue;
    views[i] = ingredient->view;
    views[i].data = array->view.data + ingredient->data;
    arguments.arrays[i] = &views[i];
  }
  work.uses = uses;
  if (work.kind == WORK_LAUNCH) {
    arguments.array_count = work.use_count, arguments.number_count = step->number_count;
    memcpy(arguments.numbers, step->numbers, (size_t)step->number_count * sizeof(Scalar));
    work.launch.arguments = &arguments, work.launch.grid = &step->grid;
  }
  Error error;
  if (!work_queue(&work, &error)) fail_with(L, &error);
  if (work.kind == WORK_LAUNCH && work.launch.program->tag && work.device->trapped && work.device->is_host &&
      !device_report(work.device, &error))
    fail_with(L, &error);
}

static int follow(lua_State *L, Module *module, const Recipe *recipe, const Call *call) {
  const Array *arrays[MOST_GIVEN + MOST_MADE];
  int first = lua_gettop(L) + 1;
  Array *made[MOST_MADE] = {0};
  for (int i = 0; i < recipe->made_count; i++) {
    const Strided *like = &recipe->made[i];
    arrays[call->given_count + i] = made[i] = array_new(L, call->device, like->dtype, like->rank, like->shape);
  }
  for (int i = 0; i < call->given_count; i++)
    if (!array_device(arrays[i] = call->given[i])) fail(L, "an operand has been freed"); // by a finalizer
  watch_for_interrupts(module);
  for (int i = 0; i < recipe->step_count; i++) queue_step(L, &recipe->steps[i], arrays);
  luaL_checkstack(L, recipe->result_count + 1, NULL);
  for (int i = 0; i < recipe->result_count; i++) {
    lua_pushvalue(L, first + recipe->results[i]);
    made[recipe->results[i]] = NULL;
  }
  for (int i = 0; i < recipe->made_count; i++) {
    if (!made[i]) continue;
    lua_pushvalue(L, first + i);
    array_discard(L);
  }
  return recipe->result_count;
}

// ---- Operations

static int call_plainly(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(OPERATION));
  lua_insert(L, 1);
  lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
  return lua_gettop(L);
}

static void note_first_call(lua_State *L, lua_Integer hash) {
  lua_Integer count = lua_tointeger(L, lua_upvalueindex(CALL_COUNT)) % MOST_CALLS + 1;
  if (count == 1) {
    lua_newtable(L);
    lua_replace(L, lua_upvalueindex(CALLS));
  }
  lua_pushinteger(L, count);
  lua_replace(L, lua_upvalueindex(CALL_COUNT));
  lua_pushboolean(L, true);
  lua_rawseti(L, lua_upvalueindex(CALLS), hash);
}

static int call_with_recipes(lua_State *L) {
  Call call;
  if (!describe_call(L, &call)) return call_plainly(L);
  call.writes_apart = lua_toboolean(L, lua_upvalueindex(WRITES_APART));
  Module *module = module_of(L);
  Runtime *runtime = &module->runtime;
  // These would have to keep the variants alive too.
  if (runtime->capture || runtime->observer) return call_plainly(L);
  if (must_await(module)) return call_plainly(L);
  lua_Integer hash = (lua_Integer)XXH3_64bits(call.key.words, key_bytes(&call.key));
  int type = lua_rawgeti(L, lua_upvalueindex(CALLS), hash);
  const Recipe *recipe = lua_touserdata(L, -1);
  if (recipe && recipe->key.length == call.key.length &&
      !memcmp(recipe->key.words, call.key.words, key_bytes(&call.key)))
    return follow(L, module, recipe, &call);
  bool again = type == LUA_TBOOLEAN && lua_toboolean(L, -1);
  lua_pop(L, 1);
  if (again) {
    call_and_note(L, runtime, &call);
    lua_rawseti(L, lua_upvalueindex(CALLS), hash);
    return lua_gettop(L);
  }
  if (type == LUA_TNIL) note_first_call(L, hash);
  return call_plainly(L);
}

int core_with_recipes(lua_State *L) {
  lua_settop(L, WRITES_APART);
  lua_newtable(L);
  lua_pushinteger(L, 0);
  lua_pushcclosure(L, call_with_recipes, CALL_COUNT);
  return 1;
}
