#include "base/format.h"

#include <ctype.h>
#include <luaconf.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_CONVERSION = 32 };

typedef struct OpenConversion {
  const char *conversion;
  size_t start; // in the text
} OpenConversion;

static const char *letter_of(const char *conversion) { return conversion + strspn(conversion, FORMAT_MODIFIERS); }

static const char *after_digits(const char *at) {
  for (int i = 0; i < 2 && isdigit((unsigned char)*at); i++) at++;
  return at;
}

bool format_is_conversion(const char *text) {
  if (*text != '%' || strlen(text) > LONGEST_CONVERSION) return false;
  const char *at = after_digits(text + 1 + strspn(text + 1, "-+ #0"));
  if (*at == '.') at = after_digits(at + 1);
  return *at && !at[1] && strchr(FORMAT_INTEGER_LETTERS FORMAT_FLOAT_LETTERS "sq", *at);
}

void format_escape(Text *piece, const char *bytes, size_t length) {
  for (size_t i = 0; i < length; i++) {
    if (bytes[i] == '%' || !bytes[i]) text_add_bytes(piece, "%", 1);
    text_add_bytes(piece, bytes[i] ? bytes + i : "z", 1);
  }
}

// ---- Strings

static void add_padded(Text *text, const char *conversion, const char *bytes, size_t length) {
  const char *digits = conversion + strspn(conversion, "-+ #0");
  char *end;
  size_t width = strtoul(digits, &end, 10), most = *end == '.' ? strtoul(end + 1, NULL, 10) : length;
  if (length > most) length = most;
  int spaces = width > length ? (int)(width - length) : 0;
  bool left = memchr(conversion, '-', (size_t)(digits - conversion));
  if (!left) text_add(text, "%*s", spaces, "");
  text_add_bytes(text, bytes, length);
  if (left) text_add(text, "%*s", spaces, "");
}

static void add_quoted(Text *text, const char *bytes, size_t length) {
  text_add(text, "\"");
  for (size_t i = 0; i < length; i++) {
    unsigned char byte = (unsigned char)bytes[i];
    if (byte == '"' || byte == '\\' || byte == '\n')
      text_add(text, "\\%c", byte);
    else if (iscntrl(byte))
      text_add(text, "\\%0*d", isdigit((unsigned char)bytes[i + 1]) ? 3 : 1, byte);
    else
      text_add_bytes(text, bytes + i, 1);
  }
  text_add(text, "\"");
}

static void close_conversion(Formatter *formatter) {
  OpenConversion open = formatter->open.items[--formatter->open.count];
  Text *text = &formatter->text, *inner = &formatter->spare;
  if (text->length - open.start > formatter->most) return;
  inner->arena = text->arena;
  inner->length = 0;
  text_add_bytes(inner, text->bytes + open.start, text->length - open.start);
  text->length = open.start;
  if (*letter_of(open.conversion) == 'q')
    add_quoted(text, inner->bytes, inner->length);
  else
    add_padded(text, open.conversion, inner->bytes, inner->length);
}

void format_piece(Formatter *formatter, const char *piece) {
  Text *text = &formatter->text;
  formatter->conversion = NULL;
  for (;;) {
    size_t plain = strcspn(piece, "%");
    text_add_bytes(text, piece, plain);
    if (!piece[plain]) return;
    const char *mark = piece + plain + 1;
    piece = mark + 1;
    if (*mark == '%' || *mark == 'z') {
      text_add_bytes(text, *mark == 'z' ? "" : "%", 1);
    } else if (*mark == '(') {
      PUSH(text->arena, formatter->open, (OpenConversion){piece, text->length});
      piece = letter_of(piece) + 1;
    } else if (*mark == ')') {
      close_conversion(formatter);
    } else {
      formatter->conversion = mark;
      return;
    }
  }
}

// ---- Numbers

// As %q writes it: Lua reads it back as the same value.
static void add_literal(Text *text, const Printable *value) {
  if (value->is_boolean)
    text_add(text, "%s", value->text);
  else if (!value->is_float)
    text_add(text, value->integer == INT64_MIN ? "0x%llx" : "%lld", (long long)value->integer);
  else if (isfinite(value->real))
    text_add(text, "%a", value->real);
  else
    text_add(text, "%s", isnan(value->real) ? "(0/0)" : value->real < 0 ? "-1e9999" : "1e9999");
}

static double real_of(const Printable *value) {
  if (value->is_unsigned) return (double)(uint64_t)value->integer;
  if (!value->is_float) return (double)value->integer;
  return isnan(value->real) ? fabs(value->real) : value->real; // devices disagree on the sign of a NaN
}

void format_value(Formatter *formatter, const Printable *value) {
  Text *text = &formatter->text;
  const char *conversion = formatter->conversion ? formatter->conversion : "s";
  char letter = *letter_of(conversion), format[LONGEST_CONVERSION + sizeof "ll"];
  int modifiers = (int)(letter_of(conversion) - conversion);
  double real = real_of(value);
  if (letter == 'q') {
    add_literal(text, value);
  } else if (letter == 's') {
    add_padded(text, conversion, value->text, strlen(value->text));
  } else if (strchr(FORMAT_FLOAT_LETTERS, letter)) {
    snprintf(format, sizeof format, "%%%.*s%c", modifiers, conversion, letter);
    text_add(text, format, real);
  } else if (value->is_float && !float_is_integer(real)) {
    text_add(text, "%s", value->text); // an element that a branch left out, and so was not checked
  } else {
    long long integer = value->is_float ? (long long)real : value->integer;
    if (value->is_unsigned && integer < 0 && (letter == 'd' || letter == 'i')) letter = 'u';
    snprintf(format, sizeof format, "%%%.*s%s%c", modifiers, conversion, letter == 'c' ? "" : "ll", letter);
    if (letter == 'c')
      text_add(text, format, (int)(integer & UINT8_MAX));
    else
      text_add(text, format, integer);
  }
}

const char *format_float(double value, char text[FLOAT_TEXT_BYTES]) {
  int length = snprintf(text, FLOAT_TEXT_BYTES, LUA_NUMBER_FMT, value);
#ifdef LUA_NUMBER_FMT_N // Lua 5.5 writes more digits where those do not give the number back
  if (strtod(text, NULL) != value) length = snprintf(text, FLOAT_TEXT_BYTES, LUA_NUMBER_FMT_N, value);
#endif
  if (!text[strspn(text, "-0123456789")]) memcpy(text + length, ".0", sizeof ".0");
  return text;
}
