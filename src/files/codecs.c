// The module "gpu.codecs", and the helpers of its functions.
#include "files/codecs.h"

#include <libexif/exif-data.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files/files.h"

enum { ARRAY_ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

static const char HOST_KEY = 0; // its address is a key in the registry

static const FilesHost *host_of(lua_State *L) {
  lua_rawgetp(L, LUA_REGISTRYINDEX, &HOST_KEY);
  const FilesHost *host = lua_touserdata(L, -1);
  lua_pop(L, 1);
  return host;
}

void codec_fail(lua_State *L, const char *format, ...) {
  Error error;
  va_list arguments;
  va_start(arguments, format);
  error_set_list(&error, format, arguments);
  va_end(arguments);
  lua_pushstring(L, error.message);
  lua_error(L);
  __builtin_unreachable();
}

void *push_owner(lua_State *L, const char *type, size_t bytes, lua_CFunction release, const luaL_Reg *methods) {
  void *owner = memset(lua_newuserdatauv(L, bytes, 0), 0, bytes);
  // Filled in every time, since running out of memory could have left it half made.
  luaL_newmetatable(L, type);
  luaL_setfuncs(L, (luaL_Reg[]){{"__gc", release}, {"__close", release}, {0}}, 0);
  if (methods) luaL_setfuncs(L, methods, 0);
  lua_pushvalue(L, -1);
  lua_setfield(L, -2, "__index");
  lua_setmetatable(L, -2);
  return owner;
}

void *push_guard(lua_State *L, const char *type, size_t bytes, lua_CFunction release) {
  void *guard = push_owner(L, type, bytes, release, NULL);
  lua_toclose(L, -1);
  return guard;
}

static size_t element_count(int rank, const int64_t *shape) {
  size_t count = 1;
  for (int axis = 0; axis < rank; axis++) count *= (size_t)shape[axis];
  return count;
}

void *push_new_array(lua_State *L, DType dtype, int rank, const int64_t *shape) {
  size_t bytes = element_count(rank, shape) * (size_t)dtype_bytes(dtype);
  // Faulting in a large array by small pages takes longer than reading it does.
  bool large = bytes >= 2 * (size_t)HUGE_PAGE;
  void *data;
  if (posix_memalign(&data, large ? HUGE_PAGE : ARRAY_ALIGNMENT, bytes ? bytes : 1))
    codec_fail(L, "not enough memory for %zu bytes", bytes);
  if (large) madvise(data, bytes, MADV_HUGEPAGE);
  host_of(L)->push_array(L, data, dtype, rank, shape);
  return data;
}

Strided check_array(lua_State *L, int index, DType *dtype, size_t *count) {
  Strided array = host_of(L)->check_array(L, index);
  *dtype = array.dtype;
  *count = element_count(array.rank, array.shape);
  return array;
}

DType check_dtype(lua_State *L, int index) {
  DType dtype;
  if (!dtype_parse(luaL_checkstring(L, index), &dtype)) luaL_argerror(L, index, "not a dtype");
  return dtype;
}

int exif_orientation(lua_State *L, const uint8_t *block, size_t bytes) {
  lua_pushlstring(L, "Exif\0", sizeof "Exif\0");
  lua_pushlstring(L, (const char *)block, bytes);
  lua_concat(L, 2);
  ExifData *exif = exif_data_new_from_data((const uint8_t *)lua_tostring(L, -1), (unsigned)lua_rawlen(L, -1));
  lua_pop(L, 1);
  if (!exif) codec_fail(L, "not enough memory");
  const ExifEntry *entry = exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  int orientation = 1;
  if (entry && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2)
    orientation = exif_get_short(entry->data, exif_data_get_byte_order(exif));
  exif_data_unref(exif);
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

// terminal_size(): the columns and lines of standard output, or nothing if it is no terminal of a known size.
static int terminal_size(lua_State *L) {
  struct winsize size;
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) || !size.ws_col || size.ws_row < 2) return 0;
  lua_pushinteger(L, size.ws_col);
  lua_pushinteger(L, size.ws_row);
  return 2;
}

void files_open(lua_State *L, const FilesHost *host) {
  static const luaL_Reg functions[] = {{"open", input_open},
                                       {"create", output_create},
                                       {"open_archive", archive_open},
                                       {"select_member", archive_select},
                                       {"write_archive", archive_write},
                                       {"decode_png", decode_png},
                                       {"encode_png", encode_png},
                                       {"decode_jpeg", decode_jpeg},
                                       {"encode_jpeg", encode_jpeg},
                                       {"decode_json", decode_json},
                                       {"table_rows", table_rows},
                                       {"table_survey", table_survey},
                                       {"table_columns", table_columns},
                                       {"means_missing", table_means_missing},
                                       {"read_numeral", numerals_read},
                                       {"spell_numerals", numerals_spell},
                                       {"rescale", levels_rescale},
                                       {"overexposure", levels_overexposure},
                                       {"terminal_size", terminal_size},
                                       {0}};
  lua_pushlightuserdata(L, (void *)host);
  lua_rawsetp(L, LUA_REGISTRYINDEX, &HOST_KEY);
  luaL_newlib(L, functions);
}
