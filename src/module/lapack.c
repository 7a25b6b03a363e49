// `gpu.lapack`: LAPACK's factorisations, from OpenBLAS, for lua/gpu/linalg/host.lua.
//
// Each function takes a bool array with an element for each matrix, which it sets where that matrix fails, and then
// *stacks*: arrays on the CPU of shape {count, columns, rows}, so that each matrix is column-major. They are all f64,
// or all c128 but for eigenvalues and singular values. The first stack is the input, and is overwritten. A last number
// is the tolerance for a pivot. The caller has checked that the sizes fit LAPACK's integers.
//
// LAPACK prints when it dislikes an argument, and NaN can become such an argument on the way. So it never sees an empty
// matrix, nor one that is not finite.
#include <dlfcn.h>
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "module/fusion/fusion.h"

// ---- OpenBLAS

// Fortran takes everything by address, and then the length of each string. These are alike for real and complex.
typedef struct Alike {
  void (*getrf)(const int *m, const int *n, double *a, const int *lda, int *swaps, int *info);
  void (*getrs)(const char *trans, const int *n, const int *columns, const double *a, const int *lda, const int *swaps,
                double *b, const int *ldb, int *info, size_t);
  void (*potrf)(const char *uplo, const int *n, double *a, const int *lda, int *info, size_t);
  void (*geqrf)(const int *m, const int *n, double *a, const int *lda, double *tau, double *work, const int *lwork,
                int *info);
  void (*orgqr)(const int *m, const int *n, const int *k, double *a, const int *lda, const double *tau, double *work,
                const int *lwork, int *info);
} Alike;

typedef struct Lapack {
  Alike for_real, for_complex;
  void (*syevd)(const char *job, const char *uplo, const int *n, double *a, const int *lda, double *values,
                double *work, const int *lwork, int *iwork, const int *liwork, int *info, size_t, size_t);
  void (*gesdd)(const char *job, const int *m, const int *n, double *a, const int *lda, double *values, double *u,
                const int *ldu, double *vt, const int *ldvt, double *work, const int *lwork, int *iwork, int *info,
                size_t);
  void (*heevd)(const char *job, const char *uplo, const int *n, double *a, const int *lda, double *values,
                double *work, const int *lwork, double *rwork, const int *lrwork, int *iwork, const int *liwork,
                int *info, size_t, size_t);
  void (*zgesdd)(const char *job, const int *m, const int *n, double *a, const int *lda, double *values, double *u,
                 const int *ldu, double *vt, const int *ldvt, double *work, const int *lwork, double *rwork, int *iwork,
                 int *info, size_t);
} Lapack;

static const char *const SYMBOLS[] = {"dgetrf_", "dgetrs_", "dpotrf_", "dgeqrf_", "dorgqr_", "zgetrf_", "zgetrs_",
                                      "zpotrf_", "zgeqrf_", "zungqr_", "dsyevd_", "dgesdd_", "zheevd_", "zgesdd_"};

// OpenBLAS maps a buffer of 128 MiB for each caller. It retries for ever if that fails, and prints or exits if callers
// outnumber its table of them. So the states of a process take turns, and each first sees that there is room.
// 0.3.29 maps one as it loads, too.
enum { ROOM_FOR_BUFFER = 160 << 20, ROOM_FOR_LIBRARY = 48 << 20 };
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static void take_turn(void) { pthread_mutex_lock(&turn); }
static void end_turn(void) { pthread_mutex_unlock(&turn); }
static void fork_between_turns(void) { pthread_atfork(take_turn, end_turn, end_turn); }

static bool has_room(int bytes) {
  void *room = mmap(NULL, (size_t)bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && !munmap(room, (size_t)bytes);
}

static _Noreturn void fail_for_room(lua_State *L, int bytes) {
  fail(L, "out of memory on the CPU: OpenBLAS needs %d MiB of address space", bytes >> 20);
}

// As it loads, OpenBLAS starts a thread for each processor that the caller may use, and ends the process if it cannot.
// Unless the user has asked for those threads, it is shown one processor: setenv would race with the host's threads.
static void *load_openblas(void) {
  cpu_set_t allowed, one = {0};
  int processor = sched_getcpu();
  bool narrows = !getenv("OPENBLAS_NUM_THREADS") && processor >= 0 && !sched_getaffinity(0, sizeof allowed, &allowed);
  if (narrows) {
    CPU_SET(processor, &one);
    sched_setaffinity(0, sizeof one, &one);
  }
  void *handle = dlopen("libopenblas.so.0", RTLD_NOW | RTLD_LOCAL); // never closed
  if (narrows) sched_setaffinity(0, sizeof allowed, &allowed);
  return handle;
}

// lapack.open(): true, or nil and the reason. The other functions need it to have succeeded.
static int lapack_open(lua_State *L) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (!has_room(ROOM_FOR_LIBRARY + ROOM_FOR_BUFFER)) fail_for_room(L, ROOM_FOR_LIBRARY + ROOM_FOR_BUFFER);
  void *handle = load_openblas(), *addresses[COUNT_OF(SYMBOLS)];
  _Static_assert(sizeof addresses == sizeof(Lapack), "a symbol for each function");
  for (int i = 0; i < COUNT_OF(SYMBOLS); i++) {
    if (handle && (addresses[i] = dlsym(handle, SYMBOLS[i]))) continue;
    lua_pushnil(L);
    lua_pushstring(L, dlerror());
    return 2;
  }
  pthread_once(&once, fork_between_turns);
  memcpy(lua_touserdata(L, lua_upvalueindex(1)), (const void *)addresses, sizeof addresses);
  lua_pushboolean(L, true);
  return 1;
}

// ---- One matrix

enum { MOST_STACKS = 4, INTEGERS_PER_SIDE = 8, QR_BLOCK = 64, MOST_BLOCKED_COLUMNS = 1 << 16 };

typedef struct Number {
  double re, im;
} Number;

// Within a factor of two, which is all that the tests of pivots need.
static double magnitude(Number x) { return fabs(x.re) + fabs(x.im); }

static Number times(Number x, Number y) { return (Number){x.re * y.re - x.im * y.im, x.re * y.im + x.im * y.re}; }

static Number over(Number x, Number y) {
  double size = hypot(y.re, y.im);
  return times((Number){x.re / size, x.im / size}, (Number){y.re / size, -y.im / size});
}

typedef struct Matrix {
  double *data; // NULL for a stack that was not given
  int rows, columns;
  int parts; // the doubles of an element
} Matrix;

typedef struct Job {
  const Lapack *lapack;
  const Alike *alike;
  Matrix matrices[MOST_STACKS];
  int side; // the shorter of the input's
  double tolerance;
  double *diagonal;     // scratch, for that many elements
  Number *direction;    // likewise
  double *work, *reals; // the second only for complex matrices
  size_t real_count;
  int *integers;
  int work_length, integer_count; // a length of -1 asks LAPACK to put the one that it wants in work[0]
} Job;

static size_t offset(Matrix a, int row, int column) {
  return ((size_t)column * (size_t)a.rows + (size_t)row) * (size_t)a.parts;
}
static size_t size_of(Matrix a) { return offset(a, 0, a.columns); } // in doubles
static double *at(Matrix a, int row, int column) { return a.data + offset(a, row, column); }

static Number element(Matrix a, int row, int column) {
  const double *parts = at(a, row, column);
  return (Number){parts[0], a.parts > 1 ? parts[1] : 0};
}

// Clears so many elements, from this one down.
static void clear(Matrix a, int row, int column, int count) {
  memset(at(a, row, column), 0, offset(a, count, 0) * sizeof(double));
}

static void fill(Matrix a, double value) {
  for (size_t i = 0; i < size_of(a); i++) a.data[i] = value;
}

static bool is_finite(Matrix a) {
  bool finite = true;
  for (size_t i = 0; i < size_of(a); i++) finite &= isfinite(a.data[i]) != 0;
  return finite;
}

static void clear_above_diagonal(Matrix a) {
  for (int column = 1; column < a.columns; column++) clear(a, 0, column, column);
}

// Whether a pivot is no more than the rounding error of the terms that were taken from it. small.lua has the same rule.
static bool is_lost(double pivot, double terms, int side) { return fabs(pivot) <= side * DBL_EPSILON * terms; }

// The elements of U, or of the transpose of L: of an upper triangle in either case.
typedef Number Triangle(Matrix a, int row, int column);
static Number upper_factor(Matrix a, int row, int column) { return element(a, row, column); }
static Number cholesky_factor(Matrix a, int row, int column) { return element(a, column, row); }
static Number unit_lower_factor(Matrix a, int row, int column) {
  return row == column ? (Number){1, 0} : element(a, column, row);
}

// Finds the vector x with x[last] = 1 that the rows before `last` send to 0. Multiplies reach[k] by the greatest term
// that row k has with it.
static void scale_by_reach(const Job *job, Triangle *triangle, int last, double *reach) {
  Matrix a = job->matrices[0];
  Number *x = job->direction;
  for (int k = last; k >= 0; k--) {
    Number rest = {0, 0};
    double greatest = 0;
    for (int j = k + 1; j <= last; j++) {
      Number term = times(triangle(a, k, j), x[j]);
      rest.re -= term.re, rest.im -= term.im, greatest = fmax(greatest, magnitude(term));
    }
    x[k] = k == last ? (Number){1, 0} : over(rest, triangle(a, k, k));
    reach[k] *= fmax(greatest, magnitude(times(x[k], triangle(a, k, k))));
  }
}

// Likewise for a pivot's rounding errors from all earlier steps, each weighed by how far it moves that pivot.
static bool is_noise(const Job *job, Triangle *left, Triangle *right, int place) {
  double *reach = job->diagonal, terms = 0;
  for (int k = 0; k <= place; k++) reach[k] = 1;
  scale_by_reach(job, left, place, reach);
  scale_by_reach(job, right, place, reach);
  for (int k = 0; k <= place; k++) terms += reach[k];
  return isfinite(terms) && reach[place] <= job->tolerance * terms;
}

// False if the matrix is singular. Two pivots get the dearer test: the one that lost most to cancellation, and the
// least, which may be a noisy element from which nothing was taken.
static bool factor_lu(const Job *job) {
  Matrix a = job->matrices[0];
  int n = job->side, info, weakest = 0, least = 0;
  double most_lost = 0;
  job->alike->getrf(&n, &n, a.data, &n, job->integers, &info);
  for (int k = 0; k < n && !info; k++) {
    double terms = 0, pivot = magnitude(element(a, k, k));
    for (int j = 0; j < k; j++) terms += magnitude(times(element(a, k, j), element(a, j, k)));
    if (is_lost(pivot, terms, n)) return false;
    if (terms / pivot > most_lost) most_lost = terms / pivot, weakest = k;
    if (pivot < magnitude(element(a, least, least))) least = k;
  }
  return !info && !is_noise(job, unit_lower_factor, upper_factor, weakest) &&
         !is_noise(job, unit_lower_factor, upper_factor, least);
}

// a, b: b becomes the solution.
static bool solve(const Job *job) {
  Matrix a = job->matrices[0], b = job->matrices[1];
  int n = job->side, info = 0;
  if (!factor_lu(job)) return false;
  if (b.columns) job->alike->getrs("N", &n, &b.columns, a.data, &n, job->integers, b.data, &n, &info, 1);
  return !info;
}

// a, pivots: their product is the determinant.
static bool find_pivots(const Job *job) {
  bool is_regular = factor_lu(job);
  Matrix a = job->matrices[0];
  for (int k = 0; k < job->side; k++) {
    double sign = job->integers[k] == k + 1 ? 1 : -1;
    for (int part = 0; part < a.parts; part++)
      at(job->matrices[1], k, 0)[part] = is_regular ? sign * at(a, k, k)[part] : 0;
  }
  return true;
}

// a: it becomes the lower factor.
static bool cholesky(const Job *job) {
  Matrix a = job->matrices[0];
  int n = job->side, info, weakest = 0;
  double most_lost = 0;
  for (int k = 0; k < n; k++) job->diagonal[k] = *at(a, k, k);
  job->alike->potrf("L", &n, a.data, &n, &info, 1);
  for (int k = 0; k < n && !info; k++) {
    double pivot = *at(a, k, k) * *at(a, k, k);
    if (isnan(pivot) || is_lost(pivot, job->diagonal[k], n)) return false;
    if (job->diagonal[k] / pivot > most_lost) most_lost = job->diagonal[k] / pivot, weakest = k;
  }
  return !info && !is_noise(job, cholesky_factor, cholesky_factor, weakest);
}

// a, q: a becomes R, with rows of zeros below it.
static bool qr(const Job *job) {
  Matrix a = job->matrices[0], q = job->matrices[1];
  int m = a.rows, k = job->side, info;
  if (job->work_length < 0) { // LAPACK's own answer would overflow for a very wide matrix
    int columns = a.columns > q.columns ? a.columns : q.columns;
    *job->work = columns > MOST_BLOCKED_COLUMNS ? columns : columns * QR_BLOCK;
    return true;
  }
  job->alike->geqrf(&m, &a.columns, a.data, &m, job->diagonal, job->work, &job->work_length, &info);
  memcpy(q.data, a.data, offset(a, 0, k) * sizeof(double));
  job->alike->orgqr(&m, &q.columns, &k, q.data, &m, job->diagonal, job->work, &job->work_length, &info);
  for (int j = 0; j < k; j++) clear(a, j + 1, j, m - j - 1);
  return !info;
}

static bool syevd(const Job *job, const char *what) {
  int n = job->side, real_count = (int)job->real_count, info;
  double *a = job->matrices[0].data, *values = job->matrices[1].data;
  if (job->reals)
    job->lapack->heevd(what, "L", &n, a, &n, values, job->work, &job->work_length, job->reals, &real_count,
                       job->integers, &job->integer_count, &info, 1, 1);
  else
    job->lapack->syevd(what, "L", &n, a, &n, values, job->work, &job->work_length, job->integers, &job->integer_count,
                       &info, 1, 1);
  return !info;
}

// a, values: for eigh, a becomes the vectors.
static bool eigh(const Job *job) { return syevd(job, "V"); }
static bool eigvalsh(const Job *job) { return syevd(job, "N"); }

// a, values, u?, vt?: the shapes of the last two say whether they are to be square.
static bool svd(const Job *job) {
  Matrix a = job->matrices[0], u = job->matrices[2], vt = job->matrices[3];
  const char *what = !u.data ? "N" : u.columns == a.rows && vt.rows == a.columns ? "A" : "S";
  int vt_rows = vt.data ? vt.rows : 1, info;
  if (job->reals)
    job->lapack->zgesdd(what, &a.rows, &a.columns, a.data, &a.rows, job->matrices[1].data, u.data, &a.rows, vt.data,
                        &vt_rows, job->work, &job->work_length, job->reals, job->integers, &info, 1);
  else
    job->lapack->gesdd(what, &a.rows, &a.columns, a.data, &a.rows, job->matrices[1].data, u.data, &a.rows, vt.data,
                       &vt_rows, job->work, &job->work_length, job->integers, &info, 1);
  return !info;
}

// The real workspaces of the complex routines, by LAPACK's manual.
static size_t reals_for_eigh(const Job *job) { return (2 * (size_t)job->side + 5) * (size_t)job->side + 1; }
static size_t reals_for_eigvalsh(const Job *job) { return (size_t)job->side; }

static size_t reals_for_svd(const Job *job) {
  size_t side = (size_t)job->side, doubles = size_of(job->matrices[0]);
  return job->matrices[2].data ? 5 * side * (side + 1) + doubles : 7 * side;
}

// ---- A batch

typedef struct Routine {
  const char *name;
  bool (*run)(const Job *job);
  bool needs_work, is_symmetric; // a symmetric or Hermitian matrix is given by its lower triangle
  size_t (*count_reals)(const Job *job);
} Routine;

static const Routine ROUTINES[] = {
    {"solve", solve, false, false, NULL},       {"pivots", find_pivots, false, false, NULL},
    {"cholesky", cholesky, false, true, NULL},  {"qr", qr, true, false, NULL},
    {"eigh", eigh, true, true, reals_for_eigh}, {"eigvalsh", eigvalsh, true, true, reals_for_eigvalsh},
    {"svd", svd, true, false, reals_for_svd},
};

static const Strided *check_on_host(lua_State *L, int index, DType dtype, int rank) {
  const Array *array = check_live_array(L, index);
  const Strided *view = &array->view;
  bool fits = view->dtype == dtype && view->rank == rank && strided_is_row_major(view);
  luaL_argcheck(L, fits && array_device(array)->is_host, index, "not an array for LAPACK");
  array_await(L, module_of(L), array, true);
  wait_to_read(L, array);
  return view;
}

static void push_workspace(lua_State *L, const Routine *routine, Job *job) {
  job->integer_count = INTEGERS_PER_SIDE * job->side;
  job->integers = lua_newuserdatauv(L, (size_t)job->integer_count * sizeof(int), 0);
  Matrix a = job->matrices[0];
  if (a.parts > 1 && routine->count_reals) {
    job->real_count = routine->count_reals(job);
    job->reals = lua_newuserdatauv(L, job->real_count * sizeof(double), 0);
  }
  double wanted[2] = {0};
  Job query = *job;
  query.work = wanted, query.work_length = -1;
  if (routine->needs_work) routine->run(&query);
  job->work_length = (int)wanted[0];
  size_t spare = a.parts > 1 ? (size_t)a.rows + (size_t)a.columns : 0; // see Call:add in host.lua
  job->work = lua_newuserdatauv(L, ((size_t)job->work_length + spare) * (size_t)a.parts * sizeof(double), 0);
  job->diagonal = lua_newuserdatauv(L, offset(a, job->side, 0) * sizeof(double), 0);
  job->direction = lua_newuserdatauv(L, (size_t)job->side * sizeof(Number), 0);
}

static bool run_one(const Routine *routine, const Job *job) {
  if (routine->is_symmetric) clear_above_diagonal(job->matrices[0]);
  if (is_finite(job->matrices[0])) return routine->run(job);
  for (int i = 0; i < MOST_STACKS; i++) fill(job->matrices[i], NAN);
  return true;
}

// The upvalues are the Lapack and the Routine.
static int run_batch(lua_State *L) {
  const Routine *routine = lua_touserdata(L, lua_upvalueindex(2));
  Job job = {.lapack = lua_touserdata(L, lua_upvalueindex(1))};
  const Strided *failed = check_on_host(L, 1, DTYPE_BOOL, 1);
  job.tolerance = lua_tonumber(L, -1);
  int stacks = lua_gettop(L) - 1 - (lua_type(L, -1) == LUA_TNUMBER);
  for (int i = 0; i < stacks && i < MOST_STACKS; i++) {
    bool is_complex = check_live_array(L, 2 + i)->view.dtype == DTYPE_C128;
    const Strided *view = check_on_host(L, 2 + i, is_complex ? DTYPE_C128 : DTYPE_F64, 3);
    job.matrices[i] = (Matrix){(double *)view->data, (int)view->shape[2], (int)view->shape[1], 1 + is_complex};
  }
  job.alike = job.matrices[0].parts > 1 ? &job.lapack->for_complex : &job.lapack->for_real;
  job.side = job.matrices[0].rows < job.matrices[0].columns ? job.matrices[0].rows : job.matrices[0].columns;
  luaL_argcheck(L, job.alike->getrf && job.side > 0, 2, "LAPACK is not open, or the matrix is empty");
  push_workspace(L, routine, &job);

  take_turn();
  bool fits = has_room(ROOM_FOR_BUFFER);
  for (int64_t k = 0; fits && k < failed->shape[0]; k++) {
    failed->data[k] = (char)!run_one(routine, &job);
    for (int i = 0; i < MOST_STACKS; i++)
      if (job.matrices[i].data) job.matrices[i].data += size_of(job.matrices[i]);
  }
  end_turn();
  if (!fits) fail_for_room(L, ROOM_FOR_BUFFER);
  return 0;
}

int open_lapack(lua_State *L) {
  lua_newtable(L);
  *(Lapack *)lua_newuserdatauv(L, sizeof(Lapack), 0) = (Lapack){.syevd = NULL};
  for (int i = 0; i < COUNT_OF(ROUTINES); i++) {
    lua_pushvalue(L, -1);
    lua_pushlightuserdata(L, (void *)&ROUTINES[i]);
    lua_pushcclosure(L, run_batch, 2);
    lua_setfield(L, -3, ROUTINES[i].name);
  }
  lua_pushcclosure(L, lapack_open, 1);
  lua_setfield(L, -2, "open");
  return 1;
}
