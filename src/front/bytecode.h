// Between the two halves of the decoder: dump.c reads what lua_dump wrote, and bytecode.c translates the instructions.
#pragma once

#include <lua.h>

#include "front/proto.h"

// Lua 5.4 otherwise. It is tested in plain `if`s, so that a build for either checks the code for both.
enum { IS_LUA_55 = LUA_VERSION_NUM == 505 };

// A function's code as Lua has it.
typedef struct Bytecode {
  int count;
  uint32_t *words;
  int *lines; // for each word; 0 in a stripped chunk
  Operand *constants;
  Proto *children;
  bool has_vararg_table; // Lua makes a table for its named `...`
} Bytecode;

// Sets .code, .code_count and .is_empty, and moves the scopes of .locals from Lua's instructions to the new ones.
void bytecode_translate(Arena *arena, const Bytecode *bytecode, Proto *proto);
