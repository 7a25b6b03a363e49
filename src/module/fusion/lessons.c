// What a call will give, without running it. No operation has a second rule for its checks and its result's shape: the
// first call with each signature is a dry run of the operation itself, and what that shows is remembered.
#include <stdlib.h>
#include <string.h>

#include "module/fusion/record.h"

enum { LESSON_PLACES = 4096, DEEPEST_TABLE = 3 };

// ---- Reading the arguments

static bool read_value(lua_State *L, int index, int depth, Given *given);

static bool read_table(lua_State *L, int index, int depth, struct Item *item, Given *given) {
  if (depth == DEEPEST_TABLE || lua_getmetatable(L, index)) return false;
  *item = (struct Item){OPERAND_TABLE, .integer = 0};
  for (lua_pushnil(L); lua_next(L, index); lua_pop(L, 1), item->integer++) {
    int value = lua_gettop(L);
    if (!read_value(L, value - 1, depth + 1, given) || !read_value(L, value, depth + 1, given)) return false;
  }
  return true;
}

// False for what a record cannot hold. A function is such, since what it refers to could change before it is run.
static bool read_value(lua_State *L, int index, int depth, Given *given) {
  if (given->count == MOST_OPERANDS) return false;
  struct Item *item = &given->items[given->count++];
  switch (lua_type(L, index)) {
  case LUA_TNIL: *item = (struct Item){OPERAND_NIL, .integer = 0}; return true;
  case LUA_TBOOLEAN: *item = (struct Item){OPERAND_BOOLEAN, .integer = lua_toboolean(L, index)}; return true;
  case LUA_TNUMBER:
    *item = lua_isinteger(L, index) ? (struct Item){OPERAND_INTEGER, .integer = lua_tointeger(L, index)}
                                    : (struct Item){OPERAND_FLOAT, .number = lua_tonumber(L, index)};
    return true;
  case LUA_TSTRING:
    *item = (struct Item){OPERAND_TEXT, .text = lua_tostring(L, index)};
    return lua_rawlen(L, index) <= LONGEST_TEXT && lua_rawlen(L, index) == strlen(item->text);
  case LUA_TTABLE: return read_table(L, index, depth, item, given);
  default:
    *item = (struct Item){OPERAND_ARRAY, .array = to_array(L, index)};
    given->array_count++;
    return item->array && !item->array->is_tile;
  }
}

// A plan sees each piece of memory in one dtype, and a bitcast may have given it another.
static bool keeps_dtypes(lua_State *L, Record *record, const Given *given) {
  const struct Item *end = given->items + given->count;
  for (const struct Item *item = given->items; item < end; item++) {
    if (item->kind != OPERAND_ARRAY) continue;
    DType dtype = item->array->view.dtype;
    const Slot *slot = find_slot(L, record, item->array);
    if (slot && slot->dtype != dtype) return false;
    if (slot || dtype == array_owner(item->array)->view.dtype) continue;
    for (const struct Item *other = given->items; other < end; other++)
      if (other->kind == OPERAND_ARRAY && *other->array->buffer == *item->array->buffer &&
          other->array->view.dtype != dtype)
        return false;
  }
  return true;
}

// ---- Signatures

static int64_t *sign_array(int64_t *word, const Array *array) {
  const Strided *view = &array->view;
  *word++ = (int64_t)(uintptr_t)array_device(array);
  *word++ = view->dtype << 16 | view->rank << 8 | view->read_only;
  memcpy(word, view->shape, (size_t)view->rank * sizeof *word);
  return word + view->rank;
}

// The value of a Lua integer can decide a result's dtype, or be an error, only if it meets an array of no floats.
static CacheKey sign(const Operation *operation, const Given *given) {
  int64_t words[1 + MOST_OPERANDS * (3 + MAX_RANK)], *word = words;
  const struct Item *end = given->items + given->count;
  bool all_floats = true;
  for (const struct Item *item = given->items; item < end; item++)
    all_floats &= item->kind != OPERAND_ARRAY || dtype_is_float(item->array->view.dtype) ||
                  dtype_is_complex(item->array->view.dtype);
  *word++ = (int64_t)(uintptr_t)operation;
  for (const struct Item *item = given->items; item < end; item++) {
    *word++ = item->kind;
    if (item->kind == OPERAND_ARRAY) {
      word = sign_array(word, item->array);
    } else if (item->kind == OPERAND_TEXT) {
      strncpy((char *)word, item->text, LONGEST_TEXT + 1);
      word += (LONGEST_TEXT + 1) / sizeof *word;
    } else if (!operation->takes_any_number || (item->kind != OPERAND_FLOAT && item->kind != OPERAND_INTEGER) ||
               (item->kind == OPERAND_INTEGER && !all_floats)) {
      memcpy(word++, &item->integer, sizeof *word);
    }
  }
  return cache_key((const char *)words, (size_t)(word - words) * sizeof *word);
}

// ---- Learning

// Which operand a result is. An array that is given twice is taken to be written where `out` has it.
static int find_target(const Given *given, const Array *result) {
  int first = -1;
  bool in_out = false;
  for (int i = 0; i < given->count; i++) {
    const struct Item *item = &given->items[i];
    if (item->kind == OPERAND_TEXT) in_out = !strcmp(item->text, "out");
    if (item->kind != OPERAND_ARRAY || item->array != result) continue;
    if (in_out) return i;
    if (first < 0) first = i;
  }
  return first;
}

// The treatment is at `first` on the stack, and the results follow it. False unless a lesson can describe them.
static bool read_lesson(lua_State *L, int first, const Given *given, Lesson *lesson) {
  lesson->treatment = (Treatment)lua_tointeger(L, first);
  lesson->result_count = lua_gettop(L) - first;
  if (lesson->result_count > MOST_RESULTS) return false;
  for (int i = 0; i < lesson->result_count; i++) {
    const Array *result = to_array(L, first + 1 + i);
    if (!result) return false;
    lesson->targets[i] = find_target(given, result);
    // A plan takes the new results to be the last.
    if (i && lesson->targets[i] >= 0 && (lesson->targets[0] < 0 || lesson->targets[i] == lesson->targets[0]))
      return false;
    if (lesson->targets[i] >= 0) continue;
    if (*result->buffer || array_owner(result)->pending.slot >= 0 || !strided_is_row_major(&result->view)) return false;
    lesson->dtypes[i] = result->view.dtype, lesson->device = array_device(result);
    lesson->ranks[i] = result->view.rank;
    memcpy(lesson->shapes[i], result->view.shape, sizeof lesson->shapes[i]);
  }
  return true;
}

static int call_dry_run(lua_State *L) {
  library_call(L, "gpu.fusion.treatments", "learn", lua_gettop(L), LUA_MULTRET);
  return lua_gettop(L);
}

// False if the dry run fails. Running the call at once then raises the error, at its own line.
static bool learn(lua_State *L, Module *module, const Operation *operation, int function, const Given *given,
                  Lesson *lesson) {
  int count = lua_gettop(L);
  luaL_checkstack(L, count + 3, NULL);
  lua_pushcfunction(L, call_dry_run);
  lua_pushstring(L, operation->name);
  lua_pushvalue(L, function);
  for (int index = 1; index <= count; index++) lua_pushvalue(L, index);
  bool collects = lua_gc(L, LUA_GCISRUNNING) == 1; // the work of a finalizer would be dropped too
  if (collects) lua_gc(L, LUA_GCSTOP);
  module->dry_run = true;
  int status = lua_pcall(L, count + 2, LUA_MULTRET, 0);
  module->dry_run = false;
  if (collects) lua_gc(L, LUA_GCRESTART);
  // Whatever interrupts a script does so by a hook, which it takes away as it raises its error.
  if (status != LUA_OK && (lua_type(L, -1) != LUA_TSTRING || is_interrupt_error(L, -1))) lua_error(L);
  bool learnt = status == LUA_OK && read_lesson(L, count + 1, given, lesson);
  lua_settop(L, count);
  return learnt;
}

static Lesson *place_of(const Record *record, CacheKey signature) {
  for (uint64_t at = signature.low;; at++) {
    Lesson *place = &record->lessons[at % LESSON_PLACES];
    if (!place->is_known || !memcmp(&place->signature, &signature, sizeof signature)) return place;
  }
}

Lesson find_lesson(lua_State *L, Record *record, const Operation *operation, int function, Given *given) {
  static const Lesson AT_ONCE = {.treatment = TREAT_AT_ONCE};
  int count = lua_gettop(L);
  given->count = given->array_count = 0;
  for (int index = 1; index <= count; index++)
    if (!read_value(L, index, 0, given)) return lua_settop(L, count), AT_ONCE;
  if (!given->array_count || !keeps_dtypes(L, record, given)) return AT_ONCE;

  if (!record->lessons && !(record->lessons = calloc(LESSON_PLACES, sizeof(Lesson)))) fail(L, "not enough memory");
  CacheKey signature = sign(operation, given);
  const Lesson *known = place_of(record, signature);
  if (known->is_known) return *known;
  Lesson lesson = {signature, .is_known = true};
  if (!learn(L, record->module, operation, function, given, &lesson)) return AT_ONCE;
  if (record->lesson_count++ == LESSON_PLACES / 2) {
    memset(record->lessons, 0, LESSON_PLACES * sizeof(Lesson));
    record->lesson_count = 1;
  }
  return *place_of(record, signature) = lesson;
}
