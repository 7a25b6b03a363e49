// A device's streams, and the order between them and the host. The device supplies only streams and events.
#pragma once

#include "runtime/device.h"

enum { MAX_STREAMS = 32, STREAM_EVENTS = 64 };

struct Stream {
  Device *device;
  void *handle; // the device's
  int users;
  // Its work is cut into stretches, counted from 1, and an event marks the end of each.
  uint64_t stretch;              // the one that new work joins
  bool begun, cut;               // it has some work, and is to end before any more
  uint64_t finished;             // the last that the host has seen finish
  uint64_t awaited[MAX_STREAMS]; // of each of the device's streams, the last that this one waits for
  void *ends[STREAM_EVENTS];     // a ring of the device's events, each NULL until it is first recorded
};

typedef struct Streams {
  Stream *current;   // where work is queued
  Stream *latest;    // where it last was
  Stream *aside;     // where collectives go, once there has been one
  uint64_t unlisted; // the main stream's last stretch before there was a second stream
  int count;
  Stream all[MAX_STREAMS]; // the main one first
} Streams;

// For a device that has streams. Past MAX_STREAMS, users share them, which only adds order.
Stream *stream_open(Device *device, Error *error);
// Its work carries on.
static inline void stream_close(Stream *stream) { stream->users--; }
// Makes it the current stream of its device, and returns the one that was.
Stream *stream_switch(Stream *stream);

// These take any device. One without streams does its work on the host, so there the host waits.

// Before work with these uses is queued on the device's current stream: puts it after all earlier work that writes
// what it reads, or touches what it writes.
bool streams_order(Device *device, const Use *uses, int count, Error *error);
// Puts what the device's current stream queues from now on after all that the current stream of `other` has queued.
bool streams_follow(Device *device, Device *other, Error *error);
// Puts what each stream queues from now on after all that any has queued.
bool streams_join(Device *device, Error *error);

// ---- For the devices themselves

// Gives the device those streams, which are zeroed. The main one's handle is NULL, unless the device sets it.
void streams_init(Device *device, Streams *streams);
// Puts what `stream` queues from now on after that stretch of `other`.
bool stream_awaits(Stream *stream, Stream *other, uint64_t stretch, Error *error);
// For `drain`: the host has waited for all the work of the stream.
void stream_drained(Stream *stream);
// For `release`: returns the stream on which the buffer may now be freed, or NULL.
Stream *streams_before_free(Buffer *buffer);
// The main stream goes on as `handle`, which is the host's.
bool streams_adopt(Device *device, void *handle, Error *error);
