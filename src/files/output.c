// A file written all or nothing: the bytes go to a draft in the same folder, which a rename puts in its place.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files/codecs.h"

#define OUTPUT "gpu.codecs.output"

typedef struct Output {
  FILE *file;
  bool has_draft;
  char target[PATH_MAX], draft[PATH_MAX + 64];
} Output;

static void require(lua_State *L, bool ok) {
  if (!ok) codec_fail(L, "%s", strerror(errno));
}

static Output *check_output(lua_State *L, int index) {
  Output *output = luaL_checkudata(L, index, OUTPUT);
  if (!output->file) codec_fail(L, "it is closed");
  return output;
}

FILE *output_file(lua_State *L, int index) { return check_output(L, index)->file; }

void output_add(lua_State *L, int index, const void *data, size_t bytes) {
  require(L, !bytes || fwrite(data, bytes, 1, check_output(L, index)->file) == 1);
}

static int output_write(lua_State *L) {
  if (lua_type(L, 2) == LUA_TSTRING) {
    output_add(L, 1, lua_tostring(L, 2), lua_rawlen(L, 2));
  } else {
    DType dtype;
    size_t count;
    Strided array = check_array(L, 2, &dtype, &count);
    output_add(L, 1, array.data, count * (size_t)dtype_bytes(dtype));
  }
  return 0;
}

static int output_commit(lua_State *L) {
  Output *output = check_output(L, 1);
  FILE *file = output->file;
  output->file = NULL;
  require(L, !fclose(file) && !rename(output->draft, output->target));
  output->has_draft = false;
  return 0;
}

static int output_close(lua_State *L) {
  Output *output = lua_touserdata(L, 1);
  if (output->file) fclose(output->file);
  if (output->has_draft) unlink(output->draft);
  output->file = NULL;
  output->has_draft = false;
  return 0;
}

int output_create(lua_State *L) {
  static const luaL_Reg methods[] = {{"write", output_write}, {"commit", output_commit}, {0}};
  const char *path = luaL_checkstring(L, 1);
  Output *output = push_owner(L, OUTPUT, sizeof *output, output_close, methods);

  // An old file is replaced as writing over it would: through links, with its permissions, and only if they allow.
  struct stat old;
  bool exists = realpath(path, output->target);
  require(L, exists || errno == ENOENT);
  if (exists) {
    require(L, !stat(output->target, &old) && !access(output->target, W_OK));
    if (!S_ISREG(old.st_mode)) codec_fail(L, S_ISDIR(old.st_mode) ? "it is a folder" : "it is not a regular file");
  } else if (snprintf(output->target, sizeof output->target, "%s", path) >= PATH_MAX) {
    codec_fail(L, "%s", strerror(ENAMETOOLONG));
  }

  const char *slash = strrchr(output->target, '/');
  int folder = slash ? (int)(slash + 1 - output->target) : 0;
  for (int attempt = 0; !output->file; attempt++) {
    snprintf(output->draft, sizeof output->draft, "%.*s.gputile-%d-%d", folder, output->target, getpid(), attempt);
    output->file = fopen(output->draft, "wxe");
    require(L, output->file || errno == EEXIST);
  }
  output->has_draft = true;
  if (exists) fchmod(fileno(output->file), old.st_mode & ACCESSPERMS);
  return 1;
}
