#include "runtime/work.h"

#include "runtime/graph.h"
#include "runtime/jitter.h"
#include "runtime/journal.h"
#include "runtime/profile.h"
#include "runtime/streams.h"

enum { TO, FROM }; // the uses of a copy or a collective

// The side of a copy that is not on its device. NULL if there is none, or for other work.
static const Use *far_side(const Work *work) {
  for (int side = TO; work->kind == WORK_COPY && side <= FROM; side++)
    if (work->uses[side].buffer->device != work->device) return &work->uses[side];
  return NULL;
}

// Memory that another back end pinned is as good as pageable.
static bool is_pinned_for(const Device *device, const Buffer *buffer) {
  return buffer->pinner && buffer->pinner->backend == device->backend;
}

void use_widen(Use *hull, const Use *use) {
  char *end = hull->first + hull->bytes > use->first + use->bytes ? hull->first + hull->bytes : use->first + use->bytes;
  if (hull->first > use->first) hull->first = use->first;
  hull->bytes = (size_t)(end - hull->first);
  hull->writes |= use->writes;
}

bool work_is_self_contained(const Work *work) {
  const Use *far = far_side(work);
  return work->kind != WORK_COLLECTIVE && (!far || is_pinned_for(work->device, far->buffer));
}

bool work_issue(const Work *work, Error *error) {
  Device *device = work->device;
  const Use *uses = work->uses;
  switch (work->kind) {
  case WORK_COPY: return device->ops->copy(device, &uses[TO], &uses[FROM], error);
  case WORK_FILL:
    return device->ops->fill(device, uses->first, work->fill.pattern, work->fill.width,
                             uses->bytes / (size_t)work->fill.width, error);
  case WORK_LAUNCH: return device->ops->launch(device, &work->launch, error);
  case WORK_COLLECTIVE: return device->ops->collective(device, work->collective, &uses[TO], &uses[FROM], error);
  default: return device->ops->launch_graph(work->replay, error);
  }
}

// A buffer lists only the streams of its own device. So the peer's stream stands for the read: the copy comes after it,
// and it comes after the copy, where the read is noted once more.
static bool copy_from_peer(const Work *copy, Error *error) {
  const Use *to = &copy->uses[TO], *from = &copy->uses[FROM];
  Device *device = copy->device, *peer = from->buffer->device;
  // Whoever reads the copy will not ask the peer whether the kernel that made the original failed.
  if (!(peer->unread[RECORDS_TRAPS] ? device_wait(peer, false, error) : device_report(peer, error))) return false;
  return streams_order(peer, from, 1, error) && streams_follow(device, peer, error) &&
         streams_order(device, to, 1, error) && work_issue(copy, error) && streams_follow(peer, device, error) &&
         streams_order(peer, from, 1, error);
}

// Collectives have a stream to themselves, so they overlap whatever does not touch their memory.
static bool queue_collective(const Work *work, Error *error) {
  Device *device = work->device;
  Runtime *runtime = device->runtime;
  Team *team = runtime->team;
  Streams *streams = device->streams;
  if (runtime->rehearsals) return true; // of a graph so far, which the other ranks need not be rehearsing
  if (streams && !streams->aside && !(streams->aside = stream_open(device, error))) return false;
  if (!team_agree(team, work->collective, error)) return false;
  Stream *outer = streams ? stream_switch(streams->aside) : NULL;
  team->broken = !streams_order(device, work->uses, work->use_count, error) || !work_issue(work, error);
  bool done = !team->broken && (!runtime->check || device_wait(device, false, error));
  if (outer) stream_switch(outer);
  return done;
}

// Out of line, so that a launch pays nothing for it.
static __attribute__((noinline)) bool queue_other(const Work *work, Error *error) {
  if (work->kind == WORK_COLLECTIVE) return queue_collective(work, error);
  Device *device = work->device;
  const Use *far = far_side(work);
  if (far && !far->buffer->device->is_host) return copy_from_peer(work, error);
  if (!streams_order(device, work->uses, work->use_count, error) || !work_issue(work, error)) return false;
  // Borrowed memory may have been pinned by its owner, and then is still being read.
  bool waits = far && !is_pinned_for(device, far->buffer) && (far->writes || far->buffer->borrowed);
  return !waits || device_wait(device, false, error);
}

bool work_queue(const Work *work, Error *error) {
  Device *device = work->device;
  Runtime *runtime = device->runtime;
  if (runtime->observer) runtime->observer->note(runtime->observer, work);
  if (runtime->capture) return graph_record(runtime->capture, work, error);
  // A rehearsal is undone, and so leaves nothing in a buffer.
  for (int i = 0; i < work->use_count && !runtime->rehearsals; i++) buffer_stays_put(work->uses[i].buffer);
  if (runtime->trace) {
    if (!trace_note(runtime->trace, work, error)) return false;
    if (runtime->trace->jitter && work->kind == WORK_LAUNCH) return jitter_queue(runtime->trace, work, error);
  }
  if (runtime->journal && !journal_save(runtime->journal, work->uses, work->use_count, error)) return false;
  if (work->kind != WORK_LAUNCH) return queue_other(work, error);
  if (!streams_order(device, work->uses, work->use_count, error)) return false;
  return (runtime->profile.users ? profile_launch(&runtime->profile, work, error)
                                 : device->ops->launch(device, &work->launch, error)) &&
         (!runtime->check || device_wait(device, false, error));
}

bool work_can_copy(Device *to, Device *from) {
  if (to == from || to->is_host || from->is_host) return true;
  return to->backend == from->backend && to->ops->has_peer && to->ops->has_peer(to, from);
}

bool work_copy(Use to, Use from, Error *error) {
  to.writes = true, from.writes = false;
  Device *device = (to.buffer->device->is_host ? from : to).buffer->device;
  return work_queue(&(Work){.kind = WORK_COPY, .device = device, .uses = (Use[]){to, from}, .use_count = 2}, error);
}

bool work_collective(const Collective *collective, Use to, Use from, Error *error) {
  Device *device = to.buffer->device;
  Team *team = device->runtime->team;
  if (!device->ops->collective)
    return error_set(error, "%s has no collectives: move the array with a:to(\"cpu\")", device->id);
  if (!device->is_host && !team->gpu) team->gpu = device;
  if (!device->is_host && team->gpu != device)
    return error_set(error, "a rank's collectives use one GPU, which is %s here, and this array is on %s",
                     team->gpu->id, device->id);
  return work_queue(&(Work){WORK_COLLECTIVE, device, (Use[]){to, from}, 2, .collective = collective}, error);
}
