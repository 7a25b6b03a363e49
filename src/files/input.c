// A file mapped for reading. The mapping is private: writing to an array that lies in it never changes the file.
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files/codecs.h"
#include "ir/ir.h"

#define INPUT "gpu.codecs.input"

// Shared by the input and the arrays made from it.
typedef struct Mapping {
  uint8_t *data;
  size_t bytes;
  atomic_long users;
} Mapping;

static void mapping_drop(void *context) {
  Mapping *mapping = context;
  if (--mapping->users) return;
  if (mapping->data) munmap(mapping->data, mapping->bytes);
  free(mapping);
}

// NULL, or why not.
static const char *map_descriptor(Mapping *mapping, int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status)) return strerror(errno);
  if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a regular file";
  if (!status.st_size) return "it is empty";
  void *data = mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  if (data == MAP_FAILED) return strerror(errno);
  mapping->data = data;
  mapping->bytes = (size_t)status.st_size;
  return NULL;
}

static Mapping *check_mapping(lua_State *L, int index) {
  Mapping **input = luaL_checkudata(L, index, INPUT);
  if (!*input) codec_fail(L, "it is closed");
  return *input;
}

const uint8_t *check_input(lua_State *L, int index, size_t *bytes) {
  const Mapping *mapping = check_mapping(L, index);
  *bytes = mapping->bytes;
  return mapping->data;
}

static int input_length(lua_State *L) {
  lua_pushinteger(L, (lua_Integer)check_mapping(L, 1)->bytes);
  return 1;
}

// Fewer bytes than asked for, where the file ends.
static int input_read(lua_State *L) {
  const Mapping *mapping = check_mapping(L, 1);
  size_t offset = (size_t)luaL_checkinteger(L, 2), bytes = (size_t)luaL_checkinteger(L, 3);
  if (offset > mapping->bytes) offset = mapping->bytes;
  if (bytes > mapping->bytes - offset) bytes = mapping->bytes - offset;
  lua_pushlstring(L, (const char *)mapping->data + offset, bytes);
  return 1;
}

static void copy_elements(uint8_t *to, const uint8_t *from, size_t bytes, DType dtype, bool swap) {
  size_t flip = (size_t)dtype_bytes(dtype) - 1;
  if (dtype == DTYPE_BOOL)
    for (size_t i = 0; i < bytes; i++) to[i] = from[i] != 0;
  else if (swap)
    for (size_t i = 0; i < bytes; i++) to[i] = from[i ^ flip];
  else
    memcpy(to, from, bytes);
}

// The mode "share" uses the mapping itself wherever the elements can stay as they are; "swap" copies big-endian ones.
static int input_array(lua_State *L) {
  enum { SHARE, COPY, SWAP };
  Mapping *mapping = check_mapping(L, 1);
  size_t offset = (size_t)luaL_checkinteger(L, 2);
  DType dtype = check_dtype(L, 3);
  lua_Integer rank = luaL_len(L, 4);
  int mode = luaL_checkoption(L, 5, NULL, (const char *[]){"share", "copy", "swap", NULL});
  if (rank > MAX_RANK) codec_fail(L, "it holds an array with %lld axes, and the limit is %d", rank, MAX_RANK);

  int64_t shape[MAX_RANK];
  size_t bytes = (size_t)dtype_bytes(dtype);
  bool overflow = false, empty = false;
  for (int axis = 0; axis < rank; axis++) {
    lua_geti(L, 4, axis + 1);
    shape[axis] = lua_tointeger(L, -1);
    lua_pop(L, 1);
    empty |= !shape[axis];
    overflow |= __builtin_mul_overflow(bytes, shape[axis], &bytes);
  }
  if (empty) bytes = 0, overflow = false; // its other sides may still be refused, for what they are
  if (overflow || offset > mapping->bytes || bytes > mapping->bytes - offset)
    codec_fail(L, "it holds an array that is larger than the file");

  uint8_t *data = mapping->data + offset;
  if (mode != SHARE || dtype == DTYPE_BOOL || offset % (size_t)dtype_bytes(dtype)) {
    copy_elements(push_new_array(L, dtype, (int)rank, shape), data, bytes, dtype, mode == SWAP);
    return 1;
  }
  gputile_array array = {.data = data, .device = "cpu", .dtype = dtype_name(dtype), .shape = shape, .ndim = (int)rank};
  if (gputile_wrap(L, NULL, &array, mapping_drop, mapping)) codec_fail(L, "%s", gputile_error(L));
  mapping->users++;
  return 1;
}

static int input_close(lua_State *L) {
  Mapping **input = lua_touserdata(L, 1);
  if (*input) mapping_drop(*input);
  *input = NULL;
  return 0;
}

int input_open(lua_State *L) {
  static const luaL_Reg methods[] = {{"__len", input_length}, {"read", input_read}, {"array", input_array}, {0}};
  const char *path = luaL_checkstring(L, 1);
  Mapping **input = push_owner(L, INPUT, sizeof *input, input_close, methods);
  *input = calloc(1, sizeof **input);
  if (!*input) codec_fail(L, "not enough memory");
  (*input)->users = 1;

  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe must not keep us waiting
  if (descriptor < 0) codec_fail(L, "%s", strerror(errno));
  const char *problem = map_descriptor(*input, descriptor);
  close(descriptor);
  if (problem) codec_fail(L, "%s", problem);
  return 1;
}
