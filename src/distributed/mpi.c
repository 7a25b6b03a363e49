#include "distributed/mpi.h"

#include <dlfcn.h>

// A host that is linked to MPI may hold the objects itself, and the library then uses those.
static bool find(void **address, const char *name, Error *error) {
  *address = dlsym(RTLD_DEFAULT, name);
  return *address || error_set(error, "libmpi.so.40 is not Open MPI: it lacks %s", name);
}

bool mpi_open(Mpi *mpi, Error *error) {
  // Never closed. Its plug-ins look for its symbols among the global ones.
  if (!dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL))
    return error_set(error, "cannot load Open MPI: %s; run 'make deps', or install openmpi-bin", dlerror());
  bool found = true;
#define X(name, parameters) found = found && find((void **)&mpi->name, "MPI_" #name, error);
  MPI_FUNCTIONS(X)
#undef X
#define X(name) found = found && find((void **)&mpi->mpi_##name, "ompi_mpi_" #name, error);
  MPI_OBJECTS(X)
#undef X
  return found;
}

bool mpi_check(const Mpi *mpi, int code, Error *error) {
  if (!code) return true;
  char text[MPI_MAX_ERROR_STRING + 1] = "";
  int length;
  mpi->Error_string(code, text, &length);
  return error_set(error, "MPI failed: %s", text);
}
