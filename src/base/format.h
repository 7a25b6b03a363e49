// string.format for values that come later.
//
// Such a string is kept as pieces with a gap between each two, and in a piece `%` starts a mark:
//     %%  a percent sign          %5.2f  at the very end: how the gap that follows is written
//     %z  a zero byte             %(-8s ... %)  one conversion of all that lies between, gaps included
// So ("%5s%%"):format(("%.1f"):format(x)) is "%(5s%.1f", x, "%)%%". Text gets into a piece only by format_escape and
// conversions only after format_is_conversion, so nothing else can reach printf as a format.
#pragma once

#include <stdint.h>

#include "base/text.h"

// What may stand between the `%` of a conversion and its letter.
#define FORMAT_MODIFIERS "-+ #0123456789."
#define FORMAT_INTEGER_LETTERS "cdiouxX"
#define FORMAT_FLOAT_LETTERS "aAeEfFgG"

// Whether it is a `%`, flags, a width and a precision of two digits at most, and a letter that is known here.
bool format_is_conversion(const char *text);
void format_escape(Text *piece, const char *bytes, size_t length);

// Whether one of Lua's integers has this value.
static inline bool float_is_integer(double x) { return x >= -0x1p63 && x < 0x1p63 && x == (double)(int64_t)x; }

enum { FLOAT_TEXT_BYTES = 32 };
// As the tostring of the Lua that gputile is built for. Returns `text`.
const char *format_float(double value, char text[FLOAT_TEXT_BYTES]);

// A number or a boolean.
typedef struct Printable {
  const char *text; // as tostring writes it
  int64_t integer;
  double real;
  bool is_float, is_boolean, is_unsigned;
} Printable;

// Start one with `Formatter formatter = {.text.arena = arena, .most = bytes}`.
typedef struct Formatter {
  Text text, spare;
  size_t most;            // a longer text is not converted as a whole, since each %q can double it
  const char *conversion; // for the gap after the last piece, from after its `%`; or NULL
  VECTOR(struct OpenConversion) open;
} Formatter;

void format_piece(Formatter *formatter, const char *piece);
// May be called for each element that fills one gap.
void format_value(Formatter *formatter, const Printable *value);
