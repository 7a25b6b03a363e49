// A piece of work for a device, as a value. All work passes through work_queue, so that is the one place where a graph
// records it, streams are ordered, a trace notes it, a journal saves what it overwrites, and a profile times it.
#pragma once

#include "runtime/runtime.h"

typedef enum WorkKind { WORK_COPY, WORK_FILL, WORK_LAUNCH, WORK_REPLAY, WORK_COLLECTIVE } WorkKind;

struct Work {
  WorkKind kind;
  Device *device; // for a copy, where it goes to, unless that is the host
  const Use *uses;
  int use_count;
  union {
    struct {
      uint32_t pattern;
      int width;
    } fill; // of the one use
    Launch launch;
    void *replay; // from the device's create_graph
    const Collective *collective;
  };
};

bool work_queue(const Work *work, Error *error);
// Whether one copy can go from the one device to the other. One to or from the host always can.
bool work_can_copy(Device *to, Device *from);
// Between such devices. Both uses are of the same length.
bool work_copy(Use to, Use from, Error *error);
// In the runtime's team. The two are on one device.
bool work_collective(const Collective *collective, Use to, Use from, Error *error);
// Only hands the work to its device.
bool work_issue(const Work *work, Error *error);
// Makes `hull` cover another use of its buffer too.
void use_widen(Use *hull, const Use *use);
// Whether its device does it with no help from the host or a peer.
bool work_is_self_contained(const Work *work);
