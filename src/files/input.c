// A file open for reading. Its bytes are copied and never mapped, so nothing that is later done to it reaches an array.
#include "files/input.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ir/ir.h"

#define INPUT "gpu.codecs.input"

Input *check_input(lua_State *L, int index) {
  Input *input = luaL_checkudata(L, index, INPUT);
  if (!input->ops) codec_fail(L, "it is closed");
  return input;
}

static _Noreturn void fail_changed(lua_State *L) { codec_fail(L, "it changed while it was being read"); }

void check_unchanged(lua_State *L, const Input *input) {
  struct stat now;
  if (fstat(input->descriptor, &now)) codec_fail(L, "%s", strerror(errno));
  if ((size_t)now.st_size != input->file_bytes || now.st_mtim.tv_sec != input->modified.tv_sec ||
      now.st_mtim.tv_nsec != input->modified.tv_nsec)
    fail_changed(L);
}

static void fetch_file(lua_State *L, Input *input, void *to, size_t offset, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    ssize_t count = pread(input->descriptor, (char *)to + done, bytes - done, (off_t)(offset + done));
    if (!count) fail_changed(L);
    if (count > 0)
      done += (size_t)count;
    else if (errno != EINTR)
      codec_fail(L, "%s", strerror(errno));
  }
  check_unchanged(L, input);
}

static void close_file(Input *input) { close(input->descriptor); }

const uint8_t *push_contents(lua_State *L, int index, size_t *bytes) {
  Input *input = check_input(L, index);
  uint8_t *contents = lua_newuserdatauv(L, input->bytes, 0);
  input->ops->fetch(L, input, contents, 0, input->bytes);
  *bytes = input->bytes;
  return contents;
}

static int input_length(lua_State *L) {
  lua_pushinteger(L, (lua_Integer)check_input(L, 1)->bytes);
  return 1;
}

// Fewer bytes than asked for, where the file ends.
static int input_read(lua_State *L) {
  Input *input = check_input(L, 1);
  size_t offset = (size_t)luaL_checkinteger(L, 2), bytes = (size_t)luaL_checkinteger(L, 3);
  if (offset > input->bytes) offset = input->bytes;
  if (bytes > input->bytes - offset) bytes = input->bytes - offset;
  luaL_Buffer text;
  input->ops->fetch(L, input, luaL_buffinitsize(L, &text, bytes), offset, bytes);
  luaL_pushresultsize(&text, bytes);
  return 1;
}

static void swap_bytes(void *data, size_t count, int width) {
  for (uint16_t *at = data, *end = at + (width == 2 ? count : 0); at < end; at++) *at = __builtin_bswap16(*at);
  for (uint32_t *at = data, *end = at + (width == 4 ? count : 0); at < end; at++) *at = __builtin_bswap32(*at);
  for (uint64_t *at = data, *end = at + (width == 8 ? count : 0); at < end; at++) *at = __builtin_bswap64(*at);
}

static int input_array(lua_State *L) {
  Input *input = check_input(L, 1);
  size_t offset = (size_t)luaL_checkinteger(L, 2);
  DType dtype = check_dtype(L, 3);
  lua_Integer rank = luaL_len(L, 4);
  bool big_endian = lua_toboolean(L, 5), is_new = lua_isnoneornil(L, 6);
  if (rank > MAX_RANK) codec_fail(L, "it holds an array with %lld axes, and the limit is %d", rank, MAX_RANK);

  int64_t shape[MAX_RANK];
  size_t width = (size_t)dtype_bytes(dtype), bytes = width;
  bool overflow = false, empty = false;
  for (int axis = 0; axis < rank; axis++) {
    lua_geti(L, 4, axis + 1);
    shape[axis] = lua_tointeger(L, -1);
    lua_pop(L, 1);
    empty |= !shape[axis];
    overflow |= __builtin_mul_overflow(bytes, shape[axis], &bytes);
  }
  if (empty) bytes = 0, overflow = false; // its other sides may still be refused, for what they are
  if (overflow || offset > input->bytes || bytes > input->bytes - offset)
    codec_fail(L, "it holds an array that is larger than the file");

  size_t count = 0;
  uint8_t *data = is_new ? push_new_array(L, dtype, (int)rank, shape) : check_array(L, 6, &dtype, &count).data;
  luaL_argcheck(L, is_new || count * (size_t)dtype_bytes(dtype) == bytes, 6, "it has another size");
  input->ops->fetch(L, input, data, offset, bytes);
  if (dtype_is_complex(dtype)) width /= 2;
  if (big_endian) swap_bytes(data, bytes / width, (int)width);
  // As a kernel would have written them.
  for (size_t i = 0; dtype == DTYPE_BOOL && i < bytes; i++) data[i] = data[i] != 0;
  return 1;
}

static int input_close(lua_State *L) {
  Input *input = lua_touserdata(L, 1);
  if (input->ops) input->ops->close(input);
  input->ops = NULL;
  return 0;
}

void *push_input(lua_State *L, size_t size) {
  static const luaL_Reg methods[] = {{"__len", input_length}, {"read", input_read}, {"array", input_array}, {0}};
  return push_owner(L, INPUT, size, input_close, methods);
}

int input_open(lua_State *L) {
  static const InputOps ops = {fetch_file, close_file};
  const char *path = luaL_checkstring(L, 1);
  Input *input = push_input(L, sizeof *input);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a pipe must not keep us waiting
  if (descriptor < 0) codec_fail(L, "%s", strerror(errno));

  struct stat status;
  const char *problem = fstat(descriptor, &status) ? strerror(errno)
                        : S_ISDIR(status.st_mode)  ? "it is a folder"
                        : !S_ISREG(status.st_mode) ? "it is not a regular file"
                        : !status.st_size          ? "it is empty"
                                                   : NULL;
  if (problem) {
    close(descriptor);
    codec_fail(L, "%s", problem);
  }
  *input = (Input){&ops, (size_t)status.st_size, descriptor, (size_t)status.st_size, status.st_mtim};
  return 1;
}
