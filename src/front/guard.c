// The path of every launch. It allocates only to remember the code of a closure that it has not seen before.
#include "front/guard.h"

#include <lauxlib.h>
#include <string.h>

#include "front/complex.h"

enum { OUTLINE_INTEGER = LUA_NUMTYPES, OUTLINE_TRUE, OUTLINE_ARRAY, OUTLINE_COMPLEX };

// lua_dump writes a few bytes at a time, which is slow to hash.
typedef struct CodeHash {
  uint64_t hash;
  size_t length;
  char pending[1024];
} CodeHash;

static void flush_code(CodeHash *code) {
  code->hash = hash_pair(code->hash, hash_bytes(code->pending, code->length));
  code->length = 0;
}

static int add_code(lua_State *L, const void *bytes, size_t length, void *context) {
  (void)L;
  CodeHash *code = context;
  if (code->length + length > sizeof code->pending) flush_code(code);
  if (length > sizeof code->pending) {
    code->hash = hash_pair(code->hash, hash_bytes(bytes, length));
  } else if (length) { // Lua 5.5 ends with a null pointer
    memcpy(code->pending + code->length, bytes, length);
    code->length += length;
  }
  return 0;
}

__attribute__((noinline)) static uint64_t function_outline(lua_State *L, const Front *front, int index) {
  luaL_checkstack(L, 4, NULL);
  int top = lua_gettop(L);
  front_push(L, front, FRONT_CODES);
  lua_pushvalue(L, index);
  uint64_t outline;
  if (lua_rawget(L, top + 1) != LUA_TNIL) {
    outline = (uint64_t)lua_tointeger(L, -1);
  } else if (lua_iscfunction(L, index)) {
    outline = hash_pair(LUA_TFUNCTION, (uintptr_t)lua_tocfunction(L, index));
  } else {
    CodeHash code;
    code.hash = code.length = 0;
    lua_pushvalue(L, index);
    lua_dump(L, add_code, &code, false);
    flush_code(&code);
    outline = code.hash;
    lua_pushinteger(L, (lua_Integer)outline);
    lua_rawset(L, top + 1);
  }
  lua_settop(L, top);
  return outline;
}

__attribute__((always_inline)) static inline Sight look_at_type(lua_State *L, const Front *front, int index, int type) {
  if (type == LUA_TNUMBER && lua_isinteger(L, index))
    return (Sight){OUTLINE_INTEGER, .number.i = lua_tointeger(L, index)};
  Sight sight = {.outline = (uint64_t)type};
  if (type == LUA_TNUMBER) {
    sight.number.f = lua_tonumber(L, index);
  } else if (type == LUA_TBOOLEAN && lua_toboolean(L, index)) {
    sight.outline = OUTLINE_TRUE;
  } else if (type == LUA_TSTRING) {
    size_t length;
    const char *bytes = lua_tolstring(L, index, &length);
    sight.outline = hash_bytes(bytes, length);
  } else if (type == LUA_TFUNCTION) {
    sight.outline = function_outline(L, front, index);
  } else if (type == LUA_TTABLE && luaL_getmetafield(L, index, COMPLEX_FIELD)) {
    lua_pop(L, 1);
    sight.outline = OUTLINE_COMPLEX, sight.is_complex = true;
  }
  return sight;
}

__attribute__((always_inline)) static inline Sight look(lua_State *L, const Front *front, int index) {
  const Strided *array = front->host->to_array(L, index);
  if (array) return (Sight){OUTLINE_ARRAY | (uint64_t)array->dtype << 8 | (uint64_t)array->rank << 16, .array = array};
  if (lua_isinteger(L, index)) return (Sight){OUTLINE_INTEGER, .number.i = lua_tointeger(L, index)};
  return look_at_type(L, front, index, lua_type(L, index));
}

Sight guard_look(lua_State *L, const Front *front, int index) { return look(L, front, index); }

uint64_t guard_arguments(lua_State *L, const Front *front, int first, int count, Arguments *arguments) {
  uint64_t signature = 0;
  int arrays = 0, numbers = 0;
  for (int index = first; index < first + count; index++) {
    Sight sight = look(L, front, index);
    if (sight.array) {
      if (arrays == MAX_ARRAYS) front_raise(L, "a launch can pass at most %d arrays", MAX_ARRAYS);
      arguments->arrays[arrays++] = sight.array;
    } else if (sight.outline == OUTLINE_INTEGER || sight.outline == LUA_TNUMBER) {
      if (numbers == MAX_NUMBERS)
        front_raise(L, "a launch can pass at most %d numbers; put them in an array", MAX_NUMBERS);
      arguments->numbers[numbers++] = sight.number;
    }
    signature = hash_pair(signature, sight.outline);
  }
  return signature;
}

static lua_Integer count_keys(lua_State *L, int table) {
  lua_Integer count = 0;
  for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) count++;
  return count;
}

__attribute__((always_inline)) static inline void read_slot(lua_State *L, const Guard *guard, int from, int other) {
  switch (guard->read) {
  case READ_PIN: return;
  case READ_SLOT: lua_pushvalue(L, from); return;
  case READ_UPVALUE: lua_getupvalue(L, from, (int)guard->key.i); return;
  case READ_AT_INTEGER: lua_rawgeti(L, from, guard->key.i); return;
  case READ_LENGTH: lua_pushinteger(L, (lua_Integer)lua_rawlen(L, from)); return;
  case READ_KEY_COUNT: lua_pushinteger(L, count_keys(L, from)); return;
  case READ_EQUALITY: lua_pushboolean(L, lua_rawequal(L, from, other)); return;
  case READ_METATABLE:
    if (!lua_getmetatable(L, from)) lua_pushnil(L);
    return;
  case READ_AT_STRING: lua_pushlstring(L, guard->key_bytes, (size_t)guard->key.i); break;
  case READ_AT_FLOAT: lua_pushnumber(L, guard->key.f); break;
  case READ_AT_BOOLEAN: lua_pushboolean(L, (int)guard->key.i); break;
  case READ_AT_SLOT: lua_pushvalue(L, other); break;
  }
  lua_rawget(L, from);
}

void guard_read(lua_State *L, const Guard *guard, int from, int other) { read_slot(L, guard, from, other); }

static int slot_index(int slot, int first_argument, int first_slot) {
  return slot < 0 ? first_argument + ~slot : first_slot + slot;
}

uint64_t guard_ask(lua_State *L, const Front *front, const Guard *guard, int first, int base, int index,
                   Arguments *taken) {
  if (guard->read == READ_PIN)
    return (uint64_t)(guard->key.i < 0 ? taken->numbers[guard->from].i
                                       : taken->arrays[guard->from]->shape[guard->key.i]);
  Check check = guard->check; // the read may run a finalizer that frees the guard
  int64_t expected = guard->expected;
  bool has_other = guard->read == READ_AT_SLOT || guard->read == READ_EQUALITY;
  read_slot(L, guard, slot_index(guard->from, first, base), has_other ? slot_index((int)guard->key.i, first, base) : 0);
  if (check == CHECK_MODULE) return (intptr_t)lua_topointer(L, index) == expected;
  if (check == CHECK_SAME) return (uint64_t)lua_rawequal(L, index, slot_index((int)expected, first, base));
  int type = lua_type(L, index); // unlike arguments, most of these are no arrays
  Sight sight = type == LUA_TUSERDATA ? look(L, front, index) : look_at_type(L, front, index, type);
  if (check == TAKE_NUMBER) taken->numbers[expected] = sight.number;
  if (check == TAKE_ARRAY) taken->arrays[expected] = sight.array;
  return check == CHECK_NUMBER ? hash_pair(sight.outline, (uint64_t)sight.number.i) : sight.outline;
}

uint64_t guard_expectation(const Guard *guard) {
  if (guard->read == READ_PIN) return (uint64_t)guard->expected;
  if (guard->check == CHECK_MODULE || guard->check == CHECK_SAME) return true;
  return guard->check == CHECK_NUMBER ? hash_pair(guard->outline, (uint64_t)guard->expected) : guard->outline;
}

uint64_t guard_step(const Guard *guard) {
  return hash_pair(guard->read,
                   guard->key_bytes ? hash_bytes(guard->key_bytes, (size_t)guard->key.i) : (uint64_t)guard->key.i);
}

uint64_t guard_question(const Guard *guard) {
  uint64_t hash = hash_pair(hash_pair(guard_step(guard), (uint64_t)guard->from), guard->check);
  return guard->check == CHECK_NUMBER ? hash : hash_pair(hash, (uint64_t)guard->expected);
}
