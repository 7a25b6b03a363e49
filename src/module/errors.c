#include <stdio.h>
#include <string.h>

#include "front/front.h"
#include "module/module.h"

enum { LONGEST_STRING_SHOWN = 40 };

static void push_located(lua_State *L, const char *message) {
  push_user_line(L);
  lua_pushstring(L, message);
  lua_concat(L, 2);
}

void fail_with(lua_State *L, const Error *error) {
  luaL_checkstack(L, 2, NULL);
  if (error->located)
    lua_pushstring(L, error->message);
  else
    push_located(L, error->message);
  lua_error(L);
  __builtin_unreachable();
}

void fail(lua_State *L, const char *format, ...) {
  Error error;
  va_list arguments;
  va_start(arguments, format);
  error_set_list(&error, format, arguments);
  va_end(arguments);
  fail_with(L, &error);
}

// Whether a message has plainly gone on to its words here, in which "cuda:0: " or a quoted path is no position.
static bool is_prose(const char *at) { return !strncmp(at, ": ", 2) || !strncmp(at, " '", 2); }

// What follows a leading "chunk:line: ", or NULL. The name of a chunk that is a string, in brackets, may hold anything.
static const char *after_position(const char *message) {
  for (size_t i = 0; i < LUA_IDSIZE && message[i] && message[i] != '\n'; i++) {
    if (*message != '[' && is_prose(message + i)) break;
    size_t digits = message[i] == ':' ? strspn(message + i + 1, "0123456789") : 0;
    if (digits && !strncmp(message + i + 1 + digits, ": ", 2)) return message + i + digits + 3;
  }
  return NULL;
}

int relocate_error(lua_State *L) {
  if (lua_type(L, 1) != LUA_TSTRING) return 1;
  const char *message = lua_tostring(L, 1), *prefix = &LIBRARY_CHUNK[1];
  while (!strncmp(message, prefix, strlen(prefix)) && after_position(message)) message = after_position(message);
  lua_Debug frame;
  int level = 1;
  while (lua_getstack(L, level, &frame) && lua_getinfo(L, "S", &frame) && *frame.what == 'C') level++;
  bool from_library = lua_getstack(L, level, &frame) && chunk_is_library(frame.source);
  if (after_position(message))
    lua_pushstring(L, message);
  else if (from_library || message != lua_tostring(L, 1))
    push_located(L, message);
  return 1;
}

bool is_interrupt_error(lua_State *L, int index) {
  static const char WORD[] = "interrupted";
  if (lua_type(L, index) != LUA_TSTRING) return false;
  size_t length, word = strlen(WORD);
  const char *message = lua_tolstring(L, index, &length);
  length -= length && message[length - 1] == '!'; // as an interpreter has it
  return length >= word && !memcmp(message + length - word, WORD, word);
}

const char *show_value(lua_State *L, int index) {
  index = lua_absindex(L, index);
  luaL_checkstack(L, 4, NULL);
  switch (lua_type(L, index)) {
  case LUA_TNONE:
  case LUA_TNIL: return lua_pushstring(L, "nil");
  case LUA_TBOOLEAN:
  case LUA_TNUMBER: return luaL_tolstring(L, index, NULL);
  case LUA_TSTRING:
    return lua_rawlen(L, index) <= LONGEST_STRING_SHOWN ? lua_pushfstring(L, "'%s'", lua_tostring(L, index))
                                                        : lua_pushstring(L, "a long string");
  default: {
    int type = luaL_getmetafield(L, index, "__name");
    lua_pushfstring(L, "a %s", type == LUA_TSTRING ? lua_tostring(L, -1) : luaL_typename(L, index));
    if (type != LUA_TNIL) lua_remove(L, -2);
    return lua_tostring(L, -1);
  }
  }
}

const char *show_list(lua_State *L, int count, const int64_t *items) {
  char text[MAX_RANK * sizeof "-9223372036854775808, "] = "";
  for (int i = 0, length = 0; i < count; i++)
    length += snprintf(text + length, sizeof text - (size_t)length, "%s%lld", i ? ", " : "", (long long)items[i]);
  luaL_checkstack(L, 2, NULL);
  return lua_pushfstring(L, "{%s}", text);
}
