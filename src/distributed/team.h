// The processes that a launcher has started together, and what MPI does for them.
//
// Before each collective the hosts tell each other what they are about to queue, which waits for no GPU. So a rank
// that differs, or has ended, is an error on all of them, and nothing is ever queued that another rank will not meet.
#pragma once

#include "distributed/collective.h"
#include "distributed/mpi.h"

typedef struct Team {
  int rank, size;
  int local_rank; // among those on this machine
  // A collective that all had agreed on has failed here. The others may wait in it for ever, so this process must not
  // wait for them: it ends without a word to MPI, and the launcher then ends them.
  bool broken;
  struct Device *gpu; // the one whose arrays it moves, once there is one

  Mpi mpi;
  MpiHandle comm; // NULL once it has left
  bool owns_mpi;  // or the host had started it
  int process;    // a forked child is no member
  Collective *calls;
} Team;

// Sets `team` to NULL in a process that is alone, and then loads nothing.
bool team_join(Team **team, Error *error);
// Whether this process is still a member that the others can count on.
bool team_is_whole(const Team *team);
// Waits until every rank has come to its next collective, and fails unless they all match.
bool team_agree(Team *team, const Collective *collective, Error *error);
// After team_agree: does a collective on the host's memory.
bool team_run(Team *team, const Collective *collective, void *to, const void *from, Error *error);
// Gives every rank the first one's bytes.
bool team_share(Team *team, void *bytes, int count, Error *error);
// Waits until every rank has ended. Meanwhile their collectives fail.
void team_leave(Team *team);
// NULL is allowed.
void team_free(Team *team);
