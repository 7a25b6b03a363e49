#include "runtime/device.h"

#include <stdlib.h>

#include "runtime/graph.h"
#include "runtime/streams.h"

void device_limit_memory(Device *device, size_t bytes) {
  size_t whole = device->whole_memory ? device->whole_memory : device->memory;
  bool binds = bytes && bytes < whole;
  device->memory = binds ? bytes : whole;
  device->whole_memory = binds ? whole : 0;
}

bool device_report(Device *device, Error *error) {
  if (!device->trapped) return true;
  device->trapped = false;
  *error = device->trap;
  return false;
}

bool device_wait(Device *device, bool all, Error *error) {
  return device->ops->drain(device, all, error) && device_report(device, error);
}

static Buffer *buffer_new(Device *device, size_t bytes, Error *error) {
  Buffer *buffer = malloc(sizeof *buffer);
  if (!buffer) return error_no_memory(error), NULL;
  *buffer = (Buffer){.device = device, .bytes = bytes, .holders = 1, .serial = ++device->runtime->last_serial};
  return buffer;
}

static void buffer_delete(Buffer *buffer) {
  free(buffer->accesses.items);
  free(buffer);
}

static void append_size(Error *error, const char *before, size_t bytes) {
  enum { MEBIBYTE = 1 << 20 };
  if (bytes < MEBIBYTE)
    error_append(error, "%s%zu byte%s", before, bytes, bytes == 1 ? "" : "s");
  else
    error_append(error, "%s%.1f MiB", before, (double)bytes / MEBIBYTE);
}

Buffer *buffer_allocate(Device *device, Device *pinner, size_t bytes, Error *error) {
  Buffer *buffer = buffer_new(device, bytes, error);
  if (!buffer) return NULL;
  buffer->pinner = pinner;
  bool fits = !bytes || bytes + (device->whole_memory ? device->used : 0) <= device->memory;
  if (!fits || (bytes && !(pinner ? pinner->ops->pin : device->ops->allocate)(buffer, error))) {
    buffer_delete(buffer);
    if (fits && !error->out_of_memory) return NULL;
    error_set(error, "not enough %smemory on %s", pinner ? "pinned " : "", device->id);
    append_size(error, " for ", bytes);
    append_size(error, ": arrays hold ", device->used);
    append_size(error, " of its ", device->memory);
    if (!fits && device->whole_memory) error_append(error, ", which is the limit that the host has set");
    error->out_of_memory = true;
    return NULL;
  }
  device->used += bytes;
  device->held += bytes;
  if (device->peak < device->used) device->peak = device->used;
  if (device->runtime->capture) temporaries_note_made(&device->runtime->capture->temporaries, buffer);
  return buffer;
}

Buffer *buffer_borrow(Device *device, Error *error) {
  if (device->is_absent)
    return error_set(error, "%s cannot use the host's arrays: the CPU stands for it, to record or try a bundle",
                     device->id),
           NULL;
  Buffer *buffer = buffer_new(device, 0, error);
  if (buffer) buffer->borrowed = true;
  return buffer;
}

void buffer_owe(Buffer *buffer, size_t bytes, void (*give_back)(void *to), void *lender) {
  buffer->give_back = give_back;
  buffer->lender = lender;
  buffer->bytes = bytes;
  buffer->device->held += bytes;
}

void buffer_recall(Buffer *buffer) {
  buffer->recalled = true;
  buffer->device->runtime->recalled++;
  buffer_drop(buffer);
}

static void release(Buffer *buffer) {
  Device *device = buffer->device;
  if (buffer->pinner) {
    streams_order(device, &(Use){buffer, buffer->data, buffer->bytes, true}, 1, &device->runtime->unheard);
    buffer->pinner->ops->unpin(buffer);
  } else {
    device->ops->release(buffer);
  }
}

void buffer_drop(Buffer *buffer) {
  if (!buffer) return;
  Device *device = buffer->device;
  Graph *capture = device->runtime->capture;
  if (--buffer->holders && capture) temporaries_note_drop(&capture->temporaries, buffer);
  if (buffer->holders) return;
  if (buffer->recalled) {
    device->runtime->recalled--;
  } else if (buffer->borrowed) {
    // Even with no callback, the host may take a freed array as leave to reuse its memory.
    device->ops->drain(device, true, &device->runtime->unheard);
    if (buffer->give_back) buffer->give_back(buffer->lender);
  } else if (buffer->data) {
    release(buffer);
    device->used -= buffer->bytes;
  }
  device->held -= buffer->bytes;
  if (device->settled > device->held) device->settled = device->held;
  buffer_delete(buffer);
}
