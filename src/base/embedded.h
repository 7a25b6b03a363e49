// The project's Lua files and preludes, compiled in by embed.lua so that each product is one file.
#pragma once

#include <stddef.h>

typedef struct EmbeddedFile {
  const char *path;  // from the project's root, such as "lua/gpu/optim.lua"
  const char *bytes; // followed by a zero byte
  size_t length;
} EmbeddedFile;

// Ends with one whose path is NULL.
extern const EmbeddedFile embedded_files[];

// NULL if there is no such file.
const EmbeddedFile *embedded_find(const char *path);
