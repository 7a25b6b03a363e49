/* gputile: GPU tile programming for Lua 5.4. This header serves C and C++ and needs neither Lua's nor CUDA's.
 *
 * A host with a Lua state of its own loads the module with luaopen_gpu. A host that wants no Lua API starts with
 * gputile_open. All other functions take either kind of state, and load the module into it if need be.
 *
 * The functions that return int give 0 for success. Otherwise they leave Lua's stack as it was, and gputile_error says
 * what went wrong: none raises a Lua error. Use a state from one thread at a time, but for gputile_interrupt;
 * separate states share nothing.
 */
#ifndef GPUTILE_H
#define GPUTILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GPUTILE_VERSION "0.1.0"

#ifdef __GNUC__
#define GPUTILE_API __attribute__((visibility("default")))
#else
#define GPUTILE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

struct lua_State;
struct DLManagedTensorVersioned; /* from dlpack.h, version 1 */

/* Opens the `gpu` module, for luaL_requiref or package.preload. Unlike the rest, it is a lua_CFunction. */
GPUTILE_API int luaopen_gpu(struct lua_State *L);

/* A new Lua state with the standard libraries and the global `gpu`. Its os.exit ends the script, not the process.
 *
 * NULL if memory ran out, a variable such as GPUTILE_BUNDLE is wrong, or the process has another Lua. On that thread
 * gputile_error(NULL) then says why, and the functions that return int fail if they are given NULL. */
GPUTILE_API struct lua_State *gputile_open(void);

/* Waits for queued work, releases every array and closes a state that gputile_open made. NULL is allowed. */
GPUTILE_API void gputile_close(struct lua_State *L);

#define GPUTILE_EXITED (-2)

/* Runs Lua source text, which messages call `name` (NULL for "script"). As in a file, it may start with a byte order
 * mark and a line of "#!". Globals last from one run to the next. Work that the script queued on a GPU may still be
 * running when this returns. After os.exit it gives 0 if the script's status was 0, and else GPUTILE_EXITED. */
GPUTILE_API int gputile_run(struct lua_State *L, const char *source, const char *name);

/* Waits for all queued work, as gpu.sync() does. Fails if a kernel did. */
GPUTILE_API int gputile_sync(struct lua_State *L);

/* Makes the kernels of a bundle available, as gpu.bundle does for a file. The bytes are copied. Call it before the
 * first use of a device. */
GPUTILE_API int gputile_load_bundle(struct lua_State *L, const void *bytes, size_t size);

/* The message of the latest failure, or "". It lasts until the next failure. */
GPUTILE_API const char *gputile_error(struct lua_State *L);

/* Where the script was at that failure, as "stack traceback:" and a line for each call; or "" if no script raised it,
 * or Lua's memory ran out. It lasts as long as the message. */
GPUTILE_API const char *gputile_traceback(struct lua_State *L);

/* Element (i, j, ...), counted from 0, is i * strides[0] + j * strides[1] + ... elements after `data`. An array that
 * repeats elements, as by a stride of 0, is read-only. A "bool" is a byte, which is true unless it is 0. */
typedef struct gputile_array {
  void *data;             /* an address on `device`, aligned to the dtype */
  const char *device;     /* "cpu", "cuda:0", ... */
  const char *dtype;      /* "f32", "u8", ... */
  const int64_t *shape;   /* ndim extents */
  const int64_t *strides; /* ndim strides, in elements; gputile_wrap takes NULL for row-major order */
  int32_t ndim;
  uint32_t flags; /* 0 or GPUTILE_READ_ONLY */
} gputile_array;

#define GPUTILE_READ_ONLY 1u

/* Makes an array of the host's own memory, without a copy, and stores it in the global `name`; if `name` is NULL,
 * pushes it on the stack. The description is copied.
 *
 * The memory must stay valid until release(context) is called, which happens exactly once: when the script has freed
 * or dropped the array and all its views, or the state is closed, and no queued work uses the memory. If gputile_wrap
 * fails, it is not called. `release` may be NULL, and must not use the state. */
GPUTILE_API int gputile_wrap(struct lua_State *L, const char *name, const gputile_array *array,
                             void (*release)(void *context), void *context);

/* Describes the array in the global `name`; if `name` is NULL, the one on top of the stack, which stays there.
 * The pointers last as long as that array. Memory on the CPU is ready to read. Otherwise this does not wait: before
 * reading memory on a GPU, call gputile_sync or queue the read on the same stream. */
GPUTILE_API int gputile_describe(struct lua_State *L, const char *name, gputile_array *array);

/* As gputile_wrap, for a DLPack tensor on the CPU or a CUDA device, whose deleter stands for `release`. If this fails,
 * the tensor is still the caller's. Its producer must have ordered its work before the stream of gputile_set_stream. */
GPUTILE_API int gputile_from_dlpack(struct lua_State *L, const char *name, struct DLManagedTensorVersioned *tensor);

/* As gputile_describe, but gives a DLPack tensor that shares the array's memory. That lasts, even if the script frees
 * the array, until the tensor's deleter is called or the state is closed. The deleter may be called on any thread, and
 * after the state is closed. Work on the tensor belongs on the stream of gputile_set_stream. */
GPUTILE_API int gputile_to_dlpack(struct lua_State *L, const char *name, struct DLManagedTensorVersioned **tensor);

enum { GPUTILE_NIL, GPUTILE_BOOLEAN, GPUTILE_INTEGER, GPUTILE_FLOAT, GPUTILE_STRING, GPUTILE_ARRAY };

/* An argument or a result of gputile_call. Of an argument, only the fields of its type are read. */
typedef struct gputile_value {
  int32_t type;
  int64_t integer;    /* an integer; or a boolean, which is false if 0 */
  double number;      /* a float; a result that is an integer has its value here too */
  const char *string; /* a result's is followed by a zero byte; an argument's may be NULL if its length is 0 */
  size_t length;      /* of the string; an argument's may be GPUTILE_STRLEN */
  gputile_array array;
  void (*release)(void *context); /* for an argument that is an array; may be NULL */
  void *context;
} gputile_value;

#define GPUTILE_STRLEN SIZE_MAX /* the string ends at its first zero byte */
#define GPUTILE_MAX_VALUES 32

/* Calls the script's function `name`, a global such as "draw" or a field such as "photo.develop". Results past `wanted`
 * are dropped, and missing ones are nil, as all are after a failure. `results` may overlap `arguments`. Either count is
 * at most GPUTILE_MAX_VALUES: with any other, that list is not touched. Any os.exit gives GPUTILE_EXITED.
 *
 * An array among the arguments is the host's memory, lent without a copy for this call alone: a later use of it, or of
 * a view or a graph made from it, is an error in the script. Memory on the CPU is the host's again when this returns.
 * Work on a GPU's memory may still be queued then, ahead of what the host goes on to queue on the stream of
 * gputile_set_stream. But given a `release`, this waits for that work. It calls release(context) once before it
 * returns, even if it fails; `release` must not use the state.
 *
 * The strings and arrays among the results last until the next gputile_call returns, and may be passed to it; such an
 * array is the script's own, and not lent. Arrays are ready to read as after gputile_describe. */
GPUTILE_API int gputile_call(struct lua_State *L, const char *name, const gputile_value *arguments, int count,
                             gputile_value *results, int wanted);

/* Hands what the script and its kernels print to `write`, in place of standard output; NULL undoes that. Each `print`
 * is one call, whose text ends with a newline. What the script writes to io.stdout comes in pieces. The text need not
 * be followed by a zero byte. `write` is called on the thread that is using the state, from any function here up to
 * gputile_close, and must not use the state. A host with a state of its own calls this before it loads scripts. */
GPUTILE_API int gputile_set_output(struct lua_State *L, void (*write)(void *context, const char *text, size_t length),
                                   void *context);

/* Caps the bytes that the script's arrays may hold on `device`, or on each device if that is NULL; 0 lifts the cap.
 * An array that would pass it, even once garbage is collected, is an error in the script. The host's own memory and
 * Lua's tables and strings do not count. */
GPUTILE_API int gputile_set_memory_limit(struct lua_State *L, const char *device, size_t bytes);

#define GPUTILE_INTERRUPTED (-1)

/* Stops the gputile_run or gputile_call that is under way, which gives GPUTILE_INTERRUPTED unless it was just
 * ending. The script cannot catch that for good, and the state stays usable. Gives false, and does nothing, if none is
 * under way. It may be called on any thread, also while the state closes, but not from a signal handler. It does not
 * wait.
 *
 * It works by sending SIGURG to the script's thread. The first call installs a handler for that, which goes on to call
 * the one before it. A thread unblocks SIGURG when it first runs a script. */
GPUTILE_API bool gputile_interrupt(struct lua_State *L);

/* Queues all further work for a CUDA device, such as "cuda:0", on `stream`, a CUstream or cudaStream_t, after the work
 * queued so far. The stream must last until it is replaced or the state is closed. At first it is NULL, CUDA's legacy
 * default stream. The streams of gpu.stream() are ordered with it wherever the host takes over or hands over: at this
 * call, around gputile_run and gputile_call, and when an array on the device is wrapped or described.
 *
 * gputile works in the context that is current when it first uses a device, if that context is on the device, and
 * otherwise in the device's primary context, which is the CUDA runtime's. */
GPUTILE_API int gputile_set_stream(struct lua_State *L, const char *device, void *stream);

#ifdef __cplusplus
}
#endif

#endif
