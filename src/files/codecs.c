// The module "gpu.codecs", and the helpers of its functions.
#include "files/codecs.h"

#include <jansson.h>
#include <libexif/exif-data.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "files/files.h"

enum { ARRAY_ALIGNMENT = 64 };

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
  void *data = aligned_alloc(ARRAY_ALIGNMENT, (bytes / ARRAY_ALIGNMENT + 1) * ARRAY_ALIGNMENT);
  if (!data) codec_fail(L, "not enough memory for %zu bytes", bytes);
  gputile_array array = {.data = data, .device = "cpu", .dtype = dtype_name(dtype), .shape = shape, .ndim = rank};
  if (gputile_wrap(L, NULL, &array, free, data)) {
    free(data);
    codec_fail(L, "%s", gputile_error(L));
  }
  return data;
}

gputile_array check_array(lua_State *L, int index, DType *dtype, size_t *count) {
  gputile_array array;
  lua_pushvalue(L, index);
  if (gputile_describe(L, NULL, &array)) codec_fail(L, "%s", gputile_error(L));
  lua_pop(L, 1);
  dtype_parse(array.dtype, dtype);
  *count = element_count(array.ndim, array.shape);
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

static double white_of(DType dtype) { return !dtype_is_integer(dtype) ? 1 : dtype == DTYPE_U16 ? 65535 : 255; }

// rescale(pixels, dtype): the same brightness in another dtype, clamped between black and white. NaN is black.
static int rescale(lua_State *L) {
  DType from, to = check_dtype(L, 2);
  size_t count;
  gputile_array source = check_array(L, 1, &from, &count);
  char *target = push_new_array(L, to, source.ndim, source.shape);
  source = check_array(L, 1, &from, &count);
  double old_white = white_of(from), white = white_of(to);
  for (size_t i = 0; i < count; i++) {
    double level = scalar_convert(scalar_read(from, (char *)source.data + i * dtype_bytes(from)), from, DTYPE_F64).f;
    level = !(level > 0) ? 0 : level >= old_white ? white : level * white / old_white;
    Scalar value = {.f = dtype_is_float(to) ? level : level + 0.5};
    scalar_write(to, scalar_convert(value, DTYPE_F64, to), target + i * dtype_bytes(to));
  }
  return 1;
}

// Integers are parsed as doubles too, since real files have them past 64 bits.
static void push_json_number(lua_State *L, double number) {
  if (fabs(number) < 0x1p53 && number == floor(number))
    lua_pushinteger(L, (lua_Integer)number);
  else
    lua_pushnumber(L, number);
}

static void push_json(lua_State *L, json_t *value) {
  luaL_checkstack(L, 3, NULL);
  const char *key;
  size_t index;
  json_t *item;
  switch (json_typeof(value)) {
  case JSON_OBJECT:
    lua_newtable(L);
    json_object_foreach(value, key, item) {
      push_json(L, item);
      lua_setfield(L, -2, key);
    }
    break;
  case JSON_ARRAY:
    lua_newtable(L);
    json_array_foreach(value, index, item) {
      push_json(L, item);
      lua_rawseti(L, -2, (lua_Integer)index + 1);
    }
    break;
  case JSON_STRING: lua_pushlstring(L, json_string_value(value), json_string_length(value)); break;
  case JSON_REAL: push_json_number(L, json_real_value(value)); break;
  default: lua_pushboolean(L, json_is_true(value));
  }
}

static int release_json(lua_State *L) {
  json_t **root = lua_touserdata(L, 1);
  json_decref(*root);
  *root = NULL;
  return 0;
}

// No fewer than the text has, if it is JSON: each value but the first follows a comma or an opening bracket.
static lua_Integer count_json_values(const char *text, size_t length) {
  lua_Integer count = 1;
  bool quoted = false;
  for (size_t i = 0; i < length; i++) {
    if (text[i] == '"')
      quoted = !quoted;
    else if (quoted)
      i += text[i] == '\\';
    else
      count += text[i] == ',' || text[i] == '[' || text[i] == '{';
  }
  return count;
}

// decode_json(text, most_values): its value, in which null is false; or nil and what is wrong. The values are counted
// first, since each takes a hundred times the bytes of its shortest text.
static int decode_json(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  lua_Integer most = luaL_checkinteger(L, 2), count = count_json_values(text, length);
  if (count > most) codec_fail(L, "its JSON has about %lld values, and the limit is %lld", count, most);
  json_t **root = push_guard(L, "gpu.codecs.json", sizeof *root, release_json);
  json_error_t problem;
  *root = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
  if (*root) {
    push_json(L, *root);
    return 1;
  }
  lua_pushnil(L);
  lua_pushstring(L, problem.text);
  return 2;
}

// terminal_size(): the columns and lines of standard output, or nothing if it is no terminal of a known size.
static int terminal_size(lua_State *L) {
  struct winsize size;
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) || !size.ws_col || size.ws_row < 2) return 0;
  lua_pushinteger(L, size.ws_col);
  lua_pushinteger(L, size.ws_row);
  return 2;
}

int files_open_codecs(lua_State *L) {
  static const luaL_Reg functions[] = {{"open", input_open},
                                       {"create", output_create},
                                       {"decode_png", decode_png},
                                       {"encode_png", encode_png},
                                       {"decode_jpeg", decode_jpeg},
                                       {"encode_jpeg", encode_jpeg},
                                       {"decode_json", decode_json},
                                       {"rescale", rescale},
                                       {"terminal_size", terminal_size},
                                       {0}};
  luaL_newlib(L, functions);
  return 1;
}
