#include "base/text.h"

#include <stdio.h>
#include <string.h>

static void reserve(Text *text, size_t more) {
  if (text->length + more < text->capacity) return;
  size_t capacity = 2 * (text->length + more) + 64;
  char *bytes = arena_alloc(text->arena, capacity);
  if (text->bytes) memcpy(bytes, text->bytes, text->length);
  text->bytes = bytes;
  text->capacity = capacity;
}

void text_add_bytes(Text *text, const char *bytes, size_t length) {
  reserve(text, length);
  memcpy(text->bytes + text->length, bytes, length);
  text->length += length;
  text->bytes[text->length] = 0;
}

void text_add_list(Text *text, const char *format, va_list arguments) {
  bool is_plain = !strchr(format, '%');
  if (is_plain || !strcmp(format, "%s")) { // most pieces of printed code, and far quicker without vsnprintf
    const char *piece = is_plain ? format : va_arg(arguments, const char *);
    text_add_bytes(text, piece, strlen(piece));
    return;
  }
  va_list again;
  va_copy(again, arguments);
  char brief[256];
  size_t length = (size_t)vsnprintf(brief, sizeof brief, format, again);
  va_end(again);
  if (length < sizeof brief) {
    text_add_bytes(text, brief, length);
    return;
  }
  reserve(text, length);
  vsnprintf(text->bytes + text->length, length + 1, format, arguments);
  text->length += length;
}

void text_add(Text *text, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  text_add_list(text, format, arguments);
  va_end(arguments);
}
