// What the codecs share.
//
// A failure is a Lua error that gives the cause alone; lua/gpu/files adds the file's name and the user's line. The
// libraries' error callbacks raise it directly, so whatever a library allocates is first given to a guard.
#pragma once

#include <lauxlib.h>

#include "base/error.h"
#include "ir/launch.h"

_Noreturn void codec_fail(lua_State *L, const char *format, ...) PRINTF_LIKE(2);

// Pushes a zeroed userdata on which `release` runs when it is closed and when it is collected, so perhaps twice.
// Its metatable is named `type`, and has these methods, if any.
void *push_owner(lua_State *L, const char *type, size_t bytes, lua_CFunction release, const luaL_Reg *methods);
// An owner that is closed when the running C function ends.
void *push_guard(lua_State *L, const char *type, size_t bytes, lua_CFunction release);

// Pushes a row-major array on the CPU, and returns its memory for the caller to fill.
void *push_new_array(lua_State *L, DType dtype, int rank, const int64_t *shape);
// The argument at `index`, which must be a row-major array on the CPU. Its data last only until Lua next allocates,
// since a finalizer may free it.
Strided check_array(lua_State *L, int index, DType *dtype, size_t *count);
DType check_dtype(lua_State *L, int index);

// A shared library that is opened on first use. Both lists end in NULL.
typedef struct Library {
  const char *name;
  const char *const *files;
  const char *const *functions;
} Library;

// With a list of functions, these make a Library's `functions`, and the members of a struct for their addresses.
#define LIBRARY_NAME(function) #function,
#define LIBRARY_POINTER(function) __typeof__(function) *function;

void open_library(lua_State *L, const Library *library, void *functions);

// The EXIF orientation, 1 to 8, in a block that starts with a TIFF header.
int exif_orientation(lua_State *L, const uint8_t *block, size_t bytes);

// open(path): a file, with #input, input:read(offset, bytes) and input:array(offset, dtype, shape, big_endian,
// into), which gives a new array, or fills `into`.
int input_open(lua_State *L);
// Pushes a userdata with all the bytes of the input at `index`.
const uint8_t *push_contents(lua_State *L, int index, size_t *bytes);

// create(path): output:write(string or array) gathers what output:commit() puts in the place of `path`.
int output_create(lua_State *L);
// Appends to the output at `index`.
void output_add(lua_State *L, int index, const void *data, size_t bytes);
FILE *output_file(lua_State *L, int index);

// open_archive(input, most_members): a ZIP archive, which must be closed before its input, and the list of its members'
// {name, bytes, packed_bytes, method, encrypted}. The sizes are claims, and floats so that no sum of them can wrap.
int archive_open(lua_State *L);
// select_member(archive, place): makes the archive an input with that member's bytes.
int archive_select(lua_State *L);
// write_archive(output, members, compress): each is {name, bytes, next_piece}, whose function gives strings, then nil.
int archive_write(lua_State *L);

// decode(input): the {height, width, channels} pixels as stored, and their EXIF orientation.
// encode(output, pixels, quality): only JPEG has a quality.
int decode_png(lua_State *L);
int encode_png(lua_State *L);
int decode_jpeg(lua_State *L);
int encode_jpeg(lua_State *L);

// decode_json(text, most_values): its value, in which null is false; or nil, what is wrong, and at which offset.
int decode_json(lua_State *L);

// A table's text has no zero byte. Its dialect is {separator, quotes, first_line, missing}, and blank rows never count.
// table_rows(text, dialect, most_rows, most_cells): its first rows, up to any that is malformed. Each is a list of
// strings, cut off one past `most_cells`, with the fields of a Row in lua/gpu/files/csv/layout.lua.
int table_rows(lua_State *L);
// table_survey(text, dialect, width, least_cells): what each column holds, as lua/gpu/files/csv/kinds.lua describes it,
// and the number of rows.
int table_survey(lua_State *L);
// table_columns(text, dialect, kinds, rows): an array on the CPU or a list of strings for each {dtype, mark}. The kinds
// and the number of rows must come from a survey of the same text.
int table_columns(lua_State *L);
// means_missing(text): whether a cell is empty, or one of the usual words for no value.
int table_means_missing(lua_State *L);

// read_numeral(text, decimal_mark): a float, or nothing.
int numerals_read(lua_State *L);
// spell_numerals(array, decimal_mark): a list of strings that read back as the same values. NaN is empty.
int numerals_spell(lua_State *L);

// rescale(pixels, dtype): the same brightness in another dtype, clamped between black and white. NaN is black.
int levels_rescale(lua_State *L);
// overexposure(pixels): the greatest sample of {height, width, channels} that lie mostly far past white; else nothing.
int levels_overexposure(lua_State *L);
