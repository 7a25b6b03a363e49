// The part of Open MPI that gputile uses, declared here so that the build needs no MPI. Versions 3 to 5 share this
// interface, in which a predefined handle is the address of an exported object.
#pragma once

#include "base/error.h"

typedef struct MpiObject *MpiHandle; // a communicator, a datatype, an operation and so on

enum { MPI_PROC_NULL = -2, MPI_THREAD_SERIALIZED = 2, MPI_COMM_TYPE_SHARED = 0, MPI_MAX_ERROR_STRING = 256 };
#define MPI_IN_PLACE ((void *)1)

// X(name, parameters). Each returns 0, or the code of an error.
// clang-format off
#define MPI_FUNCTIONS(X) \
  X(Initialized, (int *flag)) \
  X(Finalized, (int *flag)) \
  X(Init_thread, (int *argc, char ***argv, int required, int *provided)) \
  X(Finalize, (void)) \
  X(Error_string, (int code, char *text, int *length)) \
  X(Comm_dup, (MpiHandle comm, MpiHandle *copy)) \
  X(Comm_split_type, (MpiHandle comm, int type, int key, MpiHandle info, MpiHandle *part)) \
  X(Comm_free, (MpiHandle *comm)) \
  X(Comm_set_errhandler, (MpiHandle comm, MpiHandle handler)) \
  X(Comm_rank, (MpiHandle comm, int *rank)) \
  X(Comm_size, (MpiHandle comm, int *size)) \
  X(Bcast, (void *data, int count, MpiHandle type, int root, MpiHandle comm)) \
  X(Allreduce, (const void *from, void *to, int count, MpiHandle type, MpiHandle op, MpiHandle comm)) \
  X(Reduce_scatter_block, (const void *from, void *to, int count, MpiHandle type, MpiHandle op, MpiHandle comm)) \
  X(Allgather, \
    (const void *from, int count, MpiHandle type, void *to, int to_count, MpiHandle to_type, MpiHandle comm)) \
  X(Sendrecv, \
    (const void *from, int count, MpiHandle type, int target, int tag, void *to, int to_count, MpiHandle to_type, \
     int source, int source_tag, MpiHandle comm, void *status))

// X(name): the object is ompi_mpi_NAME.
#define MPI_OBJECTS(X) \
  X(comm_world) X(info_null) X(errors_return) X(op_sum) X(op_prod) X(op_max) X(op_min) X(byte) X(uint16_t) \
  X(int32_t) X(uint32_t) X(int64_t) X(uint64_t) X(float) X(double) X(c_double_complex)
// clang-format on

typedef struct Mpi {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define X(name, parameters) int(*name) parameters;
  MPI_FUNCTIONS(X)
#undef X
#define X(name) MpiHandle mpi_##name;
  MPI_OBJECTS(X)
#undef X
} Mpi;

bool mpi_open(Mpi *mpi, Error *error);
// True if `code` is 0.
bool mpi_check(const Mpi *mpi, int code, Error *error);
