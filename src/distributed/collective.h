// An operation in which every process of a team takes part, as a value.
#pragma once

#include <stddef.h>

#include "base/error.h"
#include "ir/ir.h"

typedef enum CollectiveKind {
  COLLECTIVE_ALL_REDUCE,
  COLLECTIVE_ALL_GATHER,
  COLLECTIVE_REDUCE_SCATTER,
  COLLECTIVE_BROADCAST,
  COLLECTIVE_EXCHANGE,
  COLLECTIVE_BARRIER,
  COLLECTIVE_END, // what a process that is ending answers to any other
} CollectiveKind;

typedef enum Reduction { REDUCE_SUM, REDUCE_PROD, REDUCE_MAX, REDUCE_MIN } Reduction;

// Each ends with NULL, and END has no name.
extern const char *const collective_names[], *const reduction_names[];

// The form of a row-major array.
typedef struct Payload {
  DType dtype;
  int rank;
  int64_t shape[MAX_RANK];
} Payload;

enum { NOBODY = -1 };

// It holds no address, so processes can compare theirs. Ranks count from 0.
typedef struct Collective {
  CollectiveKind kind;
  Reduction reduction;
  bool on_host;
  int to, from; // the partners of an exchange, or NOBODY; `from` is the root of a broadcast too
  Payload sent, received;
} Collective;

static inline bool collective_reduces(const Collective *collective) {
  return collective->kind == COLLECTIVE_ALL_REDUCE || collective->kind == COLLECTIVE_REDUCE_SCATTER;
}
size_t payload_size(const Payload *payload);
static inline size_t payload_bytes(const Payload *payload) {
  return payload_size(payload) * (size_t)dtype_bytes(payload->dtype);
}

// Of what each of `size` ranks has called. The message is the same for all of them.
bool collectives_match(const Collective *calls, int size, Error *error);
