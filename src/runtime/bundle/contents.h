// What a bundle holds, and its bytes, which docs/bundles.md lays out.
#pragma once

#include <string.h>

#include "base/text.h"
#include "runtime/cache.h"

// A zero byte follows them.
typedef struct Field {
  const char *bytes;
  size_t length;
} Field;

// One that a script was recorded for.
typedef struct BundledGpu {
  const char *arch;
  int multiprocessors;
} BundledGpu;

typedef struct BundledKernel {
  const char *arch, *name;
  // The digest and the facts only find it. That its source is the one which a launch needs is what lets it run.
  CacheKey digest, source;
  Field facts;
  const char *traits; // for messages: see traits.c
  const char *entry;
  Field binary, portable; // the second may be empty
} BundledKernel;

// Something that the library's Lua chose while it was recorded. A key may have several, of which the latest comes last.
typedef struct BundledNote {
  CacheKey key;
  const char *text;
} BundledNote;

// Zeroed, it is empty.
typedef struct Bundle {
  Arena arena;
  VECTOR(BundledGpu) gpus;
  VECTOR(BundledKernel) kernels;
  VECTOR(BundledNote) notes;
} Bundle;

// That of the public header, which only the module sees.
extern const char bundle_version[];

static inline bool keys_equal(CacheKey a, CacheKey b) { return a.high == b.high && a.low == b.low; }

// A bundle holds no two that are equal.
static inline bool gpus_equal(BundledGpu a, BundledGpu b) {
  return !strcmp(a.arch, b.arch) && a.multiprocessors == b.multiprocessors;
}
static inline bool notes_equal(BundledNote a, BundledNote b) {
  return keys_equal(a.key, b.key) && !strcmp(a.text, b.text);
}
static inline bool kernels_equal(const BundledKernel *a, const BundledKernel *b) {
  return keys_equal(a->source, b->source) && keys_equal(a->digest, b->digest) && a->facts.length == b->facts.length &&
         !memcmp(a->facts.bytes, b->facts.bytes, a->facts.length);
}

// These add all that the bytes hold, or nothing. The bytes are copied, and `name` is what an error calls them.
bool bundle_add_bytes(Bundle *bundle, const void *bytes, size_t length, const char *name, Error *error);
bool bundle_add_file(Bundle *bundle, const char *path, Error *error);
// These two run inside arena_run.
void bundle_write(const Bundle *bundle, Text *to);
// Adds such as " sm_80:108,sm_90a:132".
void bundle_list_gpus(const Bundle *bundle, Text *text);
