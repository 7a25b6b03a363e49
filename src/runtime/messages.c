#include "runtime/messages.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/format.h"
#include "runtime/program.h"

enum { MOST_DIGITS = 14, LONGEST_CONVERTED = 1 << 24, LONGEST_FAILURE = 1400, SCALAR_TEXT_BYTES = 32 };

// As Lua would print it, but a float narrower than f64 has just the digits that tell it from its neighbours.
static const char *scalar_text(DType dtype, Scalar value, char text[SCALAR_TEXT_BYTES]) {
  if (dtype == DTYPE_BOOL) return value.i ? "true" : "false";
  if (!dtype_is_float(dtype)) {
    snprintf(text, SCALAR_TEXT_BYTES, dtype == DTYPE_U64 ? "%" PRIu64 : "%" PRId64, value.i);
    return text;
  }
  if (isnan(value.f)) return "nan";
  double shown = value.f;
  bool exact = dtype == DTYPE_F64 || (value.f == floor(value.f) && fabs(value.f) < 1e14);
  for (int digits = 1; !exact && digits < MOST_DIGITS; digits++) {
    snprintf(text, SCALAR_TEXT_BYTES, "%.*g", digits, value.f);
    shown = strtod(text, NULL);
    if (scalar_convert((Scalar){.f = shown}, DTYPE_F64, dtype).f == value.f) break;
  }
  return format_float(shown, text);
}

typedef struct Record {
  const uint64_t *words; // NULL before the first
  size_t length;
  const Program *program;
  const Message *message;
} Record;

static bool next_record(const Runtime *runtime, const Records *records, Record *record) {
  const uint64_t *words = record->words ? record->words + record->length : records->words;
  size_t left = (size_t)(records->words + records_written(records) - words);
  if (left < RECORD_HEADER) return false;
  for (const Program *program = runtime->reporting; program; program = program->next) {
    uint64_t index = words[RECORD_TAG] - program->tag;
    if (index >= (uint64_t)program->kernel->messages.count) continue;
    *record = (Record){words, RECORD_HEADER, program, &program->kernel->messages.items[index]};
    for (int i = 0; i < record->message->count; i++)
      record->length += (size_t)shape_size(&record->message->types[i].shape);
    return record->length <= left;
  }
  return false;
}

// As nested Lua tables. Returns the word after the last element.
static const uint64_t *write_tile(Formatter *formatter, const Type *type, int axis, const uint64_t *words) {
  if (axis == type->shape.rank) {
    char text[SCALAR_TEXT_BYTES];
    Scalar value = {.i = (int64_t)*words};
    DType dtype = type->dtype;
    format_value(formatter, &(Printable){scalar_text(dtype, value, text), value.i, value.f, dtype_is_float(dtype),
                                         dtype == DTYPE_BOOL, dtype == DTYPE_U64});
    return words + 1;
  }
  for (int i = 0; i < type->shape.sides[axis]; i++) {
    text_add(&formatter->text, i ? ", " : "{");
    words = write_tile(formatter, type, axis + 1, words);
  }
  text_add(&formatter->text, "}");
  return words;
}

typedef struct RecordReader {
  Device *device;
  const Records *records;
  Formatter formatter;
} RecordReader;

// Valid until the next one is written.
static const Text *write_record(Formatter *formatter, const Record *record) {
  const Message *message = record->message;
  const uint64_t *words = record->words + RECORD_HEADER;
  formatter->text.length = 0;
  formatter->conversion = NULL;
  for (int i = 0; i <= message->count; i++) {
    if (message->marked)
      format_piece(formatter, message->pieces[i]);
    else
      text_add(&formatter->text, "%s", message->pieces[i]);
    if (i < message->count) words = write_tile(formatter, &message->types[i], 0, words);
  }
  return &formatter->text;
}

void output_write(const Output *output, const char *text, size_t length) {
  if (output->write)
    output->write(output->context, text, length);
  else
    fwrite(text, 1, length, stdout);
}

static void write_prints(void *context) {
  RecordReader *delivery = context;
  const Runtime *runtime = delivery->device->runtime;
  Text *line = &delivery->formatter.text;
  for (Record record = {0}; next_record(runtime, delivery->records, &record);) {
    write_record(&delivery->formatter, &record);
    text_add(line, "\n");
    output_write(&runtime->output, line->bytes, line->length);
  }
}

static void deliver_prints(RecordReader *delivery) {
  static const char DROPPED[] =
      "gputile: the rest of this launch's prints were dropped: print less, or from fewer blocks\n";
  const Output *output = &delivery->device->runtime->output;
  bool is_standard = !output->write;
  Error error;
  if (is_standard) flockfile(stdout);
  if (!arena_run(delivery->formatter.text.arena, write_prints, delivery, &error) ||
      delivery->records->used > delivery->records->capacity)
    output_write(output, DROPPED, strlen(DROPPED));
  if (is_standard) fflush(stdout), funlockfile(stdout);
}

// A block may fail many checks, in any order, and then a trap. The earliest check in the program is the likely cause.
static bool precedes(const Record *a, const Record *b) {
  for (int word = RECORD_BLOCK; word < RECORD_HEADER; word++)
    if (a->words[word] != b->words[word]) return a->words[word] < b->words[word];
  int first = a->message->place, second = b->message->place;
  if (first != second) return first && (!second || first < second);
  return first && a->message->count && (int64_t)a->words[RECORD_HEADER] < (int64_t)b->words[RECORD_HEADER];
}

// Blocks run in any order. Of those that failed in the first kernel to fail, the lowest is the one to name every time.
static void describe_trap(void *context) {
  RecordReader *delivery = context;
  Arena *arena = delivery->formatter.text.arena;
  Record first = {0};
  for (Record record = {0}; next_record(delivery->device->runtime, delivery->records, &record);)
    if (!first.words || (record.program == first.program && precedes(&record, &first))) first = record;
  if (!first.words) arena_escape(arena);
  const Where *where = where_of_user(first.message->where);
  const char *place = where ? arena_format(arena, "%s:%d: ", where->chunk, where->line) : "";
  const char *text = write_record(&delivery->formatter, &first)->bytes;

  const uint64_t *block = first.words + RECORD_BLOCK;
  char ids[80];
  int length = snprintf(ids, sizeof ids, "%" PRIu64, block[0] + 1), rank = block[2] ? 3 : block[1] ? 2 : 1;
  for (int axis = 1; axis < rank; axis++)
    length += snprintf(ids + length, sizeof ids - (size_t)length, ", %" PRIu64, block[axis] + 1);
  error_set(arena->error, "%s%.*s (in block %s%s%s of kernel %.200s)", place, LONGEST_FAILURE, text,
            rank > 1 ? "{" : "", ids, rank > 1 ? "}" : "", first.program->kernel->name);
  arena->error->located = where != NULL;
  where_add_callers(arena->error, where);
}

void messages_deliver(Device *device, RecordKind kind, const Records *records) {
  Arena arena = {0};
  RecordReader delivery = {device, records, {.text.arena = &arena, .most = LONGEST_CONVERTED}};
  if (kind == RECORDS_PRINTS) {
    if (!device->runtime->rehearsals) deliver_prints(&delivery);
  } else if (!device->trapped) {
    if (!arena_run(&arena, describe_trap, &delivery, &device->trap))
      error_set(&device->trap, "a kernel failed, and there was no room for its message");
    device->trapped = true;
  }
  arena_free(&arena);
}
