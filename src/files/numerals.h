// Numbers as tables spell them, whatever locale the host has set.
#pragma once

#include "files/codecs.h"

enum { LONGEST_NUMERAL = 400 }; // room for any double without an exponent

typedef struct Numeral {
  bool is_integer, has_decimal_mark, has_groups;
  int length;
  char plain[LONGEST_NUMERAL + 1]; // as C spells it
} Numeral;

// Whether the text is a number with this decimal mark, '.' or ','. The other of the two may separate thousands, as may
// a no-break space or an apostrophe.
bool numeral_parse(const char *text, size_t length, char mark, Numeral *numeral);
// False if it does not fit.
bool numeral_integer(const Numeral *numeral, int64_t *value);
double numeral_float(const Numeral *numeral);
