// Reads a function in the format of lua_dump, which the ldump.c of Lua 5.4 or 5.5 defines. The bytes come from this
// very process, so they are trusted and in the machine's own formats.
#include <string.h>

#include "front/bytecode.h"
#include "front/map.h"

enum { HEADER_BYTES = IS_LUA_55 ? 41 : 32, ABSOLUTE_LINE = -128, FLAG_VARARG_TABLE = 2 };
enum { TAG_FALSE = 1, TAG_TRUE = 17, TAG_INTEGER = 3, TAG_FLOAT = 19, TAG_SHORT_STRING = 4, TAG_LONG_STRING = 20 };

typedef struct Reader {
  Arena *arena;
  const uint8_t *start, *next;
  VECTOR(const String *) strings; // 5.5 writes each once, and then its place in this list
} Reader;

static void read_bytes(Reader *r, void *into, size_t count) {
  memcpy(into, r->next, count);
  r->next += count;
}

static int read_byte(Reader *r) { return *r->next++; }

// Base 128, most significant first. 5.4 sets the high bit of the last byte, and 5.5 that of the others.
static uint64_t read_size(Reader *r) {
  uint64_t size = 0;
  do size = size << 7 | (*r->next & 127);
  while (*r->next++ >> 7 == IS_LUA_55);
  return size;
}

static int read_int(Reader *r) { return (int)read_size(r); }

// 5.5 aligns its arrays of 32-bit words.
static void skip_padding(Reader *r) {
  if (IS_LUA_55) r->next += -(size_t)(r->next - r->start) % sizeof(uint32_t);
}

static const String *read_string(Reader *r) {
  size_t size = read_size(r); // with a final zero byte, which only 5.5 writes
  if (!size) {
    int place = IS_LUA_55 ? read_int(r) : 0;
    return place ? r->strings.items[place - 1] : NULL;
  }
  char *bytes = arena_alloc(r->arena, size);
  read_bytes(r, bytes, IS_LUA_55 ? size : size - 1);
  String *string = arena_copy(r->arena, &(String){bytes, size - 1, hash_bytes(bytes, size - 1)}, sizeof(String));
  if (IS_LUA_55) PUSH(r->arena, r->strings, string);
  return string;
}

static const char *read_name(Reader *r) {
  const String *name = read_string(r);
  return name ? name->bytes : NULL;
}

static void read_code(Reader *r, Bytecode *bytecode) {
  bytecode->count = read_int(r);
  bytecode->words = NEW(r->arena, uint32_t, bytecode->count);
  skip_padding(r);
  read_bytes(r, bytecode->words, sizeof(uint32_t) * (size_t)bytecode->count);
}

static Operand read_constant(Reader *r) {
  int tag = read_byte(r);
  if (tag == TAG_FALSE || tag == TAG_TRUE) return (Operand){OPERAND_BOOLEAN, .number.i = tag == TAG_TRUE};
  if (tag == TAG_SHORT_STRING || tag == TAG_LONG_STRING) return (Operand){OPERAND_STRING, .string = read_string(r)};
  if (tag != TAG_INTEGER && tag != TAG_FLOAT) return (Operand){.kind = OPERAND_NIL};
  if (tag == TAG_INTEGER && IS_LUA_55) {
    uint64_t coded = read_size(r); // 0, -1, 1, -2, ... are 0, 1, 2, 3, ...
    return (Operand){OPERAND_INTEGER, .number.i = (int64_t)(coded & 1 ? ~(coded >> 1) : coded >> 1)};
  }
  Operand number = {.kind = tag == TAG_INTEGER ? OPERAND_INTEGER : OPERAND_FLOAT};
  read_bytes(r, &number.number, sizeof number.number);
  return number;
}

static void read_constants(Reader *r, Bytecode *bytecode) {
  int count = read_int(r);
  bytecode->constants = NEW(r->arena, Operand, count);
  for (int i = 0; i < count; i++) bytecode->constants[i] = read_constant(r);
}

static void read_captures(Reader *r, Proto *proto) {
  proto->capture_count = read_int(r);
  proto->captures = NEW(r->arena, Capture, proto->capture_count);
  for (int i = 0; i < proto->capture_count; i++) {
    proto->captures[i].in_register = read_byte(r);
    proto->captures[i].index = read_byte(r);
    read_byte(r); // whether it is <const> or <close>
  }
}

// An entry of the list below, which has the pc and then the line.
static int read_absolute_line(Reader *r) {
  int entry[2];
  if (IS_LUA_55)
    read_bytes(r, entry, sizeof entry);
  else
    for (int i = 0; i < COUNT_OF(entry); i++) entry[i] = read_int(r);
  return entry[1];
}

// Each instruction has a step from the line before. A list of absolute lines follows, for steps that ask for one.
static void read_lines(Reader *r, Bytecode *bytecode, Proto *proto) {
  int count = read_int(r);
  const int8_t *steps = (const int8_t *)r->next;
  r->next += count;
  int absolute_count = read_int(r);
  if (absolute_count) skip_padding(r);
  bytecode->lines = NEW(r->arena, int, bytecode->count);
  for (int pc = 0, line = proto->source.line; pc < count; pc++) {
    line = steps[pc] == ABSOLUTE_LINE ? read_absolute_line(r) : line + steps[pc];
    bytecode->lines[pc] = line;
  }
  if (!count) proto->source.chunk = proto->source.path = NULL;
}

static void read_names(Reader *r, Proto *proto) {
  proto->local_count = read_int(r);
  proto->locals = NEW(r->arena, Local, proto->local_count);
  for (Local *local = proto->locals; local < proto->locals + proto->local_count; local++) {
    const char *name = read_name(r);
    local->name = name && name[0] != '(' ? name : NULL; // Lua's own are like "(for state)"
    local->start = read_int(r);
    local->end = read_int(r);
  }
  for (int i = 0, count = read_int(r); i < count; i++) proto->captures[i].name = read_name(r);
}

// It may be the chunk's whole text, so it is not copied.
static void skip_source(Reader *r) {
  size_t size = read_size(r);
  r->next += size ? size - 1 : 0;
}

static void read_header(Reader *r, Bytecode *bytecode, Proto *proto) {
  proto->source.line = read_int(r);
  read_int(r); // the last line
  proto->parameter_count = read_byte(r);
  bytecode->has_vararg_table = read_byte(r) & FLAG_VARARG_TABLE;
  proto->register_count = read_byte(r);
}

static void read_function(Reader *r, Proto *proto, const Where *source) {
  Bytecode bytecode;
  proto->source = *source;
  if (!IS_LUA_55) skip_source(r);
  read_header(r, &bytecode, proto);
  read_code(r, &bytecode);
  read_constants(r, &bytecode);
  read_captures(r, proto);
  int child_count = read_int(r);
  bytecode.children = NEW(r->arena, Proto, child_count);
  for (int i = 0; i < child_count; i++) read_function(r, &bytecode.children[i], source);
  if (IS_LUA_55) read_string(r); // the source, whose place in the list of strings a constant may name
  read_lines(r, &bytecode, proto);
  read_names(r, proto);

  bytecode_translate(r->arena, &bytecode, proto);
  proto_find_loops(r->arena, proto);
}

Proto *proto_read(Arena *arena, const char *dump, const Where *source) {
  Proto *proto = NEW(arena, Proto, 1);
  const uint8_t *start = (const uint8_t *)dump;
  read_function(&(Reader){arena, start, .next = start + HEADER_BYTES}, proto, source);
  return proto;
}
