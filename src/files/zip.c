// ZIP archives, by libzip. No error may leave through its frames, so the callbacks only note theirs.
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zip.h>

#include "base/fields.h"
#include "files/input.h"

// clang-format off
#define ZIP_FUNCTIONS(X) \
  X(zip_close) X(zip_discard) X(zip_error_fini) X(zip_error_strerror) X(zip_fclose) X(zip_fdopen) X(zip_file_add) \
  X(zip_file_set_mtime) X(zip_file_strerror) X(zip_fopen_index) X(zip_fread) X(zip_get_num_entries) \
  X(zip_open_from_source) X(zip_set_file_compression) X(zip_source_free) X(zip_source_function_create) \
  X(zip_stat_index) X(zip_stat_init) X(zip_strerror)
// clang-format on

typedef struct Libzip {
  ZIP_FUNCTIONS(LIBRARY_POINTER)
} Libzip;

// Debian keeps the number 4 for what others call 5.
static const Library LIBZIP = {"libzip", (const char *const[]){"libzip.so.5", "libzip.so.4", NULL},
                               (const char *const[]){ZIP_FUNCTIONS(LIBRARY_NAME) NULL}};

enum { DEFLATE_LEVEL = 6 }; // zlib's and NumPy's default; libzip's is 9, which is many times slower

// ---- Reading

// As an input, it has the bytes of the member that was selected last.
typedef struct Archive {
  Input input;
  Libzip lib;
  zip_t *zip;
  zip_file_t *member;
  zip_uint64_t index;
  size_t position; // in the member
} Archive;

static void close_member(Archive *archive) {
  if (archive->member) archive->lib.zip_fclose(archive->member);
  archive->member = NULL;
  archive->position = 0;
}

static size_t unpack(lua_State *L, Archive *archive, void *to, size_t bytes) {
  enum { MOST_AT_ONCE = 1 << 30 }; // zlib counts in 32 bits
  zip_int64_t count = archive->lib.zip_fread(archive->member, to, bytes < MOST_AT_ONCE ? bytes : MOST_AT_ONCE);
  check_unchanged(L, &archive->input);
  if (count < 0) codec_fail(L, "it is damaged: %s", archive->lib.zip_file_strerror(archive->member));
  archive->position += (size_t)count;
  return (size_t)count;
}

static void unpack_exactly(lua_State *L, Archive *archive, char *to, size_t bytes) {
  for (size_t done = 0, count; done < bytes; done += count)
    if (!(count = unpack(L, archive, to + done, bytes - done)))
      codec_fail(L, "it is damaged: it is shorter than the archive says");
}

// A compressed member can only be read from its start, so going back is cheap only near there.
static void fetch_member(lua_State *L, Input *input, void *to, size_t offset, size_t bytes) {
  Archive *archive = (Archive *)input;
  if (offset < archive->position) close_member(archive);
  if (!archive->member && !(archive->member = archive->lib.zip_fopen_index(archive->zip, archive->index, 0)))
    codec_fail(L, "it is damaged: %s", archive->lib.zip_strerror(archive->zip));
  char skipped[BUFSIZ];
  for (size_t gap; (gap = offset - archive->position);)
    unpack_exactly(L, archive, skipped, gap < sizeof skipped ? gap : sizeof skipped);
  unpack_exactly(L, archive, to, bytes);
  // Only a read that meets the end has libzip compare the checksum.
  if (archive->position == input->bytes && unpack(L, archive, skipped, 1))
    codec_fail(L, "it is damaged: it is longer than the archive says");
}

static void close_archive(Input *input) {
  Archive *archive = (Archive *)input;
  close_member(archive);
  archive->lib.zip_discard(archive->zip);
}

static const InputOps ARCHIVE_OPS = {fetch_member, close_archive};

static zip_stat_t member_status(lua_State *L, const Archive *archive, zip_uint64_t index) {
  zip_stat_t status;
  if (archive->lib.zip_stat_index(archive->zip, index, 0, &status))
    codec_fail(L, "it is a damaged ZIP archive: %s", archive->lib.zip_strerror(archive->zip));
  return status;
}

static void push_member(lua_State *L, const zip_stat_t *status) {
  lua_createtable(L, 0, 5);
  set_string(L, "name", status->name);
  lua_pushnumber(L, (lua_Number)status->size);
  lua_setfield(L, -2, "bytes");
  lua_pushnumber(L, (lua_Number)status->comp_size);
  lua_setfield(L, -2, "packed_bytes");
  set_integer(L, "method", status->comp_method);
  set_boolean(L, "encrypted", status->encryption_method != ZIP_EM_NONE);
}

int archive_open(lua_State *L) {
  const Input *file = check_input(L, 1);
  lua_Integer most = luaL_checkinteger(L, 2);
  Archive *archive = push_input(L, sizeof *archive);
  open_library(L, &LIBZIP, &archive->lib);
  // libzip closes the descriptor that it accepts. Ours stays the file's, which must stay open as long.
  int descriptor = fcntl(file->descriptor, F_DUPFD_CLOEXEC, 0), problem;
  if (descriptor < 0) codec_fail(L, "%s", strerror(errno));
  if (!(archive->zip = archive->lib.zip_fdopen(descriptor, 0, &problem))) {
    close(descriptor);
    codec_fail(L, problem == ZIP_ER_MEMORY ? "not enough memory" : "it is a truncated or damaged ZIP archive");
  }
  archive->input = *file;
  archive->input.ops = &ARCHIVE_OPS;
  archive->input.bytes = 0;

  lua_Integer count = archive->lib.zip_get_num_entries(archive->zip, 0);
  if (count > most) codec_fail(L, "it has %lld members, and the limit is %lld", count, most);
  lua_createtable(L, (int)count, 0);
  for (lua_Integer i = 0; i < count; i++) {
    zip_stat_t status = member_status(L, archive, (zip_uint64_t)i);
    push_member(L, &status);
    lua_rawseti(L, -2, i + 1);
  }
  return 2;
}

int archive_select(lua_State *L) {
  Archive *archive = (Archive *)check_input(L, 1);
  luaL_argcheck(L, archive->input.ops == &ARCHIVE_OPS, 1, "not an archive");
  close_member(archive);
  archive->index = (zip_uint64_t)luaL_checkinteger(L, 2) - 1;
  archive->input.bytes = member_status(L, archive, archive->index).size;
  return 0;
}

// ---- Writing

enum { OUTPUT = 1, MEMBERS, COMPRESS, PIECE }; // places on the stack

typedef struct Writer Writer;

typedef struct Member {
  Writer *writer;
  lua_Integer index;
  zip_uint64_t bytes;
} Member;

struct Writer {
  Libzip lib;
  lua_State *L;
  FILE *file;
  zip_t *zip;
  size_t used;     // of the string at PIECE
  int file_error;  // errno
  bool lua_failed; // its error is then at PIECE
  Member members[];
};

static zip_int64_t give_error(void *data, int error) {
  memcpy(data, (int[]){error ? ZIP_ER_WRITE : ZIP_ER_INTERNAL, error}, 2 * sizeof(int));
  return 2 * sizeof(int);
}

static zip_int64_t give_status(const Writer *writer, zip_stat_t *status, zip_uint64_t bytes) {
  writer->lib.zip_stat_init(status);
  status->valid = ZIP_STAT_SIZE;
  status->size = bytes;
  return sizeof *status;
}

// Its arguments are the members and an index.
static int next_piece(lua_State *L) {
  lua_geti(L, 1, lua_tointeger(L, 2));
  lua_getfield(L, -1, "next_piece");
  lua_call(L, 0, 1);
  return 1;
}

static zip_int64_t read_member(const Member *member, void *to, size_t room) {
  Writer *writer = member->writer;
  lua_State *L = writer->L;
  if (writer->lua_failed) return -1;
  if (writer->used == lua_rawlen(L, PIECE)) {
    lua_pushcfunction(L, next_piece);
    lua_pushvalue(L, MEMBERS);
    lua_pushinteger(L, member->index);
    writer->lua_failed = lua_pcall(L, 2, 1, 0) != LUA_OK;
    lua_replace(L, PIECE);
    writer->used = 0;
    if (writer->lua_failed) return -1;
  }
  size_t left = lua_rawlen(L, PIECE) - writer->used, bytes = left < room ? left : room;
  if (bytes) memcpy(to, lua_tostring(L, PIECE) + writer->used, bytes);
  writer->used += bytes;
  return (zip_int64_t)bytes;
}

static zip_int64_t serve_member(void *context, void *data, zip_uint64_t bytes, zip_source_cmd_t command) {
  const Member *member = context;
  switch (command) {
  case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_READABLE;
  case ZIP_SOURCE_STAT: return give_status(member->writer, data, member->bytes);
  case ZIP_SOURCE_READ: return read_member(member, data, bytes);
  case ZIP_SOURCE_ERROR: return give_error(data, 0);
  default: return 0;
  }
}

// To libzip, the output is an archive that starts empty. Committing it or not is left to Lua.
static zip_int64_t serve_output(void *context, void *data, zip_uint64_t bytes, zip_source_cmd_t command) {
  Writer *writer = context;
  const zip_source_args_seek_t *seek = data;
  zip_int64_t result;
  switch (command) {
  case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_WRITABLE;
  case ZIP_SOURCE_STAT: return give_status(writer, data, 0);
  case ZIP_SOURCE_ERROR: return give_error(data, writer->file_error);
  case ZIP_SOURCE_WRITE: result = fwrite(data, 1, bytes, writer->file) == bytes ? (zip_int64_t)bytes : -1; break;
  case ZIP_SOURCE_SEEK_WRITE: result = fseeko(writer->file, seek->offset, seek->whence); break;
  case ZIP_SOURCE_TELL_WRITE: result = ftello(writer->file); break;
  default: return 0;
  }
  if (result < 0) writer->file_error = errno;
  return result;
}

static int release_writer(lua_State *L) {
  Writer *writer = lua_touserdata(L, 1);
  if (writer->zip) writer->lib.zip_discard(writer->zip);
  writer->zip = NULL;
  return 0;
}

static void start_archive(lua_State *L, Writer *writer) {
  zip_error_t error = {0};
  zip_source_t *source = writer->lib.zip_source_function_create(serve_output, writer, &error);
  if (source && (writer->zip = writer->lib.zip_open_from_source(source, ZIP_CREATE | ZIP_TRUNCATE, &error))) return;
  Error copy;
  error_set(&copy, "%s", writer->lib.zip_error_strerror(&error));
  writer->lib.zip_error_fini(&error);
  writer->lib.zip_source_free(source);
  codec_fail(L, "%s", copy.message);
}

static void add_member(lua_State *L, Writer *writer, lua_Integer index, time_t time) {
  const Libzip *lib = &writer->lib;
  lua_geti(L, MEMBERS, index);
  lua_getfield(L, -1, "bytes");
  lua_getfield(L, -2, "name");
  const char *name = luaL_checkstring(L, -1);
  Member *member = &writer->members[index - 1];
  *member = (Member){writer, index, (zip_uint64_t)lua_tointeger(L, -2)};
  zip_source_t *source = lib->zip_source_function_create(serve_member, member, NULL);
  if (!source) codec_fail(L, "not enough memory");
  zip_int64_t place = lib->zip_file_add(writer->zip, name, source, ZIP_FL_ENC_UTF_8);
  if (place < 0) lib->zip_source_free(source);
  bool compress = lua_toboolean(L, COMPRESS);
  if (place < 0 || lib->zip_file_set_mtime(writer->zip, place, time, 0) ||
      lib->zip_set_file_compression(writer->zip, place, compress ? ZIP_CM_DEFLATE : ZIP_CM_STORE,
                                    compress ? DEFLATE_LEVEL : 0))
    codec_fail(L, "%s", lib->zip_strerror(writer->zip));
  lua_pop(L, 3);
}

int archive_write(lua_State *L) {
  lua_Integer count = luaL_len(L, MEMBERS);
  lua_settop(L, PIECE);
  Writer *writer = push_guard(L, "gpu.codecs.zip", sizeof *writer + (size_t)count * sizeof(Member), release_writer);
  open_library(L, &LIBZIP, &writer->lib);
  writer->L = L;
  writer->file = output_file(L, OUTPUT);
  start_archive(L, writer);
  // NumPy too gives every member ZIP's first date, so that the same arrays make the same file.
  time_t time = mktime(&(struct tm){.tm_year = 80, .tm_mday = 1, .tm_isdst = -1});
  for (lua_Integer index = 1; index <= count; index++) add_member(L, writer, index, time);

  if (!writer->lib.zip_close(writer->zip)) writer->zip = NULL;
  if (writer->lua_failed) return lua_pushvalue(L, PIECE), lua_error(L);
  if (writer->file_error) codec_fail(L, "%s", strerror(writer->file_error));
  if (writer->zip) codec_fail(L, "%s", writer->lib.zip_strerror(writer->zip));
  return 0;
}
