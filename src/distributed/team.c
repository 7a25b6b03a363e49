#include "distributed/team.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

// ---- Joining and leaving

// As the launcher has it: Open MPI's, MPICH's or Slurm's. 1 without any.
static long launched_size(void) {
  static const char *const variables[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
  for (int i = 0; i < COUNT_OF(variables); i++) {
    const char *value = getenv(variables[i]);
    if (value && *value) return strtol(value, NULL, 10);
  }
  return 1;
}

static int make_communicator(Team *team) {
  const Mpi *mpi = &team->mpi;
  MpiHandle local = NULL;
  int code = mpi->Comm_dup(mpi->mpi_comm_world, &team->comm);
  if (!code) code = mpi->Comm_set_errhandler(team->comm, mpi->mpi_errors_return);
  if (!code) code = mpi->Comm_rank(team->comm, &team->rank);
  if (!code) code = mpi->Comm_size(team->comm, &team->size);
  if (!code) code = mpi->Comm_split_type(team->comm, MPI_COMM_TYPE_SHARED, 0, mpi->mpi_info_null, &local);
  if (!code) code = mpi->Comm_rank(local, &team->local_rank);
  return code ? code : mpi->Comm_free(&local);
}

static bool start(Team *team, long size, Error *error) {
  const Mpi *mpi = &team->mpi;
  if (!mpi_open(&team->mpi, error)) return false;
  int started = 0, ended = 0, level;
  mpi->Initialized(&started);
  mpi->Finalized(&ended);
  if (ended) return error_set(error, "MPI has ended in this process, and cannot start again");
  team->owns_mpi = !started;
  if (!started && !mpi_check(mpi, mpi->Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level), error)) return false;
  if (!mpi_check(mpi, make_communicator(team), error)) return false;
  // Under a launcher that it does not understand, MPI takes each process for a whole job.
  if (team->size != size)
    return error_set(error, "%ld processes were started, and MPI sees %d: use Open MPI's mpirun, or srun --mpi=pmix",
                     size, team->size);
  team->calls = calloc((size_t)size, sizeof *team->calls);
  return team->calls || error_no_memory(error);
}

bool team_join(Team **team, Error *error) {
  *team = NULL;
  long size = launched_size();
  if (size <= 1) return true;
  Team *joining = calloc(1, sizeof *joining);
  if (!joining) return error_no_memory(error);
  joining->process = getpid();
  if (!start(joining, size, error)) return team_free(joining), false;
  *team = joining;
  return true;
}

bool team_is_whole(const Team *team) { return !team->broken && team->process == getpid(); }

static bool gather_calls(Team *team, const Collective *own, Error *error) {
  const Mpi *mpi = &team->mpi;
  int code = mpi->Allgather(own, sizeof *own, mpi->mpi_byte, team->calls, sizeof *own, mpi->mpi_byte, team->comm);
  team->broken = code != 0;
  return mpi_check(mpi, code, error);
}

void team_leave(Team *team) {
  if (!team->comm || !team_is_whole(team)) return;
  const Collective end = {.kind = COLLECTIVE_END};
  Error unheard;
  do {
    if (!gather_calls(team, &end, &unheard)) return;
  } while (!collectives_match(team->calls, team->size, &unheard));
  team->mpi.Comm_free(&team->comm);
  team->comm = NULL;
  if (team->owns_mpi) team->mpi.Finalize();
}

void team_free(Team *team) {
  if (team) free(team->calls);
  free(team);
}

// ---- Collectives

bool team_agree(Team *team, const Collective *collective, Error *error) {
  if (team->broken) return error_set(error, "an earlier collective failed, so this process has left its group");
  if (!team->comm || !team_is_whole(team)) return error_set(error, "this process is no longer in its group");
  if (!gather_calls(team, collective, error) || !collectives_match(team->calls, team->size, error)) return false;
  // MPI counts in an int. Every rank tests all the calls, so all of them fail or none.
  for (const Collective *call = team->calls; collective->on_host && call < team->calls + team->size; call++)
    if (payload_size(&call->sent) > INT_MAX || payload_size(&call->received) > INT_MAX)
      return error_set(error, "a collective on the CPU takes arrays of under 2^31 elements: do it in slices");
  return true;
}

// To move elements, any type of their size will do.
static MpiHandle type_of(const Mpi *mpi, DType dtype) {
  switch (dtype) {
  case DTYPE_I32: return mpi->mpi_int32_t;
  case DTYPE_U32: return mpi->mpi_uint32_t;
  case DTYPE_I64: return mpi->mpi_int64_t;
  case DTYPE_F32: return mpi->mpi_float;
  case DTYPE_F64: return mpi->mpi_double;
  case DTYPE_C128: return mpi->mpi_c_double_complex;
  default:
    return dtype_bytes(dtype) == 1 ? mpi->mpi_byte : dtype_bytes(dtype) == 2 ? mpi->mpi_uint16_t : mpi->mpi_uint64_t;
  }
}

static int partner(int rank) { return rank == NOBODY ? MPI_PROC_NULL : rank; }

static int run(const Team *team, const Collective *call, void *to, const void *from) {
  const Mpi *mpi = &team->mpi;
  MpiHandle op = (MpiHandle[]){mpi->mpi_op_sum, mpi->mpi_op_prod, mpi->mpi_op_max, mpi->mpi_op_min}[call->reduction];
  MpiHandle type = type_of(mpi, call->sent.dtype), comm = team->comm;
  int sent = (int)payload_size(&call->sent), received = (int)payload_size(&call->received);
  switch (call->kind) {
  case COLLECTIVE_ALL_REDUCE: return mpi->Allreduce(MPI_IN_PLACE, to, sent, type, op, comm);
  case COLLECTIVE_ALL_GATHER: return mpi->Allgather(from, sent, type, to, sent, type, comm);
  case COLLECTIVE_REDUCE_SCATTER: return mpi->Reduce_scatter_block(from, to, received, type, op, comm);
  case COLLECTIVE_BROADCAST: return mpi->Bcast(to, sent, type, call->from, comm);
  case COLLECTIVE_EXCHANGE:
    return mpi->Sendrecv(from, sent, type, partner(call->to), 0, to, received, type_of(mpi, call->received.dtype),
                         partner(call->from), 0, comm, NULL);
  default: return 0; // to agree is a barrier
  }
}

bool team_run(Team *team, const Collective *collective, void *to, const void *from, Error *error) {
  bool is_empty = collective->kind != COLLECTIVE_EXCHANGE && !payload_size(&collective->sent);
  return is_empty || mpi_check(&team->mpi, run(team, collective, to, from), error);
}

bool team_share(Team *team, void *bytes, int count, Error *error) {
  return mpi_check(&team->mpi, team->mpi.Bcast(bytes, count, team->mpi.mpi_byte, 0, team->comm), error);
}
