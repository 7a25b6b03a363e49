// A file open for reading, for the codecs that give other bytes than the file's own.
#pragma once

#include <time.h>

#include "files/codecs.h"

typedef struct Input Input;

typedef struct InputOps {
  // Gives bytes that lie within `input->bytes`, or raises an error. It must not allocate from Lua if it succeeds.
  void (*fetch)(lua_State *L, Input *input, void *to, size_t offset, size_t bytes);
  void (*close)(Input *input);
} InputOps;

// A codec may make this the first member of a larger struct.
struct Input {
  const InputOps *ops; // NULL once it is closed
  size_t bytes;        // that Lua sees
  int descriptor;
  size_t file_bytes;
  struct timespec modified;
};

// Pushes a zeroed input of `size` bytes, which counts as closed until it has `ops`.
void *push_input(lua_State *L, size_t size);
Input *check_input(lua_State *L, int index);
// A file that has changed since it was opened would give parts of two versions.
void check_unchanged(lua_State *L, const Input *input);
