// libFuzzer's way into gpu.read, for the format that READER names by its extension. `make fuzz-readers` runs it.
// The parsers are Lua, so a hook reports each pair of consecutive lines as coverage.
#include <lauxlib.h>
#include <lua.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gputile.h"

// A file is either refused in the reader's own words, or gives arrays whose every byte can be read and came from it. A
// table's columns must be of one length, and come back the same when they have been written.
static const char JUDGE[] =
    "local path, size, reader = ...\n"
    "local ok, result = pcall(gpu.read, path, { device = 'cpu' })\n"
    "if not ok then\n"
    "  local why = result:match \"cannot read '[^']*': (.*)\"\n"
    "  assert(why, result)\n"
    "  for _, bug in ipairs { 'attempt to %a+ ', 'bad argument #', 'invalid order', 'assertion failed' } do\n"
    "    assert(not (why:find('^' .. bug) or why:find(\"': \" .. bug)), result)\n"
    "  end\n"
    "  assert(not why:find '%c', result)\n"
    "  return\n"
    "end\n"
    "if reader == 'csv' and type(result) == 'table' and result[1] then\n"
    "  gpu.write(path, result)\n"
    "  local options = { device = 'cpu', separator = ',', skip = 0, footer = 0, header = not rawget(result, 1) }\n"
    "  local back = gpu.read(path, options)\n"
    "  for name, column in pairs(result) do\n"
    "    assert(#column == #result[1], 'the columns differ in length')\n"
    "    local again = back[name]\n"
    "    if type(column) == 'table' and type(again) == 'table' then\n"
    "      assert(table.concat(column, '\\0') == table.concat(again, '\\0'), 'text has changed')\n"
    "    elseif type(column) ~= 'table' and again then\n"
    "      assert(column:tobytes() == again:tobytes(), 'numbers have changed')\n"
    "    end\n"
    "  end\n"
    "  return\n"
    "end\n"
    "if reader == 'npz' then size = size * 1032 elseif reader:find 'json' then size = size + 4096 end\n"
    "for _, array in pairs(type(result) == 'table' and result or { result }) do\n"
    "  if type(array) ~= 'userdata' then return end -- it was JSON\n"
    "  size = size - #array:tobytes()\n"
    "  array:free()\n"
    "end\n"
    "assert(size > 0, 'the arrays hold more than the file')\n";

static const char NPY_MAGIC[] = "\x93NUMPY";
enum { NPY_LENGTH_AT = 8, NPY_HEADER_AT = 10, SAFETENSORS_HEADER_AT = 8 };

__attribute__((section("__libfuzzer_extra_counters"))) static uint8_t line_pairs[1 << 14];
static lua_State *state;
static const char *reader;
static char path[256];
static bool is_npy;

static void count_line(lua_State *L, lua_Debug *event) {
  static unsigned previous;
  lua_getinfo(L, "S", event);
  unsigned place = (unsigned)(event->currentline + 1000 * event->srclen) * 2654435761U >> 16;
  line_pairs[(place ^ previous) % sizeof line_pairs]++;
  previous = place >> 1;
}

static void start(void) {
  if (!(reader = getenv("READER"))) abort();
  is_npy = !strcmp(reader, "npy");
  snprintf(path, sizeof path, "shards/input.%s", reader); // beside the files that an index may name
  state = gputile_open();
  if (!state || luaL_loadstring(state, JUDGE)) abort();
  lua_sethook(state, count_line, LUA_MASKLINE, 0);
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

// Most edits change the header's length, and would be refused for that alone unless the file were told.
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
  size = LLVMFuzzerMutate(data, size, room);
  size_t first = is_npy ? NPY_HEADER_AT : SAFETENSORS_HEADER_AT;
  if (seed % 4 == 0 || size <= first || !(is_npy || !strcmp(reader, "safetensors"))) return size;
  const uint8_t *end = is_npy ? memchr(data + first, '\n', size - first) : memrchr(data + first, '}', size - first);
  if (!end) return size;
  while (!is_npy && end + 1 < data + size && end[1] == ' ') end++;
  uint64_t length = (uint64_t)(end + 1 - data) - first;
  memcpy(data + (is_npy ? NPY_LENGTH_AT : 0), &length, is_npy ? sizeof(uint16_t) : sizeof length);
  return size;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (!state) start();
  // Images are read by other libraries, and have more bytes than their files.
  if (size && !memcmp(data, NPY_MAGIC, size < strlen(NPY_MAGIC) ? size : strlen(NPY_MAGIC)) != is_npy) return 0;
  if (size > 2 && (!memcmp(data, "\x89PN", 3) || !memcmp(data, "\xff\xd8\xff", 3))) return 0;
  FILE *file = fopen(path, "w");
  if (!file || fwrite(data, 1, size, file) != size || fclose(file)) abort();
  lua_pushvalue(state, 1);
  lua_pushstring(state, path);
  lua_pushinteger(state, (lua_Integer)size);
  lua_pushstring(state, reader);
  if (!lua_pcall(state, 3, 0, 0)) return 0;
  fprintf(stderr, "%s\n", lua_tostring(state, -1));
  abort();
}
