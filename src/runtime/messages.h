// Turns the records of ir/records.h into text.
#pragma once

#include "ir/records.h"
#include "runtime/runtime.h"

// The capacity of each buffer: room for the largest tile, and for about a hundred thousand short lines.
enum { RECORD_WORDS = 1 << 19, RECORDS_BYTES = sizeof(Records) + RECORD_WORDS * sizeof(uint64_t) };

// The words that may hold records, and that must be zeroed before the buffer is used again.
static inline size_t records_written(const Records *records) {
  return records->used < records->capacity ? records->used : records->capacity;
}

void output_write(const Output *output, const char *text, size_t length);

// `records` is in the host's memory and not empty. Prints go to the runtime's output, and a trap to device->trap,
// unless an earlier one waits there.
void messages_deliver(Device *device, RecordKind kind, const Records *records);
