#include "distributed/collective.h"

#include <string.h>

const char *const collective_names[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "exchange",
                                        "barrier",    NULL};
const char *const reduction_names[] = {"sum", "prod", "max", "min", NULL};

size_t payload_size(const Payload *payload) {
  size_t size = 1;
  for (int axis = 0; axis < payload->rank; axis++) size *= (size_t)payload->shape[axis];
  return size;
}

static bool same_payload(const Payload *a, const Payload *b) {
  return a->dtype == b->dtype && a->rank == b->rank && !memcmp(a->shape, b->shape, (size_t)a->rank * sizeof *a->shape);
}

// The sides of an exchange are compared in pairs, later.
static bool same_call(const Collective *a, const Collective *b) {
  if (a->kind != b->kind || a->on_host != b->on_host) return false;
  return a->kind == COLLECTIVE_EXCHANGE ||
         (a->reduction == b->reduction && a->from == b->from && same_payload(&a->sent, &b->sent));
}

static void append_payload(Error *error, const Payload *payload) {
  error_append(error, "%s {", dtype_name(payload->dtype));
  for (int axis = 0; axis < payload->rank; axis++)
    error_append(error, "%s%lld", axis ? ", " : "", (long long)payload->shape[axis]);
  error_append(error, "}");
}

static void append_call(Error *error, const Collective *call, int rank) {
  if (call->kind == COLLECTIVE_END) {
    error_append(error, "rank %d has ended", rank + 1);
    return;
  }
  error_append(error, "rank %d calls %s", rank + 1, collective_names[call->kind]);
  if (call->kind == COLLECTIVE_BARRIER) return;
  if (collective_reduces(call)) error_append(error, " by %s", reduction_names[call->reduction]);
  if (call->kind == COLLECTIVE_BROADCAST) error_append(error, " from rank %d", call->from + 1);
  error_append(error, " of ");
  append_payload(error, &call->sent);
  error_append(error, " on %s", call->on_host ? "the CPU" : "a GPU");
}

static bool exchanges_match(const Collective *calls, int size, Error *error) {
  for (int rank = 0; rank < size; rank++) {
    int to = calls[rank].to, from = calls[rank].from;
    if (from != NOBODY && calls[from].to != rank)
      return error_set(error, "the ranks disagree: rank %d receives from rank %d, which does not send to it", rank + 1,
                       from + 1);
    if (to == NOBODY) continue;
    if (calls[to].from != rank)
      return error_set(error, "the ranks disagree: rank %d sends to rank %d, which does not receive from it", rank + 1,
                       to + 1);
    if (same_payload(&calls[rank].sent, &calls[to].received)) continue;
    error_set(error, "the ranks disagree: rank %d sends ", rank + 1);
    append_payload(error, &calls[rank].sent);
    error_append(error, ", and rank %d receives it into ", to + 1);
    append_payload(error, &calls[to].received);
    return false;
  }
  return true;
}

bool collectives_match(const Collective *calls, int size, Error *error) {
  for (int rank = 1; rank < size; rank++) {
    if (same_call(&calls[0], &calls[rank])) continue;
    error_set(error, "the ranks disagree: ");
    append_call(error, &calls[0], 0);
    error_append(error, ", and ");
    append_call(error, &calls[rank], rank);
    return false;
  }
  return calls[0].kind != COLLECTIVE_EXCHANGE || exchanges_match(calls, size, error);
}
