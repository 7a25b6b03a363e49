#include "files/numerals.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// Neither glibc nor musl allocates for this one, so it cannot fail and needs no freeing.
static locale_t c_locale(void) { return newlocale(LC_ALL_MASK, "C", (locale_t)0); }

typedef struct Cursor {
  const char *at, *end;
  Numeral *numeral;
} Cursor;

static bool skip(Cursor *cursor, const char *word) {
  size_t length = strlen(word);
  if ((size_t)(cursor->end - cursor->at) < length || memcmp(cursor->at, word, length) != 0) return false;
  cursor->at += length;
  return true;
}

static void put(Cursor *cursor, char c) { cursor->numeral->plain[cursor->numeral->length++] = c; }

static int copy_digits(Cursor *cursor) {
  int count = 0;
  for (; cursor->at < cursor->end && *cursor->at >= '0' && *cursor->at <= '9'; count++) put(cursor, *cursor->at++);
  return count;
}

static void copy_sign(Cursor *cursor) {
  if (!skip(cursor, "+") && (skip(cursor, "-") || skip(cursor, "\u2212"))) put(cursor, '-');
}

// What follows the first digits, as in 12,345,678.
static bool copy_groups(Cursor *cursor, char mark) {
  const char *const separators[] = {mark == '.' ? "," : ".", "\u00a0", "\u202f", "'", "\u2019"};
  for (int i = 0; i < COUNT_OF(separators) && !cursor->numeral->has_groups; i++)
    while (skip(cursor, separators[i])) {
      if (copy_digits(cursor) != 3) return false;
      cursor->numeral->has_groups = true;
    }
  return true;
}

static bool copy_infinity(Cursor *cursor) {
  static const char *const words[] = {"Infinity", "infinity", "INFINITY", "Inf", "inf", "INF"};
  for (int i = 0; i < COUNT_OF(words); i++)
    if (skip(cursor, words[i])) {
      for (const char *c = "inf"; *c; c++) put(cursor, *c);
      return true;
    }
  return false;
}

static bool copy_magnitude(Cursor *cursor, char mark) {
  Numeral *numeral = cursor->numeral;
  const char *first = cursor->at;
  int digits = copy_digits(cursor);
  if ((numeral->is_integer = digits && cursor->at == cursor->end)) return true;
  if (digits >= 1 && digits <= 3 && *first != '0' && !copy_groups(cursor, mark)) return false;
  if ((numeral->has_decimal_mark = skip(cursor, mark == '.' ? "." : ","))) {
    put(cursor, '.');
    digits += copy_digits(cursor);
  }
  if (!digits) return !numeral->has_decimal_mark && copy_infinity(cursor);
  if (skip(cursor, "e") || skip(cursor, "E")) {
    put(cursor, 'e');
    copy_sign(cursor);
    return copy_digits(cursor) > 0;
  }
  numeral->is_integer = !numeral->has_decimal_mark;
  return true;
}

bool numeral_parse(const char *text, size_t length, char mark, Numeral *numeral) {
  Cursor cursor = {text, text + length, numeral};
  while (cursor.at < cursor.end && *cursor.at == ' ') cursor.at++;
  while (cursor.at < cursor.end && cursor.end[-1] == ' ') cursor.end--;
  if (cursor.end - cursor.at > LONGEST_NUMERAL) return false;
  numeral->length = 0;
  numeral->has_decimal_mark = numeral->has_groups = false;
  copy_sign(&cursor);
  bool valid = copy_magnitude(&cursor, mark) && cursor.at == cursor.end;
  numeral->plain[numeral->length] = 0;
  return valid;
}

bool numeral_integer(const Numeral *numeral, int64_t *value) {
  errno = 0;
  *value = strtoll(numeral->plain, NULL, 10);
  return !errno;
}

double numeral_float(const Numeral *numeral) { return strtod_l(numeral->plain, NULL, c_locale()); }

int numerals_read(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  Numeral numeral;
  if (!numeral_parse(text, length, *luaL_checkstring(L, 2), &numeral)) return 0;
  lua_pushnumber(L, numeral_float(&numeral));
  return 1;
}

// The fewest digits that give the value back, from those that its dtype always keeps, and never a bare integer.
static void spell_float(char *text, size_t room, double value, bool single) {
  locale_t hosts = uselocale(c_locale());
  for (int digits = single ? FLT_DIG : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
    snprintf(text, room, "%.*g", digits, value);
    double back = strtod(text, NULL);
    if ((single ? (float)back : back) == value) break;
  }
  uselocale(hosts);
  if (!strpbrk(text, ".ei")) memcpy(text + strlen(text), ".0", sizeof ".0");
}

int numerals_spell(lua_State *L) {
  DType dtype;
  size_t count;
  char mark = *luaL_checkstring(L, 2);
  check_array(L, 1, &dtype, &count);
  size_t width = (size_t)dtype_bytes(dtype);
  char *elements = lua_newuserdatauv(L, count * width, 0);
  const void *data = check_array(L, 1, &dtype, &count).data;
  memcpy(elements, data, count * width);
  lua_createtable(L, (int)count, 0);
  for (size_t i = 0; i < count; i++) {
    Scalar value = scalar_read(dtype, elements + i * width);
    char text[40] = "";
    if (!dtype_is_float(dtype))
      snprintf(text, sizeof text, dtype == DTYPE_U64 ? "%" PRIu64 : "%" PRId64, value.i);
    else if (!isnan(value.f))
      spell_float(text, sizeof text, value.f, dtype != DTYPE_F64);
    char *point = strchr(text, '.');
    if (point) *point = mark;
    lua_pushstring(L, text);
    lua_rawseti(L, -2, (lua_Integer)i + 1);
  }
  return 1;
}
